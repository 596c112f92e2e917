"""The component of the hat matrix that is due to the fixed effects."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from scipy import linalg

from olsformula.array_types import FloatArray, IntArray
from olsformula.fixed_effects.levels import LevelCodes
from olsformula.fixed_effects.projector import FixedEffectsProjector
from olsformula.fixed_effects.reduced_system import ReducedSystem, to_array
from olsformula.fixed_effects.solvers import ConvergenceError
from olsformula.linalg.projection import RowBlock

MAX_SECONDARY_LEVELS = 6_000  # a dense matrix of this order is inverted
LEVERAGE_BLOCK_ENTRIES = 2_000_000
_LEVERAGE_CACHE: WeakKeyDictionary[FixedEffectsProjector, FixedEffectsLeverage] = (
    WeakKeyDictionary()
)


def compute_inverse_root(system: ReducedSystem, rank: int) -> FloatArray:
    """Compute a root of a generalized inverse of ``system``, with shape (size, ``rank``)."""
    inverse_root = np.zeros((system.size, rank))
    if rank:
        factor, pivots, numerical_rank, _ = linalg.lapack.dpstrf(
            system.assemble_matrix().toarray().T, tol=0.0
        )
        if numerical_rank < rank:
            raise ConvergenceError
        inverse_root[pivots[:rank] - 1] = linalg.lapack.dtrtri(np.triu(factor[:rank, :rank]))[0]
        inverse_root *= system.diagonal_scaling[:, None]
    return inverse_root


@dataclass(frozen=True)
class FixedEffectsLeverage:
    """``d' (D'WD)^- d`` and its square root, for any rows given by their level codes.

    The primary factor is the largest. The secondary factors' dummies, demeaned within the primary
    levels and multiplied by ``inverse_root``, are orthonormal, and orthogonal to the primary
    dummies.
    """

    factor_order: Sequence[int]  # the factors, largest first
    primary_weights: FloatArray
    cross_tables: Sequence[RowBlock]
    factor_slices: Sequence[slice]
    inverse_root: FloatArray
    inverse: FloatArray  # inverse_root @ inverse_root.T

    @classmethod
    def from_projector(cls, projector: FixedEffectsProjector) -> FixedEffectsLeverage:
        """Return the cached instance for ``projector``, building it on first use."""
        if projector not in _LEVERAGE_CACHE:
            _LEVERAGE_CACHE[projector] = cls._build_from_projector(projector)
        return _LEVERAGE_CACHE[projector]

    @classmethod
    def _build_from_projector(cls, projector: FixedEffectsProjector) -> FixedEffectsLeverage:
        """Invert the reduced system of ``projector`` by pivoted Cholesky factorization."""
        primary_weights = projector.level_weights[projector.factor_order[0]]
        if len(projector.factor_order) == 1:
            return cls(
                projector.factor_order, primary_weights, [], [], np.empty((0, 0)), np.empty((0, 0))
            )
        system, rank = projector.system, projector.rank.value - len(primary_weights)
        inverse_root = compute_inverse_root(system, rank)
        return cls(
            projector.factor_order,
            primary_weights,
            list(map(to_array, system.cross_tables)),
            system.factor_slices,
            inverse_root,
            inverse_root @ inverse_root.T,
        )

    def compute_diagonal(self, blocks: Sequence[LevelCodes]) -> FloatArray:
        """Compute the fixed effects' leverage per unit weight for the rows ``blocks``."""
        primary, *secondary = self._get_dummy_indices(blocks)
        result: FloatArray = 1 / self.primary_weights.take(primary)
        if not secondary:
            return result
        for j in secondary:
            for k in secondary:
                result += self.inverse[j, k]
        order = np.argsort(primary, kind="stable")
        levels, starts, sizes = np.unique(primary[order], return_index=True, return_counts=True)
        step = max(LEVERAGE_BLOCK_ENTRIES // len(self.inverse), 1)
        for start in range(0, len(levels), step):
            block_levels, counts = levels[start : start + step], sizes[start : start + step]
            rows = order[starts[start] : starts[start] + counts.sum()]
            products = self._average_by_primary_level(block_levels, self.inverse)
            pairs = zip(self.cross_tables, self.factor_slices, strict=True)
            quadratic_forms = sum(
                (table[block_levels] * products[:, level_slice]).sum(axis=1)
                for table, level_slice in pairs
            )
            indices = np.repeat(np.arange(len(block_levels)), counts)
            result[rows] += (quadratic_forms / self.primary_weights[block_levels])[indices]
            result[rows] -= 2 * sum(products[indices, column[rows]] for column in secondary)
        return result

    def compute_secondary_coordinates(self, blocks: Sequence[LevelCodes]) -> FloatArray:
        """Compute the unweighted rows ``blocks`` of the secondary factors' orthonormal basis."""
        primary, *secondary = self._get_dummy_indices(blocks)
        if not secondary:
            return np.empty((len(primary), 0))
        levels, indices = np.unique(primary, return_inverse=True)
        means = self._average_by_primary_level(levels, self.inverse_root)
        coordinates: FloatArray = -means[indices]
        for column in secondary:
            coordinates += self.inverse_root[column]
        return coordinates

    def _get_dummy_indices(self, blocks: Sequence[LevelCodes]) -> list[IntArray]:
        """Reorder ``blocks`` largest factor first, offsetting secondary ones into the system."""
        primary, *secondary = (blocks[k].codes for k in self.factor_order)
        pairs = zip(secondary, self.factor_slices, strict=True)
        return [primary, *(levels + level_slice.start for levels, level_slice in pairs)]

    def _average_by_primary_level(self, levels: IntArray, values: FloatArray) -> FloatArray:
        """Average ``values``, indexed by secondary level, within the primary ``levels``."""
        pairs = zip(self.cross_tables, self.factor_slices, strict=True)
        sums = sum(table[levels] @ values[level_slice] for table, level_slice in pairs)
        means: FloatArray = sums / self.primary_weights[levels, None]
        return means
