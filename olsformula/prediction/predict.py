"""Predictions and their intervals, for the training rows or new data."""

from collections.abc import Container, Iterator
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from olsformula.array_types import BoolArray, FloatArray, IntArray
from olsformula.data.columns import Factor, format_level, to_factor
from olsformula.data.dataset import ArgumentKey, ColumnKey, Dataset
from olsformula.data.schema import cast_to_schema
from olsformula.data.sources import is_dask, open_source
from olsformula.data.table import Header, find_matrix_columns, normalize_newdata
from olsformula.design.design_info import UnseenLevelsError
from olsformula.design.evaluation import build_prediction_frame
from olsformula.design.model_frame import ModelFrame
from olsformula.design.model_spec import find_panel_columns, parse_weights_expression
from olsformula.design.sample import evaluate_weights, require_numeric
from olsformula.estimation.estimates import check_alpha, compute_critical_t
from olsformula.estimation.result import FitResult
from olsformula.exceptions import (
    DataError,
    describe_rows,
    emit_warning,
    format_list,
    suggest_name,
)
from olsformula.fixed_effects.factors import match_fitted_levels
from olsformula.prediction.smearing import ResponseScale
from olsformula.prediction.terms import predict_terms
from olsformula.transforms.contrasts import Coding
from olsformula.transforms.interpreter import CONSTANTS, Interpreter, find_names
from olsformula.transforms.lag_keys import resolve_shift_keys, to_states
from olsformula.transforms.state import TransformState
from olsformula.validation import (
    check_choice,
    make_argument_error,
)


class _PredictionOptions(NamedTuple):
    """The validated arguments of `LinearModel.predict`."""

    interval: str | None
    alpha: float
    weights: Any
    unseen: str
    type: str
    scale: ResponseScale | None


def build_newdata_frame(
    fit: FitResult,
    data: Dataset,
    with_offset: bool = True,
    whole_table: bool = True,
    unseen: str = "error",
) -> ModelFrame:
    """Evaluate the right-hand side on `data`, with the transform state of `fit`."""
    required_names, offset = fit.spec.predictor_columns, fit.spec.options.offset
    if with_offset and offset is not None:
        if isinstance(offset, ArgumentKey):
            raise DataError(
                "The offset was an array, so it is unknown for new rows. "
                "Fit with offset= a column's name, or with offset() in the formula."
            )
        required_names = (*required_names, offset)
    for name in required_names:
        if name not in data:
            raise DataError(
                f"The new data has no column {name!r}.{suggest_name(name, data.list_columns())}"
            )
    variable_names = {n.name for v in fit.design.formula.variables for n in find_names(v)}
    for name in variable_names - {*required_names}:
        fit_columns = find_matrix_columns(name, required_names)
        new_columns = find_matrix_columns(name, data)
        if fit_columns and fit_columns != new_columns:
            raise DataError(
                f"{name!r} has {len(new_columns)} columns, but had {len(fit_columns)} in the fit."
            )
    data = data.select_columns(required_names)
    data.columns = cast_to_schema(data.columns, fit.design.schema)
    transform_state = TransformState(dict(fit.design.states), is_whole_table=whole_table)
    transform_state.is_unseen_missing = unseen == "nan"
    return build_prediction_frame(fit.spec, data, transform_state)


def open_newdata(fit: FitResult, newdata: Any) -> Dataset:
    """Convert ``newdata`` to a dataset for prediction from ``fit``."""
    return Dataset.from_table(normalize_newdata(newdata, fit.spec.predictor_columns))


def _get_training_frame(fit: FitResult, caller: str) -> ModelFrame:
    """Return the predictor frame of the training rows; errors name ``caller``."""
    return fit.require_frame(f"{caller}() without newdata").to_predictor_frame()


def build_model_matrix_table(fit: FitResult, newdata: Any) -> pd.DataFrame:
    """Return the unweighted model matrix of `newdata`, or of the training rows if None."""
    if newdata is None:
        frame = _get_training_frame(fit, "model_matrix")
        values = fit.design.build_unabsorbed_matrix(frame).to_dense()
        return pd.DataFrame(values, frame.index, fit.design.column_names, copy=False)
    frame = build_newdata_frame(fit, open_newdata(fit, newdata), with_offset=False)
    values = frame.scatter_to_input_rows(fit.design.build_unabsorbed_matrix(frame).to_dense())
    return pd.DataFrame(values, frame.data.index, fit.design.column_names, copy=False)


def compute_predictions(
    fit: FitResult,
    newdata: Any,
    interval: str | None,
    alpha: float,
    weights: Any,
    unseen: str,
    type: str,
    back_transform: str | None,
) -> pd.Series | pd.DataFrame:
    """Implement `LinearModel.predict`, with one output row per input row.

    ``newdata`` may be a table or a Dask frame. Any other stream raises DataError.
    """
    check_choice("type", type, ("response", "terms"))
    if type == "terms" and interval is not None:
        advice = "type='terms' has no intervals. For a term's band, use plot_effect."
        raise make_argument_error("interval", "None with type='terms'", interval, advice)
    if interval is not None:
        check_choice("interval", interval, ("confidence", "prediction"))
    check_alpha(alpha)
    if type == "terms" and back_transform is not None:
        advice = "The terms add up only on the model's scale."
        raise make_argument_error(
            "back_transform", "None with type='terms'", back_transform, advice
        )
    scale = ResponseScale.from_argument(fit, back_transform)
    options = _PredictionOptions(interval, alpha, weights, unseen, type, scale)
    if is_dask(newdata):
        return _predict_dask(fit, newdata, options)
    if open_source(newdata) is not None:
        raise DataError(
            "predict takes one table or a Dask frame. For a stream, predict each chunk: "
            "(model.predict(chunk) for chunk in chunks)."
        )
    return _predict_table(fit, options, newdata)


def _predict_table(
    fit: FitResult, options: _PredictionOptions, newdata: Any
) -> pd.Series | pd.DataFrame:
    """Predict the in-memory table `newdata`, or the training rows if it is None."""
    interval, alpha, weights, unseen, type, scale = options
    if newdata is None:
        frame = _get_training_frame(fit, "predict")
        data, mean = frame.data, fit.compute_fitted_values(frame)
    else:
        data = open_newdata(fit, newdata)
        frame, mean = predict_means(fit, data, unseen)
    if type == "terms":
        return predict_terms(fit, frame, np.isnan(mean))
    columns = {"fit": mean}
    error_scales: FloatArray | float = 1.0  # the standard deviation of each row's error, over sigma
    if interval == "prediction" or (scale and scale.residuals):
        error_scales = 1 / np.sqrt(resolve_prediction_weights(fit, data, frame, weights))
    if interval is not None:
        mean_se, df = fit.compute_mean_errors(frame)
        interval_se = se = np.where(np.isnan(mean), np.nan, mean_se)
        if interval == "prediction":
            interval_se = _compute_hypot(se, fit.sigma * error_scales)
        half_width = compute_critical_t(df, alpha) * interval_se
        columns |= {"se": se, "lower": mean - half_width, "upper": mean + half_width}
    if scale:
        columns = scale.convert_columns(columns, interval, error_scales)
        if (is_undefined := np.isnan(columns["fit"]) & ~np.isnan(mean * error_scales)).any():
            emit_warning(
                f"The mean is undefined, and so NaN, in {describe_rows(frame.index, is_undefined)}"
                ": the prediction plus some residuals is outside the range of "
                f"{fit.design.formula.response}. Use back_transform='median'."
            )
    columns = {name: frame.scatter_to_input_rows(values) for name, values in columns.items()}
    if interval is None:
        return pd.Series(columns["fit"], data.index.view(), copy=False)
    return pd.DataFrame(columns, data.index.view(), copy=False)


def predict_means(fit: FitResult, data: Dataset, unseen: str) -> tuple[ModelFrame, FloatArray]:
    """Return the frame of the predictable rows of `data`, and their predicted means."""
    check_choice("unseen", unseen, ("error", "nan"))
    frame = build_newdata_frame(fit, data, unseen=unseen)
    if unseen == "nan":
        frame = _drop_unseen_levels(fit, frame)
    try:
        mean = fit.compute_fitted_values(frame)
    except UnseenLevelsError as error:
        hint = "To predict NaN in those rows, pass unseen='nan'."
        raise DataError(f"{error}{_explain_unseen_levels(fit, error)} {hint}") from None
    for is_inestimable, reason in _iter_inestimable_rows(fit, frame):
        if is_inestimable.any():
            mean[is_inestimable] = np.nan
            rows = describe_rows(frame.index, is_inestimable)
            emit_warning(f"The prediction is not estimable, and so NaN, in {rows}: {reason}.")
    return frame, mean


def _iter_inestimable_rows(fit: FitResult, frame: ModelFrame) -> Iterator[tuple[BoolArray, str]]:
    """Yield masks of the rows of `frame` that `fit` cannot predict, each with its reason."""
    if len(fit.aliased):
        reason = "there the aliased columns do not depend on the others as they did in the fit"
        yield ~fit.is_estimable(frame), reason
    if absorbed := fit.design.absorption:
        factors = " and ".join(fit.design.formula.absorbed_labels)
        reason = f"the fit's rows do not connect those levels of {factors}"
        yield ~absorbed.is_estimable(frame), reason
        if absorbed.slope_bases:
            reason = "the fit's rows of that level do not determine its varying slopes"
            yield absorbed.needs_aliased_slope(frame), reason


def predict_estimable_rows(fit: FitResult, data: Dataset, rows: IntArray) -> FloatArray:
    """Predict the `rows` of the fit's own `data`; NaN without a warning where it cannot."""
    transform_state = TransformState(dict(fit.design.states), is_whole_table=True)
    transform_state.is_unseen_missing = True
    frame = build_prediction_frame(fit.spec, data, transform_state)
    frame = frame.select_rows(np.isin(frame.take_used_rows(np.arange(data.row_count)), rows))
    frame = _drop_unseen_levels(fit, frame)
    mean = fit.compute_fitted_values(frame)
    for is_inestimable, _ in _iter_inestimable_rows(fit, frame):
        mean[is_inestimable] = np.nan
    return frame.scatter_to_input_rows(mean)[rows]


def _drop_unseen_levels(fit: FitResult, frame: ModelFrame) -> ModelFrame:
    """Drop the rows of `frame` with a level unseen in training, as if it were missing."""
    is_fitted_level = np.ones(frame.row_count, dtype=bool)
    for shape, value in zip(fit.design.encodings, frame.variables, strict=True):
        if isinstance(shape, Coding):
            is_fitted_level &= (
                frame.take_used_rows(to_factor(value).align_levels(shape.levels).codes) >= 0
            )
    if (absorbed := fit.design.absorption) and absorbed.levels:
        is_fitted_level &= match_fitted_levels(absorbed.levels, frame.absorbed_groupings)
    return frame if is_fitted_level.all() else frame.select_rows(is_fitted_level)


def evaluate_new_response(
    fit: FitResult, data: Dataset, undefined_value: float = np.nan
) -> FloatArray | None:
    """Evaluate the response on `data`. Return None if a column or fitted state is absent.

    Rows where the response is undefined, as ``log(-1)`` is, get `undefined_value`.
    """
    formula, spec = fit.design.formula, fit.spec
    assert formula.response is not None
    required_names = [
        name.name for name in find_names(formula.response) if name.name in spec.columns
    ]
    required_names += find_panel_columns([formula.response], spec.options, spec.env)
    if not all(name in data for name in required_names):
        return None
    columns = cast_to_schema(data.select_columns(required_names).columns, fit.design.schema)
    # A saved model holds no states of the response.
    shifts = resolve_shift_keys([formula.response], spec.env, spec.options.shift_defaults)
    states = {**to_states(shifts), **fit.design.states}
    transform_state = TransformState(dict(states), is_whole_table=True)
    interpreter = Interpreter(formula.text, columns, data.index, spec.env, transform_state)
    response = require_numeric(
        interpreter.evaluate_variable(formula.response), f"The response {formula.response}"
    )
    if interpreter.undefined_mask is not None:
        response = np.where(
            interpreter.undefined_mask & np.isnan(response), undefined_value, response
        )
    return None if len(transform_state.states) > len(states) else response


def _explain_unseen_levels(fit: FitResult, error: UnseenLevelsError) -> str:
    """Return a hint if the unseen levels may have been in rows that the fit dropped."""
    causes, training_frame = format_list(list(fit.counts.dropped_counts)), fit.frame_in_memory
    if training_frame is None:
        return f" The fit dropped rows for {causes}, which may have held them." * bool(causes)
    labels = [node.label for node in fit.design.formula.variables]
    values = training_frame.variables[labels.index(error.variable)]
    input_levels = (
        set(map(format_level, values.find_observed_levels(training_frame.selection_mask)))
        if isinstance(values, Factor)
        else ()
    )
    if dropped_levels := [level for level in error.levels if format_level(level) in input_levels]:
        return (
            f" Every row of {format_list(dropped_levels)} was dropped from the fit for missing "
            f"values, which are in {causes}. Fill those, or remove that column, and refit."
        )
    return ""


def _predict_dask(
    fit: FitResult, newdata: Any, prediction_options: _PredictionOptions
) -> pd.Series | pd.DataFrame:
    """Return a lazy Dask Series or DataFrame with the partitions of `newdata`."""
    weights, type = prediction_options.weights, prediction_options.type
    if not (weights is None or isinstance(weights, str | Real)):
        constraint = "a number or a column's name with a Dask frame"
        raise make_argument_error("weights", constraint, weights, error_type=DataError)
    if type == "terms" and fit.spec.options.weights is not None:
        raise DataError("type='terms' on a weighted model takes a table in memory. Use compute().")
    options, header = fit.spec.options, Header(newdata.columns)
    key = weights.strip() if isinstance(weights, str) else options.weights
    weight_columns = _get_weight_columns(key, fit, header)
    required_names = [*fit.spec.predictor_columns, options.offset, *weight_columns]
    inputs = newdata[header.get_keys(list(dict.fromkeys(required_names)))]
    predict_partition = partial(_predict_table, fit.detach_rows(), prediction_options)
    # Predicting zero rows gives Dask's metadata, and reports a missing column immediately.
    meta = predict_partition(inputs._meta)
    build_newdata_frame(fit, open_newdata(fit, inputs._meta), whole_table=False)  # rejects lags
    result: pd.DataFrame = inputs.map_partitions(predict_partition, meta=meta)
    return result


def _compute_hypot(a: FloatArray, b: FloatArray | float) -> FloatArray:
    """Compute ``hypot(a, b)``, much faster than NumPy and as safe for similar magnitudes."""
    with np.errstate(invalid="ignore"):
        result: FloatArray = np.where(b == 0, a, b * np.sqrt(1 + (a / b) ** 2))
    return result


def resolve_prediction_weights(
    fit: FitResult, data: Dataset, frame: ModelFrame, weights: Any
) -> FloatArray | float:
    """Return the precision weight of each row, NaN where it is zero."""
    key = fit.spec.options.weights
    if isinstance(weights, str):
        key = weights.strip()
    elif weights is not None:
        key = ArgumentKey("weights")
        weight_values = np.full(data.row_count, weights) if isinstance(weights, Real) else weights
        data = data.add_argument(key, weight_values)
    if key is None:
        return 1.0
    required_names = _get_weight_columns(key, fit, data)
    absent_names = [name for name in required_names if name not in data]
    if (
        absent_names
        and data.table is None
        and all(name in data.reopen_source() for name in absent_names)
    ):
        data = data.reload_columns(absent_names, fit.spec.formula_columns)
    elif absent_names:
        column_hint = (
            "" if isinstance(key, ArgumentKey) else f", or add the column {absent_names[0]!r}"
        )
        raise DataError(
            "The error of a prediction from a weighted fit needs the weight of each new row. "
            f"Pass weights={column_hint}."
        )
    transform_state = TransformState(dict(fit.design.states))
    values = frame.take_used_rows(
        evaluate_weights(key, fit.spec, data.select_columns(required_names), transform_state, None)
    )
    if len(transform_state.states) > len(fit.design.states):
        raise DataError(
            f"weights={key!r} would fit a stateful transform to the new rows. "
            "Pass its values as weights=."
        )
    if (is_invalid := (values < 0) | np.isinf(values)).any():
        raise DataError(
            f"The weights are negative or infinite in {describe_rows(frame.index, is_invalid)}."
        )
    return np.where(values > 0, values, np.nan)


def _get_weight_columns(
    weights: ColumnKey | None, fit: FitResult, data: Container[Any]
) -> list[Any]:
    """Return the column named by `weights`, or the columns that its expression reads."""
    node = None if weights in fit.spec.columns else parse_weights_expression(weights, data)
    if node is None:
        return [weights]
    names = (name.name for name in find_names(node))
    return [n for n in names if n in data or not (n in fit.spec.env or n in CONSTANTS)]
