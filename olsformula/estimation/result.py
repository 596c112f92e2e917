"""The immutable result of a fit: a regression, and the covariance used for all inference."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from olsformula.array_types import FloatArray
from olsformula.design.model_frame import ModelFrame
from olsformula.estimation.capabilities import check_capability
from olsformula.estimation.covariance_interface import (
    COVARIANCE_ESTIMATORS,
    Covariance,
    resolve_cov_type,
)
from olsformula.estimation.derived_regression import build_score_regression
from olsformula.estimation.estimates import Estimates, FTest, LinearCombinations
from olsformula.estimation.solution import RegressionSolution
from olsformula.exceptions import DataError, FitWarning
from olsformula.parallel import limit_blas_threads_for
from olsformula.validation import check_memory


class SavedResults(NamedTuple):
    """Statistics that a saved file stores instead of the rows."""

    residual_summary: tuple[float, ...]  # a ResidualStatistics
    overall_test: FTest | None
    predictor_summary: Any  # the summary that marginal means use, or None
    response_mean: float = math.nan
    # With instruments, what may need the rows. All but `first_stages` depend on the covariance.
    first_stages: dict[str, FitResult] | None = None
    instrument_tests: Any = None  # an InstrumentTests
    anderson_rubin_moments: Any = None  # an AndersonRubinMoments


class SelectionStep(NamedTuple):
    """A model on the path of a stepwise search."""

    change: str  # such as "- x"; empty for the starting model
    df: float  # the increase in the residual degrees of freedom; NaN for the starting model
    rss: float
    aic: float


@dataclass(frozen=True)
class FitResult(RegressionSolution):
    """A solved regression with its covariance estimate and warnings."""

    covariance: Covariance
    solution_warnings: tuple[FitWarning, ...]
    saved_results: SavedResults | None = None
    step_path: tuple[SelectionStep, ...] = ()

    @classmethod
    def from_regression(
        cls, fit: RegressionSolution, fit_warnings: tuple[FitWarning, ...]
    ) -> FitResult:
        """Estimate the covariance that the options of ``fit`` select, and build the result."""
        name = resolve_cov_type(fit.spec.options)
        check_capability(fit, f"cov_type={name!r}")
        try:
            regression = build_score_regression(fit)
            covariance = COVARIANCE_ESTIMATORS[name].from_regression(name, regression)
        except MemoryError:
            raise DataError(
                f"{name} errors for {len(fit.design.column_names):,} columns need more memory "
                "than is available. Absorb a factor of many levels, as in 'y ~ x | id', or use "
                "fewer terms."
            ) from None
        saved_results = None
        if isinstance(fit, FitResult) and fit.saved_results:
            saved_results = fit.saved_results._replace(
                overall_test=None, instrument_tests=None, anderson_rubin_moments=None
            )
        base_fields = fit.spec, fit.design, fit.solution, fit.counts, fit.rows
        step_path = fit.step_path if isinstance(fit, FitResult) else ()
        return cls(*base_fields, covariance, fit_warnings, saved_results, step_path)

    @property
    def fit_warnings(self) -> tuple[FitWarning, ...]:
        """The warnings of the solution, followed by those of the covariance."""
        return self.solution_warnings + self.covariance.fit_warnings

    @cached_property
    def coefficient_estimates(self) -> Estimates:
        """The estimates of the coefficients; NaN where aliased."""
        values, coordinates = self.coefficients
        estimate, se = values.copy(), self.covariance.compute_standard_errors(coordinates)
        if self.rank < len(se):
            estimate[self.aliased] = se[self.aliased] = np.nan
        df = self.covariance.coefficient_df
        return Estimates(estimate, se, self.covariance.df if df is None else df)

    def compute_coefficient_covariance(self) -> FloatArray:
        """Compute the covariance matrix of the coefficients; NaN where aliased."""
        column_count = len(self.design.column_names)
        description = f"The covariance matrix of {column_count:,} coefficients"
        element_count = (1 + self.covariance.is_robust) * column_count**2
        check_memory(element_count, description, "Use bse or t_test instead.")
        with limit_blas_threads_for(element_count):
            matrix = self.covariance.compute_matrix(self.coefficients.coordinates)
        matrix[self.aliased] = matrix[:, self.aliased] = np.nan
        return matrix

    def compute_estimates(self, combinations: LinearCombinations) -> Estimates:
        """Compute the standard errors and degrees of freedom of ``combinations``."""
        values, coordinates = combinations
        se = np.where(
            np.isnan(values), np.nan, self.covariance.compute_standard_errors(coordinates)
        )
        return Estimates(values, se, self.covariance.compute_t_df(self, coordinates))

    def compute_joint_test(self, combinations: LinearCombinations) -> FTest:
        """Test that the independent ``combinations`` are all zero.

        F is NaN if the covariance cannot support the test, for example with too few clusters.
        """
        return self.covariance.compute_wald_test(self, combinations)

    @cached_property
    def overall_test(self) -> FTest:
        """The F test that all coefficients but the intercept are zero."""
        if self.saved_results and self.saved_results.overall_test:
            return self.saved_results.overall_test
        df_model, covariance = self.df_model, self.covariance
        if not (df_model and self.sigma > 0):
            return FTest(math.nan, df_model, covariance.df, math.nan)
        if not covariance.is_robust:
            return FTest.from_statistic(
                (self.explained_norm / self.sigma) ** 2 / df_model, df_model, covariance.df
            )
        return covariance.compute_overall_test(self)

    def compute_mean_errors(self, frame: ModelFrame) -> tuple[FloatArray, FloatArray | float]:
        """Compute the standard error and df of the predicted mean of each row of ``frame``."""
        covariance = self.covariance
        if self.design.absorption:
            return covariance.compute_absorbed_mean_errors(self, frame), covariance.df
        has_few_rows = covariance.is_robust and frame.row_count <= self.rank
        with limit_blas_threads_for(self.rank * (self.rank + frame.row_count)):
            if not (frame.row_count and (has_few_rows or covariance.coefficient_df is not None)):
                compute_norms = partial(self.compute_coordinate_norms, frame)
                return covariance.compute_row_standard_errors(compute_norms), covariance.df
            blocks = (block.T for _, block in self.build_matrix(frame).iter_blocks())
            coordinates = np.vstack([self.combine_centered_rows(b).coordinates for b in blocks])
            se = covariance.compute_standard_errors(coordinates)
            return se, covariance.compute_mean_df(self, coordinates)
