"""Coefficient selection by name or term, and readable coefficient labels."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from olsformula.data.columns import format_level
from olsformula.design.design_info import iter_column_major
from olsformula.estimation.result import FitResult
from olsformula.exceptions import format_list, suggest_name
from olsformula.formula.parser import parse_expression
from olsformula.formula.syntax import Call, Name, Node
from olsformula.transforms.categorical import is_indicator_call
from olsformula.transforms.contrasts import Coding
from olsformula.transforms.interpreter import find_names
from olsformula.validation import make_argument_error

type Names = str | Sequence[str]
# Unordered name parts, so that ``a:b`` in one model matches ``b:a`` in another.
type CoefficientKey = frozenset[str]
INTERACTION_SEPARATOR = " \N{MULTIPLICATION SIGN} "
_FACTOR_WRAPPERS = ("factor", "as.factor", "as.character", "C", "relevel")


class NamePart(NamedTuple):
    """The part of a coefficient's name that comes from one variable."""

    name: str  # factor(year)[T.2001]
    variable: str  # factor(year)
    source: Node | None = None  # year; None for the intercept
    level: str | None = None  # 2001, if the part is a dummy
    baseline: str | None = None  # what the dummy is compared with, if anything
    multiplier: Node | None = None  # d, for i(t, d)

    @property
    def column_names(self) -> list[str]:
        """The labels of `source` and `multiplier`, and of the columns inside them."""
        nodes = filter(None, (self.source, self.multiplier))
        return [name for node in nodes for name in list_renamable_names(node)]

    def format_title(self, rename: Mapping[str, str]) -> str:
        """Return the variable's label under `rename`, such as "year"."""
        if self.source is None or self.variable in rename:
            return rename.get(self.variable, self.variable)
        return format_expression(self.source, rename)

    def format_label(self, rename: Mapping[str, str]) -> str:
        """Return a readable label, such as "year: 2001", applying `rename`."""
        if self.name in rename:
            return rename[self.name]
        title = self.format_title(rename)
        if self.level is None:
            return title + self.name.removeprefix(self.variable)
        label = title if self.level == "True" else f"{title}: {self.level}"
        if self.multiplier is None or self.variable in rename:
            return label
        return label + INTERACTION_SEPARATOR + format_expression(self.multiplier, rename)


def list_renamable_names(node: Node) -> list[str]:
    """Return the keys of ``rename`` that apply to `node`: its label and its columns' labels."""
    return [node.label, *(name.label for name in find_names(node))]


def format_expression(node: Node, rename: Mapping[str, str]) -> str:
    """Return the label of `node` in `rename`, or else its text with each column renamed."""
    if node.label in rename or isinstance(node, Name):
        return rename.get(node.label, node.label)
    text = str(node)
    # Parsing the text again gives spans that refer to it, and not to the whole formula.
    names = (part for part in parse_expression(text).walk() if isinstance(part, Name))
    for name in sorted(names, key=attrgetter("span"), reverse=True):
        start, stop = name.span
        text = text[:start] + rename.get(name.label, text[start:stop]) + text[stop:]
    return text


class CoefficientName(NamedTuple):
    """A coefficient's name, with its term and its parts."""

    name: str
    term: str
    parts: tuple[NamePart, ...]
    separator: str = INTERACTION_SEPARATOR  # between the labels of the parts

    @property
    def key(self) -> CoefficientKey:
        """The set of part names, which is independent of their order in an interaction."""
        return frozenset(part.name for part in self.parts)


def parse_coefficient_names(fit: FitResult) -> list[CoefficientName]:
    """Split each coefficient name of `fit` into its parts, in column order."""
    design, formula = fit.design, fit.design.formula
    coefficients = [
        CoefficientName(name, name, (NamePart(name, name),))
        for name in design.column_names[: formula.has_intercept]
    ]
    for term, term_label, full_rank_variables in zip(
        formula.terms, formula.term_labels, design.full_dummy_factors, strict=True
    ):
        choices = [_build_name_parts(fit, v, v in full_rank_variables) for v in term]
        # As in the model's columns, the first variable changes fastest.
        for parts in iter_column_major(choices):
            coefficients.append(
                CoefficientName(design.column_names[len(coefficients)], term_label, parts)
            )
    return coefficients


def _build_name_parts(fit: FitResult, index: int, is_full_rank: bool) -> list[NamePart]:
    """Return one name part for each column of the variable of `fit` at `index`."""
    node, encoding = fit.design.formula.variables[index], fit.design.encodings[index]
    source, baseline, multiplier = unwrap_factor(node), None, None
    suffixes = encoding.get_suffixes(is_full_rank) if isinstance(encoding, Coding) else encoding
    levels: Sequence[str | None] = [None] * len(suffixes)
    if not isinstance(encoding, Coding):
        if is_indicator_call(node, fit.spec.env):
            source, multiplier, baseline = _match_indicator_arguments(node, fit)
            levels = [suffix[1:-1] for suffix in suffixes]
        else:
            source = node
    elif is_full_rank or encoding.reference is not None:
        levels = labels = list(map(format_level, encoding.levels))
        if not is_full_rank and encoding.reference is not None:
            baseline = labels.pop(encoding.reference)
    else:
        source = node
    return [
        NamePart(node.label + suffix, node.label, source, level, baseline, multiplier)
        for suffix, level in zip(suffixes, levels, strict=True)
    ]


def _match_indicator_arguments(call: Call, fit: FitResult) -> tuple[Node, Node | None, str]:
    """Return the factor, the second variable and the omitted levels of the ``i()`` `call`."""
    arguments = {keyword: value for keyword, value in call.arguments if keyword}
    unfilled = (name for name in ("factor_var", "var", "ref", "keep") if name not in arguments)
    positional = [value for keyword, value in call.arguments if not keyword]
    arguments |= dict(zip(unfilled, positional, strict=False))
    columns = set(fit.spec.columns)
    if "var" in arguments and columns.isdisjoint(n.name for n in find_names(arguments["var"])):
        arguments["ref"] = arguments.pop("var")
    omitted = [str(arguments["ref"])] if "ref" in arguments else []
    omitted += [f"all but {arguments['keep']}"] if "keep" in arguments else []
    factor = unwrap_factor(arguments["factor_var"])
    return factor, arguments.get("var"), " and ".join(omitted) or "no level"


def unwrap_factor(node: Node) -> Node:
    """Return `node` without its factor wrappers: ``year`` for ``factor(year)``."""
    while isinstance(node, Call) and node.arguments and not node.arguments[0][0]:
        is_single_argument_indicator = node.function == "i" and len(node.arguments) == 1
        if not (node.function in _FACTOR_WRAPPERS or is_single_argument_indicator):
            break
        node = node.arguments[0][1]
    return node


def get_source_column(node: Node) -> str:
    """Return the label of `node` without its factor wrappers."""
    return unwrap_factor(node).label


def parse_names(value: object, option: str) -> list[str]:
    """Convert `value`, the string or iterable passed as `option`, to a list of strings."""
    if not isinstance(value, Iterable):
        raise make_argument_error(option, "a name or a list of names", value)
    return [value] if isinstance(value, str) else list(map(str, value))


def check_name_choices(option: str, names: Iterable[str], choices: Collection[str]) -> None:
    """Raise if any of the `names` passed as `option` is not in `choices`."""
    for name in names:
        if name not in choices:
            constraint = f"among {format_list(list(choices), 12)}"
            raise make_argument_error(option, constraint, name, suggest_name(str(name), choices))


def match_coefficients(
    names: Names, option: str, coefficients: Sequence[CoefficientName]
) -> list[CoefficientKey]:
    """Return the keys that match `names` by coefficient or by term, in that order."""
    keys_by_name: dict[str, list[CoefficientKey]] = {}
    keys_by_term: dict[CoefficientKey, list[CoefficientKey]] = {}
    for coefficient in coefficients:
        term_keys = keys_by_term.setdefault(
            frozenset(part.variable for part in coefficient.parts), []
        )
        term_keys.append(coefficient.key)
        keys_by_name[coefficient.term] = term_keys
        keys_by_name.setdefault(coefficient.name, [coefficient.key])
    requested_names = parse_names(names, option)
    check_name_choices(option, requested_names, keys_by_name)
    return list(dict.fromkeys(key for name in requested_names for key in keys_by_name[name]))


def select_coefficients(
    coefficients: Sequence[CoefficientName], keep: Names | None, drop: Names
) -> list[CoefficientKey]:
    """Return the keys that match `keep` (default: all) in its order, except `drop`."""
    all_keys = dict.fromkeys(coefficient.key for coefficient in coefficients)
    kept_keys = all_keys if keep is None else match_coefficients(keep, "keep", coefficients)
    dropped_keys = set(match_coefficients(drop, "drop", coefficients))
    return [key for key in kept_keys if key not in dropped_keys]
