"""Leverage and robust errors of wide dense models match their definitions."""

import numpy as np
import pandas as pd
import pytest

import olsformula as ols

TOLERANCE = 1e-10


@pytest.mark.filterwarnings("ignore:Some columns are aliased")
@pytest.mark.parametrize("cov_type", ["HC0", "HC3"])
@pytest.mark.parametrize("has_aliased_column", [False, True])
def test_robust_errors_of_wide_model_match_definition(cov_type, has_aliased_column):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(9_000, 120))).add_prefix("x")
    data = data.assign(y=data.x0 + data.x1 * rng.normal(size=len(data)))
    if has_aliased_column:
        data["x50"] = data.x2 - data.x3
    model = ols.fit("y ~ .", data, cov_type=cov_type)
    q, r = np.linalg.qr(model.model_matrix().drop(columns=list(model.aliased)).to_numpy())
    residuals = data.y.to_numpy() - q @ (q.T @ data.y)
    if cov_type == "HC3":
        residuals /= 1 - (q**2).sum(axis=1)
    expected = np.linalg.norm(np.linalg.solve(r, q.T * residuals), axis=1)
    np.testing.assert_allclose(model.bse.dropna(), expected, rtol=TOLERANCE)
