"""QR of a matrix with factors, without materializing their dummy columns.

Within one cell of a set of factors, every column coded by those factors is a multiple of one of a
few covariates: the constant, and any numeric variable that interacts with them. A sweep projects
the other columns onto those covariates, cell by cell. The remainder has no dummies, so it is narrow
and cheap to factorize; the projections form one row per cell and covariate. Sweeps repeat with
fewer factors, ending with the largest only, and one small QR merges the results. Every step is
orthogonal, so the accuracy equals that of a QR of the whole matrix.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from olsformula.array_types import FloatArray, IntArray
from olsformula.linalg.model_matrix import ALL_ROWS, CategoricalBlock, ModelMatrix, NumericColumn
from olsformula.linalg.qr import compute_blocked_qr
from olsformula.parallel import map_parallel, split_rows

# Approximate costs in nanoseconds. They select among algorithms with equal results.
_COST_PER_SWEEP = 150_000
_COST_PER_SWEPT_COLUMN = 15_000
_COST_PER_PROJECTED_VALUE = 5.0
_COST_PER_WRITTEN_VALUE = 2.0
_COST_PER_QR_PRODUCT = 0.03
_SWEEP_PASSES = 3  # over each column


def compute_grouped_qr(matrix: ModelMatrix) -> FloatArray | None:
    """Compute the R factor of ``matrix`` by sweeps; return None if a dense QR is cheaper."""
    if not matrix.categorical_blocks or matrix.row_transform.absorbed_rank:
        return None
    column_count = matrix.column_count
    remainders = []
    for factors in _plan_sweeps(matrix):
        matrix, remainder = _sweep_factors(matrix, factors)
        remainders.append(remainder)
    if not remainders:
        return None
    remainder_rows = np.hstack(remainders)

    def fill_block(block: FloatArray, rows: slice) -> None:
        matrix_rows = max(min(rows.stop, matrix.row_count) - rows.start, 0)
        matrix.fill_block(block[:, :matrix_rows], rows)
        offset = max(rows.start - matrix.row_count, 0)
        block[:, matrix_rows:] = remainder_rows[:, offset : offset + block.shape[1] - matrix_rows]

    return compute_blocked_qr(matrix.row_count + remainder_rows.shape[1], column_count, fill_block)


class _ColumnPartition(NamedTuple):
    """The column blocks that are multiples of covariates within cells, and the others."""

    covariates: list[tuple[int, ...]]
    numeric_columns: list[NumericColumn]
    categorical_blocks: list[CategoricalBlock]
    other_numeric_columns: list[NumericColumn]
    other_categorical_blocks: list[CategoricalBlock]

    @classmethod
    def from_matrix(cls, matrix: ModelMatrix, factors: Sequence[int]) -> _ColumnPartition:
        """Partition the column blocks of ``matrix`` for a sweep over ``factors``."""
        partition = cls([], [], [], [], [])
        for block in matrix.categorical_blocks:
            if set(block.factor_indices) <= set(factors):
                partition.categorical_blocks.append(block)
            else:
                partition.other_categorical_blocks.append(block)
        covariates = {block.numeric_indices for block in partition.categorical_blocks}
        partition.covariates.extend(sorted(covariates))
        for numeric in matrix.numeric_columns:
            if numeric.numeric_indices in covariates and not matrix.column_centers[numeric.column]:
                partition.numeric_columns.append(numeric)
            else:
                partition.other_numeric_columns.append(numeric)
        return partition

    @property
    def other_columns(self) -> list[int]:
        """The indices of the other numeric columns, then of the other categorical columns."""
        categorical = [k for block in self.other_categorical_blocks for k in block.columns.tolist()]
        return [numeric.column for numeric in self.other_numeric_columns] + categorical


def _estimate_qr_cost(row_count: float, column_count: int) -> float:
    """Estimate the nanoseconds that a dense QR of the given shape takes."""
    return (
        row_count * column_count * (_COST_PER_WRITTEN_VALUE + _COST_PER_QR_PRODUCT * column_count)
    )


def _plan_sweeps(matrix: ModelMatrix) -> list[list[int]]:
    """Choose the cheapest sequence of sweeps, each over some of the largest factors."""
    if _estimate_qr_cost(matrix.row_count, matrix.column_count) < 2 * _COST_PER_SWEEP:
        return []
    by_size = sorted(
        range(len(matrix.level_counts)), key=lambda factor: -matrix.level_counts[factor]
    )
    plans: list[tuple[float, float, list[list[int]]]] = [(0.0, matrix.row_count, [])]
    for factor_count in range(len(by_size), 0, -1):
        factors = by_size[:factor_count]
        partition = _ColumnPartition.from_matrix(matrix, factors)
        covariate_count, other_count = len(partition.covariates), len(partition.other_columns)
        row_count = covariate_count * _estimate_cell_count(matrix, factors)
        if not covariate_count or row_count > matrix.row_count / 2:
            continue
        projection_count = covariate_count * (other_count + covariate_count / 2)
        row_cost = projection_count * _COST_PER_PROJECTED_VALUE + _estimate_qr_cost(1, other_count)
        cost, sweeps = min((cost + rows * row_cost, sweeps) for cost, rows, sweeps in plans)
        cost += _COST_PER_SWEEP + projection_count * _COST_PER_SWEPT_COLUMN
        plans.append((cost, row_count, [*sweeps, factors]))
    return min(
        (cost + _estimate_qr_cost(rows, matrix.column_count), sweeps)
        for cost, rows, sweeps in plans
    )[1]


def _estimate_cell_count(matrix: ModelMatrix, factors: Sequence[int]) -> float:
    """Estimate the number of level combinations of ``factors`` that occur in ``matrix``.

    The count is exact if the number of possible combinations is near the row count, and is an
    upper bound otherwise.
    """
    max_cell_count = float(
        np.prod([matrix.level_counts[factor] for factor in factors], dtype=float)
    )
    if max_cell_count <= matrix.row_count / 4 or max_cell_count > 8 * matrix.row_count:
        return min(max_cell_count, matrix.row_count)
    return _CellIndex(matrix, factors).cell_count  # nested factors occupy few cells


class _CellIndex:
    """Zero-based codes of the occupied cells of a set of factors."""

    def __init__(self, matrix: ModelMatrix, factors: Sequence[int]) -> None:
        cells = matrix.compute_cell_codes(tuple(factors)).astype(np.intp, copy=False)
        last_row = np.full(np.prod([matrix.level_counts[factor] for factor in factors]), -1)
        last_row[cells] = np.arange(matrix.row_count)
        is_occupied = last_row >= 0
        self.codes: IntArray = (
            cells if is_occupied.all() else (np.cumsum(is_occupied) - 1).take(cells)
        )
        self.representative_rows: IntArray = last_row[is_occupied]
        self.cell_count = len(self.representative_rows)

    def sum_by_cell(self, values: FloatArray) -> FloatArray:
        """Sum the per-row ``values`` within each cell."""
        return np.asarray(np.bincount(self.codes, values, self.cell_count), dtype=float)


class _CellProjector:
    """Basis vectors that are orthogonal within each cell, built by Gram-Schmidt.

    They are not normalized, so that the constant of an unweighted fit (None) needs no arithmetic.
    """

    def __init__(self, cells: _CellIndex, capacity: int) -> None:
        self.cells = cells
        self.basis_vectors: list[FloatArray | None] = []
        self.squared_norms = np.zeros((capacity, cells.cell_count))

    def compute_slopes(self, values: FloatArray) -> FloatArray:
        """Regress ``values`` on the basis within each cell; shape (capacity, cell_count)."""
        slopes = np.zeros_like(self.squared_norms)
        for slope, vector, squares in zip(
            slopes, self.basis_vectors, self.squared_norms, strict=False
        ):
            sums = self.cells.sum_by_cell(values if vector is None else values * vector)
            np.divide(sums, squares, out=slope, where=squares > 0)
        return slopes

    def subtract_projection(
        self, values: FloatArray, slopes: FloatArray, rows: slice = ALL_ROWS
    ) -> None:
        """Subtract the projection from ``values``, a vector or a block, in place."""
        for k, vector in enumerate(self.basis_vectors):
            projection = slopes[..., k, :].take(self.cells.codes[rows], axis=-1, mode="clip")
            if vector is not None:
                projection *= vector[rows]
            values -= projection

    def compute_refined_slopes(self, values: FloatArray) -> FloatArray:
        """Compute per-cell slopes in two passes, the second correcting summation error."""
        slopes = self.compute_slopes(values)
        self.subtract_projection(values, slopes)
        return slopes + self.compute_slopes(values)

    def add_constant(self) -> FloatArray:
        """Add the implicit constant as the first basis vector, and return its slopes."""
        self.squared_norms[0] = np.bincount(self.cells.codes, minlength=self.cells.cell_count)
        self.basis_vectors.append(None)
        slopes = np.zeros_like(self.squared_norms)
        slopes[0] = 1.0
        return slopes

    def add_vector(self, values: FloatArray) -> FloatArray:
        """Extend the basis to span ``values``, and return their slopes on it."""
        scale = np.ldexp(1.0, np.frexp(np.abs(values).max())[1])  # prevents overflow of the squares
        values /= scale
        slopes = np.zeros_like(self.squared_norms)
        for _ in range(2):
            previous_squares = self.cells.sum_by_cell(values * values)
            correction = self.compute_slopes(values)
            self.subtract_projection(values, correction)
            slopes += correction
        squares = self.cells.sum_by_cell(values * values)
        # Kahan's test: a vector that the second pass still shrinks is only rounding error.
        self.squared_norms[len(self.basis_vectors)] = np.where(
            squares > previous_squares / 4, squares, 0.0
        )
        slopes[len(self.basis_vectors)] = squares > previous_squares / 4
        self.basis_vectors.append(values)
        slopes *= scale
        return slopes


def _sweep_factors(matrix: ModelMatrix, factors: Sequence[int]) -> tuple[ModelMatrix, FloatArray]:
    """Return a cell matrix and a transposed R factor which, stacked, replace ``matrix``.

    The stacked pair has the same R factor as ``matrix``.
    """
    partition = _ColumnPartition.from_matrix(matrix, factors)
    cells = _CellIndex(matrix, factors)
    projector = _CellProjector(cells, len(partition.covariates))
    covariate_slopes = [
        projector.add_constant()
        if not numeric_indices and matrix.row_transform.sqrt_weights is None
        else projector.add_vector(
            replace(
                matrix,
                numeric_columns=[NumericColumn(0, numeric_indices)],
                categorical_blocks=(),
                column_centers=[0],
            ).to_dense()[:, 0]
        )
        for numeric_indices in partition.covariates
    ]
    other_matrix = matrix.select_column_blocks(
        partition.other_numeric_columns, partition.other_categorical_blocks
    )
    slopes = np.empty((other_matrix.column_count, *projector.squared_norms.shape))
    column_matrices = _split_into_columns(other_matrix)

    def project_columns(columns: slice) -> None:
        for column in range(columns.start, columns.stop):
            slopes[column] = projector.compute_refined_slopes(
                column_matrices[column].to_dense()[:, 0]
            )

    map_parallel(
        project_columns, split_rows(other_matrix.column_count, _SWEEP_PASSES * matrix.row_count)
    )

    def fill_remainder(block: FloatArray, rows: slice) -> None:
        projector.subtract_projection(other_matrix.fill_block(block, rows), slopes, rows)

    remainder = np.zeros((matrix.column_count, other_matrix.column_count))
    remainder[partition.other_columns] = compute_blocked_qr(
        matrix.row_count, other_matrix.column_count, fill_remainder
    ).T
    return _build_cell_matrix(matrix, partition, projector, [*covariate_slopes, *slopes]), remainder


def _split_into_columns(matrix: ModelMatrix) -> list[ModelMatrix]:
    """Return a one-column matrix for each column of ``matrix``."""
    categorical_blocks = [
        block._replace(columns=block.columns[k : k + 1], coding=block.coding[k : k + 1])
        for block in matrix.categorical_blocks
        for k in range(len(block.columns))
    ]
    return [
        *(matrix.select_column_blocks([block], ()) for block in matrix.numeric_columns),
        *(matrix.select_column_blocks((), [block]) for block in categorical_blocks),
    ]


def _build_cell_matrix(
    matrix: ModelMatrix,
    partition: _ColumnPartition,
    projector: _CellProjector,
    slopes: list[FloatArray],
) -> ModelMatrix:
    """Build the matrix with one row per cell and basis vector.

    Its numeric variables are the covariates, followed by the other columns.
    """
    is_nonzero = projector.squared_norms > 0
    norms = np.sqrt(projector.squared_norms[is_nonzero])
    rows = projector.cells.representative_rows[np.nonzero(is_nonzero)[1]]
    variable_indices = {
        numeric_indices: (k,) for k, numeric_indices in enumerate(partition.covariates)
    }
    other_columns = enumerate(partition.other_columns, start=len(partition.covariates))
    return ModelMatrix(
        row_count=len(rows),
        numeric_columns=[
            *(
                block._replace(numeric_indices=variable_indices[block.numeric_indices])
                for block in partition.numeric_columns
            ),
            *(NumericColumn(column, (index,)) for index, column in other_columns),
        ],
        categorical_blocks=[
            block._replace(numeric_indices=variable_indices[block.numeric_indices])
            for block in partition.categorical_blocks
        ],
        column_centers=[0.0] * matrix.column_count,
        numeric_variables=[slope[is_nonzero] * norms for slope in slopes],
        codes=[codes[rows] for codes in matrix.codes],
        level_counts=matrix.level_counts,
    )
