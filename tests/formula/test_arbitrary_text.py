"""Any formula string either fits or raises an olsformula error."""

import contextlib
import warnings

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

import olsformula as ols

deterministic_settings = settings(max_examples=500, derandomize=True, deadline=None, database=None)

DATA = pd.DataFrame(np.random.default_rng(0).uniform(1, 5, (30, 3)), columns=["y", "x", "z"])
DATA["g"] = ["a", "b", "c"] * 10
TOKENS = [
    *"xzg.()+-*/:^~|&!<=,01`'\"[]{}$@#\\ \n",
    *["%in%", "%%", "**", "==", "2", "1e", "0.5", "I(", "log(", "offset(", "np.", "TRUE"],
]


def assert_fits_or_raises(formula, errors):
    with warnings.catch_warnings(), contextlib.suppress(errors):
        warnings.simplefilter("ignore", ols.OlsFormulaWarning)
        assert np.isfinite(ols.fit(formula, DATA).fittedvalues).all()


@deterministic_settings
@given(st.text(), st.sampled_from(["", "y ~ ", "y ~ x + I("]))
def test_arbitrary_text_fits_or_raises_formula_error(text, start):
    assert_fits_or_raises(start + text, ols.FormulaError)


@deterministic_settings
@given(st.lists(st.sampled_from(TOKENS), max_size=8))
def test_arbitrary_tokens_fit_or_raise_package_error(tokens):
    assert_fits_or_raises("y ~ " + "".join(tokens), ols.OlsFormulaError)
