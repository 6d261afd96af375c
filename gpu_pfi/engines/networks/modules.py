"""The network engine for a torch module, whose form comes from a trace."""

import copy
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, to_host
from gpu_pfi.backend.devices import Workspace, device_of
from gpu_pfi.backend.threads import ONE_BLAS_THREAD
from gpu_pfi.engines.agreement import agree
from gpu_pfi.engines.base import Job, Predict, Predictions, Tile
from gpu_pfi.engines.check import check_engine
from gpu_pfi.engines.networks.engine import NetworkEngine
from gpu_pfi.engines.stacked.batching import fixed_rows
from gpu_pfi.engines.stacked.engine import not_finite
from gpu_pfi.errors import (
    EngineFailure,
    NoClass,
    Unsupported,
    describe,
    is_out_of_memory,
    reading_model,
)
from gpu_pfi.models.adapters.networks import Network
from gpu_pfi.models.graphs.reading import ReadModule, module_of, read_module
from gpu_pfi.models.perceptrons import Chain
from gpu_pfi.shuffles.donors import Donors, GivenDonors, Variants

TRACED_ROWS = 7
"""Unless `batch_size` fixes the rows of every call."""

SETUP_WORK = 200_000_000
"""Tracing and checking a module take about as long as so many of its multiply-adds."""

REPLAYED_BYTES = 1 << 24
"""Each operator costs torch microseconds to share among its threads, so it takes larger batches."""

COMPARED_ROWS = 1 << 14


class ModuleEngine(NetworkEngine):
    """Its margins and link make what the module returns, which the adapter then reads as usual."""

    model_runs_on_gpus = True

    def __init__(self, job: Job, model: Network, read: ReadModule) -> None:
        self._wanted, self._adapter = job.outputs, copy.copy(model)
        vars(self._adapter).update(_call=lambda returned: returned, predicting=nullcontext)
        super().__init__(replace(job, outputs=frozenset({"value"})), *read)

    def tile_bytes(self, tile: Tile, donors: Donors) -> int:
        each = self.row_bytes * (3 + len(self._wanted)) + 16
        return super().tile_bytes(tile, donors) + tile.variants * tile.rows * each

    def predictor(self, variants: Variants, sources: HostArray, exact: bool) -> Predict:
        predict = super().predictor(variants, sources, exact)

        def predict_wanted(rows: slice, donors: Array) -> Predictions:
            returned = predict(rows, donors)["value"].swapaxes(1, 2)
            try:
                made = self._adapter.predict(returned.reshape(-1, self.n_outputs), self._wanted)
            except NoClass as error:
                feature = variants.feature[error.row // returned.shape[1]]
                raise not_finite("The model predicts NaN", feature, self.job.names) from None
            for output, values in made.items():
                made[output] = self.device.put(
                    values.reshape(*returned.shape[:2], -1).swapaxes(1, 2)
                )
                finite = to_host(self.device.xp.isfinite(made[output]).all(axis=(1, 2)))
                for feature in variants.feature[~finite][:1].tolist():
                    raise not_finite("The model predicts NaN or infinity", feature, self.job.names)
            return made

        return predict_wanted


class ReplayingEngine(ModuleEngine):
    """torch runs the later layers, in the calling thread and with its own threads."""

    least_gain = 1.0
    """Both engines run the same operators, so the estimate's errors cancel."""

    def _batch(self) -> int:
        return max(super()._batch(), REPLAYED_BYTES // self._prediction_bytes)

    def threads(self, n_predictions: int) -> int:
        return 0

    def running(self, n_threads: int) -> AbstractContextManager[object]:
        return ONE_BLAS_THREAD.held()  # NumPy's threads would spin beside those of torch.


def module_engine(model: Network, job: Job) -> ModuleEngine:
    options, n_rows = job.data.options, job.table.n_rows
    n_predictions = n_rows * len(job.groups) * (n_rows if options.exact else int(options.n_repeats))
    n_weights = sum(each.numel() for each in module_of(model).parameters())
    if job.engine == "auto" and n_predictions * n_weights < SETUP_WORK:
        raise Unsupported("the job is too small to gain from tracing the module")
    job = (job.on_device() if model.gpu == "able" else job).for_model(model)
    size = fixed_rows(job.data)
    if size == 1:
        raise Unsupported("a call on one row does not show what the module does with several")
    with reading_model():
        read = read_module(model, job.table, size or min(TRACED_ROWS, n_rows))
    model = model.in_batches_of(size) if size else model
    is_chain = isinstance(read.form.later, Chain)
    if job.device != device_of(model.gpu_index) and not (is_chain and model.gpu_index is None):
        raise Unsupported(f"the module is not on {job.device.name}")
    if not is_chain and read.form.head.dtype == np.float64 and job.compares_rows:
        raise Unsupported("in float64, the module's later layers would not keep equal rows tied")
    engine = (ModuleEngine if is_chain else ReplayingEngine)(job, model, read)
    returning_values = copy.copy(model)
    returning_values._declare("value")
    try:
        _compare_baseline(engine, model, job)
        check_engine(engine, returning_values, job.table)
    except Exception as error:
        if is_out_of_memory(error) or type(error) is Unsupported:
            raise
        # A module may keep state in Python, so a difference is no fault of ours.
        reason = str(error) if isinstance(error, Unsupported) else describe(error)
        raise Unsupported(f"the module does not predict as it was traced ({reason})") from None
    return engine


def _compare_baseline(engine: ModuleEngine, model: Network, job: Job) -> None:
    """On many rows in one call, since a trace cannot show what a module makes of their number."""
    donors = GivenDonors(np.zeros((1, 1), np.int64), job.device)
    each = 4 * job.table.row_bytes + engine.tile_bytes(Tile(1, 1), donors)
    most = min(job.table.n_rows, 16 * (job.batch_size or COMPARED_ROWS), COMPARED_ROWS)
    rows = slice(0, min(most, max(job.budget.fitting(each), 2 * TRACED_ROWS)))
    with job.table.stack(rows).swapped([]) as X:
        theirs = model.predict(X, job.outputs)
    predict = engine.predictor(donors.variants(engine.used[:0]), np.zeros(1, np.int32), False)
    for output, values in predict(rows, donors.table(np.zeros(1, int), slice(0, 1))).items():
        own, ours = to_host(theirs[output]), to_host(values[0].T)
        # Rounding may change the label of a row that is nearly tied.
        if not ((own != ours).mean() < 0.01 if output == "label" else agree(own, ours)):
            raise EngineFailure(f"its {output} output differs on the rows of X")
    engine.workspace = Workspace(job.device)
