"""Classes are never guessed, and doing what an error says gives the right answer."""

from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score

import gpu_pfi
from gpu_pfi import Metric, Predictor
from tests.support.reference import assert_matches, loop

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(120, 3))
Y = 2 * X[:, 0] + X[:, 1] + RANDOM.normal(size=120)
TWO, THREE = (Y > 0).astype(int), np.digitize(Y, [-1, 1])
BINARY = LogisticRegression().fit(X, TWO)


def run(model, X, y, **options):
    options = {"n_repeats": 3, "seed": 0, "device": "cpu", **options}
    return gpu_pfi.permutation_importance(model, X, y, **options)


def check(result, evaluate, X=X):
    assert_matches(result, loop(evaluate, X), 1e-5)


def test_columns_that_may_be_numbered_from_one():
    model = LogisticRegression().fit(X, THREE + 1)
    rows, y = X[THREE < 2], THREE[THREE < 2] + 1

    def hidden(X):
        return model.predict_proba(X)

    with pytest.raises(ValueError, match="classes="):
        run(Predictor(hidden, output="probability"), rows, y)
    for told in (
        Predictor(hidden, output="probability", classes=[1, 2, 3]),
        Predictor(model.predict_proba, output="probability"),
    ):
        check(run(told, rows, y), lambda X: log_loss(y, hidden(X), labels=[1, 2, 3]), rows)


@pytest.mark.parametrize("model", [BINARY.predict, lambda X: BINARY.predict(X)])
def test_labels_in_another_encoding(model):
    with pytest.raises(ValueError, match=r"\]\. Encode y as it was for fitting"):
        run(model, X, TWO + 1, metric="accuracy")
    check(run(model, X, TWO, metric="accuracy"), lambda X: accuracy_score(TWO, model(X)))


def test_a_scorer_of_the_model_reads_y_in_its_own_way():
    words = np.array(["stay", "churn"])

    def scorer(model, X, y):
        return np.mean(words[model.predict(X)] == y)

    check(run(BINARY, X, words[TWO], metric=scorer), lambda X: BINARY.score(X, TWO))
    assert len(gpu_pfi.compare_subgroups(BINARY, X, words[TWO], by=X[:, 2] > 0, metric=scorer)) == 2
    for metric in [scorer, "accuracy"], "matthews_corrcoef":
        with pytest.raises(ValueError, match="Encode y as it was for fitting"):
            run(BINARY, X, words[TWO], metric=metric)


def test_a_bare_metric_of_probabilities():
    with pytest.raises(TypeError, match='needs="probability"'):
        run(BINARY, X, TWO, metric=log_loss)
    metric = Metric(log_loss, greater_is_better=False, needs="probability")
    check(run(BINARY, X, TWO, metric=metric), lambda X: log_loss(TWO, BINARY.predict_proba(X)))


def test_smoothed_labels_with_a_column_for_each_class():
    proba = LogisticRegression().fit(X, THREE).predict_proba
    model, y = Predictor(lambda X: proba(X), output="probability"), np.eye(3)[THREE] * 0.7 + 0.1
    with pytest.raises(ValueError, match=r"y\.argmax\(1\) if y has a column for each class"):
        run(model, X, y)
    check(run(model, X, y.argmax(1)), lambda X: log_loss(THREE, proba(X)))


def test_an_estimator_that_returns_a_tuple():
    model = SimpleNamespace(predict=lambda X: (2 * X[:, 0], X[:, 1]))
    with pytest.raises(TypeError, match=r"forward=lambda model, X: model\.predict\(X\)\[0\]"):
        run(model, X, Y, metric="mse")
    told = Predictor(model, forward=lambda model, X: model.predict(X)[0])
    check(run(told, X, Y, metric="mse"), lambda X: np.mean((2 * X[:, 0] - Y) ** 2))


def test_masked_integers():
    masked = np.ma.masked_less(np.rint(3 * X).astype(int), -3)

    def model(X):
        return np.isnan(X[:, 0]) + np.nan_to_num(X[:, 1])

    with pytest.raises(TypeError, match=r"X\.astype\(float\)\.filled\(numpy\.nan\)"):
        run(model, masked, Y, metric="mse")
    filled = masked.astype(float).filled(np.nan)
    check(run(model, filled, Y, metric="mse"), lambda X: np.mean((model(X) - Y) ** 2), filled)


def test_exact_offers_batch_size_only_where_it_helps():
    wide = np.random.default_rng(1).normal(size=(4000, 2))
    signs, options = np.sign(wide), {"n_repeats": "exact", "metric": "mse"}
    with pytest.raises(ValueError, match=r"fewer rows with n_samples\.$"):
        run(lambda X: X[:, 0], wide, wide[:, 0], **options)
    with pytest.raises(ValueError, match="passing batch_size"):
        run(lambda X: X[:, 0], signs, signs[:, 0], **options)
    result = run(lambda X: X[:, 0], signs, signs[:, 0], batch_size=10_000, **options)
    np.testing.assert_allclose(result.importances_mean, [2 * signs[:, 0].var(), 0], rtol=1e-3)


def test_a_booster_trained_on_signs():
    lightgbm, y = pytest.importorskip("lightgbm"), 2 * TWO - 1
    model = lightgbm.train({"objective": "binary", "verbose": -1}, lightgbm.Dataset(X, y), 3)
    with pytest.raises(ValueError, match="pass y > 0"):
        run(model, X, y)
    check(run(model, X, y > 0), lambda X: roc_auc_score(y, model.predict(X)))


@pytest.mark.parametrize("params", [{}, {"subsample": 0.5}, {"booster": "dart"}])
@pytest.mark.filterwarnings("ignore:.*dart")
def test_changing_hessians_reveal_a_custom_objective(params):
    xgboost, counts = pytest.importorskip("xgboost"), THREE.astype(float)
    params = {"base_score": 0, "max_depth": 2, **params}
    data = xgboost.DMatrix(X, counts, weight=np.linspace(0.5, 1.7, len(X)))
    assert run(xgboost.train(params, data, 3), X, counts).metric == "rmse"
    if "subsample" not in params:
        custom = xgboost.train(params, data, 3, obj=lambda p, _: (np.exp(p) - counts, np.exp(p)))
        with pytest.raises(ValueError, match="sign of a custom objective"):
            run(custom, X, counts)
