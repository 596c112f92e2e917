"""The event-study plot shows the model's estimates and intervals."""

from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

PANEL = pd.read_csv(Path(__file__).parents[1] / "reference" / "indicators" / "data.csv")


def get_marker_points(ax):
    """Return the points of each series of estimates, followed by the reference points."""
    return [line.get_xydata() for line in ax.lines if line.get_marker() == "o"]


def test_event_study_shows_estimates_intervals_and_reference():
    model = ols.fit("y ~ i(since, ref = c(-1, -1000))", PANEL, cov_type="HC1")
    ax = model.plot_event_study(alpha=0.1)
    estimates, references = get_marker_points(ax)
    assert list(estimates[:, 0]) == [-5, -4, -3, -2, 0, 1, 2, 3, 4]
    assert_allclose(estimates[:, 1], model.params[1:])
    assert references.tolist() == [[-1, 0]]
    ends = [segment[:, 1] for segment in ax.collections[0].get_segments() if len(segment)]
    assert_allclose(ends, model.conf_int(0.1)[1:])


def test_event_study_has_series_per_group():
    model = ols.fit("y ~ i(year, sector, ref = 2003, ref2 = 'farm')", PANEL)
    ax = model.plot_event_study()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["mine", "shop"]
    assert_allclose(get_marker_points(ax)[1][:, 1], model.params.filter(like="shop]"))


def test_event_study_accepts_term_with_string_levels():
    model = ols.fit("y ~ i(year, x) + i(factor(sector, levels = c('farm', 'mine', 'shop')))", PANEL)
    ax = model.plot_event_study("i( factor(sector, levels = c('farm', 'mine', 'shop')) )")
    assert [text.get_text() for text in ax.get_xticklabels()] == ["farm", "mine", "shop"]
    assert_allclose(get_marker_points(ax)[0][:, 1], model.params[-2:])


@pytest.mark.parametrize(
    ("formula", "term", "message"),
    [("y ~ x", None, r"needs a term made by i\(\)"), ("y ~ i(year)", "x", r"from 'i\(year\)'")],
)
def test_event_study_requires_indicator_term(formula, term, message):
    with pytest.raises(ols.OlsFormulaError, match=message):
        ols.fit(formula, PANEL).plot_event_study(term)


def get_legend_names(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_event_study_shows_sunab_by_period():
    model = ols.fit("homicide ~ sunab(law_year, year) | state + year", ols.datasets.castle())
    estimates, references = get_marker_points(model.plot_event_study())
    assert_allclose(estimates, model.aggregate_effects("period")["estimate"].reset_index())
    assert references.tolist() == [[-1, 0]]


def test_event_studies_on_one_axes_are_offset_and_colored():
    models = [ols.fit(f"y ~ i(year, x, ref = 2003){term}", PANEL) for term in ("", " + sector")]
    shared_ax = models[1].plot_event_study(ax=models[0].plot_event_study(label="A"), label="B")
    for ax in (shared_ax, ols.plot_event_study(dict(zip("AB", models, strict=True)))):
        first, second, _ = get_marker_points(ax)
        assert_allclose(second[:, 0] - first[:, 0], 0.25)
        assert_allclose(second[:, 1], models[1].params.filter(like="i(year"))
        assert len({line.get_color() for line in ax.get_legend().legend_handles}) == 2
        assert get_legend_names(ax) == ["A", "B"]
    shared_ax.clear()
    assert len(get_marker_points(models[0].plot_event_study(ax=shared_ax))) == 2


def plot_text_periods(periods, dtype=str):
    data = PANEL.assign(period=pd.Series(periods * len(PANEL), dtype=dtype)[: len(PANEL)])
    ax = ols.fit(f"y ~ i(period, x, ref = {periods[1]!r})", data).plot_event_study()
    return [text.get_text() for text in ax.get_xticklabels()]


@pytest.mark.parametrize("dtype", [str, "category"])
@pytest.mark.parametrize(
    "periods",
    [
        ["Q42010", "Q12011", "Q12012"],
        ["2010m9", "2010m10", "2011m1"],
        ["Nov 2010", "Dec 2010", "Jan 2011"],
        ["30/12/2010", "05/01/2011", "04/02/2011"],
        ["wave 2", "wave 9", "wave 10"],
        ["t-2", "t-1", "t+0", "t+1"],
    ],
)
def test_text_periods_are_plotted_in_time_order(periods, dtype):
    assert plot_text_periods(periods, dtype) == periods


@pytest.mark.parametrize(
    "periods",
    [
        ["before", "during", "after"],
        ["lead3", "lead2", "lead1"],
        ["01/03/10", "02/02/10", "3/1/10"],
    ],
)
def test_text_periods_of_unknown_order_need_declared_order(periods):
    with pytest.raises(ols.DataError, match=r"factor\(period, levels = c\("):
        plot_text_periods(periods)
    assert plot_text_periods(periods, pd.CategoricalDtype(periods, ordered=True)) == periods


def test_coefficients_of_several_models_share_rows():
    models = [ols.fit(f"y ~ {terms}", PANEL) for terms in ("x", "sector + x")]
    ax = ols.plot_coefficients(models)
    assert [t.get_text() for t in ax.get_yticklabels()] == ["x", "sector[T.mine]", "sector[T.shop]"]
    first, second = get_marker_points(ax)
    assert_allclose(first, [[models[0].params["x"], -0.175]])
    assert_allclose(second[:, 0], models[1].params[1:])
    assert_allclose(second[:, 1], [1.175, 2.175, 0.175])
    assert get_legend_names(ax) == ["(1)", "(2)"]
    assert len(ols.plot_coefficients(models, "sector").get_yticklabels()) == 2


@pytest.mark.parametrize("plot", [ols.plot_coefficients, ols.plot_event_study])
def test_plot_of_models_rejects_invalid_models(plot):
    model = ols.fit("y ~ i(year)", PANEL)
    with pytest.raises(ols.OlsFormulaError, match="list or mapping of fitted models"):
        plot([model, "y ~ x"])
    with pytest.raises(ols.OlsFormulaError, match="limit of a plot is 10"):
        plot([model] * 11)


def test_coefficient_plot_shows_sunab_by_period():
    model = ols.fit("log(homicide) ~ sunab(law_year, year) | state + year", ols.datasets.castle())
    ax, expected = model.plot_coefficients(), model.aggregate_effects("period")["estimate"]
    assert list(ax.lines[-1].get_xdata()) == pytest.approx(list(expected))
    assert ax.get_yticklabels()[0].get_text() == "sunab(law_year, year)[-9]"
