"""The registry of built-ins, R-style argument matching and argument validation."""

import datetime
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from olsformula.api_hints import suggest_equivalent
from olsformula.array_types import FloatArray, IntArray
from olsformula.data.columns import Basis, Factor, is_per_row, make_logical, to_level, to_numeric
from olsformula.exceptions import FormulaError, format_list, suggest_name
from olsformula.transforms.state import StateFitter
from olsformula.validation import make_argument_error

# The keyword and value of each argument of a call; the keyword is None if positional.
type Arguments = Sequence[tuple[str | None, Any]]
_BUILTINS: dict[str, Builtin] = {}


class Builtin:
    """A Python function called with R's argument matching.

    A stateful function also receives a `StateFitter` as its first argument.
    """

    def __init__(self, function: Callable[..., Any], is_strict: bool) -> None:
        self.function = function
        self.is_strict = is_strict  # if so, NaN from non-missing arguments is undefined
        self.signature = inspect.signature(function)
        parameters = self.signature.parameters.values()
        self.is_stateful = "fit_state" in self.signature.parameters
        names = [p.name for p in parameters if p.kind != p.VAR_POSITIONAL]
        self.keyword_names = names[self.is_stateful :]
        self.positional_names = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
        self.required_names = {p.name for p in parameters if p.default is p.empty}
        self.is_variadic = any(p.kind == p.VAR_POSITIONAL for p in parameters)

    def __call__(self, arguments: Arguments, fit_state: StateFitter) -> Any:
        positional, keywords = self.bind_arguments(arguments, fit_state)
        return self.function(*positional, **keywords)

    def bind_arguments(
        self, arguments: Arguments, fit_state: StateFitter
    ) -> tuple[list[Any], dict[str, Any]]:
        """Bind ``arguments`` as R does: keywords first, then the others by position."""
        keywords = {self.resolve_keyword(key): value for key, value in arguments if key}
        positional = [fit_state] * self.is_stateful + [value for key, value in arguments if not key]
        if len(keywords) + len(positional) < len(arguments) + self.is_stateful:
            keys = [key for key, _ in arguments if key]
            raise FormulaError(f"An argument is given twice among {format_list(keys)}.")
        if not self.is_variadic:
            unbound_names = [name for name in self.positional_names if name not in keywords]
            keywords.update(zip(unbound_names, positional, strict=False))
            if len(positional) > len(unbound_names):
                raise FormulaError(
                    f"Too many arguments. It takes {format_list(self.keyword_names)}."
                )
            if self.required_names <= keywords.keys():
                return [], keywords
            positional = []
        try:
            self.signature.bind(*positional, **keywords)
        except TypeError as error:
            raise FormulaError(f"{str(error).capitalize()}.") from None
        return positional, keywords

    def resolve_keyword(self, key: str) -> str:
        """Return the parameter name for the R keyword ``key``, or for its unique prefix.

        For example, ``Boundary.knots`` resolves to ``boundary_knots``.
        """
        prefix = key.lower().replace(".", "_")
        matches = [name for name in self.keyword_names if name.startswith(prefix)]
        if prefix in matches or len(matches) == 1:
            return min(matches, key=len)
        raise FormulaError(
            f"There is no argument {key!r}. It takes {format_list(self.keyword_names, 12)}."
        )


def builtin[Function: Callable[..., Any]](
    *names: str, strict: bool = True
) -> Callable[[Function], Function]:
    """Return a decorator that registers a formula function under each of ``names``.

    If ``strict``, a NaN result from non-missing arguments is undefined rather than missing.
    """

    def register(function: Function) -> Function:
        _BUILTINS.update(dict.fromkeys(names, Builtin(function, strict)))
        return function

    return register


def normalize_function_name(name: str) -> str:
    """Normalize ``name``: ``splines::ns`` to ``ns``, and ``numpy.log`` to ``np.log``."""
    name = name.rpartition("::")[2]
    return name.replace("numpy.", "np.", 1) if name.startswith("numpy.") else name


def find_builtin(name: str) -> Builtin | None:
    """Return the built-in or NumPy ufunc called ``name``, or None if there is none."""
    name = normalize_function_name(name)
    if name.startswith("np."):
        ufunc = vars(np).get(name.removeprefix("np."))
        if name not in _BUILTINS and isinstance(ufunc, np.ufunc) and ufunc.nout == 1:
            return Builtin(_wrap_ufunc(ufunc), is_strict=True)
    return _BUILTINS.get(name)


def describe_unknown_function(name: str) -> str:
    """Return the error message, with a hint, for the unknown function ``name``."""
    if name == "Error":
        return (
            "Error() tests each term in its own stratum, which one fitted model cannot do. "
            "Pass the same formula to ols.fit_aov(formula, data)."
        )
    receiver, _, method = name.rpartition(".")
    env_hint = f"To use your own, pass env={{{name!r}: function}}."
    if receiver not in ("", "np", "numpy", "as", "is"):
        if method in _BUILTINS:
            return f"Unknown function {name!r}. A formula has no methods: write {method}(x)."
        hint = suggest_equivalent(method, "method in a formula")
        if hint or not suggest_name(name, _BUILTINS):
            hint = hint or f" Compute the column beforehand. {env_hint}"
            return f"Unknown function {name!r}. A formula has no methods.{hint}"
    hint = suggest_equivalent(name, "formula") or suggest_name(name, _BUILTINS)
    return f"Unknown function {name!r}.{hint} {env_hint}"


def _wrap_ufunc(ufunc: np.ufunc) -> Callable[..., Any]:
    """Wrap ``ufunc`` as a formula function that validates its inputs."""

    def call_ufunc(*inputs: Any) -> Any:
        if len(inputs) != ufunc.nin or ufunc.signature:
            raise FormulaError(
                f"np.{ufunc.__name__} takes {ufunc.nin} values and must be elementwise; "
                f"got {len(inputs)}."
            )
        try:
            return apply_elementwise(ufunc, *inputs)
        except TypeError:
            raise FormulaError(f"np.{ufunc.__name__} does not work on real numbers.") from None

    return call_ufunc


def check_lengths(values: Sequence[Any]) -> None:
    """Raise if a multi-element tuple in ``values`` meets a column or another length."""
    lengths = {len(value) for value in values if isinstance(value, tuple)} - {1}
    if lengths and len(lengths) + any(map(is_per_row, values)) > 1:
        raise FormulaError(
            "These values differ in length. Values that differ by row belong in a column of the "
            "data. To test for one of several values, use %in%."
        )


def apply_elementwise(function: Callable[..., Any], *inputs: Any) -> Any:
    """Apply the NumPy ``function`` in float64. Missing values propagate, also to booleans."""
    values = [to_numeric(value) for value in inputs]
    check_lengths(values)
    result = np.asarray(function(*map(np.asarray, values)))
    if not any(map(is_per_row, values)):
        return tuple(result.tolist()) if result.ndim else result.item()
    if result.dtype != bool:
        return result
    missing_masks = np.broadcast_arrays(*(np.isnan(value) for value in values))
    tests_for_missing = function in (np.isnan, np.isfinite)
    return make_logical(result, None if tests_for_missing else np.logical_or.reduce(missing_masks))


def to_column(value: Any) -> FloatArray:
    """Convert ``value`` to a float64 column. A constant raises `FormulaError`."""
    array = to_numeric(value)
    if not isinstance(array, np.ndarray):
        raise FormulaError(f"Expected a column, but found the constant {value!r}.")
    return array


def take_with_missing(value: Any, indices: IntArray) -> Any:
    """Select the rows ``indices`` of ``value``, with a missing value for index -1."""
    if isinstance(value, Factor):
        return replace(value, codes=np.concatenate([value.codes, [-1]]).take(indices))
    if isinstance(value, Basis):
        columns = [take_with_missing(column, indices) for column in value.columns]
        return replace(value, columns=np.array(columns))
    return pd.api.extensions.take(value, indices, allow_fill=True)


def make_call_error(name: str, constraint: str, value: Any, advice: str = "") -> Exception:
    """Build the `FormulaError` for the argument ``name`` of a formula function."""
    if isinstance(value, Factor | Basis):
        value = np.empty(0)  # a per-row value is shown by type, never by content
    shown = to_level(value) if isinstance(value, float) else value
    return make_argument_error(name, constraint, shown, advice, FormulaError)


def to_integer(value: Any, name: str, minimum: int, maximum: int = 20_000, advice: str = "") -> int:
    """Validate the argument ``name`` as an integer from ``minimum`` to ``maximum``."""
    if not (isinstance(value, int | float) and minimum <= value <= maximum and value == int(value)):
        raise make_call_error(name, f"an integer from {minimum:,} to {maximum:,}", value, advice)
    return int(value)


def to_boolean(value: Any, name: str) -> bool:
    """Validate the argument ``name`` as a boolean, 0 or 1, and return it as a bool."""
    if not (isinstance(value, int | float) and value in (0, 1)):
        raise make_call_error(name, "TRUE or FALSE", value)
    return bool(value)


def to_constants(value: Any, name: str, *, allow_times: bool = False) -> tuple[Any, ...]:
    """Validate the argument ``name`` as one or more constants, and return a tuple.

    Dates and durations are accepted only if ``allow_times``.
    """
    values = value if isinstance(value, tuple) else (value,)
    types = (str, int, float) + (datetime.date, datetime.timedelta) * allow_times
    if not all(isinstance(item, types) for item in values):
        raise make_call_error(name, "constants, as in c(1, 2)", value)
    return values


def to_floats(value: Any, name: str) -> tuple[float, ...]:
    """Convert the constant argument ``name`` to a tuple of non-missing floats."""
    values: tuple[float, ...] = to_numeric(to_constants(value, name, allow_times=True))
    if np.isnan(values).any():
        raise make_call_error(name, "free of missing values", values)
    return values
