"""The fitted equation of a model, as text or as LaTeX."""

import re
from itertools import batched

from olsformula.estimation.result import FitResult
from olsformula.reporting.coefficient_labels import NamePart, parse_coefficient_names
from olsformula.reporting.summary import get_response_name
from olsformula.tables.formatting import MAX_DIGITS, escape_control_characters, format_number
from olsformula.tables.latex import escape_math, render_math
from olsformula.validation import check_choice, check_integer

_SUMMANDS_PER_LINE = 4


class LatexEquation(str):
    """LaTeX code for math mode, which a notebook renders."""

    __slots__ = ()

    def _repr_latex_(self) -> str:
        return f"$${self}$$"


def format_equation(fit: FitResult, style: str, digits: int) -> str:
    """Format the equation of ``fit`` in ``style``, with at least ``digits`` significant digits."""
    check_choice("style", style, ("text", "latex"))
    check_integer("digits", digits, 1, MAX_DIGITS)
    is_latex, formula = style == "latex", fit.design.formula
    summands, aliased = [], set(fit.aliased.tolist())
    names = parse_coefficient_names(fit)
    values: list[float] = fit.coefficients.values.tolist()
    for index, (name, value) in enumerate(zip(names, values, strict=True)):
        if index in aliased:
            continue
        product = format_number(abs(value), 0, digits)
        product = render_math(product).strip("$") if is_latex else product
        if index >= formula.has_intercept:
            factors = map(_render_part, name.parts) if is_latex else [name.name]
            product = (r" \cdot " if is_latex else " * ").join([product, *factors])
        summands.append(f"{'-' if value < 0 else '+'} {product}")
    labels = [f"effect({label})" for label in formula.absorbed_labels]
    labels += [node.label for node in formula.offsets]
    if (offset := fit.spec.options.offset) is not None:
        labels.append(f"offset({offset})" if isinstance(offset, str) else "offset")
    summands += [f"+ {escape_math(label) if is_latex else label}" for label in labels]
    first, *rest = summands or ["0"]
    summands = [re.sub(r"^\+ |(?<=^-) ", "", first), *rest]
    if not is_latex:
        return escape_control_characters(f"{get_response_name(fit)} = {' '.join(summands)}")
    response = rf"\widehat{{{escape_math(get_response_name(fit))}}}"
    lines = [" ".join(line) for line in batched(summands, _SUMMANDS_PER_LINE, strict=False)]
    if len(lines) == 1:
        return LatexEquation(f"{response} = {lines[0]}")
    body = " \\\\\n&\\quad ".join(lines)
    return LatexEquation(f"\\begin{{aligned}}\n{response} &= {body}\n\\end{{aligned}}")


def _render_part(part: NamePart) -> str:
    """Render one variable of a coefficient's name. The level of a dummy is a subscript."""
    if part.level is None:
        return escape_math(part.name)
    dummy = f"{escape_math(part.format_title({}))}_{{{escape_math(part.level)}}}"
    return rf"{dummy} \cdot {escape_math(part.multiplier.label)}" if part.multiplier else dummy
