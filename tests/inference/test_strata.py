"""`fit_aov` matches R's ``aov`` with ``Error()``, and car's Greenhouse-Geisser correction."""

import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

DIRECTORY = Path(__file__).parent.parent / "reference" / "multivariate"
REFERENCE = json.loads((DIRECTORY / "multivariate.json").read_text())
TOLERANCE = 1e-8
REPEATED_FORMULA = "y ~ g * a * b + Error(s / (a * b))"


@pytest.fixture
def repeated():
    return pd.read_csv(DIRECTORY / "repeated.csv")


@pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")
@pytest.mark.parametrize("case", REFERENCE["strata"], ids=lambda case: case["formula"])
def test_table_matches_r(case):
    actual = ols.fit_aov(case["formula"], pd.read_csv(DIRECTORY / f"{case['data']}.csv"))
    expected = pd.DataFrame(case["table"]).set_index(["stratum", "term"]).astype(float)
    assert list(actual.index) == list(expected.index)
    assert_allclose(actual[expected.columns], expected, rtol=TOLERANCE)


def test_greenhouse_geisser_matches_car(repeated):
    shuffled = repeated.sample(frac=1, random_state=0)
    actual = ols.fit_aov(REPEATED_FORMULA, shuffled).droplevel("stratum").dropna(subset="epsilon")
    expected = REFERENCE["sphericity"]
    assert list(actual.index) == expected["terms"]
    assert_allclose(actual.epsilon, expected["epsilon"], rtol=TOLERANCE)
    assert_allclose(actual.pvalue_gg, expected["pvalue"], rtol=TOLERANCE)


@pytest.mark.parametrize("error", ["s / b", "s", "g / s / b", "g:number / b"])
def test_epsilon_is_independent_of_how_subjects_are_written(repeated, error):
    means = repeated.groupby(["g", "s", "b"], as_index=False).y.mean()
    means["number"] = means.groupby(["g", "b"]).cumcount()
    with pytest.warns(match="F is NaN") if error == "g / s / b" else nullcontext():
        table = ols.fit_aov(f"y ~ g * b + Error({error})", means).droplevel("stratum")
    expected = REFERENCE["sphericity"]
    expected_pvalue = expected["pvalue"][expected["terms"].index("b")]
    assert table.pvalue_gg["b"] == pytest.approx(expected_pvalue, rel=TOLERANCE)


@pytest.mark.parametrize("formula", ["y ~ a * b + Error(s)", "y ~ b + Error(s)"])
def test_epsilon_is_nan_for_a_pooled_error(repeated, formula):
    assert ols.fit_aov(formula, repeated).epsilon.isna().all()


def test_unbalanced_design_is_reported(repeated):
    with pytest.warns(ols.OlsFormulaWarning, match="puts 'a' in several strata"):
        table = ols.fit_aov("gaps ~ a + Error(s / a)", repeated)
    assert "several strata" in str(table)
    assert "exclude 6 rows" in str(table)
    assert table.epsilon.isna().all()


def test_table_is_independent_of_labels_units_and_library(repeated):
    expected = ols.fit_aov(REPEATED_FORMULA, repeated)
    changed = repeated.assign(s=repeated.s.str[1:].astype(int), y=(repeated.y + 1e4) * 1e-20)
    actual = ols.fit_aov(REPEATED_FORMULA, pl.from_pandas(changed))
    assert_allclose(actual[["F", "pvalue_gg"]], expected[["F", "pvalue_gg"]], rtol=TOLERANCE)


def test_subset_and_dot_select_rows_and_terms(repeated):
    data = repeated[["y", "a", "b", "s"]]
    actual = ols.fit_aov("y ~ .^2 + Error(s)", data, subset="b != 'b1'")
    assert_allclose(actual, ols.fit_aov("y ~ a * b + Error(s)", data[data.b != "b1"]))


def test_formula_without_strata_equals_anova(repeated):
    expected = ols.fit("y ~ x + g * a", repeated).anova()
    actual = ols.fit_aov("y ~ x + g * a", repeated).loc["Within", expected.columns]
    assert_allclose(actual, expected, rtol=TOLERANCE)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ a + Error(s) + Error(b)", "one Error"),
        ("y ~ a * Error(s)", "one Error"),
        ("y ~ a + Error()", "one Error"),
        ("y ~ a + Error(.)", "named factors"),
        ("y ~ a + Error(s) | g", r"no '\|'"),
        ("cbind(y, z) ~ a + Error(s)", "one response"),
        ("y ~ x + Error(s / x)", r"factor\(x\)"),
        ("y ~ a + Error(subject)", "subject"),
    ],
)
def test_invalid_formula_is_refused(repeated, formula, message):
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.fit_aov(formula, repeated)


def test_streamed_data_is_refused(repeated):
    with pytest.raises(ols.DataError, match="in memory"):
        ols.fit_aov(REPEATED_FORMULA, lambda: [repeated])


def test_oversized_crossed_strata_are_refused():
    rows = np.arange(12_000)
    data = {"y": np.sin(rows), "s": rows // 2, "item": rows % 3}
    with pytest.raises(ols.DataError, match="5,000 levels in all; got 6,003"):
        ols.fit_aov("y ~ Error(s + item)", data)
