"""The reduced normal equations of absorbed factors with varying slopes, and their nullity.

Write the columns, scaled to unit norm, as ``[D E]``, where D is orthonormal: it holds blocks of one
factor. Eliminating D leaves the Schur complement ``S = E'WE - E'WD D'WE``. An eigenvalue of S is
the squared distance from a unit combination of E to the span of D.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
lazy from scipy.sparse import block_array, csr_array, diags_array, vstack

from olsformula.array_types import FloatArray, IntArray
from olsformula.fixed_effects.levels import LevelCodes, find_connected_components
from olsformula.fixed_effects.projector import RankEstimate
from olsformula.fixed_effects.reduced_system import (
    FactorPair,
    ReducedSystem,
    build_cross_table,
    square_entries,
)
from olsformula.fixed_effects.solvers import ConjugateGradientSolver
from olsformula.linalg.least_squares import EPS
from olsformula.linalg.projection import SparseArray
from olsformula.parallel import map_columns

MAX_DENSE_SIZE = 500  # up to this order, S gets an eigendecomposition
_MIN_EIGENVALUE_TOLERANCE = 1e-11
_PROBE_SOLVER_TOLERANCE = 1e-14
_PROBE_TOLERANCE = 1e-6  # for entries of null vectors whose largest entry is at most 1
_MAX_PROBE_ENTRIES = 50_000_000
_SAMPLE_DIVISOR = 8
_INITIAL_PROBE_COUNT, _INITIAL_ANCHOR_COUNT = 2, 32


class SlopeSystem(ReducedSystem):
    """The Schur complement S, in which the columns of E form a single secondary factor."""

    def __init__(self, gram: SparseArray, cross_table: Any, row_count: int) -> None:
        """Store ``gram``, which is ``E'WE``, and the dense or sparse ``cross_table``, ``D'WE``."""
        self.gram, self.cross_table, self.row_count = gram, cross_table, row_count
        self.tolerance = max(_MIN_EIGENVALUE_TOLERANCE, row_count * EPS)  # of a zero eigenvalue
        self.primary_weights, self.secondary_weights = (
            np.ones(cross_table.shape[0]),
            gram.diagonal(),
        )
        self.size, self.factor_slices = gram.shape[0], [slice(gram.shape[0])]
        self.cross_tables, self.implicit_factors = [cross_table], [0]
        self._transposed_tables = [cross_table.T]
        self.blocks = {(0, 0): csr_array(gram - diags_array(self.secondary_weights))}

    @classmethod
    def from_blocks(
        cls,
        blocks: Sequence[LevelCodes],
        scales: Sequence[FloatArray],
        factor_indices: Sequence[int],
        primary_count: int,
        weights: FloatArray | None,
    ) -> SlopeSystem:
        """Cross-tabulate ``blocks``, of which the first ``primary_count`` make up D.

        ``scales`` holds the inverse norm of each column, or zero for a zero column. Blocks with
        equal ``factor_indices`` are orthogonal.
        """

        def build_table(pair: tuple[int, int]) -> Any:
            j, k = pair
            if factor_indices[j] == factor_indices[k]:
                return diags_array((scales[j] > 0) * float(j == k), format="csr")
            table: Any = build_cross_table(
                blocks[j], blocks[k], blocks[j].scale_rows(blocks[k].scale_rows(weights))
            )
            if isinstance(table, np.ndarray):
                table *= scales[j][:, None]
                table *= scales[k]
                return table
            table.data *= np.repeat(scales[j], np.diff(table.indptr))
            table.data *= scales[k].take(table.indices)
            table.eliminate_zeros()
            return table

        row_count = len(blocks[0].codes)
        primary, secondary = range(primary_count), range(primary_count, len(blocks))
        if not secondary:
            return cls(csr_array((0, 0)), np.empty((sum(map(len, scales)), 0)), row_count)
        pairs = [(j, k) for k in secondary for j in range(k + 1)]
        tables = dict(zip(pairs, map_columns(build_table, pairs, row_count), strict=True))
        gram = [[tables[j, k] if j <= k else tables[k, j].T for k in secondary] for j in secondary]
        cross_tables = [[tables[j, k] for k in secondary] for j in primary]
        is_dense = all(isinstance(table, np.ndarray) for row in cross_tables for table in row)
        cross_table = np.block(cross_tables) if is_dense else _stack_sparse(cross_tables)
        return cls(_stack_sparse(gram), cross_table, row_count)

    def select_columns(self, indices: IntArray) -> SlopeSystem:
        """Return the principal submatrix at the ascending ``indices``."""
        if len(indices) == self.size:
            return self
        gram = self.gram[indices][:, indices]
        return SlopeSystem(gram, self.cross_table[:, indices], self.row_count)

    def compute_matrix(self) -> SparseArray:
        """Compute S as a sparse matrix."""
        return self.gram - csr_array(self.cross_table.T @ self.cross_table)

    def _compute_block(self, pair: FactorPair) -> SparseArray:
        return self.compute_matrix()

    @cached_property
    def diagonal_scaling(self) -> FloatArray:
        """The scaling that gives S a unit diagonal; zero for the columns that D spans."""
        diagonal = self.gram.diagonal() - square_entries(self.cross_table).sum(axis=0)
        scaling: FloatArray = np.where(diagonal > self.tolerance, diagonal, np.inf) ** -0.5
        return scaling

    @cached_property
    def solver(self) -> ConjugateGradientSolver:
        """The conjugate gradient solver of this system."""
        return ConjugateGradientSolver(self)

    def label_components(self) -> IntArray:
        """Label the columns by connected component. Entries of either table connect them."""
        primary_count = self.cross_table.shape[0]
        for count in (primary_count // _SAMPLE_DIVISOR, primary_count):  # a sample often suffices
            table = vstack([csr_array(self.cross_table[:count]), self.gram], format="csr")
            rows = np.repeat(np.arange(table.shape[0]), np.diff(table.indptr))
            components = find_connected_components(
                LevelCodes(rows, table.shape[0]), LevelCodes(table.indices, self.size)
            )
            if components.size == 1:
                break
        return components.codes

    def draw_null_vectors(self, count: int, seed: int) -> FloatArray:
        """Draw ``count`` random null vectors of S as rows, with entries of at most 1."""
        probes = np.random.default_rng(seed).normal(size=(count, self.size))
        norm = self.size**0.5
        sums = self.matvec(probes) / norm
        probes -= norm * self.solver.solve(sums, _PROBE_SOLVER_TOLERANCE, None)[0]
        vectors: FloatArray = probes / np.abs(probes).max(axis=1, keepdims=True, initial=1.0)
        return vectors


def _stack_sparse(tables: Sequence[Sequence[Any]]) -> SparseArray:
    """Assemble the nested list of blocks ``tables`` into one CSR matrix."""
    return block_array([list(map(csr_array, row)) for row in tables], format="csr")


def count_null_vectors(
    system: SlopeSystem, anchor_count: int = _INITIAL_ANCHOR_COUNT
) -> RankEstimate:
    """Count the dimensions of the null space of ``system``, by connected component.

    If the count is not exact, it is a lower bound.
    """
    nonzero = system.select_columns(np.flatnonzero(system.diagonal_scaling))
    count, is_exact = system.size - nonzero.size, True
    if not nonzero.size:
        return RankEstimate(count)
    labels = nonzero.label_components()
    sizes = np.bincount(labels)[labels]
    for size in np.unique(sizes[sizes <= MAX_DENSE_SIZE]).tolist():
        indices = np.flatnonzero(sizes == size)
        count += _count_in_small_components(nonzero.select_columns(indices), labels[indices], size)
    for label in np.unique(labels[sizes > MAX_DENSE_SIZE]):
        component = nonzero.select_columns(np.flatnonzero(labels == label))
        estimate = _count_in_large_component(component, anchor_count)
        count, is_exact = count + estimate.value, is_exact and estimate.is_exact
    return RankEstimate(count, is_exact)


def _count_in_small_components(system: SlopeSystem, labels: IntArray, size: int) -> int:
    """Count the zero eigenvalues of the components ``labels``, which have ``size`` columns each."""
    indices = np.argsort(np.argsort(labels, kind="stable"))
    entries = system.compute_matrix().tocoo()
    matrices = np.zeros((len(labels), size))
    matrices[indices[entries.row], indices[entries.col] % size] = entries.data
    return int((np.linalg.eigvalsh(matrices.reshape(-1, size, size)) <= system.tolerance).sum())


def _count_in_large_component(system: SlopeSystem, anchor_count: int) -> RankEstimate:
    """Count null vectors as their rank on some anchor columns, plus those that are zero there.

    The first kind are few and dense, such as the constant and a common trend. The second kind are
    confined to weakly connected columns, which one random vector of that kind identifies.
    """
    rng = np.random.default_rng(anchor_count)
    anchors = rng.permutation(system.size)[:anchor_count]
    probes = system.draw_null_vectors(_INITIAL_PROBE_COUNT, seed=0)
    while True:
        combinations, singular_values, _ = np.linalg.svd(probes[:, anchors])
        rank = int((singular_values > _PROBE_TOLERANCE).sum())
        if rank < len(probes):
            break
        if 2 * probes.size > _MAX_PROBE_ENTRIES:
            return RankEstimate(rank, is_exact=False)
        probes = np.vstack([probes, system.draw_null_vectors(len(probes), seed=len(probes))])
    is_supported = np.abs(combinations[:, rank:].T @ probes).max(axis=0) > _PROBE_TOLERANCE / 100
    is_supported[anchors] = False
    rest = count_null_vectors(system.select_columns(np.flatnonzero(is_supported)), 4 * anchor_count)
    return RankEstimate(rank + rest.value, rest.is_exact)
