"""The check that rows which score alike but for rounding are ranked as the model ranks them.

On discrete data many different rows get the same score in exact arithmetic. The model's own
rounding then orders them, which moves its AUC by far more than rounding.
"""

import numpy as np

from gpu_pfi.backend.arrays import HostArray, to_host
from gpu_pfi.backend.devices import Workspace
from gpu_pfi.backend.threads import blocks, one_openmp_thread
from gpu_pfi.data import Table
from gpu_pfi.engines.base import spread
from gpu_pfi.engines.check import shuffled_margins
from gpu_pfi.engines.covering import Mixture
from gpu_pfi.engines.distances.twins import hashes
from gpu_pfi.engines.margins import MarginEngine, outputs_of
from gpu_pfi.errors import Unsupported
from gpu_pfi.models import Model, Output
from gpu_pfi.models.forms import Neighbours
from gpu_pfi.models.parsed import ParsedModel
from gpu_pfi.models.readers.sklearn_kernels import READERS
from gpu_pfi.models.recognition import exact_name, final_estimators

FEWEST_ROWS, MOST_ROWS = 192, 1024
"""Such ties move a metric by their share of all pairs of rows, so any that matter show in these."""

MOST_PAIRS = 128
"""The model is asked about no more."""

CLOSE = 1e-11
"""Of the largest score. The engine's rounding, and that of a model in float64, is far smaller."""


def check_ranks(engine: MarginEngine, parsed: ParsedModel, table: Table) -> None:
    """For kernel machines, linear ones too, and for neighbours. Raises `Unsupported`."""
    job, form, outputs = engine.job, parsed.form, engine.job.outputs - {"label"}
    if not (job.compares_rows and outputs and len(engine.used)):
        return
    if not any(exact_name(each) in READERS for each in final_estimators(parsed.model.original)):
        return
    if isinstance(form, Neighbours) and not form.by_distance and form.targets.dtype.kind == "i":
        return  # Votes are counted exactly.
    groups = [np.empty(0, np.intp), *(job.groups[feature] for feature in engine.used.tolist())]
    each = engine.encoded.piece_row_bytes + 3 * table.row_bytes + 48 * len(table.names)
    room = max(job.budget.fitting(each + 64 * engine.n_outputs * len(groups)), 4)
    rows = spread(table.n_rows, min(max(table.n_rows // 16, FEWEST_ROWS), MOST_ROWS, room))
    givers = np.random.default_rng(0).permutation(len(rows))
    values = engine.encode_mixture(Mixture(rows, groups[0], np.empty((len(rows), 0), np.int64)))
    made = outputs_of(shuffled_margins(engine, values, givers), engine.head, outputs)
    engine.workspace = Workspace(engine.device)  # The run's plan does not count these buffers.

    for output, scores in made.items():
        variant, column, pairs = _close_pairs(scores)
        if not len(pairs):
            continue
        keys = _keys(table.take(rows), groups, givers)[variant[:, None], pairs]
        different = np.flatnonzero(keys[:, 0] != keys[:, 1])
        different = different[spread(len(different), MOST_PAIRS)]
        for part in blocks(len(different), room // 2):
            at = different[part]
            shuffled = [groups[each] for each in variant[at].repeat(2).tolist()]
            mixture = _mixture(rows[pairs[at].ravel()], rows[givers[pairs[at].ravel()]], shuffled)
            answers = _ask(parsed.model, mixture.of(table), output, job.batch_size)
            # Of two classes, either may leave out the first.
            own = answers.reshape(len(at), 2, -1)[range(len(at)), :, column[at] - scores.shape[1]]
            ours = scores[variant[at, None], column[at, None], pairs[at]]
            if (np.sign(np.diff(own)) != np.sign(np.diff(ours))).any():
                raise Unsupported("only the model's own rounding ranks some rows of X")


def _close_pairs(scores: HostArray) -> tuple[HostArray, HostArray, HostArray]:
    """The variant, the output and the two rows of each pair that is next in rank and close."""
    order = scores.argsort(axis=2)
    gaps = np.diff(np.take_along_axis(scores, order, axis=2))
    variant, column, place = np.nonzero(gaps <= CLOSE * abs(scores).max())
    return variant, column, order[variant[:, None], column[:, None], np.c_[place, place + 1]]


def _keys(table: Table, groups: list[HostArray], givers: HostArray) -> HostArray:
    """(variants, rows): equal for equal rows, which the engines keep tied."""
    moved = np.unique(np.concatenate(groups))
    others = np.setdiff1d(np.arange(len(table.names)), moved)
    sets = [columns for columns in (*moved[:, None], others) if len(columns)]
    own = hashes(np.array([to_host(table.codes(each, slice(0, len(givers)))) for each in sets]).T)
    parts = np.array([own[moved.searchsorted(group)].sum(axis=0) for group in groups])
    return np.asarray(own.sum(axis=0) - parts + parts[:, givers])


def _mixture(rows: HostArray, givers: HostArray, groups: list[HostArray]) -> Mixture:
    columns = np.unique(np.concatenate(groups))
    is_given = np.array([np.isin(columns, group) for group in groups])
    return Mixture(rows, columns, np.where(is_given, givers[:, None], rows[:, None]))


def _ask(model: Model, table: Table, output: Output, batch_size: int | None) -> HostArray:
    answers, table = [], table.on_host()
    with model.predicting(), one_openmp_thread():
        for part in blocks(table.n_rows, batch_size or table.n_rows):
            with table.stack(part).swapped([]) as X:
                answers.append(to_host(model.predict(X, [output])[output]))
    return np.concatenate(answers)
