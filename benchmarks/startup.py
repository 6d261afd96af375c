"""Time the import, the first call ever and the first call of a later process."""

import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from sklearn.datasets import load_diabetes
from sklearn.ensemble import RandomForestRegressor

from benchmarks.jobs import JOBS, add_scale_options
from benchmarks.report import Report, duration, goal, make_parser

LATER_PROCESSES = 3

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""The arguments and the options."""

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


def readme_example() -> Call:
    X, y = load_diabetes(return_X_y=True, as_frame=True)
    model = RandomForestRegressor(random_state=0).fit(X[:300], y[:300])
    return (model, X[300:], y[300:]), {"confidence": 0.95, "seed": 0}


def probe(call: Call, n_processes: int) -> list[tuple[float, float]]:
    """Seconds for the import and for the first call, in new processes. The cache starts empty."""
    with tempfile.TemporaryDirectory() as folder:
        saved_call = Path(folder, "call.pickle")
        saved_call.write_bytes(pickle.dumps(call))
        environment = os.environ | {"NUMBA_CACHE_DIR": str(Path(folder, "cache"))}
        environment.pop("NUMBA_CACHE_LOCATOR_CLASSES", None)  # It could point to a full cache.
        command = sys.executable, "-c", PROBE, str(saved_call)
        printed = [subprocess.check_output(command, env=environment) for _ in range(n_processes)]
    return [(float(imported), float(called)) for imported, called in map(bytes.split, printed)]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("job", nargs="?", default="boosted", choices=list(JOBS), metavar="JOB")
    add_scale_options(parser)
    options = parser.parse_args()
    case = JOBS[options.job].scaled(options.rows, options.features, options.trees).prepare()
    call = (case.model, case.X, case.y), case.options
    (_, first_ever), *later = probe(call, 1 + LATER_PROCESSES)
    imported, first_later = map(statistics.median, zip(*later, strict=True))
    ((_, example),) = probe(readme_example(), 1)

    report = Report(options.output)
    report.table("step", "time", "target")
    for step, seconds, limit in [
        ("`import gpu_pfi`", imported, 0.5),
        ("first call ever, with an empty compiler cache", first_ever, 10),
        ("first call of a later process", first_later, 1.5),
        ("the README's first example, with an empty compiler cache", example, 3),
    ]:
        report.row(step, duration(seconds), goal(f"under {limit} s", seconds < limit))
    report.write(
        f"\nThe call: {case.work}. The import and the later call are medians of "
        f"{LATER_PROCESSES} processes."
    )


if __name__ == "__main__":
    main()
