"""The margins of symmetric trees that test counters, for shuffled rows.

A counter comes from a hash table whose key may join several columns, so a shuffle changes it in
a way that depends on the rest of the row. For each feature, a row gets one **case** for its own
value and one for each other value that its donors bring. A case looks up only the tables, and sums
only the trees, that the feature reaches. The sums are int64, so their order does not matter.

A lane keeps its rows and their cases at positions `team.lanes` apart, and never reads another's.
"""

from typing import Any, NamedTuple

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, kernel, optimised_alone, portable, wide

ROWS = 128
"""The rows, and the cases, that a team takes at a time: one for each lane on CUDA."""

MAX_VARIANTS = 32
"""In a bundle. Each is compared with those before it."""

LEVELS = 3
"""The levels of a tree that one pass over the cases tests."""

SHUFFLED, KEPT, TABLES, TREES, N_LISTS = range(5)
"""A feature's lists: its columns, the others that it needs, and its tables and trees."""

_MULTIPLIER = np.uint64(0x4906BA494954CB65)
_EMPTY = np.uint64(2**64 - 1)


class Model(NamedTuple):
    tests: Array
    """int32 (tests, 3): a column, and the lowest and the highest value that pass. The trees' come
    first, highest bit first, in multiples of `LEVELS`. Then come the parts of the tables' keys."""

    trees: Array
    """int64 (trees + 1, 2): the first test and the first leaf."""

    leaves: Array
    """int64 (outputs, leaves)."""

    scales: Array
    """float64 (outputs, 2): the unit of the leaves, and the base."""

    tables: Array
    """int64 (tables + 1, 4): the first test, slot, counter's column and position in `bins`."""

    keys: Array
    bins: Array

    starts: Array
    members: Array
    """List `N_LISTS * feature + kind` is `members[starts[list] : starts[list + 1]]`. Feature 0
    reaches everything, and feature 1 nothing."""


class Scratch(NamedTuple):
    """Each has a first axis for the teams. `n` is `ROWS * (variants in a bundle + 1)`."""

    columns: Array
    """int32 (2, columns, ROWS): those of the rows, and those of the cases."""

    slots: Array
    """uint64 (ROWS,)."""

    cases: Array
    """int64 (3, n): each case's row and donor; and the case of each variant of each row."""

    sums: Array
    """int64 (outputs, ROWS + n): those of the rows, then those of the cases."""


@portable
def with_part(key: Any, part: Any) -> Any:
    """CatBoost's hash of a key so far and its next part. Both are uint64."""
    return _MULTIPLIER * (key + _MULTIPLIER * part)


@portable
def _listed(model: Model, feature: Any, kind: int) -> slice:
    at = N_LISTS * feature + kind
    return slice(model.starts[at], model.starts[at + 1])


@optimised_alone
def _look_up(
    team: Team, model: Model, table: Any, count: Any, columns: Array, slots: Array
) -> None:
    """Fill the columns of a table's counters."""
    start, end = model.tables[table], model.tables[table + 1]
    for case in range(team.lane, count, team.lanes):
        slots[np.uint32(case)] = 0
    for part in range(start[0], end[0]):
        values = columns[model.tests[part, 0]]
        low, high = model.tests[part, 1], model.tests[part, 2]
        for case in range(team.lane, count, team.lanes):
            i = np.uint32(case)
            value = (
                wide(values[i]) if low > high else wide((values[i] >= low) & (values[i] <= high))
            )
            slots[i] = with_part(slots[i], np.uint64(value))
    keys, n_slots = model.keys[start[1] :], end[1] - start[1]
    mask = np.uint64(n_slots - 1)
    for case in range(team.lane, count, team.lanes):
        key = slots[np.uint32(case)]
        slot = key & mask
        while min(keys[slot] ^ key, keys[slot] ^ _EMPTY):
            slot = (slot + np.uint64(1)) & mask
        slots[np.uint32(case)] = slot
    for counter in range(end[2] - start[2]):
        values, bins = columns[start[2] + counter], model.bins[start[3] + counter * n_slots :]
        for case in range(team.lane, count, team.lanes):
            values[np.uint32(case)] = bins[slots[np.uint32(case)]]


@portable
def _level(model: Model, test: Any, columns: Array) -> tuple[Array, Any, Any]:
    at = np.uint64(test)
    return columns[np.uint32(model.tests[at, 0])], model.tests[at, 1], model.tests[at, 2]


@portable
def _passes(level: tuple[Array, Any, Any], case: Any) -> Any:
    values, low, high = level
    return np.int32((values[case] >= low) & (values[case] <= high))


@optimised_alone
def _add_tree(
    team: Team, model: Model, tree: Any, count: Any, columns: Array, sums: Array, first: Any
) -> None:
    """Add each case's leaf to `sums[:, first + case]`."""
    reached, start = team.shared, model.trees[tree, 0]
    for test in range(start, model.trees[tree + 1, 0], LEVELS):
        top, middle = _level(model, test, columns), _level(model, test + 1, columns)
        bottom, earlier = _level(model, test + 2, columns), np.int32(-1 if test > start else 0)
        for case in range(team.lane, count, team.lanes):
            i = np.uint32(case)
            bits = 4 * _passes(top, i) + 2 * _passes(middle, i) + _passes(bottom, i)
            reached[i] = np.int32(8 * (reached[i] & earlier) + bits)
    for output in range(len(sums)):
        leaves, out = model.leaves[output, model.trees[tree, 1] :], sums[output, first:]
        for case in range(team.lane, count, team.lanes):
            i = np.uint32(case)
            out[i] += leaves[np.uint32(reached[i])]


@portable
def _differ(values: Array, first: Any, second: Any, columns: Array) -> bool:
    for place in range(len(columns)):
        at = np.uint32(columns[place])
        if values[np.uint64(first), at] != values[np.uint64(second), at]:
            return True
    return False


@optimised_alone
def _list_cases(
    team: Team, values: Array, shuffled: Array, first_row: Any, n_rows: Any, donors: Array,
    first_donor: Any, sources: Array, cases: Array,
) -> Any:  # fmt: skip
    """Returns the position after this lane's last case. A row's own comes after its variants'
    in `cases[2]`."""
    rows, givers, case_of = cases[0], cases[1], cases[2]
    end, donor_step = wide(team.lane), 1 if donors.shape[1] > 1 else 0
    for row in range(team.lane, n_rows, team.lanes):
        own = end
        rows[own], givers[own], case_of[len(sources) * ROWS + row] = row, first_row + row, own
        end += team.lanes
        for variant in range(len(sources)):
            donor, case = donors[sources[variant], (first_donor + row) * donor_step], own
            while case < end and _differ(values, givers[np.uint64(case)], donor, shuffled):
                case += team.lanes
            if case == end:
                rows[end], givers[end] = row, donor
                end += team.lanes
            case_of[variant * ROWS + row] = case
        if end == own + team.lanes:  # Whatever sum is there will be added and taken away again.
            end = own
    return end


@optimised_alone
def _sum_cases(
    team: Team, model: Model, scratch: Scratch, feature: Any, values: Array, first: Any, count: Any
) -> None:
    """Sum the feature's trees for `count` cases. Feature 0 sums the rows themselves."""
    own, sums = scratch.columns[team.number, 0], scratch.sums[team.number]
    columns, at = scratch.columns[team.number, min(feature, 1)], first + ROWS * min(feature, 1)
    rows, givers = scratch.cases[team.number, 0, first:], scratch.cases[team.number, 1, first:]
    for column in model.members[_listed(model, feature, SHUFFLED)]:
        out = columns[column]
        for case in range(team.lane, count, team.lanes):
            out[np.uint32(case)] = values[np.uint64(givers[np.uint32(case)]), np.uint32(column)]
    for column in model.members[_listed(model, feature, KEPT)]:
        out, kept = columns[column], own[column]
        for case in range(team.lane, count, team.lanes):
            out[np.uint32(case)] = kept[np.uint64(rows[np.uint32(case)])]
    for table in model.members[_listed(model, feature, TABLES)]:
        _look_up(team, model, table, count, columns, scratch.slots[team.number])
    for output in range(len(sums)):
        for case in range(team.lane, count, team.lanes):
            sums[output, np.uint64(at + case)] = 0
    for tree in model.members[_listed(model, feature, TREES)]:
        _add_tree(team, model, tree, count, columns, sums, at)


@kernel(lanes=ROWS)
def symmetric_margins(
    team: Team, model: Model, bundles: Array, sources: Array, values: Array, first_row: int,
    donors: Array, scratch: Scratch, margins: Array,
) -> None:  # fmt: skip
    """Fill `margins[variant, output, i]` for the rows `values[first_row + i]`.

    A row of `bundles` has a feature, and the start and end of some of its variants. A team needs
    `ROWS` of shared memory.
    """
    _, n_outputs, n_rows = margins.shape
    cases, sums = scratch.cases[team.number], scratch.sums[team.number]
    for first in range(team.number * ROWS, n_rows, team.size * ROWS):
        count = min(ROWS, n_rows - first)
        for row in range(team.lane, count, team.lanes):
            cases[1, row] = first_row + first + row
        _sum_cases(team, model, scratch, wide(0), values, wide(0), count)
        for bundle in range(len(bundles)):
            feature, start, stop = bundles[bundle, 0], bundles[bundle, 1], bundles[bundle, 2]
            shuffled, drawn = model.members[_listed(model, feature, SHUFFLED)], sources[start:stop]
            end = _list_cases(
                team, values, shuffled, first_row + first, count, donors, first, drawn, cases
            )
            for case in range(0, end - team.lane, ROWS):
                _sum_cases(team, model, scratch, feature, values, case, min(ROWS, end - case))
            own = cases[2, len(drawn) * ROWS :]
            for output in range(n_outputs):
                whole, parts = sums[output], sums[output, ROWS:]
                unit, base = model.scales[output, 0], model.scales[output, 1]
                for variant in range(len(drawn)):
                    out, new = margins[start + variant, output, first:], cases[2, variant * ROWS :]
                    for row in range(team.lane, count, team.lanes):
                        i = np.uint32(row)
                        change = parts[np.uint64(new[i])] - parts[np.uint64(own[i])]
                        out[i] = (whole[i] + change) * unit + base
