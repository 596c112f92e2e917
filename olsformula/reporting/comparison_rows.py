"""The estimates in each column of a comparison, and their alignment in shared rows."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from olsformula.data.columns import format_level, get_level_sort_key
from olsformula.estimation.estimability import find_unidentified, label_unidentified
from olsformula.estimation.result import FitResult
from olsformula.formula.parser import parse_expression
from olsformula.formula.syntax import Node
from olsformula.inference.event_study import find_sunab_terms
from olsformula.reporting.coefficient_labels import (
    INTERACTION_SEPARATOR,
    CoefficientKey,
    CoefficientName,
    NamePart,
    Names,
    match_coefficients,
    parse_coefficient_names,
)
from olsformula.reporting.cohort_summary import select_summary_rows
from olsformula.tables.results import get_table_notes, is_interval_note
from olsformula.tables.table import Row
from olsformula.transforms.categorical import is_indicator_call
from olsformula.transforms.cohorts import get_cohort_state, match_cohort_arguments
from olsformula.transforms.period_labels import argsort_periods
from olsformula.validation import make_argument_error

_INTERVAL_ALPHA = 0.05
_REQUIRED_COLUMNS = ["estimate", "se", "t", "pvalue", "lower", "upper"]
_LABEL_INDEX_NAMES = (None, "variable", "term", "contrast")
_TOP_LEVEL_COLON = re.compile(r":(?![^\[(]*[\])])")
_DUMMY_NAME = re.compile(r"(.+)\[T\.(.*)\]", re.DOTALL)


class EstimateColumn(NamedTuple):
    """One column of a comparison: a model's coefficients, or the rows of a table of estimates."""

    coefficients: list[CoefficientName]
    table: pd.DataFrame  # the standard columns, with a row for each coefficient
    unidentified_names: frozenset[str] = frozenset()
    fit: FitResult | None = None

    @classmethod
    def from_source(cls, source: FitResult | pd.DataFrame) -> EstimateColumn:
        """Build the column from ``source``, which is a fit or a table of estimates."""
        return cls.from_fit(source) if isinstance(source, FitResult) else cls.from_table(source)

    @classmethod
    def from_fit(
        cls, fit: FitResult, indices: Sequence[int] | None = None, alpha: float = _INTERVAL_ALPHA
    ) -> EstimateColumn:
        """Collect the summary's rows for the coefficients at `indices`: ``sunab()`` by period."""
        coefficients = parse_coefficient_names(fit)
        by_label = dict(zip(label_unidentified(fit), coefficients, strict=True))
        labels, estimates = select_summary_rows(
            fit, _argsort_text_periods(fit, coefficients) if indices is None else indices
        )
        marked = zip(fit.design.column_names, find_unidentified(fit), strict=True)
        return cls(
            [by_label.get(label) or _parse_period_label(fit, label) for label in labels],
            estimates.to_frame(labels, alpha),
            frozenset(name for name, is_marked in marked if is_marked),
            fit,
        )

    @classmethod
    def from_table(cls, table: pd.DataFrame) -> EstimateColumn:
        """Name each row of the `table` of estimates after its index labels."""
        if not {*_REQUIRED_COLUMNS} <= {*table.columns}:
            constraint = f"models, or tables with the columns {' '.join(_REQUIRED_COLUMNS)}"
            raise make_argument_error("models", constraint, list(table.columns))
        if not table.index.is_unique:
            repeated = table.index[table.index.duplicated()][0]
            raise make_argument_error("models", "tables whose row labels are unique", repeated)
        rows = table.index if table.index.nlevels > 1 else zip(table.index, strict=True)
        return cls([_parse_row_labels(table.index.names, row) for row in rows], table)


def _argsort_text_periods(fit: FitResult, coefficients: Sequence[CoefficientName]) -> list[int]:
    """Return the indices of `coefficients`, with alphabetical periods of ``i()`` in time order."""
    indices, formula = list(range(len(coefficients))), fit.design.formula
    for term, columns in zip(formula.terms, fit.design.term_columns, strict=True):
        if len(term) == 1 and is_indicator_call(formula.variables[term[0]], fit.spec.env):
            periods = [coefficients[k].parts[0].level or "" for k in columns]
            if periods and periods in (sorted(periods), sorted(periods, key=get_level_sort_key)):
                order = argsort_periods(periods, "", is_declared_order=True)
                indices[columns[0] : columns[-1] + 1] = [columns[k] for k in order]
    return indices


def _parse_period_label(fit: FitResult, label: str) -> CoefficientName:
    """Split the `label` of a ``sunab()`` effect by period, such as ``sunab(g, t)[-2]``."""
    term, _, period = label.removesuffix("]").rpartition("[")
    call = find_sunab_terms(fit)[term]
    source = parse_expression("sunab({}, {})".format(*match_cohort_arguments(call)))
    references = get_cohort_state(call, fit.design.states).references
    baseline = " and ".join(map(format_level, references))
    return CoefficientName(label, term, (NamePart(label, term, source, period, baseline),))


def _parse_row_labels(index_names: Sequence[Any], labels: Sequence[Any]) -> CoefficientName:
    """Build the name of a table's row from its `labels`, one for each of `index_names`."""
    parts = []
    for index_name, label in zip(index_names, map(format_level, labels), strict=True):
        if index_name not in _LABEL_INDEX_NAMES:
            variable = str(index_name)
            parts.append(NamePart(f"{variable}[{label}]", variable, level=label, baseline=""))
            continue
        for name in [label] if " - " in label else _TOP_LEVEL_COLON.split(label):
            match = _DUMMY_NAME.fullmatch(name) if " - " not in name else None
            variable, level = match.groups() if match else (name, None)
            parts.append(NamePart(name, variable, level=level, baseline=""))
    name, term = ":".join(p.name for p in parts), ":".join(p.variable for p in parts)
    separator = ", " if len(labels) > 1 else INTERACTION_SEPARATOR
    return CoefficientName(name, term, tuple(parts), separator)


class ComparisonRow(NamedTuple):
    """A row of a comparison: its title, and the coefficients that share it."""

    title: str
    keys: list[CoefficientKey]


def align_rows(columns: Sequence[EstimateColumn], rename: Mapping[str, str]) -> list[ComparisonRow]:
    """Group the coefficients of `columns` that have the same label under `rename`.

    Coefficients stay apart if one column has both, or if one is a level's own mean and the other
    a difference from a baseline. They are then titled by their names, unless renamed.
    """
    first_by_key: dict[CoefficientKey, CoefficientName] = {}
    custom_titles: dict[CoefficientKey, str] = {}
    for coefficient in (c for column in columns for c in column.coefficients):
        first_by_key.setdefault(coefficient.key, coefficient)
        if coefficient.name in rename:
            custom_titles[coefficient.key] = rename[coefficient.name]
    titles, groups = {}, dict[frozenset[tuple[str, bool]], list[CoefficientKey]]()
    for key, coefficient in first_by_key.items():
        labels = [
            (part.format_label(rename), part.level is not None and part.baseline is None)
            for part in coefficient.parts
        ]
        if key in custom_titles:
            labels = [(custom_titles[key], False)]
        titles[key] = coefficient.separator.join(label for label, _ in labels)
        groups.setdefault(frozenset(labels), []).append(key)
    keys_by_column = [{c.key for c in column.coefficients} for column in columns]
    rows = []
    for keys in groups.values():
        is_ambiguous = any(len(present.intersection(keys)) > 1 for present in keys_by_column)
        rows += [[key] for key in keys] if is_ambiguous else [keys]
    position_by_key = {key: position for position, key in enumerate(first_by_key)}
    rows.sort(key=lambda keys: position_by_key[keys[0]])
    rows = _merge_factor_rows(rows, columns, first_by_key, rename)
    counts = Counter(titles[keys[0]] for keys in rows)
    return [
        ComparisonRow(titles[key], keys)
        if counts[titles[key]] == 1 or key in custom_titles
        else ComparisonRow(first_by_key[key].name, keys)
        for keys in rows
        for key in keys[:1]
    ]


def _merge_factor_rows(
    rows: Sequence[list[CoefficientKey]],
    columns: Sequence[EstimateColumn],
    coefficients: Mapping[CoefficientKey, CoefficientName],
    rename: Mapping[str, str],
) -> list[list[CoefficientKey]]:
    """Move the `rows` for levels that later `columns` add to a term among its other levels."""
    indices_by_term: dict[frozenset[tuple[str, Node | None, bool]], list[int]] = {}
    for index, keys in enumerate(rows):
        parts = coefficients[keys[0]].parts
        if any(part.level is not None for part in parts):
            term = frozenset(
                (p.format_title(rename), p.multiplier, p.baseline is None) for p in parts
            )
            indices_by_term.setdefault(term, []).append(index)
    index_by_key = {key: index for index, keys in enumerate(rows) for key in keys}
    column_orders = [[index_by_key[c.key] for c in column.coefficients] for column in columns]
    sort_keys = {index: (index, 0) for index in range(len(rows))}
    for indices in indices_by_term.values():
        members = set(indices)
        orders = [[index for index in order if index in members] for order in column_orders]
        if next(filter(None, orders)) == indices:
            continue
        levels = [", ".join(p.level or "" for p in coefficients[rows[k][0]].parts) for k in indices]
        merged = _merge_level_orders(orders, dict(zip(indices, levels, strict=True)))
        sort_keys |= {index: (indices[0], rank) for rank, index in enumerate(merged)}
    return [rows[index] for index in sorted(sort_keys, key=sort_keys.__getitem__)]


def _merge_level_orders(orders: Sequence[list[int]], levels: Mapping[int, str]) -> list[int]:
    """Merge `orders` of rows: by their `levels` if all are so sorted, or else longest first."""
    numbers = pd.to_numeric(pd.Series(levels), errors="coerce")
    values = levels if numbers.hasnans else numbers.to_dict()
    if all(order == sorted(order, key=values.__getitem__) for order in orders):
        return sorted(levels, key=values.__getitem__)
    return list(dict.fromkeys(k for order in sorted(orders, key=len, reverse=True) for k in order))


def select_rows(
    rows: Sequence[ComparisonRow],
    coefficients: Sequence[CoefficientName],
    keep: Names | None,
    drop: Names,
    order: Names,
) -> list[ComparisonRow]:
    """Filter and sort `rows`. A name of any coefficient in a row selects the whole row."""
    index_by_key = {key: index for index, row in enumerate(rows) for key in row.keys}

    def match_rows(names: Names, option: str) -> list[int]:
        return [index_by_key[key] for key in match_coefficients(names, option, coefficients)]

    kept = dict.fromkeys(index_by_key.values()) if keep is None else match_rows(keep, "keep")
    visible = set(kept).difference(match_rows(drop, "drop"))
    return [rows[k] for k in dict.fromkeys([*match_rows(order, "order"), *kept]) if k in visible]


def format_column_title(key: Any) -> str:
    """Return the title of the column `key` on one line, joining the parts of a tuple."""
    return ", ".join(map(str, key)) if isinstance(key, tuple) else str(key)


def build_header_tiers(keys: Sequence[Any]) -> list[Row]:
    """Return a header row for each part of `keys` if all are tuples of one length, or else one."""
    if not all(isinstance(key, tuple) and 0 < len(key) == len(keys[0]) for key in keys):
        keys = [(format_column_title(key),) for key in keys]
    return [["", *map(str, tier)] for tier in zip(*keys, strict=True)]


def collect_table_notes(
    columns: Mapping[str, EstimateColumn], has_intervals: bool
) -> Iterator[str]:
    """Yield the notes of the tables among `columns`, with their titles unless all share one."""
    titles_by_note: dict[str, list[str]] = {}
    for title, column in columns.items():
        for note in get_table_notes(column.table):
            if has_intervals or not is_interval_note(note):
                titles_by_note.setdefault(note, []).append(title)
    for note, titles in titles_by_note.items():
        yield note if len(titles) == len(columns) else f"{', '.join(titles)}: {note}"


def describe_baseline_conflicts(
    columns: Mapping[str, EstimateColumn], keys: set[CoefficientKey], rename: Mapping[str, str]
) -> Iterator[str]:
    """Yield a note for each factor among `keys` whose baseline differs among `columns`."""
    baselines: dict[str, dict[str, str]] = {}
    for title, column in columns.items():
        for part in (part for c in column.coefficients if c.key in keys for part in c.parts):
            if part.baseline:
                baselines.setdefault(part.format_title(rename), {})[title] = part.baseline
    for name, levels in baselines.items():
        if len(set(levels.values())) > 1:
            description = ", ".join(f"{level} in {title}" for title, level in levels.items())
            yield f"The baseline of {name} is {description}."
