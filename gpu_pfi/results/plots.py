"""Pictures of results. matplotlib is imported only when one is drawn. Sizes are in inches."""

import math
import textwrap
from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.errors import nearest_names
from gpu_pfi.results import canvas
from gpu_pfi.results.display import count, short_names
from gpu_pfi.results.summary import Summary, largest_first, rank_features, spread

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Members: TypeAlias = Mapping[Hashable, Summary]
"""The summaries of the results that share one metric, by label."""

STYLES = ("bar", "box")
STAGES = ("before the shuffle", "after the shuffle")

# More points or classes than these would only hide each other.
MAX_POINTS = 5_000
MAX_CLASSES = 30

MAX_BARS = 8
"""For each feature. More results than this are drawn as a grid of colours."""

MAX_NAMED_STEPS = 10


def draw_result(summary: Summary, *, style: str, top: int | None, ax: "Axes | None") -> "Axes":
    if style not in STYLES:
        raise ValueError(f"style={style!r} is unknown. {nearest_names(style, STYLES)}")
    _check_top(top)
    order = largest_first(summary.mean)[:top]
    features = [summary.features[position] for position in order]
    height = _caption_height([summary]) + 0.26 * len(features)
    (ax,) = canvas.panels(ax, (5.6 + canvas.text_width(features), height))
    if style == "bar":
        _draw_bars(ax, [summary], features)
        note = _error_note([summary], features)
    else:
        _draw_boxes(ax, summary.repeats[order], summary.origin)
        repeats = count(summary.repeats.shape[1], "repeat")
        note = "Exact values" if summary.exact else f"Median, quartiles and range of {repeats}"
    canvas.name_rows(ax, features)
    title = _title([summary], len(features), len(summary.features))
    canvas.caption(ax, title=title, x=f"{summary.measure}\n{note}\n{_baseline_note([summary])}")
    return ax


def draw_comparison(
    panels: list[Members], *, by: str, top: int | None, ax: "Axes | None"
) -> "Axes":
    """A panel for each metric. All show the same features, in the same order and colours."""
    _check_top(top)
    summaries = [summary for members in panels for summary in members.values()]
    ranked = rank_features(summaries)
    features = ranked[:top]
    if by == "step":
        ax = _draw_history(panels, features, ax)
    elif max(map(len, panels)) > MAX_BARS and by != "metric":
        ax = _draw_grids(panels, features, by, ax)
    else:
        ax = _draw_groups(panels, features, by, ax)
    ax.set_title(_title(summaries, len(features), len(ranked)), loc="left", fontsize="medium")
    return ax


def draw_permuted(
    actual: HostArray,
    before: HostArray,
    after: HostArray,
    *,
    feature: Hashable,
    classes: Sequence[Hashable] | HostArray | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Predictions before and after a feature is shuffled, from 1-D arrays with an entry a row.

    Without `classes` all three hold the values of a regression. With them, `actual` holds positions
    in `classes`, and the others hold the predicted probability of the row's own class.
    """
    title = f"Shuffling {short_names([feature])[0]}"
    if classes is None:
        return _draw_values(actual, (before, after), title, ax)
    return _draw_probabilities(actual, (before, after), classes, title, ax)


def _draw_groups(
    panels: list[Members], features: list[Hashable], by: str, ax: "Axes | None"
) -> "Axes":
    labels = [] if by == "metric" else list(dict.fromkeys(key for p in panels for key in p))
    width = 1.6 + 4 * len(panels) + canvas.text_width(features) + canvas.legend_width(labels)
    bars_height = len(features) * (0.14 + 0.12 * max(map(len, panels)))
    legend_height = 0.22 * min(len(labels), canvas.LEGEND_ROWS)
    captions = max(_caption_height(list(members.values())) for members in panels)
    axes = canvas.panels(ax, (width, captions + max(bars_height, legend_height)), 1, len(panels))
    colour_of = dict(zip(labels, canvas.colours(len(labels)), strict=True))
    handles: dict[Hashable, object] = {}
    for panel, members in zip(axes, panels, strict=True):
        summaries = list(members.values())
        shades = [colour_of.get(label, "C0") for label in members]
        handles.update(zip(members, _draw_bars(panel, summaries, features, shades), strict=True))
        canvas.name_rows(panel, features)
        panel.tick_params(labelleft=panel is axes[0])
        note = _error_note(summaries, features)
        canvas.caption(panel, x=f"{summaries[0].measure}\n{note}\n{_baseline_note(summaries)}")
    if labels:
        canvas.legend(axes[-1], [handles[label] for label in labels], labels, title=by)
    return axes[0]


def _draw_grids(
    panels: list[Members], features: list[Hashable], by: str, ax: "Axes | None"
) -> "Axes":
    """A row for each result, with its baseline beside it, and a column for each feature."""
    labels = list(dict.fromkeys(key for members in panels for key in members))
    width = 0.6 + canvas.text_width(labels) + len(panels) * (2.4 + max(0.34 * len(features), 2.4))
    height = 1.8 + 0.75 * canvas.text_width(features) + 0.2 * min(len(labels), canvas.MAX_NAMES)
    axes = canvas.panels(ax, (width, height), columns=len(panels))
    for panel, members in zip(axes, panels, strict=True):
        summaries = list(members.values())
        means = np.array([each.pick(each.mean, features) for each in summaries])
        canvas.grid(panel, means, origin=summaries[0].origin, measure=summaries[0].measure)
        baselines = [f"{each.baseline:.3g}" for each in summaries]
        canvas.name_grid(panel, list(members), features, baselines, "baseline")
        panel.tick_params(labelleft=panel is axes[0] or list(members) != list(panels[0]))
        canvas.caption(panel, x=_baseline_note(summaries), y=by if panel is axes[0] else "")
    return axes[0]


def _draw_history(panels: list[Members], features: list[Hashable], ax: "Axes | None") -> "Axes":
    size = (6.4 + canvas.legend_width(features), max(4.2, 3 * len(panels)))
    axes = canvas.panels(ax, size, rows=len(panels))
    for panel, members in zip(axes, panels, strict=True):
        summaries = list(members.values())
        origin = summaries[0].origin
        if all(isinstance(step, Real) for step in members):
            steps = np.array(list(members))
            panel.locator_params(axis="x", integer=True, min_n_ticks=1)
        else:
            steps = np.arange(len(members))
            named = slice(None, None, math.ceil(len(steps) / MAX_NAMED_STEPS))
            canvas.name_columns(panel, steps[named], list(members)[named])
        means = np.array([_means_and_spans(summary, features)[0] for summary in summaries])
        far = canvas.beyond(origin, means)
        marker = "o" if len(steps) <= 30 else None
        lines = [
            panel.plot(steps, np.minimum(line, far), color=colour, marker=marker, markersize=3)[0]
            for line, colour in zip(means.T, canvas.colours(len(features)), strict=True)
        ]
        canvas.mark_infinite(panel, steps[np.isposinf(means).any(axis=1)], far)
        panel.axhline(origin, color="0.5", linewidth=0.8, zorder=1)
        panel.grid(axis="y", color="0.9")
        measure = summaries[0].measure.replace(" when", "\nwhen")
        canvas.caption(panel, x=f"Step\n{_baseline_note(summaries, in_order=True)}", y=measure)
        if panel is axes[0]:
            canvas.legend(panel, lines, features)
    return axes[0]


def _draw_bars(
    ax: "Axes",
    summaries: Sequence[Summary],
    features: list[Hashable],
    colours: Sequence[object] = ("C0",),
) -> list[object]:
    """Draw a bar for each summary in each feature's row, and return their legend handles."""
    origin = summaries[0].origin
    measured = [_means_and_spans(summary, features) for summary in summaries]
    far = canvas.beyond(origin, *(values for pair in measured for values in pair))
    height = 0.76 / len(summaries)
    first_rows = np.arange(len(features)) - height * (len(summaries) - 1) / 2
    ax.axvline(origin, color="0.5", linewidth=0.8)
    return [
        canvas.bars(
            ax, first_rows + place * height, *pair, origin=origin, far=far, height=height, colour=c
        )
        for place, (pair, c) in enumerate(zip(measured, colours, strict=True))
    ]


def _draw_boxes(ax: "Axes", repeats: HostArray, origin: float) -> None:
    far = canvas.beyond(origin, repeats)
    rows = np.arange(len(repeats))
    ax.axvline(origin, color="0.5", linewidth=0.8)
    canvas.boxes(ax, rows, list(repeats), height=0.6, colour="C0", far=far)
    canvas.mark_infinite(ax, far, rows[np.isposinf(repeats).any(axis=1)])


def _draw_values(
    actual: HostArray, stages: tuple[HostArray, HostArray], title: str, ax: "Axes | None"
) -> "Axes":
    (ax,) = canvas.panels(ax, (7.4, 5))
    shown = np.arange(len(actual))
    if len(actual) > MAX_POINTS:
        # Rows at a fixed stride could fall in step with a pattern in their order.
        shown = np.random.default_rng(0).choice(len(actual), MAX_POINTS, replace=False)
        title += f"\n{MAX_POINTS:,} of {len(actual):,} rows, drawn at random"
    opacity = 0.7 if len(shown) <= 1_000 else 0.35
    handles = [
        ax.scatter(actual[shown], values[shown], 12, color=c, alpha=opacity, lw=0, zorder=layer)
        for values, c, layer in zip(stages, canvas.colours(2), (3, 2), strict=True)
    ]
    ends = [actual.min(), actual.max()]
    (diagonal,) = ax.plot(ends, ends, color=canvas.INK, linewidth=0.8, linestyle="--", zorder=4)
    canvas.legend(ax, [*handles, diagonal], [*STAGES, "no error"])
    canvas.caption(ax, title=title, x="Actual", y="Predicted")
    return ax


def _draw_probabilities(
    actual: HostArray,
    stages: tuple[HostArray, HostArray],
    classes: Sequence[Hashable] | HostArray,
    title: str,
    ax: "Axes | None",
) -> "Axes":
    present, position, sizes = np.unique(actual, return_inverse=True, return_counts=True)
    shown = present
    if len(present) > MAX_CLASSES:
        falls = np.bincount(position, stages[0] - stages[1]) / sizes
        shown = present[largest_first(falls)[:MAX_CLASSES]]
        title += f"\nThe {MAX_CLASSES} most affected of {len(present):,} classes"
    names = [classes[int(member)] for member in shown]
    (ax,) = canvas.panels(ax, (7.4 + canvas.text_width(names), 1.8 + 0.36 * len(shown)))
    rows = np.arange(len(shown))
    handles = [
        canvas.boxes(ax, rows + shift, [values[actual == k] for k in shown], height=0.32, colour=c)
        for values, shift, c in zip(stages, (-0.19, 0.19), canvas.colours(2), strict=True)
    ]
    ax.set_xlim(-0.02, 1.02)
    canvas.name_rows(ax, names)
    canvas.legend(ax, handles, STAGES)
    measure = "Predicted probability of the actual class\nMedian, quartiles and range over rows"
    canvas.caption(ax, title=title, x=measure, y="Actual class")
    return ax


def _check_top(top: object) -> None:
    if top is not None and (isinstance(top, bool) or not isinstance(top, Integral) or int(top) < 1):
        raise ValueError(f"top must be a whole number from 1 up, or None for all; got {top!r}.")


def _means_and_spans(summary: Summary, features: list[Hashable]) -> tuple[HostArray, HostArray]:
    """These features' importances, and the ends of their error bars."""
    mean, spans = summary.mean, summary.interval
    if spans is None:
        std = spread(summary.repeats)
        reach = np.where(np.isfinite(std), std, 0)
        spans = np.column_stack([mean - reach, mean + reach])
    return summary.pick(mean, features), summary.pick(spans, features)


def _title(summaries: Sequence[Summary], shown: int, total: int) -> str:
    conditional = all(summary.conditional for summary in summaries)
    title = "Conditional permutation importance" if conditional else "Permutation importance"
    if shown == total:
        return title
    return f"{title}\nTop {shown:,} of {total:,} features; {total - shown:,} left out"


def _baseline_note(summaries: Sequence[Summary], in_order: bool = False) -> str:
    """The baseline; or the range of several, which for steps runs from the first to the last."""
    baselines = [summary.baseline for summary in summaries]
    ends = (baselines[0], baselines[-1]) if in_order else (min(baselines), max(baselines))
    (metric,) = short_names([summaries[0].metric])
    note = f"Baseline {metric}: " + " to ".join(dict.fromkeys(f"{end:.4g}" for end in ends))
    caveats = [summary.caveat for summary in summaries if summary.caveat]
    if not caveats:
        return note
    among = f"In {len(caveats):,} of {len(summaries):,}: " * (len(summaries) > 1)
    return "\n".join([note, *textwrap.wrap(among + caveats[-1], 52)])


def _caption_height(summaries: Sequence[Summary]) -> float:
    return 1.5 + 0.18 * len(_baseline_note(summaries).splitlines())


def _error_note(summaries: Sequence[Summary], features: list[Hashable]) -> str:
    """What the error bars are."""
    notes = []
    for summary in summaries:
        repeats = summary.repeats.shape[1]
        if summary.interval is not None and summary.confidence is not None:
            notes.append(f"Lines: {100 * summary.confidence:g}% confidence interval")
            means, spans = _means_and_spans(summary, features)
            if np.isnan(spans[~np.isnan(means)]).any():
                notes.append("A bar with no line has no interval")
        elif repeats > 1:
            notes.append(f"Lines: ± 1 standard deviation over {repeats:,} repeats")
        else:
            notes.append("Exact values" if summary.exact else "One repeat")
    return "\n".join(dict.fromkeys(notes))
