"""The normal equations of the fixed effects, with the largest factor eliminated.

Write the dummies as ``[D E]``, where D belongs to the largest (primary) factor. ``D'WD`` is
diagonal, so its effects can be solved exactly. That leaves the Schur complement ``S = E'WE - E'WD
(D'WD)^-1 D'WE`` for the secondary factors. S is singular, since a constant can move between
factors.

Costs are operation counts, in units of one multiplication in a sparse matrix-vector product.
"""

import copy
import math
from collections.abc import Container, Sequence
from functools import cached_property, partial
from itertools import combinations, combinations_with_replacement, pairwise
from typing import Any

import numpy as np
lazy from scipy.sparse import (
    block_array,
    coo_array,
    csr_array,
    diags_array,
    eye_array,
    issparse,
    vstack,
)

from olsformula.array_types import FloatArray, IntArray
from olsformula.fixed_effects.block_table import BlockTable
from olsformula.fixed_effects.levels import LevelCodes, find_connected_components, sum_by_cell
from olsformula.linalg.model_matrix import choose_block_size
from olsformula.linalg.projection import RowBlock, SparseArray
from olsformula.parallel import map_columns, map_parallel, split_rows

type FactorPair = tuple[int, int]

DENSE_PRODUCT_COST = 0.1  # per multiplication of a dense matrix product or factorization
SPARSE_ENTRY_COST = 50  # to accumulate, allocate and copy one entry of a new sparse matrix
_TRANSPOSE_COST = 10  # per entry of a sparse matrix
_DENSE_MATVEC_COST = 0.25  # per entry
_SPARSE_PRODUCT_COST = 4  # per multiplication of two sparse matrices
_MAX_SAMPLE_LEVELS, _MAX_SAMPLE_FRACTION = 64, 0.01
_MAX_DENSE_CELLS_PER_ROW = 2
_MAX_DENSE_BATCH_SIZE = 8
_MIN_MEAN_RUN_LENGTH = 2  # in rows, for merging runs to cost less than it saves
_MIN_BLOCK_TABLE_ROWS = 200_000  # With fewer, the search for blocks costs more than it can save.
_DIAGONAL_TOLERANCE = 1e-13  # A diagonal entry below this fraction of its level's weight is zero.
# The blocks of S for a factor with this few levels are cheap to assemble and apply.
_MAX_NARROW_FACTOR_LEVELS = 32
_MIN_DIAGONAL_FRACTION = 0.25  # of a level's weight, for E'WE to approximate S


class ReducedSystem:
    """The Schur complement S. Vectors concatenate the levels of the secondary factors.

    The blocks of S among the ``implicit_factors`` can have more entries than the data, so they are
    applied through the cross tables. For such a pair of factors, ``blocks`` holds the block of
    ``E'WE``. For any other pair it holds the block of S.
    """

    def __init__(
        self,
        factors: Sequence[LevelCodes],
        weights: FloatArray | None,
        level_weights: Sequence[FloatArray],
    ) -> None:
        """Cross-tabulate ``factors``, largest first, given each one's ``level_weights``."""
        self.primary_weights = level_weights[0]
        self.secondary_weights = np.concatenate(level_weights[1:])
        ends = np.cumsum([0, *map(len, level_weights[1:])]).tolist()
        self.factor_slices, self.size = [slice(*pair) for pair in pairwise(ends)], ends[-1]
        self.row_count = len(factors[0].codes)
        pairs = list(combinations(range(len(factors)), 2))
        self._factors = factors
        self._components: dict[FactorPair, LevelCodes] = {}
        build_table = partial(self._build_table, weights)
        tables = map_columns(build_table, pairs, self.row_count * len(pairs))
        self.cross_tables = tables[: len(self.factor_slices)]  # the blocks of D'WE
        self.blocks = _add_transposes(
            {(j - 1, k - 1): t for (j, k), t in zip(pairs, tables, strict=True) if j}
        )
        self.implicit_factors = [
            k
            for k, cross_table in enumerate(self.cross_tables)
            if not _is_dense(cross_table) or cross_table.shape[1] > _MAX_NARROW_FACTOR_LEVELS
        ]
        all_pairs = combinations_with_replacement(range(len(self.factor_slices)), 2)
        self.blocks |= self._compute_blocks([p for p in all_pairs if p not in self._implicit_pairs])

    def find_components(self, pair: FactorPair) -> LevelCodes:
        """Find the connected components of a ``pair`` of factors, of which 0 is the primary."""
        if pair not in self._components:
            self._components[pair] = find_connected_components(*(self._factors[k] for k in pair))
        return self._components[pair]

    def _build_table(self, weights: FloatArray | None, pair: FactorPair) -> RowBlock:
        """Cross-tabulate a ``pair`` of factors, in dense blocks if it has such a structure."""
        first, second = (self._factors[k] for k in pair)
        if self.row_count >= _MIN_BLOCK_TABLE_ROWS and not _has_dense_table(first, second):
            table = BlockTable.from_factors(first, second, self.find_components(pair), weights)
            if table is not None:
                return table
        return build_cross_table(first, second, weights)

    @cached_property
    def _transposed_tables(self) -> list[RowBlock]:
        return [table.T for table in self.cross_tables]

    @property
    def _implicit_pairs(self) -> list[FactorPair]:
        """All unordered pairs of ``implicit_factors``, including each with itself."""
        return list(combinations_with_replacement(self.implicit_factors, 2))

    def compute_primary_means(self, effects: FloatArray) -> FloatArray:
        """Average the secondary ``effects`` over the rows of each primary level."""
        return self._average_effects(effects, range(len(self.cross_tables)))

    def _average_effects(self, effects: FloatArray, factors: Sequence[int]) -> FloatArray:
        """Average the ``effects`` of the secondary ``factors`` within the primary levels."""
        products = (
            multiply_rows(self.cross_tables[k], effects[..., self.factor_slices[k]])
            for k in factors
        )
        means = next(products)
        for product in products:
            means += product
        means /= self.primary_weights
        return means

    def compute_secondary_sums(self, primary_effects: FloatArray) -> FloatArray:
        """Compute the weighted sum of ``primary_effects`` in each secondary level."""
        return np.hstack([multiply_rows(t, primary_effects) for t in self._transposed_tables])

    def split_columns(self, column_count: int) -> list[slice]:
        """Split ``column_count`` right-hand sides into batches for products with the cross tables.

        A dense table is read once per batch, whereas a sparse product would copy a larger batch.
        """
        step = 1 if any(map(issparse, self.cross_tables)) else _MAX_DENSE_BATCH_SIZE
        return [slice(start, start + step) for start in range(0, column_count, step)]

    def matvec(self, effects: FloatArray, excluded_pairs: Container[FactorPair] = ()) -> FloatArray:
        """Multiply ``effects``, a vector or rows, by S without the ``excluded_pairs`` of blocks."""
        result, slices = np.zeros_like(effects), self.factor_slices
        if self.implicit_factors:
            means = self._average_effects(effects, self.implicit_factors)
            for k in self.implicit_factors:
                levels = slices[k]
                result[..., levels] = self.secondary_weights[levels] * effects[..., levels]
                result[..., levels] -= multiply_rows(self._transposed_tables[k], means)
        for (j, k), block in self.blocks.items():
            if (min(j, k), max(j, k)) not in excluded_pairs:
                result[..., slices[j]] += multiply_rows(block, effects[..., slices[k]])
        return result

    def enforce_zero_sums(self, sums: FloatArray) -> FloatArray:
        """Remove rounding error in place, so that each factor's reduced ``sums`` total zero."""
        for level_slice in self.factor_slices:
            weights = self.secondary_weights[level_slice]
            fractions = weights / weights.sum()
            sums[:, level_slice] -= sums[:, level_slice].sum(axis=1, keepdims=True) * fractions
        return sums

    def _compute_block(self, pair: FactorPair) -> RowBlock:
        """Compute the block of S for a ``pair`` of secondary factors."""
        j, k = pair
        first, second = (to_array(self.cross_tables[index]) for index in pair)
        projection = _multiply_transposed(first, second, 1 / self.primary_weights)
        if j != k:
            return to_array(self.blocks[pair]) - projection
        # The block's rows sum to zero, which gives the diagonal without cancellation.
        make_diagonal = np.diag if _is_dense(projection) else diags_array
        projection = projection - make_diagonal(projection.diagonal())
        return make_diagonal(projection.sum(axis=1)) - projection

    def _compute_blocks(self, pairs: Sequence[FactorPair]) -> dict[FactorPair, RowBlock]:
        """Compute the matrix block of each of the factor ``pairs``, and its transpose."""
        blocks = map_columns(self._compute_block, pairs, self.row_count)
        return _add_transposes(dict(zip(pairs, blocks, strict=True)))

    @cached_property
    def diagonal_scaling(self) -> FloatArray:
        """The scaling that gives S a unit diagonal; zero for levels the primary factor spans."""
        diagonal = self.secondary_weights.copy()
        for k, (table, levels) in enumerate(
            zip(self.cross_tables, self.factor_slices, strict=True)
        ):
            if k in self.implicit_factors:
                diagonal[levels] -= square_entries(table).T @ (1 / self.primary_weights)
            else:
                diagonal[levels] = self.blocks[k, k].diagonal()
        is_nonzero = diagonal > _DIAGONAL_TOLERANCE * self.secondary_weights
        scale: FloatArray = np.where(is_nonzero, diagonal, np.inf) ** -0.5
        return scale

    def find_representative_pairs(self) -> list[FactorPair]:
        """Find the off-diagonal ``blocks`` that equal or approximate those of S, in order.

        A block of ``E'WE`` is no approximation if the primary factor nearly spans a level.
        """
        ratios = self.secondary_weights * self.diagonal_scaling**2
        nearly_spanned = {
            k
            for k in self.implicit_factors
            if ratios[self.factor_slices[k]].max() * _MIN_DIAGONAL_FRACTION > 1
        }
        return [
            pair
            for pair in combinations(range(len(self.factor_slices)), 2)
            if pair not in self._implicit_pairs or nearly_spanned.isdisjoint(pair)
        ]

    @property
    def _matvec_operands(self) -> list[RowBlock]:
        """The tables that one ``matvec`` multiplies by, repeated once per use."""
        return [*self.blocks.values(), *2 * [self.cross_tables[k] for k in self.implicit_factors]]

    @property
    def sparse_matvec_cost(self) -> int:
        """The part of `matvec_cost` that is due to sparse arrays."""
        return sum(t.size + t.shape[0] for t in self._matvec_operands if issparse(t))

    @property
    def matvec_cost(self) -> float:
        """The cost of `matvec` for one vector."""
        dense_entry_count = sum(t.size for t in self._matvec_operands if not issparse(t))
        return float(self.sparse_matvec_cost + _DENSE_MATVEC_COST * dense_entry_count)

    @cached_property
    def product_cost(self) -> float:
        """The cost of the multiplications in `assemble_blocks`."""
        cost = 0.0
        for pair in self._implicit_pairs:
            tables: list[Any] = [self.cross_tables[k] for k in pair]
            first, second = map(_count_row_entries, tables)
            unit_costs = (_SPARSE_PRODUCT_COST, _DENSE_MATVEC_COST, DENSE_PRODUCT_COST)
            cost += unit_costs[sum(map(_is_dense, tables))] * float(
                np.einsum("i,i", first, second, dtype=float)
            )
            cost += 0 if any(map(_is_dense, tables)) else _TRANSPOSE_COST * tables[0].size
        return cost

    @cached_property
    def implicit_entry_count(self) -> float:
        """The number of nonzeros in the implicit blocks, estimated from a sample of their rows."""
        count = 0.0
        for j, k in self._implicit_pairs:
            first: Any = self.cross_tables[j]
            second: Any = self.cross_tables[k]
            if _is_dense(first) or _is_dense(second):
                block_count = first.shape[1] * second.shape[1]
            else:
                block_count = _estimate_product_entries(first.tocsr(), second.tocsr())
            count += len({j, k}) * block_count
        return count

    def assemble_blocks(self) -> ReducedSystem:
        """Return a copy of the system in which every block is explicit."""
        _ = self.diagonal_scaling  # cached first, so that both systems share it
        system = copy.copy(self)
        system.blocks = self.blocks | self._compute_blocks(self._implicit_pairs)
        system.implicit_factors = []
        return system

    def assemble_matrix(self) -> SparseArray:
        """Assemble S as a sparse matrix, scaled to a unit diagonal."""
        by_pair, order = self.assemble_blocks().blocks, range(len(self.factor_slices))
        blocks = [[by_pair[j, k] for k in order] for j in order]
        if all(map(_is_dense, by_pair.values())):
            matrix = csr_array(np.block(blocks))
        else:
            matrix = block_array([list(map(csr_array, row)) for row in blocks], format="csr")
        matrix.data *= np.repeat(self.diagonal_scaling, np.diff(matrix.indptr))
        matrix.data *= self.diagonal_scaling.take(matrix.indices)
        matrix.eliminate_zeros()
        return matrix


def multiply_rows(table: Any, rows: FloatArray) -> FloatArray:
    """Multiply the dense or sparse ``table`` by ``rows``, a vector or one vector in each row."""
    # Unlike the @ operator, np.dot releases the GIL for a product of any shape.
    products: FloatArray = np.dot(rows, table.T) if _is_dense(table) else (table @ rows.T).T
    return products


def _multiply_transposed(first: Any, second: Any, scale: FloatArray) -> Any:
    """Compute ``first.T @ diag(scale) @ second``, which is sparse only if both tables are."""
    if _is_dense(first) and _is_dense(second):  # by block, so that the scaled rows stay in cache
        step = choose_block_size(second.shape[1])
        blocks = (slice(start, start + step) for start in range(0, len(scale), step))
        return sum(first[rows].T @ (second[rows] * scale[rows, None]) for rows in blocks)
    if _is_dense(second):  # A sparse product would copy a column-major operand.
        return first.T @ np.multiply(second, scale[:, None], order="C")
    if _is_dense(first):
        return _multiply_transposed(second, first, scale).T
    entries = np.repeat(scale, np.diff(second.indptr))
    entries *= second.data
    second = _replace_entries(second, entries)
    transpose = first.T.tocsr()
    segments = split_rows(transpose.shape[0], transpose.nnz // transpose.shape[0] * 2)
    if len(segments) == 1:
        return transpose @ second
    return vstack(map_parallel(lambda rows: transpose[rows] @ second, segments), format="csr")


def _estimate_product_entries(first: SparseArray, second: SparseArray) -> float:
    """Estimate the number of nonzeros of ``first.T @ second`` from a sample of its rows."""
    level_count = first.shape[1]
    sample_size = min(math.ceil(level_count * _MAX_SAMPLE_FRACTION), _MAX_SAMPLE_LEVELS)
    levels = np.random.default_rng(0).choice(level_count, sample_size, replace=False)
    rows = np.flatnonzero(first @ np.bincount(levels, minlength=level_count))
    return float((first[rows][:, levels].T.tocsr() @ second[rows]).nnz * level_count / sample_size)


def _add_transposes(blocks: dict[FactorPair, RowBlock]) -> dict[FactorPair, RowBlock]:
    """Extend the upper ``blocks`` of a symmetric matrix with views for the lower ones."""
    return {(k, j): block.T for (j, k), block in blocks.items()} | blocks


def to_array(table: Any) -> Any:
    """Return ``table`` as a dense or sparse array."""
    return table.tocsr() if isinstance(table, BlockTable) else table


def _is_dense(table: RowBlock) -> bool:
    return isinstance(table, np.ndarray)


def _count_row_entries(table: Any) -> IntArray:
    """Count the stored entries in each row of ``table``."""
    if _is_dense(table):
        return np.broadcast_to(table.shape[1], len(table))
    if isinstance(table, BlockTable):
        return np.broadcast_to(table.blocks.shape[2], table.shape[0])
    counts: IntArray = np.diff(table.indptr)
    return counts


def square_entries(table: Any) -> Any:
    """Square each entry of a dense, sparse or block ``table``."""
    if isinstance(table, BlockTable):
        return table.square_entries()
    return table * table if _is_dense(table) else _replace_entries(table, table.data**2)


def _replace_entries(table: SparseArray, entries: FloatArray) -> SparseArray:
    """Return a CSR array with the sparsity pattern of ``table`` and the given ``entries``."""
    return type(table)((entries, table.indices, table.indptr), table.shape)


def _has_dense_table(first: LevelCodes, second: LevelCodes) -> bool:
    """Return whether the cross table of two factors is small enough to store densely."""
    return first.size * second.size <= _MAX_DENSE_CELLS_PER_ROW * len(first.codes)


def _tabulate_runs(first: LevelCodes, second: LevelCodes, weights: FloatArray | None) -> Any:
    """Build a COO array with an entry per row, or per run of equal levels if runs are long."""
    row_count, codes = len(first.codes), [first.codes, second.codes]
    index_dtype = np.int32 if row_count < 2**31 else np.int64
    is_start = np.ones(row_count, dtype=bool)
    np.not_equal(second.codes[1:], second.codes[:-1], out=is_start[1:])
    is_start[1:] |= first.codes[1:] != first.codes[:-1]
    if _MIN_MEAN_RUN_LENGTH * np.count_nonzero(is_start) <= row_count:
        starts = np.flatnonzero(is_start)
        codes = [levels.take(starts) for levels in codes]
        entries = (
            np.diff(starts, append=row_count).astype(float)
            if weights is None
            else np.add.reduceat(weights, starts)
        )
    else:
        entries = np.ones(row_count, index_dtype) if weights is None else weights
    indices = tuple(levels.astype(index_dtype) for levels in codes)
    return coo_array((entries, indices), (first.size, second.size))


def build_cross_table(
    first: LevelCodes, second: LevelCodes, weights: FloatArray | None
) -> RowBlock:
    """Sum ``weights`` for each pair of levels of ``first`` and ``second``."""
    shape, row_count = (first.size, second.size), len(first.codes)
    if _has_dense_table(first, second):
        # In column-major order, the inner loops of products run over the larger factor.
        table = sum_by_cell(
            lambda rows: second.codes[rows] * first.size + first.codes[rows],
            first.size * second.size,
            row_count,
            weights,
        )
        return table.reshape(shape, order="F")
    sums = _tabulate_runs(first, second, weights)
    # The conversion would sort each row to sum duplicates. The product sums them in linear time.
    sums.has_canonical_format = True
    sums = sums.tocsr()
    sums = sums @ eye_array(second.size, dtype=sums.dtype, format="csr")
    return _replace_entries(sums, sums.data.astype(float, copy=False))
