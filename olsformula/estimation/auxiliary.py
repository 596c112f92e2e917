"""Auxiliary regressions of the diagnostics: on other columns, and on products of columns."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from olsformula.array_types import FloatArray, IntArray
from olsformula.estimation.solution import RegressionSolution
from olsformula.linalg.model_matrix import ModelMatrix, NumericColumn
from olsformula.linalg.r_factor import RFactor


def compute_log_gvifs(
    fit: RegressionSolution, groups: Iterable[Sequence[int]], columns: Sequence[int] | None = None
) -> tuple[FloatArray, IntArray]:
    """Compute the log generalized VIF and the non-aliased column count of each of ``groups``.

    With ``columns``, the model has only those columns of ``fit``, and ``groups`` index them.
    """
    solution, has_intercept = fit.solution, fit.design.formula.has_intercept
    if columns is not None and len(columns) < solution.rank:
        solution = solution.solve_submodel(columns)
    aliased = set(solution.aliased.tolist())
    groups = [[column for column in group if column not in aliased] for group in groups]
    log_gvifs = [
        solution.compute_log_gvif(group, has_intercept) if group else math.nan for group in groups
    ]
    return np.array(log_gvifs), np.array(list(map(len, groups)))


def compute_product_r_factor(
    variables: Sequence[FloatArray], products: Sequence[tuple[int, ...]]
) -> FloatArray:
    """Compute the R factor of the columns ``products``, each a tuple of ``variables`` indices."""
    columns = [NumericColumn(*entry) for entry in enumerate(products)]
    matrix = ModelMatrix(len(variables[0]), columns, (), [0.0] * len(columns), variables)
    return RFactor.from_matrix(matrix).r
