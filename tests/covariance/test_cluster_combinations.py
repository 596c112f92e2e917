"""`cluster="a^b"` clusters by the combinations of two columns."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

FORMULA = "log(homicide) ~ law + poverty"
RTOL = 1e-10


@pytest.fixture(scope="module")
def castle():
    data = ols.datasets.castle()
    return data.assign(cell=data.region.astype(str) + data.year.astype(str))


@pytest.mark.parametrize("cov_type", ["CR1", "CR2", "CR3"])
@pytest.mark.parametrize("cluster", ["region^year", "region:year", " `year` ^ region"])
def test_combination_equals_a_column_of_its_labels(castle, cluster, cov_type):
    expected = ols.fit(FORMULA, castle, cluster="cell", cov_type=cov_type).bse
    for data in (castle, lambda: [castle[:203], castle[203:]]):
        assert_allclose(
            ols.fit(FORMULA, data, cluster=cluster, cov_type=cov_type).bse, expected, RTOL
        )
        assert_allclose(
            ols.fit(FORMULA, data).with_cov(cov_type, cluster=cluster).bse, expected, RTOL
        )


def test_combination_is_one_dimension_of_a_list(castle):
    actual = ols.fit(f"{FORMULA} | state", castle, cluster=["state", "region^year"])
    expected = ols.fit(f"{FORMULA} | state", castle, cluster=["state", "cell"])
    assert_allclose(actual.bse, expected.bse, RTOL)
    assert "region^year" in str(actual.summary())


def test_combination_drops_rows_with_a_missing_part(castle):
    data = castle.assign(year=castle.year.mask(castle.index % 50 == 0))
    actual = ols.fit(FORMULA, data, cluster="region^year")
    assert_allclose(actual.bse, ols.fit(FORMULA, data.dropna(subset="year"), cluster="cell").bse)
    assert actual.with_cov("HC1").nobs == actual.nobs == 539


def test_combination_keeps_labels_with_separators_apart(castle):
    data = castle.assign(a=np.resize(["x:y", "x"], 550), b=np.resize(["z", "y:z"], 550))
    with pytest.warns(ols.OlsFormulaWarning, match="2 clusters"):
        ols.fit(FORMULA, data, cluster="a:b")


def test_column_named_like_a_combination_takes_precedence(castle):
    actual = ols.fit(FORMULA, castle.assign(**{"region:year": castle.state}), cluster="region:year")
    assert_allclose(actual.bse, ols.fit(FORMULA, castle, cluster="state").bse, RTOL)


def test_combination_survives_saving_and_pickling(castle, tmp_path):
    model = ols.fit(FORMULA, castle, cluster="region^year")
    model.save(tmp_path / "model.json")
    for restored in (ols.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model))):
        assert_allclose(restored.update(data=castle).bse, model.bse, RTOL)


@pytest.mark.parametrize(
    ("cluster", "message"),
    [("state + year", r"cluster=\['state', 'year'\]"), ("region^yaer", "no column 'yaer'")],
)
def test_cluster_error_gives_advice_that_works(castle, cluster, message):
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.fit(FORMULA, castle, cluster=cluster)
