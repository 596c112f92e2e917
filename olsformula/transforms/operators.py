"""R's unary and binary operators in expressions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from olsformula.array_types import FloatArray
from olsformula.data.columns import (
    Factor,
    format_level,
    get_level_sort_key,
    get_missing_mask,
    is_per_row,
    is_string_like,
    make_logical,
    normalize_level,
    to_factor,
    to_numeric,
)
from olsformula.data.readers import MAX_EXACT_INTEGER
from olsformula.data.temporal import is_duration, is_temporal_string
from olsformula.data.validation import check_string_ordering
from olsformula.exceptions import DataError, FormulaError, format_list
from olsformula.transforms.registry import apply_elementwise, builtin, to_constants, to_integer
from olsformula.transforms.temporal import (
    apply_temporal,
    apply_time_arithmetic,
    coerce_temporal,
    compare_times,
    has_temporal,
    to_common_dtype,
)

_MAX_RANGE_STEPS = 1_000_000


def _compute_power(base: FloatArray, exponent: FloatArray) -> Any:
    """Compute ``base ** exponent``, propagating NaN from either operand."""
    if not exponent.ndim and exponent == 2:
        return base * base
    # float_power calls C's pow. The vectorized np.power can be 1 ulp off an exact result.
    return np.where(np.isnan(base) | np.isnan(exponent), np.nan, np.float_power(base, exponent))


ARITHMETIC_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    **dict.fromkeys(["^", "**"], _compute_power),
    **dict.fromkeys(["%%", "%"], np.mod),
    **dict.fromkeys(["%/%", "//"], np.floor_divide),
}
_UNARY_OPERATORS = {"-": np.negative, "+": np.positive, "!": np.logical_not, "~": np.logical_not}
COMPARISON_OPERATORS: dict[str, np.ufunc] = {
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}


def apply_unary(operator: str, value: Any) -> Any:
    """Apply ``operator`` to ``value``, keeping durations and large integers exact."""
    if operator == "-" and type(value) is int:
        return -value
    is_signed_duration = operator in ("-", "+") and is_duration(value)
    apply = apply_temporal if is_signed_duration else apply_elementwise
    return apply(_UNARY_OPERATORS[operator], value)


def apply_binary(operator: str, left: Any, right: Any) -> Any:
    """Apply ``operator`` to ``left`` and ``right``, dispatching on their types."""
    if has_temporal([left, right]) and (
        operator in ARITHMETIC_OPERATORS or operator in COMPARISON_OPERATORS
    ):
        if operator in ARITHMETIC_OPERATORS:
            result = apply_time_arithmetic(operator, left, right)
        else:
            result = compare_times(COMPARISON_OPERATORS[operator], left, right)
        if result is not NotImplemented:
            return result
        left, right = coerce_temporal([left, right])
    is_divisor = isinstance(right, float) and 0 < right < MAX_EXACT_INTEGER and right.is_integer()
    if operator in ("%%", "%") and is_divisor and is_per_row(left) and _has_large_integers(left):
        return (left % int(right)).astype(float)
    if operator in ARITHMETIC_OPERATORS:
        return apply_elementwise(ARITHMETIC_OPERATORS[operator], left, right)
    if operator in COMPARISON_OPERATORS:
        return _compare_values(COMPARISON_OPERATORS[operator], left, right)
    if operator == "%in%":
        return _is_in(left, to_constants(right, "%in% (right operand)", allow_times=True))
    if operator == ":":
        return _make_range(*(to_numeric(end) if is_duration(end) else end for end in (left, right)))
    return _apply_logical(operator in ("&", "&&", "and"), left, right)


def _has_large_integers(value: Any) -> bool:
    """Return whether ``value`` has integers inexact in float64, to be compared as labels."""
    if isinstance(value, tuple):
        return any(map(_has_large_integers, value))
    if not isinstance(value, np.ndarray):
        return type(value) is int and abs(value) >= MAX_EXACT_INTEGER
    if value.dtype.kind in "iu":
        return max(-int(value.min(initial=0)), int(value.max(initial=0))) >= MAX_EXACT_INTEGER
    return bool(value.dtype == object)


def _apply_logical(is_and: bool, left: Any, right: Any) -> Any:
    """Apply AND if ``is_and``, otherwise OR, in three-valued logic with missing as 0.5."""

    def combine_operands(*operands: FloatArray) -> Any:
        a, b = (np.where(np.isnan(operand), 0.5, operand != 0) for operand in operands)
        return np.minimum(a, b) if is_and else np.maximum(a, b)

    result = apply_elementwise(combine_operands, left, right)
    return make_logical(result == 1, result == 0.5) if is_per_row(result) else result == 1


def _make_range(start: Any, stop: Any) -> tuple[float, ...]:
    """Evaluate ``start:stop`` for numeric constants."""
    if not (isinstance(start, float) and isinstance(stop, float)):
        raise FormulaError("In an expression ':' makes a range, as in 1:3. See interaction(a, b).")
    return make_sequence(start, stop)


@builtin("seq")
def make_sequence(from_: Any, to: Any, by: Any = None, length_out: Any = None) -> tuple[float, ...]:
    """Implement R's ``seq`` from ``from_`` to ``to``, with step ``by`` or ``length_out``."""
    if not all(isinstance(end, float) and math.isfinite(end) for end in (from_, to)):
        raise FormulaError("A range needs a finite number at each end, `from` and `to`.")
    if length_out is not None:
        if by is not None:
            raise FormulaError(f"Pass either `by` or `length.out`; got {by!r} and {length_out!r}.")
        return tuple(np.linspace(from_, to, to_integer(length_out, "length.out", 1)).tolist())
    step = math.copysign(1, to - from_) if by is None else by
    if not (isinstance(step, float) and step and 0 <= (to - from_) / step <= _MAX_RANGE_STEPS):
        raise FormulaError(
            f"A range must reach its end within {_MAX_RANGE_STEPS:,} steps; "
            f"got from={from_:g}, to={to:g}, by={step!r}."
        )
    values = from_ + step * np.arange(math.floor((to - from_) / step + 1e-10) + 1)
    return tuple(values.clip(min(from_, to), max(from_, to)).tolist())


def _compare_values(ufunc: np.ufunc, left: Any, right: Any) -> Any:
    """Apply the comparison ``ufunc``. Strings and large integers are compared by label."""
    is_ordering = ufunc not in (np.equal, np.not_equal)
    are_ids = not is_ordering and _has_large_integers((left, right))
    if not (is_string_like(left) or is_string_like(right) or are_ids):
        return apply_elementwise(ufunc, left, right)
    _reject_temporal_string(left, right)
    _reject_temporal_string(right, left)
    operands = [_to_comparison_factor(left, right), _to_comparison_factor(right, left)]
    ranks = _rank_labels(operands, is_ordering)
    a, b = (operand.map_levels([ranks[name] for name in operand.labels]) for operand in operands)
    return apply_elementwise(ufunc, a, b)


def _reject_temporal_string(values: Any, text: Any) -> None:
    """Raise if the numeric column ``values`` is compared with a date or duration string."""
    is_numeric = isinstance(values, np.ndarray) and not get_missing_mask(values).all()
    if is_numeric and isinstance(text, str) and is_temporal_string(text):
        raise FormulaError(
            f"Numbers are compared with the time {text!r}. Products and most functions of times "
            "are numbers of days: compare them with a number, or compare the times themselves."
        )


def _to_comparison_factor(value: Any, other: Any) -> Factor:
    """Convert an operand of a label comparison to a factor. A constant has one level."""
    if is_per_row(value):
        return to_factor(value)
    if len(levels := to_constants(value, "comparison operand")) != 1:
        raise FormulaError("To test for one of several values, use %in%.")
    level = normalize_level(levels[0], other.labels if isinstance(other, Factor) else ())
    return Factor(np.zeros((), dtype=np.intp), (level,), is_categorical=False)


def _is_string_factor(factor: Factor) -> bool:
    """Return whether ``factor`` is a non-categorical string column or constant."""
    return not factor.is_categorical and all(isinstance(level, str) for level in factor.levels[:1])


def _rank_labels(operands: list[Factor], is_ordering: bool) -> dict[str, float]:
    """Map each label in ``operands`` to a rank, so that labels can be compared numerically."""
    level_set = {level for operand in operands for level in operand.levels}
    levels = sorted(level_set, key=get_level_sort_key)
    if is_ordering:
        ordering = next((operand.levels for operand in operands if operand.is_ordered), None)
        if ordering is None and not all(map(_is_string_factor, operands)):
            raise DataError(
                f"These values have no order in common: {format_list(levels)}. "
                "Convert them to numbers, or use ordered(g, levels = ...)."
            )
        if ordering is None:
            check_string_ordering(list(map(format_level, levels)))
        else:
            if unknown := sorted(set(map(format_level, levels)) - set(map(format_level, ordering))):
                raise DataError(
                    f"{format_list(unknown)} is not among the levels {format_list(ordering)}."
                )
            levels = list(ordering)
    return {format_level(level): float(rank) for rank, level in enumerate(levels)}


def _is_in(value: Any, choices: tuple[Any, ...]) -> Any:
    """Evaluate ``value %in% choices``. Missing rows stay missing."""
    if not is_per_row(value):
        return format_level(value) in map(format_level, choices)
    value, choices = coerce_temporal([value, choices])
    if has_temporal([value]) and (times := to_common_dtype([value, choices])) is not None:
        is_member = np.isin(times[0].view(np.int64), times[1].view(np.int64))
    elif is_string_like(value) or any(map(is_string_like, choices)) or _has_large_integers(choices):
        factor = to_factor(value)
        labels = set(factor.labels)
        choice_labels = {format_level(normalize_level(choice, labels)) for choice in choices}
        is_member = factor.map_levels([name in choice_labels for name in factor.labels], False)
    else:
        is_member = np.isin(to_numeric(value), to_numeric(choices))
    return make_logical(is_member, get_missing_mask(value))
