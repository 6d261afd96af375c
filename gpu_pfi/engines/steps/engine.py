"""The engine of a pipeline with steps that may mix columns, such as a user's own.

It finds what each variant does to those steps' outputs (`effects.py`). To the last step, that is a
shuffle of some of its columns: among its own rows, or from further rows that hold the outputs that
were made again (`giving.py`). So the last step keeps its engine, which is built for each table.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.backend.memory import Budget
from gpu_pfi.data import Table
from gpu_pfi.engines.base import Build, Engine, Job, Predict, Predictions, Tile
from gpu_pfi.engines.check import predict_alike
from gpu_pfi.engines.steps.effects import Effect, Effects
from gpu_pfi.engines.steps.giving import Change, GivingRows, SideBySide
from gpu_pfi.engines.steps.last_step import Shuffle, job_on, predict_shuffles
from gpu_pfi.errors import Unsupported
from gpu_pfi.models import Model
from gpu_pfi.models.parsed import ParsedModel
from gpu_pfi.models.pipelines.known import Layout, layout_of
from gpu_pfi.models.pipelines.mixing import Stages
from gpu_pfi.models.pipelines.ownership import CONSTANT, Owners, find_owners, transformed_table
from gpu_pfi.shuffles.donors import BASELINE, Donors, Variants

FEW_COLUMNS = 5
"""So few each get a run of their own anyway, however many outputs they share."""

COPIES = 4
"""Of a block of giving rows: its new values, itself, and two while a step works on it."""

LEAST_BYTES, AMPLE_BYTES = 1 << 23, 1 << 29
"""For the last step's engine, and for giving rows. More would save little, since each further
table costs only one more check."""

MOST_PREDICTIONS = 1 << 27
"""In a tile, unless that leaves it so few features that they could not share runs."""


class MixingEngine(Engine):
    """`parsed` is the pipeline, and `last` its last step."""

    most_pairs = 0

    def __init__(
        self, build: Build, parsed: ParsedModel, job: Job, stages: Stages, last: Model
    ) -> None:
        super().__init__(job)
        self._build, self._parsed, self._stages = build, parsed, stages
        n_rows, reason = job.table.n_rows, stages.mixers[0].reason
        self.used = np.flatnonzero([len(group) for group in job.groups])
        self.batch = max(MOST_PREDICTIONS // job.width, 32 * n_rows * job.data.options.n_repeats)

        self._effects = [Effects(mixer, job.groups) for mixer in stages.mixers]
        tables = [effects.table for effects in self._effects] + [job.table] * stages.reads_input
        self._own = own = SideBySide(tables)
        layout = layout_of(stages.after, len(own.names))
        if stages.reads_input:
            layout = Layout(None, is_source=False)
            # Giving rows have no labels, so the check below must see what comes of that.
            own = own.mixed(np.arange(n_rows), np.empty(0, np.intp), np.empty((n_rows, 0), np.intp))
        self._layout = layout
        self._owners, self._finished = self._finish(own, layout, job.budget)
        if CONSTANT not in self._owners.sources:  # Giving rows then have no more to show.
            self._layout = Layout(self._owners.sources, is_source=True)
        if not last.rowwise and self._finished.indexed:
            raise Unsupported(f"{reason}, and the last step may read the index")
        self._reserve(reason)

        self._last = ParsedModel(last, self._finished.names)
        first = job_on(job, self._finished, [np.arange(1)], job.names[:1], self._last_step_bytes)
        engine = build(self._last, first)
        if engine.name == "stacked":
            raise engine.refusal or Unsupported(reason)
        if engine.job.budget.left < LEAST_BYTES // 2:
            raise Unsupported(f"{reason}, and its last step does not fit in memory_limit")
        self.name, self.refusal = engine.name, engine.refusal
        self._baseline: Predictions = {}
        predict_shuffles(engine, [Shuffle(0, BASELINE, np.arange(n_rows))], self._baseline)
        self.row_bytes, self.precision = engine.row_bytes, engine.precision
        if stages.reads_input and not predict_alike(
            (parsed.model, job.table), (last, self._finished), job.outputs
        ):
            raise Unsupported(f"{reason}, and gives other rows when it runs apart")
        for mixer, effects in zip(stages.mixers, self._effects, strict=True):
            is_wide = len(mixer.columns) > max(len(job.table.names) // 2, FEW_COLUMNS)
            # Beyond a third, giving rows cost more than the last step's own predictions.
            if is_wide and 3 * effects.count_shared() > len(effects.table.names):
                raise Unsupported(f"{mixer.reason}, and mixes most of them")

    def _reserve(self, reason: str) -> None:
        budget, n_rows = self.job.budget, self.job.table.n_rows
        block = n_rows * (COPIES * self._own.row_bytes + 3 * self._finished.row_bytes)
        # The baseline, the runs in passing, and one table of own and giving rows.
        if not budget.try_reserve(4 * block + LEAST_BYTES):
            raise Unsupported(f"{reason}, and its rows do not fit in memory_limit")
        more = min(budget.spare // 4, AMPLE_BYTES)
        budget.try_reserve(2 * more)
        self._most_blocks, self._last_step_bytes = 1 + more // block, LEAST_BYTES + more

    def _finish(self, made: SideBySide, layout: Layout, budget: Budget) -> tuple[Owners, Table]:
        """What the last step is given for these rows, and the owners of its columns."""
        finish = self._stages.finish
        sources, finished = find_owners(finish, layout, made, budget)
        return Owners(sources), finished or transformed_table(finish, made, slice(0, made.n_rows))

    @property
    def whole_rows(self) -> bool:
        return True

    @property
    def repeats_rows(self) -> bool:
        return False

    def allow_blocks(self, n_rows: int, size: int) -> bool:
        return False

    def kernel(self, exact: bool) -> str:
        return "mixing"

    def best_tile(self, n_variants: int, donors: Donors) -> Tile:
        return Tile(min(n_variants, max(self.batch // donors.n_rows, 1)), donors.n_rows)

    def tile_bytes(self, tile: Tile, donors: Donors) -> int:
        made = tile.variants * (self.row_bytes + 4) * len(self.job.outputs)
        return tile.rows * (made + 32 * donors.n_sources(tile.variants))

    def threads(self, n_predictions: int) -> int:
        return 0  # The last step's engines start their own.

    def pass_nanoseconds(self) -> float:
        return math.inf  # Only features of one tile share runs.

    def running(self, n_threads: int) -> AbstractContextManager[object]:
        return self._parsed.model.predicting()

    def predictor(self, variants: Variants, sources: HostArray, exact: bool) -> Predict:
        return partial(self._predict, variants, sources)

    def _predict(
        self, variants: Variants, sources: HostArray, rows: slice, donors: Array
    ) -> Predictions:
        if rows != slice(0, self.job.table.n_rows):  # A wrapper's check may take a few rows.
            return self._whole.predictor(variants, sources, False)(rows, donors)
        made = {}
        for output, values in self._baseline.items():
            shape = len(variants), *values.shape[1:]
            made[output] = self.workspace.array(output, shape, values.dtype)
            made[output][...] = values
        table = list(to_host(donors))
        given = [table[source] for source in sources.tolist()]
        inferred: list[tuple[Effects, int]] = []
        self._predict_changes(variants, self._changes(variants, given, inferred), made)
        # Shared runs may have hidden in one repeat what showed in a later one.
        doubted = sorted({at for each, at in inferred if variants.feature[at] in each.mixing})
        for output, values in self._baseline.items():
            for at in doubted:
                made[output][at] = values[0]
        unknown: list[dict[int, Effect]] = [{}] * len(self._effects)
        again = (self._change(variants, at, given[at], unknown) for at in doubted)
        self._predict_changes(variants, again, made)
        return made

    def _changes(
        self, variants: Variants, donors: list[HostArray], inferred: list[tuple[Effects, int]]
    ) -> Iterator[Change]:
        """Repeat by repeat. It notes in `inferred` the variants that had no run of their own."""
        for repeat in np.unique(variants.draw).tolist():
            chosen = np.flatnonzero((variants.draw == repeat) & (variants.feature != BASELINE))
            variant_of = dict(zip(variants.feature[chosen].tolist(), chosen.tolist(), strict=True))
            moves = {feature: donors[at] for feature, at in variant_of.items()}
            known = [each.together(moves, repeat) for each in self._effects]
            for each, found in zip(self._effects, known, strict=True):
                inferred += [(each, variant_of[feature]) for feature in found]
            for at in variant_of.values():
                yield self._change(variants, at, donors[at], known)

    def _change(
        self, variants: Variants, at: int, donors: HostArray, known: list[dict[int, Effect]]
    ) -> Change:
        """It has no effects if the pipeline itself must predict it."""
        feature, effects = int(variants.feature[at]), []
        for each, found in zip(self._effects, known, strict=True):
            if (effect := found.get(feature) or each.alone(feature, donors)) is None:
                return Change(at, donors, [])
            effects.append(effect)
        own = [Effect(self.job.groups[feature])] * self._stages.reads_input
        return Change(at, donors, effects + own)

    def _predict_changes(
        self, variants: Variants, changes: Iterable[Change], made: Predictions
    ) -> None:
        shuffling: list[Change] = []
        whole: list[Shuffle] = []
        given: list[Shuffle] = []
        giving = GivingRows(self._own)

        def predict_giving() -> None:
            extended, remade = giving.take()
            try:
                owners, table = self._finish(extended, self._layout, Budget(self._last_step_bytes))
            except Unsupported:
                whole.extend(given)
            else:
                del extended
                self._predict_last(table, owners, variants, remade, made)
            given.clear()

        for change in changes:
            raw = Shuffle(change.variant, variants.feature[change.variant], change.donors)
            if not change.effects:
                whole.append(raw)
            elif all(effect.made is None for effect in change.effects):
                shuffling.append(change)
            else:
                giving.add(change)
                given.append(raw)
            if len(giving.blocks) == self._most_blocks:
                predict_giving()
        if given:
            predict_giving()
        self._predict_last(self._finished, self._owners, variants, shuffling, made)
        if whole:
            predict_shuffles(self._whole, whole, made)

    def _predict_last(
        self, table: Table, owners: Owners, variants: Variants, changes: list[Change],
        made: Predictions,
    ) -> None:  # fmt: skip
        """Each set of the table's columns that some variant changes is a feature of its own."""
        if not changes:
            return
        features: dict[bytes, int] = {}
        groups: list[HostArray] = []
        names, shuffles = [], []
        columns = owners.outputs_of([self._own.changed_by(change) for change in changes])
        for change, group in zip(changes, columns, strict=True):
            if not len(group):
                continue
            feature = features.setdefault(group.tobytes(), len(groups))
            shuffles.append(Shuffle(change.variant, feature, change.donors))
            if feature == len(groups):
                groups.append(group)
                names.append(self.job.names[variants.feature[change.variant]])
        if groups:
            job = job_on(self.job, table, groups, names, self._last_step_bytes)
            # Values that only these rows hold may be beyond the engine that was asked for.
            engine = self._build(self._last, replace(job, engine="auto"))
            used = set(engine.used.tolist())
            predict_shuffles(engine, [each for each in shuffles if each.feature in used], made)

    @cached_property
    def _whole(self) -> Engine:
        """It calls the pipeline itself, for outputs that later steps might read in another way."""
        job = replace(self.job, engine="stacked", budget=Budget(self._last_step_bytes))
        return self._build(self._parsed, job)
