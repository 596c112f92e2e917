import numpy as np
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

DRAWS = 20_000
SAMPLING_ERROR = 5 / np.sqrt(DRAWS)


def test_simulated_draws_match_model_mean_and_variance(sample_data):
    sample_data.loc[2, "x"] = np.nan
    model = ols.fit("y ~ x + offset(z)", sample_data, weights="w")
    draws = model.simulate(DRAWS, seed=0)
    assert draws.index.equals(model.resid.index)
    scale = model.sigma / np.sqrt(sample_data.w[draws.index])
    errors = draws.sub(model.fittedvalues, axis=0).div(scale, axis=0).to_numpy()
    assert_allclose(errors.mean(axis=1), 0, atol=SAMPLING_ERROR)
    assert_allclose(np.cov(errors), np.eye(model.nobs), atol=2 * SAMPLING_ERROR)


def test_seed_determines_draws(sample_data):
    model = ols.fit("y ~ x", sample_data)
    assert model.simulate(seed=3).equals(model.simulate(2, seed=3)[["sim_1"]])
    assert not model.simulate().equals(model.simulate())


@pytest.mark.parametrize(("n", "seed"), [(0, 1), (2.5, 1), (True, 1), (1, "one"), (1, -1)])
def test_invalid_simulate_arguments_raise(sample_data, n, seed):
    with pytest.raises(ols.OlsFormulaError, match=r"must be (an|a nonnegative) integer"):
        ols.fit("y ~ x", sample_data).simulate(n, seed=seed)
