"""Equivalent constants and names give the same model."""

import datetime
from typing import Any

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

TOLERANCE = 1e-10


@pytest.fixture
def data(sample_data: pd.DataFrame) -> pd.DataFrame:
    flag = sample_data["h"] == "v"
    return sample_data.assign(
        flag=flag,
        flag_text=np.where(flag, "TRUE", "FALSE"),
        day=pd.date_range("2020-01-01", periods=12),
        wait=pd.to_timedelta(sample_data["x"], unit="D"),
    )


def assert_same_params(data: pd.DataFrame, term: str, equivalent_term: str, **env: Any) -> None:
    expected = ols.fit(f"y ~ {equivalent_term}", data).params
    assert_allclose(ols.fit(f"y ~ {term}", data, env=env).params, expected, rtol=TOLERANCE)


@pytest.mark.parametrize(
    ("term", "equivalent_term"),
    [
        ("relevel(factor(flag), 'TRUE')", "I(!flag)"),
        ("factor(flag, levels = c('TRUE', 'FALSE'))", "I(!flag)"),
        ("C(flag, Treatment('TRUE'))", "I(!flag)"),
        ("I(flag != 'TRUE')", "I(!flag)"),
        ("I(flag %in% c('TRUE'))", "flag"),
        ("I(as.character(flag) == 'TRUE')", "flag"),
        ("I(flag_text == TRUE)", "flag"),
        ("as.numeric(factor(flag))", "I(flag + 1)"),
        ("as.numeric(as.factor(flag))", "I(flag + 1)"),
    ],
)
def test_booleans_behave_as_in_r(data: pd.DataFrame, term: str, equivalent_term: str) -> None:
    assert_same_params(data, term, equivalent_term)


@pytest.mark.parametrize(
    "start",
    [
        datetime.date(2020, 1, 5),
        pd.Timestamp("2020-01-05 09:00+09:00"),
        np.datetime64("2020-01-05", "ns"),
        np.datetime64("2020-01-05"),
    ],
)
def test_env_date_is_converted_to_days(data: pd.DataFrame, start: Any) -> None:
    assert_same_params(data, "I(day - start)", "I(x - 5)", start=start)
    assert_same_params(data, "I(day > start)", "I(x > 5)", start=start)


@pytest.mark.parametrize(
    "threshold", [datetime.timedelta(5), np.timedelta64(5 * 86400 * 10**9, "ns")]
)
def test_env_duration_is_converted_to_days(data: pd.DataFrame, threshold: Any) -> None:
    assert_same_params(data, "I(wait > threshold)", "I(x > 5)", threshold=threshold)


@pytest.mark.parametrize("subset", ["day > 2020", "2020-01-05 < day"])
def test_unquoted_date_is_rejected(data: pd.DataFrame, subset: str) -> None:
    with pytest.raises(ols.FormulaError, match="in quotes"):
        ols.fit("y ~ x", data, subset=subset)


@pytest.mark.parametrize("kind", [set, pd.array, pd.Categorical, pd.Index, np.array])
def test_env_collection_is_converted_to_vector(data: pd.DataFrame, kind: Any) -> None:
    assert_same_params(data, "I(g %in% some)", "I(g != 'b')", some=kind(["a", "c"]))


def test_udf_result_is_aligned_by_index(data: pd.DataFrame) -> None:
    shuffled = data.sample(frac=1, random_state=0)
    assert_same_params(shuffled, "f(x)", "I(x * z)", f=lambda x: x * shuffled["z"])
    assert_same_params(shuffled, "f(x)", "x", f=lambda x: x.sort_values(ascending=False))
    assert_same_params(shuffled, "f(x)", "x", f=lambda x: pd.Series(x.to_numpy()))


@pytest.mark.parametrize("f", [lambda x: [x, x[:2]], lambda x: np.empty((len(x), 0))])
def test_udf_returning_no_column_is_rejected(data: pd.DataFrame, f: Any) -> None:
    with pytest.raises(ols.DataError, match=r"In f\(x\)"):
        ols.fit("y ~ f(x)", data, env={"f": f})


@pytest.mark.parametrize("terms", ["Intercept", "g + `g[T.b]`", "x:w + `x:w`"])
def test_duplicate_coefficient_names_raise(data: pd.DataFrame, terms: str) -> None:
    data = data.assign(**dict.fromkeys(["Intercept", "g[T.b]", "x:w"], data["z"]))
    with pytest.raises(ols.DataError, match="Two coefficients"):
        ols.fit(f"y ~ {terms}", data)


def test_polars_expression_is_rejected_as_subset(data: pd.DataFrame) -> None:
    polars = pytest.importorskip("polars")
    with pytest.raises(ols.DataError, match="`data` must be a polars DataFrame"):
        ols.fit("y ~ x", data, subset=polars.col("flag"))
