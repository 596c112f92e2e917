"""The effect of reordering or adding terms, computed from the R factor of a fit."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from olsformula.array_types import FloatArray
from olsformula.design.design_info import DesignInfo
from olsformula.estimation.result import FitResult
from olsformula.estimation.submodels import (
    CompressedMatrix,
    PartialContributions,
    TermContribution,
    compute_q_basis,
    express_design_in_fit,
    get_sequential_contribution,
)
from olsformula.exceptions import OlsFormulaError
from olsformula.linalg.least_squares import LeastSquaresSolution
from olsformula.linalg.qr import compute_r_factor, scipy_matmul
from olsformula.norms import compute_row_norms

_MAX_RELATIVE_ERROR = 1e-7  # of a residual column; a candidate with more is solved and refined


def iter_sequential_contributions(fit: FitResult) -> Iterator[TermContribution]:
    """Yield the type I contribution of each term from Q'y, which is already in term order."""
    for columns in fit.design.term_columns:
        yield get_sequential_contribution(fit.solution, columns)


class TermReordering:
    """A fit under a given coding, in which each term in turn is moved to the end."""

    def __init__(self, fit: FitResult, design: DesignInfo) -> None:
        self.fit, self.design = fit, design
        solution = fit.solution if design is fit.design else self.compressed_matrix.solve()
        self.contributions = PartialContributions(solution)
        needs_rotation = fit.covariance.is_robust and design is not fit.design
        self.rotation = (
            compute_q_basis(solution, self.compressed_matrix.r).T @ compute_q_basis(fit.solution)
            if needs_rotation
            else None
        )

    @cached_property
    def compressed_matrix(self) -> CompressedMatrix:
        """The columns of ``design`` expressed in the fit; raises if they are not spanned."""
        columns = express_design_in_fit(self.design, self.fit)
        if columns is None:
            raise OlsFormulaError(
                "Type III tests need contrasts that span each factor's levels. Use type=2."
            )
        return columns

    def compute_contribution(
        self, columns: range, later_columns: Sequence[int]
    ) -> TermContribution:
        """Compute the contribution of ``columns`` when only ``later_columns`` follow them.

        Only a robust test needs the coordinates, and the entries of Q'y for ``later_columns``.
        """
        contribution = self.contributions.compute_contribution(columns, later_columns)
        if contribution is None:
            return self._refit_contribution(columns, later_columns)
        if self.rotation is None:
            return contribution
        return contribution._replace(coordinates=contribution.coordinates @ self.rotation)

    def _refit_contribution(self, columns: range, later_columns: Sequence[int]) -> TermContribution:
        """Compute the contribution of ``columns`` by solving the reordered model."""
        is_robust = self.fit.covariance.is_robust
        earlier_columns = sorted(
            set(range(len(self.design.column_names))).difference(columns, later_columns)
        )
        order = [*earlier_columns, *columns, *(later_columns if is_robust else ())]
        solution = self.compressed_matrix.solve(order)
        start, stop = np.searchsorted(
            solution.independent_columns,
            [len(earlier_columns), len(earlier_columns) + len(columns)],
        ).tolist()
        coordinates = np.empty((0, 0))
        if is_robust:
            directions = compute_q_basis(solution, self.compressed_matrix.r[:, order])[:, start:]
            coordinates = directions.T @ compute_q_basis(self.fit.solution)
        return TermContribution(stop - start, solution.qty[start:], coordinates)


class ColumnAdditions:
    """The regressions that add some columns of a fit to one of its submodels."""

    def __init__(
        self, fit: FitResult, submodel: CompressedMatrix, solution: LeastSquaresSolution
    ) -> None:
        """Residualize ``fit`` on ``submodel``, whose ``solution`` has no aliased column."""
        complement_basis = linalg.qr(submodel.r[:, :-1])[0][:, solution.rank :]
        self.residuals = scipy_matmul(complement_basis.T, fit.solution.r_factor.r)
        # A residual has the rounding error of its column, and that of the columns subtracted.
        norms = compute_row_norms(fit.solution.r_factor.r.T)
        submodel_errors = solution.rounding_error[:-1] @ compute_row_norms(solution.r_inverse)
        self.rounding_error = fit.solution.rounding_error + submodel_errors * norms

    def compute_response_coordinates(self, columns: Sequence[int]) -> FloatArray | None:
        """Compute the entries of Q'y for ``columns``, followed by the signed residual norm.

        Return None if a column may be aliased or the fit exact, which only a refit can decide.
        """
        indices = [*columns, -1]
        r = compute_r_factor(self.residuals[:, indices])
        inverse, is_singular = lapack.dtrtri(r)
        with np.errstate(over="ignore", invalid="ignore"):
            relative_error = (self.rounding_error[indices] @ np.abs(inverse)).max()
        return r[:, -1] if not is_singular and relative_error < _MAX_RELATIVE_ERROR else None
