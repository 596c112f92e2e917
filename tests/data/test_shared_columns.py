"""A fit shares the numeric columns of a large table, and its results still never change."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import olsformula as ols
from olsformula.data import shared_columns, table

ROW_COUNT = 240
MAX_ALLOCATION_RATIO = 0.2
CHANGED_MESSAGE = "have changed since the fit"
WRAPPERS = {
    "pandas": lambda arrays: pd.DataFrame(arrays, copy=False),
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "pandas-arrow": lambda arrays: pa.table(arrays).to_pandas(types_mapper=pd.ArrowDtype),
}
ARROW_CONTAINERS = {
    "record batch": lambda batch: batch,
    "one chunk": pa.table,
    "chunks": lambda batch: pa.Table.from_batches([batch[:100], batch[:0], batch[100:]]),
    "polars chunks": lambda batch: pl.concat(map(pl.from_arrow, [batch[:100], batch[100:]])),
    "pandas": lambda batch: batch.to_pandas(types_mapper=pd.ArrowDtype),
}


@pytest.fixture
def arrays(monkeypatch):
    """Return small columns, and make a fit share them as it would large ones."""
    monkeypatch.setattr(table, "_MIN_SHARED_ROWS", 0)
    monkeypatch.setattr(table, "_MIN_SHARED_VALUES", 0)
    monkeypatch.setattr(shared_columns, "_SCAN_BLOCK_ROWS", 100)
    rng = np.random.default_rng(0)
    return {
        "y": rng.uniform(1, 9, ROW_COUNT),
        "x": rng.normal(size=ROW_COUNT),
        "z": rng.normal(size=ROW_COUNT),
        "w": rng.uniform(1, 2, ROW_COUNT),
        "firm": np.arange(ROW_COUNT) // 20,
        "year": np.arange(ROW_COUNT) % 20,
    }


@pytest.mark.parametrize("library", WRAPPERS)
def test_tall_fit_allocates_a_fraction_of_its_table(library):
    values = np.random.default_rng(0).random((18, 400_000))
    data = WRAPPERS[library]({f"x{k}": column for k, column in enumerate(values)})
    ols.fit("x0 ~ .", data[:20_000])  # imports allocate too
    tracemalloc.start()
    try:
        model = ols.fit("x0 ~ .", data)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < MAX_ALLOCATION_RATIO * values.nbytes
    assert np.shares_memory(model._fit.rows.response, values)


@pytest.mark.parametrize(
    "statement",
    [
        "data.loc[3, 'x'] = 7.0",
        "data.iloc[:, :] = 1",
        "data.iat[0, 0] = 7.0",
        "data.at[0, 'y'] = 7.0",
        "data['x'] *= 2",
        "data *= 2",
        "data[data > 1] = 0",
        "data.clip(0, 1, inplace=True)",
        "data.replace(data.x[0], 5.0, inplace=True)",
        "data.update(data * 2)",
        "column = data.pop('x'); column.iloc[0] = 7.0",
        "data.loc[0, 'z'] = 7.0; data.loc[0, 'x'] = 7.0; data.loc[0, 'y'] = 7.0",
    ],
)
@pytest.mark.parametrize("dtype", ["float64", "Float64"])
def test_editing_a_pandas_table_leaves_the_model_unchanged(arrays, statement, dtype):
    data = pd.DataFrame(arrays).astype(dtype).copy()
    model, expected = ols.fit("y ~ x + z", data), ols.fit("y ~ x + z", arrays).resid
    assert len(model._fit.rows.data.shared_columns) == 3
    exec(statement, {"data": data})
    np.testing.assert_array_equal(model.resid, expected)


def test_editing_a_polars_table_leaves_the_model_unchanged(arrays):
    data = pl.DataFrame({name: values.tolist() for name, values in arrays.items()})
    model, expected = ols.fit("y ~ x", data), ols.fit("y ~ x", arrays).resid
    data[0, "x"] = 7.0
    data.extend(data.head(3))
    np.testing.assert_array_equal(model.resid, expected)


def test_editing_a_dict_leaves_the_model_unchanged(arrays):
    model, expected = ols.fit("y ~ x", arrays), ols.fit("y ~ x", arrays).resid
    arrays["x"][0] = 7.0
    np.testing.assert_array_equal(model.resid, expected)


@pytest.mark.parametrize("library", WRAPPERS)
@pytest.mark.parametrize("edit", ["last bit", "sign", "all signs", "swap", "missing"])
@pytest.mark.parametrize("row", [0, 100, ROW_COUNT - 1])
def test_editing_a_shared_array_raises_until_it_is_restored(arrays, library, edit, row):
    x, original = arrays["x"], arrays["x"].copy()
    model = ols.fit("y ~ x + z", WRAPPERS[library](arrays))
    expected = model.influence()
    match edit:
        case "last bit":
            x[row] = np.nextafter(x[row], np.inf)
        case "sign":
            x[row] *= -1
        case "all signs":
            x *= -1
        case "swap":
            x[[row, 1]] = x[[1, row]]
        case "missing":
            x[row] = np.nan
    with pytest.raises(ols.DataError, match=f"values of 'x' {CHANGED_MESSAGE}"):
        model.influence()
    x[:] = original
    pd.testing.assert_frame_equal(model.influence(), expected)


OPERATIONS = [
    "m.resid",
    "m.fittedvalues",
    "m.summary()",
    "m.tidy(standardize=True)",
    "m.glance()",
    "m.predict()",
    "m.predict(new, interval='confidence')",
    "m.augment()",
    "m.model_matrix()",
    "m.fixed_effects",
    "m.t_test('x = z')",
    "m.anova()",
    "m.drop1()",
    "m.add1('w').iloc[1]",
    "m.step().resid",
    "m.with_cov('HC3').bse",
    "m.with_cov('CR1', cluster='year').bse",
    "m.margins()",
    "m.diagnose()",
    "m.dfbetas()",
    "m.cross_validate('loo')",
    "m.wild_bootstrap('x', draws=99, seed=0)",
    "m.simulate(seed=0)",
    "m.emmeans('x')",
    "m.first_stage",
    "m.test_instruments()",
    "m.test_anderson_rubin()",
    "m.select_subsets()",
    "m.bootstrap_estimates(draws=99, seed=0)",
    "m.save(path) or path.read_text()",
    "pickle.loads(pickle.dumps(m)).resid",
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + z", {}),
        ("y ~ x + z + C(year)", {"cov_type": "CR2", "cluster": "firm"}),
        ("y ~ x + z | firm + year", {"weights": "w", "cov_type": "HC1"}),
        ("y ~ x + z | firm[w] + year", {}),
        ("y ~ z | firm | x ~ w", {"cluster": "firm"}),
        ("y ~ x + z + lag(x) + offset(w)", {"unit": "firm", "time": "year", "cov_type": "DK"}),
    ],
)
def test_operations_never_return_a_changed_result(arrays, formula, options, tmp_path):
    private_data = pd.DataFrame(arrays)
    names = {"new": private_data[:40], "pickle": pickle, "path": tmp_path / "model.json"}

    def describe_result(operation, model):
        try:
            return str(eval(operation, {"m": model, **names}))
        except ols.OlsFormulaError as error:
            return str(error)

    model = ols.fit(formula, WRAPPERS["pandas"](arrays), **options)
    reference = ols.fit(formula, private_data, **options)
    for values in arrays.values():
        np.random.default_rng(len(values) + int(values.sum())).shuffle(values)
    for operation in OPERATIONS:
        result = describe_result(operation, model)
        assert CHANGED_MESSAGE in result or result == describe_result(operation, reference), (
            operation
        )


def test_update_refits_after_a_shared_array_is_edited(arrays):
    model = ols.fit("y ~ x", WRAPPERS["pandas"](arrays))
    expected = model.params
    arrays["x"] *= 2
    pd.testing.assert_series_equal(model.params, expected)
    assert model.predict({"x": 0.0}).item() == pytest.approx(expected["Intercept"])
    np.testing.assert_array_equal(model.update().resid, ols.fit("y ~ x", arrays).resid)


def test_update_does_not_align_weights_with_a_shuffled_shared_array(arrays):
    model = ols.fit("y ~ x", WRAPPERS["pandas"](arrays), weights=arrays["w"])
    for values in arrays.values():
        values[:] = values[::-1]
    with pytest.raises(ols.DataError, match=CHANGED_MESSAGE):
        model.update()


@pytest.mark.parametrize("library", WRAPPERS)
def test_shared_columns_are_scanned_for_missing_and_infinite_values(arrays, library):
    arrays["x"][-1] = np.nan
    assert ols.fit("y ~ x", WRAPPERS[library](arrays)).nobs == ROW_COUNT - 1
    arrays["x"][150] = np.inf
    with pytest.raises(ols.DataError, match="x is infinite"):
        ols.fit("y ~ x", WRAPPERS[library](arrays))


@pytest.mark.parametrize("container", ARROW_CONTAINERS)
@pytest.mark.parametrize("dtype", ["float64", "float32", "int64", "uint8"])
@pytest.mark.parametrize("has_nulls", [False, True])
def test_arrow_layouts_give_the_same_fit_as_a_dict(arrays, container, dtype, has_nulls):
    is_null = (arrays["year"] == 3) & has_nulls
    x = (arrays["w"] * 50).astype(dtype)
    batch = pa.record_batch({"y": arrays["y"], "x": pa.array(x, mask=is_null)})[1:]
    expected = ols.fit("y ~ x", {"y": arrays["y"][1:], "x": np.where(is_null, np.nan, x)[1:]})
    actual = ols.fit("y ~ x", ARROW_CONTAINERS[container](batch))
    pd.testing.assert_series_equal(actual.resid, expected.resid, check_exact=True)


def test_pickle_omits_the_other_rows_and_columns_of_a_shared_block(arrays):
    pickled = pickle.dumps(ols.fit("y ~ x", pd.DataFrame(arrays).copy(), subset="firm > 0"))
    assert arrays["x"][-1].tobytes() in pickled
    assert arrays["x"][0].tobytes() not in pickled
    assert arrays["z"][-1].tobytes() not in pickled
