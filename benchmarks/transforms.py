"""Time a whole fit for each transform and each way of storing a column.

Usage: python benchmarks/transforms.py [TEXT]    (only the cases whose name contains TEXT)
"""

import sys
import timeit
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

import olsformula as ols

SMALL_ROW_COUNT, LARGE_ROW_COUNT = 100, 1_000_000

TRANSFORMS = [
    "x", "I(x^2)", "I(x^3)", "I(x %% 2)", "I(x > 2 & z < 3)", 'I(g == "a")',
    'I(g %in% c("a", "b"))', "log(x)", "np.sqrt(x)", "sin(x)", "round(x, 1)", "signif(x, 2)",
    "pmax(x, z)", "ifelse(x > 2, z, 0)", 'ifelse(x > 2, "high", "low")', "scale(x)",
    "I(x - median(x))", "poly(x, 3)", "poly(x, 3, raw = TRUE)", "poly(x, z, degree = 2)",
    "bs(x, df = 5)", "ns(x, df = 5)", "cr(x, df = 5) - 1", "g", "factor(k)", "ordered(k)",
    'relevel(g, "b")', "C(g, sum)", "interaction(g, k)", "cut(x, 5)", "x * g", "x + offset(z)",
    "i(k, ref = 0)", "i(g, x)", "i(k, g)", "lag(x)", "lag(x, by = person)", "diff(x, by = name)",
    "lag(x, by = person, time = year)", "lead(x, by = name, time = start)", "x | person",
    "x | name + year", "x | g^year", "I(end - start)", 'I(end - start > "90 min")',
    'I(end >= "1975-01-31")', "as.Date(end)", "factor(start)", "I(end - median(end))",
]  # fmt: skip


def make_pandas_converter(
    column: Callable[[pd.DataFrame], object],
) -> Callable[[pd.DataFrame], object]:
    """Store one column of a pandas frame in another way."""
    return lambda data: data[["y"]].assign(x=column(data))


def make_timestamps(data: pd.DataFrame) -> pd.Series:
    """Make timestamps from a numeric column."""
    return pd.to_datetime(data.x * 1e8, unit="s")


def add_unused_columns(data: pd.DataFrame) -> pd.DataFrame:
    """Add 2,000 columns that share their memory."""
    shared = np.broadcast_to(data[["z"]].to_numpy(), (len(data), 2000))
    others = pd.DataFrame(shared, copy=False).add_prefix("other")
    others.insert(0, "x", data.x)
    others.insert(0, "y", data.y)
    return others


STORAGE: dict[str, Callable[[pd.DataFrame], object]] = {
    "pandas float64": make_pandas_converter(lambda data: data.x),
    "pandas float64, 2,000 other columns": add_unused_columns,
    "pandas int8": make_pandas_converter(lambda data: data.k.astype("int8")),
    "pandas Int64": make_pandas_converter(lambda data: data.k.astype("Int64").mask(data.z < 1.1)),
    "pandas double[pyarrow]": make_pandas_converter(lambda data: data.x.astype("double[pyarrow]")),
    "pandas object floats": make_pandas_converter(lambda data: data.x.astype(object)),
    "pandas object Decimals": make_pandas_converter(lambda data: data.k.map(Decimal)),
    "pandas bool": make_pandas_converter(lambda data: data.x > 2),
    "pandas boolean": make_pandas_converter(
        lambda data: (data.x > 2).astype("boolean").mask(data.z < 1.1)
    ),
    "pandas object text": make_pandas_converter(lambda data: data.g.astype(object)),
    "pandas string[pyarrow]": make_pandas_converter(lambda data: data.g.astype("string[pyarrow]")),
    "pandas category": make_pandas_converter(lambda data: data.g),
    "pandas datetime": make_pandas_converter(make_timestamps),
    "pandas object dates": make_pandas_converter(lambda data: make_timestamps(data).dt.date),
    "pandas timedelta": make_pandas_converter(
        lambda data: make_timestamps(data) - make_timestamps(data).min()
    ),
    "polars Float64": lambda data: pl.DataFrame({"y": data.y, "x": data.x}),
    "polars String": lambda data: pl.DataFrame({"y": data.y, "x": data.g.astype(str)}),
    "polars Categorical": lambda data: pl.DataFrame({"y": data.y, "x": data.g}),
    "Arrow double": lambda data: pa.table({"y": data.y, "x": data.x}),
    "Arrow string": lambda data: pa.table({"y": data.y, "x": data.g.astype(str)}),
    "Arrow dictionary": lambda data: pa.table({"y": data.y, "x": data.g}),
    "dict of arrays": lambda data: {"y": data.y.to_numpy(), "x": data.x.to_numpy()},
    "dict of text arrays": lambda data: {"y": data.y.to_numpy(), "x": data.g.to_numpy(str)},
    "dict of lists": lambda data: {"y": data.y.tolist(), "x": data.x.tolist()},
}


def simulate_data(rows: int) -> pd.DataFrame:
    """Make three numeric columns, a five-level categorical, small integers, and a panel's keys."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame({name: rng.uniform(1, 5, rows) for name in "yxz"})
    data["g"] = pd.Categorical.from_codes(rng.integers(5, size=rows), list("abcde"))
    data["k"] = rng.integers(3, size=rows)
    data["person"], data["year"] = np.divmod(np.arange(rows), 10)
    data["name"] = data.person.map("id{}".format)
    data["start"] = pd.to_datetime(data.year * 365, unit="D")
    data["end"] = data.start + pd.to_timedelta(data.z, unit="h")
    return data


def iter_cases() -> Iterator[tuple[str, str, Callable[[pd.DataFrame], object]]]:
    """Yield each case's name, its formula and how to store its data."""
    for term in TRANSFORMS:
        yield f"`{term}`", f"y ~ {term}", lambda data: data
    for name, store in STORAGE.items():
        yield name, "y ~ x", store


def measure_fit_milliseconds(formula: str, data: object, repeats: int) -> float:
    """Return the best time of a fit."""
    return 1e3 * min(timeit.repeat(partial(ols.fit, formula, data), number=1, repeat=repeats))


def main() -> None:
    """Print a Markdown table."""
    name_filter = "".join(sys.argv[1:])
    small, large = simulate_data(SMALL_ROW_COUNT), simulate_data(LARGE_ROW_COUNT)
    print(f"| Case | {SMALL_ROW_COUNT:,} rows, ms | {LARGE_ROW_COUNT:,} rows, ms |\n|---|--:|--:|")
    for name, formula, store in iter_cases():
        if name_filter in name:
            times = (
                measure_fit_milliseconds(formula, store(small), 50),
                measure_fit_milliseconds(formula, store(large), 3),
            )
            print(f"| {name} | {times[0]:.2f} | {times[1]:.0f} |", flush=True)


if __name__ == "__main__":
    main()
