"""`Models.test_multivariate` matches R's ``anova.mlm`` and ``car::Manova``."""

import json
import pickle
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

DIRECTORY = Path(__file__).parent.parent / "reference" / "multivariate"
REFERENCE = json.loads((DIRECTORY / "multivariate.json").read_text())
TOLERANCE = 1e-8
FORMULA = "cbind(gaps, z, v) ~ x + a * b"
pytestmark = pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")


@pytest.fixture
def data():
    return pd.read_csv(DIRECTORY / "repeated.csv")


def compute_table(formula, data, type=2, **options):
    return ols.fit_each(formula, data, **options).test_multivariate(type)


@pytest.mark.parametrize("case", REFERENCE["manova"], ids=lambda c: f"{c['test']}-{c['type']}")
def test_table_matches_r(case):
    data = pd.read_csv(DIRECTORY / f"{case['data']}.csv")
    models = ols.fit_each(case["formula"], data, weights=case["weights"])
    actual = models.test_multivariate(case["type"], case["test"])
    assert list(actual.index) == case["terms"]
    assert list(actual.columns) == ["df", "statistic", "F", "df_num", "df_denom", "pvalue"]
    assert_allclose(actual, case["values"], rtol=TOLERANCE)


def test_streamed_table_equals_in_memory(data):
    actual = compute_table(FORMULA, lambda: [data[:70], data[70:]])
    assert_allclose(actual, compute_table(FORMULA, data), rtol=TOLERANCE)
    assert "omit 6 rows" in str(actual)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("absorbed", ["s", "s + b"])
def test_absorbed_effects_equal_dummies(data, absorbed, is_streamed):
    source = (lambda: [data[:70], data[70:]]) if is_streamed else data
    actual = compute_table(f"cbind(gaps, z, v) ~ x + a | {absorbed}", source)
    expected = compute_table(f"cbind(gaps, z, v) ~ x + a + {absorbed}", data).loc[["x", "a"]]
    assert_allclose(actual, expected, rtol=TOLERANCE)


def test_frequency_weights_equal_repeated_rows(data):
    data["n"] = data.index % 3
    expected = compute_table(FORMULA, data.loc[data.index.repeat(data.n)])
    assert_allclose(compute_table(FORMULA, data, freq_weights="n"), expected, rtol=TOLERANCE)


def test_offset_is_subtracted_from_each_response(data):
    expected = compute_table("cbind(p = y - w, q = z - w) ~ a", data)
    assert_allclose(compute_table("cbind(y, z) ~ a + offset(w)", data), expected, rtol=TOLERANCE)


def test_groups_equal_separate_fits(data):
    actual = compute_table(FORMULA, data, by="g")
    assert actual.index.names == ["g", "term"]
    assert_allclose(actual.loc["g2"], compute_table(FORMULA, data[data.g == "g2"]), rtol=TOLERANCE)


def test_aliased_term_has_no_test(data):
    actual = compute_table("cbind(y, z) ~ x + I(2 * x) + a", data, 1)
    assert actual.df.tolist() == [1, 0, 2]
    assert_allclose(actual.dropna(), compute_table("cbind(y, z) ~ x + a", data, 1), rtol=TOLERANCE)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x", {"by": "g"}, "several responses"),
        ("cbind(y, z, y + z) ~ x", {}, "Response 3"),
        ("cbind(y, 2 * x) ~ x", {}, "Response 2"),
        ("cbind(y, z, v) ~ x", {"subset": [0, 1, 2, 3]}, "degrees of freedom; got 2"),
        ("cbind(y, z) ~ x", {"cluster": "s"}, "classical"),
        ("cbind(y, z) ~ 1 | x ~ w", {}, "instruments"),
    ],
)
def test_unsupported_models_are_refused(data, formula, options, message):
    models = ols.fit_each(formula, data, **options)
    with pytest.raises(ols.OlsFormulaError, match=message):
        models.test_multivariate()


def test_unpickled_models_are_refused(data):
    with pytest.raises(ols.DataError, match="pickling"):
        pickle.loads(pickle.dumps(ols.fit_each(FORMULA, data))).test_multivariate()
