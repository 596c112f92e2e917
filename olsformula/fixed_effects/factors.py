"""The levels and fixed effects of a fit's absorbed factors, and their lookup by row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pandas as pd

from olsformula.array_types import BoolArray, FloatArray, IntArray
from olsformula.data.columns import Factor, compact_codes, format_level
from olsformula.data.grouping import Grouping
from olsformula.exceptions import DataError, OlsFormulaError, format_list
from olsformula.fixed_effects.absorption import FixedEffects
from olsformula.fixed_effects.levels import LevelCodes, sum_by_row, take_block_rows
from olsformula.fixed_effects.leverage import MAX_SECONDARY_LEVELS, FixedEffectsLeverage
from olsformula.fixed_effects.projector import NULL_TOLERANCE, FixedEffectsProjector
from olsformula.fixed_effects.slope_basis import (
    FactorColumns,
    SlopeBasis,
    apply_slope_basis,
    find_inestimable_rows,
    has_intercept,
)
from olsformula.fixed_effects.slope_projector import (
    SLOPE_NULL_TOLERANCE,
    SlopeLeverage,
    SlopeProjector,
)
from olsformula.linalg.row_transform import RowTransform
from olsformula.norms import compute_row_norms

# For each absorbed factor, the values of the variables whose slopes vary with it.
type SlopeVariables = Sequence[Sequence[FloatArray]]
type AbsorbedLeverage = FixedEffectsLeverage | SlopeLeverage


class AbsorbedFrame(Protocol):
    """The absorbed levels and slope variables of a set of rows."""

    @property
    def absorbed_groupings(self) -> Sequence[Grouping]:
        """The grouping of the rows by each absorbed factor."""

    @property
    def absorbed_slopes(self) -> SlopeVariables:
        """The varying-slope columns of each absorbed factor."""


@dataclass(frozen=True, eq=False)
class AbsorbedLevels:
    """The fitted levels of one absorbed factor."""

    name: str
    labels: tuple[Factor, ...]  # for each variable, its value at each level

    @cached_property
    def _level_index(self) -> pd.Index:
        """The pandas index of the level labels, with its hash table already built."""
        index = _build_level_index(self.labels)
        index.get_indexer(index[:1])  # pandas builds its hash table lazily, and not thread-safely
        return index

    def find_codes(self, grouping: Grouping) -> IntArray:
        """Return the fitted level code of each row of ``grouping``, or -1 for an unseen level."""
        if grouping.labels is self.labels or not len(grouping.codes):
            return grouping.codes
        level_codes = self._level_index.get_indexer(_build_level_index(grouping.labels))
        return level_codes.take(grouping.codes)

    def encode_rows(self, grouping: Grouping) -> IntArray:
        """Return the fitted level code of each row of ``grouping``. Unseen levels raise."""
        codes = self.find_codes(grouping)
        if grouping.labels is not self.labels and codes.min(initial=0) < 0:
            unseen = _build_level_index(grouping.labels)[np.unique(grouping.codes[codes < 0])]
            raise DataError(
                f"{self.name} has levels whose effects the fit did not estimate: "
                f"{format_list(unseen[:6].tolist(), total=len(unseen))}. They are new, or their "
                "rows were dropped. Leave those rows out, or predict with unseen='nan'."
            )
        return codes

    def __reduce__(self) -> tuple[Any, ...]:
        return AbsorbedLevels, (self.name, self.labels)


def _build_level_index(labels: Sequence[Factor]) -> pd.Index:
    """Build an index of the formatted ``labels``, which match levels as in any factor."""
    names = [
        [format_level(factor.levels[code]) for code in factor.codes.tolist()] for factor in labels
    ]
    return pd.Index(names[0], dtype=object) if len(names) == 1 else pd.MultiIndex.from_arrays(names)


def subset_grouping(grouping: Grouping, row_indices: IntArray) -> Grouping:
    """Restrict ``grouping`` to ``row_indices``, dropping the groups that become empty."""
    if not len(row_indices):
        return Grouping(row_indices, ())
    codes, is_observed = compact_codes(grouping.codes.take(row_indices), grouping.group_count)
    labels = tuple(replace(factor, codes=factor.codes[is_observed]) for factor in grouping.labels)
    return Grouping(codes, labels)


def match_fitted_levels(
    levels: Sequence[AbsorbedLevels], groupings: Sequence[Grouping]
) -> BoolArray:
    """Return a mask of the rows of ``groupings`` whose levels are all in ``levels``."""
    masks = [
        factor.find_codes(grouping) >= 0 for factor, grouping in zip(levels, groupings, strict=True)
    ]
    return np.asarray(np.logical_and.reduce(masks))


@dataclass(frozen=True, eq=False)
class Absorption:
    """The levels, fixed effects and projector of a fit's absorbed factors.

    A loaded model has no ``projector``, and by default no ``levels`` or ``fixed_effects``.

    The absorbed columns form blocks, each with one column per level: first the intercepts of the
    factors that have them, then each slope. ``fixed_effects`` has a table for each block.
    """

    level_counts: tuple[int, ...]  # one per factor
    rank: int  # of the dummies; an upper bound unless `is_rank_exact`
    is_rank_exact: bool
    total_norm: float  # square root of the response's total sum of squares
    levels: tuple[AbsorbedLevels, ...] = ()
    fixed_effects: FixedEffects | None = None  # of each column of [X y]
    projector: FixedEffectsProjector | None = None
    saved_null_vector: Sequence[FloatArray] = ()
    slope_bases: Sequence[SlopeBasis] = ()  # one per factor, if any factor has varying slopes

    @property
    def required_fixed_effects(self) -> FixedEffects:
        """``fixed_effects``. Raises `OlsFormulaError` if the model was saved without them."""
        if self.fixed_effects is None:
            raise OlsFormulaError(
                "This operation needs the absorbed effects, which the saved model does not hold. "
                "Fit it again, and save it with fixed_effects=True, which also stores their levels."
            )
        return self.fixed_effects

    def encode_rows(self, groupings: Sequence[Grouping]) -> list[IntArray]:
        """Return the fitted level codes of the rows of ``groupings``, one array per factor."""
        return [
            factor.encode_rows(grouping)
            for factor, grouping in zip(self.levels, groupings, strict=True)
        ]

    def build_blocks(self, frame: AbsorbedFrame) -> Sequence[LevelCodes]:
        """Build the absorbed columns for the rows of ``frame``."""
        if isinstance(self.projector, SlopeProjector) and self.projector.has_rows(
            frame.absorbed_groupings[0].codes, frame.absorbed_slopes
        ):
            return self.projector.factors
        factors = self._build_factor_columns(frame)
        blocks = [factor.levels for factor in factors if factor.has_intercept]
        for basis, factor in zip(self.slope_bases, factors, strict=False):
            blocks += apply_slope_basis(basis, factor)
        return blocks

    def _build_factor_columns(self, frame: AbsorbedFrame) -> list[FactorColumns]:
        """Build the level codes and slope columns of each absorbed factor in ``frame``."""
        codes = self.encode_rows(frame.absorbed_groupings)
        levels = map(LevelCodes, codes, self.level_counts, strict=True)
        if not self.slope_bases:
            return list(map(FactorColumns, levels))
        intercepts = map(has_intercept, self.slope_bases)
        return list(map(FactorColumns, levels, frame.absorbed_slopes, intercepts, strict=True))

    def build_row_transform(
        self, weighting: RowTransform, frame: AbsorbedFrame, column_count: int
    ) -> WithinTransform:
        """Build the transform of the rows of ``frame``, for the first ``column_count`` columns."""
        effects = self.required_fixed_effects.select_columns(slice(column_count))
        weights, blocks = (weighting.weights, weighting.sqrt_weights), self.build_blocks(frame)
        return WithinTransform(*weights, self.rank, blocks=blocks, absorption=self, effects=effects)

    def is_estimable(self, frame: AbsorbedFrame) -> BoolArray:
        """Return a mask of the rows of ``frame`` whose sum of fixed effects is estimable."""
        tolerance = SLOPE_NULL_TOLERANCE if self.slope_bases else NULL_TOLERANCE
        return np.abs(sum_by_row(self.null_vector, self.build_blocks(frame))) <= tolerance

    def needs_aliased_slope(self, frame: AbsorbedFrame) -> BoolArray:
        """Return a mask of the rows of ``frame`` that depend on a slope which their level lacks."""
        factors = self._build_factor_columns(frame)
        masks = map(find_inestimable_rows, self.slope_bases, factors, strict=True)
        return np.asarray(np.any(list(masks), axis=0))

    @property
    def null_vector(self) -> Sequence[FloatArray]:
        """The null vector of the projector, or the saved one if there is no projector."""
        return self.saved_null_vector if self.projector is None else self.projector.null_vector

    @property
    def secondary_level_count(self) -> int:
        """The column count of all factors but the largest, which determines leverage cost."""
        counts = self._count_factor_columns()
        return sum(counts) - max(counts)

    def _count_factor_columns(self) -> Sequence[int]:
        """Count the intercept and slope columns of each absorbed factor."""
        pairs = zip(self.level_counts, self.slope_bases, strict=False)
        return [n * (has_intercept(basis) + len(basis)) for n, basis in pairs] or self.level_counts

    @property
    def is_leverage_too_costly(self) -> bool:
        """Whether the secondary factors have more than ``MAX_SECONDARY_LEVELS`` levels."""
        return self.secondary_level_count > MAX_SECONDARY_LEVELS

    def build_leverage(self, purpose: str, *, is_diagonal_only: bool = False) -> AbsorbedLeverage:
        """Build the fixed-effects leverage. ``purpose`` names the operation in errors.

        Unless ``is_diagonal_only``, every varying slope needs a dense secondary column.
        """
        if self.projector is None:
            raise OlsFormulaError(
                f"{purpose} needs the row count of each absorbed level, which a saved "
                "model does not hold. Fit the model again."
            )
        if self.is_leverage_too_costly:
            raise OlsFormulaError(
                f"{purpose} needs the leverage of the absorbed effects. It is computed only if "
                f"the factors other than the largest have up to {MAX_SECONDARY_LEVELS:,} levels; "
                f"got {self.secondary_level_count:,}. Classical, HC1 and CR1 errors do not need it."
            )
        if not isinstance(self.projector, SlopeProjector):
            return FixedEffectsLeverage.from_projector(self.projector)
        if is_diagonal_only:
            return self.projector.leverage
        if not self.projector.intercept_count:
            raise OlsFormulaError(
                f"{purpose} needs an absorbed factor with intercepts, and this model absorbs only "
                "slopes. Write id[[t]] as factor(id):t, before the '|'."
            )
        primary_count = max(self.level_counts[: self.projector.intercept_count])
        if (count := sum(self._count_factor_columns()) - primary_count) > MAX_SECONDARY_LEVELS:
            raise OlsFormulaError(
                f"{purpose} needs a dense column for each varying slope and each level of the "
                f"smaller factors. The limit is {MAX_SECONDARY_LEVELS:,}; got {count:,}. "
                "Classical, HC1 and CR1 errors of the coefficients do not need them."
            )
        return self.projector.intercept_leverage


@dataclass(frozen=True, eq=False, kw_only=True)
class WithinTransform(RowTransform):
    """The transform that subtracts ``effects`` from the leading columns, then weights."""

    blocks: Sequence[LevelCodes]
    absorption: Absorption
    effects: FixedEffects

    def transform_block(self, block: FloatArray, rows: slice | IntArray) -> None:
        blocks = take_block_rows(self.blocks, rows)
        for column, center in enumerate(self.effects.column_centers[: len(block)]):
            block[column] -= center
            self.effects.subtract_levels(block[column], column, blocks)
        self.weight_block(block, rows)

    def take_rows(self, rows: IntArray) -> WithinTransform:
        base, blocks = super().take_rows(rows), take_block_rows(self.blocks, rows)
        return replace(self, weights=base.weights, sqrt_weights=base.sqrt_weights, blocks=blocks)

    def select_columns(self, columns: Sequence[int]) -> WithinTransform:
        absorbed = [column for column in columns if column < len(self.effects.column_centers)]
        return replace(self, effects=self.effects.select_columns(absorbed))

    def iter_effects(self) -> Iterator[tuple[IntArray, FloatArray | None, FloatArray]]:
        for block, *tables in zip(self.blocks, *self.effects.rounds, strict=True):
            yield block.codes, block.values, sum(tables[1:], tables[0])

    def add_leverage(self, hat_values: FloatArray, purpose: str) -> None:
        leverage = self.absorption.build_leverage(purpose, is_diagonal_only=True)
        diagonal = leverage.compute_diagonal(self.blocks)
        hat_values += diagonal if self.weights is None else diagonal * self.weights

    def add_response_effects(self, fitted_values: FloatArray) -> None:
        tables = self.absorption.required_fixed_effects.select_columns(slice(-1, None)).sum_rounds()
        fitted_values += sum_by_row([table[0] for table in tables], self.blocks)

    def residualize_columns(self, columns: list[FloatArray], tolerance: float) -> list[FloatArray]:
        assert self.absorption.projector is not None
        values = np.array(columns, dtype=float)
        residuals = self.absorption.projector.residualize_columns(values)
        residuals[compute_row_norms(residuals) <= tolerance * compute_row_norms(values)] = 0.0
        return list(residuals)
