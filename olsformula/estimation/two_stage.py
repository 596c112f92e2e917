"""Two-stage least squares from the R factor of ``[X Z y]``.

Let F be the projection of X on the controls and instruments, b the estimates and u = y - X b. As
F'u = 0, least squares of F b + u on F has the coefficients b and the residuals u. That regression
is the model's solution, so tests and covariances need no formulas of their own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from olsformula.array_types import FloatArray
from olsformula.design.design_info import DesignInfo, VariableEncoding
from olsformula.design.joint_design import JointDesign
from olsformula.exceptions import DataError, format_list
from olsformula.fixed_effects.absorption import FixedEffects
from olsformula.linalg.least_squares import (
    ColumnErrors,
    LeastSquaresSolution,
    estimate_rounding_errors,
    solve_with_rounding_error,
)
from olsformula.linalg.model_matrix import ColumnRoles
from olsformula.linalg.qr import compute_trapezoidal_r
from olsformula.linalg.r_factor import RFactor
from olsformula.norms import compute_row_norms


class JointFactor(NamedTuple):
    """The R factor of ``[X Z y]``, and the norm of each column's rounding error."""

    r_factor: RFactor
    rounding_error: FloatArray
    float64_rounding_error: FloatArray  # excludes the error of float32 inputs

    @classmethod
    def from_r_factor(
        cls, r_factor: RFactor, input_epsilon: FloatArray | None, errors: ColumnErrors | None
    ) -> JointFactor:
        """Estimate the rounding errors of ``r_factor``, as `solve_least_squares` does."""
        norms = compute_row_norms(r_factor.r.T)
        total, float64_error = estimate_rounding_errors(r_factor, norms, input_epsilon, errors)
        return cls(r_factor, total, total if float64_error is None else float64_error)

    @property
    def response_column(self) -> int:
        """The index of the response column in the joint R factor."""
        return int(self.r_factor.roles.responses.start)

    def solve_columns(self, regressors: Sequence[int], response: int) -> LeastSquaresSolution:
        """Regress the column ``response`` on ``regressors``, which start with any intercept."""
        return self.solve_rotated(self.r_factor.r, [*regressors, response])

    def solve_rotated(self, r: FloatArray, columns: Sequence[int]) -> LeastSquaresSolution:
        """Regress the last of ``columns`` of ``r`` on the others. ``r`` replaces the R factor."""
        indices = list(columns)
        return self._solve_dense(
            r[:, indices],
            self.r_factor.column_centers[indices],
            self.rounding_error[indices],
            self.float64_rounding_error[indices],
        )

    def solve_combinations(self, mapping: FloatArray) -> LeastSquaresSolution:
        """Regress the last column of ``[X Z y] @ mapping`` on the others."""
        magnitudes = np.abs(mapping)
        return self._solve_dense(
            self.r_factor.r @ mapping,
            self.r_factor.column_centers @ mapping,
            self.rounding_error @ magnitudes,
            self.float64_rounding_error @ magnitudes,
        )

    def _solve_dense(
        self, columns: FloatArray, centers: FloatArray, *errors: FloatArray
    ) -> LeastSquaresSolution:
        """Solve least squares on ``columns``, the last of which is the response."""
        roles = ColumnRoles(len(centers) - 1)
        r_factor = RFactor(compute_trapezoidal_r(columns), centers, self.r_factor.row_count, roles)
        return solve_with_rounding_error(r_factor, *errors)

    def find_independent(self, columns: Sequence[int]) -> list[int]:
        """Find those of ``columns`` that the earlier ones do not span."""
        solution = self.solve_columns(columns, self.response_column)
        return [columns[k] for k in solution.independent_columns]


class Instrumentation(NamedTuple):
    """What a model keeps of its first stage. Column indices refer to ``[X Z y]``."""

    joint: JointFactor
    endogenous_columns: list[int]  # those that are not aliased
    instrument_columns: list[int]  # those that the controls and earlier instruments do not span
    # Maps the centered [X Z y] to the centered projection of each of `endogenous_columns`.
    projection: FloatArray
    total_norm: float  # of the response, after the intercept or the absorbed effects
    encodings: Sequence[VariableEncoding]  # parallel to Formula.instrument_variables
    fixed_effects: FixedEffects | None  # of each column of [X Z y]


@dataclass(frozen=True)
class TwoStageSolution(LeastSquaresSolution):
    """The regression of F b + u on F. Its ``r_factor`` and ``qty`` refer to F, not to X."""

    instrumentation: Instrumentation

    @classmethod
    def from_second_stage(
        cls, solution: LeastSquaresSolution, instrumentation: Instrumentation
    ) -> TwoStageSolution:
        """Copy the fields of the second-stage ``solution``, and add ``instrumentation``."""
        values = {field.name: getattr(solution, field.name) for field in fields(solution)}
        return cls(**values, instrumentation=instrumentation)


def solve_two_stage(design: JointDesign, joint: JointFactor) -> tuple[DesignInfo, TwoStageSolution]:
    """Solve the model, and return it with the design of ``[X y]``.

    Raises `DataError` if the instruments do not identify the coefficients.
    """
    controls, response = design.control_columns, joint.response_column
    exogenous = joint.find_independent([*controls, *design.instrument_columns])
    regressors = joint.find_independent([*controls, *design.endogenous_columns])
    instruments = sorted(set(exogenous) - set(controls))
    endogenous = sorted(set(regressors) - set(controls))
    _check_identification(design, joint, instruments, endogenous)

    # In this rotation, the leading rows span the exogenous columns.
    order = [*exogenous, *np.delete(np.arange(response + 1), exogenous).tolist()]
    rotated = compute_trapezoidal_r(joint.r_factor.r[:, order])[:, np.argsort(order)]
    projected = rotated.copy()
    projected[len(exogenous) :] = 0.0
    columns = [*range(len(design.column_names)), response]
    estimates = joint.solve_rotated(projected, columns)
    if set(estimates.independent_columns.tolist()) != set(regressors):
        raise _make_rank_error(design, sorted(set(regressors) & set(estimates.aliased.tolist())))
    unexplained = rotated[len(exogenous) :]
    projected[len(exogenous) :, response] = (
        unexplained[:, response] - unexplained[:, columns[:-1]] @ estimates.centered_coefficients
    )
    solution = joint.solve_rotated(projected, columns)

    projection = np.zeros((response + 1, len(endogenous)))
    leading_rows = rotated[: len(exogenous)]
    projection[exogenous] = np.linalg.solve(leading_rows[:, exogenous], leading_rows[:, endogenous])
    total_norm = math.hypot(*rotated[design.formula.is_centered :, response].tolist())
    absorption, effects = design.absorption, None
    if absorption and (effects := absorption.fixed_effects):
        absorption = replace(absorption, fixed_effects=effects.select_columns(columns))
    instrumentation = Instrumentation(
        joint, endogenous, instruments, projection, total_norm, design.instrument_encodings, effects
    )
    return (
        DesignInfo(design.formula, design.encodings, design.states, absorption),
        TwoStageSolution.from_second_stage(solution, instrumentation),
    )


def _check_identification(
    design: JointDesign, joint: JointFactor, instruments: list[int], endogenous: list[int]
) -> None:
    """Raise unless the independent ``instruments`` suffice for the independent ``endogenous``."""
    names, controls, first_stage = design.joint_names, design.control_columns, design.first_stage
    spanned_labels = []
    for label, indices in zip(
        first_stage.formula.term_labels, first_stage.term_columns, strict=True
    ):
        columns = [design.first_stage_columns[k] for k in indices]
        is_unused = set(columns).isdisjoint([*controls, *instruments])
        if is_unused and set(columns).isdisjoint(joint.find_independent([*controls, *columns])):
            spanned_labels.append(label)
    if spanned_labels:
        noun = "instrument" if len(spanned_labels) == 1 else "instruments"
        raise DataError(
            f"{_describe_controls(design)} leave no variation in the {noun} "
            f"{format_list(spanned_labels)}. An instrument must vary apart from them: remove it, "
            "or remove the controls or absorbed factors that determine it."
        )
    if not endogenous:
        raise DataError(
            f"{_describe_controls(design)} leave no variation in the endogenous "
            f"{format_list([names[k] for k in design.endogenous_columns])}, so there is nothing "
            "to instrument. Remove the controls or absorbed factors that determine it."
        )
    if len(instruments) < len(endogenous):
        redundant_names = [names[k] for k in design.instrument_columns if k not in instruments]
        redundancy = f" The other columns span {format_list(redundant_names)}."
        raise DataError(
            f"There are too few instruments: {len(endogenous)} endogenous regressors "
            f"({format_list([names[k] for k in endogenous])}) need at least as many; got "
            f"{len(instruments)} ({format_list([names[k] for k in instruments])})."
            f"{redundancy * bool(redundant_names)} Add instruments after the second '~'."
        )


def _describe_controls(design: JointDesign) -> str:
    """Name the controls and absorbed effects of ``design``, for an error message."""
    labels = design.formula.absorbed_labels
    return "The controls" + f" and the effects of {' and '.join(labels)}" * bool(labels)


def _make_rank_error(design: JointDesign, aliased: list[int]) -> DataError:
    """Build the error for columns that are ``aliased`` in the second stage only."""
    names = design.joint_names
    return DataError(
        f"The instruments {format_list([names[k] for k in design.instrument_columns])} do not "
        f"identify the coefficient of {format_list([names[k] for k in aliased])}: in the first "
        "stage, they explain nothing of it that the other regressors do not. Add an instrument "
        "that is related to it, or remove a redundant term."
    )
