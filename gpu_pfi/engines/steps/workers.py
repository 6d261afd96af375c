"""What running a pipeline's steps cannot find out from only some of the rows, as on a cluster."""

from typing import NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.engines.base import Engine, Job, Predict, distinct_codes
from gpu_pfi.errors import Unsupported
from gpu_pfi.models.pipelines.ownership import CONSTANT
from gpu_pfi.shuffles.donors import BASELINE, Distinct, Variants


class Seen(NamedTuple):
    """What some rows show of the outputs of column-wise steps."""

    sources: HostArray
    first_row: HostArray

    def missed_terms(self, sample: "Seen", weights: HostArray, columns: HostArray) -> HostArray:
        """What to add to these columns' part of a linear model's margins, so that it counts the
        sample's outputs of them in full, and their others from the sample's value."""
        is_constant, was_constant = self.sources == CONSTANT, sample.sources == CONSTANT
        if weights[is_constant & was_constant & (self.first_row != sample.first_row)].any():
            raise Unsupported("no worker's rows show which column an output of its steps follows")
        lacking = is_constant & np.isin(sample.sources, columns)
        extra = was_constant & np.isin(self.sources, columns)
        return np.asarray((self.first_row * lacking - sample.first_row * extra) @ weights)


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
