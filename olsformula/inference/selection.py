"""Selection of terms within a scope: `drop1`, `add1` and `step`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from numbers import Real
from typing import NamedTuple, Protocol

import pandas as pd

from olsformula.design.model_spec import resolve_spec
from olsformula.design.sample import RowCounts
from olsformula.estimation.estimates import FTest
from olsformula.estimation.pipeline import fit_spec
from olsformula.estimation.result import FitResult, SelectionStep
from olsformula.estimation.submodels import (
    PartialContributions,
    TermTest,
    compute_contribution_test,
    compute_nested_test,
    warn_untestable_terms,
)
from olsformula.estimation.term_changes import TermReordering
from olsformula.estimation.update import refit_with_terms
from olsformula.exceptions import (
    DataError,
    FormulaError,
    emit_warning,
    format_count,
    format_list,
)
from olsformula.formula.absorbed import format_absorbed
from olsformula.formula.parser import parse_sides
from olsformula.formula.syntax import is_dot
from olsformula.formula.terms import Formula, expand_formula, has_dot
from olsformula.formula.update import format_formula, format_term, update_formula
from olsformula.inference.candidates import (
    Candidate,
    NeighborModels,
    NodeTerm,
    StepwiseSearch,
    Terms,
    build_candidate_design,
    build_candidate_matrix,
    extract_aic,
    find_addable_terms,
    find_droppable_terms,
    find_recoding_terms,
    fit_candidate,
    get_node_terms,
    index_term,
    remove_term,
)
from olsformula.inference.hypotheses import build_f_test_table
from olsformula.tables.results import ResultTable, build_result_table
from olsformula.validation import check_choice, make_argument_error

type Scope = str | Sequence[str]
_PLACEHOLDER_COLUMNS = (".", "..")  # substituted for ".", to detect other variables in a scope
_SEARCH_DIRECTIONS = ("both", "backward", "forward")


def parse_scope(fit: FitResult, scope: Scope) -> Formula:
    """Parse ``scope`` as an update of the formula of ``fit`` that changes only its terms."""
    if isinstance(scope, list | tuple | pd.Index) and all(isinstance(t, str) for t in scope):
        scope = " + ".join(scope) or "1"
    if not isinstance(scope, str):
        constraint = "a string such as '~ . + x', or a list of terms"
        raise make_argument_error("scope", constraint, scope, error_type=FormulaError)
    model_formula, scope_formula = fit.design.formula, update_formula(fit.design.formula, scope)
    has_new_offset = not set(scope_formula.offsets) <= set(model_formula.offsets)
    if scope_formula.response != model_formula.response or has_new_offset:
        raise FormulaError(
            f"`scope` cannot change the response or the offset; got {scope!r}. Use update first."
        )
    if scope_formula.instrument_part:
        raise FormulaError(f"`scope` cannot have instruments; got {scope!r}. Use update instead.")
    if scope_formula.absorbed_factors not in ((), model_formula.absorbed_factors):
        raise FormulaError(
            f"`scope` cannot change the absorbed factors; got {scope!r}. Use update first."
        )
    return scope_formula


def parse_upper_scope(fit: FitResult, scope: Scope) -> Formula:
    """Parse the upper ``scope``. As in R, ``.`` means the model's terms.

    If the model has no terms and the scope would add none, ``.`` means all columns.
    """
    model_formula, rows = fit.design.formula, fit.rows
    if model_formula.terms or not (rows and isinstance(scope, str) and has_dot(scope)):
        return parse_scope(fit, scope)
    left, right = parse_sides(scope)
    response = model_formula.response if left is None or is_dot(left) else left
    text = f"{response} ~ {scope[slice(*right.span)]}"
    if "|" in text or any(
        node.label not in _PLACEHOLDER_COLUMNS
        for node in expand_formula(text, _PLACEHOLDER_COLUMNS).variables
    ):
        return parse_scope(fit, scope)
    table, text = rows.data.reopen_source(), text + format_absorbed(model_formula.absorbed_factors)
    full_formula = resolve_spec(text, fit.spec.options, table, table.list_columns).formula
    return parse_scope(fit, format_formula(full_formula))


def parse_scope_bounds(
    fit: FitResult, scope: Scope | Mapping[str, Scope] | None
) -> tuple[Terms, Formula]:
    """Return the terms that must be retained, and a formula of those that may be added."""
    bounds = scope if isinstance(scope, Mapping) else {} if scope is None else {"upper": scope}
    if any(key not in ("lower", "upper") for key in bounds):
        raise make_argument_error("scope", "a mapping with the keys 'lower' and 'upper'", scope)
    lower = parse_existing_terms(fit, bounds.get("lower", "1"), "lower scope")
    upper = parse_upper_scope(fit, bounds["upper"]) if "upper" in bounds else fit.design.formula
    return lower, upper


def parse_existing_terms(fit: FitResult, scope: Scope, scope_name: str) -> Terms:
    """Parse ``scope`` into terms, raising `FormulaError` for any that the model lacks."""
    scope_formula, terms = parse_scope(fit, scope), get_node_terms(fit.design.formula)
    labeled_terms = zip(scope_formula.term_labels, get_node_terms(scope_formula), strict=True)
    if absent_labels := [label for label, term in labeled_terms if term not in terms]:
        raise FormulaError(
            f"The {scope_name} has {format_list(absent_labels)}, which the model lacks."
        )
    return get_node_terms(scope_formula)


def add_scope_terms(fit: FitResult, scope: Formula, new_terms: Terms) -> FitResult:
    """Refit with the ``new_terms`` of ``scope``. This is the only step that refits rows."""
    if not new_terms:
        return fit
    added_text = " + ".join(format_term(scope, index_term(scope, term)) for term in new_terms)
    full_fit = refit_with_terms(fit, added_text)
    if dropped_count := fit.counts.nobs - full_fit.counts.nobs:
        counts = full_fit.counts.dropped_counts
        causes = [name for name in counts if name not in fit.counts.dropped_counts] or list(counts)
        emit_warning(
            f"Missing values in {format_list(causes)} exclude {format_count(dropped_count, 'row')}"
            f". All models are compared on the other {full_fit.counts.nobs:,}."
        )
    return full_fit


class _SolvedModel(Protocol):
    """A fit, or the solution of a submodel."""

    @property
    def rank(self) -> int:
        """The number of linearly independent columns."""

    @property
    def residual_norm(self) -> float:
        """The Euclidean norm of the residuals."""


class _TermChange(NamedTuple):
    """The statistics of a model with one term added or dropped, and that term's test."""

    rss: float
    aic: float
    test: TermTest

    @classmethod
    def from_solution(cls, fit: FitResult, solution: _SolvedModel, test: TermTest) -> _TermChange:
        """Record the residual sum of squares and AIC of ``solution``, with its ``test``."""
        norm = solution.residual_norm
        return cls(norm * norm, extract_aic(fit, solution.rank, norm), test)


def compute_drop1(fit: FitResult, scope: Scope | None) -> ResultTable:
    """Tabulate dropping each term of ``scope``; by default, each that no other contains."""
    design, terms = fit.design, get_node_terms(fit.design.formula)
    candidates = (
        find_droppable_terms(terms) if scope is None else parse_existing_terms(fit, scope, "scope")
    )
    # A term inside an interaction only loses its columns. A new formula would recode the
    # interaction to span them.
    recoded_terms = find_recoding_terms(design)
    indices = {term: k for k, term in enumerate(terms)}
    contributions = TermReordering(fit, fit.design).contributions
    changes = {
        design.formula.term_labels[indices[term]]: _compare_with_submodel(
            fit, remove_term(terms, term)
        )
        if term in recoded_terms
        else _evaluate_column_removal(fit, contributions, design.term_columns[indices[term]])
        for term in candidates
    }
    return _build_term_change_table(fit, fit, changes, "Dropping")


def compute_add1(fit: FitResult, scope: Scope) -> ResultTable:
    """Tabulate adding each term of ``scope`` that marginality allows."""
    terms = get_node_terms(fit.design.formula)
    upper = parse_upper_scope(fit, scope)
    candidates = find_addable_terms(terms, get_node_terms(upper))
    if not candidates:
        raise FormulaError(f"`scope` has no term that the model lacks; got {scope!r}.")
    full_fit = add_scope_terms(fit, upper, candidates)
    neighbors = NeighborModels(full_fit, terms)
    changes = {
        _format_term_label(full_fit, term): _evaluate_term_addition(neighbors, terms, term)
        for term in candidates
    }
    return _build_term_change_table(full_fit, neighbors.current_solution, changes, "Adding")


def _evaluate_term_addition(neighbors: NeighborModels, terms: Terms, term: NodeTerm) -> _TermChange:
    """Evaluate the model of ``terms`` with ``term`` added, avoiding a refit where possible."""
    full_fit = neighbors.full_fit
    # A robust covariance depends on the residuals of each candidate.
    if not full_fit.covariance.is_robust and (trial := neighbors.evaluate_addition(term)):
        df, df_resid = (
            trial.rank - neighbors.current_solution.rank,
            full_fit.counts.compute_df_resid(trial.rank),
        )
        if df_resid > 0:
            f = (trial.added_norm / trial.residual_norm) ** 2 * df_resid / df
            test = TermTest(df, trial.added_norm, f, FTest.from_statistic(f, df, df_resid).pvalue)
            return _TermChange.from_solution(full_fit, trial, test)
    extended_fit = fit_candidate(full_fit, [*terms, term])
    test = _compare_with_submodel(extended_fit, terms).test
    return _TermChange.from_solution(extended_fit, extended_fit, test)


def _format_term_label(fit: FitResult, term: NodeTerm) -> str:
    """Format ``term`` with its variables in the order of the formula of ``fit``."""
    formula = fit.design.formula
    return ":".join(formula.variables[v].label for v in index_term(formula, term))


def _compare_with_submodel(fit: FitResult, terms: Terms) -> _TermChange:
    """Solve the submodel with only ``terms``, and test what ``fit`` adds to it."""
    columns = build_candidate_matrix(fit, build_candidate_design(fit, terms))
    reduced_solution = columns.solve()
    return _TermChange.from_solution(
        fit, reduced_solution, compute_nested_test(reduced_solution, columns.r, fit)
    )


def _evaluate_column_removal(
    fit: FitResult, contributions: PartialContributions, dropped_columns: range
) -> _TermChange:
    """Evaluate the model without ``dropped_columns``, avoiding a refit where possible."""
    # Only a refit can determine whether a submodel of an exact fit is also exact.
    if fit.residual_norm and (contribution := contributions.compute_contribution(dropped_columns)):
        test = compute_contribution_test(fit, contribution)
        norm = math.hypot(fit.residual_norm, test.norm)
        return _TermChange(norm * norm, extract_aic(fit, fit.rank - contribution.df, norm), test)
    matrix = build_candidate_matrix(fit, fit.design)
    retained_columns = [k for k in range(len(fit.design.column_names)) if k not in dropped_columns]
    reduced_solution = matrix.solve(retained_columns)
    test = compute_nested_test(reduced_solution, matrix.r[:, [*retained_columns, -1]], fit)
    return _TermChange.from_solution(fit, reduced_solution, test)


def _build_term_change_table(
    fit: FitResult,
    base_solution: _SolvedModel,
    changes: dict[str, _TermChange],
    action: str,
) -> ResultTable:
    """Build the table of ``changes``, with a first row for ``base_solution``."""
    warn_untestable_terms(fit, ((label, change.test) for label, change in changes.items()))
    baseline = _TermChange.from_solution(fit, base_solution, TermTest(0, 0.0))
    rows = [(math.nan, math.nan, baseline.rss, baseline.aic, math.nan, math.nan)]
    rows += (
        (test.df, test.sum_sq, rss, aic, test.F, test.pvalue) for rss, aic, test in changes.values()
    )
    frame = pd.DataFrame(rows, ["<none>", *changes], ["df", "sum_sq", "rss", "aic", "F", "pvalue"])
    title = f"{action} one term at a time, in the model of {fit.design.formula.response}"
    return build_f_test_table(
        fit, frame, title, "<none> is the model as it is. AIC omits a constant."
    )


def record_recoverable_rows(fit: FitResult) -> FitResult:
    """Count the rows that ``fit`` excludes for missing values in variables that it does not use.

    For a stream, the count is deferred to the summary, which reads the rows anyway.
    """
    is_deferred = fit.rows is not None and fit.frame_in_memory is None
    row_count = None if is_deferred else _count_recoverable_rows(fit)
    return replace(fit, counts=fit.counts._replace(recoverable_row_count=row_count))


def resolve_row_counts(fit: FitResult) -> RowCounts:
    """Return the counts of ``fit``, reading its stream if ``recoverable_row_count`` is deferred."""
    if fit.counts.recoverable_row_count is not None:
        return fit.counts
    return fit.counts._replace(recoverable_row_count=_count_recoverable_rows(fit))


def _count_recoverable_rows(fit: FitResult) -> int:
    """Count the rows gained by refitting without ``required_variables``; 0 on failure."""
    if fit.rows is None or not fit.spec.required_variables:
        return 0
    try:
        # A fit, and not a count of missing values, since absorbed singletons change too.
        refitted = fit_spec(fit.spec._replace(required_variables=()), fit.rows.data)
    except DataError, OSError:  # update() would fail too, on invalid values or unreadable files
        return 0
    return refitted.counts.nobs - fit.counts.nobs


def select_stepwise(
    fit: FitResult, scope: Scope | Mapping[str, Scope] | None, direction: str, k: float
) -> FitResult:
    """Select terms within ``scope`` stepwise in ``direction``, with the AIC penalty ``k``."""
    check_choice("direction", direction, _SEARCH_DIRECTIONS)
    if not (isinstance(k, Real) and 0 <= float(k) < math.inf):
        raise make_argument_error("k", "a finite penalty of zero or more, such as 2 for AIC", k)
    terms = get_node_terms(fit.design.formula)
    lower, upper = parse_scope_bounds(fit, scope)
    scope_terms = [] if direction == "backward" else get_node_terms(upper)
    new_terms = [term for term in scope_terms if term not in terms]
    if direction == "forward" and not new_terms:
        if scope is None:
            constraint = "the terms to add in a forward search, as in scope='~ . + x + z'"
            raise make_argument_error("scope", constraint, scope)
        emit_warning(
            "`scope` has no term to add: its '.' denotes the model's current terms, as in R. "
            "Name the others, as in scope='~ . + x + z', or give a list of columns."
        )
    full_fit = add_scope_terms(fit, upper, new_terms)
    search = StepwiseSearch(full_fit, terms if direction == "forward" else lower, scope_terms, k)
    path = search.find_path(terms)
    selected_fit = record_recoverable_rows(fit_candidate(full_fit, path[-1].terms))
    return replace(selected_fit, step_path=_describe_path(full_fit, path))


def _describe_path(full_fit: FitResult, path: list[Candidate]) -> tuple[SelectionStep, ...]:
    """Describe each model of ``path`` by its change from the previous one."""
    changes = [("", math.nan)]
    for previous, current in pairwise(path):
        (term,) = set(previous.terms) ^ set(current.terms)
        label = f"{'+' if term in current.terms else '-'} {_format_term_label(full_fit, term)}"
        changes.append((label, previous.rank - current.rank))
    return tuple(
        SelectionStep(*change, norm * norm, criterion if norm else math.nan)
        for change, (_, _, norm, criterion) in zip(changes, path, strict=True)
    )


def build_step_path_table(fit: FitResult) -> ResultTable:
    """Tabulate the models that `select_stepwise` visited; no rows if it did not return ``fit``."""
    frame = pd.DataFrame(list(fit.step_path), columns=list(SelectionStep._fields))
    note = (
        "df is the increase in the residual degrees of freedom. AIC omits a constant."
        if fit.step_path
        else "Only the model that step() returns has a path."
    )
    return build_result_table(frame, f"Stepwise path for {fit.design.formula.response}", [note])
