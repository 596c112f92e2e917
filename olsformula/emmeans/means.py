"""Estimated marginal means and trends: model averages over a reference grid."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from olsformula.array_types import FloatArray
from olsformula.data.columns import Factor
from olsformula.emmeans.nesting import describe_nestings, get_term_inputs
from olsformula.emmeans.reference_grid import (
    ReferenceGrid,
    ReferenceValues,
    Trend,
    check_absorbed_averaging,
    compute_data_means,
)
from olsformula.estimation.estimates import Estimates, check_alpha
from olsformula.estimation.result import FitResult
from olsformula.exceptions import OlsFormulaError
from olsformula.inference.hypotheses import build_estimates_table
from olsformula.prediction.back_transform import BackTransform, build_back_transform
from olsformula.prediction.predictors import (
    Names,
    build_index,
    check_predictor,
    format_value,
    join_truncated,
    parse_predictor_names,
    to_value_index,
    warn_inestimable,
)
from olsformula.prediction.spanned_columns import describe_spanned_columns, find_spanned_columns
from olsformula.tables.results import ResultTable
from olsformula.transforms.contrasts import Coding
from olsformula.transforms.interpreter import find_referenced_columns
from olsformula.validation import check_choice, make_argument_error

NO_ROBUST_SE_MESSAGE = "With absorbed effects, only contrasts have robust errors."


class LinearFunctions(NamedTuple):
    """One linear function ``matrix @ coefficients + offsets`` for each cell of a grid."""

    matrix: FloatArray
    offsets: FloatArray
    grand_mean_se: float = 0.0  # of the mean absorbed effect, shared by all cells

    @classmethod
    def from_grid(cls, grid: ReferenceGrid, trend: Trend | None = None) -> LinearFunctions:
        """Build the functions for the means of `grid`, or for their slopes along `trend`."""
        with np.errstate(invalid="ignore", divide="ignore"):  # a slope may be infinite
            matrix, offsets = grid.average_model_rows(trend)
        if not (np.isfinite(matrix).all() and np.isfinite(offsets).all()):
            raise OlsFormulaError("The model has no slope at these values. Choose others with at=.")
        if trend:
            _check_not_spanned(grid.fit, [trend.column])
        if trend or not grid.fit.design.absorption:
            return cls(matrix, offsets)
        fixed_names = (name for name, size in grid.sizes.items() if size == 1)
        check_absorbed_averaging(grid.fit, [*grid.focal_names, *fixed_names], grid.is_proportional)
        _check_not_spanned(grid.fit, grid.focal_names)
        mean_row, mean_response, mean_se = compute_data_means(grid.fit)
        return cls(matrix - mean_row, offsets + mean_response, mean_se)

    def compute_estimates(self, fit: FitResult, weight_sums: FloatArray | float = 1.0) -> Estimates:
        """Estimate the functions. For contrasts, `weight_sums` are the sums of their weights."""
        values, se, df = fit.compute_estimates(fit.combine_centered_rows(self.matrix))
        if self.grand_mean_se:
            se = np.hypot(
                se, np.where(weight_sums, np.multiply(weight_sums, self.grand_mean_se), 0.0)
            )
        return Estimates(values + self.offsets, se, np.where(np.isnan(values), np.nan, df))


@dataclass(frozen=True)
class GridMeans:
    """The estimated means of a reference grid's cells, with their reporting options."""

    grid: ReferenceGrid
    by: list[str]
    alpha: float
    type: str
    trend: Trend | None
    functions: LinearFunctions
    estimates: Estimates  # on the fitted scale

    @property
    def fit(self) -> FitResult:
        return self.grid.fit

    @property
    def specs(self) -> list[str]:
        """The focal predictors that are compared, which excludes those in ``by``."""
        return [name for name in self.grid.focal_names if name not in self.by]

    @property
    def index(self) -> pd.Index:
        """The row labels of the means: the values of ``by``, then of ``specs``."""
        return build_index(
            self.grid.get_cell_labels(self.by + self.specs) or [pd.Index(["overall"])]
        )

    @property
    def back_transform(self) -> BackTransform | None:
        return build_back_transform(self.fit, self.type)

    @property
    def quantity_label(self) -> str:
        """The name of the averaged quantity: the response or its slopes."""
        response = str(self.fit.design.formula.response)
        return response if self.trend is None else f"slopes of {response} in {self.trend}"

    @property
    def lacks_standard_errors(self) -> bool:
        """Whether the means have no standard errors: absorbed effects, robust covariance."""
        return bool(np.isnan(self.functions.grand_mean_se)) and self.fit.covariance.is_robust

    def to_frame(self) -> pd.DataFrame:
        """Return the table of estimates, back-transformed if requested."""
        table = self.estimates.to_frame(self.index, self.alpha)
        return transform.transform_table(table) if (transform := self.back_transform) else table

    def build_means_table(self, frame: pd.DataFrame, *notes: str) -> ResultTable:
        """Add the title and notes of the means to `frame`, which may have extra columns."""
        title = f"Marginal {'means of ' * (self.trend is None)}{self.quantity_label}"
        if transform := self.back_transform:
            title = f"{transform.mean_name}s of {transform.response_label}"
            notes = (
                f"Back-transformed from {self.quantity_label}, on which scale t is tested.",
                *notes,
            )
        if self.lacks_standard_errors:
            notes = (NO_ROBUST_SE_MESSAGE, *notes)
        return self.build_table(frame, title, *notes)

    def build_table(self, frame: pd.DataFrame, title: str, *notes: str) -> ResultTable:
        """Add `title`, the notes that describe the grid, and `notes` to `frame`."""
        grid_notes = [*describe_nonfocal_predictors(self.grid), *self._describe_interactions()]
        return build_estimates_table(self.fit, frame, title, self.alpha, *grid_notes, *notes)

    def _describe_interactions(self) -> Iterator[str]:
        """Yield notes on interactions of a compared predictor with a non-focal, non-nested one."""
        trend_column = None if self.trend is None else self.trend.column
        grid, compared_names = self.grid, {*self.specs, trend_column}
        nested_names = (nesting.inner for nesting in grid.nestings)
        nonfocal_names = set(grid.values) - {*grid.focal_names, trend_column, *nested_names}
        terms = zip(self.fit.design.formula.term_labels, get_term_inputs(self.fit), strict=True)
        averaged_terms: list[str] = []
        fixed_terms: list[str] = []
        for label, columns in terms:
            if (
                columns & compared_names
                and trend_column in {None, *columns}
                and columns & nonfocal_names
            ):
                is_averaged = any(grid.sizes[name] > 1 for name in columns & nonfocal_names)
                (averaged_terms if is_averaged else fixed_terms).append(label)
        if averaged_terms:
            labels = join_truncated(averaged_terms)
            yield f"These average over the interaction {labels}, which they may hide."
        if fixed_terms:
            labels = join_truncated(fixed_terms)
            yield f"Because of {labels}, comparisons would differ at other values."


def estimate_means(
    fit: FitResult,
    specs: Names,
    by: Names | None,
    at: Mapping[str, Any] | None,
    alpha: float,
    weights: str,
    type: str = "link",
    trend: Trend | None = None,
) -> GridMeans:
    """Estimate the marginal means of `specs` within `by`, or their slopes along `trend`."""
    check_alpha(alpha)
    build_back_transform(fit, type)
    check_choice("weights", weights, ("equal", "proportional"))
    focal_names, by_names = _parse_specs(fit, specs)
    by_names += parse_predictor_names(fit, by)
    if not focal_names and "1" not in str(specs):
        constraint = "at least one predictor, or '1' for the overall mean"
        raise make_argument_error("specs", constraint, specs)
    reference = ReferenceValues(fit, at)
    for name in focal_names + by_names:
        check_predictor(reference.fit, name)  # rejects columns that are only absorbed
    focal_names += _find_implied_parents(reference, focal_names + by_names)
    if trend and isinstance(reference.values[trend.column], Factor):
        advice = "It is a factor. Use emmeans."
        raise make_argument_error("var", "a numeric predictor", trend.column, advice)
    grid = ReferenceGrid(reference, focal_names + by_names, weights == "proportional")
    functions = LinearFunctions.from_grid(grid, trend)
    estimates = functions.compute_estimates(fit)
    means = GridMeans(grid, by_names, alpha, type, trend, functions, estimates)
    warn_inestimable(means.index[np.isnan(estimates.estimate)], "slope" if trend else "mean")
    return means


def estimate_trends(
    fit: FitResult,
    specs: Names,
    var: str,
    by: Names | None,
    at: Mapping[str, Any] | None,
    alpha: float,
    weights: str,
) -> GridMeans:
    """Estimate the marginal slopes of `var` for each level of `specs` within `by`."""
    return estimate_means(fit, specs, by, at, alpha, weights, trend=_parse_trend(fit, var))


def _parse_trend(fit: FitResult, var: str) -> Trend:
    """Parse `var`: a column, or a numeric variable of one column, such as ``log(x)``."""
    predictors, normalized_var = fit.spec.predictor_columns, "".join(str(var).split())
    for node, shape in zip(fit.design.formula.variables, fit.design.encodings, strict=True):
        if var in predictors or "".join(node.label.split()) != normalized_var:
            continue
        columns = find_referenced_columns(node, predictors)
        if len(columns) == 1 and not isinstance(shape, Coding) and len(shape or ()) <= 1:
            return Trend(min(columns), node)
    return Trend(check_predictor(fit, var))


def _parse_specs(fit: FitResult, specs: Names) -> tuple[list[str], list[str]]:
    """Parse `specs` into focal names and ``by`` names.

    Besides names, it accepts R's ``~ a * b | c`` for the means of a and b by c, and ``~ 1`` for the
    overall mean.
    """
    if not isinstance(specs, str) or specs in fit.spec.predictor_columns:
        return parse_predictor_names(fit, specs), []
    method = re.match(r"\s*([\w.]+)\s*~", specs)
    if method and method[1] not in fit.spec.predictor_columns:
        raise OlsFormulaError(
            f"Name only the predictors, as {specs[method.end() :].strip()!r}. To compare the "
            "means, call .pairs() or .contrast() on the result."
        )
    sides: tuple[list[str], list[str]] = [], []
    side = 0
    for token in re.findall(r"(?:`[^`]*`|[^`|*+:,~])+|\|", specs):
        if token == "|":
            side = 1
        elif token.strip() not in ("", "1"):
            sides[side].append(check_predictor(fit, token.strip().strip("`")))
    return sides


def _find_implied_parents(reference: ReferenceValues, focal_names: list[str]) -> list[str]:
    """Return the parent factors needed to identify the nested levels of `focal_names`."""
    nestings = (n for n in reference.nestings if n.shares_labels and n.inner in focal_names)
    parents = dict.fromkeys(name for nesting in nestings for name in nesting.parents)
    return [name for name in parents if name not in focal_names and reference.sizes[name] > 1]


def describe_nonfocal_predictors(grid: ReferenceGrid) -> list[str]:
    """Return notes on how each non-focal predictor of `grid` is averaged or fixed."""
    nonfocal_names = [name for name in grid.values if name not in grid.focal_names]
    averaged_names = [str(name) for name in nonfocal_names if grid.sizes[name] > 1]
    fixed_values = [
        f"{n} = {format_value(to_value_index(grid.values[n])[0], 6)}"
        for n in nonfocal_names
        if grid.sizes[n] == 1
    ]
    weighting = ", in the data's proportions" * grid.is_proportional
    absorbed = grid.fit.design.formula.absorbed_labels
    notes = {
        f"Averaged over {join_truncated(averaged_names)}{weighting}.": averaged_names,
        f"At {join_truncated(fixed_values)}.": fixed_values,
        f"Averaged over the rows' effects of {join_truncated(absorbed)}.": absorbed,
    }
    return describe_nestings(grid.nestings) + [note for note, items in notes.items() if items]


def _check_not_spanned(fit: FitResult, names: list[str]) -> None:
    """Raise if the absorbed effects span the main effect of any of the columns `names`."""
    if spanned := find_spanned_columns(fit, names):
        raise OlsFormulaError(describe_spanned_columns(spanned))
