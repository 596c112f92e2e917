"""`unit=` and `time=`: lags, HAC errors and serial tests in a declared panel."""

import json
import pickle
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference" / "declared_panels"
FIXEST_CASES = json.loads((REFERENCE_DIRECTORY / "expected.json").read_text())
# Files that release 0.2.0 saved, with its predictions, for lags whose meaning has since changed.
VERSION_2_PATH = Path(__file__).parents[1] / "data" / "lags_v2.jsonl"
VERSION_2_CASES = list(map(json.loads, VERSION_2_PATH.read_text().splitlines()))
RELATIVE_TOLERANCE = 1e-8
PRINTED_TOLERANCE = 1e-6  # for fixest's figures of six decimals
PANEL = {"unit": "id", "time": "t"}
CASTLE_PANEL = {"unit": "state", "time": "year"}


@pytest.fixture
def panel():
    return pd.read_csv(REFERENCE_DIRECTORY / "panel.csv")


@pytest.fixture
def series():
    rng = np.random.default_rng(0)
    x = rng.normal(size=200).cumsum()
    return pd.DataFrame({"t": range(200), "x": x, "y": x + rng.normal(size=200).cumsum()})


def assert_same_estimates(actual, expected):
    assert_allclose(actual.params, expected.params, rtol=RELATIVE_TOLERANCE)
    assert_allclose(actual.bse, expected.bse, rtol=RELATIVE_TOLERANCE)


def to_stream(data, chunk_size=17):
    return lambda: (data[start : start + chunk_size] for start in range(0, len(data), chunk_size))


def get_durbin_watson(model):
    _, separator, rest = str(model.summary()).partition("Durbin-Watson:")
    return float(rest.split()[0]) if separator else None


@pytest.mark.parametrize("case", FIXEST_CASES)
def test_panel_hac_matches_fixest(panel, case):
    options = {"weights": case["weights"], "maxlags": case["maxlags"]}
    model = ols.fit(case["formula"], panel, cov_type="HAC", **options, **PANEL)
    for name in ("estimate", "se", "pvalue"):
        assert_allclose(model.tidy()[name], case[name], rtol=RELATIVE_TOLERANCE)


def test_castle_hac_needs_a_declared_panel():
    model = ols.fit("log(homicide) ~ law | state + year", ols.datasets.castle())
    with pytest.raises(ols.DataError, match="absorbed effects, HAC needs time="):
        model.with_cov("HAC", maxlags=2)
    with pytest.raises(ols.DataError, match="unit="):
        model.with_cov("HAC", time="year")
    with pytest.raises(ols.OlsFormulaError, match="`time` must be the column of periods"):
        model.with_cov("HAC", unit="state")
    robust = model.with_cov("HAC", maxlags=2, **CASTLE_PANEL)
    assert robust.bse["law"] == pytest.approx(0.044193, abs=PRINTED_TOLERANCE)
    assert round(robust.pvalues["law"], 4) == 0.0753


def test_castle_differences_with_clusters_need_a_declared_panel():
    formula, castle = "diff(log(homicide)) ~ diff(law) + factor(year)", ols.datasets.castle()
    with pytest.raises(ols.FormulaError, match=r"no unit and no time.*unit="):
        ols.fit(formula, castle, cluster="state")
    with pytest.raises(ols.FormulaError, match="no unit and no time"):
        ols.fit(formula, castle).with_cov(cluster="state")
    with pytest.raises(ols.FormulaError, match="no unit and no time"):
        ols.fit("homicide ~ lag(law) | state", castle)
    row = ols.fit(formula, castle, cluster="state", **CASTLE_PANEL).tidy().loc["diff(law)"]
    assert_allclose([row["estimate"], row["se"]], [0.089726, 0.057342], atol=PRINTED_TOLERANCE)


@pytest.mark.filterwarnings("ignore:.*clusters are few")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "covariance", [{}, {"cov_type": "HAC"}, {"cov_type": "DK"}, {"cluster": "id"}]
)
@pytest.mark.parametrize(
    "formula", ["y ~ x", "diff(y) ~ lag(diff(x), 0:1) + lead(z)", "y ~ lag(x) | id"]
)
def test_declared_panel_does_not_depend_on_row_order(panel, formula, covariance, seed):
    panel["y"] = panel.groupby("id")["y"].cumsum()
    shuffled = panel.sample(frac=1, random_state=seed)
    actual, expected = (ols.fit(formula, d, **covariance, **PANEL) for d in (shuffled, panel))
    assert_same_estimates(actual, expected)
    assert str(actual.summary()) == str(expected.summary())
    assert_allclose(actual.predict(shuffled).sort_index(), expected.predict(panel))
    if "|" not in formula:
        results = [
            m.residual_test("breusch-godfrey", order=2).statistic for m in (actual, expected)
        ]
        assert_allclose(*results, rtol=RELATIVE_TOLERANCE)
    first, second = (m.diagnose().table.loc["autocorrelation"] for m in (actual, expected))
    assert first["status"] == second["status"]
    assert_allclose(first["statistic"], second["statistic"], rtol=RELATIVE_TOLERANCE)


@pytest.mark.parametrize("order", [["id", "t"], ["t", "id"]])
@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ x | id"])
@pytest.mark.parametrize("maxlags", [0, 3])
def test_streamed_panel_hac_matches_in_memory(panel, order, formula, maxlags):
    panel = panel.assign(id="unit " + panel["id"].astype(str)).sort_values(order)
    options = {"cov_type": "HAC", "maxlags": maxlags, **PANEL}
    actual, expected = (ols.fit(formula, d, **options) for d in (to_stream(panel), panel))
    assert_same_estimates(actual, expected)
    with pytest.raises(ols.DataError, match="out of order"):
        ols.fit(formula, to_stream(panel.sample(frac=1, random_state=0)), **options)


def test_unit_list_identifies_units_by_combination(panel):
    panel = panel.assign(a=panel["id"] % 3, b=(panel["id"] // 3).astype(str) + "b")
    expected = ols.fit("y ~ lag(x)", panel, cov_type="HAC", **PANEL)
    model = ols.fit("y ~ lag(x)", panel, cov_type="HAC", unit=["a", "b"], time="t")
    assert_same_estimates(model, expected)
    assert "a, b" in str(model.summary())
    for formula, cov_type in (("y ~ lag(x)", None), ("y ~ x", "HAC")):
        with pytest.raises(ols.DataError, match="several columns identify a unit"):
            ols.fit(formula, panel, cov_type=cov_type, unit="a", time="t")


def test_unit_alone_shifts_by_position_within_units(panel):
    assert_same_estimates(
        ols.fit("y ~ lag(x)", panel, unit="id"), ols.fit("y ~ lag(x, by = id)", panel)
    )


def test_panel_given_as_values_fits_but_does_not_predict_lags(panel):
    model = ols.fit("y ~ lag(x)", panel, unit=panel["id"], time=panel["t"].to_numpy())
    assert_same_estimates(model, ols.fit("y ~ lag(x)", panel, **PANEL))
    with pytest.raises(ols.DataError, match="given as values"):
        model.predict(panel)


def test_panel_survives_with_cov_and_update(panel):
    model = (
        ols.fit("y ~ x", panel, **PANEL).with_cov("HC1").update(". ~ . + lag(z)", cov_type="HC0")
    )
    expected = ols.fit("y ~ x + lag(z)", panel, cov_type="HAC", **PANEL)
    assert_same_estimates(model.with_cov("HAC"), expected)
    with pytest.raises(ols.FormulaError, match="Refit with update"):
        ols.fit("y ~ lag(x)", panel).with_cov("HAC", **PANEL)


def test_fit_each_uses_the_panel(panel):
    panel["g"] = panel["id"] % 2
    models = ols.fit_each("y ~ lag(x)", panel, by="g", cov_type="HAC", **PANEL)
    for key, group in panel.groupby("g"):
        assert_same_estimates(models[key], ols.fit("y ~ lag(x)", group, cov_type="HAC", **PANEL))


def test_saved_and_pickled_panels_predict_the_same(panel, tmp_path):
    panel["id"] = "person " + panel["id"].astype(str)
    model = ols.fit("diff(y) ~ lag(diff(x))", panel, cov_type="HAC", **PANEL)
    model.save(tmp_path / "model.json")
    assert "person" not in (tmp_path / "model.json").read_text()
    shuffled = panel.sample(frac=1, random_state=0)
    for restored in (ols.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model))):
        assert str(restored.summary()) == str(model.summary())
        assert_allclose(restored.predict(shuffled).sort_index(), model.predict(panel))
        assert_same_estimates(restored.update(data=shuffled), model)


@pytest.mark.parametrize("case", VERSION_2_CASES)
def test_version_2_lags_predict_as_they_were_saved(panel, case, tmp_path):
    (tmp_path / "model.json").write_text(json.dumps(case["file"]))
    rows = panel.sort_values(["id", "t"])[:30]
    actual = ols.load(tmp_path / "model.json").predict(rows)
    assert_allclose(actual, case["predictions"], rtol=RELATIVE_TOLERANCE)


def test_margins_use_the_declared_panel(panel):
    panel["x"] += 10
    actual = ols.fit("y ~ lag(log(x)) + t", panel, **PANEL).margins()
    expected = ols.fit("y ~ lag(log(x), by = id, time = t) + t", panel).margins()
    pd.testing.assert_frame_equal(pd.DataFrame(actual), pd.DataFrame(expected))


def test_variance_test_rejects_a_lag_that_fitted_rows_lack(panel):
    with pytest.raises(ols.DataError, match=r"lag\(z\).* is missing in"):
        ols.fit("y ~ x", panel, **PANEL).residual_test("breusch-pagan", on="lag(z)")


def test_duckdb_relation_needs_time(series):
    connection = duckdb.connect()
    connection.register("series", series.sample(frac=1, random_state=0))
    relation = connection.sql("select t, avg(x) as x, avg(y) as y from series group by t")
    model = ols.fit("y ~ x", relation)
    for call in (
        lambda: model.with_cov("HAC"),
        lambda: model.update(". ~ lag(x)"),
        lambda: model.residual_test("durbin-watson"),
        lambda: pickle.loads(pickle.dumps(model)).residual_test("breusch-godfrey"),
    ):
        with pytest.raises(ols.DataError, match=r"row order.*time="):
            call()
    assert get_durbin_watson(model) is None
    assert np.isnan(model.diagnose().table.loc["autocorrelation", "statistic"])
    actual = ols.fit("y ~ lag(x)", relation, cov_type="HAC", time="t")
    assert_same_estimates(actual, ols.fit("y ~ lag(x)", series, cov_type="HAC"))


def test_summary_durbin_watson_follows_time(series):
    expected = pytest.approx(
        ols.fit("y ~ x", series).residual_test("durbin-watson").statistic, abs=1e-3
    )
    shuffled = series.sample(frac=1, random_state=0)
    assert get_durbin_watson(ols.fit("y ~ x", shuffled, time="t")) == expected
    assert get_durbin_watson(ols.fit("y ~ x", to_stream(series), time="t")) == expected
    assert get_durbin_watson(ols.fit("y ~ x", series.assign(id=1), **PANEL)) == expected
    assert get_durbin_watson(ols.fit("y ~ x", to_stream(shuffled), time="t")) is None


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x", PANEL),
        ("y ~ x", {"time": "t"}),
        ("y ~ x", {"freq_weights": "id"}),
        ("y ~ x | id", {}),
    ],
)
def test_summary_omits_durbin_watson_where_the_test_is_refused(panel, formula, options):
    model = ols.fit(formula, panel, **options)
    with pytest.raises(ols.DataError):
        model.residual_test("durbin-watson")
    assert get_durbin_watson(model) is None


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ("by = state, time = year", {"unit": "state", "time": "year"}),
        ("time = row", {"time": "row"}),
    ],
)
def test_serial_methods_follow_the_keys_of_lags(keys, options):
    table = ols.datasets.castle().assign(row=np.arange(550))
    formula = f"log(homicide) ~ lag(poverty, {keys})"
    actual = ols.fit(formula, table.sample(frac=1, random_state=0))
    expected = ols.fit(formula, table, **options)
    assert_allclose(actual.with_cov("HAC", maxlags=2).bse, expected.with_cov("HAC", maxlags=2).bse)
    assert_allclose(*(m.residual_test("breusch-godfrey").statistic for m in (actual, expected)))
    assert_allclose(*(m.diagnose().table.statistic["autocorrelation"] for m in (actual, expected)))
    actual_lines, expected_lines = (
        [line.split()[-1] for line in str(m.summary()).splitlines() if "Durbin" in line]
        for m in (actual, expected)
    )
    assert actual_lines == expected_lines


@pytest.mark.parametrize(
    "terms", ["lag(law, by = state, time = I(year + 1))", "lag(law, by = state) + lag(poverty)"]
)
def test_serial_methods_need_a_declared_panel_if_lags_do_not_name_one(terms):
    model = ols.fit(f"log(homicide) ~ {terms}", ols.datasets.castle())
    with pytest.raises(ols.DataError, match="time= and, in a panel, unit="):
        model.with_cov("HAC")
    with pytest.raises(ols.DataError, match="time= and, in a panel, unit="):
        model.residual_test("breusch-godfrey")
    assert model.diagnose().table.status["autocorrelation"] == "not tested"
    assert "Durbin" not in str(model.summary())


@pytest.mark.parametrize("unit", [None, "region"])
@pytest.mark.parametrize("formula", ["log(homicide) ~ poverty", "log(homicide) ~ poverty | region"])
def test_diagnosis_with_repeated_times_does_not_depend_on_row_order(formula, unit):
    table = ols.datasets.castle()
    actual, expected = (
        ols.fit(formula, rows, unit=unit, time="year").diagnose()
        for rows in (table.sample(frac=1, random_state=0), table)
    )
    assert actual.table.status["autocorrelation"] == "not tested"
    assert "order is undefined" in " ".join(str(actual).split())
    assert actual.table.status.equals(expected.table.status)
    assert_allclose(actual.table.statistic, expected.table.statistic)
