"""With `freq_weights`, each public result matches the expanded rows, or raises."""

import dataclasses
import pickle
import re

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt

import olsformula as ols
from olsformula.tables.results import Report

pytestmark = pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")

TOLERANCE = {"rtol": 1e-7, "atol": 1e-9}  # Allows for a different summation order.


def simulate_data(seed, rows=60):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {
            "x": rng.uniform(1, 5, rows),
            "z": rng.normal(size=rows),
            "g": rng.choice(list("abc"), rows),
            "firm": rng.integers(0, 9, rows),
            "state": rng.integers(0, 7, rows),
            "t": rng.integers(0, 5, rows),
            "w": rng.uniform(0.5, 3, rows),
            "n": rng.integers(0, 5, rows),
        },
        index=rng.permutation(rows) + 100,
    )
    data["y"] = 5 + data.x + (data.g == "b") * data.z + rng.gamma(2, size=rows)
    data["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 99, rows), "D")
    special = data.index[:6]
    data.loc[special, "n"] = [0, 3, 2, 3, 1, 2]
    data.loc[special[0], ["g", "x"]] = "uncounted", np.inf
    data.loc[special[1], "y"] = np.nan
    data.loc[special[2], "w"] = 0.0
    data.loc[special[3:5], "firm"] = 20, 21  # only the second is a singleton
    return data


def expand_rows(data):
    return data.loc[data.index.repeat(data.n)]


def fit_weighted_and_expanded(formula, data, **options):
    weighted_model = ols.fit(formula, data, freq_weights="n", **options)
    return weighted_model, ols.fit(formula, expand_rows(data), **options)


def to_comparable(result):
    """Convert `result` to nested lists of numbers, tables and strings."""
    if isinstance(result, ols.LinearModel):
        return [result.formula, result.dropped, result.tidy(), result.glance()]
    if isinstance(result, Report):
        # Counted rows have no Durbin-Watson statistic, which moves the residual checks by a line.
        head, _, checks = str(result).partition("Notes:")[0].partition("Omnibus:")
        return [head.splitlines(), sorted(re.sub(r"Durbin-Watson: +\S+", "", checks).split())]
    if isinstance(result, plt.Figure | plt.Axes):
        axes = result.axes if isinstance(result, plt.Figure) else [result]
        point_arrays = [line.get_xydata() for ax in axes for line in ax.lines]
        point_arrays += [
            path.vertices for ax in axes for c in ax.collections for path in c.get_paths()
        ]
        point_arrays += [np.asarray(c.get_offsets()) for ax in axes for c in ax.collections]
        plt.close("all")
        return [np.unique(points.round(6), axis=0) for points in point_arrays]
    if dataclasses.is_dataclass(result):
        return list(vars(result).values())
    return result


def assert_same_result(result, expected):
    result, expected = to_comparable(result), to_comparable(expected)
    if isinstance(expected, pd.DataFrame | pd.Series):
        # One row represents all of its copies.
        if result.index.is_unique and not expected.index.is_unique:
            assert result.drop(expected.index).isna().to_numpy().reshape(-1, 1).all() or (
                ".fitted" in result
            )
            result = result.loc[expected.index]
        pd.testing.assert_frame_equal(pd.DataFrame(result), pd.DataFrame(expected), **TOLERANCE)
    elif isinstance(expected, dict):
        assert result.keys() == expected.keys()
        assert_same_result([result[key] for key in expected], list(expected.values()))
    elif isinstance(expected, list | tuple):
        for pair in zip(result, expected, strict=True):
            assert_same_result(*pair)
    elif isinstance(expected, float | np.ndarray):
        np.testing.assert_allclose(result, expected, **TOLERANCE)
    else:
        assert result == expected


def get_result_or_error_type(call, model):
    try:
        return call(model)
    except ols.OlsFormulaError as error:
        return type(error)


NEW_DATA = simulate_data(99).iloc[6:12].assign(firm=1, state=2)
UNORDERED_TESTS = ["breusch-pagan", "white", "ncv", "levene", "shapiro", "reset", "lack-of-fit"]
COVARIANCES = [
    *({"cov_type": name} for name in ("classical", "HC0", "HC1", "HC2", "HC3")),
    *({"cov_type": name, "cluster": "state"} for name in ("CR0", "CR1", "CR2", "CR3")),
    {"cluster": ["state", "t"]},
    {"cov_type": "DK", "time": "t", "maxlags": 1},
]


def save_and_load(model, directory):
    model.save(directory / "model.json")
    return ols.load(directory / "model.json")


def get_order_independent_checks(model):
    """Return the `diagnose` checks that do not depend on row order."""
    checks = model.diagnose().table.drop("autocorrelation")
    return checks[["test", "statistic", "pvalue", "effect"]]


def add_instrument(model):
    return model.update("y ~ g | z ~ w + x")


def add_cohorts(model):
    return model.update("y ~ x + sunab(2 * (firm %% 2), t) + factor(t)")


CALLS = {
    "add1": [lambda m: m.add1("t + I(z^2)")],
    "aggregate_effects": [lambda m: add_cohorts(m).aggregate_effects()],
    "first_stage": [lambda m: add_instrument(m).first_stage.tidy()],
    "score_predictions": [lambda m: m.score_predictions(NEW_DATA.assign(n=1))],
    "test_anderson_rubin": [lambda m: add_instrument(m).test_anderson_rubin()],
    "test_instruments": [lambda m: add_instrument(m).test_instruments()],
    "test_pretrends": [lambda m: add_cohorts(m).test_pretrends()],
    "anova": [lambda m: m.anova(2, effect_size=True), lambda m: m.anova(3)],
    "augment": [
        lambda m: m.augment()[[".fitted", ".resid"]],
        lambda m: m.augment(NEW_DATA).iloc[:, -2:],
    ],
    "cross_validate": [
        lambda m: m.cross_validate(4, seed=1),
        lambda m: m.cross_validate("t"),
    ],
    "delta_method": [lambda m: m.delta_method("exp(z)")],
    "diagnose": [get_order_independent_checks],
    "emmeans": [
        lambda m: m.emmeans("g").pairs(),
        lambda m: m.emmeans("g", weights="proportional").table,
    ],
    "emtrends": [lambda m: m.emtrends("g", "z").table],
    "f_test": [lambda m: m.f_test("g")],
    "inverse_predict": [lambda m: m.update("y ~ x").inverse_predict(9.0, weights=1.0)],
    "margins": [lambda m: m.margins(by="t")],
    "outlier_test": [lambda m: m.outlier_test().groupby(level=0).first()],
    "plot_effect": [
        lambda m: m.plot_effect("z", "g", interval="prediction"),
        lambda m: m.plot_effect("z", "x"),
        lambda m: m.plot_effect("z", smooth=True),
    ],
    "plot_event_study": [lambda m: m.update(". ~ . + i(t, ref = 1)").plot_event_study()],
    "plot_residuals": [lambda m: m.plot_residuals("t")],
    "predict": [
        lambda m: m.predict(interval="prediction"),
        lambda m: m.predict(NEW_DATA, interval="prediction"),
        lambda m: m.predict(type="terms"),
    ],
    "residual_test": [
        *(lambda m, name=name: m.residual_test(name) for name in UNORDERED_TESTS),
        lambda m: m.residual_test("ncv", on="t"),
    ],
    "simulate": [lambda m: m.simulate(2, seed=1)],
    "step": [lambda m: m.step(". ~ . + t")],
    "t_test": [lambda m: m.t_test("z = 1")],
    "tidy": [lambda m: m.tidy(standardize=True)],
    "update": [lambda m: m.update(". ~ . + t"), lambda m: m.update(subset="z > mean(z)")],
    "wild_bootstrap": [lambda m: m.wild_bootstrap("z = 0", draws=99, seed=1)],
    "with_cov": [lambda m, options=options: m.with_cov(**options) for options in COVARIANCES],
}
SEPARATELY_TESTED = {"save"}  # See test_saved_and_pickled_models_match_expanded_rows.
MEMBERS = [
    name for name in dir(ols.LinearModel) if name[0] != "_" and name not in SEPARATELY_TESTED
]
MODELS = [
    ("y ~ poly(x, 2) + g * z", {}),
    ("y ~ ns(x, 3) + g + z", {"weights": "w", "cov_type": "HC3"}),
    ("y ~ scale(x) + g + z", {"weights": "w", "cov_type": "CR2", "cluster": "state"}),
    ("y ~ x + g + z | firm", {}),
]


@pytest.fixture(scope="module")
def pairs():
    return [
        fit_weighted_and_expanded(formula, simulate_data(seed), **options)
        for seed, (formula, options) in enumerate(MODELS)
    ]


@pytest.mark.parametrize("name", MEMBERS)
def test_public_member_matches_expanded_rows(pairs, name):
    """Call each member without arguments, unless `CALLS` lists calls for it."""

    def call_member(model):
        member = getattr(model, name)
        return member() if callable(member) else member

    for call in CALLS.get(name, [call_member]):
        has_result = False
        # Plotting is slow, and one model suffices to check the weighting.
        for weighted_model, expanded_model in pairs[1:2] if name.startswith("plot") else pairs:
            expected = get_result_or_error_type(call, expanded_model)
            assert_same_result(get_result_or_error_type(call, weighted_model), expected)
            has_result |= not isinstance(expected, type)
        assert has_result or name == "residual_test"


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("formula", ["y ~ x + g * z", "y ~ x + z | firm + t"])
@pytest.mark.parametrize("options", COVARIANCES)
def test_covariances_match_expanded_rows_in_memory_and_streamed(formula, weights, options):
    data = simulate_data(5)
    weighted_model, expanded_model = fit_weighted_and_expanded(
        formula, data, weights=weights, **options
    )
    assert_same_result(weighted_model, expanded_model)
    chunks = [data.iloc[start : start + 25] for start in range(0, len(data), 25)]
    streamed = ols.fit(formula, lambda: chunks, freq_weights="n", weights=weights, **options)
    assert_same_result(streamed, expanded_model)


@pytest.mark.parametrize(
    "term",
    [
        "I(x - mean(x))",
        "I(x / sd(x))",
        "I(x > median(x))",
        "I(x / max(x))",
        "standardize(x)",
        "poly(x, z, degree = 2)",
        "bs(x, df = 6)",
        "cut(x, quantile(x), include.lowest = TRUE)",
        "I(day > median(day))",
        "as.numeric(day - mean(day))",
    ],
)
def test_transform_state_matches_expanded_rows(term):
    data = simulate_data(6)
    weighted_model, expanded_model = fit_weighted_and_expanded(f"y ~ {term}", data)
    assert_same_result(weighted_model, expanded_model)
    chunks = [data.iloc[:1], data.iloc[1:30], data.iloc[30:]]
    streamed = ols.fit(f"y ~ {term}", lambda: chunks, freq_weights="n")
    assert_same_result([streamed, streamed.summary()], [expanded_model, expanded_model.summary()])


def test_dask_fit_matches_expanded_rows():
    dask = pytest.importorskip("dask.dataframe")
    data = simulate_data(7).reset_index(drop=True)
    frame = dask.from_pandas(data, npartitions=3)
    result = ols.fit("y ~ ns(x, 2) + g", frame, freq_weights="n", cov_type="HC2")
    expected = ols.fit("y ~ ns(x, 2) + g", expand_rows(data), cov_type="HC2")
    assert_same_result([result, result.emmeans("g").table], [expected, expected.emmeans("g").table])


def test_saved_and_pickled_models_match_expanded_rows(pairs, tmp_path):
    for weighted_model, expanded_model in pairs[:3]:
        loaded, unpickled = (
            save_and_load(weighted_model, tmp_path),
            pickle.loads(pickle.dumps(weighted_model)),
        )
        assert str(loaded.summary()) == str(weighted_model.summary())
        for model in (loaded, unpickled):
            for call in (CALLS["emmeans"][0], CALLS["predict"][1], *CALLS["anova"]):
                assert_same_result(call(model), call(expanded_model))
        assert_same_result(unpickled.simulate(seed=1), expanded_model.simulate(seed=1))


@pytest.mark.parametrize(("formula", "by"), [("y ~ z", "firm"), ("cbind(y, x) ~ scale(z)", "t")])
def test_fit_each_matches_expanded_rows(formula, by):
    data = simulate_data(8, rows=200)
    data.loc[data.t == 4, "n"] = 0
    result = ols.fit_each(formula, data, by, freq_weights="n")
    expected = ols.fit_each(formula, expand_rows(data), by)
    assert_same_result([result.tidy(), result.glance()], [expected.tidy(), expected.glance()])
    key = next(iter(expected))
    assert_same_result(result[key].cross_validate("state"), expected[key].cross_validate("state"))


def test_nested_anova_matches_expanded_rows():
    data = simulate_data(9)
    small, large = (
        fit_weighted_and_expanded("y ~ x", data),
        fit_weighted_and_expanded("y ~ poly(x, 2) + g", data),
    )
    assert_same_result(ols.anova(small[0], large[0]), ols.anova(small[1], large[1]))
    used_rows = data.loc[small[0].resid.index]
    reversed_model = ols.fit("y ~ x + g", used_rows, freq_weights=used_rows.n.to_numpy()[::-1])
    with pytest.raises(ols.DataError, match="different weights"):
        ols.anova(small[0], reversed_model)


def test_per_row_arrays_are_expanded_by_frequency():
    data = simulate_data(10)
    model = ols.fit("y ~ x", data, freq_weights=data.n.to_numpy())
    for folds in (data.t, data.t.to_numpy(), expand_rows(data).t.to_numpy()):
        assert_same_result(model.cross_validate(folds), model.cross_validate("t"))
    assert_same_result(
        model.residual_test("levene", by=list(data.g)), model.residual_test("levene", by="g")
    )


def test_reports_name_frequency_column(pairs):
    weighted_model, expanded_model = pairs[0]
    assert "as many times as n says" in " ".join(str(weighted_model.summary()).split())
    assert list(
        ols.compare([weighted_model, expanded_model]).to_frame().loc["Frequency weights"]
    ) == [
        "n",
        "none",
    ]


def test_large_frequencies_are_not_materialized():
    data = pd.DataFrame({"x": [0, 0, 1, 1], "y": [1, 3, 2, 8], "n": [10**10] * 4})
    model = ols.fit("y ~ x", data, freq_weights="n")
    assert (model.nobs, model.df_resid) == (4 * 10**10, 4 * 10**10 - 2)
    assert_same_result(model.params.tolist(), [2.0, 3.0])
    # The groups' variances are 1 and 9.
    assert_same_result(model.with_cov("HC0").bse["x"] * 1e5, np.sqrt(10 / 2))
    assert_same_result(model.influence().hat.to_numpy() * 1e10, np.full(4, 0.5))
    assert "40000000000" in str(model.summary())
    with pytest.raises(ols.DataError, match=r"one row per observation.*40,000,000,000"):
        model.diagnose()


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m.with_cov("HAC"),
        lambda m: m.residual_test("durbin-watson"),
        lambda m: m.residual_test("breusch-godfrey"),
        lambda m: m.update("y ~ lag(z)"),
        lambda m: m.update("y ~ centered(z)", env={"centered": lambda z: z - z.mean()}),
    ],
)
def test_order_dependent_operations_are_rejected(pairs, call):
    with pytest.raises(ols.OlsFormulaError, match="freq_weights"):
        call(pairs[0][0])


def test_diagnose_skips_autocorrelation_check(pairs):
    check = pairs[0][0].diagnose().table.loc["autocorrelation"]
    assert check.status == "not tested"
    assert "freq_weights" in check.finding


@pytest.mark.parametrize(
    ("count", "message"),
    [(-9, "negative.*-9"), (1.5, "not whole.*1.5.*weights="), (np.inf, "too large")],
)
def test_invalid_frequencies_raise(count, message):
    data = pd.DataFrame({"x": [1, 2, 3, 4], "y": [1, 3, 2, 5], "n": [2, count, 1, 3]})
    with pytest.raises(ols.DataError, match=f"'n' are {message}"):
        ols.fit("y ~ x", data, freq_weights="n")
    assert ols.fit("y ~ x", data, freq_weights="n", subset="x != 2").nobs == 6


def test_missing_frequency_drops_row():
    data = pd.DataFrame({"x": [1, 2, 3, 4], "y": [1, 3, 2, 5], "n": [2, None, 1, 3]})
    model = ols.fit("y ~ scale(x)", data, freq_weights="n")
    assert (model.nobs, model.dropped) == (6, {"n": 1})
    assert_same_result(model.tidy(), ols.fit("y ~ scale(x)", expand_rows(data.dropna())).tidy())
    assert len(model.simulate()) == 6
    with pytest.raises(ols.DataError, match="'n' is missing"):
        model.update(missing="raise")
    with pytest.raises(ols.DataError, match="all counts are 0"):
        ols.fit("y ~ x", data.assign(n=0), freq_weights="n")
