import numpy as np
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

R_TOLERANCE = 1e-8
R_OPTIMIZER_TOLERANCE = 1e-7  # Precision limit of a derivative-free search at a flat maximum.


def test_boxcox_matches_r(model, r_boxcox):
    result = model.boxcox()
    assert_allclose(result.profile, r_boxcox["profile"], rtol=R_TOLERANCE, atol=1e-10)
    assert result.lmbda == pytest.approx(r_boxcox["power"], abs=R_OPTIMIZER_TOLERANCE)
    assert_allclose(
        [result.lower, result.upper], [r_boxcox["lower"], r_boxcox["upper"]], atol=R_TOLERANCE
    )


def test_boxcox_is_independent_of_scale_and_grid():
    data = ols.datasets.penguins()
    fine = ols.fit("body_mass_g ~ flipper_length_mm", data).boxcox()
    coarse = ols.fit("I(body_mass_g * 1e160) ~ flipper_length_mm", data).boxcox([3, 0, -3])
    for name in ("lmbda", "lower", "upper"):
        assert getattr(coarse, name) == pytest.approx(getattr(fine, name), abs=R_TOLERANCE)


def test_boxcox_recovers_exact_power_law(sample_data):
    assert ols.fit("I(x^3) ~ x", sample_data).boxcox().lmbda == pytest.approx(
        1 / 3, abs=R_TOLERANCE
    )


def test_boxcox_warns_when_optimum_is_outside_grid(sample_data):
    with pytest.warns(ols.OlsFormulaWarning, match="wider range"):
        result = ols.fit("y ~ x", sample_data).boxcox([-1, -0.5, 0])
    assert result.lmbda == 0
    assert np.isnan(result.upper)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("I(y - 4) ~ x", {}, r"not positive in 1 row \(0\)"),
        ("y ~ x + offset(z)", {}, "offset"),
        ("y ~ 0 + x", {}, "intercept"),
        ("y ~ x", {"powers": 1}, "two or more"),
        ("y ~ x", {"powers": "log"}, "two or more"),
        ("y ~ x", {"powers": [0, 5000]}, "overflow"),
        ("y ~ x", {"alpha": 95}, "alpha"),
    ],
)
def test_invalid_boxcox_arguments_raise(sample_data, formula, options, message):
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.fit(formula, sample_data).boxcox(**options)
