"""Saving and pickling a model with absorbed effects."""

import pickle

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

TOLERANCE = 1e-10
FORMULA = "homicide ~ law + poverty | state + region:year + cut(unemployment, 3)"


@pytest.fixture
def castle():
    return ols.datasets.castle()


@pytest.mark.parametrize("streamed", [False, True])
def test_save_omits_absorbed_levels_by_default(castle, tmp_path, streamed):
    data = (lambda: iter([castle[:300], castle[300:]])) if streamed else castle
    model, path = ols.fit(FORMULA, data, cluster="state"), tmp_path / "model.json"
    model.save(path)
    assert "Alabama" not in path.read_text()
    loaded = ols.load(path)
    assert str(loaded.summary()) == str(model.summary())
    for call in (lambda: loaded.predict(castle), lambda: loaded.fixed_effects):
        with pytest.raises(ols.OlsFormulaError, match="fixed_effects=True"):
            call()


def test_model_saved_with_fixed_effects_predicts(castle, tmp_path):
    model, path = ols.fit(FORMULA, castle, subset="state != 'Ohio'"), tmp_path / "model.json"
    model.save(path, fixed_effects=True)
    assert 'Ohio"' not in path.read_text()
    ols.load(path).save(path, fixed_effects=True)
    loaded = ols.load(path)
    assert_allclose(loaded.predict(castle[:15]), model.fittedvalues[:15], TOLERANCE)
    for name, effects in model.fixed_effects.items():
        pd.testing.assert_series_equal(loaded.fixed_effects[name], effects)
    with pytest.warns(ols.OlsFormulaWarning, match="do not connect"):
        assert loaded.predict(castle[:1].assign(state="Maine")).isna().all()
    with pytest.raises(ols.OlsFormulaError, match="absorbed effects"):
        loaded.update(". ~ . - law").predict(castle[:1])


def test_loaded_model_detects_inestimable_predictions(castle, tmp_path):
    castle["letters"] = castle.state.str.len() / 3
    with pytest.warns(ols.OlsFormulaWarning, match="no variation"):
        model = ols.fit("homicide ~ letters + law | state", castle)
    model.save(tmp_path / "model.json", fixed_effects=True)
    loaded = ols.load(tmp_path / "model.json")
    assert_allclose(loaded.predict(castle), model.fittedvalues, TOLERANCE)
    with pytest.warns(ols.OlsFormulaWarning, match="not estimable"):
        assert loaded.predict(castle[:1].assign(letters=9)).isna().all()


def test_pickle_predicts_and_omits_excluded_levels(castle):
    model = ols.fit(FORMULA, castle, subset=castle.state != "Ohio")
    content = pickle.dumps(model)
    assert b"Ohio" not in content
    assert_allclose(pickle.loads(content).predict(castle[:15]), model.fittedvalues[:15], TOLERANCE)
