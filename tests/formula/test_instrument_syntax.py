"""The part ``| x ~ z`` of a formula: its expansion, its errors and its updates."""

import re

import pytest

import olsformula as ols
from olsformula.formula.terms import expand_formula
from olsformula.formula.update import build_first_stage_formula, update_formula

DATA = {name: [1.0, 2.0, 4.0, 3.0] for name in "ywxz"}


def test_instrument_part_adds_only_endogenous_terms_to_the_model():
    formula = expand_formula("y ~ w | id + t | x + x:w ~ z * w - w")
    assert formula.term_labels == ("w", "x", "w:x")
    assert formula.absorbed_labels == ("id", "t")
    assert formula.instrument_part.endogenous_labels == ["x", "w:x"]
    assert formula.instrument_part.instrument_labels == ["z", "z:w"]
    assert [node.label for node in formula.instrument_variables] == ["z"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("y ~ 1 | x ~ z", "x ~ z"),
        ("y ~ 0 + w | x ~ z", "x ~ 0 + w + z"),
        ("y ~ w:v + v | id | x ~ z", "x ~ w:v + v + z | id"),
        ("y ~ offset(o) + w | x ~ z", "x ~ w + z"),
    ],
)
def test_first_stage_formula_has_controls_and_instruments(text, expected):
    assert build_first_stage_formula(expand_formula(text), "x").text == expected


@pytest.mark.parametrize(
    "text",
    [
        "y ~ x + w | z + w",
        "y ~ x + w | . - x + z",
        "y ~ w | x | z",
        "y ~ 1 + w + [x ~ z]",
        "y ~ w | 0 | (x ~ z)",
        "y ~ w | x ~ z | id",
        "y ~ x ~ z",
        "y ~ w | x ~ 1",
        "y ~ w | x ~ z - 1",
        "y ~ w | x ~ .",
        "y ~ w | x + offset(w) ~ z",
    ],
)
def test_foreign_instrument_syntax_error_shows_the_supported_syntax(text):
    with pytest.raises(ols.FormulaError, match=re.escape("'y ~ w | x ~ z'")):
        ols.fit(text, DATA)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y ~ w + x | x ~ z", "x is both endogenous and a control"),
        ("y ~ w | x ~ x + z", "x is both endogenous and an instrument"),
        ("y ~ w | x ~ z + w", "w is both a control and an instrument"),
        ("y ~ w + x:w | x ~ z", "contains the endogenous x"),
        ("y ~ I(x^2) | x ~ z", "computed from the endogenous x"),
        ("y ~ I(w * x) | x ~ z", "computed from the endogenous x"),
        ("y ~ w:factor(x > 0) | log(x) ~ z", "computed from the endogenous x"),
        ("y ~ w | x ~ y", "The response y cannot be part"),
        ("y ~ w | y ~ z", "The response y is also a predictor"),
    ],
)
def test_term_with_two_roles_raises(text, message):
    with pytest.raises(ols.FormulaError, match=message):
        expand_formula(text)


@pytest.mark.parametrize(
    ("old", "change", "expected"),
    [
        ("y ~ w | x ~ z", ". ~ . + v", "y ~ w + v | x ~ z"),
        ("y ~ w | x ~ z", ". ~ . - w", "y ~ 1 | x ~ z"),
        ("y ~ w | x ~ z", "log(.) ~ . | id", "log(y) ~ w | id | x ~ z"),
        ("y ~ w | id | x ~ z", ". ~ . | . ~ . + v", "y ~ w | id | x ~ z + v"),
        ("y ~ w | id | x ~ z", ". ~ . | 0 | . * w - w ~ . + z:w", "y ~ w | x + w:x ~ z + z:w"),
        ("y ~ w | x ~ z", "y ~ w + x", "y ~ w + x"),
        ("y ~ w + x", ". ~ . - x | x ~ z", "y ~ w | x ~ z"),
    ],
)
def test_update_changes_each_part(old, change, expected):
    assert update_formula(expand_formula(old), change).text == expected


@pytest.mark.parametrize("name", ["x", "z"])
def test_update_advice_for_removing_a_term_works(name):
    formula = expand_formula("y ~ w | x + a ~ z + b + c")
    with pytest.raises(ols.FormulaError, match="To remove it") as error:
        update_formula(formula, f". ~ . - {name}")
    assert name not in update_formula(formula, str(error.value).split("'")[1]).text


@pytest.mark.parametrize(
    "text",
    [
        "y ~ lag(x) | x ~ z",
        "y ~ x | lag(x) ~ z",
        "y ~ I(total - x) | x ~ z",
        "y ~ log(w / cpi) + cpi | log(x / cpi) ~ z",
        "y ~ I(w^2) | x + x:w ~ z + z:w",
    ],
)
def test_control_that_shares_a_column_with_an_endogenous_term_can_be_exogenous(text):
    assert expand_formula(text).instrument_part.instrument_labels[0] == "z"
