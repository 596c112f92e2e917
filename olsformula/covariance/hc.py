"""HC0 to HC3, for independent errors of unequal variance."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from olsformula.array_types import FloatArray, IntArray
from olsformula.covariance.base import SandwichCovariance
from olsformula.design.model_frame import ModelFrame
from olsformula.design.model_spec import FitOptions
from olsformula.estimation.derived_regression import build_score_regression
from olsformula.estimation.solution import RegressionSolution
from olsformula.exceptions import FitWarning, OlsFormulaError
from olsformula.fixed_effects.factors import AbsorbedLeverage
from olsformula.fixed_effects.levels import LevelCodes, take_block_rows
from olsformula.linalg.batched import BatchedSolution
from olsformula.linalg.group_sums import sum_rows_by_group
from olsformula.linalg.projection import QBlock, sum_over_q_blocks
from olsformula.linalg.score_gram import compute_score_gram

_VARIANCE_BLOCK_ENTRIES = 2_000_000
# Each residual is divided by this power of one minus its leverage.
_LEVERAGE_EXPONENTS = {"HC0": 0.0, "HC1": 0.0, "HC2": 0.5, "HC3": 1.0}
_MAX_OPTIONAL_LEVERAGE_LEVELS = 200
# A model with a smaller 1 - leverage is fitted individually.
_MIN_BATCHED_LEVERAGE_COMPLEMENT = 1e-4
_VARIANCE_FRACTION_TOLERANCE = 1e-10


class AbsorbedRows(NamedTuple):
    """Unweighted rows, as their absorbed columns and their coordinates in the slopes' basis."""

    blocks: Sequence[LevelCodes]
    slope_coordinates: FloatArray

    def iter_blocks(
        self, fe_leverage: AbsorbedLeverage
    ) -> Iterator[tuple[slice, IntArray, FloatArray]]:
        """Yield row slices, their primary level codes, and all their other coordinates."""
        step = _VARIANCE_BLOCK_ENTRIES // (
            fe_leverage.inverse_root.shape[1] + self.slope_coordinates.shape[1] + 1
        )
        for start in range(0, len(self.slope_coordinates), step):
            rows = slice(start, start + step)
            blocks = take_block_rows(self.blocks, rows)
            coordinates = np.hstack(
                [fe_leverage.compute_secondary_coordinates(blocks), self.slope_coordinates[rows]]
            )
            yield rows, blocks[fe_leverage.factor_order[0]].codes, coordinates


def compute_mean_variances(
    fe_leverage: AbsorbedLeverage,
    fitted_rows: AbsorbedRows,
    variances: FloatArray,
    new_rows: AbsorbedRows,
) -> FloatArray:
    """Compute the variance of the predicted mean of each of ``new_rows``.

    ``variances`` holds the variance of each fitted row's response times its weight. A predicted
    mean is the mean response of its primary level, plus its coordinates times the other effects, so
    its variance is the sum of both variances and twice their covariance.
    """
    level_weights = fe_leverage.primary_weights
    column_count = fe_leverage.inverse_root.shape[1] + fitted_rows.slope_coordinates.shape[1]
    primary_codes = fitted_rows.blocks[fe_leverage.factor_order[0]].codes
    level_variances = np.bincount(primary_codes, variances, len(level_weights)) / level_weights**2
    meat = np.zeros((column_count, column_count))
    covariances = np.zeros((len(level_weights), column_count))
    for rows, levels, coordinates in fitted_rows.iter_blocks(fe_leverage):
        scaled_coordinates = coordinates * variances[rows, None]
        meat += coordinates.T @ scaled_coordinates
        block_levels, indices = np.unique(levels, return_inverse=True)
        covariances[block_levels] += (
            sum_rows_by_group(scaled_coordinates, indices, len(block_levels))
            / level_weights[block_levels, None]
        )
    result = np.empty(len(new_rows.slope_coordinates))
    for rows, levels, coordinates in new_rows.iter_blocks(fe_leverage):
        result[rows] = level_variances[levels] + (
            coordinates * (2 * covariances[levels] + coordinates @ meat)
        ).sum(axis=1)
    return np.maximum(result, 0.0)


class _HCSums(NamedTuple):
    """The meat, and the rows with leverage 1, accumulated over a set of rows."""

    meat: FloatArray
    unit_leverage_rows: FloatArray  # rows of Q whose residuals are identically zero
    unit_leverage_labels: list[Any]

    def merge(self, other: _HCSums) -> _HCSums:
        """Add the meat matrices, and concatenate the rows with leverage 1."""
        return _HCSums(
            self.meat + other.meat,
            np.vstack([self.unit_leverage_rows, other.unit_leverage_rows]),
            self.unit_leverage_labels + other.unit_leverage_labels,
        )


class HCCovariance(SandwichCovariance):
    """The heteroskedasticity-consistent covariances HC0 to HC3."""

    cov_types = tuple(_LEVERAGE_EXPONENTS)
    supports_batching = True

    @classmethod
    def from_scores(cls, name: str, fit: RegressionSolution) -> Self:
        sums = fit.reduce_rows(
            partial(_compute_hc_sums, _LEVERAGE_EXPONENTS[name]), _HCSums.merge, name
        )
        meat = sums.meat * _compute_df_correction(name, fit)
        if not sums.unit_leverage_labels:
            return cls.from_meat(name, fit, meat)
        suffix = (
            ", as it is for the only row of a level, "
            f"so {name} has no residual from which to estimate the variance there."
        )
        labels = sums.unit_leverage_labels
        fit_warning = FitWarning("The leverage is 1 in ", len(labels), tuple(labels[:6]), suffix)
        directions, fit_warnings = sums.unit_leverage_rows, (fit_warning,)
        return cls.from_meat(
            name, fit, meat, inestimable_directions=directions, fit_warnings=fit_warnings
        )

    @classmethod
    def compute_batched_meat(
        cls, name: str, solution: BatchedSolution, nobs: IntArray
    ) -> FloatArray:
        leverage_complement = 1 - np.einsum("ijk,ijk->ij", solution.q, solution.q)
        leverage_complement[leverage_complement < _MIN_BATCHED_LEVERAGE_COMPLEMENT] = np.nan
        df = nobs - solution.q.shape[2]
        scales = solution.residuals / (
            solution.residual_norm[..., None]
            * leverage_complement[:, None] ** _LEVERAGE_EXPONENTS[name]
        )
        scores = solution.q[:, None] * scales[..., None]
        meat: FloatArray = scores.swapaxes(2, 3) @ scores
        return meat * (nobs if name == "HC1" else df)[:, None, None, None]

    def compute_absorbed_mean_errors(
        self, fit: RegressionSolution, frame: ModelFrame
    ) -> FloatArray:
        absorption, fit_frame = fit.design.absorption, fit.rows.frame if fit.rows else None
        assert absorption is not None
        if fit_frame is None:
            raise OlsFormulaError(
                f"With absorbed effects, {self.name} intervals for predictions need the fit's rows "
                "and the new ones in memory. Classical intervals do not."
            )
        fe_leverage = absorption.build_leverage("An interval for a prediction")

        def build_rows(fit: RegressionSolution, frame: ModelFrame) -> AbsorbedRows:
            matrix = fit.build_matrix(replace(frame, response=None, weights=None)).to_dense()
            return AbsorbedRows(absorption.build_blocks(frame), matrix @ fit.solution.r_inverse)

        score_fit = build_score_regression(fit)
        fitted_rows, new_rows = build_rows(score_fit, fit_frame), build_rows(fit, frame)
        weights = np.ones(fit_frame.row_count) if fit_frame.weights is None else fit_frame.weights
        leverage, residuals = score_fit.compute_leverage(fit_frame)
        has_unit_leverage = leverage == 1
        squares = residuals**2 / np.where(has_unit_leverage, 1.0, 1 - leverage) ** (
            2 * _LEVERAGE_EXPONENTS[self.name]
        )
        squares *= _compute_df_correction(self.name, fit)
        variances = compute_mean_variances(fe_leverage, fitted_rows, weights * squares, new_rows)
        # A row with leverage 1 has no residual from which to estimate its variance.
        if has_unit_leverage.any():
            inestimable_part, total = (
                compute_mean_variances(fe_leverage, fitted_rows, weights * k, new_rows)
                for k in (has_unit_leverage, 1.0)
            )
            variances[inestimable_part > _VARIANCE_FRACTION_TOLERANCE * total] = np.nan
        return self.scale * np.sqrt(variances)

    def explain_nan_errors(self, message: str) -> tuple[FitWarning, ...]:
        if not self.fit_warnings:
            return super().explain_nan_errors(message)
        suffix = (
            f"{self.fit_warnings[0].suffix} {message}. Merge rare levels, or leave such rows out."
        )
        return (self.fit_warnings[0]._replace(suffix=suffix),)

    def describe_assumption(self, options: FitOptions) -> str:
        return "are robust to unequal variance"


def _compute_df_correction(name: str, fit: RegressionSolution) -> float:
    """Return ``nobs / df_resid`` for HC1, and 1 for the other estimators."""
    return fit.counts.nobs / max(fit.df_resid, 1) if name == "HC1" else 1.0


def _compute_hc_sums(exponent: float, fit: RegressionSolution, frame: ModelFrame) -> _HCSums:
    """Compute the meat of ``frame``, dividing residuals by ``(1 - leverage)**exponent``."""
    residual_transform, tolerance = fit.residual_transform, fit.leverage_tolerance
    absorption, absorbed_leverage = fit.design.absorption, None
    # HC0 and HC1, whose exponent is zero, need it only to detect rows with leverage 1.
    if absorption and (
        exponent or absorption.secondary_level_count <= _MAX_OPTIONAL_LEVERAGE_LEVELS
    ):
        purpose = "Correcting errors as HC2 and HC3 do"
        absorbed_leverage = fit.compute_absorbed_leverage(frame, purpose)
    matrix, partial_sum = fit.build_matrix(frame), None
    if not exponent and frame.frequencies is None and fit.sigma > 0:
        # A residual is at most sqrt(1 - leverage) times the norm of all residuals, so only the
        # rows with small residuals can have leverage 1.
        min_residual = math.sqrt(2 * tolerance * fit.counts.nobs)
        partial_sum = compute_score_gram(matrix, fit.solution, residual_transform, min_residual)
    if partial_sum:
        matrix = matrix.take_rows(partial_sum.skipped_rows)
        if absorbed_leverage is not None:
            absorbed_leverage = absorbed_leverage[partial_sum.skipped_rows]
    has_unit_leverage = np.empty(matrix.row_count, dtype=bool)

    def compute_block_meat(block: QBlock) -> FloatArray:
        leverage = block.compute_leverage()
        leverage_complement = 1 - leverage
        if absorbed_leverage is not None:
            leverage_complement -= absorbed_leverage[block.rows]
        frequencies: FloatArray | float = 1.0
        # repeated observations share the row's leverage and squared residual
        if frame.frequencies is not None:
            frequencies = frame.frequencies[block.rows]
            leverage_complement = 1 - (1 - leverage_complement) / frequencies
        # A row that the fixed effects alone fit exactly does not affect the slopes.
        has_unit_leverage[block.rows] = (leverage_complement <= tolerance) & (leverage > tolerance)
        leverage_complement[leverage_complement <= tolerance] = np.inf
        return block.compute_gram(
            block.matvec(residual_transform) / (leverage_complement**exponent * frequencies**0.5)
        )

    meat = sum_over_q_blocks(compute_block_meat, matrix, fit.solution.r_inverse)
    rows: IntArray = np.flatnonzero(has_unit_leverage)
    if partial_sum:
        meat, rows = meat + partial_sum.gram, partial_sum.skipped_rows[rows]
    if not len(rows):
        return _HCSums(meat, meat[:0], [])
    return _HCSums(meat, fit.compute_q_rows(frame, rows), frame.index[rows].tolist())
