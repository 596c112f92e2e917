"""Exact derivatives of the built-in functions and operators.

A rule has the signature of its function, with a `Dual` for each argument, and returns the
derivative of the result. Fitted transform state, such as a mean or knots, is treated as constant.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from olsformula.data.columns import Basis, to_numeric
from olsformula.transforms import lags, statistics
from olsformula.transforms.bases import (
    SPLINE_BUILDERS,
    SplineEvaluator,
    compute_poly_slopes,
    parse_poly_arguments,
)
from olsformula.transforms.registry import find_builtin, normalize_function_name, to_column
from olsformula.transforms.state import StateFitter

# A function from the dual-number arguments of a call to the derivative of its result.
type DerivativeRule = Callable[..., Any]
_PROBE_MAGNITUDE = 2.0**200  # large enough that subtracting the data's center has no effect


class Dual(NamedTuple):
    """A value and its derivative with respect to one column (None if independent of it)."""

    value: Any
    slope: Any = None  # a scalar, shape (row_count,), or the shape of `Basis.columns`

    @property
    def numeric_value(self) -> Any:
        """The value as a float array."""
        return np.asarray(to_numeric(self.value))

    @property
    def slope_or_zero(self) -> Any:
        """The derivative, or 0 if the value is constant."""
        return 0.0 if self.slope is None else self.slope


def differentiate_constant(*arguments: Any, **options: Any) -> None:
    """Return None, the derivative of a constant or piecewise constant function."""


def _make_chain_rule(*partials: Callable[..., Any]) -> DerivativeRule:
    """Build a rule that applies the chain rule with ``partials``, one per argument."""

    def differentiate(*arguments: Dual) -> Any:
        values = [argument.numeric_value for argument in arguments]
        pairs = zip(partials, arguments, strict=True)
        return sum(f(*values) * dual.slope for f, dual in pairs if dual.slope is not None)

    return differentiate


def _make_unary_rule(derivative: Callable[[Any], Any]) -> DerivativeRule:
    """Build the rule for a function of one argument from its ``derivative``."""
    return lambda x: derivative(x.numeric_value) * x.slope


def _compute_normal_density(x: Any) -> Any:
    """Compute the standard normal density at ``x``."""
    return np.exp(-x * x / 2) / math.sqrt(math.tau)


_UNARY_DERIVATIVES: dict[str, Callable[[Any], Any]] = {
    "np.positive np.conjugate np.conj": lambda x: 1.0,
    "np.negative": lambda x: -1.0,
    "np.log": lambda x: 1 / x,
    "log2 np.log2": lambda x: 1 / (x * math.log(2)),
    "log10 np.log10": lambda x: 1 / (x * math.log(10)),
    "log1p np.log1p": lambda x: 1 / (1 + x),
    "exp expm1 np.exp np.expm1": np.exp,
    "np.exp2": lambda x: np.exp2(x) * math.log(2),
    "sqrt np.sqrt": lambda x: 0.5 / np.sqrt(x),
    "np.cbrt": lambda x: 1 / (3 * np.cbrt(x) ** 2),
    "np.square": lambda x: 2 * x,
    "np.reciprocal": lambda x: -1 / (x * x),
    "abs np.abs np.absolute np.fabs": np.sign,
    "sin np.sin": np.cos,
    "cos np.cos": lambda x: -np.sin(x),
    "tan np.tan": lambda x: 1 / np.cos(x) ** 2,
    "sinh np.sinh": np.cosh,
    "cosh np.cosh": np.sinh,
    "tanh np.tanh": lambda x: 1 / np.cosh(x) ** 2,
    "asin np.asin np.arcsin": lambda x: 1 / np.sqrt((1 - x) * (1 + x)),
    "acos np.acos np.arccos": lambda x: -1 / np.sqrt((1 - x) * (1 + x)),
    "atan np.atan np.arctan": lambda x: 1 / (1 + x * x),
    "asinh np.asinh np.arcsinh": lambda x: 1 / np.hypot(1, x),
    "acosh np.acosh np.arccosh": lambda x: 1 / np.sqrt((x - 1) * (x + 1)),
    "atanh np.atanh np.arctanh": lambda x: 1 / ((1 - x) * (1 + x)),
    "np.radians np.deg2rad": lambda x: math.pi / 180,
    "np.degrees np.rad2deg": lambda x: 180 / math.pi,
    "qlogis": lambda x: 1 / (x * (1 - x)),
    "plogis": lambda x: special.expit(x) * special.expit(-x),
    "qnorm": lambda x: 1 / _compute_normal_density(special.ndtri(x)),
    "pnorm": _compute_normal_density,
}
_BINARY_PARTIALS: dict[str, tuple[Callable[[Any, Any], Any], ...]] = {
    "+ np.add": (lambda a, b: 1.0, lambda a, b: 1.0),
    "- np.subtract": (lambda a, b: 1.0, lambda a, b: -1.0),
    "* np.multiply": (lambda a, b: b, lambda a, b: a),
    "/ np.divide np.true_divide": (lambda a, b: 1 / b, lambda a, b: -a / b / b),
    "^ ** np.pow np.power np.float_power": (
        lambda a, b: np.where(b == 0, 0.0, b * a ** (b - 1)),
        lambda a, b: special.xlogy(a**b, a),
    ),
    "%% % np.mod np.remainder": (lambda a, b: 1.0, lambda a, b: -np.floor_divide(a, b)),
    "np.fmod": (lambda a, b: 1.0, lambda a, b: -np.trunc(a / b)),
    "np.atan2 np.arctan2": (lambda y, x: x / (x * x + y * y), lambda y, x: -y / (x * x + y * y)),
    "np.hypot": (lambda a, b: a / np.hypot(a, b), lambda a, b: b / np.hypot(a, b)),
    "np.copysign": (lambda a, b: np.sign(a) * np.copysign(1, b), lambda a, b: 0.0),
    "np.nextafter": (lambda a, b: 1.0, lambda a, b: 0.0),
    "np.logaddexp": (lambda a, b: special.expit(a - b), lambda a, b: special.expit(b - a)),
    "np.logaddexp2": (lambda a, b: 1 / (1 + np.exp2(b - a)), lambda a, b: 1 / (1 + np.exp2(a - b))),
}
_PIECEWISE_CONSTANT_NAMES = """
    ! ~ == != < <= > >= %in% & && and | || or %/% // : c [ seq is.na
    sign floor ceiling trunc round signif as.integer as.logical np.round np.around
    np.sign np.floor np.ceil np.trunc np.rint np.floor_divide np.heaviside np.spacing
    mean sd var median quantile range min max np.mean np.std np.median np.quantile np.min np.max
    factor as.factor ordered as.ordered droplevels as.character relevel interaction cut sunab
    C Treatment Sum Poly Helmert Diff contr.treatment contr.sum contr.poly contr.helmert contr.sdif
"""


def _differentiate_identity(x: Dual, **options: Any) -> Any:
    """Return the derivative of ``x`` unchanged."""
    return x.slope


def _differentiate_log(x: Dual, base: Dual | None = None) -> Any:
    """Differentiate ``log(x, base)`` by the chain rule."""
    if base is None or base.value is None:
        return x.slope / x.numeric_value
    return _make_chain_rule(
        lambda x, base: 1 / (x * np.log(base)),
        lambda x, base: -np.log(x) / (base * np.log(base) ** 2),
    )(x, base)


def _differentiate_extremum(ufunc: np.ufunc, *values: Dual, na_rm: Any = None) -> Any:
    """Differentiate the elementwise minimum or maximum ``ufunc`` of ``values``.

    At a tie, such as the kink of ``pmax(x - 1, 0)``, the one-sided derivatives are averaged.
    """
    extremum = reduce(ufunc, (value.numeric_value for value in values))
    masks = [value.numeric_value == extremum for value in values]
    total = sum(np.where(mask, v.slope_or_zero, 0.0) for mask, v in zip(masks, values, strict=True))
    return total / sum(masks)


def _differentiate_clip(a: Dual, a_min: Dual, a_max: Dual) -> Any:
    """Differentiate ``a`` clipped to the optional bounds ``a_min`` and ``a_max``."""
    if a_min.value is not None:
        slope = _differentiate_extremum(np.fmax, a, a_min)
        a = Dual(np.maximum(a.numeric_value, a_min.numeric_value), slope)
    return a.slope if a_max.value is None else _differentiate_extremum(np.fmin, a, a_max)


def _differentiate_ifelse(test: Dual, yes: Dual, no: Dual) -> Any:
    """Select the derivative of ``yes`` or ``no`` by ``test``; None if both are constant."""
    if yes.slope is None and no.slope is None:
        return None
    return np.where(test.numeric_value != 0, yes.slope_or_zero, no.slope_or_zero)


def _stack_slopes(*values: Dual) -> Any:
    """Stack the derivatives of the columns in ``values``: (column_count, row_count)."""
    shapes = (
        np.shape(v.value.columns if isinstance(v.value, Basis) else v.numeric_value) for v in values
    )
    pairs = zip(values, shapes, strict=True)
    return np.vstack([np.broadcast_to(v.slope_or_zero, shape) for v, shape in pairs if shape])


def _unwrap_duals(options: dict[str, Dual]) -> dict[str, Any]:
    """Return the ``value`` of each `Dual` in ``options``."""
    return {name: option.value for name, option in options.items()}


def _differentiate_scaling(
    function: Callable[..., Any], fit_state: StateFitter, x: Dual, **options: Dual
) -> Any:
    """Differentiate the affine ``function``, from its values at two distant points."""
    probes = np.array([-_PROBE_MAGNITUDE, _PROBE_MAGNITUDE])
    low, high = function(fit_state, probes, **_unwrap_duals(options))
    return x.slope * ((high - low) / (2 * _PROBE_MAGNITUDE))


def _differentiate_spline(
    build: Callable[..., SplineEvaluator], fit_state: StateFitter, x: Dual, **options: Dual
) -> Any:
    """Differentiate the spline basis that ``build`` constructs."""
    evaluate, points = build(fit_state, x.value, **_unwrap_duals(options)), to_column(x.value)
    slopes = evaluate(points, 1)
    if "degree" in options and options["degree"].value == 1:  # average over the kinks at the knots
        slopes = (slopes + evaluate(np.nextafter(points, -np.inf), 1)) / 2
    return slopes * x.slope


def _differentiate_poly(
    fit_state: StateFitter, *values: Dual, x: Dual | None = None, **options: Dual
) -> Any:
    """Differentiate each column of a ``poly`` basis."""
    values, keywords = values if x is None else (x, *values), _unwrap_duals(options)
    inputs = tuple(value.value for value in values)
    columns, degree = parse_poly_arguments(inputs, keywords.get("degree", 1))
    raw = bool(keywords.get("raw"))
    return compute_poly_slopes(fit_state, columns, _stack_slopes(*values), degree, raw)


def _differentiate_linear(
    parameter: str, function_name: str, fit_state: StateFitter, **arguments: Dual
) -> Any:
    """Differentiate a built-in that is linear in its argument ``parameter``.

    Such a function shifts or masks values, so it is applied to their derivatives.
    """
    builtin, argument = find_builtin(function_name), arguments.get(parameter, Dual(None))
    if builtin is None or argument.slope is None:
        return None
    slopes = _stack_slopes(argument)
    slope = Basis.from_columns(slopes) if isinstance(argument.value, Basis) else slopes[0]
    result = builtin.function(fit_state, **_unwrap_duals(arguments) | {parameter: slope})
    return result.columns if isinstance(result, Basis) else result


def _differentiate_atan2(y: Dual, x: Dual) -> Any:
    """Differentiate ``atan2(y, x)`` by the rule of ``np.arctan2``."""
    return DERIVATIVE_RULES["np.arctan2"](y, x)


_RULE_GROUPS: dict[str, DerivativeRule] = {
    **{names: _make_unary_rule(derivative) for names, derivative in _UNARY_DERIVATIVES.items()},
    **{names: _make_chain_rule(*partials) for names, partials in _BINARY_PARTIALS.items()},
    **{name: partial(_differentiate_spline, build) for name, build in SPLINE_BUILDERS.items()},
    _PIECEWISE_CONSTANT_NAMES: differentiate_constant,
    "I offset as.numeric as.double as.Date": _differentiate_identity,
    "log": _differentiate_log,
    "atan2": _differentiate_atan2,
    "pmin np.minimum np.fmin": partial(_differentiate_extremum, np.fmin),
    "pmax np.maximum np.fmax": partial(_differentiate_extremum, np.fmax),
    "np.clip": _differentiate_clip,
    "ifelse np.where": _differentiate_ifelse,
    "cbind": _stack_slopes,
    "center": partial(_differentiate_scaling, statistics.center),
    "scale": partial(_differentiate_scaling, statistics.scale),
    "standardize": partial(_differentiate_scaling, statistics.standardize),
    "poly polym": _differentiate_poly,
    "i": partial(_differentiate_linear, "var", "i"),
    **{name: partial(_differentiate_linear, "x", name) for name in lags.SHIFT_FUNCTIONS},
}
DERIVATIVE_RULES: dict[str, DerivativeRule] = {
    name: rule for names, rule in _RULE_GROUPS.items() for name in names.split()
}


def find_derivative_rule(function_name: str) -> DerivativeRule | None:
    """Return the rule for the built-in ``function_name``, in any qualified form, or None.

    NumPy predicates, such as ``np.isnan``, need no rule.
    """
    return DERIVATIVE_RULES.get(normalize_function_name(function_name))
