"""The time order of periods that are labeled by text, such as "Q42010" or "Mar 2011"."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from olsformula.data.columns import Level, format_level, get_level_sort_key
from olsformula.exceptions import DataError, format_list
from olsformula.transforms.calendars import find_date_formats, parse_time_labels

# A year with a quarter, half, month or week, in either order.
_SUBPERIOD_PATTERNS = [
    re.compile(r"(?P<year>\d{4})[-_/ ]?(?P<unit>[qhmw])(?P<index>\d\d?)", re.IGNORECASE),
    re.compile(r"(?P<unit>[qhmw])(?P<index>\d\d?)[-_/ ]?(?P<year>\d{4})", re.IGNORECASE),
    re.compile(r"(?P<index>\d)(?P<unit>[qh])[-_/ ]?(?P<year>\d{4})", re.IGNORECASE),
]
_NUMBERED_PATTERN = re.compile(r"(\D*?)([-+]?\d+)(\D*)")
# In "lead2" or "2 years before", a larger number is an earlier period.
_REVERSED_PATTERN = re.compile(r"lead|pre|before|ago|minus", re.IGNORECASE)


def argsort_periods(periods: Sequence[Level], name: str, is_declared_order: bool) -> list[int]:
    """Return the indices that put ``periods``, the levels of ``name``, in time order.

    Text that does not determine an order keeps its own, unless that is merely alphabetical and not
    ``is_declared_order``, which raises `DataError`.
    """
    labels = list(map(format_level, periods))
    is_alphabetical = labels in (sorted(labels), sorted(labels, key=get_level_sort_key))
    has_text = any(isinstance(period, str) for period in periods)
    if not has_text:
        return list(np.argsort(periods).tolist())
    orders = {tuple(np.argsort(times).tolist()) for times in _iter_time_readings(labels)}
    if len(orders) == 1:
        return list(orders.pop())
    if is_declared_order or not is_alphabetical:
        return list(range(len(periods)))
    raise DataError(
        f"The time order of the periods in {name} is unknown: {format_list(labels)}. Use numbers "
        f"or dates, or list them in order, as in i(factor({name}, levels = c(...)), ...)."
    )


def _iter_time_readings(labels: list[str]) -> Iterator[Any]:
    """Yield a sortable array for each way to read all ``labels`` as times."""
    with suppress(DataError):
        yield parse_time_labels(labels)
        return
    text = pd.Series(labels)
    for date_format in find_date_formats(text):
        yield pd.to_datetime(text, format=date_format).to_numpy()
    for pattern in _SUBPERIOD_PATTERNS:
        if all(map(pattern.fullmatch, labels)):
            parts = text.str.extract(pattern)
            yield (100 * parts["year"].astype(int) + parts["index"].astype(int)).to_numpy()
            return
    if all(map(_NUMBERED_PATTERN.fullmatch, labels)):
        parts = text.str.extract(_NUMBERED_PATTERN)
        numbers, affixes = parts[1].astype(int).to_numpy(), parts[0] + " " + parts[2]
        # A hyphen in every label could be a sign or a separator.
        is_clear = numbers.max() >= 0 and not _REVERSED_PATTERN.search(affixes[0])
        if is_clear and affixes.nunique() == 1:
            yield numbers
