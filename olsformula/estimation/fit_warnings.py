"""Warnings about a least squares solution."""

from collections.abc import Iterator

import numpy as np

from olsformula.data.validation import build_label_warnings
from olsformula.design.design_info import DesignInfo
from olsformula.estimation.estimability import find_unidentified
from olsformula.estimation.solution import RegressionSolution
from olsformula.exceptions import FitWarning, format_count, format_list
from olsformula.linalg.least_squares import LeastSquaresSolution
from olsformula.norms import compute_row_norms
from olsformula.transforms.contrasts import Coding

_MAX_SQRT_VIF = 1e5  # a variance inflation factor of 1e10
_MAX_LISTED_ALIASES = 6


def collect_fit_warnings(fit: RegressionSolution) -> tuple[FitWarning, ...]:
    """Collect the warnings about labels, lags, rank, collinearity and exactness of ``fit``."""
    design, solution = fit.design, fit.solution
    messages: list[str] = []
    codings = design.codings.items() if design.categorical_blocks else ()
    level_warnings = [
        c for name, coding in codings for c in build_label_warnings(coding.levels, name)
    ]
    for factor in design.absorption.levels if design.absorption else ():
        if isinstance((labels := factor.labels[0]).levels[0], str) and len(factor.labels) == 1:
            level_warnings += build_label_warnings(labels.find_observed_levels(), factor.name)
    nobs, column_count = fit.counts.nobs, len(design.column_names)
    if not fit.df_resid:
        parameters = format_count(column_count, "coefficient")
        if design.absorption:
            parameters += f" and {format_count(fit.counts.absorbed_rank, 'absorbed effect')}"
        messages.append(
            f"With {parameters} for {format_count(nobs, 'row')}, no residual degrees "
            "of freedom are left, so errors and tests are NaN. Use more rows or fewer terms."
            + fit.counts.missing_value_hint
        )
        return (*level_warnings, *map(FitWarning, messages))
    level_warnings += _collect_instrument_warnings(fit)
    if absorbed_names := [design.column_names[k] for k in _find_absorbed_columns(design, solution)]:
        subject = "its coefficient is" if len(absorbed_names) == 1 else "their coefficients are"
        messages.append(
            f"The {_describe_fixed_effects(design)} leave no variation in "
            f"{format_list(absorbed_names)}, so {subject} NaN. "
            "Remove such terms, or absorb fewer factors."
        )
    if solution.rank + len(absorbed_names) < column_count:
        alias_equations = format_alias_equations(fit, _MAX_LISTED_ALIASES + len(absorbed_names))
        equations = [text for name, text in alias_equations.items() if name not in absorbed_names]
        omitted_count = column_count - solution.rank - len(absorbed_names) - _MAX_LISTED_ALIASES
        suffix = f"; and {omitted_count:,} more" if omitted_count > 0 else ""
        messages.append(
            "Some columns are aliased with earlier ones, so their coefficients are NaN: "
            f"{'; '.join(equations[:_MAX_LISTED_ALIASES])}{suffix}. "
            f"{_describe_unidentified(fit)}Remove the redundant terms."
        )
    if solution.rank and max(solution.sqrt_vif.tolist()) > _MAX_SQRT_VIF:
        collinear_columns = solution.independent_columns[solution.sqrt_vif > _MAX_SQRT_VIF]
        names = [design.column_names[k] for k in collinear_columns]
        messages.append(
            f"{format_list(names)} are nearly collinear, so their estimates are sensitive to "
            "small changes in the data. Center the variables, use poly(), or remove one."
        )
    if not solution.residual_norm:
        is_varying = (
            np.abs(solution.qty[design.formula.has_intercept :]).sum() > fit.response_rounding_error
        )
        messages.append(
            "The fit is exact: the residuals are only rounding error, so t, F and p-values are NaN."
            if is_varying or fit.rsquared == 1
            else "The response is constant, so R-squared, t, F and p-values are NaN."
        )
    return (*level_warnings, *map(FitWarning, messages))


def _collect_instrument_warnings(fit: RegressionSolution) -> Iterator[FitWarning]:
    """Yield warnings about the labels of instruments, and about a saturated first stage."""
    if not (instrumentation := fit.instrumentation):
        return
    variables = fit.design.formula.instrument_variables
    for node, encoding in zip(variables, instrumentation.encodings, strict=True):
        if isinstance(encoding, Coding):
            yield from build_label_warnings(encoding.levels, node.label)
    instrument_count = len(instrumentation.instrument_columns)
    if instrument_count - len(instrumentation.endogenous_columns) >= fit.df_resid:
        yield FitWarning(
            f"With {instrument_count:,} instruments for {fit.counts.nobs:,} rows, the first stage "
            "fits every row exactly, so these are the least squares estimates. Use fewer "
            "instruments."
        )


def _describe_unidentified(fit: RegressionSolution) -> str:
    """Return a sentence that lists the unidentified coefficients, or an empty string."""
    names = [fit.design.column_names[k] for k in np.flatnonzero(find_unidentified(fit))]
    return bool(names) * (
        f"That leaves {format_list(names)} not identified: "
        "such estimates change with the order of the terms or levels. "
    )


def _find_absorbed_columns(design: DesignInfo, solution: LeastSquaresSolution) -> list[int]:
    """Return the aliased columns that the fixed effects alone span."""
    if not design.formula.absorbed_factors:
        return []
    norms = compute_row_norms(solution.r_factor.r.T)
    return [k for k in solution.aliased.tolist() if norms[k] <= solution.rounding_error[k]]


def _describe_fixed_effects(design: DesignInfo) -> str:
    """Return a phrase such as ``effects of firm and year``."""
    return f"effects of {' and '.join(design.formula.absorbed_labels)}"


def format_alias_equations(fit: RegressionSolution, max_count: int | None = None) -> dict[str, str]:
    """Return an equation such as ``x2 = 2*x`` for up to ``max_count`` aliased columns."""
    design, solution = fit.design, fit.solution
    if solution.rank == len(design.column_names):
        return {}
    independent, centers = solution.independent_columns, solution.r_factor.column_centers
    slopes = solution.alias_coefficients.copy()
    slopes[:1] += centers[solution.aliased] - centers[independent] @ slopes
    coordinates = solution.compute_coefficient_coordinates()[independent]
    slopes[~solution.is_above_rounding_error(slopes, coordinates)] = 0.0
    names = [design.column_names[k] for k in independent]
    aliased_names = [design.column_names[k] for k in solution.aliased[:max_count].tolist()]
    equations = {
        name: f"{name} = {_format_linear_combination(names, slopes[:, k])}"
        for k, name in enumerate(aliased_names)
    }
    if not design.formula.absorbed_factors:
        return equations
    suffix = f" + {_describe_fixed_effects(design)}"
    return {
        name: (equation + suffix).replace("= 0 + ", "= ") for name, equation in equations.items()
    }


def _format_linear_combination(names: list[str], slopes: np.ndarray) -> str:
    """Format the nonzero ``slopes`` times ``names`` as a sum, truncated if it is long."""
    nonzero_indices = np.flatnonzero(slopes)
    terms = []
    for k in nonzero_indices[:_MAX_LISTED_ALIASES].tolist():
        magnitude = f"{abs(slopes[k]):.6g}"
        term = (
            magnitude if names[k] == "Intercept" else f"{magnitude}*{names[k]}".removeprefix("1*")
        )
        terms.append(f"{'-' if slopes[k] < 0 else '+'} {term}")
    if len(nonzero_indices) > _MAX_LISTED_ALIASES:
        terms.append("+ ...")
    expression = " ".join(terms).removeprefix("+ ") or "0"
    return "-" + expression[2:] if expression.startswith("- ") else expression
