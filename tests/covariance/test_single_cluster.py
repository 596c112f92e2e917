"""An estimate that rests mostly on single clusters has no clustered standard error."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import null_space, orth

import olsformula as ols

pytestmark = pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")

REASON = "rests mostly on a single cluster"
SHARE_TOLERANCE = 1e-6
RANK_TOLERANCE = 1e-9


@pytest.fixture(scope="module")
def panel():
    random = np.random.default_rng(0)
    state, year = np.divmod(np.arange(240), 8)
    data = pd.DataFrame({"state": state, "year": year, "w": random.uniform(1, 9, 240)})
    data = data.assign(x=random.normal(size=240), y=random.normal(size=240))
    data = data.assign(treated=state == 3, after=year > 3, region=state % 3)
    data["law"] = 1 * (data.treated & data.after)
    data["arm"] = np.where(data.law, "baseline", "other")
    data["all_but_one"] = 1 * (~data.treated & data.after)
    data["two"] = 1 * (data.state.isin([3, 4]) & data.after)
    return data.drop(index=[5, 26, 100])


def split_into_chunks(data):
    return lambda: (rows for _, rows in data.groupby(data.index % 3))


@pytest.mark.parametrize("cov_type", ["CR0", "CR1", "CR2", "CR3"])
@pytest.mark.parametrize("term", ["law", "arm", "all_but_one", "I(5 - 1e6 * law)", "I(law + year)"])
@pytest.mark.parametrize(
    "effects", ["| state + year", "| state + region:year", "+ factor(state) + factor(year)"]
)
def test_one_treated_cluster_has_no_error_in_any_coding(panel, term, effects, cov_type):
    with pytest.warns(ols.OlsFormulaWarning, match=REASON):
        model = ols.fit(f"y ~ x + {term} {effects}", panel, cluster="state", cov_type=cov_type)
    assert model.bse["x"] > 0
    assert model.bse.filter(regex="law|arm|one").isna().tolist() == [True]


@pytest.mark.parametrize("cluster", ["state", ["year", "state"]])
@pytest.mark.parametrize("effects", ["", "| state", "| year", "| state + year"])
def test_one_treated_cluster_has_no_error_in_a_stream(panel, effects, cluster):
    chunks = split_into_chunks(panel)
    model = ols.fit(f"y ~ x + arm {effects}", chunks, cluster=cluster, weights="w")
    assert model.bse[["x", "arm[T.other]"]].isna().tolist() == [False, True]


def test_two_treated_clusters_keep_their_error(panel):
    model = ols.fit("y ~ x + two | state + year", panel, cluster="state")
    assert model.bse.notna().all()
    assert REASON not in str(model.summary())


@pytest.mark.parametrize("cov_type", ["CR1", "CR2"])
def test_average_with_a_small_single_cluster_share_keeps_its_error(panel, cov_type):
    model = ols.fit("y ~ treated", panel, cluster="state", cov_type=cov_type)
    table = model.t_test(np.array([[1, 1 / 30], [1, 1]]))
    assert table["se"].notna().tolist() == [True, False]


def compute_shares(design, clusters, contrasts):
    """Compute the single-cluster share of each contrast's classical variance by definition."""
    basis = orth(design)
    weights = contrasts @ np.linalg.pinv(design)
    parts = [basis @ null_space(basis[clusters != g], RANK_TOLERANCE) for g in np.unique(clusters)]
    return np.square(weights @ np.hstack(parts)).sum(axis=1) / np.square(weights).sum(axis=1)


@pytest.mark.parametrize("seed", range(24))
def test_missing_errors_match_the_definition_on_random_designs(seed):
    random = np.random.default_rng(seed)
    data = pd.DataFrame({"g": random.integers(6, size=150), "w": random.uniform(1, 9, 150)})
    data = data.assign(a=random.integers(5, size=150), b=2 * data.g + random.integers(3, size=150))
    absorbed = [[], ["a"], ["g", "a"], ["a", "b"]][seed % 4]
    columns = random.normal(size=(150, 4))
    columns[:, :2] *= data.g.to_numpy()[:, None] == random.integers(6, size=2)
    for name in absorbed:
        columns += random.normal(size=(20, 4))[data[name]]
    columns = columns @ random.normal(size=(4, 4))
    data[["x0", "x1", "x2", "x3"]], data["y"] = columns, random.normal(size=150)
    formula = f"y ~ 0 + x0 + x1 + x2 + x3 | {' + '.join(absorbed) or 0}"
    source = split_into_chunks(data) if seed % 3 == 0 else data
    model = ols.fit(formula, source, cluster="g", weights="w")

    design = np.hstack([columns, *(pd.get_dummies(data[name]) for name in absorbed)])
    design *= np.sqrt(data[["w"]].to_numpy())
    contrasts = random.normal(size=(200, 4))
    padded = np.pad(contrasts, [(0, 0), (0, design.shape[1] - 4)])
    shares = compute_shares(design, data.g.to_numpy(), padded)
    is_clear = np.abs(shares - 0.5) > SHARE_TOLERANCE
    actual = model.t_test(contrasts)["se"].isna().to_numpy()
    assert actual.any()
    assert (actual == (shares > 0.5))[is_clear].all()


@pytest.mark.parametrize(
    "build_table",
    [
        lambda model: model.summary(),
        lambda model: model.tidy(),
        lambda model: model.conf_int(),
        lambda model: ols.compare([model, model]),
        lambda model: model.t_test([[0, 0, 1]]),
        lambda model: model.emmeans("arm").pairs(),
        lambda model: model.margins("arm"),
        lambda model: model.anova(type=2),
        lambda model: model.wild_bootstrap([[0, 0, 1]], 99, seed=0),
    ],
)
def test_every_table_gives_the_reason(panel, build_table):
    model = ols.fit("y ~ x + arm", panel, cluster="state")
    assert REASON in " ".join(str(build_table(model)).split())


def test_tests_and_intervals_are_withheld_with_the_error(panel):
    model = ols.fit("y ~ x + law | state + year", panel, cluster="state")
    table = model.wild_bootstrap(["x", "law"], 99, seed=0)
    assert table["pvalue"].isna().tolist() == [False, True]
    assert np.isnan(model.f_test(["x", "law"]).F)
    assert np.isnan(model.fvalue)


def test_saved_model_withholds_the_same_errors(panel, tmp_path):
    model = ols.fit("y ~ x + law | state + year", panel, cluster="state")
    model.save(tmp_path / "model.json")
    loaded = ols.load(tmp_path / "model.json")
    assert loaded.bse.isna().tolist() == [False, True]
    assert_allclose(loaded.bse, model.bse)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("one_treated_v2", [0.0278237203]), ("absorbed_margins_v2", [0.0558503669, *[np.nan] * 3])],
)
def test_version_2_file_keeps_its_coding_and_errors(name, expected):
    """The files and the expected errors are from release 0.2.0."""
    model = ols.load(Path(__file__).parents[1] / "data" / f"{name}.json")
    assert_allclose(model.bse, expected)


def test_wild_bootstrap_refuses_too_many_draws(panel):
    with pytest.raises(ols.OlsFormulaError, match=r"`draws` .* 10,000,000"):
        ols.fit("y ~ x", panel, cluster="state").wild_bootstrap("x", draws=10**9)


def test_anova_warning_names_the_single_cluster_as_the_reason():
    data = ols.datasets.castle()
    data["one"] = (data.state == data.state.iloc[0]) & (data.year >= 2006)
    large = ols.fit("homicide ~ one + poverty | state + year", data, cluster="state")
    small = large.update(". ~ . - one")
    for run_anova in (lambda: large.anova(2), lambda: ols.anova(small, large)):
        with pytest.warns(ols.OlsFormulaWarning, match=f"F is NaN.*{REASON}") as warnings:
            run_anova()
        assert not any("too few clusters" in str(warning.message) for warning in warnings)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("treated", [[0], [1], [2], [3], range(10)], ids=str)
def test_one_treated_cluster_is_found_among_more_columns_than_clusters(treated, is_streamed):
    random = np.random.default_rng(0)
    data = pd.DataFrame(random.normal(size=(600, 40))).add_prefix("x")
    state = random.integers(30, size=len(data))
    data = data.assign(y=random.normal(size=len(data)), law=1 * np.isin(state, treated))
    formula, data = "y ~ " + " + ".join(data.drop(columns="y")), data.assign(state=state)
    model = ols.fit(formula, split_into_chunks(data) if is_streamed else data, cluster="state")
    assert list(model.bse.index[model.bse.isna()]) == (["law"] if len(treated) == 1 else [])
