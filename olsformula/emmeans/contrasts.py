"""Contrasts among marginal means within each ``by`` group, adjusted for multiplicity."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from scipy import sparse
lazy from scipy.sparse import csr_array

from olsformula.array_types import Array, BoolArray, FloatArray, IntArray
from olsformula.emmeans.means import GridMeans
from olsformula.estimation.estimability import extract_testable_combinations
from olsformula.estimation.estimates import Estimates
from olsformula.exceptions import OlsFormulaError, format_list, suggest_name
from olsformula.inference.multiple_testing import (
    ADJUSTMENTS,
    adjust_for_multiplicity,
    check_adjustment,
)
from olsformula.prediction.predictors import build_index, format_value, warn_inestimable
from olsformula.tables.results import ResultTable
from olsformula.validation import make_argument_error

MAX_COMPARISONS = 500_000
_DEGREE_NAMES = ("linear", "quadratic", "cubic", "quartic", "degree 5", "degree 6")
_ZERO_SUM_TOLERANCE = 1e-10  # relative to the sum of absolute weights
_CONTRAST_BATCH_SIZE = 2048
_MAX_CANCELLATION = 1e4  # in a variance computed by subtraction
_MIN_VARIANCE = 1e-290  # smaller values lose precision to underflow
_CANCELLATION_TOLERANCE = 1e-12  # a sum below this fraction of its terms is zero


class ComparedMeans(NamedTuple):
    """The names and predictor values of the means to compare."""

    names: Array  # object dtype
    values: list[tuple[str, ...]]  # for each mean, its value of each predictor
    separator: str  # between the two sides of a name: " - ", or " / " for ratios
    control: object = None  # by default, the first

    def find_index(self, level: object) -> int:
        """Return the index of `level`: a level, a tuple of levels, or a mean's name."""
        key = tuple(map(format_value, level if isinstance(level, tuple) else [level]))
        names: list[tuple[str, ...]] = [(name,) for name in self.names]
        for choices in (self.values, names):
            if key in choices:
                return choices.index(key)
        level_labels = [values[0] if len(values) == 1 else values for values in self.values]
        raise OlsFormulaError(f"{level!r} is not among the levels {format_list(level_labels, 12)}.")


class ContrastWeights(NamedTuple):
    """Named contrasts, as a sparse matrix of weights."""

    names: Array
    matrix: Any  # sparse, with a row per contrast and a column per mean
    # set if each contrast is a difference of two means
    pairs: tuple[IntArray, IntArray] | None = None


def sum_contrast_weights(weights: Any) -> Array:
    """Return the row sums of `weights`, which are exactly zero for true contrasts."""
    sums = weights.sum(axis=1)
    rounded: Array = np.where(
        np.abs(sums) <= _ZERO_SUM_TOLERANCE * abs(weights).sum(axis=1), 0.0, sums
    )
    return rounded


class ContrastMethod(NamedTuple):
    """A type of contrast, with its table title and default multiplicity adjustment."""

    build_weights: Callable[[ComparedMeans], ContrastWeights]
    title_template: str  # has a {} placeholder for the noun
    default_adjust: str  # as in R's emmeans


def _build_difference_weights(
    means: ComparedMeans, first: IntArray, second: IntArray
) -> ContrastWeights:
    """Build the contrasts ``mean[first] - mean[second]``."""
    entries = np.tile([1.0, -1.0], len(first)), np.column_stack([first, second]).ravel()
    row_starts = np.arange(0, 2 * len(first) + 1, 2)
    matrix = csr_array((*entries, row_starts), (len(first), len(means.names)))
    return ContrastWeights(
        means.names[first] + means.separator + means.names[second], matrix, (first, second)
    )


def _build_dense_weights(names: Sequence[object], rows: Any) -> ContrastWeights:
    """Build contrast weights from one name and one dense row per contrast."""
    return ContrastWeights(
        np.array(list(map(str, names)), dtype=object), csr_array(np.array(rows, float))
    )


def _build_pairwise_weights(means: ComparedMeans) -> ContrastWeights:
    """Build the difference of every pair of ``means``, earlier minus later."""
    check_comparison_count(math.comb(len(means.names), 2))
    return _build_difference_weights(means, *np.triu_indices(len(means.names), 1))


def _build_revpairwise_weights(means: ComparedMeans) -> ContrastWeights:
    """Build the difference of every pair of ``means``, later minus earlier."""
    check_comparison_count(math.comb(len(means.names), 2))
    return _build_difference_weights(means, *np.tril_indices(len(means.names), -1))


def check_comparison_count(count: int) -> None:
    """Raise unless `count` is between 1 and `MAX_COMPARISONS`."""
    if not count:
        raise OlsFormulaError(
            "There is only one mean in each group, so there are no comparisons. Name a factor, or "
            "set a numeric predictor to several values, as with at={'x': [1, 2]}."
        )
    if count > MAX_COMPARISONS:
        raise OlsFormulaError(
            f"These means make {count:,} comparisons, and the limit is {MAX_COMPARISONS:,}. "
            "Choose the values to compare with at=."
        )


def _build_consecutive_weights(means: ComparedMeans) -> ContrastWeights:
    """Build the difference of each of ``means`` from the preceding one."""
    indices = np.arange(1, len(means.names))
    return _build_difference_weights(means, indices, indices - 1)


def _build_control_weights(means: ComparedMeans) -> ContrastWeights:
    """Build the difference of each of ``means`` from the control, by default the first."""
    control = 0 if means.control is None else means.find_index(means.control)
    treatments = np.delete(np.arange(len(means.names)), control)
    return _build_difference_weights(means, treatments, np.full(len(treatments), control))


def _build_deviation_weights(means: ComparedMeans) -> ContrastWeights:
    """Build the contrast of each mean with the average of all."""
    count = len(means.names)
    return _build_dense_weights(
        [f"{name} effect" for name in means.names], np.eye(count) - 1 / count
    )


def _build_polynomial_weights(means: ComparedMeans) -> ContrastWeights:
    """Build orthogonal polynomials for equally spaced levels, as coprime integers."""
    count = len(means.names)
    x = np.array([Fraction(2 * k + 1 - count, 2) for k in range(count)])
    previous, current, rows = 0 * x, x**0, []
    for k in range(min(count - 1, len(_DEGREE_NAMES))):
        recurrence_factor = Fraction(k * k * (count * count - k * k), 4 * (4 * k * k - 1))
        previous, current = current, x * current - recurrence_factor * previous
        integer_row = current * math.lcm(*(value.denominator for value in current))
        rows.append(integer_row / math.gcd(*map(int, integer_row)))
    return _build_dense_weights(_DEGREE_NAMES[: len(rows)], rows)


CONTRAST_METHODS = {
    "pairwise": ContrastMethod(_build_pairwise_weights, "Pairwise {}", "tukey"),
    "revpairwise": ContrastMethod(_build_revpairwise_weights, "Pairwise {}", "tukey"),
    "trt.vs.ctrl": ContrastMethod(_build_control_weights, "Treatment-control {}", "dunnett"),
    "consec": ContrastMethod(_build_consecutive_weights, "Consecutive {}", "mvt"),
    "eff": ContrastMethod(_build_deviation_weights, "Level-to-average {}", "fdr"),
    "poly": ContrastMethod(_build_polynomial_weights, "Polynomial {}", "none"),
}


def resolve_contrast_method(method: object) -> ContrastMethod:
    """Return the method for a name in `CONTRAST_METHODS`, or for a mapping of weights."""
    if isinstance(method, Mapping) and method:
        return ContrastMethod(
            lambda means: _build_custom_weights(method, means), "Planned {}", "none"
        )
    if isinstance(method, str) and method in CONTRAST_METHODS:
        return CONTRAST_METHODS[method]
    constraint = (
        f"one of {format_list(list(CONTRAST_METHODS))}, or a dict of weights by name such as "
        "{'a vs b': [1, -1, 0]}"
    )
    raise make_argument_error(
        "method", constraint, method, suggest_name(str(method), CONTRAST_METHODS)
    )


def _build_custom_weights(contrasts: Mapping[Any, Any], means: ComparedMeans) -> ContrastWeights:
    """Build weights from ``contrasts``, a mapping from name to user-supplied weights."""
    rows = [_parse_weight_row(name, values, means) for name, values in contrasts.items()]
    return _build_dense_weights(list(contrasts), rows)


def _parse_weight_row(name: object, values: Any, means: ComparedMeans) -> Array:
    """Validate the weights of contrast `name`, given as a sequence or a mapping by level."""
    if hasattr(values, "items"):  # keyed by level, so the order does not matter
        row = np.zeros(len(means.names), dtype=object)
        for level, weight in values.items():
            row[means.find_index(level)] = weight
        values = row
    try:
        weights = np.array(values, dtype=float)
    except TypeError, ValueError:
        weights = np.empty(0)
    if weights.shape != means.names.shape or not np.isfinite(weights).all():
        raise OlsFormulaError(
            f"The contrast {name!r} needs a number for each of the {len(means.names)} means, in "
            f"the order {format_list(means.names.tolist(), 12)}, or a dict of numbers by level."
        )
    return weights


class ContrastFamily(NamedTuple):
    """A set of contrasts that share one multiplicity adjustment."""

    cell_indices: IntArray
    weights: ContrastWeights
    names: list[pd.Index]  # one index level, or one per factor of an interaction


def build_contrast_table(
    means: GridMeans, method: object, adjust: str | None, ref: object, interaction: object
) -> ResultTable:
    """Estimate the contrasts of `means` that `method` or `interaction` specifies."""
    methods = _resolve_methods(means, method, interaction)
    if ref is not None and CONTRAST_METHODS["trt.vs.ctrl"] not in methods:
        advice = "It names the control level of that method."
        raise make_argument_error("ref", "None unless the method is 'trt.vs.ctrl'", ref, advice)
    is_interaction, first_method = len(methods) > 1, methods[0]
    adjust = check_adjustment(adjust or ("none" if is_interaction else first_method.default_adjust))
    if adjust == "tukey" and (is_interaction or first_method.default_adjust != "tukey"):
        advice = "Tukey's method is for all pairs. Use adjust='mvt' or 'sidak'."
        raise make_argument_error("adjust", "valid for these contrasts", adjust, advice)
    ratio_transform = (transform := means.back_transform) and transform.ratio_transform
    families = build_families(means, methods, " / " if ratio_transform else " - ", ref)
    if any(sum_contrast_weights(family.weights.matrix).any() for family in families):
        ratio_transform = None
    by_labels, tables = means.grid.get_cell_labels(means.by), []
    for family in families:
        group_cells = np.full(len(family.weights.names), family.cell_indices[0])
        index = build_index([*(group[group_cells] for group in by_labels), *family.names])
        tables.append(estimate_family(means, family, adjust, index))
    table = pd.concat(tables)
    warn_inestimable(table.index[table["estimate"].isna()], "difference")
    title = "Interaction {}" if is_interaction else first_method.title_template
    notes = [format_adjustment_note(means, adjust)] * (len(table) > len(families))
    if CONTRAST_METHODS["poly"] in methods:
        notes.append("The polynomials take the levels to be equally spaced.")
    if ratio_transform:
        notes.insert(0, f"Back-transformed from {means.quantity_label}. Each t tests a ratio of 1.")
        title = f"{title.format('ratios')} of {ratio_transform.response_label}"
        return means.build_table(ratio_transform.transform_table(table), title, *notes)
    if transform:
        notes.insert(0, f"These stay on the scale of {means.quantity_label}.")
    noun = "differences" if families[0].weights.pairs else "contrasts"
    return means.build_table(table, f"{title.format(noun)} of {means.quantity_label}", *notes)


def format_adjustment_note(
    means: GridMeans, adjust: str, subject: str = "p-values and intervals"
) -> str:
    """Format the table note that names the multiplicity adjustment ``adjust``."""
    if adjust == "none":
        return f"{subject} are not adjusted."
    scope = f" for each {' and '.join(means.by)}" if means.by else ""
    return f"{subject} are adjusted{scope} by {ADJUSTMENTS[adjust]}."


def _resolve_methods(means: GridMeans, method: object, interaction: object) -> list[ContrastMethod]:
    """Return one method for all the means, or one per factor of an `interaction`."""
    if interaction is None or interaction is False:
        return [resolve_contrast_method("eff" if method is None else method)]
    if interaction is True:
        interaction, method = "eff" if method is None else method, None
    is_list = isinstance(interaction, list | tuple)
    factor_methods: Any = interaction if is_list else [interaction] * len(means.specs)
    if method is not None or len(factor_methods) != len(means.specs) or len(factor_methods) < 2:
        raise OlsFormulaError(
            "`interaction` replaces `method`, for the means of two or more factors. Pass one "
            f"contrast type, or a list with one for each of {format_list(means.specs)}; "
            f"got method={method!r}, interaction={interaction!r}."
        )
    return list(map(resolve_contrast_method, factor_methods))


def build_families(
    means: GridMeans, methods: Sequence[ContrastMethod], separator: str = " - ", ref: object = None
) -> list[ContrastFamily]:
    """Build one family of contrasts for each ``by`` group with at least two means."""
    labels, families, comparison_count = means.grid.get_cell_labels(means.specs), [], 0
    label_means = partial(_label_compared_means, separator=separator, control=ref)
    for cells in means.grid.group_cells(means.by):
        if len(cells) < 2:
            continue
        family_labels = [values[cells] for values in labels]
        if len(methods) > 1:
            family = _build_interaction_family(cells, family_labels, methods, label_means)
        else:
            weights = methods[0].build_weights(label_means(family_labels))
            family = ContrastFamily(cells, weights, [pd.Index(weights.names, name="contrast")])
        families.append(family)
        comparison_count += len(family.weights.names)
        check_comparison_count(comparison_count)
    check_comparison_count(comparison_count)
    return families


def _label_compared_means(
    labels: Sequence[pd.Index], separator: str, control: object
) -> ComparedMeans:
    """Name each mean from its `labels`, for use in contrast names."""
    values = list(zip(*(map(format_value, index) for index in labels), strict=True))
    # "dose1 - dose2", since "1 - 2" would read as arithmetic
    prefixes = [f"{index.name}" * (index.dtype.kind in "fiu") for index in labels]
    names = [" ".join(map(str.__add__, prefixes, parts, strict=True)) for parts in values]
    return ComparedMeans(np.array(names, dtype=object), values, separator, control)


def _build_interaction_family(
    cell_indices: IntArray,
    labels: Sequence[pd.Index],
    methods: Sequence[ContrastMethod],
    label_means: Any,
) -> ContrastFamily:
    """Build the Kronecker product of each factor's contrasts. The first varies fastest."""
    unique_levels = [index.unique() for index in labels]
    if np.prod(list(map(len, unique_levels))) != len(cell_indices):
        factors = format_list([index.name for index in labels])
        raise OlsFormulaError(f"Interaction contrasts need crossed factors; {factors} are nested.")
    factor_weights = [
        m.build_weights(label_means([index]))
        for m, index in zip(methods, unique_levels, strict=True)
    ][::-1]
    check_comparison_count(int(np.prod([len(weights.names) for weights in factor_weights])))
    matrix = sparse.csr_array(reduce(sparse.kron, (weights.matrix for weights in factor_weights)))
    columns = list(
        zip(*itertools.product(*(weights.names for weights in factor_weights)), strict=True)
    )[::-1]
    names = [pd.Index(c, name=index.name) for c, index in zip(columns, labels, strict=True)]
    return ContrastFamily(cell_indices, ContrastWeights(np.array(columns[0]), matrix), names)


def estimate_family(
    means: GridMeans, family: ContrastFamily, adjust: str, index: Any = None
) -> pd.DataFrame:
    """Return the estimates of `family` on the fitted scale, adjusted by method `adjust`."""
    cell_indices, weights, _ = family
    if weights.pairs and means.fit.covariance.coefficient_df is None:
        estimates = _estimate_differences(means, family, *weights.pairs)
    else:  # each may have its own degrees of freedom
        estimates = _estimate_contrasts_directly(means, family, np.arange(len(weights.names)))

    def compute_rank(is_tested: BoolArray) -> int:
        matrix = weights.matrix[np.flatnonzero(is_tested)]
        eigenvalues, eigenvectors = np.linalg.eigh((matrix.T @ matrix).toarray())
        basis = eigenvectors[:, eigenvalues > _CANCELLATION_TOLERANCE * eigenvalues[-1]].T
        basis[:, abs(matrix).sum(axis=0) == 0] = 0.0  # exact zeros: unused means may be inestimable
        rows = apply_contrasts(basis, means.functions.matrix[cell_indices])
        return len(extract_testable_combinations(means.fit, rows).values)

    def compute_correlation(is_tested: BoolArray) -> FloatArray:
        matrix, se = weights.matrix[np.flatnonzero(is_tested)], estimates.se[is_tested]
        rows = apply_contrasts(matrix, means.functions.matrix[cell_indices])
        coordinates = means.fit.combine_centered_rows(rows).coordinates
        grand_mean_part = (
            np.nan_to_num(sum_contrast_weights(matrix) * means.functions.grand_mean_se) / se
        )
        result: FloatArray = means.fit.covariance.compute_matrix(
            coordinates / se[:, None]
        ) + np.outer(grand_mean_part, grand_mean_part)
        return result

    table = estimates.to_frame(index, means.alpha)
    return adjust_for_multiplicity(table, adjust, means.alpha, compute_rank, compute_correlation)


def apply_contrasts(weights: Any, rows: FloatArray) -> FloatArray:
    """Compute ``weights @ rows`` so that shared terms, like the intercept, cancel exactly."""
    relative_rows = rows - rows[0]
    sums = weights @ relative_rows
    sums[np.abs(sums) <= _CANCELLATION_TOLERANCE * (abs(weights) @ np.abs(relative_rows))] = 0.0
    result: FloatArray = sums + np.multiply.outer(sum_contrast_weights(weights), rows[0])
    return result


def _estimate_differences(
    means: GridMeans, family: ContrastFamily, first: IntArray, second: IntArray
) -> Estimates:
    """Estimate the differences of means `first` and `second` from their covariance.

    Differences whose variance suffers cancellation are recomputed directly.
    """
    fit, (rows, offsets, _), cell_indices = means.fit, means.functions, family.cell_indices
    relative = fit.combine_centered_rows(rows[cell_indices] - rows[cell_indices[0]])
    values = relative.values + (offsets[cell_indices] - offsets[cell_indices[0]])
    with np.errstate(over="ignore", invalid="ignore"):
        covariance = fit.covariance.compute_matrix(relative.coordinates)
        variance_sum = covariance[first, first] + covariance[second, second]
        variance = variance_sum - 2 * covariance[first, second]
        is_accurate = variance > np.maximum(variance_sum / _MAX_CANCELLATION, _MIN_VARIANCE)
        estimate, se = values[first] - values[second], np.sqrt(variance)
    df = np.full(len(first), float(fit.covariance.df))
    if (is_inaccurate := ~is_accurate | np.isnan(estimate)).any():
        estimate[is_inaccurate], se[is_inaccurate], df[is_inaccurate] = (
            _estimate_contrasts_directly(means, family, np.flatnonzero(is_inaccurate))
        )
    return Estimates(estimate, se, df)


def _estimate_contrasts_directly(
    means: GridMeans, family: ContrastFamily, contrast_indices: IntArray
) -> Estimates:
    """Estimate each of `contrast_indices` as its own linear function, in batches."""
    augmented_matrix, batches = np.column_stack(means.functions[:2])[family.cell_indices], []
    for batch in np.split(
        contrast_indices, range(_CONTRAST_BATCH_SIZE, len(contrast_indices), _CONTRAST_BATCH_SIZE)
    ):
        weights = family.weights.matrix[batch]
        sums = apply_contrasts(weights, augmented_matrix)
        contrasts = means.functions._replace(matrix=sums[:, :-1], offsets=sums[:, -1])
        batches.append(contrasts.compute_estimates(means.fit, sum_contrast_weights(weights)))
    return Estimates(*map(np.concatenate, zip(*batches, strict=True)))
