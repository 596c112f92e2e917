"""The parameter count in the small-sample factor of clustered errors with fixed effects."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd

from olsformula.array_types import IntArray
from olsformula.data.columns import Factor
from olsformula.design.model_frame import ModelFrame
from olsformula.estimation.solution import RegressionSolution
from olsformula.fixed_effects.levels import LevelCodes

GroupingGetter = Callable[[ModelFrame], Sequence[Factor]]


def count_unnested_parameters(
    fit: RegressionSolution, get_groupings: GroupingGetter | None = None
) -> int:
    """Count the coefficients, and the effects of factors not nested in any grouping.

    This is the count of fixest and reghdfe. An effect within one cluster costs no between-cluster
    degree of freedom. Varying slopes always count, as in fixest. ``get_groupings(frame)`` returns
    the labels of the rows in use.
    """
    absorption = fit.design.absorption
    if absorption is None:
        return fit.rank
    factors, level_counts = fit.design.formula.absorbed_factors, absorption.level_counts
    nested = find_nested_factors(fit, get_groupings) if get_groupings else [False] * len(factors)
    count = fit.rank + factors[0].has_intercept
    for factor, level_count, is_nested in zip(factors, level_counts, nested, strict=True):
        count += len(factor.slopes) * level_count
        if factor.has_intercept and not is_nested:
            count += level_count - 1
    return count


def find_nested_factors(fit: RegressionSolution, get_groupings: GroupingGetter) -> list[bool]:
    """Return, for each absorbed factor, whether it is nested in one of the groupings."""
    if frame := fit.require_rows("Clustering").frame:
        labels = [grouping.codes for grouping in get_groupings(frame)]
        return [
            any(map(factor.is_nested_in, labels))
            for factor in _get_absorbed_level_codes(fit, frame)
        ]
    tables = fit.reduce_rows(
        partial(_hash_labels_by_level, get_groupings), merge_label_tables, "Clustering"
    )
    return [any(table is not None for table in factor_tables) for factor_tables in tables]


def _get_absorbed_level_codes(fit: RegressionSolution, frame: ModelFrame) -> list[LevelCodes]:
    """Return the level codes of the rows of ``frame``, for each absorbed factor."""
    absorption = fit.design.absorption
    assert absorption is not None
    codes = absorption.encode_rows(frame.absorbed_groupings)
    return list(map(LevelCodes, codes, absorption.level_counts, strict=True))


# Indexed by factor and grouping: the hash of each level's label, or zero if the level has no rows
# yet. None if any level has two labels.
LabelTables = list[list[IntArray | None]]


def _hash_labels_by_level(
    get_groupings: GroupingGetter, fit: RegressionSolution, frame: ModelFrame
) -> LabelTables:
    """Map each level to its label's hash, for every absorbed factor and grouping."""
    labels = [hash_labels(grouping) for grouping in get_groupings(frame)]
    return [
        [
            factor.take_last_by_level(grouping) if factor.is_nested_in(grouping) else None
            for grouping in labels
        ]
        for factor in _get_absorbed_level_codes(fit, frame)
    ]


def hash_labels(factor: Factor) -> IntArray:
    """Hash each row's label in ``factor`` to an odd integer that is the same in every chunk."""
    hashes = pd.util.hash_array(np.array(factor.labels, dtype=object)).view(np.int64)
    return (hashes | 1).take(factor.codes)


def merge_label_tables(first: LabelTables, second: LabelTables) -> LabelTables:
    """Merge the corresponding label hashes of two chunks."""
    return [
        list(map(_merge_label_hashes, a, b, strict=True))
        for a, b in zip(first, second, strict=True)
    ]


def _merge_label_hashes(a: IntArray | None, b: IntArray | None) -> IntArray | None:
    """Merge the per-level hashes ``a`` and ``b``, or return None if any level conflicts."""
    if a is None or b is None or ((a != b) & (a != 0) & (b != 0)).any():
        return None
    return a | b
