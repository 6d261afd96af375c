"""The text and notebook forms of results."""

import html
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

    from gpu_pfi.results.comparison import Comparison
    from gpu_pfi.results.result import Result

MAX_FEATURES = 20
MAX_MEMBERS = 8
MAX_NAMED = 5
MAX_NAME_LENGTH = 40


def index(labels: Sequence[Hashable], name: str) -> "pd.Index":
    """A flat index of these labels as they are: tuples stay whole, and 1 beside 2.5 stays 1."""
    import pandas as pd

    mixed = len({type(label) for label in labels}) > 1
    return pd.Index(labels, name=name, dtype=object if mixed else None, tupleize_cols=False)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def short_names(names: Sequence[Hashable]) -> list[str]:
    """Names on one line each, long ones cut in the middle unless that would make two alike."""
    half = MAX_NAME_LENGTH // 2
    whole = [" ".join(str(name).splitlines()) for name in names]
    cut = [
        text if len(text) <= MAX_NAME_LENGTH else f"{text[: half - 1]}...{text[2 - half :]}"
        for text in whole
    ]
    return cut if len(set(cut)) == len(set(whole)) else whole


def describe(result: "Result") -> list[str]:
    """The lines above a result's table."""
    title = "Conditional permutation" if result.conditional else "Permutation"
    change = "fall" if result.greater_is_better else "rise"
    lines = [f"{title} importance: the {change} in {result.metric}", _facts(result)]
    if result.confidence is not None:
        lines.append(f"lower and upper bound a {100 * result.confidence:g}% confidence interval")
    lines += _withheld(result)
    if result.engine_reason:
        lines.append(f"No fast engine: {result.engine_reason}")
    return lines


def describe_comparison(comparison: "Comparison") -> list[str]:
    """The lines above a comparison's table."""
    members = [f"{key}: {_member(result)}" for key, result in comparison.items()]
    skipped = [f"Skipped {key}: {reason}" for key, reason in comparison.skipped.items()]
    title = f"Permutation importance by {comparison.by}: {count(len(comparison), 'result')}"
    return [title, *_ends(members), *_ends(skipped)]


def as_text(lines: list[str], frame: "pd.DataFrame") -> str:
    if frame.empty:
        return "\n".join(lines)
    table = _head(frame).to_string(float_format=_number, max_cols=MAX_MEMBERS)
    return "\n".join([*lines, "", table, *_left_out(frame)])


def as_html(lines: list[str], frame: "pd.DataFrame") -> str:
    table = _head(frame).to_html(float_format=_number, max_cols=MAX_MEMBERS, border=0)
    # Notebooks typeset what lies between two dollar signs, except under these classes.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<p>{'<br>'.join(map(html.escape, lines))}</p>{'' if frame.empty else table}"
        f"{''.join(f'<p>{line}</p>' for line in _left_out(frame))}</div>"
    )


def _member(result: "Result") -> str:
    line = f"{result.metric}, {'conditional, ' * result.conditional}{_facts(result)}"
    if result.interval_reasons:
        line += f", no interval for {count(len(result.interval_reasons), 'feature')}"
    return line


def _facts(result: "Result") -> str:
    repeats = "exact" if result.exact else count(result.scores.shape[1], "repeat")
    rows = count(result.n_rows, "row" if result.rows is None else "sampled row")
    positive = "" if result.pos_label is None else f", positive class {result.pos_label}"
    return (
        f"baseline {result.baseline:.6g}{positive}, {rows}, {repeats}, "
        f"{result.engine} engine on {result.device}, seed {result.seed}"
    )


def _withheld(result: "Result") -> list[str]:
    """A line for each reason why features have no interval."""
    by_reason: dict[str, list[Hashable]] = {}
    for feature, reason in (result.interval_reasons or {}).items():
        by_reason.setdefault(reason, []).append(feature)
    lines = []
    for reason, features in by_reason.items():
        hidden = len(features) - MAX_NAMED
        names = ", ".join(short_names(features[:MAX_NAMED]))
        lines.append(f"No interval for {names}{f' and {hidden:,} more' * (hidden > 0)}: {reason}")
    return lines


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"


def _ends(lines: list[str]) -> list[str]:
    half = MAX_MEMBERS // 2
    if len(lines) <= MAX_MEMBERS + 1:
        return lines
    return [*lines[:half], f"... {len(lines) - MAX_MEMBERS:,} more ...", *lines[-half:]]


def _head(frame: "pd.DataFrame") -> "pd.DataFrame":
    head = frame.head(MAX_FEATURES)
    return head.set_axis(short_names(list(head.index)))


def _left_out(frame: "pd.DataFrame") -> list[str]:
    hidden = len(frame) - MAX_FEATURES
    return [f"... and {count(hidden, 'more feature')}: see to_frame()"] if hidden > 0 else []
