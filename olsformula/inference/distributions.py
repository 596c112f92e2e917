"""The distributions of simultaneous tests: the studentized range, and the maximum of ``|t|``.

For the range, SciPy integrates separately for each value, which takes minutes for the pairs of 100
means, and computes the tail by subtraction, which loses small probabilities. Both integrands here
are smooth and decay rapidly, so the trapezoid rule converges exponentially.

The maximum is deterministic too. Comparisons of independent means with one control are correlated
only through that control, which gives a double integral (Dunnett 1955). Any other correlation is
integrated over the sphere, with a fixed Sobol sequence of directions.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
from scipy import special
lazy from scipy.interpolate import make_interp_spline
lazy from scipy.optimize import brentq
lazy from scipy.stats import qmc

from olsformula.array_types import FloatArray

_MAX_RANGE = 52.0  # the range of normal draws exceeds this with a probability near 1e-296
_INTEGRATION_BLOCK_SIZE = 2048  # values integrated together
_MAX_BISECTION_ITERATIONS = 60
_CHEBYSHEV_DEGREE = 48  # of the polynomial through critical values
_MIN_TAIL_PROBABILITY = 1e-280  # an interpolated tail below this is zero
RANGE_GRID = np.concatenate([np.arange(0, 12, 0.025), np.linspace(12, _MAX_RANGE, 160)])
_ANGLE_STEP_COUNT = 2048  # equal steps in a right angle
_DIRECTION_BUDGET = 2**26  # directions times pairs of axes
_MIN_DIRECTIONS, _MAX_DIRECTIONS = 2**8, 2**17
_CORRELATION_TOLERANCE = 1e-10  # for eigenvalues, and for differences between correlations
_MAX_LOADING = 0.98  # above this, the integrand is too sharp for its grid


def compute_range_tail(q: FloatArray, mean_count: float, df: FloatArray) -> FloatArray:
    """Compute P(range / s > ``q``) for ``mean_count`` standard normals and s with ``df``."""
    is_finite = np.isfinite(q) & np.isfinite(df)
    if is_finite.sum() > 2 * _INTEGRATION_BLOCK_SIZE and np.ptp(df[is_finite]) == 0:
        return _interpolate_range_tail(q, mean_count, df[is_finite][0])
    return _integrate_range_tail(q, mean_count, df)


def compute_critical_range(alpha: float, mean_count: float, df: FloatArray) -> FloatArray:
    """Compute the q whose upper tail probability is ``alpha``, for each of ``df``."""
    values, is_finite = np.full(len(df), np.nan), np.isfinite(df)
    unique_df, indices = np.unique(df[is_finite], return_inverse=True)
    if len(unique_df) <= _CHEBYSHEV_DEGREE or unique_df[-1] < unique_df[0] * (1 + 1e-9):
        values[is_finite] = _bisect_critical_range(alpha, mean_count, tuple(unique_df))[indices]
    else:  # as under CR2; log q is smooth in 1 / df
        interpolant = np.polynomial.Chebyshev.interpolate(
            lambda inverse: np.log(_bisect_critical_range(alpha, mean_count, tuple(1 / inverse))),
            _CHEBYSHEV_DEGREE,
            domain=[1 / unique_df[-1], 1 / unique_df[0]],
        )
        values[is_finite] = np.exp(interpolant(1 / df[is_finite]))
    return values


@lru_cache(maxsize=32)  # the groups of one table usually share these arguments
def _bisect_critical_range(alpha: float, mean_count: float, dfs: tuple[float, ...]) -> FloatArray:
    """Bisect between the critical value of one t test and Bonferroni's, for each of ``dfs``."""
    df = np.array(dfs)
    low, high = (
        -np.sqrt(2) * special.stdtrit(df, alpha / (2 * test_count))
        for test_count in (1, mean_count * (mean_count - 1) / 2)
    )
    for _ in range(_MAX_BISECTION_ITERATIONS):
        middle = (low + high) / 2
        if not (high - low > 1e-11 * high).any():
            break
        is_too_low = compute_range_tail(middle, mean_count, df) > alpha
        low, high = np.where(is_too_low, middle, low), np.where(is_too_low, high, middle)
    return np.asarray(middle)


def _interpolate_range_tail(q: FloatArray, mean_count: float, df: float) -> FloatArray:
    """Interpolate the tail at many ``q`` for one ``df``: log P is smooth in arcsinh q."""
    nodes = np.linspace(
        0, np.arcsinh(max(q[np.isfinite(q)].max(), 1.0)), 2 * _INTEGRATION_BLOCK_SIZE
    )
    tails = _integrate_range_tail(np.sinh(nodes), mean_count, np.full(len(nodes), df))
    nodes, tails = nodes[tails > _MIN_TAIL_PROBABILITY], tails[tails > _MIN_TAIL_PROBABILITY]
    points = np.arcsinh(q)
    log_tails = make_interp_spline(nodes, np.log(tails), k=5)(np.minimum(points, nodes[-1]))
    interpolated: FloatArray = np.where(
        points > nodes[-1] + 1e-12, 0.0, np.exp(np.minimum(log_tails, 0.0))
    )
    return interpolated


def _integrate_range_tail(q: FloatArray, mean_count: float, df: FloatArray) -> FloatArray:
    """Integrate the tail probability for each pair of ``q`` and ``df``, in blocks."""
    starts = range(_INTEGRATION_BLOCK_SIZE, len(q), _INTEGRATION_BLOCK_SIZE)
    blocks = zip(np.split(q, starts), np.split(df, starts), strict=True)
    log_tail = _build_log_range_tail(mean_count)
    return np.concatenate(
        [studentize_tail(log_tail, mean_count, q[:, None], df[:, None]) for q, df in blocks]
    )


def studentize_tail(
    log_tail: Callable[[FloatArray], FloatArray], mean_count: float, q: FloatArray, df: FloatArray
) -> FloatArray:
    """Average ``exp(log_tail(q * s))`` over log s, for column vectors ``q`` and ``df``."""
    # The sinh spreads the nodes into the long left tail that few degrees of freedom give.
    nodes = np.arange(-5.6, 3.5, 0.01 if (df < 6).any() else 0.04)
    log_s = np.sinh(nodes) / np.sqrt(2 * df)

    def compute_density(log_s: FloatArray) -> FloatArray:
        weights: FloatArray = np.exp(df * (log_s - np.expm1(2 * log_s) / 2)) * np.cosh(nodes)
        return weights

    # The range exceeds a large q only if s is small, so the nodes are centered on that s.
    typical_range = 2 * np.sqrt(2 * np.log(mean_count))
    excess = np.maximum(np.minimum(q, 1e150) ** 2 - typical_range**2, 0)
    shifted_log_s = log_s - np.log1p(excess / (2 * df)) / 2
    ranges = np.minimum(q * np.exp(shifted_log_s), _MAX_RANGE)
    tails = np.exp(log_tail(ranges)) * (ranges < _MAX_RANGE)
    total: FloatArray = (tails * compute_density(shifted_log_s)).sum(axis=1)
    total /= compute_density(log_s).sum(axis=1)
    return np.minimum(total, 1.0)


@lru_cache(maxsize=32)
def _build_log_range_tail(mean_count: float) -> Callable[[FloatArray], FloatArray]:
    """Build a spline of log P(range > w) for ``mean_count`` standard normal draws.

    It integrates over z the probability that the maximum is z and another draw is below z - w.
    """
    w, step = RANGE_GRID[:, None], 0.1
    z = w / 2 + np.arange(-9, 9, step)
    cdf = special.ndtr(z)
    with np.errstate(divide="ignore"):
        exceedance = -np.expm1((mean_count - 1) * np.log1p(-special.ndtr(z - w) / cdf))
    max_density = mean_count * cdf ** (mean_count - 1) * np.exp(-z * z / 2) / np.sqrt(2 * np.pi)
    tail = step * (max_density * exceedance).sum(axis=1)
    spline: Callable[[FloatArray], FloatArray] = make_interp_spline(w[:, 0], np.log(tail), k=5)
    return spline


class MaxTDistribution:
    """The distribution of ``max |t|`` under a correlation matrix, which may be singular."""

    def __init__(self, correlation: FloatArray) -> None:
        is_duplicate = np.triu(np.abs(correlation) > 1 - _CORRELATION_TOLERANCE, 1).any(axis=0)
        correlation = correlation[~is_duplicate][:, ~is_duplicate]
        self._statistic_count, loadings = len(correlation), _find_one_factor_loadings(correlation)
        self._tail_function = (
            _build_spherical_tail(correlation)
            if loadings is None
            else _build_one_factor_tail(loadings)
        )

    def compute_upper_tail(self, t: float, df: float) -> float:
        """Compute P(max |T| > ``t``) with ``df`` degrees of freedom."""
        return min(self._tail_function(t, df), 1.0)

    def compute_critical_value(self, alpha: float, df: float) -> float:
        """Find the value whose upper tail probability is ``alpha``."""
        bonferroni = -special.stdtrit(df, alpha / (2 * self._statistic_count))
        return float(brentq(lambda t: self._tail_function(t, df) - alpha, 0, 2 * bonferroni))


def _find_one_factor_loadings(correlation: FloatArray) -> FloatArray | None:
    """Return ``abs(a)`` such that ``correlation[i, j] = a[i] * a[j]``, or None."""
    off_diagonal = correlation - np.eye(len(correlation))
    if len(off_diagonal) < 3:
        loadings = np.sqrt(np.abs(off_diagonal).sum(axis=1))
        return loadings if loadings.max() < _MAX_LOADING else None
    first, second, third = (np.roll(np.arange(len(off_diagonal)), k) for k in range(3))
    with np.errstate(invalid="ignore", divide="ignore"):
        loadings = np.sqrt(
            off_diagonal[first, second] * off_diagonal[first, third] / off_diagonal[second, third]
        )
        signed_loadings = loadings * np.sign(correlation[0])
        errors = np.triu(np.outer(signed_loadings, signed_loadings) - off_diagonal, 1)
    is_one_factor = np.abs(errors).max() < _CORRELATION_TOLERANCE
    return loadings if is_one_factor and loadings.max() < _MAX_LOADING else None


def _build_one_factor_tail(loadings: FloatArray) -> Callable[[float, float], float]:
    """Build the tail function ``(t, df)`` for a one-factor correlation with ``loadings``.

    Conditional on the common normal factor, the numerators of the statistics are independent.
    """
    step = 0.1
    limits, factor_values = RANGE_GRID[:, None] / math.sqrt(2), np.arange(step / 2, 42, step)
    log_within = np.zeros((len(limits), len(factor_values)))
    for loading, count in zip(*np.unique(loadings.round(12), return_counts=True), strict=True):
        residual_sd = math.sqrt(1 - loading**2)
        exceedance = sum(
            special.ndtr((side * loading * factor_values - limits) / residual_sd)
            for side in (1, -1)
        )
        with np.errstate(divide="ignore"):
            log_within += count * np.log1p(-np.minimum(exceedance, 1.0))
    tails = (
        -np.expm1(log_within) @ np.exp(-(factor_values**2) / 2) * (step * math.sqrt(2 / math.pi))
    )
    tail = partial(
        studentize_tail, make_interp_spline(RANGE_GRID, np.log(tails), k=5), len(loadings) + 1
    )
    return lambda t, df: float(tail(np.array([[math.sqrt(2) * t]]), np.array([[df]]))[0])


def _build_spherical_tail(correlation: FloatArray) -> Callable[[float, float], float]:
    """Build the tail function ``(t, df)`` for an arbitrary ``correlation``.

    Each statistic is the projection of one spherical t vector on a unit axis. The maximum is the
    vector's norm times the cosine of its angle to the nearest axis. The norm follows from an F
    distribution, so only the angle needs numerical integration. Near an axis no other axis is
    closer, which keeps small probabilities accurate.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    nonzero_indices = np.flatnonzero(eigenvalues > _CORRELATION_TOLERANCE)[::-1]
    angles = (np.arange(_ANGLE_STEP_COUNT) + 0.5) * (np.pi / 2 / _ANGLE_STEP_COUNT)
    rank = len(nonzero_indices)
    mass = np.sin(angles) ** (rank - 2) * _count_paths_nearest_to_axis(
        eigenvectors[:, nonzero_indices] * np.sqrt(eigenvalues[nonzero_indices])
    )
    cosines, probabilities = np.cos(angles[mass > 0]), mass[mass > 0] / mass.sum()
    return lambda t, df: float(special.fdtrc(rank, df, (t / cosines) ** 2 / rank) @ probabilities)


def _count_paths_nearest_to_axis(axes: FloatArray) -> FloatArray:
    """Count, per angle step, the paths from each of ``axes`` that remain nearest to it."""
    axis_count, rank = axes.shape
    directions = _generate_sobol_directions(rank, _DIRECTION_BUDGET // axis_count**2)
    projections, squared_norms = axes @ directions.T, np.square(directions).sum(axis=1)
    exit_counts = np.zeros(_ANGLE_STEP_COUNT + 1)
    for axis_index, correlations in enumerate(axes @ axes.T):
        is_other = np.arange(axis_count) != axis_index
        rho = correlations[is_other, None]
        orthogonal_parts = projections[is_other] - rho * projections[axis_index]
        orthogonal_norms = np.sqrt(np.maximum(squared_norms - projections[axis_index] ** 2, 0))
        # The cotangent of the angle at which either end of another axis is equally near.
        positive_end, negative_end = orthogonal_parts / (1 - rho), orthogonal_parts / (1 + rho)
        # Each direction gives a path and its opposite.
        for near_end, far_end in ((positive_end, negative_end), (negative_end, positive_end)):
            cotangents = np.maximum(near_end.max(axis=0), -far_end.min(axis=0))
            exit_angles = np.arctan2(orthogonal_norms, cotangents) * (
                _ANGLE_STEP_COUNT / (np.pi / 2)
            )
            bins = exit_angles.astype(np.intp).clip(max=_ANGLE_STEP_COUNT - 1)
            exit_counts += np.bincount(bins, 1 - (exit_angles - bins), _ANGLE_STEP_COUNT + 1)
            exit_counts += np.bincount(bins + 1, exit_angles - bins, _ANGLE_STEP_COUNT + 1)
    path_counts: FloatArray = np.cumsum(exit_counts[::-1])[::-1][1:]
    return path_counts


def _generate_sobol_directions(rank: int, target_count: int) -> FloatArray:
    """Generate about ``target_count`` quasi-random normal vectors of dimension ``rank``."""
    power = int(np.log2(np.clip(target_count, _MIN_DIRECTIONS, _MAX_DIRECTIONS)))
    points = qmc.Sobol(rank, seed=0).random_base2(power)
    directions: FloatArray = special.ndtri(points + 2.0**-31)  # a point may be exactly zero
    return directions
