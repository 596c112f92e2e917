import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import olsformula as ols

TOLERANCE = 1e-9


def test_tidy_matches_statsmodels(sample_data: pd.DataFrame) -> None:
    tidy, reference_model = (
        ols.fit("y ~ x + z", sample_data).tidy(0.1),
        smf.ols("y ~ x + z", sample_data).fit(),
    )
    expected = [
        reference_model.params,
        reference_model.bse,
        reference_model.tvalues,
        [9] * 3,
        reference_model.pvalues,
        reference_model.conf_int(0.1),
    ]
    assert list(tidy) == ["estimate", "se", "t", "df", "pvalue", "lower", "upper"]
    assert list(tidy.index) == ["Intercept", "x", "z"]
    assert_allclose(tidy, np.column_stack(expected), rtol=TOLERANCE)


def test_glance_matches_model_attributes(sample_data: pd.DataFrame) -> None:
    model = ols.fit("y ~ x", sample_data)
    [row] = model.glance().to_dict("records")
    assert row.pop("cov_type") == "classical"
    assert row == {name: getattr(model, str(name)) for name in row}


def test_augment_preserves_input_rows(sample_data: pd.DataFrame) -> None:
    data = sample_data.assign(x=sample_data["x"].where(sample_data["x"] != 3)).set_index("cl")
    augmented = ols.fit("y ~ x + g", data, weights=data["w"].to_numpy()).augment()
    reference_model = smf.wls("y ~ x + g", data.dropna(), weights=data.dropna()["w"]).fit()
    assert list(augmented) == ["y", "x", "g", ".fitted", ".resid"]
    assert augmented.index.equals(data.index)
    assert list(augmented["g"]) == list(data["g"])
    assert_allclose(
        augmented[".fitted"], np.insert(reference_model.predict(), 2, np.nan), rtol=TOLERANCE
    )
    assert_allclose(augmented[".resid"], data["y"] - augmented[".fitted"], rtol=TOLERANCE)


def test_augment_rejects_column_name_collision(sample_data: pd.DataFrame) -> None:
    model = ols.fit(".resid ~ x", sample_data.rename(columns={"y": ".resid"}))
    with pytest.raises(ols.DataError, match="Rename"):
        model.augment()


@pytest.mark.parametrize("response", ["y", "log(y)", "scale(y)", "I(y > 8)"])
def test_augment_on_training_rows_matches_default(sample_data: pd.DataFrame, response: str) -> None:
    model = ols.fit(f"{response} ~ scale(x) + g + offset(z)", sample_data)
    recomputed = model.augment(sample_data.iloc[[7, 2, 3]])
    pd.testing.assert_frame_equal(
        recomputed, model.augment().iloc[[7, 2, 3]], check_categorical=False
    )


def test_augment_does_not_require_response(sample_data: pd.DataFrame) -> None:
    model = ols.fit("y ~ x + g", sample_data, weights="w")
    new = pd.DataFrame({"x": [1.0, np.nan, 2.0], "g": ["a", "b", "new"]}, list("pqr"))
    augmented = model.augment(new, unseen="nan")
    assert list(augmented) == ["x", "g", ".fitted"]
    assert augmented[".fitted"].equals(model.predict(new, unseen="nan"))
    assert model.augment(new.assign(y=np.nan).head(1))[".resid"].isna().all()


def test_loaded_model_omits_residuals_for_stateful_response(
    sample_data: pd.DataFrame, tmp_path
) -> None:
    for response, has_residuals in (("log(y)", True), ("scale(y)", False)):
        ols.fit(f"{response} ~ x", sample_data).save(tmp_path / "model.json")
        augmented = ols.load(tmp_path / "model.json").augment(sample_data.head(3))
        assert (".resid" in augmented) == has_residuals
