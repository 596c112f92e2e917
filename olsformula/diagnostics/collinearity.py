"""Variance inflation factors, computed from the R factor alone."""

import numpy as np
import pandas as pd

from olsformula.estimation.auxiliary import compute_log_gvifs
from olsformula.estimation.result import FitResult
from olsformula.exceptions import emit_warning
from olsformula.tables.results import ResultTable, build_result_table
from olsformula.transforms.interpreter import find_names


def build_vif_table(fit: FitResult) -> ResultTable:
    """Build the table of generalized variance inflation factors (GVIFs) by term."""
    formula = fit.design.formula
    if not formula.has_constant:
        emit_warning(
            "Without an intercept, variance inflation is measured about zero, not the means."
        )
    log_gvifs, df = compute_log_gvifs(fit, fit.design.term_columns)
    with np.errstate(over="ignore"):
        columns = {"gvif": np.exp(log_gvifs), "df": df, "adjusted": np.exp(log_gvifs / (2 * df))}
    note = "adjusted is gvif^(1/(2 df)): how much collinearity widens the term's intervals."
    if formula.absorbed_factors:
        note += " It is measured among what the absorbed effects leave of the terms."
    return build_result_table(
        pd.DataFrame(columns, list(formula.term_labels)), "Variance inflation", [note]
    )


def compute_predictor_vifs(fit: FitResult) -> dict[str, float]:
    """Return ``GVIF^(1/df)`` by main effect of a full-rank fit; empty without a constant.

    Powers and interactions are harmlessly collinear with their own variables. So interactions are
    excluded, and terms derived from the same columns are grouped.
    """
    formula = fit.design.formula
    if not formula.has_constant:
        return {}
    column_indices = [0] if formula.has_intercept else []
    labels: dict[frozenset[str], str] = {}
    groups: dict[str, list[int]] = {}
    for term, columns in zip(formula.terms, fit.design.term_columns, strict=True):
        if len(term) == 1:
            node = formula.variables[term[0]]
            label = labels.setdefault(frozenset(name.name for name in find_names(node)), node.label)
            groups.setdefault(label, []).extend(
                range(len(column_indices), len(column_indices) + len(columns))
            )
            column_indices += columns
    if not groups:
        return {}
    log_gvifs, df = compute_log_gvifs(fit, groups.values(), column_indices)
    return dict(zip(groups, np.exp(log_gvifs / df).tolist(), strict=True))
