"""The R factor of a model's columns, which is all that least squares needs from the rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from olsformula.array_types import FloatArray, IntArray
from olsformula.linalg.cholesky_qr import compute_cholesky_qr, is_well_conditioned
from olsformula.linalg.grouped_qr import compute_grouped_qr
from olsformula.linalg.lookup_matrix import build_lookup_matrix
from olsformula.linalg.model_matrix import ColumnRoles, ModelMatrix
from olsformula.linalg.qr import compute_blocked_qr, compute_r_factor, compute_trapezoidal_r


@dataclass(frozen=True)
class RFactor:
    """R of a `ModelMatrix`, less ``column_centers``. Centering requires a leading intercept.

    R is square, unless there are more columns than rows. Then it has about as many rows as the
    data.
    """

    r: FloatArray
    column_centers: FloatArray
    row_count: int  # number of rows factorized
    roles: ColumnRoles
    cholesky_row_count: int = 0  # of the largest set of rows that Cholesky QR factorized

    @classmethod
    def from_matrix(cls, matrix: ModelMatrix) -> RFactor:
        """Factorize ``matrix`` with the algorithm that suits its shape, sparsity and condition."""
        row_count, cholesky_row_count = matrix.row_count, 0
        r: FloatArray | None
        if row_count + 1 < matrix.column_count:
            r = compute_trapezoidal_r(matrix.to_dense())
        elif lookup_matrix := build_lookup_matrix(matrix):
            r = lookup_matrix.compute_r_factor()
        else:
            r = compute_grouped_qr(matrix)
        if r is None and not matrix.requires_householder:
            r = compute_cholesky_qr(matrix)
            cholesky_row_count = 0 if r is None else row_count
        if r is None:
            r = compute_blocked_qr(row_count, matrix.column_count, matrix.fill_block)
        return cls(r, np.array(matrix.column_centers), row_count, matrix.roles, cholesky_row_count)

    @property
    def exceeds_cholesky_bound(self) -> bool:
        """Whether this merges Cholesky factors into a result too ill-conditioned for them."""
        return 0 < self.cholesky_row_count < self.row_count and not is_well_conditioned(
            self.r, self.cholesky_row_count
        )

    @property
    def regressor_centers(self) -> FloatArray:
        return self.column_centers[self.roles.regressors]

    @property
    def response_center(self) -> float:
        """The center of the only response."""
        return self.column_centers[self.roles.responses].item()

    def recenter_r(self, column_centers: FloatArray | float) -> FloatArray:
        """Return R for other ``column_centers``. Only the intercept's row differs."""
        r = self.r.copy()
        r[0] += r[0, 0] * (self.column_centers - column_centers)
        return r

    def merge(self, other: RFactor) -> RFactor:
        """Return the R factor of both row sets, centered as the one with more weight."""
        centers = (self if abs(self.r.item(0)) >= abs(other.r.item(0)) else other).column_centers
        r = compute_trapezoidal_r(np.vstack([self.recenter_r(centers), other.recenter_r(centers)]))
        cholesky_row_count = max(self.cholesky_row_count, other.cholesky_row_count)
        return RFactor(r, centers, self.row_count + other.row_count, self.roles, cholesky_row_count)

    def select_columns(self, regressors: Iterable[int], responses: Sequence[int]) -> RFactor:
        """Return the R factor of the columns ``responses`` on the columns ``regressors``."""
        columns = np.array([*regressors, *responses])
        if columns[0] == 0:
            r, centers = self.r, self.column_centers[columns]
        else:
            r, centers = self.recenter_r(0), 0.0 * columns
        roles = ColumnRoles(len(columns) - len(responses), response_count=len(responses))
        return RFactor(compute_trapezoidal_r(r[:, columns]), centers, self.row_count, roles)

    def select_response(self, index: int) -> RFactor:
        """Return the R factor of the regressors and the response at ``index``."""
        roles = self.roles
        return self.select_columns(range(roles.regressor_count), [roles.responses.start + index])

    def compute_residual_root(self, aliased: IntArray, tolerance: float = 0.0) -> FloatArray:
        """Compute triangular T, where T'T is the residual cross-product matrix of the responses.

        The residuals are from all other columns but ``aliased``. One whose norm is at most
        ``tolerance`` times that of its response becomes a column of zeros.
        """
        r, start = self.r, self.roles.responses.start - len(aliased)
        if len(aliased) or len(r) < r.shape[1]:
            r = compute_r_factor(np.delete(r, aliased, axis=1))
        root = r[start:, start:]
        is_spanned = np.hypot.reduce(root) <= tolerance * np.hypot.reduce(r[:, start:])
        return np.where(is_spanned, 0.0, root)
