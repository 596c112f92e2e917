"""Cholesky QR: the R factor of a tall matrix A, as the Cholesky factor of its Gram matrix A'A.

It is several times as fast as Householder QR, but its error grows with the squared condition number
of A. So each nearly dependent column, such as a well-fitted response, is first replaced by its
residual from the earlier columns. The slopes need not be exact, and R is corrected for them at the
end. The result is returned only if its estimated error is within `MAX_RELATIVE_ERROR`.

Let s be the smallest singular value of a matrix with unit columns. An error e in the entries of its
Gram matrix changes the squared norm of any combination of columns by a relative e / s², and an
error e in the entries of R changes it by about e / s. A standard error changes by as much, and an
estimate by sqrt(row_count) times as much relative to its standard error. That holds for the model,
for its submodels, and for every other regression among combinations of its columns.
"""

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from olsformula.array_types import FloatArray, IntArray
from olsformula.linalg.model_matrix import ModelMatrix
from olsformula.norms import compute_row_norms
from olsformula.parallel import limit_blas_threads, reduce_parallel

# Of a standard error, or of an estimate relative to its size plus its standard error.
MAX_RELATIVE_ERROR = 1e-11
_GRAM_ENTRY_ERROR = 8 * float(np.finfo(float).eps)
_R_ENTRY_ERROR = 2 * float(np.finfo(float).eps)
_SAFE_SQUARED_NORM_RANGE = (1e-250, 1e250)
_INVERSE_ITERATION_COUNT = 3

# Below these sizes, Householder QR is as fast.
_MIN_ENTRY_COUNT = 250_000
_MIN_COLUMN_COUNT = 10
_MIN_ROWS_PER_COLUMN = 2
_MIN_EXTRA_ROWS = 600
_MIN_COLUMNS_PER_RESIDUAL = 2

_MIN_SAMPLE_SIZE = 512
_SAMPLE_ROWS_PER_COLUMN = 4
_MIN_ROWS_PER_SAMPLE_ROW = 16
_MIN_PARTIAL_PASS_COLUMNS = 400  # with fewer, a wasted pass costs little
# A column is replaced by its residual if it alone uses this fraction of the allowed error.
_MAX_COLUMN_ERROR_FRACTION = 0.2
_SKETCH_SIZE = 64

_MAX_SEGMENT_COUNT = 64  # bounds the rounding error of the sum over segments
_BLAS_KERNEL_WIDTH = 4  # BLAS multiplies 12 columns faster than 11, so blocks are padded
_BLOCK_ENTRY_COUNT = 800_000
_BLOCK_SIZE_RANGE = (4096, 16_384)  # rows


def compute_cholesky_qr(matrix: ModelMatrix) -> FloatArray | None:
    """Compute the R factor of ``matrix``; return None if that is too inaccurate or no faster."""
    row_count, column_count = matrix.row_count, matrix.column_count
    if (
        row_count * column_count < _MIN_ENTRY_COUNT
        or column_count < _MIN_COLUMN_COUNT
        or row_count < _MIN_ROWS_PER_COLUMN * column_count + _MIN_EXTRA_ROWS
    ):
        return None
    with limit_blas_threads(), np.errstate(all="ignore"):  # overflow is detected in the Gram matrix
        r = _factorize_preconditioned(matrix)
        return r if r is not None and is_well_conditioned(r, row_count) else None


def is_well_conditioned(r: FloatArray, row_count: int) -> bool:
    """Return whether the rounding of ``r``, for ``row_count`` rows, is within the error bound."""
    return _R_ENTRY_ERROR * _estimate_inverse_norm(r) * math.sqrt(row_count) <= MAX_RELATIVE_ERROR


def _get_max_amplification(row_count: int) -> float:
    """Return the largest 1 / s² for which a Gram matrix of ``row_count`` rows is accurate."""
    return MAX_RELATIVE_ERROR / (_GRAM_ENTRY_ERROR * math.sqrt(row_count))


def _is_gram_accurate(r: FloatArray, row_count: int) -> bool:
    """Return whether ``r``, the Cholesky factor for ``row_count`` rows, is within the bound."""
    return _estimate_inverse_norm(r) <= math.sqrt(_get_max_amplification(row_count))


def _estimate_inverse_norm(r: FloatArray) -> float:
    """Estimate 1 / s for the square ``r`` by inverse iteration; inf or NaN if it is singular."""
    norms = compute_row_norms(r.T)  # scaling the vector avoids a copy of r with unit columns
    vector, norm = np.sin(np.arange(1.0, len(r) + 1) ** 2), math.inf  # a pseudorandom start
    for _ in range(_INVERSE_ITERATION_COUNT):
        vector = norms * blas.dtrsv(r, blas.dtrsv(r, norms * vector, trans=1))
        norm = blas.dnrm2(vector)
        vector = blas.dscal(1 / norm, vector)
    return math.sqrt(norm)


def _estimate_amplifications(r: FloatArray) -> FloatArray:
    """Estimate the squared column norms of the inverse of ``r`` with unit columns.

    The rows of the inverse are summed into `_SKETCH_SIZE` rows with pseudorandom signs, which is
    cheaper than inverting a wide ``r``, and exact for a narrow one.
    """
    norms, rows = compute_row_norms(r.T), np.arange(len(r))
    sketch = np.zeros((len(r), min(len(r), _SKETCH_SIZE)))
    sketch[rows, rows % _SKETCH_SIZE] = np.copysign(norms, np.sin(rows**2))
    estimates = compute_row_norms(blas.dtrsm(1.0, r, sketch, trans_a=1))
    # The diagonal is a lower bound, in case two large entries cancel.
    amplifications: FloatArray = np.maximum(estimates, norms / r.diagonal()) ** 2
    return amplifications


class _Preconditioner(NamedTuple):
    """The subtraction, from each of ``columns``, of a combination of the earlier columns."""

    columns: IntArray
    slopes: FloatArray  # len(columns) x column_count

    @classmethod
    def from_r_factor(cls, r: FloatArray, row_count: int) -> _Preconditioner | None:
        """Choose the columns from an approximate ``r``; return None if Cholesky QR would fail.

        A column is chosen if its near collinearity with the earlier columns amplifies the rounding
        error of a Gram matrix of ``row_count`` rows too much.
        """
        if not is_well_conditioned(r, row_count):
            return None
        limit = 1 + _MAX_COLUMN_ERROR_FRACTION * _get_max_amplification(row_count)
        columns = np.flatnonzero(_estimate_amplifications(r) > limit)
        if len(columns) > len(r) / _MIN_COLUMNS_PER_RESIDUAL:
            return None
        projections = r[:, columns]
        projections[columns, np.arange(len(columns))] = 0.0
        preconditioner = cls(columns, blas.dtrsm(1.0, r, projections).T)
        preconditioned_r = preconditioner.transform_block(r.T.copy()).T
        return preconditioner if _is_gram_accurate(preconditioned_r, row_count) else None

    def transform_block(self, block: FloatArray) -> FloatArray:
        """Precondition ``block``, of shape (column_count, row_count), in place and return it."""
        for column, fitted_values in zip(self.columns, np.dot(self.slopes, block), strict=True):
            block[column] -= fitted_values
        return block

    def restore_r_factor(self, r: FloatArray) -> FloatArray:
        """Convert ``r`` in place from the preconditioned columns to the original ones."""
        for column, slopes in zip(self.columns, self.slopes, strict=True):
            r[:, column] += r @ slopes
        return r


def _factorize_preconditioned(matrix: ModelMatrix) -> FloatArray | None:
    """Compute the R factor of ``matrix`` with a preconditioner, or return None.

    The preconditioner comes from a sample of the rows. If that would be a large part of them, the
    sample consists of row segments whose cross products are kept. Only the products that the
    preconditioner changes are then computed again.
    """
    row_count = matrix.row_count
    sample_size = max(_MIN_SAMPLE_SIZE, _SAMPLE_ROWS_PER_COLUMN * matrix.column_count)
    kept_segments, other_segments = _plan_segments(matrix, sample_size)
    sample = matrix if kept_segments else matrix.sample_rows(sample_size)
    gram = _sum_cross_products(sample, kept_segments or sample.split_rows())
    # A rare dummy can be zero throughout a sample.
    r = _factorize_gram(gram + np.diag(gram.diagonal() == 0) if other_segments else gram)
    if r is None or (not other_segments and _is_gram_accurate(r, row_count)):
        return r
    preconditioner = _Preconditioner.from_r_factor(r, row_count)
    if preconditioner is None:
        return None
    if not kept_segments:
        gram[:] = 0.0
    elif len(columns := preconditioner.columns):
        products = _sum_cross_products(matrix, kept_segments, preconditioner, columns)
        gram[columns], gram[:, columns] = products, products.T
    if other_segments:
        gram += _sum_cross_products(matrix, other_segments, preconditioner)
    r = _factorize_gram(gram)
    if r is None or not _is_gram_accurate(r, row_count):
        return None
    return preconditioner.restore_r_factor(r)


def _plan_segments(matrix: ModelMatrix, sample_size: int) -> tuple[list[slice], list[slice]]:
    """Split the rows into the segments that serve as the sample, if any, and the others."""
    row_count = matrix.row_count
    if row_count >= _MIN_ROWS_PER_SAMPLE_ROW * sample_size:
        return [], matrix.split_rows(row_count // _MAX_SEGMENT_COUNT)
    if row_count < 2 * sample_size or matrix.column_count < _MIN_PARTIAL_PASS_COLUMNS:
        return matrix.split_rows(), []
    margin = sample_size // 2  # at both ends, because the rows may be sorted
    inner_segments = replace(matrix, row_count=row_count - 2 * margin).split_rows()
    return (
        [slice(0, margin), slice(row_count - margin, row_count)],
        [slice(rows.start + margin, rows.stop + margin) for rows in inner_segments],
    )


def _sum_cross_products(
    matrix: ModelMatrix,
    segments: list[slice],
    preconditioner: _Preconditioner | None = None,
    columns: IntArray | slice = slice(None),
) -> FloatArray:
    """Compute the rows ``columns`` of the Gram matrix of ``segments`` of ``matrix``."""
    column_count = matrix.column_count
    block_size = int(np.clip(_BLOCK_ENTRY_COUNT // column_count, *_BLOCK_SIZE_RANGE))
    padded_count = column_count + -column_count % _BLAS_KERNEL_WIDTH

    def iter_products(segment: slice) -> Iterator[FloatArray]:
        segment_size = segment.stop - segment.start
        buffer = np.empty(padded_count * min(block_size, segment_size))
        for start in range(segment.start, segment.stop, block_size):
            stop = min(start + block_size, segment.stop)
            block = buffer[: padded_count * (stop - start)].reshape(padded_count, -1)
            block[column_count:] = 0.0
            matrix.fill_block(block[:column_count], slice(start, stop))
            if preconditioner:
                preconditioner.transform_block(block[:column_count])
            yield np.dot(block[columns], block.T)  # unlike `@`, it always releases the GIL

    products: FloatArray = reduce_parallel(
        lambda segment: functools.reduce(operator.iadd, iter_products(segment)),
        operator.iadd,
        segments,
    )
    return products[:column_count, :column_count]


def _factorize_gram(gram: FloatArray) -> FloatArray | None:
    """Return the Cholesky factor of ``gram``, or None if it is singular or out of range."""
    lowest, highest = _SAFE_SQUARED_NORM_RANGE
    if not lowest < gram.diagonal().min() <= gram.diagonal().max() < highest:
        return None
    r, status = lapack.dpotrf(gram.T)
    return None if status else r
