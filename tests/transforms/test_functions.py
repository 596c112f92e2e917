"""Formula functions without an R reference: patsy syntax and invalid calls."""

import numpy as np
import pandas as pd
import patsy
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

TOLERANCE = 1e-10


@pytest.mark.parametrize(
    "term",
    [
        "np.log(x)",
        "np.hypot(x, z)",
        "I(x // 2 + z % 3)",
        "center(x)",
        "standardize(x, ddof=1)",
        "C(g, Sum)",
        "C(g, Sum(omit='a'))",
        "C(g, Helmert)",
        "C(g, Diff)",
        "C(g, Poly(scores=[1, 2, 5]))",
        "C(g, Treatment(reference='b'))",
        "C(g, Treatment(2))",
        "C(g, levels=['c', 'a', 'b'])",
        "C(g, [[1, 0], [2, 1], [0, 3]])",
        "bs(x, df=4, degree=2, lower_bound=0, upper_bound=13)",
        "0 + bs(x, knots=[4, 8], include_intercept=True)",
        "0 + cr(x, df=4)",
        "cr(x, df=3, constraints='center')",
        "cr(x, knots=[4, 8], constraints='center')",
    ],
)
def test_patsy_syntax_matches_patsy_columns(sample_data, term):
    expected = patsy.dmatrix(term, sample_data, return_type="dataframe")
    model = ols.fit(f"y ~ {term}", sample_data)
    assert list(model.params.index) == list(expected.columns)
    assert_allclose(model.model_matrix(sample_data.tail(3)), expected.tail(3), atol=TOLERANCE)


@pytest.mark.parametrize(
    ("term", "same"),
    [
        ("C(g, contr.sum(3))", "C(g, sum)"),
        ("C(g, contr.helmert(3))", "C(g, helmert)"),
        ("C(cl, contr.treatment(4, base = 2))", "C(cl, Treatment(reference=2))"),
        ("C(cl, base = 3)", "C(cl, Treatment(reference=3))"),
        ("I(~(x > 6))", "I(x <= 6)"),
        ("as.Date(text)", "x"),
    ],
)
def test_equivalent_terms_give_same_params(sample_data, term, same):
    data = sample_data.assign(text=[f"1970-01-{day + 1:02}" for day in sample_data.x])
    actual, expected = (ols.fit(f"y ~ {t}", data).params for t in (term, same))
    assert_allclose(actual, expected, rtol=TOLERANCE)


def test_ifelse_validates_only_selected_branch(sample_data):
    assert ols.fit("y ~ ifelse(x > 3, log(x - 3), NA)", sample_data).nobs == 9
    assert ols.fit("y ~ ifelse(no = log(x - 3), x <= 3, NA)", sample_data).nobs == 9
    for term in ["ifelse(x > 1, log(x - 3.5), NA)", "ifelse(log(x - 2.5) > 0, x, NA)"]:
        with pytest.raises(ols.DataError, match="2 rows"):
            ols.fit(f"y ~ {term}", sample_data)


@pytest.mark.parametrize("term", ["as.numeric(factor(g))", "as.numeric(o)", 'I(o >= "b")'])
def test_unseen_level_has_no_numeric_code(sample_data, term):
    data = sample_data.assign(o=pd.Categorical(sample_data.g, ordered=True))
    model = ols.fit(f"y ~ {term}", data)
    with pytest.raises(ols.DataError, match=r"'aa'.*'a', 'b', 'c'"):
        model.predict({"g": ["aa"], "o": ["aa"]})


def test_env_function_is_applied_in_prediction(sample_data):
    model = ols.fit("y ~ power(x, k)", sample_data, env={"power": np.power, "k": 2})
    expected = np.polyval(np.polyfit(sample_data.x**2, sample_data.y, 1), 400)
    assert model.predict({"x": [20]}).item() == pytest.approx(expected, rel=TOLERANCE)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("lgo(x)", "(?s)Did you mean 'log'.*env"),
        ("I(x - x.mean())", r"write mean\(x\)"),
        ("log(g)", "'a', 'b', 'c'"),
        ("log(x, bass = 2)", "no argument 'bass'"),
        ("max(x, 0)", "constant"),
        ("I(x == c(1, 2))", "%in%"),
        ("I(x + [[1, 2], [3]])", "Expected a number"),
        ("poly(cl, 4)", "distinct values"),
        ("cut(x, seq(0, 12, -1))", "reach its end"),
        ("C(g, base = 4)", "no level number 4"),
        ("x * z % 2", "mixes terms and arithmetic"),
        ("x \u2212 z", "typographic dash"),
        ("I(g in ['a'])", "as %in%"),
        ("~x", "one '~'"),
    ],
)
def test_invalid_function_calls_raise(sample_data, terms, message):
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.fit(f"y ~ {terms}", sample_data)


@pytest.mark.parametrize(
    "b",
    [
        [True, False, None, True] * 3,
        [2.5, 0, None, -1] * 3,
        ["TRUE", "false", None, "T"] * 3,
        pd.Categorical(["1", "0", None, "1"] * 3, categories=["1", "0", "unused"]),
    ],
)
def test_as_logical_converts_supported_types(sample_data, b):
    model = ols.fit("y ~ as.logical(b)", sample_data.assign(b=b))
    assert model.model_matrix()["as.logical(b)[T.True]"].tolist() == [1, 0, 1] * 3
    assert ols.fit("y ~ x", sample_data.assign(b=b), subset="as.logical(b)").nobs == 6


def test_as_logical_rejects_other_strings(sample_data):
    with pytest.raises(ols.DataError, match=r"neither TRUE nor FALSE.*I\(g == 'c'\)"):
        ols.fit("y ~ as.logical(g)", sample_data)
