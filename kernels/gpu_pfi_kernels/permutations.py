"""Random permutations from a counter-based generator, the same on every device.

Few rows get a Fisher-Yates shuffle. More get a Feistel network: a keyed bijection of a range a
little larger than the rows, applied again until the result is a row (cycle walking). That gives
any row's donor with no table, so tiles, threads and workers each compute their own part.
"""

from typing import Any

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, all_threads, first_thread, kernel, portable

LARGEST_SHUFFLED = 1024
"""A Feistel network is not uniform on small domains, and Fisher-Yates is serial on large ones."""

ROUNDS = 5
"""Each moves both halves, so there are ten Feistel rounds, as in the FF1 cipher for small domains.
Changing either constant changes the shuffles of every seed."""


@portable
def _mix(value: Any, counter: Any) -> Any:
    """The SplitMix64 output at `counter` of the sequence that starts at `value`."""
    state = np.uint64(value) + np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


@portable
def _below(limit: Any, key: Any, counter: Any) -> Any:
    """A random integer in [0, limit), by scaling 32 random bits."""
    return ((_mix(key, counter) >> np.uint64(32)) * np.uint64(limit)) >> np.uint64(32)


@portable
def _scramble(half: Any, key: Any) -> Any:
    """MurmurHash3's finaliser. It keeps to 32 bits, so that the CPU does eight rows at once."""
    state = np.uint32(half ^ key)
    state = np.uint32(np.uint32(state ^ (state >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    state = np.uint32(np.uint32(state ^ (state >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(state ^ (state >> np.uint32(16)))


@portable
def _round(position: Any, keys: Any, low_bits: Any, high_size: Any) -> Any:
    """A keyed bijection of [0, high_size << low_bits): each half moves by a hash of the other."""
    low_mask = np.uint32((np.uint64(1) << low_bits) - np.uint64(1))
    low, high = np.uint32(np.uint32(position) & low_mask), np.uint32(position >> low_bits)
    step = np.uint64(_scramble(low, np.uint32(keys))) * np.uint64(high_size)
    high = np.uint32(high + np.uint32(step >> np.uint64(32)))
    high = min(high, np.uint32(high - high_size))  # A modulo, since a negative difference wraps.
    low = np.uint32(np.uint32(low + _scramble(high, np.uint32(keys >> np.uint64(32)))) & low_mask)
    return (np.uint64(high) << low_bits) | np.uint64(low)


@kernel()
def shuffle(team: Team, keys: Array, donors: Array) -> None:
    """Fill `donors[r]` with the whole permutation `keys[r]`, of up to `LARGEST_SHUFFLED` rows."""
    n_repeats, n_rows = donors.shape
    for repeat in range(first_thread(team), n_repeats, all_threads(team)):
        for row in range(n_rows):
            other = _below(row + 1, keys[repeat], row)
            donors[repeat, row] = donors[repeat, other]
            donors[repeat, other] = row


@kernel()
def permute(team: Team, keys: Array, n_rows: int, first_row: int, donors: Array) -> None:
    """Fill `donors[r, i]` with the donor of row `first_row + i` in the permutation `keys[r]`.

    It is for more than `LARGEST_SHUFFLED` rows. A job compiles only the kernel that it needs.
    """
    n_repeats, width = donors.shape
    # A position splits into a low half of `bits` bits and a high half below `high_size`.
    bits = 0
    while (1 << (2 * bits)) < n_rows:
        bits += 1
    low_bits, high_size = np.uint64(bits), np.uint32(((n_rows - 1) >> bits) + 1)
    first, step = first_thread(team), all_threads(team)
    for repeat in range(n_repeats):
        key, mine = keys[repeat], donors[repeat]
        for row in range(first, width, step):
            mine[np.uint64(row)] = first_row + row
        for number in range(ROUNDS):
            round_keys = _mix(key, number)
            for row in range(first, width, step):
                at = np.uint64(row)
                mine[at] = _round(np.uint64(mine[at]), round_keys, low_bits, high_size)
        for row in range(first, width, step):
            donor = np.uint64(mine[np.uint64(row)])
            while donor >= np.uint64(n_rows):  # Walk the cycle until it comes back to a row.
                for number in range(ROUNDS):
                    donor = _round(donor, _mix(key, number), low_bits, high_size)
                mine[np.uint64(row)] = donor
