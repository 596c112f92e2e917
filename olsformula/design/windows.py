"""The windows of a rolling fit: ranges of rows, sorted by unit and time."""

from contextlib import suppress
from datetime import timedelta
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from olsformula.array_types import BoolArray, IntArray
from olsformula.data.columns import Factor
from olsformula.data.readers import to_pandas
from olsformula.design.model_frame import ModelFrame
from olsformula.design.model_spec import FitOptions
from olsformula.design.time_index import get_index_dates, get_time_values, group_by_unit
from olsformula.exceptions import DataError, format_list
from olsformula.linalg.window_sums import to_indexer
from olsformula.transforms.calendars import infer_period, parse_time_labels
from olsformula.validation import check_integer, make_argument_error

type WindowSize = int | pd.Timedelta | pd.offsets.BaseOffset | None
_WINDOW_CONSTRAINT = "a number of rows, a positive duration such as '30D', a DateOffset or None"
_MONTHS_BY_OFFSET: dict[type, int] = {
    getattr(pd.offsets, f"{prefix}{period}{anchor}"): month_count
    for period, month_count in (("Month", 1), ("Quarter", 3), ("Year", 12))
    for prefix in ("", "B")
    for anchor in ("Begin", "End")
}


class Windows(NamedTuple):
    """A window for each distinct unit and time, as a range of the sorted rows."""

    rows: IntArray  # the input rows, sorted by unit and time
    starts: IntArray
    stops: IntArray  # exclusive
    is_full: BoolArray  # false if the window reaches back before its unit's first row


def parse_window_size(window: Any) -> WindowSize:
    """Validate `window`, and convert a duration of any type to a pandas one."""
    if window is None or isinstance(window, pd.offsets.BaseOffset):
        return window
    if isinstance(window, Integral) and not isinstance(window, np.timedelta64):
        check_integer("window", window, 1)
        return int(window)
    advice = "For months, write pd.DateOffset(months=6)."
    has_unit = isinstance(window, timedelta | np.timedelta64) or (
        isinstance(window, str) and not window.strip().isdigit()
    )
    with suppress(ValueError):
        duration: pd.Timedelta = pd.Timedelta(window if has_unit else 0)
        if duration > pd.Timedelta(0):
            return duration
    raise make_argument_error("window", _WINDOW_CONSTRAINT, window, advice)


def build_windows(frame: ModelFrame, options: FitOptions, size: WindowSize) -> Windows:
    """Build the windows of `size` over the used rows of `frame`, within each unit."""
    rows = frame.take_used_rows(np.arange(frame.data.row_count))
    units: IntArray = np.zeros(len(rows), np.int8)
    if options.unit:
        units = pd.factorize(group_by_unit(frame, options.unit).codes)[0]
    dates = _get_dates(frame, options)
    if dates is None and not options.panel_columns and frame.data.index.nlevels > 1:
        raise DataError(
            f"The index has the levels {format_list(frame.data.index.names)}, so windows could "
            "cross units. Name them with unit= and time=, or call reset_index() for one series."
        )
    if options.time is None:
        times: Any = rows
    else:
        times = get_time_values(frame, options.time) if dates is None else dates.asi8
    order = _sort_rows(units, times)
    units = units[order]
    is_unit_start = np.append(True, units[1:] != units[:-1])
    if dates is not None:
        dates = dates[order]
        if not (is_unit_start[1:] | (dates[1:] >= dates[:-1])).all():
            raise DataError(
                "The index holds dates that are not in increasing order. Sort the rows, or name "
                "the column of times with time=, and that of any units with unit=."
            )
        times = dates.asi8
    else:
        times = times[order]
    is_last = np.append(is_unit_start[1:] | (times[1:] != times[:-1]), True)
    stops = np.flatnonzero(np.append(False, is_last))
    unit_starts = np.flatnonzero(is_unit_start)[units[is_last]]
    if size is None:
        return Windows(rows[order], unit_starts, stops, np.ones(len(stops), bool))
    if isinstance(size, int):
        if not is_last.all():
            labels = format_list(frame.index[order][~is_last][:3].tolist())
            raise DataError(
                f"A window of {size:,} rows needs one row for each unit and time, but rows such as "
                f"{labels} share theirs with another. Pass unit=, or a duration as `window`."
            )
        starts: IntArray = stops - min(size, len(rows) + 1)
        is_full = starts >= unit_starts
        return Windows(rows[order], np.maximum(starts, unit_starts, out=starts), stops, is_full)
    if dates is None:
        raise make_argument_error(
            "time", "a column of dates if `window` is a duration", options.time
        )
    starts, is_full = _find_duration_starts(dates, units, stops, size)
    return Windows(rows[order], starts, stops, is_full)


def _sort_rows(units: IntArray, times: Any) -> IntArray | slice:
    """Return the indexer that sorts the rows by `units`, then `times`."""
    is_ordered = np.where(units[1:] == units[:-1], times[1:] >= times[:-1], units[1:] > units[:-1])
    return slice(None) if is_ordered.all() else np.lexsort([times, units])


def _get_dates(frame: ModelFrame, options: FitOptions) -> pd.DatetimeIndex | None:
    """Return the used rows' dates from the `time` column, or else the index, if it has dates."""
    if options.time is None:
        return get_index_dates(frame.index)
    column = frame.get_column(options.time)
    if isinstance(column, Factor):
        observed = column.align_levels(column.find_observed_levels())
        values = parse_time_labels(observed.labels)[observed.codes]
    else:
        values = to_pandas(column)
    return pd.DatetimeIndex(values) if values.dtype.kind == "M" else None


def _find_duration_starts(
    dates: pd.DatetimeIndex, units: IntArray, stops: IntArray, size: Any
) -> tuple[IntArray, BoolArray]:
    """Return the first row later than `size` before each window's end, and whether it is full.

    A window is full if it excludes the period before its unit's first, whose length is taken to be
    that of the unit's first interval.
    """
    dates, size = _align_to_calendar(dates, size)
    last_rows = to_indexer(stops - 1)
    ends, window_units = dates[last_rows], units[last_rows]
    cutoffs = _subtract_duration(ends, size)
    if not (cutoffs < ends).all():
        raise make_argument_error("window", _WINDOW_CONSTRAINT, size)
    window_counts = np.bincount(window_units)
    firsts = window_counts.cumsum() - window_counts
    second_dates = ends[firsts + (window_counts > 1)]
    previous_dates = _extrapolate_previous_dates(ends[firsts], second_dates, size)
    is_full = cutoffs >= previous_dates.repeat(window_counts)
    is_full[firsts] = False  # The first interval is not yet known.
    dates = dates.as_unit(cutoffs.unit)  # `size` can have a finer resolution.
    if len(firsts) == 1:
        return dates.searchsorted(cutoffs, side="right"), is_full
    # Integer keys sort by unit, then date, so that one search serves all units.
    date_codes, distinct_dates = dates.factorize(sort=True)
    unit_offsets = units * len(distinct_dates)
    cutoff_keys = unit_offsets[last_rows] + distinct_dates.searchsorted(cutoffs, side="right")
    return (unit_offsets + date_codes).searchsorted(cutoff_keys), is_full


def _is_whole_months(size: Any) -> bool:
    """Return whether `size` is a DateOffset of only months and years."""
    return type(size) is pd.DateOffset and bool(size.kwds) and {*size.kwds} <= {"months", "years"}


def _align_to_calendar(dates: pd.DatetimeIndex, size: Any) -> tuple[pd.DatetimeIndex, Any]:
    """Remove the variation in `dates` that would give windows of `size` an extra period.

    Daily dates lose their time zone, whose days can have 23 hours. For a `size` in months, monthly
    dates move to the first of the month, since six months before June 30 is not December's end.
    """
    if dates.tz is not None:
        local_dates = dates.tz_localize(None)
        if (local_dates - local_dates.normalize()).nunique() == 1:
            dates = local_dates
    months = size
    if month_count := _MONTHS_BY_OFFSET.get(type(size)):
        months = pd.DateOffset(months=size.n * month_count)
    if _is_whole_months(months) and infer_period(dates.unique().array).unit == "M":
        return dates.tz_localize(None).to_period("M").to_timestamp(), months
    return dates, size


def _subtract_duration(dates: pd.DatetimeIndex, size: Any) -> pd.DatetimeIndex:
    """Subtract `size` from `dates`: a Timedelta as elapsed time, an offset on the local clock."""
    try:
        if dates.tz is None or isinstance(size, pd.Timedelta | pd.offsets.Tick):
            cutoffs: pd.DatetimeIndex = dates - size
            return cutoffs
        cutoffs = dates.tz_localize(None) - size
    except (OverflowError, ValueError) as error:
        advice = "It reaches past the earliest date. For expanding windows, pass None."
        raise make_argument_error("window", _WINDOW_CONSTRAINT, size, advice) from error
    localized: pd.DatetimeIndex = cutoffs.tz_localize(
        dates.tz, np.ones(len(dates), bool), "shift_forward"
    )
    return localized


def _extrapolate_previous_dates(
    first_dates: pd.DatetimeIndex, second_dates: pd.DatetimeIndex, size: Any
) -> pd.DatetimeIndex:
    """Return the dates one interval before `first_dates`, in months if `size` and the dates are."""
    if _is_whole_months(size) and first_dates.tz is None:
        dates = np.array([first_dates, second_dates])
        if ((months := dates.astype("M8[M]")) == dates).all():
            return pd.DatetimeIndex((months[0] - (months[1] - months[0])).astype(dates.dtype))
    return first_dates - (second_dates - first_dates)
