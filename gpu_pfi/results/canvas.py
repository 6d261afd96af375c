"""The matplotlib parts that all plots share: axes, literal text, bars and boxes."""

import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.results.display import short_names

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text properties under which a name with dollar signs is not typeset as mathematics."""

INK = "0.15"
INCHES_PER_CHARACTER = 0.085
LEGEND_ROWS = 25

MAX_NAMES = 80
"""A grid with more rows names every second one, or every third."""


def panels(
    ax: "Axes | None", size: tuple[float, float], rows: int = 1, columns: int = 1
) -> list["Axes"]:
    """Axes that divide the space of `ax`, or of a new figure of `size` inches; `ax` comes first."""
    if ax is None:
        try:
            import matplotlib.pyplot as plt
        except ImportError as error:
            raise ImportError("Plots need matplotlib: pip install matplotlib") from error
        ax = plt.subplots(figsize=size, layout="constrained")[1]
    if rows * columns == 1:
        return [ax]
    space = ax.get_subplotspec()
    if space is None:
        raise ValueError(
            "ax was placed by coordinates, so it cannot be divided into a panel for each metric. "
            "Pass axes from plt.subplots(), or leave ax out."
        )
    grid = space.subgridspec(rows, columns)
    ax.set_subplotspec(grid[0])
    return [ax, *(ax.figure.add_subplot(grid[cell]) for cell in range(1, rows * columns))]


def text_width(names: Sequence[Hashable]) -> float:
    """About how many inches the longest of these names takes."""
    return INCHES_PER_CHARACTER * max(map(len, short_names(names)), default=0)


def legend_width(names: Sequence[Hashable]) -> float:
    return (0.8 + text_width(names)) * _legend_columns(names)


def colours(number: int) -> list[Any]:
    """That many different colours, the user's own cycle if it is long enough."""
    import matplotlib

    cycle = matplotlib.rcParams["axes.prop_cycle"].by_key().get("color", [])
    if number <= len(cycle):
        return list(cycle[:number])
    return list(matplotlib.colormaps["turbo"](np.linspace(0.05, 0.95, number)))


def caption(ax: "Axes", *, title: str = "", x: str = "", y: str = "") -> None:
    ax.set_title(title, loc="left", fontsize="medium", **LITERAL)
    ax.set_xlabel(x, **LITERAL)
    ax.set_ylabel(y, **LITERAL)
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)


def name_rows(ax: "Axes", names: Sequence[Hashable]) -> None:
    """Label the rows 0, 1, ... from the top down."""
    ax.set_yticks(range(len(names)), short_names(names), **LITERAL)
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    ax.grid(axis="x", color="0.9")


def name_columns(ax: "Axes", places: HostArray, names: Sequence[Hashable]) -> None:
    """Long names are slanted, so that they do not run into each other."""
    is_long = text_width(names) > 0.3
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(places, short_names(names), **LITERAL | (slant if is_long else {}))


def grid(ax: "Axes", values: HostArray, *, origin: float, measure: str) -> None:
    """A cell for each value: white at `origin`, blue above it, red below, and grey for NaN."""
    import matplotlib

    finite = values[np.isfinite(values)]
    reach = float(abs(finite - origin).max(initial=0)) or 1.0
    shades = matplotlib.colormaps["RdBu"].with_extremes(bad="0.8")
    limits: dict[str, Any] = {"vmin": origin - reach, "vmax": origin + reach}
    shown = np.minimum(values, origin + reach)
    cells = ax.imshow(shown, shades, aspect="auto", interpolation="nearest", **limits)
    for row, column in np.argwhere(np.isposinf(values)).tolist():
        ax.text(column, row, "∞", color="white", ha="center", va="center", **LITERAL)
    scale = ax.figure.colorbar(cells, ax=ax, shrink=min(1, 20 / len(values) + 0.2))
    scale.ax.set_ylim(float(finite.min(initial=origin)), origin + reach)
    scale.set_label(measure, **LITERAL)


def name_grid(
    ax: "Axes",
    rows: Sequence[Hashable],
    columns: Sequence[Hashable],
    notes: Sequence[str],
    notes_title: str,
) -> None:
    """Name a grid's rows and columns, and put a note to the right of each row."""
    named, places = slice(None, None, math.ceil(len(rows) / MAX_NAMES)), range(len(rows))
    ax.set_yticks(places[named], short_names(rows)[named], **LITERAL)
    name_columns(ax, np.arange(len(columns)), columns)
    right = ax.secondary_yaxis("right")
    right.set_ticks(places[named], notes[named], color="0.4", fontsize="small")
    right.set_ylabel(notes_title, color="0.4")
    right.tick_params(length=0)
    ax.tick_params(length=0)


def legend(ax: "Axes", handles: Sequence[Any], names: Sequence[Hashable], title: str = "") -> None:
    """A legend to the right of the axes, where it hides no data."""
    # Names go in afterwards: given at once, one that starts with an underscore would be dropped.
    box = ax.legend(
        handles,
        [""] * len(handles),
        title=title,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        ncols=_legend_columns(names),
    )
    for text, name in zip(box.get_texts(), short_names(names), strict=True):
        text.set(text=name, **LITERAL)


def beyond(origin: float, *values: HostArray) -> float:
    """A place past every finite value, where infinite ones are drawn."""
    everything = np.concatenate([part.ravel() for part in values])
    largest = float(everything[np.isfinite(everything)].max(initial=origin))
    return largest + (0.25 * (largest - origin) or 1.0)


def mark_infinite(ax: "Axes", x: Any, y: Any) -> None:
    for point in zip(*np.broadcast_arrays(x, y), strict=True):
        ax.annotate("∞", point, xytext=(3, 0), textcoords="offset points", va="center", **LITERAL)


def bars(
    ax: "Axes",
    rows: HostArray,
    values: HostArray,
    spans: HostArray,
    *,
    origin: float,
    far: float,
    height: float,
    colour: Any,
) -> Any:
    """Bars from `origin`, with a line over each of the (rows, 2) `spans`. NaN draws nothing."""
    lengths = np.minimum(values, far) - origin
    drawn = ax.barh(rows, np.nan_to_num(lengths), height, left=origin, color=colour)
    infinite = np.isposinf(values)
    for position in np.flatnonzero(infinite):
        drawn[position].set(hatch="///", edgecolor="white", linewidth=0)
    mark_infinite(ax, far, rows[infinite])
    lower, upper = np.minimum(spans, far).T
    wide = lower < upper
    ax.hlines(rows[wide], lower[wide], upper[wide], color=INK, linewidth=1.2)
    return drawn


def boxes(
    ax: "Axes",
    rows: HostArray,
    samples: Sequence[HostArray],
    *,
    height: float,
    colour: Any,
    far: float = np.inf,
) -> Any:
    """A box over the quartiles of each sample, a stroke at its median and whiskers to its ends."""
    least, first, median, third, most = np.minimum([*map(_quartiles, samples)], far).T
    ax.use_sticky_edges = False
    ax.hlines(rows, least, most, color=INK, linewidth=0.8, zorder=1)
    drawn = ax.barh(rows, third - first, height, left=first, color=colour, zorder=2)
    ax.vlines(median, rows - height / 2, rows + height / 2, color=INK, linewidth=1.2, zorder=3)
    return drawn


def _quartiles(sample: HostArray) -> HostArray:
    # No value lies part of the way to infinity, so such a sample is not interpolated.
    method: Literal["linear", "higher"] = "linear" if np.isfinite(sample).all() else "higher"
    return np.quantile(sample, [0, 0.25, 0.5, 0.75, 1], method=method)


def _legend_columns(names: Sequence[Hashable]) -> int:
    return -(-len(names) // LEGEND_ROWS)
