"""R's ``lm`` for Python: ``fit("y ~ x + g", df)``."""

import typing as _typing

from olsformula import datasets
from olsformula.api import (
    anova,
    compare,
    fit,
    fit_aov,
    fit_each,
    fit_rolling,
    load,
    plot_coefficients,
    plot_event_study,
)
from olsformula.api_hints import suggest_equivalent as _suggest_equivalent
from olsformula.exceptions import DataError, FormulaError, OlsFormulaError, OlsFormulaWarning
from olsformula.model import LinearModel
from olsformula.models import Models
from olsformula.tables.results import ResultTable

__all__ = [
    "DataError",
    "FormulaError",
    "LinearModel",
    "Models",
    "OlsFormulaError",
    "OlsFormulaWarning",
    "ResultTable",
    "anova",
    "compare",
    "datasets",
    "fit",
    "fit_aov",
    "fit_each",
    "fit_rolling",
    "load",
    "plot_coefficients",
    "plot_event_study",
]

if not _typing.TYPE_CHECKING:  # otherwise type checkers would accept any attribute
    del globals()["emmeans"]  # unbind the subpackage, so that `ols.emmeans` suggests the method

    def __getattr__(name: str) -> object:
        hint = _suggest_equivalent(name, "package")
        if not (hint or name.startswith("_")) and hasattr(LinearModel, name):
            hint = f" It belongs to a fitted model: write m.{name}."
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}.{hint}")
