"""How often each method's 95% interval covers the true slope, in seeded simulations.

python benchmarks/interval_coverage.py [--draws 4000] [--only treated]
"""

import argparse
import math
import warnings

import numpy as np
from scipy.signal import lfilter

import olsformula as ols

SEED = 1
SLOPE = 1.0
COVARIANCES = {
    "classical": {},
    **{name: {"cov_type": name} for name in ("HC0", "HC1", "HC2", "HC3")},
    **{name: {"cov_type": name, "cluster": "firm"} for name in ("CR0", "CR1", "CR2", "CR3")},
    "CR1 two-way": {"cluster": ["firm", "year"]},
    "HAC": {"cov_type": "HAC"},
    "DK": {"cov_type": "DK", "time": "year"},
}
BOOTSTRAP, BOOTSTRAP_DRAWS = "wild", 399
METHODS = [*COVARIANCES, BOOTSTRAP]


def simulate_independent(rng, rows):
    return {"x": rng.normal(size=rows), "error": rng.normal(size=rows)}


def simulate_heteroskedastic(rng, rows):
    x = rng.normal(size=rows)
    return {"x": x, "error": x * rng.normal(size=rows)}


def simulate_clustered(rng, **labels):
    """Simulate a predictor and an error, each with one shock per label and one per row."""
    rows = len(labels["firm"])

    def draw_shocks():
        shared = (rng.normal(size=codes.max() + 1)[codes] for codes in labels.values())
        return sum(shared) + rng.normal(size=rows)

    return {"x": draw_shocks(), "error": draw_shocks(), **labels}


def simulate_autocorrelated(rng, rows, correlation=0.7, burn_in=50):
    x, error = lfilter([1.0], [1.0, -correlation], rng.normal(size=(2, burn_in + rows)))
    return {"x": x[burn_in:], "error": error[burn_in:]}


def simulate_common_shocks(rng, firms, years):
    """Simulate yearly shocks common to all firms, with autocorrelation 0.5."""
    firm, year = np.divmod(np.arange(firms * years), years)
    common, idiosyncratic = (
        simulate_autocorrelated(rng, years, 0.5),
        simulate_independent(rng, firms * years),
    )
    return {name: common[name][year] + idiosyncratic[name] for name in idiosyncratic} | {
        "firm": firm,
        "year": year,
    }


def simulate_treated_firms(rng, treated_count, firm_count=30, year_count=10):
    """Simulate a panel where `treated_count` firms have x = 1 in the second half of the years."""
    firm, year = np.divmod(np.arange(firm_count * year_count), year_count)
    error = np.concatenate(
        [simulate_autocorrelated(rng, year_count)["error"] for _ in range(firm_count)]
    )
    x = 1.0 * ((firm < treated_count) & (year >= year_count // 2))
    return {"x": x, "error": error, "firm": firm, "period": year}


SCENARIOS = {
    "Independent, 200 rows": lambda rng: simulate_independent(rng, 200),
    "Unequal variance, 30 rows": lambda rng: simulate_heteroskedastic(rng, 30),
    "Unequal variance, 500 rows": lambda rng: simulate_heteroskedastic(rng, 500),
    "10 firms of 4 to 40 rows": lambda rng: simulate_clustered(
        rng, firm=np.repeat(np.arange(10), 4 * np.arange(1, 11))
    ),
    "50 firms of 10 rows": lambda rng: simulate_clustered(rng, firm=np.arange(500) // 10),
    "30 firms by 30 years": lambda rng: simulate_clustered(
        rng, firm=np.arange(900) // 30, year=np.arange(900) % 30
    ),
    "AR(1) at 0.7, 100 rows": lambda rng: simulate_autocorrelated(rng, 100),
    "AR(1) at 0.7, 1,000 rows": lambda rng: simulate_autocorrelated(rng, 1000),
    "20 firms, common shocks, 25 years": lambda rng: simulate_common_shocks(rng, 20, 25),
    "20 firms, common shocks, 100 years": lambda rng: simulate_common_shocks(rng, 20, 100),
    "1 treated firm of 30": lambda rng: simulate_treated_firms(rng, 1),
    "2 treated firms of 30": lambda rng: simulate_treated_firms(rng, 2),
    "5 treated firms of 30": lambda rng: simulate_treated_firms(rng, 5),
}


def get_label_columns(options):
    return {*np.ravel(options.get("cluster", [])), *np.ravel(options.get("time", []))}


def check_coverage(data, rng):
    """Return whether each applicable method's interval covers the slope, or NaN if it has none."""
    formula = "y ~ x | firm + period" if "period" in data else "y ~ x"
    model = ols.fit(formula, {**data, "y": SLOPE * data["x"] + data["error"]})
    models = {
        name: model.with_cov(**options)
        for name, options in COVARIANCES.items()
        if get_label_columns(options) <= data.keys() and not (name == "HAC" and "period" in data)
    }
    covered = {}
    for name, fitted in models.items():
        lower, upper = fitted.conf_int().loc["x"]
        covered[name] = np.nan if np.isnan(lower) else lower < SLOPE < upper
    resampled = models.get("CR1", models["HC1"])
    test = resampled.wild_bootstrap(f"x = {SLOPE}", BOOTSTRAP_DRAWS, seed=rng)
    pvalue = test["pvalue"].item()
    return covered | {BOOTSTRAP: np.nan if np.isnan(pvalue) else pvalue > 0.05}


def estimate_coverage(scenario, draws):
    rng = np.random.default_rng(SEED)
    outcomes = [check_coverage(scenario(rng), rng) for _ in range(draws)]
    return {name: format_coverage([outcome[name] for outcome in outcomes]) for name in outcomes[0]}


def format_coverage(outcomes):
    """Format the percentage that cover. A NaN does not cover; if all are NaN, return "none"."""
    values = np.array(outcomes, dtype=float)
    return "none" if np.isnan(values).all() else f"{100 * np.mean(values == 1):.1f}"


INSTRUMENT_SCENARIOS = {  # the first-stage slope, the number of instruments, and the fit's options
    "One irrelevant instrument": (0.0, 1, {}),
    "Five irrelevant instruments": (0.0, 5, {}),
    "One irrelevant instrument, HC1": (0.0, 1, {"cov_type": "HC1"}),
    "One irrelevant instrument, 50 firms": (0.0, 1, {"cluster": "firm"}),
    "One weak instrument": (0.05, 1, {}),
    "One strong instrument": (1.0, 1, {}),
}


def check_instrument_coverage(rng, strength, instrument_count, options, rows=500):
    """Return whether the usual interval, and the Anderson-Rubin set, cover the slope."""
    data = {f"z{k}": rng.normal(size=rows) for k in range(instrument_count)}
    formula, error = f"y ~ 1 | x ~ {' + '.join(data)}", rng.normal(size=rows)
    if "cov_type" in options:
        error *= np.abs(data["z0"])
    if "cluster" in options:
        shocks = simulate_clustered(rng, firm=np.arange(rows) // 10)
        data, error = data | {"z0": shocks["x"], "firm": shocks["firm"]}, shocks["error"]
    x = strength * data["z0"] + error + rng.normal(size=rows) / 4
    model = ols.fit(formula, data | {"x": x, "y": SLOPE * x + error}, **options)
    sets = [model.conf_int().loc["x"]], model.test_anderson_rubin().intervals
    return [any(lower < SLOPE < upper for lower, upper in intervals) for intervals in sets]


def print_instrument_coverage(only, draws):
    print("\n| Instruments | Usual interval | Anderson-Rubin |\n|---|--:|--:|")
    for title, scenario in INSTRUMENT_SCENARIOS.items():
        if only in title:
            rng = np.random.default_rng(SEED)
            outcomes = np.array([check_instrument_coverage(rng, *scenario) for _ in range(draws)])
            print(f"| {title} |", " | ".join(map(format_coverage, outcomes.T)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--draws", type=int, default=4000)
    parser.add_argument("--only", default="", help="run the scenarios whose title has this text")
    arguments = parser.parse_args()
    draws = arguments.draws
    warnings.simplefilter("ignore", ols.OlsFormulaWarning)  # few clusters, on purpose
    print("| Errors |", " | ".join(METHODS), "|")
    print("|---|" + "--:|" * len(METHODS))
    for title, scenario in SCENARIOS.items():
        if arguments.only not in title:
            continue
        shares = estimate_coverage(scenario, draws)
        cells = (shares.get(name, "") for name in METHODS)
        print(f"| {title} |", " | ".join(cells), "|", flush=True)
    print_instrument_coverage(arguments.only, draws)
    print(f"\n{draws:,} draws; standard error {100 * math.sqrt(0.95 * 0.05 / draws):.2f} at 95.")


if __name__ == "__main__":
    main()
