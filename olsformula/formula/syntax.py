"""The syntax tree of R expressions. ``str(node)`` is the text in coefficient names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

# The extra range covers the combining marks of many scripts, which \w excludes.
IDENTIFIER = r"(?:[^\W\d]|\.(?!\d))[\w.\u0300-\u1dff]*"
KEYWORDS = {"TRUE": True, "True": True, "FALSE": False, "False": False, "NULL": None, "None": None}
_UNSPACED_OPERATORS = ("^", ":")


@dataclass(frozen=True)
class Node:
    """An expression and its ``span`` of character offsets in the source text."""

    span: tuple[int, int] = field(compare=False)

    @property
    def children(self) -> tuple[Node, ...]:
        """The direct child nodes."""
        return ()

    @property
    def label(self) -> str:
        """The variable name of this expression."""
        return self._cached_text

    @cached_property
    def _cached_text(self) -> str:
        return str(self)

    def walk(self) -> Iterator[Node]:
        """Yield this node and its descendants in pre-order."""
        yield self
        for child in self.children:
            yield from child.walk()


@dataclass(frozen=True)
class Name(Node):
    """A reference to a column or constant: bare, in backticks or as ``Q("...")``."""

    name: str
    source_text: str = field(compare=False)

    @property
    def label(self) -> str:
        return self.source_text if self.source_text.startswith("Q(") else self.name

    def __str__(self) -> str:
        return self.source_text


@dataclass(frozen=True)
class Constant(Node):
    """A numeric, string, boolean or null literal."""

    value: float | str | bool | None
    source_text: str = field(compare=False)

    def __str__(self) -> str:
        return self.source_text


@dataclass(frozen=True)
class Group(Node):
    """A parenthesized expression."""

    inner: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.inner,)

    def __str__(self) -> str:
        return f"({self.inner})"


@dataclass(frozen=True)
class Unary(Node):
    """A prefix operator and its operand."""

    operator: str
    operand: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.operand,)

    def __str__(self) -> str:
        return f"{self.operator}{self.operand}"


@dataclass(frozen=True)
class Chain(Node):
    """Operators of equal precedence, applied left to right. Flat, to bound tree depth."""

    first: Node
    rest: tuple[tuple[str, Node], ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.first, *(operand for _, operand in self.rest))

    def __str__(self) -> str:
        return str(self.first) + "".join(
            f"{operator}{operand}" if operator in _UNSPACED_OPERATORS else f" {operator} {operand}"
            for operator, operand in self.rest
        )


@dataclass(frozen=True)
class Call(Node):
    """A function call. A list literal, ``[1, 2]``, is a call of ``[``."""

    function: str
    arguments: tuple[tuple[str | None, Node], ...]

    @property
    def unqualified_name(self) -> str:
        """The function name without its R package: ``ns`` for ``splines::ns``."""
        return self.function.rpartition("::")[2]

    @property
    def children(self) -> tuple[Node, ...]:
        return tuple(value for _, value in self.arguments)

    def __str__(self) -> str:
        inside = ", ".join(f"{key}={value}" if key else str(value) for key, value in self.arguments)
        return f"[{inside}]" if self.function == "[" else f"{self.function}({inside})"


@dataclass(frozen=True)
class Subscript(Node):
    """An absorbed factor with varying slopes: ``id[t]``, or ``id[[t]]`` without intercepts."""

    factor: Node
    slopes: tuple[Node, ...]
    has_intercept: bool

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.factor, *self.slopes)

    def __str__(self) -> str:
        slopes = f"[{', '.join(map(str, self.slopes))}]"
        return f"{self.factor}{slopes}" if self.has_intercept else f"{self.factor}[{slopes}]"


def is_dot(node: Node) -> bool:
    """Return whether ``node`` is the unquoted ``.`` placeholder."""
    return isinstance(node, Name) and node.source_text == "."


def quote_name(name: str) -> str:
    """Return the column ``name`` in formula syntax, in backticks if necessary."""
    if re.fullmatch(IDENTIFIER, name) and name not in KEYWORDS and name != ".":
        return name
    return "`" + re.sub(r"[`\\]", r"\\\g<0>", name) + "`"
