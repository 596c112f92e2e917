"""Detection of linear combinations that are estimated from a single cluster.

Their score sums are zero, so the cluster-robust variance is not estimable.
"""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from olsformula.array_types import FloatArray
from olsformula.covariance.base import SandwichCovariance, describe_nan_errors
from olsformula.covariance.cluster_sums import (
    ClusterGetter,
    ClusterScoreSums,
    get_model_clusters,
    sum_cluster_columns,
)
from olsformula.covariance.single_cluster import find_single_cluster_directions
from olsformula.estimation.solution import RegressionSolution
from olsformula.exceptions import FitWarning
from olsformula.linalg.projection import RowBlock
from olsformula.norms import compute_row_norms

_MIN_SPANNED_NORM = 1 - 1e-9
_CLUSTER_SPECIFIC_MESSAGE = (
    "The model includes cluster-specific effects, and the residuals cancel within each such "
    "cluster. An estimate that depends on one of these effects has no standard error."
)


class ClusterSpecificEffects(NamedTuple):
    """The directions and columns of a model that a single cluster determines."""

    directions: FloatArray | None = None  # unit-norm coordinates of the cluster-specific effects
    single_cluster_directions: tuple[FloatArray, ...] = ()  # see `SandwichCovariance`


class GroupedSandwichCovariance(SandwichCovariance):
    """A sandwich covariance whose meat consists of scores summed by cluster or period."""

    @classmethod
    def from_grouped_meat(
        cls,
        name: str,
        fit: RegressionSolution,
        meat: FloatArray,
        specific_effects: ClusterSpecificEffects,
        **fields: Any,
    ) -> Self:
        """Build from ``meat``, marking the directions of ``specific_effects`` as inestimable."""
        covariance = cls.from_meat(
            name, fit, meat, **{"inestimable_directions": specific_effects.directions, **fields}
        )
        if not specific_effects.single_cluster_directions:
            return covariance
        covariance = replace(
            covariance, single_cluster_directions=specific_effects.single_cluster_directions
        )
        coordinates, fit_warnings = fit.coefficients.coordinates, fields.get("fit_warnings", ())
        errors = covariance.compute_standard_errors(coordinates)
        is_reported = np.isnan(errors)
        if specific_effects.directions is not None and (errors > 0).any():
            # With a dummy for each cluster, NaN is expected, and the summary has a note for it.
            specific = replace(covariance, inestimable_directions=specific_effects.directions)
            is_level = specific.has_inestimable_component(coordinates)
            for columns in fit.design.term_columns:
                is_level[columns] |= is_level[columns].any() and is_reported[columns].all()
            is_reported &= ~is_level
        is_single = is_reported & covariance.is_single_cluster_estimate(coordinates)
        covariance = replace(covariance, fit_warnings=fit_warnings)
        if (is_other := is_reported & ~is_single).any():
            fit_warnings = covariance.explain_nan_errors(describe_nan_errors(fit, is_other))
        if is_single.any():
            message = f"{describe_nan_errors(fit, is_single)}. {covariance._single_cluster_reason}"
            fit_warnings = (*fit_warnings, FitWarning(message))
        return replace(covariance, fit_warnings=fit_warnings)

    @property
    def _single_cluster_reason(self) -> str:
        """The warning for an estimate that one cluster or period determines."""
        group = "cluster" if self.cluster_counts else "period"
        return (
            f"An estimate that rests mostly on a single {group}, as when only one {group} is "
            f"treated, has no standard error or test: the residuals cancel within each {group} "
            "that determines it."
        )

    @property
    def note(self) -> str:
        if self.inestimable_directions is not None:
            return _CLUSTER_SPECIFIC_MESSAGE
        return self._single_cluster_reason if self.single_cluster_directions else ""

    @property
    def missing_error_notes(self) -> tuple[str, ...]:
        notes = {
            self._single_cluster_reason: bool(self.single_cluster_directions),
            _CLUSTER_SPECIFIC_MESSAGE: self.inestimable_directions is not None,
        }
        return tuple(note for note, applies in notes.items() if applies)


def find_cluster_specific_effects(
    fit: RegressionSolution,
    score_sums: list[ClusterScoreSums],
    get_clusters: ClusterGetter = get_model_clusters,
) -> ClusterSpecificEffects:
    """Find what single clusters determine, for each clustering dimension in `score_sums`."""
    if not (fit.sigma > 0 and fit.rank):
        return ClusterSpecificEffects()
    dimension_scores = [sums for sums in score_sums if len(sums.labels) == 1]
    counts = [sums.scores.shape[0] for sums in dimension_scores]
    # Any estimate rests on each of two periods that every absorbed unit spans. As in fixest, the
    # other dimension supplies the variance, and the single degree of freedom keeps tests valid.
    exempt_count = 2 if fit.design.absorption and len(dimension_scores) > 1 else None
    directions = [
        np.empty((0, fit.rank))
        if counts[index] == exempt_count
        else find_single_cluster_directions(fit, sums, get_clusters, index)
        for index, sums in enumerate(dimension_scores)
    ]
    return build_specific_effects(fit, directions, counts, get_clusters)


def build_specific_effects(
    fit: RegressionSolution,
    directions: list[FloatArray],
    counts: list[int],
    get_clusters: ClusterGetter = get_model_clusters,
) -> ClusterSpecificEffects:
    """Add the clusters' dummies to the single-cluster `directions`, if the model spans them all.

    `directions` and `counts`, the numbers of clusters, have an entry per clustering dimension.
    """
    dummies = []
    if any(len(rows) >= count for rows, count in zip(directions, counts, strict=True)):
        spanned = (
            _find_spanned_cluster_dummies(fit, sums)
            for labels, sums in sum_cluster_columns(fit, get_clusters)
            if len(labels) == 1
        )
        dummies = [rows for rows, count in zip(spanned, counts, strict=True) if len(rows) == count]
    nonempty = tuple(rows for rows in directions if len(rows))
    return ClusterSpecificEffects(np.vstack(dummies) if dummies else None, nonempty)


def _to_dense(rows: RowBlock) -> FloatArray:
    """Convert ``rows`` to a dense array if it is sparse."""
    return rows if isinstance(rows, np.ndarray) else rows.toarray()


def _find_spanned_cluster_dummies(fit: RegressionSolution, sums: RowBlock) -> FloatArray:
    """Return the coordinates of each cluster dummy that the model spans."""
    coordinates = sums @ fit.q_transform / np.sqrt(_to_dense(sums[:, [-1]]))
    directions: FloatArray = coordinates[compute_row_norms(coordinates) > _MIN_SPANNED_NORM]
    return directions
