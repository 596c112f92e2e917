"""The report of ``diagnose``."""

import math
from collections.abc import Iterator, Mapping

import pandas as pd

from olsformula.diagnostics.checks import (
    ALLOWED_FOR,
    INCONCLUSIVE,
    NEGLIGIBLE,
    PROBLEM,
    UNCONFIRMED,
    UNTESTED,
    WITHIN_CHANCE,
    CheckResult,
)
from olsformula.diagnostics.diagnose import run_checks
from olsformula.estimation.result import FitResult
from olsformula.exceptions import format_count
from olsformula.tables.formatting import format_number, format_pvalue
from olsformula.tables.results import Report
from olsformula.tables.table import Grid, Row, Table

_STATUS_DESCRIPTIONS = {
    NEGLIGIBLE: "more than chance, but too small to matter",
    WITHIN_CHANCE: "large, but no larger than chance can produce with these predictors",
    INCONCLUSIVE: "the estimates depend on these rows, and the test cannot tell whether "
    "they follow the same model as the others. Compare the fits with and without them",
    ALLOWED_FOR: "present, but the model's standard errors are robust to it",
    UNCONFIRMED: "not significant if unequal variance or correlation is allowed for",
    UNTESTED: "the model or its residuals leave nothing to test",
}


class Diagnosis(Report):
    """Checks of a model's assumptions, with a next step for each problem."""

    def __init__(self, fit: FitResult, alpha: float) -> None:
        self._results = run_checks(fit, alpha)
        rows = [_format_check_row(check, result) for check, result in self._results.items()]
        grid = Grid(["", "test", "statistic", "p-value", "status"], rows)
        problem_count = len(self.problems)
        problem_text = format_count(problem_count, "problem") if problem_count else "no problems"
        title = f"Diagnosis: {problem_text} found"
        super().__init__(Table(title, [grid], list(_build_diagnosis_notes(self._results, alpha))))

    @property
    def problems(self) -> list[str]:
        """The checks that found a problem."""
        return [check for check, result in self._results.items() if result.is_problem]

    @property
    def table(self) -> pd.DataFrame:
        """A row per check: ``test statistic pvalue effect status labels finding next_step``."""
        return pd.DataFrame(list(self._results.values()), pd.Index(self._results, name="check"))


def _format_check_row(check: str, result: CheckResult) -> Row:
    """Format the name, test, statistic, p-value and status of ``check`` as cells."""
    return [
        check.capitalize(),
        result.test,
        ""
        if math.isnan(result.statistic)
        else format_number(result.statistic, 2, scientific_below=1e-3),
        "" if math.isnan(result.pvalue) else format_pvalue(result.pvalue),
        result.status.upper() if result.status == PROBLEM else result.status,
    ]


def _build_diagnosis_notes(results: Mapping[str, CheckResult], alpha: float) -> Iterator[str]:
    """Yield each check's message and next step, then a legend of the statuses used."""
    # Problems with the same next step are listed together, and the step once after them.
    checks_by_step: dict[str, list[str]] = {}
    for check, result in results.items():
        checks_by_step.setdefault(result.next_step or check, []).append(check)
    for checks in checks_by_step.values():
        yield from (f"{c.capitalize()}: {results[c].finding}" for c in checks if results[c].finding)
        if results[checks[0]].is_problem:
            yield f"Next: {results[checks[0]].next_step}"
    # An untested check may have its own explanation.
    statuses = {r.status for r in results.values() if r.status != UNTESTED or not r.finding}
    yield from (
        f"{s.capitalize()}: {description}."
        for s, description in _STATUS_DESCRIPTIONS.items()
        if s in statuses
    )
    yield f"A problem has a p-value below alpha = {alpha:g}, and is large enough to matter."
