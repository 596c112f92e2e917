"""Sums of scores, by group and over moving windows.

A row's score is its row of the matrix times its residual. Scores are summed untransformed, dense or
sparse, and only the sums are multiplied by ``r_inverse``. Throughout, ``matrix @
residual_transform`` gives the residuals, and ``r_inverse`` has one row per column of the matrix.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csc_array, csr_array, diags_array, vstack

from olsformula.array_types import FloatArray, IntArray
from olsformula.linalg.lookup_matrix import LookupMatrix, build_lookup_matrix
from olsformula.linalg.model_matrix import ModelMatrix
from olsformula.linalg.projection import (
    IndicatorMatrix,
    RowBlock,
    RowScaledMatrix,
    SparseArray,
    is_sparse_preferred,
    multiply_in_blocks,
)
from olsformula.parallel import limit_blas_threads_for, reduce_parallel

_MIN_SPARSE_COLUMNS_PER_LAG = 8
_MIN_SEGMENT_ROWS_PER_GROUP = 4  # each segment allocates sums for every group
_MAX_SCORE_TABLE_SIZE = 1_000_000
_MIN_SEGMENT_ROWS_PER_LAG = 16


class GramAccumulator:
    """``T'T`` for ``T = rows @ r_inverse``, accumulated one block of rows at a time."""

    def __init__(self, r_inverse: FloatArray) -> None:
        self._r_inverse = r_inverse
        self._scaled_inverse = RowScaledMatrix(r_inverse)
        self._dense_gram = np.zeros((r_inverse.shape[1], r_inverse.shape[1]))
        self._sparse_gram: SparseArray = None

    def add_rows(self, rows: RowBlock) -> GramAccumulator:
        """Accumulate the dense or sparse ``rows``, and return self."""
        row_count, column_count = rows.shape
        if not isinstance(rows, np.ndarray) and row_count > column_count:
            scaled_rows = self._scaled_inverse.scale_columns(rows)
            has_cancellation = self._scaled_inverse.find_cancelling_rows(scaled_rows)
            stable_rows = scaled_rows[~has_cancellation] if has_cancellation.any() else scaled_rows
            gram = stable_rows.T @ stable_rows
            self._sparse_gram = gram if self._sparse_gram is None else self._sparse_gram + gram
            rows = rows[has_cancellation]
        for q_block in multiply_in_blocks(rows, self._r_inverse):
            self._dense_gram += q_block.T @ q_block
        return self

    def compute_total(self) -> FloatArray:
        """Return the sum of the dense and the transformed sparse Gram matrices."""
        if self._sparse_gram is None:
            return self._dense_gram
        return self._dense_gram + self._scaled_inverse.transform_gram(self._sparse_gram)


def sum_scores_by_group(
    matrix: ModelMatrix,
    residual_transform: FloatArray,
    groupings: Sequence[tuple[IntArray, int]],
    r_inverse: FloatArray | None = None,
) -> list[RowBlock]:
    """Sum the scores by group for each of ``groupings``, given as (codes, group count) pairs.

    With ``r_inverse``, the last column holds the summed leverage, or an upper bound on it, instead
    of the response's scores.
    """
    are_groups_large = all(2 * count <= matrix.row_count for _, count in groupings)
    if are_groups_large and (lookup_matrix := build_lookup_matrix(matrix)):
        with limit_blas_threads_for(matrix.row_count * matrix.column_count):
            return _sum_lookup_scores_by_group(
                lookup_matrix, residual_transform, groupings, r_inverse
            )
    if r_inverse is None and is_sparse_preferred(matrix):
        return _sum_sparse_scores_by_group(matrix, residual_transform, groupings)

    def sum_segment(segment: slice) -> list[FloatArray]:
        sums: list[FloatArray] = [
            np.zeros((matrix.column_count, group_count)) for _, group_count in groupings
        ]
        for rows, scores in _iter_dense_scores(matrix, residual_transform, segment, r_inverse):
            for total, (codes, _) in zip(sums, groupings, strict=True):
                groups = codes[rows].astype(np.intp, copy=False)
                for column, values in zip(total, scores.T, strict=True):
                    np.add.at(column, groups, values)
        return sums

    min_rows = _MIN_SEGMENT_ROWS_PER_GROUP * sum(group_count for _, group_count in groupings)
    row_segments = matrix.split_rows(min_rows)
    with limit_blas_threads_for(matrix.row_count * matrix.column_count):
        totals = reduce_parallel(sum_segment, _add_elementwise, row_segments)
    return [total.T for total in totals]


def _sum_lookup_scores_by_group(
    matrix: LookupMatrix,
    residual_transform: FloatArray,
    groupings: Sequence[tuple[IntArray, int]],
    r_inverse: FloatArray | None,
) -> list[RowBlock]:
    """Sum the scores of the lookup ``matrix`` by group, for each of ``groupings``."""
    residuals = matrix.matvec(residual_transform)
    sums = [matrix.sum_by_group(residuals, *grouping) for grouping in groupings]
    if r_inverse is not None:
        leverage = matrix.bound_leverage(np.vstack([r_inverse, np.zeros(r_inverse.shape[1])]))
        for total, (codes, group_count) in zip(sums, groupings, strict=True):
            total[-1] = np.bincount(codes, leverage, group_count)
    return [total.T for total in sums]


def _sum_sparse_scores_by_group(
    matrix: ModelMatrix, residual_transform: FloatArray, groupings: Sequence[tuple[IntArray, int]]
) -> list[RowBlock]:
    """Sum the scores of the sparse ``matrix`` by group, for each of ``groupings``."""
    indicators = IndicatorMatrix(matrix)
    table_size = indicators.column_offsets[-1] * sum(count for _, count in groupings)
    if table_size <= min(matrix.row_count, _MAX_SCORE_TABLE_SIZE):
        return _tabulate_scores(indicators, residual_transform, groupings)
    sums = [csr_array((group_count, matrix.column_count)) for _, group_count in groupings]
    for rows, scores in _iter_sparse_scores(matrix, residual_transform):
        for k, (codes, group_count) in enumerate(groupings):
            sums[k] += sum_rows_by_group(scores, codes[rows], group_count)
    return sums


def _tabulate_scores(
    indicators: IndicatorMatrix,
    residual_transform: FloatArray,
    groupings: Sequence[tuple[IntArray, int]],
) -> list[RowBlock]:
    """Sum the sparse scores in a dense table with a row per column of Z and a column per group."""
    slopes = indicators.coding @ residual_transform

    def sum_rows(rows: slice) -> list[FloatArray]:
        columns, scores = indicators.compute_entries(rows)
        scores *= np.einsum("ij,ij->j", slopes.take(columns), scores)
        return [
            np.bincount(
                (columns * count + codes[rows]).ravel(), scores.ravel(), len(slopes) * count
            ).reshape(-1, count)
            for codes, count in groupings
        ]

    tables = reduce_parallel(sum_rows, _add_elementwise, list(indicators.iter_row_slices()))
    return [(indicators.coding.T @ table).T for table in tables]


def _add_elementwise(first: list[FloatArray], second: list[FloatArray]) -> list[FloatArray]:
    """Add the corresponding arrays of two lists."""
    return list(map(np.add, first, second, strict=True))


def sum_rows_by_group(rows: RowBlock, codes: IntArray, group_count: int) -> RowBlock:
    """Sum ``rows`` by their ``codes``, into ``group_count`` rows."""
    row_count = len(codes)
    membership = csc_array(
        (np.ones(row_count), codes, np.arange(row_count + 1)), shape=(group_count, row_count)
    )
    return membership.tocsr() @ rows


def stack_rows(upper: RowBlock, lower: RowBlock) -> RowBlock:
    """Stack ``upper`` above ``lower``. The result is sparse if either is."""
    if isinstance(upper, np.ndarray) and isinstance(lower, np.ndarray):
        return np.vstack([upper, lower])
    return vstack([csr_array(upper), csr_array(lower)], format="csr")


class BoundaryRows(NamedTuple):
    """The first and last ``lags`` rows of a segment, which can pair with rows outside it."""

    lags: int
    head: RowBlock
    tail: RowBlock

    @classmethod
    def from_rows(cls, rows: RowBlock, lags: int) -> BoundaryRows:
        """Copy the first and the last ``lags`` of ``rows``."""
        return cls(lags, rows[:lags].copy(), rows[max(rows.shape[0] - lags, 0) :].copy())

    def get_overlap_rows(self, other: BoundaryRows) -> RowBlock:
        """Stack this segment's last rows above the first rows of the next segment, ``other``."""
        return stack_rows(self.tail, other.head)

    def merge(self, other: BoundaryRows) -> BoundaryRows:
        """Return the boundary rows of this chunk followed by ``other``."""
        head = BoundaryRows.from_rows(stack_rows(self.head, other.head), self.lags).head
        tail = BoundaryRows.from_rows(stack_rows(self.tail, other.tail), self.lags).tail
        return BoundaryRows(self.lags, head, tail)


class WindowGram(NamedTuple):
    """The Gram matrix of the score sums over each window of ``lags + 1`` rows in a segment."""

    gram: FloatArray
    boundary_rows: BoundaryRows

    @classmethod
    def from_matrix(
        cls, matrix: ModelMatrix, residual_transform: FloatArray, r_inverse: FloatArray, lags: int
    ) -> WindowGram:
        """Accumulate the windows over all rows of ``matrix``."""
        with limit_blas_threads_for(matrix.row_count * matrix.column_count):
            has_few_lags = lags * _MIN_SPARSE_COLUMNS_PER_LAG <= matrix.column_count
            if has_few_lags and is_sparse_preferred(matrix):
                blocks = _iter_sparse_scores(matrix, residual_transform, lags + 1)
                return cls._from_score_blocks(blocks, r_inverse, lags)
            min_rows = _MIN_SEGMENT_ROWS_PER_LAG * lags + matrix.column_count
            return reduce_parallel(
                lambda rows: cls._from_score_blocks(
                    _iter_dense_scores(matrix, residual_transform, rows), r_inverse, lags
                ),
                lambda first, second: first.merge(second, r_inverse),
                matrix.split_rows(min_rows),
            )

    @classmethod
    def _from_score_blocks(
        cls, blocks: Iterator[tuple[slice, RowBlock]], r_inverse: FloatArray, lags: int
    ) -> WindowGram:
        """Accumulate the windows over consecutive ``blocks`` of scores."""
        gram = GramAccumulator(r_inverse)
        boundary_rows = BoundaryRows.from_rows(np.empty((0, len(r_inverse))), lags)
        for _, scores in blocks:
            gram.add_rows(_compute_window_sums(stack_rows(boundary_rows.tail, scores), lags))
            boundary_rows = boundary_rows.merge(BoundaryRows.from_rows(scores, lags))
        return cls(gram.compute_total(), boundary_rows)

    def merge(self, other: WindowGram, r_inverse: FloatArray) -> WindowGram:
        """Append the next segment, ``other``, adding the windows that overlap both."""
        first, second = self.boundary_rows, other.boundary_rows
        window_sums = _compute_window_sums(first.get_overlap_rows(second), first.lags)
        overlap_gram = GramAccumulator(r_inverse).add_rows(window_sums).compute_total()
        return WindowGram(self.gram + other.gram + overlap_gram, first.merge(second))

    def compute_padded_gram(self, r_inverse: FloatArray) -> FloatArray:
        """Compute the Gram matrix including the zero-padded windows beyond either end."""
        lags = self.boundary_rows.lags
        zeros = WindowGram(
            0.0 * self.gram, BoundaryRows.from_rows(np.zeros((lags, len(r_inverse))), lags)
        )
        return zeros.merge(self, r_inverse).merge(zeros, r_inverse).gram


def _compute_window_sums(rows: RowBlock, lags: int) -> RowBlock:
    """Sum each complete window of ``lags + 1`` consecutive ``rows``."""
    if rows.shape[0] <= lags:
        return rows[:0]
    if isinstance(rows, np.ndarray):
        cumulative_sums = np.cumsum(rows, axis=0)
        return np.vstack(
            [cumulative_sums[lags], cumulative_sums[lags + 1 :] - cumulative_sums[: -lags - 1]]
        )
    shape = (rows.shape[0] - lags, rows.shape[0])
    band = diags_array([1.0] * (lags + 1), offsets=range(lags + 1), shape=shape, format="csr")
    return band @ rows


def _iter_dense_scores(
    matrix: ModelMatrix,
    residual_transform: FloatArray,
    segment: slice,
    r_inverse: FloatArray | None = None,
) -> Iterator[tuple[slice, RowBlock]]:
    """Yield row slices of ``segment`` and their dense scores, reusing one buffer."""
    for rows, block in matrix.iter_blocks(segment):
        residuals = residual_transform @ block
        if r_inverse is None:
            block *= residuals
        else:
            q = r_inverse.T @ block[:-1]
            block[:-1] *= residuals
            block[-1] = np.einsum("ij,ij->j", q, q)
        yield rows, block.T


def _iter_sparse_scores(
    matrix: ModelMatrix, residual_transform: FloatArray, entries_per_block: int = 1
) -> Iterator[tuple[slice, RowBlock]]:
    """Yield row slices of ``matrix`` and their sparse scores."""
    indicators = IndicatorMatrix(matrix)
    for rows in indicators.iter_row_slices(entries_per_block):
        scores = indicators.read_rows(rows)
        scores.data *= np.repeat(scores @ residual_transform, np.diff(scores.indptr))
        yield rows, scores
