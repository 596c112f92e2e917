"""ANOVA behavior that the comparisons with R do not cover."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import olsformula as ols

SIX_DIGIT_TOLERANCE = 5e-6
FOUR_DIGIT_TOLERANCE = 2e-4
TOLERANCE = 1e-9
DATA = pd.read_csv(Path(__file__).parents[1] / "reference" / "anova_data.csv")
ROBUST = [
    {"cov_type": "HC3"},
    {"cluster": "cl"},
    {"cov_type": "CR2", "cluster": "cl"},
    {"cov_type": "HAC", "maxlags": 2},
]


def iter_chunks():
    return (DATA[start : start + 50] for start in range(0, len(DATA), 50))


def assert_same_table(left, right):
    assert_frame_equal(left, right, rtol=TOLERANCE, atol=0)


def test_type_one_follows_term_order(sample_data):
    table = ols.fit("y ~ x + g", sample_data).anova()
    assert list(table.index) == ["x", "g", "Residuals"]
    assert list(table.columns) == ["df", "sum_sq", "mean_sq", "F", "pvalue"]
    assert table["pvalue"]["g"] == pytest.approx(0.974354, rel=SIX_DIGIT_TOLERANCE)
    assert list(table["mean_sq"]) == list(table["sum_sq"] / table["df"])


@pytest.mark.parametrize(
    "coding", ["treatment", "sum", "helmert", "poly", [[1, 5], [2, 0], [7, 1]]]
)
def test_type_three_is_invariant_to_coding(sample_data, coding):
    table = ols.fit("y ~ g*h", sample_data, contrasts={"g": coding}).anova(type=3)
    assert table["pvalue"]["h"] == pytest.approx(0.004289, rel=FOUR_DIGIT_TOLERANCE)


@pytest.fixture
def empty_cell(sample_data):
    with pytest.warns(ols.OlsFormulaWarning, match="aliased"):
        return ols.fit("y ~ g*h", sample_data.query("not (g == 'a' and h == 'v')"))


def test_type_two_handles_empty_cell(empty_cell):
    table = empty_cell.anova(type=2)
    assert table["pvalue"]["h"] == pytest.approx(0.009684, rel=FOUR_DIGIT_TOLERANCE)
    assert table["df"]["g:h"] == 1


def test_type_three_warns_about_empty_cell(empty_cell):
    with pytest.warns(ols.OlsFormulaWarning, match="'g', 'h', 'g:h' untestable"):
        table = empty_cell.anova(type=3)
    assert list(table["df"][:3]) == [1, 0, 1]
    assert np.isnan(table["F"]["h"])


@pytest.mark.parametrize("kind", [1, 2, 3])
def test_anova_is_shift_and_scale_invariant(sample_data, kind):
    transformed = sample_data.assign(
        y=sample_data.y * 1e160, x=sample_data.x + 1.7e9, z=sample_data.z * 1e-100
    )
    tables = [ols.fit("y ~ x + z + g*h", data).anova(kind) for data in (sample_data, transformed)]
    assert_same_table(*(table[["df", "F", "pvalue"]] for table in tables))


@pytest.mark.parametrize("kind", [1, 2, 3])
def test_exact_fit_has_nan_f_statistics(sample_data, kind):
    with pytest.warns(ols.OlsFormulaWarning, match="exact"):
        model = ols.fit("I(2*x + z) ~ x + z + g", sample_data)
    assert model.anova(kind)["F"].isna().all()


@pytest.mark.parametrize("kind", [1, 2, 3])
@pytest.mark.parametrize("options", ROBUST)
def test_robust_anova_of_last_term_matches_t_test(options, kind):
    model = ols.fit("y ~ a * z + x:c", DATA, weights="w", **options).update(". ~ a + z + x * c")
    assert model.anova(kind)["pvalue"]["x:c"] == pytest.approx(
        model.pvalues.iloc[-1], rel=TOLERANCE
    )


def test_robust_type_one_tests_sequential_hypothesis():
    centered = DATA.assign(z=ols.fit("z ~ x", DATA).resid)
    expected = ols.fit("y ~ x + z", centered, cov_type="HC1").pvalues["x"]
    table = ols.fit("y ~ x + z", DATA, cov_type="HC1").anova()
    assert table["pvalue"]["x"] == pytest.approx(expected, rel=TOLERANCE)


def test_too_few_clusters_give_nan_f_statistic():
    with pytest.warns(ols.OlsFormulaWarning, match="clusters"):
        model = ols.fit("y ~ x + within", DATA, cluster="b")
    with pytest.warns(ols.OlsFormulaWarning, match="F is NaN for 'within'"):
        assert list(model.anova(2)["F"].isna()) == [False, True, True]


@pytest.mark.parametrize("kind", [1, 2, 3])
def test_streamed_and_loaded_anova_match_in_memory(kind, tmp_path):
    formula, options = "y ~ a * b + x", {"weights": "w", "cov_type": "HC1"}
    model = ols.fit(formula, DATA, **options)
    model.save(tmp_path / "model.json")
    assert_same_table(ols.fit(formula, iter_chunks, **options).anova(kind), model.anova(kind))
    assert_same_table(ols.load(tmp_path / "model.json").anova(kind), model.anova(kind))


def test_intercept_only_anova_has_only_residuals(sample_data):
    for kind in ("I", "II", "III"):
        assert list(ols.fit("y ~ 1", sample_data).anova(kind).index) == ["Residuals"]


def test_unknown_anova_type_is_rejected(sample_data):
    model = ols.fit("y ~ x", sample_data)
    for kind in (4, "two", None, model):
        with pytest.raises(ols.OlsFormulaError, match="`type` must be 1, 2 or 3"):
            model.anova(kind)


def test_nested_anova_uses_sigma_of_largest_model(sample_data):
    formulas = ["y ~ x", "y ~ x + z", "y ~ x + z + g + h"]
    table = ols.anova(*(ols.fit(formula, sample_data) for formula in formulas))
    assert list(table.index) == formulas
    assert list(table["pvalue"][1:]) == pytest.approx(
        [0.0019535, 0.143051], rel=FOUR_DIGIT_TOLERANCE
    )


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ({}, {"subset": "x > 1"}, "different rows: 12 and 11"),
        ({"subset": "x < 12"}, {"subset": "x > 1"}, "different rows"),
        ({"formula": "log(y) ~ x"}, {}, "different responses"),
        ({"weights": "w"}, {}, "different weights"),
        ({"cov_type": "HC1"}, {}, "different covariances"),
        ({"formula": "y ~ h"}, {}, "not nested"),
        ({"formula": "y ~ x + w"}, {}, "not nested"),
        ({"formula": "y ~ I(x + 1e-9 * w)"}, {}, "not nested"),
        ({"offset": "w"}, {}, "not nested"),
        ({}, {"formula": "y ~ 0 + x + z + w"}, "not nested"),
    ],
)
def test_incomparable_models_are_rejected(sample_data, first, second, reason):
    small = ols.fit(**{"formula": "y ~ x", **first}, data=sample_data)
    large = ols.fit(**{"formula": "y ~ x + z", **second}, data=sample_data)
    with pytest.raises(ols.OlsFormulaError, match=reason):
        ols.anova(small, large)


def test_shared_column_name_does_not_imply_nesting(sample_data):
    other = ols.fit("y ~ x + z", sample_data.assign(x=sample_data.w))
    with pytest.raises(ols.OlsFormulaError, match="not nested"):
        ols.anova(ols.fit("y ~ x", sample_data), other)


def test_nesting_is_detected_with_nearly_collinear_columns():
    years = DATA.assign(x=(DATA.x * 4).round() + 2000)
    quadratic = ols.fit("y ~ poly(x, 2)", years)
    with pytest.warns(ols.OlsFormulaWarning, match="nearly collinear"):
        raw = ols.fit("y ~ x + I(x^2) + I(x^3)", years)
    expected = ols.anova(quadratic, ols.fit("y ~ poly(x, 3)", years))["F"].iloc[1]
    assert ols.anova(quadratic, raw)["F"].iloc[1] == pytest.approx(
        expected, rel=SIX_DIGIT_TOLERANCE
    )


def test_nested_anova_requires_two_models(sample_data):
    model = ols.fit("y ~ x", sample_data)
    for arguments in ([], [model], [model, 2]):
        with pytest.raises(ols.OlsFormulaError, match=r"m\.anova"):
            ols.anova(*arguments)


@pytest.mark.parametrize("options", ROBUST)
def test_robust_nested_anova_matches_f_test(options):
    def compute_pvalue(*formulas):
        return ols.anova(*(ols.fit(f, DATA, **options) for f in formulas))["pvalue"].iloc[1]

    model = ols.fit("y ~ x + z", DATA, **options)
    assert compute_pvalue("y ~ I(x + z)", "y ~ x + z") == pytest.approx(
        model.f_test("x = z").pvalue, TOLERANCE
    )
    assert compute_pvalue("y ~ z + offset(x)", "y ~ x + z") == pytest.approx(
        model.f_test("x = 1").pvalue, TOLERANCE
    )


def test_streamed_nested_anova_uses_r_factors():
    formulas = ["y ~ 0 + a", "y ~ x + b + a", "y ~ a * b + x"]
    tables = [ols.anova(*(ols.fit(f, data) for f in formulas)) for data in (iter_chunks, DATA)]
    assert_same_table(*tables)
    with pytest.raises(ols.OlsFormulaError, match="differ in their rows, response, weights"):
        ols.anova(ols.fit("y ~ x", iter_chunks), ols.fit("y ~ x + z", iter_chunks, weights="w"))


def test_nested_anova_compares_cluster_values():
    small = ols.fit("y ~ x", DATA, cluster=DATA.cl)
    large = partial(ols.fit, "y ~ x + z", DATA)
    assert_same_table(
        ols.anova(small, large(cluster="cl")), ols.anova(small, large(cluster=DATA.cl))
    )
    with pytest.raises(ols.OlsFormulaError, match="different covariances"):
        ols.anova(small, large(cluster=DATA.index % 25))
