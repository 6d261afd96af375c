"""Three ways from the first layer's own output to the margins of shuffled rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import TypeAlias

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray
from gpu_pfi.backend.devices import Device, Workspace
from gpu_pfi.backend.threads import blocks
from gpu_pfi.models.perceptrons import PASS, Chain, Later, relu
from gpu_pfi.shuffles.donors import BASELINE, Variants
from gpu_pfi_kernels.float_vectors import LANES
from gpu_pfi_kernels.networks import ROWS, SUMS, Lines, Rows, Scratch, last_layer, second_layer

Shift: TypeAlias = Callable[[Rows, Array, Workspace], None]
"""Writes some variants' margins for a block of a tile's rows, into the tile's margins."""

MOST_FUSED_OUTPUTS = 8
"""`last_layer` moves the units again for each output, so a matrix product wins beyond these."""

FEWEST_REPEATS = 3
"""For `second_layer`. A feature's slopes cost as much as one repeat's whole layer."""

SLOPES_AT_ONCE = 512
"""For a row. Narrow layers put several features into one matrix product."""


class Way(ABC):
    """`columns` has each feature's rows of `weights`, which are the first layer's on the device."""

    name: str

    def __init__(self, weights: Array, columns: Sequence[HostArray]) -> None:
        self.weights, self.columns = weights, columns

    @abstractmethod
    def prepare(self, variants: Variants, sources: HostArray, runs: list[slice]) -> Shift:
        """For the variants in `runs`, each of which is one feature's."""

    def _column(self, feature: int) -> int:
        return -1 if feature == BASELINE else int(self.columns[feature][0])


class Arrays(Way):
    """Any later layers and any groups of columns, on either device."""

    name = "layers"

    def __init__(
        self, weights: Array, columns: Sequence[HostArray], later: Later, device: Device, batch: int
    ) -> None:
        """The later layers get `batch` rows at once, or one variant's."""
        super().__init__(weights, columns)
        self._later, self._device, self.batch = later, device, batch

    def prepare(self, variants: Variants, sources: HostArray, runs: list[slice]) -> Shift:
        put, xp, parts = self._device.put, self._device.xp, []

        def columns_of(run: slice) -> HostArray:
            feature = variants.feature[run.start]
            return np.empty(0, np.intp) if feature == BASELINE else self.columns[feature]

        def width_of(run: slice) -> int:
            return len(columns_of(run))

        # Variants with equally many columns go through the layers together.
        for _, some in groupby(sorted(runs, key=width_of), width_of):
            alike = list(some)
            at = np.concatenate([np.arange(run.start, run.stop) for run in alike])
            counts = [run.stop - run.start for run in alike]
            columns = np.repeat([columns_of(run) for run in alike], counts, axis=0)
            parts.append((put(at), put(sources[at]), put(columns)))

        def shift(rows: Rows, margins: Array, workspace: Workspace) -> None:
            own, (n_rows, n_units) = rows.own, rows.own.shape
            among = slice(rows.place, rows.place + n_rows)
            donors = rows.donors[:, among] if rows.donors.shape[1] > 1 else rows.donors
            receivers = xp.arange(rows.first_row, rows.first_row + n_rows)[None, :, None]
            for at, source, columns in parts:
                for part in blocks(len(at), max(self.batch // n_rows, 1)):
                    chosen = columns[part]
                    if chosen.shape[1]:
                        given = rows.values[donors[source[part]][:, :, None], chosen[:, None]]
                        kept = rows.values[receivers, chosen[:, None]]
                        changes = xp.subtract(given, kept, dtype=own.dtype)
                        weights = self.weights[chosen]
                    else:
                        changes, weights = (
                            xp.zeros((1, n_rows, 1), own.dtype),
                            self.weights[None, :1],
                        )
                    scratch = workspace.array("units", (len(chosen), n_rows, n_units), own.dtype)
                    made = self._later.shifted(own, changes, weights, scratch)
                    margins[at[part], :, among] = made.reshape(len(chosen), n_rows, -1).swapaxes(
                        1, 2
                    )

        return shift


class Fused(Way):
    """A kernel for features of one column."""

    width = held = 0
    """The values that it holds for each row of a block, and however few the rows."""

    @abstractmethod
    def work(self, n_repeats: int) -> float:
        """What a prediction costs, in multiply-adds."""


class LastLayer(Fused):
    """One hidden layer of ReLU units, and few outputs."""

    name = "last layer"

    def __init__(self, weights: Array, columns: Sequence[HostArray], chain: Chain) -> None:
        super().__init__(weights, columns)
        _, last, self._bias = chain.layers[0]
        self._last = np.ascontiguousarray(last.T)

    def work(self, n_repeats: int) -> float:
        return 3.0 * self._last.size

    def prepare(self, variants: Variants, sources: HostArray, runs: list[slice]) -> Shift:
        at = np.concatenate([np.arange(run.start, run.stop) for run in runs])
        columns = [self._column(variants.feature[run.start]) for run in runs]
        counts = [run.stop - run.start for run in runs]
        table = np.column_stack([at, np.repeat(columns, counts), sources[at]]).astype(np.int32)

        def shift(rows: Rows, margins: Array, workspace: Workspace) -> None:
            changes = np.empty(ROWS, self.weights.dtype)
            last_layer(rows, self.weights, table, self._last, self._bias, changes, margins)

        return shift


class SecondLayer(Fused):
    """ReLU units before a wide layer. A feature's repeats move a row along one line, so they share
    that layer's product, and correct it for the few units that change sign."""

    name = "sign changes"

    def __init__(self, weights: Array, columns: Sequence[HostArray], chain: Chain) -> None:
        super().__init__(weights, columns)
        (_, second, bias), *rest = chain.layers
        self._rest, self._shape = Chain(tuple(rest)), second.shape
        self._second, self._bias = _padded(second, SUMS), _padded(bias, SUMS)
        is_last = len(rest) == 1 and rest[0].activation is relu
        self._is_fused = is_last and len(rest[0].bias) <= MOST_FUSED_OUTPUTS
        self._last = np.empty((0, 0), second.dtype), np.empty(0, second.dtype)
        if self._is_fused:
            self._last = _padded(rest[0].weights.T, SUMS), rest[0].bias
        n_units, width = self._second.shape
        self._at_once = max(SLOPES_AT_ONCE // width, 1)
        each = 1 if self._is_fused else 1 + width + self._rest.width
        self.width = 2 * n_units + width * (1 + self._at_once) + LANES * (1 + each)
        self.held = n_units * self._at_once * (width + 2) + LANES * (3 + n_units + width)

    def work(self, n_repeats: int) -> float:
        (n_units, width), lanes = self._shape, min(n_repeats, LANES)
        # A unit changes sign in about 0.4 / sqrt(columns) of the variants, and thrice that in any.
        flips = min(1.2 / len(self.weights) ** 0.5, 1) * n_units + 2 + len(self._last[0])
        shared = (n_units + LANES * flips) * (width + PASS)
        return float(shared / lanes + (0 if self._is_fused else self._rest.work + PASS * width))

    def prepare(self, variants: Variants, sources: HostArray, runs: list[slice]) -> Shift:
        batches = []
        for part in blocks(len(runs), self._at_once):
            columns = [self._column(variants.feature[run.start]) for run in runs[part]]
            table = [
                (at.start, at.stop - at.start, columns[number], number)
                for number, run in enumerate(runs[part])
                for at in blocks(run.stop, LANES, run.start)
            ]
            batches.append((np.array(columns), np.array(table, np.int64)))
        return partial(self._shift, batches, sources)

    def _shift(
        self,
        batches: list[tuple[HostArray, HostArray]],
        sources: HostArray,
        rows: Rows,
        margins: Array,
        workspace: Workspace,
    ) -> None:
        second, n_rows, (n_units, width) = self._second, len(rows.own), self._second.shape
        array, filled = partial(workspace.array, dtype=second.dtype), n_units + -n_units % LANES
        units, is_on = array("filled units", (n_rows, filled)), array("is on", rows.own.shape)
        units[:, :n_units], units[:, n_units:] = rows.own, 0
        starts = array("starts", (n_rows, width))
        np.matmul(np.maximum(rows.own, 0, out=is_on), second, out=starts)
        starts += self._bias
        np.greater(rows.own, 0, out=is_on)
        vectors = array("vectors", (2 + n_units + width, LANES))
        scratch = Scratch(array("changes", (LANES, n_rows)), np.empty(n_units, np.int64), vectors)
        weights = np.zeros((self._at_once, filled), second.dtype)
        for columns, table in batches:
            weights[: len(columns), :n_units] = chosen = self.weights[columns]
            rates = array("rates", (n_units, len(columns), width))
            np.multiply(chosen.T[:, :, None], second[:, None], out=rates)
            slopes = array("slopes", (n_rows, len(columns), width))
            np.matmul(is_on, rates.reshape(n_units, -1), out=slopes.reshape(n_rows, -1))
            given = sources, Lines(units, weights, second, starts, slopes), *self._last, scratch
            if self._is_fused:
                second_layer(rows, table, *given, margins)
                continue
            for number, (first, count, _, _) in enumerate(table.tolist()):
                made = array("second layer", (count, n_rows, self._shape[1]))
                second_layer(rows, table[number : number + 1], *given, made)
                made = self._rest(made.reshape(count * n_rows, -1)).reshape(count, n_rows, -1)
                among = slice(rows.place, rows.place + n_rows)
                margins[first : first + count, :, among] = made.swapaxes(1, 2)


def _padded(values: HostArray, multiple: int) -> HostArray:
    """With zeros along the last axis, up to a multiple."""
    *others, size = values.shape
    padded = np.zeros((*others, size + -size % multiple), values.dtype)
    padded[..., :size] = values
    return padded


def fused_way(
    weights: Array, columns: Sequence[HostArray], later: Later, n_repeats: int
) -> Fused | None:
    """The CPU's kernel for these layers, if one serves them."""
    if not isinstance(later, Chain) or not later.layers or later.layers[0].activation is not relu:
        return None
    if len(later.layers) == 1 and len(later.layers[0].bias) <= MOST_FUSED_OUTPUTS:
        return LastLayer(weights, columns, later)
    return SecondLayer(weights, columns, later) if n_repeats >= FEWEST_REPEATS else None
