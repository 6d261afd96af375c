"""Building an engine that runs on a model's flat form."""

from collections.abc import Callable

from gpu_pfi.engines.base import Engine, Job
from gpu_pfi.engines.check import check_engine
from gpu_pfi.engines.distances.ranks import check_ranks
from gpu_pfi.engines.margins import MarginEngine
from gpu_pfi.errors import Unsupported
from gpu_pfi.models.parsed import ParsedModel


def from_form(
    kind: type, make: Callable[[Job, ParsedModel], MarginEngine], parsed: ParsedModel, job: Job
) -> Engine | None:
    """An engine that runs on the model's flat form, once it has passed its check."""
    if isinstance(parsed.form, Unsupported):
        raise parsed.form.without_traceback()
    if not isinstance(parsed.form, kind):
        return None
    transforms = parsed.split is not None and parsed.split.transform is not None
    engine = make(job.for_model(parsed.model) if transforms else job.on_device(), parsed)
    check_engine(engine, parsed.model, job.table)
    check_ranks(engine, parsed, job.table)
    return engine
