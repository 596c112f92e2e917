"""Component-plus-residual plots: the partial residuals of each term, with its fitted component."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from olsformula.array_types import FloatArray
from olsformula.data.columns import Factor, to_numeric
from olsformula.data.readers import to_pandas
from olsformula.design.model_frame import ModelFrame
from olsformula.estimation.result import FitResult
from olsformula.exceptions import OlsFormulaError
from olsformula.formula.syntax import Name
from olsformula.plotting.axes import (
    PLAIN_TEXT,
    configure_date_axis,
    create_panels,
    draw_strip_plot,
    ensure_axes,
    label_axes,
    truncate_label,
)
from olsformula.plotting.coefficients import MAX_PANELS, PANEL_SIZE, count_panel_columns
from olsformula.plotting.diagnostics import DiagnosticPanels, draw_smoothed_scatter
from olsformula.reporting.coefficient_labels import check_name_choices, parse_names
from olsformula.reporting.summary import get_response_name
from olsformula.transforms.interpreter import find_names
from olsformula.transforms.lags import may_read_other_rows

_MAX_LINE_POINTS = 2_000
_MAX_AXIS_LABEL_LENGTH = 36


def plot_terms(
    fit: FitResult, terms: str | Sequence[str] | None, labels: int, ax: Axes | None
) -> Figure | Axes:
    """Draw one panel of partial residuals for each of `terms`, by default all of the model's."""
    panels = DiagnosticPanels(fit, labels, "plot_terms()")
    term_labels = fit.design.formula.term_labels
    names = list(term_labels) if terms is None else parse_names(terms, "terms")
    check_name_choices("terms", names, term_labels)
    if not names:
        raise OlsFormulaError("There are no terms to plot. For the residuals alone, use plot().")
    if len(names) > (max_panels := MAX_PANELS if ax is None else 1):
        raise OlsFormulaError(
            f"There are {len(names):,} terms to plot, and the limit is {max_panels}. "
            f"Select some with `terms`, as in plot_terms({names[0]!r})."
        )
    if is_single := ax is not None or isinstance(terms, str):
        axes = [ensure_axes(ax)]
    else:
        column_count = count_panel_columns(len(names))
        figure, axes = create_panels(len(names), column_count, PANEL_SIZE)
        title = f"Partial residuals of {get_response_name(fit)}"
        figure.suptitle(truncate_label(title, _MAX_AXIS_LABEL_LENGTH * column_count), **PLAIN_TEXT)
    residuals = panels.fit.compute_residuals(panels.frame)
    for panel, name in zip(axes, names, strict=True):
        _draw_term(panel, panels, term_labels.index(name), residuals)
    return axes[0] if is_single else figure


def _draw_term(ax: Axes, panels: DiagnosticPanels, term_index: int, residuals: FloatArray) -> None:
    """Draw the component plus `residuals` of the term at `term_index`."""
    fit, frame, design = panels.fit, panels.frame, panels.fit.design
    name, columns = design.formula.term_labels[term_index], design.term_columns[term_index]
    component = _compute_component(fit, frame, columns)
    y, labeled_rows = component + residuals, panels.find_extremes(residuals)
    variables = [frame.variables[index] for index in design.formula.terms[term_index]]
    factors = [
        replace(v, codes=frame.take_used_rows(v.codes)) for v in variables if isinstance(v, Factor)
    ]
    if len(factors) == len(variables):
        draw_strip_plot(ax, factors, y, panels.index, labeled_rows)
    else:
        name, values = _find_predictor(fit, frame, term_index) or (f"{name} (component)", component)
        x = to_numeric(values)
        if values.dtype.kind == "M":
            x = x + configure_date_axis(ax, pd.DatetimeIndex(to_pandas(values[:1])).tz)
        draw_smoothed_scatter(ax, x, y, panels.index, labeled_rows)
        ranks = np.linspace(0, len(x) - 1, min(len(x), _MAX_LINE_POINTS)).round().astype(np.intp)
        rows = np.argsort(x)[ranks]
        ax.plot(
            x[rows],
            component[rows],
            color=ax.xaxis.label.get_color(),
            linestyle="--",
            gid="component",
        )
    name += " (aliased)" * set(columns).issubset(fit.aliased)
    label_axes(ax, truncate_label(name, _MAX_AXIS_LABEL_LENGTH), "Component + residual")


def _compute_component(fit: FitResult, frame: ModelFrame, columns: range) -> FloatArray:
    """Multiply `columns` by their coefficients, and center them if the model has a constant."""
    matrix = fit.design.build_columns(frame.to_predictor_frame(), None)
    order, submatrix = matrix.select_columns(columns)
    component: FloatArray = submatrix.matvec(fit.coefficients.values[order])
    return component - component.mean() if fit.design.formula.has_constant else component


def _find_predictor(fit: FitResult, frame: ModelFrame, term_index: int) -> tuple[str, Any] | None:
    """Return the name and values of the one numeric variable that determines a term, if any.

    For a basis such as ``ns(x, 3)``, that is the column ``x``.
    """
    index, *others = fit.design.formula.terms[term_index]
    node, variable = fit.design.formula.variables[index], frame.variables[index]
    if others:
        return None
    if isinstance(variable, np.ndarray) and not isinstance(node, Name):
        return node.label, frame.take_used_rows(variable)
    names = {name.name for name in find_names(node)} & frame.data.columns.keys()
    if len(names) != 1 or may_read_other_rows([node], fit.spec.env):
        return None
    column = frame.get_column(name := names.pop())
    return None if isinstance(column, Factor) else (name, column)
