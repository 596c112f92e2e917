import numpy as np
import pytest
from scipy import stats

from olsformula.inference import distributions

QUADRATURE_ERROR = 1e-9
SOBOL_ERROR = 3e-5


def make_dunnett_correlation(sizes):
    covariance = 1 / sizes[0] + np.diag(1 / np.array(sizes[1:]))
    return covariance / np.sqrt(np.outer(*[covariance.diagonal()] * 2))


@pytest.mark.parametrize(
    ("treatments", "df", "published"), [(2, 5, 3.03), (3, 20, 2.54), (5, 10, 2.99)]
)
def test_critical_values_match_dunnett_1964(treatments, df, published):
    distribution = distributions.MaxTDistribution(make_dunnett_correlation([4] * (treatments + 1)))
    assert distribution.compute_critical_value(0.05, df) == pytest.approx(published, abs=0.005)


@pytest.mark.parametrize("means", [3, 4, 6])
def test_all_pairs_tail_matches_studentized_range(means):
    first, second = np.triu_indices(means, 1)
    pairs = np.eye(means)[first] - np.eye(means)[second]
    distribution, t = distributions.MaxTDistribution(pairs @ pairs.T / 2), np.array([0.5, 2, 3, 12])
    expected = distributions.compute_range_tail(np.sqrt(2) * t, means, np.full(4, 15.0))
    result = [distribution.compute_upper_tail(value, 15) for value in t]
    np.testing.assert_allclose(result, expected, atol=SOBOL_ERROR)
    np.testing.assert_allclose(result, expected, rtol=1e-3)  # far in the tail too


@pytest.mark.parametrize("df", [2, 7.5, 1e5])
def test_factor_and_general_methods_agree(df):
    correlation = make_dunnett_correlation([3, 9, 4, 20, 6]) * np.outer(*[[1, -1, 1, 1]] * 2)
    assert distributions._find_one_factor_loadings(correlation) is not None
    exact, general = (
        distributions.MaxTDistribution(correlation),
        distributions._build_spherical_tail(correlation),
    )
    for t in (0.0, 1.0, 2.5, 6.0):
        assert exact.compute_upper_tail(t, df) == pytest.approx(general(t, df), abs=SOBOL_ERROR)


def test_duplicate_comparison_counts_once():
    distribution = distributions.MaxTDistribution(np.array([[1.0, -1.0], [-1.0, 1.0]]))
    assert distribution.compute_upper_tail(2.0, 9) == pytest.approx(
        2 * stats.t.sf(2, 9), QUADRATURE_ERROR
    )


def test_max_t_is_independent_of_global_random_state():
    correlation = np.eye(4) + 0.4 * (np.eye(4, k=1) + np.eye(4, k=-1))
    assert (
        len(
            {
                distributions.MaxTDistribution(correlation).compute_upper_tail(2.0, 9)
                for _ in range(2)
            }
        )
        == 1
    )
