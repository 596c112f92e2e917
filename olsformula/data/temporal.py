"""Dates and durations, stored in pandas arrays, which are exact and timezone-aware."""

import datetime
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.arrays import DatetimeArray, TimedeltaArray

from olsformula.array_types import Array, FloatArray
from olsformula.exceptions import DataError, format_list

TemporalArray = DatetimeArray | TimedeltaArray  # not a `type` statement, which isinstance rejects
ONE_DAY = np.timedelta64(1, "D")
MICROSECONDS_PER_DAY = 86_400e6
MAX_DAYS = 50_000_000  # the sum of two such values fits in int64 microseconds
MAX_NANOSECOND_DAYS = 50_000
_DATE_PREFIX_PATTERN = re.compile(r" *\d{4}-\d\d")
DURATION_PATTERN = re.compile(r" *[-+]?(?:P\d|PT|[\d.]+ *(?:[dhmnsuw]|:\d))", re.IGNORECASE)
_UTC_OFFSET_PATTERN = re.compile(r"[T ]\d[\d:.]* ?(?:Z|[-+]\d\d(?::?\d\d)?)$")


def is_date(value: object) -> bool:
    """Return whether ``value`` is a date or datetime, as a column or a scalar."""
    return isinstance(value, DatetimeArray | datetime.date)


def is_duration(value: object) -> bool:
    """Return whether ``value`` is a duration, as a column or a scalar."""
    return isinstance(value, TimedeltaArray | datetime.timedelta)


def is_temporal(value: object) -> bool:
    """Return whether ``value`` is a date or a duration."""
    return is_date(value) or is_duration(value)


def get_timezone(value: object) -> Any:
    """Return the timezone of ``value``, or None if it has none."""
    return getattr(value, "tzinfo", None)


def get_common_timezone(timezones: Iterable[Any]) -> Any:
    """Return the timezone that all ``timezones`` share, or UTC if they differ."""
    by_name = {str(timezone): timezone for timezone in timezones}
    return "UTC" if len(by_name) > 1 else next(iter(by_name.values()), None)


def to_utc(times: Any) -> Array:
    """Convert a temporal column or scalar to a timezone-naive NumPy array in UTC."""
    if isinstance(times, datetime.date):
        return np.asarray(pd.Timestamp(times).to_datetime64())
    if isinstance(times, datetime.timedelta):
        return np.asarray(pd.Timedelta(times).to_timedelta64())
    return np.asarray(times, f"{times.dtype.kind}8[{times.unit}]")


def to_temporal_array(utc: Array, timezone: Any = None) -> TemporalArray:
    """Wrap the NumPy array ``utc`` as a pandas array, converting dates to ``timezone``."""
    times: Any = pd.array(utc, copy=False)
    is_aware = timezone is not None and is_date(times)
    column: TemporalArray = times.tz_localize("UTC").tz_convert(timezone) if is_aware else times
    return column


def from_utc(utc: Array, timezone: Any = None) -> Any:
    """Convert ``utc`` to a temporal column or scalar. This is the inverse of `to_utc`."""
    times = to_temporal_array(np.atleast_1d(utc), timezone)
    return times if utc.ndim else times[0]


def to_timezone(dates: Any, timezone: Any) -> Any:
    """Convert timezone-aware ``dates`` to ``timezone``, and localize naive ones to it.

    An ambiguous local time resolves to its first occurrence.
    """
    if timezone is None:
        return dates
    if get_timezone(dates) is not None:
        return from_utc(to_utc(dates), timezone)
    local = from_utc(to_utc(dates))
    return local.tz_localize(timezone, ambiguous=True, nonexistent="shift_forward")


def to_naive_local(times: Any) -> Any:
    """Convert timezone-aware ``times`` to naive local times. Other values are unchanged."""
    if get_timezone(times) is None:
        return times
    return (times if isinstance(times, DatetimeArray) else pd.Timestamp(times)).tz_localize(None)


def to_microseconds(times: TemporalArray) -> FloatArray:
    """Convert ``times`` to float microseconds, which are exact within 285 years of 1970."""
    utc = to_utc(times)
    with np.errstate(invalid="ignore"):  # NaT
        seconds, remainder = np.divmod(utc.view(f"m8[{times.unit}]"), np.timedelta64(1, "s"))
    result: FloatArray = seconds * 1e6 + remainder / np.timedelta64(1, "us")
    return result


def to_days(times: Any) -> FloatArray:
    """Convert ``times`` to float days, since 1970 for dates.

    Whole days and the remainder are converted separately, so the result does not depend on the time
    unit.
    """
    utc = to_utc(times)
    with np.errstate(invalid="ignore"):  # NaT
        days, remainder = np.divmod(utc - np.datetime64(0, "D") if is_date(times) else utc, ONE_DAY)
    result: FloatArray = days + remainder / ONE_DAY
    return result


def from_days(days: Any) -> Array:
    """Convert float ``days`` to NumPy durations.

    A value within float rounding error of a whole microsecond, such as 200 + 1/24, is rounded to
    that microsecond.
    """
    whole_days = np.trunc(days)
    remainder = (days - whole_days) * 86_400e9
    microseconds = np.rint(remainder / 1000)
    needs_ns = np.abs(remainder - 1000 * microseconds) > 2 * 86_400e9 * np.spacing(np.abs(days))
    if needs_ns.any() and not (np.abs(days) > MAX_NANOSECOND_DAYS).any():
        remainder = np.where(needs_ns, np.rint(remainder), 1000 * microseconds).astype("m8[ns]")
    else:
        remainder = microseconds.astype("m8[us]")
    return np.asarray(whole_days.astype("m8[D]") + remainder)


def parse_dates(strings: Sequence[str], timezone: Any = None) -> Any:
    """Parse ISO 8601 ``strings``. Empty strings are missing.

    A string without a UTC offset is a local time in ``timezone``.
    """
    string_array = np.array(strings, dtype=object)
    has_offset = np.array([bool(_UTC_OFFSET_PATTERN.search(text)) for text in strings], dtype=bool)
    parsed = pd.to_datetime(string_array, format="ISO8601", utc=True, errors="coerce")
    utc = np.array(parsed.tz_convert(None), "M8[us]")
    if invalid_strings := [
        text for text in string_array[np.isnat(utc)] if text not in ("", "NaT", "nan", "NaN")
    ]:
        raise DataError(
            f"{format_list(invalid_strings)} is not a date. Write it as '2024-01-31', "
            "or convert a column with pd.to_datetime."
        )
    utc[~has_offset] = to_utc(to_timezone(from_utc(utc[~has_offset]), timezone))
    return from_utc(utc, timezone)


def parse_durations(strings: Sequence[str]) -> Any:
    """Parse ``strings`` such as "90 min" or "01:30:00". Empty strings are missing.

    A number without a unit is an error.
    """
    durations = pd.to_timedelta(list(strings), errors="coerce")
    invalid_strings = [
        text
        for text, is_unparsed in zip(strings, durations.isna(), strict=True)
        if text and (is_unparsed or not DURATION_PATTERN.match(text))
    ]
    if invalid_strings:
        raise DataError(
            f"{format_list(invalid_strings)} is not a duration. Write it as '2 days' or '90 min'."
        )
    return durations.array


def is_temporal_string(text: str) -> bool:
    """Return whether ``text`` is formatted as a date ("2024-01-31") or duration ("90 min")."""
    return bool(_DATE_PREFIX_PATTERN.match(text) or DURATION_PATTERN.match(text))


def format_time_labels(times: TemporalArray) -> tuple[str, ...]:
    """Format ``times`` as local times. Ambiguous local times include their UTC offset."""
    local = to_naive_local(times)
    if (timezone := get_timezone(times)) is not None:
        is_ambiguous = local.tz_localize(timezone, ambiguous="NaT").isna()
        local = np.where(is_ambiguous, np.asarray(times, object), np.asarray(local, object))
    return tuple(str(time).removesuffix(" 00:00:00") for time in local)
