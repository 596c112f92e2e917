import numpy as np
import pytest
from scipy import stats

from olsformula.inference.distributions import compute_critical_range, compute_range_tail

TOLERANCE = 1e-10
Q = np.array([0, 0.5, 2, 4, 6, 10, 30])


@pytest.mark.parametrize("df", [1, 2.5, 10, 500, 1e7])
def test_two_mean_tail_matches_t_distribution(df):
    expected = 2 * stats.t.sf(Q / np.sqrt(2), df)
    np.testing.assert_allclose(
        compute_range_tail(Q, 2, np.full(len(Q), df)), expected, rtol=TOLERANCE
    )


@pytest.mark.parametrize(("size", "df"), [(3, 1), (5, 7.3), (40, 12), (500, 2000)])
def test_upper_tail_matches_scipy(size, df):
    expected = stats.studentized_range.sf(Q, size, df)
    np.testing.assert_allclose(
        compute_range_tail(Q, size, np.full(len(Q), df)), expected, atol=TOLERANCE
    )


def test_critical_value_inverts_upper_tail():
    df = np.array([30, 1, 4.5, 30])
    np.testing.assert_allclose(
        compute_range_tail(compute_critical_range(0.01, 6, df), 6, df), 0.01, rtol=1e-9
    )


def test_upper_tail_handles_extreme_and_missing_values():
    tails = compute_range_tail(np.array([1e4, np.inf, np.nan]), 4, np.full(3, 1e6))
    np.testing.assert_array_equal(tails, [0, 0, np.nan])


@pytest.mark.parametrize("df", [7.0, 1e5])
def test_upper_tail_is_independent_of_batch_size(df):
    q = np.append(np.linspace(0, 40, 5000), [np.nan, np.inf])
    indices = np.r_[: len(q) : 97, -2, -1]
    tails, dfs = compute_range_tail(q, 50, np.full(len(q), df)), np.full(len(indices), df)
    np.testing.assert_allclose(
        tails[indices], compute_range_tail(q[indices], 50, dfs), rtol=TOLERANCE
    )


def test_critical_value_handles_many_df_values():
    df = np.geomspace(1, 1e5, 200)
    np.testing.assert_allclose(
        compute_range_tail(compute_critical_range(0.05, 50, df), 50, df), 0.05, rtol=1e-9
    )
