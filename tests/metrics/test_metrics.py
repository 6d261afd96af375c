"""Every metric against scikit-learn's.

The models here work on one element at a time, so a row's prediction has the same bits in any
batch: ties are exact, there are no near-ties, and results must agree to float64 rounding.
"""

import numpy as np
import pytest
from sklearn import metrics

import gpu_pfi
from tests.support import reference
from tests.support.metric_cases import (
    NAMES,
    Regressor,
    classification,
    regression,
    some_weights,
)

CLASSIFICATION = reference.PROBABILITY + reference.LABEL
ROUNDING = 1e-11


def run(model, X, y, device, **options):
    return gpu_pfi.permutation_importance(
        model, X, y, n_repeats=2, seed=0, device=device, **options
    )


def loop(evaluate, X):
    return reference.loop(evaluate, X, n_repeats=2)


def check_metrics(model, X, y, names, device, weighted, pos_label=None, tolerance=ROUNDING):
    weights = some_weights(len(X)) if weighted else None
    results = run(model, X, y, device, metric=names, sample_weight=weights, pos_label=pos_label)
    assert list(results) == names
    for name, result in results.items():
        expected = loop(
            lambda X, n=name: reference.model_score(model, X, y, n, weights, pos_label), X
        )
        reference.assert_matches(result, expected, tolerance)
        errors = "mse", "rmse", "mae", "logloss", "brier", "mean_per_class_error"
        worse = (1 if name in errors else -1) * (result.scores - result.baseline)
        np.testing.assert_array_equal(result.importances, worse)


weighted_or_not = pytest.mark.parametrize("weighted", [False, True], ids=["equal", "weighted"])


@weighted_or_not
@pytest.mark.parametrize("n_targets", [1, 3])
def test_regression_metrics(n_targets, weighted, device):
    check_metrics(*regression(n_targets), reference.REGRESSION, device, weighted)


@weighted_or_not
@pytest.mark.parametrize("ties", [False, True], ids=["distinct", "ties"])
@pytest.mark.parametrize(("n_classes", "pos_label"), [(2, None), (2, "ash"), (4, None), (4, "ash")])
def test_classification_metrics(n_classes, pos_label, ties, weighted, device):
    check_metrics(*classification(n_classes, ties), CLASSIFICATION, device, weighted, pos_label)


@weighted_or_not
@pytest.mark.parametrize("n_classes", [2, 4])
def test_float32_scores_of_both_signs_are_ranked(n_classes, weighted, device):
    model, X, y = classification(n_classes, ties=True, dtype=np.float32)

    def logits(X):  # with zeros of both signs, which are a tie
        return (model.predict_proba(X)[:, 1] - np.float32(0.5)) * np.sign(X[:, 0]).astype("f4")

    check_metrics(model, X, y, ["auc", "pr_auc", "brier"], device, weighted)
    two, weights = (y == "elm").astype(int), some_weights(len(y)) if weighted else None
    predictor = gpu_pfi.Predictor(logits, output="logit", classes=[0, 1])
    result = run(predictor, X, two, device, metric="auc", sample_weight=weights)
    expected = loop(
        lambda X: metrics.roc_auc_score(two, logits(X).astype(float), sample_weight=weights), X
    )
    reference.assert_matches(result, expected, ROUNDING)


@weighted_or_not
def test_metrics_of_more_rows_than_one_team_takes(weighted, device):
    model, X, y = classification(2, n_rows=40_000)
    model.classes_, y = np.arange(2), (y == "elm").astype(int)  # scikit-learn is slow on text
    check_metrics(model, X, y, ["auc", "pr_auc", "logloss", "f1"], device, weighted)


@weighted_or_not
def test_a_class_that_no_row_has_is_left_out_as_in_scikit_learn(weighted, device):
    model, X, y = classification(4)
    assert "oak" in model.predict(X[y != "oak"])
    check_metrics(model, X[y != "oak"], y[y != "oak"], CLASSIFICATION, device, weighted)


def test_a_label_that_the_model_lacks_is_refused_until_its_rows_are_dropped(device):
    model, X, y = classification(3)
    y[:7] = "oak"
    own = gpu_pfi.Metric(metrics.cohen_kappa_score, greater_is_better=True)
    for metric in *CLASSIFICATION, "auto", "f1_weighted", own:
        with pytest.raises(ValueError, match=r"y holds \['oak'\].*drop their rows"):
            run(model, X, y, device, metric=metric)
    check_metrics(model, X[7:], y[7:], CLASSIFICATION, device, weighted=False)


@pytest.mark.parametrize("name", ["auc", "pr_auc"])
def test_ranking_one_class_is_refused(name, device):
    model, X, y = classification(2)
    with pytest.raises(ValueError, match="two classes"):
        run(model, X[y == "ash"], y[y == "ash"], device, metric=name)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_logloss_clips_certain_predictions_as_scikit_learn_does(dtype, device):
    _, X, y = classification(2)

    def certain(X):
        return (X[:, 0] > X[:, 1]).astype(dtype)

    predictor = gpu_pfi.Predictor(certain, output="probability", classes=["ash", "elm"])
    expected = loop(lambda X: metrics.log_loss(y, certain(X)), X)
    result = run(predictor, X, y, device, metric="logloss")
    reference.assert_matches(result, expected, 10 * np.finfo(dtype).eps)


def test_r2_of_a_constant_target_is_scikit_learns(device):
    model, X = Regressor(), np.array([[-(k**2), k] for k in range(9)], float)
    check_metrics(model, X, np.zeros(9), ["r2"], device, weighted=False)


@pytest.mark.parametrize(("n_classes", "name"), [(0, "rmse"), (2, "auc"), (4, "logloss")])
def test_the_model_decides_the_automatic_metric(n_classes, name, device):
    model, X, y = classification(n_classes) if n_classes else regression()
    y = y if n_classes else (y > 1).astype(int)  # whole numbers do not make it a classifier
    result = run(model, X, y, device)
    assert result.metric == name
    np.testing.assert_array_equal(
        run(model, X, y, device, metric=name.upper()).scores, result.scores
    )


def test_several_metrics_share_one_pass(device):
    model, X, y = classification(2, n_rows=2000)

    def rows_predicted(metric):
        model.rows_ = 0
        run(model, X, y, device, metric=metric, n_jobs=1)
        return model.rows_

    assert rows_predicted(reference.PROBABILITY) == rows_predicted("auc")


SCORERS = {
    0: [
        *("r2", "neg_mean_squared_error", "neg_root_mean_squared_error", "explained_variance"),
        *("neg_mean_absolute_error", "neg_median_absolute_error"),
        metrics.make_scorer(metrics.mean_squared_error, greater_is_better=False),
        metrics.make_scorer(metrics.mean_absolute_error),
        metrics.make_scorer(metrics.mean_pinball_loss, greater_is_better=False, alpha=0.9),
    ],
    2: [
        *("accuracy", "balanced_accuracy", "roc_auc", "neg_log_loss", "f1_macro", "f1_weighted"),
        "matthews_corrcoef",
        metrics.make_scorer(metrics.f1_score, pos_label="ash"),
        metrics.make_scorer(metrics.fbeta_score, beta=2, pos_label="elm"),
        *(
            metrics.make_scorer(function, response_method="predict_proba", pos_label=label)
            for function in (metrics.average_precision_score, metrics.brier_score_loss)
            for label in ("ash", "elm")
        ),
    ],
    4: [
        *("balanced_accuracy", "neg_log_loss", "roc_auc_ovr", "roc_auc_ovr_weighted"),
        *("precision_macro", "recall_micro", "top_k_accuracy"),
    ],
}


@pytest.mark.filterwarnings("ignore:Precision is ill-defined")  # a class is never predicted
@weighted_or_not
@pytest.mark.parametrize("n_classes", SCORERS)
def test_scorers_give_what_they_give_in_scikit_learn(n_classes, weighted, device):
    model, X, y = classification(n_classes, ties=True) if n_classes else regression()
    weights = {"sample_weight": some_weights(len(X))} if weighted else {}
    results = run(model, X, y, device, metric=dict(enumerate(SCORERS[n_classes])), **weights)
    for asked, result in zip(SCORERS[n_classes], results.values(), strict=True):
        scorer = metrics.get_scorer(asked)
        expected = loop(lambda X, scorer=scorer: scorer(model, X, y, **weights), X)
        reference.assert_matches(result, expected, ROUNDING)
        np.testing.assert_array_equal(result.importances, result.baseline - result.scores)


def test_a_scorer_that_calls_the_model_runs_beside_other_metrics(device):
    model, X, y = regression()

    def worst(model, X, y):
        return -np.abs(model.predict(X) - y).max()

    results = run(model, X, y, device, metric=[worst, "mae"])
    reference.assert_matches(results["worst"], loop(lambda X: worst(model, X, y), X), ROUNDING)
    expected = loop(lambda X: reference.model_score(model, X, y, "mae"), X)
    reference.assert_matches(results["mae"], expected, ROUNDING)


@weighted_or_not
@pytest.mark.parametrize("greater_is_better", [False, True])
@pytest.mark.parametrize(
    ("n_classes", "needs", "function"),
    [
        (0, None, metrics.mean_absolute_percentage_error),
        (4, None, metrics.cohen_kappa_score),
        (2, "probability", metrics.roc_auc_score),
        (4, "probability", metrics.log_loss),
    ],
)
def test_a_metric_of_ones_own(n_classes, needs, function, greater_is_better, weighted, device):
    model, X, y = classification(n_classes) if n_classes else regression()
    weights = {"sample_weight": some_weights(len(X))} if weighted else {}

    def evaluate(X):
        predicted = model.predict_proba(X) if needs else model.predict(X)
        return function(y, predicted[:, 1] if n_classes == 2 else predicted, **weights)

    metric = gpu_pfi.Metric(function, greater_is_better=greater_is_better, needs=needs)
    result = run(model, X, y, device, metric=metric, **weights)
    baseline, scores = expected = loop(evaluate, X)
    reference.assert_matches(result, expected, ROUNDING)
    worse = baseline - scores if greater_is_better else scores - baseline
    np.testing.assert_allclose(result.importances, worse, atol=1e-9)


@pytest.mark.parametrize(
    ("n_classes", "options", "error", "words"),
    [
        (0, {"metric": "auc"}, ValueError, "is for classification"),
        (2, {"metric": "mse"}, ValueError, "Choose from"),
        (0, {"metric": "rsme"}, ValueError, "Did you mean 'rmse'"),
        (0, {"metric": ["mse", "MSE"]}, ValueError, "different names"),
        (0, {"metric": metrics.mean_squared_error}, TypeError, "greater_is_better"),
        (2, {"pos_label": "oak"}, ValueError, "pos_label"),
    ],
)
def test_a_metric_that_cannot_serve_is_refused(n_classes, options, error, words):
    with pytest.raises(error, match=words):
        run(*(classification(n_classes) if n_classes else regression()), "cpu", **options)


@pytest.mark.parametrize("labels", [(1, 2), ("no", "yes")])
@pytest.mark.parametrize("name", ["average_precision", "jaccard", "neg_brier_score"])
def test_a_scorer_name_takes_the_second_class_as_positive(name, labels):
    model, X, y = classification(2)
    model.classes_ = np.array(labels)
    y = model.classes_[(y == NAMES[1]).astype(int)]

    def expected(X):
        truth, chance = y == labels[1], model.predict_proba(X)[:, 1]
        if name == "jaccard":
            return metrics.jaccard_score(truth, chance > 0.5)
        if name == "average_precision":
            return metrics.average_precision_score(truth, chance)
        return -np.mean((truth - chance) ** 2)

    result = run(model, X, y, "cpu", metric=name)
    assert result.pos_label == labels[1]
    reference.assert_matches(result, reference.loop(expected, X, n_repeats=2), ROUNDING)
