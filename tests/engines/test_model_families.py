"""Every kind of model that an engine serves, from the call to the result."""

import numpy as np
import pytest

import gpu_pfi
from tests.support import pipeline_cases, reference, tree_cases

ROUNDING = 1e-5
"""Of a float32 sum over trees, and of the metrics of such sums."""

N_REPEATS = 2

# Their labels are not the class of the largest probability.
METHODS = dict.fromkeys(["xgboost-logitraw", "catboost-threshold"], "predict")


def single_and_overlapping(X):
    """Single features and groups take different kernels."""
    n_columns = X.shape[1] if X.ndim > 1 else 1
    overlapping = [[0, 1], [1, 2, 3], [3], list(range(n_columns))] if n_columns > 1 else [[0]]
    return [[[column] for column in range(n_columns)], overlapping]


def classes_of(model, y):
    if type(model).__name__ == "Booster":
        objective = str(model.save_config() if hasattr(model, "save_config") else model.params)
        kinds = "binary:logistic", "multi:soft", "'binary'", "'multiclass'"
        return list(np.unique(y)) if any(kind in objective for kind in kinds) else None
    classes = getattr(model, "classes_", None)
    return None if classes is None or not len(classes) else list(classes)


def method_of(model, y):
    """The method that tells most."""
    if classes_of(model, y) is None:
        return "predict"
    if type(model).__name__ == "Booster":
        labels = hasattr(model, "save_config") and "multi:softmax" in model.save_config()
        return "predict" if labels else "predict_proba"
    return "predict_proba" if hasattr(model, "predict_proba") else "decision_function"


def check_case(model, X, y, engine, device, method=None):
    classes, method = classes_of(model, y), method or method_of(model, y)
    metrics = ["mse"]
    if classes is not None:
        metrics = ["accuracy"] + ["brier"] * (method == "predict_proba")
        metrics += ["auc"] * (method != "predict" and len(classes) == 2)
    singles, overlapping = single_and_overlapping(X)
    baseline, permuted = reference.responses(model, X, method, singles + overlapping, N_REPEATS)
    for groups, part in (
        (singles, permuted[: len(singles)]),
        (overlapping, permuted[len(singles) :]),
    ):
        results = gpu_pfi.permutation_importance(
            model,
            X,
            y,
            metric=metrics,
            features=None if groups is singles else dict(enumerate(groups)),
            n_repeats=N_REPEATS,
            seed=0,
            device=device,
        )
        for result in results.values():
            assert result.engine == engine, result.engine_reason
            assert result.device.startswith(device)
            check_result(result, (baseline, part), y, classes, method)


def check_result(result, answers, y, classes, method):
    if result.metric in ("mse", "brier") or method == "predict":
        expected = reference.apply(lambda a: reference.score(result.metric, y, a, classes), answers)
        reference.assert_close(result, expected, ROUNDING)
        return
    if answers[0].ndim == 1:
        answers = reference.apply(lambda each: np.stack([-each, each], axis=1), answers)
    positions = np.array([classes.index(label) for label in y])
    reference.assert_matches_but_for_near_ties(result, answers, positions, ROUNDING)


@pytest.mark.parametrize("name", tree_cases.CASES)
def test_a_fast_engine_equals_the_loop(name, device):
    engine = "linear" if name.startswith("linear") else "forest"
    model, X, y = tree_cases.CASES[name](0)
    if name == "xgboost-quantiles":
        y = np.column_stack([y] * 3)
    check_case(model, X, y, engine, device, METHODS.get(name))


@pytest.mark.filterwarnings("ignore:.*gblinear. is deprecated")
@pytest.mark.parametrize("name", tree_cases.UNSUPPORTED)
def test_other_models_are_stacked_and_equal_the_loop(name, device):
    model, X, y = tree_cases.UNSUPPORTED[name](0)
    check_case(model, X, y, "stacked", device, METHODS.get(name))
    with pytest.raises(ValueError, match="engine='forest' cannot serve"):
        gpu_pfi.permutation_importance(model, X, y, engine="forest", device=device)


@pytest.mark.parametrize("name", pipeline_cases.CASES)
def test_a_pipeline_equals_the_loop(name, device):
    check_case(*pipeline_cases.CASES[name](0), device)
