"""Rolling fits against a separate fit of each window, and the tables of `Models`."""

import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib import pyplot

import olsformula as ols

RELATIVE_TOLERANCE = 1e-9
OUTLIER_TOLERANCE = 1e-11


def simulate_series(row_count=70, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["x", "z", "y"])
    return data.assign(
        g=np.resize(list("abc"), row_count),
        w=rng.uniform(0.5, 3, row_count),
        count=rng.integers(1, 4, row_count),
        date=pd.Timestamp("2020-01-01")
        + pd.to_timedelta(rng.integers(1, 4, row_count).cumsum(), "D"),
        patchy=data.x.mask(rng.random(row_count) < 0.1),
        price=1e6 + data.x.cumsum(),
        seconds=1.7e9 + np.arange(row_count),
        twin=data.x + 2e-3 * data.z,
    )


def assert_matches_window_fits(models, formula, windows, **options):
    expected = {window.index[-1]: ols.fit(formula, window, **options) for window in windows}
    assert list(models) == list(expected)
    for name in ("params", "bse", "pvalues"):
        table = pd.DataFrame([getattr(model, name) for model in expected.values()])
        np.testing.assert_allclose(
            getattr(models, name), table, rtol=RELATIVE_TOLERANCE, atol=1e-12
        )
    statistics = pd.concat(model.glance() for model in expected.values()).drop(columns="cov_type")
    np.testing.assert_allclose(
        models.glance()[statistics.columns], statistics, rtol=1e-8, atol=1e-12
    )
    key = list(expected)[-1]
    np.testing.assert_allclose(models[key].resid, expected[key].resid, atol=1e-9)


@pytest.mark.parametrize(
    ("terms", "options"),
    [
        ("x + z", {}),
        ("1", {}),
        ("0 + x + z", {"weights": "w"}),
        ("patchy * g", {"weights": "w"}),
        ("price + seconds + offset(z)", {}),
        ("x + twin", {}),
        ("x + z", {"cov_type": "HC3", "weights": "w"}),
        ("x", {"cov_type": "HAC", "maxlags": 2}),
        ("x", {"freq_weights": "count"}),
        ("x | g", {}),
        ("1 | x ~ twin", {}),
    ],
)
def test_rolling_fits_match_separate_fits(terms, options):
    data, formula = simulate_series(), f"y ~ {terms}"
    windows = [data.iloc[stop - 20 : stop] for stop in range(20, len(data) + 1)]
    assert_matches_window_fits(
        ols.fit_rolling(formula, data, 20, **options), formula, windows, **options
    )


def test_expanding_fits_match_separate_fits(monkeypatch):
    monkeypatch.setattr("olsformula.linalg.rolling._TASK_ENTRIES", 1)
    monkeypatch.setattr("olsformula.linalg.rolling._MIN_TASK_WINDOWS", 7)
    data = simulate_series()
    windows = [data.iloc[:stop] for stop in range(4, len(data) + 1)]
    assert_matches_window_fits(ols.fit_rolling("y ~ x + z", data), "y ~ x + z", windows)


@pytest.mark.parametrize("window", ["30D", np.timedelta64(720, "h"), pd.DateOffset(months=1)])
@pytest.mark.parametrize("convert", [lambda d: d, lambda d: d.assign(date=d.date.astype(str))])
def test_duration_windows_match_separate_fits(window, convert):
    data = simulate_series()
    data.loc[30, "date"] = data.date[31]
    duration = window if isinstance(window, pd.DateOffset) else pd.Timedelta(window)
    windows = [
        data[(data.date > end - duration) & (data.date <= end)] for end in data.date.unique()
    ]
    models = ols.fit_rolling("y ~ x", convert(data), window, time="date", min_rows=5)
    assert_matches_window_fits(models, "y ~ x", [w for w in windows if len(w) >= 5])


def test_daily_duration_windows_equal_row_windows():
    data = simulate_series().set_axis(pd.date_range("2020-01-01", periods=70))
    models = ols.fit_rolling("y ~ x", data, "10D")
    pd.testing.assert_frame_equal(models.params, ols.fit_rolling("y ~ x", data, 10).params)
    assert models["2020-01-10"].nobs == 10


def test_panel_windows_follow_unit_and_time_in_any_row_order():
    data = pd.concat(
        {seed: simulate_series(20 + 9 * seed, seed) for seed in range(3)}, names=["id"]
    )
    data = data.reset_index(names=["id", "t"])
    models = ols.fit_rolling(
        "y ~ lag(x)", data.sample(frac=1, random_state=0), 9, unit="id", time="t"
    )
    lagged = data.assign(x=data.groupby("id").x.shift())
    expected = [
        ols.fit("y ~ x", rows.iloc[stop - 9 : stop]).params
        for _, rows in lagged.groupby("id")
        for stop in range(9, len(rows) + 1)
    ]
    np.testing.assert_allclose(models.params.sort_index(), expected, rtol=RELATIVE_TOLERANCE)
    repeated_index = ols.fit_rolling("y ~ x", data.set_index("t"), 9, unit="id")
    assert repeated_index.params.index.names == ["id", "t"]


@pytest.mark.parametrize("column", ["x", "y", "w"])
@pytest.mark.parametrize("row", range(20, 30))
def test_outlier_leaves_no_trace_outside_its_windows(column, row):
    data = simulate_series()
    expected = ols.fit_rolling("y ~ x + z", data, 10, weights="w").bse
    data.loc[row, column] = 1e14
    with warnings.catch_warnings(action="ignore", category=ols.OlsFormulaWarning):
        actual = ols.fit_rolling("y ~ x + z", data, 10, weights="w").bse
    others = expected.index.difference(range(row, row + 10))
    np.testing.assert_allclose(actual.loc[others], expected.loc[others], rtol=OUTLIER_TOLERANCE)


@pytest.mark.parametrize("cov_type", ["classical", "HC1"])
def test_window_without_a_level_has_nan_for_what_depends_on_it(cov_type):
    data = simulate_series(60).assign(g=[*"ab" * 10, *"abc" * 7, *"bc" * 9, "b"])
    with warnings.catch_warnings(action="ignore", category=ols.OlsFormulaWarning):
        params = ols.fit_rolling("y ~ x + g", data, 12, cov_type=cov_type).params
    expected = ols.fit("y ~ x + g", data[:12]).params.reindex(params.columns)
    np.testing.assert_allclose(params.loc[11], expected, rtol=RELATIVE_TOLERANCE)
    assert params.loc[59].dropna().to_dict() == pytest.approx(
        {"x": ols.fit("y ~ x + g", data[-12:]).params["x"]}
    )


def test_constant_predictor_makes_the_intercept_inestimable():
    data = simulate_series().assign(level=lambda d: d.z.where(d.index >= 20, 5.0))
    models = ols.fit_rolling("y ~ x + level", data, 10)
    assert models.params.loc[9].isna().tolist() == [True, False, True]
    assert models.bse.loc[9, "x"] == pytest.approx(ols.fit("y ~ x", data[:10]).bse["x"])


@pytest.mark.parametrize(
    "term",
    [
        "scale(x)",
        "ns(x, 2)",
        "poly(x, 2)",
        "cut(x, 2)",
        "I(x > mean(x))",
        "lead(x)",
        "lag(x, -1)",
        "demean(x)",
        "as.numeric(factor(g))",
    ],
)
def test_terms_that_read_later_rows_raise(term):
    with pytest.raises(ols.FormulaError, match=r"later|after the end"):
        ols.fit_rolling(
            f"y ~ {term}", simulate_series(), 20, env={"demean": lambda x: x - x.mean()}
        )


@pytest.mark.parametrize(
    "term",
    [
        "poly(x, 2, raw = TRUE)",
        "ns(x, knots = 0, Boundary.knots = c(-5, 5))",
        "square(x)",
        "diff(x)",
        "i(g, ref = 'b')",
    ],
)
def test_windows_do_not_depend_on_later_rows(term):
    data, env = simulate_series(), {"square": lambda x: x**2}
    actual, expected = (
        ols.fit_rolling(f"y ~ {term}", d, 20, env=env).params for d in (data, data[:40])
    )
    np.testing.assert_allclose(actual.loc[expected.index], expected, rtol=RELATIVE_TOLERANCE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "`window` must be"),
        ({"window": 2.5}, "`window` must be"),
        ({"window": "20"}, "`window` must be"),
        ({"window": "5D"}, "`time` must be a column of dates"),
        ({"window": 500}, "No window is full"),
        ({"window": 10, "time": "count"}, "share theirs with another"),
        ({"min_rows": 0}, "`min_rows` must be"),
    ],
)
def test_invalid_windows_raise(options, message):
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.fit_rolling("y ~ x", simulate_series(), **options)


def test_descending_date_index_raises():
    with pytest.raises(ols.DataError, match="not in increasing order"):
        ols.fit_rolling("y ~ x", simulate_series().set_index("date")[::-1], 10)


def test_panel_index_without_unit_raises():
    with pytest.raises(ols.DataError, match="could cross units"):
        ols.fit_rolling("homicide ~ poverty", ols.datasets.castle().set_index(["state", "year"]), 5)


def test_too_many_individual_windows_raise():
    with pytest.raises(ols.DataError, match="the limit is 100,000"):
        ols.fit_rolling("y ~ x", simulate_series(110_000), 10, cov_type="HAC", maxlags=1)


def test_rolling_fit_of_polars_frame_and_pickle_match():
    data = simulate_series().assign(name=["secret"] * 5 + ["other"] * 65)
    options = {"subset": "name != 'secret'", "time": "date"}
    models = ols.fit_rolling("y ~ x", data, 10, **options)
    from_polars = ols.fit_rolling("y ~ x", pl.from_pandas(data), 10, **options)
    pd.testing.assert_frame_equal(from_polars.params, models.params)
    restored = pickle.loads(pickle.dumps(models))
    pd.testing.assert_frame_equal(restored.params, models.params)
    assert restored[14].nobs == 10


def test_model_tables_have_nan_for_absent_coefficients():
    models = ols.fit_each(
        "body_mass_g ~ species", ols.datasets.penguins().query("island != 'Torgersen'"), by="island"
    )
    for island, model in models.items():
        pd.testing.assert_series_equal(
            models.bse.loc[island].dropna(), model.bse, check_names=False
        )
    assert np.isnan(models.params.loc["Dream", "species[T.Gentoo]"])


def test_predictions_by_group_match_the_interaction_model():
    data = simulate_series()
    newdata = simulate_series(9, seed=1).set_axis(list("abcdefghi")).assign(g=[*"ccabcaab", None])
    models = ols.fit_each("cbind(y, z) ~ x", data, by="g")
    expected = pd.DataFrame({y: ols.fit(f"{y} ~ x * g", data).predict(newdata) for y in "yz"})
    pd.testing.assert_frame_equal(models.predict(newdata), expected, rtol=RELATIVE_TOLERANCE)
    assert list(models.predict(newdata[["x"]]).columns) == list(models)
    with pytest.raises(ols.DataError, match="no model for"):
        models.predict(newdata.assign(g="d"))
    assert models.predict(newdata.assign(g="d"), unseen="nan").isna().all(axis=None)


def test_coefficient_plot_draws_a_path_and_band_for_each_unit():
    models = ols.fit_rolling("y ~ x", simulate_series(), 10, unit="g", time="date")
    (ax,) = models.plot_coefficients("x").axes
    paths = np.concatenate([line.get_ydata() for line in ax.lines[1:]])
    np.testing.assert_array_equal(paths, models.params["x"])
    assert len(ax.collections) == 3
    pyplot.close(ax.figure)
