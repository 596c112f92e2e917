"""CR2: leverage-adjusted cluster-robust errors, with Satterthwaite degrees of freedom.

The matrices F and J are defined in `cluster_adjustment`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from scipy.linalg import block_diag
lazy from scipy.sparse import hstack

from olsformula.array_types import FloatArray, IntArray
from olsformula.covariance.cluster import ClusterCovariance, check_cluster_counts
from olsformula.covariance.cluster_adjustment import ClusterAdjustment
from olsformula.covariance.cluster_blocks import ClusteredRows, FixedEffectColumns
from olsformula.covariance.cluster_sums import CompressedClusterRows, sum_cluster_scores
from olsformula.covariance.cr2_df import ScoreMoments
from olsformula.data.columns import Factor
from olsformula.data.grouping import Grouping
from olsformula.design.model_frame import ModelFrame
from olsformula.estimation.estimates import FTest, LinearCombinations
from olsformula.estimation.solution import RegressionSolution
from olsformula.fixed_effects.levels import take_block_rows
from olsformula.linalg.projection import RowBlock, make_row_reader
from olsformula.norms import normalize_rows

_MAX_MOMENT_RANK = 12  # the moments have rank**4 entries
_MAX_MOMENT_SCORE_ENTRIES = 1_000  # coefficients times columns, with those of absorbed effects
_MIN_EXPECTED_VARIANCE = 1e-12  # of a unit-norm combination
_CR2_BLOCK_ROWS = 4096
_COMBINATION_PURPOSE = (
    "Under CR2, a test or interval that combines the coefficients of a large model"
)
_MIN_PARALLEL_COSINE = 1 - 1e-14  # combinations with a larger cosine are treated as equal


@dataclass(frozen=True, kw_only=True)
class CR2Covariance(ClusterCovariance):
    """CR2, with df per test: Satterthwaite's for t tests, and Hotelling's for joint tests."""

    cov_types = ("CR2",)
    max_cluster_dimensions = 1

    # The fields of `ScoreMoments`. If they are None, each new test reads the rows.
    score_mean: FloatArray | None = None
    score_products: FloatArray | None = None

    @classmethod
    def from_scores(cls, name: str, fit: RegressionSolution) -> Self:
        adjustment = _build_cluster_adjustment(fit, name)
        cluster_count = int(adjustment.rows.codes.max()) + 1
        check_cluster_counts(fit, [cluster_count])
        directions = normalize_rows(fit.coefficients.coordinates)
        fields: dict[str, Any] = {"df": cluster_count - 1, "cluster_counts": (cluster_count,)}
        if (
            0 < fit.rank <= _MAX_MOMENT_RANK
            and fit.rank * adjustment.rank <= _MAX_MOMENT_SCORE_ENTRIES
        ):
            moments = adjustment.compute_score_moments()
            fields["score_mean"], fields["score_products"] = moments
            df = moments.compute_satterthwaite_df(directions, _MIN_EXPECTED_VARIANCE)
            fields["coefficient_df"] = df
        else:
            fields["coefficient_df"] = adjustment.compute_satterthwaite_df(directions)
        return cls.from_clusters(
            name, fit, adjustment.compute_meat(), sum_cluster_scores(fit), **fields
        )

    @property
    def _moments(self) -> ScoreMoments | None:
        """The mean and cross products of the scores, or None if they are not stored."""
        if self.score_mean is None or self.score_products is None:
            return None
        return ScoreMoments(self.score_mean, self.score_products)

    def compute_t_df(self, fit: RegressionSolution, coordinates: FloatArray) -> FloatArray | float:
        if self.coefficient_df is None or not len(self.coefficient_df):
            return self.df
        directions = normalize_rows(coordinates)
        if moments := self._moments:
            blocks = np.split(directions, range(_CR2_BLOCK_ROWS, len(directions), _CR2_BLOCK_ROWS))
            dfs = [moments.compute_satterthwaite_df(b, _MIN_EXPECTED_VARIANCE) for b in blocks]
            return np.concatenate(dfs)
        cosines = np.abs(directions @ normalize_rows(fit.coefficients.coordinates).T)
        df: FloatArray = self.coefficient_df[cosines.argmax(axis=1)]
        if (is_uncached := cosines.max(axis=1) < _MIN_PARALLEL_COSINE).any():
            adjustment = _build_cluster_adjustment(fit, _COMBINATION_PURPOSE)
            df[is_uncached] = adjustment.compute_satterthwaite_df(directions[is_uncached])
        return df

    def compute_wald_test(self, fit: RegressionSolution, combinations: LinearCombinations) -> FTest:
        f, df_num, *_ = test = super().compute_wald_test(fit, combinations)
        if df_num == 1:
            return FTest.from_statistic(
                f, 1, np.asarray(self.compute_t_df(fit, combinations.coordinates)).item()
            )
        if math.isnan(f):
            return test
        basis = np.linalg.qr(combinations.coordinates.T)[0].T
        df_source = self._moments or _build_cluster_adjustment(fit, _COMBINATION_PURPOSE)
        wishart_df = df_source.compute_hotelling_df(basis)
        df = wishart_df - df_num + 1
        return FTest.from_statistic(f * df / wishart_df if df > 0 else math.nan, df_num, df)


def _build_cluster_adjustment(fit: RegressionSolution, purpose: str) -> ClusterAdjustment:
    """Read the rows of ``fit``, and build their cluster leverage adjustment."""
    frame, effect_columns = fit.require_rows(purpose).frame, None
    if fit.design.absorption:
        effect_columns = FixedEffectColumns.from_regression(fit, fit.design.absorption)
    if frame:
        rows = _build_cr2_rows(fit, frame, effect_columns)[0].cache_if_small()
        gram = _compute_weighted_gram(fit, frame, effect_columns)
    else:
        compressed_rows = fit.reduce_rows(
            partial(_compress_cr2_rows, effect_columns), CompressedClusterRows.merge, purpose
        )
        rows, gram = compressed_rows.to_clustered_rows(), compressed_rows.weighted_gram
    return ClusterAdjustment(
        rows, gram, fit.leverage_tolerance, effect_columns.column_count if effect_columns else 0
    )


def _build_cr2_rows(
    fit: RegressionSolution, frame: ModelFrame, effect_columns: FixedEffectColumns | None
) -> tuple[ClusteredRows, Factor]:
    """Return the rows of ``[F, residuals]`` for ``frame``, and the cluster labels."""
    groups = Grouping.from_factors(frame.clusters)
    sqrt_weights = _compute_relative_sqrt_weights(fit, frame)
    if effect_columns:
        f_count = (fit.rank + effect_columns.column_count) * (1 if sqrt_weights is None else 2)
        read_augmented_rows = _make_absorbed_row_reader(fit, frame, effect_columns)
        return ClusteredRows(groups.codes, read_augmented_rows, None, f_count + 1), groups.labels[0]
    read_rows, r_inverse = make_row_reader(fit.build_matrix(frame)), fit.q_transform
    transform = np.column_stack([r_inverse, fit.residual_transform])
    if sqrt_weights is not None:
        read_rows = partial(_read_weighted_row_pairs, read_rows, sqrt_weights)
        transform = block_diag(r_inverse, transform)
    return ClusteredRows(groups.codes, read_rows, transform, transform.shape[1]), groups.labels[0]


def _make_absorbed_row_reader(
    fit: RegressionSolution, frame: ModelFrame, effect_columns: FixedEffectColumns
) -> Callable[[IntArray], FloatArray]:
    """Return a reader of ``[F, residuals]``, with ``effect_columns`` appended to Q."""
    matrix = fit.build_matrix(frame)
    read_rows = make_row_reader(matrix)
    assert fit.design.absorption is not None
    transform, blocks = matrix.row_transform, fit.design.absorption.build_blocks(frame)
    relative_sqrt_weights = _compute_relative_sqrt_weights(fit, frame)

    def read_augmented_rows(rows: IntArray) -> FloatArray:
        values = read_rows(rows)
        effect_q = effect_columns.compute_rows(take_block_rows(blocks, rows))
        q, residuals = values @ fit.q_transform, values @ fit.residual_transform
        transform.weight_block(effect_q.T, rows)
        if relative_sqrt_weights is None:
            return np.column_stack([q, effect_q, residuals])
        q, scale = np.hstack([q, effect_q]), relative_sqrt_weights[rows, None]
        return np.column_stack([q * scale, q / scale, residuals / scale[:, 0]])

    return read_augmented_rows


def _compute_relative_sqrt_weights(fit: RegressionSolution, frame: ModelFrame) -> FloatArray | None:
    """Compute sqrt(weights) over its geometric mean in ``fit``, for unit-free tolerances.

    Frequency weights are excluded. The adjustment depends only on inner products within a cluster,
    which are the same for a row times sqrt(frequency) as for its repeated copies.
    """
    if fit.spec.options.weights is None or (precisions := frame.precisions) is None:
        return None
    return np.sqrt(precisions) / math.exp(fit.counts.log_weight_sum / fit.counts.nobs / 2)


def _read_weighted_row_pairs(
    read_rows: Callable[[IntArray], RowBlock], sqrt_weights: FloatArray, rows: IntArray
) -> RowBlock:
    """Read ``rows`` as ``[values * sqrt_weights, values / sqrt_weights]``."""
    values, scale = read_rows(rows), sqrt_weights[rows, None]
    if isinstance(values, np.ndarray):
        return np.hstack([values * scale, values / scale])
    return hstack([values.multiply(scale), values.multiply(1 / scale)], format="csr")


def _compute_weighted_gram(
    fit: RegressionSolution, frame: ModelFrame, effect_columns: FixedEffectColumns | None
) -> FloatArray | None:
    """Compute Q'WQ over ``frame``, or return None if the fit is unweighted."""
    if (sqrt_weights := _compute_relative_sqrt_weights(fit, frame)) is None:
        return None
    if effect_columns:
        read_rows = _make_absorbed_row_reader(fit, frame, effect_columns)
        rank, row_count = fit.rank + effect_columns.column_count, frame.row_count
        blocks = np.split(np.arange(row_count), range(_CR2_BLOCK_ROWS, row_count, _CR2_BLOCK_ROWS))
        weighted_blocks = (read_rows(rows)[:, :rank] for rows in blocks)
        return sum((q.T @ q for q in weighted_blocks), np.zeros((rank, rank)))
    grams = (block.compute_gram(sqrt_weights[block.rows]) for block in fit.iter_q_blocks(frame))
    return sum(grams, np.zeros((fit.rank, fit.rank)))


def _compress_cr2_rows(
    effect_columns: FixedEffectColumns | None, fit: RegressionSolution, frame: ModelFrame
) -> CompressedClusterRows:
    """Compress the CR2 rows of one chunk, so that they can be merged across a stream."""
    gram = _compute_weighted_gram(fit, frame, effect_columns)
    return CompressedClusterRows.from_clustered_rows(
        *_build_cr2_rows(fit, frame, effect_columns), gram
    )
