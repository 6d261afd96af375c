"""The weighted median of some trees' leaves, whose numbers are packed into words.

A shuffle moves a row to another leaf in few trees. So the first variant's median is found in full.
Each other variant corrects the weight below it for the trees that differ, and goes on from there.
A leaf's rank is its place among all trees' leaves, in order of value.
"""

from typing import Any, NamedTuple

import numpy as np

from gpu_pfi_kernels.kernel import Array, Team, all_threads, first_thread, kernel, portable, wide

WORD, SHIFT, NUMBER, WEIGHT = range(4)

MOST_TRIED_BITS = 6
"""With more leaves in a tree, going through the trees finds a row's next leaf sooner than trying
rank after rank does."""


class Leaves(NamedTuple):
    values: Array
    fields: Array
    """By rank: float64, and int64 (leaves, 4). A row is in a leaf if it has that leaf's `NUMBER` in
    its `WORD`, from bit `SHIFT` on."""

    ranks: Array
    firsts: Array
    """int64: the ranks tree by tree, and where each tree's start."""

    half: int
    """Of the trees' summed weights."""

    bits: int
    in_a_word: int
    """The bits of a leaf's number, and how many trees share a word."""


@portable
def _weight(leaves: Leaves, words: Array, rank: Any) -> Any:
    """That of the leaf's tree if the row is in this leaf, else 0."""
    at, mask = np.uint64(rank), (wide(1) << leaves.bits) - 1
    word = wide(words[np.uint64(leaves.fields[at, WORD])])
    is_in = (word >> leaves.fields[at, SHIFT]) & mask == leaves.fields[at, NUMBER]
    return leaves.fields[at, WEIGHT] * wide(is_in)


@portable
def _next(leaves: Leaves, words: Array, rank: Any, step: Any) -> Any:
    """A rank beyond this one, with none of the row's leaves in between."""
    if leaves.bits <= MOST_TRIED_BITS:
        return rank + step
    mask, nearest = (wide(1) << leaves.bits) - 1, wide(len(leaves.ranks))
    for number in range(len(words)):
        word, first = wide(words[number]), number * leaves.in_a_word
        for tree in range(first, min(first + leaves.in_a_word, len(leaves.firsts))):
            away = step * (leaves.ranks[leaves.firsts[tree] + (word & mask)] - rank)
            nearest = min(nearest, away if away > 0 else nearest)
            word >>= leaves.bits
    return rank + step * nearest


@portable
def _median(leaves: Leaves, words: Array, rank: Any, below: Any) -> Any:
    """From any rank and the weight below it, the median's rank and the weight below that."""
    while below >= leaves.half:
        rank = _next(leaves, words, rank, wide(-1))
        below -= _weight(leaves, words, rank)
    weight = _weight(leaves, words, rank)
    while below + weight < leaves.half:
        below += weight
        rank = _next(leaves, words, rank, wide(1))
        weight = _weight(leaves, words, rank)
    return rank, below


@kernel()
def weighted_median(team: Team, leaves: Leaves, words: Array, medians: Array) -> None:
    """`words` is shaped (variants, words, rows), and `medians` (variants, 1, rows)."""
    n_variants, n_words, n_rows = words.shape
    mask = (wide(1) << leaves.bits) - 1
    for row in range(first_thread(team), n_rows, all_threads(team)):
        own, own_below = _median(leaves, words[0, :, row], wide(0), wide(0))
        for variant in range(n_variants):
            below = own_below
            for number in range(n_words):
                old, new = wide(words[0, number, row]), wide(words[variant, number, row])
                tree = number * leaves.in_a_word
                while old != new:
                    first = leaves.firsts[tree]
                    was, rank = (
                        leaves.ranks[first + (old & mask)],
                        leaves.ranks[first + (new & mask)],
                    )
                    below += leaves.fields[rank, WEIGHT] * (wide(rank < own) - wide(was < own))
                    old, new, tree = old >> leaves.bits, new >> leaves.bits, tree + 1
            rank, _ = _median(leaves, words[variant, :, row], own, below)
            medians[variant, 0, row] = leaves.values[rank]
