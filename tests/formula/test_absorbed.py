"""Parsing of the absorbed factors after '|' in a formula."""

import pytest

from olsformula.exceptions import FormulaError
from olsformula.formula.terms import expand_formula
from olsformula.formula.update import format_formula, update_formula


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("y ~ x | firm + year", ("firm", "year")),
        ("y ~ x | a:b + c^d^e", ("a:b", "c:d:e")),
        ("y ~ x | a:b + b^a + (c + c)", ("a:b", "c")),
        ("y ~ 1 | `my id` + cut(age, 3)", ("my id", "cut(age, 3)")),
        ("y ~ 0 + x | firm", ("firm",)),
    ],
)
def test_absorbed_factors_replace_intercept(text, labels):
    formula = expand_formula(text)
    assert formula.absorbed_labels == labels
    assert formula.has_constant
    assert not formula.has_intercept
    assert expand_formula(format_formula(formula)).absorbed_factors == formula.absorbed_factors


def test_zero_after_bar_disables_absorption():
    formula = expand_formula("y ~ x | 0")
    assert formula.has_intercept
    assert not formula.absorbed_factors


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (". ~ . + z", "y ~ x + z + offset(o) | a + b:c"),
        (". ~ . - x", "y ~ 1 + offset(o) | a + b:c"),
        ("log(.) ~ z", "log(y) ~ z | a + b:c"),
        (". ~ . | . + d", "y ~ x + offset(o) | a + b:c + d"),
        (". ~ . | . - c^b", "y ~ x + offset(o) | a"),
        (". ~ . | d", "y ~ x + offset(o) | d"),
        (". ~ . | 0", "y ~ x + offset(o)"),
        ("y ~ z", "y ~ z"),
    ],
)
def test_update_keeps_absorbed_factors_by_default(change, expected):
    assert update_formula(expand_formula("y ~ x + offset(o) | a + b:c"), change).text == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [(". ~ . - firm", r"\| \. - firm"), (". ~ . | . - firms", "Did you mean 'firm'")],
)
def test_invalid_factor_removal_suggests_correct_syntax(change, message):
    with pytest.raises(FormulaError, match=message):
        update_formula(expand_formula("y ~ x | firm"), change)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y ~ x | id[]", "Varying slopes go"),
        ("y ~ x | id[t][z]", "Varying slopes go"),
        ("y ~ x | id[[t], z]", "Varying slopes go"),
        ("y ~ x | id[by = t]", "Varying slopes go"),
        ("y ~ x | log(id[t])", "Varying slopes go"),
        ("y ~ x | id[t + z]", r"id\[t, z\]"),
        ("y ~ x | id[t^2]", r"I\(t\^2\)"),
        ("y ~ x | a[t]:b", r"a:b\[t\]"),
        ("y ~ id[t] | year", "Unexpected '\\['"),
        ("y ~ x | year | d ~ id[t]", "Varying slopes go"),
        ("y ~ x + (1 | g)", "Random effects"),
        ("y ~ x + (1 || g)", "Random effects"),
        ("y ~ (x | g)", "Random effects"),
        ("y ~ x | a + (1 | g)", "Random effects"),
        ("y ~ x | a | (w ~ z) | g", "instrument"),
        ("y ~ x | a | 0 | g", "cluster="),
        ("y ~ x | a * b", "a:b"),
        ("y ~ x | a^2", "a:b"),
        ("y ~ x | .", "Name the factors"),
        ("y ~ x | a + offset(z)", "before the"),
    ],
)
def test_unsupported_absorbed_syntax_raises(text, message):
    with pytest.raises(FormulaError, match=message):
        expand_formula(text)
