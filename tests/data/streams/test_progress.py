"""Conditions under which the progress bar is displayed."""

import io
import subprocess
import sys

import dask.dataframe as dd
import pytest

import olsformula as ols
from olsformula.data import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


class NotebookCell(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.fixture
def capture_progress(rows, chunked, monkeypatch):
    """Return a function that fits a model and returns the text written to `output`."""

    def run_fit(output, data=None, delay=0, **options):
        monkeypatch.setattr(progress, "PROGRESS_DELAY_SECONDS", delay)
        monkeypatch.setattr(sys, "stderr", output)
        ols.fit("y ~ g", chunked(rows) if data is None else data, **options)
        return output.getvalue()

    return run_fit


@pytest.mark.parametrize("output", [Terminal, NotebookCell])
def test_slow_pass_shows_progress_bar(output, capture_progress):
    text = capture_progress(output())
    assert "pass 1" in text
    assert "/240" in text  # the second pass knows the total


def test_dask_progress_counts_partitions(capture_progress, rows):
    assert "/4 " in capture_progress(Terminal(), dd.from_pandas(rows, 4))


def test_progress_is_hidden_when_fast_disabled_or_redirected(capture_progress):
    assert not capture_progress(Terminal(), delay=1e9)
    assert not capture_progress(Terminal(), progress=False)
    assert not capture_progress(io.StringIO())


def test_progress_is_hidden_without_tqdm():
    code = """
import io, sys
sys.modules["tqdm"] = None
from olsformula.data import progress
progress.PROGRESS_DELAY_SECONDS = 0
class Terminal(io.StringIO):
    def isatty(self):
        return True
sys.stderr = Terminal()
with progress.ProgressBar("Fitting", "rows", 2) as bar:
    bar.advance(1)
print(repr(sys.stderr.getvalue()))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "''"
