"""Plots of marginal means and their intervals, dodged by group at each level."""

from collections.abc import Sequence
from textwrap import TextWrapper
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.patheffects import withStroke

from olsformula.array_types import FloatArray
from olsformula.emmeans.letters import build_letters_table
from olsformula.emmeans.means import NO_ROBUST_SE_MESSAGE, GridMeans, describe_nonfocal_predictors
from olsformula.exceptions import OlsFormulaError
from olsformula.plotting.axes import (
    MAX_TICKS,
    PLAIN_TEXT,
    add_legend,
    describe_interval,
    ensure_axes,
    fit_y_limits,
    label_axes,
    label_ticks,
    truncate_label,
)
from olsformula.prediction.predictors import format_value, to_value_index
from olsformula.tables.formatting import escape_control_characters

MAX_GROUPS = 10  # the length of matplotlib's color cycle
_MAX_SLANTED_LEVELS = 20
_MIN_FONT_SIZE = 5  # in points
_NOTE_CHARACTER_WIDTH = 4.5  # in points, for the font size "small"
_MAX_NOTE_LINES = 6


def plot_means(means: GridMeans, with_letters: bool, ax: Axes | None) -> Axes:
    """Plot `means` along the first focal predictor, with one color per group."""
    if not means.grid.focal_names:
        raise OlsFormulaError(
            "A plot needs a predictor for its axis. Name one in `specs`, not '1'."
        )
    grid, (x, *group_names) = means.grid, means.grid.focal_names
    keys = grid.cells[group_names[::-1]].assign(constant=0).to_numpy()
    _, first_cells, groups = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    if len(first_cells) > MAX_GROUPS:
        raise OlsFormulaError(
            f"These means have {len(first_cells):,} groups, and the limit of a plot is "
            f"{MAX_GROUPS}. Choose some with at=."
        )
    table = build_letters_table(means, "tukey") if with_letters else means.to_frame()
    x_positions = (
        grid.cells[x].to_numpy() + compute_dodge_offsets(len(first_cells), 0.4)[groups.ravel()]
    )
    columns = np.array([x_positions, table["estimate"], table["lower"], table["upper"]])
    ax, handles = ensure_axes(ax), []
    if np.isinf(columns).any():  # an unbounded interval extends past the axis limits
        columns[1:] = columns[1:].clip(*fit_y_limits(ax, columns[1:]))
    connect_means = bool(group_names) and not any(nesting.inner == x for nesting in grid.nestings)
    for k in range(len(first_cells)):
        handles.append(draw_means(ax, columns[:, groups.ravel() == k], f"C{k}", connect_means))
    if group_names:
        labels = zip(
            *(values[first_cells] for values in grid.get_cell_labels(group_names)), strict=True
        )
        names = [", ".join(format_value(value, 6) for value in label) for label in labels]
        add_legend(ax, handles, names, ", ".join(group_names))
    if with_letters:
        above_style: dict[str, Any] = {
            "xytext": (0, 4),
            "textcoords": "offset points",
            "ha": "center",
        }
        beside_style = above_style | {"xytext": (6, 0), "ha": "left", "va": "center"}
        rows = zip(table["letters"], x_positions, table["estimate"], table["upper"], strict=True)
        for text, label_x, mean, upper in rows:
            label_y, style = (upper, above_style) if np.isfinite(upper) else (mean, beside_style)
            ax.annotate(text, (label_x, label_y), **style)
        ax.margins(y=0.1)
    label_levels(ax, [format_value(value, 6) for value in to_value_index(grid.values[x])])
    transform = means.back_transform
    y_label = transform.response_label if transform else means.quantity_label
    label_axes(ax, truncate_label(x), truncate_label(y_label))
    quantity = transform.mean_name if transform else "Mean" if means.trend is None else "Slope"
    description = f"{quantity}, with {describe_interval(means.fit, means.alpha)}."
    set_plot_notes(
        ax,
        f"{quantity}. {NO_ROBUST_SE_MESSAGE}" if means.lacks_standard_errors else description,
        describe_nonfocal_predictors(grid),
    )
    return ax


def check_model_count(model_count: int) -> None:
    """Raise if `model_count` models cannot each have their own color."""
    if model_count > MAX_GROUPS:
        raise OlsFormulaError(
            f"There are {model_count:,} models, and the limit of a plot is {MAX_GROUPS}. "
            "Pass fewer models."
        )


def compute_dodge_offsets(group_count: int, width: float) -> FloatArray:
    """Return the x offsets that center `group_count` groups within `width`."""
    return (np.arange(group_count) - (group_count - 1) / 2) * width / group_count


def draw_means(
    ax: Axes, columns: Sequence[FloatArray] | FloatArray, color: str, connect_means: bool
) -> Any:
    """Draw outlined markers and intervals from `columns`: x, mean, lower and upper."""
    x, mean, lower, upper = columns
    if len(x) > MAX_TICKS:
        ax.vlines(x, lower, upper, color=color, linewidth=0.5, zorder=3)
        style: dict[str, Any] = {"markersize": 2, "linewidth": 0.5}
    else:
        outline = [withStroke(linewidth=3.8, foreground="0.15")]
        ax.vlines(x, lower, upper, color=color, linewidth=2.2, zorder=3, path_effects=outline)
        # Wide caps keep an interval visible when it is shorter than the marker.
        ax.scatter([x, x], [lower, upper], 110, "0.15", marker="_", linewidths=1, zorder=3)
        style = {"markeredgecolor": "0.15", "markersize": 5}
    return ax.plot(x, mean, "o-" if connect_means else "o", color=color, zorder=4, **style)[0]


def label_levels(ax: Axes, levels: Sequence[str]) -> None:
    """Label up to `MAX_TICKS` of `levels`, rotated and reduced as needed to fit the x axis."""
    style: dict[str, Any] = {}
    if len(levels) > _MAX_SLANTED_LEVELS:
        spacing = _measure_width(ax, ax.get_legend()) / min(len(levels), MAX_TICKS)
        style = {"rotation": 90, "fontsize": min(max(0.85 * spacing, _MIN_FONT_SIZE), 9)}
    elif len(levels) * max(map(len, levels)) > 50:
        style = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    label_ticks(ax.xaxis, levels, MAX_TICKS, **style)
    ax.set_xlim(-0.6, len(levels) - 0.4)


def _measure_width(ax: Axes, legend: Any = None) -> float:
    """Return the width of `ax` in points, less that which the layout will give to `legend`."""
    pixels = ax.bbox.width - (0 if legend is None else legend.get_window_extent().width)
    return float(pixels * 72 / ax.figure.dpi)


def set_plot_notes(ax: Axes, description: str, notes: Sequence[str]) -> None:
    """Set the title of `ax` to `description`, then `notes`, wrapped between words to its width."""
    width = max(int(_measure_width(ax) / _NOTE_CHARACTER_WIDTH), 30)
    wrapper = TextWrapper(
        width,
        max_lines=_MAX_NOTE_LINES,
        placeholder=" \N{HORIZONTAL ELLIPSIS}",
        break_on_hyphens=False,
    )
    paragraphs = [*description.splitlines(), escape_control_characters(" ".join(notes))]
    lines = [line for paragraph in paragraphs for line in wrapper.wrap(paragraph)]
    ax.set_title("\n".join(lines), loc="left", fontsize="small", **PLAIN_TEXT)
