"""What a callback adds to the time of an XGBoost fit."""

import statistics
from functools import partial
from typing import Any

import xgboost

from benchmarks.data import regression
from benchmarks.measure import timed
from benchmarks.report import Report, duration, goal, make_parser
from gpu_pfi.integrations.xgboost import ImportanceCallback

MOST_ADDED = 0.15


def main() -> None:
    parser = make_parser(__doc__)
    sizes = {"rows": 200_000, "features": 100, "rounds": 500, "every": 50, "scored": 10_000}
    for name, default in {**sizes, "runs": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"by default {default:,}")
    parser.add_argument("--device", default="cpu", help="of the training and the callback")
    options = parser.parse_args()
    X, y = regression(options.rows + options.scored, options.features)
    trained, scored = slice(options.rows), slice(options.rows, None)

    def fit(watched: bool, rounds: int = options.rounds) -> Any:
        callbacks = [
            ImportanceCallback(X[scored], y[scored], every=options.every, device=options.device)
            for _ in range(watched)
        ]
        model = xgboost.XGBRegressor(
            n_estimators=rounds, device=options.device, callbacks=callbacks
        )
        return model.fit(X[trained], y[trained]).get_booster().save_raw()

    fit(True, options.every)  # compiles the kernels
    runs = [[timed(partial(fit, each)) for each in (False, True)] for _ in range(options.runs)]
    plain, watched = (statistics.median(run[side][0] for run in runs) for side in (0, 1))
    same, added = all(first[1] == second[1] for first, second in runs), watched / plain - 1

    report = Report(options.output)
    report.table("plain fit", "with the callback", "added", "target", "same model")
    target = goal(f"at most {MOST_ADDED:.0%}", added <= MOST_ADDED)
    report.row(duration(plain), duration(watched), f"{added:.1%}", target, "yes" if same else "NO")
    report.write(
        f"\n{options.rounds} rounds on {options.rows:,} x {options.features}, on {options.device}; "
        f"10 repeats on {options.scored:,} other rows every {options.every} rounds. Medians of "
        f"{options.runs} runs, taken in turns."
    )
    raise SystemExit(not same)


if __name__ == "__main__":
    main()
