"""Reparameterization of one design's columns in terms of another's, without data.

Columns with the same product of numeric variables differ only by a function of the factor levels.
It is therefore sufficient to match those functions on the cells that the terms distinguish.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import linalg

from olsformula.array_types import FloatArray, IntArray
from olsformula.design.design_info import LEVEL_CONSTANTS, DesignInfo
from olsformula.formula.syntax import Node
from olsformula.formula.terms import Formula
from olsformula.transforms.contrasts import Coding

_RECODING_TOLERANCE = 1e-11  # relative; codings are small, well-conditioned matrices
type _Product = frozenset[tuple[Node, str]]  # numeric variables, with their column suffixes
type _FactorKey = tuple[Node, Hashable]  # a factor with its levels


class _CodingBlock(NamedTuple):
    """Model columns that share one numeric product, and their coding over factor cells."""

    columns: IntArray
    factors: dict[_FactorKey, int]  # level counts; the first factor varies fastest among cells
    coding: FloatArray  # shape (column_count, cell_count)


def find_reparameterization(source: DesignInfo, target: DesignInfo) -> FloatArray | None:
    """Find T such that ``X_target = X_source @ T`` on any rows, or return None.

    If the source absorbs intercepts, T has one more row, for a column of ones after the others.
    For two codings of one formula, the equation holds up to the margins that the effects span.
    """
    has_absorbed = source.formula.has_constant and not source.formula.has_intercept
    mapping = np.zeros((len(source.column_names) + has_absorbed, len(target.column_names)))
    source_columns = dict(_iter_term_columns(source))
    is_unmapped = np.ones(len(target.column_names), dtype=bool)
    for key, columns in _iter_term_columns(target):
        if key in source_columns:
            mapping[source_columns[key], columns] = 1.0
            is_unmapped[columns.start : columns.stop] = False
    if not is_unmapped.any():
        return mapping
    source_blocks = _group_blocks_by_product(source)
    if has_absorbed:
        source_blocks[frozenset()].append(
            _CodingBlock(np.array([len(source.column_names)]), {}, np.ones((1, 1)))
        )
    for product, blocks in _group_blocks_by_product(target).items():
        if has_absorbed and target.formula is source.formula:
            source_blocks[product] += _build_absorbed_margins(source, product, blocks)
        if target_blocks := [block for block in blocks if is_unmapped[block.columns[0]]]:
            sources = source_blocks.get(product)
            if not sources or (weights := _solve_block_mapping(sources, target_blocks)) is None:
                return None
            mapping[np.ix_(*map(_concatenate_block_columns, (sources, target_blocks)))] = weights
    return mapping


def _build_absorbed_margins(
    design: DesignInfo, product: _Product, blocks: list[_CodingBlock]
) -> Iterator[_CodingBlock]:
    """Yield the margins of ``blocks`` that the fixed effects span, at the constant's index."""
    for labels in design.states.get(LEVEL_CONSTANTS, ()):
        if all(node.label in labels for node, _ in product):
            for block in blocks:
                factors = {key: n for key, n in block.factors.items() if key[0].label in labels}
                cell_count = math.prod(factors.values())
                yield _CodingBlock(
                    np.full(cell_count, len(design.column_names)), factors, np.eye(cell_count)
                )


def derive_design(design: DesignInfo, formula: Formula) -> DesignInfo:
    """Build a design for ``formula``, reusing the encodings and states of ``design``."""
    encodings = [design.encodings[design.formula.variable_indices[v]] for v in formula.variables]
    return DesignInfo(formula, encodings, design.states)


def center_contrasts(design: DesignInfo) -> DesignInfo:
    """Return an equivalent design in which each contrast sums to zero over its levels."""

    def center_coding(coding: Coding) -> Coding:
        matrix = coding.build_columns(full=False).T
        rows = (matrix - matrix.mean(axis=0)).tolist()
        return replace(coding, kind="Custom", reference=None, matrix=tuple(map(tuple, rows)))

    encodings = [
        center_coding(encoding) if isinstance(encoding, Coding) else encoding
        for encoding in design.encodings
    ]
    return DesignInfo(design.formula, encodings, design.states)


def _iter_term_columns(design: DesignInfo) -> Iterator[tuple[Hashable, range]]:
    """Yield ``(key, columns)`` per term. Equal keys in two designs mean equal columns."""
    formula = design.formula
    if formula.has_intercept:
        yield (), range(1)
    for term, full, columns in zip(
        formula.terms, design.full_dummy_factors, design.term_columns, strict=True
    ):
        yield tuple((formula.variables[v], design.encodings[v], v in full) for v in term), columns


def _group_blocks_by_product(design: DesignInfo) -> dict[_Product, list[_CodingBlock]]:
    """Group the column blocks of ``design`` by their product of numeric variables."""
    numeric_keys: list[tuple[Node, str]] = []
    factors: list[tuple[_FactorKey, int]] = []
    for node, encoding in zip(design.formula.variables, design.encodings, strict=True):
        if isinstance(encoding, Coding):
            factors.append(((node, encoding.levels), len(encoding.levels)))
        else:
            numeric_keys += ((node, suffix) for suffix in encoding)
    groups: dict[_Product, list[_CodingBlock]] = defaultdict(list)
    for column, product in design.numeric_columns:
        block = _CodingBlock(np.array([column]), {}, np.ones((1, 1)))
        groups[frozenset(numeric_keys[k] for k in product)].append(block)
    for columns, product, factor_indices, coding in design.categorical_blocks:
        block = _CodingBlock(columns, dict(factors[k] for k in factor_indices), coding)
        groups[frozenset(numeric_keys[k] for k in product)].append(block)
    return groups


def _concatenate_block_columns(blocks: list[_CodingBlock]) -> IntArray:
    """Concatenate the column indices of ``blocks``."""
    return np.concatenate([block.columns for block in blocks])


def _solve_block_mapping(
    sources: list[_CodingBlock], targets: list[_CodingBlock]
) -> FloatArray | None:
    """Express the blocks ``targets`` as linear combinations of ``sources``, or return None."""
    cells = _find_distinguishing_cells(sources + targets)
    a, b = (np.vstack([_evaluate_block(p, cells) for p in side]).T for side in (sources, targets))
    inverse = linalg.pinv(a)
    weights: FloatArray = inverse @ b
    weights += inverse @ (b - a @ weights)
    if (np.abs(b - a @ weights) > _RECODING_TOLERANCE * np.abs(b).max(axis=0)).any():
        return None
    # Zero the rounding error, so that the dummy of an empty cell maps to exactly zero.
    magnitudes = np.abs(weights) * np.abs(a).max(axis=0)[:, None]
    weights[magnitudes < _RECODING_TOLERANCE * magnitudes.max(axis=0)] = 0.0
    return weights


def _find_distinguishing_cells(blocks: list[_CodingBlock]) -> list[dict[_FactorKey, int]]:
    """Return the distinct cells of all ``blocks``. An omitted factor is at level zero."""
    cells = {
        frozenset((factor, k) for factor, k in zip(block.factors, levels, strict=True) if k): None
        for block in blocks
        for levels in itertools.product(*map(range, block.factors.values()))
    }
    return list(map(dict, cells))


def _evaluate_block(block: _CodingBlock, cells: list[dict[_FactorKey, int]]) -> FloatArray:
    """Return the coding of ``block`` at ``cells``, of shape (column_count, len(cells))."""
    cell_indices: IntArray = np.zeros(len(cells), dtype=np.intp)
    for factor, level_count in reversed(block.factors.items()):
        levels = np.array([cell.get(factor, 0) for cell in cells], dtype=np.intp)
        cell_indices = cell_indices * level_count + levels
    return block.coding[:, cell_indices]
