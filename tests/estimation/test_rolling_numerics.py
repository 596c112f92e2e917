"""Rolling fits of ill-conditioned, rank-deficient and irregular windows."""

import numpy as np
import pandas as pd
import pytest

import olsformula as ols

RELATIVE_TOLERANCE = 1e-9
WINDOW = 20

pytestmark = pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")


def simulate_series(row_count=90):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["x", "z", "y"])
    return data.assign(
        w=rng.uniform(0.5, 3, row_count),
        g=np.resize([*"abcd" * 5, *"bcd" * 8, *"cd" * 13, *"abcd" * 5], row_count),
        price=100 + data.x.cumsum(),
        tracker=200 + 2 * data.x.cumsum() + 2e-3 * data.y,
        twin=data.x + 1e-3 * data.z,
        pegged=np.where(data.index < 50, 2 * data.x + 5, data.z),
        tiny=1e-170 * data.z,
    )


def assert_matches_individual_fits(monkeypatch, models, *arguments, **options):
    monkeypatch.setattr("olsformula.estimation.rolling._solve_in_batches", lambda *_: [])
    expected = ols.fit_rolling(*arguments, **options)
    for name in ("params", "bse"):
        pd.testing.assert_frame_equal(
            getattr(models, name), getattr(expected, name), rtol=RELATIVE_TOLERANCE, atol=1e-11
        )
    pd.testing.assert_frame_equal(models.glance(), expected.glance(), rtol=RELATIVE_TOLERANCE)


@pytest.mark.parametrize(("window", "weights"), [(WINDOW, None), (WINDOW, "w"), (None, None)])
@pytest.mark.parametrize(
    "formula",
    [
        "tracker ~ price",
        "tracker ~ price + g",
        "y ~ x + twin",
        "y ~ x + g",
        "y ~ 0 + g + x",
        "y ~ x + pegged + price",
        "y ~ x + z + I(x + z) + price",
    ],
)
def test_dependent_columns_need_no_individual_fits(monkeypatch, formula, window, weights):
    arguments, options = (formula, simulate_series(), window), {"weights": weights}
    with monkeypatch.context() as patch:
        patch.setattr("olsformula.estimation.rolling._MAX_INDIVIDUAL_WINDOWS", 0)
        models = ols.fit_rolling(*arguments, min_rows=WINDOW, **options)
    assert_matches_individual_fits(monkeypatch, models, *arguments, min_rows=WINDOW, **options)


def test_column_whose_squares_underflow_is_not_aliased():
    actual, expected = (
        ols.fit_rolling(f"y ~ x + {name}", simulate_series(), WINDOW).params["x"]
        for name in ("tiny", "z")
    )
    np.testing.assert_allclose(actual, expected, rtol=RELATIVE_TOLERANCE)


def test_month_windows_whose_starts_decrease_match_individual_fits(monkeypatch):
    data = simulate_series(200).set_axis(pd.date_range("2021-02-20", periods=200, freq="5h"))
    arguments = ("y ~ x", data, pd.DateOffset(months=1))
    assert_matches_individual_fits(monkeypatch, ols.fit_rolling(*arguments), *arguments)


@pytest.mark.parametrize("window", [12, "30D", None])
def test_panel_windows_match_those_of_each_unit(window):
    rng = np.random.default_rng(1)
    data = simulate_series().assign(id=np.repeat([2, 0, 1, 3], [40, 1, 19, 30]))
    days = pd.Series(rng.integers(1, 5, len(data))).groupby(data.id).cumsum()
    data["date"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")
    options = {"time": "date", "weights": "w"}
    shuffled = data.sample(frac=1, random_state=0)
    actual = ols.fit_rolling("y ~ x", shuffled, window, unit="id", **options)
    expected = pd.concat(
        ols.fit_rolling("y ~ x", rows, window, **options).bse
        for _, rows in data[data.id != 0].groupby("id")
    )
    pd.testing.assert_frame_equal(
        actual.bse.sort_index(), expected.sort_index(), rtol=RELATIVE_TOLERANCE
    )


def test_duration_with_a_finer_resolution_than_the_dates_selects_the_same_rows():
    data = simulate_series().set_axis(pd.date_range("2020-01-01", periods=90, unit="s"))
    actual, expected = (ols.fit_rolling("y ~ x", data, w, min_rows=5) for w in ("9D 1ms", 10))
    pd.testing.assert_frame_equal(actual.params, expected.params)


@pytest.mark.parametrize("start", ["2020-01-01", "2020-02-01", "2021-02-01"])
def test_first_month_window_is_full_whatever_the_month_lengths(start):
    data = simulate_series().set_axis(pd.date_range(start, periods=90, freq="MS"))
    actual, expected = (ols.fit_rolling("y ~ x", data, w) for w in (pd.DateOffset(months=6), 6))
    pd.testing.assert_frame_equal(actual.params, expected.params)
