"""Prepares and launches the `steps` kernel, for features of one column on the CPU."""

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray
from gpu_pfi.backend.devices import Workspace
from gpu_pfi.engines.forest.packing import Packed
from gpu_pfi_kernels.forest import program as compiler
from gpu_pfi_kernels.forest.steps import ROWS, Program, steps
from gpu_pfi_kernels.forest.trees import Trees


class Stepper:
    """The step functions of some columns. `n_bins` is 0 for the others."""

    def __init__(self, packed: Packed, n_bins: HostArray) -> None:
        trees = packed.trees
        tables = (np.cumsum([compiler.FIRST_BIN + len(n_bins), *n_bins])).astype(np.int32)
        notes = np.empty((np.diff(trees.roots).max(), compiler.N_NOTES), np.int64)
        ends = np.zeros(len(trees.roots), np.int64)
        room = _usual_operations(packed)
        while True:
            operations = np.zeros((room, compiler.N_FIELDS), np.int32)
            counts = np.array([0, 0, tables[-1]], np.int64)
            draft = compiler.Draft(packed.nodes, trees.sets, notes, operations, counts)
            compiler.compile_trees(draft, trees.roots, tables, ends[1:])
            if counts[compiler.WRITTEN] <= room:
                break
            room = int(counts[compiler.WRITTEN])
            del operations, draft  # before a larger buffer is made
        self.nbytes = operations.nbytes

        width, channel = trees.values.shape[1], np.arange(packed.n_channels)
        firsts, part = trees.first_channel, channel % width
        bounds = [ends[np.searchsorted(firsts, channel - part, side)] for side in ("left", "right")]
        channels = np.stack([*bounds, part], axis=1).astype(np.int32)
        self._program = Program(operations[: ends[-1]], channels, tables, None)
        self._n_slots = int(counts[compiler.NEEDED])

    def program(self, lookups: HostArray) -> Program:
        """`lookups` has a row for each variant: its number, its column or -1, and its source."""
        by_column = lookups[np.argsort(lookups[:, 1], kind="stable")]
        return self._program._replace(lookups=by_column.astype(np.int32, "C"))

    def run(
        self,
        workspace: Workspace,
        trees: Trees,
        program: Program,
        data: tuple[Array, int, Array, Array],
    ) -> None:
        """`data` is the kernel's bins, first row, donors and sums."""
        slots = workspace.zeros_or_kept("slots", self._n_slots * ROWS, np.int32, program.tables)
        steps(slots, trees, program, *data)


def _usual_operations(packed: Packed) -> int:
    return 2 * len(packed.nodes) + packed.category_jumps


def program_bytes(packed: Packed) -> int:
    """An estimate until a program has been made: few columns in deep trees take more."""
    _, made = packed.cache.get("stepper", (None, None))
    return max(4 * compiler.N_FIELDS * _usual_operations(packed), made.nbytes if made else 0)


def stepping_bytes(packed: Packed, n_bins: HostArray) -> int:
    """An upper bound on one launch's slots, known before the program is."""
    n_slots = int(n_bins.sum()) + len(n_bins) + 3 * int(np.diff(packed.trees.roots).max()) + 8
    return 4 * ROWS * n_slots
