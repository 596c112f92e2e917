"""Inference of the period of a time column, and conversion of times to period numbers."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from olsformula.array_types import Array, IntArray
from olsformula.data.temporal import is_date, is_temporal, to_naive_local, to_utc
from olsformula.exceptions import DataError, format_list

BUSINESS_DAY = "business day"
_MAX_HOLIDAY_DAYS = 14  # A longer interval between two dates is missing data, not a holiday.
_MAX_DAY_OFF_FREQUENCY = 0.25  # relative to the most frequent day of the week
_MIN_WORKDAYS = 4  # in a week
_MIN_WORKWEEK_SPAN = 21  # days that it takes to recognize a week other than Monday to Friday
_MAX_CLOCK_SHIFT = pd.Timedelta(hours=6)  # by daylight saving time or an early close
_MIN_YEAR_ENDS = 2  # that it takes to recognize codes with two-digit years
_MIN_YEAR, _MAX_YEAR = 1800, 2200  # of the integers that are read as calendar codes
# For a code `year * base + index`: the base, and each possible number of periods in a year.
_PERIODS_PER_YEAR = {10: (2, 4), 100: (2, 4, 12, 53), 1000: (366,)}
_DATE_FORMATS = [
    *(
        separator.join([*order, year])
        for order in (("%d", "%m"), ("%m", "%d"), ("%d", "%b"), ("%d", "%B"), ("%b",), ("%B",))
        for separator in ("-", "/", ".", " ", "")
        for year in ("%Y", "%y")
    ),
    *("%m-%Y", "%m/%Y", "%y-%m-%d", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%YM%m"),
]
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


class Period(NamedTuple):
    """The greatest common divisor of the differences between times: ``length`` of ``unit``."""

    unit: str  # NumPy's code for it, or BUSINESS_DAY; empty for plain numbers
    length: int
    # For business days, in days since 1970: the fitted range, and its weekdays with no row.
    date_range: tuple[int, ...] = ()
    holidays: tuple[int, ...] = ()
    weekend_days: tuple[int, ...] = ()  # the Saturdays and Sundays that have rows
    weekday: int = 0  # for weeks: the most frequent day since 1970, modulo 7


def parse_time_labels(labels: Sequence[str], name: str | None = None) -> Any:
    """Convert the text `labels` of column `name` to an array of numbers or of UTC dates."""
    text = pd.Series(labels)
    numbers = pd.to_numeric(text, errors="coerce")
    if not numbers.hasnans:
        return numbers.to_numpy()
    dates = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
    if not dates.hasnans:
        return dates.dt.tz_localize(None).array
    invalid = text[numbers.isna() if numbers.count() > dates.count() else dates.isna()].unique()
    subject = "its column" if name is None else repr(name)
    raise DataError(
        f"`time` needs numbers or dates, but {subject} holds {format_list(list(invalid))}. "
        + _suggest_time_conversion(text, format_time_column(name))
    )


def find_date_formats(text: pd.Series) -> list[str]:
    """Find the formats other than ISO 8601 that read every entry of `text` as a date."""
    candidates = map("".join, itertools.product(_DATE_FORMATS, _TIME_FORMATS))
    return [c for c in candidates if _matches_format(text[:1], c) and _matches_format(text, c)]


def _suggest_time_conversion(text: pd.Series, column: str) -> str:
    """Suggest code that converts the strings ``text`` of ``column`` to times."""
    calls = [f"pd.to_datetime({column}, format={name!r})" for name in find_date_formats(text)]
    if calls:
        ambiguity = " Each format fits these values: choose the one that the data uses."
        return f"Convert it with {' or '.join(calls)}.{ambiguity * (len(calls) > 1)}"
    if text.str.fullmatch(r"\d{4}-?[Qq][1-4]").all():
        return f"Convert it with pd.PeriodIndex({column}, freq='Q').to_timestamp()."
    return f"Number the periods in time order, with {column}.map({{label: number, ...}})."


def _matches_format(text: pd.Series, date_format: str) -> bool:
    """Return whether every string in ``text`` parses with ``date_format``."""
    return not pd.to_datetime(text, format=date_format, errors="coerce").hasnans


def _reject_calendar_codes(times: IntArray, name: str | None) -> None:
    """Raise if the distinct `times` of column `name` are codes, such as 201904 or 1904."""
    if len(times) < 2:
        return
    if times.min() >= _MIN_YEAR * 10_000 and times.max() < _MAX_YEAR * 10_000:
        is_uneven = np.ptp(times // 100) and np.ptp(times % 10_000)
        if is_uneven and _matches_format(pd.Series(times).astype(str), "%Y%m%d"):
            conversion = "pd.to_datetime(t.astype(str), format='%Y%m%d')"
            raise _make_calendar_code_error(times, name, conversion)
    for base, counts in _PERIODS_PER_YEAR.items():
        years, indices = np.divmod(times, base)
        if not (np.ptp(years) and 0 < indices.min() < indices.max() <= counts[-1]):
            continue
        count = next(count for count in counts if indices.max() <= count)
        if years.min() >= _MIN_YEAR and years.max() < _MAX_YEAR:
            needs_century = False
        elif years.min() >= 0 and years.max() < 100 and _has_year_ends(times, base, count):
            needs_century = count > 12 or np.ptp(years) == 99
        else:
            continue
        conversion = f"{count} * (t // {base}) + t % {base} for {count} periods in a year"
        if count == 53:
            conversion = "pd.to_datetime(t.astype(str) + '1', format='%G%V%u') for ISO weeks"
        elif count == 366:
            conversion = "pd.to_datetime(t.astype(str), format='%Y%j')"
        if needs_century:
            conversion += ", after adding the century to each year"
        raise _make_calendar_code_error(times, name, conversion)


def _has_year_ends(times: IntArray, base: int, count: int) -> bool:
    """Test whether `times` repeatedly jump from a year's last period to the next year's first."""
    year_ends = times[times % base >= (count - 1 if count > 12 else count)]
    next_starts = np.intersect1d((year_ends // base + 1) * base + 1, times)
    return len(next_starts) >= _MIN_YEAR_ENDS


def _make_calendar_code_error(times: IntArray, name: str | None, conversion: str) -> DataError:
    """Build the error for ``times`` that are calendar codes, suggesting ``conversion``."""
    return DataError(
        f"`time` holds calendar codes, such as {times.min()} and {times.max()}, whose differences "
        f"do not count periods. Set t = pd.to_numeric({format_time_column(name)}).astype('Int64'), "
        f"and replace the column with {conversion}."
    )


def format_time_column(name: str | None) -> str:
    """Format the Python expression that advice uses for the column `name`, if it is known."""
    return "column" if name is None else f"data[{name!r}]"


def infer_period(times: Any, name: str | None = None) -> Period:
    """Infer the period of the distinct `times` of column `name`: integers, dates or durations."""
    unit = ""
    if is_temporal(times):
        unit = "ns" if times.unit == "ns" else "us"
    else:
        _reject_calendar_codes(times, name)
    if is_date(times):
        local = pd.DatetimeIndex(to_naive_local(times))
        clock_times = local - local.normalize()
        if clock_times.nunique() == 1 or (
            _is_uneven(_to_ticks(times, unit))
            and local.normalize().is_unique
            and clock_times.max() - clock_times.min() <= _MAX_CLOCK_SHIFT
        ):
            return _infer_calendar_period(local)
    return _find_common_period(times, unit)


def _find_common_period(times: Any, unit: str, weekday: int = 0) -> Period:
    """Return the longest period in `unit` that divides every difference between `times`."""
    period = Period(unit, 1, weekday=weekday)
    steps = np.diff(np.sort(to_period_ticks(times, period)))
    return period._replace(length=int(np.gcd.reduce(steps)) or 1)


def _is_uneven(ticks: IntArray) -> bool:
    """Test whether no two of the distinct `ticks` are their greatest common step apart."""
    steps = np.diff(np.sort(ticks))
    return bool(len(steps) and steps.min() > np.gcd.reduce(steps))


def _infer_calendar_period(dates: pd.DatetimeIndex) -> Period:
    """Infer the period of `dates`, which are on distinct days, in months, weeks or days."""
    times = dates.array
    if dates.day.nunique() == 1 or dates.is_month_end.all():
        return _find_common_period(times, "M")
    days = np.sort(_to_ticks(times, "D"))
    weekday_counts = np.bincount(days % 7, minlength=7)
    if _is_uneven(days):  # as when a weekend or a holiday moves some dates
        if np.ptp(dates.day) < 7 and pd.Index(_to_ticks(times, "M")).is_unique:
            return _find_common_period(times, "M")
        weekday = int(weekday_counts.argmax())
        if 2 * weekday_counts[weekday] > len(days) and np.diff(_to_weeks(days, weekday)).all():
            return _find_common_period(times, "W", weekday)
    if _is_business_daily(days, weekday_counts):
        first, last = int(days[0]), int(days[-1])
        weekdays = _list_weekdays(first, last)
        holidays, weekend_days = np.setdiff1d(weekdays, days), np.setdiff1d(days, weekdays)
        return Period(
            BUSINESS_DAY, 1, (first, last), tuple(holidays.tolist()), tuple(weekend_days.tolist())
        )
    return _find_common_period(times, "D")


def _is_business_daily(days: IntArray, weekday_counts: IntArray) -> bool:
    """Test whether sorted `days` are mostly consecutive, except for the same days of each week.

    `weekday_counts[k]` is the number of `days` that are `k` modulo 7.
    """
    dates, weekmask = days.astype("M8[D]"), np.arange(7) < 5
    if not np.is_busday(dates).all():
        if np.ptp(days) < _MIN_WORKWEEK_SPAN:
            return False
        # Day 0 is a Thursday, and a mask starts on Monday.
        weekmask = np.roll(weekday_counts > _MAX_DAY_OFF_FREQUENCY * weekday_counts.max(), 3)
    if weekmask.sum() < _MIN_WORKDAYS:
        return False
    steps = np.busday_count(dates[:-1], dates[1:], weekmask=weekmask)
    return bool(steps.sum() < np.ptp(days) and np.mean(steps == 1) > 0.5)


def _list_weekdays(first: int, last: int) -> IntArray:
    """List the day numbers from ``first`` to ``last``, inclusive, that are weekdays."""
    days = np.arange(first, last + 1)
    return days[np.is_busday(days.astype("M8[D]"))]


def _to_weeks(days: IntArray, weekday: int) -> IntArray:
    """Convert `days` to indices of weeks centered on the days that are `weekday` modulo 7."""
    return (days - weekday + 3) // 7


def to_period_ticks(times: Any, period: Period) -> Array:
    """Convert distinct `times` to integers, in which one period is `period.length`."""
    if period.unit == "W":
        return _to_weeks(_to_ticks(times, "D"), period.weekday)
    if period.unit != BUSINESS_DAY:
        return _to_ticks(times, period.unit)
    days = _to_ticks(times, "D")
    weekdays = np.setdiff1d(_list_weekdays(*period.date_range), period.holidays)
    calendar = np.union1d(weekdays, np.r_[days, np.array(period.weekend_days, dtype=np.int64)])
    intervals = np.diff(calendar, prepend=calendar[0])
    numbers: IntArray = np.cumsum(np.where(intervals > _MAX_HOLIDAY_DAYS, intervals * 5 // 7, 1))
    return numbers[np.searchsorted(calendar, days)]


def _to_ticks(times: Any, unit: str) -> Array:
    """Convert `times` to integer counts of `unit`. Days and months use the local calendar."""
    if unit and is_temporal(times):
        exact = to_utc(to_naive_local(times) if unit in ("M", "D") else times)
        return exact.astype(f"{exact.dtype.kind}8[{unit}]").astype(np.int64)
    return np.asarray(times, dtype=np.int64)
