"""Evaluation of formula expressions. Importing a module registers its formula functions."""

from olsformula.transforms import bases, categorical, cohorts, lags, numeric, statistics, temporal

__all__ = ["bases", "categorical", "cohorts", "lags", "numeric", "statistics", "temporal"]
