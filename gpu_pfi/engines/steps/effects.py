"""What shuffling each feature does to the outputs of a step that we do not know.

Most features only shuffle some outputs. Running the step for each would take as long as the plain
loop, so it runs on a few frames in each of which many features are moved, by the very donors of the
run. Every measured feature is at some time moved without any other one. The rest, such as flags and
categories, make rare combinations. They have frames of their own, in which each is at some time
moved without any two others. So an output of up to two measured features and three others is seen
on the values that their variants give it. A feature that does more than shuffle outputs gets a run
of its own.
"""

from collections.abc import Callable, Hashable, Iterable
from functools import cache, partial
from itertools import combinations, count
from random import Random
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.data import Swap, Table, as_table
from gpu_pfi.engines.steps.outputs import (
    columns_of,
    copied_columns,
    same_column,
    same_layout,
    tolerance_of,
)
from gpu_pfi.errors import Unsupported, is_out_of_memory
from gpu_pfi.models.pipelines import private_copy
from gpu_pfi.models.pipelines.mixing import Mixer

Moves: TypeAlias = dict[int, HostArray]
"""Each feature's donors."""


class Effect(NamedTuple):
    """What one variant does to a step's output."""

    changed: HostArray
    """The outputs that differ from the baseline's."""

    made: list[Any] | None = None
    """Their values, unless those are the baseline's, taken from the donors."""


class Effects:
    """Runs one mixer, always on a private copy of all rows, in order and with their index."""

    def __init__(self, mixer: Mixer, groups: Iterable[HostArray]) -> None:
        self._mixer, self._rows = mixer, slice(0, mixer.table.n_rows)
        self.groups = [np.flatnonzero(np.isin(mixer.columns, group)) for group in groups]
        """Each feature's columns among the mixer's."""
        self.baseline = private_copy(self._run([]))
        columns = columns_of(self.baseline)
        if not columns or len(self.baseline) != mixer.table.n_rows:
            raise Unsupported(f"{mixer.reason}, and gives no dense table with X's rows")
        self.table, self._columns = as_table(self.baseline), columns
        self._tolerances = list(map(tolerance_of, columns))
        inputs = range(len(mixer.columns))
        self._is_measured = np.array([_is_measured(mixer.table, at) for at in inputs], np.bool_)
        self.mixing: set[int] = set()
        """The features that have been seen to do more than shuffle outputs."""

    def count_shared(self) -> int:
        """How many outputs both halves of the columns change. It only chooses the engine."""
        random = np.random.default_rng(0)
        donors, columns = random.permutation(self._rows.stop), np.arange(len(self._mixer.columns))
        changed = [
            self._changed(self._run([Swap(self._rows, half, donors)]))[0]
            for half in np.array_split(random.permutation(columns), 2)
        ]
        return len(set(changed[0] or ()) & set(changed[1] or ()))

    def alone(self, feature: int, donors: HostArray) -> Effect | None:
        """From a run of the very variant. None if it changes the columns, a dtype or the index."""
        if not len(self.groups[feature]):
            return Effect(np.empty(0, np.intp))
        made = self._run(self._swaps({feature: donors}))
        changed, columns = self._changed(made)
        if changed is not None and all(self._is_moved(at, columns[at], donors) for at in changed):
            return Effect(np.array(changed, np.intp))
        self.mixing.add(feature)
        if changed is None:
            return None
        return Effect(np.array(changed), copied_columns(made, columns, changed))

    def together(self, moves: Moves, seed: int) -> dict[int, Effect]:
        """The effects of those features that are seen only to shuffle outputs, in shared runs."""
        taken, features = np.zeros(len(self._mixer.columns), bool), []
        for feature in moves:
            group = self.groups[feature]
            if feature not in self.mixing and len(group) and not taken[group].any():
                taken[group] = True
                features.append(feature)
        measured = [f for f in features if self._is_measured[self.groups[f]].all()]
        others = sorted(set(features) - set(measured))
        # Other sets in each repeat give an output of more features more chances to show.
        share = partial(self._share_runs, moves, Random(seed))
        return share(measured, _halves) | share(others, _threes)

    def _share_runs(
        self, moves: Moves, random: Random, features: list[int], sets_of: Callable[[int], list[int]]
    ) -> dict[int, Effect]:
        """`sets_of(n_runs)` lists the sets of runs in which a feature may be moved."""
        while True:
            n_runs = next(n for n in count(1) if len(sets_of(n)) >= len(features))
            if len(features) <= n_runs + 1:
                return {}
            sets = dict(zip(features, random.sample(sets_of(n_runs), len(features)), strict=True))
            owned, unexplained = self._explain(moves, sets, n_runs)
            if not unexplained:
                return {feature: Effect(np.array(owned[feature], np.intp)) for feature in features}
            # A feature is suspected of an output that changed whenever the feature was moved.
            cleared = [f for f in features if all(sets[f] & ~runs for runs in unexplained)]
            features = cleared if len(cleared) < len(features) else []

    def _explain(
        self, moves: Moves, sets: dict[int, int], n_runs: int
    ) -> tuple[dict[int, list[int]], set[int]]:
        """Each feature's outputs; and for the others that change, the runs in which they do.

        A set of runs is the bits of an integer.
        """
        owned: dict[int, list[int]] = {feature: [] for feature in sets}
        runs_of: dict[int, int] = {}
        first_seen: dict[int, Any] = {}
        for run in range(n_runs):
            moved = {feature: moves[feature] for feature in sets if sets[feature] >> run & 1}
            try:
                changed, columns = self._changed(self._run(self._swaps(moved)))
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                changed = None  # An error that one feature's shuffle causes comes again in its run.
            if changed is None:
                return owned, {(1 << n_runs) - 1}
            for at in changed:
                if at not in runs_of:
                    first_seen[at] = columns[at].copy()
                elif at in first_seen and not self._same(at, columns[at], first_seen[at]):
                    del first_seen[at]
                runs_of[at] = runs_of.get(at, 0) | 1 << run
        feature_of, unexplained = {runs: feature for feature, runs in sets.items()}, set()
        for at, runs in sorted(runs_of.items()):
            owner = feature_of.get(runs) if at in first_seen else None
            if owner is not None and self._is_moved(at, first_seen[at], moves[owner]):
                owned[owner].append(at)
            else:
                unexplained.add(runs)
        return owned, unexplained

    def _swaps(self, moves: Moves) -> list[Swap]:
        """Features that share their donors share a swap, which an array gathers at once."""
        sharing: dict[Hashable, list[int]] = {}
        for feature, donors in moves.items():
            sharing.setdefault(id(donors), []).append(feature)
        return [
            Swap(
                self._rows, np.sort(np.concatenate([self.groups[f] for f in some])), moves[some[0]]
            )
            for some in sharing.values()
        ]

    def _run(self, swaps: list[Swap]) -> Any:
        with self._mixer.table.stack(self._rows).swapped(swaps) as rows:
            return self._mixer.transform(rows)

    def _changed(self, made: Any) -> tuple[list[int] | None, list[Any]]:
        """The outputs that differ from the baseline's, and all outputs."""
        columns = columns_of(made) if same_layout(self.baseline, made) else None
        if columns is None:
            return None, []
        pairs = enumerate(zip(columns, self._columns, strict=True))
        return [at for at, (new, old) in pairs if not self._same(at, new, old)], columns

    def _is_moved(self, at: int, column: Any, donors: HostArray) -> bool:
        return self._same(at, column, self._columns[at][donors])

    def _same(self, at: int, first: Any, second: Any) -> bool:
        return same_column(first, second, self._tolerances[at])


def _is_measured(table: Table, column: int) -> bool:
    """Whether most of its values differ, and none is missing."""
    import pandas

    n_values = table.codes(np.array([column]), slice(0, table.n_rows)).max() + 1
    return bool(2 * n_values > table.n_rows and not pandas.isna(table.column(column)).any())


@cache
def _halves(n_runs: int) -> list[int]:
    """None lies within another. 8 runs have 70, and 13 have 1,716."""
    return list(map(sum, combinations([1 << run for run in range(n_runs)], n_runs // 2)))


@cache
def _threes(n_runs: int) -> list[int]:
    """None lies within two others: two of its runs fix the third. 19 runs have 51."""
    pairs = combinations(range(n_runs), 2)
    return [1 << a | 1 << b | 1 << c for a, b in pairs if (c := -(a + b) % n_runs) > b]
