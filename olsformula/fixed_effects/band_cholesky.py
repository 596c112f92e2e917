"""The Cholesky factorization of a sparse matrix, permuted into a band and a dense border."""

from typing import NamedTuple

import numpy as np
from scipy import linalg
lazy from scipy.sparse import tril
lazy from scipy.sparse.csgraph import reverse_cuthill_mckee

from olsformula.array_types import FloatArray, IntArray
from olsformula.linalg.projection import SparseArray

_MAX_DENSE_CHOLESKY_SIZE = 200
_MIN_BORDER_DEGREE_RATIO = 20  # relative to the median degree
# Tried in order, until one makes the matrix numerically positive definite.
_RIDGES = (1e-11, 1e-9, 1e-7, 1e-4)


class BandOrdering(NamedTuple):
    """A permutation of the levels into a band and a dense border.

    Levels that are connected only by long paths can be ordered so that the matrix is banded.
    High-degree levels, such as years, form the border. The cost is known before factorization.
    """

    band: IntArray
    border: IntArray
    bandwidth: int

    @classmethod
    def from_matrix(cls, matrix: SparseArray) -> BandOrdering:
        """Choose the cheaper of a reverse Cuthill-McKee and a dense ordering of ``matrix``."""
        size, degrees = matrix.shape[0], np.diff(matrix.indptr)
        dense_ordering = cls(np.arange(0), np.arange(size), 0)
        is_border = degrees > min(_MIN_BORDER_DEGREE_RATIO * max(np.median(degrees), 1), size / 4)
        if size <= _MAX_DENSE_CHOLESKY_SIZE or is_border.all():
            return dense_ordering
        band = np.flatnonzero(~is_border)
        band_matrix = matrix[band][:, band]
        order = reverse_cuthill_mckee(band_matrix, symmetric_mode=True)
        ranks, entries = np.argsort(order), band_matrix.tocoo()
        bandwidth = int(np.abs(ranks[entries.row] - ranks[entries.col]).max(initial=0))
        band_ordering = cls(band[order], np.flatnonzero(is_border), bandwidth)
        return min(dense_ordering, band_ordering, key=lambda ordering: ordering.factorization_cost)

    @property
    def entry_count(self) -> int:
        """The number of stored entries in the band and the border."""
        return len(self.band) * (self.bandwidth + 1 + len(self.border)) + len(self.border) ** 2

    @property
    def factorization_cost(self) -> float:
        """The approximate number of multiplications in the factorization."""
        return len(self.band) * (self.bandwidth + len(self.border)) ** 2 + len(self.border) ** 3 / 3


class BorderedBandCholesky:
    """The Cholesky factor of a singular matrix with unit diagonal, plus a small ridge."""

    def __init__(self, matrix: SparseArray, ordering: BandOrdering) -> None:
        self.band, self.border, bandwidth = ordering
        lower = tril(matrix[self.band][:, self.band], format="coo")
        border_rows = matrix[self.border].toarray()
        for ridge in _RIDGES:
            diagonals = np.zeros((bandwidth + 1, len(self.band)), order="F")
            diagonals[lower.row - lower.col, lower.col] = lower.data
            try:
                return self._factorize_blocks(diagonals, border_rows, ridge)
            except linalg.LinAlgError:
                continue
        raise linalg.LinAlgError("The matrix is not positive semidefinite.")

    def _factorize_blocks(
        self, diagonals: FloatArray, border_rows: FloatArray, ridge: float
    ) -> None:
        """Factorize the band, then the Schur complement of the border, with ``ridge`` added."""
        diagonals[0] += ridge
        self._band_factor = linalg.cholesky_banded(diagonals, True, lower=True, check_finite=False)
        self._coupling_block = self._solve_band(border_rows[:, self.band].T)
        complement = border_rows[:, self.border] - self._coupling_block.T @ self._coupling_block
        complement[np.diag_indices_from(complement)] += ridge
        self._border_factor = (
            linalg.cholesky(complement, check_finite=False) if complement.size else complement
        )

    def _solve_band(self, columns: FloatArray, transpose: bool = False) -> FloatArray:
        """Solve with the band's lower triangular factor, or with its transpose."""
        if not columns.size:
            return columns
        solution: FloatArray = linalg.lapack.dtbtrs(
            self._band_factor, columns, "L", "NT"[transpose]
        )[0]
        return solution

    def solve(self, rows: FloatArray) -> FloatArray:
        """Multiply each of ``rows`` by the inverse of the matrix."""
        band_values = self._solve_band(rows[:, self.band].T)
        border_values = rows[:, self.border].T - self._coupling_block.T @ band_values
        if border_values.size:
            border_values = linalg.cho_solve(
                (self._border_factor, False), border_values, check_finite=False
            )
        result = np.empty_like(rows)
        result[:, self.border] = border_values.T
        result[:, self.band] = self._solve_band(
            band_values - self._coupling_block @ border_values, transpose=True
        ).T
        return result
