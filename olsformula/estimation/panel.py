"""The stages that only a fit with fixed effects has: dropping singletons, and absorbing."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from olsformula.array_types import BoolArray, FloatArray, IntArray
from olsformula.data.columns import Basis, Factor, Variable
from olsformula.data.grouping import Grouping
from olsformula.data.progress import ProgressBar
from olsformula.design.design_info import LEVEL_CONSTANTS, DesignInfo, factorize_rows
from olsformula.design.model_frame import ModelFrame, RowSource
from olsformula.design.model_spec import ModelSpec
from olsformula.estimation.nesting import LabelTables, hash_labels, merge_label_tables
from olsformula.estimation.response_moments import compute_total_norm
from olsformula.exceptions import DataError, format_list
from olsformula.fixed_effects.absorption import FixedEffects, apply_within_transform
from olsformula.fixed_effects.factors import AbsorbedFrame, AbsorbedLevels, Absorption
from olsformula.fixed_effects.levels import LevelCodes
from olsformula.fixed_effects.projector import FixedEffectsProjector, LevelSums
from olsformula.fixed_effects.slope_basis import FactorColumns, find_saturated_rows
from olsformula.fixed_effects.slope_projector import SlopeProjector
from olsformula.fixed_effects.solvers import ConvergenceError
from olsformula.formula.absorbed import AbsorbedFactor, is_factor_call
from olsformula.formula.syntax import Node
from olsformula.linalg.least_squares import ColumnErrors
from olsformula.linalg.lookup_matrix import LookupMatrix, has_many_dummies
from olsformula.linalg.r_factor import RFactor
from olsformula.linalg.row_transform import build_weighting
from olsformula.parallel import map_columns

_SPANNED_INTERCEPT_TOLERANCE = 1e-11  # relative to the norm of its column


class Panel(NamedTuple):
    """The absorbed factors of a sample without singletons."""

    levels: tuple[AbsorbedLevels, ...]
    projector: FixedEffectsProjector
    column_centers: FloatArray | None = None  # of [X y], if a pass over a stream chose them


def build_frame_panel(spec: ModelSpec, frame: ModelFrame) -> tuple[ModelFrame, Panel | None]:
    """Return ``frame`` without singletons, and its panel, or None if ``spec`` absorbs nothing."""
    if not frame.absorbed_groupings:
        return frame, None
    singletons, counts = find_singletons(spec, frame, frame.frequencies)
    if singletons is not None:
        rows = np.flatnonzero(singletons)
        for count, groups in zip(counts, frame.absorbed_groupings, strict=True):
            np.subtract.at(count, groups.codes[rows], 1.0)
        frame, counts = frame.drop_singletons(singletons), [count[count > 0] for count in counts]
    level_weights = counts if frame.weights is None else None
    projector = build_projector(spec, frame, frame.weights, level_weights)
    return frame, Panel(build_absorbed_levels(spec, frame.absorbed_groupings), projector)


def build_projector(
    spec: ModelSpec,
    frame: AbsorbedFrame,
    weights: FloatArray | None,
    level_weights: Sequence[FloatArray] | None = None,
) -> FixedEffectsProjector:
    """Build the projector onto the absorbed columns of ``frame``, whose rows have ``weights``."""
    factors = _build_factor_columns(spec, frame)
    if spec.formula.has_varying_slopes:
        return SlopeProjector(factors, weights, level_weights)
    return FixedEffectsProjector([factor.levels for factor in factors], weights, level_weights)


def absorb_fixed_effects(
    spec: ModelSpec, design: DesignInfo, rows: RowSource, panel: Panel
) -> tuple[DesignInfo, RFactor, ColumnErrors]:
    """Fit the effects of ``panel``; return the design with them, its R factor and its errors."""
    levels, projector, centers = panel
    recoded = _recode_spanned_margins(design, rows, levels)
    if centers is None or recoded.full_dummy_factors != design.full_dummy_factors:
        centers = rows.reduce(partial(choose_panel_centers, recoded), _get_first)
    has_intercepts = spec.formula.absorbed_factors[0].has_intercept
    if not has_intercepts:
        centers = np.zeros_like(centers)
    level_counts = tuple(len(factor.labels[0].codes) for factor in levels)
    bases = projector.bases if isinstance(projector, SlopeProjector) else ()
    absorption = Absorption(level_counts, sum(level_counts), False, 0.0, levels, slope_bases=bases)
    if rows.frame:  # its blocks are those of the projector; the passes of a stream do not need it
        absorption = replace(absorption, projector=projector)

    def attach_effects(effects: FixedEffects) -> DesignInfo:
        return replace(recoded, absorption=replace(absorption, fixed_effects=effects))

    def sum_by_level(effects: FixedEffects) -> LevelSums:
        return rows.reduce(partial(_sum_frame_by_level, attach_effects(effects)), LevelSums.merge)

    def factorize(effects: FixedEffects) -> RFactor:
        return factorize_rows(attach_effects(effects), rows)

    title = "Absorbing the effects" if spec.options.progress else None
    try:
        with ProgressBar(title, "steps", None) as bar, projector.track_progress(bar.advance):
            effects, r_factor, errors, total_norms = apply_within_transform(
                projector, centers, sum_by_level, factorize
            )
            rank = projector.rank
            projector.check_convergence()
    except ConvergenceError:
        raise DataError(
            f"The effects of {format_list(spec.formula.absorbed_labels)} cannot be told apart to "
            "full precision: some levels are connected too weakly, as by rows of negligible "
            "weight. Leave such rows out, or absorb fewer factors."
        ) from None
    total_norm = total_norms.item(response := r_factor.roles.responses.start)
    if spec.formula.has_intercept and (
        abs(r_factor.r[0, 0]) <= _SPANNED_INTERCEPT_TOLERANCE * errors.input_norms[0]
    ):
        raise DataError(
            f"The slopes of {format_list(spec.formula.absorbed_labels)} span the intercept. Absorb "
            "the intercepts too, with single brackets, as in id[t]."
        )
    if not has_intercepts:  # the level sums do not give the mean, and the centers are zero
        total_norm = (
            compute_total_norm(rows)
            if spec.formula.has_intercept
            else errors.input_norms.item(response)
        )
    fitted = Absorption(
        level_counts, *rank, total_norm, levels, effects, projector, slope_bases=bases
    )
    return replace(recoded, absorption=fitted), r_factor, errors


def _sum_frame_by_level(design: DesignInfo, frame: ModelFrame) -> LevelSums:
    """Sum the weighted columns of ``frame`` by level, net of the design's fixed effects."""
    absorption = design.absorption
    assert absorption is not None
    matrix = design.build_unabsorbed_matrix(replace(frame, weights=None))
    effects = absorption.required_fixed_effects
    centers, blocks = effects.column_centers, absorption.build_blocks(frame)

    def compute_column(k: int) -> FloatArray:
        values = np.empty(frame.row_count)  # the intercept's column is a scalar
        np.subtract(matrix.compute_column(k), centers[k], values, dtype=float)
        effects.subtract_levels(values, k, blocks)
        return values

    if effects.rounds or not has_many_dummies(matrix):
        return LevelSums.from_columns(compute_column, matrix.column_count, blocks, frame.weights)
    matrix.column_centers, matrix.row_transform = centers.tolist(), build_weighting(frame.weights)
    lookups, ones = LookupMatrix.from_matrix(matrix), np.ones(frame.row_count)
    sums = [lookups.sum_by_group(ones if v is None else v, codes, n) for codes, n, v in blocks]
    return LevelSums(sums, lookups.compute_column_norms())


def _recode_spanned_margins(
    design: DesignInfo, rows: RowSource, levels: Sequence[AbsorbedLevels]
) -> DesignInfo:
    """Return ``design`` with the interactions recoded whose margins the fixed effects span.

    In ``y ~ treated:after | state + year``, ``treated`` is constant within each state and ``after``
    within each year. Both count as present, so the term has one column, as in ``treated * after``.
    """
    terms = zip(design.formula.terms, design.full_dummy_factors, strict=True)
    indices = sorted({v for term, full in terms for v in term if full - {v}})
    if not indices:
        return design
    tables = rows.reduce(partial(_tabulate_values, levels, indices), merge_label_tables)
    tables = tables[: sum(factor.has_intercept for factor in design.formula.absorbed_factors)]
    labels = [design.formula.variables[v].label for v in indices]
    constants = tuple(
        tuple(label for label, table in zip(labels, by_variable, strict=True) if table is not None)
        for by_variable in tables
    )
    return replace(design, states={**design.states, LEVEL_CONSTANTS: constants})


def _get_first(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return ``first``, as the merge function of a reduction."""
    return first


def _tabulate_values(
    levels: Sequence[AbsorbedLevels], indices: Sequence[int], frame: ModelFrame
) -> LabelTables:
    """Tabulate each variable's hash by absorbed level, or None if it varies within a level."""
    hashes = [_hash_values(frame.variables[v], frame) for v in indices]
    factors = (
        LevelCodes(factor.encode_rows(groups), len(factor.labels[0].codes))
        for factor, groups in zip(levels, frame.absorbed_groupings, strict=True)
    )
    return [
        [
            factor.take_last_by_level(values) if factor.is_nested_in(values) else None
            for values in hashes
        ]
        for factor in factors
    ]


def _hash_values(variable: Variable, frame: ModelFrame) -> IntArray:
    """Hash each used row of `variable` to an odd integer."""
    if isinstance(variable, Factor):
        return frame.take_used_rows(hash_labels(variable))
    columns = variable.columns if isinstance(variable, Basis) else [variable]
    # Adding 0.0 converts integers to floats, and -0.0 to 0.0.
    table = pd.DataFrame(np.column_stack([frame.take_used_rows(c) + 0.0 for c in columns]))
    hashes: IntArray = pd.util.hash_pandas_object(table, index=False).to_numpy().view(np.int64)
    return hashes | 1


def find_singletons(
    spec: ModelSpec, frame: AbsorbedFrame, frequencies: FloatArray | None = None
) -> tuple[BoolArray | None, list[FloatArray]]:
    """Return the singleton mask (or None), and the observation count of each level.

    Each row of ``frame`` represents ``frequencies`` observations, by default one. With varying
    slopes, the singletons include the rows of every level that its own parameters fit exactly.
    """
    _check_interacted_labels(spec.formula.absorbed_factors, frame.absorbed_groupings)
    columns = _build_factor_columns(spec, frame)
    factors = [factor.levels for factor in columns]
    counts = map_columns(
        lambda factor: factor.sum_by_level(frequencies), factors, len(factors[0].codes)
    )
    singletons = find_saturated_rows(columns, counts)
    if singletons is not None and singletons.all():
        largest = max(range(len(factors)), key=lambda k: factors[k].size)
        advice = ", or too few for its slopes" if spec.formula.has_varying_slopes else ""
        raise DataError(
            "No rows are left to fit after dropping singletons (rows that are alone in their "
            f"level{advice}): {spec.formula.absorbed_labels[largest]} has "
            f"{factors[largest].size:,} levels for {int(counts[largest].sum()):,} rows. The terms "
            "after '|' must be grouping labels, such as a firm's id, and not measurements or "
            "instruments."
        )
    if singletons is not None:
        _check_lone_labels(spec.formula.absorbed_factors, frame.absorbed_groupings, counts)
    return singletons, counts


def _check_interacted_labels(
    factors: Sequence[AbsorbedFactor], groupings: Sequence[Grouping]
) -> None:
    """Raise DataError if an absorbed interaction would read fractional numbers as labels."""
    for factor, groups in zip(factors, groupings, strict=True):
        if len(factor.variables) == 1:
            continue
        for node, labels in zip(factor.variables, groups.labels, strict=True):
            if fractions := _find_fractional_labels(node, labels):
                others = tuple(n for n in factor.variables if n != node)
                raise DataError(
                    f"{node} has fractional values, such as {fractions[0]:g}, but in "
                    f"{factor.name} after '|' it would be read as labels. For a slope of {node} in "
                    f"each level, write '| {AbsorbedFactor(others, (node,))}'. If the values are "
                    f"labels, write factor({node})."
                )


def _check_lone_labels(
    factors: Sequence[AbsorbedFactor], groupings: Sequence[Grouping], counts: Sequence[FloatArray]
) -> None:
    """Raise DataError if an absorbed column of fractional numbers makes most rows singletons."""
    for factor, groups, level_sizes in zip(factors, groupings, counts, strict=True):
        node, *others = factor.variables
        singleton_count, row_count = np.count_nonzero(level_sizes == 1), int(level_sizes.sum())
        if others or 2 * singleton_count <= row_count:
            continue
        if fractions := _find_fractional_labels(node, groups.labels[0]):
            raise DataError(
                f"{node} has fractional values, such as {fractions[0]:g}, but after '|' it would "
                f"be read as labels, and {singleton_count:,} of {row_count:,} rows would be "
                f"dropped as singletons. For a slope, put {node} before the '|'. If the values "
                f"are labels, write factor({node})."
            )


def _find_fractional_labels(node: Node, labels: Factor) -> list[float]:
    """Return the fractional numbers among `labels`, unless `node` declares them to be labels."""
    if is_factor_call(node) or float not in set(map(type, labels.levels)):
        return []
    return [v for v in labels.find_observed_levels() if isinstance(v, float) and v % 1]


def _build_factor_columns(spec: ModelSpec, frame: AbsorbedFrame) -> list[FactorColumns]:
    """Build the level codes and slope columns of each absorbed factor in ``frame``."""
    levels = (LevelCodes(groups.codes, groups.group_count) for groups in frame.absorbed_groupings)
    intercepts = (factor.has_intercept for factor in spec.formula.absorbed_factors)
    return list(map(FactorColumns, levels, frame.absorbed_slopes, intercepts, strict=True))


def build_absorbed_levels(
    spec: ModelSpec, groupings: Sequence[Grouping]
) -> tuple[AbsorbedLevels, ...]:
    """Pair the labels of each of ``groupings`` with its absorbed term's name."""
    labels = (groups.labels for groups in groupings)
    names = (factor.name for factor in spec.formula.absorbed_factors)
    return tuple(map(AbsorbedLevels, names, labels, strict=True))


def choose_panel_centers(design: DesignInfo, frame: ModelFrame) -> FloatArray:
    """Choose a center for each column of ``[X y]`` from the rows of ``frame``."""
    return np.array(design.build_unabsorbed_matrix(frame).choose_column_centers())
