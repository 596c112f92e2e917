"""Column statistics and scaling transforms. Their state is fixed during the fit."""

from typing import Any

import numpy as np

from olsformula.array_types import FloatArray
from olsformula.data.columns import is_per_row, to_numeric
from olsformula.data.temporal import is_temporal
from olsformula.exceptions import DataError, FormulaError
from olsformula.transforms.registry import (
    builtin,
    make_call_error,
    to_boolean,
    to_column,
    to_floats,
)
from olsformula.transforms.state import (
    QuadratureCompressor,
    StateFitter,
    WeightedSample,
    compress_to_range,
    compress_to_unique,
)

QUARTILES = (0, 0.25, 0.5, 0.75, 1)

# Missing values are always excluded. na.rm is accepted for compatibility with R formulas.


@builtin("mean", "np.mean")
def mean(fit_state: StateFitter, x: Any, *, na_rm: Any = True) -> float:
    """Return the mean of ``x`` in the training data."""
    return fit_state(to_column(x), WeightedSample.compute_mean, QuadratureCompressor())


@builtin("sd")
def sd(fit_state: StateFitter, x: Any, na_rm: Any = True) -> float:
    """Return the sample standard deviation of ``x`` in the training data."""
    return fit_state(
        to_column(x),
        lambda sample: sample.compute_std(sample.compute_mean()),
        QuadratureCompressor(),
    )


@builtin("var")
def var(fit_state: StateFitter, x: Any, *, na_rm: Any = True) -> float:
    """Return the sample variance of ``x`` in the training data."""
    std = sd(fit_state, x)
    return std * std


@builtin("np.std")
def numpy_std(fit_state: StateFitter, a: Any, *, ddof: Any = 0) -> float:
    """Return the standard deviation of ``a`` in the training data, as ``np.std``."""
    correction = to_boolean(ddof, "ddof")
    return fit_state(
        to_column(a),
        lambda sample: sample.compute_std(sample.compute_mean(), correction),
        QuadratureCompressor(),
    )


@builtin("quantile", "np.quantile")
def quantile(fit_state: StateFitter, x: Any, probs: Any = QUARTILES, na_rm: Any = True) -> Any:
    """Return the quantiles of ``x`` in the training data at the probabilities ``probs``."""
    probabilities = validate_probabilities(probs)
    quantiles = fit_state(
        to_column(x), lambda sample: sample.compute_quantiles(probabilities), compress_to_unique
    )
    return quantiles if isinstance(probs, tuple) else quantiles[0]


def validate_probabilities(probs: Any) -> tuple[float, ...]:
    """Convert ``probs`` to a tuple of floats, each between 0 and 1."""
    probabilities = to_floats(probs, "probs")
    if not all(0 <= probability <= 1 for probability in probabilities):
        raise make_call_error("probs", "between 0 and 1", probs)
    return probabilities


@builtin("median", "np.median")
def median(fit_state: StateFitter, x: Any, na_rm: Any = True) -> Any:
    """Return the median of ``x`` in the training data."""
    return quantile(fit_state, x, 0.5)


def fit_range(fit_state: StateFitter, x: FloatArray) -> tuple[float, ...]:
    """Fit or recall the minimum and maximum of ``x``."""
    return fit_state(
        x, lambda sample: tuple(compress_to_range(sample).values.tolist()), compress_to_range
    )


@builtin("range")
def value_range(fit_state: StateFitter, *values: Any, na_rm: Any = True) -> tuple[float, float]:
    """Return the minimum and maximum over all columns and constants in ``values``."""
    bounds = [
        bound
        for value in values
        for bound in (
            fit_range(fit_state, to_column(value))
            if is_per_row(value)
            else to_floats(value, "values")
        )
    ]
    if not bounds:
        raise FormulaError("At least one value is needed.")
    return min(bounds), max(bounds)


@builtin("min", "np.min")
def minimum(fit_state: StateFitter, *values: Any, na_rm: Any = True) -> float:
    """Return the minimum of ``values`` in the training data."""
    return value_range(fit_state, *values)[0]


@builtin("max", "np.max")
def maximum(fit_state: StateFitter, *values: Any, na_rm: Any = True) -> float:
    """Return the maximum of ``values`` in the training data."""
    return value_range(fit_state, *values)[1]


@builtin("center")
def center(fit_state: StateFitter, x: Any) -> FloatArray:
    """Subtract the training mean from ``x``."""
    return to_column(x) - mean(fit_state, x)


@builtin("scale")
def scale(fit_state: StateFitter, x: Any, center: Any = True, scale: Any = True) -> FloatArray:
    """Center and scale ``x``. ``center`` and ``scale`` are each a boolean or a number."""
    values = to_column(x)
    fixed_center = None if center is True else _to_scalar(center, "center")

    def compute_state(sample: WeightedSample) -> tuple[float, float]:
        location = sample.compute_mean() if fixed_center is None else fixed_center
        return location, sample.compute_std(location)

    location, std = fit_state(values, compute_state, QuadratureCompressor())
    divisor = std if scale is True else _to_scalar(scale, "scale") + (scale is False)
    return _divide_by_scale(values - location, divisor)


@builtin("standardize")
def standardize(
    fit_state: StateFitter, x: Any, center: Any = True, rescale: Any = True, ddof: Any = 0
) -> FloatArray:
    """Center ``x`` and divide it by its standard deviation, as patsy does."""
    values, correction = to_column(x), to_boolean(ddof, "ddof")
    location, std = fit_state(
        values,
        lambda s: (s.compute_mean(), s.compute_std(s.compute_mean(), correction)),
        QuadratureCompressor(),
    )
    centered = values - location if to_boolean(center, "center") else values
    return _divide_by_scale(centered, std if to_boolean(rescale, "rescale") else 1.0)


def _to_scalar(value: Any, name: str) -> float:
    """Convert the scalar argument ``name`` to a float."""
    if is_per_row(value) or not (isinstance(value, int | float) or is_temporal(value)):
        raise make_call_error(name, "TRUE, FALSE or a number", value)
    return float(to_numeric(value))


def _divide_by_scale(values: FloatArray, std: float) -> FloatArray:
    """Divide ``values`` by ``std``. Zero raises `DataError`."""
    if not std:
        raise DataError("The values do not vary, so they cannot be scaled.")
    return np.divide(values, std)
