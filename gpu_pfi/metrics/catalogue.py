"""The built-in metrics. A new one is a scorer class and a line here."""

from dataclasses import replace
from functools import partial
from typing import Any

from gpu_pfi.data.targets import Loss
from gpu_pfi.metrics import confusion, losses, ranking
from gpu_pfi.metrics.base import Definition
from gpu_pfi.models import Output


def _error(name: str, build: Any, *outputs: Output, loss: Loss | None = None) -> Definition:
    task: Any = "regression" if outputs == ("value",) else "classification"
    return Definition(name, build, outputs, greater_is_better=False, best=0.0, task=task, loss=loss)


def _score(name: str, build: Any, *outputs: Output, loss: Loss | None = None) -> Definition:
    return replace(_error(name, build, *outputs, loss=loss), greater_is_better=True, best=1.0)


_RANKED: tuple[Output, ...] = "decision", "probability"

# Each metric, and the function of sklearn.metrics that it equals.
_TABLE = [
    (_error("mse", losses.SquaredError, "value", loss="squared"), "mean_squared_error"),
    (_error("rmse", losses.RootSquaredError, "value", loss="squared"), "root_mean_squared_error"),
    (_error("mae", losses.AbsoluteError, "value", loss="absolute"), "mean_absolute_error"),
    (_score("r2", losses.R2, "value", loss="squared"), "r2_score"),
    (_score("auc", ranking.RocAuc, *_RANKED), "roc_auc_score"),
    (_score("pr_auc", ranking.AveragePrecision, *_RANKED), "average_precision_score"),
    (_error("logloss", losses.LogLoss, "logit", "probability"), "log_loss"),
    (_error("brier", losses.Brier, "probability"), "brier_score_loss"),
    (_score("accuracy", losses.Accuracy, "label"), "accuracy_score"),
    (_score("precision", confusion.Precision, "label"), "precision_score"),
    (_score("recall", confusion.Recall, "label"), "recall_score"),
    (_score("f1", confusion.F1, "label"), "f1_score"),
    (_score("balanced_accuracy", confusion.BalancedAccuracy, "label"), "balanced_accuracy_score"),
    (_error("mean_per_class_error", confusion.MeanPerClassError, "label"), None),
]

BY_NAME = {definition.name: definition for definition, _ in _TABLE}
BY_FUNCTION = {function: definition for definition, function in _TABLE if function}


def automatic(n_classes: int) -> Definition:
    return BY_NAME["rmse" if not n_classes else "auc" if n_classes == 2 else "logloss"]


def macro(definition: Definition) -> Definition:
    """Precision, recall or F1 as the mean of all classes, even of two."""
    build: Any = definition.build
    return replace(definition, build=partial(build, macro=True))
