"""Limit BLAS to one thread, and restore the user's limits afterwards.

Most builds have one limit for the whole process. A ``threadpool_limits`` block that began in
another thread during a fit would record the fit's limit of 1 as the original, and restore it
permanently. So while a fit holds the limit, threadpoolctl calls from other threads read and write
the saved limits, which take effect when the fit ends.
"""

import functools
import importlib
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

lazy from threadpoolctl import ThreadpoolController


class _Library(NamedTuple):
    """A loaded BLAS library, with the getter and setter of its thread limit."""

    path: str
    get_limit: Callable[[], int]
    set_limit: Callable[[int], object]
    is_process_wide: bool


class ThreadBudget(threading.local):
    """The thread count available to the current thread while it limits BLAS, and otherwise 0."""

    count = 0


thread_budget = ThreadBudget()
_saved_limits: dict[str, int] = {}  # by library path, while a fit holds the limit
_state_lock = threading.RLock()


def get_blas_limits() -> list[int]:
    """Return the current thread limit of each BLAS library."""
    return [library.get_limit() for library in _load_libraries()]


def limit_blas() -> None:
    """Save each library's limit and set it to 1. Only one caller may hold the limit at a time."""
    with _state_lock:
        for library in _load_libraries():
            _saved_limits.setdefault(library.path, library.get_limit())
            library.set_limit(1)


def limit_thread_local_blas() -> None:
    """Set the limit to 1 in the libraries that keep one for each thread."""
    for library in _load_libraries():
        if not library.is_process_wide:
            library.set_limit(1)


def restore_blas() -> None:
    """Restore the saved limits. It is idempotent, so an interrupted call can be repeated."""
    with _state_lock:
        for library in _load_libraries() if _saved_limits else ():
            if library.path in _saved_limits:
                library.set_limit(_saved_limits[library.path])
                del _saved_limits[library.path]


@functools.cache
def _load_libraries() -> list[_Library]:
    """Load SciPy's BLAS, and return the thread controls of every loaded BLAS library."""
    importlib.import_module("scipy.linalg")  # its own BLAS is found only once it is loaded
    controllers = ThreadpoolController().select(user_api="blas").lib_controllers
    return list(map(_wrap_controller, controllers))


def _wrap_controller(controller: Any) -> _Library:
    """Wrap the threadpoolctl ``controller`` as a getter and setter of its thread limit."""
    api = controller.internal_api
    if api == "mkl" or (api == "openblas" and controller.threading_layer == "openmp"):
        get_limit, set_limit = controller.get_num_threads, controller.set_num_threads
        return _Library(controller.filepath, get_limit, set_limit, is_process_wide=False)
    controller_class: Any = type(controller)
    get_limit, set_limit = (
        functools.partial(method, controller) for method in _intercept_limits(controller_class)
    )
    if api == "openblas":
        # threadpoolctl ignores set_num_threads in all but one thread, such as in Dask's workers.
        symbol = next(name for name in controller.check_symbols if hasattr(controller.dynlib, name))
        set_limit = getattr(controller.dynlib, symbol.replace("_get_", "_set_"))
    return _Library(controller.filepath, get_limit, set_limit, is_process_wide=True)


@functools.cache
def _intercept_limits(controller_class: Any) -> tuple[Any, Any]:
    """Redirect the class's getter and setter to the saved limits, and return the originals."""
    get_limit, set_limit = controller_class.get_num_threads, controller_class.set_num_threads

    def is_deferred(controller: Any) -> bool:
        return controller.filepath in _saved_limits and not thread_budget.count

    def get_num_threads(self: Any) -> Any:
        with _state_lock:
            return _saved_limits[self.filepath] if is_deferred(self) else get_limit(self)

    def set_num_threads(self: Any, num_threads: int) -> None:
        with _state_lock:
            if is_deferred(self):
                _saved_limits[self.filepath] = num_threads
            else:
                set_limit(self, num_threads)

    controller_class.get_num_threads = get_num_threads
    controller_class.set_num_threads = set_num_threads
    return get_limit, set_limit


def _restore_after_fork() -> None:
    """Restore the limits in a child process, which lacks the thread that would have done so."""
    global _state_lock
    _state_lock = threading.RLock()
    restore_blas()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_after_fork)
