"""Lags, leads and differences in a time series or a panel."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from olsformula.array_types import BoolArray, IntArray
from olsformula.data.columns import Basis, Factor, Variable, is_per_row, to_factor
from olsformula.data.readers import to_pandas
from olsformula.data.temporal import is_temporal
from olsformula.exceptions import DataError, FormulaError, describe_rows, format_list
from olsformula.formula.parser import parse_expression
from olsformula.formula.syntax import Call, Name, Node
from olsformula.formula.terms import MAX_COLUMNS
from olsformula.transforms.calendars import (
    BUSINESS_DAY,
    Period,
    format_time_column,
    infer_period,
    parse_time_labels,
    to_period_ticks,
)
from olsformula.transforms.operators import apply_binary
from olsformula.transforms.registry import (
    builtin,
    make_call_error,
    take_with_missing,
    to_column,
    to_constants,
    to_integer,
)
from olsformula.transforms.state import StateFitter, StateKey
from olsformula.validation import check_memory

SHIFT_FUNCTIONS = ("lag", "lead", "diff")
KEYS_POSITION = 0  # of the state with a shift's `by` and `time`; transforms allocate from 1
_MAX_SHIFT = 1_000_000
_MAX_CELLS_PER_ROW = 8  # up to this, a dense unit-by-period table is faster than hashing
_COPIES_PER_SHIFT = 4  # the source indices, the shifted values, their differences and the stack
_UNIT_NAMES = {
    "M": " months",
    "W": " weeks",
    "D": " days",
    BUSINESS_DAY: " business days",
    "us": " microseconds",
    "ns": " nanoseconds",
    "": "",
}


def may_read_other_rows(nodes: Iterable[Node], env: Container[str]) -> bool:
    """Return whether ``nodes`` call a shift function, or a UDF, which may also shift rows."""
    return any(
        call.function in env or call.unqualified_name in SHIFT_FUNCTIONS
        for call in _iter_calls(nodes)
    )


def _iter_calls(nodes: Iterable[Node]) -> Iterable[Call]:
    """Iterate over all `Call` nodes in ``nodes`` and their descendants."""
    return (child for node in nodes for child in node.walk() if isinstance(child, Call))


def has_business_day_lags(states: Mapping[StateKey, Any]) -> bool:
    """Return whether any of the transform ``states`` has a step of one business day."""
    return any(
        isinstance(state, tuple) and state[:2] == (BUSINESS_DAY, 1) for state in states.values()
    )


@builtin("lag", strict=False)
def lag(fit_state: StateFitter, x: Any, k: Any = 1, by: Any = None, time: Any = None) -> Any:
    """Return ``x`` from ``k`` periods of ``time`` earlier, within each unit of ``by``."""
    return _stack_shifted(k, _shift_values(fit_state, x, _parse_shifts(k), by, time))


@builtin("lead", strict=False)
def lead(fit_state: StateFitter, x: Any, k: Any = 1, by: Any = None, time: Any = None) -> Any:
    """Return ``x`` from ``k`` periods of ``time`` later, within each unit of ``by``."""
    shifts = [-shift for shift in _parse_shifts(k)]
    return _stack_shifted(k, _shift_values(fit_state, x, shifts, by, time))


@builtin("diff", strict=False)
def diff(fit_state: StateFitter, x: Any, k: Any = 1, by: Any = None, time: Any = None) -> Any:
    """Return ``x - lag(x, k, by, time)``."""
    lagged_values = _shift_values(fit_state, x, _parse_shifts(k), by, time)
    return _stack_shifted(k, [apply_binary("-", x, values) for values in lagged_values])


def _parse_shifts(k: Any) -> list[int]:
    """Validate ``k`` as one or more integer shifts."""
    if is_per_row(k):
        raise make_call_error(
            "k", "the number of periods", k, "Name the columns: by = firm, time = year."
        )
    shifts = to_constants(k, "k")
    if (shift_count := len(shifts)) > MAX_COLUMNS:
        raise FormulaError(
            f"`k` has {shift_count:,} values, but a model has at most {MAX_COLUMNS:,} columns."
        )
    if not shifts:
        raise make_call_error("k", "at least one number", k)
    return [to_integer(shift, "k", -_MAX_SHIFT, _MAX_SHIFT) for shift in shifts]


def _stack_shifted(k: Any, results: list[Any]) -> Any:
    """Return the only one of ``results``, or a `Basis` with a column per shift in ``k``."""
    if len(results) == 1:
        return results[0]
    suffixes = tuple(f"[{shift}]" for shift in _parse_shifts(k))
    return Basis(np.stack(list(map(to_column, results))), suffixes)


def _shift_values(
    fit_state: StateFitter, x: Any, shifts: list[int], by: Any, time: Any
) -> list[Variable]:
    """Return ``x`` lagged by each of ``shifts``. Rows with no source row are missing."""
    if not fit_state.transform_state.has_all_rows:
        raise FormulaError(
            "A shift needs the neighboring rows of one whole table, which the chunks of a stream, "
            "a reference grid and a pickled subset do not have. Compute it beforehand, as a column."
        )
    if fit_state.transform_state.frequencies is not None:
        raise FormulaError(
            "A shift needs each row's neighbors, but with `freq_weights` a row represents several "
            "unordered observations. Compute it beforehand, as a column."
        )
    for name, value in (("x", x), ("by", by), ("time", time)):
        _check_column(name, value)
    check_memory(
        _COPIES_PER_SHIFT * len(shifts) * len(fit_state.index),
        f"Shifting {len(fit_state.index):,} rows by {len(shifts):,} values of k",
        "Use fewer values of k.",
    )
    if time is None:
        sources = _find_sources_by_position(len(fit_state.index), shifts, by)
    else:
        sources = _find_sources_by_period(fit_state, shifts, by, time)
    return [take_with_missing(x, source) for source in sources]


def _check_column(name: str, value: Any) -> None:
    """Raise unless the argument ``name`` is None or a column; only ``x`` may be a basis."""
    if (isinstance(value, Basis) and name != "x") or not (value is None or is_per_row(value)):
        raise make_call_error(name, "one column", value, "Its name must not be in quotes.")


def combine_units(columns: Sequence[Any]) -> Any:
    """Return a column with one label for each combination of `columns`, missing if any is."""
    if len(columns) == 1:
        return columns[0]
    codes: Any = 0
    for values in columns:
        _check_column("by", values)
        factor = to_factor(values)
        combined = codes * len(factor.levels) + factor.codes.astype(np.intp)
        codes = np.where((codes < 0) | (factor.codes < 0), -1, pd.factorize(combined)[0])
    return Factor(codes, tuple(range(codes.max(initial=-1) + 1)))


def _encode_units(by: Any, row_count: int) -> IntArray:
    """Return the panel unit code of each row, or zeros if ``by`` is None."""
    if by is None:
        return np.zeros(row_count, dtype=np.intp)
    return to_factor(by).codes.astype(np.intp)


def _find_sources_by_position(row_count: int, shifts: list[int], by: Any) -> list[IntArray]:
    """Return each row's source row index (or -1) per shift, by row order within units."""
    units = _encode_units(by, row_count)
    order = np.argsort(units, kind="stable")
    units, sources = units[order], []
    for shift in shifts:
        overlap = max(row_count - abs(shift), 0)
        tail, head = slice(row_count - overlap, None), slice(overlap)
        to_rows, from_rows = (tail, head) if shift > 0 else (head, tail)
        source = np.full(row_count, -1)
        same_unit: BoolArray = (units[to_rows] == units[from_rows]) & (units[to_rows] >= 0)
        source[order[to_rows]] = np.where(same_unit, order[from_rows], -1)
        sources.append(source)
    return sources


def _find_sources_by_period(
    fit_state: StateFitter, shifts: list[int], by: Any, time: Any
) -> list[IntArray]:
    """Return each row's source row index (or -1) per shift, by ``time`` within units."""
    row_count = len(fit_state.index)
    key, states = fit_state.allocate_key(), fit_state.transform_state.states
    name = _find_time_name(states, key.expression)
    units, (time_codes, times) = _encode_units(by, row_count), _factorize_times(time, name)
    if key not in states:
        states[key] = infer_period(times, name)
    period = Period(*states[key])
    tick_codes, ticks = pd.factorize(to_period_ticks(times, period))
    rows = np.flatnonzero((units >= 0) & (time_codes >= 0))
    unit_offsets, time_codes = units[rows] * len(ticks), tick_codes[time_codes[rows]]
    panel_index = _PanelIndex(unit_offsets + time_codes, rows, row_count)
    if panel_index.duplicate_mask is not None:
        raise DataError(
            f"{'The time is' if by is None else 'Both by and time are'} the same in "
            f"{describe_rows(fit_state.index, panel_index.duplicate_mask)}. "
            + (
                "In a panel, name its units with by, or with the fit's unit=."
                if by is None
                else "If several columns identify a unit, combine them: by = a^b in the call, or "
                "unit=['a', 'b'] in the fit. Drop or merge those rows only if they are duplicates."
            )
        )
    sources = []
    for shift in shifts:
        source_ticks = pd.Index(ticks - shift * period.length)
        source_codes = pd.Index(ticks).get_indexer(source_ticks)[time_codes]
        source = np.full(row_count, -1)
        source[rows] = np.where(source_codes < 0, -1, panel_index(unit_offsets + source_codes))
        if not fit_state.is_predicting and len(ticks) > 1 and source.max() < 0:
            raise DataError(
                f"No two times are {abs(shift) * period.length:,}{_UNIT_NAMES[period.unit]} apart. "
                "If the times are unevenly spaced, and each is one period after the last, number "
                f"them with {format_time_column(name)}.rank(method='dense')."
            )
        sources.append(source)
    return sources


def _find_time_name(states: Mapping[StateKey, Any], expression: str) -> str | None:
    """Return the column that is the `time` of the shift ``expression``, if it is a named one."""
    _, keys = states.get(StateKey(expression, KEYS_POSITION), ((), ()))
    node = parse_expression(keys[0]) if keys and isinstance(keys[0], str) else None
    return node.name if isinstance(node, Name) else None


class _PanelIndex:
    """A lookup from a cell of the unit-by-time table to its row index, or -1."""

    def __init__(self, cells: IntArray, rows: IntArray, row_count: int) -> None:
        self.duplicate_mask: BoolArray | None = None
        size = int(cells.max(initial=0)) + 1
        self.cell_index = pd.Index(cells) if size > _MAX_CELLS_PER_ROW * len(cells) else None
        if self.cell_index is None:
            self.row_indices = np.full(size + 1, -1)
            self.row_indices[cells] = rows
            is_unique = np.count_nonzero(self.row_indices >= 0) == len(rows)
        else:
            self.row_indices, is_unique = np.append(rows, -1), self.cell_index.is_unique
        if not is_unique:
            self.duplicate_mask = np.zeros(row_count, dtype=bool)
            self.duplicate_mask[rows] = pd.Index(cells).duplicated(keep=False)

    def __call__(self, cells: IntArray) -> IntArray:
        if self.cell_index is None:
            return np.asarray(self.row_indices.take(cells, mode="clip"))
        return self.row_indices[self.cell_index.get_indexer(pd.Index(cells))]


def _factorize_times(time: Any, name: str | None) -> tuple[IntArray, Any]:
    """Return each row's time code, and the distinct integers, dates or durations."""
    if isinstance(time, Factor):
        codes, times = time.codes, np.array(time.levels or np.empty(0))
        if times.dtype.kind in "UO":
            times = parse_time_labels(time.labels, name)
            if is_temporal(times):
                return codes, times
    else:
        codes, uniques = pd.factorize(pd.Index(to_pandas(time), copy=False))
        if is_temporal(uniques.array):
            return codes, uniques.array
        times = uniques.to_numpy()
    if times.dtype.kind not in "iuf" or not (np.mod(times, 1) == 0).all():
        raise DataError(
            f"`time` must hold integers or dates; got {format_list(times.tolist())}. "
            "Number the periods, as in 4 * year + quarter."
        )
    return codes, times.astype(np.int64)
