"""Errors for misparsed files and misspelled names give the cause and a working fix."""

import io
import re

import numpy as np
import pandas as pd
import pytest

import olsformula as ols

TOLERANCE = 1e-10
FORMULA = "y ~ x + g"


def get_error_message(formula, data, **options):
    with pytest.raises(ols.OlsFormulaError) as caught:
        ols.fit(formula, data, **options)
    return str(caught.value)


def parse_csv(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


def assert_same_params(model, expected):
    np.testing.assert_allclose(model.params, expected.params, rtol=TOLERANCE)


@pytest.mark.parametrize("separator", [";", "\t", "|", " "])
def test_wrong_separator_error_suggests_sep(separator, sample_data):
    text = sample_data.to_csv(sep=separator, index=False)
    message = get_error_message(FORMULA, parse_csv(text))
    assert repr(separator.join(sample_data.columns)) in message
    assert "env=" not in message
    suggestion = eval(re.search(r"sep=(\S+) in", message)[1])
    assert_same_params(
        ols.fit(FORMULA, parse_csv(text, sep=suggestion)), ols.fit(FORMULA, sample_data)
    )


@pytest.mark.parametrize("title", ["Yields,,,,,,\n", "Yields of 2024\n\n", "sep=,\n"])
def test_title_line_error_suggests_header(title, sample_data):
    text = title + sample_data.to_csv(index=False)
    message = get_error_message(FORMULA, parse_csv(text))
    assert title[:4] in message
    assert "header=1" in message
    assert "env=" not in message
    assert_same_params(ols.fit(FORMULA, parse_csv(text, header=1)), ols.fit(FORMULA, sample_data))


def test_env_is_suggested_only_without_similar_name(sample_data):
    assert "env=" not in get_error_message("y ~ X", sample_data)
    assert "env=" not in get_error_message("y ~ I(x - knott)", sample_data, env={"knot": 3})
    assert re.search(
        r"columns are 'y', 'x'.*env=\{'knot'", get_error_message("y ~ I(x - knot)", sample_data)
    )


@pytest.mark.parametrize("formula", ["y ~ {} + z", "{} ~ z", "y ~ z + log({})"])
@pytest.mark.parametrize(
    "name", ["R&DSpend", "CO(GT)", "body mass", "price ($)", "rate %", "km/l", "2nd", "Owner's age"]
)
def test_unquoted_name_error_suggests_backticks(name, formula, sample_data):
    data = sample_data.rename(columns={"x": name})
    message = get_error_message(formula.format(name), data)
    assert f"`{name}`" in message
    suggestion = re.search("Write: (.*)", message)[1]
    assert_same_params(ols.fit(suggestion, data), ols.fit(formula.format("x"), sample_data))


def test_suggested_name_includes_backticks(sample_data):
    assert "`body mass`" in get_error_message(
        "y ~ body_mass", sample_data.rename(columns={"x": "body mass"})
    )


@pytest.mark.parametrize("notes", [0, 1])
def test_empty_trailing_column_error_suggests_exclusion(notes, sample_data):
    lines = sample_data[["y", "x", "g"]].to_csv(index=False).splitlines()
    data = parse_csv("\n".join(line + "," + "5" * (0 < k <= notes) for k, line in enumerate(lines)))
    suggestion = re.search("write (.*)", get_error_message("y ~ .", data))[1]
    assert suggestion == ". - `Unnamed: 3`"
    assert_same_params(ols.fit(f"y ~ {suggestion}", data), ols.fit(FORMULA, sample_data))


def test_dropped_level_error_explains_cause(sample_data):
    model = ols.fit(FORMULA, sample_data.assign(x=sample_data.x.mask(sample_data.g == "c")))
    with pytest.raises(ols.DataError, match=r"Every row of 'c' was dropped.*in 'x'"):
        model.predict(sample_data)
    with pytest.raises(ols.DataError, match=r"known levels are 'a', 'b'\. To predict"):
        model.predict({"x": 1, "g": "new"})


@pytest.mark.parametrize("column", ["cl", "g", "x"])
def test_cluster_list_of_wrong_length_raises(column, sample_data):
    message = get_error_message("y ~ x", sample_data, cluster=sample_data[column].tolist()[1:])
    assert "'cluster' has 11 values, but the data has 12 rows" in message


def test_short_numeric_cluster_list_is_treated_as_values(sample_data):
    assert "'cluster' has 3 values" in get_error_message("y ~ x", sample_data, cluster=[1, 2, 3])


def test_predict_rejects_confidence_level_as_alpha(sample_data):
    with pytest.raises(ols.OlsFormulaError, match=r"pass alpha=0\.1"):
        ols.fit("y ~ x", sample_data).predict(alpha=0.9)


def test_nondeterministic_source_error_suggests_materializing(sample_data):
    passes = iter([sample_data, sample_data.assign(y=np.nextafter(sample_data.y, 0))])
    assert re.search(
        r"last digits.*collect.*persist", get_error_message(FORMULA, lambda: [next(passes)])
    )
