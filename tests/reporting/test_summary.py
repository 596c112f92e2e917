import re
import subprocess
import sys
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import olsformula as ols

NUMBER_PATTERN = r"-?\d[\d.]*(?:e[-+]\d+)?"


def get_summary_text(model: ols.LinearModel) -> str:
    return " ".join(str(model.summary()).split())


def parse_numbers(summary: object, label: str) -> list[Decimal]:
    match = re.search(
        rf"(?:^|  ){re.escape(label)}((?: +{NUMBER_PATTERN})+)", str(summary), re.MULTILINE
    )
    assert match, label
    return list(map(Decimal, match[1].split()))


def get_last_digit_unit(value: Decimal) -> Decimal:
    return Decimal(1).scaleb(int(value.as_tuple().exponent))


@pytest.mark.parametrize("weighted", [False, True])
def test_summary_matches_statsmodels_to_last_digit(weighted: bool) -> None:
    data, formula = ols.datasets.penguins().dropna(), "bill_length_mm ~ bill_depth_mm + sex"
    weights = data["year"] - 2006 if weighted else None
    actual = ols.fit(formula, data, weights=weights).summary(alpha=0.1)
    reference = (
        smf.wls(formula, data, weights=1 if weights is None else weights).fit().summary(alpha=0.1)
    )
    labels = (
        "R-squared:|Adj. R-squared:|F-statistic:|Prob (F-statistic):|Log-Likelihood:|"
        "No. Observations:|Df Residuals:|Df Model:|Intercept|bill_depth_mm|sex[T.male]|"
        "Omnibus:|Prob(Omnibus):|Skew:|Kurtosis:|Durbin-Watson:|Jarque-Bera (JB):|Prob(JB):|"
        "Cond. No."
    )
    for label in labels.split("|"):
        for rendered, expected in zip(
            parse_numbers(actual, label), parse_numbers(reference, label), strict=True
        ):
            assert get_last_digit_unit(rendered) <= get_last_digit_unit(expected), label
            assert abs(rendered - expected) <= get_last_digit_unit(expected) / 2, label
    assert re.search(r"coef +std err +t +P>\|t\| +\[0\.05 +0\.95\]", str(actual))


def test_small_numbers_keep_significant_digits(sample_data: pd.DataFrame) -> None:
    summary = ols.fit("y ~ x", sample_data.assign(x=sample_data["x"] * 5000)).summary()
    assert {"0.0002336", "8.0e-09"} <= set(str(summary).split())
    assert parse_numbers(summary, "AIC:") == [Decimal("32.49")]


def test_residual_statistics_are_scale_invariant(sample_data: pd.DataFrame) -> None:
    baseline, huge = (ols.fit(f, sample_data).summary() for f in ("y ~ x", "I(y * 1e160) ~ x"))
    assert parse_numbers(huge, "Kurtosis:") == parse_numbers(baseline, "Kurtosis:")


@pytest.mark.parametrize(
    ("formula", "options", "note"),
    [
        ("y ~ g", {"subset": "g != 'a'"}, "The baseline of g is b."),
        ("y ~ ordered(g)", {}, "pass contrasts={'ordered(g)': 'treatment'}"),
        ("y ~ g", {"contrasts": {"g": "sum"}}, "g has sum-to-zero contrasts"),
        ("y ~ 0 + x", {}, "R-squared (uncentered):"),
        ("y ~ x + offset(z)", {}, "the response less the offset"),
        ("y ~ x", {"weights": "w"}, "inversely proportional to w"),
        (
            "y ~ x",
            {"weights": [0, 0, np.nan, *[1] * 9]},
            "1 missing the given weights, 2 with weight zero",
        ),
    ],
)
def test_summary_notes_describe_fit_options(
    sample_data: pd.DataFrame, formula: str, options: dict[str, Any], note: str
) -> None:
    assert note in get_summary_text(ols.fit(formula, sample_data, **options))


def test_summary_describes_clustered_errors(sample_data: pd.DataFrame) -> None:
    with pytest.warns(ols.OlsFormulaWarning) as caught:
        model = ols.fit("y ~ x + z", sample_data, cluster="cl")
    assert get_summary_text(model).count(str(caught[0].message)) == 1
    assert "clustered by cl (CR1). Tests use 3 degrees of freedom." in get_summary_text(model)
    assert parse_numbers(model.summary(), "No. Clusters:") == [4]
    assert re.search(r"Standard errors +CR1\nClusters +4", str(ols.compare([model])))


def test_full_dummy_coding_has_no_baseline_note(sample_data: pd.DataFrame) -> None:
    assert re.findall(
        r"baseline of (\w)", get_summary_text(ols.fit("y ~ 0 + g + h", sample_data))
    ) == ["h"]


def test_dropped_rows_are_counted_by_column() -> None:
    model = ols.fit("body_mass_g ~ sex", ols.datasets.penguins())
    assert "Dropped 11 rows: 2 missing body_mass_g, 11 missing sex." in get_summary_text(model)


@pytest.mark.parametrize(
    "formula", ["y ~ x + I(2 * x)", "I(2 * x) ~ x", "I(0 * x + 1) ~ x", "y ~ factor(x)"]
)
def test_summary_includes_fit_warnings(sample_data: pd.DataFrame, formula: str) -> None:
    with pytest.warns(ols.OlsFormulaWarning) as caught:
        model = ols.fit(formula, sample_data)
    assert str(caught[0].message) in get_summary_text(model)


def test_summary_explains_each_aliased_column_once(sample_data: pd.DataFrame) -> None:
    data = {"y": sample_data["y"]} | {f"x{k}": k * sample_data["x"] for k in range(1, 10)}
    with pytest.warns(ols.OlsFormulaWarning):
        model = ols.fit("y ~ .", data)
    assert [get_summary_text(model).count(f"x{k} = {k}*x1") for k in range(2, 10)] == [1] * 8


def test_streamed_summary_matches_in_memory(sample_data: pd.DataFrame) -> None:
    streamed = ols.fit("y ~ x + g", lambda: [sample_data[:5], sample_data[5:]], progress=False)
    assert get_summary_text(streamed) == get_summary_text(ols.fit("y ~ x + g", sample_data))


def test_model_html_repr_is_summary(sample_data: pd.DataFrame) -> None:
    model = ols.fit("y ~ x", sample_data)
    assert model._repr_html_() == model.summary().to_html()


def test_summary_rejects_invalid_alpha(sample_data: pd.DataFrame) -> None:
    with pytest.raises(ols.OlsFormulaError, match="between 0 and 1"):
        ols.fit("y ~ x", sample_data).summary(alpha=95)


def test_summary_does_not_import_scipy_stats() -> None:
    script = (
        "import sys, olsformula as ols; "
        "str(ols.fit('year ~ sex', ols.datasets.penguins()).summary()); "
        "print('scipy.stats' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def test_summary_shows_formula_in_every_format(sample_data: pd.DataFrame) -> None:
    summary = ols.fit("y ~ x +\n    g", sample_data).summary()
    assert str(summary).splitlines()[1].strip() == "y ~ x + g"
    assert all("x + g" in s for s in (summary.to_html(), summary.to_markdown(), summary.to_latex()))


def test_long_formula_does_not_widen_summary(sample_data: pd.DataFrame) -> None:
    summary = ols.fit("y ~ " + " + ".join(["x"] * 100), sample_data).summary()
    assert max(map(len, str(summary).splitlines())) == 78


def test_keep_and_drop_filter_coefficients_with_note(sample_data: pd.DataFrame) -> None:
    model = ols.fit("y ~ x + g", sample_data)
    full_result = model.summary().to_frame()
    for summary in (model.summary(keep="g"), model.summary(drop=["Intercept", "x"])):
        pd.testing.assert_frame_equal(summary.to_frame(), full_result.loc[["g[T.b]", "g[T.c]"]])
        assert "Not shown: 2 coefficients." in str(summary)
    with pytest.raises(
        ols.OlsFormulaError, match=r"`keep` must be among .*; got 'G'.*Did you mean 'g'"
    ):
        model.summary(keep="G")


def test_digits_set_coefficient_decimals(sample_data: pd.DataFrame) -> None:
    row = ols.fit("y ~ x", sample_data).summary(digits=6).to_frame().loc["x"].drop("P>|t|")
    assert {get_last_digit_unit(Decimal(cell)) for cell in row} == {Decimal("1e-6")}


def test_narrow_interval_bounds_are_distinguishable(sample_data: pd.DataFrame) -> None:
    model = ols.fit("I(1.000123 * x + 2e-5 * z) ~ x", sample_data)
    for table in (model.summary(), model.tidy()):
        estimate, *_, lower, upper = parse_numbers(table, "x")
        assert lower < estimate < upper
