"""``lag``, ``lead`` and ``diff`` compared with pandas. See test_indicators for fixest."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

TOLERANCE = 1e-10
REFERENCE_TOLERANCE = 1e-6


@pytest.fixture
def panel():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"firm": np.tile(list("abcd"), 30), "t": np.repeat(np.arange(30), 4)})
    rows[["x", "y"]] = rng.normal(size=(120, 2))
    rows["g"] = rng.choice(["u", "v", "w"], 120)
    return rows.drop([9, 50, 51])


def assert_same_fit(model, expected):
    assert_allclose(model.params, expected.params, rtol=TOLERANCE)
    assert model.resid.index.equals(expected.resid.index)


def test_lag_is_evaluated_before_subset(sample_data):
    model = ols.fit("y ~ lag(x)", sample_data, subset=np.arange(12) != 3)
    assert model.params["lag(x)"] == pytest.approx(1.197403, abs=REFERENCE_TOLERANCE)


@pytest.mark.parametrize(
    ("term", "compute_expected"),
    [
        ("lag(x, 2)", lambda d: d.x.shift(2)),
        ("lead(x, by = firm)", lambda d: d.groupby("firm").x.shift(-1)),
        ("diff(x, 2, by = firm)", lambda d: d.groupby("firm").x.diff(2)),
        ("diff(diff(x))", lambda d: d.x.diff().diff()),
        ("lag(g, by = firm)", lambda d: d.groupby("firm").g.shift()),
        ("lag(firm == 'a')", lambda d: (d.firm == "a").astype(float).shift()),
        ("lag(x, by = interaction(firm, g))", lambda d: d.groupby(["firm", "g"]).x.shift()),
        ("lag(t, 0)", lambda d: d.t),
    ],
)
@pytest.mark.parametrize("subset", [None, "firm != 'a'"])
def test_positional_lag_matches_pandas_shift(panel, term, compute_expected, subset):
    expected = ols.fit("y ~ z", panel.assign(z=compute_expected(panel)), subset=subset)
    assert_same_fit(ols.fit(f"y ~ {term}", panel, subset=subset), expected)


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("2020-01-01", periods=30, freq="YS"),
        pd.date_range("2020-01-31", periods=30, freq="ME"),
        pd.date_range("2020-01-01", periods=30, freq="QS") + pd.Timedelta("14D"),
        pd.period_range("2020-01", periods=30, freq="Q"),
        pd.date_range("2020-01-01", periods=30, freq="7D"),
        pd.date_range("2020-03-20 09:00", periods=30, freq="D", tz="Europe/Paris"),
        pd.date_range("2020-10-24 20:00", periods=30, freq="h", tz="Europe/Paris"),
        pd.to_timedelta(np.arange(30) * 15, unit="min"),
        pd.CategoricalIndex(np.arange(1990, 2020)),
        pd.Index(np.arange(30) * 5.0),
        pd.Index(2**62 + np.arange(30)),
    ],
    ids=lambda times: f"{times.dtype} {times[1]}",
)
def test_time_lag_is_independent_of_row_order(panel, times):
    rows = panel.assign(when=times[panel.t]).sample(frac=1, random_state=0)
    earlier = pd.MultiIndex.from_arrays([rows.firm, rows.t - 2])
    rows["z"] = rows.set_index(["firm", "t"]).x.reindex(earlier).to_numpy()
    model = ols.fit("y ~ lag(x, 2, firm, when)", rows)
    assert_same_fit(model, ols.fit("y ~ z", rows))
    # Alternate periods must not be treated as consecutive.
    even = rows[rows.t % 2 == 0]
    assert_allclose(model.predict(even).dropna(), model.fittedvalues[rows.t % 2 == 0])


def test_time_lag_handles_sparse_panel():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"unit": np.arange(300) // 3, "t": np.arange(300), "y": rng.random(300)})
    expected = ols.fit("y ~ z", rows.assign(z=rows.groupby("unit").y.shift()))
    assert_same_fit(ols.fit("y ~ lag(y, by = unit, time = t)", rows), expected)


@pytest.mark.parametrize("name", ["firm", "t"])
def test_rows_with_missing_unit_or_time_are_excluded_from_lag(panel, name):
    rows = panel.assign(**{name: panel[name].mask(panel.index.isin([20, 24]))})
    formula = "y ~ lag(x, 1, firm, t)"
    assert_same_fit(ols.fit(formula, rows), ols.fit(formula, panel.drop([20, 24])))


def test_duplicate_time_error_lists_rows(panel):
    with pytest.raises(ols.DataError, match=r"the same in 2 rows \(0, 999\)"):
        ols.fit("y ~ lag(x, 1, firm, t)", pd.concat([panel, panel[:1].set_axis([999])]))
    with pytest.raises(ols.DataError, match="name its units with by"):
        ols.fit("y ~ lag(x, time = t)", panel)


def test_undefined_value_is_shifted_with_lag(sample_data):
    with pytest.raises(ols.DataError, match=r"undefined in 1 row \(1\)"):
        ols.fit("y ~ lag(log(x - 1.5))", sample_data)
    assert ols.fit("y ~ lead(log(x - 1.5))", sample_data).nobs == 11


def test_prediction_lags_within_new_data(panel):
    model = ols.fit("y ~ lag(x, by = firm)", panel)
    predicted = model.predict(panel[-8:])
    assert predicted[:4].isna().all()
    assert_allclose(predicted[4:], model.fittedvalues[-4:], rtol=TOLERANCE)


@pytest.mark.parametrize("env", [{}, {"lag": lambda x: x.shift()}])
def test_fit_each_lags_each_group_before_subset(panel, env):
    options = {"subset": "g != 'u' & firm != 'a'", "env": env}
    models = ols.fit_each("cbind(y, t, -y) ~ lag(x)", panel, by="firm", **options)
    assert len(models) == 9
    assert_same_fit(models["b", "y"], ols.fit("y ~ lag(x)", panel[panel.firm == "b"], **options))


@pytest.mark.parametrize(
    "call",
    [
        lambda model, rows: ols.fit("y ~ lag(x)", lambda: [rows]),
        lambda model, rows: ols.fit("y ~ x", lambda: [rows], subset="diff(x) > 0"),
        lambda model, rows: model.predict(dd.from_pandas(rows, 2)),
        lambda model, rows: model.emmeans("g"),
        lambda model, rows: model.plot_effect("x"),
    ],
)
def test_lag_is_rejected_on_streams_and_reference_grids(panel, call):
    with pytest.raises(ols.FormulaError, match="Compute it beforehand"):
        call(ols.fit("y ~ lag(x) + g", panel), panel)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("lag(x, firm)", "by = firm"),
        ("lag(x, 0.5)", "`k` must be an integer"),
        ("lag(x, by = 'firm')", "not be in quotes"),
        ("lag(x, 1, firm, t / 4)", "integers or dates"),
        ("lag(x, 1, t, firm)", "numbers or dates"),
        ("lag(x, 1, firm, (t + 5)^2)", "unevenly spaced"),
    ],
)
def test_invalid_lag_arguments_raise(panel, term, message):
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.fit(f"y ~ {term}", panel)


def test_a_lag_across_the_units_of_a_panel_is_rejected():
    castle = ols.datasets.castle()
    with pytest.raises(ols.FormulaError, match="no unit and no time"):
        ols.fit("homicide ~ lag(poverty) | state + year", castle)
    assert ols.fit("homicide ~ lag(poverty, 1, state) | state + year", castle).nobs == 500
