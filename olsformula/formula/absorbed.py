"""The factors after ``|``, whose effects are absorbed: ``y ~ x | firm + state:year``."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from olsformula.exceptions import FormulaError, suggest_name
from olsformula.formula.instruments import INSTRUMENT_SYNTAX
from olsformula.formula.syntax import (
    Call,
    Chain,
    Constant,
    Group,
    Name,
    Node,
    Subscript,
    Unary,
    is_dot,
)

VARYING_SLOPES_SYNTAX = (
    "Varying slopes go after the '|': id[t] absorbs an intercept and a slope of t for each level "
    "of id, id[t, z] two slopes, and id[[t]] the slope alone."
)
_INTERACTION_OPERATORS = (":", "^")
_FACTOR_FUNCTIONS = ("factor", "as.factor", "ordered", "as.ordered", "C")


@dataclass(frozen=True)
class AbsorbedFactor:
    """A factor after ``|``, with an intercept, slopes or both for each of its levels."""

    variables: tuple[Node, ...]  # usually one; their value combinations are the levels
    slopes: tuple[Node, ...] = ()
    has_intercept: bool = True

    @property
    def name(self) -> str:
        """The labels of ``variables``, joined by ``:``."""
        return ":".join(node.label for node in self.variables)

    @property
    def label(self) -> str:
        """``name`` and the labels of ``slopes``, as in ``id[t]``."""
        return self.name + self._format_slopes(node.label for node in self.slopes)

    def __str__(self) -> str:
        return ":".join(map(str, self.variables)) + self._format_slopes(map(str, self.slopes))

    def _format_slopes(self, names: Iterable[str]) -> str:
        """Format the slope ``names`` as ``[x]``, or as ``[[x]]`` without an intercept."""
        text = f"[{', '.join(names)}]" if self.slopes else ""
        return text if self.has_intercept else f"[{text}]"

    def split_terms(self) -> dict[AbsorbedTerm, AbsorbedFactor]:
        """Split into one factor for the intercepts, if any, and one for each slope."""
        key = frozenset(self.variables)
        terms: dict[AbsorbedTerm, AbsorbedFactor] = {}
        if self.has_intercept:
            terms[key, None] = AbsorbedFactor(self.variables)
        for slope in self.slopes:
            terms[key, slope] = AbsorbedFactor(self.variables, (slope,), False)
        return terms


# The variables of a factor, and one of its slopes, or None for its intercepts.
type AbsorbedTerm = tuple[frozenset[Node], Node | None]


def split_at_bar(text: str, rhs: Node) -> tuple[Node, Node | None]:
    """Split ``rhs`` into the predictors and the part after ``|`` (None if absent)."""
    if not (isinstance(rhs, Chain) and rhs.rest[0][0] == "|"):
        return rhs, None
    if len(rhs.rest) > 1:
        raise FormulaError(
            "A formula has one '|' before any instruments. Join absorbed factors with '+', and "
            f"name clusters with cluster=. {INSTRUMENT_SYNTAX}",
            text,
            rhs.rest[1][1].span,
        )
    return rhs.first, rhs.rest[0][1]


def make_nested_bar_error(text: str, node: Node) -> FormulaError:
    """Build the error for a ``|`` nested in a term, as in lme4's ``(1 | g)``."""
    return FormulaError(
        "Random effects are not supported. To absorb a fixed effect for each level of g, end the "
        "formula with '| g'. For a logical or, write I(a | b).",
        text,
        node.span,
    )


def parse_absorbed_factors(
    text: str, node: Node, dot_factors: Sequence[AbsorbedFactor] | None = None
) -> tuple[AbsorbedFactor, ...]:
    """Parse the sum ``node`` after ``|`` into distinct absorbed factors.

    In a formula update, ``.`` expands to ``dot_factors``, the previously absorbed factors. The
    terms of one factor are merged, and the factors without intercepts come last.
    """
    terms: dict[AbsorbedTerm, AbsorbedFactor] = {}
    for sign, summand in _iter_summands(node):
        if isinstance(summand, Constant) and summand.value == 0:
            continue
        expansion = dot_factors if is_dot(summand) else None
        for factor in [_parse_absorbed_factor(text, summand)] if expansion is None else expansion:
            for key, term in factor.split_terms().items():
                if sign == "+":
                    terms.setdefault(key, term)
                elif terms.pop(key, None) is None:
                    hint = suggest_name(term.label, (other.label for other in terms.values()))
                    reason = f"{term} is not absorbed, so it cannot be removed.{hint}"
                    raise FormulaError(reason, text, summand.span)
    factors: dict[frozenset[Node], AbsorbedFactor] = {}
    for (variables, _), term in terms.items():
        merged = factors.get(variables, replace(term, slopes=()))
        factors[variables] = AbsorbedFactor(
            merged.variables,
            merged.slopes + term.slopes,
            merged.has_intercept or term.has_intercept,
        )
    return tuple(sorted(factors.values(), key=lambda factor: not factor.has_intercept))


def group_by_factor[T](factors: Sequence[AbsorbedFactor], blocks: Sequence[T]) -> list[list[T]]:
    """Group the per-block items ``blocks`` by their absorbed factor, intercepts first."""
    slopes = iter(blocks[sum(factor.has_intercept for factor in factors) :])
    return [
        [*blocks[k : k + factor.has_intercept], *islice(slopes, len(factor.slopes))]
        for k, factor in enumerate(factors)
    ]


def is_factor_call(node: Node) -> bool:
    """Return whether `node` declares its values to be labels, as ``factor(x)`` does."""
    return isinstance(node, Call) and node.function in _FACTOR_FUNCTIONS


def format_absorbed(factors: Iterable[AbsorbedFactor]) -> str:
    """Format ``factors`` as a formula suffix, such as `` | firm + year``."""
    parts = list(map(str, factors))
    return f" | {' + '.join(parts)}" if parts else ""


def _iter_summands(node: Node) -> Iterator[tuple[str, Node]]:
    """Yield ``(sign, operand)`` for each summand of ``node``, flattening nested sums."""
    if isinstance(node, Group):
        yield from _iter_summands(node.inner)
    elif isinstance(node, Chain) and node.rest[0][0] in "+-":
        for sign, operand in [("+", node.first), *node.rest]:
            yield from _iter_summands(operand) if sign == "+" else [(sign, operand)]
    else:
        yield "+", node


def _parse_absorbed_factor(text: str, node: Node) -> AbsorbedFactor:
    """Parse one summand, such as ``state:year`` or ``id[t]``."""
    match node:
        case Group():
            return _parse_absorbed_factor(text, node.inner)
        case Chain() if node.rest[0][0] in _INTERACTION_OPERATORS:
            *leading, last = (_parse_absorbed_factor(text, child) for child in node.children)
            if not any(part.slopes for part in leading):
                variables = (variable for part in (*leading, last) for variable in part.variables)
                return replace(last, variables=tuple(dict.fromkeys(variables)))
            reason = "The slopes of an interaction follow its last variable, as in a:b[t]."
        case Subscript():
            factor = _parse_absorbed_factor(text, node.factor)
            if not factor.slopes and all(map(_is_variable, node.slopes)):
                return AbsorbedFactor(factor.variables, node.slopes, node.has_intercept)
            reason = f"{VARYING_SLOPES_SYNTAX} Put arithmetic inside I(), as in id[t, I(t^2)]."
        case Chain(rest=[("|" | "||", _), *_]):
            raise make_nested_bar_error(text, node)
        case Call(function="offset"):
            reason = "An offset goes before the '|'."
        case Name() if is_dot(node):
            reason = (
                f"Name the factors to absorb: '.' stands for predictors only. {INSTRUMENT_SYNTAX}"
            )
        case Chain() | Unary() | Constant():
            reason = (
                "After '|' come the factors to absorb, joined by '+'. Write a:b for an effect for "
                "each combination of a and b, and put arithmetic inside I()."
            )
        case _ if not _is_variable(node):
            reason = VARYING_SLOPES_SYNTAX
        case _:
            return AbsorbedFactor((node,))
    raise FormulaError(reason, text, node.span)


def _is_variable(node: Node) -> bool:
    """Return whether ``node`` is a name or a function call, with no subscript inside."""
    if isinstance(node, Call):
        return node.function != "[" and not any(isinstance(n, Subscript) for n in node.walk())
    return isinstance(node, Name) and not is_dot(node)
