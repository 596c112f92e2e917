"""The rows of rolling windows on calendars: months, Periods and time zones."""

import numpy as np
import pandas as pd
import pytest

import olsformula as ols

ROW_COUNT = 40
DATA = pd.DataFrame(np.random.default_rng(0).normal(size=(ROW_COUNT, 2)), columns=["x", "y"])


def make_dates(frequency, start="2020-03-01", tz=None):
    return pd.date_range(start, periods=ROW_COUNT, freq=frequency, tz=tz)


@pytest.mark.parametrize(
    ("index", "window"),
    [
        *((make_dates(code), pd.DateOffset(months=6)) for code in ("MS", "ME", "BME", "BMS")),
        (make_dates("MS", "2021-02-01"), pd.DateOffset(months=6)),
        (make_dates("ME", tz="Europe/Paris"), pd.DateOffset(months=6)),
        (make_dates("QE"), pd.DateOffset(years=1, months=6)),
        (make_dates("ME"), pd.offsets.MonthEnd(6)),
        (make_dates("ME").to_period(), pd.DateOffset(months=6)),
        (make_dates("D").to_period(), "6D"),
        (make_dates("D").astype(str), "6D"),
        (pd.Index(make_dates("D").date), "6D"),
        (make_dates("D", tz="America/New_York"), "6D"),
        (make_dates("D", "2020-10-20", "America/New_York"), "6D"),
        (make_dates("h", "2020-03-07 12:00", "America/New_York"), "6h"),
    ],
)
def test_duration_of_six_periods_matches_six_rows(index, window):
    data = DATA.set_axis(index)
    expected = ols.fit_rolling("y ~ x", data, 6).params
    pd.testing.assert_frame_equal(ols.fit_rolling("y ~ x", data, window).params, expected)


@pytest.mark.parametrize("start", ["2020-03-07 20:00", "2020-10-31 20:00"])
def test_offset_may_start_at_a_skipped_or_repeated_time(start):
    data = DATA.set_axis(make_dates("h", start, "America/New_York"))
    row_counts = ols.fit_rolling("y ~ x", data, pd.DateOffset(days=1)).glance().nobs
    assert row_counts.between(23, 25).all()
    assert row_counts.iloc[-1] == 24


@pytest.mark.parametrize(
    "index",
    [
        make_dates("ME").to_period(),
        make_dates("D").astype(str),
        pd.MultiIndex.from_product([["firm"], make_dates("D")]),
    ],
)
def test_index_of_decreasing_dates_is_refused(index):
    with pytest.raises(ols.DataError, match="not in increasing order"):
        ols.fit_rolling("y ~ x", DATA.set_axis(index[::-1]), 6)


@pytest.mark.parametrize("window", [10**30, pd.DateOffset(years=10**6)])
def test_oversized_window_raises_a_package_error(window):
    with pytest.raises(ols.OlsFormulaError, match="window"):
        ols.fit_rolling("y ~ x", DATA.set_axis(make_dates("D")), window)


@pytest.mark.parametrize("index", [make_dates("D"), make_dates("D").to_period()])
def test_text_selects_a_window_by_its_date(index):
    models = ols.fit_rolling("y ~ x", DATA.set_axis(index), 6)
    assert "2020-03-10" in models
    assert "2020-03-01" not in models
    assert models["2020-03-10"] is models[index[9]]
