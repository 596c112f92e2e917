import itertools
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols
from olsformula.emmeans.letters import find_letter_groups

TOLERANCE = 1e-9


def assert_same_table(first, second):
    pd.testing.assert_frame_equal(pd.DataFrame(first), pd.DataFrame(second), rtol=TOLERANCE)


def to_normalized_text(table):
    return " ".join(str(table).split())


@pytest.mark.parametrize("specs", ["g | h", "~ g|h", "`g` | `h`"])
def test_pipe_in_specs_sets_by_groups(specs, data):
    model = ols.fit("y ~ g * h", data)
    assert_same_table(model.emmeans(specs).pairs(), model.emmeans("g", by="h").pairs())


def test_column_name_may_contain_pipe(data):
    model = ols.fit("y ~ `g|h` * h", data.rename(columns={"g": "g|h"}))
    assert model.emmeans("g|h").table.index.names == ["g|h"]
    assert model.emmeans("`g|h` * h").table.index.names == ["g|h", "h"]


def test_contrast_weights_may_be_keyed_by_level(data):
    means = ols.fit("y ~ factor(dose) * h", data).emmeans(["dose", "h"])
    by_level = means.contrast({"c": {(8, "v"): 1, "dose1 u": -1}})
    assert_same_table(by_level, means.contrast({"c": [-1, 0, 0, 0, 0, 1]}))
    assert_allclose(means.contrast("trt.vs.ctrl", "none", ref=(1, "u")).iloc[-1], by_level.iloc[0])


def test_numeric_ref_is_level_rather_than_index(data):
    means = ols.fit("y ~ factor(dose)", data).emmeans("dose")
    assert list(means.contrast("trt.vs.ctrl", ref=8).index) == ["dose1 - dose8", "dose2 - dose8"]


@pytest.mark.parametrize("adjust", ["dunnett", "scheffe", "sidak", "fdr"])
def test_adjustments_use_per_contrast_df(adjust, data):
    model = ols.fit("y ~ g + x", data, cov_type="CR2", cluster="cl")
    table = model.emmeans("g").contrast("trt.vs.ctrl", adjust)
    assert_allclose(table.df, model.tidy().df.iloc[1:4], TOLERANCE)
    assert (table.pvalue.to_numpy() >= model.pvalues.iloc[1:4].to_numpy() * (1 - TOLERANCE)).all()


@pytest.mark.parametrize("adjust", ["dunnett", "scheffe", "sidak"])
def test_interval_bound_is_zero_when_pvalue_equals_alpha(adjust, data):
    model = ols.fit("y ~ g + x", data)
    alpha = model.emmeans("g").contrast("trt.vs.ctrl", adjust).pvalue.iloc[2]
    table = model.emmeans("g", alpha=alpha).contrast("trt.vs.ctrl", adjust)
    assert table.lower.iloc[2] == pytest.approx(0, abs=1e-7)


def test_adjustments_count_only_estimable_contrasts(data):
    with warnings.catch_warnings(action="ignore", category=ols.OlsFormulaWarning):
        model = ols.fit("y ~ g * holed", data)
        full_result = [model.emmeans("g").pairs(adjust).dropna() for adjust in ("scheffe", "mvt")]
    part = model.emmeans("g", at={"g": ["a", "c", "d"]})
    assert_same_table(full_result[0], part.pairs("scheffe"))
    assert_allclose(full_result[1].pvalue, part.pairs("mvt").pvalue, atol=1e-6)


def test_contrasts_are_accurate_with_shifted_covariate(data):
    data["near"] = (100 * data.x).round()
    unshifted, shifted = (
        ols.fit("y ~ g * h + near", data.assign(near=data.near + s)) for s in (0, 1e12)
    )
    assert_same_table(unshifted.emmeans("g").contrast("eff"), shifted.emmeans("g").contrast("eff"))
    assert_same_table(unshifted.joint_tests(), shifted.joint_tests())


@pytest.mark.parametrize("formula", ["y ~ factor(treated) * h * flag", "y ~ g * h + x"])
def test_joint_tests_match_type_three_anova(formula, data):
    model = ols.fit(formula, data, weights="w")
    assert_allclose(np.sort(model.joint_tests().F), np.sort(model.anova(3).F.dropna()), TOLERANCE)


def test_joint_tests_omit_absent_interactions(data):
    assert list(ols.fit("y ~ I(x / 3 + z)", data).joint_tests().index) == ["x", "z"]


@pytest.mark.parametrize("seed", range(10))
def test_means_share_letter_iff_not_significantly_different(seed):
    upper = np.triu(np.random.default_rng(seed).random((9, 9)) < 0.4, 1)
    groups = find_letter_groups(differ := upper | upper.T)
    np.testing.assert_array_equal(groups.T @ groups, ~differ)
    assert not any((a <= b).all() for a, b in itertools.permutations(groups, 2))


def test_inestimable_mean_has_no_letter(data):
    with pytest.warns(ols.OlsFormulaWarning):
        table = ols.fit("y ~ g * holed", data).emmeans("g").letters()
    assert list(table.letters == "") == [False, True, False, False]


@pytest.mark.parametrize(
    ("response", "title", "mean"),
    [
        ("np.log(y)", "Geometric means of y", lambda y: np.exp(np.log(y).mean())),
        (
            "I(100 * log(y / 7, base = 3))",
            "Geometric means of y",
            lambda y: np.exp(np.log(y).mean()),
        ),
        ("I(-2 / y)", "Harmonic means of y", lambda y: 1 / (1 / y).mean()),
        ("I(y^k)", "Back-transformed means of y", lambda y: (y**-0.5).mean() ** -2),
        (
            "I((9 - y)^3)",
            "Back-transformed means of y",
            lambda y: 9 - np.cbrt(((9 - y) ** 3).mean()),
        ),
        (
            "asin(sqrt(y / 20))",
            "of y",
            lambda y: 20 * np.sin(np.arcsin((y / 20) ** 0.5).mean()) ** 2,
        ),
        ("y", "Marginal means of y", np.mean),
    ],
)
def test_back_transformed_means_have_correct_values_and_title(response, title, mean, data):
    table = ols.fit(f"{response} ~ g", data, env={"k": -0.5}).emmeans("g", type="response").table
    assert_allclose(table.estimate, data.groupby("g").y.apply(mean), TOLERANCE)
    assert (table.lower < table.estimate).all()
    assert (table.estimate < table.upper).all()
    assert title in str(table)


def test_ratios_are_invariant_to_logarithm_scaling(data):
    baseline, scaled = (
        ols.fit(f"{response} ~ g", data).emmeans("g", type="response").pairs()
        for response in ("log(y)", "I(100 * log10(y / 7))")
    )
    assert_same_table(scaled, baseline)
    assert "Pairwise ratios of y" in str(baseline)


def test_interval_crossing_pole_is_unbounded():
    frame = pd.DataFrame({"g": list("aabb"), "y": [1, 50, 2, 2.1]})
    table = ols.fit("I(1 / y) ~ g", frame).emmeans("g", type="response").table
    assert (table.upper == np.inf).all()
    assert (table.lower > 0).all()


@pytest.mark.parametrize(("response", "env"), [("scale(y)", {}), ("log(y)", {"log": np.log2})])
def test_unknown_response_transformation_is_rejected(response, env, data):
    with pytest.raises(ols.OlsFormulaError, match="cannot undo"):
        ols.fit(f"{response} ~ g", data, env=env).emmeans("g", type="response")


def test_averaging_over_interaction_adds_note(data):
    model = ols.fit("y ~ g * h + g:x + flag", data)
    assert "average over the interaction g:h" in to_normalized_text(model.emmeans("g").pairs())
    assert "Because of g:x" in to_normalized_text(model.emmeans("g | h"))
    assert "interaction" not in to_normalized_text(model.emmeans("g | h")) + to_normalized_text(
        model.emmeans("flag")
    )
    assert "interaction" not in to_normalized_text(ols.fit("y ~ h / g", data).emmeans("h"))


@pytest.mark.parametrize("formula", ["y ~ g * h + flag", "y ~ g / holed + flag"])
def test_streamed_proportions_and_nesting_match_in_memory(formula, data):
    chunks = [rows for _, rows in data.groupby(["g", "cl"])]
    with warnings.catch_warnings(action="ignore", category=ols.OlsFormulaWarning):
        models = [ols.fit(formula, d, weights="w", progress=False) for d in (data, chunks.copy)]
    for weights in ("equal", "proportional"):
        assert_same_table(*(model.emmeans("g", weights=weights).table for model in models))
    assert_same_table(*(model.joint_tests() for model in models))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.emmeans("g").contrast("dunnet"), "dict of weights"),
        (lambda m: m.emmeans("g").contrast({"c": [1, -1]}), "each of the 4 means"),
        (lambda m: m.emmeans("g").contrast({"c": {"e": 1}}), "'e' is not among"),
        (lambda m: m.emmeans("g").contrast("trt.vs.ctrl", ref=1), "not among"),
        (lambda m: m.emmeans("g").contrast("poly", ref="a"), "`ref` must be None unless"),
        (lambda m: m.emmeans("g").contrast("poly", "tukey"), "all pairs"),
        (lambda m: m.emmeans("g").contrast(interaction="poly"), "two or more"),
        (lambda m: m.emmeans("g", type="log"), "'link' or 'response'"),
        (lambda m: m.emmeans("g", weights="cells"), "'equal' or 'proportional'"),
        (lambda m: m.emtrends("g", var="h"), "`var` must be a numeric predictor"),
        (lambda m: m.emtrends("g", var="x"), "only in steps"),
        (lambda m: m.joint_tests(by=["g", "h", "x"]), "no effect"),
    ],
)
def test_invalid_contrast_arguments_raise(call, message, data):
    with pytest.raises(ols.OlsFormulaError, match=message):
        call(ols.fit("y ~ g * h + I(x > 5)", data))


@pytest.mark.parametrize("term", ["log(share)", "x"])
def test_joint_tests_handle_any_predictor_scale(term, data):
    data["share"], data["x"] = data.z / 10, data.x * 1e17
    model = ols.fit(f"y ~ g + {term}", data)
    assert len(table := model.joint_tests()) == 2
    assert table.F["g"] == pytest.approx(model.anova(2).F["g"], TOLERANCE)


def test_untestable_means_have_no_letters(data):
    with pytest.warns(ols.OlsFormulaWarning, match="exact"):
        model = ols.fit("y ~ factor(dose)", data.assign(y=data.dose))
    assert set(model.emmeans("dose").letters().letters) == {""}


def test_trend_in_transformed_variable_includes_all_its_terms(data):
    model = ols.fit("y ~ g * log(x) + I(log(x)^2)", data)
    logged = ols.fit("y ~ g * u + I(u^2)", data.assign(u=np.log(data.x)))
    result = model.emtrends("g", var="log( x )", at={"x": [2, 5]})
    assert_same_table(result.table, logged.emtrends("g", var="u", at={"u": np.log([2, 5])}).table)
    assert "slopes of y in log(x)" in to_normalized_text(result)


@pytest.mark.parametrize("var", ["poly(x, 2)", "factor(dose)", "I(z / w)"])
def test_trend_variable_must_be_scalar_function_of_one_column(var, data):
    model = ols.fit("y ~ g + poly(x, 2) + factor(dose) + I(z / w)", data)
    with pytest.raises(ols.OlsFormulaError, match="not a predictor"):
        model.emtrends("g", var=var)


def test_overall_mean_supports_by_groups(data):
    model = ols.fit("y ~ g * h", data)
    assert_same_table(model.emmeans("~ 1 | h").table, model.emmeans("h").table)


def test_pairwise_formula_error_suggests_pairs(data):
    with pytest.raises(ols.OlsFormulaError, match=r"as 'g \| h'.*\.pairs\(\)"):
        ols.fit("y ~ g * h", data).emmeans("pairwise ~ g | h")


def test_joint_tests_of_absorbed_slopes_match_dummy_fit(data):
    expected = ols.fit("y ~ g / x", data).joint_tests().loc["g:x"]
    assert_allclose(ols.fit("y ~ g:x | g", data).joint_tests(), [expected], TOLERANCE)


def test_step_function_error_suggests_working_emmeans_call(data):
    model = ols.fit("y ~ I(x > 5) + g", data)
    with pytest.raises(ols.OlsFormulaError, match=r"emmeans\('x', at="):
        model.emtrends("g", var="x")
    with pytest.raises(ols.OlsFormulaError, match=r"only one mean.*at="):
        model.emmeans("x").pairs()
    step = model.emmeans("x", at={"x": [6, 4]}).pairs().estimate.item()
    assert step == pytest.approx(model.params.iloc[1], TOLERANCE)


def test_even_power_is_inverted_only_when_sign_is_preserved(sample_data):
    means = ols.fit("I(y^2) ~ g", sample_data).emmeans("g", type="response").table.estimate
    assert means.tolist() == pytest.approx(
        ((sample_data.y**2).groupby(sample_data.g).mean() ** 0.5).tolist()
    )
    with pytest.raises(ols.OlsFormulaError, match="lost their sign"):
        ols.fit("I((y - 5)^2) ~ g", sample_data).emmeans("g", type="response")
