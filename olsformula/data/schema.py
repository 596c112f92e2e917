"""The schema of the fitted columns, and casting of new data to it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from olsformula.data.columns import (
    NARROW_FLOAT_DTYPES,
    Column,
    Factor,
    FloatPrecision,
    get_missing_mask,
    get_narrow_dtype,
    is_string_like,
    parse_times,
    to_factor,
)
from olsformula.data.temporal import TemporalArray, get_timezone, to_naive_local, to_timezone
from olsformula.exceptions import DataError

_TEMPORAL_TYPES = {"M": "dates", "m": "durations"}
_SCHEMA_TYPES = ("dates", "durations", "categories", *NARROW_FLOAT_DTYPES.values())
type Schema = tuple[tuple[str, str, str | None], ...]  # (column name, logical type, timezone)


def get_logical_type(column: Column) -> str:
    """Return "numbers", "dates", "durations", "booleans", "categories" or "text"."""
    if not isinstance(column, Factor):
        return _TEMPORAL_TYPES.get(column.dtype.kind, "numbers")
    return "booleans" if column.is_logical else "categories" if column.is_categorical else "text"


def infer_schema(columns: Mapping[str, Column]) -> Schema:
    """Return schema entries for the temporal, categorical and narrow float ``columns``."""
    return tuple(
        (name, type_name, _get_timezone_name(column))
        for name, column in columns.items()
        if not (type(column) is np.ndarray and column.dtype.char == "d")  # a fast path
        and (type_name := get_narrow_dtype(column) or get_logical_type(column)) in _SCHEMA_TYPES
    )


def cast_to_schema(columns: Mapping[str, Column], schema: Schema) -> dict[str, Column]:
    """Cast new ``columns`` to the types that ``schema`` recorded during the fit."""
    types = {name: (type_name, timezone) for name, type_name, timezone in schema}
    return {
        name: _cast_to_fitted_type(name, column, *types.get(name, (None, None)))
        for name, column in columns.items()
    }


def infer_precision(columns: Mapping[str, Column], schema: Schema) -> FloatPrecision:
    """Return the float precision of ``columns``.

    A column is narrow if its current dtype or its type in ``schema`` is float16 or float32.
    """
    fitted_dtypes = {name: kind for name, kind, _ in schema if kind in NARROW_FLOAT_DTYPES.values()}
    dtypes = {
        get_narrow_dtype(column) or fitted_dtypes.get(name)
        for name, column in columns.items()
        if not isinstance(column, Factor)
    }
    return FloatPrecision(sorted(filter(None, dtypes)), has_wider_dtype=None in dtypes)


def _get_timezone_name(column: Column) -> str | None:
    """Return the name of the timezone of ``column``, or None if it has none."""
    return None if (timezone := get_timezone(column)) is None else str(timezone)


def _cast_to_fitted_type(
    name: str, column: Column, fitted_type: str | None, timezone: str | None
) -> Column:
    """Cast ``column`` to ``fitted_type``, which is None if it has no schema entry."""
    actual_type = get_logical_type(column)
    if fitted_type == "categories":  # as.numeric() numbers categories, but parses other values
        return replace(to_factor(column), is_categorical=True)
    if fitted_type and fitted_type in _TEMPORAL_TYPES.values():
        return cast_to_temporal(name, column, fitted_type, timezone)
    if isinstance(column, TemporalArray):
        if column.isna().all():
            return np.full(len(column), np.nan)
        raise _make_type_mismatch_error(name, actual_type, f"no {actual_type}")
    if fitted_type and isinstance(column, np.ndarray) and column.dtype == float:
        with np.errstate(over="ignore"):  # restore the narrow dtype if that is lossless
            narrowed = column.astype(fitted_type)
        return narrowed if np.array_equal(narrowed, column, equal_nan=True) else column
    if isinstance(column, Factor) and actual_type == "categories":
        return replace(column, is_categorical=False)
    return column


def cast_to_temporal(name: str, column: Column, logical_type: str, timezone: Any) -> TemporalArray:
    """Cast ``column`` to ``logical_type``, which is "dates" or "durations".

    Timezone-naive dates are local times in ``timezone``.
    """
    actual_zone = _get_timezone_name(column)
    if get_logical_type(column) == logical_type and (
        actual_zone == (timezone and str(timezone)) or (not timezone and actual_zone == "UTC")
    ):
        result: TemporalArray = column if timezone else to_naive_local(column)  # type: ignore[assignment]
        return result
    is_empty = get_missing_mask(column).all()
    if not (get_logical_type(column) == logical_type or is_string_like(column) or is_empty):
        raise _make_type_mismatch_error(name, get_logical_type(column), logical_type)
    if not is_empty and ((actual_zone and not timezone) or not _is_valid_timezone(timezone)):
        raise DataError(
            f"The time zone of {name!r} is {actual_zone} here, but was {timezone} in the fit. "
            "Convert it to the fitted time zone with .dt.tz_convert or .dt.tz_localize."
        )
    timezone = timezone if _is_valid_timezone(timezone) else None
    try:
        times: TemporalArray = (
            parse_times(to_factor(column), "M" if logical_type == "dates" else "m", timezone)
            if is_empty or is_string_like(column)
            else to_timezone(column, timezone)
        )
    except DataError as error:
        raise DataError(f"{name!r} held {logical_type} in the fit, but {error}") from None
    return times


def _is_valid_timezone(timezone: Any) -> bool:
    """Return whether pandas accepts ``timezone``.

    The timezones of some libraries cannot be reconstructed from their names.
    """
    try:
        pd.Timestamp(0, tz=timezone)
    except KeyError, ValueError:
        return False
    return True


def _make_type_mismatch_error(name: str, actual_type: str, fitted_type: str) -> DataError:
    """Build the error for a column whose logical type differs from its type in the fit."""
    return DataError(
        f"{name!r} holds {actual_type} here, but held {fitted_type} in the fit. "
        "Convert it to the fitted type."
    )
