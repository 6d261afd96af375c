"""A whole run on a cluster, as the client directs it: a loop of `accumulate` over workers."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from distributed import Future

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.backend.devices import Device
from gpu_pfi.backend.memory import Budget
from gpu_pfi.backend.threads import blocks
from gpu_pfi.data import as_table
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.data.features import resolve_features
from gpu_pfi.data.targets import RowData
from gpu_pfi.errors import Unsupported
from gpu_pfi.execution.accumulate import Totals
from gpu_pfi.execution.outcome import Outcome, report_route
from gpu_pfi.execution.progress import Progress
from gpu_pfi.execution.setup import bind_metrics
from gpu_pfi.integrations.dask import worker
from gpu_pfi.integrations.dask.partitions import Partitions
from gpu_pfi.integrations.dask.summaries import two_points
from gpu_pfi.integrations.dask.tasks import AHEAD, Tasks
from gpu_pfi.integrations.dask.transfer import WithDonors
from gpu_pfi.integrations.dask.worker import ENGINE_SHARE, CallPlugin, CallSpec, Settings, Trial
from gpu_pfi.metrics.base import Scorer, WholeScorer
from gpu_pfi.metrics.selection import define_all
from gpu_pfi.models.parsed import ParsedModel
from gpu_pfi.options import Options, require

LARGEST_STEP = 1 << 29
"""In bytes of rows and donors. Larger steps would be no faster, and lose more with a worker."""

FEWEST_ROWS = 64
"""In a step. Smaller ones spend their time in the scheduler."""

MERGED_AT_ONCE = 4
ON_ONE_MACHINE = "use gpu_pfi.permutation_importance on a sample that fits on one machine"


def refuse_unserved(options: Options) -> None:
    for option in ("conditional", "confidence", "per_row", "tolerance", "time_limit"):
        if getattr(options, option):
            raise ValueError(
                f"{option} needs all rows in one place, so a cluster does not serve it. Leave "
                f"it out, or {ON_ONE_MACHINE}."
            )
    for option in ("within", "clusters", "offset"):
        if getattr(options, option) is not None:
            raise ValueError(
                f"A cluster does not serve {option}. Leave it out, or {ON_ONE_MACHINE}."
            )
    if options.axis != -1:
        raise ValueError(f"A cluster does not serve axis. Leave it out, or {ON_ONE_MACHINE}.")
    for key, definition in define_all(options.metric, options.pos_label):
        if definition and not definition.outputs:
            raise ValueError(
                f"metric {key!r} calls the model itself on all of X, so a cluster does not "
                f"serve it. Pass a name or a gpu_pfi.Metric, or {ON_ONE_MACHINE}."
            )
    device = options.device
    require(":" not in device, "device", device, '"cuda", which is each worker\'s own GPU')


class _RemoteLabels(RowData):
    """In place of y, which stays on the workers. Its labels are fetched only if a model asks."""

    def __init__(self, partitions: Partitions) -> None:
        super().__init__(np.empty((0, 1)), None)
        self._partitions = partitions

    def labels(self) -> HostArray:
        return self._partitions.by_label.labels()


def outline(partitions: Partitions, options: Options) -> Dataset:
    """What the client knows of the data: a sample of X."""
    table, row_data = as_table(partitions.sample.result()), _RemoteLabels(partitions)
    names, groups = resolve_features(options.features, table, options.feature_names)
    return Dataset(options, table, row_data, names, groups, partitions.n_rows, partitions.rows)


def run_on_cluster(
    tasks: Tasks,
    partitions: Partitions,
    model: object,
    parsed: ParsedModel,
    data: Dataset,
    progress: Progress,
) -> list[Outcome]:
    """Workers get `model` as it was given, since a parsed one need not pickle."""
    summary = partitions.by_moments if parsed.model.classes is None else partitions.by_label
    # A result must not record the summary's weights as those of the rows.
    given, data, options = data, replace(data, row_data=summary), data.options
    scorers = bind_metrics(parsed.model, data, Device())
    told = replace(options, features=None, sample_weight=None)
    tasks.install(CallPlugin(CallSpec(model, told, data.names, data.groups, data.n_rows, summary)))

    def attempt(engine: str, earlier: Unsupported | None) -> list[Outcome]:
        limit = options.memory_limit and int(options.memory_limit)
        settings = Settings(tasks.name, engine, options.device, limit)
        trial = tasks.submit(worker.try_out, settings, partitions.sample).result()
        if isinstance(trial, Unsupported):
            raise trial
        route = report_route(trial.device, trial.settings.engine, earlier or trial.refusal)
        run = _Run(tasks, partitions, data, trial, scorers, progress)
        outcomes = [Outcome(scorer, given, route) for scorer in scorers]
        for outcome, scores in zip(outcomes, run.scores(), strict=True):
            outcome.record(trial.used, scores)
        return outcomes

    try:
        return attempt(options.engine, None)
    except Unsupported as reason:  # An engine that served the sample may refuse any step's rows.
        if options.engine != "auto":
            raise
        refusal = reason
    return attempt("stacked", refusal)


@dataclass
class _Run:
    """`scorers` are bound to the summary of y, and only finish what the workers have summed."""

    tasks: Tasks
    partitions: Partitions
    data: Dataset
    trial: Trial
    scorers: Sequence[Scorer]
    progress: Progress

    def __post_init__(self) -> None:
        self._settings, self._workers = self.trial.settings, self.tasks.workers()
        self._budget = Budget(self._settings.limit or 0, 1 - ENGINE_SHARE)
        # The rows that travel are those of X, until `_send_bins` puts bins in their place.
        self._sent, self._row_bytes = self.partitions.X, self.data.table.row_bytes
        self._budget.require(16 * FEWEST_ROWS * (self._row_bytes + 16))
        self._sample: Future | None = None

    @property
    def _room(self) -> int:
        """The rows in a step. A worker holds the batches of a few, and two copies of one."""
        each = self._row_bytes + 16
        return min(self._budget.fitting(4 * each), LARGEST_STEP // each)

    def _send_bins(self) -> None:
        """Have each row binned and checked once, where it is, if the bins can be kept there."""
        if self.trial.bins is None:
            return
        X, (width, bin_bytes) = self.partitions.X, self.trial.bins
        # A worker's engine holds the bins of a step as int32, in about as much room again.
        row_bytes = width * max(bin_bytes, 2)
        fits = self._budget.spare >= 16 * FEWEST_ROWS * (row_bytes + 16)
        if fits and self._budget.try_reserve(X.most_held() * width * bin_bytes):
            self._sent = X.mapped(worker.bin_rows, self._room, self._settings)
            self._row_bytes, self._sample = row_bytes, self.partitions.sample

    def _sends_all(self, n_repeats: int) -> bool:
        """Whether a worker gets each row once, since it would get most rows as donors anyway."""
        n_workers = len(self._workers)
        # It holds the partitions, their joined copy, and the positions of its rows' donors.
        each = 2 * self._row_bytes + math.ceil(8 * n_repeats / n_workers)
        return n_workers <= 1 + n_repeats and self.data.n_rows <= self._budget.fitting(each)

    def scores(self) -> list[HostArray]:
        """For each scorer, the baseline, then each used feature's score in each repeat."""
        if not self.data.options.exact:
            return self._shuffled()
        totals = self._exact()
        return [totals.scores(number, scorer) for number, scorer in enumerate(self.scorers)]

    def _shuffled(self) -> list[HostArray]:
        used, n_repeats = self.trial.used, self.data.options.n_repeats
        self._send_bins()
        most = self._most_variants(len(used) * n_repeats)
        n_features = max(1, min(len(used), most))
        # Dividing the repeats sends no donor twice, so features are divided only if need be.
        n_together = max(min(most // n_features, self._room // FEWEST_ROWS - 1), 1)
        by_features = blocks(max(len(used), 1), n_features)
        passes = list(product(by_features, blocks(n_repeats, n_together)))
        self.progress.start(len(passes) * self.data.n_rows)
        found = np.zeros((len(self.scorers), 1 + len(used) * n_repeats))
        places = 1 + np.arange(len(used) * n_repeats).reshape(len(used), n_repeats)
        for features, repeats in passes:
            totals = self._pass(used[features], np.arange(n_repeats)[repeats])
            at = np.append(0, places[features, repeats])
            found[:, at] = [totals.scores(n, scorer) for n, scorer in enumerate(self.scorers)]
        return list(found)

    def _most_variants(self, wanted: int) -> int:
        """How many variants' predictions the workers can hold for metrics that need them whole."""
        outputs = {scorer.output for scorer in self.scorers if isinstance(scorer, WholeScorer)}
        targets = self.scorers[0].targets
        each = 8 * max(len(targets.classes), targets.n_targets) * len(outputs) * self.data.n_rows
        return max(1, self._budget.fitting(each // len(self._workers)) - 1 if each else wanted)

    def _pass(self, features: HostArray, repeats: HostArray) -> Totals:
        """Workers take stretches of rows in turn. Then, for a metric that needs all rows, each
        collects the predictions of some variants."""
        parts, sent, submit, workers = self.partitions, self._sent, self.tasks.submit, self._workers
        n_rows, options, gpu = self.data.n_rows, self.data.options, self.trial.gpu
        n_steps = math.ceil(n_rows / (self._room // (1 + len(repeats))) / len(workers))
        size = math.ceil(n_rows / (max(n_steps, AHEAD) * len(workers)))
        if sends_all := self._sends_all(len(repeats)):
            size = math.ceil(n_rows / len(workers))
        stretches = blocks(n_rows, max(size, FEWEST_ROWS))
        n_variants = 1 + len(features) * len(repeats)
        whole = any(isinstance(scorer, WholeScorer) for scorer in self.scorers)
        divided = blocks(n_variants, math.ceil(n_variants / len(workers))) if whole else []
        shares: list[list[Future]] = [[] for _ in divided]

        def start(number: int, rows: slice) -> Future:
            on = workers[number % len(workers)]
            wanted = WithDonors(rows, repeats, n_rows, options.n_repeats, options.seed, gpu)
            given = self._settings, self._sample, features, parts.row_data(rows), sent.template
            if sends_all:
                cuts = sent.all_from(rows.start)
                made = submit(worker.shuffle_among_all, *given, wanted, *cuts, on=on)
            else:
                made = submit(worker.shuffle, *given, *sent.send(wanted), on=on)
            for kept, variants in zip(shares, divided, strict=True):
                kept.append(submit(worker.only_predictions, made, variants, on=on, rank=2))
            return submit(worker.only_sums, made, on=on, rank=2)

        totals = self._merge(stretches, map(start, range(len(stretches)), stretches))
        if not whole:
            return totals
        y = parts.row_data(slice(0, n_rows))
        scoring = [
            submit(worker.score, self._settings, parts.X.template, y, *kept, on=on)
            for kept, on in zip(shares, workers, strict=False)
        ]
        scored = [each.sums for each in self.tasks.client.gather(scoring)]
        scores = {number: np.concatenate([each[number] for each in scored]) for number in scored[0]}
        return Totals(totals.sums | scores)

    def _merge(self, stretches: Sequence[slice], started: Iterable[Future]) -> Totals:
        merged: list[Totals] = []
        for rows, totals in zip(stretches, self.tasks.in_order(started), strict=True):
            merged = [Totals.merge([*merged, totals])]
            self.progress.advance(rows.stop - rows.start)
        return merged[0]

    def _exact(self) -> Totals:
        """No partition moves: a summary of all rows as donors goes to each."""
        parts, stretches, used = (
            self.partitions,
            self.partitions.X.stretches(self._room),
            self.trial.used,
        )
        self.progress.start(self.data.n_rows)
        give: Callable[..., Totals]
        if self.trial.has_moments:
            give, donors = worker.give_summaries, self._merged_contributions(stretches)
        else:
            give, donors = worker.give_values, self._merged_values(stretches)

        def start(rows: slice) -> Future:
            given = used, donors, parts.row_data(rows), parts.X.template, *parts.X.local(rows)
            return self.tasks.submit(give, self._settings, *given, on=parts.X.holder(rows.start))

        return self._merge(stretches, map(start, stretches))

    def _merged_values(self, stretches: Sequence[slice]) -> Future:
        parts, submit, settings = self.partitions, self.tasks.submit, self._settings
        found = [
            submit(worker.count_values, settings, parts.X.template, *parts.X.local(rows), rank=1)
            for rows in stretches
        ]
        while len(found) > 1:
            found = [
                submit(worker.merge_values, settings, parts.X.template, *found[some], rank=2)
                for some in blocks(len(found), MERGED_AT_ONCE)
            ]
        return found[0]

    def _merged_contributions(self, stretches: Sequence[slice]) -> HostArray:
        parts, submit = self.partitions, self.tasks.submit
        started = (
            submit(worker.summarise_donors, self._settings, parts.X.template, *parts.X.local(rows))
            for rows in stretches
        )
        points = np.concatenate(list(self.tasks.in_order(started)), axis=-1)
        return two_points(points, np.repeat([rows.stop - rows.start for rows in stretches], 2))
