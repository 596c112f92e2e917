"""sunab() agrees with fixest on public data and on random designs."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

pytestmark = pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")

DIRECTORY = Path(__file__).parents[1] / "reference" / "staggered"
CASES = runpy.run_path(str(DIRECTORY / "staggered_cases.py"))["list_cases"]()
EXPECTED = list(map(json.loads, (DIRECTORY / "expected.jsonl").read_text().splitlines()))
TOLERANCE = 1e-8
# Their cohorts include single clusters, whose effects have a standard error only in fixest.
SINGLE_CLUSTER_CASES = ("Guns", "USSeatBelts", "Fatalities", "castle")


@pytest.mark.parametrize("expected", EXPECTED, ids=[case["name"] for case in EXPECTED])
def test_sunab_matches_fixest(expected):
    load_data, formula, options = CASES[expected["name"]]
    model = ols.fit(formula, load_data(), **options)
    assert (model.nobs, model.params.isna().sum()) == (expected["nobs"], expected["aliased"])
    tables = {by or "att": model.aggregate_effects(by) for by in (None, "period", "cohort")}
    tables["x"] = model.tidy().filter(["x"], axis=0)
    for name, table in tables.items():
        estimate, se = np.array(expected[name]["estimate"]), np.array(expected[name]["se"])
        assert_allclose(table["estimate"] / se, estimate / se, TOLERANCE, TOLERANCE)
        if expected["name"] in SINGLE_CLUSTER_CASES:
            se[table["se"].isna()] = np.nan
        assert_allclose(table["se"], se, TOLERANCE)
    if expected["pretrend_f"] is not None and expected["name"] not in SINGLE_CLUSTER_CASES:
        assert pytest.approx(expected["pretrend_f"], TOLERANCE) == model.test_pretrends().F


def test_sunab_reproduces_castle_average():
    formula = "log(homicide) ~ sunab(law_year, year) | state + year"
    table = ols.fit(formula, ols.datasets.castle(), cluster="state").aggregate_effects()
    assert_allclose(table.loc["ATT", ["estimate", "se"]], [0.110383, 0.041317], atol=5e-7)
