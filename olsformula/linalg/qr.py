"""Blocked Householder QR that computes only the R factor.

The threads call ``dgeqrf`` and ``dormqr``, because SciPy releases the GIL in those routines.
"""

import threading
from collections.abc import Callable

import numpy as np
from scipy.linalg import blas, lapack

from olsformula.array_types import FloatArray
from olsformula.linalg.model_matrix import choose_block_size
from olsformula.parallel import limit_blas_threads_for, map_parallel, reduce_parallel, split_rows

type BlockWriter = Callable[[FloatArray, slice], object]
# Approximate columns needed to saturate one thread in a tiled factorization.
_COLUMNS_PER_THREAD = 384
_TILE_COLUMNS = 128
_MIN_SEGMENT_ROWS_PER_COLUMN = 4  # Keeps the single-threaded merge a small fraction of the work.
_MAX_PANEL_COLUMNS = 64  # LAPACK's largest block size, which determines its workspace


def update_r_factor(r_factor: FloatArray, rows: FloatArray, is_triangular: bool = False) -> None:
    """Update ``r_factor`` in place with additional ``rows``, which may be destroyed."""
    panel_size = min(len(r_factor), max(16, len(rows) // 8), _MAX_PANEL_COLUMNS)
    r_factor[:] = lapack.dtpqrt(
        len(rows) if is_triangular else 0,
        panel_size,
        r_factor,
        rows,
        overwrite_a=True,
        overwrite_b=True,
    )[0]


def compute_blocked_qr(row_count: int, column_count: int, fill_block: BlockWriter) -> FloatArray:
    """Compute the square R factor of a matrix that is generated block by block.

    ``fill_block(block, rows)`` writes the slice ``rows`` into the transposed ``block``. Several
    threads may call it concurrently.
    """
    row_segments = split_rows(row_count, column_count, _MIN_SEGMENT_ROWS_PER_COLUMN * column_count)
    with limit_blas_threads_for(row_count * column_count):
        if len(row_segments) * _COLUMNS_PER_THREAD < column_count:
            return _factorize_row_blocks(
                slice(0, row_count), column_count, fill_block, _factorize_by_tiles
            )
        return reduce_parallel(
            lambda rows: _factorize_row_blocks(rows, column_count, fill_block, _factorize_in_place),
            _merge_r_factors,
            row_segments,
        )


def _factorize_row_blocks(
    rows: slice, column_count: int, fill_block: BlockWriter, factorize: Callable[[FloatArray], None]
) -> FloatArray:
    """Compute the R factor of the slice ``rows``, updating it one block at a time."""
    start, row_count = rows.start, rows.stop - rows.start
    processed_count = min(row_count, column_count + choose_block_size(column_count))
    buffer = np.empty((column_count, processed_count))
    fill_block(buffer, slice(start, start + processed_count))
    factorize(buffer.T)
    for column in range(min(column_count, processed_count) - 1):
        buffer[column, column + 1 : column_count] = 0.0  # LAPACK's reflectors
    # R stays in the top rows and is updated with each block. Its zeros stay exact.
    while processed_count < row_count:
        block_size = min(buffer.shape[1] - column_count, row_count - processed_count)
        if column_count + block_size < buffer.shape[1]:
            r_block = buffer[:, :column_count]
            buffer = np.empty((column_count, column_count + block_size))
            buffer[:, :column_count] = r_block
        first_row = start + processed_count
        fill_block(buffer[:, column_count:], slice(first_row, first_row + block_size))
        factorize(buffer.T)
        processed_count += block_size
    r = np.zeros((column_count, column_count), order="F")
    r[:processed_count] = buffer[:, :column_count].T
    return r


def _merge_r_factors(upper: FloatArray, lower: FloatArray) -> FloatArray:
    """Overwrite ``upper`` with the R factor of ``upper`` and ``lower`` stacked."""
    update_r_factor(upper, lower, is_triangular=True)
    return upper


def compute_r_factor(matrix: FloatArray) -> FloatArray:
    """Compute the square R factor of the dense ``matrix``."""
    row_count, column_count = matrix.shape
    return compute_blocked_qr(
        row_count, column_count, lambda block, row_slice: np.copyto(block, matrix[row_slice].T)
    )


def compute_trapezoidal_r(matrix: FloatArray) -> FloatArray:
    """Compute the R factor of ``matrix``, keeping only one zero row if it is wide.

    With that row, R is square whenever all columns but the last can be independent.
    """
    row_count, column_count = matrix.shape
    if row_count + 1 >= column_count:
        return compute_r_factor(matrix)
    r = np.zeros((row_count + 1, column_count), order="F")
    r[:row_count] = matrix
    with limit_blas_threads_for(r.size):
        factorize = _factorize_by_tiles if row_count > _COLUMNS_PER_THREAD else _factorize_in_place
        factorize(r[:row_count])
    r[:, :row_count] = np.triu(r[:, :row_count])
    return r


def _factorize_in_place(matrix: FloatArray) -> None:
    """Overwrite ``matrix`` with its R factor and Householder reflectors."""
    if matrix.size:
        matrix[:] = _compute_reflectors(matrix)[0]


def _compute_reflectors(matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return R with the reflectors below it, and their scales. ``matrix`` may be destroyed."""
    workspace_size = _MAX_PANEL_COLUMNS * matrix.shape[1]
    reflectors, scales, *_ = lapack.dgeqrf(matrix, workspace_size, overwrite_a=True)
    return reflectors, scales


def _factorize_by_tiles(matrix: FloatArray) -> None:
    """Factorize ``matrix`` in place, in parallel over tiles of columns.

    Each tile applies the reflectors of the preceding tiles as they become available.
    """
    row_count, column_count = matrix.shape
    starts = range(0, column_count, _TILE_COLUMNS)
    done_events = {start: threading.Event() for start in starts}
    reflections: dict[int, tuple[FloatArray, FloatArray]] = {}
    workspace_size = _MAX_PANEL_COLUMNS * (_TILE_COLUMNS + _MAX_PANEL_COLUMNS + 1)

    def factorize_tile(start: int) -> None:
        tile = matrix[:, start : start + _TILE_COLUMNS]
        try:
            for previous_start in range(0, min(start, row_count), _TILE_COLUMNS):
                done_events[previous_start].wait()
                tile[previous_start:] = lapack.dormqr(
                    "L", "T", *reflections[previous_start], tile[previous_start:], workspace_size
                )[0]
            if start < row_count:
                reflectors, scales = _compute_reflectors(tile[start:])
                tile[start:] = reflectors
                reflections[start] = reflectors[:, : len(scales)], scales
        finally:
            done_events[start].set()

    map_parallel(factorize_tile, starts)


def scipy_matmul(a: FloatArray, b: FloatArray) -> FloatArray:
    """Compute ``a @ b`` with SciPy's BLAS, for loops that also call SciPy's LAPACK.

    The threads of NumPy's BLAS would contend with SciPy's.
    """
    result: FloatArray = blas.dgemm(1.0, a, b) if a.size and b.size else a @ b
    return result
