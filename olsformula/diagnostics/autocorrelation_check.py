"""The autocorrelation check, including whether the model's covariance accounts for it."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from olsformula.array_types import FloatArray, IntArray
from olsformula.covariance.hac import BARTLETT_CONSTANT
from olsformula.data.columns import Factor, to_numeric
from olsformula.data.temporal import is_date
from olsformula.design.model_spec import FitOptions
from olsformula.diagnostics.autocorrelation import ResidualSeries, estimate_demeaning_bias
from olsformula.diagnostics.checks import (
    ALLOWED_FOR,
    PROBLEM,
    WITHIN_CHANCE,
    CheckResult,
)
from olsformula.diagnostics.residuals import (
    ScaledResiduals,
    encode_combinations,
    get_value_arrays,
)
from olsformula.estimation.estimates import compute_critical_t
from olsformula.prediction.counterfactual import find_shift_calls
from olsformula.transforms.interpreter import find_names

AUTOCORRELATION_TEST = "Breusch-Godfrey"
_MIN_CORRELATION = 0.1  # the smallest practically significant value
_SEASONAL_LAGS = 12  # covers monthly, quarterly and day-of-week seasonality
_MIN_CLUSTERS = 10  # required to recommend clustering
_DF_PER_LAG = 4
_MIN_SEASONAL_LAGS = 7  # with fewer rows, the joint test has little power
_REPEATED_TIMES_MESSAGE = (
    "Some rows share a time and a unit, if any, so their order is undefined. If columns identify "
    "each series, list them all in unit=. For repeated cross-sections, cluster the errors."
)


def check_autocorrelation(residuals: ScaledResiduals, alpha: float) -> CheckResult:
    """Check the rows in model order, then within panel units if that finds no problem."""
    series = ResidualSeries.from_options(residuals)
    if series.has_repeated_times:
        return CheckResult(AUTOCORRELATION_TEST, finding=_REPEATED_TIMES_MESSAGE)
    result = _check_series(series, alpha)
    if result.is_problem or series.units is not None or not residuals.frame.absorbed_groupings:
        return result
    units = max(residuals.frame.absorbed_groupings, key=lambda groups: groups.group_count).codes
    if _has_contiguous_groups(series, units, 1):
        return result
    panel_result = _check_series(ResidualSeries.from_codes(residuals, series.periods, units), alpha)
    return panel_result if panel_result.status in (PROBLEM, ALLOWED_FOR) else result


def _check_series(series: ResidualSeries, alpha: float) -> CheckResult:
    """Test lag 1, then all seasonal lags jointly if that finds no problem."""
    residuals = series.residuals
    max_order = min(_SEASONAL_LAGS, residuals.fit.df_resid // _DF_PER_LAG)
    orders = (1, max_order) if max_order >= _MIN_SEASONAL_LAGS else (1,)
    correlations = np.array([series.compute_autocorrelation(lag + 1) for lag in range(orders[-1])])
    n, demeaning_bias = residuals.frame.row_count, estimate_demeaning_bias(residuals)
    results = []
    for order, test_result in zip(orders, series.test_breusch_godfrey(*orders), strict=True):
        # Fitting the means of small groups induces negative correlation within them.
        critical_value = compute_critical_t(n, alpha / order) / math.sqrt(n)
        bias_bound = demeaning_bias and demeaning_bias + critical_value
        tested = correlations[:order]
        magnitudes = np.where((tested < 0) & (-tested < bias_bound), 0.0, np.abs(tested))
        scores = magnitudes if magnitudes.max() >= _MIN_CORRELATION else np.abs(tested)
        lag = 1 + int(scores.argmax())
        test_result = test_result._replace(effect=tested[lag - 1])
        test_name = AUTOCORRELATION_TEST + f" ({order} lags)" * (order > 1)
        result = CheckResult.from_test_result(
            test_name, test_result, alpha, abs(test_result.effect) >= _MIN_CORRELATION
        )
        if magnitudes.max() < max(
            _MIN_CORRELATION, critical_value if demeaning_bias and order > 1 else 0
        ):
            result = result.downgrade_status(WITHIN_CHANCE)
        if result.is_problem:
            is_strong = np.abs(correlations) >= max(abs(test_result.effect) / 2, critical_value)
            lags = {lag, *(1 + np.flatnonzero(is_strong)).tolist()}
            bandwidth = max(_select_bandwidth(correlations[k - 1], k, n) for k in lags)
            return _recommend_covariance(result, series, lag, bandwidth, alpha)
        results.append(result)
    return results[0]


def _recommend_covariance(
    result: CheckResult, series: ResidualSeries, lag: int, bandwidth: int, alpha: float
) -> CheckResult:
    """Recommend a covariance for the correlation at `lag`, unless the model's covers it."""
    covariance = series.residuals.fit.covariance
    maxlags = getattr(covariance, "maxlags", None)
    clusters = [cluster.codes for cluster in series.residuals.frame.clusters]

    def is_within_clusters(cluster_codes: Sequence[IntArray]) -> bool:
        lag_alpha = alpha / (_SEASONAL_LAGS if lag > 1 else 1)
        uncovered = _find_uncovered_correlations(
            series, cluster_codes, range(lag, lag + 1), lag_alpha
        )
        return not (uncovered * result.effect > 0).any()

    subject = "Neighboring residuals" if lag == 1 else f"Residuals {lag} rows apart"
    sentences = [f"{subject} have a correlation of {result.effect:.2f}."]
    if clusters:
        if is_within_clusters(clusters):
            return result.downgrade_status(ALLOWED_FOR)
        sentences.append("It reaches across the clusters, so the standard errors miss it.")
    elif maxlags is not None:
        uncovered_lags = range(maxlags + 1, maxlags + _SEASONAL_LAGS + 1)
        if (
            maxlags >= bandwidth
            or not _find_uncovered_correlations(series, [], uncovered_lags, alpha).any()
        ):
            return result.downgrade_status(ALLOWED_FOR)
        sentences.append(f"It reaches beyond lag {maxlags}, where the standard errors stop.")

    for name, codes in _find_cluster_candidates(series).items():
        if _has_contiguous_groups(series, codes, lag) and is_within_clusters([codes]):
            sentences.append(f"It lies within each {name}, so cluster by that.")
            next_step = f"m.with_cov(cluster={json.dumps(name, ensure_ascii=False)})"
            return result.add_advice(" ".join(sentences), next_step)
    if maxlags is None and not _has_time_order(series):
        sentences.append(
            "The model has no time order, so the table may be sorted by a variable that the model "
            "omits. Add that variable, or cluster by it. If the rows are a time series, pass its "
            "column of times to fit as `time`, and diagnose again."
        )
        return result.add_advice(" ".join(sentences), "m.resid.reset_index(drop=True).plot()")
    sentences.append(
        "If the rows are in time order, allow for it as below; if they come in groups, as a "
        "panel's do, cluster by those instead."
    )
    options = choose_serial_options(series.residuals)
    if options.cov_type not in ("HAC", "DK"):
        sentences[-1] = "To allow for it, declare the columns that order the rows, as below."
        unit = "" if options.unit else "unit=..., "
        return result.add_advice(" ".join(sentences), f'm.with_cov("HAC", {unit}time=...)')
    lags = bandwidth if series.periods is None else min(bandwidth, int(series.periods.max()))
    return result.add_advice(
        " ".join(sentences), f'm.with_cov("{options.cov_type}", maxlags={lags})'
    )


def choose_serial_options(residuals: ScaledResiduals) -> FitOptions:
    """Return the fit's options with a covariance for autocorrelation that its columns allow."""
    fit, frame = residuals.fit, residuals.frame
    options = fit.spec.options
    if fit.covariance.name == "DK":
        return options
    options = replace(options, cov_type="HAC", cluster=(), maxlags=None)
    if options.time is not None:
        keys = (
            values
            for key in options.panel_columns
            for values in get_value_arrays(frame.get_column(key))
        )
        is_unique = encode_combinations(keys, frame.row_count).max() + 1 == frame.row_count
        return options if is_unique else replace(options, cov_type="DK")
    if not (options.unit or frame.absorbed_groupings):
        return options
    groups = options.unit or tuple(
        _find_cluster_candidates(ResidualSeries.from_codes(residuals, None, None))
    )
    return replace(options, cov_type="CR1" if groups else "HC1", cluster=groups[:1])


def _has_time_order(series: ResidualSeries) -> bool:
    """Test for `time` or `unit`, a lag, a sorted index of dates, or a trend predictor."""
    fit, frame = series.residuals.fit, series.residuals.frame
    if series.periods is not None or fit.spec.options.unit:
        return True
    if frame.absorbed_groupings:  # HAC errors then need `time`
        return False
    is_dated = isinstance(frame.index, pd.DatetimeIndex | pd.PeriodIndex)
    if find_shift_calls(fit) or (is_dated and frame.index.is_monotonic_increasing):
        return True
    for name in fit.spec.predictor_columns:
        if not isinstance(column := frame.get_column(name), Factor):
            steps = np.diff(to_numeric(column))
            is_regular = np.isclose(steps, np.median(steps), rtol=0.01, atol=0).mean() > 0.5
            if (steps > 0).all() and (is_date(column) or is_regular):
                return True
    return False


def _find_cluster_candidates(series: ResidualSeries) -> dict[str, IntArray]:
    """Return the codes of the model's factor columns with enough levels for clustering."""
    frame, candidates = series.residuals.frame, {}
    unit = series.residuals.fit.spec.options.unit
    if len(unit) == 1 and isinstance(unit[0], str):
        codes = encode_combinations(get_value_arrays(frame.get_column(unit[0])), frame.row_count)
        if codes.max() + 1 >= _MIN_CLUSTERS:
            candidates[unit[0]] = codes
    for nodes, codes in series.residuals.factor_codes:
        names = {name.name for node in nodes for name in find_names(node)}
        if len(names) == 1 and (name := names.pop()) in frame.data:
            levels = encode_combinations(get_value_arrays(frame.get_column(name)), frame.row_count)
            if _MIN_CLUSTERS <= levels.max() + 1 == len(np.unique(codes)):
                candidates[name] = codes
    return candidates


def _has_contiguous_groups(series: ResidualSeries, codes: IntArray, lag: int) -> bool:
    """Return whether at least half the row pairs `lag` apart have the same `codes`."""
    return bool(series.match_lagged_labels(codes, lag).mean() >= 0.5)


def _find_uncovered_correlations(
    series: ResidualSeries, clusters: Sequence[IntArray], lags: range, alpha: float
) -> FloatArray:
    """Return the significant correlations at `lags` that the covariance ignores.

    Only pairs of rows that share no cluster or time window count.
    """
    n, demeaning_bias = len(series.values), estimate_demeaning_bias(series.residuals)
    critical_value = compute_critical_t(n, alpha / len(lags))
    variance_inflation, correlations = 1.0, []
    for lag in range(1, min(lags.stop, n)):
        if lag in lags:
            products = series.compute_lagged_values(lag) * series.values
            for codes in clusters:
                products[series.match_lagged_labels(codes, lag)] = 0.0
            if series.periods is not None and not clusters:  # shorter lags are covered
                products[series.match_lagged_labels(series.periods, lag, lags.start - 1)] = 0.0
            pair_count = np.count_nonzero(products) or 1
            correlation = float(products.sum()) / pair_count / np.mean(series.values**2)
            # A panel sorted by time repeats each pair of units, so their products are correlated.
            cluster_sums = (np.bincount(codes[series.order], products) for codes in clusters)
            variance = max(
                [variance_inflation * products @ products, *(t @ t for t in cluster_sums)]
            )
            se = math.sqrt(variance) / pair_count
            if (correlation if correlation > 0 else -correlation - demeaning_bias) >= max(
                _MIN_CORRELATION, critical_value * se
            ):
                correlations.append(correlation)
        # Bartlett's (1946) formula: correlation at shorter lags inflates the variance at longer
        # ones.
        variance_inflation += 2 * series.compute_autocorrelation(lag) ** 2
    return np.array(correlations)


def _select_bandwidth(correlation: float, lag: int, n: int) -> int:
    """Apply Andrews' (1991) rule for an autoregression at `lag`, capped at ``n // 4``."""
    if not abs(correlation) < 1:
        return n // 4
    steps = BARTLETT_CONSTANT * math.cbrt(n / lag * (2 * correlation / (1 - correlation**2)) ** 2)
    return min(math.ceil(steps) * lag, n // 4)
