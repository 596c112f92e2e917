"""Least squares in overlapping windows of rows, by Cholesky factorization of their Gram matrices.

Columns are centered at a row that a whole run of windows shares (see `window_sums`). Windows that
are ill conditioned or rank deficient get another pass, with the rows of each run preconditioned by
its first window. The last axis of each stack of matrices indexes windows or runs.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from olsformula.array_types import BoolArray, FloatArray, IntArray
from olsformula.linalg.window_sums import (
    RowReader,
    Runs,
    split_into_tasks,
    sum_columns,
    sum_grams,
    to_indexer,
)
from olsformula.parallel import limit_blas_threads, map_parallel

# The factor by which rounding errors may grow, which leaves about 11 digits.
MAX_WINDOW_AMPLIFICATION = 4e4
_TASK_ENTRIES = 1_200_000  # of the Gram matrices in one task
_MIN_TASK_WINDOWS = 32
_MAX_TASK_WINDOWS = 16_000  # so that a row of the Gram matrices stays in cache
_MAX_PASSES = 5  # Each pass handles one more pattern of aliased columns in a run.
_MIN_SIGNAL_TO_ROUNDING_RATIO = 1e3
_SAFE_SQUARED_NORM_RANGE = (1e-200, 1e200)
_PIVOT_TOLERANCE = 1e-12  # relative to the squared norm; a smaller pivot has under 4 digits
_ALIAS_TOLERANCE = 1e-13  # of the norm of a column's residual, relative to its own norm
_NULL_VECTOR_TOLERANCE = 1e-9  # of a column's contribution to an aliased column, likewise


class WindowSolutions(NamedTuple):
    """The solutions of some windows. The first axis of each array indexes the windows."""

    window_indices: IntArray
    coefficients: FloatArray  # windows x columns; NaN where not estimable
    standard_errors: FloatArray  # the same shape
    rank: IntArray
    explained_norm: FloatArray
    residual_norm: FloatArray
    log_weight_sum: FloatArray


class RollingProblem(NamedTuple):
    """The rows of a regression in time order, and windows of them.

    The ``stops`` are nondecreasing, and no window is empty.
    """

    columns: FloatArray  # the unweighted [X y], transposed
    weights: FloatArray | None
    starts: IntArray
    stops: IntArray  # exclusive
    has_intercept: bool  # as the first column
    input_epsilon: float  # the largest relative rounding error of any column


class _Factors(NamedTuple):
    """The factorizations of the centered ``[X y]`` of some windows.

    In ``r_inverse``, the column for an aliased column of X is its null vector.
    """

    r_inverse: FloatArray  # columns x columns x windows
    qty: FloatArray  # columns x windows; the last entry is the residual norm
    squared_norms: FloatArray  # columns x windows
    is_aliased: BoolArray  # columns x windows
    variances: FloatArray  # the diagonal of the inverse Gram matrix of X, then 0 for y
    squared_scales: FloatArray  # the diagonal of the inverse Gram matrix of [X y]
    amplification: FloatArray  # of rounding errors, by window; infinite if the factors are invalid


def solve_windows(problem: RollingProblem) -> WindowSolutions:
    """Solve the windows of `problem` that keep about 11 digits, and omit the others."""
    count, column_count = len(problem.starts), len(problem.columns) - 1
    output = WindowSolutions(
        np.arange(count),
        np.empty((count, column_count)),
        np.empty((count, column_count)),
        np.empty(count, np.intp),
        np.empty(count),
        np.empty(count),
        np.zeros(count),
    )
    max_windows = _TASK_ENTRIES // len(problem.columns) ** 2
    max_windows = min(max(max_windows, _MIN_TASK_WINDOWS), _MAX_TASK_WINDOWS)
    is_solved, pending = np.zeros(count, bool), output.window_indices
    for pass_index in range(_MAX_PASSES):
        windows = to_indexer(pending)
        tasks = [
            (to_indexer(pending[to_indexer(indices)]), window_counts)
            for indices, window_counts in split_into_tasks(
                problem.starts[windows], problem.stops[windows], max_windows, len(problem.columns)
            )
        ]
        with limit_blas_threads(), np.errstate(all="ignore"):
            map_parallel(partial(_solve_task, problem, pass_index > 0, output, is_solved), tasks)
        previous_count, pending = len(pending), np.flatnonzero(~is_solved)
        # A window without residual degrees of freedom would be a poor preconditioner.
        pending = pending[problem.stops[pending] - problem.starts[pending] > column_count]
        if not len(pending) or (pass_index and len(pending) == previous_count):
            break
    if (is_deficient := output.rank < column_count).any():
        is_solved &= ~(is_deficient & _find_underflowing_windows(problem))
    return output if is_solved.all() else WindowSolutions._make(a[is_solved] for a in output)


def _find_underflowing_windows(problem: RollingProblem) -> BoolArray:
    """Return which windows have values so small that a column could appear to be constant."""
    limit, values = _SAFE_SQUARED_NORM_RANGE[0] ** 0.5, problem.columns
    rows = np.flatnonzero(((values < limit) & (values > -limit) & (values != 0)).any(axis=0))
    has_rows: BoolArray = rows.searchsorted(problem.starts) < rows.searchsorted(problem.stops)
    return has_rows


def _solve_task(
    problem: RollingProblem,
    should_precondition: bool,
    output: WindowSolutions,
    is_solved: BoolArray,
    task: tuple[IntArray | slice, IntArray],
) -> None:
    """Solve the windows of `task`, and write their entries of `output` and `is_solved`."""
    (windows, window_counts), weights = task, problem.weights
    runs = Runs(problem.starts[windows], problem.stops[windows], window_counts)
    centers: FloatArray = problem.columns[:, runs.stops[runs.first_indices] - 1]
    centers[0 if problem.has_intercept else slice(None)] = 0.0

    def read_rows(rows: IntArray) -> FloatArray:
        values: FloatArray = problem.columns.take(rows, axis=1, mode="clip")
        values -= centers[:, :, None]
        if weights is not None:
            values *= np.sqrt(weights.take(rows, mode="clip"))
        return values

    if should_precondition:
        factors = _factorize_preconditioned(runs, read_rows)
    else:
        factors = _factorize_grams(sum_grams(runs, read_rows))
    window_centers, row_counts = runs.repeat_by_window(centers), runs.stops - runs.starts
    is_accurate = _find_accurate_windows(factors, window_centers, problem.input_epsilon)
    _write_solutions(factors, window_centers, row_counts, problem.has_intercept, output, windows)
    is_solved[windows] = is_accurate & (row_counts > output.rank[windows])
    if weights is not None:
        output.log_weight_sum[windows] = sum_columns(
            runs, lambda rows: np.log(weights.take(rows, mode="clip"))[None]
        )[0]


def _factorize_grams(grams: FloatArray) -> _Factors:
    """Factorize the upper triangles in `grams` in place, which squares the condition number.

    The factors are valid only if every aliased column is zero.
    """
    r, squared_norms = grams, grams.diagonal().T.copy()
    is_aliased = np.empty(squared_norms.shape, bool)
    for k in range(len(r)):
        if k:
            r[k, k:] -= np.einsum("iw,ijw->jw", r[:k, k], r[:k, k:])
        if np.less_equal(r[k, k], _PIVOT_TOLERANCE * squared_norms[k], out=is_aliased[k]).any():
            r[k, k:] *= ~is_aliased[k]
            r[k, k] += is_aliased[k]
        r[k, k:] *= 1 / np.sqrt(r[k, k])
    qty = r[:, -1].copy()
    factors = _collect_factors(_invert_in_place(r), qty, squared_norms, is_aliased)
    factors.amplification[(is_aliased & (squared_norms != 0)).any(axis=0)] = np.inf
    return factors


def _factorize_preconditioned(runs: Runs, read_rows: RowReader) -> _Factors:
    """Factorize each window of `runs` in the orthonormal basis of its run's first window.

    As with QR, the error grows with the condition number of the columns, not with its square. A
    column that is aliased in the first window becomes its residual, which is tested in each window.
    """
    first = _factorize_grams(sum_grams(runs.select_first_windows(), read_rows))
    grams = sum_grams(
        runs, lambda rows: (first.r_inverse.T @ read_rows(rows).swapaxes(0, 1)).swapaxes(0, 1)
    )
    squared_residuals = grams.diagonal().T.copy()
    limits = np.where(first.is_aliased, _ALIAS_TOLERANCE**2 * first.squared_norms, -1.0)
    is_aliased = squared_residuals <= runs.repeat_by_window(limits)
    grams *= ~(is_aliased | is_aliased[:, None])
    inner = _factorize_grams(grams)
    r_inverse = np.einsum("ijw,jkw->ikw", runs.repeat_by_window(first.r_inverse), inner.r_inverse)
    r = _invert_in_place(r_inverse.copy())
    r *= ~is_aliased[:, None]
    squared_norms = np.einsum("ijw,ijw->jw", r, r)
    factors = _collect_factors(r_inverse, r[:, -1], squared_norms, is_aliased)
    is_negligible = is_aliased & (squared_residuals <= _ALIAS_TOLERANCE**2 * squared_norms)
    is_valid = (inner.is_aliased == is_negligible).all(axis=0)
    amplification = np.sqrt(factors.amplification) + inner.amplification
    return factors._replace(amplification=np.where(is_valid, amplification, np.inf))


def _collect_factors(
    r_inverse: FloatArray, qty: FloatArray, squared_norms: FloatArray, is_aliased: BoolArray
) -> _Factors:
    """Complete `_Factors`, with the largest variance inflation factor as the amplification."""
    basis = r_inverse * ~is_aliased if is_aliased.any() else r_inverse
    variances = np.einsum("ijw,ijw->iw", basis[:, :-1], basis[:, :-1])
    scales = basis[:, -1] ** 2
    scales += variances
    amplification = (squared_norms * scales).max(axis=0)
    return _Factors(r_inverse, qty, squared_norms, is_aliased, variances, scales, amplification)


def _invert_in_place(r: FloatArray) -> FloatArray:
    """Overwrite each upper triangular matrix in `r` with its inverse, and return `r`."""
    for k in reversed(range(len(r))):
        np.reciprocal(r[k, k], out=r[k, k])
        products = np.einsum("iw,ijw->jw", r[k, k + 1 :], r[k + 1 :, k + 1 :])
        np.multiply(products, -r[k, k], out=r[k, k + 1 :])
    return r


def _find_accurate_windows(factors: _Factors, centers: FloatArray, epsilon: float) -> BoolArray:
    """Return where `factors` are far from overflow, underflow and input rounding by `epsilon`."""
    squares, (min_square, max_square) = factors.squared_norms, _SAFE_SQUARED_NORM_RANGE
    ratios = centers**2  # becomes the squared ratio of each uncentered column to its residual
    ratios *= squares[0]
    ratios += squares
    ratios *= factors.squared_scales
    is_accurate: BoolArray = (
        (factors.amplification < MAX_WINDOW_AMPLIFICATION)
        & (ratios.max(axis=0) < (2 * _MIN_SIGNAL_TO_ROUNDING_RATIO * epsilon) ** -2)
        & (squares.max(axis=0) < max_square)
        & ((squares > min_square) | factors.is_aliased).all(axis=0)
        & ~factors.is_aliased[-1]
    )
    return is_accurate


def _write_solutions(
    factors: _Factors,
    centers: FloatArray,
    row_counts: IntArray,
    has_intercept: bool,
    output: WindowSolutions,
    windows: IntArray | slice,
) -> None:
    """Write the solutions for the uncentered columns to `windows` of `output`."""
    r_inverse, variances, residual_norm = factors.r_inverse, factors.variances[:-1], factors.qty[-1]
    coefficients = r_inverse[:-1, -1] * -residual_norm
    if has_intercept:
        intercept_row = r_inverse[0] - np.einsum("iw,ijw->jw", centers, r_inverse)
        intercept_row *= ~factors.is_aliased
        coefficients[0] = intercept_row[-1] * -residual_norm
        np.einsum("jw,jw->w", intercept_row[:-1], intercept_row[:-1], out=variances[0])
    output.rank[windows] = len(coefficients)
    if factors.is_aliased.any():
        output.rank[windows] -= factors.is_aliased[:-1].sum(axis=0)
        is_unidentified = _find_unidentified(factors, centers)
        coefficients[is_unidentified] = variances[is_unidentified] = np.nan
    variances *= residual_norm**2 / (row_counts - output.rank[windows])
    slopes = factors.qty[int(has_intercept) : -1]
    output.coefficients[windows] = coefficients.T
    output.standard_errors[windows] = np.sqrt(variances, out=variances).T
    output.explained_norm[windows] = np.sqrt(np.einsum("iw,iw->w", slopes, slopes))
    output.residual_norm[windows] = residual_norm


def _find_unidentified(factors: _Factors, centers: FloatArray) -> BoolArray:
    """Return which coefficients of the uncentered X have a nonzero entry in a null vector."""
    norms, is_unidentified = np.sqrt(factors.squared_norms[:-1]), factors.is_aliased[:-1].copy()
    for k in np.flatnonzero(is_unidentified.any(axis=1)):
        vector, limit = factors.r_inverse[:-1, k], _NULL_VECTOR_TOLERANCE * norms[k]
        is_nonzero = np.abs(vector) * norms > limit
        is_nonzero[k] = True
        terms = vector * is_nonzero * centers[:-1]
        shift = np.abs(terms.sum(axis=0)) - _ALIAS_TOLERANCE * np.abs(terms).sum(axis=0)
        is_nonzero[0] |= shift * norms[0] > limit
        is_unidentified |= is_nonzero & factors.is_aliased[k]
    return is_unidentified
