"""Average marginal effects: mean derivatives, and mean differences from a baseline.

Each is a linear combination of the coefficients, weighted by a mean of model rows. The rows are
summed by column block in one pass, without materializing the model matrix.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from olsformula.array_types import FloatArray
from olsformula.data.columns import Column
from olsformula.data.readers import take_rows
from olsformula.design.model_frame import ModelFrame, RowSource
from olsformula.estimation.estimates import check_alpha
from olsformula.estimation.options import load_extra_columns
from olsformula.estimation.result import FitResult
from olsformula.exceptions import DataError, OlsFormulaError, emit_warning, format_list
from olsformula.inference.hypotheses import build_estimates_table
from olsformula.prediction.counterfactual import (
    FocalVariable,
    PartialModelMatrix,
    build_counterfactual_frame,
    build_focal_variable,
    check_not_differenced,
    differentiate_model,
    find_shift_calls,
    get_focal_variables,
    select_dependent_terms,
)
from olsformula.prediction.group_sums import GroupSums, RowGroups
from olsformula.prediction.predictors import (
    Names,
    build_index,
    check_at,
    count_values,
    format_value,
    join_truncated,
    to_name_list,
    to_value_index,
    warn_inestimable,
)
from olsformula.prediction.spanned_columns import describe_spanned_columns, find_spanned_columns
from olsformula.tables.results import ResultTable

_MAX_SUM_ENTRIES = 100_000_000
_MAX_AT_COMBINATIONS = 100_000  # each takes a pass over the rows


class _MarginsSpec(NamedTuple):
    """The parsed arguments of `estimate_margins`."""

    variables: list[FocalVariable]
    by: list[str]
    at: list[tuple[FocalVariable, Any]]


class _EffectSums(NamedTuple):
    """Per group, an array of shape (``at`` combinations, effects, column_count + 2).

    The last axis is a summed model row, the offset and the total weight. A numeric variable has two
    effects, its slope and its 0-to-1 difference, until all rows are seen.
    """

    group_sums: GroupSums
    at_values: dict[str, Column]
    indicators: set[str]  # numeric variables that are 0 or 1 in every row
    discontinuous: set[str]
    piecewise_constant: set[str]

    def merge(self, other: _EffectSums) -> _EffectSums:
        """Add the group sums of two chunks, and intersect their ``indicators``."""
        sums = self.group_sums.merge(other.group_sums)
        indicators = self.indicators & other.indicators
        return self._replace(group_sums=sums, indicators=indicators)


def estimate_margins(
    fit: FitResult,
    variables: Names | None,
    by: Names | None,
    at: Mapping[str, Any] | None,
    alpha: float,
) -> ResultTable:
    """Average the effects of `variables` within the groups `by`, at the values `at`."""
    check_alpha(alpha)
    spec = _MarginsSpec(
        [build_focal_variable(fit, name) for name in get_focal_variables(fit, variables)],
        [str(name) for name in to_name_list(by)],
        [(build_focal_variable(fit, name), values) for name, values in check_at(fit, at).items()],
    )
    if len({*spec.by, *(at or ())}) < len(spec.by) + len(spec.at):
        raise OlsFormulaError(
            "A column is named twice in `by` and `at`; "
            f"got by={spec.by!r} and `at` keys {list(at or ())!r}."
        )
    check_not_differenced(fit, [v.name for v in spec.variables], [v.name for v, _ in spec.at])
    _check_combination_count([count_values(values) for _, values in spec.at])
    summarize = partial(_summarize_effects, fit.detach_rows(), spec)
    effect_sums = _load_grouping_columns(fit, spec.by).reduce(summarize, _EffectSums.merge)
    names, is_reported = _label_effects(spec.variables, effect_sums.indicators)
    keys = effect_sums.group_sums.get_sorted_keys()
    sums = np.array([effect_sums.group_sums.sums[key] for key in keys]).transpose(2, 1, 0, 3)[
        is_reported
    ]
    means = (sums[..., :-1] / sums[..., -1:]).reshape(-1, sums.shape[-1] - 1)

    at_values = {name: to_value_index(values) for name, values in effect_sums.at_values.items()}
    varying_values = {name: values for name, values in at_values.items() if len(values) > 1}
    cells = itertools.product(names, itertools.product(*varying_values.values()), keys)
    columns = zip(*((name, *at_key, *key) for name, at_key, key in cells), strict=True)
    level_names = ["variable", *varying_values, *spec.by]
    index = build_index(
        [pd.Index(c, name=heading) for c, heading in zip(columns, level_names, strict=True)]
    )
    if spanned := find_spanned_columns(fit, [v.name for v in spec.variables]):
        emit_warning(describe_spanned_columns(spanned))
    variables_spanned = [v for v in spec.variables if v.name in spanned]
    is_spanned = index.isin(_label_effects(variables_spanned, set())[0], level=0)
    piecewise_constant = effect_sums.piecewise_constant - effect_sums.indicators
    table = _estimate_average_effects(fit, means, index, piecewise_constant, alpha)
    table.loc[is_spanned] = np.nan
    heading = f"Average effects on {fit.design.formula.response}"
    return build_estimates_table(
        fit, table, heading, alpha, *_describe_margins(fit, spec, effect_sums, at_values)
    )


def _check_combination_count(value_counts: Sequence[int]) -> int:
    """Return the number of combinations in ``at``, or raise if it exceeds the limit."""
    if (count := math.prod(value_counts)) > _MAX_AT_COMBINATIONS:
        raise DataError(
            f"`at` has {count:,} combinations of values, and the limit of margins() is "
            f"{_MAX_AT_COMBINATIONS:,}. Pass fewer values."
        )
    return count


def _load_grouping_columns(fit: FitResult, names: Sequence[str]) -> RowSource:
    """Return the model's rows, loading any of the columns `names` from the source table."""
    rows, old_spec = fit.require_rows(), fit.spec
    if not (extra_names := [name for name in names if name not in old_spec.columns]):
        return rows
    new_spec = old_spec._replace(
        input_columns=(*old_spec.input_columns, *extra_names),
        columns=(*old_spec.columns, *extra_names),
    )
    return rows.apply_spec(old_spec, new_spec, load_extra_columns(old_spec, rows.data, extra_names))


def _summarize_effects(fit: FitResult, spec: _MarginsSpec, frame: ModelFrame) -> _EffectSums:
    """Sum the effects in `spec` over the rows of `frame`."""
    groups, column_count = RowGroups(frame, spec.by), len(fit.design.column_names)
    at_values = {column.name: column.parse_values(frame, at_value) for column, at_value in spec.at}
    setting_count = _check_combination_count([len(to_value_index(v)) for v in at_values.values()])
    effect_count = sum(len(v.levels) - 1 if v.levels else 2 for v in spec.variables)
    cell_count = groups.group_count * setting_count
    if (sum_count := cell_count * effect_count * (column_count + 2)) > _MAX_SUM_ENTRIES:
        raise DataError(
            f"{cell_count:,} groups are too many for these effects: they need "
            f"{sum_count:,} sums, and the limit is {_MAX_SUM_ENTRIES:,}. "
            "Name fewer variables, or fewer values in by= and at=."
        )
    single_values = [
        [take_rows(v, [k]) for k in range(len(to_value_index(v)))] for v in at_values.values()
    ]
    combinations = [dict(zip(at_values, s, strict=True)) for s in itertools.product(*single_values)]
    indicators = {v.name for v in spec.variables if v.is_indicator(frame)}
    effect_sums = _EffectSums(GroupSums({}, []), at_values, indicators, set(), set())
    sums = np.empty((groups.group_count, len(combinations), effect_count, column_count + 2))
    sums[..., -1] = groups.sum_values(1.0)[:, None, None]
    for at_index, values in enumerate(combinations):
        counterfactual = build_counterfactual_frame(fit, frame, values) if values else frame
        variable_sums = (
            effect_sum
            for v in spec.variables
            for effect_sum in _sum_variable_effects(fit, counterfactual, groups, v, effect_sums)
        )
        for effect_index, effect_sum in enumerate(variable_sums):
            sums[:, at_index, effect_index, :-1] = effect_sum
    return effect_sums._replace(group_sums=groups.to_group_sums(sums))


def _sum_variable_effects(
    fit: FitResult,
    frame: ModelFrame,
    groups: RowGroups,
    variable: FocalVariable,
    effect_sums: _EffectSums,
) -> Iterator[FloatArray | float]:
    """Yield the group sums of each effect of `variable`.

    Discontinuous and piecewise-constant variables are recorded in `effect_sums`.
    """
    name, column_count = variable.name, len(fit.design.column_names)

    def sum_at(value: Any) -> FloatArray:
        counterfactual = build_counterfactual_frame(
            fit, frame, {name: variable.parse_values(frame, [value])}
        )
        return _sum_partial_matrix(
            select_dependent_terms(fit, counterfactual, name), groups, column_count
        )

    if variable.levels:
        baseline = sum_at(variable.levels[0])
        yield from (sum_at(level) - baseline for level in variable.levels[1:])
        return
    slope, is_discontinuous = differentiate_model(fit, frame, name)
    effect_sums.discontinuous.update([name] * is_discontinuous)
    effect_sums.piecewise_constant.update([name] * (slope is None))
    yield np.nan if slope is None else _sum_partial_matrix(slope, groups, column_count)
    unit_difference: FloatArray | float = np.nan
    if name in effect_sums.indicators:
        with contextlib.suppress(DataError):  # log(x) fails at 0 if a chunk has only ones
            unit_difference = sum_at(1.0) - sum_at(0.0)
    yield unit_difference


def _sum_partial_matrix(
    part: PartialModelMatrix, groups: RowGroups, column_count: int
) -> FloatArray:
    """Return each group's weighted sum of every model column, and then of the offset."""
    sums = np.zeros((groups.group_count, column_count + 1))
    with np.errstate(invalid="ignore", over="ignore"):  # a slope may be infinite
        sums[:, -1] = groups.sum_values(part.offset)
        for matrix in part.matrices:
            sums[:, :-1] += groups.sum_columns(matrix)
    return sums


def _label_effects(
    variables: Sequence[FocalVariable], indicators: set[str]
) -> tuple[list[str], list[bool]]:
    """Return coefficient-style effect names, and the mask of the sums to report."""
    names, is_reported = [], []
    for name, levels in variables:
        names += [f"{name}[T.{format_value(level)}]" for level in levels[1:]] or [name]
        is_reported += [True for _ in levels[1:]] or [name not in indicators, name in indicators]
    return names, is_reported


def _estimate_average_effects(
    fit: FitResult, means: FloatArray, index: pd.Index, piecewise_constant: set[str], alpha: float
) -> Any:
    """Estimate the effects from their mean rows `means`, and warn about undefined ones."""
    is_undefined = np.asarray(~np.isfinite(means).all(axis=1))
    means[is_undefined] = 0.0
    combinations = fit.combine_coefficients(means[:, :-1])
    values = combinations.values
    values += np.where(is_undefined, np.nan, means[:, -1])
    table = fit.compute_estimates(combinations).to_frame(index, alpha)
    table.loc[np.isnan(values), "df"] = np.nan
    warn_inestimable(index[np.isnan(values) & ~is_undefined], "average effect")
    if piecewise_constant:
        emit_warning(
            f"The model changes with {format_list(sorted(piecewise_constant))} only in steps, so "
            "there is no slope to average. Compare chosen values with emmeans(..., at=...).pairs()."
        )
    if nonfinite_names := sorted(set(index.get_level_values(0)[is_undefined]) - piecewise_constant):
        emit_warning(
            f"The slope of {format_list(nonfinite_names)} is infinite or undefined in some rows, "
            "as that of sqrt(x) is at 0, so its mean is NaN. Evaluate it at chosen values with at=."
        )
    return table


def _describe_margins(
    fit: FitResult, spec: _MarginsSpec, effect_sums: _EffectSums, at_values: Mapping[str, pd.Index]
) -> Iterator[str]:
    """Yield the notes of a marginal effects table."""
    subject = "Weighted averages" if fit.spec.options.weights else "Averages"
    scope = f", within each {' and '.join(spec.by)}" if spec.by else ""
    fixed_values = [
        f"{name} = {format_value(v[0], 6)}" for name, v in at_values.items() if len(v) == 1
    ]
    scope += f", at {join_truncated(fixed_values)}" * bool(fixed_values)
    yield f"{subject} over the model's rows{scope}."
    numeric_names = [
        v.name for v in spec.variables if not (v.levels or v.name in effect_sums.indicators)
    ]
    baselines = [
        f"{v.name} = {format_value(v.levels[0]) if v.levels else 0}"
        for v in spec.variables
        if v.name not in numeric_names
    ]
    if numeric_names:
        yield f"Slopes per unit of {join_truncated(numeric_names)}."
    if baselines:
        yield f"Differences from {join_truncated(baselines)}."
    if find_shift_calls(fit):
        yield "A predictor is changed in every period at once, so its lags change with it."
    discontinuous = effect_sums.discontinuous - effect_sums.piecewise_constant
    if names := [name for name in numeric_names if name in discontinuous]:
        yield f"The model also jumps with {join_truncated(names)}. A slope leaves such jumps out."
