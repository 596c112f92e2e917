"""Workloads with instruments, for run.py.

python benchmarks/run.py instruments-panel instruments-tall
"""

from functools import partial

import numpy as np
from panels import CLUSTERED, make_person_year_factors, simulate_panel
from workloads import FIT, OLSFORMULA, Workload, simulate_data

TOOLS = (OLSFORMULA, "fixest", "pyfixest")
CLASSICAL = {tool: FIT[tool] for tool in TOOLS}


def add_endogenous_regressor(make_data, instrument_count=1):
    """Add to the data `instrument_count` instruments, and a regressor `d` that shares y's error."""
    data, rng = make_data(), np.random.default_rng(2)
    instruments = {f"z{k + 1}": rng.normal(size=len(data)) for k in range(instrument_count)}
    confounder = rng.normal(size=len(data))
    d = sum(instruments.values(), data["x1"] + confounder)
    return data.assign(**instruments, d=d, y=data["y"] + d + confounder)


def make_workload(title, make_data, formula, target, snippets=CLASSICAL, instrument_count=1):
    instruments = " + ".join(f"z{k + 1}" for k in range(instrument_count))
    make_data = partial(add_endogenous_regressor, make_data, instrument_count)
    formula = f"{formula} | d ~ {instruments}"
    return Workload(f"Instruments, {title}", make_data, formula, target, snippets, tolerance=1e-4)


INSTRUMENTS = {
    "instruments-panel": make_workload(
        "person and year effects, clustered, 1,000,000 rows",
        partial(simulate_panel, make_person_year_factors),
        "y ~ x1 + x2 | person + year",
        4,
        {tool: CLUSTERED[tool] for tool in TOOLS},
    ),
    "instruments-small": make_workload(
        "1,000 rows", partial(simulate_data, 1000, 2), "y ~ x1 + x2", 2
    ),
    "instruments-tall": make_workload(
        "1,000,000 rows", partial(simulate_data, 10**6, 3), "y ~ x1 + x2 + x3", 4
    ),
    "instruments-many": make_workload(
        "50 instruments, 200,000 rows",
        partial(simulate_data, 200_000, 2),
        "y ~ x1 + x2",
        4,
        instrument_count=50,
    ),
}
