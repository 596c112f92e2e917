"""Specification tests: the functional form of the mean, and heteroskedasticity."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, combinations_with_replacement
from typing import Literal

import numpy as np
import pandas as pd
from scipy import special

from olsformula.array_types import FloatArray, IntArray
from olsformula.covariance.hc import HCCovariance
from olsformula.design.model_frame import ModelFrame
from olsformula.design.model_spec import FitOptions
from olsformula.diagnostics.influence import Influence
from olsformula.diagnostics.residuals import (
    ScaledResiduals,
    TestResult,
    compute_explained_ss,
    encode_combinations,
    fit_augmented_model,
    get_value_arrays,
    regress_on_model_terms,
    regress_on_terms,
    scale_to_unit_range,
)
from olsformula.estimation.auxiliary import compute_product_r_factor
from olsformula.estimation.result import FitResult
from olsformula.estimation.solution import SPAN_TOLERANCE
from olsformula.exceptions import DataError
from olsformula.norms import compute_row_norms

_MAX_WHITE_COLUMNS = 2000
_ROUNDING_ERROR_FACTOR = 16  # rounding errors that may accumulate in a column
_LOG_RESIDUAL_OFFSET = 0.05  # times the median; bounds the logarithm of tiny residuals


def compute_fitted_powers(residuals: ScaledResiduals, max_power: int = 3) -> list[FloatArray]:
    """Return powers 2 to `max_power` of the fitted values, for Ramsey's (1969) RESET."""
    powers = [residuals.scaled_fitted]
    for _ in range(max_power - 1):
        powers.append(powers[-1] * residuals.scaled_fitted)
    return powers[1:]


def compute_scaled_square(predictor: FloatArray, *, center: bool) -> FloatArray:
    """Return the square of `predictor` after scaling it to [-1, 1].

    With `center`, both are centered, which keeps the columns well conditioned for Cholesky QR.
    """
    values = scale_to_unit_range(predictor, center=center)
    np.square(values, out=values)
    if center and values.min() < 1 - SPAN_TOLERANCE:  # else only rounding error would remain
        values -= values.mean()
    return values


def run_joint_addition_test(
    residuals: ScaledResiduals, columns: Sequence[FloatArray], options: FitOptions | None = None
) -> TestResult:
    """F-test adding `columns` jointly. With `options`, use their covariance type."""
    result = residuals.test_added_columns(
        residuals.residualize_columns(columns), range(len(columns))
    )
    if options is None or not isinstance(result.df, tuple):
        return result
    independent_columns = columns[: int(result.df[0])]
    augmented, added_indices = fit_augmented_model(
        residuals.fit, residuals.frame, independent_columns, options
    )
    wald = augmented.compute_joint_test(
        augmented.combine_coefficients(np.eye(len(augmented.design.column_names))[added_indices])
    )
    return TestResult(wald.F, (wald.df_num, wald.df_denom), wald.pvalue, result.effect)


def run_single_addition_tests(
    residuals: ScaledResiduals, columns: Sequence[FloatArray]
) -> list[TestResult]:
    """F-test adding each of `columns` separately."""
    residualized = residuals.residualize_columns(columns)
    return [residuals.test_added_columns(residualized, [k]) for k in range(len(columns))]


def run_lack_of_fit_test(residuals: ScaledResiduals) -> TestResult:
    """Test lack of fit against the pure error among rows with identical predictors.

    The effect size is the fraction of the residual sum of squares that the group means explain,
    adjusted for degrees of freedom.
    """
    frame, df = residuals.frame, residuals.fit.df_resid
    predictors = (
        frame.take_used_rows(values) for v in frame.variables for values in get_value_arrays(v)
    )
    codes = encode_combinations(
        chain(predictors, (groups.codes for groups in frame.absorbed_groupings)), frame.row_count
    )
    df_pure = frame.row_count - int(codes.max()) - 1
    if not 0 < df_pure < df:
        return TestResult()
    sqrt_weights = residuals.sqrt_weights
    group_means = np.bincount(codes, sqrt_weights * residuals.values) / np.bincount(
        codes, frame.weights
    )
    group_component = sqrt_weights * group_means[codes]
    pure_error_ss = float(np.sum((residuals.values - group_component) ** 2))
    # duplicated rows do not estimate the error variance
    if pure_error_ss <= df * SPAN_TOLERANCE**2:
        return TestResult()
    result = TestResult.from_sums_of_squares(
        float(group_component @ group_component), df - df_pure, pure_error_ss, df_pure
    )
    return result._replace(effect=max(1 - pure_error_ss / df_pure, 0.0))


class BreuschPaganTest:
    """Breusch and Pagan's (1979) regression of the squared residuals on other columns.

    Koenker's (1981) studentized form does not assume normal errors. The effect size is the
    coefficient of variation of the error variance.
    """

    def __init__(self, residuals: ScaledResiduals, *, studentize: bool = True) -> None:
        self.fit, self.frame, self.studentize = residuals.fit, residuals.frame, studentize
        squares = residuals.values**2
        self.centered_squares = squares / squares.mean() - 1
        self.total_ss = float(self.centered_squares @ self.centered_squares)

    def test_predictors(self) -> TestResult:
        """Test the squared residuals against the model's columns."""
        # absorption uses the weights
        if self.frame.absorbed_groupings and self.frame.weights is not None:
            return self._test_auxiliary_fit(
                regress_on_model_terms(self.fit, self.frame, self.centered_squares)
            )
        # A second constant column would make the matrix singular, and so rule out Cholesky QR.
        constants = [] if self.fit.design.formula.has_constant else [np.ones(self.frame.row_count)]
        residualized = self.fit.residualize_columns(
            replace(self.frame, weights=None), [*constants, self.centered_squares]
        )
        squares = residualized[:, -1]
        constant_ss, df = compute_explained_ss(residualized[:, :-1], squares)
        explained_ss = self.total_ss - float(squares @ squares) + constant_ss
        return self._build_result(explained_ss, df + self.fit.parameter_count - 1)

    def test_values(self, values: FloatArray) -> TestResult:
        """Test the squared residuals against the single column `values`."""
        return self._build_result(
            *compute_explained_ss(scale_to_unit_range(values)[:, None], self.centered_squares)
        )

    def test_terms(self, terms: str) -> TestResult:
        """Test the squared residuals against the formula terms `terms`."""
        return self._test_auxiliary_fit(
            regress_on_terms(self.fit, self.frame, self.centered_squares, terms)
        )

    def _test_auxiliary_fit(self, auxiliary_fit: FitResult) -> TestResult:
        """Build the test result from the explained sum of squares of ``auxiliary_fit``."""
        return self._build_result(
            self.total_ss - auxiliary_fit.ssr, self.frame.row_count - 1 - auxiliary_fit.df_resid
        )

    def test_products(self) -> TestResult:
        """Run White's (1980) test on the model's columns, squares and cross products."""
        fit = self.fit
        if (column_count := math.comb(fit.df_model + 2, 2)) > _MAX_WHITE_COLUMNS:
            raise DataError(
                f"White's test of this model would need {column_count:,} columns, and the limit is "
                f"{_MAX_WHITE_COLUMNS:,}. Use 'breusch-pagan', with on= for the suspected terms."
            )
        basis_columns, rounding_error = _orthogonalize_columns(fit, self.frame)
        numeric_values = [*basis_columns, self.centered_squares]
        products = [
            product
            for degree in range(3)
            for product in combinations_with_replacement(range(len(basis_columns)), degree)
        ]
        r = compute_product_r_factor(numeric_values, [*products, (len(basis_columns),)])
        explained_ss, rank = compute_explained_ss(
            r[:, :-1], r[:, -1], max(rounding_error, SPAN_TOLERANCE)
        )
        return self._build_result(explained_ss, rank - 1)

    def _build_result(self, explained_ss: float, df: int) -> TestResult:
        """Convert `explained_ss` with `df` degrees of freedom to a chi-squared test."""
        n, explained_ss = self.frame.row_count, max(explained_ss, 0.0)
        if not 0 < df < n - 1 or self.total_ss <= n * SPAN_TOLERANCE**2:
            return TestResult()
        statistic = explained_ss / (self.total_ss / n if self.studentize else 2)
        adjusted_ss = max(explained_ss - df * self.total_ss / n, 0.0)
        return TestResult(statistic, df, special.chdtrc(df, statistic), math.sqrt(adjusted_ss / n))


def _orthogonalize_columns(fit: FitResult, frame: ModelFrame) -> tuple[FloatArray, float]:
    """Return an orthogonal basis of the centered model, and its relative rounding error.

    Products of the basis columns span the products of the model columns. Forming the latter
    directly loses their differences to rounding when columns are nearly collinear, such as a dummy
    and its product with a date.
    """
    matrix = fit.build_matrix(frame.to_predictor_frame()).to_dense()
    for column in matrix.T:
        column[:] = scale_to_unit_range(column)
    basis, singular_values, _ = np.linalg.svd(
        np.delete(matrix, fit.aliased, axis=1), full_matrices=False
    )
    rank = fit.rank - fit.has_constant_in_span(frame)
    rounding_error = (
        _ROUNDING_ERROR_FACTOR * math.ulp(1.0) * singular_values[0] / singular_values[rank - 1]
        if rank
        else 0.0
    )
    return basis.T[:rank] * math.sqrt(frame.row_count), rounding_error


def run_levene_test(
    residuals: ScaledResiduals, groups: IntArray, center: Literal["median", "mean"]
) -> TestResult:
    """Run Levene's (1960) test on the absolute deviations from each group's `center`."""
    values = pd.Series(residuals.values)
    distances = (values - values.groupby(groups).transform(center)).abs().to_numpy()
    group_sizes = np.bincount(groups)
    means = (np.bincount(groups, distances) / group_sizes)[groups]
    between_ss = np.sum((means - distances.mean()) ** 2)
    within_ss = np.sum((distances - means) ** 2)
    if within_ss <= len(groups) * SPAN_TOLERANCE**2:  # as when every group has two rows
        return TestResult()
    return TestResult.from_sums_of_squares(
        between_ss, len(group_sizes) - 1, within_ss, len(groups) - len(group_sizes)
    )


def compute_max_se_ratio(fit: FitResult) -> float:
    """Return the largest ratio, in either direction, of HC0 to classical standard errors."""
    hc0_covariance = HCCovariance.from_regression("HC0", fit)
    coordinates = np.delete(fit.coefficients.coordinates, fit.aliased, axis=0)
    ratios = hc0_covariance.compute_standard_errors(coordinates) / (
        fit.sigma * compute_row_norms(coordinates)
    )
    ratios = ratios[~np.isnan(ratios)]
    with np.errstate(divide="ignore"):
        return float(np.maximum(ratios, 1 / ratios).max(initial=1.0))


def estimate_relative_sd(
    influence: Influence, frame: ModelFrame, alpha: float
) -> FloatArray | None:
    """Estimate each row's standard deviation over sigma from the other rows.

    Return None unless the variation is significant at level `alpha`. The absolute residuals are
    regressed on the log scale, which limits the effect of outliers.
    """
    abs_residuals = np.nan_to_num(np.abs(influence.rstandard), nan=1.0)
    log_residuals = np.log(
        abs_residuals + _LOG_RESIDUAL_OFFSET * np.median(abs_residuals) + SPAN_TOLERANCE
    )
    auxiliary_fit = regress_on_model_terms(influence.fit, frame, log_residuals)
    auxiliary_frame = auxiliary_fit.require_frame()
    residual_ss = auxiliary_fit.ssr
    explained_ss = np.var(log_residuals) * len(log_residuals) - residual_ss
    df = len(log_residuals) - 1 - auxiliary_fit.df_resid
    test = TestResult.from_sums_of_squares(explained_ss, df, residual_ss, auxiliary_fit.df_resid)
    if not test.pvalue < alpha:
        return None
    auxiliary_influence = Influence.from_fit(auxiliary_fit, auxiliary_frame)
    loo_predictions = (
        log_residuals
        - auxiliary_fit.compute_residuals(auxiliary_frame) / auxiliary_influence.hat_complement
    )
    relative_sd = np.exp(np.clip(loo_predictions, *np.nanquantile(loo_predictions, [0.1, 1.0])))
    result: FloatArray = relative_sd * np.sqrt(np.nanmean((abs_residuals / relative_sd) ** 2))
    return result
