from pathlib import Path

import pandas as pd
import pytest


@pytest.fixture
def data():
    path = Path(__file__).parents[1] / "reference" / "marginal_data.csv"
    return pd.read_csv(path).assign(share=lambda frame: frame.y / 20)
