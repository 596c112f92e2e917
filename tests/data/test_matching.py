"""Alignment of rows, constants and new values; ambiguous alignment raises."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

TOLERANCE = 1e-10


def to_arrays(frame):
    return {name: column.to_numpy() for name, column in frame.items()}


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas, to_arrays])
def test_reordered_series_with_unindexed_data_raises(sample_data, convert):
    ordered = sample_data.sort_values("z")
    with pytest.raises(ols.DataError, match="to_numpy"):
        ols.fit("y ~ x", convert(ordered), weights=ordered.w)
    model = ols.fit("y ~ x", convert(sample_data), weights=sample_data.w)
    assert_allclose(model.params, ols.fit("y ~ x", sample_data, weights="w").params, rtol=TOLERANCE)


def test_unused_dict_series_does_not_affect_alignment(sample_data):
    assert (
        ols.fit("y ~ x", {"u": sample_data.z[:8], "y": sample_data.y, "x": sample_data.x}).nobs
        == 12
    )
    with pytest.raises(ols.DataError, match="'x' has no index"):
        ols.fit(
            "y ~ x", {"u": sample_data.z[::-1], "y": sample_data.y, "x": sample_data.x.to_numpy()}
        )


def test_results_do_not_share_index_objects(sample_data):
    data = sample_data.copy()
    model = ols.fit("y ~ x", data)
    for result in (model.resid, model.predict(), model.predict(data), model.augment()):
        result.index.name = "mine"
    assert data.index.name is None
    data.index.name = "row_id"
    assert model.resid.index.name is None


@pytest.mark.parametrize(
    "term", ['I(g != "a{}")', 'I(g %in% c("a{}"))', 'relevel(g, "b{}")', 'C(g, Treatment("b{}"))']
)
def test_padded_constants_match_padded_data(sample_data, term):
    padded = ols.fit(f"y ~ {term.format('  ')}", sample_data.assign(g=sample_data.g + "  "))
    clean = ols.fit(f"y ~ {term.format('')}", sample_data)
    assert_allclose(padded.params, clean.params, rtol=TOLERANCE)


@pytest.mark.parametrize(
    "term", ["I(v <= 0.2)", "I(0.1 != v)", "I(v %in% c(0.3))", "cut(v, c(0, 0.1, 0.2, 0.3))"]
)
def test_float32_is_compared_with_constants_in_float32(sample_data, term):
    exact = sample_data.assign(v=[0.1, 0.2, 0.3] * 4)
    pd.testing.assert_frame_equal(
        ols.fit(f"y ~ {term}", exact.astype({"v": "float32"})).model_matrix(),
        ols.fit(f"y ~ {term}", exact).model_matrix(),
    )


REPRESENTATIONS = [[4, 6, 8] * 4, ["4", "6", "8"] * 4, pd.Categorical([4, 6, 8] * 4)]


@pytest.mark.parametrize("fitted", REPRESENTATIONS)
@pytest.mark.parametrize("new", REPRESENTATIONS)
def test_as_numeric_is_consistent_on_new_data(sample_data, fitted, new):
    model = ols.fit("y ~ as.numeric(k)", sample_data.assign(k=fitted))
    assert_allclose(model.predict({"k": new[1:3]}), model.fittedvalues[1:3], rtol=TOLERANCE)


@pytest.mark.parametrize(
    "k",
    [
        np.array([4, 6, 8] * 4, ">i4"),
        pd.Series(np.array([4, 6, 8] * 4, ">f8")),
        pa.DictionaryArray.from_arrays([0, 1, 2, 3, 1, 2] * 2, [4, 6, 8, 4]),
    ],
)
def test_big_endian_and_dictionary_levels_are_supported(sample_data, k):
    expected = ols.fit("y ~ factor(k)", sample_data.assign(k=REPRESENTATIONS[0])).params
    model = ols.fit("y ~ factor(k)", {"y": sample_data.y, "k": k})
    pd.testing.assert_series_equal(model.params, expected, rtol=TOLERANCE)


def test_tuple_literal_equals_vector_literal(sample_data):
    python, r = (
        ols.fit(f"y ~ bs(x, knots={knots})", sample_data) for knots in ("(4, 8)", "c(4, 8)")
    )
    assert_allclose(python.params, r.params, rtol=TOLERANCE)


def test_scalar_is_broadcast_in_prediction(sample_data):
    model = ols.fit("y ~ x + g", sample_data)
    expected = model.predict({"x": [3, 4], "g": ["b", "b"]})
    assert_allclose(model.predict({"x": [3, 4], "g": "b"}), expected, rtol=TOLERANCE)
    assert_allclose(model.predict({"x": 3, "g": "b"}), expected[:1], rtol=TOLERANCE)


def test_padded_contrast_key_survives_update_and_save(sample_data, tmp_path):
    matrix = [[1, 0], [1, 1], [0, 3]]
    model = ols.fit("y ~ g + x", sample_data, contrasts={" g ": matrix})
    model.save(tmp_path / "model.json")
    expected = ols.fit("y ~ g", sample_data, contrasts={"g": matrix}).params
    for fitted in (model, ols.load(tmp_path / "model.json")):
        result = fitted.update(". ~ . - x", data=sample_data).params
        pd.testing.assert_series_equal(result, expected, rtol=TOLERANCE)
