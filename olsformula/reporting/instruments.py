"""The lines and notes about instruments in summaries and comparisons."""

import math
from collections.abc import Iterator, Mapping

from olsformula.estimation.result import FitResult
from olsformula.exceptions import DataError, format_list
from olsformula.inference.anderson_rubin import Intervals, run_anderson_rubin
from olsformula.inference.instruments import compute_first_stage_f, list_endogenous_names
from olsformula.tables.formatting import format_number
from olsformula.tables.table import KeyValue

_MIN_STRONG_F = 10  # the usual rule of thumb
_MAX_LISTED_TERMS = 4


def collect_first_stage_f(fit: FitResult) -> dict[str, float]:
    """Return F by endogenous coefficient: empty without instruments, NaN without needed rows."""
    if not fit.instrumentation:
        return {}
    try:
        return compute_first_stage_f(fit)
    except DataError, OSError:  # reports must work after a stream is gone
        return dict.fromkeys(list_endogenous_names(fit), math.nan)


def describe_instruments(fit: FitResult) -> Iterator[KeyValue]:
    """Yield a line for each endogenous term and instrument of ``fit``, up to a limit."""
    if part := fit.design.formula.instrument_part:
        for title, labels in (
            ("Endogenous:", part.endogenous_labels),
            ("Instrument:", part.instrument_labels),
        ):
            if len(labels) > _MAX_LISTED_TERMS:
                labels[_MAX_LISTED_TERMS - 1 :] = [f"{len(labels) - _MAX_LISTED_TERMS + 1} more"]
            yield from ((title, label) for label in labels)


def format_first_stage_f(statistics: Mapping[str, float]) -> Iterator[KeyValue]:
    """Yield a line for each of ``statistics``, with the coefficient's name if there are several."""
    for name, f in statistics.items():
        yield f"First-stage F{f' ({name})' * (len(statistics) > 1)}:", format_number(f, 2, 4)


def describe_weak_instruments(
    fit: FitResult, statistics: Mapping[str, float], alpha: float
) -> Iterator[str]:
    """Yield a note if a first-stage F in ``statistics`` is low, with the ``1 - alpha`` set."""
    if not (names := [name for name, f in statistics.items() if f < _MIN_STRONG_F]):
        return
    note = (
        f"The instruments are weak: the first-stage F of {format_list(names)} is below "
        f"{_MIN_STRONG_F}, so the tests and intervals above are unreliable."
    )
    if len(statistics) > 1:
        yield f"{note} test_anderson_rubin() gives a joint test that stays valid."
        return
    intervals = run_anderson_rubin(fit, 0.0, alpha).intervals or []
    yield (
        f"{note} The {100 * (1 - alpha):.12g}% Anderson-Rubin interval stays valid, and is "
        f"{_format_intervals(intervals)}."
    )


def _format_intervals(intervals: Intervals) -> str:
    """Format a confidence set, which is a possibly empty union of ``intervals``."""
    texts = (f"[{lower:.4g}, {upper:.4g}]" for lower, upper in intervals)
    return " and ".join(texts) or "empty, which is evidence against the instruments' validity"
