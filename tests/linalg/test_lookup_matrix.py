"""Absorbed models with many dummies give the same results by table lookups as by dense blocks."""

import math
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols
from olsformula.linalg import lookup_matrix
from olsformula.linalg.lookup_matrix import LookupMatrix

pytestmark = pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")

TOLERANCE = 1e-9


def make_panel(unit_count=1500, period_count=8):
    rng = np.random.default_rng(0)
    ids, times = np.divmod(np.arange(unit_count * period_count), period_count)
    x, z, error = rng.normal(size=(3, len(ids)))
    state = np.where(ids % 6 == 0, -1, ids % 30)  # one cohort is a single state
    data = pd.DataFrame({"id": ids, "t": times + 1, "state": state, "g": (ids % 6 + 2) % 7})
    data = data.assign(x=x, z=z, w=rng.lognormal(size=len(ids)), h=rng.integers(3, size=len(ids)))
    data["firm"] = rng.integers(400, size=len(ids))
    data["treated"] = 1.0 * ((data.g > 0) & (data.t >= data.g))
    data["d"] = z + error + rng.normal(size=len(ids))
    data["y"] = x + data.treated + error + rng.normal(size=unit_count)[ids]
    return data.sample(frac=0.9, random_state=0).assign(x=lambda d: d.x.mask(d.index % 53 == 0))


DATA = make_panel()


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ sunab(g, t) | id + t", {"cluster": "id"}),
        ("y ~ x + sunab(g, t) + z | id + t", {"cluster": "state", "weights": "w"}),
        ("y ~ sunab(g, t) | id + t", {"cluster": ["id", "firm"], "freq_weights": "h"}),
        ("y ~ sunab(g, t) + x + factor(h):z | id + t + firm", {"cluster": "firm"}),
        ("y ~ factor(h) + I(x + 1e6) + sunab(g, t) | id[z] + t", {"cluster": "id"}),
        ("y ~ sunab(g, t) + treated + x | id + t", {"cluster": "id"}),
        ("y ~ treated + sunab(g, t) | id + t", {"cov_type": "HC1"}),
        ("I(y + 1e4 * treated) ~ sunab(g, t) | id + t", {}),
        ("y ~ sunab(g, t) | id + t | d ~ z", {"cluster": "id"}),
        ("y ~ x + C(firm %% 40, Sum) | id", {"cluster": "state"}),
        ("y ~ x + factor(t):factor(g) | id + t", {"cluster": "id"}),
    ],
)
@pytest.mark.parametrize(
    "data", [DATA, lambda: [DATA[:7000], DATA[7000:]]], ids=["frame", "stream"]
)
def test_lookups_match_dense_blocks(formula, options, data, monkeypatch):
    model = ols.fit(formula, data, **options)
    predictions = model.predict(DATA, unseen="nan")
    monkeypatch.setattr(lookup_matrix, "_MIN_ENTRY_COUNT", math.inf)
    expected = ols.fit(formula, data, **options)
    assert_allclose(model.params, expected.params, TOLERANCE, TOLERANCE)
    assert_allclose(model.bse, expected.bse, TOLERANCE)
    assert_allclose(model.ssr, expected.ssr, TOLERANCE)
    assert_allclose(predictions, expected.predict(DATA, unseen="nan"), TOLERANCE, TOLERANCE)


@pytest.mark.parametrize(("absorbed", "max_ratio"), [("id + t", 1.5), ("id + t + firm", 10)])
def test_lookup_matrix_bounds_leverage(absorbed, max_ratio):
    fit = ols.fit(f"y ~ x + sunab(g, t) | {absorbed}", DATA, weights="w")._fit
    matrix = fit.build_matrix(fit.frame_in_memory)
    dense, lookups = matrix.to_dense(), LookupMatrix.from_matrix(matrix)
    leverage = np.square(dense @ fit.q_transform).sum(axis=1)
    bounds = lookups.bound_leverage(fit.q_transform)
    assert (bounds >= leverage * (1 - TOLERANCE)).all()
    assert bounds.sum() < max_ratio * fit.rank
    rows = np.arange(0, len(dense), 3)
    gram = lookups.take_rows(rows).compute_gram()
    assert_allclose(gram, dense[rows].T @ dense[rows], TOLERANCE, TOLERANCE)


def test_exact_fit_is_detected_with_lookups():
    model = ols.fit("I(2 * x + treated + id) ~ x + sunab(g, t) | id + t", DATA)
    assert model.ssr == 0


def test_sunab_needs_less_memory_than_its_dummies():
    data = make_panel(2000, 50)
    tracemalloc.start()
    try:
        model = ols.fit("y ~ x + sunab(g, t) | id + t", data, cluster="id")
        model.summary()
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 8 * model.nobs * len(model.params) / 2
