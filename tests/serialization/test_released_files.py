"""Files that a release wrote give the numbers that it gave after loading them."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

pytestmark = pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")

RELATIVE_TOLERANCE = 1e-9
ABSOLUTE_TOLERANCE = 1e-12
SCRIPT = runpy.run_path(str(Path(__file__).with_name("write_fixtures.py")))
CASES = {
    f"version {version}: {case['name']}": case
    for version in SCRIPT["CASES_BY_VERSION"]
    for case in map(json.loads, SCRIPT["get_fixture_path"](version).read_text().splitlines())
}


@pytest.mark.parametrize("is_saved_again", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_released_file_keeps_its_numbers(name, is_saved_again, tmp_path):
    document, path = CASES[name]["file"], tmp_path / "model.json"
    path.write_text(json.dumps(document))
    if is_saved_again:
        has_effects = bool((document["model"]["absorbed"] or {}).get("factors"))
        ols.load(path).save(path, fixed_effects=has_effects)
    results = SCRIPT["compute_results"](ols.load(path))
    for call, expected in CASES[name]["results"].items():
        if expected is not None:  # null marks a call that the release refused
            assert results[call] is not None, call
            assert_allclose(
                np.array(results[call], float),
                np.array(expected, float),
                rtol=RELATIVE_TOLERANCE,
                atol=ABSOLUTE_TOLERANCE,
                err_msg=call,
            )
