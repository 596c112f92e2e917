"""Euclidean norms of the rows of an array."""

import numpy as np

from olsformula.array_types import FloatArray

_SAFE_SQUARED_NORM_RANGE = (1e-280, 1e280)
_MAX_HYPOT_SIZE = 200


def compute_row_norms(rows: FloatArray) -> FloatArray:
    """Compute the Euclidean norm of each of ``rows`` without overflow or underflow."""
    if rows.size <= _MAX_HYPOT_SIZE:
        return np.asarray(np.hypot.reduce(rows, axis=1, initial=0.0))
    squares = np.einsum("ij,ij->i", rows, rows)
    norms: FloatArray = np.sqrt(squares)
    is_out_of_range = (squares < _SAFE_SQUARED_NORM_RANGE[0]) | (
        squares > _SAFE_SQUARED_NORM_RANGE[1]
    )
    if is_out_of_range.any():
        norms[is_out_of_range] = np.hypot.reduce(rows[is_out_of_range], axis=1, initial=0.0)
    return norms


def normalize_rows(rows: FloatArray) -> FloatArray:
    """Scale each of ``rows`` to unit norm. Zero rows stay zero."""
    norms = compute_row_norms(rows)
    return rows / np.where(norms > 0, norms, 1.0)[:, None]
