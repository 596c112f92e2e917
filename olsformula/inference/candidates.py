"""Candidate submodels of a fit, identified by their terms, and the greedy search over them."""

import math
from functools import cached_property
from typing import NamedTuple, NoReturn

from olsformula.design.design_info import DesignInfo
from olsformula.design.reparameterization import derive_design
from olsformula.estimation.result import FitResult
from olsformula.estimation.submodels import (
    CompressedMatrix,
    PartialContributions,
    express_design_in_fit,
)
from olsformula.estimation.term_changes import ColumnAdditions
from olsformula.estimation.update import fit_submodel
from olsformula.exceptions import (
    OlsFormulaError,
)
from olsformula.formula.syntax import Node
from olsformula.formula.terms import Formula, Term, expand_formula
from olsformula.formula.update import format_formula
from olsformula.transforms.contrasts import Coding

type NodeTerm = frozenset[Node]  # Comparable across formulas, unlike variable indices.
type Terms = list[NodeTerm]
_MIN_IMPROVEMENT = 1e-7  # in the criterion, so that rounding error cannot decide a step


def get_node_terms(formula: Formula) -> Terms:
    """Return each term of ``formula`` as a set of variable nodes."""
    return [frozenset(formula.variables[v] for v in term) for term in formula.terms]


def remove_term(terms: Terms, removed_term: NodeTerm) -> Terms:
    """Return a copy of ``terms`` without ``removed_term``."""
    return [term for term in terms if term != removed_term]


def find_droppable_terms(terms: Terms) -> Terms:
    """Return the ``terms`` that no other term contains."""
    return [term for term in terms if not any(term < other for other in terms)]


def find_addable_terms(terms: Terms, scope_terms: Terms) -> Terms:
    """Return the ``scope_terms`` not in ``terms`` that contain no other absent scope term."""
    present_terms = set(terms)
    absent_terms = [term for term in scope_terms if term not in present_terms]
    return [
        term
        for term in absent_terms
        if len(term) == 1 or not any(other < term for other in absent_terms)
    ]


def extract_aic(fit: FitResult, rank: int, residual_norm: float, k: float = 2) -> float:
    """Compute R's ``extractAIC`` with penalty ``k``. It differs from ``AIC`` by a constant."""
    nobs, parameter_count = fit.counts.nobs, fit.counts.count_parameters(rank)
    return (
        nobs * (2 * math.log(residual_norm) - math.log(nobs)) + k * parameter_count
        if residual_norm
        else math.nan
    )


def has_stable_term_coding(design: DesignInfo) -> bool:
    """Return whether, for each factor in a term, the term without it is in the model.

    Every factor is then coded by contrasts, so a term's columns do not change as other terms are
    added or dropped in order of degree.
    """
    formula = design.formula
    if not design.categorical_blocks:
        return True
    model_terms = {frozenset(), *map(frozenset, formula.terms)}
    factors = {v for v, encoding in enumerate(design.encodings) if isinstance(encoding, Coding)}
    return formula.has_constant and all(
        term - {v} in model_terms for term in model_terms for v in term & factors
    )


def find_recoding_terms(design: DesignInfo) -> set[NodeTerm]:
    """Return the terms whose removal may change the columns of other terms."""
    if has_stable_term_coding(design):
        return set()
    droppable_terms, factors = find_droppable_terms(get_node_terms(design.formula)), design.codings
    return {term for term in droppable_terms if any(node.label in factors for node in term)}


def index_term(formula: Formula, term: NodeTerm) -> Term:
    """Convert ``term`` to ascending indices into the variables of ``formula``."""
    return tuple(sorted(map(formula.variable_indices.__getitem__, term)))


def _build_candidate_formula(fit: FitResult, terms: Terms) -> Formula:
    """Build the formula of ``fit`` restricted to ``terms``."""
    formula = fit.design.formula
    return expand_formula(format_formula(formula, (index_term(formula, term) for term in terms)))


def build_candidate_design(fit: FitResult, terms: Terms) -> DesignInfo:
    """Build the design of ``fit`` restricted to ``terms``."""
    return derive_design(fit.design, _build_candidate_formula(fit, terms))


def build_candidate_matrix(fit: FitResult, design: DesignInfo) -> CompressedMatrix:
    """Express the columns of ``design`` in the R factor of ``fit``, which must span them."""
    return express_design_in_fit(design, fit) or _reject_partial_contrasts()


def fit_candidate(fit: FitResult, terms: Terms) -> FitResult:
    """Fit the submodel with ``terms`` to the rows of ``fit``."""
    return fit_submodel(fit, _build_candidate_formula(fit, terms)) or _reject_partial_contrasts()


def _reject_partial_contrasts() -> NoReturn:
    """Raise the error for a contrast matrix with too few columns to nest submodels."""
    raise OlsFormulaError(
        "A matrix in `contrasts` has too few columns for a submodel to be nested in this model. "
        "Give it one column fewer than the factor has levels."
    )


class TrialResult(NamedTuple):
    """The rank and the residual norm of a candidate model."""

    rank: int
    residual_norm: float
    added_norm: float = math.nan  # the root of the sum of squares that an added term explains


class Candidate(NamedTuple):
    """A submodel that a stepwise search has scored."""

    terms: Terms
    rank: int
    residual_norm: float
    criterion: float


class StepwiseSearch(NamedTuple):
    """A greedy search over the submodels of ``full_fit``."""

    full_fit: FitResult
    required_terms: Terms
    scope_terms: Terms
    k: float

    def find_path(self, terms: Terms) -> list[Candidate]:
        """Search from ``terms`` until no step improves the criterion; return each model visited."""
        path = [self.score_candidate(terms)]
        if path[0].criterion == math.inf:
            raise OlsFormulaError(
                "The model has no residual degrees of freedom, so its AIC is undefined. "
                "Start from a smaller model, and give this one as the scope."
            )
        while next_candidate := self.find_next_candidate(path[-1]):
            path.append(next_candidate)
        return path

    def find_next_candidate(self, current: Candidate) -> Candidate | None:
        """Return the best model one term away from ``current``, or None if none is better.

        A term that adds no rank is dropped first.
        """
        terms = current.terms
        neighbors = NeighborModels(self.full_fit, terms)
        removals = [
            self.score_candidate(remove_term(terms, term), neighbors.evaluate_removal(term))
            for term in find_droppable_terms(terms)
            if term not in self.required_terms
        ]
        if redundant_removals := [removal for removal in removals if removal.rank == current.rank]:
            return redundant_removals[-1]
        additions = [
            self.score_candidate(sorted([*terms, term], key=len), neighbors.evaluate_addition(term))
            for term in find_addable_terms(terms, self.scope_terms)
        ]
        best = current
        for candidate in removals + additions:
            if candidate.criterion < best.criterion - _MIN_IMPROVEMENT:
                best = candidate
        return None if best is current else best

    def score_candidate(self, terms: Terms, trial: TrialResult | None = None) -> Candidate:
        """Compute the criterion of ``terms``, solving the model only if ``trial`` is None."""
        full_fit = self.full_fit
        if trial is None:
            design = build_candidate_design(full_fit, terms)
            solution = build_candidate_matrix(full_fit, design).solve()
            trial = TrialResult(solution.rank, solution.residual_norm)
        if not full_fit.counts.compute_df_resid(trial.rank):
            return Candidate(terms, trial.rank, trial.residual_norm, math.inf)
        # All exact fits get the same small residual, so the one with the lowest rank is selected.
        norm = trial.residual_norm or full_fit.response_rounding_error or 1.0
        return Candidate(
            terms, trial.rank, trial.residual_norm, extract_aic(full_fit, trial.rank, norm, self.k)
        )


class NeighborModels:
    """The models that differ from one model by one term, evaluated from its R factor."""

    def __init__(self, full_fit: FitResult, terms: Terms) -> None:
        self.full_fit, self.design = full_fit, build_candidate_design(full_fit, terms)
        self.compressed_matrix = build_candidate_matrix(full_fit, self.design)
        self.current_solution = self.compressed_matrix.solve()
        self.contributions = PartialContributions(self.current_solution)
        self.current_columns, self.full_columns = map(
            _map_terms_to_columns, (self.design, full_fit.design)
        )
        self.recoding_terms = find_recoding_terms(self.design)
        self.can_add = not len(self.current_solution.aliased) and all(
            map(has_stable_term_coding, (self.design, full_fit.design))
        )

    def evaluate_removal(self, term: NodeTerm) -> TrialResult | None:
        """Evaluate dropping ``term``, or return None if that requires a refit."""
        norm = self.current_solution.residual_norm
        contribution = (
            None
            if term in self.recoding_terms
            else self.contributions.compute_contribution(self.current_columns[term])
        )
        if not (norm and contribution):
            return None
        return TrialResult(
            self.current_solution.rank - contribution.df,
            math.hypot(norm, *contribution.qty.tolist()),
        )

    def evaluate_addition(self, term: NodeTerm) -> TrialResult | None:
        """Evaluate adding ``term``, or return None if that requires a refit."""
        margins = (term - {node} for node in term if len(term) > 1)
        if not self.can_add or (
            self.full_fit.design.categorical_blocks
            and any(m not in self.current_columns for m in margins)
        ):
            return None
        columns = self.full_columns[term]
        if (coordinates := self._additions.compute_response_coordinates(columns)) is None:
            return None
        *qty, residual = coordinates.tolist()
        return TrialResult(
            self.current_solution.rank + len(columns), abs(residual), math.hypot(*qty)
        )

    @cached_property
    def _additions(self) -> ColumnAdditions:
        return ColumnAdditions(self.full_fit, self.compressed_matrix, self.current_solution)


def _map_terms_to_columns(design: DesignInfo) -> dict[NodeTerm, range]:
    """Map each term of ``design``, as nodes, to its range of columns."""
    return dict(zip(get_node_terms(design.formula), design.term_columns, strict=True))
