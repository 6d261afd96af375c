"""Uniform permutations from a counter-based generator, the same on every device."""

from typing import Any

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, all_threads, first_thread, kernel, portable

# A Feistel network is not uniform on small domains, and Fisher-Yates is serial on large ones.
LARGEST_SHUFFLED = 1024
ROUNDS = 5


@portable
def _mix(value: Any, counter: Any) -> Any:
    """The SplitMix64 output at `counter` of the sequence that starts at `value`."""
    state = np.uint64(value) + np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@portable
def _below(limit: Any, key: Any, counter: Any) -> Any:
    return ((_mix(key, counter) >> np.uint64(32)) * np.uint64(limit)) >> np.uint64(32)


@portable
def _feistel(position: Any, key: Any, low_bits: Any, high_size: Any) -> Any:
    """A keyed bijection of [0, high_size << low_bits)."""
    low_mask = (np.uint64(1) << low_bits) - np.uint64(1)
    low, high = position & low_mask, position >> low_bits
    for step in range(ROUNDS):
        salt = np.uint64(step) << np.uint64(40)
        high += _below(high_size, key, low + salt)
        high = min(high, high - high_size)  # modulo, as the difference wraps when it is negative
        low = (low + _mix(~key, high + salt)) & low_mask
    return (high << low_bits) | low


@kernel()
def permute(team: Team, keys: Array, n_rows: int, first_row: int, donors: Array) -> None:
    """Fill `donors[r, i]` with the donor of row `first_row + i` in the permutation `keys[r]`.

    Up to `LARGEST_SHUFFLED` rows, `donors` must cover them all.
    """
    n_repeats, width = donors.shape
    if n_rows <= LARGEST_SHUFFLED:
        for repeat in range(first_thread(team), n_repeats, all_threads(team)):
            for row in range(n_rows):
                other = _below(row + 1, keys[repeat], row)
                donors[repeat, row] = donors[repeat, other]
                donors[repeat, other] = row
        return
    bits = 0
    while (1 << (2 * bits)) < n_rows:
        bits += 1
    low_bits, high_size = np.uint64(bits), np.uint64(((n_rows - 1) >> bits) + 1)
    for repeat in range(n_repeats):
        key = keys[repeat]
        for row in range(first_thread(team), width, all_threads(team)):
            donor = np.uint64(first_row + row)
            while True:  # the domain is a little larger than n_rows: follow the cycle back in
                donor = _feistel(donor, key, low_bits, high_size)
                if donor < np.uint64(n_rows):
                    break
            donors[repeat, row] = donor
