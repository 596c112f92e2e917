"""Column values are stored as levels only when prediction requires them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

TOLERANCE = 1e-9
ENV = {"length": lambda s: s.str.len(), "last": lambda s: s.str[-1], "same": lambda s: s}
LEVEL_FREE_TERMS = [
    "as.Date(dob)",
    "as.Date(as.character(dob))",
    "as.Date(ifelse(x > 0, dob, '1990-01-01'))",
    "as.numeric(code)",
    "as.integer(as.character(code))",
    "as.numeric(ifelse(x > 0, code, NA))",
    "I(as.character(dob) > '1975')",
    "ifelse(name == 'nobody', 0, x)",
    "ifelse(name %in% c('nobody'), 0, x)",
    "length(name)",
    "as.numeric(last(code))",
    "length(same(name))",
]


@pytest.fixture(scope="module")
def people():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(40, 2)), columns=["x", "y"])
    rows["dob"] = [f"{1950 + k}-03-{10 + k % 7}" for k in range(40)]
    rows["code"] = [f"000{7919 * k + 1}" for k in range(40)]
    rows["name"] = [f"person {'x' * (k % 5)}{k}" for k in range(40)]
    return rows


def save_and_read_text(model, tmp_path):
    model.save(tmp_path / "model.json")
    return (tmp_path / "model.json").read_text()


@pytest.mark.parametrize("kind", [object, "category"])
@pytest.mark.parametrize("term", [*LEVEL_FREE_TERMS, "last(name)", "factor(last(name))"])
def test_saved_file_omits_column_values(people, term, kind, tmp_path):
    rows = people.astype(dict.fromkeys(["dob", "code", "name"], kind))
    model = ols.fit(f"y ~ {term}", rows, env=ENV)
    text = save_and_read_text(model, tmp_path)
    assert not [v for name in ("dob", "code", "name") for v in people[name] if f'"{v}"' in text]
    predicted = ols.load(tmp_path / "model.json", env=ENV).predict(rows[:9]).dropna()
    assert_allclose(predicted, model.fittedvalues.loc[:8], atol=TOLERANCE)


@pytest.mark.parametrize("term", LEVEL_FREE_TERMS)
def test_level_free_terms_add_no_stream_pass(people, term):
    def count_passes(formula, rows):
        calls = []
        ols.fit(formula, lambda: calls.append(1) or [rows[:20], rows[20:]], env=ENV)
        return len(calls)

    column = ols.fit(f"y ~ {term}", people, env=ENV).model_matrix().iloc[:, 1]
    assert count_passes(f"y ~ {term}", people) == count_passes("y ~ z", people.assign(z=column))


@pytest.mark.parametrize("term", ["g", "factor(g)", "relevel(g, 'b')", "interaction(g, x > 0)"])
@pytest.mark.parametrize("kind", [object, "category"])
def test_dropped_level_is_not_saved(people, term, kind, tmp_path):
    rows = people.assign(g=pd.Series(["secret", *"abc" * 13], dtype=kind), y=people.y[1:])
    model = ols.fit(f"y ~ {term}", rows)
    assert "secret" not in save_and_read_text(model, tmp_path)
    predicted = ols.load(tmp_path / "model.json").predict(rows[1:2])
    assert_allclose(predicted, model.fittedvalues[:1], atol=TOLERANCE)


def test_strings_excluded_by_subset_are_not_parsed(people):
    rows = people.assign(dob=["unknown", *people.dob[1:]])
    model = ols.fit("y ~ as.Date(dob)", rows, subset="dob != 'unknown'")
    assert_allclose(model.params, ols.fit("y ~ as.Date(dob)", rows[1:]).params, rtol=TOLERANCE)


def test_udf_receives_fitted_categories_in_prediction(people):
    rows = people.assign(g=pd.Categorical(list("abcd") * 10, list("dbca")))
    model = ols.fit("y ~ f(g)", rows, env={"f": lambda g: g.cat.codes})
    assert model.predict({"g": ["a"]}).item() == pytest.approx(model.fittedvalues[0])
