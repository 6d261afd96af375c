"""XGBoost's wrappers and Boosters, predicting on the device that holds the data."""

import copy
import sys
import threading
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, holds_one_float_array, is_instance, on_gpu
from gpu_pfi.data.conversion import is_on_gpu, without_tensor
from gpu_pfi.models.adapters.columns import fitted_columns
from gpu_pfi.models.adapters.estimators import METHODS, Estimator
from gpu_pfi.models.adapters.objectives import objective_of
from gpu_pfi.models.adapters.outputs import first_largest, logits_to_probabilities
from gpu_pfi.models.adapters.scales import CUSTOM_OBJECTIVE, why_off_scale
from gpu_pfi.models.adapters.traits import xgboost_settings
from gpu_pfi.models.base import Model, Output
from gpu_pfi.models.forms import Forest, Form
from gpu_pfi.models.objective import Objective
from gpu_pfi.models.readers.xgboost import with_missing

_PROBABILITY_OBJECTIVES = ("binary:logistic", "reg:logistic", "binary:hinge", "multi:softprob")


class _Boosters:
    """A booster for each device, since XGBoost warns about data from another and copies it."""

    def __init__(self, booster: Any, device: str) -> None:
        self._original = booster
        self._on = {device: booster}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Boosters, (self._original, "cpu" if self._on.get("cpu") is self._original else "")

    def on(self, gpu_index: int | None) -> Any:
        device = "cpu" if gpu_index is None else f"cuda:{gpu_index}"
        with self._lock:
            if device not in self._on:
                booster = self._original.copy()
                # The copy never trains, but a GPU refuses one that is set to the exact method.
                booster.set_param({"device": device, "tree_method": "hist"})
                self._on[device] = booster
            return self._on[device]


def _gpu_of(X: Any) -> int | None:
    if not is_on_gpu(X):
        return None
    return int(X.device.id if on_gpu(X) else sys.modules["cupy"].cuda.Device().id)


class XGBoostModel(Model):
    """Calls the booster itself, since the wrappers copy each prediction to the host.

    The keywords say what a Booster, unlike a wrapper, does not record of its training: the number
    that marks a missing value, whether the objective was a user's function, and, as a function of
    the number of classes, their labels.
    """

    rowwise = True

    def __init__(
        self,
        model: Any,
        *,
        missing: float = np.nan,
        custom_objective: bool = False,
        class_labels: Callable[[int], HostArray] = np.arange,
    ) -> None:
        self.original = model
        wrapped = is_instance(model, "xgboost", "XGBModel")
        booster = model.get_booster() if wrapped else model
        settings = xgboost_settings(booster)
        self._boosters = _Boosters(booster, settings["generic_param"]["device"])
        self.feature_names, self.n_features = fitted_columns(booster)
        self._in_place = self.thread_safe = settings["gradient_booster"]["name"] != "gblinear"
        with_cuda = sys.modules["xgboost"].build_info()["USE_CUDA"]
        self.gpu = "able" if with_cuda and self._in_place else "never"
        kind, _, index = settings["generic_param"]["device"].partition(":")
        self.ready_on = int(index) if self.gpu == "able" and kind == "cuda" and index else None

        self._missing = model.missing if wrapped else missing
        self._feature_types = model.feature_types if wrapped else None
        self._has_categories = "c" in (booster.feature_types or ())
        stopped_early = wrapped and self._in_place and hasattr(booster, "best_iteration")
        self._rounds = (0, booster.best_iteration + 1 if stopped_early else 0)

        objective = settings["objective"]["name"]
        if wrapped:
            classifies = is_instance(model, "xgboost", "XGBClassifier")
        else:
            classifies = objective.startswith(("binary:", "multi:"))
        sizes = settings["learner_model_param"]
        self.multilabel = classifies and int(sizes["num_target"]) > 1
        self._margins = classifies and objective == "multi:softmax"
        self.task = "classification" if classifies else "regression"
        self.classes = class_labels(max(int(sizes["num_class"]), 2)) if classifies else None
        if custom_objective:
            self.off_scale = CUSTOM_OBJECTIVE
        elif not classifies:
            self.off_scale = why_off_scale(model)
        if not classifies:
            self.outputs = frozenset({"value"})
        elif objective == "binary:logitraw" and not wrapped:
            self.outputs = frozenset({"decision"})
        elif self._margins or objective in _PROBABILITY_OBJECTIVES:
            self.outputs = frozenset({"probability", "label"})
        else:  # The scores are raw margins, and the wrapper still predicts class 1 above 0.5.
            self.outputs = frozenset({"decision", "label"})

    @property
    def objective(self) -> Objective:
        return Objective() if self.off_scale == CUSTOM_OBJECTIVE else objective_of(self.original)

    def complete_form(self, form: Form) -> Form:
        is_booster = is_instance(self.original, "xgboost", "Booster")
        if is_booster and isinstance(form, Forest) and not np.isnan(self._missing):
            return with_missing(form, self._missing)
        return form

    def predict(self, X: Any, outputs: Collection[Output]) -> dict[Output, Array]:
        X = without_tensor(X)
        gpu_index = _gpu_of(X)
        scores = self._on_host(X) if gpu_index is None else self._on_gpu(X, gpu_index)
        scores = scores.reshape(len(scores), -1)
        return {output: self._output(scores, output) for output in outputs}

    def _output(self, scores: Array, output: Output) -> Array:
        if output == "label":
            return first_largest(scores, 0.5, self.multilabel)
        if output == "probability" and self._margins:
            return logits_to_probabilities(scores)
        return scores

    def _predict_in_place(self, booster: Any, X: Any) -> Array:
        return booster.inplace_predict(
            X,
            iteration_range=self._rounds,
            predict_type="margin" if self._margins else "value",
            missing=self._missing,
        )

    def _unwrapped(self, X: Any) -> Any:
        """A frame of the fitted columns, all of one float dtype, as the array that it holds.
        XGBoost would spend longer on each column of it than on hundreds of rows."""
        if self._has_categories or not is_instance(X, "pandas", "DataFrame"):
            return X
        if holds_one_float_array(X) and X.columns.tolist() == self.feature_names:
            return X.to_numpy()
        return X

    def _on_host(self, X: Any) -> Array:
        booster = self._boosters.on(None)
        if self._in_place:
            try:
                return self._predict_in_place(booster, self._unwrapped(X))
            except TypeError:  # The container has no in-place path, as with a CSC matrix.
                pass
        return self._by_matrix(booster, X, self._margins)

    def margins(self, X: Any, offset: Array | None) -> Array:
        """With `offset` as the `base_margin`, which XGBoost 3.2 misreads in place under dart."""
        return self._by_matrix(self._boosters.on(_gpu_of(X)), X, True, offset)

    def _by_matrix(self, booster: Any, X: Any, margins: bool, offset: Array | None = None) -> Array:
        matrix = sys.modules["xgboost"].DMatrix(
            X,
            base_margin=offset,
            missing=self._missing,
            feature_types=self._feature_types,
            enable_categorical=True,
        )
        return booster.predict(
            matrix,
            iteration_range=self._rounds,
            output_margin=margins,
            validate_features=matrix.feature_names is not None,
        )

    def _on_gpu(self, X: Any, gpu_index: int) -> Array:
        cuda = sys.modules["cupy"].cuda
        with cuda.Device(gpu_index):
            # XGBoost predicts on the per-thread stream, but copies the result out of its reused
            # buffer on CuPy's current one. Making them the same puts the two in order.
            ours, theirs = cuda.get_current_stream(), cuda.Stream.ptds
            theirs.wait_event(ours.record())
            with theirs:
                scores = self._predict_in_place(self._boosters.on(gpu_index), X)
            ours.wait_event(theirs.record())
        return scores


class XGBoostEstimator(Estimator):
    """A ranker, or a subclass with its own prediction: its methods run on a shallow copy."""

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        booster = estimator.get_booster()
        self._boosters = _Boosters(booster, xgboost_settings(booster)["generic_param"]["device"])
        if not sys.modules["xgboost"].build_info()["USE_CUDA"]:
            self.gpu = "never"

    def _call(self, X: Any, output: Output) -> Any:
        on_device = copy.copy(self.original)
        on_device._Booster = self._boosters.on(_gpu_of(X))
        return getattr(on_device, METHODS[output])(X)
