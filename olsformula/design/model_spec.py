"""Fit options, and resolution of a formula and its options to the required columns."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import Enum, auto
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

from olsformula.data.columns import freeze_constant
from olsformula.data.combinations import get_key_columns
from olsformula.data.dataset import ArgumentKey, ColumnKey
from olsformula.data.table import describe_columns, explain_absent_column, find_matrix_columns
from olsformula.exceptions import DataError, FormulaError
from olsformula.formula.parser import parse_expression, parse_instrument_sides, parse_sides
from olsformula.formula.syntax import Call, Name, Node, quote_name
from olsformula.formula.terms import Formula, expand_formula, has_dot, parse_absorbed_variables
from olsformula.transforms.interpreter import (
    CONSTANTS,
    check_backticks,
    find_names,
    make_unknown_name_error,
)
from olsformula.transforms.lag_keys import ShiftKeys, resolve_shift_keys
from olsformula.validation import make_argument_error

_OPERATOR_CHARACTERS = frozenset("+-*/^(")
_NO_EXPRESSION_MESSAGE = (
    " Pass the values, or make them a column. An offset can also go in the formula, as in "
    "offset(log(t))."
)


class OptionKind(Enum):
    """The kind of value that an option accepts, which determines parsing and saving."""

    COLUMN = auto()  # a column's name, or values
    COLUMNS = auto()  # one or more column names or arrays
    ROWS = auto()  # an expression, or a mask
    MAPPING = auto()
    SCALAR = auto()


def _declare_option(kind: OptionKind, default: Any = None, *, is_covariance: bool = False) -> Any:
    """Declare a `FitOptions` field. ``is_covariance`` marks covariance-specific options."""
    metadata = {"kind": kind, "is_covariance": is_covariance}
    empty_values = {OptionKind.MAPPING: frozendict[str, Any](), OptionKind.COLUMNS: ()}
    return field(default=empty_values.get(kind, default), metadata=metadata)


@dataclass(frozen=True)
class FitOptions:
    """The single declaration of the keywords of ``fit``, ``fit_each`` and ``update``."""

    weights: ColumnKey | None = _declare_option(OptionKind.COLUMN)
    freq_weights: ColumnKey | None = _declare_option(OptionKind.COLUMN)
    offset: ColumnKey | None = _declare_option(OptionKind.COLUMN)
    subset: str | ArgumentKey | None = _declare_option(OptionKind.ROWS)
    contrasts: Mapping[str, Any] = _declare_option(OptionKind.MAPPING)
    missing: str = _declare_option(OptionKind.SCALAR, "drop")
    cov_type: str | None = _declare_option(OptionKind.SCALAR)
    cluster: tuple[ColumnKey, ...] = _declare_option(OptionKind.COLUMNS, is_covariance=True)
    maxlags: int | None = _declare_option(OptionKind.SCALAR, is_covariance=True)
    unit: tuple[ColumnKey, ...] = _declare_option(OptionKind.COLUMNS)
    time: ColumnKey | None = _declare_option(OptionKind.COLUMN)
    env: Mapping[str, Any] = _declare_option(OptionKind.MAPPING)
    progress: bool = _declare_option(OptionKind.SCALAR, True)

    @cached_property
    def columns(self) -> list[ColumnKey]:
        """The column keys that the options reference."""
        single_keys = (getattr(self, name) for name in _list_options_of_kind(OptionKind.COLUMN))
        listed_keys = (
            key for name in _list_options_of_kind(OptionKind.COLUMNS) for key in getattr(self, name)
        )
        parts = (part for key in listed_keys for part in get_key_columns(key))
        return [*(key for key in single_keys if key is not None), *parts]

    @property
    def panel_columns(self) -> tuple[ColumnKey, ...]:
        """The columns of `unit` and `time`."""
        return self.unit if self.time is None else (*self.unit, self.time)

    @property
    def shift_defaults(self) -> ShiftKeys:
        """The default `by` and `time` of `lag`, `lead` and `diff`."""
        return ShiftKeys.from_columns(self.unit, self.time)

    @cached_property
    def covariance_options(self) -> dict[str, Any]:
        """The covariance-specific options that are set, by name."""
        values = {name: getattr(self, name) for name in COVARIANCE_OPTIONS}
        return {name: v for name, v in values.items() if (v if type(v) is tuple else v is not None)}


OPTION_KINDS: dict[str, OptionKind] = {
    option.name: option.metadata["kind"] for option in fields(FitOptions)
}
COVARIANCE_OPTIONS = [
    option.name for option in fields(FitOptions) if option.metadata["is_covariance"]
]
DEFAULT_OPTIONS = FitOptions()


@cache
def _list_options_of_kind(kind: OptionKind) -> list[str]:
    """List the names of the options of ``kind``."""
    return [name for name, option_kind in OPTION_KINDS.items() if option_kind is kind]


# Variables and clusters removed from a model. Rows where they are missing stay excluded.
type RequiredVariables = tuple[Node | ArgumentKey, ...]


class ModelSpec(NamedTuple):
    """A formula and options, with every name resolved against a table's header."""

    formula: Formula
    options: FitOptions
    predictor_columns: tuple[str, ...]  # referenced by the right-hand side, instruments aside
    input_columns: tuple[ColumnKey, ...]  # also those of the response and options
    columns: tuple[ColumnKey, ...]  # input_columns, and those of the subset
    env: dict[str, Any]  # frozen copies of the referenced entries
    required_variables: RequiredVariables = ()

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit the unused entries of ``env``, which may be large, private or unpicklable."""
        return ModelSpec, tuple(self._replace(options=replace(self.options, env=self.env)))

    @property
    def full_env(self) -> dict[str, Any]:
        """The caller's entire ``env``, updated with this spec's frozen values, for refits."""
        return {**self.options.env, **self.env}

    @property
    def formula_columns(self) -> list[str]:
        """The columns that either side of the formula references."""
        assert self.formula.response is not None
        response_names = (name.name for name in find_names(self.formula.response))
        return [*(name for name in response_names if name in self.columns), *self.predictor_columns]

    @property
    def grouping_columns(self) -> Container[ColumnKey]:
        """The columns whose levels need no sorting; empty without clusters or absorption."""
        formula = self.formula
        if not (self.options.cluster or self.options.unit or formula.absorbed_factors):
            return ()
        return {*self.columns} - {n.name for v in formula.fit_variables for n in find_names(v)}

    @property
    def expressions(self) -> list[Node]:
        """The nodes of all variables that a fit evaluates."""
        formula = self.formula
        assert formula.response is not None
        required = (node for node in self.required_variables if isinstance(node, Node))
        absorbed = (node for node in formula.absorbed_variables if not isinstance(node, Name))
        return [formula.response, *formula.fit_variables, *formula.offsets, *absorbed, *required]


def resolve_spec(
    text: str,
    options: FitOptions,
    header: Container[Any],
    list_columns: Any,
    required: RequiredVariables = (),
) -> ModelSpec:
    """Resolve the names in the formula ``text`` and in ``options`` against ``header``.

    ``list_columns()`` returns the column names. It is called only for ``.`` and for error hints.
    """
    if not isinstance(text, str):
        raise make_argument_error("formula", "a string such as 'y ~ x'", text, "", FormulaError)
    try:
        return _build_spec(text, options, header, list_columns, required)
    except FormulaError as error:
        check_backticks(error, list_columns())
        raise


def _build_spec(
    text: str,
    options: FitOptions,
    header: Container[Any],
    list_columns: Any,
    required: RequiredVariables,
) -> ModelSpec:
    """Expand the formula, and collect the columns and ``env`` entries that it references."""
    response = parse_sides(text)[0]
    if response is None:
        raise FormulaError("A formula needs a response, as in 'y ~ x'.", text, (0, 0))
    weights, option_columns = parse_weights_expression(options.weights, header), options.columns
    if weights is not None:
        option_columns = [key for key in option_columns if key != options.weights]
    check_columns_exist(option_columns, header, list_columns)
    dot_columns: tuple[str, ...] = ()
    if has_dot(text):
        sides = response, *(parse_instrument_sides(text) or ())
        excluded = {*(name.name for side in sides for name in find_names(side)), *option_columns}
        excluded.update(
            node.name for node in parse_absorbed_variables(text) if isinstance(node, Name)
        )
        dot_columns = tuple(name for name in list_columns() if name not in excluded)
    formula = expand_formula(text, dot_columns)
    env: dict[str, Any] = {}

    def collect_columns(nodes: Iterable[Node], text: str) -> list[str]:
        column_names = []
        for node in nodes:
            for name in find_names(node):
                if name.name in header:
                    column_names.append(name.name)
                elif matrix_names := find_matrix_columns(name.name, header):
                    column_names += matrix_names
                elif name.name in options.env:
                    env[name.name] = freeze_constant(options.env[name.name])
                elif name.name not in CONSTANTS:
                    raise make_unknown_name_error(name, text, list_columns(), options.env)
            if options.env:
                functions = _find_called_functions(node)
                env.update({f: options.env[f] for f in functions if callable(options.env.get(f))})
        return column_names

    right_side = (*formula.variables, *formula.offsets, *formula.absorbed_variables)
    predictors = collect_columns(right_side, text)
    predictors += find_panel_columns(right_side, options, env)
    inputs = [*collect_columns((response,), text), *predictors, *option_columns]
    inputs += collect_columns(formula.instrument_variables, text)
    if weights is not None:
        inputs += collect_columns([weights], str(options.weights))
    for variable in required:
        inputs += (
            collect_columns([variable], str(variable)) if isinstance(variable, Node) else [variable]
        )
    collect_columns(formula.removed_variables, text)
    columns = inputs.copy()
    if isinstance(subset := options.subset, str):
        columns += collect_columns([parse_expression(subset)], subset)
    elif subset is not None:
        columns.append(subset)
    keys = _deduplicate_keys(predictors), _deduplicate_keys(inputs), _deduplicate_keys(columns)
    return ModelSpec(formula, options, *keys, env, required)


def find_panel_columns(
    nodes: Iterable[Node], options: FitOptions, env: Container[str]
) -> list[str]:
    """Return the named columns of `unit` and `time` that the shifts in `nodes` read."""
    if not options.panel_columns:
        return []
    shifts = resolve_shift_keys(nodes, env, options.shift_defaults).values()
    used = {key for keys in shifts for key in (*keys.by, *keys.time)}
    return [
        key for key in options.panel_columns if isinstance(key, str) and quote_name(key) in used
    ]


def parse_weights_expression(weights: ColumnKey | None, columns: Container[Any]) -> Node | None:
    """Parse ``weights`` if it is an expression such as ``"1 / x^2"``; else return None."""
    if isinstance(weights, str) and weights not in columns and _OPERATOR_CHARACTERS & set(weights):
        return parse_expression(weights)
    return None


def check_columns_exist(
    keys: Iterable[ColumnKey], header: Container[Any], list_columns: Any
) -> None:
    """Raise `DataError` if a column name in ``keys`` is not in ``header``."""
    for name in keys:
        if isinstance(name, str) and name not in header:
            default_hint = (
                _NO_EXPRESSION_MESSAGE
                if _OPERATOR_CHARACTERS & set(name)
                else describe_columns(list_columns())
            )
            hint = explain_absent_column(name, list_columns()) or default_hint
            raise DataError(f"There is no column {name!r}.{hint}")


def _deduplicate_keys[T](keys: list[T]) -> tuple[T, ...]:
    """Remove duplicates from ``keys``, preserving order."""
    return tuple(dict.fromkeys(keys))


@lru_cache(maxsize=256)
def _find_called_functions(node: Node) -> frozenset[str]:
    """Return the names of the functions that ``node`` calls."""
    return frozenset(child.function for child in node.walk() if isinstance(child, Call))
