"""Cross-validation residuals, computed without refitting each training set from its rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from olsformula.array_types import BoolArray, FloatArray, IntArray
from olsformula.linalg.least_squares import LeastSquaresSolution, solve_with_rounding_error
from olsformula.linalg.model_matrix import ModelMatrix, choose_block_size
from olsformula.linalg.projection import iter_q_blocks, make_row_reader
from olsformula.linalg.r_factor import RFactor
from olsformula.parallel import map_parallel, split_rows

_MAX_FOLDS_ALWAYS_FACTORIZED = 20
# In rows. Up to this size, a fold's hat matrix block is cheaper than its R factor.
_MAX_SMALL_FOLD_SIZE = 32
# Per fold and segment, so that merging is a small fraction of the work.
_MIN_FOLD_ROWS_PER_COLUMN = 200


def compute_holdout_residuals(
    matrix: ModelMatrix, solution: LeastSquaresSolution, folds: IntArray, tolerance: float
) -> FloatArray:
    """Compute each row's weighted residual from the fit to the other folds.

    ``matrix`` is ``[X y]``, and ``folds`` holds consecutive zero-based fold codes. A leverage
    within ``tolerance`` of 1 counts as 1. Rows that the other folds cannot predict are NaN.
    """
    fold_sizes = np.bincount(folds)
    is_large = (fold_sizes > _MAX_SMALL_FOLD_SIZE) | (
        len(fold_sizes) <= _MAX_FOLDS_ALWAYS_FACTORIZED
    )
    residuals: FloatArray = np.empty(matrix.row_count)
    if is_large.any():
        # Small folds are merged into one, which serves as training data for the large folds.
        merged_folds = np.where(is_large, np.cumsum(is_large) - 1, is_large.sum())
        residuals = _hold_out_by_r_factors(matrix, solution, merged_folds[folds])
    if not is_large.all():
        order, starts = np.argsort(folds, kind="stable"), np.cumsum(fold_sizes) - fold_sizes
        for size in np.unique(fold_sizes[~is_large]):
            rows = order[starts[fold_sizes == size, None] + np.arange(size)]
            residuals[rows] = _hold_out_by_hat_blocks(matrix, solution, rows, tolerance)
    return residuals


def compute_split_residuals(
    matrix: ModelMatrix, solution: LeastSquaresSolution, splits: Iterable[tuple[IntArray, IntArray]]
) -> FloatArray:
    """Concatenate the weighted residuals of each pair of training and test rows in ``splits``.

    Training rows that extend those of the previous split are merged into its R factor.
    """
    residuals, r_factor = [], None
    previous_rows: IntArray = np.empty(0, np.intp)
    for training_rows, test_rows in splits:
        head, new_rows = np.split(training_rows, [len(previous_rows)])
        if r_factor and len(new_rows) and np.array_equal(head, previous_rows):
            r_factor = r_factor.merge(RFactor.from_matrix(matrix.take_rows(new_rows)))
        else:
            r_factor = RFactor.from_matrix(matrix.take_rows(training_rows))
        if r_factor.exceeds_cholesky_bound:
            matrix = replace(matrix, requires_householder=True)
            r_factor = RFactor.from_matrix(matrix.take_rows(training_rows))
        training_solution = solve_with_rounding_error(r_factor, solution.rounding_error)
        previous_rows, test_matrix = training_rows, matrix.take_rows(test_rows)
        residuals.append(test_matrix.matvec(np.append(-training_solution.centered_coefficients, 1)))
        if training_solution.rank < solution.rank:
            residuals[-1][~_find_estimable_rows(test_matrix, training_solution)] = np.nan
    return np.concatenate(residuals)


def _hold_out_by_r_factors(
    matrix: ModelMatrix, solution: LeastSquaresSolution, folds: IntArray
) -> FloatArray:
    """Compute holdout residuals by merging the R factors of the training folds."""
    fold_count = int(folds.max()) + 1
    compact_folds = folds.astype(np.min_scalar_type(fold_count))  # enables NumPy's radix sort

    def split_by_fold(segment: slice) -> list[IntArray]:
        ends = np.bincount(folds[segment], minlength=fold_count).cumsum()
        return np.split(
            segment.start + np.argsort(compact_folds[segment], kind="stable"), ends[:-1]
        )

    # All folds of a segment are read together, while its rows are in the CPU cache.
    min_rows = fold_count * _MIN_FOLD_ROWS_PER_COLUMN * matrix.column_count
    partitions = map_parallel(
        split_by_fold, split_rows(matrix.row_count, matrix.column_count, min_rows)
    )
    partial_factors = map_parallel(
        lambda partition: [
            RFactor.from_matrix(matrix.take_rows(rows)) if len(rows) else None for rows in partition
        ],
        partitions,
    )
    fold_factors = [
        reduce(RFactor.merge, filter(None, fold)) for fold in zip(*partial_factors, strict=True)
    ]

    vectors, inestimable_rows = [], []
    for fold, training_factor in enumerate(_iter_training_factors(fold_factors)):
        if training_factor.exceeds_cholesky_bound:
            householder_matrix = replace(matrix, requires_householder=True)
            return _hold_out_by_r_factors(householder_matrix, solution, folds)
        training_solution = solve_with_rounding_error(training_factor, solution.rounding_error)
        vectors.append(np.append(-training_solution.centered_coefficients, 1.0))
        if training_solution.rank < solution.rank:
            rows = np.concatenate([partition[fold] for partition in partitions])
            inestimable_rows.append(
                rows[~_find_estimable_rows(matrix.take_rows(rows), training_solution)]
            )

    residuals, fold_vectors = np.empty(matrix.row_count), np.array(vectors)

    def compute_residuals(segment: slice) -> None:
        for rows, block in matrix.iter_blocks(segment):
            residuals[rows] = np.einsum("ji,ij->i", block, fold_vectors.take(folds[rows], axis=0))

    map_parallel(compute_residuals, split_rows(matrix.row_count, matrix.column_count))
    for rows in inestimable_rows:
        residuals[rows] = np.nan
    return residuals


def _iter_training_factors(fold_factors: Sequence[RFactor]) -> Iterator[RFactor]:
    """Yield, for each of ``fold_factors``, the merge of all others (three merges each)."""
    suffix_factors = [fold_factors[-1]]
    for r_factor in fold_factors[-2:0:-1]:
        suffix_factors.append(r_factor.merge(suffix_factors[-1]))
    yield suffix_factors.pop()
    prefix_factor = fold_factors[0]
    for r_factor in fold_factors[1:-1]:
        yield prefix_factor.merge(suffix_factors.pop())
        prefix_factor = prefix_factor.merge(r_factor)
    yield prefix_factor


def _find_estimable_rows(matrix: ModelMatrix, training_solution: LeastSquaresSolution) -> BoolArray:
    """Return a mask of the rows of ``matrix`` that ``training_solution`` can predict."""
    leverage = np.concatenate(
        [block.compute_leverage() for block in iter_q_blocks(matrix, training_solution.r_inverse)]
    )
    return training_solution.is_estimable(
        matrix.matvec(np.append(training_solution.null_probe, 0.0)), np.sqrt(leverage)
    )


def _hold_out_by_hat_blocks(
    matrix: ModelMatrix, solution: LeastSquaresSolution, rows: IntArray, tolerance: float
) -> FloatArray:
    """Compute ``inv(I - H) @ e`` within each fold of ``rows``, shape (folds, fold_size)."""
    read_rows, fold_size = make_row_reader(matrix), rows.shape[1]
    q_transform = np.vstack([solution.r_inverse, np.zeros(solution.rank)])
    transform = np.column_stack([q_transform, np.append(-solution.centered_coefficients, 1.0)])
    step, results = max(choose_block_size(matrix.column_count) // fold_size, 1), []
    for start in range(0, len(rows), step):
        transformed = (read_rows(rows[start : start + step].ravel()) @ transform).reshape(
            -1, fold_size, solution.rank + 1
        )
        basis, residuals = transformed[..., :-1], transformed[..., -1:]
        eigenvalues, eigenvectors = np.linalg.eigh(np.eye(fold_size) - basis @ basis.swapaxes(1, 2))
        # Null eigenvectors are model directions that only this fold identifies.
        is_null = (eigenvalues <= tolerance)[:, None]
        scaled_vectors = eigenvectors / np.where(is_null, np.inf, eigenvalues[:, None])
        holdout_residuals = (scaled_vectors @ (eigenvectors.swapaxes(1, 2) @ residuals))[..., 0]
        holdout_residuals[(is_null * eigenvectors**2).sum(axis=2) > tolerance] = np.nan
        results.append(holdout_residuals)
    return np.concatenate(results)
