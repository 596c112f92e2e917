"""Tests for serial correlation of the errors: Breusch-Godfrey and exact Durbin-Watson.

The Durbin-Watson statistic is ``e'Ae / e'e``, so it is below d when the quadratic form
``e'(A - d)e`` is negative. That probability is computed by inverting the form's moment generating
function (Imhof, 1961) along a line through its saddlepoint, which preserves relative accuracy in
the far tail. The discrete cosine transform diagonalizes A, so large samples need no (n, n) matrix.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg
lazy from scipy.fft import dct
lazy from scipy.optimize import brentq

from olsformula.array_types import Array, BoolArray, FloatArray, IntArray
from olsformula.design.lag_options import (
    UNORDERED_SOURCE,
    declare_shift_panel,
    explain_undeclared_keys,
)
from olsformula.design.time_index import get_time_values, group_by_unit
from olsformula.diagnostics.residuals import (
    ScaledResiduals,
    TestResult,
    attach_option_column,
    encode_combinations,
    get_value_arrays,
    load_option_column,
)
from olsformula.estimation.result import FitResult
from olsformula.exceptions import DataError

_MAX_DIRECT_ROWS = 500  # up to this size, a dense eigendecomposition is cheap
_QUADRATURE_STEP = 0.125  # the trapezoid rule's error is about exp(-5 / step)
_QUADRATURE_TOLERANCE = 1e-14  # relative to the first term
_MAX_DENSE_ENTRIES = 100_000_000  # the exact p-value holds the model matrix in memory


def compute_tail_probabilities(statistic: float, basis: FloatArray) -> tuple[float, float]:
    """Return ``P(d < statistic)`` and ``P(d > statistic)``.

    `basis` of shape (n, rank) is an orthonormal basis of the model's column space.
    """
    n, rank = basis.shape
    spectrum: FloatArray = 4 * np.sin(np.pi / (2 * n) * np.arange(n)) ** 2 - statistic
    model_basis = dct(basis, axis=0, norm="ortho")
    if n <= max(_MAX_DIRECT_ROWS, 4 * rank):
        residual_basis = linalg.qr(model_basis)[0][:, rank:]
        spectrum = linalg.eigvalsh(residual_basis.T * spectrum @ residual_basis)
        model_basis = np.empty((n - rank, 0))
    # The fraction of each eigenvector that lies in the residual space.
    residual_fractions = 1 - np.einsum("ij,ij->i", model_basis, model_basis)
    sign = 1.0 if residual_fractions @ spectrum > 0 else -1.0
    spectrum = sign * spectrum
    smaller_tail = _compute_negative_probability(
        spectrum, residual_fractions, partial(_evaluate_log_mgf, spectrum, model_basis)
    )
    return (smaller_tail, 1 - smaller_tail) if sign > 0 else (1 - smaller_tail, smaller_tail)


def _evaluate_log_mgf(spectrum: FloatArray, model_basis: FloatArray, s: complex) -> complex:
    """Evaluate ``log E[exp(-s * form)]`` for errors orthogonal to `model_basis`."""
    factors = 1 + 2 * s * spectrum
    log_determinant = np.log(np.abs(factors)).sum() + 1j * np.angle(factors).sum()
    if model_basis.size:
        inverse = 1 / factors
        real = model_basis.T * inverse.real @ model_basis
        imaginary = model_basis.T * inverse.imag @ model_basis
        # This factorization keeps the complex logarithm on one branch as s varies.
        log_determinant += np.linalg.slogdet(real)[1]
        log_determinant += np.log(1 + 1j * linalg.eigvalsh(imaginary, real)).sum()
    return complex(-log_determinant / 2)


def _compute_negative_probability(
    spectrum: FloatArray, residual_fractions: FloatArray, log_mgf: Callable[[complex], complex]
) -> float:
    """Return ``P(form < 0)`` for the quadratic form with eigenvalues `spectrum`."""
    if spectrum.min() >= 0:
        return 0.0

    def evaluate_derivative(s: float) -> float:
        return float(residual_fractions @ (spectrum / (1 + 2 * s * spectrum))) + 1 / s

    # Any contour before the pole gives the same integral, so the saddlepoint can be approximate.
    upper_limit = -0.499 / spectrum.min()
    saddlepoint = (
        upper_limit
        if evaluate_derivative(upper_limit) >= 0
        else brentq(evaluate_derivative, upper_limit * 1e-12, upper_limit, rtol=1e-4)
    )
    peak_width = (
        2 * residual_fractions @ (spectrum / (1 + 2 * saddlepoint * spectrum)) ** 2
        + saddlepoint**-2
    ) ** -0.5
    log_peak = log_mgf(saddlepoint).real
    if not math.exp(log_peak):  # the Chernoff bound underflows
        return 0.0
    integral = 0.5
    for u in itertools.count(_QUADRATURE_STEP, _QUADRATURE_STEP):
        s = complex(saddlepoint, peak_width * math.sinh(u))
        term = np.exp(log_mgf(s) - log_peak) * saddlepoint / s * math.cosh(u)
        integral += term.real
        if abs(term) < _QUADRATURE_TOLERANCE:
            break
    return max(
        math.exp(log_peak) * integral * _QUADRATURE_STEP * peak_width / (math.pi * saddlepoint), 0.0
    )


class ResidualSeries(NamedTuple):
    """Residuals in time order. In a panel, they are sorted by unit and then by time."""

    residuals: ScaledResiduals
    order: IntArray | slice
    values: FloatArray
    units: IntArray | None
    periods: IntArray | None  # in the original row order

    @classmethod
    def from_codes(
        cls, residuals: ScaledResiduals, periods: IntArray | None, units: IntArray | None
    ) -> ResidualSeries:
        """Sort by `units` and `periods`. If those have ties, sort by `units` only."""
        keys = [periods, units] if _is_unique_key(periods, units) else [units]
        sort_keys = [key for key in keys if key is not None]
        order = np.lexsort(sort_keys) if sort_keys else slice(None)
        values = residuals.values[order]
        return cls(residuals, order, values, None if units is None else units[order], periods)

    @classmethod
    def from_options(
        cls, residuals: ScaledResiduals, time: Any = None, by: Any = None
    ) -> ResidualSeries:
        """Sort by `time` within the units of `by`. Both default to the model's."""
        fit, frame = residuals.fit, residuals.frame
        time_frame, key = frame, fit.spec.options.time
        if time is not None:
            time_frame, key = attach_option_column(fit, frame, time, "time")
        if key is None and not frame.data.has_row_order:
            raise DataError(f"A test for autocorrelation needs the rows' order. {UNORDERED_SOURCE}")
        if time is None and by is None and (reason := explain_undeclared_keys(fit.spec)):
            raise DataError(f"A test for autocorrelation needs the rows' order. {reason}")
        period_ranks = (
            None if key is None else pd.factorize(get_time_values(time_frame, key), sort=True)[0]
        )
        units = None
        if by is not None:
            units = encode_combinations(
                get_value_arrays(load_option_column(fit, frame, by, "by")), frame.row_count
            )
        elif unit := fit.spec.options.unit:
            grouping = group_by_unit(frame, unit)
            units = grouping.codes if grouping.group_count > 1 else None
        elif period_ranks is not None and not _is_unique_key(period_ranks, None):
            factors = (codes for _, codes in residuals.factor_codes)
            units = next((codes for codes in factors if _is_unique_key(period_ranks, codes)), None)
        return cls.from_codes(residuals, period_ranks, units)

    @property
    def has_repeated_times(self) -> bool:
        """Whether two rows of a unit share a period, which leaves their order undefined."""
        return self.periods is not None and not _is_unique_key(self.periods[self.order], self.units)

    def require_unique_times(self) -> ResidualSeries:
        """Return this series, or raise if two rows of a unit share a period."""
        if self.has_repeated_times:
            raise DataError(
                "Some rows share a time value, so their order is undefined. For a panel, use "
                "'breusch-godfrey' with by= set to the unit column, or fit with unit=, which "
                "may list several columns."
            )
        return self

    def compute_lagged_values(self, lag: int) -> FloatArray:
        """Shift the values by `lag` rows, with zeros at the start of each unit."""
        result = np.zeros(len(self.values))
        result[lag:] = self.values[:-lag]
        if self.units is not None:
            result[lag:] *= self.units[lag:] == self.units[:-lag]
        return result

    def compute_autocorrelation(self, lag: int) -> float:
        """Compute the autocorrelation of the residuals at ``lag``."""
        lagged = self.values[:-lag] if self.units is None else self.compute_lagged_values(lag)[lag:]
        return float(np.einsum("i,i", lagged, self.values[lag:])) / self.residuals.fit.df_resid

    def match_lagged_labels(self, labels: Array, lag: int, max_distance: int = 0) -> BoolArray:
        """Flag the rows whose label is within `max_distance` of that `lag` rows earlier."""
        ordered_labels = labels[self.order].astype(np.intp, copy=False)
        is_close = np.abs(ordered_labels[lag:] - ordered_labels[:-lag]) <= max_distance
        return np.append(np.zeros(lag, bool), is_close)

    def test_breusch_godfrey(self, *orders: int) -> list[TestResult]:
        """F-test adding the residuals at lags 1 to ``order``, for each of `orders`."""
        columns = np.empty((max(orders), len(self.values)))
        for lag, column in enumerate(columns, start=1):
            column[self.order] = self.compute_lagged_values(lag)
        if self.residuals.frame.weights is not None:
            columns /= self.residuals.sqrt_weights
        residualized = self.residuals.residualize_columns(list(columns))
        return [self.residuals.test_added_columns(residualized, range(order)) for order in orders]

    def test_durbin_watson(self, alternative: str) -> TestResult:
        """Compute the Durbin-Watson statistic and its exact p-value under `alternative`."""
        fit, frame = self.residuals.fit, self.residuals.frame
        if frame.row_count * fit.rank > _MAX_DENSE_ENTRIES:
            raise DataError(
                f"The exact Durbin-Watson test needs the whole model matrix, {frame.row_count:,} "
                f"rows by {fit.rank:,} columns, and the limit is {_MAX_DENSE_ENTRIES:,} entries. "
                "Use 'breusch-godfrey', which tests the same hypothesis."
            )
        if fit.df_resid < 2:
            return TestResult()
        statistic = float(np.sum(np.diff(self.values) ** 2) / (self.values @ self.values))
        basis = fit.compute_response_weights(frame, np.eye(fit.rank)).T[self.order]
        lower_tail, upper_tail = compute_tail_probabilities(statistic, basis)
        pvalues = {
            "greater": lower_tail,
            "less": upper_tail,
            "two-sided": 2 * min(lower_tail, upper_tail),
        }
        return TestResult(statistic, math.nan, pvalues[alternative])


def adopt_shift_panel(fit: FitResult) -> FitResult:
    """Return `fit` with the `by` and `time` of its lags as its panel, if it declares no time."""
    spec = declare_shift_panel(fit.spec)
    return fit if spec is fit.spec else replace(fit, spec=spec)


def explain_unknown_order(fit: FitResult) -> str:
    """Return why the observations of `fit` have no order, or an empty string if they have one."""
    options = fit.spec.options
    if options.freq_weights is not None:
        return "With freq_weights, a row stands for several observations, whose order is unknown."
    if options.time is None and fit.rows is not None and not fit.rows.data.has_row_order:
        return UNORDERED_SOURCE
    return explain_undeclared_keys(fit.spec)


def estimate_demeaning_bias(residuals: ScaledResiduals) -> float:
    """Approximate the size of the negative correlation induced by fitting group means."""
    fit = residuals.fit
    dummy_count = sum(len(block.columns) for block in fit.design.categorical_blocks)
    return fit.counts.count_parameters(dummy_count) / residuals.frame.row_count


def _is_unique_key(periods: IntArray | None, units: IntArray | None) -> bool:
    """Return whether the pair (`periods`, `units`) is unique in every row."""
    if periods is None:
        return False
    keys = [periods] if units is None else [periods, units]
    return int(encode_combinations(keys, len(periods))[-1]) == len(periods) - 1
