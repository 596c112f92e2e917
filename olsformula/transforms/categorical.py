"""Formula functions that create, reorder and code factors, including the indicators of ``i()``."""

import itertools
import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeGuard

import numpy as np

from olsformula.data.columns import (
    Basis,
    Factor,
    Level,
    format_level,
    is_per_row,
    make_sorted_factor,
    normalize_level,
    to_factor,
    to_level,
)
from olsformula.exceptions import DataError, FormulaError, format_list
from olsformula.formula.syntax import Call, Node
from olsformula.formula.terms import MAX_COLUMNS
from olsformula.transforms.contrasts import (
    ContrastSpec,
    LevelIndex,
    TruncatedContrast,
    reject_ambiguous_level,
)
from olsformula.transforms.registry import (
    builtin,
    make_call_error,
    to_boolean,
    to_column,
    to_constants,
    to_floats,
    to_integer,
)
from olsformula.transforms.state import LevelUse, StateFitter, StateKey
from olsformula.transforms.statistics import fit_range
from olsformula.transforms.temporal import coerce_temporal

_MAX_COMBINATIONS = 1_000_000
# Only ordered() in a formula selects polynomial contrasts, because pandas also marks categoricals
# as ordered implicitly.
_POLYNOMIAL_CONTRAST = ContrastSpec("Poly")
_MAX_INDICATOR_ENTRIES = 250_000_000  # 2 GB


def to_level_list(values: Any, name: str) -> list[Level]:
    """Convert the constant argument ``values`` to a list of normalized levels."""
    levels = [to_level(v) if isinstance(v, float) else v for v in to_constants(values, name)]
    return [level.strip() if isinstance(level, str) else level for level in levels]


def _relabel_levels(factor: Factor, labels: list[Level]) -> Factor:
    """Rename the levels of ``factor`` to ``labels``, merging those with equal labels."""
    if len(labels) != len(factor.levels):
        raise FormulaError(
            f"`labels` must have one entry for each of the levels {format_list(factor.levels)}; "
            f"got {len(labels)}."
        )
    code_by_label = {name: k for k, name in enumerate(dict.fromkeys(labels))}
    return factor.recode_levels([code_by_label[name] for name in labels], code_by_label)


def to_observed_factor(fit_state: StateFitter, x: Any, by_position: bool = False) -> Factor:
    """Convert ``x`` to a factor with only the observed levels."""
    factor = to_factor(x)
    if factor.is_logical:
        return factor
    factor = fit_state.apply_fitted_levels(replace(factor, is_categorical=False), by_position)
    return replace(factor, is_categorical=True)


@builtin("factor", "droplevels", strict=False)
def factor(
    fit_state: StateFitter, x: Any, levels: Any = None, labels: Any = None, *, ordered: Any = None
) -> Factor:
    """Implement R's ``factor``: convert ``x``, with optional ``levels`` and ``labels``."""
    if levels is None:
        result = to_observed_factor(fit_state, x, by_position=labels is not None)
    else:
        values = to_factor(x)
        existing_labels = set(values.labels)
        new_levels = [normalize_level(v, existing_labels) for v in to_level_list(levels, "levels")]
        if len(set(map(format_level, new_levels))) < len(new_levels):
            raise make_call_error("levels", "distinct", new_levels)
        result = values.align_levels(new_levels)
    if labels is not None:
        result = _relabel_levels(result, to_level_list(labels, "labels"))
    if result.is_logical:  # use string levels, so that as.numeric() returns 1 and 2
        result = replace(result, levels=tuple(result.labels))
    if ordered is None:
        contrast = _POLYNOMIAL_CONTRAST if _has_polynomial_contrast(x) else None
        return replace(result, is_categorical=True, contrast=contrast)
    is_ordered = to_boolean(ordered, "ordered")
    contrast = _POLYNOMIAL_CONTRAST if is_ordered else None
    return replace(result, is_ordered=is_ordered, is_categorical=True, contrast=contrast)


def _has_polynomial_contrast(x: Any) -> bool:
    """Return whether ``x`` is a factor with the default polynomial contrast."""
    return isinstance(x, Factor) and x.contrast is _POLYNOMIAL_CONTRAST


@builtin("as.factor", strict=False)
def coerce_factor(fit_state: StateFitter, x: Any, levels: Any = None) -> Factor:
    """Implement ``as.factor``, which unlike ``factor`` keeps unused categorical levels."""
    if isinstance(x, Factor) and x.is_categorical and not x.is_logical and levels is None:
        return x
    return factor(fit_state, x, levels)


@builtin("ordered", "as.ordered", strict=False)
def ordered(fit_state: StateFitter, x: Any, levels: Any = None, labels: Any = None) -> Factor:
    """Convert ``x`` to an ordered factor with polynomial contrasts."""
    return factor(fit_state, x, levels, labels, ordered=True)


@builtin("as.character")
def as_character(x: Any) -> Factor:
    """Convert ``x`` to a non-categorical string column."""
    values = to_factor(x)
    return make_sorted_factor(values.codes, values.labels, is_categorical=False)


@builtin("relevel")
def relevel(fit_state: StateFitter, x: Any, ref: Any) -> Factor:
    """Make ``ref``, a level or (as in R) a one-based position, the first level of ``x``."""
    values = x if isinstance(x, Factor) else to_observed_factor(fit_state, x)
    if _has_polynomial_contrast(values):
        raise FormulaError("ordered() has no reference level. Use factor(g, ordered = FALSE).")
    values = replace(values, is_ordered=False, is_categorical=True)
    if not fit_state.needs_level_order:
        return values
    if isinstance(ref, float) and isinstance(x, Factor):
        advice = f'It is a position unless it is quoted, as in "{format_level(ref)}".'
        index = to_integer(ref, "ref", 1, len(values.levels), advice) - 1
        if not fit_state.is_predicting:
            reject_ambiguous_level(index + 1, values.labels, "ref")
    elif (name := format_level(normalize_level(ref, values.labels))) in values.labels:
        index = values.labels.index(name)
    else:
        raise DataError(f"{ref!r} is not among the levels {format_list(values.levels)}.")
    levels = list(values.levels)
    return values.align_levels([levels.pop(index), *levels])


@builtin("interaction")
def interaction(
    fit_state: StateFitter, *parts: Any, drop: Any = False, sep: Any = ".", lex_order: Any = False
) -> Factor:
    """Cross the factors ``parts``. Empty combinations get no column; ``drop`` is ignored."""
    factors = [x if isinstance(x, Factor) else to_observed_factor(fit_state, x) for x in parts]
    if not factors or math.prod(len(f.levels) for f in factors) > _MAX_COMBINATIONS:
        raise FormulaError(f"interaction() needs from 1 to {_MAX_COMBINATIONS:,} combinations.")
    step = 1 if to_boolean(lex_order, "lex.order") else -1  # the slowest-varying factor comes first
    codes = np.zeros(len(factors[0].codes), dtype=np.intp)
    for part in factors[::step]:
        codes = np.where((codes < 0) | (part.codes < 0), -1, codes * len(part.levels) + part.codes)
    combinations = itertools.product(*(part.labels for part in factors[::step]))
    names = tuple(str(sep).join(combination[::step]) for combination in combinations)
    if len(set(names)) < len(names):
        raise DataError(
            f"Different combinations get the same name with sep={sep!r}. Choose another `sep`."
        )
    return Factor(codes, names)


@builtin("cut", strict=False)
def cut(
    fit_state: StateFitter,
    x: Any,
    breaks: Any,
    labels: Any = None,
    include_lowest: Any = False,
    right: Any = True,
    dig_lab: Any = 3,
    ordered_result: Any = False,
) -> Any:
    """Bin ``x`` by ``breaks``, which are bin edges or a number of equal-width bins."""
    x, breaks = coerce_temporal([x, to_constants(breaks, "breaks", allow_times=True)])
    values, edges = to_column(x), sorted(to_floats(breaks, "breaks"))
    if len(edges) == 1:
        low, high = fit_range(fit_state, values)
        edges = _compute_equal_breaks(low, high, to_integer(edges[0], "breaks", 2))
    if len(set(edges)) < max(len(edges), 2):
        raise DataError(f"`breaks` must be distinct; got {format_list(edges)}.")
    is_right_closed = to_boolean(right, "right")
    is_end_closed = to_boolean(include_lowest, "include.lowest")
    codes = np.searchsorted(edges, values, side="left" if is_right_closed else "right") - 1
    if is_end_closed:
        end_edge, end_code = (edges[0], 0) if is_right_closed else (edges[-1], len(edges) - 2)
        codes[values == end_edge] = end_code
    codes[codes == len(edges) - 1] = -1
    if labels is False:
        return np.where(codes < 0, np.nan, codes + 1.0)
    edge_labels = _format_breaks(edges, to_integer(dig_lab, "dig.lab", 1, 17))
    names = format_intervals(edge_labels, is_right_closed, is_end_closed)
    is_ordered = to_boolean(ordered_result, "ordered_result")
    result = Factor(codes, names, is_ordered, contrast=_POLYNOMIAL_CONTRAST if is_ordered else None)
    return result if labels is None else _relabel_levels(result, to_level_list(labels, "labels"))


def _compute_equal_breaks(low: float, high: float, count: int) -> list[float]:
    """Return the edges of ``count`` equal-width bins from ``low`` to ``high``.

    The outer edges are extended by 0.1% of the range, so that the bins include both extremes.
    """
    margin = ((high - low) or abs(low) or 1.0) / 1000
    if low == high:
        return list(np.linspace(low - margin, high + margin, count + 1).tolist())
    return [low - margin, *np.linspace(low, high, count + 1)[1:-1].tolist(), high + margin]


def _format_breaks(edges: list[float], digits: int) -> list[str]:
    """Format ``edges`` with at least ``digits`` significant digits, keeping them distinct."""
    for precision in itertools.count(digits):
        labels = [f"{edge + 0:.{precision}g}".replace("inf", "Inf") for edge in edges]
        if len(set(labels)) == len(edges):
            break
    return labels


def format_intervals(
    edges: list[str], is_right_closed: bool, is_end_closed: bool
) -> tuple[str, ...]:
    """Format the intervals between consecutive ``edges``, such as ``(1,2]``."""
    names = [
        f"({a},{b}]" if is_right_closed else f"[{a},{b})" for a, b in itertools.pairwise(edges)
    ]
    if is_end_closed:
        end_index = 0 if is_right_closed else -1
        names[end_index] = f"[{names[end_index][1:-1]}]"
    return tuple(names)


@builtin("C", strict=False)
def set_contrast(
    fit_state: StateFitter,
    x: Any,
    contrast: Any = None,
    how_many: Any = None,
    *,
    levels: Any = None,
    base: Any = None,
) -> Factor:
    """Implement ``C()``: convert ``x`` to a factor that is coded by ``contrast``."""
    values = factor(fit_state, x, levels)
    if levels is not None:
        observed_labels = set(map(format_level, to_factor(x).find_observed_levels()))
        if unlisted := sorted(observed_labels - set(values.labels)):
            raise DataError(f"{format_list(unlisted)} is not among the levels given.")
    if base is not None:
        contrast = contr_treatment(base=base)
    if contrast is None:
        contrast = values.contrast or ContrastSpec("Treatment")
    if how_many is not None:
        contrast = TruncatedContrast(contrast, to_integer(how_many, "how.many", 1))
    return replace(values, contrast=contrast)


@builtin("Treatment")
def make_treatment_contrast(reference: Any = None) -> ContrastSpec:
    """Specify treatment contrasts with the baseline level ``reference``."""
    return ContrastSpec("Treatment", reference)


@builtin("contr.treatment")
def contr_treatment(n: Any = None, base: Any = None) -> ContrastSpec:
    """Return treatment contrasts. ``base`` is a label if a string, else a one-based index.

    ``n`` is ignored, because the factor determines the number of levels.
    """
    if base is None or isinstance(base, str):
        return ContrastSpec("Treatment", base)
    return ContrastSpec("Treatment", LevelIndex(to_integer(base, "base", 1) - 1))


@builtin("Sum")
def make_sum_contrast(omit: Any = None) -> ContrastSpec:
    """Specify sum-to-zero contrasts, with no column for the level ``omit``."""
    return ContrastSpec("Sum", omit)


@builtin("Poly")
def make_poly_contrast(scores: Any = None) -> ContrastSpec:
    """Specify orthogonal polynomial contrasts at the level ``scores``."""
    return ContrastSpec("Poly", None if scores is None else to_floats(scores, "scores"))


builtin("Helmert")(lambda: ContrastSpec("Helmert"))
builtin("Diff")(lambda: ContrastSpec("Diff"))
builtin("contr.sum")(lambda n: ContrastSpec("Sum"))
builtin("contr.helmert")(lambda n: ContrastSpec("Helmert"))
builtin("contr.sdif")(lambda n: ContrastSpec("Diff"))
builtin("contr.poly")(lambda n, scores=None: make_poly_contrast(scores))


def format_level_suffix(*levels: Level) -> str:
    """Format ``levels`` as a column name suffix, such as ``[2010, a]``."""
    return f"[{', '.join(map(format_level, levels))}]"


def is_indicator_call(node: Node, env: Container[str]) -> TypeGuard[Call]:
    """Return whether ``node`` calls the built-in ``i()``, and ``env`` does not shadow it."""
    return (
        isinstance(node, Call) and node.function in ("i", "fixest::i") and node.function not in env
    )


def get_indicator_levels(
    call: Call, states: Mapping[StateKey, Any]
) -> tuple[list[Level], list[Level]]:
    """Return the fitted levels of both arguments of ``call``; [] for a non-factor."""
    keys = (StateKey(str(call), position, use=LevelUse.POSITIONS) for position in (1, 2))
    periods, groups = (list(states[key][0]) if key in states else [] for key in keys)
    return periods, groups


@builtin("i", strict=False)
def build_indicators(
    fit_state: StateFitter,
    factor_var: Any,
    var: Any = None,
    ref: Any = None,
    keep: Any = None,
    *,
    ref2: Any = None,
    keep2: Any = None,
) -> Basis | Factor:
    """Build a column per level of ``factor_var``, multiplied by or crossed with ``var``."""
    if not (var is None or is_per_row(var)):
        if ref is not None:
            raise make_call_error("var", "a column, as in i(t, treated, ref = 0)", var)
        var, ref = None, var
    if var is None and ref is None and keep is None:
        # The other terms determine whether a reference level is dropped.
        return replace(to_observed_factor(fit_state, factor_var), contrast=None)
    periods = _align_to_fitted_levels(fit_state, to_factor(factor_var))
    indices = _select_level_indices(periods, ref, keep)
    if isinstance(var, Factor) and not var.is_logical:
        groups = _align_to_fitted_levels(fit_state, var)
        group_indices = _select_level_indices(groups, ref2, keep2)
        cells, indices = _cross_levels(fit_state, periods, indices, groups, group_indices)
        return _build_indicator_basis(cells, indices, [str(cells.levels[k]) for k in indices], 1.0)
    if not (ref2 is None and keep2 is None):
        raise FormulaError("`ref2` and `keep2` need a factor as the second argument.")
    suffixes = [format_level_suffix(periods.levels[k]) for k in indices]
    values = 1.0 if var is None else to_column(var)
    return _build_indicator_basis(periods, indices, suffixes, values)


def _align_to_fitted_levels(fit_state: StateFitter, x: Factor) -> Factor:
    """Recode ``x`` to its fitted levels, rejecting unseen ones.

    Unlike model factors, indicator columns are not checked for unseen levels later.
    """
    factor = replace(x, levels=tuple(x.labels)) if x.is_logical else x
    return fit_state.require_fitted_levels(replace(factor, is_categorical=False, is_ordered=False))


def _select_level_indices(factor: Factor, ref: Any, keep: Any) -> list[int]:
    """Return the indices of the levels of ``factor`` in ``keep`` but not in ``ref``."""
    if ref is True and "True" not in factor.labels:
        ref = factor.levels[:1]
    candidates = range(len(factor.levels)) if keep is None else _iter_level_indices(factor, keep)
    excluded = () if ref is None else _iter_level_indices(factor, ref)
    indices = sorted(set(candidates).difference(excluded))
    if not indices:
        raise DataError(
            f"No level of {format_list(factor.levels)} is left to estimate after `ref` and `keep`."
        )
    return indices


def _iter_level_indices(factor: Factor, levels: Any) -> Iterable[int]:
    """Yield the index in ``factor`` of each of ``levels``. An unknown level raises."""
    index_by_label = {name: k for k, name in enumerate(factor.labels)}
    for level in to_level_list(levels, "ref/keep"):
        if (name := format_level(normalize_level(level, index_by_label))) not in index_by_label:
            raise DataError(f"{level!r} is not among the levels {format_list(factor.levels, 12)}.")
        yield index_by_label[name]


def _cross_levels(
    fit_state: StateFitter,
    periods: Factor,
    period_indices: list[int],
    groups: Factor,
    group_indices: list[int],
) -> tuple[Factor, list[int]]:
    """Return the factor of observed level pairs, and the indices of those that get columns."""
    _check_indicator_size(0, len(periods.levels) * len(groups.levels))
    names = tuple(format_level_suffix(a, b) for a in periods.levels for b in groups.levels)
    codes = periods.codes * len(groups.levels) + groups.codes
    codes[(periods.codes < 0) | (groups.codes < 0)] = -1
    cells = _align_to_fitted_levels(fit_state, Factor(codes, names))
    selected_names = {
        names[a * len(groups.levels) + b] for a in period_indices for b in group_indices
    }
    return cells, [k for k, name in enumerate(cells.levels) if name in selected_names]


def _build_indicator_basis(
    factor: Factor, indices: list[int], suffixes: list[str], values: Any
) -> Basis:
    """Build an indicator column, times ``values``, for each level index in ``indices``."""
    _check_indicator_size(len(factor.codes), len(indices))
    columns = np.zeros((len(indices), len(factor.codes)))
    column_by_level = np.full(len(factor.levels) + 1, -1)
    column_by_level[indices] = np.arange(len(indices))
    targets, values = column_by_level[factor.codes], np.broadcast_to(values, len(factor.codes))
    rows = np.flatnonzero(targets >= 0)
    columns[targets[rows], rows] = values[rows]
    # Zero times NaN or infinity is not zero, so such a row is invalid in every column.
    invalid = np.flatnonzero((factor.codes < 0) | ~np.isfinite(values))
    columns[:, invalid] = np.where(factor.codes[invalid] < 0, np.nan, values[invalid])
    return Basis(columns, tuple(suffixes))


def _check_indicator_size(row_count: int, column_count: int) -> None:
    """Raise if an indicator basis of shape (column_count, row_count) is too large."""
    if column_count > MAX_COLUMNS or row_count * column_count > _MAX_INDICATOR_ENTRIES:
        raise DataError(
            f"{column_count:,} indicator columns are too many (the limits are {MAX_COLUMNS:,} "
            f"columns and {_MAX_INDICATOR_ENTRIES:,} entries). Merge the outer periods, as in "
            "i(pmin(pmax(t, -5), 5), ref = -1), or absorb a factor with many levels after '|'."
        )
