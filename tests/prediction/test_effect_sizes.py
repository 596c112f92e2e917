import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import olsformula as ols

TOLERANCE = 1e-9


def compute_z_scores(values):
    return (values - values.mean()) / values.std()


@pytest.mark.parametrize("noise", [3, 1e-2, 1e-3])
def test_effect_size_lower_bound_puts_f_at_95th_percentile(noise, data):
    table = ols.fit(f"I(x + {noise} * z) ~ x", data).anova(effect_size=True)
    row, df = table.loc["x"], table.df["Residuals"]
    noncentrality = df * row.eta_sq_lower / (1 - row.eta_sq_lower)
    assert stats.ncf.cdf(row.F, 1, df, noncentrality) == pytest.approx(0.95, 1e-5)
    assert table.loc["Residuals", "eta_sq_partial":].isna().all()


def test_robust_model_has_effect_sizes_without_interval(data):
    model = ols.fit("y ~ g + x", data)
    robust = model.with_cov("HC3").anova(2, effect_size=True)
    assert_allclose(robust.eta_sq_partial, model.anova(2, effect_size=True).eta_sq_partial)
    assert robust.eta_sq_lower.isna().all()


@pytest.mark.parametrize(
    ("formula", "columns", "standardized_formula"),
    [
        ("log(y) ~ log(x) * z", lambda d: (np.log(d.y), np.log(d.x), d.z), "a ~ b * c"),
        ("y ~ I(x / 9) + I(x / z)", lambda d: (d.y, d.x, d.x / d.z), "a ~ b + c"),
        ("y ~ x + I(x * z^2)", lambda d: (d.y, d.x, d.z), "a ~ b + I(b * c^2)"),
        ("y ~ x + offset(z)", lambda d: (d.y - d.z, d.x), "a ~ b"),
        ("y ~ 0 + x + I(x > 5)", lambda d: (d.y, d.x), "a ~ 0 + b + I(x > 5)"),
    ],
)
def test_standardized_coefficients_match_z_score_refit(
    formula, columns, standardized_formula, data
):
    scores = data.assign(**dict(zip("abc", map(compute_z_scores, columns(data)), strict=False)))
    table = ols.fit(formula, data).tidy(standardize=True)
    assert_allclose(table, ols.fit(standardized_formula, scores).tidy(), TOLERANCE, 1e-11)


def test_standardizing_preserves_rows_and_covariance(data):
    options = {"weights": "w", "cov_type": "HC3", "subset": "x > mean(x) - 2", "progress": False}
    model = ols.fit("y ~ x * gappy + h", data, **options)
    streamed = ols.fit("y ~ x * gappy + h", lambda: [data[:20], data[20:]], **options)
    expected = streamed.tidy(standardize=True)
    data.loc[:, "x"] = 0.0
    assert_allclose(model.tidy(standardize=True), expected, TOLERANCE)
    assert expected.t["x:gappy"] == pytest.approx(model.tvalues["x:gappy"], TOLERANCE)
