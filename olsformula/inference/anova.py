"""ANOVA tables: of the terms of one model, with effect sizes, or of a sequence of nested models."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import special
lazy from scipy.optimize import brentq

from olsformula.array_types import FloatArray
from olsformula.design.design_info import DesignInfo
from olsformula.design.model_frame import ModelFrame
from olsformula.design.reparameterization import center_contrasts
from olsformula.design.sample import SINGLETONS
from olsformula.estimation.capabilities import check_capability
from olsformula.estimation.result import FitResult
from olsformula.estimation.submodels import (
    TermContribution,
    TermTest,
    apply_wald_test,
    compare_nested_pair,
    compute_classical_test,
    compute_contribution_test,
    format_model_pair,
    get_frame_pair,
    warn_untestable_terms,
)
from olsformula.estimation.term_changes import TermReordering, iter_sequential_contributions
from olsformula.exceptions import DataError, OlsFormulaError, emit_warning, format_list
from olsformula.formula.terms import Term
from olsformula.inference.hypotheses import build_f_test_table
from olsformula.tables.results import ResultTable
from olsformula.validation import make_argument_error

_EFFECT_SIZE_CONFIDENCE = 0.95
_MAX_EXACT_NONCENTRALITY = 1e8  # above this, the numerator of F is effectively constant
_ANOVA_TYPES = {1: 1, 2: 2, 3: 3, "I": 1, "II": 2, "III": 3}
_ADJUSTMENT_DESCRIPTIONS = {
    1: "the terms before it in the model",
    2: "all terms that do not contain it",
    3: "all others, with sum-to-zero contrasts",
}


def compute_effect_sizes(fit: FitResult, table: pd.DataFrame) -> dict[str, FloatArray]:
    """Compute the effect size columns for ``table``, whose last row is the residuals."""
    df, sum_sq = table["df"].to_numpy(float), table["sum_sq"].to_numpy(copy=True)
    sum_sq[-1] = sum_sq[df == 0] = np.nan
    variance = fit.sigma * fit.sigma
    with np.errstate(invalid="ignore"):  # an exact fit leaves some terms 0 / 0
        eta = sum_sq / (sum_sq + fit.ssr)
        omega = (sum_sq - df * variance) / (sum_sq + (fit.counts.nobs - df) * variance)
    # The noncentral F distribution holds only under the classical assumptions.
    f = np.full(len(df), np.nan) if fit.covariance.is_robust else table["F"].to_numpy()
    lower = np.array(
        [_compute_eta_sq_lower_bound(*test, fit.df_resid) for test in zip(f, df, strict=True)]
    )
    return {
        "eta_sq_partial": eta,
        "omega_sq_partial": np.maximum(omega, 0.0),
        "eta_sq_lower": lower,
        "eta_sq_upper": np.where(np.isnan(lower), np.nan, 1.0),
    }


def format_effect_size_note(fit: FitResult) -> str:
    """Format the ANOVA table note on the confidence interval of the effect sizes."""
    if fit.covariance.is_robust:
        return "Effect sizes are shares of sums of squares. A robust covariance gives no interval."
    level = f"{_EFFECT_SIZE_CONFIDENCE:.0%}"
    return f"The interval for partial eta squared is one-sided, at the {level} level."


def _compute_eta_sq_lower_bound(f: float, df_num: float, df_denom: float) -> float:
    """Compute the lower confidence limit of partial eta squared (Steiger 2004).

    It follows from the smallest noncentrality that is consistent with the statistic ``f``.
    """
    if not math.isfinite(f):
        return math.nan
    if special.fdtr(df_num, df_denom, f) <= _EFFECT_SIZE_CONFIDENCE:
        return 0.0
    noncentrality = f * df_num * special.chdtri(df_denom, _EFFECT_SIZE_CONFIDENCE) / df_denom
    if f * df_num < _MAX_EXACT_NONCENTRALITY:
        noncentrality = brentq(
            lambda value: special.ncfdtr(df_num, df_denom, value, f) - _EFFECT_SIZE_CONFIDENCE,
            0,
            f * df_num,
        )
    return float(noncentrality / (noncentrality + df_denom))


def parse_anova_type(type: int | str, advice: str = "") -> int:
    """Convert ``type``, an Arabic or Roman numeral, to 1, 2 or 3."""
    anova_type = _ANOVA_TYPES.get(type) if isinstance(type, int | np.integer | str) else None
    if anova_type is None:
        raise make_argument_error("type", "1, 2 or 3", type, advice)
    return anova_type


def format_adjustment_note(anova_type: int) -> str:
    return f"Each term is adjusted for {_ADJUSTMENT_DESCRIPTIONS[anova_type]}."


def compute_anova(fit: FitResult, type: int | str, effect_size: bool = False) -> ResultTable:
    """Build the ANOVA table of the given ``type``, with effect sizes if ``effect_size``."""
    anova_type = parse_anova_type(type, "To compare models, use ols.anova(m1, m2).")
    tests = [_compute_term_test(fit, part) for part in iter_term_contributions(fit, anova_type)]
    warn_untestable_terms(fit, zip(fit.design.formula.term_labels, tests, strict=True))
    if anova_type == 3:
        _warn_partially_testable_terms(fit.design, tests)
    tests.append(TermTest(fit.df_resid, fit.residual_norm))
    rows = [
        (test.df, test.sum_sq, test.sum_sq / test.df if test.df else math.nan, test.F, test.pvalue)
        for test in tests
    ]
    labels = [*fit.design.formula.term_labels, "Residuals"]
    frame = pd.DataFrame(rows, labels, ["df", "sum_sq", "mean_sq", "F", "pvalue"])
    title = f"Type {'I' * anova_type} ANOVA of {fit.design.formula.response}"
    notes = [format_adjustment_note(anova_type)]
    if effect_size:
        frame = frame.assign(**compute_effect_sizes(fit, frame))
        notes.append(format_effect_size_note(fit))
    return build_f_test_table(fit, frame, title, *notes)


def iter_term_contributions(fit: FitResult, anova_type: int) -> Iterator[TermContribution]:
    """Yield each term's contribution in order (type I), before those containing it (II) or last."""
    design = fit.design
    if anova_type == 1:
        yield from iter_sequential_contributions(fit)
        return
    if anova_type == 3 and design.categorical_blocks:
        design = center_contrasts(design)
    reordering = TermReordering(fit, design)
    containing_columns = _find_containing_columns(design) if anova_type == 2 else {}
    for term, columns in zip(design.formula.terms, design.term_columns, strict=True):
        yield reordering.compute_contribution(columns, containing_columns.get(term, ()))


def _find_containing_columns(design: DesignInfo) -> dict[Term, list[int]]:
    """Map each term to the columns of the terms that contain it."""
    terms, terms_by_variable = design.formula.terms, defaultdict(set)
    for index, term in enumerate(terms):
        for variable in term:
            terms_by_variable[variable].add(index)
    return {
        term: [
            column
            for other in sorted(set.intersection(*(terms_by_variable[v] for v in term)) - {index})
            for column in design.term_columns[other]
        ]
        for index, term in enumerate(terms)
    }


def _compute_term_test(fit: FitResult, contribution: TermContribution) -> TermTest:
    """Test ``contribution``, conditional on its later columns if the covariance is robust."""
    df, qty, coordinates = contribution
    if not (fit.covariance.is_robust and 0 < df < len(qty)):
        return compute_contribution_test(fit, contribution)
    test = compute_classical_test(fit, df, qty[:df])
    if math.isnan(apply_wald_test(fit, test, coordinates, qty).F):
        return test._replace(F=math.nan, pvalue=math.nan)
    conditioning = _compute_conditioning_matrix(fit, coordinates, test.df)
    return apply_wald_test(fit, test, conditioning @ coordinates, conditioning @ qty)


def _compute_conditioning_matrix(fit: FitResult, coordinates: FloatArray, count: int) -> FloatArray:
    """Return rows that decorrelate the first ``count`` estimates from the rest.

    This matches ``car::Anova``. Type II assumes that the containing terms are zero, so their
    estimates are observed errors.
    """
    covariance = fit.covariance.compute_matrix(coordinates / fit.sigma)[:, count:]
    slopes = np.linalg.solve(covariance[count:], covariance[:count].T)
    return np.hstack([np.eye(count), -slopes.T])


def _warn_partially_testable_terms(design: DesignInfo, tests: list[TermTest]) -> None:
    """Warn about terms whose type III test has fewer degrees of freedom than columns."""
    rows = zip(design.formula.term_labels, design.term_columns, tests, strict=True)
    if partial_terms := [label for label, columns, test in rows if test.df < len(columns)]:
        emit_warning(
            "Empty cells or aliased columns leave part of the type III hypothesis for "
            f"{format_list(partial_terms)} untestable. The table tests the rest; consider type=2."
        )


def compare_nested_models(fits: Sequence[FitResult]) -> ResultTable:
    """Build the table of F tests between consecutive ``fits``."""
    for fit in fits:
        check_capability(fit, "anova()")
    for pair in pairwise(fits):
        _check_comparable(*pair)
    is_increasing = fits[0].df_resid >= fits[-1].df_resid
    full_fit, sign = (fits[-1], 1) if is_increasing else (fits[0], -1)
    tests = [compare_nested_pair(*pair[::sign]) for pair in pairwise(fits)]
    if not full_fit.covariance.is_robust:  # every step uses the full model's estimate of sigma
        tests = [compute_classical_test(full_fit, test.df, np.array([test.norm])) for test in tests]
    labels = [fit.design.formula.text for fit in fits]
    warn_untestable_terms(full_fit, zip(labels[1:], tests, strict=True))
    columns = [(math.nan,) * 4, *((sign * t.df, sign * t.sum_sq, t.F, t.pvalue) for t in tests)]
    norms = [fit.residual_norm for fit in fits]
    rows = [(f.df_resid, n * n, *test) for f, n, test in zip(fits, norms, columns, strict=True)]
    frame = pd.DataFrame(rows, labels, ["df_resid", "ssr", "df", "sum_sq", "F", "pvalue"])
    note = "Each model is tested against the one that was given before it."
    return build_f_test_table(full_fit, frame, "Comparison of nested models", note)


def _check_comparable(a: FitResult, b: FitResult) -> None:
    """Raise unless ``a`` and ``b`` have the same rows, covariance, weights and response."""
    hint = "Fit both to the same complete rows, as with data.dropna(subset=[...])."
    if a.counts.nobs != b.counts.nobs:
        if SINGLETONS in a.counts.dropped_counts | b.counts.dropped_counts:
            hint = "Absorbing drops singletons: fit both to data.loc[larger.resid.index]."
        sizes = f"{a.counts.nobs:,} and {b.counts.nobs:,}"
        raise DataError(f"{format_model_pair(a, b)} use different rows: {sizes}. {hint}")
    if not _has_same_covariance(a, b):
        raise OlsFormulaError(
            f"{format_model_pair(a, b)} have different covariances. "
            "Give them the same one with with_cov()."
        )
    if not (frames := get_frame_pair(a, b)):
        return
    first_frame, second_frame = frames
    if not first_frame.index.equals(second_frame.index):
        raise DataError(f"{format_model_pair(a, b)} use different rows, or another order. {hint}")
    if not (
        _has_same_weights(first_frame.weights, second_frame.weights)
        and _has_same_weights(first_frame.frequencies, second_frame.frequencies)
    ):
        raise DataError(
            f"{format_model_pair(a, b)} have different weights. Fit both with the same ones."
        )
    (first, first_size), (second, second_size) = map(_restore_response, frames)
    if (np.abs(first - second) > 1e-14 * (first_size + second_size)).any():
        raise DataError(
            f"{format_model_pair(a, b)} have different responses, so neither contains the other."
        )


def _has_same_covariance(a: FitResult, b: FitResult) -> bool:
    """Return whether ``a`` and ``b`` use the same covariance estimator and options.

    Clusters are compared by their partition of the rows if those are in memory, and otherwise by
    name.
    """
    first, second = a.spec.options, b.spec.options
    if a.covariance.name != b.covariance.name:
        return False
    if first.maxlags != second.maxlags:
        return False
    if a.covariance.name in ("HAC", "DK") and first.time != second.time:
        return False
    if a.covariance.name == "HAC" and set(first.unit) != set(second.unit):
        return False
    if frames := get_frame_pair(a, b):
        return _encode_cluster_groupings(frames[0]) == _encode_cluster_groupings(frames[1])
    return set(first.cluster) == set(second.cluster)


def _encode_cluster_groupings(frame: ModelFrame) -> set[bytes]:
    """Encode each cluster dimension's partition of the rows, independent of its labels."""
    return {pd.factorize(dimension.codes)[0].tobytes() for dimension in frame.clusters}


def _has_same_weights(a: FloatArray | None, b: FloatArray | None) -> bool:
    """Return whether the weights ``a`` and ``b`` are equal, treating None as ones."""
    return np.allclose(1.0 if a is None else a, 1.0 if b is None else b, rtol=1e-12, atol=0)


def _restore_response(frame: ModelFrame) -> tuple[FloatArray, FloatArray]:
    """Return the response with its offset added back, and the magnitude of the addends."""
    net_response = frame.take_used_rows(np.asarray(frame.response, dtype=float))
    offset = 0.0 if frame.offset is None else frame.take_used_rows(frame.offset)
    return net_response + offset, np.abs(net_response) + np.abs(offset)
