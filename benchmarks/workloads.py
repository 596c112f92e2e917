"""What is timed: for each workload, its data and what each tool runs.

Each snippet is one expression over the frame ``d`` and the formula ``f``, or over the model ``m``
that the tool's setup has fitted. Its value is compared between tools. Where `; ` and a second
expression follow, that one is compared instead, and not timed.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

OLSFORMULA = "olsformula"


@dataclass
class Workload:
    title: str
    make_data: Callable[[], pd.DataFrame]
    formula: str
    target: float  # times the fastest peer
    snippets: dict[str, str]
    setup: dict[str, str] = field(default_factory=dict)
    tolerance: float = 1e-6  # relative, between the tools' values


def simulate_data(rows, numeric, levels=(), seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, numeric))
    data = pd.DataFrame(x, columns=[f"x{k + 1}" for k in range(numeric)])
    y = x @ rng.normal(size=numeric) + rng.normal(size=rows)
    for k, count in enumerate(levels):
        codes = rng.integers(count, size=rows)
        y += rng.normal(size=count)[codes]
        data = data.assign(**{f"g{k + 1}": np.array([f"l{i:04}" for i in range(count)])[codes]})
    return data.assign(y=y)


def load_power_plant():
    """Load the public data if available, or else simulate data of the same shape."""
    if directory := os.environ.get("OLSFORMULA_REFERENCE_DATA"):
        return pd.read_csv(Path(directory) / "power_plant.csv").set_axis(["x1", "x2", "y"], axis=1)
    return simulate_data(9568, 2)


def simulate_with_null_terms():
    data = simulate_data(100_000, 15)
    idle = simulate_data(100_000, 30, seed=1).iloc[:, 15:30]
    return data.join(idle)


def simulate_groups(count=20_000, size=50):
    return simulate_data(count * size, 3).assign(group=np.arange(count * size) // size)


def simulate_irregular_groups():
    """Simulate shuffled groups of unequal size, with string keys and missing values."""
    data, rng = simulate_data(10**6, 3), np.random.default_rng(1)
    keys = pd.Series(rng.integers(20_000, size=len(data))).map("id{}".format)
    return data.assign(x2=data.x2.mask(rng.random(len(data)) < 0.02), group=keys)


def simulate_50_clusters():
    return simulate_data(200_000, 10).assign(
        firm=np.random.default_rng(1).integers(50, size=200_000)
    )


def simulate_responses(count=5000):
    responses = np.random.default_rng(1).normal(size=(500, count))
    return simulate_data(500, 3).join(pd.DataFrame(responses).add_prefix("r"))


def make_formula(numeric, factors=0):
    names = [f"x{k + 1}" for k in range(numeric)] + [f"g{k + 1}" for k in range(factors)]
    return "y ~ " + " + ".join(names)


# From the frame to p-values. The value compared is the first slope.
FIT = {
    OLSFORMULA: "((m := ols.fit(f, d)), m.pvalues); m.params['x1']",
    "statsmodels": "((m := smf.ols(f, d).fit()), m.pvalues); m.params['x1']",
    "pyfixest": "((m := pf.feols(f, d, vcov='iid')), m.pvalue()); m.coef()['x1']",
    "hea": "((m := hea.models.lm(f, d)), m.p_values); m.bhat['x1'][0]",
    "R": "coef(summary(lm(as.formula(f), d)))['x1', 1]",
    "fixest": "coeftable(feols(as.formula(f), d, vcov = 'iid'))['x1', 1]",
}
# Trailing spaces that differ from call to call defeat any cache of parsed formulas.
NEW_FORMULA = FIT | {t: FIT[t].replace("(f, d", "(f + next(pad), d") for t in (OLSFORMULA, "hea")}
ABSORBED = {
    "pyfixest, absorbing": FIT["pyfixest"].replace("(f,", "(f.replace('+ g1', '| g1'),"),
    "fixest, absorbing": FIT["fixest"].replace("(f)", "(sub('[+] g1', '| g1', f))"),
}
HC3 = {
    OLSFORMULA: "ols.fit(f, d, cov_type='HC3').bse['x1']",
    "statsmodels": "smf.ols(f, d).fit(cov_type='HC3').bse['x1']",
    "pyfixest": "pf.feols(f, d, vcov='HC3', ssc=pf.ssc(k_adj=False)).se()['x1']",
    "R": "sqrt(sandwich::vcovHC(lm(as.formula(f), d), 'HC3')['x1', 'x1'])",
}
CR1 = {
    OLSFORMULA: "ols.fit(f, d, cluster='firm').bse['x1']",
    "statsmodels": "smf.ols(f, d).fit(cov_type='cluster', cov_kwds={'groups': d.firm}).bse['x1']",
    "pyfixest": "pf.feols(f, d, vcov={'CRV1': 'firm'}).se()['x1']",
    "fixest": "se(feols(as.formula(f), d, cluster = ~firm))[['x1']]",
}
CLUSTERED = {
    OLSFORMULA: "m = ols.fit(f, d, cluster='firm')",
    "pyfixest": "m = pf.feols(f, d, vcov={'CRV1': 'firm'})",
}
# olsformula also computes the interval. The draws differ, so the sample t statistic is compared.
WILD_BOOTSTRAP = {
    OLSFORMULA: "m.wild_bootstrap('x1', draws=9999).t.item()",
    "pyfixest": "m.wildboottest(param='x1', reps=9999, seed=0)['t value']",
}
# pyfixest multiplies the jackknife's sum by CR1's factor, and sandwich by 49 / 50.
CR3 = {
    OLSFORMULA: "m.with_cov('CR3').bse['x1']",
    "pyfixest": "m.vcov({'CRV3': 'firm'}).se()['x1'] * 49 / 50 * (199_989 / 199_999) ** 0.5",
}
FITTED = {
    OLSFORMULA: "m = ols.fit(f, d)",
    "statsmodels": "m = smf.ols(f, d).fit()",
    "R": "m <- lm(as.formula(f), d)",
}
# A table with a row per group and coefficient. The value compared is the mean standard error.
BY_GROUP = {
    OLSFORMULA: "[ols.fit_each(f, d, by='group').tidy()]; m.se.mean()",
    "polars-ols": (
        "[d.group_by('group').agg(pl.col('y').least_squares.ols("
        "'x1', 'x2', 'x3', add_intercept=True, mode='statistics', null_policy='drop'"
        ")).unnest('statistics').explode("
        "'feature_names', 'coefficients', 'standard_errors', 't_values', 'p_values'"
        ")]; m['standard_errors'].mean()"
    ),
}
# Folds are assigned round-robin. They have equal sizes, so the mean score equals the pooled score.
CROSS_VALIDATION = {
    OLSFORMULA: "ols.fit(f, d).cross_validate(d.index % 10).rmse ** 2",
    "scikit-learn": (
        "-model_selection.cross_val_score(linear_model.LinearRegression(), d.drop(columns='y'), "
        "d.y, cv=model_selection.PredefinedSplit(d.index % 10), scoring='neg_mean_squared_error'"
        ").mean()"
    ),
}
MARGINALEFFECTS = "m = smf.ols(f.replace('^', '**'), d.astype({'g1': 'category'})).fit()"
INFLUENCE = "m.influence().cooks_d.iloc[0]"

WORKLOADS = {
    "small": Workload("32 x 3", lambda: simulate_data(32, 3), make_formula(3), 2, FIT),
    "small-new": Workload(
        "32 x 3, new formula", lambda: simulate_data(32, 3), make_formula(3), 2, NEW_FORMULA
    ),
    "small-factor": Workload(
        "300 x 2, a factor of 3", lambda: simulate_data(300, 2, (3,)), make_formula(2, 1), 2, FIT
    ),
    "plant": Workload("Power plant, 9,568 x 2", load_power_plant, make_formula(2), 2, FIT),
    "tall": Workload("1,000,000 x 20", lambda: simulate_data(10**6, 20), make_formula(20), 8, FIT),
    "tall-17": Workload(
        "1,300,000 x 17", lambda: simulate_data(1_300_000, 17), make_formula(17), 10, FIT
    ),
    "wide-100": Workload(
        "200,000 x 100", lambda: simulate_data(200_000, 100), make_formula(100), 6, FIT
    ),
    "sklearn": Workload(
        "scikit-learn regressor, 1,000,000 x 20",
        lambda: simulate_data(10**6, 20),
        make_formula(20),
        3,
        {
            OLSFORMULA: "FormulaRegressor().fit(X, y).model_.params['x1']",
            "scikit-learn": "linear_model.LinearRegression().fit(X, y).coef_[0]",
        },
        {
            OLSFORMULA: "from olsformula.sklearn import FormulaRegressor; y = d.pop('y'); X = d",
            "scikit-learn": "y = d.pop('y'); X = d",
        },
    ),
    "wide": Workload(
        "20,000 x 1,000", lambda: simulate_data(20_000, 1000), make_formula(1000), 2, FIT
    ),
    "wide-850": Workload(
        "15,000 x 850", lambda: simulate_data(15_000, 850), make_formula(850), 7, FIT
    ),
    "groups": Workload("20,000 groups of 50 rows", simulate_groups, make_formula(3), 10, BY_GROUP),
    "groups-untidy": Workload(
        "20,000 untidy groups", simulate_irregular_groups, make_formula(3), 10, BY_GROUP
    ),
    "responses": Workload(
        "5,000 responses, 500 x 3",
        simulate_responses,
        f"cbind({', '.join(f'r{k}' for k in range(5000))}) ~ x1 + x2 + x3",
        4,
        {
            OLSFORMULA: "[ols.fit_each(f + next(pad), d).tidy()]; m.se.iloc[1]",
            "R": "coef(summary(lm(Y ~ x1 + x2 + x3, d))[[1]])['x1', 2]",
        },
        {"R": "Y <- as.matrix(d[startsWith(names(d), 'r')])"},
    ),
    "factors": Workload(
        "1,000,000 x 4, factors of 10 and 40",
        lambda: simulate_data(10**6, 4, (10, 40)),
        make_formula(4, 2),
        5,
        FIT | ABSORBED,
    ),
    "levels": Workload(
        "200,000 x 4, factors of 1,000 and 20",
        lambda: simulate_data(200_000, 4, (1000, 20)),
        make_formula(4, 2),
        30,
        FIT | ABSORBED,
    ),
    "hc3": Workload(
        "HC3, 1,000,000 x 20", lambda: simulate_data(10**6, 20), make_formula(20), 3, HC3
    ),
    "cr1": Workload(
        "CR1, 1,000,000 x 20",
        lambda: simulate_data(10**6, 20).assign(
            firm=np.random.default_rng(1).integers(1000, size=10**6)
        ),
        make_formula(20),
        3,
        CR1,
    ),
    "cr3": Workload(
        "CR3, 200,000 x 10, 50 clusters", simulate_50_clusters, make_formula(10), 2, CR3, CLUSTERED
    ),
    "wild-bootstrap": Workload(
        "9,999 wild draws, 200,000 x 10, 50 clusters",
        simulate_50_clusters,
        make_formula(10),
        5,
        WILD_BOOTSTRAP,
        CLUSTERED,
    ),
    "cross-validation": Workload(
        "Fit and 10-fold validation, 1,000,000 x 20",
        lambda: simulate_data(10**6, 20),
        make_formula(20),
        10,
        CROSS_VALIDATION,
    ),
    "step": Workload(
        "step, 100,000 x 30",
        simulate_with_null_terms,
        make_formula(30),
        20,
        {OLSFORMULA: "m.step().aic", "R": "AIC(step(m, trace = 0))"},
        FITTED,
    ),
    "anova": Workload(
        "Fit and type II ANOVA, 200,000 rows",
        lambda: simulate_data(200_000, 1, (3, 4, 5)),
        "y ~ g1 * g2 * g3",
        20,
        {
            OLSFORMULA: "ols.fit(f, d).anova(type=2).F['g1']",
            "statsmodels": "sm.stats.anova_lm(smf.ols(f, d).fit(), typ=2).F['g1']",
        },
    ),
    "influence": Workload(
        "influence, 100,000 x 20",
        lambda: simulate_data(100_000, 20),
        make_formula(20),
        2,
        {OLSFORMULA: INFLUENCE, "R": "influence.measures(m)$infmat[1, 'cook.d']"},
        FITTED,
    ),
    "influence-small": Workload(
        "influence, 2,000 x 5",
        lambda: simulate_data(2000, 5),
        make_formula(5),
        50,
        {OLSFORMULA: INFLUENCE, "statsmodels": "m.get_influence().summary_frame().cooks_d.iloc[0]"},
        FITTED,
    ),
    "summary": Workload(
        "Fit and summary, 32 x 3",
        lambda: simulate_data(32, 3),
        make_formula(3),
        5,
        {
            OLSFORMULA: "((m := ols.fit(f, d)), str(m.summary())); m.rsquared",
            "statsmodels": "((m := smf.ols(f, d).fit()), str(m.summary())); m.rsquared",
        },
    ),
    "predict": Workload(
        "Prediction intervals, 1,000,000 x 5",
        lambda: simulate_data(10**6, 5),
        make_formula(5),
        3,
        {
            OLSFORMULA: "m.predict(d, interval='prediction').upper.iloc[0]",
            "statsmodels": "m.get_prediction(d).summary_frame().obs_ci_upper.iloc[0]",
        },
        FITTED,
    ),
    "margins": Workload(
        "Average effects, 200,000 rows",
        lambda: simulate_data(200_000, 2, (4,)),
        "y ~ x1 * x2 * g1 + I(x1^2)",
        20,
        {
            OLSFORMULA: "m.margins().estimate['x1']",
            "marginaleffects": "me.avg_slopes(m).filter(term='x1')['estimate'][0]",
            "R": "subset(marginaleffects::avg_slopes(m), term == 'x1')$estimate",
        },
        FITTED | {"marginaleffects": MARGINALEFFECTS},
    ),
}
