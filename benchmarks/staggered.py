"""Workloads of sunab() with person and year effects and clustered errors, for run.py."""

from functools import partial

import numpy as np
import pandas as pd
from workloads import OLSFORMULA, Workload

NEVER_TREATED = 10_000


def simulate_staggered_panel(row_count=10**6, year_count=10, cohort_count=6, share_observed=1.0):
    """Simulate people in 50 states, of whom a cohort starts treatment in each of the last years."""
    rng = np.random.default_rng(0)
    person, year = np.divmod(np.arange(int(row_count / share_observed)), year_count)
    starts = [NEVER_TREATED, *range(year_count - cohort_count, year_count)]
    state = rng.integers(50, size=person.max() + 1)[person]
    cohort = np.array(starts)[state % len(starts)]
    x, error = rng.normal(size=(2, len(person)))
    y = rng.normal(size=person.max() + 1)[person] + x + (year >= cohort) + error
    columns = {"person": person, "state": state, "year": year + 1, "cohort": cohort + 1}
    data = pd.DataFrame(columns | {"x": x, "y": y})
    return data[rng.random(len(data)) < share_observed].reset_index(drop=True)


def make_workload(title, cluster="person", covariates="", **shape):
    snippets = {
        OLSFORMULA: f"ols.fit(f, d, cluster='{cluster}').aggregate_effects()['se'].item()",
        "fixest": f"aggregate(feols(as.formula(f), d, cluster = ~{cluster}), 'att')[1, 2]",
    }
    formula = f"y ~ {covariates}sunab(cohort, year) | person + year"
    make_data = partial(simulate_staggered_panel, **shape)
    return Workload(f"sunab, {title}", make_data, formula, 10, snippets, tolerance=1e-5)


STAGGERED = {
    "sunab": make_workload("6 cohorts, 1,000,000 rows"),
    "sunab-states": make_workload("clustered by 50 states", "state", "x + "),
    "sunab-unbalanced": make_workload("unbalanced", covariates="x + ", share_observed=0.8),
    "sunab-long": make_workload(
        "15 cohorts in 25 years", row_count=200_000, year_count=25, cohort_count=15
    ),
    "sunab-small": make_workload("10,000 rows", row_count=10_000),
}
