"""Two-stage least squares and its tests match fixest and AER."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import olsformula as ols
from olsformula.estimation.response_moments import compute_response_mean

pytestmark = pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")

DIRECTORY = Path(__file__).parents[1] / "reference" / "instruments"
load_case = runpy.run_path(str(DIRECTORY / "cases.py"))["load_case"]
EXPECTED = list(map(json.loads, (DIRECTORY / "expected.jsonl").read_text().splitlines()))
R_TOLERANCE = 1e-8
NULL_VALUE = 0.5  # as in generate.R


def assert_matches(actual, expected):
    assert_allclose(actual, np.array(expected, dtype=float), rtol=R_TOLERANCE)


def to_r_name(name):
    """Convert a coefficient's name to R's, with the parts of an interaction sorted."""
    name = name.replace("(Intercept)", "Intercept").replace("[T.", "").replace("]", "")
    name = name.replace("I(I(w1^2))", "I(w1^2)")  # fixest wraps a power again
    return ":".join(sorted(name.split(":")))


@pytest.mark.parametrize("index", range(len(EXPECTED)))
def test_instrumented_fit_matches_r(index):
    expected, (formula, data, options) = EXPECTED[index], load_case(index)
    assert formula == expected["formula"]
    model = ols.fit(formula, data, **options)
    table = model.tidy().rename(index=to_r_name)
    assert (model.nobs, len(table)) == (expected["nobs"], len(expected["names"]))
    table = table.loc[list(map(to_r_name, expected["names"]))]
    assert_matches(table["estimate"], expected["estimate"])
    assert_matches(table["se"], expected["se"])
    assert_matches(compute_response_mean(model._fit), expected["response_mean"])

    *first_stage_f, wu_hausman, hansen_j = model.test_instruments()["statistic"]
    assert_matches(first_stage_f, expected["first_stage_f"])
    assert_matches(wu_hausman, expected["wu_hausman"])
    assert_matches(model.test_anderson_rubin(NULL_VALUE).statistic, expected["anderson_rubin"])
    if "hansen_j" in expected:
        assert_matches(hansen_j, expected["hansen_j"])
    if ivreg := expected.get("ivreg"):
        names = ["rsquared", "rsquared_adj", "sigma"]
        assert_matches([getattr(model, name) for name in names], [ivreg[name] for name in names])
        tests = model.with_cov("classical").test_instruments()
        assert_matches(tests[["df_num", "df_denom", "statistic", "pvalue"]], ivreg["diagnostics"])
