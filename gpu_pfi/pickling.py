"""The format of our pickles, and the migration of those that earlier releases wrote.

A pickle names only public classes, and its state holds the format's number. Format 2 lacks some of
today's fields and options, which then take their defaults. Format 1 has no number. It names private
classes too, which the stand-ins below take the place of.
"""

import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

FORMAT = 3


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
    # It was stored as a count even if not given, and a count now starts processes.
    given = vars(options) | {"n_jobs": 1 if options.n_jobs == 1 else None}
    # The table was pickled as today's class of that name, which `tests/test_stored.py` guards.
    return evaluator_state(given, table, observed, zip(names, groups, strict=True), rows)


def evaluator_state(
    options: dict[str, Any], table: Any, row_data: Any, features: Iterable[Any], rows: Any
) -> dict[str, Any]:
    """The arguments that prepare the scored rows again, in the user's own kinds of container."""
    named = {name: [table.selector(at) for at in group] for name, group in features}
    applied = {"features": named, "sample_weight": row_data.weights, "n_samples": None}
    applied |= {name: getattr(row_data, name, None) for name in ("within", "clusters", "offset")}
    applied["feature_names"] = None  # The features have their names already.
    with table.stack(slice(0, table.n_rows)).swapped([]) as X:
        shape = getattr(row_data, "shape", None)  # Format 1 has none.
        y = row_data.y if shape is None else row_data.y.reshape(-1, *shape)
        return {"X": X, "y": y, "options": options | applied, "rows": rows}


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
