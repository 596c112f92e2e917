import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols
from olsformula.diagnostics import autocorrelation

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference" / "checks"
RECORDS = [
    json.loads(line) for line in (REFERENCE_DIRECTORY / "checks.jsonl").read_text().splitlines()
]
DATA = pd.read_csv(REFERENCE_DIRECTORY / "data.csv")
R_TOLERANCE = 1e-8
SHAPIRO_TOLERANCE = 1e-7  # SciPy's normal quantiles have fewer digits than R's
NAMES = sorted({record["name"] for record in RECORDS if record["kind"] == "test"})

pytestmark = pytest.mark.filterwarnings("ignore:12 clusters are few")


def parametrize_records(kind):
    records = [record for record in RECORDS if record["kind"] == kind]
    ids = [f"{record.get('name', kind)} {record['formula']}" for record in records]
    return pytest.mark.parametrize("r", records, ids=ids)


def fit_record(r):
    return ols.fit(r["formula"], DATA, **r.get("fit", {}))


def test_reference_records_are_all_used():
    assert {record["kind"] for record in RECORDS} == {"test", "outliers", "terms", "drop1"}
    assert len(NAMES) == 9


@parametrize_records("test")
def test_residual_tests_match_r(r):
    result = fit_record(r).residual_test(r["name"], **r.get("options", {}))
    tolerance = SHAPIRO_TOLERANCE if r["name"] == "shapiro" else R_TOLERANCE
    assert_allclose([result.statistic, result.pvalue], [r["statistic"], r["pvalue"]], tolerance)
    assert_allclose(result.df, r.get("df") or np.nan)


@parametrize_records("outliers")
def test_outlier_test_matches_car(r):
    table = fit_record(r).outlier_test()
    assert table.index.tolist() == r["rows"]
    assert_allclose(table.T, [r["rstudent"], r["pvalue"], r["bonferroni"]], R_TOLERANCE)


def test_outlier_test_sorts_by_severity():
    data = DATA.assign(y=DATA.y + 40 * (DATA.index == 4) - 50 * (DATA.index == 9))
    assert ols.fit("y ~ x", data).outlier_test().index.tolist() == [9, 4]


@parametrize_records("drop1")
def test_drop1_with_scope_matches_r(r):
    table = fit_record(r).drop1(r["scope"])
    assert table.index.tolist() == r["names"]
    assert_allclose(table, np.array(r["values"], float), R_TOLERANCE)


def test_drop1_error_names_absent_term():
    with pytest.raises(ols.FormulaError, match="'z', which the model lacks"):
        ols.fit("y ~ x", DATA).drop1(["x", "z"])


@pytest.mark.parametrize("statistic", [1.0, 1.85, 2.0, 2.3])
def test_durbin_watson_large_sample_method_matches_eigenvalue_method(statistic, monkeypatch):
    basis = np.linalg.qr(np.vander(np.linspace(-1, 1, 120), 6))[0]
    expected = autocorrelation.compute_tail_probabilities(statistic, basis)
    monkeypatch.setattr(autocorrelation, "_MAX_DIRECT_ROWS", 0)
    assert_allclose(
        autocorrelation.compute_tail_probabilities(statistic, basis), expected, R_TOLERANCE
    )


@pytest.mark.parametrize("name", NAMES)
def test_residual_tests_ignore_scale_aliasing_and_dropped_rows(name):
    expected = ols.fit("y ~ dose + g", DATA).residual_test(name)
    padded_data = pd.concat([DATA[:3].assign(y=np.nan), DATA], ignore_index=True)
    with pytest.warns(ols.OlsFormulaWarning, match="aliased"):
        model = ols.fit("I(y * 1e150) ~ I(dose + 1e6) + I(2 * dose) + g", padded_data)
    result = model.residual_test(name)
    assert result.df == pytest.approx(expected.df, nan_ok=True)
    assert result.pvalue == pytest.approx(expected.pvalue, rel=1e-6)  # The shift loses precision.


@pytest.mark.filterwarnings("ignore:.*collinear")
@pytest.mark.parametrize(
    ("terms", "origin"),
    [("t * g", 2e4), ("t * g", 1.7e9), ("0 + g / t", 1e7), ("t + I(t^2)", 2e3), ("t * x", 1e6)],
)
def test_white_test_is_shift_invariant(terms, origin):
    data = DATA.assign(t=DATA.index % 11)
    expected = ols.fit(f"y ~ {terms}", data).residual_test("white")
    result = ols.fit(f"y ~ {terms}", data.assign(t=data.t + origin)).residual_test("white")
    assert result.df == expected.df
    # The shift loses precision.
    assert result.statistic == pytest.approx(expected.statistic, rel=1e-5)


def test_breusch_godfrey_lags_within_panel_units():
    panel = DATA.assign(year=DATA.index % 5)
    model = ols.fit("y ~ x", panel)
    lagged = panel.assign(previous=model.resid.groupby(panel.firm).shift(fill_value=0))
    expected = ols.fit("y ~ x + previous", lagged).pvalues["previous"]
    shuffled = ols.fit("y ~ x", panel.sample(frac=1, random_state=0))
    result = shuffled.residual_test("breusch-godfrey", time="year", by="firm")
    assert result.pvalue == pytest.approx(expected, rel=R_TOLERANCE)


@pytest.mark.parametrize(
    ("check", "name"),
    [("unequal variance", "breusch-pagan"), ("curvature", "reset"), ("lack of fit", "lack-of-fit")],
)
def test_diagnose_pvalues_match_residual_tests(check, name):
    model = ols.fit("y ~ dose + h", DATA)
    assert model.diagnose().table.pvalue[check] == model.residual_test(name).pvalue


@pytest.mark.parametrize(
    ("formula", "name", "options", "message"),
    [
        ("y ~ x", "breusch_pagan", {}, "Did you mean 'breusch-pagan'"),
        ("y ~ x", "reset", {"order": 2}, "takes 'power', not 'order'"),
        ("y ~ x", "breusch-godfrey", {"order": 0}, "from 1 to 57"),
        ("y ~ x", "breusch-godfrey", {"time": "firm"}, "share a time"),
        ("y ~ x", "breusch-godfrey", {"time": "holes"}, r"'holes' is missing in 2 rows \(2, 16\)"),
        ("y ~ x", "breusch-pagan", {"on": "holes"}, "'holes' is missing in 2 rows"),
        ("y ~ x", "breusch-pagan", {"on": "y ~ z"}, "no response"),
        ("y ~ x", "levene", {}, "by="),
        ("y ~ x", "levene", {"by": "G"}, "Did you mean 'g'"),
        ("y ~ x", "durbin-watson", {"alternative": "both"}, "'two-sided'"),
        ("y ~ g", "lack-of-fit", {}, "fewer coefficients"),
        ("y ~ t", "lack-of-fit", {}, "share their predictors"),
        ("y ~ g", "reset", {}, "powers the model lacks"),
        ("y ~ 1", "ncv", {}, "predictors that vary"),
        ("y ~ poly(x, 6) + poly(z, 6) + poly(t, 6)", "white", {}, "more rows than"),
    ],
)
def test_invalid_residual_test_options_raise(formula, name, options, message):
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.fit(formula, DATA).residual_test(name, **options)


def test_residual_tests_reject_exact_fit():
    with pytest.warns(ols.OlsFormulaWarning):
        model = ols.fit("x2 ~ x", DATA)
    for call in (model.outlier_test, lambda: model.residual_test("shapiro")):
        with pytest.raises(ols.DataError, match="exact"):
            call()
