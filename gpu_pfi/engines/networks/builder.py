"""The engine of a network."""

from dataclasses import replace

import numpy as np

from gpu_pfi.engines.base import Engine, Job, with_scores
from gpu_pfi.engines.from_form import from_form
from gpu_pfi.engines.networks.engine import NetworkEngine
from gpu_pfi.engines.networks.modules import module_engine
from gpu_pfi.errors import Unsupported
from gpu_pfi.models.adapters.networks import Network
from gpu_pfi.models.parsed import ParsedModel
from gpu_pfi.models.perceptrons import Perceptron


def network_engine(parsed: ParsedModel, job: Job) -> Engine | None:
    if isinstance(parsed.model, Network):
        return module_engine(parsed.model, job)
    if job.table.irregular:
        raise Unsupported(job.table.irregular)
    return from_form(Perceptron, _of_estimator, parsed, job)


def _of_estimator(job: Job, parsed: ParsedModel) -> NetworkEngine:
    form, model = parsed.form, parsed.model
    assert isinstance(form, Perceptron)
    if form.head.dtype == np.float32:
        # It predicts in float64 if its rows come to it so, which only the library itself can tell.
        output = min(with_scores(job.outputs, model) - {"label"})
        with job.table.take(slice(0, 1)).on_host().stack(slice(0, 1)).swapped([]) as rows:
            dtype = model.predict(rows, [output])[output].dtype
        form = replace(form, head=replace(form.head, dtype=dtype.type))
    return NetworkEngine(job, form, parsed.split)
