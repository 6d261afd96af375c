"""Lines and tables as text and as a notebook's HTML."""

import html
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

# These keep a printed result within one screen.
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


def first_and_last(lines: list[str]) -> list[str]:
    half = MAX_MEMBERS // 2
    if len(lines) <= MAX_MEMBERS + 1:
        return lines
    return [*lines[:half], f"... {len(lines) - MAX_MEMBERS:,} more ...", *lines[-half:]]


def some_names(names: Sequence[Hashable]) -> str:
    hidden = len(names) - MAX_NAMED
    return ", ".join(short_names(names[:MAX_NAMED])) + (f" and {hidden:,} more" * (hidden > 0))


def describe_labels(options: Mapping[str, Any], folds: Sequence[Mapping[str, Any]]) -> list[str]:
    """A line for `within` and one for `clusters`, from the options of a result and its folds."""
    lines = []
    if options.get("within") is not None:
        lines.append(f"Shuffled within {count(len(np.unique(options['within'])), 'label')}")
        sizes = [np.unique(each["within"], return_counts=True)[1] for each in folds or [options]]
        if alone := int((np.concatenate(sizes) == 1).sum()):
            lines[-1] += f"; {count(alone, 'row')} had no other row to take a value from"
            lines[-1] += " in the same fold" * bool(folds)
    if options.get("clusters") is not None:
        lines.append(f"The rows are in {count(len(np.unique(options['clusters'])), 'cluster')}")
    return lines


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


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"


def _head(frame: "pd.DataFrame") -> "pd.DataFrame":
    head = frame.head(MAX_FEATURES)
    return head.set_axis(short_names(list(head.index)))


def _left_out(frame: "pd.DataFrame") -> list[str]:
    hidden = len(frame) - MAX_FEATURES
    return [f"... and {count(hidden, 'more feature')}: see to_frame()"] if hidden > 0 else []
