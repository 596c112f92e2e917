"""Weighted sums by group, over a frame or the chunks of a stream."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from olsformula.array_types import FloatArray, IntArray
from olsformula.data.columns import (
    Factor,
    Level,
    get_level_sort_key,
    to_factor,
)
from olsformula.data.grouping import Grouping, GroupKey
from olsformula.design.model_frame import ModelFrame
from olsformula.estimation.result import FitResult
from olsformula.exceptions import (
    DataError,
)
from olsformula.linalg.model_matrix import ModelMatrix


@dataclass(frozen=True)
class GroupSums:
    """Sums by group key, which can be merged across chunks."""

    sums: dict[GroupKey, FloatArray]
    declared_levels: list[tuple[Level, ...]]  # per column; empty unless the level order is explicit

    def merge(self, other: GroupSums) -> GroupSums:
        """Add the sums of ``other``, matching groups by key."""
        merged_sums = {key: self.sums.get(key, 0.0) + sums for key, sums in other.sums.items()}
        return GroupSums(self.sums | merged_sums, self.declared_levels)

    def get_sorted_keys(self) -> list[GroupKey]:
        """Return the keys in level order, with the last column varying fastest."""
        level_indices = [
            {level: k for k, level in enumerate(levels)} for levels in self.declared_levels
        ]

        def get_sort_key(key: GroupKey) -> list[tuple[int, object]]:
            pairs = zip(key, level_indices, strict=True)
            return [(indices.get(v, len(indices)), get_level_sort_key(v)) for v, indices in pairs]

        return sorted(self.sums, key=get_sort_key)


class RowGroups:
    """The grouping of a frame's rows by some columns. With no columns, there is one group."""

    def __init__(self, frame: ModelFrame, names: Sequence[str]) -> None:
        columns = [frame.get_column(name) for name in names]
        factors = [to_factor(column) for column in columns]
        for name, factor in zip(names, factors, strict=True):
            if factor.codes.min() < 0:
                raise DataError(
                    f"{name!r} is missing in some of the model's rows, so it cannot group them. "
                    "Fill it with a label such as 'unknown', or fit without those rows."
                )
        self.codes: IntArray = np.zeros(frame.row_count, dtype=np.intp)
        self._keys: list[GroupKey] = [()]
        if factors:
            self.codes, labels = Grouping.from_factors(factors)
            values = ([factor.levels[k] for k in factor.codes] for factor in labels)
            self._keys = list(zip(*values, strict=True))
        self._declared_levels = [
            c.levels if isinstance(c, Factor) and c.is_categorical else () for c in columns
        ]
        self.group_count, self.weights = len(self._keys), frame.weights

    def sum_values(self, values: FloatArray | float) -> FloatArray:
        """Return the weighted sum of `values` in each group."""
        summands = np.broadcast_to(self._apply_weights(values), len(self.codes))
        if self.group_count == 1:
            return np.array([summands.sum(dtype=float)])
        return np.asarray(np.bincount(self.codes, summands, self.group_count), float)

    def sum_columns(self, matrix: ModelMatrix) -> FloatArray:
        """Return the weighted group sums of `matrix`, of shape (group_count, column_count).

        The cost per row does not depend on the number of factor levels.
        """
        sums = np.zeros((self.group_count, matrix.column_count))
        for column, numeric_indices in matrix.numeric_columns:
            sums[:, column] = self.sum_values(matrix.multiply_numerics(numeric_indices))
        for columns, numeric_indices, factors, coding in matrix.categorical_blocks:
            cell_codes, cell_count = matrix.compute_cell_codes(factors), coding.shape[1]
            if self.group_count > 1:
                cell_codes = self.codes * cell_count + cell_codes
            summands = np.broadcast_to(
                self._apply_weights(matrix.multiply_numerics(numeric_indices)), len(cell_codes)
            )
            cell_sums = np.bincount(cell_codes, summands, self.group_count * cell_count).reshape(
                -1, cell_count
            )
            is_occupied = cell_sums.any(axis=0)
            sums[:, columns] = cell_sums[:, is_occupied] @ coding[:, is_occupied].T
        return sums

    def _apply_weights(self, values: FloatArray | float) -> FloatArray | float:
        """Multiply ``values`` by the row weights, if any."""
        return values if self.weights is None else values * self.weights

    def to_group_sums(self, sums: FloatArray) -> GroupSums:
        """Label `sums`, which has one entry per group, with the group keys."""
        return GroupSums(dict(zip(self._keys, sums, strict=True)), self._declared_levels)


def sum_group_weights(fit: FitResult, names: Sequence[str], caller: str) -> GroupSums:
    """Return the total row weight of each observed combination of the columns `names`."""
    return fit.require_rows(caller).reduce(partial(_sum_frame_weights, names), GroupSums.merge)


def _sum_frame_weights(names: Sequence[str], frame: ModelFrame) -> GroupSums:
    """Sum the weights of ``frame`` within each group of the columns ``names``."""
    groups = RowGroups(frame, names)
    return groups.to_group_sums(groups.sum_values(1.0))
