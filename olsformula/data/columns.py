"""The value types of expressions, and conversions between them.

Per-row values are numeric arrays, `TemporalArray`, `Factor` and `Basis`. Constants are numbers,
strings, booleans, dates, durations, None, tuples of those, and any object from ``env``.
"""

import unicodedata
from array import array
from collections.abc import Container, Iterable, Sequence, Set
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from olsformula.array_types import Array, BoolArray, FloatArray, IntArray
from olsformula.data.temporal import (
    TemporalArray,
    format_time_labels,
    is_temporal,
    parse_dates,
    parse_durations,
    to_days,
)
from olsformula.data.validation import suggest_conversion
from olsformula.exceptions import DataError, FormulaError, format_list

type Level = str | int | float | bool
LOGICAL_LEVELS = (False, True)
OMITTED_VALUE = ...  # in `env`, for a value that a saved or pickled model does not store
_HEAD_ROW_COUNT = 65_536  # The leading rows usually contain every level of a small factor.
_MIN_DIRECT_CODING_ROWS = 2_000
_LEVEL_SEARCH_ROWS = 10_000  # the first rows, which often include every level
_SEQUENCE_TYPES = (list, tuple, range, np.ndarray, pd.api.extensions.ExtensionArray)
_BOOLEAN_ALIASES = {"TRUE": "True", "FALSE": "False", "True": "TRUE", "False": "FALSE"}
NARROW_FLOAT_DTYPES = {"e": "float16", "f": "float32"}  # by NumPy's character code


@dataclass(frozen=True)
class Factor:
    """Strings, categories or booleans, as an index into ``levels`` per row; -1 is missing."""

    codes: IntArray
    levels: tuple[Level, ...]  # from `to_group_labels`, possibly a packed array of integers
    is_ordered: bool = False
    is_categorical: bool = True  # False for strings that were not declared categorical
    contrast: Any = None
    is_unsorted: bool = False  # string levels in order of appearance, sufficient for grouping

    @property
    def is_logical(self) -> bool:
        """Whether the levels are exactly False and True."""
        return len(self.levels) == 2 and self.levels[0] is False and self.levels[1] is True

    @property
    def labels(self) -> list[str]:
        """The levels formatted as strings."""
        return [format_level(level) for level in self.levels]

    def recode_levels(self, new_codes: Sequence[int] | IntArray, levels: Iterable[Level]) -> Factor:
        """Map level ``k`` to ``levels[new_codes[k]]``, or to missing if that code is -1."""
        codes = self.codes
        if list(new_codes) != list(range(len(new_codes))):
            codes = np.array([*new_codes, -1], dtype=np.intp).take(codes)
        return Factor(codes, tuple(levels), self.is_ordered, self.is_categorical, self.contrast)

    def align_levels(self, levels: Sequence[Level]) -> Factor:
        """Recode to ``levels``, matching by label. Unmatched values become missing."""
        code_by_label = {format_level(level): k for k, level in enumerate(levels)}
        return self.recode_levels([code_by_label.get(name, -1) for name in self.labels], levels)

    def find_observed_levels(self, rows: BoolArray | IntArray | None = None) -> tuple[Level, ...]:
        """Return the levels that occur in ``rows`` (by default, in all rows)."""
        is_observed = np.zeros(len(self.levels) + 1, dtype=bool)
        codes = self.codes if rows is None else self.codes[rows]
        for segment in (codes[:_LEVEL_SEARCH_ROWS], codes[_LEVEL_SEARCH_ROWS:]):
            is_observed[segment] = True
            if is_observed[:-1].all():
                return self.levels
        return tuple(compress(self.levels, is_observed.tolist()))

    def map_levels(self, level_values: Sequence[Any] | Array, fill_value: Any = np.nan) -> Array:
        """Return ``level_values[code]`` for each row, and ``fill_value`` for missing rows."""
        values: Array = np.concatenate([level_values, [fill_value]])
        return values.take(self.codes)


@dataclass(frozen=True)
class Basis:
    """A variable with multiple numeric columns, such as a polynomial or spline basis."""

    columns: FloatArray  # shape (column_count, row_count)
    suffixes: tuple[str, ...]

    @classmethod
    def from_columns(cls, columns: FloatArray) -> Basis:
        """Create a basis from ``columns``, with the suffixes ``[0]``, ``[1]`` and so on."""
        return cls(np.ascontiguousarray(columns), tuple(f"[{k}]" for k in range(len(columns))))


type Column = Array | TemporalArray | Factor
type Variable = Array | Factor | Basis  # as stored in a model frame, with times as days
_PER_ROW_TYPES = np.ndarray | Factor | Basis | TemporalArray


def normalize_string(text: str) -> str:
    """Strip surrounding whitespace from ``text`` and normalize it to NFC."""
    return unicodedata.normalize("NFC", text.strip())


def format_level(level: object) -> str:
    """Return the label that identifies ``level``: 6, 6.0 and "6" have the same label."""
    if isinstance(level, float):
        return str(int(level)) if level.is_integer() and abs(level) < 2**63 else f"{level:.15g}"
    return str(level)


def normalize_level(level: Any, labels: Container[str]) -> Any:
    """Normalize ``level`` to match ``labels``: strip it, and map "TRUE" to or from "True"."""
    if isinstance(level, str) and level not in labels:
        level = normalize_string(level)
    alias = _BOOLEAN_ALIASES.get(format_level(level))
    is_aliased = alias is not None and alias in labels and format_level(level) not in labels
    return alias if is_aliased else level


def get_level_sort_key(level: Level) -> tuple[Any, ...]:
    """Return a locale-independent sort key for ``level``.

    Numbers sort by value. Strings sort alphabetically, with lowercase first among ties.
    """
    if not isinstance(level, str):
        return (0, level)
    if level.isascii():
        return (1, level.lower(), level.swapcase())
    return (1, _strip_accents(level).casefold(), level.casefold(), level.swapcase())


def _strip_accents(text: str) -> str:
    """Remove combining marks from ``text``."""
    return "".join(c for c in unicodedata.normalize("NFD", text) if not unicodedata.combining(c))


def make_sorted_factor(
    codes: IntArray, values: Sequence[Level | None], is_categorical: bool = True
) -> Factor:
    """Build a factor with sorted levels from ``codes`` that index ``values``.

    ``values`` may be unsorted, and may contain duplicates and None (missing).
    """
    level_by_label = {format_level(value): value for value in values if value is not None}
    levels = sorted(level_by_label.values(), key=get_level_sort_key)
    code_by_label = {format_level(level): k for k, level in enumerate(levels)}
    new_codes = [-1 if value is None else code_by_label[format_level(value)] for value in values]
    return Factor(codes, (), is_categorical=is_categorical).recode_levels(new_codes, levels)


def make_string_factor(codes: IntArray, strings: list[str], is_categorical: bool = False) -> Factor:
    """Build an unsorted factor from ``codes`` that index the distinct ``strings``.

    Blank strings are missing. An id column can have nearly one level per row, so a Python loop over
    levels runs only if some need normalization.
    """
    levels = list(map(str.strip, strings))
    if not "".join(levels).isascii():
        levels = list(map(partial(unicodedata.normalize, "NFC"), levels))
    if levels != strings or not all(levels):
        code_by_label: dict[str, int] = {}
        new_codes = [
            code_by_label.setdefault(text, len(code_by_label)) if text else -1 for text in levels
        ]
        codes, levels = np.array([*new_codes, -1], dtype=np.intp).take(codes), list(code_by_label)
    return Factor(codes, tuple(levels), is_categorical=is_categorical, is_unsorted=True)


def sort_levels(column: Column) -> Column:
    """Sort the levels of an unsorted factor. Any other ``column`` is returned unchanged."""
    if not (isinstance(column, Factor) and column.is_unsorted):
        return column
    keys = _compute_sort_keys(column.levels)
    order = sorted(range(len(keys)), key=keys.__getitem__)
    new_codes = [0] * len(order)
    for new_code, old_code in enumerate(order):
        new_codes[old_code] = new_code
    return column.recode_levels(new_codes, map(column.levels.__getitem__, order))


def _compute_sort_keys(levels: Sequence[Any]) -> Sequence[Any]:
    """Return keys that sort ``levels`` as `get_level_sort_key` does.

    Single-case ASCII strings take a fast path, as id columns can have nearly one level per row.
    """
    text = "".join(levels) if set(map(type, levels)) == {str} else None
    is_single_case = text is not None and text.isascii() and text in (text.lower(), text.upper())
    return list(map(str.lower if is_single_case else get_level_sort_key, levels))


def make_logical(values: BoolArray, missing_mask: BoolArray | None = None) -> Factor:
    """Build a boolean factor from ``values``, with the rows in ``missing_mask`` missing."""
    codes = values.astype(np.int8)
    if missing_mask is not None:
        codes[missing_mask] = -1
    return Factor(codes, LOGICAL_LEVELS)


def is_per_row(value: object) -> bool:
    """Return whether ``value`` has one element per row, as opposed to being a constant."""
    return isinstance(value, _PER_ROW_TYPES)


def is_string_like(value: object) -> bool:
    """Return whether ``value`` is a string or a non-boolean factor."""
    return isinstance(value, str) or (isinstance(value, Factor) and not value.is_logical)


def parse_times(text: str | Factor, kind: str, timezone: Any = None) -> Any:
    """Parse a string or factor as dates (``kind="M"``) or durations (``kind="m"``)."""
    strings = [text.strip()] if isinstance(text, str) else [*text.labels, ""]
    times = parse_dates(strings, timezone) if kind == "M" else parse_durations(strings)
    return times[0] if isinstance(text, str) else times[text.codes]


def freeze_constant(value: Any) -> Any:
    """Convert ``value`` from ``env`` to an interpreter constant, copying any sequence.

    Later mutation of the original sequence then does not affect the model.
    """
    if isinstance(value, np.datetime64):  # item() would give nanoseconds as a plain integer
        return pd.Timestamp(value)
    if isinstance(value, np.timedelta64):
        return pd.Timedelta(value)
    if isinstance(value, np.ndarray) and not value.ndim:
        return freeze_constant(value[()])
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Set):
        value = sorted(value, key=str)
    if isinstance(value, _SEQUENCE_TYPES) or hasattr(value, "to_list"):
        return tuple(map(freeze_constant, value))
    return float(value) if type(value) is int and abs(value) < 2**53 else value


def to_numeric(value: Any) -> Any:
    """Convert per-row values to a float64 array, and constants to a float or float tuple."""
    if isinstance(value, np.ndarray):
        return value.astype(float, copy=False)
    if isinstance(value, Factor):
        if value.is_logical or not value.levels:
            return value.map_levels([0.0, 1.0])
        raise DataError(
            f"Expected numbers, but found text or categories: {format_list(value.levels)}. "
            + (suggest_conversion(value.labels) or "Use a column of numbers, or recode this one.")
        )
    if isinstance(value, Basis) and len(value.columns) == 1:
        return value.columns[0]
    if isinstance(value, tuple) and not any(isinstance(item, tuple) for item in value):
        return tuple(map(to_numeric, value))
    if isinstance(value, int | float):
        return float(value)
    if is_temporal(value):
        days = to_days(value)
        return days if days.ndim else float(days)
    description = "several columns" if isinstance(value, Basis) else repr(value)
    raise FormulaError(f"Expected a number or a numeric column, but found {description}.")


def to_factor(value: object, name: object = None) -> Factor:
    """Convert ``value`` to a factor of its distinct values. ``name`` is used in errors."""
    if isinstance(value, Factor):
        return value
    if isinstance(value, TemporalArray):
        codes, times = pd.factorize(cast(Any, value), sort=True)
        return Factor(codes, format_time_labels(times))
    if not isinstance(value, np.ndarray):
        raise FormulaError(f"A factor needs one column of values; got {type(value).__name__}.")
    if factor := _encode_dense_integers(value):
        return Factor(factor.codes, tuple(factor.levels))
    codes, uniques = pd.factorize(value, sort=value.dtype.kind in "iuf")
    if value.dtype.kind == "f":
        _reject_rounded_ids(uniques.astype(value.dtype, copy=False), name)
    if value.dtype == float and np.array_equal(np.trunc(uniques).clip(-(2**62), 2**62), uniques):
        uniques = uniques.astype(np.int64)  # integers promoted to float by a missing value
    # Avoid a Python loop: an id column can have nearly one level per row.
    if uniques.dtype.kind in "iu":
        return Factor(codes, tuple(uniques.tolist()))
    if get_narrow_dtype(value):
        uniques = to_shortest_decimal(uniques.astype(value.dtype))
    return make_sorted_factor(codes, [to_level(number) for number in uniques.tolist()])


def to_group_labels(value: object, name: object = None) -> Factor:
    """Convert ``value`` like `to_factor`, for use as absorbed or cluster labels.

    Integer ids stay in a packed array, which takes a fifth of the memory of a tuple. It can be
    indexed and iterated like one, but it does not compare equal to one.
    """
    factor = _encode_dense_integers(value) if isinstance(value, np.ndarray) else None
    return factor or to_factor(value, name)


def _reject_rounded_ids(uniques: Array, name: object) -> None:
    """Raise if the floats ``uniques`` exceed the exact integer range of their dtype.

    Distinct ids may have been rounded to one value. Round numbers such as 1e18 are not treated as
    ids.
    """
    float_info = np.finfo(uniques.dtype)
    large_values = uniques[np.abs(uniques) >= 2.0 ** (float_info.nmant + 1)]
    for number in large_values[np.isfinite(large_values)]:
        if uniques.dtype.type(f"{number:.{float_info.precision}g}") != number:
            raise DataError(
                f"{'The column' if name is None else repr(name)} has labels such as {number:.0f}, "
                f"which are too long for {uniques.dtype}, so different ids may have been rounded "
                "to one. pandas casts integers to floats if any is missing. Read the column again "
                "as text or as Int64, with dtype= in pd.read_csv."
            )


def _encode_dense_integers(values: Array) -> Factor | None:
    """Encode integers in a narrow range, such as ids or years, without hashing or sorting.

    The levels are a packed array. Returns None for any other ``values``, or if they are few.
    """
    if len(values) < _MIN_DIRECT_CODING_ROWS:
        return None
    if values.dtype.kind not in "iu" and values.dtype != float:
        return None
    low, high = values.min().item(), values.max().item()
    if not (high - low < 2 * len(values) and abs(low) < 2**52):  # also rejects NaN
        return None
    integers = values.astype(np.intp, copy=False)
    if values.dtype == float and not np.array_equal(integers, values):
        return None
    # A read-only array shares memory with a table, and the codes may outlive its verification.
    codes: IntArray = integers - int(low) if low or not integers.flags.writeable else integers
    codes, is_observed = compact_codes(codes, int(high - low) + 1)
    levels = np.flatnonzero(is_observed).astype(np.int64, copy=False) + int(low)
    return Factor(codes, cast(Any, array("q", levels.tobytes())))


def compact_codes(codes: IntArray, level_count: int) -> tuple[IntArray, BoolArray]:
    """Renumber ``codes`` without gaps, and return a mask of the levels that occur in them."""
    is_observed = np.zeros(level_count, dtype=bool)
    for rows in (slice(_HEAD_ROW_COUNT), slice(_HEAD_ROW_COUNT, None)):
        is_observed[codes[rows]] = True
        if is_observed.all():
            return codes, is_observed
    return (np.cumsum(is_observed) - 1).take(codes), is_observed


def to_level(number: float) -> int | float:
    """Convert an integral float within the int64 range to int. Others are unchanged."""
    is_integral = isinstance(number, float) and number.is_integer() and abs(number) < 2**63
    return int(number) if is_integral else number


def is_finite(values: Array) -> bool:
    """Return whether ``values`` contains no NaN, NaT or infinity."""
    return values.dtype.kind not in "fmM" or np.count_nonzero(np.isfinite(values)) == values.size


def get_missing_mask(value: Variable | TemporalArray) -> BoolArray:
    """Return a boolean mask of the rows in which ``value`` is missing."""
    if isinstance(value, Factor):
        return value.codes < 0
    if isinstance(value, Basis):
        return np.asarray(np.isnan(value.columns).any(axis=0))
    return np.asarray(pd.isna(value))


def get_narrow_dtype(column: object) -> str | None:
    """Return "float16" or "float32" if ``column`` has that dtype, otherwise None."""
    return NARROW_FLOAT_DTYPES.get(column.dtype.char) if isinstance(column, np.ndarray) else None


def to_shortest_decimal(values: Array) -> FloatArray:
    """Convert ``values`` to the shortest round-trip decimals: 0.1, not 0.10000000149."""
    return values.astype(str).astype(float)


class FloatPrecision(NamedTuple):
    """The float precision of the columns that an expression references.

    In float32, 0.3 is 0.30000001192. In a comparison, a value that equals the narrow representation
    of the other operand is therefore snapped to that operand. No value is rounded.
    """

    narrow_dtypes: list[str]
    has_wider_dtype: bool  # if so, integral values may be ids or times, and are not snapped

    def snap_values(self, values: Any, others: Any) -> Any:
        """Snap ``values`` to the ``others`` that they equal in a narrow dtype.

        Only numeric columns are modified.
        """
        if not isinstance(values, np.ndarray):
            return values
        constants = others if isinstance(others, tuple) else (others,)
        for dtype in self.narrow_dtypes:
            with np.errstate(over="ignore", invalid="ignore"):
                if isinstance(others, np.ndarray):
                    narrowed = others.astype(dtype).astype(float)
                    is_snapped = (values == narrowed) & self._is_snappable(narrowed)
                    values = np.where(is_snapped, others, values)
                elif all(isinstance(constant, float) for constant in constants):
                    values = self._snap_to_constants(
                        np.array(constants), values.astype(float), dtype
                    )
        return values

    def _snap_to_constants(
        self, constants: FloatArray, values: FloatArray, dtype: str
    ) -> FloatArray:
        """Replace each of ``values`` that represents a constant in ``dtype`` by that constant."""
        narrowed = constants.astype(dtype)
        # A constant such as a median may itself be a narrow value, compared with a float64 0.3.
        aliases = np.where(narrowed == constants, to_shortest_decimal(narrowed), narrowed)
        is_usable = self._is_snappable(narrowed) & ~np.isin(aliases, constants)
        aliases, first_indices = np.unique(aliases[is_usable], return_index=True)
        indices = pd.Index(aliases).get_indexer(pd.Index(values))
        targets = np.append(constants[is_usable][first_indices], 0)
        return np.where(indices < 0, values, targets[indices])

    def _is_snappable(self, narrowed: Array) -> BoolArray:
        """Return a mask of the ``narrowed`` values that are eligible for snapping."""
        is_eligible: BoolArray = np.isfinite(narrowed) & (narrowed != 0)
        return is_eligible & (narrowed % 1 != 0) if self.has_wider_dtype else is_eligible
