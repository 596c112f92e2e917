"""The mean and the total sum of squares of a response, each from one pass over the rows."""

import math
import operator

import numpy as np

from olsformula.design.model_frame import ModelFrame, RowSource
from olsformula.estimation.result import FitResult
from olsformula.exceptions import DataError
from olsformula.linalg.model_matrix import ModelMatrix, NumericColumn
from olsformula.linalg.r_factor import RFactor
from olsformula.linalg.row_transform import build_weighting


def compute_response_mean(fit: FitResult) -> float:
    """Compute the unweighted mean over the observations of ``fit``; NaN if it is unavailable."""
    if fit.rows is None:
        return fit.saved_results.response_mean if fit.saved_results else math.nan
    try:
        return float(fit.rows.reduce(_sum_response, operator.add)) / fit.counts.nobs
    except DataError, OSError:  # a model can be saved after its stream's files are deleted
        return math.nan


def _sum_response(frame: ModelFrame) -> float:
    """Sum the response over the observations of ``frame``, with any offset added back."""
    values = frame.take_used_rows(np.asarray(frame.response, dtype=float))
    offset = 0.0 if frame.offset is None else frame.take_used_rows(frame.offset)
    return frame.sum_observations(values + offset)


def compute_total_norm(rows: RowSource) -> float:
    """Compute the weighted norm of the response of ``rows`` about its mean."""
    return abs(rows.reduce(_factorize_response, RFactor.merge).r.item(-1))


def _factorize_response(frame: ModelFrame) -> RFactor:
    """Compute the R factor of the constant and the response of ``frame``."""
    matrix = ModelMatrix(
        row_count=frame.row_count,
        numeric_columns=[NumericColumn(0, ()), NumericColumn(1, (0,))],
        categorical_blocks=(),
        column_centers=[0.0, 0.0],
        numeric_variables=[np.asarray(frame.response)],
        row_transform=build_weighting(frame.weights),
        row_indices=frame.row_indices,
    )
    matrix.column_centers = matrix.choose_column_centers()
    return RFactor.from_matrix(matrix)
