"""The pairs bootstrap: estimates from rows or clusters that are drawn with replacement."""

from collections.abc import Iterator
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from olsformula.array_types import BoolArray, FloatArray
from olsformula.data.progress import ProgressBar
from olsformula.estimation.estimates import Estimates, check_alpha
from olsformula.estimation.resampling import ResampledFits, Resampler
from olsformula.estimation.result import FitResult
from olsformula.estimation.update import expand_frequency_weights
from olsformula.exceptions import DataError, emit_warning, format_list
from olsformula.inference.hypotheses import estimate_expressions, evaluate_equations
from olsformula.inference.wild_bootstrap import check_independent_units
from olsformula.norms import compute_row_norms
from olsformula.parallel import limit_blas_threads, map_parallel
from olsformula.tables.results import ResultTable, build_result_table, format_interval_note
from olsformula.validation import check_choice, check_integer, check_memory, create_rng

_INTERVAL_NAMES = {"bca": "BCa", "percentile": "percentile"}
_MIN_RELIABLE_CLUSTERS = 20
_MAX_DRAWS = 10_000_000
_BATCHES_PER_PROGRESS_UPDATE = 16
# Both are in classical standard errors. A draw can tie by reproducing the sample.
_ESTIMABLE_TOLERANCE = 1e-6
_TIE_TOLERANCE = 1e-9


class _Statistics(NamedTuple):
    """The coefficients of ``fit``, or ``expressions`` in them."""

    fit: FitResult
    expressions: Any
    labels: list[Any]
    estimates: FloatArray  # NaN where the fit cannot estimate it
    classical_errors: FloatArray

    @classmethod
    def from_expressions(cls, fit: FitResult, expressions: Any) -> _Statistics:
        """Build the statistics of ``expressions``, or of the coefficients if it is None."""
        if expressions is None:
            labels, coordinates = list(fit.design.column_names), fit.coefficients.coordinates
            estimates = fit.coefficient_estimates.estimate
        else:
            labels, (estimates, coordinates) = estimate_expressions(fit, expressions)
        return cls(fit, expressions, labels, estimates, fit.sigma * compute_row_norms(coordinates))

    def compute_deviations(self, resamples: ResampledFits) -> tuple[FloatArray, BoolArray]:
        """Compute the change of each statistic in ``resamples``, and mask the inestimable ones.

        Both have shape (statistics, resamples). Changes are in classical standard errors.
        """
        deviations = self._evaluate_changes(resamples.changes)
        is_inestimable = np.zeros(deviations.shape, bool)
        if len(indices := np.flatnonzero(resamples.null_probes.any(axis=1))):
            changes = resamples.changes[indices] + resamples.null_probes[indices]
            shifts = self._evaluate_changes(changes) - deviations[:, indices]
            is_inestimable[:, indices] = np.abs(shifts) > _ESTIMABLE_TOLERANCE
        return deviations, is_inestimable & ~np.isnan(self.estimates[:, None])

    @property
    def scales(self) -> FloatArray:
        """The classical standard errors, with 1 for those that are not positive."""
        return np.where(self.classical_errors > 0, self.classical_errors, 1.0)

    def _evaluate_changes(self, changes: FloatArray) -> FloatArray:
        """Convert the resampled coordinate ``changes`` to deviations of the statistics."""
        coefficients, coordinates = self.fit.coefficients
        deviations: FloatArray = self.fit.sigma * (coordinates @ changes.T)
        if self.expressions is not None:
            draws = coefficients[:, None] + deviations
            duals = evaluate_equations(self.fit, self.expressions, draws)
            values = np.array([np.broadcast_to(dual.value, len(changes)) for _, dual in duals])
            deviations = np.where(np.isfinite(values), values, np.nan) - self.estimates[:, None]
        return deviations / self.scales[:, None]


def bootstrap_estimates(
    fit: FitResult, expressions: Any, draws: int, interval: str, alpha: float, seed: Any
) -> ResultTable:
    """Build the table of ``expressions``, with errors and intervals from ``draws`` resamples."""
    check_integer("draws", draws, 2, _MAX_DRAWS)
    check_choice("interval", interval, _INTERVAL_NAMES)
    check_alpha(alpha)
    check_independent_units(fit, "The bootstrap")
    if not (fit.df_resid and fit.rank):
        raise DataError(
            "bootstrap_estimates() needs coefficients and residual degrees of freedom; got rank "
            f"{fit.rank:,} and df_resid {fit.df_resid:,}."
        )
    frame, rng = fit.require_frame("bootstrap_estimates()"), create_rng(seed)
    if not frame.clusters:
        fit, frame = expand_frequency_weights(fit, "bootstrap_estimates()")
    statistics = _Statistics.from_expressions(fit, expressions)
    labels, estimates = statistics.labels, statistics.estimates
    check_memory(3 * int(draws) * len(labels), f"`draws`={draws:,}", "Pass fewer draws.")
    with limit_blas_threads():
        resampler = Resampler(fit, frame)
        accelerations, has_essential_unit = _run_jackknife(resampler, statistics)
        blocks = zip(*_iter_draws(resampler, statistics, int(draws), rng), strict=True)
        deviations, is_inestimable = map(np.hstack, blocks)

    unit = "cluster" if frame.clusters else "row"
    notes = _describe_unusable_draws(statistics, deviations, is_inestimable)
    if frame.clusters and resampler.unit_count < _MIN_RELIABLE_CLUSTERS:
        notes.append(
            f"{resampler.unit_count} clusters are few: these intervals tend to be too narrow, and "
            "the p-values too small. Use wild_bootstrap()."
        )
        emit_warning(notes[-1])
    if has_essential_unit.any():
        names = format_list([labels[k] for k in np.flatnonzero(has_essential_unit)])
        notes.append(f"There is no standard error for {names}: a single {unit} determines it.")
        emit_warning(notes[-1])
    results, extreme_labels = np.full((4, len(labels)), np.nan), []
    for k in np.flatnonzero(~np.isnan(estimates) & ~has_essential_unit):
        values, scale = (
            deviations[k, ~np.isnan(deviations[k]) & ~is_inestimable[k]],
            statistics.scales[k],
        )
        if len(values) < 2:
            continue
        acceleration = accelerations[k] if interval == "bca" else None
        distribution = BootstrapDistribution.from_deviations(values, acceleration)
        levels = distribution.compute_interval_levels(alpha)
        limits = estimates[k] + scale * np.quantile(values, levels, method="weibull")
        se = scale * values.std(ddof=1)
        pvalue = distribution.compute_pvalue(-estimates[k] / scale) if se else np.nan
        results[:, k] = se, pvalue, *limits
        if se and min(levels[0], 1 - levels[1]) * (len(values) + 1) < 1:
            extreme_labels.append(labels[k])
    if extreme_labels:
        emit_warning(
            f"The interval of {format_list(extreme_labels)} ends at the most extreme draw, so it "
            f"is too narrow. Pass more than draws={draws}."
        )
    table = Estimates(estimates, results[0], fit.covariance.df).to_frame(labels, alpha)
    table[["pvalue", "lower", "upper"]] = results[1:].T
    notes += [
        f"Errors, p-values and {_INTERVAL_NAMES[interval]} intervals are from {draws:,} draws of "
        f"{resampler.unit_count:,} {unit}s.",
        format_interval_note(alpha),
    ]
    return build_result_table(table, f"Bootstrap by {unit}", notes)


def _iter_draws(
    resampler: Resampler, statistics: _Statistics, draw_count: int, rng: np.random.Generator
) -> Iterator[tuple[FloatArray, BoolArray]]:
    """Yield the deviations in batches. Each has its own generator, so any thread can run it."""
    seed, batch_size = int(rng.integers(2**63)), resampler.batch_size

    def run_batch(start: int) -> tuple[FloatArray, BoolArray]:
        batch_rng, count = np.random.default_rng([seed, start]), min(batch_size, draw_count - start)
        return statistics.compute_deviations(resampler.fit_draws(batch_rng, count))

    with ProgressBar("Bootstrap", "draws", draw_count) as progress:
        starts = range(0, draw_count, batch_size)
        for group in batched(starts, _BATCHES_PER_PROGRESS_UPDATE, strict=False):
            for result in map_parallel(run_batch, group):
                progress.advance(result[0].shape[1])
                yield result


def _run_jackknife(resampler: Resampler, statistics: _Statistics) -> tuple[FloatArray, BoolArray]:
    """Return each statistic's BCa acceleration, and whether it is inestimable without some unit.

    The draws cannot show the variance of such a unit, since every usable draw contains it.
    """
    power_sums = np.zeros((3, len(statistics.labels)))
    has_essential_unit = np.zeros(len(statistics.labels), bool)
    for resamples in resampler.iter_jackknife_fits():
        deviations, is_inestimable = statistics.compute_deviations(resamples)
        has_essential_unit |= is_inestimable.any(axis=1)
        deviations[np.isnan(deviations)] = 0.0
        squares = deviations * deviations
        power_sums += deviations.sum(axis=1), squares.sum(axis=1), np.vecdot(squares, deviations)
    mean, second_moment, third_moment = power_sums / resampler.unit_count
    variance = second_moment - mean**2
    third_cumulant = third_moment - 3 * mean * variance - mean**3
    skewness = third_cumulant / np.where(variance > 0, variance, np.inf) ** 1.5
    return -skewness / (6 * resampler.unit_count**0.5), has_essential_unit


def _describe_unusable_draws(
    statistics: _Statistics, deviations: FloatArray, is_inestimable: BoolArray
) -> list[str]:
    """Count in notes the draws that lose rank, and those in which an expression is undefined."""
    is_undefined = np.isnan(deviations) & ~is_inestimable & ~np.isnan(statistics.estimates[:, None])
    return [
        f"{mask.any(axis=0).sum():,} of {mask.shape[1]:,} draws {cause}, and are left out for "
        f"{format_list([statistics.labels[k] for k in np.flatnonzero(mask.any(axis=1))])}."
        for mask, cause in ((is_inestimable, "lose rank"), (is_undefined, "have no defined value"))
        if mask.any()
    ]


class BootstrapDistribution(NamedTuple):
    """The draws of a statistic minus its estimate, and the constants of the BCa adjustment."""

    deviations: FloatArray
    bias: float = 0.0
    acceleration: float = 0.0

    @classmethod
    def from_deviations(
        cls, deviations: FloatArray, acceleration: float | None
    ) -> BootstrapDistribution:
        """Build the BCa distribution, or the percentile one if ``acceleration`` is None."""
        if acceleration is None:
            return cls(deviations)
        return cls(deviations, _compute_normal_score(deviations, 0.0), acceleration)

    def compute_interval_levels(self, alpha: float) -> FloatArray:
        """Compute the probabilities whose quantiles are the limits at level ``1 - alpha``."""
        scores = self.bias + special.ndtri(alpha / 2) * np.array([1, -1])
        divisors = np.maximum(1 - self.acceleration * scores, 1e-12)
        levels: FloatArray = special.ndtr(self.bias + scores / divisors)
        return levels

    def compute_pvalue(self, null_deviation: float) -> float:
        """Compute the ``alpha`` at which an interval ends at ``null_deviation``."""
        score = _compute_normal_score(self.deviations, null_deviation) - self.bias
        divisor = max(1 + self.acceleration * score, 1e-12)
        pvalue = 2 * float(special.ndtr(-abs(score / divisor - self.bias)))
        return min(max(pvalue, 2 / (len(self.deviations) + 1)), 1.0)


def _compute_normal_score(deviations: FloatArray, value: float) -> float:
    """Compute the normal quantile of the share of ``deviations`` below ``value``."""
    lower_count = np.count_nonzero(deviations < value - _TIE_TOLERANCE)
    upper_count = np.count_nonzero(deviations <= value + _TIE_TOLERANCE)
    return float(special.ndtri((lower_count + upper_count + 1) / 2 / (len(deviations) + 1)))
