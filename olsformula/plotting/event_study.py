"""The event study plot: effects by period, for one or several models on the same axes."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.ticker import MaxNLocator, ScalarFormatter

from olsformula.array_types import BoolArray, FloatArray
from olsformula.data.columns import Level, format_level
from olsformula.estimation.result import FitResult
from olsformula.inference.event_study import EventStudy, find_event_study
from olsformula.plotting.axes import (
    GRAY,
    add_legend,
    describe_interval,
    ensure_axes,
    label_axes,
    label_ticks,
    merge_interval_labels,
    truncate_label,
)
from olsformula.plotting.means import check_model_count, compute_dodge_offsets, set_plot_notes
from olsformula.reporting.summary import get_response_name
from olsformula.transforms.period_labels import argsort_periods

_MAX_PERIOD_TICKS = 21
_MAX_TICK_CHARACTERS = 70  # total length of unrotated tick labels
_PERIOD_DODGE_WIDTH = 0.5  # fraction of the period spacing, shared by all groups
_DRAWING_ATTRIBUTE = "_olsformula_event_study"  # of an Axes, for a later call to extend


class Layer(NamedTuple):
    """What the plot shows of one model."""

    label: str  # empty to number the model
    periods: list[Level]
    is_reference: BoolArray  # for each period
    values: FloatArray  # shape (group_count, 3, period_count): estimate, lower and upper
    groups: tuple[Level, ...]
    group_name: str
    period_name: str
    response: str
    interval: str


def plot_event_study(
    fits: Mapping[str, FitResult], term: str | None, alpha: float, ax: Axes | None
) -> Axes:
    """Plot the effects of `term` by period for `fits`, by label, with the references at zero.

    The event studies that `ax` already shows are drawn again, so that all are offset evenly.
    """
    layers = [_build_layer(label, fit, term, alpha) for label, fit in fits.items()]
    previous_layers, artists = getattr(ax, _DRAWING_ATTRIBUTE, ([], []))
    if artists := [artist for artist in artists if artist.axes is not None]:  # unless cleared
        layers = [*previous_layers, *layers]
    check_model_count(len(layers))
    positions = _assign_positions(layers)
    ax = ensure_axes(ax)
    for artist in artists:
        artist.remove()
    setattr(ax, _DRAWING_ATTRIBUTE, (layers, _draw_layers(ax, layers, positions)))
    _label_periods(ax, positions)
    response = _get_common_text([layer.response for layer in layers], "the response")
    interval = merge_interval_labels([layer.interval for layer in layers])
    label_axes(
        ax,
        truncate_label(_get_common_text([layer.period_name for layer in layers], "Period")),
        f"Effect on {truncate_label(response, 28)}\nwith {interval}",
    )
    if any((np.isnan(layer.values[:, 1]) > np.isnan(layer.values[:, 0])).any() for layer in layers):
        set_plot_notes(ax, "A point without an interval has no standard error.", ())
    return ax


def _get_common_text(texts: Sequence[str], default: str) -> str:
    """Return the value that all ``texts`` share, or ``default`` if they differ."""
    return texts[0] if len(set(texts)) == 1 else default


def _build_layer(label: str, fit: FitResult, term: str | None, alpha: float) -> Layer:
    """Compute the estimates and ``1 - alpha`` intervals of `term`; NaN where there is none."""
    study = find_event_study(fit, term)
    is_shown, estimates = _find_shown_periods(study), study.estimates
    columns = estimates.estimate, *estimates.compute_interval(alpha)
    values = [np.append(column, np.nan)[study.indices[:, is_shown]] for column in columns]
    return Layer(
        label=label,
        periods=list(compress(study.periods, is_shown)),
        is_reference=study.is_reference[is_shown],
        values=np.stack(values, axis=1),
        groups=study.groups,
        group_name=study.group_name,
        period_name=study.period_name,
        response=get_response_name(fit),
        interval=describe_interval(fit, alpha),
    )


def _has_text(periods: Sequence[Level]) -> bool:
    """Return whether any of ``periods`` is a string."""
    return any(isinstance(period, str) for period in periods)


def _find_shown_periods(study: EventStudy) -> BoolArray:
    """Return a mask without the references far from the rest, such as -1000 for never treated."""
    if _has_text(study.periods):
        return np.ones(len(study.periods), dtype=bool)
    times, is_estimated = np.array(study.periods, dtype=float), ~study.is_reference
    distances = np.abs(times[:, None] - times[is_estimated]).min(axis=1)
    min_distance = (
        0.0 if is_estimated.all() or is_estimated.sum() > 1 else distances[~is_estimated].min()
    )
    is_shown: BoolArray = distances <= max(np.ptp(times[is_estimated]), min_distance)
    return is_shown


def _assign_positions(layers: Sequence[Layer]) -> dict[Level, float]:
    """Return the x coordinate of each period of `layers`, in increasing order."""
    longest = max(layers, key=lambda layer: len(layer.periods))
    periods = list(dict.fromkeys(p for layer in (longest, *layers) for p in layer.periods))
    periods = [periods[k] for k in argsort_periods(periods, longest.period_name, True)]
    if _has_text(periods):
        return {period: float(index) for index, period in enumerate(periods)}
    return {period: float(period) for period in periods}


def _draw_layers(ax: Axes, layers: Sequence[Layer], positions: dict[Level, float]) -> list[Any]:
    """Draw each group of `layers` with its own color and offset, and return the artists."""
    periods = (p for layer in layers for p in compress(layer.periods, layer.is_reference))
    references = sorted({positions[period] for period in periods})
    artists: list[Any] = [ax.axhline(0, color=GRAY, linewidth=1)]
    if len(references) == 1:
        artists.append(ax.axvline(references[0], color=GRAY, linestyle=":", linewidth=1))
    series = [(layer, values) for layer in layers for values in layer.values]
    spacing = min(np.diff(list(positions.values())), default=1.0)
    offsets = compute_dodge_offsets(len(series), _PERIOD_DODGE_WIDTH * spacing)
    handles = []
    for k, (layer, (estimate, lower, upper)) in enumerate(series):
        x = np.array([positions[period] for period in layer.periods]) + offsets[k]
        artists.append(ax.vlines(x, lower, upper, color=f"C{k}", linewidth=1.8))
        is_estimated = ~layer.is_reference
        handles += ax.plot(x[is_estimated], estimate[is_estimated], "o", color=f"C{k}")
    artists += ax.plot(references, [0.0] * len(references), "o", color="0.3", markerfacecolor="w")
    if names := _list_legend_entries(layers):
        title = _get_common_text([layer.group_name for layer in layers], "")
        add_legend(ax, handles, names, title)
    return artists + handles


def _list_legend_entries(layers: Sequence[Layer]) -> list[str]:
    """Return the legend's entry for each group of `layers`, or none for one unlabeled series."""
    names = []
    for number, layer in enumerate(layers, start=1):
        prefix = [layer.label] if layer.label else [f"({number})"] * (len(layers) > 1)
        names += [": ".join([*prefix, format_level(group)]) for group in layer.groups] or prefix
    return names


def _label_periods(ax: Axes, positions: dict[Level, float]) -> None:
    """Set the x ticks of ``ax`` from ``positions``, a mapping from period to coordinate."""
    labels = list(map(format_level, positions))
    is_short = sum(len(label) + 1 for label in labels) <= _MAX_TICK_CHARACTERS
    if _has_text(list(positions)):
        rotation_style = {} if is_short else {"rotation": 45, "ha": "right"}
        label_ticks(ax.xaxis, labels, _MAX_PERIOD_TICKS, **rotation_style)
    elif is_short and len(labels) <= _MAX_PERIOD_TICKS:
        ax.set_xticks(list(positions.values()), labels)
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.xaxis.set_major_formatter(ScalarFormatter(useOffset=False))
