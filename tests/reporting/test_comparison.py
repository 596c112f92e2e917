import re
from typing import Any

import pandas as pd
import pytest
import statsmodels.formula.api as smf

import olsformula as ols

Models = dict[str, ols.LinearModel]
TIMES = "\N{MULTIPLICATION SIGN}"


@pytest.fixture
def models(sample_data: pd.DataFrame) -> Models:
    return {"A": ols.fit("y ~ x", sample_data), "B": ols.fit("y ~ x + g", sample_data)}


def parse_rows(table: object) -> list[list[str]]:
    return [re.split(r"  +", line.strip()) for line in str(table).splitlines() if line.strip("=-")]


def test_comparison_shows_estimates_errors_and_statistics(models: Models) -> None:
    # Expected values come from statsmodels.
    table = ols.compare(models, stars=True, drop=["Intercept", "g[T.c]"], rename={"x": "Dose"})
    assert parse_rows(table) == [
        ["A", "B"],
        ["Dose", "1.168***", "1.213***"],
        ["(0.067)", "(0.230)"],
        ["g: b", "-0.153"],
        ["(1.115)"],
        ["Observations", "12", "12"],
        ["R²", "0.968", "0.968"],
        ["Adjusted R²", "0.965", "0.957"],
        ["Standard errors in parentheses."],
        ["* p < 0.05, ** p < 0.01, *** p < 0.001"],
    ]
    assert re.search(r"g: b +\| +\| +-0\.153 \|", table.to_markdown())


def test_stars_are_optional_and_configurable(models: Models) -> None:
    assert "*" not in str(ols.compare(models))
    assert ["Intercept", "1.617*"] in parse_rows(ols.compare([models["B"]], stars=[0.05, 0.1]))


def test_drop_removes_entire_term(models: Models) -> None:
    table = ols.compare(models, drop="g", statistics="aic")
    assert "g: " not in str(table)
    assert ["AIC", "32.5", "36.4"] in parse_rows(table)


def test_comparison_notes_model_differences(sample_data: pd.DataFrame) -> None:
    with pytest.warns(ols.OlsFormulaWarning):
        aliased = ols.fit("y ~ x + I(2 * x)", sample_data)
    rendered = parse_rows(ols.compare([aliased, ols.fit("log(y) ~ 0 + x", sample_data)]))
    assert ["I(2 * x)", "aliased"] in rendered
    assert ["Response", "y", "log(y)"] in rendered
    assert ["R² is uncentered, for lack of an intercept, in (2)."] in rendered


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drop": "intercept"}, "Did you mean 'Intercept'"),
        ({"rename": {"q": "Q"}}, "`rename` must be among .*; got 'q'"),
        ({"statistics": ["r2"]}, "must be among 'nobs'"),
        ({"stars": [5]}, "`stars` must be"),
        ({"stars": 0.05}, "`stars` must be"),
        ({"digits": 0}, "`digits` must be"),
        ({"keep": "q"}, "`keep` must be among .*; got 'q'"),
        ({"order": "q"}, "`order` must be among .*; got 'q'"),
        ({"indicate": "g[T.b]"}, "`indicate` must be among"),
        ({"below": "p"}, "`below` must be"),
        ({"add_rows": {"Sample": ["All"]}}, "a list of 2 values"),
        ({"add_rows": {"Sample": {"C": 1}}}, "`add_rows` must be among .*; got 'C'"),
        ({"drop": None}, "`drop` must be"),
        ({"rename": ["x"]}, "`rename` must be"),
    ],
)
def test_invalid_compare_options_raise(
    models: Models, options: dict[str, Any], message: str
) -> None:
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.compare(models, **options)


@pytest.mark.parametrize("argument", [{}, "y ~ x", {"A": 1}, None])
def test_compare_rejects_non_models(argument: Any) -> None:
    with pytest.raises(ols.OlsFormulaError, match="list or mapping of fitted models"):
        ols.compare(argument)


def test_rsquared_keeps_at_least_three_digits(models: Models) -> None:
    assert "0.968" in str(ols.compare(models, digits=1, statistics="rsquared"))


def get_row_labels(table: Any) -> list[str]:
    return [label for label in table.to_frame().index if label]


def test_coefficient_labels_are_readable(sample_data: pd.DataFrame) -> None:
    data = sample_data.assign(h=["8:00", "9:x"] * 6, late=sample_data["x"] > 5, k=[1, 1, 2] * 4)
    model = ols.fit("y ~ h * x + late + factor(k) + poly(z, 2)", data)
    table = ols.compare([model], drop="Intercept", rename={"x": "Dose", "k": "Wave"}, statistics=[])
    assert get_row_labels(table) == [
        "h: 9:x",
        "Dose",
        "late",
        "Wave: 2",
        "poly(z, 2)[0]",
        "poly(z, 2)[1]",
        f"h: 9:x {TIMES} Dose",
    ]


def test_contrast_and_cell_mean_have_distinct_labels(sample_data: pd.DataFrame) -> None:
    table = ols.compare([ols.fit(f, sample_data) for f in ("y ~ g", "y ~ 0 + g")], statistics=[])
    assert get_row_labels(table) == ["Intercept", "g[T.b]", "g[T.c]", "g: a", "g[b]", "g[c]"]


def test_comparison_notes_different_baselines(sample_data: pd.DataFrame) -> None:
    reordered = sample_data.assign(g=pd.Categorical(sample_data["g"], ["b", "a", "c"]))
    table = ols.compare([ols.fit("y ~ g", data) for data in (sample_data, reordered)])
    assert "The baseline of g is a in (1), b in (2)." in str(table)


@pytest.mark.parametrize("term", ["g:x", "x:g"])
def test_interaction_has_one_row_for_either_factor_order(
    sample_data: pd.DataFrame, term: str
) -> None:
    pair = [ols.fit(formula, sample_data) for formula in ("y ~ g * x", "y ~ x * g")]
    cells = ols.compare(pair, keep=term, statistics=[]).to_frame()
    assert len(cells) == 4
    assert cells["(1)"].tolist() == cells["(2)"].tolist()


def test_keep_and_order_arrange_rows(models: Models) -> None:
    assert get_row_labels(ols.compare(models, keep=["g[T.c]", "x"], statistics=[])) == ["g: c", "x"]
    table = ols.compare(models, order=["g", "x"], drop="g[T.b]", statistics=[])
    assert get_row_labels(table) == ["g: c", "x", "Intercept"]


def test_indicated_terms_render_as_yes_or_no(sample_data: pd.DataFrame) -> None:
    fits = [ols.fit(f"y ~ x {more}", sample_data) for more in ("", "+ g", "+ g + z")]
    table = ols.compare(fits, indicate={"Controls": ["g", "z"]}, statistics=[])
    assert get_row_labels(table) == ["Intercept", "x", "Controls"]
    assert ["Controls", "No", "Some", "Yes"] in parse_rows(table)
    assert ["g", "No", "Yes", "Yes"] in parse_rows(ols.compare(fits, indicate="g"))


def test_add_rows_series_is_aligned_by_model_title(models: Models) -> None:
    added = {"Sites": pd.Series({"B": 12, "A": 7}), "Waves": pd.Series([1, 2])}
    rendered = parse_rows(ols.compare(models, add_rows=added))
    assert ["Sites", "7", "12"] in rendered
    assert ["Waves", "1", "2"] in rendered


def test_custom_rows_and_notes_are_rendered(models: Models) -> None:
    added = {"Mean": [1.23456, None], "Men": (True, False), "Sites": {"B": 12}}
    rendered = parse_rows(ols.compare(models, add_rows=added, notes="Source: a survey.", digits=2))
    assert rendered[-8:-5] == [["Mean", "1.23"], ["Men", "Yes", "No"], ["Sites", "12"]]
    assert rendered[-1] == ["Source: a survey."]


@pytest.mark.parametrize(
    ("below", "cell", "note"),
    [
        ("se", "({bse:.3f})", "Standard errors in"),
        ("t", "({t:.3f})", "t statistics in"),
        ("pvalue", "(<0.001)", "p-values in"),
        ("ci", "[{lower:.3f}, {upper:.3f}]", "95% confidence intervals in"),
    ],
)
def test_below_option_selects_statistic(
    sample_data: pd.DataFrame, below: Any, cell: str, note: str
) -> None:
    reference_model = smf.ols("y ~ x", sample_data).fit()
    lower, upper = reference_model.conf_int().loc["x"]
    expected = cell.format(
        bse=reference_model.bse["x"], t=reference_model.tvalues["x"], lower=lower, upper=upper
    )
    table = ols.compare([ols.fit("y ~ x", sample_data)], keep="x", below=below, digits=3)
    assert table.to_frame().iloc[1, 0] == expected
    assert note in str(table)


def test_digits_option_applies_to_every_number(models: Models) -> None:
    table = ols.compare(models, digits=2, statistics=["rsquared", "sigma", "fvalue", "aic"])
    assert {len(decimals) for decimals in re.findall(r"\d\.(\d+)", str(table))} == {2}


@pytest.mark.filterwarnings("ignore:. clusters are few")
def test_comparison_names_weights_and_clusters(sample_data: pd.DataFrame) -> None:
    fits = [
        ols.fit("y ~ x", sample_data, cluster="cl"),
        ols.fit("y ~ x", sample_data, weights="w", cluster="g"),
        ols.fit("y ~ x", sample_data, weights=sample_data["w"].to_numpy()),
    ]
    cells = ols.compare(fits, rename={"cl": "School", "y": "Score"}).to_frame()
    assert cells.loc["Weights"].tolist() == ["none", "w", "given values"]
    assert cells.loc["Clustered by"].tolist() == ["School", "g", ""]
    assert cells.loc["Response"].tolist() == ["Score"] * 3


def test_fixed_effects_rows_cover_absorbed_and_dummy_factors() -> None:
    castle = ols.datasets.castle()
    sides = ["law + year", "law + factor(year) | state", "law | year + state + year^region"]
    fits = [ols.fit(f"homicide ~ {side}", castle) for side in sides]
    cells = ols.compare(fits, keep="law", digits=6).to_frame()
    assert cells.loc["state fixed effects"].tolist() == ["No", "Yes", "Yes"]
    assert cells.loc["year fixed effects"].tolist() == ["No", "Yes", "Yes"]
    assert cells.loc[f"year {TIMES} region fixed effects"].tolist() == ["No", "No", "Yes"]
    within = [f"{fit.glance()['rsquared_within'].item():.6f}" for fit in fits[1:]]
    assert cells.loc["Within R²"].tolist() == ["", *within]
    merged = ols.compare(fits[1:], indicate={"Two-way": ["state", "year"]}, statistics=[])
    assert get_row_labels(merged) == ["law", "Two-way", f"year {TIMES} region fixed effects"]
    assert "uncentered" not in str(ols.compare(fits))
    spanning = [ols.fit(f"homicide ~ law | {f}", castle) for f in ("year", "region:year")]
    assert ["year fixed effects", "Yes", "Yes"] in parse_rows(ols.compare(spanning))


def test_event_study_periods_are_labeled_as_levels(sample_data: pd.DataFrame) -> None:
    model = ols.fit("y ~ i(t, ref = -1)", sample_data.assign(t=[-2, -1, 0] * 4))
    table = ols.compare([model], drop="Intercept", rename={"t": "Year"}, statistics=[])
    assert get_row_labels(table) == ["Year: -2", "Year: 0"]
