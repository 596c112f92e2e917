"""A solved regression, which exposes the solver's results as statistical quantities."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self, cast

import numpy as np
lazy from scipy.sparse.linalg import svds

from olsformula.array_types import BoolArray, FloatArray, IntArray
from olsformula.design.design_info import DesignInfo
from olsformula.design.model_frame import ModelFrame, RowSource
from olsformula.design.model_spec import ModelSpec
from olsformula.design.sample import ZERO_WEIGHT, RowCounts
from olsformula.estimation.capabilities import NEEDS_FRAME, NEEDS_ROWS, check_capability
from olsformula.estimation.estimates import LinearCombinations
from olsformula.estimation.two_stage import Instrumentation, TwoStageSolution
from olsformula.linalg.holdout import compute_holdout_residuals, compute_split_residuals
from olsformula.linalg.least_squares import EPS, LeastSquaresSolution
from olsformula.linalg.model_matrix import ModelMatrix, NumericColumn
from olsformula.linalg.projection import (
    QBlock,
    iter_q_blocks,
    make_row_reader,
    sum_over_q_blocks,
    visit_q_blocks,
)
from olsformula.linalg.r_factor import RFactor
from olsformula.norms import compute_row_norms

SPAN_TOLERANCE = 1e-7  # A residual below this fraction of its column's norm is treated as zero.
_MIN_LEVERAGE_TOLERANCE = 1e-9
_MAX_DENSE_SVD_COLUMNS = 300


def compute_adjusted_rsquared(rsquared: Any, df_total: Any, df_resid: Any) -> Any:
    """Adjust ``rsquared`` for the degrees of freedom ``df_total`` and ``df_resid``."""
    return 1 - (1 - rsquared) * df_total / df_resid


def compute_log_likelihood(residual_norm: Any, nobs: Any, log_weight_sum: Any) -> Any:
    """Compute the maximized Gaussian log-likelihood of a weighted regression."""
    log_variance = 2 * np.log(residual_norm) - np.log(nobs)
    return (log_weight_sum - nobs * (math.log(math.tau) + 1 + log_variance)) / 2


def compute_information_criterion(llf: Any, parameter_count: Any, penalty: Any) -> Any:
    """Compute AIC or BIC from ``penalty``, counting the variance as one more parameter."""
    return penalty * (parameter_count + 1) - 2 * llf


@dataclass(frozen=True)
class RegressionSolution:
    """A fit without its covariance. With X = QR, ``qty`` is Q'y: the *effects* in R."""

    spec: ModelSpec
    design: DesignInfo
    solution: LeastSquaresSolution
    counts: RowCounts
    rows: RowSource | None  # None for a model loaded from a file

    @property
    def instrumentation(self) -> Instrumentation | None:
        """The first stage of a model with instruments."""
        solution = self.solution
        return solution.instrumentation if isinstance(solution, TwoStageSolution) else None

    # Counts and fit statistics

    @property
    def rank(self) -> int:
        return self.solution.rank

    @property
    def aliased(self) -> IntArray:
        """The indices of the linearly dependent columns."""
        return self.solution.aliased

    @property
    def parameter_count(self) -> int:
        """The number of estimated coefficients and fixed effects."""
        return self.counts.count_parameters(self.rank)

    @property
    def df_resid(self) -> int:
        """The residual degrees of freedom."""
        return self.counts.compute_df_resid(self.rank)

    @property
    def df_model(self) -> int:
        """The rank without the intercept."""
        return self.rank - self.design.formula.has_intercept

    @property
    def residual_norm(self) -> float:
        """The square root of the residual sum of squares; exactly zero for an exact fit."""
        return self.solution.residual_norm

    @property
    def ssr(self) -> float:
        """The residual sum of squares."""
        return self.residual_norm * self.residual_norm

    @property
    def rmse(self) -> float:
        """The root mean squared error, with divisor ``nobs``."""
        return self.residual_norm / math.sqrt(self.counts.nobs)

    @property
    def sigma(self) -> float:
        """The residual standard error, with divisor ``df_resid``; NaN if that is 0."""
        df = self.df_resid
        return self.residual_norm / math.sqrt(df) if df else math.nan

    @cached_property
    def explained_norm(self) -> float:
        """The norm of the fitted values, about their mean if there is an intercept."""
        return math.hypot(*self.solution.qty[self.design.formula.has_intercept :].tolist())

    @property
    def rsquared(self) -> float:
        """R-squared, including the variation that absorbed effects explain."""
        if absorption := self.design.absorption:
            total, tolerance = absorption.total_norm, self.response_rounding_error
            return 1 - (self.residual_norm / total) ** 2 if total > tolerance else math.nan
        return self.rsquared_within

    @property
    def rsquared_within(self) -> float:
        """R-squared after the fixed effects are projected out."""
        if instrumentation := self.instrumentation:  # the residuals are not orthogonal to X
            total, tolerance = instrumentation.total_norm, self.response_rounding_error
            return 1 - (self.residual_norm / total) ** 2 if total > tolerance else math.nan
        explained = math.hypot(*self.solution.qty[self.design.formula.is_centered :].tolist())
        total = math.hypot(explained, self.solution.residual_norm)
        return (explained / total) ** 2 if total > self.response_rounding_error else math.nan

    @property
    def rsquared_adj(self) -> float:
        """Adjusted R-squared; NaN if ``df_resid`` is 0."""
        if not self.df_resid:
            return math.nan
        df_total = self.counts.nobs - self.design.formula.has_constant
        return float(compute_adjusted_rsquared(self.rsquared, df_total, self.df_resid))

    @property
    def llf(self) -> float:
        """The Gaussian log-likelihood; NaN for an exact or instrumental-variables fit."""
        nobs, norm = self.counts.nobs, self.solution.residual_norm
        if not norm or self.instrumentation:
            return math.nan
        return float(compute_log_likelihood(norm, nobs, self.counts.log_weight_sum))

    @property
    def aic(self) -> float:
        """The Akaike information criterion."""
        return float(compute_information_criterion(self.llf, self.parameter_count, 2))

    @property
    def bic(self) -> float:
        """The Bayesian information criterion."""
        penalty = math.log(self.counts.nobs)
        return float(compute_information_criterion(self.llf, self.parameter_count, penalty))

    @cached_property
    def condition_number(self) -> float:
        """The condition number of the weighted model matrix without its aliased columns."""
        solution = self.solution
        if not solution.rank:
            return math.nan
        r = solution.r_factor.recenter_r(0.0)[:, solution.independent_columns]
        coordinates = solution.compute_coefficient_coordinates()
        return _compute_spectral_norm(r) * _compute_spectral_norm(coordinates)

    # Rounding error bounds

    @property
    def response_rounding_error(self) -> float:
        """The norm of the response's rounding error."""
        return self.solution.rounding_error[self.solution.r_factor.roles.responses].item()

    @property
    def residual_relative_error(self) -> float:
        """The relative rounding error of the residuals."""
        return EPS * (16 + self.solution.cancellation_ratio)

    @property
    def leverage_tolerance(self) -> float:
        """The distance from 1 within which a leverage is treated as 1."""
        max_sqrt_vif = float(self.solution.sqrt_vif.max(initial=1.0))
        return max(_MIN_LEVERAGE_TOLERANCE, 16 * EPS * max_sqrt_vif)

    @property
    def coefficient_scales(self) -> FloatArray:
        """For each coefficient, the change that moves the fit by about the response's norm."""
        errors, roles = self.solution.float64_rounding_error, self.solution.r_factor.roles
        x_errors, y_error = errors[roles.regressors], errors[roles.responses].item()
        scales: FloatArray = y_error / np.where(x_errors > 0, x_errors, y_error or 1.0)
        return scales

    # Combinations of the coefficients

    @property
    def coefficients(self) -> LinearCombinations:
        """The coefficients as linear combinations. An aliased coefficient is zero."""
        return LinearCombinations(
            self.solution.coefficients, self.solution.compute_coefficient_coordinates()
        )

    def combine_coefficients(self, contrasts: FloatArray) -> LinearCombinations:
        """Compute ``contrasts @ coefficients``, with one column per coefficient, aliased or not."""
        return self.combine_centered_rows(self.solution.center_contrasts(contrasts))

    def combine_centered_rows(self, contrasts: FloatArray) -> LinearCombinations:
        """Compute ``contrasts @ coefficients`` for centered ``contrasts``; NaN if inestimable.

        ``contrasts`` has shape (k, column_count), and holds rows of `build_matrix`, or averages and
        differences of them.
        """
        solution = self.solution
        coordinates, intercepts = contrasts @ solution.r_inverse, contrasts[:, :1].sum(axis=1)
        values = (
            contrasts @ solution.centered_coefficients
            + intercepts * solution.r_factor.response_center
        )
        if len(self.aliased):
            is_estimable = solution.is_estimable(
                contrasts @ solution.null_probe, compute_row_norms(coordinates)
            )
            values[~is_estimable] = np.nan
        return LinearCombinations(values, coordinates)

    @property
    def column_means(self) -> FloatArray:
        """The weighted column means of `build_matrix`, for a model with an intercept."""
        r, roles = self.solution.r_factor.r, self.solution.r_factor.roles
        means: FloatArray = r[0, roles.regressors] / r[0, 0]
        return means

    # Row access

    @property
    def frame_in_memory(self) -> ModelFrame | None:
        """The model frame, or None for a streamed or saved model."""
        return self.rows.frame if self.rows else None

    def require_rows(self, purpose: str = "This operation") -> RowSource:
        """Return the row source, or raise an error that names ``purpose`` for a saved model."""
        check_capability(self, purpose, NEEDS_ROWS)
        return cast(RowSource, self.rows)

    def has_discarded_excluded_rows(self, frame: ModelFrame) -> bool:
        """Return whether pickling discarded the rows that the subset or weights excluded."""
        has_exclusions = (
            self.spec.options.subset is not None or ZERO_WEIGHT in frame.counts.dropped_counts
        )
        return has_exclusions and frame.selection_mask is None

    def require_frame(self, purpose: str = "This operation") -> ModelFrame:
        """Return the in-memory frame, or raise an error that names ``purpose``."""
        check_capability(self, purpose, NEEDS_FRAME)
        return cast(ModelFrame, self.frame_in_memory)

    def reduce_rows[T](
        self, summarize: Callable[[Any, ModelFrame], T], merge: Callable[[T, T], T], purpose: str
    ) -> T:
        """Map ``summarize(fit, frame)`` over the rows in one pass, and ``merge`` the results."""
        return self.require_rows(purpose).reduce(partial(summarize, self.detach_rows()), merge)

    def detach_rows(self) -> Self:
        """Return a copy without the row source, to send to the workers that hold the rows."""
        return replace(self, rows=None)

    # Per-row values

    def build_matrix(self, frame: ModelFrame) -> ModelMatrix:
        """Build the weighted ``[X y]`` of ``frame`` (X for new rows), centered as the solution."""
        return self.design.build_matrix(frame, self.solution.r_factor.column_centers)

    def compute_fitted_values(self, frame: ModelFrame) -> FloatArray:
        """Compute the fitted values of ``frame``, including the offset."""
        values = self.compute_centered_fitted_values(frame)
        values += self.solution.r_factor.response_center
        return values if frame.offset is None else values + frame.take_used_rows(frame.offset)

    def compute_centered_fitted_values(self, frame: ModelFrame) -> FloatArray:
        """Compute the fitted values of ``frame`` without the offset and the response's center."""
        matrix = self.build_matrix(frame.to_predictor_frame())
        values = matrix.matvec(self.solution.centered_coefficients)
        matrix.row_transform.add_response_effects(values)
        return values

    def compute_residuals(self, frame: ModelFrame) -> FloatArray:
        """Compute the unweighted residuals of ``frame``."""
        return self.compute_weighted_residuals(replace(frame, weights=None))

    def compute_weighted_residuals(self, frame: ModelFrame) -> FloatArray:
        """Compute the residuals of ``frame`` times sqrt(weights); zeros for an exact fit."""
        if not self.residual_norm:
            return np.zeros(frame.row_count)
        return self.build_matrix(frame).matvec(np.append(-self.solution.centered_coefficients, 1.0))

    def compute_leverage(self, frame: ModelFrame) -> tuple[FloatArray, FloatArray]:
        """Compute the hat values and the weighted residuals over sigma, in one pass.

        With frequency weights, both are per observation, not per row.
        """
        hat_values, residuals = np.empty((2, frame.row_count))
        residual_transform = self.residual_transform

        def process_block(block: QBlock) -> None:
            hat_values[block.rows] = block.compute_leverage()
            residuals[block.rows] = block.matvec(residual_transform)

        matrix = self.build_matrix(frame)
        visit_q_blocks(process_block, matrix, self.solution.r_inverse)
        matrix.row_transform.add_leverage(hat_values, "A hat value")
        if frame.frequencies is not None:
            hat_values /= frame.frequencies
            residuals /= np.sqrt(frame.frequencies)
        hat_values[1 - hat_values <= self.leverage_tolerance] = 1.0
        return hat_values, residuals

    def compute_absorbed_leverage(self, frame: ModelFrame, purpose: str) -> FloatArray:
        """Compute the component of each row's hat value that is due to the fixed effects."""
        leverage = np.zeros(frame.row_count)
        self.design.build_row_transform(frame, 0).add_leverage(leverage, purpose)
        return leverage

    def compute_holdout_residuals(self, frame: ModelFrame, folds: IntArray) -> FloatArray:
        """Compute weighted residuals from the fit to the other ``folds``; NaN if inestimable."""
        return compute_holdout_residuals(
            self.build_matrix(frame), self.solution, folds, self.leverage_tolerance
        )

    def compute_split_residuals(
        self, frame: ModelFrame, splits: Iterable[tuple[IntArray, IntArray]]
    ) -> FloatArray:
        """Concatenate the weighted test residuals of ``splits``: (training, test) row indices."""
        return compute_split_residuals(self.build_matrix(frame), self.solution, splits)

    def compute_coordinate_norms(
        self, frame: ModelFrame, directions: FloatArray | None = None
    ) -> FloatArray:
        """Compute the norm of each row's coordinates, optionally times ``directions``."""
        r_inverse = self.solution.r_inverse
        transform = r_inverse if directions is None else r_inverse @ directions
        squares = np.zeros(frame.row_count)

        def process_block(block: QBlock) -> None:
            squares[block.rows] = block.compute_leverage()

        if transform.size:
            visit_q_blocks(process_block, self.build_matrix(frame), transform)
        return np.sqrt(squares)

    def is_estimable(self, frame: ModelFrame) -> BoolArray:
        """Return a mask of the rows of ``frame`` whose mean is estimable."""
        null_components = self.build_matrix(frame).matvec(self.solution.null_probe)
        norms = self.compute_coordinate_norms(frame)
        if self.design.absorption:  # approximate upper bound on the fixed effects' part of the norm
            norms += math.exp(-self.counts.log_weight_sum / self.counts.nobs / 2)
        return self.solution.is_estimable(null_components, norms)

    def compute_response_weights(self, frame: ModelFrame, coordinates: FloatArray) -> FloatArray:
        """Compute the multipliers of the weighted response that give each combination.

        ``coordinates`` has shape (k, rank), and the result has shape (k, row_count).
        """
        return self.build_matrix(frame).multiply_dense(coordinates @ self.solution.r_inverse.T)

    def residualize_predictor(self, frame: ModelFrame, column: int) -> FloatArray:
        """Residualize ``column`` on the others: X times its column of (X'WX)^-1, rescaled."""
        coordinates = self.coefficients.coordinates[column]
        norm = compute_row_norms(coordinates[None])[0]
        slopes = self.solution.r_inverse @ (coordinates / norm) / norm
        return self.build_matrix(frame.to_predictor_frame()).matvec(slopes)

    # Scores, for sandwich covariances

    def iter_q_blocks(self, frame: ModelFrame) -> Iterator[QBlock]:
        """Iterate over the rows of Q for ``frame``, one block at a time."""
        return iter_q_blocks(self.build_matrix(frame), self.solution.r_inverse)

    def sum_over_q_blocks(
        self, frame: ModelFrame, summand: Callable[[QBlock], FloatArray]
    ) -> FloatArray:
        """Sum the square matrices ``summand(block)`` over the blocks of Q, in parallel."""
        return sum_over_q_blocks(summand, self.build_matrix(frame), self.solution.r_inverse)

    @cached_property
    def residual_transform(self) -> FloatArray:
        """The vector that maps `build_matrix` to residuals over sigma, to avoid overflow."""
        vector: FloatArray = np.append(-self.solution.centered_coefficients, 1.0)
        return vector / self.sigma if self.sigma > 0 else 0.0 * vector

    @property
    def q_transform(self) -> FloatArray:
        """The matrix that maps `build_matrix` to Q."""
        transform: FloatArray = np.vstack([self.solution.r_inverse, np.zeros(self.rank)])
        return transform

    def compute_q_rows(self, frame: ModelFrame, rows: IntArray) -> FloatArray:
        """Compute the rows of Q at the indices ``rows``."""
        q: FloatArray = make_row_reader(self.build_matrix(frame))(rows) @ self.q_transform
        return q

    # Other responses

    def residualize_columns(
        self, frame: ModelFrame, columns: Sequence[FloatArray], tolerance: float = SPAN_TOLERANCE
    ) -> FloatArray:
        """Compute the R factor of the weighted residuals of ``columns`` on the model.

        Each column has one value per row in use. A column that the model spans, within
        ``tolerance``, becomes zeros.
        """
        matrix = self.build_matrix(replace(frame, response=None))
        columns = matrix.row_transform.residualize_columns(list(columns), tolerance)
        column_count, variable_count = matrix.column_count, len(matrix.numeric_variables)
        added = [
            NumericColumn(column_count + k, (variable_count + k,)) for k in range(len(columns))
        ]
        variables = [*matrix.numeric_variables, *map(frame.scatter_to_input_rows, columns)]
        matrix = replace(
            matrix,
            numeric_columns=[*matrix.numeric_columns, *added],
            column_centers=[*matrix.column_centers, *[0.0] * len(columns)],
            numeric_variables=variables,
            response_count=len(columns),
        )
        return RFactor.from_matrix(matrix).compute_residual_root(self.aliased, tolerance)

    def has_constant_in_span(self, frame: ModelFrame) -> bool:
        """Return whether the model has an intercept, or terms that span the constant."""
        if self.design.formula.has_constant:
            return True
        return not self.residualize_columns(frame, [np.ones(frame.row_count)]).any()


def _compute_spectral_norm(matrix: FloatArray) -> float:
    """Compute the largest singular value of ``matrix``, iteratively if it is wide."""
    scale = float(np.abs(matrix).max())
    if matrix.shape[1] <= _MAX_DENSE_SVD_COLUMNS:
        return scale * float(np.linalg.svd(matrix / scale, compute_uv=False)[0])
    (largest,) = svds(matrix / scale, k=1, return_singular_vectors=False, random_state=0)
    return scale * float(largest)
