"""The model frame: the evaluated variables and the indices of the used rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import pandas as pd

from olsformula.array_types import Array, BoolArray, FloatArray, IntArray
from olsformula.data.columns import Basis, Column, Factor, Variable, get_missing_mask, to_factor
from olsformula.data.combinations import combine_factors, get_key_columns
from olsformula.data.dataset import ColumnKey, Dataset
from olsformula.data.grouping import Grouping
from olsformula.data.readers import take_rows
from olsformula.data.stream import StreamedData
from olsformula.design.model_spec import ModelSpec
from olsformula.design.sample import SINGLETONS, RowCounts
from olsformula.exceptions import DataError, describe_rows
from olsformula.fixed_effects.factors import SlopeVariables, subset_grouping


class RowSource(Protocol):
    """The rows of a fit: one in-memory frame, or one frame per chunk of a stream."""

    @property
    def data(self) -> Dataset | StreamedData:
        """The dataset that the rows come from."""

    @property
    def counts(self) -> RowCounts:
        """The numbers of used and dropped rows."""

    @property
    def frame(self) -> ModelFrame | None:
        """The frame of all rows, or None if they are streamed."""

    def reduce[T](self, summarize: Callable[[ModelFrame], T], merge: Callable[[T, T], T]) -> T:
        """Summarize each nonempty frame, and merge adjacent summaries in row order."""

    def apply_spec(self, old: ModelSpec, new: ModelSpec, data: Any) -> RowSource:
        """Return the same rows for the spec ``new``, whose columns are in ``data``.

        Compared with ``old``, it may have fewer variables or different clusters.
        """

    def pad_to_input_rows(self, values: Any) -> Any:
        """Reindex a Series over the used rows, such as residuals, to all input rows.

        The other rows become missing. Any other ``values`` are returned unchanged.
        """


@dataclass(slots=True)
class ModelFrame:
    """A model's evaluated variables, and the rows that it uses.

    ``variables``, ``response``, ``offset`` and ``selection_mask`` cover all input rows. The other
    arrays cover only the used rows.
    """

    data: Dataset
    variables: list[Variable]  # parallel to Formula.variables
    row_indices: IntArray | None  # the used rows, or None for all
    offset: FloatArray | None
    response: Array | Basis | None = None  # net of the offset; None when predicting
    weights: FloatArray | None = None  # in the sum of squares: the precision times the frequency
    clusters: tuple[Factor, ...] = ()
    counts: RowCounts = field(default=RowCounts(0, 0, {}, 0.0))
    selection_mask: BoolArray | None = None  # by the subset and weights; None for all
    absorbed_groupings: tuple[Grouping, ...] = ()  # parallel to Formula.absorbed_factors
    frequencies: FloatArray | None = None  # the number of observations per row
    absorbed_slopes: SlopeVariables = ()
    # Parallel to Formula.instrument_variables, and for all input rows. Empty when predicting.
    instrument_variables: Sequence[Variable] = ()

    @property
    def fit_variables(self) -> list[Variable]:
        """The values of the formula's variables, followed by those of the instruments."""
        return [*self.variables, *self.instrument_variables]

    @property
    def frame(self) -> ModelFrame:
        """This frame, verified to be unchanged. A fit's rows are read only through it."""
        self.data.verify_unchanged()
        return self

    @property
    def row_count(self) -> int:
        """The number of used rows, ignoring frequency weights."""
        return len(self.data.index if self.row_indices is None else self.row_indices)

    @property
    def nobs(self) -> int:
        """The number of observations: the sum of the frequency weights, or ``row_count``."""
        return self.row_count if self.frequencies is None else int(self.frequencies.sum())

    @property
    def precisions(self) -> FloatArray | None:
        """The precision weight of one observation in each used row."""
        if self.weights is None or self.frequencies is None:
            return self.weights
        return self.weights / self.frequencies

    @property
    def log_weight_sum(self) -> float:
        """The sum of the log precision weights over all observations."""
        precisions = self.precisions
        return 0.0 if precisions is None else self.sum_observations(np.log(precisions))

    def sum_observations(self, values: Array) -> float:
        """Sum ``values``, one per used row, weighted by ``frequencies``."""
        return float((values if self.frequencies is None else values * self.frequencies).sum())

    @property
    def index(self) -> pd.Index:
        """The labels of the used rows. Always a new object, since index names are mutable."""
        index = self.data.index
        return index.view() if self.row_indices is None else index[self.row_indices]

    def take_used_rows(self, values: Array) -> Array:
        """Select the used rows from ``values``, which has one element per input row."""
        return values if self.row_indices is None else values[self.row_indices]

    def get_column(self, name: ColumnKey) -> Column:
        """Return the data column ``name``, restricted to the used rows."""
        column = self.data.columns[name]
        return column if self.row_indices is None else take_rows(column, self.row_indices)

    def scatter_to_input_rows(self, values: FloatArray) -> FloatArray:
        """Scatter ``values`` from the used rows to all input rows, filling with NaN."""
        if self.row_indices is None:
            return values
        result = np.full((len(self.data.index), *values.shape[1:]), np.nan)
        result[self.row_indices] = values
        return result

    def pad_to_input_rows(self, values: Any) -> Any:
        """Reindex a Series over the used rows to all input rows; dropped rows are missing."""
        if self.row_indices is None or not isinstance(values, pd.Series):
            return values
        if not values.index.equals(self.index):
            return values
        nullable = values.convert_dtypes() if values.dtype.kind in "iub" else values
        reindexed = nullable.set_axis(self.row_indices).reindex(range(len(self.data.index)))
        return reindexed.set_axis(self.data.index)

    def reduce[T](self, summarize: Callable[[ModelFrame], T], merge: Callable[[T, T], T]) -> T:
        """Return ``summarize(frame)``; ``merge`` is unused, since there is one chunk."""
        return summarize(self.frame)

    def select_rows(self, rows: BoolArray | IntArray) -> ModelFrame:
        """Restrict the used rows to ``rows``, a mask or indices. ``counts`` is unchanged."""
        indices: Array = np.flatnonzero(rows) if rows.dtype == bool else rows
        return replace(
            self,
            row_indices=indices if self.row_indices is None else self.row_indices[indices],
            weights=None if self.weights is None else self.weights[indices],
            frequencies=None if self.frequencies is None else self.frequencies[indices],
            clusters=tuple(
                replace(factor, codes=factor.codes[indices]) for factor in self.clusters
            ),
            absorbed_groupings=tuple(
                subset_grouping(grouping, indices) for grouping in self.absorbed_groupings
            ),
            absorbed_slopes=[[v[indices] for v in slopes] for slopes in self.absorbed_slopes],
        )

    def to_predictor_frame(self) -> ModelFrame:
        """Return a copy without the response and weights, whose matrix is the unweighted X."""
        return replace(self, response=None, weights=None)

    def drop_singletons(self, singletons: BoolArray) -> ModelFrame:
        """Drop the used rows in the mask ``singletons``, and update ``counts``."""
        if not (count := int(self.sum_observations(singletons))):
            return self
        frame = self.select_rows(~singletons)
        frame.counts = RowCounts(
            frame.nobs,
            self.counts.n_dropped + count,
            self.counts.dropped_counts | {SINGLETONS: count},
            frame.log_weight_sum,
        )
        return frame

    def apply_spec(self, old: ModelSpec, new: ModelSpec, data: Dataset) -> ModelFrame:
        """Return the same rows for the spec ``new``, reusing the variables of ``old``."""
        values = dict(zip(old.formula.variables, self.variables, strict=True))
        variables = [values[node] for node in new.formula.variables]
        frame = replace(
            self, data=data.select_columns(new.columns, new.grouping_columns), variables=variables
        )
        frame.clusters = tuple(
            combine_factors(
                [to_factor(frame._require_complete_column(k), k) for k in get_key_columns(key)]
            )
            for key in new.options.cluster
        )
        for key in new.options.panel_columns:
            frame._require_complete_column(key)
        return frame

    def _require_complete_column(self, key: ColumnKey) -> Column:
        """Return the column ``key`` for the used rows. Missing values raise `DataError`."""
        column = self.get_column(key)
        if (mask := get_missing_mask(column)).any():
            raise DataError(
                f"{key!r} is missing in {describe_rows(self.index, mask)} of the fit. with_cov "
                "keeps the same rows. To drop those rows, refit with update(cluster=...), or "
                "with `unit` or `time`."
            )
        return column
