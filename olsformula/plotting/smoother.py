"""Cleveland's robust locally weighted regression, with the defaults of R's ``lowess``."""

import numpy as np

from olsformula.array_types import FloatArray

LOWESS_SPAN = 2 / 3
LOWESS_ITERATIONS = 3
MAX_LOWESS_POINTS = 5_000  # more points change the curve by less than its line width


def fit_lowess(x: FloatArray, y: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the vertices of the piecewise-linear lowess curve of finite `x` and `y`."""
    if len(x) > MAX_LOWESS_POINTS:
        sample = np.random.default_rng(0).choice(len(x), MAX_LOWESS_POINTS, replace=False)
        x, y = x[sample], y[sample]
    if len(x) < 3 or x.min() == x.max():
        return np.empty(0), np.empty(0)
    anchors = _select_anchor_points(np.unique(x))
    offsets = (x - anchors[:, None]) / np.ptp(x)
    distance_weights = _compute_tricube_weights(np.abs(offsets))
    curve = _fit_local_lines(offsets, y, distance_weights)
    for _ in range(LOWESS_ITERATIONS):
        abs_residuals = np.abs(y - np.interp(x, anchors, curve))
        cutoff = 6 * np.median(abs_residuals)
        if cutoff <= 1e-7 * abs_residuals.mean():
            break
        robust_weights = (1 - np.minimum(abs_residuals / cutoff, 1) ** 2) ** 2
        new_curve = _fit_local_lines(offsets, y, distance_weights * robust_weights)
        curve = np.where(np.isnan(new_curve), curve, new_curve)
    return anchors, curve


def _select_anchor_points(values: FloatArray) -> FloatArray:
    """Thin the sorted `values` to a spacing of at most 1% of their range, where possible."""
    max_spacing, indices = np.ptp(values) / 100, [0]
    while (last := indices[-1]) < len(values) - 1:
        farthest = int(np.searchsorted(values, values[last] + max_spacing, side="right")) - 1
        indices.append(max(farthest, last + 1))
    return values[indices]


def _compute_tricube_weights(distances: FloatArray) -> FloatArray:
    """Return tricube weights that vanish beyond the nearest `LOWESS_SPAN` of the points."""
    neighbor_rank = max(int(LOWESS_SPAN * distances.shape[1] + 1e-7), 2) - 1
    radius = np.partition(distances, neighbor_rank, axis=1)[:, neighbor_rank, None]
    scaled = np.minimum(distances / np.maximum(radius, 1e-300), 1)
    complement = 1 - scaled * scaled * scaled
    weights: FloatArray = complement * complement * complement
    return weights


def _fit_local_lines(offsets: FloatArray, y: FloatArray, weights: FloatArray) -> FloatArray:
    """Evaluate each weighted line at offset 0. Its slope is 0 if `offsets` barely vary."""
    with np.errstate(invalid="ignore", divide="ignore"):
        weight_sum, weighted_offsets = weights.sum(axis=1), weights * offsets
        x_mean, y_mean = weighted_offsets.sum(axis=1) / weight_sum, weights @ y / weight_sum
        variance = np.einsum("ij,ij->i", weighted_offsets, offsets) / weight_sum - x_mean**2
        slope = np.where(
            variance > 1e-6, (weighted_offsets @ y / weight_sum - x_mean * y_mean) / variance, 0
        )
    intercepts: FloatArray = y_mean - slope * x_mean
    return intercepts
