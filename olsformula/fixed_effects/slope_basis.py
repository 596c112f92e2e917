"""An orthonormal basis of the slope variables within each level of an absorbed factor.

Each variable is residualized, by level, on the factor's intercept and earlier slope variables, and
scaled to a root mean square of 1. The factor's block of the normal equations is then diagonal, and
a large offset, as in years or timestamps, costs no digits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from olsformula.array_types import BoolArray, FloatArray
from olsformula.fixed_effects.levels import LevelCodes, find_singleton_rows
from olsformula.linalg.least_squares import EPS

PASS_COUNT = 2  # the second Gram-Schmidt pass removes the rounding error of the first
_INPUT_TOLERANCE = 4 * EPS  # relative to the variable's magnitude
_COLLINEARITY_TOLERANCE = 1e-10  # relative to its deviations from the level's mean
_ROW_TOLERANCE_FACTOR = 100  # the error of one row may exceed the root mean square


class FactorColumns(NamedTuple):
    """The rows of one absorbed factor: their levels and their slope variables."""

    levels: LevelCodes
    slope_variables: Sequence[FloatArray] = ()
    has_intercept: bool = True

    @property
    def column_count(self) -> int:
        """The number of parameters of each level."""
        return self.has_intercept + len(self.slope_variables)


class SlopeTransform(NamedTuple):
    """The map from one slope variable to its basis column. The last axis is the level."""

    projections: FloatArray  # (PASS_COUNT, earlier column count, level_count)
    scales: FloatArray  # zero where the earlier columns span the variable
    tolerances: FloatArray  # the largest residual that is rounding error

    def compute_residuals(self, values: FloatArray, earlier: Sequence[LevelCodes]) -> FloatArray:
        """Subtract the fitted projections on the ``earlier`` columns from ``values``."""
        for coefficients in self.projections:
            for block, table in zip(earlier, coefficients, strict=True):
                values = values - block.expand_to_rows(table)
        return values


type SlopeBasis = Sequence[SlopeTransform]  # one for each slope variable of a factor


def has_intercept(basis: SlopeBasis) -> bool:
    """Return whether the factor of ``basis`` has intercepts, which precede its first slope."""
    return not basis or basis[0].projections.shape[1] > 0


def fit_slope_basis(
    factor: FactorColumns, weights: FloatArray | None, level_weights: FloatArray
) -> tuple[SlopeBasis, list[LevelCodes]]:
    """Orthonormalize the slopes of ``factor``; return the basis and the block of each slope."""
    levels = factor.levels
    blocks = [levels] if factor.has_intercept else []
    basis: list[SlopeTransform] = []

    def compute_means(block: LevelCodes, values: FloatArray) -> FloatArray:
        return block.sum_by_level(values if weights is None else values * weights) / level_weights

    for values in factor.slope_variables:
        projections = np.empty((PASS_COUNT, len(blocks), levels.size))
        for coefficients in projections:
            for block, table in zip(blocks, coefficients, strict=True):
                table[:] = compute_means(block, values)
                values = values - block.expand_to_rows(table)
        norms = np.sqrt(compute_means(levels, values**2))
        magnitudes = np.abs(projections.sum(axis=0))
        tolerances = _INPUT_TOLERANCE * (magnitudes.sum(axis=0) + norms)
        for earlier, magnitude in zip(basis, magnitudes[factor.has_intercept :], strict=True):
            relative_error = _COLLINEARITY_TOLERANCE + earlier.tolerances * earlier.scales
            tolerances += magnitude * relative_error
        scales = 1 / np.where(norms > tolerances, norms, np.inf)
        basis.append(SlopeTransform(projections, scales, tolerances))
        blocks.append(levels._replace(values=values * levels.expand_to_rows(scales)))
    return basis, blocks[factor.has_intercept :]


def apply_slope_basis(basis: SlopeBasis, factor: FactorColumns) -> list[LevelCodes]:
    """Return the block of each slope of ``factor``, in the fitted ``basis``."""
    levels = factor.levels
    blocks = [levels] if factor.has_intercept else []
    for transform, values in zip(basis, factor.slope_variables, strict=True):
        residuals = transform.compute_residuals(values, blocks)
        blocks.append(levels._replace(values=residuals * levels.expand_to_rows(transform.scales)))
    return blocks[factor.has_intercept :]


def find_inestimable_rows(basis: SlopeBasis, factor: FactorColumns) -> BoolArray:
    """Return a mask of the rows of ``factor`` that need a slope which their level lacks."""
    levels = factor.levels
    blocks = [levels] * factor.has_intercept + apply_slope_basis(basis, factor)
    is_inestimable = np.zeros(len(levels.codes), dtype=bool)
    for transform, values in zip(basis, factor.slope_variables, strict=True):
        residuals = transform.compute_residuals(values, blocks[: transform.projections.shape[1]])
        limits = np.where(transform.scales, np.inf, _ROW_TOLERANCE_FACTOR * transform.tolerances)
        is_inestimable |= np.abs(residuals) > levels.expand_to_rows(limits)
    return is_inestimable


def to_original_scale(basis: SlopeBasis, effects: Sequence[FloatArray]) -> FloatArray:
    """Convert one factor's ``effects`` in ``basis`` to its intercepts, if any, and slopes.

    The result has shape (column_count, level_count), with NaN for aliased slopes.
    """
    result = np.array(effects)
    for transform in reversed(basis):
        index = transform.projections.shape[1]
        slopes = result[index] * transform.scales
        result[:index] -= slopes * transform.projections.sum(axis=0)
        result[index] = np.where(transform.scales, slopes, np.nan)
    return result


def count_level_ranks(factor: FactorColumns, basis: SlopeBasis) -> FloatArray:
    """Count the linearly independent columns of each level of ``factor``."""
    ranks = np.full(factor.levels.size, float(factor.has_intercept))
    for transform in basis:
        ranks += transform.scales > 0
    return ranks


def find_saturated_rows(
    factors: Sequence[FactorColumns], counts: Sequence[FloatArray]
) -> BoolArray | None:
    """Return a mask of the rows in levels that their own parameters fit exactly, or None.

    Without slopes these are the singletons. Removing them can saturate other levels, so it is
    repeated. ``counts`` holds the observations per level; a row that represents several is never
    dropped, because its level has more observations than distinct rows.
    """
    with_intercept = [k for k, factor in enumerate(factors) if factor.has_intercept]
    is_dropped = find_singleton_rows(
        [factors[k].levels for k in with_intercept], [counts[k] for k in with_intercept]
    )
    if not any(factor.slope_variables for factor in factors):
        return is_dropped
    if is_dropped is None:
        is_dropped = np.zeros(len(factors[0].levels.codes), dtype=bool)
    counts = [count.copy() for count in counts]
    new_rows = np.flatnonzero(is_dropped)
    while True:
        for factor, count in zip(factors, counts, strict=True):
            count -= factor.levels.take_rows(new_rows).sum_by_level()
        masks = [
            _find_saturated_levels(factor, count, is_dropped).take(factor.levels.codes)
            for factor, count in zip(factors, counts, strict=True)
            if ((count > 0) & (count <= factor.column_count)).any()
        ]
        new_rows = np.flatnonzero(np.any(masks, axis=0) & ~is_dropped)
        if not len(new_rows):
            return is_dropped if is_dropped.any() else None
        is_dropped[new_rows] = True


def _find_saturated_levels(
    factor: FactorColumns, counts: FloatArray, is_dropped: BoolArray
) -> BoolArray:
    """Return a mask of the levels whose remaining observations, ``counts``, equal their rank."""
    rows = np.flatnonzero((counts <= factor.column_count).take(factor.levels.codes) & ~is_dropped)
    subset = factor._replace(
        levels=factor.levels.take_rows(rows),
        slope_variables=[values[rows] for values in factor.slope_variables],
    )
    basis, _ = fit_slope_basis(subset, None, np.maximum(subset.levels.sum_by_level(), 1))
    return counts <= count_level_ranks(subset, basis)
