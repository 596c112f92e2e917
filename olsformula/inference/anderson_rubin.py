"""The Anderson-Rubin test and its confidence set, which stay valid with weak instruments."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from olsformula.array_types import FloatArray
from olsformula.estimation.estimates import FTest, check_alpha
from olsformula.estimation.instrument_tests import (
    AndersonRubinMoments,
    compute_anderson_rubin_moments,
    run_anderson_rubin_test,
)
from olsformula.estimation.result import FitResult
from olsformula.inference.instruments import list_endogenous_names
from olsformula.validation import make_argument_error

# The lower and upper bound of each interval.
type Intervals = list[tuple[float, float]]
_REAL_ROOT_TOLERANCE = 1e-6  # of the imaginary part, relative to the modulus


class AndersonRubinTest(NamedTuple):
    """The result of `LinearModel.test_anderson_rubin`.

    Attributes
    ----------
    statistic
        The F statistic of the instruments.
    df
        Its numerator and denominator degrees of freedom.
    pvalue
        A small one is evidence against the tested value.
    intervals
        The confidence set, as ``(lower, upper)`` pairs in increasing order. A limit may be
        infinite, and the list is empty if every value is rejected. None with several endogenous
        regressors.
    """

    statistic: float
    df: tuple[int, float]
    pvalue: float
    intervals: Intervals | None


def run_anderson_rubin(fit: FitResult, value: Any, alpha: float) -> AndersonRubinTest:
    """Test that the endogenous coefficients equal ``value``, and invert the test at ``alpha``."""
    check_alpha(alpha)
    values, intervals = _parse_values(value, list_endogenous_names(fit)), None
    if len(values) > 1:
        test = run_anderson_rubin_test(fit, values)
    else:
        moments = resolve_anderson_rubin_moments(fit)
        position = (values.item() - moments.center) / (moments.scale or math.nan)
        statistic = _compute_statistic(moments, position)
        test = FTest.from_statistic(statistic, moments.scores.shape[1], moments.df_denom)
        intervals = _invert_test(moments, alpha)
    return AndersonRubinTest(test.F, (test.df_num, test.df_denom), test.pvalue, intervals)


def resolve_anderson_rubin_moments(fit: FitResult) -> AndersonRubinMoments:
    """Compute the moments of ``fit``, or return those that it was saved with."""
    saved_moments = fit.saved_results and fit.saved_results.anderson_rubin_moments
    return saved_moments or compute_anderson_rubin_moments(fit)


def _parse_values(value: Any, names: list[str]) -> FloatArray:
    """Convert ``value``, a number, list or mapping, to one number for each of ``names``."""
    constraint = f"a finite number, or a list or dict with one for each of {names}"
    items = value
    if isinstance(value, Mapping | pd.Series):
        items = [value[name] for name in names] if set(value.keys()) == set(names) else None
    array = np.asarray(items, dtype=object)
    is_numeric = all(pd.api.types.is_any_real_numeric_dtype(type(v)) for v in array.flat)
    if not (is_numeric and array.shape in ((), (len(names),))):
        raise make_argument_error("value", constraint, value)
    values: FloatArray = np.broadcast_to(array, len(names)).astype(float)
    if not np.isfinite(values).all():
        raise make_argument_error("value", constraint, value)
    return values


def _compute_statistic(moments: AndersonRubinMoments, position: float) -> float:
    """Compute F at ``t = position``; NaN unless the covariance there is positive definite."""
    norm = math.hypot(1.0, position)  # F is homogeneous, so this only prevents overflow
    a, b = 1 / norm, position / norm
    scores = np.array([a, b]) @ moments.scores
    covariance = np.tensordot([a * a, a * b, b * b], moments.covariances, 1)
    if not (np.isfinite(covariance).all() and np.isfinite(scores).all()):
        return math.nan
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    if eigenvalues[0] <= 0:
        return math.nan
    return float(np.mean((scores @ eigenvectors) ** 2 / eigenvalues))


def _invert_test(moments: AndersonRubinMoments, alpha: float) -> Intervals:
    """Find the values that the test does not reject at level ``alpha``.

    With scores g, covariance M and the limit c of g' inv(M) g, the boundaries are the real roots of
    det(c M - g g'). That matrix is quadratic in t, so each 1 / t is an eigenvalue of its companion.
    """
    if math.isnan(_compute_statistic(moments, 0.0)):
        return [(math.nan, math.nan)]
    (constant, slope), count = moments.scores, moments.scores.shape[1]
    critical_f = special.fdtri(count, moments.df_denom, 1 - alpha)
    cross = np.outer(constant, slope)
    products = [np.outer(constant, constant), cross + cross.T, np.outer(slope, slope)]
    first, *others = count * critical_f * moments.covariances - np.array(products)
    companion = np.vstack([-np.linalg.solve(first, np.hstack(others)), np.eye(count, 2 * count)])
    eigenvalues = np.linalg.eigvals(companion)
    is_real = np.abs(eigenvalues.imag) < _REAL_ROOT_TOLERANCE * np.abs(eigenvalues)
    roots = np.unique(1 / eigenvalues[is_real].real).tolist()
    intervals: Intervals = []
    for lower, upper in pairwise([-math.inf, *roots, math.inf]):
        interior = math.tan((math.atan(lower) + math.atan(upper)) / 2)
        if not _compute_statistic(moments, interior) > critical_f:
            is_adjacent = intervals and intervals[-1][1] == lower
            intervals.append((intervals.pop()[0] if is_adjacent else lower, upper))
    center, scale = moments.center, moments.scale
    return [(center + scale * lower, center + scale * upper) for lower, upper in intervals]
