"""The single-file estimator example in docs/architecture.md behaves as documented."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import olsformula as ols
from olsformula.estimation.covariance_interface import COVARIANCE_ESTIMATORS

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"
FORMULA = "y ~ x + g"
TOLERANCE = 1e-10


@pytest.fixture
def registered_hc4():
    (source,) = re.findall(r"^```py\n(.*?)^```", PAGE.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    assert "HC4" not in COVARIANCE_ESTIMATORS
    try:
        exec(compile(source, PAGE.name, "exec"), {"__name__": __name__})
        yield
    finally:
        COVARIANCE_ESTIMATORS.pop("HC4", None)


def compute_hc4(data, weights):
    """Compute Cribari-Neto's HC4 covariance from the dense model matrix."""
    sqrt_weights = np.sqrt(weights)
    x = np.column_stack([np.ones(len(data)), data.x, data.g == "b"]) * sqrt_weights[:, None]
    y, inverse = data.y.to_numpy() * sqrt_weights, np.linalg.pinv(x)
    hat, residuals = np.diag(x @ inverse), y - x @ inverse @ y
    power = np.minimum(4, hat / hat.mean())
    assert power.min() < power.max() == 4
    return inverse * (residuals**2 / (1 - hat) ** power) @ inverse.T


@pytest.mark.parametrize("weights", [None, "w"])
def test_registered_estimator_matches_hc4_formula(registered_hc4, weights, tmp_path):
    rng = np.random.default_rng(0)
    x = np.append(rng.normal(size=39), 9.0)
    data = pd.DataFrame({"x": x, "g": ["a", "b"] * 20, "w": rng.uniform(1, 2, 40)})
    data["y"] = x + rng.normal(size=40) * (1 + np.abs(x))
    expected = compute_hc4(data, data.w.to_numpy() if weights else np.ones(40))

    model = ols.fit(FORMULA, data, weights=weights, cov_type="HC4")
    switched = ols.fit(FORMULA, data, weights=weights).with_cov("HC4")
    streamed = ols.fit(FORMULA, lambda: [data[:15], data[15:]], weights=weights, cov_type="HC4")
    model.save(tmp_path / "model.json")

    for result in (model, switched, streamed, ols.load(tmp_path / "model.json")):
        np.testing.assert_allclose(result.cov_params(), expected, rtol=TOLERANCE)
    assert "robust to unequal variance (HC4)" in " ".join(str(model.summary()).split())


def test_repeated_cov_type_raises():
    with pytest.raises(TypeError, match="repeats the registered 'HC3'"):
        type("Duplicate", (COVARIANCE_ESTIMATORS["HC0"],), {"cov_types": ("HC3",)})
