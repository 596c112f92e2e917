"""Every input container and dtype gives the same fit as floats and strings."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

TOLERANCE = 1e-10
Y = [3.1, 4.4, 4.2, 6.9, 7.1, 9.6, 8.8, 11.9, 12.2, 12.8]
NUMBERS = [4, 1, None, 2, 8, 3, 9, 5, 2, 6]
TEXT = ["b", "a", None, "c", "a", "b", "b", "c", "a", "c"]
BOOLEANS = [True, False, None, True, False, False, True, True, False, True]
EPOCH = datetime.datetime(1970, 1, 1)


def map_non_null(convert, values):
    return [None if value is None else convert(value) for value in values]


DECIMALS = map_non_null(Decimal, NUMBERS)
DURATIONS = map_non_null(datetime.timedelta, NUMBERS)
TIMES = map_non_null(EPOCH.__add__, DURATIONS)
DATES = map_non_null(datetime.datetime.date, TIMES)
TZ_AWARE_TIMES = pd.Series(TIMES).dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
ARROW_TEXT = [pa.string(), pa.large_string(), pa.string_view()]


def make_pandas_frame(values, dtype=None):
    return pd.DataFrame({"y": Y, "x": pd.Series(values, dtype=dtype)})


def make_polars_frame(values, dtype=None):
    return pl.DataFrame({"y": Y, "x": pl.Series(values, dtype=dtype)})


def make_arrow_table(values, dtype=None):
    chunks = [pa.array(values[:4], dtype), pa.array(values[4:], dtype)]
    return pa.table({"y": Y, "x": pa.chunked_array(chunks)})


def make_arrow_backed_frame(values, dtype=None):
    return make_arrow_table(values, dtype).to_pandas(types_mapper=pd.ArrowDtype)


def make_dict(values, dtype=None):
    return {"y": Y, "x": values if dtype is None else np.array(values, dtype)}


CONTAINERS = [
    make_pandas_frame,
    make_polars_frame,
    make_arrow_table,
    make_arrow_backed_frame,
    make_dict,
]


def parametrize_storage(*cases):
    return pytest.mark.parametrize(
        ("store", "values", "dtype"),
        cases,
        ids=[f"{s.__name__}-{type(v[0]).__name__}-{dtype}" for s, v, dtype in cases],
    )


def assert_matches_lstsq(data, columns):
    """Compare the fit of y ~ x with least squares on the complete rows of `columns`."""
    matrix = np.column_stack([np.ones(len(Y)), *(np.array(c, float) for c in columns.values())])
    complete = ~np.isnan(matrix).any(axis=1)
    expected = np.linalg.lstsq(matrix[complete], np.array(Y)[complete], rcond=None)[0]
    model = ols.fit("y ~ x", data)
    assert list(model.params.index) == ["Intercept", *columns]
    assert_allclose(model.params, expected, rtol=TOLERANCE)
    assert_allclose(model.predict(data), matrix @ expected, rtol=TOLERANCE)


def make_dummies(*levels):
    return {f"x[T.{level}]": map_non_null(level.__eq__, TEXT) for level in levels}


@parametrize_storage(
    *[(store, values, None) for store in CONTAINERS for values in (NUMBERS, DECIMALS)],
    *[(make_pandas_frame, NUMBERS, t) for t in ["float32", "Int8", "UInt64", "Float32", object]],
    (make_pandas_frame, map_non_null(float, NUMBERS), "Sparse[float]"),
    *[(make_polars_frame, NUMBERS, t) for t in [pl.Int8, pl.UInt64, pl.Int128, pl.Float32]],
    *[(make_arrow_table, NUMBERS, t) for t in [pa.int8(), pa.uint64(), pa.float32()]],
    *[(make_arrow_backed_frame, NUMBERS, t) for t in [pa.int8(), pa.float32()]],
    *[(make_dict, NUMBERS, t) for t in ["float16", ">f8", object]],
    (make_dict, np.ma.masked_equal([value or -1 for value in NUMBERS], -1), None),
    (make_dict, tuple(NUMBERS), None),
)
def test_numeric_dtypes_match_lstsq(store, values, dtype):
    assert_matches_lstsq(store(values, dtype), {"x": NUMBERS})


@parametrize_storage(
    *[(store, values, None) for store in CONTAINERS for values in (DATES, TIMES, DURATIONS)],
    *[(make_pandas_frame, values, object) for values in (TIMES, DURATIONS)],
    *[(make_pandas_frame, TIMES, f"datetime64[{unit}]") for unit in ["s", "ms", "ns"]],
    (make_pandas_frame, DURATIONS, "timedelta64[s]"),
    (make_pandas_frame, TZ_AWARE_TIMES, None),
    (make_pandas_frame, TIMES, "period[D]"),
    (make_polars_frame, TIMES, pl.Datetime("ms", "UTC")),
    *[
        (store, TIMES, pa.timestamp("s", "Asia/Tokyo"))
        for store in (make_arrow_table, make_arrow_backed_frame)
    ],
    (make_dict, DATES, "datetime64[D]"),
    (make_dict, DURATIONS, "timedelta64[h]"),
)
def test_dates_and_durations_are_converted_to_days(store, values, dtype):
    assert_matches_lstsq(store(values, dtype), {"x": NUMBERS})


@parametrize_storage(
    *[(store, TEXT, None) for store in CONTAINERS],
    *[
        (make_pandas_frame, TEXT, t)
        for t in [object, "string[python]", "string[pyarrow]", "category"]
    ],
    (make_pandas_frame, map_non_null(str.encode, TEXT), object),
    (make_polars_frame, TEXT, pl.Categorical),
    *[(make_arrow_table, TEXT, t) for t in ARROW_TEXT],
    (make_arrow_backed_frame, TEXT, pa.large_string()),
    (make_dict, [value or "" for value in TEXT], str),
)
def test_string_dtypes_are_dummy_coded(store, values, dtype):
    assert_matches_lstsq(store(values, dtype), make_dummies("b", "c"))


@parametrize_storage(
    *[(store, BOOLEANS, None) for store in CONTAINERS],
    (make_pandas_frame, BOOLEANS, "boolean"),
    (make_pandas_frame, BOOLEANS, "category"),
)
def test_boolean_dtypes_are_dummy_coded(store, values, dtype):
    assert_matches_lstsq(store(values, dtype), {"x[T.True]": BOOLEANS})


CATEGORY_ORDER = ["c", "unused", "a", "b"]
CATEGORICAL = make_pandas_frame(TEXT, pd.CategoricalDtype(CATEGORY_ORDER))


@pytest.mark.parametrize(
    "data",
    [
        CATEGORICAL,
        {"y": Y, "x": CATEGORICAL.x.array},
        make_polars_frame(TEXT, pl.Enum(CATEGORY_ORDER)),
        pa.table(CATEGORICAL),
        pa.table(CATEGORICAL).to_pandas(types_mapper=pd.ArrowDtype),
    ],
    ids=["pandas", "dict", "polars", "arrow", "arrow-backed"],
)
def test_categorical_preserves_category_order(data):
    assert_matches_lstsq(data, make_dummies("a", "b"))


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table])
def test_ordered_categorical_preserves_category_order(convert):
    data = convert(make_pandas_frame(TEXT, pd.CategoricalDtype(["c", "a", "b"], ordered=True)))
    assert list(ols.fit("y ~ x", data).params.index) == ["Intercept", "x[T.a]", "x[T.b]"]
    assert ols.fit("y ~ x", data, subset="x > 'c'").nobs == sum(t in ("a", "b") for t in TEXT)


@pytest.mark.parametrize(
    ("values", "levels"),
    [
        (["b", "Zoo", "apple", "Émile", "fig"], ["apple", "b", "Émile", "fig", "Zoo"]),
        ([10, 9, -1, 2.5, 100], [-1, 2.5, 9, 10, 100]),
    ],
)
def test_levels_use_natural_sort_order(values, levels):
    model = ols.fit("y ~ 0 + factor(x)", make_pandas_frame(values * 2))
    assert list(model.params.index) == [f"factor(x)[{level}]" for level in levels]


@pytest.mark.parametrize("trained_on", CONTAINERS)
@pytest.mark.parametrize("predicted_from", CONTAINERS)
def test_prediction_accepts_different_container(trained_on, predicted_from):
    model = ols.fit("y ~ x", trained_on(TEXT))
    means = pd.Series(Y).groupby(pd.Series(TEXT)).mean()
    expected = np.array(map_non_null(means.get, TEXT[::-1]), dtype=float)
    assert_allclose(model.predict(predicted_from(TEXT[::-1])), expected, rtol=TOLERANCE)


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(list("qwertyuiop")),
        pd.Index([1, 1, 1, 2, 2, 0, 0, 0, 5, 5]),
        pd.RangeIndex(100, 0, -10),
        pd.date_range("2024-01-01", periods=10, tz="UTC"),
        pd.MultiIndex.from_product([["p", "q"], range(5)]),
        pd.CategoricalIndex(list("aabbccddee")),
        pd.Index([np.nan, *range(9)]),
    ],
    ids=lambda index: type(index).__name__,
)
def test_results_preserve_input_index(index):
    data = make_pandas_frame(NUMBERS).set_axis(index)
    assert_matches_lstsq(data, {"x": NUMBERS})
    model = ols.fit("y ~ x", data, weights=data.y)
    pd.testing.assert_index_equal(model.resid.index, index.delete(2), exact=False)
    pd.testing.assert_index_equal(model.predict(data).index, index)


class Unreadable:
    def __array__(self, *args, **kwargs):
        raise AssertionError("an unused column was read")

    __iter__ = __len__ = __array__


def test_unused_columns_are_not_read():
    assert_matches_lstsq({**make_dict(NUMBERS), "unused": Unreadable()}, {"x": NUMBERS})


@pytest.mark.parametrize(
    "data",
    [
        make_pandas_frame([1j] * 10),
        make_pandas_frame([[1, 2]] * 10),
        make_pandas_frame([{"a": 1}] * 10),
        make_polars_frame([[1, 2]] * 10),
        make_polars_frame([{"a": 1}] * 10),
        make_arrow_table([[1, 2]] * 10),
        make_arrow_backed_frame([[1, 2]] * 10),
        make_dict(np.ones((10, 2, 2))),
        make_dict([1, 2, 3]),
        make_dict(5),
    ],
)
def test_unsupported_column_error_names_column(data):
    with pytest.raises(ols.DataError, match="'x'"):
        ols.fit("y ~ x", data)


@pytest.mark.parametrize("data", [None, "data.csv", np.ones((3, 2)), pd.Series([1.0, 2.0]), 3])
def test_non_tabular_data_is_rejected(data):
    with pytest.raises(ols.DataError, match="DataFrame"):
        ols.fit("y ~ x", data)


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
def test_polars_string_conversion_is_independent_of_row_count(dtype):
    short = make_polars_frame([text and f" {text}" for text in TEXT], dtype)
    long = pl.concat([short] * 1000)
    pd.testing.assert_series_equal(
        ols.fit("y ~ x", long).params, ols.fit("y ~ x", short).params, rtol=TOLERANCE
    )


def test_fit_works_without_private_pandas_accessor(monkeypatch):
    monkeypatch.setattr("olsformula.data.table._get_column_array", lambda frame, position: None)
    assert_matches_lstsq(make_pandas_frame(NUMBERS), {"x": NUMBERS})
    assert_matches_lstsq(make_pandas_frame(TEXT, "string"), make_dummies("b", "c"))
