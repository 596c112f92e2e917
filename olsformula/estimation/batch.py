"""The models of one `fit_each` call: their groups, responses and individual fits."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from olsformula.array_types import BoolArray, IntArray
from olsformula.data.columns import Basis, Column, Factor, get_missing_mask, make_logical, to_factor
from olsformula.data.dataset import ArgumentKey, Dataset, TableSubset
from olsformula.data.grouping import GroupKey
from olsformula.data.readers import take_rows, to_pandas
from olsformula.data.schema import infer_schema
from olsformula.data.stream import StreamedData
from olsformula.data.table import InputTable
from olsformula.design.design_info import DesignInfo
from olsformula.design.evaluation import build_fit_frame
from olsformula.design.indicator_levels import drop_unused_indicator_levels
from olsformula.design.joint_design import build_design_info
from olsformula.design.model_frame import ModelFrame, RowSource
from olsformula.design.model_spec import FitOptions, ModelSpec, check_columns_exist, resolve_spec
from olsformula.design.sample import RowCounts, check_nonempty_sample, select_rows
from olsformula.estimation.pipeline import (
    LeastSquaresProblem,
    build_problem,
    factorize_problem,
    fit_spec,
    solve_problem,
)
from olsformula.estimation.result import FitResult
from olsformula.exceptions import (
    DataError,
    FormulaError,
    OlsFormulaError,
    emit_warning,
    format_count,
)
from olsformula.formula.syntax import Call, Node
from olsformula.formula.terms import Formula, check_absorbed_overlap
from olsformula.parallel import map_columns
from olsformula.transforms.interpreter import find_names
from olsformula.transforms.lags import may_read_other_rows
from olsformula.transforms.state import SCHEMA_KEY, States, TransformState

SUBSET_KEY = ArgumentKey("subset")  # present only if the groups retain rows outside the subset
_RADIX_BITS = 16  # NumPy sorts 16-bit integers in linear time
type FitOutcome = FitResult | OlsFormulaError


class GroupedData(NamedTuple):
    """Groups in level order, with the original row order within each group."""

    data: Dataset
    labels: Mapping[str, Column]
    keys: list[GroupKey]
    row_indices: IntArray  # ordered by group
    group_offsets: IntArray  # into row_indices, with a final entry for the end

    @classmethod
    def from_dataset(cls, spec: ModelSpec, data: Dataset, by: Sequence[str]) -> GroupedData:
        """Group the rows of ``data`` that the subset of ``spec`` selects by the columns ``by``."""
        labels = {name: data.columns[name] for name in by}
        key_factors = [to_factor(column, name) for name, column in labels.items()]
        selection_mask = select_labeled_rows(spec, data, labels)
        inputs = data.select_columns(spec.input_columns)
        rows: IntArray = np.flatnonzero(selection_mask)
        if spec.options.subset is not None and may_read_other_rows(spec.expressions, spec.env):
            inputs = replace(
                inputs, columns=inputs.columns | {SUBSET_KEY: make_logical(selection_mask)}
            )
            rows = _expand_to_whole_groups(key_factors, selection_mask)
        rows, starts = _sort_rows_by_group(key_factors, rows)
        keys = [
            read_group_keys(data, name, column, rows[starts]) for name, column in labels.items()
        ]
        offsets = np.append(starts, len(rows))
        return cls(inputs, labels, list(zip(*keys, strict=True)), rows, offsets)

    def select_group(self, group: int) -> Dataset:
        """Return the dataset of the group at index ``group``."""
        offsets = self.group_offsets
        rows = self.row_indices[offsets[group] : offsets[group + 1]]
        return take_dataset_rows(self.data, rows, self.labels)

    def concatenate_groups(self, groups: range) -> tuple[Dataset, IntArray]:
        """Return the rows of ``groups``, ordered by group, and each row's group code."""
        offsets = self.group_offsets[groups.start : groups.stop + 1]
        rows = self.row_indices[offsets[0] : offsets[-1]]
        is_contiguous = (np.diff(rows) == 1).all()
        source = slice(rows[0], rows[-1] + 1) if is_contiguous else rows
        selected_columns = map_columns(
            partial(take_rows, rows=source), list(self.data.columns.values()), len(rows)
        )
        columns = dict(zip(self.data.columns, selected_columns, strict=True))
        group_codes = np.repeat(np.arange(len(groups)), np.diff(offsets))
        return Dataset(pd.RangeIndex(len(rows)), columns), group_codes


def take_dataset_rows(data: Dataset, rows: IntArray, labels: Mapping[str, Column]) -> Dataset:
    """Copy ``rows`` of ``data``, linked to its source table while ``labels`` are unchanged."""
    columns = {name: take_rows(column, rows) for name, column in data.columns.items()}
    subset = TableSubset(rows, data.index, labels)
    return replace(data, index=data.index[rows], columns=columns, table_subset=subset, table=None)


def select_labeled_rows(spec: ModelSpec, data: Dataset, labels: Mapping[str, Column]) -> BoolArray:
    """Return a mask of the rows that are in the subset and have no missing ``labels``.

    The subset is evaluated over the whole table, before it is split.
    """
    unweighted_spec = spec._replace(options=replace(spec.options, weights=None))
    mask = select_rows(unweighted_spec, data, TransformState()).mask
    mask = np.ones(len(data.index), dtype=bool) if mask is None else mask
    for name, column in labels.items():
        if missing_count := int((is_missing := get_missing_mask(column) & mask).sum()):
            message = f"{name!r} is missing in {format_count(missing_count, 'row')}"
            if spec.options.missing == "raise":
                raise DataError(f"{message}. Fill those values, or pass missing='drop'.")
            emit_warning(f"{message}, which no model uses.")
            mask = mask & ~is_missing
    check_nonempty_sample(RowCounts(int(mask.sum()), 0, {}, 0.0))
    return mask


def _expand_to_whole_groups(key_factors: Sequence[Factor], selection_mask: BoolArray) -> IntArray:
    """Return all rows of the groups with a selected row, since lags precede subsetting."""
    groups = pd.MultiIndex.from_arrays([factor.codes for factor in key_factors])
    return np.flatnonzero(groups.isin(groups[selection_mask].unique()))


def _sort_rows_by_group(key_factors: Sequence[Factor], rows: IntArray) -> tuple[IntArray, IntArray]:
    """Sort ``rows`` by group, and return them with the offset of each group."""
    indexer = slice(None) if len(rows) == len(key_factors[0].codes) else rows
    digits = [
        digit for factor in key_factors[::-1] for digit in _split_radix_digits(factor, indexer)
    ]
    order = np.lexsort(digits)
    is_boundary = np.logical_or.reduce([np.diff(digit.take(order)) != 0 for digit in digits])
    return rows[order] if indexer is rows else order, np.flatnonzero(np.append(True, is_boundary))


def _split_radix_digits(factor: Factor, rows: IntArray | slice) -> list[Any]:
    """Split the codes of ``factor`` into 16-bit digits, least significant first."""
    codes = factor.codes[rows]
    shifts = range(0, len(factor.levels).bit_length(), _RADIX_BITS)
    return [(codes >> shift).astype(np.uint16) for shift in shifts]


def read_group_keys(data: Dataset, name: str, column: Column, rows: IntArray) -> list[Any]:
    """Return the group keys in ``column`` at ``rows``.

    A pandas source supplies its original values, so that a date or period finds its group. Strings
    are normalized.
    """
    values = pd.Series(to_pandas(take_rows(column, rows))).tolist()
    if not isinstance(data.source_table, pd.DataFrame):
        return values
    source_column = pd.Series(InputTable(data.source_table).borrow_column(name), copy=False)
    if isinstance(source_column.dtype, pd.StringDtype):
        return values
    pairs = zip(values, source_column.iloc[rows].tolist(), strict=True)
    return [a if isinstance(b, (str, bytes)) else b for a, b in pairs]


class ModelBatch:
    """Lazily fitted models, indexed by ``group * len(responses) + response``."""

    by: Sequence[str] = ()

    def __init__(
        self, formula: str, data: Dataset | StreamedData, options: FitOptions, by: Sequence[str]
    ) -> None:
        check_columns_exist(by, data, data.list_columns)
        options = replace(options, contrasts=deepcopy(options.contrasts))  # some fits are deferred
        joint_spec = resolve_spec(
            formula, options, data, lambda: [n for n in data.list_columns() if n not in by]
        )
        check_absorbed_overlap(joint_spec.formula)
        responses = _split_responses(joint_spec.formula)
        self.by = by
        self.key_names = [*by] if () in responses else [*by, "response"]
        if not self.key_names:
            raise FormulaError(
                "`fit_each` needs by=, or several responses as in cbind(y1, y2) ~ x; "
                f"got formula={formula!r} without `by`."
            )
        self.groups: GroupedData | None = None
        removed_names = (
            name.name for node in joint_spec.formula.removed_variables for name in find_names(node)
        )
        self._column_names = {
            name for name in (*joint_spec.columns, *removed_names) if name in data
        }
        if isinstance(data, Dataset):
            data = data.select_columns([*joint_spec.columns, *by])
            if by:
                self.groups = GroupedData.from_dataset(joint_spec, data, by)
                joint_spec, data = _make_group_spec(joint_spec, self.groups), self.groups.data
        elif by:
            raise DataError(
                f"`by` needs the data in memory; got by={list(by)!r} with streamed data. Fit one "
                "group with subset=, or all groups in one model, as in y ~ g / x."
            )
        self.joint_spec, self.data, self.responses = joint_spec, data, list(responses.values())
        group_keys = self.groups.keys if self.groups else [()]
        self.keys: list[GroupKey] = [group + name for group in group_keys for name in responses]
        self._specs: dict[int, ModelSpec] = {0: joint_spec} if () in responses else {}
        self._outcomes: dict[int, FitOutcome] = {}

    @classmethod
    def from_fits(cls, key_name: str, fits: Mapping[str, FitResult]) -> ModelBatch:
        """Collect finished ``fits`` that have the same options, by their label ``key_name``."""
        batch = object.__new__(cls)
        batch.key_names, batch.keys = [key_name], [(key,) for key in fits]
        specs = [fit.spec for fit in fits.values()]
        batch.responses = [spec.formula.response for spec in specs if spec.formula.response]
        batch.joint_spec, batch._outcomes = specs[0], dict(enumerate(fits.values()))
        return batch

    def __getstate__(self) -> dict[str, Any]:
        """Pickle only the fits, each with its rows: the data may hold rows that no model uses."""
        outcomes = self.fit_models(range(len(self.keys)))
        batch = object.__new__(ModelBatch)
        batch.key_names, batch.keys, batch.responses = self.key_names, self.keys, self.responses
        batch.joint_spec, batch._outcomes = self.joint_spec._replace(env={}), outcomes
        batch.by = self.by
        return vars(batch)

    @cached_property
    def key_index(self) -> pd.Index:
        """The key of each model: a scalar, or a tuple of several parts."""
        if len(self.key_names) > 1:
            return pd.MultiIndex.from_tuples(self.keys, names=self.key_names)
        index: pd.Index = pd.Index(self.list_keys(), name=self.key_names[0], tupleize_cols=False)
        return index

    @cached_property
    def window_labels(self) -> pd.DataFrame | None:
        """For rolling windows, the unit columns and, last, the time of each model."""
        return None

    def list_keys(self) -> list[Any]:
        """Return the keys of `key_index`, with the types that their columns have."""
        return [key if len(key) > 1 else key[0] for key in self.keys]

    def get_outcome(self, index: int) -> FitOutcome:
        """Return the fit or error of the model at ``index``, fitting it if necessary."""
        return self.fit_models([index])[index]

    def fit_models(self, indices: Sequence[int]) -> dict[int, FitOutcome]:
        """Return the fit or error of each model in ``indices``, caching the results."""
        response_count = len(self.responses)
        pending_indices = (index for index in indices if index not in self._outcomes)
        for group, group_indices in groupby(pending_indices, lambda index: index // response_count):
            specs = {
                index: self._get_response_spec(index % response_count) for index in group_indices
            }
            data = self.groups.select_group(group) if self.groups else self.data
            if isinstance(data, Dataset):
                self._outcomes |= _fit_responses_in_memory(specs, data)
            else:
                self._outcomes |= _fit_responses_streamed(self.joint_spec, specs, data)
        return {index: self._outcomes[index] for index in indices}

    def _get_response_spec(self, response: int) -> ModelSpec:
        """Return the cached spec of the model for the response at index ``response``."""
        if response not in self._specs:
            self._specs[response] = self.resolve_response(str(self.responses[response]))
        return self._specs[response]

    def resolve_response(self, response: str) -> ModelSpec:
        """Resolve the spec of the shared right-hand side with the expression ``response``."""
        formula, options = self.joint_spec.formula, self.joint_spec.options
        assert formula.response is not None
        right_side = formula.text[formula.response.span[1] :].partition("~")[2].strip()
        frozen_options = replace(options, env=self.joint_spec.full_env)
        return resolve_spec(
            f"{response} ~ {right_side}",
            frozen_options,
            self._column_names,
            lambda: formula.dot_columns,
        )


def _split_responses(formula: Formula) -> dict[GroupKey, Node]:
    """Map each response's key suffix to its node. The suffix is empty without ``cbind``."""
    call = formula.response
    assert call is not None
    if not (isinstance(call, Call) and call.function == "cbind" and call.arguments):
        return {(): call}
    responses: dict[GroupKey, Node] = {(name or node.label,): node for name, node in call.arguments}
    if len(responses) < len(call.arguments):
        raise FormulaError("Two responses have the same name.", formula.text, call.span)
    return responses


def _make_group_spec(spec: ModelSpec, groups: GroupedData) -> ModelSpec:
    """Adapt ``spec`` to ``groups``, whose subset was evaluated over the whole table."""
    options = replace(
        spec.options, subset=SUBSET_KEY if SUBSET_KEY in groups.data.columns else None
    )
    return spec._replace(options=options, columns=tuple(groups.data.columns))


def call_or_return_error[T](function: Callable[..., T], *arguments: Any) -> T | OlsFormulaError:
    """Return ``function(*arguments)``, or the `OlsFormulaError` that it raises."""
    try:
        return function(*arguments)
    except OlsFormulaError as error:
        return error


def _can_share_factorization(formula: Formula) -> bool:
    """Return whether several responses of ``formula`` can be solved from one R factor."""
    return not (formula.absorbed_factors or formula.instrument_part)


def _fit_responses_in_memory(specs: dict[int, ModelSpec], data: Dataset) -> dict[int, FitOutcome]:
    """Fit ``specs`` to ``data``, factorizing responses with the same rows together."""
    outcomes: dict[int, FitOutcome] = {}
    if len(specs) > 1 and all(_can_share_factorization(spec.formula) for spec in specs.values()):
        transform_state = TransformState()
        for frames in _group_frames_by_rows(specs, data, transform_state):
            shared_outcomes = call_or_return_error(
                _fit_shared_design, specs, frames, transform_state.states
            )
            outcomes |= shared_outcomes if isinstance(shared_outcomes, dict) else {}
    # The remaining models are fitted individually, so that each reports its own error.
    return {
        key: outcomes.get(key) or call_or_return_error(fit_spec, spec, data)
        for key, spec in specs.items()
    }


def _group_frames_by_rows(
    specs: dict[int, ModelSpec], data: Dataset, transform_state: TransformState
) -> list[dict[int, ModelFrame]]:
    """Evaluate the frame of each of ``specs``, and group those that use the same rows."""
    frames_by_rows: dict[bytes | None, dict[int, ModelFrame]] = defaultdict(dict)
    variables = None
    for key, spec in specs.items():
        frame = call_or_return_error(
            build_fit_frame, spec, data.select_columns(spec.columns), transform_state
        )
        if isinstance(frame, ModelFrame) and not isinstance(frame.response, Basis):
            variables = frame.variables = variables or frame.variables  # one copy for all
            rows_key = None if frame.row_indices is None else frame.row_indices.tobytes()
            frames_by_rows[rows_key][key] = frame
    return list(frames_by_rows.values())


def _fit_shared_design(
    specs: dict[int, ModelSpec], frames: dict[int, ModelFrame], states: States
) -> dict[int, FitOutcome]:
    """Fit the responses of ``frames``, which use the same rows, with one factorization."""
    first_key, first_frame = next(iter(frames.items()))
    check_nonempty_sample(first_frame.counts)
    spec = specs[first_key]
    first_frame, states = drop_unused_indicator_levels(spec, first_frame, states)
    variables, instruments = first_frame.variables, first_frame.instrument_variables
    for frame in frames.values():
        frame.variables, frame.instrument_variables = variables, instruments
    design = build_design_info(spec, first_frame, states)
    responses = np.array([frame.response for frame in frames.values()], dtype=float)
    rows = replace(first_frame, response=Basis.from_columns(responses))
    joint = factorize_problem(LeastSquaresProblem(spec, design, rows, {}))
    return {
        key: _solve_response(joint, index, specs[key], frame, frame.data.columns)
        for index, (key, frame) in enumerate(frames.items())
    }


def _solve_response(
    joint: LeastSquaresProblem,
    index: int,
    spec: ModelSpec,
    rows: RowSource,
    columns: Mapping[str, Column],
) -> FitOutcome:
    """Solve the factorized ``joint`` for the response at ``index``, whose model is ``spec``."""
    assert joint.r_factor is not None
    states = {**joint.design.states, SCHEMA_KEY: infer_schema(columns)}
    design = DesignInfo(spec.formula, joint.design.encodings, states)
    r_factor = joint.r_factor.select_response(index)
    problem = LeastSquaresProblem(spec, design, rows, columns, r_factor=r_factor)
    return call_or_return_error(solve_problem, problem)


def _fit_responses_streamed(
    joint_spec: ModelSpec, specs: dict[int, ModelSpec], data: StreamedData
) -> dict[int, FitOutcome]:
    """Fit ``specs`` in shared passes, unless a response has missing values or errors."""
    formula, joint = joint_spec.formula, None
    if _can_share_factorization(formula):
        joint = call_or_return_error(lambda: factorize_problem(build_problem(joint_spec, data)))
    assert formula.response is not None
    names = {formula.response.label, *(name.name for name in find_names(formula.response))}
    if not isinstance(joint, tuple) or names & joint.rows.counts.dropped_counts.keys():
        return {key: call_or_return_error(fit_spec, spec, data) for key, spec in specs.items()}
    outcomes: dict[int, FitOutcome] = {}
    for index, (key, spec) in enumerate(specs.items()):
        rows = joint.rows.apply_spec(joint_spec, spec, joint.rows.data)
        outcomes[key] = _solve_response(joint, index, spec, rows, joint.input_columns)
    return outcomes
