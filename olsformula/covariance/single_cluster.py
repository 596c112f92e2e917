"""Detection of the directions of the column space that a single cluster determines.

Such a direction is a vector in the span of the model's columns and absorbed effects that is zero
outside one cluster. The residuals are orthogonal to it, so no cluster score measures its variance.
Each function returns an array of shape (direction_count, rank): the coordinates in Q of an
orthonormal basis of those vectors. A row's norm is below 1 if the effects absorb part of it.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack
lazy from scipy.sparse.linalg import LinearOperator, cg

from olsformula.array_types import FloatArray, IntArray
from olsformula.covariance.cluster_blocks import ClusteredRows
from olsformula.covariance.cluster_sums import (
    ClusterGetter,
    ClusterScoreSums,
    CompressedClusterRows,
)
from olsformula.data.columns import Factor, Level, to_factor
from olsformula.data.grouping import Grouping
from olsformula.data.stream import merge_optional
from olsformula.design.model_frame import ModelFrame
from olsformula.estimation.nesting import hash_labels
from olsformula.estimation.solution import RegressionSolution
from olsformula.fixed_effects.levels import LevelCodes, sum_by_row, take_block_rows
from olsformula.fixed_effects.projector import FixedEffectsProjector, LevelSums
from olsformula.linalg.group_sums import GramAccumulator, sum_rows_by_group
from olsformula.linalg.lookup_matrix import build_lookup_matrix
from olsformula.linalg.projection import make_row_reader, sum_over_q_blocks
from olsformula.norms import compute_row_norms

_RESIDUAL_TOLERANCE = 1e-8  # the error of an eigenvalue is quadratic in the residual
_MAX_ITERATIONS = 200  # an unconverged solution underestimates the eigenvalues
_PURPOSE = "Clustering"
_SINGULAR_TOLERANCE = 1e-10  # relative to the largest diagonal entry of the meat
# A direction's squared norm is at most its cluster's leverage, and standard errors are withheld
# above 1/2. The margin is for two clusters that determine the same combination.
_MIN_LEVERAGE = 0.4
_HASH_BITS = 21
_MIN_SCREENED_COLUMNS = 32  # numeric ones
_BLOCK_ROWS = 4096
_MIN_BOUNDED_ROWS = 1000  # a smaller cluster is as quickly factorized
type _GetLabels = Callable[[RegressionSolution, ModelFrame], Factor]


class ClusterCells(NamedTuple):
    """The cells of one cluster."""

    blocks: Sequence[LevelCodes]  # the absorbed columns, with a row for each cell
    weights: FloatArray
    sums: FloatArray  # of the rows of Q times their root weights; shape (cell_count, rank)


def find_unit_leverage_directions(
    r_factor: FloatArray, cells: ClusterCells, projector: FixedEffectsProjector, tolerance: float
) -> FloatArray:
    """Return ``z'Q`` for an orthonormal basis z of the model's span within the cluster.

    `r_factor` has the Gram matrix of Q_g, the cluster's rows of Q. An eigenvalue within
    `tolerance` of 1 counts as 1.

    Let M be the cluster's diagonal block of the absorbed effects' residual projection. A vector z
    is in the model's span if ``M z = Q_g w`` for ``w = Q_g'z``. So w is an eigenvector of
    ``Q_g' pinv(M) Q_g`` with eigenvalue 1. M is the identity on deviations from the means of
    cells (rows with equal absorbed columns), so it is solved by cell.
    """
    _, singular_values, basis = np.linalg.svd(r_factor, full_matrices=False)
    cell_rows = basis @ cells.sums.T / np.sqrt(cells.weights)
    solution = _solve_residual_block(cell_rows, cells, projector)
    within_gram = np.diag(singular_values**2) - cell_rows @ cell_rows.T
    eigenvalues, eigenvectors = np.linalg.eigh(within_gram + cell_rows @ solution.T)
    vectors = eigenvectors[:, eigenvalues >= 1 - tolerance]
    z_gram = vectors.T @ (within_gram + solution @ solution.T) @ vectors
    directions: FloatArray = np.linalg.solve(np.linalg.cholesky(z_gram), vectors.T @ basis)
    return directions


def _solve_residual_block(
    right_sides: FloatArray, cells: ClusterCells, projector: FixedEffectsProjector
) -> FloatArray:
    """Return the minimum-norm solution of ``M x = b`` for each row b of `right_sides`."""
    sqrt_weights = np.sqrt(cells.weights)

    def apply_block(flat: FloatArray) -> FloatArray:
        rows = flat.reshape(right_sides.shape)
        sums = [
            np.array([block.sum_by_level(row * sqrt_weights) for row in rows])
            for block in cells.blocks
        ]
        effects, _ = projector.solve_fixed_effects(LevelSums(sums, compute_row_norms(rows)))
        fitted = [sum_by_row(tables, cells.blocks) for tables in zip(*effects, strict=True)]
        residuals: FloatArray = rows - sqrt_weights * np.array(fitted)
        return residuals.ravel()

    block = LinearOperator((right_sides.size,) * 2, apply_block, dtype=float)
    solution: FloatArray = cg(
        block, right_sides.ravel(), rtol=0, atol=_RESIDUAL_TOLERANCE, maxiter=_MAX_ITERATIONS
    )[0]
    return solution.reshape(right_sides.shape)


def find_single_cluster_directions(
    fit: RegressionSolution,
    score_sums: ClusterScoreSums,
    get_clusters: ClusterGetter,
    dimension: int,
) -> FloatArray:
    """Find the directions of the clustering `dimension`, from its `score_sums`."""
    get_labels = partial(_get_labels, get_clusters, dimension)
    if fit.design.absorption:
        return _find_with_absorbed_effects(fit, score_sums, get_labels)
    meat = GramAccumulator(fit.q_transform).add_rows(score_sums.scores).compute_total()
    tolerance = _SINGULAR_TOLERANCE * meat.diagonal().max(initial=1.0)
    if _exceeds_tolerance(meat, tolerance) or _has_full_rank_halves(fit, get_labels):
        return np.empty((0, fit.rank))
    return _find_by_random_weights(fit, get_labels)


def _exceeds_tolerance(gram: FloatArray, tolerance: float) -> bool:
    """Return whether every eigenvalue of the symmetric `gram` exceeds `tolerance`."""
    return not lapack.dpotrf(gram - tolerance * np.eye(len(gram)))[1]


def _has_full_rank_halves(fit: RegressionSolution, get_labels: _GetLabels) -> bool:
    """Return True if two halves of the clusters each have full rank, which excludes a direction.

    The test is skipped where `_find_by_random_weights` costs little more than its pass.
    """
    if len(fit.design.numeric_columns) < _MIN_SCREENED_COLUMNS:
        return False
    gram = fit.reduce_rows(partial(_sum_half_gram, get_labels), operator.add, _PURPOSE)
    tolerance = fit.leverage_tolerance**0.5
    return all(_exceeds_tolerance(half, tolerance) for half in (gram, np.eye(fit.rank) - gram))


def _sum_half_gram(
    get_labels: _GetLabels, fit: RegressionSolution, frame: ModelFrame
) -> FloatArray:
    """Compute the Gram matrix of the rows of Q in a pseudorandom half of the clusters."""
    codes, (labels,) = Grouping.from_factors([get_labels(fit, frame)])
    rows = np.flatnonzero(((hash_labels(labels) >> _HASH_BITS) % 2)[codes])
    if not len(rows):
        return np.zeros((fit.rank, fit.rank))
    return sum_over_q_blocks(
        lambda block: block.compute_gram(np.ones(1)),
        fit.build_matrix(frame).take_rows(rows),
        fit.solution.r_inverse,
    )


def _get_labels(
    get_clusters: ClusterGetter, dimension: int, fit: RegressionSolution, frame: ModelFrame
) -> Factor:
    """Return the cluster factor of ``frame`` at index ``dimension``."""
    return get_clusters(fit, frame)[dimension]


def _find_by_random_weights(fit: RegressionSolution, get_labels: _GetLabels) -> FloatArray:
    """Find the directions in one pass, with O(rank^2) memory for any number of clusters.

    Each cluster gets a pseudorandom unit vector r of length 3. A direction within one cluster is
    an eigenvector of each ``Q' diag(r[i]) Q``. The three Rayleigh quotients of any direction are
    a weighted mean of the clusters' r, which has norm 1 only if one cluster has all the weight.
    """
    grams: FloatArray = fit.reduce_rows(
        partial(_sum_weighted_grams, get_labels), operator.add, _PURPOSE
    )
    vectors: FloatArray = np.linalg.eigh(grams[0])[1]
    quotients = np.einsum("kij,ij->kj", grams @ vectors, vectors)
    norms: FloatArray = np.linalg.norm(quotients, axis=0)
    return vectors.T[norms >= 1 - fit.leverage_tolerance]


def _sum_weighted_grams(
    get_labels: _GetLabels, fit: RegressionSolution, frame: ModelFrame
) -> FloatArray:
    """Compute three Gram matrices of Q, with weights hashed from the cluster labels."""
    codes, (labels,) = Grouping.from_factors([get_labels(fit, frame)])
    shifts = 1 + _HASH_BITS * np.arange(3)[:, None]
    weights = 1.0 + (hash_labels(labels) >> shifts) % 2**_HASH_BITS

    sqrt_weights = np.sqrt(weights / np.linalg.norm(weights, axis=0))
    return fit.sum_over_q_blocks(
        frame,
        lambda block: np.array(list(map(block.compute_gram, sqrt_weights[:, codes[block.rows]]))),
    )


def _find_with_absorbed_effects(
    fit: RegressionSolution, score_sums: ClusterScoreSums, get_labels: _GetLabels
) -> FloatArray:
    """Screen the clusters by the trace and the norm of ``Q_g'Q_g``, then test those that remain."""
    directions = [np.empty((0, fit.rank))]
    (labels,), traces = score_sums.labels, score_sums.scores[:, -1]
    candidates = tuple(labels.levels[k] for k in labels.codes[traces > _MIN_LEVERAGE])
    if candidates and len(fit.design.categorical_blocks):
        bound_norms = partial(_bound_candidate_norms, get_labels, candidates)
        norms = fit.reduce_rows(bound_norms, operator.add, _PURPOSE)
        candidates = tuple(compress(candidates, norms > _MIN_LEVERAGE))
    if not candidates:
        return directions[0]
    merge_rows = partial(merge_optional, merge=CompressedClusterRows.merge)
    rows = fit.reduce_rows(
        partial(_compress_candidate_rows, get_labels, candidates), merge_rows, _PURPOSE
    )
    assert rows is not None
    codes, r_factors = rows.labels.align_levels(candidates).codes, {}
    for index, level in enumerate(candidates):
        if np.linalg.norm(r_factor := rows.values[codes == index], 2) ** 2 > _MIN_LEVERAGE:
            r_factors[level] = r_factor
    if not (candidates := tuple(r_factors)):
        return directions[0]
    merge_cells = partial(merge_optional, merge=ClusterScoreSums.merge)
    cells = fit.reduce_rows(partial(_sum_cells, get_labels, candidates), merge_cells, _PURPOSE)
    absorption = fit.design.absorption
    assert cells is not None
    assert absorption is not None
    assert absorption.projector is not None
    codes = cells.labels[0].align_levels(candidates).codes
    keys = (np.array(factor.levels)[factor.codes] for factor in cells.labels[1:])
    blocks = [
        LevelCodes(next(keys), block.size, None if block.values is None else next(keys).view(float))
        for block in absorption.projector.factors
    ]
    for index, r_factor in enumerate(r_factors.values()):
        selected = np.flatnonzero(codes == index)
        sums = cells.scores[selected]
        cluster = ClusterCells(take_block_rows(blocks, selected), sums[:, -1], sums[:, :-1])
        directions.append(
            find_unit_leverage_directions(
                r_factor, cluster, absorption.projector, fit.leverage_tolerance
            )
        )
    return np.vstack(directions)


def _select_rows(labels: Factor, candidates: tuple[Level, ...]) -> tuple[IntArray, Factor]:
    """Return the indices and the labels of the rows whose cluster is in `candidates`."""
    codes = labels.align_levels(candidates).codes
    rows = np.flatnonzero(codes >= 0)
    return rows, Factor(codes[rows], candidates)


def _bound_candidate_norms(
    get_labels: _GetLabels,
    candidates: tuple[Level, ...],
    fit: RegressionSolution,
    frame: ModelFrame,
) -> FloatArray:
    """Bound the norm of each candidate's ``Q_g'Q_g`` in `frame`, by inf unless that is cheap."""
    rows, row_labels = _select_rows(get_labels(fit, frame), candidates)
    counts = np.bincount(row_labels.codes, minlength=len(candidates))
    norms, is_large = np.where(counts, np.inf, 0.0), counts > _MIN_BOUNDED_ROWS + fit.rank
    if is_large.any() and (matrix := build_lookup_matrix(fit.build_matrix(frame))):
        clusters = np.split(rows[np.argsort(row_labels.codes, stable=True)], np.cumsum(counts))
        for index in np.flatnonzero(is_large):
            gram = matrix.take_rows(clusters[index]).compute_gram()
            norms[index] = np.linalg.eigvalsh(fit.q_transform.T @ gram @ fit.q_transform)[-1]
    return np.where(np.isnan(norms), np.inf, norms)


def _compress_candidate_rows(
    get_labels: _GetLabels,
    candidates: tuple[Level, ...],
    fit: RegressionSolution,
    frame: ModelFrame,
) -> CompressedClusterRows | None:
    """Reduce each candidate's rows of Q to an R factor. Return None if `frame` has no such row."""
    rows, row_labels = _select_rows(get_labels(fit, frame), candidates)
    if not len(rows):
        return None
    read_rows = make_row_reader(fit.build_matrix(frame))
    codes, (labels,) = Grouping.from_factors([row_labels])
    clustered = ClusteredRows(codes, lambda k: read_rows(rows[k]), fit.q_transform, fit.rank)
    return CompressedClusterRows.from_clustered_rows(clustered, labels)


def _sum_cells(
    get_labels: _GetLabels,
    candidates: tuple[Level, ...],
    fit: RegressionSolution,
    frame: ModelFrame,
) -> ClusterScoreSums | None:
    """Sum the weighted rows of Q and the weights, by candidate and absorbed columns.

    A cell's labels are the level of each block, followed for a slope by the bits of its value.
    """
    rows, row_labels = _select_rows(get_labels(fit, frame), candidates)
    if not len(rows):
        return None
    absorption = fit.design.absorption
    assert absorption is not None
    keys = [row_labels]
    for codes, _, entries in take_block_rows(absorption.build_blocks(frame), rows):
        keys += map(to_factor, [codes] if entries is None else [codes, entries.view(np.int64)])
    cells = Grouping.from_factors(keys)
    read_rows = make_row_reader(fit.build_matrix(frame))
    sums = np.zeros((cells.group_count, fit.rank + 1))
    for block in np.split(np.argsort(cells.codes), range(_BLOCK_ROWS, len(rows), _BLOCK_ROWS)):
        sqrt_weights = (
            np.ones(len(block)) if frame.weights is None else frame.weights[rows[block]] ** 0.5
        )
        values = (
            np.column_stack([read_rows(rows[block]) @ fit.q_transform, sqrt_weights])
            * sqrt_weights[:, None]
        )
        first, last = cells.codes[block[[0, -1]]]
        sums[first : last + 1] += sum_rows_by_group(
            values, cells.codes[block] - first, last + 1 - first
        )
    return ClusterScoreSums(cells.labels, sums)
