"""Sums over overlapping windows of rows that never subtract a row.

Consecutive windows that share a row form a run. A window's sum is that over the rows that its whole
run shares, plus a cumulative sum outward on either side. So it depends only on the window's rows.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from olsformula.array_types import BoolArray, FloatArray, IntArray


class Runs(NamedTuple):
    """Some runs of windows. Each window is a nonempty range of rows."""

    starts: IntArray  # of each window, run by run; nondecreasing within a run
    stops: IntArray  # exclusive; nondecreasing
    window_counts: IntArray  # of each run

    @property
    def first_indices(self) -> IntArray:
        """The index of each run's first window."""
        indices: IntArray = self.window_counts.cumsum() - self.window_counts
        return indices

    def select_first_windows(self) -> Runs:
        """Return the same runs, each reduced to its first window."""
        firsts = self.first_indices
        return Runs(self.starts[firsts], self.stops[firsts], np.ones_like(firsts))

    def repeat_by_window(self, values: FloatArray) -> FloatArray:
        """Repeat `values`, whose last axis indexes runs, for each window of the run."""
        return values.repeat(self.window_counts, axis=-1)


def to_indexer(indices: IntArray) -> IntArray | slice:
    """Return the increasing `indices` as a slice if they are consecutive, which avoids a copy."""
    is_range = len(indices) and indices[-1] - indices[0] == len(indices) - 1
    return slice(indices[0], indices[-1] + 1) if is_range else indices


def split_into_tasks(
    starts: IntArray, stops: IntArray, max_windows: int, column_count: int
) -> Iterator[tuple[IntArray, IntArray]]:
    """Split windows into tasks of about `max_windows`, whose runs span similar numbers of rows.

    Yield the window indices of each task, and the number of windows in each of its runs.
    """
    bounds = _find_run_bounds(starts, stops, max_windows, column_count)
    row_counts = stops[bounds[1:] - 1] - starts[bounds[:-1]]
    size_classes = np.log2(row_counts).astype(np.intp)
    if len(row_counts) * row_counts.max() <= max_windows:  # Padding costs less than another task.
        size_classes[:] = 0
    for size_class in np.flatnonzero(np.bincount(size_classes)):
        members = np.flatnonzero(size_classes == size_class)
        task_count = min(1 + int(row_counts[members].sum()) // (2 * max_windows), len(members))
        for runs in np.array_split(members, task_count):
            counts = bounds[runs + 1] - bounds[runs]
            offsets = (bounds[runs + 1] - counts.cumsum()).repeat(counts)
            yield np.arange(len(offsets)) + offsets, counts


def _find_run_bounds(
    starts: IntArray, stops: IntArray, max_windows: int, column_count: int
) -> IntArray:
    """Split the windows into runs that share a row, and return the bounds of the runs.

    A run exceeds `max_windows` only while its Gram matrices are smaller than its shared rows of
    `column_count` values. Otherwise, rereading those rows for each run would take quadratic time.
    """
    start_values, stop_values = starts.data, stops.data  # Scalar access is faster on memoryviews.
    bounds, first = [0], 0
    # Starts can decrease: one month before March 29 at 1:00 precedes that before March 28 at 2:00.
    for end in [*(np.flatnonzero(starts[1:] < starts[:-1]) + 1).tolist(), len(starts)]:
        while first < end:
            stop = bisect_left(start_values, stop_values[first], first, end)
            if stop - first > max_windows:
                row_count = stop_values[first] - start_values[first]
                stop = min(stop, first + max(max_windows, row_count // column_count))
            first = stop
            bounds.append(first)
    return np.array(bounds)


type RowReader = Callable[[IntArray], FloatArray]
"""Map row indices of shape (runs, rows) to a new array of shape (columns, runs, rows).

An index may be out of bounds. It then is padding, and its values are ignored.
"""


class _Segments(NamedTuple):
    """The rows of each run, padded to equal length, with shape (runs, rows).

    The rows before and after the shared ones alternate in `outer_rows`, after one pair of padding.
    """

    shared_rows: IntArray
    is_shared_padding: BoolArray
    outer_rows: IntArray
    start_indices: IntArray  # of each window's first row in the flattened `outer_rows`
    stop_indices: IntArray  # likewise, of its last row

    def read_shared(self, read_rows: RowReader) -> FloatArray:
        """Read the shared rows with `read_rows`; padding is 0."""
        values = read_rows(self.shared_rows)
        values[:, self.is_shared_padding] = 0.0
        return values

    def sum_windows(
        self, shared_sums: FloatArray, outer_values: FloatArray, out: FloatArray | None = None
    ) -> FloatArray:
        """Sum each window from `shared_sums` (columns, runs), overwriting `outer_values`."""
        outer_values[:, :, 0], outer_values[:, :, 1] = shared_sums, 0.0
        # A cumulative sum is bound by latency, so a complex one does both sides in the time of one.
        pairs = outer_values.view(np.complex128)
        np.add.accumulate(pairs, axis=-1, out=pairs)
        flat = outer_values.reshape(len(outer_values), -1)
        sums: FloatArray = flat.take(self.start_indices, axis=1, out=out, mode="clip")
        sums += flat.take(self.stop_indices, axis=1, mode="clip")
        return sums


def _build_segments(runs: Runs) -> _Segments:
    """Split the rows of `runs` into shared and outer ones. Padding may be out of bounds."""
    counts, firsts = runs.window_counts, runs.first_indices
    lasts = firsts + counts - 1
    starts, stops = runs.starts[lasts], runs.stops[firsts]
    shared_rows = starts[:, None] + np.arange((stops - starts).max())
    outer_length = np.maximum(starts - runs.starts[firsts], runs.stops[lasts] - stops).max()
    offsets = np.arange(outer_length + 1)
    outer_rows = np.stack([starts[:, None] - offsets, stops[:, None] - 1 + offsets], axis=2)
    origins = np.arange(len(counts)) * len(offsets)
    return _Segments(
        shared_rows,
        shared_rows >= stops[:, None],
        outer_rows.reshape(len(counts), -1),
        2 * ((origins + starts).repeat(counts) - runs.starts),
        2 * ((origins - stops).repeat(counts) + runs.stops) + 1,
    )


def sum_columns(runs: Runs, read_rows: RowReader) -> FloatArray:
    """Sum the columns from `read_rows` in each window of `runs`, as (columns, windows)."""
    segments = _build_segments(runs)
    shared_sums = segments.read_shared(read_rows).sum(axis=2)
    return segments.sum_windows(shared_sums, read_rows(segments.outer_rows))


def sum_grams(runs: Runs, read_rows: RowReader) -> FloatArray:
    """Return the upper triangle of each window's Gram matrix, as (columns, columns, windows)."""
    segments = _build_segments(runs)
    shared = segments.read_shared(read_rows).swapaxes(0, 1)
    shared_grams = (shared @ shared.swapaxes(1, 2)).T
    outer = read_rows(segments.outer_rows)
    products = np.empty(outer.shape)
    grams = np.zeros((len(outer), len(outer), len(runs.starts)))
    for k in range(len(grams)):
        np.multiply(outer[k], outer[k:], out=products[k:])
        segments.sum_windows(shared_grams[k, k:], products[k:], out=grams[k, k:])
    return grams
