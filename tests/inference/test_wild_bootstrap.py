"""The wild bootstrap, against refitting every draw with dummies."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols
from olsformula.inference import wild_bootstrap

RTOL = 1e-8
TIE_TOLERANCE = 1e-9
BOUND_OFFSET = 1e-6  # Distance from an interval bound, in standard errors.
SAMPLING_TOLERANCE = 0.02  # four standard errors of a p-value from 9,999 draws
RADEMACHER_WEIGHTS = [-1.0, 1.0]
WEBB_WEIGHTS = [sign * size**0.5 for sign in RADEMACHER_WEIGHTS for size in (0.5, 1, 1.5)]


def make_panel(rows=120, firms=8):
    rng = np.random.default_rng(rows)
    firm = rng.permutation(np.arange(rows) ** 2 * firms // rows**2)
    x, z, noise = rng.normal(size=(3, rows)) + rng.normal(size=(3, firms))[:, firm]
    data = pd.DataFrame({"x": x, "z": z, "y": 0.5 * x + noise, "firm": [f"f{k}" for k in firm]})
    year, trade = rng.permutation(rows) % 4, rng.permutation(rows) % 15
    return data.assign(year=year, trade=trade, w=rng.uniform(0.2, 5, rows), one=1.0)


def compute_pvalue_by_refitting(data, factors, weights, codes, null, values=RADEMACHER_WEIGHTS):
    """Compute the p-value of ``x - z = null``: the slope of x with z replaced by x + z."""
    dummies = [pd.get_dummies(data[name]) for name in factors]
    sqrt_weights = np.sqrt(data[weights].to_numpy())
    x = np.column_stack([data.x, data.x + data.z, data.one, *dummies]) * sqrt_weights[:, None]
    y = (data.y - null * data.x).to_numpy() * sqrt_weights
    restricted = x[:, 1:] @ np.linalg.lstsq(x[:, 1:], y, rcond=1e-10)[0]
    patterns = np.array(list(itertools.product(values, repeat=codes.max() + 1)))
    responses = np.vstack([y, restricted + patterns[:, codes] * (y - restricted)]).T
    inverse = np.linalg.pinv(x, rcond=1e-10)
    slopes = inverse @ responses
    scores = np.eye(codes.max() + 1)[codes].T @ (inverse[0, :, None] * (responses - x @ slopes))
    t = np.abs(slopes[0]) / np.linalg.norm(scores, axis=0)
    return np.mean(t[1:] >= t[0] * (1 - TIE_TOLERANCE))


def assert_matches_refitting(model, *arguments, values=RADEMACHER_WEIGHTS, **options):
    row = model.wild_bootstrap("x - z = 0.2", **options).iloc[0]
    assert row.pvalue == compute_pvalue_by_refitting(*arguments, 0.2, values)
    for end, step in ((row.lower, -BOUND_OFFSET * row.se), (row.upper, BOUND_OFFSET * row.se)):
        assert compute_pvalue_by_refitting(*arguments, 0.2 + end - step, values) > 0.05
        assert compute_pvalue_by_refitting(*arguments, 0.2 + end + step, values) <= 0.05


@pytest.mark.parametrize("tabulated", [0, 100])
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("weights", ["one", "w"])
@pytest.mark.parametrize(
    ("terms", "factors"),
    [
        ("", []),
        ("+ firm", ["firm"]),
        ("| firm", ["firm"]),
        ("| trade", ["trade"]),
        ("| firm + year", ["firm", "year"]),
        ("| firm + year + trade", ["firm", "year", "trade"]),
    ],
)
def test_enumerated_cluster_bootstrap_matches_refitting(
    terms, factors, weights, streamed, tabulated, monkeypatch
):
    monkeypatch.setattr(wild_bootstrap, "_MAX_PRECOMPUTED_CLUSTERS", tabulated)
    data = make_panel()
    source = (lambda: [data[:7], data[7:70], data[70:]]) if streamed else data
    model = ols.fit(f"y ~ x + z {terms}", source, weights=weights, cluster="firm", cov_type="CR2")
    assert_matches_refitting(model, data, factors, weights, pd.factorize(data.firm)[0])


@pytest.mark.parametrize("factors", [[], ["year"]])
def test_row_bootstrap_matches_refitting(factors):
    data = make_panel(12)
    model = ols.fit(" | ".join(["y ~ x + z", *factors]), data, weights="w")
    assert_matches_refitting(model, data, factors, "w", np.arange(12))


def test_webb_bootstrap_matches_refitting():
    data = make_panel(firms=5)
    model = ols.fit("y ~ x + z", data, cluster="firm", cov_type="CR2")
    codes = pd.factorize(data.firm)[0]
    assert_matches_refitting(
        model, data, [], "one", codes, values=WEBB_WEIGHTS, distribution="webb"
    )


def test_bootstrap_with_large_factor_matches_refitting():
    data = make_panel(3000).assign(trade=np.arange(3000) % 50)
    model = ols.fit("y ~ x + z + factor(trade)", data, cluster="firm", cov_type="CR2")
    assert_matches_refitting(model, data, ["trade"], "one", pd.factorize(data.firm)[0])


def test_aliased_column_does_not_affect_estimable_tests():
    data = make_panel()
    with pytest.warns(ols.OlsFormulaWarning):
        model = ols.fit("y ~ z + I(2*z) + x", data, cluster="firm", cov_type="CR2")
    with pytest.warns(ols.OlsFormulaWarning, match="not estimable"):
        table = model.wild_bootstrap(["x", "z"])
    baseline = ols.fit("y ~ z + x", data, cluster="firm", cov_type="CR2")
    assert_allclose(table[:1], baseline.wild_bootstrap("x"), rtol=RTOL)
    assert table.loc["z", ["pvalue", "lower", "upper"]].isna().all()


@pytest.mark.parametrize("distribution", ["rademacher", "webb"])
def test_random_draws_approximate_full_enumeration(distribution):
    firms = {"rademacher": 15, "webb": 6}[distribution]
    model = ols.fit("y ~ x + z", make_panel(firms=firms), cluster="firm", cov_type="CR2")
    sampled, exact = (
        model.wild_bootstrap("z", n, distribution=distribution) for n in (9999, 50_000)
    )
    assert "9,999" in str(sampled)
    assert "patterns" in str(exact)
    assert sampled.pvalue.item() == pytest.approx(exact.pvalue.item(), abs=SAMPLING_TOLERANCE)


def test_draws_depend_only_on_seed():
    data = make_panel(400, 30)
    shuffled = data.sample(frac=1, random_state=0)
    model = ols.fit("y ~ x + z | year", data, cluster="firm")
    stream = ols.fit(model.formula, lambda: [shuffled[:20], shuffled[20:]], cluster="firm")
    table = model.wild_bootstrap("z", 999, seed=1)
    assert_allclose(stream.wild_bootstrap(["x", "z"], 999, seed=1)[1:], table, rtol=RTOL)
    assert model.wild_bootstrap("z", 999, seed=2).lower.item() != table.lower.item()
    assert_allclose(table.iloc[:, :4], model.t_test("z").iloc[:, :4], rtol=RTOL)


def test_pvalue_counts_original_sample_as_draw():
    model = ols.fit("y ~ x + z", make_panel(400, 30), cluster="firm")
    assert model.wild_bootstrap("x = 100", 99).pvalue.item() == 1 / 100


@pytest.mark.parametrize("unit", [1e-150, 1e150])
def test_bootstrap_is_scale_invariant(unit):
    data = make_panel()
    baseline, scaled = (
        ols.fit("y ~ x + z | year", d, cluster="firm", cov_type="CR2").wild_bootstrap("x")
        for d in (data, data.assign(y=data.y * unit))
    )
    assert_allclose(scaled / [unit, unit, 1, 1, 1, unit, unit], baseline, rtol=RTOL)


def test_rademacher_cannot_reject_with_five_clusters():
    model = ols.fit("y ~ x", make_panel(firms=5), cluster="firm", cov_type="CR2")
    with pytest.warns(ols.OlsFormulaWarning, match="only 32 patterns.*webb"):
        row = model.wild_bootstrap("x = 1e9").iloc[0]
    assert [row.pvalue, row.lower, row.upper] == [2 / 32, -np.inf, np.inf]


def test_cluster_dummy_has_nan_pvalue():
    model = ols.fit("y ~ x + firm", make_panel(), cluster="firm", cov_type="CR2")
    with pytest.warns(ols.OlsFormulaWarning, match="NaN"):
        assert model.wild_bootstrap("firm[T.f3]").pvalue.isna().all()


@pytest.mark.filterwarnings("ignore:.*clusters are few")
@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"cluster": ["firm", "trade"]}, {}, "one `cluster` dimension; got 2"),
        ({"cov_type": "HAC"}, {}, "correlation over time"),
        ({"cov_type": "DK", "time": "trade"}, {}, "correlation over time"),
        ({}, {"draws": 0}, "draws"),
        ({}, {"distribution": "mammen"}, "'rademacher'.*'webb'"),
        ({}, {"seed": -1}, "seed"),
        ({}, {"alpha": 0.95}, "alpha=0.05"),
    ],
)
def test_invalid_bootstrap_options_raise(options, arguments, message):
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.fit("y ~ x", make_panel(), **options).wild_bootstrap("x", **arguments)


def test_bootstrap_requires_data_rows(tmp_path):
    with pytest.raises(ols.OlsFormulaError, match=r"without clusters.*in memory"):
        ols.fit("y ~ x", lambda: [make_panel()]).wild_bootstrap("x")
    ols.fit("y ~ x", make_panel()).save(tmp_path / "model.json")
    with pytest.raises(ols.OlsFormulaError, match="saved model"):
        ols.load(tmp_path / "model.json").wild_bootstrap("x")
