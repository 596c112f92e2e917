"""The estimated effects of the absorbed factors, by level."""

import numpy as np
import pandas as pd

from olsformula.array_types import FloatArray
from olsformula.data.columns import Factor, sort_levels
from olsformula.data.temporal import MICROSECONDS_PER_DAY
from olsformula.estimation.result import FitResult
from olsformula.fixed_effects.factors import AbsorbedLevels
from olsformula.fixed_effects.slope_basis import to_original_scale
from olsformula.formula.absorbed import group_by_factor
from olsformula.formula.syntax import Name


def build_fixed_effect_series(fit: FitResult) -> dict[str, pd.Series]:
    """Return a Series for the intercepts and for each slope of the factors of `fit`, by name."""
    absorbed = fit.design.absorption
    if absorbed is None:
        return {}
    factors, result = fit.design.formula.absorbed_factors, {}
    times = {name for name, kind, _ in fit.design.schema if kind in ("dates", "durations")}
    tables = group_by_factor(factors, compute_fixed_effects(fit))
    for k, (factor, levels) in enumerate(zip(factors, absorbed.levels, strict=True)):
        effects = to_original_scale(absorbed.slope_bases[k] if factor.slopes else (), tables[k])
        names = [node.label for node in factor.variables]
        for ((_, slope), term), values in zip(factor.split_terms().items(), effects, strict=True):
            unit = MICROSECONDS_PER_DAY if isinstance(slope, Name) and slope.name in times else 1.0
            series = _to_sorted_series(levels, names, np.multiply(values, unit))
            result[term.label] = series.rename(term.label)
    return result


def compute_fixed_effects(fit: FitResult) -> list[FloatArray]:
    """Return each absorbed block's level effects on ``y - X @ coefficients``."""
    absorbed = fit.design.absorption
    assert absorbed is not None
    residual_weights = np.append(-fit.coefficients.values, 1.0)[:, None]
    tables = [
        table[0]
        for table in absorbed.required_fixed_effects.combine_columns(residual_weights).sum_rounds()
    ]
    return (
        tables if absorbed.projector is None else absorbed.projector.normalize_fixed_effects(tables)
    )


def _to_sorted_series(levels: AbsorbedLevels, names: list[str], values: FloatArray) -> pd.Series:
    """Return `values` as a Series sorted by `levels`, with the index names `names`."""
    factors = [factor for factor in map(sort_levels, levels.labels) if isinstance(factor, Factor)]
    order = np.lexsort([factor.codes for factor in reversed(factors)])
    labels = [pd.Index(list(factor.levels)).take(factor.codes[order]) for factor in factors]
    index = pd.MultiIndex.from_arrays(labels) if len(labels) > 1 else labels[0]
    return pd.Series(values[order], index.set_names(names))
