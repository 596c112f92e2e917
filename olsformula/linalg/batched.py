"""Batched solution of many small least squares problems of one shape.

Results are valid only for well-conditioned problems: those far from every threshold that
`solve_least_squares` applies for rank, exact fit or refinement. The first axis of each array
indexes matrices, and each matrix may have several responses.
"""

from typing import NamedTuple

import numpy as np

from olsformula.array_types import BoolArray, FloatArray
from olsformula.linalg.refinement import MAX_SAFE_AMPLIFICATION

_MIN_SIGNAL_TO_ROUNDING_RATIO = 1e3  # of a column or residual
_SAFE_NORM_RANGE = (1e-100, 1e100)  # squares neither overflow nor underflow


class BatchedSolution(NamedTuple):
    """Batched `LeastSquaresSolution` fields, valid only where ``is_well_conditioned``."""

    is_well_conditioned: BoolArray  # matrices x responses
    q: FloatArray  # matrices x rows x columns
    coordinates: FloatArray  # matrices x columns x columns: each coefficient in terms of Q'y
    coefficients: FloatArray  # matrices x responses x columns
    qty: FloatArray  # matrices x responses x columns
    residuals: FloatArray  # matrices x responses x rows, weighted
    residual_norm: FloatArray  # matrices x responses


def solve_batched(
    x: FloatArray,
    y: FloatArray,
    weights: FloatArray,
    has_intercept: bool,
    input_epsilon: float,
    max_amplification: float = MAX_SAFE_AMPLIFICATION,
) -> BatchedSolution:
    """Regress ``y`` on ``x``, both of shape (matrices, columns, rows), overwriting them.

    Rows with zero ``weights`` can pad a short matrix. ``input_epsilon`` is the largest relative
    rounding error of any column. A problem is well conditioned only if rounding errors grow by
    less than ``max_amplification``.
    """
    weight_sums, sqrt_weights = weights.sum(axis=1, keepdims=True), np.sqrt(weights)[:, None]
    mean_weights = (weights / weight_sums * has_intercept)[:, :, None]
    x_centers, y_centers = x @ mean_weights, y @ mean_weights
    x_centers[:, 0] = 0.0
    for values, centers in ((x, x_centers), (y, y_centers)):
        values -= centers
        values *= sqrt_weights
    x_norms, y_norms = _compute_batched_norms(x), _compute_batched_norms(y)
    q, r = np.linalg.qr(x.transpose(0, 2, 1))
    r_inverse = _invert_batched_r(r)
    qty = y @ q
    y -= qty @ q.transpose(0, 2, 1)
    residual_norm = _compute_batched_norms(y)
    coefficients = qty @ r_inverse.transpose(0, 2, 1)

    sqrt_vif = (x_norms * _compute_batched_norms(r_inverse)).max(axis=1, keepdims=True)
    cancellation_ratio = (
        y_norms + (np.abs(coefficients) @ x_norms[:, :, None])[..., 0]
    ) / residual_norm
    x_error = input_epsilon * (x_norms + np.abs(x_centers[..., 0]) * np.sqrt(weight_sums))
    y_error = input_epsilon * (y_norms + np.abs(y_centers[..., 0]) * np.sqrt(weight_sums))
    y_error += (np.abs(coefficients) @ x_error[:, :, None])[..., 0]
    is_well_conditioned = (
        (np.maximum(sqrt_vif, cancellation_ratio) < max_amplification)
        & (_MIN_SIGNAL_TO_ROUNDING_RATIO * (x_error[:, None] @ np.abs(r_inverse)).max(axis=2) < 1)
        & (_MIN_SIGNAL_TO_ROUNDING_RATIO * y_error < residual_norm)
        & _is_in_safe_range(x_norms).all(axis=1, keepdims=True)
        & _is_in_safe_range(y_norms)
    )

    coefficients[..., :1] += y_centers - coefficients @ x_centers
    r_inverse[:, :1] -= x_centers.transpose(0, 2, 1) @ r_inverse
    return BatchedSolution(is_well_conditioned, q, r_inverse, coefficients, qty, y, residual_norm)


def _compute_batched_norms(rows: FloatArray) -> FloatArray:
    """Compute the Euclidean norms of ``rows`` along the last axis."""
    norms: FloatArray = np.sqrt(np.einsum("ijk,ijk->ij", rows, rows))
    return norms


def _is_in_safe_range(norms: FloatArray) -> BoolArray:
    """Return where the squares of ``norms`` neither overflow nor underflow."""
    return (norms > _SAFE_NORM_RANGE[0]) & (norms < _SAFE_NORM_RANGE[1])


def _invert_batched_r(r: FloatArray) -> FloatArray:
    """Invert each of ``r`` by back substitution: ``inv`` raises if any one is singular."""
    inverse = np.zeros_like(r)
    for k in reversed(range(r.shape[1])):
        inverse[:, k] = -np.einsum("ij,ijk->ik", r[:, k, k + 1 :], inverse[:, k + 1 :])
        inverse[:, k, k] = 1.0
        inverse[:, k] /= r[:, k, k, None]
    return inverse
