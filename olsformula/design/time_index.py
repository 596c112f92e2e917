"""The units and periods of rows, from the columns that ``unit=`` and ``time=`` name."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from olsformula.array_types import FloatArray
from olsformula.data.columns import Factor, to_factor, to_numeric
from olsformula.data.dataset import ColumnKey
from olsformula.data.grouping import Grouping
from olsformula.design.model_frame import ModelFrame
from olsformula.transforms.calendars import parse_time_labels

_ISO_DATE_PREFIX = re.compile(r"\d{4}-\d{2}")  # a year alone could be an identifier


def get_time_values(frame: ModelFrame, key: ColumnKey) -> FloatArray:
    """Convert the time column ``key`` to order-preserving floats, one per used row."""
    column = frame.get_column(key)
    if not isinstance(column, Factor):
        values: FloatArray = to_numeric(column)
        return values
    name = key if isinstance(key, str) else None
    present = column.align_levels(column.find_observed_levels())
    return present.map_levels(to_numeric(parse_time_labels(present.labels, name)))


def get_index_dates(index: pd.Index) -> pd.DatetimeIndex | None:
    """Return the dates of ``index`` or of its only level of dates, or None if there are none.

    A Period counts as its start, and ISO 8601 text as a date.
    """
    if isinstance(index, pd.MultiIndex):
        levels = map(get_index_dates, map(index.get_level_values, range(index.nlevels)))
        dated_levels = [level for level in levels if level is not None]
        return dated_levels[0] if len(dated_levels) == 1 else None
    if len(index) and isinstance(index[0], str) and _ISO_DATE_PREFIX.match(index[0]):
        dates = pd.to_datetime(index.astype(str), format="ISO8601", utc=True, errors="coerce")
        return None if dates.hasnans else dates.tz_localize(None)
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    is_dated = index.dtype.kind == "M" or index.inferred_type == "date"
    return pd.DatetimeIndex(index) if is_dated else None


def group_by_unit(frame: ModelFrame, keys: Sequence[ColumnKey]) -> Grouping:
    """Group the rows in use by the combinations of the columns `keys`."""
    return Grouping.from_factors([to_factor(frame.get_column(key), key) for key in keys])


def sort_by_time(frame: ModelFrame, key: ColumnKey) -> ModelFrame:
    """Return ``frame`` with its used rows stably sorted by the time column ``key``."""
    times = get_time_values(frame, key)
    if (times[1:] >= times[:-1]).all():
        return frame
    return frame.select_rows(np.argsort(times, kind="stable"))
