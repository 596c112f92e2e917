"""Option values such as ``"region^year"``, which name the combinations of several columns."""

import re
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from olsformula.data.columns import Factor
from olsformula.data.dataset import ColumnKey
from olsformula.data.grouping import Grouping


class CombinationKey(str):
    """Column names joined by ``^`` or ``:``. The text itself names no column."""

    __slots__ = ()


def split_column_names(text: str, separators: str) -> list[str]:
    """Split `text` at any character of `separators`, and strip padding and backticks."""
    pattern = rf"[{re.escape(separators)}](?=(?:[^`]*`[^`]*`)*[^`]*$)"  # outside backticks
    return [part.strip().strip("`") for part in re.split(pattern, text)]


def parse_combination(key: ColumnKey, header: Container[Any]) -> ColumnKey:
    """Return `key` as a `CombinationKey` if it joins names and is not itself in `header`."""
    if not isinstance(key, str) or key in header:
        return key
    names = split_column_names(key, "^:")
    is_combination = len(names) > 1 and all(names) and any(name in header for name in names)
    return CombinationKey(key) if is_combination else key


def get_key_columns(key: ColumnKey) -> Sequence[ColumnKey]:
    """Return the columns that `key` reads."""
    return split_column_names(key, "^:") if isinstance(key, CombinationKey) else [key]


def combine_factors(factors: Sequence[Factor]) -> Factor:
    """Combine `factors`, which have no missing values, with chunk-independent labels."""
    if len(factors) == 1:
        return factors[0]
    if not len(factors[0].codes):
        return Factor(factors[0].codes, ())
    codes, labels = Grouping.from_factors(factors)
    columns = (np.array(factor.labels, dtype=object)[factor.codes] for factor in labels)
    return Factor(codes, tuple(map(str, zip(*columns, strict=True))), is_unsorted=True)
