"""``update`` matches the equivalent direct call of ``fit``."""

import copy

import pandas as pd
import pytest

import olsformula as ols

TOLERANCE = 1e-10
pytestmark = pytest.mark.filterwarnings("ignore:.*clusters")


def assert_same_estimates(result, expected):
    pd.testing.assert_frame_equal(result.tidy(), expected.tidy(), rtol=TOLERANCE)


COVARIANCES = [{"cov_type": "HC3"}, {"cluster": "cl"}, {"cov_type": "HAC", "maxlags": 2}]


@pytest.mark.parametrize("old", COVARIANCES)
@pytest.mark.parametrize("new", COVARIANCES)
def test_update_replaces_covariance(sample_data, old, new):
    assert_same_estimates(
        ols.fit("y ~ x", sample_data, **old).update(**new), ols.fit("y ~ x", sample_data, **new)
    )


@pytest.mark.parametrize("index", [range(12), [7] * 12])
def test_update_accepts_arrays_for_fitted_rows_only(sample_data, index):
    data = sample_data.assign(x=sample_data.x.mask(sample_data.x == 3)).set_axis(index)
    incomplete_model, complete = ols.fit("y ~ x", data), ols.fit("y ~ x", data.dropna())
    for change in (
        lambda m: m.update(weights=1 / m.fittedvalues**2),
        lambda m: m.update(subset=m.resid.abs() < m.sigma),
        lambda m: m.with_cov(cluster=data.dropna().cl),
    ):
        assert_same_estimates(change(incomplete_model), change(complete))


@pytest.mark.parametrize("container", [pd.DataFrame.copy, dict])
def test_update_reads_new_term_from_current_table(sample_data, container):
    data = container(sample_data)
    model = copy.deepcopy(ols.fit("y ~ x", data))
    data["z"] = data["z"] ** 2
    assert_same_estimates(model.update(". ~ . + z"), ols.fit("y ~ x + z", data))


@pytest.mark.parametrize("by_name", [True, False])
def test_with_cov_keeps_clusters_for_clustered_type(sample_data, by_name):
    model = ols.fit("y ~ x", sample_data, cluster="cl" if by_name else sample_data.cl)
    assert_same_estimates(
        model.with_cov("CR2"), ols.fit("y ~ x", sample_data, cluster="cl", cov_type="CR2")
    )


@pytest.mark.parametrize("option", ["weights", "offset", "cluster", "subset"])
@pytest.mark.parametrize(
    "rearrange",
    [
        lambda d: d.sort_values("z", ignore_index=True),
        lambda d: d.sort_values(["g", "z"], ignore_index=True),
        lambda d: d.sample(frac=1, replace=True, random_state=0, ignore_index=True),
        lambda d: d.sort_values("z").to_dict("list"),
    ],
)
def test_array_options_are_rejected_for_reordered_data(sample_data, option, rearrange):
    def make_options(data):
        return {option: data.z.to_numpy() > 1 if option == "subset" else data.w.to_numpy()}

    model, other = (
        ols.fit("y ~ x + g", sample_data, **make_options(sample_data)),
        rearrange(sample_data),
    )
    with pytest.raises(ols.DataError, match=f"`{option}` was given as values that are aligned"):
        model.update(data=other)
    new_options = make_options(pd.DataFrame(other))
    assert_same_estimates(
        model.update(data=other, **new_options), ols.fit("y ~ x + g", other, **new_options)
    )


def test_array_options_carry_over_to_cleaned_data(sample_data):
    weights = sample_data.w.to_numpy()
    cleaned = sample_data.assign(y=sample_data.y.clip(4, 15), x=sample_data.x / 10)
    model = ols.fit("y ~ x + g", sample_data, weights=weights)
    assert_same_estimates(
        model.update(data=cleaned), ols.fit("y ~ x + g", cleaned, weights=weights)
    )
