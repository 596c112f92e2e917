"""Average effects, the pre-trend test and the summary by period agree with the coefficients."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

TOLERANCE = 1e-10
CASTLE = ols.datasets.castle().assign(
    since=lambda d: (d.year - d.law_year).clip(-4, 3), treated=lambda d: d.law_year.notna() * 1
)
FORMULA = "log(homicide) ~ poverty + sunab(law_year, year) | state + year"


@pytest.mark.parametrize(
    ("term", "never", "periods"),
    [
        ("i(since, ref = -1)", -1, [-4, -3, -2]),
        ("i(since, ref = c(-1, -1000))", -1000, [-4, -3, -2]),
        ("i(since, ref = c(-4, -1, 1000))", 1000, [-3, -2]),
        ("i(year, treated, ref = 2003)", 0, [2000, 2001, 2002]),
    ],
)
def test_pretrend_test_covers_periods_before_reference(term, never, periods):
    data = CASTLE.fillna({"since": never})
    model = ols.fit(f"log(homicide) ~ {term} | state + year", data, cluster="state")
    names = [name for name in model.params.index for p in periods if name.endswith(f"[{p}]")]
    assert model.test_pretrends() == pytest.approx(model.f_test(names), TOLERANCE)
    assert model.test_pretrends().df_num == len(periods)


def test_pretrend_test_orders_text_periods():
    labels = CASTLE.year.map(lambda year: f"Q{year % 4 + 1}{year // 4 + 1510}")
    formula = "homicide ~ i({}, treated, ref = {}) | state + year"
    model = ols.fit(formula.format("quarter", "'Q22011'"), CASTLE.assign(quarter=labels))
    expected = ols.fit(formula.format("year", 2005), CASTLE).test_pretrends()
    assert model.test_pretrends() == pytest.approx(expected, TOLERANCE)


def test_pretrend_test_names_periods_without_standard_error():
    with pytest.warns(ols.OlsFormulaWarning, match="single cluster"):
        model = ols.fit(FORMULA, CASTLE, cluster="state")
    with pytest.warns(ols.OlsFormulaWarning, match=r"no standard error: -9\."):
        result = model.test_pretrends()
    assert result.df_num == 7
    assert np.isfinite(result.F)


@pytest.mark.parametrize(
    ("formula", "method", "message"),
    [
        ("homicide ~ i(year, treated, ref = 2000)", "test_pretrends", "period before the ref"),
        ("homicide ~ law", "test_pretrends", "needs a term"),
        ("homicide ~ i(year)", "aggregate_effects", "needs one sunab"),
        ("homicide ~ sunab(law_year, year):poverty", "aggregate_effects", "in no interaction"),
    ],
)
def test_unsuitable_model_is_rejected(formula, method, message):
    with pytest.raises(ols.OlsFormulaError, match=message):
        getattr(ols.fit(formula, CASTLE), method)()


def test_average_effects_are_indexed_in_increasing_order():
    model = ols.fit(FORMULA, CASTLE)
    assert list(model.aggregate_effects("period").index) == [*range(-9, -1), *range(6)]
    assert list(model.aggregate_effects("cohort").index) == list(range(2005, 2010))
    with pytest.raises(ols.OlsFormulaError, match="'period' or 'cohort'"):
        model.aggregate_effects("year")


def test_average_effect_is_nan_for_cohort_without_reference_rows():
    data = CASTLE.query("not (law_year == 2007 and year == 2006)")
    with pytest.warns(ols.OlsFormulaWarning, match="aliased"):
        model = ols.fit(FORMULA, data)
    with pytest.warns(ols.OlsFormulaWarning, match="NaN for 2007: "):
        assert model.aggregate_effects("cohort")["estimate"].isna().sum() == 1


@pytest.mark.filterwarnings("ignore:The standard error is NaN")
@pytest.mark.parametrize("options", [{}, {"cov_type": "CR2", "cluster": "state"}])
def test_summary_shows_effects_by_period(options):
    model = ols.fit(FORMULA, CASTLE, **options)
    lines = str(model.summary(digits=6)).splitlines()
    rows = [line.split("]")[1].split()[:2] for line in lines if line.startswith("sunab(")]
    expected = model.aggregate_effects("period")[["estimate", "se"]]
    assert_allclose(pd.DataFrame(rows).astype(float), expected, atol=1e-6)
    assert any(line.startswith("poverty ") for line in lines)
    assert "[0, 2006]" in str(model.summary(keep="sunab(law_year, year)[0, 2006]"))
