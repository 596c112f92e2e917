"""CPU and memory limits of the machine and of a container."""

import math
import os
import subprocess
import sys

import pytest

import olsformula as ols
from olsformula import resources
from olsformula.validation import check_memory

GB = 10**9
MEMINFO = {"proc/meminfo": f"MemTotal: {25 * GB // 1024} kB\nMemAvailable: {23 * GB // 1024} kB\n"}
CGROUP_V2 = {
    "proc/self/cgroup": "0::/pod/job\n",
    "cgroup/pod/job/cpu.max": "max 100000\n",
    "cgroup/pod/job/memory.max": "max\n",
    "cgroup/pod/cpu.max": "250000 100000\n",
    "cgroup/pod/memory.max": f"{4 * GB}\n",
    "cgroup/pod/memory.current": f"{3 * GB}\n",
    "cgroup/pod/memory.stat": f"anon {2 * GB}\ninactive_file {GB}\nactive_file 0\n",
}
# Docker mounts the container's own cgroup at the root, under the host's path in /proc.
CGROUP_V1 = {
    "proc/self/cgroup": "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n",
    "cgroup/cpu/cpu.cfs_quota_us": "250000\n",
    "cgroup/cpu/cpu.cfs_period_us": "100000\n",
    "cgroup/memory/memory.limit_in_bytes": f"{4 * GB}\n",
    "cgroup/memory/memory.usage_in_bytes": f"{3 * GB}\n",
    "cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GB}\n",
}


@pytest.fixture
def write_system_files(tmp_path, monkeypatch):
    def write_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(resources, "_PROC_DIRECTORY", tmp_path / "proc")
    monkeypatch.setattr(resources, "_CGROUP_DIRECTORY", tmp_path / "cgroup")
    monkeypatch.setattr(resources, "_get_cpu_quota", resources._get_cpu_quota.__wrapped__)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    return write_files


@pytest.mark.parametrize("files", [CGROUP_V1, CGROUP_V2], ids=["v1", "v2"])
def test_container_limits_are_respected(files, write_system_files):
    write_system_files(MEMINFO | files)
    assert resources.get_cpu_count() == 3
    assert resources.get_available_memory() == 2 * GB
    with pytest.raises(ols.DataError, match=r"2\.4 GB .* more than the 2\.0 GB available"):
        check_memory(300_000_000, "A model", "Use fewer terms.")


def test_memory_check_uses_available_and_not_total_memory(write_system_files):
    write_system_files(MEMINFO)
    with pytest.raises(ols.DataError, match=r"24\.0 GB .* more than the 23\.0 GB available"):
        check_memory(3 * GB, "A model", "Use fewer terms.")


@pytest.mark.parametrize("value_count", [10**17, 10**30, 10**400], ids=["1e17", "1e30", "1e400"])
def test_memory_check_works_without_system_files(value_count, write_system_files):
    assert (resources.get_cpu_count(), resources.get_available_memory()) == (64, math.inf)
    with pytest.raises(ols.DataError, match="more than is available"):
        check_memory(value_count, "A model", "Use fewer terms.")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_available_memory_respects_the_address_space_limit():
    code = (
        "import resource; from olsformula.resources import get_available_memory\n"
        f"resource.setrlimit(resource.RLIMIT_AS, ({4 * GB},) * 2)\n"
        "print(get_available_memory())"
    )
    assert 0 <= float(subprocess.check_output([sys.executable, "-c", code])) < 4 * GB
