"""Formulas that other packages misinterpret or fail to process."""

import time
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import olsformula as ols

SIX_DIGIT_TOLERANCE = 5e-6
MAX_SECONDS = 5
MAX_PEAK_BYTES = 100e6


def approx_six_digits(expected):
    return pytest.approx(expected, rel=SIX_DIGIT_TOLERANCE)


@pytest.mark.parametrize("formula", ["y ~ I(x^2)", "y ~ I(x**2)"])
def test_caret_is_power_rather_than_xor(sample_data, formula):
    assert ols.fit(formula, sample_data).params.iloc[1] == approx_six_digits(0.0851421)


def test_bare_power_error_suggests_identity_call(sample_data):
    with pytest.raises(ols.FormulaError, match=r"I\(x\^2\)"):
        ols.fit("y ~ x + x^2", sample_data)


def test_response_is_parsed_as_arithmetic(sample_data):
    assert ols.fit("y - z ~ x", sample_data).params["x"] == approx_six_digits(1.04895)


def test_interaction_keeps_slopes_not_spanned_by_earlier_terms(sample_data):
    model = ols.fit("y ~ x:z + x:h", sample_data)
    assert model.rank == 4
    assert model.rsquared == approx_six_digits(0.991603)


def test_fit_statistics_exclude_offset(sample_data):
    model = ols.fit("y ~ x + offset(z)", sample_data)
    assert round(model.rsquared, 3) == 0.536
    assert model.fvalue == approx_six_digits(11.5517)


@pytest.mark.parametrize(
    ("formula", "named"),
    [("y ~ x - offset(z)", "offset"), ("y ~ x + y", "response"), ("y ~ x - zz", "zz")],
)
def test_terms_that_r_ignores_raise(sample_data, formula, named):
    with pytest.raises(ols.FormulaError, match=named):
        ols.fit(formula, sample_data)


def test_removed_column_does_not_drop_rows(sample_data):
    data = sample_data[["y", "x"]].assign(z=sample_data.z.where(sample_data.x > 3))
    model = ols.fit("y ~ . - z", data)
    assert model.nobs == 12
    assert model.predict(data[["x"]]).tolist() == approx_six_digits(model.fittedvalues.tolist())


def test_caller_variables_are_not_resolved(sample_data):
    dose = sample_data.z
    with pytest.raises(ols.FormulaError, match="Dose"):
        ols.fit("y ~ dose", sample_data.assign(Dose=dose))


@pytest.mark.parametrize(
    ("column", "name_in_formula"),
    [
        *[(name, name) for name in ["C", "I", "T", "class", "a.b", "größe", "pi", "log"]],
        ("my var", "`my var`"),
        ("my var", 'Q("my var")'),
        (0, "`0`"),
    ],
)
def test_formula_accepts_any_column_name(sample_data, column, name_in_formula):
    data = sample_data.rename(columns={"x": column})
    assert ols.fit(f"y ~ {name_in_formula}", data).params.iloc[1] == approx_six_digits(1.16783)
    assert ols.fit(f"y ~ I({name_in_formula}^2)", data).params.iloc[1] == approx_six_digits(
        0.0851421
    )
    assert ols.fit("y ~ .", data[["y", column]]).params.iloc[1] == approx_six_digits(1.16783)


def make_many_levels_case():
    size = 100_000
    return "y ~ id", {"y": np.arange(size) % 7, "id": [f"user{i}" for i in range(size)]}


def make_large_expansion_case():
    names = [f"x{i}" for i in range(1, 41)]
    return f"y ~ ({' + '.join(names)})^40", dict.fromkeys(["y", *names], np.arange(5.0))


def make_deep_nesting_case():
    return f"y ~ {'(' * 1000}x{')' * 1000}", dict.fromkeys("xy", np.arange(5.0))


@pytest.mark.parametrize(
    "make_case", [make_many_levels_case, make_large_expansion_case, make_deep_nesting_case]
)
def test_oversized_model_is_rejected_within_time_and_memory_limits(make_case):
    formula, data = make_case()
    start = time.process_time()
    tracemalloc.start()
    try:
        with pytest.raises(ols.OlsFormulaError, match=r"20,000|100 levels|identifies rows"):
            ols.fit(formula, data)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert time.process_time() - start < MAX_SECONDS
    assert peak < MAX_PEAK_BYTES


def test_formula_accepts_5000_terms():
    names = [f"x{i}" for i in range(5000)]
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(3, 5001)), columns=["y", *names])
    with pytest.warns(ols.OlsFormulaWarning):
        model = ols.fit(f"y ~ {' + '.join(names)}", data)
    assert list(model.params.index) == ["Intercept", *names]


def test_expression_accepts_5000_operands(sample_data):
    model = ols.fit(f"y ~ I({' + '.join(['x'] * 5000)})", sample_data)
    assert model.params.iloc[1] == approx_six_digits(1.16783 / 5000)


def test_formula_cannot_execute_python(sample_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ols.FormulaError, match=r"(?i)unknown function.*open"):
        ols.fit('y ~ I(open("f", "w"))', sample_data)
    assert not list(tmp_path.iterdir())
