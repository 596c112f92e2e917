"""Iterative refinement in double-double precision, for ill-conditioned fits.

The first solution gives a basis in which X is nearly orthonormal, and residuals that are nearly
orthogonal to it. Their inner products, computed in extended precision, measure the deviation. The
problem is perfectly conditioned in that basis, so one correction removes the error.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from olsformula.array_types import FloatArray
from olsformula.linalg.least_squares import LeastSquaresSolution
from olsformula.linalg.model_matrix import ModelMatrix
from olsformula.norms import compute_row_norms
from olsformula.parallel import limit_blas_threads_for, reduce_parallel, split_rows

# Refinement costs about ten dense factorizations, so larger fits tolerate more error. Each pair is
# a maximum size (rows * columns**2) and the error amplification allowed without refinement.
MAX_SAFE_AMPLIFICATION = 1e2
_MAX_AMPLIFICATION_BY_SIZE = ((1e6, MAX_SAFE_AMPLIFICATION), (1e10, 1e5), (math.inf, 1e7))


class DoubleDouble(NamedTuple):
    """The unrounded sum ``high + low``."""

    high: FloatArray
    low: FloatArray

    def add(self, other: DoubleDouble) -> DoubleDouble:
        """Add ``other`` in double-double precision."""
        high, low = add_exactly(self.high, other.high)
        return add_exactly(high, low + self.low + other.low)


def add_exactly(a: FloatArray, b: FloatArray) -> DoubleDouble:
    """Compute ``a + b`` without rounding error (Knuth's TwoSum)."""
    high = a + b
    b_part = high - a
    return DoubleDouble(high, (a - (high - b_part)) + (b - b_part))


def multiply_exactly(a: FloatArray, b: FloatArray) -> DoubleDouble:
    """Compute ``a * b`` without rounding error (Dekker's TwoProduct)."""
    (a1, a2), (b1, b2) = _split_mantissa(a), _split_mantissa(b)
    high = a * b
    return DoubleDouble(high, a1 * b1 - high + a1 * b2 + a2 * b1 + a2 * b2)


def _split_mantissa(values: FloatArray) -> DoubleDouble:
    """Split ``values`` into high and low parts of at most 26 significant bits each."""
    scaled = values * (2.0**27 + 1)
    high = scaled - (scaled - values)
    return DoubleDouble(high, values - high)


def matmul_extended(a: FloatArray, b: FloatArray) -> DoubleDouble:
    """Compute ``a @ b`` with about 40 extra bits, using BLAS (Ozaki's splitting).

    Each operand is split into slices with so few bits that their dot products are exact.
    """
    bits = (53 - len(b).bit_length()) // 2
    a1, a_rest = _split_leading_bits(a, bits, axis=1)
    b1, b_rest = _split_leading_bits(b, bits, axis=0)
    a2, a3 = _split_leading_bits(a_rest, bits, axis=1)
    b2, b3 = _split_leading_bits(b_rest, bits, axis=0)
    high, low = add_exactly(a1 @ b1, a1 @ b2)
    high, lower = add_exactly(high, a2 @ b1)
    return add_exactly(high, low + lower + (a1 @ b3 + a3 @ b1 + a_rest @ b_rest))


def _split_leading_bits(values: FloatArray, bits: int, axis: int) -> DoubleDouble:
    """Split ``values`` into the leading ``bits``, aligned along ``axis``, and the rest."""
    exponents = np.frexp(np.abs(values).max(axis=axis, keepdims=True))[1]
    rounding_offset = np.ldexp(0.75, exponents + 53 - bits)
    leading_bits = (values + rounding_offset) - rounding_offset
    return DoubleDouble(leading_bits, values - leading_bits)


def is_refinement_needed(solution: LeastSquaresSolution) -> bool:
    """Return whether ``solution`` amplifies rounding errors enough to justify refinement."""
    amplification = max([solution.cancellation_ratio, *solution.sqrt_vif.tolist()])
    size = solution.r_factor.row_count * solution.rank**2
    return size > 0 and any(
        amplification > limit and size <= max_size for max_size, limit in _MAX_AMPLIFICATION_BY_SIZE
    )


class RefinementResidual(NamedTuple):
    """Weighted inner products of ``[X @ r_inverse, residuals]`` over a set of rows."""

    gram: FloatArray
    gradient: DoubleDouble  # the last column of `gram`, which suffers cancellation

    def merge(self, other: RefinementResidual) -> RefinementResidual:
        """Add the Gram matrices and gradients of two chunks."""
        return RefinementResidual(self.gram + other.gram, self.gradient.add(other.gradient))


def compute_refinement_residual(
    solution: LeastSquaresSolution, matrix: ModelMatrix, weights: FloatArray | None
) -> RefinementResidual:
    """Compute the refinement residual over ``matrix``, the uncentered, unweighted ``[X y]``."""
    scale = _compute_column_scales(solution)
    transform = np.zeros((solution.rank + 1, matrix.column_count))
    transform[:-1, :-1] = solution.r_inverse.T * scale[:-1]
    transform[-1] = np.append(-solution.centered_coefficients, 1.0) * scale / scale[-1]
    zeros = np.zeros((len(transform), 1))

    def measure_segment(segment: slice) -> RefinementResidual:
        residual = RefinementResidual(zeros @ zeros.T, DoubleDouble(zeros, zeros))
        for rows, block in matrix.iter_blocks(segment):
            centered_block = add_exactly(
                block / scale[:, None], -(solution.r_factor.column_centers / scale)[:, None]
            )
            high, low = matmul_extended(transform, centered_block.high)
            values = add_exactly(high, low + transform @ centered_block.low)
            block_weights = None if weights is None else weights[rows]
            residual = residual.merge(_compute_inner_products(values, block_weights))
        return residual

    with limit_blas_threads_for(matrix.row_count * matrix.column_count):
        return reduce_parallel(
            measure_segment,
            RefinementResidual.merge,
            split_rows(matrix.row_count, matrix.column_count, matrix.column_count),
        )


def _compute_column_scales(solution: LeastSquaresSolution) -> FloatArray:
    """Return a power of two near each column's norm, so that division by it is exact."""
    scales: FloatArray = np.ldexp(1.0, np.frexp(compute_row_norms(solution.r_factor.r.T))[1])
    return scales


def _compute_inner_products(values: DoubleDouble, weights: FloatArray | None) -> RefinementResidual:
    """Compute the weighted inner products of ``values``, whose last row is the residuals."""
    residuals = DoubleDouble(values.high[-1:].T, values.low[-1:].T)
    weighted_values = values.high
    if weights is not None:
        high, low = multiply_exactly(residuals.high, weights[:, None])
        residuals = DoubleDouble(high, low + residuals.low * weights[:, None])
        weighted_values = weighted_values * weights
    high, low = matmul_extended(values.high, residuals.high)
    low = low + values.high @ residuals.low + values.low @ residuals.high
    return RefinementResidual(values.high @ weighted_values.T, DoubleDouble(high, low))


def refine_solution(
    solution: LeastSquaresSolution, residual: RefinementResidual
) -> LeastSquaresSolution:
    """Correct ``solution``, given its refinement ``residual`` over all rows."""
    cholesky, status = lapack.dpotrf(residual.gram[:-1, :-1])
    if status:
        return solution
    response_scale = _compute_column_scales(solution)[solution.r_factor.roles.responses].item()
    correction = lapack.dtrtri(cholesky)[0]
    r_inverse = solution.r_inverse @ correction
    gradient = (residual.gradient.high + residual.gradient.low)[:, 0]
    step = gradient[:-1] @ correction
    centered_coefficients = solution.centered_coefficients + r_inverse @ step * response_scale
    intercept_coordinates = _compute_intercept_coordinates(solution) @ correction
    intercept = _compute_intercept(solution) + intercept_coordinates @ step * response_scale
    residual_norm = response_scale * math.sqrt(max(gradient[-1] - step @ step, 0.0))
    return replace(
        solution,
        centered_coefficients=centered_coefficients,
        coefficients=np.append(intercept, centered_coefficients[1:]),
        r_inverse=r_inverse,
        intercept_coordinates=intercept_coordinates,
        qty=cholesky @ solution.qty + step * response_scale,
        residual_norm=residual_norm if solution.residual_norm else 0.0,
    )


def _compute_intercept_coordinates(solution: LeastSquaresSolution) -> FloatArray:
    """Compute the intercept's coordinates in extended precision."""
    scale = _compute_column_scales(solution)[solution.r_factor.roles.regressors]
    intercept_contrast = np.eye(1, len(scale)) - solution.r_factor.regressor_centers
    coordinates: FloatArray = matmul_extended(
        intercept_contrast / scale, solution.r_inverse * scale[:, None]
    ).high[0]
    return coordinates


def _compute_intercept(solution: LeastSquaresSolution) -> float:
    """Compute the intercept by exact summation, since its terms can cancel."""
    r_factor, coefficients = solution.r_factor, solution.centered_coefficients
    fractions, exponents = np.frexp(r_factor.regressor_centers)
    high, low = multiply_exactly(np.ldexp(coefficients, exponents), -fractions)
    return math.fsum([coefficients[0], r_factor.response_center, *high, *low])
