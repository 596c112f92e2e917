"""Covariance estimators, one class per module. Importing a module registers its cov_type."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
