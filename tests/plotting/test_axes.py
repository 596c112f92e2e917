import html
import sys

import numpy as np
import pandas as pd
import pytest

import olsformula as ols

PLOTS = {
    "panels": lambda model: model.plot(),
    "curve": lambda model: model.plot_effect("x", by="g"),
    "means": lambda model: model.plot_effect("g"),
    "coefficients": lambda model: model.plot_coefficients(),
    "added": lambda model: model.plot_added_variable(),
}
SPECIAL_LABELS = ["_a", r"$\b^$", "<c>&%|"]


@pytest.mark.parametrize("kind", PLOTS)
def test_plot_escapes_text_and_preserves_rcparams(kind, sample_data, pyplot, render):
    sample_data["g"] = sample_data.g.map(dict(zip("abc", SPECIAL_LABELS, strict=True)))
    sample_data.index = [f"$^{k}^$" for k in range(12)]
    style = dict(pyplot.rcParams)
    model = ols.fit("`$y_$` ~ x + g", sample_data.rename(columns={"y": "$y_$"}))
    svg = html.unescape(render(PLOTS[kind](model)))
    expected = {"panels": ["$y_$", "^$"], "coefficients": ["g[T._a]"], "added": ["$y_$", "_a"]}
    assert all(text in svg for text in expected.get(kind, SPECIAL_LABELS))
    assert dict(pyplot.rcParams) == style


@pytest.mark.parametrize("kind", PLOTS)
def test_svg_size_is_bounded_for_many_rows(kind, render):
    rng, size = np.random.default_rng(0), 50_000
    data = {"x": rng.normal(size=size), "g": rng.choice(["a", "b"], size), "y": rng.random(size)}
    assert len(render(PLOTS[kind](ols.fit("y ~ x + g", data)))) < 500_000


def test_isolated_point_is_visible_in_density_plot():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(20_000, 2)), columns=["x", "y"])
    data.loc[7, "y"] = 100
    mesh = ols.fit("y ~ x", data).plot_effect("x").collections[0]
    assert mesh.to_rgba(mesh.get_array())[-1, :, 3].max() >= 0.3


def test_single_panel_plots_use_supplied_axes(sample_data, pyplot):
    model, (_, axes) = ols.fit("y ~ x + z", sample_data), pyplot.subplots(3)
    assert model.plot_effect("x", ax=axes[0]) is axes[0]
    assert model.plot_coefficients(ax=axes[1]) is axes[1]
    assert model.plot_added_variable("z", ax=axes[2]) is axes[2]
    assert len(pyplot.get_fignums()) == 1


@pytest.mark.parametrize("kind", PLOTS)
def test_missing_matplotlib_error_suggests_install(kind, sample_data, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib", None)
        # Restore the unresolved import, which earlier plots have replaced with the module.
        exec("lazy from matplotlib import pyplot", namespace := {})
        patch.setitem(vars(sys.modules["olsformula.plotting.axes"]), "pyplot", namespace["pyplot"])
        with pytest.raises(ols.OlsFormulaError, match="pip install matplotlib"):
            PLOTS[kind](ols.fit("y ~ x + g", sample_data))
