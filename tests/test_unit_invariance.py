"""No test statistic depends on the units of a predictor."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

TOLERANCE = 1e-6
ZERO_TOLERANCE = 1e-9  # for a statistic that is zero but for rounding
SCALES = [(1e-9, 1e7), (1e17, 0.1)]  # of x and z
STATISTIC_COLUMNS = [
    "t",
    "F",
    "statistic",
    "pvalue",
    "df",
    "df_num",
    "df_denom",
    "gvif",
    "rstudent",
]
RESIDUAL_TESTS = [
    "breusch-pagan",
    "white",
    "ncv",
    "shapiro",
    "durbin-watson",
    "breusch-godfrey",
    "reset",
    "lack-of-fit",
]

MODELS = [
    ("y ~ g * x + z", {}),
    ("y ~ g + x * z", {"cov_type": "HC3", "weights": "w"}),
    ("y ~ g * poly(x, 3) + ns(z, 3)", {}),
    ("y ~ g + x + I(x^2) + I(x^3) + sqrt(z)", {"cluster": "firm", "cov_type": "CR2"}),
    ("y ~ g + poly(x, 2) * poly(z, 2)", {"cluster": ["firm", "year"]}),
    ("y ~ g + cut(x, 3) + I(z > median(z))", {"cluster": "firm", "cov_type": "CR3"}),
    ("y ~ g + x + I(x / z)", {"cov_type": "HAC", "maxlags": 3}),
    ("y ~ g * x + z + I(z^2) | firm", {"cluster": "firm"}),
    ("y ~ 0 + g + x + z + I(2 * x)", {}),
]


def format_last_slope(model):
    return f"`{model.params.dropna().index[-1]}`"


CALLS = {
    "tidy": lambda m: m.tidy(),
    "standardized": lambda m: m.tidy(standardize=True),
    "fvalue": lambda m: [m.fvalue, m.f_pvalue, m.rsquared, m.aic],
    "anova 1": lambda m: m.anova(1),
    "anova 2": lambda m: m.anova(2),
    "anova 3": lambda m: m.anova(3),
    "nested anova": lambda m: ols.anova(m, m.update(". ~ . + w")),
    "drop1": lambda m: m.drop1(),
    "add1": lambda m: m.add1("~ . + w + I(z^4)"),
    "step": lambda m: m.step().tidy(),
    "t_test": lambda m: m.t_test(f"{format_last_slope(m)} = 0"),
    "f_test": lambda m: m.f_test([f"`{name}` = 0" for name in m.params.dropna().index[-3:]]),
    "delta_method": lambda m: m.delta_method(f"{format_last_slope(m)} / `g[T.b]`"),
    "wild_bootstrap": lambda m: m.wild_bootstrap(f"{format_last_slope(m)} = 0", 99),
    "margins": lambda m: m.margins(),
    "emmeans": lambda m: m.emmeans("g").table,
    "pairs": lambda m: m.emmeans("g").pairs("scheffe"),
    "emtrends": lambda m: m.emtrends("g", var="x").table,
    "joint_tests": lambda m: m.joint_tests(),
    "joint_tests by": lambda m: m.joint_tests(by="g"),
    "diagnose": lambda m: m.diagnose().table,
    "outlier_test": lambda m: m.outlier_test(),
    "influence": lambda m: m.influence().to_numpy(),
    "dfbetas": lambda m: m.dfbetas().to_numpy(),
    "vif": lambda m: m.vif(),
    "boxcox": lambda m: m.boxcox().lmbda,
    "cross_validate": lambda m: m.cross_validate().rmse,
    "levene": lambda m: m.residual_test("levene", by="g").pvalue,
    "breusch-pagan on": lambda m: m.residual_test("breusch-pagan", on="x * z").pvalue,
    **{name: lambda m, name=name: m.residual_test(name).pvalue for name in RESIDUAL_TESTS},
}


def make_data(x_scale, z_scale, row_count=144):
    rng = np.random.default_rng(0)
    x, z = rng.integers(1, 9, row_count) + 0.5, rng.integers(2, 8, row_count) * 1.0
    return pd.DataFrame(
        {
            "y": 30 + np.sin(x) + 0.1 * x * z + rng.normal(size=row_count),
            "x": x * x_scale,
            "z": z * z_scale,
            "g": rng.choice(list("abc"), row_count),
            "w": rng.uniform(1, 2, row_count),
            "firm": np.arange(row_count) // 8,
            "year": np.arange(row_count) % 8,
        }
    )


def compute_statistics(formula, options, scales):
    """Return the statistics of each call that the model supports."""
    model, statistics = ols.fit(formula, make_data(*scales), **options), {}
    for name, call in CALLS.items():
        try:
            result = call(model)
        except ols.OlsFormulaError:
            continue
        if isinstance(result, pd.DataFrame):
            result = result.filter(STATISTIC_COLUMNS)
        statistics[name] = np.asarray(result, dtype=float)
    return statistics


@pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")
@pytest.mark.parametrize(("formula", "options"), MODELS, ids=[formula for formula, _ in MODELS])
def test_statistics_do_not_depend_on_predictor_units(formula, options, subtests):
    expected = compute_statistics(formula, options, (1, 1))
    assert len(expected) >= 0.75 * len(CALLS)
    for scales in SCALES:
        actual = compute_statistics(formula, options, scales)
        assert actual.keys() == expected.keys()
        for name, values in expected.items():
            with subtests.test(name, scales=scales):
                assert_allclose(actual[name], values, TOLERANCE, ZERO_TOLERANCE)
