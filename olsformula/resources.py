"""The CPU and memory limits of this process, including those of its container."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

_PROC_DIRECTORY = Path("/proc")
_CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
# The limit file, the usage file and the key prefix in memory.stat, for cgroup versions 2 and 1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def get_cpu_count() -> int:
    """Return the CPUs allowed by the affinity mask, ``PYTHON_CPU_COUNT`` and the cgroup quota."""
    return int(min(os.process_cpu_count() or 1, _get_cpu_quota()))


def get_available_memory() -> float:
    """Return the bytes that can still be allocated without swapping, or infinity if unknown.

    This is the minimum over the machine, the cgroups and ``ulimit -v``, as Linux reports them.
    """
    limits = [_read_field(_PROC_DIRECTORY / "meminfo", "MemAvailable:", math.inf) * 1024]
    address_space = _read_field(_PROC_DIRECTORY / "self/limits", "Max address space", math.inf)
    limits.append(address_space - _read_field(_PROC_DIRECTORY / "self/status", "VmSize:") * 1024)
    for directory in _iter_cgroup_directories("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            if (limit := _read_field(directory / limit_file, default=math.inf)) < math.inf:
                # The usage includes the page cache, which the kernel reclaims on demand.
                page_cache = sum(
                    _read_field(directory / "memory.stat", f"{prefix}{key} ")
                    for key in ("active_file", "inactive_file")
                )
                limits.append(limit - _read_field(directory / usage_file) + page_cache)
    return max(min(limits), 0.0)


@functools.cache
def _get_cpu_quota() -> float:
    """Return the smallest cgroup CPU quota, rounded up to whole CPUs, or infinity."""
    cpu_counts = [math.inf]
    for directory in _iter_cgroup_directories("cpu"):
        text = _read_text(directory / "cpu.max") or " ".join(
            _read_text(directory / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        )
        match text.split():
            case [quota, period] if quota.isdecimal():  # "max" and "-1" mean no limit
                cpu_counts.append(math.ceil(int(quota) / int(period)))
    return min(cpu_counts)


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the process's cgroups for ``controller`` and their ancestors, whose limits apply."""
    for line in _read_text(_PROC_DIRECTORY / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = _CGROUP_DIRECTORY / controller if controllers else _CGROUP_DIRECTORY
            relative_path = Path(path.lstrip("/"))
            yield from (root / ancestor for ancestor in (relative_path, *relative_path.parents))


def _read_field(path: Path, key: str = "", default: float = 0.0) -> float:
    """Return the integer after ``key`` at the start of a line, or ``default`` if there is none."""
    for line in _read_text(path).splitlines():
        if line.startswith(key):
            value = line.removeprefix(key).split()[0]
            return int(value) if value.isdecimal() else default
    return default


def _read_text(path: Path) -> str:
    """Read ``path`` as UTF-8; return an empty string on OSError."""
    try:
        return path.read_text("utf-8", errors="replace")
    except OSError:
        return ""
