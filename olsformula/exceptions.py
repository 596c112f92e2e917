"""Exception and warning classes, and message formatting helpers."""

import difflib
import os
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pandas as pd

from olsformula.array_types import BoolArray

_PACKAGE_DIRECTORY = os.path.dirname(__file__) + os.sep
_MIN_TYPO_SIMILARITY = 0.75  # one wrong character in four
_CONTEXT_CHARACTERS = 60  # shown on either side of an error span in a long formula


class OlsFormulaError(ValueError):
    """The base class of every error that olsformula raises."""


class DataError(OlsFormulaError):
    """An error caused by data that is invalid for the model."""


class FormulaError(OlsFormulaError):
    """An invalid formula or expression. If ``span`` is given, it is underlined in ``text``."""

    def __init__(self, reason: str, text: str = "", span: tuple[int, int] | None = None) -> None:
        super().__init__(reason if span is None else f"{reason}\n{_underline_span(text, *span)}")
        self.reason = reason
        self.text = text
        self.span = span


class OlsFormulaWarning(UserWarning):
    """A warning about a result that was computed but may be unreliable."""


class FitWarning(NamedTuple):
    """A warning stored on a fit, formatted as ``prefix``, affected rows, ``suffix``."""

    prefix: str
    row_count: int = 0
    row_labels: tuple[object, ...] = ()  # labels of the first few affected rows
    suffix: str = ""

    def __str__(self) -> str:
        count = format_count(self.row_count, "row") if self.row_count else ""
        if self.row_labels:
            count += f" ({format_list(self.row_labels, total=self.row_count)})"
        return f"{self.prefix}{count}{self.suffix}"

    def drop_row_labels(self) -> FitWarning:
        """Return a copy without ``row_labels``. ``row_count`` is preserved."""
        return self._replace(row_labels=())


def _underline_span(text: str, start: int, stop: int) -> str:
    """Return an excerpt of ``text`` with carets under ``text[start:stop]``."""
    stop = min(stop, start + 2 * _CONTEXT_CHARACTERS)
    left, right = max(start - _CONTEXT_CHARACTERS, 0), stop + _CONTEXT_CHARACTERS
    before = "..." * (left > 0) + text[left:start]
    after = text[stop:right] + "..." * (len(text) > right)
    line = "".join(c if c.isprintable() else " " for c in before + text[start:stop] + after)
    return f"    {line}\n    {' ' * len(before)}{'^' * max(stop - start, 1)}"


def emit_warning(message: str | FitWarning) -> None:
    """Emit an `OlsFormulaWarning` attributed to the first caller outside this package."""
    warnings.warn(str(message), OlsFormulaWarning, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


def format_list(items: Sequence[object], max_items: int = 6, total: int | None = None) -> str:
    """Format up to ``max_items`` items, as in ``'a', 'b' and 12 more``.

    ``total`` is the full count if ``items`` is already truncated.
    """
    text = ", ".join(
        repr(item) if isinstance(item, str) else str(item) for item in items[:max_items]
    )
    omitted_count = (total or len(items)) - min(max_items, len(items))
    return f"{text} and {omitted_count:,} more" if omitted_count else text


def describe_rows(index: pd.Index, mask: BoolArray) -> str:
    """Format the count and labels of the rows in ``mask``: ``2 rows ('Ann', 'Bob')``."""
    count = int(mask.sum())
    return f"{format_count(count, 'row')} ({format_list(index[mask][:6].tolist(), total=count)})"


def format_count(count: int, noun: str) -> str:
    """Format ``count`` with a pluralized ``noun``: ``1 row`` or ``1,200 rows``."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def suggest_name(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the item of ``choices`` that ``name`` misspells, or ""."""
    by_casefold = {candidate.casefold(): candidate for candidate in choices}
    name = name.casefold()
    for candidate in difflib.get_close_matches(name, by_casefold, n=10):
        if _is_misspelling(name, candidate):
            return f" Did you mean {by_casefold[candidate]!r}?"
    return ""


def _is_misspelling(name: str, candidate: str) -> bool:
    """Return whether ``name`` misspells or abbreviates ``candidate``, unlike AR1 for CR1."""
    name, candidate = (re.sub(r"[\s._`-]", "", text) for text in (name, candidate))
    numbers = [re.findall(r"\d+", text) for text in (name, candidate)]
    if all(numbers) and numbers[0] != numbers[1]:
        return False
    if name in candidate or set(name) == set(candidate):  # abbreviated, transposed or doubled
        return True
    similarity = difflib.SequenceMatcher(None, name, candidate).ratio()
    return name[:1] == candidate[:1] and similarity >= _MIN_TYPO_SIMILARITY
