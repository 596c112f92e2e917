import copy
import pickle

import numpy as np
import pandas as pd
import pytest

from olsformula.tables.results import build_result_table

NOTE = "Adjusted by Tukey's method."


@pytest.fixture
def dataframe():
    columns = {
        "estimate": [1.23456, -20.5, np.nan],
        "df": [54.0, 7.25, 54.0],
        "mean_sq": [143401583.98, 205.35, 1.0],
        "pvalue": [2.186027e-02, 1e-9, np.nan],
    }
    return pd.DataFrame(columns, pd.Index(["a", "secret", "c"], name="pair"))


@pytest.fixture
def table(dataframe):
    return build_result_table(dataframe.copy(), "Title", [NOTE])


def render_all_formats(table):
    return [str(table), repr(table), table._repr_html_(), table.to_html()]


def test_result_table_renders_title_values_and_notes(table):
    assert [line.split() for line in str(table).splitlines() if line.strip("=-")] == [
        ["Title"],
        ["pair", "estimate", "df", "mean_sq", "pvalue"],
        ["a", "1.2346", "54", "143401584", "0.022"],
        ["secret", "-20.5000", "7.25", "205.35", "1.0e-09"],
        ["c", "not", "estimable", "54", "1.0000"],
        NOTE.split(),
    ]
    for rendered in [*render_all_formats(table), table.to_markdown(), table.to_latex()]:
        assert "Title" in rendered
        assert "Tukey" in rendered


def test_result_table_equals_underlying_dataframe(table, dataframe):
    pd.testing.assert_frame_equal(table, dataframe, check_exact=True)
    assert type(table["df"]) is pd.Series
    assert table.to_csv() == dataframe.to_csv()
    assert table.to_html(index=False) == dataframe.to_html(index=False)


@pytest.mark.parametrize(
    "select",
    [
        lambda t: t.head(2),
        lambda t: t[t["pvalue"] < 0.05],
        lambda t: t.sort_values("pvalue").dropna()[["pvalue", "estimate"]],
        lambda t: pickle.loads(pickle.dumps(t.iloc[::-1].iloc[1:])),
    ],
)
def test_row_selection_keeps_notes_and_reports_row_count(table, select):
    assert f"{NOTE}\nThese are 2 of the table's 3 rows." in str(select(table))


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t * 2,
        lambda t: t.round(1),
        lambda t: t.T,
        lambda t: t.assign(pvalue=0.5),
        lambda t: t.assign(more=1),
        lambda t: t.rename(columns={"pvalue": "df", "df": "pvalue"}),
        lambda t: t.set_axis(["c", "secret", "a"]),
        lambda t: t.reset_index(),
        lambda t: t.reindex(["a", "z"]),
        lambda t: t.fillna(0),
        lambda t: t.iloc[:0],
        lambda t: t.iloc[[0, 0]],
        lambda t: t.describe(),
        lambda t: t.groupby("df").agg(["min", "max"]),
        lambda t: pd.concat([t, t]),
        lambda t: pd.concat({"x": t, "y": t}, axis=1),
    ],
)
def test_modified_table_renders_as_dataframe(table, dataframe, change):
    assert render_all_formats(change(table)) == render_all_formats(change(dataframe))


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.__setitem__("pvalue", t["pvalue"] * 3),
        lambda t: t.loc.__setitem__(("a", "pvalue"), 0.9),
        lambda t: t.iat.__setitem__((0, 0), 0.9),
        lambda t: t.loc.__setitem__("new", 1.0),
        lambda t: t.update(t.fillna(0)),
        lambda t: setattr(t, "index", ["c", "b", "a"]),
        lambda t: t.__imul__(2),
        lambda t: setattr(t.index, "name", "other"),
    ],
)
def test_in_place_modification_removes_notes(table, dataframe, change):
    untouched = copy.deepcopy(table)
    change(table)
    change(dataframe)
    assert (
        render_all_formats(table)
        == render_all_formats(pickle.loads(pickle.dumps(table)))
        == render_all_formats(dataframe)
    )
    assert NOTE in str(untouched)


def test_pickle_omits_dropped_rows(table):
    assert str(pickle.loads(pickle.dumps(table))) == str(table)
    assert b"secret" not in pickle.dumps(table.drop("secret"))


def test_hidden_columns_render_only_when_selected(dataframe):
    table = build_result_table(dataframe, "Title", hidden_columns=["mean_sq"])
    assert "mean_sq" in table
    assert "mean_sq" not in str(table)
    assert "205.35" in str(table[["mean_sq"]])


def test_index_levels_render_as_columns():
    index = pd.MultiIndex.from_product([[0.5, 2.0], ["OJ"]], names=["dose", "supp"])
    table = build_result_table(pd.DataFrame({"t": [1.0, 2.0]}, index), "Title")
    assert "0.5   OJ    1.000" in str(table)
    assert "| 2    | OJ   | 2.000 |" in table.to_markdown()
    assert r"2 & OJ & $2$&$.000$ \\" in table.to_latex()
    assert '<th scope="row">2</th><th scope="row">OJ</th>' in table.to_html()


def test_long_table_is_truncated_only_in_repr():
    table = build_result_table(pd.DataFrame({"t": np.arange(1000) + 0.5}), "Title")
    str_tokens, repr_tokens = (set(rendered.split()) for rendered in (str(table), repr(table)))
    assert {"0.500", "500.500", "999.500"} <= str_tokens
    assert {"0.500", "29.500", "960", "990.500", "999.500"} <= repr_tokens
    assert "500.500" not in repr_tokens
