"""The auxiliary regressions that test instruments, each under the covariance of the model."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from olsformula.array_types import FloatArray
from olsformula.design.model_spec import FitOptions
from olsformula.estimation.covariance_interface import COVARIANCE_ESTIMATORS, Covariance
from olsformula.estimation.derived_regression import (
    build_derived_regression,
    build_joint_design,
    compute_first_stage_residuals,
    get_instrumentation,
)
from olsformula.estimation.estimates import FTest, LinearCombinations
from olsformula.estimation.result import FitResult
from olsformula.estimation.solution import RegressionSolution
from olsformula.norms import compute_row_norms
from olsformula.parallel import limit_blas_threads_for

_UNCORRECTED_COV_TYPES = {"HC1": "HC0", "CR1": "CR0"}


class AndersonRubinMoments(NamedTuple):
    """The instruments' part of Q'(y - x b), and its covariance, as polynomials in t.

    They are in units of sigma, and ``b = center + scale * t``. Powers of t increase along axis 0.
    """

    center: float
    scale: float
    scores: FloatArray  # (2, instrument_count)
    covariances: FloatArray  # (3, instrument_count, instrument_count); NaN if not estimable
    df_denom: float


def freeze_covariance_options(fit: FitResult) -> FitOptions:
    """Return the options of ``fit``, with the number of lags that its covariance selected."""
    return replace(fit.spec.options, maxlags=getattr(fit.covariance, "maxlags", None))


def run_first_stage_tests(fit: FitResult) -> list[FTest]:
    """Test the instruments in the first stage of each endogenous column of ``fit``."""
    identity = _build_identity(fit)
    columns = get_instrumentation(fit).endogenous_columns
    return [_test_reduced_form(fit, identity[column]) for column in columns]


def run_wu_hausman_test(fit: FitResult) -> FTest:
    """Test the first stages' residuals when they are added to the least squares regression."""
    identity, column_count = _build_identity(fit), len(fit.design.column_names)
    residuals = compute_first_stage_residuals(fit)
    mapping = np.column_stack([identity[:, :column_count], residuals, identity[-1]])
    regression = _solve_regression(fit, [*range(column_count), *[-1] * residuals.shape[1]], mapping)
    added_count = np.count_nonzero(regression.solution.independent_columns >= column_count)
    return _estimate_covariance(fit, regression).compute_wald_test(
        regression, _select_last_directions(regression, int(added_count))
    )


def compute_overidentification_statistic(fit: FitResult) -> tuple[float, int]:
    """Compute Sargan's statistic, or Hansen's J under a robust covariance, and its df.

    Both test the residuals' coordinates along the instruments, apart from the fitted first stages.
    """
    instrumentation = get_instrumentation(fit)
    endogenous, count = instrumentation.endogenous_columns, len(instrumentation.instrument_columns)
    df = count - len(endogenous)
    if not (df and fit.sigma > 0):
        return math.nan, df
    regression = _regress_on_exogenous(fit, _build_residual_vector(fit))
    solution, r = regression.solution, instrumentation.joint.r_factor.r
    values, coordinates = _select_last_directions(regression, count)
    if not fit.covariance.is_robust:
        return fit.counts.nobs * (math.hypot(*values.tolist()) / fit.residual_norm) ** 2, df
    q = r[:, _list_exogenous_columns(fit)] @ (solution.r_inverse @ coordinates.T)
    complement = np.linalg.qr(q.T @ r[:, endogenous], mode="complete").Q[:, len(endogenous) :].T
    # The scores use the model's residuals, so this regression explains none of them.
    null_coefficients = np.zeros(len(solution.coefficients))
    null_coefficients[:1] = -solution.r_factor.response_center
    solution = replace(
        solution, centered_coefficients=null_coefficients, residual_norm=fit.residual_norm
    )
    regression = replace(regression, solution=solution)
    name = _UNCORRECTED_COV_TYPES.get(fit.covariance.name)
    combinations = LinearCombinations(complement @ values, complement @ coordinates)
    test = _estimate_covariance(fit, regression, name).compute_wald_test(regression, combinations)
    return df * test.F, df


def run_anderson_rubin_test(fit: FitResult, values: FloatArray) -> FTest:
    """Test that the endogenous coefficients of ``fit`` equal ``values``."""
    columns, response = get_instrumentation(fit).endogenous_columns, _build_residual_vector(fit)
    response[columns] = -values
    return _test_reduced_form(fit, response)


def compute_anderson_rubin_moments(fit: FitResult) -> AndersonRubinMoments:
    """Compute the moments of ``fit``, which has one endogenous column, from three regressions."""
    instrumentation = get_instrumentation(fit)
    (column,), count = instrumentation.endogenous_columns, len(instrumentation.instrument_columns)
    sigma = fit.sigma if fit.sigma > 0 else math.nan
    controls = build_joint_design(fit).control_columns
    scale = fit.residual_norm / instrumentation.joint.solve_columns(controls, column).residual_norm
    residual, slope = _build_residual_vector(fit), -scale * _build_identity(fit)[column]
    scores, covariances = [], []
    for response in (residual, slope, residual + slope):
        regression = _regress_on_exogenous(fit, response)
        covariance = _estimate_covariance(fit, regression)
        values, coordinates = combinations = _select_last_directions(regression, count)
        scores.append(values / sigma)
        covariances.append(covariance.compute_matrix(coordinates / sigma))
        if response is residual and math.isnan(
            covariance.compute_wald_test(regression, combinations).F
        ):
            covariances[0] *= math.nan
    constant, quadratic, total = covariances
    return AndersonRubinMoments(
        fit.solution.coefficients.item(column),
        scale,
        np.array(scores[:2]),
        np.array([constant, total - constant - quadratic, quadratic]),
        covariance.df,
    )


def _build_identity(fit: FitResult) -> FloatArray:
    """Build the identity matrix of ``[X Z y]``."""
    return np.eye(get_instrumentation(fit).joint.response_column + 1)


def _build_residual_vector(fit: FitResult) -> FloatArray:
    """Build the vector that maps ``[X Z y]`` to the residuals of ``fit``."""
    vector: FloatArray = _build_identity(fit)[-1].copy()
    vector[: len(fit.design.column_names)] = -fit.solution.coefficients
    return vector


def _list_exogenous_columns(fit: FitResult) -> list[int]:
    """List the joint design's indices of the controls and the excluded instruments."""
    design = build_joint_design(fit)
    return [*design.control_columns, *design.instrument_columns]


def _regress_on_exogenous(fit: FitResult, response: FloatArray) -> RegressionSolution:
    """Regress ``[X Z y] @ response`` on the controls and then the instruments."""
    columns = _list_exogenous_columns(fit)
    return _solve_regression(
        fit, columns, np.column_stack([_build_identity(fit)[:, columns], response])
    )


def _solve_regression(
    fit: FitResult, copied_columns: Sequence[int], mapping: FloatArray
) -> RegressionSolution:
    """Solve a regression on the combinations ``mapping`` of the joint columns."""
    with limit_blas_threads_for(mapping.size):
        solution = get_instrumentation(fit).joint.solve_combinations(mapping)
    return build_derived_regression(fit, copied_columns, mapping, solution)


def _test_reduced_form(fit: FitResult, response: FloatArray) -> FTest:
    """Test the instruments in the regression of ``[X Z y] @ response`` on all exogenous columns."""
    regression = _regress_on_exogenous(fit, response)
    count = len(get_instrumentation(fit).instrument_columns)
    combinations = _select_last_directions(regression, count)
    covariance = _estimate_covariance(fit, regression)
    is_related = compute_row_norms(combinations.values[None]) > regression.response_rounding_error
    if regression.sigma == 0 and is_related.item():  # as with perfect compliance
        return FTest(math.inf, count, covariance.df, 0.0)
    return covariance.compute_wald_test(regression, combinations)


def _select_last_directions(regression: RegressionSolution, count: int) -> LinearCombinations:
    """Select the last ``count`` entries of Q'y, with the signs of a positive diagonal in R."""
    solution, rank = regression.solution, regression.rank
    signs = np.sign(solution.r_inverse[solution.independent_columns].diagonal())
    coordinates = np.eye(count, rank, rank - count) * signs
    return LinearCombinations(coordinates @ solution.qty, coordinates)


def _estimate_covariance(
    fit: FitResult, regression: RegressionSolution, name: str | None = None
) -> Covariance:
    """Estimate the covariance ``name`` of ``regression``; by default, that of ``fit``."""
    name, spec = name or fit.covariance.name, fit.spec
    regression = replace(regression, spec=spec._replace(options=freeze_covariance_options(fit)))
    if fit.covariance.is_robust:
        fit.require_rows(f"A test of the instruments with {name} errors")
    return COVARIANCE_ESTIMATORS[name].from_regression(name, regression)
