"""`plot_terms` draws R's partial residuals."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

DIRECTORY = Path(__file__).parent.parent / "reference" / "multivariate"
TOLERANCE = 1e-8


@pytest.fixture
def data():
    return pd.read_csv(DIRECTORY / "repeated.csv")


def get_points(ax):
    return np.asarray(ax.collections[0].get_offsets()).T


def test_points_match_r(data):
    expected = json.loads((DIRECTORY / "multivariate.json").read_text())["partial_residuals"]
    axes = ols.fit("y ~ x + log(w) + g + poly(v, 2)", data).plot_terms().axes
    assert [ax.get_xlabel() for ax in axes] == ["x", "log(w)", "g", "v"]
    for ax, values in zip(axes, expected.values(), strict=True):
        assert_allclose(get_points(ax)[1], values, atol=TOLERANCE)
    assert_allclose(get_points(axes[1])[0], np.log(data.w))
    assert_allclose(get_points(axes[3])[0], data.v)


def test_absorbed_effects_equal_dummies(data):
    actual, expected = (
        get_points(ols.fit(f"gaps ~ x {operator} s", data, weights="w").plot_terms("x"))
        for operator in "|+"
    )
    assert_allclose(actual, expected, atol=TOLERANCE)


def test_interactions_and_aliased_terms_are_labeled(data):
    with pytest.warns(ols.OlsFormulaWarning):
        model = ols.fit("y ~ x + I(2 * x) + a:b + x:g", data)
    labels = [ax.get_xlabel() for ax in model.plot_terms().axes]
    assert labels == ["x", "I(2 * x) (aliased)", "a:b", "x:g (component)"]


def test_labels_stay_text(data, render):
    model = ols.fit("y ~ `$x_$`", data.rename(columns={"x": "$x_$"}))
    assert "$x_$" in render(model.plot_terms())


@pytest.mark.parametrize(("formula", "terms"), [("y ~ 1", None), ("y ~ x", "w")])
def test_absent_terms_are_refused(data, formula, terms):
    with pytest.raises(ols.OlsFormulaError, match="terms"):
        ols.fit(formula, data).plot_terms(terms)
