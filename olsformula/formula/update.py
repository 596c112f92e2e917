"""Formula formatting, and updates in R's ``. ~ . - x`` notation."""

from collections.abc import Iterable
from functools import lru_cache

from olsformula.exceptions import FormulaError, suggest_name
from olsformula.formula.absorbed import (
    AbsorbedFactor,
    format_absorbed,
    parse_absorbed_factors,
    split_at_bar,
)
from olsformula.formula.instruments import NodeTerm
from olsformula.formula.parser import parse_instrument_sides, parse_sides
from olsformula.formula.syntax import Chain, Group, Node, Unary, is_dot
from olsformula.formula.terms import Formula, Term, expand_formula
from olsformula.validation import make_argument_error

_TextEdit = tuple[tuple[int, int], str]  # (span, replacement text)


def format_term(formula: Formula, term: Term) -> str:
    """Format ``term`` as parsable formula text."""
    return ":".join(_format_operand(formula.variables[v]) for v in term)


def format_formula(formula: Formula, terms: Iterable[Term] | None = None) -> str:
    """Format ``formula`` with an expanded sum of the exogenous ``terms`` (by default, all)."""
    text = _format_exogenous_part(formula, _find_control_terms(formula) if terms is None else terms)
    if part := formula.instrument_part:
        text += f" | {_format_node_terms(part.endogenous_terms)}"
        text += f" ~ {_format_node_terms(part.instrument_terms)}"
    return text


@lru_cache(maxsize=256)
def build_first_stage_formula(formula: Formula, response: str = "") -> Formula:
    """Build the formula of ``response`` on the controls and instruments of ``formula``."""
    part = formula.instrument_part
    assert part is not None
    terms = f"{part.control_text} + {_format_node_terms(part.instrument_terms)}"
    text = f"{response} ~ {terms.removeprefix('1 + ')}{format_absorbed(formula.absorbed_factors)}"
    return expand_formula(text, formula.dot_columns)


def _find_control_terms(formula: Formula) -> list[Term]:
    """Find the terms of ``formula`` that are not endogenous."""
    endogenous = formula.instrument_part.endogenous_terms if formula.instrument_part else ()
    return [t for t in formula.terms if tuple(formula.variables[v] for v in t) not in endogenous]


def _format_node_terms(terms: Iterable[NodeTerm]) -> str:
    """Format ``terms``, each a sequence of nodes, as ``a + b:c``."""
    return " + ".join(":".join(map(_format_operand, term)) for term in terms)


def _format_exogenous_part(formula: Formula, terms: Iterable[Term]) -> str:
    """Format the response, ``terms``, offsets and absorbed factors of ``formula``."""
    rhs = _format_term_sum(formula, terms)
    text = " + ".join([f"{formula.response} ~ {rhs}", *map(str, formula.offsets)])
    return text + format_absorbed(formula.absorbed_factors)


def update_formula(old: Formula, update_text: str) -> Formula:
    """Expand ``update_text``, substituting the matching side of ``old`` for each ``.``."""
    if not isinstance(update_text, str):
        constraint = "a string such as '. ~ . + x'"
        raise make_argument_error("formula", constraint, update_text, error_type=FormulaError)
    suffix = _update_instrument_part(old, update_text)
    if old.instrument_part:
        _check_removed_controls(old, update_text)
        old = expand_formula(_format_exogenous_part(old, _find_control_terms(old)))
    text = _update_exogenous_part(old, update_text) + suffix
    return expand_formula(format_formula(expand_formula(text)))


def _update_instrument_part(old: Formula, update_text: str) -> str:
    """Return the final ``| x ~ z`` after the update, where each ``.`` is that side of ``old``."""
    sides, part = parse_instrument_sides(update_text), old.instrument_part
    old_texts = [f"({_format_node_terms(terms)})" for terms in part[:2]] if part else [".", "."]
    if sides:
        pairs = zip(sides, old_texts, strict=True)
        return " | " + " ~ ".join(_apply_edits(update_text, side, [], text) for side, text in pairs)
    return f" | {' ~ '.join(old_texts)}" if part and not _is_replacement(update_text) else ""


def _check_removed_controls(old: Formula, update_text: str) -> None:
    """Raise if ``update_text`` subtracts an endogenous term or instrument from the controls."""
    assert old.instrument_part is not None
    controls = split_at_bar(update_text, parse_sides(update_text)[1])[0]
    for operator, node in controls.rest if isinstance(controls, Chain) else ():
        if operator == "-" and (node,) in old.instrument_part.endogenous_terms:
            reason = f"{node} is endogenous. To remove it, write '. ~ . | . - {node} ~ .'."
            raise FormulaError(reason)
        if operator == "-" and (node,) in old.instrument_part.instrument_terms:
            reason = f"{node} is an instrument. To remove it, write '. ~ . | . ~ . - {node}'."
            raise FormulaError(reason)


def _update_exogenous_part(old: Formula, update_text: str) -> str:
    """Return the updated text of ``old``, which has no instruments, and add none."""
    lhs, rhs = parse_sides(update_text)
    rhs, absorbed = _update_absorbed_factors(old, update_text, rhs)
    assert old.response is not None
    response = str(old.response)
    if lhs is not None and not is_dot(lhs):
        response = _apply_edits(update_text, lhs, [], _format_operand(old.response))
    # Offsets stay outside the parentheses, as they cannot be crossed.
    offset_edits = _find_offset_edits(rhs, old)
    offsets = [str(node) for node in old.offsets if node not in offset_edits and _find_dots(rhs)]
    edits = [*offset_edits.values(), *(_find_dot_power_edits(rhs) if len(old.terms) < 2 else [])]
    terms = _apply_edits(update_text, rhs, edits, f"({_format_term_sum(old, old.terms)})")
    text = " + ".join([f"{response} ~ {terms}", *offsets])
    new = expand_formula(text + format_absorbed(absorbed))
    for node in new.removed_variables:
        if node not in old.variables and sum(child == node for child in rhs.walk()) == 1:
            hint = suggest_name(node.label, old.term_labels)
            if any(f.variables == (node,) and f.has_intercept for f in old.absorbed_factors):
                raise FormulaError(f"{node} is absorbed. To remove it, write '. ~ . | . - {node}'.")
            raise FormulaError(f"{node} is not in the model, so it cannot be removed.{hint}")
    return new.text


def _update_absorbed_factors(
    old: Formula, update_text: str, rhs: Node
) -> tuple[Node, tuple[AbsorbedFactor, ...]]:
    """Return the predictors in ``rhs`` and the absorbed factors after the update.

    Without ``|``, the factors of ``old`` are preserved, unless ``update_text`` is a two-sided
    formula with no ``.``.
    """
    predictors, after_bar = split_at_bar(update_text, rhs)
    if after_bar is not None:
        return predictors, parse_absorbed_factors(update_text, after_bar, old.absorbed_factors)
    return predictors, () if _is_replacement(update_text) else old.absorbed_factors


def _is_replacement(update_text: str) -> bool:
    """Return whether ``update_text`` has two sides, and no ``.`` before any instruments."""
    lhs, rhs = parse_sides(update_text)
    return lhs is not None and not (_find_dots(lhs) or _find_dots(rhs))


def _format_term_sum(formula: Formula, terms: Iterable[Term]) -> str:
    """Format ``terms`` as a sum, starting with ``0`` if ``formula`` has no constant."""
    parts = ["0"] * (not formula.has_constant) + [format_term(formula, term) for term in terms]
    return " + ".join(parts) or "1"


def _format_operand(node: Node) -> str:
    """Format ``node``, in parentheses if it is an operator expression."""
    return f"({node})" if isinstance(node, Chain | Unary) else str(node)


def _find_dots(side: Node) -> list[Node]:
    """Return the ``.`` nodes in ``side``."""
    return [node for node in side.walk() if is_dot(node)]


def _find_offset_edits(rhs: Node, old: Formula) -> dict[Node, _TextEdit]:
    """Map each offset of ``old`` that ``rhs`` subtracts to the edit that deletes it."""
    if not isinstance(rhs, Chain):
        return {}
    return {
        node: ((previous.span[1], node.span[1]), "")
        for previous, (operator, node) in zip(rhs.children, rhs.rest, strict=False)
        if operator == "-" and node in old.offsets
    }


def _find_dot_power_edits(rhs: Node) -> list[_TextEdit]:
    """Return edits that reduce ``.^2`` to ``.``.

    Term expansion rejects the power of a single term, as a probable omission of ``I()``.
    """
    return [
        ((node.first.span[1], node.span[1]), "")
        for node in rhs.walk()
        if isinstance(node, Chain) and node.rest[0][0] in ("^", "**") and _is_bare_dot(node.first)
    ]


def _is_bare_dot(node: Node) -> bool:
    """Return whether ``node`` is ``.``, ignoring parentheses."""
    return _is_bare_dot(node.inner) if isinstance(node, Group) else is_dot(node)


def _apply_edits(text: str, side: Node, edits: Iterable[_TextEdit], dot_text: str) -> str:
    """Return the text of ``side`` after ``edits``, with ``.`` replaced by ``dot_text``."""
    position, fragments = side.span[0], []
    dot_edits = [(node.span, dot_text) for node in _find_dots(side)]
    for (start, stop), replacement in sorted([*edits, *dot_edits]):
        fragments += [text[position:start], replacement]
        position = stop
    return "".join(fragments) + text[position : side.span[1]]
