"""Singletons, nesting and connected components of factor levels."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import coo_array, csr_array
lazy from scipy.sparse.csgraph import connected_components

from olsformula.array_types import BoolArray, FloatArray, IntArray

_MIN_SPARSE_SUM_ROWS = 200_000  # enough to amortize the construction of a sparse array
_CELL_BLOCK_ROWS = 32_768  # the cell indices of a block stay in the CPU cache
_SAMPLE_ROW_COUNT = 50_000  # a sample of this size usually decides the result for all rows


class LevelCodes(NamedTuple):
    """A block of columns, one for each level, in which every row has one entry."""

    codes: IntArray  # the zero-based level of each row
    size: int
    values: FloatArray | None = None  # the entry of each row; None for dummies

    def scale_rows(self, values: FloatArray | None) -> FloatArray | None:
        """Multiply ``values`` by the entry of each row. None stands for ones."""
        if values is None or self.values is None:
            return self.values if values is None else values
        return values * self.values

    def sum_by_level(self, values: FloatArray | None = None) -> FloatArray:
        """Sum ``values`` (by default ones) times the entries, by level."""
        entries, row_count = self.scale_rows(values), len(self.codes)
        if entries is None or row_count < _MIN_SPARSE_SUM_ROWS:
            return np.bincount(self.codes, entries, self.size).astype(float, copy=False)
        # This gives the same sums as bincount, which first scans the codes while holding the GIL.
        row = csr_array((entries, self.codes, [0, row_count]), (1, self.size), dtype=float)
        sums: FloatArray = row.toarray()[0]
        return sums

    def expand_to_rows(self, table: FloatArray) -> FloatArray:
        """Multiply the block by ``table``, whose last axis is the level."""
        rows = table.take(self.codes, axis=-1)
        if self.values is not None:
            rows *= self.values
        return rows

    def take_rows(self, rows: slice | IntArray) -> LevelCodes:
        """Return the codes and values at ``rows``."""
        values = None if self.values is None else self.values[rows]
        return LevelCodes(self.codes[rows], self.size, values)

    def take_last_by_level(self, values: IntArray) -> IntArray:
        """Return, for each level, the entry of ``values`` in its last row."""
        result = np.zeros(self.size, dtype=values.dtype)
        result[self.codes] = values
        return result

    def is_nested_in(self, labels: IntArray) -> bool:
        """Return whether ``labels`` is constant within every level."""
        if labels is self.codes:
            return True
        for rows in (slice(_SAMPLE_ROW_COUNT), slice(None)):
            sample = LevelCodes(self.codes[rows], self.size)
            if not np.array_equal(
                sample.take_last_by_level(labels[rows]).take(sample.codes), labels[rows]
            ):
                return False
        return True


def sum_by_row(tables: Sequence[FloatArray], blocks: Sequence[LevelCodes]) -> FloatArray:
    """Sum the products of ``blocks`` with their per-level ``tables``."""
    total = blocks[0].expand_to_rows(tables[0])
    for table, block in zip(tables[1:], blocks[1:], strict=True):
        total += block.expand_to_rows(table)
    return total


def sum_by_cell(
    compute_cells: Callable[[slice], IntArray],
    cell_count: int,
    row_count: int,
    weights: FloatArray | None,
) -> FloatArray:
    """Sum ``weights`` (by default ones) by the cell indices ``compute_cells(rows)``."""
    sums = np.zeros(cell_count)
    for start in range(0, row_count, _CELL_BLOCK_ROWS):
        rows = slice(start, start + _CELL_BLOCK_ROWS)
        np.add.at(sums, compute_cells(rows), 1.0 if weights is None else weights[rows])
    return sums


def take_block_rows(blocks: Sequence[LevelCodes], rows: slice | IntArray) -> list[LevelCodes]:
    """Select ``rows`` from each of ``blocks``."""
    return [block.take_rows(rows) for block in blocks]


def find_singleton_rows(
    factors: Sequence[LevelCodes], counts: Sequence[FloatArray]
) -> BoolArray | None:
    """Return a mask of the rows that iterative singleton removal drops, or None if none.

    ``counts`` holds the observations per level, which exceed the occurrences of a code if rows
    represent whole cells.
    """
    if not any((count == 1).any() for count in counts):
        return None
    rows = np.arange(len(factors[0].codes), dtype=float)  # zero once the row is dropped
    counts = [count.copy() for count in counts]
    is_singleton = np.zeros(len(rows), dtype=bool)
    # When a level has one row left, the sum of its row indices identifies that row. A factor's
    # sums are computed when it first has such a level.
    sums: dict[int, FloatArray] = {}
    singleton_levels: list[IntArray] = [np.flatnonzero(count == 1) for count in counts]
    while indices := [k for k, levels in enumerate(singleton_levels) if len(levels)]:
        sums |= {k: factors[k].sum_by_level(rows) for k in indices if k not in sums}
        candidates = np.concatenate([sums[k][singleton_levels[k]] for k in indices])
        new_singletons = np.unique(candidates).astype(np.intp)
        for k, (factor, count) in enumerate(zip(factors, counts, strict=True)):
            levels = factor.codes[new_singletons]
            np.subtract.at(count, levels, 1.0)
            if k in sums:
                np.subtract.at(sums[k], levels, rows[new_singletons])
            singleton_levels[k] = levels[count[levels] == 1]
        is_singleton[new_singletons], rows[new_singletons] = True, 0.0
    return is_singleton


def find_connected_components(first: LevelCodes, second: LevelCodes) -> LevelCodes:
    """Label the components of ``second``, whose levels connect by sharing one of ``first``."""
    if len(first.codes) > _SAMPLE_ROW_COUNT > second.size:
        head = (LevelCodes(f.codes[:_SAMPLE_ROW_COUNT], f.size) for f in (first, second))
        if (components := find_connected_components(*head)).size == 1:
            return components
    neighbor = first.take_last_by_level(second.codes)
    components = LevelCodes(np.arange(second.size), second.size)
    # A sample of the rows supplies most edges, so that the full pass adds few.
    sample_step = len(first.codes) // max(_SAMPLE_ROW_COUNT, 4 * second.size) | 1
    for step in sorted({sample_step, 1}, reverse=True):
        sources = components.codes.take(second.codes[::step])
        targets = components.codes.take(neighbor).take(first.codes[::step])
        new_edges = np.flatnonzero(sources != targets)
        graph = coo_array(
            (np.ones(len(new_edges)), (sources[new_edges], targets[new_edges])),
            (components.size,) * 2,
        )
        size, merged_codes = connected_components(graph, directed=False)
        components = LevelCodes(merged_codes.astype(np.intp).take(components.codes), size)
        if size == 1:
            break
    return components
