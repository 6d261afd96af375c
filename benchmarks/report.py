"""Markdown tables that name their machine, printed a row at a time."""

import argparse
import platform
import re
import shlex
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import joblib
import psutil

LIBRARIES = re.compile(
    r"numpy|numba|numba-cuda|pandas|scikit.learn|xgboost.*|lightgbm|catboost|torch|cupy.*"
)
TOLERANCE = 1e-5
"""Of the largest score: room for float32 predictions, which round to about 1e-7 each."""


class Report:
    """Prints each line at once, and saves it, so that a run cut short keeps what it measured."""

    def __init__(self, path: Path | None) -> None:
        self.failed = False
        self._path = path
        self._lines: list[str] = []
        self._width = 0
        command = shlex.join(["python", *sys.orig_argv[1:]])
        self.write(f"`{command}`\n\n{_hardware()}. {_versions()}.")

    def write(self, text: str) -> None:
        print(text, flush=True)
        self._lines.append(text)
        if self._path:
            self._path.write_text("\n".join([*self._lines, ""]), encoding="utf-8")

    def table(self, *columns: str) -> None:
        self._width = len(columns)
        self.write("")
        self.row(*columns)
        self.write("|---" * len(columns) + "|")

    def row(self, *cells: str) -> None:
        padded = [*cells, *[""] * (self._width - len(cells))]
        self.write(f"| {' | '.join(' '.join(c.replace('|', '/').split()) for c in padded)} |")

    def verdict(self, error: float) -> str:
        """The cell for a checked answer. A wrong one fails the run."""
        if error <= TOLERANCE:
            return f"{error:.0e}" if error else "0"
        self.failed = True
        return f"WRONG: {error:.0e}"

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Turns a job's failure into a row, so that the other jobs still run."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.failed = True
            self.row(name, f"FAILED: {error!r}"[:200])


def make_parser(description: str | None, jobs: Sequence[str] = ()) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--output", type=Path, metavar="FILE", help="also write the table here")

    def job(name: str) -> str:
        if name not in jobs:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(jobs)}")
        return name

    if jobs:
        names = f"{', '.join(jobs)}; by default all"
        parser.add_argument("jobs", nargs="*", type=job, metavar="JOB", help=names)
    return parser


def duration(seconds: float) -> str:
    return f"{_figure(1000 * seconds)} ms" if seconds < 1 else f"{_figure(seconds)} s"


def times(ratio: float) -> str:
    return f"{_figure(ratio)}x"


def size(n_bytes: float) -> str:
    return f"{_figure(n_bytes / 2**20)} MiB"


def goal(text: str, met: bool) -> str:
    return text if met else f"{text} (missed)"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _hardware() -> str:
    processor = platform.processor() or platform.machine()
    if sys.platform == "linux":
        named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
        processor = named[1] if named else processor
    memory = psutil.virtual_memory().total / 2**30
    return f"{processor}, {joblib.cpu_count()} cores, {memory:.0f} GiB, {platform.system()}"


def _versions() -> str:
    names = sorted(filter(LIBRARIES.fullmatch, {dist.name for dist in metadata.distributions()}))
    versions = [f"{name} {metadata.version(name)}" for name in names]
    return ", ".join([f"Python {platform.python_version()}", *versions])
