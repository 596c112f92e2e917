"""The rows of a streamed fit, evaluated as one model frame per chunk."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from olsformula.data.dataset import Dataset
from olsformula.data.stream import StreamedData
from olsformula.design.evaluation import build_fit_frame
from olsformula.design.model_frame import ModelFrame
from olsformula.design.model_spec import ModelSpec
from olsformula.design.sample import RowCounts, select_rows
from olsformula.exceptions import DataError, format_count
from olsformula.fixed_effects.factors import AbsorbedLevels, match_fitted_levels
from olsformula.transforms.accumulators import (
    Accumulators,
    ChunkTransformState,
    StateNotFittedError,
)
from olsformula.transforms.interpreter import Interpreter
from olsformula.transforms.state import LevelUse, States

_NONDETERMINISTIC_MESSAGE = (
    "A function in the formula returned different values than during the fit."
)


@dataclass(frozen=True)
class ChunkEvaluator:
    """A converter of chunks to model frames. It is kept small, as it is sent to workers."""

    spec: ModelSpec
    states: States
    absorbed_levels: tuple[AbsorbedLevels, ...] = ()  # those that remain, if singletons are dropped

    def evaluate_chunk(self, chunk: Dataset) -> ModelFrame | RowCounts | Accumulators:
        """Evaluate ``chunk`` to a model frame.

        Returns only the counts if no row is selected, and accumulators if a state is not yet
        fitted.
        """
        spec, transform_state = self.spec, ChunkTransformState(self.states)
        try:
            selection = select_rows(spec, chunk, transform_state)
        except StateNotFittedError:
            return transform_state.accumulators
        if selection.mask is not None and not selection.mask.any():
            return RowCounts.from_selection(selection, len(chunk.index))
        with suppress(StateNotFittedError):
            frame = build_fit_frame(spec, chunk, transform_state, selection)
            if self.absorbed_levels:
                return frame.drop_singletons(
                    ~match_fitted_levels(self.absorbed_levels, frame.absorbed_groupings)
                )
            return frame
        # One variable has an unfitted state. Accumulate those of the others in the same pass.
        interpreter = Interpreter(
            spec.formula.text, chunk.columns, chunk.index, spec.env, transform_state, selection.mask
        )
        for node in spec.expressions:
            use = LevelUse.LABELS if node in spec.required_variables else LevelUse.COLUMNS
            with suppress(StateNotFittedError):
                interpreter.evaluate_variable(node, use)
        return transform_state.accumulators


@dataclass(frozen=True)
class StreamedRows:
    """A `RowSource` over a stream. Each ``reduce`` call makes one pass."""

    data: StreamedData
    evaluator: ChunkEvaluator
    counts: RowCounts
    frame = None

    def reduce[T](self, summarize: Callable[[ModelFrame], T], merge: Callable[[T, T], T]) -> T:
        """Reread the stream, apply ``summarize`` to each chunk, and ``merge`` the results."""
        options = self.evaluator.spec.options
        title = "Reading the rows again" if options.progress else None
        result: tuple[int, T] | None = self.data.reduce(
            partial(_summarize_chunk, self.evaluator, summarize),
            partial(_merge_with_counts, merge),
            title,
        )
        if result is not None and result[0] == self.counts.nobs:
            return result[1]
        missing_count = self.counts.nobs - (0 if result is None else result[0])
        if missing_count > 0 and (keys := (*options.cluster, *options.panel_columns)):
            raise DataError(
                f"{' or '.join(map(repr, keys))} is missing in "
                f"{format_count(missing_count, 'row')} of the fit. "
                "To drop those rows, refit with update(cluster=...), or with `unit` or `time`."
            )
        raise DataError(_NONDETERMINISTIC_MESSAGE)

    def apply_spec(self, old: ModelSpec, new: ModelSpec, data: StreamedData) -> StreamedRows:
        """Return the same rows of ``data``, evaluated with the spec ``new``."""
        evaluator = replace(self.evaluator, spec=new)
        return StreamedRows(
            data.select_columns(new.columns, new.grouping_columns), evaluator, self.counts
        )

    def pad_to_input_rows(self, values: Any) -> Any:
        """Return ``values`` unchanged, since streamed rows are not padded."""
        return values

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as None, because the source is often a lambda or an open connection."""
        return type(None), ()


def _summarize_chunk[T](
    evaluator: ChunkEvaluator, summarize: Callable[[ModelFrame], T], chunk: Dataset
) -> tuple[int, T] | None:
    """Return ``(nobs, summary)`` for ``chunk``, or None if it has no used rows."""
    frame = evaluator.evaluate_chunk(chunk)
    if isinstance(frame, dict):
        raise DataError(_NONDETERMINISTIC_MESSAGE)
    if isinstance(frame, ModelFrame) and frame.row_count:
        return frame.nobs, summarize(frame)
    return None


def _merge_with_counts[T](
    merge: Callable[[T, T], T], a: tuple[int, T], b: tuple[int, T]
) -> tuple[int, T]:
    """Merge two ``(nobs, summary)`` pairs."""
    return a[0] + b[0], merge(a[1], b[1])
