"""Files saved by release 0.1.0 reproduce that release's results."""

import json
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import olsformula as ols

TOLERANCE = 1e-10
LINES = (Path(__file__).parents[1] / "data" / "covariances_v1.jsonl").read_text().splitlines()


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("position", range(len(LINES)))
def test_version_1_file_preserves_results(position, saved_again, sample_data, tmp_path):
    case, path = json.loads(LINES[position]), tmp_path / "model.json"
    path.write_text(json.dumps(case["file"]))
    if saved_again:
        ols.load(path).save(path)
    model = ols.load(path)
    assert_allclose(model.tidy().to_numpy().tolist(), case["tidy"], rtol=TOLERANCE)
    assert_allclose([model.fvalue, model.f_pvalue], case["f"], rtol=TOLERANCE)
    predicted = model.predict(sample_data[2:5], interval="confidence")
    assert_allclose(predicted, case["predicted"], rtol=TOLERANCE)
    assert model.formula in str(model.summary())
