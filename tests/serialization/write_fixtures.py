"""Write tests/data/models_v<version>.jsonl: saved models, and their numbers once loaded.

Run this with the release that introduces a format version first on PYTHONPATH, and pass that
version: 0.2.0 for version 2, and 0.3.0 for version 3. Never regenerate a released version's file.
"""

import json
import re
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import olsformula as ols

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
FORMULA = "y ~ x + z + g"
VERSION_2_CASES = {
    **{name: (FORMULA, {"cov_type": name}) for name in ("classical", "HC0", "HC1", "HC2", "HC3")},
    **{name: (FORMULA, {"cov_type": name, "cluster": "unit"}) for name in ("CR0", "CR1", "CR3")},
    "CR2": (FORMULA, {"weights": "w", "cov_type": "CR2", "cluster": "unit"}),
    "CR2 without moments": ("y ~ (x + z) * g + factor(t)", {"cov_type": "CR2", "cluster": "unit"}),
    "two-way clusters": (FORMULA, {"cluster": ["unit", "t"]}),
    "cluster dummies": ("y ~ x + z + factor(unit)", {"cluster": "unit"}),
    "one treated cluster": ("y ~ x + z + d | unit + t", {"cluster": "unit"}),
    "HAC": (FORMULA, {"cov_type": "HAC", "maxlags": 2, "time": "row"}),
    "DK": ("y ~ x + z | unit", {"cov_type": "DK", "maxlags": 1, "time": "t"}),
    "absorbed HAC": ("y ~ x + z | unit", {"cov_type": "HAC", "maxlags": 2}),
    "absorbed": ("y ~ x + z + g | unit + t", {"weights": "w"}),
    "absorbed CR2": ("y ~ x + z | unit", {"cov_type": "CR2", "cluster": "unit"}),
    "absorbed without effects": ("y ~ x + z | unit", {"cov_type": "HC1"}),
    "frequency weights": (FORMULA, {"freq_weights": "count"}),
    "both weights": (FORMULA, {"freq_weights": "count", "weights": "w", "cov_type": "HC1"}),
    "lag by position": ("y ~ x + z + lag(x, 1:2)", {}),
    "lag by time": ("y ~ x + z + lag(x, by = unit, time = t) | unit", {"cluster": "unit"}),
    "lag across clusters": ("diff(y) ~ x + z + lag(x)", {"cluster": "unit"}),
    "lag with HAC": ("y ~ x + z + lag(x)", {"cov_type": "HAC", "maxlags": 1, "time": "row"}),
    "env": (
        "y ~ x + z + I(t %in% early)",
        {"subset": "unit > k", "env": {"early": [0, 1], "k": 0}},
    ),
}
PANEL = {"unit": "unit", "time": "t"}
VERSION_3_CASES = {
    **{name: VERSION_2_CASES[name] for name in ("classical", "CR2", "one treated cluster", "env")},
    "declared panel": ("y ~ x + z + lag(x) | unit", {**PANEL, "cov_type": "HAC", "maxlags": 1}),
    "combined clusters": (FORMULA, {"cluster": "unit^count"}),
    "instruments": ("y ~ z + g | x ~ w + count", {}),
    "absorbed instruments": ("y ~ z | unit | x ~ w + row:w", {"cluster": "unit"}),
    "varying slopes": ("y ~ x + z | unit[t] + t", {"weights": "w"}),
    "sunab": ("y ~ x + z + sunab(3 * (unit %% 2), t) | unit + t", {"cluster": "unit"}),
}
CASES_BY_VERSION = {2: VERSION_2_CASES, 3: VERSION_3_CASES}
RESIDUAL_PATTERN = r"(?:Skew|Kurtosis|Durbin-Watson|Omnibus|Jarque-Bera):? +(-?[\d.]+)"
SUMMARY_FIGURES = (
    *("nobs", "df_resid", "sigma", "rsquared", "rsquared_adj", "fvalue", "f_pvalue", "llf", "aic"),
)


def make_panel():
    """Make 8 units with 6 periods each. No value depends on a random number generator."""
    k = np.arange(48)
    table = pd.DataFrame({"unit": k // 6, "t": k % 6, "row": k, "count": 1 + k % 3})
    table["x"], table["z"] = np.sin(k * k).round(3), np.cos(3 * k).round(3)
    table["g"] = np.array(["a", "b", "c"])[(k * k + k // 4) % 3]
    table["w"] = 1 + k % 5 / 2
    table["d"] = (table.unit == 2) * (table.t > 2) * 1
    table["y"] = (table.x - table.z / 2 + table.unit / 4 + np.sin(k**3)).round(3)
    return table


def compute_results(model):
    """Map the name of each call on `model` to its numbers, or to None if the model refuses it."""
    new_rows = make_panel()[:6]
    calls = {
        "tidy": model.tidy,
        "figures": lambda: [getattr(model, name) for name in SUMMARY_FIGURES],
        "residual statistics": lambda: re.findall(RESIDUAL_PATTERN, str(model.summary())),
        "t_test": lambda: model.t_test("x + 2 * z = 1"),
        "f_test": lambda: model.f_test("x = 1, z = 0"),
        "predict": lambda: model.predict(new_rows),
        "confidence": lambda: model.predict(new_rows[:2], interval="confidence"),
        "prediction": lambda: model.predict(new_rows[:2], interval="prediction"),
        "emmeans": lambda: model.emmeans("g").table,
        "pairs": lambda: model.emmeans("g").pairs(),
    }
    for name in ("test_instruments", "aggregate_effects"):  # from version 3
        if hasattr(model, name):
            calls[name] = getattr(model, name)
    results = {}
    for name, call in calls.items():
        try:
            values = np.ravel(np.asarray(call(), dtype=float))
        except ols.OlsFormulaError:
            results[name] = None
        else:
            results[name] = [
                None if np.isnan(value) else float(f"{value:.12g}") for value in values
            ]
    return results


def get_fixture_path(version):
    return DATA_DIRECTORY / f"models_v{version}.jsonl"


def write_fixtures(version, model_path):
    with get_fixture_path(version).open("w") as output:
        for name, (formula, options) in CASES_BY_VERSION[version].items():
            model = ols.fit(formula, make_panel(), **options)
            has_effects = "|" in formula and "without" not in name and name != "instruments"
            model.save(model_path, fixed_effects=has_effects)
            document = json.loads(model_path.read_text())
            assert document["version"] == version, "run this with the release of that version"
            case = {
                "name": name,
                "file": document,
                "results": compute_results(ols.load(model_path)),
            }
            output.write(json.dumps(case, separators=(",", ":"), allow_nan=False) + "\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore", ols.OlsFormulaWarning)
    with tempfile.TemporaryDirectory() as directory:
        write_fixtures(int(sys.argv[1]), Path(directory) / "model.json")
