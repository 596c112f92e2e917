"""Arrow intervals and dictionaries give the same fit as the equivalent pandas columns."""

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_series_equal

import olsformula as ols

RELATIVE_TOLERANCE = 1e-9
INTERVAL_QUERY = """
    select sin(k) as y, case when k % 9 > 0 then
        (timestamp '2020-01-01' + to_hours(k * k)) - timestamp '2020-02-01' + to_months(k::int % 3)
    end as duration from range(40) t(k)
"""


def assert_same_estimates(actual, expected):
    assert actual.nobs == expected.nobs
    assert_series_equal(actual.params, expected.params, rtol=RELATIVE_TOLERANCE)


@pytest.mark.parametrize("formula", ["y ~ duration", "y ~ I(duration > mean(duration))"])
@pytest.mark.parametrize(
    "convert",
    [
        lambda relation: relation,
        pa.table,
        lambda relation: pa.concat_tables([pa.table(relation)[:11], pa.table(relation)[11:]]),
        lambda relation: pa.table(relation).to_pandas(),
        lambda relation: pa.table(relation).to_pandas(types_mapper=pd.ArrowDtype),
        lambda relation: ds.dataset(pa.table(relation).to_batches(7)),
    ],
)
def test_interval_is_read_as_a_duration(formula, convert):
    frame = duckdb.sql(INTERVAL_QUERY).df()
    model, expected = ols.fit(formula, convert(duckdb.sql(INTERVAL_QUERY))), ols.fit(formula, frame)
    assert_same_estimates(model, expected)
    actual = model.predict(pa.table(duckdb.sql(INTERVAL_QUERY))[3:])
    np.testing.assert_allclose(actual, expected.predict(frame[3:]), rtol=RELATIVE_TOLERANCE)


@pytest.mark.parametrize("values", [[], [None, None]])
def test_interval_column_without_values_predicts_nothing(values):
    model = ols.fit("y ~ duration", duckdb.sql(INTERVAL_QUERY))
    table = pa.table({"duration": pa.array(values, pa.month_day_nano_interval())})
    assert model.predict(table).isna().tolist() == [True] * len(values)


@pytest.mark.parametrize("label_counts", [(100, 100), (100, 200), (200, 3)])
@pytest.mark.parametrize("formula", ["y ~ x + g", "y ~ x | g"])
@pytest.mark.parametrize("reader", ["table", "dataset", "pandas"])
def test_parquet_files_may_have_different_dictionaries(label_counts, formula, reader, tmp_path):
    random, frames = np.random.default_rng(0), []
    for prefix, count in zip("ab", label_counts, strict=True):
        labels = pd.Categorical([f"{prefix}{k:03}" for k in range(count)] * 3)
        frames.append(
            pd.DataFrame({n: random.normal(size=len(labels)) for n in "xy"} | {"g": labels})
        )
        frames[-1].to_parquet(tmp_path / f"{prefix}.parquet")
    if reader == "dataset":
        data = ds.dataset(tmp_path)
    else:
        tables = [pq.read_table(path) for path in sorted(tmp_path.iterdir())]
        data = pa.concat_tables(tables, promote_options="permissive")
        data = data.to_pandas(types_mapper=pd.ArrowDtype) if reader == "pandas" else data
    expected = ols.fit(formula, pd.concat(frames, ignore_index=True))
    assert_same_estimates(ols.fit(formula, data), expected)


def make_dictionary_table(dictionaries, ordered=False):
    chunks = [
        pa.DictionaryArray.from_arrays(
            pa.array([*range(len(levels)), None] * 3, pa.int8()), pa.array(levels), ordered=ordered
        )
        for levels in dictionaries
    ]
    column = pa.chunked_array(chunks)
    return pa.table({"y": np.sin(np.arange(len(column))), "g": column})


@pytest.mark.parametrize(
    "dictionaries",
    [
        [["a", None, "b"], ["b", "c", None]],
        [["a", "b"], [None, "c"], ["a", "b"]],
        [[1, None], [2, 3]],
    ],
)
def test_null_in_a_dictionary_is_a_missing_value(dictionaries):
    table = make_dictionary_table(dictionaries)
    columns = {"y": table["y"].to_numpy(), "g": pd.Categorical(table["g"].to_pylist())}
    assert_same_estimates(ols.fit("y ~ g", table), ols.fit("y ~ g", columns))


def test_ordered_dictionaries_follow_the_complete_order():
    table = make_dictionary_table([["low", "high"], ["low", "mid", "high"]], ordered=True)
    levels = pd.Categorical(table["g"].to_pylist(), ["low", "mid", "high"], ordered=True)
    expected = ols.fit("y ~ as.numeric(g)", {"y": table["y"].to_numpy(), "g": levels})
    assert_same_estimates(ols.fit("y ~ as.numeric(g)", table), expected)


def test_ordered_dictionaries_that_conflict_raise():
    table = make_dictionary_table([["low", "high"], ["high", "low"]], ordered=True)
    with pytest.raises(ols.DataError, match=r"'g' is ordered.*'low', 'high'"):
        ols.fit("y ~ g", table)
