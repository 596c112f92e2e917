"""The classical covariance, and the base class of all robust covariances.

They apply to Q'y, so the bread of the sandwich is the identity.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.linalg import lapack

from olsformula.array_types import BoolArray, FloatArray
from olsformula.covariance.centering import center_interactions
from olsformula.data.dataset import describe_column
from olsformula.design.model_frame import ModelFrame
from olsformula.design.model_spec import FitOptions
from olsformula.estimation.covariance_interface import Covariance
from olsformula.estimation.estimates import FTest
from olsformula.estimation.solution import RegressionSolution
from olsformula.exceptions import FitWarning, format_list
from olsformula.norms import compute_row_norms, normalize_rows
from olsformula.parallel import multiply_matrices

_MEAT_TOLERANCE = 1e-13
_INESTIMABLE_TOLERANCE = 1e-7
# Of a combination's classical variance. The margin keeps rounding from deciding an exact half.
_MAX_SINGLE_CLUSTER_SHARE = 0.5 + 1e-7


class ClassicalCovariance(Covariance):
    """The covariance in which the entries of Q'y are uncorrelated, with variance sigma²."""

    cov_types = ("classical",)
    is_robust = False
    supports_batching = True

    @classmethod
    def from_regression(cls, name: str, fit: RegressionSolution) -> Self:
        """Build the covariance from the residual standard error and df of ``fit``."""
        return cls(name=name, scale=fit.sigma, df=fit.df_resid)

    def describe_assumption(self, options: FitOptions) -> str:
        variance = "equal variance"
        if options.weights is not None:
            variance = f"variance inversely proportional to {describe_column(options.weights)}"
        return f"assume independent errors of {variance}"

    def compute_standard_errors(self, coordinates: FloatArray) -> FloatArray:
        return compute_row_norms(coordinates) * self.scale

    def compute_row_standard_errors(
        self, compute_norms: Callable[[FloatArray | None], FloatArray]
    ) -> FloatArray:
        return compute_norms(None) * self.scale

    def compute_absorbed_mean_errors(
        self, fit: RegressionSolution, frame: ModelFrame
    ) -> FloatArray:
        absorbed_leverage = fit.compute_absorbed_leverage(frame, "An interval for a prediction")
        errors: FloatArray = self.scale * np.sqrt(
            fit.compute_coordinate_norms(frame) ** 2 + absorbed_leverage
        )
        return errors

    def compute_matrix(self, coordinates: FloatArray) -> FloatArray:
        scaled = coordinates * self.scale
        covariance: FloatArray = scaled @ scaled.T
        return covariance

    def whiten_qty(self, basis: FloatArray, scores: FloatArray) -> FloatArray:
        return scores


@dataclass(frozen=True, kw_only=True)
class SandwichCovariance(Covariance):
    """A covariance of Q'y of the form ``scale**2 * meat``."""

    is_robust = True

    meat: FloatArray
    # Unit-norm rows: the combinations whose variance cannot be estimated.
    inestimable_directions: FloatArray | None = None
    # For each clustering dimension that has any, the result of `find_single_cluster_directions`.
    single_cluster_directions: tuple[FloatArray, ...] = ()

    @classmethod
    def from_regression(cls, name: str, fit: RegressionSolution) -> Self:
        """Build the covariance from the scores of ``fit``, with its interactions centered."""
        return cls.from_scores(name, center_interactions(fit))

    @classmethod
    @abstractmethod
    def from_scores(cls, name: str, fit: RegressionSolution) -> Self:
        """Sum the scores of ``fit``, and pass the result to `from_meat`."""

    @classmethod
    def from_meat(cls, name: str, fit: RegressionSolution, meat: FloatArray, **fields: Any) -> Self:
        """Build from ``meat``, with a warning for coefficients whose standard error is NaN."""
        fields = {"name": name, "scale": fit.sigma, "df": fit.df_resid, **fields}
        covariance = cls(meat=meat, **fields)
        if not fit.sigma > 0:  # no residual variance; the fit already warns about that
            return replace(
                covariance, meat=np.eye(fit.rank), inestimable_directions=None, fit_warnings=()
            )
        is_nan = np.isnan(covariance.compute_standard_errors(fit.coefficients.coordinates))
        if not is_nan.any():
            return covariance
        message = describe_nan_errors(fit, is_nan)
        return replace(covariance, fit_warnings=covariance.explain_nan_errors(message))

    def explain_nan_errors(self, message: str) -> tuple[FitWarning, ...]:
        """Return the warnings, with one that gives the cause of the NaN errors in ``message``."""
        cause = "the rows that determine the estimate have zero residuals"
        return (*self.fit_warnings, FitWarning(f"{message}: {cause}."))

    @cached_property
    def _variance_tolerance(self) -> float:
        """The rounding error of a variance computed from the meat."""
        return _MEAT_TOLERANCE * float(self.meat.diagonal().max(initial=1.0))

    def compute_standard_errors(self, coordinates: FloatArray) -> FloatArray:
        directions = normalize_rows(coordinates)
        variances = np.einsum("ij,ij->i", multiply_matrices(directions, self.meat), directions)
        is_withheld = self.has_inestimable_component(coordinates)
        is_withheld |= self.is_single_cluster_estimate(coordinates)
        return self._to_standard_errors(compute_row_norms(coordinates), variances, is_withheld)

    def has_inestimable_component(self, coordinates: FloatArray) -> BoolArray:
        """Flag the rows of `coordinates` that are not orthogonal to `inestimable_directions`."""
        if self.inestimable_directions is None:
            return np.zeros(len(coordinates), dtype=bool)
        projections = normalize_rows(coordinates) @ self.inestimable_directions.T
        return compute_row_norms(projections) > _INESTIMABLE_TOLERANCE

    def is_single_cluster_estimate(self, coordinates: FloatArray) -> BoolArray:
        """Flag the rows of `coordinates` whose classical variance is mostly single clusters'."""
        flags = np.zeros(len(coordinates), dtype=bool)
        for rows in self.single_cluster_directions:
            shares = compute_row_norms(normalize_rows(coordinates) @ rows.T) ** 2
            flags |= shares > _MAX_SINGLE_CLUSTER_SHARE
        return flags

    def compute_row_standard_errors(
        self, compute_norms: Callable[[FloatArray | None], FloatArray]
    ) -> FloatArray:
        norms = compute_norms(None)

        def project_norms(directions: FloatArray) -> FloatArray:
            return compute_norms(directions) / np.where(norms > 0, norms, 1.0)

        eigenvalues, eigenvectors = np.linalg.eigh(self.meat)
        meat_root = eigenvectors * np.sqrt(np.abs(eigenvalues))
        is_negative = eigenvalues < -self._variance_tolerance  # possible with multiway clustering
        variances = np.square(project_norms(meat_root[:, ~is_negative]))
        variances -= np.square(project_norms(meat_root[:, is_negative]))
        is_withheld = np.zeros(len(norms), dtype=bool)
        if self.inestimable_directions is not None:
            is_withheld |= project_norms(self.inestimable_directions.T) > _INESTIMABLE_TOLERANCE
        for rows in self.single_cluster_directions:
            is_withheld |= project_norms(rows.T) ** 2 > _MAX_SINGLE_CLUSTER_SHARE
        return self._to_standard_errors(norms, variances, is_withheld)

    def _to_standard_errors(
        self, norms: FloatArray, variances: FloatArray, is_withheld: BoolArray
    ) -> FloatArray:
        """Combine the `norms` of coordinates with their `variances` at unit norm."""
        is_estimable = (variances > self._variance_tolerance) & ~is_withheld | (norms == 0)
        errors: FloatArray = norms * self.scale * np.sqrt(np.where(is_estimable, variances, np.nan))
        return errors

    def compute_matrix(self, coordinates: FloatArray) -> FloatArray:
        scaled_coordinates = coordinates * self.scale
        scaled_coordinates[np.isnan(self.compute_standard_errors(coordinates))] = np.nan
        product: FloatArray = scaled_coordinates @ self.meat @ scaled_coordinates.T
        return (product + product.T) / 2

    def whiten_qty(self, basis: FloatArray, scores: FloatArray) -> FloatArray:
        return self._whiten_by_cholesky(
            basis.T @ self.meat @ basis, lambda rows: rows @ basis, scores
        )

    def compute_overall_test(self, fit: RegressionSolution) -> FTest:
        """Test all slopes, skipping the QR because entries of Q'y are already orthonormal."""
        if self.coefficient_df is not None:  # each test has its own degrees of freedom
            return super().compute_overall_test(fit)
        slopes, df_model = slice(fit.rank - fit.df_model, None), fit.df_model
        qty = fit.solution.qty[slopes] / self.scale
        scores = self._whiten_by_cholesky(
            self.meat[slopes, slopes], lambda rows: rows[:, slopes], qty
        )
        return FTest.from_statistic(float(scores @ scores) / df_model, df_model, self.df)

    def _whiten_by_cholesky(
        self,
        covariance: FloatArray,
        project: Callable[[FloatArray], FloatArray],
        scores: FloatArray,
    ) -> FloatArray:
        """Whiten `scores`, or return NaN if any combination of them has no standard error.

        `project` maps rows of coordinates to the orthonormal axes of `scores`.
        """
        directions = self.inestimable_directions
        max_inestimable = 0.0 if directions is None else np.abs(project(directions)).max()
        if max_inestimable > _INESTIMABLE_TOLERANCE or any(
            np.linalg.norm(project(rows), 2) ** 2 > _MAX_SINGLE_CLUSTER_SHARE
            for rows in self.single_cluster_directions
        ):
            return np.full(len(scores), np.nan)
        # Cholesky fails unless every eigenvalue exceeds the tolerance, and is cheaper than eigh.
        _, is_singular = lapack.dpotrf(
            covariance - self._variance_tolerance * np.eye(len(covariance))
        )
        if is_singular:
            return np.full(len(scores), np.nan)
        result: FloatArray = lapack.dtrtrs(lapack.dpotrf(covariance)[0], scores, trans=1)[0]
        return result


def describe_nan_errors(fit: RegressionSolution, is_nan: BoolArray) -> str:
    """Start a warning that lists the coefficients in the mask `is_nan`."""
    names = [fit.design.column_names[k] for k in np.flatnonzero(is_nan)]
    return f"The standard error is NaN for {format_list(names)}"
