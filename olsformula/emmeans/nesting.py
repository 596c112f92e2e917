"""The combinations of reference values that are averaged over, and their weights.

Predictors that vary independently form separate grid components. A nested factor shares a component
with its parents. The tables hold indices into the reference values, with one column per predictor.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from olsformula.array_types import FloatArray, IntArray
from olsformula.data.columns import Basis, Column, Factor, format_level, is_per_row, to_factor
from olsformula.estimation.result import FitResult
from olsformula.exceptions import DataError, format_list
from olsformula.prediction.column_levels import (
    Bins,
    encode_values,
    evaluate_on_column,
    find_factor_expressions,
)
from olsformula.prediction.group_sums import sum_group_weights
from olsformula.prediction.predictors import (
    PredictorSummary,
    count_factor_levels,
    is_binary_column,
    join_truncated,
    to_value_index,
)
from olsformula.transforms.interpreter import find_referenced_columns

_NESTING_PROBE_ROWS = 200  # rows that usually suffice to show that two factors are crossed


class GridComponent(NamedTuple):
    """The allowed combinations of some predictors' reference values, and their weights."""

    table: pd.DataFrame
    weights: FloatArray


class Nesting(NamedTuple):
    """A factor ``inner`` that is nested in the factors ``parents``."""

    inner: str
    parents: list[str]
    table: pd.DataFrame | None  # the observed combinations, or None if all occur
    shares_labels: bool = False  # labels repeat across parents, such as plot 1 in blocks A and B


def get_term_inputs(fit: FitResult) -> list[frozenset[str]]:
    """Return the set of data columns that each term reads."""
    formula, predictors = fit.design.formula, fit.spec.predictor_columns
    variable_inputs = [find_referenced_columns(node, predictors) for node in formula.variables]
    return [frozenset(n for v in term for n in variable_inputs[v]) for term in formula.terms]


def get_factor_names(fit: FitResult, values: dict[str, Column]) -> list[str]:
    """Return the names in `values` that are factors in the data or in the formula."""
    level_counts = count_factor_levels(fit)
    return [name for name, v in values.items() if isinstance(v, Factor) or name in level_counts]


def find_declared_parents(
    inner: str, factors: Sequence[str], terms: Sequence[frozenset[str]]
) -> list[str]:
    """Return the `factors` that are in every term with `inner`, and in some other term."""
    inner_terms = {term for term in terms if inner in term}
    return [
        name
        for name in factors
        if inner_terms and inner_terms < {term for term in terms if name in term}
    ]


def find_nestings(
    fit: FitResult, summary: PredictorSummary, values: dict[str, Column], bins: Mapping[str, Bins]
) -> list[Nesting]:
    """Find the nestings in the data, then those that only the formula declares, as in ``a / b``.

    `bins` has the columns of which `values` has one value in each bin.
    """
    nestings = list(_detect_data_nestings(fit, summary, values))
    factors, terms = get_factor_names(fit, values), get_term_inputs(fit)
    nested_pairs = {frozenset([nesting.inner, *nesting.parents]) for nesting in nestings}
    for inner in factors:
        parents = find_declared_parents(inner, factors, terms)
        if any(frozenset([inner, parent]) not in nested_pairs for parent in parents):
            # A combination without rows leaves an aliased column.
            table = (
                _find_observed_combinations(fit, values, bins, [inner, *parents]).table
                if len(fit.aliased)
                else None
            )
            nestings.append(Nesting(inner, parents, table, shares_labels=True))
    return nestings


def describe_nestings(nestings: Sequence[Nesting]) -> list[str]:
    """Return a note that names the ``nestings``, or no note if there are none."""
    names = [f"{n.inner} is nested in {' and '.join(n.parents)}" for n in nestings]
    return [f"The factor {join_truncated(names)}."] * bool(names)


def build_equal_components(
    nestings: Sequence[Nesting], sizes: dict[str, int], names: Sequence[str]
) -> list[GridComponent]:
    """Build components in which each parent level has equal weight, whatever it nests."""
    # A factor fixed to one value by at= still restricts the factors nested with it.
    names = [*names, *(name for n in nestings for name in (n.inner, *n.parents))]
    tables = [pd.DataFrame({name: np.arange(sizes[name])}) for name in dict.fromkeys(names)]
    for inner, parents, table, _ in nestings:
        nested_tables, tables = _partition_tables(tables, [inner, *parents])
        joined_table = nested_tables[0] if table is None else nested_tables[0].merge(table)
        for other in nested_tables[1:]:
            joined_table = joined_table.merge(other, how="cross" if table is None else "inner")
        if joined_table.empty:
            raise DataError(
                f"No chosen level of {inner!r} occurs at those of {format_list(parents)}."
            )
        tables.append(joined_table)
    return [GridComponent(table, _compute_nested_weights(table, nestings)) for table in tables]


def _partition_tables(
    tables: Sequence[pd.DataFrame], names: Sequence[str]
) -> tuple[list[pd.DataFrame], list[pd.DataFrame]]:
    """Split `tables` into those that contain any of `names`, and the rest."""
    matching_tables = [table for table in tables if not set(table).isdisjoint(names)]
    return matching_tables, [table for table in tables if set(table).isdisjoint(names)]


def _compute_nested_weights(table: pd.DataFrame, nestings: Sequence[Nesting]) -> FloatArray:
    """Weight each row of `table` inversely to the level counts nested in its parents."""
    weights = np.ones(len(table))
    for inner in {nesting.inner for nesting in nestings}.intersection(table):
        parents = list({name for n in nestings if n.inner == inner for name in n.parents})
        weights /= table.groupby(parents)[inner].transform("nunique").to_numpy()
    return weights


def build_proportional_components(
    fit: FitResult,
    summary: PredictorSummary,
    values: dict[str, Column],
    components: Sequence[GridComponent],
    focal_names: Sequence[str],
) -> list[GridComponent]:
    """Merge the averaged factors into one component, weighted by joint frequency."""
    level_counts = count_factor_levels(fit)
    averaged_names = [
        name
        for name in fit.spec.predictor_columns
        if name not in focal_names and len(to_value_index(values[name])) > 1
        if name in level_counts or _has_all_values(summary.columns[name], values[name])
    ]
    other_components = [
        component for component in components if set(component.table).isdisjoint(averaged_names)
    ]
    averaged_tables, _ = _partition_tables(
        [component.table for component in components], averaged_names
    )
    if not (names := [str(name) for table in averaged_tables for name in table]):
        return other_components
    if (joint_component := _find_observed_combinations(fit, values, {}, names)).table.empty:
        raise DataError(f"No row has any of the chosen combinations of {format_list(names)}.")
    return [*other_components, joint_component]


def _find_observed_combinations(
    fit: FitResult, values: dict[str, Column], bins: Mapping[str, Bins], names: Sequence[str]
) -> GridComponent:
    """Return the reference combinations of `names` that occur in the data, with weights."""
    sums = sum_group_weights(fit, names, f"Averaging over {format_list(names)} as they occur").sums
    table = pd.DataFrame()
    for name, levels in zip(names, zip(*sums, strict=True), strict=True):
        reference = to_factor(bins[name].values if name in bins else values[name])
        indices = bins[name].codes.tolist() if name in bins else range(len(reference.codes))
        level_indices = {
            format_level(reference.levels[c]): k
            for k, c in zip(indices, reference.codes, strict=True)
        }
        table[name] = [level_indices.get(format_level(level), -1) for level in levels]
    is_on_grid = (table >= 0).all(axis=1).to_numpy()
    table, weights = table[is_on_grid], np.array(list(sums.values()))[is_on_grid]
    cell_codes = table.groupby(list(names), sort=False).ngroup().to_numpy()
    return GridComponent(
        table.drop_duplicates(), np.asarray(np.bincount(cell_codes, weights), float)
    )


def _has_all_values(column: Column, reference: Column) -> bool:
    """Test whether `column` is a factor, or `reference` lists exactly its distinct values."""
    if isinstance(column, Factor):
        return True
    index = to_value_index(reference)
    for rows in (slice(_NESTING_PROBE_ROWS), slice(None)):
        if (codes := index.get_indexer(to_value_index(column[rows]))).min(initial=0) < 0:
            return False
    return bool(np.bincount(codes, minlength=len(index)).all())


class _LevelCodes(NamedTuple):
    """A factor of the model, as a function of one column."""

    column_name: str
    codes: IntArray  # per row in use
    reference_codes: IntArray  # per reference value of the column; -1 for a level with no rows
    level_count: int


def _detect_data_nestings(
    fit: FitResult, summary: PredictorSummary, values: dict[str, Column]
) -> Iterator[Nesting]:
    """Yield each pair of columns where a factor of one determines a coarser factor of the other."""
    # Without aliasing, a column that is in no interaction is estimable at any level of the others.
    interacting = {name for term in get_term_inputs(fit) if len(term) > 1 for name in term}
    if not (interacting or len(fit.aliased)):
        return
    nested_pairs = set()
    for a, b in itertools.permutations(_encode_factors(fit, summary, values), 2):
        inner, outer = a.column_name, b.column_name
        if inner == outer or (inner, outer) in nested_pairs or (outer, inner) in nested_pairs:
            continue
        if not (a.level_count > b.level_count > 1 and (inner in interacting or len(fit.aliased))):
            continue
        parent_codes = np.full(a.codes.max() + 2, -2, dtype=np.intp)  # -2 matches no reference code
        for rows in (slice(_NESTING_PROBE_ROWS), slice(None)):
            parent_codes[a.codes[rows]] = b.codes[rows]
            if not np.array_equal(parent_codes[a.codes[rows]], b.codes[rows]):
                break
        else:
            nested_pairs.add((inner, outer))
            left, right = (
                pd.DataFrame({"code": codes}).reset_index()
                for codes in (parent_codes[a.reference_codes], b.reference_codes)
            )
            pairs = left.merge(right, on="code")[["index_x", "index_y"]]
            yield Nesting(inner, [outer], pairs.set_axis([inner, outer], axis=1))


def _encode_factors(
    fit: FitResult, summary: PredictorSummary, values: dict[str, Column]
) -> Iterator[_LevelCodes]:
    """Yield the model's factors, and the numeric columns with two values, which act as factors."""
    for name, node, level_count, _ in find_factor_expressions(fit):
        rows = evaluate_on_column(fit, node, name, summary.columns[name])
        if is_per_row(rows) and not isinstance(rows, Basis):
            levels = _encode_levels(name, rows, evaluate_on_column(fit, node, name, values[name]))
            if levels.level_count <= level_count:
                yield levels
    for name in fit.spec.predictor_columns:
        column = summary.columns[name]
        is_binary = not isinstance(column, Factor) and is_binary_column(column)
        if is_binary and _has_all_values(column, values[name]):
            yield _encode_levels(name, column, values[name])


def _encode_levels(name: str, rows: Column, reference: Column) -> _LevelCodes:
    """Encode a factor's values in the ``rows`` and on the ``reference`` grid with common codes."""
    observed, grid = encode_values(rows), encode_values(reference)
    present = np.flatnonzero(np.bincount(observed.codes + 1)[1:]).tolist()
    code_by_label = {format_level(observed.levels[code]): code for code in present}
    codes = np.array([*(code_by_label.get(format_level(level), -1) for level in grid.levels), -1])
    return _LevelCodes(name, observed.codes, codes[grid.codes], len(present))
