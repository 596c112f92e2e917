"""The linear map from a model's columns to those that least squares is applied to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from olsformula.array_types import FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class RowTransform:
    """Projection off absorbed effects, then scaling by ``sqrt_weights``, for a set of rows.

    This class implements the weighting, and its subclasses the projection. If ``absorbed_rank`` is
    zero, rows are only scaled, so sparse algorithms apply.
    """

    weights: FloatArray | None = None
    sqrt_weights: FloatArray | None = None
    absorbed_rank: int = 0

    def weight_block(self, block: FloatArray, rows: slice | IntArray) -> None:
        """Multiply ``block``, of shape (column_count, len(rows)), by ``sqrt_weights`` in place."""
        if self.sqrt_weights is not None:
            block *= self.sqrt_weights[rows]

    def transform_block(self, block: FloatArray, rows: slice | IntArray) -> None:
        """Transform ``block``, of shape (column_count, len(rows)), in place."""
        self.weight_block(block, rows)

    def take_rows(self, rows: IntArray) -> RowTransform:
        """Return the transform of the rows at the indices ``rows``."""
        return build_weighting(None if self.weights is None else self.weights[rows])

    def select_columns(self, columns: Sequence[int]) -> RowTransform:
        """Return the transform of the increasing indices ``columns`` alone."""
        return self

    def iter_effects(self) -> Iterator[tuple[IntArray, FloatArray | None, FloatArray]]:
        """Yield each subtracted term: row codes, row multipliers, and a table of effects."""
        yield from ()

    def add_leverage(self, hat_values: FloatArray, purpose: str) -> None:
        """Add the absorbed effects' leverage to ``hat_values``. Errors name ``purpose``."""

    def add_response_effects(self, fitted_values: FloatArray) -> None:
        """Add the absorbed effects of the response to ``fitted_values``."""

    def residualize_columns(self, columns: list[FloatArray], tolerance: float) -> list[FloatArray]:
        """Project the absorbed effects out of other ``columns``, given for all fitted rows.

        A residual whose norm is at most ``tolerance`` times that of its column is set to zero.
        """
        return columns


IDENTITY = RowTransform()


def build_weighting(weights: FloatArray | None) -> RowTransform:
    """Build the transform that only applies ``weights``."""
    return IDENTITY if weights is None else RowTransform(weights, np.sqrt(weights))
