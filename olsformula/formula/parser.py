"""A precedence-climbing parser for R expressions and patsy's Python syntax."""

import re
import unicodedata
from dataclasses import dataclass, replace
from functools import lru_cache

from olsformula.exceptions import FormulaError
from olsformula.formula.absorbed import VARYING_SLOPES_SYNTAX
from olsformula.formula.instruments import (
    INSTRUMENT_SYNTAX,
    InstrumentSides,
    split_instrument_sides,
)
from olsformula.formula.syntax import (
    IDENTIFIER,
    KEYWORDS,
    Call,
    Chain,
    Constant,
    Group,
    Name,
    Node,
    Subscript,
    Unary,
    quote_name,
)

MAX_DEPTH = 100
_OR, _AND, _NOT, _COMPARE, _SUM, _PRODUCT, _SPECIAL, _RANGE, _SIGN, _POWER = range(1, 11)
_INFIX_PRECEDENCE = {
    **dict.fromkeys(["|", "||", "or"], _OR),
    **dict.fromkeys(["&", "&&", "and"], _AND),
    **dict.fromkeys(["<", "<=", ">", ">=", "==", "!="], _COMPARE),
    **dict.fromkeys(["+", "-"], _SUM),
    **dict.fromkeys(["*", "/", "//", "%"], _PRODUCT),
    **dict.fromkeys(["%%", "%/%", "%in%"], _SPECIAL),
    ":": _RANGE,
    **dict.fromkeys(["^", "**"], _POWER),
}
_PREFIX_PRECEDENCE = {"!": _NOT, "+": _SIGN, "-": _SIGN, "~": _SIGN}
_TOKEN_PATTERN = re.compile(
    rf"""(?P<name>{IDENTIFIER}(?:::{IDENTIFIER})?)
    |(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?L?)
    |(?P<symbol>%in%|%/%|%%|\*\*|//|&&|\|\||[<>=!]=|[-+*/^:~()\[\],<>=!&|%])
    |(?P<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')
    |(?P<backticked>`(?:[^`\\]|\\.)*`)
    |(?P<invalid>\S)""",
    re.VERBOSE | re.DOTALL,
)
_ASCII_NAME = r"[A-Za-z_][A-Za-z0-9_.]*+"
_ASCII_NAME_PATTERN = re.compile(_ASCII_NAME)
_SUM_OF_NAMES_PATTERN = re.compile(
    rf"\s*{_ASCII_NAME}\s*~\s*{_ASCII_NAME}(?:\s*\+\s*{_ASCII_NAME})*+\s*"
)
_INVALID_CHARACTER_HINTS = {
    **dict.fromkeys("\"'`", "This quote is never closed."),
    **dict.fromkeys("\u201c\u201d\u2018\u2019", "This is a typographic quote. Use an ASCII quote."),
    **dict.fromkeys("\u2212\u2013\u2014", "This is a typographic dash. Use an ASCII '-'."),
    **dict.fromkeys("\u223c\u02dc", "This is a typographic tilde. Use an ASCII '~'."),
    "$": "Name the column alone, without its frame and '$'.",
}
_BACKTICK_HINT = "A column name with spaces or symbols goes in backticks: `my var`."


@dataclass(slots=True)
class _Token:
    """A lexical token, with its start and stop offsets in the formula text."""

    kind: str
    text: str
    span: tuple[int, int]

    @property
    def unquoted_text(self) -> str:
        """The NFC-normalized text without its quotes and escapes."""
        return unicodedata.normalize("NFC", re.sub(r"\\([\\\"'`])", r"\1", self.text[1:-1]))


def parse_sides(text: str) -> tuple[Node | None, Node]:
    """Parse a formula into ``(lhs, rhs)``. ``lhs`` is None for ``~ x`` and a bare ``x``.

    ``rhs`` excludes a final ``| x ~ z``, which `parse_instrument_sides` returns.
    """
    return _parse_formula(text)[:2]


def parse_instrument_sides(text: str) -> InstrumentSides | None:
    """Parse the final ``| x ~ z`` of the formula ``text``, or return None if it has none."""
    return _parse_formula(text)[2]


@lru_cache(maxsize=256)
def _parse_formula(text: str) -> tuple[Node | None, Node, InstrumentSides | None]:
    """Parse ``text`` into its left side, right side and optional instrument sides."""
    if _SUM_OF_NAMES_PATTERN.fullmatch(text) and (sides := _parse_sum_of_names(text)):
        return *sides, None
    parser = _Parser(text)
    lhs = None if parser.lookahead.text == "~" else parser.parse_subexpression()
    if lhs is not None and parser.lookahead.kind == "end":
        return None, lhs, None
    parser.expect_token("~")
    rhs, instrument_sides = parser.parse_subexpression(), None
    if parser.lookahead.text == "~":
        parser.consume_token()
        rhs, instrument_sides = split_instrument_sides(text, rhs, parser.parse_subexpression())
    parser.expect_token("")
    return lhs, rhs, instrument_sides


def _parse_sum_of_names(text: str) -> tuple[Node, Node] | None:
    """Parse ``y ~ a + b``, the commonest form, without tokens. Return None if it has a keyword."""
    names = [Name(m.span(), m[0], m[0]) for m in _ASCII_NAME_PATTERN.finditer(text)]
    if not KEYWORDS.keys().isdisjoint([node.name for node in names]):
        return None
    response, first, *rest = names
    span = first.span[0], names[-1].span[1]
    return response, Chain(span, first, tuple([("+", node) for node in rest])) if rest else first


@lru_cache(maxsize=256)
def parse_expression(text: str) -> Node:
    """Parse a single expression, such as ``year >= 2010``."""
    parser = _Parser(text)
    node = parser.parse_subexpression()
    parser.expect_token("")
    return node


def _tokenize(text: str) -> list[_Token]:
    """Split ``text`` into tokens, followed by an ``end`` token."""
    tokens = []
    for match in _TOKEN_PATTERN.finditer(text.rstrip()):
        if (kind := match.lastgroup or "invalid") == "invalid":
            default_reason = f"Unexpected {match[0]!r}. {_BACKTICK_HINT}"
            reason = _INVALID_CHARACTER_HINTS.get(match[0], default_reason)
            raise FormulaError(reason, text, match.span())
        tokens.append(_Token(kind, match[0], match.span()))
    return [*tokens, _Token("end", "", (len(text), len(text)))]


class _Parser:
    """A parser over the tokens of ``text``, with one token of lookahead."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = _tokenize(text)
        self.token_index = 0
        self.lookahead = self.tokens[0]
        self.depth = -1

    def consume_token(self) -> _Token:
        """Return the lookahead token, and advance unless it is the ``end`` token."""
        token = self.lookahead
        if token.kind != "end":
            self.token_index += 1
            self.lookahead = self.tokens[self.token_index]
        return token

    def expect_token(self, text: str) -> _Token:
        """Consume the lookahead token if it equals ``text``; otherwise raise with a hint."""
        if self.lookahead.text == text:
            return self.consume_token()
        if self.lookahead.kind == "end":
            raise self.make_error(f"Expected {text!r}.", self.lookahead)
        if self.lookahead.kind == "symbol":
            hints = {"=": " Write y ~ x, and compare with '=='.", "~": f" {INSTRUMENT_SYNTAX}"}
            if any(token.text == "|" for token in self.tokens[: self.token_index]):
                hints |= {"[": f" {VARYING_SLOPES_SYNTAX}"}
            reason = f"Unexpected {self.lookahead.text!r}.{hints.get(self.lookahead.text, '')}"
            raise self.make_error(reason, self.lookahead)
        if {"in", "not"} & {self.lookahead.text, self.tokens[self.token_index - 1].text}:
            raise self.make_error(
                "Write Python's 'in' as %in%, and its 'not' as '!'.", self.lookahead
            )
        raise self.make_error(f"Expected an operator. {_BACKTICK_HINT}", self.lookahead)

    def make_error(self, reason: str, location: _Token | Node) -> FormulaError:
        """Build a `FormulaError` that underlines ``location``."""
        return FormulaError(reason, self.text, location.span)

    def parse_subexpression(self, min_precedence: int = 0) -> Node:
        """Parse an expression whose operators have a precedence above ``min_precedence``."""
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise self.make_error(
                f"The formula nests more than {MAX_DEPTH} levels deep.", self.lookahead
            )
        node = self.parse_operand()
        if self.lookahead.text == "[" and self.is_after_bar():
            node = self.parse_subscript(node)
        while (precedence := _INFIX_PRECEDENCE.get(self.lookahead.text, 0)) > min_precedence:
            node = self.parse_chain(node, precedence)
        self.depth -= 1
        return node

    def is_after_bar(self) -> bool:
        """Return whether the lookahead is in the part of a formula that follows the first bar."""
        depth, separators = 0, ""
        for token in self.tokens[: self.token_index]:
            depth += (token.text in ("(", "[")) - (token.text in (")", "]"))
            if not depth and token.text in ("~", "|"):
                separators += token.text
        return separators.removeprefix("~") == "|"

    def parse_subscript(self, factor: Node) -> Subscript:
        """Parse the ``[t]`` or ``[[t]]`` that follows ``factor``."""
        slopes = self.parse_call(self.consume_token(), "]")
        span, has_intercept = (factor.span[0], slopes.span[1]), True
        match slopes.arguments:
            case [(None, Call(function="[") as inner)]:
                slopes, has_intercept = inner, False
        if not slopes.arguments or any(keyword for keyword, _ in slopes.arguments):
            raise self.make_error(VARYING_SLOPES_SYNTAX, slopes)
        return Subscript(span, factor, slopes.children, has_intercept)

    def parse_chain(self, first: Node, precedence: int) -> Node:
        """Parse consecutive operators of equal ``precedence`` after the operand ``first``."""
        min_precedence = precedence - 1 if precedence == _POWER else precedence  # a^b^c is a^(b^c)
        rest = []
        while _INFIX_PRECEDENCE.get(self.lookahead.text) == precedence:
            rest.append((self.consume_token().text, self.parse_subexpression(min_precedence)))
        node = Chain((first.span[0], rest[-1][1].span[1]), first, tuple(rest))
        if precedence == _COMPARE and len(rest) > 1:
            raise self.make_error("Comparisons do not chain. Write (a < x) & (x < b).", node)
        return node

    def parse_operand(self) -> Node:
        """Parse a name, literal, call, list, unary operation or parenthesized expression."""
        token = self.consume_token()
        if token.kind == "name":
            return self.parse_identifier(token)
        if token.kind == "number":
            return Constant(token.span, _parse_number_literal(token.text.rstrip("L")), token.text)
        if token.kind == "string":
            return Constant(token.span, token.unquoted_text, token.text)
        if token.kind == "backticked":
            name = token.unquoted_text.strip()
            return Name(token.span, name, quote_name(name))
        if token.text in _PREFIX_PRECEDENCE:
            operand = self.parse_subexpression(_PREFIX_PRECEDENCE[token.text])
            return Unary((token.span[0], operand.span[1]), token.text, operand)
        if token.text == "(":
            inner = self.parse_subexpression()
            if self.lookahead.text == ",":  # a Python tuple is parsed as a list
                self.consume_token()
                rest = self.parse_call(replace(token, text="["), ")")
                return Call(rest.span, "[", ((None, inner), *rest.arguments))
            return Group((token.span[0], self.expect_token(")").span[1]), inner)
        if token.text == "[":
            return self.parse_call(token, "]")
        raise self.make_error("Expected a name, a number or '('.", token)

    def parse_identifier(self, token: _Token) -> Node:
        """Parse the call, keyword constant or variable name that starts at ``token``."""
        if self.lookahead.text == "(":
            self.consume_token()
            call = self.parse_call(token, ")")
            return self.parse_quoted_name(call) if call.function == "Q" else call
        if token.text in KEYWORDS:
            return Constant(token.span, KEYWORDS[token.text], token.text)
        name = unicodedata.normalize("NFC", token.text)
        return Name(token.span, name, name)

    def parse_quoted_name(self, call: Call) -> Name:
        """Convert patsy's ``Q("name")`` call to a `Name`."""
        match call.children:
            case [Constant(value=str(name))]:
                return Name(call.span, name.strip(), str(call))
        raise self.make_error('Q() takes one column name in quotes: Q("my var").', call)

    def parse_call(self, function: _Token, closing_bracket: str) -> Call:
        """Parse the arguments of ``function``, up to and including ``closing_bracket``."""
        arguments = []
        while self.lookahead.text != closing_bracket and self.lookahead.kind != "end":
            arguments.append((self.parse_keyword(), self.parse_subexpression()))
            if self.lookahead.text != ",":
                break
            self.consume_token()
        span = (function.span[0], self.expect_token(closing_bracket).span[1])
        return Call(span, function.text, tuple(arguments))

    def parse_keyword(self) -> str | None:
        """Consume ``name =`` and return the name, or return None for a positional argument."""
        if self.lookahead.kind != "name" or self.tokens[self.token_index + 1].text != "=":
            return None
        keyword = self.consume_token().text
        self.consume_token()
        return keyword


def _parse_number_literal(text: str) -> float:
    """Parse ``text`` as a float, or as an int if a float would round it, as for long ids."""
    number = float(text)
    return int(text) if text.isdigit() and 2**53 <= number < 2**128 else number
