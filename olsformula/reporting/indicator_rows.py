"""The Yes/No rows that replace controls and absorbed effects in a comparison table."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from olsformula.design.design_info import DesignInfo
from olsformula.formula.absorbed import AbsorbedFactor
from olsformula.reporting.coefficient_labels import (
    INTERACTION_SEPARATOR,
    Names,
    check_name_choices,
    format_expression,
    get_source_column,
    parse_names,
)
from olsformula.tables.table import Row
from olsformula.transforms.contrasts import Coding

type IndicateSpec = Names | Mapping[str, Names]


class _ControlTerm(NamedTuple):
    """The identity of a control, equal for ``factor(year)`` and an absorbed ``year``."""

    factors: frozenset[str]
    numeric_variables: frozenset[str] = frozenset()


class IndicatorRows(NamedTuple):
    """The Yes/No rows of a comparison, and the terms that they replace."""

    rows: list[Row]
    replaced_terms: list[set[str]]  # per model


def build_indicator_rows(
    designs: Sequence[DesignInfo], indicate: IndicateSpec, rename: Mapping[str, str]
) -> IndicatorRows:
    """Build a row for each entry of `indicate`, and for each other absorbed factor."""
    terms = list(map(_get_term_controls, designs))
    absorbed = list(map(_get_absorbed_controls, designs))
    # If a name is absorbed in one model and numeric in another, it refers to the fixed effects.
    controls_by_name = {
        name: control
        for model_controls in (*terms, *absorbed)
        for name, control in model_controls.items()
    }
    groups = []
    for title, names in _parse_indicate(indicate, rename):
        check_name_choices("indicate", names, controls_by_name)
        groups.append((title, {controls_by_name[name] for name in names}))
    requested = {control for _, controls in groups for control in controls}
    titles: dict[_ControlTerm, str] = {}
    for design, model_controls in zip(designs, absorbed, strict=True):
        for name, term in _get_absorbed_terms(design).items():
            columns = (rename.get(c, c) for c in map(get_source_column, term.variables))
            title = rename.get(term.name, INTERACTION_SEPARATOR.join(columns))
            for slope in term.slopes:
                title = title + INTERACTION_SEPARATOR + format_expression(slope, rename)
            suffix = "slopes" if term.slopes else "fixed effects"
            titles.setdefault(model_controls[name], f"{rename.get(name, title)} {suffix}")
    groups += [(title, {control}) for control, title in titles.items() if control not in requested]
    available = [
        {
            *model_controls.values(),
            *_find_spanned_controls(effects.values(), controls_by_name.values()),
        }
        for model_controls, effects in zip(terms, absorbed, strict=True)
    ]
    # Controls that are renamed to one title are alternatives, and share a row.
    alternatives_by_title: dict[str, list[set[_ControlTerm]]] = {}
    for title, required in groups:
        alternatives_by_title.setdefault(title, []).append(required)
    return IndicatorRows(
        rows=[
            [title, *(_format_indicator(alternatives, controls) for controls in available)]
            for title, alternatives in alternatives_by_title.items()
        ],
        replaced_terms=[
            {name for name, control in model_controls.items() if control in requested}
            for model_controls in terms
        ],
    )


def _parse_indicate(
    indicate: IndicateSpec, rename: Mapping[str, str]
) -> list[tuple[str, list[str]]]:
    """Normalize `indicate` to pairs of a row title and term names."""
    if isinstance(indicate, Mapping):
        return [(str(title), parse_names(names, "indicate")) for title, names in indicate.items()]
    return [(rename.get(name, name), [name]) for name in parse_names(indicate, "indicate")]


def _get_term_controls(design: DesignInfo) -> dict[str, _ControlTerm]:
    """Map each term label of ``design`` to its factor columns and numeric variables."""
    formula, controls = design.formula, {}
    for label, term in zip(formula.term_labels, formula.terms, strict=True):
        factors = [v for v in term if isinstance(design.encodings[v], Coding)]
        controls[label] = _ControlTerm(
            frozenset(get_source_column(formula.variables[v]) for v in factors),
            frozenset(formula.variables[v].label for v in term if v not in factors),
        )
    return controls


def _get_absorbed_terms(design: DesignInfo) -> dict[str, AbsorbedFactor]:
    """Return the intercepts and each slope of the absorbed factors, by label."""
    factors = design.formula.absorbed_factors
    return {term.label: term for factor in factors for term in factor.split_terms().values()}


def _get_absorbed_controls(design: DesignInfo) -> dict[str, _ControlTerm]:
    """Map each absorbed term label of ``design`` to its factor columns and slopes."""
    return {
        label: _ControlTerm(
            frozenset(map(get_source_column, term.variables)),
            frozenset(slope.label for slope in term.slopes),
        )
        for label, term in _get_absorbed_terms(design).items()
    }


def _find_spanned_controls(
    absorbed: Collection[_ControlTerm], controls: Iterable[_ControlTerm]
) -> set[_ControlTerm]:
    """Return the `controls` that `absorbed` spans, as ``region:year`` spans ``year``."""
    return {
        control
        for control in controls
        if any(
            control.factors <= other.factors
            and control.numeric_variables == other.numeric_variables
            for other in absorbed
        )
    }


def _format_indicator(alternatives: list[set[_ControlTerm]], available: set[_ControlTerm]) -> str:
    """Return "Yes", "Some" or "No" for how much of any of `alternatives` is `available`."""
    if all(required.isdisjoint(available) for required in alternatives):
        return "No"
    return "Yes" if any(required <= available for required in alternatives) else "Some"
