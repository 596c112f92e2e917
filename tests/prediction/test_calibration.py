import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import olsformula as ols

TOLERANCE = 1e-10


def test_linear_calibration_matches_fieller_interval(standards):
    model, y = ols.fit("y ~ x", standards), 9.0
    (a, b), v, t = model.params, model.cov_params().to_numpy(), stats.t.isf(0.025, 10)
    quadratic = [
        b * b - t * t * v[1, 1],
        2 * (b * (a - y) - t * t * v[0, 1]),
        (a - y) ** 2 - t * t * (v[0, 0] + model.sigma**2 / 2),
    ]
    result = model.inverse_predict(y, replicates=2).iloc[0]
    assert_allclose(result[["lower", "upper"]], np.sort(np.roots(quadratic)), TOLERANCE)


@pytest.mark.parametrize("options", [{}, {"cov_type": "HC3"}])
@pytest.mark.parametrize("formula", ["y ~ sqrt(x)", "I(-y) ~ bs(x, 4)", "y ~ f(x) + offset(x)"])
def test_calibration_bounds_invert_prediction_interval(formula, options, standards):
    model = ols.fit(formula, standards, env={"f": np.tanh}, **options)
    readings = model.predict({"x": [4.0, 5.0, 7.0]})
    table = model.inverse_predict(readings)
    assert_allclose(table.estimate, [4, 5, 7], TOLERANCE)
    for end in ("lower", "upper"):
        band = model.predict({"x": table[end]}, interval="prediction")
        assert_allclose(
            band[["lower", "upper"]].sub(readings, axis=0).abs().min(axis=1), 0, atol=1e-9
        )


def test_streamed_calibration_matches_in_memory(standards):
    streamed = ols.fit("y ~ log(x)", lambda: [standards[:3], standards[3:]], progress=False)
    assert_allclose(
        streamed.inverse_predict(9), ols.fit("y ~ log(x)", standards).inverse_predict(9)
    )


def test_calibration_preserves_series_index_and_missing_values(standards):
    readings = pd.Series([9, None], ["first", "lost"], "Int64")
    table = ols.fit("y ~ x", standards).inverse_predict(readings)
    assert table.estimate.isna().to_dict() == {"first": False, "lost": True}


def test_calibration_warns_on_extrapolation(standards):
    model = ols.fit("y ~ log(x)", standards)
    with pytest.warns(ols.OlsFormulaWarning, match="outside the data, 1 to 10"):
        table = model.inverse_predict([-20, 30])
    assert_allclose(model.predict({"x": table.estimate}), [-20, 30], TOLERANCE)


def test_unreachable_response_gives_nan(standards):
    with pytest.warns(ols.OlsFormulaWarning, match="never reaches y = 40"):
        assert ols.fit("y ~ poly(x, 2)", standards).inverse_predict(40).isna().all(axis=None)


@pytest.mark.parametrize("y", [0.5, 30])
def test_insignificant_slope_gives_unbounded_interval(y, standards):
    model = ols.fit("y ~ x", standards.assign(y=np.arange(12) % 2))
    with pytest.warns(ols.OlsFormulaWarning) as caught:
        result = model.inverse_predict(y).iloc[0]
    assert "unbounded" in str(caught[-1].message)
    assert (result.lower, result.upper) == (-np.inf, np.inf)


def test_asymptotic_curve_gives_one_sided_interval(standards):
    with pytest.warns(ols.OlsFormulaWarning, match="unbounded"):
        result = ols.fit("y ~ I(1 / x)", standards).inverse_predict(11).iloc[0]
    assert 1 < result.lower < result.estimate < result.upper == np.inf


@pytest.mark.parametrize(
    ("formula", "options", "arguments", "message"),
    [
        ("y ~ x + w", {}, [9], "one numeric predictor"),
        ("y ~ factor(x)", {}, [9], "one numeric predictor"),
        ("y ~ I((x - 5)^2)", {}, [9], "turns near x = 4.9|turns near x = 5"),
        ("y ~ x", {"weights": "w"}, [9], "weights="),
        ("y ~ x", {}, ["high"], "must be a number"),
        ("y ~ x", {}, [9, 0], "positive"),
        ("y ~ x", {}, [[9, 8, 7], [1, 2]], "one for each"),
    ],
)
def test_invalid_calibration_arguments_raise(formula, options, arguments, message, standards):
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.fit(formula, standards, **options).inverse_predict(*arguments)
