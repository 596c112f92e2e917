import json
from pathlib import Path

import pandas as pd
import pytest

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference"


def pytest_generate_tests(metafunc):
    """Parametrize each ``r_<name>`` argument with the lines of R's ``<name>.jsonl``."""
    for name in metafunc.fixturenames:
        if name.startswith("r_"):
            lines = (REFERENCE_DIRECTORY / "effects" / f"{name[2:]}.jsonl").read_text().splitlines()
            cases = list(map(json.loads, lines))
            metafunc.parametrize(name, cases, ids=[case["formula"] for case in cases])


@pytest.fixture
def data():
    return pd.read_csv(REFERENCE_DIRECTORY / "marginal_data.csv").assign(share=lambda d: d.y / 20)


@pytest.fixture
def standards():
    return pd.read_csv(REFERENCE_DIRECTORY / "effects" / "calibration_data.csv")
