"""CR3: the leave-one-cluster-out jackknife, computed without refitting.

Omitting cluster g decreases Q'y by ``inv(I - Q_g'Q_g) Q_g'e_g``. Absorbed factors add their columns
to Q, except for the largest. Its level means change when a cluster is omitted, which is equivalent
to the cluster having one more row for each level that it shares with other clusters.
"""

from functools import partial
from operator import attrgetter
from typing import Self

import numpy as np

from olsformula.array_types import BoolArray, FloatArray, IntArray
from olsformula.covariance.cluster import (
    ClusterCovariance,
    check_cluster_counts,
    collect_cluster_label_warnings,
)
from olsformula.covariance.cluster_adjustment import ClusterAdjustment
from olsformula.covariance.cluster_blocks import ClusteredRows
from olsformula.covariance.cluster_effects import ClusterSpecificEffects, build_specific_effects
from olsformula.covariance.cluster_sums import ClusterScoreSums, CompressedClusterRows
from olsformula.data.columns import Factor
from olsformula.data.grouping import Grouping
from olsformula.design.model_frame import ModelFrame
from olsformula.estimation.nesting import find_nested_factors
from olsformula.estimation.solution import RegressionSolution
from olsformula.exceptions import FitWarning, OlsFormulaError
from olsformula.fixed_effects.factors import AbsorbedLeverage
from olsformula.fixed_effects.levels import take_block_rows
from olsformula.linalg.group_sums import sum_rows_by_group
from olsformula.linalg.projection import RowBlock, make_row_reader
from olsformula.norms import compute_row_norms

_DIRECTION_TOLERANCE = 1e-7  # relative to a unit-norm direction
# A level with this fraction of its weight in one cluster is nested in it.
_MIN_NESTED_WEIGHT_FRACTION = 1 - 1e-11
_MAX_CELL_ENTRIES = 200_000_000
_CR3_BLOCK_ROWS = 4096


class CR3Covariance(ClusterCovariance):
    """The cluster jackknife covariance."""

    cov_types = ("CR3",)
    max_cluster_dimensions = 1

    @classmethod
    def from_scores(cls, name: str, fit: RegressionSolution) -> Self:
        rows, labels = _collect_cr3_rows(
            fit, fit.design.absorption.build_leverage(name) if fit.design.absorption else None
        )
        cluster_count = int(rows.codes.max()) + 1
        check_cluster_counts(fit, [cluster_count])
        absorbed_count = rows.column_count - 1 - fit.rank
        adjustment = ClusterAdjustment(rows, None, fit.leverage_tolerance, absorbed_count)
        meat, inestimable = adjustment.compute_jackknife_meat()
        inestimable = inestimable[compute_row_norms(inestimable) > _DIRECTION_TOLERANCE]
        specific_effects = (
            build_specific_effects(fit, [inestimable], [cluster_count])
            if fit.sigma > 0
            else ClusterSpecificEffects()
        )
        fit_warnings = tuple(collect_cluster_label_warnings(fit, [labels]))
        fields = {
            "df": cluster_count - 1,
            "cluster_counts": (cluster_count,),
            "fit_warnings": fit_warnings,
        }
        # The jackknife is undefined for any dependence on these directions, however small.
        fields["inestimable_directions"] = inestimable if len(inestimable) else None
        return cls.from_grouped_meat(
            name, fit, meat * (cluster_count - 1) / cluster_count, specific_effects, **fields
        )

    def explain_nan_errors(self, message: str) -> tuple[FitWarning, ...]:
        if self.inestimable_directions is None:
            return super().explain_nan_errors(message)
        cause = "CR3 leaves out each cluster in turn, and without one of them there is no estimate"
        return (*self.fit_warnings, FitWarning(f"{message}: {cause}."))

    @property
    def note(self) -> str:
        if self.inestimable_directions is None:
            return ""
        return "An estimate that is undefined when one cluster is omitted has no standard error."

    @property
    def missing_error_notes(self) -> tuple[str, ...]:
        reasons = [self._single_cluster_reason] if self.single_cluster_directions else []
        return (*reasons, self.note) if self.note else ()


def _collect_cr3_rows(
    fit: RegressionSolution, fe_leverage: AbsorbedLeverage | None
) -> tuple[ClusteredRows, Factor]:
    """Return the rows of ``[Q, residuals]`` for the whole fit, and the cluster labels."""
    has_shared_levels = (
        fe_leverage
        and not find_nested_factors(fit, attrgetter("clusters"))[fe_leverage.factor_order[0]]
    )
    if (frame := fit.require_rows("CR3").frame) and not has_shared_levels:
        return _build_cr3_rows(fe_leverage, fit, frame)
    level_rows = (
        _build_shared_level_rows(fe_leverage, fit) if fe_leverage and has_shared_levels else None
    )
    compressed_rows = fit.reduce_rows(
        partial(_compress_cr3_rows, fe_leverage), CompressedClusterRows.merge, "CR3"
    )
    compressed_rows = compressed_rows.merge(level_rows) if level_rows else compressed_rows
    return compressed_rows.to_clustered_rows(), compressed_rows.labels


def _compress_cr3_rows(
    fe_leverage: AbsorbedLeverage | None, fit: RegressionSolution, frame: ModelFrame
) -> CompressedClusterRows:
    """Compress the CR3 rows of one chunk, so that they can be merged across a stream."""
    return CompressedClusterRows.from_clustered_rows(*_build_cr3_rows(fe_leverage, fit, frame))


def _build_cr3_rows(
    fe_leverage: AbsorbedLeverage | None, fit: RegressionSolution, frame: ModelFrame
) -> tuple[ClusteredRows, Factor]:
    """Return the rows of ``[Q, residuals]`` for ``frame``, and the cluster labels."""
    matrix, (codes, (labels,)) = fit.build_matrix(frame), Grouping.from_factors(frame.clusters)
    read_rows = make_row_reader(matrix)
    transform = np.column_stack([fit.q_transform, fit.residual_transform])
    if fe_leverage is None:
        return ClusteredRows(codes, read_rows, transform, fit.rank + 1).cache_if_narrow(), labels

    assert fit.design.absorption is not None
    blocks = fit.design.absorption.build_blocks(frame)

    def read_augmented_rows(rows: IntArray) -> RowBlock:
        model_columns = read_rows(rows) @ transform
        effect_columns = fe_leverage.compute_secondary_coordinates(take_block_rows(blocks, rows))
        matrix.row_transform.weight_block(effect_columns.T, rows)
        return np.column_stack([model_columns[:, :-1], effect_columns, model_columns[:, -1]])

    column_count = fit.rank + fe_leverage.inverse_root.shape[1] + 1
    return ClusteredRows(codes, read_augmented_rows, None, column_count), labels


def _build_shared_level_rows(
    fe_leverage: AbsorbedLeverage, fit: RegressionSolution
) -> CompressedClusterRows:
    """Build one row per cluster and shared level: its sum over sqrt(weight elsewhere)."""
    (clusters, levels), sums = fit.reduce_rows(
        partial(_sum_by_cluster_and_level, fe_leverage), ClusterScoreSums.merge, "CR3"
    )
    level_weights: FloatArray = fe_leverage.primary_weights[levels.map_levels(levels.levels, 0)]
    is_shared: BoolArray = sums[:, -1] < _MIN_NESTED_WEIGHT_FRACTION * level_weights
    shared_sums: FloatArray = sums[is_shared]
    other_weights: FloatArray = level_weights[is_shared] - shared_sums[:, -1]
    values = shared_sums[:, :-1] / np.sqrt(other_weights)[:, None]
    return CompressedClusterRows(values, Factor(clusters.codes[is_shared], clusters.levels))


def _sum_by_cluster_and_level(
    fe_leverage: AbsorbedLeverage, fit: RegressionSolution, frame: ModelFrame
) -> ClusterScoreSums:
    """Compute weighted sums of the rows and of ones, by cluster and primary level."""
    assert fit.design.absorption is not None
    level_codes = fit.design.absorption.encode_rows(frame.absorbed_groupings)
    levels = level_codes[fe_leverage.factor_order[0]]
    cells = Grouping.from_factors(
        [*frame.clusters, Factor(levels, tuple(range(len(fe_leverage.primary_weights))))]
    )
    rows, _ = _build_cr3_rows(fe_leverage, fit, frame)
    if cells.group_count * rows.column_count > _MAX_CELL_ENTRIES:
        raise OlsFormulaError(
            f"CR3 would need {rows.column_count:,} sums for each of {cells.group_count:,} pairs of "
            f"a cluster and an absorbed level; the limit is {_MAX_CELL_ENTRIES:,} sums in total. "
            "Use CR1, or wild_bootstrap()."
        )
    sqrt_weights = np.ones(frame.row_count) if frame.weights is None else np.sqrt(frame.weights)
    sums: FloatArray = np.zeros((cells.group_count, rows.column_count + 1))
    for block_rows in np.split(
        np.argsort(cells.codes), range(_CR3_BLOCK_ROWS, frame.row_count, _CR3_BLOCK_ROWS)
    ):
        scale = sqrt_weights[block_rows]
        values = np.column_stack([rows.read_rows(block_rows), scale]) * scale[:, None]
        first, last = cells.codes[block_rows[[0, -1]]]
        sums[first : last + 1] += sum_rows_by_group(
            values, cells.codes[block_rows] - first, last + 1 - first
        )
    return ClusterScoreSums(cells.labels, sums)
