"""scikit-learn's multi-layer perceptrons."""

from functools import partial
from typing import Any

import numpy as np

from gpu_pfi.errors import Unsupported
from gpu_pfi.models import links
from gpu_pfi.models.forms import Head
from gpu_pfi.models.perceptrons import Chain, Layer, Perceptron, relu, tanh
from gpu_pfi.models.readers.base import Reader, require_fitted
from gpu_pfi.models.readers.encoding import Encoding
from gpu_pfi.models.readers.sklearn_common import read_binarized_classifier

_ACTIVATIONS = {
    "exp": links.exponential,
    "identity": links.identity,
    "logistic": links.sigmoid,
    "relu": relu,
    "softmax": links.softmax,
    "tanh": tanh,
}


def _read(model: Any) -> Perceptron:
    require_fitted(model, "coefs_")
    weights, biases = model.coefs_, model.intercepts_
    if not all(np.isfinite(each).all() for each in (*weights, *biases)):
        raise Unsupported("the model holds values that are not finite")
    if not {model.activation, model.out_activation_} <= _ACTIVATIONS.keys():
        raise Unsupported("the model has an activation of its own")
    hidden = _ACTIVATIONS[model.activation]
    later = tuple(Layer(hidden, *each) for each in zip(weights[1:], biases[1:], strict=True))
    return Perceptron(
        weights=weights[0],
        bias=biases[0],
        later=Chain(later),
        n_outputs=len(biases[-1]),
        head=Head(weights[0].dtype.type, _ACTIVATIONS[model.out_activation_]),
        encode=Encoding(dtype=np.float64),
    )


READERS: dict[str, Reader] = {
    "sklearn.MLPClassifier": partial(read_binarized_classifier, _read),
    "sklearn.MLPRegressor": _read,
}
