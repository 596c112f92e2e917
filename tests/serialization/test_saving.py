import errno
import hashlib
import json
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import patsy
import pytest
from pandas.testing import assert_frame_equal, assert_series_equal

import olsformula as ols

VERSION_1_PATH = Path(__file__).parents[1] / "data" / "model_v1.json"
TOLERANCE = 1e-12  # The same numbers, but BLAS may sum them in another order.
SIX_DIGIT_TOLERANCE = 1e-5

MODELS: list[tuple[str, dict[str, Any]]] = [
    ("y ~ x * g", {}),
    ("y ~ 0", {}),
    ("y ~ 0 + g + offset(z)", {"weights": "w"}),
    ("y ~ . - cl - w", {"subset": "x > min(x)"}),
    ("log(y) ~ poly(x, 2) + scale(z)", {"offset": "w"}),
    ("y ~ bs(x, df = 4) + ns(z, 2)", {}),
    ("y ~ cut(x, c(-Inf, 4, Inf)) + factor(cl) + I(z > median(z))", {}),
    ("y ~ g + h", {"contrasts": {"g": [[1, 0], [1, 1], [0, 3]], "h": patsy.Treatment("v")}}),
    ("y ~ ordered(g) + h", {"contrasts": {"h": "sum"}}),
    ("y ~ I(x^k) + I(g %in% some)", {"env": {"k": 0.5, "some": ["a", "c"]}}),
    ("y ~ x + z", {"cov_type": "HC3"}),
    ("y ~ x + z", {"cov_type": "HAC", "maxlags": 2}),
    ("y ~ x + z", {"cov_type": "CR2", "cluster": "cl"}),
    ("I(y * 1e160) ~ I(1e9 + x)", {}),
]


@pytest.fixture
def path(tmp_path: Path) -> Path:
    return tmp_path / "model.json"


def save_and_load(model: ols.LinearModel, path: Path, **options: Any) -> ols.LinearModel:
    model.save(path)
    return ols.load(path, **options)


@pytest.mark.parametrize(("formula", "options"), MODELS)
def test_loaded_model_matches_original(
    sample_data: pd.DataFrame, path: Path, formula: str, options: dict[str, Any]
) -> None:
    model = ols.fit(formula, sample_data, **options)
    loaded = save_and_load(model, path)
    assert_series_equal(loaded.params, model.params, check_exact=True)
    assert_frame_equal(loaded.tidy(), model.tidy(), rtol=TOLERANCE, atol=0)
    assert_frame_equal(loaded.glance(), model.glance(), check_exact=True)
    assert str(loaded.summary()) == str(model.summary())
    assert_frame_equal(
        loaded.predict(sample_data[3:6], interval="prediction"),
        model.predict(sample_data[3:6], interval="prediction"),
        rtol=TOLERANCE,
        atol=0,
    )
    first = path.read_bytes()
    loaded.save(path)
    assert path.read_bytes() == first


@pytest.mark.parametrize("cluster", ["cl", ["cl", "g"]])
def test_clustered_errors_survive_round_trip(
    sample_data: pd.DataFrame, path: Path, cluster: Any
) -> None:
    with pytest.warns(ols.OlsFormulaWarning):
        model = ols.fit("y ~ x + z", sample_data, cluster=cluster)
    loaded = save_and_load(model, path)
    assert_frame_equal(loaded.tidy(), model.tidy(), rtol=TOLERANCE, atol=0)
    assert str(loaded.summary()) == str(model.summary())


@pytest.mark.parametrize("formula", ["y ~ x + I(x == 1)", "y ~ I(x == 1) + I(x == 2)"])
def test_saved_warnings_omit_row_labels(
    sample_data: pd.DataFrame, path: Path, formula: str
) -> None:
    data = sample_data.rename(index="patient {} (O'Neil)".format)
    with pytest.warns(ols.OlsFormulaWarning, match="patient"):
        model = ols.fit(formula, data, cov_type="HC3")
    assert_series_equal(save_and_load(model, path).bse, model.bse, rtol=TOLERANCE)
    assert not any(part in path.read_text() for part in ("patient", "Neil"))


@pytest.mark.parametrize("cov_type", ["classical", "HC1"])
def test_loaded_model_tests_match_original(
    sample_data: pd.DataFrame, path: Path, cov_type: str
) -> None:
    model = ols.fit("y ~ x * h + z", sample_data, cov_type=cov_type)
    loaded = save_and_load(model, path)
    assert_frame_equal(loaded.t_test("x = 2*z"), model.t_test("x = 2*z"), rtol=TOLERANCE, atol=0)
    assert_frame_equal(loaded.anova(type=3), model.anova(type=3), rtol=TOLERANCE, atol=0)
    hypotheses = ["x = 1", "z = 0"]
    assert loaded.f_test(hypotheses) == pytest.approx(model.f_test(hypotheses), rel=TOLERANCE)


def test_loaded_model_refit_keeps_contrasts(sample_data: pd.DataFrame, path: Path) -> None:
    contrasts = {"g": [[1, 0], [1, 1], [0, 3]], "h": patsy.Treatment("v")}
    model = ols.fit("y ~ g + h", sample_data, contrasts=contrasts)
    refitted = save_and_load(model, path).update(data=sample_data)
    assert_series_equal(refitted.params, model.params, rtol=TOLERANCE)


def test_aliased_columns_survive_round_trip(sample_data: pd.DataFrame, path: Path) -> None:
    with pytest.warns(ols.OlsFormulaWarning, match="aliased"):
        model = ols.fit("y ~ x + x2", sample_data.assign(x2=2 * sample_data["x"]))
    loaded = save_and_load(model, path)
    assert loaded.aliased == {"x2": "x2 = 2*x"}
    with pytest.warns(ols.OlsFormulaWarning, match="not estimable"):
        predicted = loaded.predict({"x": [3, 3], "x2": [6, 0]})
    assert predicted.tolist() == pytest.approx(
        [5.22925, np.nan], rel=SIX_DIGIT_TOLERANCE, nan_ok=True
    )


def test_saved_file_is_strict_json_with_nan(sample_data: pd.DataFrame, path: Path) -> None:
    with pytest.warns(ols.OlsFormulaWarning, match="degrees"):
        model = ols.fit("y ~ x", sample_data[:2])
    assert np.isnan(save_and_load(model, path).bse).all()
    assert json.loads(path.read_text(), parse_constant=pytest.fail)["version"] == 3


def test_saved_file_omits_rows_and_labels(sample_data: pd.DataFrame, path: Path) -> None:
    data = pd.concat([sample_data] * 500, ignore_index=True).rename(index="patient{}".format)
    ols.fit("y ~ x + g", data, weights=data["w"], subset=data["z"] > 1).save(path)
    assert "patient" not in path.read_text()
    assert path.stat().st_size < len(data)


@pytest.mark.parametrize(
    "call", [lambda m: m.resid, lambda m: m.predict(), lambda m: m.augment()], ids=range(3)
)
def test_row_level_methods_raise_on_loaded_model(
    sample_data: pd.DataFrame, path: Path, call: Callable[[ols.LinearModel], object]
) -> None:
    loaded = save_and_load(ols.fit("y ~ x", sample_data), path)
    with pytest.raises(ols.OlsFormulaError, match="a saved model does not hold"):
        call(loaded)


def test_load_requires_env_functions_and_keeps_constants(
    sample_data: pd.DataFrame, path: Path
) -> None:
    env = {"power": lambda x, k: x**k, "k": 2, "unused": print}
    model = ols.fit("y ~ power(x, k)", sample_data, env=env)
    loaded = save_and_load(model, path, env={"power": env["power"], "k": 3})
    assert_series_equal(loaded.predict(sample_data), model.predict(sample_data), rtol=TOLERANCE)
    with pytest.raises(ols.OlsFormulaError, match=r"Pass env=\{'power'"):
        ols.load(path)


def test_env_function_with_different_column_count_is_rejected(
    sample_data: pd.DataFrame, path: Path
) -> None:
    model = ols.fit("y ~ f(x) + z", sample_data, env={"f": np.log})
    loaded = save_and_load(model, path, env={"f": lambda x: np.column_stack([x, x])})
    with pytest.raises(ols.DataError, match="2 columns, but 1 in the fit"):
        loaded.predict(sample_data)


def test_failed_save_preserves_existing_file(
    sample_data: pd.DataFrame, path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    def raise_enospc(_: int) -> None:
        raise OSError(errno.ENOSPC, "No space left")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", raise_enospc)
    with pytest.raises(OSError, match=r"No space left.*model\.json"):
        ols.fit("y ~ x", sample_data).save(path)
    assert {file: file.read_text() for file in path.parent.iterdir()} == {path: "old"}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-40], "damaged"),
        (lambda _: b"", "damaged"),
        (lambda _: b"[" * 100_000, "damaged"),
        (lambda _: pickle.dumps({}), "not a saved model"),
        (lambda _: b"[1]", "not a saved model"),
        (lambda text: text.replace(b'"used": 12', b'"used": 13'), "checksum"),
        (lambda text: text.replace(b'"version": 1', b'"version": "x"'), "damaged"),
        (lambda text: text.replace(b'"version": 1', b'"version": 4'), "version 4.*Upgrade"),
    ],
)
def test_corrupt_file_is_rejected(
    path: Path, damage: Callable[[bytes], bytes], message: str
) -> None:
    path.write_bytes(damage(VERSION_1_PATH.read_bytes()))
    with pytest.raises(ols.OlsFormulaError, match=f"Cannot load .*{message}"):
        ols.load(path)


@pytest.mark.parametrize(
    "field", ["formula", "columns", "options", "variables", "names", "solution", "covariance"]
)
def test_malformed_field_is_rejected_despite_valid_checksum(path: Path, field: str) -> None:
    document = json.loads(VERSION_1_PATH.read_text())
    document["model"][field] = []
    canonical = json.dumps(document["model"], sort_keys=True, separators=(",", ":"))
    path.write_text(
        json.dumps(document | {"sha256": hashlib.sha256(canonical.encode()).hexdigest()})
    )
    with pytest.raises(ols.OlsFormulaError, match=r"damaged(?!.*checksum)"):
        ols.load(path)


@pytest.mark.parametrize("version", [1, 2])
def test_file_versions_match_r_predictions(version: int) -> None:
    # lm(y ~ poly(x, 2) + scale(z) + g + cut(cl, 2), weights = w), on sample_data.csv
    model = ols.load(VERSION_1_PATH.with_name(f"model_v{version}.json"))
    new = {"x": [2.5], "z": [7], "g": ["b"], "cl": [4], "w": [2]}
    predicted = model.predict(new, interval="prediction").iloc[0][["fit", "lower", "upper"]]
    assert predicted.tolist() == pytest.approx(
        [4.038023300285, 2.521525366208, 5.554521234361], rel=1e-9
    )


def test_pickle_predicts_in_new_process(sample_data: pd.DataFrame) -> None:
    model = ols.fit("y ~ np.log(x) + g", sample_data.assign(unused_column="unused value"))
    pickled = pickle.dumps(model)
    assert b"unused" not in pickled
    script = (
        "import pickle, sys; model = pickle.load(sys.stdin.buffer); "
        "print(model.predict({'x': [2], 'g': ['a']}).item(), model.resid.iloc[1])"
    )
    output = subprocess.check_output([sys.executable, "-c", script], input=pickled)
    assert sum(map(float, output.split())) == pytest.approx(sample_data["y"][1], rel=TOLERANCE)


def test_saved_file_lists_dropped_columns_that_exclude_rows(
    sample_data: pd.DataFrame, tmp_path: Path
) -> None:
    data = sample_data.assign(z=sample_data["z"].where(sample_data.index > 0))
    ols.fit("y ~ x + z", data).step(k=1000).save(tmp_path / "first.json")
    ols.load(tmp_path / "first.json").save(tmp_path / "second.json")
    columns = json.loads((tmp_path / "second.json").read_text())["model"]["columns"]
    assert columns["required"] == ["z"]


def test_saved_centers_are_column_means(sample_data, path):
    ols.fit("y ~ x + z", sample_data, weights="w").save(path)
    column_centers = json.loads(path.read_text())["model"]["estimates"]["means"]
    means = np.average(sample_data[["x", "z", "y"]], axis=0, weights=sample_data.w)
    assert column_centers[1:] == pytest.approx(means, rel=TOLERANCE)


@pytest.mark.parametrize(
    "fit_model",
    [
        lambda data: ols.fit("y ~ x", data, subset='id != "P3"'),
        lambda data: ols.fit('y ~ x + I(id == "P3")', data),
        lambda data: ols.fit("y ~ x + id", data).update(". ~ . - id"),
    ],
)
def test_saved_file_omits_ids_without_coefficients(sample_data, path, fit_model):
    data = sample_data.assign(id=["P3", "P3", *["private", "secret"] * 5])
    (model := fit_model(data)).save(path)
    assert "secret" not in path.read_text()
    pd.testing.assert_series_equal(
        ols.load(path).predict(data), model.predict(data), rtol=TOLERANCE
    )


def test_streamed_model_saves_after_source_is_deleted(sample_data, path, tmp_path):
    sample_data.to_csv(source := tmp_path / "rows.csv")
    model = ols.fit("y ~ x", lambda: pd.read_csv(source, chunksize=5))
    source.unlink()
    with pytest.warns(UserWarning, match="residual tests are left out"):
        model.save(path)
    pd.testing.assert_frame_equal(ols.load(path).tidy(), model.tidy(), rtol=TOLERANCE)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    "formula",
    ["y ~ g * h + log(x)", "y ~ g + factor(cl > 3) + z", "y ~ g + factor(cl) + two + day"],
)
@pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")
def test_loaded_model_supports_marginal_means(sample_data, path, formula, streamed):
    day = pd.to_datetime(sample_data.z, unit="D", utc=True)
    data = sample_data.assign(two=(sample_data.x > 4) * 5, day=day)
    model = ols.fit(formula, (lambda: [data[:5], data[5:]]) if streamed else data)
    if "cl > 3" in formula:  # The means need the values of `cl`, which are not saved as levels.
        with pytest.raises(ols.OlsFormulaError, match="a saved model does not hold"):
            save_and_load(model, path).emmeans("g")
        return
    loaded = save_and_load(save_and_load(model, path), path)
    assert_frame_equal(loaded.emmeans("g").table, model.emmeans("g").table, rtol=1e-9)


def test_file_size_is_bounded_by_r_factor_and_covariance(path):
    column_count = 150
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(400, column_count))).add_prefix("x")
    ols.fit("x0 ~ .", data, cov_type="HC1").save(path)
    in_base64, for_vectors_and_names = 8 * 4 / 3, 300 * column_count
    assert path.stat().st_size < 1.5 * column_count**2 * in_base64 + for_vectors_and_names
