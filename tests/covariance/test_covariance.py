import pickle
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols
from olsformula.linalg.model_matrix import ModelMatrix

pytestmark = pytest.mark.filterwarnings("ignore:.*clusters are few:olsformula.OlsFormulaWarning")

SIX_DIGIT_TOLERANCE = 5e-6
TOLERANCE = 1e-9
SANDWICHES = [
    *({"cov_type": f"HC{k}"} for k in range(4)),
    *({"cov_type": f"CR{k}", "cluster": "firm"} for k in range(3)),
    {"cluster": ["firm", "year"]},
    {"cov_type": "HAC", "maxlags": 2},
]
parametrize_sandwiches = pytest.mark.parametrize("options", SANDWICHES, ids=str)
warns = partial(pytest.warns, ols.OlsFormulaWarning)


def make_panel(n=400, firms=30, levels=3):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=n), "w": rng.uniform(0.5, 3, n)})
    for name, count in {"firm": firms, "year": 25, "g": levels}.items():
        data[name] = rng.integers(count, size=n)
    shocks = rng.normal(size=firms)[data["firm"]] + np.sin(data["year"])
    return data.assign(y=data["x"] + shocks + rng.normal(size=n), g=data["g"].astype("category"))


def test_zero_weight_rows_are_excluded_from_fit(sample_data):
    sample_data.loc[:3, "w"] = 0
    model = ols.fit("y ~ x", sample_data, weights="w")
    assert model.df_resid == 6
    assert model.bse["x"] == pytest.approx(0.131556, rel=SIX_DIGIT_TOLERANCE)
    assert model.with_cov("HC0").bse["x"] == pytest.approx(0.0978502, rel=SIX_DIGIT_TOLERANCE)


def test_few_clusters_warning_is_cleared_by_with_cov(sample_data):
    with warns(match="4 clusters are few"):
        model = ols.fit("y ~ x + z", sample_data, cluster="cl")
    assert model.pvalues["z"] == pytest.approx(0.00478783, rel=SIX_DIGIT_TOLERANCE)
    assert "4 clusters are few" in str(model.summary())
    other = model.with_cov("HC3")
    assert other.pvalues["z"] == pytest.approx(0.00136251, rel=SIX_DIGIT_TOLERANCE)
    assert "cluster" not in str(other.summary()).lower()
    assert model.with_cov().bse.equals(ols.fit("y ~ x + z", sample_data).bse)


@pytest.mark.parametrize("column", ["x", "cl"])
def test_missing_value_drops_row_from_fit_and_covariance(sample_data, column):
    incomplete_data = sample_data.assign(
        **{column: sample_data[column].mask(sample_data.index == 4)}
    )
    model = ols.fit("y ~ x", incomplete_data, cluster="cl")
    assert model.dropped == {column: 1}
    assert_allclose(
        model.bse, ols.fit("y ~ x", sample_data.drop(4), cluster="cl").bse, rtol=TOLERANCE
    )


def test_with_cov_rejects_missing_cluster_labels(sample_data):
    sample_data["cl"] = sample_data["cl"].mask(sample_data.index == 4)
    with pytest.raises(ols.DataError, match=r"'cl' is missing in 1 row \(4\).*update"):
        ols.fit("y ~ x", sample_data).with_cov(cluster="cl")
    assert ols.fit("y ~ x", sample_data, subset="x != 5").with_cov(cluster="cl").nobs == 11


def test_cluster_option_accepts_arrays_and_frames():
    data = make_panel()
    expected = ols.fit("y ~ x", data, cluster=["firm", "year"]).bse
    model, shuffled = ols.fit("y ~ x", data), data.sample(frac=1, random_state=0)
    for labels in (
        shuffled[["firm", "year"]],
        data[["firm", "year"]].to_numpy(),
        [shuffled["firm"].astype(str), "year"],
    ):
        assert_allclose(model.with_cov(cluster=labels).bse, expected, rtol=TOLERANCE)


def test_empty_clusters_are_not_counted():
    data = make_panel().astype({"firm": "category"})
    model = ols.fit("y ~ x", data[data["firm"] != 3], cluster="firm")
    assert model.f_test("x").df_denom == 28


@pytest.mark.parametrize("name", ["HC0", "HC1", "HC2", "HC3"])
def test_singleton_level_has_nan_robust_standard_error(sample_data, name):
    sample_data.loc[11, "g"] = "d"
    with warns(match=r"1 row \(11\).*NaN for 'g\[T.d\]'"):
        model = ols.fit("y ~ x + g", sample_data, cov_type=name)
    expected = ols.fit("y ~ x + g", sample_data[:11], cov_type=name)
    correction = np.sqrt(12 / 11) if name == "HC1" else 1.0
    assert_allclose(model.bse, [*expected.bse * correction, np.nan], rtol=TOLERANCE)
    assert model.cov_params().isna().sum().tolist() == [1, 1, 1, 1, 5]
    assert np.isnan(model.fvalue)
    assert model.predict(interval="confidence")["se"].isna().tolist() == [False] * 11 + [True]
    assert model.f_test("g[T.b], g[T.c]").F > 0
    with warns(match="F is NaN"):
        assert np.isnan(model.f_test("g[T.c], g[T.d]").F)


@pytest.mark.parametrize("name", ["CR1", "CR2"])
def test_canceling_cluster_scores_give_nan_standard_errors(sample_data, name):
    with warns(match="cancel within each cluster|are few"):
        model = ols.fit("y ~ g", sample_data, cov_type=name, cluster="g")
    assert model.bse.isna().all()
    assert model.pvalues.isna().all()


def test_f_test_is_nan_when_restrictions_exceed_cluster_rank(sample_data):
    model = ols.fit("y ~ x + z + w + h", sample_data, cluster="cl")
    assert np.isnan(model.fvalue)
    with warns(match="CR1, 4 clusters"):
        assert np.isnan(model.f_test("x, z, w, h[T.v]").pvalue)


@parametrize_sandwiches
def test_sandwich_inference_is_nan_without_residuals(options):
    data = make_panel()
    with warns(match="exact"):
        assert ols.fit("I(2 * x) ~ x", data, **options).pvalues.isna().all()
    with warns(match="no residual degrees"):
        assert ols.fit("y ~ x + w", data[:3], **options).bse.isna().all()


@parametrize_sandwiches
def test_sandwich_handles_empty_and_intercept_only_models(options):
    assert ols.fit("y ~ 0", make_panel(), **options).bse.empty
    assert ols.fit("y ~ 1", make_panel(), **options).bse.item() > 0


@parametrize_sandwiches
@pytest.mark.parametrize(
    "formula", ["I(y * 1e160) ~ x + g", "y ~ I(x * 1e-160) + g", "y ~ I(x + 1e5) + g"]
)
def test_sandwich_inference_is_scale_and_shift_invariant(options, formula):
    expected = ols.fit("y ~ x + g", make_panel(), weights="w", **options)
    model = ols.fit(formula, make_panel(), weights="w", **options)
    assert_allclose(model.pvalues[1:], expected.pvalues[1:], rtol=100 * TOLERANCE)
    assert_allclose(model.fvalue, expected.fvalue, rtol=TOLERANCE)


@parametrize_sandwiches
def test_prediction_standard_errors_use_model_covariance(options):
    model = ols.fit("y ~ x * g", make_panel(), **options)
    rows = model.model_matrix().to_numpy()
    variances = ((rows @ model.cov_params().to_numpy()) * rows).sum(axis=1)
    assert_allclose(model.predict(interval="confidence")["se"] ** 2, variances, rtol=TOLERANCE)


@parametrize_sandwiches
def test_inference_survives_save_and_pickle_round_trip(options, tmp_path):
    model = ols.fit("y ~ x + g", make_panel()).with_cov(**options)
    model.save(tmp_path / "model.json")
    for copy in (ols.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model))):
        assert_allclose(copy.conf_int(), model.conf_int(), rtol=TOLERANCE)
        assert_allclose(copy.t_test("x = 1"), model.t_test("x = 1"), rtol=TOLERANCE)
        assert_allclose(copy.f_test("x, g[T.1]"), model.f_test("x, g[T.1]"), rtol=TOLERANCE)


def test_loaded_model_rejects_operations_that_need_rows(tmp_path):
    ols.fit("y ~ x + w", make_panel(), cov_type="CR2", cluster="firm").save(tmp_path / "model.json")
    model = ols.load(tmp_path / "model.json")
    assert_allclose(model.with_cov().bse, ols.fit("y ~ x + w", make_panel()).bse, rtol=TOLERANCE)
    large = ols.fit("y ~ x + w + factor(year)", make_panel(), cov_type="CR2", cluster="firm")
    large.save(tmp_path / "wide.json")
    wide = ols.load(tmp_path / "wide.json")
    for action in (
        lambda: wide.t_test("x = w"),
        lambda: model.with_cov("HC1"),
        lambda: model.with_cov(cluster="year"),
    ):
        with pytest.raises(ols.OlsFormulaError, match="needs the data's rows"):
            action()


def test_cr2_with_singleton_clusters_equals_hc2():
    model = ols.fit("y ~ x + g", make_panel())
    assert_allclose(
        model.with_cov("CR2", cluster=np.arange(400)).bse, model.with_cov("HC2").bse, rtol=TOLERANCE
    )


def test_cr2_mean_of_balanced_clusters_matches_t_test_of_cluster_means():
    data = make_panel(60_000).assign(firm=np.arange(60_000) % 3)
    means = ols.fit("y ~ 1", data.groupby("firm")[["y"]].mean())
    model = ols.fit("y ~ 1", data, cov_type="CR2", cluster="firm")
    assert_allclose(model.t_test("Intercept"), means.t_test("Intercept"), rtol=TOLERANCE)


@pytest.mark.parametrize(("levels", "lags"), [(2, 7), (2, 11_000), (60, 3), (60, 40)])
def test_newey_west_matches_definition_across_blocks(levels, lags):
    model = ols.fit("y ~ x + g", make_panel(30_000, levels=levels))
    rows = model.model_matrix().to_numpy()
    scores = rows @ np.linalg.inv(rows.T @ rows)[:, 1] * model.resid.to_numpy()
    lagged = sum((1 - j / (lags + 1)) * scores[j:] @ scores[:-j] for j in range(1, lags + 1))
    variance = model.with_cov("HAC", maxlags=lags).bse["x"] ** 2
    assert_allclose(variance, scores @ scores + 2 * lagged, rtol=TOLERANCE)


@pytest.mark.parametrize("options", [o for o in SANDWICHES if "CR2" not in o.values()], ids=str)
def test_sandwich_does_not_densify_factors(options):
    rows, levels = 100_000, 300
    model = ols.fit("y ~ x + g", make_panel(rows, firms=50_000, levels=levels))
    tracemalloc.start()
    model.with_cov(**options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows * levels * 8 / 3


@pytest.mark.parametrize("options", [{"cov_type": "HC3"}, {"cluster": ["firm", "year"]}], ids=str)
def test_sandwich_reads_each_row_once(options, monkeypatch):
    model, fill, row_counts = ols.fit("y ~ x + w", make_panel(70_000)), ModelMatrix.fill_block, []

    def count_fill_calls(matrix, block, rows):
        row_counts.append(block.shape[1])
        return fill(matrix, block, rows)

    monkeypatch.setattr(ModelMatrix, "fill_block", count_fill_calls)
    model.with_cov(**options)
    assert sum(row_counts) == model.nobs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cov_type": "hc3"}, "Did you mean 'HC3'"),
        ({"cov_type": "cluster"}, "pass cluster="),
        ({"cov_type": "CR1"}, "`cluster` must be a column of labels"),
        ({"cov_type": "HC1", "cluster": "cl"}, "requires cov_type=.*; got 'HC1'"),
        ({"cov_type": "classical", "cluster": "cl"}, "requires cov_type=.*; got 'classical'"),
        ({"cov_type": "CR2", "cluster": ["cl", "g"]}, "at most 1 column for CR"),
        ({"cluster": "CL"}, "Did you mean 'cl'"),
        ({"cluster": np.ones(12)}, "at least two clusters"),
        ({"cluster": np.ones(12), "cov_type": "CR2"}, "at least two clusters"),
        ({"cluster": np.arange(5)}, "12"),
        ({"maxlags": 2}, "requires cov_type='HAC'"),
        ({"cov_type": "HAC", "maxlags": -1}, "`maxlags` must be an integer"),
        ({"cov_type": "HAC", "maxlags": 1.5}, "`maxlags` must be an integer"),
        ({"cov_type": "HAC", "maxlags": True}, "`maxlags` must be an integer"),
        ({"cov_type": "HAC", "maxlags": 12}, "less than the row count, 12; got 12"),
    ],
)
def test_invalid_covariance_options_raise(sample_data, options, message):
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.fit("y ~ x", sample_data, **options)
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.fit("y ~ x", sample_data).with_cov(**options)


def test_negative_two_way_variance_is_nan():
    # Checkerboard pattern: residuals sum to zero within each `a` and `b`, so the two-way variance
    # is -HC0.
    data = pd.DataFrame({"a": [0, 0, 1, 1], "b": [0, 1, 0, 1], "y": [1.0, 3.0, 3.0, 1.0]})
    with warns(match="zero or negative|are few") as caught:
        model = ols.fit("y ~ 1", data, cluster=["a", "b"])
    assert "NaN for 'Intercept'" in str(caught[-1].message)
    assert model.bse.isna().all()
    assert model.predict(interval="confidence")["se"].isna().all()


@pytest.mark.parametrize("unit", [1e-200, 1e-24, 1e200])
def test_cr2_is_invariant_to_weight_scale(unit):
    data = make_panel()
    fit = partial(ols.fit, "y ~ x", data, cov_type="CR2", cluster="firm")
    assert_allclose(fit(weights=data.w * unit).tidy(), fit(weights="w").tidy(), rtol=TOLERANCE)


@pytest.mark.parametrize("weights", [None, "w"])
def test_cr2_df_are_unchanged_by_eliminating_cluster_specific_columns(weights, monkeypatch):
    fit = partial(ols.fit, "y ~ x + C(g) + C(firm)", make_panel(), cov_type="CR2", cluster="firm")
    expected = fit(weights=weights).tidy()
    monkeypatch.setattr("olsformula.covariance.cluster_adjustment._MIN_RANK_FOR_SUBSPACE", 0)
    assert_allclose(fit(weights=weights).tidy(), expected, rtol=TOLERANCE)


@pytest.mark.parametrize("by_name", [True, False])
@pytest.mark.parametrize("as_values", [True, False])
def test_unlabeled_rows_stay_excluded_after_cluster_change(by_name, as_values):
    data = make_panel().assign(firm=lambda d: d.firm.where(d.index > 4))
    model = ols.fit("y ~ x", data, cluster="firm" if by_name else data.firm)
    model = model.with_cov(cluster=data.year if as_values else None)
    assert model.step("~ . + w").nobs == len(data) - 5
    assert model.update(". ~ . + w").nobs == len(data)
    assert model.with_cov().update(data=data).nobs == len(data)
