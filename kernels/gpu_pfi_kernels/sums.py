"""Predictions, shaped (variants, outputs, rows), to float64 sums.

Each lane writes its own partial sums, so they come out the same on every run.
"""

from typing import Any, NamedTuple

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, all_threads, first_thread, kernel, portable

CHUNK = 32768
"""The rows of one item."""

TOGETHER = 4
"""The variants of one item, which share each load of a target."""


@portable
def _distance(value: Any, target: Any, squared: bool) -> Any:
    difference = np.float64(value) - target
    return difference * difference if squared else abs(difference)


@kernel(lanes=128, reorder_sums=True)
def sum_distances(
    team: Team, values: Array, targets: Array, weights: Array, first_row: int, squared: bool,
    partial: Array,
) -> None:  # fmt: skip
    """Weighted absolute or squared distances into `partial[variant, output, chunk, lane]`.

    `targets` (outputs, rows) and `weights` cover all rows. Empty weights are ones.
    """
    n_variants, n_outputs, n_rows = values.shape
    n_chunks, last = partial.shape[2], n_variants - 1
    n_sets = (n_variants + TOGETHER - 1) // TOGETHER
    for item in range(team.number, n_sets * n_outputs * n_chunks, team.size):
        a, rest = item % n_sets * TOGETHER, item // n_sets
        b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
        output, chunk = rest % n_outputs, rest // n_outputs
        of_a, of_b = values[a, output], values[b, output]
        of_c, of_d = values[c, output], values[d, output]
        truths = targets[output]
        sum_a = sum_b = sum_c = sum_d = 0.0
        for offset in range(team.lane, min(CHUNK, n_rows - chunk * CHUNK), team.lanes):
            row = np.uint64(chunk * CHUNK + offset)
            truth = truths[np.uint64(first_row) + row]
            weight = weights[np.uint64(first_row) + row] if len(weights) else 1.0
            sum_a += weight * _distance(of_a[row], truth, squared)
            sum_b += weight * _distance(of_b[row], truth, squared)
            sum_c += weight * _distance(of_c[row], truth, squared)
            sum_d += weight * _distance(of_d[row], truth, squared)
        partial[d, output, chunk, team.lane] = sum_d
        partial[c, output, chunk, team.lane] = sum_c
        partial[b, output, chunk, team.lane] = sum_b
        partial[a, output, chunk, team.lane] = sum_a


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
    """A row's loss is `scale` times its summed distances. Feature -1, the baseline, comes first.

    `losses` is float64 scratch for each row. Each step has its own loop, so that most vectorise.
    """
    n_variants, n_outputs, n_rows = values.shape
    first, step, baseline = first_thread(team), all_threads(team), sums.baseline[first_row:]
    for variant in range(n_variants):
        feature, share, mine = features[variant], shares[variant], donors[sources[variant]]
        for output in range(n_outputs):
            predicted, truths = values[variant, output], targets[output, first_row:]
            for row in range(first, n_rows, step):
                i = np.uint64(row)
                losses[i] = _distance(predicted[i], truths[i], squared) + (
                    losses[i] if output else 0.0
                )
        if feature < 0:
            for row in range(first, n_rows, step):
                baseline[np.uint64(row)] = losses[np.uint64(row)]
            continue
        received, squares = sums.received[feature, first_row:], 0.0
        for row in range(first, n_rows, step):
            i = np.uint64(row)
            losses[i] = share * scale * (losses[i] - baseline[i])
            team.add(received, i, losses[i])  # launches on other streams add to the same rows
        for row in range(first, n_rows if len(weights) else 0, step):
            losses[np.uint64(row)] *= weights[np.uint64(first_row + row)]
        for row in range(first, n_rows, step):
            squares += losses[np.uint64(row)] * losses[np.uint64(row)]
        team.add(sums.squares[feature], team.lane, squares / share)
        donated = sums.donated[feature]
        for row in range(first, n_rows if len(mine) == n_rows else 0, step):
            team.add(donated, np.uint64(mine[np.uint64(row)]), losses[np.uint64(row)])
