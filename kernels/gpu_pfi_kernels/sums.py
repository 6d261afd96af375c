"""Reduces predictions, shaped (variants, outputs, rows), to the float64 sums that metrics need.

`sum_distances` serves losses and `count_labels` confusion matrices. In both, each lane writes its
own partial sums, so the totals are the same on every run. `sum_rows` sums over variants instead of
rows, for intervals and for each row's importance.
"""

from typing import Any, NamedTuple

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, all_threads, first_thread, kernel, portable

CHUNK = 32768
"""The rows that a team takes at a time, so that a few variants can occupy many teams."""

TOGETHER = 8
"""The variants that share each load of a target. Their sums are two tuples, kept in registers."""


@portable
def _distance(value: Any, target: Any, squared: bool) -> Any:
    difference = np.float64(value) - target
    return difference * difference if squared else abs(difference)


@portable
def _four(values: Array, first: Any, output: Any) -> tuple[Array, Array, Array, Array]:
    """Four variants from `first` on. The last variant stands in for any beyond it."""
    last = len(values) - 1
    return (
        values[min(first, last), output],
        values[min(first + 1, last), output],
        values[min(first + 2, last), output],
        values[min(first + 3, last), output],
    )


@portable
def _add_four(
    sums: tuple[Any, ...], four: tuple[Any, ...], row: Any, truth: Any, weight: Any, squared: bool
) -> tuple[Any, Any, Any, Any]:
    return (
        sums[0] + weight * _distance(four[0][row], truth, squared),
        sums[1] + weight * _distance(four[1][row], truth, squared),
        sums[2] + weight * _distance(four[2][row], truth, squared),
        sums[3] + weight * _distance(four[3][row], truth, squared),
    )


@portable
def _store_four(sums: tuple[Any, ...], first: Any, out: Array) -> None:
    """Store backwards, so that the last variant's own sum overwrites those of its stand-ins."""
    last = len(out) - 1
    out[min(first + 3, last)], out[min(first + 2, last)] = sums[3], sums[2]
    out[min(first + 1, last)], out[min(first, last)] = sums[1], sums[0]


@kernel(lanes=128, reorder_sums=True)
def sum_distances(
    team: Team, values: Array, targets: Array, weights: Array, first_row: int, squared: bool,
    partial: Array,
) -> None:  # fmt: skip
    """Sum weighted absolute or squared distances into `partial[variant, output, chunk, lane]`.

    `targets` (outputs, rows) and `weights` cover all rows. Empty weights are ones.
    """
    n_variants, n_outputs, n_rows = values.shape
    n_sets = (n_variants + TOGETHER - 1) // TOGETHER
    for item in range(team.number, n_sets * n_outputs * partial.shape[2], team.size):
        first, rest = item % n_sets * TOGETHER, item // n_sets
        output, chunk = rest % n_outputs, rest // n_outputs
        some, more = _four(values, first, output), _four(values, first + 4, output)
        truths = targets[output]
        some_sums = more_sums = (0.0, 0.0, 0.0, 0.0)
        for offset in range(team.lane, min(CHUNK, n_rows - chunk * CHUNK), team.lanes):
            row = np.uint64(chunk * CHUNK + offset)
            truth = truths[np.uint64(first_row) + row]
            weight = weights[np.uint64(first_row) + row] if len(weights) else 1.0
            some_sums = _add_four(some_sums, some, row, truth, weight, squared)
            more_sums = _add_four(more_sums, more, row, truth, weight, squared)
        _store_four(more_sums, first + 4, partial[:, output, chunk, team.lane])
        _store_four(some_sums, first, partial[:, output, chunk, team.lane])


@kernel(lanes=32)
def count_labels(
    team: Team, labels: Array, truths: Array, weights: Array, first_row: int, partial: Array
) -> None:
    """Add weights into `partial[variant, predicted class, whether right, chunk, lane]`."""
    n_variants, _, n_rows = labels.shape
    n_chunks = partial.shape[3]
    for item in range(team.number, n_variants * n_chunks, team.size):
        variant, chunk = np.uint64(item % n_variants), item // n_variants
        for row in range(chunk * CHUNK + team.lane, min((chunk + 1) * CHUNK, n_rows), team.lanes):
            label, at = labels[variant, 0, np.uint64(row)], np.uint64(first_row + row)
            right = np.uint32(label == truths[at])
            weight = weights[at] if len(weights) else 1.0
            partial[variant, np.uint32(label), right, np.uint64(chunk), team.lane] += weight


class RowSums(NamedTuple):
    """float64 sums of each row's change in loss, over a feature's variants."""

    baseline: Array
    """(rows,): the loss that the changes are from."""

    received: Array
    """(features, rows): for the row that got a donor's value."""

    donated: Array
    """(features, rows): the receiver's weighted change, credited to its donor."""

    squares: Array
    """(features, lanes): the squares of the weighted changes."""


@kernel(reorder_sums=True)
def sum_rows(
    team: Team, values: Array, targets: Array, weights: Array, first_row: int, squared: bool,
    scale: float, features: Array, shares: Array, sources: Array, donors: Array, sums: RowSums,
    losses: Array,
) -> None:  # fmt: skip
    """Add each variant's changes in the rows' losses to `sums`, weighted by its share.

    A row's loss is `scale` times its summed distances. The baseline, feature -1, must come first.
    With empty `targets`, the one output is the loss itself, which may then be negative.
    `losses` is float64 scratch for each row. Each step has its own loop, so that most vectorise.
    """
    n_variants, n_outputs, n_rows = values.shape
    first, step, baseline = first_thread(team), all_threads(team), sums.baseline[first_row:]
    for variant in range(n_variants):
        feature, share, mine = features[variant], shares[variant], donors[sources[variant]]
        for output in range(n_outputs):
            predicted, truths = values[variant, output], targets[output, first_row:]
            for row in range(first, n_rows if len(truths) else 0, step):
                i = np.uint64(row)
                losses[i] = _distance(predicted[i], truths[i], squared) + (
                    losses[i] if output else 0.0
                )
            for row in range(first, 0 if len(truths) else n_rows, step):
                losses[np.uint64(row)] = predicted[np.uint64(row)]
        if feature < 0:
            for row in range(first, n_rows, step):
                baseline[np.uint64(row)] = losses[np.uint64(row)]
            continue
        received, squares = sums.received[feature, first_row:], 0.0
        for row in range(first, n_rows, step):
            i = np.uint64(row)
            losses[i] = share * scale * (losses[i] - baseline[i])
            team.add(received, i, losses[i])  # Launches on other streams add to the same rows.
        for row in range(first, n_rows if len(weights) else 0, step):
            losses[np.uint64(row)] *= weights[np.uint64(first_row + row)]
        for row in range(first, n_rows, step):
            squares += losses[np.uint64(row)] * losses[np.uint64(row)]
        team.add(sums.squares[feature], team.lane, squares / share)
        donated = sums.donated[feature]
        for row in range(first, n_rows if len(mine) == n_rows else 0, step):
            team.add(donated, np.uint64(mine[np.uint64(row)]), losses[np.uint64(row)])
