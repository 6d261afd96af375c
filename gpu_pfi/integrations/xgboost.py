"""Importance during XGBoost's training."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from numbers import Real
from typing import Any, Unpack

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.integrations import installed_by
from gpu_pfi.integrations.callback import OnResult, Recorder, checked_classes
from gpu_pfi.integrations.xgboost_missing import current_training, trained_missing
from gpu_pfi.models.adapters.traits import check_xgboost_version
from gpu_pfi.models.adapters.xgboost import XGBoostModel
from gpu_pfi.options import OptionKeywords, require
from gpu_pfi.warning import for_this_caller

with installed_by("xgboost"):
    import xgboost


class ImportanceCallback(Recorder, xgboost.callback.TrainingCallback):  # type: ignore[misc]
    """Records importances in `history`, for `xgboost.train` and the scikit-learn wrappers.

    A step is the number of rounds in the model. Under distributed training rank 0 alone computes.
    A pickle of the callback, or of an estimator that holds it, includes `X` and `y`.

    Parameters
    ----------
    X, y
        The rows to score.
    every
        How many rounds lie between results.
    on_result
        Called with `(step, result)`.
    classes
        The labels in y of classes 0, 1, ... By default those numbers, or else y's sorted values.
    missing
        The number that marks a missing value in X, beside NaN. By default the `missing` of the
        estimator or DMatrix that is trained. A DMatrix that was sliced or loaded has forgotten it,
        so training is refused if X holds a value that may have been its marker.
    **options
        Those of `permutation_importance`. `memory_limit` is 512 MiB unless given.

    Examples
    --------
    >>> callback = ImportanceCallback(X_valid, y_valid, every=50)  # doctest: +SKIP
    >>> xgboost.XGBRegressor(n_estimators=500, callbacks=[callback]).fit(X, y)  # doctest: +SKIP
    >>> callback.history.plot()  # doctest: +SKIP
    """

    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        every: int,
        on_result: OnResult | None = None,
        classes: Any = None,
        missing: float | None = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        check_xgboost_version()
        require(isinstance(missing, Real | None), "missing", missing, "a number or None")
        super().__init__(X, y, every=every, on_result=on_result, **options)
        self._classes = checked_classes(classes)
        self.missing = missing

    def before_training(self, model: Any) -> Any:
        if not isinstance(model, xgboost.Booster):
            raise TypeError("ImportanceCallback follows one model. Use xgboost.train, not cv.")
        training = current_training()
        self._custom_objective = training is not None and training.custom_objective
        if self.missing is not None:
            self._marker = float(self.missing)
        elif xgboost.collective.get_rank() == 0:
            self._marker = trained_missing(training, self._dataset.table)
        self._begin(model.num_boosted_rounds())
        return model

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        if xgboost.collective.get_rank() == 0:
            self._reach(model.num_boosted_rounds(), model)
        return False

    def after_training(self, model: Any) -> Any:
        # A callback that stops training keeps those after it from seeing the last round.
        if model.num_boosted_rounds() > self._step:
            self.after_iteration(model, 0, {})
        return model

    def _apart(self, work: Callable[[Any], Any], model: Any) -> Any:
        # XGBoost keeps its random generator and its link to the other ranks in the thread. In the
        # training's own, copying a Booster would reseed the one, and a DMatrix wait on the other.
        with ThreadPoolExecutor(1, initializer=for_this_caller()) as thread:
            return thread.submit(lambda: work(self._adapted(model))).result()

    def _adapted(self, booster: Any) -> XGBoostModel:
        return XGBoostModel(
            booster,
            missing=self._marker,
            custom_objective=self._custom_objective,
            class_labels=self._class_labels,
        )

    def _class_labels(self, n_classes: int) -> HostArray:
        """XGBoost trains on the numbers 0, 1, ..., so a y that holds only those means them."""
        labels = set(self._dataset.row_data.labels().tolist())
        if self._classes is None and labels <= set(range(n_classes)):
            return np.arange(n_classes)
        return self._labels_of(n_classes, self._classes)
