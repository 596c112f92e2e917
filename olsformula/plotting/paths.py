"""A panel for each coefficient of many models: paths over time, or intervals by group."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from olsformula.design.design_info import DesignInfo
from olsformula.exceptions import OlsFormulaError
from olsformula.plotting.axes import (
    GRAY,
    MAX_TICKS,
    PLAIN_TEXT,
    add_legend,
    configure_date_axis,
    create_panels,
    label_axes,
    label_ticks,
    truncate_label,
)
from olsformula.plotting.coefficients import MAX_PANELS
from olsformula.reporting.coefficient_labels import Names, check_name_choices, parse_names
from olsformula.reporting.comparison_rows import format_column_title

_MAX_COLORED_UNITS = 10  # more are drawn in one color, without bands
_MAX_UNITS = 1_000


def plot_coefficient_paths(
    table: pd.DataFrame,
    designs: Sequence[DesignInfo],
    terms: Names | None,
    alpha: float,
    window_labels: pd.DataFrame | None,
) -> Figure:
    """Plot the estimates of `terms` in `table`, which is indexed by model key and coefficient.

    `window_labels` has the unit columns and the time of each model, if they are rolling windows.
    """
    names = _select_coefficient_names(designs, terms)
    keys = table.droplevel(-1).index.unique()
    paths = [] if window_labels is None else _split_by_unit(window_labels)
    figure, panels = create_panels(len(names), 1 + (len(names) > 4), (7, 2.4))
    figure.suptitle(f"Estimates with {100 * (1 - alpha):g}% intervals", **PLAIN_TEXT)
    for name, ax in zip(names, panels, strict=True):
        estimates = pd.DataFrame(table).xs(name, level=-1).reindex(keys)
        values = estimates[["estimate", "lower", "upper"]].to_numpy().T
        ax.axhline(0, color=GRAY, linestyle=":", linewidth=1)
        if window_labels is None:
            ax.vlines(range(len(keys)), values[1], values[2])
            ax.plot(values[0], "o", markersize=4)
            label_ticks(ax.xaxis, list(map(format_column_title, keys)), MAX_TICKS // 2, rotation=90)
            x_label = ", ".join(map(str, keys.names))
        else:
            handles = _draw_paths(ax, window_labels.iloc[:, -1], values, paths)
            if 1 < len(paths) <= _MAX_COLORED_UNITS and ax is panels[0]:
                title = ", ".join(window_labels.columns[:-1])
                add_legend(ax, handles, [unit for unit, _ in paths], title)
            x_label = f"Last {window_labels.columns[-1]} of the window"
        label_axes(ax, truncate_label(x_label), "Estimate", truncate_label(name))
    return figure


def _select_coefficient_names(designs: Sequence[DesignInfo], terms: Names | None) -> list[str]:
    """Return the names of the coefficients of `designs` that `terms` selects."""
    choices = {name: [name] for design in designs for name in design.column_names}
    names = list(choices)
    if terms is not None:
        for design in designs:
            for term, columns in zip(design.formula.term_labels, design.term_columns, strict=True):
                choices.setdefault(term, []).extend(design.column_names[k] for k in columns)
        check_name_choices("terms", requested := parse_names(terms, "terms"), choices)
        names = list(dict.fromkeys(name for term in requested for name in choices[term]))
    if not 0 < len(names) <= MAX_PANELS:
        raise OlsFormulaError(
            f"This plot takes 1 to {MAX_PANELS} coefficients; got {len(names):,}. Pass `terms`."
        )
    return names


def _split_by_unit(window_labels: pd.DataFrame) -> list[tuple[str, Any]]:
    """Return the label and the window indices of each unit."""
    if not (unit_names := list(window_labels.columns[:-1])):
        return [("", slice(None))]
    groups = window_labels.groupby(unit_names, sort=False).indices
    if len(groups) > _MAX_UNITS:
        raise OlsFormulaError(
            f"This plot takes up to {_MAX_UNITS:,} units; got {len(groups):,}. Fit fewer of them."
        )
    return [(format_column_title(unit), indices) for unit, indices in groups.items()]


def _draw_paths(ax: Axes, times: pd.Series, values: Any, paths: list[tuple[str, Any]]) -> list[Any]:
    """Draw the estimate, lower and upper bound in `values` along `times`, and return the lines."""
    x: Any = times
    if times.dtype.kind == "M":
        epoch = configure_date_axis(ax, times.dt.tz)
        x = epoch + (times - pd.Timestamp(0, tz=times.dt.tz)) / pd.Timedelta(days=1)
    elif times.dtype.kind not in "iuf":
        x, labels = pd.factorize(times, sort=len(paths) > 1)
        label_ticks(ax.xaxis, list(labels), MAX_TICKS // 5, rotation=45)
    else:
        ax.locator_params("x", integer=times.dtype.kind != "f")
    x, lines = np.asarray(x, dtype=float), []
    for k, (_, indices) in enumerate(paths):
        estimate, lower, upper = values[:, indices]
        if len(paths) > _MAX_COLORED_UNITS:
            ax.plot(x[indices], estimate, color="C0", alpha=0.3, linewidth=0.8)
            continue
        lines += ax.plot(x[indices], estimate, color=f"C{k}")
        ax.fill_between(x[indices], lower, upper, color=f"C{k}", alpha=0.2, linewidth=0)
    return lines
