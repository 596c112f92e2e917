"""Evaluation of a spec to a model frame, excluding the rows with missing values."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from olsformula.array_types import Array, BoolArray, FloatArray, IntArray
from olsformula.data.columns import (
    Basis,
    Column,
    Factor,
    Variable,
    get_missing_mask,
    to_factor,
    to_group_labels,
    to_numeric,
)
from olsformula.data.combinations import combine_factors, get_key_columns
from olsformula.data.dataset import ArgumentKey, ColumnKey, Dataset
from olsformula.data.grouping import Grouping
from olsformula.data.shared_columns import SharedColumn
from olsformula.data.temporal import TemporalArray, to_days, to_microseconds
from olsformula.design.model_frame import ModelFrame
from olsformula.design.model_spec import ModelSpec
from olsformula.design.sample import (
    TREATED_THROUGHOUT,
    RowCounts,
    RowSelection,
    require_numeric,
    select_rows,
)
from olsformula.design.time_index import get_time_values
from olsformula.exceptions import DataError, describe_rows
from olsformula.formula.syntax import Name, Node
from olsformula.formula.terms import Formula
from olsformula.parallel import MIN_PARALLEL_COLUMN_LENGTH, map_parallel
from olsformula.transforms.cohorts import is_sunab_call
from olsformula.transforms.interpreter import Interpreter, find_names
from olsformula.transforms.state import LevelUse, TransformState

type _AbsorbedValues = tuple[Mapping[Node, Factor], list[list[Array]]]


class _NonFiniteRows(NamedTuple):
    """The masks of a variable's rows that are not finite."""

    missing_mask: BoolArray
    infinite_mask: BoolArray | None = None


def _find_nonfinite_rows(value: Variable) -> _NonFiniteRows | None:
    """Find the missing and the infinite rows of ``value``, or return None if it has neither."""
    if isinstance(value, Factor):
        is_complete = not len(value.codes) or value.codes.item(value.codes.argmin()) >= 0
        return None if is_complete else _NonFiniteRows(get_missing_mask(value))
    array = value.columns if isinstance(value, Basis) else value
    if array.dtype.kind != "f":
        return None
    if (finite_count := np.count_nonzero(np.isfinite(array))) == array.size:
        return None
    missing_mask = get_missing_mask(value)
    if finite_count + np.count_nonzero(missing_mask) == array.size:
        return _NonFiniteRows(missing_mask)
    return _NonFiniteRows(missing_mask, np.isinf(np.atleast_2d(array)).any(axis=0))


class MissingValueTracker:
    """An evaluator of variables that records the rows with missing or invalid values."""

    def __init__(
        self, interpreter: Interpreter, shared_columns: Sequence[SharedColumn] = ()
    ) -> None:
        self.interpreter = interpreter
        self.columns: Mapping[Any, Column] = interpreter.columns
        self.missing_masks: dict[ColumnKey, BoolArray] = {}
        self.invalid_masks: dict[ColumnKey, BoolArray] = {}
        # The results of `_find_nonfinite_rows` for the large columns, by id.
        self.scans: dict[int, _NonFiniteRows | None] = {
            id(column.values): None for column in shared_columns if column.is_finite
        }
        if len(interpreter.index) >= MIN_PARALLEL_COLUMN_LENGTH:
            arrays = [
                column
                for column in self.columns.values()
                if isinstance(column, np.ndarray) and id(column) not in self.scans
            ]
            scans = map_parallel(_find_nonfinite_rows, arrays)
            self.scans.update(zip(map(id, arrays), scans, strict=True))

    def evaluate_variable(self, node: Node, use: LevelUse = LevelUse.COLUMNS) -> Variable:
        """Evaluate ``node``, and record its missing and invalid rows."""
        column = self.columns.get(node.name) if isinstance(node, Name) else None
        value: Variable
        if isinstance(column, np.ndarray) and column.dtype.kind in "fiu":  # a fast path
            value = column
        else:
            value = self.interpreter.evaluate_variable(node, use)
        self.track_values(value, node.label, node)
        return value

    def evaluate_numeric(self, node: Node, role: str) -> Array | Basis:
        """Evaluate ``node`` as numeric. ``role``, such as "response", is used in errors."""
        value = self.evaluate_variable(node)
        if isinstance(value, Factor):
            return require_numeric(value, f"The {role} {node.label}")
        return value

    def evaluate_factor(self, node: Node) -> Factor:
        """Evaluate ``node`` as grouping labels. A bare column needs no fitted level order."""
        if not (isinstance(node, Name) and node.name in self.columns):
            return to_factor(self.evaluate_variable(node))
        labels = to_group_labels(self.columns[node.name], node.name)
        self.track_values(labels, node.label)
        return labels

    def evaluate_slope(self, node: Node) -> Array:
        """Evaluate the varying slope ``node``. A temporal column is in exact microseconds."""
        column = self.columns.get(node.name) if isinstance(node, Name) else None
        if isinstance(column, TemporalArray):
            values = to_microseconds(column)
            self.track_values(values, node.label)
            return values
        value = self.evaluate_numeric(node, "varying slope")
        if isinstance(value, Basis):
            raise DataError(
                f"A varying slope must be one column, and {node} has {len(value.columns)}. List "
                "each one, as in id[t, I(t^2)]."
            )
        return value

    def evaluate_absorbed(self, formula: Formula) -> _AbsorbedValues:
        """Evaluate the labels and the slope variables of the absorbed factors of ``formula``."""
        factors = formula.absorbed_factors
        nodes = dict.fromkeys(node for factor in factors for node in factor.variables)
        labels = {node: self.evaluate_factor(node) for node in nodes}
        return labels, [list(map(self.evaluate_slope, factor.slopes)) for factor in factors]

    def track_column(self, key: ColumnKey) -> None:
        """Record the missing and invalid rows of the data column ``key``."""
        column = self.columns[key]
        self.track_values(to_days(column) if isinstance(column, TemporalArray) else column, key)

    def track_values(self, value: Variable, name: ColumnKey, node: Node | None = None) -> None:
        """Record the missing and invalid rows of ``value`` under ``name``.

        If ``node`` is an expression, missing rows are attributed to its missing input columns.
        """
        rows = self.scans[id(value)] if id(value) in self.scans else _find_nonfinite_rows(value)
        if rows is None:
            return
        mask, infinite_mask = rows
        if infinite_mask is not None:
            self.record_rows(self.invalid_masks, name, infinite_mask)
        if node is not None and not isinstance(node, Name):
            if self.interpreter.undefined_mask is not None:
                self.record_rows(self.invalid_masks, name, mask & self.interpreter.undefined_mask)
                mask = mask & ~self.interpreter.undefined_mask
            unattributed, columns = mask, self.interpreter.columns
            for column in (n.name for n in find_names(node) if n.name in columns):
                column_mask = get_missing_mask(columns[column])
                self.record_rows(self.missing_masks, column, mask & column_mask)
                unattributed = unattributed & ~column_mask
            mask = unattributed
            if is_sunab_call(node, self.interpreter.env):
                name = TREATED_THROUGHOUT
        self.record_rows(self.missing_masks, name, mask)

    def record_rows(
        self, masks: dict[ColumnKey, BoolArray], name: ColumnKey, mask: BoolArray
    ) -> None:
        """Add the selected rows of ``mask`` to ``masks[name]``."""
        if self.interpreter.selection_mask is not None:
            mask = mask & self.interpreter.selection_mask
        if mask.any():
            masks[name] = masks[name] | mask if name in masks else mask

    def evaluate_offset(self, nodes: Iterable[Node], column: ColumnKey | None) -> FloatArray | None:
        """Sum the offset terms ``nodes`` and the offset ``column``; None if there are none."""
        offsets = [to_numeric(self.evaluate_numeric(node, "offset")) for node in nodes]
        if column is not None:
            offsets.append(require_numeric(self.columns[column], f"The offset {column!r}"))
            self.track_values(offsets[-1], column)
        return sum(offsets[1:], offsets[0]) if offsets else None

    def find_complete_rows(self) -> IntArray | None:
        """Return the indices of the selected rows with no missing values, or None for all.

        An invalid value in one of those rows raises `DataError`.
        """
        mask = self.interpreter.selection_mask
        if self.missing_masks:
            is_complete = ~reduce(np.logical_or, self.missing_masks.values())
            mask = is_complete if mask is None else mask & is_complete
        for name, is_invalid in self.invalid_masks.items():
            if (rows := is_invalid if mask is None else is_invalid & mask).any():
                description = describe_rows(self.interpreter.index, rows)
                raise DataError(
                    f"{name} is infinite or undefined in {description}. "
                    "Invalid values are not dropped as missing: fix them, or leave those rows out."
                )
        return None if mask is None else np.flatnonzero(mask)


def build_fit_frame(
    spec: ModelSpec,
    data: Dataset,
    transform_state: TransformState,
    selection: RowSelection | None = None,
) -> ModelFrame:
    """Evaluate ``spec`` on ``data``, dropping unselected and incomplete rows.

    A spec with no response gives the rows that are eligible for any response.
    """
    formula, options = spec.formula, spec.options
    selection = selection or select_rows(spec, data, transform_state)
    mask, weights, _, frequencies = selection
    tracker = MissingValueTracker(
        Interpreter(formula.text, data.columns, data.index, spec.env, transform_state, mask),
        data.shared_columns,
    )
    response = (
        None if formula.response is None else tracker.evaluate_numeric(formula.response, "response")
    )
    variables = [tracker.evaluate_variable(node) for node in formula.variables]
    instruments = [tracker.evaluate_variable(node) for node in formula.instrument_variables]
    absorbed = tracker.evaluate_absorbed(formula) if formula.absorbed_factors else None
    for variable in spec.required_variables:
        if isinstance(variable, ArgumentKey | Name):  # skip fitting levels, which would cost a pass
            tracker.track_column(variable.name if isinstance(variable, Name) else variable)
        else:
            tracker.evaluate_variable(variable, LevelUse.LABELS)  # only its missing values matter
    offset = tracker.evaluate_offset(formula.offsets, options.offset)
    cluster_columns = [get_key_columns(key) for key in options.cluster]
    encoded = absorbed[0] if absorbed else {}  # an absorbed column is not encoded again
    by_column: dict[ColumnKey, Factor] = {
        node.name: labels for node, labels in encoded.items() if isinstance(node, Name)
    }
    clusters = {
        k: by_column.get(k) or to_group_labels(data.columns[k], k)
        for keys in cluster_columns
        for k in keys
    }
    for name, labels in clusters.items():
        tracker.track_values(labels, name)
    for key in options.panel_columns:
        tracker.track_column(key)
    if weights is not None and options.weights is not None:
        tracker.track_values(weights, options.weights)
    if frequencies is not None and options.freq_weights is not None:
        tracker.track_values(frequencies, options.freq_weights)
    for name, rows in tracker.missing_masks.items():
        if options.missing == "raise" and name != TREATED_THROUGHOUT:
            raise DataError(
                f"{name!r} is missing in {describe_rows(data.index, rows)}. "
                "Fill those values, or pass missing='drop'."
            )

    frame = ModelFrame(
        data, variables, tracker.find_complete_rows(), offset, _subtract_offset(response, offset)
    )
    frame.selection_mask, frame.instrument_variables = mask, instruments
    if options.time is not None and isinstance(data.columns[options.time], Factor):
        get_time_values(frame, options.time)  # Raises for text that is neither numbers nor dates.
    if absorbed:
        _set_absorbed_rows(frame, formula, absorbed)
    if clusters:
        used_labels = {
            k: replace(factor, codes=frame.take_used_rows(factor.codes))
            for k, factor in clusters.items()
        }
        frame.clusters = tuple(
            combine_factors([used_labels[key] for key in keys]) for keys in cluster_columns
        )
    if weights is not None:
        frame.weights = _validate_weights(frame, weights, options.weights)
    if frequencies is not None:
        frame.frequencies = used_counts = frame.take_used_rows(frequencies)
        frame.weights = used_counts if frame.weights is None else frame.weights * used_counts
    dropped = {
        name: selection.count_observations(rows) for name, rows in tracker.missing_masks.items()
    }
    frame.counts = RowCounts.from_selection(
        selection, len(data.index), frame.nobs, dropped, frame.log_weight_sum
    )
    return frame


def build_prediction_frame(
    spec: ModelSpec, data: Dataset, transform_state: TransformState
) -> ModelFrame:
    """Evaluate the right-hand side of ``spec`` on new ``data`` with the fitted state."""
    formula = spec.formula
    tracker = MissingValueTracker(
        Interpreter(
            formula.text, data.columns, data.index, spec.env, transform_state, is_predicting=True
        )
    )
    variables = [tracker.evaluate_variable(node) for node in formula.variables]
    offset_key = spec.options.offset
    offset = tracker.evaluate_offset(
        formula.offsets, offset_key if offset_key in data.columns else None
    )
    absorbed = tracker.evaluate_absorbed(formula)
    frame = ModelFrame(data, variables, tracker.find_complete_rows(), offset)
    _set_absorbed_rows(frame, formula, absorbed)
    return frame


def _set_absorbed_rows(frame: ModelFrame, formula: Formula, values: _AbsorbedValues) -> None:
    """Store the absorbed levels and slope variables of the used rows in ``frame``."""
    labels, slopes = values
    frame.absorbed_groupings = _build_absorbed_groupings(formula, labels, frame)
    frame.absorbed_slopes = [
        [frame.take_used_rows(v).astype(float, copy=False) for v in variables]
        for variables in slopes
    ]


def _build_absorbed_groupings(
    formula: Formula, labels: Mapping[Node, Factor], frame: ModelFrame
) -> tuple[Grouping, ...]:
    """Group the used rows of ``frame`` by each absorbed factor of ``formula``."""
    if not frame.row_count:
        return tuple(Grouping(np.arange(0), ()) for _ in formula.absorbed_factors)
    used_labels = {
        node: replace(values, codes=frame.take_used_rows(values.codes))
        for node, values in labels.items()
    }
    return tuple(
        Grouping.from_factors([used_labels[node] for node in factor.variables])
        for factor in formula.absorbed_factors
    )


def _subtract_offset(
    response: Array | Basis | None, offset: FloatArray | None
) -> Array | Basis | None:
    """Return ``response - offset``, or ``response`` if either is None."""
    if offset is None or response is None:
        return response
    with np.errstate(invalid="ignore"):  # unused rows may contain non-finite values
        if isinstance(response, Basis):
            return Basis(response.columns - offset, response.suffixes)
        difference: FloatArray = response - offset
    return difference


def _validate_weights(frame: ModelFrame, weights: FloatArray, name: ColumnKey | None) -> FloatArray:
    """Return ``weights`` for the used rows of ``frame``. Negative weights raise."""
    used_weights = frame.take_used_rows(weights)
    if used_weights.min(initial=0.0) < 0:
        description = describe_rows(frame.index, used_weights < 0)
        raise DataError(
            f"The weights {name!r} are negative in {description}. Fix or drop those rows."
        )
    # Copies a view of the table, since absorbed effects use the weights without the frame.
    private_weights: FloatArray = np.require(used_weights, requirements="W")
    return private_weights
