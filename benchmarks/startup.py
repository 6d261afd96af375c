"""Time the import, the first call ever and the first call of a later process."""

import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.jobs import JOBS, add_scale_options
from benchmarks.report import Report, duration, goal, make_parser

LATER_PROCESSES = 3

# Nothing is imported before gpu_pfi, so NumPy's import counts too.
PROBE = """
import sys, time
start = time.perf_counter()
import gpu_pfi
imported = time.perf_counter() - start

import pickle
with open(sys.argv[1], "rb") as file:
    arguments, options = pickle.load(file)
start = time.perf_counter()
gpu_pfi.permutation_importance(*arguments, **options)
print(imported, time.perf_counter() - start)
"""


def probe(saved_case: Path, cache: Path) -> tuple[float, float]:
    """Seconds for the import and for the first call, in a new process."""
    printed = subprocess.check_output(
        [sys.executable, "-c", PROBE, saved_case], env=os.environ | {"NUMBA_CACHE_DIR": str(cache)}
    )
    imported, called = map(float, printed.split())
    return imported, called


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("job", nargs="?", default="boosted", choices=list(JOBS), metavar="JOB")
    add_scale_options(parser)
    options = parser.parse_args()
    case = JOBS[options.job].scaled(options.rows, options.features, options.trees).prepare()
    with tempfile.TemporaryDirectory() as folder:
        saved_case, cache = Path(folder, "case.pickle"), Path(folder, "cache")
        saved_case.write_bytes(pickle.dumps(((case.model, case.X, case.y), case.options)))
        _, first_ever = probe(saved_case, cache)
        later = [probe(saved_case, cache) for _ in range(LATER_PROCESSES)]
    imported, first_later = map(statistics.median, zip(*later, strict=True))

    report = Report(options.output)
    report.table("step", "time", "target")
    for step, seconds, limit in [
        ("`import gpu_pfi`", imported, 0.5),
        ("first call ever, with an empty compiler cache", first_ever, 10),
        ("first call of a later process", first_later, 1.5),
    ]:
        report.row(step, duration(seconds), goal(f"under {limit} s", seconds < limit))
    report.write(
        f"\nThe call: {case.work}. The import and the later call are medians of "
        f"{LATER_PROCESSES} processes."
    )


if __name__ == "__main__":
    main()
