"""Deserialization of a fit from saved fields. Malformed fields raise built-in errors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from olsformula.data.columns import OMITTED_VALUE, freeze_constant
from olsformula.data.combinations import parse_combination
from olsformula.design.design_info import LEVEL_CONSTANTS, DesignInfo, VariableEncoding
from olsformula.design.model_spec import ModelSpec
from olsformula.estimation.result import FitResult, SavedResults
from olsformula.estimation.two_stage import TwoStageSolution
from olsformula.exceptions import OlsFormulaError, format_list
from olsformula.formula.parser import parse_expression
from olsformula.formula.terms import expand_formula
from olsformula.linalg.least_squares import LeastSquaresSolution
from olsformula.linalg.model_matrix import ColumnRoles
from olsformula.linalg.r_factor import RFactor
from olsformula.norms import compute_row_norms
from olsformula.serialization import schema
from olsformula.serialization.instruments import decode_instrumentation, restore_instrument_tests
from olsformula.serialization.schema import to_array
from olsformula.serialization.sections import deserialize_predictors, restore_absorbed
from olsformula.serialization.version_1 import DayCountSemantics
from olsformula.transforms.contrasts import Coding, ContrastSpec, to_contrast_spec
from olsformula.transforms.state import SCHEMA_KEY, TIME_SEMANTICS

type JsonObject = Mapping[str, Any]


def deserialize_fit(model: JsonObject, env: Mapping[str, Any]) -> FitResult:
    """Rebuild a fit from the decoded fields `model` and the user's `env`."""
    design, test = _deserialize_design(model), model["overall_test"]
    counts = schema.decode_counts(model["counts"])
    solution = _deserialize_solution(model["estimates"], design, counts.nobs)
    saved = SavedResults(
        residual_summary=schema.decode_residual_statistics(model["residuals"]),
        overall_test=test and schema.decode_f_test(test),
        predictor_summary=deserialize_predictors(model["predictors"], design),
        response_mean=float(model["response_mean"]),
    )
    if design.formula.instrument_part:
        section = model["instruments"]
        encodings = list(map(_deserialize_variable, section["variables"]))
        instrumentation = decode_instrumentation(section["joint"], design, encodings, counts.nobs)
        solution = TwoStageSolution.from_second_stage(solution, instrumentation)
        first_stages = {k: deserialize_fit(v, env) for k, v in section["first_stages"] or ()}
        saved = restore_instrument_tests(saved, section["tests"])._replace(
            first_stages=first_stages
        )
    return FitResult(
        spec=_deserialize_spec(model, design, _restore_env(model, env)),
        design=design,
        solution=solution,
        counts=counts,
        rows=None,
        covariance=schema.decode_covariance(
            model["covariance"], len(design.column_names), solution.rank
        ),
        solution_warnings=schema.decode_warnings(model["warnings"]),
        saved_results=saved,
    )


def _deserialize_design(model: JsonObject) -> DesignInfo:
    """Rebuild the design from the saved ``model`` section."""
    formula = expand_formula(model["formula"], model["columns"]["dot"])
    states = schema.decode_states(model["states"])
    if model["times_as_days"]:
        states[TIME_SEMANTICS] = DayCountSemantics()
    if model["level_constants"]:
        states[LEVEL_CONSTANTS] = model["level_constants"]
    encodings = list(map(_deserialize_variable, model["variables"]))
    design = DesignInfo(formula, encodings, states | {SCHEMA_KEY: model["kinds"]})
    if tuple(design.column_names) != model["names"]:
        raise ValueError("the formula does not give the saved coefficients")
    if formula.absorbed_factors:
        rank = model["counts"]["absorbed_rank"]
        return restore_absorbed(design, model["absorbed"], model["estimates"]["aliased"], rank)
    return design


def _deserialize_variable(variable: JsonObject) -> VariableEncoding:
    """Rebuild the coding of a factor, or the column suffixes of a numeric ``variable``."""
    if "levels" not in variable:
        return tuple(variable["suffixes"])
    matrix = variable["matrix"]
    return Coding(
        levels=variable["levels"],
        kind=variable["contrast"],
        suffixes=variable["suffixes"],
        reference=variable["reference"],
        matrix=None if matrix is None else tuple(map(tuple, np.array(matrix).tolist())),
    )


def _restore_env(model: JsonObject, env: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `env` with the saved constants, which take precedence as the fit used them."""
    if absent_names := [name for name in model["needs_env"] if name not in env]:
        raise OlsFormulaError(
            f"the formula uses {format_list(absent_names)} from env, and a saved model holds no "
            f"code. Pass env={{{absent_names[0]!r}: ...}} as you did to fit."
        )
    supplied_values = {name: freeze_constant(env[name]) for name in model["needs_env"]}
    omitted = {name: freeze_constant(env.get(name, OMITTED_VALUE)) for name in model["omitted_env"]}
    return {**supplied_values, **omitted, **model["constants"]}


def _deserialize_spec(model: JsonObject, design: DesignInfo, env: dict[str, Any]) -> ModelSpec:
    """Rebuild the model spec from the saved ``model`` section."""
    options, columns = schema.decode_options(model["options"], env), model["columns"]
    cluster = tuple(parse_combination(key, columns["all"]) for key in options.cluster)
    contrasts = {
        name: contrast or _derive_contrast(design.codings[name])
        for name, contrast in options.contrasts.items()
    }
    return ModelSpec(
        formula=design.formula,
        options=replace(options, contrasts=contrasts, cluster=cluster),
        predictor_columns=columns["predictors"],
        input_columns=columns["inputs"],
        columns=columns["all"],
        env=env,
        required_variables=tuple(
            parse_expression(v) if isinstance(v, str) else v for v in columns["required"]
        ),
    )


def _derive_contrast(coding: Coding) -> Any:
    """Return a contrast that reproduces `coding`, in place of a matrix or patsy contrast."""
    if coding.reference is not None:
        return ContrastSpec("Treatment", coding.levels[coding.reference])
    return to_contrast_spec(coding)


def _deserialize_solution(
    fields: JsonObject, design: DesignInfo, nobs: int
) -> LeastSquaresSolution:
    """Rebuild the least-squares solution, recomputing the fields that are not saved."""
    column_count = len(design.column_names)
    independent_columns = np.delete(np.arange(column_count), list(fields["aliased"]))
    rank = len(independent_columns)
    r = np.asfortranarray(to_array(fields["r"], -1, column_count + 1))
    means = to_array(fields["means"], column_count + 1)
    coefficients = to_array(fields["coefficients"], column_count)
    covariance_root = np.zeros((column_count, rank), order="F")
    covariance_root[independent_columns] = to_array(fields["covariance_root"], rank, rank)
    centered, r_inverse = coefficients.copy(), covariance_root.copy(order="F")
    if design.formula.has_intercept:  # centering changes only the intercept
        centered[0] = (r[0, -1] - r[0, 1:-1] @ centered[1:]) / r[0, 0]
        r_inverse[0, 1:] = -(r[0, 1:-1] @ covariance_root[1:, 1:]) / r[0, 0]
    norms, residual_norm = compute_row_norms(r.T), float(fields["residual_norm"])
    term_magnitude = np.abs(centered) @ norms[:-1] + norms[-1]
    return LeastSquaresSolution(
        r_factor=RFactor(r, means, nobs, ColumnRoles(len(design.column_names))),
        independent_columns=independent_columns,
        centered_coefficients=centered,
        coefficients=coefficients,
        r_inverse=r_inverse,
        intercept_coordinates=covariance_root[0] if column_count else centered,
        qty=to_array(fields["effects"], rank),
        residual_norm=residual_norm,
        rounding_error=to_array(fields["rounding"], column_count + 1),
        float64_rounding_error=to_array(fields["float64_rounding"], column_count + 1),
        sqrt_vif=compute_row_norms(
            r_inverse[independent_columns] * norms[independent_columns, None]
        ),
        cancellation_ratio=term_magnitude / residual_norm if residual_norm else 0.0,
    )
