"""Projection onto absorbed factors with varying slopes: its solution, rank and leverage."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array, hstack

from olsformula.array_types import FloatArray, IntArray
from olsformula.fixed_effects.levels import LevelCodes, sum_by_row, take_block_rows
from olsformula.fixed_effects.leverage import LEVERAGE_BLOCK_ENTRIES, compute_inverse_root
from olsformula.fixed_effects.projector import (
    SOLVER_TOLERANCE,
    FixedEffectsProjector,
    LevelSums,
    RankEstimate,
)
from olsformula.fixed_effects.slope_basis import FactorColumns, fit_slope_basis
from olsformula.fixed_effects.slope_system import MAX_DENSE_SIZE, SlopeSystem, count_null_vectors
from olsformula.fixed_effects.solvers import ConvergenceError
from olsformula.linalg.least_squares import EPS
from olsformula.linalg.projection import SparseArray
from olsformula.norms import compute_row_norms
from olsformula.parallel import limit_blas_threads_for

_RANK_TOLERANCE = 1e-7  # of a unit column's distance from the span of the others, as in R's lm
SLOPE_NULL_TOLERANCE = 1e-5  # the row sums that `_RANK_TOLERANCE` can leave in a null vector
_MATRIX_ERROR = 16 * EPS


@dataclass(frozen=True, eq=False)
class Elimination:
    """A split of the blocks into the eliminated (primary) and the other (secondary) ones."""

    block_order: Sequence[int]  # the primary blocks, then the secondary ones
    primary_count: int
    scales: Sequence[FloatArray]  # for each block, the inverse norms of its columns
    system: SlopeSystem

    def concatenate_tables(self, tables: Sequence[FloatArray]) -> list[FloatArray]:
        """Scale the per-block ``tables``, and join them into a primary and a secondary one."""
        scaled = np.hstack([tables[k] * self.scales[k] for k in self.block_order])
        return np.hsplit(scaled, [scaled.shape[1] - self.system.size])

    def recover_tables(self, primary_sums: Any, secondary_effects: FloatArray) -> list[FloatArray]:
        """Solve for the primary effects, and return one unscaled table for each block."""
        primary_effects = primary_sums - secondary_effects @ self.system.cross_table.T
        ends = np.cumsum([len(self.scales[k]) for k in self.block_order[:-1]], dtype=int)
        tables = np.hsplit(np.hstack([primary_effects, secondary_effects]), ends)
        return [tables[j] * self.scales[k] for k, j in enumerate(np.argsort(self.block_order))]

    def build_rows(self, blocks: Sequence[LevelCodes]) -> tuple[SparseArray, SparseArray]:
        """Build the unweighted rows ``blocks`` of D, and those of E less its projection on D."""
        row_starts = np.arange(len(blocks[0].codes) + 1)
        tables = [
            csr_array(
                (blocks[k].expand_to_rows(self.scales[k]), blocks[k].codes, row_starts),
                (len(row_starts) - 1, blocks[k].size),
            )
            for k in self.block_order
        ]
        rows = hstack(tables, format="csr")
        primary = rows[:, : rows.shape[1] - self.system.size]
        return primary, rows[:, primary.shape[1] :] - primary @ self.system.cross_table


class _Eigensystem(NamedTuple):
    """The pseudoinverse and the null space of a small reduced system."""

    inverse_root: FloatArray  # (size, rank)
    null_vector: list[FloatArray]
    is_verified: bool  # whether `null_vector` is known to sum to zero in every row
    error_factor: float  # bounds the error of the fit, relative to the norm of the effects


class SlopeProjector(FixedEffectsProjector):
    """Weighted least squares on the intercepts and slopes of the absorbed factors.

    ``factors`` holds the blocks: the intercepts of each factor that has them, then each slope.
    """

    def __init__(
        self,
        columns: Sequence[FactorColumns],
        weights: FloatArray | None = None,
        level_weights: Sequence[FloatArray] | None = None,
    ) -> None:
        """Orthonormalize ``columns``, in which the factors with intercepts come first."""
        level_weights = level_weights or [factor.levels.sum_by_level(weights) for factor in columns]
        blocks = [factor.levels for factor in columns if factor.has_intercept]
        self.columns, self.intercept_count = columns, len(blocks)
        self.factor_indices, self.bases = list(range(len(blocks))), []
        self.scales = [totals**-0.5 for totals in level_weights[: len(blocks)]]
        for index, (factor, totals) in enumerate(zip(columns, level_weights, strict=True)):
            basis, slope_blocks = fit_slope_basis(factor, weights, totals)
            self.bases.append(basis)
            blocks += slope_blocks
            self.factor_indices += [index] * len(basis)
            self.scales += [(transform.scales > 0) * totals**-0.5 for transform in basis]
        super().__init__(blocks, weights, [level_weights[k] for k in self.factor_indices])

    def __reduce__(self) -> tuple[Any, ...]:
        return SlopeProjector, (self.columns, self.weights)

    def has_rows(self, codes: IntArray, slopes: Sequence[Sequence[FloatArray]]) -> bool:
        """Return whether the first factor's ``codes`` and ``slopes`` are the fitted objects."""
        pairs = zip(self.columns, slopes, strict=True)
        return codes is self.columns[0].levels.codes and all(
            factor.slope_variables is variables for factor, variables in pairs
        )

    def eliminate_blocks(self, primary: Sequence[int]) -> Elimination:
        """Build the reduced system without the blocks ``primary``, which share a factor."""
        order = [*primary, *(k for k in range(len(self.factors)) if k not in primary)]
        system = SlopeSystem.from_blocks(
            [self.factors[k] for k in order],
            [self.scales[k] for k in order],
            [self.factor_indices[k] for k in order],
            len(primary),
            self.weights,
        )
        return Elimination(order, len(primary), self.scales, system)

    @cached_property
    def elimination(self) -> Elimination:
        """The elimination of the factor with the most parameters."""
        largest = np.argmax([factor.column_count * factor.levels.size for factor in self.columns])
        return self.eliminate_blocks([j for j, k in enumerate(self.factor_indices) if k == largest])

    @cached_property
    def _eigensystem(self) -> _Eigensystem | None:
        """The decomposition of the reduced system, or None if it is too large for one."""
        system = self.elimination.system
        if system.size > MAX_DENSE_SIZE:
            return None
        eigenvalues, vectors = np.linalg.eigh(system.compute_matrix().toarray())
        is_null = eigenvalues <= system.tolerance
        inverse_root = vectors[:, ~is_null] / np.sqrt(eigenvalues[~is_null])
        error_factor = _MATRIX_ERROR / eigenvalues[~is_null].min(initial=1.0) ** 0.5
        null_space = vectors[:, is_null].T
        probe = self._draw_secondary_effects()
        null_vector = self._extend_null_vector(null_space @ probe @ null_space)
        is_verified = self._compute_max_row_sum(null_vector) <= _RANK_TOLERANCE / 10
        if not is_verified:
            # Squaring has lost a small distance to rounding, so measure it on the rows.
            rows = np.array(
                [sum_by_row(self._extend_null_vector(v), self.factors) for v in null_space]
            )
            weighted_rows = rows if self.weights is None else rows * np.sqrt(self.weights)
            distances, rotation = np.linalg.svd(np.linalg.qr(weighted_rows.T, mode="r"))[1:]
            rank = int((distances > _RANK_TOLERANCE).sum())
            directions, null_space = np.vsplit(rotation @ null_space, [rank])
            inverse_root = np.hstack([inverse_root, directions.T / distances[:rank]])
            null_vector = self._extend_null_vector(null_space @ probe @ null_space)
        return _Eigensystem(inverse_root, null_vector, is_verified, error_factor)

    def _draw_secondary_effects(self) -> FloatArray:
        """Draw standard normal effects, in the units of the reduced system."""
        tables = [totals[None] for totals in self.level_weights]
        norms = self.elimination.concatenate_tables(tables)[1][0]
        probe: FloatArray = norms * np.random.default_rng(0).normal(size=len(norms))
        return probe

    def _extend_null_vector(self, secondary_effects: FloatArray) -> list[FloatArray]:
        """Return a table for each block, given a null vector of the reduced system."""
        return [row for (row,) in self.elimination.recover_tables(0.0, secondary_effects[None])]

    def solve_fixed_effects(
        self, level_sums: LevelSums, tolerance: float | None = None
    ) -> tuple[list[FloatArray], FloatArray]:
        with limit_blas_threads_for(len(self.factors[0].codes) + MAX_DENSE_SIZE**2):
            primary_sums, sums = self.elimination.concatenate_tables(level_sums.sums)
            sums = sums - primary_sums @ self.elimination.system.cross_table
            effects, errors = self._solve_secondary_effects(sums, level_sums.norms, tolerance)
            return self.elimination.recover_tables(primary_sums, effects), errors

    def _solve_secondary_effects(
        self, sums: FloatArray, norms: FloatArray, tolerance: float | None = None
    ) -> tuple[FloatArray, FloatArray]:
        """Solve the reduced system for the ``sums`` of columns that have these ``norms``."""
        if eigensystem := self._eigensystem:
            effects = sums @ eigensystem.inverse_root @ eigensystem.inverse_root.T
            return effects, eigensystem.error_factor * compute_row_norms(effects)
        system, column_count, probe = self.elimination.system, len(sums), None
        if self._null_probe is None:  # solved with the first columns, so that they share threads
            probe = self._draw_secondary_effects()[None]
            sums = np.vstack([sums, system.matvec(probe)])
            norms = np.append(norms, compute_row_norms(probe))
        scales = np.where(norms > 0, norms, 1.0)[:, None]
        tolerance = tolerance or SOLVER_TOLERANCE / self.tolerance_divisor
        effects, errors = system.solver.solve(sums / scales, tolerance, self._progress_callback)
        effects *= scales
        if probe is not None:
            self._null_probe = self._extend_null_vector(probe[0] - effects[-1])
        return effects[:column_count], (errors * norms)[:column_count]

    @cached_property
    def null_vector(self) -> list[FloatArray]:
        if self._eigensystem:
            return self._eigensystem.null_vector
        if self._null_probe is None:
            self._solve_secondary_effects(np.empty((0, self.elimination.system.size)), np.empty(0))
        assert self._null_probe is not None
        return self._null_probe

    def check_convergence(self) -> None:
        if self._eigensystem and self._eigensystem.is_verified:
            return
        if self._compute_max_row_sum(self.null_vector) > SLOPE_NULL_TOLERANCE:
            raise ConvergenceError

    @cached_property
    def rank(self) -> RankEstimate:
        primary_rank = self.count_primary_columns(self.elimination)
        if self._eigensystem:
            return RankEstimate(primary_rank + self._eigensystem.inverse_root.shape[1])
        system = self.elimination.system
        with limit_blas_threads_for(system.row_count + system.size**2):
            nullity = count_null_vectors(system)
        return RankEstimate(primary_rank + system.size - nullity.value, nullity.is_exact)

    def count_primary_columns(self, elimination: Elimination) -> int:
        """Count the nonzero columns that ``elimination`` eliminates."""
        primary = elimination.block_order[: elimination.primary_count]
        return sum(int(np.count_nonzero(self.scales[k])) for k in primary)

    def normalize_fixed_effects(self, effects: Sequence[FloatArray]) -> list[FloatArray]:
        count = self.intercept_count
        return [*super().normalize_fixed_effects(effects[:count]), *effects[count:]]

    @cached_property
    def leverage(self) -> SlopeLeverage:
        """The leverage, with all blocks of the largest factor eliminated."""
        if self._eigensystem:
            return SlopeLeverage(self.elimination, self._eigensystem.inverse_root)
        return self._build_leverage(self.elimination)

    @cached_property
    def intercept_leverage(self) -> SlopeLeverage:
        """The leverage, with only the largest block of intercepts eliminated."""
        largest = max(range(self.intercept_count), key=lambda k: self.factors[k].size)
        return self._build_leverage(self.eliminate_blocks([largest]))

    def _build_leverage(self, elimination: Elimination) -> SlopeLeverage:
        """Build the leverage calculator from the reduced system of ``elimination``."""
        rank = self.rank.value - self.count_primary_columns(elimination)
        return SlopeLeverage(elimination, compute_inverse_root(elimination.system, rank))


@dataclass(frozen=True, eq=False)
class SlopeLeverage:
    """The counterpart of `FixedEffectsLeverage` for factors with varying slopes."""

    elimination: Elimination
    inverse_root: FloatArray

    @property
    def factor_order(self) -> Sequence[int]:
        return self.elimination.block_order

    @cached_property
    def primary_weights(self) -> FloatArray:
        return self.elimination.scales[self.factor_order[0]] ** -2

    def compute_diagonal(self, blocks: Sequence[LevelCodes]) -> FloatArray:
        """Compute the effects' leverage per unit weight for the rows ``blocks``."""
        result = np.empty(len(blocks[0].codes))
        step = LEVERAGE_BLOCK_ENTRIES // (len(self.inverse_root) + 1)
        for start in range(0, len(result), step):
            rows = slice(start, start + step)
            primary, secondary = self.elimination.build_rows(take_block_rows(blocks, rows))
            coordinates = secondary @ self.inverse_root
            result[rows] = (primary**2).sum(axis=1) + (coordinates**2).sum(axis=1)
        return result

    def compute_secondary_coordinates(self, blocks: Sequence[LevelCodes]) -> FloatArray:
        """Compute the unweighted rows ``blocks`` of the secondary blocks' orthonormal basis."""
        coordinates: FloatArray = self.elimination.build_rows(blocks)[1] @ self.inverse_root
        return coordinates
