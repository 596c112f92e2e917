"""Averages of model rows over all combinations of the predictors' reference values.

The full grid is never materialized: each term is averaged over only the grid components that it
reads. The tables hold indices into the reference values, with one column per predictor.

Absorbed effects are averaged in their observed proportions. The fit passes through the data means,
so a marginal mean is then the mean response plus ``(row - mean_row) @ coefficients``.
"""

import copy
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from scipy.sparse import csc_array

from olsformula.array_types import FloatArray, IntArray
from olsformula.data.columns import Column
from olsformula.data.dataset import Dataset
from olsformula.data.readers import take_rows
from olsformula.design.evaluation import build_prediction_frame
from olsformula.design.model_frame import ModelFrame
from olsformula.emmeans.nesting import (
    GridComponent,
    build_equal_components,
    build_proportional_components,
    find_nestings,
    get_term_inputs,
)
from olsformula.estimation.result import FitResult
from olsformula.exceptions import DataError, FormulaError, OlsFormulaError, format_list
from olsformula.formula.syntax import Node
from olsformula.linalg.model_matrix import ModelMatrix
from olsformula.prediction.counterfactual import (
    Differentiator,
    PartialModelMatrix,
    build_interpreter,
    differentiate_model,
    find_shift_calls,
)
from olsformula.prediction.group_sums import RowGroups
from olsformula.prediction.predictors import (
    MAX_COMBINATIONS,
    PredictorSummary,
    bin_factored_columns,
    check_at,
    count_factor_levels,
    select_reference_values,
    summarize_predictors,
    to_value_index,
)
from olsformula.transforms.interpreter import find_referenced_columns
from olsformula.transforms.state import TransformState

_MAX_GRID_ENTRIES = 100_000_000  # of the averaged model matrix
type _Expansion = tuple[ModelFrame, Any, IntArray]


class Trend(NamedTuple):
    """A derivative with respect to a column, or to a function of that column."""

    column: str
    denominator: Node | None = None  # such as log(x)

    def __str__(self) -> str:
        return self.column if self.denominator is None else self.denominator.label


class ReferenceValues:
    """The reference values of each predictor, and which factors are nested in others.

    A binned column takes each of its values, as in R, or with `one_per_bin` a value in each bin.
    """

    def __init__(
        self,
        fit: FitResult,
        at: Mapping[str, Any] | None,
        summary: PredictorSummary | None = None,
        *,
        one_per_bin: bool = False,
    ) -> None:
        self.fit = fit = strip_absorbed_inputs(fit)
        if calls := find_shift_calls(fit):
            raise FormulaError(
                f"{calls[0]} needs the neighboring rows of one whole table, which a grid of "
                "reference values does not have. Compute it beforehand, as a column."
            )
        at_values = check_at(fit, at)
        self.predictor_summary = summary or summarize_predictors(fit, count_factor_levels(fit))
        bins = bin_factored_columns(fit, self.predictor_summary, at_values)
        levels = {name: b.select_medians() if one_per_bin else b.values for name, b in bins.items()}
        self.values = select_reference_values(fit, self.predictor_summary, at_values, levels)
        self.binned_columns = {name for name, b in bins.items() if b.codes.max() + 1 < len(b.codes)}
        self.sizes = {name: len(to_value_index(values)) for name, values in self.values.items()}
        self.nestings = find_nestings(
            fit, self.predictor_summary, self.values, bins if one_per_bin else {}
        )

    def replace_values(self, values: Mapping[str, Column]) -> ReferenceValues:
        """Return a copy with other ``values`` for numeric columns that are in no nesting."""
        result = copy.copy(self)
        result.values = self.values | dict(values)
        result.sizes = self.sizes | {name: len(to_value_index(v)) for name, v in values.items()}
        return result


class ReferenceGrid:
    """One cell per combination of the focal predictors; the first varies fastest."""

    def __init__(
        self, reference: ReferenceValues, focal_names: Sequence[str], is_proportional: bool = False
    ) -> None:
        if len(set(focal_names)) < len(focal_names):
            raise OlsFormulaError(f"A predictor is named twice among {format_list(focal_names)}.")
        self.fit, self.values, self.sizes = reference.fit, reference.values, reference.sizes
        self.focal_names, self.nestings = list(focal_names), reference.nestings
        self.is_proportional = is_proportional
        self._expansions: dict[tuple[frozenset[str], Node | None], _Expansion] = {}
        self.varying_names = [
            name for name, size in self.sizes.items() if size > 1 or name in focal_names
        ]
        self.components = build_equal_components(self.nestings, self.sizes, self.varying_names)
        if is_proportional:
            self.components = build_proportional_components(
                self.fit, reference.predictor_summary, self.values, self.components, focal_names
            )
        tables = [
            s.table.filter(self.focal_names).drop_duplicates()
            for s in self._select_components(focal_names)
        ]
        self.cells = _cross_join(tables).sort_values(self.focal_names[::-1], ignore_index=True)

    def get_cell_labels(self, names: Sequence[str]) -> list[pd.Index]:
        """Return the value in every cell of each focal predictor in `names`."""
        return [to_value_index(self.values[n])[self.cells[n].to_numpy()].rename(n) for n in names]

    def group_cells(self, by: Sequence[str]) -> list[IntArray]:
        """Split the cell indices by `by`, which must be the last focal predictors."""
        keys = self.cells[list(by)].to_numpy()
        starts = np.flatnonzero((keys[1:] != keys[:-1]).any(axis=1)) + 1
        return np.split(np.arange(len(keys)), starts)

    def average_model_rows(
        self, trend: Trend | None = None, include_constant_terms: bool = True
    ) -> tuple[FloatArray, FloatArray]:
        """Return each cell's mean centered model row and offset, or their slopes in `trend`.

        Unless `include_constant_terms`, terms that are equal in every cell are left at zero.
        """
        design, formula = self.fit.design, self.fit.design.formula
        trend_column = None if trend is None else trend.column
        if len(self.cells) * len(design.column_names) > _MAX_GRID_ENTRIES:
            raise _build_grid_size_error(len(self.cells), self.focal_names)
        column_groups: dict[frozenset[str], set[int]] = defaultdict(set)
        for inputs, columns in zip(self._term_inputs, design.term_columns, strict=True):
            if trend_column is None or trend_column in inputs:
                column_groups[inputs.intersection(self.varying_names)].update(columns)
        rows = np.zeros((len(self.cells), len(design.column_names)))
        rows[:, : formula.has_intercept] = trend_column is None
        for names, column_set in column_groups.items():
            if not (
                include_constant_terms
                or any(set(s.table) & names for s in self._select_components(self.focal_names))
            ):
                continue
            frame, averaging_matrix, cell_rows = self._expand_subgrid(names, trend)
            for matrix in self._evaluate_model(frame, trend_column).matrices:
                order, means = _average_columns(matrix, averaging_matrix, column_set)
                rows[:, order] += means[cell_rows]
        if column_groups and not (formula.offsets or self.fit.spec.options.offset):
            return rows, np.zeros(len(rows))
        names = self._get_varying_inputs(formula.offsets) | {
            str(self.fit.spec.options.offset or "")
        }
        frame, averaging_matrix, cell_rows = self._expand_subgrid(names, trend)
        offsets = averaging_matrix @ np.broadcast_to(
            self._evaluate_model(frame, trend_column).offset, frame.row_count
        )
        return rows, offsets[cell_rows]

    def select_differentiable(self, names: Iterable[str]) -> list[str]:
        """Return those of the numeric columns ``names`` in which some term has a derivative."""
        interpreter = build_interpreter(self.fit, self._expand_subgrid(frozenset(), None)[0])
        candidates, differentiable = list(names), set()
        for node in self.fit.design.formula.variables:
            for name in find_referenced_columns(node, self.values).intersection(candidates):
                if Differentiator(interpreter, name).differentiate(node) is not None:
                    differentiable.add(name)
        return [name for name in candidates if name in differentiable]

    def select_stepped(self, names: Iterable[str]) -> list[str]:
        """Return those of the numeric columns ``names`` that have a variable such as ``x > 5``."""
        interpreter = build_interpreter(self.fit, self._expand_subgrid(frozenset(), None)[0])
        candidates, stepped = list(names), set()
        for node in self.fit.design.formula.variables:
            name, *others = find_referenced_columns(node, self.values) or [""]
            is_candidate = name in candidates and not others
            if is_candidate and Differentiator(interpreter, name).differentiate(node) is None:
                stepped.add(name)
        return [name for name in candidates if name in stepped]

    @cached_property
    def _term_inputs(self) -> list[frozenset[str]]:
        return get_term_inputs(self.fit)

    def _evaluate_model(self, frame: ModelFrame, trend_column: str | None) -> PartialModelMatrix:
        """Return the model matrix and offset of `frame`, or their `trend_column` derivatives."""
        if trend_column is None:
            fit = self.fit
            matrix = (
                fit.design.build_unabsorbed_matrix if fit.design.absorption else fit.build_matrix
            )(frame)
            return PartialModelMatrix([matrix], 0.0 if frame.offset is None else frame.offset)
        if (part := differentiate_model(self.fit, frame, trend_column)[0]) is None:
            name = repr(trend_column)
            raise OlsFormulaError(
                f"The model changes with {name} only in steps, so it has no slope. "
                f"Compare its values with emmeans({name}, at={{{name}: [...]}})."
            )
        return part

    def _get_varying_inputs(self, nodes: Iterable[Node]) -> frozenset[str]:
        """Return the columns that ``nodes`` reference and that vary over the grid."""
        input_names = frozenset(
            n for node in nodes for n in find_referenced_columns(node, self.values)
        )
        return input_names.intersection(self.varying_names)

    def _select_components(self, names: Iterable[str]) -> list[GridComponent]:
        """Return the grid components that contain any of `names`."""
        return [s for s in self.components if not set(s.table).isdisjoint(names)]

    def _expand_subgrid(self, names: frozenset[str], trend: Trend | None) -> _Expansion:
        """Cache `_build_expansion`, which depends on ``trend`` only through its chain rule."""
        key = names, None if trend is None else trend.denominator
        if key not in self._expansions:
            self._expansions[key] = self._build_expansion(names, trend)
        return self._expansions[key]

    def _build_expansion(self, names: frozenset[str], trend: Trend | None) -> _Expansion:
        """Return a frame over `names`, its averaging matrix, and each cell's row in that matrix."""
        components = self._select_components(names)
        table = _cross_join([component.table for component in components])
        weights: FloatArray = np.ones(1)
        for component in components:
            weights = np.kron(weights, component.weights)
        focal_names = [name for name in self.focal_names if name in table]
        keys, groups = np.unique(self._encode_rows(table, focal_names), return_inverse=True)
        weights = weights / np.bincount(groups, weights)[groups]
        frame = self._build_frame(table)
        if trend is not None and trend.denominator is not None:  # the chain rule
            differentiator = Differentiator(build_interpreter(self.fit, frame), trend.column)
            slope = differentiator.differentiate(trend.denominator)
            weights = weights / (np.nan if slope is None else slope)
        averaging_matrix = csc_array((weights, (groups, np.arange(len(table)))))
        cell_rows = np.searchsorted(keys, self._encode_rows(self.cells, focal_names))
        return frame, averaging_matrix, cell_rows

    def _encode_rows(self, table: pd.DataFrame, names: list[str]) -> IntArray:
        """Encode the `names` columns of `table` as one mixed-radix integer per row."""
        keys = np.zeros(len(table), dtype=np.int64)
        for name in names:
            keys = keys * self.sizes[name] + table[name].to_numpy()
        return keys

    @cached_property
    def _first_combination(self) -> dict[Any, int]:
        """The first row of every component's table, keyed by predictor name."""
        tables = (component.table for component in self.components)
        return {name: k for t in tables for name, k in zip(t, t.to_numpy()[0], strict=True)}

    def _build_frame(self, table: pd.DataFrame) -> ModelFrame:
        """Evaluate the model on `table`. Absent predictors take their first combination."""
        columns, defaults = {}, self._first_combination
        for name, values in self.values.items():
            indices = table[name] if name in table else np.full(len(table), defaults.get(name, 0))
            columns[name] = take_rows(values, np.asarray(indices))
        data = Dataset(pd.RangeIndex(len(table)), columns)
        message = "The model is not defined at every reference value. Choose others with at=."
        try:
            frame = build_prediction_frame(
                self.fit.spec, data, TransformState(dict(self.fit.design.states))
            )
        except DataError as error:
            raise DataError(f"{message} On the grid, {str(error).partition('. ')[0]}.") from None
        if frame.row_count < len(table):
            raise DataError(message)
        return frame


def _average_columns(
    matrix: ModelMatrix, averaging_matrix: Any, column_set: set[int]
) -> tuple[Any, FloatArray]:
    """Return the indices of `column_set`, and those columns times `averaging_matrix`."""
    order, submatrix = matrix.select_columns(column_set)
    means = np.zeros((averaging_matrix.shape[0], len(order)))
    for rows, block in submatrix.iter_blocks():
        means += averaging_matrix[:, rows] @ block.T
    return order, means


def _build_grid_size_error(count: int, names: Sequence[object]) -> DataError:
    """Build the error for a grid with too many (``count``) combinations of ``names``."""
    return DataError(
        f"The reference grid has {count:,} combinations of {format_list(names)}, which is too "
        f"many. The limits are {MAX_COMBINATIONS:,} combinations and {_MAX_GRID_ENTRIES:,} "
        "entries of the model matrix. Choose fewer values with at=."
    )


def _cross_join(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Return the Cartesian product of `tables`."""
    if (count := math.prod(map(len, tables))) > MAX_COMBINATIONS:
        raise _build_grid_size_error(count, [name for table in tables for name in table])
    columns, sizes = {}, list(map(len, tables))
    for k, table in enumerate(tables):  # the last varies fastest
        tile_count, repeat_count = math.prod(sizes[:k]), math.prod(sizes[k + 1 :])
        for name, indices in zip(table, table.to_numpy().T, strict=True):
            columns[name] = np.tile(indices.repeat(repeat_count), tile_count)
    return pd.DataFrame(columns, pd.RangeIndex(count))


def get_absorbed_columns(fit: FitResult) -> set[str]:
    """Return the data columns that the absorbed factors of `fit` read."""
    return _get_input_columns(fit, fit.design.formula.absorbed_variables)


def _get_input_columns(fit: FitResult, nodes: Iterable[Node]) -> set[str]:
    """Return the predictor columns that ``nodes`` reference."""
    return {
        name for node in nodes for name in find_referenced_columns(node, fit.spec.predictor_columns)
    }


def strip_absorbed_inputs(fit: FitResult) -> FitResult:
    """Return `fit` with a spec that requires only the columns of its terms and offsets."""
    formula = fit.design.formula
    if not formula.absorbed_factors:
        return fit
    input_names = _get_input_columns(fit, (*formula.variables, *formula.offsets))
    predictors = tuple(name for name in fit.spec.predictor_columns if name in input_names)
    spec = fit.spec._replace(
        formula=replace(formula, absorbed_factors=()), predictor_columns=predictors
    )
    return replace(fit, spec=spec)


def check_absorbed_averaging(
    fit: FitResult, fixed_names: Iterable[str], is_proportional: bool
) -> None:
    """Raise unless each column that is both absorbed and in a term is averaged alike."""
    if not fit.design.formula.has_constant:
        raise OlsFormulaError(
            "A marginal mean averages the absorbed slopes through the mean response, which needs "
            "an intercept. Remove the '0 +' or '- 1' from the formula, or use margins()."
        )
    shared_names = get_absorbed_columns(strip_absorbed_inputs(fit))
    if conflicts := sorted(shared_names.intersection(fixed_names)):
        raise OlsFormulaError(
            f"The effects of {format_list(conflicts)} are absorbed, so there is no mean for each "
            "of its levels. Use margins(by=...) for the effects within them, or move it before "
            "the '|'."
        )
    if shared_names and not is_proportional:
        raise OlsFormulaError(
            f"{format_list(sorted(shared_names))} is absorbed, so its levels are weighted by "
            "frequency. Use emmeans(..., weights='proportional'), or margins()."
        )


def compute_data_means(fit: FitResult) -> tuple[FloatArray, float, float]:
    """Return the mean model row, the mean response, and its standard error or NaN."""
    sums: FloatArray = fit.reduce_rows(
        _sum_model_columns, operator.add, "A marginal mean with absorbed effects"
    )
    se = math.nan if fit.covariance.is_robust else fit.sigma / math.sqrt(sums[-1])
    return sums[:-2] / sums[-1], sums[-2] / sums[-1], se


def _sum_model_columns(fit: FitResult, frame: ModelFrame) -> FloatArray:
    """Return the weighted sums of each column and the response, then the total weight."""
    groups, matrix = RowGroups(frame, []), fit.design.build_unabsorbed_matrix(frame)
    return np.append(groups.sum_columns(matrix), groups.sum_values(1.0))
