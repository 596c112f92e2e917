"""Other packages' API names raise errors that suggest a working equivalent."""

import inspect
import re

import pytest
from numpy.testing import assert_allclose

import olsformula as ols
from olsformula.api_hints import API_EQUIVALENTS
from olsformula.exceptions import suggest_name

pytestmark = pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")


@pytest.fixture
def names(sample_data):
    small, m = ols.fit("y ~ x", sample_data), ols.fit("y ~ x + g", sample_data)
    return {"ols": ols, "data": sample_data.assign(n=2), "m": m, "small": small, "large": m}


@pytest.mark.parametrize(
    ("call", "kind", "advice"),
    [
        ("m.fit()", AttributeError, "fits at once"),
        ("m.get_prediction(data)", AttributeError, "interval='confidence'"),
        ("m.get_influence()", AttributeError, "m.influence()"),
        ("m.coef", AttributeError, "m.params"),
        ("m.confint()", AttributeError, "m.conf_int()"),
        ("m.nonsense", AttributeError, "no attribute 'nonsense'"),
        ("ols.lm", AttributeError, "ols.fit("),
        ("ols.emmeans", AttributeError, "m.emmeans"),
        ("m.anova(typ=2)", TypeError, "type=2"),
        ("ols.anova(m, typ=2)", TypeError, "m.anova(type=2)"),
        ("ols.fit('y ~ x', data, cov_kwds={})", TypeError, "cluster='g'"),
        ("m.with_cov('HAC', cov_kwds={})", TypeError, "maxlags=2"),
        ("m.conf_int(level=0.9)", TypeError, "alpha="),
        ("m.predict(data, level=0.9)", TypeError, "alpha="),
        ("m.emmeans('g').pairs(level=0.9)", TypeError, "alpha="),
        ("ols.fit_each('y ~ x', data, by='h').tidy(conf_level=0.9)", TypeError, "alpha="),
        ("m.step(trace=0)", TypeError, "'scope', 'direction', 'k'"),
        ("ols.fit('y ~ x + Error(g/h)', data)", ols.FormulaError, "ols.fit_aov("),
        ("ols.aov", AttributeError, "ols.fit_aov("),
        ("ols.manova", AttributeError, "test_multivariate()"),
        ("m.summary().tables", AttributeError, "m.tidy()"),
        ("m.summary().as_latex()", AttributeError, "to_latex()"),
        ("m.score(data)", AttributeError, "m.score_predictions(data).rsquared"),
        ("ols.regsubsets", AttributeError, "select_subsets()"),
        ("m.Boot", AttributeError, "m.bootstrap_estimates()"),
        ("ols.fit('y ~ x', data, cov_type='AR1')", ols.OlsFormulaError, "Write cov_type='HAC'"),
        ("ols.fit('y ~ i(h, i.g)', data)", ols.FormulaError, "factor(t):factor(g)"),
        ("ols.fit('y ~ x + EntityEffects', data)", ols.FormulaError, "y ~ x | g"),
        ("ols.fit('y ~ x', data, strata='g')", TypeError, "each stratum"),
        ("ols.fit('y ~ x.shift(1)', data)", ols.FormulaError, "lag(x, 1)"),
        ("ols.fit('y ~ g.str.lower()', data)", ols.FormulaError, "no methods"),
    ],
)
def test_foreign_api_error_suggests_equivalent(names, call, kind, advice):
    with pytest.raises(kind, match=re.escape(advice)):
        eval(call, names)


@pytest.mark.parametrize(
    ("context", "equivalent"),
    [(p, equivalent) for p in API_EQUIVALENTS for equivalent in API_EQUIVALENTS[p]],
)
def test_suggested_equivalent_runs(names, context, equivalent):
    names["m"] = names["m"].update(". ~ . | h") if "fixed_effects" in equivalent else names["m"]
    if "event_study" in equivalent or "aggregate_effects" in equivalent:
        names["m"] = ols.fit("homicide ~ sunab(law_year, year) | state", ols.datasets.castle())
    if re.search("first_stage|instruments|anderson", equivalent):
        names["m"] = ols.fit("y ~ 1 | x ~ z", names["data"])
    if "is.na" in equivalent:
        names["data"] = names["data"].assign(x=lambda d: d.x.mask(d.index < 2))
    for code in re.split(r" for | to | alone", equivalent)[0].split(" or "):
        if "formula" in context or context == "variable":
            code = f"ols.fit({code if '~' in code else 'y ~ z + ' + code!r}, data)"
        elif code.startswith("alpha"):
            code = f"m.conf_int({code})"
        elif not code.startswith(("m.", "ols.")):
            code = f"ols.fit('y ~ x', data, {code})"
        assert eval(code, names) is not None


def test_foreign_names_do_not_shadow_public_names(names):
    for context, owner in [("model", names["m"]), ("package", ols)]:
        assert not [
            n
            for foreign_names in API_EQUIVALENTS[context].values()
            for n in foreign_names
            if hasattr(owner, n)
        ]


def test_methods_keep_signatures(names):
    assert list(inspect.signature(names["m"].conf_int).parameters) == ["alpha"]


def test_mse_resid_divides_by_residual_df(names):
    model = names["m"]
    assert model.mse_resid == pytest.approx((model.resid**2).sum() / (12 - 4))


@pytest.mark.parametrize(
    ("name", "candidate"),
    [
        ("AR1", "CR1"),
        ("HC4", "HC3"),
        ("strata", "data"),
        ("height", "weight"),
        ("income2019", "income2018"),
        ("region^year", "region"),
        ("i.g", "g"),
        ("min", "sin"),
    ],
)
def test_suggestion_omits_a_name_with_another_meaning(name, candidate):
    assert suggest_name(name, [candidate]) == ""


@pytest.mark.parametrize(
    ("name", "candidate"),
    [
        ("hc3", "HC3"),
        ("wieght", "weight"),
        ("aeg", "age"),
        ("body.mass", "body_mass"),
        ("bill_length", "bill_length_mm"),
        ("speceis", "species"),
        ("incone", "income"),
    ],
)
def test_suggestion_offers_a_misspelled_name(name, candidate):
    assert suggest_name(name, [candidate, "other"]) == f" Did you mean {candidate!r}?"


@pytest.mark.parametrize("name", ["ess", "centered_tss", "wresid"])
def test_statsmodels_hint_gives_the_same_quantity(sample_data, name):
    data = sample_data.assign(x=sample_data.x.mask(sample_data.index == 1))
    model = ols.fit("y ~ x + g", data, weights="w")
    with pytest.raises(AttributeError) as error:
        getattr(model, name)
    code = re.search(r"Write (.*?)( for |\.$)", str(error.value))[1]
    formula_api = pytest.importorskip("statsmodels.formula.api")
    expected = getattr(formula_api.wls("y ~ x + g", data, weights=data.w).fit(), name)
    assert_allclose(eval(code, {"m": model, "data": data}), expected, rtol=1e-10)


def test_stats_keyword_of_compare_suggests_statistics():
    model = ols.fit("homicide ~ law", ols.datasets.castle())
    with pytest.raises(TypeError, match=r"Write .*statistics=\['aic'\]"):
        ols.compare([model], stats=["aic"])
    assert "AIC" in str(ols.compare([model], statistics=["aic"]))
