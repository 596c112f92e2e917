"""The effect plot: the marginal mean against one predictor, drawn over the data."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.colors import to_rgba

from olsformula.array_types import Array, FloatArray, IntArray
from olsformula.data.columns import Column, Factor, to_numeric
from olsformula.design.model_frame import ModelFrame
from olsformula.emmeans.means import LinearFunctions, describe_nonfocal_predictors
from olsformula.emmeans.reference_grid import (
    ReferenceGrid,
    ReferenceValues,
    get_absorbed_columns,
    strip_absorbed_inputs,
)
from olsformula.estimation.result import FitResult
from olsformula.estimation.update import expand_frequency_weights
from olsformula.exceptions import OlsFormulaError, emit_warning
from olsformula.plotting.axes import (
    MAX_MARKERS,
    add_legend,
    configure_date_axis,
    describe_interval,
    draw_points,
    drop_nonfinite,
    ensure_axes,
    fit_y_limits,
    label_axes,
    truncate_label,
)
from olsformula.plotting.means import (
    MAX_GROUPS,
    compute_dodge_offsets,
    draw_means,
    label_levels,
    set_plot_notes,
)
from olsformula.plotting.smoother import fit_lowess
from olsformula.prediction.back_transform import BackTransform, build_back_transform
from olsformula.prediction.predictors import (
    cast_like,
    check_at,
    check_predictor,
    count_factor_levels,
    format_value,
    parse_at_values,
    to_value_index,
)
from olsformula.reporting.summary import get_response_name
from olsformula.transforms.state import WeightedSample
from olsformula.validation import check_choice

_CURVE_POINT_COUNT = 200
_MAX_EXACT_POINTS = 1_000  # with more unique values, the curve is interpolated
_GROUP_DODGE_WIDTH = 0.7  # shared by all groups at one level


class GroupCurve(NamedTuple):
    """One group's means and intervals along the x axis, and its data points."""

    x: FloatArray
    mean: FloatArray
    confidence_bounds: FloatArray  # shape (2, n): lower and upper
    prediction_bounds: FloatArray
    point_x: FloatArray
    point_y: FloatArray
    lowess_curve: FloatArray  # shape (2, m): x and y

    def shift_x(self, offset: float) -> GroupCurve:
        """Return the curve and its points shifted horizontally by ``offset``."""
        lowess_curve = self.lowess_curve + np.array([[offset], [0.0]])
        return self._replace(
            x=self.x + offset, point_x=self.point_x + offset, lowess_curve=lowess_curve
        )

    def clip_bounds(self, low: float, high: float) -> GroupCurve:
        """Clip the confidence and prediction bounds to the range from ``low`` to ``high``."""
        return self._replace(
            confidence_bounds=self.confidence_bounds.clip(low, high),
            prediction_bounds=self.prediction_bounds.clip(low, high),
        )

    def to_response_scale(self, transform: BackTransform) -> GroupCurve:
        """Apply the back-transformation ``transform`` to all y values."""
        return self._replace(
            mean=transform.transform_values(self.mean)[0],
            confidence_bounds=np.array(
                transform.transform_interval(self.mean, *self.confidence_bounds)
            ),
            prediction_bounds=np.array(
                transform.transform_interval(self.mean, *self.prediction_bounds)
            ),
            point_y=transform.transform_values(self.point_y)[0],
            lowess_curve=np.array(
                [self.lowess_curve[0], transform.transform_values(self.lowess_curve[1])[0]]
            ),
        )


class EffectPlotData:
    """The reference grid and partial residuals of an effect plot.

    A row's partial residual is its group's mean at its x, plus its residual.
    """

    def __init__(
        self, fit: FitResult, x: str, by: str | None, at: Mapping[str, Any] | None
    ) -> None:
        self.fit, self.frame = fit, fit.require_frame()
        fit = strip_absorbed_inputs(fit)
        self.x, self.by = check_predictor(fit, x), None if by is None else check_predictor(fit, by)
        self.is_discrete = _is_discrete_predictor(fit, self.frame, self.x)
        self.is_by_factor = self.by is not None and _is_discrete_predictor(fit, self.frame, self.by)
        self.at_values = check_at(fit, at)
        self.grid = self._build_grid()
        # With nothing to adjust for, the points are the data themselves.
        self.is_adjusted = len(self.grid.values) > 1 + self.is_by_factor or bool(
            fit.design.absorption
        )

    def _build_grid(self) -> ReferenceGrid:
        """Build the reference grid over the plotted values of ``x`` and ``by``."""
        x, by, at = self.x, self.by, dict(self.at_values)
        if not self.is_discrete:
            column = self.frame.get_column(x)
            at[x] = _select_curve_values(
                column, parse_at_values(x, column, at[x]) if x in at else column
            )
        if by is not None and by not in at and not self.is_by_factor:
            at[by] = _select_group_values(self.frame.get_column(by), self.frame.frequencies)
        reference = ReferenceValues(self.fit, at)
        is_proportional = bool(get_absorbed_columns(reference.fit))
        grid = ReferenceGrid(reference, [x] if by is None else [x, by], is_proportional)
        if by is not None and grid.sizes[by] > MAX_GROUPS:
            raise OlsFormulaError(
                f"`by` column {by!r} has {grid.sizes[by]:,} values, and the limit of a plot is "
                f"{MAX_GROUPS}. Choose some with at={{{by!r}: [...]}}."
            )
        return grid

    def compute_curves(self, alpha: float, smooth: bool) -> list[GroupCurve]:
        """Return one curve per value of ``by``, with ``1 - alpha`` intervals."""
        functions = LinearFunctions.from_grid(self.grid)
        functions = functions._replace(grand_mean_se=np.nan_to_num(functions.grand_mean_se))
        means = functions.compute_estimates(self.fit)
        _check_effect_estimable(means.estimate, self.x)
        cell_x, row_x = self._compute_x_coordinates()
        cell_groups, row_groups = self._assign_groups()
        mean_weight = (
            1.0 if self.frame.weights is None else self.frame.weights.sum() / self.frame.nobs
        )
        predictions = means._replace(se=np.hypot(means.se, self.fit.sigma / np.sqrt(mean_weight)))
        bounds = *means.compute_interval(alpha), *predictions.compute_interval(alpha)
        curves = np.array([cell_x, means.estimate, *bounds])
        residuals, result = self.fit.compute_residuals(self.frame), []
        responses = None if self.is_adjusted else self.compute_responses()
        for group in range(1 if self.by is None else self.grid.sizes[self.by]):
            curve, rows = curves[:, cell_groups == group], np.flatnonzero(row_groups == group)
            y_values = _interpolate_curve(row_x[rows], curve) + residuals[rows]
            if responses is not None:
                y_values = np.where(np.isnan(y_values), np.nan, responses[rows])
            if self.is_by_factor and not self.is_discrete and self.x not in self.at_values:
                curve = _trim_curve(curve, row_x[rows])
            points = row_x[rows], y_values
            lowess_curve = (
                np.array(fit_lowess(*drop_nonfinite(*points))) if smooth else np.empty((2, 0))
            )
            result.append(
                GroupCurve(curve[0], curve[1], curve[2:4], curve[4:], *points, lowess_curve)
            )
        return result

    def compute_responses(self) -> FloatArray:
        """Reconstruct the response as the fitted values plus the residuals."""
        return self.fit.compute_fitted_values(self.frame) + self.fit.compute_residuals(self.frame)

    def _compute_x_coordinates(self) -> tuple[Array, Array]:
        """Return the x coordinates of the grid cells and of the data rows."""
        column, values = self.frame.get_column(self.x), self.grid.values[self.x]
        cells = self.grid.cells[self.x].to_numpy()
        if self.is_discrete:
            return cells, _find_value_indices(column, values)
        assert not isinstance(column, Factor)
        return to_numeric(values)[cells], to_numeric(cast_like(column, to_numeric(column)))

    def _assign_groups(self) -> tuple[IntArray, IntArray]:
        """Return the group of each cell and each row; the nearest for a numeric ``by``."""
        if self.by is None:
            return np.zeros(len(self.grid.cells), int), np.zeros(self.frame.row_count, int)
        column, values = self.frame.get_column(self.by), self.grid.values[self.by]
        find_indices = _find_value_indices if self.is_by_factor else _find_nearest_indices
        return self.grid.cells[self.by].to_numpy(), find_indices(column, values)


def _is_discrete_predictor(fit: FitResult, frame: ModelFrame, name: str) -> bool:
    """Return True for ``factor(dose)``, and False for the step function ``cut(age, 3)``."""
    column, levels = frame.get_column(name), count_factor_levels(fit).get(name)
    return isinstance(column, Factor) or (levels is not None and len(pd.unique(column)) <= levels)


def _sort_finite_values(column: Column) -> FloatArray:
    """Return the finite values of ``column`` as sorted floats."""
    numeric_values: FloatArray = to_numeric(column)
    return np.sort(numeric_values[np.isfinite(numeric_values)])


def _select_curve_values(column: Any, span: Column) -> Array:
    """Return evenly spaced points and data values or quantiles, over the range of `span`."""
    numeric_values, span_values = _sort_finite_values(column), to_numeric(span)
    unique_values = numeric_values[np.append(True, numeric_values[1:] != numeric_values[:-1])]
    low, high = np.nanmin(span_values), np.nanmax(span_values)
    even_points = np.linspace(low, high, _CURVE_POINT_COUNT if len(unique_values) > 2 else 2)
    data_points = unique_values[(low <= unique_values) & (unique_values <= high)]
    if len(data_points) > _MAX_EXACT_POINTS:
        data_points = data_points[
            np.linspace(0, len(data_points) - 1, _MAX_EXACT_POINTS).astype(int)
        ]
    values: Array = cast_like(column, np.union1d(data_points, even_points))
    return values


def _select_group_values(column: Any, counts: FloatArray | None) -> Any:
    """Return up to four unique values of `column`, or else those nearest its quartiles."""
    numeric_values = to_numeric(column)
    is_finite = np.isfinite(numeric_values)
    unique_values = np.unique(numeric_values[is_finite])
    if len(unique_values) > 4:
        sample = WeightedSample(
            numeric_values[is_finite], None if counts is None else counts[is_finite]
        )
        quartiles = np.array([0.25, 0.5, 0.75])
        ranks = quartiles * (sample.total_count - 1)
        low, high, _ = sample.bracket_quantiles(quartiles)
        unique_values = np.unique(np.where(ranks.round() > ranks, high, low))
    return cast_like(column, unique_values)


def _interpolate_curve(x: Array, curve: FloatArray) -> FloatArray:
    """Interpolate the mean of `curve` at `x`, with NaN outside its range."""
    if not curve.size:
        return np.full(len(x), np.nan)
    y_values: FloatArray = np.interp(x, curve[0], curve[1], left=np.nan, right=np.nan)
    return y_values


def _trim_curve(curve: FloatArray, x: Array) -> FloatArray:
    """Trim `curve` to the range of `x`, unless fewer than two points would remain."""
    is_inside = (curve[0] >= x.min(initial=np.inf)) & (curve[0] <= x.max(initial=-np.inf))
    return curve[:, is_inside] if is_inside.sum() > 1 else curve


def _check_effect_estimable(means: FloatArray, x: str) -> None:
    """Raise if all ``means`` of the predictor ``x`` are NaN, and warn if some are."""
    reason = "it depends on an empty cell or an aliased column. Simplify the model, or use at=."
    if np.isnan(means).all():
        raise OlsFormulaError(f"The effect of {x!r} is not estimable: {reason}")
    if np.isnan(means).any():
        emit_warning(f"Part of the effect of {x!r} is not estimable, and is left out: {reason}")


def _find_value_indices(column: Column, values: Column) -> IntArray:
    """Return the index in `values` of each row of `column`, or -1."""
    if isinstance(column, Factor):
        return to_value_index(values).get_indexer(pd.Index(column.levels))[column.codes]
    return to_value_index(values).get_indexer(pd.Index(column))


def _find_nearest_indices(column: Column, values: Column) -> IntArray:
    """Return the index of the nearest of `values` for each row of `column`."""
    order = np.argsort(to_numeric(values))
    sorted_values = to_numeric(values)[order]
    indices: IntArray = order[
        np.searchsorted((sorted_values[1:] + sorted_values[:-1]) / 2, to_numeric(column))
    ]
    return indices


def plot_effect(
    fit: FitResult,
    x: str,
    by: str | None,
    at: Mapping[str, Any] | None,
    *,
    alpha: float,
    points: bool,
    interval: str,
    smooth: bool,
    type: str,
    ax: Axes | None,
) -> Axes:
    """Implement `LinearModel.plot_effect` for the predictor `x`, grouped by `by`."""
    check_choice("interval", interval, ("confidence", "prediction"))
    if smooth:
        fit, _ = expand_frequency_weights(fit, "plot_effect(smooth=True)")
    transform, plot_data = build_back_transform(fit, type), EffectPlotData(fit, x, by, at)
    if smooth and plot_data.is_discrete:
        raise OlsFormulaError(f"smooth=True requires a numeric `x`, and {x!r} is a factor.")
    curves = plot_data.compute_curves(alpha, smooth)
    curves = [curve.to_response_scale(transform) for curve in curves] if transform else curves
    ax, values = ensure_axes(ax), to_value_index(plot_data.grid.values[plot_data.x])
    if plot_data.is_discrete:
        curves = _dodge_curves(curves)
    elif isinstance(values, pd.DatetimeIndex):
        epoch_x = configure_date_axis(ax, values.tz)
        curves = [curve.shift_x(epoch_x) for curve in curves]
    show_prediction = interval == "prediction"
    if transform and any(
        np.isinf(curve.prediction_bounds if show_prediction else curve.confidence_bounds).any()
        for curve in curves
    ):
        # Near a pole, such as that of 1 / y, the bounds diverge and would compress the y axis.
        clip_limits = fit_y_limits(ax, transform.transform_values(plot_data.compute_responses())[0])
        curves = [curve.clip_bounds(*clip_limits) for curve in curves]
    if points:
        _draw_observations(ax, curves, is_faint=plot_data.is_discrete)
    _draw_fit(ax, plot_data, curves, show_prediction)

    unit_suffix = " (days)" * (isinstance(values, pd.TimedeltaIndex) and not plot_data.is_discrete)
    response = transform.response_label if transform else get_response_name(fit)
    label_axes(ax, truncate_label(plot_data.x) + unit_suffix, truncate_label(response))
    description = (
        f"{transform.mean_name if transform else 'Mean'}, with {describe_interval(fit, alpha)}."
    )
    description += " Points are partial residuals." * (points and plot_data.is_adjusted)
    extra_notes = [_describe_prediction_band(fit)] * show_prediction + ["Dashed: lowess."] * smooth
    if fit.design.absorption and fit.covariance.is_robust:
        extra_notes.append("The interval takes the overall mean as fixed.")
    set_plot_notes(
        ax,
        description + f"\n{' '.join(extra_notes)}" * bool(extra_notes),
        describe_nonfocal_predictors(plot_data.grid),
    )
    return ax


def _describe_prediction_band(fit: FitResult) -> str:
    """Return the caption that explains the prediction band."""
    weight = " of average weight" * (fit.spec.options.weights is not None)
    return f"Faint: prediction interval for a new row{weight}."


def _dodge_curves(curves: list[GroupCurve]) -> list[GroupCurve]:
    """Offset the `curves` horizontally within each level, and jitter their points."""
    jitter, rng = 0.3 * _GROUP_DODGE_WIDTH / len(curves), np.random.default_rng(0)
    offsets = compute_dodge_offsets(len(curves), _GROUP_DODGE_WIDTH)
    shifted_curves = map(GroupCurve.shift_x, curves, offsets, strict=True)
    return [
        curve._replace(point_x=curve.point_x + rng.uniform(-jitter, jitter, len(curve.point_x)))
        for curve in shifted_curves
    ]


def _draw_observations(ax: Axes, curves: list[GroupCurve], is_faint: bool) -> None:
    """Draw the data points of `curves`, more transparent as their number grows."""
    if sum(len(curve.point_x) for curve in curves) > MAX_MARKERS:
        # Use one gray layer, since colored densities would hide each other and the intervals.
        x, y = np.hstack([(curve.point_x, curve.point_y) for curve in curves])
        draw_points(ax, x, y, "0.7")
        return
    for k, curve in enumerate(curves):
        alpha_scale = min(1.0, (300 / max(len(curve.point_x), 1)) ** 0.3)
        draw_points(
            ax, curve.point_x, curve.point_y, f"C{k}", (0.3 if is_faint else 0.5) * alpha_scale
        )


def _draw_fit(
    ax: Axes, plot_data: EffectPlotData, curves: list[GroupCurve], show_prediction: bool
) -> None:
    """Draw the means, intervals, lowess curves and legend."""
    is_grouped = plot_data.by is not None
    colors = [f"C{k}" for k in range(len(curves))] if is_grouped else ["C3"]
    connect_means = is_grouped and not any(
        nesting.inner == plot_data.x for nesting in plot_data.grid.nestings
    )
    handles = [
        draw_means(ax, [curve.x, curve.mean, *curve.confidence_bounds], color, connect_means)
        if plot_data.is_discrete
        else _draw_curve(ax, curve, color)
        for curve, color in zip(curves, colors, strict=True)
    ]
    for curve, color in zip(curves, colors, strict=True):
        if show_prediction and plot_data.is_discrete:
            ax.vlines(curve.x, *curve.prediction_bounds, color=color, linewidth=7, alpha=0.3)
        elif show_prediction:
            _draw_band(ax, curve.x, curve.prediction_bounds, color, 0.08)
        if curve.lowess_curve.size:
            ax.plot(
                *curve.lowess_curve, color=color if is_grouped else "0.15", linestyle="--", zorder=4
            )
    if plot_data.by is not None:
        add_legend(ax, handles, _format_grid_values(plot_data, plot_data.by), plot_data.by)
    if plot_data.is_discrete:
        label_levels(ax, _format_grid_values(plot_data, plot_data.x))


def _draw_curve(ax: Axes, curve: GroupCurve, color: str) -> Any:
    """Draw the mean and confidence band of ``curve``, and return the line."""
    _draw_band(ax, curve.x, curve.confidence_bounds, color, 0.22)
    return ax.plot(curve.x, curve.mean, color=color, linewidth=1.8, zorder=3)[0]


def _draw_band(ax: Axes, x: Any, bounds: Any, color: str, opacity: float) -> None:
    """Fill between `bounds` above the points, with an outline visible over dense data."""
    face, edge = to_rgba(color, opacity), to_rgba(color, 0.3 + 2 * opacity)
    ax.fill_between(x, *bounds, facecolor=face, edgecolor=edge, linewidth=0.6, zorder=2)


def _format_grid_values(plot_data: EffectPlotData, name: str) -> list[str]:
    """Format the grid values of the predictor ``name`` as labels."""
    return [format_value(value, 6) for value in to_value_index(plot_data.grid.values[name])]
