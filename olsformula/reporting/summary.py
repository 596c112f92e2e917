"""The summary of one model: fit statistics, coefficients, residual checks and notes."""

import math
from collections.abc import Iterator, Sequence

from olsformula.array_types import FloatArray
from olsformula.data.columns import format_level
from olsformula.data.dataset import ColumnKey, describe_column
from olsformula.design.sample import SINGLETONS, TREATED_THROUGHOUT, ZERO_WEIGHT, RowCounts
from olsformula.diagnostics.residual_statistics import compute_residual_statistics
from olsformula.estimation.fit_warnings import format_alias_equations
from olsformula.estimation.result import FitResult
from olsformula.exceptions import format_count
from olsformula.fixed_effects.factors import Absorption
from olsformula.inference.selection import resolve_row_counts
from olsformula.reporting.coefficient_labels import (
    Names,
    parse_coefficient_names,
    parse_names,
    select_coefficients,
)
from olsformula.reporting.cohort_summary import describe_cohorts, select_summary_rows
from olsformula.reporting.instruments import (
    collect_first_stage_f,
    describe_instruments,
    describe_weak_instruments,
    format_first_stage_f,
)
from olsformula.tables.formatting import (
    check_digits,
    format_fixed,
    format_integer_or_df,
    format_number,
    format_proportion,
    format_pvalue,
)
from olsformula.tables.table import Grid, KeyValue, KeyValueBlock, Table
from olsformula.transforms.contrasts import Coding
from olsformula.transforms.lags import has_business_day_lags

_CONTRAST_DESCRIPTIONS = {
    "Sum": "sum-to-zero contrasts: each level against the mean of all levels",
    "Helmert": "Helmert contrasts: each level against the mean of those before it",
    "Diff": "difference contrasts: each level against the one before it",
}


def build_summary_table(
    fit: FitResult, alpha: float, keep: Names | None, drop: Names, digits: int | None
) -> Table:
    """Build the summary of `fit`, with the coefficients that `keep` and `drop` select."""
    check_digits(digits)
    indices = _select_coefficient_indices(fit, keep, drop)
    first_stage_f = collect_first_stage_f(fit)
    statistics = [*_format_fit_statistics(fit), *format_first_stage_f(first_stage_f)]
    blocks = (
        KeyValueBlock(list(_describe_model(fit)), statistics),
        _build_coefficient_grid(fit, indices, alpha, digits),
        _build_residual_block(fit),
    )
    notes = [*describe_weak_instruments(fit, first_stage_f, alpha), *_build_summary_notes(fit)]
    if omitted_count := len(fit.design.column_names) - len(indices):
        notes.append(f"Not shown: {format_count(omitted_count, 'coefficient')}.")
    numbered_notes = (f"[{note_number}] {note}" for note_number, note in enumerate(notes, start=1))
    formula = " ".join(map(str.strip, fit.design.formula.text.strip().splitlines()))
    title = f"{'2SLS' if first_stage_f else 'OLS'} Regression Results"
    return Table(title, blocks, ["Notes:", *numbered_notes], subtitle=formula)


def _select_coefficient_indices(fit: FitResult, keep: Names | None, drop: Names) -> Sequence[int]:
    """Return the indices of the coefficients that ``keep`` and ``drop`` select."""
    if keep is None and not parse_names(drop, "drop"):
        return range(len(fit.design.column_names))
    coefficients = parse_coefficient_names(fit)
    index_by_key = {coefficient.key: k for k, coefficient in enumerate(coefficients)}
    return [index_by_key[key] for key in select_coefficients(coefficients, keep, drop)]


def get_response_name(fit: FitResult) -> str:
    """Return the label of the response of ``fit``."""
    response = fit.design.formula.response
    assert response is not None
    return response.label


def format_cluster_counts(fit: FitResult) -> str:
    """Format the cluster count of each dimension, joined by "and"."""
    return " and ".join(map(str, fit.covariance.cluster_counts))


def _describe_model(fit: FitResult) -> Iterator[KeyValue]:
    """Yield the (label, value) pairs of the summary's top-left block."""
    yield "Dep. Variable:", get_response_name(fit)
    names = ("2SLS", "Weighted 2SLS") if fit.instrumentation else ("OLS", "WLS")
    yield "Model:", names[fit.spec.options.weights is not None]
    yield "Method:", "Least Squares"
    yield "No. Observations:", format_integer_or_df(fit.counts.nobs)
    yield "Df Residuals:", format_integer_or_df(fit.df_resid)
    yield "Df Model:", format_integer_or_df(fit.df_model)
    yield "Covariance Type:", fit.covariance.name
    if fit.covariance.cluster_counts:
        yield "No. Clusters:", format_cluster_counts(fit)
    options = fit.spec.options
    if options.unit:
        yield "Unit:", ", ".join(map(describe_column, options.unit))
    if options.time is not None:
        yield "Time:", describe_column(options.time)
    if absorbed := fit.design.absorption:
        for name, size in zip(
            fit.design.formula.absorbed_labels, absorbed.level_counts, strict=True
        ):
            yield "Absorbed:", f"{name} ({format_count(size, 'level')})"
    yield from describe_instruments(fit)


def _format_fit_statistics(fit: FitResult) -> list[KeyValue]:
    """Format R-squared, the F test and the likelihood statistics as label-value pairs."""
    f, _, _, f_pvalue = fit.overall_test
    suffix = "" if fit.design.formula.has_constant else " (uncentered)"
    within_items = (
        [("Within R-squared:", format_proportion(fit.rsquared_within))]
        if fit.design.absorption
        else []
    )
    likelihood_items = [
        ("Log-Likelihood:", format_number(fit.llf, 2, 5)),
        ("AIC:", format_number(fit.aic, 2, 4)),
        ("BIC:", format_number(fit.bic, 2, 4)),
    ]
    return [
        (f"R-squared{suffix}:", format_proportion(fit.rsquared)),
        (f"Adj. R-squared{suffix}:", format_proportion(fit.rsquared_adj)),
        *within_items,
        ("F-statistic:", format_number(f, 2, 4)),
        ("Prob (F-statistic):", format_pvalue(f_pvalue, 3)),
        *([] if fit.instrumentation else likelihood_items),
        ("Residual Std. Error:", format_number(fit.sigma, 3, 4)),
    ]


def _build_coefficient_grid(
    fit: FitResult, indices: Sequence[int], alpha: float, digits: int | None
) -> Grid:
    """Format the coefficients at `indices`, with ``1 - alpha`` intervals."""
    labels, estimates = select_summary_rows(fit, indices)
    lower, upper = estimates.compute_interval(alpha)
    half_widths = ((upper - lower) / 2).tolist()

    def format_column(
        values: FloatArray, min_digits: int, half_widths: Sequence[float]
    ) -> list[str]:
        pairs = zip(values.tolist(), half_widths, strict=True)
        return [
            format_fixed(v, digits)
            if digits
            else format_number(v, min_digits, min_digits, resolution=m)
            for v, m in pairs
        ]

    columns = [
        labels,
        format_column(estimates.estimate, 4, half_widths),
        format_column(estimates.se, 3, half_widths),
        format_column(estimates.t, 3, [0] * len(half_widths)),
        list(map(format_pvalue, estimates.pvalue.tolist())),
        format_column(lower, 3, half_widths),
        format_column(upper, 3, half_widths),
    ]
    header = ["", "coef", "std err", "t", "P>|t|", f"[{alpha / 2:.12g}", f"{1 - alpha / 2:.12g}]"]
    if not isinstance(estimates.df, int | float):
        header.insert(4, "df")
        columns.insert(4, [format_number(df, 2) for df in estimates.df.tolist()])
    return Grid(header, list(zip(*columns, strict=True)))


def _build_residual_block(fit: FitResult) -> KeyValueBlock:
    """Build the summary block of residual statistics and the condition number."""
    statistics = compute_residual_statistics(fit)
    left = [
        ("Omnibus:", format_number(statistics.omnibus)),
        ("Prob(Omnibus):", format_pvalue(statistics.omnibus_pvalue)),
        ("Skew:", format_number(statistics.skew)),
        ("Kurtosis:", format_number(statistics.kurtosis)),
    ]
    right = [
        ("Jarque-Bera (JB):", format_number(statistics.jarque_bera)),
        ("Prob(JB):", format_pvalue(statistics.jarque_bera_pvalue, 3)),
        ("Cond. No.", format_number(fit.condition_number, 0)),
    ]
    if not math.isnan(statistics.durbin_watson):
        right.insert(0, ("Durbin-Watson:", format_number(statistics.durbin_watson)))
    return KeyValueBlock(left, right)


def _build_summary_notes(fit: FitResult) -> Iterator[str]:
    """Yield the notes in order of importance, because notebooks truncate the list."""
    yield from (f"Warning: {message}" for message in fit.fit_warnings)
    if fit.counts.n_dropped:
        yield _describe_dropped_rows(fit.counts, fit.design.formula.has_varying_slopes)
    yield from describe_cohorts(fit)
    if row_count := resolve_row_counts(fit).recoverable_row_count:
        yield (
            f"update() would add {format_count(row_count, 'row')} with missing values only in "
            "variables that step() left out."
        )
    if (counts := fit.spec.options.freq_weights) is not None:
        yield f"Each row counts as many times as {describe_column(counts)} says."
    if has_business_day_lags(fit.design.states):
        yield (
            "The dates include no weekend, so lags count business days: the distinct dates are "
            "consecutive periods, across weekends and holidays."
        )
    yield _describe_covariance(fit)
    if (note := fit.covariance.note) and not any(note in str(c) for c in fit.fit_warnings):
        yield note
    if fit.design.absorption:
        yield from _describe_absorbed_rank(fit, fit.design.absorption)
    if not fit.design.formula.has_constant:
        yield "The model has no intercept, so R-squared measures variation about zero."
    if fit.design.formula.offsets or fit.spec.options.offset is not None:
        yield "R-squared and F are for the response less the offset."
    codings = fit.design.codings
    yield from (_describe_coding(name, codings[name]) for name in _find_contrasted_factors(fit))
    for equation in format_alias_equations(fit).values():
        if not any(equation in str(message) for message in fit.fit_warnings):
            yield f"Aliased: {equation}."


def _describe_absorbed_rank(fit: FitResult, absorbed: Absorption) -> Iterator[str]:
    """Yield the notes on the degrees of freedom that the absorbed effects use."""
    df_text = format_count(fit.counts.absorbed_rank, "degree")
    yield f"The absorbed effects take {df_text} of freedom. F tests the coefficients alone."
    if not absorbed.is_rank_exact:
        yield (
            "That count is an upper bound, as the exact rank of these effects is too costly to "
            "find. So the standard errors may be slightly too large."
        )


def _describe_dropped_rows(counts: RowCounts, has_varying_slopes: bool) -> str:
    """Format the note on the dropped rows, with a count for each cause."""
    cause_labels: dict[ColumnKey, str] = {
        ZERO_WEIGHT: f"with {ZERO_WEIGHT}",
        SINGLETONS: "alone in an absorbed level"
        + " or too few for its slopes" * has_varying_slopes,
        TREATED_THROUGHOUT: f"of units {TREATED_THROUGHOUT}",
    }
    causes = ", ".join(
        f"{row_count:,} {cause_labels.get(name) or f'missing {describe_column(name)}'}"
        for name, row_count in counts.dropped_counts.items()
    )
    overlap_note = " Some rows have several missing values." * (
        sum(counts.dropped_counts.values()) > counts.n_dropped
    )
    return f"Dropped {format_count(counts.n_dropped, 'row')}: {causes}.{overlap_note}"


def _describe_covariance(fit: FitResult) -> str:
    """Format the note on the covariance type and the degrees of freedom of its tests."""
    covariance = fit.covariance
    note = f"Standard errors {covariance.describe_assumption(fit.spec.options)}"
    if not covariance.is_robust:
        return f"{note}."
    has_shared_df = covariance.coefficient_df is None
    df = format_integer_or_df(covariance.df) if has_shared_df else "Satterthwaite"
    return f"{note} ({covariance.name}). Tests use {df} degrees of freedom."


def _find_contrasted_factors(fit: FitResult) -> list[str]:
    """Return the factors that are contrast-coded, not full-rank, in at least one term."""
    design = fit.design
    contrasted_indices = {
        index
        for term, full_rank_variables in zip(
            design.formula.terms, design.full_dummy_factors, strict=True
        )
        for index in term
        if index not in full_rank_variables
        and isinstance(coding := design.encodings[index], Coding)
        if coding.kind != "Indicator"
    }
    return [design.formula.variables[index].label for index in sorted(contrasted_indices)]


def _describe_coding(name: str, coding: Coding) -> str:
    """Format the note on the baseline level or the contrasts of the factor ``name``."""
    if coding.reference is not None:
        return f"The baseline of {name} is {format_level(coding.levels[coding.reference])}."
    if coding.kind == "Poly":
        return (
            f"{name} has polynomial contrasts, as ordered() gives by default. To compare its "
            f"levels with a baseline, pass contrasts={{{name!r}: 'treatment'}}."
        )
    return f"{name} has {_CONTRAST_DESCRIPTIONS.get(coding.kind, 'custom contrasts')}."
