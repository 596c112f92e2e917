"""Event studies: the effects of ``i()`` and ``sunab()`` by period, averages and pre-trends."""

from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from olsformula.array_types import BoolArray, FloatArray, IntArray
from olsformula.data.columns import Factor, Level, format_level
from olsformula.estimation.cohort_weights import get_cohort_weights
from olsformula.estimation.estimates import Estimates, FTest
from olsformula.estimation.result import FitResult
from olsformula.exceptions import OlsFormulaError, emit_warning, format_list
from olsformula.formula.syntax import Call, Name
from olsformula.inference.hypotheses import build_estimates_table, run_f_test
from olsformula.tables.results import ResultTable
from olsformula.transforms.categorical import (
    format_level_suffix,
    get_indicator_levels,
    is_indicator_call,
)
from olsformula.transforms.cohorts import format_cell_label, get_cohort_state, is_sunab_call
from olsformula.transforms.contrasts import Coding
from olsformula.transforms.period_labels import argsort_periods
from olsformula.validation import make_argument_error

_AVERAGE_TITLES = {
    None: "Average effect on the treated",
    "period": "Effects by period since treatment",
    "cohort": "Average effects on the treated, by cohort",
}


class EventStudy(NamedTuple):
    """A term's effect in each period and group. Its periods are in time order."""

    period_name: str
    periods: list[Level]
    indices: IntArray  # of `contrasts` and `estimates`, as groups x periods; -1 if there is none
    contrasts: FloatArray  # shape (effect_count, column_count)
    estimates: Estimates
    group_name: str = ""
    groups: tuple[Level, ...] = ()  # empty for a single group

    @property
    def is_reference(self) -> BoolArray:
        """A mask of the periods that have no effect in any group."""
        mask: BoolArray = (self.indices < 0).all(axis=0)
        return mask


def find_sunab_terms(fit: FitResult) -> dict[str, Call]:
    """Find the ``sunab()`` terms of ``fit``, by label, whose effects no interaction modifies."""
    formula = fit.design.formula
    interacted = {index for term in formula.terms if len(term) > 1 for index in term}
    return {
        node.label: node
        for index, node in enumerate(formula.variables)
        if is_sunab_call(node, fit.spec.env) and (index,) in formula.terms
        if index not in interacted
    }


def build_average_contrasts(
    fit: FitResult, call: Call, by: str | None
) -> tuple[list[Level], FloatArray]:
    """Return the increasing values of ``by``, and the contrast that averages the cells of each.

    A cell's share is its total weight. Unless ``by`` is "period", only treated cells count.
    """
    design, formula = fit.design, fit.design.formula
    coding, weights = design.codings[call.label], get_cohort_weights(design, call)
    cells = {format_cell_label(*cell): cell for cell in get_cohort_state(call, design.states).cells}
    keys: dict[int, Any] = {}
    for code, level in enumerate(coding.levels):
        if (cell := cells.get(str(level))) and (by == "period" or cell[0] >= 0):
            keys[code] = {None: "ATT", "period": cell[0], "cohort": cell[1]}[by]
    labels = sorted(set(keys.values()))
    shares = np.zeros((len(labels), len(coding.levels)))
    shares[list(map(labels.index, keys.values())), list(keys)] = weights[list(keys)]
    shares /= shares.sum(axis=1, keepdims=True)
    shares[:, 0] = -1.0  # the reference level, which has a column if there is no intercept
    term = formula.terms.index((formula.variables.index(call),))
    contrasts = np.zeros((len(labels), len(design.column_names)))
    columns = coding.build_columns(bool(design.full_dummy_factors[term]))
    contrasts[:, design.term_columns[term]] = shares @ columns.T
    return labels, contrasts


def aggregate_effects(fit: FitResult, by: str | None, alpha: float) -> ResultTable:
    """Build the table of the average effects of the ``sunab()`` term, overall or ``by`` a key."""
    if not (by is None or (isinstance(by, str) and by in _AVERAGE_TITLES)):
        raise make_argument_error("by", "None, 'period' or 'cohort'", by)
    if len(terms := find_sunab_terms(fit)) != 1:
        raise OlsFormulaError(
            "aggregate_effects() needs one sunab() term that is in no interaction, as in "
            f"y ~ sunab(first_treated, year) | id + year; got {len(terms)}. To average other "
            "coefficients, use t_test."
        )
    labels, contrasts = build_average_contrasts(fit, terms.popitem()[1], by)
    estimates = fit.compute_estimates(fit.combine_coefficients(contrasts))
    if inestimable := list(compress(labels, np.isnan(estimates.estimate))):
        emit_warning(
            f"The effect is NaN for {format_list(inestimable)}: it depends on aliased "
            "coefficients. Each cohort needs rows in the reference period, and each period needs "
            "never treated rows."
        )
    frame = estimates.to_frame(pd.Index(labels, name=by), alpha)
    size = "number of rows" if fit.spec.options.weights is None else "total weight"
    note = f"Each cohort's effect in each period is weighted by its {size}."
    return build_estimates_table(fit, frame, _AVERAGE_TITLES[by], alpha, note)


def find_event_study(fit: FitResult, term_name: str | None) -> EventStudy:
    """Find the effects by period of the term ``term_name``, by default the first that has any."""
    formula, sunab_terms = fit.design.formula, find_sunab_terms(fit)
    terms = sunab_terms | {
        name: call
        for name, term in zip(formula.term_labels, formula.terms, strict=True)
        if len(term) == 1 and is_indicator_call(call := formula.variables[term[0]], fit.spec.env)
    }
    if not terms:
        raise OlsFormulaError(
            "An event study needs a term made by i(), as in y ~ i(period, treated, ref = -1), or "
            "a sunab() term that is in no interaction."
        )
    names = {"".join(name.split()): name for name in terms}
    name = next(iter(terms)) if term_name is None else names.get("".join(str(term_name).split()))
    if name is None:
        raise OlsFormulaError(
            f"There is no i() term {term_name!r}, and no such sunab() term. "
            f"Choose from {format_list([*terms])}."
        )
    build_study = _build_sunab_study if name in sunab_terms else _build_indicator_study
    return build_study(fit, terms[name])


def _build_sunab_study(fit: FitResult, call: Call) -> EventStudy:
    """Average the effects of the ``sunab()`` ``call`` over the cohorts in each period."""
    labels, contrasts = build_average_contrasts(fit, call, "period")
    periods = sorted([*labels, *get_cohort_state(call, fit.design.states).references])
    indices = np.array([[labels.index(period) if period in labels else -1 for period in periods]])
    estimates = fit.compute_estimates(fit.combine_coefficients(contrasts))
    return EventStudy("Periods since treatment", periods, indices, contrasts, estimates)


def _build_indicator_study(fit: FitResult, call: Call) -> EventStudy:
    """Arrange the coefficients of the ``i()`` ``call`` by group and period."""
    design, name = fit.design, call.label
    columns = {coefficient: k for k, coefficient in enumerate(design.column_names)}
    groups: list[Level] = []
    if isinstance(coding := design.encodings[design.formula.variables.index(call)], Coding):
        periods = list(coding.levels)
        names = [(name + format_level_suffix(p), f"{name}[T.{format_level(p)}]") for p in periods]
        rows = [[columns.get(full, columns.get(reduced, -1)) for full, reduced in names]]
    else:
        periods, groups = get_indicator_levels(call, design.states)
        group_keys: list[tuple[Level, ...]] = [(group,) for group in groups] or [()]
        rows = [
            [columns.get(name + format_level_suffix(p, *g), -1) for p in periods]
            for g in group_keys
        ]
    is_estimated = [max(row) >= 0 for row in rows]
    order = argsort_periods(periods, call.children[0].label, _has_declared_order(fit, call))
    return EventStudy(
        period_name=call.children[0].label,
        periods=[periods[k] for k in order],
        indices=np.array(rows)[is_estimated][:, order],
        contrasts=np.eye(len(columns)),
        estimates=fit.coefficient_estimates,
        group_name=call.children[1].label if groups else "",
        groups=tuple(compress(groups, is_estimated)),
    )


def _has_declared_order(fit: FitResult, call: Call) -> bool:
    """Return whether the formula or an ordered categorical orders the periods of ``call``."""
    period = call.children[0]
    if isinstance(period, Name):
        column = frame.data.columns.get(period.name) if (frame := fit.frame_in_memory) else None
        return isinstance(column, Factor) and column.is_ordered
    return isinstance(period, Call) and len(period.arguments) > 1


def run_pretrend_test(fit: FitResult, term_name: str | None) -> FTest:
    """Test that the effects of ``term_name`` are zero in all periods before the reference."""
    study = find_event_study(fit, term_name)
    # Of several references, take the last that precedes an effect, as -1 in c(-9, -1, 1000).
    references = np.flatnonzero(study.is_reference)
    inner_references = references[references < np.flatnonzero(~study.is_reference)[-1]]
    stop = inner_references[-1] if len(inner_references) else min(references, default=0)
    indices = study.indices[:, :stop]
    if not (indices >= 0).any():
        raise OlsFormulaError(
            "test_pretrends() needs a period before the reference, and the term has none. Make "
            "the last period before treatment the reference, as in i(since, ref = -1)."
        )
    is_testable = (indices >= 0) & np.isfinite(study.estimates.se)[indices]
    if (is_omitted := (indices >= 0) & ~is_testable).any():
        names = [
            f"{format_level(study.periods[period])} ({study.groups[group]})"
            if study.groups
            else study.periods[period]
            for group, period in np.argwhere(is_omitted)
        ]
        emit_warning(
            "The test leaves out the periods that have no standard error: "
            f"{format_list(names, len(names))}."
        )
    if not is_testable.any():
        return FTest(np.nan, 0, fit.covariance.df, np.nan)
    return run_f_test(fit, study.contrasts[indices[is_testable]])
