"""The public fitted-model class, whose members delegate to the other packages."""

from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, NoReturn, overload

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from olsformula.api_hints import suggest_equivalent, validate_method_keywords
from olsformula.array_types import FloatArray
from olsformula.data.columns import Level
from olsformula.data.shared_columns import cache_verification_in_methods
from olsformula.diagnostics import collinearity, influence
from olsformula.diagnostics.boxcox import BoxCox, estimate_boxcox
from olsformula.diagnostics.cross_validation import CrossValidation, cross_validate
from olsformula.diagnostics.residual_tests import ResidualTest, run_residual_test
from olsformula.emmeans.joint_tests import run_joint_tests
from olsformula.emmeans.means import estimate_means, estimate_trends
from olsformula.estimation import estimates
from olsformula.estimation.capabilities import enforce_capabilities
from olsformula.estimation.fit_warnings import format_alias_equations
from olsformula.estimation.result import FitResult
from olsformula.estimation.update import replace_covariance, update_fit
from olsformula.exceptions import emit_warning
from olsformula.inference import selection, subsets
from olsformula.inference.anderson_rubin import AndersonRubinTest, run_anderson_rubin
from olsformula.inference.anova import compute_anova
from olsformula.inference.bootstrap import bootstrap_estimates
from olsformula.inference.event_study import aggregate_effects, run_pretrend_test
from olsformula.inference.hypotheses import (
    apply_delta_method,
    build_estimates_table,
    run_f_test,
    run_t_test,
)
from olsformula.inference.instruments import build_instrument_test_table
from olsformula.inference.wild_bootstrap import run_wild_bootstrap
from olsformula.marginal_means import MarginalMeans
from olsformula.plotting.coefficients import plot_added_variable, plot_coefficients
from olsformula.plotting.diagnostics import (
    plot_boxcox,
    plot_diagnostics,
    plot_influence,
    plot_residuals,
)
from olsformula.plotting.effects import plot_effect
from olsformula.plotting.event_study import plot_event_study
from olsformula.plotting.terms import plot_terms
from olsformula.prediction.calibration import build_calibration_table
from olsformula.prediction.fixed_effects import build_fixed_effect_series
from olsformula.prediction.margins import estimate_margins
from olsformula.prediction.predict import (
    build_model_matrix_table,
    compute_predictions,
)
from olsformula.prediction.predictors import Names
from olsformula.prediction.scoring import PredictionScores, score_predictions
from olsformula.prediction.simulation import simulate_responses
from olsformula.reporting import frames
from olsformula.reporting.diagnosis import Diagnosis
from olsformula.reporting.equation import format_equation
from olsformula.reporting.maketables import MaketablesPlugin
from olsformula.reporting.summary import build_summary_table
from olsformula.serialization.json_format import FilePath, save_fit
from olsformula.serialization.pickling import register_fit_pickler
from olsformula.tables.results import Report, ResultTable
lazy from olsformula.models import Models, collect_first_stages


@lru_cache(maxsize=64)
def _get_cached_index(names: tuple[str, ...]) -> pd.Index:
    """Return a shared pandas index of ``names``."""
    return pd.Index(names)


@lru_cache(maxsize=64)
def _get_cached_series(names: tuple[str, ...]) -> pd.Series:
    """Return a shared Series of zeros indexed by ``names``, as a template to copy."""
    return pd.Series(np.zeros(len(names)), _get_cached_index(names))


register_fit_pickler()


@cache_verification_in_methods
@enforce_capabilities
@validate_method_keywords
class LinearModel(MaketablesPlugin):
    """An immutable linear model, as `olsformula.fit` returns. Results are computed on demand.

    Its members, by topic:

    What was fitted
        `formula`, `terms`, `levels`, `aliased`, `dropped`, `model_matrix`
    Coefficients
        `params`, `bse`, `tvalues`, `pvalues`, `conf_int`, `cov_params`, `fixed_effects`
    Fit statistics
        `nobs`, `rank`, `df_model`, `df_resid`, `sigma`, `ssr`, `mse`, `rmse`, `mse_resid`,
        `rsquared`, `rsquared_adj`, `rsquared_within`, `fvalue`, `f_pvalue`, `llf`, `aic`, `bic`,
        `condition_number`
    Tables
        `summary`, `tidy`, `glance`, `augment`, `format_equation`
    Fitted values and predictions
        `fittedvalues`, `resid`, `predict`, `score_predictions`, `inverse_predict`
    Standard errors and tests
        `with_cov`, `t_test`, `f_test`, `delta_method`, `anova`
    Event studies and instruments
        `aggregate_effects`, `test_pretrends`, `first_stage`, `test_instruments`,
        `test_anderson_rubin`
    Changing the model
        `update`, `drop1`, `add1`, `step`, `step_path`, `select_subsets`, `decompose_rsquared`
    Effects
        `margins`, `emmeans`, `emtrends`, `joint_tests`
    Diagnostics
        `diagnose`, `residual_test`, `outlier_test`, `influence`, `dfbetas`, `vif`, `boxcox`
    Resampling
        `cross_validate`, `bootstrap_estimates`, `wild_bootstrap`, `simulate`
    Plots
        `plot`, `plot_residuals`, `plot_influence`, `plot_added_variable`, `plot_boxcox`,
        `plot_terms`, `plot_effect`, `plot_coefficients`, `plot_event_study`
    Saving
        `save`
    """

    _fit: FitResult

    def __init__(self, fit: FitResult) -> None:
        self.__dict__["_fit"] = fit

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"Cannot set {name!r}: a model is immutable. Use update() instead.")

    if not TYPE_CHECKING:  # otherwise type checkers would accept any attribute

        def __getattr__(self, name: str) -> Any:
            if hint := suggest_equivalent(name, "model"):
                raise AttributeError(f"A model has no attribute {name!r}.{hint}")
            return object.__getattribute__(self, name)  # raises the standard error, or a property's

    def __reduce__(self) -> tuple[Any, ...]:
        return LinearModel, (self._fit,)

    def __deepcopy__(self, memo: object) -> LinearModel:
        return self  # immutable; a pickled copy would lose the source table

    def __repr__(self) -> str:
        return f"<LinearModel {self.formula!r}: {self.nobs:,} rows, rank {self.rank:,}>"

    @property
    def _coefficient_index(self) -> pd.Index:
        """A view of the shared index of coefficient names."""
        return _get_cached_index(tuple(self._fit.design.column_names)).view()

    def _to_coefficient_series(self, values: FloatArray) -> pd.Series:
        """Copy ``values`` into a new Series indexed by coefficient name."""
        # Filling a copy takes two thirds of the time of the constructor.
        series = _get_cached_series(tuple(self._fit.design.column_names)).copy()
        array = np.asarray(series.values)
        array.setflags(write=True)
        array[:] = values
        return series

    # What was fitted

    @property
    def formula(self) -> str:
        """The formula as it was written."""
        return self._fit.design.formula.text

    @property
    def terms(self) -> list[str]:
        """The terms in model order, without the intercept."""
        return list(self._fit.design.formula.term_labels)

    @property
    def levels(self) -> dict[str, list[Level]]:
        """Each factor's levels."""
        return {name: list(coding.levels) for name, coding in self._fit.design.codings.items()}

    @property
    def aliased(self) -> dict[str, str]:
        """Each aliased coefficient, with its dependency: ``{"x2": "x2 = 2*x"}``."""
        return format_alias_equations(self._fit)

    @property
    def dropped(self) -> dict[str, int]:
        """The number of dropped rows, by the column with missing values or other cause."""
        return {str(cause): count for cause, count in self._fit.counts.dropped_counts.items()}

    def model_matrix(self, newdata: Any = None) -> pd.DataFrame:
        """Build the unweighted model matrix for `newdata`.

        Parameters
        ----------
        newdata
            A table with the predictors' columns. By default, the rows used in the fit.

        Returns
        -------
        DataFrame
            A column per coefficient, with the index of the rows.

        Examples
        --------
        >>> ols.fit("body_mass_g ~ species", penguins).model_matrix({"species": "Gentoo"})
           Intercept  species[T.Chinstrap]  species[T.Gentoo]
        0        1.0                   0.0                1.0
        """
        return build_model_matrix_table(self._fit, newdata)

    # Coefficients

    @property
    def params(self) -> pd.Series:
        """The estimates; NaN for an aliased coefficient."""
        return self._to_coefficient_series(self._fit.coefficient_estimates.estimate)

    @property
    def bse(self) -> pd.Series:
        """Standard errors under the model's covariance."""
        return self._to_coefficient_series(self._fit.coefficient_estimates.se)

    @property
    def tvalues(self) -> pd.Series:
        """The t statistics: each estimate divided by its standard error."""
        return self._to_coefficient_series(self._fit.coefficient_estimates.t)

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values of the t tests."""
        return self._to_coefficient_series(self._fit.coefficient_estimates.pvalue)

    def conf_int(self, alpha: float = 0.05) -> ResultTable:
        """Compute confidence intervals for the coefficients.

        Parameters
        ----------
        alpha
            One minus the confidence level of the intervals.

        Returns
        -------
        ResultTable
            ``lower upper`` by coefficient.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ sex", penguins)
        >>> m.conf_int().loc["sex[T.male]"].round().to_dict()
        {'lower': 526.0, 'upper': 841.0}
        """
        bounds = np.column_stack(self._fit.coefficient_estimates.compute_interval(alpha))
        frame = pd.DataFrame(
            bounds, self._coefficient_index, _get_cached_index(("lower", "upper")).view()
        )
        return build_estimates_table(self._fit, frame, "Confidence intervals", alpha)

    def cov_params(self) -> pd.DataFrame:
        """Compute the covariance matrix of the coefficient estimates.

        Returns
        -------
        DataFrame
            A row and a column per coefficient. Its diagonal holds the squares of `bse`.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ sex", penguins)
        >>> m.cov_params().round()
                     Intercept  sex[T.male]
        Intercept       3230.0      -3230.0
        sex[T.male]    -3230.0       6401.0
        """
        return pd.DataFrame(
            self._fit.compute_coefficient_covariance(),
            self._coefficient_index,
            self._coefficient_index,
        )

    @property
    def fixed_effects(self) -> dict[str, pd.Series]:
        """The effects of each factor after ``|``, by level.

        The first factor's effects include the intercept. Each other factor's are relative to its
        level in the first row, or in the first row of each connected component. The varying slopes
        of ``id[t]`` are under the key ``"id[[t]]"``.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ 1 | species", penguins)
        >>> m.fixed_effects["species"].round().to_dict()
        {'Adelie': 3701.0, 'Chinstrap': 3733.0, 'Gentoo': 5076.0}
        """
        return build_fixed_effect_series(self._fit)

    # Fit statistics

    @property
    def nobs(self) -> int:
        """The number of rows used."""
        return self._fit.counts.nobs

    @property
    def rank(self) -> int:
        """The number of coefficients that are not aliased."""
        return self._fit.rank

    @property
    def df_model(self) -> int:
        """The rank, minus one if there is an intercept."""
        return self._fit.df_model

    @property
    def df_resid(self) -> int:
        """``nobs`` minus the rank, and minus the rank of any absorbed effects."""
        return self._fit.df_resid

    @property
    def sigma(self) -> float:
        """The residual standard error."""
        return self._fit.sigma

    @property
    def ssr(self) -> float:
        """The weighted sum of squared residuals."""
        return self._fit.ssr

    @property
    def mse(self) -> float:
        """The mean squared error, ``ssr / nobs``."""
        return self.ssr / self.nobs

    @property
    def rmse(self) -> float:
        """The square root of ``mse``."""
        return self._fit.rmse

    @property
    def mse_resid(self) -> float:
        """``ssr / df_resid``: the square of `sigma`, and the unbiased estimate of the variance.

        Returns
        -------
        float

        Examples
        --------
        >>> model = ols.fit("bill_length_mm ~ species", penguins)
        >>> round(model.mse_resid, 2)
        8.76
        """
        return self.sigma * self.sigma

    @property
    def rsquared(self) -> float:
        """R², net of the offset, and uncentered if there is no intercept."""
        return self._fit.rsquared

    @property
    def rsquared_adj(self) -> float:
        """R², adjusted for the number of coefficients."""
        return self._fit.rsquared_adj

    @property
    def rsquared_within(self) -> float:
        """The within R²: the R² after projecting out the absorbed fixed effects.

        It is NaN for a model without absorbed fixed effects.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ flipper_length_mm | species + year", penguins)
        >>> round(m.rsquared, 2), round(m.rsquared_within, 2)
        (0.79, 0.37)
        """
        return self._fit.rsquared_within if self._fit.design.absorption else np.nan

    @property
    def fvalue(self) -> float:
        """The F statistic for all coefficients but the intercept."""
        return self._fit.overall_test.F

    @property
    def f_pvalue(self) -> float:
        """The p-value of ``fvalue``."""
        return self._fit.overall_test.pvalue

    @property
    def llf(self) -> float:
        """The log-likelihood."""
        return self._fit.llf

    @property
    def aic(self) -> float:
        """The Akaike information criterion, counting sigma as a parameter."""
        return self._fit.aic

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, counting sigma as a parameter."""
        return self._fit.bic

    @property
    def condition_number(self) -> float:
        """The ratio of the largest to the smallest singular value of the weighted matrix."""
        return self._fit.condition_number

    # Tables

    def summary(
        self,
        alpha: float = 0.05,
        *,
        keep: Names | None = None,
        drop: Names = (),
        digits: int | None = None,
    ) -> Report:
        """Build the coefficient table, with fit statistics, residual diagnostics and notes.

        Parameters
        ----------
        alpha
            One minus the confidence level of the intervals.
        keep, drop
            Coefficients or whole terms: the only ones to include, and those to exclude.
        digits
            The decimal places of the coefficient table, except for its p-values.

        Returns
        -------
        Report
            Print it, or export it with ``to_html``, ``to_markdown``, ``to_latex`` or ``to_frame``.

        Examples
        --------
        >>> model = ols.fit("body_mass_g ~ species + sex", penguins)
        >>> model.summary(keep="sex", digits=1).to_frame()
                      coef std err     t    P>|t| [0.025 0.975]
        sex[T.male]  667.6    34.7  19.2  8.7e-56  599.3  735.8
        """
        return Report(build_summary_table(self._fit, alpha, keep, drop, digits))

    def format_equation(self, style: Literal["text", "latex"] = "text", *, digits: int = 4) -> str:
        """Write the fitted equation, without aliased coefficients.

        Parameters
        ----------
        style
            ``"latex"`` gives code for math mode with amsmath, which a notebook renders.
        digits
            The least number of significant digits in each coefficient.

        Returns
        -------
        str

        Examples
        --------
        >>> ols.fit("body_mass_g ~ flipper_length_mm + sex", penguins).format_equation()
        'body_mass_g = -5410 + 46.98 * flipper_length_mm + 347.9 * sex[T.male]'
        """
        return format_equation(self._fit, style, digits)

    def _repr_html_(self) -> str:
        """Render the summary as HTML, for Jupyter."""
        return self.summary()._repr_html_()

    def tidy(
        self, alpha: float = 0.05, *, standardize: bool = False, adjust: str | None = None
    ) -> ResultTable:
        """Return the coefficients as a table of estimates.

        Parameters
        ----------
        alpha
            One minus the confidence level of the intervals.
        standardize
            Refit with the response and the numeric predictors in standard deviations.
        adjust
            As for `t_test`, over all coefficients, including the intercept.

        Returns
        -------
        ResultTable
            A DataFrame with a row per coefficient, and ``estimate se t df pvalue lower upper``.

        Examples
        --------
        >>> ols.fit("body_mass_g ~ sex", penguins).tidy()["se"].round(1).to_dict()
        {'Intercept': 56.8, 'sex[T.male]': 80.0}
        """
        return frames.build_tidy_table(
            self._fit, self._coefficient_index, alpha, standardize, adjust
        )

    def glance(self) -> ResultTable:
        """Return one row of fit statistics, with the model's attribute names as columns.

        Returns
        -------
        ResultTable
            ``nobs df_model df_resid rsquared rsquared_adj sigma ssr fvalue f_pvalue llf aic bic``
            and ``cov_type``, with ``rsquared_within`` if effects are absorbed.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ flipper_length_mm", penguins)
        >>> m.glance()[["nobs", "rsquared", "sigma"]].round(2).to_dict("records")
        [{'nobs': 342, 'rsquared': 0.76, 'sigma': 394.28}]
        """
        return frames.build_glance_table(self._fit)

    def augment(
        self, newdata: Any = None, *, unseen: Literal["error", "nan"] = "error"
    ) -> pd.DataFrame:
        """Return the model's data columns with each row's fitted value and residual appended.

        Parameters
        ----------
        newdata, unseen
            As for `predict`.

        Returns
        -------
        DataFrame
            A row per input row. ``.fitted`` and ``.resid`` are NaN in an excluded row.
            New data without the response gets no ``.resid``.

        Examples
        --------
        >>> model = ols.fit("body_mass_g ~ species", penguins)
        >>> model.augment({"species": "Gentoo", "body_mass_g": 5000.0}).round()
           body_mass_g species  .fitted  .resid
        0       5000.0  Gentoo   5076.0   -76.0
        """
        return frames.build_augmented_frame(self._fit, newdata, unseen)

    # Fitted values and predictions

    @property
    def fittedvalues(self) -> pd.Series:
        """The fitted values of the rows used, with the index of the data."""
        frame = self._fit.require_frame()
        return pd.Series(self._fit.compute_fitted_values(frame), frame.index, copy=False)

    @property
    def resid(self) -> pd.Series:
        """The unweighted residuals: the response minus the fitted values."""
        frame = self._fit.require_frame()
        return pd.Series(self._fit.compute_residuals(frame), frame.index, copy=False)

    @overload
    def predict(
        self,
        newdata: Any = None,
        *,
        interval: None = None,
        alpha: float = ...,
        weights: Any = None,
        unseen: Literal["error", "nan"] = ...,
        type: Literal["response"] = ...,
        back_transform: Literal["median", "mean"] | None = None,
    ) -> pd.Series: ...

    @overload
    def predict(
        self, newdata: Any = None, *, type: Literal["terms"], unseen: Literal["error", "nan"] = ...
    ) -> pd.DataFrame: ...

    @overload
    def predict(
        self,
        newdata: Any = None,
        *,
        interval: Literal["confidence", "prediction"],
        alpha: float = ...,
        weights: Any = None,
        unseen: Literal["error", "nan"] = ...,
        back_transform: Literal["median", "mean"] | None = None,
    ) -> pd.DataFrame: ...

    def predict(
        self,
        newdata: Any = None,
        *,
        interval: str | None = None,
        alpha: float = 0.05,
        weights: Any = None,
        unseen: Literal["error", "nan"] = "error",
        type: Literal["response", "terms"] = "response",
        back_transform: Literal["median", "mean"] | None = None,
    ) -> pd.Series | pd.DataFrame:
        """Predict one row per input row, NaN where a value is missing.

        Parameters
        ----------
        newdata
            A table with the predictors' columns. By default, the data of the fit.
        interval
            ``"confidence"`` for the mean or ``"prediction"`` for a new observation. The result
            then has the columns ``fit``, ``se`` (of the mean), ``lower`` and ``upper``.
        alpha
            One minus the confidence level of the interval.
        weights
            For prediction intervals and back-transformed means: a number, an array or a column's
            name. By default, the column that weighted the fit.
        unseen
            Whether a level absent from the training data is an ``"error"`` or predicts ``"nan"``.
        type
            ``"terms"`` returns each term's contribution, centered on the training rows if
            there is an intercept. With ``attrs["constant"]`` and any offset, they sum to the mean.
        back_transform
            For a response such as ``log(y)``, predict the ``"median"`` or the ``"mean"`` of ``y``.
            The mean uses Duan's smearing.

        Returns
        -------
        Series or DataFrame
            With the index of the rows.

        Examples
        --------
        >>> model = ols.fit("body_mass_g ~ species", penguins)
        >>> model.predict({"species": ["Gentoo", "Emperor"]}, unseen="nan").round().tolist()
        [5076.0, nan]
        """
        return compute_predictions(
            self._fit, newdata, interval, alpha, weights, unseen, type, back_transform
        )

    def score_predictions(
        self, newdata: Any, *, weights: Any = None, unseen: Literal["error", "nan"] = "error"
    ) -> PredictionScores:
        """Score the predictions for held-out rows, on the scale of the model's response.

        Parameters
        ----------
        newdata
            A table with the response and the predictors. Incomplete rows are not scored.
        weights
            A number, an array or a column's name. By default, the column that weighted the fit.
        unseen
            Whether a level absent from the training data is an ``"error"`` or predicts ``"nan"``.

        Returns
        -------
        PredictionScores
            A record of ``rmse mae rsquared nobs``.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ flipper_length_mm", penguins, subset="year < 2009")
        >>> scores = m.score_predictions(penguins.query("year == 2009"))
        >>> round(scores.rmse), scores.nobs
        (399, 119)
        """
        return score_predictions(self._fit, newdata, weights, unseen)

    def inverse_predict(
        self, y: Any, replicates: Any = 1, *, weights: Any = None, alpha: float = 0.05
    ) -> ResultTable:
        """Estimate the value of the single predictor from an observed response (calibration).

        Parameters
        ----------
        y
            One or more observed responses, on the scale that `predict` returns.
        replicates
            The number of measurements averaged in each value of `y`.
        weights
            For a weighted fit, the weight of each measurement.
        alpha
            One minus the confidence level of the intervals.

        Returns
        -------
        ResultTable
            ``estimate se lower upper``, which include the measurement error of `y`.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ flipper_length_mm", penguins)
        >>> m.inverse_predict(4500).iloc[0].round(1).to_dict()
        {'estimate': 206.9, 'se': 7.9, 'lower': 191.3, 'upper': 222.6}
        """
        return build_calibration_table(self._fit, y, replicates, weights, alpha)

    # Standard errors and tests

    def with_cov(
        self,
        cov_type: str | None = None,
        *,
        cluster: Any = None,
        maxlags: int | None = None,
        unit: Any = None,
        time: Any = None,
    ) -> LinearModel:
        """Return a model with the same estimates and rows, and another covariance estimator.

        Parameters
        ----------
        cov_type, cluster, maxlags
            As for `olsformula.fit`; together they replace the model's, but a ``"CR"`` type alone
            keeps its clusters. ``cluster`` may name a column that the model does not use.
        unit, time
            As for `olsformula.fit`. Each defaults to the model's own.

        Returns
        -------
        LinearModel
            A new model, whose tests, intervals and plots all use that covariance.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ flipper_length_mm", penguins)
        >>> m.bse.round(2).tolist(), m.with_cov("HC3").bse.round(2).tolist()
        ([305.81, 1.52], [294.88, 1.45])
        """
        keywords = {"cluster": cluster, "maxlags": maxlags, "unit": unit, "time": time}
        fit = replace_covariance(self._fit, cov_type, keywords)
        for message in fit.covariance.fit_warnings:
            emit_warning(message)
        return LinearModel(fit)

    def t_test(
        self, hypotheses: Any, *, alpha: float = 0.05, adjust: str | None = None
    ) -> ResultTable:
        """Test linear hypotheses one by one. ``estimate`` is the left side minus the right.

        Parameters
        ----------
        hypotheses
            A string such as ``"x = 2*g[T.b]"``, or a list of them; a matrix ``R`` with a column per
            coefficient, or a DataFrame that names some; ``(R, q)`` for ``R @ params = q``; or a
            dict of values by coefficient.
        alpha
            One minus the confidence level of the intervals.
        adjust
            The adjustment of p-values and intervals for the number of rows: ``"holm"``,
            ``"bonferroni"``, ``"sidak"``, ``"fdr"``, ``"scheffe"``, ``"mvt"`` or ``"dunnett"``.

        Returns
        -------
        ResultTable
            ``estimate se t df pvalue lower upper``, with a row per hypothesis.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ flipper_length_mm", penguins)
        >>> m.t_test("flipper_length_mm = 50").iloc[0][["estimate", "pvalue"]].round(2).to_dict()
        {'estimate': -0.31, 'pvalue': 0.84}
        """
        return run_t_test(self._fit, hypotheses, alpha, adjust)

    def f_test(self, hypotheses: Any) -> estimates.FTest:
        """Test linear hypotheses jointly.

        Parameters
        ----------
        hypotheses
            As for `t_test`. A linearly dependent hypothesis is not counted. The name of a term,
            such as ``"species"``, tests that all its coefficients are zero.

        Returns
        -------
        FTest
            A record of ``F df_num df_denom pvalue``.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ flipper_length_mm + species", penguins)
        >>> result = m.f_test("species[T.Chinstrap] = species[T.Gentoo] = 0")
        >>> print(f"F({result.df_num}, {result.df_denom:g}) = {result.F:.1f}")
        F(2, 338) = 18.4
        """
        return run_f_test(self._fit, hypotheses)

    def aggregate_effects(self, by: str | None = None, *, alpha: float = 0.05) -> ResultTable:
        """Average the effects of a ``sunab()`` term over its cohorts and periods.

        Parameters
        ----------
        by
            None for the average effect on the treated, ``"cohort"`` for that of each cohort, or
            ``"period"`` for the effect in each period since treatment, including those before it.
        alpha
            One minus the confidence level of the intervals.

        Returns
        -------
        ResultTable
            ``estimate se t df pvalue lower upper``, in increasing order of ``by``.

        Examples
        --------
        >>> castle = ols.datasets.castle()
        >>> m = ols.fit("log(homicide) ~ sunab(law_year, year) | state + year", castle)
        >>> m.aggregate_effects()["estimate"].round(4).to_dict()
        {'ATT': 0.1104}
        """
        return aggregate_effects(self._fit, by, alpha)

    def test_pretrends(self, term: str | None = None) -> estimates.FTest:
        """Test that an event study's effects are zero in all periods before the reference.

        Periods that have no standard error are left out, and a warning names them.

        Parameters
        ----------
        term
            The term, as the formula writes it. By default, ``sunab()`` or else the first ``i()``.

        Returns
        -------
        FTest
            A record of ``F df_num df_denom pvalue``.

        Examples
        --------
        >>> castle = ols.datasets.castle()
        >>> m = ols.fit("log(homicide) ~ sunab(law_year, year) | state + year", castle)
        >>> m.test_pretrends().df_num
        8
        """
        return run_pretrend_test(self._fit, term)

    @property
    def first_stage(self) -> Models:
        """The regression of each endogenous regressor on the controls and the instruments.

        Returns
        -------
        Models
            By the name of the endogenous coefficient. Each has this model's rows, weights, absorbed
            effects and covariance.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ sex | flipper_length_mm ~ species", penguins)
        >>> m.first_stage["flipper_length_mm"].formula
        'flipper_length_mm ~ sex + species'
        """
        return collect_first_stages(self._fit)

    def test_instruments(self) -> ResultTable:
        """Test the instruments' strength, the need for them, and their agreement.

        Returns
        -------
        ResultTable
            With the columns ``statistic df_num df_denom pvalue``. The rows are the first-stage F of
            each endogenous regressor, the Wu-Hausman F, and Sargan's chi-squared statistic. All
            use the model's covariance, so a robust one replaces Sargan's by Hansen's J.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ sex | flipper_length_mm ~ species", penguins)
        >>> m.test_instruments()["df_num"].to_dict()
        {'Weak instruments': 2, 'Wu-Hausman': 1, 'Sargan': 1}
        """
        return build_instrument_test_table(self._fit)

    def test_anderson_rubin(self, value: Any = 0, *, alpha: float = 0.05) -> AndersonRubinTest:
        """Test the endogenous coefficients by a method that stays valid with weak instruments.

        Parameters
        ----------
        value
            The coefficient under the null hypothesis. With several endogenous regressors, one
            number for all, or a list or dict with one for each.
        alpha
            One minus the confidence level of the set.

        Returns
        -------
        AndersonRubinTest
            A record of ``statistic df pvalue intervals``. ``intervals`` is the confidence set as
            ``(lower, upper)`` pairs, and is None with several endogenous regressors.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ sex | flipper_length_mm ~ bill_length_mm", penguins)
        >>> ((lower, upper),) = m.test_anderson_rubin().intervals
        >>> bool(lower < m.params["flipper_length_mm"] < upper)
        True
        """
        return run_anderson_rubin(self._fit, value, alpha)

    def delta_method(self, expressions: str | list[str], *, alpha: float = 0.05) -> ResultTable:
        """Estimate smooth functions of the coefficients, with first-order standard errors.

        Parameters
        ----------
        expressions
            A string such as ``"-x / (2 * I(x^2))"``, or a list of them.
        alpha
            One minus the confidence level of the intervals.

        Returns
        -------
        ResultTable
            ``estimate se t df pvalue lower upper``, with a row per expression.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ sex", penguins)
        >>> m.delta_method("sex[T.male] / Intercept").iloc[0][["estimate", "se"]].round(3).to_dict()
        {'estimate': 0.177, 'se': 0.023}
        """
        return apply_delta_method(self._fit, expressions, alpha)

    def anova(
        self, type: Literal[1, 2, 3, "I", "II", "III"] = 1, *, effect_size: bool = False
    ) -> ResultTable:
        """Test each term under the model's covariance: ``df sum_sq mean_sq F pvalue``.

        Parameters
        ----------
        type
            1 adjusts a term for those before it, 2 for all that do not contain it, and 3 for all
            others, with sum-to-zero contrasts regardless of the model's contrasts.
        effect_size
            Add ``eta_sq_partial``, ``omega_sq_partial``, and the one-sided 95% interval of the
            first, ``eta_sq_lower`` to ``eta_sq_upper``.

        Returns
        -------
        ResultTable
            A row per term, and one for the residuals.

        Examples
        --------
        >>> table = ols.fit("body_mass_g ~ species + sex", penguins).anova(2, effect_size=True)
        >>> table.loc["sex", ["F", "eta_sq_partial"]].round(2).to_dict()
        {'F': 370.01, 'eta_sq_partial': 0.53}
        """
        return compute_anova(self._fit, type, effect_size)

    # Changing the model

    def update(
        self, formula: str | None = None, *, data: Any = None, **changes: Any
    ) -> LinearModel:
        """Refit with a changed formula, data or options, keeping every other setting.

        Parameters
        ----------
        formula
            Such as ``". ~ . - x + z"``, where ``.`` is that side of this model's formula.
        data
            Other data to fit to.
        **changes
            New values for any keywords of `olsformula.fit`. None clears one.

        Returns
        -------
        LinearModel
            The result of `olsformula.fit` on the table's current contents. This model is unchanged.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ flipper_length_mm", penguins)
        >>> m.update("log(.) ~ . + sex", subset="year == 2009")
        <LinearModel 'log(body_mass_g) ~ flipper_length_mm + sex': 117 rows, rank 3>
        """
        return build_model_and_warn(update_fit(self._fit, formula, data, changes))

    def drop1(self, scope: selection.Scope | None = None) -> ResultTable:
        """Compare the model with each model that has one term removed.

        Parameters
        ----------
        scope
            The terms to try, as a list or a formula such as ``"~ x + z"``. By default, those
            that no interaction contains.

        Returns
        -------
        ResultTable
            ``df sum_sq rss aic F pvalue``. The row ``<none>`` is this model. ``aic`` is R's
            ``extractAIC``, which is `aic` minus a constant.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ flipper_length_mm + species + island", penguins)
        >>> print(round(m.drop1("~ island").pvalue["island"], 3))
        0.422
        """
        return selection.compute_drop1(self._fit, scope)

    def add1(self, scope: selection.Scope) -> ResultTable:
        """Compare the model with each model that has one term added.

        Parameters
        ----------
        scope
            A formula such as ``"~ .^2 + z"``, or a list of terms. An interaction is a candidate
            only if the model has all its lower-order terms that are in `scope`.

        Returns
        -------
        ResultTable
            ``df sum_sq rss aic F pvalue``, as for `drop1`.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ flipper_length_mm + species", penguins)
        >>> m.add1("~ . + island + bill_depth_mm")["aic"].round().to_dict()
        {'<none>': 4059.0, 'island': 4061.0, 'bill_depth_mm': 3973.0}
        """
        return selection.compute_add1(self._fit, scope)

    def step(
        self,
        scope: selection.Scope | Mapping[str, selection.Scope] | None = None,
        direction: Literal["both", "backward", "forward"] = "both",
        k: float = 2,
    ) -> LinearModel:
        """Drop or add one term at a time while that lowers the AIC, on one set of rows.

        Parameters
        ----------
        scope
            The candidate terms, as for `add1`; by default this model's. With
            ``{"lower": "~ x", "upper": "~ .^2"}``, those in ``lower`` are never removed.
        direction
            Whether terms may be removed, added, or both.
        k
            The penalty per coefficient. ``math.log(model.nobs)`` gives the BIC.

        Returns
        -------
        LinearModel
            The selected model. Its p-values are not adjusted for the selection.

        Examples
        --------
        >>> ols.fit("body_mass_g ~ flipper_length_mm + species + island", penguins).step().formula
        'body_mass_g ~ flipper_length_mm + species'
        """
        return build_model_and_warn(selection.select_stepwise(self._fit, scope, direction, k))

    @property
    def step_path(self) -> ResultTable:
        """The models that `step` visited to reach this one: ``change df rss aic``."""
        return selection.build_step_path_table(self._fit)

    def select_subsets(
        self, max_terms: int | None = None, *, keep: selection.Scope | None = None
    ) -> ResultTable:
        """Find the subset of each size with the smallest residual sum of squares, exactly.

        Parameters
        ----------
        max_terms
            The largest number of terms, counting those of `keep`. A factor or a spline is one
            term, and an interaction enters only with its margins.
        keep
            The terms that every subset has, as ``"x + z"`` or a list.

        Returns
        -------
        ResultTable
            ``formula rss rsquared_adj cp aic bic`` by number of terms. `update` fits a formula.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ flipper_length_mm + species + island + sex", penguins)
        >>> m.select_subsets().loc[2, "formula"]
        'body_mass_g ~ species + sex'
        """
        return subsets.select_subsets(self._fit, max_terms, keep)

    def decompose_rsquared(self) -> ResultTable:
        """Split R-squared among the terms, by averaging each one's gain over the orders of entry.

        Returns
        -------
        ResultTable
            ``rsquared share`` by term. With absorbed effects, they split `rsquared_within`.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ species + sex", penguins)
        >>> m.decompose_rsquared()["share"].round(2).to_dict()
        {'species': 0.79, 'sex': 0.21}
        """
        return subsets.decompose_rsquared(self._fit)

    # Effects

    def margins(
        self,
        variables: Names | None = None,
        by: Names | None = None,
        at: Mapping[str, Any] | None = None,
        *,
        alpha: float = 0.05,
    ) -> ResultTable:
        """Compute average marginal effects, over the model's rows and with its weights.

        Parameters
        ----------
        variables
            Columns of the data; by default all predictors. The effect is the mean derivative for
            a numeric column, and the mean difference from the baseline for a factor or 0/1 column.
        by
            Columns, in the model or not, within whose values to average.
        at
            Counterfactual values by column. Each combination is assigned to all rows.
        alpha
            One minus the confidence level of the intervals.

        Returns
        -------
        ResultTable
            ``estimate se t df pvalue lower upper``, indexed by names such as ``"x"`` and
            ``"g[T.b]"``, then by each column of ``at`` with several values, then by ``by``.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ sex * log(flipper_length_mm)", penguins)
        >>> m.margins()["estimate"].round(1).to_dict()
        {'sex[T.male]': 352.5, 'flipper_length_mm': 47.2}
        """
        return estimate_margins(self._fit, variables, by, at, alpha)

    def emmeans(
        self,
        specs: Names,
        by: Names | None = None,
        at: Mapping[str, Any] | None = None,
        *,
        type: Literal["link", "response"] = "link",
        weights: Literal["equal", "proportional"] = "equal",
        alpha: float = 0.05,
    ) -> MarginalMeans:
        """Estimate marginal means, to be compared with ``.pairs()`` or ``.contrast()``.

        Parameters
        ----------
        specs, by
            Columns whose levels get a mean each. Comparisons are made within levels of ``by``.
            ``"dose | supp"`` names both, and ``"1"`` requests the overall mean.
        at
            Values by column, instead of all levels of a factor or the mean of a numeric column.
        type
            ``"response"`` inverts a transformation of the response, such as ``log(y)``.
        weights
            The weights of the other factors' levels: equal, or proportional to their frequencies.
        alpha
            One minus the confidence level of the intervals.

        Returns
        -------
        MarginalMeans

        Examples
        --------
        >>> m = ols.fit("log(body_mass_g) ~ species + sex", penguins)
        >>> m.emmeans("sex", type="response").pairs()["estimate"].round(3).to_dict()
        {'female / male': 0.853}
        """
        return MarginalMeans(estimate_means(self._fit, specs, by, at, alpha, weights, type))

    def emtrends(
        self,
        specs: Names,
        var: str,
        by: Names | None = None,
        at: Mapping[str, Any] | None = None,
        *,
        weights: Literal["equal", "proportional"] = "equal",
        alpha: float = 0.05,
    ) -> MarginalMeans:
        """Estimate the slope of `var` at each level of `specs`, averaged as in `emmeans`.

        Parameters
        ----------
        var
            The numeric predictor, or its transform in the formula, such as ``"log(x)"``.
        specs, by, at, weights, alpha
            As in `emmeans`.

        Returns
        -------
        MarginalMeans

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ species * flipper_length_mm", penguins)
        >>> m.emtrends("species", var="flipper_length_mm").table["estimate"].round(1).to_dict()
        {'Adelie': 32.8, 'Chinstrap': 34.6, 'Gentoo': 54.6}
        """
        return MarginalMeans(estimate_trends(self._fit, specs, var, by, at, alpha, weights))

    def joint_tests(
        self, by: Names | None = None, at: Mapping[str, Any] | None = None
    ) -> ResultTable:
        """Test each main effect and interaction among the marginal means.

        Parameters
        ----------
        by
            Columns within whose levels to test, which gives the tests of simple effects.
        at
            As in `emmeans`. A numeric column is otherwise tested by its slope at its mean.

        Returns
        -------
        ResultTable
            ``F df_num df_denom pvalue``, indexed by the ``by`` columns and the term.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ species * sex", penguins)
        >>> m.joint_tests(by="sex")["F"].round(1).to_dict()
        {('female', 'species'): 315.2, ('male', 'species'): 442.6}
        """
        return run_joint_tests(self._fit, by, at)

    # Diagnostics

    def diagnose(self, alpha: float = 0.01) -> Diagnosis:
        """Check the model's assumptions, and suggest code that addresses each problem.

        Parameters
        ----------
        alpha
            The significance level of each test. A problem also requires a minimum effect size.

        Returns
        -------
        Diagnosis
            A report to print, with ``problems`` and ``table``.

        Examples
        --------
        >>> ols.fit("body_mass_g ~ bill_length_mm + bill_depth_mm", penguins).diagnose().problems[0]
        'unequal variance'
        """
        return Diagnosis(self._fit, alpha)

    def residual_test(self, name: str, **options: Any) -> ResidualTest:
        """Test one assumption about the errors.

        Parameters
        ----------
        name
            For equal variance, ``"breusch-pagan"``, ``"white"``, ``"ncv"`` or ``"levene"``. For
            normality, ``"shapiro"``. For independence, ``"durbin-watson"`` or
            ``"breusch-godfrey"``. For the shape of the mean, ``"reset"`` or ``"lack-of-fit"``.
        **options
            ``on="x + log(z)"`` gives the terms that the variance may depend on, for Breusch-Pagan
            and ncv; the former also takes ``studentize=False``. Levene takes ``by=`` columns of
            groups, and ``center="mean"``. Durbin-Watson takes ``alternative=`` and ``time=``.
            Breusch-Godfrey takes ``order=``, ``time=`` and, for a panel, ``by=``. RESET takes
            ``power=``, the highest power to add.

        Returns
        -------
        ResidualTest
            A record of ``statistic``, ``df`` and ``pvalue``. An F test has a pair as its ``df``.

        Examples
        --------
        >>> result = ols.fit("body_mass_g ~ species", penguins).residual_test("levene")
        >>> round(result.statistic, 2), result.df, round(result.pvalue, 4)
        (5.12, (2, 339), 0.0064)
        """
        return run_residual_test(self._fit, name, options)

    def outlier_test(self, alpha: float = 0.05) -> ResultTable:
        """Test the studentized residuals for outliers, with a Bonferroni correction.

        Parameters
        ----------
        alpha
            Rows whose Bonferroni p-value is below this are listed, or else the most extreme one.

        Returns
        -------
        ResultTable
            ``rstudent pvalue bonferroni_pvalue`` by row, the most extreme first.

        Examples
        --------
        >>> table = ols.fit("body_mass_g ~ flipper_length_mm", penguins).outlier_test()
        >>> table.bonferroni_pvalue.round(2).to_dict()
        {39: 0.33}
        """
        return influence.run_outlier_test(self._fit, alpha)

    def influence(self) -> pd.DataFrame:
        """Compute the leverage, scaled residuals and leave-one-out influence of each row used.

        They use the classical covariance, whichever the model has.

        Returns
        -------
        DataFrame
            ``hat rstandard rstudent cooks_d dffits covratio``, with the data's index.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ flipper_length_mm", penguins)
        >>> m.influence()["cooks_d"].nlargest(2).round(3).to_dict()
        {39: 0.039, 169: 0.035}
        """
        return influence.build_influence_table(self._fit)

    def dfbetas(self) -> pd.DataFrame:
        """Compute each row's influence on each coefficient, in leave-one-out standard errors.

        Returns
        -------
        DataFrame
            A row per row used, and a column per coefficient.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ flipper_length_mm", penguins)
        >>> m.dfbetas()["flipper_length_mm"].abs().nlargest(2).round(2).to_dict()
        {169: 0.22, 39: 0.22}
        """
        return influence.compute_dfbetas(self._fit)

    def vif(self) -> ResultTable:
        """Measure how much collinearity inflates the variance of each term.

        Returns
        -------
        ResultTable
            The generalized variance inflation ``gvif``, the term's ``df``, and ``adjusted``. That
            is ``gvif ** (1 / (2 * df))``, the factor by which the term's intervals are widened.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ flipper_length_mm + species", penguins)
        >>> m.vif()["adjusted"].round(2).to_dict()
        {'flipper_length_mm': 2.12, 'species': 1.46}
        """
        return collinearity.build_vif_table(self._fit)

    def boxcox(self, powers: Any = None, *, alpha: float = 0.05) -> BoxCox:
        """Estimate the Box-Cox power of a positive response by maximum likelihood.

        Parameters
        ----------
        powers
            Where to evaluate the profile likelihood. By default, from -2 to 2 in steps of 0.1.
        alpha
            One minus the confidence level of the interval.

        Returns
        -------
        BoxCox
            A record of the best power ``lmbda``, its interval from ``lower`` to ``upper``, its
            log-likelihood ``llf``, and the ``profile`` of that by power.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ flipper_length_mm", penguins)
        >>> best = m.boxcox()
        >>> print(f"{best.lmbda:.1f}, from {best.lower:.1f} to {best.upper:.1f}")
        0.5, from 0.1 to 0.9
        """
        return estimate_boxcox(self._fit, powers, alpha)

    # Resampling

    def cross_validate(self, folds: Any = "loo", *, seed: Any = 0) -> CrossValidation:
        """Predict each fold of the rows from the other folds, and score those predictions.

        Parameters
        ----------
        folds
            ``"loo"`` leaves out one row at a time, and an integer splits the rows into that many
            folds at random. In a clustered model, neither splits a cluster. A column's name
            or a label per row specifies the folds explicitly. A scikit-learn splitter, such as
            ``TimeSeriesSplit(5)``, gives the training and test rows of each fold.
        seed
            The seed of the random split. With one seed, models on the same rows get the same folds.

        Returns
        -------
        CrossValidation
            A record of ``rmse mae rsquared n_unpredicted predictions folds``.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ flipper_length_mm", penguins)
        >>> round(m.rmse), round(m.cross_validate().rmse)
        (393, 395)
        """
        return cross_validate(self._fit, folds, seed)

    def bootstrap_estimates(
        self,
        expressions: str | list[str] | None = None,
        draws: int = 1999,
        *,
        interval: Literal["bca", "percentile"] = "bca",
        alpha: float = 0.05,
        seed: Any = 0,
    ) -> ResultTable:
        """Estimate errors and intervals by resampling the model's clusters, or else its rows.

        Parameters
        ----------
        expressions
            Functions of the coefficients, as for `delta_method`. By default, the coefficients.
        draws
            The number of resamples.
        interval
            ``"bca"`` corrects the ``"percentile"`` interval for bias and skewness.
        alpha
            One minus the confidence level of the intervals.
        seed
            A number or a NumPy Generator. None gives new draws each time.

        Returns
        -------
        ResultTable
            ``estimate se t df pvalue lower upper``. The p-value inverts the interval.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ flipper_length_mm", penguins)
        >>> m.bootstrap_estimates("flipper_length_mm")[["lower", "upper"]].round().values
        array([[47., 53.]])
        """
        return bootstrap_estimates(self._fit, expressions, draws, interval, alpha, seed)

    def wild_bootstrap(
        self,
        hypothesis: Any,
        draws: int = 9999,
        *,
        distribution: Literal["rademacher", "webb"] = "rademacher",
        alpha: float = 0.05,
        seed: Any = 0,
    ) -> ResultTable:
        """Test by the restricted wild bootstrap, by the model's clusters or else by row.

        Parameters
        ----------
        hypothesis
            As for `t_test`. Several are tested one by one.
        draws
            The number of replicates. If there are at most `draws` patterns, each is used once.
        distribution
            The multiplier distribution: random signs, or Webb's six values for very few clusters.
        alpha
            One minus the confidence level of the interval, which is found by inverting the test.
        seed
            A number or a NumPy Generator. None gives new draws each time.

        Returns
        -------
        ResultTable
            ``estimate se t df`` under CR1 or HC1, and the bootstrap's ``pvalue lower upper``.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ flipper_length_mm", penguins)
        >>> m.wild_bootstrap("flipper_length_mm")[["lower", "upper"]].round().values
        array([[47., 53.]])
        """
        return run_wild_bootstrap(self._fit, hypothesis, draws, distribution, alpha, seed)

    def simulate(self, n: int = 1, *, seed: Any = None) -> pd.DataFrame:
        """Draw new responses: the fitted values plus independent normal errors.

        Parameters
        ----------
        n
            The number of response vectors to draw.
        seed
            A number or a NumPy Generator, to make the draws reproducible.

        Returns
        -------
        DataFrame
            A row per row used, and the columns ``sim_1``, ``sim_2`` and so on.

        Examples
        --------
        >>> ols.fit("body_mass_g ~ flipper_length_mm", penguins).simulate(3, seed=1).shape
        (342, 3)
        """
        return simulate_responses(self._fit, n, seed)

    # Plots

    def plot(self, which: Any = None, *, labels: int = 3, ax: Axes | None = None) -> Figure | Axes:
        """Draw R's diagnostic panels.

        Parameters
        ----------
        which
            One or a list of ``"residuals"``, ``"qq"``, ``"scale"``, ``"cooks"``, ``"leverage"``
            and ``"cooks-leverage"``, or of their numbers, 1 to 6. By default, 1, 2, 3 and 5.
        labels
            The number of most extreme rows to label in each panel.
        ax
            The Axes to draw a single panel on.

        Returns
        -------
        Figure or Axes
            An Axes if ``which`` is one panel, and not a list.

        Examples
        --------
        >>> ols.fit("body_mass_g ~ flipper_length_mm", penguins).plot("qq").get_title()
        'Normal Q-Q'
        """
        return plot_diagnostics(self._fit, which, labels, ax)

    def plot_residuals(
        self, against: Any = None, *, labels: int = 3, ax: Axes | None = None
    ) -> Axes:
        """Draw the residuals against any column, whether or not the model uses it.

        Parameters
        ----------
        against
            A column's name, or a value per row: numbers, times or levels. By default, the order
            of the rows.
        labels
            The number of largest residuals to label.
        ax
            The Axes to draw on. By default, a new figure is created.

        Returns
        -------
        Axes

        Examples
        --------
        >>> ax = ols.fit("body_mass_g ~ flipper_length_mm", penguins).plot_residuals("sex")
        >>> [tick.get_text() for tick in ax.get_xticklabels()]
        ['female', 'male']
        """
        return plot_residuals(self._fit, against, labels, ax)

    def plot_influence(self, *, labels: int = 2, ax: Axes | None = None) -> Axes:
        """Draw studentized residuals against leverage, with Cook's distance as each point's area.

        Parameters
        ----------
        labels
            The number of rows to label by each of those three measures.
        ax
            The Axes to draw on. By default, a new figure is created.

        Returns
        -------
        Axes

        Examples
        --------
        >>> ols.fit("body_mass_g ~ flipper_length_mm", penguins).plot_influence().get_xlabel()
        'Leverage'
        """
        return plot_influence(self._fit, labels, ax)

    def plot_added_variable(
        self, terms: Names | None = None, *, labels: int = 2, ax: Axes | None = None
    ) -> Figure | Axes:
        """Draw the response against each column, both residualized on the other columns.

        The slope in each panel is that column's coefficient.

        Parameters
        ----------
        terms
            Terms or coefficients to draw. By default, all but the intercept.
        labels
            The number of rows to label for large residuals, and the number for partial leverage.
        ax
            The Axes to draw a single panel on.

        Returns
        -------
        Figure or Axes
            An Axes if ``terms`` is the name of one coefficient.

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ flipper_length_mm + species", penguins)
        >>> m.plot_added_variable("flipper_length_mm").get_xlabel()
        'flipper_length_mm | others'
        """
        return plot_added_variable(self._fit, terms, labels, ax)

    def plot_terms(
        self, terms: Names | None = None, *, labels: int = 0, ax: Axes | None = None
    ) -> Figure | Axes:
        """Draw each term's partial residuals: its fitted component plus the residuals.

        The component is dashed. A lowess curve that departs from it suggests another shape.

        Parameters
        ----------
        terms
            One term or a list. By default, all.
        labels
            The number of rows to label, those with the largest residuals.
        ax
            The Axes to draw one term on. By default, a new figure is created.

        Returns
        -------
        Figure or Axes
            An Axes if `terms` is a string or `ax` is given.

        Examples
        --------
        >>> figure = ols.fit("body_mass_g ~ flipper_length_mm + sex", penguins).plot_terms()
        >>> [ax.get_xlabel() for ax in figure.axes]
        ['flipper_length_mm', 'sex']
        """
        return plot_terms(self._fit, terms, labels, ax)

    def plot_boxcox(
        self, powers: Any = None, *, alpha: float = 0.05, ax: Axes | None = None
    ) -> Axes:
        """Draw the likelihood of each power of the response, with the best one and its interval.

        Parameters
        ----------
        powers, alpha
            As for `boxcox`.
        ax
            The Axes to draw on. By default, a new figure is created.

        Returns
        -------
        Axes

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ bill_length_mm + bill_depth_mm", penguins)
        >>> m.plot_boxcox().get_title()
        'Best power 0.00; 95% interval from -0.51 to 0.51'
        """
        return plot_boxcox(self._fit, powers, alpha, ax)

    def plot_effect(
        self,
        x: str,
        by: str | None = None,
        at: Mapping[str, Any] | None = None,
        *,
        alpha: float = 0.05,
        points: bool = True,
        interval: Literal["confidence", "prediction"] = "confidence",
        smooth: bool = False,
        type: Literal["link", "response"] = "link",
        ax: Axes | None = None,
    ) -> Axes:
        """Draw the marginal mean against a predictor, with its interval, over the data.

        Parameters
        ----------
        x, by
            The column on the horizontal axis, and one whose values get a color each.
        at, alpha, type
            As in `emmeans`.
        points
            Whether to draw the rows: as partial residuals, if there are other predictors.
        interval
            ``"prediction"`` adds the band in which a new row is expected.
        smooth
            Add a lowess curve through the points, for comparison with the fitted curve.
        ax
            The Axes to draw on. By default, a new figure is created.

        Returns
        -------
        Axes

        Examples
        --------
        >>> m = ols.fit("log(body_mass_g) ~ flipper_length_mm + sex", penguins)
        >>> m.plot_effect("flipper_length_mm", interval="prediction", type="response").get_ylabel()
        'body_mass_g'
        """
        return plot_effect(
            self._fit,
            x,
            by,
            at,
            alpha=alpha,
            points=points,
            interval=interval,
            smooth=smooth,
            type=type,
            ax=ax,
        )

    def plot_coefficients(
        self, terms: Names | None = None, *, alpha: float = 0.05, ax: Axes | None = None
    ) -> Axes:
        """Draw each estimate with its confidence interval.

        Parameters
        ----------
        terms
            Terms or coefficients to draw. By default, all but the intercept.
        alpha
            One minus the confidence level of the intervals.
        ax
            The Axes to draw on. By default, a new figure is created.

        Returns
        -------
        Axes

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ flipper_length_mm + species", penguins)
        >>> [tick.get_text() for tick in m.plot_coefficients("species").get_yticklabels()]
        ['species[T.Chinstrap]', 'species[T.Gentoo]']
        """
        return plot_coefficients({"": self._fit}, terms, alpha, ax)

    def plot_event_study(
        self,
        term: str | None = None,
        *,
        alpha: float = 0.05,
        ax: Axes | None = None,
        label: str | None = None,
    ) -> Axes:
        """Draw the effects of an ``i()`` or ``sunab()`` term by period, with the reference at zero.

        Parameters
        ----------
        term
            The term, as the formula writes it. By default, ``sunab()`` or else the first ``i()``.
        alpha
            One minus the confidence level of the pointwise intervals.
        ax
            The Axes to draw on. By default, a new figure is created. Several event studies on one
            Axes are offset, and get their own colors and a legend.
        label
            The model's name in the legend. By default, several models are numbered.

        Returns
        -------
        Axes

        Examples
        --------
        >>> m = ols.fit("log(homicide) ~ i(year, ref = 2005) + state", ols.datasets.castle())
        >>> m.plot_event_study().get_xlabel()
        'year'
        """
        return plot_event_study({label or "": self._fit}, term, alpha, ax)

    # Saving

    def save(self, path: FilePath, *, fixed_effects: bool = False) -> None:
        """Write the model as JSON without the data's rows, for `olsformula.load` to read.

        Parameters
        ----------
        path
            The file to create or replace. If writing fails, an existing file is unchanged.
        fixed_effects
            Whether to save the absorbed levels and their effects, which ``predict`` needs. They
            are omitted by default, since they are often data about individual people or firms.

        Returns
        -------
        None

        Examples
        --------
        >>> m = ols.fit("body_mass_g ~ sex", penguins)
        >>> m.save("mass.json")
        >>> ols.load("mass.json").params.round().to_dict()
        {'Intercept': 3862.0, 'sex[T.male]': 683.0}
        """
        save_fit(self._fit, path, fixed_effects)


def build_model_and_warn(fit: FitResult) -> LinearModel:
    """Emit the warnings of `fit`, and wrap it in a `LinearModel`."""
    for message in fit.fit_warnings:
        emit_warning(message)
    return LinearModel(fit)
