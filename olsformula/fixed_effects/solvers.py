"""Solution of a `ReducedSystem` by preconditioned conjugate gradients.

The iteration starts with a block Gauss-Seidel preconditioner, which needs no setup. Every few
iterations the measured rate of convergence predicts the remaining work, and S is assembled, or
also factorized, if that costs less. Work is counted and never timed, so the choice is reproducible.
"""

from collections.abc import Callable
from operator import methodcaller
from typing import Protocol

import numpy as np
from scipy.linalg import LinAlgError

from olsformula.array_types import BoolArray, FloatArray
from olsformula.fixed_effects.band_cholesky import BandOrdering, BorderedBandCholesky
from olsformula.fixed_effects.reduced_system import (
    DENSE_PRODUCT_COST,
    SPARSE_ENTRY_COST,
    ReducedSystem,
    multiply_rows,
)
from olsformula.linalg.projection import SparseArray
from olsformula.parallel import map_parallel

type ProgressCallback = Callable[[int], None] | None

_LEVEL_COST = 10  # of the vector operations in one iteration, per level
_INTERPRETER_COST = 100_000  # of the Python calls in one iteration
_SETUP_COST = 2_000_000  # of the Python calls that assemble S
_MIN_PARALLEL_MATVEC_COST = 1_000_000
_MAX_DIRECT_SOLVE_LEVELS = 200
_MIN_EXPECTED_ITERATIONS = 8  # assumed until a rate has been measured
# Early rates overestimate the remaining work, so a step may cost this fraction of its savings.
_MAX_SETUP_FRACTION = 0.5
# A step that pays only if a factorization follows may cost this fraction of the remaining work.
_MAX_SPECULATIVE_FRACTION = 0.25
_MIN_REVIEW_INTERVAL, _MAX_REVIEW_INTERVAL = 2, 16  # in iterations
_MAX_MATRIX_ENTRIES = 100_000_000
_MAX_ITERATIONS = 100_000
_STAGNATION_TOLERANCE, _DIVERGENCE_RATIO = 1e-8, 1e2
_ITERATIONS_PER_SQRT_CONDITION = 5


class ConvergenceError(ArithmeticError):
    """The fixed effects cannot be computed to full precision."""


class _Operator(Protocol):
    """A preconditioned form of S. Arguments have one row for each right-hand side."""

    is_parallel: bool  # whether a right-hand side is enough work for a thread

    def transform_sums(self, sums: FloatArray) -> FloatArray:
        """Convert the level ``sums`` to right-hand sides of the transformed system."""

    def matvec(self, rows: FloatArray) -> FloatArray:
        """Multiply each of ``rows`` by the matrix of the transformed system."""

    def apply_preconditioner(self, rows: FloatArray) -> FloatArray:
        """Multiply each of the residual ``rows`` by the preconditioner."""

    def recover_effects(self, solution: FloatArray) -> FloatArray:
        """Convert a ``solution`` of the transformed system to fixed effects."""


class _GaussSeidelOperator:
    """``(I + U')^-1 A (I + U)^-1``, where A is S scaled to a unit diagonal.

    U holds upper blocks of A. With ``A = U + U' + K`` and ``t = (I + U)^-1 v``, the product with v
    is ``t + (I + U')^-1 (v - 2t + Kt)``. That is Eisenstat's form, which reads each block as often
    as a product with A does.
    """

    def __init__(self, system: ReducedSystem) -> None:
        self.system, self.scale = system, system.diagonal_scaling
        self.pairs = system.find_representative_pairs()
        # Dense products are limited by memory bandwidth, so they gain more from a single batch.
        self.is_parallel = system.sparse_matvec_cost >= _MIN_PARALLEL_MATVEC_COST

    def _solve_triangular(self, rows: FloatArray, transpose: bool = False) -> FloatArray:
        """Overwrite ``rows`` with their products with the inverse of ``I + U`` or its transpose."""
        for j, k in [pair[::-1] for pair in self.pairs] if transpose else reversed(self.pairs):
            target, source = self.system.factor_slices[j], self.system.factor_slices[k]
            block = self.system.blocks[j, k]
            products = multiply_rows(block, rows[:, source] * self.scale[source])
            rows[:, target] -= products * self.scale[target]
        return rows

    def transform_sums(self, sums: FloatArray) -> FloatArray:
        """Scale ``sums``, and solve with the transposed triangular factor."""
        return self._solve_triangular(sums * self.scale, transpose=True)

    def matvec(self, rows: FloatArray) -> FloatArray:
        """Multiply ``rows`` by the scaled matrix, preconditioned on both sides."""
        if not self.pairs:
            return self.system.matvec(rows * self.scale) * self.scale
        solved = self._solve_triangular(rows.copy())
        result = self.system.matvec(solved * self.scale, self.pairs)
        result *= self.scale
        result += rows - solved
        result -= solved
        result = self._solve_triangular(result, transpose=True)
        result += solved
        return result

    def apply_preconditioner(self, rows: FloatArray) -> FloatArray:
        """Return ``rows`` unchanged, since ``matvec`` includes the preconditioner."""
        return rows

    def recover_effects(self, solution: FloatArray) -> FloatArray:
        """Solve with the triangular factor, and scale ``solution`` to fixed effects."""
        return self._solve_triangular(solution.copy()) * self.scale


class _CholeskyOperator:
    """S scaled to a unit diagonal, with its Cholesky factorization as the preconditioner."""

    is_parallel = False

    def __init__(self, matrix: SparseArray, ordering: BandOrdering, scale: FloatArray) -> None:
        self.matrix, self.scale = matrix, scale
        try:
            self.cholesky = BorderedBandCholesky(matrix, ordering)
        except LinAlgError:
            raise ConvergenceError from None

    def transform_sums(self, sums: FloatArray) -> FloatArray:
        """Apply the diagonal scaling to ``sums``."""
        return sums * self.scale

    def matvec(self, rows: FloatArray) -> FloatArray:
        """Multiply each of ``rows`` by ``matrix``."""
        return multiply_rows(self.matrix, rows)

    def apply_preconditioner(self, rows: FloatArray) -> FloatArray:
        """Apply a Cholesky solve, ``matvec`` and another Cholesky solve to ``rows``."""
        # The ridge amplifies rounding errors in the null space, and the matvec removes them.
        return self.cholesky.solve(self.matvec(self.cholesky.solve(rows)))

    def recover_effects(self, solution: FloatArray) -> FloatArray:
        """Apply the diagonal scaling to ``solution``."""
        return solution * self.scale


class _Batch:
    """The state of conjugate gradients for some right-hand sides, which one thread advances."""

    def __init__(self, operator: _Operator, sums: FloatArray, tolerance: float) -> None:
        self.operator, self.tolerance = operator, tolerance
        self.residual = operator.transform_sums(sums)
        self.direction = operator.apply_preconditioner(self.residual).copy()
        self.squares = _dot_rows(self.residual, self.direction)
        self.solution, self.best_solution = np.zeros(sums.shape), np.zeros(sums.shape)
        self.min_errors = np.sqrt(np.abs(self.squares))
        self.active_rows = np.arange(len(sums))
        self.iteration_count = 0
        self._retain_rows(self.min_errors > tolerance)

    @property
    def is_active(self) -> BoolArray:
        """A mask of the rows that have not converged."""
        mask = np.zeros(len(self.min_errors), dtype=bool)
        mask[self.active_rows] = True
        return mask

    def _retain_rows(self, is_active: BoolArray) -> None:
        """Drop the right-hand sides for which ``is_active`` is False."""
        if not is_active.all():
            self.active_rows, self.squares = self.active_rows[is_active], self.squares[is_active]
            self.solution, self.residual = self.solution[is_active], self.residual[is_active]
            self.direction = self.direction[is_active]

    def advance(self, iteration_count: int) -> None:
        """Run ``iteration_count`` iterations, or fewer if every row converges."""
        for _ in range(iteration_count):
            if len(self.active_rows):
                self._run_iteration()

    def _run_iteration(self) -> None:
        """Run one preconditioned conjugate gradient iteration in place."""
        product = self.operator.matvec(self.direction)
        curvature = _dot_rows(self.direction, product)
        step_size = (self.squares / np.where(curvature > 0, curvature, np.inf))[:, None]
        self.solution += step_size * self.direction
        self.residual -= step_size * product
        preconditioned_residual = self.operator.apply_preconditioner(self.residual)
        squares = _dot_rows(self.residual, preconditioned_residual)
        self.direction *= (squares / self.squares)[:, None]
        self.direction += preconditioned_residual
        self.squares, errors = squares, np.sqrt(np.abs(squares))
        self.iteration_count += 1
        # Rounding makes the singular equations slightly inconsistent. Below that error floor the
        # iteration diverges, so the best iterate is retained.
        is_improved = errors < self.min_errors[self.active_rows]
        self.best_solution[self.active_rows[is_improved]] = self.solution[is_improved]
        self.min_errors[self.active_rows[is_improved]] = errors[is_improved]
        min_errors = self.min_errors[self.active_rows]
        is_stagnant = (min_errors < _STAGNATION_TOLERANCE) & (
            errors > _DIVERGENCE_RATIO * min_errors
        )
        self._retain_rows(
            (errors > self.tolerance) & (curvature > 0) & (squares > 0) & ~is_stagnant
        )


class ConjugateGradientSolver:
    """A solver of a `ReducedSystem` for several right-hand sides at once."""

    def __init__(self, system: ReducedSystem) -> None:
        self.system = system  # in the form that is cheaper to multiply by
        self._assembled_system = None if system.implicit_factors else system
        self._ordered_matrix: tuple[SparseArray, BandOrdering] | None = None
        self.operator: _Operator
        min_work = _MIN_EXPECTED_ITERATIONS * (system.matvec_cost + _INTERPRETER_COST)
        if system.size <= _MAX_DIRECT_SOLVE_LEVELS and system.product_cost <= min_work:
            matrix = system.assemble_matrix()
            ordering = BandOrdering.from_matrix(matrix)
            self.operator = _CholeskyOperator(matrix, ordering, system.diagonal_scaling)
        else:
            self.operator = _GaussSeidelOperator(system)

    def solve(
        self, sums: FloatArray, tolerance: float, callback: ProgressCallback
    ) -> tuple[FloatArray, FloatArray]:
        """Return the effects for each row of ``sums``, and the error norm of their fit.

        ``sums`` must come from columns of unit norm.
        """
        effects, residuals = np.zeros(sums.shape), sums
        while True:
            operator = self.operator
            corrections, errors = self._run_iterations(residuals, tolerance, callback)
            effects += corrections
            if self.operator is operator:
                return effects, errors
            residuals = sums - self.system.matvec(effects)

    def _run_iterations(
        self, sums: FloatArray, tolerance: float, callback: ProgressCallback
    ) -> tuple[FloatArray, FloatArray]:
        """Iterate until convergence or a change of operator; return the effects and error norms."""
        operator = self.operator
        row_groups = np.split(sums, len(sums)) if operator.is_parallel else [sums]
        batches = map_parallel(lambda rows: _Batch(operator, rows, tolerance), row_groups)
        iteration, errors = 0, np.concatenate([batch.min_errors for batch in batches])
        while self.operator is operator and (active := [b for b in batches if len(b.active_rows)]):
            interval = min(max(iteration, _MIN_REVIEW_INTERVAL), _MAX_REVIEW_INTERVAL)
            map_parallel(methodcaller("advance", interval), active)
            previous_iteration, iteration = iteration, max(b.iteration_count for b in batches)
            if callback:
                callback(iteration - previous_iteration)
            if iteration > _MAX_ITERATIONS:
                raise ConvergenceError
            previous_errors, errors = errors, np.concatenate([b.min_errors for b in batches])
            is_active = np.concatenate([batch.is_active for batch in batches])
            if is_active.any() and isinstance(operator, _GaussSeidelOperator):
                # Even a stalled iteration is assumed to gain a factor of e when its count doubles.
                rates = np.log(previous_errors[is_active] / errors[is_active]) / interval
                counts = np.log(errors[is_active] / tolerance) / np.maximum(rates, 1 / iteration)
                self._review_operator(float(counts.sum()), float(counts.max()))
        effects = map_parallel(lambda batch: operator.recover_effects(batch.best_solution), batches)
        # The residual underestimates the error by up to sqrt(condition number).
        return np.vstack(effects), errors * max(iteration / _ITERATIONS_PER_SQRT_CONDITION, 1)

    def _review_operator(self, matvec_count: float, iteration_count: float) -> None:
        """Assemble or factorize S if that costs less than the predicted remaining work.

        That work is ``matvec_count`` matrix-vector products, in ``iteration_count`` iterations.
        """
        system = self.system

        def predict_work(matvec_cost: float) -> float:
            vector_cost = matvec_cost + _LEVEL_COST * system.size
            return float(matvec_count * vector_cost + iteration_count * _INTERPRETER_COST)

        work = predict_work(system.matvec_cost)
        if self._assembled_system is None:
            if system.product_cost + _SETUP_COST > _MAX_SETUP_FRACTION * work:
                return
            entry_count = system.implicit_entry_count
            cost = system.product_cost + _SETUP_COST + SPARSE_ENTRY_COST * entry_count
            savings = work - predict_work(entry_count)
            budget = max(_MAX_SETUP_FRACTION * savings, _MAX_SPECULATIVE_FRACTION * work)
            if cost > budget or entry_count > max(_MAX_MATRIX_ENTRIES, 4 * system.matvec_cost):
                return
            self._assembled_system = system.assemble_blocks()
            if self._assembled_system.matvec_cost < system.matvec_cost:
                self.system = self._assembled_system
                self.operator = _GaussSeidelOperator(self.system)
                work = predict_work(self.system.matvec_cost)
        if self._ordered_matrix is None:
            cost = SPARSE_ENTRY_COST * sum(b.size for b in self._assembled_system.blocks.values())
            if cost > _MAX_SPECULATIVE_FRACTION * work:
                return
            matrix = self._assembled_system.assemble_matrix()
            self._ordered_matrix = matrix, BandOrdering.from_matrix(matrix)
        matrix, ordering = self._ordered_matrix
        is_cheaper = DENSE_PRODUCT_COST * ordering.factorization_cost <= work
        if is_cheaper and ordering.entry_count <= _MAX_MATRIX_ENTRIES:
            self.operator = _CholeskyOperator(matrix, ordering, system.diagonal_scaling)


def _dot_rows(first: FloatArray, second: FloatArray) -> FloatArray:
    """Compute the dot products of corresponding rows of ``first`` and ``second``."""
    dots: FloatArray = np.einsum("ij,ij->i", first, second)
    return dots
