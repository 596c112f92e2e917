import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols
from olsformula import parallel

TOLERANCE = 1e-9


def simulate_data(n=150):
    rng = np.random.default_rng(n)
    x, z, e, o = rng.normal(size=(4, n))
    data = pd.DataFrame({"x": x, "z": z, "o": o, "w": rng.uniform(0.2, 5, n)})
    data["g"], data["y"] = rng.choice(list("abcd"), n), 5 + x + z + e
    # One large firm, and many small ones of several sizes.
    data["firm"] = np.where(np.arange(n) % 3, rng.integers(1, 40, n), 0)
    data.loc[[3, 11], "z"] = np.nan
    return data.rename(index="row {}".format)


def predict_by_refitting(model, data, folds, weights=None):
    """Predict each fold by refitting. Rows outside the training row span are NaN."""
    matrix, used_rows = model.model_matrix().to_numpy(), data.loc[model.resid.index]
    offset = used_rows.o.to_numpy() * ("offset" in model.formula)
    y, sqrt_weights = (
        used_rows.y.to_numpy() - offset,
        np.sqrt(used_rows[weights].to_numpy()) if weights else 1.0,
    )
    predictions = np.empty(len(y))
    for fold in np.unique(folds):
        is_held_out = np.asarray(folds == fold)
        training = (matrix.T * sqrt_weights).T[~is_held_out]
        inverse = np.linalg.pinv(training, 1e-10)
        is_estimable = (
            np.abs(matrix[is_held_out] @ inverse @ training - matrix[is_held_out]).sum(axis=1)
            < 1e-8
        )
        predictions[is_held_out] = np.where(
            is_estimable, matrix[is_held_out] @ inverse @ (y * sqrt_weights)[~is_held_out], np.nan
        )
    return predictions + offset


@pytest.mark.parametrize("folds", ["loo", 2, 4, 10, 60, "firm"])
@pytest.mark.parametrize(
    ("formula", "weights"),
    [("y ~ x * g + ns(z, 3)", None), ("y ~ x + z + offset(o)", "w"), ("y ~ 0 + g + x", "w")],
)
def test_cross_validation_predictions_match_refitting(formula, weights, folds):
    data = simulate_data()
    model = ols.fit(formula, data, weights=weights)
    result = model.cross_validate(folds)
    assert result.predictions.index.equals(model.resid.index)
    assert_allclose(
        result.predictions, predict_by_refitting(model, data, result.folds, weights), TOLERANCE
    )
    errors = (data.y - result.predictions).dropna()
    errors *= np.sqrt(data.w[errors.index]) if weights else 1
    total = model.ssr / (1 - model.rsquared)
    expected = np.sqrt(np.mean(errors**2)), errors.abs().mean(), 1 - errors @ errors / total
    assert_allclose([result.rmse, result.mae, result.rsquared], expected, TOLERANCE)


def test_segmented_cross_validation_matches_refitting(monkeypatch):
    monkeypatch.setattr(parallel, "MIN_SEGMENT_SIZE", 1000)
    data = simulate_data(20_000)
    model = ols.fit("y ~ x + z + g", data, weights="w")
    for folds in (3, np.arange(20_000) // 7000):
        result = model.cross_validate(folds)
        assert_allclose(
            result.predictions, predict_by_refitting(model, data, result.folds, "w"), TOLERANCE
        )


@pytest.mark.filterwarnings("ignore:Some columns are aliased")
@pytest.mark.parametrize("firm", [0, 7])
@pytest.mark.parametrize("coarse", [False, True])
def test_inestimable_held_out_rows_are_counted(firm, coarse):
    data = simulate_data()
    data.loc[data.index[data.firm == firm][:2], "g"] = "a rare level"
    model = ols.fit("y ~ x + I(2 * x) + g", data)
    with pytest.warns(ols.OlsFormulaWarning, match="cannot predict 2 rows"):
        result = model.cross_validate(data.firm % 5 if coarse else "firm")
    assert result.n_unpredicted == 2
    assert_allclose(result.predictions, predict_by_refitting(model, data, result.folds), TOLERANCE)
    assert result.rmse == pytest.approx(np.sqrt(((data.y - result.predictions) ** 2).mean()))


def test_singleton_level_has_no_leave_one_out_prediction():
    data = simulate_data()
    data.loc["row 5", "g"] = "alone"
    with pytest.warns(ols.OlsFormulaWarning, match=r"1 row \('row 5'\)"):
        assert ols.fit("y ~ g", data).cross_validate().predictions.isna().sum() == 1


@pytest.mark.parametrize("folds", ["loo", 5])
def test_folds_do_not_split_clusters(folds):
    data = simulate_data()
    result = ols.fit("y ~ x + z", data, cluster="firm").cross_validate(folds)
    assert (result.folds.groupby(data.firm).nunique() == 1).all()
    assert result.folds.nunique() == (
        data.firm[result.folds.index].nunique() if folds == "loo" else 5
    )


def test_explicit_folds_that_split_clusters_warn():
    with pytest.warns(ols.OlsFormulaWarning, match="split"):
        ols.fit("y ~ x", simulate_data(), cluster="firm").cross_validate("g")


def test_seed_determines_balanced_folds():
    model, other = ols.fit("y ~ x", simulate_data()), ols.fit("y ~ g", simulate_data())
    folds = model.cross_validate(7, seed=1).folds
    assert folds.equals(other.cross_validate(7, seed=1).folds)
    assert not folds.equals(model.cross_validate(7, seed=2).folds)
    assert set(folds.value_counts()) == {21, 22}


def test_folds_are_reusable_across_models():
    first = ols.fit("y ~ x + z", simulate_data()).cross_validate(5)
    assert ols.fit("y ~ z", simulate_data()).cross_validate(first.folds).folds.equals(first.folds)


@pytest.mark.parametrize(
    ("formula", "options", "folds", "message"),
    [
        ("y ~ x", {}, 1, "from 2 to 150"),
        ("y ~ x", {}, 0.2, "must be an integer"),
        ("y ~ x", {}, "Firm", "Did you mean 'firm'"),
        ("y ~ x", {}, "z", "missing in 2 rows"),
        ("y ~ x", {}, np.zeros(150), "at least two folds"),
        ("y ~ g", {}, "g", "marks the folds"),
        ("y ~ x", {"cluster": "firm"}, 100, "`folds` must be .* the number of clusters"),
        ("y ~ x", {"cluster": ["firm", "w"]}, 5, "2 cluster dimensions"),
    ],
)
def test_invalid_folds_raise(formula, options, folds, message):
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.fit(formula, simulate_data(), **options).cross_validate(folds)
