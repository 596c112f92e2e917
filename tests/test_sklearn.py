import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import olsformula as ols
from olsformula.sklearn import FormulaRegressor

TOLERANCE = 1e-9
NUMERIC_COLUMNS = ["bill_length_mm", "flipper_length_mm"]
FOLDS = KFold(3, shuffle=True, random_state=0)
EXPECTED_FAILURES = {"check_dtype_object": "A dict in a cell is a DataError, not a TypeError."}


@pytest.fixture
def X():
    return ols.datasets.penguins().dropna().drop(columns="body_mass_g")


@pytest.fixture
def y():
    return ols.datasets.penguins().dropna()["body_mass_g"]


@pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")
def test_regressor_passes_estimator_checks():
    results = estimator_checks.check_estimator(FormulaRegressor(), on_fail=None, on_skip=None)
    failed = {result["check_name"] for result in results if result["status"] == "failed"}
    assert len(results) > 40
    assert failed == EXPECTED_FAILURES.keys()
    estimator_checks.check_dataframe_column_names_consistency("ours", FormulaRegressor())


@pytest.mark.parametrize("convert", [pd.DataFrame, np.array, pl.from_pandas])
def test_regressor_matches_linear_regression(X, y, convert):
    rows, weights = convert(X[NUMERIC_COLUMNS]), X["year"] - 2006
    actual, expected = (
        cross_val_score(regressor, rows, y, cv=FOLDS, params={"sample_weight": weights})
        for regressor in (FormulaRegressor(), LinearRegression())
    )
    assert_allclose(actual, expected, rtol=TOLERANCE)


def test_knots_are_fitted_per_fold(X, y):
    terms = "ns(flipper_length_mm, 3) + species"
    predicted = cross_val_predict(FormulaRegressor(terms), X, y, cv=FOLDS)
    for train, test in FOLDS.split(X):
        model = ols.fit(f"y ~ {terms}", X.assign(y=y).iloc[train])
        assert_allclose(predicted[test], model.predict(X.iloc[test]), rtol=TOLERANCE)


def test_regressor_supports_parallel_grid_search_in_pipeline(X, y):
    pipeline = make_pipeline(StandardScaler(), FormulaRegressor()).set_output(transform="pandas")
    grid = {"formularegressor__formula": ["1", "~ flipper_length_mm", "bill_length_mm"]}
    search = GridSearchCV(pipeline, grid, cv=FOLDS, n_jobs=2).fit(X[NUMERIC_COLUMNS], y)
    assert search.best_estimator_[-1].model_.formula == "body_mass_g ~ flipper_length_mm"


def test_regressor_supports_clone_and_pickle(X, y):
    regressor = FormulaRegressor("f(year) + sex", contrasts={"sex": "sum"}, env={"f": np.sqrt})
    expected = regressor.fit(X, y).predict(X)
    assert "sex[S.female]" in regressor.model_.params
    assert_allclose(pickle.loads(pickle.dumps(regressor)).predict(X), expected, rtol=TOLERANCE)
    assert_allclose(clone(regressor).fit(X, y).predict(X), expected, rtol=TOLERANCE)


def test_rows_align_by_position_and_predictor_may_be_named_y(X, y):
    rows = X[NUMERIC_COLUMNS].set_axis(["y", "y_"], axis=1)
    before = rows.copy()
    regressor = FormulaRegressor().fit(rows, pd.Series(y.to_numpy(), y.index[::-1]))
    expected = LinearRegression().fit(rows, y).coef_
    assert_allclose(regressor.model_.params[["y", "y_"]], expected, rtol=TOLERANCE)
    pd.testing.assert_frame_equal(rows, before)


def test_unseen_level_raises_or_predicts_nan(X, y):
    seen = (X["island"] != "Dream").to_numpy()
    regressor = FormulaRegressor("island").fit(X[seen], y[seen])
    with pytest.raises(ols.DataError, match="Dream"):
        regressor.predict(X)
    assert (np.isnan(regressor.set_params(unseen="nan").predict(X)) == ~seen).all()


def test_formula_with_response_is_rejected(X, y):
    with pytest.raises(ols.FormulaError, match="only the right side"):
        FormulaRegressor("log(y) ~ sex").fit(X, y)


def test_olsformula_does_not_import_scikit_learn():
    code = "import sys, olsformula; sys.exit('sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_arrow_table_matches_dataframe():
    columns, y = {"a": [1.0, 2.0, 3.0, 5.0], "g": list("abab")}, [1.0, 3.0, 2.0, 7.0]
    expected, result = (
        FormulaRegressor("a + g").fit(table, y).predict(table)
        for table in (pd.DataFrame(columns), pa.table(columns))
    )
    assert_allclose(result, expected, rtol=TOLERANCE)


@pytest.mark.parametrize("weight", [2.0, 2, np.float32(2)])
def test_scalar_sample_weight_applies_to_every_row(weight):
    rows, response = [[1], [2], [3], [4]], [2, 5, 9, 17]
    actual = FormulaRegressor().fit(rows, response, sample_weight=weight).model_
    expected = FormulaRegressor().fit(rows, response, sample_weight=[2.0] * 4).model_
    assert (actual.ssr, *actual.params) == (expected.ssr, *expected.params)


@pytest.mark.parametrize("row_type", [list, tuple])
@pytest.mark.parametrize("missing", [None, np.nan])
def test_rows_of_mixed_types_keep_their_types(row_type, missing):
    rows = [row_type([k * k / 2, "ab"[k % 2], k % 3 == 0, k]) for k in range(12)]
    rows.append(row_type([missing, "a", True, 1]))
    response, frame = np.sin(np.arange(13)), pd.DataFrame(rows).add_prefix("x")
    actual, expected = (FormulaRegressor().fit(X, response) for X in (rows, frame))
    pd.testing.assert_series_equal(actual.model_.params, expected.model_.params)
    np.testing.assert_array_equal(actual.predict(rows), expected.predict(frame))
    assert np.isnan(actual.predict(rows[-1:])).all()


def test_rows_of_unequal_length_are_refused():
    with pytest.raises(ValueError, match=r"2D array|inhomogeneous"):
        FormulaRegressor().fit([[1, 2], [3]], [1, 2])
