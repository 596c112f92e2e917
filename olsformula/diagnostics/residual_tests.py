"""The residual tests by their conventional names. Each takes its options as keywords."""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.stats import shapiro

from olsformula.api_hints import UnknownKeywordError
from olsformula.diagnostics.autocorrelation import ResidualSeries, adopt_shift_panel
from olsformula.diagnostics.residuals import (
    ScaledResiduals,
    TestResult,
    encode_combinations,
    get_value_arrays,
    load_option_column,
)
from olsformula.diagnostics.specification_tests import (
    BreuschPaganTest,
    compute_fitted_powers,
    run_joint_addition_test,
    run_lack_of_fit_test,
    run_levene_test,
)
from olsformula.estimation.capabilities import check_capability
from olsformula.estimation.result import FitResult
from olsformula.estimation.update import expand_frequency_weights
from olsformula.exceptions import DataError, format_list
from olsformula.validation import check_choice, check_integer

_MAX_SHAPIRO_ROWS = 5000  # the range of Royston's (1995) p-value approximation
_MAX_CORRELATION_BIAS = 0.5  # in standard errors of the correlation


class ResidualTest(NamedTuple):
    """The result of a test on the residuals.

    Attributes
    ----------
    statistic
        Chi-squared, F, Shapiro and Wilk's W, or Durbin and Watson's d.
    df
        A number for chi-squared, a pair for F, and otherwise NaN.
    pvalue
        A small one is evidence against the assumption.
    """

    statistic: float
    df: float | tuple[float, float]
    pvalue: float


def run_residual_test(fit: FitResult, name: str, options: dict[str, Any]) -> ResidualTest:
    """Run the test called `name` on the residuals of `fit`, with the keywords `options`."""
    check_choice("name", name, _RESIDUAL_TESTS)
    run_test, requirement = _RESIDUAL_TESTS[name]
    _, *parameter_names = inspect.signature(run_test).parameters
    if unknown_options := [option for option in options if option not in parameter_names]:
        raise UnknownKeywordError(
            f"{name!r} takes {format_list(parameter_names) or 'no options'}, "
            f"not {format_list(unknown_options)}."
        )
    check_capability(fit, f"residual_test({name!r})")
    fit, frame = expand_frequency_weights(adopt_shift_panel(fit), "residual_test()")
    if not fit.sigma > 0:
        raise DataError("The fit is exact, so there are no residuals to test.")
    result = run_test(ScaledResiduals(fit, frame), **options)
    if math.isnan(result.pvalue):
        raise DataError(f"Test {name!r} is undefined for this model. It requires {requirement}.")
    return ResidualTest(float(result.statistic), result.df, float(result.pvalue))


def _run_breusch_pagan(
    residuals: ScaledResiduals, on: Any = None, studentize: bool = True
) -> TestResult:
    """Test the squared residuals against the terms `on`, by default the model's."""
    test = BreuschPaganTest(residuals, studentize=studentize)
    return test.test_predictors() if on is None else test.test_terms(on)


def _run_white(residuals: ScaledResiduals) -> TestResult:
    """Run White's test on the model columns, their squares and their products."""
    return BreuschPaganTest(residuals).test_products()


def _run_ncv(residuals: ScaledResiduals, on: Any = None) -> TestResult:
    """Run car's non-constant variance test, by default against the fitted values."""
    test = BreuschPaganTest(residuals, studentize=False)
    if on is not None:
        return test.test_terms(on)
    fit, frame = residuals.fit, residuals.frame
    return test.test_values(
        residuals.scaled_fitted if frame.offset is None else fit.compute_fitted_values(frame)
    )


def _run_levene(residuals: ScaledResiduals, by: Any = None, center: Any = "median") -> TestResult:
    """Run Levene's test across the groups in `by`, by default the model's factors."""
    check_choice("center", center, ["median", "mean"])
    fit, frame = residuals.fit, residuals.frame
    if by is None:
        labels = [codes for _, codes in residuals.factor_codes]
    else:
        is_list = isinstance(by, list | tuple) and len(by) != frame.data.source_row_count
        columns = (load_option_column(fit, frame, key, "by") for key in (by if is_list else [by]))
        labels = [values for column in columns for values in get_value_arrays(column)]
    return run_levene_test(residuals, encode_combinations(labels, frame.row_count), center)


def _run_shapiro(residuals: ScaledResiduals) -> TestResult:
    """Run the Shapiro-Wilk normality test."""
    values = residuals.values
    if len(values) > _MAX_SHAPIRO_ROWS:
        raise DataError(
            f"The Shapiro-Wilk test takes up to {_MAX_SHAPIRO_ROWS:,} rows, not {len(values):,}. "
            "diagnose() tests normality at any size, and says whether the departure matters."
        )
    if len(values) < 3 or not np.ptp(values):
        return TestResult()
    statistic, pvalue = shapiro(values)
    return TestResult(statistic, pvalue=pvalue)


def _run_durbin_watson(
    residuals: ScaledResiduals, alternative: str = "greater", time: Any = None
) -> TestResult:
    """Run the exact Durbin-Watson test on a single series ordered by `time`."""
    check_choice("alternative", alternative, ["greater", "less", "two-sided"])
    series = ResidualSeries.from_options(residuals, time).require_unique_times()
    if series.units is not None:
        raise DataError(
            "The Durbin-Watson test is for one series. diagnose() checks a panel for "
            "autocorrelation."
        )
    return series.test_durbin_watson(alternative)


def _run_breusch_godfrey(
    residuals: ScaledResiduals, order: int = 1, time: Any = None, by: Any = None
) -> TestResult:
    """Test for autocorrelation up to lag `order`, within the panel units `by`."""
    fit = residuals.fit
    check_integer("order", order, 1, max(fit.df_resid - 1, 1))
    bias = fit.counts.absorbed_rank / fit.counts.nobs
    if bias * math.sqrt(fit.counts.nobs) > _MAX_CORRELATION_BIAS:
        raise DataError(
            f"Absorbing these effects gives even independent errors a correlation near {-bias:.2g}"
            ", which biases the Breusch-Godfrey test. Use diagnose(), which allows for that."
        )
    series = ResidualSeries.from_options(residuals, time, by).require_unique_times()
    return series.test_breusch_godfrey(order)[0]


def _run_reset(residuals: ScaledResiduals, power: int = 3) -> TestResult:
    """Run Ramsey's RESET with powers of the fitted values up to `power`."""
    check_integer("power", power, 2, 6)
    fit, powers = residuals.fit, compute_fitted_powers(residuals, power)
    options = fit.spec.options if fit.covariance.is_robust else None
    return run_joint_addition_test(residuals, powers, options)


_VARYING_PREDICTORS_MESSAGE = "predictors that vary, and more rows than columns"
# Each test's function, and its data requirement for the error message.
_RESIDUAL_TESTS: dict[str, tuple[Callable[..., TestResult], str]] = {
    "breusch-pagan": (_run_breusch_pagan, _VARYING_PREDICTORS_MESSAGE),
    "white": (_run_white, "predictors that vary, and more rows than their squares and products"),
    "ncv": (_run_ncv, _VARYING_PREDICTORS_MESSAGE),
    "levene": (_run_levene, "groups of three or more rows, from the model's factors or from by="),
    "shapiro": (_run_shapiro, "three residuals that differ"),
    "durbin-watson": (_run_durbin_watson, "two residual degrees of freedom"),
    "breusch-godfrey": (_run_breusch_godfrey, "series that are longer than its order"),
    "reset": (
        _run_reset,
        "fitted values whose powers the model lacks, and enough rows or clusters to test those",
    ),
    "lack-of-fit": (
        run_lack_of_fit_test,
        "rows that share their predictors but not their response, and fewer coefficients than "
        "there are distinct rows of predictors",
    ),
}
