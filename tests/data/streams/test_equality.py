"""Streamed fits match in-memory fits for any chunking."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import olsformula as ols

TERMS = [
    "x", "z", "g", "g * x", "h:x", "size", "flag", "day", "factor(k)", "C(g, sum)", "factor(size)",
    "as.factor(g)", 'relevel(g, "d")', "relevel(factor(k), 2)", "interaction(h, flag)",
    "as.numeric(size)", "as.numeric(factor(g))", "factor(as.character(k))", "ordered(k)",
    'ifelse(x > 3, "high", g)', 'ifelse(x > 3, "high", k)', 'I(g == "b")', 'I(h %in% c("u"))',
    'I(size > "S")', "is.na(z)", "scale(z)", "scale(log(x) - mean(z))", "I(x - median(z))",
    "I(x / max(x))", "poly(x, 3)", "poly(x, z, degree = 2)", "bs(x, df = 5)", "ns(z, df = 3)",
    'cr(x, df = 3, constraints = "center")', "cut(x, 3)", "offset(scale(x)) + z", "twice(x)",
    "0 + g", "1",
]  # fmt: skip
OPTIONS = [
    {},
    {"weights": "w"},
    {"offset": "z"},
    {"subset": "g != 'C'"},
    {"subset": "x > mean(x) - 1 & size != 'M'", "weights": "w"},
]
ENV = {"twice": lambda x: 2 * x}


@pytest.mark.parametrize("term", TERMS)
def test_streamed_term_matches_in_memory(term, rows, chunked, assert_same):
    model = ols.fit(f"y ~ {term}", chunked(rows), env=ENV)
    expected = ols.fit(f"y ~ {term}", rows, env=ENV)
    assert_same(model, expected)
    np.testing.assert_allclose(model.predict(rows[:9]), expected.predict(rows[:9]))


@pytest.mark.filterwarnings("ignore::olsformula.OlsFormulaWarning")  # some pairs are aliased
@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    terms=st.lists(st.sampled_from(TERMS), min_size=1, max_size=2),
    options=st.sampled_from(OPTIONS),
    cuts=st.lists(st.integers(0, 240), max_size=8),
)
def test_random_chunking_matches_in_memory(terms, options, cuts, rows, chunked, assert_same):
    formula = f"y ~ {' + '.join(terms)}"
    model = ols.fit(formula, chunked(rows, cuts), env=ENV, **options)
    assert_same(model, ols.fit(formula, rows, env=ENV, **options))


def test_single_row_chunks_match_in_memory(rows, chunked, assert_same):
    formula, data = "scale(y) ~ poly(x, 2) + g + z", rows[-40:]
    assert_same(ols.fit(formula, chunked(data, range(40))), ols.fit(formula, data))


@pytest.mark.parametrize(
    ("formula", "options", "passes"),
    [
        ("y ~ log(x) * z + flag", {"weights": "w"}, 1),
        ("y ~ x + I(g == 'b')", {"subset": "h != 'u'"}, 1),
        ("y ~ bs(x, knots = 3, Boundary.knots = c(1, 5))", {}, 1),
        ("y ~ factor(h, levels = c('u', 'v'))", {}, 1),
        ("y ~ g * x + scale(z) + factor(k) + C(h, sum)", {}, 2),
        ("y ~ poly(x, 3)", {}, 2),
        ("y ~ ns(x, df = 3)", {}, 3),
        ("y ~ size", {}, 3),  # one category has no rows
    ],
)
def test_pass_count_matches_formula_requirements(formula, options, passes, rows, chunked):
    # Large enough to skip iterative refinement.
    source = chunked(pd.concat([rows] * 50), [4000, 8000])
    ols.fit(formula, source, **options)
    assert source.passes == passes


def test_fully_dropped_level_is_removed_from_stream(rows, chunked, assert_same):
    data = rows.assign(x=rows.x.mask(rows.g == "a"))
    options = {"contrasts": {"g": [[1, 0], [0, 1], [-1, -1]]}}  # fits only the remaining levels
    model = ols.fit("y ~ x + g", chunked(data), **options)
    assert model.levels["g"] == ["b", "C", "d"]
    assert_same(model, ols.fit("y ~ x + g", data, **options))


@pytest.mark.parametrize("missing_value", [np.nan, None, pd.NaT])
@pytest.mark.parametrize("chunk_index", [0, 1])
def test_all_missing_chunk_is_dropped(missing_value, chunk_index, rows, assert_same):
    formula = "y ~ scale(x) + relevel(g, 'd') + flag + size + I(day > '2025-01-01')"
    chunks = [rows[:100], rows[100:]]
    chunks.insert(chunk_index, pd.DataFrame(missing_value, range(5), rows.columns))
    model, expected = ols.fit(formula, lambda: chunks), ols.fit(formula, rows)
    pd.testing.assert_series_equal(model.params, expected.params, rtol=1e-9)
    assert model.dropped["y"] == 5


def test_dtypes_may_differ_between_chunks(rows, assert_same):
    formula = "y ~ factor(k) + flag + day + g"
    first = rows[:100].astype({"k": "int8", "day": "M8[s]", "g": "category"})
    second = rows[100:].astype({"k": float, "day": "M8[ns]", "flag": int})
    expected = ols.fit(formula, rows.astype({"flag": int}))
    assert_same(ols.fit(formula, lambda: [first, second]), expected)


def test_text_in_last_chunk_of_numeric_column_raises(rows, tmp_path, assert_same):
    path = tmp_path / "rows.csv"
    rows.assign(k=rows.k.astype(str).mask(rows.g == "a", "other")).to_csv(path)

    def fit_csv(formula, **read_options):
        return ols.fit(formula, lambda: pd.read_csv(path, chunksize=50, **read_options))

    with pytest.raises(ols.DataError, match=r"'other'.*dtype=\{'k': str\}.*na_values="):
        fit_csv("y ~ k")
    assert_same(
        fit_csv("y ~ factor(k)", dtype={"k": str}), ols.fit("y ~ factor(k)", pd.read_csv(path))
    )
    assert_same(
        fit_csv("y ~ k", na_values="other"),
        ols.fit("y ~ k", rows.assign(k=rows.k.mask(rows.g == "a"))),
    )


def test_per_chunk_categories_are_merged(rows, chunked, assert_same):
    chunks = [chunk.astype({"g": "category"}) for chunk in chunked(rows).frames]
    expected = ols.fit("y ~ g", rows.astype({"g": "category"}))
    assert_same(ols.fit("y ~ g", lambda: chunks), expected)


def test_streamed_fit_is_accurate_with_large_mean(sample_data, chunked):
    model = ols.fit("y ~ t", chunked(sample_data.assign(t=1.7e9 + sample_data.x), [3, 7]))
    assert model.rsquared == pytest.approx(0.968281, abs=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_streamed_fit_detects_aliased_column(dtype, rows, chunked):
    data = rows.assign(x2=rows.x * 0.3).astype({"x": dtype, "x2": dtype})
    with pytest.warns(ols.OlsFormulaWarning, match=r"x2 = 0.3\*x"):
        assert ols.fit("y ~ x + x2", chunked(data)).rank == 2


@pytest.mark.parametrize("codes", [("01", "02"), ("1.0", "1.5"), ("TRUE", "FALSE")])
def test_codes_parsed_in_some_chunks_only_raise(codes, rows, tmp_path):
    path = tmp_path / "rows.csv"
    code = rows.flag.map(dict(zip([True, False], codes, strict=True)))
    rows.assign(code=code.mask(rows.g == "a", "other")).to_csv(path)
    with pytest.raises(ols.DataError, match="text in some chunks only"):
        ols.fit("y ~ factor(code)", lambda: pd.read_csv(path, chunksize=50))


def test_codes_with_lost_leading_zeros_raise(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("y,code\n1,01\n2,02\n4,01\n3,1\n5,2A\n7,2A\n")
    with pytest.raises(ols.DataError, match="dtype=str"):
        ols.fit("y ~ factor(code)", lambda: pd.read_csv(path, chunksize=3))
    model = ols.fit("y ~ factor(code)", lambda: pd.read_csv(path, chunksize=3, dtype={"code": str}))
    assert model.rank == 4


def test_mixed_numeric_and_string_codes_raise():
    with pytest.raises(ols.DataError, match=r"number 1 and the text '01'.*dtype="):
        ols.fit("y ~ factor(code)", {"y": [1, 2, 4, 3, 5], "code": [1, 2, "01", "2A", "2A"]})


def test_mixed_categorical_and_numeric_chunks_raise(rows):
    with pytest.raises(ols.DataError, match="categories in some chunks and numbers"):
        ols.fit("y ~ factor(k)", lambda: [rows[:100], rows[100:].astype({"k": "category"})])


def test_large_float_ids_in_one_chunk_raise(rows):
    data = rows.assign(id=10**18 + 1001 * rows.k.astype(int))
    chunks = [data[:100], data[100:].astype({"id": float})]
    for source in (pd.concat(chunks), lambda: chunks):
        with pytest.raises(ols.DataError, match="too long for float64"):
            ols.fit("y ~ factor(id)", source)


def test_chunks_with_different_time_zones_match_in_memory(sample_data, assert_same):
    data = sample_data.assign(t=pd.date_range("2024-01-01", periods=12, freq="7h", tz="UTC"))
    chunks = [data[:6].assign(t=data.t.dt.tz_convert("Asia/Tokyo")), data[6:]]
    assert_same(ols.fit("y ~ as.Date(t)", lambda: chunks), ols.fit("y ~ as.Date(t)", data))
