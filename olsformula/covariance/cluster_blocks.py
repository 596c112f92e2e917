"""Rows grouped by cluster, for the covariances that adjust for cluster leverage.

Those covariances are invariant to rotations of a cluster's rows, so a tall cluster is replaced by
its R factor, and no block has more rows than columns.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from olsformula.array_types import BoolArray, FloatArray, IntArray
from olsformula.estimation.nesting import find_nested_factors
from olsformula.estimation.solution import RegressionSolution
from olsformula.exceptions import OlsFormulaError
from olsformula.fixed_effects.factors import AbsorbedLeverage, Absorption
from olsformula.fixed_effects.levels import LevelCodes
from olsformula.linalg.model_matrix import choose_block_size
from olsformula.linalg.projection import RowBlock, SparseArray
from olsformula.linalg.qr import compute_blocked_qr
from olsformula.parallel import limit_blas_threads_for, map_parallel

MAX_CACHED_ENTRIES = 16_000_000
_CLUSTER_BATCH_ENTRIES = 1_000_000
_MAX_UNBLOCKED_ROWS = 20_000  # a cluster of more rows is read in blocks
_MAX_NARROW_COLUMNS = 32
_MAX_UNBLOCKED_NARROW_ROWS = 500
_MAX_FIXED_EFFECT_COLUMNS = 6_000


@dataclass(frozen=True)
class ClusteredRows:
    """Rows of columns and residuals, computed lazily as ``read_rows(rows) @ transform``."""

    codes: IntArray  # the cluster of each row
    read_rows: Callable[[IntArray], RowBlock]
    transform: FloatArray | None  # None is the identity
    column_count: int

    @classmethod
    def from_array(cls, values: FloatArray, codes: IntArray) -> ClusteredRows:
        """Wrap the in-memory rows ``values``, with the cluster ``codes``."""
        return cls(codes, partial(values.take, axis=0), None, values.shape[1])

    def iter_batches(self, workspace_size: int = 0) -> Iterator[tuple[IntArray, FloatArray]]:
        """Yield the codes of equal-sized clusters, and their rows as clusters x rows x columns.

        ``workspace_size`` is the number of elements that the caller allocates per cluster.
        """
        sizes = np.bincount(self.codes)
        # A small integer type enables NumPy's radix sort.
        compact_codes = self.codes.astype(np.min_scalar_type(len(sizes)))
        order = np.argsort(compact_codes, kind="stable")
        starts = np.cumsum(sizes) - sizes
        for size in np.unique(sizes).tolist():
            same_size_clusters = np.flatnonzero(sizes == size)
            step = choose_batch_size(max(size * self.column_count, workspace_size))
            for first in range(0, len(same_size_clusters), step):
                clusters = same_size_clusters[first : first + step]
                row_indices = order[starts[clusters, None] + np.arange(size)]
                yield clusters, self._compress_clusters(row_indices)

    def _compress_clusters(self, row_indices: IntArray) -> FloatArray:
        """Read and compress the clusters in ``row_indices``, of shape (clusters, size)."""
        cluster_count, size = row_indices.shape
        max_rows = (
            _MAX_UNBLOCKED_NARROW_ROWS
            if self.column_count <= _MAX_NARROW_COLUMNS
            else max(self.column_count, _MAX_UNBLOCKED_ROWS)
        )
        if cluster_count == 1 and size > max_rows:

            def fill_block(block: FloatArray, row_slice: slice) -> None:
                block[:] = self._apply_transform(self.read_rows(row_indices[0, row_slice])).T

            return compute_blocked_qr(size, self.column_count, fill_block)[None]
        rows = self.read_rows(row_indices.ravel())
        if self.transform is not None and not isinstance(rows, np.ndarray):
            dense_blocks, columns = _drop_empty_columns(rows, cluster_count)
            rows = _compress_tall_blocks(dense_blocks) @ self.transform[columns]
        else:
            rows = self._apply_transform(rows).reshape(cluster_count, size, self.column_count)
        return _compress_tall_blocks(rows)

    def _apply_transform(self, rows: RowBlock) -> FloatArray:
        """Return ``rows @ transform``, or ``rows`` if there is no transform."""
        return rows if self.transform is None else rows @ self.transform

    def compress_rows(self) -> tuple[FloatArray, IntArray]:
        """Return the compressed rows of all clusters, and the cluster code of each."""
        return _flatten_batches(list(self.iter_batches()))

    def cache_if_narrow(self) -> ClusteredRows:
        """Materialize small, narrow rows sequentially, which is faster than random access."""
        row_count, column_count = len(self.codes), self.column_count
        if column_count > _MAX_NARROW_COLUMNS or row_count * column_count > MAX_CACHED_ENTRIES:
            return self
        values, step = np.empty((row_count, column_count)), choose_block_size(column_count)

        def fill_rows(start: int) -> None:
            rows = np.arange(start, min(start + step, row_count))
            values[start : start + step] = self._apply_transform(self.read_rows(rows))

        with limit_blas_threads_for(values.size):
            map_parallel(fill_rows, range(0, row_count, step))
        return self.from_array(values, self.codes)

    def cache_if_small(self) -> ClusteredRows:
        """Materialize the compressed rows if they fit in ``MAX_CACHED_ENTRIES``."""
        batches, entry_count = [], 0
        for batch in self.iter_batches():
            batches.append(batch)
            entry_count += batch[1].size
            if entry_count > MAX_CACHED_ENTRIES:
                return self
        return self.from_array(*_flatten_batches(batches))


def choose_batch_size(entries_per_cluster: int) -> int:
    """Choose the number of clusters in a batch, each of which needs ``entries_per_cluster``."""
    return max(_CLUSTER_BATCH_ENTRIES // max(entries_per_cluster, 1), 1)


def _flatten_batches(batches: list[tuple[IntArray, FloatArray]]) -> tuple[FloatArray, IntArray]:
    """Concatenate ``batches`` into one array of rows and one of cluster codes."""
    return (
        np.vstack([rows.reshape(-1, rows.shape[2]) for _, rows in batches]),
        np.concatenate([np.repeat(clusters, rows.shape[1]) for clusters, rows in batches]),
    )


def _compress_tall_blocks(blocks: FloatArray) -> FloatArray:
    """Replace ``blocks`` by their R factors if they have more rows than columns."""
    if blocks.shape[1] <= blocks.shape[2]:
        return blocks
    return np.asarray(np.linalg.qr(blocks, mode="r"))


def _drop_empty_columns(rows: SparseArray, cluster_count: int) -> tuple[FloatArray, IntArray]:
    """Split sparse ``rows`` into equal dense blocks, and return each one's column indices."""
    entries = rows.tocoo()
    block, row = np.divmod(entries.row, rows.shape[0] // cluster_count)
    is_nonzero = np.zeros((cluster_count, rows.shape[1]), dtype=bool)
    is_nonzero[block, entries.col] = True
    column_indices = np.cumsum(is_nonzero, axis=1) - 1
    column_count = max(column_indices.max() + 1, 1)
    dense_blocks = np.zeros((cluster_count, rows.shape[0] // cluster_count, column_count))
    dense_blocks[block, row, column_indices[block, entries.col]] = entries.data
    return dense_blocks, np.argsort(~is_nonzero, axis=1, kind="stable")[:, :column_count]


class FixedEffectColumns(NamedTuple):
    """The columns of Q for the fixed effects' dummies that affect the CR2 adjustment.

    A level of the largest factor needs no column if it is nested in one cluster and its rows have
    equal weights. It then removes from that cluster's residuals only a direction that is
    orthogonal to every slope (Pustejovsky and Tipton, 2018, theorem 2).
    """

    leverage: AbsorbedLeverage
    column_indices: IntArray  # per level of the largest factor; -1 if it needs no column
    primary_column_count: int

    @classmethod
    def from_regression(cls, fit: RegressionSolution, absorption: Absorption) -> FixedEffectColumns:
        """Select the columns, raising if there are more than ``_MAX_FIXED_EFFECT_COLUMNS``."""
        fe_leverage = absorption.build_leverage("CR2")
        needs_column = _find_levels_needing_columns(fit, absorption, fe_leverage.factor_order[0])
        column_indices = np.where(needs_column, np.cumsum(needs_column) - 1, -1)
        columns = cls(fe_leverage, column_indices, int(needs_column.sum()))
        if columns.column_count > _MAX_FIXED_EFFECT_COLUMNS:
            raise OlsFormulaError(
                f"CR2 would need a column for each of {columns.column_count:,} absorbed levels "
                "that span clusters or have unequal weights, and takes up to "
                f"{_MAX_FIXED_EFFECT_COLUMNS:,}. Use CR1."
            )
        return columns

    @property
    def column_count(self) -> int:
        """The number of columns of the primary factor plus the rank of the other factors."""
        return self.primary_column_count + int(self.leverage.inverse_root.shape[1])

    def compute_rows(self, blocks: list[LevelCodes]) -> FloatArray:
        """Compute the unweighted basis rows for the absorbed columns ``blocks``."""
        primary_codes = blocks[self.leverage.factor_order[0]].codes
        primary_columns = np.zeros((len(primary_codes), self.primary_column_count))
        rows = np.flatnonzero(self.column_indices[primary_codes] >= 0)
        primary_columns[rows, self.column_indices[primary_codes[rows]]] = (
            self.leverage.primary_weights[primary_codes[rows]] ** -0.5
        )
        return np.hstack([primary_columns, self.leverage.compute_secondary_coordinates(blocks)])


def _find_levels_needing_columns(
    fit: RegressionSolution, absorption: Absorption, primary_index: int
) -> BoolArray:
    """Return a mask of the primary levels that span clusters or have unequal weights."""
    level_count, frame = absorption.level_counts[primary_index], fit.require_rows("CR2").frame
    if frame is None:
        is_nested = find_nested_factors(fit, attrgetter("clusters"))[primary_index]
        return np.full(level_count, not is_nested or fit.spec.options.weights is not None)
    codes = absorption.encode_rows(frame.absorbed_groupings)[primary_index]
    needs_column = np.zeros(level_count, dtype=bool)
    for values in (frame.clusters[0].codes, frame.precisions):
        if values is not None:
            level_values = np.empty(level_count, dtype=values.dtype)
            level_values[codes] = values
            needs_column[codes[level_values[codes] != values]] = True
    return needs_column
