"""A cross table whose connected components are dense, as with trade flows by pair and year."""

from dataclasses import dataclass, replace

import numpy as np
lazy from scipy.sparse import csr_array

from olsformula.array_types import FloatArray, IntArray
from olsformula.fixed_effects.levels import LevelCodes, sum_by_cell
from olsformula.linalg.projection import SparseArray

_MAX_CELLS_PER_NONZERO = 3
_MIN_BLOCK_CELLS = 256  # enough to amortize a BLAS call


@dataclass(frozen=True)
class BlockTable:
    """A permuted block-diagonal matrix, with the blocks padded by zeros to one shape.

    Its products are several times faster than those of a sparse array.
    """

    blocks: FloatArray  # components x rows x columns
    row_indices: IntArray  # of each row, among the rows of all blocks
    column_indices: IntArray  # of each column, among the columns of all blocks

    @classmethod
    def from_factors(
        cls,
        first: LevelCodes,
        second: LevelCodes,
        components: LevelCodes,
        weights: FloatArray | None,
    ) -> BlockTable | None:
        """Sum ``weights`` by pair of levels, given the ``components`` of ``second``'s levels.

        Return None if the blocks would be small or mostly zero.
        """
        max_cells = _MAX_CELLS_PER_NONZERO * len(first.codes)
        column_indices, block_columns = _index_within_blocks(components)
        if first.size * block_columns > max_cells:
            return None
        first_components = components.codes.take(first.take_last_by_level(second.codes))
        row_indices, block_rows = _index_within_blocks(
            LevelCodes(first_components, components.size)
        )
        if (
            block_rows * block_columns < _MIN_BLOCK_CELLS
            or components.size * block_rows * block_columns > max_cells
        ):
            return None
        starts, offsets = row_indices * block_columns, column_indices % block_columns
        blocks = sum_by_cell(
            lambda rows: starts.take(first.codes[rows]) + offsets.take(second.codes[rows]),
            components.size * block_rows * block_columns,
            len(first.codes),
            weights,
        ).reshape(components.size, block_rows, block_columns)
        is_dense = blocks.size <= _MAX_CELLS_PER_NONZERO * np.count_nonzero(blocks > 0)
        return cls(blocks, row_indices, column_indices) if is_dense else None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.row_indices), len(self.column_indices)

    @property
    def size(self) -> int:
        """The number of stored entries."""
        return self.blocks.size

    @property
    def T(self) -> BlockTable:
        """The transposed table."""
        return BlockTable(self.blocks.mT, self.column_indices, self.row_indices)

    def square_entries(self) -> BlockTable:
        """Return the table with each entry squared."""
        return replace(self, blocks=self.blocks**2)

    def __matmul__(self, columns: FloatArray) -> FloatArray:
        """Multiply by ``columns``, a vector or a matrix."""
        count, block_rows, block_columns = self.blocks.shape
        rows = np.atleast_2d(columns.T)
        padded = np.zeros((len(rows), count * block_columns))
        for padded_row, row in zip(padded, rows, strict=True):  # faster than a 2-D assignment
            padded_row[self.column_indices] = row
        products = padded.reshape(-1, count, block_columns).swapaxes(0, 1) @ self.blocks.mT
        rows = (
            products.swapaxes(0, 1).reshape(-1, count * block_rows).take(self.row_indices, axis=1)
        )
        product: FloatArray = rows.T if columns.ndim == 2 else rows[0]
        return product

    def tocsr(self) -> SparseArray:
        """Convert to a sparse array."""
        count, block_rows, block_columns = self.blocks.shape
        columns = np.zeros(count * block_columns, dtype=np.intp)
        columns[self.column_indices] = np.arange(len(self.column_indices))
        rows = csr_array(self.blocks.reshape(-1, block_columns)[self.row_indices])
        offsets = np.repeat(self.row_indices // block_rows * block_columns, np.diff(rows.indptr))
        return csr_array((rows.data, columns.take(offsets + rows.indices), rows.indptr), self.shape)


def _index_within_blocks(components: LevelCodes) -> tuple[IntArray, int]:
    """Index the levels in blocks of equal size, one for each component, and return that size."""
    counts = np.bincount(components.codes, minlength=components.size)
    block_size, level_count = int(counts.max()), len(components.codes)
    offsets = np.arange(components.size) * block_size - (np.cumsum(counts) - counts)
    indices = np.empty(level_count, dtype=np.intp)
    order = np.argsort(components.codes, kind="stable")
    indices[order] = np.arange(level_count) + np.repeat(offsets, counts)
    return indices, block_size
