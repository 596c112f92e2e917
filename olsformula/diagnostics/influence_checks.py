"""The checks for outliers and influential rows."""

import math
from typing import Any

import numpy as np

from olsformula.array_types import BoolArray, FloatArray, IntArray
from olsformula.design.model_frame import ModelFrame
from olsformula.diagnostics.checks import (
    INCONCLUSIVE,
    MIN_SSR_FRACTION,
    OK,
    PROBLEM,
    UNCONFIRMED,
    WITHIN_CHANCE,
    CheckResult,
)
from olsformula.diagnostics.influence import (
    Influence,
    RowDeletion,
    compute_alpha_fraction,
    compute_deletion_pvalue,
    search_deletions,
)
from olsformula.diagnostics.residuals import (
    ScaledResiduals,
    TestResult,
)
from olsformula.estimation.estimates import compute_critical_t
from olsformula.exceptions import format_count, format_list
from olsformula.norms import compute_row_norms
from olsformula.tables.formatting import format_number

OUTLIER_TEST, INFLUENCE_TEST = "Bonferroni t", "Cook's distance"
_COOKS_D_THRESHOLD = 1
_EXTREME_COOKS_D = 20  # such a row dominates the fit, and can mask its own residual
_MIN_COOKS_D_PER_ROW = 1 / 8  # any large enough set changes the fit, so this is per row
_DOMINANT_COOKS_D_PER_ROW = 5  # no other set is comparable, so the p-value is not adjusted
_MAX_MASKED_LEVERAGE = 0.5  # above this a row is isolated, as in a skewed predictor's tail
_BONFERRONI_SLACK = 4  # few sets are plausible, so the bound is conservative by about this factor
_MAX_REPORTED_ROWS = 3


def check_outliers(
    influence: Influence, residuals: ScaledResiduals, relative_sd: FloatArray | None, alpha: float
) -> CheckResult:
    """Name the rows that `outlier_test` lists at ``alpha``, in the same order.

    `relative_sd` is each row's standard deviation over sigma, or None if the variance is constant.
    It affects only the status, which is unconfirmed if no rescaled residual is an outlier.
    """
    abs_rstudent = np.abs(influence.rstudent)
    critical = compute_critical_t(residuals.fit.df_resid - 1, alpha / influence.testable_count)
    is_outlier = abs_rstudent > critical
    ssr_fraction = _compute_ssr_fraction(residuals, is_outlier)
    max_rstudent = np.nanmax(abs_rstudent)
    test_result = TestResult(
        max_rstudent,
        pvalue=float(influence.compute_outlier_pvalues(np.asarray(max_rstudent))[1]),
        effect=ssr_fraction,
    )
    result = CheckResult.from_test_result(
        OUTLIER_TEST, test_result, alpha, ssr_fraction >= MIN_SSR_FRACTION
    )
    labels = _get_row_labels(
        residuals.frame, _sort_by_score(np.flatnonzero(is_outlier), abs_rstudent)
    )
    finding = (
        f"The response is far from the fit in {_format_row_labels(labels)}, with "
        f"{ssr_fraction:.0%} of the residual variation."
    )
    if result.is_problem and relative_sd is not None:
        remaining = abs_rstudent > critical * relative_sd
        names = _get_row_labels(
            residuals.frame, _sort_by_score(np.flatnonzero(remaining), abs_rstudent)
        )
        subject = _format_row_labels(names) if names else "no row"
        finding += (
            " With each residual rescaled by the standard deviation near it, "
            f"{subject} {'remain' if len(names) > 1 else 'remains'}."
        )
        if _compute_ssr_fraction(residuals, remaining) < MIN_SSR_FRACTION:
            return result.add_advice(finding, "", labels).downgrade_status(UNCONFIRMED)
    return result.add_advice(f"{finding} Check the data in these rows.", "m.outlier_test()", labels)


def _compute_ssr_fraction(residuals: ScaledResiduals, rows: BoolArray) -> float:
    """Return the share of the residual sum of squares in ``rows``."""
    return float(np.sum(residuals.values[rows] ** 2)) / residuals.fit.df_resid


def check_influential_rows(
    influence: Influence, residuals: ScaledResiduals, relative_sd: FloatArray, alpha: float
) -> CheckResult:
    """Check Cook's distances. The result always names the most influential rows."""
    frame, distances = residuals.frame, influence.cooks_d
    candidates, max_distance = search_deletions(influence, frame), float(np.nanmax(distances))
    # With few rows per coefficient, large distances occur even if the model is correct.
    critical_value = compute_critical_t(influence.fit.df_resid - 1, alpha)
    is_significant = (np.abs(influence.rstudent) > critical_value) | (distances > _EXTREME_COOKS_D)
    influential: IntArray = np.flatnonzero((distances > _COOKS_D_THRESHOLD) & is_significant)
    result = CheckResult(INFLUENCE_TEST, max_distance)
    masked_set = _find_masked_rows(candidates, influence, frame, relative_sd, alpha)
    # If a single row exceeds the set's per-row distance, the set's other rows add little.
    if masked_set and (not len(influential) or masked_set.cooks_d_per_row >= max_distance):
        influential = masked_set.row_indices
        result = CheckResult(f"Joint {INFLUENCE_TEST}", masked_set.cooks_d)

    reported = influential if len(influential) else _select_most_influential(candidates)
    reported = _sort_by_score(reported, distances)
    unit_leverage_rows = np.flatnonzero(influence.has_unit_leverage)
    change_message, effect = _describe_deletion(influence, frame, reported)
    sentences = []
    if len(reported):
        prefix = (
            "The estimates are pulled far by" if len(influential) else "The most influence lies in"
        )
        row_list = _format_row_labels(_get_row_labels(frame, reported))
        sentences += [f"{prefix} {row_list}.", change_message]
    if len(unit_leverage_rows):
        row_list = _format_row_labels(_get_row_labels(frame, unit_leverage_rows))
        sentences.append(f"Leverage is 1 in {row_list}, so some estimate rests on one row.")
    result = result._replace(effect=effect, finding=" ".join(sentences))
    if not len(influential) + len(unit_leverage_rows):
        result = result._replace(labels=_get_row_labels(frame, reported))
        extreme_set = _select_extreme_set(candidates)
        # Such a set is significant by itself, and not after the adjustment for the search.
        if (
            extreme_set
            and compute_deletion_pvalue(extreme_set, influence.fit.df_resid, 1.0) < alpha
        ):
            test = f"Joint {INFLUENCE_TEST}" if len(extreme_set.row_indices) > 1 else INFLUENCE_TEST
            return result._replace(test=test, statistic=extreme_set.cooks_d, status=INCONCLUSIVE)
        return result._replace(
            status=WITHIN_CHANCE if extreme_set or max_distance > _COOKS_D_THRESHOLD else OK
        )
    return result._replace(
        status=PROBLEM,
        labels=_get_row_labels(
            frame, np.append(reported if len(influential) else influential, unit_leverage_rows)
        ),
        next_step="m.plot_influence()" if len(influential) else 'm.influence().query("hat == 1")',
    )


def _find_masked_rows(
    candidates: list[RowDeletion],
    influence: Influence,
    frame: ModelFrame,
    relative_sd: FloatArray,
    alpha: float,
) -> RowDeletion | None:
    """Return the significant candidate with the largest Cook's distance per row, if any."""

    def is_significant(deletion: RowDeletion) -> bool:
        pvalue = _compute_adjusted_pvalue(influence, relative_sd, deletion)
        return pvalue < _BONFERRONI_SLACK * alpha

    best = max(filter(is_significant, candidates), key=lambda d: d.cooks_d_per_row, default=None)
    exact = best and RowDeletion.from_rows(influence, frame, best.row_indices)
    return exact if exact and is_significant(exact) else None


def _compute_adjusted_pvalue(
    influence: Influence, relative_sd: FloatArray, deletion: RowDeletion
) -> float:
    """Return the search-adjusted outlier p-value of `deletion`, or 1 if not influential."""
    is_influential = (
        deletion.cooks_d > _COOKS_D_THRESHOLD and deletion.cooks_d_per_row >= _MIN_COOKS_D_PER_ROW
    )
    # With absorbed effects, the level count dilutes a single row's Cook's distance.
    if not is_influential or (
        len(deletion.row_indices) == 1 and not influence.fit.counts.absorbed_rank
    ):
        return 1.0
    # Rows that dominate the fit also distort the estimate of their own variance.
    variance = (
        1.0
        if _is_extreme_deletion(deletion)
        else float(np.mean(relative_sd[deletion.row_indices] ** 2))
    )
    is_masked = influence.hat[deletion.row_indices].max() < _MAX_MASKED_LEVERAGE
    is_dominant = is_masked and deletion.cooks_d_per_row > _DOMINANT_COOKS_D_PER_ROW
    alpha_fraction = 1.0 if is_dominant else compute_alpha_fraction(deletion, influence.hat)
    if not alpha_fraction:
        return 1.0
    return compute_deletion_pvalue(deletion, influence.fit.df_resid, variance) / alpha_fraction


def _is_extreme_deletion(deletion: RowDeletion) -> bool:
    """Return whether Cook's distance of ``deletion``, total and per row, is extreme."""
    return deletion.cooks_d > _EXTREME_COOKS_D and deletion.cooks_d_per_row >= _MIN_COOKS_D_PER_ROW


def _select_extreme_set(candidates: list[RowDeletion]) -> RowDeletion | None:
    """Return the extreme candidate with the largest Cook's distance per row, if there is one."""
    extreme_sets = filter(_is_extreme_deletion, candidates)
    return max(extreme_sets, key=lambda deletion: deletion.cooks_d_per_row, default=None)


def _select_most_influential(candidates: list[RowDeletion]) -> IntArray:
    """Return the rows of the most extreme candidate, or else of the top small one."""
    if extreme_set := _select_extreme_set(candidates):
        return extreme_set.row_indices
    small_sets = [d for d in candidates if len(d.row_indices) <= _MAX_REPORTED_ROWS]
    if not small_sets:
        return np.empty(0, np.intp)
    return max(small_sets, key=lambda deletion: deletion.cooks_d).row_indices


def _describe_deletion(
    influence: Influence, frame: ModelFrame, row_indices: IntArray
) -> tuple[str, float]:
    """Describe the largest slope change from deleting `row_indices`.

    Return the sentence, and the size of the change in standard errors.
    """
    fit, pronoun = influence.fit, "it" if len(row_indices) == 1 else "them"
    if not len(row_indices):
        return "", math.nan
    deletion = RowDeletion.from_rows(influence, frame, row_indices)
    if deletion is None:
        return f"Without {pronoun}, some coefficient has no estimate.", math.nan
    estimates, se, _ = fit.coefficient_estimates
    coordinates = fit.coefficients.coordinates
    changes = -fit.sigma * (coordinates @ deletion.qty_change)
    se = np.where(se > 0, se, fit.sigma * compute_row_norms(coordinates))
    slopes = np.flatnonzero(~np.isnan(estimates))[
        bool(fit.design.formula.has_intercept and fit.df_model) :
    ]
    k = slopes[np.argmax(np.abs(changes[slopes]) / se[slopes])]
    change_in_se = abs(changes[k]) / se[k]
    old_text, new_text = (
        format_number(value, 0, 3, resolution=abs(changes[k]))
        for value in (estimates[k], estimates[k] + changes[k])
    )
    change = f"{fit.design.column_names[k]} goes from {old_text} to {new_text}"
    return f"Without {pronoun}, {change}, by {change_in_se:,.1f} standard errors.", change_in_se


def _sort_by_score(row_indices: IntArray, scores: FloatArray) -> IntArray:
    """Sort `row_indices` by descending `scores`."""
    return row_indices[np.argsort(-scores[row_indices], kind="stable")]


def _get_row_labels(frame: ModelFrame, row_indices: IntArray) -> tuple[Any, ...]:
    """Return the index labels of ``frame`` at ``row_indices``."""
    return tuple(frame.index[row_indices])


def _format_row_labels(labels: tuple[Any, ...]) -> str:
    """Format ``labels`` as a row count followed by a list in parentheses."""
    return f"{format_count(len(labels), 'row')} ({format_list(labels)})"
