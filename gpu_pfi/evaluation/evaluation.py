"""The steps from a model to its results, which entry points take all at once or one by one."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, Self, Unpack

from gpu_pfi.backend.devices import Device, device_of
from gpu_pfi.data import check_same_order
from gpu_pfi.data.dataset import Dataset, prepare
from gpu_pfi.engines.linear.fused import can_sum_at_once, run_summed_at_once
from gpu_pfi.errors import is_out_of_memory
from gpu_pfi.evaluation import placing
from gpu_pfi.evaluation.fallback import allow_stacked, on_fastest
from gpu_pfi.evaluation.reporting import check_results_fit, make_result
from gpu_pfi.execution import exact
from gpu_pfi.execution.model_scorers import run_caller
from gpu_pfi.execution.outcome import Outcome, RowOptions
from gpu_pfi.execution.progress import Progress, progress_line
from gpu_pfi.execution.run import run
from gpu_pfi.execution.tiling import TooLittleMemory
from gpu_pfi.metrics import selection
from gpu_pfi.metrics.base import CallingScorer, Scorer
from gpu_pfi.models import Model, adapt, check_columns
from gpu_pfi.models.parsed import ParsedModel
from gpu_pfi.options import OptionKeywords, checked_options
from gpu_pfi.results import Result

FEW_ROWS = 8
"""Enough to see the shape of a model's output, where all rows do not fit in memory."""


class Evaluation:
    """Prepared data with its metrics. It keeps nothing of a model, and threads may share it."""

    def __init__(self, data: Dataset) -> None:
        self.data, self.options = data, data.options
        self._metrics = dict(selection.define_all(self.options.metric, self.options.pos_label))
        self.keys = list(self._metrics)
        """Of each metric's result, in the order of `bind_metrics`."""
        self.by_row = RowOptions(self.options.confidence is not None, self.options.per_row)
        check_results_fit(data, len(self.keys))

    @classmethod
    def of(cls, X: Any, y: Any, **options: Unpack[OptionKeywords]) -> Self:
        check_same_order(X, y, "y")
        check_same_order(X, options.get("sample_weight"), "sample_weight")
        return cls(prepare(X, y, checked_options(options)))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.data,)

    def read(self, model: Any) -> ParsedModel:
        """The model, checked against the data's columns. It is read when first evaluated."""
        adapted, table = adapt(model), self.data.table
        if getattr(table.view(slice(0, 0)) if not table.named else None, "ndim", 2) == 2:
            check_columns(adapted, table.names, table.named)
        needs = selection.needs_of(self._metrics.values())

        def whole() -> Any:
            return self.data.table_for(adapted).view(slice(0, table.n_rows))

        def sample(n_rows: int) -> Any:
            with self.data.table_for(adapted).stack(slice(0, n_rows)).swapped([]) as rows:
                return rows

        # A model that is not known may take nothing but all rows.
        fitting = max(int(self.options.memory_limit or 1 << 28) // (4 * table.row_bytes), FEW_ROWS)
        with device_of(table.gpu_index).active():
            adapted = adapted.for_data(whole)
            infer_task = partial(adapted.infer_task, needs, self.data.labels)
            with adapted.predicting():
                try:
                    settled = infer_task(
                        partial(sample, min(self.options.batch_size or fitting, fitting))
                    )
                except Exception as error:
                    if not is_out_of_memory(error):
                        raise
                    settled = infer_task(partial(sample, FEW_ROWS))
        return ParsedModel(settled, table.names)

    def bind_metrics(self, model: Model, device: Device) -> list[Scorer]:
        options = self.options
        targets = self.data.targets(model.classes, device)
        scorers = selection.bind_all(self._metrics.values(), model, targets, options.pos_label)
        for scorer in scorers:
            selection.check_serves(scorer, options.exact, *self.by_row)
        return scorers

    def evaluate(self, parsed: ParsedModel) -> dict[Hashable, Result]:
        """A result for each metric."""
        device = placing.device_for(parsed, self.data)
        with device.active(), progress_line(self.options.progress) as progress:
            scorers = self.bind_metrics(parsed.model, device)
            limit = int(self.options.memory_limit or device.free_memory() // 2)
            try:
                found = self._run(parsed, scorers, limit, progress)
            except TooLittleMemory as shortage:
                # With more memory, copies of the rows and shuffles take up to two thirds of it.
                enough = 3 * (limit + shortage.args[0])
                raise ValueError(
                    f"memory_limit={limit:,} bytes is too small for one block of this job. Pass "
                    f"about {enough:,}, or fewer rows with n_samples."
                ) from None
        return {key: found[scorer] for key, scorer in zip(self.keys, scorers, strict=True)}

    def _run(
        self, parsed: ParsedModel, scorers: Sequence[Scorer], limit: int, progress: Progress
    ) -> dict[Scorer, Result]:
        data, device, by_row = self.data, scorers[0].device, self.by_row
        donors, held = (None, 0) if self.options.exact else data.donors(device, limit)
        job = placing.make_job(data, scorers, limit, held)
        predicted = [scorer for scorer in scorers if not isinstance(scorer, CallingScorer)]

        def attempt(fast: bool) -> tuple[list[Outcome], str]:
            make_engine = placing.fast_engine if fast else placing.stacked_engine
            engine = make_engine(parsed, data, job, limit)
            if donors is None and exact.has_closed_form(engine, predicted):
                return exact.run_closed_form(engine, predicted, by_row), engine.name
            if donors and can_sum_at_once(engine, donors, predicted, by_row):
                return run_summed_at_once(engine, donors, predicted, progress), engine.name
            engine.choose_batching(data.n_rows)
            given = donors or exact.exact_donors(engine, data.n_rows)
            return run(engine, given, predicted, by_row, progress), engine.name

        found = {}
        if predicted:
            (outcomes, engine), reason = on_fastest(self.options.engine, attempt)
            found = {o.scorer: make_result(o, data, device.name, engine, reason) for o in outcomes}
        for scorer in scorers:
            if isinstance(scorer, CallingScorer):
                assert donors is not None
                reason = "the metric calls the model itself"
                allow_stacked(self.options.engine, reason)
                placed = placing.for_model(parsed, data, job)
                outcome = run_caller(scorer, parsed.model, placed, donors, progress)
                found[scorer] = make_result(outcome, data, device.name, "stacked", reason)
        return found
