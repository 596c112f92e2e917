"""Text stays text when pandas writes a `ResultTable` that has lost its caption."""

import numpy as np
import pandas as pd
import pytest

import olsformula as ols


@pytest.fixture(scope="module")
def table():
    data = pd.DataFrame({"y": np.sin(np.arange(12)), "g": ["A", "R&D", "b 5%", "c|d"] * 3})
    return ols.fit("y ~ g", data).tidy()


CHANGES = {
    "transposed": lambda table: table.T,
    "rounded": lambda table: table.round(2),
    "cells": lambda table: table.reset_index(),
    "categorical": lambda table: table.reset_index(names="term").astype({"term": "category"}),
    "two_levels": lambda table: pd.concat({"a&b": table}, names=["x_%"]).T,
}


@pytest.mark.parametrize("change", CHANGES)
def test_latex_escapes_changed_tables(table, change):
    text = CHANGES[change](table).to_latex()
    assert r"R\&D" in text
    assert r"5\%" in text
    assert "%" not in text.replace(r"\%", "")
    assert "c|d" not in text


@pytest.mark.parametrize("change", CHANGES)
def test_markdown_escapes_changed_tables(table, change):
    text = CHANGES[change](table).to_markdown()
    assert len({line.replace(r"\|", "").count("|") for line in text.splitlines()}) == 1
    assert r"R\&D" in text


def test_latex_options_use_the_unescaped_column_names(table):
    name = "g[T.R&D]"
    text = table.T.to_latex(columns=[name], formatters={name: lambda _: "formatted"})
    assert r"R\&D" in text
    assert "formatted" in text
    assert "R&D" in table.to_latex(escape=False)
