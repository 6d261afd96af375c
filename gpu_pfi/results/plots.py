"""Pictures of results. matplotlib is imported only when one is drawn."""

from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.errors import nearest_names
from gpu_pfi.results import canvas, summary as kinds
from gpu_pfi.results.display import count, short_names
from gpu_pfi.results.summary import Kind
from gpu_pfi.results.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Members: TypeAlias = Mapping[Hashable, Result]
"""The results that share one metric, by label."""

STYLES = ("bar", "box")
MAX_POINTS = 5_000
MAX_CLASSES = 30
STAGES = ("before the shuffle", "after the shuffle")


def draw_result(
    result: Result, *, style: str, kind: Kind, top: int | None, ax: "Axes | None"
) -> "Axes":
    if style not in STYLES:
        raise ValueError(f"style={style!r} is unknown. {nearest_names(style, STYLES)}")
    _check_top(top)
    summary = kinds.summarise(result, kind)
    order = kinds.largest_first(summary.mean)[:top]
    features = [result.features[position] for position in order]
    (ax,) = canvas.panels(ax, (5.6 + canvas.text_width(features), 1.5 + 0.26 * len(features)))
    if style == "bar":
        _draw_bars(ax, [result], features, kind)
        note = _error_note([result], features, kind)
    else:
        _draw_boxes(ax, summary.repeats[order], kind)
        repeats = count(summary.repeats.shape[1], "repeat")
        note = "Exact values" if result.exact else f"Median, quartiles and range of {repeats}"
    canvas.name_rows(ax, features)
    title = _title([result], len(features), len(result.features))
    canvas.caption(ax, title=title, x=f"{_measure(result, kind)}\n{note}")
    return ax


def draw_comparison(
    by_metric: Mapping[Hashable, Members],
    *,
    by: str,
    kind: Kind,
    top: int | None,
    ax: "Axes | None",
) -> "Axes":
    """A panel for each metric. All show the same features, in the same order and colours."""
    _check_top(top)
    results = [result for members in by_metric.values() for result in members.values()]
    ranked = kinds.rank_features(results, kind)
    features = ranked[:top]
    if by == "step":
        ax = _draw_history(list(by_metric.values()), features, kind, ax)
    else:
        ax = _draw_groups(list(by_metric.values()), features, by, kind, ax)
    ax.set_title(_title(results, len(features), len(ranked)), loc="left", fontsize="medium")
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
    panels: list[Members], features: list[Hashable], by: str, kind: Kind, ax: "Axes | None"
) -> "Axes":
    labels = [] if by == "metric" else list(dict.fromkeys(key for p in panels for key in p))
    width = 1.6 + 4 * len(panels) + canvas.text_width(features) + canvas.legend_width(labels)
    bars_height = len(features) * (0.14 + 0.12 * max(map(len, panels)))
    legend_height = 0.22 * min(len(labels), canvas.LEGEND_ROWS)
    axes = canvas.panels(ax, (width, 1.5 + max(bars_height, legend_height)), columns=len(panels))
    colour_of = dict(zip(labels, canvas.colours(len(labels)), strict=True))
    handles: dict[Hashable, object] = {}
    for panel, members in zip(axes, panels, strict=True):
        results = list(members.values())
        shades = [colour_of.get(label, "C0") for label in members]
        handles.update(
            zip(members, _draw_bars(panel, results, features, kind, shades), strict=True)
        )
        canvas.name_rows(panel, features)
        panel.tick_params(labelleft=panel is axes[0])
        note = _error_note(results, features, kind)
        canvas.caption(panel, x=f"{_measure(results[0], kind)}\n{note}")
    if labels:
        canvas.legend(axes[-1], [handles[label] for label in labels], labels, title=by)
    return axes[0]


def _draw_history(
    panels: list[Members], features: list[Hashable], kind: Kind, ax: "Axes | None"
) -> "Axes":
    size = (6.4 + canvas.legend_width(features), max(4, 2.8 * len(panels)))
    axes = canvas.panels(ax, size, rows=len(panels))
    origin = kinds.no_effect(kind)
    for panel, members in zip(axes, panels, strict=True):
        results = list(members.values())
        if all(isinstance(step, Real) for step in members):
            steps = np.array(list(members))
            panel.locator_params(axis="x", integer=True, min_n_ticks=1)
        else:
            steps = np.arange(len(members))
            panel.set_xticks(steps, short_names(list(members)), **canvas.LITERAL)
        means = np.array([_means_and_spans(result, features, kind)[0] for result in results])
        far = canvas.beyond(origin, means)
        marker = "o" if len(steps) <= 30 else None
        lines = [
            panel.plot(steps, np.minimum(line, far), color=colour, marker=marker, markersize=3)[0]
            for line, colour in zip(means.T, canvas.colours(len(features)), strict=True)
        ]
        canvas.mark_infinite(panel, steps[np.isposinf(means).any(axis=1)], far)
        panel.axhline(origin, color="0.5", linewidth=0.8, zorder=1)
        panel.grid(axis="y", color="0.9")
        canvas.caption(panel, x="Step", y=_measure(results[0], kind).replace(" when", "\nwhen"))
        if panel is axes[0]:
            canvas.legend(panel, lines, features)
    return axes[0]


def _draw_bars(
    ax: "Axes",
    results: Sequence[Result],
    features: list[Hashable],
    kind: Kind,
    colours: Sequence[object] = ("C0",),
) -> list[object]:
    """A bar for each result in each feature's row. Returns a legend handle for each result."""
    origin = kinds.no_effect(kind)
    measured = [_means_and_spans(result, features, kind) for result in results]
    far = canvas.beyond(origin, *(values for pair in measured for values in pair))
    height = 0.76 / len(results)
    first_rows = np.arange(len(features)) - height * (len(results) - 1) / 2
    ax.axvline(origin, color="0.5", linewidth=0.8)
    return [
        canvas.bars(
            ax, first_rows + place * height, *pair, origin=origin, far=far, height=height, colour=c
        )
        for place, (pair, c) in enumerate(zip(measured, colours, strict=True))
    ]


def _draw_boxes(ax: "Axes", repeats: HostArray, kind: Kind) -> None:
    origin = kinds.no_effect(kind)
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
        shown = present[kinds.largest_first(falls)[:MAX_CLASSES]]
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


def _means_and_spans(
    result: Result, features: list[Hashable], kind: Kind
) -> tuple[HostArray, HostArray]:
    """These features' importances, and the ends of their error bars."""
    _, mean, std, spans = kinds.summarise(result, kind)
    if spans is None:
        reach = np.where(np.isfinite(std), std, 0)
        spans = np.column_stack([mean - reach, mean + reach])
    return kinds.pick(mean, result.features, features), kinds.pick(spans, result.features, features)


def _title(results: Sequence[Result], shown: int, total: int) -> str:
    conditional = all(result.conditional for result in results)
    title = "Conditional permutation importance" if conditional else "Permutation importance"
    if shown == total:
        return title
    return f"{title}\nTop {shown:,} of {total:,} features; {total - shown:,} left out"


def _measure(result: Result, kind: Kind) -> str:
    (metric,) = short_names([result.metric])
    if kind == "absolute":
        return f"Absolute change in {metric} when shuffled"
    if kind == "difference":
        return f"{'Fall' if result.greater_is_better else 'Rise'} in {metric} when shuffled"
    if result.best == 0:
        loss = f"-{metric}" if result.greater_is_better else metric
    elif result.greater_is_better:
        loss = f"({result.best:g} - {metric})"
    else:
        loss = f"({metric} - {result.best:g})"
    return f"Ratio of {loss} when shuffled to its baseline"


def _error_note(results: Sequence[Result], features: list[Hashable], kind: Kind) -> str:
    """What the error bars are."""
    notes = []
    for result in results:
        repeats = result.scores.shape[1]
        if result.interval is not None and result.confidence is not None:
            notes.append(f"Lines: {100 * result.confidence:g}% confidence interval")
            means, spans = _means_and_spans(result, features, kind)
            if np.isnan(spans[~np.isnan(means)]).any():
                notes.append("A bar with no line has no interval")
        elif repeats > 1:
            notes.append(f"Lines: ± 1 standard deviation over {repeats:,} repeats")
        else:
            notes.append("Exact values" if result.exact else "One repeat")
    return "\n".join(dict.fromkeys(notes))
