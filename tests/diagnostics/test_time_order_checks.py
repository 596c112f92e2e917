"""Autocorrelation checks order rows by the model's ``time=``, not by table position."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import olsformula as ols


def simulate_series(units=1, periods=200, rho=0.8, common=0.0):
    rng = np.random.default_rng(0)
    errors = lfilter([1], [1, -rho], rng.normal(size=(units, periods)))
    errors += common * rng.normal(size=periods)
    rows = np.arange(units * periods)
    data = pd.DataFrame({"unit": rows // periods, "t": rows % periods})
    return data.assign(x=rng.normal(size=len(rows)), y=errors.ravel())


def shuffle_rows(data):
    return data.sample(frac=1, random_state=0)


def get_autocorrelation_check(model):
    return model.diagnose().table.loc["autocorrelation"]


@pytest.mark.parametrize("name", ["durbin-watson", "breusch-godfrey"])
@pytest.mark.parametrize("as_text", [False, True])
def test_residual_tests_order_rows_by_time(name, as_text):
    data = simulate_series(rho=0.1)
    expected = ols.fit("y ~ x", data).residual_test(name).pvalue
    data = shuffle_rows(data.assign(t=data.t.astype(str)) if as_text else data)
    timed, baseline = ols.fit("y ~ x", data, cov_type="HAC", time="t"), ols.fit("y ~ x", data)
    assert timed.residual_test(name).pvalue == pytest.approx(expected)
    assert baseline.residual_test(name, time="t").pvalue == pytest.approx(expected)


def test_unorderable_times_are_rejected():
    data = simulate_series(periods=12).assign(
        t=pd.date_range("2020", periods=12, freq="MS").month_name()
    )
    with pytest.raises(ols.DataError, match="numbers or dates"):
        ols.fit("y ~ x", data).residual_test("durbin-watson", time="t")


@pytest.mark.parametrize(
    ("formula", "data", "cov_type"),
    [
        ("y ~ x", shuffle_rows(simulate_series()), "HAC"),
        ("y ~ x | unit", shuffle_rows(simulate_series(5)), "DK"),
        ("y ~ x | unit", shuffle_rows(simulate_series(30, 40)), "DK"),
        ("y ~ x", simulate_series(30, 12, 0.95), "DK"),
    ],
)
def test_insufficient_maxlags_is_flagged_and_resolved_by_next_step(formula, data, cov_type):
    unit = "unit" if formula == "y ~ x" and cov_type == "DK" else None
    model = ols.fit(formula, data, cov_type=cov_type, unit=unit, time="t", maxlags=1)
    result = get_autocorrelation_check(model)
    assert result.status == "problem"
    assert result.effect > 0.6
    assert get_autocorrelation_check(eval(result.next_step, {"m": model})).status in (
        "allowed for",
        "ok",
    )


def test_common_period_shocks_are_not_reported_as_autocorrelation_under_driscoll_kraay():
    data = simulate_series(30, 40, rho=0, common=1).sort_values(["t", "unit"])
    assert get_autocorrelation_check(ols.fit("y ~ x", data)).status == "problem"
    model = ols.fit("y ~ x", data, cov_type="DK", time="t")
    assert get_autocorrelation_check(model).status == "not tested"


def test_panel_lags_stay_within_units():
    data = simulate_series(4, 30, rho=0.2)
    expected = ols.fit("y ~ x + factor(unit)", data).residual_test("breusch-godfrey", by="unit")
    model = ols.fit("y ~ x + factor(unit)", shuffle_rows(data), cov_type="DK", time="t")
    assert model.residual_test("breusch-godfrey").pvalue == pytest.approx(expected.pvalue)
    with pytest.raises(ols.DataError, match="by="):
        model.update("y ~ x").residual_test("breusch-godfrey")
