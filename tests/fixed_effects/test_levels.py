"""Level sums, cross tables and integer labels, at sizes that select their large-data paths."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import olsformula as ols
from olsformula.fixed_effects.levels import LevelCodes
from olsformula.fixed_effects.reduced_system import build_cross_table

ROW_COUNT = 200_001
ROUNDING_TOLERANCE = 1e-10


def test_level_sums_equal_bincount():
    rng = np.random.default_rng(0)
    codes, values = rng.integers(999, size=ROW_COUNT), rng.normal(size=2 * ROW_COUNT)[::2]
    sums = LevelCodes(codes, 1000).sum_by_level(values)
    assert_array_equal(sums, np.bincount(codes, values, 1000))


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(("level_count", "run_length"), [(100, 1), (1000, 1), (1000, 3)])
def test_cross_table_has_one_entry_per_cell(level_count, run_length, is_weighted):
    rng = np.random.default_rng(1)
    first, second = rng.integers(level_count, size=(2, ROW_COUNT // run_length)).repeat(
        run_length, 1
    )
    weights = rng.integers(1, 5, ROW_COUNT).astype(float) if is_weighted else None
    expected = np.bincount(first * level_count + second, weights, level_count**2)
    table = build_cross_table(
        LevelCodes(first, level_count), LevelCodes(second, level_count), weights
    )
    if not isinstance(table, np.ndarray):
        assert table.nnz == np.count_nonzero(expected)
        table = table.toarray()
    assert_array_equal(table.ravel(), expected)


def test_integer_ids_match_categories():
    rng = np.random.default_rng(2)
    data = pd.DataFrame(rng.normal(size=(3000, 2)), columns=["x", "y"])
    data = data.assign(id=2 * rng.integers(-500, 500, 3000), year=rng.integers(2000, 2005, 3000))
    model, expected = (
        ols.fit("y ~ x | id + year", table, cluster="id")
        for table in (data, data.astype({"id": "category"}))
    )
    repeated = data[data.duplicated("id", keep=False)]
    for actual in (model, pickle.loads(pickle.dumps(model))):
        assert_allclose(actual.bse, expected.bse, rtol=ROUNDING_TOLERANCE)
        assert_allclose(
            actual.predict(repeated), expected.predict(repeated), atol=ROUNDING_TOLERANCE
        )
        assert list(actual.fixed_effects["id"].index) == sorted(set(repeated["id"]))


@pytest.mark.parametrize("clusters", [["id", "year"], ["id", "year", "region"]])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_single_row_intersections_match_duplicated_rows(clusters, is_sorted):
    rng = np.random.default_rng(3)
    data = pd.DataFrame(rng.normal(size=(900, 2)), columns=["x", "y"])
    data["id"], data["year"] = np.divmod(np.arange(900) if is_sorted else rng.permutation(900), 30)
    data["region"], data["count"] = rng.integers(25, size=900), rng.integers(1, 4, 900)
    options = {"cluster": clusters, "cov_type": "CR1"}
    model = ols.fit("y ~ x | id + year", data, freq_weights="count", **options)
    expected = ols.fit("y ~ x | id + year", data.loc[data.index.repeat(data["count"])], **options)
    assert_allclose(model.bse, expected.bse, rtol=ROUNDING_TOLERANCE)
