import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

TOLERANCE = 1e-9


def assert_same_table(first, second):
    pd.testing.assert_frame_equal(pd.DataFrame(first), pd.DataFrame(second), rtol=TOLERANCE)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cov_type": "HC3"},
        {"cov_type": "HC1", "weights": "w"},
        {"cov_type": "CR2", "cluster": "cl"},
    ],
)
def test_absorbed_comparisons_match_dummy_fit(options, data):
    absorbed = ols.fit("y ~ g * h + x | cl", data, **options)
    dummies = ols.fit("y ~ g * h + x + factor(cl)", data, **options)
    assert_same_table(absorbed.emmeans("g").pairs(), dummies.emmeans("g").pairs())
    assert_same_table(
        absorbed.emmeans("g | h").contrast("eff"), dummies.emmeans("g | h").contrast("eff")
    )
    assert_same_table(absorbed.joint_tests(), dummies.joint_tests().drop("cl"))
    assert_same_table(absorbed.margins(by="h"), dummies.margins(["g", "h", "x"], by="h"))


def test_robust_absorbed_fit_has_standard_errors_only_for_contrasts(data):
    model = ols.fit("y ~ g + x | cl", data)
    table = model.with_cov("HC1").emmeans("g").letters()
    assert_allclose(table.estimate, model.emmeans("g").table.estimate, TOLERANCE)
    assert table.se.isna().all()
    assert table.letters["a"] == "a" != table.letters["c"]
    assert "only contrasts" in str(table)


def test_streamed_absorbed_effects_match_in_memory(data):
    models = [
        ols.fit("y ~ g * x | cl", d, weights="w", progress=False)
        for d in (data, lambda: [data[:50], data[50:]])
    ]
    assert_same_table(*(model.margins() for model in models))
    assert_same_table(*(model.emmeans("g").table for model in models))
    assert_same_table(*(model.tidy(standardize=True) for model in models))


def test_absorbed_column_in_interaction_supports_slopes_only(data):
    model = ols.fit("y ~ h + x:g | g", data)
    assert_allclose(model.emtrends("g", var="x").table.estimate, model.params.iloc[1:], TOLERANCE)
    assert_allclose(model.margins("x", by="g").estimate, model.params.iloc[1:], TOLERANCE)
    assert "g" not in model.joint_tests().index
    for call in (
        lambda: model.emmeans("g"),
        lambda: model.emmeans("h"),
        lambda: model.margins("g"),
    ):
        with pytest.raises(ols.OlsFormulaError, match="absorbed"):
            call()


def test_absorbed_predictor_has_no_average_effect(data):
    with pytest.warns(ols.OlsFormulaWarning):
        model = ols.fit("y ~ x * size | cl", data.assign(size=np.sqrt(data.cl)))
    with pytest.warns(ols.OlsFormulaWarning, match="not estimable"):
        assert model.margins().estimate.isna().to_dict() == {"x": False, "size": True}


@pytest.mark.filterwarnings("ignore:.*leverage is 1")
@pytest.mark.parametrize("cov_type", ["HC0", "HC1", "HC2", "HC3"])
@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"freq_weights": "n"}])
@pytest.mark.parametrize(
    ("terms", "factors"), [("x * g", "a"), ("x", "ba"), ("1", "abg"), ("x + once", "ab")]
)
def test_robust_intervals_match_dummy_fit(monkeypatch, terms, factors, options, cov_type):
    monkeypatch.setattr("olsformula.covariance.hc._VARIANCE_BLOCK_ENTRIES", 200)
    rng, rows = np.random.default_rng(0), np.arange(120)
    data = pd.DataFrame({"a": rows % 15, "b": rng.integers(5, size=120), "once": 1.0 * (rows == 0)})
    data = data.assign(x=rng.normal(size=120), g=rng.choice(["p", "q"], 120), n=1 + rows % 4)
    data = data.assign(y=data.a + data.x * rng.normal(size=120), w=rng.uniform(0.2, 5, 120))
    new = data.assign(x=data.x + 1, b=data.b.to_numpy()[::-1])
    dummies = " + ".join(f"factor({name})" for name in factors)
    result, expected = (
        ols.fit(formula, data, cov_type=cov_type, **options).predict(new, interval="confidence")
        for formula in (f"y ~ {terms} | {' + '.join(factors)}", f"y ~ {terms} + {dummies}")
    )
    assert_same_table(result, expected)
    assert result.se.isna().sum() == ("once" in terms)
