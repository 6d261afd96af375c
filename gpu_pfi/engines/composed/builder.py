"""The engine of a wrapper."""

from gpu_pfi.engines.base import Build, Engine, Job
from gpu_pfi.models.parsed import ParsedModel


def composed_engine(build: Build, parsed: ParsedModel, job: Job) -> Engine | None:
    return None
