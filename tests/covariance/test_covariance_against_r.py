"""Covariance estimators compared with the output of tests/reference/covariance.R."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols
from olsformula.linalg import projection

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(are few|are aliased|zero or negative):olsformula.OlsFormulaWarning"
)

RTOL = 1e-8
REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference"
DATA = pd.read_csv(REFERENCE_DIRECTORY / "covariance_data.csv")
CASES = [
    json.loads(line) for line in (REFERENCE_DIRECTORY / "covariance.jsonl").read_text().splitlines()
]


USED_CASE_KINDS = set()


def parametrize_cases(kind):
    USED_CASE_KINDS.add(kind)

    def format_case_id(case):
        return "-".join(map(str, [case.get("design", kind), *case.get("options", {}).values()]))

    return pytest.mark.parametrize(
        "case", [c for c in CASES if c["kind"] == kind], ids=format_case_id
    )


def assert_matches_reference(model, case):
    is_estimable = model.params.notna()
    se = np.array(case["se"], dtype=float)
    pvalue = np.array(case["pvalue"], dtype=float)
    if "year" in case["formula"] and "year" in case["options"].get("cluster", ""):
        # R underestimates these standard errors.
        is_cluster_specific = ~model.params.index.isin(["x", "z"])
        se[is_cluster_specific] = pvalue[is_cluster_specific] = np.nan
    assert_allclose(model.bse[is_estimable], se, rtol=RTOL)
    assert_allclose(model.pvalues[is_estimable], pvalue, rtol=RTOL)
    assert_allclose(model.tidy()["df"][is_estimable.to_numpy()], case["df"], rtol=RTOL)
    if case["options"]["cov_type"] != "CR2":  # its F is compared with clubSandwich's
        assert_allclose(model.fvalue, case["F"] or np.nan, rtol=RTOL)
    if not np.isnan(se).any():
        contrast = np.cos(np.arange(1, model.rank + 1))
        variance = contrast @ model.cov_params().loc[is_estimable, is_estimable] @ contrast
        assert_allclose(variance, case["contrast_variance"], rtol=RTOL)


@parametrize_cases("covariance")
def test_fit_covariance_matches_r(case):
    assert_matches_reference(
        ols.fit(case["formula"], DATA, weights=case.get("weights"), **case["options"]), case
    )


@parametrize_cases("covariance")
def test_with_cov_on_sparse_rows_matches_r(case, monkeypatch):
    monkeypatch.setattr(projection, "_MIN_SPARSE_SIZE", 0)
    monkeypatch.setattr(projection, "_MIN_SPARSE_COLUMNS_PER_BLOCK", 0)
    monkeypatch.setattr(projection, "_MAX_SPARSE_BLOCK_ENTRIES", 400)
    model = ols.fit(case["formula"], DATA, weights=case.get("weights"))
    assert_matches_reference(model.with_cov(**case["options"]), case)


@parametrize_cases("hypotheses")
def test_f_test_matches_r(case):
    model = ols.fit("y ~ x + z + g", DATA, **case["options"])
    for text, expected in case["f_test"].items():
        test = model.f_test(text)
        assert_allclose([test.F, test.pvalue], expected, rtol=RTOL)


@parametrize_cases("hypotheses")
def test_t_test_matches_r(case):
    row = ols.fit("y ~ x + z + g", DATA, **case["options"]).t_test("x = 2*z + 1").iloc[0]
    assert_allclose([row["t"] ** 2, row["pvalue"]], case["f_test"]["x = 2*z + 1"], rtol=RTOL)


@parametrize_cases("hypotheses")
def test_delta_method_matches_r(case):
    model = ols.fit("y ~ x + z + g", DATA, **case["options"])
    table = model.delta_method(list(case["delta_method"]))
    assert_allclose(table[["estimate", "se"]], list(case["delta_method"].values()), rtol=RTOL)


@parametrize_cases("cr2_difference")
def test_contrast_satterthwaite_df_matches_r(case):
    model = ols.fit("y ~ x + z + g", DATA, weights=case["weights"], cov_type="CR2", cluster="firm")
    table = model.t_test("x - z")
    assert_allclose(table.iloc[0], case["row"], rtol=RTOL)
    assert_allclose(model.f_test("x - z").pvalue, table["pvalue"], rtol=RTOL)


def test_reference_cases_are_all_used():
    assert {case["kind"] for case in CASES} == USED_CASE_KINDS
