"""Every kind of model, well behaved or not, against the plain loop."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVR

import gpu_pfi
from gpu_pfi import Metric, Predictor
from tests.support.reference import assert_matches, loop, model_score, score

RANDOM = np.random.default_rng(0)
N = 200
X = RANDOM.normal(size=(N, 3))
Y = X[:, 0] * X[:, 1] + 2 * X[:, 2] + RANDOM.normal(size=N)
TWO = (Y > 0).astype(int)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
RUN = {"n_repeats": 3, "seed": 0, "n_jobs": 1}


def formula(X):
    X = np.asarray(X)
    return X[:, 0] * X[:, 1] + 2 * X[:, 2]


def both(second):
    return np.column_stack([1 - second, second])


def check(model, predict, X=X, y=Y, metric="mse", tolerance=1e-12, **options):
    """`predict` is what the model does to a matrix of its own."""
    result = gpu_pfi.permutation_importance(model, X, y, metric=metric, **RUN | options)
    assert_matches(result, loop(lambda X: score(metric, y, predict(X), [0, 1]), X), tolerance)
    return result


@pytest.mark.parametrize(
    ("method", "metric"),
    [
        ("predict", "accuracy"),
        ("predict", "mse"),
        ("predict_proba", "logloss"),
        ("decision_function", "auc"),
    ],
)
def test_one_method_makes_a_model(method, metric, device):
    fitted = LogisticRegression().fit(X, TWO)
    model = type("Model", (), {method: staticmethod(getattr(fitted, method))})()
    predict = fitted.predict if method == "predict" else fitted.predict_proba
    check(model, predict, y=TWO, metric=metric, device=device)


@pytest.mark.parametrize(
    ("output", "function"),
    [
        ("logit", formula),
        ("logit", lambda X: np.column_stack([-formula(X), formula(X)]) / 2),
        ("probability", lambda X: special.expit(formula(X))),
        ("probability", lambda X: both(special.expit(formula(X)))),
    ],
)
def test_a_predictor_says_what_a_function_returns(output, function, device):
    model, options = Predictor(function, output=output), {"y": TWO, "device": device}
    check(model, lambda X: both(special.expit(formula(X))), metric="logloss", **options)
    check(model, lambda X: 1 * (formula(X) > 0), metric="f1", **options)


def test_a_predictors_classes_name_its_columns():
    model = Predictor(formula, output="logit", classes=["yes", "no"])
    result = gpu_pfi.permutation_importance(model, X, np.where(TWO, "no", "yes"), **RUN)
    expected = loop(lambda X: score("auc", TWO, both(formula(X)), [0, 1]), X)
    assert_matches(result, expected, 1e-12)


def test_a_users_metric_and_scorer_are_called(device):
    def worst(y, predicted):
        return np.abs(y - predicted).max()

    metrics = {
        "metric": Metric(worst, greater_is_better=False),
        "scorer": lambda model, X, y: -worst(y, model(X)),
    }
    results = gpu_pfi.permutation_importance(formula, X, Y, metric=metrics, device=device, **RUN)
    assert_matches(results["metric"], loop(lambda X: worst(Y, formula(X)), X), 1e-12)
    np.testing.assert_allclose(results["scorer"].importances, results["metric"].importances)


@pytest.mark.parametrize("engine", ["auto", "stacked"])
@pytest.mark.parametrize("name", ["xgboost", "lightgbm"])
def test_boosters_are_served_and_left_unchanged(name, engine, device):
    library = pytest.importorskip(name)
    if name == "xgboost":
        booster = library.train({"objective": "binary:logistic"}, library.DMatrix(FRAME, TWO), 5)
        predict, state = (
            booster.inplace_predict,
            lambda: (booster.save_config(), booster.save_raw()),
        )
    else:
        settings = {"objective": "binary", "verbose": -1}
        booster = library.train(settings, library.Dataset(FRAME, TWO), 5)
        predict, state = booster.predict, booster.model_to_string
    before = state()
    options = {"engine": engine, "device": device}
    check(booster, lambda X: both(predict(X)), FRAME, TWO, "logloss", 1e-6, **options)
    assert state() == before


@pytest.mark.parametrize("container", ["numpy", "pandas", "tensor"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_network_runs_in_eval_mode_and_is_left_as_found(dtype, container, device):
    torch = pytest.importorskip("torch")
    nn, dtype = torch.nn, getattr(torch, dtype)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        layers = nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 1)
    network, modes = nn.Sequential(*layers).to(device, dtype), set()
    network[3].eval()
    network.register_forward_hook(lambda *_: modes.add(not torch.is_grad_enabled()))
    given = {"numpy": X, "pandas": FRAME, "tensor": torch.tensor(X, device=device)}[container]

    result = gpu_pfi.permutation_importance(network, given, Y, metric="mse", device=device, **RUN)
    assert modes == {True}
    assert [layer.training for layer in network] == [True, True, True, False, True]
    assert network[1].num_batches_tracked == 0

    def predict(X):
        return network.eval()(torch.tensor(X).to(device, dtype)).numpy(force=True)

    tolerance = 1e-6 if dtype == torch.float32 else 1e-12
    assert_matches(result, loop(lambda X: score("mse", Y, predict(X)), X), tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("name", ["cuml", "nvforest"])
def test_rapids_models_are_served(name, on_gpu):
    library, cupy = pytest.importorskip(name), pytest.importorskip("cupy")
    narrow = X.astype(np.float32)
    if name == "cuml":
        model = library.Ridge().fit(narrow, Y.astype(np.float32))
    else:
        forest = RandomForestRegressor(5, max_depth=4, random_state=0).fit(narrow, Y)
        model = library.load_from_sklearn(forest, device="gpu")
    given = cupy.asarray(narrow) if on_gpu else narrow
    result = gpu_pfi.permutation_importance(model, given, Y, metric="mse", **RUN)
    expected = loop(lambda X: score("mse", Y, cupy.asnumpy(model.predict(cupy.asarray(X)))), narrow)
    assert_matches(result, expected, 1e-5)


def test_missing_values_are_for_the_model_to_accept_or_refuse(device):
    gaps = np.where(X > 1.5, np.nan, X)
    model = HistGradientBoostingRegressor(max_iter=5).fit(gaps, Y)
    check(model, model.predict, gaps, tolerance=1e-9, device=device)
    for refusing in (Ridge(), SVR()):
        for fault in (np.nan, np.inf):
            spoilt = X.copy()
            spoilt[101, 1] = fault
            with pytest.raises(ValueError, match=r"Input X contains (NaN|infinity)"):
                gpu_pfi.permutation_importance(refusing.fit(X, Y), spoilt, Y, device=device)


def only_whole(X):
    assert len(X) == N
    return formula(X)


DEPENDENT = {
    "centred": lambda X: formula(X - X.mean()),
    "ranked": lambda X: formula(X.rank() / N),
    "rolling": lambda X: formula(X.rolling(3, min_periods=1).mean()),
    "by size": lambda X: formula(X) * len(X) / N,
    "by position": lambda X: formula(X) + np.arange(len(X)) / N,
    "by index": lambda X: formula(X) + X.index.to_numpy() / N,
    "by group": lambda X: formula(X.groupby(X["a"] > 0).transform("max")),
    "by extreme": lambda X: formula(X / X.abs().max()),
    "whole X only": only_whole,
}


@pytest.mark.parametrize("name", DEPENDENT)
def test_a_model_may_depend_on_other_rows_or_the_index(name, device):
    frame = FRAME.assign(b=np.sign(FRAME["b"])).set_axis(np.arange(N)[::-1])
    check(DEPENDENT[name], DEPENDENT[name], frame, device=device)


def test_a_pipeline_step_may_depend_on_other_rows():
    model = make_pipeline(FunctionTransformer(lambda X: X / X.std(axis=0)), Ridge()).fit(X, Y)
    check(model, model.predict)


def cells(X):
    return X.iloc if hasattr(X, "iloc") else X


def scales(X):
    cells(X)[:, 0] *= 2
    return formula(X)


def negates(X):
    cells(X)[:, 2] *= -1
    return formula(X)


def writes_rarely(X):
    """Its first two columns are equal in X, and only a few shuffled rows hold them far apart."""
    values = np.asarray(X)
    cells(X)[np.flatnonzero(values[:, 1] > values[:, 0] + 3), 2] += 5
    return formula(X)


@pytest.mark.parametrize("by_scorer", [False, True])
@pytest.mark.parametrize("container", ["numpy", "pandas", "mixed"])
@pytest.mark.parametrize("model", [scales, negates, writes_rarely])
def test_a_model_may_write_to_its_input(model, container, by_scorer, device):
    twins = np.random.default_rng(1).normal(size=(6000, 3))[:, [0, 0, 1, 2]]
    given = twins if container == "numpy" else pd.DataFrame(twins)
    given = given.astype({3: np.float32}) if container == "mixed" else given
    before, y, groups = given.copy(), formula(twins), [[3], [2], [0], [1]]
    metric = (lambda model, X, y: score("mse", y, model(X))) if by_scorer else "mse"
    result = gpu_pfi.permutation_importance(
        model, given, y, metric=metric, features=[3, 2, 0, 1], device=device, **RUN
    )
    np.testing.assert_array_equal(given, before)
    assert_matches(result, loop(lambda X: score("mse", y, model(X)), given, groups), 1e-12)


def test_a_model_may_add_and_drop_columns():
    def model(X):
        X["d"] = X.pop("a") * X["b"]
        return X.sum(axis=1)

    frame = FRAME.copy()
    check(model, model, frame)
    pd.testing.assert_frame_equal(frame, FRAME)


@pytest.mark.parametrize("final", [Ridge, SVR])
def test_a_scaler_without_a_copy_changes_neither_data_nor_model(final):
    given = 3 * X + 1
    model = make_pipeline(StandardScaler(copy=False), final()).fit(given.copy(), Y)
    before = pickle.dumps(model)
    result = gpu_pfi.permutation_importance(model, given, Y, **RUN)
    assert pickle.dumps(model) == before
    np.testing.assert_array_equal(given, 3 * X + 1)
    assert_matches(result, loop(lambda X: model_score(model, X, Y, "rmse"), given), 1e-9)


@pytest.mark.parametrize("metric", ["mse", "neg_median_absolute_error"])
def test_a_model_may_reuse_its_output_buffer_or_return_its_input(metric, device):
    buffer, given = np.empty(1 << 16), np.column_stack([X[:, 0], X[:, 1:].round()])

    def reusing(X):
        buffer[: len(X)] = formula(X)
        return buffer[: len(X)]

    def evaluate(predicted):
        return score("mse", Y, predicted) if metric == "mse" else -np.median(np.abs(Y - predicted))

    for model in (reusing, lambda X: X[:, 0]):
        result = gpu_pfi.permutation_importance(
            model, given, Y, metric=metric, device=device, **RUN
        )
        assert_matches(result, loop(lambda X, f=model: evaluate(f(X)), given), 1e-12)


def test_a_feature_with_few_values_needs_few_predictions():
    flags, counted = np.random.default_rng(1).choice([-1.0, 1.0], (3000, 3)), []
    y = formula(flags) + 1

    def model(X):
        counted.append(len(X))
        return formula(X)

    result = gpu_pfi.permutation_importance(
        model, flags, y, metric="mse", n_repeats=30, seed=0, batch_size=10_000
    )
    expected = loop(lambda X: score("mse", y, formula(X)), flags, n_repeats=30)
    assert_matches(result, expected, 1e-12)
    # The loop's 91 passes would fill 28 calls. Each feature needs one, and the baseline two.
    assert len(counted) <= 5


def test_batch_size_stacks_shuffles_into_few_calls():
    counted = []

    def model(X):
        counted.append(len(X))
        return formula(X)

    gpu_pfi.permutation_importance(model, X, Y, metric="mse", n_repeats=50, batch_size=10 * N)
    assert max(counted) > N
    assert len(counted) < 3 * 50
