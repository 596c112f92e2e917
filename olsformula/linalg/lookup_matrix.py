"""Products of a within-transformed matrix with many dummies, without generating those columns.

Subtracting fixed effects makes dummies dense. But a row of them is still a sum of a few table
lookups: one in the coding of each categorical block, less one in the effects of each absorbed
factor. So a sum over the rows needs only the cross-tabulations of the codes, and the work for each
row does not grow with the number of dummies.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, solve_triangular
lazy from scipy.sparse import csr_array

from olsformula.array_types import FloatArray, IntArray
from olsformula.linalg.model_matrix import ModelMatrix
from olsformula.linalg.qr import compute_r_factor
from olsformula.norms import compute_row_norms

# Below these sizes, dense blocks are as fast.
_MIN_ENTRY_COUNT = 200_000
_MIN_DUMMY_COUNT = 12
_MIN_DUMMIES_PER_NUMERIC_COLUMN = 2
_MIN_DUMMIES_PER_BLOCK_PAIR = 2  # each pair of blocks is cross-tabulated
_MAX_DENSE_LEVELS_PER_COLUMN = 3  # bounds a dense cross-tabulation by the size of the tables
# Of the relative error of the Gram matrix, which is about 1e-14, by its Cholesky factor.
_MAX_ERROR_AMPLIFICATION = 1e5


class Lookup(NamedTuple):
    """The matrix whose row i is ``sign * values[i] * table[:, codes[i]]``."""

    codes: IntArray
    values: FloatArray | None  # None stands for ones
    table: FloatArray  # columns x levels
    sign: float = 1.0

    @property
    def level_count(self) -> int:
        return int(self.table.shape[1])

    @property
    def is_small(self) -> bool:
        """Whether the table has few enough levels per column for dense operations."""
        return self.level_count <= _MAX_DENSE_LEVELS_PER_COLUMN * len(self.table)

    def scale_rows(self, values: FloatArray) -> FloatArray:
        """Multiply ``values`` by this lookup's per-row multipliers, if any."""
        return values if self.values is None else values * self.values

    def sum_by_level(self, values: FloatArray) -> FloatArray:
        """Sum ``values``, times the per-row multipliers, within each level."""
        sums: FloatArray = np.bincount(self.codes, self.scale_rows(values), self.level_count)
        return sums

    def sum_by_group(self, scales: FloatArray, groups: IntArray, group_count: int) -> FloatArray:
        """Sum the rows times ``scales`` by ``groups``; the shape is (columns, group_count)."""
        shape, values = (self.level_count, group_count), self.sign * self.scale_rows(scales)
        if min(shape) <= _MAX_DENSE_LEVELS_PER_COLUMN * len(self.table):
            cells = self.codes * group_count + groups
            counts = np.bincount(cells, values, shape[0] * shape[1]).reshape(shape)
            sums: FloatArray = self.table @ counts
            return sums
        transposed_counts = csr_array((values, (groups, self.codes)), shape[::-1])
        return np.array([transposed_counts @ column for column in self.table])

    def take_rows(self, rows: IntArray) -> Lookup:
        """Return the lookup of ``rows``, with only the levels that they have."""
        levels, codes = np.unique(self.codes[rows], return_inverse=True)
        values = None if self.values is None else self.values[rows]
        return Lookup(codes, values, self.table[:, levels], self.sign)


@dataclass(frozen=True)
class LookupMatrix:
    """A `ModelMatrix` as its dense numeric columns, and a sum of ``lookups`` for its dummies.

    Both are stored without the weights.
    """

    numeric_indices: list[int]
    numeric_block: FloatArray  # len(numeric_indices) x rows
    dummy_indices: IntArray
    lookups: Sequence[Lookup]
    weights: FloatArray

    @classmethod
    def from_matrix(cls, matrix: ModelMatrix) -> LookupMatrix:
        """Split ``matrix``, whose categorical columns must not be centered."""
        transform, blocks = matrix.row_transform, matrix.categorical_blocks
        numeric_indices = [numeric.column for numeric in matrix.numeric_columns]
        numeric = matrix.select_column_blocks(matrix.numeric_columns, ())
        unweighted = replace(transform, weights=None, sqrt_weights=None)
        numeric.row_transform = unweighted.select_columns(numeric_indices)
        dummy_indices = np.delete(np.arange(matrix.column_count), numeric_indices)
        lookups = []
        for block in blocks:
            table = np.zeros((len(dummy_indices), block.coding.shape[1]))
            table[np.searchsorted(dummy_indices, block.columns)] = block.coding
            codes = matrix.compute_cell_codes(block.factor_indices).astype(np.intp, copy=False)
            values = np.asarray(matrix.multiply_numerics(block.numeric_indices), dtype=float)
            lookups.append(Lookup(codes, values if block.numeric_indices else None, table))
        first, last = dummy_indices[[0, -1]]
        is_contiguous = last - first + 1 == len(dummy_indices)  # a slice copies no table
        columns = slice(first, last + 1) if is_contiguous else dummy_indices
        lookups += [
            Lookup(level_codes.astype(np.intp, copy=False), entries, effects[columns], -1.0)
            for level_codes, entries, effects in transform.iter_effects()
        ]
        weights = np.ones(matrix.row_count) if transform.weights is None else transform.weights
        return cls(numeric_indices, numeric.to_dense().T, dummy_indices, lookups, weights)

    @property
    def column_count(self) -> int:
        return len(self.numeric_indices) + len(self.dummy_indices)

    def take_rows(self, rows: IntArray) -> LookupMatrix:
        """Return the matrix of only ``rows``."""
        return replace(
            self,
            numeric_block=self.numeric_block[:, rows],
            lookups=[lookup.take_rows(rows) for lookup in self.lookups],
            weights=self.weights[rows],
        )

    def _multiply_dummies(self, vector: FloatArray) -> FloatArray:
        """Multiply the unweighted dummies by ``vector``."""
        result = np.zeros(len(self.weights))
        for lookup in self.lookups:
            result += lookup.scale_rows((lookup.sign * vector @ lookup.table).take(lookup.codes))
        return result

    def _compute_dummy_products(self, block: FloatArray) -> FloatArray:
        """Compute the weighted products of the dummies with each row of ``block``, as columns."""
        products = np.zeros((len(self.dummy_indices), len(block)))
        for product, values in zip(products.T, block, strict=True):
            weighted = values * self.weights
            for lookup in self.lookups:
                product += lookup.sign * (lookup.table @ lookup.sum_by_level(weighted))
        return products

    def matvec(self, vector: FloatArray) -> FloatArray:
        """Multiply the unweighted matrix by ``vector``."""
        result = self._multiply_dummies(vector[self.dummy_indices])
        result += vector[self.numeric_indices] @ self.numeric_block
        return result

    def sum_by_group(self, scales: FloatArray, groups: IntArray, group_count: int) -> FloatArray:
        """Sum the rows times ``weights * scales`` by ``groups``, as columns x groups."""
        sums, scales = np.empty((self.column_count, group_count)), scales * self.weights
        for column, values in zip(self.numeric_indices, self.numeric_block, strict=True):
            sums[column] = np.bincount(groups, values * scales, group_count)
        parts = (lookup.sum_by_group(scales, groups, group_count) for lookup in self.lookups)
        total = next(parts)
        for part in parts:
            total += part
        sums[self.dummy_indices] = total
        return sums

    def _compute_dummy_gram(self) -> tuple[FloatArray, FloatArray]:
        """Compute the dummies' Gram matrix, and the part of its diagonal before cancellation."""
        gram = np.zeros((len(self.dummy_indices),) * 2)
        for scaled in self._iter_scaled_tables():
            gram += np.dot(scaled, scaled.T)
        magnitudes = gram.diagonal().copy()
        for smaller, larger in self._iter_pairs():
            scales = smaller.scale_rows(self.weights)
            sums = larger.sum_by_group(scales, smaller.codes, smaller.level_count)
            product = smaller.sign * (sums @ smaller.table.T)
            gram += product + product.T
        return gram, magnitudes

    def _iter_scaled_tables(self) -> Iterator[FloatArray]:
        """Yield for each lookup a table that has the Gram matrix of its weighted rows."""
        for lookup in self.lookups:
            yield lookup.table * np.sqrt(lookup.sum_by_level(lookup.scale_rows(self.weights)))

    def _iter_pairs(self) -> Iterator[tuple[Lookup, Lookup]]:
        """Iterate over the pairs of lookups, with the one of fewer levels first."""
        return combinations(sorted(self.lookups, key=lambda lookup: lookup.level_count), 2)

    def compute_column_norms(self) -> FloatArray:
        """Compute the norms of the weighted columns, if no effects are subtracted."""
        norms = np.empty(self.column_count)
        norms[self.numeric_indices] = compute_row_norms(self.numeric_block * np.sqrt(self.weights))
        norms[self.dummy_indices] = compute_row_norms(np.hstack(list(self._iter_scaled_tables())))
        return norms

    def compute_gram(self) -> FloatArray:
        """Compute the weighted Gram matrix of all columns."""
        block, gram = self.numeric_block, np.empty((self.column_count,) * 2)
        dummies, numerics = self.dummy_indices, self.numeric_indices
        gram[np.ix_(dummies, dummies)] = self._compute_dummy_gram()[0]
        gram[np.ix_(dummies, numerics)] = products = self._compute_dummy_products(block)
        gram[np.ix_(numerics, dummies)] = products.T
        gram[np.ix_(numerics, numerics)] = (block * self.weights) @ block.T
        return gram

    def compute_r_factor(self) -> FloatArray | None:
        """Compute the R factor, or return None if the dummies are too ill-conditioned.

        Only the dummies are factorized by Cholesky's method. The numeric columns are replaced by
        their residuals from the dummies, which Householder QR factorizes.
        """
        with np.errstate(all="ignore"):  # overflow fails the test of the amplification
            gram, magnitudes = self._compute_dummy_gram()
            dummy_r, status = lapack.dpotrf(gram)
            if status:
                return None
            inverse = lapack.dtrtri(dummy_r)[0]
            if not magnitudes @ np.square(inverse).sum(axis=1) <= _MAX_ERROR_AMPLIFICATION:
                return None
        residuals, dummy_count = self.numeric_block.copy(), len(self.dummy_indices)
        r = np.zeros((self.column_count,) * 2)
        r[:dummy_count, self.dummy_indices] = dummy_r
        for _ in range(2):  # the second pass corrects the error of the first
            projections = inverse.T @ self._compute_dummy_products(residuals)
            r[:dummy_count, self.numeric_indices] += projections
            slopes = solve_triangular(dummy_r, projections, check_finite=False)
            for values, column_slopes in zip(residuals, slopes.T, strict=True):
                values -= self._multiply_dummies(column_slopes)
        residuals *= np.sqrt(self.weights)
        r[dummy_count:, self.numeric_indices] = compute_r_factor(residuals.T)
        return compute_r_factor(r)

    def bound_leverage(self, transform: FloatArray) -> FloatArray:
        """Bound the squared norm of each row of the weighted matrix times ``transform``.

        The product of two lookups is exact if one is small. Others are bounded by their norms.
        """
        dummy_transform = transform[self.dummy_indices].T
        tables = (dummy_transform @ lookup.table for lookup in self.lookups)
        lookups = [o._replace(table=table) for o, table in zip(self.lookups, tables, strict=True)]
        squares = np.zeros(len(self.weights))
        for lookup in lookups:
            squares += _compute_squared_row_norms(lookup)
        for first, second in replace(self, lookups=lookups)._iter_pairs():
            if first.is_small:
                products = (2 * first.sign * second.sign * first.table.T) @ second.table
                values = products.take(first.codes * second.level_count + second.codes)
                squares += first.scale_rows(second.scale_rows(values))
            else:
                squares += _compute_squared_row_norms(first) + _compute_squared_row_norms(second)
        root = compute_r_factor(transform[self.numeric_indices].T)
        numeric_norms = np.linalg.norm(root @ self.numeric_block, axis=0)
        bounds: FloatArray = self.weights * (np.sqrt(np.abs(squares)) + numeric_norms) ** 2
        return bounds


def _compute_squared_row_norms(lookup: Lookup) -> FloatArray:
    """Compute the squared Euclidean norm of each row that ``lookup`` represents."""
    squares = np.einsum("ij,ij->j", lookup.table, lookup.table).take(lookup.codes)
    return lookup.scale_rows(lookup.scale_rows(squares))


def has_many_dummies(matrix: ModelMatrix) -> bool:
    """Return whether `LookupMatrix` is faster than dense blocks, if ``matrix`` absorbs effects."""
    numeric_count = len(matrix.numeric_columns)
    dummy_count = matrix.column_count - numeric_count
    return (
        dummy_count >= _MIN_DUMMY_COUNT
        and dummy_count >= _MIN_DUMMIES_PER_NUMERIC_COLUMN * numeric_count
        and dummy_count >= _MIN_DUMMIES_PER_BLOCK_PAIR * len(matrix.categorical_blocks) ** 2
        and matrix.row_count * dummy_count >= _MIN_ENTRY_COUNT
    )


def build_lookup_matrix(matrix: ModelMatrix) -> LookupMatrix | None:
    """Split ``matrix`` if it absorbs effects and has many dummies; otherwise return None."""
    is_preferred = matrix.row_transform.absorbed_rank and has_many_dummies(matrix)
    return LookupMatrix.from_matrix(matrix) if is_preferred else None
