import datetime

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import olsformula as ols

TOLERANCE = 1e-9
COLUMNS_BY_TYPE = {
    "numbers": [float(day) for day in range(12)],
    "dates": pd.date_range("2024-01-01", periods=12),
    "durations": pd.to_timedelta(range(12), unit="D"),
}


@pytest.mark.parametrize(
    ("fitted", "new"), [(a, b) for a in COLUMNS_BY_TYPE for b in COLUMNS_BY_TYPE if a != b]
)
def test_prediction_rejects_changed_logical_type(sample_data, fitted, new, tmp_path):
    ols.fit("y ~ t", sample_data.assign(t=COLUMNS_BY_TYPE[fitted])).save(tmp_path / "model.json")
    model = ols.load(tmp_path / "model.json")
    with pytest.raises(ols.DataError, match=f"'t' holds {new} here"):
        model.predict({"t": COLUMNS_BY_TYPE[new]})
    assert model.predict({"t": [float("nan")]}).isna().all()


@pytest.mark.parametrize(
    "kind",
    [pd.DataFrame, pl.from_pandas, pa.table, lambda d: d.convert_dtypes(dtype_backend="pyarrow")],
)
def test_tz_aware_column_uses_local_time(sample_data, kind):
    local = pd.date_range("2024-01-01", periods=12, freq="6h")
    zoned = kind(sample_data.assign(t=local.tz_localize("Asia/Tokyo")))
    assert ols.fit("y ~ x", zoned, subset="t >= '2024-01-02'").nobs == 8
    assert ols.fit("y ~ x", zoned, subset="t >= '2024-01-02T00:00Z'").nobs == 6
    options = {"env": {"hour": lambda t: t.dt.hour}, "subset": "x > 1"}
    formula = "y ~ hour(t) + factor(as.Date(t))"
    expected = ols.fit(formula, sample_data.assign(t=local), **options).model_matrix()
    pd.testing.assert_frame_equal(ols.fit(formula, zoned, **options).model_matrix(), expected)


def test_marginal_means_use_local_time(sample_data):
    local = pd.date_range("2024-01-01", periods=12, freq="6h")
    baseline, zoned = (
        ols.fit("y ~ g + t", sample_data.assign(t=local.tz_localize(zone)))
        for zone in (None, "Asia/Tokyo")
    )
    tables = [model.emmeans("g", at={"t": "2024-01-02"}).table for model in (baseline, zoned)]
    pd.testing.assert_frame_equal(*tables)
    assert len(zoned.emmeans("t").table) == 1
    assert zoned.augment()["t"].iloc[0] == local[0].tz_localize("Asia/Tokyo")


DAYS = pd.date_range("2020-01-01", periods=12)
EVENING = pd.date_range("2020-01-01 18:00", periods=12, freq="h", tz="America/New_York")


@pytest.mark.parametrize(
    ("subset", "rows"),
    [
        ('as.Date(t) != "2020-01-02"', 11),
        ('as.Date(t) > "2020-01-06"', 6),
        ('t > as.Date("2020-01-06")', 6),
        ("t > sixth", 6),
        ("!(t %in% holidays)", 10),
        ('!(t %in% as.Date(c("2020-01-01", "2020-01-06")))', 10),
    ],
)
@pytest.mark.parametrize("t", [DAYS, DAYS.tz_localize("Asia/Tokyo"), DAYS.strftime("%Y-%m-%d")])
def test_date_comparison_accepts_all_representations(sample_data, subset, rows, t):
    env = {"sixth": datetime.date(2020, 1, 6), "holidays": DAYS[[0, 5]]}
    assert ols.fit("y ~ x", sample_data.assign(t=t), subset=subset, env=env).nobs == rows


@pytest.mark.parametrize(
    ("t", "subset", "message"),
    [
        (DAYS, "as.Date(t) > 2020-01-06", "in quotes"),
        ([f"{month}/1/2020" for month in range(1, 13)], 't > "3/1/2020"', "looks like dates"),
        ([f"{month}/1/2020" for month in range(1, 13)], 't > as.Date("2020-03-01")', "not a date"),
        (list(map(str, range(12))), 't > "3"', "looks like numbers"),
        (1.7e9, 'as.Date(t) > "2020-01-06"', "too large"),
    ],
)
def test_ambiguous_date_comparisons_raise(sample_data, t, subset, message):
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.fit("y ~ x", sample_data.assign(t=t), subset=subset)


@pytest.mark.parametrize("date_format", ["%b %d, %Y", "%d %B %Y", "%d%b%Y", "%a, %d %b %Y"])
def test_date_strings_with_month_names_are_rejected(sample_data, date_format):
    with pytest.raises(ols.DataError, match="looks like dates"):
        ols.fit("y ~ t", sample_data.assign(t=DAYS.strftime(date_format)))


@pytest.mark.parametrize(
    "new",
    [
        EVENING.tz_convert("UTC"),
        EVENING.tz_localize(None),
        EVENING.astype(object),
        EVENING.astype(str),
        EVENING.strftime("%Y-%m-%d %H:%M"),
    ],
)
@pytest.mark.parametrize("streamed", [False, True])
def test_prediction_uses_fitted_time_zone(sample_data, new, streamed, tmp_path):
    data, formula = sample_data.assign(t=EVENING), 'y ~ t + I(t >= "2020-01-02")'
    ols.fit(formula, (lambda: [data[:5], data[5:]]) if streamed else data).save(tmp_path / "m")
    predicted = ols.load(tmp_path / "m").predict({"t": new})
    pd.testing.assert_series_equal(predicted, ols.fit(formula, data).fittedvalues, rtol=TOLERANCE)


@pytest.mark.parametrize(
    ("new", "message"), [(EVENING, "time zone"), (["1/5/2020"], "Write it as")]
)
def test_ambiguous_prediction_times_raise(sample_data, new, message):
    model = ols.fit('y ~ I(t > "2020-01-04")', sample_data.assign(t=DAYS))
    with pytest.raises(ols.DataError, match=message):
        model.predict({"t": new})


@pytest.mark.parametrize("streamed", [False, True])
def test_marginal_means_preserve_time_zone(sample_data, streamed):
    data = sample_data.assign(t=EVENING)
    model = ols.fit("y ~ t", (lambda: [data[:5], data[5:]]) if streamed else data)
    table = model.emmeans("t", at={"t": "2020-01-02"}).table
    assert table.index[0] == EVENING[6]
    assert table.estimate.item() == pytest.approx(model.predict(data)[6], rel=TOLERANCE)


def test_duration_compares_with_string(sample_data):
    data = sample_data.assign(t=COLUMNS_BY_TYPE["durations"])
    assert ols.fit("y ~ x", data, subset='t != "24 hours" & t < "10 days"').nobs == 9
    with pytest.raises(ols.FormulaError, match="not a duration"):
        ols.fit("y ~ x", data, subset='t > "3"')


@pytest.mark.parametrize("missing_value", [None, float("nan"), ""])
def test_missing_date_predicts_nan(sample_data, missing_value):
    model = ols.fit('y ~ I(t > "2020-01-04")', sample_data.assign(t=DAYS))
    assert model.predict({"t": [missing_value]}).isna().all()


@pytest.mark.parametrize(
    "term",
    [
        'I(t >= as.Date("2020-01-01") + 1)',
        "I(t - as.Date(t) < 0.5)",
        "I(t >= as.Date(max(t)))",
        "I(as.Date(t) == max(as.Date(t)))",
        'cut(t, as.Date(c("2020-01-01", "2020-01-02", "2020-01-03")), right = FALSE)',
    ],
)
def test_as_date_uses_local_midnight(sample_data, term):
    model = ols.fit(f"y ~ {term}", sample_data.assign(t=EVENING))
    assert model.model_matrix().iloc[:, 1].tolist() == [0] * 6 + [1] * 6
