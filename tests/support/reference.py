"""The plain loop that every fast path must equal. It shares only the donors with the product."""

import sys

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import metrics

import gpu_pfi

REGRESSION = ["mse", "rmse", "mae", "r2"]
PROBABILITY = ["auc", "pr_auc", "logloss", "brier"]
LABEL = ["accuracy", "precision", "recall", "f1", "mean_per_class_error"]


def shuffled(X, columns, donors):
    """X with these columns, by position, taken from the rows `donors`."""
    if isinstance(X, pd.DataFrame):
        X = X.copy()
        for column in columns:
            X.isetitem(column, X.iloc[:, column].take(donors).set_axis(X.index))
        return X
    if sparse.issparse(X):
        X = X.tocsc()
        parts = [X[:, [j]][donors] if j in columns else X[:, [j]] for j in range(X.shape[1])]
        return sparse.hstack(parts, format="csr")
    X = np.array(X)
    if X.ndim == 1:
        return X[donors] if len(columns) else X
    X[..., columns] = X[donors][..., columns]
    return X


def score(metric, y, predicted, classes=None, weights=None, pos_label=None):
    """scikit-learn's value of a metric. `predicted` is what that metric takes, for all classes."""
    weighted = {"sample_weight": weights}
    name, _, setting = metric.partition("@")
    if name in ("poisson", "gamma", "tweedie", "pinball"):
        pair = np.asarray(y, float), np.asarray(predicted, float)
        if name == "pinball":
            return metrics.mean_pinball_loss(*pair, alpha=float(setting), **weighted)
        power = float(setting or {"poisson": 1, "gamma": 2}[name])
        return metrics.mean_tweedie_deviance(*pair, power=power, **weighted)
    if metric in REGRESSION:
        function = {
            "mse": metrics.mean_squared_error,
            "rmse": metrics.root_mean_squared_error,
            "mae": metrics.mean_absolute_error,
            "r2": metrics.r2_score,
        }[metric]
        return function(np.asarray(y, float), np.asarray(predicted, float), **weighted)
    y, classes = np.asarray(y), list(classes)
    positive = classes[-1] if pos_label is None else pos_label
    one_class = len(classes) == 2 or pos_label is not None
    if metric == "accuracy":
        return metrics.accuracy_score(y, predicted, **weighted)
    if metric == "mean_per_class_error":
        average = {"labels": np.unique(y), "average": "macro"}
        return 1 - metrics.recall_score(y, predicted, **average, **weighted)
    if metric in LABEL:
        average = {"labels": [positive] if one_class else None, "average": "macro"}
        function = getattr(metrics, f"{metric}_score")
        return function(y, predicted, zero_division=0, **average, **weighted)
    if metric == "logloss":
        positions = [classes.index(label) for label in y]
        own = predicted[:, 1] if len(classes) == 2 else predicted
        return metrics.log_loss(positions, own, labels=range(len(classes)), **weighted)
    scored = [positive] if one_class else classes
    if metric == "brier":
        losses = [(predicted[:, classes.index(c)].astype(float) - (y == c)) ** 2 for c in scored]
        return np.average(sum(losses), weights=weights)
    function = metrics.roc_auc_score if metric == "auc" else metrics.average_precision_score
    predicted = predicted.astype(float)  # scikit-learn would sum in its dtype
    present = [c for c in scored if (y == c).any()]
    return np.mean([function(y == c, predicted[:, classes.index(c)], **weighted) for c in present])


def ndcg(y, scores, queries, k=None, weights=None):
    """The mean of scikit-learn's NDCG of each query, under the mean weight of its rows."""
    weights, found = np.ones(len(y)) if weights is None else weights, []
    for query in np.unique(queries):
        own = queries == query
        # scikit-learn refuses a query of one row, and an irrelevant last row changes nothing.
        pair = [np.append(y[own], 0)], [np.append(scores[own], -1e300)]
        found.append((metrics.ndcg_score(*pair, k=k), weights[own].mean()))
    values, weights = np.transpose(found)
    return np.average(values, weights=weights)


def comparable_pairs(times, events):
    """Whether row j outlived the event of row i, at [i, j]."""
    return ((times > times[:, None]) | ((times == times[:, None]) & ~events)) & events[:, None]


def c_index(times, events, risks, weights=None):
    """Harrell's, from every pair of an event and a row that outlived it."""
    weights = np.ones(len(times)) if weights is None else weights
    pairs = comparable_pairs(times, events) * weights[:, None] * weights
    return (pairs * (np.sign(risks[:, None] - risks) + 1) / 2).sum() / pairs.sum()


def model_score(model, X, y, metric, weights=None, pos_label=None):
    """A scikit-learn style model's score."""
    classes = getattr(model, "classes_", None)
    if metric not in PROBABILITY:
        predicted = model.predict(X)
    elif metric in ("auc", "pr_auc") and _ranks_by_decision(model):
        predicted = model.decision_function(X)
        predicted = np.stack([-predicted, predicted], 1) if predicted.ndim == 1 else predicted
    else:
        predicted = model.predict_proba(X)
    return score(metric, y, predicted, classes, weights, pos_label)


def _ranks_by_decision(model):
    two = len(model.classes_) == 2
    return hasattr(model, "decision_function") and (two or not hasattr(model, "predict_proba"))


def loop(evaluate, X, groups=None, n_repeats=3, seed=0, donors=None):
    """`evaluate(X)`, then the (features, repeats) of it with each group of positions shuffled."""
    n_rows, n_columns = X.shape[0], X.shape[-1] if X.ndim > 1 else 1
    groups = [[j] for j in range(n_columns)] if groups is None else groups
    donors = gpu_pfi.permutations(n_rows, n_repeats, seed) if donors is None else donors
    scores = [[evaluate(shuffled(X, group, table)) for table in donors] for group in groups]
    return evaluate(shuffled(X, [], donors[0])), np.array(scores)


def every_donor(n_rows):
    """The table in which each row in turn gives its value to all."""
    return np.repeat(np.arange(n_rows)[:, None], n_rows, axis=1)


def assert_matches(result, expected, tolerance):
    baseline, scores = expected
    assert np.ptp(np.append(scores, baseline)) > 100 * tolerance * abs(baseline), "a trivial case"
    scale = np.abs(scores).max()
    np.testing.assert_allclose(result.baseline, baseline, rtol=0, atol=tolerance * scale)
    np.testing.assert_allclose(result.scores, scores, rtol=0, atol=tolerance * scale)


def respond(model, X, method):
    """What a model's method gives. A Booster has the one method, whatever it returns."""
    library = type(model).__module__.partition(".")[0]
    if type(model).__name__ != "Booster":
        return np.asarray(getattr(model, method)(X))
    if library == "xgboost":
        X = sys.modules["xgboost"].DMatrix(X, enable_categorical=True)
    answer = model.predict(X)
    if method == "predict_proba" and answer.ndim == 1:
        return np.stack([1 - answer, answer], axis=1)
    return answer


def responses(model, X, method, groups=None, n_repeats=3, seed=0, donors=None):
    """`loop`, for the model's answers themselves."""
    return loop(lambda X: respond(model, X, method), X, groups, n_repeats, seed, donors)


def apply(function, answers):
    """`function` of each of the answers that `responses` gives."""
    baseline, permuted = answers
    return function(baseline), np.array([[function(each) for each in row] for row in permuted])


def assert_close(result, expected, tolerance):
    """As `assert_matches`, for models that may ignore every feature."""
    baseline, scores = expected
    found, wanted = np.append(result.scores, result.baseline), np.append(scores, baseline)
    assert result.scores.shape == scores.shape
    np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=0, equal_nan=False)


def assert_between(result, lowest, highest):
    found = np.append(result.scores, result.baseline)
    assert (np.append(lowest[1], lowest[0]) - 1e-12 <= found).all()
    assert (np.append(highest[1], highest[0]) + 1e-12 >= found).all()


def assert_matches_but_for_near_ties(result, answers, positions, rounding):
    """Accuracy or AUC, where only rows within `rounding` of a tie may fall either way.

    `answers` has a column for each class, and `positions` is each row's class.
    """
    n_classes = answers[0].shape[1]
    favour = np.where(np.arange(n_classes) == positions[:, None], 1.0, -1.0)
    favour *= rounding * max(1.0, np.abs(answers[0]).max())

    def measure(columns):
        predicted = columns.argmax(axis=1) if result.metric == "accuracy" else columns
        return score(result.metric, positions, predicted, range(n_classes))

    bounds = (apply(lambda each, s=sign: measure(each + s * favour), answers) for sign in (-1, 1))
    assert_between(result, *bounds)
