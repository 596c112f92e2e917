"""Calls of user-defined functions (UDFs) from ``env``.

State that a UDF derives from other rows, as in ``x - x.mean()``, cannot be stored. On new rows, a
UDF must therefore be provably elementwise, or return the same value for each row when it is called
on that row alone.
"""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from numpy.lib.mixins import NDArrayOperatorsMixin

from olsformula.array_types import Array, FloatArray, IntArray
from olsformula.data.columns import (
    Basis,
    Column,
    Factor,
    Variable,
    format_level,
    freeze_constant,
    is_per_row,
    to_factor,
    to_numeric,
)
from olsformula.data.readers import to_pandas
from olsformula.data.table import is_positional_index, read_aligned
from olsformula.data.temporal import TemporalArray
from olsformula.exceptions import DataError, format_count
from olsformula.transforms.registry import Arguments, take_with_missing
from olsformula.transforms.state import StateFitter

# Elementwise Series methods whose arguments may be other columns.
_MULTI_COLUMN_METHODS = {
    *("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow"),
    *("eq", "ne", "lt", "le", "gt", "ge", "between", "clip", "fillna", "where", "mask"),
}
_SINGLE_COLUMN_METHODS = {
    *("abs", "round", "isna", "isnull", "notna", "notnull", "isin", "astype"),
    *("map", "copy", "rename", "replace", "to_numpy"),
}
_MULTI_COLUMN_FUNCTIONS = (np.where, np.clip, np.round, np.nan_to_num, np.select, np.column_stack)
_SINGLE_COLUMN_FUNCTIONS = (np.isin, np.interp, np.digitize)
_CROSS_ROW_ATTRIBUTES = {"cat", "get_dummies", "freq", "unit", "tz"}  # of .str and .dt
_CROSS_ROW_OPTIONS = {"method", "limit", "by_row", "ambiguous", "expand"}
_MATCH_TOLERANCE = 1e-9
_SPACED_PROBE_COUNT = 5
_NOT_ELEMENTWISE_MESSAGE = (
    "The function's value for a row depends on the other rows, so it would differ on new or "
    "streamed data. Use scale(), mean(), lag() and the like, or compute the column beforehand."
)
_IGNORES_FREQUENCIES_MESSAGE = (
    "The function's value for a row depends on the other rows, and it would not count them by "
    "freq_weights. Use scale(), mean() and the like, which do, or compute the column beforehand."
)


def is_provably_elementwise(function: Callable[..., Any], arguments: Arguments) -> bool:
    """Return whether ``function`` applies only elementwise operations to ``arguments``.

    False is inconclusive: it means only that the tracer does not support some operation.
    """
    pairs = [(k, _ElementwiseTracer() if is_per_row(v) else v) for k, v in arguments]
    try:
        result = function(*(v for k, v in pairs if not k), **{k: v for k, v in pairs if k})
    except Exception:
        return False
    return isinstance(result, _ElementwiseTracer)


class _ElementwiseTracer(NDArrayOperatorsMixin):
    """A column proxy with no values, length or index that permits only elementwise use."""

    __hash__ = None  # type: ignore[assignment]

    def _reject_operation(self, *arguments: Any, **options: Any) -> NoReturn:
        """Raise `TypeError` for an operation that is not known to be elementwise."""
        raise TypeError("The operation is not known to be elementwise.")

    __bool__ = __array__ = __iter__ = __str__ = _reject_operation

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return self if method == "__call__" and not ufunc.signature else self._reject_operation()

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        if function in _SINGLE_COLUMN_FUNCTIONS:
            return self._trace_single_column(*inputs[1:], **options)
        returns_indices = function is np.where and len(inputs) == 1
        is_elementwise = function in _MULTI_COLUMN_FUNCTIONS and not returns_indices
        return self if is_elementwise else self._reject_operation()

    def __getattr__(self, name: str) -> Any:
        if name in _MULTI_COLUMN_METHODS:
            return self._trace_multi_column
        if name in _SINGLE_COLUMN_METHODS:
            return self._trace_single_column
        if name in ("str", "dt"):
            return _AccessorTracer()
        if name == "values":
            return self
        raise AttributeError(name)

    def _trace_multi_column(self, *arguments: Any, **options: Any) -> _ElementwiseTracer:
        """Trace a method whose arguments may be columns, but not callables."""
        # pandas passes the whole column to a callable argument, as in x.where(f).
        values = (*arguments, *options.values())
        if any(callable(value) for value in values if not isinstance(value, _ElementwiseTracer)):
            self._reject_operation()
        return self._trace_single_column(**dict.fromkeys(options))

    def _trace_single_column(self, *arguments: Any, **options: Any) -> _ElementwiseTracer:
        """Trace a method that is elementwise only if its arguments are constants."""
        if any(isinstance(value, _ElementwiseTracer) for value in (*arguments, *options.values())):
            self._reject_operation()
        return self._reject_operation() if _CROSS_ROW_OPTIONS & options.keys() else self

    def apply(self, function: Any) -> _ElementwiseTracer:
        """Trace ``Series.apply``, which is elementwise for a callable ``function``."""
        return (
            self._trace_single_column(function) if callable(function) else self._reject_operation()
        )


class _AttributeTracer(_ElementwiseTracer):
    """A tracer for an accessor property or method, such as ``.dt.year`` or ``.str.lower``."""

    __call__ = _ElementwiseTracer._trace_single_column


class _AccessorTracer:
    """A tracer for the ``.str`` and ``.dt`` accessors."""

    def __getattr__(self, name: str) -> _AttributeTracer:
        if name in _CROSS_ROW_ATTRIBUTES:
            raise AttributeError(name)
        return _AttributeTracer()

    def __getitem__(self, characters: Any) -> _ElementwiseTracer:
        return _ElementwiseTracer()


@dataclass(frozen=True)
class _UDFCall:
    """A user-defined function and its arguments for a set of rows."""

    function: Callable[..., Any]
    keys: list[str | None]
    values: list[Any]  # a Series or a matrix for each per-row argument; otherwise a constant
    per_row_flags: list[bool]
    index: pd.Index

    @classmethod
    def from_arguments(
        cls, function: Callable[..., Any], arguments: Arguments, index: pd.Index
    ) -> _UDFCall:
        """Convert the interpreter values in ``arguments`` to pandas and Python objects."""
        values = [_to_udf_argument(value, index) for _, value in arguments]
        flags = [is_per_row(value) for _, value in arguments]
        return cls(function, [key for key, _ in arguments], values, flags, index)

    def select_rows(self, rows: IntArray) -> _UDFCall:
        """Return the same call restricted to the row indices ``rows``."""
        pairs = zip(self.values, self.per_row_flags, strict=True)
        values = [value.take(rows, axis=0) if is_column else value for value, is_column in pairs]
        return replace(self, values=values, index=self.index[rows])

    def append_rows(self, other: _UDFCall) -> _UDFCall:
        """Return the same call with the rows of ``other`` appended."""
        values = [
            (pd.concat([a, b]) if isinstance(a, pd.Series) else np.vstack([a, b]))
            if is_column
            else a
            for a, b, is_column in zip(self.values, other.values, self.per_row_flags, strict=True)
        ]
        return replace(self, values=values, index=self.index.append(other.index))

    def invoke_function(self) -> Any:
        """Call the function and return its raw output. Exceptions become `DataError`."""
        arguments = zip(self.keys, self.values, self.per_row_flags, strict=True)
        # Copy the columns, because the function may mutate its arguments.
        pairs = [(key, value.copy() if is_column else value) for key, value, is_column in arguments]
        try:
            return self.function(*(v for k, v in pairs if not k), **{k: v for k, v in pairs if k})
        except Exception as error:
            raise DataError(f"The function raised {type(error).__name__}: {error}") from error

    def compute_result(self) -> Any:
        """Call the function, and convert its output to a column or a `Basis`."""
        output = self.invoke_function()
        shape: Sequence[int] = getattr(output, "shape", ())
        if len(shape) == 2 and shape[1]:
            table = output if isinstance(output, pd.DataFrame) else pd.DataFrame(np.asarray(output))
            columns = [to_numeric(_read_udf_output(v, self.index)) for _, v in table.items()]
            return Basis.from_columns(np.array(columns))
        column = _read_udf_output(output, self.index)
        return column if isinstance(column, Factor | TemporalArray) else to_numeric(column)

    def compute_ranks(self, result: Variable) -> list[IntArray]:
        """Return the dense ranks of each column of ``result`` and the arguments; missing is -1."""
        columns: list[Any] = (
            [result.codes] if isinstance(result, Factor) else list(_to_matrix(result))
        )
        for value, is_column in zip(self.values, self.per_row_flags, strict=True):
            if is_column:
                columns += [value] if isinstance(value, pd.Series) else list(value.T)
        return [pd.factorize(column, sort=True)[0] for column in columns]

    def is_consistent_on(self, result: Variable, rows: IntArray) -> bool:
        """Return whether a call on only ``rows`` reproduces their values in ``result``."""
        try:
            return _is_same_result(result, rows, self.select_rows(rows).compute_result())
        except DataError:
            return False

    def is_consistent_per_row(self, result: Variable, rows: IntArray) -> bool:
        """Return whether a separate call on each of ``rows`` reproduces ``result``."""
        return all(self.is_consistent_on(result, row) for row in rows[:, None])


def call_udf(function: Callable[..., Any], arguments: Arguments, fit_state: StateFitter) -> Any:
    """Call the user-defined ``function``, passing columns as Series.

    The result has one or more columns, or is a constant if all ``arguments`` are constants.
    """
    call = _UDFCall.from_arguments(function, arguments, fit_state.index)
    if not any(call.per_row_flags):
        return freeze_constant(call.invoke_function())
    key, states = fit_state.allocate_key(), fit_state.transform_state.states
    if fit_state.is_predicting and states.get(key) is False:
        raise DataError(_NOT_ELEMENTWISE_MESSAGE)
    rows = None if fit_state.selection_mask is None else np.flatnonzero(fit_state.selection_mask)
    triples = zip(arguments, call.values, call.per_row_flags, strict=True)
    traced = [
        (key, raw if is_column else converted) for (key, raw), converted, is_column in triples
    ]
    if is_provably_elementwise(function, traced):
        result = (
            call.compute_result()
            if rows is None
            else _scatter_to_input_rows(call.select_rows(rows).compute_result(), rows, call)
        )
    elif fit_state.is_predicting:
        result = call.compute_result()
        ranks = pd.DataFrame(dict(enumerate(call.compute_ranks(result))))
        is_distinct = ~ranks.duplicated().to_numpy()
        if not call.is_consistent_per_row(result, np.flatnonzero(is_distinct)):
            raise DataError(_NOT_ELEMENTWISE_MESSAGE)
    else:
        result, actual_call, actual_result = _call_before_subsetting(call, rows)
        if key not in states:
            check = _ElementwiseCheck.from_call(actual_call, actual_result)
            fit_state.transform_state.fit_accumulator(key, check)
        if not (states[key] or fit_state.transform_state.has_all_rows):
            raise DataError(_NOT_ELEMENTWISE_MESSAGE)
        if not (states[key] or fit_state.transform_state.frequencies is None):
            raise DataError(_IGNORES_FREQUENCIES_MESSAGE)
    _check_column_count(result, fit_state)
    return result


def _call_before_subsetting(
    call: _UDFCall, rows: IntArray | None
) -> tuple[Variable, _UDFCall, Variable]:
    """Evaluate ``call`` on all rows, as R does, falling back to the subset ``rows``.

    Returns the result for all input rows, the call that was made, and the result of that call.
    """
    try:
        result = call.compute_result()
    except DataError:
        # The subset may exclude rows that are invalid input for an elementwise function.
        if rows is None:
            raise
        subset_call = call.select_rows(rows)
        result = subset_call.compute_result()
        if not _ElementwiseCheck.from_call(subset_call, result).is_elementwise:
            raise
        return _scatter_to_input_rows(result, rows, call), subset_call, result
    return result, call, result


@dataclass(frozen=True)
class _ElementwiseCheck:
    """An empirical check that the fitted rows would get the same values as new rows.

    The function is called on each half of the rows, and on each probe row alone. The probe rows of
    a stream's chunks are then checked together, which detects dependence on a column that is
    constant within each chunk.
    """

    is_elementwise: bool
    probe_call: _UDFCall

    @classmethod
    def from_call(cls, call: _UDFCall, result: Variable) -> _ElementwiseCheck:
        """Check ``call`` on evenly spaced rows and each column's extreme and missing rows."""
        row_count = len(call.index)
        if not row_count:
            return cls(True, call)
        ranks = call.compute_ranks(result)
        rows = [*np.linspace(0, row_count - 1, _SPACED_PROBE_COUNT).astype(int)]
        for rank in ranks:
            rows += [rank.argmax(), np.where(rank < 0, row_count, rank).argmin()]
            rows += [*np.flatnonzero(rank < 0)[-1:]]
        probe_rows = np.unique(rows)
        halves = [np.arange(k, row_count, 2) for k in range(min(row_count, 2))]
        is_consistent = all(call.is_consistent_on(result, half) for half in halves)
        is_elementwise = is_consistent and call.is_consistent_per_row(result, probe_rows)
        return cls(is_elementwise, call.select_rows(probe_rows))

    def merge(self, other: _ElementwiseCheck) -> _ElementwiseCheck:
        """Check whether the function is still elementwise on the probe rows of both chunks."""
        if not (self.is_elementwise and other.is_elementwise):
            return replace(self, is_elementwise=False)
        combined_call = self.probe_call.append_rows(other.probe_call)
        return _ElementwiseCheck.from_call(combined_call, combined_call.compute_result())

    def finalize_state(self) -> bool:
        """Return whether the function was elementwise on every chunk."""
        return self.is_elementwise


def _check_column_count(result: Variable, fit_state: StateFitter) -> None:
    """Raise if ``result`` has a different number of columns than during the fit.

    The function passed to ``load`` may differ from the one that was fitted.
    """
    actual = len(result.columns) if isinstance(result, Basis) else 1
    expected = fit_state.transform_state.states.setdefault(fit_state.allocate_key(), actual)
    if actual != expected:
        raise DataError(
            f"The function gives {format_count(actual, 'column')}, but {expected} in the fit."
        )


def _scatter_to_input_rows(result: Variable, rows: IntArray, call: _UDFCall) -> Variable:
    """Scatter ``result`` from ``rows`` to all rows of ``call``, with the others missing."""
    indices = np.full(len(call.index), -1)
    indices[rows] = np.arange(len(rows))
    scattered: Variable = take_with_missing(result, indices)
    return scattered


def _to_udf_argument(value: Any, index: pd.Index) -> Any:
    """Convert an interpreter ``value`` to a Series, a matrix, a list or a scalar."""
    if isinstance(value, Basis):
        return value.columns.T
    if isinstance(value, np.ndarray) and value.dtype.kind not in "mM":
        return pd.Series(to_numeric(value), index, copy=False)
    if is_per_row(value):
        return pd.Series(to_pandas(value), index)
    if isinstance(value, tuple):
        return [_to_udf_argument(item, index) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _read_udf_output(output: Any, labels: pd.Index) -> Column:
    """Convert ``output`` to a column aligned with ``labels``.

    A Series is aligned by label, unless it has a default ``RangeIndex``.
    """
    if not pd.api.types.is_list_like(output):
        raise DataError("The function must return a value for each row. Pass constants in `env`.")
    if isinstance(output, Sized) and len(output) != len(labels):
        raise DataError(f"The function returned {len(output):,} values for {len(labels):,} rows.")
    if isinstance(output, pd.Series) and _is_default_index(output.index):
        output = output.set_axis(labels)
    return read_aligned(output, labels, "the result")


def _is_default_index(index: pd.Index) -> bool:
    """Return whether ``index`` is the default ``RangeIndex`` of a new Series."""
    return isinstance(index, pd.RangeIndex) and is_positional_index(index)


def _to_matrix(value: Array | Basis) -> FloatArray:
    """Return ``value`` as an array of shape (column_count, row_count)."""
    return value.columns if isinstance(value, Basis) else to_numeric(value)[None]


def _is_same_result(full: Variable, rows: IntArray, subset: Variable) -> bool:
    """Return whether ``full`` at ``rows`` equals ``subset``, within `_MATCH_TOLERANCE`."""
    if isinstance(full, Factor):
        factor, expected = to_factor(subset), _canonicalize_labels(full, full.codes[rows])
        return _canonicalize_labels(factor, factor.codes) == expected
    if isinstance(subset, Factor):
        return bool(np.isnan(_to_matrix(full)[:, rows]).all())
    x, y = _to_matrix(full)[:, rows], _to_matrix(subset)
    return x.shape == y.shape and np.allclose(x, y, rtol=_MATCH_TOLERANCE, atol=0, equal_nan=True)


def _canonicalize_labels(factor: Factor, codes: IntArray) -> tuple[list[str | None], bytes]:
    """Return a key for the labels of ``codes`` that is independent of unused levels."""
    dense_codes, uniques = pd.factorize(codes)
    names = [None if code < 0 else format_level(factor.levels[code]) for code in uniques.tolist()]
    return names, dense_codes.tobytes()
