"""The check that each unit has one cohort in ``sunab()``, so that no treated row is a control."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd

from olsformula.data.columns import format_level, to_factor
from olsformula.design.design_info import DesignInfo
from olsformula.design.model_frame import ModelFrame, RowSource
from olsformula.exceptions import DataError, format_count
from olsformula.formula.syntax import Call, Name
from olsformula.transforms.cohorts import (
    encode_treated_cohorts,
    get_cohort_state,
    is_sunab_call,
    match_cohort_arguments,
)


def check_unit_cohorts(design: DesignInfo, rows: RowSource, env: Mapping[str, object]) -> None:
    """Raise `DataError` if the cohort of a ``sunab()`` in ``design`` changes within a unit.

    The units are the levels of an absorbed factor that has one cohort per level and period. It
    is enough that any absorbed factor determines the cohort. Only plain columns are checked.
    """
    if not (design.absorption and design.absorption.levels):
        return
    level_counts = design.absorption.level_counts
    factor_indices = sorted(range(len(level_counts)), key=level_counts.__getitem__, reverse=True)
    for call in design.formula.variables:
        if not is_sunab_call(call, env):
            continue
        arguments = match_cohort_arguments(call)
        if not all(isinstance(node, Name) and node.name not in env for node in arguments):
            continue
        count_conflicts = partial(_count_conflicts, design, rows, call)
        if not all(count_conflicts(index, by_period=False) for index in factor_indices):
            continue
        for index in factor_indices:
            if not count_conflicts(index, by_period=True):
                levels = format_count(count_conflicts(index, by_period=False), "level")
                raise DataError(
                    f"In {call.label}: `cohort` must be the same in all rows of a unit, but "
                    f"{arguments[0].label!r} changes within {levels} of "
                    f"{design.formula.absorbed_factors[index].name!r}. A missing cohort means "
                    "never treated, so give every row of a treated unit its first treated period."
                )


def _count_conflicts(
    design: DesignInfo, rows: RowSource, call: Call, factor_index: int, by_period: bool
) -> int:
    """Count the levels of the absorbed factor that have several cohorts, at once if `by_period`."""
    summarize = partial(_list_level_cohorts, design, call, factor_index, by_period)
    table = rows.reduce(summarize, _merge_distinct_rows)
    return int(table["level"][table.drop(columns="cohort").duplicated()].nunique())


def _list_level_cohorts(
    design: DesignInfo, call: Call, factor_index: int, by_period: bool, frame: ModelFrame
) -> pd.DataFrame:
    """List the distinct levels and cohorts in ``frame``, with their periods if `by_period`."""
    assert design.absorption is not None
    cohort, period = match_cohort_arguments(call)
    assert isinstance(cohort, Name)
    assert isinstance(period, Name)
    codes = design.absorption.levels[factor_index].encode_rows(
        frame.absorbed_groupings[factor_index]
    )
    state = get_cohort_state(call, design.states)
    cohorts = encode_treated_cohorts(frame.get_column(cohort.name), state)
    table = pd.DataFrame({"level": codes, "cohort": cohorts}, copy=False)
    if not by_period:  # skipping runs of equal rows is faster than hashing them
        starts_run = np.append(True, (codes[1:] != codes[:-1]) | (cohorts[1:] != cohorts[:-1]))
        return table[starts_run].drop_duplicates()
    periods = to_factor(frame.get_column(period.name))
    labels = np.array(list(map(format_level, periods.levels)))
    return table.assign(period=labels[periods.codes]).drop_duplicates()


def _merge_distinct_rows(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    return pd.concat([first, second], ignore_index=True).drop_duplicates()
