import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols
from olsformula.plotting.smoother import fit_lowess

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference"
R = json.loads((REFERENCE_DIRECTORY / "plots.json").read_text())
DATA = pd.read_csv(REFERENCE_DIRECTORY / "marginal_data.csv")
TOLERANCE = 1e-8
LOWESS_TOLERANCE = 1e-6  # R rounds weights that are near 0 or 1


@pytest.fixture
def model():
    return ols.fit("y ~ g + log(x) + z", DATA, weights="w")


def get_points(ax):
    return np.asarray(ax.collections[0].get_offsets()).T


def assert_curve(curve, expected):
    assert_allclose(np.interp(expected["x"], *curve), expected["y"], atol=LOWESS_TOLERANCE)


def test_diagnostic_panels_match_r(model):
    residuals, quantiles, scale, leverage = model.plot().axes
    assert_curve(residuals.lines[0].get_data(), R["residual_smooth"])
    assert_curve(scale.lines[0].get_data(), R["scale_smooth"])
    assert_allclose(get_points(quantiles), np.sort([R["qq"]["x"], R["qq"]["y"]]), TOLERANCE)
    assert_allclose(get_points(leverage), [R["hat"], R["qq"]["y"]], TOLERANCE)
    assert {int(text.get_text()) for text in residuals.texts} == set(R["largest_residuals"])
    assert {int(text.get_text()) for text in leverage.texts} == set(R["largest_cooks"])


def test_lowess_with_ties_matches_r():
    assert_curve(fit_lowess(DATA.dose.to_numpy(float), DATA.y.to_numpy()), R["tied_smooth"])


def test_contours_match_cooks_distance(model):
    for line, level in zip(model.plot().axes[3].lines[1:], [0.5, 1], strict=True):
        hat, residual = line.get_xydata()[:100].T
        assert_allclose(residual**2 * hat / (1 - hat) / model.rank, level, TOLERANCE)


def test_points_are_annotated_with_row_labels(sample_data):
    sample_data.index = pd.date_range("2024-03-01", periods=12)
    sample_data.loc["2024-03-05", "y"] += 30
    sample_data.loc["2024-03-02", "y"] = np.nan
    model = ols.fit("y ~ x", sample_data)
    assert [text.get_text() for text in model.plot(labels=1).axes[0].texts] == ["2024-03-05"]
    assert not model.plot(labels=0).axes[0].texts


def test_unit_leverage_warning_names_row(sample_data, render):
    sample_data.loc[3, "g"] = "alone"
    with pytest.warns(ols.OlsFormulaWarning, match=r"Leverage is 1 in 1 row \(3\)"):
        render(ols.fit("y ~ g", sample_data).plot())


@pytest.mark.parametrize("formula", ["y ~ 1", "y ~ 0", "y ~ g", "y ~ 0 + x", "y ~ x + offset(z)"])
def test_degenerate_models_render(formula, sample_data, render):
    render(ols.fit(formula, sample_data).plot())


def test_plot_rejects_exact_fit(sample_data):
    with pytest.warns(ols.OlsFormulaWarning):
        model = ols.fit("I(2 * x) ~ x", sample_data)
    with pytest.raises(ols.OlsFormulaError, match="exact"):
        model.plot()


def test_added_variable_plot_matches_car(model):
    ax = model.plot_added_variable("z")
    assert_allclose(get_points(ax), [R["added_z"]["z"], R["added_z"]["y"]], TOLERANCE)
    x, y = ax.lines[0].get_data()
    assert_allclose(y / x, model.params["z"], TOLERANCE)


def test_added_variable_plot_has_panel_per_estimated_coefficient(pyplot):
    with pytest.warns(ols.OlsFormulaWarning):
        model = ols.fit("y ~ g + x + twice", DATA)
    assert len(model.plot_added_variable().axes) == 4
    assert len(model.plot_added_variable("g").axes) == 3
    with pytest.raises(ols.OlsFormulaError, match="aliased"):
        model.plot_added_variable("twice")
    with pytest.raises(ols.OlsFormulaError, match="the limit is 1"):
        model.plot_added_variable("g", ax=pyplot.gca())


def test_coefficient_plot_uses_model_covariance():
    model = ols.fit("y ~ g + x", DATA, cov_type="HC3")
    ax = model.plot_coefficients(alpha=0.1)
    assert [text.get_text() for text in ax.get_yticklabels()] == list(model.params.index[1:])
    assert_allclose(np.array(ax.collections[0].get_segments())[:, :, 0], model.conf_int(0.1)[1:])
    assert "90% interval (HC3)" in ax.get_xlabel()
    with pytest.raises(ols.OlsFormulaError, match="Did you mean 'x'"):
        model.plot_coefficients("X")


def get_annotations(ax):
    return {text.get_text() for text in ax.texts}


def test_panels_are_selected_by_name_or_r_number(model, pyplot, render):
    figure = model.plot([4, "qq", 6])
    render(figure)
    cooks, quantiles, odds = figure.axes
    influence = model.influence()
    assert quantiles.get_title() == "Normal Q-Q"
    distances = {int(a[0]): b[1] for a, b in cooks.collections[0].get_segments()}
    assert_allclose(pd.Series(distances).sort_index(), influence.cooks_d, TOLERANCE)
    assert_allclose(get_points(odds), [influence.hat / (1 - influence.hat), influence.cooks_d])
    ax = pyplot.figure().add_subplot()
    assert model.plot("scale", ax=ax) is ax


@pytest.mark.parametrize(
    ("which", "message"), [(7, "1 to 6"), ("QQ", "Did you mean 'qq'"), ([], "at least one panel")]
)
def test_unknown_panel_is_rejected(model, which, message):
    with pytest.raises(ols.OlsFormulaError, match=message):
        model.plot(which)


def test_balanced_anova_plots_residuals_by_level(render):
    data = DATA[:24].assign(a=["$x$", "_y"] * 12, b=[10, 10, 2, 2] * 6)
    model = ols.fit("y ~ a + factor(b)", data)
    ax = model.plot().axes[3]
    ticks = [tick.get_text() for tick in ax.get_xticklabels()]
    x, y = get_points(ax)
    assert [ticks[round(k)] for k in x] == (data.a + ", " + data.b.astype(str)).tolist()
    assert_allclose(y, model.influence().rstandard, TOLERANCE)
    assert "$x$, 2" in render(ax)
    assert ols.fit("y ~ a + factor(b)", data[1:]).plot().axes[3].get_xlabel() == "Leverage"


def test_residual_plot_accepts_column_outside_model(sample_data):
    sample_data.loc[1, "y"] = sample_data.loc[5, "z"] = np.nan
    model = ols.fit("y ~ x", sample_data)
    expected = pd.concat([sample_data.z, model.resid], axis=1).dropna().T
    assert_allclose(get_points(model.plot_residuals("z")), expected)
    assert_allclose(get_points(model.plot_residuals(sample_data.z.to_numpy())), expected)
    assert_allclose(get_points(model.plot_residuals()), [range(model.nobs), model.resid])
    with pytest.raises(ols.DataError, match="Did you mean 'z'"):
        model.plot_residuals("Z")


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_residual_plot_supports_datetime_axis(sample_data, zone, render):
    from matplotlib import dates

    sample_data["day"] = pd.date_range("2031-03-01", periods=12, tz=zone)
    ax = ols.fit("y ~ x", sample_data).plot_residuals("day")
    assert_allclose(get_points(ax)[0], dates.date2num(sample_data.day), rtol=0, atol=1e-6)
    assert "2031" in render(ax)


def test_influence_plot_shows_hat_rstudent_and_cooks_distance(model):
    ax, influence = model.plot_influence(labels=1), model.influence()
    ranked = influence.sort_values("cooks_d", ascending=False)
    assert_allclose(get_points(ax), [ranked.hat, ranked.rstudent], TOLERANCE)
    areas = ax.collections[0].get_sizes()[:5]
    assert_allclose(areas / areas[0], ranked.cooks_d[:5] / ranked.cooks_d.max(), TOLERANCE)
    assert get_annotations(ax) == set(
        map(str, influence[["hat", "rstudent", "cooks_d"]].abs().idxmax())
    )


def test_boxcox_cutoff_intersects_profile_at_interval_bounds():
    model = ols.fit("body_mass_g ~ bill_length_mm + bill_depth_mm", ols.datasets.penguins())
    best, (curve, peak, cutoff) = model.boxcox(alpha=0.1), model.plot_boxcox(alpha=0.1).lines
    assert_allclose(curve.get_data(), [best.profile.index, best.profile])
    assert peak.get_xdata()[0] == best.lmbda
    at_limits = model.boxcox([best.lower, best.lmbda, best.upper]).profile.iloc[[0, 2]]
    assert_allclose(at_limits, cutoff.get_ydata(), TOLERANCE)
