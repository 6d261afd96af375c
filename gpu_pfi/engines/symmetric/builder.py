"""Which engine serves trees with counters."""

from gpu_pfi.engines.base import Engine, Job
from gpu_pfi.engines.check import check_engine
from gpu_pfi.engines.symmetric.as_forest import CounterForestEngine
from gpu_pfi.engines.symmetric.engine import SymmetricEngine
from gpu_pfi.models.forms import Forest
from gpu_pfi.models.parsed import ParsedModel
from gpu_pfi.models.readers.catboost.counters import CounterTrees


def symmetric_engine(parsed: ParsedModel, job: Job) -> Engine | None:
    if not isinstance(parsed.form, CounterTrees):
        return None
    make = CounterForestEngine if isinstance(parsed.form.trees, Forest) else SymmetricEngine
    # CatBoost hashes the categories, so the rows are encoded on the host.
    engine = make(job.for_model(parsed.model), parsed)
    check_engine(engine, parsed.model, job.table)
    return engine
