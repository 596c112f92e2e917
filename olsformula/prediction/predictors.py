"""The predictors of a fit: their names, summary over the rows, reference values and labels."""

import itertools
from collections.abc import Container, Mapping, Sequence, Sized
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from olsformula.array_types import Array, IntArray
from olsformula.data.columns import (
    LOGICAL_LEVELS,
    Column,
    Factor,
    format_level,
    get_missing_mask,
    make_sorted_factor,
    to_factor,
    to_numeric,
)
from olsformula.data.grouping import concatenate_factors
from olsformula.data.readers import read_column, take_rows
from olsformula.data.schema import cast_to_temporal, get_logical_type
from olsformula.data.temporal import (
    TemporalArray,
    from_days,
    from_utc,
    get_timezone,
    is_date,
    to_temporal_array,
    to_utc,
)
from olsformula.design.model_frame import ModelFrame
from olsformula.estimation.result import FitResult
from olsformula.exceptions import (
    DataError,
    OlsFormulaError,
    emit_warning,
    format_list,
    suggest_name,
)
from olsformula.formula.syntax import Name
from olsformula.prediction.column_levels import (
    Bins,
    encode_values,
    evaluate_on_column,
    find_bins,
    find_factor_expressions,
)
from olsformula.transforms.categorical import get_indicator_levels, is_indicator_call
from olsformula.transforms.contrasts import Coding
from olsformula.transforms.interpreter import find_names
from olsformula.validation import make_argument_error

type Names = str | Sequence[str]

MAX_COMBINATIONS = 2_000_000
_MAX_LISTED_NAMES = 8
_MAX_DISCRETE_VALUES = 100  # a streamed numeric column with more values is treated as continuous
_BINARY_PROBE_ROWS = 100  # rows that usually suffice to show a third value


def format_value(value: object, digits: int = 15) -> str:
    """Format `value` as a label, with `digits` significant digits for a fractional float."""
    if isinstance(value, float) and not value.is_integer():
        return f"{value:.{digits}g}"
    return format_level(value).removesuffix(" 00:00:00")


def join_truncated(items: Sequence[str]) -> str:
    """Join the first `items` with commas, as in ``a, b and 12 more``."""
    omitted_count = len(items) - _MAX_LISTED_NAMES
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(items[:_MAX_LISTED_NAMES]) + suffix


def build_index(levels: Sequence[pd.Index]) -> pd.Index:
    """Return a MultiIndex of `levels`, or the Index itself if there is only one."""
    return levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels)


def warn_inestimable(labels: pd.Index, noun: str) -> None:
    """Warn that the quantity `noun` is not estimable for `labels`, if there are any."""
    if len(labels):
        names = format_list(labels[:6].tolist(), total=len(labels))
        emit_warning(
            f"The {noun} is not estimable, and so NaN, for {names}: "
            "it depends on an empty cell or an aliased column. Choose other values with at=, or "
            "simplify the model."
        )


class PredictorSummary(NamedTuple):
    """Rows that cover every level and nesting, and the weighted sum of each numeric column.

    In a saved model, a numeric column with more than two distinct values has no rows.
    """

    columns: dict[str, Column]
    sums: dict[str, float]


def summarize_predictors(fit: FitResult, factor_names: Container[str]) -> PredictorSummary:
    """Summarize the predictors. `factor_names` are columns that the formula makes factors."""
    if fit.saved_results and fit.saved_results.predictor_summary:
        saved_summary: PredictorSummary = fit.saved_results.predictor_summary
        return saved_summary
    rows, offset = fit.require_rows("A marginal mean"), fit.spec.options.offset
    names: list[Any] = [*fit.spec.predictor_columns, *([] if offset is None else [offset])]
    if rows.frame:
        return _summarize_frame(names, rows.frame)
    summarize = partial(_summarize_chunk, fit.detach_rows(), names, factor_names)
    columns, sums = rows.reduce(summarize, partial(_merge_summaries, factor_names))
    return PredictorSummary({name: columns[name] for name in names}, sums)


def _summarize_frame(names: Sequence[str], frame: ModelFrame) -> PredictorSummary:
    """Collect the columns ``names`` of ``frame``, and sum the numeric and logical ones."""
    columns = {name: frame.get_column(name) for name in names}
    numeric_columns = {
        n: c for n, c in columns.items() if not isinstance(c, Factor) or c.is_logical
    }
    return PredictorSummary(
        columns,
        {name: frame.sum_observations(to_numeric(c)) for name, c in numeric_columns.items()},
    )


def _summarize_chunk(
    fit: FitResult, names: Sequence[str], factor_names: Container[str], frame: ModelFrame
) -> PredictorSummary:
    """Thin a chunk. Derived factors are added, so that their nesting is preserved too."""
    columns, sums = _summarize_frame(names, frame)
    for name, node, _, _ in find_factor_expressions(fit):
        if not isinstance(node, Name):
            result = evaluate_on_column(fit, node, name, columns[name])
            if isinstance(result, Factor):
                columns[f"<{node}>"] = result
    return PredictorSummary(select_representative_rows(columns, factor_names), sums)


def _merge_summaries(
    factor_names: Container[str], a: PredictorSummary, b: PredictorSummary
) -> PredictorSummary:
    """Add the sums of ``a`` and ``b``, and select representative rows from both."""
    columns = {
        name: _concatenate_columns(column, b.columns[name]) for name, column in a.columns.items()
    }
    sums = {name: total + b.sums[name] for name, total in a.sums.items() if name in b.sums}
    return PredictorSummary(select_representative_rows(columns, factor_names), sums)


def _concatenate_columns(first: Column, second: Column) -> Column:
    """Concatenate two numeric, temporal or factor columns of the same type."""
    if isinstance(first, TemporalArray):
        return to_temporal_array(
            np.concatenate([to_utc(first), to_utc(second)]), get_timezone(first)
        )
    if not isinstance(first, Factor):
        assert isinstance(second, np.ndarray)
        return np.concatenate([first, second])
    assert isinstance(second, Factor)
    combined = concatenate_factors(first, second)
    if not first.is_categorical:
        combined = make_sorted_factor(combined.codes, combined.levels)
    return replace(first, codes=combined.codes, levels=combined.levels)


def select_representative_rows(
    columns: dict[str, Column], factor_names: Container[str]
) -> dict[str, Column]:
    """Keep the first row of each value, and a counterexample to each false nesting."""
    index_arrays: list[IntArray] = []
    discrete_columns = []
    for name, column in columns.items():
        values: Any = column.codes if isinstance(column, Factor) else column
        codes = pd.factorize(values, use_na_sentinel=False)[0]
        first_indices = np.unique(codes, return_index=True)[1]
        if (
            isinstance(column, Factor)
            or name in factor_names
            or len(first_indices) <= _MAX_DISCRETE_VALUES
        ):
            discrete_columns.append((codes, first_indices))
            index_arrays.append(first_indices)
        else:
            index_arrays.append(first_indices[: _MAX_DISCRETE_VALUES + 1])
    for (inner, first_indices), (outer, _) in itertools.permutations(discrete_columns, 2):
        index_arrays.append(np.flatnonzero(outer != outer[first_indices][inner])[:1])
    row_indices = np.unique(np.concatenate(index_arrays))
    return {name: take_rows(column, row_indices) for name, column in columns.items()}


def check_predictor(fit: FitResult, name: object) -> str:
    """Return `name` as a string, or raise if it is not a predictor of `fit`."""
    choices = fit.spec.predictor_columns
    if str(name) not in choices:
        hint = (
            suggest_name(str(name), choices)
            or f" Name one of its columns: {format_list(choices, 12)}."
        )
        raise OlsFormulaError(f"{name!r} is not a predictor of this model.{hint * bool(choices)}")
    return str(name)


def to_name_list(names: Names | None) -> list[Any]:
    """Convert ``names``, which is None, one name or several, to a list."""
    if names is None:
        return []
    return list(names) if pd.api.types.is_list_like(names) else [names]


def parse_predictor_names(fit: FitResult, names: Names | None) -> list[str]:
    """Convert ``names`` to a list, and check that each is a predictor of ``fit``."""
    return [check_predictor(fit, name) for name in to_name_list(names)]


def check_at(fit: FitResult, at: Mapping[str, Any] | None) -> dict[str, Any]:
    """Validate that the keys of `at` are predictors or the offset, and return a dict."""
    if not (at is None or isinstance(at, Mapping)):
        raise make_argument_error("at", "a dict by column, as in at={'x': [1, 2]}", at)
    offset, items = fit.spec.options.offset, (at or {}).items()
    for name, values in items:
        if (count := count_values(values)) > MAX_COMBINATIONS:
            raise DataError(
                f"`at` has {count:,} values for {name!r}, and the limit is {MAX_COMBINATIONS:,}. "
                "Pass fewer values."
            )
    return {n if offset and n == offset else check_predictor(fit, n): values for n, values in items}


def count_values(values: object) -> int:
    """Count the values in an entry of ``at``, without iterating. An iterator counts as 1."""
    return len(values) if pd.api.types.is_list_like(values) and isinstance(values, Sized) else 1


def count_factor_levels(fit: FitResult) -> dict[str, int]:
    """Return the level count of each column that the formula converts to a factor."""
    counts: dict[str, int] = {}
    for node, shape in zip(fit.design.formula.variables, fit.design.encodings, strict=True):
        if isinstance(shape, Coding) and shape.levels[0] is not LOGICAL_LEVELS[0]:
            counts |= {name.name: len(shape.levels) for name in find_names(node)}
        elif is_indicator_call(node, fit.spec.env):
            indicator_levels = get_indicator_levels(node, fit.design.states)
            for argument, levels in zip(node.children, indicator_levels, strict=False):
                counts |= {name.name: len(levels) for name in find_names(argument) if levels}
    return counts


def bin_factored_columns(
    fit: FitResult, summary: PredictorSummary, excluded: Container[str]
) -> dict[str, Bins]:
    """Find the bins of each numeric column that the formula makes a factor of.

    A column that is binned only in combination with another, as in ``cut(x / z, 3)``, has no
    levels of its own. It is omitted, as are the columns in ``excluded``.
    """
    factored, expressions, result = count_factor_levels(fit), find_factor_expressions(fit), {}
    for name, column in summary.columns.items():
        if name not in factored or name in excluded or isinstance(column, Factor):
            continue
        if get_missing_mask(column).any():
            continue
        bins = find_bins(fit, name, column)
        if any(
            expression.is_whole_factor or bins.codes.max() < expression.level_count
            for expression in expressions
            if expression.column_name == name
        ):
            result[name] = bins
    return result


def select_reference_values(
    fit: FitResult,
    summary: PredictorSummary,
    at_values: dict[str, Any],
    levels: Mapping[str, Column],
) -> dict[str, Column]:
    """Select every level of a factor, and the mean of a numeric column.

    `levels` has the values of numeric columns that act as factors. `at_values` takes precedence.
    """
    result = {}
    means = {name: np.array([total / fit.counts.nobs]) for name, total in summary.sums.items()}
    for name, column in summary.columns.items():
        if name in at_values:
            result[name] = parse_at_values(name, column, at_values[name])
        elif get_missing_mask(column).any():
            raise DataError(
                f"{name!r} has missing values in the rows used. Give it a value with at=."
            )
        elif name not in fit.spec.predictor_columns:  # the offset
            result[name] = means[name]
        elif isinstance(column, Factor):
            result[name] = _select_levels(
                column, [format_level(level) for level in column.find_observed_levels()]
            )
        elif name in levels:
            result[name] = levels[name]
        elif is_binary_column(column):
            result[name] = _get_unique_values(column)
        else:
            result[name] = cast_like(column, means[name])
    return result


def _get_unique_values(column: Column) -> Column:
    """Return one row of ``column`` for each distinct value."""
    return take_rows(column, np.unique(encode_values(column).codes, return_index=True)[1])


def is_binary_column(column: Any) -> bool:
    """Return whether `column` has one or two values, which R's emmeans treats as levels."""
    return all(0 < len(pd.unique(sample)) <= 2 for sample in (column[:_BINARY_PROBE_ROWS], column))


def cast_like(column: Array | TemporalArray, values: Array) -> Any:
    """Convert numeric `values` to the type of `column`. For temporal types they are days."""
    if not isinstance(column, TemporalArray):
        return values
    elapsed = from_days(values)
    utc = elapsed + np.datetime64(0, "s") if is_date(column) else elapsed
    return from_utc(utc, get_timezone(column))


def _select_levels(factor: Factor, labels: list[str]) -> Factor:
    """Return ``factor`` with one row for each of ``labels``."""
    level_indices = {name: k for k, name in enumerate(factor.labels)}
    return replace(factor, codes=np.array([level_indices[name] for name in labels], dtype=np.intp))


def parse_at_values(name: str, column: Column, value: Any) -> Column:
    """Validate the ``at`` entry `value` for `name`, and convert it to the type of `column`."""
    is_list = pd.api.types.is_list_like(value) and not isinstance(value, Mapping)
    series = pd.Series(list(value) if is_list else [value])
    constraint = f"one or more values for {name!r}, of its type and not missing"
    error = make_argument_error("at", constraint, value, error_type=DataError)
    if series.empty or series.isna().any():
        raise error
    if isinstance(column, Factor):
        return _parse_at_levels(
            name, column, to_factor(read_column(series.drop_duplicates(), name))
        )
    try:
        values = read_column(series.drop_duplicates(), name)
    except TypeError, ValueError:
        raise error from None
    if isinstance(column, TemporalArray):
        return cast_to_temporal(name, values, get_logical_type(column), get_timezone(column))
    if not isinstance(values, np.ndarray):
        raise error
    return values


def _parse_at_levels(name: str, column: Factor, at_factor: Factor) -> Factor:
    """Match the levels of ``at_factor`` to ``column``; raise if one is not observed."""
    requested_labels = [
        format_level(at_factor.levels[code]) for code in at_factor.codes if code >= 0
    ]
    choices = [format_level(level) for level in column.find_observed_levels()]
    unknown_labels = [level for level in requested_labels if level not in choices]
    if unknown_labels or not requested_labels:
        raise DataError(
            f"{name!r} has no level {format_list(unknown_labels or [''])}. "
            f"Its levels are {format_list(choices, 12)}."
        )
    return _select_levels(column, requested_labels)


def to_value_index(values: Column) -> pd.Index:
    """Convert reference `values` to an Index of user-facing labels."""
    index: pd.Index
    if isinstance(values, Factor):
        index = pd.Index([values.levels[code] for code in values.codes])
    elif values.dtype == np.float16:  # pandas has no float16 Index
        index = pd.Index(values.astype(str).astype(float))
    else:
        index = pd.Index(values)
    return index
