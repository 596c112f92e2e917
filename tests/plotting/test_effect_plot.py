import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

TOLERANCE = 1e-9


def get_points(ax, group=0):
    return np.asarray(ax.collections[group].get_offsets()).T


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ log(x)", "y ~ poly(x, 3)", "y ~ cut(x, 3)"])
def test_single_predictor_plot_shows_data_line_and_band(formula, sample_data):
    model = ols.fit(formula, sample_data, weights="w", cov_type="HC1")
    ax = model.plot_effect("x", alpha=0.2)
    x, line = ax.lines[0].get_data()
    expected = model.predict({"x": x}, interval="confidence", alpha=0.2)
    band = pd.DataFrame(ax.collections[1].get_paths()[0].vertices).groupby(0)[1]
    assert_allclose(get_points(ax), [sample_data.x, sample_data.y], TOLERANCE)
    assert_allclose(line, expected.fit, TOLERANCE)
    assert_allclose([band.min(), band.max()], [expected.lower, expected.upper], TOLERANCE)
    assert "partial" not in ax.get_title("left")


def test_multiple_predictor_plot_shows_partial_residuals(sample_data):
    model = ols.fit("y ~ log(x) + z", sample_data)
    ax = model.plot_effect("x")
    expected = sample_data.y - model.params["z"] * (sample_data.z - sample_data.z.mean())
    assert_allclose(get_points(ax)[1], expected, TOLERANCE)
    assert "partial residuals" in ax.get_title("left")


@pytest.mark.parametrize(("formula", "x"), [("y ~ g + x", "g"), ("y ~ factor(cl) + x", "cl")])
def test_factor_plot_shows_marginal_means(formula, x, sample_data):
    model = ols.fit(formula, sample_data)
    ax, means = model.plot_effect(x, points=False), model.emmeans(x).table
    assert_allclose(ax.lines[0].get_ydata(), means.estimate, TOLERANCE)
    assert_allclose(np.array(ax.collections[0].get_segments())[:, :, 1], means[["lower", "upper"]])
    assert [text.get_text() for text in ax.get_xticklabels()] == list(map(str, means.index))


def test_group_lines_span_group_ranges(sample_data):
    model = ols.fit("y ~ x * h", sample_data)
    ax = model.plot_effect("x", by="h")
    for k, (level, rows) in enumerate(sample_data.groupby("h")):
        x, line = ax.lines[k].get_data()
        assert (x[0], x[-1]) == (rows.x.min(), rows.x.max())
        assert_allclose(line, model.predict(pd.DataFrame({"x": x, "h": level})), TOLERANCE)
        assert_allclose(get_points(ax, k), [rows.x, rows.y], TOLERANCE)
        assert ax.get_legend().get_texts()[k].get_text() == level


def test_at_sets_range_and_groups(sample_data):
    model = ols.fit("y ~ poly(x, 2) * z", sample_data)
    ax = model.plot_effect("x", by="z", at={"x": [20, 0], "z": [4, 1]})
    x, line = ax.lines[1].get_data()
    assert (x[0], x[-1]) == (0, 20)
    assert_allclose(line, model.predict(pd.DataFrame({"x": x, "z": 1})), TOLERANCE)


def test_date_predictor_uses_date_axis(sample_data, render):
    days = pd.Timestamp("2021-05-01") + pd.to_timedelta(
        sample_data.x * 30 * 86400e9 + 777, unit="ns"
    )
    ax = ols.fit("y ~ day", sample_data.assign(day=days)).plot_effect("day")
    assert_allclose(get_points(ax)[1], sample_data.y, TOLERANCE)
    assert ">2022<" in render(ax)


@pytest.mark.parametrize("epoch", ["1970-01-01T00:00:00", "0000-12-31T00:00:00"])
@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_date_axis_uses_local_time_for_any_epoch(sample_data, render, monkeypatch, epoch, zone):
    monkeypatch.setattr("matplotlib.dates._epoch", epoch)  # set_epoch works only once in a process
    times = pd.date_range("2021-05-01 10:00", periods=12, freq="30min", tz=zone)
    ax = ols.fit("y ~ t", sample_data.assign(t=times)).plot_effect("t")
    assert_allclose(get_points(ax)[0], ax.convert_xunits(times.to_pydatetime()), rtol=1e-12)
    rendered = render(ax)
    assert ">12:00<" in rendered
    assert "2021-May-01" in rendered


def test_inestimable_means_are_omitted(sample_data, render):
    with pytest.warns(ols.OlsFormulaWarning):
        model = ols.fit("y ~ g * h", sample_data.query("g != 'a' or h != 'v'"))
    with pytest.warns(ols.OlsFormulaWarning, match="not estimable"):
        ax = model.plot_effect("g", by="h")
    assert np.isnan(ax.lines[1].get_ydata()).tolist() == [True, False, False]
    render(ax)


def test_invalid_arguments_create_no_figure(sample_data, pyplot):
    model = ols.fit("y ~ log(x) + g", sample_data)
    for arguments, message in [
        ({"x": "log(x)"}, "Name one of its columns: 'x', 'g'"),
        ({"x": "x", "by": "x"}, "twice"),
        ({"x": "g", "at": {"x": -1}}, "not defined"),
        ({"x": "g", "by": "x", "at": {"x": range(1, 12)}}, "the limit of a plot is 10"),
        ({"x": "x", "alpha": 2}, "alpha"),
    ]:
        with pytest.raises(ols.OlsFormulaError, match=message):
            model.plot_effect(**arguments)
    assert not pyplot.get_fignums()


def get_band_bounds(band):
    vertices = pd.DataFrame(band.get_paths()[0].vertices).groupby(0)[1]
    return [vertices.min(), vertices.max()]


def test_response_scale_plot_back_transforms_band_and_data(sample_data):
    model = ols.fit("log(y) ~ x", sample_data)
    ax = model.plot_effect("x", interval="prediction", type="response")
    x, line = ax.lines[0].get_data()
    expected = np.exp(model.predict({"x": x}, interval="prediction"))
    assert_allclose(line, expected.fit, TOLERANCE)
    assert_allclose(get_band_bounds(ax.collections[2]), [expected.lower, expected.upper], TOLERANCE)
    assert_allclose(get_points(ax)[1], sample_data.y, TOLERANCE)
    assert (ax.get_ylabel(), ax.get_title("left")[:14]) == ("y", "Geometric mean")


def test_smoother_reveals_omitted_curvature():
    x, z = np.random.default_rng(0).uniform(-1, 1, (2, 400))
    ax = ols.fit("y ~ x + z", {"x": x, "z": z, "y": x * x + 50 * z}).plot_effect("x", smooth=True)
    smooth_x, smooth_y = ax.lines[1].get_data()
    assert np.corrcoef(smooth_x**2, smooth_y)[0, 1] > 0.95


def test_interaction_lines_are_drawn_above_points(sample_data):
    model = ols.fit("y ~ g + h", sample_data)
    ax = model.plot_effect("g", by="h")
    assert [line.get_linestyle() for line in ax.lines] == ["-", "-"]
    assert ax.collections[0].get_zorder() < min(c.get_zorder() for c in ax.collections[2:])
    assert model.plot_effect("g").lines[0].get_linestyle() == "None"


def test_means_plot_shows_letters(sample_data):
    means = ols.fit("log(y) ~ g + h", sample_data).emmeans("g | h", type="response")
    ax, table = means.plot(letters=True), means.letters()
    assert_allclose(np.concatenate([line.get_ydata() for line in ax.lines]), table.estimate)
    assert [text.get_text() for text in ax.texts] == list(table.letters)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == sorted(set(sample_data.h))


@pytest.mark.parametrize("cov_type", ["classical", "HC1"])
def test_points_are_adjusted_for_absorbed_effects(cov_type, sample_data):
    model = ols.fit("y ~ x | g", sample_data, cov_type=cov_type)
    ax = model.plot_effect("x")
    line = sample_data.y.mean() + model.params["x"] * (sample_data.x - sample_data.x.mean())
    assert_allclose(get_points(ax)[1], line + model.resid, TOLERANCE)
    assert np.isfinite(get_band_bounds(ax.collections[1])).all()
    assert ("as fixed" in ax.get_title("left")) == (cov_type == "HC1")


def test_unbounded_band_is_clipped_to_data_range():
    data = pd.DataFrame({"x": np.arange(8.0), "y": [90, 9, 40, 3, 5, 1.2, 2, 1]})
    ax = ols.fit("I(1 / y) ~ x", data).plot_effect("x", type="response", interval="prediction")
    low, high = ax.get_ylim()
    assert -10 < low < data.y.min() < data.y.max() < high < 100
    band = np.vstack([path.vertices for path in ax.collections[-1].get_paths()])
    assert set(data.x) <= set(band[:, 0])
    assert band[:, 1].max() > high


def test_unbounded_interval_is_drawn_with_letter():
    data = pd.DataFrame({"g": list("aaabbb"), "y": [90, 9, 40, 1.2, 3, 1]})
    means = ols.fit("I(1 / y) ~ g", data).emmeans("g", type="response")
    assert means.table.upper["a"] == np.inf
    ax = means.plot(letters=True)
    (_, lower), (_, upper) = ax.collections[0].get_segments()[0]
    assert lower == pytest.approx(means.table.lower["a"], TOLERANCE)
    assert ax.get_ylim()[1] < upper < np.inf
    assert np.isfinite([text.xy for text in ax.texts]).all()


def test_means_without_standard_errors_plot_letters_only(sample_data):
    ax = ols.fit("y ~ h + x | g", sample_data, cov_type="HC1").emmeans("h").plot(letters=True)
    assert "interval" not in ax.get_title("left")
    assert np.isfinite([text.xy for text in ax.texts]).all()
