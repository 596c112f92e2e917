"""Methods of a streamed model match the in-memory model, or raise a clear error."""

import pandas as pd
import pytest

import olsformula as ols

FORMULA = "y ~ scale(x) * g + z + h"
STREAM_TOLERANCE = 1e-9

METHODS = {
    "t_test": lambda m: m.t_test("z = 2 * h[T.v]"),
    "f_test": lambda m: pd.Series(m.f_test(["z = 0", "h[T.v] = 0"]).F),
    "delta_method": lambda m: m.delta_method("z / Intercept"),
    "anova I": lambda m: m.anova(),
    "anova II": lambda m: m.anova(type=2),
    "anova III": lambda m: m.anova(type=3),
    "nested": lambda m: ols.anova(m.update(". ~ . - scale(x):g"), m),
    "drop1": lambda m: m.drop1(),
    "add1": lambda m: m.add1("~ . + flag + factor(k)"),
    "step": lambda m: m.step().tidy(),
    "step with a scope": lambda m: m.step("~ . + day + size").tidy(),
    "update": lambda m: m.update(". ~ . - z + poly(k, 2)").tidy(),
    "update options": lambda m: m.update(subset="k > 8").tidy(),
    "with_cov HC2": lambda m: m.with_cov("HC2").tidy(),
    "with_cov two ways": lambda m: m.with_cov(cluster=["firm", "town"]).tidy(),
    "with_cov CR2": lambda m: m.with_cov("CR2", cluster="town").tidy(),
    "with_cov HAC": lambda m: m.with_cov("HAC", maxlags=3).tidy(),
    "vif": lambda m: m.vif(),
}


def assert_close(result, expected):
    tables = pd.DataFrame(result), pd.DataFrame(expected)
    pd.testing.assert_frame_equal(*tables, rtol=STREAM_TOLERANCE, atol=1e-12)


@pytest.fixture(
    scope="module", params=[{}, {"cov_type": "HC1", "weights": "w"}, {"cluster": "firm"}], ids=str
)
def models(request, rows, chunked):
    return [ols.fit(FORMULA, data, **request.param) for data in (chunked(rows), rows)]


@pytest.mark.parametrize("name", METHODS)
def test_streamed_method_matches_in_memory(name, models):
    assert_close(*map(METHODS[name], models))


def test_streamed_summary_matches_in_memory(models):
    streamed, in_memory = (str(model.summary()).splitlines() for model in models)
    assert [line for line in in_memory if "[T." in line] == [s for s in streamed if "[T." in s]


def test_loaded_streamed_model_matches_in_memory(models, rows, tmp_path):
    models[0].save(tmp_path / "model.json")
    loaded = ols.load(tmp_path / "model.json")
    assert_close(*(m.predict(rows, interval="confidence") for m in (loaded, models[1])))


def test_r_factor_methods_make_no_data_pass(rows, chunked):
    model = ols.fit(FORMULA, source := chunked(rows))
    passes = source.passes
    for name in ("t_test", "anova II", "anova III", "drop1", "step", "vif"):
        METHODS[name](model)
    assert source.passes == passes


def test_missing_cluster_labels_match_in_memory(rows, chunked):
    data = rows.assign(town=rows.town.mask(rows.k == 8))
    models = [ols.fit("y ~ x + flag", d, cluster="town") for d in (chunked(data), data)]
    assert_close(*(m.with_cov(cluster="firm").tidy() for m in models))
    assert_close(*(m.with_cov("HC1").step().tidy() for m in models))
    with pytest.raises(ols.DataError, match=r"'town' is missing in .* rows of the fit"):
        ols.fit("y ~ x", chunked(data)).with_cov(cluster="town")


@pytest.mark.parametrize("name", ["with_cov HC2", "with_cov CR2", "add1"])
def test_source_modified_after_fit_raises(name, rows, chunked):
    model = ols.fit(FORMULA, source := chunked(rows))
    source.frames = [rows.assign(y=rows.y + 1)]
    with pytest.raises(ols.DataError, match="changed between passes"):
        METHODS[name](model)


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m.resid,
        lambda m: m.fittedvalues,
        lambda m: m.predict(),
        lambda m: m.augment(),
        lambda m: m.influence(),
    ],
)
def test_row_level_methods_raise_on_stream(call, rows, chunked):
    with pytest.raises(ols.OlsFormulaError, match="needs all rows in memory"):
        call(ols.fit(FORMULA, chunked(rows)))


def test_predict_on_stream_suggests_chunk_loop(models, rows, chunked):
    with pytest.raises(ols.DataError, match="for chunk in chunks"):
        models[0].predict(chunked(rows))


@pytest.mark.filterwarnings("ignore:.*aliased:olsformula.OlsFormulaWarning")
@pytest.mark.parametrize(
    ("formula", "specs", "by"),
    [
        ("y ~ g * scale(x) + z + h + day", "g", "h"),
        ("y ~ size + factor(k) + flag + C(g)", ["size", "k"], "g"),
        ("y ~ region / factor(firm) + late", "region", "late"),
        ("y ~ region + almost", "region", None),
    ],
)
def test_marginal_means_take_one_pass(formula, specs, by, rows, chunked):
    data = rows.assign(region=rows.firm.lt(20).map({True: "N", False: "S"}), late=rows.k // 10)
    # Nested within each chunk, but not in the full data.
    data["almost"] = (data.firm // 10).where(data.index > 0, 5 - data.firm // 10).astype("category")
    source = chunked(data)
    models = [ols.fit(formula, d, weights="w", offset="x") for d in (source, data)]
    before = source.passes
    result, expected = (model.emmeans(specs, by).table for model in models)
    assert source.passes == before + 1
    pd.testing.assert_frame_equal(result, expected, rtol=STREAM_TOLERANCE)


def test_rows_missing_previous_string_cluster_stay_excluded(rows, chunked, assert_same):
    models = [ols.fit("y ~ x + k", d, cluster="h", cov_type="CR2") for d in (chunked(rows), rows)]
    assert_same(*(m.with_cov(cluster="town").update("~ . - k").with_cov("HC1") for m in models))
