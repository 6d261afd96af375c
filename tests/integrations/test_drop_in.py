"""The drop-in against scikit-learn's own function."""

import inspect
import os
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import inspection, metrics
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeRegressor
from sklearn.utils import Bunch

import gpu_pfi
from gpu_pfi.integrations import sklearn as drop_in

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(120, 3))
VALUES = 2 * X[:, 0] - X[:, 1] + RANDOM.normal(size=120)
TWO = (VALUES > 0).astype(int)
THREE = np.array(["low", "middle", "high"])[np.digitize(VALUES, [-1, 1])]
WEIGHTS = RANDOM.uniform(0.1, 2, 120)
FRAME = pd.DataFrame(X, columns=list("abc"), index=RANDOM.integers(0, 50, 120))


def assert_equal(found, expected, tolerance=1e-9):
    assert type(found) is type(expected)
    assert list(found) == list(expected)
    for key in expected:
        if isinstance(expected, Bunch):
            assert found[key].shape == expected[key].shape
            np.testing.assert_allclose(found[key], expected[key], rtol=tolerance, atol=tolerance)
        else:
            assert_equal(found[key], expected[key], tolerance)


def compare(model, X, y, tolerance=1e-9, trivial=False, **options):
    options = {"n_repeats": 2, "random_state": 1} | options
    found = drop_in.permutation_importance(model, X, y, **options)
    expected = inspection.permutation_importance(model, X, y, **options | {"n_jobs": None})
    assert_equal(found, expected, tolerance)
    each = [expected] if isinstance(expected, Bunch) else expected.values()
    assert trivial or all(np.abs(bunch.importances).max() > 1e-3 for bunch in each)


@pytest.fixture
def engines_only(monkeypatch):
    monkeypatch.setattr(
        drop_in, "answer_shuffles", lambda *_: pytest.fail("the engines did not serve")
    )


def library(name, kind, **options):
    return lambda: getattr(pytest.importorskip(name), kind)(n_estimators=8, **options)


CATBOOST = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
REGRESSORS = {
    "ridge": Ridge,
    "tree": lambda: DecisionTreeRegressor(max_depth=4, random_state=0),
    "svr": SVR,
    "pipeline": lambda: make_pipeline(StandardScaler(), Ridge()),
    "xgboost": library("xgboost", "XGBRegressor", n_jobs=1),
    "catboost": library("catboost", "CatBoostRegressor", **CATBOOST),
}
CLASSIFIERS = {
    "logistic": LogisticRegression,
    "forest": lambda: RandomForestClassifier(5, max_depth=3, random_state=0),
    "boosting": lambda: HistGradientBoostingClassifier(max_iter=5),
    "neighbours": KNeighborsClassifier,
    "lightgbm": library("lightgbm", "LGBMClassifier", verbose=-1, n_jobs=1),
    "catboost": library("catboost", "CatBoostClassifier", **CATBOOST),
}
SETTINGS = {"array": (X, None), "weighted frame": (FRAME, WEIGHTS)}
UNNAMED = "ignore:X does not have valid feature names"


def test_signature_is_scikit_learns():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (drop_in.permutation_importance, inspection.permutation_importance)
    )
    assert ours == theirs


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", REGRESSORS)
def test_regressors_get_its_numbers_from_the_engines(name, setting, engines_only):
    X, weights = SETTINGS[setting]
    model = REGRESSORS[name]().fit(X, VALUES)
    scoring = ["r2", "neg_root_mean_squared_error", "neg_mean_absolute_error", "explained_variance"]
    tolerance = 1e-6 if name == "xgboost" else 1e-9  # it predicts in float32
    compare(model, X, VALUES, tolerance, scoring=scoring, sample_weight=weights)
    compare(model, X, VALUES, tolerance, sample_weight=None if name == "catboost" else weights)


@pytest.mark.filterwarnings(UNNAMED)
@pytest.mark.parametrize(
    ("y", "setting", "scoring"),
    [
        (TWO, "array", ["f1", "precision", "roc_auc", "average_precision", "neg_brier_score"]),
        (TWO, "weighted frame", ["recall", "roc_auc", "neg_log_loss", "matthews_corrcoef"]),
        (THREE, "weighted frame", ["f1_macro", "f1_weighted", "roc_auc_ovr", "balanced_accuracy"]),
    ],
)
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifiers_get_its_numbers_from_the_engines(name, y, setting, scoring, engines_only):
    X, weights = SETTINGS[setting]
    model = CLASSIFIERS[name]().fit(X, y)
    compare(model, X, y, scoring=scoring, sample_weight=weights)
    compare(model, X, y)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        lambda X: (10 * X).astype(int),
        lambda X: X.astype(object),
        pd.DataFrame,
        lambda X: pytest.importorskip("polars").DataFrame(X),
    ],
)
def test_containers_get_its_numbers(convert, engines_only):
    compare(Ridge().fit(X, VALUES), convert(X), VALUES.tolist())


def test_mixed_frame_gets_its_numbers():
    frame = FRAME.assign(kind=pd.Categorical(THREE), text=THREE[::-1])
    encode = make_column_transformer((OneHotEncoder(), ["kind", "text"]), remainder="passthrough")
    model = make_pipeline(encode, SVC()).fit(frame, TWO)
    y = pd.Series(TWO, index=np.arange(120)[::-1])
    compare(model, frame, y, scoring="roc_auc")
    compare(model, frame, y, scoring=lambda model, X, y: model.score(X, y))


def compare_with(ours, theirs, y, tolerance=1e-9, **options):
    """Each is a model and an X. scikit-learn fails on the first, which means the second."""
    options = {"n_repeats": 2, "random_state": 1} | options
    expected = inspection.permutation_importance(*theirs, y, **options)
    assert_equal(drop_in.permutation_importance(*ours, y, **options), expected, tolerance)


@pytest.mark.parametrize("scoring", [None, lambda model, X, y: model.score(X, y)])
def test_polars_keeps_its_names(scoring):
    polars = pytest.importorskip("polars")
    columns = {"a": X[:, 0], "b": X[:, 1], "kind": THREE.tolist()}
    one_hot = OneHotEncoder(sparse_output=False)
    encode = make_column_transformer((one_hot, ["kind"]), remainder="passthrough")
    ours, theirs = (
        (clone(make_pipeline(encode, Ridge())).fit(frame, VALUES), frame)
        for frame in (polars.DataFrame(columns), pd.DataFrame(columns))
    )
    compare_with(ours, theirs, VALUES, scoring=scoring)


def test_polars_stays_a_frame_for_a_model_that_fails_on_its_array():
    class ByName(RegressorMixin, BaseEstimator):
        def fit(self):
            pass

        def predict(self, X):
            return np.asarray(X["a"])

    frame = pytest.importorskip("polars").DataFrame(X, schema=list("abc"))
    compare_with((ByName(), frame), (ByName(), FRAME), VALUES)


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csc_array, sparse.coo_matrix])
@pytest.mark.parametrize("scoring", ["roc_auc", lambda model, X, y: model.score(X, y)])
def test_a_sparse_matrix_gets_the_numbers_of_its_array(kind, scoring):
    dense = X * (X > 0)
    model = LogisticRegression().fit(dense, TWO)
    compare_with((model, kind(dense)), (model, dense), TWO, scoring=scoring)
    options = {"scoring": scoring, "max_samples": 50, "random_state": 0}
    found = (drop_in.permutation_importance(model, x, TWO, **options) for x in (kind(dense), dense))
    assert_equal(*found)


def test_the_last_of_three_dimensions_holds_the_features(engines_only):
    series = np.stack([X, X**2], axis=1)
    model = make_pipeline(FunctionTransformer(lambda X: X.sum(axis=1)), Ridge()).fit(series, VALUES)
    compare_with((model, series), (model[-1], series.sum(axis=1)), VALUES)


@pytest.mark.parametrize("name", ["xgboost.XGB", "lightgbm.LGBM"])
@pytest.mark.parametrize(
    ("y", "scoring"),
    [
        (VALUES, None),
        (TWO, None),
        (TWO, ["roc_auc", "neg_log_loss", "matthews_corrcoef"]),
        (np.digitize(VALUES, [-1, 1]), ["f1_macro", "roc_auc_ovr"]),
    ],
)
def test_a_booster_gets_the_numbers_of_its_estimator(name, y, scoring, engines_only):
    module, kind = name.split(".")
    kind += "Regressor" if y is VALUES else "Classifier"
    model = library(module, kind, n_jobs=1, verbosity=0 if module == "xgboost" else -1)().fit(
        FRAME, y
    )
    booster = model.get_booster() if module == "xgboost" else model.booster_
    compare_with((booster, FRAME), (model, FRAME), y, 1e-6, scoring=scoring, sample_weight=WEIGHTS)


def test_a_scorer_of_the_users_own_gets_their_model():
    model = Ridge().fit(X, VALUES)
    predictor = gpu_pfi.Predictor(lambda X: model.predict(X), output="value")

    def own(given, X, y):
        assert given in (model, predictor)
        return model.score(X, y)

    compare_with((predictor, X), (model, X), VALUES, scoring={"own": own, "r2": "r2"})


def test_a_searchs_score_is_its_own_scoring(engines_only):
    grid = {"alpha": [1, 10]}
    several = {"scoring": ["r2", "neg_mean_absolute_error"], "refit": "neg_mean_absolute_error"}
    for options in ({}, {"scoring": "neg_mean_squared_error"}, several):
        search = GridSearchCV(Ridge(), grid, cv=2, **options)
        compare(search.fit(X, VALUES), X, VALUES)
    compare(make_pipeline(StandardScaler(), search).fit(X, VALUES), X, VALUES)
    compare(FrozenEstimator(search), X, VALUES)


class FlooredScore(Ridge):
    """Its score is R2 on X as it is, and not once X is shuffled."""

    def score(self, X, y):
        return max(super().score(X, y), 0.5)


class OnlyScore:
    def fit(self):
        pass

    def score(self, X, y):
        return -np.abs(np.asarray(X)[:, 0] - y).mean()


def test_an_estimators_own_score_is_called():
    counts = np.exp(VALUES / 3)
    compare(PoissonRegressor().fit(X, counts), X, counts, sample_weight=WEIGHTS)
    compare(FlooredScore().fit(X, VALUES), X, VALUES)
    compare(make_pipeline(StandardScaler(), FlooredScore()).fit(X, VALUES), X, VALUES)
    compare(OnlyScore(), FRAME, VALUES)


def test_unsupervised_scorers_need_no_y():
    model = KMeans(3, n_init=1, random_state=0).fit(X)
    compare(model, X, None)
    compare(model, X, THREE, scoring="adjusted_rand_score")


def mean_error(model, X, y):
    return -np.abs(model.predict(X) - y).mean()


@pytest.mark.parametrize(
    "scoring",
    [
        mean_error,
        lambda model, X, y: {"error": mean_error(model, X, y), "r2": model.score(X, y)},
        lambda model, X, y: np.abs(model.predict(X) - y).quantile([0.1, 0.9]).to_numpy(),
        {"own": mean_error, "named": "r2", "default": None},
        ("r2",),
        metrics.make_scorer(lambda y, p: (y - p).std(), greater_is_better=False),
    ],
)
def test_every_form_of_scoring_gets_its_numbers(scoring):
    compare(Ridge().fit(FRAME, VALUES), FRAME, pd.Series(VALUES), scoring=scoring)


def test_a_users_metric_runs_on_the_engines_with_y_as_given(engines_only):
    def spread(y, predicted, sample_weight):
        return ((y - predicted) * sample_weight).std() + sample_weight.iloc[0]

    options = {"scoring": metrics.make_scorer(spread), "sample_weight": pd.Series(WEIGHTS)}
    compare(Ridge().fit(X, VALUES), X, pd.Series(VALUES), **options)


def test_awkward_targets_and_weights_get_its_numbers():
    both = np.column_stack([VALUES, X[:, 2]])
    compare(Ridge().fit(X, both), X, both)
    compare(Ridge().fit(X, VALUES), X, VALUES[:, None])
    compare(Ridge().fit(X, VALUES), X, VALUES, sample_weight=WEIGHTS - 0.3)
    labels = np.column_stack([TWO, X[:, 2] > 0])
    compare(KNeighborsClassifier().fit(X, labels), X, labels, scoring=["accuracy", "f1_macro"])
    unseen = np.where(np.arange(120) % 9, THREE, "other")
    model = LogisticRegression().fit(X, THREE)
    compare(model, X, unseen, scoring=["accuracy", "f1_macro", "balanced_accuracy"])
    compare(model, X, np.full(120, "other"), trivial=True)
    scorer = metrics.make_scorer(metrics.f1_score, pos_label=0)
    compare(LogisticRegression().fit(X, TWO), X, TWO, scoring=scorer)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")
def test_undefined_scores_are_nan_as_there():
    model = Ridge().fit(X, VALUES)
    compare(model, X[:1], VALUES[:1], trivial=True)
    compare(model, X[:1], VALUES[:1], trivial=True, scoring="neg_mean_squared_error")
    compare(model, X, VALUES, trivial=True, scoring=lambda *_: np.nan)
    compare(LogisticRegression().fit(X, TWO), X, np.ones(120, int), trivial=True, scoring="roc_auc")


def test_random_state_is_used_as_there():
    model, results, after = Ridge().fit(X, VALUES), [], []
    for module in (drop_in, inspection):
        state = np.random.RandomState(3)
        results.append(module.permutation_importance(model, X, VALUES, random_state=state))
        after.append(state.rand())
    assert_equal(*results)
    assert after[0] == after[1]


@pytest.mark.parametrize("max_samples", [0.26, 40, 119])
@pytest.mark.parametrize("scoring", ["r2", mean_error])
def test_max_samples_scores_the_baseline_on_the_same_rows(max_samples, scoring):
    model = Ridge().fit(FRAME, VALUES)
    model.coef_[2] = 0
    options = {"scoring": scoring, "random_state": 0, "max_samples": max_samples}
    found = drop_in.permutation_importance(model, FRAME, VALUES, **options).importances
    theirs = inspection.permutation_importance(model, FRAME, VALUES, **options).importances
    assert theirs[2].all()
    assert not found[2].any()
    np.testing.assert_allclose(found, theirs - theirs[2], atol=1e-12)


class Writing(RegressorMixin, BaseEstimator):
    """It writes to rows whose first two columns differ, which only shuffles bring about."""

    def __init__(self, writes=True):
        self.writes = writes

    def fit(self, X, y):
        return self

    def predict(self, X):
        X = X if self.writes else X.copy()
        X[X[:, 1] > X[:, 0] + 3, 2] += 5
        return X.sum(axis=1)


@pytest.mark.parametrize("scoring", [None, mean_error])
def test_a_model_that_writes_to_its_input_is_scored_as_if_it_did_not(scoring):
    twins, options = X[:, [0, 0, 2]], {"scoring": scoring, "random_state": 0}
    expected = inspection.permutation_importance(Writing(False), twins, VALUES, **options)
    assert_equal(drop_in.permutation_importance(Writing(), twins, VALUES, **options), expected)

    given = X * 3 + 1
    scaled = make_pipeline(StandardScaler(), LinearRegression()).fit(given, VALUES)
    expected = inspection.permutation_importance(scaled, given, VALUES, **options)
    scaled[0].copy = False
    assert_equal(drop_in.permutation_importance(scaled, given, VALUES, **options), expected)
    np.testing.assert_array_equal(given, X * 3 + 1)


def test_columns_of_the_same_name_are_shuffled_apart():
    frame = FRAME.set_axis(["a", "a", "c"], axis=1)
    found = drop_in.permutation_importance(OnlyScore(), frame, VALUES, random_state=0)
    assert_equal(found, inspection.permutation_importance(OnlyScore(), X, VALUES, random_state=0))


@pytest.mark.xdist_group("processes")
def test_workers_get_its_numbers(tmp_path):
    model = Ridge().fit(X, VALUES)
    for scoring in ("r2", "explained_variance", mean_error):
        compare(model, X, VALUES, scoring=scoring, n_jobs=2)

    def leaving_a_trace(model, X, y):
        (tmp_path / str(os.getpid())).touch()
        return model.score(X, y)

    drop_in.permutation_importance(model, X, VALUES, scoring=leaving_a_trace, n_jobs=2)
    assert len(os.listdir(tmp_path)) > 1


BAD_CALLS = {
    "no fit": {"estimator": len},
    "unfitted": {"estimator": LogisticRegression()},
    "one dimension": {"X": X[:, 0]},
    "infinity": {"X": np.full_like(X, np.inf)},
    "NaN": {"X": np.full_like(X, np.nan)},
    "columns": {"X": X[:, :2]},
    "lengths": {"y": THREE[1:]},
    "no y": {"y": None},
    "our own name": {"scoring": "auc"},
    "two classes only": {"scoring": "f1"},
    "needs multi_class": {"scoring": "roc_auc"},
    "metric function": {"scoring": metrics.accuracy_score},
    "twice": {"scoring": ["accuracy", "accuracy"]},
    "repeats": {"n_repeats": 0},
    "too many samples": {"max_samples": 121},
    "no samples": {"max_samples": 0.001},
    "seed": {"random_state": -1},
    "no workers": {"n_jobs": 0},
    "weights": {"sample_weight": WEIGHTS[1:]},
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_errors_are_scikit_learns(name):
    call = {"estimator": LogisticRegression().fit(X, THREE), "X": X, "y": THREE} | BAD_CALLS[name]
    errors = []
    for module in (inspection, drop_in):
        with pytest.raises((ValueError, TypeError)) as caught, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module.permutation_importance(**call)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]
