"""The regression of several responses on one design, over the rows where all are complete."""

from typing import NamedTuple

import numpy as np

from olsformula.array_types import FloatArray
from olsformula.data.dataset import Dataset
from olsformula.data.stream import StreamedData
from olsformula.design.model_spec import ModelSpec
from olsformula.estimation.pipeline import build_problem, compute_input_epsilon, factorize_problem
from olsformula.estimation.result import FitResult
from olsformula.estimation.solution import SPAN_TOLERANCE, RegressionSolution
from olsformula.exceptions import DataError
from olsformula.linalg.least_squares import ColumnErrors, solve_least_squares


class JointResponses(NamedTuple):
    """One fit per response, all with the same basis Q, and the root of the residual matrix."""

    fits: list[FitResult]  # without rows
    residual_root: FloatArray  # triangular T, where T'T holds the residuals' cross products


def fit_joint_responses(spec: ModelSpec, data: Dataset | StreamedData) -> JointResponses:
    """Fit the ``cbind()`` responses of ``spec`` from one R factor. Collinear ones raise."""
    problem = factorize_problem(build_problem(spec, data))
    design, r_factor, errors = problem.design, problem.r_factor, problem.column_errors
    assert r_factor is not None
    counts, roles = problem.rows.counts, r_factor.roles
    if design.absorption:
        counts = counts._replace(absorbed_rank=design.absorption.rank)
    input_epsilon, fits = compute_input_epsilon(design, problem.input_columns), []
    for index in range(roles.response_count):
        columns = [*range(roles.regressor_count), roles.responses.start + index]
        selected_errors = errors and ColumnErrors(*(norms[columns] for norms in errors))
        solution = solve_least_squares(
            r_factor.select_response(index), input_epsilon, selected_errors
        )
        regression = RegressionSolution(spec, design, solution, counts, None)
        fits.append(FitResult.from_regression(regression, ()))
    if fits[0].df_resid < len(fits):
        raise DataError(
            f"A multivariate test of {len(fits)} responses needs at least as many residual degrees "
            f"of freedom; got {fits[0].df_resid}. Use fewer responses or terms."
        )
    root = r_factor.compute_residual_root(fits[0].aliased)
    rounding_error = len(fits) * np.array([fit.response_rounding_error for fit in fits])
    norms = np.array([fit.residual_norm for fit in fits])
    is_dependent = (norms == 0) | (abs(root.diagonal()) <= SPAN_TOLERANCE * norms + rounding_error)
    if is_dependent.any():
        raise DataError(
            f"Response {is_dependent.argmax() + 1} of {spec.formula.response} is a linear function "
            "of the terms and the responses before it, so no multivariate test exists. Remove it."
        )
    return JointResponses(fits, root)
