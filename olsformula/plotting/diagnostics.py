"""Diagnostic plots: R's panels, residuals against a column, influence, and Box-Cox."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from olsformula.array_types import FloatArray, IntArray
from olsformula.data.columns import Column, Factor, get_missing_mask, sort_levels, to_numeric
from olsformula.data.dataset import describe_column
from olsformula.data.readers import take_rows, to_pandas
from olsformula.design.model_frame import ModelFrame
from olsformula.diagnostics.boxcox import estimate_boxcox
from olsformula.diagnostics.influence import Influence, find_top_indices
from olsformula.diagnostics.residuals import attach_option_column
from olsformula.estimation.result import FitResult
from olsformula.estimation.update import expand_frequency_weights
from olsformula.exceptions import (
    DataError,
    OlsFormulaError,
    describe_rows,
    emit_warning,
    format_list,
    suggest_name,
)
from olsformula.plotting.axes import (
    GRAY,
    MAX_MARKERS,
    PLAIN_TEXT,
    check_label_count,
    configure_date_axis,
    create_panels,
    draw_points,
    draw_strip_plot,
    drop_nonfinite,
    ensure_axes,
    label_axes,
    label_points,
    truncate_label,
)
from olsformula.plotting.smoother import fit_lowess
from olsformula.reporting.summary import get_response_name
from olsformula.validation import make_argument_error

COOKS_CONTOUR_STYLES = {0.5: "--", 1.0: "-."}  # line style by distance
_RSTANDARD_LABEL = "Standardized residuals"
_COOKS_LABEL = "Cook's distance"
_DEFAULT_PANELS = ("residuals", "qq", "scale", "leverage")
_LEVERAGE_TOLERANCE = 1e-8  # relative
_QQ_TAIL_POINTS = 500  # points drawn in each tail of a large sample, and in its middle
_MAX_CONNECTED_POINTS = 1000  # longer series are unreadable as a line
_MAX_BUBBLE_AREA = 600  # square points
_MAX_BUBBLES = 500


def plot_diagnostics(fit: FitResult, which: Any, labels: int, ax: Axes | None) -> Figure | Axes:
    """Draw the panels `which`, labeling the `labels` most extreme rows in each."""
    is_list = which is None or isinstance(which, list | tuple | range | np.ndarray)
    requested = _DEFAULT_PANELS if which is None else which if is_list else [which]
    draw_functions = [_resolve_panel(panel) for panel in requested]
    if not draw_functions:
        advice = "Omit it for the four default panels."
        raise make_argument_error("which", "at least one panel", which, advice)
    if is_list and ax is not None:
        raise make_argument_error("which", "one panel when `ax` is set, as in which='qq'", which)
    panels = DiagnosticPanels(fit, labels, "plot()")
    if set(draw_functions) != {DiagnosticPanels.draw_residuals}:
        panels.warn_unit_leverage()
    if not is_list:
        ax = ensure_axes(ax)
        draw_functions[0](panels, ax)
        return ax
    column_count = 2 if len(draw_functions) == 4 else min(len(draw_functions), 3)
    figure, axes = create_panels(len(draw_functions), column_count, (4.5, 3.6))
    for draw, panel in zip(draw_functions, axes, strict=True):
        draw(panels, panel)
    figure.suptitle(truncate_label(fit.design.formula.text, 45 * column_count), **PLAIN_TEXT)
    return figure


class DiagnosticPanels:
    """The diagnostic panels of a fit. Each ``draw_`` method labels its most extreme rows."""

    def __init__(self, fit: FitResult, labels: int, caller: str) -> None:
        self.fit, self.frame = expand_frequency_weights(fit, caller)
        self.label_count, self.index = check_label_count(labels), self.frame.index
        if not fit.sigma > 0:
            raise OlsFormulaError("The fit is exact, so there are no residuals to plot.")

    @cached_property
    def influence(self) -> Influence:
        return Influence.from_fit(self.fit, self.frame)

    @cached_property
    def fitted_values(self) -> FloatArray:
        return self.fit.compute_fitted_values(self.frame)

    @property
    def residual_label(self) -> str:
        """The axis label of the residuals."""
        return "Residuals" if self.frame.weights is None else "Weighted residuals"

    def find_extremes(self, values: FloatArray) -> IntArray:
        """Return the indices of the ``label_count`` largest absolute `values`."""
        return find_top_indices(np.abs(values), self.label_count)

    def warn_unit_leverage(self) -> None:
        """Warn if any row has leverage 1, and so no standardized residual."""
        if (mask := self.influence.has_unit_leverage).any():
            emit_warning(
                f"Leverage is 1 in {describe_rows(self.index, mask)}. Such rows have no "
                "standardized residual, and appear in plots of the plain residuals only."
            )

    def draw_residuals(self, ax: Axes) -> None:
        """Draw the weighted residuals against the fitted values."""
        residuals = self.fit.compute_weighted_residuals(self.frame)
        draw_smoothed_scatter(
            ax, self.fitted_values, residuals, self.index, self.find_extremes(residuals)
        )
        draw_zero_line(ax)
        label_axes(ax, "Fitted values", self.residual_label, "Residuals vs fitted")

    def draw_qq(self, ax: Axes) -> None:
        """Draw the standardized residuals against normal quantiles."""
        values = self.influence.rstandard
        _draw_normal_quantiles(ax, values, self.index, self.find_extremes(values))
        label_axes(ax, "Normal quantiles", _RSTANDARD_LABEL, "Normal Q-Q")

    def draw_scale_location(self, ax: Axes) -> None:
        """Draw the root of the absolute standardized residuals against the fitted values."""
        sqrt_residuals = np.sqrt(np.abs(self.influence.rstandard))
        ax.update_datalim([(self.fitted_values[0], 0)])
        draw_smoothed_scatter(
            ax, self.fitted_values, sqrt_residuals, self.index, self.find_extremes(sqrt_residuals)
        )
        name = f"\N{SQUARE ROOT}|{_RSTANDARD_LABEL}|"
        label_axes(ax, "Fitted values", name, "Scale-location")

    def draw_cooks(self, ax: Axes) -> None:
        """Draw the largest Cook's distances against the row index."""
        distances = self.influence.cooks_d
        top_rows = find_top_indices(distances, MAX_MARKERS)  # any others would be hidden
        ax.vlines(top_rows, 0, distances[top_rows], color="C0", linewidth=1)
        labeled_rows = top_rows[: self.label_count]
        label_points(
            ax, labeled_rows.astype(float), distances[labeled_rows], self.index[labeled_rows]
        )
        label_axes(ax, "Position among the rows used", _COOKS_LABEL, _COOKS_LABEL)

    def draw_leverage(self, ax: Axes) -> None:
        """Draw the standardized residuals against leverage, or levels if it is constant."""
        hat, values = self.influence.hat, self.influence.rstandard
        labeled_rows, variables = self.find_extremes(self.influence.cooks_d), self.frame.variables
        pairs = zip(self.fit.design.formula.variables, variables, strict=True)
        factors = {node.label: v for node, v in pairs if isinstance(v, Factor)}
        if factors and np.ptp(hat) <= _LEVERAGE_TOLERANCE * hat.max():
            used_factors = [
                replace(v, codes=self.frame.take_used_rows(v.codes)) for v in factors.values()
            ]
            draw_strip_plot(ax, used_factors, values, self.index, labeled_rows)
            draw_zero_line(ax)
            name = truncate_label(", ".join(factors))
            label_axes(ax, name, _RSTANDARD_LABEL, "Residuals by level (equal leverage)")
            return
        ax.update_datalim([(0, 0)])
        draw_smoothed_scatter(ax, hat, values, self.index, labeled_rows)
        _draw_cooks_contours(ax, self.fit.parameter_count)
        label_axes(ax, "Leverage", _RSTANDARD_LABEL, "Residuals vs leverage")

    def draw_cooks_leverage(self, ax: Axes) -> None:
        """Draw Cook's distance against ``hat / (1 - hat)``."""
        distances, odds = self.influence.cooks_d, self.influence.hat / self.influence.hat_complement
        ax.update_datalim([(0, 0)])
        draw_smoothed_scatter(ax, odds, distances, self.index, self.find_extremes(distances))
        ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())
        rank = self.fit.parameter_count or 1
        for size, linestyle in enumerate([":", "--", "-."], start=1):
            style: dict[str, Any] = {"color": GRAY, "linestyle": linestyle, "linewidth": 1}
            ax.axline((0, 0), slope=size**2 / rank, label=str(size), **style)
        ax.legend(title="|Std. residual|", fontsize="x-small", title_fontsize="x-small")
        label_axes(ax, "Leverage / (1 - leverage)", _COOKS_LABEL, f"{_COOKS_LABEL} vs leverage")


_PANELS = {  # in the order of R's numbers
    "residuals": DiagnosticPanels.draw_residuals,
    "qq": DiagnosticPanels.draw_qq,
    "scale": DiagnosticPanels.draw_scale_location,
    "cooks": DiagnosticPanels.draw_cooks,
    "leverage": DiagnosticPanels.draw_leverage,
    "cooks-leverage": DiagnosticPanels.draw_cooks_leverage,
}


def _resolve_panel(panel: object) -> Callable[[DiagnosticPanels, Axes], None]:
    """Return the draw method for `panel`, given by name or by its number in R."""
    for number, (name, draw) in enumerate(_PANELS.items(), start=1):
        if isinstance(panel, str | Integral) and panel in (number, name):
            return draw
    constraint = f"one of {format_list(list(_PANELS))}, or its number in R, 1 to {len(_PANELS)}"
    raise make_argument_error("which", constraint, panel, suggest_name(str(panel), _PANELS))


def draw_zero_line(ax: Axes) -> None:
    """Draw a dotted horizontal line at zero."""
    ax.axhline(0, color=GRAY, linestyle=":", linewidth=1)


def draw_smoothed_scatter(
    ax: Axes, x: FloatArray, y: FloatArray, index: pd.Index, labeled_rows: IntArray
) -> None:
    """Draw the points and their lowess curve, and annotate `labeled_rows` from `index`."""
    draw_points(ax, x, y)
    ax.plot(*fit_lowess(*drop_nonfinite(x, y)), color="C3", linewidth=1.5, gid="smoother")
    label_points(ax, x[labeled_rows], y[labeled_rows], index[labeled_rows])


def _draw_normal_quantiles(
    ax: Axes, values: FloatArray, index: pd.Index, labeled_rows: IntArray
) -> None:
    """Draw a normal Q-Q plot of `values`, with a reference line through the quartiles."""
    sorted_values = np.sort(values[np.isfinite(values)])
    size = len(sorted_values)
    ranks = np.arange(size)
    if size > MAX_MARKERS:  # the points in between would be hidden under these
        scores = np.linspace(-1, 1, _QQ_TAIL_POINTS) * special.ndtri(_QQ_TAIL_POINTS / size)
        middle_ranks = special.ndtr(scores) * size
        ranks = np.unique(
            [*ranks[:_QQ_TAIL_POINTS], *middle_ranks.astype(int), *ranks[-_QQ_TAIL_POINTS:]]
        )
    draw_points(ax, _compute_normal_scores(ranks, size), sorted_values[ranks])
    low, high = np.quantile(sorted_values, [0.25, 0.75])
    slope = (high - low) / (2 * special.ndtri(0.75))
    ax.axline((0, (low + high) / 2), slope=slope, color=GRAY, linestyle=":", linewidth=1)
    scores = _compute_normal_scores(np.searchsorted(sorted_values, values[labeled_rows]), size)
    label_points(ax, scores, values[labeled_rows], index[labeled_rows])


def _compute_normal_scores(ranks: IntArray, size: int) -> FloatArray:
    """Return the normal quantiles of zero-based `ranks`, as R's ``ppoints`` places them."""
    offset = 3 / 8 if size <= 10 else 1 / 2
    scores: FloatArray = special.ndtri((ranks + 1 - offset) / (size + 1 - 2 * offset))
    return scores


def _draw_cooks_contours(ax: Axes, rank: int) -> None:
    """Draw contours of constant Cook's distance, without changing the axis limits."""
    (_, right), (bottom, top) = ax.set_xlim(ax.get_xlim()), ax.set_ylim(ax.get_ylim())
    ax.ticklabel_format(axis="x", scilimits=(-3, 3))
    if not rank:
        return
    hat = np.geomspace(1e-3, 1, 200) * min(right, 1.0)
    visible_lines = []
    for level, linestyle in COOKS_CONTOUR_STYLES.items():
        curve = np.sqrt(level * rank * (1 - hat) / hat)
        (line,) = ax.plot(
            [*hat, np.nan, *hat],
            [*curve, np.nan, *-curve],
            color=GRAY,
            linestyle=linestyle,
            linewidth=1,
            label=f"Cook's D = {level:g}",
        )
        if curve[-1] < max(top, -bottom):
            visible_lines.append(line)
    if visible_lines:
        ax.legend(handles=visible_lines, fontsize="x-small", framealpha=0.6)


def plot_residuals(fit: FitResult, against: Any, labels: int, ax: Axes | None) -> Axes:
    """Plot the residuals against `against`, by default the model's time or row order."""
    panels = DiagnosticPanels(fit, labels, "plot_residuals()")
    fit, frame = panels.fit, panels.frame
    column: Column
    if against is None and (time := fit.spec.options.time) is not None:
        name, column = describe_column(time), frame.get_column(time)
    elif against is None:
        name, column = "Position among the rows used", np.arange(frame.row_count)
    else:
        name = against if isinstance(against, str) else getattr(against, "name", None) or ""
        column = ModelFrame.get_column(
            *attach_option_column(fit, frame, against, "against", require_complete=False)
        )
    row_indices = np.flatnonzero(~get_missing_mask(column))
    if not len(row_indices):
        raise DataError(f"{name or 'against'!r} is missing in every row of the fit.")
    column, index = sort_levels(take_rows(column, row_indices)), panels.index[row_indices]
    residuals = fit.compute_weighted_residuals(frame)[row_indices]
    ax, labeled_rows = ensure_axes(ax), panels.find_extremes(residuals)
    if isinstance(column, Factor):
        draw_strip_plot(ax, [column], residuals, index, labeled_rows)
    else:
        x = to_numeric(column)
        if column.dtype.kind == "M":
            x = x + configure_date_axis(ax, pd.DatetimeIndex(to_pandas(column[:1])).tz)
        elif column.dtype.kind == "m":
            name = f"{name} (days)"
        draw_smoothed_scatter(ax, x, residuals, index, labeled_rows)
        is_time_series = against is None or column.dtype.kind in "mM"
        if is_time_series and len(x) <= _MAX_CONNECTED_POINTS and len(np.unique(x)) == len(x):
            order = np.argsort(x)
            ax.plot(x[order], residuals[order], color="C0", alpha=0.4, linewidth=0.8, zorder=0)
    draw_zero_line(ax)
    label_axes(ax, truncate_label(name), panels.residual_label)
    return ax


def plot_influence(fit: FitResult, labels: int, ax: Axes | None) -> Axes:
    """Plot studentized residuals against leverage, with Cook's distance as the area."""
    panels = DiagnosticPanels(fit, labels, "plot_influence()")
    panels.warn_unit_leverage()
    hat, rstudent, distances = (
        getattr(panels.influence, m) for m in ("hat", "rstudent", "cooks_d")
    )
    ax, is_finite = ensure_axes(ax), np.isfinite(rstudent)
    bubble_rows = find_top_indices(np.where(is_finite, distances, np.nan), _MAX_BUBBLES)
    point_rows = np.delete(np.arange(len(hat)), bubble_rows)
    max_distance = distances[bubble_rows].max(initial=0.0)
    areas = np.maximum(_MAX_BUBBLE_AREA * distances[bubble_rows] / (max_distance or 1.0), 4)
    ax.scatter(
        hat[bubble_rows], rstudent[bubble_rows], areas, color="C0", alpha=0.4, linewidths=0.8
    )
    draw_points(ax, hat[point_rows], rstudent[point_rows], GRAY, 0.3)
    guide_style: dict[str, Any] = {"color": GRAY, "linestyle": "--", "linewidth": 0.8}
    for multiple in (2, 3):
        if multiple * hat.mean() < hat.max():
            ax.axvline(multiple * hat.mean(), **guide_style)
    for threshold in (-2, 2):
        ax.axhline(threshold, **guide_style)
    draw_zero_line(ax)
    ax.margins(0.08)
    ax.ticklabel_format(axis="x", scilimits=(-3, 3))
    scores = (np.where(is_finite, score, np.nan) for score in (hat, rstudent, distances))
    labeled_rows = np.unique(np.concatenate([panels.find_extremes(score) for score in scores]))
    label_points(ax, hat[labeled_rows], rstudent[labeled_rows], panels.index[labeled_rows])
    title = f"Area shows Cook's distance, up to {max_distance:.2g}"
    label_axes(ax, "Leverage", "Studentized residuals", title)
    return ax


def plot_boxcox(fit: FitResult, powers: Any, alpha: float, ax: Axes | None) -> Axes:
    """Plot the profile likelihood over `powers`, with the ``1 - alpha`` interval."""
    result = estimate_boxcox(fit, powers, alpha)
    profile, ax = result.profile, ensure_axes(ax)
    ax.plot(profile.index, profile, color="C0")
    power_range = profile.index[0], profile.index[-1]
    limits = [
        endpoint if math.isnan(x) else x
        for x, endpoint in zip((result.lower, result.upper), power_range, strict=True)
    ]
    ax.axvspan(*limits, color="C0", alpha=0.15, linewidth=0)
    ax.axvline(result.lmbda, color="C3", linewidth=1)
    ax.axhline(result.llf - special.chdtri(1, alpha) / 2, color=GRAY, linestyle=":", linewidth=1)
    lower = f"below {power_range[0]:g}" if math.isnan(result.lower) else f"{result.lower:.2f}"
    upper = f"above {power_range[1]:g}" if math.isnan(result.upper) else f"{result.upper:.2f}"
    label_axes(
        ax,
        f"Power of {truncate_label(get_response_name(fit))} (0 is the logarithm)",
        "Log-likelihood",
        f"Best power {result.lmbda:.2f}; {100 * (1 - alpha):g}% interval from {lower} to {upper}",
    )
    return ax
