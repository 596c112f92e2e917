"""Invariance of a fit under changes to the data or the coding."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import olsformula as ols

TOLERANCE = 1e-8
ROW_COUNT = 90
deterministic_settings = settings(max_examples=15, derandomize=True, deadline=None, database=None)

# Each of these spans the same columns whatever the origin and unit of x.
AFFINE_INVARIANT_FORMULAS = [
    "y ~ x * g",
    "y ~ x + I(x^2) + h",
    "y ~ poly(x, 3) + g / h",
    "y ~ poly(x, z, degree = 2)",
    "y ~ bs(x, df = 5) + h",
    "y ~ ns(x, 3) * h",
    "y ~ cr(x, df = 4) - 1",
    "y ~ scale(x):g",
    "y ~ cut(x, 3) + g",
    "y ~ I(x > median(x)) + I((x - mean(x))^2)",
    "y ~ exp(standardize(x)) + abs(center(x))",
    "y ~ poly(scale(x)^2, 2) + log((x - min(x)) / sd(x) + 1)",
    "y ~ as.numeric(cut(x, 4)) + as.numeric(factor(g))",
]
FACTOR_FORMULAS = ["y ~ g", "y ~ g * h", "y ~ x * g + h", "y ~ 0 + h + g", "y ~ h / g + x:g"]
CONTRASTS = ["treatment", "sum", "helmert", "poly", "sdif"]


def simulate_data():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(ROW_COUNT, 3)), columns=["y", "x", "z"])
    data["g"] = rng.choice(["a", "b", "c"], ROW_COUNT, p=[0.5, 0.3, 0.2])
    data["h"] = rng.choice(["u", "v"], ROW_COUNT)
    return data.mask(rng.random(data.shape) < 0.03)


DATA = simulate_data()


def assert_same_fit(actual, expected):
    assert actual.rank == expected.rank
    assert_allclose(actual.fittedvalues.sort_index(), expected.fittedvalues, atol=TOLERANCE)
    assert actual.fvalue == pytest.approx(expected.fvalue, rel=TOLERANCE)


@pytest.mark.parametrize("formula", AFFINE_INVARIANT_FORMULAS)
@deterministic_settings
@given(shift=st.floats(-100, 100), scale=st.floats(1e-6, 1e6))
def test_fit_is_invariant_to_predictor_shift_and_scale(formula, shift, scale):
    transformed = DATA.assign(x=(DATA.x + shift) * scale)
    assert_same_fit(ols.fit(formula, transformed), ols.fit(formula, DATA))


@pytest.mark.parametrize("formula", AFFINE_INVARIANT_FORMULAS)
@deterministic_settings
@given(seed=st.integers(0, 1000))
def test_fit_is_invariant_to_row_order(formula, seed):
    shuffled = ols.fit(formula, DATA.sample(frac=1, random_state=seed))
    model = ols.fit(formula, DATA)
    assert_same_fit(shuffled, model)
    pd.testing.assert_series_equal(shuffled.params, model.params, rtol=TOLERANCE)


@pytest.mark.parametrize("formula", FACTOR_FORMULAS)
@pytest.mark.parametrize("contrast", [*CONTRASTS, [[2, 0], [-1, 1], [0, 5]]], ids=str)
def test_fit_is_invariant_to_contrasts(formula, contrast):
    assert_same_fit(ols.fit(formula, DATA, contrasts={"g": contrast}), ols.fit(formula, DATA))


@pytest.mark.parametrize("formula", AFFINE_INVARIANT_FORMULAS + FACTOR_FORMULAS)
@deterministic_settings
@given(indices=st.lists(st.integers(0, ROW_COUNT // 2), min_size=1, max_size=6))
def test_prediction_on_training_rows_matches_fitted_values(formula, indices):
    model = ols.fit(formula, DATA)
    expected = model.fittedvalues.iloc[indices]
    assert_allclose(model.predict(DATA.loc[expected.index]), expected, atol=TOLERANCE)


@pytest.mark.parametrize("formula", AFFINE_INVARIANT_FORMULAS)
def test_transform_state_survives_pickling(formula):
    model = ols.fit(formula, DATA)
    expected = model.fittedvalues.head(3)
    restored = pickle.loads(pickle.dumps(model))
    assert_allclose(restored.predict(DATA.loc[expected.index]), expected, atol=TOLERANCE)


@pytest.mark.parametrize("formula", AFFINE_INVARIANT_FORMULAS)
def test_subset_and_zero_weights_match_prefiltering(formula):
    keep = DATA.z > -1
    expected = ols.fit(formula, DATA[keep])
    assert_same_fit(ols.fit(formula, DATA, subset="z > -1"), expected)
    assert_same_fit(ols.fit(formula, DATA, weights=keep.astype(float)), expected)
