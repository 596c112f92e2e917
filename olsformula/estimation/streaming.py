"""The passes of a streamed fit: fit all transform state, then summarize every chunk.

The summary is the R factor or, with fixed effects, one row per occupied cell of their factors.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import NamedTuple

import numpy as np
import pandas as pd

from olsformula.array_types import FloatArray, IntArray
from olsformula.data.columns import Basis, Factor, Level, Variable, format_level
from olsformula.data.dataset import Dataset
from olsformula.data.grouping import Grouping
from olsformula.data.schema import infer_schema
from olsformula.data.stream import StreamedData, merge_optional
from olsformula.design.design_info import DesignInfo, factorize_frame
from olsformula.design.indicator_levels import prune_indicator_states
from olsformula.design.joint_design import build_fit_design
from olsformula.design.model_frame import ModelFrame
from olsformula.design.model_spec import ModelSpec
from olsformula.design.sample import RowCounts, check_nonempty_sample
from olsformula.design.streamed_rows import ChunkEvaluator, StreamedRows
from olsformula.estimation.panel import (
    Panel,
    build_absorbed_levels,
    build_projector,
    choose_panel_centers,
    find_singletons,
)
from olsformula.exceptions import DataError, OlsFormulaError
from olsformula.fixed_effects.factors import SlopeVariables, subset_grouping
from olsformula.fixed_effects.levels import LevelCodes
from olsformula.linalg.r_factor import RFactor
from olsformula.transforms.accumulators import Accumulators, finalize_states, merge_accumulators
from olsformula.transforms.state import SCHEMA_KEY

_MAX_SPECULATIVE_CELLS = 2_000  # beyond this, a wasted factorization costs more than a pass


class _RowSummary(NamedTuple):
    """The variables' structure, observed levels and R factor over the rows in use."""

    empty_variables: list[Variable]  # the variables, without their rows
    observed_levels: list[frozenset[Level]]
    r_factor: RFactor | None

    def merge(self, other: _RowSummary) -> _RowSummary:
        """Merge the summaries of two chunks; raise if their variables differ in type."""
        if list(map(_get_variable_signature, self.empty_variables)) != list(
            map(_get_variable_signature, other.empty_variables)
        ):
            raise DataError(
                "A function in the formula returns different columns or types for different "
                "chunks. Compute the column beforehand."
            )
        observed_levels = [
            a | b for a, b in zip(self.observed_levels, other.observed_levels, strict=True)
        ]
        r_factor = self.r_factor and other.r_factor and self.r_factor.merge(other.r_factor)
        return _RowSummary(self.empty_variables, observed_levels, r_factor)

    @property
    def levels(self) -> list[tuple[Level, ...]]:
        """The observed levels of each variable, in declared order."""
        pairs = zip(_get_declared_levels(self.empty_variables), self.observed_levels, strict=True)
        return [
            tuple(level for level in levels if level in observed_levels)
            for levels, observed_levels in pairs
        ]


class _PassSummary(NamedTuple):
    """The result of one pass: pending accumulators, or else row counts and a summary."""

    accumulators: Accumulators
    counts: RowCounts = RowCounts(0, 0, {}, 0.0)
    row_summary: _RowSummary | None = None

    def merge(self, other: _PassSummary) -> _PassSummary:
        """Merge the pending accumulators if any, and otherwise the counts and row summaries."""
        if self.accumulators or other.accumulators:
            return _PassSummary(merge_accumulators(self.accumulators, other.accumulators))
        rows = merge_optional(self.row_summary, other.row_summary, _RowSummary.merge)
        return _PassSummary({}, self.counts.merge(other.counts), rows)


def read_stream(
    spec: ModelSpec, data: StreamedData
) -> tuple[DesignInfo, StreamedRows, Panel | None, RFactor | None]:
    """Build the design, rows and panel of ``data``, and the R factor if a pass produced it."""
    design, rows, panel, r_factor = _read_sample(spec, data)
    # The rows of a removed level evaluate as missing, which missing="raise" would reject.
    if spec.options.missing == "raise" or not (
        pruned := prune_indicator_states(spec, rows, design.states)
    ):
        return design, rows, panel, r_factor
    evaluator = replace(rows.evaluator, states=rows.evaluator.states | pruned)
    design, pruned_rows, r_factor = _build_streamed_design(evaluator, data)
    rows = replace(pruned_rows, counts=rows.counts)
    return design, rows, panel and panel._replace(column_centers=None), r_factor


def _read_sample(
    spec: ModelSpec, data: StreamedData
) -> tuple[DesignInfo, StreamedRows, Panel | None, RFactor | None]:
    """Find the rows of ``data`` that are complete and not singletons, and build their design."""
    evaluator = ChunkEvaluator(spec, {})
    while True:  # at most twice: dropping singletons may remove a predictor's levels
        design, rows, r_factor = _build_streamed_design(evaluator, data)
        if not spec.formula.absorbed_factors:
            return design, rows, None, r_factor
        partitions, centers = rows.reduce(
            partial(_PanelSummary.from_frame, design), _PanelSummary.merge
        )
        cells = _LevelCells.from_partitions(partitions)
        groupings = cells.absorbed_groupings
        singletons, _ = find_singletons(spec, cells, cells.row_counts)
        if singletons is None:
            projector = build_projector(spec, cells, cells.weights)
            panel = Panel(build_absorbed_levels(spec, groupings), projector, centers)
            return design, rows, panel, None
        remaining = [subset_grouping(groups, np.flatnonzero(~singletons)) for groups in groupings]
        evaluator = replace(rows.evaluator, absorbed_levels=build_absorbed_levels(spec, remaining))


def _build_streamed_design(
    evaluator: ChunkEvaluator, data: StreamedData
) -> tuple[DesignInfo, StreamedRows, RFactor | None]:
    """Make passes over ``data`` until its design is complete.

    Also return the R factor if the last pass produced it, as it often does.
    """
    spec = evaluator.spec
    data = data.select_columns(spec.columns, spec.grouping_columns)
    for pass_number in count(1):
        title = f"Fitting, pass {pass_number}" if spec.options.progress else None
        summary = data.reduce(
            partial(_summarize_chunk, evaluator), _PassSummary.merge, title
        ) or _PassSummary({})
        if not summary.accumulators:
            break
        evaluator = replace(
            evaluator, states=evaluator.states | finalize_states(summary.accumulators)
        )
    check_nonempty_sample(summary.counts)
    row_summary = summary.row_summary
    assert row_summary is not None
    schema = {SCHEMA_KEY: infer_schema(data.empty_columns)}
    evaluator = replace(evaluator, states=evaluator.states | schema)
    design = build_fit_design(
        spec, row_summary.empty_variables, row_summary.levels, evaluator.states, summary.counts
    )
    is_complete = row_summary.levels == _get_declared_levels(row_summary.empty_variables)
    r_factor = row_summary.r_factor if is_complete else None
    return design, StreamedRows(data, evaluator, summary.counts), r_factor


def _summarize_chunk(evaluator: ChunkEvaluator, chunk: Dataset) -> _PassSummary:
    """Evaluate ``chunk``, and factorize it if a speculative design is available."""
    frame = evaluator.evaluate_chunk(chunk)
    if isinstance(frame, dict):
        return _PassSummary(frame)
    if isinstance(frame, RowCounts):
        return _PassSummary({}, frame)
    if not frame.row_count:
        return _PassSummary({}, frame.counts)
    design = None if frame.absorbed_groupings else _build_speculative_design(evaluator, frame)
    observed_levels = [
        frozenset(
            value.find_observed_levels(frame.row_indices) if isinstance(value, Factor) else ()
        )
        for value in frame.fit_variables
    ]
    r_factor = None if design is None else factorize_frame(design, frame)
    row_summary = _RowSummary(
        list(map(_make_empty_variable, frame.fit_variables)), observed_levels, r_factor
    )
    return _PassSummary({}, frame.counts, row_summary)


def _build_speculative_design(evaluator: ChunkEvaluator, frame: ModelFrame) -> DesignInfo | None:
    """Build the design assuming that every level occurs in some chunk, to save a pass."""
    levels = _get_declared_levels(frame.fit_variables)
    cell_counts = (
        math.prod(len(levels[v]) or 1 for v in term) for term in evaluator.spec.formula.terms
    )
    instrument_cell_count = math.prod(len(v) or 1 for v in levels[len(frame.variables) :])
    if max([*cell_counts, instrument_cell_count]) > _MAX_SPECULATIVE_CELLS:
        return None
    try:
        return build_fit_design(
            evaluator.spec, frame.fit_variables, levels, evaluator.states, frame.counts
        )
    except OlsFormulaError:  # raised again later if it also applies to the observed levels
        return None


def _get_declared_levels(variables: list[Variable]) -> list[tuple[Level, ...]]:
    """Return the levels of each of ``variables``; empty for a numeric variable."""
    return [value.levels if isinstance(value, Factor) else () for value in variables]


def _make_empty_variable(value: Variable) -> Variable:
    """Return the variable ``value`` with its metadata and no rows."""
    if isinstance(value, Factor):
        return replace(value, codes=np.empty(0, dtype=np.intp))
    return replace(value, columns=np.empty((0, 0))) if isinstance(value, Basis) else np.empty(0)


def _get_variable_signature(value: Variable) -> object:
    """Return the labels or column suffixes of ``value``, which must agree across chunks."""
    if isinstance(value, Factor):
        return value.labels
    return value.suffixes if isinstance(value, Basis) else None


class _LevelCells(NamedTuple):
    """Combinations of levels and slope values, in order of first appearance, with their totals."""

    absorbed_groupings: Sequence[Grouping]
    absorbed_slopes: SlopeVariables
    row_counts: FloatArray
    weights: FloatArray

    @classmethod
    def from_rows(
        cls,
        groupings: Sequence[Grouping],
        slopes: SlopeVariables,
        row_counts: FloatArray,
        weights: FloatArray,
    ) -> _LevelCells:
        """Aggregate ``row_counts`` and ``weights`` by ``groupings`` and ``slopes``."""
        cells: IntArray = np.zeros(len(row_counts), dtype=np.intp)
        for groups in groupings:
            cells = pd.factorize(cells * groups.group_count + groups.codes)[0]
        for values in chain.from_iterable(slopes):
            codes, unique_values = pd.factorize(values)
            cells = pd.factorize(cells * len(unique_values) + codes)[0]
        representative_rows = np.empty(cells.max() + 1, dtype=np.intp)
        representative_rows[cells] = np.arange(len(cells))
        groupings = [
            Grouping(g.codes[representative_rows], tuple(map(_drop_unused_levels, g.labels)))
            for g in groupings
        ]
        cell_codes = LevelCodes(cells, len(representative_rows))
        slopes = [[values[representative_rows] for values in variables] for variables in slopes]
        return cls(
            groupings, slopes, cell_codes.sum_by_level(row_counts), cell_codes.sum_by_level(weights)
        )

    @classmethod
    def from_partitions(cls, partitions: Sequence[_LevelCells]) -> _LevelCells:
        """Concatenate ``partitions``, and aggregate the cells that they share."""
        groupings, slopes, row_counts, weights = zip(*partitions, strict=True)
        merged_groupings = [
            _concatenate_groupings(chunks) for chunks in zip(*groupings, strict=True)
        ]
        merged_slopes = [
            list(map(np.concatenate, zip(*chunks, strict=True)))
            for chunks in zip(*slopes, strict=True)
        ]
        return cls.from_rows(
            merged_groupings, merged_slopes, np.concatenate(row_counts), np.concatenate(weights)
        )


def _drop_unused_levels(labels: Factor) -> Factor:
    """Drop the unobserved levels of ``labels``; a categorical column declares them all."""
    codes, observed_codes = pd.factorize(labels.codes)
    return Factor(codes, tuple(labels.levels[k] for k in observed_codes.tolist()), is_unsorted=True)


def _concatenate_groupings(partitions: Sequence[Grouping]) -> Grouping:
    """Concatenate the rows of ``partitions``, merging groups with equal labels."""
    dimensions = zip(*(groups.labels for groups in partitions), strict=True)
    merged_grouping = Grouping.from_factors([_concatenate_labels(chunks) for chunks in dimensions])
    return Grouping(
        merged_grouping.codes[_concatenate_codes([(g.codes, g.group_count) for g in partitions])],
        merged_grouping.labels,
    )


def _concatenate_labels(partitions: Sequence[Factor]) -> Factor:
    """Concatenate the factors ``partitions``, merging levels with equal labels."""
    levels = [level for partition in partitions for level in partition.levels]
    merged_codes = pd.factorize(np.array(list(map(format_level, levels)), dtype=object))[0]
    first_indices = np.unique(merged_codes, return_index=True)[1].tolist()
    codes = merged_codes[
        _concatenate_codes([(partition.codes, len(partition.levels)) for partition in partitions])
    ]
    return Factor(codes, tuple(levels[k] for k in first_indices), is_unsorted=True)


def _concatenate_codes(partitions: Sequence[tuple[IntArray, int]]) -> IntArray:
    """Concatenate (codes, level count) pairs into codes for the concatenated levels."""
    offsets = np.cumsum([0, *(size for _, size in partitions)])
    return np.concatenate(
        [codes + offset for (codes, _), offset in zip(partitions, offsets, strict=False)]
    )


class _PanelSummary(NamedTuple):
    """The occupied cells and the column centers of one or more chunks."""

    partitions: list[_LevelCells]
    column_centers: FloatArray

    @classmethod
    def from_frame(cls, design: DesignInfo, frame: ModelFrame) -> _PanelSummary:
        """Summarize the absorbed levels and the column centers of one chunk, ``frame``."""
        row_counts = np.ones(frame.row_count) if frame.frequencies is None else frame.frequencies
        weights = row_counts if frame.weights is None else frame.weights
        cells = _LevelCells.from_rows(
            frame.absorbed_groupings, frame.absorbed_slopes, row_counts, weights
        )
        return cls([cells], choose_panel_centers(design, frame))

    def merge(self, other: _PanelSummary) -> _PanelSummary:
        """Merge, aggregating partitions only when that could halve them, to amortize the cost."""
        partitions = self.partitions + other.partitions
        sizes = [len(partition.row_counts) for partition in partitions]
        if sum(sizes) >= 2 * max(sizes):
            partitions = [_LevelCells.from_partitions(partitions)]
        return _PanelSummary(partitions, self.column_centers)
