"""CR0 and CR1, for errors that are dependent within clusters in one or more dimensions."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, ClassVar, Self

import numpy as np

from olsformula.array_types import FloatArray
from olsformula.covariance.cluster_effects import (
    GroupedSandwichCovariance,
    find_cluster_specific_effects,
)
from olsformula.covariance.cluster_sums import ClusterScoreSums, sum_cluster_scores
from olsformula.data.columns import Factor
from olsformula.data.dataset import describe_column
from olsformula.data.validation import build_label_warnings
from olsformula.design.model_frame import ModelFrame
from olsformula.design.model_spec import FitOptions
from olsformula.estimation.nesting import count_unnested_parameters
from olsformula.estimation.solution import RegressionSolution
from olsformula.exceptions import DataError, FitWarning, format_count
from olsformula.linalg.group_sums import GramAccumulator
from olsformula.validation import make_argument_error

_MIN_RELIABLE_CLUSTERS = 20


class ClusterCovariance(GroupedSandwichCovariance):
    """The one-way or multiway cluster-robust covariance."""

    cov_types: ClassVar[tuple[str, ...]] = ("CR0", "CR1")
    supported_options = ("cluster",)
    max_cluster_dimensions: ClassVar[int] = 4  # each dimension doubles the work

    @classmethod
    def validate_options(cls, name: str, options: FitOptions) -> None:
        if not options.cluster:
            constraint = f"a column of labels for cov_type={name!r}"
            raise make_argument_error("cluster", constraint, None)
        if len(options.cluster) > (limit := cls.max_cluster_dimensions):
            advice = (
                "For multiway clustering, use 'CR1'."
                if limit == 1
                else "Or pass one label per row."
            )
            raise make_argument_error(
                "cluster",
                f"at most {format_count(limit, 'column')} for {name}",
                options.cluster,
                advice,
            )
        super().validate_options(name, options)

    @classmethod
    def from_scores(cls, name: str, fit: RegressionSolution) -> Self:
        frame = fit.require_rows("Clustering").frame
        score_sums = sum_cluster_scores(fit, omits_single_rows=frame is not None)
        cluster_counts = tuple(sums.scores.shape[0] for sums in score_sums if len(sums.labels) == 1)
        check_cluster_counts(fit, cluster_counts)
        meat = np.zeros((fit.rank, fit.rank))
        parameter_count = (
            count_unnested_parameters(fit, attrgetter("clusters")) if name == "CR1" else 0
        )
        for factor, count, gram in _iter_meat_terms(fit, frame, score_sums):
            if name == "CR1":
                # With fixed effects, every term uses the smallest cluster count, as in fixest.
                group_count = min(cluster_counts) if fit.design.absorption else count
                factor *= compute_small_sample_factor(fit, group_count, parameter_count)
            meat += factor * gram
        fields = {
            "df": min(cluster_counts) - 1,
            "cluster_counts": cluster_counts,
            "fit_warnings": _collect_cluster_count_warnings(name, fit, cluster_counts),
        }
        return cls.from_clusters(name, fit, meat, score_sums, **fields)

    @classmethod
    def from_clusters(
        cls,
        name: str,
        fit: RegressionSolution,
        meat: FloatArray,
        score_sums: list[ClusterScoreSums],
        **fields: Any,
    ) -> Self:
        """Build from ``meat``, with NaN errors for what depends on cluster-specific effects."""
        dimensions = [sums.labels[0] for sums in score_sums if len(sums.labels) == 1]
        fields["fit_warnings"] = (
            *collect_cluster_label_warnings(fit, dimensions),
            *fields.get("fit_warnings", ()),
        )
        return cls.from_grouped_meat(
            name, fit, meat, find_cluster_specific_effects(fit, score_sums), **fields
        )

    def explain_nan_errors(self, message: str) -> tuple[FitWarning, ...]:
        cause = "the residuals cancel within each cluster, as when a factor marks the clusters"
        if len(self.cluster_counts) > 1 and self.inestimable_directions is None:
            cause = "with multiway clustering, a variance estimate can be zero or negative"
        return (*self.fit_warnings, FitWarning(f"{message}: {cause}."))

    def describe_assumption(self, options: FitOptions) -> str:
        return f"are clustered by {' and '.join(map(describe_column, options.cluster))}"

    @property
    def description(self) -> str:
        return f"{self.name}, {' and '.join(f'{n:,}' for n in self.cluster_counts)} clusters"


def _iter_meat_terms(
    fit: RegressionSolution, frame: ModelFrame | None, score_sums: list[ClusterScoreSums]
) -> Iterator[tuple[float, int, FloatArray]]:
    """Yield the coefficient, the group count and the Gram matrix of each term of the meat.

    The coefficients are those of inclusion-exclusion, so that a pair of rows that shares several
    labels counts once, and they sum to 1. The remainder belongs to the intersections that
    ``score_sums`` omits, whose groups are the rows of ``frame``.
    """
    remainder = 1.0
    for labels, scores in score_sums:
        sign = 1.0 if len(labels) % 2 else -1.0
        remainder -= sign
        gram = GramAccumulator(fit.q_transform).add_rows(scores).compute_total()
        yield sign, scores.shape[0], gram
    if remainder:
        assert frame is not None
        gram = fit.sum_over_q_blocks(
            frame, lambda block: block.compute_gram(block.matvec(fit.residual_transform))
        )
        yield remainder, frame.row_count, gram


def check_cluster_counts(fit: RegressionSolution, cluster_counts: Sequence[int]) -> None:
    """Raise `DataError` if any of ``cluster_counts`` is less than 2."""
    for key, count in zip(fit.spec.options.cluster, cluster_counts, strict=True):
        if count < 2:
            raise DataError(
                f"The `cluster` column {key!r} has one value in the rows used. "
                "Clustered errors need at least two clusters."
            )


def compute_small_sample_factor(
    fit: RegressionSolution, group_count: int, parameter_count: int
) -> float:
    """Compute the CR1 factor ``G / (G - 1) * (n - 1) / (n - k)``."""
    nobs = fit.counts.nobs
    return group_count / (group_count - 1) * (nobs - 1) / max(nobs - parameter_count, 1)


def collect_cluster_label_warnings(
    fit: RegressionSolution, dimensions: Sequence[Factor]
) -> Iterator[FitWarning]:
    """Yield warnings about suspicious labels in each of the cluster ``dimensions``."""
    for key, labels in zip(fit.spec.options.cluster, dimensions, strict=True):
        yield from build_label_warnings(
            labels.find_observed_levels(), describe_column(key), "clusters"
        )


def _collect_cluster_count_warnings(
    name: str, fit: RegressionSolution, cluster_counts: tuple[int, ...]
) -> tuple[FitWarning, ...]:
    """Return a warning if the smallest of ``cluster_counts`` is too small to be reliable."""
    if min(cluster_counts) >= _MIN_RELIABLE_CLUSTERS:
        return ()
    supports_cr2 = len(cluster_counts) == 1 and not fit.design.formula.instrument_part
    advice = " cov_type='CR2' corrects for that." if supports_cr2 else ""
    return (
        FitWarning(
            f"{min(cluster_counts)} clusters are few: {name} errors tend to be too small.{advice}"
        ),
    )
