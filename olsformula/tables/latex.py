"""A LaTeX ``tabular`` renderer that requires only booktabs and T1 fonts.

Each numeric column becomes two LaTeX columns, split at the decimal point.
"""

import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise

from olsformula.tables.formatting import escape_control_characters
from olsformula.tables.table import (
    Grid,
    HeaderSpan,
    IntervalCell,
    KeyValue,
    KeyValueBlock,
    NumberCell,
    Row,
    Table,
)
from olsformula.tables.text import wrap_note
from olsformula.validation import make_argument_error

# Capitals that look like Latin letters have no LaTeX command.
_GREEK_COMMANDS = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)


def _lookup_greek_letter(command: str) -> str:
    """Return the Greek character that the LaTeX ``command`` names."""
    case = "SMALL" if command.islower() else "CAPITAL"
    return unicodedata.lookup(f"GREEK {case} LETTER {command.upper().replace('LAMBDA', 'LAMDA')}")


def _build_script_escapes(characters: str, command: str) -> dict[str, str]:
    """Map Unicode subscript or superscript `characters` to calls of the LaTeX `command`."""
    base_characters = unicodedata.normalize("NFKC", characters).replace("\N{MINUS SIGN}", "-")
    return {
        script: rf"\{command}{{{character}}}"
        for script, character in zip(characters, base_characters, strict=True)
    }


_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # At the start of a row, these would be parsed as options of the preceding line break.
        **{character: f"{{{character}}}" for character in "[]*"},
        **{_lookup_greek_letter(command): f"$\\{command}$" for command in _GREEK_COMMANDS.split()},
        **_build_script_escapes("₀₁₂₃₄₅₆₇₈₉₊₋₌₍₎ₐₑₒₓₕₖₗₘₙₚₛₜᵢⱼ", "textsubscript"),
        **_build_script_escapes("⁰⁴⁵⁶⁷⁸⁹⁺⁻⁼⁽⁾ⁱⁿ", "textsuperscript"),
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "'": r"\textquotesingle{}",
        '"': r"\texttt{\char34}",
        "≤": r"$\leq$",
        "≥": r"$\geq$",
        "≠": r"$\neq$",
        "≈": r"$\approx$",
        "∞": r"$\infty$",
        "\N{INCREMENT}": r"$\Delta$",
        "\N{MINUS SIGN}": "$-$",
    }
)
_MATH_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{} "},
    **{character: f"{{{character}}}" for character in ":<>,"},
    **{character: rf"\text{{{character}}}" for character in "-'`\""},
    "\\": r"{\backslash}",
    "^": r"{}^{\wedge}",
    "~": r"{\sim}",
}
_LABEL_PATTERN = re.compile(r"[\w:. /+-]+")
_LIGATURE = re.compile(r"([-,])(?=\1)")
_EXPONENT = re.compile(r"e\+?(-?)0*(\d+)")
_STARS = re.compile(r"\*+")
_NARROW_WRAP_WIDTH = 24  # characters per line of a label
_WIDE_WRAP_WIDTH = 34
_DIGIT_WIDTH_EM = 0.5
_LETTER_WIDTH_RATIO = 0.85  # average letter width over digit width
_MAX_FULL_SIZE_COLUMNS = 4  # numeric columns that fit the default article text width


def render_latex(table: Table, caption: str | None, label: str | None, *, longtable: bool) -> str:
    """Render the blocks of `table` between booktabs rules, with the notes as last rows."""
    label_count = table.grid.label_column_count
    value_count = len(table.grid.header) - label_count
    span = label_count + 2 * value_count
    use_small_font = value_count > _MAX_FULL_SIZE_COLUMNS
    wrap_width = _NARROW_WRAP_WIDTH if use_small_font else _WIDE_WRAP_WIDTH
    note_width = _estimate_note_width(table.grid, wrap_width, use_small_font=use_small_font)
    caption_code = _render_caption(caption or table.title, label) if caption or label else ""
    environment = "longtable" if longtable else "tabular"
    lines = [rf"\begin{{{environment}}}{{{'l' * label_count}{' r@{}l' * value_count}}}"]
    if caption_code and longtable:
        lines.append(_join_cells(caption_code))
    if table.title and not caption_code:
        lines.append(_render_spanning_row(span, "c", rf"\textbf{{{escape_text(table.title)}}}"))
    if table.subtitle:
        lines += _render_note(table.subtitle, span, "c", note_width)
    for block_index, block in enumerate(table.blocks):
        lines.append(r"\midrule" if block_index else r"\toprule")
        lines += (
            _render_key_values(block, span)
            if isinstance(block, KeyValueBlock)
            else _render_grid(block, wrap_width)
        )
    lines.append(r"\bottomrule")
    for note in table.notes:
        lines += _render_note(note, span, "l", note_width)
    lines.append(rf"\end{{{environment}}}")
    if use_small_font:
        lines = [r"{\footnotesize\setlength{\tabcolsep}{3pt}%", *lines[:-1], lines[-1] + "}"]
    if caption_code and not longtable:
        preamble = [r"\begin{table}[htbp]", r"\centering", caption_code, r"\smallskip"]
        lines = [*preamble, *lines, r"\end{table}"]
    return "\n".join(lines)


def _render_caption(text: str, label: str | None) -> str:
    """Validate `label`, and render the caption and label commands."""
    if not text:
        advice = "LaTeX numbers a table by its caption, so `label` needs caption=."
        raise make_argument_error("caption", "a nonempty string", text, advice)
    if label and not _LABEL_PATTERN.fullmatch(label):
        raise make_argument_error("label", "a key such as 'tab:main', without markup", label)
    return rf"\caption{{{escape_text(text)}}}" + (rf"\label{{{label}}}" if label else "")


def escape_text(text: str) -> str:
    """Escape the special and control characters of ``text``, and prevent ligatures."""
    composed = unicodedata.normalize("NFC", escape_control_characters(text))
    return _LIGATURE.sub(r"\1{}", composed.translate(_ESCAPES))


def escape_math(text: str) -> str:
    """Render `text` upright in math mode, with commands that LaTeX, MathJax and KaTeX all know."""
    composed = unicodedata.normalize("NFC", escape_control_characters(text))
    characters = (
        _MATH_ESCAPES.get(c, c) if c.isascii() else rf"\text{{{escape_text(c)}}}" for c in composed
    )
    return rf"\mathrm{{{''.join(characters)}}}"


def render_math(text: str) -> str:
    """Render a formatted number in math mode, including its exponent and stars."""
    text = _EXPONENT.sub(r"{\\times}10^{\1\2}", text)
    text = _STARS.sub(r"{}^{\g<0>}", text)
    return f"${text.replace('<', '{<}')}$" if text else ""


def _wrap_label(text: str, wrap_width: int) -> list[str]:
    """Split `text` into lines of at most `wrap_width` characters, preferably at separators."""
    return re.findall(
        rf".{{1,{wrap_width}}}(?:$|(?<=[: _]))|.{{{wrap_width}}}", escape_control_characters(text)
    )


def _render_label(text: str, wrap_width: int = _NARROW_WRAP_WIDTH) -> str:
    """Escape `text`, and wrap it in a nested tabular if it exceeds `wrap_width`."""
    lines = _wrap_label(text, wrap_width)
    if len(lines) <= 1:
        return escape_text(text)
    content = r"\\".join(map(escape_text, lines))
    return rf"\begin{{tabular}}[t]{{@{{}}l@{{}}}}{content}\end{{tabular}}"


def _join_cells(*cells: str) -> str:
    """Join ``cells`` into one LaTeX table row."""
    return " & ".join(cells) + r" \\"


def _render_multicolumn(span: int, alignment: str, content: str) -> str:
    """Render ``content`` as a cell that covers ``span`` columns."""
    return rf"\multicolumn{{{span}}}{{{alignment}}}{{{content}}}"


def _render_key_values(block: KeyValueBlock, span: int) -> list[str]:
    """Render ``block`` as rows of two label-value pairs that cover ``span`` columns."""
    left_span = span // 2 - 1  # The label column is the wide one.
    return [
        _join_cells(
            _render_multicolumn(left_span, "l", _render_key_value(left)),
            _render_multicolumn(span - left_span, "l", _render_key_value(right)),
        )
        for left, right in block.pair_items()
    ]


def _render_key_value(item: KeyValue) -> str:
    """Render ``item`` with its label left-aligned and its value right-aligned."""
    label, value = item
    value_code = render_math(value) if isinstance(value, NumberCell) else _render_label(value)
    return rf"{escape_text(label)}\hfill\enspace {value_code}"


def _render_grid(grid: Grid, wrap_width: int) -> list[str]:
    """Render ``grid`` as LaTeX rows, wrapping labels at ``wrap_width``."""
    label_count, indents = grid.label_column_count, _compute_indents(grid)

    def render_row(row: Row) -> str:
        names = (_render_label(name, wrap_width) for name in row[:label_count])
        return _join_cells(
            *names, *map(_render_cell, row[label_count:], indents[label_count:], strict=True)
        )

    tiers = (_render_header_tier(tier, label_count) for tier in grid.group_upper_headers())
    lines = [*tiers, render_row(grid.header)]
    for rows in (_continue_long_labels(grid.body, wrap_width), grid.footer):
        if rows:
            lines += [r"\midrule", *map(render_row, rows)]
    return lines


def _render_header_tier(spans: Sequence[HeaderSpan], label_count: int) -> str:
    """Render a row of spanning header cells, each with a rule under it."""
    cells, rules = [], []
    for text, *bounds in spans:
        # A column of values is two LaTeX columns, split at the decimal point.
        start, stop = (bound + max(bound - label_count, 0) for bound in bounds)
        cells.append(_render_multicolumn(stop - start, "c", _render_label(text)))
        if text:
            rules.append(rf"\cmidrule(lr){{{start + 1}-{stop}}}")
    return _join_cells(*cells) + "".join(rules)


def _continue_long_labels(body: Sequence[Row], wrap_width: int) -> list[Row]:
    """Continue a wrapped label on the standard-error row, to keep that row adjacent."""
    rows = [list(row) for row in body]
    for row, next_row in pairwise(rows):
        if not next_row[0] and len(lines := _wrap_label(row[0], wrap_width)) > 1:
            row[0], next_row[0] = lines[0], "".join(lines[1:])
    return list(rows)


def _measure_column_widths(grid: Grid, wrap_width: int) -> list[int]:
    """Return the length of each column's longest cell, capped at `wrap_width`."""
    columns = zip(grid.header, *grid.body, *grid.footer, strict=True)
    return [min(max(map(len, column)), wrap_width) for column in columns]


def _compute_indents(grid: Grid) -> list[float]:
    """Return the indents in ems that center numbers under wider text.

    Otherwise LaTeX puts all the excess width on the right.
    """
    pairs = zip(
        _measure_column_widths(grid, _NARROW_WRAP_WIDTH), grid.measure_numbers(), strict=True
    )
    return [
        max(_LETTER_WIDTH_RATIO * width - sum(number_widths), 0) * _DIGIT_WIDTH_EM / 2
        for width, number_widths in pairs
    ]


def _render_cell(cell: str, indent: float) -> str:
    """Render ``cell`` as two LaTeX columns, splitting a number at its decimal point."""
    if isinstance(cell, NumberCell):
        space = rf"\hspace*{{{indent:.1f}em}}" if indent >= _DIGIT_WIDTH_EM else ""
        return space + "&".join(map(render_math, cell.split_at_point()))
    if isinstance(cell, IntervalCell):
        return _render_multicolumn(2, "c", render_math(cell))
    return _render_multicolumn(2, "c", _render_label(cell)) if cell else "&"


def _estimate_note_width(grid: Grid, wrap_width: int, *, use_small_font: bool) -> int:
    """Estimate the table's width in footnote-size characters."""
    padding = 2 if use_small_font else 4
    total_width = sum(width + padding for width in _measure_column_widths(grid, wrap_width))
    return min(max(total_width, 40), 80)


def _render_spanning_row(span: int, alignment: str, content: str) -> str:
    """Render a zero-width spanning row, so that LaTeX does not stretch the last column."""
    return _join_cells(
        _render_multicolumn(span, alignment, rf"\makebox[0pt][{alignment}]{{{content}}}")
    )


def _render_note(note: str, span: int, alignment: str, width: int) -> list[str]:
    """Render ``note``, wrapped at ``width``, as rows that cover ``span`` columns."""
    lines = (escape_text(line.strip()) for line in wrap_note(note, width))
    return [_render_spanning_row(span, alignment, rf"\footnotesize {line}") for line in lines]
