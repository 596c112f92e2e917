"""The public functions that fit, compare and load models."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import pandas as pd
lazy from matplotlib.axes import Axes

from olsformula.api_hints import validate_keywords
from olsformula.data.stream import open_data
from olsformula.estimation.batch_solver import fit_batch
from olsformula.estimation.options import add_options_to_signature, parse_options
from olsformula.estimation.pipeline import fit_model
from olsformula.estimation.result import FitResult
from olsformula.estimation.rolling import fit_windows
from olsformula.inference.anova import compare_nested_models
from olsformula.inference.strata import compute_stratified_anova
from olsformula.model import LinearModel, build_model_and_warn
from olsformula.models import Models, collect_models
from olsformula.plotting import coefficients as coefficient_plots
from olsformula.plotting import event_study as event_study_plots
from olsformula.reporting.coefficient_labels import Names
from olsformula.reporting.comparison import CellFormatter, build_comparison_table
from olsformula.reporting.comparison_rows import format_column_title
from olsformula.reporting.indicator_rows import IndicateSpec
from olsformula.serialization.json_format import FilePath, load_fit
from olsformula.tables.results import Report, ResultTable
from olsformula.validation import make_argument_error


@add_options_to_signature
def fit(formula: str, data: Any, **options: Any) -> LinearModel:
    """Fit a linear model by least squares.

    Parameters
    ----------
    formula
        An R formula, such as ``"log(y) ~ x * g"``.
    data
        A pandas or polars frame, an Arrow table or stream, a dict of columns, a list of dicts
        or a record array. It is never changed.
        For out-of-core data: a function that returns an iterable of those, a pyarrow Dataset,
        a polars LazyFrame or a Dask DataFrame.
    weights, offset
        A column's name, an array, or a Series, which is aligned by index. The weights can also
        be an expression, such as ``"1 / x^2"``.
    freq_weights
        The frequency of each row, as a column's name, an array or a Series. The result equals
        the fit to the repeated rows.
    subset
        A mask, row positions from 0, or an expression such as ``"year >= 2010"``. The same as
        filtering first.
    contrasts
        By factor, a name such as ``"sum"``, a matrix with a row per level, or a patsy contrast.
    missing
        Whether to drop incomplete rows or raise an error.
    cov_type
        ``"classical"``, ``"HC0"`` to ``"HC3"``, ``"CR0"`` to ``"CR3"``, ``"HAC"`` or ``"DK"``.
    cluster
        One column or a list of up to four. Alone, it means ``cov_type="CR1"``.
        ``"a^b"`` or ``"a:b"`` makes a cluster of each combination of two columns.
    maxlags
        The number of lags for ``"HAC"`` and ``"DK"``.
    unit, time
        The column, or list of columns, that identifies a panel's units, and the column of periods.
        They are the default ``by`` and ``time`` of ``lag``, ``lead`` and ``diff``, and they order
        the rows for ``"HAC"``, ``"DK"`` and the tests for autocorrelation.
    env
        Constants and functions for the formula, by name.
    progress
        Whether long passes over streamed data show a progress bar.

    Returns
    -------
    LinearModel
        Print its ``summary()``, or read ``params``, ``bse``, ``pvalues`` and the rest.

    Examples
    --------
    >>> m = ols.fit("body_mass_g ~ flipper_length_mm + sex", penguins)
    >>> m.params.round(1).to_dict()
    {'Intercept': -5410.3, 'flipper_length_mm': 47.0, 'sex[T.male]': 347.9}
    """
    return build_model_and_warn(fit_model(formula, *parse_options(open_data(data), options)))


@add_options_to_signature
def fit_each(
    formula: str, data: Any, by: str | Sequence[str] | None = None, **options: Any
) -> Models:
    """Fit one model per group of rows, per response, or both. Each equals the result of `fit`.

    Parameters
    ----------
    formula
        As for `fit`. ``"cbind(y1, y2) ~ x"`` requests a model per response.
    data
        As for `fit`. With ``by``, it must be in memory.
    by
        The name of the column that labels the groups, or a list of names.
    **options
        Any keywords of `fit`.

    Returns
    -------
    Models
        A mapping with ``tidy()`` and ``glance()``. A model that cannot be fitted is named in a
        warning, with its reason in ``failed``.

    Examples
    --------
    >>> models = ols.fit_each("body_mass_g ~ sex", penguins, by="species")
    >>> {species: round(m.params["sex[T.male]"]) for species, m in models.items()}
    {'Adelie': 675, 'Chinstrap': 412, 'Gentoo': 805}
    """
    labels = [] if by is None else by if isinstance(by, list | tuple) else [by]
    if not all(isinstance(name, str | int) for name in labels):
        raise make_argument_error("by", "a column name or a list of column names", by)
    names = list(dict.fromkeys(str(name).strip() for name in labels))
    return collect_models(fit_batch(formula, *parse_options(open_data(data), options), names))


@validate_keywords
def fit_aov(
    formula: str,
    data: Any,
    *,
    subset: Any = None,
    missing: Literal["drop", "raise"] = "drop",
    env: Mapping[str, Any] | None = None,
) -> ResultTable:
    """Analyze a split-plot or repeated-measures design, testing each term in its error stratum.

    Parameters
    ----------
    formula
        As for `fit`, with the strata in ``Error()``: nested as in ``Error(block / plot)``, or
        crossed as in ``Error(row + column)``. Every variable in ``Error()`` is a factor.
    data
        As for `fit`, in memory.
    subset, missing, env
        As for `fit`.

    Returns
    -------
    ResultTable
        Indexed by ``stratum`` and ``term``, with the columns ``df sum_sq mean_sq F pvalue``.
        ``epsilon`` and ``pvalue_gg`` are the Greenhouse-Geisser correction, for within-subject
        terms of several degrees of freedom.

    Examples
    --------
    >>> table = ols.fit_aov("homicide ~ factor(year) + Error(state / year)", ols.datasets.castle())
    >>> table["df"].to_dict()  # doctest: +NORMALIZE_WHITESPACE
    {('state', 'Residuals'): 49, ('state:year', 'factor(year)'): 10,
     ('state:year', 'Residuals'): 490}
    """
    options = {"subset": subset, "missing": missing, "env": env}
    return compute_stratified_anova(formula, *parse_options(open_data(data), options))


@add_options_to_signature
def fit_rolling(
    formula: str, data: Any, window: Any = None, *, min_rows: int | None = None, **options: Any
) -> Models:
    """Fit one model to each full window of rows, within each ``unit`` and in ``time`` order.

    Parameters
    ----------
    formula
        As for `fit`, without leads or transforms that learn from the data, such as ``scale``.
    data
        A table in memory. Without ``time``, its rows must be in time order.
    window
        A number of rows, a duration such as ``"30D"`` or a ``pd.DateOffset``, or None for windows
        that expand from the first row. A row with a missing value counts, but is not fitted.
    min_rows
        Fit every window with this many complete rows, even if it is not yet full. By default, a
        window must be full and have more complete rows than coefficients.
    **options
        Any keywords of `fit`.

    Returns
    -------
    Models
        Keyed by the index label of each window's last row, or by unit and time if labels repeat.
        Its tables have NaN for a coefficient that a window cannot estimate.

    Examples
    --------
    >>> castle = ols.datasets.castle()
    >>> ols.fit_rolling("homicide ~ poverty", castle, 8, unit="state", time="year").params.shape
    (200, 2)
    """
    dataset, fit_options = parse_options(open_data(data), options)
    return collect_models(fit_windows(formula, dataset, fit_options, window, min_rows))


@validate_keywords
def anova(*models: LinearModel) -> ResultTable:
    """Test each of a series of nested models against the one before it.

    Parameters
    ----------
    *models
        Two or more, in order of size, with the same rows, response, weights and covariance.

    Returns
    -------
    ResultTable
        A row per model, with the columns ``df_resid ssr df sum_sq F pvalue``.

    Examples
    --------
    >>> additive = ols.fit("body_mass_g ~ species + sex", penguins)
    >>> table = ols.anova(additive, additive.update(". ~ species * sex"))
    >>> table.iloc[1][["df", "F", "pvalue"]].round(4).to_dict()
    {'df': 2.0, 'F': 8.757, 'pvalue': 0.0002}
    """
    if len(models) < 2 or not all(isinstance(model, LinearModel) for model in models):
        advice = "Write anova(m1, m2), or m.anova() for one model."
        raise make_argument_error("models", "two or more fitted models", models, advice)
    return compare_nested_models([model._fit for model in models])


@validate_keywords
def compare(
    models: Mapping[Any, LinearModel | pd.DataFrame] | Sequence[LinearModel | pd.DataFrame],
    *,
    stars: bool | Sequence[float] = False,
    below: Literal["se", "t", "pvalue", "ci"] = "se",
    digits: int | None = None,
    keep: Names | None = None,
    drop: Names = (),
    order: Names = (),
    rename: Mapping[str, str] | None = None,
    indicate: IndicateSpec = (),
    add_rows: Mapping[str, Any] | None = None,
    statistics: Names | None = None,
    notes: str | Sequence[str] = (),
) -> Report:
    """Tabulate models side by side, with standard errors in parentheses and fit statistics below.

    Parameters
    ----------
    models
        Models by the title of their column, or a list of models, which are then numbered.
        A table of estimates, such as ``m.margins()``, can stand in for a model. Titles that are
        tuples give a header in tiers.
    stars
        True to mark p below 0.05, 0.01 and 0.001, or custom thresholds.
    below
        The statistic shown under each estimate. ``"ci"`` is the 95% confidence interval.
    digits
        Decimal places; only a number that would show as zero gets more. By default there are
        three, and at least two significant digits.
    keep, drop, order
        Coefficients or whole terms: the only ones to include, those to exclude, and those to
        put first.
    rename
        Labels by the name of a coefficient or a column.
    indicate
        Terms to show as a row of Yes and No, as absorbed effects are: a list, or a dict of one
        or more terms by label.
    add_rows
        Custom rows: by label, a list with a value for each model.
    statistics
        Any of ``nobs df_resid rsquared rsquared_adj rsquared_within sigma fvalue llf aic bic``.
    notes
        Custom notes, appended after the generated ones.

    Returns
    -------
    Report
        Print it, or export it with ``to_html``, ``to_markdown``, ``to_latex`` or ``to_frame``.

    Examples
    --------
    >>> models = [ols.fit(f"body_mass_g ~ {x}", penguins) for x in ("sex", "sex + species")]
    >>> table = ols.compare(models, keep="sex", indicate="species", statistics="nobs", digits=1)
    >>> table.to_frame()
                     (1)     (2)
    sex: male      683.4   667.6
                  (80.0)  (34.7)
    species           No     Yes
    Observations     333     333
    """
    by_key = _index_by_key(models, "compare", (LinearModel, pd.DataFrame))
    table = build_comparison_table(
        {key: m._fit if isinstance(m, LinearModel) else m for key, m in by_key.items()},
        CellFormatter.from_options(stars, below, digits),
        keep=keep,
        drop=drop,
        order=order,
        rename=rename or {},
        indicate=indicate,
        add_rows=add_rows or {},
        statistics=statistics,
        notes=notes,
    )
    return Report(table)


@validate_keywords
def plot_coefficients(
    models: Mapping[Any, LinearModel] | Sequence[LinearModel],
    terms: Names | None = None,
    *,
    alpha: float = 0.05,
    ax: Axes | None = None,
) -> Axes:
    """Draw the estimates and confidence intervals of several models, each in its own color.

    Parameters
    ----------
    models
        Up to ten models by their name in the legend, or a list of models, which are then numbered.
    terms
        Terms or coefficients of any of the models. By default, all but the intercept.
    alpha
        One minus the confidence level of the intervals.
    ax
        The Axes to draw on. By default, a new figure is created.

    Returns
    -------
    Axes

    Examples
    --------
    >>> models = [ols.fit(f"body_mass_g ~ {x}", penguins) for x in ("sex", "sex + species")]
    >>> [tick.get_text() for tick in ols.plot_coefficients(models, "sex").get_yticklabels()]
    ['sex[T.male]']
    """
    fits = _get_fits_by_title(models, "plot_coefficients")
    return coefficient_plots.plot_coefficients(fits, terms, alpha, ax)


@validate_keywords
def plot_event_study(
    models: Mapping[Any, LinearModel] | Sequence[LinearModel],
    term: str | None = None,
    *,
    alpha: float = 0.05,
    ax: Axes | None = None,
) -> Axes:
    """Draw the event studies of several models by period, offset and each in its own color.

    Parameters
    ----------
    models
        Up to ten models by their name in the legend, or a list of models, which are then numbered.
    term
        A term of every model. By default, each one's ``sunab()`` or else its first ``i()``.
    alpha
        One minus the confidence level of the pointwise intervals.
    ax
        The Axes to draw on. By default, a new figure is created.

    Returns
    -------
    Axes

    Examples
    --------
    >>> m = ols.fit("log(homicide) ~ sunab(law_year, year) | state + year", ols.datasets.castle())
    >>> ax = ols.plot_event_study({"Unweighted": m, "Weighted": m.update(weights="population")})
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['Unweighted', 'Weighted']
    """
    fits = _get_fits_by_title(models, "plot_event_study")
    return event_study_plots.plot_event_study(fits, term, alpha, ax)


def _index_by_key(models: Any, function_name: str, types: tuple[type, ...]) -> Mapping[Any, Any]:
    """Return `models`, a mapping or a list of instances of `types`, by key or by number."""
    by_key = models if isinstance(models, Mapping) else {}
    if isinstance(models, Sequence):
        by_key = {f"({number})": model for number, model in enumerate(models, start=1)}
    if not by_key or not all(isinstance(model, types) for model in by_key.values()):
        advice = f"Write {function_name}({{'A': m1, 'B': m2}})."
        raise make_argument_error("models", "a list or mapping of fitted models", models, advice)
    return by_key


def _get_fits_by_title(models: Any, function_name: str) -> dict[str, FitResult]:
    """Return the fits of `models`, a mapping or a list, by their key or their number."""
    by_key = _index_by_key(models, function_name, (LinearModel,))
    return {format_column_title(key): model._fit for key, model in by_key.items()}


def load(path: FilePath, env: Mapping[str, Any] | None = None) -> LinearModel:
    """Read a model that `LinearModel.save` wrote. No code in the file is executed.

    Parameters
    ----------
    path
        The saved file.
    env
        The functions and dates that the formula took from ``env``. Other values that prediction
        needs are in the file. Those that it does not need are optional.

    Returns
    -------
    LinearModel
        It can summarize, test and predict, but has no rows, and so no residuals.

    Examples
    --------
    >>> ols.fit("body_mass_g ~ sex", penguins).save("mass.json")
    >>> ols.load("mass.json").predict({"sex": ["female", "male"]}).round().tolist()
    [3862.0, 4546.0]
    """
    if not (env is None or isinstance(env, Mapping)):
        raise make_argument_error("env", "a mapping from names to values or functions", env)
    return LinearModel(load_fit(path, env or {}))
