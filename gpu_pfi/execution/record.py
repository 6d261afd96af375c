"""The options of a run as its results keep them: host data that pickles, and none of the user's."""

from functools import partial
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import HostArray, to_host
from gpu_pfi.backend.devices import Device
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.options import ROW_OPTIONS


def recorded_options(data: Dataset, metric: str) -> dict[str, Any]:
    """`Result.options` describes them."""
    options = vars(data.options) | {"metric": metric}
    if options["features"] is not None:
        options["features"] = {
            name: [data.table.selector(at) for at in group.tolist()]
            for name, group in zip(data.names, data.groups, strict=True)
        }
    if options["feature_names"] is not None:
        options["feature_names"] = list(options["feature_names"])
    for name in ROW_OPTIONS:
        if options[name] is not None:
            # A callback's many results share one copy.
            options[name] = data.keep(("recorded", name), Device(), partial(_copy, data, name))
    return options


def _copy(data: Dataset, option: str) -> HostArray | bool:
    row_data = data.row_data
    if len(row_data.y) != data.n_rows:  # The rows are on a cluster's workers.
        return True
    values = np.array(to_host(getattr(row_data, option.replace("sample_weight", "weights"))))
    values.flags.writeable = False
    return values[:, 0] if values.shape[1:] == (1,) else values
