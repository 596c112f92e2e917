"""sunab() classifies cohorts correctly, for any form of the data and any kind of model."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

TOLERANCE = 1e-9
FORMULA = "y ~ x + sunab(g, t) | id + t"


def make_panel():
    rng = np.random.default_rng(0)
    ids, times = np.divmod(np.arange(480), 6)
    data = pd.DataFrame({"id": ids, "t": times + 2001, "x": rng.normal(size=480)})
    data["g"] = np.array([np.nan, 2003, 2004, 2006])[ids % 4]
    data["y"] = data.x + (data.t >= data.g) + rng.normal(size=480)
    return data.assign(w=rng.integers(1, 4, 480))


DATA = make_panel()
BASELINE = ols.fit(FORMULA, DATA, cluster="id")
DATES = {
    "t": pd.to_datetime(DATA.t.astype(str), format="%Y"),
    "g": pd.to_datetime(DATA.g.astype("Int64").astype("string"), format="%Y"),
}


def assert_same_effects(model, expected=BASELINE, columns=("estimate", "se")):
    for by in (None, "period", "cohort"):
        tables = (m.aggregate_effects(by)[list(columns)] for m in (model, expected))
        assert_allclose(*tables, TOLERANCE, TOLERANCE)


@pytest.mark.parametrize(
    ("cohort", "kind"),
    [(np.nan, "missing"), (np.inf, "infinite"), (0, "0"), (2007, "after the last period")],
)
def test_never_treated_cohort_is_a_control(cohort, kind):
    model = ols.fit(FORMULA, DATA.fillna({"g": cohort}), cluster="id", missing="raise")
    assert_same_effects(model)
    assert f"120 rows whose cohort is {kind}." in " ".join(str(model.summary()).split())


@pytest.mark.parametrize("cohort", [1990, 2001])
def test_units_treated_throughout_are_dropped(cohort):
    data = pd.concat([DATA, DATA[:12].assign(id=lambda d: d.id + 100, g=cohort)], ignore_index=True)
    model = ols.fit(FORMULA, data, cluster="id", missing="raise")
    assert_same_effects(model)
    assert dict(model.dropped) == {"treated throughout": 12}
    assert "12 of units treated throughout" in str(model.summary())


@pytest.mark.parametrize(
    "data",
    [
        DATA.astype({"g": "Int64", "t": "float32"}),
        DATA.astype({"g": "category", "t": "category"}),
        DATA.assign(g=DATA.g.astype("Int64").astype("string"), t=DATA.t.map(" {} ".format)),
        DATA.assign(**DATES),
        DATA.assign(**{name: dates.dt.to_period("Y") for name, dates in DATES.items()}),
        DATA.assign(**{name: dates.dt.strftime("%Y-%m-%d") for name, dates in DATES.items()}),
        DATA.sample(frac=1, random_state=0),
        pl.from_pandas(DATA),
        lambda: (rows for _, rows in DATA.groupby("g", dropna=False)),
        lambda: (rows for _, rows in DATA.assign(**DATES).groupby("g", dropna=False)),
        dd.from_pandas(DATA, npartitions=3),
    ],
)
def test_sunab_is_independent_of_data_form(data):
    assert_same_effects(ols.fit(FORMULA, data, cluster="id"))


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x + sunab(g, t - g) | id + t",
        "y ~ x + sunab(g - 2000, t - g) | id + t",
        "y ~ x + fixest::sunab(period = t, cohort = g, ref.p = -1) | id + t",
        "y ~ x + sunab(g, t) + factor(id) + factor(t)",
        "y ~ 0 + sunab(g, t) + x + factor(id) + factor(t)",
    ],
)
def test_equivalent_formula_gives_same_effects(formula):
    assert_same_effects(ols.fit(formula, DATA), ols.fit(FORMULA, DATA))


def test_references_match_explicit_dummies():
    model = ols.fit("y ~ sunab(g, t, ref = c(-1, -2), ref.c = 2006) | id + t", DATA)
    since = DATA.t - DATA.g
    cells = (since + DATA.g / 1e4).where(DATA.g.lt(2006) & ~since.isin([-1, -2]), -99)
    expected = ols.fit("y ~ i(cell, ref = -99) | id + t", DATA.assign(cell=cells))
    assert_allclose(model.params, expected.params, TOLERANCE)
    assert model.params.index[0].endswith("[-3, 2004]")


def test_frequency_weights_equal_repeated_rows():
    repeated = DATA.loc[DATA.index.repeat(DATA.w)]
    assert_same_effects(ols.fit(FORMULA, DATA, freq_weights="w"), ols.fit(FORMULA, repeated))


def test_subset_makes_last_cohort_a_control():
    treated = DATA.dropna()
    with pytest.raises(ols.DataError, match="periods before 2006"):
        ols.fit(FORMULA, treated)
    expected = ols.fit(FORMULA, treated.query("t < 2006").replace({"g": {2006: np.nan}}))
    assert_same_effects(ols.fit(FORMULA, treated, subset="t < 2006"), expected)


@pytest.mark.parametrize("absorbed", ["| id + t", "+ factor(t) + factor(id %% 4)"])
def test_derived_models_keep_effects(absorbed):
    formula = f"y ~ sunab(g, t) {absorbed}"
    data = DATA.assign(z=DATA.y.mask(DATA.index % 7 == 0), half=DATA.id // 40)
    models = ols.fit_each(formula.replace("y ~", "cbind(y, z) ~"), data)
    assert_same_effects(models["z"], ols.fit(formula, data.dropna(subset="z")))
    assert_same_effects(ols.fit_each(formula, data, by="half")[1], ols.fit(formula, data[240:]))
    larger = ols.fit(formula.replace("~", "~ x +"), data)
    assert_same_effects(larger.update(". ~ . - x"), models["y"])
    assert_same_effects(larger.update(data=data[:240]), ols.fit(larger.formula, data[:240]))


@pytest.mark.parametrize("data", [DATA, DATA.assign(**DATES)], ids=["numbers", "dates"])
def test_saved_and_pickled_models_keep_effects(data, tmp_path):
    model = ols.fit(FORMULA, data, cluster="id", weights="w")
    model.save(tmp_path / "model.json", fixed_effects=True)
    for copy in (ols.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model))):
        assert_same_effects(copy, model)
        assert str(copy.summary()) == str(model.summary())
        assert copy.test_pretrends() == pytest.approx(model.test_pretrends(), TOLERANCE)
        assert_allclose(copy.predict(data[7:20]), model.fittedvalues[7:20], TOLERANCE)


def test_prediction_rejects_unseen_treated_cell():
    with pytest.raises(ols.DataError, match="did not see: '1, 2005'"):
        BASELINE.predict(DATA[5:6].assign(g=2005))


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("sunab(t >= g, t)", "`cohort` must hold periods"),
        ("sunab(2004, t)", "`cohort` must be a column"),
        ("sunab(ifelse(t >= g, g, 0), t)", "No cohort has rows both before and after"),
        ("sunab(2 * g, 2 * t)", "`ref` must be a period .* such as -2"),
        ("sunab(g - 2002, t - 2002)", "calendar time or the time since treatment"),
        ("sunab(g, date)", "both be numbers or both be dates"),
        ("sunab(ifelse(is.na(g), 'never', '2004'), t)", "never"),
        ("sunab(code, month)", "calendar codes"),
    ],
)
def test_invalid_arguments_are_explained(term, message):
    codes = dict(
        zip(range(2001, 2007), [201010, 201011, 201012, 201101, 201102, 201103], strict=True)
    )
    data = DATA.assign(date=DATES["t"], code=DATA.g.map(codes), month=DATA.t.map(codes))
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.fit(f"y ~ {term} | id + t", data)


def split_rows(data):
    return lambda: (data[start : start + 50] for start in range(0, len(data), 50))


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, split_rows])
@pytest.mark.parametrize("cohort", [np.nan, 0, 2004])
@pytest.mark.parametrize("effects", ["id + t", "t + id[x]"])
def test_cohort_that_changes_within_a_unit_raises(convert, cohort, effects):
    data = DATA.assign(g=DATA.g.mask(DATA.id.isin([1, 41]) & (DATA.t == 2005), cohort))
    with pytest.raises(ols.DataError, match="'g' changes within 2 levels of 'id'"):
        ols.fit(f"y ~ sunab(period = t, g) | {effects}", convert(data))


def test_never_treated_codes_may_differ_within_a_unit():
    data = DATA.assign(g=DATA.g.mask(DATA.g.isna() & (DATA.t > 2003), 0))
    assert_same_effects(ols.fit(FORMULA, data, cluster="id"))


@pytest.mark.parametrize("convert", [pd.DataFrame, split_rows])
def test_cohort_may_vary_within_a_factor_that_is_not_the_unit(convert):
    data = DATA.assign(region=DATA.id // 8)
    model = ols.fit("y ~ sunab(g, t) | region + t", convert(data))
    expected = ols.fit("y ~ sunab(g, t) + factor(region) + factor(t)", data)
    assert_same_effects(model, expected)


def test_cohort_inside_a_period_raises_with_working_advice():
    data = DATA.assign(t=DATES["t"], g=DATES["g"] + pd.Timedelta(days=100))
    with pytest.raises(ols.DataError, match=r"got 2003-04-11, inside .* starts on 2003-01-01"):
        ols.fit(FORMULA, data)
    data["g"] = data.g.dt.to_period("Y").dt.start_time
    assert_same_effects(ols.fit(FORMULA, data, cluster="id"))


def test_cohort_before_the_end_of_a_period_is_treated_in_it():
    data = DATA.assign(t=DATES["t"] + pd.offsets.YearEnd(), g=DATES["g"] + pd.Timedelta(days=100))
    assert_same_effects(ols.fit(FORMULA, data, cluster="id"))


def test_negative_code_for_never_treated_is_named():
    with pytest.raises(ols.DataError, match=r"-999 count as treated throughout.*missing value"):
        ols.fit(FORMULA, DATA.fillna({"g": -999}))


def test_margins_leave_out_the_cohort():
    assert_allclose(BASELINE.margins()["estimate"], [BASELINE.params["x"]], TOLERANCE)
    with pytest.raises(ols.OlsFormulaError, match="aggregate_effects"):
        BASELINE.update(". ~ . - x").margins()
