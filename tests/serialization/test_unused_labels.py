"""No label of a row that a fit did not use appears in a saved file or a pickle."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal, assert_series_equal

import olsformula as ols
from olsformula.sklearn import FormulaRegressor

pytestmark = pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")

MARKER = b"private"
RELATIVE_TOLERANCE = 1e-9
ROWS_PER_PERSON = 6
PERSON_COUNT = 20
TERMS = [
    *("name", "as.numeric(name)", "I(rank > 'p07')", "as.numeric(rank)", "factor(name)"),
    *("as.numeric(factor(text))", "as.numeric(as.factor(name))", "text", "ordered(rank)"),
    *("relevel(name, 'p07')", "interaction(name, group)", "as.character(name)", "z:name"),
    *("scale(z) + text", "lag(z, by = name)", "count_letters(name)", "i(group, z)", "z"),
    *("scale(as.numeric(name))", "i(name, z)", "i(text, ref = TRUE)", "i(group, name)"),
]
OPTIONS = [
    {},
    {"cluster": "name"},
    {"cluster": "text", "cov_type": "CR2"},
    {"weights": "ifelse(name %in% ids, 1, 2)"},
    {"freq_weights": "count"},
]
EXCLUSIONS = ["filter", "subset", "subset from env", "zero weight", "missing value"]
INDEXES = [None, "row", "name", ["name", "row"], ["text", "group"]]


def count_letters(values):
    return values.astype(str).str.count("[0-4]")


def make_table(seed):
    """Make a table in which the labels of half of the people contain `MARKER`."""
    random = np.random.default_rng(seed)
    names = [f"p{k:02}" if k % 2 else f"p{k:02} private" for k in range(PERSON_COUNT)]
    text = random.permutation(np.repeat(names, ROWS_PER_PERSON))
    table = pd.DataFrame({name: random.normal(size=len(text)) for name in "xyz"})
    return table.assign(
        text=text,
        name=pd.Categorical(text, names),
        rank=pd.Categorical(text, names, ordered=True),
        row=[f"{name} {k}" for k, name in enumerate(text)],
        group=random.choice(["a", "b"], len(text)),
        count=random.integers(1, 4, len(text)),
        is_used=["private" not in name for name in text],
    )


def make_arguments(seed):
    """Draw a formula, a table and options that exclude the marked people in some way."""
    random, table = np.random.default_rng(seed), make_table(seed)
    options = dict(OPTIONS[random.integers(len(OPTIONS))])
    excluded = sorted(set(table.text[~table.is_used]))
    options["env"] = {"ids": ["p01", "p03", *excluded], "count_letters": count_letters}
    if index := INDEXES[random.integers(len(INDEXES))]:
        table = table.set_index(index, drop=False)
    match EXCLUSIONS[seed % len(EXCLUSIONS)]:
        case "filter":
            table = table[table.is_used]
        case "subset":
            options["subset"] = "is_used"
        case "subset from env":
            options["subset"], options["env"]["excluded"] = "!(name %in% excluded)", excluded
        case "zero weight":
            options["weights"] = table.is_used.to_numpy(float)
        case "missing value":
            table = table.assign(y=table.y.where(table.is_used))
    if "lag" in (term := TERMS[seed % len(TERMS)]):
        options.pop("freq_weights", None)
    return f"y ~ x + {term}", table, options


@pytest.mark.parametrize("seed", range(len(TERMS) * len(EXCLUSIONS)))
def test_file_and_pickle_omit_labels_of_unused_rows(seed, tmp_path):
    formula, table, options = make_arguments(seed)
    model = ols.fit(formula, table, **options)
    model.save(path := tmp_path / "model.json")
    pickled = pickle.dumps(model)
    assert MARKER not in path.read_bytes()
    assert MARKER not in pickled
    unpickled, new_rows = pickle.loads(pickled), table[table.is_used]
    for restored in (ols.load(path, env={"count_letters": count_letters}), unpickled):
        assert_frame_equal(restored.tidy(), model.tidy(), rtol=RELATIVE_TOLERANCE)
        if "lag" not in formula:
            actual, expected = restored.predict(new_rows), model.predict(new_rows)
            assert_series_equal(actual, expected, rtol=RELATIVE_TOLERANCE)
    assert unpickled.resid.to_dict() == model.resid.to_dict()
    assert_frame_equal(unpickled.margins("x"), model.margins("x"), rtol=RELATIVE_TOLERANCE)
    assert MARKER not in pickle.dumps(unpickled)


@pytest.mark.parametrize("seed", range(len(TERMS) * 2))
def test_models_pickle_omits_labels_of_unused_rows(seed):
    formula, table, options = make_arguments(seed)
    if seed % 2:
        models = ols.fit_each(formula, table, by="group", **options)
    else:
        models = ols.fit_each(formula.replace("y ~", "cbind(y, I(y^2)) ~"), table, **options)
    pickled = pickle.dumps(models)
    assert MARKER not in pickled
    restored = pickle.loads(pickled)
    assert_frame_equal(restored.tidy(), models.tidy())
    assert_frame_equal(restored.glance(), models.glance())
    assert all(restored[key].params.equals(models[key].params) for key in models)


@pytest.mark.parametrize("term", ["name", "as.numeric(name)", "I(rank > 'p07')"])
@pytest.mark.parametrize(
    "build",
    [
        lambda term, table: FormulaRegressor(f"x + {term}").fit(table, table.y.to_numpy()),
        lambda term, table: ols.fit_each(f"y ~ x + {term}", table, by="group"),
        lambda term, table: ols.fit_each("y ~ x", table, by="name"),
        lambda term, table: ols.fit(f"y ~ group + {term}", table).emmeans("group"),
        lambda term, table: ols.fit(f"y ~ x * group + {term}", table).emtrends("group", "x"),
        lambda term, table: ols.fit(f"y ~ x + {term}", table).summary(),
        lambda term, table: ols.fit(f"y ~ x + {term}", table).outlier_test(),
        lambda term, table: ols.fit(f"y ~ x + {term} | name^group", table),
        lambda term, table: ols.fit(f"y ~ x + {term}", lambda: [table[:30], table[30:]]),
    ],
)
def test_pickle_of_any_holder_omits_unused_categories(term, build):
    table = make_table(0).set_index(["name", "row"], drop=False)
    assert MARKER not in pickle.dumps(build(term, table[table.is_used]))


@pytest.mark.parametrize("exclusion", ["filter", "subset", "missing value"])
@pytest.mark.parametrize("use_dask", [False, True])
def test_streamed_model_omits_unused_categories(exclusion, use_dask, tmp_path):
    table = make_table(0)
    used_rows, options = (
        table[table.is_used],
        {"subset": "is_used"} if exclusion == "subset" else {},
    )
    if exclusion != "subset":
        table = used_rows if exclusion == "filter" else table.assign(y=table.y.where(table.is_used))
    source = dd.from_pandas(table, 3) if use_dask else lambda: [table[:7], table[7:]]
    model = ols.fit("y ~ as.numeric(name) + I(rank > 'p07')", source, **options)
    model.save(path := tmp_path / "model.json")
    assert MARKER not in path.read_bytes()
    if exclusion != "missing value":  # pickling does not read the stream again
        assert MARKER not in pickle.dumps(model)
    assert_series_equal(ols.load(path).predict(used_rows), model.predict(used_rows))


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("exclusion", ["y", "z", "singleton"])
@pytest.mark.parametrize("term", ["i(name, z)", "z + i(text, group, ref = 'p03')"])
def test_indicators_omit_levels_of_dropped_rows(term, exclusion, is_streamed, tmp_path):
    table, formula = make_table(0), f"y ~ {term}"
    if exclusion == "singleton":
        table["firm"] = np.where(table.is_used, table.index % 3, 3 + table.index)
        formula += " | firm"
    else:
        table[exclusion] = table[exclusion].where(table.is_used)
    model = ols.fit(formula, (lambda: [table[:7], table[7:]]) if is_streamed else table)
    expected = ols.fit(formula, table[table.is_used])
    assert_frame_equal(model.tidy(), expected.tidy())
    assert_frame_equal(model.margins("z"), expected.margins("z"))
    assert_frame_equal(model.with_cov("HC1").tidy(), expected.with_cov("HC1").tidy())
    model.save(path := tmp_path / "model.json")
    assert MARKER not in path.read_bytes() + pickle.dumps(model)
    with pytest.raises(ols.DataError, match="did not see"):
        model.predict(table.assign(z=1.0))
    if not is_streamed:
        assert model.predict()[~table.is_used].isna().all()
        assert_series_equal(
            model.augment().iloc[:, -1].dropna(), expected.augment().iloc[:, -1].dropna()
        )


@pytest.mark.parametrize("term", ["as.numeric(name)", "I(rank > 'p07')"])
def test_omitted_level_raises_instead_of_getting_another_position(term, tmp_path):
    table = make_table(0)
    model = ols.fit(f"y ~ {term}", table[table.is_used])
    model.save(path := tmp_path / "model.json")
    for restored in (ols.load(path), pickle.loads(pickle.dumps(model))):
        with pytest.raises(ols.DataError, match=r"p00 private.*ordered\(g, levels"):
            restored.predict(table)


def test_levels_listed_in_the_formula_stay_available(tmp_path):
    table = make_table(0)
    levels = ", ".join(map(repr, table.name.cat.categories))
    model = ols.fit(f"y ~ as.numeric(ordered(name, levels = c({levels})))", table[table.is_used])
    model.save(path := tmp_path / "model.json")
    assert_series_equal(ols.load(path).predict(table), model.predict(table))


def test_comparison_with_an_unused_level_survives_saving(tmp_path):
    table = make_table(0).query("is_used")
    model = ols.fit("y ~ I(rank > 'p08 private')", table)
    model.save(path := tmp_path / "model.json")
    assert_series_equal(ols.load(path).predict(table), model.predict(table))


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + group", {"weights": "ifelse(name %in% ids, 1, 2)"}),
        ("y ~ x + group", {"weights": "ifelse(name == one_id, 1, 2)"}),
        ("y ~ x + group", {"subset": "name != one_id"}),
        ("y ~ x + group", {"subset": "!(name %in% ids)"}),
        ("I(name %in% ids) ~ x + group", {}),
        ("y ~ x + group - I(name %in% ids)", {}),
    ],
)
def test_env_value_that_prediction_does_not_need_is_not_saved(formula, options, tmp_path):
    table, env = make_table(0), {"ids": ["p00 private", "p02 private"], "one_id": "p00 private"}
    model = ols.fit(formula, table, env=env, **options)
    model.save(path := tmp_path / "model.json")
    loaded = ols.load(path)
    loaded.save(second_path := tmp_path / "again.json")
    assert MARKER not in path.read_bytes() + second_path.read_bytes()
    assert str(loaded.summary()) == str(model.summary())
    assert str(loaded.emmeans("group")) == str(model.emmeans("group"))
    assert_frame_equal(loaded.drop1(), model.drop1())
    assert_series_equal(loaded.predict(table), model.predict(table))
    assert_series_equal(ols.load(path, env=env).update(data=table).params, model.params)


def test_omitted_env_value_is_named_when_a_call_needs_it(tmp_path):
    table, env = make_table(0), {"ids": ["p01"]}
    model = ols.fit("y ~ x", table, weights="ifelse(name %in% ids, 1, 2)", env=env)
    model.save(path := tmp_path / "model.json")
    for restored in (ols.load(path), pickle.loads(pickle.dumps(model))):
        with pytest.raises(ols.DataError, match=r"env=\{'ids'|Pass weights="):
            restored.predict(table, interval="prediction")
        with pytest.raises(ols.DataError, match=r"env=\{'ids'"):
            restored.update(data=table)
        assert_series_equal(restored.update(data=table, env=env).params, model.params)
    expected = model.predict(table, interval="prediction")
    assert_frame_equal(ols.load(path, env=env).predict(table, interval="prediction"), expected)


@pytest.mark.parametrize("seed", range(0, len(TERMS) * len(EXCLUSIONS), 4))
def test_unpickled_model_gives_the_same_refitted_diagnostics(seed):
    formula, table, options = make_arguments(seed)
    model = ols.fit(formula, table, **options)
    actual, expected = (
        pickle.loads(pickle.dumps(model)).residual_test("reset"),
        model.residual_test("reset"),
    )
    assert str(actual) == str(expected)


def test_unpickled_weights_expression_keeps_level_positions():
    table = make_table(0).query("is_used")
    model = ols.fit("y ~ x", table, weights="1 / as.numeric(name)")
    pickled = pickle.dumps(model)
    assert MARKER not in pickled
    actual = pickle.loads(pickled).predict(table, interval="prediction")
    assert_frame_equal(actual, model.predict(table, interval="prediction"))


@pytest.mark.parametrize("formula", ["y ~ x | name", "y ~ scale(x) | text"])
def test_pickle_omits_labels_of_singletons(formula):
    table = make_table(0).set_index("row")
    table = table[table.is_used | ~table.text.duplicated()]
    assert MARKER not in pickle.dumps(ols.fit(formula, table, cluster="name"))
