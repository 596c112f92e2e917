"""``i()`` and lag terms compared with fixest, and prediction with ``i()``."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference" / "indicators"
CASES = list(map(json.loads, (REFERENCE_DIRECTORY / "indicators.jsonl").read_text().splitlines()))
PANEL = pd.read_csv(REFERENCE_DIRECTORY / "data.csv")
TOLERANCE = 1e-9
TERMS = ["i(year)", "i(year, treated, ref = 2003)", "i(year, sector, ref = 2001:2004)"]


@pytest.mark.parametrize("case", CASES, ids=[case["formula"] for case in CASES])
def test_indicator_and_lag_terms_match_fixest(case):
    model = ols.fit(case["formula"], PANEL, subset=case["subset"])
    assert model.nobs == case["nobs"]
    assert_allclose(model.params, case["params"], rtol=TOLERANCE)
    assert_allclose(model.bse, case["bse"], rtol=TOLERANCE)


@pytest.mark.parametrize(
    ("term", "suffixes"),
    [
        ("i(since, keep=c(-2, 0))", ["[-2]", "[0]"]),
        ("i(year, sector, keep=2002, ref2='mine')", ["[2002, farm]", "[2002, shop]"]),
        ("i(treated, x)", ["[False]", "[True]"]),
    ],
)
def test_coefficient_names_include_levels(term, suffixes):
    names = ols.fit(f"y ~ 0 + {term}", PANEL).params.index
    assert list(names) == [term + suffix for suffix in suffixes]


def test_dates_are_valid_periods():
    dated = PANEL.assign(day=pd.to_datetime(PANEL.year.astype(str)))
    model = ols.fit("y ~ i(day, x, ref = '2003-01-01')", dated)
    expected = ols.fit("y ~ i(year, x, ref = 2003)", dated)
    assert_allclose(model.params, expected.params, rtol=TOLERANCE)


@pytest.mark.parametrize("term", TERMS)
def test_prediction_reuses_fitted_indicator_columns(term, tmp_path):
    model = ols.fit(f"y ~ {term}", PANEL)
    model.save(tmp_path / "model.json")
    for predictor in (model, ols.load(tmp_path / "model.json")):
        assert_allclose(predictor.predict(PANEL[:2]), model.fittedvalues[:2], rtol=TOLERANCE)
        assert predictor.predict(PANEL[:2].assign(year=np.nan)).isna().all()
        assert predictor.predict(PANEL[:2].assign(year=2009), unseen="nan").isna().all()
        with pytest.raises(ols.DataError, match="did not see: 2009"):
            predictor.predict(PANEL[:2].assign(year=2009))


@pytest.mark.parametrize("term", TERMS)
def test_single_period_chunks_match_in_memory(term):
    model = ols.fit(f"y ~ {term}", lambda: (rows for _, rows in PANEL.groupby("year")))
    pd.testing.assert_series_equal(model.params, ols.fit(f"y ~ {term}", PANEL).params)


def test_marginal_means_treat_periods_as_levels():
    means = ols.fit("y ~ i(year, ref = 2003)", PANEL).emmeans("year").table
    assert_allclose(means["estimate"], PANEL.groupby("year").y.mean(), rtol=TOLERANCE)


def test_fit_each_derives_periods_per_group():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"g": np.arange(120) // 12, "x": rng.random(120), "y": rng.random(120)})
    rows["t"] = rows.g + np.arange(120) % 3
    models = ols.fit_each("y ~ i(t, x)", rows, by="g")
    for g, group_rows in rows.groupby("g"):
        expected = ols.fit("y ~ i(t, x)", group_rows).params
        assert_allclose(models.tidy().loc[g, "estimate"], expected, rtol=TOLERANCE)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("i(year, ref = -1)", "-1 is not among the levels 2001, 2002"),
        ("i(year, ref = 2001:2008)", "No level"),
        ("i(year, 'treated', ref = 2001)", "must be a column"),
        ("i(year, x, ref2 = 1)", "need a factor"),
        ("i(year, 1 / (firm - 1), ref = 2001)", "infinite or undefined"),
    ],
)
def test_invalid_indicator_arguments_raise(term, message):
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.fit(f"y ~ {term}", PANEL)
