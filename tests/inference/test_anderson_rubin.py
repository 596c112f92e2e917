"""The Anderson-Rubin test equals a test in the reduced form, and its set inverts that test."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

TOLERANCE = 1e-8
COVARIANCES = [{}, {"cov_type": "HC1"}, {"cluster": "g"}, {"cov_type": "HAC", "maxlags": 2}]


def simulate_data(seed, strength, direct_effect=0.0):
    w, z1, z2, z3, noise, error = np.random.default_rng(seed).normal(size=(6, 200))
    x = strength * z1 + w + noise + error
    y = x + error * (1 + np.abs(z2)) + direct_effect * z2
    columns = {"y": y, "x": x, "w": w, "z1": z1, "z2": z2, "z3": z3, "g": np.arange(200) // 5}
    return pd.DataFrame(columns)


def compute_reduced_form_pvalue(data, instruments, value, options):
    formula = f"difference ~ w + {' + '.join(instruments)}"
    model = ols.fit(formula, data.assign(difference=data.y - value * data.x), **options)
    return model.f_test([f"{name} = 0" for name in instruments]).pvalue


@pytest.mark.parametrize("options", COVARIANCES)
@pytest.mark.parametrize("instruments", [["z1"], ["z1", "z2", "z3"]])
def test_confidence_set_inverts_the_reduced_form_test(instruments, options):
    shapes = set()
    for seed in range(12):
        data = simulate_data(seed, strength=[0, 0.15, 2][seed % 3])
        model = ols.fit(f"y ~ w | x ~ {' + '.join(instruments)}", data, **options)
        intervals = model.test_anderson_rubin(alpha=0.2).intervals
        limits = [limit for limit in np.ravel(intervals) if np.isfinite(limit)]
        shapes.add((len(intervals), len(limits)))
        for value in limits:
            pvalue = compute_reduced_form_pvalue(data, instruments, value, options)
            assert_allclose(pvalue, 0.2, rtol=TOLERANCE)
        for value in (-1e4, -2, 0.5, 1, 1.5, 3, 1e4):
            pvalue = compute_reduced_form_pvalue(data, instruments, value, options)
            assert (pvalue > 0.2) == any(lower < value < upper for lower, upper in intervals)
    assert shapes >= {(1, 0), (1, 2), (2, 2)}  # the real line, an interval, and two rays


def test_confidence_set_is_empty_with_an_invalid_instrument():
    model = ols.fit("y ~ w | x ~ z1 + z2", simulate_data(0, strength=2, direct_effect=3))
    assert model.test_anderson_rubin().intervals == []


@pytest.mark.filterwarnings("ignore:.*clusters are few")
def test_too_few_clusters_give_nan():
    data = simulate_data(0, strength=2).eval("g = g % 3")
    result = ols.fit("y ~ w | x ~ z1 + z2 + z3", data, cluster="g").test_anderson_rubin()
    assert np.isnan([result.statistic, result.pvalue, *result.intervals[0]]).all()


def test_joint_test_takes_values_by_position_or_name():
    data = simulate_data(0, strength=2)
    model = ols.fit("y ~ 1 | x + w ~ z1 + z2 + z3", data)
    expected = ols.fit("I(y - x - 2 * w) ~ z1 + z2 + z3", data)
    for value in ([1, 2], np.array([1.0, 2.0]), {"w": 2, "x": 1}):
        result = model.test_anderson_rubin(value)
        assert_allclose(result.statistic, expected.fvalue, rtol=TOLERANCE)
        assert (result.df, result.intervals) == ((3, 196), None)


@pytest.mark.parametrize("value", ["1", None, np.nan, [1, 2], {"z1": 0}, True, [[1]]])
def test_invalid_value_raises(value):
    with pytest.raises(ols.OlsFormulaError, match="`value` must be a finite number"):
        ols.fit("y ~ w | x ~ z1", simulate_data(0, 1)).test_anderson_rubin(value)
