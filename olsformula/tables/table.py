"""The format-independent content of a table."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, zip_longest
from typing import NamedTuple

MAX_DISPLAY_ROWS = 60
MAX_DISPLAY_NOTES = 20
MAX_NOTE_LENGTH = 600
_INTEGER_PART = re.compile(r"[^.e)*]*")


class NumberCell(str):
    """A number formatted by this package, such as ``-1.20**`` or ``(8.0e-09)``.

    Any other cell may contain user-supplied text, and is escaped.
    """

    __slots__ = ()

    def split_at_point(self) -> tuple[str, str]:
        """Split before the decimal point, where the numbers of a column are aligned."""
        fraction = _INTEGER_PART.sub("", self, count=1)
        return self[: len(self) - len(fraction)], fraction


class IntervalCell(str):
    """An interval formatted by this package, such as ``[-1.20, 0.35]``, centered whole."""

    __slots__ = ()


Row = Sequence[str]
KeyValue = tuple[str, str]


class NumberWidths(NamedTuple):
    """A column's maximum character counts before the decimal point, and from it onward."""

    integer_width: int
    fraction_width: int


@dataclass(frozen=True)
class KeyValueBlock:
    """Two side-by-side lists of (label, value) pairs."""

    left: Sequence[KeyValue]
    right: Sequence[KeyValue]

    def pair_items(self) -> list[tuple[KeyValue, KeyValue]]:
        """Pair the left and right items by line, padding the shorter list with blanks."""
        return list(zip_longest(self.left, self.right, fillvalue=("", "")))


class HeaderSpan(NamedTuple):
    """A header cell over the columns from ``start`` up to, but excluding, ``stop``."""

    text: str
    start: int
    stop: int


@dataclass(frozen=True)
class Grid:
    """Labeled rows under a header, with an optional footer below a rule."""

    header: Row
    body: Sequence[Row]
    footer: Sequence[Row] = ()
    label_column_count: int = 1
    upper_headers: Sequence[Row] = ()  # the tiers above `header`, outermost first

    def group_upper_headers(self) -> Iterator[list[HeaderSpan]]:
        """Yield the spans of each upper tier: adjacent columns that agree in all tiers so far."""
        for depth in range(1, len(self.upper_headers) + 1):
            spans, start = [], 0
            for texts, group in groupby(zip(*self.upper_headers[:depth], strict=True)):
                stop = start + len(list(group))
                spans.append(HeaderSpan(texts[-1], start, stop))
                start = stop
            yield spans

    def measure_numbers(self) -> list[NumberWidths]:
        """Return the `NumberWidths` of each column."""
        columns = zip(self.header, *self.body, *self.footer, strict=True)
        return list(map(_measure_number_column, columns))


def _measure_number_column(column: Row) -> NumberWidths:
    """Measure the widest integer part and fraction among the numbers in ``column``."""
    parts = [cell.split_at_point() for cell in column if isinstance(cell, NumberCell)]
    return NumberWidths(
        integer_width=max((len(integer_part) for integer_part, _ in parts), default=0),
        fraction_width=max((len(fraction) for _, fraction in parts), default=0),
    )


TableBlock = KeyValueBlock | Grid


@dataclass(frozen=True)
class Table:
    """A title, a sequence of blocks of which one is a `Grid`, and notes."""

    title: str
    blocks: Sequence[TableBlock]
    notes: Sequence[str] = ()
    subtitle: str = ""

    @property
    def grid(self) -> Grid:
        """The first block that is a ``Grid``."""
        return next(block for block in self.blocks if isinstance(block, Grid))


def truncate_table(table: Table) -> Table:
    """Truncate the rows and notes of `table` for a notebook, and note what is omitted."""
    blocks = [_truncate_grid(block) if isinstance(block, Grid) else block for block in table.blocks]
    notes = [_truncate_note(note) for note in table.notes[:MAX_DISPLAY_NOTES]]
    if len(table.notes) > MAX_DISPLAY_NOTES:
        notes.append(f"... {len(table.notes) - MAX_DISPLAY_NOTES:,} more")
    if blocks != list(table.blocks) or notes != list(table.notes):
        notes.append("Shortened for display: print() the table to see all of it.")
    return replace(table, blocks=blocks, notes=notes, subtitle=_truncate_note(table.subtitle))


def get_head_tail_slices(row_count: int) -> tuple[slice, slice]:
    """Return the head and tail slices of a long grid.

    Their lengths are even, so that each estimate stays with its standard error.
    """
    return slice(30), slice(row_count - 10, row_count)


def _truncate_grid(grid: Grid) -> Grid:
    """Replace the middle rows with a count if ``grid`` exceeds ``MAX_DISPLAY_ROWS``."""
    if len(grid.body) <= MAX_DISPLAY_ROWS:
        return grid
    head, tail = (grid.body[row_slice] for row_slice in get_head_tail_slices(len(grid.body)))
    omission_label = f"... {len(grid.body) - len(head) - len(tail):,} more rows"
    return replace(grid, body=[*head, [omission_label, *[""] * (len(grid.header) - 1)], *tail])


def _truncate_note(note: str) -> str:
    """Truncate ``note`` to ``MAX_NOTE_LENGTH`` characters and an ellipsis, if longer."""
    return note if len(note) <= MAX_NOTE_LENGTH else f"{note[:MAX_NOTE_LENGTH]}..."
