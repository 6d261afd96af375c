"""The engine of symmetric trees."""

from gpu_pfi.engines.base import Engine, Job
from gpu_pfi.models.parsed import ParsedModel


def symmetric_engine(parsed: ParsedModel, job: Job) -> Engine | None:
    return None
