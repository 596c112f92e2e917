"""The total weight of each cohort in each period, by which ``sunab()``'s effects are averaged."""

import operator
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from olsformula.array_types import FloatArray
from olsformula.data.columns import to_factor
from olsformula.design.design_info import DesignInfo
from olsformula.design.model_frame import ModelFrame, RowSource
from olsformula.formula.syntax import Node
from olsformula.transforms.cohorts import is_sunab_call
from olsformula.transforms.state import StateKey


def _build_weights_key(call: Node) -> StateKey:
    """Return the state key of the cohort weights of ``call``."""
    return StateKey(str(call), position=2)


def attach_cohort_weights(
    design: DesignInfo, rows: RowSource, env: Mapping[str, object]
) -> DesignInfo:
    """Return ``design`` with the weight of each level of each ``sunab()`` in ``rows``."""
    states = {
        _build_weights_key(node): tuple(
            rows.reduce(partial(_sum_level_weights, design, index), operator.add).tolist()
        )
        for index, node in enumerate(design.formula.variables)
        if is_sunab_call(node, env)
    }
    return replace(design, states={**design.states, **states}) if states else design


def get_cohort_weights(design: DesignInfo, call: Node) -> FloatArray:
    """Return the weight of each level in the coding of the ``sunab()`` ``call``."""
    return np.array(design.states[_build_weights_key(call)])


def _sum_level_weights(design: DesignInfo, index: int, frame: ModelFrame) -> FloatArray:
    """Sum the weights of ``frame`` by the level of the variable at ``index``."""
    levels = design.codings[design.formula.variables[index].label].levels
    codes = frame.take_used_rows(to_factor(frame.variables[index]).align_levels(levels).codes)
    return np.bincount(codes, frame.weights, len(levels)).astype(float)
