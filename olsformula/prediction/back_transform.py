"""Back-transformation from a transformed response, such as ``log(y)``, to the data scale."""

import math
import operator
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from olsformula.array_types import FloatArray
from olsformula.data.columns import to_numeric
from olsformula.design.model_frame import ModelFrame
from olsformula.estimation.result import FitResult
from olsformula.exceptions import OlsFormulaError
from olsformula.formula.syntax import Call, Chain, Group, Node, Unary
from olsformula.transforms.interpreter import Interpreter, find_names
from olsformula.transforms.registry import normalize_function_name
from olsformula.transforms.state import TransformState
from olsformula.validation import check_choice


class StepKind(Enum):
    """The type of operation that an `InverseStep` inverts."""

    SHIFT = auto()
    SCALE = auto()
    LOG = auto()
    LOG1P = auto()
    LOGIT = auto()
    RECIPROCAL = auto()
    EVEN_POWER = auto()
    OTHER = auto()


class InverseStep(NamedTuple):
    """The inverse of one step of a transformation, and the derivative of that inverse."""

    kind: StepKind
    invert: Callable[[FloatArray], FloatArray]
    derivative: Callable[[FloatArray], FloatArray | float]


def _invert_shift(amount: float) -> InverseStep:
    """Build the step that subtracts ``amount``."""
    return InverseStep(StepKind.SHIFT, lambda v: v - amount, lambda v: 1.0)


def _invert_scale(factor: float) -> InverseStep:
    """Build the step that divides by ``factor``."""
    return InverseStep(StepKind.SCALE, lambda v: v / factor, lambda v: 1 / factor)


def _invert_power(power: float) -> InverseStep:
    """Invert ``y ** power``. Odd powers keep the sign; others clip negative input to 0."""
    kinds = {1.0: StepKind.SCALE, -1.0: StepKind.RECIPROCAL}
    kind = kinds.get(power, StepKind.OTHER if power % 2 else StepKind.EVEN_POWER)

    def raise_to_power(v: FloatArray, exponent: float) -> FloatArray:
        return (np.abs(v) if power % 2 == 1 else np.maximum(v, 0.0)) ** exponent

    return InverseStep(
        kind,
        lambda v: raise_to_power(v, 1 / power) * (np.copysign(1, v) if power % 2 == 1 else 1),
        lambda v: raise_to_power(v, 1 / power - 1) / power,
    )


_INVERSE_LOG = InverseStep(StepKind.LOG, np.exp, np.exp)
_INVERSE_STEPS: dict[str, list[InverseStep]] = {
    "I": [],
    "log": [_INVERSE_LOG],
    "log2": [_invert_scale(1 / math.log(2)), _INVERSE_LOG],
    "log10": [_invert_scale(1 / math.log(10)), _INVERSE_LOG],
    "log1p": [InverseStep(StepKind.LOG1P, np.expm1, np.exp)],
    "sqrt": [_invert_power(0.5)],
    "cbrt": [InverseStep(StepKind.OTHER, lambda v: v**3, lambda v: 3 * v * v)],
    "qlogis": [
        InverseStep(StepKind.LOGIT, special.expit, lambda v: special.expit(v) * special.expit(-v))
    ],
    "asin": [InverseStep(StepKind.OTHER, lambda v: np.sin(v.clip(-np.pi / 2, np.pi / 2)), np.cos)],
    "asinh": [InverseStep(StepKind.OTHER, np.sinh, np.cosh)],
}
_MEAN_NAMES = {
    (StepKind.LOG,): "Geometric mean",
    (StepKind.RECIPROCAL,): "Harmonic mean",
    (): "Mean",
}


class BackTransform(NamedTuple):
    """The sequence of inverse steps that maps fitted values to the response scale."""

    steps: list[InverseStep]  # the outermost first
    response_label: str  # the expression before transformation

    @property
    def _kinds(self) -> tuple[StepKind, ...]:
        """The kinds of the steps, omitting the scale steps."""
        return tuple(step.kind for step in self.steps if step.kind is not StepKind.SCALE)

    @property
    def mean_name(self) -> str:
        """The name of a back-transformed mean, such as "Geometric mean"."""
        return _MEAN_NAMES.get(self._kinds, "Back-transformed mean")

    @property
    def ratio_transform(self) -> BackTransform | None:
        """The transform from differences to response or odds ratios, or None if there is none."""
        if self._kinds not in ((StepKind.LOG,), (StepKind.LOGIT,)):
            return None
        outer_steps = self.steps[: [step.kind for step in self.steps].index(self._kinds[0])]
        response_label = "the odds of " * (StepKind.LOGIT in self._kinds) + self.response_label
        return BackTransform([*outer_steps, _INVERSE_LOG], response_label)

    @property
    def exponential_rate(self) -> float | None:
        """The k for which the transform is ``a + b * exp(k * value)``, or None if there is none."""
        kinds = [kind for kind in self._kinds if kind is not StepKind.SHIFT]
        if kinds not in ([StepKind.LOG], [StepKind.LOG1P]):
            return None
        log_index = [step.kind for step in self.steps].index(kinds[0])
        outer_transform = self._replace(steps=self.steps[:log_index])
        return float(outer_transform.transform_values(np.zeros(1))[1][0])

    def transform_values(self, values: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return `values` on the response scale, and the derivatives of the transform."""
        derivatives = np.ones(np.shape(values))
        with np.errstate(all="ignore"):
            for step in self.steps:
                values, derivatives = step.invert(values), derivatives * step.derivative(values)
        return values, derivatives

    def transform_interval(
        self, estimate: FloatArray, lower: FloatArray, upper: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Transform `lower` and `upper`. A bound past a pole, as of ``1 / y``, is infinite."""
        with np.errstate(all="ignore"):
            for step in self.steps:
                is_decreasing = step.derivative(estimate) < 0
                estimate, lower, upper = map(step.invert, (estimate, lower, upper))
                lower, upper = (
                    np.where(is_decreasing, upper, lower),
                    np.where(is_decreasing, lower, upper),
                )
                lower[lower > estimate], upper[upper < estimate] = -np.inf, np.inf
        return lower, upper

    def transform_table(self, table: pd.DataFrame) -> pd.DataFrame:
        """Transform `table`, with delta-method standard errors. The tests are unchanged."""
        estimate, lower, upper = table[["estimate", "lower", "upper"]].to_numpy().T
        values, derivatives = self.transform_values(estimate)
        lower, upper = self.transform_interval(estimate, lower, upper)
        se = table["se"] * np.abs(derivatives)
        return table.assign(estimate=values, se=se, lower=lower, upper=upper)


def build_back_transform(fit: FitResult, type: object) -> BackTransform | None:
    """Build the inverse of the response transformation, or None if `type` needs none."""
    check_choice("type", type, ("link", "response"))
    return invert_response(fit, "type='response'") if type == "response" else None


def invert_response(fit: FitResult, argument: str) -> BackTransform | None:
    """Invert the response's transformation, if any. `argument` names the request in errors."""
    node, steps = fit.design.formula.response, []
    assert node is not None
    while inversion := _invert_outer_operation(fit, node):
        node = inversion[0]
        steps += inversion[1]
        if any(step.kind is StepKind.EVEN_POWER for step in inversion[1]):
            _reject_negative_base(fit, node, argument)
    if isinstance(node, Call):
        raise OlsFormulaError(
            f"{argument} cannot undo {node}. It undoes arithmetic with constants, powers, and "
            f"{', '.join(list(_INVERSE_STEPS)[1:])}."
        )
    return BackTransform(steps, str(node)) if steps else None


def _reject_negative_base(fit: FitResult, base: Node, argument: str) -> None:
    """Raise if `base` has negative values, whose sign an even power discards."""
    if fit.reduce_rows(partial(_has_negative_values, base), operator.or_, "Undoing an even power"):
        raise OlsFormulaError(
            f"{argument} cannot undo an even power of {base}, which has negative values: "
            "the power has lost their sign."
        )


def _has_negative_values(node: Node, fit: FitResult, frame: ModelFrame) -> bool:
    """Return whether ``node`` is negative in any used row of ``frame``."""
    data, transform_state = frame.data, TransformState(dict(fit.design.states))
    interpreter = Interpreter(str(node), data.columns, data.index, fit.spec.env, transform_state)
    return bool((frame.take_used_rows(to_numeric(interpreter.evaluate_variable(node))) < 0).any())


def _invert_outer_operation(fit: FitResult, node: Node) -> tuple[Node, list[InverseStep]] | None:
    """Return the operand of the outermost operation of `node`, and the inverse steps.

    Return None if that operation cannot be inverted.
    """
    evaluate_constant = partial(_evaluate_constant, fit)
    match node:
        case Group():
            return node.inner, []
        case Unary(operator="-"):
            return node.operand, [_invert_scale(-1.0)]
        case Call(function=name) if callable(fit.spec.env.get(name)):
            return None
        case Call(function="log", arguments=[(None, inner), (_, base)]) if (
            value := evaluate_constant(base)
        ):
            return inner, [_invert_scale(1 / math.log(value)), _INVERSE_LOG]
        case Call(function=name, arguments=[(_, inner)]) if (
            _normalize_function_name(name) in _INVERSE_STEPS
        ):
            return inner, _INVERSE_STEPS[_normalize_function_name(name)]
        case Chain(first=first, rest=[*preceding, (operator, last)]):
            left = Chain(node.span, first, tuple(preceding)) if preceding else first
            if (value := evaluate_constant(last)) is not None:
                steps = list(_invert_right_constant(operator, value))
                return (left, steps) if steps else None
            if (value := evaluate_constant(left)) is not None:
                steps = list(_invert_left_constant(value, operator))
                return (last, steps) if steps else None
    return None


def _invert_right_constant(operator: str, value: float) -> Iterator[InverseStep]:
    """Yield the inverse steps of ``y <operator> value``."""
    if operator in ("+", "-"):
        yield _invert_shift(value if operator == "+" else -value)
    elif operator in ("*", "/") and value:
        yield _invert_scale(value if operator == "*" else 1 / value)
    elif operator in ("^", "**") and value:
        yield _invert_power(value)


def _invert_left_constant(value: float, operator: str) -> Iterator[InverseStep]:
    """Yield the inverse steps of ``value <operator> y``."""
    if operator in ("+", "-"):
        yield from (_invert_shift(value), _invert_scale(1.0 if operator == "+" else -1.0))
    elif operator in ("*", "/") and value:
        yield from (_invert_scale(value), _invert_power(1.0 if operator == "*" else -1.0))


def _normalize_function_name(function: str) -> str:
    """Normalize ``function`` to its R spelling, without the ``np.`` prefix."""
    return normalize_function_name(function).removeprefix("np.").replace("arcsin", "asin")


def _evaluate_constant(fit: FitResult, node: Node) -> Any:
    """Evaluate `node` to a float, or return None if it is not a numeric constant."""
    if any(name.name in fit.spec.columns for name in find_names(node)):
        return None
    text, transform_state = fit.design.formula.text, TransformState(dict(fit.design.states))
    value = Interpreter(text, {}, pd.RangeIndex(0), fit.spec.env, transform_state).evaluate(node)
    return value if isinstance(value, float) else None
