"""Evaluation of expressions in the coefficients, such as ``x = 2*g[T.b]``, with gradients.

A coefficient name can be any string, so names are matched first, longest first, and masked by
placeholders of the same length. The masked string is arithmetic that the formula parser accepts,
and its offsets equal those in the user's string.
"""

import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from olsformula.array_types import FloatArray
from olsformula.exceptions import FormulaError, format_list, suggest_name
from olsformula.formula.parser import parse_expression
from olsformula.formula.syntax import Call, Chain, Constant, Group, Name, Node, Unary

_NUMBER_PATTERN = r"(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_BACKTICK_PATTERN = r"`(?:[^`\\]|\\.)*`"
_ARITHMETIC_OPERATORS = ("+", "-", "*", "/", "^", "**")
# Each function, and its derivative.
_DIFFERENTIABLE_FUNCTIONS: dict[str, tuple[Callable[[float], float], Callable[[float], float]]] = {
    "exp": (np.exp, np.exp),
    "expm1": (np.expm1, np.exp),
    "log": (np.log, np.reciprocal),
    "log1p": (np.log1p, lambda x: 1 / (1 + x)),
    "log2": (np.log2, lambda x: 1 / (x * math.log(2))),
    "log10": (np.log10, lambda x: 1 / (x * math.log(10))),
    "sqrt": (np.sqrt, lambda x: 0.5 / np.sqrt(x)),
    "abs": (np.abs, lambda x: x / np.abs(x)),
    "sin": (np.sin, np.cos),
    "cos": (np.cos, lambda x: -np.sin(x)),
    "tan": (np.tan, lambda x: 1 / np.cos(x) ** 2),
    "atan": (np.arctan, lambda x: 1 / (1 + x * x)),
    "tanh": (np.tanh, lambda x: 1 / np.cosh(x) ** 2),
    "plogis": (expit, lambda x: expit(x) * expit(-x)),
    "qlogis": (logit, lambda x: 1 / (x * (1 - x))),
}


class DualNumber(NamedTuple):
    """The value, gradient and polynomial degree of an expression at given coefficients."""

    value: float
    gradient: FloatArray
    degree: float  # 0 for a constant, 1 if linear, and more otherwise


def evaluate_expressions(
    text: str, names: Sequence[str], coefficients: FloatArray
) -> Iterator[tuple[str, DualNumber]]:
    """Yield the source and value of each comma-separated expression in ``text``.

    ``a = b`` is evaluated as ``a - b``. For ``coefficients`` of shape (column_count, k), each value
    has shape (k,), and the gradients are empty.
    """
    evaluator = _ExpressionEvaluator(unicodedata.normalize("NFC", text), names, coefficients)
    for start, stop in evaluator.split_spans(",", 0, len(evaluator.text)):
        sides = evaluator.split_spans("==?", start, stop)
        if len(sides) == 1:
            yield evaluator.text[start:stop].strip(), evaluator.evaluate_span(start, stop)
        for left, right in pairwise(sides):
            difference = _apply_operator(
                "-", evaluator.evaluate_span(*left), evaluator.evaluate_span(*right)
            )
            yield evaluator.text[left[0] : right[1]].strip(), difference


def extract_whole_terms(
    text: str, names: Sequence[str], terms: Mapping[str, range]
) -> tuple[list[int], list[str]]:
    """Return the columns of the terms listed in ``text``, and its other expressions."""
    evaluator = _ExpressionEvaluator(unicodedata.normalize("NFC", text), names, np.empty(0))
    columns_by_variables = {_split_term_label(label): columns for label, columns in terms.items()}
    columns: list[int] = []
    other_expressions = []
    for start, stop in evaluator.split_spans(",", 0, len(evaluator.text)):
        expression = evaluator.text[start:stop].strip()
        if expression not in names and _split_term_label(expression) in columns_by_variables:
            columns += columns_by_variables[_split_term_label(expression)]
        else:
            other_expressions.append(expression)
    return columns, other_expressions if columns else [text]


def _split_term_label(term: str) -> frozenset[str]:
    """Return the variables of the label ``term``, ignoring order, spaces and backticks."""
    return frozenset(_remove_whitespace(term).replace("`", "").split(":"))


class _ExpressionEvaluator:
    """A forward-mode differentiating evaluator of expressions in named coefficients."""

    def __init__(self, text: str, names: Sequence[str], coefficients: FloatArray) -> None:
        self.text = text
        self.names = names
        self.coefficients = coefficients
        self.gradient_shape = (len(names),) if coefficients.ndim == 1 else (len(names), 0, 1)
        self.column_by_offset: dict[int, int] = {}  # keyed by the start of the name
        self.masked_text = self._mask_names()
        if inequality := re.search("[<>]=?|!=", self.masked_text):
            raise self._make_error("Tests are two-sided: write '='.", inequality.span())

    def _mask_names(self) -> str:
        """Return the text with names replaced by underscores, and record their offsets."""
        compact_text = _remove_whitespace(self.text)
        name_indices = [
            k for k, name in enumerate(self.names) if _remove_whitespace(name) in compact_text
        ]
        name_indices = [k for k in name_indices if not re.fullmatch(_NUMBER_PATTERN, self.names[k])]
        # Of names that differ in spacing alone, the one spelled as in the text comes first.
        name_indices.sort(
            key=lambda k: (-len(_remove_whitespace(self.names[k])), self.names[k] not in self.text)
        )
        patterns = [f"({_build_name_pattern(self.names[k])})" for k in name_indices]

        def mask_match(match: re.Match[str]) -> str:
            if match.lastindex is None:
                return "`" + "_" * (len(match[0]) - 2) + "`"
            self.column_by_offset[match.start()] = name_indices[match.lastindex - 1]
            return "_" * len(match[0])

        return re.sub("|".join([*patterns, _BACKTICK_PATTERN]), mask_match, self.text)

    def split_spans(self, separator: str, start: int, stop: int) -> list[tuple[int, int]]:
        """Split the span from ``start`` to ``stop`` at each ``separator`` outside brackets."""
        spans, depth = [], 0
        for match in re.compile(rf"[()\[\]]|{separator}").finditer(self.masked_text, start, stop):
            if match[0] in "()[]":
                depth += 1 if match[0] in "([" else -1
            elif depth == 0:
                spans.append((start, match.start()))
                start = match.end()
        return [*spans, (start, stop)]

    def evaluate_span(self, start: int, stop: int) -> DualNumber:
        """Parse and evaluate the text from ``start`` to ``stop``."""
        try:
            node = parse_expression(" " * start + self.masked_text[start:stop])
        except FormulaError as error:
            reason = error.reason.partition(" A column name")[0]
            raise self._make_error(
                f"{reason} {self._format_hint(self.text[start:stop])}", error.span
            ) from None
        return self._evaluate_node(node)

    def make_constant(self, value: float) -> DualNumber:
        """Return ``value`` as a dual number with a zero gradient."""
        return DualNumber(np.float64(value), np.zeros(self.gradient_shape), 0)

    def _evaluate_node(self, node: Node) -> DualNumber:
        """Evaluate the value and gradient of ``node`` recursively."""
        match node:
            case Constant(value=float(value)):
                return self.make_constant(value)
            case Name():
                return self._evaluate_name(node)
            case Group(inner=inner):
                return self._evaluate_node(inner)
            case Unary(operator="+" | "-" as sign, operand=operand):
                return _apply_operator(sign, self.make_constant(0.0), self._evaluate_node(operand))
            case Chain(first=first, rest=rest) if all(
                op in _ARITHMETIC_OPERATORS for op, _ in rest
            ):
                result = self._evaluate_node(first)
                for operator, operand in rest:
                    result = _apply_operator(operator, result, self._evaluate_node(operand))
                return result
            case Call(function=name, arguments=[(None, argument)]) if (
                _strip_numpy_prefix(name) in _DIFFERENTIABLE_FUNCTIONS
            ):
                return _apply_function(_strip_numpy_prefix(name), self._evaluate_node(argument))
        raise self._make_unknown_name_error(
            node, f" The functions are {', '.join(_DIFFERENTIABLE_FUNCTIONS)}."
        )

    def _evaluate_name(self, node: Name) -> DualNumber:
        """Evaluate ``node`` as a coefficient name or ``pi``; raise if it is neither."""
        source_text = self.text[slice(*node.span)]
        if node.span[0] in self.column_by_offset:
            column = self.column_by_offset[node.span[0]]
        elif (
            source_text[0] == "`"
            and (name := re.sub(r"\\(.)", r"\1", source_text[1:-1])) in self.names
        ):
            column = self.names.index(name)
        elif source_text == "pi":
            return self.make_constant(math.pi)
        else:
            raise self._make_unknown_name_error(node)
        gradient = np.zeros(self.gradient_shape)
        gradient[column] = 1.0
        return DualNumber(self.coefficients[column], gradient, 1)

    def _make_unknown_name_error(self, node: Node, call_hint: str = "") -> FormulaError:
        """Build the error for a ``node`` that is not a coefficient, with a suggestion."""
        source_text = self.text[slice(*node.span)]
        hint = self._format_hint(source_text) + call_hint * isinstance(node, Call)
        return self._make_error(f"{source_text!r} is not a coefficient. {hint}", node.span)

    def _format_hint(self, source_text: str) -> str:
        """List the coefficients, and suggest the closest match to ``source_text``."""
        name_suggestion = suggest_name(source_text.strip(), self.names)
        return f"The coefficients are {format_list(self.names)}.{name_suggestion}"

    def _make_error(self, reason: str, span: tuple[int, int] | None) -> FormulaError:
        """Build a FormulaError that underlines ``span`` in the expression."""
        return FormulaError(reason, self.text, span)


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())


def _build_name_pattern(name: str) -> str:
    """Build a regex that matches the whole ``name``, with any spacing between its tokens."""
    tokens = map(re.escape, re.findall(r"[\w.]+|\S", name))
    return r"(?<![\w.])" + r"\s*".join(tokens) + r"(?![\w.(\[])"


def _strip_numpy_prefix(function: str) -> str:
    return function.removeprefix("np.")


def _apply_operator(operator: str, a: DualNumber, b: DualNumber) -> DualNumber:
    """Apply the binary ``operator`` to ``a`` and ``b``, propagating gradients."""
    match operator:
        case "+":
            return _apply_chain_rule(a.value + b.value, max(a.degree, b.degree), (1.0, a), (1.0, b))
        case "-":
            return _apply_chain_rule(
                a.value - b.value, max(a.degree, b.degree), (1.0, a), (-1.0, b)
            )
        case "*":
            return _apply_chain_rule(
                a.value * b.value, a.degree + b.degree, (b.value, a), (a.value, b)
            )
        case "/":
            ratio, degree = a.value / b.value, math.inf if b.degree else a.degree
            return _apply_chain_rule(ratio, degree, (1 / b.value, a), (-ratio / b.value, b))
    power, degree = a.value**b.value, math.inf if a.degree or b.degree else 0
    base_derivative = b.value * a.value ** (b.value - 1)
    return _apply_chain_rule(power, degree, (base_derivative, a), (power * np.log(a.value), b))


def _apply_function(name: str, a: DualNumber) -> DualNumber:
    """Apply the function ``name`` to ``a``, propagating its gradient."""
    function, derivative = _DIFFERENTIABLE_FUNCTIONS[name]
    return _apply_chain_rule(
        function(a.value), math.inf if a.degree else 0, (derivative(a.value), a)
    )


def _apply_chain_rule(
    value: float, degree: float, *partials: tuple[float, DualNumber]
) -> DualNumber:
    """Combine ``partials`` by the chain rule, skipping constants, whose slope may be NaN."""
    zero = np.zeros_like(partials[0][1].gradient)
    gradient = sum(
        (slope * operand.gradient for slope, operand in partials if operand.degree), zero
    )
    return DualNumber(value, gradient, degree)
