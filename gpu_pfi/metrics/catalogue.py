"""The built-in metrics. A new one is a scorer class and a line in `_BUILT_IN`.

What a metric supports follows from the class that it extends:

| it is made from           | extend                | "exact" | intervals, per_row | Dask |
|---------------------------|-----------------------|---------|--------------------|------|
| a loss for each row       | `losses.LossFunction` | yes     | yes                | yes  |
| each class's counts       | `confusion.Confusion` | yes     | no                 | yes  |
| other sums over rows      | `base.SumScorer`      | yes     | no                 | yes  |
| all predictions at once   | `base.WholeScorer`    | no      | no                 | yes  |

The line declares the rest, with the fields of `Definition`. Users find the names in the docstring
of `permutation_importance` and in docs/metrics.md.
"""

from dataclasses import replace
from typing import Any

from gpu_pfi.metrics.base import Definition
from gpu_pfi.metrics.confusion import F1, BalancedAccuracy, MeanPerClassError, Precision, Recall
from gpu_pfi.metrics.deviances import Deviance, Pinball
from gpu_pfi.metrics.losses import (
    R2,
    AbsoluteError,
    Accuracy,
    Brier,
    LogLoss,
    RootSquaredError,
    SquaredError,
)
from gpu_pfi.metrics.queries import Ndcg
from gpu_pfi.metrics.ranking import AveragePrecision, RocAuc
from gpu_pfi.metrics.settings import CUTOFF, DIRECTION, POWER, QUANTILE
from gpu_pfi.metrics.survival import Concordance
from gpu_pfi.models import Output

VALUES: tuple[Output, ...] = ("value",)
LABELS: tuple[Output, ...] = ("label",)
PROBABILITIES: tuple[Output, ...] = ("probability",)
RANKS: tuple[Output, ...] = "decision", "probability"


def error(
    name: str, scorer: Any, outputs: tuple[Output, ...], equals: str | None = None, **fields: Any
) -> Definition:
    """Define a metric that is 0 at best, and that `equals` a function of `sklearn.metrics`."""
    fields.setdefault("task", "regression" if outputs == VALUES else "classification")
    return Definition(
        name, scorer, outputs, greater_is_better=False, best=0.0, sklearn_function=equals, **fields
    )


def score(*arguments: Any, **fields: Any) -> Definition:
    """Define a metric that is 1 at best, from the arguments of `error`."""
    return replace(error(*arguments, **fields), greater_is_better=True, best=1.0)


_BUILT_IN = [
    error("mse", SquaredError, VALUES, "mean_squared_error", loss="squared"),
    error("rmse", RootSquaredError, VALUES, "root_mean_squared_error", loss="squared"),
    error("mae", AbsoluteError, VALUES, "mean_absolute_error", loss="absolute"),
    score("r2", R2, VALUES, "r2_score", loss="squared"),
    error("poisson", Deviance, VALUES, "mean_poisson_deviance", setting=1.0),
    error("gamma", Deviance, VALUES, "mean_gamma_deviance", setting=2.0),
    error("tweedie", Deviance, VALUES, "mean_tweedie_deviance", parameter=POWER),
    error("pinball", Pinball, VALUES, "mean_pinball_loss", parameter=QUANTILE),
    score("auc", RocAuc, RANKS, "roc_auc_score", has_positive=True, symmetric=True),
    score("pr_auc", AveragePrecision, RANKS, "average_precision_score", has_positive=True),
    error("logloss", LogLoss, ("logit", "probability"), "log_loss"),
    error("brier", Brier, PROBABILITIES, "brier_score_loss", has_positive=True, symmetric=True),
    score("accuracy", Accuracy, LABELS, "accuracy_score"),
    score("precision", Precision, LABELS, "precision_score", has_positive=True),
    score("recall", Recall, LABELS, "recall_score", has_positive=True),
    score("f1", F1, LABELS, "f1_score", has_positive=True),
    score("balanced_accuracy", BalancedAccuracy, LABELS, "balanced_accuracy_score"),
    error("mean_per_class_error", MeanPerClassError, LABELS),
    score(
        "ndcg", Ndcg, VALUES + RANKS, task=None, has_positive=True, by_query=True, parameter=CUTOFF
    ),
    score("c_index", Concordance, VALUES, parameter=DIRECTION),
]

BY_NAME = {definition.name: definition for definition in _BUILT_IN}
