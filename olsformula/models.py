"""The mapping of models that `olsformula.fit_each` and `olsformula.fit_rolling` return."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from olsformula.api_hints import validate_method_keywords
from olsformula.array_types import IntArray
from olsformula.data.dataset import remove_unused_index_labels
from olsformula.design.design_info import find_mixed_contrasts
from olsformula.estimation.batch import ModelBatch
from olsformula.estimation.batch_results import BatchedFits
from olsformula.estimation.batch_solver import BatchResults
from olsformula.estimation.covariance_interface import resolve_cov_type
from olsformula.estimation.estimability import find_unidentified
from olsformula.estimation.estimates import Estimates
from olsformula.estimation.first_stage import fit_first_stages
from olsformula.estimation.result import FitResult
from olsformula.exceptions import OlsFormulaError, emit_warning, format_count, format_list
from olsformula.inference.multiple_testing import adjust_table
from olsformula.inference.multivariate import compute_manova
from olsformula.model import LinearModel
from olsformula.plotting.paths import plot_coefficient_paths
from olsformula.prediction.batch import predict_batch
from olsformula.reporting import frames
from olsformula.tables.results import ResultTable, build_result_table, format_interval_note


@validate_method_keywords
class Models(Mapping[Any, LinearModel]):
    """A mapping from group label, response name or window to model. Multi-part keys are tuples.

    Most models are solved in batches for `tidy` and `glance`. Each `LinearModel` is built on first
    access.
    """

    def __init__(self, outcomes: BatchResults) -> None:
        self._batch, self._batched_fits, individual_outcomes = outcomes
        self._key_names = self._batch.key_names
        self._individual_fits: dict[int, FitResult] = {}
        self._reason_by_index: dict[int, str] = {}
        for model_index, outcome in individual_outcomes.items():
            if isinstance(outcome, FitResult):
                self._individual_fits[model_index] = outcome
            else:
                self._reason_by_index[model_index] = str(outcome)
        self._model_cache: dict[int, LinearModel] = {}

    @cached_property
    def _keys(self) -> list[Any]:
        """The key of every model, fitted or not. Lazy, as it costs more than a rolling fit."""
        return self._batch.list_keys()

    @cached_property
    def _index_by_key(self) -> dict[Any, int]:
        return {key: k for k, key in enumerate(self._keys) if k not in self._reason_by_index}

    def _parse_key(self, key: Any) -> Any:
        """Convert a text `key` to a date or a Period if the models are keyed by those."""
        index = self._batch.key_index
        if isinstance(key, str):
            with suppress(ValueError):
                if isinstance(index, pd.DatetimeIndex):
                    return pd.Timestamp(key, tz=index.tz)
                if isinstance(index, pd.PeriodIndex):
                    return pd.Period(key, index.freqstr)
        return key

    def __getitem__(self, key: Any) -> LinearModel:
        key = self._parse_key(key)
        if key not in self._index_by_key:
            if key in self.failed:
                raise KeyError(f"{key!r} could not be fitted: {self.failed[key]}")
            raise KeyError(f"There is no model {key!r}. The keys are {format_list(list(self))}.")
        model_index = self._index_by_key[key]
        if model_index not in self._model_cache:
            outcome = self._batch.get_outcome(model_index)
            if isinstance(outcome, OlsFormulaError):
                raise outcome
            self._model_cache[model_index] = LinearModel(outcome)
        return self._model_cache[model_index]

    def __contains__(self, key: object) -> bool:
        return self._parse_key(key) in self._index_by_key

    def __iter__(self) -> Iterator[Any]:
        return iter(self._index_by_key)

    def __len__(self) -> int:
        return len(self._batch.key_index) - len(self._reason_by_index)

    def __repr__(self) -> str:
        failed = f"; not fitted: {format_list(list(self.failed))}" if self.failed else ""
        return f"<Models by {', '.join(self._key_names)}: {format_list(list(self))}{failed}>"

    @property
    def failed(self) -> dict[Any, str]:
        """The reason for each model that could not be fitted."""
        return {self._keys[index]: reason for index, reason in self._reason_by_index.items()}

    @property
    def params(self) -> pd.DataFrame:
        """The estimates, with a row for each model. A coefficient that a model lacks is NaN."""
        return self._tabulate_coefficients("estimate")

    @property
    def bse(self) -> pd.DataFrame:
        """The standard errors, in the layout of `params`."""
        return self._tabulate_coefficients("se")

    @property
    def pvalues(self) -> pd.DataFrame:
        """The p-values, in the layout of `params`."""
        return self._tabulate_coefficients("pvalue")

    def predict(
        self, newdata: Any, *, unseen: Literal["error", "nan"] = "error"
    ) -> pd.Series | pd.DataFrame:
        """Predict each row of `newdata` with the model of its group.

        Parameters
        ----------
        newdata
            A table with the predictors. Without the columns of ``by``, as for rolling windows,
            every model predicts every row.
        unseen
            What to do for a group or a level that has no estimate: raise, or predict NaN.

        Returns
        -------
        Series or DataFrame
            A DataFrame has a column for each response or, without the groups, for each model.

        Examples
        --------
        >>> models = ols.fit_each("body_mass_g ~ sex", penguins, by="species")
        >>> models.predict({"species": ["Adelie", "Gentoo"], "sex": ["male"] * 2}).round().tolist()
        [4043.0, 5485.0]
        """
        return predict_batch(self._batch, self._index_by_key, newdata, unseen)

    def plot_coefficients(
        self, terms: str | Sequence[str] | None = None, *, alpha: float = 0.05
    ) -> Figure:
        """Plot each coefficient across the models: a path with its band for rolling windows.

        Parameters
        ----------
        terms
            The coefficients or whole terms to plot. By default, all.
        alpha
            One minus the confidence level of the intervals.

        Returns
        -------
        Figure
            With a panel for each coefficient, and a path for each unit.

        Examples
        --------
        >>> ohio = ols.datasets.castle().query("state == 'Ohio'")
        >>> models = ols.fit_rolling("homicide ~ poverty", ohio, 6, time="year")
        >>> len(models.plot_coefficients().axes)
        2
        """
        designs = [source.design for source in self._list_sources()]
        self._warn_mixed_contrasts()
        labels = self._batch.window_labels
        if labels is not None:
            labels = labels.drop(index=list(self._reason_by_index))
        return plot_coefficient_paths(self.tidy(alpha), designs, terms, alpha, labels)

    def tidy(self, alpha: float = 0.05, *, adjust: str | None = None) -> ResultTable:
        """Return the rows of each `LinearModel.tidy`, indexed by the model's key and ``term``.

        Parameters
        ----------
        alpha
            One minus the confidence level of the intervals.
        adjust
            The adjustment of p-values and intervals for all rows of all models: ``"holm"``,
            ``"bonferroni"``, ``"sidak"`` or ``"fdr"``.

        Returns
        -------
        ResultTable
            With the columns ``estimate se t df pvalue lower upper``.

        Examples
        --------
        >>> models = ols.fit_each("body_mass_g ~ flipper_length_mm", penguins, by="species")
        >>> models.tidy().estimate["Gentoo"].round(1).to_dict()
        {'Intercept': -6787.3, 'flipper_length_mm': 54.6}
        """
        sources, fits = self._list_sources(), self._individual_fits.values()
        counts = [len(batch.model_indices) for batch in self._batched_fits] + [1] * len(fits)
        names = [source.design.column_names for source in sources]
        terms = pd.Index(sorted({name for item in names for name in item}))
        code_by_term = {name: code for code, name in enumerate(terms)}
        term_codes = [
            np.tile(np.array([code_by_term[name] for name in item], np.intp), n)
            for item, n in zip(names, counts, strict=True)
        ]
        model_indices = self._get_output_indices().repeat(np.repeat(list(map(len, names)), counts))
        order = np.argsort(model_indices, kind="stable")
        parts = list(map(self._get_estimates, sources))
        arrays = [(part.estimate, part.se, np.full(len(part.se), part.df)) for part in parts]
        columns = zip(*arrays, strict=True)
        estimates = Estimates(*(np.concatenate(column)[order] for column in columns))
        keys = pd.MultiIndex.from_frame(self._build_key_index().to_frame(index=False))
        levels: list[Any] = [*keys.levels, terms]
        codes: list[Any] = [
            *(item[model_indices[order]] for item in keys.codes),
            np.hstack(term_codes)[order],
        ]
        index = pd.MultiIndex(levels, codes, names=[*self._key_names, "term"])
        frame, notes = adjust_table(estimates.to_frame(index, alpha), adjust, alpha)
        covariance = resolve_cov_type(self._batch.joint_spec.options)
        reasons = dict.fromkeys(note for fit in fits for note in fit.covariance.missing_error_notes)
        notes = [
            *reasons,
            *notes,
            format_interval_note(alpha),
            f"Standard errors are {covariance}.",
        ]
        return build_result_table(frame, f"Coefficients by {' and '.join(self._key_names)}", notes)

    def glance(self) -> ResultTable:
        """Return the row of each `LinearModel.glance`, indexed by the model's key.

        Returns
        -------
        ResultTable
            With a column for each measure of fit.

        Examples
        --------
        >>> models = ols.fit_each("body_mass_g ~ flipper_length_mm", penguins, by="species")
        >>> models.glance().rsquared.round(2).to_dict()
        {'Adelie': 0.22, 'Chinstrap': 0.41, 'Gentoo': 0.49}
        """
        tables = [pd.DataFrame(batch.compute_statistics()) for batch in self._batched_fits]
        if fits := self._individual_fits.values():
            tables.append(pd.DataFrame(map(frames.collect_fit_statistics, fits)))
        order = np.argsort(self._get_output_indices())
        frame = pd.concat(tables).take(order).set_axis(self._build_key_index())
        return build_result_table(frame, f"Fits by {' and '.join(self._key_names)}")

    def test_multivariate(self, type: int | str = 1, test: str = "Pillai") -> ResultTable:
        """Test each term on all responses of ``cbind()`` at once, over the rows that have them all.

        Parameters
        ----------
        type
            1, 2 or 3, as in `LinearModel.anova`.
        test
            ``"Pillai"``, ``"Wilks"``, ``"Hotelling-Lawley"`` or ``"Roy"``.

        Returns
        -------
        ResultTable
            A row per term, within each group of ``by``, with the columns
            ``df statistic F df_num df_denom pvalue``.

        Examples
        --------
        >>> models = ols.fit_each("cbind(body_mass_g, flipper_length_mm) ~ species", penguins)
        >>> models.test_multivariate().loc["species", ["df_num", "df_denom"]].tolist()
        [4.0, 678.0]
        """
        return compute_manova(self._batch, type, test)

    def _list_sources(self) -> list[BatchedFits | FitResult]:
        return [*self._batched_fits, *self._individual_fits.values()]

    def _get_estimates(self, source: BatchedFits | FitResult) -> Estimates:
        """Return the estimates of `source`. A window's are NaN unless its rows identify them."""
        estimates = source.coefficient_estimates
        if isinstance(source, BatchedFits) or self._batch.window_labels is None:
            return estimates
        mask = np.where(find_unidentified(source), np.nan, 1.0)
        return Estimates(estimates.estimate * mask, estimates.se * mask, estimates.df)

    def _warn_mixed_contrasts(self) -> None:
        """Warn if coefficients of one name compare different levels in different models."""
        if factors := find_mixed_contrasts(source.design for source in self._list_sources()):
            emit_warning(
                f"The models differ in the baseline or contrasts of {format_list(factors)}, as "
                "some lack a level, so coefficients of one name are not comparable. Use treatment "
                "contrasts with a baseline that every model has, as in C(g, Treatment('b'))."
            )

    def _tabulate_coefficients(self, statistic: str) -> pd.DataFrame:
        """Return the attribute `statistic` of the estimates, by model and coefficient."""
        self._warn_mixed_contrasts()
        sources, output_indices, start = self._list_sources(), self._get_output_indices(), 0
        by_size = sorted(sources, key=lambda source: -len(source.design.column_names))
        names = list(dict.fromkeys(n for source in by_size for n in source.design.column_names))
        column_by_name = {name: column for column, name in enumerate(names)}
        if len(sources) == 1 and (output_indices[1:] > output_indices[:-1]).all():
            block = getattr(self._get_estimates(sources[0]), statistic)
            shape = (len(output_indices), len(names))
            return pd.DataFrame(
                block.reshape(shape).copy(), self._build_key_index(), names, copy=False
            )
        values = np.full((len(names), len(output_indices)), np.nan)
        for source in sources:
            count = len(source.model_indices) if isinstance(source, BatchedFits) else 1
            columns = [column_by_name[name] for name in source.design.column_names]
            block = getattr(self._get_estimates(source), statistic).reshape(count, len(columns))
            values[np.ix_(columns, output_indices[start : start + count])] = block.T
            start += count
        return pd.DataFrame(values.T, self._build_key_index(), names, copy=False)

    def _get_output_indices(self) -> IntArray:
        """Return each model's index in this mapping: batched fits, then individual fits."""
        individual_indices = np.array(list(self._individual_fits), dtype=np.intp)
        indices = np.concatenate(
            [*(batch.model_indices for batch in self._batched_fits), individual_indices]
        )
        if self._reason_by_index:
            indices -= np.searchsorted(sorted(self._reason_by_index), indices)
        return indices

    def _build_key_index(self) -> pd.Index:
        """Build an index of the model keys, a MultiIndex if there are several key names."""
        index = self._batch.key_index
        if self._reason_by_index:
            return remove_unused_index_labels(index.delete(list(self._reason_by_index)))
        return index.view()


def collect_models(outcomes: BatchResults) -> Models:
    """Build `Models` from `outcomes`, with at most two aggregated warnings.

    One lists the failures and one the fit warnings. If every model failed, raise the first error.
    """
    models = Models(outcomes)
    if not models:
        error = next(iter(outcomes.individual_outcomes.values()))
        assert isinstance(error, OlsFormulaError)
        error.add_note(
            f"No model could be fitted. This error is for key {next(iter(models.failed))!r}."
        )
        raise error
    _warn_aggregated(models.failed, "could not be fitted", "The reasons are in .failed.")
    fits = models._individual_fits.items()
    fit_warnings = {
        models._keys[model_index]: fit.fit_warnings[0]
        for model_index, fit in fits
        if fit.fit_warnings
    }
    _warn_aggregated(fit_warnings, "gave warnings", "Each model's summary lists its warnings.")
    return models


def collect_first_stages(fit: FitResult) -> Models:
    """Build `Models` of the first stages of `fit`, by endogenous regressor."""
    fits = fit_first_stages(fit)
    batch = ModelBatch.from_fits("response", fits)
    return Models(BatchResults(batch, [], dict(enumerate(fits.values()))))


def _warn_aggregated(messages: Mapping[Any, object], outcome: str, hint: str) -> None:
    """Emit one warning that lists the keys of `messages`, and quotes the first message."""
    if messages:
        key, message = next(iter(messages.items()))
        count, keys = format_count(len(messages), "model"), format_list(list(messages))
        emit_warning(f"{count} {outcome}: {keys}. {hint} For {key!r}: {message}")
