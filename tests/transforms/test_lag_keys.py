"""How `lag`, `lead` and `diff` interpret their units and times."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols


def make_series(times):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {"t": times, "x": rng.normal(size=len(times)), "y": rng.normal(size=len(times))}
    )


@pytest.fixture
def panel():
    data = make_series(np.tile(np.arange(8), 6))
    data["id"] = np.repeat(np.arange(6), 8)
    data["a"], data["b"] = data["id"] // 2, data["id"] % 2
    data["name"] = data["a"].map("region {}".format)
    data["expected"] = data.groupby("id")["x"].diff().groupby(data["id"]).shift()
    return data.sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    "term",
    [
        "lag(diff(x), by = id, time = t)",
        "lag(I(diff(x) + 0), 1, id, t)",
        "lag(diff(x, by = id, time = t))",
        "lag(diff(x), by = a^b, time = t)",
        "lag(diff(x), by = name:b, time = t)",
    ],
)
def test_nested_shifts_share_units_and_times(panel, term):
    actual, expected = ols.fit(f"y ~ {term}", panel), ols.fit("y ~ expected", panel)
    assert_allclose(actual.params, expected.params)
    assert_allclose(actual.predict(panel), expected.predict(panel))


def test_shift_with_two_meanings_is_rejected(panel):
    with pytest.raises(ols.FormulaError, match=r"diff\(y\) appears twice"):
        ols.fit("diff(y) ~ lag(diff(y), by = id, time = t)", panel)


def test_business_days_are_consecutive_periods():
    data = make_series(pd.bdate_range("2020-01-06", periods=504).delete([7, 100, 101, 300]))
    model = ols.fit("y ~ lag(y, 1:4, time = t)", data.sample(frac=1, random_state=0))
    assert model.nobs == 496
    assert_allclose(model.params, ols.fit("y ~ lag(y, 1:4)", data).params)
    assert "business days" in str(model.summary())
    # A fitted date that the new rows lack is a gap, not a holiday.
    assert model.predict(data.drop(50)).isna().sum() == 8


def test_business_day_lags_do_not_cross_a_long_gap():
    data = make_series(pd.bdate_range("2020-01-06", periods=200).delete(range(50, 100)))
    assert ols.fit("y ~ lag(x)", data, time="t").nobs == 148


@pytest.mark.parametrize(("base", "count"), [(100, 4), (100, 12), (10, 4)])
@pytest.mark.parametrize("first_year", [2015, 80, 8])
@pytest.mark.parametrize("dtype", [int, str])
def test_calendar_codes_get_a_working_conversion(base, count, first_year, dtype):
    codes = [(first_year + year) * base + k + 1 for year in range(6) for k in range(count)]
    data = make_series(pd.Series(codes).astype(dtype)).rename(columns={"t": "date"})
    with pytest.raises(ols.DataError, match="calendar codes") as error:
        ols.fit("y ~ lag(x, time = date)", data)
    source, conversion = re.search(r"t = (.*), and .* with (.*) for", str(error.value)).groups()
    data["date"] = eval(conversion, {"t": eval(source, {"pd": pd, "data": data})})
    assert ols.fit("y ~ lag(x, time = date)", data).nobs == len(data) - 1


FRIDAYS = pd.date_range("2020-01-03", periods=100, freq="7D")
BUSINESS_DAYS = pd.bdate_range("2020-01-06", periods=250)
CALENDARS = {
    "Sunday to Thursday": pd.bdate_range(
        "2020-01-01", periods=100, freq="C", weekmask="Sun Mon Tue Wed Thu"
    ),
    "Monday to Saturday": pd.bdate_range("2020-01-01", periods=100, freq="C", weekmask="1111110"),
    "one Saturday": BUSINESS_DAYS.insert(55, pd.Timestamp("2020-03-21")),
    "last business day": pd.date_range("1980-01-01", periods=100, freq="BME"),
    "first business day of a quarter": pd.date_range("1980-01-01", periods=100, freq="BQS"),
    "third Friday": pd.date_range("1980-01-01", periods=100, freq="WOM-3FRI"),
    "Friday or Thursday": FRIDAYS - pd.to_timedelta(np.isin(range(100), [14, 51]) * 1, "D"),
    "closes in UTC": (BUSINESS_DAYS + pd.Timedelta(hours=16))
    .tz_localize("America/New_York")
    .tz_convert("UTC"),
}


@pytest.mark.parametrize("calendar", CALENDARS)
def test_calendar_dates_are_consecutive_periods(calendar, tmp_path):
    data = make_series(CALENDARS[calendar])
    model = ols.fit("y ~ lag(x, 1:4)", data.sample(frac=1, random_state=0), time="t")
    assert model.nobs == len(data) - 4
    assert_allclose(model.params, ols.fit("y ~ lag(x, 1:4)", data).params)
    model.save(path := tmp_path / "model.json")
    for row in (52, 55):  # a fitted date that the new rows lack is a gap
        assert ols.load(path).predict(data.drop(row)).isna().sum() == 8


def test_daily_dates_keep_their_gaps():
    data = make_series(pd.date_range("2020-01-01", periods=100).delete([20, 50]))
    assert ols.fit("y ~ lag(x)", data, time="t").nobs == 95


def test_uneven_times_get_a_working_conversion():
    data = make_series(np.cumsum([2, 3, 5] * 10))[::-1]
    with pytest.raises(ols.DataError, match="No two times") as error:
        ols.fit("y ~ lag(x)", data, time="t")
    ranks = eval(re.search(r"them with (.*?\))", str(error.value))[1], {"data": data})
    actual = ols.fit("y ~ lag(x)", data.assign(t=ranks), time="t")
    assert_allclose(actual.params, ols.fit("y ~ lag(x)", data[::-1]).params)


def test_date_codes_are_rejected_and_even_codes_are_not():
    codes = pd.date_range("2020-01-01", periods=60).strftime("%Y%m%d").astype(int)
    with pytest.raises(ols.DataError, match="%Y%m%d"):
        ols.fit("y ~ lag(x)", make_series(codes), time="t")
    for times in (range(201001, 202001, 100), range(20001, 20011)):
        assert ols.fit("y ~ lag(x)", make_series(times), time="t").nobs == 9


@pytest.mark.parametrize(
    ("period_count", "expected"), [(30, ["%d-%m-%Y"]), (8, ["%d-%m-%Y", "%m-%d-%Y"])]
)
def test_text_dates_get_the_formats_that_fit(period_count, expected):
    data = make_series(pd.date_range("2010-02-01", periods=period_count).strftime("%d-%m-%Y"))
    for formula, options in (("y ~ x", {"time": "t"}), ("y ~ lag(x, time = t)", {})):
        with pytest.raises(ols.DataError, match=r"pd\.to_datetime") as error:
            ols.fit(formula, data, **options)
        assert re.findall(r"format='(.*?)'", str(error.value)) == expected


def test_iso_text_dates_serve_as_times():
    data = make_series(pd.date_range("2010-01-01", periods=30, freq="MS").strftime("%Y-%m-%d"))
    assert_allclose(
        ols.fit("y ~ lag(x)", data[::-1], time="t").params, ols.fit("y ~ lag(x)", data).params
    )


def test_too_many_lags_are_rejected_with_the_limit(panel):
    with pytest.raises(ols.FormulaError, match=r"900,001 values.*at most"):
        ols.fit("y ~ lag(x, 0:900000)", panel)
