import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import olsformula as ols

NEW = pd.DataFrame(
    {"x": [1.0, np.nan, 2.0, 3.0, 4.0], "g": ["a", "b", "new", "c", "b"], "k": [1, 2, 1, 9, 2]},
    index=[10, 20, 30, 40, 50],
)


@pytest.fixture
def data(sample_data):
    return sample_data.assign(k=[1, 2] * 6)


@pytest.mark.parametrize("interval", [None, "prediction"])
@pytest.mark.parametrize(
    "terms", ["x * g + factor(k)", "x + C(g, Sum) + C(k)", "x + relevel(g, 'b') + ordered(k)"]
)
def test_unseen_nan_affects_only_rows_with_unseen_levels(data, terms, interval):
    model = ols.fit(f"y ~ {terms}", data)
    expected = model.predict(NEW.loc[[10, 50]], interval=interval).reindex(NEW.index)
    predicted = model.predict(NEW, interval=interval, unseen="nan")
    pd.testing.assert_frame_equal(pd.DataFrame(predicted), pd.DataFrame(expected))


def test_unseen_nan_allows_all_rows_unseen(data):
    predicted = ols.fit("y ~ g", data).predict({"g": ["p", "q"]}, unseen="nan")
    assert predicted.isna().tolist() == [True, True]


def test_unseen_nan_works_on_dask(data):
    model = ols.fit("y ~ x + g", data)
    lazy = model.predict(dd.from_pandas(NEW, npartitions=2), unseen="nan")
    pd.testing.assert_series_equal(lazy.compute(), model.predict(NEW, unseen="nan"))


def test_unseen_level_raises_by_default(data):
    model = ols.fit("y ~ g", data)
    with pytest.raises(ols.DataError, match=r"'new'.*unseen='nan'"):
        model.predict(NEW)
    with pytest.raises(ols.OlsFormulaError, match="`unseen` must be"):
        model.predict(NEW, unseen="ignore")


def test_unseen_absorbed_level_matches_dummy_fit(data):
    absorbed, dummies = (ols.fit(f, data) for f in ("y ~ x | g + k", "y ~ x + g + factor(k)"))
    pd.testing.assert_frame_equal(
        absorbed.augment(NEW, unseen="nan"), dummies.augment(NEW, unseen="nan")
    )
