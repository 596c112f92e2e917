"""Per-expression access to transform state, and analysis of which levels it must store."""

import math
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import pandas as pd

from olsformula.array_types import BoolArray, FloatArray
from olsformula.data.columns import Factor, format_level, is_finite
from olsformula.exceptions import DataError, describe_rows, format_list
from olsformula.formula.syntax import Call, Chain, Group, Name, Node
from olsformula.transforms.numeric import parse_number
from olsformula.transforms.state import (
    LevelState,
    LevelUse,
    SampleCompressor,
    Scope,
    StateKey,
    TransformState,
    WeightedSample,
)

_ORDER_COMPARISONS = {"<", "<=", ">", ">="}
_NUMERIC_CASTS = {"as.numeric", "as.double", "as.integer"}
_IDENTITY_FUNCTIONS = {"I", "offset"}
_REORDERING_FUNCTIONS = {"relevel", "interaction", "as.factor"}
_LEVEL_FITTING_FUNCTIONS = {"factor", "droplevels", "ordered", "as.ordered", "C", "i"}


def get_state_expression(node: Node) -> str:
    """Return the expression in the state keys of ``node``. Column names are unquoted."""
    return node.name if isinstance(node, Name) else str(node)


def infer_argument_use(node: Node, argument: Node, use: LevelUse, env: Container[str]) -> LevelUse:
    """Return the level use of ``argument``, given the ``use`` of its parent ``node``."""
    if isinstance(node, Chain) and any(operator in _ORDER_COMPARISONS for operator, _ in node.rest):
        return LevelUse.COMPARISON
    if not isinstance(node, Call):
        return use if isinstance(node, Group) else LevelUse.LABELS
    if node.function in env:
        return LevelUse.CATEGORIES
    function = node.unqualified_name
    if function in _NUMERIC_CASTS:
        return LevelUse.NUMBERS
    if function in _IDENTITY_FUNCTIONS:
        return use
    if function in _REORDERING_FUNCTIONS:
        return infer_factor_use(use)
    if function in _LEVEL_FITTING_FUNCTIONS and not isinstance(argument, Name):
        return LevelUse.COLUMNS
    return LevelUse.LABELS


def iter_level_uses(
    node: Node, env: Container[str], use: LevelUse = LevelUse.COLUMNS
) -> Iterator[tuple[Node, LevelUse]]:
    """Yield ``node`` and each of its descendants with its level use."""
    yield node, use
    for child in node.children:
        yield from iter_level_uses(child, env, infer_argument_use(node, child, use, env))


def infer_factor_use(use: LevelUse) -> LevelUse:
    """Return the level use of a factor that the formula creates: positional, as in R.

    The uses ``LABELS`` and ``COLUMNS`` are unchanged.
    """
    return use if use in (LevelUse.LABELS, LevelUse.COLUMNS) else LevelUse.POSITIONS


def is_needed_for_prediction(key: StateKey, state: Any) -> bool:
    """Return whether prediction needs the ``state`` stored under ``key``.

    Other level lists are omitted from saved files, because they may identify individuals.
    """
    if key.use is LevelUse.CATEGORIES:
        return bool(state[1])  # without its levels, an ordered factor would compare alphabetically
    return key.use is not LevelUse.COLUMNS


class EvaluationContext(Protocol):
    """The rows and the transform state with which an expression is evaluated."""

    index: pd.Index
    selection_mask: BoolArray | None
    undefined_mask: BoolArray | None
    transform_state: TransformState
    scope: Scope
    is_predicting: bool


class StateAccessor:
    """The implementation of `StateFitter` for one expression."""

    def __init__(
        self, context: EvaluationContext, expression: str, use: LevelUse = LevelUse.LABELS
    ) -> None:
        self.context = context
        self.transform_state = context.transform_state
        self.index = context.index
        self.selection_mask = context.selection_mask
        self.is_predicting = context.is_predicting
        self.expression = expression
        self.use = use
        self.key_count = 0

    @property
    def needs_level_order(self) -> bool:
        """Whether the use of this call's result requires the fitted levels."""
        return self._needs_levels(self.use)

    def _needs_levels(self, use: LevelUse) -> bool:
        """Return whether ``use`` requires the fitted levels."""
        return not (use is LevelUse.LABELS or (use is LevelUse.COLUMNS and self.is_predicting))

    def allocate_key(self, use: LevelUse | None = None) -> StateKey:
        """Return the next state key of this expression, and increment ``key_count``."""
        self.key_count += 1
        return StateKey(self.expression, self.key_count, self.context.scope, use)

    def __call__[State](
        self,
        values: FloatArray,
        statistic: Callable[[WeightedSample], State],
        compressor: SampleCompressor,
    ) -> State:
        key = self.allocate_key()
        if key not in self.transform_state.states:
            sample = self._build_sample(values)
            self.transform_state.fit_statistic(key, sample, statistic, compressor)
        state: State = self.transform_state.states[key]
        return state

    def _build_sample(self, values: FloatArray) -> WeightedSample:
        """Build the sample of the selected finite ``values``, with any frequency weights."""
        counts, mask = self.transform_state.frequencies, self.selection_mask
        if counts is not None:
            mask = counts > 0 if mask is None else mask & (counts > 0)
        if not is_finite(values):
            mask = self._select_finite_rows(values, np.True_ if mask is None else mask)
        if mask is None:
            return WeightedSample(values)
        return WeightedSample(values[mask], None if counts is None else counts[mask])

    def _select_finite_rows(self, values: FloatArray, mask: BoolArray | np.bool_) -> BoolArray:
        """Return the rows of ``mask`` with finite ``values``. Infinite or undefined ones raise."""
        is_invalid = np.isinf(values)
        if self.context.undefined_mask is not None:
            is_invalid |= np.isnan(values) & self.context.undefined_mask
        if (is_invalid & mask).any():
            description = describe_rows(self.index, is_invalid & mask)
            raise DataError(
                f"The values are infinite or undefined in {description}. Fix or drop those rows."
            )
        is_finite_row: BoolArray = np.isfinite(values) & mask
        return is_finite_row

    def apply_fitted_levels(self, factor: Factor, by_position: bool = False) -> Factor:
        """Align ``factor`` to the fitted levels if its use requires them."""
        use = LevelUse.POSITIONS if by_position else infer_factor_use(self.use)
        key = self.allocate_key(use)
        return self._align_to_state(key, factor) if self._needs_levels(use) else factor

    def require_fitted_levels(self, factor: Factor) -> Factor:
        """Align ``factor`` to the fitted levels; unseen levels raise or become missing."""
        key = self.allocate_key(LevelUse.POSITIONS)
        factor = self._align_to_state(key, factor)
        fitted_levels = self.transform_state.states[key][0]
        # Among the fit's own rows, only those that it dropped can have another level.
        if self.transform_state.is_unseen_missing or not self.is_predicting:
            return factor.align_levels(fitted_levels)
        if unseen := factor.levels[len(fitted_levels) :]:
            raise DataError(
                f"There are levels that the fit did not see: {format_list(unseen)}. "
                f"The known levels are {format_list(fitted_levels, 12)}."
            )
        return factor

    def resolve_levels(self, factor: Factor) -> Factor:
        """Give ``factor``, whose levels depend on the current rows, those that ``use`` needs."""
        key = self.allocate_key(self.use)
        if not self.needs_level_order:
            return factor
        if key in self.transform_state.states or (
            not self.is_predicting and self._should_fit_levels(factor)
        ):
            return self._align_to_state(key, factor)
        if factor.is_logical:
            return factor
        is_categorical = factor.is_categorical and self.use is LevelUse.COMPARISON
        return replace(factor, is_ordered=False, is_categorical=is_categorical)

    def _should_fit_levels(self, factor: Factor) -> bool:
        """Return whether the levels of ``factor`` must be stored for ``use``."""
        match self.use:
            case LevelUse.COMPARISON:
                return factor.is_ordered
            case LevelUse.CATEGORIES:
                return factor.is_categorical
            case LevelUse.NUMBERS:
                return factor.is_categorical and not self._has_numeric_labels(factor)
        return True

    def _has_numeric_labels(self, factor: Factor) -> bool:
        """Return whether all labels of ``factor`` are numeric. Raise if most, but not all, are."""
        non_numeric = [name for name in factor.labels if math.isnan(parse_number(name))]
        if 0 < 2 * len(non_numeric) < len(factor.levels):
            name = self.expression
            raise DataError(
                f"The categories of {name} are numbers, except for {format_list(non_numeric)}. "
                f"Recode those, or write as.numeric(factor({name})) for each category's position."
            )
        return not non_numeric

    def _build_level_state(self, key: StateKey, factor: Factor) -> LevelState:
        """Build the state that records the levels of ``factor`` for the use in ``key``."""
        if not factor.is_categorical:
            return LevelState(factor.find_observed_levels(self.selection_mask), factor.is_ordered)
        if key.use is LevelUse.COLUMNS:  # never saved, so the rows need not be scanned
            return LevelState(factor.levels, factor.is_ordered)
        observed_levels = factor.find_observed_levels(self.selection_mask)
        unobserved_labels = frozenset(factor.labels).difference(map(format_level, observed_levels))
        return LevelState(factor.levels, factor.is_ordered, unobserved_labels)

    def _align_to_state(self, key: StateKey, factor: Factor) -> Factor:
        """Recode ``factor`` to the levels under ``key``, fitting them first if necessary.

        Unseen levels are appended, or raise `DataError` if the levels are ordered.
        """
        if key not in self.transform_state.states:
            if factor.is_logical:
                return factor
            self.transform_state.fit_levels(key, factor, self._build_level_state(key, factor))
        state = LevelState(*self.transform_state.states[key])
        levels, is_ordered = state.levels, state.ordered
        if levels != factor.levels:
            fitted_labels = set(map(format_level, levels))
            observed_levels = factor.find_observed_levels(self.selection_mask)
            unseen = [
                level for level in observed_levels if format_level(level) not in fitted_labels
            ]
            if unseen and state.has_placeholders:
                raise DataError(
                    f"{self.expression} has the levels {format_list(unseen)}, which no fitted row "
                    "had, so the saved or pickled model does not store their positions. Drop those "
                    "rows, or refit with the levels in the formula, as in "
                    "ordered(g, levels = c(...))."
                )
            if unseen and is_ordered:
                raise DataError(
                    f"{format_list(unseen)} is not among the ordered levels of "
                    f"{self.expression}: {format_list(levels)}. Drop or recode those rows."
                )
            factor = factor.align_levels((*levels, *unseen))
        return factor if is_ordered == factor.is_ordered else replace(factor, is_ordered=is_ordered)
