"""The Gram matrix of the rows' scores, summed in terms of X where that loses no accuracy.

Transforming the sum to the basis of Q takes half as long as transforming each row.
"""

from typing import NamedTuple

import numpy as np

from olsformula.array_types import FloatArray, IntArray
from olsformula.linalg.least_squares import LeastSquaresSolution
from olsformula.linalg.model_matrix import ModelMatrix
from olsformula.linalg.projection import is_sparse_preferred
from olsformula.parallel import limit_blas_threads, multiply_matrices, reduce_parallel

_MIN_ENTRY_COUNT = 250_000
_MIN_COLUMN_COUNT = 10
_MIN_ROWS_PER_COLUMN = 5
# The factor by which the change of basis may amplify the rounding error of a variance.
_MAX_AMPLIFICATION = 25
_MIN_SAFE_SQUARED_NORM = 1e-250


class ScoreGram(NamedTuple):
    """The Gram matrix of the scores of all rows but ``skipped_rows``."""

    gram: FloatArray
    skipped_rows: IntArray


def compute_score_gram(
    matrix: ModelMatrix,
    solution: LeastSquaresSolution,
    residual_transform: FloatArray,
    min_residual: float,
) -> ScoreGram | None:
    """Compute ``Q' diag(e**2) Q`` for ``e = matrix @ residual_transform``.

    Rows with ``abs(e) <= min_residual`` are skipped. Return None if a sum over the rows of Q would
    be as fast, or more accurate.
    """
    row_count, column_count = matrix.row_count, matrix.column_count
    if (
        row_count * column_count < _MIN_ENTRY_COUNT
        or not _MIN_COLUMN_COUNT <= column_count <= row_count / _MIN_ROWS_PER_COLUMN
        or solution.sqrt_vif.max(initial=0.0) ** 2 > _MAX_AMPLIFICATION
        or is_sparse_preferred(matrix)
    ):
        return None
    r_inverse, is_skipped = solution.r_inverse, np.empty(row_count, dtype=bool)

    def sum_segment(segment: slice) -> FloatArray:
        total = np.zeros((len(r_inverse),) * 2)
        for rows, block in matrix.iter_blocks(segment):
            residuals = residual_transform @ block
            is_skipped[rows] = np.abs(residuals) <= min_residual
            residuals[is_skipped[rows]] = 0.0
            scores = block[: len(r_inverse)]
            scores *= residuals
            total += np.dot(scores, scores.T)
        return total

    with limit_blas_threads(), np.errstate(all="ignore"):  # overflow fails the test below
        x_gram: FloatArray = reduce_parallel(sum_segment, np.add, matrix.split_rows())
        gram = multiply_matrices(r_inverse.T, multiply_matrices(x_gram, r_inverse))
        amplifications = x_gram.diagonal() @ r_inverse**2 / gram.diagonal()
    is_accurate = (
        np.isfinite(gram).all()
        and (x_gram.diagonal()[solution.independent_columns] > _MIN_SAFE_SQUARED_NORM).all()
        and (np.abs(amplifications) <= _MAX_AMPLIFICATION).all()
    )
    return ScoreGram((gram + gram.T) / 2, np.flatnonzero(is_skipped)) if is_accurate else None
