"""Importance during XGBoost's training."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from numbers import Real
from typing import Any, Unpack

from gpu_pfi.errors import for_this_caller
from gpu_pfi.integrations import installed_by
from gpu_pfi.integrations.callback import Margins, OnResult, Recorder, checked_margins
from gpu_pfi.integrations.xgboost_missing import current_training, trained_missing
from gpu_pfi.models import Model, Output
from gpu_pfi.models.adapters.functions import checked_classes
from gpu_pfi.models.adapters.traits import check_xgboost_version, xgboost_settings
from gpu_pfi.models.adapters.xgboost import XGBoostModel
from gpu_pfi.options import OptionKeywords, require

with installed_by("xgboost"):
    import xgboost


class ImportanceCallback(Recorder, xgboost.callback.TrainingCallback):  # type: ignore[misc]
    """Records importances in `history`, for `xgboost.train` and the scikit-learn wrappers.

    A step is the number of rounds in the model. Under distributed training rank 0 alone computes.
    With a custom objective, other than an `XGBClassifier`'s, `output` or `metric` must be given.
    A pickle of the callback, or of an estimator that holds it, includes `X` and `y`.

    Parameters
    ----------
    X, y
        The rows to score, usually held out, in any form that `permutation_importance` takes.
    every : int
        How many rounds lie between results.
    on_result : callable, optional
        Called with `(step, result)` as each result is made, for example to log it.
    output : {"value", "logit"}, optional
        What the margins are under a custom objective: estimates of y, or logits of classes.
    classes : sequence, optional
        The labels in y of classes 0, 1, ... Needed unless y holds only those numbers.
    missing : float, optional
        The number that marks a missing value in X, beside NaN. By default the `missing` of the
        estimator or DMatrix that is trained. A DMatrix that was sliced or loaded has forgotten it,
        so training is refused if X holds a value that may have been its marker.
    **options
        Those of `gpu_pfi.permutation_importance`, such as `metric`, `n_repeats` and `n_samples`.
        Every step uses the same shuffles. `memory_limit` is 512 MiB unless given. A training with
        `base_margin` needs `offset`, which is that of the rows of X.

    Attributes
    ----------
    history : Comparison
        The `Result` of each step of the latest fit. It has `to_frame()` and `plot()`.

    Examples
    --------
    >>> import numpy as np
    >>> import xgboost
    >>> from gpu_pfi.integrations.xgboost import ImportanceCallback
    >>> X = np.random.default_rng(0).normal(size=(400, 3))
    >>> y = 3 * X[:, 1] + X[:, 2]
    >>> callback = ImportanceCallback(X[300:], y[300:], every=5, seed=0)
    >>> model = xgboost.XGBRegressor(n_estimators=10, callbacks=[callback]).fit(X[:300], y[:300])
    >>> list(callback.history)
    [5, 10]
    >>> int(callback.history[10].importances_mean.argmax())
    1
    """

    def __init__(
        self,
        X: Any,
        y: Any = None,
        *,
        every: int,
        on_result: OnResult | None = None,
        output: Margins | None = None,
        classes: Any = None,
        missing: float | None = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        check_xgboost_version(self)
        require(isinstance(missing, Real | None), "missing", missing, "a number or None")
        super().__init__(X, y, every=every, on_result=on_result, **options)
        self._classes = checked_classes(classes)
        self.output, self.missing = checked_margins(output), missing

    def before_training(self, model: Any) -> Any:
        if not isinstance(model, xgboost.Booster):
            raise TypeError("ImportanceCallback follows one model. Use xgboost.train, not cv.")
        training = current_training()
        self._custom_objective = training is not None and training.custom_objective
        if training is not None and training.matrix.get_base_margin().size:
            self._require_offset("base_margin")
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
        # training thread, copying a Booster would reseed it, and a DMatrix would wait for them.
        custom = self._custom_objective
        with ThreadPoolExecutor(1, initializer=for_this_caller()) as thread:
            return thread.submit(lambda: self._advised(work, self._adapted(model), custom)).result()

    def _adapted(self, booster: Any) -> Model:
        adapted = XGBoostModel(
            booster,
            missing=self._marker,
            custom_objective=self._custom_objective and self.output is None,
            class_labels=lambda count: self._labels_of(count, self._classes),
        )
        if self.output is None or (self.output == "logit" and "probability" in adapted.outputs):
            return adapted
        if self.output == "value" and adapted.task == "regression":
            adapted.off_scale = None
            return adapted
        # XGBoost applies the link of the objective in its parameters, whatever it was trained on.
        settings = xgboost_settings(booster)
        objective = settings["objective"]["name"]
        if self.output == "value" or objective not in ("reg:squarederror", "binary:logitraw"):
            raise ValueError(
                f"output={self.output!r} does not go with the objective {objective!r} in XGBoost's "
                "parameters, whose link it applies to the margins. Leave out one of them."
            )
        source: Output = "value" if adapted.task == "regression" else "decision"
        width = int(settings["learner_model_param"]["num_target"])
        return self._declared(
            adapted, lambda X: adapted.predict(X, [source])[source], width, self._classes
        )
