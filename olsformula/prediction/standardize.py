"""Standardized coefficients, from a refit with the numeric variables as z-scores."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from olsformula.array_types import FloatArray
from olsformula.data.columns import to_numeric
from olsformula.design.model_frame import ModelFrame
from olsformula.design.model_spec import ModelSpec
from olsformula.estimation.estimates import Estimates
from olsformula.estimation.pipeline import fit_spec
from olsformula.estimation.result import FitResult
from olsformula.exceptions import DataError
from olsformula.formula.parser import parse_expression
from olsformula.formula.syntax import Call, Chain, Constant, Group, Name, Node
from olsformula.prediction.counterfactual import is_factor_column
from olsformula.transforms.interpreter import find_names
from olsformula.transforms.lags import may_read_other_rows


class _ColumnMoments(NamedTuple):
    """The weighted means and sums of squares of several columns, mergeable across chunks."""

    weight_sum: float
    squared_weight_sum: float
    means: FloatArray
    sum_squares: FloatArray  # about the means

    def merge(self, other: _ColumnMoments) -> _ColumnMoments:
        """Pool the weighted means and sums of squares of two chunks."""
        weight_sum, mean_difference = self.weight_sum + other.weight_sum, other.means - self.means
        fraction = other.weight_sum / weight_sum
        sum_squares = (
            self.sum_squares + other.sum_squares + mean_difference**2 * self.weight_sum * fraction
        )
        squared_weight_sum = self.squared_weight_sum + other.squared_weight_sum
        return _ColumnMoments(
            weight_sum, squared_weight_sum, self.means + mean_difference * fraction, sum_squares
        )

    @property
    def standard_deviations(self) -> FloatArray:
        """The weighted standard deviations, with the correction for reliability weights."""
        variances: FloatArray = self.sum_squares / (
            self.weight_sum - self.squared_weight_sum / self.weight_sum
        )
        return np.sqrt(variances)


def estimate_standardized(fit: FitResult) -> tuple[FitResult, Estimates]:
    """Refit with standardized numeric variables, and return the refit and the scaled estimates.

    Products and powers use standardized inputs. Any other transform has its output standardized.
    """
    formula, rows = fit.design.formula, fit.require_rows("tidy(standardize=True)")
    numeric_widths = {k: len(s) for k, s in enumerate(fit.design.encodings) if isinstance(s, tuple)}
    for node in (formula.variables[k] for k in numeric_widths if numeric_widths[k] > 1):
        if isinstance(node, Name):
            raise DataError(f"{node} is a matrix. To standardize, pass its columns separately.")
    monomials = [k for k in numeric_widths if _is_monomial(formula.variables[k], fit)]
    transforms = [k for k in numeric_widths if k not in monomials and numeric_widths[k] == 1]
    names = list({n.name: None for k in monomials for n in find_names(formula.variables[k])})
    summarize = partial(_compute_column_moments, names, transforms)
    moments = rows.reduce(summarize, _ColumnMoments.merge)
    *scalings, (center, sd) = zip(moments.means, moments.standard_deviations, strict=True)
    if not sd > 0:
        raise DataError("The response does not vary, so it cannot be standardized.")
    variables, column_scalings = list(formula.variables), dict(zip(names, scalings, strict=False))
    for k in monomials:
        variables[k] = _standardize_inputs(variables[k], column_scalings)
    for k, scaling in zip(transforms, scalings[len(names) :], strict=True):
        variables[k] = _standardize_expression(variables[k], *scaling)
    assert formula.response is not None
    # The response is scaled afterwards, so that an offset keeps its meaning.
    response = _standardize_expression(formula.response, center)
    scaled_formula = replace(formula, variables=tuple(variables), response=response)
    refit = fit_spec(_build_refit_spec(fit, rows.frame)._replace(formula=scaled_formula), rows.data)
    estimate, se, df = refit.coefficient_estimates
    return refit, Estimates(estimate / sd, se / sd, df)


def _build_refit_spec(fit: FitResult, frame: ModelFrame | None) -> ModelSpec:
    """Return the spec for a refit, without reapplying a subset such as ``x > mean(x)``."""
    spec = fit.spec
    if frame is None or not fit.has_discarded_excluded_rows(frame):
        return spec
    if may_read_other_rows(spec.expressions, spec.env):
        raise DataError(
            "standardize=True fits the model again, and its lags or functions may read rows that "
            "the subset excluded, which a pickle does not hold. Call update(data=...) first."
        )
    return spec._replace(options=replace(spec.options, subset=None))


def _is_monomial(node: Node, fit: FitResult) -> bool:
    """Return whether `node` is a product of integer powers, as ``I(x^2 * z)`` or ``poly``."""
    match node:
        case Name(name=name):
            return name in fit.spec.predictor_columns and not is_factor_column(fit, name)
        case Group(inner=inner) | Call(function="I", arguments=[(None, inner)]):
            return _is_monomial(inner, fit)
        case Chain(first=first, rest=[("^" | "**", Constant(value=float(power)))]):
            return power.is_integer() and _is_monomial(first, fit)
        case Chain(rest=rest) if all(operator == "*" for operator, _ in rest):
            return all(_is_monomial(child, fit) for child in node.children)
        case Call(function="poly" | "polym"):
            columns = (child for child in node.children if not isinstance(child, Constant))
            return all(_is_monomial(child, fit) for child in columns)
    return False


def _compute_column_moments(
    names: Sequence[str], variables: Sequence[int], frame: ModelFrame
) -> _ColumnMoments:
    """Summarize the columns `names`, the model `variables` and the response, in that order."""
    weights = np.ones(frame.row_count) if frame.weights is None else frame.weights
    weight_sum, means, sum_squares = weights.sum(), [], []
    columns = [frame.data.columns[name] for name in names]
    for value in (*columns, *(frame.variables[k] for k in variables), frame.response):
        values = frame.take_used_rows(to_numeric(value))
        means.append(values[0] + (values - values[0]) @ weights / weight_sum)
        sum_squares.append(np.square(values - means[-1]) @ weights)
    squared_weight_sum = frame.sum_observations(
        (weights if frame.precisions is None else frame.precisions) ** 2
    )
    return _ColumnMoments(weight_sum, squared_weight_sum, np.array(means), np.array(sum_squares))


def _standardize_expression(node: Node, center: float, sd: float = 1.0) -> Node:
    """Return the expression ``(node - center) / sd``, or `node` itself if it is constant."""
    if not sd > 0:
        return node
    return parse_expression(f"((as.numeric({node}) - {float(center)!r}) / {float(sd)!r})")


def _standardize_inputs(node: Node, scalings: dict[str, tuple[float, float]]) -> Node:
    """Replace each column name in `node` with its z-score, by (mean, SD) in `scalings`."""
    standardize = partial(_standardize_inputs, scalings=scalings)
    match node:
        case Name():
            return _standardize_expression(node, *scalings[node.name])
        case Group():
            return replace(node, inner=standardize(node.inner))
        case Chain():
            rest = tuple((operator, standardize(operand)) for operator, operand in node.rest)
            return replace(node, first=standardize(node.first), rest=rest)
        case Call():
            return replace(
                node, arguments=tuple((key, standardize(v)) for key, v in node.arguments)
            )
    return node
