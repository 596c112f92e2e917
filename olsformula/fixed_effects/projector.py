"""Projection onto the dummies of the absorbed factors, and the rank of those dummies."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import svdvals

from olsformula.array_types import FloatArray
from olsformula.fixed_effects.levels import (
    LevelCodes,
    find_connected_components,
    sum_by_row,
    take_block_rows,
)
from olsformula.fixed_effects.reduced_system import ReducedSystem
from olsformula.fixed_effects.solvers import (
    ConjugateGradientSolver,
    ConvergenceError,
)
from olsformula.norms import compute_row_norms
from olsformula.parallel import limit_blas_threads_for, map_columns, map_parallel, split_rows

SOLVER_TOLERANCE = 1e-13
MAX_REFINEMENT_ROUNDS = 5
NULL_TOLERANCE = 1e-7  # the entries of a random null vector are of the order of one
_NULL_VECTOR_RESIDUAL_TOLERANCE, _RANK_PROBE_RESIDUAL_TOLERANCE = 1e-9, 1e-12
_EXTRA_PROBE_COUNT = 4
_MAX_SAFE_WEIGHT_RATIO = 1e4
_MAX_PROBE_ENTRIES = 300_000_000


class LevelSums(NamedTuple):
    """Per-level sums and norms of a set of columns: sufficient statistics for absorption."""

    sums: Sequence[FloatArray]  # for each factor, the weighted sums as columns x levels
    norms: FloatArray  # of the weighted columns

    @classmethod
    def from_columns(
        cls,
        get_column: Callable[[int], FloatArray],
        column_count: int,
        factors: Sequence[LevelCodes],
        weights: FloatArray | None,
    ) -> LevelSums:
        """Sum ``get_column(k)`` by level, one column at a time to limit memory use."""
        result = cls(
            [np.empty((column_count, factor.size)) for factor in factors], np.empty(column_count)
        )
        sqrt_weights = None if weights is None else np.sqrt(weights)

        def sum_column(k: int) -> None:
            values = get_column(k)
            weighted_values = values if sqrt_weights is None else values * sqrt_weights
            result.norms[k] = compute_row_norms(weighted_values[None])[0]
            if weights is not None:
                np.multiply(values, weights, out=weighted_values)
            for sums, factor in zip(result.sums, factors, strict=True):
                sums[k] = factor.sum_by_level(weighted_values)

        map_columns(sum_column, range(column_count), len(factors[0].codes))
        return result

    def merge(self, other: LevelSums) -> LevelSums:
        """Add the level sums of two chunks, and combine their norms."""
        sums = [left + right for left, right in zip(self.sums, other.sums, strict=True)]
        return LevelSums(sums, np.hypot(self.norms, other.norms))


class RankEstimate(NamedTuple):
    """A matrix rank, which may be an upper bound."""

    value: int
    is_exact: bool = True  # if not, the true rank may be lower


class FixedEffectsProjector:
    """Weighted least squares on the dummies of the absorbed factors.

    Every level must have a row. A row may represent a whole cell, with its summed weight.
    """

    def __init__(
        self,
        factors: Sequence[LevelCodes],
        weights: FloatArray | None = None,
        level_weights: Sequence[FloatArray] | None = None,
    ) -> None:
        """Store ``factors`` and row ``weights``, and ``level_weights`` if precomputed."""
        self.factors, self.weights = factors, weights
        self.level_weights = level_weights or map_columns(
            lambda factor: factor.sum_by_level(weights), factors, len(factors[0].codes)
        )
        self.factor_order = sorted(range(len(factors)), key=lambda k: -factors[k].size)
        self._progress_callback: Callable[[int], None] | None = None
        self._null_probe: list[FloatArray] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return FixedEffectsProjector, (self.factors, self.weights, self.level_weights)

    @contextmanager
    def track_progress(self, callback: Callable[[int], None]) -> Iterator[None]:
        """Call ``callback`` at each solver iteration, and free the solver's tables on exit."""
        self._progress_callback = callback
        try:
            yield
        finally:
            self._progress_callback = None
            for name in ("system", "_solver"):
                vars(self).pop(name, None)

    @cached_property
    def tolerance_divisor(self) -> float:
        """The divisor of tolerances: an error of a given norm is larger in low-weight rows."""
        weights = self.weights
        return 1.0 if weights is None else min(float(weights.mean() / weights.min()) ** 0.5, 100)

    @cached_property
    def system(self) -> ReducedSystem:
        """The normal equations with the largest factor eliminated."""
        factors, level_weights = (
            [items[k] for k in self.factor_order] for items in (self.factors, self.level_weights)
        )
        return ReducedSystem(factors, self.weights, level_weights)  # type: ignore[arg-type]

    @cached_property
    def _solver(self) -> ConjugateGradientSolver:
        """The conjugate gradient solver of ``system``."""
        return ConjugateGradientSolver(self.system)

    def solve_fixed_effects(
        self, level_sums: LevelSums, tolerance: float | None = None
    ) -> tuple[list[FloatArray], FloatArray]:
        """Solve for the fixed effects of the columns that ``level_sums`` summarizes.

        Return one array of shape (columns, levels) per factor, and the norm of each column's
        remaining error.
        """
        primary, *secondary = self.factor_order
        primary_sums, primary_weights = level_sums.sums[primary], self.level_weights[primary]
        if not secondary:
            return [primary_sums / primary_weights], np.zeros(len(primary_sums))
        system, row_count = self.system, self.system.row_count
        with limit_blas_threads_for(row_count + system.size**2):
            scales = np.where(level_sums.norms > 0, level_sums.norms, 1.0)[:, None]
            sums = np.hstack([level_sums.sums[k] for k in secondary])
            means, batches = primary_sums / primary_weights, system.split_columns(len(sums))
            sums -= np.vstack(
                map_columns(system.compute_secondary_sums, [means[b] for b in batches], row_count)
            )
            tolerance = tolerance or SOLVER_TOLERANCE / self.tolerance_divisor
            effects, errors = self._solve_reduced_system(sums / scales, tolerance)
            effects *= scales

            def subtract_means(batch: slice) -> None:
                means[batch] -= system.compute_primary_means(effects[batch])

            map_columns(subtract_means, batches, row_count)
        return self._split_by_factor(means, effects), errors * level_sums.norms

    def _solve_reduced_system(
        self, sums: FloatArray, tolerance: float
    ) -> tuple[FloatArray, FloatArray]:
        """Solve the reduced system for the right-hand sides ``sums``.

        The rank of three or more factors needs a null vector, so the first call also solves for
        one.
        """
        system, solve = self.system, partial(self._solver.solve, callback=self._progress_callback)
        if len(self.factors) < 3 or self._null_probe is not None:
            return solve(system.enforce_zero_sums(sums), tolerance)
        probe = np.random.default_rng(0).normal(size=system.size)
        scale = system.secondary_weights.sum() ** 0.5
        sums = np.vstack([sums, system.matvec(probe) / scale])
        effects, errors = solve(system.enforce_zero_sums(sums), tolerance)
        probe -= effects[-1] * scale
        self._null_probe = self._split_by_factor(
            -system.compute_primary_means(probe)[None], probe[None]
        )
        return effects[:-1], errors[:-1]

    def _split_by_factor(
        self, primary_effects: FloatArray, secondary_effects: FloatArray
    ) -> list[FloatArray]:
        """Return one table of effects per factor, in the original order of the factors."""
        pairs = zip(self.factor_order[1:], self.system.factor_slices, strict=True)
        tables = {k: secondary_effects[:, level_slice] for k, level_slice in pairs}
        return [tables.get(k, primary_effects) for k in range(len(self.factors))]

    def _draw_random_effects(self, count: int) -> list[FloatArray]:
        """Draw ``count`` sets of normal effects, with zeros for the largest factor."""
        secondary_effects = np.random.default_rng(count).normal(size=(count, self.system.size))
        return self._split_by_factor(
            np.zeros((count, self.factors[self.factor_order[0]].size)), secondary_effects
        )

    def _compute_max_row_sum(self, tables: Sequence[FloatArray]) -> float:
        """Compute the largest absolute sum of the per-block ``tables`` in any row."""

        def compute_maximum(rows: slice) -> float:
            return float(np.abs(sum_by_row(tables, take_block_rows(self.factors, rows))).max())

        return max(
            map_parallel(compute_maximum, split_rows(len(self.factors[0].codes), len(tables)))
        )

    def _project_onto_null_space(
        self, tables: list[FloatArray], tolerance: float
    ) -> list[FloatArray]:
        """Return the component of the effects ``tables`` that sums to zero in every row.

        This also tests the solver, which can fail if the weights differ by many orders of
        magnitude.
        """

        def sum_rows(k: int) -> FloatArray:
            return sum_by_row([table[k] for table in tables], self.factors)

        # The extreme effects bound the row sums, tightly so if each factor's effects are constant.
        bounds = [np.sum([bound(t, axis=1) for t in tables], axis=0) for bound in (np.min, np.max)]
        if np.abs(bounds).max() <= tolerance:
            return tables
        count = len(tables[0])
        for _ in range(MAX_REFINEMENT_ROUNDS + 1):
            if max(map(self._compute_max_row_sum, zip(*tables, strict=True))) <= tolerance:
                return tables
            corrections = self.solve_fixed_effects(
                LevelSums.from_columns(sum_rows, count, self.factors, self.weights)
            )[0]
            tables = [
                table - correction for table, correction in zip(tables, corrections, strict=True)
            ]
        raise ConvergenceError

    @cached_property
    def null_vector(self) -> list[FloatArray]:
        """A random null vector. A combination of levels is estimable only if it sums to zero."""
        if len(self.factors) == 1:
            return [np.zeros(self.factors[0].size)]
        tables = self._project_onto_null_space(
            self._null_probe or self._draw_random_effects(1), _NULL_VECTOR_RESIDUAL_TOLERANCE
        )
        return [table[0] for table in tables]

    def check_convergence(self) -> None:
        """Raise `ConvergenceError` if extreme weights numerically disconnect any levels."""
        weights = self.weights
        if weights is not None and weights.max() > _MAX_SAFE_WEIGHT_RATIO * weights.min():
            _ = self.null_vector

    @cached_property
    def rank(self) -> RankEstimate:
        """The rank of the dummy matrix."""
        factors = [self.factors[k] for k in self.factor_order]
        level_count = sum(factor.size for factor in factors)
        if len(factors) == 1:
            return RankEstimate(level_count)
        if len(factors) == 2:
            return RankEstimate(level_count - self._count_leading_components())
        if all(np.ptp(values) <= NULL_TOLERANCE for values in self.null_vector):
            return RankEstimate(level_count - len(factors) + 1)
        leading_rank = self._compute_leading_rank()
        redundancy = self._count_last_factor_redundancies()
        value = leading_rank.value + factors[-1].size - redundancy.value
        return RankEstimate(value, leading_rank.is_exact and redundancy.is_exact)

    def _count_leading_components(self) -> int:
        """Count the connected components of the two largest factors."""
        if "system" in vars(self):  # which may have found them already
            return self.system.find_components((0, 1)).size
        return find_connected_components(*(self.factors[k] for k in self.factor_order[:2])).size

    def _compute_leading_rank(self) -> RankEstimate:
        """Compute the rank of the dummies without those of the smallest factor."""
        factors = [self.factors[k] for k in self.factor_order[:-1]]
        if len(factors) > 2:
            return FixedEffectsProjector(factors).rank
        return RankEstimate(sum(f.size for f in factors) - self._count_leading_components())

    def _count_last_factor_redundancies(self) -> RankEstimate:
        """Count the combinations of the smallest factor's dummies that the others span.

        Most are sums over a connected component with one other factor, and counting those is a
        smaller instance of the same problem. Random null vectors reveal the rest, such as the trend
        that age and period share with cohort.
        """
        last, last_index = self.factor_order[-1], len(self.factors) - 1
        pairs = [(k, last_index) for k in range(last_index)]
        components = map_columns(self.system.find_components, pairs, self.system.row_count)
        component_projector = FixedEffectsProjector(components)
        component_rank, probes = component_projector.rank, self.null_vector[last][None]
        if np.abs(component_projector.residualize_columns(probes)).max() <= NULL_TOLERANCE:
            return component_rank
        probe_count = 2 * _EXTRA_PROBE_COUNT
        while True:
            effects = self._draw_random_effects(probe_count)
            null_vectors = self._project_onto_null_space(effects, _RANK_PROBE_RESIDUAL_TOLERANCE)
            probes = component_projector.residualize_columns(null_vectors[last])
            extra_rank = int((svdvals(probes) > NULL_TOLERANCE * 10).sum())
            is_complete = extra_rank <= probe_count - _EXTRA_PROBE_COUNT
            probe_count *= 4
            if is_complete or probe_count * len(self.factors[0].codes) > _MAX_PROBE_ENTRIES:
                return RankEstimate(
                    component_rank.value + extra_rank, component_rank.is_exact and is_complete
                )

    def normalize_fixed_effects(self, effects: Sequence[FloatArray]) -> list[FloatArray]:
        """Return ``effects`` with the same row sums, and the constant in the first factor.

        Each later factor is zero at the first level of every connected component that it forms with
        an earlier factor.
        """
        effects = list(effects)
        for k in reversed(range(1, len(effects))):
            codes = self.factors[k].codes
            for j in reversed(range(k)):
                components = find_connected_components(self.factors[j], self.factors[k])
                row_components = LevelCodes(components.codes.take(codes[::-1]), components.size)
                first_levels = row_components.take_last_by_level(codes[::-1])
                offsets = effects[k][first_levels].take(components.codes)
                effects[k] = effects[k] - offsets
                effects[j] = effects[j] + offsets.take(self.factors[j].take_last_by_level(codes))
        return effects

    def residualize_columns(self, columns: FloatArray) -> FloatArray:
        """Residualize the in-memory ``columns``, of shape (columns, rows), on the dummies."""
        for _ in range(2):  # the second pass corrects the error of the first
            sums = LevelSums.from_columns(
                columns.__getitem__, len(columns), self.factors, self.weights
            )
            for table, factor in zip(self.solve_fixed_effects(sums)[0], self.factors, strict=True):
                columns = columns - factor.expand_to_rows(table)
        return columns
