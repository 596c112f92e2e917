"""Tests and intervals for functions of the coefficients, and the captions of their tables."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from olsformula.array_types import FloatArray
from olsformula.estimation.estimability import extract_testable_combinations
from olsformula.estimation.estimates import FTest, LinearCombinations
from olsformula.estimation.result import FitResult
from olsformula.exceptions import (
    FormulaError,
    OlsFormulaError,
    emit_warning,
    format_count,
    format_list,
)
from olsformula.inference.expressions import DualNumber, evaluate_expressions, extract_whole_terms
from olsformula.inference.multiple_testing import adjust_table
from olsformula.norms import normalize_rows
from olsformula.tables.formatting import format_integer_or_df
from olsformula.tables.results import ResultTable, build_result_table, format_interval_note
from olsformula.validation import make_argument_error

_SUM_OF_SQUARES_COLUMNS = ("sum_sq", "mean_sq")
_DIFFERENCE_NOTE = "An estimate is the left side less the right."
UNADJUSTED_DIFFERENCE_NOTE = f"{_DIFFERENCE_NOTE} p-values are not adjusted."
_RELATIVE_PERTURBATION = 1e-6
_REDUNDANCY_TOLERANCE = 1e-12  # relative residual of a restriction that others imply


def format_covariance_note(fit: FitResult) -> str:
    """Return the note that states the assumptions of the covariance of ``fit``."""
    covariance = fit.covariance
    assumption = covariance.describe_assumption(fit.spec.options)
    return f"Standard errors {assumption} ({covariance.description})."


def build_estimates_table(
    fit: FitResult, frame: pd.DataFrame, title: str, alpha: float, *notes: str
) -> ResultTable:
    """Caption ``frame`` with ``title``, ``notes``, the confidence level and the covariance."""
    reasons = _explain_missing_errors(fit, frame)
    return build_result_table(
        frame, title, [*reasons, *notes, format_interval_note(alpha), format_covariance_note(fit)]
    )


def _explain_missing_errors(fit: FitResult, frame: pd.DataFrame) -> tuple[str, ...]:
    """Return the covariance's reasons for missing errors, if `frame` has a missing value."""
    reasons = fit.covariance.missing_error_notes
    return reasons if reasons and frame.isna().any(axis=None) else ()


def build_f_test_table(fit: FitResult, frame: pd.DataFrame, title: str, *notes: str) -> ResultTable:
    """Caption the F tests in ``frame``, hiding sums of squares if they are Wald tests."""
    if not fit.covariance.is_robust:
        return build_result_table(frame, title, [*notes, format_covariance_note(fit)])
    hidden_columns = [name for name in _SUM_OF_SQUARES_COLUMNS if name in frame]
    has_common_df = fit.covariance.coefficient_df is None
    df = format_integer_or_df(fit.covariance.df) if has_common_df else "its own"
    wald_note = f"Each F is a Wald test, with {df} denominator degrees of freedom."
    reasons = _explain_missing_errors(fit, frame.loc[frame.index != "Residuals"])
    return build_result_table(
        frame, title, [*reasons, *notes, wald_note, format_covariance_note(fit)], hidden_columns
    )


class Restrictions(NamedTuple):
    """Linear restrictions of the form ``matrix @ coefficients = null_values``."""

    labels: list[Any]
    matrix: FloatArray
    null_values: FloatArray


def run_t_test(fit: FitResult, hypotheses: Any, alpha: float, adjust: str | None) -> ResultTable:
    """Build the captioned table of t tests of ``hypotheses``."""
    frame, tested = compute_t_table(fit, hypotheses, alpha)
    frame, notes = adjust_table(frame, adjust, alpha, fit.covariance, tested.coordinates)
    notes = [_DIFFERENCE_NOTE, *notes] if notes else [UNADJUSTED_DIFFERENCE_NOTE]
    return build_estimates_table(fit, frame, "t tests of linear hypotheses", alpha, *notes)


def compute_t_table(
    fit: FitResult, hypotheses: Any, alpha: float
) -> tuple[pd.DataFrame, LinearCombinations]:
    """Return a table with one row per hypothesis, and the tested combinations."""
    labels, contrasts, null_values = _parse_restrictions(fit, hypotheses)
    deviations = _compute_null_deviations(fit, labels, contrasts, null_values)
    return _tabulate_combinations(fit, labels, deviations, alpha), deviations


def run_f_test(fit: FitResult, hypotheses: Any) -> FTest:
    """Test ``hypotheses`` jointly, with a warning if the covariance makes F undefined."""
    deviations = _compute_joint_deviations(fit, hypotheses)
    test = fit.compute_joint_test(deviations)
    if np.isnan(test.F) and fit.sigma > 0 and not np.isnan(deviations.values).any():
        emit_warning(
            f"F is NaN: the covariance ({fit.covariance.description}) gives no variance for some "
            "combination of these restrictions. "
            + (" ".join(fit.covariance.missing_error_notes) or "Test fewer of them at once.")
        )
    return test


def _compute_joint_deviations(fit: FitResult, hypotheses: Any) -> LinearCombinations:
    """Compute the independent deviations of ``hypotheses`` from their null values.

    A term's name means that all its coefficients are zero.
    """
    if not _is_string_input(hypotheses):
        return _compute_null_deviations(
            fit, *_drop_redundant_restrictions(_parse_restrictions(fit, hypotheses))
        )
    design, names = fit.design, fit.design.column_names
    terms = dict(zip(design.formula.term_labels, design.term_columns, strict=True))
    texts = [hypotheses] if isinstance(hypotheses, str) else hypotheses
    parsed_inputs = [extract_whole_terms(text, names, terms) for text in texts]
    columns = sorted({column for term_columns, _ in parsed_inputs for column in term_columns})
    labels, null_values = [names[k] for k in columns], np.zeros(len(columns))
    contrasts = np.equal.outer(columns, np.arange(len(names))).astype(float)
    if other_expressions := [text for _, expressions in parsed_inputs for text in expressions]:
        other = _parse_restrictions(fit, other_expressions)
        contrasts = np.vstack([contrasts, other.matrix])
        null_values = np.append(null_values, other.null_values)
        restrictions = Restrictions(labels + other.labels, contrasts, null_values)
        return _compute_null_deviations(fit, *_drop_redundant_restrictions(restrictions))
    testable = extract_testable_combinations(fit, contrasts) if len(fit.aliased) else None
    if testable is not None and 0 < len(testable.values) < len(contrasts):
        emit_warning(
            f"The data can test only {len(testable.values):,} of these {len(contrasts):,} "
            "restrictions, because of empty cells or aliased columns. F is for that part."
        )
        return testable
    return _compute_null_deviations(fit, labels, contrasts, null_values)


def apply_delta_method(fit: FitResult, expressions: Any, alpha: float) -> ResultTable:
    """Build the table of estimates of ``expressions``, with delta method standard errors."""
    frame = _tabulate_combinations(fit, *estimate_expressions(fit, expressions), alpha)
    return build_estimates_table(fit, frame, "Estimates by the delta method", alpha)


def estimate_expressions(fit: FitResult, expressions: Any) -> tuple[list[Any], LinearCombinations]:
    """Return the labels and linearizations of ``expressions``, warning about inestimable ones."""
    coefficients = fit.coefficients.values
    labels, values, gradients = _linearize_expressions(fit, expressions, coefficients)
    is_inestimable = np.zeros(len(labels), dtype=bool)
    if len(fit.aliased):
        # An aliased coefficient is zero, where a square or a product has a zero gradient.
        perturbed = coefficients + _draw_perturbation(fit)
        perturbed_gradients = _linearize_expressions(fit, expressions, perturbed)[2]
        finite_gradients = np.nan_to_num(perturbed_gradients, posinf=0, neginf=0)
        is_inestimable = np.isnan(fit.combine_coefficients(finite_gradients).values)
    for label, value, gradient, is_skipped in zip(
        labels, values, gradients, is_inestimable, strict=True
    ):
        if not (is_skipped or np.isfinite([value, *gradient]).all()):
            raise FormulaError(f"{label!r} or its derivative is undefined at the estimates.")
    gradients[is_inestimable] = 0.0
    combinations = fit.combine_coefficients(gradients)
    estimates = combinations._replace(
        values=np.where(is_inestimable | np.isnan(combinations.values), np.nan, values)
    )
    _warn_inestimable(labels, estimates)
    return labels, estimates


def _linearize_expressions(
    fit: FitResult, texts: Any, coefficients: FloatArray
) -> tuple[list[Any], FloatArray, FloatArray]:
    """Return the labels, values and gradients of ``texts`` at ``coefficients``."""
    labels, duals = zip(*evaluate_equations(fit, texts, coefficients), strict=True)
    values, gradients, _ = map(np.array, zip(*duals, strict=True))
    return list(labels), values, gradients


def _draw_perturbation(fit: FitResult) -> FloatArray:
    """Draw a random change in every coefficient that is small relative to the response."""
    scales = fit.coefficient_scales
    step: FloatArray = np.random.default_rng(0).uniform(1, 2, len(scales)) * scales
    return _RELATIVE_PERTURBATION * step


def _tabulate_combinations(
    fit: FitResult, labels: list[Any], combinations: LinearCombinations, alpha: float
) -> pd.DataFrame:
    """Build the table of estimates of ``combinations``, warning about NaN errors."""
    estimates = fit.compute_estimates(combinations)
    has_nan_error = np.isnan(estimates.se) & ~np.isnan(estimates.estimate)
    if has_nan_error.any() and fit.sigma > 0:
        names = format_list([labels[k] for k in np.flatnonzero(has_nan_error)])
        message = (
            f"The covariance ({fit.covariance.description}) gives no variance for {names}, "
            "so the standard error is NaN."
        )
        emit_warning(" ".join([message, *fit.covariance.missing_error_notes]))
    return estimates.to_frame(labels, alpha)


def _compute_null_deviations(
    fit: FitResult, labels: list[Any], contrasts: FloatArray, null_values: FloatArray
) -> LinearCombinations:
    """Compute ``contrasts @ coefficients - null_values``, warning about inestimable rows."""
    combinations = fit.combine_coefficients(contrasts)
    _warn_inestimable(labels, combinations)
    return combinations._replace(values=combinations.values - null_values)


def _warn_inestimable(labels: list[Any], combinations: LinearCombinations) -> None:
    """Warn with the ``labels`` of the ``combinations`` whose value is NaN."""
    if inestimable_labels := [labels[k] for k in np.flatnonzero(np.isnan(combinations.values))]:
        emit_warning(
            f"The result is NaN for {format_list(inestimable_labels)}: it is not estimable, "
            "because it depends on aliased coefficients. The model's `aliased` shows their linear "
            "dependencies."
        )


def _parse_restrictions(fit: FitResult, hypotheses: Any) -> Restrictions:
    """Parse and validate ``hypotheses``, given as strings or as a matrix."""
    names = fit.design.column_names
    restrictions = (
        _parse_string_restrictions(fit, hypotheses)
        if _is_string_input(hypotheses)
        else _parse_matrix_restrictions(names, hypotheses)
    )
    for label, row, null_value in zip(*restrictions, strict=True):
        if not (np.isfinite(row).all() and np.isfinite(null_value)):
            raise OlsFormulaError(f"The hypothesis {label!r} has a missing or infinite number.")
        if not row.any():
            raise OlsFormulaError(f"The hypothesis {label!r} involves no coefficient.")
    return restrictions


def _is_string_input(value: Any) -> bool:
    """Return whether ``value`` is a string or a nonempty collection of strings."""
    if not pd.api.types.is_list_like(value) or isinstance(value, dict | pd.DataFrame):
        return isinstance(value, str)
    items = list(value) if isinstance(value, Collection) else []
    return bool(items) and all(isinstance(item, str) for item in items)


def evaluate_equations(
    fit: FitResult, texts: Any, coefficients: FloatArray
) -> list[tuple[str, DualNumber]]:
    """Evaluate each expression in ``texts`` at ``coefficients``, with its label."""
    if not _is_string_input(texts):
        constraint = "a string such as 'a / b', or a list of strings"
        raise make_argument_error("expressions", constraint, texts)
    texts = [texts] if isinstance(texts, str) else texts
    with np.errstate(all="ignore"):  # the caller reports undefined values by label
        return [
            result
            for text in texts
            for result in evaluate_expressions(text, fit.design.column_names, coefficients)
        ]


def _parse_string_restrictions(fit: FitResult, texts: Any) -> Restrictions:
    """Parse the linear equations ``texts``, rejecting nonlinear ones."""
    labels, contrasts, null_values = [], [], []
    for label, dual in evaluate_equations(fit, texts, np.zeros(len(fit.design.column_names))):
        if dual.degree > 1:
            raise FormulaError(f"{label!r} is not linear in the coefficients. Use delta_method.")
        labels.append(label)
        contrasts.append(dual.gradient)
        null_values.append(-dual.value)
    return Restrictions(labels, np.array(contrasts), np.array(null_values))


def _parse_matrix_restrictions(names: Sequence[str], hypotheses: Any) -> Restrictions:
    """Parse ``hypotheses`` given as a matrix, a dict, a pandas object or a tuple (R, q)."""
    matrix, null_values, labels = hypotheses, np.zeros(1), None
    if isinstance(hypotheses, dict):  # a value per coefficient, as in statsmodels
        equations = [f"{name} = {value}" for name, value in hypotheses.items()]
        matrix = pd.DataFrame(np.eye(len(equations)), equations, list(hypotheses))
        null_values = np.array(list(hypotheses.values()), dtype=object)
    elif isinstance(hypotheses, tuple) and len(hypotheses) == 2 and not np.isscalar(hypotheses[0]):
        matrix, null_values = hypotheses
    if isinstance(matrix, pd.Series):
        matrix = matrix.to_frame().T
    if isinstance(matrix, pd.DataFrame):
        if unknown_names := [name for name in matrix.columns if name not in names]:
            raise OlsFormulaError(
                f"The model has no coefficient {format_list(unknown_names)}. "
                f"It has {format_list(names)}."
            )
        if not matrix.columns.is_unique:
            duplicates = format_list(list(matrix.columns[matrix.columns.duplicated()]))
            raise OlsFormulaError(f"`hypotheses` names {duplicates} twice. Sum the multipliers.")
        labels, matrix = list(matrix.index), matrix.reindex(columns=list(names), fill_value=0.0)
    constraint = (
        f"a string such as 'a = 2*b', a matrix R with {format_count(len(names), 'column')} for "
        f"{format_list(names)}, or a tuple (R, q) for R @ b = q"
    )
    try:
        contrasts = np.array(matrix, dtype=float, ndmin=2)
        null_values = np.broadcast_to(np.ravel(null_values).astype(float), len(contrasts))
    except TypeError, ValueError:
        raise make_argument_error("hypotheses", constraint, hypotheses) from None
    if contrasts.shape[1:] != (len(names),) or not contrasts.size:
        raise make_argument_error("hypotheses", constraint, hypotheses)
    return Restrictions(labels or list(range(len(contrasts))), contrasts, np.array(null_values))


def _drop_redundant_restrictions(restrictions: Restrictions) -> Restrictions:
    """Drop the ``restrictions`` that earlier ones imply, and raise on a contradiction."""
    labels, contrasts, null_values = restrictions
    # Scaling makes the result independent of the coefficients' units.
    scaled_rows = normalize_rows(contrasts.T).T
    basis, targets = np.zeros_like(scaled_rows), np.zeros_like(null_values)
    retained: list[int] = []
    for k, (row, null_value) in enumerate(zip(scaled_rows, null_values, strict=True)):
        min_norm, magnitude = _REDUNDANCY_TOLERANCE * math.hypot(*row), abs(null_value)
        for _ in range(2):  # reorthogonalize to correct the rounding error of the first pass
            slopes = basis[:k] @ row
            row, null_value = row - slopes @ basis[:k], null_value - slopes @ targets[:k]
            magnitude += np.abs(slopes).sum() * np.abs(targets).max()
        if (norm := math.hypot(*row)) > min_norm:
            basis[k], targets[k] = row / norm, null_value / norm
            retained.append(k)
        elif abs(null_value) > _REDUNDANCY_TOLERANCE * magnitude:
            raise OlsFormulaError(f"The hypothesis {labels[k]!r} contradicts those before it.")
    return Restrictions([labels[k] for k in retained], contrasts[retained], null_values[retained])
