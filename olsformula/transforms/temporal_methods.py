"""Exact temporal overloads of built-ins. Other built-ins receive numbers of days.

Each overload takes the arguments of its built-in, and may return ``NotImplemented``.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd

from olsformula.array_types import Array
from olsformula.data.columns import Factor, is_per_row, parse_times, to_numeric
from olsformula.data.temporal import (
    MAX_DAYS,
    TemporalArray,
    format_time_labels,
    from_days,
    from_utc,
    get_timezone,
    is_date,
    is_duration,
    to_days,
    to_utc,
)
from olsformula.exceptions import DataError, OlsFormulaError, format_list
from olsformula.transforms import operators, statistics
from olsformula.transforms.categorical import cut, format_intervals
from olsformula.transforms.registry import (
    Arguments,
    Builtin,
    check_lengths,
    find_builtin,
    make_call_error,
    normalize_function_name,
    to_boolean,
    to_constants,
    to_integer,
)
from olsformula.transforms.state import (
    StateFitter,
    WeightedSample,
    compress_to_range,
    compress_to_unique,
)
from olsformula.transforms.temporal import (
    apply_temporal,
    apply_time_arithmetic,
    coerce_temporal,
    flatten_values,
    has_temporal,
    to_common_dtype,
    wrap_temporal_result,
)

_NANOSECONDS_PER_UNIT = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_TEMPORAL_OVERLOADS: dict[str, Callable[..., Any]] = {}


def _register_overload[Function: Callable[..., Any]](*names: str) -> Callable[[Function], Function]:
    """Return a decorator that registers the temporal overload of the built-ins ``names``."""

    def register(function: Function) -> Function:
        _TEMPORAL_OVERLOADS.update(dict.fromkeys(names, function))
        return function

    return register


def dispatch_builtin(
    name: str, builtin: Builtin, arguments: Arguments, fit_state: StateFitter
) -> Any:
    """Call the temporal overload of ``name`` if it applies, and otherwise ``builtin``."""
    overload = _TEMPORAL_OVERLOADS.get(normalize_function_name(name))
    if overload is not None and has_temporal([value for _, value in arguments]):
        positional, keywords = builtin.bind_arguments(arguments, fit_state)
        if (result := overload(*positional, **keywords)) is not NotImplemented:
            return result
    return builtin(arguments, fit_state)


@_register_overload("abs", "np.abs", "np.absolute")
def _compute_abs(x: Any) -> Any:
    return apply_temporal(np.abs, x) if is_duration(x) else NotImplemented


@_register_overload("pmin", "np.minimum")
def _compute_pmin(*values: Any, na_rm: Any = False) -> Any:
    function = np.fmin if to_boolean(na_rm, "na.rm") else np.minimum
    return apply_temporal(lambda *times: reduce(function, times), *values)


@_register_overload("pmax", "np.maximum")
def _compute_pmax(*values: Any, na_rm: Any = False) -> Any:
    function = np.fmax if to_boolean(na_rm, "na.rm") else np.maximum
    return apply_temporal(lambda *times: reduce(function, times), *values)


@_register_overload("np.clip")
def _clip_times(a: Any, a_min: Any, a_max: Any) -> Any:
    floored = a if a_min is None else _compute_pmax(a, a_min)
    return floored if a_max is None or floored is NotImplemented else _compute_pmin(floored, a_max)


@_register_overload("ifelse", "np.where")
def _select_times(test: Any, yes: Any, no: Any) -> Any:
    if not has_temporal([yes, no]) or isinstance(yes, Factor) or isinstance(no, Factor):
        return NotImplemented
    check_lengths([test, yes, no])
    try:
        branches = to_common_dtype([yes, no])
    except OlsFormulaError:  # a non-temporal string, such as "never", makes the result a factor
        return NotImplemented
    if branches is None:
        return NotImplemented
    condition, nat = np.asarray(to_numeric(test)), np.array("NaT", branches[0].dtype)
    result = np.where(np.isnan(condition), nat, np.where(condition != 0, *branches))
    return wrap_temporal_result(result, [yes, no, test])


# Statistics are stored as integer nanoseconds (since 1970 for dates), which floats would round.


def _get_tick_nanoseconds(times: Array) -> int:
    """Return the number of nanoseconds in the time unit of ``times``."""
    return _NANOSECONDS_PER_UNIT[np.datetime_data(times.dtype)[0]]


def _to_nanoseconds(times: Array) -> list[int]:
    """Convert ``times`` to Python integers of nanoseconds."""
    return [tick * _get_tick_nanoseconds(times) for tick in times.view(np.int64).tolist()]


def _from_nanoseconds(x: TemporalArray, nanoseconds: int) -> Any:
    """Convert ``nanoseconds`` to a scalar with the temporal kind and timezone of ``x``."""
    unit = "ns" if nanoseconds % 1000 and abs(nanoseconds) < 2**63 else "us"
    ticks = np.array(nanoseconds // _NANOSECONDS_PER_UNIT[unit])
    return from_utc(ticks.view(f"{x.dtype.kind}8[{unit}]"), get_timezone(x))


def _compute_mean_ticks(sample: WeightedSample) -> Fraction:
    """Compute the exact mean of ``sample``, in its own time unit."""
    ticks = sample.values.view(np.int64)
    if sample.counts is None:  # sum the 32-bit halves separately to avoid overflow
        total = (int((ticks >> 32).sum()) << 32) + int((ticks & 0xFFFF_FFFF).sum())
    else:
        total = sum(t * int(n) for t, n in zip(ticks.tolist(), sample.counts, strict=True))
    return Fraction(total, int(sample.total_count))


def _compress_to_mean(sample: WeightedSample) -> WeightedSample:
    """Compress ``sample`` to the two ticks around its mean, preserving mean and count."""
    floor_tick, fraction = divmod(_compute_mean_ticks(sample), 1)
    upper_count = float(fraction * int(sample.total_count))
    ticks = np.array([floor_tick, floor_tick + 1]).view(sample.values.dtype)
    return WeightedSample(ticks, np.array([sample.total_count - upper_count, upper_count]))


@_register_overload("mean", "np.mean")
def _fit_mean(fit_state: StateFitter, x: Any, *, na_rm: Any = True) -> Any:
    def compute_state(sample: WeightedSample) -> int:
        return round(_compute_mean_ticks(sample) * _get_tick_nanoseconds(sample.values))

    if not isinstance(x, TemporalArray):
        return NotImplemented
    return _from_nanoseconds(x, fit_state(to_utc(x), compute_state, _compress_to_mean))


@_register_overload("quantile", "np.quantile")
def _fit_quantile(
    fit_state: StateFitter, x: Any, probs: Any = statistics.QUARTILES, na_rm: Any = True
) -> Any:
    def compute_state(sample: WeightedSample) -> tuple[int, ...]:
        low, high, fractions = sample.bracket_quantiles(probabilities)
        brackets = zip(_to_nanoseconds(low), _to_nanoseconds(high), fractions.tolist(), strict=True)
        return tuple(a + round((b - a) * Fraction(fraction)) for a, b, fraction in brackets)

    if not isinstance(x, TemporalArray):
        return NotImplemented
    probabilities = statistics.validate_probabilities(probs)
    nanoseconds = fit_state(to_utc(x), compute_state, compress_to_unique)
    quantiles = tuple(map(partial(_from_nanoseconds, x), nanoseconds))
    return quantiles if isinstance(probs, tuple) else quantiles[0]


@_register_overload("median", "np.median")
def _fit_median(fit_state: StateFitter, x: Any, na_rm: Any = True) -> Any:
    return _fit_quantile(fit_state, x, 0.5)


def _fit_temporal_range(fit_state: StateFitter, x: TemporalArray) -> tuple[int, ...]:
    """Fit or recall the minimum and maximum of ``x``, in nanoseconds."""
    return fit_state(
        to_utc(x),
        lambda sample: tuple(_to_nanoseconds(compress_to_range(sample).values)),
        compress_to_range,
    )


def _compute_temporal_extremum(
    reducer: Callable[[Array], Any], fit_state: StateFitter, *values: Any, na_rm: Any = True
) -> Any:
    """Apply ``reducer`` to the fitted column ranges and the constants in ``values``."""
    values = tuple(coerce_temporal(values))
    if to_common_dtype(values) is None:
        return NotImplemented
    bounds: list[Any] = []
    for value in values:
        if is_per_row(value):
            bounds += map(partial(_from_nanoseconds, value), _fit_temporal_range(fit_state, value))
        else:
            bounds += to_constants(value, "values", allow_times=True)
    return apply_temporal(reducer, tuple(bounds))


_register_overload("min", "np.min")(partial(_compute_temporal_extremum, np.nanmin))
_register_overload("max", "np.max")(partial(_compute_temporal_extremum, np.nanmax))
_register_overload("range")(
    partial(_compute_temporal_extremum, lambda ends: [np.nanmin(ends), np.nanmax(ends)])
)


@_register_overload("seq")
def _make_sequence(from_: Any, to: Any, by: Any = None, length_out: Any = None) -> Any:
    from_, to = coerce_temporal([from_, to])
    step = None if by is None else to_numeric(parse_times(by, "m") if isinstance(by, str) else by)
    if not (is_date(from_) and is_date(to)):
        return operators.make_sequence(to_numeric(from_), to_numeric(to), step, length_out)
    span = to_numeric(apply_time_arithmetic("-", to, from_))
    *steps, last = operators.make_sequence(0.0, span, step, length_out)
    end = to if last == span else apply_time_arithmetic("+", from_, last)
    return (*apply_time_arithmetic("+", from_, tuple(steps)), end)


def _call_with_day_levels(name: str, fit_state: StateFitter, **keywords: Any) -> Any:
    """Call the built-in ``name`` with durations as days, if its levels are numbers.

    An example is ``i(day - launch, ref = -1)``.
    """
    builtin, levels = find_builtin(name), [keywords.get(key) for key in ("levels", "ref", "keep")]
    if builtin is None or not any(isinstance(level, float) for level in flatten_values(levels)):
        return NotImplemented
    day_keywords = {key: to_numeric(v) if is_duration(v) else v for key, v in keywords.items()}
    return builtin.function(fit_state, **day_keywords)


for _name in ("factor", "as.factor", "ordered", "C", "relevel", "i"):
    _register_overload(_name)(partial(_call_with_day_levels, _name))


@_register_overload("cut")
def _cut_times(fit_state: StateFitter, x: Any, breaks: Any, **options: Any) -> Any:
    """Bin the times ``x`` by their ranks among ``breaks``, which are exact as floats."""
    x, edges = coerce_temporal([x, to_constants(breaks, "breaks", allow_times=True)])
    if not isinstance(x, TemporalArray):
        return NotImplemented
    if not has_temporal([edges]):
        if is_duration(x):  # round-trip the edges: 5 * (1/24) is not exactly 5 hours in days
            day_edges = [
                to_days(from_utc(from_days(e))) if abs(e) <= MAX_DAYS else e for e in edges
            ]
            return cut(fit_state, to_numeric(x), tuple(map(float, day_edges)), **options)
        if len(edges) > 1:
            return NotImplemented
        edges = _compute_temporal_breaks(fit_state, x, to_integer(edges[0], "breaks", 2))
    neg_inf_count, pos_inf_count = (edges.count(end) for end in (-math.inf, math.inf))
    arrays = to_common_dtype([x, tuple(e for e in edges if e not in (-math.inf, math.inf))])
    if arrays is None or np.isnat(arrays[1]).any():
        raise make_call_error("breaks", "all dates" if is_date(x) else "all durations", breaks)
    values, finite_edges = arrays[0], np.sort(arrays[1])
    finite_labels = format_time_labels(from_utc(finite_edges, get_timezone(x)))
    labels = [*["-Inf"] * neg_inf_count, *finite_labels, *["Inf"] * pos_inf_count]
    if len(set(labels)) < max(len(labels), 2):
        raise DataError(f"`breaks` must be distinct; got {format_list(labels)}.")
    left, right = finite_edges.searchsorted(values), finite_edges.searchsorted(values, "right")
    x_ranks = (left + right - 1) / 2
    if options.get("labels") is None:
        is_right_closed = options.get("right", True)
        is_end_closed = options.get("include_lowest", False)
        options["labels"] = format_intervals(labels, is_right_closed, is_end_closed)
    edge_ranks = tuple(map(float, range(-neg_inf_count, len(finite_edges) + pos_inf_count)))
    return cut(fit_state, np.where(pd.isna(x), np.nan, x_ranks), edge_ranks, **options)


def _compute_temporal_breaks(
    fit_state: StateFitter, x: TemporalArray, count: int
) -> tuple[Any, ...]:
    """Return the edges of ``count`` equal-width bins over the fitted range of ``x``.

    The outer edges are extended by 0.1% of the range, so that the bins include both extremes.
    """
    low, high = _fit_temporal_range(fit_state, x)
    margin = max((high - low) // 1000, 1000)
    interior = (low + (high - low) * k // count for k in range(1, count))
    return tuple(_from_nanoseconds(x, edge) for edge in (low - margin, *interior, high + margin))


class TimeSemantics:
    """Exact evaluation of dates and durations. A loaded model's states may hold a subclass."""

    def convert_operands(self, left: Any, right: Any) -> list[Any]:
        """Prepare `left` and `right` for an arithmetic operator."""
        return [left, right]

    def call_builtin(
        self, name: str, builtin: Builtin, arguments: Arguments, fit_state: StateFitter
    ) -> Any:
        """Call `builtin`, which the formula refers to as `name`, with `arguments`."""
        return dispatch_builtin(name, builtin, arguments, fit_state)

    def convert_result(self, result: Any) -> Any:
        """Prepare the `result` of a user-defined function for the enclosing expression."""
        return result


EXACT_TIMES = TimeSemantics()
