"""Files saved by release 0.1.0 for formulas whose semantics have since changed."""

import json
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

LINES = (Path(__file__).parents[1] / "data" / "transforms_v1.jsonl").read_text().splitlines()
CASES = {case["formula"]: case for case in map(json.loads, LINES)}
ENV = {"codes": lambda g: g.cat.codes}
TOLERANCE = 1e-10


@pytest.fixture
def rows(sample_data):
    return sample_data.assign(
        o=pd.Categorical(sample_data.g, ["c", "a", "b"], ordered=True),
        key=pd.Categorical((sample_data.cl**2).astype(str)),
        t=sample_data.cl - 1,
        dob=[f"19{50 + 3 * k}-01-01" for k in range(12)],
    )


def load_case(formula, path):
    path.write_text(json.dumps(CASES[formula]["file"]))
    return ols.load(path, env=ENV)


@pytest.mark.parametrize("formula", CASES)
def test_version_1_predictions_are_preserved(formula, rows, tmp_path):
    model = load_case(formula, tmp_path / "old.json")
    model.save(tmp_path / "new.json")
    assert "1950-01-01" not in (tmp_path / "new.json").read_text()
    for loaded in (model, ols.load(tmp_path / "new.json", env=ENV)):
        row_predictions = [loaded.predict(row).item() for row in rows.to_dict("records")]
        assert_allclose(row_predictions, CASES[formula]["fitted"], rtol=TOLERANCE)


@pytest.mark.parametrize("formula", ["o + x", "C(g, c(-1, 0, 2))"])
def test_refit_keeps_saved_contrasts(formula, rows, tmp_path):
    model = load_case(formula, tmp_path / "old.json")
    pd.testing.assert_series_equal(model.update(data=rows).params, model.params, rtol=TOLERANCE)
