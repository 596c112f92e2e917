"""The absorbing solver compared with explicit dummy columns."""

import numpy as np
import pytest

from olsformula.fixed_effects.levels import LevelCodes, find_singleton_rows
from olsformula.fixed_effects.leverage import FixedEffectsLeverage
from olsformula.fixed_effects.projector import FixedEffectsProjector
from olsformula.fixed_effects.solvers import ConvergenceError

TOLERANCE = 1e-9


def encode_levels(values):
    distinct, codes = np.unique(values, return_inverse=True)
    return LevelCodes(codes, len(distinct))


def draw_factors(rng, max_rows):
    rows = rng.integers(5, max_rows)
    sizes = rng.integers(1, rows // 2 + 2, size=rng.integers(1, 5))
    factors = [encode_levels(rng.integers(size, size=rows)) for size in sizes]
    if len(factors) > 1 and rng.random() < 0.3:  # Like cohort = period - age.
        factors.append(encode_levels(factors[0].codes - factors[1].codes))
    return factors


@pytest.mark.parametrize("seed", range(60))
def test_rank_residuals_and_leverage_match_explicit_dummies(seed):
    rng = np.random.default_rng(seed)
    factors = draw_factors(rng, 300)
    columns = rng.normal(size=(2, len(factors[0].codes)))
    weights = rng.lognormal(0, 2, columns.shape[1]) if seed % 2 else None
    sqrt_weights = np.ones(columns.shape[1]) if weights is None else np.sqrt(weights)
    axes, singular_values, _ = np.linalg.svd(
        np.hstack([np.eye(f.size)[f.codes] for f in factors]), False
    )
    q = np.linalg.qr(axes[:, singular_values > TOLERANCE] * sqrt_weights[:, None])[0]

    dummies = FixedEffectsProjector(factors, weights)
    assert dummies.rank == (q.shape[1], True)
    expected = columns - (columns * sqrt_weights) @ q @ q.T / sqrt_weights
    np.testing.assert_allclose(dummies.residualize_columns(columns), expected, atol=TOLERANCE)
    leverage = (
        FixedEffectsLeverage.from_projector(dummies).compute_diagonal(factors) * sqrt_weights**2
    )
    np.testing.assert_allclose(leverage, (q * q).sum(axis=1), atol=TOLERANCE)


@pytest.mark.parametrize("shortcuts", [0, 30, 3000])
def test_projection_converges_on_long_level_chain(shortcuts):
    """Each person links two firms, so unaccelerated iteration needs one step per firm."""
    rng = np.random.default_rng(0)
    person = np.repeat(np.arange(20_000), 2)
    firm = (np.arange(40_000) + 1) // 2
    firm = np.append(firm, rng.integers(20_000, size=2 * shortcuts))
    person = np.append(person, 20_000 + np.arange(2 * shortcuts) // 2)
    spanned = np.sin(person) + np.cumsum(rng.normal(size=20_001))[firm] / 100
    dummies = FixedEffectsProjector([encode_levels(person), encode_levels(firm)])
    residuals = dummies.residualize_columns(spanned[None])
    assert np.abs(residuals).max() < 1e-12


def test_gravity_model_rank_matches_theory():
    countries, years = 30, 12
    i, j, t = np.indices((countries, countries, years)).reshape(3, -1)
    factors = [
        encode_levels(i * countries + j),
        encode_levels(i * years + t),
        encode_levels(j * years + t),
    ]
    without_interaction = countries**2 * years - (countries - 1) ** 2 * (years - 1)
    assert FixedEffectsProjector(factors).rank == (without_interaction, True)


def test_near_zero_link_weight_raises_convergence_error():
    person, firm = np.array([0, 0, 1, 1, 2, 2]), np.array([0, 1, 1, 2, 2, 3])
    dummies = FixedEffectsProjector(
        [encode_levels(firm), encode_levels(person)], np.array([1, 1, 1e-30, 1, 1, 1.0])
    )
    with pytest.raises(ConvergenceError):
        _ = dummies.null_vector


@pytest.mark.parametrize("seed", range(20))
def test_singletons_are_dropped_iteratively(seed):
    factors = draw_factors(np.random.default_rng(seed), 100)
    expected = np.zeros(len(factors[0].codes), dtype=bool)
    for _ in expected:
        for factor in factors:
            expected |= factor.sum_by_level(~expected)[factor.codes] == 1
    dropped = find_singleton_rows(factors, [factor.sum_by_level() for factor in factors])
    assert np.array_equal(np.zeros_like(expected) if dropped is None else dropped, expected)
