"""R's term algebra, which expands a syntax tree into an ordered list of terms."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from olsformula.exceptions import FormulaError
from olsformula.formula.absorbed import (
    AbsorbedFactor,
    make_nested_bar_error,
    parse_absorbed_factors,
    split_at_bar,
)
from olsformula.formula.instruments import (
    INSTRUMENT_SYNTAX,
    InstrumentPart,
    InstrumentSides,
    NodeTerm,
    check_term_roles,
)
from olsformula.formula.parser import parse_instrument_sides, parse_sides
from olsformula.formula.syntax import (
    Call,
    Chain,
    Constant,
    Group,
    Name,
    Node,
    Unary,
    is_dot,
    quote_name,
)

MAX_COLUMNS = 20_000
_MAX_TERM_PAIRS = 100 * MAX_COLUMNS  # bounds the time to cross two term sets
_TERM_OPERATORS = {"+", "-", "*", "/", ":", "^", "**", "%in%"}
type Term = tuple[int, ...]  # ascending indices into Formula.variables
type _TermSet = dict[frozenset[int], None]  # an ordered set


@dataclass(frozen=True, eq=False)
class Formula:
    """A formula with expanded terms. ``expand_formula(text, dot_columns)`` rebuilds it."""

    text: str
    dot_columns: tuple[str, ...]  # the columns that '.' expands to
    response: Node | None
    has_intercept: bool
    variables: tuple[Node, ...]  # in order of first appearance
    terms: tuple[Term, ...]  # ordered by degree, then by first appearance
    offsets: tuple[Node, ...]
    removed_variables: tuple[Node, ...] = field(repr=False)  # in the text, but in no term
    absorbed_factors: tuple[AbsorbedFactor, ...] = ()  # after '|'; intercepts replace the model's
    instrument_part: InstrumentPart | None = None  # the final '| x ~ z'

    @property
    def has_constant(self) -> bool:
        """Whether the intercept or the absorbed effects span the constant column."""
        return self.has_intercept or any(f.has_intercept for f in self.absorbed_factors)

    @property
    def is_centered(self) -> bool:
        """Whether the columns can be centered: the intercept is a constant, unabsorbed column."""
        return self.has_intercept and not self.absorbed_factors

    @property
    def has_varying_slopes(self) -> bool:
        """Whether any absorbed factor has slopes, as in ``g[x]``."""
        return any(factor.slopes for factor in self.absorbed_factors)

    @cached_property
    def absorbed_labels(self) -> tuple[str, ...]:
        return tuple(factor.label for factor in self.absorbed_factors)

    @property
    def absorbed_variables(self) -> tuple[Node, ...]:
        """The variables after ``|``: those that define levels, and those with varying slopes."""
        if not self.absorbed_factors:
            return ()
        nodes = (node for f in self.absorbed_factors for node in (*f.variables, *f.slopes))
        return tuple(dict.fromkeys(nodes))

    @property
    def instrument_variables(self) -> tuple[Node, ...]:
        """The variables that occur only in instruments, which prediction does not need."""
        if not self.instrument_part:
            return ()
        nodes = (node for term in self.instrument_part.instrument_terms for node in term)
        return tuple(dict.fromkeys(node for node in nodes if node not in self.variable_indices))

    @property
    def fit_variables(self) -> tuple[Node, ...]:
        """The variables of the terms, followed by those of the instruments."""
        return self.variables + self.instrument_variables

    @cached_property
    def variable_indices(self) -> dict[Node, int]:
        """The index in ``variables`` of each variable's node."""
        return {node: v for v, node in enumerate(self.variables)}

    @cached_property
    def term_labels(self) -> tuple[str, ...]:
        """The label of each term: its variables' labels joined by colons."""
        labels = [node.label for node in self.variables]
        return tuple([":".join(map(labels.__getitem__, term)) for term in self.terms])

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        key = self.text, self.dot_columns
        return isinstance(other, Formula) and key == (other.text, other.dot_columns)


@lru_cache(maxsize=256)
def has_dot(text: str) -> bool:
    """Return whether the right-hand side of the formula ``text`` contains ``.``."""
    return "." in text and any(map(is_dot, parse_sides(text)[1].walk()))


def parse_absorbed_variables(text: str) -> list[Node]:
    """Return the variables after ``|``, which the expansion of ``.`` excludes."""
    after_bar = split_at_bar(text, parse_sides(text)[1])[1]
    factors = () if after_bar is None else parse_absorbed_factors(text, after_bar)
    return [node for factor in factors for node in (*factor.variables, *factor.slopes)]


@lru_cache(maxsize=256)
def expand_formula(text: str, dot_columns: tuple[str, ...] = ()) -> Formula:
    """Parse ``text`` and expand its terms, substituting ``dot_columns`` for ``.``."""
    response, rhs = parse_sides(text)
    if _is_sum_of_new_names(rhs, response) and not parse_instrument_sides(text):
        main_effects = tuple(zip(range(len(variables := rhs.children))))
        return Formula(text, dot_columns, response, True, variables, main_effects, (), ())
    rhs, after_bar = split_at_bar(text, rhs)
    absorbed = () if after_bar is None else parse_absorbed_factors(text, after_bar)
    expander = _TermExpander(text, dot_columns)
    term_set, instrument_part = expander.expand_node(rhs), None
    if instrument_sides := parse_instrument_sides(text):
        instrument_part = _expand_instrument_part(expander, rhs, term_set, instrument_sides)
    terms = sorted(term_set, key=len)
    all_variables = list(expander.variable_indices)
    indices = expander.variable_indices
    if response in indices and frozenset([indices[response]]) in terms:
        node = all_variables[indices[response]]
        raise expander.make_error(f"The response {node} is also a predictor. Remove it.", node)
    new_indices = {old: new for new, old in enumerate(sorted(frozenset().union(*terms)))}
    return Formula(
        text=text,
        dot_columns=dot_columns,
        response=response,
        has_intercept=expander.has_intercept
        and not any(factor.has_intercept for factor in absorbed),
        variables=tuple(map(all_variables.__getitem__, new_indices)),
        terms=tuple([tuple(sorted(map(new_indices.__getitem__, term))) for term in terms]),
        offsets=tuple(expander.offsets),
        removed_variables=tuple(
            node for old, node in enumerate(all_variables) if old not in new_indices
        ),
        absorbed_factors=absorbed,
        instrument_part=instrument_part,
    )


def _is_sum_of_new_names(rhs: Node, response: Node | None) -> bool:
    """Return whether ``rhs`` is ``a + b + ...``, with no ``.``, no repeat and no ``response``."""
    if not (isinstance(rhs, Chain) and isinstance(rhs.first, Name)):
        return False
    names = {node.name for operator, node in rhs.rest if operator == "+" and isinstance(node, Name)}
    names |= {rhs.first.name, ".", response.name if isinstance(response, Name) else ""}
    return len(names) == len(rhs.rest) + 3 <= MAX_COLUMNS


def _expand_instrument_part(
    expander: _TermExpander, controls: Node, terms: _TermSet, sides: InstrumentSides
) -> InstrumentPart:
    """Expand ``sides``, and add the endogenous terms to ``terms``, those of ``controls``."""
    text, control_terms = expander.text, expander.to_node_terms(terms)
    control_text = text[: controls.span[1]]
    offsets = [node for node in controls.walk() if node in expander.offsets]
    for start, stop in sorted((node.span for node in offsets), reverse=True):
        control_text = f"{control_text[:start]}{expander.has_intercept:d}{control_text[stop:]}"
    endogenous = expander.expand_named_terms(sides.endogenous, "endogenous regressors")
    instrument_expander = _TermExpander(text, ())
    instruments = instrument_expander.expand_named_terms(sides.instruments, "instruments")
    part = InstrumentPart(
        expander.to_node_terms(endogenous),
        instrument_expander.to_node_terms(instruments),
        control_text[controls.span[0] :],
    )
    check_term_roles(text, parse_sides(text)[0], control_terms, part)
    terms.update(endogenous)
    return part


def check_absorbed_overlap(formula: Formula) -> None:
    """Raise FormulaError if a term of `formula` is also absorbed, as in ivreg's syntax.

    The margin g of ``x * g | g`` is exempt, unless an absorbed interaction has g too.
    """
    absorbed = {frozenset(f.variables) for f in formula.absorbed_factors if f.has_intercept}
    if not absorbed:
        return
    terms = [frozenset(formula.variables[v] for v in term) for term in formula.terms]
    for term, indices, label in zip(terms, formula.terms, formula.term_labels, strict=True):
        if term in absorbed and (
            not any(term < other for other in terms) or any(term < other for other in absorbed)
        ):
            raise FormulaError(
                f"{label} is on both sides of '|'. What follows '|' is absorbed as fixed effects, "
                f"which leaves no coefficient for {label}: if you mean that, remove it from one "
                f"side. Instruments are not written as in R's ivreg. {INSTRUMENT_SYNTAX}",
                formula.text,
                formula.variables[indices[0]].span,
            )


class _TermExpander:
    """An expander of a right-hand side that records variables, offsets and the intercept."""

    def __init__(self, text: str, dot_columns: tuple[str, ...]) -> None:
        self.text = text
        self.dot_columns = dot_columns
        self.variable_indices: dict[Node, int] = {}
        self.offsets: dict[Node, None] = {}
        self.has_intercept = True
        self.is_adding = True  # False within a subtracted operand

    def make_error(self, reason: str, node: Node) -> FormulaError:
        """Build a `FormulaError` that underlines ``node``."""
        return FormulaError(reason, self.text, node.span)

    def expand_node(self, node: Node) -> _TermSet:
        """Expand ``node`` into an ordered set of terms."""
        match node:
            case Name() if not is_dot(node):
                return {self.register_variable(node): None}
            case Name():
                return {
                    self.register_variable(Name(node.span, name, quote_name(name))): None
                    for name in self.dot_columns
                }
            case Group():
                return self.expand_node(node.inner)
            case Constant():
                return self.expand_constant(node)
            case Unary(operator="+" | "-"):
                return self.apply_additive({}, node.operator, node.operand)
            case Unary(operator="~"):
                raise self.make_error("A formula has one '~'. To negate, write I(!x).", node)
            case Chain() if _TERM_OPERATORS.issuperset(dict(node.rest)):
                return self.expand_chain(node)
            case Chain(rest=[("|", _), *_]) | Chain(first=Constant(), rest=[("||", _)]):
                raise make_nested_bar_error(self.text, node)
            case Chain() if not _TERM_OPERATORS.isdisjoint(dict(node.rest)):
                raise self.make_error(
                    f"{node} mixes terms and arithmetic. Put arithmetic inside I().", node
                )
            case Call(function="offset"):
                return self.register_offset(node)
        return {self.register_variable(node): None}

    def expand_named_terms(self, node: Node, role: str) -> _TermSet:
        """Expand ``node``, which lists the ``role`` and so has no intercept, offset or ``.``."""
        previous_state = self.has_intercept, len(self.offsets)
        terms = self.expand_node(node)
        is_changed = previous_state != (self.has_intercept, len(self.offsets))
        if is_changed or not terms or any(map(is_dot, node.walk())):
            raise self.make_error(
                f"The {role} must be one or more named terms; got {node}. The intercept, offsets "
                f"and '.' go with the controls. {INSTRUMENT_SYNTAX}",
                node,
            )
        return terms

    def to_node_terms(self, terms: Iterable[frozenset[int]]) -> tuple[NodeTerm, ...]:
        """Convert ``terms`` from indices to variables, and order them by degree."""
        nodes = list(self.variable_indices)
        return tuple(tuple(nodes[v] for v in sorted(term)) for term in sorted(terms, key=len))

    def register_variable(self, variable: Node) -> frozenset[int]:
        """Assign ``variable`` an index if it is new, and return its main-effect term."""
        return frozenset([self.variable_indices.setdefault(variable, len(self.variable_indices))])

    def expand_constant(self, node: Constant) -> _TermSet:
        """Update ``has_intercept`` for a literal 0 or 1. Any other literal is an error."""
        if isinstance(node.value, str):
            raise self.make_error(
                f"Text is not a term. For the column, write {quote_name(node.value)}.", node
            )
        if node.value not in (0, 1):
            raise self.make_error(
                f"{node} is not a term. Arithmetic goes inside I(), as in I(2 * x), "
                "and a column named by a number goes in backticks.",
                node,
            )
        self.has_intercept = bool(node.value) == self.is_adding
        return {}

    def register_offset(self, node: Call) -> _TermSet:
        """Record an ``offset()`` call, which contributes no terms."""
        if not self.is_adding:
            raise self.make_error("An offset cannot be subtracted. Write + offset(-z).", node)
        self.offsets[node] = None
        return {}

    def expand_chain(self, node: Chain) -> _TermSet:
        """Apply the term operators of ``node`` from left to right."""
        is_additive = node.rest[0][0] in "+-"
        terms = self.expand_node(node.first) if is_additive else self.expand_operand(node.first)
        for operator, operand in node.rest:
            if is_additive:
                terms = self.apply_additive(terms, operator, operand)
            elif operator in ("^", "**"):
                terms = self.expand_power(terms, operand, node)
            else:
                terms = self.combine_terms(terms, operator, self.expand_operand(operand), node)
            self.check_term_count(len(terms), MAX_COLUMNS, node)
        return terms

    def expand_operand(self, node: Node) -> _TermSet:
        """Expand one operand of an interaction, which must have terms and no offset."""
        offset_count = len(self.offsets)
        terms = self.expand_node(node)
        if not terms or len(self.offsets) > offset_count:
            raise self.make_error(f"{node} cannot be crossed. Arithmetic goes inside I().", node)
        return terms

    def apply_additive(self, terms: _TermSet, operator: str, node: Node) -> _TermSet:
        """Add the terms of ``node`` to ``terms``, or remove them for ``-``, in place."""
        if operator == "+":
            terms.update(self.expand_node(node))
            return terms
        self.is_adding = not self.is_adding
        for term in self.expand_node(node):
            terms.pop(term, None)
        self.is_adding = not self.is_adding
        return terms

    def combine_terms(self, left: _TermSet, operator: str, right: _TermSet, node: Node) -> _TermSet:
        """Apply ``:``, ``*``, ``/`` or ``%in%`` to the term sets ``left`` and ``right``."""
        match operator:
            case ":":
                return self.cross_terms(left, right, node)
            case "*":
                return left | right | self.cross_terms(left, right, node)
            case "/":
                return left | self.cross_terms({frozenset().union(*left): None}, right, node)
        return self.cross_terms(left, {frozenset().union(*right): None}, node)  # %in%

    def expand_power(self, base: _TermSet, exponent: Node, node: Chain) -> _TermSet:
        """Return the interactions of the terms in ``base`` up to the order ``exponent``."""
        if len(base) == 1:
            raise self.make_error(
                f"In a formula '^' crosses terms, so {node} is just {node.first}. "
                f"For the power, write I({node}).",
                node,
            )
        degree = exponent.value if isinstance(exponent, Constant) else None
        if not (isinstance(degree, float) and degree.is_integer() and degree >= 1):
            reason = f"The exponent of terms must be an integer from 1 up; got {exponent}."
            raise self.make_error(reason, exponent)
        terms = base
        for _ in range(min(int(degree), len(base) + 1) - 1):
            terms = self.cross_terms(base, terms, node)
        return terms

    def cross_terms(self, left: _TermSet, right: _TermSet, node: Node) -> _TermSet:
        """Return the interaction of each term in ``left`` with each term in ``right``."""
        self.check_term_count(len(left) * len(right), _MAX_TERM_PAIRS, node)
        terms: _TermSet = {}
        for first in left:
            terms.update((first | second, None) for second in right)
            self.check_term_count(len(terms), MAX_COLUMNS, node)
        return terms

    def check_term_count(self, size: int, limit: int, node: Node) -> None:
        """Raise `FormulaError` at ``node`` if ``size`` exceeds ``limit``."""
        if size > limit:
            reason = f"This expands to too many terms: a model has at most {MAX_COLUMNS:,} columns."
            raise self.make_error(reason, node)
