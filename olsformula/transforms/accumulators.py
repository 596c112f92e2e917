"""Fitting of transform state over chunks, with mergeable accumulators."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from olsformula.data.columns import Factor, Level, format_level, get_level_sort_key
from olsformula.exceptions import DataError, format_list
from olsformula.transforms.state import (
    Accumulator,
    LevelState,
    SampleCompressor,
    StateKey,
    States,
    TransformState,
    WeightedSample,
)

_MAX_STREAMED_LEVELS = 200_000
_LEVEL_SORT_KEYS: dict[str, Callable[[Level], Any]] = {
    "alphabet": get_level_sort_key,
    "code points": format_level,
}


class StateNotFittedError(Exception):
    """A signal that an expression needs a state that requires a full pass to fit."""


@dataclass(frozen=True)
class ValueAccumulator:
    """An accumulator of a compressed sample, from which ``statistic`` computes the state."""

    sample: WeightedSample
    compressor: SampleCompressor
    statistic: Callable[[WeightedSample], Any]

    def compress_sample(self) -> ValueAccumulator:
        """Return a copy with ``compressor`` applied to a nonempty ``sample``."""
        sample = self.sample
        return replace(self, sample=self.compressor(sample)) if sample.total_count else self

    def merge(self, other: ValueAccumulator) -> ValueAccumulator:
        """Concatenate and compress the samples; raise if their types differ."""
        # An empty chunk has an arbitrary dtype.
        if not (self.sample.total_count and other.sample.total_count):
            return self if self.sample.total_count else other
        if self.sample.values.dtype.kind != other.sample.values.dtype.kind:
            dtypes = f"{self.sample.values.dtype} and {other.sample.values.dtype}"
            raise DataError(f"The type of the values differs between chunks; got {dtypes}.")
        return replace(self, sample=self.sample.concatenate(other.sample)).compress_sample()

    def finalize_state(self) -> Any:
        """Compute the statistic of the sample; raise DataError if it is empty."""
        if not self.sample.total_count:
            raise DataError("There are no values to fit the transform state from: all are missing.")
        return self.statistic(self.sample)


@dataclass(frozen=True)
class LevelAccumulator:
    """An accumulator of a factor's levels and their order across chunks."""

    levels_by_label: dict[str, Level]  # in order of first appearance
    retained_labels: frozenset[str]
    observed_labels: frozenset[str]
    is_ordered: bool
    is_consistent: bool  # whether all chunks have identical level lists
    sort_key_names: tuple[str, ...]  # the keys by which every chunk's levels are sorted

    @classmethod
    def from_factor(cls, factor: Factor, state: LevelState) -> LevelAccumulator:
        """Record the levels of ``factor`` in one chunk. ``state`` lists those to retain."""
        levels = list(factor.levels)
        key_names = [
            name for name, key in _LEVEL_SORT_KEYS.items() if sorted(levels, key=key) == levels
        ]
        by_label = dict(zip(factor.labels, levels, strict=True))
        labels = frozenset(map(format_level, state.levels))
        observed_labels = labels - state.unobserved_labels
        return cls(by_label, labels, observed_labels, factor.is_ordered, True, tuple(key_names))

    def merge(self, other: LevelAccumulator) -> LevelAccumulator:
        """Merge the levels of two chunks; raise if they exceed ``_MAX_STREAMED_LEVELS``."""
        if not (self.levels_by_label and other.levels_by_label):
            return self if self.levels_by_label else other
        by_label = self.levels_by_label | other.levels_by_label
        if len(by_label) > _MAX_STREAMED_LEVELS:
            raise DataError(
                f"There are more than {_MAX_STREAMED_LEVELS:,} levels. If they identify rows, "
                "remove the column from the formula."
            )
        return LevelAccumulator(
            by_label,
            self.retained_labels | other.retained_labels,
            self.observed_labels | other.observed_labels,
            self.is_ordered or other.is_ordered,
            self.is_consistent
            and other.is_consistent
            and list(self.levels_by_label) == list(other.levels_by_label),
            tuple(name for name in self.sort_key_names if name in other.sort_key_names),
        )

    def finalize_state(self) -> Any:
        """Return the state of the retained levels; raise if ordered chunks disagree."""
        retained = self.retained_labels
        levels = [level for label, level in self.levels_by_label.items() if label in retained]
        if not self.is_consistent and self.is_ordered:
            raise DataError(
                f"The chunks do not agree on the order of {format_list(levels)}. "
                "Give every chunk the same categories, or write ordered(g, levels = c(...))."
            )
        if not self.is_consistent and self.sort_key_names:
            levels.sort(key=_LEVEL_SORT_KEYS[self.sort_key_names[0]])
        return LevelState(tuple(levels), self.is_ordered, retained - self.observed_labels)


type Accumulators = dict[StateKey, Accumulator]


def merge_accumulators(a: Accumulators, b: Accumulators) -> Accumulators:
    """Merge the accumulators of ``a`` and ``b`` by state key."""
    merged = dict(a)
    for key, accumulator in b.items():
        with _prefix_errors(key):
            if key in a and type(a[key]) is not type(accumulator):
                raise DataError("The values are numeric in some chunks and categorical in others.")
            merged[key] = merged[key].merge(accumulator) if key in a else accumulator
    return merged


def finalize_states(accumulators: Accumulators) -> States:
    """Compute the state of each of ``accumulators``."""
    states = {}
    for key, accumulator in accumulators.items():
        with _prefix_errors(key):
            states[key] = accumulator.finalize_state()
    return states


@contextmanager
def _prefix_errors(key: StateKey) -> Iterator[None]:
    """Prefix any `DataError` raised in the block with the expression of ``key``."""
    try:
        yield
    except DataError as error:
        raise DataError(f"In {key.expression}: {error}") from None


class ChunkTransformState(TransformState):
    """The states fitted in earlier passes, for evaluating one chunk.

    A request for another state records this chunk's accumulator, and raises `StateNotFittedError`.
    """

    def __init__(self, states: States) -> None:
        super().__init__(dict(states))
        self.accumulators: Accumulators = {}

    def fit_statistic(
        self,
        key: StateKey,
        sample: WeightedSample,
        statistic: Callable[[WeightedSample], Any],
        compressor: SampleCompressor,
    ) -> NoReturn:
        self.fit_accumulator(key, ValueAccumulator(sample, compressor, statistic).compress_sample())

    def fit_levels(self, key: StateKey, factor: Factor, state: LevelState) -> NoReturn:
        self.fit_accumulator(key, LevelAccumulator.from_factor(factor, state))

    def fit_accumulator(self, key: StateKey, accumulator: Accumulator) -> NoReturn:
        self.accumulators.setdefault(key, accumulator)
        raise StateNotFittedError
