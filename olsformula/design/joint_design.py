"""The design of ``[X Z y]``: a model's regressors, its excluded instruments and its response."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from olsformula.array_types import FloatArray
from olsformula.data.columns import Factor, Variable
from olsformula.data.schema import infer_schema
from olsformula.design.design_info import DesignInfo, VariableEncoding, build_design_from_levels
from olsformula.design.model_frame import ModelFrame
from olsformula.design.model_spec import ModelSpec
from olsformula.design.sample import RowCounts
from olsformula.formula.terms import Formula
from olsformula.formula.update import build_first_stage_formula
from olsformula.linalg.model_matrix import CategoricalBlock, ModelMatrix, NumericColumn
from olsformula.transforms.state import SCHEMA_KEY, StateKey, States


def select_first_stage_values[T](formula: Formula, values: Sequence[T]) -> list[T]:
    """Select the first stage's ``values``, which are parallel to ``formula.fit_variables``."""
    by_variable = dict(zip(formula.fit_variables, values, strict=True))
    return [by_variable[node] for node in build_first_stage_formula(formula).variables]


@dataclass(frozen=True)
class JointDesign(DesignInfo):
    """A design whose matrices also have the instruments. ``column_names`` are those of X.

    ``instrument_encodings`` is parallel to ``formula.instrument_variables``.
    """

    instrument_encodings: Sequence[VariableEncoding] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.formula, self.encodings, self.states, self.absorption
        return JointDesign, (*arguments, self.instrument_encodings)

    @cached_property
    def first_stage(self) -> DesignInfo:
        """The design of the controls and the instruments, without the absorbed effects."""
        encodings = [*self.encodings, *self.instrument_encodings]
        return DesignInfo(
            build_first_stage_formula(self.formula),
            select_first_stage_values(self.formula, encodings),
            self.states,
        )

    @cached_property
    def joint_names(self) -> list[str]:
        """The names of the columns of ``[X Z]``."""
        return list(dict.fromkeys([*self.column_names, *self.first_stage.column_names]))

    @cached_property
    def first_stage_columns(self) -> list[int]:
        """For each column of `first_stage`, its index in ``[X Z]``."""
        indices = {name: k for k, name in enumerate(self.joint_names)}
        return [indices[name] for name in self.first_stage.column_names]

    @property
    def control_columns(self) -> list[int]:
        """The columns of X that are their own instruments, including any intercept."""
        return sorted(k for k in self.first_stage_columns if k < len(self.column_names))

    @property
    def endogenous_columns(self) -> list[int]:
        """The indices of the regressor columns that are not in the first stage."""
        return sorted(set(range(len(self.column_names))) - set(self.first_stage_columns))

    @property
    def instrument_columns(self) -> list[int]:
        """The indices of the excluded instruments, which follow the regressors."""
        return list(range(len(self.column_names), len(self.joint_names)))

    def to_first_stage_frame(self, frame: ModelFrame) -> ModelFrame:
        """Return ``frame`` with the variables of `first_stage`, and no response or offset."""
        variables = select_first_stage_values(self.formula, frame.fit_variables)
        return replace(
            frame, variables=variables, instrument_variables=(), response=None, offset=None
        )

    @cached_property
    def joint_numeric_columns(self) -> list[NumericColumn]:
        """The numeric columns of ``[X Z]``. The inputs of `first_stage` follow those of X."""
        targets, offset = self.first_stage_columns, count_numeric_inputs(self)
        return self.numeric_columns + [
            NumericColumn(targets[column], tuple(offset + k for k in indices))
            for column, indices in self.first_stage.numeric_columns
            if targets[column] >= len(self.column_names)
        ]

    @cached_property
    def joint_categorical_blocks(self) -> list[CategoricalBlock]:
        """The categorical blocks of ``[X Z]``."""
        targets, offset = np.array(self.first_stage_columns), count_numeric_inputs(self)
        return self.categorical_blocks + [
            block._replace(
                columns=targets[block.columns],
                numeric_indices=tuple(offset + k for k in block.numeric_indices),
                factor_indices=tuple(len(self.codings) + k for k in block.factor_indices),
            )
            for block in self.first_stage.categorical_blocks
            if targets[block.columns[0]] >= len(self.column_names)
        ]

    def build_columns(self, frame: ModelFrame, column_centers: FloatArray | None) -> ModelMatrix:
        matrix = super().build_columns(frame, None)
        first_stage = self.first_stage.build_columns(self.to_first_stage_frame(frame), None)
        offset, start = count_numeric_inputs(self), len(self.joint_names)
        inputs = [*matrix.numeric_variables[:offset], *first_stage.numeric_variables]
        responses = matrix.numeric_variables[offset:]
        response_columns = (
            NumericColumn(start + k, (len(inputs) + k,)) for k in range(len(responses))
        )
        column_count = start + len(responses)
        centers = np.zeros(column_count) if column_centers is None else column_centers
        return replace(
            matrix,
            numeric_columns=[*self.joint_numeric_columns, *response_columns],
            categorical_blocks=self.joint_categorical_blocks,
            column_centers=centers[:column_count].tolist(),
            numeric_variables=[*inputs, *responses],
            codes=[*matrix.codes, *first_stage.codes],
            level_counts=[*matrix.level_counts, *first_stage.level_counts],
            instrument_count=len(self.instrument_columns),
        )


def count_numeric_inputs(design: DesignInfo) -> int:
    """Count the arrays that the numeric variables of ``design`` give to a model matrix."""
    return sum(len(encoding) for encoding in design.encodings if isinstance(encoding, tuple))


def build_design_info(spec: ModelSpec, frame: ModelFrame, states: States) -> DesignInfo:
    """Build the design to factorize for the used rows of ``frame``, dropping unobserved levels."""
    variables = frame.fit_variables
    levels = [
        v.find_observed_levels(frame.row_indices) if isinstance(v, Factor) else ()
        for v in variables
    ]
    states = states | {SCHEMA_KEY: infer_schema(frame.data.columns)}
    return build_fit_design(spec, variables, levels, states, frame.counts)


def build_fit_design(
    spec: ModelSpec,
    variables: Sequence[Variable],
    levels: Sequence[tuple[Any, ...]],
    states: Mapping[StateKey, Any],
    counts: RowCounts,
) -> DesignInfo:
    """Build the design to factorize, which is a `JointDesign` if ``spec`` has instruments.

    ``variables`` and their ``levels`` are parallel to ``spec.formula.fit_variables``.
    """
    formula = spec.formula
    if not formula.instrument_part:
        return build_design_from_levels(spec, variables, levels, states, counts)
    first_stage_formula = build_first_stage_formula(formula)
    first_stage_variables = select_first_stage_values(formula, variables)
    factor_labels = {
        node.label
        for node, value in zip(first_stage_formula.variables, first_stage_variables, strict=True)
        if isinstance(value, Factor)
    }
    first_stage = build_design_from_levels(
        _restrict_contrasts(spec, factor_labels)._replace(formula=first_stage_formula),
        first_stage_variables,
        select_first_stage_values(formula, levels),
        states,
        counts,
    )
    excluded_labels = factor_labels & {node.label for node in formula.instrument_variables}
    spec = _restrict_contrasts(spec, spec.options.contrasts.keys() - excluded_labels)
    count = len(formula.variables)
    design = build_design_from_levels(spec, variables[:count], levels[:count], states, counts)
    encodings = dict(zip(first_stage_formula.variables, first_stage.encodings, strict=True))
    instrument_encodings = [encodings[node] for node in formula.instrument_variables]
    return JointDesign(formula, design.encodings, states, None, instrument_encodings)


def _restrict_contrasts(spec: ModelSpec, labels: set[str]) -> ModelSpec:
    """Return ``spec`` with only the contrasts of the factors ``labels``."""
    contrasts = {name: value for name, value in spec.options.contrasts.items() if name in labels}
    return spec._replace(options=replace(spec.options, contrasts=contrasts))
