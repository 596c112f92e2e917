"""The ``Error()`` term of a formula, which lists the strata of an analysis of variance."""

from collections.abc import Sequence

from olsformula.exceptions import FormulaError
from olsformula.formula.parser import parse_sides
from olsformula.formula.syntax import Call, Name, is_dot
from olsformula.formula.terms import Formula, expand_formula


def split_error_term(text: str, columns: Sequence[str]) -> tuple[str, Formula]:
    """Split the formula ``text`` into its text without ``Error()``, and the formula of the strata.

    Without ``Error()``, the second has no terms. ``columns`` are the names in the data.
    """
    response = parse_sides(text)[0]
    used = {node.name for node in response.walk() if isinstance(node, Name)} if response else ()
    formula = expand_formula(text, tuple(name for name in columns if name not in used))
    if formula.absorbed_factors or formula.instrument_part:
        raise FormulaError(
            f"`fit_aov` takes no '|' in its formula; got {text!r}. Put blocks inside Error()."
        )
    calls = [
        node for node in formula.variables if isinstance(node, Call) and node.function == "Error"
    ]
    if not calls:
        return text, expand_formula("~ 1")
    call, index = calls[-1], formula.variables.index(calls[-1])
    is_main_effect = [term for term in formula.terms if index in term] == [(index,)]
    if len(calls) > 1 or len(call.arguments) != 1 or not is_main_effect:
        raise FormulaError(
            "Add one Error() with one argument to the other terms, as in "
            "y ~ a * b + Error(block / a). For crossed strata, write Error(row + column).",
            text,
            call.span,
        )
    argument = call.arguments[0][1]
    strata = expand_formula(f"~ {argument}")
    has_named_factors = not (
        strata.offsets or strata.absorbed_factors or any(map(is_dot, argument.walk()))
    )
    if not has_named_factors:
        raise FormulaError(f"Error() takes named factors; got {argument}.", text, call.span)
    start, stop = call.span
    return f"{text[:start]}{formula.has_intercept:d}{text[stop:]}", strata
