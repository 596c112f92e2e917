"""A uniform interface to the names and columns of pandas, polars, Arrow and dict tables."""

import os
import re
from collections.abc import Callable, Container, Mapping, Sequence, Sized
from functools import cached_property, lru_cache
from itertools import count, takewhile
from typing import Any

import numpy as np
import pandas as pd
lazy import pyarrow

from olsformula.data.columns import Column, Factor, normalize_string
from olsformula.data.readers import (
    get_library_name,
    is_fast_path_array,
    read_unsorted,
    view_numbers,
)
from olsformula.data.shared_columns import SharedColumn, share_columns
from olsformula.exceptions import DataError, format_list, suggest_name
from olsformula.parallel import MIN_PARALLEL_COLUMN_LENGTH, map_columns, map_parallel

_WIDE_TABLE_COLUMNS = 200
# Below either size, a copy of the columns takes less time than their checksums.
_MIN_SHARED_ROWS = 2_000
_MIN_SHARED_VALUES = 250_000
# The column names that pandas, Dask and polars give an unnamed index read from a file.
_STORED_INDEX_PATTERN = re.compile(r"__index_level_\d+__|__null_dask_index__|Unnamed: 0(\.\d+)*|")
# Building a Series per column takes a quarter of a small fit's time. This accessor is private to
# pandas, so it is used only as an optional fast path.
_get_column_array = getattr(pd.DataFrame, "_get_column_array", lambda frame, position: None)
_SEPARATORS = {";": "';'", "\t": r"'\t'", "|": "'|'", ",": "','", " ": r"r'\s+'"}
# Generated column names, or numbers from a data row that was read as the header.
_PLACEHOLDER_NAME_PATTERN = re.compile(r"Unnamed: \d+|_duplicated_\d+|[-+.\d]*")
_MAX_LISTED_COLUMNS = 8
_last_arrow_names: tuple[Any, list[Any]] = None, []


class Header:
    """A table's column names. Index levels are usable as columns, but ``.`` excludes them."""

    def __init__(
        self,
        keys: Sequence[Any] | pd.Index,
        index_names: Sequence[Any] = (),
        arrow_schema: Any = None,
    ) -> None:
        # Hash lookup of exact names avoids normalizing every name of a wide frame.
        is_wide = len(keys) > _WIDE_TABLE_COLUMNS
        self.uses_hash_lookup = is_wide and type(keys) is pd.Index and keys.is_unique
        self.keys: Any = keys
        if isinstance(keys, pd.Index) and not self.uses_hash_lookup:
            self.keys = _index_to_list(keys)
        self.index_names = index_names  # the level names of the row index
        self.arrow_schema = arrow_schema  # its pandas metadata lists the index columns

    @cached_property
    def indices_by_name(self) -> Mapping[str, list[int]]:
        """The column indices for each normalized name."""
        return _group_indices_by_name(tuple(map(str, self.keys)))

    @cached_property
    def index_levels(self) -> dict[str, int]:
        """The level number for each normalized index level name."""
        return {
            normalize_string(str(n)): k for k, n in enumerate(self.index_names) if n is not None
        }

    @property
    def variable_names(self) -> list[str]:
        """The column names that ``.`` expands to."""
        metadata = None if self.arrow_schema is None else self.arrow_schema.pandas_metadata
        index_columns = metadata["index_columns"] if metadata else ()
        return [
            name
            for name in self.indices_by_name
            if not (name in index_columns or _STORED_INDEX_PATTERN.fullmatch(name))
        ]

    def has_column(self, name: Any) -> bool:
        """Return whether ``name`` is a column of the table."""
        return (self.uses_hash_lookup and name in self.keys) or name in self.indices_by_name

    def __contains__(self, name: Any) -> bool:
        return self.has_column(name) or name in self.index_levels

    def get_column_index(self, name: str) -> int:
        """Return the index of the column ``name``. A duplicated name raises `DataError`."""
        if self.uses_hash_lookup and name in self.keys:
            return int(self.keys.get_loc(name))
        indices = self.indices_by_name[name]
        if len(indices) > 1:
            raise DataError(
                f"{len(indices)} columns are named {name!r}. Rename or drop all but one."
            )
        return indices[0]

    def get_key(self, name: str) -> Any:
        """Return the table's original key for the normalized ``name``."""
        return self.keys[self.get_column_index(name)]

    def get_keys(self, names: Sequence[Any]) -> list[Any]:
        """Return the table's keys for ``names``, omitting index levels, which need no key."""
        return [self.get_key(name) for name in names if self.has_column(name)]


def _index_to_list(keys: pd.Index) -> list[Any]:
    """Convert ``keys`` to a list, which must not be mutated.

    The last Arrow array, which is immutable, is cached, as a table is often fitted many times.
    """
    global _last_arrow_names
    if not isinstance(array := keys.array, pd.arrays.ArrowStringArray):
        return keys.tolist()
    arrow_array, (last_array, names) = array.__arrow_array__(), _last_arrow_names
    if arrow_array is not last_array:
        names = keys.tolist() if arrow_array.null_count else arrow_array.to_pylist()
        _last_arrow_names = arrow_array, names
    return names


@lru_cache(maxsize=8)  # every chunk of a stream has the same header
def _group_indices_by_name(keys: tuple[str, ...]) -> dict[str, list[int]]:
    """Map each normalized name to its indices in ``keys``."""
    indices: dict[str, list[int]] = {}
    for index, key in enumerate(keys):
        indices.setdefault(normalize_string(key), []).append(index)
    return indices


def find_matrix_columns(name: str, columns: Container[str]) -> list[str]:
    """Return the names ``X[0]``, ``X[1]``, ... in ``columns`` for the matrix ``name`` = X."""
    return list(takewhile(columns.__contains__, (f"{name}[{k}]" for k in count())))


class InputTable:
    """A user's in-memory table. Columns are loaded on demand, with unsorted string levels."""

    def __init__(self, data: Any) -> None:
        self.data = data = data if isinstance(data, pd.DataFrame) else _normalize_table(data)
        self.index: pd.Index
        self.has_row_labels = False  # if False, the index is only positional
        self.has_mixed_indexes = False  # whether the Series in a dict have different indexes
        if isinstance(data, pd.DataFrame):
            self.index = data.index.view()
            index_names = (self.index.name,) if self.index.nlevels == 1 else self.index.names
            self.header = Header(data.columns, index_names)
            self.has_row_labels = True
        elif isinstance(data, Mapping):
            indexes = [values.index for values in data.values() if isinstance(values, pd.Series)]
            self.header, self.has_row_labels = Header(list(data)), bool(indexes)
            self.index = (
                max(indexes, key=len).view() if indexes else pd.RangeIndex(_infer_row_count(data))
            )
            self.has_mixed_indexes = not all(index.equals(self.index) for index in indexes)
        elif get_library_name(data) == "polars" and hasattr(data, "get_column"):
            self.header, self.index = Header(data.columns), pd.RangeIndex(len(data))
        elif get_library_name(data) == "pyarrow" and hasattr(data, "column_names"):
            self.header = Header(data.column_names, (), data.schema)
            self.index = pd.RangeIndex(len(data))
        else:
            is_path = isinstance(data, str | os.PathLike)
            hint = "Read a file first, as with pd.read_csv" if is_path else "Use pd.DataFrame"
            raise DataError(
                "The data must be a pandas or polars DataFrame, an Arrow table, a dict of "
                f"columns or a list of dicts, not {type(data)}. {hint}."
            )

    def borrow_column(self, name: str) -> Any:
        """Return the column ``name`` without copying. Callers must not mutate or retain it."""
        if not self.header.has_column(name):
            return self.index.get_level_values(self.header.index_levels[name])
        column_index = self.header.get_column_index(name)
        if isinstance(self.data, pd.DataFrame):
            array = _get_column_array(self.data, column_index)
            if is_fast_path_array(array):
                return array
        return self.data[self.header.keys[column_index]]

    def load_column(self, name: str) -> Column:
        """Return a private copy of the column ``name``."""
        return self._convert_column(self.borrow_column(name), name)

    def _convert_column(self, values: Any, name: str) -> Column:
        """Convert the borrowed ``values`` to a `Column` aligned with the table's index."""
        if isinstance(self.data, pd.DataFrame):
            return read_unsorted(values, name)
        if self.has_mixed_indexes and not isinstance(values, pd.Series):
            raise DataError(
                f"{name!r} has no index, and the Series in `data` have different indexes, so its "
                "rows cannot be matched. Put the columns in one DataFrame."
            )
        return read_aligned(values, self.index, name)

    def share_columns(self, names: list[str]) -> list[SharedColumn]:
        """Return views of the numeric columns among ``names``, if they are too large to copy.

        A dict shares none, because editing it changes its arrays.
        """
        row_count = len(self.index)
        is_small = row_count < _MIN_SHARED_ROWS or row_count * len(names) < _MIN_SHARED_VALUES
        if is_small or isinstance(self.data, Mapping):
            return []
        owner = self.data.copy(deep=False) if isinstance(self.data, pd.DataFrame) else None
        names = list(filter(self.header.has_column, names))
        views = map_columns(view_numbers, list(map(self.borrow_column, names)), row_count)
        pairs = zip(names, views, strict=True)
        return share_columns({name: view for name, view in pairs if view is not None}, owner)

    def load_columns(self, names: list[str]) -> dict[str, Column]:
        """Load the columns ``names``, converting them in parallel for a large table."""
        is_short = len(self.index) < MIN_PARALLEL_COLUMN_LENGTH
        if is_short and isinstance(self.data, pd.DataFrame):  # its columns need no alignment
            return {name: read_unsorted(self.borrow_column(name), name) for name in names}
        if is_short or isinstance(self.data, Mapping):
            return {name: self.load_column(name) for name in names}
        raw_columns = {name: self.borrow_column(name) for name in names}  # not thread-safe
        columns = map_parallel(lambda name: self._convert_column(raw_columns[name], name), names)
        return dict(zip(names, columns, strict=True))


def _normalize_table(data: Any) -> Any:
    """Convert a structured array or a list of records to a dict of columns.

    A matrix in a dict is split into columns. Other inputs are returned unchanged.
    """
    if isinstance(data, Mapping):
        columns: dict[Any, Any] = {}
        for key, values in data.items():
            if isinstance(values, np.ndarray) and values.ndim == 2 and values.shape[1] > 1:
                columns |= {f"{key}[{k}]": column for k, column in enumerate(values.T)}
            else:
                columns[key] = values
        return columns
    if isinstance(data, np.ndarray) and data.dtype.names:
        return _normalize_table({name: data[name] for name in data.dtype.names})
    if isinstance(data, list | tuple) and data and all(isinstance(row, Mapping) for row in data):
        keys = dict.fromkeys(key for row in data for key in row)
        return {key: [row.get(key) for row in data] for key in keys}
    return data


def read_arrow_stream(data: Any) -> Any:
    """Materialize an Arrow stream, such as a DuckDB relation, as an Arrow table.

    A stream may not return the same rows twice. Other inputs are returned unchanged.
    """
    if isinstance(data, pd.DataFrame) or not hasattr(data, "__arrow_c_stream__"):
        return data
    if isinstance(data, pd.Series) or (get_library_name(data) and not hasattr(data, "read_all")):
        return data
    return pyarrow.table(data)


def normalize_newdata(data: Any, predictors: Container[str]) -> Any:
    """Convert prediction input to a table, broadcasting the scalars in a dict.

    A Series is one column if its name is in ``predictors``, and one row otherwise.
    """
    if isinstance(data, pd.Series):
        is_column = isinstance(data.name, str) and data.name in predictors
        return data.to_frame() if is_column else data.to_frame().T
    if not isinstance(data, Mapping):
        return data
    scalars = {key: value for key, value in data.items() if pd.api.types.is_scalar(value)}
    if not scalars:
        return data
    row_count = 1 if len(scalars) == len(data) else len(InputTable(data).index)
    return {**data, **{key: [value] * row_count for key, value in scalars.items()}}


def _infer_row_count(columns: Mapping[Any, Any]) -> int:
    """Return the length of the first list-like value in ``columns``, or 0."""
    sized_values = (values for values in columns.values() if isinstance(values, Sized))
    lengths = (len(values) for values in sized_values if pd.api.types.is_list_like(values))
    return next(lengths, 0)


def is_positional_index(index: pd.Index) -> bool:
    """Return whether ``index`` equals ``0, 1, ..., len(index) - 1``."""
    return index.equals(pd.RangeIndex(len(index)))


def read_aligned(values: Any, index: pd.Index, name: str) -> Column:
    """Read ``values`` aligned with ``index``: a Series by label, others by position."""
    if isinstance(values, pd.Series) and not values.index.equals(index):
        row_indices = values.index.get_indexer(index) if values.index.is_unique else None
        if row_indices is None or (row_indices < 0).any():
            raise DataError(
                f"The index of {name!r} cannot be aligned with the data's: it must hold each of "
                "the data's labels once. To match rows by position, pass its .to_numpy(); "
                "to drop the rows that it lacks, its .reindex(data.index)."
            )
        values = values.iloc[row_indices]
    column = read_unsorted(values, name)
    if (length := len(column.codes if isinstance(column, Factor) else column)) != len(index):
        raise DataError(f"{name!r} has {length:,} values, but the data has {len(index):,} rows.")
    return column


def explain_absent_column(
    name: str, columns: Sequence[str], format_name: Callable[[str], str] = str
) -> str:
    """Return a hint on why ``name`` is not in ``columns``, with a leading space, or "".

    ``format_name`` converts a column name to the syntax that the user must write.
    """
    for separator, literal in _SEPARATORS.items():
        unsplit_names = [column for column in columns if name in _split_fields(column, separator)]
        if unsplit_names and (len(columns) == 1 or separator in ";\t"):
            return (
                f"{describe_columns(columns)} The file was not split into its columns: "
                f"read it with sep={literal} in pd.read_csv."
            )
    if hint := suggest_name(name, map(format_name, columns)):
        return hint
    placeholder_count = sum(1 for column in columns if _PLACEHOLDER_NAME_PATTERN.fullmatch(column))
    if columns and (len(columns) == 1 or 2 * placeholder_count >= len(columns)):
        return (
            f"{describe_columns(columns)} If the names are not in the file's first row, give their "
            "row to pd.read_csv: header=1 is the second row that is not blank."
        )
    return ""


def describe_columns(columns: Sequence[str]) -> str:
    """Return a sentence that lists ``columns``, with a leading space."""
    if len(columns) == 1:
        return f" The only column is {format_list(columns)}."
    if not columns:
        return " There are no columns."
    return f" The columns are {format_list(columns, _MAX_LISTED_COLUMNS)}."


def _split_fields(line: str, separator: str) -> list[str]:
    """Split ``line`` at ``separator``, stripping spaces and quotes from each field."""
    return [field.strip(" \"'") for field in line.split(separator)]
