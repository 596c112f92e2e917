"""Sums by cluster for every intersection of cluster dimensions, mergeable across chunks."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np

from olsformula.array_types import FloatArray
from olsformula.covariance.cluster_blocks import ClusteredRows
from olsformula.data.columns import Factor
from olsformula.data.grouping import Grouping, concatenate_factors
from olsformula.design.model_frame import ModelFrame
from olsformula.estimation.solution import RegressionSolution
from olsformula.linalg.group_sums import stack_rows, sum_rows_by_group, sum_scores_by_group
from olsformula.linalg.model_matrix import ModelMatrix, NumericColumn
from olsformula.linalg.projection import RowBlock


class ClusterScoreSums(NamedTuple):
    """The summed scores of each group in one intersection of cluster dimensions."""

    labels: tuple[Factor, ...]
    scores: RowBlock

    def merge(self, other: ClusterScoreSums) -> ClusterScoreSums:
        """Add the score sums of ``other``, matching clusters by label."""
        groups = Grouping.from_factors(
            list(map(concatenate_factors, self.labels, other.labels, strict=True))
        )
        scores = sum_rows_by_group(
            stack_rows(self.scores, other.scores), groups.codes, groups.group_count
        )
        return ClusterScoreSums(groups.labels, scores)


class CompressedClusterRows(NamedTuple):
    """A few rows per cluster with the same Gram matrix as all its rows in a stream."""

    values: FloatArray
    labels: Factor  # of each row
    weighted_gram: FloatArray | None = None  # Q'WQ, for CR2

    @classmethod
    def from_clustered_rows(
        cls, rows: ClusteredRows, labels: Factor, gram: FloatArray | None = None
    ) -> CompressedClusterRows:
        """Compress ``rows`` within each cluster, and attach the cluster ``labels``."""
        values, clusters = rows.compress_rows()
        return cls(values, Factor(labels.codes[clusters], labels.levels), gram)

    def to_clustered_rows(self) -> ClusteredRows:
        """Convert to ``ClusteredRows``, replacing the labels with cluster codes."""
        return ClusteredRows.from_array(self.values, Grouping.from_factors([self.labels]).codes)

    def merge(self, other: CompressedClusterRows) -> CompressedClusterRows:
        """Append the rows of ``other``, and compress again if a cluster has too many rows."""
        gram = self.weighted_gram
        if gram is not None and other.weighted_gram is not None:
            gram = gram + other.weighted_gram
        labels = concatenate_factors(self.labels, other.labels)
        merged_rows = CompressedClusterRows(np.vstack([self.values, other.values]), labels, gram)
        if np.bincount(labels.codes).max() <= 2 * merged_rows.values.shape[1]:
            return merged_rows
        return self.from_clustered_rows(
            merged_rows.to_clustered_rows(), Grouping.from_factors([labels]).labels[0], gram
        )


# A function that returns the cluster factors of a frame, one per dimension.
type ClusterGetter = Callable[[RegressionSolution, ModelFrame], Sequence[Factor]]


def get_model_clusters(fit: RegressionSolution, frame: ModelFrame) -> Sequence[Factor]:
    """Return the cluster factors of ``frame``; ``fit`` is unused."""
    return frame.clusters


def sum_cluster_scores(
    fit: RegressionSolution,
    get_clusters: ClusterGetter = get_model_clusters,
    *,
    omits_single_rows: bool = False,
) -> list[ClusterScoreSums]:
    """Sum the scores by cluster. With fixed effects, the last column bounds ``trace(Q_g'Q_g)``.

    ``omits_single_rows`` omits each intersection of several dimensions that has one row per group.
    It needs the rows in one frame, since a group of a stream may recur in a later chunk.
    """
    sum_frame = partial(_sum_frame_scores, get_clusters, omits_single_rows)
    return fit.reduce_rows(sum_frame, merge_cluster_sums, "Clustering")


def sum_cluster_columns(
    fit: RegressionSolution, get_clusters: ClusterGetter
) -> list[ClusterScoreSums]:
    """Compute weighted column sums by cluster, with the weights in the response's column."""
    return fit.reduce_rows(
        partial(_sum_frame_columns, get_clusters), merge_cluster_sums, "Clustering"
    )


def _sum_frame_scores(
    get_clusters: ClusterGetter, omits_single_rows: bool, fit: RegressionSolution, frame: ModelFrame
) -> list[ClusterScoreSums]:
    """Sum the scores of ``frame`` by cluster, for each intersection of cluster factors."""
    r_inverse = fit.solution.r_inverse if fit.design.absorption else None
    return _sum_by_cluster_intersections(
        get_clusters(fit, frame),
        fit.build_matrix(frame),
        fit.residual_transform,
        r_inverse,
        omits_single_rows,
    )


def _sum_frame_columns(
    get_clusters: ClusterGetter, fit: RegressionSolution, frame: ModelFrame
) -> list[ClusterScoreSums]:
    """Sum the model matrix columns of ``frame`` by cluster, for each intersection."""
    matrix = fit.build_matrix(frame)
    response = matrix.roles.responses.start
    matrix.numeric_columns = [*matrix.numeric_columns[:-1], NumericColumn(response, ())]
    matrix.column_centers = [*matrix.column_centers[:response], 0.0]
    matrix.row_transform = fit.design.build_row_transform(frame, response)
    return _sum_by_cluster_intersections(
        get_clusters(fit, frame), matrix, np.eye(1, matrix.column_count, response)[0]
    )


def _sum_by_cluster_intersections(
    dimensions: Sequence[Factor],
    matrix: ModelMatrix,
    residual_transform: FloatArray,
    r_inverse: FloatArray | None = None,
    omits_single_rows: bool = False,
) -> list[ClusterScoreSums]:
    """Sum the scores of ``matrix`` for each nonempty subset of ``dimensions``."""
    intersections = [
        Grouping.from_factors(subset)
        for size in range(len(dimensions))
        for subset in combinations(dimensions, size + 1)
    ]
    if omits_single_rows:
        intersections = [
            groups
            for groups in intersections
            if len(groups.labels) == 1 or groups.group_count < matrix.row_count
        ]
    groupings = [(groups.codes, groups.group_count) for groups in intersections]
    sums = sum_scores_by_group(matrix, residual_transform, groupings, r_inverse)
    return [
        ClusterScoreSums(groups.labels, total)
        for groups, total in zip(intersections, sums, strict=True)
    ]


def merge_cluster_sums(
    first: list[ClusterScoreSums], second: list[ClusterScoreSums]
) -> list[ClusterScoreSums]:
    """Merge the corresponding sums in ``first`` and ``second``."""
    return list(map(ClusterScoreSums.merge, first, second, strict=True))
