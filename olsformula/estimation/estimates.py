"""Estimates with standard errors, and their t and F tests."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from olsformula.array_types import FloatArray
from olsformula.validation import make_argument_error

_MAX_DIRECT_QUANTILES = 100
_ESTIMATE_COLUMNS = pd.Index(["estimate", "se", "t", "df", "pvalue", "lower", "upper"])


class Estimates(NamedTuple):
    """Point estimates with their standard errors and degrees of freedom."""

    estimate: FloatArray
    se: FloatArray
    df: FloatArray | float

    @property
    def t(self) -> FloatArray:
        """The t statistics; NaN where the standard error is zero, as in an exact fit."""
        has_zero = np.count_nonzero(self.se) < self.se.size
        se = np.where(self.se, self.se, np.nan) if has_zero else self.se
        t: FloatArray = self.estimate / se
        return t

    @property
    def pvalue(self) -> FloatArray:
        """The two-sided p-values of the t statistics."""
        pvalue: FloatArray = 2 * special.stdtr(self.df, -np.abs(self.t))
        return pvalue

    def compute_interval(self, alpha: float) -> tuple[FloatArray, FloatArray]:
        """Compute the lower and upper confidence limits at level ``1 - alpha``."""
        margin = compute_critical_t(self.df, alpha) * self.se
        return self.estimate - margin, self.estimate + margin

    def to_frame(self, index: Any, alpha: float = 0.05) -> pd.DataFrame:
        """Build the standard table of estimates, with ``index`` as its row labels."""
        df = np.broadcast_to(self.df, len(self.se))
        columns = [self.estimate, self.se, self.t, df, self.pvalue, *self.compute_interval(alpha)]
        return pd.DataFrame(np.column_stack(columns), index, _ESTIMATE_COLUMNS.view(), copy=False)


def check_alpha(alpha: float) -> None:
    """Raise `OlsFormulaError` unless ``alpha`` is a float in (0, 0.5]."""
    if not (isinstance(alpha, float | np.floating) and 0 < alpha < 1):
        raise make_argument_error("alpha", "between 0 and 1", alpha, "Use 0.05 for a 95% interval.")
    if alpha > 0.5:
        advice = (
            f"It is one minus the level, so {alpha:g} requests a {100 * (1 - alpha):.6g}% "
            f"interval. For {100 * alpha:.6g}%, pass alpha={1 - alpha:.6g}."
        )
        raise make_argument_error("alpha", "at most 0.5", alpha, advice)


def compute_critical_t(df: FloatArray | float, alpha: float) -> Any:
    """Compute the two-sided critical t value at level ``alpha`` for each of ``df``."""
    check_alpha(alpha)
    # Quantiles are slow, and most df repeat.
    if isinstance(df, np.ndarray) and df.size > _MAX_DIRECT_QUANTILES:
        codes, unique_df = pd.factorize(df.ravel(), use_na_sentinel=False)
        return _compute_t_quantile(unique_df, alpha)[codes].reshape(df.shape)
    return _compute_t_quantile(df, alpha)


def _compute_t_quantile(df: FloatArray | float, alpha: float) -> Any:
    """Compute the upper ``alpha / 2`` quantile of the t distribution to full precision."""
    return -special.stdtrit(df, alpha / 2)


class LinearCombinations(NamedTuple):
    """Linear combinations of the coefficients, ``L @ b``."""

    values: FloatArray  # NaN where not estimable
    coordinates: FloatArray  # L R⁻¹: the same combinations in terms of Q'y


class FTest(NamedTuple):
    """The result of a Wald test."""

    F: float
    df_num: int
    df_denom: float
    pvalue: float

    @classmethod
    def from_statistic(cls, statistic: float, df_num: int, df_denom: float) -> FTest:
        """Build the result for the F ``statistic``, computing its p-value."""
        return cls(statistic, df_num, df_denom, float(special.fdtrc(df_num, df_denom, statistic)))
