"""Estimability in a model with aliased columns."""

import numpy as np
from scipy.linalg import null_space

from olsformula.array_types import BoolArray, FloatArray
from olsformula.estimation.estimates import LinearCombinations
from olsformula.estimation.solution import SPAN_TOLERANCE, RegressionSolution
from olsformula.linalg.least_squares import EPS
from olsformula.norms import compute_row_norms


def find_unidentified(fit: RegressionSolution) -> BoolArray:
    """Return a mask of coefficients that depend on setting an aliased coefficient to zero."""
    solution = fit.solution
    if not len(fit.aliased):
        return np.zeros(len(fit.design.column_names), dtype=bool)
    null_components = solution.null_probe.copy()
    null_components[0] -= solution.r_factor.regressor_centers @ solution.null_probe
    is_unidentified = ~solution.is_estimable(
        null_components, compute_row_norms(fit.coefficients.coordinates)
    )
    is_unidentified[fit.aliased] = False
    return is_unidentified


def label_unidentified(fit: RegressionSolution) -> list[str]:
    """Return the coefficient names, with a suffix on those that are not identified."""
    pairs = zip(fit.design.column_names, find_unidentified(fit).tolist(), strict=True)
    return [f"{name} (not identified)" if is_marked else name for name, is_marked in pairs]


def extract_testable_combinations(
    fit: RegressionSolution, contrasts: FloatArray
) -> LinearCombinations:
    """Return independent combinations that span the estimable part of ``contrasts``.

    ``contrasts`` applies to the centered columns.
    """
    solution = fit.solution
    norms = compute_row_norms(contrasts @ solution.r_inverse)
    contrasts = contrasts / np.where(norms > 0, norms, 1.0)[:, None]
    if len(fit.aliased):
        null_components = (
            contrasts[:, solution.aliased]
            - contrasts[:, solution.independent_columns] @ solution.alias_coefficients
        )
        rounding_error = solution.alias_rounding_error
        scaled_components = null_components / np.where(rounding_error > 0, rounding_error, EPS)
        null_components[solution.is_estimable(scaled_components, (norms > 0)[:, None] * 1.0)] = 0.0
        magnitudes = np.abs(null_components).max(axis=0)
        if magnitudes.any():
            constraints = null_components[:, magnitudes > 0] / magnitudes[magnitudes > 0]
            contrasts = null_space(constraints.T, SPAN_TOLERANCE).T @ contrasts
    if len(contrasts) and fit.rank:
        basis, magnitudes, _ = np.linalg.svd(contrasts @ solution.r_inverse, full_matrices=False)
        contrasts = basis[:, magnitudes > SPAN_TOLERANCE].T @ contrasts
    intercepts = contrasts[:, :1].sum(axis=1) * solution.r_factor.response_center
    return LinearCombinations(
        contrasts @ solution.centered_coefficients + intercepts, contrasts @ solution.r_inverse
    )
