"""Requests that have no meaning, or are too large, raise an error at once."""

import numpy as np
import pytest

import olsformula as ols

TOLERANCE = 1e-9


@pytest.mark.parametrize(
    "term",
    [
        "diff(x)",
        "diff(log(x))",
        "lag(diff(x), 0:2)",
        "diff(x) * z",
        "I(diff(x)^2)",
        "I(x - lag(x))",
        "I(log(x) - log(lag(x)))",
        "log(x / lag(x))",
        "I((x - lag(x)) / lag(x))",
    ],
)
def test_margins_refuses_a_differenced_predictor(term, data):
    with pytest.raises(ols.OlsFormulaError, match=r"every period.*cancels.*'x' has no"):
        ols.fit(f"diff(y) ~ {term}", data).margins()


def test_margins_advice_for_the_other_predictors_works(data):
    model = ols.fit("diff(y) ~ diff(x) + z", data)
    with pytest.raises(ols.OlsFormulaError, match=r"variables=\['z'\]"):
        model.margins()
    assert model.margins(["z"]).estimate["z"] == pytest.approx(model.params["z"], TOLERANCE)
    with pytest.raises(ols.OlsFormulaError, match="cannot be set with `at`"):
        model.margins("z", at={"x": 1})


def test_margins_accepts_a_predictor_that_also_enters_in_levels(data):
    model = ols.fit("diff(y) ~ diff(x) + lag(x)", data)
    assert model.margins().estimate["x"] == pytest.approx(model.params["lag(x)"], TOLERANCE)


@pytest.mark.parametrize("term", ["lag(poverty)", "cut(lag(poverty), 3)"])
def test_emmeans_refuses_a_lag_in_a_declared_panel(term):
    model = ols.fit(f"homicide ~ region + {term}", ols.datasets.castle(), unit="state", time="year")
    with pytest.raises(ols.OlsFormulaError, match=r"lag\(poverty\) needs.*as a column"):
        model.emmeans("region")


@pytest.mark.parametrize(
    "at", [{"x": np.arange(10**4), "z": np.arange(10**4)}, {"x": range(10**10)}]
)
@pytest.mark.parametrize("method", ["margins", "emmeans"])
def test_oversized_at_is_refused_with_the_limit(method, at, data):
    with pytest.raises(ols.OlsFormulaError, match=r"limit.* \d+,000"):
        getattr(ols.fit("y ~ g + x * z", data), method)("g", at=at)


@pytest.mark.parametrize("draw_count", [10**9, 10**18])
def test_oversized_simulation_is_refused(draw_count, data):
    with pytest.raises(ols.OlsFormulaError, match=rf"n={draw_count:,}.*GB"):
        ols.fit("y ~ x", data).simulate(draw_count, seed=0)
