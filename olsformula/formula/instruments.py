"""The last part of ``y ~ w | x ~ z``: the endogenous terms and their instruments."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from olsformula.exceptions import FormulaError
from olsformula.formula.syntax import Call, Chain, Name, Node

# The variables of one term, in the order of its label.
type NodeTerm = tuple[Node, ...]
INSTRUMENT_SYNTAX = (
    "For controls w, an endogenous regressor x and its instrument z, write 'y ~ w | x ~ z'. With "
    "absorbed factors, write 'y ~ w | id | x ~ z', and with no controls, 'y ~ 1 | x ~ z'."
)
# Functions whose value in a row moves with their argument in that row, unlike a lag or group mean.
_ROW_FUNCTIONS = frozenset(
    [
        "I",
        "C",
        "abs",
        "asinh",
        "bs",
        "cut",
        "exp",
        "factor",
        "as.factor",
        "ifelse",
        "log",
        "log10",
        "log1p",
        "log2",
        "ns",
        "pmax",
        "pmin",
        "poly",
        "scale",
        "sqrt",
    ]
)


class InstrumentSides(NamedTuple):
    """The unexpanded sides of ``x ~ z``."""

    endogenous: Node
    instruments: Node


class InstrumentPart(NamedTuple):
    """The expanded terms of ``x ~ z``. The endogenous terms are also terms of the formula."""

    endogenous_terms: tuple[NodeTerm, ...]
    instrument_terms: tuple[NodeTerm, ...]
    # Verbatim but for offsets, so that the first stage labels the controls as the model does.
    control_text: str

    @property
    def endogenous_labels(self) -> list[str]:
        return list(map(format_term_label, self.endogenous_terms))

    @property
    def instrument_labels(self) -> list[str]:
        return list(map(format_term_label, self.instrument_terms))


def format_term_label(term: NodeTerm) -> str:
    """Join the labels of the variables in ``term`` with ``:``."""
    return ":".join(node.label for node in term)


def split_instrument_sides(text: str, rhs: Node, instruments: Node) -> tuple[Node, InstrumentSides]:
    """Split the endogenous terms off ``rhs``, which is between the two ``~`` of ``text``."""
    if not (isinstance(rhs, Chain) and rhs.rest[-1][0] == "|"):
        reason = f"A formula has one '~', unless it has instruments. {INSTRUMENT_SYNTAX}"
        raise FormulaError(reason, text, (rhs.span[1], instruments.span[0]))
    if isinstance(instruments, Chain) and instruments.rest[0][0] == "|":
        reason = f"The instruments come last. {INSTRUMENT_SYNTAX}"
        raise FormulaError(reason, text, instruments.rest[0][1].span)
    *rest, (_, endogenous) = rhs.rest
    remainder = Chain((rhs.span[0], rest[-1][1].span[1]), rhs.first, tuple(rest)) if rest else None
    return remainder or rhs.first, InstrumentSides(endogenous, instruments)


def check_term_roles(
    text: str, response: Node | None, controls: Sequence[NodeTerm], part: InstrumentPart
) -> None:
    """Raise `FormulaError` if a term of ``text`` is treated as both exogenous and endogenous."""
    for role, terms in (("a control", controls), ("an instrument", part.instrument_terms)):
        for term in terms:
            if reason := _explain_role_conflict(term, role, part.endogenous_terms):
                raise FormulaError(reason, text, term[0].span)
    _check_transformed_controls(text, controls, part.endogenous_terms)
    control_sets = set(map(frozenset, controls))
    for term in part.instrument_terms:
        label = format_term_label(term)
        if response in term:
            reason = f"The response {response} cannot be part of the instrument {label}. Remove it."
            raise FormulaError(reason, text, term[0].span)
        if frozenset(term) in control_sets:
            reason = (
                f"{label} is both a control and an instrument. Every control is already in the "
                "first stage, so list only the excluded instruments after the second '~'."
            )
            raise FormulaError(reason, text, term[0].span)


def _explain_role_conflict(term: NodeTerm, role: str, endogenous: Iterable[NodeTerm]) -> str:
    """Explain why ``term`` cannot be exogenous, or return an empty string if it can."""
    label = format_term_label(term)
    for other in endogenous:
        if set(other) == set(term):
            return f"{label} is both endogenous and {role}. Remove it from one of the two parts."
        if set(other) < set(term):
            return (
                f"{label} is {role}, but it contains the endogenous {format_term_label(other)}. An "
                "interaction with an endogenous regressor needs its own instrument, as in "
                "'y ~ w | x + x:w ~ z + z:w'."
            )
    return ""


def _check_transformed_controls(
    text: str, controls: Sequence[NodeTerm], endogenous: Sequence[NodeTerm]
) -> None:
    """Raise `FormulaError` if a control transforms or multiplies an endogenous column."""
    columns = {_find_sole_column(term[0]) for term in endogenous if len(term) == 1} - {None}
    for term in controls:
        for node in filter(_is_row_function, term):
            products = (n for n in node.walk() if isinstance(n, Chain) and n.rest[0][0] == "*")
            for operand in (node, *(child for product in products for child in product.children)):
                if (column := _find_sole_column(operand)) in columns:
                    reason = (
                        f"{format_term_label(term)} is a control, but it is computed from the "
                        f"endogenous {column}. Make it endogenous too, with its own instrument, "
                        "as in 'y ~ w | x + I(x^2) ~ z + I(z^2)'."
                    )
                    raise FormulaError(reason, text, node.span)


def _is_row_function(node: Node) -> bool:
    """Return whether ``node`` calls only functions in `_ROW_FUNCTIONS`."""
    return all(n.unqualified_name in _ROW_FUNCTIONS for n in node.walk() if isinstance(n, Call))


def _find_sole_column(node: Node) -> str | None:
    """Return the name of the one column of which ``node`` is a row function, if there is one."""
    names = {n.name for n in node.walk() if isinstance(n, Name)}
    return names.pop() if len(names) == 1 and _is_row_function(node) else None
