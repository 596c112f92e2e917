"""Branch and bound for the subset of each size with the smallest residual sum of squares (RSS)."""

import numpy as np

from olsformula.array_types import BoolArray, FloatArray, IntArray
from olsformula.data.progress import ProgressBar
from olsformula.estimation.subset_tree import NodeBatch, SubsetTree

_TIE_TOLERANCE = 1e-12  # relative; a subset must improve on the best one by more than this
_EXACT_FIT_RSS = 1e-28  # relative to the root's; smaller values are rounding error
_BEAM_WIDTH = 2  # nodes per subset size
_SAMPLE_SIZE = 128  # nodes per depth


class SubsetSearch:
    """The best subsets of ``tree`` found so far, for each size from 0 to ``max_size``."""

    def __init__(self, tree: SubsetTree, max_size: int) -> None:
        self.tree = tree
        self.subsets: BoolArray = np.zeros((max_size + 1, tree.term_count), bool)
        # By size, the RSS that a subset must be below to be recorded. Larger sizes accept none.
        self.thresholds = np.append(np.full(max_size + 1, np.inf), [-np.inf] * 2)

    def run_beam_search(self) -> None:
        """Find good subsets quickly, so that the exact search prunes from its start."""
        nodes = self.tree.root
        while len(indices := self._visit_nodes(nodes)):
            scores = (nodes.compute_rss() + nodes.compute_lower_bounds())[indices]
            indices = indices[np.lexsort((scores, nodes.term_counts[indices]))]
            sizes = nodes.term_counts[indices]
            ranks = np.arange(len(sizes)) - np.searchsorted(sizes, sizes)
            nodes = self.tree.expand_nodes(nodes.take_nodes(indices[ranks < _BEAM_WIDTH]))[0]

    def estimate_work(self) -> float:
        """Estimate the entries of R that the exact search expands, from a sample of each depth."""
        rng, nodes, weights, work = np.random.default_rng(0), self.tree.root, np.ones(1), 0.0
        while len(indices := self._visit_nodes(nodes)):
            total_weight = weights[indices].sum()
            work += total_weight * len(nodes.r) ** 2
            if len(indices) > (count := min(_SAMPLE_SIZE, nodes.max_node_count)):
                indices = rng.choice(indices, count, replace=False)
                weights *= total_weight / weights[indices].sum()
            nodes, parents = self.tree.expand_nodes(nodes.take_nodes(indices))
            weights = weights[indices][parents]
        return work

    def run_exact_search(self) -> None:
        """Visit every subset that the bounds cannot rule out."""
        with ProgressBar("Searching subsets", "submodels", None) as progress:
            for nodes in self.tree.iter_batches(self._visit_nodes):
                progress.advance(nodes.node_count)

    def _visit_nodes(self, nodes: NodeBatch) -> IntArray:
        """Record the improvements among ``nodes``, and return the indices of those to expand."""
        sizes, bounds = nodes.term_counts, nodes.compute_lower_bounds()
        self._record_subsets(nodes, nodes.compute_rss()[None], adds_term=False)
        if nodes.depth == self.tree.term_count:
            return np.empty(0, np.intp)
        ceilings = np.maximum.accumulate(self.thresholds[::-1])[::-1]  # over all larger sizes
        is_open = bounds < ceilings[2:].take(sizes)
        is_extensible = bounds < ceilings[1:].take(sizes)
        if len(indices := np.flatnonzero(is_open)):
            size_bounds = self.tree.compute_size_bounds(nodes.take_nodes(indices))
            larger_sizes = sizes[indices] + np.arange(1, len(size_bounds) + 1)[:, None]
            can_improve = size_bounds < self.thresholds.take(larger_sizes, mode="clip")
            is_open[indices], is_extensible[indices] = can_improve[1:].any(axis=0), can_improve[0]
        # A node that can improve only the next size is completed by trying each remaining term.
        if len(indices := np.flatnonzero(is_extensible & ~is_open)):
            nodes = nodes.take_nodes(indices)
            self._record_subsets(nodes, self.tree.compute_extension_rss(nodes), adds_term=True)
        return np.flatnonzero(is_open)

    def _record_subsets(self, nodes: NodeBatch, rss: FloatArray, adds_term: bool) -> None:
        """Record improvements. With ``adds_term``, ``rss`` has a row for each remaining term."""
        sizes, min_rss = nodes.term_counts + adds_term, rss.min(axis=0)
        indices = np.flatnonzero(min_rss < self.thresholds.take(sizes))
        if not len(indices):
            return
        indices = indices[np.argsort(min_rss[indices], kind="stable")]
        improved_sizes, first_indices = np.unique(sizes[indices], return_index=True)
        best = indices[first_indices]
        self.thresholds[improved_sizes] = min_rss[best] * (1 - _TIE_TOLERANCE) - _EXACT_FIT_RSS
        self.subsets[improved_sizes] = False
        self.subsets[improved_sizes, : nodes.depth] = nodes.is_included[:, best].T
        if adds_term:
            self.subsets[improved_sizes, nodes.depth + rss[:, best].argmin(axis=0)] = True
