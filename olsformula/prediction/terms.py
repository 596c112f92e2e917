"""The contribution of each term to a prediction."""

import operator

import numpy as np
import pandas as pd

from olsformula.array_types import BoolArray, FloatArray
from olsformula.design.model_frame import ModelFrame
from olsformula.estimation.capabilities import check_capability
from olsformula.estimation.result import FitResult


def predict_terms(fit: FitResult, frame: ModelFrame, is_missing: BoolArray) -> pd.DataFrame:
    """Return each term's contribution by input row, NaN where `is_missing`.

    With an intercept, each term is centered to mean zero over the training rows.
    """
    check_capability(fit, "predict(type='terms')")
    values, constant = _compute_term_values(fit, frame), 0.0
    if fit.design.formula.has_intercept:
        means = _compute_unweighted_means(fit)
        values -= _sum_by_term(fit, means * fit.coefficients.values)[:, None]
        constant = fit.combine_centered_rows(means[None]).values.item()
    values[:, is_missing] = np.nan
    labels = list(fit.design.formula.term_labels)
    table = pd.DataFrame(
        frame.scatter_to_input_rows(values.T), frame.data.index.view(), labels, copy=False
    )
    table.attrs["constant"] = constant
    return table


def _compute_term_values(fit: FitResult, frame: ModelFrame) -> FloatArray:
    """Return the uncentered contributions, of shape (term_count, row_count)."""
    matrix, coefficients = fit.build_matrix(frame), fit.coefficients.values
    values = np.empty((len(fit.design.term_columns), frame.row_count))
    for row, columns in zip(values, fit.design.term_columns, strict=True):
        order, submatrix = matrix.select_columns(columns)
        row[:] = submatrix.matvec(coefficients[order])
    return values


def _sum_by_term(fit: FitResult, values: FloatArray) -> FloatArray:
    """Sum the per-column ``values`` within each term of ``fit``."""
    return np.array([values[columns].sum() for columns in fit.design.term_columns])


def _compute_unweighted_means(fit: FitResult) -> FloatArray:
    """Return the model column means without weights, as R does."""
    if fit.spec.options.weights is None:
        return fit.column_means
    sums: FloatArray = fit.reduce_rows(
        _sum_unweighted_columns, operator.add, "type='terms' on a weighted model"
    )
    return sums / float(sums[0])


def _sum_unweighted_columns(fit: FitResult, frame: ModelFrame) -> FloatArray:
    """Sum each model matrix column over ``frame``, using only frequency weights."""
    matrix = fit.build_matrix(frame.to_predictor_frame())
    counts = np.ones(frame.row_count) if frame.frequencies is None else frame.frequencies
    return sum(
        (block @ counts[rows] for rows, block in matrix.iter_blocks()),
        np.zeros(matrix.column_count),
    )
