"""`update`, `drop1`, `add1` and `step` match fitting each model from scratch."""

import pickle
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal, assert_series_equal

import olsformula as ols

TOLERANCE = 1e-9
DATA = pd.read_csv(Path(__file__).parents[1] / "reference" / "anova_data.csv")
OPTIONS = {
    "weights": DATA.w.to_numpy() * (DATA.index % 9 > 0),
    "offset": "v",
    "subset": "z > 1.5",
    "contrasts": {"a": "sum", "b": "helmert"},
    "cluster": "cl",
    "env": {"power": 2},
}
TERMS = [
    "a",
    "b",
    "c",
    "x",
    "z",
    "a:b",
    "c:a",
    "b:c",
    "x:a",
    "c:x",
    "x:z",
    "poly(u, 2):c",
    "a:holed",
]
ignore_fit_warnings = pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")


class CountingSource:
    """A stream source over `DATA` that counts its passes."""

    passes = 0

    def __call__(self):
        self.passes += 1
        return (DATA[start : start + 50] for start in range(0, len(DATA), 50))


def assert_same_model(actual, expected):
    assert actual.nobs == expected.nobs
    for name in ("params", "bse", "fittedvalues"):
        assert_series_equal(getattr(actual, name), getattr(expected, name), rtol=TOLERANCE)
    assert actual.aic == pytest.approx(expected.aic, rel=TOLERANCE)


@ignore_fit_warnings
@pytest.mark.parametrize("seed", range(40))
def test_candidate_models_match_direct_fits(seed):
    """Without an intercept or main effect, changing one term recodes the others."""
    rng = random.Random(seed)
    terms = rng.sample(TERMS, 6)
    model = ols.fit(f"y ~ {rng.choice('01')} + {' + '.join(terms[:3])}", DATA, weights="w")
    for sign, table in (("-", model.drop1()), ("+", model.add1(terms[3:]))):
        for term, row in table[1:].iterrows():
            refitted_model = ols.fit(f"{model.formula} {sign} {term}", DATA, weights="w")
            assert row["df"] == abs(refitted_model.rank - model.rank)
            assert row["rss"] == pytest.approx(refitted_model.ssr, rel=TOLERANCE)
            assert row["sum_sq"] == pytest.approx(
                abs(refitted_model.ssr - model.ssr), abs=TOLERANCE
            )
    for changed in (model.step(terms), model.update(f". ~ . - {terms[0]}")):
        assert_same_model(changed, ols.fit(changed.formula, DATA, weights="w"))


def test_selection_preserves_fit_options():
    model = ols.fit("y ~ a + b + x + I(u^power)", DATA, **OPTIONS)
    without_b = OPTIONS | {"contrasts": {"a": "sum"}}
    assert_same_model(
        model.update(". ~ . - b"), ols.fit("y ~ a + x + I(u^power)", DATA, **without_b)
    )
    larger = ols.fit("y ~ a + b + x + I(u^power) + z", DATA, **OPTIONS)
    assert_same_model(model.update(". ~ . + z"), larger)
    assert model.add1("z")["pvalue"]["z"] == pytest.approx(larger.pvalues["z"], rel=TOLERANCE)
    assert larger.drop1()["pvalue"]["z"] == pytest.approx(larger.pvalues["z"], rel=TOLERANCE)
    best = model.step({"lower": "a + b", "upper": "~ . + z + c"})
    assert_same_model(best, ols.fit(best.formula, DATA, **OPTIONS))


def test_update_changes_options_and_data():
    model = ols.fit("y ~ x", DATA, weights="w", cov_type="HC1")
    assert_same_model(model.update(weights=None, cov_type=None), ols.fit("y ~ x", DATA))
    half = DATA[:60]
    assert_same_model(model.update(data=half), ols.fit("y ~ x", half, weights="w", cov_type="HC1"))


def test_array_options_require_same_rows():
    model = ols.fit("y ~ x", DATA, weights=DATA.w.to_numpy(), subset=DATA.z > 2)
    assert_same_model(model.update(data=DATA.copy()), model)
    with pytest.raises(ols.DataError, match="`weights` was given as values"):
        model.update(data=DATA[:60])


@pytest.mark.parametrize(
    ("formula", "change", "result"),
    [
        ("y ~ .", ". ~ . - z", "y ~ x + g + h + w + cl"),
        ("y ~ x + offset(z)", ". ~ . - offset(z) + h", "y ~ x + h"),
        ("y ~ (x > 6) + z", "~ . - z", "y ~ (x > 6)"),
        ("y ~ Q('x') + z", "h + . - z", "y ~ h + Q('x')"),
        ("y ~ x", ". ~ . - x - 1", "y ~ 0"),
    ],
)
def test_update_expands_formula(sample_data, formula, change, result):
    assert ols.fit(formula, sample_data).update(change).formula == result


def test_update_rejects_invalid_arguments(sample_data):
    model = ols.fit("y ~ x + z", sample_data)
    with pytest.raises(ols.FormulaError, match=r"zz is not in the model.*'z'"):
        model.update(". ~ . - zz")
    with pytest.raises(ols.OlsFormulaError, match="Did you mean 'weights'"):
        model.update(weight="w")
    with pytest.raises(ols.FormulaError, match="`formula` must be a string"):
        model.update(sample_data)


def test_step_keeps_rows_after_dropping_incomplete_column():
    best = ols.fit("y ~ a + x + gaps", DATA).step(k=8)
    assert best.terms == ["a", "x"]
    assert best.dropped == {"gaps": 5}
    complete = DATA.dropna()
    assert_same_model(best, ols.fit("y ~ a + x", complete))
    assert_same_model(best.update(". ~ . + z"), ols.fit("y ~ a + x + z", DATA))
    assert_same_model(best.with_cov(cluster="cl"), ols.fit("y ~ a + x", complete, cluster="cl"))
    assert best.predict(DATA[["a", "x"]]).notna().all()
    assert best.update(data=DATA).nobs == len(DATA)


def test_missing_values_in_scope_warn():
    model = ols.fit("y ~ a + x", DATA)
    with pytest.warns(ols.OlsFormulaWarning, match="Missing values in 'gaps' exclude 5 rows"):
        assert model.step("~ . + gaps").nobs == 115


def test_reduced_model_omits_unused_columns():
    data = DATA.rename(columns={"u": "secret"})
    smaller = ols.fit("y ~ x + secret", data).update(". ~ . - secret")
    assert data.secret.to_numpy().tobytes() not in pickle.dumps(smaller)


def test_reduced_models_make_no_stream_pass():
    source, formula = CountingSource(), "y ~ a * b + x + u + gaps"
    streamed, model = ols.fit(formula, source), ols.fit(formula, DATA)
    passes = source.passes
    assert_frame_equal(streamed.drop1(), model.drop1(), rtol=TOLERANCE)
    assert_series_equal(streamed.step().params, model.step().params, rtol=TOLERANCE)
    assert source.passes == passes
    assert streamed.update(". ~ . - u").ssr == pytest.approx(
        model.update(". ~ . - u").ssr, TOLERANCE
    )


@pytest.mark.parametrize("cov_type", [None, "HC3"])
def test_streamed_add1_and_step_match_in_memory(cov_type):
    streamed, model = (
        ols.fit("y ~ x + gaps", d, cov_type=cov_type) for d in (CountingSource(), DATA)
    )
    scope = "~ . + a * b + poly(z, 2)"
    assert_frame_equal(streamed.add1(scope), model.add1(scope), rtol=TOLERANCE)
    assert_series_equal(streamed.step(scope, k=8).bse, model.step(scope, k=8).bse, rtol=TOLERANCE)


def test_loaded_model_drops_terms_but_requires_data_to_add(tmp_path):
    model = ols.fit("y ~ a + x + u", DATA, weights="w")
    model.save(tmp_path / "model.json")
    loaded = ols.load(tmp_path / "model.json")
    assert_series_equal(loaded.step().bse, model.step().bse, rtol=TOLERANCE)
    with pytest.raises(ols.OlsFormulaError, match=r"update\(data="):
        loaded.add1("z")
    assert_same_model(loaded.update(". ~ . + z", data=DATA), model.update(". ~ . + z"))


def test_selection_is_accurate_with_large_mean(sample_data):
    transformed = sample_data.assign(x=sample_data.x + 1.7e9, y=sample_data.y.round() + 1e12)
    model, baseline = (
        ols.fit("y ~ x + z + g", transformed),
        ols.fit("round(y) ~ x + z + g", sample_data),
    )
    assert_frame_equal(model.drop1(), baseline.drop1(), rtol=TOLERANCE)
    assert model.step().params["x"] == pytest.approx(baseline.step().params["x"], rel=TOLERANCE)


@ignore_fit_warnings
def test_step_finds_smallest_exact_fit(sample_data):
    assert ols.fit("I(x + z) ~ x + g + z + w", sample_data).step().terms == ["x", "z"]


@ignore_fit_warnings
def test_step_never_saturates_model():
    wide = pd.DataFrame(np.random.default_rng(0).normal(size=(8, 13))).add_prefix("x")
    scope = list(wide.columns[1:])
    assert ols.fit("x0 ~ 1", wide).step(scope, "forward").df_resid > 0
    with pytest.raises(ols.OlsFormulaError, match="no residual degrees of freedom"):
        ols.fit("x0 ~ .", wide).step()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"direction": "up"}, "`direction` must be"),
        ({"direction": "forward"}, "must be the terms to add"),
        ({"k": -1}, "penalty"),
        ({"k": "bic"}, "penalty"),
        ({"scope": {"lower": "z"}}, "which the model lacks"),
        ({"scope": {"top": "z"}}, "'lower' and 'upper'"),
        ({"scope": 3}, "`scope` must be a string"),
        ({"scope": "zz"}, "zz"),
    ],
)
def test_step_rejects_invalid_arguments(sample_data, arguments, message):
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.fit("y ~ x", sample_data).step(**arguments)


def test_add1_requires_new_term(sample_data):
    with pytest.raises(ols.FormulaError, match="no term that the model lacks"):
        ols.fit("y ~ x", sample_data).add1("~ x")


@pytest.mark.parametrize("scope", ["log(z) ~ . + a", "~ . + a + offset(z)"])
def test_scope_cannot_change_response_or_offset(scope):
    with pytest.raises(ols.FormulaError, match="response or the offset"):
        ols.fit("y ~ x", DATA).add1(scope)


def test_pickle_omits_unused_env_entries():
    env = {"power": 2, "secret": "hidden", "unpicklable": lambda x: x}
    pickled = pickle.dumps(ols.fit("y ~ I(x^power)", DATA, env=env))
    assert b"hidden" not in pickled
    expected = ols.fit("y ~ I(x^power)", DATA[:90], env=env).params
    assert_series_equal(pickle.loads(pickled).update(data=DATA[:90]).params, expected)


def test_update_uses_env_snapshot():
    breaks = [-np.inf, DATA.x.median(), np.inf]
    model = ols.fit("y ~ cut(x, breaks)", DATA, env={"breaks": breaks})
    breaks[1] += 0.5
    assert_series_equal(model.update(data=DATA).params, model.params)


@pytest.mark.parametrize("rhs", ["1", "x", "0 + x"])
@pytest.mark.parametrize("power", [".^2", "(.)**3"])
def test_power_of_dot_adds_nothing_with_fewer_than_two_terms(rhs, power):
    model = ols.fit(f"y ~ {rhs}", DATA)
    assert model.update(f"~ {power} + z").formula == model.update("~ . + z").formula
