"""Row labels, shared rows, header tiers and tables of estimates in ``compare``."""

import numpy as np
import pytest

import olsformula as ols

CASTLE = ols.datasets.castle().assign(
    y=lambda d: np.log(d.homicide),
    treated=lambda d: d.law_year.notna().astype(float),
    since=lambda d: (d.year - d.law_year).fillna(-1000).clip(upper=2),
)
PENGUINS = ols.datasets.penguins()
TIMES = " \N{MULTIPLICATION SIGN} "


def fit_castle(terms, effects="state + year", data=CASTLE):
    return ols.fit(f"y ~ {terms} | {effects}", data)


def get_row_titles(report):
    return [title for title in report.to_frame().index if title]


def test_rename_applies_inside_calls():
    model = fit_castle("i(year, treated, 2005) + lag(poverty, by = state, time = year)")
    rename = {"treated": "Treated", "poverty": "Poverty"}
    titles = get_row_titles(ols.compare([model], rename=rename))
    assert f"year: 2006{TIMES}Treated" in titles
    assert "lag(Poverty, by=state, time=year)" in titles


def test_rename_applies_inside_the_response():
    report = ols.compare([ols.fit("log(homicide) ~ law", CASTLE)], rename={"homicide": "Rate"})
    assert report.to_frame().loc["Response", "(1)"] == "log(Rate)"


def test_spellings_of_one_indicator_call_share_rows():
    models = [fit_castle(f"i(year, treated, {ref})") for ref in ("2005", "ref = 2005")]
    frame = ols.compare(models, statistics=[], keep="i(year, treated, 2005)").to_frame()
    assert frame.index.str.startswith("year: ").sum() == CASTLE.year.nunique() - 1
    assert frame["(1)"].equals(frame["(2)"])


@pytest.mark.parametrize("reference", ["ref = c(-1, -1000)", "c(-1, -1000)"])
def test_indicator_rows_are_labeled_by_level(reference):
    assert get_row_titles(ols.compare([fit_castle(f"i(since, {reference})")]))[0] == "since: -9"


def test_indicators_with_different_references_get_a_note():
    models = [fit_castle(f"i(year, treated, ref = {year})") for year in (2004, 2005)]
    assert "The baseline of year is 2004 in (1), 2005 in (2)." in str(ols.compare(models))


def test_predictors_renamed_to_one_label_share_rows():
    models = [fit_castle("law * poverty"), fit_castle("unemployment * law")]
    rename = {"poverty": "Hardship", "unemployment": "Hardship"}
    frame = ols.compare(models, rename=rename, digits=4).to_frame()
    assert list(frame.index[:6:2]) == ["law", "Hardship", f"law{TIMES}Hardship"]
    expected = [models[0].params["poverty"], models[1].params["unemployment"]]
    assert list(frame.loc["Hardship"]) == [f"{value:.4f}" for value in expected]


def test_predictors_of_one_model_with_one_label_keep_their_rows():
    rename = {"poverty": "Hardship", "unemployment": "Hardship"}
    report = ols.compare([fit_castle("poverty + unemployment")], rename=rename)
    assert get_row_titles(report)[:2] == ["Hardship", "Hardship"]


def test_level_means_and_differences_keep_separate_rows():
    models = [ols.fit(f"body_mass_g ~ {terms}", PENGUINS) for terms in ("sex", "0 + sex")]
    assert {"sex[T.male]", "sex[male]"} <= set(get_row_titles(ols.compare(models)))


def test_absorbed_factors_renamed_to_one_label_share_a_row():
    data = CASTLE.assign(code=CASTLE.state)
    models = [fit_castle("law", effects, data) for effects in ("state", "code", "year")]
    frame = ols.compare(models, rename={"state": "State", "code": "State"}).to_frame()
    assert list(frame.loc["State fixed effects"]) == ["Yes", "Yes", "No"]


def test_keys_of_two_columns_give_two_header_tiers():
    models = ols.fit_each("cbind(y, poverty) ~ unemployment", CASTLE, by="region")
    report = ols.compare(models, add_rows={"Marked": {("Midwest", "y"): True}})
    assert list(report.to_frame().columns) == list(models)
    assert report.to_frame().loc["Marked", ("Midwest", "y")] == "Yes"
    assert str(report).count("Midwest") == 1
    assert '<th scope="colgroup" colspan="2">Midwest</th>' in report.to_html()
    assert r"\multicolumn{4}{c}{Midwest}" in report.to_latex()
    assert r"\cmidrule(lr){2-5}" in report.to_latex()
    assert "('" not in report.to_markdown()


def test_header_tiers_escape_text():
    model = fit_castle("law")
    report = ols.compare({("<b>&|", "a"): model, ("<b>&|", "b"): model})
    assert "<b>" not in report.to_html() + report.to_markdown()
    assert "<b>&" not in report.to_latex()


def test_html_tables_are_block_elements():
    assert "olsformula.olsformula {display: block;" in fit_castle("law").summary().to_html()


def test_margins_of_an_additive_model_share_rows_with_its_coefficients():
    model = ols.fit("body_mass_g ~ sex + bill_depth_mm", PENGUINS)
    report = ols.compare({"Model": model, "Margins": model.margins()}, drop="Intercept", stars=True)
    frame = report.to_frame()
    assert list(frame.index[:4]) == ["sex: male", "", "bill_depth_mm", ""]
    assert list(frame["Model"][:4]) == list(frame["Margins"][:4])
    assert list(frame.loc["Observations"]) == ["333", ""]
    assert "Margins: Averages over the model's rows." in str(report)


def test_tables_keep_their_own_pvalues_and_intervals():
    table = ols.fit("body_mass_g ~ species", PENGUINS).emmeans("species", alpha=0.2).pairs()
    row = table.iloc[0]
    assert (
        ols.compare([table], below="pvalue", digits=3).to_frame().iloc[1, 0]
        == f"({row.pvalue:.3f})"
    )
    report = ols.compare([table], below="ci", digits=1)
    assert report.to_frame().iloc[1, 0] == f"[{row.lower:.1f}, {row.upper:.1f}]"
    assert "80%" in str(report)
    assert "95%" not in str(report)


def test_table_without_standard_columns_raises():
    with pytest.raises(ols.OlsFormulaError, match="tables with the columns estimate se"):
        ols.compare([fit_castle("law").glance()])


def test_sunab_rows_are_the_effects_by_period():
    model = fit_castle("sunab(law_year, year)")
    frame = ols.compare([model], rename={"sunab(law_year, year)": "Since"}, digits=4).to_frame()
    expected = model.aggregate_effects("period").estimate
    assert frame.loc["Since: 0", "(1)"] == f"{expected[0]:.4f}"
    assert frame.index.str.startswith("Since").sum() == len(expected)


@pytest.mark.parametrize("term", ["i(year, treated, 2005)", "factor(year):poverty"])
def test_levels_that_a_later_model_adds_are_in_order(term):
    samples = [CASTLE[CASTLE.year.between(2004, 2008)], CASTLE[CASTLE.year != 2007]]
    models = [fit_castle(f"{term} + law:robbery", data=sample) for sample in samples]
    titles = get_row_titles(ols.compare(models))
    indices = [k for k, title in enumerate(titles) if title.startswith("year: ")]
    assert len(indices) >= 10
    assert titles[indices[0] : indices[-1] + 1] == sorted(titles[k] for k in indices)


def test_sunab_terms_share_rows_whatever_their_reference():
    models = [fit_castle(f"sunab(law_year, year{ref})") for ref in (", ref = -2", "")]
    report = ols.compare(models)
    periods = [title.rpartition(" ")[2] for title in get_row_titles(report) if "sunab" in title]
    assert periods == list(map(str, range(-9, 6)))
    assert "sunab(law_year, year) is -2 in (1), -1 in (2)." in " ".join(str(report).split())


def test_estimator_row_marks_models_with_instruments():
    plain, instrumented = fit_castle("law"), fit_castle("1", "state | law ~ poverty")
    assert list(ols.compare([plain, instrumented]).to_frame().loc["Estimator"]) == ["OLS", "2SLS"]
    assert "Estimator" not in get_row_titles(ols.compare([plain]))


def test_notes_describe_only_visible_cells():
    with pytest.warns(ols.OlsFormulaWarning, match="single cluster"):
        model = fit_castle("sunab(law_year, year)").with_cov(cluster="state")
    assert "single cluster" in str(ols.compare([model]))
    assert "single cluster" not in str(ols.compare([model], keep="sunab(law_year, year)[0]"))
    averages = [model.aggregate_effects()]
    assert "95% level" in str(ols.compare(averages, below="ci"))
    assert "95% level" not in str(ols.compare(averages))


def test_text_periods_are_in_time_order():
    labels = {year: f"Q{year % 4 + 1}{2010 + year % 2000 // 4}" for year in range(2000, 2011)}
    data = CASTLE.assign(quarter=CASTLE.year.map(labels))
    report = ols.compare([fit_castle("i(quarter, treated, 'Q12010')", data=data)])
    expected = [f"quarter: {label}{TIMES}treated" for label in list(labels.values())[1:]]
    assert get_row_titles(report)[:10] == expected
