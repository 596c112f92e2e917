"""A progress bar that is shown only in interactive sessions, after a delay."""

import sys
import time
from typing import Any

lazy from tqdm import tqdm
lazy from tqdm.auto import tqdm as auto_tqdm

PROGRESS_DELAY_SECONDS = 2.0


class ProgressBar:
    """The progress of one pass. It is hidden without tqdm or with redirected stderr."""

    def __init__(self, title: str | None, unit: str, total: int | None) -> None:
        self.title, self.unit, self.total = title, unit, total
        self.completed_count = 0
        self.bar: Any = None
        self.should_show = title is not None and _is_interactive()
        self.display_time = time.monotonic() + PROGRESS_DELAY_SECONDS

    def __enter__(self) -> ProgressBar:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.bar is not None:
            self.bar.close()

    def advance(self, amount: int) -> None:
        """Count ``amount`` more units, and show the bar once the delay has elapsed."""
        self.completed_count += amount
        if self.bar is not None:
            self.bar.update(amount)
        elif self.should_show and time.monotonic() >= self.display_time:
            self.should_show = False
            self.bar = self._create_bar()

    def _create_bar(self) -> Any:
        """Create a tqdm bar, or return None if tqdm is not installed."""
        try:
            # In a notebook without widgets, tqdm.auto would warn.
            bar_class = auto_tqdm if "ipywidgets" in sys.modules else tqdm
        except ImportError:
            return None
        return bar_class(
            desc=self.title,
            total=self.total,
            initial=self.completed_count,
            unit=f" {self.unit}",
            unit_scale=self.unit == "rows",
            leave=False,
        )


def _is_interactive() -> bool:
    """Return whether stderr is a terminal or a notebook cell."""
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())
