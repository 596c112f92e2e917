"""ID columns as factors, more columns than rows, and models that exceed memory."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import olsformula as ols

TOLERANCE = 1e-9
MEMORY_LIMITED_SCRIPT = """
import resource, warnings
import numpy as np, pandas as pd, olsformula as ols

warnings.simplefilter("ignore")
random, rows = np.random.default_rng(0), np.arange(60_000)
d = pd.DataFrame(random.normal(size=(len(rows), 2)), columns=["x", "y"])
d = d.assign(g=rows % 19_000, h=rows % 9_000, a=rows % 130, b=rows // 130 % 130, c=rows % 7)
wide = pd.DataFrame(random.normal(size=(100, 19_000))).add_prefix("x").assign(y=rows[:100] % 9)
twice = pd.concat([wide[:50], wide[:50].assign(y=1)], ignore_index=True)
resource.setrlimit(resource.RLIMIT_AS, (4_000_000_000,) * 2)
for case in input().split(";"):
    try:
        print(eval(case))
    except ols.DataError as error:
        print(error)
"""
EXPECTED_OUTPUTS = {
    "ols.fit('y ~ x + C(g)', d)": "'y ~ x | C(g)'",
    "ols.fit('y ~ x | C(g)', d).df_resid": "40999",
    "ols.fit('y ~ x + C(h)', d, cluster='c')": "8,999 from C(h), needs about",
    "ols.fit('y ~ x + C(h, Sum)', d)": "GB of memory",
    "ols.fit('y ~ x * C(h)', d)": "GB of memory",
    "ols.fit('y ~ x + C(a) * C(b)', d)": "'y ~ x | C(a):C(b)'",
    "ols.fit('y ~ x | C(a):C(b)', d).df_resid": "43099",
    "ols.fit('y ~ C(h) | c', d)": "GB of memory",
    "ols.fit('y ~ x + C(g)', lambda: (d[k::3] for k in range(3)))": "GB of memory",
    "'no residual' in str(ols.fit('y ~ .', wide).summary())": "True",
    "(m := ols.fit('y ~ .', lambda: [twice[:60], twice[60:]], cov_type='HC3')).rank": "50",
    "m.cov_params()": "Use bse",
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_oversized_models_fit_or_raise_within_memory_limit():
    command, cases = [sys.executable, "-c", MEMORY_LIMITED_SCRIPT], ";".join(EXPECTED_OUTPUTS)
    run = subprocess.run(command, input=cases, capture_output=True, text=True, check=False)
    assert not run.returncode, run.stderr
    for (case, expected), outcome in zip(
        EXPECTED_OUTPUTS.items(), run.stdout.splitlines(), strict=True
    ):
        assert expected in outcome, case


def make_id_data(rows, levels):
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(rows, 2)), columns=["x", "y"])
    return data.assign(person=[f"p{k % levels}" for k in range(rows)])


@pytest.mark.parametrize("rows", [10_000, 10_400])
@pytest.mark.parametrize("formula", ["y ~ .", "y ~ x:person", "y ~ C(person, Sum)"])
def test_id_factor_error_names_column(formula, rows):
    data = make_id_data(rows, 10_000)
    for source in (data, lambda: [data[:5000], data[5000:]]):
        with pytest.raises(ols.DataError, match=f"person.* has 10,000 levels in {rows:,} rows"):
            ols.fit(formula, source)


def test_absorbed_id_fit_keeps_repeated_ids():
    assert ols.fit("y ~ x | person", make_id_data(10_400, 10_000)).nobs == 800


def test_small_saturated_model_warns():
    with pytest.warns(ols.OlsFormulaWarning, match="no residual degrees"):
        assert ols.fit("y ~ person", make_id_data(600, 600)).rank == 600


@pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")
@pytest.mark.parametrize("absorbed", ["", " | g"])
@pytest.mark.parametrize("streamed", [False, True])
def test_wide_fit_keeps_first_independent_columns(absorbed, streamed, tmp_path):
    rng, new = np.random.default_rng(0), [0, 1, 127, 128, 300, 399]
    x = rng.normal(size=(30, 400))
    for k in sorted(set(range(400)) - set(new)):
        sources = [j for j in new if j < k]
        x[:, k] = x[:, sources] @ rng.integers(1, 4, len(sources))
    data = pd.DataFrame(x).add_prefix("x").assign(y=rng.normal(size=30), g=np.arange(30) % 3)
    source = (lambda: [data[:7], data[7:20], data[20:]]) if streamed else data
    model, expected = (
        ols.fit("y ~ " + " + ".join(f"x{k}" for k in columns) + absorbed, rows, cov_type="HC3")
        for columns, rows in [(range(400), source), (new, data)]
    )
    pd.testing.assert_series_equal(model.params.dropna(), expected.params, rtol=TOLERANCE)
    pd.testing.assert_series_equal(model.bse.dropna(), expected.bse, rtol=TOLERANCE)
    np.testing.assert_allclose(model.predict(data), expected.fittedvalues, rtol=TOLERANCE)
    model.save(tmp_path / "model.json")
    assert ols.load(tmp_path / "model.json").aliased == model.aliased
