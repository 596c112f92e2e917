"""Notes on models that use fewer rows than they could, or different rows from each other."""

import numpy as np
import pandas as pd
import pytest

import olsformula as ols

NOTE = "cannot be compared"


@pytest.fixture(scope="module")
def data():
    random = np.random.default_rng(1)
    frame = pd.DataFrame(random.normal(size=(200, 4)), columns=["x", "a", "b", "y"])
    frame = frame.assign(y=frame.y + 3 * frame.x + 20, g=np.arange(200) // 4)
    frame.loc[:4, "x"] = frame.loc[2:20, "a"] = frame.loc[15:29, "b"] = np.nan
    return frame


@pytest.mark.parametrize("statistic", ["aic", "bic", "llf"])
def test_compare_notes_likelihoods_on_different_row_counts(data, statistic):
    models = [ols.fit("y ~ x", data), ols.fit("y ~ x + a", data)]
    assert NOTE in str(ols.compare(models, statistics=[statistic]))
    assert NOTE not in str(ols.compare(models))


def test_compare_notes_other_rows_and_responses_of_equal_count(data):
    def format_comparison(formula, rows):
        models = [ols.fit("y ~ x", data[50:100]), ols.fit(formula, rows)]
        return " ".join(str(ols.compare(models, statistics=["aic"])).split())

    assert NOTE in format_comparison("y ~ x", data[100:150])
    assert NOTE in format_comparison("log(y) ~ x", data[50:100])
    assert NOTE not in format_comparison("y ~ x + offset(a)", data[50:100][::-1])


@pytest.mark.parametrize("absorbed", ["", " | g"])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_step_summary_counts_the_rows_that_update_adds(data, absorbed, is_streamed, tmp_path):
    source = (lambda: [data[:90], data[90:]]) if is_streamed else data
    full = ols.fit("y ~ x + a + b" + absorbed, source)
    selected = full.step(k=20)
    assert selected.nobs == full.nobs == 170
    assert selected.update().nobs == 195
    selected.save(tmp_path / "model.json")
    for model in (selected, ols.load(tmp_path / "model.json"), selected.with_cov("HC1")):
        assert "update() would add 25 rows" in str(model.summary())
    assert "would add" not in str(selected.update().summary())
