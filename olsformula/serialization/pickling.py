"""Pickling of a fit without the rows that it did not use, and without their labels."""

import copyreg
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from olsformula.array_types import BoolArray, IntArray
from olsformula.data.columns import Factor, make_logical, to_factor
from olsformula.data.dataset import ArgumentKey, Dataset, remove_unused_index_labels
from olsformula.data.readers import take_variable
from olsformula.design.model_frame import ModelFrame
from olsformula.design.model_spec import ModelSpec
from olsformula.design.sample import evaluate_weights
from olsformula.emmeans.reference_grid import ReferenceGrid
from olsformula.estimation.batch_results import BatchedFits
from olsformula.estimation.result import FitResult
from olsformula.formula.parser import parse_expression
from olsformula.formula.syntax import Call
from olsformula.serialization.redaction import (
    collect_names,
    collect_nodes,
    omit_env_values,
    parse_weights,
    redact_level_states,
)
from olsformula.transforms.interpreter import find_referenced_columns
from olsformula.transforms.lags import SHIFT_FUNCTIONS
from olsformula.transforms.state import LevelUse, StateKey, TransformState
from olsformula.transforms.state_accessor import get_state_expression


def register_fit_pickler() -> None:
    """Register reducers that cover whatever holds a fit: a model, `Models` or marginal means."""
    copyreg.pickle(FitResult, _reduce_fit)
    copyreg.pickle(BatchedFits, _reduce_batch)
    copyreg.pickle(ReferenceGrid, _reduce_reference_grid)


def _reduce_reference_grid(grid: ReferenceGrid) -> tuple[Any, ...]:
    """Omit the unused levels of the factors in `grid`."""
    trimmed = object.__new__(ReferenceGrid)
    vars(trimmed).update(vars(grid))
    trimmed.values = {name: _drop_unused_levels(values) for name, values in grid.values.items()}
    trimmed._expansions = {}  # a cache, whose frames list every level
    return object.__new__, (ReferenceGrid,), vars(trimmed)


def _reduce_batch(batch: BatchedFits) -> tuple[Any, ...]:
    """Omit the transform states of `batch`, which only reports finished estimates."""
    return BatchedFits, tuple(batch._replace(design=replace(batch.design, states={})))


def _reduce_fit(fit: FitResult) -> tuple[Any, ...]:
    """Reduce ``fit`` for pickling, with the levels of unused rows redacted."""
    states = {key: state for key, state in fit.design.states.items() if key.scope != "subset"}
    # A stream is not read here, since Dask pickles the fit during each pass.
    design = replace(fit.design, states=redact_level_states(fit, states, fit.frame_in_memory))
    if absorption := design.absorption:
        levels = tuple(replace(f, labels=_prune_factors(f.labels)) for f in absorption.levels)
        design = replace(design, absorption=replace(absorption, levels=levels))
    spec, frame = _redact_option_env(fit)
    if frame is None:  # Dask sends streamed fits to its workers, which reuse the cached values
        state = vars(fit) | vars(replace(fit, spec=spec, design=design))
    else:
        rows = _remove_unused_rows(fit, frame, design.states)
        state = vars(replace(fit, spec=spec, design=design, rows=rows))
    return object.__new__, (FitResult,), state


def _redact_option_env(fit: FitResult) -> tuple[ModelSpec, ModelFrame | None]:
    """Replace text and lists from `env` that only `subset` or `weights` reads by their results."""
    spec, frame = fit.spec, fit.frame_in_memory
    subset, weights = spec.options.subset, spec.options.weights
    names = {name for name, value in spec.env.items() if isinstance(value, str | tuple)}
    if not (names := names - collect_names(spec.expressions)):
        return spec, frame
    if frame is None:
        return omit_env_values(spec, names), None
    data, columns = frame.data, dict(frame.data.columns)
    if weights is not None and names & collect_names(parse_weights(spec)):
        state = TransformState(dict(fit.design.states), is_whole_table=True)
        # A column of this name takes precedence over the expression.
        columns[weights] = evaluate_weights(weights, spec, data, state, frame.selection_mask)
        spec = spec._replace(columns=(*spec.columns, weights))
    if isinstance(subset, str) and names & collect_names([parse_expression(subset)]):
        key = ArgumentKey("subset")
        columns[key] = make_logical(np.ones(data.row_count, dtype=bool))
        options = replace(spec.options, subset=key)
        spec = spec._replace(options=options, columns=(*spec.columns, key))
    return omit_env_values(spec, names), replace(frame, data=replace(data, columns=columns))


def _remove_unused_rows(
    fit: FitResult, frame: ModelFrame, states: Mapping[StateKey, Any]
) -> ModelFrame:
    """Remove the rows of `frame` that the fit did not read, and the labels of unused rows.

    A row that was dropped for a missing value stays if a lag or a transform's state depends on it.
    """
    data, is_used = frame.data, np.zeros(frame.data.row_count, dtype=bool)
    is_used[slice(None) if frame.row_indices is None else frame.row_indices] = True
    input_names = _find_cross_row_inputs(fit, data)
    position_keys = _find_position_keys(fit, frame, states)
    uses = {key.use for key in states}
    is_selected = np.ones_like(is_used) if frame.selection_mask is None else frame.selection_mask
    rows = np.flatnonzero(is_selected if input_names or LevelUse.POSITIONS in uses else is_used)
    is_used, columns = is_used[rows], {}
    for name, column in data.columns.items():
        if key := position_keys.get(name):
            # Placeholders keep each level's index, in case a diagnostic evaluates the formula.
            factor = take_variable(to_factor(column), rows).align_levels(fit.design.states[key][0])
            columns[name] = replace(factor, levels=states[key][0])
        else:
            columns[name] = _select_variable_rows(
                column, rows, None if name in input_names else is_used
            )
    return replace(
        frame,
        data=Dataset(
            _mask_index(data.index[rows], is_used),
            columns,
            has_row_labels=data.has_row_labels,
            has_row_order=data.has_row_order,
        ),
        variables=[_select_variable_rows(value, rows, is_used) for value in frame.variables],
        instrument_variables=[
            _select_variable_rows(value, rows, is_used) for value in frame.instrument_variables
        ],
        row_indices=None if is_used.all() else np.flatnonzero(is_used),
        offset=_select_variable_rows(frame.offset, rows),
        response=_select_variable_rows(frame.response, rows),
        clusters=_prune_factors(frame.clusters),
        absorbed_groupings=tuple(
            g._replace(labels=_prune_factors(g.labels)) for g in frame.absorbed_groupings
        ),
        selection_mask=None,
    )


def _find_cross_row_inputs(fit: FitResult, data: Dataset) -> set[Any]:
    """Find the columns whose value in one row can change a variable's value in another row."""
    spec, states, names = fit.spec, fit.design.states, set[Any]()
    for root in (*spec.expressions, *parse_weights(spec)):
        for call in (node for node in root.walk() if isinstance(node, Call)):
            keys = (
                StateKey(get_state_expression(call), scope=scope)
                for scope in ("formula", "weights")
            )
            state = next((states[key] for key in keys if key in states), None)
            if call.function in spec.env:  # its state is False if it reads other rows
                reads_other_rows = state is False
            else:
                reads_other_rows = state is not None or call.unqualified_name in SHIFT_FUNCTIONS
            for keyword, argument in call.arguments if reads_other_rows else ():
                if keyword != "by":
                    names |= find_referenced_columns(argument, data.columns)
    return names and names | {spec.options.time}


def _find_position_keys(
    fit: FitResult, frame: ModelFrame, states: Mapping[StateKey, Any]
) -> dict[Any, StateKey]:
    """Map each column of `frame` that the formula reads by level position to its state's key."""
    nodes = collect_nodes(fit.spec)
    keys = {}
    for key in states:
        if key.use not in (None, LevelUse.COLUMNS):
            levels = set(fit.design.states[key][0])
            for name in find_referenced_columns(nodes[key.expression], frame.data.columns):
                column = frame.data.columns[name]
                if isinstance(column, Factor) and levels.issuperset(
                    column.find_observed_levels(frame.selection_mask)
                ):
                    keys[name] = key
    return keys


def _mask_index(index: pd.Index, is_used: BoolArray) -> pd.Index:
    """Make the labels of `index` missing where not `is_used`, and remove its unused levels."""
    if isinstance(index, pd.MultiIndex):
        codes: Any = [np.where(is_used, level_codes, -1) for level_codes in index.codes]
        index = index.set_codes(codes)
    elif not (is_used.all() or index.dtype.kind in "iub"):  # these types have no missing value
        index = index.where(is_used)
    return remove_unused_index_labels(index)


def _select_variable_rows(
    value: Any, row_indices: IntArray, is_used: BoolArray | None = None
) -> Any:
    """Select `row_indices` of the optional variable `value`, and drop unused levels."""
    return (
        None if value is None else _drop_unused_levels(take_variable(value, row_indices), is_used)
    )


def _prune_factors(factors: tuple[Factor, ...]) -> tuple[Factor, ...]:
    """Drop the unused levels of each of `factors`."""
    return tuple(map(_drop_unused_levels, factors))


def _drop_unused_levels(value: Any, is_used: BoolArray | None = None) -> Any:
    """Drop the levels of a non-logical factor ``value`` that no ``is_used`` row has."""
    if isinstance(value, Factor) and not value.is_logical:
        return replace(
            value.align_levels(value.find_observed_levels(is_used)), is_unsorted=value.is_unsorted
        )
    return value
