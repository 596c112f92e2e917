"""Each ``fit_each`` model matches ``fit`` on the same rows and response."""

import pickle

import numpy as np
import pandas as pd
import pytest

import olsformula as ols
from olsformula.linalg.r_factor import RFactor

TOLERANCE = 1e-10


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(2), 300
    columns = {name: rng.normal(size=n) for name in ("y", "y2", "x", "z")}
    data = pd.DataFrame(columns, index=rng.permutation(n)).assign(
        site=rng.choice(["north", "east", "South"], n),
        year=rng.integers(2020, 2022, n),
        g=rng.choice(list("abc"), n),
        w=rng.integers(0, 4, n),
    )
    return data.assign(gappy=data.y2.mask(data.z > 1), gappy2=data.y.mask(data.z > 1))


def assert_same_fit(model, expected):
    pd.testing.assert_frame_equal(model.tidy(), expected.tidy(), rtol=TOLERANCE)
    pd.testing.assert_frame_equal(model.glance(), expected.glance(), rtol=TOLERANCE)
    assert model.dropped == expected.dropped


@pytest.mark.parametrize("formula", ["y ~ x", "gappy ~ scale(x) * g", "y ~ 0 + ns(x, 3)"])
@pytest.mark.parametrize("options", [{}, {"weights": "w", "offset": "z"}, {"cov_type": "HC3"}])
def test_group_models_match_fit(data, formula, options):
    models = ols.fit_each(formula, data, by="site", **options)
    assert list(models) == ["east", "north", "South"]
    for site, rows in data.groupby("site"):
        expected = ols.fit(formula, rows, **options)
        assert_same_fit(models[site], expected)
        pd.testing.assert_series_equal(models[site].resid, expected.resid)


@pytest.mark.parametrize("rhs", ["x * g", "0 + poly(x, 2)", "x + offset(z)", "1"])
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("responses", [["y", "scale(y2)"], ["y", "gappy", "I(y2 > 0)", "gappy2"]])
def test_response_models_match_fit(data, rhs, streamed, responses):
    source = (lambda: [data[:70], data[70:]]) if streamed else data
    options = {"weights": "w", "cov_type": "HC1"}
    models = ols.fit_each(f"cbind({', '.join(responses)}) ~ {rhs}", source, **options)
    assert list(models) == responses
    for response, model in models.items():
        assert model.formula == f"{response} ~ {rhs}"
        assert_same_fit(model, ols.fit(model.formula, data, **options))


def test_responses_with_same_rows_share_factorization(data, monkeypatch):
    row_counts, factor = [], RFactor.from_matrix
    monkeypatch.setattr(
        RFactor, "from_matrix", lambda m: row_counts.append(m.row_count) or factor(m)
    )
    ols.fit_each("cbind(y, gappy, y2, gappy2) ~ x", data)
    assert row_counts == [len(data), data.gappy.count()]


def test_groups_and_responses_combine_in_keys(data):
    models = ols.fit_each("cbind(first = y, y2) ~ x", data, by=["site", "year"])
    expected = ols.fit("y ~ x", data[(data.site == "north") & (data.year == 2021)])
    key = ("north", 2021, "first")
    assert len(models) == 12
    assert models.tidy().index.names == ["site", "year", "response", "term"]
    np.testing.assert_allclose(models.tidy(0.1).sort_index().loc[key], expected.tidy(0.1))
    assert models.glance().loc[key, "aic"] == pytest.approx(expected.aic)


def test_tables_support_groups_with_different_coefficients(data):
    models = ols.fit_each("y ~ g", data[(data.g != "a") | (data.year == 2020)], by="year")
    assert list(models.tidy().loc[2021].index) == ["Intercept", "g[T.c]"]
    assert list(models.glance().df_model.items()) == [(2020, 2), (2021, 1)]


def test_dot_excludes_group_and_response_columns(data):
    models = ols.fit_each("cbind(y, y2) ~ .", data[["y", "y2", "x", "site"]], by="site")
    assert all(model.terms == ["x"] for model in models.values())
    assert models["east", "y"].update(weights="x", subset="x > 0").formula.startswith("y ~")


def test_subset_precedes_grouping_and_arrays_are_split(data):
    subset = "x > mean(x) & site != 'east'"
    models = ols.fit_each("y ~ x", data, by="site", subset=subset, weights=data.w.sort_index())
    rows = data[(data.x > data.x.mean()) & (data.site == "north")]
    assert (list(models), models.failed) == (["north", "South"], {})
    np.testing.assert_allclose(models["north"].bse, ols.fit("y ~ x", rows, weights="w").bse)


def test_group_model_update_reads_other_columns(data):
    model = ols.fit_each("y ~ x", data, by="site")["east"].update(". ~ . + z")
    assert_same_fit(model, ols.fit("y ~ x + z", data[data.site == "east"]))


def test_group_keys_preserve_dtype(data):
    days = pd.to_datetime(data.year.astype(str))
    models = ols.fit_each("y ~ x", data.assign(day=days, up=data.z > 0), by=["day", "up"])
    assert next(iter(models)) == (pd.Timestamp("2020-01-01"), False)


def test_failed_group_does_not_affect_other_groups(data):
    broken = data.assign(x=data.x.mask(data.site == "north"))
    with pytest.warns(ols.OlsFormulaWarning, match="1 model could not be fitted: 'north'"):
        models = ols.fit_each("y ~ x", broken, by="site")
    assert list(models) == list(models.glance().index) == ["east", "South"]
    assert "No rows are left" in models.failed["north"]
    assert "north" not in models
    assert "not fitted: 'north'" in repr(models)
    with pytest.raises(KeyError, match="could not be fitted"):
        models["north"]


@pytest.mark.parametrize("streamed", [False, True])
def test_failed_response_does_not_affect_other_responses(data, streamed):
    with pytest.warns(ols.OlsFormulaWarning, match=r"'log\(y2\)', 'site'"):
        models = ols.fit_each("cbind(y, log(y2), site) ~ x", (lambda: [data]) if streamed else data)
    assert list(models) == ["y"]


def test_group_warnings_are_aggregated(data):
    with pytest.warns(ols.OlsFormulaWarning, match="2 models gave warnings: 2020, 2021") as caught:
        ols.fit_each("y ~ x + I(2 * x)", data, by="year")
    assert len(caught) == 1


def test_missing_group_keys_are_reported(data):
    unlabeled = data.assign(site=data.site.mask(data.site == "east"))
    with pytest.warns(ols.OlsFormulaWarning, match="'site' is missing in"):
        assert len(ols.fit_each("y ~ x", unlabeled, by="site")) == 2
    with pytest.raises(ols.DataError, match="'site' is missing in"):
        ols.fit_each("y ~ x", unlabeled, by="site", missing="raise")


@pytest.mark.parametrize(
    ("formula", "by", "message"),
    [
        ("y ~ x", None, "needs by="),
        ("y ~ x", "Site", "Did you mean 'site'"),
        ("y ~ x", np.zeros(300), "`by` must be a column name"),
        ("y ~ lgo(x)", "site", "Unknown function"),
        ("cbind(y, y) ~ x", None, "same name"),
        ("cbind(y, x) ~ x", None, "also a predictor"),
    ],
)
def test_invalid_fit_each_arguments_raise(data, formula, by, message):
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.fit_each(formula, data, by)


def test_grouping_stream_is_rejected(data):
    with pytest.raises(ols.DataError, match="needs the data in memory"):
        ols.fit_each("y ~ x", lambda: [data], by="site")


def test_models_survive_pickling(data):
    models = ols.fit_each("y ~ x", data, by="site")
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(models)).tidy(), models.tidy())


@pytest.mark.parametrize(
    "labels",
    [
        pd.period_range("2024-01", periods=2, freq="M"),
        pd.date_range("2024-01-01", periods=2).date,
        pd.date_range("2024-01-01", periods=2, tz="Asia/Tokyo"),
        pd.interval_range(0, 2),
        pd.Series([(1, 2), (1, 3)]).to_numpy(),
    ],
)
def test_group_lookup_accepts_any_label_type(data, labels):
    models = ols.fit_each("y ~ x", data.assign(key=labels[data.year.to_numpy() % 2]), by="key")
    assert_same_fit(models[labels[1]], ols.fit("y ~ x", data, subset="year == 2021"))
    assert list(models.glance().index) == list(labels)
    assert len(models.tidy()) == 4


def test_group_model_update_handles_duplicate_row_labels(data):
    model = ols.fit_each("y ~ x", data.set_index("year"), by="site")["east"]
    assert_same_fit(model.update(". ~ . + z"), ols.fit("y ~ x + z", data[data.site == "east"]))


def test_repeated_dst_hour_forms_two_groups(data):
    hours = pd.date_range("2024-11-03", periods=4, freq="h", tz="America/New_York")
    data = data.assign(hour=hours[data.w.to_numpy()])
    assert list(ols.fit_each("y ~ x", data, by="hour")) == list(hours)
    assert ols.fit("y ~ factor(hour)", lambda: [data[data.w < 2], data[data.w >= 2]]).rank == 4


@pytest.mark.parametrize(
    ("terms", "absent_level", "is_mixed"),
    [
        ("g", "a", True),
        ("g", "c", False),
        ("C(g, Sum)", "c", True),
        ("C(g, Treatment('b'))", "a", False),
        ("0 + g", "a", False),
    ],
)
def test_params_warn_if_groups_differ_in_contrasts(data, recwarn, terms, absent_level, is_mixed):
    rows = data[(data.site != "east") | (data.g != absent_level)]
    assert len(ols.fit_each(f"y ~ {terms}", rows, by="site").params) == 3
    assert ["not comparable" in str(item.message) for item in recwarn] == [True] * is_mixed
