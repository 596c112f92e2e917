"""Warnings for near-duplicate labels and labels that resemble missing values."""

import numpy as np
import pandas as pd
import pytest

import olsformula as ols

DISTINCT_LABELS = [f"town {k}x" for k in "abcdefghijklmnopqrst"]
FIT_CALLS = [
    lambda data: ols.fit("y ~ g", data),
    lambda data: ols.fit("y ~ x", data, cluster="g"),
    lambda data: ols.fit("y ~ x", data).with_cov("CR2", cluster="g"),
    lambda data: ols.fit("y ~ x", lambda: [data[:21], data[21:]], cluster="g"),
]


def make_labeled_data(labels):
    g = (DISTINCT_LABELS + labels) * 2
    return pd.DataFrame({"g": g, "x": np.cos(range(len(g))), "y": np.sin(np.arange(len(g)) ** 2)})


@pytest.mark.parametrize("fit_model", FIT_CALLS)
@pytest.mark.parametrize(
    "labels",
    [
        ["St. John's", "St John\u2019s"],
        ["New York", "New\u00a0York", "new-york"],
        ["18-24", "18\u201324"],
        ["AB", "\uff21\uff22", "AB\u200b"],
    ],
)
def test_near_duplicate_labels_warn(labels, fit_model):
    with pytest.warns(ols.OlsFormulaWarning, match="differ only in") as caught:
        fit_model(make_labeled_data(labels))
    assert all(repr(label) in str(caught[0].message) for label in labels)


@pytest.mark.parametrize("fit_model", FIT_CALLS)
@pytest.mark.parametrize("mark", ["NA", "nan"])
def test_missing_value_tokens_warn(mark, fit_model):
    data = make_labeled_data([mark])
    with pytest.warns(ols.OlsFormulaWarning, match=rf"'{mark}'.*mask\(column.isin\(\['{mark}'\]"):
        fit_model(data)
    assert fit_model(data.assign(g=data.g.mask(data.g.isin([mark]))).dropna()).nobs == 2 * len(
        DISTINCT_LABELS
    )


def test_significant_punctuation_distinguishes_labels():
    labels = ["A", "A+", "A-", "C#", "C++", "t-1", "t1", "v1.5", "v15", "Na", "None"]
    assert ols.fit("y ~ g", make_labeled_data(labels)).rank == len(DISTINCT_LABELS) + len(labels)


def test_saved_file_omits_cluster_labels(tmp_path):
    with pytest.warns(ols.OlsFormulaWarning, match="Smith"):
        model = ols.fit("y ~ x", make_labeled_data(["J. Smith", "J Smith"]), cluster="g")
    model.save(tmp_path / "model.json")
    assert "Smith" not in (tmp_path / "model.json").read_text()
