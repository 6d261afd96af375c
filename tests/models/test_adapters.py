"""Every kind of model gives its own predictions through `adapt`, and is left as it was."""

import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    VotingRegressor,
)
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC

from gpu_pfi.models import Predictor, adapt, check_columns

X = np.random.default_rng(0).normal(size=(120, 3))
X.flags.writeable = False
FRAME = pd.DataFrame(X, columns=["a b", "c", "d"])
VALUES = X[:, 0] + 2 * X[:, 1]
TWO = (VALUES > 0).astype(int)
THREE = np.digitize(VALUES, [-1, 1])
WORDS = np.array(["low", "mid", "high"])[THREE]
MULTILABEL = (X[:, :2] > 0).astype(int)
CATBOOST = {"iterations": 5, "verbose": 0, "thread_count": 1, "allow_writing_files": False}
LIGHTGBM = {"n_estimators": 5, "verbose": -1, "n_jobs": 1}


def settled(model, y, needs=None, data=X):
    return adapt(model).infer_task(needs, lambda: np.unique(y), lambda: data[:4])


def predicted(model, output, data=X):
    array = model.predict(data, [output])[output]
    assert array.ndim == 2
    assert array.dtype in ((np.int32,) if output == "label" else (np.float32, np.float64))
    array = array.get() if hasattr(array, "get") else array
    return model.classes[array] if output == "label" else array


def columns(array):
    return np.asarray(array).reshape(len(array), -1)


def assert_is_the_classifier(estimator, data=X):
    model = adapt(estimator)
    assert model.task == "classification"
    assert_array_equal(predicted(model, "label", data), columns(estimator.predict(data)))
    if "probability" in model.outputs:
        probabilities = predicted(model, "probability", data)
        expected = estimator.predict_proba(data)[:, -probabilities.shape[1] :]
        assert_allclose(probabilities, expected, rtol=1e-6)
    if "decision" in model.outputs and hasattr(estimator, "decision_function"):
        expected = columns(estimator.decision_function(data))
        assert_array_equal(predicted(model, "decision", data), expected)
    return model


@pytest.fixture
def xgboost():
    return pytest.importorskip("xgboost")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


# Estimators


@pytest.mark.parametrize("y", [TWO, TWO.astype(bool), 7 - THREE * 3, WORDS, WORDS.astype(object)])
def test_a_classifier_gives_its_own_outputs_and_classes(y):
    estimator = LogisticRegression().fit(X, y)
    model = assert_is_the_classifier(estimator)
    assert model.outputs == {"label", "probability", "decision"}
    assert_array_equal(model.classes, estimator.classes_)
    assert adapt(model) is model
    assert model.gpu == "never"


def test_labels_follow_predict_and_not_the_probabilities():
    estimator = FixedThresholdClassifier(LogisticRegression(), threshold=0.9).fit(X, TWO)
    assert (estimator.predict(X) != estimator.predict_proba(X).argmax(axis=1)).any()
    assert_is_the_classifier(estimator)


def test_whole_numbers_stay_a_regression_target():
    model = settled(LinearRegression().fit(X, TWO), TWO)
    assert (model.task, model.classes, model.outputs) == ("regression", None, {"value"})


@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        (RandomForestClassifier(3, random_state=0), np.c_[TWO * 5, THREE]),
        (make_pipeline(StandardScaler(), OneVsRestClassifier(LogisticRegression())), MULTILABEL),
        (RidgeClassifier(), np.c_[MULTILABEL, TWO]),
    ],
)
def test_several_targets_have_scores_only_if_they_share_two_classes(estimator, y):
    model = assert_is_the_classifier(estimator.fit(X, y))
    assert model.multilabel == (model.outputs != {"label"}) == (y.max() == 1)
    assert_array_equal(model.classes, np.unique(y))


def test_pairwise_scores_are_no_decision():
    pairwise = make_pipeline(StandardScaler(), SVC(decision_function_shape="ovo"))
    assert adapt(pairwise.fit(X, THREE)).outputs == {"label"}
    assert adapt(pairwise.fit(X, TWO)).outputs == {"label", "decision"}


@pytest.mark.parametrize(
    "make",
    [
        LinearRegression,
        lambda: make_pipeline(StandardScaler(), SVC()),
        lambda: GridSearchCV(SVC(), {"C": [1]}),
        lambda: pytest.importorskip("xgboost").XGBRegressor(),
        lambda: pytest.importorskip("xgboost").Booster(),
        lambda: pytest.importorskip("lightgbm").LGBMClassifier(),
        lambda: pytest.importorskip("catboost").CatBoostRegressor(),
        lambda: pytest.importorskip("torch").nn.LazyLinear(1),
    ],
)
def test_an_unfitted_model_is_refused(make):
    with pytest.raises(ValueError, match="not fitted"):
        adapt(make())


@pytest.mark.parametrize("thing", [None, "model.json", LinearRegression])
def test_what_is_no_model_is_refused(thing):
    with pytest.raises(TypeError, match="model"):
        adapt(thing)


class Stateless(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        return self

    def predict(self, X):
        return X[:, 0]


def test_a_stateless_estimator_is_not_unfitted_and_its_output_is_no_view_of_x():
    values = predicted(adapt(Stateless()), "value")
    assert_array_equal(values, X[:, :1])
    assert not np.shares_memory(values, X)


def test_predict_alone_is_settled_like_a_function():
    clusters = KMeans(2, n_init=1, random_state=0).fit(X)
    assert adapt(clusters).task is None
    labels = predicted(settled(clusters, TWO, ["label"]), "label")
    assert_array_equal(labels, columns(clusters.predict(X)))
    assert settled(SimpleNamespace(predict=clusters.predict), TWO, ["value"]).task == "regression"
    with pytest.raises(ValueError, match=r"Predictor\(model.predict,"):
        settled(clusters, TWO)


def test_scores_alone_give_classes_and_labels():
    estimator = LogisticRegression().fit(X, WORDS)
    for method in ("predict_proba", "decision_function"):
        model = settled(SimpleNamespace(**{method: getattr(estimator, method)}), WORDS)
        assert_array_equal(predicted(model, "label"), columns(estimator.predict(X)))


def test_a_method_that_writes_to_x_does_not_spoil_the_next():
    estimator = make_pipeline(StandardScaler(copy=False), LogisticRegression()).fit(X + 3, TWO)
    found = adapt(estimator).predict(X + 3, ["probability", "label"])
    assert_array_equal(found["label"], columns(estimator.predict(X + 3)))


def test_other_threads_predict_with_the_callers_scikit_learn_settings():
    with sklearn.config_context(transform_output="pandas"):
        estimator = make_pipeline(StandardScaler(), LinearRegression()).fit(FRAME, VALUES)
        model, expected = adapt(estimator), columns(estimator.predict(FRAME))
    with ThreadPoolExecutor(1) as pool:
        assert_array_equal(pool.submit(predicted, model, "value", FRAME).result(), expected)


class Subclass(LogisticRegression):
    pass


@pytest.mark.parametrize(
    ("estimator", "known"),
    [
        (HistGradientBoostingClassifier(max_iter=2), True),
        (GridSearchCV(make_pipeline(StandardScaler(), SVC()), {"svc__C": [1]}, cv=2), True),
        (make_pipeline(make_column_transformer(("passthrough", [0])), SVC()), True),
        (DummyClassifier(), True),
        (DummyClassifier(strategy="stratified"), False),
        (OneVsRestClassifier(Subclass()), False),
        (make_pipeline(FunctionTransformer(lambda X: X - X.mean(0)), SVC()), False),
        (make_pipeline(StandardScaler(copy=False), SVC()), False),
        (SVC(kernel=lambda A, B: A @ B.T), False),
    ],
)
def test_safety_is_claimed_only_where_every_part_is_known(estimator, known):
    model = adapt(estimator.fit(X.copy(), TWO))
    assert model.rowwise is model.thread_safe is known


# Functions


def test_metrics_settle_a_bare_function():
    assert settled(lambda X: TWO, TWO, ["value"]).task == "regression"
    model = settled(lambda X: WORDS.tolist(), WORDS, ["label"])
    assert_array_equal(predicted(model, "label"), columns(WORDS))
    with pytest.raises(ValueError, match=r"not one of the classes.*Predictor"):
        predicted(settled(lambda X: expit(VALUES), TWO, ["label"]), "label")


@pytest.mark.parametrize("needs", [None, ["probability"], ["decision"], ["value", "label"]])
def test_an_ambiguous_function_is_never_guessed(needs):
    with pytest.raises(ValueError, match=r"gpu_pfi.Predictor\(model, output="):
        settled(lambda X: expit(VALUES), TWO, needs)


@pytest.mark.parametrize("width", [1, 2, 3])
def test_logits_serve_probabilities_and_labels(width):
    model = settled(Predictor(lambda X: X[:, :width], output="logit"), TWO)
    logits = np.c_[np.zeros(len(X)), X[:, 0]] if width == 1 else X[:, :width]
    found = model.predict(X, ["probability", "decision", "label"])
    assert_allclose(found["probability"], softmax(logits, axis=1)[:, -width:])
    assert_array_equal(found["label"][:, 0], logits.argmax(axis=1))
    assert_allclose(found["decision"], logits if width == 3 else np.diff(logits))


@pytest.mark.parametrize(
    ("y", "width", "classes"),
    [
        ([0, 2], 3, [0, 1, 2]),
        ([1, 2], 3, None),
        ([1, 2], 1, [1, 2]),
        ([0.0], 2, [0, 1]),
        ([1.0], 2, None),
        ([True], 1, [False, True]),
        (["b", "a", "c"], 3, ["a", "b", "c"]),
        (["a", "b"], 3, None),
        ([0, 1, 2], 1, None),
    ],
)
def test_classes_are_inferred_only_where_they_are_certain(y, width, classes):
    predictor = Predictor(lambda X: X[:, :width], output="logit")
    if classes is None:
        with pytest.raises(ValueError, match="classes="):
            settled(predictor, y)
    else:
        assert settled(predictor, y).classes.tolist() == classes


def test_declared_classes_keep_their_order():
    model = adapt(Predictor(lambda X: THREE, output="label", classes=[2, 0, 1]))
    assert_array_equal(predicted(model, "label"), columns(THREE))
    assert model.classes.tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (VALUES, r"outside \[0, 1\]"),
        (expit(X[:, :2]), "sum to 1"),
        (softmax(X, axis=1), r"3 column\(s\) for 2 classes"),
        (expit(VALUES[1:]), r"shape \(119,\) for 120 rows"),
        (np.zeros((120, 2, 2)), "shape"),
        (0.5, "shape"),
        ((VALUES, VALUES), "tuple"),
        (WORDS, "numbers"),
        (VALUES * np.nan, "NaN"),
    ],
)
def test_a_bad_output_is_named(returned, message):
    model = adapt(Predictor(lambda X: returned, output="probability", classes=[0, 1]))
    with pytest.raises((ValueError, TypeError), match=message):
        model.predict(X, ["label"])


@pytest.mark.parametrize(
    "options",
    [
        {"output": "proba"},
        {"output": "value", "classes": [0, 1]},
        {"output": "label", "classes": [1, 1]},
        {"output": "label", "classes": "ab"},
    ],
)
def test_a_bad_predictor_is_refused(options):
    with pytest.raises(ValueError, match=r"output|classes"):
        Predictor(np.sum, **options)


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize(
    "wrap", [list, pd.Series, pd.DataFrame, np.float16, OnlyDLPack, lambda y: pd.array(y, "Int64")]
)
def test_outputs_of_any_container_become_floats(wrap):
    model = adapt(Predictor(lambda X: wrap(THREE), output="value"))
    assert_array_equal(predicted(model, "value"), columns(THREE))


# XGBoost, LightGBM, CatBoost


@pytest.mark.parametrize(
    ("options", "y"),
    [
        ({}, TWO),
        ({}, THREE),
        ({}, MULTILABEL),
        ({"objective": "multi:softmax"}, THREE),
        ({"objective": "binary:hinge"}, TWO),
        ({"objective": "binary:logitraw"}, TWO),
        pytest.param(
            {"booster": "gblinear"},
            TWO,
            marks=pytest.mark.filterwarnings("ignore:.*gblinear.* is deprecated"),
        ),
    ],
)
def test_xgboost_classifiers_give_their_own_predictions(xgboost, options, y):
    estimator = xgboost.XGBClassifier(n_estimators=4, n_jobs=1, **options).fit(FRAME, y)
    model = assert_is_the_classifier(estimator, FRAME)
    booster = adapt(estimator.get_booster())
    assert_array_equal(booster.classes, model.classes)
    if "probability" in model.outputs:
        expected = predicted(model, "probability", FRAME)
        assert_array_equal(predicted(booster, "probability"), expected)


@pytest.fixture
def stopped_early(xgboost):
    data = np.where(X > 1, -999, X)
    estimator = xgboost.XGBRegressor(missing=-999, early_stopping_rounds=3, n_jobs=1)
    estimator.fit(data, VALUES, eval_set=[(data, VALUES / 2)], verbose=False)
    assert estimator.best_iteration + 1 < estimator.get_booster().num_boosted_rounds()
    return estimator, data


@pytest.mark.parametrize("wrap", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_only_the_xgboost_wrapper_stops_early(xgboost, stopped_early, wrap):
    estimator, data = stopped_early
    booster, data = estimator.get_booster(), wrap(data)
    model = pickle.loads(pickle.dumps(adapt(estimator)))
    assert_array_equal(predicted(model, "value", data), columns(estimator.predict(data)))
    expected = columns(booster.predict(xgboost.DMatrix(data)))
    assert_array_equal(predicted(adapt(booster), "value", data), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("missing", [np.nan, 0.1])
def test_xgboost_reads_a_frame_of_floats_as_it_reads_its_array(xgboost, missing, dtype):
    frame = FRAME.round(1).astype(dtype).mask(FRAME > 1.5)
    estimator = xgboost.XGBRegressor(n_estimators=9, missing=missing, n_jobs=1).fit(frame, VALUES)
    frame.iloc[:2, 0] = np.finfo(dtype).max, -np.inf
    for rows in frame, frame.iloc[::-2]:
        expected = columns(estimator.predict(rows))
        assert_array_equal(predicted(adapt(estimator), "value", rows), expected)


def test_xgboost_still_refuses_a_frame_that_its_array_would_hide(xgboost):
    estimator = xgboost.XGBRegressor(n_estimators=2, n_jobs=1).fit(FRAME, VALUES)
    with pytest.raises(ValueError, match="feature_names mismatch"):
        predicted(adapt(estimator), "value", FRAME.iloc[:, ::-1])


def test_an_xgboost_subclass_predicts_in_its_own_way(xgboost):
    class Doubled(xgboost.XGBRegressor):
        def predict(self, X):
            return 2 * super().predict(X)

    estimator = Doubled(n_estimators=2, n_jobs=1).fit(X, VALUES)
    model = adapt(estimator)
    assert_array_equal(predicted(model, "value"), columns(estimator.predict(X)))
    assert not model.rowwise


def test_xgboost_keeps_gpu_data_on_the_gpu_on_any_stream(cupy, stopped_early):
    estimator, data = stopped_early
    model, before = adapt(estimator), estimator.get_booster().save_config()
    if model.gpu != "able":
        pytest.skip("XGBoost was built without CUDA")
    with cupy.cuda.Stream(non_blocking=True):
        found = [model.predict(cupy.asarray(data) * k, ["value"])["value"] for k in (1, 2)]
        found = [values.get() for values in found]
    for k, values in zip((1, 2), found, strict=True):
        assert_allclose(values, columns(estimator.predict(data * k)), atol=1e-5)
    assert estimator.get_booster().save_config() == before


def test_xgboost_trained_on_the_gpu_predicts_host_data_quietly(cupy, xgboost):
    if not xgboost.build_info()["USE_CUDA"]:
        pytest.skip("XGBoost was built without CUDA")
    estimator = xgboost.XGBRegressor(n_estimators=3, device="cuda").fit(cupy.asarray(X), VALUES)
    expected = columns(estimator.predict(cupy.asarray(X)))
    assert_allclose(predicted(adapt(estimator), "value"), expected, atol=1e-5)
    settings = json.loads(estimator.get_booster().save_config())
    assert settings["learner"]["generic_param"]["device"].startswith("cuda")


@pytest.mark.parametrize(
    ("objective", "y"), [("binary", TWO), ("multiclass", WORDS), ("multiclassova", THREE)]
)
def test_lightgbm_boosters_take_their_task_from_the_objective(objective, y):
    lightgbm = pytest.importorskip("lightgbm")
    estimator = lightgbm.LGBMClassifier(objective=objective, **LIGHTGBM).fit(FRAME, y)
    assert_is_the_classifier(estimator, FRAME)
    booster = adapt(lightgbm.Booster(model_str=estimator.booster_.model_to_string()))
    labels = estimator.classes_[predicted(booster, "label")]
    assert_array_equal(labels, columns(estimator.predict(FRAME)))
    assert adapt(lightgbm.LGBMRegressor(**LIGHTGBM).fit(X, TWO).booster_).task == "regression"


def test_a_custom_lightgbm_objective_gives_no_probabilities():
    lightgbm = pytest.importorskip("lightgbm")

    def logistic(y, margin):
        return expit(margin) - y, expit(margin) * expit(-margin)

    estimator = lightgbm.LGBMClassifier(objective=logistic, **LIGHTGBM).fit(FRAME, TWO)
    model = adapt(estimator)
    assert model.outputs == {"decision", "label"}
    assert_array_equal(predicted(model, "label", FRAME), columns(estimator.booster_.predict(X) > 0))
    assert adapt(estimator.booster_).task is None


@pytest.mark.parametrize(
    ("loss", "y"), [("Logloss", TWO > 0), ("MultiClass", WORDS), ("MultiLogloss", MULTILABEL)]
)
def test_catboost_gives_its_own_predictions(loss, y):
    catboost = pytest.importorskip("catboost")
    estimator = catboost.CatBoostClassifier(loss_function=loss, **CATBOOST).fit(X, y)
    model = assert_is_the_classifier(estimator)
    assert model.multilabel == (y.ndim == 2)
    plain = adapt(catboost.CatBoost({"loss_function": loss, **CATBOOST}).fit(X, y))
    assert plain.outputs == model.outputs
    assert_array_equal(predicted(plain, "label"), columns(plain.original.predict(X, "Class")))


@pytest.mark.parametrize("order", ["C", "F"])
def test_catboost_leaves_its_input_writable(order):
    estimator = pytest.importorskip("catboost").CatBoostRegressor(**CATBOOST).fit(X, VALUES)
    data = np.array(X, np.float32, order=order)
    assert_array_equal(predicted(adapt(estimator), "value", data), columns(estimator.predict(X)))
    assert data.flags.writeable


# Columns

POSITIONAL = [
    LinearRegression,
    lambda: make_pipeline("passthrough", StandardScaler(), LinearRegression()),
    lambda: pytest.importorskip("xgboost").XGBRegressor(n_estimators=2, n_jobs=1),
    lambda: pytest.importorskip("lightgbm").LGBMRegressor(**LIGHTGBM),
    lambda: make_pipeline(pytest.importorskip("lightgbm").LGBMRegressor(**LIGHTGBM)),
]


def catboost_regressor():
    return pytest.importorskip("catboost").CatBoostRegressor(**CATBOOST)


@pytest.mark.parametrize("make", POSITIONAL)
def test_wrong_columns_are_named(make):
    model = adapt(make().fit(FRAME, VALUES))
    check_columns(model, ["a b", "c", "d"], True)
    check_columns(model, range(3), False)
    for names, named, message in [
        (["a b", "d", "c"], True, "column 1 is 'd', not 'c'"),
        (["a b", "c"], True, r"lacks \['d'\]"),
        (["a b", "c", "d", "e"], True, r"extra \['e'\]"),
        (range(4), False, "4 columns.* 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            check_columns(model, names, named)


@pytest.mark.parametrize("make", [*POSITIONAL, catboost_regressor])
def test_names_that_a_library_made_up_refuse_nothing(make):
    model = adapt(make().fit(X, VALUES))
    check_columns(model, ["x", "y", "z"], True)
    assert model.feature_names is None
    with pytest.raises(ValueError, match="2 columns"):
        check_columns(model, ["x", "y"], True)


def selecting():
    scaled = make_column_transformer((StandardScaler(), ["a b", "c"]))
    return make_pipeline(scaled, LinearRegression())


@pytest.mark.parametrize(
    "make", [selecting, lambda: VotingRegressor([("one", selecting())]), catboost_regressor]
)
def test_a_model_that_selects_by_name_takes_any_order(make):
    estimator = make().fit(FRAME, VALUES)
    model, other = adapt(estimator), FRAME.assign(e=0.0)[["e", "d", "c", "a b"]]
    check_columns(model, list(other), True)
    assert_array_equal(predicted(model, "value", other), columns(estimator.predict(other)))
    with pytest.raises(ValueError, match=r"lacks \['c'\]"):
        check_columns(model, ["a b", "d"], True)


def test_a_predictor_of_a_models_method_has_its_columns_checked():
    booster = POSITIONAL[3]().fit(FRAME, VALUES).booster_
    with pytest.raises(ValueError, match="order"):
        check_columns(adapt(Predictor(booster.predict, output="value")), ["c", "a b", "d"], True)


# PyTorch


@pytest.fixture
def network(torch):
    nn = torch.nn
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    network[3].eval()
    return network


def evaluated(network, data):
    copy = pickle.loads(pickle.dumps(network)).eval()
    weight = next(copy.parameters())
    return copy(weight.new_tensor(np.array(data))).detach().double().cpu().numpy()


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize(
    "data", [X, X[::-1], FRAME, FRAME.astype("Float64"), (X * 9).astype(int), sparse.csr_array(X)]
)
def test_a_network_runs_in_eval_mode_on_its_own_dtype(torch, network, dtype, data):
    network.to(getattr(torch, dtype))
    modes = [part.training for part in network.modules()]
    model = settled(network, VALUES, ["value"])
    dense = data.toarray() if sparse.issparse(data) else np.array(data, float, order="C")
    assert_array_equal(predicted(model, "value", data), evaluated(network, dense))
    assert [part.training for part in network.modules()] == modes
    assert (model.gpu, model.gpu_index) == ("never", None)


def test_indices_stay_integers(torch):
    class OneHot(torch.nn.Linear):
        def forward(self, codes):
            return super().forward(torch.nn.functional.one_hot(codes[:, 0], 3).float())

    codes = THREE[:, None].astype(np.int8)
    for network in (torch.nn.Embedding(3, 2), OneHot(3, 2)):
        expected = columns(network(torch.tensor(codes).long()).detach().numpy())
        model = adapt(Predictor(network, output="value"))
        assert_array_equal(predicted(model, "value", codes), expected)


def test_modes_and_random_state_survive_a_failing_network(torch):
    class Failing(torch.nn.Module):
        def forward(self, X):
            raise KeyError(torch.rand(1), self.training, not torch.is_grad_enabled())

    network, state = Failing(), torch.get_rng_state()
    with pytest.raises(KeyError, match="False, True"):
        adapt(Predictor(network, output="value")).predict(X, ["value"])
    assert network.training
    assert torch.equal(torch.get_rng_state(), state)


def test_the_last_thread_to_leave_restores_the_modes(network):
    modes = [part.training for part in network.modules()]
    entered, leave = threading.Event(), threading.Event()

    def hold():
        with adapt(network).predicting():
            entered.set()
            leave.wait(10)

    with ThreadPoolExecutor(1) as pool:
        with adapt(network).predicting():
            held = pool.submit(hold)
            entered.wait(10)
        still_evaluating = not any(part.training for part in network.modules())
        leave.set()
        held.result()
    assert still_evaluating
    assert [part.training for part in network.modules()] == modes


def test_a_network_on_the_gpu_reads_cupy_memory_itself(cupy, torch, network):
    if not torch.cuda.is_available():
        pytest.skip("torch was built without CUDA")
    expected, pointers = evaluated(network, X), []
    network.cuda().register_forward_pre_hook(lambda _, args: pointers.append(args[0].data_ptr()))
    model = adapt(Predictor(network, output="value"))
    assert (model.gpu, model.gpu_index) == ("able", torch.cuda.current_device())
    with cupy.cuda.Stream(non_blocking=True):
        data = cupy.asarray(X, np.float32)
        assert_allclose(model.predict(data, ["value"])["value"].get(), expected, atol=1e-5)
    assert pointers == [data.data.ptr]
    assert_allclose(predicted(model, "value"), expected, atol=1e-5)


# RAPIDS


def test_labels_on_the_gpu_stay_there(cupy):
    model = adapt(Predictor(lambda X: cupy.asarray(THREE), output="label", classes=[2, 0, 1]))
    assert_array_equal(model.classes[model.predict(X, ["label"])["label"].get()], columns(THREE))


def test_cuml_gives_its_own_predictions(cupy):
    cuml = pytest.importorskip("cuml")
    data = cupy.asarray(X)
    estimator = cuml.LogisticRegression().fit(data, cupy.asarray(THREE))
    found = adapt(estimator).predict(data, ["probability", "label"])
    assert_array_equal(found["probability"].get(), estimator.predict_proba(data).get())
    assert_array_equal(found["label"].get(), columns(estimator.predict(data).get()))


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_nvforest_gives_the_predictions_of_its_source(cupy, device):
    nvforest = pytest.importorskip("nvforest")
    source = RandomForestClassifier(3, random_state=0).fit(X, WORDS)
    model = settled(nvforest.load_from_sklearn(source, device=device), WORDS)
    assert_array_equal(model.classes, source.classes_)
    assert_allclose(predicted(model, "probability"), source.predict_proba(X), atol=1e-6)
