"""An HTML renderer whose output inherits its font and colors from the page."""

import html
import re
from collections.abc import Sequence

from olsformula.tables.formatting import escape_control_characters
from olsformula.tables.table import (
    Grid,
    HeaderSpan,
    KeyValueBlock,
    NumberCell,
    NumberWidths,
    Row,
    Table,
)

# The repeated class raises CSS specificity above the default table styles of notebooks.
_STYLESHEET = """<style>
& {display: block; width: fit-content; max-width: 100%; margin-bottom: 1em; overflow-x: auto;
  font-variant-numeric: tabular-nums}
& table {width: 100%; margin: 0; border: 0; border-top: 2px solid; border-collapse: collapse;
  table-layout: auto; color: inherit; font-size: inherit}
& table:last-of-type {border-bottom: 2px solid}
& table thead, & table tfoot {border: 0; border-block: 1px solid}
& table tbody tr {background: none}
& table th, & table td {padding: 0.15em 0.6em; border: 0; max-width: none; text-align: center;
  vertical-align: top; white-space: nowrap}
& table th[scope=row] {text-align: left; font-weight: normal}
& table th[scope=colgroup]:not(:empty) {text-decoration: underline}
& table th.labels {text-align: left}
& .facts td {text-align: right}
& .facts td + th {padding-left: 2em}
& .whole {display: inline-block; text-align: right}
& .fraction {display: inline-block; text-align: left}
& .heading {padding: 0.3em; text-align: center; font-weight: bold}
& p.subtitle {margin-top: 0; text-align: center}
& p {width: 0; min-width: 100%; margin: 0.3em 0; text-align: left; font-size: 0.9em;
  overflow-wrap: break-word}
</style>""".replace("&", "div.olsformula.olsformula")
_MATH_DELIMITER = re.compile(r"[$\\]")


def render_html(table: Table) -> str:
    """Render one ``<table>`` for each block of `table`, followed by the notes."""
    title = [f'<div class="heading">{_escape_html(table.title)}</div>'] if table.title else []
    if table.subtitle:
        title.append(f'<p class="subtitle">{_escape_html(table.subtitle)}</p>')
    blocks = [
        _render_key_values(block) if isinstance(block, KeyValueBlock) else _render_grid(block)
        for block in table.blocks
    ]
    notes = [f"<p>{_escape_html(note)}</p>" for note in table.notes]
    opening_tag = '<div class="olsformula tex2jax_ignore mathjax_ignore">'
    return "\n".join([opening_tag, _STYLESHEET, *title, *blocks, *notes, "</div>"])


def _escape_html(text: str) -> str:
    """Escape HTML markup and MathJax delimiters in `text`."""
    # Some notebooks ignore the opt-out classes, but none matches delimiters across elements.
    return _MATH_DELIMITER.sub(r"<span>\g<0></span>", html.escape(escape_control_characters(text)))


def _render_key_values(block: KeyValueBlock) -> str:
    """Render the label-value pairs of ``block`` as an HTML table."""
    rows = (
        "".join(
            f"{_render_row_header(label)}<td>{_escape_html(value)}</td>" for label, value in line
        )
        for line in block.pair_items()
    )
    return "\n".join(['<table class="facts">', *(f"<tr>{row}</tr>" for row in rows), "</table>"])


def _render_grid(grid: Grid) -> str:
    """Render the headers, body and footer of ``grid`` as an HTML table."""
    column_widths = grid.measure_numbers()
    header = "".join(
        f'<th scope="col" class="{"labels" if k < grid.label_column_count else "figures"}">'
        f"{_escape_html(name)}</th>"
        for k, name in enumerate(grid.header)
    )
    upper_headers = "".join(map(_render_header_tier, grid.group_upper_headers()))
    lines = ["<table>", f"<thead>{upper_headers}<tr>{header}</tr></thead>"]
    for tag, rows in (("tbody", grid.body), ("tfoot", grid.footer)):
        if rows:
            lines += [
                f"<{tag}>",
                *(_render_row(row, column_widths, grid.label_column_count) for row in rows),
                f"</{tag}>",
            ]
    return "\n".join([*lines, "</table>"])


def _render_header_tier(spans: Sequence[HeaderSpan]) -> str:
    """Render an upper header row from ``spans`` of text, start column and stop column."""
    cells = (
        f'<th scope="colgroup" colspan="{stop - start}">{_escape_html(text)}</th>'
        for text, start, stop in spans
    )
    return f"<tr>{''.join(cells)}</tr>"


def _render_row(row: Row, column_widths: Sequence[NumberWidths], label_count: int) -> str:
    """Render ``row``, whose first ``label_count`` cells are row headers."""
    cells = [
        *map(_render_row_header, row[:label_count]),
        *map(_render_cell, row[label_count:], column_widths[label_count:], strict=True),
    ]
    return f"<tr>{''.join(cells)}</tr>"


def _render_row_header(text: str) -> str:
    """Render ``text`` as an escaped row header cell."""
    return f'<th scope="row">{_escape_html(text)}</th>'


def _render_cell(cell: str, widths: NumberWidths) -> str:
    """Render ``cell``, aligning a number at its decimal point by ``widths``."""
    if not isinstance(cell, NumberCell):
        return f"<td>{_escape_html(cell)}</td>"
    integer_part, fraction = cell.split_at_point()
    integer_span = _render_number_part("whole", integer_part, widths.integer_width)
    fraction_span = _render_number_part("fraction", fraction, widths.fraction_width)
    return f"<td>{integer_span}{fraction_span}</td>"


def _render_number_part(css_class: str, digits: str, width: int) -> str:
    """Wrap `digits` in a span of at least `width` characters, to align decimal points."""
    return f'<span class="{css_class}" style="min-width: {width}ch">{html.escape(digits)}</span>'
