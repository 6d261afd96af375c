"""The engine of a network."""

from gpu_pfi.engines.base import Engine, Job
from gpu_pfi.models.parsed import ParsedModel


def network_engine(parsed: ParsedModel, job: Job) -> Engine | None:
    return None
