"""A float32 column selects the rows that the same numbers select as float64."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

TOLERANCE = 1e-12
CONDITIONS = [
    "x > 0.3",
    "0.3 < x",
    "abs(x) > 0.3",
    "np.abs(x) <= 0.3",
    "-x < -0.3",
    "(x) == 0.3",
    "I(x) > 0.3",
    "2 * x > 0.6",
    "as.numeric(x) >= 0.7",
    "pmax(x, 0.1) > 0.3",
    "pmin(x, exact + 0.1) > 0.3",
    "ifelse(y > 0, x, -x) > 0.3",
    "same(x) > 0.3",
    "abs(x) %in% c(0.3, 0.7)",
    "x >= median(x)",
    "abs(x) > median(x)",
    "x > other",
    "abs(x) >= other",
]
TERMS = [f"I({test})" for test in CONDITIONS] + [
    "cut(x, c(-1, 0.3, 0.7, 1))",
    "cut(abs(x), c(0, 0.3, 0.7, 1), right = FALSE)",
    "cut(breaks = c(-1, -0.7, -0.3, 1), -x)",
]
ENV = {"same": lambda x: x}


@pytest.fixture
def float64_data():
    rng = np.random.default_rng(0)
    x, other = rng.integers(-2, 10, (2, 201)) / 10
    return pd.DataFrame({"x": x, "exact": x, "other": other, "y": rng.normal(size=len(x))})


@pytest.mark.parametrize("term", TERMS)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_low_precision_terms_match_float64(float64_data, term, dtype):
    expected, result = (
        ols.fit(f"y ~ {term}", data, env=ENV)
        for data in (float64_data, float64_data.astype({"x": dtype}))
    )
    pd.testing.assert_frame_equal(result.model_matrix(), expected.model_matrix())


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.from_pandas, lambda d: lambda: [d[:90], d[90:]]])
@pytest.mark.parametrize("subset", ["x > 0.3", "abs(x) > 0.3", "-x < -0.3"])
def test_float32_subset_matches_float64(float64_data, subset, kind):
    data = kind(float64_data.astype({"x": "float32"}))
    assert ols.fit("y ~ other", data, subset=subset).nobs == (float64_data.x > 0.3).sum()


@pytest.mark.parametrize("term", [*TERMS, "factor(x)"])
def test_prediction_is_independent_of_float_dtype(float64_data, term, tmp_path):
    stored = float64_data.astype({"x": "float32"})
    model = ols.fit(f"y ~ {term}", stored, env=ENV)
    model.save(tmp_path / "model.json")
    loaded = ols.load(tmp_path / "model.json", env=ENV)
    for new in (stored, stored.astype(float), float64_data):
        assert_allclose(loaded.predict(new), model.fittedvalues, rtol=TOLERANCE)


def test_prediction_input_is_not_downcast(float64_data):
    model = ols.fit("y ~ 0 + x", float64_data.astype({"x": "float32"}))
    assert_allclose(model.predict({"x": [0.123456789]}), 0.123456789 * model.params, rtol=TOLERANCE)


def test_wider_operands_keep_their_precision(float64_data):
    data = float64_data.astype({"x": "float32"}).assign(id=2**24 + np.arange(len(float64_data)) % 2)
    selected = ols.fit("y ~ other", data, subset="ifelse(x > -1, id, 0) == 16777217")
    assert selected.nobs == len(data) // 2
    assert ols.fit("y ~ other", data, subset="id + 0 * x > 16777216.5").nobs == len(data) // 2
