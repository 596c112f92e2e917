"""Diagnostics with absorbed effects match the dummy-variable fit, or raise."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

TOLERANCE = 1e-8


def make_panel(firms=12, years=20, seed=0):
    rng = np.random.default_rng(seed)
    n = firms * years
    data = pd.DataFrame({"firm": np.arange(n) // years, "year": np.arange(n) % years})
    data = data.assign(x=rng.integers(4, size=n), z=rng.normal(size=n), w=rng.uniform(0.5, 3, n))
    data["e"] = rng.normal(size=n)
    return data.assign(y=data.x + data.firm % 5 + np.sin(data.year) + data.e)


def fit_absorbed_and_dummies(terms, factors, data, **options):
    dummies = " + ".join(f"factor({name})" for name in factors)
    formulas = f"y ~ {terms} | {' + '.join(factors)}", f"y ~ {terms} + {dummies}"
    return [ols.fit(formula, data, **options) for formula in formulas]


@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"cov_type": "HC1"}])
@pytest.mark.parametrize(
    ("name", "terms", "factors"),
    [
        ("breusch-pagan", "x + z", ["firm", "year"]),
        ("ncv", "x + z", ["firm", "year"]),
        ("shapiro", "x + z", ["firm", "year"]),
        ("reset", "x + z", ["firm", "year"]),
        ("reset", "1", ["firm", "year"]),
        ("levene", "z", ["firm"]),
        ("lack-of-fit", "x", ["firm"]),
        ("breusch-godfrey", "z", ["x"]),
    ],
)
def test_residual_tests_match_dummy_fit(name, terms, factors, options):
    result, expected = (
        m.residual_test(name)
        for m in fit_absorbed_and_dummies(terms, factors, make_panel(), **options)
    )
    assert_allclose(np.hstack(result), np.hstack(expected), TOLERANCE)


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m.outlier_test(),
        lambda m: m.cross_validate().predictions,
        lambda m: [m.cross_validate().rsquared, m.cross_validate().rmse],
        lambda m: m.simulate(2, seed=0),
        lambda m: m.drop1("~ z").loc[["<none>", "z"]],
        lambda m: m.diagnose().table.pvalue,
        lambda m: m.plot_influence().collections[0].get_offsets(),
    ],
)
def test_diagnostic_methods_match_dummy_fit(call):
    assert_allclose(
        *map(call, fit_absorbed_and_dummies("x + z", ["firm", "year"], make_panel(), weights="w")),
        TOLERANCE,
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m.residual_test("white"),
        lambda m: m.residual_test("durbin-watson"),
        lambda m: m.residual_test("breusch-godfrey"),
        lambda m: m.cross_validate(5),
        lambda m: m.predict(type="terms"),
    ],
)
def test_unsupported_diagnostics_mention_absorbed_effects(call):
    with pytest.raises(ols.OlsFormulaError, match=r"(?i)absorb"):
        call(ols.fit("y ~ x | firm", make_panel()))


@pytest.mark.parametrize("rows", [[3], [3, 9, 50]])
def test_influential_rows_are_detected_with_many_effects(rows):
    data = make_panel(100, 6)
    data["y"] += data.z
    data.loc[rows, ["z", "w"]] = 12, 2
    model = ols.fit("y ~ x + z | firm + year", data, weights="w")
    result = model.diagnose().table.loc["influential rows"]
    assert (result.status, sorted(result.labels)) == ("problem", rows)
    change = model.update(data=data.drop(rows)).params - model.params
    assert result.effect == pytest.approx((change.abs() / model.bse).max(), rel=TOLERANCE)


@pytest.mark.parametrize("order", [["firm", "year"], ["year", "firm"]])
@pytest.mark.parametrize("years", [2, 4, 10])
def test_absorbing_causes_no_spurious_autocorrelation(order, years):
    model = ols.fit("y ~ x | firm + year", make_panel(200, years).sort_values(order))
    assert "autocorrelation" not in model.diagnose().problems


@pytest.mark.parametrize("order", [["firm", "year"], ["year", "firm"]])
def test_within_unit_correlation_is_detected_and_resolved_by_clustering(order):
    data = make_panel(40, 25)
    data = data.assign(y=data.x + data.groupby("firm").e.cumsum()).sort_values(order)
    model = ols.fit("y ~ x | firm + year", data, cluster="year")
    step = model.diagnose().table.next_step["autocorrelation"]
    assert step == 'm.with_cov(cluster="firm")'
    assert eval(step, {"m": model}).diagnose().table.status["autocorrelation"] == "allowed for"


@pytest.mark.parametrize("cluster", [None, "firm"])
def test_diagnose_skips_only_leverage_checks_above_level_limit(monkeypatch, cluster):
    data = make_panel(40, 25)
    data["y"] += data.z**2 + data.e * data.x
    model = ols.fit("y ~ x + z | firm + year", data, cluster=cluster)
    expected = model.diagnose().table
    monkeypatch.setattr("olsformula.fixed_effects.factors.MAX_SECONDARY_LEVELS", 10)
    monkeypatch.setattr("olsformula.covariance.hc._MAX_OPTIONAL_LEVERAGE_LEVELS", 10)
    result = model.diagnose().table
    skipped = ["non-normality", "outliers", "influential rows"]
    assert (result.status[skipped] == "not tested").all()
    assert result.finding[skipped].str.contains("leverage").all()
    assert result.status.drop(skipped).equals(expected.status.drop(skipped))
    assert_allclose(result.pvalue.drop(skipped), expected.pvalue.drop(skipped), TOLERANCE)
    for step in result.next_step[result.status == "problem"]:
        eval(step, {"m": model})


def test_collinearity_is_measured_within_absorbed_levels():
    data = make_panel()
    data["near"] = data.z + data.w / 10 + 10 * data.firm
    model = ols.fit("y ~ z + near | firm", data)
    within = data[["z", "near"]] - data.groupby("firm")[["z", "near"]].transform("mean")
    expected_vif = 1 / (1 - within.z.corr(within.near) ** 2)
    assert_allclose(model.vif().gvif, expected_vif, TOLERANCE)
    result = model.diagnose().table.loc["collinearity"]
    assert (result.status, result.statistic) == ("problem", pytest.approx(expected_vif, TOLERANCE))
