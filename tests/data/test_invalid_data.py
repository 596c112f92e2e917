"""Data edge cases that other packages handle incorrectly."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import olsformula as ols

SIX_DIGIT_TOLERANCE = 5e-6
TOLERANCE = 1e-10
SLOPE = 1.16783


def approx_six_digits(expected):
    return pytest.approx(expected, rel=SIX_DIGIT_TOLERANCE)


def assert_same_estimates(actual, expected):
    pd.testing.assert_series_equal(actual.params, expected.params, rtol=TOLERANCE)


def get_error_message(formula, data, **arguments):
    with pytest.raises(ols.DataError) as caught:
        ols.fit(formula, data, **arguments)
    return str(caught.value)


def test_small_integers_do_not_overflow(sample_data):
    data = sample_data.assign(a=(10 * sample_data.x).astype("int8"))
    assert ols.fit("y ~ I(a*a)", data).rsquared == approx_six_digits(0.91783)


def test_comparison_propagates_missing_values(sample_data):
    model = ols.fit(
        "y ~ I(x > 6)", sample_data.assign(x=sample_data.x.mask(sample_data.x.isin([3, 8])))
    )
    assert model.nobs == 10
    assert model.params["I(x > 6)[T.True]"] == approx_six_digits(6.7)


def test_prediction_reuses_fitted_mean(sample_data):
    model = ols.fit("y ~ I(x - mean(x))", sample_data)
    assert model.predict(sample_data.head(2)).tolist() == approx_six_digits([2.89359, 4.06142])


def test_column_name_whitespace_is_stripped(sample_data):
    padded = sample_data.rename(columns={"x": " x "})
    model = ols.fit("y ~ x", padded)
    assert model.params["x"] == approx_six_digits(SLOPE)
    assert model.predict(padded).tolist() == approx_six_digits(model.predict(sample_data).tolist())


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_level_whitespace_is_stripped_and_blank_is_missing(sample_data, dtype):
    h = sample_data.h.tolist()
    h[0], h[1], h[3], h[5] = "u  ", "", "v ", "  "
    model = ols.fit("y ~ h", sample_data.assign(h=pd.Series(h, dtype=dtype)))
    assert_same_estimates(model, ols.fit("y ~ h", sample_data.drop(index=[1, 5])))


def test_levels_differing_only_in_case_warn(sample_data):
    with pytest.warns(ols.OlsFormulaWarning) as caught:
        model = ols.fit("y ~ h", sample_data.assign(h=sample_data.h.map({"u": "Yes", "v": "yes"})))
    assert model.rank == 2
    for text in (str(caught[0].message), str(model.summary())):
        assert "'Yes'" in text
        assert "'yes'" in text


@pytest.mark.parametrize(
    ("template", "expected_text"),
    [
        ("{},5", "4,5"),
        ("{},200", "4,200"),
        ("${}", "$4"),
        ("{}%", "4%"),
        ("2024-01-0{}", "2024-01-04"),
        ("0{}/01/2024", "04/01/2024"),
    ],
)
def test_numeric_and_date_strings_are_rejected(sample_data, template, expected_text):
    data = sample_data.assign(z=sample_data.z.map(template.format))
    message = get_error_message("y ~ z", data)
    assert expected_text in message
    assert "factor(z)" in message
    assert "pd.to_" in message
    assert ols.fit("y ~ factor(z)", data).rank == sample_data.z.nunique()


def test_numeric_string_error_shows_non_numeric_value(sample_data):
    message = get_error_message(
        "y ~ z", sample_data.assign(z=sample_data.z.astype(str).replace("9", "N/A"))
    )
    assert "N/A" in message
    assert "factor(z)" in message


@pytest.mark.parametrize("convert", [float, int, Decimal, np.float32])
def test_object_column_of_numbers_is_numeric(sample_data, convert):
    x = pd.Series([None, *map(convert, range(2, 13))], dtype=object)
    model = ols.fit("y ~ x", sample_data.assign(x=x))
    assert_same_estimates(model, ols.fit("y ~ x", sample_data.iloc[1:]))


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_date_slope_is_per_day(sample_data, unit):
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(sample_data.x, unit="D")
    model = ols.fit("y ~ day", sample_data.assign(day=days))
    assert model.params["day"] == approx_six_digits(SLOPE)
    predicted = model.predict(pd.DataFrame({"day": days.head(2).dt.as_unit(unit)}))
    assert predicted.tolist() == approx_six_digits([2.89359, 4.06142])


def test_duplicate_column_name_raises_only_when_used(sample_data):
    data = sample_data.rename(columns={"z": "x"})
    assert "'x'" in get_error_message("y ~ x", data)
    assert ols.fit("y ~ g", data).nobs == 12


@pytest.mark.parametrize("dtype", [object, "category"])
def test_empty_level_is_not_baseline(sample_data, dtype):
    data = sample_data.astype({"g": dtype})
    for model in (ols.fit("y ~ g", data[data.g != "a"]), ols.fit("y ~ g", data, subset="g != 'a'")):
        assert model.params.to_dict() == approx_six_digits({"Intercept": 9.35, "g[T.c]": 4.6})


def test_single_level_error_names_factor(sample_data):
    assert "g has only one level" in get_error_message(
        "y ~ x + g", sample_data[sample_data.g == "a"]
    )


@pytest.mark.parametrize("missing_value", [np.nan, None, pd.NA, pd.NaT, ""])
def test_all_missing_error_names_column(sample_data, missing_value):
    assert "'dose'" in get_error_message("y ~ x + dose", sample_data.assign(dose=missing_value))


def test_no_complete_rows_error_names_columns(sample_data):
    early = sample_data.x <= 6
    data = sample_data.assign(before=sample_data.x.where(early), after=sample_data.z.mask(early))
    message = get_error_message("y ~ before + after", data)
    assert "before" in message
    assert "after" in message


def test_invalid_values_raise_instead_of_being_dropped(sample_data):
    data = sample_data.set_axis([f"row{i}" for i in range(1, 13)])
    infinite = get_error_message("y ~ dose", data.assign(dose=data.x.replace(5, np.inf)))
    assert "dose" in infinite
    assert "row5" in infinite
    undefined = get_error_message("y ~ log(x - 3.5)", data)
    assert "log(x - 3.5)" in undefined
    assert "row3" in undefined
    assert "row4" not in undefined
    negative = get_error_message("y ~ x", data.assign(w=data.w.mask(data.x == 7, -1)), weights="w")
    assert "weight" in negative
    assert "row7" in negative


@pytest.mark.parametrize("term", ["poly(x, 2)", "scale(x)", "bs(x)", "ns(x, 2)", "cut(x, 2)"])
def test_stateful_transform_allows_missing_values(sample_data, term):
    incomplete_data = sample_data.assign(x=sample_data.x.mask(sample_data.x == 5))
    model = ols.fit(f"y ~ {term}", incomplete_data)
    assert model.nobs == 11
    assert_same_estimates(model, ols.fit(f"y ~ {term}", incomplete_data.dropna()))


def test_string_response_is_rejected(sample_data):
    assert "response h" in get_error_message("h ~ x", sample_data)


def test_boolean_response_is_coded_as_zero_or_one(sample_data):
    data = sample_data.assign(yes=sample_data.h == "v", one=(sample_data.h == "v").astype(float))
    assert_same_estimates(ols.fit("yes ~ x", data), ols.fit("one ~ x", data))


def test_weight_series_is_aligned_by_index(sample_data):
    model = ols.fit("y ~ x", sample_data.sort_values("z"), weights=sample_data.w)
    assert model.params["x"] == approx_six_digits(1.12401)
    assert "index" in get_error_message(
        "y ~ x", sample_data, weights=sample_data.w.set_axis(range(100, 112))
    )


def test_unseen_level_error_lists_fitted_levels(sample_data):
    model = ols.fit("y ~ g", sample_data)
    with pytest.raises(ols.DataError, match=r"(?s)'d'.*'a', 'b',? (and )?'c'"):
        model.predict(pd.DataFrame({"g": ["a", "d"]}))


def test_prediction_preserves_input_rows(sample_data):
    new = pd.DataFrame({"x": [1, None, 2]}, index=[7, 7, 3])
    predicted = ols.fit("y ~ x", sample_data).predict(new)
    expected = pd.Series([2.89359, np.nan, 4.06142], index=new.index)
    pd.testing.assert_series_equal(predicted, expected, rtol=SIX_DIGIT_TOLERANCE, check_names=False)


def test_weighted_prediction_interval_requires_weights(sample_data):
    model = ols.fit("y ~ x", sample_data, weights="w")
    pd.testing.assert_frame_equal(
        model.predict(sample_data, interval="prediction"),
        model.predict(sample_data[["x"]], interval="prediction", weights=sample_data.w),
    )
    with pytest.raises(ols.OlsFormulaError, match="weights"):
        model.predict(sample_data[["x"]], interval="prediction")
