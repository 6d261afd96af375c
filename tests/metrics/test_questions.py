"""A call answers the question that was asked, or refuses with advice that gives a right answer."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import ensemble, metrics
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.cluster import KMeans
from sklearn.compose import TransformedTargetRegressor
from sklearn.covariance import EllipticEnvelope
from sklearn.feature_selection import RFE
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV
from sklearn.multioutput import MultiOutputRegressor
from sklearn.neighbors import LocalOutlierFactor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC, OneClassSVM

import gpu_pfi
from gpu_pfi.data.targets import Unscorable
from tests.support import reference

N = 150
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(N, 3))
SIGNAL = X @ [2, 1, 0] + RANDOM.normal(size=N)
TIMES = np.exp(SIGNAL / 2)
TWO = (SIGNAL > 0.3).astype(int)
THREE = np.array(["low", "mid", "top"])[np.digitize(SIGNAL, [-1, 1])]
WEIGHTS = RANDOM.uniform(0.1, 2, N)
RUN = {"n_repeats": 2, "seed": 0}
OFF_SCALE = r"metric='auto' cannot compare this model's output with y"


def run(model, y, X=X, **options):
    return gpu_pfi.permutation_importance(model, X, y, **RUN | options)


def assert_is_loop(result, evaluate, X=X, tolerance=1e-9):
    reference.assert_matches(result, reference.loop(evaluate, X, n_repeats=2), tolerance)


# Outputs on another scale than y


def logistic_loss(y, margins):
    chance = 1 / (1 + np.exp(-margins))
    return chance - y, chance * (1 - chance)


class CatBoostLoss:
    def calc_ders_range(self, margins, y, weights):
        first, second = logistic_loss(np.array(y), np.array(margins))
        return list(zip(-first, -second, strict=True))


def xgb(objective, y=TIMES, name="XGBRegressor", fit=(), **options):
    kind = getattr(pytest.importorskip("xgboost"), name)
    return kind(objective=objective, n_estimators=5, max_depth=2, **options).fit(X, y, **dict(fit))


def xgb_train(parameters, y=TIMES, **options):
    xgboost = pytest.importorskip("xgboost")
    rows = xgboost.DMatrix(X, y, label_lower_bound=y, label_upper_bound=y)
    return xgboost.train({"max_depth": 2, **parameters}, rows, 5, **options)


def xgb_reloaded(model):
    loaded = type(model)()
    loaded.load_model(model.get_booster().save_raw())
    return loaded


def lgbm(objective, y=TIMES, name="LGBMRegressor", **fit):
    kind = getattr(pytest.importorskip("lightgbm"), name)
    return kind(objective=objective, n_estimators=5, verbose=-1).fit(X, y, **fit)


def cat(loss, y=TIMES, name="CatBoostRegressor", fit=(), **options):
    kind = getattr(pytest.importorskip("catboost"), name)
    options |= {"loss_function": loss, "iterations": 5, "depth": 2, "thread_count": 1}
    options |= {"verbose": 0, "allow_writing_files": False}
    return (kind(options) if name == "CatBoost" else kind(**options)).fit(X, y, **dict(fit))


def cat_sum(loss):
    return pytest.importorskip("catboost").sum_models([cat(loss)] * 2, [0.5, 0.5])


class Survival(RegressorMixin, BaseEstimator):
    def predict(self, X):
        return -X[:, 0]

    def predict_survival_function(self, X):
        raise NotImplementedError


OFF = {
    "xgboost logitraw": lambda: xgb("binary:logitraw", TWO),
    "xgboost quantiles": lambda: xgb("reg:quantileerror", quantile_alpha=[0.1, 0.9]),
    "xgboost custom": lambda: xgb(logistic_loss, TWO, base_score=0.1),
    "xgboost custom, loaded": lambda: xgb_reloaded(xgb(logistic_loss, TWO)),
    "xgboost custom booster": lambda: xgb_train({}, TWO, obj=lambda m, _: logistic_loss(TWO, m)),
    "lightgbm intensity": lambda: lgbm("xentlambda", TWO),
    "lightgbm custom": lambda: lgbm(logistic_loss, TWO),
    "catboost uncertainty": lambda: cat("RMSEWithUncertainty"),
    "catboost quantiles": lambda: cat("MultiQuantile:alpha=0.1,0.9"),
    "catboost log quantile": lambda: cat("LogLinQuantile"),
    "catboost plain poisson": lambda: cat("Poisson", name="CatBoost"),
    "catboost sum of poissons": lambda: cat_sum("Poisson"),
    "catboost custom": lambda: cat(CatBoostLoss(), TWO, eval_metric="RMSE"),
    "survival estimator": Survival,
}
ON = {
    "xgboost": lambda: xgb("reg:squarederror"),
    "xgboost, y with a mean of a half": lambda: xgb("reg:squarederror", np.median(TIMES) < TIMES),
    "xgboost, a given intercept": lambda: xgb_train({"base_score": 0.5}),
    "xgboost, loaded": lambda: xgb_reloaded(xgb("reg:squarederror")),
    "xgboost booster": lambda: xgb_train({}),
    "xgboost poisson": lambda: xgb("count:poisson"),
    "xgboost quantile": lambda: xgb("reg:quantileerror", quantile_alpha=0.4),
    "xgboost proportions": lambda: xgb_train({"objective": "reg:logistic"}, TIMES / TIMES.max()),
    "lightgbm alias": lambda: lgbm("l1"),
    "lightgbm tweedie booster": lambda: lgbm("tweedie").booster_,
    "catboost huber": lambda: cat("Huber:delta=1"),
    "catboost poisson": lambda: cat("Poisson"),
    "catboost sum": lambda: cat_sum("RMSE"),
}


def concordance(y, predicted):
    return abs(stats.kendalltau(y, predicted.reshape(N, -1)[:, 0]).statistic)


@pytest.mark.filterwarnings("ignore:.*(Failed to optimize|Can't optimze|Failed to import numba)")
@pytest.mark.parametrize("name", OFF)
def test_auto_refuses_an_output_on_another_scale_and_a_metric_of_ones_own_serves(name):
    model = OFF[name]()
    for metric in "auto", ["auto", "mae"]:
        with pytest.raises(ValueError, match=OFF_SCALE + r".*gpu_pfi\.Metric"):
            run(model, TIMES, metric=metric)
    result = run(model, TIMES, metric=gpu_pfi.Metric(concordance, greater_is_better=True))
    evaluate = lambda X: concordance(TIMES, reference.respond(model, X, "predict"))  # noqa: E731
    assert_is_loop(result, evaluate, tolerance=1e-4)


@pytest.mark.parametrize("name", ON)
def test_auto_is_rmse_for_an_objective_that_estimates_y(name):
    model = ON[name]()
    result, predicted = run(model, TIMES), reference.respond(model, X, "predict")
    assert result.metric == "rmse"
    assert result.baseline == pytest.approx(reference.score("rmse", TIMES, predicted), rel=1e-5)


WRAPPERS = {
    "pipeline": lambda inner: make_pipeline(StandardScaler(), inner),
    "search": lambda inner: GridSearchCV(inner, {"max_depth": [2]}, cv=2),
    "frozen": lambda inner: FrozenEstimator(inner.fit(X, TIMES)),
    "targets": lambda inner: TransformedTargetRegressor(
        inner, func=np.sqrt, inverse_func=np.square
    ),
    "vote": lambda inner: ensemble.VotingRegressor([("a", Ridge()), ("b", inner)]),
    "stack": lambda inner: ensemble.StackingRegressor([("a", Ridge())], inner, cv=2),
    "bag": lambda inner: ensemble.BaggingRegressor(inner, 2, random_state=0),
    "elimination": lambda inner: RFE(inner, n_features_to_select=2),
    "outputs": MultiOutputRegressor,
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_auto_looks_inside_wrappers(name):
    y = TIMES[:, None] if name == "outputs" else TIMES
    cox, plain = (
        make_pipeline(WRAPPERS[name](clone(xgb(objective)))).fit(X, y)
        for objective in ("survival:cox", "reg:squarederror")
    )
    if name == "vote":
        with pytest.raises(ValueError, match=OFF_SCALE + ".*survival:cox"):
            run(cox, y)
    else:
        assert run(cox, y).metric == "c_index"
    assert run(plain, y).metric == "rmse"


def test_a_stack_puts_the_scores_of_its_members_on_the_scale_of_y():
    model = ensemble.StackingRegressor([("cox", xgb("survival:cox"))], Ridge(), cv=2).fit(X, TIMES)
    assert run(model, TIMES).metric == "rmse"


def test_naming_a_metric_says_that_a_custom_objective_estimates_y():
    model = xgb(lambda y, predicted: (predicted - y, np.ones(N)))
    with pytest.raises(ValueError, match=r"custom objective.*naming a metric such as 'rmse'"):
        run(model, TIMES)
    result = run(model, TIMES, metric="rmse")
    assert_is_loop(result, lambda X: reference.model_score(model, X, TIMES, "rmse"), tolerance=1e-5)


def test_callbacks_refuse_an_output_on_another_scale():
    xgboost, lightgbm = (
        pytest.importorskip(f"gpu_pfi.integrations.{n}") for n in ("xgboost", "lightgbm")
    )
    for objective in "reg:quantileerror", logistic_loss:
        options = {} if callable(objective) else {"quantile_alpha": [0.1, 0.9]}
        with pytest.raises(ValueError, match=OFF_SCALE):
            xgb(objective, TWO, callbacks=[xgboost.ImportanceCallback(X, TWO, every=5)], **options)
    callback = lightgbm.ImportanceCallback(X, TWO, every=5)
    with pytest.raises(ValueError, match=OFF_SCALE):
        lgbm("xentlambda", TWO, callbacks=[callback])


@pytest.mark.parametrize("kind", [KMeans, GaussianMixture])
def test_clusters_are_not_taken_for_classes(kind):
    model = make_pipeline(StandardScaler(), kind(3, random_state=0)).fit(X)
    with pytest.raises(ValueError, match=OFF_SCALE + ".*adjusted_rand_score"):
        run(model, THREE)
    result = run(model, THREE, metric="adjusted_rand_score")
    assert_is_loop(result, lambda X: metrics.adjusted_rand_score(THREE, model.predict(X)))


def test_plot_permuted_shows_only_an_estimate_of_y(monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr("gpu_pfi.results.plots.draw_permuted", lambda *drawn, **labels: drawn)
    logarithms, both = cat("Poisson", name="CatBoost"), Ridge().fit(X, np.c_[SIGNAL, TIMES])
    for model, mend in (logarithms, np.exp), (both, lambda values: values[:, 1]):
        with pytest.raises(ValueError, match=r"plot_permuted.*Predictor\(model, output='value'"):
            gpu_pfi.plot_permuted(model, X, TIMES, 0)
        mended = gpu_pfi.Predictor(
            model, output="value", forward=lambda m, X, f=mend: f(m.predict(X))
        )
        _, before, _ = gpu_pfi.plot_permuted(mended, X, TIMES, 0)
        np.testing.assert_allclose(before, mend(model.predict(X)))


# Classifiers without probabilities, and outlier detectors


@pytest.mark.parametrize(
    ("model", "y", "name"),
    [
        (LinearSVC(), TWO, "auc"),
        (LinearSVC(), THREE, "accuracy"),
        (RidgeClassifier(), THREE, "accuracy"),
        (
            ensemble.VotingClassifier([("a", LinearSVC()), ("b", RidgeClassifier())]),
            TWO,
            "accuracy",
        ),
    ],
)
def test_auto_serves_a_classifier_without_probabilities(model, y, name):
    model = clone(model).fit(X, y)
    result = run(model, y)
    assert result.metric == name
    assert_is_loop(result, lambda X: reference.model_score(model, X, y, name))


def test_auto_serves_a_function_that_returns_labels():
    model = LinearSVC().fit(X, TWO)
    result = run(gpu_pfi.Predictor(model.predict, output="label"), TWO)
    assert result.metric == "accuracy"
    assert_is_loop(result, lambda X: model.score(X, TWO))


@pytest.mark.parametrize(
    "detector",
    [
        ensemble.IsolationForest(n_estimators=10, random_state=0),
        OneClassSVM(),
        make_pipeline(StandardScaler(), LocalOutlierFactor(novelty=True)),
        EllipticEnvelope(random_state=0),
    ],
)
def test_outliers_are_ranked_by_the_decision_function(detector):
    model, outlier = clone(detector).fit(X), np.arange(N) < 20
    data, y = X + np.outer(outlier, [5, 0, 0]), np.where(outlier, -1, 1)
    for given in outlier, outlier * 1:
        with pytest.raises(ValueError, match=r"numpy.where\(is_outlier, -1, 1\)"):
            run(model, given, data)
    result = run(model, y, data)
    assert (result.metric, result.importances_mean.argmax()) == ("auc", 0)
    assert result.baseline > 0.9
    assert_is_loop(result, lambda X: metrics.roc_auc_score(y, model.decision_function(X)), data)
    for label in -1, 1:
        assert_is_loop(
            run(model, y, data, metric="pr_auc", pos_label=label),
            lambda X, k=label: metrics.average_precision_score(
                y == k, k * model.decision_function(X)
            ),
            data,
        )


def test_the_direction_of_another_librarys_detector_is_not_guessed():
    class Detector:
        _estimator_type = "outlier_detector"
        decision_function = predict = staticmethod(lambda X: abs(X[:, 0]))

    with pytest.raises(ValueError, match="does not say what it returns"):
        run(Detector(), 2 * TWO - 1)


# One class against the rest

MANY = LogisticRegression().fit(X, THREE)


def against_rest(label):
    """The two-class problem that `pos_label` stands for."""
    column = MANY.classes_.tolist().index(label)
    return gpu_pfi.Predictor(lambda X: MANY.predict_proba(X)[:, column], output="probability")


@pytest.mark.parametrize("label", MANY.classes_.tolist())
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["equal", "weighted"])
@pytest.mark.parametrize(
    ("metric", "options"),
    [
        ("auto", {"confidence": 0.9, "per_row": True}),
        ("brier", {"confidence": 0.9, "per_row": True}),
        ("brier", {"n_repeats": "exact"}),
        ("neg_brier_score", {"n_repeats": "exact"}),
        ("roc_auc", {"confidence": 0.9}),
        ("average_precision", {}),
        (gpu_pfi.Metric(metrics.log_loss, greater_is_better=False, needs="probability"), {}),
    ],
)
def test_pos_label_makes_two_classes_of_many(metric, options, weights, label, device):
    options = {"metric": metric, "sample_weight": weights, "device": device, **options}
    result = run(MANY, THREE, pos_label=label, **options)
    expected = run(against_rest(label), (label == THREE) * 1, **options)
    assert (result.pos_label, result.metric, result.engine) == (label, expected.metric, "linear")
    assert expected.importances_mean.max() > 0.01
    for name in "baseline", "scores", "interval", "row_importances":
        if getattr(expected, name) is not None:
            np.testing.assert_allclose(getattr(result, name), getattr(expected, name), atol=1e-9)


@pytest.mark.parametrize("y", [THREE, TWO + 1], ids=["three", "two"])
@pytest.mark.parametrize("name", ["jaccard", "positive_likelihood_ratio"])
def test_a_scorer_name_of_one_class_takes_pos_label(name, y):
    model, scorer = LogisticRegression().fit(X, y), metrics.get_scorer(name)
    label = model.classes_[0]
    result = run(model, y, metric=name, pos_label=label)
    assert result.pos_label == label
    assert_is_loop(result, lambda X: scorer._score_func(y == label, model.predict(X) == label))


def test_one_class_of_many_is_ranked_by_its_decision_without_probabilities():
    model = LinearSVC().fit(X, THREE)
    own = gpu_pfi.Metric(metrics.roc_auc_score, greater_is_better=True, needs="decision")
    for result in run(model, THREE, metric=["auto", own], pos_label="top").values():
        assert_is_loop(result, lambda X: reference.model_score(model, X, THREE, "auc", None, "top"))


def test_exact_recall_of_one_class_is_the_mean_over_all_donors():
    result = run(MANY, THREE, metric="recall", pos_label="mid", n_repeats="exact")
    baseline, scores = reference.loop(
        lambda X: np.mean(MANY.predict(X)[THREE == "mid"] == "mid"),
        X,
        donors=reference.every_donor(N),
    )
    reference.assert_matches(result, (baseline, scores.mean(axis=1, keepdims=True)), 1e-9)


def test_a_pos_label_that_would_change_nothing_is_refused():
    for metric in "accuracy", ["logloss", "f1_macro", "roc_auc_ovr"], "matthews_corrcoef":
        with pytest.raises(ValueError, match="pos_label='mid' would change nothing"):
            run(MANY, THREE, metric=metric, pos_label="mid")
    labels = gpu_pfi.Predictor(MANY.predict, output="label")
    with pytest.raises(ValueError, match=r"would change nothing.*'f1'"):
        run(labels, THREE, pos_label="mid")
    shared = run(labels, THREE, metric=["accuracy", "f1"], pos_label="mid")
    assert [result.pos_label for result in shared.values()] == [None, "mid"]
    assert_is_loop(
        shared["f1"], lambda X: metrics.f1_score(THREE == "mid", MANY.predict(X) == "mid")
    )


@pytest.mark.parametrize(("function", "options"), [("f1", {}), ("fbeta", {"beta": 2})])
def test_pos_label_does_not_pass_beside_a_scorers_own(function, options):
    model, function = LogisticRegression().fit(X, TWO), getattr(metrics, f"{function}_score")
    with pytest.raises(
        ValueError, match=r"its own positive class, 1. Pass pos_label to make_scorer"
    ):
        run(model, TWO, metric=metrics.make_scorer(function, **options), pos_label=0)
    result = run(model, TWO, metric=metrics.make_scorer(function, pos_label=0, **options))
    assert result.pos_label == 0
    assert_is_loop(result, lambda X: function(1 - TWO, 1 - model.predict(X), **options))


@pytest.mark.parametrize("metric", ["auc", "roc_auc", "average_precision"])
def test_a_class_that_no_row_has_cannot_be_ranked(metric):
    rows = THREE != "mid"
    with pytest.raises(Unscorable, match=r"needs rows of pos_label='mid'.*brier"):
        run(MANY, THREE[rows], X[rows], metric=metric, pos_label="mid")
    result = run(MANY, THREE[rows], X[rows], metric="brier", pos_label="mid")
    assert_is_loop(result, lambda X: np.mean(MANY.predict_proba(X)[:, 1] ** 2), X[rows])


# Labels that are not the model's


@pytest.mark.parametrize("y", [TWO + 1, 2 * TWO - 1, TWO.astype(str), np.append(TWO[1:], 2)])
@pytest.mark.parametrize("metric", ["auto", "accuracy", "f1_macro"])
def test_every_entry_point_refuses_labels_that_the_model_lacks(metric, y):
    model = LogisticRegression().fit(X, TWO)
    calls = [
        lambda: run(model, y, metric=metric),
        lambda: gpu_pfi.compare_models({"one": model}, X, y, metric=metric),
        lambda: gpu_pfi.compare_subgroups(model, X, y, y, metric=metric),
        lambda: gpu_pfi.plot_permuted(model, X, y, 0),
    ]
    for call in calls:
        with pytest.raises(
            Unscorable, match=r"^y holds .* classes are \[0, 1\]. Encode y as it was"
        ):
            call()


def test_a_function_whose_labels_y_lacks_is_refused():
    predict = LogisticRegression().fit(X, TWO).predict
    with pytest.raises(ValueError, match=r"predicted 0, which is not one of the classes \[1, 2\]"):
        gpu_pfi.compare_subgroups(lambda X: predict(X), X, TWO + 1, X[:, 2] > 0, metric="accuracy")
    with pytest.raises(ValueError, match=r"y holds \[2\]"):
        run(gpu_pfi.Predictor(predict, output="label", classes=[0, 1]), TWO + 1)


# Comparisons


def test_models_under_different_automatic_metrics_are_refused_before_any_is_run():
    calls, classifier = [], LogisticRegression().fit(X, TWO)
    values = gpu_pfi.Predictor(lambda X: calls.append(X) or X[:, 0], output="value")
    for metric in "auto", {"chosen": "auto"}:
        with pytest.raises(ValueError, match=r"metric='auto' .*'a': 'rmse', 'b': 'auc'"):
            gpu_pfi.compare_models({"a": values, "b": classifier}, X, TWO, metric=metric)
    assert not calls
    chances = gpu_pfi.Predictor(lambda X: classifier.predict_proba(X)[:, 1], output="value")
    both = gpu_pfi.compare_models({"a": values, "b": chances}, X, TWO, **RUN)
    assert_is_loop(both["b"], lambda X: reference.model_score(classifier, X, TWO, "brier") ** 0.5)


def test_classifiers_with_and_without_probabilities_need_a_named_metric():
    models = {"a": MANY, "b": LinearSVC().fit(X, THREE)}
    with pytest.raises(ValueError, match=r"'a': 'logloss', 'b': 'accuracy'.*such as 'accuracy'"):
        gpu_pfi.compare_models(models, X, THREE)
    for name, result in gpu_pfi.compare_models(models, X, THREE, metric="accuracy", **RUN).items():
        assert_is_loop(result, lambda X, model=models[name]: model.score(X, THREE))


def test_models_are_compared_on_one_positive_class():
    models = {
        "a": gpu_pfi.Predictor(lambda X: X[:, 0], output="logit", classes=[0, 1]),
        "b": gpu_pfi.Predictor(lambda X: -X[:, 0], output="logit", classes=[1, 0]),
    }
    with pytest.raises(ValueError, match=r"'recall' has another positive class.*Pass pos_label"):
        gpu_pfi.compare_models(models, X, TWO, metric="recall")
    for options in {"metric": "recall", "pos_label": 1}, {}:
        first, second = gpu_pfi.compare_models(models, X, TWO, **options).values()
        np.testing.assert_allclose(first.scores, second.scores)


def test_subgroups_share_the_automatic_metric_whichever_classes_they_hold():
    by = np.where(np.arange(N) < 75, "all", np.where(THREE == "top", "one", "two"))
    comparison = gpu_pfi.compare_subgroups(MANY, X, THREE, by)
    assert [result.metric for result in comparison.values()] == ["logloss"] * 3
    comparison = gpu_pfi.compare_subgroups(MANY, X, THREE, by, pos_label="top")
    assert (comparison["all"].metric, list(comparison.skipped)) == ("auc", ["one", "two"])


def test_one_class_of_many_is_scored_on_a_cluster():
    distributed, arrays = pytest.importorskip("distributed"), pytest.importorskip("dask.array")
    from gpu_pfi.integrations.dask import permutation_importance

    settings = {"processes": False, "n_workers": 2, "dashboard_address": None}
    settings |= {"host": "127.0.0.1", "protocol": "tcp"}
    settings["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # 8787 may be taken
    cases = (["auto", "f1", "brier", "jaccard"], 2), (["recall", "neg_brier_score"], "exact")
    model, rows = (
        ensemble.ExtraTreesClassifier(3, max_depth=3, random_state=0),
        arrays.from_array(X, 40),
    )
    model.fit(X, THREE)
    with distributed.Client(**settings):
        for metric, n_repeats in cases:
            options = {"metric": metric, "n_repeats": n_repeats, "pos_label": "top", "seed": 0}
            found = permutation_importance(model, rows, THREE, sample_weight=WEIGHTS, **options)
            for key, expected in run(model, THREE, sample_weight=WEIGHTS, **options).items():
                assert found[key].pos_label == "top"
                reference.assert_matches(found[key], (expected.baseline, expected.scores), 1e-9)
        with pytest.raises(Unscorable, match=r"y holds \['new'\]"):
            permutation_importance(model, rows, np.append(THREE[1:], "new"), metric="accuracy")


# The advice of the other errors about metrics

PAIR = LogisticRegression().fit(X, TWO)
# The model, the call that is refused, the advice, and the change that follows it.
ADVICE = [
    (MANY, {"y": THREE, "metric": "mse"}, "Choose from.*'brier'", {"metric": "brier"}),
    (LinearSVC().fit(X, TWO), {"y": TWO, "metric": "logloss"}, "from.*'auc'", {"metric": "auc"}),
    (PAIR, {"y": TWO, "metric": "f1", "pos_label": 2}, "Pass one of them", {"pos_label": 0}),
    (PAIR, {"y": TWO + 1, "metric": "f1"}, "Encode y as it was", {"y": TWO}),
    (PAIR, {"y": np.eye(2)[TWO], "metric": "auc"}, "Pass labels", {"y": TWO}),
    (PAIR, {"y": 0 * TWO, "metric": "auc"}, '"logloss"', {"metric": "logloss"}),
    (PAIR, {"y": TWO, "metric": "auc", "n_repeats": "exact"}, "number of repeats", RUN),
    (PAIR, {"y": TWO, "metric": "f1", "confidence": 0.9}, '"brier"', {"metric": "brier"}),
    (MANY, {"y": THREE, "metric": "auc", "confidence": 0.9}, "pos_label", {"pos_label": "low"}),
    (Ridge().fit(X, TWO), {"y": TWO, "metric": "mae", "pos_label": 1}, "out", {"pos_label": None}),
]


@pytest.mark.parametrize(("model", "call", "advice", "change"), ADVICE)
def test_following_an_errors_advice_gives_the_right_answer(model, call, advice, change):
    with pytest.raises(ValueError, match=advice):
        run(model, **call)
    call = call | change
    asked = call["y"], call["metric"], None, call.get("pos_label")
    assert_is_loop(run(model, **call), lambda X: reference.model_score(model, X, *asked))


def test_a_boosters_proportions_are_ranked_once_declared_as_probabilities():
    booster = xgb_train({"objective": "reg:logistic"}, TWO)
    with pytest.raises(ValueError, match=r"is for classification.*gpu_pfi\.Predictor"):
        run(booster, TWO, metric="auc")
    result = run(gpu_pfi.Predictor(booster.inplace_predict, output="probability"), TWO)
    assert_is_loop(result, lambda X: metrics.roc_auc_score(TWO, booster.inplace_predict(X)))


# Index labels in another order

INDEXES = {
    "range": pd.RangeIndex(N),
    "text": pd.Index([f"row {number}" for number in range(N)]),
    "dates": pd.date_range("2020", periods=N, tz="UTC"),
    "categories": pd.CategoricalIndex(np.arange(N)),
    "gap": pd.Index([np.nan, *range(1, N)]),
    "levels": pd.MultiIndex.from_product([list("abc"), range(N // 3)]),
}
LINEAR = Ridge().fit(pd.DataFrame(X), SIGNAL)


@pytest.mark.parametrize("argument", ["y", "sample_weight", "by"])
@pytest.mark.parametrize("index", INDEXES)
def test_the_same_index_labels_in_another_order_are_refused(index, argument):
    frame, order = pd.DataFrame(X, INDEXES[index]), np.random.default_rng(1).permutation(N)
    arrays = {"y": SIGNAL, "sample_weight": WEIGHTS, "by": TWO}
    moved = pd.Series(arrays[argument], frame.index).iloc[order]

    def scores(values):
        given = arrays | {argument: values} | RUN
        if argument == "by":
            return gpu_pfi.compare_subgroups(LINEAR, frame, **given)[1].scores
        del given["by"]
        return gpu_pfi.permutation_importance(LINEAR, frame, **given).scores

    advice = rf"{argument} has the same index.* {argument}.loc\[X.index\].* {argument}.to_numpy\(\)"
    for values in moved, moved.to_frame():
        with pytest.raises(ValueError, match=advice):
            scores(values)
    np.testing.assert_array_equal(scores(moved.loc[frame.index]), scores(arrays[argument]))
    assert not np.allclose(scores(moved.to_numpy()), scores(arrays[argument]))


def test_repeated_index_labels_in_another_order_are_refused_without_advising_loc():
    frame = pd.DataFrame(X, np.arange(N) % 7)
    y = pd.Series(SIGNAL, frame.index)
    with pytest.raises(ValueError, match="labels repeat, so take both from one frame"):
        gpu_pfi.compare_subgroups(LINEAR, frame.sort_index(), y, TWO)
    joined = frame.assign(y=y.to_numpy()).sort_index()
    result = run(LINEAR, joined["y"], joined[[0, 1, 2]])
    assert result.baseline == pytest.approx(reference.model_score(LINEAR, frame, SIGNAL, "rmse"))


@pytest.mark.parametrize("own", INDEXES)
def test_equal_indexes_and_different_labels_pair_by_position(own):
    frame, expected = pd.DataFrame(X, INDEXES[own]), run(LINEAR, SIGNAL).scores
    others = [pd.Index(np.arange(N), "Int64"), pd.Index(np.arange(N)[::-1] + 1.0)]
    for index in *INDEXES.values(), *others:
        np.testing.assert_allclose(run(LINEAR, pd.Series(SIGNAL, index), frame).scores, expected)
