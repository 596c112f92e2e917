"""Time fits to larger-than-memory Parquet files, streamed and on Dask workers.

Usage: python benchmarks/large.py [stream] [dask] [--rows N ...] [--directory PATH]

The default 100,000,000 rows take 8 GB on disk. They are written to a temporary directory unless
--directory is set. Each stream is timed in a separate process to isolate its peak memory. Linux and
macOS only.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet

import olsformula as ols
from olsformula.data.sources import ArrowSource

PREDICTORS = [f"x{k}" for k in range(1, 10)]
COLUMNS = ["y", *PREDICTORS]
FORMULA = f"y ~ {' + '.join(PREDICTORS)}"
FILE_ROWS, ROW_GROUP_ROWS = 1_000_000, 250_000
REPEATS = 3


def write_parquet_files(directory: Path, rows: int) -> list[str]:
    """Write files of ten float64 columns with unit slopes. Existing files are reused."""
    paths = []
    for start in range(0, rows, FILE_ROWS):
        row_count = min(FILE_ROWS, rows - start)
        path = directory / f"{start}-{row_count}.parquet"
        if not path.exists():
            values = np.random.default_rng(start).normal(size=(len(COLUMNS), row_count))
            values[0] = values.sum(axis=0)
            table = pa.table(list(values), COLUMNS)
            pa.parquet.write_table(table, path, row_group_size=ROW_GROUP_ROWS)
        paths.append(str(path))
    return paths


def measure_median_time(task: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        task()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def fit_and_verify(data: object) -> None:
    model = ols.fit(FORMULA, data, progress=False)
    assert ((model.params - 1).abs() < 6 * model.bse)[PREDICTORS].all()


def read_with_arrow_defaults(paths: list[str]) -> None:
    for _ in pa.dataset.dataset(paths).to_batches():
        pass


def read_with_arrow_stream(paths: list[str]) -> None:
    for _ in ArrowSource(pa.dataset.dataset(paths)).iter_chunks(COLUMNS):
        pass


def fit_arrow_dataset(paths: list[str]) -> None:
    fit_and_verify(pa.dataset.dataset(paths))


def fit_polars_scan(paths: list[str]) -> None:
    import polars as pl

    fit_and_verify(pl.scan_parquet(paths))


def measure_time_and_memory(
    task: Callable[[list[str]], None], paths: list[str]
) -> tuple[float, float]:
    seconds = measure_median_time(partial(task, paths))
    unit = 1 if sys.platform == "darwin" else 1024
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def run_in_subprocess(function: Callable, *arguments: object):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def benchmark_stream(paths: list[str], rows: int) -> None:
    tasks = [read_with_arrow_defaults, read_with_arrow_stream, fit_arrow_dataset, fit_polars_scan]
    results = [run_in_subprocess(measure_time_and_memory, task, paths) for task in tasks]
    read_seconds = min(seconds for seconds, _ in results[:2])
    for task, (seconds, peak) in zip(tasks, results, strict=True):
        name, ratio = task.__name__.replace("_", " "), seconds / read_seconds
        print(
            f"{rows:>12,} rows  {name:<25}{seconds:7.2f} s"
            f"{seconds / rows * 1e9:6.0f} ns/row{ratio:6.2f} x reading{peak:7.0f} MB"
        )


def read_with_dask(frame) -> None:
    frame.map_partitions(pd.DataFrame.head).compute()


def benchmark_dask(paths: list[str], rows: int) -> None:
    import dask.dataframe as dd
    from distributed import Client

    for workers in (1, 2):
        local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        with Client(n_workers=workers, threads_per_worker=1, **local):
            read_seconds = measure_median_time(lambda: read_with_dask(dd.read_parquet(paths)))
            seconds = measure_median_time(lambda: fit_and_verify(dd.read_parquet(paths)))
        print(
            f"{rows:>12,} rows  {f'Dask, workers: {workers}':<25}{seconds:7.2f} s, "
            f"of which Dask's own reading takes {read_seconds:.2f} s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["stream", "dask"])
    parser.add_argument("--rows", nargs="+", type=int, default=[10_000_000, 100_000_000])
    parser.add_argument("--directory", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        directory = options.directory or Path(temporary)
        directory.mkdir(parents=True, exist_ok=True)
        for name, part in (("stream", benchmark_stream), ("dask", benchmark_dask)):
            for rows in options.rows if name in options.parts else []:
                part(run_in_subprocess(write_parquet_files, directory, rows), rows)


if __name__ == "__main__":
    main()
