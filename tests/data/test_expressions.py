"""A pandas or polars expression works wherever an option takes a value for each row."""

import dask.dataframe as dd
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal

import olsformula as ols

pytestmark = pytest.mark.filterwarnings("ignore:.*clusters are few")

CONVERTERS = [
    (pd.col, lambda frame: frame.set_axis([7] * len(frame))),
    (pd.col, lambda frame: frame.to_dict("list")),
    (pd.col, pl.from_pandas),
    (pd.col, lambda frame: pa.table(frame.set_index("z"))),
    (pl.col, pl.from_pandas),
]


@pytest.mark.parametrize(("column", "convert"), CONVERTERS)
@pytest.mark.parametrize(
    ("option", "build"),
    [
        ("subset", lambda column: column("x") > column("x").mean() - 3),
        ("weights", lambda column: 1 / column("w")),
        ("freq_weights", lambda column: column("w") + 1),
        ("offset", lambda column: column("w") * 2),
        ("cluster", lambda column: column("x") // 3),
        ("cluster", lambda column: [column("x") // 3]),
    ],
)
def test_option_accepts_a_column_expression(sample_data, column, convert, option, build):
    expected = ols.fit("y ~ x", sample_data, **{option: build(sample_data.get)})
    actual = ols.fit("y ~ x", convert(sample_data), **{option: build(column)})
    assert_frame_equal(actual.tidy(), expected.tidy())


@pytest.mark.parametrize(("column", "convert"), CONVERTERS)
def test_later_calls_accept_a_column_expression(sample_data, column, convert):
    actual, expected = ols.fit("y ~ x", convert(sample_data)), ols.fit("y ~ x", sample_data)
    assert_frame_equal(
        actual.update(subset=column("x") > 2).tidy(), expected.update(subset="x > 2").tidy()
    )
    assert_frame_equal(
        actual.with_cov("CR1", cluster=column("cl")).tidy(),
        expected.with_cov("CR1", cluster="cl").tidy(),
    )
    actual = ols.fit_each("y ~ x", convert(sample_data), by="h", subset=column("x") > 2)
    expected = ols.fit_each("y ~ x", sample_data, by="h", subset="x > 2")
    assert_frame_equal(actual.tidy(), expected.tidy())
    assert_frame_equal(
        actual["u"].update(subset=column("x") > 1).tidy(),
        expected["u"].update(subset="x > 1").tidy(),
    )


def test_expression_errors_name_the_option(sample_data):
    with pytest.raises(ols.DataError, match=r"`subset` cannot be evaluated.*absent"):
        ols.fit("y ~ x", sample_data, subset=pd.col("absent") > 0)
    with pytest.raises(ols.DataError, match="`subset` is a polars expression"):
        ols.fit("y ~ x", sample_data, subset=pl.col("x") > 0)
    with pytest.raises(ols.DataError, match="`subset` must be text"):
        ols.fit("y ~ x", dd.from_pandas(sample_data, 2), subset=pd.col("x") > 0)


@pytest.mark.parametrize(
    "build",
    [
        lambda frame: frame.groupby(["g", "x"])[["y", "z"]].mean(),
        lambda frame: frame.map_partitions(lambda part: part.set_index(["g", "x"])),
    ],
)
@pytest.mark.parametrize(
    ("formula", "options"), [("y ~ x + g", {}), ("y ~ z | g", {"subset": "x > 1"})]
)
def test_dask_multiindex_levels_are_columns(sample_data, build, formula, options):
    frame = build(dd.from_pandas(sample_data, 3))
    expected = ols.fit(formula, frame.compute().reset_index(), **options)
    assert_frame_equal(ols.fit(formula, frame, **options).tidy(), expected.tidy())
