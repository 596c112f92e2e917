"""The table that compares models: coefficients, Yes/No rows, statistics and notes."""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from olsformula.array_types import FloatArray
from olsformula.data.dataset import ColumnKey
from olsformula.design.model_frame import ModelFrame
from olsformula.estimation.response_moments import compute_response_mean
from olsformula.estimation.result import FitResult
from olsformula.estimation.submodels import get_frame_pair
from olsformula.exceptions import OlsFormulaError, format_count
from olsformula.reporting.coefficient_labels import (
    CoefficientKey,
    CoefficientName,
    Names,
    check_name_choices,
    format_expression,
    get_source_column,
    list_renamable_names,
    parse_names,
)
from olsformula.reporting.comparison_rows import (
    EstimateColumn,
    align_rows,
    build_header_tiers,
    collect_table_notes,
    describe_baseline_conflicts,
    format_column_title,
    select_rows,
)
from olsformula.reporting.indicator_rows import IndicateSpec, build_indicator_rows
from olsformula.reporting.instruments import collect_first_stage_f
from olsformula.reporting.summary import format_cluster_counts, get_response_name
from olsformula.tables.formatting import (
    check_digits,
    format_fixed,
    format_integer_or_df,
    format_number,
    format_proportion,
    format_pvalue,
)
from olsformula.tables.table import Grid, IntervalCell, NumberCell, Row, Table
from olsformula.validation import check_choice, make_argument_error

DEFAULT_STAR_THRESHOLDS = (0.05, 0.01, 0.001)
UNIDENTIFIED_MARKER = "?"
_BELOW_NOTES = {
    "se": "Standard errors in parentheses.",
    "t": "t statistics in parentheses.",
    "pvalue": "p-values in parentheses.",
    "ci": "95% confidence intervals in brackets.",
}
_BLANK_CELLS = ("", "")
_MISSING_ERROR_CELL = "(NaN)"


@dataclass(frozen=True)
class CellFormatter:
    """The number formatting options of a comparison table."""

    star_thresholds: Sequence[float]  # one star per threshold above the p-value
    below: str
    digits: int | None

    @classmethod
    def from_options(
        cls, stars: bool | Sequence[float], below: str, digits: int | None
    ) -> CellFormatter:
        """Validate the `stars`, `below` and `digits` arguments, and build a formatter."""
        check_digits(digits)
        check_choice("below", below, _BELOW_NOTES)
        return cls(_parse_star_thresholds(stars), below, digits)

    def format_float(self, value: float, decimals: int = 3, resolution: float = 0) -> str:
        """Format `value` with ``digits`` places if set, or else at least `decimals`."""
        if self.digits is None:
            return format_number(value, decimals, 2, resolution=resolution)
        return format_fixed(value, self.digits)

    def format_rsquared(self, value: float) -> str:
        """Format an R², ignoring ``digits=1``, which is too coarse for a proportion."""
        return format_proportion(value) if self.digits in (None, 1) else self.format_float(value)

    def format_estimates(self, column: EstimateColumn) -> dict[CoefficientKey, tuple[str, str]]:
        """Return each starred estimate of `column` and the cell below it, by coefficient."""
        cells = {}
        for coefficient, row in zip(
            column.coefficients, column.table.to_dict("records"), strict=True
        ):
            if math.isnan(row["estimate"]):
                cells[coefficient.key] = "aliased" if column.fit else "not estimable", ""
                continue
            suffix = "*" * sum(row["pvalue"] < threshold for threshold in self.star_thresholds)
            if coefficient.name in column.unidentified_names:
                suffix = UNIDENTIFIED_MARKER
            estimate = self.format_float(row["estimate"], resolution=2 * row["se"])
            cells[coefficient.key] = NumberCell(estimate + suffix), self._format_below(row)
        return cells

    def _format_below(self, row: Mapping[Hashable, float]) -> str:
        """Format the statistic or interval that appears below the estimate of ``row``."""
        if math.isnan(row["se"]):
            return _MISSING_ERROR_CELL
        if self.below == "ci":
            return self._format_interval(row["lower"], row["upper"])
        format_value = self._format_pvalue if self.below == "pvalue" else self.format_float
        return NumberCell(f"({format_value(row[self.below])})")

    def _format_interval(self, lower: float, upper: float) -> str:
        """Format ``[lower, upper]`` with enough digits to resolve its half-width."""
        bounds = (
            self.format_float(bound, resolution=(upper - lower) / 2) for bound in (lower, upper)
        )
        return IntervalCell(f"[{', '.join(bounds)}]")

    def _format_pvalue(self, value: float) -> str:
        """Format the p-value ``value``, as a bound if it is too small for ``digits``."""
        if self.digits is None:
            return format_pvalue(value)
        min_pvalue = 10.0**-self.digits
        return (
            f"<{self.format_float(min_pvalue)}" if value < min_pvalue else self.format_float(value)
        )

    def format_notes(self, has_tables: bool) -> Iterator[str]:
        """Yield the legend. Tables of estimates state their own confidence level."""
        note = _BELOW_NOTES[self.below]
        yield note.replace("95% c", "C") if has_tables else note
        if self.star_thresholds:
            yield ", ".join(
                f"{'*' * k} p < {p:g}" for k, p in enumerate(self.star_thresholds, start=1)
            )


def _parse_star_thresholds(stars: bool | Sequence[float]) -> Sequence[float]:
    """Convert `stars` to p-value thresholds in descending order."""
    if isinstance(stars, bool):
        return DEFAULT_STAR_THRESHOLDS if stars else ()
    if isinstance(stars, Collection) and all(
        isinstance(p, Real) and 0 < float(p) < 1 for p in stars
    ):
        return sorted(set(stars), reverse=True)
    raise make_argument_error("stars", "True, False or p-values such as [0.1, 0.05, 0.01]", stars)


def _format_within_rsquared(fit: FitResult, formatter: CellFormatter) -> str:
    """Format the within R-squared of ``fit``; empty without absorbed effects."""
    has_absorbed = bool(fit.design.formula.absorbed_factors)
    return formatter.format_rsquared(fit.rsquared_within) if has_absorbed else ""


def _format_response_mean(fit: FitResult, formatter: CellFormatter) -> str:
    """Format the mean response of ``fit``; empty if it is NaN."""
    mean = compute_response_mean(fit)
    return "" if math.isnan(mean) else formatter.format_float(mean)


def _format_first_stage_f(fit: FitResult, formatter: CellFormatter) -> str:
    """Format the F of each endogenous regressor, with its name if there are several."""
    cells = {name: formatter.format_float(f, 1) for name, f in collect_first_stage_f(fit).items()}
    if len(cells) == 1:
        return cells.popitem()[1]
    return ", ".join(f"{cell} ({name})" for name, cell in cells.items())


def _format_likelihood(value: float, fit: FitResult, formatter: CellFormatter) -> str:
    """Format the likelihood statistic ``value``; empty if ``fit`` has instruments."""
    return "" if fit.instrumentation else formatter.format_float(value, 1)


_STATISTIC_FORMATS: dict[str, tuple[str, Callable[[FitResult, CellFormatter], str]]] = {
    # Plain strings are centered; aligned as numbers, long counts would shift the decimal points.
    "nobs": ("Observations", lambda fit, _: str(fit.counts.nobs)),
    "df_resid": ("Residual df", lambda fit, _: str(format_integer_or_df(fit.df_resid))),
    "rsquared": ("R²", lambda fit, style: style.format_rsquared(fit.rsquared)),
    "rsquared_adj": ("Adjusted R²", lambda fit, style: style.format_rsquared(fit.rsquared_adj)),
    "rsquared_within": ("Within R²", _format_within_rsquared),
    "sigma": ("Residual std. error", lambda fit, style: style.format_float(fit.sigma)),
    "fvalue": ("F", lambda fit, style: style.format_float(fit.overall_test.F)),
    "response_mean": ("Response mean", _format_response_mean),
    "first_stage_f": ("First-stage F", _format_first_stage_f),
    "llf": ("Log-likelihood", lambda fit, style: _format_likelihood(fit.llf, fit, style)),
    "aic": ("AIC", lambda fit, style: _format_likelihood(fit.aic, fit, style)),
    "bic": ("BIC", lambda fit, style: _format_likelihood(fit.bic, fit, style)),
}


def resolve_statistic_names(fits: Sequence[FitResult], statistics: Names | None) -> list[str]:
    """Validate `statistics`, or return the default names for `fits` if it is None."""
    if statistics is None:
        has_absorbed = any(fit.design.formula.absorbed_factors for fit in fits)
        names = ["nobs", "rsquared", "rsquared_adj", *["rsquared_within"] * has_absorbed]
        return names if fits else []
    names = parse_names(statistics, "statistics")
    check_name_choices("statistics", names, _STATISTIC_FORMATS)
    return names


def build_statistic_rows(
    fits: Sequence[FitResult], names: Sequence[str], formatter: CellFormatter
) -> Iterator[Row]:
    """Yield one table row for each statistic in ``names``, with one cell per fit."""
    for title, format_cell in (_STATISTIC_FORMATS[name] for name in names):
        yield [title, *(format_cell(fit, formatter) for fit in fits)]


def describe_incomparable_likelihoods(
    fits: Sequence[FitResult], names: Sequence[str]
) -> Iterator[str]:
    """Yield a note if ``names`` has a likelihood statistic, and ``fits`` differ in their data."""
    titles = [_STATISTIC_FORMATS[name][0] for name in names if name in ("llf", "aic", "bic")]
    if not (titles and fits):
        return
    subject = f"{' and '.join(titles)} cannot be compared across these models"
    if len({fit.counts.nobs for fit in fits}) > 1:
        yield f"{subject}, because they use different numbers of rows."
    elif not all(_has_same_response(fits[0], fit) for fit in fits[1:]):
        yield f"{subject}, because they use different rows or responses."


def _has_same_response(first: FitResult, second: FitResult) -> bool:
    """Compare the response values in any row order or, without the rows, the response names."""
    if not (frames := get_frame_pair(first, second)):
        return get_response_name(first) == get_response_name(second)
    (first_values, first_error), (second_values, second_error) = map(_sort_response, frames)
    if first_values.shape != second_values.shape:  # one has frequency weights
        return get_response_name(first) == get_response_name(second)
    return np.allclose(first_values, second_values, rtol=0, atol=first_error + second_error)


def _sort_response(frame: ModelFrame) -> tuple[FloatArray, float]:
    """Return the sorted response, with any offset added back, and a bound on its rounding error."""
    assert isinstance(frame.response, np.ndarray)
    values = frame.take_used_rows(frame.response)
    offset = 0.0 if frame.offset is None else frame.take_used_rows(frame.offset)
    error = 4 * np.finfo(float).eps * np.max(np.abs(values) + np.abs(offset))
    return np.sort(values + offset), float(error)


def build_option_rows(fits: Sequence[FitResult], rename: Mapping[str, str]) -> Iterator[Row]:
    """Yield rows for the estimator, weights and covariance, unless all `fits` use the defaults."""

    def join_names(columns: Iterable[ColumnKey | None]) -> str:
        names = (name for name in columns if name is not None)
        return " and ".join(
            rename.get(n, n) if isinstance(n, str) else "given values" for n in names
        )

    if any(fit.instrumentation for fit in fits):
        yield ["Estimator", *("2SLS" if fit.instrumentation else "OLS" for fit in fits)]
    for title, option in (("Weights", "weights"), ("Frequency weights", "freq_weights")):
        if any(names := [join_names([getattr(fit.spec.options, option)]) for fit in fits]):
            yield [title, *(name or "none" for name in names)]
    if any(fit.covariance.is_robust for fit in fits):
        yield ["Standard errors", *(fit.covariance.name for fit in fits)]
    if any(fit.covariance.cluster_counts for fit in fits):
        yield ["Clusters", *map(format_cluster_counts, fits)]
        yield ["Clustered by", *(join_names(fit.spec.options.cluster) for fit in fits)]


def build_custom_rows(
    add_rows: Mapping[str, Any], titles: Sequence[str], formatter: CellFormatter
) -> Iterator[Row]:
    """Yield the rows of `add_rows`, each given as a list or a mapping by model title."""
    if not isinstance(add_rows, Mapping):
        raise make_argument_error("add_rows", "a dict, as in {'Sample': ['All', 'Men']}", add_rows)
    for label, values in add_rows.items():
        if isinstance(values, pd.Series) and set(map(format_column_title, values.index)) <= set(
            titles
        ):
            values = values.to_dict()
        if isinstance(values, Mapping):
            values_by_title = {format_column_title(title): value for title, value in values.items()}
            check_name_choices("add_rows", values_by_title, titles)
            values = map(values_by_title.get, titles)
        cells = list(values) if pd.api.types.is_list_like(values) else []
        if len(cells) != len(titles):
            raise OlsFormulaError(
                f"The row {label!r} of `add_rows` needs a list of "
                f"{format_count(len(titles), 'value')}, one for each model; got {len(cells)}. "
                "None leaves a blank."
            )
        yield [str(label), *(_format_custom_cell(value, formatter) for value in cells)]


def _format_custom_cell(value: Any, formatter: CellFormatter) -> str:
    """Format a user-supplied ``value``: empty if missing, and Yes or No if Boolean."""
    if pd.isna(value) is True:
        return ""
    if pd.api.types.is_bool(value):
        return "Yes" if value else "No"
    if isinstance(value, Real) and not isinstance(value, Integral):
        return formatter.format_float(float(value))
    return str(value)


def build_comparison_table(
    sources: Mapping[Any, FitResult | pd.DataFrame],
    formatter: CellFormatter,
    *,
    rename: Mapping[str, str],
    keep: Names | None,
    drop: Names,
    order: Names,
    indicate: IndicateSpec,
    statistics: Names | None,
    add_rows: Mapping[str, Any],
    notes: Names,
) -> Table:
    """Build the table for the fits and tables in `sources`. See `olsformula.compare`."""
    columns = {
        format_column_title(key): EstimateColumn.from_source(source)
        for key, source in sources.items()
    }
    fits = {title: column.fit for title, column in columns.items() if column.fit}
    models = list(fits.values())
    coefficients = [c for column in columns.values() for c in column.coefficients]
    rename = _parse_rename(rename, models, coefficients)
    indicator_rows = build_indicator_rows([fit.design for fit in models], indicate, rename)
    cells = {title: formatter.format_estimates(column) for title, column in columns.items()}
    for title, terms in zip(fits, indicator_rows.replaced_terms, strict=True):
        for coefficient in columns[title].coefficients:
            if coefficient.term in terms:
                del cells[title][coefficient.key]
    rows = select_rows(align_rows(list(columns.values()), rename), coefficients, keep, drop, order)
    body: list[Row] = []
    for title, keys in rows:
        pairs = [
            next(filter(None, map(by_key.get, keys)), _BLANK_CELLS) for by_key in cells.values()
        ]
        if any(estimate for estimate, _ in pairs):
            estimates, below = zip(*pairs, strict=True)
            body += [(title, *estimates), ("", *below)]

    def pad_for_tables(row: Row) -> Row:
        cell_by_title = dict(zip(fits, row[1:], strict=True))
        return [row[0], *(cell_by_title.get(title, "") for title in columns)]

    statistic_names = resolve_statistic_names(models, statistics)
    footer_rows = [
        *map(pad_for_tables, [*_build_response_rows(models, rename), *indicator_rows.rows]),
        *build_custom_rows(add_rows, list(columns), formatter),
        *map(pad_for_tables, build_statistic_rows(models, statistic_names, formatter)),
        *map(pad_for_tables, build_option_rows(models, rename)),
    ]
    visible_keys = {key for row in rows for key in row.keys} & set().union(*cells.values())
    all_notes = [
        *formatter.format_notes(has_tables=len(fits) < len(columns)),
        *_describe_unidentified(body),
        *_describe_missing_errors(body, models),
        *collect_table_notes(columns, has_intervals=formatter.below == "ci"),
        *describe_baseline_conflicts(columns, visible_keys, rename),
        *_describe_uncentered(fits, statistic_names),
        *describe_incomparable_likelihoods(models, statistic_names),
        *parse_names(notes, "notes"),
    ]
    *upper_headers, header = build_header_tiers(list(sources))
    return Table("", [Grid(header, body, footer_rows, upper_headers=upper_headers)], all_notes)


def _describe_missing_errors(body: Sequence[Row], fits: Sequence[FitResult]) -> list[str]:
    """Return the reasons that `fits` lack standard errors, if `body` shows such an estimate."""
    if not any(_MISSING_ERROR_CELL in row[1:] for row in body):
        return []
    return list(dict.fromkeys(note for fit in fits for note in fit.covariance.missing_error_notes))


def _describe_unidentified(body: Sequence[Row]) -> list[str]:
    """Return the note on unidentified coefficients if a cell of ``body`` is marked."""
    has_marker = any(cell.endswith(UNIDENTIFIED_MARKER) for row in body for cell in row[1:])
    return [
        f"{UNIDENTIFIED_MARKER} not identified: it changes with the order of terms or levels."
    ] * has_marker


def _parse_rename(
    rename: Mapping[str, str], fits: Sequence[FitResult], coefficients: Sequence[CoefficientName]
) -> dict[str, str]:
    """Validate that each key of `rename` is a coefficient, variable or column name."""
    if not isinstance(rename, Mapping):
        raise make_argument_error(
            "rename", "a dict of labels by coefficient or column name", rename
        )
    choices = [coefficient.name for coefficient in coefficients]
    choices += [
        name
        for c in coefficients
        for p in c.parts
        for name in (p.name, p.variable, *p.column_names)
    ]
    for fit in fits:
        formula = fit.design.formula
        assert formula.response is not None
        choices += [*list_renamable_names(formula.response), *map(str, fit.spec.options.columns)]
        for factor in formula.absorbed_factors:
            choices += [factor.name, *(term.label for term in factor.split_terms().values())]
        choices += map(get_source_column, formula.absorbed_variables)
    check_name_choices("rename", rename, dict.fromkeys(choices))
    return {name: str(title) for name, title in rename.items()}


def _build_response_rows(fits: Sequence[FitResult], rename: Mapping[str, str]) -> Iterator[Row]:
    """Yield a row of response names if they differ among `fits`, or are renamed."""
    responses = [response for fit in fits if (response := fit.design.formula.response)]
    labels = [format_expression(response, rename) for response in responses]
    if len(set(labels)) > 1 or labels != [response.label for response in responses]:
        yield ["Response", *labels]


def _describe_uncentered(fits: Mapping[str, FitResult], statistics: Sequence[str]) -> Iterator[str]:
    """Yield a note naming the ``fits`` whose displayed R-squared is uncentered."""
    uncentered = [name for name, fit in fits.items() if not fit.design.formula.has_constant]
    if uncentered and {"rsquared", "rsquared_adj"}.intersection(statistics):
        yield f"R² is uncentered, for lack of an intercept, in {', '.join(uncentered)}."
