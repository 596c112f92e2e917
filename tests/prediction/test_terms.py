import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference" / "checks"
RECORDS = map(json.loads, (REFERENCE_DIRECTORY / "checks.jsonl").read_text().splitlines())
TERMS = [record for record in RECORDS if record["kind"] == "terms"]
DATA = pd.read_csv(REFERENCE_DIRECTORY / "data.csv")
R_TOLERANCE = 1e-9


@pytest.mark.parametrize("r", TERMS, ids=lambda r: r["formula"])
def test_term_predictions_match_r(r):
    model = ols.fit(r["formula"], DATA, **r.get("fit", {}))
    for table in (model.predict(DATA[:5], type="terms"), model.predict(type="terms")[:5]):
        assert table.columns.tolist() == r["names"]
        assert_allclose(table, r["values"], R_TOLERANCE)
        assert table.attrs["constant"] == pytest.approx(r["constant"], rel=R_TOLERANCE)


def test_term_predictions_sum_to_response_and_share_missing_rows():
    with pytest.warns(ols.OlsFormulaWarning, match="aliased"):
        model = ols.fit("y ~ x + x2 + holes * g", DATA)
    new = DATA[:6].assign(x2=DATA.x2.mask(DATA.index == 0, 1), g=DATA.g.mask(DATA.index == 4, "?"))
    with pytest.warns(ols.OlsFormulaWarning, match="not estimable"):
        table, mean = (model.predict(new, type=t, unseen="nan") for t in ("terms", "response"))
    assert table.index[table.isna().all(axis=1)].tolist() == [0, 2, 4]
    assert_allclose(table.sum(axis=1, skipna=False) + table.attrs["constant"], mean, R_TOLERANCE)


@pytest.mark.parametrize("weights", [None, "w"])
def test_streamed_term_predictions_match_in_memory(weights):
    streamed, full_result = (
        ols.fit("y ~ x * g", data, weights=weights).predict(DATA, type="terms")
        for data in (lambda: (DATA[k : k + 25] for k in np.arange(0, 60, 25)), DATA)
    )
    assert_allclose(streamed, full_result, R_TOLERANCE)


@pytest.mark.parametrize("options", [{"type": "link"}, {"type": "terms", "interval": "confidence"}])
def test_invalid_prediction_type_raises(options):
    with pytest.raises(ols.OlsFormulaError, match="type"):
        ols.fit("y ~ x", DATA).predict(**options)
