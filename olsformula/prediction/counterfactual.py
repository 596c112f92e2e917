"""The model's response to a change in one data column, the focal variable.

Model rows are evaluated with that column set to a fixed value, or differentiated with respect to
it.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from olsformula.array_types import FloatArray
from olsformula.data.columns import (
    Basis,
    Column,
    Factor,
    Level,
    Variable,
    get_missing_mask,
    is_per_row,
    to_numeric,
)
from olsformula.data.dataset import Dataset
from olsformula.data.readers import take_rows
from olsformula.data.table import find_matrix_columns
from olsformula.design.model_frame import ModelFrame
from olsformula.design.model_spec import find_panel_columns
from olsformula.estimation.result import FitResult
from olsformula.exceptions import DataError, OlsFormulaError, format_list
from olsformula.formula.syntax import Call, Chain, Group, Name, Node, Unary
from olsformula.linalg.model_matrix import ModelMatrix
from olsformula.prediction.group_sums import sum_group_weights
from olsformula.prediction.predictors import (
    Names,
    cast_like,
    count_factor_levels,
    format_value,
    parse_at_values,
    parse_predictor_names,
    to_value_index,
)
from olsformula.transforms.categorical import (
    format_level_suffix,
    get_indicator_levels,
    is_indicator_call,
)
from olsformula.transforms.cohorts import is_sunab_call
from olsformula.transforms.contrasts import Coding
from olsformula.transforms.derivatives import (
    DERIVATIVE_RULES,
    Dual,
    differentiate_constant,
    find_derivative_rule,
)
from olsformula.transforms.interpreter import Interpreter, find_names, find_referenced_columns
from olsformula.transforms.lags import SHIFT_FUNCTIONS
from olsformula.transforms.registry import find_builtin
from olsformula.transforms.state import LevelUse, TransformState
from olsformula.transforms.state_accessor import StateAccessor

_LABEL_PRESERVING_FUNCTIONS = ("factor", "as.factor", "ordered", "as.ordered", "C", "relevel", "i")
_INDICATOR_PROBE_ROWS = 100  # rows that usually suffice to show a value other than 0 and 1
_INITIAL_RELATIVE_STEP = 2.0**-10  # relative to the column's standard deviation
_MAX_STEP_REDUCTIONS = 12  # each divides the step by 4
_CONVERGENCE_TOLERANCE = 1e-6  # relative; Richardson extrapolation is then far more accurate
_EVALUATION_EPSILON = 1e-15


class FocalVariable(NamedTuple):
    """A data column whose marginal effect is estimated."""

    name: str
    levels: tuple[Level, ...]  # baseline first; empty for a numeric variable

    def parse_values(self, frame: ModelFrame, value: Any) -> Column:
        """Convert `value` to replacement values of this column's type."""
        column = frame.data.columns[self.name]
        if isinstance(column, Factor):  # a chunk of a stream may lack some of the levels
            levels = column.levels if column.is_logical else self.levels
            column = Factor(
                np.arange(len(levels)), levels, column.is_ordered, column.is_categorical
            )
        return parse_at_values(self.name, column, value)

    def is_indicator(self, frame: ModelFrame) -> bool:
        """Return whether the column is numeric, and 0 or 1 in every row of `frame`."""
        column = frame.get_column(self.name)
        if self.levels or not isinstance(column, np.ndarray) or column.dtype.kind not in "fiu":
            return False
        samples = column[:_INDICATOR_PROBE_ROWS], column
        return all(((sample == 0) | (sample == 1)).all() for sample in samples)


def get_focal_variables(fit: FitResult, names: Names | None) -> list[str]:
    """Validate `names`. The default is every term input that is not an identifier."""
    formula, identifiers = fit.design.formula, _get_identifier_columns(fit)
    focal_names = list(dict.fromkeys(parse_predictor_names(fit, names)))
    if conflicts := [name for name in focal_names if name in identifiers]:
        raise OlsFormulaError(
            f"{format_list(conflicts)} labels the absorbed effects, or the units or periods of a "
            "lag, or has varying slopes, so it cannot be changed by itself. Read its coefficients "
            "in tidy(), or its slopes in fixed_effects."
        )
    if names is None:
        predictors = fit.spec.predictor_columns
        input_names = {n for v in formula.variables for n in find_referenced_columns(v, predictors)}
        sunab_calls = [v for v in formula.variables if is_sunab_call(v, fit.spec.env)]
        input_names -= {name.name for call in sunab_calls for name in find_names(call)}
        focal_names = [name for name in predictors if name in input_names - identifiers]
        if sunab_calls and not focal_names:
            raise OlsFormulaError(
                f"{sunab_calls[0].label} has no slope. Use aggregate_effects() for its average."
            )
    if not focal_names:
        raise OlsFormulaError(
            f"There is no predictor to estimate an effect of in {formula.text!r}, with "
            f"variables={names!r}."
        )
    return focal_names


def find_shift_calls(fit: FitResult) -> list[Call]:
    """Return the model's calls to ``lag``, ``lead`` and ``diff``."""
    nodes = (child for node in fit.design.formula.variables for child in node.walk())
    calls = (child for child in nodes if isinstance(child, Call))
    return [
        c for c in calls if c.unqualified_name in SHIFT_FUNCTIONS and c.function not in fit.spec.env
    ]


def check_not_differenced(
    fit: FitResult, variables: Sequence[str], at_names: Sequence[str]
) -> None:
    """Raise if a column to change enters the model only as differences between periods."""
    if not (calls := find_shift_calls(fit)):
        return
    differenced = {}
    for name in (*variables, *at_names):
        nodes = [
            node for node in fit.design.formula.variables if find_referenced_columns(node, [name])
        ]
        if nodes and all(_is_differenced(node, name, calls) for node in nodes):
            differenced[name] = nodes[0].label
    if not differenced:
        return
    others = [name for name in variables if name not in differenced]
    raise OlsFormulaError(
        f"margins() changes a column in every period at once, and that change cancels in "
        f"{', '.join(dict.fromkeys(differenced.values()))}, so {format_list(list(differenced))} "
        "has no average effect and cannot be set with `at`. For the effect of the difference, read "
        "its coefficient in tidy(), or compute the difference as a column and refit."
        + f" For the other predictors, pass variables={others!r}."
        * (0 < len(others) < len(variables))
    )


def _is_differenced(node: Node, name: str, shift_calls: Sequence[Call]) -> bool:
    """Test whether ``node`` reads the column ``name`` only as a change between periods."""
    if isinstance(node, Call) and node in shift_calls and node.unqualified_name == "diff":
        return True
    children = [child for child in node.children if find_referenced_columns(child, [name])]
    results = [_is_differenced(child, name, shift_calls) for child in children]
    if isinstance(node, Chain):
        operators = {operator for operator, _ in node.rest}
        unshifted = {_format_without_shifts(child, shift_calls) for child in children}
        is_same_series = len(children) == 2 and len(unshifted) == 1
        if is_same_series and operators in ({"-"}, {"/"}):  # x - lag(x), or x / lag(x)
            return any(part in shift_calls for part in node.walk())
        if operators == {"/"}:  # a growth rate, such as diff(x) / lag(x)
            return results[0]
    return bool(results) and all(results)


def _format_without_shifts(node: Node, shift_calls: Sequence[Call]) -> str:
    """Format ``node`` so that ``log(x)``, ``lag(log(x))`` and ``log(lag(x))`` are equal."""
    if isinstance(node, Group):
        return _format_without_shifts(node.inner, shift_calls)
    if not isinstance(node, Call) or node.unqualified_name == "diff":
        return str(node)
    if node in shift_calls:
        return _format_without_shifts(node.children[_find_series_index(node)], shift_calls)
    return f"{node.function}{[_format_without_shifts(c, shift_calls) for c in node.children]}"


def _find_series_index(call: Call) -> int:
    """Return the index of the argument ``x`` in a call of ``lag``, ``lead`` or ``diff``."""
    keys = [key for key, _ in call.arguments]
    return keys.index("x" if "x" in keys else None)


def _get_identifier_columns(fit: FitResult) -> set[str]:
    """Return the columns that identify absorbed levels, or a lag's units and periods."""
    nodes = list(fit.design.formula.absorbed_variables)
    for call in find_shift_calls(fit):
        value_index = _find_series_index(call)
        nodes += [child for k, child in enumerate(call.children) if k != value_index]
    declared = find_panel_columns(find_shift_calls(fit), fit.spec.options, fit.spec.env)
    return {*declared, *(name.name for node in nodes for name in find_names(node))}


def build_focal_variable(fit: FitResult, name: str) -> FocalVariable:
    """Find the levels of column `name` from the design, or else by scanning the rows."""
    for node, shape in zip(fit.design.formula.variables, fit.design.encodings, strict=True):
        if isinstance(shape, Coding) and _is_label_preserving(node, name):
            levels = list(shape.levels)
            return FocalVariable(name, (levels.pop(shape.reference or 0), *levels))
        if is_indicator_call(node, fit.spec.env) and _is_label_preserving(node.children[0], name):
            periods, _ = get_indicator_levels(node, fit.design.states)
            if isinstance(shape, tuple) and periods:
                references = [
                    k for k, level in enumerate(periods) if format_level_suffix(level) not in shape
                ]
                return FocalVariable(name, (periods.pop(min(references, default=0)), *periods))
    level_count = count_factor_levels(fit).get(name, 0)
    if not (level_count or is_factor_column(fit, name)):
        return FocalVariable(name, ())
    values = tuple(
        value for (value,) in sum_group_weights(fit, [name], "margins()").get_sorted_keys()
    )
    return FocalVariable(
        name, values if is_factor_column(fit, name) or len(values) <= level_count else ()
    )


def _is_label_preserving(node: Node, name: str) -> bool:
    """Return whether `node` is column `name`, wrapped only in calls that keep its labels."""
    while (
        isinstance(node, Call) and node.function in _LABEL_PRESERVING_FUNCTIONS and node.arguments
    ):
        keys = [key for key, _ in node.arguments]
        if len(keys) > 2 or any(key and "labels".startswith(key) for key in keys):
            return False
        node = node.arguments[0][1]
    return isinstance(node, Name) and node.name == name


def is_factor_column(fit: FitResult, name: str) -> bool:
    """Return whether column `name` holds strings, categories or booleans."""
    data = fit.require_rows().data
    columns = data.columns if isinstance(data, Dataset) else data.empty_columns
    return isinstance(columns[name], Factor)


class Differentiator:
    """Forward-mode differentiation, with finite differences for user-defined functions."""

    def __init__(self, interpreter: Interpreter, column_name: str) -> None:
        self.interpreter, self.column_name = interpreter, column_name
        self.is_discontinuous = False  # set on encountering a step function, such as x > 0

    def differentiate(self, node: Node) -> Any:
        """Return the derivative of `node`, or None if it has none.

        It is a scalar, one value per row, or one row per column of a `Basis`.
        """
        if not self._depends_on_column(node):
            return None
        with np.errstate(all="ignore"):
            return self._evaluate_dual(node).slope

    def _depends_on_column(self, node: Node) -> bool:
        """Return whether ``node`` references the differentiation column."""
        return self.column_name in find_referenced_columns(node, self.interpreter.columns)

    def _evaluate_dual(self, node: Node) -> Dual:
        """Evaluate `node` together with its derivative."""
        if not self._depends_on_column(node):
            return Dual(self.interpreter.evaluate(node))
        match node:
            case Name(name=self.column_name):
                return Dual(self.interpreter.evaluate(node), 1.0)
            case Name():
                column_names = find_matrix_columns(node.name, self.interpreter.columns)
                one_hot_slope = np.array(
                    [[name == self.column_name] for name in column_names], dtype=float
                )
                return Dual(self.interpreter.evaluate(node), one_hot_slope)
            case Group():
                return self._evaluate_dual(node.inner)
            case Unary(operator=sign):
                rule = {
                    "-": DERIVATIVE_RULES["np.negative"],
                    "+": DERIVATIVE_RULES["np.positive"],
                }.get(sign, differentiate_constant)
                return self._apply_rule(
                    self.interpreter.evaluate(node), rule, self._evaluate_dual(node.operand)
                )
            case Chain():
                left = self._evaluate_dual(node.first)
                for operator, operand in node.rest:
                    right = self._evaluate_dual(operand)
                    value = self.interpreter.evaluate_binary(
                        node, operator, left.value, right.value
                    )
                    left = self._apply_rule(value, DERIVATIVE_RULES[operator], left, right)
                    self.is_discontinuous |= operator in ("%%", "%") and left.slope is not None
                return left
        assert isinstance(node, Call)
        return self._evaluate_call(node)

    def _evaluate_call(self, node: Call) -> Dual:
        """Evaluate the call ``node`` together with its derivative."""
        value = self.interpreter.evaluate(node)
        # The `by` and `time` that a shift inherits come last, and have no node.
        argument_pairs = self.interpreter.evaluate_arguments(node, LevelUse.LABELS)
        slopes = list(map(self.differentiate, node.children))
        slopes += [None] * (len(argument_pairs) - len(node.children))
        arguments = [
            (k, Dual(argument, slope))
            for (k, argument), slope in zip(argument_pairs, slopes, strict=True)
        ]
        if callable(self.interpreter.env.get(node.function)):
            duals = (dual for _, dual in arguments)
            return self._apply_rule(
                value, lambda *_: self._differentiate_numerically(node, value), *duals
            )
        builtin = find_builtin(node.function)
        assert builtin is not None
        args, kwargs = builtin.bind_arguments(arguments, StateAccessor(self.interpreter, str(node)))
        return self._apply_rule(value, find_derivative_rule(node.function), *args, **kwargs)

    def _apply_rule(self, value: Any, rule: Any, /, *args: Any, **kwargs: Any) -> Dual:
        """Pair `value` with the derivative that `rule` computes from the arguments."""
        duals = [dual for dual in (*args, *kwargs.values()) if isinstance(dual, Dual)]
        if not is_per_row(value) or all(dual.slope is None for dual in duals):
            return Dual(value)
        slope: Any = None if isinstance(value, Factor) else rule(*args, **kwargs)
        self.is_discontinuous |= slope is None
        if np.ndim(slope) == 2 and len(slope) == 1:  # a one-column basis may be used as a vector
            slope = slope[0]
        return Dual(value, slope)

    def _differentiate_numerically(self, node: Node, value: Any) -> FloatArray:
        """Shrink central differences until two agree, then extrapolate. NaN if none agree."""
        x = to_numeric(self.interpreter.columns[self.column_name])
        magnitude = np.abs(_to_numeric_array(value))
        finite_x = x[np.isfinite(x)]
        step = _INITIAL_RELATIVE_STEP * (
            finite_x.std() if np.ptp(finite_x) else abs(finite_x[0]) or 1.0
        )
        result = np.full(magnitude.shape, np.nan)
        coarse_slope = self._compute_central_difference(node, x, step)
        for _ in range(_MAX_STEP_REDUCTIONS):
            step /= 4
            fine_slope = self._compute_central_difference(node, x, step)
            tolerance = (
                _CONVERGENCE_TOLERANCE * np.abs(fine_slope) + _EVALUATION_EPSILON * magnitude / step
            )
            is_converged = np.isnan(result) & (np.abs(fine_slope - coarse_slope) <= tolerance)
            result = np.where(is_converged, fine_slope + (fine_slope - coarse_slope) / 15, result)
            coarse_slope = fine_slope
            if not (np.isnan(result) & np.isfinite(magnitude)).any():
                break
        return result

    def _compute_central_difference(self, node: Node, x: FloatArray, step: float) -> FloatArray:
        """Differentiate ``node`` numerically between ``x - step`` and ``x + step``."""
        endpoints, shifted_interpreter = [], copy.copy(self.interpreter)
        column: Any = self.interpreter.columns[self.column_name]
        for shifted_x in (cast_like(column, x - step), cast_like(column, x + step)):
            shifted_interpreter.columns = {**self.interpreter.columns, self.column_name: shifted_x}
            endpoints.append(
                (to_numeric(shifted_x), _to_numeric_array(shifted_interpreter.evaluate(node)))
            )
        (x_low, y_low), (x_high, y_high) = endpoints
        difference: FloatArray = (y_high - y_low) / (x_high - x_low)
        return difference


def _to_numeric_array(value: Any) -> FloatArray:
    """Return the columns of a basis, or convert any other ``value`` to floats."""
    result: FloatArray = value.columns if isinstance(value, Basis) else to_numeric(value)
    return result


class PartialModelMatrix(NamedTuple):
    """Some model matrix columns and the offset, over the rows in use."""

    matrices: list[ModelMatrix]  # summands; each fills only its own columns
    offset: FloatArray | float


def depends_on_columns(fit: FitResult, node: Node, names: Iterable[str]) -> bool:
    """Return whether `node` reads any of the columns `names`."""
    return not find_referenced_columns(node, fit.spec.columns).isdisjoint(names)


def build_interpreter(fit: FitResult, frame: ModelFrame, whole_table: bool = True) -> Interpreter:
    """Build an interpreter of `frame` with the fitted state. Lags require `whole_table`."""
    data, text = frame.data, fit.design.formula.text
    whole_table = whole_table and not fit.has_discarded_excluded_rows(frame)
    transform_state = TransformState(dict(fit.design.states), is_whole_table=whole_table)
    return Interpreter(
        text, data.columns, data.index, fit.spec.env, transform_state, frame.selection_mask
    )


def _get_dependent_offsets(fit: FitResult, name: str) -> list[Node]:
    """Return the offsets that read column `name`, including the ``offset=`` column itself."""
    option_nodes = [Name((0, 0), name, name)] * (fit.spec.options.offset == name)
    nodes = (*fit.design.formula.offsets, *option_nodes)
    return [node for node in nodes if depends_on_columns(fit, node, [name])]


def build_counterfactual_frame(
    fit: FitResult, frame: ModelFrame, values: Mapping[str, Column]
) -> ModelFrame:
    """Return `frame` unweighted, with each column in `values` set to its single value."""
    zero_indices = np.zeros(len(frame.data.index), dtype=np.intp)
    columns = frame.data.columns | {
        name: take_rows(value, zero_indices) for name, value in values.items()
    }
    result = replace(frame, data=replace(frame.data, columns=columns), response=None, weights=None)
    interpreter, result.variables = build_interpreter(fit, result), list(frame.variables)
    for variable_index, node in enumerate(fit.design.formula.variables):
        if depends_on_columns(fit, node, values):
            result.variables[variable_index] = variable = interpreter.evaluate_variable(node)
            if frame.take_used_rows(find_undefined_rows(variable)).any():
                value_labels = ", ".join(
                    f"{n} = {format_value(to_value_index(v)[0])}" for n, v in values.items()
                )
                raise DataError(
                    f"{node.label} is not defined at {value_labels}. Choose other values."
                )
    return result


def find_undefined_rows(variable: Variable) -> Any:
    """Return the mask of rows where `variable` is missing or not finite."""
    if isinstance(variable, np.ndarray):
        return ~np.isfinite(variable)
    if isinstance(variable, Basis):
        return ~np.isfinite(variable.columns).all(axis=0)
    return get_missing_mask(variable)


def select_dependent_terms(fit: FitResult, frame: ModelFrame, name: str) -> PartialModelMatrix:
    """Return the terms and offsets that depend on column `name`."""
    formula, interpreter = fit.design.formula, build_interpreter(fit, frame)
    variable_indices = [
        k for k, node in enumerate(formula.variables) if depends_on_columns(fit, node, [name])
    ]
    offsets = map(interpreter.evaluate_variable, _get_dependent_offsets(fit, name))
    offset = sum((frame.take_used_rows(to_numeric(values)) for values in offsets), 0.0)
    return PartialModelMatrix([_build_term_matrix(fit, frame, variable_indices)], offset)


def differentiate_model(
    fit: FitResult, frame: ModelFrame, name: str
) -> tuple[PartialModelMatrix | None, bool]:
    """Return the derivative in column `name` or None, and whether it is discontinuous."""
    differentiator = Differentiator(build_interpreter(fit, frame), name)
    matrices = list(_apply_product_rule(fit, frame, differentiator))
    offset_slopes = map(differentiator.differentiate, _get_dependent_offsets(fit, name))
    slopes = [slope for slope in offset_slopes if slope is not None]
    offset = sum(
        (frame.take_used_rows(np.broadcast_to(s, len(frame.data.index))) for s in slopes), 0.0
    )
    derivative = PartialModelMatrix(matrices, offset) if matrices or slopes else None
    return derivative, differentiator.is_discontinuous


def _apply_product_rule(
    fit: FitResult, frame: ModelFrame, differentiator: Differentiator
) -> Iterator[ModelMatrix]:
    """Yield one summand of the model matrix's derivative for each dependent variable."""
    for variable_index, node in enumerate(fit.design.formula.variables):
        if (slope := differentiator.differentiate(node)) is None:
            continue
        variables = list(frame.variables)
        if isinstance(basis := variables[variable_index], Basis):
            variables[variable_index] = replace(
                basis, columns=np.broadcast_to(slope, basis.columns.shape)
            )
        else:
            variables[variable_index] = np.broadcast_to(slope, len(frame.data.index))
        yield _build_term_matrix(fit, replace(frame, variables=variables), [variable_index])


def _build_term_matrix(fit: FitResult, frame: ModelFrame, variables: Iterable[int]) -> ModelMatrix:
    """Return the unweighted model matrix of only the terms that contain `variables`."""
    design, variable_set = fit.design, set(variables)
    terms = zip(design.formula.terms, design.term_columns, strict=True)
    columns = {k for term, indices in terms if variable_set.intersection(term) for k in indices}
    matrix = design.build_unabsorbed_matrix(frame.to_predictor_frame())
    numeric_columns, categorical_blocks = matrix.find_column_blocks(columns)
    return replace(matrix, numeric_columns=numeric_columns, categorical_blocks=categorical_blocks)
