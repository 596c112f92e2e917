"""The meaning of terms beside absorbed effects, and of combined cluster columns."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

FIXEST_TOLERANCE = 1e-6  # the reference values have six decimals
RTOL = 1e-9


@pytest.fixture(scope="module")
def castle():
    data = ols.datasets.castle()
    treated = data.groupby("state", observed=True)["law"].transform("max") > 0
    return data.assign(treated=treated, after=data.year >= 2007, y=np.log(data.homicide))


def split_into_chunks(data):
    return lambda: (rows for _, rows in data.groupby(data.index % 3))


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    "term",
    [
        "treated:after",
        "after:treated",
        "as.numeric(treated):after",
        "treated:as.numeric(after)",
        "factor(1 * treated):factor(1 * after)",
    ],
)
def test_interaction_with_absorbed_margins_has_one_coefficient(castle, term, is_streamed):
    data = split_into_chunks(castle) if is_streamed else castle
    model = ols.fit(f"y ~ {term} | state + year", data, cluster="state")
    assert_allclose([*model.params, *model.bse], [0.082623, 0.055850], atol=FIXEST_TOLERANCE)


@pytest.mark.parametrize(
    ("term", "effects", "count"),
    [
        ("treated:after", "state", 2),
        ("poverty:region", "region", 4),
        ("treated:factor(year)", "state + year", 10),
        ("treated:after:poverty", "state + year", 4),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(aliased|leave no variation)")
def test_recoded_interaction_keeps_the_span_of_the_dummies(castle, term, effects, count):
    model = ols.fit(f"y ~ {term} | {effects}", castle)
    dummies = " + ".join(f"factor({name})" for name in effects.split(" + "))
    assert len(model.params) == model.params.count() == count
    assert_allclose(model.ssr, ols.fit(f"y ~ {term} + {dummies}", castle).ssr, RTOL)


@pytest.mark.parametrize("term", ["treated:after", "as.numeric(treated):after", "after:region"])
def test_type_3_test_of_a_recoded_interaction_equals_type_2(castle, term):
    model = ols.fit(f"y ~ poverty + {term} | state", castle)
    assert_allclose(model.anova(type=3).loc[term, "F"], model.anova(type=2).loc[term, "F"], RTOL)


def test_recoded_interaction_supports_later_calls(castle, tmp_path):
    model = ols.fit("y ~ poverty + treated:after | state + year", castle)
    for kind in (1, 2, 3):
        assert_allclose(
            model.anova(type=kind).loc["treated:after", "F"], model.tvalues.iloc[1] ** 2
        )
    assert_allclose(model.update(". ~ . - poverty").params, 0.082623, atol=FIXEST_TOLERANCE)
    model.save(tmp_path / "model.json", fixed_effects=True)
    loaded = ols.load(tmp_path / "model.json")
    assert_allclose(loaded.predict(castle), model.fittedvalues, RTOL)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("factor", ["factor(year):poverty", "poverty:year", "year^poverty"])
def test_fractional_values_in_an_absorbed_interaction_are_refused(castle, factor, is_streamed):
    data = split_into_chunks(castle) if is_streamed else castle
    with pytest.raises(ols.DataError, match=r"write '\| (factor\(year\)|year)\[poverty\]'"):
        ols.fit(f"y ~ law | {factor}", data)


def test_fractional_labels_are_absorbed_when_declared(castle):
    actual = ols.fit("y ~ law | region:factor(half)", castle.assign(half=castle.year / 2))
    assert_allclose(actual.params, ols.fit("y ~ law | region:year", castle).params, RTOL)


@pytest.mark.parametrize("fit", [ols.fit, lambda *args: ols.fit_each(*args, by="region")])
@pytest.mark.parametrize(
    "formula",
    [
        "y ~ law + year | state + year",
        "y ~ law + I(year^2) | state + I(year^2)",
        "y ~ law + year + law:year | state + year + state:year",
    ],
)
def test_variable_on_both_sides_of_the_bar_is_refused(castle, formula, fit):
    with pytest.raises(ols.FormulaError, match=r"(?s)both sides.*y ~ w \| x ~ z"):
        fit(formula, castle)


@pytest.mark.filterwarnings("ignore:.*(aliased|leave no variation)")
@pytest.mark.parametrize(
    "right", ["poverty:region | region", "poverty * region | region", "i(year, treated) | year"]
)
def test_identified_terms_may_share_a_variable_with_the_effects(castle, right):
    model = ols.fit(f"y ~ {right}", castle)
    assert model.params.count() >= 4
    assert model.step().nobs == model.nobs


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("dtype", [bool, float])
@pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")
def test_margin_that_absorbed_effects_span_is_not_estimable(castle, dtype, is_streamed):
    data = castle.astype({"treated": dtype, "after": dtype})
    source = split_into_chunks(data) if is_streamed else data
    model = ols.fit("y ~ treated:after + poverty:after + poverty | state + year", source)
    with pytest.warns(ols.OlsFormulaWarning, match="'after' is not estimable.*'year'"):
        actual = model.margins()
    # With the main effects in the formula, they are aliased.
    explicit = ols.fit("y ~ treated * after + poverty * after | state + year", data)
    assert actual.estimate.isna().tolist() == [True, True, False]
    assert_allclose(actual, explicit.margins(), rtol=RTOL)
    assert_allclose(model.joint_tests(), explicit.joint_tests(), rtol=RTOL)
    assert model.emtrends("after", "poverty").pairs().notna().all(axis=None)
    with pytest.raises(ols.OlsFormulaError, match="'after' is not estimable"):
        model.emmeans("after")


@pytest.mark.parametrize("is_streamed", [False, True])
def test_absorbed_measurement_is_rejected_if_most_rows_become_singletons(castle, is_streamed):
    data = split_into_chunks(castle) if is_streamed else castle
    with pytest.raises(ols.DataError, match=r"fractional.*514 of 550.*factor\(poverty\)"):
        ols.fit("y ~ law | poverty", data)
    assert ols.fit("y ~ law | factor(poverty)", data).nobs == 36
    assert ols.fit("y ~ law | I(year / 4)", data).nobs == 550
