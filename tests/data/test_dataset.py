"""Results use a snapshot of the data; updates read the current source table."""

import pickle

import numpy as np
import pandas as pd
import pytest

import olsformula as ols

TOLERANCE = 1e-10
pytestmark = pytest.mark.filterwarnings("ignore:.*clusters", "ignore:.*inplace")


def assert_same_estimates(result, expected):
    pd.testing.assert_frame_equal(result.tidy(), expected.tidy(), rtol=TOLERANCE)


def test_results_ignore_source_table_mutation(sample_data):
    before, model = sample_data.copy(), ols.fit("y ~ x", sample_data, weights="w", cluster="cl")
    sample_data[["y", "x", "w", "cl"]] = 1.0
    expected = ols.fit("y ~ x", before, weights="w", cluster="cl")
    assert_same_estimates(model, expected)
    assert_same_estimates(model.with_cov("CR2"), expected.with_cov("CR2"))
    pd.testing.assert_frame_equal(model.influence(), expected.influence())


@pytest.mark.parametrize("column", ["y", "x", "w"])
@pytest.mark.parametrize("changes", [{}, {"weights": "w"}, {"formula": ". ~ . - z"}])
def test_update_fits_current_source_table(sample_data, column, changes):
    model = ols.fit("y ~ x + z", sample_data, weights="w")
    sample_data[column] = sample_data[column] ** 2 + 1
    sample_data.drop(index=3, inplace=True)
    formula = "y ~ x" if "formula" in changes else "y ~ x + z"
    assert_same_estimates(model.update(**changes), ols.fit(formula, sample_data, weights="w"))


def test_update_reads_current_stream(sample_data):
    model = ols.fit("y ~ x", lambda: [sample_data[:5], sample_data[5:]])
    sample_data["y"], sample_data["new"] = sample_data.y**2, sample_data.z
    assert_same_estimates(model.update(". ~ . + new"), ols.fit("y ~ x + new", sample_data))


def test_with_cov_reads_current_cluster_labels(sample_data):
    model = ols.fit("y ~ x", sample_data, cluster="cl")
    sample_data["cl"] = np.arange(12) % 5
    assert_same_estimates(model.with_cov(cluster="cl"), ols.fit("y ~ x", sample_data, cluster="cl"))


def test_update_reads_table_mutated_before_rebinding(sample_data):
    data = sample_data.copy()
    model = ols.fit("y ~ x", data)
    data["z"] = data["z"].clip(upper=5)
    data = data.copy()
    assert_same_estimates(model.update(". ~ . + z"), ols.fit("y ~ x + z", data))
    pd.testing.assert_frame_equal(model.add1("z"), ols.fit("y ~ x", data).add1("z"))


def test_large_temporary_table_remains_available():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(250_001, 3)), columns=["y", "x", "z"])
    data["g"] = data.index % 40
    assert_same_estimates(
        ols.fit("y ~ x", data.copy()).with_cov(cluster="g"), ols.fit("y ~ x", data, cluster="g")
    )


CHANGES = [lambda m: m.with_cov(cluster="cl"), lambda m: m.add1("z"), lambda m: m.step("~ . + z")]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    "mutate",
    [
        lambda d: d.sort_values("z", inplace=True, ignore_index=True),
        lambda d: d.drop(index=2, inplace=True),
        lambda d: d.update({"x": d.x + 1}),
    ],
)
def test_mismatched_source_rows_raise(sample_data, change, mutate):
    model = ols.fit("y ~ x", sample_data)
    mutate(sample_data)
    with pytest.raises(ols.DataError, match="refit"):
        change(model)
    assert_same_estimates(model.update(), ols.fit("y ~ x", sample_data))


def test_sorted_rows_are_aligned_by_label(sample_data):
    model, expected = ols.fit("y ~ x", sample_data), ols.fit("y ~ x", sample_data, cluster="cl")
    sample_data.sort_values("z", inplace=True)
    assert_same_estimates(model.with_cov(cluster="cl"), expected)


def test_update_rejects_array_weights_after_reordering(sample_data):
    model = ols.fit("y ~ x", sample_data, weights=sample_data.w.to_numpy())
    sample_data.sort_values("z", inplace=True)
    with pytest.raises(ols.DataError, match="`weights` was given as values"):
        model.update()


def test_group_model_update_uses_group_rows(sample_data):
    model = ols.fit_each("y ~ x", sample_data, by="h")["u"]
    sample_data["y"] **= 2
    assert_same_estimates(
        model.update(". ~ . + z"), ols.fit("y ~ x + z", sample_data.query("h == 'u'"))
    )
    sample_data["h"] = sample_data["h"].mask(sample_data.index < 6, "u")
    with pytest.raises(ols.DataError, match="groups have changed"):
        model.update()


@pytest.mark.parametrize("change", [*CHANGES, lambda m: m.update(". ~ . + z")])
def test_unpickled_model_has_no_source_table(sample_data, change):
    with pytest.raises(ols.DataError, match=r"update\(data=...\)"):
        change(pickle.loads(pickle.dumps(ols.fit("y ~ x", sample_data))))


def test_cluster_labels_from_reordered_table_are_rejected(sample_data):
    model = ols.fit("y ~ x", sample_data)
    sample_data.sort_values("z", inplace=True, ignore_index=True)
    with pytest.raises(ols.DataError, match="refit"):
        model.with_cov(cluster=sample_data.cl)


def test_with_cov_rejects_modified_weight_column(sample_data):
    model = ols.fit("y ~ x", sample_data, weights="w")
    sample_data["w"] = sample_data.cl
    with pytest.raises(ols.DataError, match="refit"):
        model.with_cov(cluster="w")
