"""The pipeline's design is immutable, and its row transform and R factor match dense algebra."""

from dataclasses import FrozenInstanceError, replace

import numpy as np
import pandas as pd
import pytest

import olsformula as ols
from olsformula.data.columns import Basis
from olsformula.design.design_info import factorize_frame

TOLERANCE = 1e-10
ROW_COUNT = 60


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(ROW_COUNT, 3)), columns=["x", "y", "z"])
    return table.assign(g=np.arange(ROW_COUNT) % 5, w=rng.uniform(1, 2, ROW_COUNT))


@pytest.mark.parametrize("formula", ["y ~ center(x)", "y ~ center(x) | g"])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_design_is_immutable(data, formula, is_streamed):
    design = ols.fit(formula, (lambda: [data[:20], data[20:]]) if is_streamed else data)._fit.design
    with pytest.raises(FrozenInstanceError):
        design.absorption = None
    with pytest.raises(TypeError):
        design.states["key"] = 0


def test_within_transform_matches_weighted_projection(data):
    fit = ols.fit("y ~ x | g", data, weights="w")._fit
    matrix = fit.build_matrix(fit.frame_in_memory)
    sqrt_weights = np.sqrt(data[["w"]].to_numpy())
    dummies = np.eye(5)[data.g] * sqrt_weights
    hat_matrix = dummies @ np.linalg.pinv(dummies)
    expected = (np.eye(ROW_COUNT) - hat_matrix) @ (data[["x", "y"]].to_numpy() * sqrt_weights)
    leverage, rows = np.zeros(ROW_COUNT), np.array([7, 2, 31])
    matrix.row_transform.add_leverage(leverage, "The test")

    assert matrix.row_transform.absorbed_rank == 5
    np.testing.assert_allclose(matrix.to_dense(), expected, atol=TOLERANCE)
    np.testing.assert_allclose(matrix.take_rows(rows).to_dense(), expected[rows], atol=TOLERANCE)
    np.testing.assert_allclose(leverage, hat_matrix.diagonal(), rtol=TOLERANCE)


@pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")
@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x + I(2 * x)"])
def test_residual_root_matches_residual_cross_products(data, formula):
    fit, responses = ols.fit(formula, data)._fit, data[["y", "z"]].to_numpy()
    frame = replace(fit.frame_in_memory, response=Basis.from_columns(responses.T))
    r_factor = factorize_frame(fit.design, frame)
    x = np.column_stack([np.ones(ROW_COUNT), data.x])
    residuals = responses - x @ np.linalg.pinv(x) @ responses
    root = r_factor.compute_residual_root(fit.aliased)
    second_root = r_factor.select_response(1).compute_residual_root(fit.aliased)

    assert r_factor.roles == (len(fit.design.column_names), 0, 2)
    np.testing.assert_allclose(root.T @ root, residuals.T @ residuals, rtol=TOLERANCE)
    np.testing.assert_allclose(abs(second_root), np.linalg.norm(residuals[:, 1]), rtol=TOLERANCE)
