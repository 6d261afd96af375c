"""NumPy has no bfloat16 of its own. That of torch is in `test_tables.py`."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpu_pfi

FLOATS = np.random.default_rng(0).normal(size=(50, 3))
OPTIONS = {"metric": "mse", "n_repeats": 2, "seed": 0}


@pytest.mark.parametrize("library", ["ml_dtypes", "jax.numpy"])
def test_bfloat16_reaches_the_model_as_it_was_given(library):
    module = pytest.importorskip(library)
    X = getattr(module, "asarray", np.asarray)(FLOATS, module.bfloat16)
    wide = np.asarray(X).astype(np.float32)

    def model(given):
        assert {(type(part), part.dtype) for part in given} == {(type(X), X.dtype)}
        return given[0][:, 1]

    parts = wide, wide[:, 0]
    plain = gpu_pfi.permutation_importance(lambda X: X[0][:, 1], parts, wide[:, 1], **OPTIONS)
    evaluator = gpu_pfi.Evaluator((X, X[:, 0]), X[:, 1], **OPTIONS)
    for result in evaluator(model), pickle.loads(pickle.dumps(evaluator))(model):
        assert_array_equal(result.scores, plain.scores)
    whole = gpu_pfi.permutation_importance(lambda X: model([X]), X, wide[:, 1], **OPTIONS)
    assert_array_equal(whole.scores, plain.scores[:3])
