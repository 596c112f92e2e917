"""The per-cluster sums from which the wild bootstrap evaluates its draws."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array, hstack

from olsformula.array_types import FloatArray, IntArray
from olsformula.covariance.cluster_sums import ClusterScoreSums, merge_cluster_sums
from olsformula.data.grouping import Grouping
from olsformula.design.model_frame import ModelFrame
from olsformula.estimation.nesting import find_nested_factors
from olsformula.estimation.solution import RegressionSolution
from olsformula.fixed_effects.projector import FixedEffectsProjector, LevelSums
from olsformula.linalg.group_sums import sum_scores_by_group
from olsformula.linalg.projection import RowBlock


class WildComponent(NamedTuple):
    """The per-cluster statistics of one component of the restricted residuals, e or u."""

    scores: FloatArray  # the inner product with u in each cluster
    # Maps multipliers (draws x clusters) to the scores of the refit's fitted values.
    compute_fitted_scores: Callable[[FloatArray], FloatArray]

    def precompute_matrix(self, block_size: int) -> WildComponent:
        """Precompute ``compute_fitted_scores`` as a matrix, ``block_size`` clusters at a time."""
        cluster_count = len(self.scores)
        blocks = np.split(np.eye(cluster_count), range(block_size, cluster_count, block_size))
        matrix = np.vstack([self.compute_fitted_scores(block) for block in blocks])
        return WildComponent(self.scores, lambda multipliers: multipliers @ matrix)

    def evaluate_draws(self, multipliers: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Compute the estimate and the residual scores for each row of ``multipliers``."""
        scores = multipliers * self.scores
        scores -= self.compute_fitted_scores(multipliers)
        return multipliers @ self.scores, scores


def build_wild_components(
    fit: RegressionSolution, direction: FloatArray
) -> tuple[WildComponent, WildComponent, int]:
    """Build e and u for ``direction @ qty``, and count the columns that one draw needs."""
    q_transform, projector = fit.q_transform, _get_unnested_projector(fit)
    loading_transform = q_transform @ direction
    residual_sums, loading_sums, *level_sums = _collect_bootstrap_sums(
        fit, [fit.residual_transform, loading_transform], bool(projector)
    )

    def build_component(index: int, sums: RowBlock, norm: float) -> WildComponent:
        def compute_fitted_scores(multipliers: FloatArray) -> FloatArray:
            products: FloatArray = multipliers @ sums @ q_transform @ q_transform.T @ loading_sums.T
            if projector:
                effects = _solve_concatenated_effects(
                    projector, multipliers @ level_sums[index], norm
                )
                products += effects @ level_sums[1].T
            return products

        return WildComponent(sums @ loading_transform, compute_fitted_scores)

    residuals = build_component(0, residual_sums, fit.df_resid**0.5)
    loadings = build_component(1, loading_sums, 1.0)
    column_count = max(len(q_transform), level_sums[0].shape[1] if projector else 0)
    return residuals, loadings, column_count


def _get_unnested_projector(fit: RegressionSolution) -> FixedEffectsProjector | None:
    """Return the fixed effects projector, or None if all factors are nested in clusters.

    Nested fixed effects explain nothing of any draw, so they can be omitted.
    """
    absorption = fit.design.absorption
    if absorption is None or all(find_nested_factors(fit, attrgetter("clusters"))):
        return None
    return absorption.projector


def _solve_concatenated_effects(
    projector: FixedEffectsProjector, sums: FloatArray, norm: float
) -> FloatArray:
    """Solve for fixed effects from level ``sums``, both concatenated across factors.

    ``norm`` is the approximate norm of the summed columns.
    """
    factor_sums = np.split(
        sums, np.cumsum([factor.size for factor in projector.factors[:-1]]), axis=1
    )
    return np.hstack(
        projector.solve_fixed_effects(LevelSums(factor_sums, np.full(len(sums), norm)))[0]
    )


def _collect_bootstrap_sums(
    fit: RegressionSolution, vectors: list[FloatArray], include_levels: bool
) -> list[RowBlock]:
    """Sum by cluster the products of the columns with ``matrix @ vector``, per vector.

    With ``include_levels``, the corresponding sums for the fixed effects' dummies follow.
    """
    if not fit.spec.options.cluster:
        frame = fit.require_frame()
        return _sum_products_by_group(
            fit, frame, vectors, include_levels, np.arange(frame.row_count)
        )
    score_sums = fit.reduce_rows(
        partial(_sum_bootstrap_frame, vectors, include_levels),
        merge_cluster_sums,
        "wild_bootstrap()",
    )
    # Sorting clusters by label makes the draws independent of the row order.
    (labels,) = score_sums[0].labels
    order = np.argsort(np.array(labels.labels).take(labels.codes))
    return [total.scores[order] for total in score_sums]


def _sum_bootstrap_frame(
    vectors: list[FloatArray], include_levels: bool, fit: RegressionSolution, frame: ModelFrame
) -> list[ClusterScoreSums]:
    """Compute the labeled per-cluster sums of one ``frame``."""
    codes, labels = Grouping.from_factors(frame.clusters)
    return [
        ClusterScoreSums(labels, s)
        for s in _sum_products_by_group(fit, frame, vectors, include_levels, codes)
    ]


def _sum_products_by_group(
    fit: RegressionSolution,
    frame: ModelFrame,
    vectors: list[FloatArray],
    include_levels: bool,
    codes: IntArray,
) -> list[RowBlock]:
    """Compute the sums of `_collect_bootstrap_sums` for ``frame``, grouped by ``codes``."""
    matrix, group_count = fit.build_matrix(frame), int(codes.max()) + 1
    sums = [sum_scores_by_group(matrix, vector, [(codes, group_count)])[0] for vector in vectors]
    if not (include_levels and (absorption := fit.design.absorption)):
        return sums
    blocks = absorption.build_blocks(frame)
    for vector in vectors:
        values = matrix.matvec(vector)
        matrix.row_transform.weight_block(values[None], slice(None))
        tables = [
            csr_array((block.scale_rows(values), (codes, block.codes)), (group_count, block.size))
            for block in blocks
        ]
        sums.append(hstack(tables, format="csr"))
    return sums
