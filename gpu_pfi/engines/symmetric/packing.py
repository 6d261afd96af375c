"""Packs symmetric trees and their counters for the kernel, and lists what each feature reaches."""

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.errors import Unsupported
from gpu_pfi.models.readers.catboost.counters import CounterTrees, SymmetricTrees
from gpu_pfi_kernels.symmetric import LEVELS, Model


def pack(form: CounterTrees, trees: SymmetricTrees) -> Model:
    """On the host, and with no lists yet."""
    depths, tables = trees.depths.astype(np.int64), form.tables
    padded = np.maximum(-(-depths // LEVELS), 1) * LEVELS
    first_test, first_leaf = (np.append(0, np.cumsum(each)) for each in (padded, 2**depths))
    levels = np.tile(np.array([0, 1, 0], np.int32), (first_test[-1], 1))  # No value passes these.
    level = np.arange(len(trees.tests)) - np.repeat(np.cumsum(depths) - depths, depths)
    levels[np.repeat(first_test[1:], depths) - 1 - level] = trees.tests

    firsts = len(levels), 0, len(form.encode.features), 0
    sizes = [(len(each.parts), len(each.keys), len(each.bins), each.bins.size) for each in tables]
    leaves, unit = _to_fixed_point(trees.leaves, first_leaf[:-1])
    return Model(
        tests=np.concatenate([levels, *(each.parts for each in tables)]),
        trees=np.column_stack([first_test, first_leaf]),
        leaves=leaves,
        scales=np.column_stack([unit, form.base]),
        tables=np.cumsum([firsts, *sizes], axis=0),
        keys=np.concatenate([np.empty(0, np.uint64), *(each.keys for each in tables)]),
        bins=np.concatenate([np.empty(0, np.uint16), *(each.bins.ravel() for each in tables)]),
        starts=np.empty(0, np.int64),
        members=np.empty(0, np.int32),
    )


def _to_fixed_point(leaves: HostArray, starts: HostArray) -> tuple[HostArray, HostArray]:
    """The leaves in each output's unit: a power of two with which no two sums can overflow."""
    bound = np.maximum.reduceat(abs(leaves), starts).sum(axis=0)
    unit = np.ldexp(1.0, np.maximum(np.frexp(bound)[1] - 61, -1022))
    scaled = np.ascontiguousarray((leaves / unit).T)
    # Most leaves must keep 32 bits, which is more than the check asks of their sum.
    coarse = np.count_nonzero((scaled != 0) & (abs(scaled) < 2**32), axis=1)
    if not np.isfinite(bound).all() or (2 * coarse > np.count_nonzero(scaled, axis=1)).any():
        raise Unsupported("a few of its leaves dwarf the others")
    return np.rint(scaled).astype(np.int64), unit


def with_lists(model: Model, groups: list[HostArray]) -> Model:
    """The model with the lists of its two fixed features, and then of these groups of columns."""
    n_trees, n_tables = len(model.trees) - 1, len(model.tables) - 1
    n_encoded, n_columns = model.tables[0, 2], model.tables[-1, 2]
    # Trees and then tables read columns through their tests.
    edges = np.concatenate([model.trees[:-1, 0], model.tables[:, 0]])
    reader = np.repeat(np.arange(n_trees + n_tables), np.diff(edges))
    column, low, high = model.tests.T
    is_real = (low <= high) | (reader >= n_trees)
    column, reader = column[is_real].astype(np.intp), reader[is_real]
    table_of_counter = n_trees + np.repeat(np.arange(n_tables), np.diff(model.tables[:, 2]))

    nothing = np.empty(0, np.int32)
    lists = [np.arange(n_encoded), nothing, np.arange(n_tables), np.arange(n_trees), *[nothing] * 4]
    for group in groups:
        changes, needed = np.zeros((2, n_columns), np.bool_)
        reached = np.zeros(n_trees + n_tables, np.bool_)
        changes[group] = True
        reached[reader[changes[column]]] = True
        changes[n_encoded:] = reached[table_of_counter]
        reached[reader[changes[column]]] = True
        needed[column[reached[reader]]] = True
        masks = needed & ~changes, reached[n_trees:], reached[:n_trees]
        lists += [group, *map(np.flatnonzero, masks)]
    starts = np.cumsum([0, *map(len, lists)])
    return model._replace(starts=starts, members=np.concatenate(lists).astype(np.int32))
