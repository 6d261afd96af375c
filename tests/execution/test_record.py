"""A result records the release and the options that made it."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.linear_model import Ridge

import gpu_pfi
from gpu_pfi import Evaluator, Metric, permutation_importance
from gpu_pfi.options import OPTION_NAMES

RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.normal(size=(60, 3)), columns=list("abc"))
Y, WEIGHTS = X.a + RANDOM.normal(size=60), RANDOM.random(60)
MODEL = Ridge().fit(X, Y)


def test_the_recorded_options_repeat_the_call():
    given = {"features": {"ab": ["a", 1]}, "sample_weight": list(WEIGHTS), "n_repeats": 3}
    result = pickle.loads(pickle.dumps(permutation_importance(MODEL, X, Y, **given)))
    assert result.version == gpu_pfi.__version__
    assert list(result.options) == OPTION_NAMES
    assert result.options["features"] == {"ab": ["a", "b"]}
    assert_array_equal(permutation_importance(MODEL, X, Y, **result.options).scores, result.scores)


def test_what_does_not_pickle_is_recorded_by_name():
    metric = Metric(lambda y, p: abs(y - p).mean(), greater_is_better=False, name="own")
    result = permutation_importance(MODEL, X, Y, metric=metric, features=(name for name in "ac"))
    options = pickle.loads(pickle.dumps(result)).options
    assert (options["metric"], options["features"]) == ("own", {"a": ["a"], "c": ["c"]})


@pytest.mark.parametrize("options", [{}, {"n_samples": 30}, {"n_samples": 30, "tolerance": 0.1}])
def test_weights_are_one_copy_of_the_scored_rows(options):
    weights = WEIGHTS.copy()
    result = permutation_importance(MODEL, X, Y, sample_weight=weights, **options)
    weights[:] = 0
    scored = WEIGHTS if result.rows is None else WEIGHTS[result.rows]
    assert_array_equal(result.options["sample_weight"], scored)
    expected = {"n_repeats": 10, "confidence": None, "features": None} | options
    assert {name: result.options[name] for name in expected} == expected


def test_an_evaluators_results_share_their_copy():
    evaluator = Evaluator(X, Y, sample_weight=WEIGHTS)
    first, second = (evaluator(MODEL).options["sample_weight"] for _ in range(2))
    assert first is second and not first.flags.writeable
