"""All assumption checks for one fit.

Heteroskedasticity and autocorrelation are checked first, because the other tests assume that
neither is present. If either is, another problem is reported only when a robust test confirms it.
"""

import json
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import pandas as pd

from olsformula.array_types import FloatArray
from olsformula.design.model_frame import ModelFrame
from olsformula.design.model_spec import FitOptions
from olsformula.diagnostics import boxcox
from olsformula.diagnostics.autocorrelation import adopt_shift_panel, explain_unknown_order
from olsformula.diagnostics.autocorrelation_check import (
    AUTOCORRELATION_TEST,
    check_autocorrelation,
    choose_serial_options,
)
from olsformula.diagnostics.checks import (
    ALLOWED_FOR,
    MIN_SSR_FRACTION,
    OK,
    PROBLEM,
    UNCONFIRMED,
    CheckResult,
)
from olsformula.diagnostics.collinearity import compute_predictor_vifs
from olsformula.diagnostics.influence import Influence
from olsformula.diagnostics.influence_checks import (
    INFLUENCE_TEST,
    OUTLIER_TEST,
    check_influential_rows,
    check_outliers,
)
from olsformula.diagnostics.residual_statistics import ResidualMoments
from olsformula.diagnostics.residuals import ScaledResiduals, TestResult
from olsformula.diagnostics.specification_tests import (
    BreuschPaganTest,
    compute_fitted_powers,
    compute_max_se_ratio,
    compute_scaled_square,
    estimate_relative_sd,
    run_joint_addition_test,
    run_lack_of_fit_test,
    run_single_addition_tests,
)
from olsformula.estimation.estimates import check_alpha
from olsformula.estimation.result import FitResult
from olsformula.estimation.update import expand_frequency_weights
from olsformula.exceptions import format_list
from olsformula.formula.syntax import Node
from olsformula.parallel import map_columns
from olsformula.transforms.interpreter import find_names

# The smallest practically significant effect sizes.
_MIN_VARIANCE_CV = 0.1  # coefficient of variation of the error variance
_MIN_SE_RATIO = 1.25  # between the robust and classical standard errors of any coefficient
_MIN_NON_NORMALITY = 0.5  # the skew, or half the excess kurtosis
_VIF_THRESHOLD = 10
_MIN_DF_RESID = 3
_PREFIX_ROWS = 100  # usually enough to show that a predictor is continuous
_RELATIVE_SD_ALPHA = 0.05  # level of the variance test once heteroskedasticity is suspected
_MIN_REPLICATE_FRACTION = 0.2  # of df_resid; fewer replicates may be duplicated records
_BREUSCH_PAGAN_TEST, _RESET_TEST = "Breusch-Pagan", "RESET"
_ADDED_SQUARE_TEST, _OMNIBUS_TEST = "Added square", "Omnibus"
_NO_LEVERAGE_MESSAGE = (
    "This needs each row's leverage, which is too costly with so many absorbed levels."
)


def run_checks(fit: FitResult, alpha: float) -> dict[str, CheckResult]:
    """Run every check on `fit` at level `alpha`, and return the results by check name."""
    check_alpha(alpha)
    fit = adopt_shift_panel(fit)
    order_note = explain_unknown_order(fit)
    fit, frame = expand_frequency_weights(fit, "diagnose()")
    is_testable = fit.residual_norm and fit.df_resid >= _MIN_DF_RESID
    checker = _AssumptionChecker(fit, frame, alpha, order_note) if is_testable else None
    results = {
        "unequal variance": checker.unequal_variance
        if checker
        else CheckResult(_BREUSCH_PAGAN_TEST),
        "curvature": checker.check_curvature() if checker else CheckResult(_RESET_TEST),
        "curved predictor": checker.curved_predictor
        if checker
        else CheckResult(_ADDED_SQUARE_TEST),
        "lack of fit": checker.check_lack_of_fit() if checker else None,
        "non-normality": checker.check_normality() if checker else CheckResult(_OMNIBUS_TEST),
        "autocorrelation": checker.autocorrelation
        if checker
        else CheckResult(AUTOCORRELATION_TEST),
        "collinearity": _check_collinearity(fit),
        "outliers": checker.check_outliers() if checker else CheckResult(OUTLIER_TEST),
        "influential rows": checker.check_rows(INFLUENCE_TEST, check_influential_rows)
        if checker and fit.rank
        else CheckResult(INFLUENCE_TEST),
    }
    return {check: result for check, result in results.items() if result}


class _AssumptionChecker:
    """The checks that need residuals, with the intermediate results that they share."""

    def __init__(self, fit: FitResult, frame: ModelFrame, alpha: float, order_note: str) -> None:
        self.fit, self.frame, self.alpha, self.order_note = fit, frame, alpha, order_note
        self.residuals, absorbed = ScaledResiduals(fit, frame), fit.design.absorption
        is_costly = absorbed is not None and absorbed.is_leverage_too_costly
        self.influence = None if is_costly else Influence.from_fit(fit, frame)
        self.robust_cov_type = "HC1" if is_costly else "HC3"

    @cached_property
    def unequal_variance(self) -> CheckResult:
        """The result of the Breusch-Pagan check."""
        # Leverage alone makes residual variances differ. With many columns and few rows for each,
        # that causes false positives, so only the fitted values are tested.
        use_fitted = self.fit.parameter_count**1.5 > self.frame.row_count / 2
        test = BreuschPaganTest(self.residuals)
        test_result = (
            test.test_values(self.residuals.scaled_fitted) if use_fitted else test.test_predictors()
        )
        # A rare group barely affects the overall variance, but its standard error can be far off.
        is_material = test_result.pvalue < self.alpha and (
            test_result.effect >= _MIN_VARIANCE_CV
            or compute_max_se_ratio(self.fit) >= _MIN_SE_RATIO
        )
        result = CheckResult.from_test_result(
            _BREUSCH_PAGAN_TEST + " (fitted)" * use_fitted, test_result, self.alpha, is_material
        )
        if self.fit.covariance.is_robust:
            return result.downgrade_status(ALLOWED_FOR)
        return result.add_advice(
            "The spread of the residuals changes with the predictors, so classical standard "
            "errors are unreliable. Use robust ones.",
            f'm.with_cov("{self.robust_cov_type}")',
        )

    @cached_property
    def autocorrelation(self) -> CheckResult:
        """The result of the Breusch-Godfrey check."""
        if self.order_note:
            return CheckResult(AUTOCORRELATION_TEST, finding=self.order_note)
        return check_autocorrelation(self.residuals, self.alpha)

    @cached_property
    def _robust_options(self) -> FitOptions | None:
        """The options of a suitable robust covariance, or None if the classical one is valid."""
        options, covariance = self.fit.spec.options, self.fit.covariance
        if self.autocorrelation.is_problem and not covariance.cluster_counts:
            return choose_serial_options(self.residuals)
        if covariance.is_robust:
            return options
        if self.unequal_variance.is_problem:
            return replace(options, cov_type=self.robust_cov_type, maxlags=None)
        return None

    def _classify_added_columns(
        self, test_name: str, test_result: TestResult, columns: list[FloatArray]
    ) -> CheckResult:
        """Classify the test of adding `columns`, confirming a problem with a robust test."""
        result = CheckResult.from_test_result(
            test_name, test_result, self.alpha, test_result.effect >= MIN_SSR_FRACTION
        )
        if not (result.is_problem and self._robust_options):
            return result
        robust_result = run_joint_addition_test(self.residuals, columns, self._robust_options)
        return (
            result.downgrade_status(UNCONFIRMED) if robust_result.pvalue >= self.alpha else result
        )

    @cached_property
    def _relative_sd(self) -> FloatArray | None:
        """Each row's standard deviation over sigma, or None if it is taken as constant."""
        if not (
            self.influence and (self.unequal_variance.is_problem or self.fit.covariance.is_robust)
        ):
            return None
        return estimate_relative_sd(self.influence, self.frame, _RELATIVE_SD_ALPHA)

    def check_curvature(self) -> CheckResult:
        """Run the RESET check on powers of the fitted values."""
        powers = compute_fitted_powers(self.residuals)
        test_result = run_joint_addition_test(self.residuals, powers)
        return self._classify_added_columns(_RESET_TEST, test_result, powers).add_advice(
            f"A curve in the fitted values explains {test_result.effect:.0%} of the residual "
            "variation. A power, an interaction or a transformation may be missing.",
            self._suggest_next_step(test_result),
        )

    def _suggest_next_step(self, test_result: TestResult) -> str:
        """Suggest adding a square if it explains half of the effect, and otherwise a plot."""
        square_result = self.curved_predictor
        return (
            square_result.next_step
            if square_result.is_problem and square_result.effect >= test_result.effect / 2
            else "m.plot()"
        )

    @cached_property
    def curved_predictor(self) -> CheckResult:
        """The result for the most significant squared predictor, Bonferroni-adjusted."""
        predictors = _find_linear_predictors(self.fit, self.frame)
        if self.residuals.can_center:  # the model spans the square of a dummy
            predictors = {node: x for node, x in predictors.items() if _has_three_values(x)}
        compute_square = partial(compute_scaled_square, center=self.residuals.can_center)
        squares = map_columns(compute_square, list(predictors.values()), self.frame.row_count)
        results = run_single_addition_tests(self.residuals, squares) if squares else []
        candidates = [r for r in zip(results, predictors, squares, strict=True) if r[0].pvalue >= 0]
        if not candidates:
            return CheckResult(_ADDED_SQUARE_TEST)
        test_result, node, square = max(candidates, key=lambda result: result[0].statistic)
        test_result = test_result._replace(pvalue=min(test_result.pvalue * len(candidates), 1.0))
        return self._classify_added_columns(_ADDED_SQUARE_TEST, test_result, [square]).add_advice(
            f"The square of {node.label} explains {test_result.effect:.0%} of the residual "
            "variation.",
            f"m.update({json.dumps(f'. ~ . + I({node}^2)', ensure_ascii=False)})",
            (node.label,),
        )

    def check_lack_of_fit(self) -> CheckResult | None:
        """Check lack of fit. Return None without replicates, or if the rows are dependent."""
        if self.fit.covariance.cluster_counts or hasattr(self.fit.covariance, "maxlags"):
            return None
        test_result = run_lack_of_fit_test(self.residuals)
        min_df = max(_MIN_DF_RESID, _MIN_REPLICATE_FRACTION * self.fit.df_resid)
        if not (isinstance(test_result.df, tuple) and test_result.df[1] >= min_df):
            return None
        return CheckResult.from_test_result(
            "Pure error F", test_result, self.alpha, test_result.effect >= MIN_SSR_FRACTION
        ).add_advice(
            "Rows with the same predictors agree with each other better than with the fit. The "
            "model has the wrong shape, or those rows are not independent replicates.",
            self._suggest_next_step(test_result),
        )

    def check_normality(self) -> CheckResult:
        """Run the omnibus normality check on the standardized residuals."""
        if self.influence is None:
            return CheckResult(_OMNIBUS_TEST, finding=_NO_LEVERAGE_MESSAGE)
        values, is_defined = self.influence.rstandard, ~self.influence.has_unit_leverage
        result, (skew, kurtosis) = self._test_normality(values[is_defined])
        if result.is_problem and self._relative_sd is not None:
            rescaled_result, _ = self._test_normality((values / self._relative_sd)[is_defined])
            result = result if rescaled_result.is_problem else result.downgrade_status(UNCONFIRMED)
        can_transform = abs(skew) >= _MIN_NON_NORMALITY and not boxcox.get_unsupported_reason(
            self.fit, self.frame
        )
        return result.add_advice(
            f"The standardized residuals have skew {skew:.2f} and kurtosis {kurtosis:.2f}, where "
            "normal ones have 0 and 3. Prediction intervals are unreliable, and with few rows so "
            "are p-values.",
            "m.boxcox()" if can_transform else "m.plot()",
        )

    def _test_normality(self, values: FloatArray) -> tuple[CheckResult, tuple[float, float]]:
        """Return the omnibus result for `values`, and their skew and kurtosis."""
        statistics = ResidualMoments.from_values(values).to_statistics()
        effect = max(abs(statistics.skew), abs(statistics.kurtosis - 3) / 2)
        test_result = TestResult(statistics.omnibus, 2, statistics.omnibus_pvalue, effect)
        return CheckResult.from_test_result(
            _OMNIBUS_TEST, test_result, self.alpha, effect >= _MIN_NON_NORMALITY
        ), statistics[:2]

    def check_outliers(self) -> CheckResult:
        """Test for outliers; on a failure, retest with the relative standard deviations."""
        if self.influence is None:
            return CheckResult(OUTLIER_TEST, finding=_NO_LEVERAGE_MESSAGE)
        check = partial(check_outliers, self.influence, self.residuals, alpha=self.alpha)
        result = check(None)
        if result.is_problem and self._relative_sd is not None:
            return check(np.fmax(self._relative_sd, 1.0))
        return result

    def check_rows(
        self,
        test_name: str,
        check: Callable[[Influence, ScaledResiduals, FloatArray, float], CheckResult],
    ) -> CheckResult:
        """Run `check` with a constant sigma, then confirm any problem with per-row sigmas."""
        if self.influence is None:
            return CheckResult(test_name, finding=_NO_LEVERAGE_MESSAGE)
        run_check = partial(check, self.influence, self.residuals)
        result = run_check(np.ones(self.frame.row_count), self.alpha)
        if result.is_problem and self._relative_sd is not None:
            local_result = run_check(np.fmax(self._relative_sd, 1.0), self.alpha)
            return local_result if local_result.is_problem else result.downgrade_status(UNCONFIRMED)
        return result


def _check_collinearity(fit: FitResult) -> CheckResult:
    """Check for aliased columns, and then for large variance inflation factors."""
    test_name = "Variance inflation"
    if aliased := tuple(fit.design.column_names[column] for column in fit.aliased):
        return CheckResult(test_name, math.inf, status=PROBLEM).add_advice(
            f"Earlier columns determine {format_list(aliased)} exactly. "
            "Remove the redundant terms.",
            "m.aliased",
            aliased,
        )
    vifs = compute_predictor_vifs(fit)
    if not vifs:
        return CheckResult(test_name)
    sorted_names = sorted(vifs, key=lambda name: -vifs[name])
    labels = tuple(name for name in sorted_names if vifs[name] > _VIF_THRESHOLD)
    max_vif = vifs[sorted_names[0]]
    return CheckResult(test_name, max_vif, status=PROBLEM if labels else OK).add_advice(
        f"Other predictors nearly determine {format_list(labels)}, which makes standard errors "
        f"up to {math.sqrt(max_vif):,.1f} times as large. Predictions are unaffected.",
        "m.vif()",
        labels,
    )


def _has_three_values(values: FloatArray) -> bool:
    """Return whether `values` has more than two distinct values."""
    return any(len(pd.unique(part)) > 2 for part in (values[:_PREFIX_ROWS], values))


def _find_linear_predictors(fit: FitResult, frame: ModelFrame) -> dict[Node, FloatArray]:
    """Return the numeric main effects whose columns appear in no other variable."""
    formula = fit.design.formula
    inputs = [{name.name for name in find_names(node)} for node in formula.variables]
    use_counts = Counter(name for names in inputs for name in names)
    return {
        formula.variables[v]: frame.take_used_rows(values).astype(float, copy=False)
        for v, *other_variables in formula.terms
        if not other_variables
        and isinstance(values := frame.variables[v], np.ndarray)
        and all(use_counts[name] == 1 for name in inputs[v])
    }
