"""Results as DataFrames with stable columns, by coefficient, model or data row."""

from itertools import compress
from typing import Any

import pandas as pd

from olsformula.data.readers import to_pandas
from olsformula.estimation.estimability import find_unidentified
from olsformula.estimation.result import FitResult
from olsformula.exceptions import DataError, format_list
from olsformula.inference.hypotheses import build_estimates_table
from olsformula.inference.multiple_testing import adjust_table
from olsformula.prediction.predict import evaluate_new_response, open_newdata, predict_means
from olsformula.prediction.standardize import estimate_standardized
from olsformula.tables.results import ResultTable, build_result_table

_STANDARDIZED_NOTE = (
    "The response and the numeric predictors are in standard deviations. Factors are not."
)


def build_tidy_table(
    fit: FitResult, names: pd.Index, alpha: float, standardize: bool, adjust: str | None
) -> ResultTable:
    """Build the coefficient table of `fit`, indexed by `names`."""
    response, notes = fit.design.formula.response, []
    if unidentified_names := list(compress(fit.design.column_names, find_unidentified(fit))):
        notes.append(
            "Not identified, and so changing with the order of terms or levels: "
            f"{format_list(unidentified_names)}."
        )
    title, source, estimates = f"Coefficients for {response}", fit, fit.coefficient_estimates
    if standardize:
        title = f"Standardized coefficients for {response}"
        source, estimates = estimate_standardized(fit)
        notes.insert(0, _STANDARDIZED_NOTE)
    frame = estimates.to_frame(names, alpha)
    coordinates = source.coefficients.coordinates
    frame, adjustment_notes = adjust_table(frame, adjust, alpha, source.covariance, coordinates)
    return build_estimates_table(fit, frame, title, alpha, *notes, *adjustment_notes)


def build_glance_table(fit: FitResult) -> ResultTable:
    """Build the one-row table of fit statistics."""
    return build_result_table(
        pd.DataFrame([collect_fit_statistics(fit)]), f"Fit of {fit.design.formula.response}"
    )


def collect_fit_statistics(fit: FitResult) -> dict[str, object]:
    """Return the fit statistics by column name, in table order."""
    f, _, _, f_pvalue = fit.overall_test
    within_statistics = (
        {"rsquared_within": fit.rsquared_within} if fit.design.formula.absorbed_factors else {}
    )
    return {
        "nobs": fit.counts.nobs,
        "df_model": fit.df_model,
        "df_resid": fit.df_resid,
        "rsquared": fit.rsquared,
        "rsquared_adj": fit.rsquared_adj,
        **within_statistics,
        "sigma": fit.sigma,
        "ssr": fit.ssr,
        "fvalue": f,
        "f_pvalue": f_pvalue,
        "llf": fit.llf,
        "aic": fit.aic,
        "bic": fit.bic,
        "cov_type": fit.covariance.name,
    }


def build_augmented_frame(fit: FitResult, newdata: Any, unseen: str) -> pd.DataFrame:
    """Return the model's input columns with ``.fitted`` and, if available, ``.resid``."""
    names = [name for name in fit.spec.columns if isinstance(name, str)]
    if newdata is None:
        frame = fit.require_frame("augment() without newdata")
        data = frame.data
        results = {
            ".fitted": frame.scatter_to_input_rows(fit.compute_fitted_values(frame)),
            ".resid": frame.scatter_to_input_rows(fit.compute_residuals(frame)),
        }
    else:
        data = open_newdata(fit, newdata)
        frame, mean = predict_means(fit, data, unseen)
        results = {".fitted": frame.scatter_to_input_rows(mean)}
        if (response := evaluate_new_response(fit, data)) is not None:
            results[".resid"] = response - results[".fitted"]
        names = [name for name in names if name in data]
        data = data.select_columns(names)
    inputs = {name: to_pandas(data.columns[name]) for name in names}
    if conflicts := sorted(inputs.keys() & results.keys()):
        raise DataError(f"augment adds a column {conflicts[0]!r}. Rename the one in the model.")
    return pd.DataFrame(inputs | results, data.index.view())
