"""Time dense fits on a grid of shapes, models and table libraries, beside the fastest peer.

Usage: python benchmarks/dense_grid.py [--all] [--rounds N] [--tools TOOL ...]

The default cells take about three minutes. They pair each value of a dimension with several values
of the others. Peers always get the table that they read fastest.
"""

import argparse
import itertools
from functools import partial
from typing import NamedTuple

import numpy as np
from run import compute_speedup, format_result, run_workload
from workloads import OLSFORMULA, Workload, make_formula, simulate_data

ROWS_BY_COLUMNS = {5: 1_000_000, 20: 400_000, 100: 60_000, 500: 10_000, 2000: 5_000}
LEVEL_COUNTS = (4, 25)
CLUSTER_COUNT = 200
# For each covariance, the arguments of olsformula, pyfixest and fixest.
COVARIANCES = {
    "classical": ("cov_type='classical'", "'iid'", "'iid'"),
    "HC1": ("cov_type='HC1'", "'hetero'", "'hetero'"),
    "CR1": ("cluster='firm'", "{'CRV1': 'firm'}", "~firm"),
}
CONVERSIONS = {
    "pandas": "0",
    "polars": "import polars; d = polars.from_pandas(d)",
    "Arrow": "import pyarrow; d = pyarrow.table(d)",
}


class Cell(NamedTuple):
    column_count: int
    has_factors: bool
    has_weights: bool
    covariance: str
    library: str

    @property
    def title(self):
        shape = f"{ROWS_BY_COLUMNS[self.column_count]:,} x {self.column_count:,}"
        features = ["factors"] * self.has_factors + ["weights"] * self.has_weights
        return ", ".join([shape, *features, self.covariance, self.library])


def list_all_cells():
    dimensions = ROWS_BY_COLUMNS, (False, True), (False, True), COVARIANCES, CONVERSIONS
    return list(itertools.starmap(Cell, itertools.product(*dimensions)))


def list_default_cells():
    """List each covariance at each width, while the other dimensions rotate."""
    return [
        Cell(column_count, (i + j) % 2 == 1, (3 * i + j) % 4 > 1, covariance, library)
        for i, column_count in enumerate(ROWS_BY_COLUMNS)
        for j, covariance in enumerate(COVARIANCES)
        for library in [list(CONVERSIONS)[(i + j) % len(CONVERSIONS)]]
        if column_count < max(ROWS_BY_COLUMNS) or j == 0  # peers take many seconds
    ]


def simulate_cell(cell):
    row_count, rng = ROWS_BY_COLUMNS[cell.column_count], np.random.default_rng(1)
    data = simulate_data(row_count, cell.column_count, LEVEL_COUNTS * cell.has_factors)
    return data.assign(
        w=rng.uniform(0.5, 2, row_count), firm=rng.integers(CLUSTER_COUNT, size=row_count)
    )


def build_workload(cell):
    """Build the workload from a table to p-values. The first slope's error is compared."""
    arguments, python_vcov, r_vcov = COVARIANCES[cell.covariance]
    python_weights, r_weights = (
        (", weights='w'", ", weights = ~w") if cell.has_weights else ("", "")
    )
    snippets = {
        OLSFORMULA: f"((m := ols.fit(f, d, {arguments}{python_weights})), m.pvalues); m.bse['x1']",
        "pyfixest": (
            f"((m := pf.feols(f, d, vcov={python_vcov}{python_weights})), m.pvalue()); m.se()['x1']"
        ),
        "fixest": f"coeftable(feols(as.formula(f), d, vcov = {r_vcov}{r_weights}))['x1', 2]",
    }
    formula = make_formula(cell.column_count, len(LEVEL_COUNTS) * cell.has_factors)
    setup = {OLSFORMULA: CONVERSIONS[cell.library]}
    return Workload(cell.title, partial(simulate_cell, cell), formula, 1, snippets, setup)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--all", action="store_true", help="time every cell, for about two hours")
    parser.add_argument("--columns", nargs="+", type=int, help="time only these widths")
    parser.add_argument("--seconds", type=float, default=0.3, help="to repeat each snippet for")
    parser.add_argument("--rounds", type=int, default=1, help="the number of rounds per tool")
    parser.add_argument("--tools", nargs="+", help="time only these")
    options = parser.parse_args()
    ratios = {}
    print("| Cell | olsformula | Fastest peer | Ratio |\n|---|---|---|---|")
    for cell in list_all_cells() if options.all else list_default_cells():
        if options.columns and cell.column_count not in options.columns:
            continue
        results = run_workload(build_workload(cell), options)
        ratios[cell.title], peer = compute_speedup(results)
        times = format_result(results[OLSFORMULA]), peer and format_result(results[peer])
        print(
            f"| {cell.title} | {times[0]} | {peer} {times[1]} | {ratios[cell.title]:.1f}x |",
            flush=True,
        )
    for name, select in (("Worst", min), ("Best", max)):
        title = select(ratios, key=ratios.get)
        print(f"\n{name}: {ratios[title]:.1f}x, at {title}")


if __name__ == "__main__":
    main()
