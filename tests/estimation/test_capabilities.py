"""Every public member works or is refused as the table of capabilities says, and as documented.

Run this file as a script to regenerate the table in docs/capabilities.md.
"""

import re
from itertools import groupby
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import olsformula as ols
from olsformula.estimation.capabilities import CAPABILITIES, MODEL_KINDS
from olsformula.estimation.covariance_interface import COVARIANCE_ESTIMATORS, get_supported_options

pytestmark = pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")

PAGE = Path(__file__).parents[2] / "docs" / "capabilities.md"
MARKDOWN_TABLE = re.compile(r"(?:^\|.*\n)+", re.MULTILINE)
ROW_COUNT = 120


def make_data():
    rng, index = np.random.default_rng(0), np.arange(ROW_COUNT)
    x, z, error = rng.normal(size=(3, ROW_COUNT))
    columns = {"y": 30 + 3 * x + error, "x": x, "z": z, "n": rng.integers(1, 3, ROW_COUNT)}
    return pd.DataFrame(
        columns | {"g": np.array(list("abc"))[index % 3], "t": index, "id": index // 30}
    ).assign(
        cohort=index % 5 % 3 * 1.5 // 1,
        firm=index % 10,
        period=index % 4,
        v=np.sin(index),
        d=np.sin(index) + error,
    )


DATA = make_data()


def save_and_load(model):
    model.save("model.json")
    return ols.load("model.json")


# For each kind of model, a function that fits one with the given terms.
MODEL_FACTORIES = {
    "no instruments": lambda terms: ols.fit(f"y ~ {terms}", DATA),
    "absorbed": lambda terms: ols.fit(f"y ~ {terms} | id", DATA),
    "instruments": lambda terms: ols.fit(f"y ~ {terms} | d ~ v", DATA),
    "freq_weights": lambda terms: ols.fit(f"y ~ {terms}", DATA, freq_weights="n"),
    "streamed": lambda terms: ols.fit(f"y ~ {terms}", lambda: [DATA[:50], DATA[50:]]),
    "loaded": lambda terms: save_and_load(ols.fit(f"y ~ {terms}", DATA)),
}
DEFAULT_TERMS = "x + g"
TERMS = {
    "inverse_predict()": "x",
    "plot_event_study()": "x + i(period, ref = 0)",
    **dict.fromkeys(["aggregate_effects()", "test_pretrends()"], "x + sunab(cohort, period)"),
}


def change_covariance(model, name):
    options = {"cluster": "firm"} if "cluster" in get_supported_options(name) else {}
    return model.with_cov(name, **options, time="t" if name in ("HAC", "DK") else None)


def compare_with_more_effects(model):
    formula = model.formula + (" + firm" if "|" in model.formula else " | firm")
    freq_weights = "n" if model.nobs > ROW_COUNT else None
    formula = "y ~ x | firm" if "~ v" in formula else formula
    return ols.anova(model, ols.fit(formula, DATA, freq_weights=freq_weights))


# The calls that need arguments. A tuple of operations lists every row that applies to the call.
CALLS = {
    ("add1()", "add1() or step() with new terms"): lambda m: m.add1("z"),
    ("anova()", "anova() of models that absorb different factors"): compare_with_more_effects,
    "anova()": lambda m: m.anova(),
    "augment()": lambda m: m.augment(DATA),
    "augment() without newdata": lambda m: m.augment(),
    ("cov_type='HAC'", "cov_type='HAC' without time"): lambda m: m.with_cov("HAC"),
    ("cross_validate()", "cross_validate() with several rows in a fold"): lambda m: (
        m.cross_validate(3)
    ),
    "cross_validate()": lambda m: m.cross_validate("loo"),
    "delta_method()": lambda m: m.delta_method("x^2"),
    "emmeans()": lambda m: m.emmeans("g"),
    "emtrends()": lambda m: m.emtrends("g", "x"),
    "f_test()": lambda m: m.f_test("g"),
    "inverse_predict()": lambda m: m.inverse_predict(30),
    "model_matrix()": lambda m: m.model_matrix(DATA),
    "model_matrix() without newdata": lambda m: m.model_matrix(),
    "plot_effect()": lambda m: m.plot_effect("x"),
    "predict()": lambda m: m.predict(DATA, interval="prediction"),
    "predict(back_transform='mean')": lambda m: m.predict(DATA, back_transform="mean"),
    "predict() without newdata": lambda m: m.predict(),
    "predict(type='terms')": lambda m: m.predict(DATA, type="terms"),
    "residual_test()": lambda m: m.residual_test("breusch-pagan"),
    "score_predictions()": lambda m: m.score_predictions(DATA),
    "save()": lambda m: m.save("copy.json"),
    "t_test()": lambda m: m.t_test("x = 1"),
    "tidy(standardize=True)": lambda m: m.tidy(standardize=True),
    "update()": lambda m: m.update(". ~ . - g"),
    ("wild_bootstrap()", "wild_bootstrap() without clusters"): lambda m: m.wild_bootstrap("x", 99),
    ("cov_type='CR1'", "wild_bootstrap()"): lambda m: m.with_cov(cluster="firm").wild_bootstrap(
        "x", 99
    ),
    **{
        ("residual_test()", f"residual_test({name!r})"): lambda m, name=name: m.residual_test(name)
        for name in ("white", "durbin-watson", "breusch-godfrey")
    },
    **{
        f"cov_type={name!r}": lambda m, name=name: change_covariance(m, name)
        for name in COVARIANCE_ESTIMATORS
    },
}


def list_cases():
    """Map tuples of operations to calls: those of `CALLS`, and every other public member."""
    cases = {(key,) if isinstance(key, str) else key: call for key, call in CALLS.items()}
    called_operations = {operation for key in cases for operation in key}
    for name, member in vars(ols.LinearModel).items():
        if isinstance(member, property) and not name.startswith("_"):
            cases[name,] = member.fget
        elif not (name.startswith("_") or f"{name}()" in called_operations):
            cases[f"{name}()",] = member
    return cases


CASES = list_cases()


@pytest.mark.parametrize("kind", MODEL_FACTORIES)
@pytest.mark.parametrize("operations", CASES, ids=", ".join)
def test_operation_works_or_is_refused_as_declared(operations, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pyplot.switch_backend("Agg")
    model = MODEL_FACTORIES[kind](TERMS.get(operations[0], DEFAULT_TERMS))
    model_kinds = [name for name, is_kind in MODEL_KINDS.items() if is_kind(model._fit)]
    assert kind in model_kinds
    reasons = [
        re.escape(reason)
        for operation in operations
        for name, reason in CAPABILITIES.get(operation, {}).items()
        if name in model_kinds
    ]
    if reasons:
        with pytest.raises(ols.DataError, match="|".join(reasons)):
            CASES[operations](model)
    else:
        assert CASES[operations](model) is not None or operations == ("save()",)
    pyplot.close("all")


def test_cases_cover_every_row_and_kind():
    assert set(CAPABILITIES) <= {operation for key in CASES for operation in key}
    assert set(MODEL_KINDS) <= set(MODEL_FACTORIES)
    assert {kind for refusals in CAPABILITIES.values() for kind in refusals} <= set(MODEL_KINDS)


def format_markdown_table():
    """Format the table, with one line for the operations that the same kinds refuse."""

    def format_cells(operation):
        return ["refused" if kind in CAPABILITIES[operation] else "" for kind in MODEL_KINDS]

    lines = [["Operation", *MODEL_KINDS], ["---"] * (len(MODEL_KINDS) + 1)]
    for cells, operations in groupby(
        sorted(CAPABILITIES, key=format_cells, reverse=True), format_cells
    ):
        labels = (re.sub(r"\S*[(=]\S*|^\w+$", r"`\g<0>`", name) for name in operations)
        lines.append(["; ".join(labels), *cells])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def test_documented_table_matches_code():
    assert MARKDOWN_TABLE.search(PAGE.read_text("utf-8"))[0] == format_markdown_table()


if __name__ == "__main__":
    text = MARKDOWN_TABLE.sub(format_markdown_table(), PAGE.read_text("utf-8"), count=1)
    PAGE.write_text(text, "utf-8")
