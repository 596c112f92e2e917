"""Supported stream sources, and errors for invalid or inconsistent ones."""

import itertools
import pickle
import sqlite3
import weakref
from contextlib import closing

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest

import olsformula as ols
from olsformula.transforms import accumulators
from olsformula.transforms import state as transform_state

FORMULA = "y ~ scale(x) + z + g + h + flag + day"


@pytest.fixture
def parquet_directory(rows, tmp_path):
    for number, start in enumerate(range(0, len(rows), 60)):
        rows[start : start + 60].to_parquet(tmp_path / f"{number}.parquet", index=False)
    return tmp_path


@pytest.mark.parametrize("open_directory", [pa.dataset.dataset, pl.scan_parquet])
def test_parquet_directory_matches_in_memory(open_directory, parquet_directory, rows, assert_same):
    assert_same(ols.fit(FORMULA, open_directory(parquet_directory)), ols.fit(FORMULA, rows))


@pytest.mark.parametrize("file_format", ["parquet", "ipc"])
def test_partitioned_and_filtered_datasets_match_in_memory(
    file_format, rows, tmp_path, assert_same
):
    options = {"format": file_format, "partitioning": "hive"}
    for level, part in rows.groupby("g"):
        table = pa.Table.from_pandas(part.drop(columns="g"), preserve_index=False)
        pa.dataset.write_dataset(
            table, tmp_path / f"g={level}", format=file_format, max_rows_per_group=30
        )
    dataset = pa.dataset.dataset(tmp_path, **options)
    assert_same(ols.fit(FORMULA, dataset), ols.fit(FORMULA, rows))
    filtered = dataset.filter(pa.dataset.field("k") > 8)
    assert_same(ols.fit(FORMULA, filtered), ols.fit(FORMULA, rows[rows.k > 8]))


def test_arrow_dataset_from_table_matches_in_memory(rows, assert_same):
    dataset = pa.dataset.dataset(pa.Table.from_pandas(rows))
    assert_same(ols.fit(FORMULA, dataset), ols.fit(FORMULA, rows))


def test_source_may_reuse_its_buffer(rows, assert_same):
    def source():
        buffer = np.empty((60, 2))
        for part in np.split(rows[["y", "x"]].to_numpy(), 4):
            buffer[:] = part
            yield pd.DataFrame(buffer, columns=["y", "x"], copy=False)

    formula, options = "y ~ ns(x, 3) + I(x^4)", {"cov_type": "HAC", "maxlags": 2}
    assert_same(ols.fit(formula, source, **options), ols.fit(formula, rows, **options))


@pytest.mark.parametrize(
    "convert", [pl.from_pandas, pa.Table.from_pandas, pa.RecordBatch.from_pandas, dict]
)
def test_chunks_may_use_any_frame_library(convert, rows, chunked, assert_same):
    source = chunked(rows)
    assert_same(ols.fit(FORMULA, lambda: map(convert, source())), ols.fit(FORMULA, rows))


def test_sql_query_matches_in_memory(rows, assert_same):
    data = rows[["y", "x", "g", "h"]]
    with closing(sqlite3.connect(":memory:")) as database:
        data.to_sql("t", database, index=False)
        query = "select * from t order by random()"  # Row order may differ between passes.
        model = ols.fit("y ~ .", lambda: pd.read_sql(query, database, chunksize=70))
    assert_same(model, ols.fit("y ~ .", data))


def test_unused_columns_are_not_read(parquet_directory, rows):
    broken = pl.scan_parquet(parquet_directory).with_columns(unused=pl.col("g").cast(pl.Int64))
    assert ols.fit("y ~ x", broken).nobs == len(rows)


def test_chunks_are_not_retained(rows):
    references = []

    def source():
        for _ in range(6):
            assert sum(reference() is not None for reference in references) <= 2
            references.append(weakref.ref(chunk := rows.copy()))
            yield chunk

    model = ols.fit("y ~ x + g", source)
    assert model.nobs == 6 * len(rows)
    assert all(reference() is None for reference in references)


def test_iterator_error_suggests_callable(rows):
    with pytest.raises(ols.DataError, match=r"only once.*lambda: pd.read_csv"):
        ols.fit("y ~ x", iter([rows]))


def test_callable_returning_exhausted_iterator_raises(rows):
    iterator = iter([rows])
    with pytest.raises(ols.DataError, match="must return a new iterator"):
        ols.fit("y ~ g", lambda: iterator)


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data[1:],
        lambda data: data.assign(x=np.nextafter(data.x, 9)),
        lambda data: data.assign(x=-data.x, y=-data.y),
        lambda data: data.assign(x=data.x.to_numpy()[::-1]),
        lambda data: data.assign(g=data.g.replace("a", "new")),
        lambda data: data.assign(x="text"),
    ],
)
def test_source_modified_between_passes_raises(change, rows):
    versions = itertools.chain([rows], itertools.repeat(change(rows)))
    with pytest.raises(ols.DataError, match="changed between passes"):
        ols.fit("y ~ x + g", lambda: [next(versions)])


@pytest.mark.parametrize(
    ("chunks", "message"),
    [
        (lambda data: [], "no chunks"),
        (lambda data: [data[:0]], "No rows to fit"),
        (lambda data: data, "returned one DataFrame"),
        (lambda data: None, "iterable of frames"),
        (lambda data: [data, data.drop(columns="x")], "A chunk lacks 'x'"),
        (lambda data: [data, data.assign(x=data.day)], "dates in some chunks and numbers"),
        (lambda data: [data.assign(x=np.nan)] * 2, "'x' in 480 rows"),
        (lambda data: [data.assign(size="S")] * 2, "only one level"),
        (
            lambda data: [data, data.assign(size=data["size"].cat.reorder_categories([*"XLSM"]))],
            "do not agree on the order",
        ),
    ],
)
def test_invalid_chunks_raise(chunks, message, rows):
    with pytest.raises(ols.DataError, match=message):
        ols.fit("y ~ x + size", lambda: chunks(rows))


def test_error_row_indices_are_relative_to_stream_start():
    chunks = [{"x": [1, 2, 3], "y": [1, 3, 2]}, {"x": [4, -5], "y": [1, 2]}]
    with pytest.raises(ols.DataError, match=r"log\(x\) is infinite or undefined in 1 row \(4\)"):
        ols.fit("y ~ log(x)", lambda: map(pa.table, chunks))


@pytest.mark.parametrize("option", ["weights", "offset", "subset", "cluster"])
def test_array_options_are_rejected_for_streams(option, rows, chunked):
    with pytest.raises(ols.DataError, match=f"`{option}` must be text that refers to columns"):
        ols.fit("y ~ x", chunked(rows), **{option: rows.flag})


def test_quantile_knots_raise_above_distinct_value_limit(rows, chunked, monkeypatch):
    monkeypatch.setattr(transform_state, "_MAX_DISTINCT_VALUES", 150)
    with pytest.raises(ols.DataError, match=r"In bs\(x, df=5\).*knots = "):
        ols.fit("y ~ bs(x, df = 5)", chunked(rows))


def test_factor_raises_above_level_limit(rows, chunked, monkeypatch):
    monkeypatch.setattr(accumulators, "_MAX_STREAMED_LEVELS", 30)
    with pytest.raises(ols.DataError, match="In town: There are more than 30 levels"):
        ols.fit("y ~ town", chunked(rows))


def test_non_elementwise_function_is_rejected(rows, chunked):
    with pytest.raises(ols.DataError, match="depends on the other rows"):
        ols.fit("y ~ f(x)", chunked(rows), env={"f": lambda x: x - x.mean()})


def test_unpickled_model_predicts_without_source(rows):
    model = ols.fit(FORMULA, lambda: [rows])
    pd.testing.assert_series_equal(
        pickle.loads(pickle.dumps(model)).predict(rows), model.predict(rows)
    )


def test_empty_query_raises(rows):
    with pytest.raises(ols.DataError, match="No rows to fit"):
        ols.fit("y ~ x", pl.from_pandas(rows).lazy().filter(pl.col("x") < 0))


def test_unpickled_model_supports_summary_and_save(rows, tmp_path):
    model = pickle.loads(pickle.dumps(ols.fit(FORMULA, lambda: [rows])))
    model.save(tmp_path / "model.json")
    assert str(ols.load(tmp_path / "model.json").summary()) == str(model.summary())


@pytest.mark.parametrize("term", ["size", "factor(size)", "ordered(size)", "I(size > 'low')"])
def test_inconsistent_category_order_raises(term):
    def make_chunk(sizes, y):
        return {"size": pd.Categorical(sizes, list(dict.fromkeys(sizes)), ordered=True), "y": y}

    chunks = [make_chunk(["low", "medium", "low"], [1, 3, 2]), make_chunk(["high", "high"], [7, 8])]
    with pytest.raises(ols.DataError, match="do not agree on the order"):
        ols.fit(f"y ~ {term}", lambda: chunks)
    model = ols.fit("y ~ ordered(size, levels = c('low', 'medium', 'high'))", lambda: chunks)
    assert [*map(list, model.levels.values())] == [["low", "medium", "high"]]
