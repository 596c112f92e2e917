"""The error of a model's predictions on held-out rows."""

import math
from typing import Any, NamedTuple

import numpy as np

from olsformula.array_types import FloatArray
from olsformula.data.dataset import Dataset
from olsformula.data.sources import is_dask, open_source
from olsformula.design.model_frame import ModelFrame
from olsformula.design.sample import require_numeric
from olsformula.estimation.result import FitResult
from olsformula.exceptions import DataError, describe_rows
from olsformula.norms import compute_row_norms
from olsformula.prediction.predict import (
    evaluate_new_response,
    open_newdata,
    predict_means,
    resolve_prediction_weights,
)
from olsformula.validation import make_argument_error


class PredictionScores(NamedTuple):
    """The errors of predicting held-out rows. They are weighted as the model's are.

    Attributes
    ----------
    rmse, mae
        The root mean square of the errors, and their mean absolute value.
    rsquared
        One less their sum of squares over the response's, about its mean in these rows.
    nobs
        The number of observations that have both a response and a prediction.
    """

    rmse: float
    mae: float
    rsquared: float
    nobs: int


def score_predictions(fit: FitResult, newdata: Any, weights: Any, unseen: str) -> PredictionScores:
    """Score the predictions of ``fit`` against the response in ``newdata``."""
    if newdata is None or is_dask(newdata) or open_source(newdata) is not None:
        advice = "Collect a stream or a Dask frame first."
        constraint = "one table in memory, with the response and the predictors"
        raise make_argument_error("newdata", constraint, newdata, advice, DataError)
    data, label = open_newdata(fit, newdata), fit.design.formula.response
    if (all_responses := evaluate_new_response(fit, data, undefined_value=np.inf)) is None:
        raise DataError(
            f"score_predictions() cannot evaluate the response {label} in `newdata`: a column is "
            "absent, or a saved model lacks the state of its transform."
        )
    frame, predictions = predict_means(fit, data, unseen)
    response = frame.take_used_rows(all_responses)
    if (is_infinite := np.isinf(response)).any():
        rows = describe_rows(frame.index, is_infinite)
        raise DataError(f"{label} is infinite or undefined in {rows}. Fix or remove those rows.")
    counts = _get_frequencies(fit, data, frame)
    row_weights = counts * resolve_prediction_weights(fit, data, frame, weights)
    is_scored = ~np.isnan(response + predictions) & (row_weights > 0)
    if not is_scored.any():
        raise DataError(f"No row of `newdata` has both a value of {label} and a prediction.")
    response, counts, row_weights = response[is_scored], counts[is_scored], row_weights[is_scored]
    errors = response - predictions[is_scored]
    deviations = response - response[0]  # exactly zero for a constant response
    deviations = deviations - np.average(deviations, weights=row_weights)
    norms = compute_row_norms(np.array([errors, deviations]) * np.sqrt(row_weights))
    (error_norm, total_norm), nobs = norms.tolist(), int(counts.sum())
    return PredictionScores(
        rmse=error_norm / math.sqrt(nobs),
        mae=float(np.abs(errors) @ np.sqrt(row_weights * counts)) / nobs,
        rsquared=1 - (error_norm / total_norm) ** 2 if total_norm else math.nan,
        nobs=nobs,
    )


def _get_frequencies(fit: FitResult, data: Dataset, frame: ModelFrame) -> FloatArray:
    """Return the observations in each row of ``frame``: the `freq_weights` column, or else 1."""
    key = fit.spec.options.freq_weights
    if not (isinstance(key, str) and key in data):
        return np.ones(frame.row_count)
    column = data.select_columns([key]).columns[key]
    counts: FloatArray = frame.take_used_rows(require_numeric(column, f"The counts {key!r}"))
    if (is_invalid := (counts < 0) | np.isinf(counts) | (np.floor(counts) < counts)).any():
        rows = describe_rows(frame.index, is_invalid)
        raise DataError(f"The counts {key!r} are not whole numbers from 0 up in {rows}.")
    return counts
