"""Streamed covariances match in-memory covariances for any chunking."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols
from olsformula.covariance import cluster_adjustment, cluster_blocks
from olsformula.linalg import projection

pytestmark = pytest.mark.filterwarnings("ignore:.*clusters are few:olsformula.OlsFormulaWarning")

TOLERANCE = 1e-9
FORMULA = "y ~ gappy + z + g"
DATA = pd.read_csv(Path(__file__).parents[1] / "reference" / "covariance_data.csv")
parametrize_sandwiches = pytest.mark.parametrize(
    "options",
    [
        {"cov_type": "HC1"},
        {"cov_type": "HC3"},
        {"cluster": "firm"},
        {"cluster": ["firm", "region"]},
        {"cov_type": "CR2", "cluster": "firm"},
        {"cov_type": "CR2", "cluster": "region"},
        {"cov_type": "HAC"},
        {"cov_type": "HAC", "maxlags": 0},
        {"cov_type": "HAC", "maxlags": 9},
    ],
    ids=str,
)


def make_stream(data=DATA):
    cuts = [0, 2, 3, 7, 60, 62, 110, 149, 150]
    return lambda: map(data.iloc.__getitem__, map(slice, cuts, cuts[1:], strict=False))


def assert_same_covariance(model, expected):
    assert_allclose(model.cov_params(), expected.cov_params(), rtol=TOLERANCE)
    tests = ["z", "z = g[T.b]"]
    assert_allclose(model.t_test(tests), expected.t_test(tests), rtol=TOLERANCE)


@parametrize_sandwiches
@pytest.mark.parametrize("weights", [None, "w0"])
def test_chunked_covariance_matches_in_memory(options, weights):
    expected = ols.fit(FORMULA, DATA, weights=weights, **options)
    assert_same_covariance(ols.fit(FORMULA, make_stream(), weights=weights, **options), expected)
    assert_same_covariance(
        ols.fit(FORMULA, make_stream(), weights=weights).with_cov(**options), expected
    )


@parametrize_sandwiches
def test_mixed_sparse_and_dense_chunks_match_in_memory(options, monkeypatch):
    expected = ols.fit(FORMULA, DATA, weights="w", **options)
    monkeypatch.setattr(projection, "_MIN_SPARSE_SIZE", 200)
    monkeypatch.setattr(projection, "_MIN_SPARSE_COLUMNS_PER_BLOCK", 0)
    assert_same_covariance(ols.fit(FORMULA, make_stream(), weights="w", **options), expected)


@parametrize_sandwiches
def test_dask_covariance_matches_in_memory(options):
    partitions = pytest.importorskip("dask.dataframe").from_pandas(DATA, npartitions=5)
    partitions["row"] = partitions.index
    order = {"time": "row"} if options.get("cov_type") == "HAC" else {}
    assert_same_covariance(
        ols.fit(FORMULA, partitions, **options, **order), ols.fit(FORMULA, DATA, **options)
    )


def test_cr2_with_minimal_buffers_matches_default(monkeypatch):
    expected = ols.fit(FORMULA, DATA, cov_type="CR2", cluster="firm")
    for limit in (
        "_CLUSTER_BATCH_ENTRIES",
        "MAX_CACHED_ENTRIES",
        "_MAX_UNBLOCKED_ROWS",
        "_MAX_UNBLOCKED_NARROW_ROWS",
    ):
        monkeypatch.setattr(cluster_blocks, limit, 1)
    monkeypatch.setattr(cluster_adjustment, "MAX_CACHED_ENTRIES", 1)
    assert_same_covariance(ols.fit(FORMULA, DATA, cov_type="CR2", cluster="firm"), expected)


def test_unit_leverage_warning_names_row():
    data = DATA.assign(g=DATA["g"].mask(DATA.index == 70, "d"))
    with pytest.warns(ols.OlsFormulaWarning, match=r"1 row \(70\)"):
        assert np.isnan(ols.fit(FORMULA, make_stream(data), cov_type="HC1").bse["g[T.d]"])


def test_with_cov_preserves_fitted_rows():
    data = DATA.assign(firm=DATA["firm"].mask(DATA.index == 70))
    with pytest.raises(ols.DataError, match="'firm' is missing in"):
        ols.fit(FORMULA, make_stream(data)).with_cov(cluster="firm")
    model = ols.fit(FORMULA, make_stream(data), cluster="firm")
    for options in ({"cov_type": "HC1"}, {"cluster": "year"}):
        assert_same_covariance(
            model.with_cov(**options), ols.fit(FORMULA, data.drop(70), **options)
        )
