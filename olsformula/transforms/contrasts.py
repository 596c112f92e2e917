"""Contrast codings, which map a factor's levels to model columns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
lazy import patsy

from olsformula.array_types import FloatArray
from olsformula.data.columns import Level, format_level, normalize_level
from olsformula.exceptions import DataError, FormulaError, format_list, suggest_name
from olsformula.validation import check_memory

_CONTRAST_ALIASES = {
    "Treatment": ["treatment", "contr.treatment"],
    "SAS": ["contr.SAS"],
    "Sum": ["sum", "contr.sum"],
    "Helmert": ["helmert", "contr.helmert"],
    "Poly": ["poly", "polynomial", "contr.poly"],
    "Diff": ["diff", "sdif", "contr.sdif", "MASS::contr.sdif"],
}
CONTRAST_NAMES = {
    name: kind for kind, names in _CONTRAST_ALIASES.items() for name in [kind, *names]
}
_MAX_POLYNOMIAL_LEVELS = 95
_CONTRAST_MATRIX_COPIES = 8  # peak memory in matrix sizes, mostly Python float objects


class LevelIndex(int):
    """A zero-based level index, which is never interpreted as a level's label."""


@dataclass(frozen=True)
class ContrastSpec:
    """A contrast specification that is independent of the factor's levels."""

    kind: str  # the name of a patsy contrast class, or "Indicator"
    option: Any = None  # its argument: the reference, the level to omit, or the scores


@dataclass(frozen=True)
class TruncatedContrast:
    """The first ``column_count`` columns of ``contrast``, which give a smaller model."""

    contrast: Any
    column_count: int


@dataclass(frozen=True)
class Coding:
    """A factor's levels and contrasts. Treatment coding has a ``reference``, no ``matrix``."""

    levels: tuple[Level, ...]
    kind: str  # Treatment, Indicator, Sum, Helmert, Poly, Diff or Custom
    suffixes: tuple[str, ...]
    reference: int | None = None
    # shape (level_count, column_count)
    matrix: tuple[tuple[float, ...], ...] | None = field(default=None, hash=False)

    def get_suffixes(self, full: bool) -> tuple[str, ...]:
        """Return the column name suffixes: one per level if ``full``, else one per contrast."""
        return tuple(f"[{format_level(level)}]" for level in self.levels) if full else self.suffixes

    def build_columns(self, full: bool) -> FloatArray:
        """Return the coding, of shape (column_count, level_count); the identity if ``full``."""
        if not full and self.matrix is not None:
            return np.array(self.matrix).T
        level_count = len(self.levels)
        if full or self.reference is None:
            return np.eye(level_count)
        columns = np.eye(level_count - 1, level_count, 1)
        if reference := self.reference:
            columns[:reference] = np.eye(reference, level_count)
        return columns


def make_coding(levels: tuple[Level, ...], contrast: Any, name: str) -> Coding:
    """Build the coding of the factor ``name`` with ``levels``.

    ``contrast`` is a name, a `ContrastSpec`, a `TruncatedContrast`, a patsy contrast, or a matrix
    with one row per level.
    """
    if not isinstance(contrast, TruncatedContrast):
        return _complete_coding(_resolve_coding(levels, contrast, name), name)
    coding, column_count = make_coding(levels, contrast.contrast, name), contrast.column_count
    if column_count >= len(coding.suffixes):
        return coding
    matrix = coding.build_columns(full=False)[:column_count].T
    return Coding(levels, "Custom", coding.suffixes[:column_count], None, _to_row_tuples(matrix))


def to_contrast_spec(coding: Coding) -> TruncatedContrast:
    """Return a contrast that reproduces the matrix of ``coding`` without completing it."""
    contrast = SimpleNamespace(matrix=coding.matrix, column_suffixes=coding.suffixes)
    return TruncatedContrast(contrast, len(coding.suffixes))


def _check_contrast_memory(level_count: int, name: str) -> None:
    """Raise if a contrast matrix for ``level_count`` levels does not fit in memory."""
    subject = f"A contrast matrix for the {level_count:,} levels of {name}"
    hint = "Use the default treatment contrasts."
    check_memory(_CONTRAST_MATRIX_COPIES * level_count**2, subject, hint)


def _complete_coding(coding: Coding, name: str) -> Coding:
    """Extend ``coding`` to ``level_count - 1`` contrasts, so that it spans every level.

    The added contrasts are orthogonal to the existing ones and to the constant.
    """
    level_count, column_count = len(coding.levels), len(coding.suffixes)
    if column_count >= level_count - 1:
        return coding
    _check_contrast_memory(level_count, name)
    basis = np.column_stack([np.ones(level_count), coding.build_columns(full=False).T])
    if np.linalg.matrix_rank(basis / np.abs(basis).max(axis=0).clip(min=1e-300)) <= column_count:
        raise DataError(
            f"A contrast of {name} is constant, or is a linear combination of the others. "
            "Remove or change it."
        )
    complement = np.linalg.qr(basis, mode="complete")[0][:, column_count + 1 :]
    suffixes = (*coding.suffixes, *(f"[custom{k}]" for k in range(column_count, level_count - 1)))
    matrix = _to_row_tuples(np.hstack([basis[:, 1:], complement]))
    return replace(coding, suffixes=suffixes, matrix=matrix)


def _to_row_tuples(matrix: FloatArray) -> tuple[tuple[float, ...], ...]:
    """Convert ``matrix`` to a tuple of row tuples."""
    return tuple(map(tuple, matrix.tolist()))


def reject_ambiguous_level(number: int, labels: Sequence[str], argument: str) -> None:
    """Raise if ``number`` means different levels as a label and as R's one-based position."""
    if str(number) in labels and 1 <= number <= len(labels) and labels[number - 1] != str(number):
        raise DataError(
            f"{argument} = {number} can mean two levels among {format_list(labels)}. Write "
            f'{argument} = "{number}" for the level named {number}, or '
            f'{argument} = "{labels[number - 1]}" for the one in position {number}.'
        )


def _resolve_coding(levels: tuple[Level, ...], contrast: Any, name: str) -> Coding:
    """Build the coding that ``contrast`` specifies, without completing its columns."""
    if isinstance(contrast, str):
        if contrast not in CONTRAST_NAMES:
            raise FormulaError(
                f"{contrast!r} is not a contrast.{suggest_name(contrast, CONTRAST_NAMES)} "
                "Choose from 'treatment', 'sum', 'helmert', 'poly' and 'diff', or give a matrix."
            )
        contrast = ContrastSpec(CONTRAST_NAMES[contrast])
    if isinstance(contrast, ContrastSpec):
        return _make_named_coding(levels, contrast, name)
    if isinstance(contrast, type):
        contrast = contrast()
    if type(contrast).__name__ == "Treatment":
        return _make_named_coding(levels, ContrastSpec("Treatment", contrast.reference), name)
    if hasattr(contrast, "code_without_intercept"):
        return _make_patsy_coding(levels, contrast, name)
    return _make_custom_coding(levels, contrast, name)


def _make_named_coding(levels: tuple[Level, ...], contrast: ContrastSpec, name: str) -> Coding:
    """Build a built-in coding. Only treatment coding avoids the import of patsy."""
    kind, option = ("Treatment", -1) if contrast.kind == "SAS" else (contrast.kind, contrast.option)
    if kind in ("Treatment", "Indicator"):  # they differ only in their column names
        reference = 0 if option is None else _find_level_index(levels, option, name)
        prefix = "T." if kind == "Treatment" else ""
        suffixes = tuple(
            f"[{prefix}{format_level(level)}]" for k, level in enumerate(levels) if k != reference
        )
        return Coding(levels, kind, suffixes, reference)
    if kind == "Sum" and option is not None:
        option = _find_level_index(levels, option, name)
    arguments = [] if option is None else [option]
    return _make_patsy_coding(levels, getattr(patsy, kind)(*arguments), name)


def _find_level_index(levels: tuple[Level, ...], level: Any, name: str) -> int:
    """Return the index of ``level`` in ``levels``.

    As in patsy, a number that is not itself a level is a zero-based index.
    """
    labels = [format_level(candidate) for candidate in levels]
    if isinstance(level, LevelIndex):
        reject_ambiguous_level(level + 1, labels, "base")
    elif format_level(level := normalize_level(level, labels)) in labels:
        return labels.index(format_level(level))
    if isinstance(level, int | float) and level in range(-len(levels), len(levels)):
        return int(level) % len(levels)
    description = f"number {level + 1}" if isinstance(level, LevelIndex) else repr(level)
    raise DataError(f"{name} has no level {description}. Its levels are {format_list(levels)}.")


def _make_patsy_coding(levels: tuple[Level, ...], contrast: Any, name: str) -> Coding:
    """Build a coding from the patsy object ``contrast``."""
    kind = type(contrast).__name__
    if kind == "Poly" and len(levels) > _MAX_POLYNOMIAL_LEVELS:
        raise DataError(
            f"{name} has too many levels ({len(levels):,}) for polynomial contrasts. "
            "Use it as an unordered factor, or as a number."
        )
    _check_contrast_memory(len(levels), name)
    try:
        contrast_matrix = contrast.code_without_intercept(list(levels))
    except (patsy.PatsyError, ValueError, IndexError, TypeError) as error:
        raise DataError(f"The contrast does not fit {name}: {error}") from error
    coding = _make_custom_coding(levels, contrast_matrix, name)
    return replace(coding, kind=kind) if kind in _CONTRAST_ALIASES else coding


def _make_custom_coding(levels: tuple[Level, ...], contrast: Any, name: str) -> Coding:
    """Build a coding from the matrix ``contrast``, aligning pandas rows by level label."""
    suffixes = getattr(contrast, "column_suffixes", None)
    if isinstance(contrast, pd.DataFrame):
        suffixes = [f"[{column}]" for column in contrast.columns]
    if isinstance(contrast, pd.DataFrame | pd.Series):
        by_label, labels = contrast.rename(index=format_level), list(map(format_level, levels))
        if set(labels) <= set(by_label.index):
            contrast = by_label.loc[labels]
        elif not isinstance(contrast.index, pd.RangeIndex):
            raise DataError(f"The contrast matrix of {name} needs the rows {format_list(labels)}.")
    try:
        matrix = np.array(getattr(contrast, "matrix", contrast), dtype=float, ndmin=1)
    except (TypeError, ValueError) as error:
        raise FormulaError(
            f"The contrast of {name} must be a name or a numeric matrix; "
            f"got {type(contrast).__name__}."
        ) from error
    has_valid_shape = matrix.ndim <= 2 and len(matrix) == len(levels) and matrix.size
    if not (has_valid_shape and np.isfinite(matrix).all()):
        raise DataError(
            f"The contrast matrix of {name} needs a row of numbers for each of its "
            f"{len(levels)} levels ({format_list(levels)}), but has shape {matrix.shape}."
        )
    matrix = matrix.reshape(len(levels), -1)
    suffixes = suffixes or [f"[custom{k}]" for k in range(matrix.shape[1])]
    return Coding(levels, "Custom", tuple(suffixes), None, _to_row_tuples(matrix))
