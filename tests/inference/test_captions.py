import pytest

import olsformula as ols

TABLES = {
    "Coefficients for y": lambda m: m.tidy(),
    "Confidence intervals": lambda m: m.conf_int(),
    "Fit of y": lambda m: m.glance(),
    "Type I ANOVA of y": lambda m: m.anova(),
    "Type II ANOVA of y": lambda m: m.anova("II"),
    "Type III ANOVA of y": lambda m: m.anova(3),
    "nested models": lambda m: ols.anova(m.update("y ~ x"), m),
    "Dropping one term": lambda m: m.drop1(),
    "Adding one term": lambda m: m.add1(["z"]),
    "t tests": lambda m: m.t_test("x = 1"),
    "delta method": lambda m: m.delta_method("1 / x"),
    "arginal means of y": lambda m: m.emmeans("g").table,
    "Tukey": lambda m: m.emmeans("g").pairs(),
    "Holm": lambda m: m.emmeans("g").pairs(adjust="holm"),
}


@pytest.mark.parametrize("cov_type", ["classical", "HC3"])
@pytest.mark.parametrize("caption_text", TABLES)
def test_caption_names_table_and_covariance(sample_data, caption_text, cov_type):
    table = TABLES[caption_text](ols.fit("y ~ x + g", sample_data, cov_type=cov_type))
    assert isinstance(table, ols.ResultTable)
    for rendered in (str(table), table.to_html(), table.to_markdown()):
        assert caption_text in rendered
        assert cov_type in rendered
        assert "NaN" not in rendered


def test_wald_table_hides_mean_squares(sample_data):
    model = ols.fit("y ~ x + g", sample_data)
    classical, robust = model.anova(2), model.with_cov("HC3").anova(2)
    assert robust["mean_sq"].equals(classical["mean_sq"])
    assert ("mean_sq" in str(classical), "Wald" in str(classical)) == (True, False)
    assert ("mean_sq" in str(robust), "Wald" in str(robust)) == (False, True)


@pytest.mark.filterwarnings("ignore:. clusters are few")
def test_wald_table_reports_denominator_df(sample_data):
    model = ols.fit("y ~ x", sample_data, cluster="cl")
    assert "with 3 denominator" in str(model.anova())
    assert "with its own denominator" in str(model.with_cov("CR2").anova())


def test_caption_reports_confidence_level(sample_data):
    assert "90% level" in str(ols.fit("y ~ x", sample_data).tidy(0.1))
    assert "99.9% level" in str(ols.fit_each("y ~ x", sample_data, "g").tidy(0.001))
