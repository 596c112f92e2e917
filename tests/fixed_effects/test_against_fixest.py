"""Absorbed effects against fixest, on public panels and on random designs."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import olsformula as ols

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference" / "panels"
TOLERANCE = 1e-8
SUITES = {
    "intercepts": ("cases.py", "fixest.jsonl"),
    "slopes": ("slope_cases.py", "fixest_slopes.jsonl"),
}
CASES = {suite: runpy.run_path(str(REFERENCE_DIRECTORY / SUITES[suite][0])) for suite in SUITES}
RECORDS = [
    {"suite": suite, **json.loads(line)}
    for suite, (_, file_name) in SUITES.items()
    for line in (REFERENCE_DIRECTORY / file_name).read_text().splitlines()
]


@pytest.mark.parametrize("suite", SUITES)
def test_reference_covers_every_case(suite):
    names = [*CASES[suite]["PUBLIC"], *range(CASES[suite]["RANDOM_DESIGNS"])]
    assert [record["name"] for record in RECORDS if record["suite"] == suite] == names


@pytest.mark.filterwarnings("ignore:.*(clusters are few|multiway clustering)")
@pytest.mark.parametrize(
    "record", RECORDS, ids=lambda record: f"{record['suite']}-{record['name']}"
)
def test_absorbed_fit_matches_fixest(record):
    name, cases = record["name"], CASES[record["suite"]]
    data, case = cases["load_public_panel" if isinstance(name, str) else "simulate_design"](name)
    model = ols.fit(case.formula, data, weights=case.weights, cluster=list(case.clusters))

    assert model.nobs == record["nobs"]
    np.testing.assert_allclose(model.params, record["params"], TOLERANCE)
    np.testing.assert_allclose(model.ssr, record["ssr"], TOLERANCE)
    np.testing.assert_allclose([model.rsquared, model.rsquared_within], record["r2"], TOLERANCE)
    others = {"HC0": model.with_cov("HC0"), "one_way": model.with_cov(cluster=case.clusters[0])}
    for kind, fit in {"two_way": model, **others}.items():
        variances = np.array(record[kind])
        np.testing.assert_allclose(
            fit.bse**2, np.where(variances > 0, variances, np.nan), TOLERANCE
        )
