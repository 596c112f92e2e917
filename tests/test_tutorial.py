"""The tutorial notebook runs from top to bottom, with no warnings."""

from pathlib import Path

import pytest

NOTEBOOK = Path(__file__).parent.parent / "docs" / "tutorial.ipynb"


# Jupyter emits deprecation and event loop warnings. olsformula warnings appear in the cell outputs.
@pytest.mark.filterwarnings("ignore")
def test_tutorial_runs(tmp_path, monkeypatch):
    for module in ("matplotlib", "ipykernel"):
        pytest.importorskip(module)
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    stored_image_count = count_images(notebook)

    nbclient.execute(notebook, cwd=str(tmp_path), timeout=120)

    assert not [output for output in get_outputs(notebook) if "Warning" in output.get("text", "")]
    assert count_images(notebook) == stored_image_count > 0


def get_outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def count_images(notebook):
    return sum("image/png" in output.get("data", {}) for output in get_outputs(notebook))
