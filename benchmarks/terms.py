"""Workloads with many terms, levels or columns. run.py times them."""

import numpy as np
from workloads import FIT, FITTED, HC3, OLSFORMULA, Workload, make_formula, simulate_data

HC1 = {
    OLSFORMULA: "m = ols.fit(f, d, cov_type='HC1')",
    "statsmodels": "m = smf.ols(f, d).fit(cov_type='HC1')",
}


def simulate_with_null_terms():
    return simulate_data(2000, 30).join(simulate_data(2000, 60, seed=1).iloc[:, 30:60])


def simulate_with_years():
    data = simulate_data(20_000, 1, (50,))
    return data.assign(year=1990.0 + np.arange(len(data)) % 30)


def make_anova_workload(kind, title, make_data, text, term):
    snippets = {
        OLSFORMULA: f"m.anova(type={kind}).F['{term}']",
        "statsmodels": f"sm.stats.anova_lm(m, typ={kind}).F['{term}']",
        "R": f"car::Anova(m, type = {kind})['{term}', 'F value']",
    }
    return Workload(f"Type {'I' * kind} ANOVA, {title}", make_data, text, 5, snippets, FITTED)


TERMS = {
    "anova-2": make_anova_workload(
        2, "300 terms", lambda: simulate_data(2000, 300), make_formula(300), "x1"
    ),
    "anova-3": make_anova_workload(
        3, "300 terms", lambda: simulate_data(2000, 280, (4,) * 20), make_formula(280, 20), "x1"
    ),
    "anova-pairs": make_anova_workload(
        2,
        "24 numbers and their pairs",
        lambda: simulate_data(2000, 24),
        f"y ~ ({make_formula(24).removeprefix('y ~ ')})**2",
        "x1",
    ),
    "drop1": Workload(
        "drop1, 300 terms",
        lambda: simulate_data(2000, 300),
        make_formula(300),
        5,
        {OLSFORMULA: "m.drop1().F['x1']", "R": "drop1(m, test = 'F')['x1', 'F value']"},
        FITTED,
    ),
    "step-60": Workload(
        "step, 2,000 x 60",
        simulate_with_null_terms,
        make_formula(60),
        5,
        {OLSFORMULA: "m.step().aic", "R": "AIC(step(m, trace = 0))"},
        FITTED,
    ),
    # statsmodels shares the effects among all columns, so only the fitted values agree.
    "more-columns": Workload(
        "100 x 5,000",
        lambda: simulate_data(100, 5000),
        make_formula(5000),
        2,
        {
            OLSFORMULA: FIT[OLSFORMULA].replace("m.params['x1']", "m.fittedvalues.iloc[0]"),
            "statsmodels": "[sm.OLS(d.y, d.drop(columns='y')).fit()]; m.fittedvalues.iloc[0]",
        },
    ),
    "one-row": Workload(
        "A robust interval for one row, 700 levels",
        lambda: simulate_data(5000, 2, (700,)),
        make_formula(2, 1),
        2,
        {
            OLSFORMULA: "[m.predict(d[:1], interval='prediction')]; m.se.iloc[0]",
            "statsmodels": "[m.get_prediction(d[:1]).summary_frame()]; m.mean_se.iloc[0]",
        },
        HC1,
    ),
    "years": Workload(
        "HC3, 50 levels crossed with a year", simulate_with_years, "y ~ x1 + g1 * year", 5, HC3
    ),
}
