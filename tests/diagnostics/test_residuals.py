from functools import reduce

import numpy as np
import pytest
from numpy.testing import assert_allclose
from statsmodels.stats import stattools

import olsformula as ols
from olsformula.diagnostics.residual_statistics import ResidualMoments, compute_residual_statistics

TOLERANCE = 1e-9


def compute_statsmodels_statistics(values):
    jarque_bera, pvalue, skew, kurtosis = stattools.jarque_bera(values)
    omnibus = stattools.omni_normtest(values)
    return skew, kurtosis, stattools.durbin_watson(values), *omnibus, jarque_bera, pvalue


@pytest.mark.parametrize("size", [20, 33, 5000])
@pytest.mark.parametrize("shape", ["normal", "exponential", "uniform"])
def test_residual_statistics_match_statsmodels(size, shape):
    values = getattr(np.random.default_rng(size), shape)(size=size)
    result = ResidualMoments.from_values(values).to_statistics()
    assert_allclose(result, compute_statsmodels_statistics(values), rtol=TOLERANCE, atol=1e-300)


def test_merged_moments_match_full_data():
    values = 1e4 + np.random.default_rng(0).exponential(size=100)
    chunks = np.split(values, [0, 1, 30, 30, 99])
    merged = reduce(ResidualMoments.merge, map(ResidualMoments.from_values, chunks))
    assert_allclose(merged, ResidualMoments.from_values(values), rtol=TOLERANCE)


@pytest.mark.parametrize("unit", [1, 1e160])
def test_residual_statistics_are_weighted_and_scale_invariant(unit):
    data = ols.datasets.penguins().dropna().assign(y=lambda d: d.body_mass_g * unit)
    model = ols.fit("y ~ sex", data, weights="bill_depth_mm")
    expected = compute_statsmodels_statistics(model.resid / unit * np.sqrt(data.bill_depth_mm))
    assert_allclose(compute_residual_statistics(model._fit), expected, rtol=TOLERANCE)


def test_omnibus_is_nan_for_too_few_rows(sample_data):
    result = compute_residual_statistics(ols.fit("y ~ x", sample_data[:7])._fit)
    assert np.isnan(result.omnibus)
    assert np.isfinite(result.jarque_bera)


def test_residual_statistics_are_nan_for_exact_fit(sample_data):
    with pytest.warns(ols.OlsFormulaWarning, match="exact"):
        model = ols.fit("I(0.1 * x) ~ x", sample_data)
    assert np.isnan(compute_residual_statistics(model._fit)).all()
