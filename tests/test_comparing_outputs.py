"""`compare_outputs`, against plain loops on each class or target."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import f1_score, make_scorer, median_absolute_error
from sklearn.multioutput import MultiOutputClassifier

import gpu_pfi
from gpu_pfi import Metric, Predictor, compare_outputs
from tests.support import reference
from tests.support.paths import passes

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(90, 3))
SLOPES = np.array([[2, 0.3, 0], [0, -1, 1.0]]).T
VALUES = X @ SLOPES + RANDOM.normal(size=(90, 2))
LABELS = np.array(list("abc"))[(X + RANDOM.normal(size=X.shape)).argmax(axis=1)]
WEIGHTS = RANDOM.uniform(0.2, 2, 90)
OPTIONS = {"n_repeats": 3, "seed": 0, "sample_weight": WEIGHTS}


@pytest.mark.parametrize("model", [LogisticRegression(), RandomForestClassifier(3, max_depth=3)])
def test_each_class_equals_the_loop_after_one_pass(model, device):
    model.set_params(random_state=0).fit(X, LABELS)
    with passes() as made:
        found = compare_outputs(model, X, LABELS, metric=["brier", "f1"], device=device, **OPTIONS)
    assert len(made) == 1 and made[0].engine != "stacked" and found.by == "class"
    assert list(found) == [(label, metric) for label in "abc" for metric in ("brier", "f1")]
    for (label, metric), result in found.items():
        expected = reference.loop(
            lambda X, m=metric, c=label: reference.model_score(model, X, LABELS, m, WEIGHTS, c), X
        )
        reference.assert_matches(result, expected, 1e-6)
        assert result.pos_label == result.options["pos_label"] == label


@pytest.mark.parametrize("model", [Ridge(), RandomForestRegressor(3, max_depth=3)])
def test_each_target_equals_the_loop_after_one_pass(model, device):
    y = pd.DataFrame(VALUES, columns=["u", "v"])
    model.set_params(random_state=0).fit(X, VALUES)
    with passes() as made:
        found = compare_outputs(model, X, y, metric=["rmse", "r2"], device=device, **OPTIONS)
    assert len(made) == 1 and made[0].engine != "stacked" and found.by == "target"
    answers = reference.responses(model, X, "predict")
    for (name, metric), result in found.items():
        at = y.columns.get_loc(name)
        expected = reference.apply(
            lambda p, m=metric, at=at: reference.score(m, VALUES[:, at], p[:, at], None, WEIGHTS),
            answers,
        )
        reference.assert_matches(result, expected, 1e-6)


@pytest.mark.parametrize(
    ("output", "metric", "options"),
    [
        ("value", "r2", {"confidence": 0.9, "per_row": True, "n_repeats": "exact"}),
        ("value", "auto", {"time_limit": 600, "clusters": np.arange(90) // 2}),
        ("value", Metric(median_absolute_error, greater_is_better=False), {"n_samples": 50}),
        ("logit", "auc", {"confidence": 0.9}),
        ("logit", "brier", {"confidence": 0.9, "within": LABELS}),
        ("logit", "logloss", {"confidence": 0.9}),
        ("probability", "f1", {}),
        ("probability", "accuracy", {"confidence": 0.9}),
    ],
)
def test_a_target_equals_a_plain_call_on_its_column(output, metric, options):
    link = expit if output == "probability" else np.asarray
    y = VALUES if output == "value" else (VALUES > 0).astype(int)
    options = OPTIONS | options | {"metric": metric}
    found = compare_outputs(Predictor(lambda X: link(X @ SLOPES), output=output), X, y, **options)
    for at in 0, 1:
        alone = Predictor(lambda X, at=at: link(X @ SLOPES)[:, at], output=output)
        expected = gpu_pfi.permutation_importance(alone, X, y[:, at], **options)
        for field in "baseline", "scores", "interval", "ratio_interval", "row_importances":
            if getattr(expected, field) is not None:
                np.testing.assert_allclose(getattr(found[at], field), getattr(expected, field))
    assert pickle.loads(pickle.dumps(found)).to_frame().equals(found.to_frame())


@pytest.mark.parametrize("metric", ["accuracy", "auc", "logloss"])
def test_an_estimator_of_several_labels_is_scored_on_each(metric):
    y = (VALUES > 0).astype(int)
    model = MultiOutputClassifier(LogisticRegression()).fit(X, y)
    found = compare_outputs(model, X, y, metric=metric, confidence=0.9, **OPTIONS)
    alone = model.estimators_[1]
    expected = reference.loop(
        lambda X: reference.model_score(alone, X, y[:, 1], metric, WEIGHTS), X
    )
    reference.assert_matches(found[1], expected, 1e-9)
    assert np.isfinite(found[1].interval).all()


def test_indicators_of_one_label_are_refused():
    codes = np.unique(LABELS, return_inverse=True)[1]
    with pytest.raises(ValueError, match="scores the classes of one label"):
        compare_outputs(LogisticRegression().fit(X, codes), X, np.eye(3, dtype=int)[codes])


def test_a_class_with_no_rows_is_skipped():
    model, rows = LogisticRegression().fit(X, LABELS), LABELS != "b"
    found = compare_outputs(model, X[rows], LABELS[rows])
    assert [(key, each.metric) for key, each in found.items()] == [("a", "auc"), ("c", "auc")]
    assert "needs rows of pos_label='b'" in found.skipped["b"]


def test_a_classifier_of_labels_alone_gets_f1():
    model = Predictor(LogisticRegression().fit(X, LABELS).predict, output="label")
    assert {each.metric for each in compare_outputs(model, X, LABELS).values()} == {"f1"}


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (LABELS, {"metric": "logloss"}, "'logloss' cannot score each class"),
        (LABELS, {"metric": make_scorer(f1_score, average="macro")}, "cannot score each class"),
        (LABELS, {"pos_label": "a"}, "each class in turn as pos_label"),
        (VALUES[:, 0], {}, "needs a classifier, or a y with several targets"),
        (VALUES, {"metric": lambda model, X, y: 0.0}, "cannot score one target"),
    ],
)
def test_what_has_no_parts_is_refused(y, options, message):
    model = (LogisticRegression() if y is LABELS else Ridge()).fit(X, y)
    with pytest.raises(ValueError, match=message):
        compare_outputs(model, X, y, **options)


def test_targets_must_pair_with_predictions():
    with pytest.raises(ValueError, match="same shape"):
        compare_outputs(lambda X: X, X, VALUES, metric="mse")
