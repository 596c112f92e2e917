import json
import warnings
from pathlib import Path

import pandas as pd
import pytest

import olsformula as ols

REFERENCE = json.loads((Path(__file__).parents[1] / "reference" / "diagnostics.json").read_text())


def pytest_generate_tests(metafunc):
    """Parametrize each ``r_<name>`` argument with the models that have that R result."""
    for argument in metafunc.fixturenames:
        if argument.startswith("r_"):
            key = argument.removeprefix("r_")
            cases = {name: case for name, case in REFERENCE["cases"].items() if key in case}
            values = [(case, case[key]) for case in cases.values()]
            metafunc.parametrize(("case", argument), values, ids=list(cases))


@pytest.fixture
def data():
    return pd.DataFrame(REFERENCE["data"])


@pytest.fixture
def model(case, data):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some columns are aliased")
        return ols.fit(case["formula"], data, weights=case["weights"])
