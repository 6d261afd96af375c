"""Bad input gets an error that names the cause, before the model has done any heavy work."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpu_pfi

N = 300
X = pd.DataFrame(np.random.default_rng(0).normal(size=(N, 3)), columns=["age", "income", "height"])
Y = X.sum(axis=1).to_numpy()
TWO = (Y > 0).astype(int)


def counting(kind, y, counted):
    class Counting(kind):
        def _decision_function(self, X):
            counted.append(len(X))
            return super()._decision_function(X)

        def decision_function(self, X):
            counted.append(len(X))
            return super().decision_function(X)

    if kind is Ridge:
        del Counting.decision_function
    return Counting().fit(X, y)


def spoilt(values, fault):
    return [*values[:7], fault, *values[8:]]


# What differs from a good call, and what the error says. "classify" asks for a classifier.
CASES = {
    "short y": ({"y": Y[1:]}, "y has 299 rows but X has 300"),
    "short weights": ({"sample_weight": Y[1:] ** 2}, "sample_weight has 299 rows but X has 300"),
    "no rows": ({"X": X[:0], "y": Y[:0]}, "X has 0 rows"),
    "one row": ({"X": X[:1], "y": Y[:1]}, "X has 1 row"),
    "no columns": ({"X": X[[]]}, "X has no columns"),
    "one dimension": ({"X": Y}, "X must have rows and columns"),
    "ragged rows": ({"X": [[1, 2, 3], [1, 2]]}, "rows of X differ in length"),
    "X is an empty dict": ({"X": {}}, "X is an empty dict"),
    "X is None": ({"X": None}, "X must be an array"),
    "no y": ({"y": None}, "y is None"),
    "y is one number": ({"y": 1.5}, "y must"),
    "NaN in y": ({"y": spoilt(Y, np.nan)}, "y is missing.* row 7"),
    "infinity in y": ({"y": spoilt(Y, np.inf)}, "y is missing or infinite.* row 7"),
    "None in labels": ({"y": spoilt(["a"] * N, None), "classify": True}, "y is missing.* row 7"),
    "NA in y": ({"y": pd.array(spoilt(TWO, None), "Int64")}, "y is missing.* row 7"),
    "text for a regressor": ({"y": ["a", "b"] * (N // 2)}, "y must be numbers"),
    "too many targets": ({"y": X}, "y has 3"),
    "other labels": ({"y": TWO + 5, "classify": True}, r"y holds \[5, 6\], but the model's"),
    "labels off by one": ({"y": TWO + 1, "classify": True}, r"y holds \[2\].* Encode y as it was"),
    "pos_label of values": ({"pos_label": 1}, "pos_label is for classifiers"),
    "y names no column": ({"y": "incme"}, "y names 'incme'.*Did you mean 'income'"),
    "negative weights": ({"sample_weight": Y}, "sample_weight has negative"),
    "missing weights": ({"sample_weight": spoilt(Y**2, np.nan)}, "sample_weight has .*missing"),
    "zero weights": ({"sample_weight": 0 * Y}, "sample_weight is 0 in every row"),
    "unfitted": ({"model": Ridge()}, "Ridge that is not fitted"),
    "unfitted pipeline": ({"model": make_pipeline(StandardScaler(), Ridge())}, "not fitted"),
    "a class": ({"model": Ridge}, "model is the class Ridge"),
    "no model": ({"model": "model.pkl"}, "model must be a function"),
    "missing column": ({"X": X[["age", "height"]]}, r"lacks \['income'\]"),
    "extra column": ({"X": X.assign(target=Y)}, r"extra \['target'\]"),
    "narrow array": ({"X": X.to_numpy()[:, :2]}, "X has 2 columns, but the model was fitted on 3"),
    "duplicated column": ({"X": X[["age", "age", "height"]]}, r"duplicated .*\['age'\]"),
    "reordered columns": ({"X": X[["income", "age", "height"]]}, "another order"),
    "unknown feature": ({"features": ["hieght"]}, "features names 'hieght'.*Did you mean 'height'"),
    "unknown in a group": ({"features": {"g": ["agee"]}}, r"features\['g'\].*Did you mean 'age'"),
    "position too large": ({"features": [3]}, "features names 3"),
    "feature twice": ({"features": ["age", 0]}, "features lists 'age' twice"),
    "no features": ({"features": []}, "at least one column"),
    "unknown metric": ({"metric": "rsme"}, "metric='rsme' is unknown. Did you mean .*'rmse'"),
    "metric function": ({"metric": mean_squared_error}, r"gpu_pfi\.Metric"),
    "AUC of a regressor": ({"metric": "auc"}, "'auc' is for classification.*'rmse'"),
    "MSE of a classifier": ({"metric": "mse", "classify": True}, "'mse' is for regression"),
    "one class": ({"y": 0 * TWO, "metric": "auc", "classify": True}, "all are of class 0"),
    "one weighted class": ({"sample_weight": TWO, "classify": True}, "all are of class 1"),
    "unknown pos_label": ({"pos_label": 2, "classify": True}, "pos_label=2 is not one of"),
    "bare function": ({"model": lambda X: X["age"]}, "model does not say what it returns"),
    "logits or probabilities": (
        {"model": lambda X: X["age"].clip(0, 1), "y": TWO, "metric": "logloss"},
        "logits and probabilities cannot be told apart",
    ),
    "tiny memory": ({"memory_limit": 100}, "memory_limit=100 bytes is too small"),
    "huge result": ({"n_repeats": 10**13}, "The result would take"),
    "no repeats": ({"n_repeats": 0}, "n_repeats=0"),
    "one sample": ({"n_samples": 1}, "n_samples=1"),
    "percent for a level": ({"confidence": 95}, "confidence=95"),
    "seed": ({"seed": 1.5}, "seed=1.5"),
    "device": ({"device": "gpu"}, "device='gpu'.*\"cuda\""),
    "engine that cannot serve": ({"engine": "forest"}, "engine='forest' cannot serve"),
    "no workers": ({"n_jobs": 0}, "n_jobs=0"),
}


@pytest.mark.parametrize("name", CASES)
def test_bad_input_is_named_before_any_shuffle_is_predicted(name):
    changes, message = CASES[name]
    call, counted = dict(changes), []
    kind, y = (LogisticRegression, TWO) if call.pop("classify", False) else (Ridge, Y)
    call = {"model": counting(kind, y, counted), "X": X, "y": y, "n_repeats": 100} | call
    with pytest.raises((ValueError, TypeError), match=message):
        gpu_pfi.permutation_importance(**{"n_jobs": 1} | call)
    assert sum(counted) < 5 * N  # a run is 301 passes, and trying the model out takes a few


@pytest.mark.parametrize(("kind", "y"), [(Ridge, Y), (LogisticRegression, TWO)])
def test_the_good_call_predicts_every_shuffle(kind, y):
    counted = []
    gpu_pfi.permutation_importance(counting(kind, y, counted), X, y, n_repeats=100, n_jobs=1)
    assert sum(counted) > 300 * N


def test_the_memory_that_the_error_asks_for_is_enough():
    for model in (Ridge().fit(X, Y), lambda X: X.sum(axis=1)):
        with pytest.raises(ValueError, match="too small") as caught:
            gpu_pfi.permutation_importance(model, X, Y, metric="mse", memory_limit=100)
        limit = int(str(caught.value).split("about ")[1].split(", ")[0].replace(",", ""))
        result = gpu_pfi.permutation_importance(model, X, Y, metric="mse", memory_limit=limit)
        assert (result.importances > 0).all()


def scorer(model, X, y):
    return -np.abs(model(X) - y).mean()


@pytest.mark.parametrize("metric", ["mse", "explained_variance", scorer])
def test_nan_predictions_name_the_feature(metric, device):
    frame = X.assign(height=X["income"])

    def model(X):
        return np.where(X["height"] == X["income"], X["age"], np.nan)

    with pytest.raises(ValueError, match=r"NaN.*'income'"):
        gpu_pfi.permutation_importance(model, frame, Y, metric=metric, device=device)
    with pytest.raises(ValueError, match=r"NaN.*X as it is"):
        gpu_pfi.permutation_importance(model, X, Y, metric=metric, device=device)


@pytest.mark.parametrize("metric", ["auc", "accuracy"])
def test_nan_scores_of_a_classifier_name_the_feature(metric):
    def logits(X):
        return np.where(X["height"] == X["income"], X["age"], np.nan)

    model = gpu_pfi.Predictor(logits, output="logit")
    with pytest.raises(ValueError, match=r"NaN.*'income'"):
        gpu_pfi.permutation_importance(model, X.assign(height=X["income"]), TWO, metric=metric)


def test_scikit_learns_names_for_options_are_pointed_to_ours():
    for theirs, ours in (("random_state", "seed"), ("scoring", "metric")):
        with pytest.raises(TypeError, match=f"Did you mean '{ours}'"):
            gpu_pfi.Evaluator(X, Y, **{theirs: 0})
