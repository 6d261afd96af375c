"""The check, made on every call, that a shortcut gives the model's own predictions."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.backend.devices import Workspace
from gpu_pfi.backend.threads import blocks, in_order, one_openmp_thread
from gpu_pfi.data import Table
from gpu_pfi.engines.agreement import agree
from gpu_pfi.engines.base import Job, Predictions, comparable, spread, with_scores
from gpu_pfi.engines.covering import MISSING, Mixture, cover
from gpu_pfi.engines.margins import MarginEngine, outputs_of
from gpu_pfi.engines.row_inputs import predicting
from gpu_pfi.engines.steps.workers import run_same_features_everywhere
from gpu_pfi.errors import EngineFailure, Unsupported
from gpu_pfi.models import Model, Output
from gpu_pfi.models.forms import Head
from gpu_pfi.shuffles.donors import GivenDonors

FEWEST_ROWS = 64
ROWS_FOR_ALL_BINS = 344
"""A booster's column has up to 256 bins, and a quarter of the rows go to its missing values."""

MOST_ROWS = 2048
SHUFFLED_ROWS = 128
"""Shared among the features, besides the one row that each has for certain."""


AMPLE_BYTES = 1 << 27
"""The check of very wide data takes no more, unless that leaves it under `FEWEST_ROWS` / 2."""


class _Shuffled(NamedTuple):
    """Rows `picked` of a mixture, in which some cells have other donors."""

    mixture: Mixture
    picked: HostArray
    cells: tuple[HostArray, HostArray]
    donors: HostArray

    def parts(self, size: int) -> Iterator[Mixture]:
        rows, columns = self.cells
        for part in blocks(len(self.picked), size):
            some = self.mixture.take(self.picked[part])
            inside = (rows >= part.start) & (rows < part.stop)
            some.donors[rows[inside] - part.start, columns[inside]] = self.donors[inside]
            yield some


def check_engine(engine: MarginEngine, model: Model, table: Table) -> None:
    """Raises `Unsupported` unless the engine equals the model on rows that cover the data's unusual
    values, and with each feature shuffled among them. `table` is X as the user gave it."""
    job = engine.job
    mixture, room = _covering_rows(engine)
    n_rows = len(mixture.rows)
    givers = np.roll(np.arange(n_rows), 1)
    # All features run, which prepares the very program that the run will use.
    margins = shuffled_margins(engine, engine.encode_mixture(mixture), givers)
    shuffled, expected = _shuffled_rows(engine, mixture, givers, margins)
    del margins
    engine.workspace = Workspace(engine.device)  # The run's plan does not count these buffers.

    outputs, (predict, inputs) = with_scores(job.outputs, model), predicting(job, model)

    def compare(inputs: HostArray | None, margins: HostArray) -> None:
        parts = shuffled.parts(min(job.batch_size or room, room))
        _compare(engine, _predict(model, table, parts, outputs, predict, inputs), margins)

    if inputs is not None:
        if job.offset is not None:  # The spread of the offsets could hide an error of the trees.
            compare(np.broadcast_to(0.0, inputs.shape), expected.copy())
        margins, rows = engine.device.put(expected), mixture.rows[shuffled.picked] % len(inputs)
        engine.apply_row_inputs(margins, engine.device.put(rows))
        expected = to_host(margins)
    compare(inputs, expected)
    if engine.owners_were_run:
        run_same_features_everywhere(engine)


def shuffled_margins(engine: MarginEngine, rows: Array, givers: HostArray) -> HostArray:
    """The margins of these encoded rows: as they are, then with each used feature from `givers`."""
    variants = GivenDonors(givers[None], engine.device).variants(engine.used)
    fill, device = engine.filler(variants, np.zeros(len(variants), np.int32), False), engine.device

    def margins_of(part: slice) -> HostArray:
        margins = engine.empty_margins(len(variants), part.stop - part.start)
        fill(rows, part.start, device.put(givers[None, part], np.int64), margins)
        return to_host(margins)

    threads = engine.checking_threads(len(givers))
    if threads < 2:
        return margins_of(slice(0, len(givers)))
    parts = blocks(
        len(givers), math.ceil(len(givers) / threads / engine.good_rows) * engine.good_rows
    )
    # A thread may take two parts, and the second would overwrite the first.
    made = in_order(lambda part: margins_of(part).copy(), parts, device, threads)
    return np.concatenate(list(made), axis=2)


def _compare(engine: MarginEngine, own: Predictions, expected: HostArray) -> None:
    """`own` has the model's predictions, and `expected` the engine's margins, which are used up."""
    with np.errstate(all="ignore"):
        clear = _has_clear_label(expected.copy(), engine.head)
        made = outputs_of(expected, engine.head, frozenset(own))
    # A linear model may multiply float32 rows in float32, and add a float64 intercept.
    precision = np.float32 if engine.encoded.dtype == np.float32 else engine.head.dtype
    for output in sorted(own, key="label".__eq__):
        theirs, ours = comparable(output, own[output], made[output][0].T)
        if output == "label" and theirs.shape == ours.shape:
            theirs, ours = theirs[clear], ours[clear]
        if agree(theirs, ours, precision):
            continue
        if agree(theirs, ours, precision, by_size=True) or engine.terms_cancel():
            raise Unsupported("its own rounding is large beside the spread of its predictions")
        raise EngineFailure(f"its {output} output differs from the model's own on some rows")


def _covering_rows(engine: MarginEngine) -> tuple[Mixture, int]:
    """With the number of such rows that fit in the memory."""
    job, examples, n_rows = engine.job, engine.examples(), engine.job.table.n_rows
    in_features = [job.groups[feature] for feature in engine.used.tolist()]
    columns = np.concatenate([examples.columns[examples.columns >= 0], *in_features])
    columns = np.flatnonzero(np.bincount(columns))
    each = engine.encoded.piece_row_bytes + 3 * job.table.row_bytes + 48 * len(columns)
    each += 32 * engine.n_outputs * (len(engine.used) + 1)
    ample = max(AMPLE_BYTES // each, FEWEST_ROWS // 2)
    room = max(min(job.budget.fitting(each), ample), 4)
    # A sixteenth of the rows keeps the check small beside the run.
    most = min(max(n_rows // 16, ROWS_FOR_ALL_BINS), MOST_ROWS, 2 * n_rows, room // 2)
    # A missing value takes its own way at each node, so more rows must bring one there.
    fewest = ROWS_FOR_ALL_BINS if MISSING in examples.kinds else FEWEST_ROWS
    sizes = max(fewest, min(engine.rows_to_check, n_rows // 32)), most
    # Extremes in all columns at once would hide the errors of a sum in its size.
    return cover(examples, columns, n_rows, sizes, fill=not engine.is_additive), room


def _shuffled_rows(
    engine: MarginEngine, mixture: Mixture, givers: HostArray, margins: HostArray
) -> tuple[_Shuffled, HostArray]:
    """The mixture's rows, then some of them with a feature shuffled; and the engine's margins for
    them all, shaped (1, outputs, rows). `margins` has the baseline, then each used feature."""
    n_rows, n_features = len(mixture.rows), len(engine.used)
    groups = [engine.job.groups[feature] for feature in engine.used.tolist()]
    columns = np.searchsorted(mixture.columns, np.concatenate([np.empty(0, np.intp), *groups]))
    owners = np.repeat(np.arange(n_features), [len(group) for group in groups])
    with np.errstate(all="ignore"):
        changes = margins[1:] - margins[0]
    # Each feature is checked in the row where it matters most.
    receivers = abs(changes).max(axis=1).argmax(axis=1)[:, None]
    features = np.arange(n_features)[:, None]
    if engine.is_additive and n_features > SHUFFLED_ROWS and np.bincount(columns).max() == 1:
        # Their changes add up, so features share rows. A row each would take quadratic time.
        rows, places = np.arange(n_rows), receivers
        expected = margins[0].T.astype(np.float64)
        np.add.at(expected, receivers, changes[features, :, receivers])
    else:
        # And in some at random, in case the engine misses where it matters.
        shape = n_features, min(SHUFFLED_ROWS // max(n_features, 1), 8)
        receivers = np.hstack([receivers, np.random.default_rng(0).integers(n_rows, size=shape)])
        rows, places = receivers.ravel(), np.arange(receivers.size).reshape(receivers.shape)
        expected = margins[1:][features, :, receivers].reshape(len(rows), engine.n_outputs)
    cell_rows, cell_columns = np.broadcast_arrays(n_rows + places[owners], columns[:, None])
    donors = mixture.donors[givers[receivers[owners]], cell_columns]
    picked = np.concatenate([np.arange(n_rows), rows])
    all_margins = np.concatenate([margins[0], expected.T.astype(margins.dtype)], axis=1)
    return _Shuffled(mixture, picked, (cell_rows, cell_columns), donors), all_margins[None]


def _predict(
    model: Model, table: Table, mixtures: Iterable[Mixture], outputs: frozenset[Output],
    predict: Callable[..., Predictions] | None = None, inputs: HostArray | None = None,
) -> Predictions:  # fmt: skip
    """`predict` and `inputs` are from `predicting`. Without them the model gets X alone."""
    parts, predict = [], predict or model.predict
    # So few rows need no OpenMP threads, which would spin on beside the run's own.
    with model.predicting(), one_openmp_thread(), np.errstate(all="ignore"):
        for mixture in mixtures:
            rows = mixture.of(table)
            if model.gpu != "as given" and table.gpu_index != model.ready_on:
                rows = rows.on_host()
            # A mixed frame is a private copy already, and a second would take as long again.
            every = slice(0, rows.n_rows)
            given = nullcontext(rows.view(every)) if rows.indexed else rows.stack(every).swapped([])
            beside = () if inputs is None else (inputs[mixture.rows % len(inputs)],)
            with given as X:
                parts.append({k: to_host(v) for k, v in predict(X, outputs, *beside).items()})
    return {output: np.concatenate([part[output] for part in parts]) for output in outputs}


def _has_clear_label(margins: HostArray, head: Head) -> HostArray:
    """The rows whose label rounding cannot change."""
    if head.label:
        return np.ones(margins.shape[2], bool)
    by_margin = head.label_rule == "margin"
    scores = np.sort((margins if by_margin else head.link(margins))[0].T, axis=1)
    if scores.shape[1] == 1 or head.multilabel:
        lead = np.abs(scores - (0.0 if by_margin else 0.5)).min(axis=1)
    else:
        lead = scores[:, -1] - scores[:, -2]
    return np.asarray(lead > 1e-4 * np.abs(scores).max())


def split_holds(
    job: Job, model: Model, sources: HostArray, final: Model, transformed: Table
) -> bool:
    """Whether shuffling transformed columns is, to a known last step, as shuffling raw ones."""
    table, outputs = job.table, with_scores(job.outputs, model)
    room = max(job.budget.fitting(8 * (table.row_bytes + transformed.row_bytes)), 4)
    rows = spread(table.n_rows, min(FEWEST_ROWS, room))
    donors = np.random.default_rng(0).integers(table.n_rows, size=(len(rows), len(table.names)))
    raw = Mixture(rows, np.arange(len(table.names)), donors)
    columns = np.flatnonzero(sources >= 0)
    after = Mixture(rows, columns, donors[:, sources[columns]])
    parts = blocks(len(rows), job.batch_size or len(rows))
    theirs = _predict(model, table, map(raw.take, parts), outputs)
    ours = _predict(final, transformed, map(after.take, parts), outputs)
    return _all_agree(theirs, ours)


def predict_alike(
    first: tuple[Model, Table], second: tuple[Model, Table], outputs: frozenset[Output]
) -> bool:
    """Whether two models agree, each on a private copy of all rows of its table."""
    answers, outputs = [], with_scores(outputs, first[0])
    for model, table in first, second:
        with table.stack(slice(0, table.n_rows)).swapped([]) as X, model.predicting():
            answers.append({k: to_host(v) for k, v in model.predict(X, outputs).items()})
    return _all_agree(*answers)


def _all_agree(theirs: Predictions, ours: Predictions) -> bool:
    outputs = theirs.keys() - {"label"} or theirs.keys()
    return all(agree(*comparable(each, theirs[each], ours[each])) for each in outputs)
