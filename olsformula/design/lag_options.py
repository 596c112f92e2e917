"""Validate and freeze the units and times that a spec's lags, leads and differences use."""

import re
from collections.abc import Mapping
from dataclasses import replace

from olsformula.data.dataset import ColumnKey, Dataset, describe_column
from olsformula.design.model_spec import ModelSpec, parse_weights_expression
from olsformula.exceptions import DataError, FormulaError
from olsformula.formula.parser import parse_expression
from olsformula.formula.syntax import Node, quote_name
from olsformula.transforms.lag_keys import ShiftKeys, resolve_shift_keys, to_states
from olsformula.transforms.lags import SHIFT_FUNCTIONS
from olsformula.transforms.state import TransformState

UNORDERED_SOURCE = (
    "A join, a group-by or a shuffle in DuckDB, Dask or polars does not keep the row order. "
    "Sort the rows, and name that column with time=."
)
_SHIFT_NAME = re.compile("|".join(SHIFT_FUNCTIONS))


def collect_shift_keys(spec: ModelSpec) -> dict[str, ShiftKeys]:
    """Resolve the keys of each shift in the formula, the subset and the weights."""
    formula, options = spec.formula, spec.options
    texts = f"{formula.text} {options.subset} {options.weights}"
    # Small fits skip the tree traversal.
    if not (spec.required_variables or _SHIFT_NAME.search(texts)):
        return {}
    nodes = [
        formula.response,
        *formula.fit_variables,
        *formula.offsets,
        *formula.absorbed_variables,
        *spec.required_variables,
        parse_weights_expression(options.weights, spec.columns),
        parse_expression(options.subset) if isinstance(options.subset, str) else None,
    ]
    expressions = (node for node in nodes if isinstance(node, Node))
    return resolve_shift_keys(expressions, spec.env, options.shift_defaults)


def declare_shift_panel(spec: ModelSpec) -> ModelSpec:
    """Return ``spec`` with the `by` and `time` of its shifts as the options `unit` and `time`.

    It is unchanged if it has a `time`, if the shifts disagree, or if a key is not a plain column.
    """
    if spec.options.time is not None:
        return spec
    shifts = set(collect_shift_keys(spec).values())
    if len(shifts) != 1 or (keys := shifts.pop()) == spec.options.shift_defaults:
        return spec
    columns: dict[ColumnKey, ColumnKey] = {
        quote_name(key) if isinstance(key, str) else key: key for key in spec.input_columns
    }
    if not all(key in columns for key in (*keys.by, *keys.time)):
        return spec
    unit = spec.options.unit or tuple(columns[key] for key in keys.by)
    time = columns[keys.time[0]] if keys.time else None
    return spec._replace(options=replace(spec.options, unit=unit, time=time))


def explain_undeclared_keys(spec: ModelSpec) -> str:
    """Return why the shifts of ``spec`` make its row order unusable, or an empty string."""
    if spec.options.time is None:
        for text, keys in collect_shift_keys(spec).items():
            if keys.time or (keys.by and not spec.options.unit):
                return (
                    f"{text} has its own `by` or `time`, so consecutive rows may not be "
                    "consecutive periods. Fit with time= and, in a panel, unit=."
                )
    return ""


def freeze_shift_keys(spec: ModelSpec, data: Dataset, transform_state: TransformState) -> None:
    """Store the shift keys of ``spec`` in ``transform_state``, for fitting and prediction."""
    if transform_state.has_all_rows and (shifts := collect_shift_keys(spec)):
        _check_units(spec, shifts)
        for text, keys in shifts.items():
            if not (keys.time or data.has_row_order):
                raise DataError(f"{text} depends on the order of the rows. {UNORDERED_SOURCE}")
        transform_state.states.update(to_states(shifts))


def check_shifts_unchanged(old: ModelSpec, new: ModelSpec, replaced: Mapping[str, object]) -> None:
    """Raise if the options `replaced` by `with_cov` conflict with the fitted shifts."""
    fitted, shifts = collect_shift_keys(old), collect_shift_keys(new)
    # Array arguments keep their key when they are replaced.
    overwritten = {
        key for key in new.options.panel_columns if getattr(key, "option", None) in replaced
    }
    for text, keys in shifts.items():
        if keys != fitted[text] or overwritten & {*keys.by, *keys.time}:
            raise FormulaError(
                f"The new unit= or time= would change the values of {text}, and with_cov keeps "
                "the estimates. Refit with update(unit=..., time=..., cov_type=...)."
            )
    if "cluster" in replaced:
        _check_units(new, shifts)


def _check_units(spec: ModelSpec, shifts: Mapping[str, ShiftKeys]) -> None:
    """Raise if a model of grouped rows has a shift with neither `by` nor `time`."""
    groups = [*map(describe_column, spec.options.cluster), *spec.formula.absorbed_labels]
    for text, keys in shifts.items() if groups else ():
        if not (keys.by or keys.time):
            raise FormulaError(
                f"{text} has no unit and no time, so it would cross unit boundaries in rows that "
                f"are grouped by {groups[0]}. For a panel, pass its columns to `fit`, as in "
                "unit='id', time='year', or write by = id, time = year in the call. For a single "
                "series, pass only the time."
            )
