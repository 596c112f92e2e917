"""Workloads with varying slopes and clustered errors, for run.py.

python benchmarks/run.py slopes-trend slopes-movers
"""

from functools import partial

from panels import (
    CLUSTERED,
    load_county_murders,
    make_mover_factors,
    make_person_year_factors,
    make_random_firm_factors,
    make_workload,
    simulate_panel,
)
from workloads import OLSFORMULA

PEERS = {tool: CLUSTERED[tool] for tool in (OLSFORMULA, "fixest", "pyfixest")}


def make_slope_workload(factors, absorbed, target=1):
    title = f"{absorbed}, 1,000,000 rows, clustered"
    return make_workload(title, partial(simulate_panel, factors), absorbed, target, 2, PEERS)


VARYING_SLOPES = {
    "slopes-trend": make_slope_workload(make_person_year_factors, "person[year] + year", 2),
    "slopes-quadratic": make_slope_workload(
        make_person_year_factors, "person[year, I(year^2)] + year"
    ),
    "slopes-firms": make_slope_workload(make_random_firm_factors, "person + firm[year]"),
    "slopes-movers": make_slope_workload(make_mover_factors, "person[year] + year + firm"),
    "slopes-counties": make_workload(
        "trends of 2,197 counties", load_county_murders, "person[year] + year", 1, 2, PEERS
    ),
}
