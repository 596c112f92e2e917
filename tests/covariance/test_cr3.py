"""CR3 compared with R's sandwich package and with leave-one-cluster-out refitting."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols
from olsformula.covariance import cr3

RTOL = 1e-8
REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference"
DATA = pd.read_csv(REFERENCE_DIRECTORY / "covariance_data.csv").assign(
    one=1, pair=(np.arange(150) + 1) // 2
)
CASES = [
    json.loads(line)
    for line in (REFERENCE_DIRECTORY / "cr3" / "cr3.jsonl").read_text().splitlines()
]


def make_source(data, streamed):
    return (lambda: [data[:7], data[7:90], data[90:]]) if streamed else data


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_cr3_matches_sandwich(case, streamed):
    options = {name: case[name] for name in ("weights", "cluster")}
    model = ols.fit(case["formula"], make_source(DATA, streamed), cov_type="CR3", **options)
    assert_allclose(model.cov_params(), case["covariance"], rtol=RTOL)
    assert (model.tidy().df == DATA[case["cluster"]].nunique() - 1).all()


def make_panel(rows=240):
    """Simulate a panel in which most people stay in one firm and trade 60 has one firm."""
    rng = np.random.default_rng(0)
    person = rng.permutation(rows) % 40
    firm = np.where(rng.random(rows) < 0.1, rng.integers(9, size=rows), person % 9)
    data = pd.DataFrame(rng.normal(size=(rows, 3)), columns=["x", "z", "y"])
    trade = np.where(firm == 0, 60, rng.permutation(rows) % 60 // (6 if rows < 1000 else 1))
    labels = {"person": person, "firm": firm, "trade": trade, "year": np.arange(rows) % 4}
    return data.assign(**labels, w=rng.uniform(0.2, 5, rows), one=1.0)


def compute_jackknife_by_refitting(data, factors, weights, cluster):
    dummies = [pd.get_dummies(data[name]) for name in factors]
    rows = np.column_stack([data.x, data.z, data.one, *dummies, data.y])
    rows *= np.sqrt(data[[weights]].to_numpy())

    def fit_slopes(rows):
        return np.linalg.lstsq(rows[:, :-1], rows[:, -1], rcond=1e-10)[0][:2]

    deviations = np.array([fit_slopes(rows[data[cluster] != k]) for k in set(data[cluster])])
    deviations -= fit_slopes(rows)
    return deviations.T @ deviations * (1 - 1 / len(deviations))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("weights", ["one", "w"])
@pytest.mark.parametrize("cluster", ["firm", "person"])
@pytest.mark.parametrize("factors", ["firm", "person", "firm + year", "person + firm + trade"])
def test_cr3_with_absorbed_effects_matches_refitting(
    factors, cluster, weights, streamed, monkeypatch
):
    monkeypatch.setattr(cr3, "_CR3_BLOCK_ROWS", 50)
    data, options = make_panel(), {"weights": weights, "cluster": cluster}
    model = ols.fit(
        f"y ~ x + z | {factors}", make_source(data, streamed), cov_type="CR3", **options
    )
    assert_allclose(
        model.cov_params(),
        compute_jackknife_by_refitting(data, factors.split(" + "), **options),
        rtol=RTOL,
    )


@pytest.mark.parametrize("rows", [240, 3000])
def test_cr3_is_nan_for_single_cluster_coefficient(rows):
    data = make_panel(rows)
    with pytest.warns(ols.OlsFormulaWarning, match=r"NaN for 'factor\(trade\)\[T.60\]': CR3"):
        model = ols.fit("y ~ x + z + factor(trade)", data, cov_type="CR3", cluster="firm")
    assert model.bse.isna().sum() == 1
    expected = compute_jackknife_by_refitting(data, ["trade"], "one", "firm")
    assert_allclose(model.cov_params().iloc[1:3, 1:3], expected, rtol=RTOL)


def test_cr3_notes_cluster_dummies_and_warns_on_single_cluster_predictor():
    data = make_panel()
    model = ols.fit("y ~ x + z + factor(firm)", data, cov_type="CR3", cluster="firm")
    assert_allclose(
        model.bse.dropna() ** 2,
        compute_jackknife_by_refitting(data, ["firm"], "one", "firm").diagonal(),
    )
    assert "undefined when one cluster is omitted" in str(model.summary())
    for effects in ("+ factor(firm)", "| firm"):
        with pytest.warns(ols.OlsFormulaWarning, match="NaN for.*'lone'"):
            ols.fit(
                f"y ~ x + lone {effects}",
                data.assign(lone=data.z * (data.firm == 2)),
                cov_type="CR3",
                cluster="firm",
            )


def test_cr3_excludes_aliased_column():
    with pytest.warns(ols.OlsFormulaWarning):
        model = ols.fit("y ~ x + I(2*x) + z", make_panel(), cov_type="CR3", cluster="firm")
    assert_allclose(
        model.bse[["x", "z"]] ** 2,
        compute_jackknife_by_refitting(make_panel(), [], "one", "firm").diagonal(),
    )


def test_cr3_survives_save_round_trip(tmp_path):
    model = ols.fit("y ~ x + z | year", make_panel(), cov_type="CR3", cluster="firm")
    model.save(tmp_path / "model.json")
    assert_allclose(ols.load(tmp_path / "model.json").tidy(), model.tidy(), rtol=RTOL)


def test_cr3_rejects_unsupported_clustering(monkeypatch):
    with pytest.raises(ols.OlsFormulaError, match="at most 1 column for CR"):
        ols.fit("y ~ x", make_panel(), cov_type="CR3", cluster=["firm", "year"])
    with pytest.raises(ols.OlsFormulaError, match="two clusters"):
        ols.fit("y ~ x", make_panel(), cov_type="CR3", cluster="one")
    monkeypatch.setattr(cr3, "_MAX_CELL_ENTRIES", 10)
    with pytest.raises(ols.OlsFormulaError, match=r"the limit is .* sums"):
        ols.fit("y ~ x | person", make_panel(), cov_type="CR3", cluster="firm")
