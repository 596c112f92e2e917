"""Result arrays of many models with the same design, without individual fit objects."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from olsformula.array_types import BoolArray, FloatArray, IntArray
from olsformula.design.design_info import DesignInfo
from olsformula.estimation.covariance_interface import COVARIANCE_ESTIMATORS
from olsformula.estimation.estimates import Estimates
from olsformula.estimation.solution import (
    compute_adjusted_rsquared,
    compute_information_criterion,
    compute_log_likelihood,
)
from olsformula.linalg.batched import BatchedSolution
from olsformula.linalg.rolling import WindowSolutions

_MIN_MEAT_EIGENVALUE = 1e-4  # the classical covariance has eigenvalues of 1


class BatchedFits(NamedTuple):
    """Arrays with one entry per model. No model has a warning."""

    design: DesignInfo
    cov_type: str
    model_indices: IntArray  # in the batch
    nobs: IntArray
    rank: IntArray
    log_weights: FloatArray
    coefficients: FloatArray
    se: FloatArray
    explained_norm: FloatArray
    residual_norm: FloatArray
    fvalue: FloatArray

    @classmethod
    def from_solution(
        cls,
        design: DesignInfo,
        cov_type: str,
        model_indices: IntArray,
        solution: BatchedSolution,
        weights: FloatArray,
    ) -> BatchedFits:
        """Collect the well-conditioned models of ``solution``.

        ``model_indices`` has shape (matrices, responses).
        """
        nobs, start = np.count_nonzero(weights, axis=1), int(design.formula.has_intercept)
        log_weight_sum = np.log(np.where(weights > 0, weights, 1.0)).sum(axis=1)
        meat = COVARIANCE_ESTIMATORS[cov_type].compute_batched_meat(cov_type, solution, nobs)
        is_valid = solution.is_well_conditioned
        if meat is not None:
            is_valid = _exclude_singular_meat(is_valid, meat)
        matrix_indices = np.nonzero(is_valid)[0]
        coordinates = solution.coordinates[matrix_indices]
        slopes = solution.qty[is_valid][:, start:]
        weighted_coordinates, weighted_slopes = coordinates, slopes
        if meat is not None:
            meat = meat[is_valid]
            weighted_coordinates = coordinates @ meat
            weighted_slopes = np.linalg.solve(meat[:, start:, start:], slopes[..., None])[..., 0]
        residual_norm = solution.residual_norm[is_valid]
        sigma = residual_norm / np.sqrt(nobs[matrix_indices] - len(design.column_names))
        return cls(
            design,
            cov_type,
            model_indices[is_valid],
            nobs[matrix_indices],
            np.full(len(matrix_indices), len(design.column_names)),
            log_weight_sum[matrix_indices],
            solution.coefficients[is_valid],
            np.sqrt((weighted_coordinates * coordinates).sum(axis=2)) * sigma[:, None],
            np.linalg.norm(slopes, axis=1),
            residual_norm,
            (weighted_slopes * slopes).sum(axis=1) / sigma**2 / (slopes.shape[1] or np.nan),
        )

    @classmethod
    def from_windows(
        cls, design: DesignInfo, solutions: WindowSolutions, nobs: IntArray
    ) -> BatchedFits:
        """Collect ``solutions`` with classical errors. ``nobs`` has the rows of each window."""
        rank, explained_norm = solutions.rank, solutions.explained_norm
        sigma = solutions.residual_norm / np.sqrt(nobs - rank)
        df_model = rank - design.formula.has_intercept
        return cls(
            design,
            "classical",
            solutions.window_indices,
            nobs,
            rank,
            solutions.log_weight_sum,
            solutions.coefficients,
            solutions.standard_errors,
            explained_norm,
            solutions.residual_norm,
            (explained_norm / sigma) ** 2 / np.where(df_model, df_model, np.nan),
        )

    @classmethod
    def concatenate(cls, batches: Sequence[BatchedFits]) -> BatchedFits:
        """Concatenate ``batches`` that share one design."""
        designs, cov_types, *arrays = zip(*batches, strict=True)
        return cls(designs[0], cov_types[0], *map(np.concatenate, arrays))

    @property
    def df_resid(self) -> IntArray:
        """The residual degrees of freedom of each fit."""
        return self.nobs - self.rank

    @property
    def coefficient_estimates(self) -> Estimates:
        """The coefficient estimates of all models, flattened in model order."""
        df = self.df_resid.astype(float).repeat(len(self.design.column_names))
        return Estimates(self.coefficients.ravel(), self.se.ravel(), df)

    def compute_statistics(self) -> dict[str, Any]:
        """Compute the columns of ``glance``."""
        rank, df_resid = self.rank, self.df_resid
        df_model = rank - self.design.formula.has_intercept
        rsquared = (self.explained_norm / np.hypot(self.explained_norm, self.residual_norm)) ** 2
        llf = compute_log_likelihood(self.residual_norm, self.nobs, self.log_weights)
        return {
            "nobs": self.nobs,
            "df_model": df_model,
            "df_resid": df_resid,
            "rsquared": rsquared,
            "rsquared_adj": compute_adjusted_rsquared(rsquared, df_model + df_resid, df_resid),
            "sigma": self.residual_norm / np.sqrt(df_resid),
            "ssr": self.residual_norm**2,
            "fvalue": self.fvalue,
            "f_pvalue": special.fdtrc(df_model, df_resid, self.fvalue),
            "llf": llf,
            "aic": compute_information_criterion(llf, rank, 2),
            "bic": compute_information_criterion(llf, rank, np.log(self.nobs)),
            "cov_type": self.cov_type,
        }


def _exclude_singular_meat(is_valid: BoolArray, meat: FloatArray) -> BoolArray:
    """Restrict ``is_valid`` to the models whose ``meat`` is finite and well conditioned."""
    is_valid = is_valid & np.isfinite(meat).all(axis=(2, 3))
    is_valid[is_valid.copy()] = np.linalg.eigvalsh(meat[is_valid])[:, 0] > _MIN_MEAT_EIGENVALUE
    return is_valid
