"""Cross-validation with scikit-learn's splitters, against refits of each training set."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import model_selection as splitters

import olsformula as ols

pytestmark = pytest.mark.filterwarnings("ignore:.*clusters are few")

RTOL = 1e-9


def make_data(row_count=60):
    rng, index = np.random.default_rng(0), np.arange(row_count)
    x, z, error = rng.normal(size=(3, row_count))
    columns = {"y": x + z**2 + error, "x": x, "z": z, "w": rng.uniform(1, 3, row_count)}
    data = pd.DataFrame(columns | {"g": np.array(list("abc"))[index % 3], "t": index}, index + 100)
    return data.assign(x=data.x.mask(index == 7), firm=index % 6)


DATA = make_data()


@pytest.mark.parametrize(
    "splitter",
    [
        splitters.KFold(4, shuffle=True, random_state=0),
        splitters.TimeSeriesSplit(3),
        splitters.TimeSeriesSplit(3, max_train_size=20, gap=2, test_size=8),
        splitters.RepeatedKFold(n_splits=3, n_repeats=2, random_state=0),
        splitters.ShuffleSplit(3, test_size=0.2, train_size=0.6, random_state=0),
    ],
    ids=lambda splitter: type(splitter).__name__,
)
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + g", {}),
        ("y ~ x + offset(z)", {"weights": "w", "subset": "t > 2"}),
        ("y ~ x + ns(z, 3)", {"weights": "w", "offset": "w", "subset": "t > 2"}),
        ("y ~ x | g", {}),
    ],
)
def test_splitter_matches_refits(formula, options, splitter):
    model = ols.fit(formula, DATA, **options)
    data, predictions = DATA.loc[model.resid.index], []
    for training_rows, test_rows in splitter.split(data):
        refit = ols.fit(formula, data.iloc[training_rows], **options)
        predictions.append(refit.predict(data.iloc[test_rows]))
    expected, result = (
        pd.concat(predictions).sort_index(kind="stable"),
        model.cross_validate(splitter),
    )
    pd.testing.assert_series_equal(result.predictions.dropna(), expected, rtol=RTOL)
    weights = data.w[expected.index] if "weights" in options else 1
    squares = weights * (data.y[expected.index] - expected) ** 2
    assert_allclose(result.rmse, np.sqrt(squares.mean()), rtol=RTOL)
    assert result.n_unpredicted == 0
    assert list(result.folds < 0) == list(result.predictions.isna())


@pytest.mark.parametrize("formula", ["y ~ z + lag(y)", "y ~ ns(z, 3) + lag(y)"])
def test_time_series_split_follows_time_and_ignores_later_rows(formula):
    splitter, is_late = splitters.TimeSeriesSplit(3, test_size=10), DATA.t >= 50
    expected = ols.fit(formula, DATA).cross_validate(splitter).predictions.loc[130:149]
    changed = DATA.assign(y=DATA.y + 50 * is_late, z=DATA.z + 9 * is_late)
    model = ols.fit(formula, changed.sample(frac=1, random_state=0), time="t")
    assert expected.notna().all()
    assert_allclose(model.cross_validate(splitter).predictions[expected.index], expected, rtol=RTOL)


@pytest.mark.parametrize("formula", ["y ~ z + g", "y ~ scale(z) + g", "y ~ z | g"])
def test_level_absent_from_training_rows_is_unpredicted(formula):
    model = ols.fit(formula, DATA.assign(g=DATA.g.mask(DATA.t >= 57, "new")))
    with pytest.warns(ols.OlsFormulaWarning, match="cannot predict"):
        assert model.cross_validate(splitters.TimeSeriesSplit(3)).n_unpredicted == 3


def test_group_splitter_takes_the_clusters():
    model = ols.fit("y ~ x", DATA, cluster="firm")
    result = model.cross_validate(splitters.LeaveOneGroupOut())
    assert_allclose(result.predictions, model.cross_validate("loo").predictions, rtol=RTOL)


def test_splitter_that_splits_clusters_warns():
    with pytest.warns(ols.OlsFormulaWarning, match="split the model's clusters"):
        ols.fit("y ~ x", DATA, cluster="firm").cross_validate(splitters.KFold(3))


@pytest.mark.parametrize(
    ("splitter", "message"),
    [
        (splitters.GroupKFold(3), r"with_cov\(cluster="),
        (splitters.KFold(100), "cannot split 59 rows"),
        (splitters.KFold, "an instance"),
        (splitters.PredefinedSplit(DATA.firm), "indices below 59"),
    ],
)
def test_unusable_splitter_is_refused(splitter, message):
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.fit("y ~ x", DATA).cross_validate(splitter)


@pytest.mark.parametrize("make_index", [pd.date_range, pd.period_range])
def test_time_series_split_follows_an_index_of_dates(make_index):
    data, splitter = DATA.set_axis(make_index("2020", periods=60)), splitters.TimeSeriesSplit(3)
    expected = ols.fit("y ~ x", DATA).cross_validate(splitter)
    result = ols.fit("y ~ x", data.iloc[::-1]).cross_validate(splitter)
    assert_allclose(result.predictions.iloc[::-1], expected.predictions, rtol=RTOL)


def test_scaled_response_is_predicted_in_the_units_of_the_model():
    data, splitter = DATA.dropna(), splitters.TimeSeriesSplit(3)
    expected = ols.fit("y ~ x", data).cross_validate(splitter)
    result = ols.fit("scale(y) ~ x", data).cross_validate(splitter)
    assert_allclose(result.rsquared, expected.rsquared, rtol=RTOL)
    assert_allclose(result.predictions * data.y.std() + data.y.mean(), expected.predictions, RTOL)


def test_response_that_changes_with_the_split_is_refused():
    with pytest.raises(ols.DataError, match="learns from the training rows"):
        ols.fit("I(y > median(y)) ~ x", DATA).cross_validate(splitters.TimeSeriesSplit(3))


@pytest.mark.parametrize("convert", [list, iter])
def test_indices_from_a_splitter_are_refused(convert):
    with pytest.raises(ols.OlsFormulaError, match="the splitter itself"):
        ols.fit("y ~ x", DATA).cross_validate(convert(splitters.KFold(3).split(DATA)))


def test_text_response_in_held_out_rows_is_named():
    with pytest.raises(ols.DataError, match="The response y must be numeric"):
        ols.fit("y ~ x", DATA).score_predictions(DATA.assign(y="high"))
