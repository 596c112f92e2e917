"""Fits derived from an existing fit, with another covariance, formula, data or options."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from olsformula.data.columns import to_numeric
from olsformula.data.dataset import NO_TABLE_MESSAGE, ArgumentKey, Dataset
from olsformula.data.stream import open_data
from olsformula.design.lag_options import check_shifts_unchanged
from olsformula.design.model_frame import ModelFrame
from olsformula.design.model_spec import (
    COVARIANCE_OPTIONS,
    DEFAULT_OPTIONS,
    OPTION_KINDS,
    FitOptions,
    OptionKind,
    resolve_spec,
)
from olsformula.design.reparameterization import derive_design
from olsformula.estimation.covariance_interface import get_supported_options, resolve_cov_type
from olsformula.estimation.options import load_extra_columns, parse_options
from olsformula.estimation.pipeline import fit_from_solution, fit_model, fit_spec
from olsformula.estimation.result import FitResult
from olsformula.estimation.submodels import express_design_in_fit, inherit_fixed_effects
from olsformula.exceptions import DataError
from olsformula.formula.parser import parse_expression
from olsformula.formula.syntax import Node, quote_name
from olsformula.formula.terms import Formula
from olsformula.formula.update import format_formula, update_formula
from olsformula.transforms.interpreter import find_names

_MAX_EXPANDED_ROWS = 10_000_000


def replace_covariance(
    fit: FitResult, cov_type: str | None, keywords: Mapping[str, Any]
) -> FitResult:
    """Re-estimate the covariance of ``fit`` as ``cov_type``, with the options ``keywords``.

    Unless overridden, ``unit`` and ``time`` persist, as does ``cluster`` if it is supported.
    """
    fit, supported_options = _preserve_dropped_rows(fit), get_supported_options(cov_type)
    old_spec, overrides = fit.spec, {name: v for name, v in keywords.items() if v is not None}
    scalar_options = {
        name: value for name, value in overrides.items() if OPTION_KINDS[name] is OptionKind.SCALAR
    }
    reset_options = {
        name: getattr(DEFAULT_OPTIONS, name)
        for name in COVARIANCE_OPTIONS
        if name not in supported_options or OPTION_KINDS[name] is OptionKind.SCALAR
    }
    options = replace(old_spec.options, cov_type=cov_type, **reset_options | scalar_options)
    rows, new_spec = fit.rows, old_spec._replace(options=options)
    data = rows and rows.data
    if len(overrides) > len(scalar_options):
        rows = fit.require_rows("Clustering")
        padded_options = {name: rows.pad_to_input_rows(value) for name, value in overrides.items()}
        data, options = parse_options(rows.data, padded_options, options)
        resolve_cov_type(options)
        column_keys = replace(
            DEFAULT_OPTIONS, **{name: getattr(options, name) for name in overrides}
        ).columns
        if names := [key for key in column_keys if isinstance(key, str)]:
            data = load_extra_columns(old_spec, data, names)
        if len(names) < len(column_keys) and rows.frame:
            rows.frame.data.check_row_order()
        new_spec = old_spec._replace(
            options=options,
            input_columns=tuple(dict.fromkeys([*old_spec.input_columns, *column_keys])),
            columns=tuple(dict.fromkeys([*old_spec.columns, *column_keys])),
        )
        check_shifts_unchanged(old_spec, new_spec, overrides)
    rows = rows and rows.apply_spec(old_spec, new_spec, data)
    return FitResult.from_regression(replace(fit, spec=new_spec, rows=rows), fit.solution_warnings)


def _preserve_dropped_rows(fit: FitResult) -> FitResult:
    """Keep rows with missing cluster labels excluded, whichever covariance is used later."""
    spec, frame = fit.spec, fit.frame_in_memory
    keys = [k for k in spec.options.columns if k in fit.counts.dropped_counts and k in spec.columns]
    if not keys:
        return fit
    if frame is None:
        nodes = (parse_expression(quote_name(str(key))) for key in keys)
        required_variables = (*spec.required_variables, *nodes)
        return replace(fit, spec=spec._replace(required_variables=required_variables))
    # Stored under separate keys, so that new cluster labels do not overwrite them.
    retained_columns = {
        ArgumentKey("former cluster", index): frame.data.columns[key]
        for index, key in enumerate(keys, len(spec.required_variables))
    }
    spec = spec._replace(
        required_variables=(*spec.required_variables, *retained_columns),
        columns=(*spec.columns, *retained_columns),
    )
    data = replace(frame.data, columns=frame.data.columns | retained_columns)
    return replace(fit, spec=spec, rows=replace(frame, data=data))


def update_fit(
    fit: FitResult, change: str | None, data: Any, keywords: Mapping[str, Any]
) -> FitResult:
    """Refit with the formula ``change``, new ``data`` or option ``keywords``."""
    old_formula, rows = fit.design.formula, fit.rows
    formula = old_formula if change is None else update_formula(old_formula, change)
    options = _derive_options(formula, fit)
    keywords = {**_reset_incompatible_options(options, keywords), **keywords}
    if data is not None:
        source = open_data(data)
    elif rows is not None and rows.data.source_table is not None:
        source = rows.data.reopen_source()
        keywords = {name: rows.pad_to_input_rows(value) for name, value in keywords.items()}
    else:  # saved or pickled: only the R factor is available
        has_same_rows = not (keywords or _find_removed_incomplete_variables(fit, formula))
        if reduced_fit := has_same_rows and fit_submodel(fit, formula):
            return reduced_fit
        raise DataError(NO_TABLE_MESSAGE)
    source, options = parse_options(source, keywords, options)
    argument_keys = (
        key for key in (*options.columns, options.subset) if isinstance(key, ArgumentKey)
    )
    keys = [key for key in argument_keys if key not in source]
    old_data = rows.data if rows and isinstance(rows.data, Dataset) else None
    source = source.inherit_arguments(old_data, keys)
    return fit_model(
        format_formula(formula) if formula.dot_columns else formula.text, source, options
    )


def _reset_incompatible_options(options: FitOptions, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Map to None the covariance ``options`` that conflict with the new ``keywords``."""
    if (name := keywords.get("cov_type")) is not None:
        return {key: None for key in COVARIANCE_OPTIONS if key not in get_supported_options(name)}
    if "cluster" in keywords and (keywords["cluster"] is None) == bool(options.cluster):
        return dict.fromkeys(["cov_type", *COVARIANCE_OPTIONS])
    return {}


def refit_with_terms(fit: FitResult, terms: str) -> FitResult:
    """Refit with additional ``terms``, on the rows of ``fit`` where they are not missing."""
    rows = fit.require_rows("add1() or step() with new terms")
    spec, formula = fit.spec, update_formula(fit.design.formula, f". ~ . + {terms}").text
    source, options = rows.data.reopen_source(), _derive_options(spec.formula, fit)
    text = f"{spec.formula.response} ~ {terms}"
    added_spec = resolve_spec(text, FitOptions(env=options.env), source, source.list_columns)
    names = added_spec.predictor_columns
    frozen_columns = [*spec.formula_columns, *(name for name in names if name in spec.columns)]
    data = rows.data.reload_columns(names, frozen_columns)
    return fit_model(formula, data, options, spec.required_variables)


def expand_frequency_weights(fit: FitResult, purpose: str) -> tuple[FitResult, ModelFrame]:
    """Refit with each row repeated by its frequency weight; return the fit and its frame."""
    frame, options = fit.require_frame(purpose), fit.spec.options
    if options.freq_weights is None:
        return fit, frame
    counts = np.nan_to_num(to_numeric(frame.data.columns[options.freq_weights]))
    counts = np.where(
        True if frame.selection_mask is None else frame.selection_mask, counts, 0
    ).astype(np.intp)
    if counts.sum() > _MAX_EXPANDED_ROWS:
        raise DataError(
            f"{purpose} needs one row per observation, up to {_MAX_EXPANDED_ROWS:,}, but "
            f"`freq_weights` sums to {counts.sum():,}. Use it on a fit to a random sample, "
            "as with freq_weights=np.random.default_rng(0).binomial(counts, share)."
        )
    spec = fit.spec._replace(options=replace(options, freq_weights=None, subset=None))
    expanded_fit = fit_spec(spec, frame.data.repeat_rows(counts))
    return expanded_fit, expanded_fit.require_frame(purpose)


def fit_submodel(fit: FitResult, formula: Formula) -> FitResult | None:
    """Fit ``formula`` to the rows of ``fit``, or return None if ``fit`` does not span it.

    Only a robust covariance reads the rows.
    """
    original_spec, old_formula = fit.spec, fit.design.formula
    if not (
        (formula.response, formula.offsets) == (old_formula.response, old_formula.offsets)
        and formula.absorbed_factors == old_formula.absorbed_factors
        and not (formula.instrument_part or old_formula.instrument_part)
        and formula.variable_indices.keys() <= old_formula.variable_indices.keys()
    ):
        return None
    removed_variables = _find_removed_incomplete_variables(fit, formula)
    required_variables = tuple(dict.fromkeys([*fit.spec.required_variables, *removed_variables]))
    options = _derive_options(formula, fit)
    spec = resolve_spec(
        format_formula(formula),
        options,
        original_spec.columns,
        lambda: original_spec.predictor_columns,
        required_variables,
    )
    design = derive_design(fit.design, spec.formula)
    columns = express_design_in_fit(design, fit)
    if columns is None:
        return None
    if formula.absorbed_factors:
        design = inherit_fixed_effects(design, fit)
    rows = fit.rows and fit.rows.apply_spec(original_spec, spec, fit.rows.data)
    return fit_from_solution(spec, design, rows, fit.counts, columns.solve())


def _find_removed_incomplete_variables(fit: FitResult, formula: Formula) -> list[Node]:
    """Return the variables absent from ``formula`` whose missing values dropped rows."""
    if not (dropped_counts := fit.counts.dropped_counts):
        return []
    return [
        node
        for node in fit.design.formula.variables
        if node not in formula.variable_indices
        and (
            node.label in dropped_counts
            or any(name.name in dropped_counts for name in find_names(node))
        )
    ]


def _derive_options(formula: Formula, fit: FitResult) -> FitOptions:
    """Return the options of ``fit`` with its captured ``env``, and no unused contrasts."""
    options, labels = fit.spec.options, {node.label for node in formula.fit_variables}
    contrasts = {name: value for name, value in options.contrasts.items() if name in labels}
    return replace(options, contrasts=contrasts, env=fit.spec.full_env)
