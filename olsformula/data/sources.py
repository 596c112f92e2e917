"""Chunk sources: an order-preserving map-reduce over callables, Arrow, polars and Dask."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import repeat, takewhile
from typing import Any

import pandas as pd
lazy import dask
lazy import polars as pl
lazy from dask.base import get_scheduler
lazy from dask.callbacks import Callback
lazy from dask.dataframe.dispatch import make_meta
lazy from distributed import as_completed

from olsformula.data.progress import ProgressBar
from olsformula.data.readers import widen_dictionary_indices
from olsformula.data.table import Header, InputTable
from olsformula.exceptions import DataError
from olsformula.parallel import reserve_threads

_MERGE_FAN_IN = 8  # summaries merged by one task
_BATCH_ENTRY_COUNT = 3_000_000
_MIN_BATCH_ROWS, _MAX_BATCH_ROWS = 65_536, 262_144
_MAX_READ_BOUND_COLUMNS = 32  # up to this, reading a chunk takes about as long as fitting it
_PREFETCH_BATCHES = 3  # smooths the latency of opening a file or a row group
_NO_CHUNKS_MESSAGE = (
    "The source yielded no chunks. A function must return a new iterator on each call, as "
    "lambda: pd.read_csv(path, chunksize=100_000) does."
)


class ChunkSource(ABC):
    """A source of rows that can be read repeatedly, one chunk at a time."""

    @property
    @abstractmethod
    def header(self) -> Header:
        """The column names of the source."""

    @abstractmethod
    def reduce[T](
        self,
        names: Sequence[str],
        summarize: Callable[[InputTable], T],
        merge: Callable[[T, T], T],
        title: str | None,
    ) -> T:
        """Summarize the columns ``names`` of each chunk in one pass, and merge the summaries.

        ``merge`` must be associative, and its first argument always covers the earlier rows. A
        ``title`` other than None enables a progress bar.
        """


class DaskSource(ChunkSource):
    """A source whose chunks are the partitions of a Dask DataFrame."""

    def __init__(self, frame: Any) -> None:
        self.frame = frame

    @cached_property
    def header(self) -> Header:
        """The column and index names, from the Dask metadata."""
        return Header(self.frame.columns, make_meta(self.frame).index.names)

    def reduce[T](
        self,
        names: Sequence[str],
        summarize: Callable[[InputTable], T],
        merge: Callable[[T, T], T],
        title: str | None,
    ) -> T:
        def summarize_partition(partition: pd.DataFrame) -> T:
            return summarize(InputTable(partition))

        def merge_summaries(*summaries: T) -> T:
            return functools.reduce(merge, summaries)

        projection = self.frame[self.header.get_keys(names)]
        leaves = list(map(dask.delayed(summarize_partition, pure=False), projection.to_delayed()))
        root = _build_merge_tree(leaves, dask.delayed(merge_summaries, pure=False))
        with ProgressBar(title, "partitions", len(leaves)) as progress:
            result: T = (
                _compute_with_progress(root, leaves, progress)
                if progress.should_show
                else root.compute()
            )
        return result


def _build_merge_tree(tasks: list[Any], merge: Any) -> Any:
    """Build a reduction tree over ``tasks``, and return its root.

    Only adjacent tasks are merged, so row order does not depend on completion order.
    """
    while len(tasks) > 1:
        tasks = [merge(*tasks[k : k + _MERGE_FAN_IN]) for k in range(0, len(tasks), _MERGE_FAN_IN)]
    return tasks[0]


def _compute_with_progress(root: Any, leaves: list[Any], progress: ProgressBar) -> Any:
    """Compute ``root``, advancing ``progress`` as each of ``leaves`` completes."""
    markers = [dask.delayed(_mark_completed, pure=False)(leaf) for leaf in leaves]
    client: Any = getattr(get_scheduler(collections=[root]), "__self__", None)
    if not hasattr(client, "gather"):
        keys = {marker.key for marker in markers}
        with Callback(posttask=lambda key, *_: progress.advance(key in keys)):
            return dask.compute(root, *markers)[0]

    result, *futures = client.compute([root, *markers])
    for _ in as_completed(futures, loop=client.loop):
        progress.advance(1)
        if result.done():  # completes early if a partition failed
            break
    return result.result()


def _mark_completed(summary: object) -> None:
    """Signal that ``summary`` was computed, without retaining it in memory."""


class SequentialSource(ChunkSource):
    """A source whose chunks are read sequentially in this process."""

    row_count: int | None = None  # known after the first pass
    reads_in_background = False

    @abstractmethod
    def iter_chunks(self, keys: list[Any]) -> Iterable[Any]:
        """Return the chunks, as tables that contain at least the columns ``keys``."""

    def reduce[T](
        self,
        names: Sequence[str],
        summarize: Callable[[InputTable], T],
        merge: Callable[[T, T], T],
        title: str | None,
    ) -> T:
        summary = summarize(InputTable({}))
        is_reader_busy = self.reads_in_background and len(names) <= _MAX_READ_BOUND_COLUMNS
        with (
            ProgressBar(title, "rows", self.row_count) as progress,
            reserve_threads(int(is_reader_busy)),
        ):
            for chunk in self.iter_chunks(self.header.get_keys(names)):
                table = InputTable(chunk)
                if not isinstance(chunk, pd.DataFrame | Mapping):
                    # Offset the index, so that errors report global row numbers.
                    table.index = table.index + progress.completed_count
                summary = merge(summary, summarize(table))
                progress.advance(len(table.index))
        self.row_count = progress.completed_count
        return summary


class CallableSource(SequentialSource):
    """A source backed by a function that returns an iterable of tables."""

    def __init__(self, function: Callable[[], Iterable[Any]]) -> None:
        self.function = function
        # The pass that was started to read the header: (first chunk, remaining chunks).
        self.pending_pass: tuple[Any, Iterator[Any]] | None = None

    @cached_property
    def header(self) -> Header:
        """The header of the first chunk. Reading it starts a pass, saved in ``pending_pass``."""
        self.pending_pass = self._start_pass()
        return InputTable(self.pending_pass[0]).header

    def iter_chunks(self, keys: list[Any]) -> Iterator[Any]:
        first_chunk, remaining_chunks = self.pending_pass or self._start_pass()
        self.pending_pass = None
        yield first_chunk
        del first_chunk
        yield from remaining_chunks

    def _start_pass(self) -> tuple[Any, Iterator[Any]]:
        """Start a pass, and return its first chunk and an iterator over the remaining ones."""
        chunks = self._read_chunks()
        first_chunk = next(chunks, None)
        if first_chunk is None:
            raise DataError(_NO_CHUNKS_MESSAGE)
        return first_chunk, chunks

    def _read_chunks(self) -> Iterator[Any]:
        """Call ``function``, validate its result and yield its chunks."""
        chunks = self.function()
        if hasattr(chunks, "shape") or isinstance(chunks, Mapping | str):
            raise DataError(
                f"The `data` function returned one {type(chunks).__name__}, not an iterable "
                "of them. Pass that as the data, or read in chunks: "
                "pd.read_csv(path, chunksize=100_000)."
            )
        if not isinstance(chunks, Iterable):
            raise DataError(f"The function must return an iterable of frames, not {chunks!r}.")
        try:
            # Skip frames with no columns, which an empty file or query returns.
            yield from (chunk for chunk in chunks if len(InputTable(chunk).header.keys))
        finally:
            if isinstance(chunks, pd.io.parsers.TextFileReader):
                chunks.close()


class ArrowSource(SequentialSource):
    """A source backed by a pyarrow Dataset."""

    reads_in_background = True

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    @cached_property
    def header(self) -> Header:
        """The column names and schema of the Arrow dataset."""
        return Header(self.dataset.schema.names, (), self.dataset.schema)

    def iter_chunks(self, keys: list[Any]) -> Iterable[Any]:
        return _prefetch_chunks(self._iter_batches(keys))

    def _iter_batches(self, keys: list[Any]) -> Iterator[Any]:
        """Yield record batches of the columns ``keys``, one fragment or row group at a time.

        A scan of the whole dataset would buffer far ahead of a slower consumer.
        """
        options = {"columns": keys, "batch_size": _choose_batch_size(keys), "use_threads": False}
        try:
            fragments = self.dataset.get_fragments()
        except ValueError:  # a filtered dataset does not expose its fragments
            yield from self.dataset.to_batches(**options, batch_readahead=1, fragment_readahead=1)
            return
        schema = widen_dictionary_indices(self.dataset.schema)
        for fragment in fragments:
            is_parquet = hasattr(fragment, "split_by_row_group")
            for subfragment in fragment.split_by_row_group() if is_parquet else [fragment]:
                yield from subfragment.to_batches(schema=schema, **options)


def _choose_batch_size(keys: list[Any]) -> int:
    """Choose the rows per batch of the columns ``keys``, enough to amortize each chunk's setup."""
    return min(max(_BATCH_ENTRY_COUNT // max(len(keys), 1), _MIN_BATCH_ROWS), _MAX_BATCH_ROWS)


def _prefetch_chunks(chunks: Iterator[Any]) -> Iterator[Any]:
    """Yield ``chunks``, reading the next few in a background thread."""
    executor = ThreadPoolExecutor(1)
    try:
        batches = executor.map(next, repeat(chunks), repeat(None), buffersize=_PREFETCH_BATCHES)
        yield from takewhile(lambda batch: batch is not None, batches)
    finally:
        executor.shutdown(cancel_futures=True)


class PolarsSource(SequentialSource):
    """A source backed by a polars LazyFrame."""

    reads_in_background = True

    def __init__(self, frame: Any) -> None:
        self.frame = frame

    @cached_property
    def header(self) -> Header:
        """The column names, from the polars schema."""
        return Header(self.frame.collect_schema().names())

    def iter_chunks(self, keys: list[Any]) -> Iterable[Any]:
        indices = {key: index for index, key in enumerate(self.header.keys)}
        # Select by index, because polars may interpret a name as a regex.
        projection = self.frame.select(pl.nth([indices[key] for key in keys]))
        batches: Iterable[Any] = projection.collect_batches(chunk_size=_choose_batch_size(keys))
        return batches


def is_dask(data: object) -> bool:
    """Return whether ``data`` is a Dask DataFrame, without importing Dask."""
    return hasattr(type(data), "to_delayed") and hasattr(type(data), "columns")


def open_source(data: Any) -> ChunkSource | None:
    """Return the chunk source for ``data``, or None if it is an in-memory table."""
    if isinstance(data, pd.DataFrame | Mapping):
        return None
    if isinstance(data, ChunkSource):
        return data
    if is_dask(data):
        return DaskSource(data)
    if hasattr(type(data), "get_fragments"):
        return ArrowSource(data)
    if hasattr(type(data), "sink_parquet"):
        return PolarsSource(data)
    if callable(data):
        return CallableSource(data)
    if isinstance(data, Iterator) and not hasattr(data, "__arrow_c_stream__"):
        raise DataError(
            f"A {type(data).__name__} can be read only once, and a model may need several passes. "
            "Pass a function that returns a new iterator: "
            "lambda: pd.read_csv(path, chunksize=100_000)."
        )
    return None
