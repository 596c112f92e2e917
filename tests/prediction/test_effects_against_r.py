import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import olsformula as ols

COLUMNS = ["estimate", "se", "t", "df", "pvalue", "lower", "upper"]
TOLERANCE = 1e-8
R_DIFFERENCE_ERROR = 2e-6  # where R differentiates numerically
R_MVT_ERROR = 2e-3  # absolute, in a p-value: mvtnorm simulates
R_QMVT_ERROR = 2e-2  # In a critical value derived from simulated p-values.
R_ROUNDED_F = 5e-4
R_NONCENTRALITY_ERROR = 1e-4  # effectsize finds it with a general optimizer


@pytest.fixture(autouse=True)
def ignore_fit_warnings():
    with warnings.catch_warnings(action="ignore", category=ols.OlsFormulaWarning):
        yield


def fit_case(case, data):
    return ols.fit(case["formula"], data, **(case["fit"] or {}))


def normalize_labels(values):
    return [f"{v:g}" if isinstance(v, float) else str(v).upper() for v in values]


def assert_estimates(table, expected, tolerance=TOLERANCE, simulated=False):
    assert list(table.columns) == COLUMNS
    for column in COLUMNS:
        actual, reference = table[column].to_numpy(), np.array(expected[column], dtype=float)
        atol = tolerance / 100
        if column == "pvalue":
            atol = R_MVT_ERROR if simulated else tolerance
        elif column in ("lower", "upper"):
            atol = table.se.fillna(0).max() * (R_QMVT_ERROR if simulated else tolerance)
        assert_allclose(actual, reference, tolerance, atol, err_msg=column)


def assert_labels(table, labels):
    actual = [normalize_labels(table.index.get_level_values(k)) for k in range(table.index.nlevels)]
    assert sorted(actual) == sorted(map(normalize_labels, labels.values()))


def test_margins_match_r(r_margins, data):
    case, labels = r_margins, r_margins["labels"]
    table = fit_case(case, data).margins(case["variables"], case["by"], case["at"])
    names = [
        term if contrast in ("dY/dX", "1 - 0") else f"{term}[T.{contrast.split(' - ')[0]}]"
        for term, contrast in zip(labels["term"], labels["contrast"], strict=True)
    ]
    levels = table.index.names[1:]
    expected = list(
        zip(
            normalize_labels(names),
            *(normalize_labels(labels[level]) for level in levels),
            strict=True,
        )
    )
    actual = [tuple(normalize_labels(key if levels else [key])) for key in table.index]
    assert sorted(actual) == sorted(expected)
    assert_estimates(
        table.iloc[list(map(actual.index, expected))], case["table"], R_DIFFERENCE_ERROR
    )


def test_lin_estimator_matches_r(r_lin, data):
    effect = fit_case(r_lin, data).margins("treated").loc["treated"]
    for column in ("estimate", "se", "df"):
        assert effect[column] == pytest.approx(r_lin[column], TOLERANCE)


def test_means_trends_and_contrasts_match_r(r_means, data):
    model, call = fit_case(r_means, data), r_means["call"]
    means = model.emtrends(**call) if "var" in call else model.emmeans(**call)
    tolerance = R_DIFFERENCE_ERROR if "var" in call else TOLERANCE
    assert_labels(means.table, r_means["table"]["labels"])
    assert_estimates(means.table, r_means["table"], tolerance)
    for contrast in r_means["contrasts"]:
        table = means.contrast(**contrast["call"])
        simulated = "Dunnett" in str(table) or "multivariate" in str(table)
        assert_labels(table, contrast["table"]["labels"])
        assert_estimates(table, contrast["table"], tolerance, simulated)


def test_letters_match_r(r_letters, data):
    means = fit_case(r_letters, data).emmeans(**r_letters["call"], alpha=r_letters["alpha"])
    table = means.letters(r_letters["adjust"]).sort_values("estimate")
    assert list(table.letters) == [
        r_letters["letters"][k] for k in np.argsort(r_letters["estimate"])
    ]


def test_joint_tests_match_r(r_joint_tests, data):
    table = fit_case(r_joint_tests, data).joint_tests(r_joint_tests["by"])
    if r_joint_tests["by"]:  # R lists each term for all groups in turn
        terms = table.index.get_level_values("term")
        table = table.iloc[np.argsort(terms.factorize()[0], kind="stable")]
    assert_labels(table, r_joint_tests["labels"])
    assert list(table.columns) == ["F", "df_num", "df_denom", "pvalue"]
    assert_allclose(table.F, r_joint_tests["F"], atol=R_ROUNDED_F)
    for column in table.columns[1:]:
        assert_allclose(table[column], r_joint_tests[column], TOLERANCE, err_msg=column)


def test_effect_sizes_match_r(r_effect_sizes, data):
    case = r_effect_sizes
    table = fit_case(case, data).anova(case["type"], effect_size=True).iloc[:-1]
    rows = [case["terms"].index(term) for term in table.index]
    for column in ("eta_sq_partial", "omega_sq_partial", "eta_sq_lower", "eta_sq_upper"):
        atol = R_NONCENTRALITY_ERROR * (column == "eta_sq_lower")
        assert_allclose(table[column], np.take(case[column], rows), TOLERANCE, atol, err_msg=column)


def test_standardized_coefficients_match_r(r_standardized, data):
    model = fit_case(r_standardized, data)
    table = model.tidy(standardize=True)
    assert table.index.equals(model.params.index)
    for column in ("estimate", "se"):
        assert_allclose(table[column].dropna(), r_standardized[column], TOLERANCE, 1e-14)


def test_calibration_matches_r(r_calibration, standards):
    case = r_calibration
    table = fit_case(case, standards).inverse_predict(
        case["y"], case["replicates"], weights=case["weight"]
    )
    assert list(table.columns) == ["estimate", "se", "lower", "upper"]
    assert_allclose(table.iloc[0], [case[column] for column in table], TOLERANCE)


def test_reference_files_are_all_used():
    test_file = Path(__file__)
    recorded = (test_file.parents[1] / "reference" / "effects").glob("*.jsonl")
    used_names = re.findall(r"^def test_\w+\(r_(\w+)", test_file.read_text(), re.MULTILINE)
    assert {path.stem for path in recorded} == set(used_names)
