"""Predictors whose main effects are spanned by the absorbed effects.

In ``y ~ treated:after | state + year``, ``after`` is a function of ``year``. Its own effect is part
of the year effects, so the model cannot say how the response changes with it.
"""

from collections.abc import Iterable
from functools import partial

from olsformula.data.columns import Factor
from olsformula.design.model_frame import ModelFrame
from olsformula.estimation.nesting import find_nested_factors
from olsformula.estimation.result import FitResult
from olsformula.exceptions import format_list
from olsformula.prediction.column_levels import encode_values
from olsformula.transforms.interpreter import find_referenced_columns


def find_spanned_columns(fit: FitResult, names: Iterable[str]) -> dict[str, set[str]]:
    """Map each of ``names`` that is constant within absorbed levels to those factors' labels.

    A column with a term of its own is skipped: if it is spanned, that term is aliased.
    """
    formula = fit.design.formula
    if not formula.absorbed_factors:
        return {}
    inputs = [find_referenced_columns(v, fit.spec.predictor_columns) for v in formula.variables]
    term_inputs = [{name for v in term for name in inputs[v]} for term in formula.terms]
    result = {}
    for name in names:
        if {name} in term_inputs or not any(name in columns for columns in term_inputs):
            continue
        is_constant = find_nested_factors(fit, partial(_encode_column, name))
        if any(is_constant):
            flags = zip(formula.absorbed_labels, is_constant, strict=True)
            result[name] = {label for label, flag in flags if flag}
    return result


def _encode_column(name: str, frame: ModelFrame) -> list[Factor]:
    """Return a one-element list of the column ``name`` encoded as a factor."""
    return [encode_values(frame.get_column(name))]


def describe_spanned_columns(spanned: dict[str, set[str]]) -> str:
    """Explain why the columns in ``spanned``, from `find_spanned_columns`, have no effect."""
    factors = sorted({label for labels in spanned.values() for label in labels})
    return (
        f"The effect of {format_list(list(spanned))} is not estimable: it is constant within the "
        f"levels of {format_list(factors)}, whose effects are absorbed. Read its interactions in "
        "tidy(), or pass it as `by` to margins() of another predictor."
    )
