"""Numeric strings are rejected, and the suggested conversion recovers the values."""

import io
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

TOLERANCE = 1e-12
AMOUNTS = np.round(np.geomspace(1.37, 4e6, 40), 2)
CLEAN = pd.DataFrame({"y": np.sin(np.arange(40)), "x": AMOUNTS})


def swap_separators(text):
    return text.translate(str.maketrans(",.", ".,"))


def get_error_message(formula, data):
    with pytest.raises(ols.DataError) as caught:
        ols.fit(formula, data)
    return str(caught.value)


def apply_suggested_conversion(message, column):
    call = re.search(r"pd\.to_numeric\(column.*?\)(?=\.( |$))", message)[0]
    return eval(call, {"pd": pd, "column": column})


def read_with_suggested_options(message, data):
    options = re.search(r"pd\.read_csv\(\.\.\., (.*?)\), or", message)[1]
    return pd.read_csv(io.StringIO(data.to_csv(index=False)), **eval(f"dict({options})"))


@pytest.mark.parametrize("formula", ["y ~ x", "x ~ y", "y ~ log(x)"])
@pytest.mark.parametrize(
    "write",
    [
        *(
            pattern.format
            for pattern in [
                *["{}", "{}kg", "{} kmpl", "{:,} kms", "{} km/h", "{}°C", "{} m2", "{} sq. ft."],
                *["{}V", "{} %", "US${:,.2f}", "Rs. {:,}", "Rs.{}", "USD {}", "{} EUR", "₹{}"],
                *["{} out of 5 stars", "{}Nm@ 2000rpm", "{}*", "{} [1]", "{} (est)", "{} ± 0.5"],
                *["~{}", "₹{}/-"],
            ]
        ),
        lambda x: "".join(chr(ord(c) + 0xFEE0) for c in str(x)),  # full-width digits
        lambda x: "R$ " + swap_separators(f"{x:,.2f}"),
        lambda x: f"{x:,.2f} €".replace(",", "\u00a0").replace(".", ","),
        lambda x: f"CHF {x:,.2f}".replace(",", "'"),
    ],
)
def test_suggested_conversion_strips_units_and_currencies(write, formula):
    data = CLEAN.assign(x=CLEAN.x.map(write))
    assert_allclose(
        apply_suggested_conversion(get_error_message(formula, data), data.x),
        AMOUNTS,
        rtol=TOLERANCE,
    )


@pytest.mark.parametrize("pattern", ["(${:,})", "\u2212{}", "-${}", "$-{}", "{}-"])
def test_suggested_conversion_preserves_sign(pattern):
    data = CLEAN.assign(x=CLEAN.x.map(pattern.format))
    assert_allclose(
        apply_suggested_conversion(get_error_message("y ~ x", data), data.x),
        -AMOUNTS,
        rtol=TOLERANCE,
    )


@pytest.mark.parametrize("missing", [[], ["?"], ["-", "."]])
@pytest.mark.parametrize(
    ("write", "option"),
    [
        (lambda x: swap_separators(str(x)), "decimal=','"),
        ("{:,}".format, "thousands=','"),
        (lambda x: swap_separators(f"{x:,}"), "thousands='.', decimal=','"),
        (lambda x: f"{x:,}".replace(",", " "), "thousands=' '"),
    ],
)
def test_suggested_options_parse_separators_and_missing_tokens(write, option, missing):
    data = CLEAN.assign(x=[*missing, *map(write, AMOUNTS[len(missing) :])])
    expected = CLEAN.x.mask(CLEAN.index < len(missing))
    message = get_error_message("y ~ x", data)
    assert option in message
    assert ("na_values=" in message) == bool(missing)
    assert_allclose(read_with_suggested_options(message, data).x, expected, rtol=TOLERANCE)
    assert_allclose(apply_suggested_conversion(message, data.x), expected, rtol=TOLERANCE)


def test_ambiguous_comma_suggests_thousands_and_decimal(sample_data):
    message = get_error_message("y ~ z", sample_data.assign(z=sample_data.z.map("{}0,000".format)))
    assert "thousands=','" in message
    assert "decimal=','" in message


def test_mixed_units_are_not_stripped():
    data = CLEAN.assign(x=[f"{x} {'kg' if k % 2 else 'lb'}" for k, x in enumerate(AMOUNTS)])
    message = get_error_message("y ~ x", data)
    assert "units differ" in message
    assert ".str.replace" not in message


@pytest.mark.parametrize(
    "levels",
    [
        ["placebo", "10mg", "20mg", "40mg", "80mg"],
        ["0.5 mg/kg", "1 mg/kg", "2 mg/kg"],
        ["36 months", "60 months"],
        [f"{k}-{k + 4} years" for k in range(0, 80, 5)],
        [f"${k},000 to ${k},999" for k in range(1, 15)],
        [f"plot{k}" for k in range(20)],
        [f"ID {k}" for k in range(20)],
        [f"{k}th" for k in range(4, 20)],
        [f"{row}{seat}" for row in range(1, 12) for seat in "ABC"],
        [f"{k} {name} Street" for k, name in enumerate("ABCDEFGHIJKL")],
    ],
)
def test_labels_with_digits_remain_categorical(levels):
    data = {"x": levels * 2, "y": np.sin(np.arange(2 * len(levels)))}
    assert ols.fit("y ~ x", data).rank == len(levels)
