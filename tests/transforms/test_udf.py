"""User-defined functions from ``env`` either predict correctly or raise."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import olsformula as ols

TOLERANCE = 1e-10
REFERENCE_TOLERANCE = 1e-6
NON_ELEMENTWISE_MESSAGE = "depends on the other rows"
NON_ELEMENTWISE_FUNCTIONS = {
    "mean for missing": lambda x: x.fillna(x.mean()),
    "mean by NumPy": lambda x: np.where(np.isnan(x), np.nanmean(x), x),
    "carried forward": lambda x: x.ffill(),
    "winsorized": lambda x: x.clip(upper=x.quantile(0.999)),
    "a code replaced": lambda x: x.mask(x == 0, x.mean()),
    "inner function": lambda x: x.where(lambda s: s > s.min(), 0),
    "method by name": lambda x: x.apply("cumsum"),
    "new Series": lambda x: x / pd.Series(x).max(),
    "ranks": lambda x: x.rank(),
    "bins": lambda x: pd.qcut(x, 3),
}
ELEMENTWISE_FUNCTIONS = {
    "arithmetic": lambda x: np.where(x > 0, np.sqrt(x.abs()), x.clip(lower=-1) ** 2),
    "SciPy": stats.norm.cdf,
    "a loop": lambda x: [value**3 for value in x],
    "bins": lambda x: pd.cut(x, [-9, 0, 1, 9]),
    "two columns": lambda x: pd.DataFrame({"a": x, "b": x * x}),
    "in place": lambda x: x.__imul__(2),
}


def simulate_data(seed=0, missing=0.01):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(rng.normal(size=(500, 2)), columns=["x", "y"])
    rows.loc[rng.choice(500, 3), "x"] = 0
    rows.loc[rng.choice(500, int(500 * missing)), "x"] = np.nan
    return rows


def make_stream(rows, size=100):
    return lambda: (rows[start : start + size] for start in range(0, len(rows), size))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", NON_ELEMENTWISE_FUNCTIONS)
def test_non_elementwise_udf_fits_but_rejects_prediction(name, seed):
    rows, env = simulate_data(seed), {"f": NON_ELEMENTWISE_FUNCTIONS[name]}
    model = ols.fit("y ~ f(x)", rows, env=env)
    expected = ols.fit("y ~ z", rows.assign(z=env["f"](rows.x)))
    assert_allclose(model.params, expected.params, rtol=TOLERANCE)
    with pytest.raises(ols.DataError, match=NON_ELEMENTWISE_MESSAGE):
        model.predict(rows[:1])
    with pytest.raises(ols.DataError, match=NON_ELEMENTWISE_MESSAGE):
        ols.fit("y ~ f(x)", make_stream(rows), env=env)


def test_row_dependence_is_detected_in_new_data():
    model = ols.fit(
        "y ~ f(x)",
        simulate_data(missing=0),
        env={"f": NON_ELEMENTWISE_FUNCTIONS["mean for missing"]},
    )
    assert_allclose(model.predict({"x": [1, 2]}), model.params @ np.array([[1, 1], [1, 2]]))
    with pytest.raises(ols.DataError, match=NON_ELEMENTWISE_MESSAGE):
        model.predict({"x": [*range(300), np.nan, *range(300)]})


@pytest.mark.parametrize("function", [lambda c: c - c.mean(), lambda c: c.rank(method="dense")])
def test_row_dependence_is_detected_with_constant_chunks(function):
    rows = simulate_data().assign(c=np.arange(500) // 100)
    with pytest.raises(ols.DataError, match=NON_ELEMENTWISE_MESSAGE):
        ols.fit("y ~ x + f(c)", make_stream(rows), env={"f": function})


@pytest.mark.parametrize("name", ELEMENTWISE_FUNCTIONS)
def test_elementwise_udf_supports_prediction_and_streaming(name):
    rows, env = simulate_data(), {"f": ELEMENTWISE_FUNCTIONS[name]}
    model = ols.fit("y ~ f(x) + I(x^5)", rows, env=env)
    assert_allclose(model.predict(rows[:40]).dropna(), model.fittedvalues.loc[:39], atol=TOLERANCE)
    streamed = ols.fit("y ~ f(x) + I(x^5)", make_stream(rows), env=env)
    assert_allclose(streamed.params, model.params, rtol=TOLERANCE)


def test_arithmetic_udf_is_not_called_per_row():
    calls = []

    def hinge(x):
        calls.append(1)
        return (x - 1).clip(lower=0)

    ols.fit("y ~ hinge(x)", simulate_data(), env={"hinge": hinge}).predict(simulate_data(1))
    assert len(calls) <= 4


def test_udf_nan_is_treated_as_missing(sample_data):
    model = ols.fit("y ~ lag(x)", sample_data, env={"lag": lambda x: x.shift()})
    assert model.nobs == 11
    assert model.params["lag(x)"] == pytest.approx(1.179091, abs=REFERENCE_TOLERANCE)


def test_udf_is_evaluated_before_subset(sample_data):
    options = {"env": {"f": lambda x: x.shift()}, "subset": np.arange(12) != 3}
    slope = ols.fit("y ~ f(x)", sample_data, **options).params["f(x)"]
    assert slope == pytest.approx(1.197403, abs=REFERENCE_TOLERANCE)


@pytest.mark.parametrize("function", [lambda s: s.astype(float), pd.to_numeric])
def test_elementwise_udf_skips_rows_excluded_by_subset(sample_data, function):
    rows = sample_data.assign(text=["?", *sample_data.x[1:].astype(str)])
    model = ols.fit("y ~ f(text)", rows, env={"f": function}, subset="text != '?'")
    assert_allclose(model.params, ols.fit("y ~ x", rows[1:]).params, rtol=TOLERANCE)
