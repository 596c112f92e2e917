"""The Newey-West (HAC) and Driscoll-Kraay (DK) covariances, for autocorrelated errors."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple, Self

import numpy as np

from olsformula.array_types import FloatArray, IntArray
from olsformula.covariance.base import SandwichCovariance
from olsformula.covariance.cluster import compute_small_sample_factor
from olsformula.covariance.cluster_effects import (
    GroupedSandwichCovariance,
    find_cluster_specific_effects,
)
from olsformula.covariance.cluster_sums import sum_cluster_scores
from olsformula.data.columns import Factor, to_factor
from olsformula.data.dataset import describe_column
from olsformula.data.grouping import Grouping, concatenate_factors
from olsformula.design.lag_options import (
    UNORDERED_SOURCE,
    declare_shift_panel,
    explain_undeclared_keys,
)
from olsformula.design.model_frame import ModelFrame
from olsformula.design.model_spec import FitOptions
from olsformula.design.time_index import get_time_values, group_by_unit, sort_by_time
from olsformula.estimation.capabilities import check_capability
from olsformula.estimation.nesting import count_unnested_parameters
from olsformula.estimation.solution import RegressionSolution
from olsformula.exceptions import DataError, FitWarning, describe_rows, format_count
from olsformula.linalg.group_sums import BoundaryRows, WindowGram
from olsformula.validation import check_integer, make_argument_error

_BLOCK_VALUES = 1_000_000  # scores that are multiplied at a time
BARTLETT_CONSTANT = 1.1447  # Newey and West (1994)


def collect_distinct_times(fit: RegressionSolution) -> FloatArray:
    """Return the sorted distinct values of `time` in the rows of `fit`."""
    times: FloatArray = fit.reduce_rows(_find_distinct_times, np.union1d, "HAC")
    return times


def compute_within_unit_meat(fit: RegressionSolution, times: FloatArray, lags: int) -> FloatArray:
    """Sum the Bartlett-weighted products of scores that share a unit, of shape (rank, rank).

    The distance between two rows is that of their indices in `times`.
    """
    sums: _PanelSums = fit.reduce_rows(
        partial(_compute_panel_sums, times, lags), partial(_merge_panel_sums, lags), "HAC"
    )
    return sums.meat


class _PanelSums(NamedTuple):
    """The meat of some rows, and those within `lags` periods of either end of their unit."""

    meat: FloatArray
    scores: FloatArray  # (row_count, rank)
    periods: IntArray
    labels: tuple[Factor, ...]  # for each column of `unit`, the value in each row


def _get_times(fit: RegressionSolution, frame: ModelFrame) -> FloatArray:
    """Return the values of the ``time`` option for the rows of ``frame``."""
    assert fit.spec.options.time is not None
    return get_time_values(frame, fit.spec.options.time)


def _find_distinct_times(fit: RegressionSolution, frame: ModelFrame) -> FloatArray:
    """Return the sorted distinct time values of ``frame``."""
    return np.unique(_get_times(fit, frame))


def _compute_panel_sums(
    times: FloatArray, lags: int, fit: RegressionSolution, frame: ModelFrame
) -> _PanelSums:
    """Compute the within-unit HAC sums of ``frame``; raise if a unit repeats a time."""
    units = group_by_unit(frame, fit.spec.options.unit)
    indices = np.searchsorted(times, _get_times(fit, frame))
    keys = units.codes * len(times) + indices
    order = np.argsort(keys, kind="stable")
    if not np.diff(keys[order]).all():
        repeated = np.isin(keys, keys[order][1:][np.diff(keys[order]) == 0])
        raise DataError(
            f"HAC needs one row for each unit and time, but {describe_rows(frame.index, repeated)} "
            "have duplicates. If several columns identify a unit, list them all in unit=."
        )
    scores = fit.compute_response_weights(frame, np.eye(fit.rank))
    scores *= fit.build_matrix(frame).matvec(fit.residual_transform)
    sums = _PanelSums(scores @ scores.T, scores.T, indices, ())
    sums = sums._replace(meat=sums.meat + _sum_lagged_products(sums, units.codes, order, lags))
    return _keep_boundary_rows(sums, units, order, lags)


def _merge_panel_sums(lags: int, earlier: _PanelSums, later: _PanelSums) -> _PanelSums:
    """Merge the HAC sums of consecutive chunks; raise if a unit's periods are unordered."""
    units = Grouping.from_factors(
        list(map(concatenate_factors, earlier.labels, later.labels, strict=True))
    )
    scores = np.vstack([earlier.scores, later.scores])
    sums = _PanelSums(earlier.meat + later.meat, scores, np.r_[earlier.periods, later.periods], ())
    order = np.argsort(units.codes, kind="stable")
    if (np.diff(sums.periods[order])[np.diff(units.codes[order]) == 0] <= 0).any():
        raise DataError(
            "The rows of a unit repeat a time or are out of order, and a stream cannot be sorted "
            "here. Sort it by the column that time= names, as with .sort() or .sort_values()."
        )
    products = _sum_lagged_products(sums, units.codes, order, lags, split=len(earlier.periods))
    return _keep_boundary_rows(sums._replace(meat=sums.meat + products), units, order, lags)


def _sum_lagged_products(
    sums: _PanelSums, units: IntArray, order: IntArray, lags: int, split: int | None = None
) -> FloatArray:
    """Sum over pairs of distinct rows, or only over those on opposite sides of index `split`.

    `order` sorts the rows by unit, and then by period.
    """
    total = np.zeros_like(sums.meat)
    block_size = max(_BLOCK_VALUES // max(len(total), 1), 1)
    for offset in range(1, lags + 1):
        first, second = order[:-offset], order[offset:]
        weights = 1 - (sums.periods[second] - sums.periods[first]) / (lags + 1)
        is_pair = (units[first] == units[second]) & (weights > 0)
        if split is not None:
            is_pair &= (first < split) & (second >= split)
        pairs = np.flatnonzero(is_pair)
        for start in range(0, len(pairs), block_size):
            block = pairs[start : start + block_size]
            total += (sums.scores[first[block]].T * weights[block]) @ sums.scores[second[block]]
    return total + total.T


def _keep_boundary_rows(
    sums: _PanelSums, units: Grouping, order: IntArray, lags: int
) -> _PanelSums:
    """Keep the first and last `lags` rows of each unit, and at least one to check the order."""
    codes, count = units.codes[order], max(lags, 1)
    is_interior = np.zeros(len(order), dtype=bool)
    is_interior[count:-count] = codes[: -2 * count] == codes[2 * count :]
    rows = order[~is_interior]
    labels = tuple(replace(label, codes=label.codes[units.codes[rows]]) for label in units.labels)
    return _PanelSums(sums.meat, sums.scores[rows], sums.periods[rows], labels)


@dataclass(frozen=True, kw_only=True)
class HACCovariance(SandwichCovariance):
    """The heteroskedasticity- and autocorrelation-consistent covariance (Bartlett kernel)."""

    cov_types: ClassVar[tuple[str, ...]] = ("HAC",)
    supported_options = ("maxlags",)

    maxlags: int

    @classmethod
    def validate_options(cls, name: str, options: FitOptions) -> None:
        super().validate_options(name, options)
        if options.maxlags is not None:
            check_integer("maxlags", options.maxlags, 0)
        if options.unit and options.time is None:
            constraint = f"the column of periods for cov_type={name!r} with unit="
            raise make_argument_error("time", constraint, None)

    @classmethod
    def from_scores(cls, name: str, fit: RegressionSolution) -> Self:
        if (spec := declare_shift_panel(fit.spec)) is not fit.spec:
            cls.validate_options(name, spec.options)
            fit = replace(fit, spec=spec)
        _check_time_order(fit)
        if fit.spec.options.unit:
            return cls._estimate_within_units(name, fit)
        fit = _order_rows_by_time(fit)
        maxlags, nobs = fit.spec.options.maxlags, fit.counts.nobs
        lags = _select_maxlags(fit) if maxlags is None else int(maxlags)
        if lags >= nobs:
            raise make_argument_error("maxlags", f"less than the row count, {nobs:,}", lags)
        # Rows j apart share lags + 1 - j windows, which gives Bartlett weights at one product per
        # row.
        merge = partial(WindowGram.merge, r_inverse=fit.q_transform)
        gram = fit.reduce_rows(
            partial(_compute_window_gram, lags), merge, name
        ).compute_padded_gram(fit.q_transform)
        return cls.from_meat(name, fit, gram / (lags + 1), maxlags=lags)

    @classmethod
    def _estimate_within_units(cls, name: str, fit: RegressionSolution) -> Self:
        """Estimate fixest's `NW` for a panel, with its corrections for small samples."""
        times = collect_distinct_times(fit)
        period_count = len(times)
        lags = choose_panel_lags(fit.spec.options.maxlags, period_count)
        meat = compute_within_unit_meat(fit, times, lags)
        meat *= compute_small_sample_factor(fit, period_count, count_unnested_parameters(fit))
        return cls.from_meat(name, fit, meat, df=period_count - 1, maxlags=lags)

    def describe_assumption(self, options: FitOptions) -> str:
        order = "" if options.time is None else f" in {describe_column(options.time)}"
        if options.unit:
            order += f", within each {' and '.join(map(describe_column, options.unit))}"
        return f"are robust to unequal variance and autocorrelation up to lag {self.maxlags}{order}"

    @property
    def description(self) -> str:
        return f"{self.name}, {format_count(self.maxlags, 'lag')}"


def choose_panel_lags(maxlags: int | None, period_count: int) -> int:
    """Validate `maxlags`, which defaults to the fourth root of `period_count`."""
    lags = int(period_count**0.25 if maxlags is None else maxlags)
    if lags >= period_count:
        raise make_argument_error("maxlags", f"less than the period count, {period_count:,}", lags)
    if period_count < 2:
        raise DataError("`time` must have at least 2 distinct values; got 1.")
    return lags


def _check_time_order(fit: RegressionSolution) -> None:
    """Raise unless `time`, or else the row order, identifies consecutive observations."""
    if fit.spec.options.time is not None:
        return
    check_capability(fit, "cov_type='HAC' without time")
    if reason := explain_undeclared_keys(fit.spec):
        raise DataError(f"HAC depends on the order of the rows. {reason}")
    if not fit.require_rows("HAC").data.has_row_order:
        raise DataError(f"HAC depends on the order of the rows. {UNORDERED_SOURCE}")


def _order_rows_by_time(fit: RegressionSolution) -> RegressionSolution:
    """Sort the in-memory rows of ``fit`` by time, or verify that a stream is sorted."""
    rows, time = fit.require_rows("HAC"), fit.spec.options.time
    if time is None:
        return fit
    if rows.frame:
        fit = replace(fit, rows=sort_by_time(rows.frame, time))
    fit.reduce_rows(_TimeRange.from_frame, _TimeRange.merge, "HAC")
    return fit


class _TimeRange(NamedTuple):
    """The first and last times of a segment whose times are strictly increasing."""

    first: float
    last: float

    @classmethod
    def from_frame(cls, fit: RegressionSolution, frame: ModelFrame) -> _TimeRange:
        """Return the first and last time of ``frame``."""
        assert fit.spec.options.time is not None
        return cls.from_times(get_time_values(frame, fit.spec.options.time))

    def merge(self, other: _TimeRange) -> _TimeRange:
        """Extend the range with the next chunk, ``other``, and check the time order."""
        self.from_times(np.array([self.last, other.first]))
        return _TimeRange(self.first, other.last)

    @classmethod
    def from_times(cls, times: FloatArray) -> _TimeRange:
        """Return the range of ``times``, raising `DataError` unless they strictly increase."""
        min_step = np.diff(times).min(initial=np.inf)
        if min_step < 0:
            raise DataError(
                "The rows are out of order in time, and a stream cannot be sorted here. "
                "Sort it by the column that time= names, as with .sort() or .sort_values()."
            )
        if min_step == 0:
            raise DataError(
                "HAC needs one row for each time, but `time` has duplicate values. "
                "For a panel, name its units with unit=, or use cov_type='DK'."
            )
        return cls(times[0], times[-1])


def _compute_window_gram(lags: int, fit: RegressionSolution, frame: ModelFrame) -> WindowGram:
    """Compute the Gram matrix of the moving score sums of ``frame``."""
    return WindowGram.from_matrix(
        fit.build_matrix(frame), fit.residual_transform, fit.q_transform, lags
    )


def _select_maxlags(fit: RegressionSolution) -> int:
    """Select the number of lags by the Newey-West plug-in rule."""
    nobs = fit.counts.nobs
    if not (fit.rank and fit.sigma > 0):
        return 0
    pilot_lags = int(4 * (nobs / 100) ** (2 / 9))
    products = fit.reduce_rows(
        partial(_LaggedProducts.from_frame, pilot_lags), _LaggedProducts.merge, "HAC"
    ).products
    spectrum, slope = 2 * products.sum() - products[0], 2 * np.arange(pilot_lags + 1) @ products
    ratio = abs(slope / spectrum) if spectrum else 0.0
    return min(math.floor(BARTLETT_CONSTANT * (ratio**2 * nobs) ** (1 / 3)), nobs - 1)


class _LaggedProducts(NamedTuple):
    """Sums of lagged products of one series: the sum of the scores of all slopes."""

    products: FloatArray
    boundary_rows: BoundaryRows

    @classmethod
    def from_frame(cls, lags: int, fit: RegressionSolution, frame: ModelFrame) -> _LaggedProducts:
        """Compute the lagged products of a weighted sum of the scores, up to ``lags``."""
        solution = fit.solution
        slopes = solution.independent_columns
        if fit.df_model:
            slopes = slopes[fit.design.formula.has_intercept :]
        column_weights = np.zeros(len(solution.centered_coefficients))
        column_weights[slopes] = 1 / np.abs(solution.r_factor.recenter_r(0.0)[:, slopes]).max()
        series = fit.design.build_matrix(replace(frame, response=None)).matvec(column_weights)
        series *= fit.build_matrix(frame).matvec(fit.residual_transform)
        return cls(
            _compute_lagged_products(series, lags), BoundaryRows.from_rows(series[:, None], lags)
        )

    def merge(self, other: _LaggedProducts) -> _LaggedProducts:
        """Add the products of the next chunk, ``other``, and those across the boundary."""
        earlier, later = self.boundary_rows, other.boundary_rows
        overlap, tail, head = (
            _compute_lagged_products(rows[:, 0], earlier.lags)
            for rows in (earlier.get_overlap_rows(later), earlier.tail, later.head)
        )
        products = self.products + other.products + (overlap - tail - head)
        return _LaggedProducts(products, earlier.merge(later))


def _compute_lagged_products(series: FloatArray, lags: int) -> FloatArray:
    """Compute the inner product of ``series`` with itself at lags 0 to ``lags``."""
    return np.array([series[lag:] @ series[: -lag or None] for lag in range(lags + 1)])


class DriscollKraayCovariance(HACCovariance, GroupedSandwichCovariance):
    """The Newey-West estimator, applied to the scores summed within each period."""

    cov_types = ("DK",)

    @classmethod
    def validate_options(cls, name: str, options: FitOptions) -> None:
        if options.time is None:
            raise make_argument_error("time", "the column of periods for cov_type='DK'", None)
        super().validate_options(name, options)

    @classmethod
    def from_scores(cls, name: str, fit: RegressionSolution) -> Self:
        (score_sums,) = sum_cluster_scores(fit, _get_period_factors)
        (labels,), maxlags = score_sums.labels, fit.spec.options.maxlags
        scores = (score_sums.scores @ fit.q_transform)[np.argsort(labels.map_levels(labels.levels))]
        period_count = len(scores)
        lags = choose_panel_lags(maxlags, period_count)
        meat = scores.T @ scores
        for lag in range(1, lags + 1):
            products = scores[lag:].T @ scores[:-lag]
            meat += (1 - lag / (lags + 1)) * (products + products.T)
        # As in fixest, periods are not clusters: effects nested in them still count.
        meat *= compute_small_sample_factor(fit, period_count, count_unnested_parameters(fit))
        specific_effects = find_cluster_specific_effects(fit, [score_sums], _get_period_factors)
        return cls.from_grouped_meat(
            name, fit, meat, specific_effects, df=period_count - 1, maxlags=lags
        )

    def explain_nan_errors(self, message: str) -> tuple[FitWarning, ...]:
        cause = "the residuals cancel within each period, as when a factor marks the periods"
        return (*self.fit_warnings, FitWarning(f"{message}: {cause}."))

    def describe_assumption(self, options: FitOptions) -> str:
        assert options.time is not None
        return (
            f"are robust to correlation within each period of {describe_column(options.time)}, "
            f"and between periods up to lag {self.maxlags}"
        )


def _get_period_factors(fit: RegressionSolution, frame: ModelFrame) -> tuple[Factor, ...]:
    """Return the periods of ``frame`` as a single cluster dimension."""
    assert fit.spec.options.time is not None
    return (to_factor(get_time_values(frame, fit.spec.options.time)),)
