"""Responses drawn from a fitted model."""

from typing import Any

import numpy as np
import pandas as pd

from olsformula.estimation.result import FitResult
from olsformula.estimation.update import expand_frequency_weights
from olsformula.exceptions import (
    DataError,
)
from olsformula.validation import (
    check_integer,
    check_memory,
    create_rng,
)

_LABEL_SIZE = 16  # the memory for one column label, in units of 8 bytes


def simulate_responses(fit: FitResult, n: int, seed: Any) -> pd.DataFrame:
    """Draw `n` responses per row, as the fitted value plus an independent normal error."""
    check_integer("n", n, 1)
    fit, frame = expand_frequency_weights(fit, "simulate()")
    if not fit.df_resid:
        raise DataError("The model has no residual degrees of freedom, so sigma is undefined.")
    check_memory(
        int(n) * (frame.row_count + _LABEL_SIZE),
        f"simulate() with n={n:,} and {frame.row_count:,} rows",
        "Pass a smaller n, in several calls with different seeds.",
    )
    draws = create_rng(seed).standard_normal((n, frame.row_count))
    draws *= fit.sigma if frame.weights is None else fit.sigma / np.sqrt(frame.weights)
    draws += fit.compute_fitted_values(frame)
    return pd.DataFrame(draws.T, frame.index, [f"sim_{k + 1}" for k in range(n)], copy=False)
