"""Normality and autocorrelation statistics of the residuals, from mergeable sums."""

import math
from typing import NamedTuple

import numpy as np

from olsformula.array_types import FloatArray
from olsformula.data.columns import format_level
from olsformula.data.dataset import Dataset
from olsformula.design.model_frame import ModelFrame
from olsformula.design.time_index import get_time_values, group_by_unit, sort_by_time
from olsformula.diagnostics.autocorrelation import adopt_shift_panel, explain_unknown_order
from olsformula.estimation.result import FitResult
from olsformula.exceptions import DataError, emit_warning
from olsformula.transforms.state import WeightedSample

MIN_OMNIBUS_ROWS = 8
_ZERO_VARIANCE_TOLERANCE = 1e-24  # relative to the uncentered sum of squares


class ResidualStatistics(NamedTuple):
    """The residual statistics of a summary. ``kurtosis`` is 3 for normal data."""

    skew: float = math.nan
    kurtosis: float = math.nan
    durbin_watson: float = math.nan
    omnibus: float = math.nan
    omnibus_pvalue: float = math.nan
    jarque_bera: float = math.nan
    jarque_bera_pvalue: float = math.nan


def compute_residual_statistics(fit: FitResult) -> ResidualStatistics:
    """Compute the statistics in one pass. All are NaN if `fit` is exact or has no rows."""
    if fit.saved_results is not None:
        return ResidualStatistics(*fit.saved_results.residual_summary)
    if fit.rows and isinstance(fit.rows.data, Dataset):
        fit.rows.data.verify_unchanged()  # only a stream's errors are reduced to a warning
    if fit.rows is None or not fit.residual_norm or not fit.df_resid:
        return ResidualStatistics()
    fit = adopt_shift_panel(fit)
    try:
        statistics = fit.reduce_rows(
            _summarize_series, _Series.merge, "summary"
        ).moments.to_statistics()
    except (DataError, OSError) as error:  # the summary must work after a stream's files are gone
        emit_warning(f"The residual tests are left out, as the rows cannot be read again. {error}")
        return ResidualStatistics()
    if fit.design.formula.absorbed_factors or explain_unknown_order(fit):
        return statistics._replace(durbin_watson=math.nan)
    return statistics


class _Series(NamedTuple):
    """The moments of consecutive rows. `sum_squared_diffs` is NaN unless they are one series."""

    moments: ResidualMoments
    unit: tuple[str, ...] = ()  # the labels of the first row's unit
    first_time: float = math.inf
    last_time: float = -math.inf

    def merge(self, other: _Series) -> _Series:
        """Merge the moments; Durbin-Watson becomes NaN unless ``other`` continues the series."""
        moments = self.moments.merge(other.moments)
        if self.unit != other.unit or self.last_time >= other.first_time:
            moments = moments._replace(sum_squared_diffs=math.nan)
        return self._replace(moments=moments, last_time=other.last_time)


def _summarize_series(fit: FitResult, frame: ModelFrame) -> _Series:
    """Summarize the residual moments, unit and time range of one chunk, ``frame``."""
    options = fit.spec.options
    series, is_one_series = _Series(ResidualMoments()), True
    if options.unit:
        grouping = group_by_unit(frame, options.unit)
        series = series._replace(
            unit=tuple(format_level(f.levels[f.codes[0]]) for f in grouping.labels)
        )
        is_one_series = grouping.group_count == 1
    if options.time is not None and is_one_series and not fit.design.formula.absorbed_factors:
        frame = sort_by_time(frame, options.time)
        times = get_time_values(frame, options.time)
        series = series._replace(first_time=times[0], last_time=times[-1])
        is_one_series = bool(np.diff(times).all())
    moments = _compute_residual_moments(fit, frame)
    return series._replace(
        moments=moments if is_one_series else moments._replace(sum_squared_diffs=math.nan)
    )


def _compute_residual_moments(fit: FitResult, frame: ModelFrame) -> ResidualMoments:
    """Compute the moments of the weighted residuals of ``frame``, divided by sigma."""
    # Divide by sigma, so that fourth powers do not overflow.
    residuals = fit.compute_weighted_residuals(frame) / fit.sigma
    if frame.frequencies is None:
        return ResidualMoments.from_values(residuals)
    return ResidualMoments.from_values(residuals / np.sqrt(frame.frequencies), frame.frequencies)


class ResidualMoments(NamedTuple):
    """Central moment sums and squared differences of a sequence of consecutive values."""

    size: int = 0
    mean: float = 0.0
    sum_squares: float = 0.0
    sum_cubes: float = 0.0
    sum_fourth_powers: float = 0.0
    sum_squared_diffs: float = 0.0  # between consecutive values
    first_value: float = 0.0
    last_value: float = 0.0

    @classmethod
    def from_values(cls, values: FloatArray, counts: FloatArray | None = None) -> ResidualMoments:
        """Summarize `values`, each repeated `counts` times consecutively if given."""
        if not len(values):
            return cls()
        sample = WeightedSample(values, counts)
        mean = sample.compute_sum(values) / sample.total_count
        deviations, differences = values - mean, values[1:] - values[:-1]
        squares = deviations * deviations
        weighted_squares = squares if counts is None else squares * counts
        sums = (
            weighted_squares.sum(),
            weighted_squares @ deviations,
            weighted_squares @ squares,
            differences @ differences,
        )
        return cls(int(sample.total_count), mean, *map(float, (*sums, values[0], values[-1])))

    def merge(self, other: ResidualMoments) -> ResidualMoments:
        """Return the sums for this sequence followed by `other`."""
        if not self.size or not other.size:
            return self if self.size else other
        size = self.size + other.size
        mean = self.mean + (other.mean - self.mean) * other.size / size
        squares, cubes, fourth_powers = map(
            sum, zip(self._recenter_sums(mean), other._recenter_sums(mean), strict=True)
        )
        squared_diffs = (
            self.sum_squared_diffs
            + (other.first_value - self.last_value) ** 2
            + other.sum_squared_diffs
        )
        return ResidualMoments(
            size,
            mean,
            squares,
            cubes,
            fourth_powers,
            squared_diffs,
            self.first_value,
            other.last_value,
        )

    def _recenter_sums(self, center: float) -> tuple[float, float, float]:
        """Return the sums of powers 2 to 4 about `center`, by the binomial theorem."""
        d = self.mean - center
        return (
            self.sum_squares + self.size * d**2,
            self.sum_cubes + 3 * d * self.sum_squares + self.size * d**3,
            self.sum_fourth_powers
            + 4 * d * self.sum_cubes
            + 6 * d**2 * self.sum_squares
            + self.size * d**4,
        )

    def to_statistics(self) -> ResidualStatistics:
        """Compute the skewness, kurtosis, normality tests and Durbin-Watson statistic."""
        n, uncentered_ss = self.size, self._recenter_sums(0.0)[0]
        if not uncentered_ss:
            return ResidualStatistics()
        durbin_watson = self.sum_squared_diffs / uncentered_ss
        # skew and kurtosis are undefined
        if self.sum_squares <= _ZERO_VARIANCE_TOLERANCE * uncentered_ss:
            return ResidualStatistics(durbin_watson=durbin_watson)
        variance = self.sum_squares / n
        skew = self.sum_cubes / n / variance**1.5
        kurtosis = self.sum_fourth_powers / n / variance**2
        jarque_bera = n / 6 * (skew**2 + (kurtosis - 3) ** 2 / 4)
        omnibus = math.nan
        if n >= MIN_OMNIBUS_ROWS:
            omnibus = (
                _compute_skew_zscore(skew, n) ** 2 + _compute_kurtosis_zscore(kurtosis, n) ** 2
            )
        # Both are chi-squared with two degrees of freedom, whose tail is an exponential.
        return ResidualStatistics(
            skew,
            kurtosis,
            durbin_watson,
            omnibus,
            math.exp(-omnibus / 2),
            jarque_bera,
            math.exp(-jarque_bera / 2),
        )


def _compute_skew_zscore(skew: float, n: int) -> float:
    """Transform the sample `skew` to a standard normal (D'Agostino, 1970)."""
    scaled_skew = skew * math.sqrt((n + 1) * (n + 3) / (6 * (n - 2)))
    # The excess kurtosis of the sample skew, in a form without cancellation at large n.
    excess_kurtosis = 36 * (n - 7) * (n * n + 2 * n - 5) / ((n - 2) * (n + 5) * (n + 7) * (n + 9))
    w_squared_minus_one = excess_kurtosis / (1 + math.sqrt(1 + excess_kurtosis / 2))
    return math.asinh(scaled_skew * math.sqrt(w_squared_minus_one / 2)) / math.sqrt(
        math.log1p(w_squared_minus_one) / 2
    )


def _compute_kurtosis_zscore(kurtosis: float, n: int) -> float:
    """Transform the sample `kurtosis` to a standard normal (Anscombe and Glynn, 1983)."""
    variance = 24 * n * (n - 2) * (n - 3) / ((n + 1) ** 2 * (n + 3) * (n + 5))
    scaled_kurtosis = (kurtosis - 3 * (n - 1) / (n + 1)) / math.sqrt(variance)
    skew = 6 * (n * n - 5 * n + 2) / ((n + 7) * (n + 9))
    skew *= math.sqrt(6 * (n + 3) * (n + 5) / (n * (n - 2) * (n - 3)))
    df = 6 + 8 / skew * (2 / skew + math.sqrt(1 + 4 / skew**2))
    divisor = 1 + scaled_kurtosis * math.sqrt(2 / (df - 4))
    cube_root = math.cbrt((1 - 2 / df) / divisor) if divisor else math.inf
    return (1 - 2 / (9 * df) - cube_root) / math.sqrt(2 / (9 * df))
