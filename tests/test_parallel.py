"""Parallel work is thread-safe and respects user-configured thread limits."""

import multiprocessing
import operator
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import olsformula as ols
from olsformula import blas_limits, parallel, resources
from olsformula.parallel import (
    limit_blas_threads,
    map_parallel,
    reduce_parallel,
    reserve_threads,
    split_rows,
)

TIMEOUT_SECONDS = 30


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.fixture
def four_cores(monkeypatch):
    for name in parallel._THREAD_LIMIT_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4), raising=False)
    monkeypatch.setattr(resources, "_get_cpu_quota", lambda: 4)
    with threadpool_limits(4):
        yield


pytestmark = pytest.mark.usefixtures("four_cores")


@pytest.mark.parametrize("row_count", [0, 1, 99_999, 1_000_003])
def test_segments_cover_each_row_once(row_count):
    rows = np.arange(row_count)
    assert np.array_equal(np.concatenate([rows[part] for part in split_rows(row_count, 20)]), rows)


def test_results_merge_in_submission_order():
    def run_task(k):
        time.sleep((20 - k) / 5000)
        return [k]

    assert reduce_parallel(run_task, operator.add, range(20)) == list(range(20))


def test_workers_run_concurrently_with_single_threaded_blas():
    barrier, before = threading.Barrier(4, timeout=TIMEOUT_SECONDS), get_blas_thread_counts()
    thread_counts = map_parallel(lambda _: (barrier.wait(), get_blas_thread_counts())[1], range(4))
    assert all(counts <= {1} for counts in thread_counts)
    assert get_blas_thread_counts() == before


def test_nested_parallel_map_runs_in_calling_thread():
    def run_task(_):
        return set(map_parallel(lambda _: threading.get_ident(), range(8))) == {
            threading.get_ident()
        }

    assert all(map_parallel(run_task, range(4)))


@pytest.mark.parametrize(("setting", "expected"), [("1", 1), ("3,1", 3), ("64", 4), ("0", 4)])
@pytest.mark.parametrize("name", ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"])
def test_environment_variables_limit_threads(monkeypatch, name, setting, expected):
    monkeypatch.setenv(name, setting)
    with limit_blas_threads() as count:
        assert count == expected


def test_threadpoolctl_limits_threads():
    if not get_blas_thread_counts():
        pytest.skip("threadpoolctl cannot control this BLAS")
    with threadpool_limits(2), limit_blas_threads() as count:
        assert count == 2


def test_concurrent_callers_restore_blas_limits():
    before = get_blas_thread_counts()
    with ThreadPoolExecutor(4) as callers:
        sums = list(
            callers.map(lambda n: reduce_parallel(int, operator.add, range(n)), range(2, 30))
        )
    assert sums == [n * (n - 1) // 2 for n in range(2, 30)]
    assert get_blas_thread_counts() == before


def test_workers_inherit_numpy_error_state():
    with np.errstate(divide="ignore"):
        assert map_parallel(np.log, np.zeros(4)) == [-np.inf] * 4


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_sigint_cancels_work_and_restores_blas():
    started_tasks, before = [], get_blas_thread_counts()

    def run_task(k):
        started_tasks.append(k)
        if k == 20:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.01)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            map_parallel(run_task, range(2000))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert len(started_tasks) < 2000
    assert get_blas_thread_counts() == before
    assert not [t for t in threading.enumerate() if t.name.startswith("olsformula")]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_child_forked_while_lock_is_held_completes():
    entered, forked = threading.Event(), threading.Event()

    def hold_lock():
        with limit_blas_threads():
            entered.set()
            forked.wait(TIMEOUT_SECONDS)

    child = multiprocessing.get_context("fork").Process(target=map_parallel, args=(abs, range(8)))
    child.daemon = True
    with ThreadPoolExecutor(1) as other:
        other.submit(hold_lock)
        entered.wait(TIMEOUT_SECONDS)
        child.start()
        forked.set()
    child.join(TIMEOUT_SECONDS)
    assert child.exitcode == 0


@contextmanager
def hold_blas_limit_in_thread():
    """Enter `limit_blas_threads` in another thread, and yield a function that ends that block."""
    entered, released = threading.Event(), threading.Event()

    def hold_blas_limit():
        with limit_blas_threads():
            entered.set()
            released.wait(TIMEOUT_SECONDS)
            return get_blas_thread_counts()

    def release_limit():
        released.set()
        return future.result()

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(hold_blas_limit)
        entered.wait(TIMEOUT_SECONDS)
        try:
            yield release_limit
        finally:
            released.set()


def run_python(code, **environment):
    """Run code in a new process, in which no thread controls threadpoolctl yet."""
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, env=os.environ | environment, text=True).strip()


def test_user_limit_that_begins_during_a_fit_is_applied_and_restored():
    before = get_blas_thread_counts()
    with hold_blas_limit_in_thread() as release_limit, threadpool_limits(2):
        assert release_limit() <= {1}
        assert get_blas_thread_counts() <= {2}
    assert get_blas_thread_counts() == before


def test_user_limit_that_ends_during_a_fit_is_restored():
    before = get_blas_thread_counts()
    limiter = threadpool_limits(2)
    with hold_blas_limit_in_thread() as release_limit:
        limiter.restore_original_limits()
        assert release_limit() <= {1}
    assert get_blas_thread_counts() == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_child_forked_during_a_fit_has_the_user_limits():
    before, context = get_blas_thread_counts(), multiprocessing.get_context("fork")

    def check_limits():
        sys.exit(set(blas_limits.get_blas_limits()) != before)

    with hold_blas_limit_in_thread() as release_limit:
        child = context.Process(target=check_limits, daemon=True)
        child.start()
        assert release_limit() <= {1}
    child.join(TIMEOUT_SECONDS)
    assert child.exitcode == 0


def test_worker_that_starts_after_ctrl_c_leaves_the_limits_unchanged():
    code = """
import threading
from threadpoolctl import threadpool_info, threadpool_limits
from olsformula import parallel

parallel._get_thread_count = lambda limits: 2
with threadpool_limits(2):
    parallel.map_parallel(abs, range(2))
before = threadpool_info()
start, run = threading.Thread.start, threading.Thread.run
interrupted, workers = threading.Event(), []

def start_then_interrupt(thread):
    workers.append(thread)
    start(thread)
    raise KeyboardInterrupt

threading.Thread.start = start_then_interrupt
threading.Thread.run = lambda thread: (interrupted.wait(), run(thread))
try:
    parallel.map_parallel(abs, range(8))
except KeyboardInterrupt:
    interrupted.set()
workers[0].join()
print(threadpool_info() == before)
"""
    assert run_python(code) == "True"


def test_python_cpu_count_limits_the_threads():
    code = "from olsformula import parallel\nwith parallel.limit_blas_threads() as n: print(n)"
    assert run_python(code, PYTHON_CPU_COUNT="1") == "1"


def test_blas_is_limited_in_another_thread_inside_a_user_limit():
    with threadpool_limits(2), hold_blas_limit_in_thread() as release_limit:
        assert release_limit() <= {1}


def test_dask_fit_is_bitwise_identical_inside_a_user_limit():
    data = dd.from_pandas(simulate_data(6000, 150), npartitions=3)

    def fit_coefficients(count):
        with threadpool_limits(count):
            return ols.fit("y ~ .", data).params.to_numpy().tobytes()

    assert fit_coefficients(2) == fit_coefficients(1)


def simulate_data(rows, columns):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(rows, columns))).add_prefix("x")
    y = data.sum(axis=1) + rng.normal(size=rows)
    return data.assign(y=y, g=rng.integers(30, size=rows), w=rng.uniform(1, 2, rows))


@pytest.mark.parametrize(
    ("shape", "formula", "options"),
    [
        ((150_001, 14), "y ~ . - g", {"cov_type": "HC3", "weights": "w"}),
        ((150_001, 14), "y ~ .", {"cluster": "g"}),
        ((150_001, 14), "y ~ .", {"cov_type": "HAC"}),
        ((150_001, 6), "y ~ . - g + factor(g)", {"cov_type": "HC1"}),
        ((150_001, 6), "I(y + 1e7 * x0) ~ .", {}),  # Triggers iterative refinement.
        ((3_001, 150), "y ~ .", {"cov_type": "HC1"}),
        ((901, 450), "y ~ .", {}),
    ],
)
def test_results_are_bitwise_independent_of_thread_count(shape, formula, options):
    data = simulate_data(*shape)

    def fit_to_bytes(thread_count):
        with threadpool_limits(thread_count):
            model = ols.fit(formula, data, **options)
            tables = model.tidy(), model.influence(), model.predict(data, interval="confidence")
            return [t.to_numpy().tobytes() for t in (*tables, model.resid, model.cov_params())]

    assert list(map(operator.eq, fit_to_bytes(1), fit_to_bytes(3), strict=True)) == [True] * 5


def test_threaded_validation_detects_missing_and_invalid_values():
    data = simulate_data(parallel.MIN_PARALLEL_COLUMN_LENGTH, 2)
    data.loc[[5, 70_000], "x1"] = np.nan
    assert ols.fit("y ~ x0 + x1", data).dropped == {"x1": 2}
    data.loc[9, "x0"] = np.inf
    with pytest.raises(ols.DataError, match=r"x0 is infinite or undefined in 1 row \(9\)"):
        ols.fit("y ~ x0 + x1", data)


def test_reserved_threads_reduce_the_worker_count_until_released():
    def get_worker_count():
        with limit_blas_threads() as count:
            return count

    available_count = get_worker_count()
    with reserve_threads(1):
        assert get_worker_count() == max(available_count - 1, 1)
    assert get_worker_count() == available_count
