"""Scores on held-out rows, and predictions in the response's units."""

import json
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import olsformula as ols

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference" / "selection"
RTOL = 1e-8


def make_data(row_count=200):
    rng = np.random.default_rng(0)
    x, error = rng.normal(size=(2, row_count))
    columns = {"y": np.exp(1 + 0.1 * x + 0.2 * error), "x": x, "n": rng.integers(1, 4, row_count)}
    return pd.DataFrame(columns).assign(g=rng.choice(list("abc"), row_count))


DATA = make_data()


def test_scores_and_back_transforms_match_r():
    expected = json.loads((REFERENCE_DIRECTORY / "selection.json").read_text())["holdout"]
    hitters = pd.read_csv(REFERENCE_DIRECTORY / "hitters.csv").dropna()
    model = ols.fit("log(Salary) ~ Hits + ns(Years, 3) + Division", hitters[:180])
    test = hitters[180:]
    scores = [expected["rmse"], expected["mae"], expected["rsquared"], len(test)]
    assert_allclose(model.score_predictions(test), scores, rtol=RTOL)
    assert_allclose(model.predict(test, back_transform="mean"), expected["mean"], rtol=RTOL)
    table = model.predict(test, interval="prediction", back_transform="median")
    assert_allclose(table[["fit", "lower", "upper"]], expected["prediction_interval"], rtol=RTOL)


@pytest.mark.parametrize("formula", ["log(y) ~ x + g", "y ~ x | g", "scale(y) ~ x"])
@pytest.mark.parametrize("options", [{}, {"weights": "n"}, {"freq_weights": "n"}])
def test_scores_of_training_rows_match_the_fit(formula, options):
    data = DATA.assign(y=DATA.y.mask(DATA.index == 3), x=DATA.x.mask(DATA.index == 5))
    model = ols.fit(formula, data, **options)
    scores = model.score_predictions(pl.from_pandas(data))
    assert_allclose([scores.rmse, scores.rsquared], [model.rmse, model.rsquared], rtol=RTOL)
    assert scores.nobs == model.nobs


def test_scores_omit_unseen_levels_on_request():
    model = ols.fit("y ~ x + g", DATA.query("g != 'c'"))
    with pytest.raises(ols.DataError, match="unseen='nan'"):
        model.score_predictions(DATA)
    assert model.score_predictions(DATA, unseen="nan").nobs == model.nobs


@pytest.mark.parametrize(
    ("newdata", "message"),
    [
        (DATA[["x"]], "response log"),
        (DATA.assign(y=np.nan), "No row"),
        (DATA.assign(y=-1), "infinite or undefined"),
        (None, "`newdata` must be"),
    ],
)
def test_scores_reject_unusable_data(newdata, message):
    with pytest.raises(ols.DataError, match=message):
        ols.fit("log(y) ~ x", DATA).score_predictions(newdata)


INVERSES = {
    "y": lambda v: v,
    "log10(y + 2)": lambda v: 10**v - 2,
    "I(-3 * log1p(y))": lambda v: np.expm1(v / -3),
    "sqrt(y)": np.square,
    "I(1 / (y + 5))": lambda v: 1 / v - 5,
    "qlogis(y / 10)": lambda v: 10 * expit(v),
}


@pytest.mark.parametrize("row_count", [200, 3000])
@pytest.mark.parametrize("weights", [None, "n"])
@pytest.mark.parametrize("response", INVERSES)
def test_back_transforms_match_the_definitions(response, weights, row_count):
    data, invert = make_data(row_count), INVERSES[response]
    model, newdata = ols.fit(f"{response} ~ x", data, weights=weights), data[:5]
    link = model.predict(newdata, interval="confidence")[["fit", "lower", "upper"]].to_numpy()
    scales = np.sqrt(data.n.to_numpy() / newdata[["n"]].to_numpy()) if weights else np.ones((5, 1))
    errors = model.resid.to_numpy() * scales * (response != "y")
    expectations = {
        "median": invert(link),
        "mean": invert(link[..., None] + errors[:, None]).mean(2),
    }
    for name, expected in expectations.items():
        table = model.predict(newdata, interval="confidence", back_transform=name)
        assert_allclose(table.fit, expected[:, 0], rtol=RTOL)
        assert_allclose(table[["lower", "upper"]], np.sort(expected[:, 1:]), rtol=RTOL)


def test_smeared_mean_is_the_same_for_frequencies_streams_and_dask():
    repeated = DATA.loc[DATA.index.repeat(DATA.n)]
    expected = ols.fit("log(y) ~ x | g", repeated).predict(DATA, back_transform="mean")
    counted = ols.fit("log(y) ~ x | g", DATA, freq_weights="n")
    streamed = ols.fit("log(y) ~ x | g", lambda: [repeated[:150], repeated[150:]])
    assert_allclose(counted.predict(back_transform="mean"), expected, rtol=RTOL)
    lazy = streamed.predict(dd.from_pandas(DATA, npartitions=2), back_transform="mean")
    assert_allclose(lazy.compute(), expected, rtol=RTOL)


def test_smeared_mean_across_a_pole_is_nan():
    model = ols.fit("I(1 / y) ~ x", DATA)
    near_pole = (0.01 - model.params["Intercept"]) / model.params["x"]
    with pytest.warns(ols.OlsFormulaWarning, match="mean is undefined"):
        means = model.predict({"x": [0.0, near_pole, np.nan]}, back_transform="mean")
    assert list(means.isna()) == [False, True, True]


@pytest.mark.parametrize(
    ("response", "arguments", "message"),
    [
        ("abs(y)", {"back_transform": "mean"}, "`back_transform` cannot undo"),
        ("log(y)", {"back_transform": True}, "'median' or 'mean'"),
        ("log(y)", {"back_transform": "mean", "type": "terms"}, "None with type='terms'"),
    ],
)
def test_back_transform_rejects_invalid_requests(response, arguments, message):
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.fit(f"{response} ~ x", DATA).predict(**arguments)
