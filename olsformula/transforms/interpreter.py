"""Name resolution and evaluation of expressions, calling only built-ins and ``env`` functions."""

import math
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pandas as pd

from olsformula.api_hints import suggest_equivalent
from olsformula.array_types import BoolArray
from olsformula.data.columns import (
    OMITTED_VALUE,
    Basis,
    Column,
    Factor,
    FloatPrecision,
    Variable,
    get_missing_mask,
    is_finite,
    is_per_row,
    make_logical,
    sort_levels,
    to_numeric,
)
from olsformula.data.dataset import ColumnKey
from olsformula.data.schema import infer_precision
from olsformula.data.table import describe_columns, explain_absent_column, find_matrix_columns
from olsformula.data.temporal import TemporalArray, is_date, to_days
from olsformula.exceptions import DataError, FormulaError, suggest_name
from olsformula.formula.parser import parse_expression
from olsformula.formula.syntax import Call, Chain, Constant, Group, Name, Node, Unary, quote_name
from olsformula.transforms import lags
from olsformula.transforms.contrasts import CONTRAST_NAMES
from olsformula.transforms.lag_keys import (
    ShiftKeys,
    get_frozen_keys,
    match_key_arguments,
    split_combination,
)
from olsformula.transforms.lags import combine_units
from olsformula.transforms.operators import (
    ARITHMETIC_OPERATORS,
    COMPARISON_OPERATORS,
    apply_binary,
    apply_unary,
)
from olsformula.transforms.registry import (
    Arguments,
    Builtin,
    describe_unknown_function,
    find_builtin,
)
from olsformula.transforms.state import SCHEMA_KEY, TIME_SEMANTICS, LevelUse, Scope, TransformState
from olsformula.transforms.state_accessor import StateAccessor, infer_argument_use
from olsformula.transforms.temporal import has_temporal, localize_constant
from olsformula.transforms.temporal_methods import EXACT_TIMES, TimeSemantics
from olsformula.transforms.udf import call_udf

_QUOTED_REGEX = r"""`[^`]*`|(?<!\w)(?:"[^"]*"|'[^']*')"""
CONSTANTS: dict[str, Any] = {
    **dict.fromkeys(["pi", "np.pi"], math.pi),
    **dict.fromkeys(["Inf", "np.inf"], math.inf),
    **dict.fromkeys(["NA", "NaN", "np.nan"], math.nan),
    "np.e": math.e,
    "T": True,
    "F": False,
}
# Their result's levels depend on the rows being evaluated.
_LABEL_PRESERVING_FUNCTIONS = ("as.character", "lag", "lead")


def make_unknown_name_error(
    name: Name, text: str, columns: Sequence[str], env: Iterable[str]
) -> FormulaError:
    """Build the error for a ``name`` that is in neither ``columns`` nor ``env``."""
    hint = (
        suggest_equivalent(name.name, "variable")
        or _suggest_factor_call(name.name, columns)
        or explain_absent_column(name.name, columns, quote_name)
        or suggest_name(name.name, env)
        or f"{describe_columns(columns)} To use a Python value, pass env={{{name.name!r}: ...}}."
    )
    return FormulaError(f"There is no column {name.name!r}.{hint}", text, name.span)


def _suggest_factor_call(name: str, columns: Sequence[str]) -> str:
    """Explain the ``i.`` with which fixest and Stata mark a factor, if ``name`` has it."""
    column = name.removeprefix("i.")
    if column not in columns:
        return ""
    factor = f"factor({quote_name(column)})"
    return f" Write {factor} for its levels, or factor(t):{factor} to cross them with those of t."


def check_backticks(error: FormulaError, columns: Iterable[str]) -> None:
    """Raise a specific error if ``error`` is within an unquoted name like ``body mass``."""
    text = error.text
    quotable_names = [
        name for name in columns if name and name in text and quote_name(name) != name
    ]
    if error.span is None or not quotable_names:
        return
    alternatives = "|".join(map(re.escape, sorted(quotable_names, key=len, reverse=True)))
    pattern = re.compile(rf"{_QUOTED_REGEX}|(?<![\w.])(?P<bare>{alternatives})(?![\w.])")
    for match in pattern.finditer(text):
        if match["bare"] and match.start() <= error.span[1] and error.span[0] <= match.end():
            corrected_text = pattern.sub(lambda m: quote_name(m[0]) if m["bare"] else m[0], text)
            reason = (
                f"The column {quote_name(match[0])} needs its backticks. Write: {corrected_text}"
            )
            raise FormulaError(reason, text, match.span()) from None


def get_call_arguments(call: Call) -> list[tuple[str | None, Node]]:
    """Return the arguments of ``call``, with the contrast names in ``C()`` as constants.

    In ``C(g, treatment)``, ``treatment`` is a contrast even if a column has that name.
    """
    arguments = list(call.arguments)
    if call.function == "C":
        for k, (key, node) in enumerate(arguments[1:], start=1):
            if isinstance(node, Name) and node.name in CONTRAST_NAMES:
                arguments[k] = (key, Constant(node.span, node.name, node.source_text))
    return arguments


@lru_cache(maxsize=4096)
def _find_child_names(node: Node, span: tuple[int, int]) -> tuple[Name, ...]:
    """Return the names below ``node``. ``span`` is in the cache key, as nodes ignore it."""
    children = node.children
    if isinstance(node, Call):
        children = tuple(child for _, child in get_call_arguments(node))
    return tuple(name for child in children for name in find_names(child))


def find_names(node: Node) -> tuple[Name, ...]:
    """Return the `Name` nodes, for columns and constants, that ``node`` references."""
    return (node,) if isinstance(node, Name) else _find_child_names(node, node.span)


def find_referenced_columns(node: Node, columns: Container[Any]) -> set[str]:
    """Return the ``columns`` that ``node`` references, directly or as part of a matrix."""
    names = {name.name for name in find_names(node)}
    direct_names = {name for name in names if name in columns}
    matrices = (find_matrix_columns(name, columns) for name in names - direct_names)
    return direct_names.union(*matrices)


class Interpreter:
    """An evaluator over all rows that fits transform state only on ``selection_mask``."""

    def __init__(
        self,
        text: str,
        columns: Mapping[str, Column],
        index: pd.Index,
        env: Mapping[str, Any],
        transform_state: TransformState,
        selection_mask: BoolArray | None = None,
        scope: Scope = "formula",
        is_predicting: bool = False,
    ) -> None:
        self.scope = scope
        self.is_predicting = is_predicting
        self.text = text
        self.columns = columns
        self.index = index
        self.env = env
        self.transform_state = transform_state
        self.selection_mask = selection_mask
        self.time_semantics: TimeSemantics = transform_state.states.get(TIME_SEMANTICS, EXACT_TIMES)
        # Rows where an operation in the current variable produced NaN from valid input: log(-1).
        self.undefined_mask: BoolArray | None = None
        self.reads_unselected = False  # True in the arguments of lag() or a user-defined function

    def evaluate_variable(self, node: Node, use: LevelUse = LevelUse.COLUMNS) -> Variable:
        """Evaluate ``node`` to a per-row variable. A constant raises `FormulaError`."""
        self.undefined_mask = None
        value = self.evaluate(node, use)
        if isinstance(value, TemporalArray):
            return to_days(value)
        if isinstance(value, np.ndarray):
            return value if value.dtype.kind in "fiu" else to_numeric(value)
        if isinstance(value, Factor | Basis):
            return value
        raise FormulaError(
            f"{node} is a constant, but a value is needed for each row. "
            "Values that differ by row belong in a column of the data.",
            self.text,
            node.span,
        )

    def evaluate(self, node: Node, use: LevelUse = LevelUse.LABELS) -> Any:
        """Evaluate ``node``. If the result is a factor, ``use`` is the purpose of its levels."""
        match node:
            case Name():
                return self.resolve_name(node, use)
            case Constant():
                return node.value
            case Group():
                return self.evaluate(node.inner, use)
            case Unary():
                operand = self.evaluate(node.operand)
                operation = partial(apply_unary, node.operator, operand)
                return self.run_operation(node, operation, [operand])
            case Chain():
                use = infer_argument_use(node, node.first, use, self.env)
                value = self.evaluate(node.first, use)
                for operator, right in node.rest:
                    value = self.evaluate_binary(node, operator, value, self.evaluate(right, use))
                return value
        assert isinstance(node, Call)
        return self.evaluate_call(node, use)

    def resolve_name(self, node: Name, use: LevelUse) -> Any:
        """Resolve ``node`` as a column, a matrix, an ``env`` entry or a built-in constant."""
        if node.name in self.columns:
            column = sort_levels(self.columns[node.name])
            if not isinstance(column, Factor):
                return column
            if not (self.selection_mask is None or column.is_categorical or self.reads_unselected):
                column = column.align_levels(column.find_observed_levels(self.selection_mask))
            return StateAccessor(self, node.name, use).resolve_levels(column)
        if column_names := find_matrix_columns(node.name, self.columns):
            matrix = np.array([to_numeric(self.columns[name]) for name in column_names])
            return Basis.from_columns(matrix)
        if self.env.get(node.name) is OMITTED_VALUE:
            raise DataError(
                f"A saved or pickled model does not store the `env` value {node.name!r}. Pass "
                f"env={{{node.name!r}: ...}} to load, or to update along with the data."
            )
        if node.name in self.env:
            return self.env[node.name]
        if node.name in CONSTANTS:
            return CONSTANTS[node.name]
        raise make_unknown_name_error(node, self.text, list(self.columns), self.env)

    def evaluate_binary(self, node: Node, operator: str, left: Any, right: Any) -> Any:
        """Apply ``operator`` to the evaluated operands, matching their timezone and precision."""
        left, right = self.localize_operands(node, [left, right])
        if operator in COMPARISON_OPERATORS or operator == "%in%":
            if operator in COMPARISON_OPERATORS and (is_date(left) or is_date(right)):
                self.reject_numeric_literal(node, left, right)
            precision = self.get_precision(node)
            left = precision.snap_values(left, right)
            right = precision.snap_values(right, left)
        elif operator in ARITHMETIC_OPERATORS:
            convert = self.time_semantics.convert_operands
            left, right = self.run_operation(node, lambda: convert(left, right), None)
        return self.run_operation(node, lambda: apply_binary(operator, left, right), [left, right])

    def reject_numeric_literal(self, comparison: Node, *values: Any) -> None:
        """Raise if ``comparison`` compares a date with a numeric literal.

        As days since 1970, both ``2020`` and an unquoted ``2020-01-31`` are in 1975.
        """
        for side, value in zip(comparison.children, values, strict=True):
            is_literal = not any(isinstance(child, Name | Call) for child in side.walk())
            if is_literal and isinstance(value, float):
                reason = "A date is compared with a number. Write it in quotes, as '2024-01-31'."
                raise FormulaError(reason, self.text, side.span)

    def get_precision(self, node: Node) -> FloatPrecision:
        """Return the float precision of the columns that ``node`` references."""
        schema = self.transform_state.states.get(SCHEMA_KEY, ())
        return infer_precision(self.get_referenced_columns(node), schema)

    def get_referenced_columns(self, node: Node) -> dict[str, Column]:
        """Return the columns that ``node`` references, by name."""
        return {n.name: self.columns[n.name] for n in find_names(node) if n.name in self.columns}

    def localize_operands(self, node: Node, values: list[Any]) -> list[Any]:
        """Apply `localize_constant` to ``values`` if they include times and a column."""
        if not (has_temporal(values) and any(map(is_per_row, values))):
            return values
        columns = self.get_referenced_columns(node).values()
        return [localize_constant(value, columns) for value in values]

    def evaluate_call(self, node: Call, use: LevelUse) -> Any:
        """Evaluate a call of a user-defined or built-in function."""
        accessor = StateAccessor(self, str(node), use)
        if callable(udf := self.env.get(node.function)):
            return self.evaluate_udf(node, udf, accessor)
        builtin = find_builtin(node.function)
        if builtin is None:
            raise FormulaError(describe_unknown_function(node.function), self.text, node.span)
        name = node.unqualified_name
        if builtin is find_builtin("ifelse"):
            return self.evaluate_ifelse(node, builtin, accessor)
        if name in lags.SHIFT_FUNCTIONS:
            result = self.evaluate_shift(node, builtin, accessor)
        else:
            arguments = self.evaluate_arguments(node, use)
            values = [value for _, value in arguments]
            inputs = values if builtin.is_strict else None
            operation = partial(self.invoke_builtin, node, builtin, arguments, accessor)
            result = self.run_operation(node, operation, inputs)
        has_local_levels = name in _LABEL_PRESERVING_FUNCTIONS and isinstance(result, Factor)
        return accessor.resolve_levels(result) if has_local_levels else result

    def evaluate_arguments(self, node: Call, use: LevelUse, all_rows: bool = False) -> Arguments:
        """Evaluate the arguments of ``node``. ``all_rows`` keeps the levels of unselected rows."""
        previous, self.reads_unselected = self.reads_unselected, self.reads_unselected or all_rows
        try:
            if (keys := get_frozen_keys(self.transform_state.states, node)) is not None:
                return self.evaluate_shift_arguments(node, use, keys)
            return [
                (key, self.evaluate(child, infer_argument_use(node, child, use, self.env)))
                for key, child in get_call_arguments(node)
            ]
        finally:
            self.reads_unselected = previous

    def evaluate_shift_arguments(self, node: Call, use: LevelUse, keys: ShiftKeys) -> Arguments:
        """Evaluate a shift's arguments in their order, followed by the `keys` that it inherits."""
        explicit, arguments = match_key_arguments(node), []
        for key, child in node.arguments:
            if child is explicit.get("by"):
                parts = list(map(self.evaluate, split_combination(child)))
                value = self.run_operation(node, partial(combine_units, parts), None)
            else:
                value = self.evaluate(child, infer_argument_use(node, child, use, self.env))
            arguments.append((key, value))
        for name, inherited in keys._asdict().items():
            if inherited and name not in explicit:
                parts = [self.evaluate_shift_key(node, key) for key in inherited]
                value = self.run_operation(node, partial(combine_units, parts), None)
                arguments.append((name, value))
        return arguments

    def evaluate_shift_key(self, node: Call, key: ColumnKey) -> Any:
        """Evaluate the unit or time ``key`` of the lag, lead or difference ``node``."""
        if isinstance(key, str):
            return self.evaluate(parse_expression(key))
        columns: Mapping[Any, Column] = self.columns
        if key not in columns:
            raise DataError(
                f"{node} needs {key.option}=, which was given as values, so it is unknown for new "
                f"rows. Fit with {key.option}= a column's name."
            )
        return columns[key]

    def evaluate_udf(
        self, node: Call, function: Callable[..., Any], accessor: StateAccessor
    ) -> Any:
        """Call the user-defined ``function``. NaN results are missing, as a lag's first row is."""
        arguments = self.evaluate_arguments(node, accessor.use, all_rows=True)
        result = self.run_operation(node, lambda: call_udf(function, arguments, accessor), None)
        result = self.time_semantics.convert_result(result)
        if not isinstance(result, Factor):
            return result
        is_categorical = result.is_categorical or accessor.use is LevelUse.COLUMNS
        return accessor.resolve_levels(replace(result, is_categorical=is_categorical))

    def evaluate_shift(self, node: Call, builtin: Builtin, accessor: StateAccessor) -> Any:
        """Evaluate ``lag``, ``lead`` or ``diff``, shifting the undefined mask with the values."""
        outer_mask, self.undefined_mask = self.undefined_mask, None
        arguments = self.evaluate_arguments(node, accessor.use, all_rows=True)
        argument_mask, self.undefined_mask = self.undefined_mask, outer_mask
        operation = partial(self.invoke_builtin, node, builtin, arguments, accessor)
        result = self.run_operation(node, operation, None)
        if argument_mask is not None:
            keywords = builtin.bind_arguments(arguments, StateAccessor(self, str(node)))[1]
            keywords["x"] = np.where(get_missing_mask(keywords["x"]) & ~argument_mask, np.nan, 0.0)
            missing_mask = get_missing_mask(builtin.function(**keywords))
            self.mark_undefined(get_missing_mask(result) & ~missing_mask)
        return result

    def invoke_builtin(
        self, node: Call, builtin: Builtin, arguments: Arguments, accessor: StateAccessor
    ) -> Any:
        """Call ``builtin`` with evaluated ``arguments``, or its temporal overload if any.

        Time constants are localized first, and the ``x`` of ``cut`` is snapped to the breaks that
        it equals in a narrow dtype.
        """
        values = self.localize_operands(node, [value for _, value in arguments])
        arguments = [(key, value) for (key, _), value in zip(arguments, values, strict=True)]
        if builtin is find_builtin("cut"):
            keywords = builtin.bind_arguments(arguments, accessor)[1]
            keywords["x"] = self.get_precision(node).snap_values(keywords["x"], keywords["breaks"])
            arguments = [(key, value) for key, value in keywords.items() if key != "fit_state"]
        return self.time_semantics.call_builtin(node.function, builtin, arguments, accessor)

    def evaluate_ifelse(self, node: Call, ifelse: Builtin, accessor: StateAccessor) -> Any:
        """Evaluate ``ifelse``, ignoring undefined values in the unselected branch.

        For example, ``ifelse(x > 0, log(x), NA)`` is valid for negative ``x``.
        """
        outer_mask, arguments, masks = self.undefined_mask, [], []
        for key, child in node.arguments:
            self.undefined_mask = None
            arguments.append((key, self.evaluate(child)))
            child_mask = self.undefined_mask
            masks.append((key, False if child_mask is None else make_logical(child_mask)))
        self.undefined_mask = outer_mask
        operation = partial(self.invoke_builtin, node, ifelse, arguments, accessor)
        result = self.run_operation(node, operation, None)
        if any(mask is not False for _, mask in masks):
            values = ifelse.bind_arguments(arguments, accessor)[1]
            mask = ifelse.bind_arguments(masks, accessor)[1]
            branch_mask = ifelse.function(values["test"], mask["yes"], mask["no"])
            self.mark_undefined((to_numeric(branch_mask) == 1) | (to_numeric(mask["test"]) == 1))
        if not isinstance(result, Factor) or result.is_logical:
            return result
        if accessor.use is LevelUse.NUMBERS:
            return replace(result, is_categorical=False)  # as in R, the result is a string column
        branches = ifelse.bind_arguments(arguments, accessor)[1]
        has_local_levels = is_per_row(branches["yes"]) or is_per_row(branches["no"])
        return accessor.resolve_levels(result) if has_local_levels else result

    def run_operation(
        self, node: Node, operation: Callable[[], Any], inputs: list[Any] | None
    ) -> Any:
        """Run ``operation``, and attribute its errors to ``node``.

        A NaN result is marked undefined unless one of ``inputs`` is missing in that row.
        ``inputs=None`` disables the marking.
        """
        try:
            with np.errstate(all="ignore"):
                result = operation()
        except FormulaError as error:
            if error.span is not None:
                raise
            raise FormulaError(error.reason, self.text, node.span) from error.__cause__
        except DataError as error:
            raise DataError(f"In {node}: {error}") from error.__cause__
        if inputs is not None:
            self.detect_undefined(node, result, inputs)
        return result

    def detect_undefined(self, node: Node, result: Any, inputs: list[Any]) -> None:
        """Mark the rows where ``result`` is NaN but none of ``inputs`` is missing."""
        values = result.columns if isinstance(result, Basis) else result
        if not isinstance(values, np.ndarray | float) or is_finite(np.asarray(values)):
            return
        if any(isinstance(value, float) and math.isnan(value) for value in inputs):
            return
        if isinstance(result, float):
            if math.isnan(result):
                raise FormulaError(f"{node} is undefined.", self.text, node.span)
            return
        mask = get_missing_mask(result)
        for value in filter(is_per_row, inputs):
            mask &= ~get_missing_mask(value)
        self.mark_undefined(mask)

    def mark_undefined(self, mask: BoolArray) -> None:
        """Add the rows in ``mask`` to ``undefined_mask``."""
        if np.any(mask):
            previous = self.undefined_mask
            self.undefined_mask = mask if previous is None else previous | mask
