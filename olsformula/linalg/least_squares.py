"""Least squares coefficients from an R factor, with left-to-right detection of aliased columns.

Column j is ``sum(b_i * column_i)`` over the earlier columns, plus a remainder of norm
``|R[j, j]|``. Each of those columns has a rounding error of norm ``error_i``. Column j is aliased
when the remainder is at most ``error_j + sum(|b_i| * error_i)``, which rounding alone can explain.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from olsformula.array_types import BoolArray, FloatArray, IntArray
from olsformula.linalg.qr import compute_r_factor, compute_trapezoidal_r, update_r_factor
from olsformula.linalg.r_factor import RFactor
from olsformula.norms import compute_row_norms

EPS = float(np.finfo(float).eps)
# Relative error of float64 inputs, with a margin for arithmetic and for files written with 15
# digits.
FLOAT64_INPUT_EPSILON = 8 * EPS
# A remainder this many times the largest rounding error skips the aliasing test.
_INDEPENDENCE_MARGIN = 1e5
_WINDOW_COLUMNS = 128
_ESTIMABLE_MARGIN = 16
# A residual above this fraction of y's norm is never attributed to rounding in X.
_MAX_RELATIVE_ROUNDING_RESIDUAL = 1e-3


def find_independent_columns(
    r: FloatArray, rounding_error: FloatArray
) -> tuple[IntArray, FloatArray]:
    """Return the independent columns of ``r``, and the R factor of those and the response.

    The response is the last column. Each column of ``r`` has unit norm or is zero.
    """
    candidates, r = np.flatnonzero(r[:, :-1].any(axis=0)), r[r.any(axis=1)]
    # With few rows, columns are tested one window at a time, until the rank equals the row count.
    step = max(len(r), _WINDOW_COLUMNS)
    independent, r_factor = _filter_independent_columns(candidates[:step], r, rounding_error)
    for start in range(step, len(candidates), step):
        if len(independent) == len(r):
            break
        independent, r_factor = _filter_independent_columns(
            np.append(independent, candidates[start:][:step]), r, rounding_error
        )
    return independent, r_factor


def _filter_independent_columns(
    candidates: IntArray, r: FloatArray, rounding_error: FloatArray
) -> tuple[IntArray, FloatArray]:
    """Return the independent ``candidates``, and the R factor of those and the response."""
    r = compute_r_factor(r[:, np.append(candidates, -1)])
    rounding_error = rounding_error[candidates]
    threshold = max(np.max(rounding_error, initial=0.0) * _INDEPENDENCE_MARGIN, 1e-4)
    independent = []
    for start in range(0, len(candidates), _WINDOW_COLUMNS):
        stop = min(start + _WINDOW_COLUMNS, len(candidates))
        # Columns are eliminated within the window first, then from the rest of the matrix at once.
        rows, window_columns = r[start:stop, start:].copy(), []
        for j in range(start, stop):
            if abs(r[j, j]) > threshold or not _is_aliased(r, rounding_error, j):
                window_columns.append(j)
            else:
                _eliminate_column(r[:stop, :stop], j)
        if len(window_columns) < stop - start:
            _refactorize_window(r, rows, window_columns)
        independent += window_columns
    return candidates[independent], r[np.ix_([*independent, -1], [*independent, -1])]


def _is_aliased(r: FloatArray, rounding_error: FloatArray, j: int) -> bool:
    """Return whether ``rounding_error`` explains the remainder of column ``j`` of ``r``."""
    if j == 0 or abs(r[j, j]) <= rounding_error[j]:
        return bool(abs(r[j, j]) <= rounding_error[j])
    slopes, _ = lapack.dtrtrs(r[:, :j], r[:j, j], lda=len(r))
    return bool(abs(r[j, j]) <= rounding_error[j] + np.abs(slopes) @ rounding_error[:j])


def _eliminate_column(r: FloatArray, j: int) -> None:
    """Remove column ``j`` from ``r`` in place, merging its row into the trailing block."""
    row, trailing_block = r[j : j + 1, j + 1 :], r[j + 1 :, j + 1 :]
    if row.any():
        update_r_factor(trailing_block, row)
    r[j, j:] = 0.0
    r[j, j] = 1.0  # keeps R nonsingular, and gives this column a zero slope


def _refactorize_window(r: FloatArray, rows: FloatArray, independent: list[int]) -> None:
    """Refactorize a window's ``rows`` for the ``independent`` columns, and update ``r``.

    The remainder is merged into the rows below the window.
    """
    start = len(r) - rows.shape[1]
    stop, count = start + len(rows), len(independent)
    columns = np.array([*independent, *range(stop, len(r))])
    window_factor = compute_trapezoidal_r(rows[:, columns - start])
    r[start:stop, stop:] = 0.0
    r[np.ix_(columns[:count], columns)] = window_factor[:count]
    update_r_factor(r[stop:, stop:], window_factor[count:, count:])


@dataclass(frozen=True)
class LeastSquaresSolution:
    """The regression of the only response of an R factor on its regressors.

    Vectors have one entry per column of X, which is zero if that column is aliased.
    ``centered_coefficients`` and ``r_inverse`` apply to the centered columns, where large means
    cause no loss of precision.
    """

    r_factor: RFactor
    independent_columns: IntArray  # the columns that are not aliased
    centered_coefficients: FloatArray  # of the centered y on the centered X
    coefficients: FloatArray
    r_inverse: FloatArray  # columns x rank: sqrt(w) * centered X @ r_inverse is orthonormal
    # Row 0 of compute_coefficient_coordinates(), which is prone to cancellation.
    intercept_coordinates: FloatArray
    qty: FloatArray  # Q'y: the sequential contribution of each independent column
    residual_norm: float  # exactly zero if the residual is only rounding error
    rounding_error: FloatArray  # its norm, for each column of [X y]
    # Excludes the error of float32 inputs. Only this decides whether a fit is exact.
    float64_rounding_error: FloatArray
    sqrt_vif: FloatArray  # per independent column, its norm over its distance from the others
    # The summed norms of y and the fitted terms, divided by the residual norm.
    cancellation_ratio: float

    @property
    def rank(self) -> int:
        """The number of linearly independent columns."""
        return len(self.independent_columns)

    @cached_property
    def aliased(self) -> IntArray:
        """The indices of the linearly dependent columns."""
        return np.delete(np.arange(len(self.centered_coefficients)), self.independent_columns)

    def center_contrasts(self, contrasts: FloatArray) -> FloatArray:
        """Convert ``contrasts`` of shape (k, column_count) to apply to the centered columns."""
        return contrasts - contrasts[:, :1] * self.r_factor.regressor_centers

    def compute_coefficient_coordinates(self) -> FloatArray:
        """Compute ``center_contrasts(I) @ r_inverse``: the coefficients in terms of Q'y."""
        coordinates = self.r_inverse.copy(order="K")
        coordinates[:1] = self.intercept_coordinates
        return coordinates

    @cached_property
    def alias_coefficients(self) -> FloatArray:
        """The slopes of each centered aliased column, with shape (rank, aliased count)."""
        r, inverse = self.r_factor.r, self.r_inverse[self.independent_columns]
        independent_r, aliased_r = r[:, self.independent_columns], r[:, self.aliased]
        directions = (independent_r @ inverse).T
        # only earlier columns contribute
        is_earlier = self.independent_columns[:, None] < self.aliased
        slopes: FloatArray = inverse @ (is_earlier * (directions @ aliased_r))
        # A second pass corrects the error that ill-conditioning causes in the first.
        slopes += inverse @ (is_earlier * (directions @ (aliased_r - independent_r @ slopes)))
        return slopes

    @cached_property
    def alias_rounding_error(self) -> FloatArray:
        """The rounding error of each aliased column plus that of the columns it depends on."""
        independent_error = self.rounding_error[self.independent_columns]
        propagated_error = independent_error @ np.abs(self.alias_coefficients)
        error: FloatArray = self.rounding_error[self.aliased] + propagated_error
        return error

    def is_above_rounding_error(self, slopes: FloatArray, coordinates: FloatArray) -> BoolArray:
        """Return a mask of the alias ``slopes`` that exceed their rounding error.

        ``coordinates`` has one row per independent column.
        """
        return np.abs(slopes) > _ESTIMABLE_MARGIN * np.outer(
            compute_row_norms(coordinates), self.alias_rounding_error
        )

    @cached_property
    def null_probe(self) -> FloatArray:
        """A random null space vector, in units of its rounding error."""
        error, probe = self.alias_rounding_error, np.zeros(len(self.centered_coefficients))
        random_weights = np.random.default_rng(0).uniform(0.5, 1.0, len(error))
        probe[self.aliased] = random_weights / np.where(error > 0, error, EPS) / max(len(error), 1)
        probe[self.independent_columns] = -self.alias_coefficients @ probe[self.aliased]
        return probe

    def is_estimable(self, null_components: FloatArray, norms: FloatArray) -> BoolArray:
        """Return a mask of the estimable rows of a centered contrast matrix L.

        ``null_components`` is ``L @ null_probe``, and ``norms`` are the row norms of ``L @
        r_inverse``.
        """
        return np.abs(null_components) <= _ESTIMABLE_MARGIN * norms

    def solve_submodel(self, columns: Sequence[int]) -> LeastSquaresSolution:
        """Solve the regression on ``columns`` only."""
        response = self.r_factor.roles.responses.start
        r_factor, indices = self.r_factor.select_columns(columns, [response]), [*columns, response]
        return solve_with_rounding_error(
            r_factor, self.rounding_error[indices], self.float64_rounding_error[indices]
        )

    def compute_log_gvif(self, columns: Sequence[int], intercept: bool) -> float:
        """Compute the log generalized VIF of independent ``columns`` (Fox and Monette, 1992).

        With A the Gram matrix of the centered columns, the GVIF is ``det(A[g, g] @ inv(A)[g, g])``.
        """
        sides = self.r_factor.r[intercept:, columns].T, self.r_inverse[columns]
        return max(sum(map(_compute_log_gram_determinant, sides)), 0.0)


def _compute_log_gram_determinant(rows: FloatArray) -> float:
    """Compute ``log(det(rows @ rows.T))``."""
    norms = compute_row_norms(rows) if len(rows) == 1 else compute_r_factor(rows.T).diagonal()
    return 2 * float(np.log(np.abs(norms)).sum())


class ColumnErrors(NamedTuple):
    """The error that computing an R factor left in each of its columns."""

    error_norms: FloatArray
    input_norms: FloatArray  # of the weighted columns, before centering and absorption


def solve_least_squares(
    r_factor: RFactor,
    input_epsilon: FloatArray | float | None = None,
    errors: ColumnErrors | None = None,
) -> LeastSquaresSolution:
    """Solve the least squares problem that ``r_factor`` represents.

    ``input_epsilon`` is the relative error that float32 inputs add to each column of ``[X y]``.
    ``errors`` defaults to those of a Householder QR decomposition.
    """
    norms = compute_row_norms(r_factor.r.T)
    rounding_errors = estimate_rounding_errors(r_factor, norms, input_epsilon, errors)
    return solve_with_rounding_error(r_factor, *rounding_errors, norms)


def estimate_rounding_errors(
    r_factor: RFactor,
    norms: FloatArray,
    input_epsilon: FloatArray | float | None,
    errors: ColumnErrors | None,
) -> tuple[FloatArray, FloatArray | None]:
    """Estimate the rounding error of columns with these ``norms``: in all, and in float64 alone.

    The second is None if it equals the first. `solve_least_squares` describes the parameters.
    """
    error_norms, input_norms = errors or (
        EPS * (16 + math.sqrt(r_factor.row_count)) * norms,
        norms + np.abs(r_factor.column_centers * r_factor.r.item(0)),
    )
    rounding_error = error_norms + FLOAT64_INPUT_EPSILON * input_norms
    if input_epsilon is None:
        return rounding_error, None
    return rounding_error + input_epsilon * input_norms, rounding_error


def solve_with_rounding_error(
    r_factor: RFactor,
    rounding_error: FloatArray,
    float64_rounding_error: FloatArray | None = None,
    norms: FloatArray | None = None,
) -> LeastSquaresSolution:
    """Solve ``r_factor`` of ``[X y]``, given the norm of each column's ``rounding_error``."""
    column_count = r_factor.roles.regressor_count
    assert len(rounding_error) == column_count + 1, "needs one response and no instruments"
    norms = compute_row_norms(r_factor.r.T) if norms is None else norms
    scale: FloatArray = norms if all(norms.tolist()) else np.where(norms, norms, 1.0)
    r: FloatArray = r_factor.r / scale  # unit columns prevent overflow
    relative_error = rounding_error / scale
    if float64_rounding_error is None:
        float64_rounding_error, float64_error = rounding_error, relative_error
    else:
        float64_error = float64_rounding_error / scale
    independent: IntArray = np.arange(column_count)
    inverse = _invert_r_factor(r[:-1, :-1]) if len(r) > column_count else None
    if inverse is None or not all(
        error < 1 for error in relative_error[:-1].dot(np.abs(inverse)).tolist()
    ):
        independent, r = find_independent_columns(r, relative_error)
        scale, float64_error = scale[[*independent, -1]], float64_error[[*independent, -1]]
        inverse = _invert_r_factor(r[:-1, :-1])
        assert inverse is not None

    slopes = lapack.dtrtrs(r[:-1, :-1], r[:-1, -1])[0] if len(independent) else np.empty(0)
    magnitudes, residual, response_scale = np.abs(slopes), abs(r.item(-1)), scale.item(-1)
    if residual <= float64_error.item(-1) + min(
        magnitudes.dot(float64_error[:-1]), _MAX_RELATIVE_ROUNDING_RESIDUAL
    ):
        residual = 0.0
    centered: FloatArray = slopes * response_scale / scale[:-1]
    r_inverse: FloatArray = inverse / scale[:-1, None]
    if len(independent) < column_count:
        centered = _scatter_to_all_columns(centered, independent, column_count)
        r_inverse = _scatter_to_all_columns(r_inverse, independent, column_count)
    coefficients, intercept_coordinates = centered.copy(), centered
    if column_count:
        centers = r_factor.column_centers
        intercept_coordinates = r_inverse[0] - centers[:-1].dot(r_inverse)
        coefficients[0] += centers.item(-1) - centers[:-1].dot(centered)
    return LeastSquaresSolution(
        r_factor=r_factor,
        independent_columns=independent,
        centered_coefficients=centered,
        coefficients=coefficients,
        r_inverse=r_inverse,
        intercept_coordinates=intercept_coordinates,
        qty=r[:-1, -1] * response_scale,
        residual_norm=residual * response_scale,
        rounding_error=rounding_error,
        sqrt_vif=compute_row_norms(inverse),
        cancellation_ratio=(1 + sum(magnitudes.tolist())) / residual if residual else 0.0,
        float64_rounding_error=float64_rounding_error,
    )


def _invert_r_factor(r: FloatArray) -> FloatArray | None:
    """Invert triangular ``r`` with unit columns; return None if numerically singular."""
    if not r.size:
        return r
    if min(map(abs, r.diagonal().tolist())) < EPS:
        return None
    inverse: FloatArray = lapack.dtrtri(r)[0]
    return inverse


def _scatter_to_all_columns(
    values: FloatArray, independent_columns: IntArray, column_count: int
) -> FloatArray:
    """Scatter ``values`` to the rows ``independent_columns`` of an array of zeros."""
    result = np.zeros((column_count, *values.shape[1:]))
    result[independent_columns] = values
    return result
