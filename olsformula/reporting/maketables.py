"""The plug-in protocol through which the maketables package reads a model.

maketables 0.2 tries plug-ins last. Before that it treats any object with ``params``, ``bse`` and
``pvalues`` as a statsmodels result, which omits absorbed effects and clusters. Its first access is
then ``endog_names``, so that property registers the plug-in extractor with top priority.
"""

import sys
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from olsformula.data.dataset import describe_column
from olsformula.estimation.estimability import find_unidentified
from olsformula.estimation.result import FitResult
from olsformula.reporting import frames
from olsformula.reporting.summary import format_cluster_counts, get_response_name

_STATISTIC_ALIASES = {
    "N": "nobs",
    "r2": "rsquared",
    "adj_r2": "rsquared_adj",
    "r2_within": "rsquared_within",
    "ll": "llf",
}


class MaketablesPlugin:
    """A mixin of `LinearModel` that implements the maketables protocol."""

    _fit: FitResult

    @property
    def endog_names(self) -> str:
        """The name of the response, as statsmodels calls it.

        Returns
        -------
        str

        Examples
        --------
        >>> ols.fit("log(body_mass_g) ~ sex", penguins).endog_names
        'log(body_mass_g)'
        """
        if extractors := sys.modules.get("maketables.extractors"):
            _register_plugin_extractor(extractors)
        return get_response_name(self._fit)

    @property
    def __maketables_coef_table__(self) -> pd.DataFrame:
        estimates = self._fit.coefficient_estimates
        columns = {"b": estimates.estimate, "se": estimates.se, "t": estimates.t}
        # NaN suppresses the stars
        columns["p"] = np.where(find_unidentified(self._fit), np.nan, estimates.pvalue)
        columns["ci95l"], columns["ci95u"] = estimates.compute_interval(0.05)
        columns["ci90l"], columns["ci90u"] = estimates.compute_interval(0.1)
        return pd.DataFrame(columns, pd.Index(self._fit.design.column_names, name="Coefficient"))

    @property
    def __maketables_depvar__(self) -> str:
        return get_response_name(self._fit)

    @property
    def __maketables_fixef_string__(self) -> str | None:
        return "+".join(self._fit.design.formula.absorbed_labels) or None

    @property
    def __maketables_vcov_info__(self) -> dict[str, Any]:
        clusters = list(map(describe_column, self._fit.spec.options.cluster))
        return {"vcov_type": self._fit.covariance.name, "clustervar": clusters or None}

    def __maketables_stat__(self, key: str) -> object:
        """Return the statistic called `key`, or None if the model lacks it."""
        fit = self._fit
        if key == "rmse":
            return fit.rmse
        if key == "n_clusters":
            return format_cluster_counts(fit) or None
        return frames.collect_fit_statistics(fit).get(_STATISTIC_ALIASES.get(key, key))


@cache
def _register_plugin_extractor(extractors: Any) -> None:
    """Insert an extractor for this package's models first in the maketables registry.

    The public ``register_extractor`` only appends. Other packages' models are not affected.
    """
    extractor = extractors.PluginExtractor()
    extractor.can_handle = lambda model: isinstance(model, MaketablesPlugin)
    getattr(extractors, "_EXTRACTOR_REGISTRY", []).insert(0, extractor)
