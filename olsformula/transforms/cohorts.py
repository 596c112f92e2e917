"""``sunab()``: a factor with a level for each treated cohort in each period since treatment."""

import math
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from olsformula.array_types import FloatArray, IntArray
from olsformula.data.columns import (
    Column,
    Factor,
    Level,
    format_level,
    is_per_row,
    to_factor,
    to_level,
)
from olsformula.data.temporal import is_date, to_days
from olsformula.exceptions import DataError, format_list
from olsformula.formula.syntax import Call, Node
from olsformula.formula.terms import MAX_COLUMNS
from olsformula.transforms.calendars import infer_period, parse_time_labels
from olsformula.transforms.contrasts import ContrastSpec
from olsformula.transforms.registry import builtin, make_call_error, to_floats
from olsformula.transforms.state import StateFitter, StateKey, States

REFERENCE_LEVEL = "reference"
_PERIOD_DECIMALS = 9  # so that equal differences of fractional periods get one label
# A cohort and a period as the data has them. None is a missing value.
type LevelPair = tuple[Level | None, Level | None]


class CohortState(NamedTuple):
    """The fitted state of ``sunab()``. A file stores its fields in this order."""

    scale: str  # of `period`: "calendar", "relative" or "dates"
    dates: tuple[float, ...]  # the distinct periods in days, if `scale` is "dates"
    cells: tuple[tuple[Any, Level], ...]  # (relative period, cohort) of each level with a dummy
    references: tuple[Any, ...]  # the relative periods in `ref` that occur
    dropped_cohorts: tuple[Level, ...]  # those that are treated throughout
    control_counts: tuple[tuple[str, int], ...]  # never treated rows, by the kind of cohort


def is_sunab_call(node: Node, env: Container[str]) -> TypeGuard[Call]:
    """Return whether ``node`` calls the built-in ``sunab()``, and ``env`` does not shadow it."""
    return isinstance(node, Call) and node.unqualified_name == "sunab" and node.function not in env


def match_cohort_arguments(call: Call) -> tuple[Node, Node]:
    """Return the arguments ``cohort`` and ``period`` of the ``sunab()`` ``call``."""
    keywords = dict(call.arguments)
    positional = (value for keyword, value in call.arguments if not keyword)
    cohort, period = (keywords.get(name) or next(positional) for name in ("cohort", "period"))
    return cohort, period


def get_cohort_state(call: Call, states: Mapping[StateKey, Any]) -> CohortState:
    """Return the fitted state of the ``sunab()`` ``call``."""
    return CohortState(*states[StateKey(str(call))])


def format_cell_label(relative_period: Level, cohort: Level) -> str:
    """Format the label of the cell of ``relative_period`` and ``cohort``."""
    return f"{format_level(relative_period)}, {format_level(cohort)}"


@builtin("sunab", strict=False)
def build_cohort_cells(
    fit_state: StateFitter,
    cohort: Any,
    period: Any,
    ref: Any = None,
    *,
    ref_p: Any = None,
    ref_c: Any = None,
) -> Factor:
    """Cross each treated ``cohort`` with its periods since treatment, except those in ``ref``.

    Never treated rows, the periods ``ref`` (fixest's ``ref_p``) and the cohorts ``ref_c`` share
    the reference level. Rows of a cohort that is treated throughout are missing.
    """
    if not (ref is None or ref_p is None):
        raise make_call_error("ref.p", "left out if `ref` is given", ref_p)
    references = to_floats(next(v for v in (ref, ref_p, -1.0) if v is not None), "ref")
    reference_cohorts = () if ref_c is None else to_floats(ref_c, "ref.c")
    codes, pairs = _encode_pairs(cohort, period)
    key, transform_state = fit_state.allocate_key(), fit_state.transform_state
    states: States = transform_state.states
    if key not in states:
        counts = _count_selected_rows(fit_state, codes, pairs)
        transform_state.fit_accumulator(key, PairCounts(counts, references, reference_cohorts))
    state = CohortState(*states[key])
    labels = _label_pairs(pairs, state, references, reference_cohorts)
    fitted_labels = (format_cell_label(*cell) for cell in state.cells)
    levels = dict.fromkeys([REFERENCE_LEVEL, *fitted_labels, *filter(None, labels)])
    code_by_label = {label: code for code, label in enumerate(levels)}
    new_codes = np.array([code_by_label.get(label, -1) for label in labels], dtype=np.intp)
    contrast = ContrastSpec("Indicator", REFERENCE_LEVEL)
    return Factor(new_codes.take(codes), tuple(levels), contrast=contrast)


def _encode_pairs(cohort: Any, period: Any) -> tuple[IntArray, list[LevelPair]]:
    """Return each row's index among the distinct pairs of ``cohort`` and ``period``, and those."""
    for name, value in (("cohort", cohort), ("period", period)):
        if not is_per_row(value):
            raise make_call_error(name, "a column, as in sunab(first_treated, year)", value)
    cohorts, periods = to_factor(cohort), to_factor(period)
    if len(cohorts.levels) * len(periods.levels) > 50 * MAX_COLUMNS:
        raise DataError(
            f"{len(cohorts.levels):,} cohorts in {len(periods.levels):,} periods are too many: a "
            f"model has at most {MAX_COLUMNS:,} columns. Use longer periods, such as years."
        )
    cohort_levels, period_levels = (None, *cohorts.levels), (None, *periods.levels)
    codes = (cohorts.codes.astype(np.intp) + 1) * len(period_levels) + periods.codes + 1
    is_observed = np.bincount(codes) > 0
    indices = zip(*np.divmod(np.flatnonzero(is_observed), len(period_levels)), strict=True)
    pairs = [(cohort_levels[i], period_levels[j]) for i, j in indices]
    return (np.cumsum(is_observed) - 1).take(codes), pairs


def _count_selected_rows(
    fit_state: StateFitter, codes: IntArray, pairs: Sequence[LevelPair]
) -> Counter[LevelPair]:
    """Count the selected observations of each of ``pairs``, which ``codes`` index."""
    weights: Any = fit_state.transform_state.frequencies
    if (mask := fit_state.selection_mask) is not None:
        weights = mask if weights is None else np.where(mask, weights, 0.0)
    counts = np.bincount(codes, None if weights is None else np.nan_to_num(weights), len(pairs))
    return Counter({pair: int(n) for pair, n in zip(pairs, counts, strict=True) if n})


def _parse_times(levels: Sequence[Level | None], name: str) -> tuple[FloatArray, bool]:
    """Convert ``levels`` of the argument ``name`` to floats, and tell whether they are dates."""
    is_present = np.array([level is not None for level in levels], dtype=bool)
    observed = [level for level in levels if level is not None]
    if any(isinstance(level, bool) for level in observed):
        raise DataError(
            f"`{name}` must hold periods, such as years; got True and False. The cohort is the "
            "period in which a unit is first treated, and is the same in all rows of that unit."
        )
    has_text = any(isinstance(level, str) for level in observed)
    try:
        times = parse_time_labels(list(map(format_level, observed)), name) if has_text else observed
    except DataError as error:
        advice = " Give units that are never treated a missing cohort." * (name == "cohort")
        raise DataError(str(error).replace("`time`", "sunab()") + advice) from None
    values = np.full(len(levels), np.nan)
    values[is_present] = to_days(times) if is_date(times) else times
    return values, is_date(times)


def _parse_pairs(pairs: Sequence[LevelPair]) -> tuple[FloatArray, FloatArray, bool]:
    """Convert ``pairs`` to cohorts and periods as floats, and tell whether they are dates."""
    cohorts, has_date_cohorts = _parse_times([cohort for cohort, _ in pairs], "cohort")
    periods, has_dates = _parse_times([period for _, period in pairs], "period")
    if has_date_cohorts != has_dates and np.isfinite(cohorts + periods).any():
        raise DataError(
            "`cohort` and `period` must both be numbers or both be dates; got dates only in "
            f"`{'period' if has_dates else 'cohort'}`. Convert one, as in year(date)."
        )
    return cohorts, periods, has_dates


def _compute_relative_periods(
    cohorts: FloatArray, periods: FloatArray, scale: str, dates: Sequence[float]
) -> FloatArray:
    """Compute the periods since treatment: -inf without a cohort, and NaN without a period."""
    has_cohort = np.isfinite(cohorts) & ((cohorts != 0) | (scale == "dates"))
    if scale == "relative":
        return np.where(has_cohort, periods, -np.inf)
    if scale == "dates":  # an unseen date gets a half-integer, and so an unseen level
        sides = np.searchsorted(dates, periods) + np.searchsorted(dates, periods, side="right")
        relative = (sides - 1) / 2 - np.searchsorted(dates, cohorts)
    else:
        relative = np.round(periods - cohorts, _PERIOD_DECIMALS)
    return np.where(np.isnan(periods), np.nan, np.where(has_cohort, relative, -np.inf))


def _to_cohort_level(pair: LevelPair, cohort: float, scale: str) -> Any:
    """Return the level that names a cohort: its date as text, or its number."""
    return pair[0] if scale == "dates" else to_level(cohort)


def encode_treated_cohorts(cohort: Column, state: CohortState) -> IntArray:
    """Return the index of each row's ``cohort`` among the treated ones of ``state``, or -1."""
    factor = to_factor(cohort)
    values, _ = _parse_times(factor.levels, "cohort")
    treated = {level: k for k, level in enumerate(dict.fromkeys(c for _, c in state.cells))}
    codes = [
        treated.get(_to_cohort_level((level, None), value, state.scale), -1)
        for level, value in zip(factor.levels, values.tolist(), strict=True)
    ]
    return np.array([*codes, -1], dtype=np.intp).take(factor.codes)


def _label_pairs(
    pairs: Sequence[LevelPair],
    state: CohortState,
    references: Container[float],
    reference_cohorts: Container[float],
) -> list[str]:
    """Return the level of each of ``pairs``, or an empty string if its rows are dropped."""
    cohorts, periods, _ = _parse_pairs(pairs)
    relative = _compute_relative_periods(cohorts, periods, state.scale, state.dates)
    treated_cohorts = {cohort for _, cohort in state.cells}

    def label_pair(pair: LevelPair, cohort: float, since: float) -> str:
        level = _to_cohort_level(pair, cohort, state.scale)
        if math.isnan(since) or level in state.dropped_cohorts:
            return ""
        is_control = cohort in reference_cohorts or (since < 0 and level not in treated_cohorts)
        is_reference = is_control or since in references
        return REFERENCE_LEVEL if is_reference else format_cell_label(since, level)

    return list(map(label_pair, pairs, cohorts.tolist(), relative.tolist(), strict=True))


def _infer_scale(cohorts: FloatArray, periods: FloatArray) -> str:
    """Infer whether numeric ``periods`` are calendar periods, or relative to ``cohorts``.

    As in fixest, periods on both sides of zero are relative. That must be unambiguous: no
    cohort is among the periods, or adding the cohorts to the periods narrows their range.
    """
    observed = periods[np.isfinite(periods)]
    if not (len(observed) and observed.min() < 0 < observed.max()):
        if len(observed) and not (observed % 1).any():
            try:
                infer_period(np.unique(observed).astype(np.int64))  # rejects codes such as 201904
            except DataError as error:
                message = str(error).replace("`time`", "`period`")
                raise DataError(f"{message} Convert `cohort` in the same way.") from None
        return "calendar"
    is_treated = np.isin(cohorts, cohorts[periods >= 0]) & np.isfinite(cohorts + periods)
    is_treated &= cohorts != 0
    starts, times = cohorts[is_treated], periods[is_treated]
    is_inside = (observed.min() < starts) & (starts <= observed.max())
    if not is_inside.any() or np.ptp(times + starts) < np.ptp(times):
        return "relative"
    raise DataError(
        f"`period` runs from {observed.min():g} to {observed.max():g}, so it could be calendar "
        "time or the time since treatment. Pass calendar periods that are all positive: add the "
        "cohort to a time since treatment, or add one constant to both `cohort` and `period`."
    )


def _check_cohorts_start_periods(cohorts: FloatArray, dates: FloatArray) -> None:
    """Raise `DataError` if a cohort is inside a period that starts on one of ``dates``, in days.

    That period is partly treated, and would otherwise become the reference.
    """
    if len(dates) < 2 or (dates % 1).any():
        return
    days = dates.astype(np.int64).astype("M8[D]")
    months, stops = days.astype("M8[M]"), dates + 1
    if (months == days).all():
        month_count = min(int(np.gcd.reduce(np.diff(months.astype(np.int64)))), 12)
        stops = (months + np.timedelta64(month_count, "M")).astype("M8[D]").astype(np.float64)
    indices = np.searchsorted(dates, cohorts) - 1
    if (is_inside := (indices >= 0) & (cohorts < stops[indices])).any():
        start = days[indices[is_inside].min()]
        cohort = np.datetime64(round(cohorts[is_inside].min() * 86_400), "s")
        raise DataError(
            f"`cohort` must be the start of a period; got {np.datetime_as_string(cohort, 'auto')}, "
            f"inside the period that starts on {start}. Round each cohort down to count its period "
            "as treated, as .dt.to_period('M').dt.start_time does for months, or else round it up."
        )


def _describe_control(cohort: float) -> str:
    """Return the reason that the rows of ``cohort`` are never treated."""
    if not math.isfinite(cohort):
        return "missing" if math.isnan(cohort) else "infinite"
    return "0" if cohort == 0 else "after the last period"


@dataclass(frozen=True)
class PairCounts:
    """An accumulator of the number of observations of each cohort in each period."""

    counts: Counter[LevelPair]
    references: tuple[float, ...]
    reference_cohorts: tuple[float, ...]

    def merge(self, other: PairCounts) -> PairCounts:
        """Add the counts of two chunks."""
        return PairCounts(self.counts + other.counts, self.references, self.reference_cohorts)

    def finalize_state(self) -> CohortState:
        """Classify the cohorts, and list the cells of those that are seen to start treatment."""
        pairs = list(self.counts)
        cohorts, periods, has_dates = _parse_pairs(pairs)
        if np.isinf(periods).any():
            raise DataError("`period` must be finite; got inf. Fix or drop those rows.")
        scale = "dates" if has_dates else _infer_scale(cohorts, periods)
        dates = tuple(np.unique(periods[np.isfinite(periods)]).tolist()) if has_dates else ()
        if dates:
            _check_cohorts_start_periods(cohorts, np.array(dates))
        relative = _compute_relative_periods(cohorts, periods, scale, dates)
        before, after = set(cohorts[relative < 0].tolist()), set(cohorts[relative >= 0].tolist())
        cells, dropped, references = {}, set(), set()
        controls: Counter[str] = Counter()
        for k in np.flatnonzero(~np.isnan(relative)).tolist():
            cohort, since = cohorts.item(k), relative.item(k)
            level = _to_cohort_level(pairs[k], cohort, scale)
            if cohort in self.reference_cohorts:
                controls["in ref.c"] += self.counts[pairs[k]]
            elif cohort not in after:
                controls[_describe_control(cohort)] += self.counts[pairs[k]]
            elif cohort not in before:
                dropped.add(level)
            elif since in self.references:
                references.add(to_level(since))
            else:
                cells[since, cohort] = to_level(since), level
        state = CohortState(
            scale,
            dates,
            tuple(cells[key] for key in sorted(cells)),
            tuple(sorted(references)),
            tuple(sorted(dropped)),
            tuple(sorted(controls.items())),
        )
        _check_identified(state, self.references)
        return state


def _check_identified(state: CohortState, references: Sequence[float]) -> None:
    """Raise `DataError` unless ``state`` has treated cohorts, controls and a reference period."""
    if not state.cells:
        raise DataError(
            "No cohort has rows both before and after its treatment. `cohort` must be the period "
            "in which a unit is first treated, in all rows of that unit, on the scale of `period`."
        )
    if not state.references:
        earlier = sorted({since for since, _ in state.cells if since < 0}, reverse=True)
        raise DataError(
            f"`ref` must be a period since treatment that occurs, such as {format_list(earlier)}; "
            f"got {format_list(list(map(to_level, references)))}."
        )
    if not state.control_counts and state.dropped_cohorts:
        raise DataError(
            "No unit is never treated, so no cohort is left to compare with. The cohorts "
            f"{format_list(list(state.dropped_cohorts))} count as treated throughout. If such a "
            "value means never treated, replace it with a missing value. Otherwise use subset= to "
            f"keep only the periods before {max(cohort for _, cohort in state.cells)}."
        )
    if not state.control_counts:
        last = max(cohort for _, cohort in state.cells)
        raise DataError(
            "Every unit is treated at some time, so no cohort is left to compare with. To compare "
            f"with the last cohort, use subset= to keep only the periods before {last}."
        )
