"""The covariance interface. The estimators are in `olsformula.covariance`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from scipy.linalg import lapack

from olsformula.api_hints import suggest_equivalent
from olsformula.array_types import FloatArray, IntArray
from olsformula.design.model_frame import ModelFrame
from olsformula.design.model_spec import FitOptions
from olsformula.estimation.estimates import FTest, LinearCombinations
from olsformula.estimation.solution import RegressionSolution
from olsformula.exceptions import FitWarning, OlsFormulaError, format_list, suggest_name
from olsformula.linalg.batched import BatchedSolution
from olsformula.validation import make_argument_error

COVARIANCE_ESTIMATORS: dict[str, type[Covariance]] = {}


@dataclass(frozen=True, kw_only=True)
class Covariance(ABC):
    """An estimate of the covariance of Q'y. Subclasses register their ``cov_types``."""

    cov_types: ClassVar[tuple[str, ...]] = ()  # registered in COVARIANCE_ESTIMATORS
    supported_options: ClassVar[tuple[str, ...]] = ()  # besides cov_type
    is_robust: ClassVar[bool]
    supports_batching: ClassVar[bool] = False  # whether `compute_batched_meat` is implemented

    name: str
    scale: float  # the residual standard error
    df: float
    cluster_counts: tuple[int, ...] = ()  # one per cluster dimension
    coefficient_df: FloatArray | None = None  # set if df differs between coefficients
    fit_warnings: tuple[FitWarning, ...] = ()

    def __init_subclass__(cls) -> None:
        for name in vars(cls).get("cov_types", ()):
            if COVARIANCE_ESTIMATORS.setdefault(name, cls) is not cls:
                raise TypeError(f"`cov_types` of {cls.__name__} repeats the registered {name!r}.")

    @classmethod
    def validate_options(cls, name: str, options: FitOptions) -> None:
        """Reject ``options`` that the estimator ``name`` does not support, before reading rows."""
        for option in options.covariance_options:
            if option not in cls.supported_options:
                cov_types = (
                    repr(cov_type)
                    for cov_type, estimator in COVARIANCE_ESTIMATORS.items()
                    if option in estimator.supported_options
                )
                raise OlsFormulaError(
                    f"`{option}` requires cov_type={' or '.join(cov_types)}; got {name!r}."
                )

    @classmethod
    @abstractmethod
    def from_regression(cls, name: str, fit: RegressionSolution) -> Self:
        """Estimate the covariance called ``name`` for the regression ``fit``."""

    @classmethod
    def compute_batched_meat(
        cls, name: str, solution: BatchedSolution, nobs: IntArray
    ) -> FloatArray | None:
        """Compute ``cov(Q'y) / sigma**2`` for each matrix and response of ``solution``.

        None means the identity. NaN defers that model to `from_regression`.
        """
        return None

    @abstractmethod
    def describe_assumption(self, options: FitOptions) -> str:
        """Return the text that follows "Standard errors" in the summary's note."""

    @property
    def description(self) -> str:
        """A short label, such as ``CR1, 40 clusters``."""
        return self.name

    @property
    def note(self) -> str:
        """An additional note for the summary, or an empty string."""
        return ""

    @property
    def missing_error_notes(self) -> tuple[str, ...]:
        """The reasons to give in a table where an estimate has no standard error or test."""
        return ()

    @abstractmethod
    def compute_standard_errors(self, coordinates: FloatArray) -> FloatArray:
        """Compute the standard error of each row of ``coordinates``; NaN if not estimable."""

    @abstractmethod
    def compute_row_standard_errors(
        self, compute_norms: Callable[[FloatArray | None], FloatArray]
    ) -> FloatArray:
        """Compute the standard errors of many rows without materializing their coordinates.

        ``compute_norms(matrix)`` returns the row norms of ``coordinates @ matrix``, where None is
        the identity.
        """

    @abstractmethod
    def compute_matrix(self, coordinates: FloatArray) -> FloatArray:
        """Compute the covariance matrix of the combinations with these ``coordinates``."""

    @abstractmethod
    def whiten_qty(self, basis: FloatArray, scores: FloatArray) -> FloatArray:
        """Whiten ``scores``: Q'y along the orthonormal ``basis``, in units of sigma."""

    def compute_absorbed_mean_errors(
        self, fit: RegressionSolution, frame: ModelFrame
    ) -> FloatArray:
        """Compute the standard error of each predicted mean in ``frame``, with fixed effects."""
        raise OlsFormulaError(
            f"An interval for a prediction includes the error of its absorbed effects, which "
            f"{self.name} does not estimate. Use with_cov('HC1') or with_cov('classical') for it, "
            "or margins() for the differences that the predictors make."
        )

    def compute_t_df(self, fit: RegressionSolution, coordinates: FloatArray) -> FloatArray | float:
        """Compute the t test degrees of freedom for each row of ``coordinates``."""
        return self.df

    def compute_mean_df(
        self, fit: RegressionSolution, coordinates: FloatArray
    ) -> FloatArray | float:
        """Compute the degrees of freedom of predicted means with these ``coordinates``."""
        return self.compute_t_df(fit, coordinates)

    def compute_wald_test(self, fit: RegressionSolution, combinations: LinearCombinations) -> FTest:
        """Test that the independent ``combinations`` are all zero. F is NaN if untestable."""
        values, coordinates = combinations
        f = math.nan
        if len(values) and self.scale > 0 and np.isfinite(values).all():
            # Orthonormalizing the combinations gives the best-conditioned form of the test.
            basis, r_factor = np.linalg.qr(coordinates.T)
            scores = self.whiten_qty(
                basis, lapack.dtrtrs(r_factor, values / self.scale, trans=1)[0]
            )
            f = float(scores @ scores) / len(scores)
        return FTest.from_statistic(f, len(values), self.df)

    def compute_overall_test(self, fit: RegressionSolution) -> FTest:
        """Compute the Wald test that all coefficients but the intercept are zero."""
        slopes = np.eye(fit.df_model, fit.rank, fit.rank - fit.df_model)
        return self.compute_wald_test(fit, LinearCombinations(slopes @ fit.solution.qty, slopes))


def resolve_cov_type(options: FitOptions) -> str:
    """Validate the covariance ``options``, and return the ``cov_type`` that they select."""
    name = options.cov_type
    if name is None:
        name = "CR1" if options.cluster else "classical"
    if not (isinstance(name, str) and name in COVARIANCE_ESTIMATORS):
        choices = sorted(COVARIANCE_ESTIMATORS, key=str.swapcase)
        hint = suggest_equivalent(str(name), "cov_type") or suggest_name(str(name), choices)
        constraint = f"one of {format_list(choices, len(choices))}"
        advice = f"{hint} For clustered errors, pass cluster=."
        raise make_argument_error("cov_type", constraint, name, advice)
    COVARIANCE_ESTIMATORS[name].validate_options(name, options)
    return name


def get_supported_options(cov_type: object) -> tuple[str, ...]:
    """Return the names of the options that ``cov_type`` supports; empty if it is unknown."""
    estimator = COVARIANCE_ESTIMATORS.get(str(cov_type))
    return estimator.supported_options if estimator else ()
