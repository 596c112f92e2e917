"""Time olsformula and its peers, verify that they agree, and print a Markdown table.

python benchmarks/run.py --install [--chart docs/images/speed.png] [workload ...]

Each tool runs in its own process. A worker prints "start" and waits for a line, prints "stop" after
its first run, during which this process samples its memory, and finally prints its value and its
times.
"""

import argparse
import contextlib
import math
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

SCRIPT_DIRECTORY = Path(__file__).parent
MIN_FREE_BYTES = 3e9  # A tool is killed when available memory falls below this.
SINGLE_ROUND_RATIO = 1.5  # A peer this much slower than the fastest gets one round.
SINGLE_ROUND_SECONDS = 10  # seconds
R_TOOLS = ("R", "fixest")


class Result(NamedTuple):
    value: float
    seconds: float
    megabytes: float


def write_data(data, directory):
    data.to_pickle(directory / "data.pickle")
    (directory / "names").write_text("\n".join(data) + "\n")
    for name, column in data.items():
        if name.startswith("g"):
            (directory / name).write_text("\n".join(column.astype(str)) + "\n")
        else:
            column.to_numpy(float).tofile(directory / name)


def measure_tool(tool, workload, directory, seconds):
    import psutil

    package = tool.split(",")[0]
    worker = (
        ["Rscript", SCRIPT_DIRECTORY / "worker.R"]
        if package in R_TOOLS
        else [sys.executable, SCRIPT_DIRECTORY / "worker.py"]
    )
    task = [
        package,
        directory,
        workload.formula,
        workload.setup.get(tool, "0"),
        workload.snippets[tool],
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with psutil.Popen([*worker, *task, str(seconds)], **pipes) as process:
        if "start\n" not in process.stdout:
            return None
        sizes, stopped = [process.memory_info().rss], threading.Event()

        def sample_memory():
            with contextlib.suppress(psutil.NoSuchProcess):
                while not stopped.wait(0.002):
                    sizes.append(process.memory_info().rss)
                    if psutil.virtual_memory().available < MIN_FREE_BYTES:
                        print(f"{tool} ran out of memory", file=sys.stderr)
                        process.kill()

        threading.Thread(target=sample_memory).start()
        print(file=process.stdin, flush=True)
        finished = "stop\n" in process.stdout
        stopped.set()
        if not finished:
            return None
        value, *times = map(float, process.stdout.read().split())
    return Result(value, statistics.median(times[1:] or times), (max(sizes) - sizes[0]) / 1e6)


def is_tool_selected(tool, packages):
    package = tool.split(",")[0]
    present = package not in R_TOOLS or shutil.which("Rscript")
    return present and (not packages or package in packages or tool in packages)


def select_repeated_tools(results):
    """Return olsformula and the peers that may be the fastest, unless they take many seconds."""
    (first_tool, _), *peers = results.items()
    fastest = min((r.seconds for tool, r in peers if "absorbing" not in tool), default=0)
    limit = min(SINGLE_ROUND_SECONDS, SINGLE_ROUND_RATIO * fastest)
    return [first_tool, *(tool for tool, result in peers if result.seconds < limit)]


def run_workload(workload, options):
    """Time the tools in rotation and keep each one's median round, to offset speed drift."""
    results, rounds = {}, defaultdict(list)
    tools = [tool for tool in workload.snippets if is_tool_selected(tool, options.tools)]
    with tempfile.TemporaryDirectory() as directory:
        write_data(workload.make_data(), Path(directory))
        for _ in range(options.rounds):
            for tool in tools:
                if result := measure_tool(tool, workload, directory, options.seconds):
                    rounds[tool].append(result)
                    results[tool] = Result(*map(statistics.median, zip(*rounds[tool], strict=True)))
                else:
                    print(f"{tool} failed on {workload.title}", file=sys.stderr)
            tools = select_repeated_tools(results)
    reference, *_ = results.values()
    for tool, result in results.items():
        if not math.isclose(result.value, reference.value, rel_tol=workload.tolerance):
            sys.exit(f"{workload.title}: {tool} gives {result.value}; expected {reference.value}")
    return results


def compute_speedup(results):
    """Return the speedup over the fastest peer that reports all coefficients, and its name."""
    (olsformula_seconds, _), *peers = (
        (r.seconds, t) for t, r in results.items() if "absorbing" not in t
    )
    seconds, reference_model = min(peers, default=(math.nan, ""))
    return seconds / olsformula_seconds, reference_model


def format_result(result):
    time = f"{result.seconds:.3g} s" if result.seconds >= 1 else f"{result.seconds * 1e3:.3g} ms"
    return time + (f" ({result.megabytes:,.0f} MB)" if result.seconds > 0.02 else "")


def plot_speedups(speedups, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 4.8), layout="constrained")
    axes = figure.subplots()
    ratios = [ratio for ratio, _ in speedups.values()]
    bars = axes.barh(list(speedups), [ratio - 1 for ratio in ratios], left=1)
    axes.bar_label(
        bars, [f" {ratio:,.1f}x {reference_model}" for ratio, reference_model in speedups.values()]
    )
    axes.set(xscale="log", xlim=(1, 80 * max(ratios)), xlabel="Times the fastest peer timed")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help="by default all, and the accuracy table")
    parser.add_argument("--install", action="store_true", help="install olsformula and peers first")
    parser.add_argument("--seconds", type=float, default=1, help="to repeat each snippet for")
    parser.add_argument("--rounds", type=int, default=3, help="the number of rounds per tool")
    parser.add_argument("--tools", nargs="+", help="time only these")
    parser.add_argument("--chart", help="where to save a chart of the ratios")
    options = parser.parse_args()
    if options.install:
        install = [sys.executable, "-m", "pip", "install", "-q"]
        subprocess.run([*install, f"{SCRIPT_DIRECTORY.parent}[benchmark]"], check=True)
        older_polars = ["--upgrade", "--target", Path(sys.prefix) / "older-polars", "polars<2"]
        subprocess.run([*install, *older_polars], check=True)

    import accuracy
    from instruments import INSTRUMENTS
    from panels import PANELS
    from post_estimation import POST_ESTIMATION
    from rolling import ROLLING
    from selection import SELECTION
    from staggered import STAGGERED
    from terms import TERMS
    from varying_slopes import VARYING_SLOPES
    from workloads import WORKLOADS

    workloads = WORKLOADS | TERMS | POST_ESTIMATION | PANELS | STAGGERED | VARYING_SLOPES
    workloads |= INSTRUMENTS | SELECTION | ROLLING
    speedups = {}
    print("| Workload | olsformula | Peers | Ratio | Target |\n|---|---|---|---|---|")
    for name in options.workloads or workloads:
        workload = workloads[name]
        results = run_workload(workload, options)
        speedups[workload.title] = ratio, _ = compute_speedup(results)
        (_, olsformula_result), *peers = results.items()
        others = "; ".join(f"{tool} {format_result(result)}" for tool, result in peers)
        row = [
            workload.title,
            format_result(olsformula_result),
            others,
            f"{ratio:,.1f}x",
            f"{workload.target}x",
        ]
        print("|", " | ".join(row), "|", flush=True)
    if options.chart:
        plot_speedups(speedups, options.chart)
    if not options.workloads:
        accuracy.main()


if __name__ == "__main__":
    main()
