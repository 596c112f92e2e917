"""Redaction of row-level values, labels and `env` entries from a fit before it is saved."""

from collections.abc import Iterable, Iterator, Set
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from olsformula.array_types import FloatArray
from olsformula.data.columns import OMITTED_VALUE, format_level, normalize_string, to_factor
from olsformula.design.model_frame import ModelFrame, RowSource
from olsformula.design.model_spec import ModelSpec, parse_weights_expression
from olsformula.estimation.result import FitResult
from olsformula.exceptions import DataError
from olsformula.formula.syntax import Constant, Node
from olsformula.linalg.least_squares import LeastSquaresSolution
from olsformula.linalg.r_factor import RFactor
from olsformula.transforms.categorical import format_level_suffix
from olsformula.transforms.contrasts import Coding
from olsformula.transforms.interpreter import find_names, find_referenced_columns
from olsformula.transforms.state import LevelState, LevelUse, States
from olsformula.transforms.state_accessor import get_state_expression, is_needed_for_prediction

type _LabelSets = tuple[set[str], set[str]]  # of all rows, and of the used rows


def select_prediction_states(fit: FitResult, with_absorbed: bool) -> States:
    """Return only the transform states that prediction needs.

    The others may list every ID in a column, or belong to the response or a removed term.
    """
    formula = fit.design.formula
    nodes = (*formula.variables, *formula.offsets, *formula.absorbed_variables * with_absorbed)
    descendants = (child for node in nodes for child in node.walk())
    required_expressions = set(map(get_state_expression, descendants))
    states = {
        key: state
        for key, state in fit.design.states.items()
        if key.scope == "formula"
        and key.expression in required_expressions
        and is_needed_for_prediction(key, state)
    }
    return redact_level_states(fit, states, fit.rows)


def center_solution_on_means(fit: FitResult) -> LeastSquaresSolution:
    """Return the solution centered on the column means, instead of on one row's values."""
    solution, r_factor = fit.solution, fit.solution.r_factor
    if fit.saved_results is not None or not fit.design.formula.is_centered:
        return solution
    centered_columns = [*(column for column, indices in fit.design.numeric_columns if indices), -1]
    centered = center_factor_on_means(r_factor, centered_columns)
    qty = solution.qty.copy()
    qty[0] -= (centered.response_center - r_factor.response_center) / solution.r_inverse[0, 0]
    return replace(
        solution,
        r_factor=centered,
        qty=qty,
        # The exact values would reveal the original column centers.
        rounding_error=round_to_powers_of_two(solution.rounding_error),
        float64_rounding_error=round_to_powers_of_two(solution.float64_rounding_error),
    )


def center_factor_on_means(r_factor: RFactor, columns: list[int]) -> RFactor:
    """Return `r_factor`, which starts with an intercept, with `columns` centered on their means."""
    means = r_factor.column_centers.copy()
    means[columns] += r_factor.r[0, columns] / r_factor.r[0, 0]
    return replace(r_factor, r=r_factor.recenter_r(means), column_centers=means)


def round_to_powers_of_two(values: FloatArray) -> FloatArray:
    """Round the magnitudes of `values` up to powers of two."""
    powers: FloatArray = np.ldexp(np.sign(values), np.frexp(values)[1])
    return powers


def redact_level_states(fit: FitResult, states: States, rows: RowSource | None) -> States:
    """Remove the labels of unused rows from `states`, except those that the formula spells out.

    `rows` is read to find the labels of rows that were dropped for a missing value.
    """
    if all(key.use is None for key in states):
        return states
    nodes = collect_nodes(fit.spec)
    public_labels = _collect_public_labels(fit)
    suffixes = {s for item in fit.design.encodings if not isinstance(item, Coding) for s in item}
    result = {key: state for key, state in states.items() if key.use is None}
    for key, value in states.items():
        if key.use is None or key.expression not in nodes:
            continue
        state = LevelState(*value)
        if key.use is LevelUse.COLUMNS:  # the design stores the order of its own levels
            levels = tuple(level for level in state.levels if format_level(level) in public_labels)
            result[key] = LevelState(levels, ordered=False)
            continue
        labels = state.unobserved_labels | _find_dropped_labels(fit, rows, nodes[key.expression])
        labels = frozenset(name for name in labels if format_level_suffix(name) not in suffixes)
        result[key] = state.redact_labels(labels - public_labels)
    return result


def _collect_public_labels(fit: FitResult) -> set[str]:
    """Collect the levels of the model's factors and the constants of its formula."""
    spec, formula = fit.spec, fit.spec.formula
    parts = (node for root in (*spec.expressions, *parse_weights(spec)) for node in root.walk())
    values: list[Any] = [part.value for part in parts if isinstance(part, Constant)]
    values += (spec.env.get(n) for n in collect_names([*formula.variables, *formula.offsets]))
    values += (coding.levels for coding in fit.design.codings.values())
    return {normalize_string(format_level(value)) for value in _flatten_tuples(values)}


def _flatten_tuples(values: Iterable[Any]) -> Iterator[Any]:
    """Yield the elements of ``values``, flattening nested tuples recursively."""
    for value in values:
        yield from _flatten_tuples(value) if isinstance(value, tuple) else [value]


def _find_dropped_labels(fit: FitResult, rows: RowSource | None, node: Node) -> set[str]:
    """Find the labels, in the columns that `node` reads, that occur only in unused `rows`."""
    if rows is None or not fit.counts.n_dropped:
        return set()
    names = find_referenced_columns(node, fit.spec.columns)
    try:
        all_labels, used_labels = rows.reduce(partial(_collect_labels, names), _merge_labels)
    except DataError, OSError:  # a model can be saved after its stream's files are deleted
        return set()
    return all_labels - used_labels


def _collect_labels(names: set[str], frame: ModelFrame) -> _LabelSets:
    """Return the set of all labels of the columns ``names``, and that of the used rows."""
    factors = [to_factor(frame.data.columns[name]) for name in names]
    used_levels = (level for f in factors for level in f.find_observed_levels(frame.row_indices))
    all_labels = {name for factor in factors for name in factor.labels}
    return all_labels, set(map(format_level, used_levels))


def _merge_labels(first: _LabelSets, second: _LabelSets) -> _LabelSets:
    """Return the elementwise union of two pairs of label sets."""
    return first[0] | second[0], first[1] | second[1]


def collect_nodes(spec: ModelSpec) -> dict[str, Node]:
    """Map each subexpression of the formula and weights of `spec` to its node."""
    roots = (*spec.expressions, *parse_weights(spec))
    return {get_state_expression(node): node for root in roots for node in root.walk()}


def collect_names(nodes: Iterable[Node]) -> set[str]:
    """Collect the names of the columns and constants that `nodes` read."""
    return {name.name for node in nodes for name in find_names(node)}


def parse_weights(spec: ModelSpec) -> list[Node]:
    """Parse the weights of `spec`. The list is empty unless they are an expression."""
    node = parse_weights_expression(spec.options.weights, spec.columns)
    return [] if node is None else [node]


def find_unneeded_env_names(spec: ModelSpec, with_absorbed: bool) -> set[str]:
    """Find the values in `spec.env` that prediction does not need.

    A single number in the response or the weights is needed, to back-transform a mean or to
    compute a prediction interval. `with_absorbed` says whether the fixed effects are saved.
    """
    formula = spec.formula
    assert formula.response is not None
    needed = collect_names(
        [*formula.variables, *formula.offsets, *formula.absorbed_variables * with_absorbed]
    )
    other_names = collect_names([formula.response, *parse_weights(spec)])
    needed.update(name for name in other_names if isinstance(spec.env.get(name), int | float))
    return {name for name, value in spec.env.items() if not callable(value)} - needed


def omit_env_values(spec: ModelSpec, names: Set[str]) -> ModelSpec:
    """Replace the values of `names` in `spec.env` by a marker that raises when it is read."""
    env = spec.env | dict.fromkeys(names, OMITTED_VALUE)
    return spec._replace(options=replace(spec.options, env=env), env=env)
