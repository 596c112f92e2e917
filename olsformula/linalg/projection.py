"""Blocks of ``Q = X @ r_inverse``, for leverage, prediction errors and robust covariances.

With many levels Q is wide and dense although X is sparse. X is then represented as Z @ C, where
each row of Z has one entry per column block, and sums over rows are computed in terms of Z.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
lazy from scipy.sparse import csr_array, eye_array, vstack

from olsformula.array_types import BoolArray, FloatArray, IntArray
from olsformula.linalg.model_matrix import ModelMatrix, choose_block_size
from olsformula.norms import compute_row_norms
from olsformula.parallel import limit_blas_threads_for, map_parallel, reduce_parallel

type SparseArray = Any  # a scipy.sparse array, which is imported only when one is needed
type RowBlock = FloatArray | SparseArray
_MIN_SPARSE_SIZE = 100_000
_MIN_SPARSE_COLUMNS_PER_BLOCK = 3
_SPARSE_BLOCK_ENTRIES = 400_000  # fits in the CPU cache
_MAX_SPARSE_BLOCK_ENTRIES = 2_000_000
_MAX_CANCELLATION_RATIO = 100  # sums in terms of Z amplify errors by its square
_NORM_PROBE_COUNT = 3
_MIN_PANEL_COLUMNS = 48
_MAX_PANEL_COUNT = 6


class QBlock(Protocol):
    """``Q = X[rows] @ r_inverse`` for a block of rows."""

    @property
    def rows(self) -> slice:
        """The rows of the model matrix that this block covers."""

    def matvec(self, vector: FloatArray) -> FloatArray:
        """Compute ``X[rows] @ vector``."""

    def compute_leverage(self) -> FloatArray:
        """Compute the squared norm of each row of Q."""

    def compute_gram(self, scale: FloatArray) -> FloatArray:
        """Compute ``S'S``, where ``S = scale[:, None] * Q``."""


def iter_q_blocks(matrix: ModelMatrix, r_inverse: FloatArray) -> Iterator[QBlock]:
    """Iterate over the blocks of Q in row order. Each is valid until the next.

    Columns of ``matrix`` beyond ``len(r_inverse)`` are ignored.
    """
    iter_segment, row_segments = _plan_q_blocks(matrix, r_inverse)
    return (block for segment in row_segments for block in iter_segment(segment))


def visit_q_blocks(
    visit: Callable[[QBlock], object], matrix: ModelMatrix, r_inverse: FloatArray
) -> None:
    """Call ``visit`` with each block of Q, concurrently from several threads."""
    iter_segment, row_segments = _plan_q_blocks(matrix, r_inverse)
    with limit_blas_threads_for(matrix.row_count * matrix.column_count):
        map_parallel(
            lambda segment: [visit(block) for block in iter_segment(segment)], row_segments
        )


def sum_over_q_blocks(
    summand: Callable[[QBlock], FloatArray], matrix: ModelMatrix, r_inverse: FloatArray
) -> FloatArray:
    """Sum the square matrices ``summand(block)`` over the blocks of Q, in parallel."""
    iter_segment, row_segments = _plan_q_blocks(matrix, r_inverse)
    zeros = np.zeros((r_inverse.shape[1],) * 2)
    with limit_blas_threads_for(matrix.row_count * matrix.column_count):
        total: FloatArray = reduce_parallel(
            lambda segment: sum(map(summand, iter_segment(segment)), zeros), np.add, row_segments
        )
    return total


def _plan_q_blocks(
    matrix: ModelMatrix, r_inverse: FloatArray
) -> tuple[Callable[[slice], Iterable[QBlock]], list[slice]]:
    """Return a function that yields the Q blocks of a row segment, and the segments."""
    if is_sparse_preferred(matrix):
        indicators = IndicatorMatrix(matrix)
        scaled_inverse = RowScaledMatrix(indicators.coding[:, : len(r_inverse)] @ r_inverse)
        slices = list(indicators.iter_row_slices())
        return lambda rows: [_SparseQBlock(indicators, scaled_inverse, rows)], slices

    panels = _split_triangular(r_inverse)

    def iter_dense_blocks(segment: slice) -> Iterator[QBlock]:
        for rows, block in matrix.iter_blocks(segment):
            q = np.empty((r_inverse.shape[1], block.shape[1]))
            for columns, panel in panels:
                np.matmul(panel.T, block[: len(panel)], out=q[columns])
            yield _DenseQBlock(rows, block, q)

    return iter_dense_blocks, matrix.split_rows()


def _split_triangular(r_inverse: FloatArray) -> list[tuple[slice, FloatArray]]:
    """Split ``r_inverse`` into panels of columns, each without its trailing rows of zeros."""
    column_count = r_inverse.shape[1]
    width = max(_MIN_PANEL_COLUMNS, column_count // _MAX_PANEL_COUNT)
    if column_count <= width:
        return [(slice(None), r_inverse)]
    panels = []
    for start in range(0, column_count, width):
        columns = slice(start, start + width)
        row_count = np.flatnonzero(r_inverse[:, columns].any(axis=1)).max(initial=0) + 1
        panels.append((columns, r_inverse[:row_count, columns]))
    return panels


def is_sparse_preferred(matrix: ModelMatrix) -> bool:
    """Return whether the sparse representation of ``matrix`` is cheaper than the dense."""
    block_count = len(matrix.numeric_columns) + len(matrix.categorical_blocks)
    return (
        not matrix.row_transform.absorbed_rank
        and matrix.row_count * matrix.column_count >= _MIN_SPARSE_SIZE
        and matrix.column_count >= _MIN_SPARSE_COLUMNS_PER_BLOCK * block_count
    )


def make_row_reader(matrix: ModelMatrix) -> Callable[[IntArray], RowBlock]:
    """Return a function from row indices to rows of ``matrix``, sparse if cheaper."""
    if is_sparse_preferred(matrix):
        return IndicatorMatrix(matrix).read_rows
    return lambda rows: matrix.fill_block(np.empty((matrix.column_count, len(rows))), rows).T


@dataclass
class _DenseQBlock:
    """A block of Q that is stored densely."""

    rows: slice
    block: FloatArray
    q: FloatArray  # transposed

    def matvec(self, vector: FloatArray) -> FloatArray:
        """Multiply this block of the model matrix by ``vector``."""
        product: FloatArray = vector @ self.block
        return product

    def compute_leverage(self) -> FloatArray:
        """Compute the squared norm of each row of Q."""
        leverage: FloatArray = np.einsum("ij,ij->j", self.q, self.q)
        return leverage

    def compute_gram(self, scale: FloatArray) -> FloatArray:
        """Compute the Gram matrix of Q, with its rows multiplied by ``scale``."""
        scaled = self.q * scale
        gram: FloatArray = np.dot(scaled, scaled.T)  # unlike `@`, it always releases the GIL
        return gram


class IndicatorMatrix:
    """X as ``Z @ coding``. Z has the numeric columns, and one per categorical block cell."""

    def __init__(self, matrix: ModelMatrix) -> None:
        self.matrix = matrix
        self.numeric_matrix = matrix.select_column_blocks(matrix.numeric_columns, ())
        self.entries_per_row = len(matrix.numeric_columns) + len(matrix.categorical_blocks)
        blocks = matrix.categorical_blocks
        sizes = [1] * len(matrix.numeric_columns) + [block.coding.shape[1] for block in blocks]
        self.column_offsets = np.cumsum([0, *sizes])
        identity = eye_array(matrix.column_count, format="csr")
        columns = np.array([numeric.column for numeric in matrix.numeric_columns], dtype=np.intp)
        numeric_coding = identity[columns]
        categorical_codings = (csr_array(b.coding).T @ identity[b.columns] for b in blocks)
        self.coding = vstack([numeric_coding, *categorical_codings], format="csr")

    def iter_row_slices(self, entries_per_block: int = 1) -> Iterator[slice]:
        """Yield row slices that are cache-sized, or larger to amortize products of a wide Z."""
        row_count = self.matrix.row_count
        entry_count = min(
            max(_SPARSE_BLOCK_ENTRIES, 4 * self.coding.shape[0] ** 2), _MAX_SPARSE_BLOCK_ENTRIES
        )
        step = max(entry_count // (self.entries_per_row * entries_per_block), 1)
        return (slice(start, min(start + step, row_count)) for start in range(0, row_count, step))

    def compute_entries(self, rows: slice | IntArray) -> tuple[IntArray, FloatArray]:
        """Compute the column indices and values of ``Z[rows]``, each as blocks x rows."""
        matrix, numeric_count = self.matrix, self.numeric_matrix.column_count
        row_count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        columns = np.repeat(self.column_offsets[:-1, None], row_count, axis=1)
        values = np.empty((self.entries_per_row, row_count))
        self.numeric_matrix.fill_block(values[:numeric_count], rows)
        for k, column_block in enumerate(matrix.categorical_blocks, start=numeric_count):
            columns[k] += matrix.compute_cell_codes(column_block.factor_indices, rows)
            values[k] = matrix.multiply_numerics(column_block.numeric_indices, rows)
        matrix.row_transform.weight_block(values[numeric_count:], rows)
        return columns, values

    def build_csr(self, columns: IntArray, values: FloatArray) -> SparseArray:
        """Build Z from the ``columns`` and ``values`` of some or all column blocks."""
        row_offsets = np.arange(values.shape[1] + 1) * len(values)
        data = (values.T.ravel(), columns.T.ravel(), row_offsets)
        return csr_array(data, shape=(values.shape[1], self.column_offsets[-1]))

    def read_rows(self, rows: slice | IntArray) -> SparseArray:
        """Return ``X[rows]`` as a sparse array."""
        return self.build_csr(*self.compute_entries(rows)) @ self.coding


class RowScaledMatrix:
    """A right multiplier of sparse rows, stored as ``row_norms[:, None] * directions``.

    The norms are moved into the sparse columns, so that products of ``directions`` cannot overflow.
    """

    def __init__(self, scaled_inverse: FloatArray) -> None:
        self.row_norms = compute_row_norms(scaled_inverse)
        self.directions = (
            scaled_inverse / np.where(self.row_norms > 0, self.row_norms, 1.0)[:, None]
        )

    @cached_property
    def direction_gram(self) -> FloatArray:
        """The Gram matrix ``directions @ directions.T``."""
        products: FloatArray = self.directions @ self.directions.T
        return products

    def scale_columns(self, rows: SparseArray) -> SparseArray:
        """Multiply the columns of the sparse ``rows`` by ``row_norms``."""
        return rows.multiply(self.row_norms).tocsr()

    @cached_property
    def _norm_probes(self) -> FloatArray:
        """A fixed Gaussian projection of ``directions``, for estimating norms."""
        gaussian = np.random.default_rng(0).normal(
            size=(self.directions.shape[1], _NORM_PROBE_COUNT)
        )
        probes: FloatArray = self.directions @ gaussian / np.sqrt(_NORM_PROBE_COUNT)
        return probes

    def find_cancelling_rows(self, rows: SparseArray) -> BoolArray:
        """Return a mask of the scaled sparse ``rows`` whose product loses precision.

        The norms of the product's rows are estimated by random projection.
        """
        return _has_cancellation(abs(rows).sum(axis=1), compute_row_norms(rows @ self._norm_probes))

    def transform_gram(self, gram: SparseArray) -> FloatArray:
        """Compute the product's Gram matrix from ``gram``, that of the scaled sparse rows."""
        product: FloatArray = self.directions.T @ (gram @ self.directions)
        return product


def _has_cancellation(absolute_sums: FloatArray, norms: FloatArray) -> BoolArray:
    """Return where ``norms`` are much smaller than the ``absolute_sums`` of their terms."""
    return absolute_sums > _MAX_CANCELLATION_RATIO * norms


def multiply_in_blocks(rows: RowBlock, r_inverse: FloatArray) -> Iterator[FloatArray]:
    """Yield ``rows @ r_inverse`` one block of rows at a time."""
    step = choose_block_size(len(r_inverse))
    return (rows[start : start + step] @ r_inverse for start in range(0, rows.shape[0], step))


class _SparseQBlock:
    """A block of Q in terms of Z. Rows with cancellation (rare levels) are densified."""

    def __init__(
        self, indicators: IndicatorMatrix, scaled_inverse: RowScaledMatrix, rows: slice
    ) -> None:
        self.indicators = indicators
        self.scaled_inverse = scaled_inverse
        self.rows = rows
        self.columns, self.values = indicators.compute_entries(rows)
        self.scaled_values = self.values * scaled_inverse.row_norms.take(self.columns)

    def matvec(self, vector: FloatArray) -> FloatArray:
        """Multiply this block of the model matrix by ``vector``."""
        coefficients = (self.indicators.coding @ vector).take(self.columns)
        result: FloatArray = np.einsum("ij,ij->j", coefficients, self.values)
        return result

    @cached_property
    def _approximate_leverage(self) -> FloatArray:
        """The leverage from the direction Gram matrix, which is inexact under cancellation."""
        products, values = self.scaled_inverse.direction_gram, self.scaled_values
        numeric_count = self.indicators.numeric_matrix.column_count
        numeric_values = values[:numeric_count]
        leverage: FloatArray = np.einsum(
            "ij,ij->j", products[:numeric_count, :numeric_count] @ numeric_values, numeric_values
        )
        for k in range(numeric_count, len(values)):
            columns = self.columns[k]
            cross_products = np.einsum(
                "ij,ij->j", products[:numeric_count].take(columns, axis=1), numeric_values
            )
            for j in range(numeric_count, k):
                cross_products += (
                    products.take(columns * len(products) + self.columns[j]) * values[j]
                )
            leverage += values[k] * (2 * cross_products + products.diagonal()[columns] * values[k])
        return leverage

    @cached_property
    def _cancelling_rows(self) -> IntArray:
        """The indices of the rows whose approximate leverage suffers from cancellation."""
        norms = np.sqrt(np.abs(self._approximate_leverage))
        return np.flatnonzero(_has_cancellation(np.abs(self.scaled_values).sum(axis=0), norms))

    def _densify_cancelling_rows(self, values: FloatArray) -> Iterator[FloatArray]:
        """Yield dense blocks of Q for the rows that suffer cancellation."""
        rows = self._cancelling_rows
        z = self.indicators.build_csr(self.columns[:, rows], values[:, rows])
        return multiply_in_blocks(z, self.scaled_inverse.directions)

    def compute_leverage(self) -> FloatArray:
        """Compute the leverage, using dense rows of Q where cancellation occurs."""
        leverage = self._approximate_leverage.copy()
        if len(self._cancelling_rows):
            norms = np.concatenate(
                [compute_row_norms(q) for q in self._densify_cancelling_rows(self.scaled_values)]
            )
            leverage[self._cancelling_rows] = norms**2
        return leverage

    def compute_gram(self, scale: FloatArray) -> FloatArray:
        """Compute the Gram matrix of Q, with its rows multiplied by ``scale``."""
        values = self.scaled_values * scale
        dense_gram = sum(q.T @ q for q in self._densify_cancelling_rows(values))
        values[:, self._cancelling_rows] = 0.0
        # Sparse products are slow, so the dense numeric columns are multiplied separately.
        numeric_count = self.indicators.numeric_matrix.column_count
        numeric_values, directions = values[:numeric_count], self.scaled_inverse.directions
        z = self.indicators.build_csr(self.columns[numeric_count:], values[numeric_count:])
        cross_products = z.T @ numeric_values.T
        cross_products[:numeric_count] = numeric_values @ numeric_values.T / 2
        half_gram = directions.T @ cross_products @ directions[:numeric_count]
        gram: FloatArray = (
            self.scaled_inverse.transform_gram(z.T @ z) + half_gram + half_gram.T + dense_gram
        )
        return gram
