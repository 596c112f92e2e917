"""The levels that the model distinguishes in a column, such as three for ``cut(x, 3)``."""

from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from olsformula.array_types import IntArray
from olsformula.data.columns import Basis, Column, Factor, is_per_row, to_factor
from olsformula.data.readers import take_rows
from olsformula.estimation.result import FitResult
from olsformula.formula.syntax import Name, Node
from olsformula.transforms.categorical import get_indicator_levels, is_indicator_call
from olsformula.transforms.contrasts import Coding
from olsformula.transforms.interpreter import Interpreter, find_referenced_columns
from olsformula.transforms.state import TransformState


class FactorExpression(NamedTuple):
    """A factor of the model, or the part of one that reads a single column."""

    column_name: str
    node: Node
    level_count: int  # of the whole factor
    is_whole_factor: bool


class Bins(NamedTuple):
    """A partition of a column's values, within whose bins the model is constant."""

    values: Column  # the distinct values, in increasing order
    codes: IntArray  # the bin of each value; bins are numbered by their smallest values

    def select_medians(self) -> Column:
        """Return the lower median of each bin's distinct values."""
        sizes = np.bincount(self.codes)
        order = np.argsort(self.codes, kind="stable")
        return take_rows(self.values, order[np.cumsum(sizes) - sizes + (sizes - 1) // 2])


def split_by_column(nodes: Iterable[Node], names: Container[str]) -> Iterator[tuple[str, Node]]:
    """Yield each largest subexpression that reads exactly one of the columns ``names``."""
    for node in nodes:
        columns = find_referenced_columns(node, names)
        if len(columns) == 1:
            yield min(columns), node
        elif isinstance(node, Name):  # a matrix of several columns
            yield from ((name, Name(node.span, name, name)) for name in sorted(columns))
        elif columns:
            yield from split_by_column(node.children, names)


def find_factor_expressions(fit: FitResult) -> list[FactorExpression]:
    """List the model's factors, including booleans and the arguments of ``i()``, by column."""
    factors: list[tuple[Node, int]] = []
    for node, shape in zip(fit.design.formula.variables, fit.design.encodings, strict=True):
        if isinstance(shape, Coding):
            factors.append((node, len(shape.levels)))
        elif is_indicator_call(node, fit.spec.env):
            arguments = zip(
                node.children, get_indicator_levels(node, fit.design.states), strict=False
            )
            factors += [(argument, len(levels)) for argument, levels in arguments if levels]
    return [
        FactorExpression(name, part, level_count, part is node)
        for node, level_count in factors
        for name, part in split_by_column([node], fit.spec.predictor_columns)
    ]


def evaluate_on_column(fit: FitResult, node: Node, name: str, values: Column) -> Any:
    """Evaluate ``node`` with the fitted transform state, where column ``name`` has ``values``."""
    if isinstance(node, Name):
        return values
    index = pd.RangeIndex(len(values.codes if isinstance(values, Factor) else values))
    state = TransformState(dict(fit.design.states), is_whole_table=False)
    text = fit.design.formula.text
    return Interpreter(text, {name: values}, index, fit.spec.env, state).evaluate(node)


def encode_values(column: Column) -> Factor:
    """Encode the sorted distinct values. Unlike `to_factor`, accept floats too large to be ids."""
    if not isinstance(column, np.ndarray):
        return to_factor(column)
    distinct, codes = np.unique(column, return_inverse=True)
    return Factor(codes, tuple(distinct.tolist()))


def find_bins(fit: FitResult, name: str, column: Column) -> Bins:
    """Group the values of ``column`` that give the same value to every expression of the model."""
    values = take_rows(column, np.unique(encode_values(column).codes, return_index=True)[1])
    formula, keys = fit.design.formula, []
    nodes = (*formula.variables, *formula.offsets)
    for column_name, node in split_by_column(nodes, fit.spec.predictor_columns):
        if column_name != name:
            continue
        result = evaluate_on_column(fit, node, name, values)
        if isinstance(result, Basis):
            keys += list(result.columns)
        elif is_per_row(result):
            keys.append(encode_values(result).codes)
    codes = np.zeros(len(encode_values(values).codes), dtype=np.intp)
    for key in keys:
        key_codes, uniques = pd.factorize(key, use_na_sentinel=False)
        codes = pd.factorize(codes * len(uniques) + key_codes)[0]
    return Bins(values, codes)
