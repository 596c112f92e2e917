"""A Markdown renderer for the pipe tables of GitHub, Jupyter and pandoc."""

import re
from collections.abc import Sequence

from olsformula.tables.formatting import (
    escape_control_characters,
    measure_width,
    pad_left,
    pad_right,
)
from olsformula.tables.table import Grid, KeyValueBlock, Row, Table

_MARKUP = re.compile(
    r"""[\\`*\[\]<>|&~$#^{}@"]
    | (?<![^\W_])[_'] | [_'](?![^\W_])  # Within a word, these are plain text.
    | -(?=-) | (?<=-)- | \.(?=\.)  # Dashes and ellipses
    | ^[-+](?=\s) | (?<=^\d)[.)](?=\s)  # Items of lists
    """,
    re.VERBOSE,
)
# Math and :emoji: are detected after Markdown escapes are removed, so their delimiters must be
# wrapped in an HTML element.
_MATH_OR_EMOJI_DELIMITER = re.compile(r"\\[$\\]|:(?=[\w+\\-]+:)")


def render_markdown(table: Table) -> str:
    """Render one pipe table for each block of `table`, then a paragraph for each note."""
    title = [f"**{escape_text(table.title)}**"] if table.title else []
    if table.subtitle:
        title.append(escape_text(table.subtitle))
    blocks = [
        _render_key_values(block) if isinstance(block, KeyValueBlock) else _render_grid(block)
        for block in table.blocks
    ]
    return "\n\n".join([*title, *blocks, *map(escape_text, table.notes)])


def escape_text(text: str) -> str:
    """Escape the Markdown, math and emoji syntax and the control characters of ``text``."""
    return _MATH_OR_EMOJI_DELIMITER.sub(
        r"<span>\g<0></span>", _MARKUP.sub(r"\\\g<0>", escape_control_characters(text))
    )


def _render_key_values(block: KeyValueBlock) -> str:
    """Render ``block`` as a pipe table with two label-value pairs per row."""
    rows = [(*left, *right) for left, right in block.pair_items()]
    return _render_pipe_table([[""] * 4, *rows], label_columns=(0, 2))


def _render_grid(grid: Grid) -> str:
    """Render the headers, body and footer of ``grid`` as one pipe table."""
    # A pipe table has one header row and no spanning cells, so lower tiers are body rows.
    rows = [*grid.upper_headers, grid.header, *grid.body, *grid.footer]
    return _render_pipe_table(rows, label_columns=range(grid.label_column_count))


def _render_pipe_table(rows: Sequence[Row], label_columns: Sequence[int]) -> str:
    """Render ``rows`` as a pipe table; ``label_columns`` indexes the text columns."""
    columns = [
        _render_pipe_column(cells, is_label=column_index in label_columns)
        for column_index, cells in enumerate(zip(*rows, strict=True))
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))


def _render_pipe_column(cells: Sequence[str], *, is_label: bool) -> list[str]:
    """Escape and pad `cells`, and insert the alignment rule after the header."""
    escaped = [escape_text(cell) for cell in cells]
    column_width = max(3, *map(measure_width, escaped))
    dashes = "-" * (column_width - 1)
    pad, rule = (pad_right, f":{dashes}") if is_label else (pad_left, f"{dashes}:")
    header, *body = (pad(cell, column_width) for cell in escaped)
    return [header, rule, *body]
