"""Multivariate analysis of variance: a test of each term on all responses at once."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, special

from olsformula.array_types import FloatArray
from olsformula.estimation.batch import ModelBatch
from olsformula.estimation.covariance_interface import resolve_cov_type
from olsformula.estimation.joint_responses import JointResponses, fit_joint_responses
from olsformula.exceptions import DataError, OlsFormulaError, format_count
from olsformula.inference.anova import (
    format_adjustment_note,
    iter_term_contributions,
    parse_anova_type,
)
from olsformula.tables.results import ResultTable, build_result_table
from olsformula.validation import check_choice, make_argument_error

_COLUMNS = ["df", "statistic", "F", "df_num", "df_denom", "pvalue"]


class Approximation(NamedTuple):
    """A multivariate statistic, and ``F * df_num / df_denom`` for its approximate F test."""

    statistic: float
    ratio: float
    df_num: float
    df_denom: float


# Each function takes the min(p, q) largest eigenvalues of E⁻¹H, for p responses and a term with q
# degrees of freedom.


def _compute_pillai(eigenvalues: FloatArray, p: int, q: int, df_resid: int) -> Approximation:
    trace, s = (eigenvalues / (1 + eigenvalues)).sum(), len(eigenvalues)
    return Approximation(
        trace, trace / (1 / (1 + eigenvalues)).sum(), p * q, s * (df_resid - p + s)
    )


def _compute_wilks(eigenvalues: FloatArray, p: int, q: int, df_resid: int) -> Approximation:
    log_inverse = np.log1p(eigenvalues).sum()
    root = math.sqrt(((p * q) ** 2 - 4) / (p * p + q * q - 5)) if p * q > 2 else 1.0
    df_denom = (df_resid - (p - q + 1) / 2) * root - p * q / 2 + 1
    return Approximation(math.exp(-log_inverse), math.expm1(log_inverse / root), p * q, df_denom)


def _compute_hotelling(eigenvalues: FloatArray, p: int, q: int, df_resid: int) -> Approximation:
    trace, s = eigenvalues.sum(), len(eigenvalues)
    return Approximation(trace, trace / s, p * q, s * (df_resid - p - 1) + 2)


def _compute_roy(eigenvalues: FloatArray, p: int, q: int, df_resid: int) -> Approximation:
    return Approximation(eigenvalues[0], eigenvalues[0], max(p, q), df_resid - max(p, q) + q)


_TESTS: dict[str, Callable[[FloatArray, int, int, int], Approximation]] = {
    "Pillai": _compute_pillai,
    "Wilks": _compute_wilks,
    "Hotelling-Lawley": _compute_hotelling,
    "Roy": _compute_roy,
}


def compute_manova(batch: ModelBatch, type: int | str, test: str) -> ResultTable:
    """Build the table of the multivariate ``test`` of each term, for each group of ``batch``."""
    anova_type = parse_anova_type(type)
    check_choice("test", test, _TESTS)
    _check_batch(batch)
    # As an expression, cbind() takes no names for its arguments.
    spec = batch.resolve_response(f"cbind({', '.join(map(str, batch.responses))})")
    groups = batch.groups
    joint_fits = {}
    for index, key in enumerate(groups.keys if groups else [()]):
        try:
            data = groups.select_group(index) if groups else batch.data
            joint_fits[key] = fit_joint_responses(spec, data)
        except OlsFormulaError as error:
            if key:
                error.add_note(f"This error is for group {key!r}. To omit it, pass subset=.")
            raise
    tables = {key: _compute_tests(joint, anova_type, test) for key, joint in joint_fits.items()}
    frame = pd.concat(tables, names=[*batch.key_names[:-1], "term"]) if groups else tables[()]
    notes = [format_adjustment_note(anova_type)]
    if test == "Roy":
        notes.append("Roy's F is an upper bound, so its p-value is a lower bound.")
    if dropped_count := sum(joint.fits[0].counts.n_dropped for joint in joint_fits.values()):
        count = format_count(dropped_count, "row")
        notes.append(f"The tests use rows that are complete in all responses, and omit {count}.")
    title = f"Type {'I' * anova_type} MANOVA of {spec.formula.response}: {test}"
    return build_result_table(frame, title, notes)


def _check_batch(batch: ModelBatch) -> None:
    """Raise unless ``batch`` holds the data of classical regressions of several responses."""
    formula = batch.joint_spec.formula
    if len(batch.responses) < 2:
        raise DataError(
            f"test_multivariate() needs several responses; got {formula.response}. "
            "Write fit_each('cbind(y1, y2) ~ x', data)."
        )
    if not hasattr(batch, "data"):
        raise DataError(
            "test_multivariate() needs the data of fit_each(), which these models do not hold, as "
            "after pickling. Call fit_each() with cbind() again."
        )
    if formula.instrument_part:
        raise DataError(
            "test_multivariate() is defined for ordinary least squares, and these models have "
            "instruments. Use f_test() on each model."
        )
    if (cov_type := resolve_cov_type(batch.joint_spec.options)) != "classical":
        advice = "Fit without cov_type and cluster, or use tidy(adjust='holm') for robust tests."
        raise make_argument_error(
            "cov_type", "'classical' for test_multivariate()", cov_type, advice
        )


def _compute_tests(joint: JointResponses, anova_type: int, test: str) -> pd.DataFrame:
    """Compute the row of ``test`` for each term. A term that is wholly aliased has NaN."""
    fits, rows = joint.fits, []
    by_response = [iter_term_contributions(fit, anova_type) for fit in fits]
    for contributions in zip(*by_response, strict=True):
        if not (df := contributions[0].df):
            rows.append([0, *[math.nan] * 5])
            continue
        effects = np.array([contribution.qty[:df] for contribution in contributions])
        whitened = linalg.solve_triangular(joint.residual_root, effects, trans="T")
        statistic, ratio, df_num, df_denom = _TESTS[test](
            linalg.svdvals(whitened) ** 2, len(fits), df, fits[0].df_resid
        )
        f = ratio * df_denom / df_num if df_denom > 0 else math.nan
        rows.append([df, statistic, f, df_num, df_denom, special.fdtrc(df_num, df_denom, f)])
    labels = list(fits[0].design.formula.term_labels)
    return pd.DataFrame(rows, labels, _COLUMNS, dtype=float).astype({"df": int})
