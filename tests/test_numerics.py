"""Extreme scales, rank, degenerate fits and known results."""

import numpy as np
import pandas as pd
import pytest

import olsformula as ols

REFERENCE_TOLERANCE = 1e-5  # the reference values have six digits
TOLERANCE = 1e-10


def fit_expecting_warning(match, *args, **kwargs):
    with pytest.warns(ols.OlsFormulaWarning, match=match) as caught:
        model = ols.fit(*args, **kwargs)
    assert len(caught) == 1
    assert caught[0].filename == __file__
    return model


def test_power_plant_fit_matches_reference(reference_data):
    model = ols.fit("PE ~ AT + V", pd.read_csv(reference_data / "power_plant.csv"))
    assert model.params.round(6).tolist() == [505.477434, -1.704266, -0.324487]
    assert model.bse.round(3).tolist() == [0.240, 0.013, 0.007]
    assert model.tvalues.round(3).tolist() == [2101.855, -134.429, -43.644]
    intervals = [[505.006, 505.949], [-1.729, -1.679], [-0.339, -0.310]]
    assert model.conf_int().round(3).to_numpy().tolist() == intervals
    assert model.resid.mean() == pytest.approx(0, abs=TOLERANCE)


def test_student_performance_fit_matches_reference(reference_data):
    data = pd.read_csv(reference_data / "student_performance.csv")
    model = ols.fit("`Performance Index` ~ .", data)
    expected = [-34.07558809, 2.85298205, 1.01843419, 0.61289758, 0.48055975, 0.19380214]
    assert model.params.round(8).tolist() == expected
    assert model.params.index[3] == "Extracurricular Activities[T.Yes]"
    assert model.mse == pytest.approx(4.151350633946038, rel=1e-14)


def test_confidence_interval_covers_true_line():
    x = np.linspace(0, 10, 200)
    model = ols.fit("y ~ x", {"x": x, "y": 2 * x + 3 + np.random.default_rng(0).normal(size=200)})
    new = model.predict({"x": [12.0]}, interval="confidence").iloc[0]
    assert new.lower < 27 < new.upper < new.lower + 1


def test_tiny_pvalues_are_accurate():
    """With two degrees of freedom the tail is known in closed form."""
    model = ols.fit("y ~ x", {"x": [0, 1, 2, 3], "y": [0, 1 + 1e-11, 2, 3]})
    t = model.tvalues["x"]
    root = np.sqrt(t * t + 2)
    assert model.pvalues["x"] == pytest.approx(2 / (root * (root + t)), rel=TOLERANCE, abs=0)
    assert 0 < model.f_pvalue < 1e-20


@pytest.mark.parametrize(("start", "step"), [(1.7e9, 1), (1e18, 1e9), (1e15, 1)])
def test_fit_is_accurate_with_large_means(sample_data, start, step):
    model = ols.fit("y ~ t", sample_data.assign(t=start + step * sample_data.x))
    assert model.rsquared == pytest.approx(0.968281, rel=REFERENCE_TOLERANCE)
    assert model.bse["t"] * step == pytest.approx(0.0668402, rel=REFERENCE_TOLERANCE)


@pytest.mark.parametrize("scale", [1e150, 1e200])
def test_fit_handles_extreme_predictor_scales(sample_data, scale):
    data = sample_data.assign(x=sample_data.x / scale, z=sample_data.z * scale)
    model, baseline = ols.fit("y ~ x + z", data), ols.fit("y ~ x + z", sample_data)
    assert model.rsquared == pytest.approx(0.989293, rel=REFERENCE_TOLERANCE)
    np.testing.assert_allclose(model.tvalues, baseline.tvalues, rtol=TOLERANCE)
    intervals = [m.predict(interval="prediction") for m in (model, baseline)]
    np.testing.assert_allclose(*intervals, rtol=TOLERANCE)


@pytest.mark.parametrize("scale", [1e160, 1e-170])
def test_fit_handles_extreme_response_scales(sample_data, scale):
    model = ols.fit("y ~ x", sample_data.assign(y=sample_data.y * scale))
    np.testing.assert_allclose(model.tvalues, ols.fit("y ~ x", sample_data).tvalues, rtol=TOLERANCE)
    assert model.fvalue == pytest.approx(model.tvalues["x"] ** 2, rel=TOLERANCE)


@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_raw_cubic_in_years_has_full_rank(sample_data, dtype):
    data = sample_data.assign(t=(2000 + sample_data.x).astype(dtype))
    model = fit_expecting_warning("nearly collinear", "y ~ t + I(t^2) + I(t^3)", data)
    assert (model.rank, model.rsquared) == (4, pytest.approx(0.969573, rel=REFERENCE_TOLERANCE))


def test_aliased_column_is_nan_and_reported(sample_data):
    model = fit_expecting_warning(
        r"x2 = 2\*x\.", "y ~ x + x2", sample_data.assign(x2=2 * sample_data.x)
    )
    assert model.aliased == {"x2": "x2 = 2*x"}
    assert model.params.isna().tolist() == model.bse.isna().tolist() == [False, False, True]
    assert "x2 = 2*x" in str(model.summary())
    with pytest.warns(ols.OlsFormulaWarning, match="not estimable"):
        predicted = model.predict({"x": [3, 3], "x2": [6, 0]})
    assert predicted.tolist() == pytest.approx(
        [5.22925, np.nan], rel=REFERENCE_TOLERANCE, nan_ok=True
    )


@pytest.mark.parametrize("n", [12, 20_000])
@pytest.mark.parametrize("storage", ["float64", "float32", "15 digits", "shifted"])
def test_rounded_dependencies_are_aliased(storage, n):
    data = pd.DataFrame(np.random.default_rng(n).normal(5, 2, (n, 3)), columns=["y", "a", "b"])
    data["c"] = data.a / 3 - data.b + (1e9 if storage == "shifted" else 0)
    if storage == "15 digits":
        data = data.map(lambda value: float(f"{value:.15g}"))
    elif storage == "float32":
        data = data.astype(storage)
    assert list(fit_expecting_warning("aliased", "y ~ a + b + c", data).aliased) == ["c"]
    assert list(fit_expecting_warning("aliased", "y ~ c + a + b", data).aliased) == ["b"]


@pytest.mark.parametrize("k", [0.1, 1e80])
def test_constant_predictor_is_aliased(sample_data, k):
    model = fit_expecting_warning("aliased", "y ~ k + zero + x", sample_data.assign(k=k, zero=0))
    assert model.aliased == {"k": f"k = {k}", "zero": "zero = 0"}
    assert model.params["x"] == pytest.approx(1.16783, rel=REFERENCE_TOLERANCE)


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ 0 + g"])
def test_exact_fit_has_nan_tests(sample_data, formula):
    y = 0.1 + 0.3 * (sample_data.x if "x" in formula else sample_data.g == "a")
    model = fit_expecting_warning("exact", formula, sample_data.assign(y=y))
    assert (model.rsquared, model.sigma) == (1, 0)
    assert np.isnan([model.fvalue, model.f_pvalue, *model.pvalues]).all()


def test_constant_response_has_nan_statistics(sample_data):
    model = fit_expecting_warning("constant", "y ~ x", sample_data.assign(y=0.1))
    assert model.params.tolist() == [0.1, 0]
    assert np.isnan([model.rsquared, model.fvalue, *model.pvalues]).all()


@pytest.mark.parametrize("n", [1, 2, 3])
def test_saturated_fit_has_nan_inference(sample_data, n):
    data = sample_data.head(n)
    model = fit_expecting_warning("no residual degrees", "y ~ x + z", data)
    assert model.rank == model.params.count() == n
    np.testing.assert_allclose(model.fittedvalues, data.y, rtol=TOLERANCE)
    assert np.isnan([model.sigma, *model.bse, *model.pvalues]).all()


def test_model_is_isolated_from_mutation(sample_data):
    model = ols.fit("y ~ x + g", sample_data, weights="w")
    expected = ols.fit("y ~ x + g", sample_data.copy(), weights="w")
    sample_data.loc[:, ["y", "x", "w"]] = 1
    sample_data.index = sample_data.index[::-1]
    params = model.params
    params.iloc[0] = 0
    pd.testing.assert_series_equal(model.resid, expected.resid)
    pd.testing.assert_series_equal(model.params, expected.params)
    with pytest.raises(AttributeError, match="immutable"):
        model.rank = 1


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m.conf_int(0.95),
        lambda m: m.summary(0.95),
        lambda m: m.tidy(0.95),
        lambda m: m.predict(interval="prediction", alpha=0.95),
        lambda m: m.t_test("x", alpha=0.95),
        lambda m: m.emmeans("g", alpha=0.95),
        lambda m: m.diagnose(0.95),
    ],
)
def test_confidence_level_as_alpha_is_rejected(sample_data, call):
    with pytest.raises(ols.OlsFormulaError, match=r"For 95%, pass alpha=0\.05\."):
        call(ols.fit("y ~ x + g", sample_data))


@pytest.mark.parametrize("float32_columns", ["y", "x", ["x", "y"]])
@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ x + z | g"])
def test_float32_rounding_does_not_make_fit_exact(float32_columns, formula):
    rng = np.random.default_rng(0)
    x, z, noise = rng.normal(size=(3, 400))
    data = pd.DataFrame({"x": np.round(1e7 + 1e4 * x), "z": z, "g": np.arange(400) % 5})
    data["y"] = np.round(data.x + z / 2 + noise)
    single = data.astype(dict.fromkeys(float32_columns, "float32"))
    model, expected = ols.fit(formula, single), ols.fit(formula, data)
    assert model.sigma == pytest.approx(1, abs=0.15)
    np.testing.assert_allclose(model.bse, expected.bse, rtol=TOLERANCE)
    np.testing.assert_allclose(model.drop1(), expected.drop1(), rtol=TOLERANCE)
    assert model.step().sigma == pytest.approx(expected.step().sigma, rel=TOLERANCE)


def test_exact_fit_of_float32_predictors_has_inexact_submodels():
    x, z = np.random.default_rng(0).normal(size=(2, 400))
    data = pd.DataFrame({"x": (1e7 + 1e4 * x).astype("float32"), "z": z / 2})
    data["y"] = data.x + data.z
    dropped = fit_expecting_warning("exact", "y ~ x + z", data).drop1()
    assert dropped.rss["z"] == pytest.approx(ols.fit("z ~ x", data).ssr, rel=REFERENCE_TOLERANCE)
