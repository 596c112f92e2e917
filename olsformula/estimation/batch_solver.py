"""Batched solution of the `fit_each` models that share a design.

The formula is evaluated once for all groups. Models whose rows have the same levels have the same
columns, and one individual fit among them supplies the design for the rest. Borderline models are
fitted individually, so every error, warning and rank decision matches that of an individual fit.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from olsformula.array_types import Array, BoolArray, FloatArray, IntArray
from olsformula.data.columns import Factor, to_numeric
from olsformula.data.dataset import Dataset
from olsformula.data.readers import take_variable
from olsformula.data.stream import StreamedData
from olsformula.design.design_info import DesignInfo
from olsformula.design.evaluation import build_fit_frame
from olsformula.design.model_frame import ModelFrame
from olsformula.design.model_spec import DEFAULT_OPTIONS, OPTION_KINDS, FitOptions
from olsformula.estimation.batch import FitOutcome, ModelBatch
from olsformula.estimation.batch_results import BatchedFits
from olsformula.estimation.covariance_interface import COVARIANCE_ESTIMATORS, resolve_cov_type
from olsformula.estimation.result import FitResult
from olsformula.exceptions import OlsFormulaError
from olsformula.formula.syntax import Node
from olsformula.linalg.batched import solve_batched
from olsformula.linalg.least_squares import FLOAT64_INPUT_EPSILON
from olsformula.parallel import MIN_SEGMENT_SIZE, limit_blas_threads, map_parallel
from olsformula.transforms.interpreter import Interpreter
from olsformula.transforms.lags import may_read_other_rows
from olsformula.transforms.state import LevelUse, TransformState

_MAX_PADDING_RATIO = 1.2  # of the longest to the shortest sample in a batch
_MIN_BATCHED_MODELS = 8  # fewer are cheaper to fit individually
_MAX_DESIGN_ATTEMPTS = 8  # to find a model without warnings
_MAX_BATCHED_LEVELS = 200
# rows * columns**2 per response. Beyond this, the per-fit overhead is negligible.
_MAX_BATCHED_OPERATIONS = 2_000_000
_RESPONSE_BLOCK_ENTRIES = 4_000_000  # in memory at a time
_MIN_RESPONSES_PER_BLOCK = 16
# Any other option, such as cluster, requires individual fits.
_BATCHABLE_OPTIONS = {
    "weights",
    "offset",
    "subset",
    "contrasts",
    "missing",
    "cov_type",
    "env",
    "progress",
}


class Samples(NamedTuple):
    """Row sets, each within one group and shared by one or more of its responses."""

    row_indices: IntArray  # among the rows in use
    offsets: IntArray  # into row_indices
    sizes: IntArray
    groups: IntArray
    responses: IntArray  # samples x responses

    @classmethod
    def from_sizes(
        cls, row_indices: IntArray, sizes: IntArray, groups: IntArray, responses: IntArray
    ) -> Samples:
        """Build samples that are consecutive runs of ``row_indices`` with lengths ``sizes``."""
        return cls(row_indices, sizes.cumsum() - sizes, sizes, groups, responses)

    def select_samples(self, selection: IntArray | BoolArray) -> Samples:
        """Return the samples at ``selection``, sharing ``row_indices``."""
        _, *sample_fields = self
        return Samples(self.row_indices, *(values[selection] for values in sample_fields))

    def pad_row_indices(self) -> tuple[IntArray, BoolArray]:
        """Return row indices of shape (samples, max size), and a mask that excludes padding.

        Each sample is padded with its last row.
        """
        columns, sizes = np.arange(self.sizes.max()), self.sizes[:, None]
        indices = self.offsets[:, None] + np.minimum(columns, sizes - 1)
        return self.row_indices[indices], columns < sizes

    def split_by_key(self, keys: Array) -> list[Samples]:
        """Partition the samples by ``keys``, which has one entry per sample."""
        codes = pd.factorize(keys)[0]
        order, ends = np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()
        return list(map(self.select_samples, np.split(order, ends)[:-1]))

    def split_into_tasks(self, values_per_row: int) -> list[Samples]:
        """Partition into batches of similar-sized samples, each sized as one thread's task."""
        tasks: list[Samples] = []
        for bucket in self.split_by_key(np.log(self.sizes) // np.log(_MAX_PADDING_RATIO)):
            element_count = int(bucket.sizes.sum()) * values_per_row
            task_count = min(1 + 2 * element_count // MIN_SEGMENT_SIZE, len(bucket.sizes))
            task_indices = np.array_split(np.arange(len(bucket.sizes)), task_count)
            tasks += map(bucket.select_samples, task_indices)
        return tasks


def solve_batchable_models(batch: ModelBatch) -> list[BatchedFits]:
    """Solve the models of ``batch`` that support batching; the caller fits the others."""
    spec = batch.joint_spec
    unbatchable_options = OPTION_KINDS.keys() - _BATCHABLE_OPTIONS
    is_batchable = (
        isinstance(batch.data, Dataset)
        and COVARIANCE_ESTIMATORS[resolve_cov_type(spec.options)].supports_batching
        and all(
            getattr(spec.options, n) == getattr(DEFAULT_OPTIONS, n) for n in unbatchable_options
        )
        and not (spec.formula.absorbed_factors or spec.formula.instrument_part)
        and not may_read_other_rows(spec.expressions, spec.env)
    )
    groups = range(len(batch.keys) // len(batch.responses))
    return list(_solve_group_range(batch, groups)) if is_batchable else []


def _solve_group_range(batch: ModelBatch, groups: range) -> Iterator[BatchedFits]:
    """Yield the batched fits of ``groups``, bisecting the range if its evaluation fails."""
    if len(groups) * len(batch.responses) < _MIN_BATCHED_MODELS:
        return
    try:
        solver = _GroupRangeSolver.from_batch(batch, groups)
    except OlsFormulaError:  # the error may come from a few groups only
        if half := len(groups) // 2:
            yield from _solve_group_range(batch, groups[:half])
            yield from _solve_group_range(batch, groups[half:])
        return
    if solver is not None:
        yield from solver.iter_batched_fits()


class _CrossGroupState(TransformState):
    """Transform state for groups evaluated together, which must not share fitted state."""

    has_all_rows = False


def _create_transform_state(batch: ModelBatch) -> TransformState:
    """Create an empty transform state, of the cross-group type if ``batch`` has groups."""
    return _CrossGroupState() if batch.groups else TransformState()


def _has_cross_group_state(transform_state: TransformState) -> bool:
    """Return whether ``transform_state`` holds state that was fitted across groups.

    Level order is exempt: an ordinal scale is declared, and the design comes from one group.
    """
    safe_uses = (LevelUse.COLUMNS, LevelUse.COMPARISON)
    return not transform_state.has_all_rows and any(
        key.use not in safe_uses for key in transform_state.states
    )


@dataclass
class _GroupRangeSolver:
    """A batched solver that holds the evaluated right-hand side of a range of groups."""

    batch: ModelBatch
    groups: range
    frame: ModelFrame
    group_codes: IntArray  # relative to groups.start

    @classmethod
    def from_batch(cls, batch: ModelBatch, groups: range) -> _GroupRangeSolver | None:
        """Evaluate the right-hand side for ``groups``; return None if they cannot be batched."""
        assert isinstance(batch.data, Dataset)
        data = batch.data
        group_codes: IntArray = np.zeros(data.row_count, dtype=np.intp)
        if batch.groups:
            data, group_codes = batch.groups.concatenate_groups(groups)
        spec = batch.joint_spec._replace(formula=replace(batch.joint_spec.formula, response=None))
        transform_state = _create_transform_state(batch)
        solver = cls(batch, groups, build_fit_frame(spec, data, transform_state), group_codes)
        level_count = sum(len(factor.levels) for factor in solver._factors)
        if _has_cross_group_state(transform_state) or level_count > _MAX_BATCHED_LEVELS:
            return None
        return solver

    def iter_batched_fits(self) -> Iterator[BatchedFits]:
        """Yield the batched fits, for one block of responses at a time."""
        response_count = len(self.batch.responses)
        step = max(
            _RESPONSE_BLOCK_ENTRIES // max(self.frame.row_count, 1), _MIN_RESPONSES_PER_BLOCK
        )
        for first_response in range(0, response_count, step):
            nodes = self.batch.responses[first_response : first_response + step]
            y = np.array([self._evaluate_response(node) for node in nodes])
            for samples in self._iter_samples(y):
                for same_design_samples in self._split_by_observed_levels(samples):
                    yield from self._solve_samples(same_design_samples, y, first_response)

    def _evaluate_response(self, node: Node) -> FloatArray:
        """Evaluate ``node``: NaN where missing, and infinite to force an individual fit."""
        frame, data, spec = self.frame, self.frame.data, self.batch.joint_spec
        state = _create_transform_state(self.batch)
        interpreter = Interpreter(
            spec.formula.text, data.columns, data.index, spec.env, state, frame.selection_mask
        )
        try:
            values: FloatArray = to_numeric(interpreter.evaluate_variable(node))
        except OlsFormulaError:
            return np.full(frame.row_count, np.inf)
        if _has_cross_group_state(state):
            return np.full(frame.row_count, np.inf)
        if interpreter.undefined_mask is not None:
            values = np.where(interpreter.undefined_mask, np.inf, values)
        if spec.options.missing == "raise":
            values = np.where(np.isnan(values), np.inf, values)
        return frame.take_used_rows(values)

    def _iter_samples(self, y: FloatArray) -> Iterator[Samples]:
        """Yield one sample per group for complete ``y``, and one per incomplete response."""
        is_observed, group_count = ~np.isnan(y), len(self.groups)
        is_complete, groups = is_observed.all(axis=1), self.frame.take_used_rows(self.group_codes)
        if is_complete.any():
            responses = np.tile(np.flatnonzero(is_complete), (group_count, 1))
            sizes = np.bincount(groups, minlength=group_count)
            yield Samples.from_sizes(
                np.arange(len(groups)), sizes, np.arange(group_count), responses
            )
        if len(incomplete_responses := np.flatnonzero(~is_complete)):
            response_codes, rows = np.nonzero(is_observed[incomplete_responses])
            sizes = np.bincount(
                response_codes * group_count + groups[rows],
                minlength=len(incomplete_responses) * group_count,
            )
            sample_groups = np.tile(np.arange(group_count), len(incomplete_responses))
            yield Samples.from_sizes(
                rows, sizes, sample_groups, incomplete_responses.repeat(group_count)[:, None]
            )

    @cached_property
    def _factors(self) -> list[Factor]:
        """The factors whose levels affect an individual fit: variables and input columns."""
        values = [*self.frame.variables, *self.frame.data.columns.values()]
        factors = [value for value in values if isinstance(value, Factor)]
        return [
            f for k, f in enumerate(factors) if all(f.codes is not g.codes for g in factors[:k])
        ]

    def _split_by_observed_levels(self, samples: Samples) -> list[Samples]:
        """Partition ``samples`` by the levels observed in their rows and in their groups."""
        if not self._factors:
            return [samples]
        sample_count, frame = len(samples.sizes), self.frame
        selection = slice(None) if frame.selection_mask is None else frame.selection_mask
        sample_codes, level_masks = np.repeat(np.arange(sample_count), samples.sizes), []
        for factor in self._factors:
            in_sample = np.zeros((sample_count, len(factor.levels) + 1), dtype=bool)
            in_sample[sample_codes, frame.take_used_rows(factor.codes)[samples.row_indices]] = True
            in_group = np.zeros((len(self.groups), len(factor.levels) + 1), dtype=bool)
            in_group[self.group_codes[selection], factor.codes[selection]] = True
            # drop the missing code
            level_masks += [in_sample[:, :-1], in_group[samples.groups, :-1]]
        keys = np.array([row.tobytes() for row in np.hstack(level_masks)], dtype=object)
        return samples.split_by_key(keys)

    def _compute_model_indices(self, samples: Samples, first_response: int) -> IntArray:
        """Compute the batch index of each model, with shape (samples, responses)."""
        groups = self.groups.start + samples.groups[:, None]
        return groups * len(self.batch.responses) + first_response + samples.responses

    def _solve_samples(
        self, samples: Samples, y: FloatArray, first_response: int
    ) -> Iterator[BatchedFits]:
        """Yield the batched fits of those ``samples``, all of one design, that are eligible."""
        samples = samples.select_samples(np.argsort(-samples.sizes, kind="stable"))
        model_indices = self._compute_model_indices(samples, first_response)
        design = self._find_shared_design(model_indices.ravel())
        if design is None or not design.column_names:
            return
        column_count, response_count = len(design.column_names), samples.responses.shape[1]
        is_small = samples.sizes * column_count**2 <= _MAX_BATCHED_OPERATIONS * response_count
        samples = samples.select_samples((samples.sizes > column_count) & is_small)
        tasks = samples.split_into_tasks(values_per_row=column_count * response_count)
        try:
            with limit_blas_threads(), np.errstate(all="ignore"):
                batched_fits = map_parallel(
                    partial(self._solve_task, design, y, first_response), tasks
                )
        except OlsFormulaError:  # a level's labels differ between groups
            return
        if batched_fits:
            yield BatchedFits.concatenate(batched_fits)

    def _find_shared_design(self, indices: IntArray) -> DesignInfo | None:
        """Return the design of a model in ``indices`` that has no warnings, or None.

        Such a model shows that the design itself causes no warning.
        """
        if len(indices) < _MIN_BATCHED_MODELS:
            return None
        for index in indices[:_MAX_DESIGN_ATTEMPTS].tolist():
            fit = self.batch.get_outcome(index)
            if isinstance(fit, FitResult) and not fit.fit_warnings:
                return fit.design
        return None

    def _solve_task(
        self, design: DesignInfo, y: FloatArray, first_response: int, samples: Samples
    ) -> BatchedFits:
        """Pad ``samples`` to one size, and solve them as one batch."""
        frame, (rows, is_valid) = self.frame, samples.pad_row_indices()
        source_rows = rows if frame.row_indices is None else frame.row_indices[rows]
        variables = [take_variable(value, source_rows.ravel()) for value in frame.variables]
        padded_frame = ModelFrame(Dataset(pd.RangeIndex(rows.size), {}), variables, None, None)
        x = design.build_matrix(padded_frame).to_dense().T.reshape(-1, *rows.shape).swapaxes(0, 1)
        y = y[samples.responses[:, :, None], rows[:, None]]
        if frame.offset is not None:
            y -= frame.offset[source_rows][:, None]
        weights = is_valid * (1.0 if frame.weights is None else frame.weights[rows])
        solution = solve_batched(
            x, y, weights, design.formula.has_intercept, get_input_epsilon(frame.data)
        )
        cov_type = resolve_cov_type(self.batch.joint_spec.options)
        model_indices = self._compute_model_indices(samples, first_response)
        return BatchedFits.from_solution(design, cov_type, model_indices, solution, weights)


def get_input_epsilon(data: Dataset) -> float:
    """Return an upper bound on the relative rounding error of any model column from ``data``."""
    dtypes = {c.dtype for c in data.columns.values() if isinstance(c, np.ndarray)}
    epsilons = [float(np.finfo(dtype).eps) for dtype in dtypes if dtype.kind == "f"]
    return max([FLOAT64_INPUT_EPSILON, *epsilons])


class BatchResults(NamedTuple):
    """The models of ``batch``, each in ``batched_fits`` or in ``individual_outcomes``."""

    batch: ModelBatch
    batched_fits: list[BatchedFits]
    individual_outcomes: dict[int, FitOutcome]


def fit_batch(
    formula: str, data: Dataset | StreamedData, options: FitOptions, by: Sequence[str]
) -> BatchResults:
    """Fit ``formula`` for each group of ``by`` and each response, batched where possible."""
    batch = ModelBatch(formula, data, options, by)
    batched_fits = solve_batchable_models(batch)
    batched_indices = {index for fits in batched_fits for index in fits.model_indices.tolist()}
    remaining_indices = [index for index in range(len(batch.keys)) if index not in batched_indices]
    return BatchResults(batch, batched_fits, batch.fit_models(remaining_indices))
