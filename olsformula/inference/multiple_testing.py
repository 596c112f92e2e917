"""Multiplicity-adjusted p-values and simultaneous intervals for a family of comparisons."""

import math
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import special

from olsformula.array_types import BoolArray, FloatArray
from olsformula.estimation.covariance_interface import Covariance
from olsformula.estimation.estimates import compute_critical_t
from olsformula.exceptions import OlsFormulaError, format_count
from olsformula.inference.distributions import (
    MaxTDistribution,
    compute_critical_range,
    compute_range_tail,
)
from olsformula.norms import normalize_rows
from olsformula.validation import check_choice, make_argument_error

# The description of each adjustment in a table's note.
ADJUSTMENTS = {
    "tukey": "Tukey's method",
    "dunnett": "Dunnett's method",
    "mvt": "the multivariate t distribution",
    "scheffe": "Scheffé's method",
    "sidak": "Šidák's method",
    "holm": "Holm's method, with Bonferroni's intervals",
    "bonferroni": "Bonferroni's method",
    "fdr": "Benjamini and Hochberg's false discovery rate, with Bonferroni's intervals",
    "none": "",
}
_MAX_CORRELATED_TESTS = 1_000


def check_adjustment(method: object) -> str:
    """Validate ``method`` as a value of ``adjust``, and return it as a string."""
    check_choice("adjust", method, ADJUSTMENTS)
    return str(method)


def adjust_table(
    table: pd.DataFrame,
    adjust: str | None,
    alpha: float,
    covariance: Covariance | None = None,
    coordinates: FloatArray | None = None,
) -> tuple[pd.DataFrame, list[str]]:
    """Adjust all rows of the `table` of estimates as one family, and return it with its notes.

    `coordinates` has a row for each estimate, from which `covariance` gives their correlations.
    Both are None if the estimates come from several models.
    """
    if adjust is None or check_adjustment(adjust) == "none":
        return table, []
    if adjust == "tukey":
        advice = "Tukey's method is for all pairs of means. Use emmeans().pairs(), or 'sidak'."
        raise make_argument_error("adjust", "valid for any estimates", adjust, advice)
    if covariance is None and adjust in ("dunnett", "mvt", "scheffe"):
        constraint = "a method that needs no covariance across models"
        raise make_argument_error("adjust", constraint, adjust, "Use 'holm', 'sidak' or 'fdr'.")

    def compute_rank(is_tested: BoolArray) -> int:
        assert coordinates is not None
        return int(np.linalg.matrix_rank(normalize_rows(coordinates[is_tested])))

    def compute_correlation(is_tested: BoolArray) -> FloatArray:
        assert covariance is not None
        assert coordinates is not None
        rows: FloatArray = coordinates[is_tested]
        return covariance.compute_matrix(rows / covariance.compute_standard_errors(rows)[:, None])

    tests = format_count(int(table["pvalue"].notna().sum()), "test")
    note = f"p-values and intervals are adjusted for {tests} by {ADJUSTMENTS[adjust]}."
    return adjust_for_multiplicity(table, adjust, alpha, compute_rank, compute_correlation), [note]


def adjust_for_multiplicity(
    family: pd.DataFrame,
    method: str,
    alpha: float,
    compute_rank: Callable[[BoolArray], int],
    compute_correlation: Callable[[BoolArray], FloatArray],
) -> pd.DataFrame:
    """Adjust the testable rows of the table of estimates ``family`` by ``method``.

    ``compute_rank`` and ``compute_correlation`` take the mask of those rows, and are called only by
    the methods that need them.
    """
    is_testable = np.isfinite(family["pvalue"].to_numpy())
    test_count = int(is_testable.sum())
    if test_count < 2 or method == "none":
        return family
    pvalue, t, df = (family[name].to_numpy()[is_testable] for name in ("pvalue", "t", "df"))
    match method:
        case "tukey":
            pvalue, critical_values = _adjust_tukey(t, df, alpha)
        case "scheffe":
            pvalue, critical_values = _adjust_scheffe(t, df, alpha, compute_rank(is_testable))
        case "dunnett" | "mvt":
            _check_correlated_count(test_count, method)
            pvalue, critical_values = _adjust_dunnett(
                t, df, alpha, MaxTDistribution(compute_correlation(is_testable))
            )
        case "sidak":
            pvalue = -special.expm1(test_count * special.log1p(-pvalue))
            critical_values = compute_critical_t(df, -math.expm1(math.log1p(-alpha) / test_count))
        case _:  # the stepwise methods have no intervals of their own
            pvalue = _adjust_ranked_pvalues(pvalue, method)
            critical_values = compute_critical_t(df, alpha / test_count)
    pvalues, margin = np.full((2, len(family)), np.nan)
    pvalues[is_testable] = pvalue
    margin[is_testable] = critical_values * family["se"].to_numpy()[is_testable]
    margin[family["se"].to_numpy() == 0] = 0.0
    estimate = family["estimate"]
    return family.assign(pvalue=pvalues, lower=estimate - margin, upper=estimate + margin)


def _adjust_tukey(t: FloatArray, df: FloatArray, alpha: float) -> tuple[FloatArray, FloatArray]:
    """Return Tukey's adjusted p-values and critical values for the statistics ``t``."""
    mean_count = (1 + math.sqrt(1 + 8 * len(t))) / 2  # inverts pairs = k * (k - 1) / 2
    pvalue = compute_range_tail(math.sqrt(2) * np.abs(t), mean_count, df)
    return pvalue, compute_critical_range(alpha, mean_count, df) / math.sqrt(2)


def _adjust_scheffe(
    t: FloatArray, df: FloatArray, alpha: float, rank: int
) -> tuple[FloatArray, FloatArray]:
    """Return Scheffé's adjusted p-values and critical values for a family of this ``rank``."""
    return special.fdtrc(rank, df, t * t / rank), np.sqrt(rank * special.fdtri(rank, df, 1 - alpha))


def _adjust_dunnett(
    t: FloatArray, df: FloatArray, alpha: float, distribution: MaxTDistribution
) -> tuple[FloatArray, FloatArray]:
    """Return adjusted p-values and critical values from the max-t ``distribution``."""
    critical_values = {
        value: distribution.compute_critical_value(alpha, value) for value in np.unique(df)
    }
    pvalue = list(map(distribution.compute_upper_tail, np.abs(t), df, strict=True))
    return np.array(pvalue), np.array([critical_values[value] for value in df])


def _check_correlated_count(test_count: int, method: str) -> None:
    """Raise if ``test_count`` exceeds the limit of the correlated adjustment ``method``."""
    if test_count > _MAX_CORRELATED_TESTS:
        raise OlsFormulaError(
            f"adjust={method!r} takes up to {_MAX_CORRELATED_TESTS:,} comparisons; got "
            f"{test_count:,}. Use adjust='sidak', which is slightly more conservative."
        )


def _adjust_ranked_pvalues(pvalue: FloatArray, method: str) -> FloatArray:
    """Adjust ``pvalue`` by the ``method`` "holm", "fdr" or "bonferroni"."""
    order, test_count, result = np.argsort(pvalue), len(pvalue), len(pvalue) * pvalue
    if method == "holm":
        result[order] = np.maximum.accumulate(pvalue[order] * np.arange(test_count, 0, -1))
    elif method == "fdr":
        result[order[::-1]] = np.minimum.accumulate(
            result[order[::-1]] / np.arange(test_count, 0, -1)
        )
    return np.minimum(result, 1.0)
