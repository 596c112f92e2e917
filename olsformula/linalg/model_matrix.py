"""A lazy model matrix that generates any block of rows on demand.

Blocks are transposed, with one row per model column. In C order, that is LAPACK's layout.
"""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from olsformula.array_types import Array, FloatArray, IntArray
from olsformula.linalg.row_transform import IDENTITY, RowTransform
from olsformula.parallel import limit_blas_threads_for, map_parallel, split_rows
lazy from olsformula.linalg.lookup_matrix import build_lookup_matrix

ALL_ROWS = slice(None)
_MIN_SQRT_WEIGHT_RATIO = 0.01  # relative to the largest sqrt(weight)
_MIN_SEGMENT_ROWS = 2048  # amortizes the call that writes each column
# Centers are moved to the means in a matrix of at least this many rows and entries.
_MIN_MEAN_CENTERED_ROWS = 1000
_MIN_MEAN_CENTERED_SIZE = 250_000
_CENTER_SAMPLE_SIZE = 256
_CLIPPED_COUNT = 4  # in each tail of the sample
_CENTER_BITS = 6  # below the sample's range, so that centered integers stay exact


class NumericColumn(NamedTuple):
    """A column that is a product of numeric variables; the intercept if there are none."""

    column: int
    numeric_indices: tuple[int, ...]


class CategoricalBlock(NamedTuple):
    """Columns that are a product of numeric variables and the coding of a factor cell."""

    columns: IntArray
    numeric_indices: tuple[int, ...]
    factor_indices: tuple[int, ...]  # the first varies fastest among cells
    coding: FloatArray  # columns x cells


class ColumnRoles(NamedTuple):
    """The number of columns in each role. They are ordered regressors, instruments, responses."""

    regressor_count: int
    instrument_count: int = 0  # of those that are not also regressors
    response_count: int = 1

    @property
    def regressors(self) -> slice:
        """The slice of the regressor columns, which come first."""
        return slice(0, self.regressor_count)

    @property
    def instruments(self) -> slice:
        """The slice of the instrument columns, which follow the regressors."""
        return slice(self.regressor_count, self.regressor_count + self.instrument_count)

    @property
    def responses(self) -> slice:
        """The slice of the response columns, which come last."""
        return slice(self.instruments.stop, sum(self))


@dataclass(slots=True)
class ModelMatrix:
    """``row_transform`` applied to ``X - column_centers``, stored as the variables of X."""

    row_count: int
    numeric_columns: Sequence[NumericColumn]
    categorical_blocks: Sequence[CategoricalBlock]
    column_centers: Sequence[float]  # one per column; zero for categorical columns
    numeric_variables: Sequence[Array]  # of any real dtype
    codes: Sequence[IntArray] = ()  # per factor, the level of each row
    level_counts: Sequence[int] = ()  # per factor, the number of levels
    row_transform: RowTransform = IDENTITY
    # Rows of `numeric_variables` in use, so that dropping missing values needs no copy.
    row_indices: IntArray | None = None
    instrument_count: int = 0
    response_count: int = 1
    requires_householder: bool = False  # excludes Cholesky QR

    @property
    def column_count(self) -> int:
        return len(self.column_centers)

    @property
    def roles(self) -> ColumnRoles:
        """The numbers of regressor, instrument and response columns."""
        regressor_count = len(self.column_centers) - self.instrument_count - self.response_count
        return ColumnRoles(regressor_count, self.instrument_count, self.response_count)

    def multiply_numerics(
        self, numeric_indices: tuple[int, ...], rows: slice | IntArray = ALL_ROWS
    ) -> Array | float:
        """Multiply the numeric variables ``numeric_indices`` elementwise at ``rows``."""
        if not numeric_indices:
            return 1.0
        source_rows = rows if self.row_indices is None else self.row_indices[rows]
        product = self.numeric_variables[numeric_indices[0]][source_rows]
        for index in numeric_indices[1:]:
            product = np.multiply(product, self.numeric_variables[index][source_rows], dtype=float)
        return product

    def compute_cell_codes(
        self, factor_indices: tuple[int, ...], rows: slice | IntArray = ALL_ROWS
    ) -> IntArray:
        """Compute the code of each row's combination of levels of ``factor_indices``."""
        cells = self.codes[factor_indices[-1]][rows]
        for factor in factor_indices[-2::-1]:
            stride = self.level_counts[factor]
            cells = cells.astype(np.intp, copy=False) * stride + self.codes[factor][rows]
        return cells

    def compute_column(self, column: int) -> Array | float:
        """Compute the raw ``column``, without centering or the row transform."""
        for columns, numeric_indices, factor_indices, coding in self.categorical_blocks:
            if column in columns:
                values: FloatArray = coding[columns == column][0].take(
                    self.compute_cell_codes(factor_indices)
                )
                return (
                    values * self.multiply_numerics(numeric_indices) if numeric_indices else values
                )
        return self.multiply_numerics(dict(self.numeric_columns)[column])

    def fill_block(self, block: FloatArray, rows: slice | IntArray) -> FloatArray:
        """Write ``rows`` into ``block``, of shape (column_count, len(rows)), and return it."""
        for column, numeric_indices in self.numeric_columns:
            product = self.multiply_numerics(numeric_indices, rows)
            np.subtract(product, self.column_centers[column], block[column], dtype=float)
        for columns, numeric_indices, factor_indices, coding in self.categorical_blocks:
            values = coding.take(self.compute_cell_codes(factor_indices, rows), axis=1)
            if numeric_indices:
                values *= self.multiply_numerics(numeric_indices, rows)
            block[columns] = values
        self.row_transform.transform_block(block, rows)
        return block

    def split_rows(self, min_rows: int = 1) -> list[slice]:
        """Split the rows into segments of at least ``min_rows`` rows, for parallel passes."""
        amortized_rows = min(_MIN_SEGMENT_ROWS, self.row_count // 2)
        return split_rows(self.row_count, self.column_count, max(min_rows, amortized_rows))

    def iter_blocks(self, segment: slice = ALL_ROWS) -> Iterator[tuple[slice, FloatArray]]:
        """Yield the row slices and transposed blocks of ``segment``, reusing one buffer."""
        step = choose_block_size(self.column_count)
        first, stop, _ = segment.indices(self.row_count)
        buffer = np.empty((self.column_count, min(step, stop - first)))
        for start in range(first, stop, step):
            rows = slice(start, min(start + step, stop))
            yield rows, self.fill_block(buffer[:, : rows.stop - start], rows)

    def to_dense(self) -> FloatArray:
        """Materialize the matrix, with shape (row_count, column_count)."""
        return self.fill_block(np.empty((self.column_count, self.row_count)), ALL_ROWS).T

    def matvec(self, vector: FloatArray) -> FloatArray:
        """Multiply by ``vector``, at a cost that is independent of the number of levels."""
        if self.row_transform.absorbed_rank:
            if lookup_matrix := build_lookup_matrix(self):
                with limit_blas_threads_for(self.row_count * self.column_count):
                    return lookup_matrix.matvec(vector) * np.sqrt(lookup_matrix.weights)
            return self.multiply_dense(vector)
        result = np.zeros(self.row_count)
        lookups = [vector[block.columns] @ block.coding for block in self.categorical_blocks]
        slopes = vector[[numeric.column for numeric in self.numeric_columns]]
        unweighted = self.select_column_blocks(self.numeric_columns, ())
        unweighted.row_transform = IDENTITY

        def multiply_segment(segment: slice) -> None:
            for rows, block in unweighted.iter_blocks(segment):
                result[rows] = slopes @ block
                for column_block, lookup in zip(self.categorical_blocks, lookups, strict=True):
                    values = lookup.take(self.compute_cell_codes(column_block.factor_indices, rows))
                    result[rows] += values * self.multiply_numerics(
                        column_block.numeric_indices, rows
                    )

        block_count = len(self.numeric_columns) + len(self.categorical_blocks)
        with limit_blas_threads_for(self.row_count * block_count):
            map_parallel(multiply_segment, split_rows(self.row_count, block_count))
        self.row_transform.weight_block(result[None], ALL_ROWS)
        return result

    def multiply_dense(self, vectors: FloatArray) -> FloatArray:
        """Multiply the first k columns by ``vectors`` of shape (..., k), through dense blocks."""
        result = np.empty((*vectors.shape[:-1], self.row_count))

        def multiply_segment(segment: slice) -> None:
            for rows, block in self.iter_blocks(segment):
                result[..., rows] = vectors @ block[: vectors.shape[-1]]

        with limit_blas_threads_for(self.row_count * self.column_count):
            map_parallel(multiply_segment, self.split_rows())
        return result

    def take_rows(self, rows: IntArray) -> ModelMatrix:
        """Return a matrix of the rows at the indices ``rows``."""
        return replace(
            self,
            row_count=len(rows),
            codes=[codes[rows] for codes in self.codes],
            row_transform=self.row_transform.take_rows(rows),
            row_indices=rows if self.row_indices is None else self.row_indices[rows],
        )

    def sample_rows(self, size: int) -> ModelMatrix:
        """Return a matrix of ``size`` rows, which are spread evenly but have no period."""
        fractions = np.sort(np.arange(size) * ((math.sqrt(5) - 1) / 2) % 1)
        return self.take_rows((fractions * self.row_count).astype(np.intp))

    def select_column_blocks(
        self,
        numeric_columns: Sequence[NumericColumn],
        categorical_blocks: Sequence[CategoricalBlock],
    ) -> ModelMatrix:
        """Return a matrix of ``numeric_columns`` followed by ``categorical_blocks``."""
        column_centers = [self.column_centers[numeric.column] for numeric in numeric_columns]
        renumbered_blocks = []
        for block in categorical_blocks:
            columns = len(column_centers) + np.arange(len(block.columns))
            renumbered_blocks.append(block._replace(columns=columns))
            column_centers += [0.0] * len(columns)
        numeric_columns = [
            NumericColumn(k, numeric.numeric_indices) for k, numeric in enumerate(numeric_columns)
        ]
        return replace(
            self,
            numeric_columns=numeric_columns,
            categorical_blocks=renumbered_blocks,
            column_centers=column_centers,
        )

    def find_column_blocks(
        self, columns: Container[int]
    ) -> tuple[list[NumericColumn], list[CategoricalBlock]]:
        """Find the column blocks that generate ``columns``, which must cover whole terms."""
        numeric_columns = [numeric for numeric in self.numeric_columns if numeric.column in columns]
        blocks = [block for block in self.categorical_blocks if int(block.columns[0]) in columns]
        return numeric_columns, blocks

    def select_columns(self, columns: Container[int]) -> tuple[list[int], ModelMatrix]:
        """Return the order of ``columns`` in their submatrix, and that submatrix."""
        numeric_columns, categorical_blocks = self.find_column_blocks(columns)
        order = [numeric.column for numeric in numeric_columns]
        order += [k for block in categorical_blocks for k in block.columns]
        return order, self.select_column_blocks(numeric_columns, categorical_blocks)

    def choose_column_centers(self) -> list[float]:
        """Choose centers for numeric columns: the median of the first, middle and last row.

        Any value within the data's range suffices, and a constant column becomes exactly zero. A
        row with a small weight may be an outlier, in which case the row with the maximum weight is
        used. In a large matrix, the centers are then moved to about the means, which keeps it well
        conditioned.
        """
        rows: Sequence[int] = (0, self.row_count // 2, self.row_count - 1)
        if (sqrt_weights := self.row_transform.sqrt_weights) is not None:
            max_weight_row = int(sqrt_weights.argmax())
            threshold = _MIN_SQRT_WEIGHT_RATIO * sqrt_weights.item(max_weight_row)
            if min(map(sqrt_weights.item, rows)) < threshold:
                rows = [max_weight_row] * 3
        if self.row_indices is not None:
            rows = self.row_indices[list(rows)].tolist()
        first, middle, last = rows
        medians = [
            float(sorted((variable.item(first), variable.item(middle), variable.item(last)))[1])
            for variable in self.numeric_variables
        ]
        column_centers = [0.0] * self.column_count
        for column, numeric_indices in self.numeric_columns:
            if numeric_indices:
                column_centers[column] = math.prod([medians[k] for k in numeric_indices])
        if (
            self.row_count < _MIN_MEAN_CENTERED_ROWS
            or self.row_count * self.column_count < _MIN_MEAN_CENTERED_SIZE
        ):
            return column_centers
        return replace(self, column_centers=column_centers)._estimate_means()

    def _estimate_means(self) -> list[float]:
        """Return ``column_centers`` plus each numeric column's winsorized mean in a sample."""
        numeric_columns = [numeric for numeric in self.numeric_columns if numeric.numeric_indices]
        sample = self.select_column_blocks(numeric_columns, ()).sample_rows(_CENTER_SAMPLE_SIZE)
        shares = np.full(_CENTER_SAMPLE_SIZE, 1 / _CENTER_SAMPLE_SIZE)
        weights, sample_weights = self.row_transform.weights, sample.row_transform.weights
        centers = np.array(self.column_centers)
        with np.errstate(all="ignore"):  # an overflow is reported after the factorization
            if weights is not None and sample_weights is not None:
                # A sample that misses the heavy rows moves the centers little.
                shares *= sample_weights / max(sample_weights.mean(), weights.mean())
            values = replace(sample, row_transform=IDENTITY).to_dense()
            lower, upper = np.sort(values.T)[:, [_CLIPPED_COUNT, -1 - _CLIPPED_COUNT]].T
            means = np.einsum("i,ij->j", shares, values.clip(lower, upper))
            steps = np.ldexp(1.0, np.frexp(upper - lower)[1] - _CENTER_BITS)
            offsets = np.where(upper > lower, np.round(means / steps) * steps, means)
        offsets[~np.isfinite(offsets)] = 0.0
        centers[[numeric.column for numeric in numeric_columns]] += offsets
        result: list[float] = centers.tolist()
        return result


def choose_block_size(column_count: int) -> int:
    """Choose the rows per block: cache-sized if narrow, and enough for fast QR if wide."""
    return max(4096, 120_000 // (column_count + 1))
