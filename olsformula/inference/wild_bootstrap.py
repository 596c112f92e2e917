"""The restricted wild bootstrap of a t test, by cluster or by row, computed from cluster sums.

Let u be the rows' loadings on a combination of Q'y, scaled to unit norm, and e the residuals. If
the null value is d below the estimate, the restricted residuals are ``e + d u``. A draw multiplies
them by one multiplier per cluster. Its estimate and cluster scores are linear in d, so five
coefficients give its t statistic under every null (Roodman and others, 2019).
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from olsformula.array_types import FloatArray
from olsformula.covariance.centering import center_interactions
from olsformula.covariance.wild_components import WildComponent, build_wild_components
from olsformula.estimation.covariance_interface import COVARIANCE_ESTIMATORS
from olsformula.estimation.estimates import check_alpha
from olsformula.estimation.result import FitResult
from olsformula.estimation.solution import RegressionSolution
from olsformula.estimation.update import expand_frequency_weights
from olsformula.exceptions import OlsFormulaError, emit_warning
from olsformula.inference.hypotheses import (
    UNADJUSTED_DIFFERENCE_NOTE,
    build_estimates_table,
    compute_t_table,
)
from olsformula.norms import compute_row_norms
from olsformula.tables.results import ResultTable
from olsformula.validation import check_choice, check_integer, create_rng

_TIE_TOLERANCE = 1e-9  # relative, between squared statistics
_BRACKET_DISTANCES = 2.0 ** np.arange(14, -8, -0.25)  # in standard errors, to bracket a limit
_BISECTION_ITERATIONS = 40
_MULTIPLIER_DISTRIBUTIONS = {
    "rademacher": np.array([-1.0, 1.0]),
    "webb": np.outer([-1, 1], np.sqrt([0.5, 1.0, 1.5])).ravel(),
}
_DRAW_BLOCK_ENTRIES = 50_000
_MAX_DRAWS = 10_000_000  # each takes 80 bytes at the peak
_MIN_DRAWS_PER_BLOCK = 8
_MAX_PRECOMPUTED_CLUSTERS = 2_000


def enumerate_multipliers(
    values: FloatArray, cluster_count: int, block_size: int
) -> Iterator[FloatArray]:
    """Yield every assignment of ``values`` to clusters, in blocks of draws x clusters."""
    shape, pattern_count = (len(values),) * cluster_count, len(values) ** cluster_count
    for start in range(0, pattern_count, block_size):
        indices = np.arange(start, min(start + block_size, pattern_count))
        yield values.take(np.column_stack(np.unravel_index(indices, shape)))


def sample_multipliers(
    values: FloatArray,
    cluster_count: int,
    block_size: int,
    draw_count: int,
    rng: np.random.Generator,
) -> Iterator[FloatArray]:
    """Yield a row of ones for the sample, then draws that do not depend on ``block_size``."""
    yield np.ones((1, cluster_count))
    for start in range(0, draw_count, block_size):
        shape = (min(block_size, draw_count - start), cluster_count)
        yield values[rng.integers(len(values), size=shape)]


class WildDistribution(NamedTuple):
    """Per draw, a quartic in the sample's t that is nonnegative if the draw is as extreme."""

    quartics: FloatArray  # powers x draws
    standard_error: float  # the sample's standard error, with no small-sample factor

    @classmethod
    def from_components(
        cls,
        residuals: WildComponent,
        loadings: WildComponent,
        multiplier_blocks: Iterable[FloatArray],
    ) -> WildDistribution:
        """Compute the quartic coefficients of every draw in ``multiplier_blocks``."""
        standard_error = float(np.linalg.norm(residuals.scores))
        quartics = [
            _compute_quartics(residuals, loadings, standard_error, block)
            for block in multiplier_blocks
        ]
        return cls(np.hstack(quartics), standard_error)

    def compute_pvalue(self, distance: float) -> float:
        """Compute the p-value of the null value that is ``distance`` below the estimate."""
        t = distance / self.standard_error
        powers = (t / max(abs(t), 1)) ** np.arange(5) * max(abs(t), 1.0) ** np.arange(-4, 1)
        return float(np.count_nonzero(powers @ self.quartics >= 0) / self.quartics.shape[1])

    def find_interval_margin(self, alpha: float, side: int) -> float:
        """Find the largest distance not rejected at ``alpha``; ``side`` is 1 below, -1 above."""
        accepted_distance, rejected_distance = 0.0, np.inf
        # The p-value is not monotonic in the distance, so the search starts at the largest.
        for distance in _BRACKET_DISTANCES * self.standard_error:
            if self.compute_pvalue(side * distance) > alpha:
                accepted_distance = distance
                break
            rejected_distance = distance
        if rejected_distance == np.inf:
            return rejected_distance
        for _ in range(_BISECTION_ITERATIONS):
            middle = (accepted_distance + rejected_distance) / 2
            if self.compute_pvalue(side * middle) > alpha:
                accepted_distance = middle
            else:
                rejected_distance = middle
        return accepted_distance


def _compute_quartics(
    residuals: WildComponent,
    loadings: WildComponent,
    standard_error: float,
    multipliers: FloatArray,
) -> FloatArray:
    """Compute the quartic coefficients of each row of ``multipliers``; shape (5, draws)."""
    # Equal multipliers reproduce the sample. Adding that term separately keeps ties exact.
    common_multiplier = multipliers[:, 0]
    deviations = multipliers - common_multiplier[:, None]
    constant, scores = residuals.evaluate_draws(deviations)
    scores += common_multiplier[:, None] * residuals.scores
    slope, score_slopes = loadings.evaluate_draws(deviations)
    constant, slope = constant / standard_error, slope + common_multiplier
    variance = (
        np.einsum("bg,bg->b", scores, scores) / standard_error**2,
        np.einsum("bg,bg->b", scores, score_slopes) * 2 / standard_error,
        np.einsum("bg,bg->b", score_slopes, score_slopes),
    )
    quartics = np.zeros((5, len(multipliers)))
    quartics[:3] = constant**2, 2 * constant * slope, slope**2
    quartics[2:] -= (1 - _TIE_TOLERANCE) * np.array(variance)
    return quartics


def run_wild_bootstrap(
    fit: FitResult, hypotheses: Any, draws: int, distribution: str, alpha: float, seed: Any
) -> ResultTable:
    """Build the t table of ``hypotheses``, with wild bootstrap p-values and intervals."""
    check_integer("draws", draws, 1, _MAX_DRAWS)
    check_alpha(alpha)
    check_choice("distribution", distribution, _MULTIPLIER_DISTRIBUTIONS)
    fit = _attach_bootstrap_covariance(fit)
    table, (distances, coordinates) = compute_t_table(fit, hypotheses, alpha)
    (cluster_count,) = fit.covariance.cluster_counts or (fit.counts.nobs,)
    # All hypotheses use the same draws, so that no result depends on the other hypotheses.
    plan = _MultiplierPlan(
        distribution, cluster_count, int(draws), int(create_rng(seed).integers(2**63))
    )
    results = np.full((len(table), 3), np.nan)
    regression, norms = center_interactions(fit), compute_row_norms(coordinates)
    for k in np.flatnonzero(table["se"] > 0):
        wild_distribution = _compute_wild_distribution(regression, coordinates[k] / norms[k], plan)
        scale = fit.sigma * norms[k]
        limits = (
            distances[k] - side * scale * wild_distribution.find_interval_margin(alpha, side)
            for side in (1, -1)
        )
        results[k] = wild_distribution.compute_pvalue(distances[k] / scale), *limits
    table[["pvalue", "lower", "upper"]] = results
    if np.isinf(results).any():
        emit_warning(
            f"The interval is unbounded: for any null value, more than {100 * alpha:g}% of "
            f"the draws are as extreme as the sample. {plan.advice}"
        )
    note = f"p-values and intervals are from {plan}, with the hypothesis imposed."
    title = f"Wild bootstrap by {'cluster' if fit.covariance.cluster_counts else 'row'}"
    return build_estimates_table(fit, table, title, alpha, UNADJUSTED_DIFFERENCE_NOTE, note)


def check_independent_units(fit: FitResult, purpose: str) -> None:
    """Raise unless the covariance of ``fit`` takes its rows or its clusters as independent."""
    covariance = fit.covariance
    if len(covariance.cluster_counts) > 1:
        raise OlsFormulaError(
            f"{purpose} needs one `cluster` dimension; got "
            f"{len(covariance.cluster_counts)}. Choose one with with_cov(cluster=) first."
        )
    if "maxlags" in covariance.supported_options:
        raise OlsFormulaError(
            f"{purpose} would ignore the correlation over time that {covariance.name} "
            "allows for. Put correlated rows in the same cluster, with with_cov(cluster=), first."
        )


def _attach_bootstrap_covariance(fit: FitResult) -> FitResult:
    """Return ``fit`` under CR1 or HC1, whose t statistic is the one that is bootstrapped."""
    covariance = fit.covariance
    check_independent_units(fit, "The wild bootstrap")
    if not covariance.cluster_counts:
        fit, _ = expand_frequency_weights(fit, "wild_bootstrap() without clusters")
    name = "CR1" if covariance.cluster_counts else "HC1"
    if name == covariance.name:
        return fit
    return replace(fit, covariance=COVARIANCE_ESTIMATORS[name].from_regression(name, fit))


class _MultiplierPlan(NamedTuple):
    """The distribution, number and seed of the bootstrap multipliers."""

    distribution: str
    cluster_count: int  # or rows
    draw_count: int
    seed: int

    @property
    def pattern_count(self) -> int:
        """The number of distinct multiplier patterns, counting at most 64 clusters."""
        return int(len(_MULTIPLIER_DISTRIBUTIONS[self.distribution]) ** min(self.cluster_count, 64))

    def iter_multipliers(self, block_size: int) -> Iterator[FloatArray]:
        """Iterate over all patterns if ``draw_count`` covers them, or else over random draws."""
        values = _MULTIPLIER_DISTRIBUTIONS[self.distribution]
        if self.pattern_count <= self.draw_count:
            return enumerate_multipliers(values, self.cluster_count, block_size)
        rng = np.random.default_rng(self.seed)
        return sample_multipliers(values, self.cluster_count, block_size, self.draw_count, rng)

    @property
    def advice(self) -> str:
        """A hint for the warning about an unbounded interval."""
        if self.distribution == "rademacher" and self.pattern_count <= self.draw_count:
            return (
                f"Signs make only {self.pattern_count:,} patterns. distribution='webb' makes more."
            )
        return "There are too few draws, or too few clusters inform this estimate."

    def __str__(self) -> str:
        if self.pattern_count <= self.draw_count:
            return f"all {self.pattern_count:,} {self.distribution.title()} patterns"
        return f"{self.draw_count:,} {self.distribution.title()} draws"


def _compute_wild_distribution(
    fit: RegressionSolution, direction: FloatArray, plan: _MultiplierPlan
) -> WildDistribution:
    """Compute the bootstrap distribution of ``direction @ qty``."""
    residuals, loadings, column_count = build_wild_components(fit, direction)
    if plan.cluster_count <= min(2 * column_count, plan.draw_count, _MAX_PRECOMPUTED_CLUSTERS):
        residuals = residuals.precompute_matrix(_choose_draws_per_block(column_count))
        loadings = loadings.precompute_matrix(_choose_draws_per_block(column_count))
        column_count = 0
    block_size = _choose_draws_per_block(max(column_count, plan.cluster_count))
    return WildDistribution.from_components(residuals, loadings, plan.iter_multipliers(block_size))


def _choose_draws_per_block(column_count: int) -> int:
    """Choose how many draws of ``column_count`` entries to generate per block."""
    return max(_DRAW_BLOCK_ENTRIES // column_count, _MIN_DRAWS_PER_BLOCK)
