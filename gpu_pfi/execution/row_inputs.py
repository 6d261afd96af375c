"""Refusing the models and the metrics that cannot take what each row brings beside X."""

from collections.abc import Sequence

from gpu_pfi.data.targets import RowData
from gpu_pfi.metrics.base import CallingScorer, Scorer
from gpu_pfi.models import Model
from gpu_pfi.models.offsets import check_offset


def check_row_inputs(model: Model, rows: RowData, scorers: Sequence[Scorer]) -> None:
    if rows.offset is not None:
        check_offset(model, rows.offset)
    elif rows.unseen is None:
        return
    for scorer in scorers:
        if isinstance(scorer, CallingScorer):
            raise ValueError(
                f"{'offset' if rows.unseen is None else 'oob_importance'} does not go with metric "
                f"{scorer.definition.name!r}, which calls the model itself on X alone. Pass a "
                "metric's name or a gpu_pfi.Metric."
            )
