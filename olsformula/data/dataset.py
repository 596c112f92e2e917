"""A snapshot of a model's columns, with a reference to the source table, and row masks."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from olsformula.array_types import Array, BoolArray, IntArray
from olsformula.data.columns import Column, Factor, sort_levels, to_level
from olsformula.data.expressions import evaluate_column_expression, is_column_expression
from olsformula.data.readers import take_rows, to_pandas
from olsformula.data.shared_columns import SharedColumn, verify_shared_columns
from olsformula.data.table import InputTable, is_positional_index, read_aligned, read_arrow_stream
from olsformula.exceptions import DataError, format_list
from olsformula.validation import make_argument_error

NO_TABLE_MESSAGE = (
    "This needs the data's rows, which a saved model does not store and a pickled one cannot "
    "reload. Pass them again with update(data=...)."
)
_ROWS_CHANGED_MESSAGE = (
    "The table's rows have changed since the fit, and no longer match the model's. "
    "You need to refit first, as with update()."
)


@dataclass(frozen=True)
class ArgumentKey:
    """The column key of values passed separately from the table, such as a weights array."""

    option: str
    position: int = 0  # index among several values, as in two-way clustering

    def __str__(self) -> str:
        return f"<{self.option}{self.position or ''}>"

    def __repr__(self) -> str:
        return repr(self.option)


# A column name, or the key of an option that was passed as values.
type ColumnKey = str | ArgumentKey


def describe_column(key: ColumnKey) -> str:
    """Format ``key`` for an error message."""
    return f"the given {key.option}" if isinstance(key, ArgumentKey) else key


class TableSubset(NamedTuple):
    """A subset of a table's rows, and the grouping columns that selected it."""

    row_indices: IntArray
    table_index: pd.Index
    group_columns: Mapping[str, Column]  # for all rows of the source table
    # If rows are repeated: the index before repetition, and each row's position in it.
    repetition: tuple[pd.Index, IntArray] | None = None


@dataclass(slots=True)
class Dataset:
    """Columns for all input rows. While ``table`` is open, other columns can be loaded."""

    index: pd.Index
    columns: dict[Any, Column]  # by ColumnKey
    source_table: Any = None  # the user's table, which may be mutated
    has_row_labels: bool = True  # if False, the index is only positional
    table_subset: TableSubset | None = None
    table: InputTable | None = None  # open only during the call that reads it
    has_row_order: bool = True  # false for a query result, whose rows come in any order
    shared_columns: tuple[SharedColumn, ...] = ()  # those that are views of the source table

    @classmethod
    def from_table(cls, data: Any) -> Dataset:
        """Open the user's table ``data`` without loading any columns."""
        has_row_order = type(data).__name__ != "DuckDBPyRelation"
        data = read_arrow_stream(data)
        table = InputTable(data)
        return cls(table.index, {}, data, table.has_row_labels, None, table, has_row_order)

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self.index, self.columns, None, self.has_row_labels, None, None, self.has_row_order
        return Dataset, fields

    @property
    def row_count(self) -> int:
        return len(self.index)

    @property
    def source_row_count(self) -> int:
        """The number of rows before repetition."""
        subset = self.table_subset
        return len(subset.repetition[0]) if subset and subset.repetition else self.row_count

    def list_columns(self) -> list[str]:
        """List the available columns in table order, excluding stored index columns."""
        if self.table:
            return self.table.header.variable_names
        return [name for name in self.columns if isinstance(name, str)]

    def __contains__(self, name: Any) -> bool:
        if name in self.columns:
            return True
        return self.table is not None and isinstance(name, str) and name in self.table.header

    def share_columns(self, names: Iterable[ColumnKey]) -> Dataset:
        """Load the large numeric columns among ``names`` as views of the table, without a copy."""
        if self.table is None or self.table_subset is not None:
            return self
        unloaded_names = [str(name) for name in names if name not in self.columns]
        if not (shared := self.table.share_columns(unloaded_names)):
            return self
        columns = self.columns | {column.name: column.values for column in shared}
        return replace(self, columns=columns, shared_columns=(*self.shared_columns, *shared))

    def verify_unchanged(self) -> None:
        """Raise `DataError` if a column that shares memory with the table has been edited."""
        if self.shared_columns:
            verify_shared_columns(self.shared_columns)

    def select_columns(
        self, names: Iterable[ColumnKey], grouping_columns: Container[ColumnKey] = ()
    ) -> Dataset:
        """Return a closed dataset with only the columns ``names``, loading them if needed.

        The levels of ``grouping_columns`` are not sorted.
        """
        self.verify_unchanged()
        available, names = self.columns, list(names)
        if unloaded_names := [str(name) for name in names if name not in available]:
            assert self.table is not None
            new_columns = self.table.load_columns(unloaded_names)
            if self.table_subset is not None:
                new_columns = {
                    name: take_rows(column, self.table_subset.row_indices)
                    for name, column in new_columns.items()
                }
            available = available | new_columns
        columns = {
            name: available[name] if name in grouping_columns else sort_levels(available[name])
            for name in names
        }
        return Dataset(
            self.index,
            columns,
            self.source_table,
            self.has_row_labels,
            self.table_subset,
            None,
            self.has_row_order,
            self.shared_columns,
        )

    def repeat_rows(self, counts: IntArray) -> Dataset:
        """Repeat row ``i`` ``counts[i]`` times, preserving the link to the source table."""
        rows = np.repeat(np.arange(self.row_count), counts)
        subset = self.table_subset or TableSubset(np.arange(self.row_count), self.index, {})
        subset = subset._replace(
            row_indices=subset.row_indices[rows], repetition=(self.index, rows)
        )
        columns = {name: take_rows(column, rows) for name, column in self.columns.items()}
        return replace(
            self, index=self.index[rows], columns=columns, table_subset=subset, table=None
        )

    def add_argument(self, key: ArgumentKey, values: Any) -> Dataset:
        """Return a copy with ``values``, aligned to the index, as the column ``key``."""
        subset = self.table_subset
        if is_column_expression(values):
            table = self.table or self._reopen_table()
            values = evaluate_column_expression(values, table, key.option)
            values = values if subset is None else values.iloc[subset.row_indices]
        if subset and subset.repetition and np.size(values) != self.row_count:
            index, rows = subset.repetition
            unrepeated = Dataset(index, {}, has_row_labels=self.has_row_labels)
            column = take_rows(unrepeated.add_argument(key, values).columns[key], rows)
            return replace(self, columns={**self.columns, key: column})
        value_index = values.index if isinstance(values, pd.Series) else self.index
        is_alignable = self.has_row_labels or value_index.equals(self.index)
        if not (is_alignable or is_positional_index(value_index)):
            raise DataError(
                f"{key!r} has an index, but the data has none to align it with. "
                "To match rows by position, pass its .to_numpy()."
            )
        column = read_aligned(values, self.index, key.option)
        return replace(self, columns={**self.columns, key: column})

    def _reopen_table(self) -> InputTable:
        """Reopen the source and return its in-memory table."""
        table = self.reopen_source().table
        assert table is not None
        return table

    def inherit_arguments(self, old: Dataset | None, keys: Iterable[ArgumentKey]) -> Dataset:
        """Return a copy with the argument columns ``keys`` of ``old``, such as weights.

        Raises `DataError` unless ``old`` has the same rows.
        """
        columns = dict(self.columns)
        for key in keys:
            if not (old and self._has_same_rows(old)):
                raise DataError(
                    f"`{key.option}` was given as values that are aligned with the previous rows. "
                    "Pass it again for the new data."
                )
            columns[key] = old.columns[key]
        return replace(self, columns=columns)

    def check_row_order(self) -> None:
        """Raise if the source table has the same index as this dataset but different rows.

        New values could then not be aligned with this dataset's rows.
        """
        current = None if self.source_table is None or self.table_subset else self.reopen_source()
        if current and current.index.equals(self.index) and not current._has_same_rows(self):
            raise DataError(_ROWS_CHANGED_MESSAGE)

    def _has_same_rows(self, old: Dataset) -> bool:
        """Return whether ``old`` has the same rows in the same order.

        A positional or non-unique index can be unchanged by sorting and resampling, so column
        values are compared in that case.
        """
        if not old.index.equals(self.index):
            return False
        if self.index.is_unique and not is_positional_index(self.index):
            return True
        old.verify_unchanged()
        names = [name for name in old.columns if isinstance(name, str) and name in self]
        new_columns = self.select_columns(names, names).columns
        pairs = ((old.columns[name], new_columns[name]) for name in names)
        changed_pairs = [pair for pair in pairs if not _is_same_column(*pair)]
        is_reordered = any(_compute_checksum(a) == _compute_checksum(b) for a, b in changed_pairs)
        return not (is_reordered or len(changed_pairs) == len(names) > 1)

    def reopen_source(self) -> Dataset:
        """Open the current state of the source table, restricted to ``table_subset``."""
        if self.source_table is None:
            raise DataError(NO_TABLE_MESSAGE)
        current = replace(Dataset.from_table(self.source_table), has_row_order=self.has_row_order)
        if self.table_subset is None:
            return current
        if not (
            current.index.equals(self.table_subset.table_index)
            and current._has_equal_columns(self.table_subset.group_columns, slice(None))
        ):
            message = "The table's groups have changed. You need to refit with fit_each."
            raise DataError(message if self.table_subset.group_columns else _ROWS_CHANGED_MESSAGE)
        return replace(current, index=self.index, table_subset=self.table_subset)

    def reload_columns(self, names: Iterable[str], fixed_names: Iterable[str]) -> Dataset:
        """Return the same rows with the columns ``names`` reloaded from the source table.

        The columns ``fixed_names`` must be unchanged in that table, which verifies row identity.
        """
        current, names = self.reopen_source(), list(names)
        rows = current._locate_rows(self.index)
        fixed_columns = {name: self.columns[name] for name in fixed_names}
        if rows is None or not current._has_equal_columns(fixed_columns, rows):
            raise DataError(_ROWS_CHANGED_MESSAGE)
        loaded_columns = current.select_columns(names, names).columns
        new_columns = {name: take_rows(column, rows) for name, column in loaded_columns.items()}
        return replace(self, columns=self.columns | new_columns)

    def _locate_rows(self, labels: pd.Index) -> Any:
        """Return an indexer for the rows with ``labels``, or None if they cannot be located."""
        if self.index.equals(labels):
            return slice(None)
        if self.index.is_unique and ((rows := self.index.get_indexer(labels)) >= 0).all():
            return rows
        return None

    def _has_equal_columns(self, columns: Mapping[str, Column], rows: Any) -> bool:
        """Return whether this dataset's values at the indexer ``rows`` equal ``columns``."""
        return all(
            name in self
            and _is_same_column(
                take_rows(self.select_columns([name], [name]).columns[name], rows), column
            )
            for name, column in columns.items()
        )


def _is_same_column(a: Column, b: Column) -> bool:
    """Return whether ``a`` and ``b`` have equal values. Missing values compare equal."""
    if isinstance(a, Factor) and isinstance(b, Factor):
        return np.array_equal(a.align_levels(b.levels).codes, b.codes)
    if isinstance(a, Factor) or isinstance(b, Factor):
        return False
    return np.array_equal(a, b) or pd.Series(a).equals(pd.Series(b))


def _compute_checksum(column: Column) -> int:
    """Compute an order-independent hash of the values of ``column``."""
    return int(pd.util.hash_pandas_object(pd.Series(to_pandas(column)), index=False).sum())


def to_subset_mask(subset: Any, index: pd.Index) -> Any:
    """Convert zero-based positions, a slice or an Index of labels to a mask over ``index``.

    Any other ``subset`` is returned unchanged.
    """
    if is_column_expression(subset):
        return subset
    if isinstance(subset, pd.Index) and subset.dtype.kind != "b":
        if len(absent_labels := subset.difference(index)):
            raise DataError(
                f"`subset` has labels that the data lacks: {format_list(absent_labels.tolist())}."
            )
        return index.isin(subset)
    if isinstance(subset, slice):
        subset = range(len(index))[subset]
    indices = np.asarray(subset)
    if indices.ndim == 1 and indices.dtype.kind in "iu":
        return _indices_to_mask(indices, len(index), base=0)
    return subset


def r_indices_to_mask(constant: Any, row_count: int) -> BoolArray:
    """Convert R's one-based row numbers in ``constant`` to a mask of length ``row_count``.

    ``1:10`` selects the first ten rows, and ``-c(1, 2)`` all but the first two.
    """
    indices = np.atleast_1d(constant)
    if indices.dtype.kind != "f" or (indices != np.trunc(indices)).any():
        constraint = "a condition on columns, or row numbers such as '1:10'"
        raise make_argument_error("subset", constraint, constant, error_type=DataError)
    if (indices < 0).all():
        return ~_indices_to_mask(np.unique(-indices), row_count, base=1)
    return _indices_to_mask(indices, row_count, base=1)


def _indices_to_mask(indices: Array, row_count: int, base: int) -> BoolArray:
    """Convert distinct ``base``-based ``indices`` to a mask of length ``row_count``."""
    if out_of_range := indices[(indices < base) | (indices >= row_count + base)].tolist():
        raise DataError(
            f"`subset` has the positions {format_list(list(map(to_level, out_of_range)))}, "
            f"but the rows count from {base} to {row_count + base - 1}."
        )
    mask = np.zeros(row_count, dtype=bool)
    mask[indices.astype(np.intp) - base] = True
    if mask.sum() < len(indices):
        raise DataError(
            "`subset` repeats a position. If it is a mask of 0 and 1, convert it to booleans with "
            "subset == 1. To repeat rows, pass data.iloc[positions] as the data."
        )
    return mask


def remove_unused_index_labels(index: pd.Index) -> pd.Index:
    """Remove the levels and categories of ``index`` that none of its rows has."""
    if isinstance(index, pd.MultiIndex):
        used = index.remove_unused_levels()
        levels: Any = list(map(remove_unused_index_labels, used.levels))
        return used.set_levels(levels)
    return index.remove_unused_categories() if isinstance(index, pd.CategoricalIndex) else index
