"""Write formulas_data.csv, and R's results for random formulas to formulas.jsonl.

Usage: python tests/reference/models/formulas.py
    [--rscript PATH] [--seed N] [--count N] [--output FILE]
"""

import argparse
import json
import random
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
from formulas_grammar import draw_case

SCRIPT_DIRECTORY = Path(__file__).parent
TRAINING_ROWS = 160
NEW_ROWS = 4


def simulate_data() -> pd.DataFrame:
    """Simulate rows with missing values, unbalanced factors, an empty cell and zero weights."""
    rng = np.random.default_rng(1)
    size = TRAINING_ROWS + NEW_ROWS
    data = pd.DataFrame(
        {
            "x": rng.normal(1, 1, size),
            "z": rng.normal(0, 1, size),
            "u": rng.gamma(5, 0.5, size),
            "v": rng.uniform(0.5, 4, size),
            "p": rng.uniform(0.02, 0.98, size),
            "n": rng.poisson(3, size),
            "k": rng.choice([4, 6, 8], size, p=[0.45, 0.2, 0.35]),
            "my var": rng.normal(0.5, 2, size),
            "Sepal.Length": rng.uniform(0.2, 3, size),
            "g": rng.choice(["a", "b", "c"], size, p=[0.5, 0.3, 0.2]),
            "h": rng.choice(["u", "v"], size, p=[0.6, 0.4]),
            "f": rng.choice(["west", "east", "north"], size, p=[0.25, 0.45, 0.3]),
            "o": rng.choice(["low", "mid", "high", "top"], size, p=[0.3, 0.3, 0.25, 0.15]),
            "flag": rng.random(size) < 0.4,
            "day": np.datetime64("1970-03-01") + rng.integers(0, 700, size),
            "wait": rng.integers(1, 200, size) / 4,
            "w": rng.uniform(0.2, 3, size),
            "off": rng.normal(0, 1, size),
        }
    )
    data["y"] = 16 + data.x + data.u - data.z**2 / 2 + 2 * data.flag + rng.normal(0, 2, size)
    data.loc[data.g == "c", "h"] = "u"
    data.loc[rng.choice(TRAINING_ROWS, 4), "w"] = 0
    for column in ["y", "x", "v", "g", "f", "w"]:
        data.loc[rng.choice(TRAINING_ROWS, 5), column] = None
    # One new row is outside the training range, and one has missing values.
    data.loc[size - 2, ["x", "z", "u", "v", "Sepal.Length"]] = [4.6, -3.4, 7.5, 4.4, 0.1]
    data.loc[size - 1, ["x", "g"]] = None
    data["new"] = data.index >= TRAINING_ROWS
    return data.round(dict.fromkeys(data.select_dtypes("float"), 3))


def main() -> None:
    """Generate the cases and run R on them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=1300)
    parser.add_argument("--output", type=Path, default=SCRIPT_DIRECTORY / "formulas.jsonl")
    options = parser.parse_args()

    simulate_data().to_csv(SCRIPT_DIRECTORY / "formulas_data.csv", index=False)
    rng = random.Random(options.seed)
    cases = "".join(json.dumps(draw_case(rng)) + "\n" for _ in range(options.count))
    command = [options.rscript, "formulas.R", str(options.output.resolve())]
    subprocess.run(command, input=cases, text=True, cwd=SCRIPT_DIRECTORY, check=True)


if __name__ == "__main__":
    main()
