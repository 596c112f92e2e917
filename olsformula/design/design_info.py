"""`DesignInfo`, the mapping from rows to model columns, with its layout and size limits."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from olsformula.array_types import Array, FloatArray, IntArray
from olsformula.data.columns import Basis, Factor, Level, Variable, format_level, to_factor
from olsformula.data.schema import Schema
from olsformula.data.validation import validate_string_levels
from olsformula.design.model_frame import ModelFrame, RowSource
from olsformula.design.model_spec import ModelSpec
from olsformula.design.sample import RowCounts
from olsformula.exceptions import DataError, FormulaError, format_list
from olsformula.fixed_effects.factors import Absorption
from olsformula.formula.terms import MAX_COLUMNS, Formula, Term
from olsformula.linalg.model_matrix import CategoricalBlock, ModelMatrix, NumericColumn
from olsformula.linalg.r_factor import RFactor
from olsformula.linalg.row_transform import RowTransform, build_weighting
from olsformula.transforms.contrasts import Coding, make_coding
from olsformula.transforms.state import SCHEMA_KEY, StateKey
from olsformula.validation import check_memory

_MIN_CHECKED_COLUMNS = 500  # smaller models skip the size checks
_MIN_ID_LEVELS = 1000  # smaller factors fit quickly, with a warning if saturated
_ID_LEVEL_FRACTION = 0.9  # of the row count
_R_FACTOR_COPIES = 11  # peak for a fit with a robust covariance and its summary
# A coding for a factor, or one name suffix per column for a numeric variable.
type VariableEncoding = Coding | tuple[str, ...]
SINGLE_COLUMN = ("",)
# For each absorbed factor, the labels of interacted variables that are constant within its levels.
type LevelConstants = Sequence[Sequence[str]]
LEVEL_CONSTANTS = StateKey("", position=2, scope="columns")


def check_model_size(formula: Formula, sizes: Sequence[int], factors: set[int], nobs: int) -> None:
    """Raise if the model has an id factor or too many columns, or would exhaust memory.

    ``sizes[v]`` is the level count of variable ``v`` if ``v`` is in ``factors``, and its column
    count otherwise.
    """
    if math.prod(sizes) * len(formula.terms) < _MIN_CHECKED_COLUMNS:
        return
    for v in sorted(factors):
        _reject_id_factor(formula.variables[v].label, sizes[v], nobs)
    term_sizes = [
        math.prod(sizes[v] - (v in factors and v not in full) for v in term)
        for term, full in zip(formula.terms, find_full_dummy_factors(formula, factors), strict=True)
    ]
    column_count = sum(term_sizes) + formula.has_intercept
    max_size = max(term_sizes)
    largest_term = term_sizes.index(max_size)
    detail = f", with {max_size:,} from {formula.term_labels[largest_term]}" if max_size > 1 else ""
    advice = _suggest_size_reduction(formula, largest_term, factors)
    if column_count > MAX_COLUMNS:
        raise DataError(
            f"A model has at most {MAX_COLUMNS:,} columns, but this one has "
            f"{column_count:,}{detail}. {advice}"
        )
    # A term with factors stores a coding of shape (column_count, cell_count).
    coding_shapes = [
        (columns, math.prod(sizes[v] for v in term))
        for term, columns in zip(formula.terms, term_sizes, strict=True)
        if not factors.isdisjoint(term)
    ]
    coding_size = (
        sum(map(math.prod, coding_shapes)) + sum(columns for columns, _ in coding_shapes) ** 2
    )
    check_memory(
        _R_FACTOR_COPIES * column_count * min(column_count, nobs) + coding_size,
        f"A model of {column_count:,} columns{detail}{',' * bool(detail)}",
        advice,
    )


def _reject_id_factor(name: str, level_count: int, nobs: int) -> None:
    """Raise if the factor ``name`` has many levels and nearly one per observation."""
    if level_count >= _MIN_ID_LEVELS and level_count > _ID_LEVEL_FRACTION * nobs:
        raise DataError(
            f"{name} has {level_count:,} levels in {nobs:,} rows, so it identifies rows, and would "
            "fit nearly every one exactly. Remove it from the formula, or convert it if it holds "
            f"numbers. To compare the rows that do share a level, write 'y ~ x | {name}'."
        )


def _suggest_size_reduction(formula: Formula, largest_term: int, factors: set[int]) -> str:
    """Return a hint for reducing the model. ``largest_term`` has the most columns."""
    if not factors.issuperset(formula.terms[largest_term]):
        return "Use fewer terms" + (", or merge levels." if factors else ".")
    term = formula.term_labels[largest_term]
    return f"If you do not need its coefficients, absorb its effects, as in 'y ~ x | {term}'."


class ColumnLayout(NamedTuple):
    """The names and definitions of the model columns, and their assignment to terms."""

    column_names: list[str]
    term_columns: list[range]
    full_dummy_factors: list[set[int]]
    numeric_columns: list[NumericColumn]
    categorical_blocks: list[CategoricalBlock]


def build_layout(
    formula: Formula, encodings: Sequence[VariableEncoding], level_constants: LevelConstants
) -> ColumnLayout:
    """Build the column layout of ``formula`` from the ``encodings`` of its variables.

    ``level_constants`` labels the variables that are constant within each absorbed factor's levels.
    """
    if encodings.count(SINGLE_COLUMN) == len(encodings):
        return _build_numeric_layout(formula)
    factors = {v for v, encoding in enumerate(encodings) if isinstance(encoding, Coding)}
    full_sets = find_full_dummy_factors(formula, factors, level_constants)
    input_indices, intercept = _assign_input_indices(encodings), formula.has_intercept
    layout = ColumnLayout(
        ["Intercept"] * intercept, [], full_sets, [NumericColumn(0, ())] * intercept, []
    )
    for term, label, full in zip(formula.terms, formula.term_labels, full_sets, strict=True):
        start = len(layout.column_names)
        # fast path for a numeric main effect
        if len(term) == 1 and encodings[term[0]] == SINGLE_COLUMN:
            layout.column_names.append(label)
            layout.term_columns.append(range(start, start + 1))
            layout.numeric_columns.append(NumericColumn(start, tuple(input_indices[term[0]])))
            continue
        # fast path for the main effect of a factor
        if len(term) == 1 and isinstance(main_coding := encodings[term[0]], Coding):
            layout.column_names.extend(_format_column_names(label, main_coding, bool(full)))
            layout.term_columns.append(range(start, stop := len(layout.column_names)))
            codes, coding = tuple(input_indices[term[0]]), main_coding.build_columns(bool(full))
            layout.categorical_blocks.append(
                CategoricalBlock(np.arange(start, stop), (), codes, coding)
            )
            continue
        name_lists = [
            _format_column_names(formula.variables[v].label, encodings[v], v in full) for v in term
        ]
        layout.column_names.extend(map(":".join, iter_column_major(name_lists)))
        layout.term_columns.append(range(start, len(layout.column_names)))
        products = iter_column_major([input_indices[v] for v in term if v not in factors])
        codings = {v: encoding for v in term if isinstance(encoding := encodings[v], Coding)}
        if not codings:
            layout.numeric_columns.extend(
                itertools.starmap(NumericColumn, enumerate(products, start))
            )
            continue
        matrices = (coding.build_columns(v in full) for v, coding in codings.items())
        coding = reduce(_compute_kronecker, matrices)
        columns = np.arange(start, len(layout.column_names))[None]
        if columns.size > len(coding):
            # Reshape the column indices to one axis per variable, and group by numeric product.
            grid = columns.reshape(list(map(len, name_lists)), order="F")
            factors_first = sorted(range(len(term)), key=lambda axis: term[axis] not in factors)
            columns = grid.transpose(factors_first).reshape(len(coding), -1, order="F").T
        codes = tuple(input_indices[v][0] for v in codings)
        layout.categorical_blocks.extend(
            CategoricalBlock(columns[k], n, codes, coding) for k, n in enumerate(products)
        )
    _check_unique_names(layout.column_names)
    return layout


def _compute_kronecker(fast: FloatArray, slow: FloatArray) -> FloatArray:
    """Compute ``np.kron(slow, fast)`` without the overhead of that function."""
    return (slow[:, None, :, None] * fast[:, None]).reshape(len(slow) * len(fast), -1)


def _build_numeric_layout(formula: Formula) -> ColumnLayout:
    """Build the layout, one column per term, when all variables are single numeric columns."""
    intercept = formula.has_intercept
    names = ["Intercept"] * intercept + list(formula.term_labels)
    _check_unique_names(names)
    term_columns, numeric_columns = _assign_numeric_columns(formula.terms, intercept)
    return ColumnLayout(
        names, [*term_columns], [set()] * len(formula.terms), [*numeric_columns], []
    )


@lru_cache(maxsize=32)  # formulas that differ only in their names share the result
def _assign_numeric_columns(
    terms: tuple[Term, ...], intercept: bool
) -> tuple[Sequence[range], Sequence[NumericColumn]]:
    """Give each of ``terms`` one column, after any ``intercept``. Return ranges and definitions."""
    term_columns = [range(k, k + 1) for k in range(intercept, intercept + len(terms))]
    return term_columns, [
        NumericColumn(k, term) for k, term in enumerate(((),) * intercept + terms)
    ]


def _check_unique_names(names: list[str]) -> None:
    """Raise if ``names`` has duplicates, because results are looked up by name."""
    if len(set(names)) < len(names):
        name = Counter(names).most_common(1)[0][0]
        raise DataError(
            f"Two coefficients would be named {name!r}. Rename the column or level, "
            "or wrap the column in I()."
        )


def find_full_dummy_factors(
    formula: Formula, factors: set[int], level_constants: LevelConstants = ()
) -> list[set[int]]:
    """Return, for each term, the ``factors`` that need a dummy for every level.

    A factor is reduced to contrasts where earlier terms or fixed effects span the rest of its term.
    """
    if not factors:
        return [set() for _ in formula.terms]
    absorbed_margins = [
        {v for v, node in enumerate(formula.variables) if node.label in labels}
        for labels in level_constants
        if formula.absorbed_factors
    ]
    earlier_terms: dict[frozenset[int], set[frozenset[int]]] = {frozenset(): {frozenset()}}
    result = []
    has_constant = formula.has_constant
    for term in formula.terms:
        term_factors = frozenset(term) & factors
        # terms with the same numeric variables
        siblings = earlier_terms.setdefault(frozenset(term) - factors, set())
        full = {
            f
            for f in term_factors
            if term_factors - {f} not in siblings
            and not any(term_factors - {f} <= s for s in siblings)
            and not any(set(term) - {f} <= margin for margin in absorbed_margins)
        }
        if not has_constant and term_factors:
            full.add(min(term_factors))  # as in R, the first factor replaces the intercept
            has_constant = True
        siblings.add(term_factors)
        result.append(full)
    return result


def _format_column_names(label: str, encoding: VariableEncoding, full: bool) -> list[str]:
    """Return the column names of the variable ``label``."""
    suffixes = encoding.get_suffixes(full) if isinstance(encoding, Coding) else encoding
    return [label + suffix for suffix in suffixes]


def _assign_input_indices(encodings: Sequence[VariableEncoding]) -> list[range]:
    """Return each variable's indices among the model matrix's factor or numeric inputs."""
    ranges, next_index = [], [0, 0]
    for encoding in encodings:
        kind, count = (1, 1) if isinstance(encoding, Coding) else (0, len(encoding))
        ranges.append(range(next_index[kind], next_index[kind] + count))
        next_index[kind] += count
    return ranges


def iter_column_major(choices: Sequence[Sequence[Any]]) -> Iterator[tuple[Any, ...]]:
    """Iterate over the Cartesian product of ``choices``, with the first varying fastest."""
    return (choice[::-1] for choice in itertools.product(*choices[::-1]))


class UnseenLevelsError(DataError):
    """An error for ``levels`` of the factor ``variable`` that did not occur in the fit."""

    variable: str
    levels: Sequence[Level]


@dataclass(frozen=True)
class DesignInfo:
    """The encodings and transform states of a formula, and the derived column layout.

    ``encodings`` is parallel to ``formula.variables``.
    """

    formula: Formula
    encodings: Sequence[VariableEncoding]
    states: Mapping[StateKey, Any]  # fitted transform states
    absorption: Absorption | None = field(default=None, repr=False, compare=False)
    column_names: list[str] = field(init=False)
    term_columns: list[range] = field(init=False)  # per term; the intercept is in none
    full_dummy_factors: list[set[int]] = field(init=False)  # per term, those with all dummies
    numeric_columns: list[NumericColumn] = field(init=False, repr=False, compare=False)
    categorical_blocks: list[CategoricalBlock] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        layout = build_layout(self.formula, self.encodings, self.states.get(LEVEL_CONSTANTS, ()))
        vars(self).update(zip(layout._fields, layout, strict=True), states=frozendict(self.states))

    def __reduce__(self) -> tuple[Any, ...]:
        return DesignInfo, (self.formula, self.encodings, self.states, self.absorption)

    @property
    def schema(self) -> Schema:
        """The column types recorded during the fit."""
        schema: Schema = self.states.get(SCHEMA_KEY, ())
        return schema

    @property
    def codings(self) -> dict[str, Coding]:
        """The coding of each factor, by variable label."""
        pairs = zip(self.formula.variables, self.encodings, strict=True)
        return {node.label: encoding for node, encoding in pairs if isinstance(encoding, Coding)}

    def build_row_transform(self, frame: ModelFrame, column_count: int) -> RowTransform:
        """Build the transform of ``frame``, absorbing from the first ``column_count`` columns."""
        weighting = build_weighting(frame.weights)
        if not self.formula.absorbed_factors:
            return weighting
        assert self.absorption is not None
        return self.absorption.build_row_transform(weighting, frame, column_count)

    def build_matrix(
        self, frame: ModelFrame, column_centers: FloatArray | None = None
    ) -> ModelMatrix:
        """Build ``[X y]`` of ``frame``, less ``column_centers``, with its row transform."""
        matrix = self.build_columns(frame, column_centers)
        matrix.row_transform = self.build_row_transform(frame, matrix.column_count)
        return matrix

    def build_unabsorbed_matrix(self, frame: ModelFrame) -> ModelMatrix:
        """Build the weighted ``[X y]`` of ``frame``, without subtracting fixed effects."""
        matrix = self.build_columns(frame, None)
        matrix.row_transform = build_weighting(frame.weights)
        return matrix

    def build_columns(self, frame: ModelFrame, column_centers: FloatArray | None) -> ModelMatrix:
        """Build ``[X y]`` of ``frame`` less ``column_centers``; X alone if it has no response."""
        arrays: list[Array] = []
        codes, level_counts = [], []
        for node, encoding, value in zip(
            self.formula.variables, self.encodings, frame.variables, strict=True
        ):
            if isinstance(encoding, Coding):
                codes.append(_encode_factor(value, encoding, frame, node.label))
                level_counts.append(len(encoding.levels))
            else:
                arrays += _extract_numeric_columns(value, frame, node.label)
        columns, column_count = self.numeric_columns, len(self.column_names)
        if frame.response is not None:
            responses = _extract_numeric_columns(frame.response, frame, "The response")
            columns = columns + [
                NumericColumn(column_count + k, (len(arrays) + k,)) for k in range(len(responses))
            ]
            arrays += responses
            column_count += len(responses)
        centers = [0.0] * column_count if column_centers is None else column_centers.tolist()
        return ModelMatrix(
            row_count=frame.row_count,
            numeric_columns=columns,
            categorical_blocks=self.categorical_blocks,
            column_centers=centers[:column_count],
            numeric_variables=arrays,
            codes=codes,
            level_counts=level_counts,
            row_indices=frame.row_indices,
            response_count=column_count - len(self.column_names),
        )


def factorize_rows(
    design: DesignInfo,
    rows: RowSource,
    r_factor: RFactor | None = None,
    transform_frame: Callable[[ModelFrame], ModelFrame] | None = None,
) -> RFactor:
    """Compute the R factor of ``rows``, starting from ``r_factor`` if an earlier pass produced it.

    ``transform_frame`` is first applied to each chunk. If well-conditioned chunks merge into an
    ill-conditioned result, another pass uses Householder QR alone.
    """
    factorize = partial(factorize_frame, design, transform_frame=transform_frame)
    r_factor = r_factor or rows.reduce(factorize, RFactor.merge)
    if not r_factor.exceeds_cholesky_bound:
        return r_factor
    return rows.reduce(partial(factorize, requires_householder=True), RFactor.merge)


def factorize_frame(
    design: DesignInfo,
    frame: ModelFrame,
    requires_householder: bool = False,
    transform_frame: Callable[[ModelFrame], ModelFrame] | None = None,
) -> RFactor:
    """Compute the R factor of ``[X y]`` for ``frame``, centered if there is an intercept."""
    matrix = design.build_matrix(transform_frame(frame) if transform_frame else frame)
    if design.formula.is_centered:
        matrix.column_centers = matrix.choose_column_centers()
    matrix.requires_householder = requires_householder
    return RFactor.from_matrix(matrix)


def build_design_from_levels(
    spec: ModelSpec,
    variables: Sequence[Variable],
    levels: Sequence[tuple[Any, ...]],
    states: Mapping[StateKey, Any],
    counts: RowCounts,
) -> DesignInfo:
    """Build the design for ``variables``, where ``levels[v]`` are those of factor ``v``."""
    contrasts = dict(spec.options.contrasts)
    formula, factors, sizes = spec.formula, {}, [1] * len(variables)
    encodings: list[VariableEncoding] = [SINGLE_COLUMN] * len(variables)
    for v, value in enumerate(variables):
        if isinstance(value, Basis):
            encodings[v], sizes[v] = value.suffixes, len(value.suffixes)
        elif isinstance(value, Factor):
            node, factors[v], sizes[v] = formula.variables[v], value, len(levels[v])
            if not value.is_categorical:
                validate_string_levels(levels[v], node.label, str(node))
            _check_level_count(levels[v], node.label, counts)
    check_model_size(formula, sizes, set(factors), counts.nobs)
    for v, factor in factors.items():
        name = formula.variables[v].label
        contrast = contrasts.pop(name, "Treatment" if factor.contrast is None else factor.contrast)
        encodings[v] = make_coding(levels[v], contrast, name)
    design = DesignInfo(spec.formula, encodings, states)
    if contrasts:
        name = next(iter(contrasts))
        raise FormulaError(
            f"`contrasts` names {name!r}, which is not a factor of the model. "
            f"Its factors are: {format_list(list(design.codings), 12) or 'none'}."
        )
    return design


def _check_level_count(levels: tuple[Any, ...], name: str, counts: RowCounts) -> None:
    """Raise if the factor ``name`` has fewer than two ``levels``."""
    if len(levels) < 2:
        raise DataError(
            f"{name} has only one level, {format_list(levels)}, in the rows used."
            + (counts.missing_value_hint or " Remove it from the formula.")
        )


def _extract_numeric_columns(value: Variable, frame: ModelFrame, name: str) -> list[Array]:
    """Return the arrays of ``value``, a variable that was numeric in the fit."""
    if isinstance(value, np.ndarray):
        return [value]
    if isinstance(value, Basis):
        return list(value.columns)
    if value.is_logical or not frame.row_count:
        return [value.codes]
    raise DataError(
        f"{name} was numeric in the fit, but the new data has the values "
        f"{format_list(value.levels)}. Convert it to numbers."
    )


def _encode_factor(value: Variable, coding: Coding, frame: ModelFrame, name: str) -> IntArray:
    """Return the level codes of ``value`` under ``coding``, for the used rows of ``frame``.

    Raises `UnseenLevelsError` for a level that is not in ``coding``.
    """
    factor = to_factor(value)
    if factor.levels == coding.levels:
        return frame.take_used_rows(factor.codes)
    codes = frame.take_used_rows(factor.align_levels(coding.levels).codes)
    if codes.min(initial=0) < 0:
        fitted_labels = set(map(format_level, coding.levels))
        unseen = [
            level
            for level in factor.find_observed_levels(frame.row_indices)
            if format_level(level) not in fitted_labels
        ]
        error = UnseenLevelsError(
            f"{name} has levels that the fit did not see: {format_list(unseen)}. "
            f"The known levels are {format_list(coding.levels, 12)}."
        )
        error.variable, error.levels = name, unseen
        raise error
    return codes


def find_mixed_contrasts(designs: Iterable[DesignInfo]) -> list[str]:
    """Return the factors whose contrasts have different meanings among ``designs``.

    Treatment contrasts depend on the baseline alone, and others on all the levels.
    """
    definitions: dict[str, set[Any]] = {}
    for design in designs:
        contrasted = {
            index
            for term, full_dummies in zip(
                design.formula.terms, design.full_dummy_factors, strict=True
            )
            for index in term
            if index not in full_dummies
        }
        for index in sorted(contrasted):
            coding = design.encodings[index]
            if isinstance(coding, Coding) and coding.kind != "Indicator":
                levels, reference = coding.levels, coding.reference
                definition = levels if reference is None else levels[reference]
                definitions.setdefault(design.formula.variables[index].label, set()).add(definition)
    return [label for label, values in definitions.items() if len(values) > 1]
