"""The mean and variance of the CR2 estimate, which determine its degrees of freedom.

For q contrasts, ``P[g, h]`` is the q x q covariance of the adjusted scores of clusters g and h. It
is ``-T[g] J T[h]'`` if g differs from h. The estimate's mean is the sum of all ``P[g, g]``, and its
variance consists of the products of two entries of one block, summed over all blocks.

For wide models, a sum over pairs of rows is faster. It writes ``P[g, h]`` as ``L_g' K_gh L_h``,
where L has one column per contrast and K is the covariance of the residuals. Each tile of K is
computed once, so the cost per contrast is quadratic in the rows and independent of the columns.
"""

from collections.abc import Callable, Iterable
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np

from olsformula.array_types import BoolArray, FloatArray
from olsformula.parallel import limit_blas_threads, reduce_parallel

_TILE_ROWS = 256
_TILE_COLUMNS = 512  # contrasts times columns of T
_CPU_CACHE_ENTRIES = 32_768
_ELEMENTWISE_COST = 30  # of one elementwise multiplication, relative to one in a matrix product


class ClusterScores(NamedTuple):
    """The factors of the score covariances of a batch of clusters."""

    diagonal_blocks: FloatArray  # P[g, g]
    t: FloatArray  # clusters x contrasts x columns
    is_unpooled: BoolArray  # paired individually, since pooling them would cause cancellation


class ScoreMoments(NamedTuple):
    """Moments for all of Q'y, which give the df of any test without reading the rows."""

    mean: FloatArray  # q x q
    products: FloatArray  # q² x q²

    def compute_satterthwaite_df(self, contrasts: FloatArray, tolerance: float) -> FloatArray:
        """Compute the df of each row of ``contrasts``; NaN if its mean is within ``tolerance``."""
        pairs = (contrasts[:, :, None] * contrasts[:, None]).reshape(len(contrasts), -1)
        mean = pairs @ self.mean.ravel()
        variance = np.einsum("ij,ij->i", pairs @ self.products, pairs)
        df: FloatArray = np.where(mean > tolerance, mean**2, np.nan) / variance
        return df

    def compute_hotelling_df(self, contrasts: FloatArray) -> float:
        """Compute the Wishart degrees of freedom of the joint test of ``contrasts``."""
        standard_contrasts = standardize_contrasts(contrasts, contrasts @ self.mean @ contrasts.T)
        kronecker = np.kron(standard_contrasts, standard_contrasts)
        products = (kronecker @ self.products @ kronecker.T).reshape([len(contrasts)] * 4)
        return compute_wishart_df(
            len(contrasts), np.einsum("stts", products) + np.einsum("sstt", products)
        )


def standardize_contrasts(contrasts: FloatArray, mean: FloatArray) -> FloatArray:
    """Return contrasts with the same span, whose estimated covariance has expectation I."""
    eigenvalues, eigenvectors = np.linalg.eigh(mean)
    sqrt_eigenvalues = np.sqrt(np.where(eigenvalues > 0, eigenvalues, np.nan))
    result: FloatArray = (eigenvectors / sqrt_eigenvalues).T @ contrasts
    return result


def compute_wishart_df(dimension: int, total_variance: float) -> float:
    """Match a Wishart distribution to ``total_variance`` (Pustejovsky and Tipton, 2018)."""
    return dimension * (dimension + 1) / float(total_variance)


class Summand(NamedTuple):
    """A sum over blocks, computed from the blocks or from their factors' second moments."""

    from_blocks: Callable[[FloatArray], Any]
    from_moments: Callable[[FloatArray, FloatArray], Any]


def _compute_second_moments(blocks: FloatArray) -> FloatArray:
    """Sum the outer product of each of ``blocks`` with itself, as a 4-D array."""
    flat_blocks = blocks.reshape(len(blocks), blocks.shape[1] * blocks.shape[2])
    return (flat_blocks.T @ flat_blocks).reshape(blocks.shape[1:] * 2)


ALL_PRODUCTS = Summand(
    _compute_second_moments, lambda a, b: np.einsum("saub,tavb->stuv", a, b, optimize=True)
)
TOTAL_VARIANCE = Summand(
    lambda p: np.einsum("nst,nts->", p, p) + np.square(np.einsum("nss->n", p)).sum(),
    lambda a, b: np.einsum("satb,sbta->", a, b) + np.vdot(a, b),
)


def sum_over_cluster_pairs(
    batches: Iterable[ClusterScores],
    multiply_by_j: Callable[[FloatArray], FloatArray],
    summand: Summand,
    is_tiled: bool = False,
) -> Any:
    """Sum ``summand`` over all ``P[g, h]``, in time linear in the pooled clusters.

    With ``is_tiled``, every T is kept, and their moments are computed one tile at a time. That
    needs a ``summand`` that is a scalar.
    """
    total, moments, unpooled_batches, pooled_batches = 0.0, None, [], []
    for diagonal_blocks, t, is_unpooled in batches:
        total += summand.from_blocks(diagonal_blocks)
        unpooled_batches.append(t[is_unpooled])
        if len(pooled_t := t[~is_unpooled]):
            total -= summand.from_blocks(multiply_by_j(pooled_t) @ pooled_t.transpose(0, 2, 1))
            if is_tiled:
                pooled_batches.append(pooled_t)
            else:
                moments = _compute_second_moments(pooled_t) + (0.0 if moments is None else moments)
    t = np.concatenate(unpooled_batches)
    for index, cluster_t in enumerate(t):
        for other_t in (t[:index], *pooled_batches):
            blocks = np.tensordot(other_t, multiply_by_j(cluster_t).T, axes=1)
            total += summand.from_blocks(blocks) + summand.from_blocks(blocks.transpose(0, 2, 1))
    if pooled_batches:
        return total + _sum_over_moment_tiles(pooled_batches, multiply_by_j, summand)
    if moments is None:
        return total
    moments_j = _multiply_moments_by_j(moments, multiply_by_j)
    total += summand.from_moments(moments_j, moments)
    if len(t):
        unpooled_moments = _compute_second_moments(t)
        total += summand.from_moments(moments_j, unpooled_moments) + summand.from_moments(
            unpooled_moments, moments_j
        )
    return total


def _multiply_moments_by_j(
    moments: FloatArray, multiply_by_j: Callable[[FloatArray], FloatArray]
) -> FloatArray:
    """Multiply both column axes of ``moments``, contrasts x columns twice over, by J."""
    return multiply_by_j(multiply_by_j(moments).transpose(2, 3, 0, 1)).transpose(2, 3, 0, 1)


def _sum_over_moment_tiles(
    t_batches: list[FloatArray], multiply_by_j: Callable[[FloatArray], FloatArray], summand: Summand
) -> Any:
    """Sum ``summand`` over the second moments of ``t_batches``, by pairs of tiles of contrasts."""
    _, contrast_count, column_count = t_batches[0].shape
    step = max(_TILE_COLUMNS // column_count, 1)
    tiles = [
        np.concatenate([t[:, start : start + step] for t in t_batches])
        for start in range(0, contrast_count, step)
    ]

    def sum_tile_pair(pair: tuple[FloatArray, ...]) -> Any:
        moments = np.tensordot(pair[0], pair[1], axes=(0, 0))
        total = summand.from_moments(_multiply_moments_by_j(moments, multiply_by_j), moments)
        return total if pair[0] is pair[1] else 2 * total

    with limit_blas_threads():
        return reduce_parallel(sum_tile_pair, np.add, list(combinations_with_replacement(tiles, 2)))


class ClusterBatch(NamedTuple):
    """Clusters of equal size, each rotated so that its residuals are uncorrelated."""

    loadings: FloatArray  # L, as clusters x rows x contrasts
    f: FloatArray  # clusters x rows x columns. Between clusters, K is -F J F'
    variances: FloatArray  # of the residuals, as clusters x rows


def estimate_row_pair_cost(
    row_count: int, cluster_count: int, column_count: int, contrast_count: int, is_joint: bool
) -> float:
    """Estimate the number of multiplications in the row-pair algorithm."""
    elementwise_cost = 0 if is_joint else _ELEMENTWISE_COST * cluster_count
    row_cost = row_count * (column_count + contrast_count) + elementwise_cost * contrast_count
    return row_count * row_cost / 2


def sum_squared_covariances(k: FloatArray, first: FloatArray, second: FloatArray) -> FloatArray:
    """Sum the squared score covariances of each contrast over the tile ``k``."""
    total = np.zeros(first.shape[2])
    step = max(_CPU_CACHE_ENTRIES // (k.shape[2] * k.shape[3]), 16)
    cluster_tiles = k.reshape(*k.shape[:2], -1).transpose(0, 2, 1)
    for start in range(0, len(total), step):
        contrast_slice = slice(start, start + step)
        second_block = np.ascontiguousarray(second[..., contrast_slice])
        blocks = np.empty((len(first), len(second_block), second_block.shape[2]))
        for rows, loadings, block in zip(
            cluster_tiles, first[..., contrast_slice], blocks, strict=True
        ):
            products = (rows @ loadings).reshape(second_block.shape)
            np.einsum("hsc,hsc->hc", products, second_block, out=block)
        total[contrast_slice] = np.einsum("ghc,ghc->c", blocks, blocks)
    return total


def compute_total_variance(k: FloatArray, first: FloatArray, second: FloatArray) -> float:
    """Sum ``trace(P @ P) + trace(P)**2`` over the joint covariance blocks P of tile ``k``."""
    products = np.tensordot(first, second, axes=(2, 2))
    blocks = k.transpose(0, 2, 1, 3) @ products.transpose(0, 2, 3, 1)
    return float(
        np.einsum("ghij,ghji->", blocks, blocks) + (np.einsum("ghii->gh", blocks) ** 2).sum()
    )


def sum_over_row_pairs(
    batches: Iterable[ClusterBatch],
    multiply_by_j: Callable[[FloatArray], FloatArray],
    summand: Callable[[FloatArray, FloatArray, FloatArray], Any],
) -> Any:
    """Sum ``summand(K, L1, L2)`` over all pairs of tiles of ``batches``.

    K has shape (clusters, rows, clusters, rows).
    """
    tiles = []
    for batch in batches:
        cluster_count, size = batch.variances.shape
        step = max(_TILE_ROWS // size, 1)
        tiles += [
            ClusterBatch(*(array[g : g + step] for array in batch))
            for g in range(0, cluster_count, step)
        ]

    def sum_lower_tiles(index: int) -> Any:
        tile = tiles[index]
        f_j = multiply_by_j(tile.f)
        k = np.tensordot(f_j, tile.f, axes=(2, 2))
        # Diagonal blocks are known more precisely. Every summand ignores a block's sign.
        np.einsum("gigj->gij", k)[...] = 0.0
        np.einsum("gigi->gi", k)[...] = tile.variances
        total = summand(k, tile.loadings, tile.loadings)
        for other in tiles[:index]:
            k = np.tensordot(f_j, other.f, axes=(2, 2))
            total += 2 * summand(k, tile.loadings, other.loadings)
        return total

    with limit_blas_threads():
        return reduce_parallel(sum_lower_tiles, np.add, range(len(tiles)))
