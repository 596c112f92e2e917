"""Predictions in the response's units. The mean is Duan's smearing over the fit's residuals."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

from olsformula.array_types import FloatArray
from olsformula.design.model_frame import ModelFrame
from olsformula.estimation.capabilities import check_capability
from olsformula.estimation.result import FitResult
from olsformula.parallel import map_parallel
from olsformula.prediction.back_transform import BackTransform, invert_response
from olsformula.validation import check_choice

_MAX_EXACT_RESIDUALS = 1000
_BIN_COUNT = 128  # of equal width, and as many again of equal count
_BLOCK_ENTRIES = 100_000


class ResidualDistribution(NamedTuple):
    """The residuals of observations with unit weight, or a quadrature rule that replaces them."""

    values: FloatArray
    counts: FloatArray

    @classmethod
    def from_fit(cls, fit: FitResult) -> ResidualDistribution:
        """Summarize the residuals of ``fit`` in one pass over its rows."""
        purpose = "predict(back_transform='mean')"
        return fit.reduce_rows(_summarize_residuals, ResidualDistribution.merge, purpose)

    def merge(self, other: ResidualDistribution) -> ResidualDistribution:
        """Concatenate the residuals of two chunks, and compress them."""
        return ResidualDistribution(*map(np.append, self, other, strict=True)).compress()

    def compress(self) -> ResidualDistribution:
        """Replace the values of each narrow bin by two with the same first three moments."""
        values, counts = self
        if len(values) <= _MAX_EXACT_RESIDUALS:
            return self
        quantiles = np.sort(values)[:: len(values) // _BIN_COUNT]
        edges = np.union1d(np.linspace(values.min(), values.max(), _BIN_COUNT), quantiles)
        bins = np.searchsorted(edges, values)
        bins = (np.cumsum(np.bincount(bins) > 0) - 1)[bins]
        totals = np.bincount(bins, counts)
        shares = counts / totals[bins]
        means = np.bincount(bins, shares * values)
        deviations = values - means[bins]
        variances = np.bincount(bins, shares * deviations**2)
        third_moments = np.bincount(bins, shares * deviations**2 * deviations)
        midpoints = third_moments / (2 * np.where(variances > 0, variances, np.inf))
        radii = np.sqrt(midpoints**2 + variances)
        upper_shares = (1 - midpoints / np.where(radii > 0, radii, np.inf)) / 2
        return ResidualDistribution(
            np.append(means + midpoints - radii, means + midpoints + radii),
            np.append(totals * (1 - upper_shares), totals * upper_shares),
        )

    def compute_smeared_values(
        self, transform: BackTransform, predictions: FloatArray, scales: FloatArray | float
    ) -> tuple[FloatArray, FloatArray]:
        """Average ``transform`` and its derivative over ``predictions + scales * residual``.

        Both are NaN where those values lie on both sides of a pole, as that of ``1 / y``.
        """
        shares = self.counts / self.counts.sum()
        if (rate := transform.exponential_rate) and np.ndim(scales) == 0:
            shift = special.logsumexp(rate * scales * self.values, b=shares) / rate
            return transform.transform_values(predictions + shift)
        scales, results = np.broadcast_to(scales, len(predictions)), np.empty((2, len(predictions)))
        step = _BLOCK_ENTRIES // len(shares)

        def smear_block(start: int) -> None:
            rows = slice(start, start + step)
            points = predictions[rows, None] + scales[rows, None] * self.values
            with np.errstate(invalid="ignore"):
                results[:, rows] = [array @ shares for array in transform.transform_values(points)]

        map_parallel(smear_block, range(0, len(predictions), step))
        extremes = (
            predictions + scales * value for value in (self.values.min(), self.values.max())
        )
        lower, upper = transform.transform_interval(predictions, *extremes)
        results[:, np.isinf(lower) | np.isinf(upper)] = np.nan
        return results[0], results[1]


def _summarize_residuals(fit: FitResult, frame: ModelFrame) -> ResidualDistribution:
    """Compress the weighted residuals of ``frame`` and their frequencies."""
    counts = np.ones(frame.row_count) if frame.frequencies is None else frame.frequencies
    residuals = fit.compute_weighted_residuals(frame) / np.sqrt(counts)
    return ResidualDistribution(residuals, counts).compress()


class ResponseScale(NamedTuple):
    """Converts predictions to the response's units: to means with ``residuals``, else medians."""

    transform: BackTransform
    residuals: ResidualDistribution | None

    @classmethod
    def from_argument(cls, fit: FitResult, back_transform: str | None) -> ResponseScale | None:
        """Build the conversion that ``back_transform`` names, or None if none is needed."""
        if back_transform is None:
            return None
        check_choice("back_transform", back_transform, ("median", "mean"))
        check_capability(fit, f"predict(back_transform={back_transform!r})")
        if (transform := invert_response(fit, "`back_transform`")) is None:
            return None
        needs_residuals = back_transform == "mean"
        return cls(transform, ResidualDistribution.from_fit(fit) if needs_residuals else None)

    def convert_columns(
        self, columns: dict[str, FloatArray], interval: str | None, scales: FloatArray | float
    ) -> dict[str, FloatArray]:
        """Convert ``fit`` and, with an ``interval``, ``se``, ``lower`` and ``upper``.

        ``scales`` multiplies the residuals of each row.
        """
        convert, predictions = self.transform.transform_values, columns["fit"]
        if self.residuals is not None:
            convert = partial(self.residuals.compute_smeared_values, self.transform, scales=scales)
        values, derivatives = convert(predictions)
        if interval is None:
            return {"fit": values}
        limits = columns["lower"], columns["upper"]
        if self.residuals is None or interval == "prediction":  # quantiles need no smearing
            lower, upper = self.transform.transform_interval(predictions, *limits)
        else:
            ends = [convert(limit)[0] for limit in limits]
            lower, upper = np.where(derivatives < 0, ends[::-1], ends)
        se = columns["se"] * np.abs(derivatives)
        return {"fit": values, "se": se, "lower": lower, "upper": upper}
