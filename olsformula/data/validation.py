"""Detection of strings that are formatted numbers, dates, near-duplicates or missing markers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from olsformula.exceptions import DataError, FitWarning, format_list

_CURRENCY_SYMBOLS = "$¢£¥฿\u20a0-\u20bf"  # the range is Unicode's currency symbols
_CURRENCY_CODES = (
    "AED|ARS|AUD|BRL|CAD|CHF|CNY|CZK|DKK|EUR|GBP|HKD|IDR|INR|JPY|KES|KRW|MXN|NGN|NOK|NZD|PKR|PLN|"
    "RMB|RUB|SEK|SGD|TRY|USD|ZAR|RM|Rp|Rs|Fr|[Kk]r|KSh"
)
_NUMERIC_STRING_PATTERN = re.compile(
    rf"""(?P<bound>[<>]=?\s*)?[-+\u2212(]?
    (?P<prefix>\s*(?:[~≈]|[A-Z]{{0,3}}[{_CURRENCY_SYMBOLS}]|(?:{_CURRENCY_CODES})\.?)\s*)?[-\u2212(]?
    (?P<digits>[.,]?\d(?:[\d.,\uff0c\uff0e'\u2019\s]*\d)?\.?)(?:[eE][-+]?\d+)?
    (?P<suffix>\s*[%{_CURRENCY_SYMBOLS}]|\s*(?:[^\W\d_]|[°/])[^\d()]{{0,15}}[23]?
        |\s*[^\W\d_][^\d()]{{0,15}}[\s@]\d.{{0,15}}  # a scale or a condition: "4.5 out of 5"
        |\s*[*†±[(].{{0,15}}  # a footnote or a margin of error
    )?[-)]?""",
    re.VERBOSE,
)
_UNIT_SYMBOL_PATTERN = re.compile(rf"[%{_CURRENCY_SYMBOLS}]")
_FULL_WIDTH_PATTERN = re.compile("[\uff01-\uff5e]")
_NON_UNIT_SUFFIXES = {"st", "nd", "rd", "th", "am", "pm"}
_MAX_CATEGORY_VALUES = 8  # up to this many values with one unit may be categories, such as doses
# Accounting notation puts negatives in parentheses.
_SIGN_REPLACEMENTS = {"\u2212": "-", "(": "-", ")": ""}
# "None" is excluded because it is a common level of a quantity scale.
_MISSING_MARKERS = frozenset(
    ["NA", "N/A", "n/a", "#N/A", "<NA>", "nan", "NaN", "NaT", "NULL", "null", "?", "."]
)
_PUNCTUATION_TO_ASCII = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
    | dict.fromkeys('\u2018\u2019\u201c\u201d\u02bc`"', "'")
    | dict.fromkeys("\u00ad\u200b\u200e\u200f\u2060\ufeff")  # zero-width and formatting characters
)
_WHITESPACE_PATTERN = re.compile(r"(?<!\d)[\s_]+|[\s_]+(?!\d)")
# Punctuation before a digit ("-1", "1.5") and trailing signs ("A-") are significant.
_PUNCTUATION_PATTERN = re.compile(r"[.,'](?!\d)|(?<=\w)-(?=[^\W\d])")
_MAX_CHECKED_LABELS = 10_000  # larger label sets are assumed machine-generated and consistent
_LABEL_SEPARATOR = "\uffff"  # a Unicode noncharacter, so it does not occur in labels
_MONTH_REGEX = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]{0,6}\.?"
_DATE_REGEXES = [
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d\d?[-/. ](?:\d\d?|[A-Za-z]{3})[-/. ]\d{2,4}",
    rf"\d\d?(?:st|nd|rd|th)?[-/. ]*{_MONTH_REGEX}[-/, ]*\d{{2,4}}",
    rf"{_MONTH_REGEX}[-/ ]\d\d?(?:st|nd|rd|th)?[-/, ]+\d{{2,4}}",
]
_DATE_STRING_PATTERN = re.compile(
    rf"(?:[A-Za-z]{{3,9}}, )?(?:{'|'.join(_DATE_REGEXES)})(?:[ T:]\d.*)?"
)
_ISO_DATE_PATTERN = re.compile(r"\d{4}(?:-\d\d(?:-\d\d(?:[ T]\d\d.*)?)?)?")
_AMBIGUOUS_DATE_PATTERN = re.compile(r"\d\d?[-/. ]\d")
_DIGIT_PATTERN = re.compile(r"\d")
_MAX_SAMPLED_LEVELS = 200


class NumericString(NamedTuple):
    """A formatted number, split into its prefix, digits and suffix."""

    text: str
    prefix: str
    digits: str
    suffix: str
    is_bound: bool  # as in "<5"

    @property
    def unit(self) -> str:
        """The text around the number, such as a currency symbol."""
        return (self.prefix + self.suffix).strip()


def _parse_numeric_strings(strings: Iterable[str]) -> list[NumericString]:
    """Parse the ``strings`` that are formatted numbers, and skip the others."""
    return [
        NumericString(m[0], m["prefix"] or "", m["digits"], m["suffix"] or "", bool(m["bound"]))
        for m in map(_NUMERIC_STRING_PATTERN.fullmatch, strings)
        if m
    ]


def find_numeric_strings(strings: Iterable[str]) -> list[str]:
    """Return the distinct ``strings`` that are quantities, not labels like "10mg" or "2B"."""
    if not (numbers := _parse_numeric_strings(strings)):
        return []
    counts = Counter(number.unit.casefold() for number in numbers)
    is_lettered = "a" in counts and "b" in counts  # labels of seats, apartments or classes
    units = {
        unit
        for unit, count in counts.items()
        if not unit
        or _UNIT_SYMBOL_PATTERN.search(unit)
        or (
            count > _MAX_CATEGORY_VALUES
            and unit not in _NON_UNIT_SUFFIXES
            and not (is_lettered and len(unit) == 1)
        )
    }
    return [number.text for number in numbers if number.unit.casefold() in units]


def suggest_conversion(strings: Sequence[str]) -> str:
    """Return a hint for converting ``strings`` to numbers, or "" if most are not numeric."""
    column_code = "column"
    if any(map(_FULL_WIDTH_PATTERN.search, strings)):
        strings = [unicodedata.normalize("NFKC", text) for text in strings]
        column_code += ".str.normalize('NFKC')"
    all_numbers = _parse_numeric_strings(strings)
    if 2 * len(all_numbers) < len(strings):
        return ""
    numbers = [number for number in all_numbers if not number.is_bound]
    units = {number.unit: number.text for number in numbers if number.unit}
    if len(units) > 1:
        return (
            f"Its units differ, as in {format_list(list(units.values()))}. Split the numbers from "
            "them with .str.extract and pd.to_numeric, and convert to one unit."
        )
    formats = _infer_number_formats([number.digits for number in numbers])
    if not formats:
        return "Its separators are inconsistent. Correct them, and then use pd.to_numeric."
    valid_strings = {number.text for number in numbers}
    invalid_strings = [text for text in strings if text not in valid_strings]
    hint = (
        f"It also has {format_list(invalid_strings)}. If that means missing, "
        if invalid_strings
        else "To get numbers, "
    )
    if any(number.text.removesuffix(number.suffix).endswith("-") for number in numbers):
        column_code += r".str.replace('(.+)-$', r'-\1', regex=True)"
    hint += f"{_format_conversion_code(column_code, numbers, invalid_strings, formats[0])}."
    if len(formats) > 1 and formats[0].thousands == ",":
        hint += " If the comma is a decimal mark, read the file with decimal=',' instead."
    return hint


class _NumberFormat(NamedTuple):
    """A decimal separator and a thousands separator."""

    decimal: str
    thousands: str  # empty if no number has a thousands separator


def _infer_number_formats(digits: list[str]) -> list[_NumberFormat]:
    """Return the number formats that match all of ``digits``, the most probable first."""
    separators = {separator for text in digits for separator in text if not separator.isdigit()}
    formats = []
    for decimal in ".,":
        thousands = "".join(separators - {decimal})
        separator = re.escape(thousands)
        grouped_regex = (
            rf"|[1-9]\d?\d?(?:{separator}\d\d\d?)*{separator}\d\d\d" if thousands else ""
        )
        pattern = re.compile(rf"(?:\d*{grouped_regex})(?:\{decimal}\d*)?")
        if len(thousands) <= 1 and all(map(pattern.fullmatch, digits)):
            formats.append(_NumberFormat(decimal, thousands))
    return formats


def _format_conversion_code(
    column_code: str,
    numbers: list[NumericString],
    invalid_strings: list[str],
    number_format: _NumberFormat,
) -> str:
    """Format a ``pd.to_numeric`` call, and ``read_csv`` options if those are sufficient."""
    affixes = {affix for number in numbers for affix in (number.prefix, number.suffix) if affix}
    replacements = dict.fromkeys(sorted(affixes, key=lambda affix: (-len(affix), affix)), "")
    replacements |= {
        old: new for old, new in _SIGN_REPLACEMENTS.items() if any(old in n.text for n in numbers)
    }
    can_use_read_csv = (
        column_code == "column" and not replacements and number_format.thousands.isascii()
    )
    options = [f"na_values={invalid_strings!r}"] if invalid_strings else []
    if number_format.thousands:
        replacements[number_format.thousands] = ""
        options.append(f"thousands={number_format.thousands!r}")
    if number_format.decimal != ".":
        replacements[number_format.decimal] = "."
        options.append(f"decimal={number_format.decimal!r}")
    cleaning_code = column_code + "".join(
        f".str.replace({old!r}, {new!r})" for old, new in replacements.items()
    )
    errors = ", errors='coerce'" if invalid_strings else ""
    conversion = f"convert it with pd.to_numeric({cleaning_code}{errors})"
    if options and can_use_read_csv and len(invalid_strings) <= _MAX_CATEGORY_VALUES:
        return f"read the file with pd.read_csv(..., {', '.join(options)}), or {conversion}"
    return conversion


def build_label_warnings(
    labels: Sequence[Any], name: str, noun: str = "levels"
) -> list[FitWarning]:
    """Return warnings about near-duplicates and missing-value markers in ``labels``.

    ``name`` is the variable, and ``noun`` is the plural for its labels, such as "clusters".
    """
    if not (labels and isinstance(labels[0], str)):
        return []
    fit_warnings = []
    if len(labels) <= _MAX_CHECKED_LABELS and (duplicates := _find_near_duplicates(tuple(labels))):
        prefix = f"{name} has {noun} that differ only in case, punctuation or Unicode form"
        suffix = ". They are treated as distinct; if they are equivalent, recode the column."
        fit_warnings.append(FitWarning(prefix, row_labels=duplicates, suffix=suffix))
    if markers := sorted(_MISSING_MARKERS.intersection(labels)):
        fit_warnings.append(
            FitWarning(
                f"{name} has the text {format_list(markers)} among its {noun}. "
                f"If that means missing, use column.mask(column.isin({markers})), "
                "so that those rows are dropped."
            )
        )
    return fit_warnings


@lru_cache(maxsize=16)
def _find_near_duplicates(labels: tuple[Any, ...]) -> tuple[str, ...]:
    """Return the ``labels`` that differ from another only in case, punctuation or form.

    Form means whitespace and Unicode normalization form.
    """
    text = unicodedata.normalize("NFKC", _LABEL_SEPARATOR.join(map(str, labels)))
    if not text.replace(_LABEL_SEPARATOR, "").isalnum():
        text = _WHITESPACE_PATTERN.sub("", text.translate(_PUNCTUATION_TO_ASCII))
        text = _PUNCTUATION_PATTERN.sub("", text)
    keys = text.casefold().split(_LABEL_SEPARATOR)
    if len(set(keys)) == len(keys):
        return ()
    counts = Counter(keys)
    pairs = sorted(zip(keys, map(str, labels), strict=False))
    return tuple(label for key, label in pairs if key and counts[key] > 1)


def validate_string_levels(levels: Sequence[str], name: str, expression: str) -> None:
    """Raise if the string ``levels`` look like numbers or dates.

    Each distinct value would otherwise silently get its own coefficient. ``expression`` is the
    variable in formula syntax.
    """
    if diagnosis := _diagnose_string_levels(levels):
        raise DataError(
            f"{name!r} {diagnosis} To treat its values as categories, write factor({expression})."
        )


def check_string_ordering(levels: Sequence[str]) -> None:
    """Raise if ``levels`` are numbers or dates that string comparison would misorder.

    As strings, "10" < "9". Fixed-width digit codes and ISO dates sort correctly, and are accepted.
    """
    is_fixed_width = all(map(str.isdigit, levels)) and len(set(map(len, levels))) == 1
    is_sortable = is_fixed_width or all(map(_ISO_DATE_PATTERN.fullmatch, levels))
    if not is_sortable and (diagnosis := _diagnose_string_levels(levels)):
        raise DataError(f"Text compares alphabetically, and an operand {diagnosis}")


@lru_cache(maxsize=16)
def _find_dates_and_numbers(strings: tuple[str, ...]) -> tuple[Sequence[str], Sequence[str]]:
    """Return the ``strings`` that look like dates, and those that look like numbers."""
    if not any(map(_DIGIT_PATTERN.search, strings)):
        return (), ()
    return list(filter(_DATE_STRING_PATTERN.fullmatch, strings)), find_numeric_strings(strings)


def _diagnose_string_levels(levels: Sequence[str]) -> str | None:
    """Return a message if most sampled ``levels`` are dates or numbers, otherwise None."""
    sample = tuple(levels[:: 1 + len(levels) // _MAX_SAMPLED_LEVELS])
    dates, numbers = _find_dates_and_numbers(sample)
    if 2 * len(dates) > len(sample):
        non_dates = [level for level in levels if not _DATE_STRING_PATTERN.fullmatch(level)]
        others = f"; and also {format_list(non_dates)}" if non_dates else ""
        advice = "Convert it with pd.to_datetime"
        if _AMBIGUOUS_DATE_PATTERN.match(dates[0]):
            advice += ", with dayfirst=True if the day comes first"
        return f"is text, but looks like dates: {format_list(dates)}{others}. {advice}."
    if 2 * len(numbers) > len(sample):
        return (
            f"is text, but looks like numbers: {format_list(numbers)}. {suggest_conversion(levels)}"
        )
    return None
