"""`weights` given as an expression, and `subset` given as row indices."""

import numpy as np
import pandas as pd
import pytest

import olsformula as ols

TOLERANCE = 1e-10


def assert_same_estimates(model, expected):
    pd.testing.assert_frame_equal(model.tidy(), expected.tidy(), rtol=TOLERANCE)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1/x^2", lambda d: 1 / d.x**2),
        ("z / mean(z)", lambda d: d.z / d.z.mean()),
        ("ifelse(g == 'a', 2, w)", lambda d: d.w.mask(d.g == "a", 2)),
    ],
)
def test_weights_expression_matches_column(text, values, sample_data):
    model = ols.fit("y ~ x", sample_data, weights=text)
    expected = ols.fit("y ~ x", sample_data.assign(v=values), weights="v")
    assert_same_estimates(model, expected)
    assert_same_estimates(
        ols.fit("y ~ x", lambda: [sample_data[:5], sample_data[5:]], weights=text), expected
    )
    assert_same_estimates(
        model.with_cov("HC1").update(". ~ . + h"), expected.with_cov("HC1").update(". ~ . + h")
    )
    pd.testing.assert_frame_equal(
        model.predict(sample_data[:2], interval="prediction"),
        expected.predict(interval="prediction")[:2],
    )


def test_loaded_model_evaluates_weights_on_new_rows(sample_data, tmp_path):
    model = ols.fit("y ~ x", sample_data, weights="1/z")
    model.save(tmp_path / "model.json")
    pd.testing.assert_frame_equal(
        ols.load(tmp_path / "model.json").predict(sample_data, interval="prediction"),
        model.predict(sample_data[["x"]], interval="prediction", weights=1 / sample_data.z),
    )


def test_dot_keeps_columns_used_in_weights_expression(sample_data):
    assert list(ols.fit("y ~ .", sample_data[["y", "x"]], weights="1/x").params.index)[1:] == ["x"]


@pytest.mark.parametrize("text", ["1/(x - 1)", "sqrt(x - 2)"])
def test_undefined_weights_raise(text, sample_data):
    with pytest.raises(ols.DataError, match=r"infinite or undefined in 1 row \(0\)"):
        ols.fit("y ~ x", sample_data, weights=text)


@pytest.mark.parametrize(
    "subset",
    [
        range(2, 12),
        slice(2, None),
        list(range(11, 1, -1)),
        np.arange(2, 12),
        pd.Index(range(102, 112)),
        "3:12",
        "-c(1, 2)",
        "-(1:2)",
    ],
)
def test_subset_accepts_row_indices(subset, sample_data):
    data = sample_data.set_axis(range(100, 112))
    assert_same_estimates(ols.fit("y ~ x", data, subset=subset), ols.fit("y ~ x", sample_data[2:]))


@pytest.mark.parametrize(
    ("subset", "message"),
    [
        ([1, 2, 12], "positions 12, but the rows count from 0 to 11"),
        ([-1, -2], "positions -1, -2"),
        ("0:5", "count from 1 to 12"),
        ([0, 1] * 6, "subset == 1"),
        (pd.Index([3, 40]), "lacks: 40"),
    ],
)
def test_ambiguous_subset_indices_raise(subset, message, sample_data):
    with pytest.raises(ols.DataError, match=message):
        ols.fit("y ~ x", sample_data, subset=subset)
