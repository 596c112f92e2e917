"""The summary's rows and notes for ``sunab()`` terms, whose effects it shows by period."""

from collections.abc import Iterator, Sequence

import numpy as np

from olsformula.estimation.estimability import label_unidentified
from olsformula.estimation.estimates import Estimates
from olsformula.estimation.result import FitResult
from olsformula.exceptions import format_count
from olsformula.inference.event_study import build_average_contrasts, find_sunab_terms
from olsformula.transforms.categorical import format_level_suffix
from olsformula.transforms.cohorts import get_cohort_state, is_sunab_call


def select_summary_rows(fit: FitResult, indices: Sequence[int]) -> tuple[list[str], Estimates]:
    """Return the labels and estimates of the coefficients at `indices`.

    A ``sunab()`` term whose coefficients are all among them is replaced by its effects by period.
    """
    design, labels, parts = fit.design, label_unidentified(fit), [fit.coefficient_estimates]
    rows = list(indices)
    for name, call in find_sunab_terms(fit).items():
        columns = design.term_columns[design.formula.term_labels.index(name)]
        if set(columns) <= set(rows):
            periods, contrasts = build_average_contrasts(fit, call, "period")
            start = rows.index(columns[0])
            rows[start:start] = range(len(labels), len(labels) + len(periods))
            rows = [row for row in rows if row not in columns]
            labels += [name + format_level_suffix(period) for period in periods]
            parts.append(fit.compute_estimates(fit.combine_coefficients(contrasts)))
    df = parts[0].df
    if isinstance(df, np.ndarray):
        df = np.hstack([np.broadcast_to(part.df, part.se.shape) for part in parts])[rows]
    estimate, se = np.hstack([part[:2] for part in parts])[:, rows]
    return [labels[row] for row in rows], Estimates(estimate, se, df)


def describe_cohorts(fit: FitResult) -> Iterator[str]:
    """Yield a note that counts the treated cohorts and the controls of each ``sunab()``."""
    for node in fit.design.formula.variables:
        if not is_sunab_call(node, fit.spec.env):
            continue
        state = get_cohort_state(node, fit.design.states)
        cohorts = format_count(len({cohort for _, cohort in state.cells}), "treated cohort")
        controls = ", ".join(
            f"{format_count(count, 'row')} whose cohort is {kind}"
            for kind, count in state.control_counts
        )
        qualifier = " (before any rows are dropped)" * bool(fit.counts.n_dropped)
        yield f"{node.label} has {cohorts}. Never treated{qualifier}: {controls}."
        if node.label in find_sunab_terms(fit):
            yield (
                "The effect in each period since treatment is an average over the cohorts. "
                "aggregate_effects() gives the overall effect, and tidy() each cohort's."
            )
