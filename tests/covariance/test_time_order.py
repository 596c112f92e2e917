"""Time-ordered Newey-West and Driscoll-Kraay, compared with tests/reference/time_order."""

import json
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

RTOL = 1e-8
REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference"
DATA = pd.read_csv(REFERENCE_DIRECTORY / "covariance_data.csv").assign(
    one=1, tick=np.arange(1, 151) * 37 % 151, uneven=lambda d: (d.year - 2000) ** 2
)
LINES = (REFERENCE_DIRECTORY / "time_order" / "time_order.jsonl").read_text().splitlines()
SORTED = DATA.sort_values("tick", ignore_index=True)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("case", list(map(json.loads, LINES)))
def test_time_ordered_covariance_matches_r(case, streamed):
    data = (lambda: [SORTED[:40], SORTED[40:41], SORTED[41:]]) if streamed else DATA
    table = ols.fit(case["formula"], data, **case["options"]).tidy()
    assert_allclose(table.se, case["se"], rtol=RTOL)
    assert_allclose(table.df, case["df"])


@pytest.mark.parametrize("cov_type", ["HAC", "DK"])
@pytest.mark.parametrize(
    "convert_time",
    [
        lambda t: pd.to_datetime(t, unit="h", utc=True),
        lambda t: pd.to_datetime(t, unit="D").astype(str),
        lambda t: t.astype(str),
        lambda t: t.astype("category"),
    ],
)
def test_time_order_is_independent_of_dtype(cov_type, convert_time):
    model = ols.fit("y ~ x", DATA, cov_type=cov_type, time="tick")
    other = ols.fit("y ~ x", DATA).with_cov(cov_type, time=convert_time(DATA.tick))
    assert_allclose(other.bse, model.bse, rtol=RTOL)
    assert_allclose(model.with_cov(cov_type).bse, model.bse, rtol=RTOL)


@pytest.mark.parametrize(
    "lazy", [lambda d: dd.from_pandas(d, 3), lambda d: pl.from_pandas(d).lazy()]
)
def test_lazy_source_requires_time_sorted_rows(lazy):
    with pytest.raises(ols.DataError, match="time="):
        ols.fit("y ~ x", lazy(SORTED), cov_type="HAC")
    with pytest.raises(ols.DataError, match="out of order"):
        ols.fit("y ~ x", lazy(DATA), cov_type="HAC", time="tick")
    result = ols.fit("y ~ x", lazy(SORTED), cov_type="HAC", time="tick")
    assert_allclose(result.bse, ols.fit("y ~ x", SORTED, cov_type="HAC").bse, rtol=RTOL)


def test_unsorted_chunks_are_rejected():
    with pytest.raises(ols.DataError, match="out of order"):
        ols.fit("y ~ x", lambda: [SORTED[70:], SORTED[:70]], cov_type="HAC", time="tick")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov_type": "HAC", "time": "year"}, "'DK'"),
        ({"cov_type": "DK"}, "`time` must be the column of periods"),
        ({"cov_type": "DK", "time": "region"}, "numbers or dates"),
        ({"cov_type": "DK", "time": "year", "maxlags": 12}, "period count, 12"),
        ({"maxlags": 2}, "`maxlags` requires"),
    ],
)
def test_invalid_time_options_raise(options, message):
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.fit("y ~ x", DATA, **options)


def test_missing_time_drops_rows_or_raises_in_with_cov():
    assert ols.fit("y ~ z", DATA, cov_type="DK", time="gappy").dropped == {"gappy": 4}
    with pytest.raises(ols.DataError, match="'gappy' is missing"):
        ols.fit("y ~ z", DATA).with_cov("DK", time="gappy")
