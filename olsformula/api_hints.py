"""Hints that map names from R, statsmodels and similar libraries to this API."""

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, Literal, cast

from olsformula.exceptions import OlsFormulaError, format_list, suggest_name

HintContext = Literal[
    "package",
    "model",
    "report",
    "keyword",
    "formula",
    "method in a formula",
    "variable",
    "cov_type",
]
_MANOVA_USAGE = "ols.fit_each('cbind(y, z) ~ g', data).test_multivariate()"
# By context: olsformula usage -> its names in other libraries.
API_EQUIVALENTS: dict[HintContext, dict[str, tuple[str, ...]]] = {
    "package": {
        "ols.fit('y ~ x', data)": ("lm", "ols", "OLS", "feols", "from_formula"),
        "ols.fit_aov('y ~ x + Error(g)', data) or ols.fit('y ~ x', data).anova()": (
            "aov",
            "AnovaRM",
        ),
        _MANOVA_USAGE: ("manova", "Manova", "MANOVA"),
        "ols.fit('y ~ x', data, weights='w')": ("wls", "WLS"),
        "ols.fit('y ~ x', data, cov_type='HC2')": ("lm_robust",),
        "ols.fit('y ~ w | x ~ z', data)": ("ivreg", "IV2SLS", "iv_robust", "tsls"),
        "ols.fit('y ~ x | g', data)": ("PanelOLS", "plm", "felm"),
        "ols.fit('y ~ x + g', data).select_subsets()": ("regsubsets", "leaps"),
        "m.bootstrap_estimates()": ("Boot", "boot", "bootstrap"),
        "m.anova(type=2) or ols.anova(small, large)": ("anova_lm", "Anova"),
        "ols.compare([small, large])": ("summary_col", "etable", "stargazer", "modelsummary"),
        "ols.plot_coefficients([small, large])": ("coefplot", "modelplot"),
        "ols.fit_rolling('y ~ x', data, window=10)": ("RollingOLS", "RollingWLS", "roll_lm"),
        "ols.fit_rolling('y ~ x', data)": ("RecursiveLS",),
        "ols.plot_event_study([m])": ("iplot", "ggiplot"),
    },
    "model": {
        "ols.fit('y ~ x', data, cov_type='HC3') alone, which fits at once": ("fit",),
        "m.params": ("coef", "coef_", "coefs", "coefficients", "intercept_"),
        "m.bse": ("se", "std_errors", "stderr"),
        "m.tvalues": ("tstat", "tstats"),
        "m.pvalues": ("pvalue", "p_values"),
        "m.conf_int()": ("confint",),
        "m.cov_params()": ("vcov", "cov"),
        "m.with_cov('HC3')": ("get_robustcov_results", "vcovHC"),
        **{f"m.with_cov('HC{k}').bse": (f"HC{k}_se",) for k in range(4)},
        "m.fittedvalues": ("fitted", "fitted_values"),
        "m.resid": ("residuals", "resids"),
        "m.rsquared": ("r2", "r_squared"),
        "m.score_predictions(data).rsquared": ("score",),
        "m.rsquared_adj": ("adj_r2", "adj_r_squared"),
        "m.mse_resid": ("scale",),
        "m.ssr": ("rss", "deviance"),
        "m.ssr * m.rsquared / (1 - m.rsquared)": ("ess",),
        "m.ssr / (1 - m.rsquared) for a model with an intercept or absorbed effects. Without "
        "them, that is the uncentered total": ("centered_tss",),
        "m.resid.mul(data['w'] ** 0.5).dropna() for weights='w'. Without weights, it is m.resid": (
            "wresid",
        ),
        _MANOVA_USAGE: ("manova", "mv_test"),
        "m.plot_terms()": ("crPlots", "termplot", "plot_ccpr", "plot_ccpr_grid"),
        "m.format_equation('latex')": ("extract_eq", "equation"),
        "m.summary().to_latex()": ("as_latex",),
        "m.llf": ("logLik", "loglik"),
        "m.predict(data, interval='confidence')": ("get_prediction",),
        "m.influence()": ("get_influence", "hatvalues", "cooks_distance", "rstandard", "rstudent"),
        "m.model_matrix()": ("model", "exog"),
        "m.summary()": ("summary2",),
        "m.f_test('x = 0')": ("wald_test", "linearHypothesis"),
        "m.anova(type=2)": ("wald_test_terms", "anova_lm"),
        "ols.anova(small, large)": ("compare_f_test",),
        "m.emmeans('g').pairs()": ("t_test_pairwise", "TukeyHSD"),
        "m.margins()": ("get_margeff", "avg_slopes"),
        "m.aggregate_effects()": ("aggregate",),
        "m.plot_coefficients()": ("coefplot",),
        "m.plot_event_study()": ("iplot",),
        "m.first_stage": ("iv_first_stage", "results_first_stage"),
        "m.test_instruments()": ("sargan", "wu_hausman", "spec_hausman", "j_stat", "IV_Diag"),
        "m.test_anderson_rubin()": ("AR_test", "anderson_rubin_test"),
        "m.select_subsets()": ("regsubsets", "leaps", "best_subsets"),
        "m.decompose_rsquared()": ("relimp", "calc_relimp", "lmg"),
        "m.bootstrap_estimates()": ("Boot", "boot", "bootstrap"),
        "m.fixed_effects": ("fixef", "estimated_effects"),
    },
    "report": {
        "m.tidy() for the table of coefficients, m.glance() for the fit statistics, and "
        "to_frame() for the cells as displayed": ("tables",),
        "m.summary().to_latex()": ("as_latex", "as_latex_tabular"),
        "m.summary().to_html()": ("as_html",),
    },
    "keyword": {
        "m.anova(type=2)": ("typ", "ss_type"),
        "m.with_cov('HC3').anova()": ("robust", "white_adjust"),
        "cluster='g' or cov_type='HAC', maxlags=2": ("cov_kwds",),
        "cluster='g'": ("groups", "clusters", "cluster_entity"),
        "cov_type='HC3' or cluster='g'": ("vcov", "se_type"),
        "alpha=0.05 for a level of 95%": ("level", "conf_level", "confidence"),
        "ols.fit('y ~ x | g', data) for an effect of each stratum g. Survey designs and "
        "stratified resampling are not supported": ("strata", "stratify"),
        "ols.compare([small, large], statistics=['aic'])": ("stats", "fitstat", "gof_map"),
        "ols.fit('y ~ w | x ~ z', data)": ("instruments", "instrument"),
        "m.select_subsets(max_terms=2)": ("nvmax",),
        "m.select_subsets(keep='x')": ("force_in",),
        "weights='w'": ("sample_weight",),
        "freq_weights='n'": ("fweights", "fweight", "frequency_weights", "freq", "counts"),
        "missing='drop' or missing='raise'": ("na_action",),
        "m.predict(newdata=data)": ("exog", "new_data"),
        "m.predict(data, interval='confidence')": ("se_fit",),
        "ols.fit('y ~ x - 1', data) for no intercept": ("fit_intercept", "hasconst"),
        "ols.fit('y ~ x | g', data)": ("fixed_effects", "absorb", "entity_effects"),
    },
    "formula": {
        "y ~ x | g": ("fe", "absorb"),
        "lag(x, 1)": ("L", "l", "shift"),
        "ns(x, 4) for a smooth curve": ("s", "lo", "rcs"),
    },
    "method in a formula": {
        "lag(x, 1) or lead(x, 1)": ("shift",),
        "I(x / lag(x) - 1)": ("pct_change",),
        "I(x / sd(x))": ("std",),
        "I(g %in% c('a', 'b'))": ("isin",),
        "factor(g) or as.numeric(x)": ("astype",),
        "ifelse(is.na(x), 0, x)": ("fillna",),
        "is.na(x)": ("isna", "isnull"),
        "pmin(pmax(x, 2), 9)": ("clip",),
        "I(x^2)": ("pow",),
    },
    "variable": {
        "y ~ x | g to absorb an effect for each unit, where g is the column of units": (
            "EntityEffects",
        ),
        "y ~ x | g to absorb an effect for each period, where g is the column of periods": (
            "TimeEffects",
        ),
    },
    "cov_type": {
        "cov_type='HAC' for errors that are serially correlated. It corrects the standard errors, "
        "and fits no autoregressive model": ("AR1", "ar1", "AR(1)", "NW", "newey_west", "kernel"),
        "cov_type='classical'": ("iid", "nonrobust", "unadjusted"),
        "cov_type='HC1'": ("hetero",),
    },
}


class UnknownKeywordError(OlsFormulaError, TypeError):
    """An unknown keyword argument. It is also a `TypeError`, as Python's own error is."""


def suggest_equivalent(name: str, context: HintContext) -> str:
    """Return a hint with the equivalent of another library's ``name``, or "" if none."""
    return next(
        (
            f" Write {usage}."
            for usage, aliases in API_EQUIVALENTS[context].items()
            if name in aliases
        ),
        "",
    )


def make_keyword_error(
    name: str, function_name: str, valid_names: Iterable[str]
) -> UnknownKeywordError:
    """Build the error for a keyword ``name`` that is not in ``valid_names``."""
    valid_names = list(valid_names)
    hint = (
        suggest_equivalent(name, "keyword")
        or suggest_name(name, valid_names)
        or f" It takes {format_list(valid_names, len(valid_names)) or 'none'}."
    )
    return UnknownKeywordError(f"{name!r} is not among the keywords of {function_name}.{hint}")


def validate_keywords[Function: Callable[..., Any]](function: Function) -> Function:
    """Wrap ``function`` so that an unknown keyword raises an error with a hint.

    A function that takes ``**options`` validates them itself, and is returned unchanged.
    """
    # inspect.signature would evaluate the annotations, and with them the lazy matplotlib import.
    code = function.__code__
    if code.co_flags & inspect.CO_VARKEYWORDS:
        return function
    parameter_names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    valid_names = [name for name in parameter_names if name != "self"]

    @wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        for name in keywords:
            if name not in valid_names:
                raise make_keyword_error(name, function.__name__, valid_names)
        return function(*arguments, **keywords)

    return cast(Function, wrapper)


def validate_method_keywords[Class: type](cls: Class) -> Class:
    """Apply `validate_keywords` to every public method of ``cls``."""
    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and not name.startswith("_"):
            setattr(cls, name, validate_keywords(member))
    return cls
