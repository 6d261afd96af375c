"""The format of our pickles, and the migration of those that earlier releases wrote.

Format 2 names only public classes, and its state holds the format's number. Format 1 has no number.
It names private classes too, which the stand-ins below take the place of.
"""

import sys
from types import ModuleType
from typing import Any

FORMAT = 2


class Pickled:
    """The base of every public class that pickles."""

    def __getstate__(self) -> dict[str, Any]:
        return self._state() | {"format": FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        number = state.pop("format", 1)
        if number > FORMAT:
            raise ValueError(
                f"This {type(self).__name__} was pickled in format {number}, and this release of "
                f"gpu_pfi reads formats up to {FORMAT}. Upgrade gpu_pfi."
            )
        self._restore(_from_format_1(state) if number == 1 else state)

    def _state(self) -> dict[str, Any]:
        return dict(vars(self))

    def _restore(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class _StandIn:
    """Keeps the arguments and the attributes that a private class was pickled with."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    if "_evaluation" not in state:  # Only an evaluator held private classes.
        if "function" in state and "output" in state:  # A predictor.
            state["model"] = state.pop("function")
        return state
    (prepared,) = state["_evaluation"].arguments
    options, table, observed, names, groups, _, rows, _ = prepared.arguments
    # A table is pickled as today's class of that name, which `tests/test_stored.py` guards.
    with table.stack(slice(0, table.n_rows)).swapped([]) as X:
        features = zip(names, groups, strict=True)
        applied = {
            "features": {each: [table.names[at] for at in group] for each, group in features},
            "sample_weight": observed.weights,
            "n_samples": None,
            # It was stored as a count even if not given, and a count now starts processes.
            "n_jobs": 1 if options.n_jobs == 1 else None,
        }
        return {"X": X, "y": observed.y, "options": vars(options) | applied, "rows": rows}


def _install_stand_ins() -> None:
    """`pickle` imports `gpu_pfi` before any of its modules, and then finds these."""
    for name, stand_in in {
        "evaluation": None,
        "evaluation.evaluation": "Evaluation",
        "prepared": "Prepared",
        "targets": "Observed",
    }.items():
        module = sys.modules[f"gpu_pfi.{name}"] = ModuleType(f"gpu_pfi.{name}")
        vars(module).update({stand_in: _StandIn} if stand_in else {})


_install_stand_ins()
