"""Comparisons of all subsets of a model's terms: the best of each size, and shares of R-squared."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special

from olsformula.array_types import FloatArray, IntArray
from olsformula.data.progress import ProgressBar
from olsformula.estimation.result import FitResult
from olsformula.estimation.solution import RegressionSolution
from olsformula.estimation.submodels import CompressedMatrix
from olsformula.estimation.subset_tree import NodeBatch, SubsetTree
from olsformula.exceptions import OlsFormulaError, format_count
from olsformula.formula.update import format_formula
from olsformula.inference.candidates import (
    NodeTerm,
    Terms,
    build_candidate_design,
    build_candidate_matrix,
    get_node_terms,
    has_stable_term_coding,
)
from olsformula.inference.selection import Scope, parse_existing_terms
from olsformula.inference.subset_search import SubsetSearch
from olsformula.parallel import limit_blas_threads
from olsformula.tables.results import ResultTable, build_result_table
from olsformula.validation import check_integer, check_memory, make_argument_error

_MAX_SEARCHED_TERMS = 50  # With more, `max_terms` must leave no more subsets than these have.
_MAX_SEARCH_WORK = 5e10  # entries of R, which take a few minutes
_MAX_UNCHECKED_SUBSETS = 2**30
_MAX_DECOMPOSED_TERMS = 25
_SEARCH_ADVICE = "Pass a smaller `max_terms`, name terms to `keep`, or use step()."


def select_subsets(fit: FitResult, max_terms: int | None, keep: Scope | None) -> ResultTable:
    """Tabulate the best subset of each size up to ``max_terms`` that has the terms ``keep``."""
    terms = _require_terms(fit, "select_subsets()")
    if not (keep is None or isinstance(keep, str | list | tuple | pd.Index)):
        raise make_argument_error("keep", "terms such as 'x + z', or a list of them", keep)
    named_terms = [] if keep is None else parse_existing_terms(fit, keep, "`keep` argument")
    kept_terms = [term for term in terms if any(term <= named for named in named_terms)]
    free_terms = [term for term in terms if term not in kept_terms]
    min_size, max_size = max(len(kept_terms), 1), len(terms)
    if max_terms is not None:
        check_integer("max_terms", max_terms, min_size)
        max_size = min(int(max_terms), max_size)
    with limit_blas_threads():
        subsets = _find_best_subsets(fit, kept_terms, free_terms, max_size - len(kept_terms))
        rows = _score_subsets(fit, [subset for subset in subsets if subset])
    index = pd.RangeIndex(min_size, max_size + 1, name="terms")
    frame = pd.DataFrame(rows, index, ["formula", "rss", "rsquared_adj", "cp", "aic", "bic"])
    notes = ["Each row has the smallest residual sum of squares for its number of terms."]
    if len(set(map(len, fit.design.term_columns))) > 1:
        notes.append("The terms differ in their degrees of freedom, which the other columns count.")
    if fit.counts.n_dropped:
        notes.append(
            f"All use this model's {fit.counts.nobs:,} rows. update() also uses rows whose missing "
            "values are only in the terms that it removes."
        )
    return build_result_table(frame, f"Best subsets for {fit.design.formula.response}", notes)


def _find_best_subsets(
    fit: FitResult, kept_terms: Terms, free_terms: Terms, max_size: int
) -> list[set[NodeTerm]]:
    """Return ``kept_terms`` plus the best 0 to ``max_size`` of ``free_terms``."""
    subset_count = sum(math.comb(len(free_terms), size) for size in range(max_size + 1))
    request = f"select_subsets() cannot search for up to {max_size} of {len(free_terms):,} terms"
    if subset_count > 2**_MAX_SEARCHED_TERMS:
        raise OlsFormulaError(
            f"{request}: the limit is 2^{_MAX_SEARCHED_TERMS} subsets, which is all those of "
            f"{_MAX_SEARCHED_TERMS} terms. {_SEARCH_ADVICE}"
        )
    tree = _build_subset_tree(fit, kept_terms, free_terms)
    search = SubsetSearch(tree, max_size)
    search.run_beam_search()
    work = search.estimate_work() if subset_count > _MAX_UNCHECKED_SUBSETS else 0.0
    if work > _MAX_SEARCH_WORK:
        raise OlsFormulaError(
            f"{request}: on these data that takes about {work:.0e} operations, and the limit is "
            f"{_MAX_SEARCH_WORK:.0e}. {_SEARCH_ADVICE}"
        )
    search.run_exact_search()
    return [
        {*kept_terms, *(free_terms[k] for k in tree.term_indices[is_included])}
        for is_included in search.subsets
    ]


def _score_subsets(fit: FitResult, subsets: list[set[NodeTerm]]) -> list[tuple[str | float, ...]]:
    """Return the formula, RSS, adjusted R-squared, Cp, AIC and BIC of each of ``subsets``."""
    design, formula = fit.design, fit.design.formula
    terms, matrix = get_node_terms(formula), build_candidate_matrix(fit, design)
    rows: list[tuple[str | float, ...]] = []
    for subset in subsets:
        indices = [k for k, term in enumerate(terms) if term in subset]
        if has_stable_term_coding(design):
            columns = [column for k in indices for column in design.term_columns[k]]
            solution = matrix.solve([0] * formula.has_intercept + columns)
        else:
            candidate = build_candidate_design(fit, [terms[k] for k in indices])
            solution = build_candidate_matrix(fit, candidate).solve()
        model = RegressionSolution(fit.spec, design, solution, fit.counts, None)
        scaled_rss = (model.residual_norm / fit.sigma) ** 2 if fit.sigma > 0 else math.nan
        cp = scaled_rss + 2 * model.parameter_count - fit.counts.nobs
        text = format_formula(formula, (formula.terms[k] for k in indices))
        rows.append((text, model.ssr, model.rsquared_adj, cp, model.aic, model.bic))
    return rows


def decompose_rsquared(fit: FitResult) -> ResultTable:
    """Tabulate each term's gain in R-squared, averaged over the orders in which terms can enter."""
    terms = _require_terms(fit, "decompose_rsquared()")
    if len(terms) > _MAX_DECOMPOSED_TERMS:
        raise OlsFormulaError(
            f"decompose_rsquared() solves every subset of the terms, so the limit is "
            f"{_MAX_DECOMPOSED_TERMS} terms; got {len(terms):,}. Reduce the model first, with "
            "step() or select_subsets(max_terms=...)."
        )
    subject = f"decompose_rsquared() of {format_count(len(terms), 'term')}"
    check_memory(5 * 2 ** len(terms), subject, "Reduce the model first, with step().")
    gains = np.empty(len(terms))
    with limit_blas_threads():
        tree = _build_subset_tree(fit, [], terms)
        gains[tree.term_indices] = _compute_mean_gains(tree)
    total = fit.rsquared_within
    gains = np.where(math.isnan(total), np.nan, np.maximum(gains, 0.0))
    frame = pd.DataFrame(
        {"rsquared": gains, "share": gains / (total or math.nan)},
        list(fit.design.formula.term_labels),
    )
    notes = ["Each is the term's gain in R-squared, averaged over the orders of the terms."]
    if tree.requires.any():
        notes.append("An interaction enters only after its margins.")
    if fit.design.absorption:
        notes.append("They sum to the R-squared within the absorbed effects.")
    return build_result_table(
        frame, f"Shares of R-squared for {fit.design.formula.response}", notes
    )


def _compute_mean_gains(tree: SubsetTree) -> FloatArray:
    """Compute each term's mean reduction of the relative RSS. Subsets are indexed by bit masks."""
    bits = 1 << np.arange(tree.term_count)
    rss, is_valid = np.zeros(2**tree.term_count), np.zeros(2**tree.term_count, bool)
    total = None if tree.requires.any() else len(rss)
    with ProgressBar("Solving subsets", "submodels", total) as progress:
        batches = tree.iter_batches(_select_inner_nodes)
        for leaves in (nodes for nodes in batches if nodes.depth == tree.term_count):
            masks = np.einsum("t,tn->n", bits, leaves.is_included)
            rss[masks], is_valid[masks] = leaves.compute_rss(), True
            progress.advance(leaves.node_count)
    # The number of orders that lead to each subset, and that lead from it to the full model.
    prefix_counts, suffix_counts = (
        _count_orders(np.flatnonzero(valid), bits) for valid in (is_valid, is_valid[::-1])
    )
    gains = np.empty(tree.term_count)
    for term, bit in enumerate(bits):
        prefixes, suffixes, values = (
            array.reshape(-1, 2, bit) for array in (prefix_counts, suffix_counts[::-1], rss)
        )
        reductions = values[:, 0] - values[:, 1]
        gains[term] = np.einsum("ij,ij,ij->", prefixes[:, 0], suffixes[:, 1], reductions)
    return gains / float(prefix_counts[-1])


def _select_inner_nodes(nodes: NodeBatch) -> IntArray:
    """Return the indices of all ``nodes``, or none if they are leaves."""
    return np.arange(nodes.node_count if len(nodes.r) > 1 else 0)


def _count_orders(masks: IntArray, bits: IntArray) -> FloatArray:
    """Count the ways to build each subset one term at a time, passing only through ``masks``."""
    sizes, counts = np.bitwise_count(masks), np.zeros(2 ** len(bits))
    if len(masks) == len(counts):
        factorials: FloatArray = special.factorial(np.arange(len(bits) + 1))
        return factorials[sizes]
    counts[0] = 1.0
    for size in range(1, len(bits) + 1):
        layer = masks[sizes == size]
        # Toggling an absent bit gives a larger subset, whose count is still zero.
        counts[layer] = sum(counts[layer ^ bit] for bit in bits)
    return counts


def _require_terms(fit: FitResult, operation: str) -> Terms:
    """Return the terms of ``fit``; raise an error that names ``operation`` if it has none."""
    if terms := get_node_terms(fit.design.formula):
        return terms
    raise OlsFormulaError(
        f"{operation} needs a model with terms; got {fit.design.formula.text!r}. "
        "Fit the model with all candidate terms first."
    )


def _build_subset_tree(fit: FitResult, kept_terms: Terms, free_terms: Terms) -> SubsetTree:
    """Build the tree of the models with ``kept_terms`` and any subset of ``free_terms``."""
    is_stable = has_stable_term_coding(fit.design)
    matrix, term_columns = build_candidate_matrix(fit, fit.design), list(fit.design.term_columns)
    terms = get_node_terms(fit.design.formula)
    if not is_stable:
        matrix, term_columns = _append_standalone_terms(fit, matrix, terms)
    columns = dict(zip(terms, term_columns, strict=True))
    base_columns = [0] * fit.design.formula.has_intercept
    base_columns += (column for term in kept_terms for column in columns[term])
    requires = np.array([other < term for term in free_terms for other in free_terms], bool)
    return SubsetTree.from_terms(
        matrix,
        base_columns,
        [columns[term] for term in free_terms],
        requires.reshape(len(free_terms), len(free_terms)),
        has_aliasing=len(fit.aliased) > 0 or not is_stable,
    )


def _append_standalone_terms(
    fit: FitResult, matrix: CompressedMatrix, terms: Terms
) -> tuple[CompressedMatrix, list[range]]:
    """Insert before the response the columns that each of ``terms`` has in a model by itself.

    In ``y ~ 0 + g + h``, removing g gives h another column. Coded by itself, a term spans the same
    space in every subset.
    """
    blocks, errors, term_columns = [matrix.r[:, :-1]], [matrix.rounding_error[:-1]], []
    for term in terms:
        standalone = build_candidate_matrix(fit, build_candidate_design(fit, [term]))
        start = sum(map(len, errors))
        blocks.append(standalone.r[:, :-1])
        errors.append(standalone.rounding_error[:-1])
        term_columns.append(range(start, start + len(errors[-1])))
    r = np.hstack([*blocks, matrix.r[:, -1:]])
    rounding_error = np.concatenate([*errors, matrix.rounding_error[-1:]])
    return replace(matrix, r=r, rounding_error=rounding_error), term_columns
