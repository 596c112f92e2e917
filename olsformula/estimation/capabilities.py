"""The table of operations that each kind of model refuses, with the reason and the advice."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

from olsformula.design.model_frame import ModelFrame
from olsformula.exceptions import DataError
from olsformula.formula.instruments import INSTRUMENT_SYNTAX
lazy from olsformula.estimation.solution import RegressionSolution

# Maps a kind of model to the text that follows the operation's name in the error message.
type Refusals = Mapping[str, str]

# The columns of the table. A model can be of several kinds, and any of them can refuse.
MODEL_KINDS: dict[str, Callable[[RegressionSolution], object]] = {
    "absorbed": lambda fit: fit.design.formula.absorbed_factors,
    "instruments": lambda fit: fit.design.formula.instrument_part,
    "no instruments": lambda fit: not fit.design.formula.instrument_part,
    "freq_weights": lambda fit: fit.spec.options.freq_weights is not None,
    "streamed": lambda fit: fit.rows is not None and not isinstance(fit.rows, ModelFrame),
    "loaded": lambda fit: fit.rows is None,
}

NEEDS_ROWS = {
    "loaded": "needs the data's rows, which a saved model does not hold. Fit the model again."
}
NEEDS_FRAME = NEEDS_ROWS | {
    "streamed": "needs all rows in memory, and this model was fitted to streamed data."
}
NEEDS_LEAST_SQUARES = {
    "instruments": "is defined for ordinary least squares, and this model has instruments. Use it "
    "on a model in first_stage, or on a model without instruments."
}
_NEEDS_INSTRUMENTS = {"no instruments": f"needs a model with instruments. {INSTRUMENT_SYNTAX}"}
_NO_LIKELIHOOD = {
    "instruments": "is not defined with instruments, as two-stage least squares maximizes no "
    "likelihood. To test coefficients, use f_test()."
}
_NO_SUMS_OF_SQUARES = {
    "instruments": "compares residual sums of squares, which two-stage least squares does not "
    "minimize. To test terms, use f_test() or joint_tests()."
}
_NO_HAT_MATRIX = "corrects by leverage, which is not defined with instruments. Use cov_type="
_ORDER_REASON = (
    "needs consecutive observations, and with freq_weights a row represents several, "
    "whose order is unknown."
)

# The rows of the table. An operation without a row works for every kind of model.
CAPABILITIES: dict[str, Refusals] = {
    # Members of LinearModel, which `enforce_capabilities` checks.
    "first_stage": _NEEDS_INSTRUMENTS,
    "test_instruments()": _NEEDS_INSTRUMENTS,
    "test_anderson_rubin()": _NEEDS_INSTRUMENTS,
    "llf": _NO_LIKELIHOOD,
    "aic": _NO_LIKELIHOOD,
    "bic": _NO_LIKELIHOOD,
    "anova()": _NO_SUMS_OF_SQUARES,
    "drop1()": _NO_SUMS_OF_SQUARES,
    "add1()": _NO_SUMS_OF_SQUARES,
    "step()": _NO_SUMS_OF_SQUARES,
    "select_subsets()": _NO_SUMS_OF_SQUARES,
    "decompose_rsquared()": _NO_SUMS_OF_SQUARES,
    "vif()": NEEDS_LEAST_SQUARES,
    "fittedvalues": NEEDS_FRAME,
    "resid": NEEDS_FRAME,
    "inverse_predict()": NEEDS_ROWS
    | NEEDS_LEAST_SQUARES
    | {"absorbed": "needs a curve with no absorbed factors. For one in each group, use fit_each."},
    "margins()": NEEDS_ROWS,
    "diagnose()": NEEDS_FRAME | NEEDS_LEAST_SQUARES,
    "residual_test()": NEEDS_FRAME | NEEDS_LEAST_SQUARES,
    "outlier_test()": NEEDS_FRAME | NEEDS_LEAST_SQUARES,
    "influence()": NEEDS_FRAME | NEEDS_LEAST_SQUARES,
    "dfbetas()": NEEDS_FRAME | NEEDS_LEAST_SQUARES,
    "boxcox()": NEEDS_FRAME | NEEDS_LEAST_SQUARES,
    "cross_validate()": NEEDS_FRAME | NEEDS_LEAST_SQUARES,
    "bootstrap_estimates()": NEEDS_FRAME | NEEDS_LEAST_SQUARES,
    "wild_bootstrap()": NEEDS_ROWS | NEEDS_LEAST_SQUARES,
    "simulate()": NEEDS_FRAME | NEEDS_LEAST_SQUARES,
    "plot()": NEEDS_FRAME | NEEDS_LEAST_SQUARES,
    "plot_residuals()": NEEDS_FRAME | NEEDS_LEAST_SQUARES,
    "plot_influence()": NEEDS_FRAME | NEEDS_LEAST_SQUARES,
    "plot_added_variable()": NEEDS_FRAME | NEEDS_LEAST_SQUARES,
    "plot_terms()": NEEDS_FRAME | NEEDS_LEAST_SQUARES,
    "plot_boxcox()": NEEDS_FRAME | NEEDS_LEAST_SQUARES,
    "plot_effect()": NEEDS_FRAME,
    # Uses that depend on the arguments. The code that implements each one checks it.
    "model_matrix() without newdata": NEEDS_FRAME,
    "augment() without newdata": NEEDS_FRAME,
    "predict() without newdata": NEEDS_FRAME,
    "predict(type='terms')": {
        "absorbed": "splits a prediction among the model's terms, which exclude the absorbed "
        "effects. Put those factors before the '|'."
    },
    "predict(back_transform='mean')": NEEDS_ROWS,
    "tidy(standardize=True)": NEEDS_ROWS
    | {"instruments": "is not available with instruments. Put scale() around the variables."},
    "add1() or step() with new terms": {
        "loaded": "needs the data's rows, which a saved model does not hold. Pass them again "
        "with update(data=...)."
    },
    "anova() of models that absorb different factors": NEEDS_FRAME,
    "residual_test('white')": {
        "absorbed": "would need the product of every absorbed level with every column. "
        "Use 'breusch-pagan', with on= for the terms that you suspect."
    },
    "residual_test('durbin-watson')": {
        "freq_weights": _ORDER_REASON,
        "absorbed": "is for one series, with no absorbed effects. diagnose() checks a panel for "
        "autocorrelation.",
    },
    "residual_test('breusch-godfrey')": {"freq_weights": _ORDER_REASON},
    "cross_validate() with several rows in a fold": {
        "absorbed": "would need the absorbed effects solved again for each fold, so only single "
        "rows can be left out. Use folds='loo' on the model without clusters, or put the factors "
        "before the '|'."
    },
    "wild_bootstrap() without clusters": NEEDS_FRAME,
    # Covariances, which `FitResult.from_regression` checks.
    "cov_type='HC0'": NEEDS_ROWS,
    "cov_type='HC1'": NEEDS_ROWS,
    "cov_type='HC2'": NEEDS_ROWS | {"instruments": f"{_NO_HAT_MATRIX}'HC1'."},
    "cov_type='HC3'": NEEDS_ROWS | {"instruments": f"{_NO_HAT_MATRIX}'HC1'."},
    "cov_type='CR0'": NEEDS_ROWS,
    "cov_type='CR1'": NEEDS_ROWS,
    "cov_type='CR2'": NEEDS_ROWS | {"instruments": f"{_NO_HAT_MATRIX}'CR1'."},
    "cov_type='CR3'": NEEDS_ROWS | {"instruments": f"{_NO_HAT_MATRIX}'CR1'."},
    "cov_type='DK'": NEEDS_ROWS,
    "cov_type='HAC'": NEEDS_ROWS
    | {"freq_weights": f"{_ORDER_REASON} If rows share periods, use cov_type='DK' with time=."},
    "cov_type='HAC' without time": {
        "absorbed": "is not available: with absorbed effects, HAC needs time=, because consecutive "
        "rows may belong to different units. For a panel, pass unit= and time=; for one series, "
        "time= alone."
    },
}


def check_capability(
    fit: RegressionSolution, operation: str, refusals: Refusals = frozendict()
) -> None:
    """Raise `DataError` if the row ``operation``, or ``refusals``, lists a kind of ``fit``."""
    for kind, reason in {**refusals, **CAPABILITIES.get(operation, {})}.items():
        if MODEL_KINDS[kind](fit):
            raise DataError(f"{operation} {reason}")


def enforce_capabilities[Class: type](cls: Class) -> Class:
    """Make each method or property of ``cls`` that has a row check it against ``self._fit``."""

    def add_check(function: Any, operation: str) -> Any:
        @wraps(function)
        def call_if_supported(self: Any, *arguments: Any, **keywords: Any) -> Any:
            check_capability(self._fit, operation)
            return function(self, *arguments, **keywords)

        return call_if_supported

    for name, member in list(vars(cls).items()):
        if name in CAPABILITIES:
            setattr(cls, name, member.getter(add_check(member.fget, name)))
        elif f"{name}()" in CAPABILITIES:
            setattr(cls, name, add_check(member, f"{name}()"))
    return cls
