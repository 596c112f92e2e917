"""Plotting primitives: axes, plain-text labels, and scatter and strip plots of any size."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
lazy import matplotlib.dates
lazy from matplotlib import pyplot
lazy from matplotlib.axes import Axes
lazy from matplotlib.colors import LinearSegmentedColormap, to_rgba
lazy from matplotlib.figure import Figure

from olsformula.array_types import FloatArray, IntArray
from olsformula.data.columns import Factor, format_level
from olsformula.estimation.result import FitResult
from olsformula.exceptions import OlsFormulaError
from olsformula.tables.formatting import escape_control_characters
from olsformula.validation import make_argument_error

MAX_MARKERS = 5_000
MAX_TICKS = 60
MAX_POINT_LABELS = 50
MAX_LABEL_LENGTH = 48
GRAY = "0.5"  # visible on light and dark backgrounds
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # "$" is literal
_DENSITY_BINS = (130, 100)
_JITTER_HALF_WIDTH = 0.18
_MAX_LEVEL_TICKS = 16
_MAX_UNROTATED_CHARACTERS = 45


def describe_interval(fit: FitResult, alpha: float) -> str:
    """Return a label such as ``95% interval (HC3)``."""
    name = fit.covariance.name
    return f"{100 * (1 - alpha):g}% interval" + f" ({name})" * (name != "classical")


def merge_interval_labels(labels: Sequence[str]) -> str:
    """Return the part that the results `labels` of `describe_interval` have in common."""
    for candidates in (set(labels), {label.partition(" (")[0] for label in labels}):
        if len(candidates) == 1:
            return candidates.pop()
    return "intervals"


class MissingMatplotlibError(OlsFormulaError, ImportError):
    """Raised when a plot is requested and matplotlib is not installed."""


def create_figure(width: float | None = None, height: float | None = None) -> Figure:
    """Create a pyplot figure. `width` and `height` in inches default to the rcParams."""
    try:
        default_size = pyplot.rcParams["figure.figsize"]  # resolves the lazy import
    except ImportError as error:
        raise MissingMatplotlibError(
            "Plots need matplotlib. Install it with: pip install matplotlib"
        ) from error
    return pyplot.figure(
        figsize=(width or default_size[0], height or default_size[1]), layout="constrained"
    )


def ensure_axes(ax: Axes | None, height: float | None = None) -> Axes:
    """Return `ax`, or the axes of a new figure if it is None."""
    return create_figure(height=height).add_subplot() if ax is None else ax


def create_panels(
    panel_count: int, column_count: int, panel_size: tuple[float, float]
) -> tuple[Figure, list[Axes]]:
    """Create a figure with a grid of `panel_count` axes, each `panel_size` in inches."""
    row_count = math.ceil(panel_count / column_count)
    figure = create_figure(panel_size[0] * column_count, panel_size[1] * row_count)
    return figure, [figure.add_subplot(row_count, column_count, k + 1) for k in range(panel_count)]


def truncate_label(value: object, max_length: int = MAX_LABEL_LENGTH) -> str:
    """Format `value` on one line of `max_length`, eliding the middle to keep the suffix."""
    text = escape_control_characters(str(value))
    half_length = (max_length - 1) // 2
    if len(text) <= max_length:
        return text
    return f"{text[:half_length]}\N{HORIZONTAL ELLIPSIS}{text[-half_length:]}"


def label_axes(ax: Axes, x: str, y: str, title: str = "") -> None:
    """Set the axis labels ``x`` and ``y`` and the ``title`` of ``ax``, as literal text."""
    ax.set_xlabel(x, **PLAIN_TEXT)
    ax.set_ylabel(y, **PLAIN_TEXT)
    if title:
        ax.set_title(title, **PLAIN_TEXT)


def label_ticks(axis: Any, names: Sequence[object], max_ticks: int, **style: Any) -> None:
    """Label ticks 0, 1, 2... with `names`, thinned evenly to at most `max_ticks`."""
    tick_indices = range(0, len(names), math.ceil(len(names) / max_ticks))
    axis.set_ticks(
        tick_indices, [truncate_label(names[k]) for k in tick_indices], **PLAIN_TEXT, **style
    )


def configure_date_axis(ax: Axes, zone: Any) -> float:
    """Format the x axis as dates in `zone`, and return the x coordinate of 1970-01-01.

    Matplotlib's epoch is configurable, so that coordinate is not always zero.
    """
    dates: Any = matplotlib.dates
    zone = zone or "UTC"  # dates with no zone are shown as they are
    ax.xaxis_date(zone)
    ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(ax.xaxis.get_major_locator(), zone))
    return float(dates.date2num(np.datetime64("1970-01-01")))


def add_legend(ax: Axes, handles: Sequence[Any], names: Sequence[object], title: str) -> None:
    """Add a legend outside `ax`, where it covers no points."""
    # Matplotlib skips names that begin with "_", so they are filled in afterwards.
    legend = ax.legend(
        handles, ["name"] * len(names), loc="upper left", bbox_to_anchor=(1, 1), frameon=False
    )
    legend.set_title(truncate_label(title))
    legend.get_title().set(**PLAIN_TEXT)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=truncate_label(name, 24), **PLAIN_TEXT)


def fit_y_limits(ax: Axes, y_values: FloatArray) -> tuple[float, float]:
    """Fit the y limits to `y_values`. Return off-screen values to replace infinities."""
    finite_values = y_values[np.isfinite(y_values)]
    low, high = finite_values.min(), finite_values.max()
    margin = 0.1 * (high - low or abs(high) or 1.0)
    ax.set_ylim(low - margin, high + margin)
    return low - 2 * margin, high + 2 * margin


def drop_nonfinite(x: FloatArray, y: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the points where both `x` and `y` are finite."""
    is_finite = np.isfinite(x) & np.isfinite(y)
    return (x, y) if is_finite.all() else (x[is_finite], y[is_finite])


def draw_points(
    ax: Axes, x: FloatArray, y: FloatArray, color: str = "C0", alpha: float = 0.6
) -> None:
    """Draw a scatter plot, or a density plot above `MAX_MARKERS` points."""
    x, y = drop_nonfinite(x, y)
    if len(x) > MAX_MARKERS:
        _draw_density(ax, x, y, color)
    else:
        size = float(np.clip(400 / math.sqrt(len(x) + 1), 6, 28))
        ax.scatter(x, y, s=size, color=color, alpha=alpha, linewidths=0)


def _draw_density(ax: Axes, x: FloatArray, y: FloatArray, color: str) -> None:
    """Draw a 2-D histogram shaded by log count, in which a single point is still visible."""
    columns, x_edges = _bin_values(x, _DENSITY_BINS[0])
    rows, y_edges = _bin_values(y, _DENSITY_BINS[1])
    counts = np.bincount(rows * _DENSITY_BINS[0] + columns, minlength=math.prod(_DENSITY_BINS))
    colormap = LinearSegmentedColormap.from_list("density", [to_rgba(color, a) for a in (0.3, 1)])
    log_counts = np.ma.log(counts.reshape(_DENSITY_BINS[::-1]))
    mesh = ax.pcolormesh(x_edges, y_edges, log_counts, cmap=colormap, vmin=0, rasterized=True)
    mesh.sticky_edges.x[:] = mesh.sticky_edges.y[:] = []  # keep the usual margins


def _bin_values(values: FloatArray, bin_count: int) -> tuple[IntArray, FloatArray]:
    """Return the bin index of each of `values`, and the edges of `bin_count` equal bins."""
    low, high = float(values.min()), float(values.max())
    if low == high:
        low, high = low - max(abs(low), 1) / 2, high + max(abs(high), 1) / 2
    bin_indices = ((values - low) * (bin_count / (high - low))).astype(np.intp)
    return np.minimum(bin_indices, bin_count - 1), np.linspace(low, high, bin_count + 1)


def check_label_count(labels: object) -> int:
    """Return ``labels`` as an int; raise unless it is from 0 to ``MAX_POINT_LABELS``."""
    if not (isinstance(labels, int | np.integer) and 0 <= labels <= MAX_POINT_LABELS):
        constraint = f"the number of rows to label, from 0 to {MAX_POINT_LABELS}"
        raise make_argument_error("labels", constraint, labels)
    return int(labels)


def label_points(ax: Axes, x: FloatArray, y: FloatArray, names: pd.Index) -> None:
    """Annotate points with `names`, offset toward the center and without overlaps."""
    ax.scatter(x, y, s=30, facecolors="none", edgecolors="C3", linewidths=0.8)
    ax.autoscale_view()
    x_fraction, y_fraction = ax.transLimits.transform(np.column_stack([x, y])).T
    label_positions: list[tuple[float, float]] = []
    for k in np.argsort(-np.abs(y_fraction - 0.5)):
        side, y_direction = (1 if x_fraction[k] < 0.5 else -1), (1 if y_fraction[k] < 0.5 else -1)
        label_y = y_fraction[k]
        while any(
            abs(x_fraction[k] - a) < 0.25 and abs(label_y - h) < 0.045 for a, h in label_positions
        ):
            label_y += 0.01 * y_direction
        label_positions.append((x_fraction[k], label_y))
        ax.annotate(
            truncate_label(_format_row_label(names[k]), 24),
            (x[k], y[k]),
            (x_fraction[k] + 0.025 * side, label_y),
            textcoords="axes fraction",
            ha="left" if side > 0 else "right",
            va="center",
            fontsize="small",
            arrowprops=_build_leader_style(side) if label_y != y_fraction[k] else None,
            **PLAIN_TEXT,
        ).set_in_layout(False)


def _build_leader_style(side: int) -> dict[str, Any]:
    """Build the arrow properties of the line from a point to its label on ``side``."""
    return {"arrowstyle": "-", "color": GRAY, "lw": 0.6, "relpos": (side < 0, 0.5), "shrinkA": 0}


def _format_row_label(name: object) -> str:
    """Format the index label ``name``, joining a tuple and omitting a midnight time."""
    parts = name if isinstance(name, tuple) else (name,)
    return ", ".join(str(part).removesuffix(" 00:00:00") for part in parts)


def draw_strip_plot(
    ax: Axes, factors: Sequence[Factor], values: FloatArray, index: pd.Index, labeled_rows: IntArray
) -> None:
    """Draw jittered `values` and their mean for each observed combination of `factors`."""
    cells = np.zeros(len(values), np.intp)
    for factor in factors:
        cells = pd.factorize(cells * len(factor.levels) + factor.codes, sort=True)[0]
    _, first_rows, sizes = np.unique(cells, return_index=True, return_counts=True)
    jitter = np.random.default_rng(0).uniform(-_JITTER_HALF_WIDTH, _JITTER_HALF_WIDTH, len(values))
    x = cells + jitter * (sizes[cells] > 1)
    draw_points(ax, x, values)
    x_positions, means = np.arange(len(sizes)), pd.Series(values).groupby(cells).mean()
    ax.hlines(means, x_positions - 0.3, x_positions + 0.3, color="C3", linewidth=1.5)
    names = [", ".join(format_level(f.levels[f.codes[row]]) for f in factors) for row in first_rows]
    fits_unrotated = (
        max(map(len, names)) * min(len(names), _MAX_LEVEL_TICKS) <= _MAX_UNROTATED_CHARACTERS
    )
    rotation_style: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    label_ticks(ax.xaxis, names, _MAX_LEVEL_TICKS, **({} if fits_unrotated else rotation_style))
    ax.set_xlim(-0.6, len(names) - 0.4)
    label_points(ax, x[labeled_rows], values[labeled_rows], index[labeled_rows])
