"""The diagnostic tests of a model with instruments."""

import math
from typing import NamedTuple

import pandas as pd
from scipy import special

from olsformula.estimation.derived_regression import get_instrumentation
from olsformula.estimation.estimates import FTest
from olsformula.estimation.instrument_tests import (
    compute_overidentification_statistic,
    run_first_stage_tests,
    run_wu_hausman_test,
)
from olsformula.estimation.result import FitResult
from olsformula.inference.hypotheses import format_covariance_note
from olsformula.tables.results import ResultTable, build_result_table


class InstrumentTests(NamedTuple):
    """The results of `run_instrument_tests`."""

    first_stages: list[FTest]  # parallel to `list_endogenous_names`
    wu_hausman: FTest
    overidentification: tuple[float, int]  # a chi-squared statistic and its degrees of freedom


def list_endogenous_names(fit: FitResult) -> list[str]:
    """List the endogenous coefficients of ``fit`` that are not aliased."""
    return [fit.design.column_names[k] for k in get_instrumentation(fit).endogenous_columns]


def run_instrument_tests(fit: FitResult) -> InstrumentTests:
    """Run the tests under the covariance of ``fit``, or return those that it was saved with."""
    return _get_saved_tests(fit) or InstrumentTests(
        run_first_stage_tests(fit),
        run_wu_hausman_test(fit),
        compute_overidentification_statistic(fit),
    )


def compute_first_stage_f(fit: FitResult) -> dict[str, float]:
    """Compute the F statistic of the instruments, by endogenous coefficient."""
    saved_tests = _get_saved_tests(fit)
    tests = saved_tests.first_stages if saved_tests else run_first_stage_tests(fit)
    return {name: test.F for name, test in zip(list_endogenous_names(fit), tests, strict=True)}


def _get_saved_tests(fit: FitResult) -> InstrumentTests | None:
    """Return the instrument tests that were saved with ``fit``, or None."""
    return fit.saved_results.instrument_tests if fit.saved_results else None


def build_instrument_test_table(fit: FitResult) -> ResultTable:
    """Build the table of the tests of ``fit``, in the order and with the labels of R's ivreg."""
    first_stages, wu_hausman, (statistic, df) = run_instrument_tests(fit)
    names = list_endogenous_names(fit)
    labels = [f"Weak instruments{f' ({name})' * (len(names) > 1)}" for name in names]
    last_label = "Hansen's J" if fit.covariance.is_robust else "Sargan"
    frame = pd.DataFrame(
        [*first_stages, wu_hausman, (statistic, df, math.nan, special.chdtrc(df, statistic))],
        [*labels, "Wu-Hausman", last_label],
        ["statistic", "df_num", "df_denom", "pvalue"],
    )
    last_note = (
        "is chi-squared, and its null hypothesis is that all instruments give the same estimates."
        if df
        else "needs more instruments than endogenous regressors."
    )
    notes = [
        "Wu-Hausman's null hypothesis is that least squares is consistent.",
        f"{last_label} {last_note}",
        format_covariance_note(fit),
    ]
    return build_result_table(frame, "Tests of the instruments", notes)
