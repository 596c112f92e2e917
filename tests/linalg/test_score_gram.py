"""HC1 errors summed in terms of X equal those summed over the rows of Q."""

import numpy as np
import pandas as pd
import pytest

import olsformula as ols
from olsformula.covariance import hc
from olsformula.linalg.score_gram import compute_score_gram

TOLERANCE = 1e-12
ROW_COUNT = 24_000
NUMERIC_TERMS = " + ".join(f"x{k}" for k in range(10))


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(ROW_COUNT, 12))).add_prefix("x")
    index = np.arange(ROW_COUNT)
    return data.assign(
        y=data.x0 + data.x1 * rng.normal(size=ROW_COUNT),
        two_values=index % 2 * 2.0 - 1,
        w=rng.uniform(0.5, 2, ROW_COUNT),
        id=index % 50,
        single=1.0 * (index == 777),
        incomplete=data.x10.mask(index % 20 == 0),
    )


@pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")
@pytest.mark.parametrize(
    ("formula", "options", "expects_x_sum"),
    [
        ("y ~ {}", {}, True),
        ("y ~ {} + incomplete", {"weights": "w"}, True),
        ("two_values ~ {}", {}, True),  # no row is skipped
        ("y ~ {} + I(x0 + x1)", {}, True),
        ("y ~ {} + x10 | id", {}, True),
        ("y ~ {} | x10 ~ I(x10 + x11)", {}, True),
        ("y ~ {} + I(x11 + 150 * single) + x11", {}, True),  # a row has leverage 1
        ("y ~ {} + single", {}, False),
        ("y ~ {} + I(x0 + x11 / 1000)", {}, False),
        ("y ~ {} + I(x11 * 1e200)", {}, False),
        ("y ~ {} + I(x11 * 1e-200)", {}, False),
    ],
    ids=str,
)
def test_score_gram_matches_sum_over_q(formula, options, expects_x_sum, data, monkeypatch):
    results = []

    def record_result(*arguments):
        results.append(compute_score_gram(*arguments))
        return results[-1]

    monkeypatch.setattr(hc, "compute_score_gram", record_result)
    actual = ols.fit(formula.format(NUMERIC_TERMS), data, cov_type="HC1", **options)
    assert (results[0] is not None) == expects_x_sum
    monkeypatch.setattr(hc, "compute_score_gram", lambda *arguments: None)
    expected = ols.fit(formula.format(NUMERIC_TERMS), data, cov_type="HC1", **options)
    np.testing.assert_allclose(actual.bse, expected.bse, rtol=TOLERANCE)
    assert str(actual.summary()) == str(expected.summary())  # with the rows of leverage 1
