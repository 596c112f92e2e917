"""The binary tree of a model's term subsets, traversed in batches of R factors.

At depth d, a node has included or excluded each of the first d terms. It holds the R factor of the
remaining terms and the response, residualized on the included terms. Including the next term
deletes that term's rows and columns. Excluding it deletes its columns, and merges its rows into the
rest. All steps are orthogonal, so they are as accurate as the fit.

The last column of R gives the node's residual sum of squares. The last entry gives that of the
model with all remaining terms too, which is a lower bound for the node's descendants.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from olsformula.array_types import BoolArray, FloatArray, IntArray
from olsformula.estimation.submodels import CompressedMatrix
from olsformula.linalg.qr import compute_r_factor
from olsformula.norms import compute_row_norms

_MAX_BATCH_ENTRIES = 250_000
_MAX_ORDERING_STEPS = 64
_MAX_SIZE_BOUND_COLUMNS = 128  # each depth takes a singular value decomposition
_MIN_SIZE_BOUND_SINGULAR_VALUE = 1e-4  # below this, the coefficients are too inaccurate
_SIZE_BOUND_MARGIN = 1e-6  # relative, for the rounding error of the coefficients
_ZERO_PIVOT_OFFSET = 1e-150  # makes the rotation of two zeros the identity
# A difference of sums of squares is accurate if it is at least this fraction of them.
_MIN_SAFE_DIFFERENCE = 1e-4
# In an aliased model, a column is dependent if its remainder is below either of these.
_MIN_RELATIVE_REMAINDER = 1e-9
_ROUNDING_ERROR_MARGIN = 16


class NodeBatch(NamedTuple):
    """Nodes of one depth. The last axis of each array indexes the nodes."""

    r: FloatArray  # columns x columns x nodes
    is_included: BoolArray  # depth x nodes
    term_counts: IntArray  # the number of included terms

    @property
    def depth(self) -> int:
        """The number of terms already included or excluded at these nodes."""
        return len(self.is_included)

    @property
    def node_count(self) -> int:
        return len(self.term_counts)

    @property
    def max_node_count(self) -> int:
        """The number of such nodes to expand at once."""
        return max(_MAX_BATCH_ENTRIES // len(self.r) ** 2, 2)

    def compute_rss(self) -> FloatArray:
        """Compute each node's residual sum of squares, as a fraction of the root's."""
        rss: FloatArray = np.einsum("in,in->n", self.r[:, -1], self.r[:, -1])
        return rss

    def compute_lower_bounds(self) -> FloatArray:
        """Compute a lower bound on `compute_rss` for each node's descendants."""
        bounds: FloatArray = self.r[-1, -1] ** 2
        return bounds

    def take_nodes(self, indices: IntArray) -> NodeBatch:
        """Copy the nodes at ``indices``."""
        return NodeBatch._make(values.take(indices, axis=-1) for values in self)


@dataclass(frozen=True)
class SubsetTree:
    """The subsets in which each term comes with its margins. Terms are indexed by depth."""

    r: FloatArray  # of the terms and the response, with unit columns
    tolerances: FloatArray  # per column of X, the remainder at or below which it is aliased
    column_counts: IntArray  # per term
    requires: BoolArray  # terms x terms: whether the first needs the second, which precedes it
    term_indices: IntArray  # of each term in the argument of `from_terms`

    @classmethod
    def from_terms(
        cls,
        matrix: CompressedMatrix,
        base_columns: Sequence[int],
        term_columns: Sequence[Sequence[int]],
        requires: BoolArray,
        has_aliasing: bool,
    ) -> SubsetTree:
        """Build the tree of ``term_columns``, whose models all contain ``base_columns``."""
        norms = compute_row_norms(matrix.r.T)
        norms[norms == 0] = 1.0
        errors = _ROUNDING_ERROR_MARGIN * matrix.rounding_error / norms
        tolerances = np.maximum(errors, _MIN_RELATIVE_REMAINDER) * has_aliasing
        residuals = matrix.r / norms
        _project_out_columns(residuals, base_columns, tolerances)
        residuals[:, -1] /= np.linalg.norm(residuals[:, -1]) or 1.0
        order = _order_terms(residuals.copy(), term_columns, requires, tolerances)
        columns = [column for term in order for column in term_columns[term]]
        return cls(
            compute_r_factor(residuals[:, [*columns, -1]]),
            tolerances[columns],
            np.array([len(term_columns[term]) for term in order], np.intp),
            requires[np.ix_(order, order)],
            order,
        )

    @property
    def term_count(self) -> int:
        return len(self.column_counts)

    @cached_property
    def _column_starts(self) -> IntArray:
        """The index of the first column of each term."""
        starts: IntArray = np.cumsum(self.column_counts) - self.column_counts
        return starts

    @property
    def root(self) -> NodeBatch:
        """The batch of one node at which no term is included or excluded yet."""
        return NodeBatch(self.r[..., None], np.zeros((0, 1), bool), np.zeros(1, np.intp))

    def iter_batches(self, select: Callable[[NodeBatch], IntArray]) -> Iterator[NodeBatch]:
        """Yield the root's descendants depth first, expanding the nodes that ``select`` indexes."""
        stack = [(self.root, select(self.root))]
        while stack:
            parents, indices = stack.pop()
            if len(indices) > parents.max_node_count:
                half = len(indices) // 2
                stack += [(parents, indices[half:]), (parents, indices[:half])]
            elif len(indices):
                children = self.expand_nodes(parents.take_nodes(indices))[0]
                stack.append((children, select(children)))
                yield children

    def expand_nodes(self, nodes: NodeBatch) -> tuple[NodeBatch, IntArray]:
        """Return the children of ``nodes``, and the index of each child's parent."""
        depth, width = nodes.depth, self.column_counts[nodes.depth]
        eligible = np.flatnonzero(nodes.is_included[self.requires[depth, :depth]].all(axis=0))
        parents = np.append(eligible, np.arange(nodes.node_count))
        is_added = np.arange(len(parents)) < len(eligible)
        included = nodes.r if len(eligible) == nodes.node_count else nodes.r.take(eligible, -1)
        tolerances = self.tolerances[self._column_starts[depth] :][:width]
        r = np.concatenate([_include_columns(included, tolerances), nodes.r[width:, width:]], -1)
        _merge_rows(r[..., len(eligible) :], nodes.r[:width, width:].copy())
        is_included = np.vstack([nodes.is_included.take(parents, -1), is_added])
        term_counts = nodes.term_counts[parents] + is_added.astype(np.intp)
        return NodeBatch(r, is_included, term_counts), parents

    @cached_property
    def _removal_weights(self) -> list[FloatArray | None]:
        """By depth, the `_compute_removal_weights` of the remaining columns."""
        return [_compute_removal_weights(self.r[k:-1, k:-1]) for k in self._column_starts]

    def compute_size_bounds(self, nodes: NodeBatch) -> FloatArray:
        """Bound the RSS of ``nodes`` plus any 1, 2, ... remaining terms; shape (terms, nodes).

        A descendant omits the other remaining terms, which costs at least as much as omitting that
        many of those with the smallest weighted coefficients.
        """
        depth, r = nodes.depth, nodes.r
        bounds = np.zeros((self.term_count - depth, nodes.node_count))
        if (weights := self._removal_weights[depth]) is not None:
            costs = r[:-1, -1].copy()
            for k in reversed(range(len(costs))):  # back substitution
                costs[k] /= r[k, k]
                costs[:k] -= r[:k, k] * costs[k]
            costs *= costs * weights[:, None]
            if (self.column_counts != 1).any():
                terms = np.arange(len(bounds))
                costs = (terms[:, None] == terms.repeat(self.column_counts[depth:])) @ costs
            costs.sort(axis=0)
            np.cumsum(costs[:-1], axis=0, out=bounds[:-1][::-1])
        bounds += nodes.compute_lower_bounds()
        return bounds

    def compute_extension_rss(self, nodes: NodeBatch) -> FloatArray:
        """Compute the RSS of ``nodes`` plus each remaining term; shape (terms, nodes).

        It is infinite where a margin of the term is absent.
        """
        depth, offset = nodes.depth, len(self.r) - len(nodes.r)
        widths, starts = self.column_counts[depth:], self._column_starts[depth:]
        if (widths == 1).all() and self.r[-1, -1] ** 2 > _MIN_SAFE_DIFFERENCE:
            squares = _compute_squared_norms(nodes.r[:, :-1], self.tolerances[offset:])
            products = np.einsum("itn,in->tn", nodes.r[:, :-1], nodes.r[:, -1])
            rss: FloatArray = nodes.compute_rss() - products**2 / squares
        else:
            rss = np.empty((len(widths), nodes.node_count))
            for width in np.unique(widths):
                columns = starts[widths == width] + np.arange(width)[:, None]
                rss[widths == width] = _compute_block_rss(
                    nodes.r[:, columns - offset], nodes.r[:, -1:], self.tolerances[columns]
                )
        if (requires := self.requires[depth:]).any():
            lacks_margin = requires[:, :depth] @ ~nodes.is_included
            rss[lacks_margin | requires[:, depth:].any(axis=1, keepdims=True)] = np.inf
        return rss


def _compute_removal_weights(r: FloatArray) -> FloatArray | None:
    """Compute ``w`` such that ``|r @ b|^2 >= sum(w * b^2)`` for all b, or None if that is unsafe.

    So removing columns with coefficients b raises the RSS by at least that sum. It holds for every
    node, whose columns are residualized on only some of the terms that precede ``r``.
    """
    if not 0 < len(r) <= _MAX_SIZE_BOUND_COLUMNS:
        return None
    _, singular_values, vt = np.linalg.svd(r)
    if singular_values[-1] < _MIN_SIZE_BOUND_SINGULAR_VALUE:
        return None
    scales = np.linalg.norm(vt / singular_values[:, None], axis=0)  # of the standard errors
    weights: FloatArray = (np.linalg.svdvals(r * scales)[-1] / scales) ** 2
    return weights * (1 - _SIZE_BOUND_MARGIN)


def _compute_squared_norms(columns: FloatArray, tolerances: FloatArray) -> FloatArray:
    """Square the norms of ``columns`` (rows x terms x nodes); infinity where one is aliased."""
    squares: FloatArray = np.einsum("itn,itn->tn", columns, columns)
    squares[squares <= tolerances[:, None] ** 2] = np.inf
    return squares


def _compute_block_rss(
    blocks: FloatArray, residuals: FloatArray, tolerances: FloatArray
) -> FloatArray:
    """Regress ``residuals`` on each of ``blocks`` by modified Gram-Schmidt, and return the RSS.

    ``blocks`` has shape (rows, columns, terms, nodes), and is overwritten.
    """
    for k in range(len(tolerances)):
        column, later = blocks[:, k], blocks[:, k + 1 :]
        squares = _compute_squared_norms(column, tolerances[k])
        later -= column[:, None] * (np.einsum("itn,ijtn->jtn", column, later) / squares)
        column *= np.einsum("itn,itn->tn", column, residuals) / squares
        residuals = np.subtract(residuals, column, out=column)
    rss: FloatArray = np.einsum("itn,itn->tn", residuals, residuals)
    return rss


def _include_columns(r: FloatArray, tolerances: FloatArray) -> FloatArray:
    """Residualize each of ``r`` on its leading columns, one for each of ``tolerances``."""
    for tolerance in tolerances:
        is_aliased = np.abs(r[0, 0]) <= tolerance
        first_row, r = r[:1, 1:], r[1:, 1:]
        if is_aliased.any():
            r = r.copy()
            _merge_rows(r, first_row * is_aliased)
    return r


def _merge_rows(r: FloatArray, rows: FloatArray) -> None:
    """Update each triangular ``r`` in place with its ``rows``, which are overwritten."""
    if len(rows) == 1:
        _rotate_row(r, rows[0])
        return
    for k in range(len(r)):
        pivot, column, tail, block = r[k, k], rows[:, k], r[k, k + 1 :], rows[:, k + 1 :]
        norm = np.copysign(np.sqrt(pivot * pivot + np.einsum("in,in->n", column, column)), pivot)
        # The Householder vector is (head, column). It is zero if there is nothing to reflect.
        head = pivot + norm
        slopes = np.einsum("in,ijn->jn", column, block)
        slopes += head * tail
        slopes /= np.maximum(head * norm, np.finfo(float).tiny)
        block -= column[:, None] * slopes
        slopes *= head
        tail -= slopes
        np.negative(norm, out=pivot)


def _rotate_row(r: FloatArray, row: FloatArray) -> None:
    """Merge one ``row`` into each of ``r`` by Givens rotations, which take fewer operations."""
    for k in range(len(r)):
        upper, lower = r[k, k:], row[k:]
        pivot = upper[0] + _ZERO_PIVOT_OFFSET
        norm = np.sqrt(pivot * pivot + lower[0] * lower[0])
        cosine, sine = pivot / norm, lower[0] / norm
        product = sine * upper
        upper *= cosine
        upper += sine * lower
        lower *= cosine
        lower -= product


def _project_out_columns(
    matrix: FloatArray, columns: Sequence[int], tolerances: FloatArray
) -> None:
    """Residualize ``matrix`` in place on those of its ``columns`` that are not aliased."""
    for column in columns:
        if (norm := np.linalg.norm(matrix[:, column])) > tolerances[column]:
            direction = matrix[:, column] / norm
            matrix -= np.outer(direction, direction @ matrix)


def _order_terms(
    matrix: FloatArray,
    term_columns: Sequence[Sequence[int]],
    requires: BoolArray,
    tolerances: FloatArray,
) -> IntArray:
    """Order the terms by approximate forward selection, overwriting ``matrix``.

    Excluding an important term raises the lower bound most, so those terms come first.
    """
    order, is_pending = [], np.ones(len(term_columns), bool)
    for step in range(len(term_columns)):
        if step < _MAX_ORDERING_STEPS:
            squares = np.einsum("ij,ij->j", matrix, matrix)
            squares[squares <= tolerances**2] = np.inf
            column_gains = ((matrix[:, -1] @ matrix) ** 2 / squares).tolist()
            gains = [sum(column_gains[k] for k in columns) for columns in term_columns]
        is_eligible = is_pending & ~(requires @ is_pending)
        order.append(int(np.where(is_eligible, gains, -1.0).argmax()))
        is_pending[order[-1]] = False
        if step < _MAX_ORDERING_STEPS:
            _project_out_columns(matrix, term_columns[order[-1]], tolerances)
    return np.array(order, np.intp)
