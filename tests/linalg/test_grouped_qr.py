"""Factor-specific solver paths match a dense solve of the model matrix."""

import numpy as np
import pandas as pd
import pytest

import olsformula as ols
from olsformula.linalg import grouped_qr, projection

TOLERANCE = 1e-9
CANCELLATION_TOLERANCE = 1e-5  # The columns lose eight digits to cancellation.
WEIGHTED_TOLERANCE = 1e-9
FORMULAS = [
    "y ~ x + a",
    "y ~ a + x + b + z + c",
    "y ~ 0 + a + b + x",
    "y ~ x * a + b + z",
    "y ~ a * (x + z) + b * c",
    "y ~ x:a + z:b + c",
    "y ~ C(a, sum) + poly(x, 2):b + ordered(c)",
    "y ~ a + b + nested + by_a + x",
    "y ~ a * b + x",
    "y ~ a * by_a + x",
]


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(0), 6000
    a = (40 * rng.random(n) ** 3).astype(int)
    frame = pd.DataFrame(rng.normal(3, 1, (n, 3)), columns=["y", "x", "z"])
    return frame.assign(
        a=pd.Categorical(a),
        b=rng.choice(list("pqrstu"), n, p=[0.5, 0.3, 0.1, 0.05, 0.04, 0.01]),
        c=rng.choice(list("klm"), n),
        nested=pd.Categorical(a // 8),
        by_a=0.1 * a,
        w=rng.uniform(0.2, 5, n),
        z=frame.z.mask(rng.random(n) < 0.05),
    )


@pytest.mark.filterwarnings("ignore:Some columns are aliased")
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("formula", FORMULAS)
def test_factor_sweeps_match_dense_fit(formula, weights, data, monkeypatch):
    # Force the cost model to choose every sweep.
    monkeypatch.setattr(grouped_qr, "_COST_PER_QR_PRODUCT", 1e3)
    model = ols.fit(formula, data, weights=weights)
    monkeypatch.setattr(grouped_qr, "_COST_PER_SWEEP", np.inf)
    baseline = ols.fit(formula, data, weights=weights)
    assert list(model.aliased) == list(baseline.aliased)

    x = model.model_matrix().drop(columns=list(model.aliased))
    root = np.sqrt(data.w[x.index].to_numpy()) if weights else np.ones(len(x))
    assert np.linalg.matrix_rank(model.model_matrix()) == model.rank
    q, r = np.linalg.qr(x.to_numpy() * root[:, None])
    expected = np.linalg.solve(r, q.T @ (data.y[x.index] * root))
    np.testing.assert_allclose(model.params.dropna(), expected, rtol=TOLERANCE, atol=TOLERANCE)
    np.testing.assert_allclose(model.bse, baseline.bse, rtol=TOLERANCE)

    predicted = model.predict(data, interval="confidence").dropna()
    np.testing.assert_allclose(predicted.fit, x @ expected, rtol=TOLERANCE, atol=TOLERANCE)
    errors = model.sigma * np.linalg.norm(q, axis=1) / root
    np.testing.assert_allclose(predicted.se, errors, rtol=TOLERANCE)


def test_column_constant_within_large_cells_is_aliased():
    rng = np.random.default_rng(1)
    g = rng.integers(30, size=300_000)
    data = {"y": rng.normal(size=len(g)), "g": pd.Categorical(g), "price": 0.1 * g + 1 / 3}
    with pytest.warns(ols.OlsFormulaWarning, match="aliased"):
        assert list(ols.fit("y ~ g + price", data).aliased) == ["price"]


@pytest.mark.filterwarnings("ignore:.*collinear")
@pytest.mark.parametrize(
    "options",
    [
        {"cov_type": "HC3"},
        {"cluster": "pair"},
        {"cov_type": "HAC", "maxlags": 1},
        {"cov_type": "CR2", "cluster": "firm"},
    ],
)
def test_rare_level_is_accurate_despite_cancellation(options):
    rng, n, rare = np.random.default_rng(0), 5000, slice(101, 106)
    g, t = rng.integers(30, size=n), rng.uniform(19_700, 20_000, n)
    g[rare], t[rare] = 30, 19_800 + np.arange(5) / 4096
    data = pd.DataFrame({"g": g, "t": t, "y": rng.normal(size=n), "pair": np.arange(n) // 2})
    data["firm"] = np.arange(n) % 50
    model = ols.fit("y ~ factor(g) * t", data, **options)
    # Five equally spaced points on a line of their own.
    assert model.influence().hat[rare].tolist() == pytest.approx(
        [0.6, 0.3, 0.2, 0.3, 0.6], CANCELLATION_TOLERANCE
    )
    data["u"] = data.t - data.groupby("g").t.transform("mean")
    centered = ols.fit("y ~ factor(g) * u", data, **options)
    result, expected = (m.predict(data, interval="confidence").se for m in (model, centered))
    np.testing.assert_allclose(result, expected, rtol=CANCELLATION_TOLERANCE)


@pytest.mark.parametrize("streamed", [False, True])
def test_fit_is_accurate_with_extreme_weight_range(streamed):
    x = np.exp(np.linspace(80, 0, 41))
    data = pd.DataFrame({"x": x, "y": x * (2 + np.sin(np.arange(41)) / 10), "w": x**-2})
    model = ols.fit("y ~ x", (lambda: [data[:20], data[20:]]) if streamed else data, weights="w")
    divided_through = ols.fit("I(y / x) ~ I(1 / x)", data)
    np.testing.assert_allclose(model.params, divided_through.params[::-1], rtol=WEIGHTED_TOLERANCE)


@pytest.mark.parametrize("cluster", ["c", ["c", "b"]], ids=str)
@pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")
def test_tabulated_cluster_scores_match_dense_scores(cluster, data, monkeypatch):
    monkeypatch.setattr(projection, "_MAX_SPARSE_BLOCK_ENTRIES", 5_000)
    model = ols.fit("y ~ x * a + z", data.assign(b=data.b == "p"), weights="w")
    actual = model.with_cov(cluster=cluster).cov_params()
    monkeypatch.setattr(projection, "_MIN_SPARSE_SIZE", np.inf)
    expected = model.with_cov(cluster=cluster).cov_params()
    np.testing.assert_allclose(actual, expected, rtol=TOLERANCE, atol=TOLERANCE)
