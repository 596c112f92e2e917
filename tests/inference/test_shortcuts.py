"""Term tests derived from one fit match fitting each model from scratch."""

import numpy as np
import pandas as pd
import pytest

import olsformula as ols

pytestmark = pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")
TOLERANCE = 1e-9


def simulate_data(seed=0, rows=150):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(rows, 5)), columns=list("xzuvy"))
    g, h, firm = rng.integers([3, 3, 8], size=(rows, 3)).T
    h[(g == 2) & (h == 2)] = 0  # an empty cell
    data["y"] += data.x / 3 + data.z * g / 3 + h / 4 + data.u / 6
    labels = np.array(list("abc"))
    return data.assign(g=labels[g], h=labels[h], firm=firm, twin=data.x - data.z)


def fit_terms(terms, data, suffix):
    return ols.fit(f"y ~ {' + '.join(terms) or 1}{suffix}", data)


def is_superset_term(term, other):
    return set(term.split(":")) > set(other.split(":"))


@pytest.mark.parametrize("suffix", ["", " | firm"])
@pytest.mark.parametrize(
    "terms", ["x + z + twin + u + g", "g * h + x", "x * z * g + twin", "g * z + h * x + u"]
)
def test_type_two_matches_refits_without_containing_terms(terms, suffix):
    data = simulate_data()
    model = ols.fit(f"y ~ {terms}{suffix}", data)
    table = model.anova(2)
    for term in model.terms:
        others = [t for t in model.terms if t != term and not is_superset_term(t, term)]
        small, large = fit_terms(others, data, suffix), fit_terms([*others, term], data, suffix)
        assert table.df[term] == large.rank - small.rank
        assert table.sum_sq[term] == pytest.approx(small.ssr - large.ssr, abs=TOLERANCE)


def test_type_two_is_accurate_for_factor_by_timestamp_interaction():
    data = simulate_data().assign(t=np.arange(150.0))
    unshifted, shifted = (
        ols.fit("y ~ g * t", d).anova(2) for d in (data, data.assign(t=data.t + 1.7e9))
    )
    assert shifted.sum_sq["g"] == pytest.approx(unshifted.sum_sq["g"], rel=1e-12)


@pytest.mark.parametrize("suffix", ["", " - 1", " | firm"])
@pytest.mark.parametrize(
    ("start", "scope"),
    [
        ("x", "(x + z + u + g)^2 + v"),
        ("x + z + twin + g * h", "v + u + z:g"),
        ("x:g + x:h + v", "z + u + x"),
        ("u + v", "z:g + z + g + x:h"),
    ],
)
def test_step_matches_stepwise_refitting(start, scope, suffix):
    data = simulate_data(1)
    model = ols.fit(f"y ~ {start}{suffix}", data)
    scope_terms = [set(t.split(":")) for t in ols.fit(f"y ~ {scope}", data).terms]
    current = model
    while True:
        terms = current.terms
        droppable_terms = [
            t for t in terms if not any(is_superset_term(other, t) for other in terms)
        ]
        drops = [
            fit_terms([t for t in terms if t != term], data, suffix) for term in droppable_terms
        ]
        absent = [
            t
            for t in scope_terms
            if t not in [set(current_term.split(":")) for current_term in terms]
        ]
        new = [":".join(sorted(t)) for t in absent if not any(other < t for other in absent)]
        adds = [fit_terms([*terms, term], data, suffix) for term in new]
        redundant = [drop for drop in drops if drop.rank == current.rank]
        best = redundant[-1] if redundant else min(drops + adds, key=lambda m: m.aic)
        if not redundant and best.aic > current.aic - 1e-7:
            break
        current = best
    assert model.step(f"~ {scope}").aic == pytest.approx(current.aic, rel=TOLERANCE)


@pytest.mark.parametrize("scope", ["y ~ .", "~ .", ". ~ . - v", "y ~ .^2"])
@pytest.mark.parametrize("suffix", ["", " | firm"])
def test_dot_scope_includes_all_columns_for_empty_model(scope, suffix):
    data = simulate_data()[["y", "x", "v", "g", "firm"]].assign(w=np.arange(150) % 3 + 1)
    model = ols.fit(f"y ~ 1{suffix}", data, weights="w")
    expanded_scope = scope.split("~")[1].replace(".", f"(x + v + g{'' if suffix else ' + firm'})")
    assert model.step(scope, "forward").terms == model.step(expanded_scope, "forward").terms != []
    pd.testing.assert_frame_equal(model.add1(scope), model.add1(expanded_scope))


def test_dot_scope_otherwise_means_current_terms():
    data = simulate_data()
    assert ols.fit("y ~ 1", data).step("y ~ . + g", "forward").terms in ([], ["g"])
    with pytest.warns(ols.OlsFormulaWarning, match="current terms"):
        assert ols.fit("y ~ v", data).step("y ~ .", "forward").terms == ["v"]


@pytest.mark.parametrize("cov_type", ["classical", "HC3"])
@pytest.mark.parametrize("suffix", ["", " | firm"])
def test_f_test_accepts_term_names(cov_type, suffix):
    model = ols.fit(f"y ~ g * z + h + poly(x, 2){suffix}", simulate_data(), cov_type=cov_type)
    dropped = model.drop1()
    for text, term in [("h", "h"), ("z : g", "g:z"), ("poly(x,2)", "poly(x, 2)")]:
        assert model.f_test(text)[:2] == pytest.approx((dropped.F[term], 2), rel=TOLERANCE)
    expected = model.f_test("g[T.b], g[T.c], h[T.b], h[T.c]")
    for hypotheses in ["g, h", ["g", "h"], "g, h[T.b] = h[T.c] = 0, g[T.b]"]:
        assert model.f_test(hypotheses) == pytest.approx(expected, rel=TOLERANCE)


def test_f_test_of_term_handles_empty_cell():
    model = ols.fit("y ~ g * h", simulate_data())
    with pytest.warns(ols.OlsFormulaWarning, match="only 3 of these 4"):
        test = model.f_test("g:h")
    assert test[:2] == pytest.approx((model.anova().F["g:h"], 3), rel=TOLERANCE)


@pytest.mark.parametrize("suffix", ["", " - 1", " | firm"])
@pytest.mark.parametrize("row_count", [150, 20])
def test_add1_matches_refits_when_the_scope_has_aliased_columns(suffix, row_count):
    data = simulate_data(rows=row_count)
    data = data.assign(exact=2 * data.y - data.x, constant=3.0, copy=data.u, time=1e4 + data.v)
    noise = pd.DataFrame(np.random.default_rng(1).normal(size=(row_count, 25))).add_prefix("n")
    data = data.join(noise)
    terms, scope = ["x", "z", "g"], ["twin", "u", "copy", "constant", "exact", "time", "h", "x:g"]
    model = fit_terms(terms, data, suffix)
    table = model.add1([*scope, *noise])
    for term in [*scope, "n0", "n24"]:
        extended = fit_terms([*terms, term], data, suffix)
        expected = ols.anova(model, extended).iloc[-1]
        assert table.df[term] == extended.rank - model.rank
        assert table.rss[term] == pytest.approx(extended.ssr, rel=TOLERANCE, abs=0)
        np.testing.assert_allclose(
            table.loc[term, ["F", "pvalue"]], expected[["F", "pvalue"]], rtol=TOLERANCE
        )
