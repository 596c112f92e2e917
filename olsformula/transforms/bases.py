"""Polynomial bases, R's B-splines and natural splines, and patsy's cubic regression splines."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce, wraps
from typing import Any

import numpy as np
lazy from scipy.interpolate import BSpline, CubicSpline

from olsformula.array_types import FloatArray
from olsformula.data.columns import Basis, is_per_row
from olsformula.exceptions import DataError, FormulaError, format_list
from olsformula.formula.terms import MAX_COLUMNS
from olsformula.transforms.operators import apply_binary
from olsformula.transforms.registry import (
    builtin,
    make_call_error,
    to_boolean,
    to_column,
    to_floats,
    to_integer,
)
from olsformula.transforms.state import (
    QuadratureCompressor,
    StateFitter,
    WeightedSample,
    compress_to_unique,
    compute_recurrence,
)
from olsformula.transforms.statistics import fit_range, mean

_MAX_POLY_DEGREE = 100
_MAX_SPLINE_DEGREE = 30
# (x, derivative order) -> array of shape (column_count, len(x))
type SplineEvaluator = Callable[[FloatArray, int], FloatArray]
SPLINE_BUILDERS: dict[str, Callable[..., SplineEvaluator]] = {}


@builtin("poly", "polym")
def poly(
    fit_state: StateFitter, *values: Any, degree: Any = 1, raw: Any = False, x: Any = None
) -> Basis:
    """Build the orthogonal (or ``raw``) polynomial basis up to the total ``degree``."""
    columns, degree = parse_poly_arguments(values if x is None else (x, *values), degree)
    if to_boolean(raw, "raw"):
        bases = [[apply_binary("^", c, k + 1.0) for k in range(degree)] for c in columns]
    else:
        bases = [_evaluate_orthogonal(c, *_fit_recurrence(fit_state, c, degree)) for c in columns]
    products = [_multiply_bases(bases, powers) for powers in _iter_exponents(bases)]
    return Basis.from_columns(np.array(products))


def parse_poly_arguments(values: tuple[Any, ...], degree: Any) -> tuple[list[FloatArray], int]:
    """Return the columns in ``values`` and the degree. A trailing constant is the degree."""
    if len(values) > 1 and not is_per_row(values[-1]):
        values, degree = values[:-1], values[-1]
    if not values:
        raise FormulaError("poly() needs a column.")
    degree = to_integer(degree, "degree", 1, _MAX_POLY_DEGREE)
    columns = [c for v in values for c in (v.columns if isinstance(v, Basis) else [to_column(v)])]
    if math.comb(len(columns) + degree, degree) > MAX_COLUMNS:
        raise FormulaError(
            f"`degree` {degree} in {len(columns)} variables exceeds {MAX_COLUMNS:,} columns."
        )
    return columns, degree


def _multiply_bases(bases: Sequence[Sequence[FloatArray]], powers: tuple[int, ...]) -> FloatArray:
    """Multiply the polynomials of degrees ``powers``, one from each variable's basis."""
    return reduce(np.multiply, (basis[k - 1] for basis, k in zip(bases, powers, strict=True) if k))


def _iter_exponents(bases: Sequence[Sequence[FloatArray]]) -> Iterator[tuple[int, ...]]:
    """Iterate over the exponent tuples of the non-constant columns of ``poly``."""
    return filter(any, _iter_bounded_tuples(len(bases), len(bases[0])))


def compute_poly_slopes(
    fit_state: StateFitter,
    columns: Sequence[FloatArray],
    slopes: Sequence[FloatArray],
    degree: int,
    raw: bool,
) -> FloatArray:
    """Differentiate ``poly`` given the derivatives ``slopes`` of its input ``columns``.

    The result has shape (basis_column_count, row_count).
    """
    bases, derivatives = [], []
    for x, slope in zip(columns, slopes, strict=True):
        if raw:
            bases.append([x ** (k + 1) for k in range(degree)])
            derivatives.append([(k + 1) * x**k * slope for k in range(degree)])
        else:
            centers, norms = _fit_recurrence(fit_state, x, degree)
            bases.append(_evaluate_orthogonal(x, centers, norms))
            # The derivatives satisfy the same recurrence, with p[k] added at step k.
            addends = [1 / norms[0], *bases[-1]]
            terms = _evaluate_recurrence(x, centers, norms, 0.0, addends)
            derivatives.append([slope * term for term in terms])
    result = np.zeros((sum(1 for _ in _iter_exponents(bases)), len(columns[0])))
    for row, powers in zip(result, _iter_exponents(bases), strict=True):
        for k in np.flatnonzero(powers):
            row += _multiply_bases([*bases[:k], derivatives[k], *bases[k + 1 :]], powers)
    return result


def _iter_bounded_tuples(length: int, max_sum: int) -> Iterator[tuple[int, ...]]:
    """Yield the tuples of ``length`` nonnegative integers that sum to at most ``max_sum``.

    The first element varies fastest.
    """
    if not length:
        yield ()
        return
    for last in range(max_sum + 1):
        for prefix in _iter_bounded_tuples(length - 1, max_sum - last):
            yield (*prefix, last)


def _fit_recurrence(
    fit_state: StateFitter, x: FloatArray, degree: int
) -> tuple[Sequence[float], ...]:
    """Fit or recall the three-term recurrence of ``x``, as ``(centers, norms)``."""

    def compute_state(sample: WeightedSample) -> tuple[tuple[float, ...], tuple[float, ...]]:
        centers, norms = compute_recurrence(sample, degree)
        if len(norms) <= degree:
            raise DataError(f"Degree {degree} needs more than {len(norms)} distinct values.")
        return tuple(centers), tuple(norms)

    return fit_state(x, compute_state, QuadratureCompressor(degree))


def _evaluate_orthogonal(
    x: FloatArray, centers: Sequence[float], norms: Sequence[float]
) -> list[FloatArray]:
    """Evaluate the orthonormal polynomials of degree 1 and higher at ``x``."""
    return _evaluate_recurrence(x, centers, norms, 1 / norms[0])


def _evaluate_recurrence(
    x: FloatArray,
    centers: Sequence[float],
    norms: Sequence[float],
    start: float,
    addends: Sequence[Any] = (),
) -> list[FloatArray]:
    """Run the three-term recurrence from ``start``, adding ``addends[k]`` at step ``k``."""
    terms: list[Any] = [0.0, start]
    for k in range(len(norms) - 1):
        next_term = (x - centers[k]) * terms[-1] - norms[k] * terms[-2]
        terms.append((next_term + addends[k] if addends else next_term) / norms[k + 1])
    return terms[2:]


def _register_spline(build: Callable[..., SplineEvaluator]) -> Callable[..., SplineEvaluator]:
    """Register ``build`` as a formula function, and in `SPLINE_BUILDERS` for derivatives."""

    @wraps(build)
    def evaluate_basis(fit_state: StateFitter, x: Any, **options: Any) -> Basis:
        return Basis.from_columns(build(fit_state, x, **options)(to_column(x), 0))

    builtin(build.__name__)(evaluate_basis)
    SPLINE_BUILDERS[build.__name__] = build
    return build


@_register_spline
def bs(
    fit_state: StateFitter,
    x: Any,
    df: Any = None,
    knots: Any = None,
    degree: Any = 3,
    intercept: Any = False,
    boundary_knots: Any = None,
    *,
    include_intercept: Any = False,
    lower_bound: Any = None,
    upper_bound: Any = None,
) -> SplineEvaluator:
    """Build R's B-spline basis. The outer polynomials extend beyond the boundary knots."""
    degree = to_integer(degree, "degree", 1, _MAX_SPLINE_DEGREE)
    has_intercept = to_boolean(intercept, "intercept")
    first_column = 0 if has_intercept or to_boolean(include_intercept, "include_intercept") else 1
    bounds = (lower_bound, upper_bound) if boundary_knots is None else boundary_knots
    min_df = degree + 1 - first_column
    spline = _build_b_splines(fit_state, to_column(x), df, min_df, knots, bounds, degree)
    return lambda points, order: spline(points, order).T[first_column:]


@_register_spline
def ns(
    fit_state: StateFitter,
    x: Any,
    df: Any = None,
    knots: Any = None,
    intercept: Any = False,
    boundary_knots: Any = (None, None),
) -> SplineEvaluator:
    """Build R's natural cubic spline basis, which is linear at and beyond the boundary."""
    values, first_column = to_column(x), 0 if to_boolean(intercept, "intercept") else 1
    spline = _build_b_splines(fit_state, values, df, 2 - first_column, knots, boundary_knots, 3)
    bounds = spline.t[[0, -1]]
    null_space = _compute_null_space(spline(bounds, nu=2)[:, first_column:])
    spline.c = spline.c[:, first_column:] @ null_space.T
    return partial(_extrapolate_linearly, spline, *bounds)


def _extrapolate_linearly(
    spline: Any, low: float, high: float, x: FloatArray, order: int
) -> FloatArray:
    """Evaluate ``spline`` at ``x``, extrapolating linearly outside ``[low, high]``.

    ``order`` is the derivative order. The result has shape (column_count, len(x)).
    """
    clipped = np.clip(x, low, high)
    basis: FloatArray = spline(clipped, order)
    if not order:
        outside = np.flatnonzero((x < low) | (x > high))
        basis[outside] += spline(clipped[outside], 1) * (x[outside] - clipped[outside])[:, None]
    return basis.T


def _build_b_splines(
    fit_state: StateFitter,
    x: FloatArray,
    df: Any,
    min_df: int,
    knots: Any,
    bounds: Any,
    degree: int,
) -> Any:
    """Build a SciPy ``BSpline`` that evaluates all basis functions at once.

    ``min_df`` is the value of ``df`` that gives no interior knots.
    """
    low, high = _resolve_boundary_knots(fit_state, x, bounds)
    if knots is not None:
        interior = sorted(to_floats(knots, "knots"))
    elif df is None or to_integer(df, "df", min_df) == min_df:
        interior = []
    else:
        interior = _fit_quantile_knots(fit_state, x, int(df) - min_df, low, high)
    if interior and not low < interior[0] <= interior[-1] < high:
        raise DataError(
            f"`knots` must lie between the boundary knots, {low:g} and {high:g}; "
            f"got {format_list(interior)}."
        )
    all_knots = [low] * (degree + 1) + interior + [high] * (degree + 1)
    return BSpline(all_knots, np.eye(len(interior) + degree + 1), degree)


def _resolve_boundary_knots(
    fit_state: StateFitter, x: FloatArray, bounds: Any
) -> tuple[float, float]:
    """Validate the boundary knots ``bounds``, filling each None from the fitted range."""
    if not (isinstance(bounds, tuple) and len(bounds) == 2):
        raise make_call_error("Boundary.knots", "two numbers", bounds)
    if any(bound is None for bound in bounds):
        data_range = fit_range(fit_state, x)
        bounds = tuple(data_range[k] if bounds[k] is None else bounds[k] for k in (0, 1))
    low, high = sorted(to_floats(bounds, "Boundary.knots"))
    if not 0 < high - low < np.inf:
        raise DataError(f"A spline needs a range of values, not {low:g} to {high:g}.")
    return low, high


def _fit_quantile_knots(
    fit_state: StateFitter, x: FloatArray, count: int, low: float, high: float
) -> list[float]:
    """Fit ``count`` knots at equally spaced quantiles of ``x`` within ``[low, high]``."""
    probabilities = np.linspace(0, 1, count + 2)[1:-1]
    bounded_x = np.where((low <= x) & (x <= high), x, np.nan)
    statistic = partial(WeightedSample.compute_quantiles, probabilities=probabilities)
    knots = np.array(fit_state(bounded_x, statistic, compress_to_unique))
    # As in R, a knot on the boundary moves 1/8 of the distance to the nearest other knot.
    if (above := knots[knots > low]).size:
        knots[knots == low] += (above.min() - low) / 8
    if (below := knots[knots < high]).size:
        knots[knots == high] -= (high - below.max()) / 8
    return list(knots.tolist())


@_register_spline
def cr(
    fit_state: StateFitter,
    x: Any,
    df: Any = None,
    knots: Any = None,
    lower_bound: Any = None,
    upper_bound: Any = None,
    constraints: Any = None,
) -> SplineEvaluator:
    """Build patsy's cubic regression spline basis.

    Each column is the natural cubic spline that is 1 at its own knot and 0 at the other knots.
    """
    values, is_centered = to_column(x), isinstance(constraints, str) and constraints == "center"
    if not (is_centered or constraints is None):
        raise make_call_error("constraints", '"center" or None', constraints)
    low, high = _resolve_boundary_knots(fit_state, values, (lower_bound, upper_bound))
    if knots is None:
        probabilities = np.linspace(0, 1, to_integer(df, "df", 2 - is_centered) + is_centered)[1:-1]
        knots = fit_state(
            np.where((low <= values) & (values <= high), values, np.nan),
            lambda s: WeightedSample(np.unique(s.values)).compute_quantiles(probabilities),
            compress_to_unique,
        )
    all_knots = np.unique([low, *to_floats(knots, "knots"), high])
    if (all_knots[0], all_knots[-1]) != (low, high):
        raise DataError(f"`knots` must lie between the bounds, {low:g} and {high:g}; got {knots}.")
    spline = CubicSpline(all_knots, np.eye(len(all_knots)), bc_type="natural")
    evaluate = partial(_extrapolate_linearly, spline, low, high)
    if not is_centered:
        return evaluate
    column_means = [mean(fit_state, column) for column in evaluate(values, 0)]
    rotation = _compute_null_space(np.array([column_means]))
    return lambda points, order: rotation @ evaluate(points, order)


def _compute_null_space(constraints: FloatArray) -> FloatArray:
    """Return orthonormal rows orthogonal to ``constraints``, rotated as in R and patsy."""
    return np.linalg.qr(constraints.T, mode="complete")[0].T[len(constraints) :]
