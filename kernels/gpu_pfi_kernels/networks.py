"""The layer after a network's first, for ReLU units and one shuffled column. For the CPU only.

Shuffling moves a row's units to `own + weights * change`. As array code that takes four passes over
every variant's units, which cost far more than a narrow last layer does. These loops store none.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numba
import numpy as np

from gpu_pfi_kernels.float_vectors import (
    LANES,
    add,
    add_product,
    load,
    past_zero,
    positive_bits,
    relu,
    repeated,
    store,
    zeros_like,
)
from gpu_pfi_kernels.kernel import Array, Function, cached_jit, portable, wide
from gpu_pfi_kernels.simd import trailing_zeros

ROWS = 32
"""So many rows' units stay in the first-level cache while all variants use them."""

SUMS = 4
"""`second_layer` keeps so many of its layer's units in registers, or twice as many."""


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


class Lines(NamedTuple):
    """While no unit changes sign, the second layer gives `start + change * slope`.

    All are contiguous. Zeros fill the first two up to a multiple of `LANES` units, and the others
    to a width that is one of `SUMS`.
    """

    units: Array
    """(rows, units): as `Rows.own`."""

    weights: Array
    """(features, units): the first layer's, of each feature's column."""

    second: Array
    """(units, width)."""

    starts: Array
    """(rows, width)."""

    slopes: Array
    """(rows, features, width)."""


class Scratch(NamedTuple):
    changes: Array
    """(LANES, rows)."""

    flipping: Array
    """int64 (units,)."""

    vectors: Array
    """(2 + units + width, LANES)."""


@_compiled
def second_layer(
    rows: Rows, runs: Array, sources: Array, lines: Lines, last: Array, bias: Array,
    scratch: Scratch, out: Array,
) -> None:  # fmt: skip
    """Fill the tile's margins `out` with `relu(second layer) @ last[output] + bias[output]`. If
    `last` is empty, fill `out[variant in its run, row]` with the second layer's output.

    `runs` is int64 (runs, 4): the first variant, their count up to `LANES`, the column or -1, and
    the feature in `lines`. Each variant has a lane. Few units change sign, and each of those adds
    its row of `second` times the size of its new value.
    """
    changes, vectors, n_rows = scratch.changes, scratch.vectors, len(lines.units)
    n_units, width = lines.second.shape
    hidden = vectors[2 + n_units :]
    for number in range(len(runs)):
        first, count, feature = runs[number, 0], runs[number, 1], runs[number, 3]
        for lane in range(count):
            _fetch(rows, runs[number, 2], sources[first + lane], 0, n_rows, changes[lane])
        for lane in range(LANES):
            vectors[0, lane] = 0
        for row in range(n_rows):
            lowest = highest = changes[0, row]
            for lane in range(count):
                vectors[0, lane] = change = changes[lane, row]
                lowest, highest = min(lowest, change), max(highest, change)
            vectors[1, 0], vectors[1, 1] = lowest, highest
            n_flipping = _find_flips(lines.units[row], lines.weights[feature], width, scratch)
            line = lines.starts[row], lines.slopes[row, feature]
            _add_flips(lines.second, *line, n_flipping, scratch, hidden)
            for output in range(len(last)):
                store(vectors, LANES, _last_sum(hidden, last[output], repeated(bias, output)))
                for lane in range(count):
                    out[first + lane, output, rows.place + row] = vectors[1, lane]
            for lane in range(0 if len(last) else count):
                for unit in range(out.shape[2]):
                    out[lane, row, unit] = hidden[unit, lane]


@portable
def _find_flips(units: Array, weights: Array, width: int, scratch: Scratch) -> int:
    """List the units that change sign in any lane, each with its sizes. Returns their count."""
    vectors, flipping, count = scratch.vectors, scratch.flipping, 0
    changes = load(vectors, 0)
    lowest, highest = repeated(vectors, LANES), repeated(vectors, LANES + 1)
    for start in range(0, len(units), 64):
        # A unit that keeps its sign at both extremes keeps it between them.
        bits = 0
        for at in range(start, min(start + 64, len(units)), LANES):
            own, rates = load(units, at), load(weights, at)
            signs = positive_bits(own)
            low = signs ^ positive_bits(add_product(own, rates, lowest))
            high = signs ^ positive_bits(add_product(own, rates, highest))
            bits |= (low | high) << (at - start)
        while bits:
            unit = start + trailing_zeros(bits)
            bits &= wide(np.uint64(bits) - np.uint64(1))
            old = repeated(units, unit)
            new = add_product(old, repeated(weights, unit), changes)
            store(vectors, (2 + count) * LANES, past_zero(old, new))
            flipping[np.uint64(count)] = unit * width
            count += 1
    return count


@portable
def _add_flips(
    second: Array, start: Array, slope: Array, count: int, scratch: Scratch, hidden: Array
) -> None:
    vectors, changes = scratch.vectors, load(scratch.vectors, 0)
    for k in range(0, len(start) - SUMS, 2 * SUMS):
        a, b, c, d = _on_line(start, slope, k, changes)
        e, f, g, h = _on_line(start, slope, k + 4, changes)
        for number in range(count):
            sizes, at = load(vectors, (2 + number) * LANES), scratch.flipping[np.uint64(number)] + k
            a, b, c, d = _add_four(a, b, c, d, second, at, sizes)
            e, f, g, h = _add_four(e, f, g, h, second, at + 4, sizes)
        _store_four(hidden, k, a, b, c, d)
        _store_four(hidden, k + 4, e, f, g, h)
    if len(start) % (2 * SUMS):
        k = len(start) - SUMS
        a, b, c, d = _on_line(start, slope, k, changes)
        for number in range(count):
            sizes, at = load(vectors, (2 + number) * LANES), scratch.flipping[np.uint64(number)] + k
            a, b, c, d = _add_four(a, b, c, d, second, at, sizes)
        _store_four(hidden, k, a, b, c, d)


@portable
def _on_line(start: Array, slope: Array, k: int, changes: Any) -> Any:
    a, b = repeated(start, k), repeated(start, k + 1)
    return _add_four(a, b, repeated(start, k + 2), repeated(start, k + 3), slope, k, changes)


@portable
def _add_four(a: Any, b: Any, c: Any, d: Any, factors: Array, at: int, vector: Any) -> Any:
    return (
        add_product(a, repeated(factors, at), vector),
        add_product(b, repeated(factors, at + 1), vector),
        add_product(c, repeated(factors, at + 2), vector),
        add_product(d, repeated(factors, at + 3), vector),
    )


@portable
def _store_four(hidden: Array, k: int, a: Any, b: Any, c: Any, d: Any) -> None:
    store(hidden, k * LANES, a)
    store(hidden, (k + 1) * LANES, b)
    store(hidden, (k + 2) * LANES, c)
    store(hidden, (k + 3) * LANES, d)


@portable
def _last_sum(hidden: Array, last: Array, bias: Any) -> Any:
    """Four sums go side by side, since each addition would wait for the one before."""
    a, b = bias, zeros_like(bias)
    c = d = b
    for k in range(0, len(last), SUMS):
        a = add_product(a, repeated(last, k), relu(load(hidden, k * LANES)))
        b = add_product(b, repeated(last, k + 1), relu(load(hidden, (k + 1) * LANES)))
        c = add_product(c, repeated(last, k + 2), relu(load(hidden, (k + 2) * LANES)))
        d = add_product(d, repeated(last, k + 3), relu(load(hidden, (k + 3) * LANES)))
    return add(add(a, b), add(c, d))
