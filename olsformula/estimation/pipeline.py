"""The fitting pipeline: spec, sample, design, row transform, factorize, solve, covariance."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from olsformula.array_types import FloatArray
from olsformula.data.columns import Column, is_finite
from olsformula.data.dataset import Dataset
from olsformula.data.shared_columns import cache_verification
from olsformula.data.stream import StreamedData
from olsformula.design.design_info import DesignInfo, factorize_rows
from olsformula.design.evaluation import build_fit_frame
from olsformula.design.indicator_levels import drop_unused_indicator_levels
from olsformula.design.joint_design import JointDesign, build_design_info
from olsformula.design.model_frame import ModelFrame, RowSource
from olsformula.design.model_spec import FitOptions, ModelSpec, RequiredVariables, resolve_spec
from olsformula.design.sample import RowCounts, check_nonempty_sample
from olsformula.estimation.cohort_validation import check_unit_cohorts
from olsformula.estimation.cohort_weights import attach_cohort_weights
from olsformula.estimation.covariance_interface import resolve_cov_type
from olsformula.estimation.fit_warnings import collect_fit_warnings
from olsformula.estimation.panel import Panel, absorb_fixed_effects, build_frame_panel
from olsformula.estimation.result import FitResult
from olsformula.estimation.solution import RegressionSolution
from olsformula.estimation.streaming import read_stream
from olsformula.estimation.two_stage import JointFactor, TwoStageSolution, solve_two_stage
from olsformula.exceptions import DataError, FormulaError
from olsformula.formula.syntax import Call
from olsformula.formula.terms import check_absorbed_overlap
from olsformula.linalg.least_squares import ColumnErrors, LeastSquaresSolution, solve_least_squares
from olsformula.linalg.model_matrix import CategoricalBlock, NumericColumn
from olsformula.linalg.r_factor import RFactor
from olsformula.linalg.refinement import (
    RefinementResidual,
    compute_refinement_residual,
    is_refinement_needed,
    refine_solution,
)
from olsformula.parallel import limit_blas_threads_for
from olsformula.transforms.interpreter import find_names
from olsformula.transforms.state import TransformState

_MULTIPLE_RESPONSES_MESSAGE = (
    "fit takes one response. For several, use fit_each with cbind(y1, y2) ~ x."
)
_OUT_OF_MEMORY_MESSAGE = (
    "This fit needs more memory than is available. Use fewer terms, absorb a factor of many levels "
    "as in 'y ~ x | id', or pass the rows as a stream of smaller chunks."
)


class LeastSquaresProblem(NamedTuple):
    """A model's design and rows, which each stage of the pipeline returns with more filled in."""

    spec: ModelSpec
    design: DesignInfo
    rows: RowSource
    input_columns: Mapping[str, Column]  # only their types are used
    panel: Panel | None = None  # the absorbed factors
    r_factor: RFactor | None = None
    column_errors: ColumnErrors | None = None  # None if only the QR decomposition adds error


def fit_model(
    formula: str,
    data: Dataset | StreamedData,
    options: FitOptions,
    required_variables: RequiredVariables = (),
) -> FitResult:
    """Resolve ``formula`` and ``options`` against ``data``, and fit the model."""
    spec = resolve_spec(formula, options, data, data.list_columns, required_variables)
    check_absorbed_overlap(spec.formula)
    response = spec.formula.response
    if isinstance(response, Call) and response.function == "cbind" and len(response.arguments) > 1:
        raise FormulaError(_MULTIPLE_RESPONSES_MESSAGE)
    return fit_spec(spec, data)


@cache_verification
def fit_spec(spec: ModelSpec, data: Dataset | StreamedData) -> FitResult:
    """Fit the resolved ``spec`` to ``data``, reporting `MemoryError` as `DataError`."""
    resolve_cov_type(spec.options)  # validate the options before reading any row
    try:
        problem = build_problem(spec, data)
        row_count = frame.row_count if (frame := problem.rows.frame) else 0
        # Keeps the result bitwise independent of the BLAS thread count.
        with limit_blas_threads_for(row_count * (len(problem.design.column_names) + 1)):
            return solve_problem(factorize_problem(problem))
    except MemoryError:  # the design's size check ignores clusters and chunks
        raise DataError(_OUT_OF_MEMORY_MESSAGE) from None


def build_problem(spec: ModelSpec, data: Dataset | StreamedData) -> LeastSquaresProblem:
    """Select the sample of ``spec`` from ``data``, and build its design."""
    if isinstance(data, StreamedData):
        design, rows, panel, r_factor = read_stream(spec, data)
        return LeastSquaresProblem(spec, design, rows, rows.data.empty_columns, panel, r_factor)
    state = TransformState()
    data = data.share_columns(spec.columns).select_columns(spec.columns, spec.grouping_columns)
    frame = build_fit_frame(spec, data, state)
    check_nonempty_sample(frame.counts)
    frame, panel = build_frame_panel(spec, frame)
    frame, states = drop_unused_indicator_levels(spec, frame, state.states)
    design = build_design_info(spec, frame, states)
    return LeastSquaresProblem(spec, design, frame, frame.data.columns, panel)


def factorize_problem(problem: LeastSquaresProblem) -> LeastSquaresProblem:
    """Fit the row transform of ``problem``, and compute the R factor of the transformed rows."""
    spec, design, rows, columns, panel, r_factor, errors = problem
    if panel:  # the iteration factorizes in each round, to test its convergence
        design, r_factor, errors = absorb_fixed_effects(spec, design, rows, panel)
    r_factor = factorize_rows(design, rows, r_factor)
    return LeastSquaresProblem(spec, design, rows, columns, panel, r_factor, errors)


def solve_problem(problem: LeastSquaresProblem) -> FitResult:
    """Solve the factorized ``problem``, which has one response, and estimate its covariance."""
    design, rows, r_factor = problem.design, problem.rows, problem.r_factor
    assert r_factor is not None
    if r_factor.roles.response_count > 1:
        raise FormulaError(_MULTIPLE_RESPONSES_MESSAGE)
    if not is_finite(r_factor.r):
        raise DataError("The model's columns overflow float64. Rescale the largest variables.")
    input_epsilon = compute_input_epsilon(design, problem.input_columns)
    solution: LeastSquaresSolution
    if isinstance(design, JointDesign):
        joint = JointFactor.from_r_factor(r_factor, input_epsilon, problem.column_errors)
        design, solution = solve_two_stage(design, joint)
    else:
        solution = solve_least_squares(r_factor, input_epsilon, problem.column_errors)
    check_unit_cohorts(design, rows, problem.spec.env)
    absorption = design.absorption
    counts = rows.counts._replace(absorbed_rank=absorption.rank) if absorption else rows.counts
    return fit_from_solution(problem.spec, design, rows, counts, solution)


def fit_from_solution(
    spec: ModelSpec,
    design: DesignInfo,
    rows: RowSource | None,
    counts: RowCounts,
    solution: LeastSquaresSolution,
) -> FitResult:
    """Refine ``solution`` if needed, then estimate its covariance and collect warnings."""
    is_refinable = not isinstance(solution, TwoStageSolution)
    if rows is not None and is_refinable and is_refinement_needed(solution):
        compute_residual = partial(_compute_frame_residual, design, solution)
        residual = rows.reduce(compute_residual, RefinementResidual.merge)
        solution = refine_solution(solution, residual)
    if rows is not None:
        design = attach_cohort_weights(design, rows, spec.env)
    regression = RegressionSolution(spec, design, solution, counts, rows)
    return FitResult.from_regression(regression, collect_fit_warnings(regression))


def _compute_frame_residual(
    design: DesignInfo, solution: LeastSquaresSolution, frame: ModelFrame
) -> RefinementResidual:
    """Compute the refinement residual of ``solution`` over the rows of ``frame``."""
    matrix = design.build_matrix(replace(frame, weights=None))
    return compute_refinement_residual(solution, matrix, frame.weights)


def compute_input_epsilon(design: DesignInfo, columns: Mapping[str, Column]) -> FloatArray | None:
    """Compute the relative error that float32 inputs add to each column of ``[X y]``.

    It is used to decide the rank. The response's entry is zero, so residuals are reported at any
    storage precision. An input that enters several products, as in ``x + I(x^2)``, is excluded: its
    errors perturb them all consistently, and so cannot hide a dependency.
    """
    epsilon_by_column = {
        name: float(np.finfo(column.dtype).eps)
        for name, column in columns.items()
        if isinstance(column, np.ndarray) and column.dtype.char in "ef"
    }
    if not epsilon_by_column:
        return None
    formula, column_count = design.formula, len(design.column_names)
    nodes = [
        node
        for node, encoding in zip(formula.variables, design.encodings, strict=True)
        if isinstance(encoding, tuple)
        for _ in encoding
    ]
    column_blocks: list[NumericColumn | CategoricalBlock] = [
        *design.numeric_columns,
        *design.categorical_blocks,
    ]
    inputs = {
        block.numeric_indices: {
            name.name for k in block.numeric_indices for name in find_names(nodes[k])
        }
        for block in column_blocks
    }
    use_counts = Counter(name for names in inputs.values() for name in names)
    input_epsilon = np.zeros(column_count + 1)
    for column_block in column_blocks:
        input_epsilon[column_block[0]] += sum(
            epsilon_by_column.get(name, 0.0)
            for name in inputs[column_block.numeric_indices]
            if use_counts[name] == 1
        )
    if not isinstance(design, JointDesign):
        return input_epsilon
    joint_epsilon = np.append(input_epsilon, np.zeros(len(design.instrument_columns)))
    first_stage_epsilon = compute_input_epsilon(design.first_stage, columns)
    assert first_stage_epsilon is not None
    joint_epsilon[design.first_stage_columns] = first_stage_epsilon[:-1]
    return joint_epsilon
