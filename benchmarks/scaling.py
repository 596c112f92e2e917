"""Time every public call at several sizes, to detect superlinear scaling.

Usage: python benchmarks/scaling.py [--rows N ...] [--calls TEXT ...] [--data KIND ...]
"""

import argparse
import io
import pickle  # noqa: F401  (a call uses it)
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from functools import cached_property

import matplotlib.pyplot as plt
import numpy as np
import polars as pl
import pyarrow as pa
from workloads import simulate_data

import olsformula as ols

FORMULA = "y ~ x1 * g1 + log(w) + poly(x2, 2) + x3 + g2"
PANEL = "y ~ x1 + i(g1) + x3 | person + year"
YEARS = 10


def to_dask_frame(data):
    import dask.dataframe as dd

    return dd.from_pandas(data, chunksize=250_000)


def convert_keys_to_strings(data):
    return data.assign(**{key: data[key].map("id{}".format) for key in ("firm", "person")})


STORAGE = {
    "pandas": lambda data: data,
    "text-keys": convert_keys_to_strings,
    "nullable": lambda data: convert_keys_to_strings(data).convert_dtypes(),
    "polars": lambda data: pl.from_pandas(convert_keys_to_strings(data)),
    "arrow": lambda data: pa.table(convert_keys_to_strings(data)),
    "columns": lambda data: {name: column.to_numpy() for name, column in data.items()},
    "chunks": lambda data: lambda: (data[k : k + 100_000] for k in range(0, len(data), 100_000)),
    "dask": to_dask_frame,
}

# `d` is the data, `m` the fit of FORMULA to it, and `panel` that of PANEL.
CALLS = [
    "ols.fit(FORMULA, d).pvalues",
    "ols.fit(FORMULA, d, weights='w', offset='x4', subset='x3 > -1').pvalues",
    "ols.fit(FORMULA, d, freq_weights='count').pvalues",
    "ols.fit(FORMULA, d, cluster='person').pvalues",
    "ols.fit(PANEL, d).pvalues",
    "ols.fit('y ~ lag(x1, by = person, time = year)', d).pvalues",
    "ols.fit_each('y ~ x1 + x2', d, by='firm').tidy()",
    "ols.fit_each('y ~ x1 + g1', d, by='person').glance()",
    "ols.fit_each('cbind(y, x3, x4) ~ x1 + g1', d).tidy()",
    "m.predict(d, interval='prediction')",
    "m.predict(d, unseen='nan')",
    "m.predict(d, type='terms')",
    "m.augment(d)",
    "panel.predict(d, unseen='nan')",
    "panel.fixed_effects, panel.rsquared_within",
    "panel.with_cov(cluster='firm')",
    "panel.with_cov('HC3')",
    "panel.with_cov('DK', time='year')",
    "panel.influence()",
    "panel.margins()",
    "panel.diagnose()",
    "panel.save(path, fixed_effects=True), ols.load(path)",
    "m.with_cov('HC3')",
    "m.with_cov(cluster='firm')",
    "m.with_cov(cluster=['firm', 'g2'])",
    "m.with_cov('CR2', cluster='firm').pvalues",
    "m.with_cov('CR3', cluster='firm')",
    "m.with_cov('HAC')",
    "m.with_cov('HAC', time='moment')",
    "m.with_cov(cluster='firm').wild_bootstrap('x3 = 0', draws=999)",
    "m.wild_bootstrap('x3 = 0', draws=99)",
    "m.resid, m.fittedvalues",
    "m.model_matrix()",
    "str(m.summary())",
    "m.summary(keep='x1').to_frame()",
    "m.tidy()",
    "m.tidy(standardize=True)",
    "m.glance(), m.conf_int(), m.cov_params()",
    "m.augment()",
    "m.simulate(2, seed=0)",
    "line.inverse_predict([99, 100])",
    "m.t_test('x1 = x3'), m.f_test(['x1 = 0', 'x3 = 0']), m.delta_method('x1 / x3')",
    "m.anova(1), m.anova(2), m.anova(3)",
    "m.anova(2, effect_size=True)",
    "ols.anova(m.update('. ~ . - x3'), m)",
    "m.margins()",
    "m.margins('x1', by='g2')",
    "m.emmeans('g1').pairs()",
    "m.emmeans('g2', weights='proportional').letters()",
    "m.emmeans('g2').contrast('trt.vs.ctrl')",
    "m.emtrends('g1', 'x1').pairs()",
    "m.joint_tests()",
    "m.drop1()",
    "m.add1('x4')",
    "m.step()",
    "m.influence()",
    "m.dfbetas()",
    "m.vif()",
    "m.boxcox()",
    "m.diagnose()",
    *(
        f"m.residual_test({name!r})"
        for name in ("breusch-pagan", "white", "ncv", "durbin-watson", "breusch-godfrey", "reset")
    ),
    "cells.residual_test('levene'), cells.residual_test('lack-of-fit')",
    "m.residual_test('shapiro')",
    "m.outlier_test()",
    "m.cross_validate()",
    "m.cross_validate(10)",
    "m.cross_validate('firm')",
    "ols.compare([m, panel]).to_latex()",
    "m.save(path), ols.load(path)",
    "pickle.loads(pickle.dumps(m))",
    "make_regressor().fit(d, d['y']).predict(d)",
    "render_figure(m.plot())",
    "render_figure(m.plot_residuals('x1'))",
    "render_figure(m.plot_influence())",
    "render_figure(m.plot_effect('x1'))",
    "render_figure(m.plot_coefficients())",
    "render_figure(m.plot_added_variable(['x1', 'x3']))",
    "render_figure(m.emmeans('g1').plot())",
    "render_figure(panel.plot_event_study())",
]


class CallNamespace:
    """The variables used in `CALLS`. Each model is fitted on first access."""

    def __init__(self, rows, storage, directory):
        rng, row = np.random.default_rng(0), np.arange(rows)
        data = simulate_data(rows, 4, (3, 12))
        data = data.assign(
            y=data.y + 100,
            w=rng.uniform(1, 2, rows),
            count=rng.integers(1, 5, rows),
            firm=rng.integers(25 + rows // 500, size=rows),
            person=row // YEARS,
            year=row % YEARS,
            moment=rng.permutation(rows),
        )
        self.d, self.path = STORAGE[storage](data), f"{directory}/model.json"

    m = cached_property(lambda self: ols.fit(FORMULA, self.d))
    panel = cached_property(lambda self: ols.fit(PANEL, self.d))
    line = cached_property(lambda self: ols.fit("y ~ x1", self.d))
    cells = cached_property(lambda self: ols.fit("y ~ g1 + g2", self.d))


def make_regressor():
    from olsformula.sklearn import FormulaRegressor

    return FormulaRegressor(FORMULA.removeprefix("y ~ "))


def render_figure(drawing):
    figure = getattr(drawing, "figure", drawing)
    figure.savefig(io.BytesIO())
    plt.close(figure)


def measure_call(call, names, clock):
    """Format the time of the second run of `call` and the peak memory of the first."""
    code = compile(call, "<call>", "eval")
    try:
        namespace = {name: getattr(names, name) for name in code.co_names if name in dir(names)}
        tracemalloc.start()
        eval(code, globals(), namespace)
        peak = tracemalloc.get_traced_memory()[1]
    except ols.OlsFormulaError:  # such as a call that needs the rows, on a stream
        return f"{'refused':>21}"
    finally:
        tracemalloc.stop()
    start = clock()
    eval(code, globals(), namespace)
    return f"{(clock() - start) * 1e3:9.1f} ms{peak / 1e6:6.0f} MB"


def measure_import_seconds(modules, clock):
    now = f"time.{clock.__name__}()"
    script = f"import time; start = {now}; import {modules}; print({now} - start)"
    return min(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[300, 300_000, 3_000_000])
    parser.add_argument("--calls", nargs="+", default=[""], help="those that contain any of these")
    parser.add_argument("--data", nargs="+", choices=STORAGE, default=["pandas"])
    parser.add_argument("--cpu", action="store_true", help="count CPU time, for a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu else time.perf_counter

    def filter_calls(calls):
        return [call for call in calls if any(text in call for text in options.calls)]

    warnings.simplefilter("ignore")
    for call in filter_calls(
        ["import pandas", "import olsformula", "import statsmodels.formula.api"]
    ):
        print(f"{call}: {measure_import_seconds(call.removeprefix('import '), clock):.2f} s")
    with tempfile.TemporaryDirectory() as directory:
        for storage in options.data:
            sizes = [CallNamespace(rows, storage, directory) for rows in options.rows]
            print(*(f"{rows:>16,} rows" for rows in options.rows), "", storage)
            for call in filter_calls(CALLS):
                print(*(measure_call(call, names, clock) for names in sizes), "", call, flush=True)


if __name__ == "__main__":
    main()
