"""What running a pipeline's steps cannot find out from only some of the rows, as on a cluster."""

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.engines.base import Engine, Job, Predict, distinct_codes
from gpu_pfi.shuffles.donors import BASELINE, Distinct, Variants


def has_all_rows(job: Job) -> bool:
    """Whether the table holds the rows that are scored, and no others."""
    return job.table.n_rows == job.data.n_rows == len(job.data.row_data.y)


def run_same_features_everywhere(engine: Engine) -> None:
    """Count every feature as used, unless the engine has all rows.

    An output that is constant in one worker's rows has no owner there, but may have in another's.
    """
    if has_all_rows(engine.job):
        return
    moving, distinct, predictor = engine.used, engine.distinct, engine.predictor
    xp, n_rows = engine.device.xp, engine.job.table.n_rows

    def distinct_or_one(feature: int) -> Distinct:
        if feature in moving:
            return distinct(feature)
        return distinct_codes(lambda: xp.zeros(n_rows, np.int64))

    def predictor_or_baseline(variants: Variants, sources: HostArray, exact: bool) -> Predict:
        is_idle = ~np.isin(variants.feature, moving)
        if is_idle.sum() == (variants.feature == BASELINE).sum():
            return predictor(variants, sources, exact)
        run = np.append(is_idle.argmax(), np.flatnonzero(~is_idle))
        chosen = variants[run]
        chosen.feature[0] = BASELINE
        predict = predictor(chosen, sources[run], exact)
        places = engine.device.put(np.cumsum(~is_idle) * ~is_idle)
        return lambda rows, donors: {k: v[places] for k, v in predict(rows, donors).items()}

    engine.used = np.arange(len(engine.job.groups))
    engine.distinct = distinct_or_one  # type: ignore[method-assign]
    engine.predictor = predictor_or_baseline  # type: ignore[method-assign]
