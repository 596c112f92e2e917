"""The choice of algorithm for the reduced system, and the accuracy of each algorithm."""

import numpy as np
import pytest
from scipy import linalg
from threadpoolctl import threadpool_limits

from olsformula import parallel
from olsformula.fixed_effects import reduced_system, solvers
from olsformula.fixed_effects.block_table import BlockTable
from olsformula.fixed_effects.levels import LevelCodes
from olsformula.fixed_effects.leverage import FixedEffectsLeverage
from olsformula.fixed_effects.projector import FixedEffectsProjector, LevelSums
from olsformula.fixed_effects.reduced_system import ReducedSystem, to_array

RESIDUAL_TOLERANCE = 1e-11  # absolute, for columns of unit variance and a single solve
ENTRY_COUNT_TOLERANCE = 0.2  # relative


def encode_levels(*columns):
    pairs = (np.unique(values, return_inverse=True) for values in columns)
    return [LevelCodes(codes, len(levels)) for levels, codes in pairs]


def make_random_panel(rows_per_unit=6, row_count=60_000, sizes=(1_500,)):
    rng = np.random.default_rng(0)
    others = (rng.integers(size, size=row_count) for size in sizes)
    return encode_levels(*np.divmod(np.arange(row_count), rows_per_unit), *others)


def make_chain_panel(row_count=60_000):
    rows = np.arange(row_count)
    return encode_levels(*np.divmod(rows, 6), rows % 1_501)


def make_trade_panel(countries=40, years=20):
    cells = np.indices((countries, countries, years)).reshape(3, -1)
    i, j, t = cells[:, np.random.default_rng(0).random(cells.shape[1]) < 0.8]
    return encode_levels(i * countries + j, i * years + t, j * years + t)


def make_mover_panel(row_count=30_000):
    """Make a panel whose persons nearly span the firms, beside a second large factor."""
    rng = np.random.default_rng(0)
    person = np.arange(row_count) // 6
    spells = np.cumsum((np.arange(row_count) % 6 == 0) | (rng.random(row_count) < 0.05))
    firm = rng.integers(500, size=spells.max() + 1)[spells]
    return encode_levels(person, firm, rng.integers(300, size=row_count))


def residualize_once(factors, columns, weights=None):
    """Return the residuals after one solve, the solver, and its number of iterations."""
    projector, counts = FixedEffectsProjector(factors, weights), []
    sums = LevelSums.from_columns(columns.__getitem__, len(columns), factors, weights)
    with projector.track_progress(counts.append):
        tables, solver = projector.solve_fixed_effects(sums)[0], projector._solver
    fitted = sum(table[:, f.codes] for table, f in zip(tables, factors, strict=True))
    return columns - fitted, solver, sum(counts)


def draw_spanned_columns(factors, count=3):
    rng = np.random.default_rng(1)
    return sum(rng.normal(size=(count, factor.size))[:, factor.codes] for factor in factors)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    "make_panel", [make_random_panel, make_chain_panel, make_trade_panel, make_mover_panel]
)
def test_solver_fits_spanned_columns_exactly(make_panel, is_weighted):
    factors = make_panel()
    columns = draw_spanned_columns(factors)
    weights = np.random.default_rng(2).lognormal(size=columns.shape[1]) if is_weighted else None
    assert np.abs(residualize_once(factors, columns, weights)[0]).max() < RESIDUAL_TOLERANCE


@pytest.mark.parametrize("seed", range(8))
def test_solver_matches_least_squares_on_dummies(seed):
    rng = np.random.default_rng(seed)
    factors = make_random_panel(rng.integers(4, 9), 1_200, rng.integers(110, 150, 2))
    order = rng.permutation(1_200)
    factors = [LevelCodes(factor.codes[order], factor.size) for factor in factors]
    columns, weights = rng.normal(size=(2, 1_200)), rng.uniform(1, 1 + seed, 1_200)
    dummies, roots = np.hstack([np.eye(f.size)[f.codes] for f in factors]), weights[:, None] ** 0.5
    effects = linalg.lstsq(dummies * roots, columns.T * roots, 1e-10, lapack_driver="gelsy")[0]
    np.testing.assert_allclose(
        residualize_once(factors, columns, weights)[0],
        columns - (dummies @ effects).T,
        rtol=0,
        atol=RESIDUAL_TOLERANCE,
    )


@pytest.mark.parametrize("rows_per_unit", [4, 8, 20])
def test_solver_does_not_assemble_well_connected_levels(rows_per_unit):
    factors = make_random_panel(rows_per_unit, 120_000)
    solver = residualize_once(factors, draw_spanned_columns(factors))[1]
    assert solver._assembled_system is None


def test_solver_factorizes_chain_of_levels():
    factors = make_chain_panel()
    _, solver, iteration_count = residualize_once(factors, draw_spanned_columns(factors))
    assert isinstance(solver.operator, solvers._CholeskyOperator)
    assert iteration_count < 50  # without the factorization, there are hundreds


def test_gauss_seidel_saves_iterations_on_trade_data(monkeypatch):
    factors = make_trade_panel()
    columns = draw_spanned_columns(factors)
    iteration_count = residualize_once(factors, columns)[2]
    monkeypatch.setattr(ReducedSystem, "find_representative_pairs", lambda _: [])
    assert iteration_count <= 0.7 * residualize_once(factors, columns)[2]


@pytest.mark.parametrize("make_panel", [make_random_panel, make_chain_panel, make_trade_panel])
def test_entry_count_estimate_is_close_to_assembled_count(make_panel):
    system = FixedEffectsProjector(make_panel()).system
    blocks, factors = system.assemble_blocks().blocks, system.implicit_factors
    expected = sum(blocks[j, k].size for j in factors for k in factors)
    assert system.implicit_entry_count == pytest.approx(expected, rel=ENTRY_COUNT_TOLERANCE)


@pytest.mark.parametrize("make_panel", [make_random_panel, make_chain_panel])
def test_solver_is_bitwise_independent_of_thread_count(make_panel, monkeypatch):
    factors = make_panel(row_count=600_000)
    columns, results = draw_spanned_columns(factors), []
    for count in (1, 3):
        monkeypatch.setattr(parallel, "_get_thread_count", lambda _, count=count: count)
        with threadpool_limits(count):
            results.append(residualize_once(factors, columns)[0])
    assert np.array_equal(*results)


@pytest.mark.parametrize("is_parallel", [False, True])
@pytest.mark.parametrize("has_narrow_factor", [False, True])
def test_block_tables_match_sparse_tables(is_parallel, has_narrow_factor, monkeypatch):
    rng = np.random.default_rng(0)
    factors = make_trade_panel(24, 14)
    rows = rng.integers(len(factors[0].codes), size=2 * len(factors[0].codes))  # with duplicates
    codes = [rng.permutation(f.size)[f.codes[rows]] for f in factors]
    factors = encode_levels(*codes, *[rows % 3] * has_narrow_factor)
    columns, weights = rng.normal(size=(2, len(rows))), rng.lognormal(size=len(rows))
    sparse = FixedEffectsProjector(factors, weights)
    expected = sparse.residualize_columns(columns)

    monkeypatch.setattr(reduced_system, "_MIN_BLOCK_TABLE_ROWS", 0)
    monkeypatch.setattr(solvers, "_MIN_PARALLEL_MATVEC_COST", 0 if is_parallel else np.inf)
    blocked = FixedEffectsProjector(factors, weights)
    table = blocked.system.cross_tables[0]
    assert isinstance(table, BlockTable)
    np.testing.assert_allclose(to_array(table).toarray(), sparse.system.cross_tables[0].toarray())
    np.testing.assert_allclose(
        blocked.residualize_columns(columns), expected, rtol=0, atol=RESIDUAL_TOLERANCE
    )
    assert blocked.rank == sparse.rank
    leverages = (
        FixedEffectsLeverage.from_projector(p).compute_diagonal(factors) for p in (blocked, sparse)
    )
    np.testing.assert_allclose(*leverages)
