"""Least squares on resampled rows or clusters, from sums of products of the columns of Q.

Let Z be the fit's orthonormal basis Q, and e its residuals. If C holds the number of times that
each row is drawn, Q'y changes by ``solve(Z'CZ, Z'Ce)``. Both arguments are linear in the counts, so
one matrix product gives them for a batch of draws. Z'CZ is near the identity, however collinear X
is.
"""

from collections.abc import Iterator
from itertools import compress, pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy import linalg
lazy from scipy.sparse import csr_array

from olsformula.array_types import FloatArray
from olsformula.data.grouping import Grouping
from olsformula.design.model_frame import ModelFrame
from olsformula.estimation.nesting import find_nested_factors
from olsformula.estimation.solution import SPAN_TOLERANCE, RegressionSolution
from olsformula.exceptions import DataError
from olsformula.fixed_effects.levels import LevelCodes
from olsformula.formula.absorbed import group_by_factor
from olsformula.validation import check_memory

_MAX_BLOCK_ENTRIES = 1_000_000
_MAX_CACHED_ENTRIES = 8_000_000
_MAX_SEGMENT_UNITS = 4096
_BATCH_SIZE_RANGE = (16, 128)  # draws
_MAX_UNNESTED_LEVELS = 300
_MIN_EIGENVALUE = 1e-12  # of Z'CZ; a smaller one is zero
_RIDGE = 1e-14  # keeps a singular Z'CZ solvable, so that it can be detected
_MAX_REGULAR_INVERSE = 1e6  # A larger solution for a random vector suggests a singular Z'CZ.


class ResampledFits(NamedTuple):
    """The change in Q'y for each resample, in units of sigma; shapes (resamples, rank)."""

    changes: FloatArray
    # A random change that the resample cannot detect. It is zero if the resample has full rank.
    null_probes: FloatArray


class Resampler:
    """The fits to resamples of the units of a model: its clusters, or else its rows."""

    def __init__(self, fit: RegressionSolution, frame: ModelFrame) -> None:
        self.rank, self.leverage_tolerance = fit.rank, fit.leverage_tolerance
        check_memory(2 * frame.row_count * (fit.rank + 1), "The bootstrap", "Use a sample of rows.")
        transform = np.vstack([fit.q_transform.T, fit.residual_transform])
        self.columns = fit.build_matrix(frame).multiply_dense(transform)  # [Z e]'
        if fit.design.absorption:
            basis = _build_unnested_basis(fit, frame)
            self.columns = np.vstack([self.columns[:-1], basis, self.columns[-1:]])
        self.unit_count, self.cluster_starts = frame.row_count, None
        if frame.clusters:
            codes = Grouping.from_factors(frame.clusters).codes
            self.columns = self.columns[:, np.argsort(codes, kind="stable")]
            self.cluster_starts = np.append(0, np.bincount(codes).cumsum())
            self.unit_count = len(self.cluster_starts) - 1
        self.pairs = np.triu_indices(len(self.columns))
        self.probe = np.random.default_rng(0).uniform(0.5, 1.5, len(self.columns) - 1)
        block_size = max(_MAX_BLOCK_ENTRIES // len(self.pairs[0]), 1)
        self.batch_size = int(np.clip(block_size, *_BATCH_SIZE_RANGE))
        starts = range(0, self.unit_count, min(max(block_size, 16), _MAX_SEGMENT_UNITS))
        self.segments = [range(*bounds) for bounds in pairwise([*starts, self.unit_count])]
        self._cached_products: list[FloatArray] = []
        # The sums of clusters are no larger than their rows, or else they are cheap to recompute.
        if self.unit_count * len(self.pairs[0]) <= max(_MAX_CACHED_ENTRIES, self.columns.size):
            self._cached_products = list(self._iter_products())

    def iter_counts(self, rng: np.random.Generator, draw_count: int) -> Iterator[FloatArray]:
        """Yield how often each draw takes each unit, with shape (draws, units) for each segment."""
        shares = np.array(list(map(len, self.segments))) / self.unit_count
        totals = rng.multinomial(self.unit_count, shares, draw_count)
        for size, segment_totals in zip(map(len, self.segments), totals.T, strict=True):
            units = rng.integers(size, size=segment_totals.sum())
            units += np.repeat(np.arange(draw_count) * size, segment_totals)
            yield np.bincount(units, minlength=draw_count * size).reshape(-1, size).astype(float)

    def fit_draws(self, rng: np.random.Generator, draw_count: int) -> ResampledFits:
        """Fit ``draw_count`` resamples of the units, drawn with replacement by ``rng``."""
        sums = np.zeros((draw_count, len(self.pairs[0])))
        for counts, products in zip(
            self.iter_counts(rng, draw_count), self._iter_products(), strict=True
        ):
            sums += np.dot(counts, products.T)
        return self._solve_sums(sums)

    def iter_jackknife_fits(self) -> Iterator[ResampledFits]:
        """Yield the fits that leave out each unit in turn, one segment of units at a time."""
        if self.cluster_starts is not None:
            total = (self.columns @ self.columns.T)[self.pairs]
            yield from (self._solve_sums(total - block.T) for block in self._iter_products())
            return
        step = max(_MAX_BLOCK_ENTRIES // len(self.columns), 1)
        for start in range(0, self.unit_count, step):
            block = self.columns[:, start : start + step]
            complement = 1 - np.einsum("ij,ij->j", block[:-1], block[:-1])  # of the hat value
            is_essential, q = complement <= self.leverage_tolerance, block[: self.rank]
            changes = q * (-block[-1] / np.where(is_essential, np.inf, complement))
            yield ResampledFits(changes.T, (q * is_essential).T)

    def _iter_products(self) -> Iterator[FloatArray]:
        """Iterate over the segments' sums of products of columns; shape (pairs, units)."""
        return iter(self._cached_products or map(self._compute_products, self.segments))

    def _compute_products(self, units: range) -> FloatArray:
        """Compute the products of all column pairs, summed within each of ``units``."""
        products, stop = np.empty((len(self.pairs[0]), len(units))), 0
        starts = self.cluster_starts
        rows = units if starts is None else range(starts[units.start], starts[units.stop])
        block = self.columns[:, rows.start : rows.stop]
        for k, column in enumerate(block):
            start, stop = stop, stop + len(block) - k
            if starts is None:
                np.multiply(block[k:], column, out=products[start:stop])
            else:
                offsets = starts[units.start : units.stop] - rows.start
                np.add.reduceat(block[k:] * column, offsets, axis=1, out=products[start:stop])
        return products

    def _solve_sums(self, sums: FloatArray) -> ResampledFits:
        """Solve the normal equations of each row of ``sums``, which has a column for each pair."""
        (first, second), size = self.pairs, len(self.probe)
        matrices = np.empty((len(sums), size + 1, size + 1))
        matrices[:, first, second] = matrices[:, second, first] = sums
        grams, scores = matrices[:, :-1, :-1], matrices[:, :-1, -1]
        targets = np.stack(np.broadcast_arrays(scores, self.probe), axis=-1)
        solutions = np.linalg.solve(grams + _RIDGE * np.eye(size), targets)
        changes, null_probes = solutions[..., 0], np.zeros_like(scores)
        is_suspect = np.abs(solutions[..., 1]).max(axis=1) > _MAX_REGULAR_INVERSE
        if is_suspect.any():
            values, vectors = np.linalg.eigh(grams[is_suspect])
            is_null, components = values <= _MIN_EIGENVALUE, vectors.mT @ targets[is_suspect]
            inverse_values = 1 / np.where(is_null, np.inf, values)
            changes[is_suspect] = np.matvec(vectors, components[..., 0] * inverse_values)
            null_probes[is_suspect] = np.matvec(vectors, components[..., 1] * is_null)
        return ResampledFits(changes[:, : self.rank], null_probes[:, : self.rank])


def _build_unnested_basis(fit: RegressionSolution, frame: ModelFrame) -> FloatArray:
    """Build an orthonormal basis of the effects that a resample changes; shape (rank, rows).

    Effects that are nested in the clusters stay projected out, since clusters are drawn whole.
    """
    is_nested = find_nested_factors(fit, attrgetter("clusters"))
    if all(is_nested):
        return np.empty((0, frame.row_count))
    assert fit.design.absorption is not None
    blocks = fit.design.absorption.build_blocks(frame)
    factors = group_by_factor(fit.design.formula.absorbed_factors, blocks)
    nested_factors = compress(factors, is_nested)
    largest = max(nested_factors, key=lambda factor: len(factor) * factor[0].size, default=[])
    others = [block for factor in factors if factor is not largest for block in factor]
    level_count = sum(block.size for block in others)
    advice = (
        "Cluster by the largest absorbed factor with with_cov(cluster=), or use wild_bootstrap."
    )
    if level_count > _MAX_UNNESTED_LEVELS:
        raise DataError(
            f"bootstrap_estimates() solves {level_count:,} absorbed effects again in each draw, "
            f"and the limit is {_MAX_UNNESTED_LEVELS}. {advice}"
        )
    check_memory(4 * level_count * frame.row_count, "The bootstrap of absorbed effects", advice)
    dummies = np.vstack([block.expand_to_rows(np.eye(block.size)) for block in others]).T
    weights = np.ones(frame.row_count) if frame.weights is None else frame.weights
    norms = np.sqrt(weights @ dummies**2)
    for block in largest:  # the blocks of one factor are orthogonal
        dummies -= _project_onto_block(dummies, block, weights)
    dummies *= np.sqrt(weights)[:, None] / np.where(norms > 0, norms, 1.0)
    q, r, _ = linalg.qr(dummies, mode="economic", pivoting=True, overwrite_a=True)
    basis: FloatArray = q[:, np.abs(r.diagonal()) > SPAN_TOLERANCE].T
    return basis


def _project_onto_block(values: FloatArray, block: LevelCodes, weights: FloatArray) -> FloatArray:
    """Project the columns of ``values`` onto ``block``, whose entries have a unit mean square."""
    shares = block.scale_rows(weights / np.bincount(block.codes, weights)[block.codes])
    means = csr_array((shares, (block.codes, np.arange(len(weights))))) @ values
    return block.expand_to_rows(means.T).T
