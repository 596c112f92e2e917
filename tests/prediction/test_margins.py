import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import olsformula as ols

TOLERANCE = 1e-9
NUMERICAL_ERROR = 1e-8


def assert_same_table(first, second, tolerance=TOLERANCE):
    assert_frame_equal(pd.DataFrame(first), pd.DataFrame(second), rtol=tolerance)


class CountingSource:
    """A stream source that counts its passes."""

    def __init__(self, data, size):
        self.data, self.size, self.passes = data, size, 0

    def __call__(self):
        self.passes += 1
        return (self.data.iloc[k : k + self.size] for k in range(0, len(self.data), self.size))


@pytest.mark.parametrize("options", [{}, {"cov_type": "CR2", "cluster": "cl"}, {"weights": "w"}])
def test_additive_model_margins_equal_coefficients(options, data):
    model = ols.fit("y ~ g + flag + x + treated", data, **options)
    assert_same_table(model.margins(alpha=0.1).rename_axis(None), model.tidy(0.1).iloc[1:])


@pytest.mark.parametrize("term", ["C(g, Treatment('c'))", "relevel(g, 'c')", "i(g, ref = 'c')"])
def test_margins_use_model_baseline(term, data):
    model = ols.fit(f"y ~ {term}", data)
    assert list(model.margins().index) == ["g[T.a]", "g[T.b]", "g[T.d]"]
    assert_allclose(model.margins().estimate, model.params.iloc[1:], TOLERANCE)


@pytest.mark.parametrize(
    ("formula", "equivalent_formula"),
    [
        ("y ~ C(g, sum) * x", "y ~ g * x"),
        ("y ~ ordered(g) * scale(x)", "y ~ g * x"),
        ("y ~ I(h == 'v') * x", "y ~ h * x"),
        ("y ~ interaction(g, h)", "y ~ g * h"),
        ("y ~ factor(dose, labels = c('s', 'm', 'l')) * x", "y ~ factor(dose) * x"),
        ("y ~ factor(dose + 1) * x", "y ~ factor(dose) * x"),
        ("y ~ factor(dose) + i(dose, log(x))", "y ~ factor(dose) * log(x)"),
        ("y ~ i(flag, x) + flag", "y ~ flag * x"),
        ("y ~ bs(x, 3)", "y ~ x + I(x^2) + I(x^3)"),
    ],
)
def test_margins_are_invariant_to_parameterization(formula, equivalent_formula, data):
    assert_same_table(ols.fit(formula, data).margins(), ols.fit(equivalent_formula, data).margins())


def test_indicator_margin_is_discrete_difference(data):
    model = ols.fit("y ~ exp(treated * z)", data)
    steps = model.predict(data.assign(treated=1)) - model.predict(data.assign(treated=0))
    assert model.margins("treated").estimate.item() == pytest.approx(steps.mean(), TOLERANCE)


def test_udf_margins_match_builtin(data):
    udf_model = ols.fit("y ~ f(x * z) * h", data, env={"f": np.log}, subset="x > 2")
    built_in = ols.fit("y ~ log(x * z) * h", data, subset="x > 2")
    assert_same_table(udf_model.margins(), built_in.margins(), NUMERICAL_ERROR)


@pytest.mark.parametrize(
    "arguments", [{}, {"by": "h"}, {"by": ["dose", "g"]}, {"at": {"g": ["d", "b"], "x": 2}}]
)
def test_streamed_margins_take_one_pass_and_match_in_memory(arguments, data):
    data = data.sort_values(["g", "treated"])  # so that chunks lack levels
    data["ones_at_first"] = np.where(np.arange(90) < 40, 1, data.z)
    formula = "y ~ g * x + treated * poly(gappy, 2) + flag + log(ones_at_first) + h"
    streamed = ols.fit(formula, chunks := CountingSource(data, 7), weights="w", progress=False)
    before, table = chunks.passes, streamed.margins(**arguments)
    # One extra pass reads the header.
    assert chunks.passes - before == 1 + ("dose" in arguments.get("by", ""))
    assert_same_table(table, ols.fit(formula, data, weights="w").margins(**arguments))


def test_by_groups_follow_level_order_and_need_not_be_predictors(data):
    data["size"] = pd.Categorical(data.dose.map({1: "s", 2: "m", 8: "l"}), ["s", "m", "l"])
    model = ols.fit("y ~ I(x^2)", data)
    expected = 2 * model.params.iloc[1] * data.groupby("size", observed=True).x.mean()
    table = model.margins(by="size").loc["x"]
    assert list(table.index) == ["s", "m", "l"]
    assert_allclose(table.estimate, expected, TOLERANCE)


def test_date_margins_are_per_day(data):
    data["day"] = pd.Timestamp("2020-01-01", tz="Asia/Tokyo") + pd.to_timedelta(data.x, unit="D")
    dated = ols.fit("y ~ h * poly(day, 2)", data).margins("day", at={"day": "2020-01-04"})
    equivalent_formula = ols.fit("y ~ h * poly(x, 2)", data).margins("x", at={"x": 3})
    assert_allclose(dated, equivalent_formula, 1e-7)


def test_margins_are_accurate_with_shifted_covariate(data):
    data["near"] = (100 * data.x).round()
    shifted = ols.fit("y ~ h + z + near", data.assign(near=data.near + 1e12)).margins()
    assert_same_table(shifted, ols.fit("y ~ h + z + near", data).margins())


def test_margins_memory_does_not_grow_with_coefficient_count():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(20_000, 2)), columns=["x", "y"])
    model = ols.fit("y ~ x * factor(g)", frame.assign(g=rng.integers(100, size=20_000)))
    tracemalloc.start()
    model.margins()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * 200 * 8 / 8  # an eighth of the model matrix


def test_inestimable_margins_are_nan_and_warn(data):
    with pytest.warns(ols.OlsFormulaWarning):
        model = ols.fit("y ~ g * holed + x + twice + z", data)
    with pytest.warns(ols.OlsFormulaWarning, match="not estimable"):
        table = model.margins()
    assert list(table.estimate.dropna().index) == ["g[T.c]", "g[T.d]", "z"]


@pytest.mark.parametrize(
    ("formula", "message"),
    [("y ~ cut(x, 3)", "only in steps"), ("y ~ sqrt(x - min(x))", "infinite")],
)
def test_undefined_slope_is_nan_and_warns(formula, message, data):
    with pytest.warns(ols.OlsFormulaWarning, match=message):
        assert ols.fit(formula, data).margins().isna().all(axis=None)


@pytest.mark.parametrize("formula", ["y ~ x * I(x > 5)", "y ~ I(x %% 2)"])
def test_discontinuity_adds_note_to_slope(formula, data):
    assert "jumps with x" in str(ols.fit(formula, data).margins())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"variables": "G"}, "Did you mean 'g'"),
        ({"variables": []}, "no predictor"),
        ({"by": "nowhere"}, "no column 'nowhere'"),
        ({"by": "gappy"}, "missing in some"),
        ({"by": "g", "at": {"g": "a"}}, "twice"),
        ({"at": {"g": "e"}}, "no level 'e'"),
        ({"at": {"x": -1}}, r"log\(x\) is not defined at x = -1"),
        ({"alpha": 5}, "alpha"),
    ],
)
def test_invalid_margins_arguments_raise(arguments, message, data):
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.fit("y ~ g * log(x)", data).margins(**arguments)


def test_margins_allow_predictor_as_offset(data):
    expected = ols.fit("y ~ x * h", data).margins()
    assert_same_table(ols.fit("y ~ x * h", data, offset="x").margins(), expected)


def test_lagged_predictor_margin_changes_every_period(data):
    data["t"] = data.groupby("cl").cumcount()
    model = ols.fit(
        "y ~ x + lag(x^2, 1:2, by = cl, time = t) + z + diff(z, 1, cl) + lead(flag)", data
    )
    table, used_rows = model.margins(), model.resid.index
    assert list(table.index) == ["x", "z", "flag[T.True]"]
    slopes = [1, *(2 * data.groupby("cl").x.shift(k)[used_rows].mean() for k in (1, 2))]
    expected = [model.params.iloc[1:4] @ np.array(slopes), model.params["z"], model.params.iloc[-1]]
    assert_allclose(table.estimate, expected, TOLERANCE)
    with pytest.raises(ols.OlsFormulaError, match="periods of a lag"):
        model.margins("t")
