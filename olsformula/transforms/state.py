"""Transform state, such as a mean, knots or levels, fitted once and reused in prediction.

A transform computes its state from a `WeightedSample`. It also supplies a compressor that shrinks a
sample without changing that state, so a stream's chunks can be compressed, concatenated and
compressed again.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import pandas as pd

from olsformula.array_types import BoolArray, FloatArray
from olsformula.data.columns import Factor, Level, format_level
from olsformula.exceptions import DataError

_PLACEHOLDER_PREFIX = "<omitted level "
_MAX_DISTINCT_VALUES = 2_000_000
# mean(x) uses all rows in the `subset` expression, and the selected rows in the formula.
type Scope = Literal["columns", "formula", "subset", "weights"]


class LevelState(NamedTuple):
    """A factor's levels in the fitted data. A file stores the first two fields."""

    levels: tuple[Level, ...]
    ordered: bool
    unobserved_labels: frozenset[str] = frozenset()  # categories that no selected row has

    @property
    def has_placeholders(self) -> bool:
        """Whether any level is a placeholder instead of an original label."""
        return any(str(level).startswith(_PLACEHOLDER_PREFIX) for level in self.levels)

    def redact_labels(self, labels: Container[str]) -> LevelState:
        """Replace each level in `labels` by a placeholder, so that the others keep their index."""
        levels = (
            f"{_PLACEHOLDER_PREFIX}{index}>" if format_level(level) in labels else level
            for index, level in enumerate(self.levels, start=1)
        )
        return LevelState(tuple(levels), self.ordered)


class LevelUse(StrEnum):
    """The purpose of a factor's levels. Levels that are not needed are never stored."""

    LABELS = "labels"  # only each row's label, as in g == "a"
    COLUMNS = "columns"  # the order of the model columns, which the design stores
    COMPARISON = "comparison"  # g > "low", if g is ordered
    NUMBERS = "numbers"  # as.numeric(g), if g has non-numeric categories
    CATEGORIES = "categories"  # a user-defined function, if g is categorical
    POSITIONS = "positions"  # as.numeric(factor(g)), or factor(g, labels = ...)


class StateKey(NamedTuple):
    """The key of a state. ``position`` numbers the states of one ``expression``."""

    expression: str
    position: int = 1
    scope: Scope = "formula"
    use: LevelUse | None = None  # set for a list of levels, whose state is a `LevelState`


type States = dict[StateKey, Any]
# The key of a `TimeSemantics` that replaces the default one.
TIME_SEMANTICS = StateKey("", position=0)
# The key of the fitted schema, to which new data is cast.
SCHEMA_KEY = StateKey("", scope="columns")


class WeightedSample(NamedTuple):
    """Values with optional frequency counts."""

    values: FloatArray
    counts: FloatArray | None = None  # None means a count of 1 for each value

    @property
    def total_count(self) -> float:
        """The number of observations: the sum of ``counts``, or the number of values."""
        return len(self.values) if self.counts is None else float(self.counts.sum())

    def compute_sum(self, terms: FloatArray) -> float:
        """Sum ``terms``, one per value, weighted by ``counts``."""
        return float((terms if self.counts is None else terms * self.counts).sum())

    def compute_mean(self) -> float:
        """Compute the weighted mean, with a second pass to correct rounding error."""
        estimate = self.compute_sum(self.values) / self.total_count
        return estimate + self.compute_sum(self.values - estimate) / self.total_count

    def compute_std(self, center: float, ddof: float = 1) -> float:
        """Compute the standard deviation about ``center``, with divisor ``total_count - ddof``."""
        deviations = self.values - center
        scale = float(np.abs(deviations).max())
        if not scale or self.total_count <= ddof + 0.5:
            return 0.0
        variance = self.compute_sum((deviations / scale) ** 2) / (self.total_count - ddof)
        return scale * float(np.sqrt(variance))

    def compute_quantiles(self, probabilities: Any) -> tuple[float, ...]:
        """Compute the quantiles at ``probabilities`` by R's default method (type 7)."""
        if self.counts is None:
            return tuple(np.quantile(self.values, probabilities).tolist())
        low, high, fractions = self.bracket_quantiles(probabilities)
        return tuple((low + (high - low) * fractions).tolist())

    def bracket_quantiles(self, probabilities: Any) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the order statistics around each quantile, and the interpolation fractions."""
        ranks = np.asarray(probabilities, dtype=float) * (self.total_count - 1)
        bracket_ranks = np.array([np.floor(ranks), np.ceil(ranks)], dtype=np.intp)
        if self.counts is None:
            low, high = np.sort(self.values)[bracket_ranks]
        else:
            order = np.argsort(self.values)
            indices = np.searchsorted(np.cumsum(self.counts[order]), bracket_ranks, side="right")
            low, high = self.values[order[indices]]
        return low, high, ranks % 1

    def concatenate(self, other: WeightedSample) -> WeightedSample:
        """Return the sample with the values and counts of both this one and ``other``."""
        counts = [np.ones(len(c.values)) if c.counts is None else c.counts for c in (self, other)]
        return WeightedSample(np.concatenate([self.values, other.values]), np.concatenate(counts))


SampleCompressor = Callable[[WeightedSample], WeightedSample]


def compress_to_range(sample: WeightedSample) -> WeightedSample:
    """Compress ``sample`` to its minimum and maximum."""
    return WeightedSample(np.array([sample.values.min(), sample.values.max()]))


def compress_to_unique(sample: WeightedSample) -> WeightedSample:
    """Compress ``sample`` to its unique values and their counts."""
    values, codes = np.unique(sample.values, return_inverse=True)
    if len(values) > _MAX_DISTINCT_VALUES:
        raise DataError(
            f"Exact quantiles of more than {_MAX_DISTINCT_VALUES:,} distinct values need too much "
            "memory on streamed data. Pass the values explicitly, as in bs(x, knots = c(1, 2))."
        )
    return WeightedSample(values, np.bincount(codes, sample.counts).astype(float))


def compute_recurrence(sample: WeightedSample, degree: int) -> tuple[list[float], list[float]]:
    """Compute the three-term recurrence of the orthonormal polynomials of ``sample``.

    Returns ``a`` and ``b`` in ``b[k+1] p[k+1] = (x - a[k]) p[k] - b[k] p[k-1]`` (Stieltjes), where
    ``p[0]`` is the constant ``1 / b[0]``. The lists are truncated if there are too few distinct
    values for ``degree``.
    """
    mean = sample.compute_mean()
    x = sample.values - mean
    scale = float(np.abs(x).max()) or 1.0
    x /= scale
    centers, norms = [], [float(np.sqrt(sample.total_count))]
    previous, current = np.zeros(len(x)), np.full(len(x), 1 / norms[0])
    for k in range(degree + 1):
        product = x * current
        centers.append(sample.compute_sum(product * current))
        if k == degree:
            break
        residual = product - centers[-1] * current - norms[-1] * previous
        norm = float(np.sqrt(sample.compute_sum(residual * residual)))
        if norm < 1e-10:
            break
        norms.append(norm)
        previous, current = current, residual / norm
    return [mean + scale * a for a in centers], [norms[0], *(scale * b for b in norms[1:])]


@dataclass(frozen=True)
class QuadratureCompressor:
    """A compressor to the Gauss quadrature rule exact for moments up to ``2 * degree + 1``."""

    degree: int = 1

    def __call__(self, sample: WeightedSample) -> WeightedSample:
        centers, norms = compute_recurrence(sample, self.degree)
        jacobi = np.diag(np.subtract(centers, centers[0])) + np.diag(norms[1:], -1)
        nodes, vectors = np.linalg.eigh(jacobi)
        return WeightedSample(centers[0] + nodes, sample.total_count * vectors[0] ** 2)


class Accumulator(Protocol):
    """A mergeable partial result over some rows. Merged over all rows, it gives a state."""

    def merge(self, other: Any) -> Accumulator:
        """Combine this accumulator with ``other``, that of another chunk."""

    def finalize_state(self) -> Any:
        """Compute the transform state from the accumulated chunks."""


class StateFitter(Protocol):
    """A transform's interface to its state, which is fitted once and recalled afterwards."""

    index: pd.Index
    selection_mask: BoolArray | None
    transform_state: TransformState
    is_predicting: bool

    @property
    def needs_level_order(self) -> bool:
        """Whether the order of the result's levels affects the model."""

    def __call__[State](
        self,
        values: FloatArray,
        statistic: Callable[[WeightedSample], State],
        compressor: SampleCompressor,
    ) -> State: ...

    def apply_fitted_levels(self, factor: Factor, by_position: bool = False) -> Factor:
        """Recode ``factor`` to its fitted levels, followed by any unseen levels.

        It is returned unchanged if level order has no effect and ``by_position`` is False.
        """

    def require_fitted_levels(self, factor: Factor) -> Factor:
        """Recode ``factor`` to its fitted levels. In prediction, an unseen level raises."""

    def allocate_key(self) -> StateKey:
        """Return a new key for a state that the transform stores directly."""


class TransformState:
    """The fitted states by `StateKey`. This base class fits them from all rows at once.

    Given the ``states`` of a fit, it evaluates other rows. Lags are then unavailable, unless
    ``is_whole_table`` declares that those rows are a complete table.
    """

    has_all_rows = True
    is_unseen_missing = False  # if False, an unseen level is an error
    frequencies: FloatArray | None = None  # during a fit, the frequency weight of each input row

    def __init__(self, states: States | None = None, *, is_whole_table: bool = False) -> None:
        self.states = {} if states is None else states
        if not (states is None or is_whole_table):
            self.has_all_rows = False

    def fit_statistic(
        self,
        key: StateKey,
        sample: WeightedSample,
        statistic: Callable[[WeightedSample], Any],
        compressor: SampleCompressor,
    ) -> None:
        """Store ``statistic(sample)`` under ``key``. Only streamed fits use ``compressor``."""
        if not len(sample.values):
            raise DataError("There are no values to fit the transform state from: all are missing.")
        self.states[key] = statistic(sample)

    def fit_levels(self, key: StateKey, factor: Factor, state: LevelState) -> None:
        """Store the level ``state`` under ``key``. Only streamed fits use ``factor``."""
        self.states[key] = state

    def fit_accumulator(self, key: StateKey, accumulator: Accumulator) -> None:
        """Store the final state of ``accumulator`` under ``key``."""
        self.states[key] = accumulator.finalize_state()
