"""Submodels of a fit and their F tests, computed from its R factor without refitting.

With X = QR, R has the same Gram matrix as X, so a regression on any linear combinations of the
columns of X can be computed from the few rows of R.

Row j of R⁻¹ is orthogonal to every column of X but the j-th, so the rows for a set of columns span
exactly the subspace that is lost when those columns are dropped.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg, special
from scipy.linalg import lapack

from olsformula.array_types import Array, BoolArray, FloatArray
from olsformula.design.design_info import DesignInfo
from olsformula.design.model_frame import ModelFrame
from olsformula.design.reparameterization import find_reparameterization
from olsformula.estimation.estimates import LinearCombinations
from olsformula.estimation.result import FitResult
from olsformula.exceptions import OlsFormulaError, emit_warning, format_list
from olsformula.fixed_effects.absorption import FixedEffects
from olsformula.formula.absorbed import AbsorbedTerm
from olsformula.linalg.least_squares import LeastSquaresSolution, solve_with_rounding_error
from olsformula.linalg.model_matrix import ColumnRoles, ModelMatrix, NumericColumn
from olsformula.linalg.qr import compute_r_factor, compute_trapezoidal_r, scipy_matmul
from olsformula.linalg.r_factor import RFactor
from olsformula.linalg.refinement import MAX_SAFE_AMPLIFICATION
from olsformula.norms import compute_row_norms

# Allowed difference between two computations of a value, in rounding errors.
_ROUNDING_ERROR_MARGIN = 64


class TermContribution(NamedTuple):
    """Entries of Q'y: the first ``df`` for the tested columns, the rest for later ones."""

    df: int
    qty: FloatArray
    coordinates: FloatArray  # one orthonormal row per entry, in the basis of the solution's Q


def get_sequential_contribution(solution: LeastSquaresSolution, columns: range) -> TermContribution:
    """Return the entries of Q'y that ``columns`` add to the preceding columns."""
    start, stop = np.searchsorted(
        solution.independent_columns, [columns.start, columns.stop]
    ).tolist()
    count = stop - start
    return TermContribution(count, solution.qty[start:stop], np.eye(count, solution.rank, start))


class PartialContributions:
    """The contributions of column subsets to a solution, adjusted for the other columns."""

    def __init__(self, solution: LeastSquaresSolution) -> None:
        self.solution = solution
        self.index_by_column = {
            column: index for index, column in enumerate(solution.independent_columns.tolist())
        }
        rows = solution.r_inverse[solution.independent_columns]
        norms = compute_row_norms(rows)
        self.directions = rows / norms[:, None]
        self.partial_qty = solution.centered_coefficients[solution.independent_columns] / norms

    def compute_contribution(
        self, columns: Sequence[int], later_columns: Sequence[int] = ()
    ) -> TermContribution | None:
        """Compute the contribution of ``columns`` when only ``later_columns`` follow them.

        Return None if that ordering requires a refit.
        """
        if len(self.solution.aliased) and self._is_aliasing_changed(columns, later_columns):
            return None
        later_indices, term_indices = (
            [self.index_by_column[k] for k in group if k in self.index_by_column]
            for group in (later_columns, columns)
        )
        indices = later_indices + term_indices
        if len(indices) < 2:
            return TermContribution(
                len(term_indices), self.partial_qty[indices], self.directions[indices]
            )
        q, r_factor = linalg.qr(self.directions[indices].T, mode="economic", check_finite=False)
        inverse, is_singular = lapack.dtrtri(r_factor)
        if is_singular or np.abs(inverse).max() > MAX_SAFE_AMPLIFICATION:  # as for g and g:year
            return None
        return TermContribution(
            len(term_indices), (self.partial_qty[indices] @ inverse)[::-1], q.T[::-1]
        )

    @cached_property
    def _alias_dependencies(self) -> BoolArray:
        """A mask of the independent columns (axis 0) in each aliased column (axis 1)."""
        solution = self.solution
        return solution.is_above_rounding_error(
            solution.alias_coefficients, solution.r_inverse[solution.independent_columns]
        )

    def _is_aliasing_changed(self, columns: Sequence[int], later_columns: Sequence[int]) -> bool:
        """Return whether the reordering puts an aliased column before one it depends on."""
        group = np.zeros(len(self.solution.centered_coefficients), dtype=int)
        group[list(columns)], group[list(later_columns)] = 1, 2
        independent, aliased = (
            group[self.solution.independent_columns],
            group[self.solution.aliased],
        )
        is_moved = independent > 0
        is_after_alias = independent[is_moved, None] > aliased
        return bool((self._alias_dependencies[is_moved] & is_after_alias).any())


def format_model_pair(a: FitResult, b: FitResult) -> str:
    """Format the formulas of ``a`` and ``b`` for an error message."""
    return f"{a.design.formula.text!r} and {b.design.formula.text!r}"


def get_frame_pair(a: FitResult, b: FitResult) -> tuple[ModelFrame, ModelFrame] | None:
    """Return the frames of ``a`` and ``b``, or None unless both are in memory."""
    first, second = a.frame_in_memory, b.frame_in_memory
    return (first, second) if first and second else None


def compare_nested_pair(reduced_fit: FitResult, full_fit: FitResult) -> TermTest:
    """Test what ``full_fit`` adds to ``reduced_fit``, raising if they are not nested.

    Nesting is established from the terms if possible, and otherwise from the rows, as for x within
    poly(x, 2).
    """
    if _get_absorbed_terms(reduced_fit) != _get_absorbed_terms(full_fit):
        return _compare_fixed_effects(reduced_fit, full_fit)
    columns = express_design_in_fit(
        reduced_fit.design, full_fit, reduced_fit.solution.r_factor.column_centers
    )
    if columns is not None and _has_same_gram(columns.r, reduced_fit):
        return compute_nested_test(reduced_fit.solution, columns.r, full_fit)
    if not (frames := get_frame_pair(reduced_fit, full_fit)):
        raise OlsFormulaError(
            f"{format_model_pair(reduced_fit, full_fit)} differ in their rows, response, weights "
            "or offset, or the second lacks terms of the first. Streamed and saved models must "
            "agree in all of those."
        )
    matrices = full_fit.build_matrix(frames[1]), reduced_fit.build_matrix(frames[0])
    joint_factor = RFactor.from_matrix(_hstack_model_matrices(*matrices))
    full_r, reduced_r = np.hsplit(joint_factor.r, [len(full_fit.solution.rounding_error)])
    if not _is_nested(full_r, reduced_r, reduced_fit, full_fit):
        raise _make_not_nested_error(reduced_fit, full_fit)
    return compute_nested_test(reduced_fit.solution, reduced_r, full_fit, full_r)


def _make_not_nested_error(reduced_fit: FitResult, full_fit: FitResult) -> OlsFormulaError:
    """Build the error for a ``reduced_fit`` that is not nested in ``full_fit``."""
    return OlsFormulaError(
        f"{format_model_pair(reduced_fit, full_fit)} are not nested: the second does not span the "
        "columns of the first. List models from smallest to largest, or compare their aic."
    )


def _get_absorbed_terms(fit: FitResult) -> set[AbsorbedTerm]:
    """Return the set of terms that the absorbed factors of ``fit`` expand to."""
    return {term for factor in fit.design.formula.absorbed_factors for term in factor.split_terms()}


def _compare_fixed_effects(reduced_fit: FitResult, full_fit: FitResult) -> TermTest:
    """Compute the F test of the fixed effects that ``full_fit`` adds to ``reduced_fit``.

    Nesting is verified on random vectors in the span of the reduced model.
    """
    purpose = "anova() of models that absorb different factors"
    reduced_frame, full_frame = reduced_fit.require_frame(purpose), full_fit.require_frame(purpose)
    if full_fit.covariance.is_robust:
        raise OlsFormulaError(
            f"{format_model_pair(reduced_fit, full_fit)} absorb different factors, and "
            f"{full_fit.covariance.name} gives no test of absorbed effects. "
            "Compare them after with_cov('classical')."
        )
    rng = np.random.default_rng(0)
    slopes = reduced_fit.solution.r_inverse @ rng.normal(size=reduced_fit.rank)
    columns = [reduced_fit.build_matrix(reduced_frame.to_predictor_frame()).matvec(slopes)]
    if absorption := reduced_fit.design.absorption:
        blocks = absorption.build_blocks(reduced_frame)
        columns += (block.expand_to_rows(rng.normal(size=block.size)) for block in blocks)
    zero = np.zeros(reduced_frame.row_count)
    reduced_offset, full_offset = (
        zero if f.offset is None else f.take_used_rows(f.offset)
        for f in (reduced_frame, full_frame)
    )
    if full_fit.residualize_columns(full_frame, [*columns, reduced_offset - full_offset]).any():
        raise _make_not_nested_error(reduced_fit, full_fit)
    reduced_residuals = reduced_fit.compute_weighted_residuals(reduced_frame)
    difference = reduced_residuals - full_fit.compute_weighted_residuals(full_frame)
    df = reduced_fit.df_resid - full_fit.df_resid
    return compute_classical_test(full_fit, df, compute_row_norms(difference[None]))


def _has_same_gram(r: FloatArray, fit: FitResult) -> bool:
    """Return whether ``r`` has the Gram matrix of the columns of ``fit``, up to rounding."""
    fit_r, rounding_error = fit.solution.r_factor.r, fit.solution.rounding_error
    norms = np.maximum(compute_row_norms(r.T), compute_row_norms(fit_r.T)) + np.finfo(float).tiny
    r, fit_r, error = r / norms, fit_r / norms, _ROUNDING_ERROR_MARGIN * rounding_error / norms
    return bool((np.abs(r.T @ r - fit_r.T @ fit_r) <= error + error[:, None]).all())


def _is_nested(
    full_r: FloatArray, reduced_r: FloatArray, reduced_fit: FitResult, full_fit: FitResult
) -> bool:
    """Return whether ``full_r`` spans ``reduced_r`` and the difference of the offsets."""
    targets = np.column_stack([reduced_r[:, :-1], reduced_r[:, -1] - full_r[:, -1]])
    reduced, full = reduced_fit.solution, full_fit.solution
    basis = compute_q_basis(full, full_r)
    coordinates = basis.T @ targets
    propagated_error = full.rounding_error[:-1] @ np.abs(full.r_inverse @ coordinates)
    rounding_error = reduced.rounding_error + propagated_error
    rounding_error[-1] += full.rounding_error[-1]
    residual_norms = compute_row_norms((targets - basis @ coordinates).T)
    is_spanned = residual_norms <= _ROUNDING_ERROR_MARGIN * rounding_error
    return bool(is_spanned[[*reduced.independent_columns, -1]].all()) and reduced.rank <= full.rank


def _hstack_model_matrices(left: ModelMatrix, right: ModelMatrix) -> ModelMatrix:
    """Concatenate the columns of ``left`` and ``right``, which have the same rows."""
    if left.row_transform.absorbed_rank or right.row_transform.absorbed_rank:
        columns = [*left.to_dense().T, *right.to_dense().T]
        dense_columns = [NumericColumn(k, (k,)) for k in range(len(columns))]
        return ModelMatrix(left.row_count, dense_columns, [], [0.0] * len(columns), columns)

    def take_numerics(matrix: ModelMatrix) -> list[Array]:
        rows = slice(None) if matrix.row_indices is None else matrix.row_indices
        return [values[rows] for values in matrix.numeric_variables]

    def offset_indices(indices: tuple[int, ...], preceding: Sequence[object]) -> tuple[int, ...]:
        return tuple(index + len(preceding) for index in indices)

    numeric_columns = [
        column_block._replace(
            column=column_block.column + left.column_count,
            numeric_indices=offset_indices(column_block.numeric_indices, left.numeric_variables),
        )
        for column_block in right.numeric_columns
    ]
    categorical_blocks = [
        column_block._replace(
            columns=column_block.columns + left.column_count,
            numeric_indices=offset_indices(column_block.numeric_indices, left.numeric_variables),
            factor_indices=offset_indices(column_block.factor_indices, left.codes),
        )
        for column_block in right.categorical_blocks
    ]
    return replace(
        left,
        numeric_columns=[*left.numeric_columns, *numeric_columns],
        categorical_blocks=[*left.categorical_blocks, *categorical_blocks],
        column_centers=[*left.column_centers, *right.column_centers],
        numeric_variables=take_numerics(left) + take_numerics(right),
        codes=[*left.codes, *right.codes],
        level_counts=[*left.level_counts, *right.level_counts],
        row_indices=None,
    )


@dataclass(frozen=True)
class CompressedMatrix:
    """A model's weighted, centered ``[X y]``, with the rows of R instead of the data's."""

    r: FloatArray
    column_centers: FloatArray
    rounding_error: FloatArray
    float64_rounding_error: FloatArray
    row_count: int

    def solve(self, order: Sequence[int] | None = None) -> LeastSquaresSolution:
        """Regress y on the columns ``order`` of X (default: all). An intercept must be first."""
        indices = slice(None) if order is None else [*order, -1]
        r, centers = compute_trapezoidal_r(self.r[:, indices]), self.column_centers[indices]
        r_factor = RFactor(r, centers, self.row_count, ColumnRoles(len(centers) - 1))
        return solve_with_rounding_error(
            r_factor, self.rounding_error[indices], self.float64_rounding_error[indices]
        )


def express_design_in_fit(
    design: DesignInfo, fit: FitResult, column_centers: FloatArray | None = None
) -> CompressedMatrix | None:
    """Express the columns of ``design`` in the R factor of ``fit``; None if not spanned."""
    slopes = find_reparameterization(fit.design, design)
    if slopes is None:
        return None
    r_factor = fit.solution.r_factor
    mapping = _append_response_mapping(slopes[: len(fit.design.column_names)])
    rounding_error, float64_error = np.array(
        [fit.solution.rounding_error, fit.solution.float64_rounding_error]
    ) @ np.abs(mapping)
    inherited_centers = r_factor.column_centers @ mapping
    if column_centers is None:
        column_centers = inherited_centers * design.formula.is_centered
        for column_block in design.categorical_blocks:
            column_centers[column_block.columns] = 0.0
    # Centers are multiples of the intercept. Equal ones cancel exactly before the product.
    centering = -np.outer(mapping[:, 0], column_centers)
    centering[0] += inherited_centers
    r = scipy_matmul(r_factor.r, mapping + centering)
    return CompressedMatrix(r, column_centers, rounding_error, float64_error, r_factor.row_count)


def _append_response_mapping(slopes: FloatArray) -> FloatArray:
    """Extend the column mapping ``slopes`` with an identity entry for the response."""
    mapping = np.zeros((len(slopes) + 1, slopes.shape[1] + 1))
    mapping[:-1, :-1], mapping[-1, -1] = slopes, 1.0
    return mapping


def inherit_fixed_effects(design: DesignInfo, fit: FitResult) -> DesignInfo:
    """Return ``design``, which ``fit`` spans, with the fixed effects of its columns."""
    absorption, slopes = fit.design.absorption, find_reparameterization(fit.design, design)
    assert absorption is not None
    assert slopes is not None
    fixed_effects = None
    # a saved model stores only the effects of its fitted slopes
    if absorption.projector is not None:
        column_count = len(fit.design.column_names)
        centers, rounds = absorption.required_fixed_effects.combine_columns(
            _append_response_mapping(slopes[:column_count])
        )
        constants = slopes[column_count:].sum(axis=0)  # the row of an absorbed constant, if any
        fixed_effects = FixedEffects(centers + np.append(constants, 0.0), rounds)
    return replace(design, absorption=replace(absorption, fixed_effects=fixed_effects))


def compute_q_basis(solution: LeastSquaresSolution, r: FloatArray | None = None) -> FloatArray:
    """Compute the orthonormal basis of ``solution.qty``, in terms of the rows of ``r``.

    It equals ``r @ r_inverse``, but that product loses orthogonality if X is nearly collinear.
    """
    independent_columns = solution.independent_columns
    signs = np.sign(solution.r_inverse[independent_columns].diagonal())
    if r is None and not len(solution.aliased):
        r = solution.r_factor.r
        basis: FloatArray = (
            np.eye(len(r), len(independent_columns)) * np.sign(r.diagonal()[:-1]) * signs
        )
        return basis
    q, r_factor = linalg.qr(
        (solution.r_factor.r if r is None else r)[:, independent_columns], mode="economic"
    )
    oriented: FloatArray = q * np.sign(r_factor.diagonal()) * signs
    return oriented


class TermTest(NamedTuple):
    """The contribution of some columns to a model. F and pvalue are NaN if untestable."""

    df: int
    norm: float  # sqrt(sum_sq), stored because the square could overflow
    F: float = math.nan
    pvalue: float = math.nan

    @property
    def sum_sq(self) -> float:
        """The sum of squares of the term."""
        return self.norm * self.norm


def compute_classical_test(fit: FitResult, df: int, qty: FloatArray) -> TermTest:
    """Compute the F test of the norm of ``qty`` against the residual standard error."""
    norm = math.hypot(*qty.tolist()) if df else 0.0
    if not (df and fit.sigma > 0):
        return TermTest(df, norm)
    f = (norm / fit.sigma) ** 2 / df
    return TermTest(df, norm, f, float(special.fdtrc(df, fit.df_resid, f)))


def apply_wald_test(
    fit: FitResult, test: TermTest, coordinates: FloatArray, estimates: FloatArray
) -> TermTest:
    """Replace the F and p-value of ``test`` with the Wald test of ``estimates``.

    ``estimates`` equals ``coordinates @ qty``.
    """
    wald_result = fit.compute_joint_test(LinearCombinations(estimates, coordinates))
    return test._replace(F=wald_result.F, pvalue=wald_result.pvalue)


def compute_contribution_test(fit: FitResult, contribution: TermContribution) -> TermTest:
    """Test ``contribution``: classically, or by a Wald test if the covariance is robust."""
    qty = contribution.qty[: contribution.df]
    test = compute_classical_test(fit, contribution.df, qty)
    if not (fit.covariance.is_robust and contribution.df):
        return test
    return apply_wald_test(fit, test, contribution.coordinates[: contribution.df], qty)


def compute_nested_test(
    reduced_solution: LeastSquaresSolution,
    r: FloatArray,
    fit: FitResult,
    fit_r: FloatArray | None = None,
) -> TermTest:
    """Test what ``fit`` adds to ``reduced_solution``, whose centered ``[X y]`` is ``r``.

    ``r`` has the rows of the fit's R factor, or those of ``fit_r``, another representation of the
    fit's columns.
    """
    projection = scipy_matmul(
        compute_q_basis(fit.solution, fit_r).T, r[:, [*reduced_solution.independent_columns, -1]]
    )
    df = fit.solution.rank - reduced_solution.rank
    if df <= 0:
        return TermTest(0, 0.0)
    test = compute_classical_test(fit, df, compute_r_factor(projection)[-1, -1:])
    if not fit.covariance.is_robust:
        return test
    coordinates = linalg.qr(projection[:, :-1])[0][:, reduced_solution.rank :].T
    return apply_wald_test(fit, test, coordinates, coordinates @ projection[:, -1])


def warn_untestable_terms(fit: FitResult, tests: Iterable[tuple[str, TermTest]]) -> None:
    """Warn about the labeled ``tests`` whose F is NaN under a robust covariance."""
    if not (fit.covariance.is_robust and fit.sigma > 0):
        return
    untested = {label: test.df for label, test in tests if test.df and math.isnan(test.F)}
    notes = fit.covariance.missing_error_notes
    if withheld := [label for label, df in untested.items() if notes and df <= fit.covariance.df]:
        emit_warning(f"F is NaN for {format_list(withheld)}. {' '.join(notes)}")
    if untested_labels := [label for label in untested if label not in withheld]:
        emit_warning(
            f"F is NaN for {format_list(untested_labels)}: the covariance "
            f"({fit.covariance.description}) has too few clusters or rows to test that many "
            "coefficients. Merge rare levels, or choose another covariance with with_cov()."
        )
