"""Detection rates of diagnose() for injected faults, and its false alarm rates.

python benchmarks/diagnose.py [repeats]
"""

import sys
import time
import warnings

import numpy as np
import pandas as pd
from scipy import special
from scipy.signal import lfilter

import olsformula as ols
from olsformula.tables.formatting import format_pvalue

SIZES = (30, 100, 1000)
FORMULA = "y ~ x + z + g"


def simulate_data(rng, n):
    """Simulate `n` rows of predictors and standard normal errors `e`."""
    x, z, e = rng.normal(size=(3, n))
    data = pd.DataFrame({"x": x, "z": 0.4 * x + z, "e": e, "w": rng.uniform(0.2, 5, n)})
    data["g"] = pd.Categorical(rng.permutation(n) % 3)
    data["unit"] = pd.Categorical(np.arange(n) // 5)
    data["skewed"] = rng.lognormal(sigma=0.5, size=n)
    data["dose"] = np.arange(n) // 3
    return data


def compute_true_mean(d):
    return 1 + 2 * d.x + d.z + (d.g == 1)


def fit(d, errors, formula=FORMULA, **options):
    return ols.fit(formula, d.assign(y=compute_true_mean(d) + errors), **options)


def make_ar1_errors(d, rho):
    return lfilter([1], [1, -rho], d.e)


def compute_unit_errors(d):
    """Return an error that is common to the five rows of each unit."""
    return special.ndtri((d.w - 0.2) / 4.8).groupby(d.unit, observed=True).transform("first")


def fit_with_leverage_group(d):
    """Fit with four rows that have extreme `x` and typical responses."""
    return ols.fit(
        FORMULA, d.assign(y=compute_true_mean(d) + d.e, x=d.x.mask(d.index < 4, 6 + d.x / 10))
    )


def is_first_row(d):
    return d.index == 0


CORRECT_MODELS = {
    "one predictor": lambda d: ols.fit("y ~ x", d.assign(y=d.x + d.e)),
    "numbers and a factor": lambda d: fit(d, d.e),
    "interaction": lambda d: fit(d, d.e + d.x * (d.g == 2), "y ~ x * g + z"),
    "raw quadratic": lambda d: fit(d, d.e + d.x**2, f"{FORMULA} + I((x + 10)^2)"),
    "skewed predictor": lambda d: fit(d, d.e + d.skewed, f"{FORMULA} + skewed"),
    "weighted": lambda d: fit(d, d.e / np.sqrt(d.w), weights="w"),
    "a level per five rows": lambda d: fit(d, d.e + d.unit.cat.codes % 4, f"{FORMULA} + unit"),
}

# Designs that the thresholds were not chosen on.
HOLDOUT_MODELS = {
    "two-way cell means": lambda d: fit(
        d.assign(x=0, z=0, h=d.groupby("g", observed=True).cumcount() % 2 == 0), d.e, "y ~ g * h"
    ),
    "ten predictors": lambda d: fit(
        d.assign(**{f"v{k}": np.sin(1000 * k * d.w) for k in range(1, 9)}),
        d.e,
        FORMULA + "".join(f" + v{k}" for k in range(1, 9)),
    ),
    "spline of a sine": lambda d: ols.fit("y ~ ns(w, 5)", d.assign(y=np.sin(d.w) + d.e)),
    "log-log": lambda d: ols.fit("log(y) ~ log(w)", d.assign(y=d.w**2 * np.exp(d.e / 3))),
    "through the origin": lambda d: ols.fit("y ~ 0 + w", d.assign(y=2 * d.w + d.e)),
    "trend and season": lambda d: ols.fit(
        "y ~ t + factor(t %% 4)", d.assign(t=d.index, y=d.index / 10 + d.index % 4 + d.e)
    ),
    "a group of 10%": lambda d: fit(d.assign(rare=d.index % 10 == 0), d.e, f"{FORMULA} + rare"),
    "very skewed predictor": lambda d: ols.fit(
        "y ~ v", d.assign(v=d.skewed**3, y=d.skewed**3 + d.e)
    ),
    "weights over 600-fold": lambda d: fit(d, d.e / d.w, weights=d.w**2),
    "no real effect": lambda d: ols.fit("e ~ x + z + g", d),
    "rounded response": lambda d: ols.fit("round(y) ~ x", d.assign(y=d.x + 2 * d.e)),
    "doses in triplicate": lambda d: ols.fit("y ~ dose", d.assign(y=d.dose + d.e)),
}

# The errors break an assumption, and the model's covariance allows for that.
ROBUST_MODELS = {
    "error sd exp(x / 2), HC3": lambda d: fit(d, d.e * np.exp(d.x / 2), cov_type="HC3"),
    "error sd 3 in one group, HC3": lambda d: fit(d, d.e * (1 + 2 * (d.g == 1)), cov_type="HC3"),
    "errors shared by five rows, CR2": lambda d: fit(
        d, d.e + compute_unit_errors(d), cov_type="CR2", cluster="unit"
    ),
    "a trend with AR(1) errors, HAC": lambda d: ols.fit(
        "y ~ t", d.assign(t=d.index, y=d.index + make_ar1_errors(d, 0.5)), cov_type="HAC"
    ),
}

# Each entry is the expected check and the model factory.
FAULTS = {
    "error sd exp(x / 2)": ("unequal variance", lambda d: fit(d, d.e * np.exp(d.x / 2))),
    "error sd 3 in one group": ("unequal variance", lambda d: fit(d, d.e * (1 + 2 * (d.g == 1)))),
    "omitted x^2 / 2": ("curvature", lambda d: fit(d, d.e + d.x**2 / 2)),
    "omitted z^2 / 2": ("curved predictor", lambda d: fit(d, d.e + d.z**2 / 2)),
    "each dose off by 1.5 sd": (
        "lack of fit",
        lambda d: ols.fit(
            "y ~ dose", d.assign(y=d.dose + d.e + 1.5 * d.x.groupby(d.dose).transform("first"))
        ),
    ),
    "lognormal errors": ("non-normality", lambda d: fit(d, np.exp(d.e))),
    "AR(1) errors, 0.6": ("autocorrelation", lambda d: fit(d, make_ar1_errors(d, 0.6))),
    "AR(1) errors, -0.6": ("autocorrelation", lambda d: fit(d, make_ar1_errors(d, -0.6))),
    "errors correlated 0.6 at lag 4": (
        "autocorrelation",
        lambda d: fit(d, lfilter([1], [1, 0, 0, 0, -0.6], d.e)),
    ),
    "predictors correlated 0.98": ("collinearity", lambda d: fit(d.assign(z=4.5 * d.x + d.z), d.e)),
    "one row off by 7 sd": ("outliers", lambda d: fit(d, d.e + 7 * is_first_row(d))),
    "one x mistyped as 30": (
        "influential rows",
        lambda d: ols.fit(
            FORMULA, d.assign(y=compute_true_mean(d) + d.e, x=d.x.mask(is_first_row(d), 30))
        ),
    ),
    "four rows that mask each other": ("influential rows", fit_with_leverage_group),
}

NEGLIGIBLE_FAULTS = {
    "error sd exp(x / 50)": ("unequal variance", lambda d: fit(d, d.e * np.exp(d.x / 50))),
    "omitted x^2 / 50": ("curvature", lambda d: fit(d, d.e + d.x**2 / 50)),
    "errors with skew 0.12": ("non-normality", lambda d: fit(d, d.e + d.e**2 / 50)),
    "AR(1) errors, 0.02": ("autocorrelation", lambda d: fit(d, make_ar1_errors(d, 0.02))),
    "one row off by 10 sd": ("outliers", lambda d: fit(d, d.e + 10 * is_first_row(d))),
}


def collect_problems(make_model, n, repeats):
    rng = np.random.default_rng(n)
    return [make_model(simulate_data(rng, n)).diagnose().problems for _ in range(repeats)]


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def main(repeats=500):
    sizes = [f"{n:,} rows" for n in SIZES]
    print_header("Correct model: no problem reported", *sizes)
    for name, make_model in (CORRECT_MODELS | HOLDOUT_MODELS | ROBUST_MODELS).items():
        rates = (
            np.mean([not result for result in collect_problems(make_model, n, repeats)])
            for n in SIZES
        )
        print_row(name, *(f"{rate:.0%}" for rate in rates))

    print_header("Injected fault: detected", "Check", *sizes)
    for name, (check, make_model) in FAULTS.items():
        rates = (
            np.mean([check in result for result in collect_problems(make_model, n, repeats)])
            for n in SIZES
        )
        print_row(name, check, *(f"{rate:.0%}" for rate in rates))

    data = simulate_data(np.random.default_rng(0), 1_000_000)
    print_header("1,000,000 rows", "p-value", "Status", "Problems", "Seconds")
    for name, (check, make_model) in NEGLIGIBLE_FAULTS.items():
        model = make_model(data)
        start = time.perf_counter()
        result = model.diagnose()
        seconds = time.perf_counter() - start
        row = result.table.loc[check]
        print_row(
            name, format_pvalue(row.pvalue), row.status, len(result.problems), f"{seconds:.2f}"
        )


if __name__ == "__main__":
    warnings.simplefilter("error")
    main(*map(int, sys.argv[1:]))
