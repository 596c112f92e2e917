"""Validation of arguments and of memory requirements."""

import reprlib
from collections.abc import Collection
from decimal import Decimal
from numbers import Integral
from typing import Any

import numpy as np

from olsformula.exceptions import DataError, OlsFormulaError, suggest_name
from olsformula.resources import get_available_memory

_MIN_CHECKED_BYTES = 32_000_000  # small requests skip the cost of reading the limits
_VALUE_REPR = reprlib.Repr(maxstring=80, maxother=80)


def make_argument_error(
    name: str,
    constraint: str,
    value: object,
    advice: str = "",
    error_type: type[OlsFormulaError] = OlsFormulaError,
) -> OlsFormulaError:
    """Build the error for parameter ``name``, whose ``value`` is not what ``constraint`` says.

    An array, table or function is shown by its type, and any other value by its shortened repr.
    """
    if isinstance(value, np.generic):
        value = value.item()
    is_opaque = hasattr(value, "shape") or callable(value)
    shown = type(value).__name__ if is_opaque else _VALUE_REPR.repr(value)
    return error_type(f"`{name}` must be {constraint}; got {shown}. {advice.strip()}".rstrip())


def check_integer(name: str, value: object, minimum: int, maximum: int | None = None) -> None:
    """Raise unless ``value`` is an integer from ``minimum`` to ``maximum``, inclusive."""
    integer = isinstance(value, Integral) and not isinstance(value, bool) and int(value)
    if integer is False or integer < minimum or (maximum is not None and integer > maximum):
        range_text = f"from {minimum} up" if maximum is None else f"from {minimum} to {maximum:,}"
        raise make_argument_error(name, f"an integer {range_text}", value)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise unless ``value`` is one of ``choices``. ``name`` is the parameter's name."""
    if not (isinstance(value, str) and value in choices):
        quoted = list(map(repr, choices))
        choices_text = " or ".join(quoted) if len(quoted) == 2 else f"one of {', '.join(quoted)}"
        raise make_argument_error(name, choices_text, value, suggest_name(str(value), choices))


def check_memory(value_count: int, subject: str, hint: str) -> None:
    """Raise `DataError` unless ``value_count`` float64 numbers fit in the available memory.

    ``subject`` starts the error message, and ``hint`` is its last sentence.
    """
    byte_count = 8 * int(value_count)
    if byte_count < _MIN_CHECKED_BYTES:
        return
    available = get_available_memory()
    if byte_count > available:
        limit = f"the {available / 1e9:,.1f} GB available"
    elif not _is_allocatable(byte_count):
        limit = "is available"
    else:
        return
    size = f"{Decimal(byte_count) / 10**9:,.1f} GB"
    raise DataError(f"{subject} needs about {size} of memory, which is more than {limit}. {hint}")


def _is_allocatable(byte_count: int) -> bool:
    """Reserve the memory without writing to it, to detect limits that the system does not list."""
    try:
        np.empty(byte_count, np.uint8)
    except MemoryError, ValueError:
        return False
    return True


def create_rng(seed: Any) -> np.random.Generator:
    """Create a NumPy generator from ``seed``, or raise `OlsFormulaError` if it is invalid."""
    try:
        return np.random.default_rng(seed)
    except TypeError, ValueError:
        raise make_argument_error(
            "seed", "a nonnegative integer, a NumPy Generator or None", seed
        ) from None
