"""Conversion of the fields of each older format version to those of the next version."""

import math
import re
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from olsformula.data.dataset import ArgumentKey
from olsformula.formula.syntax import Call, Name, Node
from olsformula.formula.terms import Formula, expand_formula
from olsformula.serialization.schema import encode_states
from olsformula.transforms.state import LevelUse, StateKey, States
from olsformula.transforms.state_accessor import (
    get_state_expression,
    infer_factor_use,
    iter_level_uses,
)

# The entry of `states` by which version 2 marked a model that evaluates times as days.
_DAY_COUNT_ENTRY = ("", 0, "formula", None, True)


def migrate_version_2(model: Mapping[str, Any]) -> dict[str, Any]:
    """Convert `model` to version 3. Each key that version 3 adds gets its default here."""
    return {
        **model,
        "options": {**model["options"], "unit": ()},
        "level_constants": (),
        "absorbed": _add_empty_slopes(model["absorbed"]),
        "covariance": {"single_cluster_directions": (), **model["covariance"]},
        "counts": {**model["counts"], "recoverable_rows": 0},
        "states": [entry for entry in model["states"] if entry != _DAY_COUNT_ENTRY],
        "omitted_env": (),
        "response_mean": math.nan,
        "instruments": None,
        "times_as_days": _DAY_COUNT_ENTRY in model["states"],
    }


def _add_empty_slopes(absorbed: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """Add an empty ``slopes`` field to each factor of the ``absorbed`` section."""
    if absorbed is None or absorbed["factors"] is None:
        return absorbed
    return {**absorbed, "factors": [{**factor, "slopes": ()} for factor in absorbed["factors"]]}


def migrate_version_1(model: Mapping[str, Any]) -> dict[str, Any]:
    """Convert `model` to version 2."""
    old_options, columns, rows = model["options"], model["columns"], model["rows"]
    formula = expand_formula(model["formula"], columns["dot"])
    states = _migrate_states(model["learned"], formula, model["needs_env"])
    options = {
        name: _migrate_column_keys(value)
        for name, value in old_options.items()
        if name != "required"
    }
    options["contrasts"] = (
        _find_legacy_contrasts(formula, model["variables"]) | old_options["contrasts"]
    )
    return {
        **model,
        "columns": {name: _migrate_column_keys(names) for name, names in columns.items()}
        | {"required": _migrate_column_keys(old_options["required"])},
        "options": {"freq_weights": None, "time": None, "progress": True} | options,
        "absorbed": None,
        "states": [_DAY_COUNT_ENTRY, *encode_states(states)],
        "kinds": model["learned"].get("<kinds>", ()),
        "estimates": _migrate_estimates(model["solution"]),
        "covariance": _migrate_covariance(model["covariance"], len(model["solution"]["kept"])),
        "overall_test": None,
        "counts": {
            "nobs": rows["used"],
            "n_dropped": rows["dropped"],
            "dropped": _migrate_column_keys(rows["dropped_by"]),
            "log_weights": rows["log_weights"],
            "absorbed_rank": 0,
        },
        "predictors": None,
        "warnings": [w for w in model["warnings"] if w not in model["covariance"]["warnings"]],
    }


MIGRATIONS = {1: migrate_version_1, 2: migrate_version_2}  # by the version that each one reads


def _migrate_column_keys(value: Any) -> Any:
    """Convert version 1 placeholder names, such as ``<cluster1>``, to `ArgumentKey` values."""
    if isinstance(value, tuple):
        return tuple(map(_migrate_column_keys, value))
    match = isinstance(value, str) and re.fullmatch(
        r"`?<((?:earlier )*(?:weights|offset|subset|cluster))(\d?)>`?", value
    )
    return ArgumentKey(match[1], int(match[2] or 0)) if match else value


def _find_legacy_contrasts(formula: Formula, variables: Any) -> dict[str, None]:
    """Return the factors whose saved coding a refit must keep despite new defaults.

    Version 1 gave ordered categoricals polynomial contrasts, and did not complete contrast matrices
    with too few columns.
    """
    return {
        node.label: None
        for node, fields in zip(formula.variables, variables, strict=True)
        if "levels" in fields
        and (fields["contrast"] == "Poly" or len(fields["suffixes"]) < len(fields["levels"]) - 1)
    }


def _migrate_estimates(solution: Mapping[str, Any]) -> dict[str, Any]:
    """Add the current field names to a ``solution`` section in an older format."""
    independent_columns, covariance_root = list(solution["kept"]), np.array(solution["basis"])
    covariance_root[:1] = solution["first_loadings"]
    return {
        **solution,
        "aliased": np.delete(np.arange(len(covariance_root)), independent_columns),
        "covariance_root": covariance_root[independent_columns],
        "means": solution["shift"],
        "rounding": solution["noise"],
        "float64_rounding": solution["noise"],
    }


def _migrate_covariance(old_fields: Mapping[str, Any], rank: int) -> dict[str, Any]:
    """Convert the covariance section ``old_fields`` to the current field names."""
    new_fields = {
        name: old_fields[name] for name in ("name", "scale", "df", "clusters", "coefficient_df")
    }
    new_fields["cautions"] = old_fields["warnings"]
    if old_fields["name"] != "classical":
        new_fields["meat"] = np.eye(rank) if old_fields["meat"] is None else old_fields["meat"]
        new_fields["unknown"] = old_fields["unknown"]
    if old_fields["name"] == "HAC":
        new_fields["maxlags"] = old_fields["maxlags"]
    if old_fields["name"] == "CR2":
        new_fields |= {"joint_df_known": False, "score_mean": None, "score_products": None}
    return new_fields


def _migrate_states(
    saved_states: Mapping[str, Any], formula: Formula, env: Container[str]
) -> States:
    """Convert `saved_states`, keyed by "expression#position", dropping unneeded levels."""
    categories = {name for name, kind, _ in saved_states.get("<kinds>", ()) if kind == "categories"}
    states: States = {}
    for variable in (*formula.variables, *formula.offsets):
        for node, use in iter_level_uses(variable, env):
            expression = get_state_expression(node)
            for old_key, state in saved_states.items():
                old_expression, _, position = old_key.rpartition("#")
                if old_expression != expression:
                    continue
                key = StateKey(expression, int(position))
                if not (isinstance(state, tuple) and isinstance(state[-1], bool)):
                    states[key] = state
                elif current_use := _migrate_level_use(node, use, state[-1], categories, env):
                    states[key._replace(use=current_use)] = state
    return states


def _migrate_level_use(
    node: Node, use: LevelUse, is_ordered: bool, categories: set[str], env: Container[str]
) -> LevelUse | None:
    """Return the use under which version 2 stores the levels of `node`, or None."""
    if isinstance(node, Call) and node.function not in env:
        if node.function in ("as.character", "ifelse", "np.where"):
            return use if use is LevelUse.POSITIONS else None
        keys = [key or "" for key, _ in node.arguments]
        is_relabeled = node.function in ("factor", "ordered", "as.ordered", "droplevels") and (
            any(key.startswith("la") for key in keys) or keys.count("") > 2
        )
        use = LevelUse.POSITIONS if is_relabeled else infer_factor_use(use)
    is_string = isinstance(node, Name) and node.name not in categories
    is_needed = {
        LevelUse.COMPARISON: is_ordered,
        LevelUse.NUMBERS: not is_string,
        LevelUse.CATEGORIES: not is_string,
        LevelUse.POSITIONS: True,
    }
    return use if is_needed.get(use) else None
