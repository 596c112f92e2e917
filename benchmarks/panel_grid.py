"""Time absorbed fits on a grid of panel shapes, and compare their extra memory with fixest's.

python benchmarks/panel_grid.py [--all] [--rows 10000 ...] [--rows-per-unit 2 ...] [--factors 3 ...]

The default subset takes about three minutes. The exit status is 1 if any cell is slower than a
peer, or needs more memory than fixest.
"""

import argparse
import sys
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
from panels import SLOPE, make_random_firm_factors, make_workload, simulate_panel
from run import compute_speedup, format_result, run_workload
from workloads import OLSFORMULA

ROW_COUNTS = (10**4, 10**5, 10**6, 10**7)
ROWS_PER_UNIT = (2, 4, 8, 20, 50)
FACTOR_COUNTS = (2, 3, 4)
FACTOR_NAMES = ("person", "year", "firm", "occupation")
OCCUPATION_COUNT = 400
MEMORY_RESOLUTION = 2  # in MB, of the sampled resident set size
# A small fit loads each library's code first, so that it does not count as extra memory.
WARM_UP = {
    OLSFORMULA: "import scipy.sparse.csgraph; ols.fit(f, d.head(3000) % 300).pvalues",
    "fixest": "invisible(coeftable(feols(as.formula(f), head(d, 3000) %% 300)))",
}


class Cell(NamedTuple):
    row_count: int
    rows_per_unit: int
    factor_count: int
    is_shuffled: bool
    is_weighted: bool

    def __str__(self):
        return (
            f"{self.row_count:,} rows, {self.rows_per_unit} per unit, {self.factor_count} factors, "
            f"{'shuffled' if self.is_shuffled else 'sorted'}{', weighted' * self.is_weighted}"
        )


# Each value of each dimension occurs, most of them at several sizes.
DEFAULT_CELLS = [
    Cell(10**4, 2, 4, True, True),
    Cell(10**4, 8, 3, False, False),
    Cell(10**4, 50, 2, True, False),
    Cell(10**5, 2, 3, False, False),
    Cell(10**5, 4, 2, False, True),
    Cell(10**5, 20, 4, True, False),
    Cell(10**5, 50, 3, True, True),
    Cell(10**6, 2, 3, True, True),
    Cell(10**6, 4, 4, False, False),
    Cell(10**6, 20, 3, True, False),
    Cell(10**6, 50, 4, False, True),
    Cell(10**7, 8, 2, False, False),
]


def make_factors(cell):
    factors = make_random_firm_factors(cell.rows_per_unit, cell.row_count)
    factors["occupation"] = np.random.default_rng(2).integers(OCCUPATION_COUNT, size=cell.row_count)
    return {name: factors[name] for name in FACTOR_NAMES[: cell.factor_count]}


def simulate_cell(cell):
    data = simulate_panel(partial(make_factors, cell))
    if cell.is_weighted:
        data["w"] = np.random.default_rng(3).lognormal(size=len(data))
    return data.sample(frac=1, random_state=0, ignore_index=True) if cell.is_shuffled else data


def add_weights(snippet):
    """Add the weights column `w` to the call in a Python or R `snippet`."""
    return snippet.replace("(f, d", "(f, d, weights='w'").replace("(f), d", "(f), d, weights = ~w")


def make_cell_workload(cell):
    workload = make_workload(
        str(cell),
        partial(simulate_cell, cell),
        " + ".join(FACTOR_NAMES[: cell.factor_count]),
        target=1,
        snippets={t: add_weights(s) for t, s in SLOPE.items()} if cell.is_weighted else SLOPE,
    )
    workload.setup = WARM_UP
    return workload


def select_cells(options):
    """Select the default cells, or all that have the dimensions given in `options`."""
    if not (options.all or options.rows or options.rows_per_unit or options.factors):
        return DEFAULT_CELLS
    dimensions = product(
        options.rows or ROW_COUNTS,
        options.rows_per_unit or ROWS_PER_UNIT,
        options.factors or FACTOR_COUNTS,
        (False, True),
        (False, True),
    )
    return [Cell(*values) for values in dimensions]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--all", action="store_true", help="time all 240 cells, which takes hours")
    for name in ("--rows", "--rows-per-unit", "--factors"):
        parser.add_argument(name, type=int, nargs="+", help="time all cells with these values")
    parser.add_argument("--seconds", type=float, default=0.3, help="to repeat each snippet for")
    parser.add_argument("--rounds", type=int, default=1, help="the number of rounds per tool")
    parser.add_argument("--tools", nargs="+", help="time only these")
    options = parser.parse_args()

    speedups, memory = {}, {}
    print("| Cell | olsformula | Peers | Ratio | Extra MB | fixest's |\n|---|---|---|---|---|---|")
    for cell in select_cells(options):
        results = run_workload(make_cell_workload(cell), options)
        speedups[cell], _ = compute_speedup(results)
        olsformula_result = results.pop(OLSFORMULA)
        memory[cell] = (
            olsformula_result.megabytes,
            results["fixest"].megabytes if "fixest" in results else np.inf,
        )
        peers = "; ".join(f"{tool} {format_result(result)}" for tool, result in results.items())
        row = [cell, format_result(olsformula_result), peers, f"{speedups[cell]:.1f}x"]
        print("|", " | ".join(map(str, [*row, *np.round(memory[cell], 1)])), "|", flush=True)
    for label, select in (("Worst", min), ("Best", max)):
        cell = select(speedups, key=speedups.get)
        megabytes, fixest = memory[cell]
        sizes = f"{megabytes:.0f} MB, fixest {fixest:.0f} MB"
        print(f"\n{label}: {speedups[cell]:.1f}x at {cell}; {sizes}")
    over_memory = [
        cell
        for cell, (megabytes, fixest) in memory.items()
        if megabytes > fixest + MEMORY_RESOLUTION
    ]
    print(f"\nMore memory than fixest: {'; '.join(map(str, over_memory)) or 'no cell'}")
    sys.exit(bool(over_memory) or min(speedups.values()) < 1)


if __name__ == "__main__":
    main()
