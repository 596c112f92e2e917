"""Correct digits on NIST's linear least squares sets, from OLSFORMULA_REFERENCE_DATA/nist."""

import os
import re
import shutil
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf

import olsformula as ols

MAX_DIGITS = 15  # of the certified values


def read_nist_dataset(path):
    """Return the formula, the data, and the certified estimates and standard errors."""
    lines = path.read_text().splitlines()
    rows = [line.split() for line in lines[:60] if re.match(r"\s*B\d+\s+\S+\s+\S+\s*$", line)]
    data = pd.DataFrame(np.loadtxt(lines[60:]), columns=lines[59].split()[1:])
    terms = list(data)[1:]
    if terms == ["x"]:
        terms += [f"I(x**{k})" for k in range(2, len(rows))]
    formula = f"y ~ {int(rows[0][0] == 'B0')} + {' + '.join(terms)}"
    return formula, data, np.array([row[1:] for row in rows], dtype=float).T.ravel()


def fit_in_r(formula, data):
    script = f"m <- lm({formula}, read.csv('stdin')); "
    script += "cat(sprintf('%.17g', c(coef(m), sqrt(diag(vcov(m))))))"
    process = subprocess.run(
        ["Rscript", "-e", script], input=data.to_csv(), capture_output=True, text=True
    )
    return np.array(process.stdout.replace("NA", "nan").split(), dtype=float)


def count_correct_digits(actual, certified):
    """Return the minimum number of correct digits over the nonzero `certified` values."""
    is_nonzero = certified != 0
    error = np.nan_to_num(np.abs(actual[is_nonzero] / certified[is_nonzero] - 1), nan=1).max()
    return abs(np.log10(np.clip(error, 10.0**-MAX_DIGITS, 1)))


def main():
    directory = os.environ.get("OLSFORMULA_REFERENCE_DATA")
    if not directory:
        print("\nSet OLSFORMULA_REFERENCE_DATA to measure accuracy on the NIST sets.")
        return
    warnings.simplefilter("ignore")
    print("\n| Set | olsformula | statsmodels | R |\n|---|---|---|---|")
    for path in sorted(Path(directory, "nist").glob("*.dat")):
        formula, data, certified = read_nist_dataset(path)
        models = ols.fit(formula, data), smf.ols(formula, data).fit()
        result = [np.concatenate([model.params, model.bse]) for model in models]
        result += [fit_in_r(formula, data)] if shutil.which("Rscript") else []
        print(
            f"| {path.stem} |",
            " | ".join(f"{count_correct_digits(f, certified):.1f}" for f in result),
            "|",
        )


if __name__ == "__main__":
    main()
