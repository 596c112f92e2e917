"""Parallel array operations whose results are bitwise independent of the thread count.

Work is partitioned by its size only, BLAS is limited to one thread, and results are merged in
order. No thread outlives the call that started it, so forking is safe.
"""

import functools
import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from itertools import pairwise
from typing import Any

import numpy as np

from olsformula.array_types import FloatArray
from olsformula.blas_limits import (
    get_blas_limits,
    limit_blas,
    limit_thread_local_blas,
    restore_blas,
    thread_budget,
)
from olsformula.resources import get_cpu_count

MIN_SEGMENT_SIZE = 500_000  # About 1 ms of work, enough to amortize thread dispatch.
# In rows. A pass over a shorter column does not amortize thread dispatch.
MIN_PARALLEL_COLUMN_LENGTH = 200_000
_MIN_THREADED_BLAS_SIZE = 8192  # array elements
_SINGLE_THREAD_CONTEXT = nullcontext(1)
_THREAD_LIMIT_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_blas_lock = threading.Lock()  # The BLAS thread limit is process-wide.
_reserved_thread_count = ContextVar("reserved_thread_count", default=0)


def split_rows(row_count: int, column_count: int = 1, min_rows: int = 1) -> list[slice]:
    """Split ``row_count`` rows into equal slices of at least ``min_rows`` rows.

    The number of slices is a power of two, which divides evenly among the cores of most machines.
    """
    max_count = min(row_count * column_count // MIN_SEGMENT_SIZE, row_count // max(min_rows, 1))
    if max_count < 2:
        return [slice(0, row_count)]
    segment_count = 1 << (max_count.bit_length() - 1)
    return [
        slice(*bounds)
        for bounds in pairwise(row_count * k // segment_count for k in range(segment_count + 1))
    ]


def map_parallel[Part, T](function: Callable[[Part], T], items: Sequence[Part]) -> list[T]:
    """Return ``function(item)`` for each of ``items``, started in order on a thread pool.

    Each call may write to its own rows of a shared array.
    """
    if len(items) < 2:
        return [function(item) for item in items]
    return _consume_results(list, function, items, buffer_size=len(items))


def map_columns[Part, T](
    function: Callable[[Part], T], columns: Sequence[Part], row_count: int
) -> list[T]:
    """Apply ``function`` to ``columns``, in parallel if ``row_count`` is large enough."""
    if row_count < MIN_PARALLEL_COLUMN_LENGTH:
        return [function(column) for column in columns]
    return map_parallel(function, columns)


def reduce_parallel[Part, T](
    function: Callable[[Part], T], merge: Callable[[T, T], T], items: Sequence[Part]
) -> T:
    """Map ``function`` over ``items`` in parallel, and ``merge`` the results in order.

    Only a few results are in memory at a time.
    """
    if len(items) == 1:
        return function(items[0])
    return _consume_results(
        lambda results: functools.reduce(merge, results), function, items, buffer_size=2
    )


def multiply_matrices(left: FloatArray, right: FloatArray) -> FloatArray:
    """Compute ``left @ right`` for two matrices, in parallel over the rows of ``left``."""
    product = np.empty((len(left), right.shape[1]))
    with limit_blas_threads_for(max(left.size, right.size)):
        map_parallel(
            lambda rows: np.matmul(left[rows], right, out=product[rows]), split_rows(*left.shape)
        )
    return product


@contextmanager
def reserve_threads(count: int) -> Generator[None]:
    """Leave ``count`` CPUs to background threads, by starting that many fewer workers."""
    token = _reserved_thread_count.set(count)
    try:
        yield
    finally:
        _reserved_thread_count.reset(token)


def limit_blas_threads_for(element_count: int) -> AbstractContextManager[int]:
    """Call `limit_blas_threads`, unless ``element_count`` is too small for BLAS threading."""
    return (
        limit_blas_threads() if element_count >= _MIN_THREADED_BLAS_SIZE else _SINGLE_THREAD_CONTEXT
    )


def limit_blas_threads() -> AbstractContextManager[int]:
    """Limit BLAS to one thread, and yield the number of worker threads to use instead.

    Callers in different threads are serialized by a lock, so the body must not wait for another
    caller.
    """
    return _GeneratorContext(_acquire_thread_budget())


class _GeneratorContext:
    """Like `contextmanager`, which leaves its generator suspended if Ctrl-C interrupts entry."""

    def __init__(self, generator: Generator[int]) -> None:
        self.generator = generator

    def __enter__(self) -> int:
        try:
            return next(self.generator)
        except BaseException:
            self.generator.close()
            raise

    def __exit__(self, *exception: object) -> None:
        self.generator.close()


def _acquire_thread_budget() -> Generator[int]:
    """Yield the worker thread count, and limit the BLAS threads until the block exits."""
    if thread_budget.count:
        yield thread_budget.count
        return
    with _blas_lock:
        blas_counts = get_blas_limits()
        count = max(_get_thread_count(blas_counts) - _reserved_thread_count.get(), 1)
        if max([count, *blas_counts]) > 1:
            try:
                thread_budget.count = count
                limit_blas()
                yield count
            finally:
                thread_budget.count = 0
                try:
                    restore_blas()
                except KeyboardInterrupt:
                    restore_blas()
                    raise
            return
    yield 1  # single-threaded, so the lock is not needed


def _get_thread_count(blas_counts: list[int]) -> int:
    """Return the minimum of the CPU count, ``blas_counts`` and the environment's limits.

    joblib and Dask workers set the environment variables, and threadpoolctl sets the BLAS thread
    counts.
    """
    settings = (
        os.environ.get(name, "").partition(",")[0].strip() for name in _THREAD_LIMIT_VARIABLES
    )
    limits = [
        get_cpu_count(),
        *blas_counts,
        *(int(setting) for setting in settings if setting.isdecimal()),
    ]
    return min(filter(None, limits), default=1)


def _initialize_worker() -> None:
    """Disable nested parallelism and BLAS threading in a worker thread."""
    # After Ctrl-C a worker can start once the limits are restored, so it sets no process-wide one.
    thread_budget.count = 1
    limit_thread_local_blas()


def _consume_results[Part, T, Result](
    consume: Callable[[Iterator[T]], Result],
    function: Callable[[Part], T],
    items: Sequence[Part],
    buffer_size: int,
) -> Result:
    """Pass the results to ``consume`` in order, with ``buffer_size`` items queued per thread."""
    float_errors: Any = np.geterr()

    def run_task(item: Part) -> T:
        with np.errstate(**float_errors):
            return function(item)

    with limit_blas_threads() as count:
        if count == 1:
            return consume(map(function, items))
        pool = ThreadPoolExecutor(count, "olsformula", _initialize_worker)
        try:
            return consume(pool.map(run_task, items, buffersize=buffer_size * count))
        finally:
            pool.shutdown(cancel_futures=True)  # cancel pending items after an error or Ctrl-C


def _reset_blas_lock() -> None:
    """Replace the lock in a forked child, where its owner thread no longer exists."""
    global _blas_lock
    _blas_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_blas_lock)
