"""Serialization of a fit to the fields that docs/saving.md describes."""

from contextlib import suppress
from typing import Any

import numpy as np

from olsformula.design.design_info import LEVEL_CONSTANTS, VariableEncoding
from olsformula.design.model_spec import ModelSpec
from olsformula.diagnostics.residual_statistics import compute_residual_statistics
from olsformula.estimation.first_stage import fit_first_stages
from olsformula.estimation.response_moments import compute_response_mean
from olsformula.estimation.result import FitResult
from olsformula.exceptions import DataError
from olsformula.inference.selection import resolve_row_counts
from olsformula.linalg.least_squares import LeastSquaresSolution
from olsformula.serialization import schema
from olsformula.serialization.instruments import encode_instrument_tests, encode_joint_factor
from olsformula.serialization.redaction import (
    center_solution_on_means,
    find_unneeded_env_names,
    select_prediction_states,
)
from olsformula.serialization.sections import serialize_absorbed, serialize_predictors
from olsformula.transforms.contrasts import Coding
from olsformula.transforms.state import TIME_SEMANTICS


def serialize_fit(fit: FitResult, fixed_effects: bool = False) -> dict[str, Any]:
    """Return the saved fields of `fit`, including the absorbed levels if `fixed_effects`."""
    design, spec = fit.design, fit.spec
    omitted_names = find_unneeded_env_names(spec, fixed_effects)
    env = {name: value for name, value in spec.env.items() if name not in omitted_names}
    return {
        "formula": design.formula.text,
        "columns": _serialize_column_names(spec),
        "options": schema.encode_options(spec.options),
        "constants": {name: value for name, value in env.items() if _is_json_constant(value)},
        "needs_env": [name for name, value in env.items() if not _is_json_constant(value)],
        "omitted_env": sorted(omitted_names),
        "variables": list(map(_serialize_variable, design.encodings)),
        "states": schema.encode_states(select_prediction_states(fit, fixed_effects)),
        "times_as_days": TIME_SEMANTICS in design.states,
        "level_constants": design.states.get(LEVEL_CONSTANTS, ()),
        "kinds": design.schema,
        "names": design.column_names,
        "absorbed": serialize_absorbed(fit, fixed_effects),
        "estimates": _serialize_solution(center_solution_on_means(fit)),
        "covariance": schema.encode_covariance(fit.covariance),
        "overall_test": schema.encode_f_test(fit.overall_test),
        "counts": schema.encode_counts(resolve_row_counts(fit)),
        "residuals": schema.encode_residual_statistics(compute_residual_statistics(fit)),
        "predictors": serialize_predictors(fit),
        "warnings": schema.encode_warnings(fit.solution_warnings),
        "response_mean": compute_response_mean(fit),
        "instruments": _serialize_instruments(fit, fixed_effects),
    }


def _serialize_instruments(fit: FitResult, fixed_effects: bool) -> dict[str, Any] | None:
    """Serialize the instruments, first stages and tests; None without instruments."""
    if not (instrumentation := fit.instrumentation):
        return None
    section: dict[str, Any] = {
        "variables": list(map(_serialize_variable, instrumentation.encodings)),
        "joint": encode_joint_factor(fit),
        "first_stages": None,
        "tests": None,
    }
    with suppress(DataError, OSError):  # saving must work after a stream is gone
        first_stages = fit_first_stages(fit).items()
        section["first_stages"] = [(k, serialize_fit(v, fixed_effects)) for k, v in first_stages]
        section["tests"] = encode_instrument_tests(fit)
    return section


def _is_json_constant(value: object) -> bool:
    """Return whether `value` is None, a string, a number, or a nested tuple of those."""
    if isinstance(value, tuple):
        return all(map(_is_json_constant, value))
    return value is None or isinstance(value, str | int | float)


def _serialize_column_names(spec: ModelSpec) -> dict[str, Any]:
    """Serialize the lists of data columns that ``spec`` uses, by role."""
    return {
        "dot": spec.formula.dot_columns,
        "predictors": spec.predictor_columns,
        "inputs": spec.input_columns,
        "all": spec.columns,
        "required": [key if key in spec.columns else str(key) for key in spec.required_variables],
    }


def _serialize_variable(encoding: VariableEncoding) -> dict[str, Any]:
    """Serialize the column suffixes of ``encoding``, and a factor's levels and contrast."""
    if not isinstance(encoding, Coding):
        return {"suffixes": encoding}
    return {
        "suffixes": encoding.suffixes,
        "levels": encoding.levels,
        "contrast": encoding.kind,
        "reference": encoding.reference,
        "matrix": None if encoding.matrix is None else np.array(encoding.matrix),
    }


def _serialize_solution(solution: LeastSquaresSolution) -> dict[str, Any]:
    """Serialize the coefficients, R factor and rounding errors of ``solution``."""
    return {
        "coefficients": solution.coefficients,
        "aliased": solution.aliased,
        "covariance_root": solution.compute_coefficient_coordinates()[solution.independent_columns],
        "effects": solution.qty,
        "residual_norm": solution.residual_norm,
        "means": solution.r_factor.column_centers,
        "r": solution.r_factor.r,
        "rounding": solution.rounding_error,
        "float64_rounding": solution.float64_rounding_error,
    }
