"""Best subsets, shares of R-squared and stepwise paths, against R and brute force."""

import json
from functools import cache
from itertools import combinations, permutations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols
from olsformula.estimation import subset_tree

pytestmark = pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference" / "selection"
REFERENCE = json.loads((REFERENCE_DIRECTORY / "selection.json").read_text())
HITTERS = pd.read_csv(REFERENCE_DIRECTORY / "hitters.csv")
RTOL = 1e-8


def simulate_predictors(column_count, row_count=120, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, column_count)) @ rng.normal(size=(column_count,) * 2)
    y = x @ rng.normal(size=column_count) / column_count + rng.normal(size=row_count)
    return pd.DataFrame(x).add_prefix("x").assign(y=y)


def make_data(seed):
    data, rng = simulate_predictors(6, seed=seed), np.random.default_rng(seed)
    for name, level_count in {"g": 4, "h": 3, "id": 10}.items():
        codes = rng.integers(level_count, size=len(data))
        data[name] = [f"{name}{code}" for code in codes]
        data["y"] += rng.normal(size=level_count)[codes] / 2
    counts, year = rng.integers(1, 4, len(data)), rng.integers(1990, 2020, len(data))
    return data.assign(total=data.x0 + data.x1, one=1.0, n=counts, year=year)


# Each case has the text before the terms, the terms, the text after them, and options.
CASES = {
    "factors and splines": ("", "x0 + g + ns(x1, 3) + h + poly(x2, 2)", "", {}),
    "interactions": ("", "x0 * g + x1 * x0", "", {}),
    "aliased": ("", "x0 + x1 + total + one + x2", "", {}),
    "no intercept": ("0 + ", "g + h + x0 + x1", "", {}),
    "missing margins": ("", "g + g:x0 + h:x1 + x2", "", {}),
    "ill-conditioned": ("", "year + I(year^2) + I(year^3) + x0", "", {}),
    "absorbed": ("", "x0 + x1 + g + x2", " | id", {}),
    "varying slopes": ("", "x0 + x1 + g", " | id[x2]", {}),
    "weights and offset": ("", "x0 + x1 + g", " + offset(x3)", {"weights": "n"}),
    "frequencies": ("", "x0 + x1 + g", "", {"freq_weights": "n", "subset": "year > 1992"}),
}


def has_all_margins(subset, terms):
    return all(
        other in subset
        for term in subset
        for other in terms
        if set(other.split(":")) < set(term.split(":"))
    )


def fit_case(name, seed):
    """Return the full model, and a function that fits a frozenset of its terms."""
    prefix, terms, suffix, options = CASES[name]
    data = make_data(seed)
    model = ols.fit(f"y ~ {prefix}{terms}{suffix}", data, **options)

    @cache
    def fit_subset(subset):
        text = prefix + " + ".join(term for term in model.terms if term in subset)
        return ols.fit(f"y ~ {text.strip(' +') or 1}{suffix}", data, **options)

    return model, fit_subset


@pytest.mark.parametrize(
    ("name", "options", "keep"),
    [
        ("subsets", {}, None),
        ("weighted_subsets", {"weights": HITTERS.dropna().Years}, None),
        ("kept_subsets", {}, ["HmRun", "Errors"]),
    ],
)
def test_subsets_match_leaps(name, options, keep):
    model, expected = ols.fit("Salary ~ .", HITTERS.dropna(), **options), REFERENCE[name]
    table = model.select_subsets(keep=keep).iloc[-len(expected["rss"]) :]
    assert_allclose(table.rss, expected["rss"], rtol=RTOL)
    assert_allclose(table.cp, expected["cp"], rtol=RTOL)
    assert_allclose(np.diff(table.bic), np.diff(expected["bic"]), rtol=RTOL)
    assert_allclose(table.rsquared_adj, expected["adjr2"], rtol=RTOL)
    for formula, columns in zip(table.formula, expected["columns"], strict=True):
        names = model.update(formula).params.index[1:].str.replace(r"\[T\.|\]", "", regex=True)
        assert set(names) == set(columns)


def test_subsets_of_hitters_give_the_textbook_model():
    table = ols.fit("Salary ~ .", HITTERS).select_subsets()
    best = table.loc[table.bic.idxmin()]
    assert best.formula == "Salary ~ AtBat + Hits + Walks + CRBI + Division + PutOuts"
    assert round(best.rss, 2) == 26_194_903.93


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", CASES)
def test_subsets_match_brute_force(name, seed):
    model, fit_subset = fit_case(name, seed)
    table = model.select_subsets()
    assert list(table.index) == list(range(1, len(model.terms) + 1))
    for size, row in table.iterrows():
        subsets = [s for s in combinations(model.terms, size) if has_all_margins(s, model.terms)]
        assert_allclose(row.rss, min(fit_subset(frozenset(s)).ssr for s in subsets), rtol=RTOL)
        refit = model.update(row.formula)
        assert len(refit.terms) == size
        expected = [refit.ssr, refit.rsquared_adj, refit.aic, refit.bic]
        assert_allclose(list(row[["rss", "rsquared_adj", "aic", "bic"]]), expected, rtol=RTOL)


@pytest.mark.parametrize(("row_count", "max_terms"), [(120, None), (120, 3), (8, 4)])
@pytest.mark.parametrize("seed", range(3))
def test_subsets_in_small_batches_match_brute_force(seed, row_count, max_terms, monkeypatch):
    monkeypatch.setattr(subset_tree, "_MAX_BATCH_ENTRIES", 200)
    data = simulate_predictors(10, row_count, seed)
    values = (data - data.mean()).to_numpy()
    for size, rss in ols.fit("y ~ .", data).select_subsets(max_terms).rss.items():
        subsets = combinations(range(10), size)
        expected = min(np.linalg.lstsq(values[:, s], values[:, -1])[1][0] for s in subsets)
        assert_allclose(rss, expected, rtol=RTOL)


def test_subsets_keep_the_margins_of_kept_terms():
    model = ols.fit("y ~ x0 * g + x1 + x2", make_data(0))
    table = model.select_subsets(4, keep="x0:g")
    assert list(table.index) == [3, 4]
    assert table.formula[3] == "y ~ x0 + g + x0:g"
    assert list(model.select_subsets(keep=model.terms).index) == [5]


def test_subsets_find_an_exact_fit():
    table = ols.fit("y ~ .", simulate_predictors(8).eval("y = x2 - x5")).select_subsets()
    assert table.formula[2] == "y ~ x2 + x5"
    assert table.rss[2] == 0


@pytest.mark.parametrize("method", ["select_subsets", "decompose_rsquared"])
@pytest.mark.parametrize("formula", ["y ~ x0 * g + x1", "y ~ x0 + g + x1 | id"])
def test_streamed_and_saved_models_match_in_memory(method, formula, tmp_path):
    data = make_data(0)
    model = ols.fit(formula, data)
    model.save(tmp_path / "model.json")
    expected = getattr(model, method)()
    for other in (
        ols.fit(formula, lambda: [data[:50], data[50:]]),
        ols.load(tmp_path / "model.json"),
    ):
        pd.testing.assert_frame_equal(getattr(other, method)(), expected, rtol=RTOL)


def test_oversized_searches_are_refused_with_the_limit():
    data = simulate_predictors(80, 300)
    model = ols.fit("y ~ .", data.assign(y=np.random.default_rng(1).normal(size=300)))
    for max_terms in (None, 12):
        with pytest.raises(ols.OlsFormulaError, match=r"the limit is .*`max_terms`.*step\(\)"):
            model.select_subsets(max_terms)
    with pytest.raises(ols.OlsFormulaError, match=r"limit is 25 terms; got 80.*step\(\)"):
        model.decompose_rsquared()
    assert len(model.select_subsets(2)) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_terms": 0}, "`max_terms` must be an integer from 1"),
        ({"max_terms": 1, "keep": "x0 + x1"}, "from 2 up"),
        ({"keep": "x5"}, "`keep`.*'x5'"),
        ({"keep": 3}, "`keep` must be"),
    ],
)
def test_subsets_reject_invalid_arguments(arguments, message):
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.fit("y ~ x0 + x1 + x2", make_data(0)).select_subsets(**arguments)


@pytest.mark.parametrize("name", CASES)
def test_rsquared_shares_match_the_average_over_orders(name):
    model, fit_subset = fit_case(name, 0)
    gains = []
    for order in permutations(model.terms):
        prefixes = [frozenset(order[:size]) for size in range(len(order) + 1)]
        if all(has_all_margins(prefix, model.terms) for prefix in prefixes):
            rss = np.array([fit_subset(prefix).ssr for prefix in prefixes])
            gains.append(dict(zip(order, -np.diff(rss) / rss[0], strict=True)))
    expected, table = pd.DataFrame(gains).mean()[model.terms], model.decompose_rsquared()
    assert list(table.index) == model.terms
    assert_allclose(table.rsquared, expected, rtol=RTOL, atol=1e-12)
    assert_allclose(table.share, expected / expected.sum(), rtol=RTOL, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "formula", "scope"),
    [
        ("backward_path", "Salary ~ .", None),
        ("both_path", "Salary ~ Errors + League", "~ . + Hits * CRBI + Division"),
    ],
)
def test_step_path_matches_r(name, formula, scope):
    model, expected = ols.fit(formula, HITTERS), pd.DataFrame(REFERENCE[name])
    selected = model.step(scope)
    for path in (selected.step_path, selected.with_cov("HC1").step_path):
        assert list(path.change) == list(expected.change)
        assert_allclose(path[["df", "rss", "aic"]], expected[["df", "rss", "aic"]], rtol=RTOL)
    assert model.step_path.empty
    assert selected.update(". ~ . - Hits").step_path.empty


@pytest.mark.parametrize("correlation", [0, 0.6, 0.99])
@pytest.mark.parametrize("widths", [[1] * 9, [1, 3, 1, 2, 1, 1, 2]])
def test_subsets_of_equally_important_terms_match_brute_force(correlation, widths):
    rng, starts = np.random.default_rng(0), np.cumsum([0, *widths])
    common, specific = rng.normal(size=(200, 1)), rng.normal(size=(200, starts[-1]))
    x = correlation**0.5 * common + (1 - correlation) ** 0.5 * specific
    y = x @ np.repeat(widths, widths) ** -0.5 + rng.normal(0, 0.1, 200)
    blocks = np.split(x - x.mean(axis=0), starts[1:-1], axis=1)
    expected = [
        min(
            np.linalg.lstsq(np.hstack(subset), y - y.mean())[1][0]
            for subset in combinations(blocks, size)
        )
        for size in range(1, len(widths) + 1)
    ]
    names = np.split(np.array([f"x{k}" for k in range(starts[-1])]), starts[1:-1])
    terms = " + ".join(f"cbind({', '.join(group)})" for group in names)
    model = ols.fit(f"y ~ {terms}", pd.DataFrame(x).add_prefix("x").assign(y=y))
    assert_allclose(model.select_subsets().rss, expected, rtol=RTOL)
