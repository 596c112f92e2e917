"""The influence of deleting one row or a set of rows, from residuals and leverages.

Rows with influence in the same direction mask each other, so that each has a small Cook's distance.
A greedy search finds such sets. Deleting a row updates the other residuals and leverages in closed
form, so nothing is refitted.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from olsformula.array_types import BoolArray, FloatArray, IntArray
from olsformula.data.dataset import remove_unused_index_labels
from olsformula.design.model_frame import ModelFrame
from olsformula.estimation.estimates import check_alpha, compute_critical_t
from olsformula.estimation.result import FitResult
from olsformula.exceptions import DataError, describe_rows, emit_warning, format_count
from olsformula.norms import normalize_rows
from olsformula.tables.results import ResultTable, build_result_table

INFLUENCE_MEASURES = ("hat", "rstandard", "rstudent", "cooks_d", "dffits", "covratio")
_CANDIDATE_COUNT = 60  # by Cook's distance, and the same number by leverage
_SEARCH_START_COUNT = 3
_MAX_DELETED_ROWS = 30
_DF_PER_DELETED_ROW = 5
_MIN_HAT_COMPLEMENT = 1e-7  # below this 1 - leverage, deleting the row reduces the rank


@dataclass(frozen=True)
class Influence:
    """Influence measures by row in use. All but ``hat`` are NaN where the leverage is 1."""

    fit: FitResult
    hat: FloatArray
    rstandard: FloatArray

    @classmethod
    def from_fit(cls, fit: FitResult, frame: ModelFrame) -> Influence:
        """Compute the leverage and standardized residuals of the rows of ``frame``."""
        hat, residuals = fit.compute_leverage(frame)
        residuals[(hat == 1) | (not fit.sigma > 0)] = np.nan
        return cls(fit, hat, residuals / np.sqrt(1 - hat))

    @property
    def has_unit_leverage(self) -> BoolArray:
        """The mask of rows with leverage 1, which are fitted exactly for any response."""
        result: BoolArray = self.hat == 1
        return result

    @property
    def testable_count(self) -> int:
        """The number of observations with leverage below 1, which can be tested as outliers."""
        return self.fit.counts.nobs - int(np.count_nonzero(self.has_unit_leverage))

    def compute_outlier_pvalues(self, rstudent: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the unadjusted and Bonferroni-adjusted two-sided p-values of `rstudent`."""
        pvalues = 2 * special.stdtr(self.fit.df_resid - 1, -np.abs(rstudent))
        return pvalues, np.minimum(pvalues * self.testable_count, 1.0)

    @cached_property
    def hat_complement(self) -> FloatArray:
        """``1 - hat``, with NaN instead of zero."""
        return np.where(self.has_unit_leverage, np.nan, 1 - self.hat)

    @cached_property
    def variance_ratio(self) -> FloatArray:
        """The ratio of the leave-one-out residual variance to the full-sample one."""
        df = self.fit.df_resid
        if df < 2:
            return np.full_like(self.hat, np.nan)
        deleted_ssr = df - self.rstandard**2
        # If the other rows fit exactly, this difference is rounding error of either sign.
        deleted_ssr[deleted_ssr < df * self.fit.residual_relative_error / self.hat_complement] = 0.0
        return deleted_ssr / (df - 1)

    @cached_property
    def rstudent(self) -> FloatArray:
        """The externally studentized residuals, as R's ``rstudent``."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.rstandard / np.sqrt(self.variance_ratio)

    @cached_property
    def cooks_d(self) -> FloatArray:
        """Cook's distance of each row."""
        parameter_count = self.fit.parameter_count or math.nan
        return self.rstandard**2 * self.hat / self.hat_complement / parameter_count

    @property
    def dffits(self) -> FloatArray:
        """The scaled change in each row's fitted value when that row is deleted."""
        with np.errstate(invalid="ignore"):
            return self.rstudent * np.sqrt(self.hat / self.hat_complement)

    @property
    def covratio(self) -> FloatArray:
        """The ratio of the covariance determinants without and with each row."""
        return self.variance_ratio**self.fit.parameter_count / self.hat_complement


def build_influence_table(fit: FitResult) -> pd.DataFrame:
    """Build the table of `INFLUENCE_MEASURES`, with one row per row in use."""
    frame = fit.require_frame()
    measures = _compute_influence_and_warn(fit, frame)
    values = np.array([getattr(measures, name) for name in INFLUENCE_MEASURES])
    return pd.DataFrame(values.T, frame.index, list(INFLUENCE_MEASURES), copy=False)


def compute_dfbetas(fit: FitResult) -> pd.DataFrame:
    """Return the scaled change in each coefficient from deleting each row."""
    frame = fit.require_frame()
    measures = _compute_influence_and_warn(fit, frame)
    unit_coordinates = normalize_rows(fit.coefficients.coordinates)
    unit_coordinates[fit.aliased] = np.nan
    values = fit.compute_response_weights(frame, unit_coordinates)
    with np.errstate(invalid="ignore"):
        values *= measures.rstudent / np.sqrt(measures.hat_complement)
    if frame.frequencies is not None:
        values /= np.sqrt(frame.frequencies)
    return pd.DataFrame(values.T, frame.index, fit.design.column_names, copy=False)


def run_outlier_test(fit: FitResult, alpha: float) -> ResultTable:
    """List the rows with a Bonferroni p-value below `alpha`, or else the most extreme."""
    check_alpha(alpha)
    frame = fit.require_frame()
    measures = Influence.from_fit(fit, frame)
    abs_rstudent = np.abs(measures.rstudent)
    if np.isnan(abs_rstudent).all():
        raise DataError(
            "No outlier can be tested: the fit is exact, or becomes exact without any one row."
        )
    critical_value = compute_critical_t(fit.df_resid - 1, alpha / measures.testable_count)
    outlier_count = int(np.count_nonzero(abs_rstudent > critical_value))
    row_indices = find_top_indices(abs_rstudent, max(outlier_count, 1))
    pvalues, adjusted_pvalues = measures.compute_outlier_pvalues(measures.rstudent[row_indices])
    columns = {
        "rstudent": measures.rstudent[row_indices],
        "pvalue": pvalues,
        "bonferroni_pvalue": adjusted_pvalues,
    }
    notes = [
        "Bonferroni's p-value allows for the search through "
        f"{format_count(measures.testable_count, 'row')}.",
        f"Every row where it is below {alpha:g} is listed."
        if outlier_count
        else f"It is below {alpha:g} in none, so the most extreme row is listed.",
    ]
    index = remove_unused_index_labels(frame.index[row_indices])
    return build_result_table(pd.DataFrame(columns, index), "Outlier test", notes)


def find_top_indices(scores: FloatArray, count: int) -> IntArray:
    """Return the indices of the `count` largest `scores` in descending order, without NaN."""
    indices = np.flatnonzero(~np.isnan(scores))
    if len(indices) > count:
        indices = indices[np.argpartition(-scores[indices], count)[:count]]
    return indices[np.argsort(-scores[indices], kind="stable")]


def _compute_influence_and_warn(fit: FitResult, frame: ModelFrame) -> Influence:
    """Compute the influence measures, and warn about rows with leverage 1."""
    measures = Influence.from_fit(fit, frame)
    if measures.has_unit_leverage.any():
        emit_warning(
            f"Leverage is 1 in {describe_rows(frame.index, measures.has_unit_leverage)}, as it is "
            "for the only row of a level. Deleting such a row reduces the rank, so its influence "
            "measures are NaN. Merge rare levels or drop those rows."
        )
    return measures


class RowDeletion(NamedTuple):
    """The effect of deleting a set of rows, in units of sigma."""

    row_indices: IntArray  # among the rows in use
    qty_change: FloatArray  # their contribution to Q'y
    ssr_change: float  # their contribution to the residual sum of squares

    @classmethod
    def from_rows(
        cls, influence: Influence, frame: ModelFrame, row_indices: IntArray
    ) -> RowDeletion | None:
        """Compute the exact effect of deleting `row_indices`; None if that reduces the rank."""
        basis = influence.fit.compute_q_rows(frame, row_indices)
        hat_complement = np.eye(len(row_indices)) - basis @ basis.T
        if frame.absorbed_groupings:  # absorbed effects also contribute to the hat matrix
            sqrt_weights = (
                np.ones(len(row_indices))
                if frame.weights is None
                else np.sqrt(frame.weights[row_indices])
            )
            indicators = [
                (np.arange(frame.row_count) == row) / sqrt_weight
                for row, sqrt_weight in zip(row_indices, sqrt_weights, strict=True)
            ]
            residualized = influence.fit.residualize_columns(frame, indicators)
            hat_complement = residualized.T @ residualized
        if np.linalg.eigvalsh(hat_complement)[0] <= influence.fit.leverage_tolerance:
            return None
        residuals = influence.rstandard[row_indices] * np.sqrt(
            influence.hat_complement[row_indices]
        )
        deleted_errors = np.linalg.solve(hat_complement, residuals)
        return cls(row_indices, deleted_errors @ basis, float(deleted_errors @ residuals))

    @property
    def cooks_d(self) -> float:
        """The joint Cook's distance (Cook and Weisberg, 1982), excluding absorbed effects."""
        return float(self.qty_change @ self.qty_change) / len(self.qty_change)

    @property
    def cooks_d_per_row(self) -> float:
        """The distance of each row if all contributed equally to the joint change."""
        return self.cooks_d / len(self.row_indices) ** 2


def search_deletions(influence: Influence, frame: ModelFrame) -> list[RowDeletion]:
    """Grow influential row sets greedily, starting from each of the most influential rows.

    With absorbed effects the results are approximate, because the search ignores the dependence
    among rows of one level. `RowDeletion.from_rows` is exact.
    """
    fit = influence.fit
    top_cooks_rows = find_top_indices(influence.cooks_d, _CANDIDATE_COUNT)
    top_leverage_rows = find_top_indices(
        np.where(influence.has_unit_leverage, np.nan, influence.hat), _CANDIDATE_COUNT
    )
    row_indices = np.concatenate([top_cooks_rows, np.setdiff1d(top_leverage_rows, top_cooks_rows)])
    hat_complement = influence.hat_complement[row_indices]
    residuals = influence.rstandard[row_indices] * np.sqrt(hat_complement)
    basis = fit.compute_q_rows(frame, row_indices)
    max_size = min(max(fit.df_resid // _DF_PER_DELETED_ROW, 1), _MAX_DELETED_ROWS)
    return [
        deletion
        for start in range(min(_SEARCH_START_COUNT, len(top_cooks_rows)))
        for deletion in _grow_deletion(
            row_indices, basis, residuals, hat_complement, start, max_size
        )
    ]


def _grow_deletion(
    row_indices: IntArray,
    basis: FloatArray,
    residuals: FloatArray,
    hat_complement: FloatArray,
    start: int,
    max_size: int,
) -> Iterator[RowDeletion]:
    """Yield nested deletions of up to `max_size` rows, beginning with candidate `start`."""
    sensitivities = basis  # each row times the inverse Gram matrix of the remaining rows
    deleted_indices: list[int] = []
    qty_change, ssr_change = np.zeros(basis.shape[1]), 0.0
    while (
        len(deleted_indices) < max_size
        and (is_deletable := hat_complement > _MIN_HAT_COMPLEMENT).any()
    ):
        deleted_errors = residuals / np.where(is_deletable, hat_complement, np.nan)
        gains = deleted_errors * (
            2 * sensitivities @ qty_change
            + deleted_errors * np.einsum("ij,ij->i", sensitivities, sensitivities)
        )
        k = int(np.nanargmax(gains)) if deleted_indices else start
        if not is_deletable[k]:
            return
        deleted_indices.append(k)
        qty_change = qty_change + deleted_errors[k] * sensitivities[k]
        ssr_change = ssr_change + deleted_errors[k] * residuals[k]
        yield RowDeletion(row_indices[deleted_indices], qty_change, ssr_change)
        hat = basis @ sensitivities[k]
        residuals = residuals + hat * deleted_errors[k]
        sensitivities = sensitivities + np.outer(hat / hat_complement[k], sensitivities[k])
        hat_complement = hat_complement - hat * hat / hat_complement[k]
        hat_complement[k] = 0.0


def compute_deletion_pvalue(deletion: RowDeletion, df: int, variance_ratio: float) -> float:
    """F-test the deleted rows' residuals, given their relative `variance_ratio`."""
    row_count = len(deletion.row_indices)
    residual_variance = (df - deletion.ssr_change) / (df - row_count)
    f = (
        deletion.ssr_change / (row_count * variance_ratio) / residual_variance
        if residual_variance > 0
        else math.inf
    )
    return float(special.fdtrc(row_count, df - row_count, f))


def compute_alpha_fraction(deletion: RowDeletion, hat: FloatArray) -> float:
    """Return this set's weight in a Bonferroni bound over all sets of its size.

    Rows are weighted by squared leverage, because the search favors high-leverage rows.
    """
    fractions = hat[deletion.row_indices] ** 2 / (hat @ hat)
    return math.factorial(len(fractions)) * float(fractions.prod())
