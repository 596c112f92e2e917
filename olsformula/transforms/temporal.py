"""Operand coercion and exact operators for dates and durations.

An operation that is undefined for temporal values, such as ``t * t``, returns ``NotImplemented``.
The caller then converts the operands to numbers of days.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from olsformula.array_types import Array
from olsformula.data.columns import (
    get_missing_mask,
    is_per_row,
    is_string_like,
    make_logical,
    parse_times,
    to_numeric,
)
from olsformula.data.temporal import (
    DURATION_PATTERN,
    MAX_DAYS,
    MAX_NANOSECOND_DAYS,
    ONE_DAY,
    from_days,
    from_utc,
    get_timezone,
    is_date,
    is_duration,
    is_temporal,
    to_naive_local,
    to_timezone,
    to_utc,
)
from olsformula.exceptions import DataError, FormulaError
from olsformula.transforms.registry import builtin, check_lengths

_MAX_EPOCH_DAY = 2_932_896  # 9999-12-31


@builtin("as.Date")
def as_date(x: Any) -> Any:
    """Convert a datetime, a string or a number of days since 1970 to its local date."""
    if isinstance(x, tuple):
        return tuple(map(as_date, x))
    x = _parse_temporal_operand(x, "M", None) if is_string_like(x) else x
    if is_date(x):
        return from_utc(to_utc(to_naive_local(x)).astype("M8[D]").astype("M8[s]"))
    days = np.floor(to_numeric(x))
    if np.any(np.abs(days) > _MAX_EPOCH_DAY):
        raise DataError(
            f"`x` is too large to be days since 1970; got magnitude {np.nanmax(np.abs(days)):g}."
        )
    return from_utc(np.asarray(days).astype("M8[D]").astype("M8[s]"))


def _parse_temporal_operand(text: Any, kind: str, timezone: Any) -> Any:
    """Call `parse_times`, raising `FormulaError` if ``text`` is an invalid constant."""
    try:
        return parse_times(text, kind, timezone)
    except DataError as error:
        raise (FormulaError(str(error)) if isinstance(text, str) else error) from None


def flatten_values(values: Sequence[Any]) -> list[Any]:
    """Flatten the tuples in ``values`` by one level."""
    return [item for value in values for item in (value if isinstance(value, tuple) else [value])]


def has_temporal(values: Sequence[Any]) -> bool:
    """Return whether ``values``, or a tuple in it, contains a date or a duration."""
    return any(map(is_temporal, flatten_values(values)))


def find_timezone(values: Sequence[Any]) -> Any:
    """Return the timezone of the first aware column in ``values``, or else aware constant."""
    aware_values = [value for value in flatten_values(values) if get_timezone(value) is not None]
    return get_timezone(max(aware_values, key=is_per_row, default=None))


def coerce_temporal(values: Sequence[Any]) -> list[Any]:
    """Parse the strings and unify the timezones in ``values``, if any value is temporal.

    Naive dates are local times in the timezone of the other values.
    """
    times = list(filter(is_temporal, flatten_values(values)))
    if not times:
        return list(values)
    kind, timezone = "M" if any(map(is_date, times)) else "m", find_timezone(times)

    def coerce_value(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(coerce_value, value))
        if is_string_like(value) and (kind == "M" or isinstance(value, str)):
            return _parse_temporal_operand(value, kind, timezone)
        return to_timezone(value, timezone) if is_date(value) else value

    return list(map(coerce_value, values))


def localize_constant(value: Any, columns: Collection[Any]) -> Any:
    """Convert a timezone-aware constant ``value`` to UTC if no column has a timezone.

    Only ``columns`` determine the local timezone.
    """
    if isinstance(value, tuple):
        return tuple(localize_constant(item, columns) for item in value)
    is_aware_constant = get_timezone(value) is not None and not is_per_row(value)
    needs_utc = is_aware_constant and not any(map(get_timezone, columns))
    return to_timezone(value, "UTC") if needs_utc else value


def to_common_dtype(values: Sequence[Any]) -> list[Array] | None:
    """Convert ``values`` to NumPy dates or durations of one unit, or return None.

    None means that they are not all of one temporal kind. Numeric constants among durations are
    days, and NA becomes NaT.
    """
    values = coerce_temporal(values)
    kind = "M" if any(map(is_date, flatten_values(values))) else "m"
    arrays = [_to_temporal_kind(value, kind) for value in values]
    if any(array.dtype.kind != kind for array in arrays):
        return None
    return _to_common_unit(arrays)


def _to_temporal_kind(value: Any, kind: str) -> Array:
    """Convert ``value`` to the dtype kind "M" or "m", or to another kind if impossible."""
    if isinstance(value, tuple):
        items = [_to_temporal_kind(item, kind) for item in value]
        is_homogeneous = all(item.dtype.kind == kind for item in items)
        return np.array(_to_common_unit(items), f"{kind}8") if is_homogeneous else np.array(np.nan)
    if is_temporal(value):
        return to_utc(value)
    if isinstance(value, float) and np.isnan(value):
        return np.array("NaT", f"{kind}8[s]")
    is_days = kind == "m" and isinstance(value, float) and abs(value) <= MAX_DAYS
    return from_days(value) if is_days else np.array(np.nan)


def _to_common_unit(arrays: Sequence[Array]) -> list[Array]:
    """Cast ``arrays`` to their finest unit; microseconds if nanosecond sums could overflow."""
    durations = list(map(_view_as_timedelta, arrays))
    unit = np.datetime_data(np.result_type("m8[s]", *(d.dtype for d in durations)))[0]
    if unit == "ns" and any((np.abs(d / ONE_DAY) > MAX_NANOSECOND_DAYS).any() for d in durations):
        unit = "us"
    return [array.astype(f"{array.dtype.kind}8[{unit}]", copy=False) for array in arrays]


def _view_as_timedelta(times: Array) -> Array:
    """View ``times`` as durations, since 1970 for dates."""
    return times.view(times.dtype.str.replace("M", "m"))


def wrap_temporal_result(result: Any, inputs: Sequence[Any]) -> Any:
    """Convert the NumPy ``result`` to an interpreter value in the timezone of ``inputs``.

    The value is per row if any input is, and a constant otherwise.
    """
    result, timezone = np.asarray(result), find_timezone(inputs)
    if not any(map(is_per_row, inputs)):
        items = from_utc(result, timezone) if result.dtype.kind in "mM" else result.tolist()
        return tuple(items) if result.ndim else items
    if result.dtype == bool:
        masks = np.broadcast_arrays(*map(_is_missing_operand, inputs))
        return make_logical(result, np.logical_or.reduce(masks))
    return from_utc(result, timezone) if result.dtype.kind in "mM" else result


def _is_missing_operand(value: Any) -> Any:
    """Return the missing mask of a column, or the missing flags of a constant."""
    return get_missing_mask(value) if is_per_row(value) else np.isnan(to_numeric(value))


def apply_temporal(function: Callable[..., Any], *values: Any) -> Any:
    """Apply the NumPy ``function`` to temporal ``values`` of one kind, without rounding."""
    check_lengths(values)
    values = tuple(coerce_temporal(values))
    arrays = to_common_dtype(values)
    return NotImplemented if arrays is None else wrap_temporal_result(function(*arrays), values)


def compare_times(ufunc: np.ufunc, left: Any, right: Any) -> Any:
    """Apply the comparison ``ufunc``. A numeric column compared with a duration is in days."""

    def to_duration(value: Any) -> Any:
        is_days = isinstance(value, np.ndarray) and not (abs(to_numeric(value)) > MAX_DAYS).any()
        return from_utc(from_days(to_numeric(value))) if is_days else value

    if is_duration(left) or is_duration(right):
        left, right = to_duration(left), to_duration(right)
    return apply_temporal(ufunc, left, right)


def apply_time_arithmetic(operator: str, left: Any, right: Any) -> Any:
    """Apply the arithmetic ``operator`` to temporal operands, or return ``NotImplemented``."""
    check_lengths([left, right])
    if operator in ("+", "-"):
        return _add_times(np.add if operator == "+" else np.subtract, left, right)
    if _has_matching_item(is_date, left) or _has_matching_item(is_date, right):
        return NotImplemented
    if operator in ("%%", "%"):
        return apply_temporal(np.mod, left, right)
    if operator in ("%/%", "//"):
        return apply_temporal(lambda a, b: np.rint((a - a % b) / b), left, right)
    if operator not in ("*", "/"):
        return NotImplemented
    if all(has_temporal([operand]) or isinstance(operand, str) for operand in (left, right)):
        return apply_temporal(np.divide, left, right) if operator == "/" else NotImplemented
    if operator == "*" and not has_temporal([left]):
        left, right = right, left
    return _scale_duration(left, right, operator == "/") if is_duration(left) else NotImplemented


def _has_matching_item(predicate: Callable[[Any], bool], value: Any) -> bool:
    """Return whether ``predicate`` is true for ``value``, or for any item of a tuple."""
    return any(map(predicate, flatten_values([value])))


def _add_times(function: np.ufunc, left: Any, right: Any) -> Any:
    """Apply ``np.add`` or ``np.subtract`` to dates, durations and numbers of days."""
    if function is np.add and _has_matching_item(is_date, right):
        left, right = right, left
    if not _has_matching_item(is_date, left):
        has_date = _has_matching_item(is_date, right)
        return NotImplemented if has_date else apply_temporal(function, left, right)
    if isinstance(right, str) and (function is np.add or DURATION_PATTERN.match(right)):
        right = _parse_temporal_operand(right, "m", None)
    if _has_matching_item(is_date, right) or is_string_like(right):
        return apply_temporal(function, left, right) if function is np.subtract else NotImplemented
    start, offset = _to_temporal_kind(left, "M"), _to_date_offset(right)
    if start.dtype.kind != "M" or offset.dtype.kind != "m":
        return NotImplemented
    return wrap_temporal_result(function(*_to_common_unit([start, offset])), [left, right])


def _to_date_offset(value: Any) -> Array:
    """Convert ``value``, a duration or a number of days, to a NumPy duration."""
    if has_temporal([value]):
        return _to_temporal_kind(value, "m")
    days = np.asarray(to_numeric(value))
    if (np.abs(days) > MAX_DAYS).any():
        raise DataError(f"A date cannot be moved by {np.nanmax(np.abs(days)):g} days.")
    return from_days(days)


def _scale_duration(duration: Any, factor: Any, is_division: bool) -> Any:
    """Multiply ``duration`` by ``factor``, or divide if ``is_division``, giving float days.

    No time unit could represent every result. Rounding only once keeps integral results exact.
    """
    utc, scale = to_utc(duration), np.asarray(to_numeric(factor))
    tick = np.array(1, utc.dtype)
    ticks, ticks_per_day = utc / tick, ONE_DAY / tick
    days = ticks / (scale * ticks_per_day) if is_division else ticks * scale / ticks_per_day
    return wrap_temporal_result(days, [duration, factor])
