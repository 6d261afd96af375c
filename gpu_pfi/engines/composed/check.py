"""The check, made on every call, that the combined predictions are the whole model's."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpu_pfi.backend.arrays import to_host
from gpu_pfi.backend.threads import one_openmp_thread
from gpu_pfi.engines.agreement import agree
from gpu_pfi.engines.base import Engine, Job, Predictions, WrapperRefusal, spread, with_scores
from gpu_pfi.engines.composed.engine import ComposedEngine, Member, plain_engine
from gpu_pfi.engines.composed.parts import Composition
from gpu_pfi.errors import EngineFailure
from gpu_pfi.models import Model
from gpu_pfi.shuffles.donors import GivenDonors

ROWS, MOST_FEATURES = 16, 64
"""Few serve, since each part has been checked on the data's unusual values."""

ROWS_FOR_JUMPS, FEATURES_FOR_JUMPS = 1024, 2
"""For a last piece that may jump where we do not know. Its check must find rows that lie there."""

MOST_MAGNIFIED, MOST_JUMPING = 0.02, 0.002
"""The share of predictions in which a last piece may turn the parts' rounding into more."""


def check_composition(
    job: Job, model: Model, composition: Composition, members: Sequence[Member]
) -> None:
    """Raises `Unsupported` unless some rows, with each feature shuffled, are predicted alike."""
    job = replace(job, outputs=with_scores(job.outputs, model))
    engine, table = ComposedEngine(job, model, composition, members), job.table
    random, known = np.random.default_rng(0), model.rowwise
    may_jump = composition.calls and not composition.literal
    if known:
        most, n_asked = (ROWS_FOR_JUMPS, FEATURES_FOR_JUMPS) if may_jump else (ROWS, MOST_FEATURES)
        features = np.flatnonzero([len(group) for group in job.groups])
        asked = np.isin(features, features[spread(len(features), n_asked)])
        each = 8 * (len(features) + 1) * sum(m.engine.row_bytes + 16 for m in members)
        n_rows = min(most, table.n_rows, job.budget.fitting(each + 4 * table.row_bytes))
        givers = random.integers(table.n_rows, size=n_rows)
    else:  # Unknown code gets the calls of a plain loop: all rows, and then one whole shuffle.
        features, asked = engine.used[:1], np.ones(len(engine.used[:1]), bool)
        fitting = job.budget.fitting(2 * table.row_bytes + 32 * job.width * (len(members) + 1))
        n_rows = min(table.n_rows, job.data.n_rows, max(fitting, ROWS))
        givers = random.permutation(n_rows)
    n_rows = min(n_rows, job.batch_size or n_rows)
    donors, rows = GivenDonors(givers[None, :n_rows], job.device), slice(0, n_rows)
    # Known parts are spared the baseline's call, as shuffles leave many predictions as they are.
    spared = len(features) and all(member.model.rowwise for member in members)
    variants, asked = donors.variants(features), np.append(not spared, asked)

    def predictions(of: Engine, every: bool = False) -> Predictions:
        """A fast engine runs every feature, which prepares the program that the run will use."""
        some = variants if every else variants[asked]
        draw = donors.draw(some)
        with of.running(0):
            # As if "exact", the stacked engine makes one call of all variants.
            made = of.predictor(some, draw.sources, not every)(rows, draw.donors(rows))
            of.raise_faults()
        kept = {key: to_host(values)[asked if every else ...] for key, values in made.items()}
        return {key: v.transpose(0, 2, 1).reshape(-1, v.shape[1]) for key, v in kept.items()}

    with one_openmp_thread(), np.errstate(all="ignore"):
        ours = predictions(engine, every=True)
        theirs = predictions(plain_engine(replace(job, outputs=frozenset(ours)), model))
        if not _differing(theirs, ours):
            return
        # Either the last piece is wrong, or it magnifies rounding. The parts' own code tells which.
        plain = [each._replace(engine=plain_engine(each.job, each.model)) for each in members]
        literal = composition._replace(combine=composition.literal or composition.combine)
        wrong = _differing(theirs, predictions(ComposedEngine(job, model, literal, plain)))
    if wrong:
        # Unknown code may be random, or write to the rows that the next part gets.
        kind = EngineFailure if known else WrapperRefusal
        raise kind("its parts' predictions, combined, differ from the model's own on some rows")
    if _differing(theirs, ours, may_jump) > (MOST_JUMPING if may_jump else MOST_MAGNIFIED):
        raise WrapperRefusal("its last piece magnifies the rounding of its parts")


def _differing(theirs: Predictions, ours: Predictions, has_levels: bool = False) -> float:
    """The largest share of rows in which an output differs; 0 if all agree."""
    shares = [0.0]
    for output, first in theirs.items():
        second = ours[output]
        if output != "value" and {first.shape[1], second.shape[1]} == {1, 2}:
            first, second = first[:, -1:], second[:, -1:]
        if first.shape != second.shape:
            return 1.0
        # A few rows may have no spread to speak of, and then differ in their last bits.
        if not (agree(first, second, np.float32) or agree(first, second, by_size=True)):
            apart = ~(abs(first - second) <= 1e-4 * np.ptp(first, axis=0))
            count = int(apart.any(axis=1).sum())
            # A row counts once for all shuffles that leave it alone, if its value tells it apart.
            if first.dtype.kind == "f" and not has_levels:
                count = len(np.unique(first[apart.any(axis=1)], axis=0))
            shares.append(max(count, 1) / len(first))
    return max(shares)
