"""Shuffled rows against a model's stored points: sums of kernels, and nearest neighbours.

A distance or a dot product has one term for each column. Both kernels find the sum of the terms
outside a feature once for a row, and add the feature's own for each of its variants. A team takes
a row, and its lanes share the runs of variants. Points are stored by column, and taken in chunks.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, kernel, portable, wide

CHUNK = 256
"""The points that are worked on at a time, so that a lane's scratch stays in the first cache."""

DOT_PRODUCT = 0.0
"""In place of the power of a distance."""

WANTED, DONE = -1, -2
"""What is to be done for a variant of a row. Any other number is a variant that it equals."""

_POWERS_OF_2 = tuple(math.log(2) ** order / math.factorial(order) for order in range(13))
"""The series of 2 ** x, which is within 2e-16 between -0.5 and 0.5."""


class Runs(NamedTuple):
    """Stretches of variants that shuffle the same columns."""

    table: Array
    """int32 (runs, 4): the first variant and the end, then the start and end in `columns`."""

    columns: Array
    """int32, ascending within a run."""

    sources: Array
    """int32 (variants,): each one's row of the donors."""


class Machine(NamedTuple):
    points: Array
    """float64 (columns, points)."""

    scales: Array
    """float64 (columns,): the factor of each column's term."""

    degree: int
    constant: float
    """A kernel is `(dot product + constant) ** degree`, or with degree 0 `2 ** -(distance²)`."""

    weights: Array
    """float64 (sums, points)."""

    chunks: Array
    """int32 (chunks, 2 + sums): the first point and the end, then the output of each sum."""


@portable
def _donor(runs: Runs, donors: Array, variant: Any, row: Any) -> Any:
    return donors[runs.sources[variant], row if donors.shape[1] > 1 else 0]


@portable
def _term(value: Any, point: Any, power: Any) -> Any:
    if power == 2:
        return (value - point) * (value - point)
    return abs(value - point) if power == 1 else abs(value - point) ** power


@portable
def _add_terms(
    out: Array, sums: Array, points: Array, value: Any, scale: Any, power: Any, first: Any,
    step: Any,
) -> None:  # fmt: skip
    """`out = sums + scale * terms`. Each kind of term has its own loop, so that it vectorises."""
    value = np.float64(value)
    if power == 2:
        for point in range(first, len(points), step):
            i = np.uint64(point)
            out[i] = sums[i] + scale * _term(value, points[i], 2)
    elif power == 1:
        for point in range(first, len(points), step):
            i = np.uint64(point)
            out[i] = sums[i] + scale * _term(value, points[i], 1)
    elif power == DOT_PRODUCT:
        for point in range(first, len(points), step):
            i = np.uint64(point)
            out[i] = sums[i] + scale * value * points[i]
    else:
        for point in range(first, len(points), step):
            i = np.uint64(point)
            out[i] = sums[i] + scale * _term(value, points[i], power)


@portable
def _power_of_half(x: Any) -> Any:
    """`2 ** -x` for x >= 0, and 0 beyond 1,022.5. A call of `exp` would not vectorise."""
    x = x if x < 1023.0 else 1023.0
    whole = np.int32(x + 0.5)
    part, c = np.float64(whole) - x, _POWERS_OF_2
    square = part * part
    even = ((((c[12] * square + c[10]) * square + c[8]) * square + c[6]) * square + c[4]) * square
    odd = ((((c[11] * square + c[9]) * square + c[7]) * square + c[5]) * square + c[3]) * square
    series = ((even + c[2]) * square + (odd + c[1]) * part) + 1.0
    return series * np.int64((1023 - np.int64(whole)) << 52).view(np.float64)


@portable
def _apply_kernel(machine: Machine, sums: Array, count: Any, out: Array) -> None:
    if machine.degree == 0:
        for point in range(count):
            out[point] = _power_of_half(sums[point])
        return
    for point in range(count):
        out[point] = sums[point] + machine.constant
    for _ in range(machine.degree - 1):
        for point in range(count):
            out[point] *= sums[point] + machine.constant


@portable
def _mark_repeats(
    runs: Runs, run: Array, values: Array, donors: Array, row: Any, plan: Array
) -> None:
    """Point each wanted variant at any earlier one that gives the row the same values."""
    for variant in range(run[0], run[1]):
        for earlier in range(run[0], variant if plan[variant] == WANTED else 0):
            same = plan[earlier] == WANTED
            mine, other = _donor(runs, donors, variant, row), _donor(runs, donors, earlier, row)
            for at in range(run[2], run[3]):
                same = same and values[mine, runs.columns[at]] == values[other, runs.columns[at]]
            if same:
                plan[variant] = earlier


@kernel(lanes=32, reorder_sums=True)
def sum_kernels(
    team: Team, machine: Machine, runs: Runs, values: Array, first_row: int, donors: Array,
    plans: Array, partial: Array, scratch: Array, sums: Array,
) -> None:  # fmt: skip
    """Add to `sums[variant, output, i]`, for the rows `values[first_row + i]`, wherever
    `plans[i, variant]` is `WANTED`.

    No term is ever taken out of a sum, so an outlier leaves no rounding behind, and rows that are
    equal in a variant get equal sums. `partial` is float64 (teams, 2, columns + 1, CHUNK), for the
    sums of the columns before and from each. `scratch` is float64 (teams, lanes, 3, CHUNK).
    """
    points, scales, width = machine.points, machine.scales, len(machine.points)
    power = 2.0 if machine.degree == 0 else DOT_PRODUCT
    before, after = partial[team.number, 0], partial[team.number, 1]
    mine = scratch[team.number, team.lane]
    for row in range(team.number, len(plans), team.size):
        own, plan = values[first_row + row], plans[row]
        for number in range(team.lane, len(runs.table), team.lanes):
            _mark_repeats(runs, runs.table[number], values, donors, row, plan)
        team.wait()
        # The sums that wanted runs need. The baseline's are those before the last column.
        most_before, least_after = wide(0), wide(width)
        for number in range(len(runs.table)):
            run = runs.table[number]
            if _is_wanted(run, plan):
                low, high = _span(runs, run, width)
                most_before, least_after = max(most_before, low), min(least_after, high)

        for number in range(len(machine.chunks)):
            chunk = machine.chunks[number]
            start, stop = chunk[0], chunk[1]
            for point in range(team.lane, stop - start, team.lanes):
                before[0, point] = after[width, point] = 0.0
            for c in range(most_before):
                terms = points[c, start:stop], own[c], scales[c], power
                _add_terms(before[c + 1], before[c], *terms, team.lane, team.lanes)
            for c in range(width - 1, least_after - 1, -1):
                terms = points[c, start:stop], own[c], scales[c], power
                _add_terms(after[c], after[c + 1], *terms, team.lane, team.lanes)
            team.wait()
            for which in range(team.lane, len(runs.table), team.lanes):
                run = runs.table[which]
                if not _is_wanted(run, plan):
                    continue
                (low, high), rest, at = _span(runs, run, width), wide(0), wide(run[2])
                for point in range(stop - start):
                    mine[0, point] = before[low, point] + after[high, point]
                # A sum moves between rows of the scratch, as a loop in place would not vectorise.
                for c in range(low, high):
                    if runs.columns[at] == c:
                        at += 1
                        continue
                    terms = points[c, start:stop], own[c], scales[c], power
                    _add_terms(mine[(rest + 1) % 3], mine[rest], *terms, 0, 1)
                    rest = (rest + 1) % 3
                for variant in range(run[0], run[1]):
                    if plan[variant] != WANTED:
                        continue
                    given = values[_donor(runs, donors, variant, row)]
                    now, free, other = rest, (rest + 1) % 3, (rest + 2) % 3
                    for at in range(wide(run[2]), wide(run[3])):
                        c = wide(runs.columns[at])
                        moved = points[c, start:stop], given[c], scales[c], power
                        _add_terms(mine[free], mine[now], *moved, 0, 1)
                        now, free, other = free, other, free
                    kernels = mine[free]
                    _apply_kernel(machine, mine[now], stop - start, kernels)
                    for output in range(len(machine.weights)):
                        weights, total = machine.weights[output, start:stop], 0.0
                        for point in range(len(weights)):
                            total += weights[point] * kernels[point]
                        sums[variant, chunk[2 + output], row] += total
            team.wait()

        for variant in range(team.lane, len(plan), team.lanes):
            for output in range(sums.shape[1] if plan[variant] >= 0 else 0):
                sums[variant, output, row] = sums[plan[variant], output, row]


@portable
def _is_wanted(run: Array, plan: Array) -> bool:
    wanted = False
    for variant in range(run[0], run[1]):
        wanted |= plan[variant] == WANTED
    return wanted


@portable
def _span(runs: Runs, run: Array, width: Any) -> tuple[Any, Any]:
    """A run's first column, and the end of its last."""
    if run[2] == run[3]:
        return wide(width), wide(width)
    return wide(runs.columns[run[2]]), wide(runs.columns[run[3] - 1] + 1)


@portable
def _insert(distances: Array, points: Array, last: Any, distance: Any, point: Any) -> None:
    """Into a list that ascends up to position `last`, whose entry is lost."""
    place = wide(last)
    while place > 0 and distances[np.uint64(place - 1)] > distance:
        here, previous = np.uint64(place), np.uint64(place - 1)
        distances[here], points[here] = distances[previous], points[previous]
        place -= 1
    distances[np.uint64(place)], points[np.uint64(place)] = distance, point


@portable
def _try_candidates(
    points: Array, power: Any, runs: Runs, run: Array, values: Array, donors: Array, row: Any,
    candidates: Array, rests: Array, trials: Array, distances: Array, nearest: Array,
) -> Any:  # fmt: skip
    """Let each variant keep its nearest. Returns the distance that a point must now beat."""
    bound, last = 0.0, distances.shape[1] - 1
    for variant in range(run[0], run[1]):
        given, sums = values[_donor(runs, donors, variant, row)], rests
        for at in range(run[2], run[3]):
            column, value = points[runs.columns[at]], np.float64(given[runs.columns[at]])
            for i in range(len(candidates)):
                trials[i] = sums[i] + _term(value, column[np.uint32(candidates[i])], power)
            sums = trials
        kept, found = distances[variant], nearest[variant]
        worst = kept[last]
        for i in range(len(candidates)):
            if sums[i] < worst:
                _insert(kept, found, last, sums[i], candidates[i])
                worst = kept[last]
        bound = max(bound, worst)
    return bound


@kernel(lanes=32)
def find_neighbours(
    team: Team, points: Array, power: float, afresh: bool, runs: Runs, values: Array,
    first_row: int, donors: Array, wholes: Array, seeds: Array, seed_distances: Array,
    scratch: Array, listed: Array, distances: Array, nearest: Array,
) -> None:  # fmt: skip
    """Fill `nearest[i, variant]` with the nearest points to the rows `values[first_row + i]`, and
    `distances` with their sums of terms, which ascend.

    The row's own nearest points, the seeds, give each variant a first list. Only a point whose
    other terms alone beat some variant's list is then tried. A feature's terms are subtracted,
    which leaves their rounding; `afresh` sums the lists' distances again from the values.

    Scratch: `wholes` is float64 (teams, 2, points); `seeds` int32 and `seed_distances` float64
    (teams, seeds); `scratch` float64 (teams, lanes, 4, size) and `listed` int32 (teams, lanes,
    size), where size is at least the seeds and 2 * CHUNK.
    """
    width, n_points = points.shape
    whole, near = wholes[team.number, width % 2], seed_distances[team.number]
    seeded, candidates = seeds[team.number], listed[team.number, team.lane]
    mine = scratch[team.number, team.lane]
    rests, trials = mine[2], mine[3]
    for row in range(team.number, len(distances), team.size):
        own, sums = values[first_row + row], wholes[team.number]
        for point in range(team.lane, n_points, team.lanes):
            sums[0, point] = 0.0
        for c in range(width):
            terms = points[c], own[c], 1.0, power
            _add_terms(sums[1 - c % 2], sums[c % 2], *terms, team.lane, team.lanes)
        team.wait()
        if team.lane == 0:
            for seed in range(len(near)):
                near[seed] = np.inf
            for point in range(n_points):
                if whole[point] < near[len(near) - 1]:
                    _insert(near, seeded, len(near) - 1, whole[point], point)
            for seed in range(len(near)):
                whole[seeded[seed]] = np.inf  # No seed is tried twice.
        team.wait()

        for number in range(team.lane, len(runs.table), team.lanes):
            run, lists = runs.table[number], (distances[row], nearest[row])
            shuffle = points, power, runs, run, values, donors, row
            for variant in range(run[0], run[1]):
                for place in range(distances.shape[2]):
                    distances[row, variant, place] = np.inf
            for seed in range(len(near)):
                rests[seed] = near[seed]
                for at in range(run[2], run[3]):
                    c = runs.columns[at]
                    rests[seed] -= _term(np.float64(own[c]), points[c, seeded[seed]], power)
            bound, count = _try_candidates(*shuffle, seeded, rests, trials, *lists), wide(0)
            for start in range(0, n_points, CHUNK):
                stop = min(start + CHUNK, n_points)
                rest = whole[start:stop]
                for at in range(run[2], run[3]):
                    c, out = runs.columns[at], mine[at % 2]
                    _add_terms(out, rest, points[c, start:stop], own[c], -1.0, power, 0, 1)
                    rest = out
                for point in range(stop - start):  # With no branch, which would be mispredicted.
                    value = rest[np.uint64(point)]
                    rests[np.uint64(count)], candidates[np.uint64(count)] = value, start + point
                    count += wide(value < bound)
                if count > CHUNK // 4 or stop == n_points:
                    bound = _try_candidates(*shuffle, candidates[:count], rests, trials, *lists)
                    count = wide(0)
            for variant in range(run[0], run[1] if afresh else 0):
                given = values[_donor(runs, donors, variant, row)]
                kept, found = distances[row, variant], nearest[row, variant]
                for place in range(len(kept)):
                    total, at, neighbour = 0.0, wide(run[2]), found[place]
                    for c in range(width):
                        is_given = at < run[3] and runs.columns[at] == c
                        at += wide(is_given)
                        value = np.float64(given[c] if is_given else own[c])
                        total += _term(value, points[c, neighbour], power)
                    _insert(kept, found, place, total, neighbour)
        team.wait()
