"""The within transformation of a model matrix, refined to the precision of the data."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from olsformula.array_types import FloatArray
from olsformula.fixed_effects.levels import LevelCodes
from olsformula.fixed_effects.projector import (
    MAX_REFINEMENT_ROUNDS,
    FixedEffectsProjector,
    LevelSums,
)
from olsformula.fixed_effects.solvers import ConvergenceError
from olsformula.linalg.least_squares import EPS, FLOAT64_INPUT_EPSILON, ColumnErrors
from olsformula.linalg.r_factor import RFactor
from olsformula.norms import compute_row_norms

_WITHIN_TOLERANCE = 1e-10  # relative to the norm of the transformed column


class FixedEffects(NamedTuple):
    """Fitted values as a column center plus one entry from each table of each round.

    Later rounds correct earlier ones. They are stored separately, because summing them would lose
    the corrections to rounding.
    """

    column_centers: FloatArray
    rounds: Sequence[Sequence[FloatArray]] = ()  # for each block, columns x levels

    def select_columns(self, columns: slice | Sequence[int]) -> FixedEffects:
        """Return the fixed effects of only the model matrix ``columns``."""
        rounds = [[table[columns] for table in tables] for tables in self.rounds]
        return FixedEffects(self.column_centers[columns], rounds)

    def combine_columns(self, mapping: FloatArray) -> FixedEffects:
        """Return the fixed effects of ``columns @ mapping``."""
        rounds = [[mapping.T @ table for table in tables] for tables in self.rounds]
        return FixedEffects(self.column_centers @ mapping, rounds)

    def sum_rounds(self) -> list[FloatArray]:
        """Sum the rounds into one table per block, with the centers added to the first."""
        tables = [np.sum(round_tables, axis=0) for round_tables in zip(*self.rounds, strict=True)]
        tables[0] += self.column_centers[:, None]
        return tables

    def subtract_levels(
        self, values: FloatArray, column: int, blocks: Sequence[LevelCodes]
    ) -> None:
        """Subtract the rounds of ``column`` at the rows ``blocks`` from ``values``, in place."""
        for tables in self.rounds:
            for table, block in zip(tables, blocks, strict=True):
                values -= block.expand_to_rows(table[column])


def apply_within_transform(
    projector: FixedEffectsProjector,
    centers: FloatArray,
    sum_by_level: Callable[[FixedEffects], LevelSums],
    factorize: Callable[[FixedEffects], RFactor],
) -> tuple[FixedEffects, RFactor, ColumnErrors, FloatArray]:
    """Residualize the columns on the fixed effects, repeating until converged.

    ``sum_by_level`` and ``factorize`` each make one pass over the rows, with the given fixed
    effects subtracted. Return the effects, the residuals' R factor and errors, and the norms of the
    untransformed columns about their means.
    """
    effects = FixedEffects(centers)
    initial_sums = sums = sum_by_level(effects)
    total_weight = projector.level_weights[0].sum()
    norms = np.hypot(initial_sums.norms, centers * np.sqrt(total_weight))
    rounding_error = FLOAT64_INPUT_EPSILON * initial_sums.norms
    for _ in range(MAX_REFINEMENT_ROUNDS):
        tables, error = projector.solve_fixed_effects(sums)
        effects = FixedEffects(centers, [*effects.rounds, tables])
        r_factor = factorize(effects)
        error = error + EPS * (16 + np.sqrt(r_factor.row_count)) * sums.norms
        for table, level_weights in zip(tables, projector.level_weights, strict=True):
            roots = np.sqrt(level_weights)
            for k, row in enumerate(table):  # one at a time, to limit memory use
                rounding_error[k] += EPS * compute_row_norms((row * roots)[None]).item()
        within_norms = compute_row_norms(r_factor.r.T)
        # The first round must be accurate relative to the distances between the columns.
        scales = _replace_zeros_with_one(within_norms[: len(r_factor.r)])
        min_separation = np.min(np.abs(r_factor.r.diagonal()) / scales)
        max_error = _WITHIN_TOLERANCE * within_norms
        if sums is initial_sums:
            max_error = max_error * min_separation / projector.tolerance_divisor
        else:
            max_error = max_error + rounding_error
        if not (error > max_error).any():
            means = initial_sums.sums[0].sum(axis=1) / np.sqrt(total_weight)
            means /= _replace_zeros_with_one(initial_sums.norms)
            total_norms = initial_sums.norms * np.sqrt(np.maximum(1 - means**2, 0.0))
            return effects, r_factor, ColumnErrors(error + rounding_error, norms), total_norms
        sums = sum_by_level(effects)
    raise ConvergenceError


def _replace_zeros_with_one(values: FloatArray) -> FloatArray:
    """Replace the entries of ``values`` that are not positive with 1, for use as divisors."""
    return np.where(values > 0, values, 1.0)
