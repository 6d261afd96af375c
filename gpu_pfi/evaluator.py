"""The data prepared once, then any number of models evaluated on it."""

import statistics
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from gpu_pfi.device_choice import choose_device
from gpu_pfi.devices import Device
from gpu_pfi.donors import Donors
from gpu_pfi.engines.base import Engine, Job
from gpu_pfi.engines.choice import Mismatch, Reading
from gpu_pfi.errors import FallbackWarning, Unsupported
from gpu_pfi.metrics import catalogue, selection
from gpu_pfi.metrics.base import CallingScorer, Scorer
from gpu_pfi.models import Model, adapt, check_columns
from gpu_pfi.options import Keywords, checked_options
from gpu_pfi.prepared import Prepared
from gpu_pfi.results import Comparison, Result
from gpu_pfi.running import exact
from gpu_pfi.running.callers import run_caller
from gpu_pfi.running.outcome import Outcome, RowOptions
from gpu_pfi.running.plan import TooLittleMemory
from gpu_pfi.running.progress import Progress, progress_line
from gpu_pfi.running.run import run


class Evaluator:
    """Evaluates models on one set of rows and shuffles, which stay on their device between calls.

    It takes the `X`, `y` and options of `permutation_importance`. It does not copy `X`, so make a
    new one after changing the data. Threads may share it.

    Examples
    --------
    >>> evaluator = Evaluator(X, y, metric="mse")  # doctest: +SKIP
    >>> results = [evaluator(model) for model in models]  # doctest: +SKIP
    """

    def __init__(self, X: Any, y: Any, **options: Unpack[Keywords]) -> None:
        self.options = checked_options(options)
        self._metrics = selection.define_all(self.options.metric, self.options.pos_label)
        self.data = self._prepare(X, y)
        self._by_row = RowOptions(self.options.confidence is not None, self.options.per_row)
        repeats = 1 if self.options.exact else self.options.n_repeats
        cells = 16 * repeats + self.data.table.n_rows * self.options.per_row
        size = 8 * cells * len(self.data.groups) * len(self._metrics)
        if size > 1 << 26 and size > (free := Device().free_memory()):
            raise ValueError(
                f"The result would take {size:,} bytes, and {free:,} are free. Pass fewer features "
                "or n_repeats, or leave out per_row."
            )

    def _prepare(self, X: Any, y: Any) -> Prepared:
        return Prepared(X, y, self.options)

    def __call__(self, model: Any) -> Any:
        """A `Result`, or a `Comparison` where `metric` is a list or a dict."""
        results = self.evaluate(self.read(model))
        if selection.is_several(self.options.metric):
            return Comparison(results, by="metric")
        return next(iter(results.values()))

    def read(self, model: Any) -> Reading:
        """The model, checked against the data's columns. It is read when first evaluated."""
        adapted, table = adapt(model), self.data.table
        if getattr(table.view(slice(0, 0)) if not table.named else None, "ndim", 2) == 2:
            check_columns(adapted, table.names, table.named)
        definitions = [definition for _, definition in self._metrics]
        needs = [each.outputs[0] for each in definitions if each and each.outputs]

        def sample() -> Any:
            with self.data.table_for(adapted).stack(slice(0, 8)).swapped([]) as rows:
                return rows

        settled = adapted.settle(needs if all(definitions) else None, self.data.labels, sample)
        return Reading(settled, table.names)

    def evaluate(self, reading: Reading) -> dict[Hashable, Result]:
        """A result for each metric."""
        device = self._choose_device(reading)
        with device.active(), progress_line(self.options.progress) as progress:
            scorers = self.bind_metrics(reading.model, device)
            limit = int(self.options.memory_limit or device.free_memory() // 2)
            try:
                return self._evaluate(reading, scorers, limit, progress)
            except TooLittleMemory as shortage:
                raise ValueError(
                    f"memory_limit={limit:,} bytes is too small for one block of this job. Pass "
                    f"about {2 * shortage.args[0] + scorers[0].targets.nbytes:,}, or fewer rows "
                    "with n_samples."
                ) from None

    def _choose_device(self, reading: Reading) -> Device:
        model, table, options = reading.model, self.data.table, self.options
        fast = options.engine != "stacked" and not isinstance(reading.form, Unsupported)
        given = model.gpu == "as given" and table.gpu_index is not None
        resident = table.gpu_index if model.gpu_index is None else model.gpu_index
        repeats = 10 if options.exact else options.n_repeats
        size = self.data.n_rows * len(self.data.groups) * repeats
        return choose_device(options.device, resident, fast or given or model.gpu == "able", size)

    def bind_metrics(self, model: Model, device: Device) -> list[Scorer]:
        options = self.options
        targets = self.data.targets(model.classes, device)
        if options.pos_label is not None and options.pos_label not in targets.classes:
            raise ValueError(
                f"pos_label={options.pos_label!r} is not one of the model's classes, which are "
                f"{targets.classes[:10]}. Pass one of them, or None."
            )
        automatic = replace(catalogue.automatic(len(targets.classes)), pos_label=options.pos_label)
        scorers = [selection.bind(each or automatic, model, targets) for _, each in self._metrics]
        for scorer in scorers:
            selection.check_serves(scorer, options.exact, *self._by_row)
        return scorers

    def _job(self, scorers: Sequence[Scorer], limit: int, held: int) -> Job:
        data, device, targets = self.data, scorers[0].device, scorers[0].targets
        job = Job(
            data.table,
            data.groups,
            data.names,
            frozenset(s.output for s in scorers if not isinstance(s, CallingScorer)),
            max(len(targets.classes), targets.n_targets),
            device,
            # Scorers keep about as much again as the targets.
            limit - held - targets.nbytes * (1 + len(scorers)),
            self.options.n_jobs,
        )
        if job.memory <= 0:
            raise TooLittleMemory(limit - job.memory)
        return job

    def _evaluate(
        self, reading: Reading, scorers: Sequence[Scorer], limit: int, progress: Progress
    ) -> dict[Hashable, Result]:
        device = scorers[0].device
        donors, held = (None, 0) if self.options.exact else self.data.donors(device, limit)
        predicted = [scorer for scorer in scorers if not isinstance(scorer, CallingScorer)]
        job = self._job(scorers, limit, held)
        found: dict[Scorer, tuple[Outcome, str, str | None]] = {}
        if predicted:
            outcomes, engine, reason = self._predict(
                reading, job, predicted, donors, limit, progress
            )
            found = {outcome.scorer: (outcome, engine, reason) for outcome in outcomes}
        for scorer in scorers:
            if isinstance(scorer, CallingScorer):
                assert donors is not None
                reason = "the metric calls the model itself"
                self._allow_stacked(reason)
                outcome = run_caller(
                    scorer, reading.model, self._for_model(job, reading), donors, progress
                )
                found[scorer] = outcome, "stacked", reason
        keys = [key for key, _ in self._metrics]
        return {key: self._result(*found[s]) for key, s in zip(keys, scorers, strict=True)}

    def _predict(
        self,
        reading: Reading,
        job: Job,
        scorers: Sequence[Scorer],
        donors: Donors | None,
        limit: int,
        progress: Progress,
    ) -> tuple[list[Outcome], str, str | None]:
        """Run the fastest engine that serves. Returns its name, and why none faster did."""

        def run_on(engine: Engine) -> list[Outcome]:
            if donors is None and exact.has_closed_form(engine, scorers):
                return exact.run_closed_form(engine, scorers, self._by_row)
            given = donors or exact.every_value(engine, self.data.n_rows)
            return run(engine, given, scorers, self._by_row, progress)

        reason = None
        if self.options.engine != "stacked":
            try:
                # Rows that are encoded block by block can be refused at any point of the run.
                engine = self._fast_engine(reading, job, limit)
                return run_on(engine), engine.name, None
            except Unsupported as refusal:
                reason = self._fall_back(refusal)
        return run_on(self._stacked_engine(reading, job, limit)), "stacked", reason

    def _fast_engine(self, reading: Reading, job: Job, limit: int) -> Engine:
        if isinstance(reading.form, Unsupported):
            raise Unsupported(str(reading.form))
        transforms = reading.split is not None and reading.split.transform is not None
        placed = self._for_model(job, reading) if transforms else self._placed(job, limit)
        return reading.fast_engine(placed, self.data.table, self.options.engine)

    def _stacked_engine(self, reading: Reading, job: Job, limit: int) -> Engine:
        able = reading.model.gpu == "able"
        placed = self._placed(job, limit) if able else self._for_model(job, reading)
        return reading.stacked_engine(placed)

    def _fall_back(self, refusal: Unsupported) -> str:
        """The reason to go on with the stacked engine, if the options allow that."""
        reason = str(refusal)
        self._allow_stacked(reason)
        if isinstance(refusal, Mismatch):
            message = f"The stacked engine is used instead of a faster one: {reason}."
            warnings.warn(message, FallbackWarning, stacklevel=7)
        return reason

    def _for_model(self, job: Job, reading: Reading) -> Job:
        return replace(job, table=self.data.table_for(reading.model))

    def _placed(self, job: Job, limit: int) -> Job:
        """The job with its table on its device."""
        table = self.data.table_on(job.device, limit)
        copied = table.gpu_index != self.data.table.gpu_index and table.gpu_index is not None
        return replace(
            job, table=table, memory=job.memory - copied * table.n_rows * table.row_bytes
        )

    def _allow_stacked(self, reason: str) -> None:
        if self.options.engine not in ("auto", "stacked"):
            raise ValueError(
                f"engine={self.options.engine!r} cannot serve this call: {reason}. "
                'Pass engine="auto".'
            ) from None

    def _result(self, outcome: Outcome, engine: str, reason: str | None) -> Result:
        scorer, options, data = outcome.scorer, self.options, self.data
        result = Result(
            features=list(data.names),
            metric=scorer.definition.name,
            greater_is_better=scorer.definition.greater_is_better,
            best=scorer.definition.best,
            baseline=outcome.baseline,
            scores=outcome.scores,
            exact=options.exact,
            n_rows=data.n_rows,
            rows=None if data.rows is None else data.rows.copy(),
            confidence=options.confidence,
            row_importances=outcome.row_importances,
            pos_label=None if scorer.positive is None else scorer.targets.classes[scorer.positive],
            conditional=options.conditional,
            seed=options.seed,
            device=scorer.device.name,
            engine=engine,
            engine_reason=reason,
        )
        if options.confidence is None or outcome.errors is None:
            return result
        reach = statistics.NormalDist().inv_cdf(0.5 + options.confidence / 2) * outcome.errors
        return replace(result, interval=result.importances_mean[:, None] + np.outer(reach, [-1, 1]))
