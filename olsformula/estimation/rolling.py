"""The models of one `fit_rolling` call: a fit of one design to each window of rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from olsformula.array_types import FloatArray, IntArray
from olsformula.data.columns import Basis
from olsformula.data.dataset import Dataset, remove_unused_index_labels
from olsformula.data.readers import take_rows, take_variable, to_pandas
from olsformula.data.stream import StreamedData
from olsformula.design.evaluation import build_fit_frame
from olsformula.design.joint_design import build_design_info
from olsformula.design.lag_options import collect_shift_keys, declare_shift_panel
from olsformula.design.model_frame import ModelFrame
from olsformula.design.model_spec import FitOptions, ModelSpec, resolve_spec
from olsformula.design.sample import RowCounts, check_nonempty_sample
from olsformula.design.windows import Windows, build_windows, parse_window_size
from olsformula.estimation.batch import (
    FitOutcome,
    ModelBatch,
    call_or_return_error,
    select_labeled_rows,
    take_dataset_rows,
)
from olsformula.estimation.batch_results import BatchedFits
from olsformula.estimation.batch_solver import BatchResults, get_input_epsilon
from olsformula.estimation.covariance_interface import COVARIANCE_ESTIMATORS, resolve_cov_type
from olsformula.estimation.panel import build_frame_panel
from olsformula.estimation.pipeline import LeastSquaresProblem, factorize_problem, solve_problem
from olsformula.estimation.result import FitResult
from olsformula.exceptions import DataError, FormulaError
from olsformula.formula.parser import parse_expression
from olsformula.formula.syntax import Call, Chain, Name, Node, Unary
from olsformula.formula.terms import check_absorbed_overlap
from olsformula.linalg.batched import solve_batched
from olsformula.linalg.rolling import MAX_WINDOW_AMPLIFICATION, RollingProblem, solve_windows
from olsformula.linalg.window_sums import to_indexer
from olsformula.parallel import limit_blas_threads, map_parallel
from olsformula.transforms.state import LevelUse, States, TransformState
from olsformula.validation import check_integer, check_memory, make_argument_error

_MAX_INDIVIDUAL_WINDOWS = 100_000
_FIT_OVERHEAD_VALUES = 2_000  # the memory of a fit apart from its rows, in float64 values
_PADDED_TASK_ENTRIES = 500_000
_MAX_PADDED_ENTRIES = 20_000_000_000  # a few minutes
_INDIVIDUAL_ADVICE = "Use fewer rows, or classical errors and no absorbed effects or instruments."


class RollingBatch(ModelBatch):
    """Lazily fitted models of one design, indexed by window."""

    def __init__(self, spec: ModelSpec, data: Dataset, window: Any, min_rows: int | None) -> None:
        size, state = parse_window_size(window), TransformState()
        self.joint_spec, self.frame = spec, build_fit_frame(spec, data, state)
        if isinstance(self.frame.response, Basis):
            raise FormulaError("fit_rolling takes one response. Call it once for each.")
        check_nonempty_sample(self.frame.counts)
        _reject_later_rows(spec, state.states)
        self.design = build_design_info(spec, self.frame, state.states)
        options = declare_shift_panel(spec).options
        if options.time is None and not data.has_row_order:
            raise make_argument_error("time", "a column, as a query has no row order", None)
        labels = {str(key): data.columns[key] for key in options.panel_columns}
        is_candidate = select_labeled_rows(spec, data, labels)
        candidates = ModelFrame(
            data, [], None if is_candidate.all() else np.flatnonzero(is_candidate), None
        )
        windows = build_windows(candidates, options, size)
        self.sorted_rows, starts, stops = _map_to_used_rows(windows, self.frame)
        required_count = min_rows or len(self.design.column_names) + 1
        is_fitted = (stops - starts >= required_count) & (windows.is_full | bool(min_rows))
        if not is_fitted.any():
            raise DataError(
                f"No window is {'' if min_rows else 'full and '}long enough: the model needs "
                f"{required_count:,} complete rows, and the longest window has "
                f"{(stops - starts).max():,}; got window={window!r}, min_rows={min_rows!r}."
            )
        fitted = to_indexer(np.flatnonzero(is_fitted))
        self.starts, self.stops = starts[fitted], stops[fitted]
        self.window_lengths = windows.stops[fitted] - windows.starts[fitted]
        last_rows = windows.rows[to_indexer(windows.stops[fitted] - 1)]
        self._build_labels = partial(_build_window_labels, data, options, last_rows)
        self.key_index = _build_key_index(data.index[last_rows], self._build_labels)
        self.key_names, self.responses = list(map(str, self.key_index.names)), []
        self._outcomes = {}

    @cached_property
    def window_labels(self) -> pd.DataFrame | None:
        """The unit and time of each window. Lazy, as it costs a tenth of a small fit."""
        return self._build_labels()

    def __getstate__(self) -> dict[str, Any]:
        """Pickle only the fits, each with its rows: the data may hold rows that no model uses."""
        indices = np.arange(len(self.key_index))
        if len(self._outcomes) < len(indices):
            _check_individual_size(self, indices, "Pickle tidy() or params instead.")
        batch = object.__new__(RollingBatch)
        batch._outcomes = self.fit_models(indices.tolist())
        batch.key_index, batch.key_names = self.key_index, self.key_names
        batch.joint_spec, batch.responses = self.joint_spec._replace(env={}), []
        batch.window_labels = self.window_labels
        return vars(batch)

    def list_keys(self) -> list[Any]:
        return self.key_index.tolist()

    def fit_models(self, indices: Sequence[int]) -> dict[int, FitOutcome]:
        for index in indices:
            if index not in self._outcomes:
                self._outcomes[index] = call_or_return_error(self._fit_window, index)
        return {index: self._outcomes[index] for index in indices}

    def _fit_window(self, index: int) -> FitResult:
        """Fit the window at `index`, with variables that were evaluated on all rows."""
        frame = self.frame.select_rows(self.sorted_rows[self.starts[index] : self.stops[index]])
        rows, response = frame.row_indices, frame.response
        assert rows is not None
        assert isinstance(response, np.ndarray)
        dropped_count = int(self.window_lengths[index]) - len(rows)
        frame = replace(
            frame,
            data=take_dataset_rows(frame.data, rows, {}),
            variables=[take_variable(value, rows) for value in frame.variables],
            instrument_variables=[take_variable(v, rows) for v in frame.instrument_variables],
            row_indices=None,
            selection_mask=None,
            response=response[rows],
            offset=None if frame.offset is None else frame.offset[rows],
            counts=RowCounts(
                frame.nobs,
                dropped_count,
                {"values": dropped_count} if dropped_count else {},
                frame.log_weight_sum,
            ),
        )
        spec = self.joint_spec
        frame, panel = build_frame_panel(spec, frame)
        problem = LeastSquaresProblem(spec, self.design, frame, frame.data.columns, panel)
        with limit_blas_threads():
            return solve_problem(factorize_problem(problem))


def _map_to_used_rows(windows: Windows, frame: ModelFrame) -> tuple[IntArray, IntArray, IntArray]:
    """Return the sorted rows, starts and stops of `windows` among the used rows of `frame`.

    A row with a missing value counts toward the length of a window, but is not fitted.
    """
    if frame.row_indices is None:
        return windows.rows, windows.starts, windows.stops
    used_indices = np.full(frame.data.row_count, -1)
    used_indices[frame.row_indices] = np.arange(frame.row_count)
    used_indices = used_indices[windows.rows]
    is_used = used_indices >= 0
    used_counts = np.cumulative_sum(is_used, include_initial=True)
    return used_indices[is_used], used_counts[windows.starts], used_counts[windows.stops]


def _reject_later_rows(spec: ModelSpec, states: States) -> None:
    """Raise if a variable of `spec` would let a window depend on rows after its end."""
    shifts = collect_shift_keys(spec)
    for text in shifts:
        call = parse_expression(text)
        assert isinstance(call, Call)
        parts = (part for argument in call.children[1:] for part in argument.walk())
        if call.unqualified_name == "lead" or any(_may_be_negative(p, spec) for p in parts):
            raise FormulaError(
                f"{text} reads rows after the end of a window. Lag the other variables instead, "
                "as in y ~ lag(x) for lead(y) ~ x."
            )
    for key in states:
        if key.use in (LevelUse.NUMBERS, LevelUse.POSITIONS):
            is_allowed = key.expression.startswith(("i(", "fixest::i(")) and "i" not in spec.env
        elif key.use or not key.expression or key.expression in shifts:
            is_allowed = True
        else:  # The first state of a function from `env` is whether it works row by row.
            is_udf = key.expression.partition("(")[0] in spec.env
            is_allowed = is_udf and states.get(key._replace(position=1)) is not False
        if not is_allowed:
            raise FormulaError(
                f"{key.expression} is computed from all rows, so a window would depend on later "
                "ones. Give it constants, as in I((x - 50) / 10), poly(x, 2, raw = TRUE) or "
                "ns(x, knots = 5, Boundary.knots = c(0, 10)), or compute the column yourself."
            )


def _may_be_negative(node: Node, spec: ModelSpec) -> bool:
    """Return whether `node` has a minus sign, or is a negative number from ``env``."""
    if isinstance(node, Name) and node.name in spec.env:
        return bool(np.any(pd.to_numeric(np.ravel(spec.env[node.name]), errors="coerce") < 0))
    return isinstance(node, Unary | Chain) and "-" in str(node)


def _build_window_labels(data: Dataset, options: FitOptions, last_rows: IntArray) -> pd.DataFrame:
    """Return the unit columns and, last, the time of each window, for keys and plots."""
    columns = {
        str(key): to_pandas(take_rows(data.columns[key], last_rows))
        for key in options.panel_columns
    }
    if options.time is None:
        columns[_get_index_name(data.index)] = data.index[last_rows].to_flat_index()
    # Categories of unused rows must not reach a pickle.
    return pd.DataFrame(
        {name: _decode_categories(values) for name, values in columns.items()}, copy=False
    )


def _decode_categories(values: Any) -> Any:
    is_categorical = isinstance(values.dtype, pd.CategoricalDtype)
    return values.astype(values.categories.dtype) if is_categorical else values


def _get_index_name(index: pd.Index) -> str:
    return "row" if index.name is None else str(index.name)


def _build_key_index(labels: pd.Index, build_labels: Callable[[], pd.DataFrame]) -> pd.Index:
    """Return `labels` as the windows' keys or, if any is repeated, their units and times."""
    if labels.is_unique:
        names = [name or "row" for name in labels.names]
        return remove_unused_index_labels(labels).set_names(names)
    keys = pd.MultiIndex.from_frame(build_labels())
    if not keys.is_unique:
        repeated_label = labels[labels.duplicated()][0]
        raise DataError(
            f"The windows are keyed by the index, which repeats {repeated_label!r}. "
            "Pass time=, or call reset_index() on the data."
        )
    return keys if keys.nlevels > 1 else keys.get_level_values(0)


def _check_individual_size(batch: RollingBatch, windows: IntArray, advice: str) -> None:
    """Raise if `windows` are too many or too long to hold a fit for each."""
    if len(windows) > _MAX_INDIVIDUAL_WINDOWS:
        raise DataError(
            f"{len(windows):,} windows need a fit of their own, and the limit is "
            f"{_MAX_INDIVIDUAL_WINDOWS:,}. {advice}"
        )
    row_count = int((batch.stops - batch.starts)[windows].sum())
    value_count = 2 * row_count * len(batch.frame.data.columns) + _FIT_OVERHEAD_VALUES * len(
        windows
    )
    check_memory(value_count, f"A fit for each of {len(windows):,} windows", advice)


def fit_windows(
    formula: str, data: Dataset | StreamedData, options: FitOptions, window: Any, min_rows: Any
) -> BatchResults:
    """Fit `formula` in each window of `data`, in batches where possible."""
    if not isinstance(data, Dataset):
        raise DataError("fit_rolling needs the data in memory; got streamed data.")
    if min_rows is not None:
        check_integer("min_rows", min_rows, 1)
    cov_type = resolve_cov_type(options)
    spec = resolve_spec(formula, options, data, data.list_columns)
    check_absorbed_overlap(spec.formula)
    batch = RollingBatch(spec, data.select_columns(spec.columns), window, min_rows)
    is_pending = np.ones(len(batch.starts), bool)
    batched_fits = []
    if (
        COVARIANCE_ESTIMATORS[cov_type].supports_batching
        and batch.design.column_names
        and not (spec.formula.absorbed_factors or spec.formula.instrument_part)
        and options.freq_weights is None
    ):
        batched_fits = list(_solve_in_batches(batch, cov_type))
    for fits in batched_fits:
        is_pending[fits.model_indices] = False
    pending = np.flatnonzero(is_pending)
    _check_individual_size(batch, pending, _INDIVIDUAL_ADVICE)
    return BatchResults(batch, batched_fits, batch.fit_models(pending.tolist()))


def _solve_in_batches(batch: RollingBatch, cov_type: str) -> Iterator[BatchedFits]:
    """Solve windows from their Gram matrices, or else by a batched QR decomposition."""
    design, frame = batch.design, batch.frame
    if (batch.sorted_rows[1:] < batch.sorted_rows[:-1]).any() or len(
        batch.sorted_rows
    ) < frame.row_count:
        frame = frame.select_rows(batch.sorted_rows)
    check_memory(
        6 * (frame.row_count + len(batch.starts)) * (len(design.column_names) + 1),
        "This rolling fit",
        "Use fewer rows or terms.",
    )
    problem = RollingProblem(
        design.build_matrix(replace(frame, weights=None)).to_dense().T,
        frame.weights,
        batch.starts,
        batch.stops,
        design.formula.has_intercept,
        get_input_epsilon(frame.data),
    )
    row_counts = batch.stops - batch.starts
    is_pending = row_counts > len(design.column_names)
    if cov_type == "classical":
        solutions = solve_windows(problem)
        solved = to_indexer(solutions.window_indices)
        is_pending[solved] = False
        yield BatchedFits.from_windows(design, solutions, row_counts[solved])
    if not len(pending := np.flatnonzero(is_pending)):
        return
    entry_counts = row_counts[pending] * len(problem.columns)
    if entry_counts.sum() > _MAX_PADDED_ENTRIES:
        raise DataError(
            f"These windows need their rows read one by one, which is {entry_counts.sum():,} "
            f"values, and the limit is {_MAX_PADDED_ENTRIES:,}. Use a shorter window or fewer rows."
        )
    order = np.argsort(entry_counts, kind="stable")
    task_codes = entry_counts[order].cumsum() // _PADDED_TASK_ENTRIES
    tasks = np.split(pending[order], np.flatnonzero(np.diff(task_codes)) + 1)

    def solve_task(windows: IntArray) -> BatchedFits:
        offsets, sizes = np.arange(row_counts[windows].max()), row_counts[windows, None]
        rows = batch.starts[windows, None] + np.minimum(offsets, sizes - 1)
        weights: FloatArray = (offsets < sizes) * (
            1.0 if frame.weights is None else frame.weights[rows]
        )
        values = problem.columns.take(rows, axis=1).swapaxes(0, 1)
        solution = solve_batched(
            values[:, :-1],
            values[:, -1:],
            weights,
            problem.has_intercept,
            problem.input_epsilon,
            MAX_WINDOW_AMPLIFICATION,
        )
        return BatchedFits.from_solution(design, cov_type, windows[:, None], solution, weights)

    with limit_blas_threads(), np.errstate(all="ignore"):
        parts = map_parallel(solve_task, tasks)
    yield BatchedFits.concatenate(parts)
