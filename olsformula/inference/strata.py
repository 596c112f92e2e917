"""The ANOVA table by error stratum, with the Greenhouse-Geisser correction."""

import math
from collections import defaultdict

import numpy as np
import pandas as pd
from scipy import special

from olsformula.array_types import IntArray
from olsformula.data.columns import Factor
from olsformula.data.dataset import Dataset
from olsformula.data.stream import StreamedData
from olsformula.design.model_spec import FitOptions
from olsformula.estimation.solution import SPAN_TOLERANCE
from olsformula.estimation.strata import (
    Experiment,
    Stratum,
    build_experiment,
    encode_cells,
    fit_strata,
)
from olsformula.estimation.submodels import TermTest
from olsformula.exceptions import DataError, emit_warning, format_count, format_list
from olsformula.tables.results import ResultTable, build_result_table

_CORRECTION_COLUMNS = ["epsilon", "pvalue_gg"]
_COLUMNS = ["df", "sum_sq", "mean_sq", "F", "pvalue", *_CORRECTION_COLUMNS]


def compute_stratified_anova(
    formula: str, data: Dataset | StreamedData, options: FitOptions
) -> ResultTable:
    """Build the sequential ANOVA table of each stratum in the ``Error()`` term of ``formula``."""
    if not isinstance(data, Dataset):
        raise DataError("`fit_aov` needs `data` in memory; got streamed data. Collect it first.")
    experiment = build_experiment(formula, data, options)
    term_labels = experiment.design.formula.term_labels
    strata, keys, rows = list(fit_strata(experiment)), [], []
    if not strata:
        raise DataError("`fit_aov` needs at least 2 complete rows; got 1.")
    for stratum in strata:
        epsilon, error = _estimate_epsilon(experiment, stratum), stratum.error
        for index, test in stratum.terms.items():
            keys.append((stratum.label, term_labels[index]))
            rows.append(_compute_term_row(test, error, epsilon))
        if error.df:
            keys.append((stratum.label, "Residuals"))
            rows.append([error.df, error.sum_sq, error.sum_sq / error.df, *[math.nan] * 4])
    frame = pd.DataFrame(rows, pd.MultiIndex.from_tuples(keys, names=["stratum", "term"]), _COLUMNS)
    notes = ["Each term is adjusted for those before it, and tested within its stratum."]
    if is_corrected := frame["epsilon"].notna().any():
        notes.append("pvalue_gg has the Greenhouse-Geisser correction, with the factor epsilon.")
    if dropped_count := experiment.frame.counts.n_dropped:
        notes.append(f"Missing values exclude {format_count(dropped_count, 'row')}.")
    for message in _describe_design_problems(term_labels, strata):
        emit_warning(message)
        notes.append(message)
    title = f"ANOVA of {experiment.design.formula.response} by stratum"
    return build_result_table(frame, title, notes, () if is_corrected else _CORRECTION_COLUMNS)


def _compute_term_row(test: TermTest, error: TermTest, epsilon: float) -> list[float]:
    """Compute the values of `_COLUMNS` for ``test``, against the ``error`` of its stratum."""
    is_testable = error.df and error.norm
    f = (test.norm / error.norm) ** 2 * error.df / test.df if is_testable else math.nan
    epsilon = epsilon if test.df > 1 else math.nan
    pvalue, corrected = (special.fdtrc(k * test.df, k * error.df, f) for k in (1.0, epsilon))
    return [test.df, test.sum_sq, test.sum_sq / test.df, f, pvalue, epsilon, corrected]


def _describe_design_problems(term_labels: tuple[str, ...], strata: list[Stratum]) -> list[str]:
    """Describe the terms that are in several ``strata`` or in none, and strata without error."""
    strata_by_term, messages = defaultdict(list), []
    for stratum in strata:
        for index in stratum.terms:
            strata_by_term[term_labels[index]].append(stratum.label)
    if split_terms := [term for term, labels in strata_by_term.items() if len(labels) > 1]:
        messages.append(
            f"The design is unbalanced, which puts {format_list(split_terms)} in several strata. "
            "Each row tests only the part of a term in its stratum. A mixed model combines them."
        )
    if aliased_terms := [term for term in term_labels if term not in strata_by_term]:
        messages.append(
            f"Aliasing with earlier terms leaves no row for {format_list(aliased_terms)}."
        )
    if untested := [stratum.label for stratum in strata if stratum.terms and not stratum.error.df]:
        messages.append(
            f"F is NaN in the strata with no residual degrees of freedom: {format_list(untested)}."
        )
    return messages


def _estimate_epsilon(experiment: Experiment, stratum: Stratum) -> float:
    """Estimate the Greenhouse-Geisser epsilon of ``stratum``; NaN if it has no repeated measures.

    The subjects are the levels of the first error term for which it has them.
    """
    if stratum.error.df and stratum.error.norm and any(t.df > 1 for t in stratum.terms.values()):
        for label, subjects in experiment.error_terms.items():
            if label == stratum.label:
                break
            if not math.isnan(epsilon := _estimate_subject_epsilon(experiment, stratum, subjects)):
                return epsilon
    return math.nan


def _estimate_subject_epsilon(
    experiment: Experiment, stratum: Stratum, subjects: IntArray
) -> float:
    """Estimate epsilon from the covariance of the residuals across the conditions of ``subjects``.

    Return NaN unless the terms of ``stratum`` share their within-subject factors, every subject has
    each condition equally often, and the stratum holds just the contrasts of those conditions.
    """
    design, frame, _ = experiment
    varying = experiment.find_varying_variables(subjects)
    within, *others = {frozenset(design.formula.terms[k]) & varying for k in stratum.terms}
    factors = [frame.variables[index] for index in within]
    if others or not all(isinstance(factor, Factor) for factor in factors):
        return math.nan
    conditions = encode_cells(frame, factors)
    subject_count, condition_count = int(subjects.max()) + 1, int(conditions.max()) + 1
    contrast_count = math.prod(int(encode_cells(frame, [factor]).max()) for factor in factors)
    cell_count = subject_count * condition_count
    if stratum.df != subject_count * contrast_count or cell_count > frame.row_count:
        return math.nan
    cells, residuals = (
        subjects * condition_count + conditions,
        stratum.residuals / stratum.error.norm,
    )
    counts = np.bincount(cells, minlength=cell_count)
    if np.ptp(counts):
        return math.nan
    means = np.bincount(cells, residuals) / counts
    if np.abs(residuals - means[cells]).max() > SPAN_TOLERANCE:
        return math.nan
    eigenvalues = np.linalg.svdvals(means.reshape(subject_count, condition_count)) ** 2
    return float(eigenvalues.sum() ** 2 / (contrast_count * (eigenvalues**2).sum()))
