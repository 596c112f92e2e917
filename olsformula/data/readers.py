"""Readers that convert one column, of any library and dtype, to an array or a factor."""

import datetime
import decimal
import numbers
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
lazy import polars as pl
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from olsformula.array_types import Array, IntArray
from olsformula.data.columns import (
    LOGICAL_LEVELS,
    Basis,
    Column,
    Factor,
    Level,
    Variable,
    format_level,
    make_logical,
    make_sorted_factor,
    make_string_factor,
    normalize_string,
    sort_levels,
    to_factor,
    to_level,
)
from olsformula.data.temporal import get_common_timezone, to_temporal_array
from olsformula.exceptions import DataError, format_list

INTERVAL_TYPE = "month_day_nano_interval"
_INTERVAL_LAYOUT = np.dtype([("months", "i4"), ("days", "i4"), ("nanoseconds", "i8")])
_DAYS_PER_MONTH = 30  # as when DuckDB converts an interval for pandas
MAX_EXACT_INTEGER = 2**53
_FAST_PATH_ARRAY_TYPES = (pd.arrays.ArrowStringArray, pd.arrays.StringArray, pd.Categorical)
_ARROW_STRING_TYPES = ("string", "large_string")
_NUMERIC_TYPE_PATTERN = re.compile(r"double|float(32|64)?|u?int(8|16|32|64)")  # Arrow and polars
_MIN_POLARS_ENCODING_ROWS = 4_000  # below this, polars query overhead exceeds the time saved


def _list_chunks(values: Any) -> list[Any]:
    """Return the Arrow chunks of ``values`` as a nonempty list."""
    return getattr(values, "chunks", [values]) or [pa.array([], values.type)]


def _join_chunks(values: Any) -> Any:
    """Return ``values`` as one Arrow array, which is a copy only if there are several chunks."""
    chunks = _list_chunks(values)
    return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)


def decode_intervals(values: Any) -> Array:
    """Convert the Arrow intervals in `values` to timedelta64 in microseconds. Null becomes NaT."""
    array = pa.concat_arrays(_list_chunks(values))
    is_null = array.is_null().to_numpy(zero_copy_only=False)
    parts = np.frombuffer(array.buffers()[1], _INTERVAL_LAYOUT, len(array)).copy()
    parts[is_null] = 0  # the bytes of a null are arbitrary, and can overflow
    days = parts["months"].astype(np.int64) * _DAYS_PER_MONTH + parts["days"]
    durations: Array = days.astype("m8[D]") + (parts["nanoseconds"] // 1000).astype("m8[us]")
    durations[is_null] = np.timedelta64("NaT", "us")
    return durations


def convert_date_offset(value: Any) -> Any:
    """Convert `value` to a duration if it is the DateOffset that pandas makes of an interval."""
    if type(value) is not pd.DateOffset or value.kwds.keys() != {"months", "days", "nanoseconds"}:
        return value
    parts = value.kwds
    days = parts["months"] * _DAYS_PER_MONTH + parts["days"]
    microseconds = np.timedelta64(parts["nanoseconds"] // 1000, "us")
    return value.n * (np.timedelta64(days, "D") + microseconds)


def decode_dictionary(values: Any, name: str) -> tuple[IntArray, Any]:
    """Decode the dictionary column `name` into codes (-1 for null) and the array that they index.

    That array may hold nulls and repeats. Arrow's own unification rejects nulls, and overflows
    when the chunks together have more entries than their index type can count.
    """
    chunks = _list_chunks(values)
    dictionaries = [max((chunk.dictionary for chunk in chunks), key=len)] * values.type.ordered
    codes, offset = [], 0
    for chunk in chunks:
        if not (dictionaries and chunk.dictionary.equals(dictionaries[-1])):
            offset += len(dictionaries[-1]) if dictionaries else 0
            dictionaries.append(chunk.dictionary)
            if values.type.ordered:
                _check_level_order(chunk.dictionary, dictionaries[0], name)
        indices = chunk.indices.cast("int64").fill_null(-1).to_numpy()
        codes.append(np.where(indices < 0, -1, indices + offset))
    return np.concatenate(codes), pa.concat_arrays(dictionaries)


def widen_dictionary_indices(schema: Any) -> Any:
    """Give each dictionary in `schema` 32-bit indices.

    A dataset takes its schema from its first file, but later files may have more levels.
    """
    for index, field in enumerate(schema):
        if pa.types.is_dictionary(field.type) and field.type.index_type.bit_width < 32:
            wide_type = pa.dictionary(pa.int32(), field.type.value_type, field.type.ordered)
            schema = schema.set(index, field.with_type(wide_type))
    return schema


def _check_level_order(dictionary: Any, longest_dictionary: Any, name: str) -> None:
    """Raise DataError if the two Arrow dictionaries order their levels differently."""
    levels = dictionary.drop_null().unique().to_pylist()
    all_levels, level_set = longest_dictionary.drop_null().unique().to_pylist(), set(levels)
    if levels != [level for level in all_levels if level in level_set]:
        raise DataError(
            f"Column {name!r} is ordered, so its chunks must agree on the order of its levels; got "
            f"{format_list(all_levels)} and {format_list(levels)}. Write every file with the same "
            "categories, or cast the column to strings and write ordered(g, levels = c(...))."
        )


def get_library_name(value: object) -> str | None:
    """Return "numpy", "polars" or "pyarrow" if ``value`` is of a type from that package.

    Base classes are included, and no package is imported. Returns None for other types.
    """
    packages = (base.__module__.partition(".")[0] for base in type(value).__mro__)
    return next((name for name in packages if name in ("numpy", "polars", "pyarrow")), None)


def is_fast_path_array(values: Any) -> bool:
    """Return whether ``values`` is a common array type that is read without a Series."""
    if type(values) is np.ndarray:
        return values.ndim == 1 and values.dtype.kind in "fiub"
    return isinstance(values, _FAST_PATH_ARRAY_TYPES)


def view_numbers(values: Any) -> Array | None:
    """Return a contiguous, read-only array of the numeric column ``values``, or else None.

    It shares memory with ``values``, unless chunks must be joined or nulls converted to NaN.
    """
    if isinstance(values, pd.Series) and isinstance(values.dtype, pd.ArrowDtype):
        values = values.array.__arrow_array__()  # type: ignore[attr-defined]
    if isinstance(values, np.ndarray):
        array = values
    elif isinstance(values, pd.Series):
        if values.dtype.kind not in "fiu" or isinstance(values.dtype, pd.SparseDtype):
            return None
        if values.hasnans:
            return None
        array = values.to_numpy()
    else:
        is_arrow = get_library_name(values) == "pyarrow"
        type_name = str(values.type if is_arrow else values.dtype).lower()
        if not _NUMERIC_TYPE_PATTERN.fullmatch(type_name):
            return None
        if "int" in type_name and (values.null_count if is_arrow else values.null_count()):
            return None  # as floats, long ids could be rounded
        array = (
            _join_chunks(values).to_numpy(zero_copy_only=False) if is_arrow else values.to_numpy()
        )
    if not (array.dtype.kind in "fiu" and array.dtype.isnative and array.flags.c_contiguous):
        return None
    view: Array = array.view()
    view.flags.writeable = False
    return view


def read_column(values: Any, name: str) -> Column:
    """Copy ``values`` into a NumPy array, a temporal array or a factor with sorted levels.

    Numeric values keep their dtype. ``name`` is used in error messages.
    """
    return sort_levels(read_unsorted(values, name))


def read_unsorted(values: Any, name: str) -> Column:
    """Read ``values`` as `read_column` does, with string levels in order of appearance.

    This avoids the cost of sorting many ids.
    """
    if is_fast_path_array(values):
        return _read_fast_path_array(values, name)
    if not isinstance(values, pd.Series):
        if get_library_name(values) == "polars" and hasattr(values, "dtype"):
            return _read_polars(values, name)
        if get_library_name(values) == "pyarrow" and hasattr(values, "type"):
            return _read_arrow(values, name)
        values = _to_series(values, name)
    dtype = values.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "fiumM":
        array = np.array(values.values, dtype.newbyteorder("="))
        return to_temporal_array(array) if dtype.kind in "mM" else array
    if isinstance(dtype, pd.StringDtype):
        return _read_fast_path_array(values.array, name)
    if isinstance(dtype, pd.ArrowDtype) and str(dtype.pyarrow_dtype) in _ARROW_STRING_TYPES:
        return _read_arrow_strings(values.array.__arrow_array__())
    if isinstance(dtype, pd.ArrowDtype) and str(dtype).startswith(("dictionary", INTERVAL_TYPE)):
        return read_column(values.array.__arrow_array__(), name)
    if isinstance(dtype, pd.SparseDtype):
        return read_column(_densify_sparse(values.array), name)
    if isinstance(dtype, pd.CategoricalDtype):
        return _read_categorical(values.array, name)
    if dtype.kind == "b":
        return make_logical(values.to_numpy(bool, na_value=False), values.isna().to_numpy())
    if dtype.kind in "fiu":
        return _read_nullable_numbers(values)
    if dtype.kind == "M":
        utc = pd.to_datetime(values, utc=True).dt.tz_localize(None)
        storage_type = getattr(dtype, "pyarrow_dtype", dtype)  # Arrow's dates have no unit or zone
        unit, timezone = getattr(storage_type, "unit", "s"), getattr(storage_type, "tz", None)
        return to_temporal_array(np.array(utc, dtype=f"M8[{unit}]"), timezone)
    if dtype.kind == "m":
        return to_temporal_array(np.array(values.to_numpy()))
    if isinstance(dtype, pd.PeriodDtype):
        return to_temporal_array(np.array(values.dt.to_timestamp()))
    return _read_objects(values, name)


def _read_fast_path_array(values: Any, name: str) -> Column:
    """Read an array for which `is_fast_path_array` is true."""
    if isinstance(values, np.ndarray):
        # Always copies, and converts to native byte order.
        dtype = values.dtype
        return make_logical(values) if dtype.kind == "b" else values.astype(dtype.type)
    if isinstance(values, pd.Categorical):
        return _read_categorical(values, name)
    # Going through pandas would double the time, but older pyarrow cannot encode an empty array.
    if isinstance(values, pd.arrays.ArrowStringArray):
        return _read_arrow_strings(values.__arrow_array__())
    return _to_string_factor(*values.factorize())


def _read_arrow_strings(values: Any) -> Factor:
    """Dictionary-encode an Arrow string array as an unsorted factor."""
    encoded = pc.get_function("dictionary_encode").call([values])  # less overhead than the method
    if hasattr(encoded, "num_chunks"):
        encoded = encoded.chunk(0) if encoded.num_chunks == 1 else encoded.combine_chunks()
    indices = encoded.indices.fill_null(-1) if encoded.null_count else encoded.indices
    # to_numpy takes 3% of a small fit's time.
    codes = np.frombuffer(indices.buffers()[1] or b"", np.int32, len(indices), 4 * indices.offset)
    return make_string_factor(codes.astype(np.intp), encoded.dictionary.to_pylist())


def _to_string_factor(codes: IntArray, uniques: Any, is_categorical: bool = False) -> Factor:
    """Build an unsorted factor from ``codes`` and the array of strings ``uniques``."""
    return make_string_factor(codes, uniques.tolist(), is_categorical)


def _to_series(values: Any, name: str) -> pd.Series:
    """Convert one-dimensional ``values`` to a Series, keeping large integers exact."""
    if isinstance(values, np.ndarray) and values.shape[1:] == (1,):
        values = values[:, 0]
    is_flat = getattr(values, "ndim", 1) == 1 and not isinstance(values, set | dict)
    if not (is_flat and pd.api.types.is_list_like(values)):
        raise DataError(
            f"{name!r} must be one column, with a value for each row, as in [1, 2]; "
            f"got {type(values).__name__}."
        )
    if isinstance(values, pd.Index):
        return values.to_series()
    series = pd.Series(values, copy=False)
    # pandas promotes integers to floats if any value is missing.
    if isinstance(values, list | tuple | np.ma.MaskedArray) and _has_large_floats(series):
        return pd.Series(values.tolist() if np.ma.isMA(values) else values, dtype=object)
    return series


def _densify_sparse(values: Any) -> Any:
    """Convert a sparse array to dense. Integers with a NaN fill value remain integers."""
    nonfill_values, missing_mask = values.sp_values, values.isna()
    if nonfill_values.dtype.kind not in "iu" or not missing_mask.any():
        return values.to_dense()
    dense = np.zeros(len(values), nonfill_values.dtype)
    dense[values.sp_index.indices] = nonfill_values
    return pd.arrays.IntegerArray(dense, np.asarray(missing_mask))


def _read_arrow(values: Any, name: str) -> Column:
    """Read a pyarrow array or chunked array."""
    if str(values.type) in _ARROW_STRING_TYPES:
        return _read_arrow_strings(values)
    if str(values.type) == INTERVAL_TYPE:
        return to_temporal_array(decode_intervals(values))
    if not hasattr(values.type, "index_type"):
        series = values.to_pandas(integer_object_nulls=True, date_as_object=False)
        return read_unsorted(series, name)
    # A dictionary may hold nulls, repeats and unsigned codes, which pandas' categories may not.
    codes, dictionary = decode_dictionary(values, name)
    categories = dictionary.to_pandas(integer_object_nulls=True, date_as_object=False)
    return _make_categorical_factor(codes, categories, values.type.ordered, name)


def _read_polars(values: Any, name: str) -> Column:
    """Read a polars Series."""
    if values.dtype in (pl.String, pl.Categorical):
        is_categorical = values.dtype != pl.String
        if len(values) < _MIN_POLARS_ENCODING_ROWS:
            codes, uniques = pd.factorize(values.to_numpy())
            return _to_string_factor(codes, uniques, is_categorical)
        strings = values.cast(pl.String)
        uniques = strings.drop_nulls().unique(maintain_order=True)
        codes = strings.cast(pl.Enum(uniques)).to_physical().cast(pl.Int64).fill_null(-1).to_numpy()
        return _to_string_factor(codes, uniques.to_numpy(), is_categorical)
    if values.dtype == pl.Enum:
        codes = values.to_physical().cast(pl.Int64).fill_null(-1).to_numpy()
        categories = pd.Categorical.from_codes(codes, values.dtype.categories.to_list())
        return _read_categorical(categories, name)
    if values.dtype == pl.Boolean:
        return make_logical(values.fill_null(False).to_numpy(), values.is_null().to_numpy())
    if values.dtype.is_decimal() or str(values.dtype).endswith("Int128"):  # not NumPy's types
        floats = np.array(values.cast(pl.Float64).to_numpy())
        return _restore_exact_integers(floats, values)
    if values.dtype.is_integer() and values.null_count():
        integers, missing_mask = values.fill_null(0).to_numpy(), values.is_null().to_numpy()
        return read_column(pd.arrays.IntegerArray(integers, missing_mask), name)
    if values.dtype.is_nested():
        raise _make_nested_values_error(name)
    if values.dtype == pl.Datetime:
        return to_temporal_array(np.array(values.to_numpy()), values.dtype.time_zone)
    return read_column(values.to_numpy(), name)


def _read_nullable_numbers(values: pd.Series) -> Array:
    """Read a nullable numeric Series as a NumPy array, with NaN for missing values."""
    dtype = np.dtype(getattr(values.dtype, "numpy_dtype", float))
    if not values.hasnans:
        return values.to_numpy(dtype, copy=True)
    floats = values.to_numpy(dtype if dtype.kind == "f" else float, na_value=np.nan, copy=True)
    return floats if dtype.kind == "f" else _restore_exact_integers(floats, values)


def _has_large_floats(values: Any) -> bool:
    """Return whether ``values`` has floats beyond the exact integer range of float64."""
    return values.dtype.kind == "f" and bool((np.abs(values) >= MAX_EXACT_INTEGER).any())


def _restore_exact_integers(floats: Array, originals: Iterable[Any]) -> Array:
    """Return ``floats``, or an object array of exact integers if floats could merge ids."""
    if not _has_large_floats(floats):
        return floats
    pairs = zip(floats.tolist(), originals, strict=True)
    items = [int(n) if f.is_integer() and not isinstance(n, float) else f for f, n in pairs]
    return np.array(items, dtype=object) if int in map(type, items) else floats


def _read_categorical(values: Any, name: str) -> Factor:
    """Read a ``pd.Categorical``."""
    return _make_categorical_factor(values.codes, values.categories, values.ordered, name)


def _make_categorical_factor(
    codes: IntArray, categories: Any, is_ordered: bool, name: str
) -> Factor:
    """Build a factor from ``codes`` into ``categories``, preserving the category order."""
    if isinstance(categories.dtype, pd.IntervalDtype | pd.PeriodDtype):
        categories = categories.astype(str)
    if isinstance(categories, pd.Index) and isinstance(categories.dtype, pd.StringDtype):
        level_factor = _to_string_factor(np.arange(len(categories)), categories)
    else:
        level_factor = to_factor(read_unsorted(categories, name))
    level_codes, levels = level_factor.codes, level_factor.levels
    if not (level_factor.is_unsorted or np.array_equal(level_codes, np.arange(len(levels)))):
        unique_codes = dict.fromkeys(code for code in level_codes.tolist() if code >= 0)
        level_factor = level_factor.align_levels([levels[code] for code in unique_codes])
    factor = Factor(codes.astype(np.intp), (), is_ordered=bool(is_ordered))
    return factor.recode_levels(level_factor.codes, level_factor.levels)


def _read_objects(values: pd.Series, name: str) -> Column:
    """Infer the logical type of an object Series from its values, and read it."""
    inferred_type = pd.api.types.infer_dtype(values) if values.dtype == object else None
    if inferred_type == "string":
        return _to_string_factor(*pd.factorize(values.to_numpy()))
    if inferred_type in ("floating", "mixed-integer-float", "decimal"):
        return _restore_exact_integers(values.to_numpy(float, na_value=np.nan), values)
    if inferred_type in ("integer", "integer-na") and not (values.dropna().abs() >= 2**63).any():
        return _read_nullable_numbers(values.astype("Int64"))
    try:
        codes, uniques = pd.factorize(values)
    except (TypeError, NotImplementedError) as error:
        raise _make_nested_values_error(name) from error
    items = [_normalize_object(value) for value in uniques.tolist()]
    nonmissing = [value for value in items if value is not None]

    def has_only_types(*types: type) -> bool:
        return all(isinstance(value, types) for value in nonmissing)

    if nonmissing and has_only_types(bool, np.bool_):
        booleans = [v if v is None else bool(v) for v in items]
        return make_sorted_factor(codes, booleans).align_levels(LOGICAL_LEVELS)
    # Before numbers, since NumPy registers timedelta64 as an integer.
    if nonmissing and has_only_types(datetime.timedelta, np.timedelta64):
        return to_temporal_array(pd.to_timedelta([*items, None]).to_numpy().take(codes))
    if has_only_types(numbers.Real, decimal.Decimal):
        floats = np.array([*items, None], dtype=float)
        return _restore_exact_integers(floats, [*items, None]).take(codes)
    if has_only_types(datetime.date, np.datetime64):
        timezones = [getattr(time, "tzinfo", None) for time in nonmissing]
        times = pd.to_datetime(np.array([*items, None], dtype=object), utc=True)
        utc = times.tz_localize(None).to_numpy().take(codes)
        return to_temporal_array(utc, get_common_timezone(timezones))
    if any(isinstance(value, complex) for value in nonmissing):
        raise DataError(f"Column {name!r} holds complex numbers; only real ones are supported.")
    _reject_partly_parsed(nonmissing, name)
    labels = [v if v is None else format_level(v) for v in items]
    return make_sorted_factor(codes, labels, is_categorical=False)


def _reject_partly_parsed(values: list[Any], name: str) -> None:
    """Raise if ``values`` contains the same code as both a number and a string.

    pandas infers dtypes block by block, so it can read one code as both 1 and "01".
    """
    numeric_values = {value for value in values if isinstance(value, numbers.Real)}
    strings = [value for value in values if isinstance(value, str)] if numeric_values else []
    for text, number in zip(strings, pd.to_numeric(strings, errors="coerce").tolist(), strict=True):
        if number in numeric_values and text != format_level(number):
            raise DataError(
                f"Column {name!r} holds both the number {format_level(number)} and the text "
                f"{text!r}. Read it as text, as with dtype={{{name!r}: str}} in pd.read_csv."
            )


def _normalize_object(value: Any) -> Any:
    """Decode bytes, as from SAS and HDF5 files, and normalize strings. Blanks become None.

    A pandas DateOffset that represents an interval becomes a duration.
    """
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        return normalize_string(value) or None
    return convert_date_offset(value)


def _make_nested_values_error(name: str) -> DataError:
    """Build the error for a column that contains nested values."""
    return DataError(f"Column {name!r} holds lists or other nested values. Split it into columns.")


def to_pandas(column: Column) -> Any:
    """Copy ``column`` into the array type that pandas uses for its values."""
    if not isinstance(column, Factor):
        return column.copy()
    if column.is_logical:
        booleans = pd.arrays.BooleanArray(column.codes == 1, column.codes < 0)
        return booleans if (column.codes < 0).any() else booleans.to_numpy(bool)
    if not column.is_categorical:
        return np.array([*column.levels, None], dtype=object).take(column.codes)
    levels: list[Level] = [to_level(v) if isinstance(v, float) else v for v in column.levels]
    return pd.Categorical.from_codes(column.codes.copy(), pd.Index(levels), column.is_ordered)


def take_rows(column: Column, rows: Any) -> Column:
    """Select ``rows`` (indices, a mask or a slice) of ``column``."""
    if isinstance(column, Factor):
        return replace(column, codes=column.codes[rows])
    result: Column = column[rows]
    return result


def take_variable(variable: Variable, rows: Any) -> Any:
    """Select ``rows`` of ``variable``, which may be a `Basis`."""
    if isinstance(variable, Basis):
        return replace(variable, columns=variable.columns[:, rows])
    return take_rows(variable, rows)
