"""Regressions among combinations of ``[X Z y]``, whose rows are generated for robust covariances.

The second stage of a model with instruments is one, and so is the regression of each of its tests.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from olsformula.array_types import FloatArray
from olsformula.design.design_info import DesignInfo
from olsformula.design.joint_design import JointDesign, count_numeric_inputs
from olsformula.design.model_frame import ModelFrame
from olsformula.estimation.solution import RegressionSolution
from olsformula.estimation.two_stage import Instrumentation
from olsformula.linalg.least_squares import LeastSquaresSolution
from olsformula.linalg.model_matrix import ModelMatrix, NumericColumn


class _DerivedDesign(DesignInfo):
    """A design whose matrix is ``[X Z y] @ mapping``, with the response in its last column.

    A regressor is a copy of a column of ``[X Z]``, or a combination that is computed for each frame
    as one more numeric input. So the design has a column layout, but no ``encodings``.
    """

    joint_design: JointDesign
    joint_centers: FloatArray
    input_count: int  # of the numeric inputs of [X Z]
    combinations: FloatArray  # the columns of `mapping` that are not copies, transposed

    def __init__(self, **attributes: Any) -> None:
        vars(self).update(attributes, encodings=())

    def __reduce__(self) -> tuple[Any, ...]:
        return _DerivedDesign, (), vars(self)

    def build_columns(self, frame: ModelFrame, column_centers: FloatArray | None) -> ModelMatrix:
        source = self.joint_design.build_columns(frame, self.joint_centers)
        numeric_columns, vectors = list(self.numeric_columns), self.combinations[:-1, :-1]
        if source.response_count:
            index = self.input_count + len(vectors)
            numeric_columns.append(NumericColumn(len(self.column_names), (index,)))
            vectors = self.combinations
        # Dense blocks give all combinations in one pass, but would expand each factor's dummies.
        products = (
            np.array([source.matvec(vector) for vector in vectors]).reshape(-1, frame.row_count)
            if source.categorical_blocks
            else source.multiply_dense(vectors)
        )
        products += (vectors @ np.array(source.column_centers))[:, None]
        column_count = len(self.column_names) + source.response_count
        centers = np.zeros(column_count) if column_centers is None else column_centers
        return replace(
            source,
            numeric_columns=numeric_columns,
            categorical_blocks=self.categorical_blocks,
            column_centers=centers[:column_count].tolist(),
            numeric_variables=[
                *source.numeric_variables[: self.input_count],
                *map(frame.scatter_to_input_rows, products),
            ],
            instrument_count=0,
        )


def get_instrumentation(fit: RegressionSolution) -> Instrumentation:
    """Return the instrumentation of ``fit``, which must have instruments."""
    assert fit.instrumentation is not None
    return fit.instrumentation


def build_joint_design(fit: RegressionSolution) -> JointDesign:
    """Rebuild the design of ``[X Z y]`` of ``fit``, without the absorbed effects."""
    design, encodings = fit.design, get_instrumentation(fit).encodings
    return JointDesign(design.formula, design.encodings, design.states, None, encodings)


def build_derived_regression(
    fit: RegressionSolution,
    copied_columns: Sequence[int],
    mapping: FloatArray,
    solution: LeastSquaresSolution,
) -> RegressionSolution:
    """Attach the rows of ``fit`` to ``solution``, a regression among ``[X Z y] @ mapping``.

    ``copied_columns`` has, for each regressor, the column of ``[X Z]`` that it equals, or -1. The
    copies must cover whole terms.
    """
    instrumentation, joint_design = get_instrumentation(fit), build_joint_design(fit)
    absorption = fit.design.absorption
    if absorption and (effects := instrumentation.fixed_effects):
        absorption = replace(absorption, fixed_effects=effects.combine_columns(mapping))
    is_second_stage = solution is fit.solution
    names = [joint_design.joint_names[k] if k >= 0 else "" for k in copied_columns]
    targets = {column: k for k, column in enumerate(copied_columns) if column >= 0}
    combined = [k for k, column in enumerate(copied_columns) if column < 0]
    input_count = count_numeric_inputs(joint_design) + count_numeric_inputs(
        joint_design.first_stage
    )
    numeric_columns = [NumericColumn(k, (index,)) for index, k in enumerate(combined, input_count)]
    numeric_columns += [
        NumericColumn(targets[column], indices)
        for column, indices in joint_design.joint_numeric_columns
        if column in targets
    ]
    categorical_blocks = [
        block._replace(columns=np.array([targets[column] for column in block.columns.tolist()]))
        for block in joint_design.joint_categorical_blocks
        if block.columns[0] in targets
    ]
    design = _DerivedDesign(
        formula=fit.design.formula,
        states=fit.design.states,
        absorption=absorption,
        column_names=fit.design.column_names if is_second_stage else names,
        term_columns=fit.design.term_columns if is_second_stage else [],
        numeric_columns=sorted(numeric_columns),
        categorical_blocks=categorical_blocks,
        joint_design=joint_design,
        joint_centers=instrumentation.joint.r_factor.column_centers,
        input_count=input_count,
        combinations=mapping[:, [*combined, -1]].T,
    )
    return RegressionSolution(fit.spec, design, solution, fit.counts, fit.rows)


def compute_first_stage_residuals(fit: RegressionSolution) -> FloatArray:
    """Compute the matrix that maps ``[X Z y]`` to the residuals of the first stages of ``fit``."""
    instrumentation = get_instrumentation(fit)
    centers = instrumentation.joint.r_factor.column_centers
    mapping = -instrumentation.projection
    mapping[instrumentation.endogenous_columns, range(mapping.shape[1])] = 1.0
    if fit.design.formula.has_intercept:
        mapping[0] -= centers @ mapping
    return mapping


def build_score_regression(fit: RegressionSolution) -> RegressionSolution:
    """Return the regression whose rows give the scores of ``fit``.

    That is the second stage if it has instruments, and otherwise ``fit`` itself.
    """
    if (instrumentation := fit.instrumentation) is None:
        return fit
    joint_design, response = build_joint_design(fit), instrumentation.joint.response_column
    columns = np.array([*range(len(fit.design.column_names)), response])
    mapping, endogenous = np.eye(response + 1)[:, columns], instrumentation.endogenous_columns
    residuals = compute_first_stage_residuals(fit)
    mapping[:, endogenous] -= residuals
    mapping[:, -1] -= residuals @ fit.solution.coefficients[endogenous]
    columns[joint_design.endogenous_columns] = -1
    return build_derived_regression(fit, columns[:-1].tolist(), mapping, fit.solution)
