import os
from pathlib import Path

import pandas as pd
import pytest


@pytest.fixture
def sample_data():
    return pd.read_csv(Path(__file__).parent / "data" / "sample_data.csv")


@pytest.fixture(scope="session")
def reference_data():
    directory = os.environ.get("OLSFORMULA_REFERENCE_DATA")
    if not directory:
        pytest.skip("OLSFORMULA_REFERENCE_DATA is not set")
    return Path(directory)
