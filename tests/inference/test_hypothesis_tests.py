import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols
from olsformula.inference.expressions import _DIFFERENTIABLE_FUNCTIONS

TOLERANCE = 1e-10
FINITE_DIFFERENCE_TOLERANCE = 1e-6


@pytest.fixture
def model(sample_data):
    return ols.fit("y ~ x + z + g", sample_data)


@pytest.fixture
def aliased(sample_data):
    with pytest.warns(ols.OlsFormulaWarning, match="aliased"):
        return ols.fit("y ~ x + x2 + z", sample_data.assign(x2=2 * sample_data["x"]))


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x * g + I(x^2)",
        "y ~ log(x) + x + poly(z, 2)",
        "y ~ C(g, Sum) + I(x > 6) + I(z == 2)",
        "y ~ cut(x, 3) + bs(z, df=4)",
        "y ~ `Hours Studied` + Hours + `a = b, c` + `x - z` + x + z",
        "y ~ Q('Hours Studied') + exp + pi + `größe`",
        "y ~ odd + `a b` + `a  b` + ab",
    ],
)
def test_coefficient_names_parse_bare_or_in_backticks(sample_data, formula):
    rng = np.random.default_rng(0)
    names = [
        "Hours Studied",
        "Hours",
        "a = b, c",
        "x - z",
        "exp",
        "pi",
        "größe",
        "a b",
        "a  b",
        "ab",
    ]
    data = sample_data.assign(**{name: rng.normal(size=12) for name in names})
    data["odd"] = ["(", "a, b", "c] = `1"] * 4
    model = ols.fit(formula, data)
    quoted = ["`" + name.replace("`", r"\`") + "`" for name in model.params.index]
    for names in (list(model.params.index), quoted):
        table = model.t_test([f"2*{name} = {name}" for name in names])
        assert_allclose(table["estimate"], model.params, rtol=TOLERANCE)
        assert_allclose(table["pvalue"], model.pvalues, rtol=TOLERANCE)


def test_coefficient_names_ignore_whitespace(sample_data):
    model = ols.fit("y ~ I(x*z) + poly(x,2)", sample_data)
    assert_allclose(model.t_test("I(x*z),poly(x,2)[0]")["t"], model.tvalues[1:3], rtol=TOLERANCE)


def test_numeric_literal_is_not_column_name(sample_data):
    model = ols.fit("y ~ `2`", sample_data.rename(columns={"x": 2}))
    assert_allclose(model.t_test("2 * `2`")["estimate"], 2 * model.params.iloc[1], rtol=TOLERANCE)


@pytest.mark.parametrize(
    "hypothesis",
    [
        "x - 1 = 2*z",
        "x == (4*z + 2) / 2",
        "-(z * 2^1) + x = exp(0)",
        ([0, 1, -2, 0, 0], 1),
        (np.array([[0, 1, -2, 0, 0]]), [1]),
        (pd.Series({"z": -2, "x": 1}), 1),
        (pd.DataFrame({"z": [-2], "x": [1]}), 1),
    ],
)
def test_equivalent_hypothesis_forms_agree(model, hypothesis):
    row = np.array([0, 1, -2, 0, 0])
    expected = [row @ model.params - 1, np.sqrt(row @ model.cov_params() @ row)]
    assert_allclose(model.t_test(hypothesis)[["estimate", "se"]], [expected], rtol=TOLERANCE)


def test_t_test_table_has_expected_labels_and_bounds(model):
    table = model.t_test(["x, z = 1", "Intercept"], alpha=0.1)
    assert list(table.index) == ["x", "z = 1", "Intercept"]
    assert list(table) == ["estimate", "se", "t", "df", "pvalue", "lower", "upper"]
    bounds = model.conf_int(0.1).loc["Intercept"]
    assert_allclose(table.loc["Intercept", ["lower", "upper"]], bounds, rtol=TOLERANCE)


def test_f_test_matches_nested_model_comparison(model, sample_data):
    f = (ols.fit("y ~ x + z", sample_data).ssr - model.ssr) / 2 / model.sigma**2
    for hypotheses in ("g[T.b] = g[T.c] = 0", "g[T.b], g[T.c], g[T.b] = g[T.c]", np.eye(5)[3:]):
        assert_allclose(model.f_test(hypotheses)[:3], [f, 2, 7], rtol=TOLERANCE)


def test_redundancy_detection_is_scale_invariant(model):
    assert model.f_test("x + 1e-20*z, x").df_num == 2
    assert model.f_test("x = 0.1, z = 0.2, x + z = 0.3").df_num == 2
    with pytest.raises(ols.OlsFormulaError, match=r"'x \+ z = 0.4' contradicts"):
        model.f_test("x = 0.1, z = 0.2, x + z = 0.4")


def test_f_test_is_accurate_with_large_mean(sample_data):
    shifted = ols.fit("y ~ t", sample_data.assign(t=1.7e9 + sample_data["x"]))
    baseline = ols.fit("y ~ x", sample_data)
    expected = baseline.f_test("Intercept = 2, x = 1")
    assert_allclose(shifted.f_test("Intercept + 1.7e9*t = 2, t = 1"), expected, rtol=TOLERANCE)


def test_inestimable_hypothesis_is_nan(aliased, sample_data):
    baseline = ols.fit("y ~ x + z", sample_data)
    with pytest.warns(ols.OlsFormulaWarning, match="'x', 'x2'.*not estimable"):
        table = aliased.t_test("x, x2, x + 2*x2, z")
    assert_allclose(table["t"], [np.nan, np.nan, *baseline.tvalues[1:]], rtol=TOLERANCE)
    with pytest.warns(ols.OlsFormulaWarning, match="not estimable"):
        assert np.isnan(aliased.f_test("x, z").pvalue)
    assert_allclose(aliased.f_test("x + 2*x2, z").F, baseline.fvalue, rtol=TOLERANCE)
    expected = baseline.delta_method("x / z")
    assert_allclose(aliased.delta_method("(x + 2*x2) / z"), expected, rtol=TOLERANCE)


@pytest.mark.parametrize("text", ["x / z", "z / x2", "z + x2^2", "log(x2)"])
def test_delta_method_of_aliased_coefficient_is_nan(aliased, text):
    with pytest.warns(ols.OlsFormulaWarning, match="not estimable"):
        assert aliased.delta_method(text)[["estimate", "se"]].isna().all(axis=None)


@pytest.mark.parametrize("name", _DIFFERENTIABLE_FUNCTIONS)
def test_delta_method_derivatives_match_finite_differences(model, name):
    step = 1e-6
    table = model.delta_method([f"{name}(x / 2 + {shift})" for shift in (-step, 0, step)])
    slope = (table["estimate"].iloc[2] - table["estimate"].iloc[0]) / (4 * step)
    assert_allclose(
        table["se"].iloc[1], abs(slope) * model.bse["x"], rtol=FINITE_DIFFERENCE_TOLERANCE
    )


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ("X = 0", "Did you mean 'x'"),
        ("g[T.d] = 0", r"coefficients are .*'g\[T.b\]'"),
        ("g = 0", "'g' is not a coefficient"),
        ("x:z", "'x:z' is not a coefficient"),
        ("x * z = 0", "not linear.*delta_method"),
        ("1 / x", "not linear"),
        ("x >= 0", "two-sided"),
        ("x = x", "involves no coefficient"),
        ("x / 0", "infinite"),
        ("x = ", "Expected"),
        ("", "Expected"),
        ("open('f')", "not a coefficient"),
        ([], "5 columns"),
        ([1, 0], "5 columns"),
        (None, "5 columns"),
        ((np.eye(5), [1, 2]), "5 columns"),
        ([0, np.nan, 0, 0, 0], "missing"),
        ({"q": 1}, "no coefficient 'q'"),
    ],
)
def test_invalid_hypotheses_raise(model, hypothesis, message):
    for test in (model.t_test, model.f_test):
        with pytest.raises(ols.OlsFormulaError, match=message):
            test(hypothesis)


def test_hypothesis_error_underlines_source_text(model):
    with pytest.raises(ols.FormulaError) as caught:
        model.t_test("x = 0, g[T.b] = zz")
    assert str(caught.value).endswith("    x = 0, g[T.b] = zz\n" + " " * 20 + "^^")


def test_invalid_delta_method_expressions_raise(model):
    with pytest.raises(ols.FormulaError, match="undefined at the estimates"):
        model.delta_method("log(-x)")
    with pytest.raises(ols.OlsFormulaError, match="`expressions` must be a string"):
        model.delta_method(np.exp)


def test_restriction_with_tiny_multipliers_is_kept(model):
    expected = model.f_test("x = 0, z = 0")
    assert_allclose(model.f_test("1e-200*x = 0, x + z = 0"), expected, rtol=TOLERANCE)


def test_duplicate_coefficient_name_raises(model):
    with pytest.raises(ols.OlsFormulaError, match="twice"):
        model.t_test(pd.Series([1, 1], ["x", "x"]))


def test_dict_hypothesis_sets_coefficient_values(sample_data):
    model = ols.fit("y ~ x + z", sample_data)
    assert model.f_test({"x": 1, "z": 0}) == pytest.approx(model.f_test(["x = 1", "z = 0"]))
