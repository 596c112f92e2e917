"""The orthogonal projection on the indicator columns of several factors, with its exact rank."""

from collections.abc import Sequence

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse.csgraph import connected_components

from olsformula.array_types import FloatArray, IntArray
from olsformula.exceptions import DataError
from olsformula.fixed_effects.levels import LevelCodes

MAX_CROSSED_LEVELS = 5_000  # the time of the eigendecomposition is cubic in this
_MIN_EIGENVALUE = 1e-10  # of the Gram matrix of unit columns


def project_on_indicators(
    factors: Sequence[IntArray], columns: FloatArray
) -> tuple[FloatArray, int]:
    """Return the projection of ``columns`` on the indicators of ``factors``, and its rank.

    Each factor has consecutive codes from 0. The Gram matrix of the indicators has one block for
    each connected set of levels, such as a subject, so the time is linear in the number of sets.
    """
    finest: list[IntArray] = []
    for codes in sorted(factors, key=lambda codes: -codes.max()):
        if not any(LevelCodes(other, int(other.max()) + 1).is_nested_in(codes) for other in finest):
            finest.append(codes)
    rows = np.arange(len(columns))
    indicators = sparse.hstack(
        [sparse.csr_array((np.bincount(c)[c] ** -0.5, (rows, c))) for c in finest], format="csc"
    )
    component_codes = connected_components(indicators.T @ indicators, directed=False)[1]
    sizes = np.bincount(component_codes)[component_codes]
    if sizes.max() > MAX_CROSSED_LEVELS:
        raise DataError(
            f"Crossed strata can have {MAX_CROSSED_LEVELS:,} levels in all; got {sizes.max():,}. "
            "Move the factor with fewer levels from Error() to the terms."
        )
    order = np.argsort(component_codes, kind="stable")
    projection, rank = np.zeros_like(columns), 0
    for size in np.unique(sizes).tolist():
        selected = indicators[:, order[sizes[order] == size]]
        gram = (selected.T @ selected).tocoo()
        blocks = np.zeros((selected.shape[1] // size, size, size))
        blocks[gram.row // size, gram.row % size, gram.col % size] = gram.data
        eigenvalues, vectors = np.linalg.eigh(blocks)
        is_positive = eigenvalues > _MIN_EIGENVALUE
        inverses = 1 / np.where(is_positive, eigenvalues, np.inf)
        sums = (selected.T @ columns).reshape(len(blocks), size, -1)
        effects = vectors @ (inverses[..., None] * (vectors.mT @ sums))
        projection += selected @ effects.reshape(selected.shape[1], -1)
        rank += int(is_positive.sum())
    return projection, rank
