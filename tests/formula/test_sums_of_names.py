"""The fast paths for a sum of names agree with the general parser and term expander."""

import itertools
import re

from olsformula.exceptions import FormulaError
from olsformula.formula import parser, terms

OPERANDS = ["x", "a.b", "_1", "y", "TRUE", "None", "or", ".", "1", "é", "`x`", "log(x)"]


def describe_formula(text):
    """Return every field of the expanded `text`, with spans, or else its error message."""
    parser._parse_formula.cache_clear()
    try:
        return repr(parser.parse_sides(text)), repr(
            vars(terms.expand_formula.__wrapped__(text, ("z",)))
        )
    except FormulaError as error:
        return str(error)


def test_fast_paths_match_the_general_path(monkeypatch):
    formulas = [
        f"{response}~{separator.join(operands)}{suffix}"
        for count in (1, 2)
        for operands in itertools.product(OPERANDS, repeat=count)
        for response in ("y", " log(y) ", "TRUE", "`y`", "")
        for separator, suffix in [("+", ""), (" +\n", " + w\t"), ("-", ""), ("+", "| v ~ w")]
    ]
    actual = list(map(describe_formula, formulas))
    monkeypatch.setattr(parser, "_SUM_OF_NAMES_PATTERN", re.compile("(?!)"))
    monkeypatch.setattr(terms, "_is_sum_of_new_names", lambda *nodes: False)
    assert actual == list(map(describe_formula, formulas))
