"""The pairs bootstrap, against refits of each draw and against R's boot."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_limits

import olsformula as ols
from olsformula.estimation import resampling

pytestmark = pytest.mark.filterwarnings("ignore:.*clusters are few")

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference" / "selection"
RTOL = 1e-8
SIMULATION_TOLERANCE = 0.08  # in standard errors, for limits from 40,000 draws on each side
DRAW_COUNT = 39  # the 90% percentile limits are then the second draw from each end


def make_data(row_count=80):
    rng, index = np.random.default_rng(0), np.arange(row_count)
    x, z, error = rng.normal(size=(3, row_count))
    return pd.DataFrame(
        {"y": 2 + x + z + error * (1 + abs(x)), "x": x, "z": z, "w": rng.uniform(1, 3, row_count)}
    ).assign(firm=index % 10, year=index // 10 % 8, rare=(index < 2) * 1.0, time=1e9 + 100 * z)


DATA = make_data()


@pytest.fixture
def recorded_counts(monkeypatch):
    """Record the counts of each batch of draws, which are split into several segments."""
    batches, iter_counts = [], resampling.Resampler.iter_counts

    def record_counts(*arguments):
        segments = list(iter_counts(*arguments))
        batches.append(np.hstack(segments).astype(int))
        return segments

    monkeypatch.setattr(resampling.Resampler, "iter_counts", record_counts)
    monkeypatch.setattr(resampling, "_MAX_SEGMENT_UNITS", 7)
    return batches


@pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")
@pytest.mark.parametrize("cached_entries", [0, 10**6])
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x * z", {}),
        ("y ~ x + time", {}),
        ("y ~ 0 + x + offset(z)", {"weights": "w"}),
        ("y ~ x + rare", {}),
        ("y ~ x + I(2 * x) + z", {}),
        ("y ~ x + z | firm", {}),
        ("y ~ x + z", {"cluster": "firm"}),
        ("y ~ x + z | firm", {"cluster": "firm"}),
        ("y ~ x + factor(year) | firm[z]", {"cluster": "firm"}),
        ("y ~ x + z | firm + year", {"cluster": "firm", "weights": "w"}),
    ],
)
def test_bootstrap_matches_refits_of_each_draw(
    formula, options, cached_entries, recorded_counts, monkeypatch
):
    monkeypatch.setattr(resampling, "_MAX_CACHED_ENTRIES", cached_entries)
    data = DATA.drop(index=[13, 24, 37])
    model = ols.fit(formula, data, **options)
    table = model.bootstrap_estimates(draws=DRAW_COUNT, interval="percentile", alpha=0.1)
    (counts,) = recorded_counts
    assert (counts.sum(axis=1) == counts.shape[1]).all()
    row_counts = counts[:, data.firm] if "cluster" in options else counts
    resamples = (data.loc[data.index.repeat(repeats)] for repeats in row_counts)
    draws = pd.DataFrame(
        ols.fit(formula, d, weights=options.get("weights")).params for d in resamples
    )
    assert_allclose(table.estimate, model.params, rtol=RTOL)
    assert_allclose(table.se, draws.std(), rtol=RTOL)
    limits = np.nanquantile(draws.dropna(axis=1, how="all"), [0.05, 0.95], 0, method="weibull")
    assert_allclose(table[["lower", "upper"]].dropna(), limits.T, rtol=RTOL)
    if "rare" in formula:
        assert f"{draws.rare.isna().sum()} of 39 draws lose rank" in str(table)


@pytest.mark.parametrize("interval", ["bca", "percentile"])
def test_bootstrap_matches_boot_ci(interval):
    expected = json.loads((REFERENCE_DIRECTORY / "selection.json").read_text())["bootstrap"]
    model = ols.fit("Salary ~ Hits + Years", pd.read_csv(REFERENCE_DIRECTORY / "hitters.csv"))
    expressions = "Intercept, Hits, Years, Years / Hits"
    table = model.bootstrap_estimates(expressions, 40_000, interval=interval)
    assert_allclose(table.se, expected["se"], rtol=0.02)
    differences = (table[["lower", "upper"]] - np.array(expected[interval])).div(table.se, axis=0)
    assert differences.abs().max(axis=None) < SIMULATION_TOLERANCE


@pytest.mark.parametrize("cluster", [None, "firm"])
def test_jackknife_matches_refits_without_each_unit(cluster):
    model = ols.fit("y ~ x + z", DATA, cluster=cluster, weights="w")
    fit, units = model._fit, DATA[cluster] if cluster else DATA.index
    (fits,) = resampling.Resampler(fit, fit.require_frame()).iter_jackknife_fits()
    expected = [model.update(data=DATA[units != k]).params - model.params for k in units.unique()]
    assert_allclose(fit.sigma * fits.changes @ fit.coefficients.coordinates.T, expected, atol=1e-12)


@pytest.mark.parametrize("interval", ["bca", "percentile"])
def test_pvalue_inverts_the_interval(interval):
    model = ols.fit("y ~ x + z", DATA)
    upper = model.bootstrap_estimates("exp(x)", interval=interval).upper.item()
    table = model.bootstrap_estimates(f"exp(x) = {upper}", interval=interval)
    assert table.pvalue.item() == pytest.approx(0.05, abs=0.003)


def test_bootstrap_depends_on_the_seed_and_not_on_threads():
    model = ols.fit("y ~ x + z", make_data(5000))
    expected = model.bootstrap_estimates(draws=399)
    with threadpool_limits(1):
        assert model.bootstrap_estimates(draws=399).equals(expected)
    assert not model.bootstrap_estimates(draws=399, seed=1).equals(expected)


@pytest.mark.parametrize("cluster", [None, "firm"])
def test_frequency_weights_match_repeated_rows(cluster):
    data = DATA.assign(n=DATA.index % 3)
    actual = ols.fit("y ~ x", data, freq_weights="n", cluster=cluster).bootstrap_estimates()
    repeated = ols.fit("y ~ x", data.loc[data.index.repeat(data.n)], cluster=cluster)
    assert_allclose(actual, repeated.bootstrap_estimates(), rtol=RTOL)


@pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")
def test_single_treated_cluster_has_no_standard_error():
    data = DATA.assign(law=((DATA.firm == 0) & (DATA.year > 3)) * 1.0)
    model = ols.fit("y ~ law + x | firm + year", data, cluster="firm")
    with pytest.warns(ols.OlsFormulaWarning, match="'law': a single cluster"):
        table = model.bootstrap_estimates()
    assert list(table.se.isna()) == [True, False]


def test_undefined_draws_are_counted():
    model = ols.fit("y ~ x + z + w", DATA)
    table = model.bootstrap_estimates(f"sqrt(x - {model.params['x'] - 0.3})")
    assert "draws have no defined value" in str(table)


def test_exact_fit_has_intervals_of_zero_width():
    with pytest.warns(ols.OlsFormulaWarning):
        model = ols.fit("I(1 + 2 * x) ~ x", DATA)
    table = model.bootstrap_estimates()
    assert_allclose(table[["se", "lower", "upper"]], [[0, 1, 1], [0, 2, 2]], atol=1e-12)


def test_too_few_draws_warn():
    with pytest.warns(ols.OlsFormulaWarning, match="most extreme draw"):
        ols.fit("y ~ x", DATA).bootstrap_estimates(draws=10)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, {"draws": 10**9}, "from 2 to 10,000,000"),
        ({}, {"interval": "normal"}, "'bca' or 'percentile'"),
        ({}, {"expressions": "q"}, "'q' is not a coefficient"),
        ({"cluster": ["firm", "year"]}, {}, "one `cluster` dimension"),
        ({"cov_type": "HAC"}, {}, "correlation over time"),
    ],
)
def test_bootstrap_rejects_invalid_requests(options, arguments, message):
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.fit("y ~ x", DATA, **options).bootstrap_estimates(**arguments)


def test_few_clusters_give_a_warning_and_a_note():
    model = ols.fit("y ~ x", DATA, cluster="firm", cov_type="CR2")
    with pytest.warns(ols.OlsFormulaWarning, match="10 clusters are few.*wild_bootstrap"):
        assert "10 clusters are few" in str(model.bootstrap_estimates())
