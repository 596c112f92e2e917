from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

R_TOLERANCE = 1e-8


def test_vif_matches_car(model, r_gvif):
    expect_no_intercept_warning = pytest.warns(ols.OlsFormulaWarning, match="Without an intercept")
    with nullcontext() if "Intercept" in model.params else expect_no_intercept_warning:
        result = model.vif()
    assert list(result.index) == model.terms
    assert result.df.sum() == model.df_model
    assert_allclose(result.gvif, r_gvif, rtol=R_TOLERANCE)
    assert_allclose(result.adjusted, np.array(r_gvif) ** (0.5 / result.df), rtol=R_TOLERANCE)


def test_vif_is_invariant_to_scale_and_coding(sample_data):
    changed = ols.fit("y ~ I(1.7e9 + x) + I(z * 1e150) + g", sample_data, contrasts={"g": "sum"})
    assert_allclose(changed.vif(), ols.fit("y ~ x + z + g", sample_data).vif(), rtol=R_TOLERANCE)


def test_vif_handles_zero_or_one_term(sample_data):
    assert_allclose(ols.fit("y ~ g", sample_data).vif(), [[1, 2, 1]], rtol=R_TOLERANCE)
    assert ols.fit("y ~ 1", sample_data).vif().shape == (0, 3)


def test_vif_is_nan_for_aliased_term(sample_data):
    with pytest.warns(ols.OlsFormulaWarning, match="aliased"):
        result = ols.fit("y ~ x + I(2 * x) + z", sample_data).vif()
    expected_vif = 1 / (1 - sample_data.x.corr(sample_data.z) ** 2)
    assert_allclose(result.gvif, [expected_vif, np.nan, expected_vif], rtol=R_TOLERANCE)
    assert list(result.df) == [1, 0, 1]
