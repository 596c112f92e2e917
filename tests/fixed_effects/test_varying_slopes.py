"""Absorbed varying slopes against the fit with explicit dummies."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols
from olsformula import datasets
from olsformula.exceptions import DataError, OlsFormulaError
from olsformula.fixed_effects import slope_projector, slope_system

TOLERANCE = 1e-8
FULL_PRECISION_TOLERANCE = 1e-11
RESAMPLING_TOLERANCE = 1e-6  # singular resamples are solved with a ridge
DUMMY_TERMS = {
    "id[t]": "factor(id) * t",
    "id[t, z]": "factor(id) * (t + z)",
    "id[[z]]": "factor(id):z",
    "id[[t, z]] + t": "factor(t) + factor(id):t + factor(id):z",
    "id[t] + t": "factor(id) * t + factor(t)",
    "id[t, I(t^2)] + t": "factor(id) * (t + I(t^2)) + factor(t)",
    "id + firm[z]": "factor(id) + factor(firm) * z",
    "id[t] + firm[t] + t": "(factor(id) + factor(firm)) * t + factor(t)",
    "id[[t]] + firm[[z]]": "factor(id):t + factor(firm):z",
    "id[t] + region^t": "factor(id) * t + factor(region):factor(t)",
    "region^firm[z] + id": "factor(id) + factor(cell) * z",
    "id[flag] + firm": "factor(id) * flag + factor(firm)",
}
pytestmark = pytest.mark.filterwarnings("ignore:.*(clusters are few|collinear|aliased|NaN)")


def simulate_panel(seed=0, unit_count=24, period_count=8, keep_fraction=0.85, move_fraction=0.3):
    rng = np.random.default_rng(seed)
    unit, period = np.divmod(np.arange(unit_count * period_count), period_count)
    firm_count, row_count = max(unit_count // 4, 2), len(unit)
    is_moved = rng.random(row_count) < move_fraction
    firm = np.where(is_moved, rng.integers(firm_count, size=row_count), unit % firm_count)
    data = pd.DataFrame({"id": unit, "t": period, "firm": firm, "region": unit % 3})
    data[["x", "v", "z", "y"]] = rng.normal(size=(row_count, 4))
    data = data.assign(
        cell=firm * 3 + data.region,
        flag=(rng.random(row_count) < 0.2) * 1.0,
        w=rng.uniform(0.2, 3, row_count),
        y=data.y + data.x + rng.normal(size=unit_count)[unit] * period,
    )
    return data.sample(frac=keep_fraction, random_state=seed, ignore_index=True)


def fit_pair(absorbed, data, **options):
    actual = ols.fit(f"y ~ x + v | {absorbed}", data, **options)
    rows = data.loc[actual.resid.index]
    return actual, ols.fit(f"y ~ x + v + {DUMMY_TERMS[absorbed]}", rows, **options)


def assert_same_estimates(actual, expected, tolerance=TOLERANCE):
    names = actual.params.index
    assert actual.df_resid == expected.df_resid
    assert_allclose(actual.params, expected.params[names], tolerance)
    assert_allclose(actual.bse, expected.bse[names], tolerance)


def split_chunks(data):
    return lambda: [data[start : start + 50] for start in range(0, len(data), 50)]


@pytest.fixture(params=["dense", "iterative"])
def solver(request, monkeypatch):
    if request.param == "iterative":
        for module in (slope_projector, slope_system):
            monkeypatch.setattr(module, "MAX_DENSE_SIZE", 3)


@pytest.mark.usefixtures("solver")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("absorbed", DUMMY_TERMS)
def test_random_design_matches_dummy_fit(absorbed, seed):
    data = simulate_panel(
        seed, 20 + 8 * seed, keep_fraction=1 - 0.17 * seed, move_fraction=0.3 / (1 + seed)
    )
    data.loc[::37, "z"] = np.nan
    actual, expected = fit_pair(absorbed, data, weights="w" if seed % 2 else None)

    assert_same_estimates(actual, expected)
    assert_allclose(actual.resid, expected.resid, atol=TOLERANCE)
    assert_allclose(actual.predict(data.loc[actual.resid.index]), expected.fittedvalues, 0, 1e-8)
    for name in ("rsquared", "rsquared_adj", "aic"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name), TOLERANCE)
    assert_allclose(actual.influence()["hat"], expected.influence()["hat"], atol=TOLERANCE)


@pytest.mark.parametrize("absorbed", ["id[t] + firm", "id[t] + firm[t] + t", "id[t] + firm^t"])
def test_rank_is_exact_in_large_weakly_connected_design(absorbed, monkeypatch):
    data = simulate_panel(1, unit_count=600, period_count=5, move_fraction=0.12)
    monkeypatch.setattr(slope_projector, "MAX_DENSE_SIZE", 1000)
    expected = ols.fit(f"y ~ x | {absorbed}", data)
    for module in (slope_projector, slope_system):
        monkeypatch.setattr(module, "MAX_DENSE_SIZE", 20)

    assert_same_estimates(ols.fit(f"y ~ x | {absorbed}", data), expected)


def test_castle_state_trends_match_fixest():
    formula = "log(homicide) ~ law | state[year] + year"
    model = ols.fit(formula, datasets.castle(), cluster="state")

    assert_allclose([model.params["law"], model.bse["law"]], [0.060984, 0.055204], atol=5e-7)
    assert "state[year] (50 levels)" in str(model.summary())


@pytest.mark.parametrize("cov_type", ["HC1", "HC2", "HC3", "CR0", "CR2", "CR3"])
@pytest.mark.parametrize("absorbed", ["id[t] + t", "id + firm[z]", "id[[t, z]] + t"])
def test_robust_errors_match_dummy_fit(absorbed, cov_type):
    cluster = "id" if cov_type.startswith("CR") else None
    data = simulate_panel()

    assert_same_estimates(
        *fit_pair(absorbed, data, weights="w", cov_type=cov_type, cluster=cluster)
    )


@pytest.mark.parametrize("cov_type", ["classical", "HC3"])
@pytest.mark.parametrize("absorbed", ["id[t] + t", "id + firm[z]"])
def test_prediction_intervals_match_dummy_fit(absorbed, cov_type):
    data = simulate_panel()
    actual, expected = fit_pair(absorbed, data, cov_type=cov_type)
    new = data[:20].assign(x=1.0, z=2.0)

    assert_allclose(*(m.predict(new, interval="confidence") for m in (actual, expected)), TOLERANCE)


@pytest.mark.filterwarnings("ignore:.*draws")
@pytest.mark.parametrize("cluster", ["id", "firm"])
@pytest.mark.parametrize("absorbed", ["id[t] + t", "id + firm[z]"])
def test_bootstraps_match_dummy_fit(absorbed, cluster):
    models = fit_pair(absorbed, simulate_panel(), weights="w", cluster=cluster)
    pairs = (m.bootstrap_estimates("x", 49, interval="percentile")["se"] for m in models)
    wild = (m.wild_bootstrap("x = 1", draws=99)["pvalue"] for m in models)

    assert_allclose(*pairs, RESAMPLING_TOLERANCE)
    assert_allclose(*wild, TOLERANCE)


def test_slopes_without_intercepts_refuse_what_needs_them():
    data = simulate_panel()
    with pytest.raises(OlsFormulaError, match=r"factor\(id\):t"):
        ols.fit("y ~ x | id[[t]]", data, cov_type="CR2", cluster="firm")
    with pytest.raises(OlsFormulaError, match="needs an intercept"):
        ols.fit("y ~ 0 + factor(flag) | id[[t]]", data).emmeans("flag")


def test_single_treated_cluster_has_no_standard_error():
    data = simulate_panel().assign(law=lambda d: (d.id == 3) * (d.t > 3) * 1.0)
    with pytest.warns(UserWarning, match="law"):
        model = ols.fit("y ~ x + law | id[t] + t", data, cluster="id")

    assert model.bse.isna().tolist() == [False, True]


@pytest.mark.parametrize(
    "convert",
    [
        lambda t: t + 2000,
        lambda t: t + 1_700_000_000,
        lambda t: t * 1e-30,
        lambda t: pd.Timestamp("2024-03-01 12:00:01") + pd.to_timedelta(t, "s"),
        lambda t: pd.Timestamp("2024-03-01", tz="Asia/Tokyo") + pd.to_timedelta(t * 7, "ms"),
        lambda t: pd.to_timedelta(t, "h"),
    ],
)
def test_origin_and_unit_of_slope_variable_cost_no_digits(convert):
    data = simulate_panel()
    shifted = data.assign(t=convert(data.t))
    actual, expected = (ols.fit("y ~ x | id[t] + t", d) for d in (shifted, data))

    assert_same_estimates(actual, expected, FULL_PRECISION_TOLERANCE)
    assert_allclose(actual.predict(shifted), expected.fittedvalues, 0, FULL_PRECISION_TOLERANCE)
    with pytest.warns(UserWarning, match="NaN"):
        assert np.isnan(ols.fit("y ~ x + t | id[t]", shifted).params["t"])


def test_quadratic_trend_in_years_keeps_its_digits():
    data = simulate_panel()
    models = (ols.fit("y ~ x | id[t, I(t^2)] + t", d) for d in (data.assign(t=data.t + 2000), data))

    assert_same_estimates(*models, FULL_PRECISION_TOLERANCE)


def test_trend_that_periods_nearly_span_keeps_its_degree_of_freedom():
    data = simulate_panel().assign(z=lambda d: d.t + 3e-6 * d.z)
    actual = ols.fit("y ~ x | id[z] + t", data)

    assert_same_estimates(actual, ols.fit("y ~ x + factor(id) * z + factor(t)", data), 1e-6)


def test_levels_that_their_slopes_fit_exactly_are_dropped_as_singletons():
    base = simulate_panel()
    # Unit 92 is saturated once firm 99 goes. Unit 93 has two rows, but only an intercept.
    extra = base[:8].assign(id=[90, 91, 91, 92, 92, 92, 93, 93], t=[1, 1, 2, 1, 2, 3, 4, 4])
    extra.loc[5, "firm"] = 99
    data = pd.concat([base, extra], ignore_index=True)
    expected = ols.fit("y ~ x + factor(id) * t + factor(firm)", data)

    for source in (data, split_chunks(data)):
        model = ols.fit("y ~ x | id[t] + firm", source)
        assert model.nobs == len(base) + 2
        assert "6 alone in an absorbed level or too few" in " ".join(str(model.summary()).split())
        assert_same_estimates(model, expected)
    assert np.isnan(model.fixed_effects["id[[t]]"][93])
    with pytest.warns(UserWarning, match="do not determine its varying slopes"):
        assert model.predict(extra[6:].assign(t=[4, 5])).isna().tolist() == [False, True]
    with pytest.raises(DataError, match="too few for its slopes"):
        ols.fit("y ~ x | id[t]", base[base.t < 2])


def test_fixed_effects_are_the_dummy_coefficients():
    data = simulate_panel().assign(t=lambda d: d.t + 2000)
    effects = ols.fit("y ~ x | id[t, z]", data).fixed_effects
    expected = ols.fit("y ~ 0 + x + factor(id) / (t + z)", data).params[1:]

    assert list(effects) == ["id", "id[[t]]", "id[[z]]"]
    assert_allclose(pd.concat(effects.values()), expected, TOLERANCE)


def test_slope_of_dates_is_per_day():
    data = simulate_panel()
    dated = data.assign(t=pd.to_datetime(data.t, unit="D"))
    actual, expected = (ols.fit("y ~ x | id[t]", d).fixed_effects for d in (dated, data))

    assert_allclose(pd.DataFrame(actual), pd.DataFrame(expected), TOLERANCE)


@pytest.mark.parametrize("absorbed", ["id[t] + t", "id[[z]]", "id[[t, z]] + t", "id + firm[z]"])
def test_streamed_pickled_and_loaded_models_match(absorbed, tmp_path):
    data, formula = simulate_panel(), f"y ~ x + v | {absorbed}"
    new = data[:30].assign(z=3.0, x=-1.0)
    expected = ols.fit(formula, data, weights="w", cluster="id")
    streamed = ols.fit(formula, split_chunks(data), weights="w", cluster="id")
    expected.save(tmp_path / "model.json", fixed_effects=True)

    for model in (
        streamed,
        pickle.loads(pickle.dumps(expected)),
        ols.load(tmp_path / "model.json"),
    ):
        assert_same_estimates(model, expected)
        assert model.rsquared == pytest.approx(expected.rsquared, TOLERANCE)
        assert_allclose(model.predict(new), expected.predict(new), TOLERANCE)
        name = list(expected.fixed_effects)[-1]
        assert_allclose(model.fixed_effects[name], expected.fixed_effects[name], atol=TOLERANCE)


def test_frequency_weights_equal_repeated_rows():
    data = simulate_panel(keep_fraction=0.4).assign(n=lambda d: d.index % 3 + 1)
    actual = ols.fit("y ~ x | id[t] + t", data, freq_weights="n", cluster="id")
    expected = ols.fit("y ~ x | id[t] + t", data.loc[data.index.repeat(data.n)], cluster="id")

    assert_same_estimates(actual, expected)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (". ~ . - v", "y ~ x | id[t] + firm"),
        (". ~ . | . - id[[t]]", "y ~ x + v | id + firm"),
        (". ~ . | . + id[[z]]", "y ~ x + v | id[t, z] + firm"),
        (". ~ . | . - id - firm", "y ~ x + v | id[[t]]"),
    ],
)
def test_update_changes_slopes(change, expected):
    data = simulate_panel()
    model = ols.fit("y ~ x + v | id[t] + firm", data).update(change)

    assert model.formula == expected
    assert_same_estimates(model, ols.fit(expected, data))
    assert_allclose(model.predict(data), ols.fit(expected, data).fittedvalues, TOLERANCE)


def test_anova_tests_the_slopes():
    data = simulate_panel()
    actual = ols.anova(*(ols.fit(f"y ~ x | {terms}", data) for terms in ("id[z]", "id[z, t]")))
    dummies = (ols.fit(f"y ~ x + factor(id) * {terms}", data) for terms in ("z", "(z + t)"))

    assert_allclose(actual, ols.anova(*dummies), TOLERANCE)


def test_instruments_with_slopes_match_dummy_fit():
    data = simulate_panel().assign(x=lambda d: d.x + d.z)
    for absorbed in ("id[t] + t", "id[[t]]"):
        terms = DUMMY_TERMS.get(absorbed, "factor(id):t")
        actual = ols.fit(f"y ~ v | {absorbed} | x ~ z", data)
        assert_same_estimates(actual, ols.fit(f"y ~ v + {terms} | x ~ z", data))


def test_compare_has_a_row_for_each_slope():
    data = simulate_panel()
    models = [ols.fit(f"y ~ x | {terms}", data) for terms in ("id", "id[t]")]
    lines = str(ols.compare(models, rename={"id": "Person", "t": "Year"})).splitlines()

    rows = [" ".join(line.split()) for line in lines if line.startswith("Person")]
    assert rows == [
        "Person fixed effects Yes Yes",
        "Person \N{MULTIPLICATION SIGN} Year slopes No Yes",
    ]


@pytest.mark.parametrize(
    ("absorbed", "message"),
    [
        ("id[[I(region + 1)]]", "span the intercept"),
        ("id[name]", "varying slope name must be numeric"),
        ("id[poly(t, 2)]", r"one column.*I\(t\^2\)"),
        ("factor(t):z", r"'\| factor\(t\)\[z\]'"),
    ],
)
def test_invalid_slope_variable_raises(absorbed, message):
    with pytest.raises(DataError, match=message):
        ols.fit(f"y ~ x | {absorbed}", simulate_panel().assign(name="a"))
