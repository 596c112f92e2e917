"""Correct digits, against NIST's certified values and against exact arithmetic."""

import math
import re
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest

import olsformula as ols
from olsformula.linalg.refinement import matmul_extended

pytestmark = pytest.mark.filterwarnings("ignore:.*(nearly collinear|fit is exact)")

DIGITS = 13
FILIP_DIGITS = 7  # rounding its powers to float64 leaves 7.6


def make_polynomial_formula(degree):
    return "y ~ x" + "".join(f" + I(x^{k})" for k in range(2, degree + 1))


NIST = {
    "Norris": "y ~ x",
    "Pontius": make_polynomial_formula(2),
    "NoInt1": "y ~ 0 + x",
    "NoInt2": "y ~ 0 + x",
    "Filip": make_polynomial_formula(10),
    "Longley": "y ~ .",
    **{f"Wampler{k}": make_polynomial_formula(5) for k in range(1, 6)},
}


@pytest.mark.parametrize("name", NIST)
def test_fit_matches_nist_certified_values(name, reference_data):
    lines = (reference_data / "nist" / f"{name}.dat").read_text().splitlines()
    certified = [
        line.split()[1:] for line in lines[:60] if re.match(r"\s*B\d+\s+\S+\s+\S+\s*$", line)
    ]
    estimates, errors = np.array(certified, dtype=float).T
    data = pd.DataFrame(np.loadtxt(lines[60:]), columns=lines[59].split()[1:])
    model = ols.fit(NIST[name], data)
    tolerance = 10.0 ** -(FILIP_DIGITS if name == "Filip" else DIGITS)
    np.testing.assert_allclose(model.params, estimates, rtol=tolerance)
    np.testing.assert_allclose(model.bse, errors, rtol=tolerance)


def to_fractions(values):
    return np.vectorize(Fraction, otypes=[object])(np.asarray(values, dtype=float))


def fit_exactly(x, y, weights):
    """Solve the normal equations by Gauss-Jordan elimination in rational arithmetic."""
    x, y, weights = to_fractions(x), to_fractions(y), to_fractions(weights)
    n, p = x.shape
    system = np.column_stack([(x.T * weights) @ x, (x.T * weights) @ y, to_fractions(np.eye(p))])
    for k in range(p):
        system[k] /= system[k, k]
        for row in set(range(p)) - {k}:
            system[row] -= system[row, k] * system[k]
    variance = weights @ (y - x @ system[:, p]) ** 2 / (n - p)
    return system[:, p].astype(float), [
        math.sqrt(variance * system[k, p + 1 + k]) for k in range(p)
    ]


def make_ill_conditioned_case(kind, rng, n):
    data = pd.DataFrame(rng.normal(size=(n, 4)), columns=["y", "x", "z", "v"])
    data["g"] = rng.choice(list("abc"), n)
    if kind == "polynomial":
        return make_polynomial_formula(7), data.assign(x=rng.uniform(5, 10, n))
    if kind == "twins":
        return "y ~ x + z + v", data.assign(z=data.x + 1e-9 * data.z)
    if kind == "no intercept":
        return "y ~ 0 + x + z", data.assign(x=1e8 + data.x, z=1e8 + data.z)
    if kind == "timestamps":
        return "y ~ x * g", data.assign(x=1.7e9 + 100 * data.x)
    return "y ~ x + z", data.assign(y=1e6 * data.x + 1e-3 * data.z + 1e-5 * data.y)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", ["polynomial", "twins", "no intercept", "timestamps", "tight"])
def test_generated_designs_match_exact_arithmetic(kind, weighted):
    for seed, n in enumerate([15, 60, 200]):
        rng = np.random.default_rng(seed)
        formula, data = make_ill_conditioned_case(kind, rng, n)
        weights = rng.uniform(0.1, 10, n) if weighted else None
        model = ols.fit(formula, data, weights=weights)
        estimates, errors = fit_exactly(
            model.model_matrix(), data.y, weights if weighted else np.ones(n)
        )
        np.testing.assert_allclose(model.params, estimates, rtol=10.0**-DIGITS)
        np.testing.assert_allclose(model.bse, errors, rtol=10.0**-DIGITS)


def test_refinement_accumulates_over_blocks():
    """Repeating every row leaves the estimates as they are."""
    formula, data = make_ill_conditioned_case("polynomial", np.random.default_rng(0), 50)
    original_model, repeated_model = (
        ols.fit(formula, data),
        ols.fit(formula, pd.concat([data] * 600)),
    )
    np.testing.assert_allclose(repeated_model.params, original_model.params, rtol=10.0**-DIGITS)


def test_double_double_product_has_extra_precision():
    extra_precision = 2.0**-85
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(3, 500)), rng.normal(size=(500, 2))
    high, low = matmul_extended(a, b)
    error = (to_fractions(high) + to_fractions(low) - to_fractions(a) @ to_fractions(b)).astype(
        float
    )
    assert (np.abs(error) < extra_precision * (np.abs(a) @ np.abs(b))).all()
