"""Datetime expressions are exact. pandas integer arithmetic gives the expected values."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import olsformula as ols

TOLERANCE = 1e-9
HOUR = pd.Timedelta(hours=1)
ENV = {"H": HOUR, "hour": lambda t: t.dt.hour, "midnight": lambda t: t.dt.normalize()}


def make_shifts(zone=None, unit="us", rows=201):
    """Simulate shifts of one to three hours, with start times at full `unit` resolution."""
    rng = np.random.default_rng(1)
    elapsed = pd.to_timedelta(rng.integers(0, 5 * 86_400 * 10**9, rows), "ns")
    start = (pd.Timestamp("2021-06-01", tz=zone) + elapsed).as_unit(unit)
    hours = rng.integers(1, 4, rows)
    end = (start + hours * HOUR).as_unit(unit)
    return pd.DataFrame({"start": start, "end": end, "hours": hours, "y": rng.normal(size=rows)})


def parse_local_time(d, text):
    return pd.Timestamp(text, tz=d.start.dt.tz)


def make_stream(d):
    return lambda: [d[:50], d[50:51], d[51:]]


EXPECTED_MASKS = {
    "end - start >= 2 * H": lambda d: d.hours >= 2,
    "end - start > H": lambda d: d.hours > 1,
    'end - start == "60 min"': lambda d: d.hours == 1,
    '"2 hours" <= end - start': lambda d: d.hours >= 2,
    "end - start <= 2 / 24": lambda d: d.hours <= 2,
    "end - start == hours / 24 & hours > 1": lambda d: d.hours > 1,
    "(end - start) * 24 == 2": lambda d: d.hours == 2,
    "(end - start) / H == 3": lambda d: d.hours == 3,
    '(end - start) / "1 min" == 60': lambda d: d.hours == 1,
    "(end - start) / 2 == H / 2": lambda d: d.hours == 1,
    "5 * (end - start) > 10 * H": lambda d: d.hours == 3,
    "(end - start) %/% (2 * H) == 1": lambda d: d.hours >= 2,
    '(end - start) %% "2 hours" == 0': lambda d: d.hours == 2,
    "abs(start - end) > H": lambda d: d.hours > 1,
    "-(start - end) > H": lambda d: d.hours > 1,
    "start + H == end": lambda d: d.hours == 1,
    'end - "2 hours" >= start': lambda d: d.hours >= 2,
    "1 / 24 + start < end": lambda d: d.hours > 1,
    "start + hours / 24 == end & hours > 1": lambda d: d.hours > 1,
    '(end - start) %in% c("1 hour", "3 hours")': lambda d: d.hours != 2,
    "(end - start) %in% (c(1, 3) * H)": lambda d: d.hours != 2,
    "pmin(end - start, 2 * H) == end - start": lambda d: d.hours <= 2,
    "pmax(end, start + 2 * H) - start > 2 * H": lambda d: d.hours == 3,
    "ifelse(y > 0, end, start) - start == H": lambda d: (d.y > 0) & (d.hours == 1),
    "end - start > median(end - start)": lambda d: d.hours > d.hours.median(),
    "end - start == min(end - start)": lambda d: d.hours == 1,
    "start == max(start)": lambda d: d.start == d.start.max(),
    "start - min(start) > 0": lambda d: d.start > d.start.min(),
    "start %in% range(start)": lambda d: d.start.isin([d.start.min(), d.start.max()]),
    "start >= median(start)": lambda d: d.start.rank() >= 101,
    "start > quantile(start, 0.25)": lambda d: d.start.rank() > 51,
    "start > mean(start)": lambda d: d.start > d.start.mean(),
    'start - "2021-06-02" > 1': lambda d: d.start > parse_local_time(d, "2021-06-03"),
    "start < as.Date(max(start))": lambda d: d.start < d.start.max().normalize(),
    "start >= max(as.Date(start)) - 1": lambda d: d.start >= d.start.max().normalize() - 24 * HOUR,
    "end >= as.Date(start) + 1": lambda d: d.end.dt.day > d.start.dt.day,
    "as.Date(start + 6 * H) > as.Date(start)": lambda d: d.start.dt.hour >= 18,
    'start > pmin(as.Date(start) + 0.5, "2021-06-03")': (
        lambda d: (d.start.dt.hour >= 12) | (d.start > parse_local_time(d, "2021-06-03"))
    ),
    "hour(start + H) == 0": lambda d: d.start.dt.hour == 23,
    "as.Date(midnight(start)) == as.Date(end)": lambda d: d.end.dt.day == d.start.dt.day,
}


@pytest.mark.parametrize("test", EXPECTED_MASKS)
@pytest.mark.parametrize(("zone", "unit"), [(None, "ns"), ("Asia/Tokyo", "s"), ("EST5EDT", "ns")])
def test_time_comparisons_match_pandas(test, zone, unit):
    d = make_shifts(zone, unit)
    model = ols.fit(f"y ~ I({test})", d, env=ENV)
    assert_array_equal(model.model_matrix().iloc[:, 1], EXPECTED_MASKS[test](d))


@pytest.mark.parametrize(
    "term",
    [
        "factor(end - start)",
        'cut(end - start, c("0 min", "60 min", "2 hours", Inf))',
        "cut(end - start, (0:3) * H)",
        'cut(end - start, seq(0, max(end - start), by = "1 hour"))',
        "factor(end - start, levels = (3:1) / 24)",
        "cut(end - start, (1:4) * (1 / 24), right = FALSE)",
        "cut(start + 2 * H - end, c(-Inf, -H, 0, H))",
    ],
)
def test_equal_durations_share_one_level(term):
    d = make_shifts("Asia/Tokyo", "ns")
    model = ols.fit(f"y ~ {term}", d, env=ENV)
    assert len(model.params) == 3
    assert_allclose(model.fittedvalues, d.groupby("hours").y.transform("mean"), rtol=TOLERANCE)


def test_level_names_use_local_time():
    d = make_shifts("Asia/Tokyo")
    names = ols.fit("y ~ 0 + factor(end - start)", d).params.index
    assert names[0] == "factor(end - start)[0 days 01:00:00]"
    model = ols.fit('y ~ 0 + cut(start, c("2021-06-01", "2021-06-03 12:00", Inf))', d)
    assert model.params.index[0].endswith("[(2021-06-01,2021-06-03 12:00:00]]")


def test_cut_assigns_boundary_value_to_lower_bin():
    d = pd.DataFrame({"t": pd.date_range("2021-06-01 00:07", periods=61, freq="7min")})
    d["y"] = np.sin(np.arange(61))
    for breaks in (
        "6",
        "quantile(t, (0:6) / 6)",
        'seq(min(t), max(t), by = "70 min")',
        "seq(min(t), max(t), length.out = 7)",
    ):
        counts = ols.fit(f"y ~ 0 + cut(t, {breaks}, include.lowest = TRUE)", d).model_matrix().sum()
        assert counts.tolist() == [11, 10, 10, 10, 10, 10]


@pytest.mark.parametrize(
    ("term", "days"),
    [
        ("I(end - start)", lambda d: d.hours / 24),
        ("I(start + H)", lambda d: (d.start + HOUR - pd.Timestamp(0, tz="UTC")) / (24 * HOUR)),
        ("sqrt(start - min(start))", lambda d: ((d.start - d.start.min()) / (24 * HOUR)) ** 0.5),
        ("scale(end - start, min(end - start), FALSE)", lambda d: (d.hours - 1) / 24),
        ("I((end - start) / 1e12)", lambda d: d.hours / 24e12),
        ("I((end - start) * 1e12)", lambda d: d.hours * 1e12 / 24),
        ("I(end - start + y^2)", lambda d: d.hours / 24 + d.y**2),
    ],
)
def test_time_columns_are_converted_to_days(term, days):
    d = make_shifts("Asia/Tokyo", "ns")
    column = ols.fit(f"y ~ {term}", d, env=ENV).model_matrix().iloc[:, 1]
    assert_allclose(column, days(d), rtol=1e-14, atol=0)


def test_distant_dates_do_not_overflow_nanoseconds():
    d = make_shifts(unit="ns").assign(
        end=pd.Series(["9999-12-31", "1500-01-01", "2021-06-01"] * 67)
    )
    d["end"] = np.array(d.end.tolist(), "M8[s]")
    column = ols.fit("y ~ I(end - start)", d).model_matrix().iloc[:, 1]
    assert_allclose(
        column, (d.end.to_numpy() - d.start.to_numpy("M8[us]")) / np.timedelta64(1, "D"), atol=1e-9
    )
    assert ols.fit("y ~ hours", d, subset="end == max(end) & end > start").nobs == 67


STATEFUL_TERMS = [
    "I(start - min(start))",
    "I(start > median(start))",
    "I(start - mean(start))",
    "I(end - start >= mean(end - start))",
    "I(as.Date(start) == as.Date(max(start)))",
    "factor(end - start)",
    "cut(start, 3)",
    "cut(start, quantile(start), include.lowest = TRUE)",
    "I(ifelse(hours > 1, end, NA) - max(start, end))",
]


@pytest.mark.parametrize("term", STATEFUL_TERMS)
@pytest.mark.parametrize("source", [pd.DataFrame, make_stream])
def test_time_transform_state_survives_streaming_and_saving(term, source, tmp_path):
    d = make_shifts("Asia/Tokyo", "ns")
    d.loc[[3, 50], "start"] = pd.NaT
    ols.fit(f"y ~ {term}", source(d)).save(tmp_path / "model.json")
    loaded, expected = ols.load(tmp_path / "model.json"), ols.fit(f"y ~ {term}", d)
    pd.testing.assert_frame_equal(
        loaded.model_matrix(d[::-2]), expected.model_matrix(d).iloc[::-2], check_exact=True
    )
    assert_allclose(loaded.params, expected.params, rtol=TOLERANCE)


@pytest.mark.parametrize("option", ["cluster", "weights"])
def test_times_are_valid_clusters_and_weights(option):
    d = make_shifts("Asia/Tokyo").assign(cluster=lambda d: d.start.dt.floor("h"))
    d["weights"] = d.end - d.start
    d.loc[3, option] = pd.NaT
    baseline = {"cluster": d.cluster.rank(), "weights": d.weights / (24 * HOUR)}[option]
    expected = ols.fit("y ~ hours", d, **{option: baseline})
    for value in (option, d[option]):
        model = ols.fit("y ~ hours", d, **{option: value})
        assert_allclose(model.bse, expected.bse, rtol=TOLERANCE)
        assert model.update(". ~ 1").nobs == len(d) - 1
        added = [m.with_cov("HC1").add1(". ~ . + end") for m in (model, expected)]
        pd.testing.assert_frame_equal(*added)


def test_untyped_all_missing_time_chunk_is_dropped():
    d = make_shifts()
    chunks = [d[:100], d[100:110].assign(start=np.nan), d[110:]]
    formula = "y ~ I(start - mean(start))"
    expected = ols.fit(formula, d.drop(range(100, 110))).params
    assert_allclose(ols.fit(formula, lambda: chunks).params, expected, rtol=TOLERANCE)


def test_prediction_accepts_string_or_missing_durations():
    d = make_shifts().assign(length=lambda d: d.end - d.start)
    model = ols.fit('y ~ I(length > "1 hour") + I(length - mean(length))', d)
    assert_allclose(model.predict({"length": [f"{d.hours[0]} hours"]}), model.fittedvalues[0])
    assert model.predict({"length": [np.nan]}).isna().all()


@pytest.mark.parametrize(
    ("subset", "message"),
    [
        ("start + 1 > 2021-06-03", "in quotes"),
        ("max(start) > 2021 & y > 0", "in quotes"),
        ('end - start > "60"', "not a duration"),
        ('(end - start) / 2 != "30 min"', "Numbers are compared with"),
        ('floor(start) != "2021-06-03"', "Numbers are compared with"),
        ("start + hours * 1e9 > end", "cannot be moved"),
    ],
)
def test_ambiguous_time_expressions_raise(subset, message):
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.fit("y ~ hours", make_shifts(), subset=subset)


VERSION_1 = json.loads((Path(__file__).parents[1] / "data" / "times_v1.json").read_text())


@pytest.mark.parametrize("case", VERSION_1, ids=lambda case: case["file"]["model"]["formula"])
def test_version_1_time_models_preserve_predictions(case, tmp_path):
    """Version 0.1.0 fitted `make_shifts` data, saved it, and predicted the first 40 rows."""
    d = make_shifts(case["zone"], case["unit"]).assign(
        text=lambda d: d.start.dt.strftime("%Y-%m-%d")
    )
    path = tmp_path / "model.json"
    path.write_text(json.dumps(case["file"]))
    for _ in ("as written", "saved again"):
        model = ols.load(path, env=ENV)
        assert_allclose(model.predict(d[:40]), case["predicted"], rtol=TOLERANCE)
        model.save(path)
