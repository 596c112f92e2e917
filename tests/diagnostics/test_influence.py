import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

R_TOLERANCE = {"rtol": 1e-8, "atol": 1e-11}
INVARIANCE_TOLERANCE = {"rtol": 1e-8, "atol": 1e-10}


def test_influence_matches_r(model, case, r_influence):
    expected = pd.DataFrame(r_influence, case["rows"])
    pd.testing.assert_frame_equal(model.influence(), expected, **R_TOLERANCE)


def test_dfbetas_match_r(model, r_dfbetas):
    result = model.dfbetas()
    assert list(result) == list(model.params.index)
    assert result[list(model.aliased)].isna().all(axis=None)
    assert_allclose(result.drop(columns=list(model.aliased)), r_dfbetas, **R_TOLERANCE)


def test_influence_preserves_row_labels(sample_data):
    data = sample_data.set_axis(list("aabcdefghijk")).assign(x=lambda d: d.x.where(d.x != 4))
    model = ols.fit("y ~ x", data)
    assert list(model.influence().index) == list(model.dfbetas().index) == list("aabdefghijk")


@pytest.mark.parametrize("method", ["influence", "dfbetas"])
def test_singleton_level_has_nan_influence_and_warns(sample_data, method):
    data = sample_data.set_axis(list("ABCDEFGHIJKL"))
    data.loc["E", "g"] = "lone"
    with pytest.warns(ols.OlsFormulaWarning, match=r"1 row \('E'\)"):
        result = getattr(ols.fit("y ~ x + g", data), method)()
    assert result.loc["E"].dropna().to_dict() == ({"hat": 1} if method == "influence" else {})
    without = getattr(ols.fit("y ~ x + g", data.drop("E")), method)()
    column = "rstudent" if method == "influence" else "x"
    assert_allclose(result[column].drop("E"), without[column], **INVARIANCE_TOLERANCE)


def test_factor_influence_matches_explicit_dummies():
    rng = np.random.default_rng(1)
    n = 3000
    data = pd.DataFrame({"g": rng.integers(60, size=n), "w": rng.uniform(0.5, 2, n)})
    data["x"], data["y"] = rng.normal(size=(2, n))
    data.loc[7, "g"] = 99
    dummies = pd.get_dummies(data.g, prefix="d", drop_first=True, dtype=float)
    with pytest.warns(ols.OlsFormulaWarning, match=r"1 row \(7\)"):
        coded = ols.fit("y ~ x + factor(g)", data, weights="w").influence()
    with pytest.warns(ols.OlsFormulaWarning, match=r"1 row \(7\)"):
        baseline = ols.fit("y ~ . - g", data.join(dummies), weights="w").influence()
    assert_allclose(coded, baseline, **INVARIANCE_TOLERANCE)


@pytest.mark.parametrize("formula", ["I(y * 1e160) ~ x", "y ~ I(x * 1e-150)", "y ~ I(1.7e9 + x)"])
def test_influence_is_scale_and_shift_invariant(sample_data, formula):
    baseline, scaled = ols.fit("y ~ x", sample_data), ols.fit(formula, sample_data)
    assert_allclose(scaled.influence(), baseline.influence(), **INVARIANCE_TOLERANCE)
    assert_allclose(scaled.dfbetas().iloc[:, 1], baseline.dfbetas().x, **INVARIANCE_TOLERANCE)


def test_exact_fit_reports_only_leverage(sample_data):
    with pytest.warns(ols.OlsFormulaWarning, match="exact"):
        model = ols.fit("I(0.1 * x) ~ x", sample_data)
    result = model.influence()
    assert result.hat.sum() == pytest.approx(2)
    assert result.drop(columns="hat").isna().all(axis=None)


def test_single_outlier_from_exact_fit_has_infinite_rstudent(sample_data):
    data = sample_data.assign(y=0.3 * sample_data.x + (sample_data.x == 5))
    assert ols.fit("y ~ x", data).influence().rstudent[4] == np.inf


def test_rstudent_is_nan_with_one_residual_df(sample_data):
    result = ols.fit("y ~ x", sample_data[:3]).influence()
    assert_allclose(result.rstandard.abs(), 1, **INVARIANCE_TOLERANCE)
    assert result[["rstudent", "dffits", "covratio"]].isna().all(axis=None)
