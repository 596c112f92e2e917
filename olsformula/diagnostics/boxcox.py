"""Maximum likelihood power transformation of the response (Box and Cox, 1964)."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.polynomial import Chebyshev
from scipy import special

from olsformula.array_types import FloatArray
from olsformula.design.model_frame import ModelFrame
from olsformula.diagnostics.residuals import get_response_values
from olsformula.estimation.estimates import check_alpha
from olsformula.estimation.result import FitResult
from olsformula.exceptions import DataError, describe_rows, emit_warning
from olsformula.validation import make_argument_error

_DEFAULT_POWERS = np.arange(-20, 21) / 10
# The SSR is smooth in the power, so over one grid step this degree is exact to rounding.
_MIN_CHEBYSHEV_DEGREE = 9
_MAX_BATCH_ENTRIES = 16_000_000


@dataclass(frozen=True, eq=False)
class BoxCox:
    """The best power of the response: 1 is no change, 0.5 the square root, 0 the logarithm.

    Attributes
    ----------
    lmbda
        The power with the highest likelihood.
    lower, upper
        Its likelihood-ratio interval. A limit beyond the powers tried is NaN.
    profile
        The log-likelihood at each power tried, up to a constant.
    llf
        The same at the best power.
    """

    lmbda: float
    lower: float
    upper: float
    profile: pd.Series = field(repr=False)
    llf: float = field(repr=False)


def estimate_boxcox(fit: FitResult, powers: Any, alpha: float) -> BoxCox:
    """Profile the likelihood over `powers`, with a ``1 - alpha`` interval for the best."""
    check_alpha(alpha)
    grid = _DEFAULT_POWERS if powers is None else _parse_powers(powers)
    likelihood = _ProfileLikelihood(fit, fit.require_frame())
    ssr = likelihood.compute_ssr(grid)
    best_power, min_ssr = likelihood.find_best_power(grid, ssr)
    if best_power in (grid[0], grid[-1]):
        emit_warning(
            f"The best power, {best_power:g}, is at the end of the range of `powers`, "
            f"{grid[0]:g} to {grid[-1]:g}. Pass a wider range."
        )
    ssr_limit = min_ssr * math.exp(special.chdtri(1, alpha) / fit.counts.nobs)
    rejected_powers = grid[ssr > ssr_limit]
    lower_powers = rejected_powers[rejected_powers < best_power]
    upper_powers = rejected_powers[rejected_powers > best_power]
    lower = upper = math.nan
    if len(lower_powers):
        lower = likelihood.solve_for_ssr(
            ssr_limit, lower_powers[-1], min(best_power, grid[grid > lower_powers[-1]][0])
        )
    if len(upper_powers):
        upper = likelihood.solve_for_ssr(
            ssr_limit, max(best_power, grid[grid < upper_powers[0]][-1]), upper_powers[0]
        )
    with np.errstate(divide="ignore"):
        *llfs, max_llf = -fit.counts.nobs / 2 * np.log([*ssr, min_ssr])
    profile = pd.Series(llfs, pd.Index(grid, name="lmbda"), name="llf")
    return BoxCox(best_power, lower, upper, profile, float(max_llf))


def get_unsupported_reason(fit: FitResult, frame: ModelFrame) -> str | None:
    """Return the reason why `fit` has no Box-Cox profile, or None if it has one."""
    if frame.offset is not None:
        return "it has an offset, which is on the scale of the response. Make that a predictor"
    if (is_nonpositive := get_response_values(frame) <= 0).any():
        rows = describe_rows(frame.index, is_nonpositive)
        return f"the response is not positive in {rows}. Add a constant"
    if not fit.residual_norm:
        return "it fits exactly without a transformation"
    if not fit.has_constant_in_span(frame):
        return "without an intercept, the best power depends on the response's units. Add one"
    return None


def _parse_powers(powers: Any) -> FloatArray:
    """Validate `powers`, and return them sorted and unique."""
    try:
        grid: FloatArray = np.unique(np.asarray(powers, dtype=float))
    except TypeError, ValueError:
        grid = np.empty(0)
    if len(grid) < 2 or not np.isfinite(grid).all():
        raise make_argument_error(
            "powers",
            "two or more numbers, finite and distinct",
            powers,
            "Try np.linspace(-3, 3, 61).",
        )
    return grid


class _ProfileLikelihood:
    """The Box-Cox profile likelihood, as a residual sum of squares (SSR) by power.

    With the response scaled to a geometric mean of 1, minimizing the SSR maximizes the likelihood.
    """

    def __init__(self, fit: FitResult, frame: ModelFrame) -> None:
        if reason := get_unsupported_reason(fit, frame):
            raise DataError(f"boxcox() cannot transform this model: {reason}.")
        self.fit, self.frame = fit, frame
        logs = np.log(get_response_values(frame))
        self.centered_logs = logs - frame.sum_observations(logs) / frame.nobs

    def compute_ssr(self, powers: FloatArray) -> FloatArray:
        """Return the SSR at each of `powers`, in batches that bound the memory used."""
        batch_size = max(_MAX_BATCH_ENTRIES // len(self.centered_logs), 1)
        batches = (powers[k : k + batch_size] for k in range(0, len(powers), batch_size))
        return np.concatenate([self._compute_batch_ssr(batch) for batch in batches])

    def _compute_batch_ssr(self, powers: FloatArray) -> FloatArray:
        """Compute the residual sum of squares of the Box-Cox response at each of ``powers``."""
        with np.errstate(over="ignore", invalid="ignore"):
            columns = [
                np.expm1(p * self.centered_logs) / p if p else self.centered_logs for p in powers
            ]
            residuals = self.fit.residualize_columns(self.frame, columns, 0.0)
            ssr: FloatArray = (residuals**2).sum(axis=0)
        if not np.isfinite(ssr).all():
            raise DataError(
                f"`powers` from {powers.min():g} to {powers.max():g} make the response overflow. "
                "Pass powers closer to zero."
            )
        return ssr

    def find_best_power(self, grid: FloatArray, ssr: FloatArray) -> tuple[float, float]:
        """Return the power that minimizes the SSR, and that SSR, given `ssr` on `grid`."""
        k = int(ssr.argmin())
        start, stop = grid[max(k - 1, 0)], grid[min(k + 1, len(grid) - 1)]
        interpolant = self._interpolate_ssr(start, stop)
        candidates = np.clip([start, stop, *interpolant.deriv().roots().real], start, stop)
        best_power = candidates[interpolant(candidates).argmin()]
        return float(best_power), max(float(interpolant(best_power)), 0.0)

    def solve_for_ssr(self, target_ssr: float, start: float, stop: float) -> float:
        """Return the power between `start` and `stop` at which the SSR is `target_ssr`."""
        interpolant = self._interpolate_ssr(start, stop) - target_ssr
        candidates = np.clip(interpolant.roots().real, start, stop)
        return float(candidates[np.abs(interpolant(candidates)).argmin()])

    def _interpolate_ssr(self, start: float, stop: float) -> Chebyshev:
        """Interpolate the SSR from `start` to `stop`. Ten powers cost about as much as one."""
        degree = _MIN_CHEBYSHEV_DEGREE + min(
            math.ceil(2 * (stop - start) * np.abs(self.centered_logs).max()), 100
        )
        return Chebyshev.interpolate(self.compute_ssr, degree, [start, stop])
