"""The compact letter display: means that share a letter do not differ significantly."""

import string

import numpy as np

from olsformula.array_types import BoolArray
from olsformula.emmeans.contrasts import (
    CONTRAST_METHODS,
    build_families,
    estimate_family,
    format_adjustment_note,
)
from olsformula.emmeans.means import GridMeans
from olsformula.exceptions import OlsFormulaError
from olsformula.inference.multiple_testing import check_adjustment
from olsformula.tables.results import ResultTable

_LETTERS = string.ascii_letters
_MAX_CANDIDATE_GROUPS = 2_000  # intermediate groups, many of which are later absorbed


def build_letters_table(means: GridMeans, adjust: str) -> ResultTable:
    """Return the table of `means` with letters, from pairwise tests adjusted by `adjust`."""
    check_adjustment(adjust)
    frame = means.to_frame()
    estimates, is_estimable = frame["estimate"].to_numpy(), frame["estimate"].notna().to_numpy()
    letter_labels = np.where(is_estimable, "a", "").astype(object)
    for family in build_families(means, [CONTRAST_METHODS["pairwise"]]):
        indices, pvalues = family.cell_indices, np.ones((len(family.cell_indices),) * 2)
        pvalues[family.weights.pairs] = estimate_family(means, family, adjust)["pvalue"]
        order = np.argsort(estimates[indices], kind="stable")
        order = order[is_estimable[indices[order]]]
        pvalues = np.minimum(pvalues, pvalues.T)[np.ix_(order, order)]
        membership = find_letter_groups(pvalues < means.alpha)
        letter_labels[indices[order]] = [
            "".join(_LETTERS[k] for k in np.flatnonzero(m)) for m in membership.T
        ]
        # An untested pair must not appear equal.
        letter_labels[indices[order][np.isnan(pvalues).any(axis=1)]] = ""
    scope = f" within one {' and '.join(means.by)}" if means.by else ""
    return means.build_means_table(
        frame.assign(letters=letter_labels),
        f"Means that share a letter{scope} do not differ at the {100 * means.alpha:g}% level. "
        "That does not show them to be equal.",
        format_adjustment_note(means, adjust, "The tests behind the letters"),
    )


def find_letter_groups(is_different: BoolArray) -> BoolArray:
    """Return a (letter, mean) membership mask, by insert-and-absorb (Piepho 2004)."""
    groups = np.ones((1, len(is_different)), dtype=bool)
    for mean_index, differing in enumerate(np.triu(is_different)):
        if not (needs_split := groups[:, mean_index] & (groups & differing).any(axis=1)).any():
            continue
        without_mean = groups[needs_split] & (np.arange(len(is_different)) != mean_index)
        groups = _drop_subset_groups(
            np.vstack([groups[~needs_split], groups[needs_split] & ~differing, without_mean])
        )
        _check_letter_count(len(groups), _MAX_CANDIDATE_GROUPS)
    _check_letter_count(len(groups), len(_LETTERS))
    # The lowest mean gets the first letter.
    return groups[np.lexsort(~groups.T[::-1])] if groups.size else groups


def _drop_subset_groups(groups: BoolArray) -> BoolArray:
    """Remove the duplicate `groups`, and those that are subsets of another."""
    groups = np.unique(groups, axis=0)
    difference_sizes = groups.astype(np.float32) @ (~groups).T.astype(np.float32)
    maximal_groups: BoolArray = groups[(difference_sizes == 0).sum(axis=1) == 1]
    return maximal_groups


def _check_letter_count(count: int, max_count: int) -> None:
    """Raise OlsFormulaError if the letter ``count`` exceeds ``max_count``."""
    if count > max_count:
        raise OlsFormulaError(
            f"These means need more than {len(_LETTERS)} letters. Compare fewer, with at= or by=."
        )
