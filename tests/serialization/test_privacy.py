"""Saved files and pickles contain only the data that they require."""

import json
import pickle
import re

import numpy as np
import pandas as pd
import pytest

import olsformula as ols
from olsformula.serialization.json_format import from_json

pytestmark = pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")

ROW_COUNT = 120
TOLERANCE = 1e-10
MATCH_TOLERANCE = 1e-13
ENV = {"length": lambda text: text.str.len() + text.str[-1].astype(int), "half": lambda x: x / 2}
TERMS = [
    *("x", "log(z)", "x:z", "g", "x * g", "C(g, sum)", "factor(k)", "scale(x)", "poly(z, 2)"),
    *("as.Date(born)", "as.numeric(code)", "length(address)", "half(x)", "I(born > '1975-01-01')"),
    *("is.na(note)", "I(address == 'nowhere' | x > 5)", "ifelse(x > 5, as.numeric(code), 0)"),
    *("when", "I(x > mean(x))", "as.character(g)", "offset(z)", "length(as.character(person))"),
]
TERMS_WITH_KNOTS = ["ns(x, 3)", "bs(z, 4)", "cut(x, 3)", "I(z - max(z))"]
OPTIONS = [
    {},
    {"weights": "z", "cov_type": "HC3"},
    {"cluster": "household"},
    {"cluster": "household", "cov_type": "CR2"},
    {"cov_type": "HAC", "time": "when"},
    {"subset": "address != 'nowhere' & x > median(x) - 3"},
    {"subset": "person %in% chosen"},
]


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    days = pd.to_datetime(rng.choice(9000, ROW_COUNT, replace=False), unit="D")
    columns = {name: rng.uniform(1, 9, ROW_COUNT) for name in "yxz"}
    return pd.DataFrame(
        columns
        | {
            "g": pd.Categorical(rng.choice([*"abc"], ROW_COUNT), [*"abc", "secret unused"]),
            "k": rng.integers(3, size=ROW_COUNT),
            "born": days.astype(str),
            "when": days + pd.Timedelta(hours=7),
            "code": rng.integers(10**6, 10**7, ROW_COUNT).astype(str),
            "address": [f"secret street {k * 7}" for k in range(ROW_COUNT)],
            "person": pd.Categorical([f"secret person {k}" for k in range(ROW_COUNT)]),
            "household": [f"secret home {k // 3}" for k in range(ROW_COUNT)],
            "note": [f"secret note {k}" if k % 2 else None for k in range(ROW_COUNT)],
        },
        index=[f"secret row {k}" for k in range(ROW_COUNT)],
    )


def collect_numbers(value):
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, tuple):
        return [number for item in value for number in collect_numbers(item)]
    return np.ravel(value).tolist() if isinstance(value, float | np.ndarray) else []


@pytest.mark.parametrize("seed", range(70))
def test_saved_file_contains_only_levels_knots_and_bounds(data, seed, tmp_path):
    rng = np.random.default_rng(seed)
    knotted = [TERMS_WITH_KNOTS[seed % 4]] * (seed % 3 == 0)
    terms = [*rng.choice(TERMS, 3, replace=False), *knotted]
    env = ENV | {"chosen": list(data.person[10:])}
    model = ols.fit("y ~ " + " + ".join(terms), data, env=env, **OPTIONS[seed % len(OPTIONS)])
    model.save(path := tmp_path / "model.json")
    text = path.read_text()
    assert "secret" not in text
    assert not set(re.findall(r'"([-\d]+)[" ]', text)) & {*data.born, *data.code}
    saved = np.array(collect_numbers(from_json(json.loads(text)["model"])))
    days = (data.when - pd.Timestamp(0)) / pd.Timedelta(days=1)
    values = np.concatenate([data.y, data.x, data.z, data.code.astype(float), days])
    is_leaked = np.isclose(values[:, None], saved, rtol=MATCH_TOLERANCE, atol=0).any(axis=1)
    assert is_leaked.sum() <= 4 * len(knotted)  # two bounds and up to two knots
    loaded = ols.load(path, env=ENV)
    pd.testing.assert_series_equal(loaded.predict(data[20:]), model.predict(data[20:]), rtol=1e-8)


@pytest.mark.parametrize(
    "fit_model",
    [
        lambda d, is_selected: ols.fit(
            "y ~ x + length(address)", d, subset=is_selected, env={"length": get_string_length}
        ),
        lambda d, is_selected: ols.fit(
            "y ~ ns(x, 2) + g", d, weights=1.0 * is_selected, cluster="person"
        ),
        lambda d, is_selected: ols.fit("y ~ x | household", d, subset=is_selected),
        lambda d, is_selected: ols.fit("y ~ x", d, subset="k != 0 & address != 'nowhere'"),
        lambda d, is_selected: ols.fit_each(
            "y ~ x", d, by="g", subset=is_selected, cluster="person"
        )["a"],
    ],
)
@pytest.mark.parametrize("include_group_models", [False, True])
def test_model_pickle_omits_excluded_rows(data, fit_model, include_group_models):
    is_selected = data.k != 0
    model = fit_model(data, is_selected)
    others = (
        ols.fit_each("y ~ x", data, by="g", subset=is_selected) if include_group_models else None
    )
    pickled = pickle.dumps((model, others))
    excluded = data[~is_selected]
    for name in ("y", "x"):
        assert not any(value.tobytes() in pickled for value in excluded[name].to_numpy())
    words = {word.decode() for word in re.findall(rb"secret [a-z]+ \d+(?=\x94)", pickled)}
    assert not words & {*excluded.index, *excluded.address, *excluded.person}
    restored = pickle.loads(pickled)[0]
    pd.testing.assert_frame_equal(restored.influence(), model.influence(), rtol=TOLERANCE)
    pd.testing.assert_frame_equal(restored.with_cov("HC1").tidy(), model.with_cov("HC1").tidy())


@pytest.mark.parametrize(
    "fit_model",
    [
        lambda d, is_selected: ols.fit("y ~ x | household", d, subset=is_selected),
        lambda d, is_selected: ols.fit("y ~ x + g", d, subset=is_selected).emmeans("g"),
        lambda d, is_selected: ols.fit("y ~ x * g", d, subset=is_selected).emtrends("g", "x"),
        lambda d, is_selected: ols.fit_each("cbind(y, z) ~ x", d, subset=is_selected),
        lambda d, is_selected: ols.fit_each(
            "y ~ ns(x, 2)", d, by="g", subset=is_selected, cluster="household"
        ),
    ],
)
def test_derived_object_pickle_omits_excluded_rows(data, fit_model):
    is_selected = ~data.household.isin(data.household[:3])
    pickled, excluded = pickle.dumps(fit_model(data, is_selected)), data[~is_selected]
    assert not any(value.tobytes() in pickled for value in excluded.y.to_numpy())
    assert not any(
        name.encode() + b"\x94" in pickled for name in [*excluded.index, *excluded.household]
    )


@pytest.mark.parametrize("subset", ["z > mean(z) - 2", "2:9", "lag(z) > 2"])
def test_unpickled_model_does_not_reapply_subset(sample_data, subset):
    model = ols.fit("y ~ x + z", sample_data, subset=subset)
    result = pickle.loads(pickle.dumps(model)).tidy(standardize=True)
    np.testing.assert_allclose(result, model.tidy(standardize=True), atol=TOLERANCE)


@pytest.mark.parametrize("options", [{"subset": "x != 5"}, {"weights": "1 * (x != 5)"}])
def test_unpickled_model_rejects_lag_over_excluded_rows(sample_data, options):
    model = ols.fit("y ~ I(x * lag(z)) + w", sample_data, **options)
    restored = pickle.loads(pickle.dumps(model))
    pd.testing.assert_frame_equal(restored.margins("w"), model.margins("w"))
    for call in (lambda m: m.margins("x"), lambda m: m.tidy(standardize=True)):
        with pytest.raises(ols.OlsFormulaError, match="pickle"):
            call(restored)
        pd.testing.assert_frame_equal(call(restored.update(data=sample_data)), call(model))


def get_string_length(text):
    return text.str.len()
