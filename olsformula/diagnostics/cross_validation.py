"""Out-of-sample prediction error by cross-validation."""

import math
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from olsformula.array_types import FloatArray, IntArray
from olsformula.design.model_frame import ModelFrame
from olsformula.diagnostics.residuals import (
    encode_combinations,
    get_response_values,
    get_value_arrays,
    load_option_column,
)
from olsformula.diagnostics.splitters import (
    compute_split_errors,
    is_splitter,
    list_splits,
    number_test_rows,
    reject_index_pairs,
)
from olsformula.estimation.capabilities import check_capability
from olsformula.estimation.result import FitResult
from olsformula.estimation.update import expand_frequency_weights
from olsformula.exceptions import DataError, OlsFormulaError, describe_rows, emit_warning
from olsformula.norms import compute_row_norms
from olsformula.validation import create_rng, make_argument_error


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """The errors of predicting each fold from the others. They are weighted as the model's are.

    Attributes
    ----------
    rmse, mae
        The root mean square of the errors, and their mean absolute value.
    rsquared
        One less their sum of squares over the response's. It can be negative.
    n_unpredicted
        How many rows the other folds cannot predict. The figures above leave them out.
    predictions
        For each row used, its prediction from the other folds, or NaN. A row that a splitter tests
        several times is repeated.
    folds
        For each row used, the number of its fold, or -1 if a splitter never tests it.
    """

    rmse: float
    mae: float
    rsquared: float
    n_unpredicted: int
    predictions: pd.Series = field(repr=False)
    folds: pd.Series = field(repr=False)


def cross_validate(fit: FitResult, folds: Any, seed: Any) -> CrossValidation:
    """Predict each of `folds` from the others. `seed` controls random fold assignment."""
    fit, frame = expand_frequency_weights(fit, "cross_validate()")
    if not is_splitter(folds):
        reject_index_pairs(folds)
        return _summarize_errors(fit, frame, *_hold_out_folds(fit, frame, folds, seed))
    splits = list_splits(fit, frame, folds)
    errors, fold_codes = compute_split_errors(fit, frame, splits), number_test_rows(splits)
    rows = np.concatenate([split.test_rows for split in splits])
    if splits[0].training_rows is None:  # a split in time is meant to cross the clusters
        _warn_split_clusters(frame, np.isin(np.arange(frame.row_count), splits[0].test_rows) * 1)
    order = np.argsort(rows, kind="stable")
    result = _summarize_errors(
        fit, frame.select_rows(rows[order]), errors[order], fold_codes[order]
    )
    if np.bincount(rows).max() > 1:
        return result
    predictions, fold_codes = np.full(frame.row_count, np.nan), np.full(frame.row_count, -1)
    predictions[rows[order]], fold_codes[rows[order]] = result.predictions, result.folds
    return replace(
        result,
        predictions=pd.Series(predictions, frame.index, copy=False),
        folds=pd.Series(fold_codes, frame.index, copy=False),
    )


def _hold_out_folds(
    fit: FitResult, frame: ModelFrame, folds: Any, seed: Any
) -> tuple[FloatArray, IntArray]:
    """Return each row's weighted error when predicted from the other `folds`, and its fold."""
    fold_codes = _assign_folds(fit, frame, folds, seed)
    fold_count = int(fold_codes.max()) + 1
    if fold_count < 2:
        raise DataError(f"`folds` must divide the rows into at least two folds; got {fold_count}.")
    if fold_count == frame.row_count:
        errors = _compute_loo_errors(fit, frame)
    else:
        check_capability(fit, "cross_validate() with several rows in a fold")
        errors = fit.compute_holdout_residuals(frame, fold_codes)
    return errors, fold_codes


def _summarize_errors(
    fit: FitResult, frame: ModelFrame, errors: FloatArray, fold_codes: IntArray
) -> CrossValidation:
    """Score the weighted `errors`, one for each row of `frame`."""
    is_unpredicted = np.isnan(errors)
    if is_unpredicted.all():
        raise DataError(
            "No row can be predicted from the other folds, as when a factor of the model marks the "
            "folds or clusters. Remove that factor, or pass other folds=."
        )
    if is_unpredicted.any():
        emit_warning(
            f"The other folds cannot predict {describe_rows(frame.index, is_unpredicted)}, as when "
            "all rows of a level are in one fold. Those predictions are NaN, and the scores "
            "exclude them."
        )
    response = get_response_values(frame)
    predictions = response - (errors if frame.weights is None else errors / np.sqrt(frame.weights))
    if frame.offset is not None:
        predictions += frame.take_used_rows(frame.offset)
    scored_rows = ~is_unpredicted if is_unpredicted.any() else slice(None)
    errors = errors[scored_rows]
    weights = None if frame.weights is None else frame.weights[scored_rows]
    error_norm = _compute_vector_norm(errors)
    total_norm = _compute_total_norm(fit, response[scored_rows], weights)
    return CrossValidation(
        rmse=error_norm / math.sqrt(len(errors)),
        mae=float(np.abs(errors).mean()),
        rsquared=1 - (error_norm / total_norm) ** 2
        if total_norm > fit.response_rounding_error
        else math.nan,
        n_unpredicted=int(is_unpredicted.sum()),
        predictions=pd.Series(predictions, frame.index, copy=False),
        folds=pd.Series(fold_codes, frame.index, copy=False),
    )


def _compute_loo_errors(fit: FitResult, frame: ModelFrame) -> FloatArray:
    """Return the weighted leave-one-out errors, NaN where the leverage is 1."""
    hat, residuals = fit.compute_leverage(frame)
    errors: FloatArray = residuals * fit.sigma / np.where(hat < 1, 1 - hat, np.nan)
    return errors


def _assign_folds(fit: FitResult, frame: ModelFrame, folds: Any, seed: Any) -> IntArray:
    """Return the zero-based fold of each row. A count or "loo" keeps clusters intact."""
    clusters = [cluster.codes for cluster in frame.clusters]
    is_loo = isinstance(folds, str) and folds == "loo"
    if not (is_loo or isinstance(folds, Integral | float | None)):
        labels = get_value_arrays(load_option_column(fit, frame, folds, "folds"))[0]
        fold_codes = pd.factorize(labels, sort=True)[0]
        _warn_split_clusters(frame, fold_codes)
        return fold_codes
    if len(clusters) > 1:
        raise OlsFormulaError(
            f"`folds`={folds!r} cannot keep clusters intact in {len(clusters)} cluster dimensions. "
            "Set `folds` to the column whose groups to hold out."
        )
    units = (
        encode_combinations(clusters, frame.row_count) if clusters else np.arange(frame.row_count)
    )
    if is_loo:
        return units
    unit_count = int(units.max()) + 1
    if not (isinstance(folds, Integral) and 2 <= int(folds) <= unit_count):
        limit = f"{unit_count:,}, the number of {'clusters' if clusters else 'rows'}"
        raise make_argument_error("folds", f"an integer from 2 to {limit}", folds)
    unit_folds = np.arange(unit_count) % int(folds)
    create_rng(seed).shuffle(unit_folds)
    return unit_folds[units] if clusters else unit_folds


def _warn_split_clusters(frame: ModelFrame, fold_codes: IntArray) -> None:
    """Warn if ``fold_codes`` splits clusters in every cluster factor of ``frame``."""
    clusters = [cluster.codes for cluster in frame.clusters]
    if clusters and all(_has_split_clusters(fold_codes, cluster) for cluster in clusters):
        emit_warning(
            "These folds split the model's clusters, so the scores are those of predicting "
            "more rows of a known cluster. For new clusters, pass a count or 'loo'."
        )


def _has_split_clusters(folds: IntArray, clusters: IntArray) -> bool:
    """Return whether any of `clusters` has rows in more than one of `folds`."""
    return bool(
        encode_combinations([clusters, folds], len(folds)).max()
        > encode_combinations([clusters], len(folds)).max()
    )


def _compute_total_norm(fit: FitResult, response: FloatArray, weights: FloatArray | None) -> float:
    """Return the square root of the total sum of squares, as the model's R² defines it."""
    if fit.design.formula.has_intercept or fit.counts.absorbed_rank:
        response = response - np.average(response, weights=weights)
    return _compute_vector_norm(response if weights is None else response * np.sqrt(weights))


def _compute_vector_norm(values: FloatArray) -> float:
    """Compute the Euclidean norm of ``values``."""
    return float(compute_row_norms(values[None])[0])
