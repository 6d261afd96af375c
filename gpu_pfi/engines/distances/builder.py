"""The engines of kernel machines and neighbours."""

from gpu_pfi.engines.base import Engine, Job
from gpu_pfi.models.parsed import ParsedModel


def kernel_engine(parsed: ParsedModel, job: Job) -> Engine | None:
    return None


def neighbours_engine(parsed: ParsedModel, job: Job) -> Engine | None:
    return None
