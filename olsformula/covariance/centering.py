"""A fit with its interacted numeric variables centered, for robust covariance sums.

In ``y ~ t * g``, the column ``t:g`` is nearly a multiple of the dummy if t is far from zero, as
years and timestamps are. Each row of Q is then a small difference of large products. Centering t
leaves Q unchanged and avoids the cancellation.
"""

import operator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from olsformula.array_types import FloatArray
from olsformula.design.design_info import SINGLE_COLUMN, factorize_rows
from olsformula.design.model_frame import ModelFrame
from olsformula.estimation.estimates import LinearCombinations
from olsformula.estimation.solution import RegressionSolution
from olsformula.linalg.least_squares import solve_least_squares
from olsformula.linalg.model_matrix import ModelMatrix

_MAX_UNCENTERED_SQRT_VIF = 50
_SAME_SPAN_TOLERANCE = 1e-4  # relative, in each column's distance from those before it


@dataclass(frozen=True)
class _CenteredRegression(RegressionSolution):
    """A regression on centered variables that reports the original coefficients."""

    variable_centers: dict[int, float]  # by variable index
    original_coefficients: LinearCombinations

    @property
    def coefficients(self) -> LinearCombinations:
        return self.original_coefficients

    def build_matrix(self, frame: ModelFrame) -> ModelMatrix:
        return super().build_matrix(_subtract_centers(self.variable_centers, frame))


def center_interactions(fit: RegressionSolution) -> RegressionSolution:
    """Return a centered fit with the same Q'y and residuals, or ``fit`` if none is needed."""
    max_sqrt_vif = fit.solution.sqrt_vif.max(initial=0.0)
    if (
        max_sqrt_vif < _MAX_UNCENTERED_SQRT_VIF
        or fit.counts.absorbed_rank
        or not (variable_indices := _find_centerable_variables(fit))
    ):
        return fit
    means: FloatArray = fit.reduce_rows(
        partial(_sum_variables, variable_indices), operator.add, "A robust covariance"
    )
    centers = dict(zip(variable_indices, (means[1:] / means[0]).tolist(), strict=True))
    r_factor = factorize_rows(
        fit.design,
        fit.require_rows("A robust covariance"),
        transform_frame=partial(_subtract_centers, centers),
    )
    original, solution = fit.solution, solve_least_squares(r_factor)
    columns = original.independent_columns
    if not (np.array_equal(solution.independent_columns, columns) and solution.residual_norm):
        return fit
    ratios = original.r_inverse[columns].diagonal() / solution.r_inverse[columns].diagonal()
    if np.abs(np.abs(ratios) - 1).max() > _SAME_SPAN_TOLERANCE:
        return fit
    r_inverse = solution.r_inverse * np.sign(ratios)
    solution = replace(solution, r_inverse=r_inverse, residual_norm=original.residual_norm)
    return _CenteredRegression(
        fit.spec, fit.design, solution, fit.counts, fit.rows, centers, fit.coefficients
    )


def _find_centerable_variables(fit: RegressionSolution) -> list[int]:
    """Return the interacted numeric variables whose lower-order terms are all present."""
    formula = fit.design.formula
    terms = {frozenset(), *map(frozenset, formula.terms)}
    return [
        v
        for v, encoding in enumerate(fit.design.encodings)
        if encoding == SINGLE_COLUMN
        and any(v in term and len(term) > 1 for term in terms)
        and all(term - {v} in terms for term in terms)
    ]


def _sum_variables(
    variable_indices: list[int], fit: RegressionSolution, frame: ModelFrame
) -> FloatArray:
    """Return the row count of ``frame``, followed by the sums of ``variable_indices``."""
    columns = [
        frame.take_used_rows(np.asarray(frame.variables[v])).sum(dtype=float)
        for v in variable_indices
    ]
    return np.array([frame.row_count, *columns])


def _subtract_centers(centers: dict[int, float], frame: ModelFrame) -> ModelFrame:
    """Return ``frame`` with ``centers`` subtracted from the variables that key them."""
    variables = list(frame.variables)
    for v, center in centers.items():
        variables[v] = np.subtract(np.asarray(variables[v]), center, dtype=float)
    return replace(frame, variables=variables)
