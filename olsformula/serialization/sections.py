"""The saved sections that could reveal data values: absorbed factors, and predictor summaries.

Absorbed levels can identify people, so they are opt-in. The predictor levels and means, which
marginal means need, hold no row data.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from olsformula.array_types import FloatArray
from olsformula.data.columns import (
    Column,
    Factor,
    format_level,
    get_missing_mask,
    sort_levels,
    to_factor,
)
from olsformula.data.readers import read_column
from olsformula.data.schema import cast_to_schema, get_logical_type
from olsformula.design.design_info import DesignInfo
from olsformula.estimation.result import FitResult
from olsformula.exceptions import OlsFormulaError
from olsformula.fixed_effects.absorption import FixedEffects
from olsformula.fixed_effects.factors import AbsorbedLevels, Absorption
from olsformula.fixed_effects.slope_basis import PASS_COUNT, SlopeTransform
from olsformula.formula.absorbed import group_by_factor
from olsformula.prediction.fixed_effects import compute_fixed_effects
from olsformula.prediction.predictors import (
    PredictorSummary,
    count_factor_levels,
    is_binary_column,
    select_representative_rows,
    summarize_predictors,
)
from olsformula.serialization.schema import to_array
from olsformula.transforms.contrasts import Coding

_DTYPE_BY_LOGICAL_TYPE = {"numbers": "f8", "dates": "M8[us]", "durations": "m8[us]"}


def serialize_absorbed(fit: FitResult, with_effects: bool) -> dict[str, Any] | None:
    """Serialize the absorbed factors, including their levels only if `with_effects`."""
    absorbed = fit.design.absorption
    if absorbed is None:
        return None
    return {
        "sizes": absorbed.level_counts,
        "rank_is_exact": absorbed.is_rank_exact,
        "response_spread": absorbed.total_norm,
        "factors": _serialize_absorbed_factors(fit, absorbed) if with_effects else None,
    }


def _serialize_absorbed_factors(fit: FitResult, absorbed: Absorption) -> list[dict[str, Any]]:
    """Serialize each factor's labels, fixed effects, null vector and slope basis.

    Of the model columns' level effects, only those needed to test a new row's estimability are
    saved.
    """
    null_space = np.eye(len(fit.design.column_names) + 1)[:, fit.aliased]
    null_space[fit.solution.independent_columns] = -fit.solution.alias_coefficients
    aliased_tables = absorbed.required_fixed_effects.combine_columns(null_space).sum_rounds()
    effects = list(map(np.vstack, zip(aliased_tables, compute_fixed_effects(fit), strict=True)))
    factors = fit.design.formula.absorbed_factors
    factor_data = zip(
        absorbed.levels,
        group_by_factor(factors, effects),
        group_by_factor(factors, absorbed.null_vector),
        absorbed.slope_bases or [()] * len(factors),
        strict=True,
    )
    return [
        {
            "labels": list(map(_serialize_labels, levels.labels)),
            "effects": np.vstack(tables),
            "null_vector": np.vstack(null_vectors),
            "slopes": [np.vstack([t.scales, t.tolerances, *t.projections]) for t in basis],
        }
        for levels, tables, null_vectors, basis in factor_data
    ]


def _serialize_labels(factor: Factor) -> dict[str, Any]:
    """Serialize ``factor`` as its sorted, used levels and the codes into them."""
    sorted_factor = sort_levels(factor)
    assert isinstance(sorted_factor, Factor)
    used_codes, codes = np.unique(sorted_factor.codes, return_inverse=True)
    return {"levels": [sorted_factor.levels[k] for k in used_codes.tolist()], "codes": codes}


def restore_absorbed(
    design: DesignInfo, fields: Mapping[str, Any], aliased: Any, rank: int
) -> DesignInfo:
    """Return `design` with the absorbed factors deserialized from `fields`."""
    summary = (
        tuple(fields["sizes"]),
        rank,
        fields["rank_is_exact"],
        float(fields["response_spread"]),
    )
    if (factors := fields["factors"]) is None:
        return replace(design, absorption=Absorption(*summary))
    column_count = len(design.column_names) + 1
    levels, bases = [], []
    intercepts: list[tuple[FloatArray, FloatArray]] = []
    slopes: list[tuple[FloatArray, FloatArray]] = []
    for factor, entry in zip(design.formula.absorbed_factors, factors, strict=True):
        labels = tuple(Factor(np.array(e["codes"], int), e["levels"]) for e in entry["labels"])
        levels.append(AbsorbedLevels(factor.name, labels))
        shape = factor.has_intercept + len(factor.slopes), len(labels[0].codes)
        tables = np.zeros((shape[0], column_count, shape[1]))
        tables[:, [*aliased, -1]] = to_array(entry["effects"], shape[0], -1, shape[1])
        blocks = list(zip(tables, to_array(entry["null_vector"], *shape), strict=True))
        intercepts += blocks[: factor.has_intercept]
        slopes += blocks[factor.has_intercept :]
        bases.append([_deserialize_slope(to_array(rows, -1, shape[1])) for rows in entry["slopes"]])
    effects, null_vector = zip(*intercepts, *slopes, strict=True)
    absorption = Absorption(
        *summary,
        tuple(levels),
        FixedEffects(np.zeros(column_count), [effects]),
        saved_null_vector=null_vector,
        slope_bases=bases if slopes else (),
    )
    return replace(design, absorption=absorption)


def _deserialize_slope(rows: FloatArray) -> SlopeTransform:
    """Rebuild a slope transform from its saved matrix, ``rows``."""
    return SlopeTransform(np.array(np.split(rows[2:], PASS_COUNT)), rows[0], rows[1])


def serialize_predictors(fit: FitResult) -> dict[str, Any] | None:
    """Serialize the predictor summary, or return None if it would reveal data values.

    That happens when reference values are not levels of the model, as with ``cut(x, 3)``.
    """
    level_counts = count_factor_levels(fit)
    try:
        columns, sums = summarize_predictors(fit, level_counts)
    except OlsFormulaError, OSError:  # saving must work after a stream's files are gone
        return None
    codings = (encoding for encoding in fit.design.encodings if isinstance(encoding, Coding))
    saved_labels = {"False", "True", *(format_level(v) for c in codings for v in c.levels)}
    discrete_columns: dict[str, Column] = {}
    for name, column in columns.items():
        if get_missing_mask(column).any() or not isinstance(name, str):
            return None
        if isinstance(column, Factor) or name in level_counts:
            if not (isinstance(column, Factor) or get_logical_type(column) == "numbers"):
                return None
            levels = to_factor(column).find_observed_levels()
            if not saved_labels.issuperset(map(format_level, levels)):
                return None
            discrete_columns[name] = column
        elif len(column) and get_logical_type(column) == "numbers" and is_binary_column(column):
            discrete_columns[name] = column
    serialized = {
        name: {"kind": get_logical_type(column), "sum": sums.get(name)}
        for name, column in columns.items()
    }
    for name, combinations in _serialize_level_combinations(discrete_columns).items():
        serialized[name] |= combinations
    return serialized


def _serialize_level_combinations(columns: dict[str, Column]) -> dict[str, dict[str, Any]]:
    """Serialize enough level combinations to detect nesting, sorted to hide the row order."""
    if not columns:
        return {}
    factors = {name: to_factor(column) for name, column in columns.items()}
    factors = {
        name: f if f.is_logical else f.align_levels(f.find_observed_levels())
        for name, f in factors.items()
    }
    codes = pd.DataFrame({name: factor.codes for name, factor in factors.items()})
    codes = codes.drop_duplicates().sort_values(list(factors))
    representative_rows = select_representative_rows(
        {name: codes[name].to_numpy() for name in factors}, factors
    )
    return {
        name: {"levels": f.levels, "ordered": f.is_ordered, "codes": representative_rows[name]}
        for name, f in factors.items()
    }


def deserialize_predictors(
    serialized: Mapping[str, Any] | None, design: DesignInfo
) -> PredictorSummary | None:
    """Rebuild the predictor summary from ``serialized``; None if it was not saved."""
    if serialized is None:
        return None
    columns = {
        name: _deserialize_predictor_column(name, fields, design)
        for name, fields in serialized.items()
    }
    sums = {name: fields["sum"] for name, fields in serialized.items() if fields["sum"] is not None}
    return PredictorSummary(columns, sums)


def _deserialize_predictor_column(
    name: str, fields: Mapping[str, Any], design: DesignInfo
) -> Column:
    """Rebuild the predictor column ``name`` from its saved ``fields``."""
    logical_type = fields["kind"]
    if "levels" not in fields:
        empty_column = read_column(pd.Series([], dtype=_DTYPE_BY_LOGICAL_TYPE[logical_type]), name)
        return cast_to_schema({name: empty_column}, design.schema)[name]
    codes = np.array(fields["codes"], dtype=np.intp)
    if logical_type == "numbers":
        return np.array(fields["levels"])[codes]
    return Factor(codes, fields["levels"], fields["ordered"], is_categorical=logical_type != "text")
