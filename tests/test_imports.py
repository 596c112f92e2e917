"""Optional and slow libraries are imported on first use, and upper layers avoid the solver."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

OPTIONAL = ["matplotlib", "polars", "dask", "distributed", "tqdm", "sklearn"]


def run_python(code):
    result = subprocess.run(
        [sys.executable, "-W", "error", "-c", code], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_import_and_summary_load_no_optional_library():
    modules = run_python(
        "import sys, olsformula as ols\n"
        "str(ols.fit('body_mass_g ~ species', ols.datasets.penguins()).summary())\n"
        "print(*sys.modules)"
    )
    assert set(modules.split()) & {*OPTIONAL, "patsy", "scipy.stats"} == set()


def test_help_and_plot_error_work_without_optional_libraries():
    output = run_python(
        f"import sys; sys.modules.update(dict.fromkeys({OPTIONAL}))\n"
        "import olsformula as ols\n"
        "model = ols.fit('body_mass_g ~ species', ols.datasets.penguins())\n"
        "for subject in (ols, model, model.plot, model.emmeans('species'), model.diagnose()):\n"
        "    help(subject)\n"
        "try:\n"
        "    model.plot()\n"
        "except ImportError as error:\n"
        "    print(error)"
    )
    assert "ax: Axes | None = None" in output
    assert "pip install matplotlib" in output


def test_code_above_covariance_does_not_read_solution():
    root = Path(__file__).parents[1]
    settings = tomllib.loads((root / "pyproject.toml").read_text("utf-8"))
    (contract,) = (
        c for c in settings["tool"]["importlinter"]["contracts"] if c["type"] == "forbidden"
    )
    names = {module.split(".")[1] for module in contract["source_modules"]} - {"serialization"}
    package = root / "olsformula"
    paths = [
        path
        for name in names
        for pattern in (f"{name}.py", f"{name}/*.py")
        for path in package.glob(pattern)
    ]
    locations = [
        f"{path.name}:{node.lineno}"
        for path in paths
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Attribute)
        and node.attr == "solution"
        and ast.unparse(node.value) != "self"
    ]
    assert paths
    assert locations == []
