"""Estimators of several labels at once, against scikit-learn's metrics in the plain loop."""

import numpy as np
import pytest
from sklearn import ensemble, inspection, metrics
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import ClassifierChain, MultiOutputClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import gpu_pfi
from gpu_pfi.integrations.sklearn import permutation_importance as drop_in
from tests.support import reference
from tests.support.metric_cases import some_weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

RANDOM = np.random.default_rng(0)
TRAINING, X = RANDOM.normal(size=(60, 3)), RANDOM.normal(size=(30, 3))
FITTED, Y = ((each + RANDOM.normal(size=each.shape) > 0).astype(int) for each in (TRAINING, X))
WEIGHTS = some_weights(len(X))


def forest():
    return ensemble.RandomForestClassifier(4, random_state=0)


def xgboost(**settings):
    return pytest.importorskip("xgboost").XGBClassifier(n_estimators=3, **settings)


def catboost():
    quiet = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    return pytest.importorskip("catboost").CatBoostClassifier(
        3, loss_function="MultiLogloss", **quiet
    )


MODELS = {
    "forest": (forest, "forest"),
    "pipeline": (lambda: make_pipeline(StandardScaler(), forest()), "forest"),
    "outputs": (lambda: MultiOutputClassifier(LogisticRegression()), "linear"),
    "rest": (lambda: OneVsRestClassifier(LogisticRegression()), "linear"),
    "network": (lambda: MLPClassifier(5, solver="lbfgs", max_iter=5, random_state=0), "network"),
    "neighbours": (lambda: KNeighborsClassifier(4), "neighbours"),
    "chain": (lambda: ClassifierChain(LogisticRegression()), "stacked"),
    "stack": (lambda: ensemble.StackingClassifier([("a", forest())], forest(), cv=2), "stacked"),
    "xgboost": (xgboost, "forest"),
    "vector leaves": (lambda: xgboost(multi_strategy="multi_output_tree"), "forest"),
    "catboost": (catboost, "stacked"),
}


def probabilities(model, X):
    found = model.predict_proba(X)
    return np.column_stack([each[:, 1] for each in found]) if isinstance(found, list) else found


def log_loss(y, chances, sample_weight=None):
    pairs = zip(y.T, chances.T, strict=True)
    return np.mean(
        [metrics.log_loss(*p, sample_weight=sample_weight, labels=[0, 1]) for p in pairs]
    )


def run(model, y, metric="auto", **options):
    return gpu_pfi.permutation_importance(
        model, X, y, metric=metric, n_repeats=1, seed=0, **options
    )


def loop(evaluate):
    return reference.loop(evaluate, X, n_repeats=1)


@pytest.mark.parametrize("name", MODELS)
def test_each_model_equals_the_loop(name, device):
    # The scores of two labels could be taken for those of two classes.
    width, (make, engine) = 2 + len(name) % 2, MODELS[name]
    model, y = make().fit(TRAINING, FITTED[:, :width]), Y[:, :width]
    options = {"sample_weight": WEIGHTS, "device": device}
    options["engine"] = "auto" if engine == "stacked" else engine
    found = run(model, y, ["auto", "auc", "accuracy", "f1"], **options)
    chances = loop(lambda X: probabilities(model, X))
    labels = loop(model.predict)
    for key, function, answers, more in [
        ("auto", log_loss, chances, {}),
        ("auc", metrics.roc_auc_score, chances, {}),
        ("accuracy", metrics.accuracy_score, labels, {}),
        ("f1", metrics.f1_score, labels, {"average": "macro", "zero_division": 0}),
    ]:
        expected = reference.apply(
            lambda each, f=function, more=more: f(y, each, sample_weight=WEIGHTS, **more), answers
        )
        reference.assert_close(found[key], expected, 1e-6)
    assert (found["auto"].metric, found["auto"].engine) == ("logloss", engine)
    alone = run(model, y, "accuracy", **options)
    np.testing.assert_array_equal(alone.scores, found["accuracy"].scores)
    assert alone.engine == engine


@pytest.mark.parametrize("model", [RidgeClassifier(), OneVsRestClassifier(LinearSVC())])
def test_decisions_alone_get_auc(model):
    model, y = model.fit(TRAINING, FITTED[:, :2]), Y[:, :2]
    found = run(model, y, ["auto", "accuracy"])
    expected = loop(lambda X: metrics.roc_auc_score(y, model.decision_function(X)))
    reference.assert_matches(found["auto"], expected, 1e-9)
    reference.assert_matches(found["accuracy"], loop(lambda X: model.score(X, y)), 1e-9)
    assert (found["auto"].metric, found["auto"].engine) == ("auc", "linear")
    with pytest.raises(ValueError, match="'logloss' needs logit or probability"):
        run(model, y, "logloss")


def test_a_booster_and_a_predictor_are_as_their_estimator():
    model = xgboost().fit(TRAINING, FITTED)
    own = run(model, Y, ["auto", "accuracy"])
    for each in model.get_booster(), gpu_pfi.Predictor(model, output="probability"):
        for key, result in run(each, Y, ["auto", "accuracy"]).items():
            np.testing.assert_allclose(result.scores, own[key].scores, rtol=1e-6)


@pytest.mark.parametrize(
    "make", [forest, KNeighborsClassifier, lambda: MultiOutputClassifier(forest())]
)
@pytest.mark.parametrize("constant", [0, 1])
def test_a_label_that_never_varied_in_training(make, constant):
    model = make().fit(TRAINING, np.column_stack([FITTED[:, 0], np.full(len(FITTED), constant)]))

    def brier(X):
        chances = np.column_stack([model.predict_proba(X)[0][:, 1], np.full(len(X), constant)])
        return ((chances - Y[:, :2]) ** 2).mean()

    reference.assert_matches(run(model, Y[:, :2], "brier"), loop(brier), 1e-9)


def test_any_two_classes_and_rows_with_one_label_each():
    y, words = np.eye(3, dtype=int)[X.argmax(axis=1)], np.array(["no", "yes"])
    model = forest().fit(TRAINING, words[FITTED])
    expected = loop(lambda X: log_loss(y, probabilities(model, X)))
    reference.assert_matches(run(model, words[y]), expected, 1e-9)


def test_own_metrics_and_scorers():
    model = forest().fit(TRAINING, FITTED[:, :2])
    own = gpu_pfi.Metric(log_loss, greater_is_better=False, needs="probability")
    expected = loop(lambda X: log_loss(Y[:, :2], probabilities(model, X)))
    reference.assert_matches(run(model, Y[:, :2], own), expected, 1e-9)
    for name in "roc_auc", "average_precision", "f1_micro":
        expected = loop(lambda X, name=name: metrics.get_scorer(name)(model, X, Y[:, :2]))
        reference.assert_matches(run(model, Y[:, :2], name), expected, 1e-9)
    for name in "roc_auc", "average_precision":
        options = {"scoring": name, "n_repeats": 1, "random_state": 0}
        ours, theirs = (
            function(model, X, Y[:, :2], **options).importances
            for function in (drop_in, inspection.permutation_importance)
        )
        np.testing.assert_allclose(ours, theirs, atol=1e-12)


def test_what_has_no_meaning_is_refused():
    model = forest().fit(TRAINING, FITTED[:, :2])
    for y, metric, options, message in [
        (Y[:, :2], "neg_log_loss", {}, "several labels at once"),
        (Y[:, :2], "auc", {"pos_label": 0}, "pos_label does not go"),
        (Y[:, 0], "auc", {}, r"returns shape \(2,\) for each row, but y has \(\)"),
        (Y, "logloss", {}, r"but y has \(3,\)"),
        (Y[:, :2] * [1, 0], "auc", {}, "In column 1 of y"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(model, y, metric, **options)
