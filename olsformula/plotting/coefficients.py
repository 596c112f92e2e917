"""Plots of coefficients: confidence intervals and added-variable plots."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from olsformula.array_types import FloatArray, IntArray
from olsformula.design.design_info import DesignInfo
from olsformula.diagnostics.influence import find_top_indices
from olsformula.estimation.result import FitResult
from olsformula.estimation.update import expand_frequency_weights
from olsformula.exceptions import OlsFormulaError, format_list, suggest_name
from olsformula.plotting.axes import (
    GRAY,
    MAX_TICKS,
    add_legend,
    check_label_count,
    create_panels,
    describe_interval,
    draw_points,
    ensure_axes,
    label_axes,
    label_points,
    label_ticks,
    merge_interval_labels,
    truncate_label,
)
from olsformula.plotting.means import check_model_count, compute_dodge_offsets
from olsformula.reporting.comparison_rows import EstimateColumn, align_rows
from olsformula.reporting.summary import get_response_name

MAX_PANELS = 24
PANEL_SIZE = (3.6, 3.0)  # inches
_MODEL_DODGE_WIDTH = 0.7  # fraction of the row spacing, shared by all models


def plot_coefficients(
    fits: Mapping[str, FitResult], terms: str | Sequence[str] | None, alpha: float, ax: Axes | None
) -> Axes:
    """Plot the estimates of `terms` in `fits`, by label, with their ``1 - alpha`` intervals.

    The legend is left out if the only label is empty.
    """
    check_model_count(len(fits))
    selections = _resolve_term_columns(list(fits.values()), terms)
    columns = [
        EstimateColumn.from_fit(fit, indices, alpha)
        for fit, indices in zip(fits.values(), selections, strict=True)
    ]
    rows = align_rows(columns, {})
    row_by_key = {key: index for index, row in enumerate(rows) for key in row.keys}
    labels = [""] * len(rows)
    series = []
    for column in columns:
        row_indices = [row_by_key[coefficient.key] for coefficient in column.coefficients]
        for row, coefficient, (label, estimate) in zip(
            row_indices, column.coefficients, column.table["estimate"].items(), strict=True
        ):
            if np.isnan(estimate):
                labels[row] = labels[row] or f"{label} (aliased)"
            elif not labels[row] or label != coefficient.name:  # marked in any one model
                labels[row] = str(label)
            else:
                labels[row] = labels[row].removesuffix(" (aliased)")
        values = column.table[["estimate", "lower", "upper"]].to_numpy().T
        series.append((np.array(row_indices), *values))
    is_crowded = len(labels) > MAX_TICKS
    tick_count = MAX_TICKS // 2 if is_crowded else len(labels)
    ax = ensure_axes(ax, height=1.6 + 0.12 * (1 + len(fits)) * tick_count)
    ax.axvline(0, color=GRAY, linestyle=":", linewidth=1)
    offsets, handles = compute_dodge_offsets(len(fits), _MODEL_DODGE_WIDTH), []
    for k, (positions, estimate, lower, upper) in enumerate(series):
        y, color = positions + offsets[k], f"C{k}"
        ax.hlines(y, lower, upper, color=color, linewidth=0.4 if is_crowded else 1.8)
        handles += ax.plot(estimate, y, "o", color=color, markersize=1.5 if is_crowded else 5)
    label_ticks(ax.yaxis, labels, tick_count)
    ax.set_ylim(len(labels) - 0.4, -0.6)
    intervals = merge_interval_labels([describe_interval(fit, alpha) for fit in fits.values()])
    label_axes(ax, f"Estimate, with {intervals}", "")
    if any(fits):
        add_legend(ax, handles, list(fits), "")
    return ax


def plot_added_variable(
    fit: FitResult, terms: str | Sequence[str] | None, labels: int, ax: Axes | None
) -> Figure | Axes:
    """Draw one added-variable panel for each non-aliased column of `terms`."""
    fit, frame = expand_frequency_weights(fit, "plot_added_variable()")
    label_count = check_label_count(labels)
    (requested_columns,) = _resolve_term_columns([fit], terms)
    columns = [column for column in requested_columns if column not in fit.aliased]
    if not columns:
        aliased = format_list([fit.design.column_names[column] for column in requested_columns])
        raise OlsFormulaError(f"{aliased} is aliased, so it has no residual variation to plot.")
    if len(columns) > (max_panels := MAX_PANELS if ax is None else 1):
        raise OlsFormulaError(
            f"There are {len(columns):,} coefficients to plot, and the limit is {max_panels}. "
            "Select some with `terms`, as in "
            f"plot_added_variable({fit.design.column_names[columns[0]]!r})."
        )
    is_single = ax is not None or (isinstance(terms, str) and len(requested_columns) == 1)
    if is_single:
        panels = [ensure_axes(ax)]
    else:
        figure, panels = create_panels(len(columns), count_panel_columns(len(columns)), PANEL_SIZE)
    residuals, index = fit.compute_residuals(frame), frame.index
    outliers = find_top_indices(np.abs(residuals), label_count)
    response = truncate_label(get_response_name(fit) + " - offset" * (frame.offset is not None), 28)
    for panel, column in zip(panels, columns, strict=True):
        x, slope = fit.residualize_predictor(frame, column), fit.coefficients.values[column]
        extreme_rows = find_top_indices(np.abs(x), label_count)
        labeled_rows = np.union1d(outliers, extreme_rows).astype(np.intp)
        _draw_added_variable(panel, x, slope * x + residuals, slope, labeled_rows, index)
        name = truncate_label(fit.design.column_names[column], 56)
        name = name if len(name) <= 28 else name.replace(":", ":\n", 1)
        label_axes(panel, f"{name} | others", f"{response} | others")
    return panels[0] if is_single else figure


def count_panel_columns(panel_count: int) -> int:
    """Return the number of columns in a grid of `panel_count` panels."""
    return min(panel_count, 2 if panel_count == 4 else 3 if panel_count <= 9 else 4)


def _draw_added_variable(
    ax: Axes, x: FloatArray, y: FloatArray, slope: float, labeled_rows: IntArray, index: pd.Index
) -> None:
    """Draw the points, a line of ``slope`` through the origin, and the row labels."""
    draw_points(ax, x, y)
    x_range = np.array([x.min(), x.max()])
    ax.plot(x_range, slope * x_range, color="C3", linewidth=1.5)
    label_points(ax, x[labeled_rows], y[labeled_rows], index[labeled_rows])


def _resolve_term_columns(
    fits: Sequence[FitResult], terms: str | Sequence[str] | None
) -> list[list[int]]:
    """Return each fit's column indices of `terms` or coefficients; by default, no intercept."""
    lookups = [_map_names_to_columns(fit.design) for fit in fits]
    valid_names = {name: None for lookup in lookups for name in lookup}
    if terms is None:
        requests = [fit.design.formula.term_labels or fit.design.column_names for fit in fits]
    else:
        requests = [list(map(str, terms if pd.api.types.is_list_like(terms) else [terms]))]
        requests *= len(fits)
    for name in requests[0]:
        if name not in valid_names:
            raise OlsFormulaError(
                f"There is no term or coefficient {name!r}.{suggest_name(name, valid_names)}"
            )
    selections = [
        list(dict.fromkeys(column for name in names for column in lookup.get(name, ())))
        for names, lookup in zip(requests, lookups, strict=True)
    ]
    if not any(selections):
        raise OlsFormulaError("There are no coefficients to plot.")
    return selections


def _map_names_to_columns(design: DesignInfo) -> dict[str, Sequence[int]]:
    """Map each coefficient name and term label of `design` to its column indices."""
    columns: dict[str, Sequence[int]] = {name: [k] for k, name in enumerate(design.column_names)}
    columns.update(zip(design.formula.term_labels, design.term_columns, strict=True))
    return columns
