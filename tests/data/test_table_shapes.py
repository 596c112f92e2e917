"""Every supported table layout gives the same fit as a pandas DataFrame."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

TOLERANCE = 1e-10


def assert_same_estimates(model, expected):
    pd.testing.assert_frame_equal(model.tidy(), expected.tidy(), rtol=TOLERANCE)


class Relation:
    """A table that exposes only the Arrow stream protocol, like a database result."""

    def __init__(self, frame):
        self.table = pa.table(frame)

    def __arrow_c_stream__(self, requested_schema=None):
        return self.table.__arrow_c_stream__(requested_schema)


class PolarsSubclass(pl.DataFrame):
    pass


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.to_dict("records"),
        lambda frame: frame.to_records(index=False),
        lambda frame: pa.table(frame).to_reader(),
        Relation,
        PolarsSubclass,
    ],
)
def test_alternative_table_types_match_dataframe(convert, sample_data):
    model, expected = ols.fit("y ~ x + g", convert(sample_data)), ols.fit("y ~ x + g", sample_data)
    assert_same_estimates(model, expected)
    assert_same_estimates(model.update(". ~ . + z"), expected.update(". ~ . + z"))
    assert_allclose(model.predict(convert(sample_data)), expected.fittedvalues, rtol=TOLERANCE)


def test_absent_record_key_is_missing_value(sample_data):
    records = [{"y": 1.0}, *sample_data.to_dict("records")]
    assert_same_estimates(ols.fit("y ~ x", records), ols.fit("y ~ x", sample_data))


def test_predict_accepts_series_as_row_or_column(sample_data):
    model = ols.fit("y ~ x + g + I(z > 4)", sample_data)
    assert model.predict(sample_data.iloc[5]).to_dict() == pytest.approx({5: model.fittedvalues[5]})
    simple = ols.fit("y ~ x", sample_data)
    assert_allclose(simple.predict(sample_data.x), simple.fittedvalues, rtol=TOLERANCE)


def test_matrix_column_is_one_term(sample_data, tmp_path):
    matrix = sample_data[["x", "z"]].to_numpy(float)
    data = {"y": sample_data.y, "X": matrix, "g": sample_data.g}
    model, expected = ols.fit("y ~ X + g", data), ols.fit("y ~ x + z + g", sample_data)
    assert_allclose(model.params[["X[0]", "X[1]"]], expected.params[["x", "z"]], rtol=TOLERANCE)
    assert model.anova().loc["X", "df"] == 2
    assert_allclose(model.emmeans("g").table.estimate, expected.emmeans("g").table.estimate)
    model.save(tmp_path / "model.json")
    loaded = ols.load(tmp_path / "model.json")
    assert_allclose(loaded.predict(data), expected.fittedvalues, rtol=TOLERANCE)
    with pytest.raises(ols.DataError, match="'X' has 4 columns, but had 2"):
        model.predict({**data, "X": np.hstack([matrix, matrix])})


@pytest.mark.parametrize(
    "effect",
    [
        lambda model, x: model.margins(),
        lambda model, x: model.emmeans(x, at={x: [1, 5]}).table,
        lambda model, x: model.emmeans("g", at={x: [1, 5]}).table,
        lambda model, x: model.emtrends("g", var=x).table,
    ],
)
def test_matrix_column_effects_match_separate_columns(effect, sample_data):
    data = {"y": sample_data.y, "X": sample_data[["x", "z"]].to_numpy(), "g": sample_data.g}
    result = effect(ols.fit("y ~ X * g", data), "X[0]")
    expected = effect(ols.fit("y ~ (x + z) * g", sample_data), "x")
    assert_allclose(result[["estimate", "se"]], expected[["estimate", "se"]], rtol=TOLERANCE)


@pytest.mark.parametrize("levels", [["g"], ["cl"], ["x"], ["g", "cl", "x"]])
def test_index_levels_are_usable_as_columns(levels, sample_data):
    data, options = sample_data.set_index(levels), {"cluster": "cl", "cov_type": "CR2"}
    model, expected = (ols.fit("y ~ x + g", table, **options) for table in (data, sample_data))
    assert_allclose(model.bse, expected.bse, rtol=TOLERANCE)
    assert_allclose(model.predict(data), expected.fittedvalues, rtol=TOLERANCE)
    assert list(ols.fit_each("y ~ x", data, by="g")) == ["a", "b", "c"]


def test_column_takes_precedence_over_index_level(sample_data):
    data = sample_data[["y", "x"]].set_axis(pd.Index(sample_data.z, name="x"))
    assert_same_estimates(ols.fit("y ~ .", data), ols.fit("y ~ x", sample_data))


def test_chunk_and_partition_indexes_are_usable_as_columns(sample_data):
    data, expected = sample_data.set_index("x"), ols.fit("y ~ x + z", sample_data)
    partitions = dd.from_pandas(data, npartitions=2)
    assert_same_estimates(ols.fit("y ~ x + z", lambda: [data[:5], data[5:]]), expected)
    assert_same_estimates(ols.fit("y ~ x + z", partitions), expected)
    assert_allclose(expected.predict(partitions).compute(), expected.fittedvalues, rtol=TOLERANCE)


ARROW_READERS = [pa.parquet.read_table, pa.dataset.dataset, pd.read_parquet, dd.read_parquet]


@pytest.mark.parametrize(
    ("read", "name"),
    [
        *((read, name) for read in ARROW_READERS for name in (None, "id")),
        (pl.read_parquet, None),
        (pl.scan_parquet, None),
    ],
)
def test_dot_excludes_parquet_index(read, name, sample_data, tmp_path):
    filtered = sample_data.loc[sample_data.z > 2, ["y", "z"]].rename_axis(name)
    filtered.to_parquet(path := tmp_path / "rows.parquet")
    assert_same_estimates(ols.fit("y ~ .", read(path)), ols.fit("y ~ z", filtered))


@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv])
def test_dot_excludes_csv_index(read, sample_data, tmp_path):
    sample_data[["y", "z"]].to_csv(path := tmp_path / "rows.csv")
    assert_same_estimates(ols.fit("y ~ .", read(path)), ols.fit("y ~ z", sample_data))


@pytest.mark.parametrize("index_type", [pa.uint8(), pa.uint32(), pa.uint64()])
def test_arrow_dictionaries_accept_unsigned_codes(index_type, sample_data):
    column = pa.array(sample_data.g.tolist()).cast(pa.dictionary(index_type, pa.string()))
    table = pa.table({"y": sample_data.y, "g": pa.chunked_array([column[:5], column[5:]])})
    for data in (table, table.to_pandas(types_mapper=pd.ArrowDtype)):
        assert_same_estimates(ols.fit("y ~ g", data), ols.fit("y ~ g", sample_data))


def test_arrow_dictionaries_accept_intervals(sample_data):
    data = sample_data.assign(band=pd.cut(sample_data.x, [0, 4, 10, 12]))
    assert_same_estimates(ols.fit("y ~ band", pa.table(data)), ols.fit("y ~ band", data))


@pytest.mark.parametrize("formula", ["y ~ x + g + cl", "y ~ x + g + factor(cl)"])
def test_marginal_means_accept_float16(formula, sample_data):
    data = sample_data.assign(cl=sample_data.w % 2)
    float16_model = ols.fit(formula, data.astype({"x": "float16", "cl": "float16"}))
    for specs in ("g", "cl", "x"):
        expected = ols.fit(formula, data).emmeans(specs).table
        assert_allclose(
            float16_model.emmeans(specs).table.estimate, expected.estimate, rtol=TOLERANCE
        )


def test_cluster_ids_ignore_padding_and_order(sample_data):
    ids = [f"{' ' * (row % 2)}firm{9 - cl}" for row, cl in enumerate(sample_data.cl)]
    data, options = sample_data.assign(id=ids), {"cov_type": "CR2"}
    model = ols.fit("y ~ x", data, cluster="id", **options)
    assert_same_estimates(model, ols.fit("y ~ x", data, cluster="cl", **options))
    assert model.update("y ~ id", cluster=None).levels["id"][0] == "firm5"


def test_renamed_columns_are_read_again():
    data = pd.DataFrame({"a": [1.0, 2, 4, 3], "b": [2.0, 1, 7, 9]})
    expected = ols.fit("b ~ a", data).params.to_numpy()
    data.columns = ["b", "a"]
    np.testing.assert_array_equal(ols.fit("a ~ b", data).params, expected)


def test_coefficient_series_share_no_state():
    model = ols.fit("y ~ x", {"x": [1.0, 2, 4, 3], "y": [2.0, 1, 7, 9]})
    series, expected = model.params, model.params.to_dict()
    series.iloc[0], series.name, series.index.name, series.attrs["note"] = 0.0, "a", "b", "c"
    assert model.bse.to_dict() != expected == model.params.to_dict()
    assert (model.params.name, model.params.index.name, model.params.attrs) == (None, None, {})
