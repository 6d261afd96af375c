"""The progress line."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from numba.core import event

QUIET_SECONDS = 2.0


class Progress(event.Listener):  # type: ignore[misc]
    """A bar with the time left, and a word while kernels compile. This one shows nothing."""

    def start(self, total: int) -> None:
        pass

    def advance(self, done: int) -> None:
        pass

    def on_start(self, _: object) -> None:
        pass

    def on_end(self, _: object) -> None:
        pass


class _Bar(Progress):
    def __init__(self, delay: float) -> None:
        from tqdm.auto import tqdm

        layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left"
        self.bar: Any = tqdm(desc="Shuffling", total=1, delay=delay, leave=False, bar_format=layout)
        self._compiling = 0

    def start(self, total: int) -> None:
        self.bar.n = self.bar.last_print_n = 0
        self.bar.total = total

    def advance(self, done: int) -> None:
        self.bar.update(done)

    def on_start(self, _: object) -> None:
        self._compiling += 1
        if self._compiling == 1:
            self.bar.delay = 0
            self.bar.set_description_str("Compiling kernels, for the first call only")

    def on_end(self, _: object) -> None:
        self._compiling -= 1
        if not self._compiling:
            self.bar.set_description_str("Shuffling", refresh=False)


@contextmanager
def progress_line(asked: bool | Literal["auto"]) -> Iterator[Progress]:
    watched = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
    if not (watched if asked == "auto" else asked):
        yield Progress()
        return
    progress = _Bar(QUIET_SECONDS if asked == "auto" else 0)
    with progress.bar, event.install_listener("numba:compile", progress):
        yield progress
