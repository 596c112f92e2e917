"""A plain-text renderer for fixed-width fonts."""

import textwrap
from itertools import chain

from olsformula.tables.formatting import (
    center_text,
    escape_control_characters,
    measure_width,
    pad_left,
    pad_right,
)
from olsformula.tables.table import (
    Grid,
    HeaderSpan,
    KeyValue,
    KeyValueBlock,
    NumberCell,
    NumberWidths,
    Table,
)

PAGE_WIDTH = 78
COLUMN_GAP = 2
GUTTER = " " * 3


def render_text(table: Table) -> str:
    """Render the blocks of `table` between rules, all at the width of the widest."""
    layouts = [
        _KeyValueLayout(block) if isinstance(block, KeyValueBlock) else _GridLayout(block)
        for block in table.blocks
    ]
    total_width = max(layout.min_width for layout in layouts)
    rule = "=" * total_width
    lines = [escape_control_characters(table.title).center(total_width)] if table.title else []
    if table.subtitle:
        lines += [
            center_text(line.strip(), total_width)
            for line in wrap_note(table.subtitle, total_width)
        ]
    for layout in layouts:
        lines += [rule, *layout.render_lines(total_width)]
    lines.append(rule)
    for note in table.notes:
        lines += wrap_note(note, max(total_width, PAGE_WIDTH))
    return "\n".join(line.rstrip() for line in lines)


def wrap_note(note: str, line_width: int) -> list[str]:
    """Wrap `note` to `line_width` with a hanging indent, without breaking words."""
    note = escape_control_characters(note)
    if len(note) <= line_width:
        return [note]
    return textwrap.wrap(
        note, line_width, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )


class _KeyValueLayout:
    """The measured text layout of a `KeyValueBlock`."""

    def __init__(self, block: KeyValueBlock) -> None:
        self.pairs = [
            (_escape_key_value(left), _escape_key_value(right))
            for left, right in block.pair_items()
        ]
        self.left_width = max(_measure_key_value(left) for left, _ in self.pairs)
        self.right_width = max(_measure_key_value(right) for _, right in self.pairs)
        self.min_width = max(self.left_width + len(GUTTER) + self.right_width, PAGE_WIDTH)

    def render_lines(self, total_width: int) -> list[str]:
        """Render two label-value pairs per line, justified to ``total_width``."""
        available_width = total_width - len(GUTTER)
        left_width = min(
            max(available_width // 2, self.left_width), available_width - self.right_width
        )
        return [
            _justify_text(left, left_width)
            + GUTTER
            + _justify_text(right, available_width - left_width)
            for left, right in self.pairs
        ]


def _escape_key_value(item: KeyValue) -> KeyValue:
    """Escape the control characters in the label and value of ``item``."""
    label, value = item
    return escape_control_characters(label), escape_control_characters(value)


def _measure_key_value(item: KeyValue) -> int:
    """Measure the display width of the label and value of ``item``, with their gap."""
    return measure_width("".join(item)) + COLUMN_GAP


def _justify_text(item: KeyValue, line_width: int) -> str:
    """Left-align the label and right-align the value of `item` in `line_width` columns."""
    label, value = item
    return label + pad_left(value, line_width - measure_width(label))


class _GridLayout:
    """The measured text layout of a `Grid`."""

    def __init__(self, grid: Grid) -> None:
        number_widths = grid.measure_numbers()
        self.rows = [
            list(map(_align_decimal_point, row, number_widths, strict=True))
            for row in (grid.header, *grid.body, *grid.footer)
        ]
        self.label_columns = grid.label_column_count
        self.footer_start = 1 + len(grid.body)
        self.widths = [max(map(measure_width, column)) for column in zip(*self.rows, strict=True)]
        self.header_tiers = list(grid.group_upper_headers())
        for text, start, stop in chain.from_iterable(self.header_tiers):
            span_width = sum(self.widths[start:stop]) + COLUMN_GAP * (stop - start - 1)
            text_width = measure_width(escape_control_characters(text))
            self.widths[start] += max(text_width - span_width, 0)
        self.min_width = sum(self.widths) + COLUMN_GAP * (len(self.widths) - 1)

    def render_lines(self, total_width: int) -> list[str]:
        """Render the grid as lines of text, with its columns spread over ``total_width``."""
        gap, extra_width = divmod(total_width - sum(self.widths), len(self.widths) - 1)
        widths = [self.widths[0] + extra_width, *self.widths[1:]]
        aligners = [
            pad_right if k < self.label_columns else center_text for k in range(len(widths))
        ]
        lines = [
            (" " * gap).join(
                align(cell, cell_width)
                for align, cell, cell_width in zip(aligners, row, widths, strict=True)
            )
            for row in self.rows
        ]
        body, footer = lines[1 : self.footer_start], lines[self.footer_start :]
        rule = "-" * total_width
        tiers = [line for tier in self.header_tiers for line in _render_tier(tier, widths, gap)]
        return [*tiers, lines[0], rule, *body, *([rule, *footer] if footer else [])]


def _render_tier(spans: list[HeaderSpan], widths: list[int], gap: int) -> list[str]:
    """Return a line of the centered texts of `spans`, and a line that underlines each."""
    texts, rules = [], []
    for text, start, stop in spans:
        span_width = sum(widths[start:stop]) + gap * (stop - start - 1)
        texts.append(center_text(escape_control_characters(text), span_width))
        rules.append(("-" if text else " ") * span_width)
    return [(" " * gap).join(texts), (" " * gap).join(rules)]


def _align_decimal_point(cell: str, widths: NumberWidths) -> str:
    """Pad a numeric ``cell`` to ``widths`` around its decimal point; escape other text."""
    if not isinstance(cell, NumberCell):
        return escape_control_characters(cell)
    integer_part, fraction = cell.split_at_point()
    return integer_part.rjust(widths.integer_width) + fraction.ljust(widths.fraction_width)
