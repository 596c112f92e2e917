"""Workloads for best subsets and the bootstrap. See workloads.py for the format."""

from functools import partial

import numpy as np
import pandas as pd
from workloads import FITTED, OLSFORMULA, Workload, make_formula, simulate_data


def simulate_correlated_predictors(count, rows=500, correlation=0.6):
    rng = np.random.default_rng(0)
    common, specific = rng.normal(size=(rows, 1)), rng.normal(size=(rows, count))
    x = correlation**0.5 * common + (1 - correlation) ** 0.5 * specific
    data = pd.DataFrame(x, columns=[f"x{k + 1}" for k in range(count)])
    return data.assign(y=x @ rng.normal(0, 0.3, count) + rng.normal(size=rows))


SELECTION = {
    f"subsets-{count}": Workload(
        f"Fit and best subsets of {count} correlated predictors",
        partial(simulate_correlated_predictors, count),
        make_formula(count),
        2,
        {
            OLSFORMULA: "ols.fit(f, d).select_subsets().rss.sum()",
            "R": f"sum(summary(leaps::regsubsets(as.formula(f), d, nvmax = {count}))$rss)",
        },
    )
    for count in (30, 35, 40)
} | {
    "pairs-bootstrap": Workload(
        "Bootstrap, 2,000 draws of 5,000 x 10",
        lambda: simulate_data(5_000, 10),
        make_formula(10),
        50,
        {
            OLSFORMULA: "m.bootstrap_estimates(draws=2000).se.mean()",
            "R": "mean(apply(car::Boot(m, R = 2000)$t, 2, sd))",
        },
        FITTED
        | {"R": "library(car); m <- do.call(lm, list(as.formula(f), d))"},  # Boot reruns the call
        tolerance=0.03,  # simulation error
    )
}
