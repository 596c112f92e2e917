import numpy as np
import pandas as pd
import pytest

from olsformula.data.columns import Basis, to_numeric
from olsformula.formula.parser import parse_expression
from olsformula.prediction.counterfactual import Differentiator
from olsformula.transforms import registry
from olsformula.transforms.derivatives import (
    DERIVATIVE_RULES,
    differentiate_constant,
    find_derivative_rule,
)
from olsformula.transforms.interpreter import Interpreter
from olsformula.transforms.state import TransformState

STEP_SIZE = 1e-4
DIFFERENCE_ERROR = 1e-8  # Error of a five-point finite difference with STEP_SIZE.
NUMERICAL_ERROR = 1e-9
X, Z = np.random.default_rng(1).uniform(0.1, 0.9, (2, 25))
UFUNCS = {
    f"np.{name}": ufunc
    for name, ufunc in vars(np).items()
    if isinstance(ufunc, np.ufunc) and not ufunc.signature
    if "d" * ufunc.nin + "->d" in ufunc.types
}
UNARY_FUNCTIONS = (
    "log log2 log10 log1p exp expm1 sqrt abs sin cos tan sinh cosh tanh asin acos atan asinh atanh "
    "qlogis plogis qnorm pnorm I offset as.numeric as.double center scale standardize numpy.log"
)
SMOOTH_EXPRESSIONS = [
    *(f"{name}(x * z)" for name in UNARY_FUNCTIONS.split()),
    *(f"(x + 1) {operator} (x * z)" for operator in ["+", "-", "*", "/", "^", "**", "%%"]),
    *(
        f"{name}({'x + 1' if 'cosh' in name else 'x'}{', x * z' * (ufunc.nin == 2)})"
        for name, ufunc in UFUNCS.items()
        if find_derivative_rule(name) is not differentiate_constant
    ),
    *"""acosh(x + 1); -x + +x^3; 2^x; (x - 1)^3; x^0; log(x, 3); log(base = x, x = z)
    atan2(x = x, z); pmin(x, z, 0.5); pmax(x - 0.5, 0, na.rm = TRUE); np.clip(x, 0.3, z)
    np.clip(x, None, 0.6)
    ifelse(x > 0.5, log(x - 0.5), z); np.where(z > 0.5, 1, x^2); x * (x > 0.5); cbind(x, z, x^2)
    (x - mean(x)) / sd(x); scale(x + 1e3, FALSE); scale(x, 2, 3); standardize(x, rescale = FALSE)
    poly(x, 4); poly(log(x), degree = 3, raw = TRUE); polym(x, z, x * z, degree = 2); poly(x = x)
    poly(cbind(z, x), 2); exp(poly(x, 1)); bs(x, 6); bs(x^2, NULL, 0.3, 1, intercept = TRUE)
    splines::ns(x, 4); ns(x, 3, Boundary.knots = c(0.3, 0.7)); cr(x, 4, constraints = "center")
    cr(x, 3, lower_bound = 0.3); bs(x, knots = 0.5, Boundary.knots = c(0.3, 0.7))""".replace(
        "\n", ";"
    ).split(";"),
]


def differentiate_expression(text, x=X, env=None):
    """Return the derivative, the fitted expression as a function of `x`, and a jump flag."""
    node, state = parse_expression(text), TransformState()

    def make_interpreter(x):
        return Interpreter(
            text, {"x": x, "z": Z[: len(x)]}, pd.RangeIndex(len(x)), env or {}, state
        )

    def evaluate_at(x):
        value = make_interpreter(x).evaluate(node)
        return value.columns if isinstance(value, Basis) else to_numeric(value)

    evaluate_at(x)
    differentiator = Differentiator(make_interpreter(x), "x")
    return differentiator.differentiate(node), evaluate_at, differentiator.is_discontinuous


def test_builtins_all_have_derivative_rules():
    assert not [name for name in [*registry._BUILTINS, *UFUNCS] if name not in DERIVATIVE_RULES]


@pytest.mark.parametrize("text", [text.strip() for text in SMOOTH_EXPRESSIONS])
def test_derivative_rule_matches_finite_differences(text):
    x = X + 1e-3 * np.arange(25) / 25
    exact, f, _ = differentiate_expression(text, x)
    one_step, two_steps = (f(x + k * STEP_SIZE) - f(x - k * STEP_SIZE) for k in (1, 2))
    expected = (8 * one_step - two_steps) / (12 * STEP_SIZE)
    np.testing.assert_allclose(
        np.broadcast_to(exact, expected.shape), expected, DIFFERENCE_ERROR, DIFFERENCE_ERROR
    )


@pytest.mark.parametrize(
    "text", ["x > 0.5", "floor(3 * x)", "cut(x, 3)", "ifelse(x > z, 1, z)", "x %/% 0.2", "!x"]
)
def test_step_function_has_no_derivative_and_is_flagged(text):
    exact, _, jumps = differentiate_expression(text.replace("cut(x, 3)", "cut(x, 3, FALSE)"))
    assert exact is None
    assert jumps


@pytest.mark.parametrize("text", ["pmax(x - 2, 0)", "bs(x, degree = 1, knots = 2)"])
def test_derivative_at_kink_averages_one_sided_slopes(text):
    exact, f, _ = differentiate_expression(text, x := np.arange(5.0))
    np.testing.assert_allclose(exact[..., 2], (f(x + 0.5) - f(x - 0.5))[..., 2], 1e-12)


def test_scale_derivative_is_accurate_with_large_mean():
    x = 1.7e9 + np.arange(25.0)
    assert differentiate_expression("scale(x)", x)[0] == pytest.approx(1 / x.std(ddof=1), 1e-14)


@pytest.mark.parametrize(
    ("function", "derivative", "x"),
    [
        (np.log, lambda x: 1 / x, np.geomspace(1e-3, 1e3, 25)),
        (np.exp, np.exp, np.linspace(-3, 3, 25)),
        (lambda t: np.sin(t - 1.7e9), lambda t: np.cos(t - 1.7e9), 1.7e9 + np.arange(25.0)),
        (lambda x: 5 + np.maximum(x - 0.5, 0), lambda x: 1.0 * (x > 0.5), X),
        (lambda x: np.column_stack([x, x**3]), lambda x: [x**0, 3 * x**2], X),
        (np.sqrt, lambda x: 0.5 / np.sqrt(x), np.array([4.0])),
    ],
)
def test_udf_is_differentiated_numerically(function, derivative, x):
    numerical = differentiate_expression("log(x)", x, {"log": function})[0]
    np.testing.assert_allclose(numerical, derivative(x), NUMERICAL_ERROR, NUMERICAL_ERROR)


def test_udf_derivative_is_nan_at_discontinuity():
    numerical = differentiate_expression("f(x)", np.array([0.5, 1.0]), {"f": np.floor})[0]
    np.testing.assert_array_equal(numerical, [0, np.nan])
