"""One feature's shuffle, seen row by row."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from gpu_pfi.backend.arrays import to_host
from gpu_pfi.backend.devices import Device
from gpu_pfi.data import Swap
from gpu_pfi.evaluation import Evaluation
from gpu_pfi.models import Output

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_permuted(
    model: Any,
    X: Any,
    y: Any,
    feature: Hashable | list[Hashable],
    *,
    n_samples: float | None = 5000,
    seed: int | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Actual against predicted, before and after one feature (or a list of them) is shuffled.

    For a classifier it shows the probability given to each row's own class. A plain function must
    be wrapped in a `Predictor`. The other arguments are those of `permutation_importance`.
    """
    from gpu_pfi.results.plots import draw_permuted

    features: Any = [feature]
    if isinstance(feature, list):
        features = {" + ".join(map(str, feature)): feature}
    evaluation = Evaluation.of(X, y, features=features, n_samples=n_samples, seed=seed)
    adapted, data = evaluation.read(model).model, evaluation.data
    if adapted.off_scale:
        raise ValueError(
            f"plot_permuted cannot set this model's output against y: {adapted.off_scale}. Pass "
            "gpu_pfi.Predictor(model, output='value', forward=...), where forward(model, X) "
            "estimates y."
        )
    targets = data.targets(adapted.classes, Device())
    output: Output = "probability" if targets.classes else "value"
    if targets.n_targets > 1 or output not in adapted.outputs:
        raise ValueError(
            "plot_permuted needs one target, and a model that predicts its value or the "
            "probability of each of its classes. permutation_importance serves other models."
        )
    table, rows = data.table_for(adapted), slice(0, data.table.n_rows)
    swap = Swap(rows, data.groups[0], data.shuffles(Device()).table(np.arange(1), rows)[0])
    actual, shown = targets.truth[0], []
    for swaps in ([], [swap]):
        with table.stack(rows).swapped(swaps) as shuffled, adapted.predicting():
            values = to_host(adapted.predict(shuffled, [output])[output]).copy()
        if not targets.classes and values.shape[1] > 1:
            raise ValueError(
                f"The model predicts {values.shape[1]} values a row, and plot_permuted shows one. "
                "Pass gpu_pfi.Predictor(model, output='value', forward=...), where "
                "forward(model, X) returns y's alone."
            )
        if targets.classes and values.shape[1] == 1:
            values = np.hstack([1 - values, values])
        shown.append(values[np.arange(len(values)), actual if targets.classes else 0])
    return draw_permuted(actual, *shown, feature=data.names[0], classes=adapted.classes, ax=ax)
