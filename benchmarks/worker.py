"""Time one Python snippet in a separate process. See run.py for the protocol."""

import itertools
import sys
import time
import warnings
from pathlib import Path

import pandas as pd

MAX_REPEAT_SECONDS = 15  # A run that takes longer is not repeated.
OLDER_POLARS = Path(sys.prefix) / "older-polars"  # marginaleffects needs 1, and hea needs 2
IMPORTS = {
    "olsformula": "import olsformula as ols",
    "statsmodels": "import statsmodels.api as sm, statsmodels.formula.api as smf",
    "marginaleffects": "import marginaleffects as me, statsmodels.formula.api as smf",
    "pyfixest": "import pyfixest as pf",
    "polars-ols": "import polars as pl, polars_ols; d = pl.from_pandas(d)",
    "scikit-learn": "from sklearn import linear_model, model_selection",
    "hea": "import hea, polars; d = polars.from_pandas(d)",
}


def main(tool, directory, formula, setup, snippet, seconds):
    warnings.simplefilter("ignore")
    if tool == "marginaleffects":
        sys.path.insert(0, str(OLDER_POLARS))
    sys.setrecursionlimit(20_000)  # peers recurse once per term
    paddings = map("".join, itertools.product(" \t", repeat=20))
    names = {"d": pd.read_pickle(f"{directory}/data.pickle"), "f": formula, "pad": paddings}
    exec(f"{IMPORTS[tool]}\n{setup}", names)
    timed, _, checked = snippet.partition("; ")
    run = eval(f"lambda: {timed}", names)
    print("start", flush=True)
    input()
    times = []
    while not times or (times[0] < MAX_REPEAT_SECONDS and sum(times[1:]) < float(seconds)):
        start = time.perf_counter()
        value = run()
        times.append(time.perf_counter() - start)
        if len(times) == 1:
            print("stop", flush=True)
    print(float(eval(checked, names, {"m": value[0]}) if checked else value), *times)


if __name__ == "__main__":
    main(*sys.argv[1:])
