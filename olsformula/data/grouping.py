"""Row groupings, such as clusters, with an integer code for each label combination."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from olsformula.array_types import IntArray
from olsformula.data.columns import Factor, compact_codes, format_level, to_factor
from olsformula.data.readers import take_rows

type GroupKey = tuple[Any, ...]


class Grouping(NamedTuple):
    """The observed label combinations, with a zero-based group code for each row."""

    codes: IntArray
    labels: tuple[Factor, ...]  # for each grouping variable, the label of each group

    @classmethod
    def from_factors(cls, factors: Sequence[Factor]) -> Grouping:
        """Group rows by the observed level combinations of ``factors``."""
        codes: IntArray = factors[0].codes.astype(np.intp, copy=False)
        if len(factors) == 1 and len(factors[0].levels) <= len(codes):
            codes, is_observed = compact_codes(codes, len(factors[0].levels))
            if is_observed.all():
                return cls(codes, (replace(factors[0], codes=np.arange(len(is_observed))),))
        for factor in factors[1:]:
            codes = _factorize_integers(codes * len(factor.levels) + factor.codes)
        member_rows = np.full(codes.max() + 1, -1)
        member_rows[codes] = np.arange(len(codes))
        is_occupied = member_rows >= 0
        if not is_occupied.all():
            codes = (np.cumsum(is_occupied) - 1).take(codes)
        rows = member_rows[is_occupied]
        return cls(codes, tuple(to_factor(take_rows(factor, rows)) for factor in factors))

    @property
    def group_count(self) -> int:
        return len(self.labels[0].codes)


def _factorize_integers(values: IntArray) -> IntArray:
    """Encode ``values`` in order of appearance, without hashing if they are sorted."""
    if (values[1:] < values[:-1]).any():
        return pd.factorize(values)[0]
    codes = np.zeros(len(values), dtype=np.intp)
    np.cumsum(values[1:] != values[:-1], out=codes[1:])
    return codes


def concatenate_factors(first: Factor, second: Factor) -> Factor:
    """Concatenate the rows of ``first`` and ``second``, merging levels with equal labels."""
    levels = np.array([*first.levels, *second.levels], dtype=object)
    # Levels of one type are compared without formatting.
    is_homogeneous = set(map(type, levels)) in ({str}, {int})
    level_codes, _ = pd.factorize(
        levels if is_homogeneous else np.array(list(map(format_level, levels)), object)
    )
    second_codes = level_codes[len(first.levels) :]
    merged_levels = (*first.levels, *levels[len(first.levels) :][second_codes >= len(first.levels)])
    codes = np.concatenate([first.codes, np.append(second_codes, -1).take(second.codes)])
    return Factor(codes, merged_levels)
