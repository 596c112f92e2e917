"""The estimation sample: row selection by ``subset`` and weights, and the resulting counts."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd

from olsformula.array_types import BoolArray, FloatArray
from olsformula.data.columns import Factor, Variable, get_missing_mask, to_numeric
from olsformula.data.dataset import ArgumentKey, ColumnKey, Dataset, r_indices_to_mask
from olsformula.data.temporal import TemporalArray
from olsformula.design.lag_options import freeze_shift_keys
from olsformula.design.model_spec import ModelSpec, parse_weights_expression
from olsformula.exceptions import DataError, describe_rows, format_count, format_list
from olsformula.formula.parser import parse_expression
from olsformula.formula.syntax import quote_name
from olsformula.transforms.interpreter import Interpreter, find_names
from olsformula.transforms.state import TransformState
from olsformula.validation import make_argument_error

ZERO_WEIGHT = "weight zero"
SINGLETONS = "singletons"
TREATED_THROUGHOUT = "treated throughout"
_MAX_FREQUENCY = 2.0**53  # the limit of exact integers in float64
_MAX_LISTED_VALUES = 3


class RowCounts(NamedTuple):
    """The single source of a fit's observation counts."""

    nobs: int
    n_dropped: int
    dropped_counts: dict[ColumnKey, int]  # a row with two missing values counts under both columns
    log_weight_sum: float  # for the log-likelihood
    absorbed_rank: int = 0  # the number of absorbed parameters
    recoverable_row_count: int | None = 0  # that `update()` adds after `step`; None if deferred

    @classmethod
    def from_selection(
        cls,
        selection: RowSelection,
        row_count: int,
        nobs: int = 0,
        missing_counts: dict[ColumnKey, int] | None = None,
        log_weight_sum: float = 0.0,
    ) -> RowCounts:
        """Build the counts for ``row_count`` input rows, with ``nobs`` observations used."""
        mask, zero_count = selection.mask, selection.zero_weight_count
        eligible_count = zero_count + (
            row_count if mask is None else selection.count_observations(mask)
        )
        dropped = (missing_counts or {}) | ({ZERO_WEIGHT: zero_count} if zero_count else {})
        return cls(nobs, eligible_count - nobs, dropped, log_weight_sum)

    def count_parameters(self, rank: int) -> int:
        """Return ``rank``, that of the model matrix, plus the absorbed rank."""
        return rank + self.absorbed_rank

    def compute_df_resid(self, rank: int) -> int:
        """Return the residual degrees of freedom for a model matrix of ``rank``."""
        return self.nobs - self.count_parameters(rank)

    @property
    def missing_value_hint(self) -> str:
        """A hint naming a column whose missing values drop more than ``nobs`` rows, or ""."""
        key = max(self.dropped_counts, key=self.dropped_counts.__getitem__, default=ZERO_WEIGHT)
        if (
            not isinstance(key, str)
            or key in (ZERO_WEIGHT, SINGLETONS, TREATED_THROUGHOUT)
            or self.dropped_counts[key] <= self.nobs
        ):
            return ""
        return (
            f" {key!r} is missing in the most rows, {self.dropped_counts[key]:,}. Fill it, or "
            f"remove it: if '.' includes it, write . - {quote_name(key)}"
        )

    def merge(self, other: RowCounts) -> RowCounts:
        """Add the counts of two chunks."""
        return RowCounts(
            self.nobs + other.nobs,
            self.n_dropped + other.n_dropped,
            dict(Counter(self.dropped_counts) + Counter(other.dropped_counts)),
            self.log_weight_sum + other.log_weight_sum,
        )


def check_nonempty_sample(counts: RowCounts) -> None:
    """Raise `DataError`, with the causes, if ``counts`` has no observations."""
    if not counts.nobs:
        causes = ", ".join(
            f"{name!r} in {format_count(n, 'row')}" for name, n in counts.dropped_counts.items()
        )
        raise DataError(
            f"No rows are left to fit. Values are missing: {causes}.{counts.missing_value_hint}"
            if causes
            else "No rows to fit: the data is empty, the subset selects none, or all counts are 0."
        )


class RowSelection(NamedTuple):
    """The rows within the subset that have a nonzero weight and a nonzero frequency.

    The fit treats all other rows as absent from the data.
    """

    mask: BoolArray | None  # None for all
    weights: FloatArray | None
    zero_weight_count: int
    frequencies: FloatArray | None = None  # for all input rows

    def count_observations(self, mask: BoolArray) -> int:
        """Count the observations in the rows of ``mask``. A missing frequency counts as 1."""
        if self.frequencies is None:
            return int(np.count_nonzero(mask))
        return int(np.nan_to_num(self.frequencies[mask], nan=1.0).sum())


def select_rows(spec: ModelSpec, data: Dataset, transform_state: TransformState) -> RowSelection:
    """Select the rows of ``data`` by the subset, weights and frequencies of ``spec``.

    Also store the frequencies and the keys of lags in ``transform_state``.
    """
    freeze_shift_keys(spec, data, transform_state)
    weights_key, counts_key = spec.options.weights, spec.options.freq_weights
    if counts_key is None:
        selection = RowSelection(_evaluate_subset(spec, data, transform_state), None, 0)
    else:
        transform_state.frequencies = counts = require_numeric(
            data.columns[counts_key], f"The counts {counts_key!r}"
        )
        subset = _evaluate_subset(spec, data, transform_state)
        selection = RowSelection(
            _select_nonzero_counts(counts, subset, counts_key, data.index), None, 0, counts
        )
    if weights_key is None:
        return selection
    mask = selection.mask
    weights = evaluate_weights(weights_key, spec, data, transform_state, mask)
    is_zero = (weights == 0) if mask is None else (weights == 0) & mask
    if zero_count := selection.count_observations(is_zero):
        mask = ~is_zero if mask is None else mask & ~is_zero
    return RowSelection(mask, weights, zero_count, selection.frequencies)


def evaluate_weights(
    key: ColumnKey,
    spec: ModelSpec,
    data: Dataset,
    transform_state: TransformState,
    mask: BoolArray | None,
) -> FloatArray:
    """Evaluate the weights column or expression ``key`` for all input rows.

    Rows where the expression is undefined get an infinite weight.
    """
    subject, node = f"The weights {key!r}", parse_weights_expression(key, data.columns)
    if node is None:
        return require_numeric(data.columns[key], subject)
    interpreter = Interpreter(
        str(key), data.columns, data.index, spec.env, transform_state, mask, scope="weights"
    )
    weights = require_numeric(interpreter.evaluate_variable(node), subject)
    if interpreter.undefined_mask is None:
        return weights
    return np.where(interpreter.undefined_mask & np.isnan(weights), np.inf, weights)


def _evaluate_subset(
    spec: ModelSpec, data: Dataset, transform_state: TransformState
) -> BoolArray | None:
    """Evaluate the ``subset`` option to a mask, or return None if it is not set."""
    subset = spec.options.subset
    if subset is None:
        return None
    condition: Variable | TemporalArray
    if isinstance(subset, ArgumentKey):
        condition = data.columns[subset]
    else:
        # A separate scope: mean(x) uses all rows here, and the selected rows in the formula.
        interpreter = Interpreter(
            subset, data.columns, data.index, spec.env, transform_state, scope="subset"
        )
        node = parse_expression(subset)
        if not find_names(node) and transform_state.has_all_rows:
            return r_indices_to_mask(interpreter.evaluate(node), data.row_count)
        condition = interpreter.evaluate_variable(node)
    if isinstance(condition, Factor) and condition.is_logical:
        mask: BoolArray = condition.codes == 1
        return mask
    if get_missing_mask(condition).all():
        return np.zeros(len(data.index), dtype=bool)
    constraint = "true or false for each row, as in 'year >= 2010'"
    value = subset if isinstance(subset, str) else condition
    raise make_argument_error("subset", constraint, value, "", DataError)


def _select_nonzero_counts(
    counts: FloatArray, subset: BoolArray | None, key: ColumnKey, index: pd.Index
) -> BoolArray:
    """Validate ``counts``, and return a mask of the ``subset`` rows with a nonzero count.

    Rows with a missing count stay selected, and are dropped when the model frame is built.
    """
    mask: BoolArray = counts != 0 if subset is None else subset & (counts != 0)

    def reject_rows(is_invalid: BoolArray, problem: str, hint: str) -> None:
        if (is_invalid := is_invalid & mask).any():
            values = format_list(pd.unique(counts[is_invalid])[:_MAX_LISTED_VALUES].tolist())
            description = describe_rows(index, is_invalid)
            raise DataError(f"The counts {key!r} are {problem} in {description}: {values}. {hint}")

    reject_rows(counts < 0, "negative", "Fix or drop those rows.")
    reject_rows(counts > _MAX_FREQUENCY, "too large", "Fix or drop those rows.")
    reject_rows(
        counts > np.floor(counts),
        "not whole numbers",
        "freq_weights says how many times each row occurred. If these are counts with rounding "
        "error, round them. If they are a survey's sampling weights, pass them as weights=, with "
        "cov_type='HC1'.",
    )
    return mask


def require_numeric(value: Variable | TemporalArray, subject: str) -> FloatArray:
    """Convert ``value`` to floats. ``subject`` names it in the error if it is not numeric."""
    try:
        result: FloatArray = to_numeric(value)
    except DataError as error:
        raise DataError(f"{subject} must be numeric or boolean. {error}") from None
    return result
