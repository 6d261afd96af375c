"""cuML's estimators and nvForest's forests, which work on streams of their own."""

import sys
from contextlib import nullcontext
from typing import Any

from gpu_pfi.backend.arrays import is_instance, to_current_gpu
from gpu_pfi.data.conversion import as_array, is_on_gpu
from gpu_pfi.models.adapters.estimators import Estimator
from gpu_pfi.models.adapters.functions import Function
from gpu_pfi.models.base import Output

_GPU_FORESTS = ("GPUForestInferenceClassifier", "GPUForestInferenceRegressor")
NVFOREST_CLASSES = (*_GPU_FORESTS, "CPUForestInferenceClassifier", "CPUForestInferenceRegressor")


class CumlEstimator(Estimator):
    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        # An estimator that was fitted with names warns about an array, which has none.
        self.gpu = "able" if self.feature_names is None else "as given"

    def _call(self, X: Any, output: Output) -> Any:
        if not is_on_gpu(X):
            return super()._call(X, output)
        cuda = sys.modules["cupy"].cuda
        cuda.get_current_stream().synchronize()
        # cuML answers in the container of its input, and CuPy holds no text.
        is_text = output == "label" and self.classes is not None and self.classes.dtype.kind in "OU"
        with sys.modules["cuml"].using_output_type("numpy") if is_text else nullcontext():
            predictions = super()._call(X, output)
        cuda.Stream.ptds.synchronize()  # cuML leaves its last steps queued on this stream.
        return predictions


class NvForest(Function):
    """It keeps no class labels, so they are inferred from y as a `Predictor`'s are."""

    sums_to_one = False  # It may hold a one-vs-rest model.

    def __init__(self, model: Any) -> None:
        if not hasattr(model, "predict_proba"):
            super().__init__(model, model.predict, "value")
        elif model.forest.row_postprocessing == "max_index":
            super().__init__(model, lambda X: model.predict_proba(X)[:, 0], "label")
        else:
            super().__init__(model, model.predict_proba, "probability")
        self._in_messages = "model.predict_proba"
        self.n_features = model.num_features
        if is_instance(model, "nvforest", *_GPU_FORESTS):
            self.gpu, self.gpu_index = "able", model.device_id
        else:
            self.gpu = "never"

    def _call(self, X: Any) -> Any:
        X = as_array(X)
        if self.gpu_index is None:
            return super()._call(X)
        import cupy

        with cupy.cuda.Device(self.gpu_index):
            # nvForest would make this conversion on CuPy's stream and not wait for it.
            X = cupy.asarray(to_current_gpu(X), dtype=self.original.forest.get_dtype(), order="C")
            cupy.cuda.get_current_stream().synchronize()
            return super()._call(X)
