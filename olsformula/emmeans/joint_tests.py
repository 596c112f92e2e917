"""F tests of each main effect and interaction, as contrasts among marginal means."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import null_space, qr

from olsformula.array_types import FloatArray
from olsformula.data.columns import Column, Factor, is_per_row, to_numeric
from olsformula.data.readers import take_rows
from olsformula.emmeans.contrasts import apply_contrasts
from olsformula.emmeans.nesting import (
    describe_nestings,
    find_declared_parents,
    get_factor_names,
    get_term_inputs,
)
from olsformula.emmeans.reference_grid import (
    ReferenceGrid,
    ReferenceValues,
    Trend,
    get_absorbed_columns,
)
from olsformula.estimation.estimability import extract_testable_combinations
from olsformula.estimation.estimates import FTest
from olsformula.estimation.result import FitResult
from olsformula.exceptions import OlsFormulaError, emit_warning, format_list
from olsformula.formula.syntax import Constant
from olsformula.inference.hypotheses import build_f_test_table
from olsformula.prediction.column_levels import evaluate_on_column, find_bins, split_by_column
from olsformula.prediction.counterfactual import find_undefined_rows
from olsformula.prediction.predictors import (
    Names,
    cast_like,
    check_at,
    count_factor_levels,
    format_value,
    join_truncated,
    parse_predictor_names,
    summarize_predictors,
    to_value_index,
)
from olsformula.prediction.spanned_columns import find_spanned_columns
from olsformula.tables.results import ResultTable
from olsformula.transforms.contrasts import Coding
from olsformula.transforms.interpreter import find_referenced_columns

_FALLBACK_RELATIVE_STEP = 1e-4  # relative to a column's standard deviation
_MIN_RELATIVE_STEP = 1e-10  # so that the two values differ by more than rounding error
_PROBE_DISTANCES = 2.0 ** np.arange(-30, 60, 1 / 32)  # from a mean, relative to it
_MAX_PROBE_DAYS = 30_000
_MAX_PROBED_STEPS = 16  # with more, as in floor(x), the steps that the data had are unknown
_ZERO_WEIGHT_TOLERANCE = 1e-12
_CANCELLATION_TOLERANCE = 1e-13  # in a difference of two rows, relative to their magnitudes
_RANK_TOLERANCE = 1e-11  # in a pivot of the equilibrated contrasts, relative to the first


def run_joint_tests(fit: FitResult, by: Names | None, at: Mapping[str, Any] | None) -> ResultTable:
    """Test each term within the groups `by`: a factor's contrasts, or a numeric column's slope."""
    by_names, at_values = parse_predictor_names(fit, by), check_at(fit, at)
    reference = ReferenceValues(fit, at_values, one_per_bin=True)
    parse_predictor_names(reference.fit, by_names)  # rejects columns that are only absorbed
    candidates = [
        name
        for name in reference.fit.spec.predictor_columns
        if reference.sizes[name] == 1 and name not in {*by_names, *at_values}
        if not isinstance(reference.values[name], Factor)
    ]
    grid = ReferenceGrid(reference, [])
    numeric_names = grid.select_differentiable(candidates)
    stepped = grid.select_stepped(numeric_names)
    if step_values := _find_step_values(
        reference, [n for n in candidates if n in stepped or n not in numeric_names]
    ):
        numeric_names = [name for name in numeric_names if name not in step_values]
        reference = ReferenceValues(
            fit, at_values | step_values, reference.predictor_summary, one_per_bin=True
        )
    builder = _ContrastBuilder(reference, numeric_names, by_names)
    tests: list[tuple[tuple[int, ...], tuple[Any, ...], FTest]] = []
    untestable_terms: dict[str, None] = {}
    tested: set[str] = set()
    spanned = find_spanned_columns(fit, reference.fit.spec.predictor_columns)
    for term in _find_testable_terms(builder, by_names):
        name = ":".join(term)
        if set.intersection(*(spanned.get(column, set()) for column in term)):
            tested.update(term)  # The absorbed effects span this term.
            continue
        for sort_key, labels, contrasts in builder.build_contrasts(term):
            tested.update(term)
            testable = extract_testable_combinations(fit, contrasts)
            if np.isnan(fit.combine_centered_rows(contrasts).values).any():
                untestable_terms[name] = None
            if len(testable.values):
                tests.append((sort_key, (*labels, name), fit.compute_joint_test(testable)))
    if slope_only := [name for name in stepped if name in numeric_names]:
        emit_warning(
            f"The model also jumps with {format_list(slope_only)}, and only its slope is tested. "
            "To test both, pass several values on each side of a jump in `at`."
        )
    for label, columns, contrasts in () if by_names else _iter_combined_factors(fit, candidates):
        if len((testable := extract_testable_combinations(fit, contrasts)).values):
            tested.update(columns)
            tests.append(((), (label,), fit.compute_joint_test(testable)))
    untested = [n for n in candidates if n not in tested and any(n in t for t in builder.terms)]
    advice = (
        f"{format_list(untested)} has no test, because the model's slope at its mean is zero or "
        "undefined. Pass two or more values to compare in `at`."
    )
    if not tests:
        raise OlsFormulaError(
            "The model has no effect that can be tested within these groups."
            + f" {advice}" * bool(untested)
        )
    if untested:
        emit_warning(advice)
    if untestable_terms:
        emit_warning(
            "Empty cells or aliased columns leave all or part of "
            f"{format_list(list(untestable_terms))} untestable. The table tests the rest."
        )
    _, keys, results = zip(*sorted(tests, key=lambda test: test[0]), strict=True)
    index = pd.MultiIndex.from_tuples(keys, names=[*by_names, "term"])
    frame = pd.DataFrame(list(results), index if by_names else index.get_level_values(0))
    notes = ["Each test averages over the other predictors, with equal weights."]
    center_labels = [
        f"{name} = {format_value(to_value_index(reference.values[name])[0], 6)}"
        for name in numeric_names
    ]
    if center_labels:
        notes.append(f"Slopes and other effects are tested at {join_truncated(center_labels)}.")
    binned = [name for name in by_names if name in reference.binned_columns]
    notes += [f"Each value of {join_truncated(binned)} represents its whole bin."] * bool(binned)
    notes += describe_nestings(reference.nestings)
    return build_f_test_table(fit, frame, f"Joint tests for {fit.design.formula.response}", *notes)


def _iter_combined_factors(
    fit: FitResult, names: Sequence[str]
) -> Iterator[tuple[str, set[str], FloatArray]]:
    """Yield the label, columns and contrasts of each factor of several of the numbers ``names``.

    No one column selects a level of ``cut(x / z, 3)``, so its own coefficients are tested. That is
    a test of its main effect only if it is in no interaction.
    """
    design, formula = fit.design, fit.design.formula
    for (index, *others), indices in zip(formula.terms, design.term_columns, strict=True):
        node, encoding = formula.variables[index], design.encodings[index]
        if others or not isinstance(encoding, Coding):
            continue
        columns = find_referenced_columns(node, fit.spec.predictor_columns)
        is_additive = sum(index in term for term in formula.terms) == 1
        if is_additive and len(columns) > 1 and columns.issubset(names):
            rows = np.eye(len(indices), len(design.column_names), indices.start)
            has_all_dummies = len(indices) == len(encoding.levels)
            yield node.label, columns, np.diff(rows, axis=0) if has_all_dummies else rows


def _find_step_values(reference: ReferenceValues, names: Sequence[str]) -> dict[str, pd.Index]:
    """Select a value on each step of the columns ``names``, such as both sides of ``x > 5``.

    If a column also has a slope, each of its values is a step.
    """
    fit, result = reference.fit, {}
    if not names:
        return {}
    columns = summarize_predictors(fit, {*count_factor_levels(fit), *names}).columns
    variables = fit.design.formula.variables
    parts = split_by_column(variables, fit.spec.predictor_columns)
    combined = {name for name, node in parts if node not in variables}
    for name in names:
        is_saved = not len(to_value_index(columns[name]))  # a saved model has no rows
        column = _build_probe_values(reference, name) if is_saved else columns[name]
        values = to_value_index(find_bins(fit, name, column).select_medians())
        # The steps of x > z depend on z, and a grid of all values would be quadratic in size.
        if len(values) <= (2 if name in combined else _MAX_PROBED_STEPS if is_saved else math.inf):
            result[name] = values
    return result


def _build_probe_values(reference: ReferenceValues, name: str) -> Column:
    """Return values of ``name`` at which the model is defined, on a wide grid around its mean."""
    fit = reference.fit
    mean: Any = reference.values[name]
    parts = split_by_column(fit.design.formula.variables, fit.spec.predictor_columns)
    nodes = [node for column_name, node in parts if column_name == name]
    literals = (part.value for node in nodes for part in node.walk() if isinstance(part, Constant))
    constants = [sign * v for v in literals if isinstance(v, float) for sign in (1, -1)]
    center = to_numeric(mean).item()
    distances = (abs(center) or 1.0) * _PROBE_DISTANCES
    is_numeric = isinstance(mean, np.ndarray)
    if not is_numeric:  # in days, within the range of a timestamp
        distances = distances[distances < _MAX_PROBE_DAYS]
    probes = np.concatenate([center - distances, center + distances, constants * is_numeric])
    values: Column = cast_like(mean, probes)
    with np.errstate(all="ignore"):
        results: list[Any] = [
            values,
            *(evaluate_on_column(fit, node, name, values) for node in nodes),
        ]
    undefined = [find_undefined_rows(result) for result in results if is_per_row(result)]
    return take_rows(values, np.flatnonzero(~np.any(undefined, axis=0)))


class _ContrastBuilder:
    """The contrasts of each term, with the columns `numeric_names` fixed at their means."""

    def __init__(
        self, reference: ReferenceValues, numeric_names: Sequence[str], by: Sequence[str]
    ) -> None:
        self.reference, self.numeric_names, self.by = reference, set(numeric_names), by
        fit = reference.fit
        self.terms = get_term_inputs(fit)
        factors = get_factor_names(fit, reference.values)
        terms = [*self.terms, *(frozenset([name]) for name in get_absorbed_columns(fit))]
        # A numeric column can be nested too, as x is in g / x.
        self.parents = {
            name: set() if name in factors else set(find_declared_parents(name, factors, terms))
            for name in reference.values
        }
        for nesting in reference.nestings:
            self.parents[nesting.inner].update(nesting.parents)
        self._grids: dict[tuple[str, ...], ReferenceGrid] = {}

    def build_contrasts(
        self, term: Sequence[str]
    ) -> Iterator[tuple[tuple[int, ...], tuple[Any, ...], FloatArray]]:
        """Yield the indices, labels and nonzero contrast rows of each ``by`` group.

        The derivative in the term's first numeric column is exact. Those in any others are central
        differences of it, which are exact for a product of linear and quadratic functions.
        """
        numeric_names = [name for name in term if name in self.numeric_names]
        focal = tuple(name for name in term if name not in numeric_names[:1])
        if focal not in self._grids:
            neighbors = {name: self._compute_neighbors(name) for name in numeric_names[1:]}
            reference = self.reference.replace_values(neighbors)
            self._grids[focal] = ReferenceGrid(reference, [*focal, *self.by])
        grid = self._grids[focal]
        with np.errstate(invalid="ignore", divide="ignore"):  # a slope may be infinite
            rows, _ = (
                grid.average_model_rows(Trend(numeric_names[0]))
                if numeric_names
                else grid.average_model_rows(include_constant_terms=False)
            )
        compared = [name for name in focal if name not in _find_parent_factors(self, term)]
        labels, indices = grid.get_cell_labels(self.by), grid.cells[list(self.by[::-1])].to_numpy()
        for cells in grid.group_cells(self.by):
            if not np.isfinite(rows[cells]).all():
                continue
            contrasts = _compute_contrasts(grid.cells.iloc[cells], rows[cells], compared, focal)
            if contrasts.any():
                group = tuple(values[cells[0]] for values in labels)
                yield tuple(indices[cells[0]]), group, _select_spanning_rows(contrasts)

    def _compute_neighbors(self, name: str) -> Column:
        """Return a value on each side of the mean of ``name``, at a step in its own units."""
        mean: Any = self.reference.values[name]
        center = to_numeric(mean).item()
        observed = to_numeric(self.reference.predictor_summary.columns[name])
        scale = (observed.std() if len(observed) else abs(center)) or 1.0
        step = max(_FALLBACK_RELATIVE_STEP * scale, _MIN_RELATIVE_STEP * abs(center))
        neighbors: Column = cast_like(mean, center + np.array([-step, step]))
        return neighbors


def _find_testable_terms(builder: _ContrastBuilder, by: Sequence[str]) -> list[tuple[str, ...]]:
    """Return each set of varying predictors within a term, plus any nesting parents."""
    reference = builder.reference
    order = [
        name
        for name in reference.fit.spec.predictor_columns
        if (reference.sizes[name] > 1 or name in builder.numeric_names) and name not in by
    ]
    terms = set()
    for columns in builder.terms:
        varying_names = [name for name in order if name in columns]
        for size in range(1, len(varying_names) + 1):
            for names in itertools.combinations(varying_names, size):
                term_names = {*names, *_find_parent_factors(builder, names)}
                terms.add(tuple(name for name in order if name in term_names))
    absorbed = get_absorbed_columns(reference.fit)
    testable_terms = (term for term in terms if not absorbed.issuperset(term))
    return sorted(testable_terms, key=lambda term: (len(term), list(map(order.index, term))))


def _find_parent_factors(builder: _ContrastBuilder, names: Sequence[str]) -> set[str]:
    """Return the factors in which the predictors `names` are nested."""
    return {parent for name in names for parent in builder.parents[name]}


def _compute_contrasts(
    cells: pd.DataFrame, rows: FloatArray, compared: list[str], term: Sequence[str]
) -> FloatArray:
    """Compute the interaction contrasts of the ``compared`` columns among the cells' ``rows``."""
    if len(compared) > 1 and len(cells) < math.prod(cells[name].nunique() for name in term):
        return apply_contrasts(_build_interaction_weights(cells, compared, term), rows)
    for name in compared:  # subtract its first level, within each combination of the others
        others = cells[[other for other in term if other != name]].assign(constant=0).to_numpy()
        _, firsts, groups = np.unique(others, axis=0, return_index=True, return_inverse=True)
        baselines = rows[firsts[groups.ravel()]]
        tolerance = _CANCELLATION_TOLERANCE * np.abs(baselines)
        rows = np.where(np.abs(rows - baselines) <= tolerance, 0.0, rows - baselines)
        remaining = np.delete(np.arange(len(rows)), firsts)
        cells, rows = cells.iloc[remaining], rows[remaining]
    return rows


def _select_spanning_rows(contrasts: FloatArray) -> FloatArray:
    """Drop redundant rows of ``contrasts``, if there are more rows than columns."""
    if len(contrasts) <= contrasts.shape[1]:
        return contrasts
    scales = np.abs(contrasts).max(axis=0)
    r_factor, pivots = qr(
        (contrasts[:, scales > 0] / scales[scales > 0]).T, mode="r", pivoting=True
    )
    diagonal = np.abs(np.diag(r_factor))
    selected: FloatArray = contrasts[
        pivots[: np.count_nonzero(diagonal > _RANK_TOLERANCE * diagonal[0])]
    ]
    return selected


def _build_interaction_weights(
    cells: pd.DataFrame, contrasted_names: list[str], term: Sequence[str]
) -> FloatArray:
    """Return contrasts orthogonal to each margin that omits one of `contrasted_names`."""
    margins = []
    for omitted_name in contrasted_names:
        other_cells = cells[[name for name in term if name != omitted_name]].assign(constant=0)
        groups = np.unique(other_cells.to_numpy(), axis=0, return_inverse=True)[1].ravel()
        margins.append(np.arange(groups.max() + 1)[:, None] == groups)
    weights: FloatArray = null_space(np.vstack(margins).astype(float)).T
    weights[np.abs(weights) < _ZERO_WEIGHT_TOLERANCE] = 0.0
    return weights
