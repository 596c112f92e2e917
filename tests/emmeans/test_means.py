import json
import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import olsformula as ols

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference"
CASES = [
    json.loads(line) for line in (REFERENCE_DIRECTORY / "marginal.jsonl").read_text().splitlines()
]
COLUMNS = ["estimate", "se", "t", "df", "pvalue", "lower", "upper"]
TOLERANCE = 1e-8
R_PTUKEY_ERROR = 1e-8  # absolute
R_QTUKEY_ERROR = 1e-4


@pytest.fixture
def data():
    return pd.read_csv(REFERENCE_DIRECTORY / "marginal_data.csv")


def assert_matches_reference(table, expected, tukey=False):
    assert list(table.columns) == COLUMNS
    assert set(table.index.names) == set(expected["labels"])
    for name, labels in expected["labels"].items():
        actual = [
            f"{v:g}" if isinstance(v, float) else str(v) for v in table.index.get_level_values(name)
        ]
        expected_values = [labels] if isinstance(labels, str) else labels
        assert [label.upper() for label in actual] == [label.upper() for label in expected_values]
    absolute_tolerances = {
        "pvalue": R_PTUKEY_ERROR,
        "lower": R_QTUKEY_ERROR,
        "upper": R_QTUKEY_ERROR,
    }
    for column in COLUMNS:
        expected_values = np.array(expected[column], dtype=float)
        atol = absolute_tolerances.get(column, 0) * tukey
        np.testing.assert_allclose(table[column], expected_values, TOLERANCE, atol, err_msg=column)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["formula"])
def test_marginal_means_match_r(case, data):
    with warnings.catch_warnings(action="ignore", category=ols.OlsFormulaWarning):
        model = ols.fit(case["formula"], data, **(case["fit"] or {}))
        means = model.emmeans(case["specs"], by=case["by"], at=case["at"])
        assert_matches_reference(means.table, case["table"])
        for adjust, expected in case["pairs"].items():
            assert_matches_reference(means.pairs(adjust), expected, tukey=adjust == "tukey")


@pytest.mark.parametrize("contrast", ["sum", "helmert", "poly"])
def test_marginal_means_are_invariant_to_coding(contrast, data):
    coded = ols.fit("y ~ g * h + g:x", data, contrasts={"g": contrast, "h": contrast})
    baseline = ols.fit("y ~ g * h + g:x", data)
    pd.testing.assert_frame_equal(
        coded.emmeans("g").table, baseline.emmeans("g").table, rtol=TOLERANCE
    )


@pytest.mark.parametrize("cov_type", ["CR1", "CR2"])
def test_pairwise_difference_matches_coefficient_under_model_covariance(cov_type, data):
    model = ols.fit("y ~ h + x", data, cov_type=cov_type, cluster=np.arange(90) % 45)
    difference = model.emmeans("h", alpha=0.1).pairs().loc["u - v"]
    assert difference.se == pytest.approx(model.bse["h[T.v]"], TOLERANCE)
    assert difference.pvalue == pytest.approx(model.pvalues["h[T.v]"], TOLERANCE)
    assert -difference.lower == pytest.approx(model.conf_int(0.1).upper["h[T.v]"], TOLERANCE)


def test_marginal_means_are_accurate_with_shifted_covariate(data):
    data["near"] = (100 * data.x).round()
    data["far"] = data.near + 1e12
    unshifted = ols.fit("y ~ g + h + near", data).emmeans("g", at={"near": 500})
    shifted = ols.fit("y ~ g + h + far", data).emmeans("g", at={"far": 1e12 + 500})
    pd.testing.assert_frame_equal(unshifted.table, shifted.table, rtol=TOLERANCE)
    pd.testing.assert_frame_equal(unshifted.pairs(), shifted.pairs(), rtol=TOLERANCE)


def test_reference_grid_ignores_excluded_rows(data):
    is_selected = (data.x > 3) & (data.g != "d")
    expected = ols.fit("y ~ g + x", data[is_selected]).emmeans("g").table
    for settings in ({"subset": is_selected}, {"weights": is_selected * 1.0}):
        table = ols.fit("y ~ g + x", data, **settings).emmeans("g").table
        pd.testing.assert_frame_equal(table, expected, rtol=TOLERANCE)


def test_dates_are_fixed_at_mean_or_at_value(data):
    data["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(data.x, unit="D")
    dated, baseline = ols.fit("y ~ g * day", data), ols.fit("y ~ g * x", data)
    for at_day, at_x in [(None, None), ({"day": "2020-01-04"}, {"x": 3})]:
        expected = baseline.emmeans("g", at=at_x).table
        pd.testing.assert_frame_equal(dated.emmeans("g", at=at_day).table, expected, rtol=TOLERANCE)


def test_reference_grid_does_not_grow_with_factor_count():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({f"f{k}": rng.choice(list("abcde"), 600) for k in range(30)})
    model = ols.fit("y ~ .", frame.assign(y=rng.normal(size=600)))  # 5**30 cells
    difference = model.emmeans("f3").pairs().estimate["a - b"]
    assert difference == pytest.approx(-model.params["f3[T.b]"], TOLERANCE)


def test_inestimable_mean_warning_names_level(data):
    with pytest.warns(ols.OlsFormulaWarning):
        model = ols.fit("y ~ g * holed", data)
    with pytest.warns(ols.OlsFormulaWarning, match="'b'"):
        model.emmeans("g")


def test_marginal_means_repr_shows_table_and_fixed_values(data):
    data["g"] = data.g.replace("a", "<b>")
    means = pickle.loads(pickle.dumps(ols.fit("y ~ g + h + x", data))).emmeans("g", at={"x": 2})
    assert "Averaged over h" in repr(means)
    assert "x = 2" in repr(means)
    assert "&lt;b&gt;" in means._repr_html_()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"specs": "G"}, "Did you mean 'g'"),
        ({"specs": "y"}, "not a predictor"),
        ({"specs": []}, "at least one"),
        ({"specs": "g", "by": "g"}, "twice"),
        ({"specs": "g", "at": {"z": 1}}, "not a predictor"),
        ({"specs": "g", "at": {"h": "w"}}, "'w'.*'u', 'v'"),
        ({"specs": "g", "at": {"x": "high"}}, "'x'"),
        ({"specs": "g", "at": {"x": np.nan}}, "'x'"),
        ({"specs": "g", "at": {"x": []}}, "'x'"),
        ({"specs": "g", "at": 3}, "dict"),
        ({"specs": "g", "alpha": 95}, "alpha"),
    ],
)
def test_invalid_emmeans_arguments_raise(arguments, message, data):
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.fit("y ~ g + h + x", data).emmeans(**arguments)


def test_invalid_pairs_calls_raise(data):
    model = ols.fit("y ~ g + x", data)
    with pytest.raises(ols.OlsFormulaError, match="holm"):
        model.emmeans("g").pairs("duncan")
    with pytest.raises(ols.OlsFormulaError, match="at="):
        model.emmeans("x").pairs()


def test_at_accepts_offset_column(data):
    value = ols.fit("y ~ g", data, offset="x").emmeans("g", at={"x": 0}).table
    pd.testing.assert_frame_equal(value, ols.fit("I(y - x) ~ g", data).emmeans("g").table)


@pytest.mark.parametrize("unit", [1e-170, 1e170])
def test_pairs_avoid_variance_overflow_and_underflow(data, unit):
    scaled, baseline = (
        ols.fit("y ~ g + x", data.assign(y=data.y * u)).emmeans("g").pairs() for u in (unit, 1)
    )
    np.testing.assert_allclose(scaled["se"] / unit, baseline["se"], rtol=TOLERANCE)
