"""Workloads for rolling fits. See workloads.py for the format."""

from functools import partial

from workloads import OLSFORMULA, Workload, make_formula, simulate_data


def make_coefficient_workload(windows, window, columns):
    names = ", ".join(f"'x{k + 1}'" for k in range(columns))
    return Workload(
        f"Rolling coefficients, {windows:,} windows of {window:,} x {columns}",
        partial(simulate_data, windows + window - 1, columns),
        make_formula(columns),
        1.5,
        {
            OLSFORMULA: f"ols.fit_rolling(f, d, {window}).params['x1'].iloc[-1]",
            "polars-ols": (
                f"d.select(pl.col('y').least_squares.rolling_ols({names}, window_size={window}, "
                "add_intercept=True, mode='coefficients')).to_series()[-1]['x1']"
            ),
        },
    )


ROLLING = {
    "rolling": make_coefficient_workload(200_000, 250, 3),
    "rolling-short": make_coefficient_workload(200_000, 20, 1),
    "rolling-wide": make_coefficient_workload(50_000, 1_000, 15),
    "rolling-small": make_coefficient_workload(2_000, 60, 2),
    "rolling-errors": Workload(
        "Rolling standard errors, 200,000 windows of 250 x 3",
        partial(simulate_data, 200_249, 3),
        make_formula(3),
        50,
        {
            OLSFORMULA: "ols.fit_rolling(f, d, 250).bse['x1'].iloc[-1]",
            "statsmodels": "RollingOLS.from_formula(f, d, window=250).fit().bse['x1'].iloc[-1]",
        },
        {"statsmodels": "from statsmodels.regression.rolling import RollingOLS"},
    ),
}
