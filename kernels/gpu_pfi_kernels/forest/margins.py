"""Scales a forest's int32 sums to margins, shaped (variants, outputs, rows).

An output has one sum, or a second for the remainders where 31 bits are too few. Each is a channel.
`scales[output]` holds the unit of its first channel, that of its second or 0, and its base.
"""

from typing import Any

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, kernel, portable

SIDE = 64
"""The rows, and the variants, of a square that is transposed in shared memory. That lets
neighbouring lanes both read and write neighbouring addresses."""

SQUARE = SIDE * (SIDE + 1)
"""A square's int32 for each channel. The extra column avoids bank conflicts."""


@portable
def _margin(high: Any, low: Any, scale: tuple[Any, Any, Any], divisor: Any) -> Any:
    coarse, fine, base = scale
    total = high * coarse + low * fine
    return (total if divisor == 1 else total / divisor) + base


@kernel()
def to_margins(team: Team, sums: Array, scales: Array, divisor: float, margins: Array) -> None:
    """Scale the sums of `steps`, which are shaped (variants, channels, rows)."""
    n_variants, n_outputs, n_rows = margins.shape
    per_output = sums.shape[1] // n_outputs
    for output in range(n_outputs):
        scale = scales[output, 0], scales[output, 1], scales[output, 2]
        for variant in range(team.number, n_variants, team.size):
            out, high = margins[variant, output], sums[variant, output * per_output]
            low = sums[variant, (output + 1) * per_output - 1]
            for row in range(team.lane, n_rows, team.lanes):
                at = np.uint64(row)
                out[at] = _margin(high[at], low[at], scale, divisor)


@kernel()
def transpose_to_margins(
    team: Team, sums: Array, scales: Array, divisor: float, margins: Array
) -> None:
    """Scale the sums of `trace` and `walk`, which are shaped (rows, channels, variants).

    It needs a `SQUARE` of shared memory for each channel of one output.
    """
    n_variants, n_outputs, n_rows = margins.shape
    per_output, n_across = sums.shape[1] // n_outputs, (n_variants - 1) // SIDE + 1
    for item in range(team.number, n_across * ((n_rows - 1) // SIDE + 1), team.size):
        first_row, first_variant = item // n_across * SIDE, item % n_across * SIDE
        for output in range(n_outputs):
            for part in range(per_output):
                channel = np.uint32(output * per_output + part)
                for cell in range(team.lane, SIDE * SIDE, team.lanes):
                    down, across = np.uint32(cell) // SIDE, np.uint32(cell) % SIDE
                    # Clamping needs no branch, so a lane's loads are all under way at once.
                    row = np.uint64(min(first_row + down, n_rows - 1))
                    variant = np.uint32(min(first_variant + across, n_variants - 1))
                    at = np.uint32(part * SQUARE + across * (SIDE + 1) + down)
                    team.shared[at] = sums[row, channel, variant]
            team.wait()
            scale = scales[output, 0], scales[output, 1], scales[output, 2]
            for cell in range(team.lane, SIDE * min(SIDE, n_variants - first_variant), team.lanes):
                across, down = np.uint32(cell) // SIDE, np.uint32(cell) % SIDE
                if first_row + down < n_rows:
                    at = np.uint32(across * (SIDE + 1) + down)
                    low = team.shared[np.uint32(at + (per_output - 1) * SQUARE)]
                    place = np.uint32(first_variant + across), output, np.uint64(first_row + down)
                    margins[place] = _margin(team.shared[at], low, scale, divisor)
            team.wait()
