"""Batched fits match ``fit`` for any group contents."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest

import olsformula as ols
from olsformula.linalg.r_factor import RFactor

TOLERANCE = {"rtol": 1e-9, "atol": 1e-12}
GROUP_COUNT = 40

ELEMENTWISE_TERMS = [
    "x + z",
    "1",
    "0 + x",
    "x * g",
    "0 + g + z",
    "log(positive) + I(x^2) + offset(z)",
    "C(g, sum) + I(x > 0)",
    "factor(year) + holey",
    "relevel(g, ref = 'b') + x",
    "cut(x, c(-9, 0, 9)) + ifelse(g == 'a', z, 0)",
    "poly(x, 2, raw = TRUE) + single",
]
GROUP_DEPENDENT_TERMS = [
    "scale(x)",
    "I(x - mean(x))",
    "ns(x, 2)",
    "as.numeric(factor(year))",
    "cut(x, 2)",
    "lag(x)",
    "i(year, x, ref = 2005)",
    "x | g",
    "factor(year, labels = c('p', 'q', 'r'))",
]
OPTIONS = [
    {},
    {"weights": "w"},
    {"cov_type": "HC0", "offset": "holey"},
    {"cov_type": "HC1", "weights": "w"},
    {"cov_type": "HC2", "contrasts": None},
    {"cov_type": "HC3", "subset": "z > -1"},
    {"missing": "raise"},
]


def simulate_groups(seed=0, groups=GROUP_COUNT, sizes=(25, 60)):
    """Simulate shuffled groups of unequal size, with string keys and missing values."""
    rng = np.random.default_rng(seed)
    keys = np.repeat([f"site {k}x" for k in range(groups)], rng.integers(*sizes, groups))
    n = len(keys)
    data = pd.DataFrame(rng.normal(size=(n, 4)), columns=["y", "x", "z", "other"])
    data = data.assign(
        site=keys,
        y=data.y + data.x + 50,
        g=rng.choice(list("abc"), n),
        year=rng.choice([2001, 2002, 2005], n),
        w=rng.choice([0, 0.5, 1, 3], n, p=[0.1, 0.3, 0.3, 0.3]),
        positive=rng.uniform(1, 9, n),
        single=rng.normal(size=n).astype("float32"),
        holey=np.where(rng.random(n) < 0.02, np.nan, rng.normal(size=n)),
        patchy=np.where(rng.random(n) < 0.05, np.nan, rng.normal(size=n)),
    )
    return data.sample(frac=1, random_state=seed)


def simulate_degenerate_groups(seed):
    """Simulate groups, and apply each degenerate modification to one or more of them."""
    data, rng = simulate_groups(seed), np.random.default_rng(seed)
    modifications = [
        lambda d: d.assign(x=3.0),
        lambda d: d.assign(z=2 * d.x + 1),
        lambda d: d.assign(z=d.x + 1e-7 * d.z),
        lambda d: d.assign(y=1 + 2 * d.x),
        lambda d: d.assign(y=d.x + 1e-9 * d.y),
        lambda d: d.assign(y=7.0),
        lambda d: d.assign(y=np.nan),
        lambda d: d.assign(x=1e15 + d.x / 8),
        lambda d: d.assign(y=1e-170 * d.y),
        lambda d: d.assign(x=1e170 * d.x),
        lambda d: d.assign(y=d.y.mask(d.x == d.x.max(), np.inf)),
        lambda d: d.assign(positive=d.positive - 3),
        lambda d: d.assign(w=-d.w),
        lambda d: d.assign(g="a"),
        lambda d: d.assign(g=["c", *d.g[1:].replace("c", "a")]),
        lambda d: d[:3],
        lambda d: d[:1],
        *[lambda d: d.assign(g=d.g.replace("a", "c"), year=d.year.replace(2002, 2001))] * 10,
    ]
    groups = [rows for _, rows in data.groupby("site")]
    for modify, k in zip(modifications, rng.permutation(GROUP_COUNT), strict=False):
        groups[k] = modify(groups[k])
    return pd.concat(groups).sample(frac=1, random_state=seed)


def call_and_record_warnings(function, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return function(*arguments, **options), [str(warning.message) for warning in caught]


def assert_matches_individual_fits(formula, data, by, cases, options):
    """Compare `fit_each` with `fit`. `cases` maps each key to its formula and rows."""
    models, reported = call_and_record_warnings(ols.fit_each, formula, data, by, **options)
    expected, failed, warning_count = {}, {}, 0
    for key, (case_formula, rows) in cases.items():
        try:
            expected[key], case_warnings = call_and_record_warnings(
                ols.fit, case_formula, rows, **options
            )
            warning_count += bool(case_warnings)
        except ols.OlsFormulaError as error:
            failed[key] = str(error)
    assert models.failed == failed
    assert set(models) == set(expected)
    counts = [int(message.split()[0]) for message in reported if "gave warnings" in message]
    assert sum(counts) == warning_count
    tidy = pd.concat({key: pd.DataFrame(expected[key].tidy(0.1)) for key in models})
    assert list(models.tidy().index) == list(tidy.index)
    np.testing.assert_allclose(models.tidy(0.1), tidy, **TOLERANCE)
    glance = pd.concat([expected[key].glance() for key in models]).set_axis(models.glance().index)
    pd.testing.assert_frame_equal(models.glance(), glance, **TOLERANCE)


@pytest.fixture
def unbatched_fits(monkeypatch):
    row_counts, factor = [], RFactor.from_matrix
    monkeypatch.setattr(
        RFactor, "from_matrix", lambda m: row_counts.append(m.row_count) or factor(m)
    )
    return row_counts


@pytest.mark.parametrize("seed", range(2 * len(ELEMENTWISE_TERMS + GROUP_DEPENDENT_TERMS)))
def test_batched_groups_match_fit(seed):
    rhs_terms = ELEMENTWISE_TERMS + GROUP_DEPENDENT_TERMS
    formula, options = f"y ~ {rhs_terms[seed % len(rhs_terms)]}", OPTIONS[seed % len(OPTIONS)]
    data = simulate_degenerate_groups(seed)
    selected = data.query(options.get("subset", "site == site"))
    cases = {
        key: (formula, rows) for key, rows in data.groupby("site") if key in set(selected.site)
    }
    assert_matches_individual_fits(formula, data, "site", cases, options)


@pytest.mark.parametrize("rhs", ["x * g", "ns(x, 3) + holey", "x + I(2 * x)", "0 + z + offset(x)"])
@pytest.mark.parametrize("options", [OPTIONS[0], OPTIONS[3], OPTIONS[5]], ids=str)
def test_batched_responses_match_fit(rhs, options):
    data = simulate_groups(groups=3)
    regular_responses = [f"I(y + {k} * other)" for k in range(9)] + [
        f"I(patchy + {k})" for k in range(9)
    ]
    edge_responses = [
        "scale(y)",
        "I(y > 50)",
        "log(other)",
        "I(3 * x)",
        "site",
        "single",
        "I(y / 0)",
    ]
    responses = [*regular_responses, *edge_responses, "ifelse(g == 'a', NA, y)"]
    formula = f"cbind({', '.join(f'r{k} = {text}' for k, text in enumerate(responses))}) ~ {rhs}"
    cases = {f"r{k}": (f"{text} ~ {rhs}", data) for k, text in enumerate(responses)}
    failed = call_and_record_warnings(ols.fit_each, formula, data, **options)[0].failed
    assert set(failed) == {"r20", "r22", "r24"}
    assert_matches_individual_fits(formula, data, None, cases, options)


@pytest.mark.parametrize("options", OPTIONS[::3], ids=str)
def test_batched_groups_and_responses_match_fit(options):
    data, responses = simulate_degenerate_groups(1), ["y", "patchy", "other", "scale(other)"]
    cases = {
        (key, response): (f"{response} ~ x + g", rows)
        for key, rows in data.groupby("site")
        for response in responses
    }
    assert_matches_individual_fits(
        f"cbind({', '.join(responses)}) ~ x + g", data, "site", cases, options
    )


@pytest.mark.parametrize("rhs", ELEMENTWISE_TERMS)
@pytest.mark.parametrize("options", OPTIONS[:4:3], ids=str)
def test_regular_groups_need_one_unbatched_fit(rhs, options, unbatched_fits):
    models = ols.fit_each(f"patchy ~ {rhs}", simulate_groups(sizes=(90, 200)), by="site", **options)
    assert len(models.glance()) == len(models.tidy().groupby("site")) == GROUP_COUNT
    assert "site 3x" in models
    assert len(unbatched_fits) == 1


@pytest.mark.parametrize("rhs", GROUP_DEPENDENT_TERMS)
def test_groups_do_not_share_transform_state(rhs):
    data = simulate_groups()
    data.loc[data.site.str.contains("1") & (data.year == 2001), "year"] = 2005
    cases = {key: (f"y ~ {rhs}", rows) for key, rows in data.groupby("site")}
    assert_matches_individual_fits(f"y ~ {rhs}", data, "site", cases, {})


def test_invalid_group_leaves_most_groups_batched(unbatched_fits):
    data = simulate_groups(groups=300)
    data.loc[0, "positive"] = -1
    with pytest.warns(ols.OlsFormulaWarning, match="1 model could not be fitted"):
        ols.fit_each("y ~ log(positive)", data, by="site")
    assert len(unbatched_fits) < 20


def test_lazily_built_model_uses_data_snapshot():
    data, cutoffs, coding = simulate_groups(), [-9, 0, 9], np.array([[1.0, 0], [0, 1], [-1, -1]])
    options = {"env": {"cutoffs": cutoffs}, "contrasts": {"g": coding}}
    models = ols.fit_each("cbind(y, other) ~ cut(x, cutoffs) + g", data, by="site", **options)
    data.loc[:, "y"], cutoffs[1], coding[0, 0] = 0.0, 1, 5
    for key in list(models)[::7]:
        np.testing.assert_allclose(
            models[key].tidy(),
            models.tidy().sort_index().loc[key].loc[models[key].params.index],
            **TOLERANCE,
        )
        assert models[key] is models[key]


def test_pickle_omits_rows_excluded_by_subset():
    data = simulate_groups()
    models = ols.fit_each("y ~ x", data, by="site", subset="z > -1")
    pickled = pickle.dumps(models)
    assert not any(value.tobytes() in pickled for value in data.y[data.z <= -1].to_numpy())
    restored = pickle.loads(pickled)
    pd.testing.assert_frame_equal(restored.tidy(), models.tidy())
    pd.testing.assert_series_equal(restored["site 3x"].resid, models["site 3x"].resid)


def test_group_count_may_exceed_16_bits():
    rng, groups = np.random.default_rng(0), 70_000
    data = pd.DataFrame({"key": rng.permutation(np.arange(4 * groups) % groups)})
    data["y"] = data.groupby("key").cumcount() + rng.random(len(data))
    estimates = ols.fit_each("y ~ 1", data, by="key").tidy().estimate
    np.testing.assert_allclose(estimates, data.groupby("key").y.mean(), **TOLERANCE)
