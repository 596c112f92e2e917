"""Workloads for the costliest methods of a fitted model. run.py times them."""

import numpy as np
from workloads import FITTED, OLSFORMULA, Workload, make_formula, simulate_data

ADD1 = {
    OLSFORMULA: "m.add1(list(d.columns[5:-1])).F['x6']",
    "R": "add1(m, names(d)[6:400], test = 'F')['x6', 'F value']",
}


def make_cr2_workload(row_count, cluster_count):
    """Time a CR2 fit with its overall F test. No peer is timed."""
    return Workload(
        f"CR2 and its overall F, {row_count:,} x 100, {cluster_count:,} clusters",
        lambda: simulate_data(row_count, 100).assign(firm=np.arange(row_count) % cluster_count),
        make_formula(100),
        1,
        {OLSFORMULA: "ols.fit(f, d, cov_type='CR2', cluster='firm').fvalue"},
    )


POST_ESTIMATION = {
    "add1": Workload(
        "add1, 395 terms, 5,000 rows",
        lambda: simulate_data(5000, 400),
        make_formula(5),
        2,
        ADD1,
        FITTED,
    ),
    "add1-wide": Workload(
        "add1, 395 terms, 200 rows",
        lambda: simulate_data(200, 400),
        make_formula(5),
        2,
        ADD1,
        FITTED,
    ),
    "cr2-overall": make_cr2_workload(50_000, 300),
    "cr2-overall-small-clusters": make_cr2_workload(20_000, 1000),
    "diagnose": Workload(
        "diagnose, 500,000 x 20",
        lambda: simulate_data(500_000, 20),
        make_formula(20),
        2,
        {
            OLSFORMULA: "m.diagnose().table.statistic['unequal variance']",
            # Five of the same checks. The value compared is the Breusch-Pagan statistic.
            "R": (
                "{lmtest::resettest(m); lmtest::bgtest(m, 12); car::vif(m); "
                "influence.measures(m); lmtest::bptest(m)$statistic}"
            ),
        },
        FITTED,
    ),
}
