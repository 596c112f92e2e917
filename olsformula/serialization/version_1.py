"""Behavior that only models from version 1 files have, so that they keep their saved numbers."""

from typing import Any

from olsformula.array_types import FloatArray
from olsformula.covariance.cr2 import CR2Covariance
from olsformula.data.columns import is_per_row, to_numeric
from olsformula.data.temporal import TemporalArray, is_temporal
from olsformula.estimation.covariance_interface import Covariance
from olsformula.estimation.estimates import FTest, LinearCombinations
from olsformula.estimation.solution import RegressionSolution
from olsformula.transforms.registry import Arguments, Builtin
from olsformula.transforms.state import StateFitter
from olsformula.transforms.temporal import coerce_temporal
from olsformula.transforms.temporal_methods import TimeSemantics


class DayCountSemantics(TimeSemantics):
    """Evaluate columns of dates and durations as numbers of days."""

    def convert_operands(self, left: Any, right: Any) -> list[Any]:
        """Convert times in `left` and `right` to days, unless both are constants."""
        if not (is_per_row(left) or is_per_row(right)):
            return [left, right]
        return [
            to_numeric(side) if is_temporal(side) else side
            for side in coerce_temporal([left, right])
        ]

    def call_builtin(
        self, name: str, builtin: Builtin, arguments: Arguments, fit_state: StateFitter
    ) -> Any:
        """Call the numeric form of `builtin`, whatever the types of `arguments`."""
        return builtin(arguments, fit_state)

    def convert_result(self, result: Any) -> Any:
        """Convert a `result` that holds times to days."""
        return to_numeric(result) if isinstance(result, TemporalArray) else result


class Version1CR2Covariance(CR2Covariance):
    """CR2 without score moments: joint tests and predictions have G - 1 degrees of freedom."""

    @property
    def note(self) -> str:
        return (
            "As when this model was saved, joint tests and prediction intervals have one degree of "
            "freedom fewer than there are clusters. That is too confident: fit the model again."
        )

    def compute_mean_df(
        self, fit: RegressionSolution, coordinates: FloatArray
    ) -> FloatArray | float:
        """Return G - 1 for any `coordinates`."""
        return self.df

    def compute_wald_test(self, fit: RegressionSolution, combinations: LinearCombinations) -> FTest:
        """Test several `combinations` without Hotelling's correction."""
        if len(combinations.values) == 1:
            return super().compute_wald_test(fit, combinations)
        return Covariance.compute_wald_test(self, fit, combinations)
