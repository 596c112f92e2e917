import math
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from olsformula.tables.formatting import (
    format_fixed,
    format_integer_or_df,
    format_number,
    format_proportion,
    format_pvalue,
)
from olsformula.tables.table import NumberCell

FINITE = st.floats(allow_nan=False, allow_infinity=False)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (505.477434, "505.4774"),
        (-0.324487, "-0.3245"),
        (1.16783 / 5000, "0.0002336"),
        (0.0999999, "0.1000"),
        (1.5e-150, "1.500e-150"),
        (-2.5e160, "-2.500e+160"),
        (0.0, "0"),
        (-0.0, "0"),
        (math.nan, "NaN"),
        (-math.inf, "-inf"),
    ],
)
def test_number_formatting_matches_expected_text(value: float, expected: str) -> None:
    assert format_number(value, decimals=4, significant=4) == expected


@given(FINITE, st.integers(0, 6), st.integers(1, 6))
def test_significant_digits_are_correct_at_any_magnitude(
    value: float, decimals: int, significant: int
) -> None:
    error = Decimal(format_number(value, decimals, significant)) - Decimal(value)
    half_a_unit_in_the_last_digit = abs(Decimal(value)) * 5 / 10**significant
    assert abs(error) <= half_a_unit_in_the_last_digit


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1.0, "1.000"),
        (0.0571, "0.057"),
        (0.004289, "0.0043"),
        (0.00042, "4.2e-04"),
        (8.01e-9, "8.0e-09"),
        (0.0, "<1e-300"),
        (math.nan, "NaN"),
    ],
)
def test_pvalue_formatting_matches_expected_text(value: float, expected: str) -> None:
    assert format_pvalue(value) == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [(0.968281, "0.968"), (0.9999612, "0.99996"), (1.0, "1.000"), (0.00021, "0.000210")],
)
def test_proportion_is_not_rounded_to_zero_or_one(value: float, expected: str) -> None:
    assert format_proportion(value) == expected


@pytest.mark.parametrize(
    ("value", "expected"), [(123_456_789, "123456789"), (8.0, "8"), (2.345678, "2.35")]
)
def test_count_formatting_matches_expected_text(value: float, expected: str) -> None:
    assert format_integer_or_df(value) == expected


@pytest.mark.parametrize(
    "parts", [("-1", ".20**"), ("(8", ".0e-09)"), ("12", ""), ("(0", ")"), ("<1", "e-300")]
)
def test_formatted_number_splits_at_decimal_point(parts: tuple[str, str]) -> None:
    assert NumberCell("".join(parts)).split_at_point() == parts


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1.2345, "1.23"),
        (0.012, "0.01"),
        (12345678.9, "12345678.90"),
        (0, "0.00"),
        (-0.004, "-0.0040"),
    ],
)
def test_fixed_formatting_never_rounds_nonzero_to_zero(value: float, expected: str) -> None:
    assert format_fixed(value, 2) == expected


@pytest.mark.parametrize("scale", [1e-30, 1e-3, 1, 1e5, 1e12])
@pytest.mark.parametrize("margin", [1e-2, 4e-6, 1e-11])
def test_narrow_interval_bounds_are_distinguishable(scale: float, margin: float) -> None:
    ends = [(1.000123 + side * margin) * scale for side in (-1, 0, 1)]
    lower, estimate, upper = (float(format_number(end, resolution=margin * scale)) for end in ends)
    assert lower < estimate < upper
