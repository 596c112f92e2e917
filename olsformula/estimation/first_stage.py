"""The first stages of a model with instruments, as ordinary fits that share its R factor."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from olsformula.data.stream import StreamedData
from olsformula.design.design_info import SINGLE_COLUMN
from olsformula.design.joint_design import JointDesign
from olsformula.design.model_frame import ModelFrame, RowSource
from olsformula.design.model_spec import ModelSpec, resolve_spec
from olsformula.design.sample import RowCounts
from olsformula.estimation.derived_regression import build_joint_design, get_instrumentation
from olsformula.estimation.instrument_tests import freeze_covariance_options
from olsformula.estimation.pipeline import fit_from_solution
from olsformula.estimation.response_moments import compute_total_norm
from olsformula.estimation.result import FitResult
from olsformula.estimation.update import replace_covariance
from olsformula.formula.parser import parse_expression
from olsformula.formula.syntax import quote_name
from olsformula.formula.update import build_first_stage_formula
from olsformula.transforms.interpreter import find_names


def fit_first_stages(fit: FitResult) -> dict[str, FitResult]:
    """Fit each endogenous column of ``fit`` to its controls and instruments, on the same rows."""
    if fit.saved_results and (saved_fits := fit.saved_results.first_stages):
        name = fit.covariance.name  # with_cov can make a loaded model classical
        return {
            key: saved if saved.covariance.name == name else replace_covariance(saved, name, {})
            for key, saved in saved_fits.items()
        }
    design, rows = build_joint_design(fit), fit.require_rows("first_stage")
    return {
        design.column_names[column]: _fit_first_stage(fit, design, rows, column)
        for column in get_instrumentation(fit).endogenous_columns
    }


def _fit_first_stage(
    fit: FitResult, joint_design: JointDesign, model_rows: RowSource, column: int
) -> FitResult:
    """Fit the first-stage regression of the endogenous ``column``."""
    spec, instrumentation = _build_spec(fit, column), get_instrumentation(fit)
    convert = partial(_to_first_stage_frame, joint_design, column)
    rows: RowSource = (
        convert(model_rows.frame)
        if model_rows.frame
        else _FirstStageRows(model_rows, fit.spec, spec, spec, convert)
    )
    regressors, absorption = joint_design.first_stage_columns, fit.design.absorption
    if absorption and (effects := instrumentation.fixed_effects):
        absorption = replace(
            absorption,
            fixed_effects=effects.select_columns([*regressors, column]),
            total_norm=compute_total_norm(rows),
        )
    design = replace(joint_design.first_stage, formula=spec.formula, absorption=absorption)
    solution = instrumentation.joint.solve_columns(regressors, column)
    return fit_from_solution(spec, design, rows, fit.counts, solution)


def _build_spec(fit: FitResult, column: int) -> ModelSpec:
    """Build the spec of the first stage of ``column``, which keeps the sample of ``fit``."""
    old, formula = fit.spec, fit.spec.formula
    first_stage = build_first_stage_formula(formula, _format_column(fit, column))
    labels = {node.label for node in first_stage.variables}
    options = replace(
        freeze_covariance_options(fit),
        offset=None,
        contrasts={name: c for name, c in old.options.contrasts.items() if name in labels},
        env=old.full_env,
    )
    removed = (name.name for node in formula.removed_variables for name in find_names(node))
    header = {*old.columns, *removed, fit.design.column_names[column]}
    assert formula.response is not None
    required: list[Any] = [formula.response, *formula.variables, *formula.offsets]
    if (offset := old.options.offset) is not None:
        required.append(parse_expression(quote_name(offset)) if isinstance(offset, str) else offset)
    # A refit, as by add1, must exclude the rows that these variables' missing values dropped.
    required = [n for n in required if fit.counts.n_dropped and n not in first_stage.variables]
    spec = resolve_spec(
        first_stage.text,
        options,
        header,
        lambda: formula.dot_columns,
        (*old.required_variables, *required),
    )
    return spec._replace(input_columns=old.input_columns, columns=old.columns)


def _format_column(fit: FitResult, column: int) -> str:
    """Format ``column`` as an expression or, if it has a factor or basis, as a quoted name."""
    design, formula = fit.design, fit.design.formula
    term = next(t for t, c in zip(formula.terms, design.term_columns, strict=True) if column in c)
    if any(design.encodings[v] != SINGLE_COLUMN for v in term):
        return quote_name(design.column_names[column])
    product = " * ".join(str(formula.variables[v]) for v in term)
    return product if len(term) == 1 else f"I({product})"


def _to_first_stage_frame(design: JointDesign, column: int, frame: ModelFrame) -> ModelFrame:
    """Convert ``frame`` to that of the first stage whose response is ``column``."""
    values = np.asarray(design.build_columns(frame, None).compute_column(column), dtype=float)
    return replace(design.to_first_stage_frame(frame), response=frame.scatter_to_input_rows(values))


@dataclass(frozen=True)
class _FirstStageRows:
    """A `RowSource` that converts each frame of a streamed model to that of a first stage."""

    model_rows: RowSource
    model_spec: ModelSpec
    converted_spec: ModelSpec  # of the frames that `convert` returns
    spec: ModelSpec  # it may have fewer variables
    convert: Callable[[ModelFrame], ModelFrame]
    frame = None

    @property
    def data(self) -> Any:
        return self.model_rows.data

    @property
    def counts(self) -> RowCounts:
        return self.model_rows.counts

    def reduce[T](self, summarize: Callable[[ModelFrame], T], merge: Callable[[T, T], T]) -> T:
        """Reduce the model's rows, converting each chunk to a first-stage frame."""
        variables = self.converted_spec.formula.variables
        indices = [variables.index(node) for node in self.spec.formula.variables]
        summarize_frame = partial(_summarize_converted, self.convert, indices, summarize)
        return self.model_rows.reduce(summarize_frame, merge)

    def apply_spec(self, old: ModelSpec, new: ModelSpec, data: StreamedData) -> _FirstStageRows:
        """Return the same rows for the first-stage spec ``new``."""
        spec = self.model_spec
        spec = spec._replace(
            options=replace(new.options, offset=spec.options.offset),
            columns=tuple(dict.fromkeys([*spec.columns, *new.columns])),
            required_variables=new.required_variables,
        )
        rows = self.model_rows.apply_spec(self.model_spec, spec, data)
        return replace(self, model_rows=rows, model_spec=spec, spec=new)

    def pad_to_input_rows(self, values: Any) -> Any:
        """Return ``values`` unchanged, since these rows are not padded."""
        return values

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as None, as the stream does."""
        return type(None), ()


def _summarize_converted[T](
    convert: Callable[[ModelFrame], ModelFrame],
    variable_indices: list[int],
    summarize: Callable[[ModelFrame], T],
    frame: ModelFrame,
) -> T:
    """Apply ``convert`` to ``frame``, select ``variable_indices``, then ``summarize``."""
    frame = convert(frame)
    return summarize(replace(frame, variables=[frame.variables[v] for v in variable_indices]))
