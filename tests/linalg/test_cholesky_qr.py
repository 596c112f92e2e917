"""Cholesky QR agrees with Householder QR wherever it is used."""

import tempfile
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_limits

import olsformula as ols
from olsformula.linalg import cholesky_qr, r_factor
from olsformula.linalg.cholesky_qr import compute_cholesky_qr

TOLERANCE = 1e-11  # the documented bound
# The preconditioner comes from a separate sample, from the first and last rows, and from all rows.
SHAPES = {"narrow": (24_000, 10), "medium": (4_200, 60), "wide": (1_400, 180)}
CONDITION_NUMBERS = [1, 3, 10, 30, 1e2, 1e3, 1e4, 1e6, 1e8, 1e10, 1e12]
FOLD_SIZE = 30_000  # enough rows for Cholesky QR
KINDS = ["spectrum", "pair", "nearly_exact", "outliers", "sorted_trend", "discrete"]


def simulate_data(kind, condition_number, shape, seed=0):
    """Simulate data whose ``[X y]`` has about ``condition_number``. Half of the slopes are 0."""
    rng = np.random.default_rng(seed)
    row_count, column_count = shape
    x, noise = rng.normal(size=shape), rng.normal(size=row_count)
    if kind == "spectrum":
        rotation = np.linalg.qr(rng.normal(size=(column_count, column_count)))[0]
        x = x * np.geomspace(1, 1 / condition_number, column_count) @ rotation
    elif kind == "pair":
        x[:, 3] = x[:, 0] + x[:, 3] / condition_number
    elif kind == "nearly_exact":
        x += x[:, :1] / 2
        noise /= condition_number
    elif kind == "outliers":  # in rows that the sample skips
        x[[1, 2], :4] += condition_number * np.sqrt(row_count)
    elif kind == "sorted_trend":
        x[:, :2] += np.linspace(0, condition_number, row_count)[:, None] + 1.7e9
    elif kind == "discrete":  # equal values have equal rounding errors, which do not cancel
        x = np.where(x > 0.5, 0.3, 0.1)
        x[:, 3] = x[:, 0] + x[:, 3] / condition_number
    slopes = rng.normal(size=column_count) * (np.arange(column_count) % 2 == 0)
    y = (x - x.mean(axis=0)) @ slopes / np.sqrt(column_count) + noise
    return pd.DataFrame(x).add_prefix("x").assign(y=y)


def fit_with_outliers_in_second_fold():
    """Fit three folds, of which only the second is ill-conditioned. Also return the row indices."""
    data = simulate_data("spectrum", 1, (3 * FOLD_SIZE, 10))
    data.loc[FOLD_SIZE + 1, ["x0", "x1"]] += 1e7
    return ols.fit(make_formula(data), data), np.arange(len(data))


def make_formula(data):
    return "y ~ " + " + ".join(data.filter(regex="^x"))


@pytest.fixture
def compare_factorizations(monkeypatch):
    """Return a function that checks the bound, and returns whether Cholesky QR was ever used."""

    def compare(fit_models):
        results = []

        def record_result(matrix):
            results.append(compute_cholesky_qr(matrix))
            return results[-1]

        monkeypatch.setattr(r_factor, "compute_cholesky_qr", record_result)
        models = fit_models()
        if all(result is None for result in results):
            return False
        monkeypatch.setattr(r_factor, "compute_cholesky_qr", lambda matrix: None)
        for actual, expected in zip(models, fit_models(), strict=True):
            errors = (actual.params - expected.params) / (expected.params.abs() + expected.bse)
            np.testing.assert_array_less(errors.abs(), TOLERANCE)
            np.testing.assert_allclose(actual.bse, expected.bse, rtol=TOLERANCE)
        return True

    return compare


def fit_with_submodels(data, formula, **options):
    """Fit ``formula``, and derive submodels from the R factor of the saved model."""
    model = ols.fit(formula, data, **options)
    with tempfile.TemporaryDirectory() as directory:
        model.save(f"{directory}/model.json")
        saved_model = ols.load(f"{directory}/model.json")
    return [model, saved_model.update(". ~ . - x0"), saved_model.update(". ~ x1 + x3")]


@pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", KINDS)
def test_factorizations_agree_at_any_condition_number(
    kind, shape, compare_factorizations, monkeypatch
):
    monkeypatch.setattr(cholesky_qr, "_MIN_PARTIAL_PASS_COLUMNS", 0)
    is_used = []
    for seed, condition_number in enumerate(CONDITION_NUMBERS):
        data = simulate_data(kind, condition_number, SHAPES[shape], seed)
        is_used.append(
            compare_factorizations(partial(fit_with_submodels, data, make_formula(data)))
        )
    assert is_used[0] or kind == "outliers"
    assert not any(is_used[CONDITION_NUMBERS.index(1e4) :])


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("", {"weights": "w"}),
        ("", {"cov_type": "HC3"}),
        ("", {"cluster": "id"}),
        (" - 1", {}),
        (" + x0:x1 + I(x2^2) + g", {}),
        (" + incomplete", {}),
        (" + rare", {}),
        (" | id", {"weights": "w"}),
    ],
    ids=str,
)
def test_factorizations_agree_for_each_kind_of_model(suffix, options, compare_factorizations):
    data, rng = simulate_data("spectrum", 2, SHAPES["narrow"]), np.random.default_rng(1)
    data = data.assign(
        w=rng.lognormal(size=len(data)),
        id=rng.integers(500, size=len(data)),
        g=rng.choice(["a", "b"], len(data)),
        incomplete=np.where(rng.random(len(data)) < 0.1, np.nan, rng.normal(size=len(data))),
        rare=np.isin(np.arange(len(data)), [1, 2, 3]) * 1.0,
    )
    assert compare_factorizations(lambda: [ols.fit(make_formula(data) + suffix, data, **options)])


@pytest.mark.parametrize("sign", [1, -1])
def test_preconditioner_finds_a_correlated_pair_in_one_row_of_the_sketch(
    sign, compare_factorizations
):
    data = simulate_data("spectrum", 1, (6_000, 100))
    column = f"x{cholesky_qr._SKETCH_SIZE}"
    data[column] = sign * data.x0 + data[column] / 20
    assert compare_factorizations(lambda: [ols.fit(make_formula(data), data)])


@pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")
@pytest.mark.parametrize("chunk_distance", [0, 1, 10, 1e2, 1e3, 1e4, 1e6, 1e9])
def test_stream_agrees_when_only_its_chunks_are_well_conditioned(
    chunk_distance, compare_factorizations
):
    chunks = [simulate_data("spectrum", 1, SHAPES["narrow"], seed) for seed in range(3)]
    for index, chunk in enumerate(chunks):
        chunk[["x0", "x1", "y"]] += index * chunk_distance
    formula = make_formula(chunks[0])
    assert compare_factorizations(lambda: fit_with_submodels(lambda: iter(chunks), formula))


@pytest.fixture
def assert_householder_result(monkeypatch):
    """Return a function that checks that Cholesky QR is tried, and that its result is discarded."""

    def assert_result(compute_result):
        results = []

        def record_result(matrix):
            results.append(compute_cholesky_qr(matrix))
            return results[-1]

        monkeypatch.setattr(r_factor, "compute_cholesky_qr", record_result)
        actual = compute_result()
        assert any(result is not None for result in results)
        monkeypatch.setattr(r_factor, "compute_cholesky_qr", lambda matrix: None)
        np.testing.assert_array_equal(actual, compute_result())

    return assert_result


@pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")
def test_cross_validation_uses_householder_qr_for_ill_conditioned_training_folds(
    assert_householder_result,
):
    model, rows = fit_with_outliers_in_second_fold()
    assert_householder_result(lambda: model.cross_validate(rows // FOLD_SIZE).predictions)


@pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")
def test_expanding_split_is_factorized_again_when_it_becomes_ill_conditioned():
    model, rows = fit_with_outliers_in_second_fold()
    splits = [(rows[: k * FOLD_SIZE], rows[k * FOLD_SIZE :][:FOLD_SIZE]) for k in (1, 2)]

    def predict_last_fold(splits):
        splitter = SimpleNamespace(split=lambda *arguments, **keywords: splits)
        return model.cross_validate(splitter).predictions[-FOLD_SIZE:]

    np.testing.assert_array_equal(predict_last_fold(splits), predict_last_fold(splits[1:]))


@pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")
def test_centering_for_robust_errors_uses_householder_qr_for_an_ill_conditioned_stream(
    assert_householder_result,
):
    chunks = [simulate_data("spectrum", 1, SHAPES["narrow"], seed) for seed in range(3)]
    for index, chunk in enumerate(chunks):
        chunk[["x0", "x1"]] += index * 1e6
        chunk["x2"] += 1e4
    model = ols.fit(make_formula(chunks[0]) + " + x2:x3", lambda: iter(chunks))
    assert_householder_result(lambda: model.with_cov("HC1").bse)


@pytest.mark.parametrize("scale", [1e-200, 1e-140, 1e140, 1e200])
def test_extreme_units_only_scale_the_estimate(scale):
    data = simulate_data("spectrum", 1, SHAPES["narrow"])
    expected = ols.fit(make_formula(data), data)
    actual = ols.fit(make_formula(data), data.assign(x0=data.x0 * scale))
    np.testing.assert_allclose(actual.params.x0 * scale, expected.params.x0, rtol=TOLERANCE)


@pytest.mark.parametrize("shape", [(200_000, 12), (4_000, 400)], ids=str)
def test_result_is_bitwise_independent_of_thread_count(shape):
    data = simulate_data("nearly_exact", 5, shape)
    expected = ols.fit(make_formula(data), data)
    with threadpool_limits(1):
        actual = ols.fit(make_formula(data), data)
    np.testing.assert_array_equal(actual.params, expected.params)
    np.testing.assert_array_equal(actual.bse, expected.bse)


def test_small_fit_uses_householder_qr(compare_factorizations):
    data = simulate_data("spectrum", 1, (10_000, 10))
    assert not compare_factorizations(lambda: [ols.fit(make_formula(data), data)])
