"""The layer after a network's first, for ReLU units and one shuffled column. For the CPU only.

Shuffling moves a row's units to `own + weights * change`. As array code that takes four passes over
every variant's units, which cost far more than a narrow last layer does. These loops store none.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numba
import numpy as np

from gpu_pfi_kernels.kernel import Array, Function, cached_jit, portable

ROWS = 32
"""So many rows' units stay in the first-level cache while all variants use them."""

FLIPS = 4
"""How many units `second_layer` corrects in one pass over its sums."""


class Rows(NamedTuple):
    """A block of a tile's rows."""

    values: Array
    first_row: int
    """They start at `values[first_row]`."""

    donors: Array
    """int64 (sources, the tile's rows), or (sources, 1)."""

    place: int
    """Where they start in the tile."""

    own: Array
    """(rows, units): the first layer's output with nothing shuffled."""


def _compiled(function: Function) -> Function:
    options = {"nogil": True, "_nrt": False, "no_cfunc_wrapper": True, "error_model": "numpy"}
    jit: Callable[..., Any] = numba.njit
    fastmath = {"reassoc", "contract", "nsz"}
    return cast(
        Function, cached_jit(jit, function, function.__name__, fastmath=fastmath, **options)
    )


@portable
def _fetch(rows: Rows, column: int, source: int, first: int, count: int, changes: Array) -> None:
    """Each row's change in a column. In a loop of their own, the scattered loads overlap."""
    if column < 0:
        for row in range(count):
            changes[row] = 0
        return
    step = 1 if rows.donors.shape[1] > 1 else 0
    donors = rows.donors[source, (rows.place + first) * step :]
    own, at = rows.values[rows.first_row + first :], np.uint64(column)
    for row in range(count):
        given = rows.values[np.uint64(donors[np.uint64(row * step)]), at]
        changes[row] = np.float64(given) - np.float64(own[row, at])


@_compiled
def last_layer(
    rows: Rows, weights: Array, variants: Array, last: Array, bias: Array, changes: Array,
    margins: Array,
) -> None:  # fmt: skip
    """Fill `margins[variant, output, row]` with `relu(units) @ last[output] + bias[output]`.

    `variants` is int32 (variants, 3): the place in `margins`, the column or -1, and the source.
    `changes` is scratch for `ROWS` values.
    """
    own, zero = rows.own, rows.own.dtype.type(0)
    for first in range(0, len(own), ROWS):
        count = min(ROWS, len(own) - first)
        for number in range(len(variants)):
            column = variants[number, 1]
            _fetch(rows, column, variants[number, 2], first, count, changes)
            slopes = weights[max(column, 0)]
            for output in range(len(last)):
                scale, out = last[output], margins[variants[number, 0], output]
                # Four rows share each load of the weights. The last row stands in for any beyond.
                for i in range(0, count, 4):
                    j, k, m = min(i + 1, count - 1), min(i + 2, count - 1), min(i + 3, count - 1)
                    a, b, c, d = own[first + i], own[first + j], own[first + k], own[first + m]
                    da, db, dc, dd = changes[i], changes[j], changes[k], changes[m]
                    ta = tb = tc = td = zero
                    for unit in range(len(scale)):
                        slope, weight = slopes[unit], scale[unit]
                        ta += weight * _relu(a[unit] + slope * da, zero)
                        tb += weight * _relu(b[unit] + slope * db, zero)
                        tc += weight * _relu(c[unit] + slope * dc, zero)
                        td += weight * _relu(d[unit] + slope * dd, zero)
                    at, base = rows.place + first, bias[output]
                    out[at + i], out[at + j] = ta + base, tb + base
                    out[at + k], out[at + m] = tc + base, td + base


@portable
def _relu(value: Any, zero: Any) -> Any:
    return value if value > zero else zero


class Scratch(NamedTuple):
    changes: Array
    """(variants, rows)."""

    flags: Array
    """uint8 (units,)."""

    candidates: Array
    flipped: Array
    """uint32 (units + FLIPS,)."""

    floats: Array
    """(3, units + FLIPS)."""

    sums: Array
    """(the second layer's units,)."""


@_compiled
def second_layer(
    rows: Rows, column: int, weights: Array, sources: Array, second: Array, start: Array,
    slope: Array, last: Array, scratch: Scratch, out: Array,
) -> None:  # fmt: skip
    """Fill `out[variant, row]` with the second layer's output; or, unless `last` is empty, with
    `relu(that) @ last`. `weights` are the column's own, and `second` that layer's.

    While no unit changes sign, the output is `start[row] + change * slope[row]`. Few units do, and
    each of those adds its row of `second` times the size of its new value.
    """
    own, zero, changes = rows.own, rows.own.dtype.type(0), scratch.changes
    flags, candidates, flipped = scratch.flags, scratch.candidates, scratch.flipped
    offsets, rates, sizes = scratch.floats[0], scratch.floats[1], scratch.floats[2]
    for variant in range(len(sources)):
        _fetch(rows, column, sources[variant], 0, len(own), changes[variant])
    for row in range(len(own)):
        units, lowest, highest, direction = own[row], zero, zero, slope[row]
        for variant in range(len(sources)):
            lowest = min(lowest, changes[variant, row])
            highest = max(highest, changes[variant, row])
        # A unit that keeps its sign at both extremes keeps it between them.
        for unit in range(len(units)):
            low, high = units[unit] + weights[unit] * lowest, units[unit] + weights[unit] * highest
            flags[unit] = (low > zero) != (high > zero)
        n_candidates = np.uint64(0)
        for unit in range(len(units)):  # These lists are made without a branch to mispredict.
            candidates[n_candidates] = unit
            n_candidates += np.uint64(flags[unit])
        for number in range(n_candidates):
            offset, rate = units[candidates[number]], weights[candidates[number]]
            is_on = offset > zero
            offsets[number], rates[number] = -offset if is_on else offset, -rate if is_on else rate

        for variant in range(len(sources)):
            change, n_flipped = changes[variant, row], np.uint64(0)
            for number in range(n_candidates):
                size = offsets[number] + rates[number] * change
                flipped[n_flipped], sizes[n_flipped] = candidates[number], size
                n_flipped += np.uint64(size > zero)
            for more in range(FLIPS):
                flipped[n_flipped + np.uint64(more)], sizes[n_flipped + np.uint64(more)] = 0, zero
            _correct(
                second, flipped, sizes, np.int64(n_flipped), start[row], direction, change, last,
                scratch.sums, out[variant, row],
            )  # fmt: skip


@portable
def _correct(
    second: Array, flipped: Array, sizes: Array, n_flipped: Any, start: Array, direction: Array,
    change: Any, last: Array, sums: Array, out: Array,
) -> None:  # fmt: skip
    zero, at, so_far = sums.dtype.type(0), 0, start
    while True:
        a, b = second[flipped[at]], second[flipped[at + 1]]
        c, d = second[flipped[at + 2]], second[flipped[at + 3]]
        sa, sb, sc, sd = sizes[at], sizes[at + 1], sizes[at + 2], sizes[at + 3]
        at += FLIPS
        if at >= n_flipped:
            break
        if at == FLIPS:
            for k in range(len(sums)):
                sums[k] = start[k] + sa * a[k] + sb * b[k] + sc * c[k] + sd * d[k]
        else:
            for k in range(len(sums)):
                sums[k] += sa * a[k] + sb * b[k] + sc * c[k] + sd * d[k]
        so_far = sums
    if len(last):
        total = zero
        for k in range(len(sums)):
            value = so_far[k] + sa * a[k] + sb * b[k] + sc * c[k] + sd * d[k]
            total += last[k] * _relu(value + change * direction[k], zero)
        out[0] = total
    else:
        for k in range(len(sums)):
            value = so_far[k] + sa * a[k] + sb * b[k] + sc * c[k] + sd * d[k]
            out[k] = value + change * direction[k]
