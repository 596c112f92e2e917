"""Removal of the levels of ``i()`` whose rows were all dropped from the sample.

The transform fits its levels before missing values and singletons are known. A level without rows
would get a column of zeros, whose name reveals its label.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from olsformula.data.columns import Variable, format_level, is_per_row, normalize_level, to_factor
from olsformula.design.model_frame import ModelFrame, RowSource
from olsformula.design.model_spec import ModelSpec
from olsformula.formula.syntax import Call, Node
from olsformula.transforms.categorical import (
    format_level_suffix,
    get_indicator_levels,
    is_indicator_call,
    to_level_list,
)
from olsformula.transforms.interpreter import Interpreter
from olsformula.transforms.state import LevelState, LevelUse, StateKey, States, TransformState

type _Labels = dict[StateKey, set[str]]


def prune_indicator_states(
    spec: ModelSpec, rows: RowSource, states: Mapping[StateKey, Any]
) -> States:
    """Return those ``states`` of ``i()`` that have levels without ``rows``, less those levels."""
    if not rows.counts.n_dropped:
        return {}
    calls = [
        node
        for node in (*spec.formula.variables, *spec.formula.instrument_variables)
        if is_indicator_call(node, spec.env) and _make_level_key(node, 1) in states
    ]
    if not calls:
        return {}
    needed = rows.reduce(partial(_collect_needed_labels, spec, calls, states), _merge_labels)
    pruned = {key: _select_levels(states[key], labels) for key, labels in needed.items()}
    for call in calls:
        if (key := _make_level_key(call, 3)) in states:  # the cells of two crossed factors
            pairs = itertools.product(*get_indicator_levels(call, pruned))
            pruned[key] = _select_levels(states[key], {format_level_suffix(*p) for p in pairs})
    return {key: state for key, state in pruned.items() if state.levels != states[key][0]}


def drop_unused_indicator_levels(
    spec: ModelSpec, frame: ModelFrame, states: States
) -> tuple[ModelFrame, States]:
    """Return ``frame`` and ``states`` without the levels of ``i()`` that no used row has."""
    if not (pruned := prune_indicator_states(spec, frame, states)):
        return frame, states
    states = states | pruned
    interpreter = _build_interpreter(spec, frame, states)

    def reevaluate_indicators(nodes: Sequence[Node], values: Sequence[Variable]) -> list[Variable]:
        return [
            interpreter.evaluate_variable(node) if is_indicator_call(node, spec.env) else value
            for node, value in zip(nodes, values, strict=True)
        ]

    formula = spec.formula
    variables = reevaluate_indicators(formula.variables, frame.variables)
    instruments = reevaluate_indicators(formula.instrument_variables, frame.instrument_variables)
    return replace(frame, variables=variables, instrument_variables=instruments), states


def _make_level_key(call: Call, position: int) -> StateKey:
    """Return the state key of the levels of ``call`` at ``position``."""
    return StateKey(str(call), position, use=LevelUse.POSITIONS)


def _build_interpreter(
    spec: ModelSpec, frame: ModelFrame, states: Mapping[StateKey, Any]
) -> Interpreter:
    """Build an interpreter over the columns of ``frame``, with a copy of ``states``."""
    data, state = frame.data, TransformState(dict(states), is_whole_table=True)
    return Interpreter(
        spec.formula.text, data.columns, data.index, spec.env, state, frame.selection_mask
    )


def _collect_needed_labels(
    spec: ModelSpec, calls: list[Call], states: Mapping[StateKey, Any], frame: ModelFrame
) -> _Labels:
    """Collect the labels that the used rows of ``frame`` have, or that `ref` or `keep` names."""
    interpreter, result = _build_interpreter(spec, frame, states), {}
    for call in calls:
        arguments = sorted(call.arguments, key=lambda pair: pair[0] != "factor_var")
        arguments.sort(key=lambda pair: pair[0] == "var")
        values = [interpreter.evaluate(node) for _, node in arguments]
        constants = (value for value in values if not (value is None or is_per_row(value)))
        named = [level for value in constants for level in to_level_list(value, "ref/keep")]
        for position, column in enumerate(filter(is_per_row, values), start=1):
            if (key := _make_level_key(call, position)) in states:
                fitted_labels = set(map(format_level, states[key][0]))
                observed = to_factor(column).find_observed_levels(frame.row_indices)
                levels = (*observed, *(normalize_level(level, fitted_labels) for level in named))
                result[key] = set(map(format_level, levels))
    return result


def _merge_labels(first: _Labels, second: _Labels) -> _Labels:
    """Return the union of the label sets for each key."""
    return {key: labels | second[key] for key, labels in first.items()}


def _select_levels(state: LevelState, labels: set[str]) -> LevelState:
    """Return ``state`` with only the levels whose label is in ``labels``."""
    return state._replace(levels=tuple(v for v in state.levels if format_level(v) in labels))
