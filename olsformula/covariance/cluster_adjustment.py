"""The leverage adjustment of each cluster's residuals, and its degrees of freedom.

If the errors are independent with equal variance, the residuals of clusters g and h have covariance
``I(g = h) - F_g J F_h'``. Without weights, F is the orthonormal Q and J the identity. With weights,
``F = [Q * sqrt(w), Q / sqrt(w)]`` and ``J = [[0, I], [I, -Q'WQ]]``. CR2 multiplies each cluster's
residuals by A, the inverse square root of its diagonal block. The input rows are those of
``[F, residuals]``.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from olsformula.array_types import FloatArray
from olsformula.covariance.cluster_blocks import (
    MAX_CACHED_ENTRIES,
    ClusteredRows,
    choose_batch_size,
)
from olsformula.covariance.cr2_df import (
    ALL_PRODUCTS,
    TOTAL_VARIANCE,
    ClusterBatch,
    ClusterScores,
    ScoreMoments,
    Summand,
    compute_total_variance,
    compute_wishart_df,
    estimate_row_pair_cost,
    standardize_contrasts,
    sum_over_cluster_pairs,
    sum_over_row_pairs,
    sum_squared_covariances,
)
from olsformula.exceptions import DataError

_MIN_PAIRED_CLUSTERS = 32
_MAX_POOLED_ADJUSTMENT = 4
_MAX_DF_OPERATIONS = 5e11  # about 30 seconds
_ROW_PAIR_OVERHEAD = 1e8  # operations
_MAX_ROW_PAIR_ENTRIES = 120_000_000
_MAX_UNTILED_MOMENT_ENTRIES = 1_000_000
# From this rank on, a pass that may reduce F costs less than it can save.
_MIN_RANK_FOR_SUBSPACE = 64


class _AdjustedBatch(NamedTuple):
    """A batch of clusters, each rotated so that its adjustment A is diagonal."""

    f: FloatArray
    residuals: FloatArray
    adjustment: FloatArray  # the diagonal of A; zero where the residual variance is zero


@dataclass(frozen=True)
class ClusterAdjustment:
    """The leverage adjustment of each cluster's residuals, for CR2 and CR3."""

    rows: ClusteredRows
    weighted_gram: FloatArray | None  # Q'WQ
    tolerance: float  # a smaller residual variance is rounding error
    # Trailing columns of Q, which enter the adjustment but are never tested.
    absorbed_count: int = 0

    @property
    def tested_count(self) -> int:
        """The rank without the absorbed columns."""
        return self.rank - self.absorbed_count

    @property
    def rank(self) -> int:
        """The number of independent columns, including the absorbed ones."""
        return self.rows.column_count - 1 if self.weighted_gram is None else len(self.weighted_gram)

    def compute_meat(self) -> FloatArray:
        """Compute the CR2 covariance of Q'y, in the units of the residuals."""
        meat = np.zeros((self.tested_count, self.tested_count))
        for f, residuals, adjustment in self._iter_adjusted_batches():
            scores = np.einsum("gr,grp->gp", adjustment * residuals, f[..., : self.tested_count])
            meat += scores.T @ scores
        return meat

    def compute_jackknife_meat(self) -> tuple[FloatArray, FloatArray]:
        """Sum the outer products of the leave-one-cluster-out changes in Q'y, for F = Q.

        Also return the directions that become inestimable when some cluster is left out.
        """
        count = self.tested_count
        meat, inestimable = np.zeros((count, count)), []
        for f, residuals, adjustment in self._adjust_batches():
            changes = np.einsum("gr,grp->gp", adjustment**2 * residuals, f[..., :count])
            meat += changes.T @ changes
            inestimable.append(f[adjustment == 0, :count])
        return meat, np.vstack(inestimable)

    def compute_satterthwaite_df(self, contrasts: FloatArray) -> FloatArray:
        """Compute Satterthwaite's df for ``contrasts``, unit-norm rows that multiply Q'y."""
        column_count = max(self._subspace.column_count, 1)
        paired_count = min(self._cluster_count, max(column_count, _MIN_PAIRED_CLUSTERS))
        step = max(MAX_CACHED_ENTRIES // (paired_count * column_count), 1)
        read_cost = self._compressed_row_count * column_count / step
        column_cost = self._cluster_count * paired_count + read_cost
        cluster_cost = len(contrasts) * column_count * column_cost
        row_cost = self._estimate_row_pair_cost(len(contrasts), is_joint=False)
        if min(row_cost, cluster_cost) > _MAX_DF_OPERATIONS:
            raise DataError(
                f"CR2 would take minutes to find the degrees of freedom of {len(contrasts):,} "
                "estimates in a model this large. Absorb large factors, as in 'y ~ x | g', ask for "
                "fewer estimates, or use cov_type='CR1' or 'CR3'."
            )
        if row_cost < cluster_cost:
            batches = list(self._iter_cluster_batches(contrasts))
            trace = sum(
                np.einsum("grc,grc,gr->c", loadings, loadings, v) for loadings, _, v in batches
            )
            squares = sum_over_row_pairs(batches, self._multiply_by_j, sum_squared_covariances)
            return self._compute_df_ratio(np.asarray(trace), squares)
        blocks = np.split(contrasts, range(step, len(contrasts), step))
        return np.concatenate([self._compute_df_by_clusters(block) for block in blocks])

    def compute_score_moments(self) -> ScoreMoments:
        """Compute the moments of the covariance estimate, which have ``rank**4`` entries."""
        identity = np.eye(self.tested_count)
        products = self._sum_over_cluster_pairs(identity, ALL_PRODUCTS, is_pooled=True)
        mean = self._compute_expected_covariance(identity)
        return ScoreMoments(mean, products.reshape([self.tested_count**2] * 2))

    def compute_hotelling_df(self, contrasts: FloatArray) -> float:
        """Compute the df of the joint test of ``contrasts``, or NaN if that is too costly."""
        contrast_count, cluster_count = len(contrasts), self._cluster_count
        size = contrast_count * self._subspace.column_count
        is_tiled = size**2 > _MAX_UNTILED_MOMENT_ENTRIES and (
            2 * cluster_count * size <= _MAX_ROW_PAIR_ENTRIES
        )
        is_pooled = cluster_count > self._subspace.column_count and (
            is_tiled or size**2 <= MAX_CACHED_ENTRIES
        )
        partner_size = size if is_pooled else cluster_count * contrast_count
        cluster_cost = cluster_count * size * partner_size / 2
        row_cost = self._estimate_row_pair_cost(contrast_count, is_joint=True)
        if min(cluster_cost, row_cost) > _MAX_DF_OPERATIONS:
            return np.nan
        standard_contrasts = standardize_contrasts(
            contrasts, self._compute_expected_covariance(contrasts)
        )
        if row_cost < cluster_cost:
            batches = self._iter_cluster_batches(standard_contrasts)
            variance = sum_over_row_pairs(batches, self._multiply_by_j, compute_total_variance)
        else:
            variance = self._sum_over_cluster_pairs(
                standard_contrasts, TOTAL_VARIANCE, is_pooled, is_tiled
            )
        return compute_wishart_df(contrast_count, variance)

    @cached_property
    def _cluster_count(self) -> int:
        return int(self.rows.codes.max()) + 1

    @cached_property
    def _compressed_row_count(self) -> int:
        """The number of rows after tall clusters are replaced by their R factors."""
        return int(np.minimum(np.bincount(self.rows.codes), self.rows.column_count).sum())

    def _estimate_row_pair_cost(self, contrast_count: int, is_joint: bool) -> float:
        """Estimate the operations of the row-pair algorithm; infinite if memory is exceeded."""
        row_count, column_count = self._compressed_row_count, self._subspace.column_count
        if row_count * (column_count + contrast_count) > _MAX_ROW_PAIR_ENTRIES:
            return np.inf
        return _ROW_PAIR_OVERHEAD + estimate_row_pair_cost(
            row_count, self._cluster_count, column_count, contrast_count, is_joint
        )

    def _multiply_by_j(self, reduced_f: FloatArray) -> FloatArray:
        """Multiply ``reduced_f`` by J, using the weighted Gram matrix of the shared subspace."""
        return _multiply_by_j(reduced_f, self._subspace.weighted_gram)

    def _compute_expected_covariance(self, contrasts: FloatArray) -> FloatArray:
        """Compute the expectation of the estimated covariance of ``contrasts``."""
        contrasts = self._project_onto_subspace(contrasts)
        blocks = (
            f[adjustment > 0, : self.rank] @ contrasts.T
            for f, _, adjustment in self._iter_adjusted_batches()
        )
        return sum((loadings.T @ loadings for loadings in blocks), np.zeros((len(contrasts),) * 2))

    def _sum_over_cluster_pairs(
        self, contrasts: FloatArray, summand: Summand, is_pooled: bool, is_tiled: bool = False
    ) -> Any:
        """Sum ``summand`` over the score covariances of all pairs of clusters."""
        batches = (
            b._replace(is_unpooled=b.is_unpooled | (not is_pooled))
            for b in self._iter_cluster_scores(contrasts)
        )
        return sum_over_cluster_pairs(batches, self._multiply_by_j, summand, is_tiled)

    def _iter_cluster_scores(self, contrasts: FloatArray) -> Iterator[ClusterScores]:
        """Yield the factors of the score covariances of ``contrasts``, batch by batch."""
        workspace_size = len(contrasts) * self._subspace.column_count
        for loadings, reduced_f, adjustment in self._iter_loadings(contrasts, workspace_size):
            diagonal_blocks = (loadings * (adjustment > 0)[:, None]) @ loadings.transpose(0, 2, 1)
            t = (loadings * adjustment[:, None]) @ reduced_f
            yield ClusterScores(diagonal_blocks, t, adjustment.max(axis=1) > _MAX_POOLED_ADJUSTMENT)

    def _iter_cluster_batches(self, contrasts: FloatArray) -> Iterator[ClusterBatch]:
        """Yield the inputs of the row-pair algorithm for ``contrasts``, batch by batch."""
        for loadings, reduced_f, adjustment in self._iter_loadings(contrasts, 0):
            variances = np.where(adjustment > 0, adjustment, np.inf) ** -2
            yield ClusterBatch(
                loadings.transpose(0, 2, 1) * adjustment[..., None], reduced_f, variances
            )

    def _iter_loadings(
        self, contrasts: FloatArray, workspace_size: int
    ) -> Iterator[tuple[FloatArray, FloatArray, FloatArray]]:
        """Yield, per batch, the rows' loadings on ``contrasts``, the reduced F, and diag(A)."""
        contrasts = self._project_onto_subspace(contrasts)
        for f, _, adjustment in self._iter_adjusted_batches(workspace_size):
            loadings = _multiply_blocks(f[..., : self.rank], contrasts.T).transpose(0, 2, 1)
            yield loadings, _multiply_blocks(f, self._subspace.transform), adjustment

    def _project_onto_subspace(self, contrasts: FloatArray) -> FloatArray:
        """Project ``contrasts`` onto the shared subspace, with one column per column of Q."""
        basis = self._subspace.basis
        projected: FloatArray = contrasts @ basis[: self.tested_count] @ basis.T
        return projected

    @cached_property
    def _subspace(self) -> _SharedSubspace:
        return _SharedSubspace.from_basis(self._compute_shared_basis(), self.weighted_gram)

    def _compute_shared_basis(self) -> FloatArray:
        """Compute a basis that excludes single-cluster directions, such as cluster dummies."""
        if self.rank < _MIN_RANK_FOR_SUBSPACE:
            return np.eye(self.rank)
        cluster_directions = np.vstack(
            [f[adjustment == 0, -self.rank :] for f, _, adjustment in self._iter_adjusted_batches()]
        )
        return np.linalg.qr(cluster_directions.T, mode="complete")[0][:, len(cluster_directions) :]

    def _compute_df_by_clusters(self, contrasts: FloatArray) -> FloatArray:
        """Compute ``trace(P)^2 / sum(P^2)``, with P the covariance of the cluster scores."""
        trace, squares = np.zeros((2, len(contrasts)))
        accumulator = _PairSquareAccumulator(self._subspace.weighted_gram)
        workspace_size = len(contrasts) * self._subspace.column_count
        for loadings, reduced_f, adjustment in self._iter_loadings(contrasts, workspace_size):
            variances = np.einsum("gcr,gcr,gr->gc", loadings, loadings, adjustment > 0)
            trace += variances.sum(axis=0)
            squares += (variances * variances).sum(axis=0)
            accumulator.add_batch(((loadings * adjustment[:, None]) @ reduced_f).transpose(1, 0, 2))
        return self._compute_df_ratio(trace, squares + accumulator.compute_total())

    def _compute_df_ratio(self, trace: FloatArray, squares: FloatArray) -> FloatArray:
        """Compute ``trace**2 / squares``, or NaN where ``trace`` is only rounding error."""
        df: FloatArray = np.where(trace > self.tolerance**2, trace**2, np.nan) / squares
        return df

    def _iter_adjusted_batches(self, workspace_size: int = 0) -> Iterator[_AdjustedBatch]:
        """Yield the batches of `_adjust_batches`, which are computed once if they are small."""
        if self._compressed_row_count * self.rows.column_count > MAX_CACHED_ENTRIES:
            yield from self._adjust_batches(workspace_size)
            return
        step = choose_batch_size(workspace_size)
        for batch in self._cached_batches:
            for first in range(0, len(batch.f), step):
                yield _AdjustedBatch(*(array[first : first + step] for array in batch))

    @cached_property
    def _cached_batches(self) -> list[_AdjustedBatch]:
        """All adjusted batches, computed once."""
        return list(self._adjust_batches())

    def _adjust_batches(self, workspace_size: int = 0) -> Iterator[_AdjustedBatch]:
        """Yield batches of clusters, rotated by the eigenvectors of their hat matrix blocks."""
        for _, rows in self.rows.iter_batches(workspace_size):
            f = rows[..., :-1]
            hat_blocks = _multiply_by_j(f, self.weighted_gram) @ f.transpose(0, 2, 1)
            eigenvalues, eigenvectors = np.linalg.eigh(hat_blocks)
            variances = np.where(1 - eigenvalues > self.tolerance, 1 - eigenvalues, np.inf)
            rotated = eigenvectors.transpose(0, 2, 1) @ rows
            yield _AdjustedBatch(rotated[..., :-1], rotated[..., -1], 1 / np.sqrt(variances))


class _SharedSubspace(NamedTuple):
    """A reduced F and J that give the same ``F_g J F_h'`` for any two different clusters."""

    basis: FloatArray
    transform: FloatArray  # maps F to the reduced F
    weighted_gram: FloatArray | None

    @classmethod
    def from_basis(cls, basis: FloatArray, weighted_gram: FloatArray | None) -> _SharedSubspace:
        """Restrict F and J to the span of the orthonormal columns of ``basis``."""
        if weighted_gram is None:
            return cls(basis, basis, None)
        # Q'WQ couples cluster-specific directions to shared ones. That term moves into F.
        subspace_gram = basis.T @ weighted_gram @ basis
        cross_gram = weighted_gram @ basis - basis @ subspace_gram
        return cls(
            basis, np.block([[basis, np.zeros_like(basis)], [-cross_gram, basis]]), subspace_gram
        )

    @property
    def column_count(self) -> int:
        return int(self.transform.shape[1])


def _multiply_blocks(blocks: FloatArray, matrix: FloatArray) -> FloatArray:
    """Compute ``blocks @ matrix`` as one product, which is much faster than one per block."""
    return np.tensordot(blocks, matrix, axes=1)


def _multiply_by_j(f: FloatArray, weighted_gram: FloatArray | None) -> FloatArray:
    """Compute ``f @ J``, where J is the identity if ``weighted_gram`` is None."""
    if weighted_gram is None:
        return f
    weighted_q, unweighted_q = np.split(f, 2, axis=-1)
    return np.concatenate(
        [unweighted_q, weighted_q - _multiply_blocks(unweighted_q, weighted_gram)], axis=-1
    )


class _PairSquareAccumulator:
    """For each contrast, the sum of ``(t_g' J t_h)^2`` over pairs of different clusters.

    A high-leverage cluster has a very large product with itself. Adding and then subtracting it
    would cause cancellation, so each batch is paired with itself off the diagonal, then with all
    previous batches.
    """

    def __init__(self, weighted_gram: FloatArray | None) -> None:
        self._weighted_gram = weighted_gram
        self._pending_batches: list[FloatArray] = []
        self._previous_gram: FloatArray | None = None  # the sum of t t' over completed batches
        self._sum: FloatArray | float = 0.0

    def add_batch(self, t: FloatArray) -> None:
        """Accumulate ``t``, of shape (contrasts, clusters, columns)."""
        size = max(t.shape[2], _MIN_PAIRED_CLUSTERS)
        self._pending_batches.append(t)
        if sum(block.shape[1] for block in self._pending_batches) <= size:
            return
        t = np.concatenate(self._pending_batches, axis=1)
        while t.shape[1] > size:
            batch, t = t[:, :size], t[:, size:]
            self._sum = self._sum + self._sum_pair_squares(batch)
            outer = batch.transpose(0, 2, 1) @ batch
            self._previous_gram = (
                outer if self._previous_gram is None else self._previous_gram + outer
            )
        self._pending_batches = [t]

    def compute_total(self) -> FloatArray:
        """Return the sum of squares over all pairs, including the pending batches."""
        return self._sum + self._sum_pair_squares(np.concatenate(self._pending_batches, axis=1))

    def _sum_pair_squares(self, batch: FloatArray) -> FloatArray:
        """Sum the squared products within ``batch``, and with all previous batches."""
        batch_j = _multiply_by_j(batch, self._weighted_gram)
        products = batch_j @ batch.transpose(0, 2, 1)
        np.einsum("cgg->cg", products)[...] = 0.0
        squares: FloatArray = np.einsum("cgh,cgh->c", products, products)
        if self._previous_gram is not None:
            squares += 2 * np.einsum("cgp,cgp->c", batch_j @ self._previous_gram, batch_j)
        return squares
