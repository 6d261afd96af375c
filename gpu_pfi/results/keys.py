"""Names as the keys that TensorBoard, MLflow and other loggers accept."""

import re
from collections.abc import Hashable, Sequence
from itertools import count

LONGEST_KEY = 250
"""MLflow refuses longer ones."""


def logger_keys(names: Sequence[Hashable], prefix: str) -> list[str]:
    """A distinct key for each name. A name that needs no cleaning is never the one to give way."""
    if not isinstance(prefix, str):
        raise TypeError(f"prefix={prefix!r} must be text, such as 'importance/'.")
    room = max(LONGEST_KEY - len(prefix) - 8, 8)  # The rest is for a number.
    cleaned = [_cleaned(name)[:room] for name in names]
    reserved, keys = set(cleaned), dict.fromkeys(range(len(names)), "")
    taken: set[str] = set()
    for at in sorted(keys, key=lambda at: cleaned[at] != names[at]):
        key = cleaned[at]
        if key in taken:
            key = next(new for n in count(2) if (new := f"{cleaned[at]}_{n}") not in reserved)
        taken.add(key)
        reserved.add(key)
        keys[at] = prefix + key
    return list(keys.values())


def _cleaned(name: Hashable) -> str:
    text = ".".join(map(str, name)) if isinstance(name, tuple) else str(name)
    text = re.sub(r"\[([^][]*)\]", r".\1", text)
    # MLflow keeps a metric in a file of its name, so a key may not look like a path.
    return re.sub(r"[^\w.-]+|^\.+", "_", text) or "_"
