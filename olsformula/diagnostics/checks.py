"""The result of one assumption check, and its statuses.

A problem must be both statistically and practically significant, since every test rejects with
enough rows.
"""

import math
from typing import Any, NamedTuple

from olsformula.diagnostics.residuals import (
    TestResult,
)

OK, PROBLEM, UNTESTED = "ok", "problem", "not tested"
NEGLIGIBLE, WITHIN_CHANCE = "negligible", "within chance"
ALLOWED_FOR, UNCONFIRMED = "allowed for", "unconfirmed"
INCONCLUSIVE = "inconclusive"
MIN_SSR_FRACTION = 0.01  # the smallest practically significant fraction of the SSR


class CheckResult(NamedTuple):
    """One row of a diagnosis. ``labels`` names the offending rows or terms, worst first."""

    test: str
    statistic: float = math.nan
    pvalue: float = math.nan
    effect: float = math.nan
    status: str = UNTESTED
    labels: tuple[Any, ...] = ()
    finding: str = ""
    next_step: str = ""

    @classmethod
    def from_test_result(
        cls, test: str, test_result: TestResult, alpha: float, is_material: bool
    ) -> CheckResult:
        """Classify `test_result` at level `alpha`. A problem also requires `is_material`."""
        if math.isnan(test_result.pvalue):
            return cls(test)
        status = OK if test_result.pvalue >= alpha else PROBLEM if is_material else NEGLIGIBLE
        return cls(test, test_result.statistic, test_result.pvalue, test_result.effect, status)

    @property
    def is_problem(self) -> bool:
        return self.status == PROBLEM

    def downgrade_status(self, status: str) -> CheckResult:
        """Replace a problem status with `status`. Other results are returned unchanged."""
        return self._replace(status=status, next_step="") if self.is_problem else self

    def add_advice(self, finding: str, next_step: str, labels: tuple[Any, ...] = ()) -> CheckResult:
        """Attach `finding`, `next_step` and `labels` if this result is a problem."""
        if not self.is_problem:
            return self
        return self._replace(finding=finding, next_step=next_step, labels=labels)
