"""The weighted median of some trees' leaves, whose numbers are packed into words.

A shuffle moves a row to another leaf in few trees. So the first variant's median is found in full,
and each other variant corrects the weights on either side of it for the trees that differ.
"""

from typing import Any, NamedTuple

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, all_threads, first_thread, kernel, portable, wide


class Leaves(NamedTuple):
    values: Array
    """float64, tree by tree."""

    firsts: Array
    weights: Array
    """int64, for each tree: where its values start, and its weight."""

    bits: int
    in_a_word: int
    """The bits of a leaf's number, and how many trees share a word."""


@portable
def _walk(leaves: Leaves, words: Array, median: Any, below: Any, up_to: Any, half: Any) -> Any:
    """Go from leaf to leaf until less than `half` of the weight is below `median`, and at least
    that much is up to it. Returns the median with those two weights."""
    mask, n_trees = (wide(1) << leaves.bits) - 1, len(leaves.weights)
    while below >= half or up_to < half:
        sign = 1.0 if up_to < half else -1.0
        start, nearest, weight = sign * median, np.inf, wide(0)
        for number in range(len(words)):
            word, first = wide(words[number]), number * leaves.in_a_word
            for tree in range(first, min(first + leaves.in_a_word, n_trees)):
                at = np.uint64(tree)
                value = sign * leaves.values[np.uint64(leaves.firsts[at] + (word & mask))]
                value = value if value > start else np.inf
                weight = weight * (value >= nearest) + leaves.weights[at] * (value <= nearest)
                nearest = min(value, nearest)
                word >>= leaves.bits
        median = sign * nearest
        if sign > 0:
            below, up_to = up_to, up_to + weight
        else:
            below, up_to = below - weight, below
    return median, below, up_to


@kernel()
def weighted_median(team: Team, leaves: Leaves, words: Array, medians: Array) -> None:
    """`words` is shaped (variants, words, rows), and `medians` (variants, 1, rows)."""
    n_variants, n_words, n_rows = words.shape
    mask, total = (wide(1) << leaves.bits) - 1, wide(0)
    for tree in range(len(leaves.weights)):
        total += leaves.weights[tree]
    half = (total + 1) // 2
    for row in range(first_thread(team), n_rows, all_threads(team)):
        own, own_below, own_up_to = _walk(leaves, words[0, :, row], -np.inf, wide(0), wide(0), half)
        medians[0, 0, row] = own
        for variant in range(1, n_variants):
            below, up_to = own_below, own_up_to
            for number in range(n_words):
                old, new = wide(words[0, number, row]), wide(words[variant, number, row])
                tree = number * leaves.in_a_word
                while old != new:
                    if (old ^ new) & mask:
                        first, weight = leaves.firsts[tree], leaves.weights[tree]
                        was = leaves.values[first + (old & mask)]
                        value = leaves.values[first + (new & mask)]
                        below += weight * (wide(value < own) - wide(was < own))
                        up_to += weight * (wide(value <= own) - wide(was <= own))
                    old, new, tree = old >> leaves.bits, new >> leaves.bits, tree + 1
            found = _walk(leaves, words[variant, :, row], own, below, up_to, half)
            medians[variant, 0, row] = found[0]
