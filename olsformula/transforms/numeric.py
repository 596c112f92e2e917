"""Elementwise formula functions."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from scipy import special

from olsformula.array_types import FloatArray
from olsformula.data.columns import (
    Basis,
    Factor,
    get_missing_mask,
    is_per_row,
    make_logical,
    make_sorted_factor,
    to_factor,
    to_numeric,
)
from olsformula.exceptions import DataError, FormulaError, format_list
from olsformula.transforms.registry import (
    apply_elementwise,
    builtin,
    to_boolean,
    to_column,
    to_constants,
    to_integer,
)
from olsformula.transforms.state import StateFitter
from olsformula.transforms.statistics import fit_range

_NUMPY_FUNCTION_NAMES = (
    "log2 log10 log1p exp expm1 sqrt abs sign floor trunc sin cos tan sinh cosh tanh"
)
_INVERTIBLE_TRIG_NAMES = "sin cos tan sinh cosh tanh"
_BOOLEAN_STRINGS = {
    **dict.fromkeys(["TRUE", "True", "true", "T"], 1.0),
    **dict.fromkeys(["FALSE", "False", "false", "F"], 0.0),
}


def _register_ufunc(name: str, ufunc: Callable[..., Any]) -> None:
    """Register the one-argument ``ufunc`` as the built-in ``name``."""
    builtin(name)(lambda x: apply_elementwise(ufunc, x))


for _name in _NUMPY_FUNCTION_NAMES.split():
    _register_ufunc(_name, getattr(np, _name))
for _name in _INVERTIBLE_TRIG_NAMES.split():
    _register_ufunc(f"a{_name}", getattr(np, f"arc{_name}"))
_register_ufunc("ceiling", np.ceil)
_register_ufunc("qlogis", special.logit)
_register_ufunc("plogis", special.expit)
_register_ufunc("qnorm", special.ndtri)
_register_ufunc("pnorm", special.ndtr)


@builtin("I", "offset")
def identity(x: Any) -> Any:
    """Return ``x`` unchanged."""
    return x


@builtin("c")
def concatenate(*values: Any) -> tuple[Any, ...]:
    """Implement R's ``c``: flatten constant ``values`` into one tuple."""
    return tuple(
        item for value in values for item in to_constants(value, "c(...)", allow_times=True)
    )


@builtin("[")
def make_list(*values: Any) -> tuple[Any, ...]:
    """Evaluate a list literal of constants."""
    if any(map(is_per_row, values)):
        raise FormulaError("A list holds constants, not columns.")
    return values


@builtin("cbind")
def cbind(*columns: Any) -> Basis:
    """Combine ``columns`` into a matrix, as R's ``cbind``."""
    if not columns:
        raise FormulaError("cbind() needs columns.")
    return Basis.from_columns(np.stack([to_column(values) for values in columns]))


@builtin("log")
def log(x: Any, base: Any = None) -> Any:
    """Compute the logarithm of ``x`` to ``base``, by default the natural logarithm."""
    if base is None:
        return apply_elementwise(np.log, x)
    if isinstance(base, float) and base in (2, 10):
        return apply_elementwise(np.log2 if base == 2 else np.log10, x)
    return apply_elementwise(lambda x, base: np.log(x) / np.log(base), x, base)


@builtin("atan2")
def atan2(y: Any, x: Any) -> Any:
    """Compute the angle of the point (``x``, ``y``) in radians."""
    return apply_elementwise(np.arctan2, y, x)


@builtin("round")
def round_to_digits(x: Any, digits: Any = 0) -> Any:
    """Round ``x`` to ``digits`` decimal places, as R does."""
    decimals = to_integer(digits, "digits", -300, 300)

    def round_nearest(x: FloatArray) -> Any:
        """Round ``x`` to the candidate that is nearer in float64, with ties to even."""
        power = 10.0**decimals
        steps = np.floor(x * power)
        down, up = steps / power, np.ceil(x * power) / power
        rounds_up = (up - x < x - down) | ((up - x == x - down) & (steps % 2 == 1))
        return np.where(np.abs(steps) >= 1e15, x, np.where(rounds_up, up, down))

    return apply_elementwise(round_nearest if decimals else np.rint, x)


@builtin("np.round", "np.around")
def numpy_round(a: Any, decimals: Any = 0) -> Any:
    """Round ``a`` to ``decimals`` digits, as ``np.round``."""
    return apply_elementwise(lambda a: np.round(a, to_integer(decimals, "decimals", -300, 300)), a)


@builtin("signif")
def signif(x: Any, digits: Any = 6) -> Any:
    """Round ``x`` to ``digits`` significant digits."""

    def round_significant(x: FloatArray) -> Any:
        decimals = to_integer(digits, "digits", 1, 22) - 1 - np.floor(np.log10(np.abs(x)))
        power = 10.0 ** np.abs(decimals)
        result = np.where(decimals >= 0, np.rint(x * power) / power, np.rint(x / power) * power)
        return np.where(np.isfinite(power), result, x)

    return apply_elementwise(round_significant, x)


def _reduce_elementwise(function: np.ufunc, values: tuple[Any, ...]) -> Any:
    """Reduce ``values`` elementwise with the binary ufunc ``function``."""
    if not values:
        raise FormulaError("At least one value is needed.")
    return apply_elementwise(lambda *arrays: reduce(function, arrays), *values)


@builtin("pmin")
def pmin(*values: Any, na_rm: Any = False) -> Any:
    """Compute the elementwise minimum of ``values``, skipping NaN if ``na_rm``."""
    return _reduce_elementwise(np.fmin if to_boolean(na_rm, "na.rm") else np.minimum, values)


@builtin("pmax")
def pmax(*values: Any, na_rm: Any = False) -> Any:
    """Compute the elementwise maximum of ``values``, skipping NaN if ``na_rm``."""
    return _reduce_elementwise(np.fmax if to_boolean(na_rm, "na.rm") else np.maximum, values)


@builtin("np.clip")
def clip(a: Any, a_min: Any, a_max: Any) -> Any:
    """Clip ``a`` to the range from ``a_min`` to ``a_max``; None means unbounded."""
    low, high = -math.inf if a_min is None else a_min, math.inf if a_max is None else a_max
    return pmin(pmax(a, low), high)


@builtin("is.na")
def is_na(x: Any) -> Any:
    """Return whether each value of ``x`` is missing, as R's ``is.na``."""
    return make_logical(get_missing_mask(x)) if is_per_row(x) else apply_elementwise(np.isnan, x)


@builtin("ifelse", "np.where", strict=False)
def ifelse(test: Any, yes: Any, no: Any) -> Any:
    """Select ``yes`` where ``test`` is true and ``no`` where false. Missing propagates."""

    def select_branch(test: FloatArray, yes: FloatArray, no: FloatArray) -> Any:
        return np.where(np.isnan(test), np.nan, np.where(test != 0, yes, no))

    branches = [v for v in (yes, no) if not (isinstance(v, float) and math.isnan(v))]
    are_boolean = [
        isinstance(v, bool) or (isinstance(v, Factor) and v.is_logical) for v in branches
    ]
    if any(
        isinstance(v, str | Factor) and not t for v, t in zip(branches, are_boolean, strict=True)
    ):
        return _select_strings(to_column(test), yes, no)
    result = apply_elementwise(select_branch, test, yes, no)
    is_logical = all(are_boolean) and is_per_row(result)
    return make_logical(result == 1, np.isnan(result)) if is_logical else result


def _select_strings(test: FloatArray, yes: Any, no: Any) -> Factor:
    """Evaluate ``ifelse`` as a factor, when ``yes`` or ``no`` is a string or a factor."""
    labels: list[str] = []
    codes = np.full(len(test), -1)
    for value, mask in ((yes, np.abs(test) > 0), (no, test == 0)):
        if isinstance(value, float) and math.isnan(value):
            continue
        if is_per_row(value):
            branch = to_factor(value)
        else:
            branch = Factor(np.array(0), to_constants(value, "yes/no")[:1])
        codes = np.where(mask & (branch.codes >= 0), branch.codes + np.intp(len(labels)), codes)
        labels += branch.labels
    return make_sorted_factor(codes, labels)


@builtin("as.numeric", "as.double")
def as_numeric(fit_state: StateFitter, x: Any) -> Any:
    """Convert ``x`` as R does: categories to one-based level numbers, strings by parsing."""
    if not isinstance(x, Factor) or x.is_logical:
        return to_numeric(x)
    if x.is_categorical:
        return _to_level_numbers(fit_state, x)
    return x.map_levels([parse_number(name) for name in x.labels])


def _to_level_numbers(fit_state: StateFitter, x: Factor) -> FloatArray:
    """Return the one-based level number of each row of ``x``. Unseen levels raise."""
    level_count = int(fit_range(fit_state, np.full(len(x.codes), float(len(x.levels))))[1])
    if unseen := x.levels[level_count:]:
        raise DataError(
            f"{format_list(unseen)} is not among the levels {format_list(x.levels[:level_count])}."
        )
    return x.map_levels(np.arange(1.0, level_count + 1))


def parse_number(text: str) -> float:
    """Parse ``text`` as a float, or return NaN if it is not numeric."""
    try:
        return float(text)
    except ValueError:
        return math.nan


@builtin("as.integer")
def as_integer(fit_state: StateFitter, x: Any) -> Any:
    """Convert ``x`` to numbers truncated toward zero, as R's ``as.integer``."""
    return apply_elementwise(np.trunc, as_numeric(fit_state, x))


@builtin("as.logical")
def as_logical(x: Any) -> Any:
    """Convert ``x`` to booleans. Nonzero is true; strings must be R booleans or numbers."""
    if isinstance(x, str):
        x = _parse_booleans([x])[0]
    elif isinstance(x, Factor) and not x.is_logical:
        factor = x.align_levels(x.find_observed_levels())
        x = factor.map_levels(_parse_booleans(factor.labels))
    return apply_elementwise(np.not_equal, x, 0.0)


def _parse_booleans(strings: list[str]) -> list[float]:
    """Parse ``strings``, which are R booleans or numbers, as floats."""
    values = [
        _BOOLEAN_STRINGS[text] if text in _BOOLEAN_STRINGS else parse_number(text)
        for text in strings
    ]
    if invalid := [text for text, value in zip(strings, values, strict=True) if math.isnan(value)]:
        raise DataError(
            f"{format_list(invalid)} is neither TRUE nor FALSE. "
            f"Compare instead, as in I(g == {invalid[-1]!r})."
        )
    return values
