"""ANOVA tables and model selection compared with tests/reference/anova.R output."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

pytestmark = pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference"
TOLERANCE = 1e-9
CANCELLATION_TOLERANCE = 1e-11  # R subtracts one residual sum of squares from another
DATA = pd.read_csv(REFERENCE_DIRECTORY / "anova_data.csv")
CASES = [
    json.loads(line) for line in (REFERENCE_DIRECTORY / "anova.jsonl").read_text().splitlines()
]
COVARIANCES = {"CR1": {"cluster": "cl"}, "HAC": {"maxlags": 3}}


USED_CASE_KINDS = set()


def parametrize_cases(kind):
    USED_CASE_KINDS.add(kind)

    def format_case_id(case):
        keys = (key for key in case if key not in ("kind", "table", "rows", "terms", "aic"))
        return " | ".join(str(case[key]) for key in keys)

    return pytest.mark.parametrize(
        "case", [c for c in CASES if c["kind"] == kind], ids=format_case_id
    )


def fit_case(case, formula=None, **options):
    cov = case.get("cov")
    options |= {"weights": case.get("weights"), "cov_type": cov, **COVARIANCES.get(cov, {})}
    return ols.fit(formula or case["formula"], DATA, **options)


def assert_table_matches_reference(table, case):
    for column, values in case["table"].items():
        actual, expected = table[column].to_numpy(), np.array(values, dtype=float)
        if column == "sum_sq":  # car leaves it blank where there are no degrees of freedom
            expected[table["df"].to_numpy() == 0] = 0.0
        floor = CANCELLATION_TOLERANCE * (column in ("sum_sq", "F"))
        assert_allclose(actual, expected, rtol=TOLERANCE, atol=floor, err_msg=column)


@parametrize_cases("anova")
def test_anova_matches_r(case):
    model = fit_case(case)
    table = model.anova(type=case["type"])
    assert list(table.index) == [*model.terms, "Residuals"]
    assert "cov" in case or (table["df"].drop(case["rows"]) == 0).all()  # R leaves those out
    assert_table_matches_reference(table.loc[case["rows"]], case)


@parametrize_cases("deficient")
@pytest.mark.parametrize("coding", ["treatment", "helmert"])
def test_aliased_type_three_drops_each_sum_coded_term(case, coding):
    assert_table_matches_reference(
        fit_case(case, contrasts={"a": coding}).anova(type=3).loc[case["rows"]], case
    )


@parametrize_cases("nested")
def test_nested_anova_matches_r(case):
    assert_table_matches_reference(
        ols.anova(*(fit_case(case, formula) for formula in case["formulas"])), case
    )


@parametrize_cases("drop1")
def test_drop1_matches_r(case):
    table = fit_case(case).drop1()
    assert list(table.index) == case["rows"]
    assert_table_matches_reference(table, case)


@parametrize_cases("add1")
def test_add1_matches_r(case):
    table = fit_case(case).add1(case["scope"])
    assert list(table.index) == case["rows"]
    assert_table_matches_reference(table, case)


def assert_model_matches_reference(model, case):
    assert model.terms == case["terms"]
    assert model.nobs == case["nobs"]
    assert model.aic == pytest.approx(case["aic"], rel=TOLERANCE)


@parametrize_cases("step")
def test_step_matches_r(case):
    scope = {key: case[key] for key in ("lower", "upper") if key in case}
    assert_model_matches_reference(
        fit_case(case).step(scope, case.get("direction", "both"), case.get("k", 2)), case
    )


@parametrize_cases("update")
def test_update_matches_r(case):
    assert_model_matches_reference(fit_case(case).update(case["change"]), case)


def test_reference_cases_are_all_used():
    assert {case["kind"] for case in CASES} == USED_CASE_KINDS
    assert sum("k" in case for case in CASES) == 2
