"""Calibration: inverse prediction of the single predictor from a new response reading.

The interval contains the values whose prediction interval covers the reading (Fieller 1954).
"""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from olsformula.array_types import BoolArray, FloatArray
from olsformula.data.columns import to_numeric
from olsformula.data.dataset import Dataset
from olsformula.design.model_frame import ModelFrame
from olsformula.estimation.estimates import check_alpha, compute_critical_t
from olsformula.estimation.result import FitResult
from olsformula.exceptions import DataError, OlsFormulaError, emit_warning, format_list
from olsformula.inference.hypotheses import build_estimates_table
from olsformula.prediction.counterfactual import (
    build_interpreter,
    differentiate_model,
    find_undefined_rows,
)
from olsformula.tables.results import ResultTable
from olsformula.validation import make_argument_error

_INTERIOR_NODE_COUNT = 512
_EXTERIOR_NODE_OFFSETS = 2.0 ** np.arange(-8, 30, 0.125)  # in multiples of the data range
_BISECTION_ITERATIONS = 64
_READING_BATCH_SIZE = 1024


class _PredictionBand(NamedTuple):
    """The fitted mean and its uncertainty at some predictor values, NaN where undefined."""

    mean: FloatArray
    se: FloatArray
    critical_value: FloatArray

    def measure_distance(self, y: FloatArray, reading_sd: FloatArray) -> FloatArray:
        """Return the distance of `y` outside the prediction interval, negative if inside."""
        half_width = self.critical_value * np.hypot(self.se, reading_sd)
        distance: FloatArray = np.abs(self.mean - y) - half_width
        return distance


class _CalibrationCurve:
    """The fitted mean as a function of its predictor, on the range where it is monotone."""

    def __init__(self, fit: FitResult, alpha: float) -> None:
        self.fit, self.alpha, self.predictor = fit, alpha, _get_single_predictor(fit)
        self.x_min, self.x_max = fit.require_rows().reduce(
            partial(_compute_column_range, self.predictor),
            lambda a, b: (min(a[0], b[0]), max(a[1], b[1])),
        )
        nodes = self._build_nodes()
        means = self.predict_band(nodes).mean
        first, last = np.searchsorted(nodes, [self.x_min, self.x_max])
        self.direction = np.sign(means[first + 1] - means[first])
        turns = np.flatnonzero(~(self.direction * np.diff(means) > 0))
        if len(interior_turns := turns[(first <= turns) & (turns < last)]):
            raise DataError(
                f"The fitted curve is level or turns near {self.predictor} = "
                f"{nodes[interior_turns[0]]:.4g}, so a reading has no unique inverse. "
                "Fit to the rows on one side of that value with subset=."
            )
        start = turns[turns < first].max(initial=-1)
        stop = turns[turns >= last].min(initial=10**9)
        self.nodes = nodes[start + 1 : stop + 1]
        self.node_band = self.predict_band(self.nodes)

    def _build_nodes(self) -> FloatArray:
        """Return nodes across the data, geometrically beyond it, and approaching zero.

        Zero is the domain boundary of many curves.
        """
        low, high = self.x_min, self.x_max
        offsets = (high - low) * _EXTERIOR_NODE_OFFSETS
        near_zero_nodes = np.clip(0.0, low, high) / (1 + _EXTERIOR_NODE_OFFSETS)
        interior_nodes = np.linspace(low, high, _INTERIOR_NODE_COUNT)
        nodes = [low - offsets, interior_nodes, high + offsets, near_zero_nodes]
        return np.unique(np.concatenate(nodes))

    def _build_frame(self, x: FloatArray) -> ModelFrame:
        """Evaluate the model variables at `x`, excluding rows where any is undefined."""
        formula = self.fit.design.formula
        frame = ModelFrame(Dataset(pd.RangeIndex(len(x)), {self.predictor: x}), [], None, None)
        evaluate = build_interpreter(self.fit, frame, whole_table=False).evaluate_variable
        frame.variables = list(map(evaluate, formula.variables))
        frame.offset = sum((to_numeric(evaluate(node)) for node in formula.offsets), 0.0 * x)
        is_undefined = np.any(
            list(map(find_undefined_rows, [*frame.variables, frame.offset])), axis=0
        )
        frame.row_indices = np.flatnonzero(~is_undefined)
        return frame

    def predict_mean(self, x: FloatArray) -> FloatArray:
        """Predict the mean response at the predictor values ``x``."""
        frame = self._build_frame(x)
        return frame.scatter_to_input_rows(self.fit.compute_fitted_values(frame))

    def predict_band(self, x: FloatArray) -> _PredictionBand:
        """Predict the mean, its standard error and the critical t value at ``x``."""
        frame = self._build_frame(x)
        with np.errstate(over="ignore", invalid="ignore"):  # distant nodes may overflow
            mean = self.fit.compute_fitted_values(frame)
            se, df = self.fit.compute_mean_errors(frame)
        critical_value = np.broadcast_to(compute_critical_t(df, self.alpha), len(se))
        mean = np.where(np.isfinite(mean), mean, np.nan)
        return _PredictionBand(*map(frame.scatter_to_input_rows, (mean, se, critical_value)))

    def compute_slope(self, x: FloatArray) -> FloatArray:
        """Compute the derivative of the mean response at the predictor values ``x``."""
        frame = self._build_frame(x)
        part, _ = differentiate_model(self.fit, frame, self.predictor)
        assert part is not None
        shape = (len(self.fit.design.column_names), frame.row_count)
        rows = sum(
            (m.fill_block(np.zeros(shape), slice(None)).T for m in part.matrices),
            np.zeros(shape[::-1]),
        )
        return frame.scatter_to_input_rows(self.fit.combine_coefficients(rows).values + part.offset)

    def invert_readings(self, y: FloatArray, reading_sd: FloatArray) -> FloatArray:
        """Return a row ``estimate se lower upper`` for each `y` within the curve's range."""
        signed_means = self.direction * self.node_band.mean
        upper_indices = np.searchsorted(signed_means, self.direction * y).clip(
            1, len(signed_means) - 1
        )
        estimate = _bisect_roots(
            lambda x: self.direction * (self.predict_mean(x) - y),
            self.nodes[upper_indices - 1],
            self.nodes[upper_indices],
        )
        with np.errstate(divide="ignore"):
            y_se = np.hypot(self.predict_band(estimate).se, reading_sd)
            se = y_se / np.abs(self.compute_slope(estimate))
        is_covered = self.node_band.measure_distance(y[:, None], reading_sd[:, None]) <= 0
        lower, upper = (
            self._find_bound(side, y, reading_sd, estimate, is_covered) for side in (-1, 1)
        )
        # A line whose slope may be zero covers the reading far out on both sides.
        is_unbounded = (np.isinf(lower) | np.isinf(upper)) & is_covered[:, 0] & is_covered[:, -1]
        lower[is_unbounded], upper[is_unbounded] = -np.inf, np.inf
        lower[np.isnan(se)] = upper[np.isnan(se)] = np.nan
        return np.column_stack([estimate, se, lower, upper])

    def _find_bound(
        self,
        side: int,
        y: FloatArray,
        reading_sd: FloatArray,
        estimate: FloatArray,
        is_covered: BoolArray,
    ) -> FloatArray:
        """Return the interval bound on `side` (-1 or 1), or infinity if there is none.

        The search starts beyond the last node in the data range whose band covers the reading.
        """
        nodes, is_covered = self.nodes[::side], is_covered[:, ::side]
        is_covered_in_range = is_covered & (self.x_min <= nodes) & (nodes <= self.x_max)
        start = np.maximum(
            side * estimate, np.where(is_covered_in_range, side * nodes, -np.inf).max(axis=1)
        )
        is_outside = ~is_covered & (side * nodes > start[:, None])
        first_outside = is_outside.argmax(axis=1)
        inner_bound = side * np.maximum(start, side * nodes[np.maximum(first_outside - 1, 0)])
        bound = _bisect_roots(
            lambda x: self.predict_band(x).measure_distance(y, reading_sd),
            inner_bound,
            nodes[first_outside],
        )
        return np.where(is_outside.any(axis=1), bound, side * np.inf)


def build_calibration_table(
    fit: FitResult, y: Any, replicates: Any, weights: Any, alpha: float
) -> ResultTable:
    """Implement `LinearModel.inverse_predict` for the readings `y`."""
    check_alpha(alpha)
    curve, response = _CalibrationCurve(fit, alpha), fit.design.formula.response
    readings = _parse_float_array(y, "y")
    if weights is None and fit.spec.options.weights is not None:
        raise DataError("A weighted fit needs the weight of each new reading. Pass weights=.")
    precision = _parse_positive_array(replicates, "replicates", len(readings))
    precision = precision * _parse_positive_array(
        1 if weights is None else weights, "weights", len(readings)
    )
    reading_sd, values = fit.sigma / np.sqrt(precision), np.full((len(readings), 4), np.nan)
    invertible_indices = np.flatnonzero(
        (curve.node_band.mean.min() <= readings) & (readings <= curve.node_band.mean.max())
    )
    for start in range(0, len(invertible_indices), _READING_BATCH_SIZE):
        batch = invertible_indices[start : start + _READING_BATCH_SIZE]
        values[batch] = curve.invert_readings(readings[batch], reading_sd[batch])
    _warn_unreliable_inverses(curve, readings, values)
    index = y.index if isinstance(y, pd.Series) else pd.Index(readings, name=str(response))
    table = pd.DataFrame(values, index, ["estimate", "se", "lower", "upper"])
    notes = [
        f"The readings are values of {response}, and their own error variance is included.",
        f"The data run from {curve.predictor} = {curve.x_min:.6g} to {curve.x_max:.6g}.",
    ]
    return build_estimates_table(fit, table, f"Calibration of {curve.predictor}", alpha, *notes)


def _get_single_predictor(fit: FitResult) -> str:
    """Return the only predictor of ``fit``; raise if it has more, factors or an offset."""
    names, design = fit.spec.predictor_columns, fit.design
    if len(names) != 1 or design.codings or fit.spec.options.offset:
        raise OlsFormulaError(
            "inverse_predict needs a curve in one numeric predictor, such as y ~ x + I(x^2), with "
            f"no factors and no offset=; got {design.formula.text!r}. For a curve in each group, "
            "use fit_each."
        )
    return names[0]


def _compute_column_range(name: str, frame: ModelFrame) -> tuple[float, float]:
    """Return the minimum and maximum of the column ``name``; raise unless it is numeric."""
    column = frame.get_column(name)
    if not isinstance(column, np.ndarray) or column.dtype.kind not in "fiu":
        raise DataError(f"inverse_predict needs {name!r} to hold numbers. Convert it, and refit.")
    return float(np.nanmin(column)), float(np.nanmax(column))


def _parse_float_array(values: Any, name: str) -> FloatArray:
    """Convert the argument ``name``, a number or list of ``values``, to a float vector."""
    try:
        series = pd.Series([values] if isinstance(values, Real) else values)
        return np.asarray(series.astype("Float64").to_numpy(float, na_value=np.nan), np.float64)
    except TypeError, ValueError:
        constraint = "a number, or a list of numbers"
        raise make_argument_error(name, constraint, values, error_type=DataError) from None


def _parse_positive_array(values: Any, name: str, reading_count: int) -> FloatArray:
    """Validate that `values` are positive, and broadcast them to `reading_count`."""
    array = _parse_float_array(values, name)
    if len(array) not in (1, reading_count) or not (array > 0).all():
        constraint = f"a positive number, or one for each reading ({reading_count:,} values)"
        raise make_argument_error(name, constraint, values, error_type=DataError)
    return np.broadcast_to(array, reading_count)


def _bisect_roots(
    function: Callable[[FloatArray], FloatArray], negative_end: FloatArray, positive_end: FloatArray
) -> FloatArray:
    """Find a root of `function` between each `negative_end` and `positive_end`."""
    for _ in range(_BISECTION_ITERATIONS):
        middle = (negative_end + positive_end) / 2
        is_negative = function(middle) <= 0
        negative_end = np.where(is_negative, middle, negative_end)
        positive_end = np.where(is_negative, positive_end, middle)
    return middle


def _warn_unreliable_inverses(
    curve: _CalibrationCurve, readings: FloatArray, values: FloatArray
) -> None:
    """Warn about unreachable readings, extrapolated estimates and unbounded intervals."""
    estimate, tolerance = values[:, 0], 1e-12 * (curve.x_max - curve.x_min)
    masks_by_message = {
        "The fitted curve never reaches {}, so the result is NaN.": (
            np.isnan(estimate) & ~np.isnan(readings)
        ),
        f"For {{}}, the estimate lies outside the data, {curve.x_min:.6g} to {curve.x_max:.6g}, "
        "and is an extrapolation of the curve.": (
            (estimate < curve.x_min - tolerance) | (estimate > curve.x_max + tolerance)
        ),
        "For {}, the interval is unbounded: the slope is too small for the residual variance.": (
            np.isinf(values[:, 2:]).any(axis=1)
        ),
    }
    for message, mask in masks_by_message.items():
        if mask.any():
            emit_warning(message.format(f"y = {format_list(readings[mask].tolist())}"))
