"""IDs above 2**53 stay distinct in every storage type."""

import io
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

TOLERANCE = 1e-10
SMALL_IDS = [None, *(k % 20 for k in range(59))]
DATA = {"x": np.cos(np.arange(60.0)), "y": np.sin(np.arange(60.0) ** 2)}


def make_ids(convert=int, start=10**18):
    return [None if k is None else convert(start + k) for k in SMALL_IDS]


def make_sparse_ids():
    values = np.array([np.nan, *make_ids()[1:]], dtype=object)
    return pd.arrays.SparseArray(values, dtype=pd.SparseDtype("int64", np.nan))


@pytest.mark.parametrize(
    "column",
    [
        make_ids(),
        make_ids(Decimal),
        make_ids(start=10**30),
        make_ids(start=2**63),
        np.ma.masked_equal([k or 0 for k in make_ids()], 0),
        pd.Series([np.nan, *make_ids()[1:]], dtype=object),
        pd.Categorical(make_ids(Decimal)),
        make_sparse_ids(),
        pa.array(make_ids(Decimal)),
        pa.array(make_ids()).dictionary_encode(),
        pd.Series(make_ids(Decimal), dtype=pd.ArrowDtype(pa.decimal128(20, 0))),
        pl.Series(make_ids(Decimal)),
        pl.Series(make_ids(start=10**30), dtype=pl.Int128),
    ],
    ids=lambda column: type(column).__name__,
)
def test_large_ids_stay_distinct_as_clusters_and_levels(column):
    data, expected = {**DATA, "id": column}, {**DATA, "id": SMALL_IDS}
    for formula, options in [("y ~ x", {"cluster": "id"}), ("y ~ x + factor(id)", {})]:
        model = ols.fit(formula, data, **options)
        assert_allclose(model.bse, ols.fit(formula, expected, **options).bse, rtol=TOLERANCE)


def test_complete_sparse_integer_ids_stay_distinct():
    data = pd.DataFrame(DATA)[1:]
    model = ols.fit("y ~ factor(id)", data.assign(id=pd.arrays.SparseArray(make_ids()[1:])))
    assert model.rank == 20


def test_large_decimals_remain_numeric():
    amounts = [Decimal(10**17 * k) for k in range(60)]
    expected = ols.fit("y ~ x", {**DATA, "x": np.array(amounts, dtype=float)})
    assert_allclose(
        ols.fit("y ~ x", {**DATA, "x": amounts}).params, expected.params, rtol=TOLERANCE
    )


def read_csv_with_missing_id(**options):
    text = pd.DataFrame({**DATA, "id": pd.array(make_ids(lambda n: n * 3 + n % 20 * 50), "Int64")})
    return pd.read_csv(io.StringIO(text.to_csv(index=False)), **options)


@pytest.mark.parametrize(
    "fit_model",
    [
        lambda data: ols.fit("y ~ x", data, cluster="id"),
        lambda data: ols.fit("y ~ x", lambda: [data[:30], data[30:]], cluster="id"),
        lambda data: ols.fit("y ~ x", data[1:]).with_cov(cluster="id"),
        lambda data: ols.fit("y ~ x + factor(id)", data),
        lambda data: ols.fit("y ~ x | id", data),
        lambda data: ols.fit("y ~ lag(x, by = id)", data),
        lambda data: ols.fit_each("y ~ 1", data[1:], by="id")[3 * 10**18],
    ],
)
def test_large_float_ids_are_rejected(fit_model):
    with pytest.raises(ols.DataError, match=r"id.*too long for float64.*as text or as Int64"):
        fit_model(read_csv_with_missing_id())
    assert fit_model(read_csv_with_missing_id(dtype={"id": "Int64"})).nobs


def test_chunked_and_float32_ids_are_rejected():
    with pytest.raises(ols.DataError, match="'id' has labels"):
        ols.fit("y ~ x", lambda: read_csv_with_missing_id(chunksize=20), cluster="id")
    with pytest.raises(ols.DataError, match="too long for float32"):
        ols.fit("y ~ x", {**DATA, "id": np.array(make_ids(start=20240100), "f4")}, cluster="id")


def test_large_round_floats_are_valid_levels():
    model = ols.fit("y ~ factor(dose)", {**DATA, "dose": [1e16, 2.5e17, 1e23] * 20})
    assert model.rank == 3


@pytest.mark.parametrize("start", [10**18, -(10**18), 10**30])
@pytest.mark.parametrize("first_row", [0, 1])
@pytest.mark.parametrize(
    "condition",
    [
        "id != {1}",
        "{1} == id | id == {2}",
        "id %in% c({1}, {2})",
        "!(id %in% listed)",
        "id != other",
        "id %% 4 == 1",
    ],
)
def test_large_ids_compare_exactly(condition, first_row, start):
    def select_rows(start):
        columns = {**DATA, "id": make_ids(start=start), "other": [start + 3] * 60}
        data = {name: values[first_row:] for name, values in columns.items()}
        subset = condition.format(*range(start, start + 3))
        return ols.fit("y ~ x", data, subset=subset, env={"listed": [start + 5]}).resid.index

    assert list(select_rows(start)) == list(select_rows(0))
