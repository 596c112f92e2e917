"""Passes over a chunk source, verified to read the same rows with the same column types."""

import zlib
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from olsformula.array_types import Array
from olsformula.data.columns import (
    Column,
    Factor,
    Level,
    get_missing_mask,
    make_logical,
    make_sorted_factor,
    to_factor,
    to_numeric,
)
from olsformula.data.dataset import ArgumentKey, ColumnKey, Dataset
from olsformula.data.readers import MAX_EXACT_INTEGER, get_library_name, take_rows
from olsformula.data.schema import get_logical_type
from olsformula.data.sources import ChunkSource, PolarsSource, is_dask, open_source
from olsformula.data.table import InputTable
from olsformula.data.temporal import (
    TemporalArray,
    get_common_timezone,
    get_timezone,
    to_temporal_array,
    to_utc,
)
from olsformula.exceptions import DataError, format_count, format_list

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # odd, so multiplication is invertible
_HASH_SHIFT = np.uint64(32)
_HASH_BLOCK_ROWS = 16_384  # sized to fit in the CPU cache
ColumnNames = tuple[str, ...]
_FLOAT64_DTYPES = {("numpy", "float64"), ("polars", "Float64"), ("pyarrow", "double")}


class Fingerprint(NamedTuple):
    """A row count and a sum of row hashes, independent of row order and chunking."""

    row_count: int = 0
    checksum: int = 0

    @classmethod
    def from_columns(cls, columns: Iterable[Column], row_count: int) -> Fingerprint:
        """Hash the ``row_count`` rows of ``columns``."""
        words = [_to_uint64(column) for column in columns]
        checksum = 0
        # Reuse one workspace, because allocation is slow on Dask workers.
        workspace = np.empty((2, min(_HASH_BLOCK_ROWS, row_count)), np.uint64)
        for start in range(0, row_count, _HASH_BLOCK_ROWS):
            hashes, high_bits = workspace[:, : row_count - start]
            hashes.fill(1)
            for column in words:
                hashes += column[start : start + _HASH_BLOCK_ROWS]
                hashes ^= np.right_shift(hashes, _HASH_SHIFT, out=high_bits)
                hashes *= _HASH_MULTIPLIER
            hashes ^= np.right_shift(hashes, _HASH_SHIFT, out=high_bits)
            checksum += int(hashes.sum())
        return cls(row_count, checksum % 2**64)

    def merge(self, other: Fingerprint) -> Fingerprint:
        """Add the row counts, and the checksums modulo 2**64."""
        checksum = (self.checksum + other.checksum) % 2**64
        return Fingerprint(self.row_count + other.row_count, checksum)


def _to_uint64(column: Column) -> Array:
    """Encode each value of ``column`` as 64 bits.

    A missing level is encoded as NaN, to match an all-missing chunk that was read as floats.
    """
    if isinstance(column, TemporalArray):
        return to_utc(column).view(np.uint64)
    if isinstance(column, Factor) or column.dtype == object:
        factor = to_factor(column)
        hashes = [zlib.crc32(label.encode(errors="replace")) for label in factor.labels]
        column = factor.map_levels(hashes)
    return column.astype(float, copy=False).view(np.uint64)


class ColumnTypes(NamedTuple):
    """The types observed for one column across chunks."""

    logical_types: frozenset[str]
    nonmissing_types: frozenset[str]  # excludes all-missing chunks, whose dtype is arbitrary
    float_itemsizes: frozenset[int] = frozenset()
    has_large_integers: bool = False  # beyond the exact range of float64
    timezones: tuple[Any, ...] = ()
    # The first and last string levels, because anomalous values sort to the ends.
    string_examples: tuple[Level, ...] = ()

    @classmethod
    def from_column(cls, column: Column) -> ColumnTypes:
        """Record the types of ``column`` in one chunk."""
        types = frozenset([get_logical_type(column)])
        if _is_all_missing(column):
            return cls(types, frozenset())
        if isinstance(column, Factor):
            examples = () if column.is_categorical else column.levels[:1] + column.levels[1:][-2:]
            return cls(types, types, string_examples=examples)
        if isinstance(column, TemporalArray):
            return cls(types, types, timezones=(get_timezone(column),))
        dtype_kind = column.dtype.kind
        return cls(
            types,
            types,
            float_itemsizes=frozenset([column.itemsize] if dtype_kind == "f" else []),
            has_large_integers=dtype_kind in "iu"
            and max(-int(column.min()), column.max()) > MAX_EXACT_INTEGER,
        )

    def merge(self, other: ColumnTypes) -> ColumnTypes:
        """Return the union of the types observed in two chunks."""
        return ColumnTypes(
            self.logical_types | other.logical_types,
            self.nonmissing_types | other.nonmissing_types,
            self.float_itemsizes | other.float_itemsizes,
            self.has_large_integers or other.has_large_integers,
            tuple({str(zone): zone for zone in self.timezones + other.timezones}.values()),
            self.string_examples or other.string_examples,
        )

    @property
    def has_rounded_integers(self) -> bool:
        """Whether some chunks have large integers and others have floats.

        A missing value promotes one chunk's ids to floats, as it would all ids in a single table.
        """
        return self.has_large_integers and bool(self.float_itemsizes)

    @property
    def is_mixed(self) -> bool:
        """Whether the chunks must be cast to a common type."""
        return len(self.logical_types) > 1 or len(self.timezones) > 1 or self.has_rounded_integers

    def resolve_logical_type(self, name: str) -> str:
        """Return the logical type of the column ``name`` if all chunks were concatenated."""
        if len(self.nonmissing_types) <= 1:
            return min(self.nonmissing_types or self.logical_types)
        if self.nonmissing_types == {"text", "categories"}:
            return "text"
        if "text" in self.nonmissing_types:  # parsing is lossy: "01" became 1 in numeric chunks
            raise DataError(
                f"Column {name!r} was read as text in some chunks only, where it has "
                f"{format_list(self.string_examples)}, "
                f"and as {min(self.nonmissing_types - {'text'})} in others. "
                f"If it holds codes, read it with dtype={{{name!r}: str}} in pd.read_csv, or "
                "with dtype=str. If some text means missing, list it in na_values=."
            )
        if self.nonmissing_types == {"numbers", "booleans"}:
            return "numbers"
        first, second = sorted(self.nonmissing_types)[:2]
        raise DataError(
            f"Column {name!r} holds {first} in some chunks and {second} in others. "
            "Read it with one dtype, as with dtype= in pd.read_csv."
        )

    def cast_column(self, name: str, column: Column) -> Column:
        """Cast one chunk's ``column`` to the type resolved over all chunks."""
        logical_type = self.resolve_logical_type(name)
        if get_logical_type(column) != logical_type:
            column = _cast_to_logical_type(column, logical_type)
        if isinstance(column, Factor):
            return column
        if isinstance(column, TemporalArray):
            return to_temporal_array(to_utc(column), get_common_timezone(self.timezones))
        return column.astype(float) if self.has_rounded_integers else column

    def make_empty_column(self, name: str) -> Column:
        """Return a zero-row column of the resolved type and the narrowest observed float."""
        logical_type = self.resolve_logical_type(name)
        if logical_type == "dates":
            return self.cast_column(name, _make_missing_column(logical_type, 0))
        if logical_type == "numbers":
            return np.empty(0, f"f{min(self.float_itemsizes | {8})}")
        return _make_missing_column(logical_type, 0)


def _is_all_missing(column: Column) -> bool:
    """Return whether every value of ``column`` is missing, testing the first row first."""
    first_row = take_rows(column, slice(1))
    return bool(get_missing_mask(first_row).all() and get_missing_mask(column).all())


def _cast_to_logical_type(column: Column, logical_type: str) -> Column:
    """Cast ``column`` to text or numbers, or to any ``logical_type`` if it is all missing."""
    if _is_all_missing(column):
        return _make_missing_column(logical_type, len(get_missing_mask(column)))
    if logical_type == "text":
        categories = to_factor(column)
        return make_sorted_factor(categories.codes, categories.labels, is_categorical=False)
    return np.asarray(to_numeric(column))


def _make_missing_column(logical_type: str, row_count: int) -> Column:
    """Return a column of ``logical_type`` with ``row_count`` missing values."""
    if logical_type == "booleans":
        return make_logical(np.zeros(row_count, dtype=bool), np.ones(row_count, dtype=bool))
    if logical_type in ("text", "categories"):
        return Factor(np.full(row_count, -1), (), is_categorical=logical_type == "categories")
    if logical_type == "numbers":
        return np.full(row_count, np.nan)
    dtype = "M8[s]" if logical_type == "dates" else "m8[s]"
    return to_temporal_array(np.full(row_count, None, dtype))


def open_data(data: Any) -> Dataset | StreamedData:
    """Open the user's ``data`` argument as an in-memory or a streamed dataset."""
    source = open_source(data)
    return Dataset.from_table(data) if source is None else StreamedData(source, data)


@dataclass
class StreamedData:
    """The streamed counterpart of `Dataset`. It stores types and fingerprints, not rows."""

    source: ChunkSource
    source_table: Any  # the user's `data` argument
    column_names: ColumnNames = ()  # the columns that a pass reads
    column_types: dict[str, ColumnTypes] = field(default_factory=dict)
    fingerprints: dict[ColumnNames, Fingerprint] = field(default_factory=dict)
    grouping_columns: Container[ColumnKey] = ()  # columns whose levels need no sorting

    row_count = None  # not known before a pass

    @property
    def has_row_order(self) -> bool:
        """Whether row order is deterministic. A query engine may return rows in any order."""
        return not (is_dask(self.source_table) or isinstance(self.source, PolarsSource))

    def list_columns(self) -> list[str]:
        """List the source's columns, excluding stored index columns."""
        return self.source.header.variable_names

    def __contains__(self, name: object) -> bool:
        return name in self.source.header

    def select_columns(
        self, names: Iterable[ColumnKey], grouping_columns: Container[ColumnKey] = ()
    ) -> StreamedData:
        """Return a copy that reads the columns ``names``. Its first pass verifies the rows."""
        return replace(
            self,
            column_names=tuple(map(str, names)),
            column_types=dict(self.column_types),
            fingerprints=dict(self.fingerprints),
            grouping_columns=grouping_columns,
        )

    def add_argument(self, key: ArgumentKey, values: Any) -> NoReturn:
        """Raise `DataError`, because separate ``values`` cannot be aligned with chunks."""
        raise DataError(
            f"With streamed data, `{key.option}` must be text that refers to columns: "
            "separate values cannot be matched to the chunks. Add them to the data as a column."
        )

    def inherit_arguments(self, old: object, keys: Iterable[ArgumentKey]) -> StreamedData:
        """Return this object, or raise `DataError` if ``keys`` is not empty."""
        for key in keys:
            self.add_argument(key, None)
        return self

    def reopen_source(self) -> StreamedData:
        """Reopen the user's source, discarding the recorded types and fingerprints."""
        return StreamedData(open_source(self.source_table) or self.source, self.source_table)

    def reload_columns(self, names: Iterable[str], fixed_names: Iterable[str]) -> StreamedData:
        """Return a copy with the source's current columns. The next pass verifies the rows."""
        return replace(self, source=self.reopen_source().source)

    @property
    def empty_columns(self) -> dict[str, Column]:
        """Zero-row columns with the resolved logical types and the narrowest float dtypes."""
        return {name: self.column_types[name].make_empty_column(name) for name in self.column_names}

    def reduce[T](
        self,
        summarize: Callable[[Dataset], T | None],
        merge: Callable[[T, T], T],
        title: str | None,
    ) -> T | None:
        """Summarize each nonempty chunk, and merge the summaries.

        Summaries that are None are skipped. The result is None if all are.
        """
        names = self.column_names
        cached_types = {
            name: self.column_types[name] for name in names if name in self.column_types
        }
        column_sets = [names] if names in self.fingerprints else [*self.fingerprints, names]
        reader = _ChunkReader(column_sets, cached_types, self.grouping_columns, summarize, merge)
        result = self.source.reduce(reader.column_names, reader.read_chunk, reader.merge, title)
        self._verify_fingerprints(dict(zip(column_sets, result.fingerprints, strict=True)))
        self.column_types.update(result.column_types)
        if any(
            types.is_mixed and name not in cached_types
            for name, types in result.column_types.items()
        ):
            return self.reduce(summarize, merge, title)  # retry, casting every chunk to one type
        if result.error is not None:
            result.error.add_note("This error is from one chunk. Later chunks may also raise it.")
            raise result.error
        return result.summary

    def _verify_fingerprints(self, fingerprints: dict[ColumnNames, Fingerprint]) -> None:
        """Raise if ``fingerprints`` differ from those of earlier passes, then store them."""
        for names, actual in fingerprints.items():
            expected = self.fingerprints.get(names, actual)
            if actual != expected:
                change = (
                    f"other values in {format_list(names)}"
                    if actual.row_count == expected.row_count
                    else f"{format_count(actual.row_count, 'row')} after {expected.row_count:,}"
                )
                raise DataError(
                    f"The source changed between passes: it gave {change}. It must give the same "
                    "rows each time it is read. Seed any sampling, or write the rows to a file. "
                    "The sums and means of a lazy query can differ in their last digits from run "
                    "to run: call .collect() first in polars, or .persist() in Dask. "
                    "If it is meant to have changed, refit with update()."
                )
        self.fingerprints = {self.column_names: fingerprints[self.column_names]}


class _PassResult[T](NamedTuple):
    """The fingerprints, column types and summary (or error) of consecutive chunks."""

    fingerprints: list[Fingerprint]
    column_types: dict[str, ColumnTypes]
    summary: T | None = None
    # Deferred until the pass ends, as the root cause may be a changed source or mixed types.
    error: DataError | None = None


@dataclass(frozen=True)
class _ChunkReader[T]:
    """The map and merge steps of a pass, which run in the process that has the chunks."""

    column_sets: list[ColumnNames]  # fingerprinted separately; the last set is summarized
    column_types: Mapping[str, ColumnTypes]  # from earlier passes
    grouping_columns: Container[ColumnKey]
    summarize: Callable[[Dataset], T | None]
    merge_summaries: Callable[[T, T], T]

    @property
    def column_names(self) -> list[str]:
        """The distinct names in ``column_sets``, in order of first occurrence."""
        return list(dict.fromkeys(name for names in self.column_sets for name in names))

    def read_chunk(self, table: InputTable) -> _PassResult[T]:
        """Fingerprint, cast and summarize the chunk ``table``."""
        row_count = len(table.index)
        if not row_count:
            return _PassResult([Fingerprint()] * len(self.column_sets), {})
        if absent_names := [name for name in self.column_names if name not in table.header]:
            raise DataError(
                f"A chunk lacks {format_list(absent_names)}. Every chunk needs the same columns."
            )
        raw_columns = {name: _read_chunk_column(table, name) for name in self.column_names}
        fingerprints = [
            Fingerprint.from_columns([raw_columns[name] for name in names], row_count)
            for names in self.column_sets
        ]
        columns = {name: raw_columns[name] for name in self.column_sets[-1]}
        chunk_types = {name: ColumnTypes.from_column(column) for name, column in columns.items()}
        try:
            columns |= {
                name: types.cast_column(name, raw_columns[name])
                for name, types in self.column_types.items()
            }
            chunk = Dataset(table.index, columns).select_columns(columns, self.grouping_columns)
            summary = self.summarize(chunk)
        except DataError as error:
            return _PassResult(fingerprints, chunk_types, error=error)
        return _PassResult(fingerprints, chunk_types, summary)

    def merge(self, a: _PassResult[T], b: _PassResult[T]) -> _PassResult[T]:
        """Merge the chunk results ``a`` and ``b``; store a DataError instead of raising it."""
        fingerprints = list(map(Fingerprint.merge, a.fingerprints, b.fingerprints, strict=True))
        types = merge_by_key(a.column_types, b.column_types, ColumnTypes.merge)
        if error := a.error or b.error:
            return _PassResult(fingerprints, types, error=error)
        try:
            summary = merge_optional(a.summary, b.summary, self.merge_summaries)
        except DataError as merge_error:
            return _PassResult(fingerprints, types, error=merge_error)
        return _PassResult(fingerprints, types, summary)


def _read_chunk_column(table: InputTable, name: str) -> Column:
    """Read the column ``name``, without a copy if it is float64.

    That is safe because no reference to the column remains after the chunk is summarized.
    """
    if not isinstance(table.data, Mapping):
        values = table.borrow_column(name)
        dtype = values.dtype if hasattr(values, "dtype") else values.type
        if (get_library_name(values), str(dtype)) in _FLOAT64_DTYPES:
            return np.asarray(values)
    return table.load_column(name)


def merge_optional[T](a: T | None, b: T | None, merge: Callable[[T, T], T]) -> T | None:
    """Merge ``a`` and ``b``, treating None as the identity element."""
    return b if a is None else a if b is None else merge(a, b)


def merge_by_key[T](a: dict[str, T], b: dict[str, T], merge: Callable[[T, T], T]) -> dict[str, T]:
    """Return the union of ``a`` and ``b``, applying ``merge`` to values with equal keys."""
    return a | {key: merge(a[key], value) if key in a else value for key, value in b.items()}
