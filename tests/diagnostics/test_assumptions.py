import numpy as np
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

R_TOLERANCE = 1e-8


def get_statistic_and_pvalue(model, check):
    return model.diagnose().table.loc[check, ["statistic", "pvalue"]].tolist()


def test_breusch_pagan_equals_lmtest(model, r_breusch_pagan):
    result = model.residual_test("breusch-pagan")
    assert_allclose(result[::2], r_breusch_pagan, rtol=R_TOLERANCE)


def test_breusch_pagan_on_fitted_values_equals_lmtest(model, data, r_breusch_pagan_fitted):
    with_fitted = model.update(data=data.assign(fitted=model.fittedvalues))
    result = with_fitted.residual_test("breusch-pagan", on="fitted")
    assert_allclose(result[::2], r_breusch_pagan_fitted, rtol=R_TOLERANCE)


def test_reset_equals_lmtest(model, r_reset):
    assert_allclose(get_statistic_and_pvalue(model, "curvature"), r_reset, rtol=R_TOLERANCE)


def test_breusch_godfrey_equals_lmtest(model, r_breusch_godfrey):
    assert_allclose(
        get_statistic_and_pvalue(model, "autocorrelation"), r_breusch_godfrey, rtol=R_TOLERANCE
    )


def test_outlier_test_matches_car(model, r_bonferroni):
    assert get_statistic_and_pvalue(model, "outliers")[1] == pytest.approx(
        min(r_bonferroni, 1), rel=R_TOLERANCE
    )


def test_curvature_check_matches_t_test_of_added_square(sample_data):
    refit = ols.fit("y ~ x + h + I(x^2)", sample_data, weights="w")
    expected = refit.tvalues.iloc[-1] ** 2, refit.pvalues.iloc[-1]
    result = get_statistic_and_pvalue(
        ols.fit("y ~ x + h", sample_data, weights="w"), "curved predictor"
    )
    assert_allclose(result, expected, rtol=R_TOLERANCE)


def test_weighted_breusch_pagan_uses_unweighted_predictors():
    data = ols.datasets.penguins().dropna()
    model = ols.fit("body_mass_g ~ bill_length_mm + sex", data, weights="bill_depth_mm")
    squares = data.assign(e2=model.resid**2 * data.bill_depth_mm)
    expected = len(data) * ols.fit("e2 ~ bill_length_mm + sex", squares).rsquared
    assert get_statistic_and_pvalue(model, "unequal variance")[0] == pytest.approx(
        expected, rel=R_TOLERANCE
    )


@pytest.mark.parametrize("formula", ["I(y * 1e160) ~ x", "I(1e6 + y) ~ I(1.7e9 + x)"])
def test_checks_are_scale_and_shift_invariant(sample_data, formula):
    result, expected = (ols.fit(f, sample_data).diagnose().table for f in (formula, "y ~ x"))
    assert np.isfinite(expected.statistic).all()
    assert_allclose(result.statistic, expected.statistic, rtol=1e-6)  # 1e6 + y rounds y
