"""Formatting of cells: escaped and padded text, and numbers that never round to a false 0."""

import math
import re
import unicodedata
from numbers import Integral

from olsformula.tables.table import NumberCell
from olsformula.validation import make_argument_error

# Control codes, line separators, bidirectional controls and lone surrogates.
_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Near the float64 minimum, a tail probability loses precision and then underflows.
MIN_PVALUE = 1e-300
MAX_DIGITS = 15


def escape_control_characters(text: str) -> str:
    """Replace the characters that would corrupt a table line with Python escapes."""
    if text.isprintable():
        return text
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def measure_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies."""
    if text.isascii():
        return len(text)
    return sum(map(_measure_character_width, unicodedata.normalize("NFC", text)))


def pad_right(text: str, width: int) -> str:
    """Left-align `text` in `width` terminal columns."""
    return text + " " * (width - measure_width(text))


def pad_left(text: str, width: int) -> str:
    """Right-align `text` in `width` terminal columns."""
    return " " * (width - measure_width(text)) + text


def center_text(text: str, width: int) -> str:
    """Center `text` in `width` terminal columns, with any odd space on the left."""
    return pad_left(text + " " * ((width - measure_width(text)) // 2), width)


def _measure_character_width(character: str) -> int:
    """Return the terminal width of ``character``: 0, 1 or 2 columns."""
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in ("W", "F") else 1


def format_number(
    value: float,
    decimals: int = 3,
    significant: int = 3,
    *,
    scientific_below: float = 1e-4,
    scientific_from: float = 1e7,
    resolution: float = 0,
) -> str:
    """Format `value` with at least `decimals` places and `significant` digits.

    Magnitudes below `scientific_below`, or from `scientific_from` up, use scientific notation.
    Digits extend to the leading digit of `resolution`, so that the bounds of a narrow interval
    differ.
    """
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else f"{value}"
    if value == 0:
        return NumberCell("0")
    if 0 < resolution < abs(value):
        required_digits = (
            1 + math.floor(math.log10(abs(value))) - math.floor(math.log10(resolution))
        )
        significant = max(significant, min(required_digits, MAX_DIGITS))
    scientific = f"{value:.{significant - 1}e}"
    if not scientific_below <= abs(value) < scientific_from:
        return NumberCell(scientific)
    exponent = int(scientific.partition("e")[2])
    return NumberCell(f"{value:.{max(decimals, significant - 1 - exponent)}f}")


def format_fixed(value: float, decimals: int) -> str:
    """Format `value` with `decimals` places, or two significant digits if it rounds to 0."""
    if math.isfinite(value) and (value == 0 or 10.0**-decimals / 2 < abs(value) < 10**MAX_DIGITS):
        return NumberCell(f"{value:z.{decimals}f}")
    return format_number(value, decimals, 2)


def check_digits(digits: int | None) -> None:
    """Raise unless ``digits`` is None or an integer from 1 to ``MAX_DIGITS``."""
    if not (digits is None or (isinstance(digits, Integral) and 1 <= digits <= MAX_DIGITS)):
        raise make_argument_error("digits", f"an integer from 1 to {MAX_DIGITS}", digits)


def format_pvalue(value: float, significant: int = 2) -> str:
    """Format a p-value, as an upper bound if it is below `MIN_PVALUE`."""
    if value < MIN_PVALUE:
        return NumberCell(f"<{MIN_PVALUE}")
    return format_number(value, 3, significant, scientific_below=1e-3)


def format_proportion(value: float, decimals: int = 3) -> str:
    """Format a proportion such as R², with enough digits to distinguish it from 0 and 1."""
    if 0 < 1 - value < 10**-decimals:
        decimals = min(-math.floor(math.log10(1 - value)), MAX_DIGITS)
    return format_number(value, decimals, min(decimals, 3))


def format_integer_or_df(value: float) -> str:
    """Format an integer exactly, or fractional degrees of freedom with two decimals."""
    return NumberCell(int(value)) if float(value).is_integer() else format_number(value, 2)
