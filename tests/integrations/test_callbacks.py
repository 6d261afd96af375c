"""Callbacks give a plain call's results, and training cannot tell that they are there."""

import copy
import doctest
import importlib
import pickle
import random
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpu_pfi
from gpu_pfi.models.adapters.traits import check_xgboost_version
from tests.support import reference

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(400, 5)).astype(np.float32)
Y = 2 * X[:, 0] + X[:, 1] * X[:, 2] + RANDOM.normal(size=400).astype(np.float32)
CODES = np.digitize(Y, [-1, 1])
OPTIONS = {"n_repeats": 2, "seed": 0}


def library(name):
    module = pytest.importorskip(name)
    return module, importlib.import_module(f"gpu_pfi.integrations.{name}").ImportanceCallback


def train(name, rounds, callbacks, start=None, **params):
    module = pytest.importorskip(name)
    if name == "xgboost":
        data = module.DMatrix(X, Y)
        watched = {"evals": [(data, "all")], "verbose_eval": False, "xgb_model": start}
        return module.train(params, data, rounds, callbacks=callbacks, **watched)
    data, params = module.Dataset(X, Y), {"verbose": -1, **params}
    return module.train(params, data, rounds, [data], callbacks=callbacks, init_model=start)


def assert_same(result, expected):
    assert expected.importances_mean.max() > 0.01
    np.testing.assert_allclose(result.baseline, expected.baseline, rtol=1e-6)
    np.testing.assert_allclose(result.scores, expected.scores, rtol=1e-6)


@pytest.fixture(params=["xgboost", "lightgbm"])
def name(request):
    return request.param


def test_each_step_equals_a_plain_call_on_the_model_so_far(name, device):
    seen = []
    callback = library(name)[1](
        X, Y, every=3, on_result=lambda *given: seen.append(given), device=device, **OPTIONS
    )
    assert not callback.history
    train(name, 7, [callback])
    assert list(callback.history) == [3, 6]
    assert seen == list(callback.history.items())
    assert callback.history.to_frame().columns.name == "step"
    for step, result in seen:
        assert result.engine == "forest"
        assert_same(result, gpu_pfi.permutation_importance(train(name, step, []), X, Y, **OPTIONS))


@pytest.mark.parametrize("engine", ["forest", "stacked"])
@pytest.mark.parametrize("source", ["estimator", "DMatrix", "argument"])
def test_xgboost_reads_the_trainings_marker_of_missing_values(source, engine, device):
    xgboost, Callback = library("xgboost")
    gaps = np.where(X > 0.5, np.float32(np.nan), X)
    marked = np.nan_to_num(gaps, nan=-999)
    given = {"missing": -999} if source == "argument" else {}
    callback = Callback(marked, Y, every=3, engine=engine, device=device, **given, **OPTIONS)
    if source == "estimator":
        model = xgboost.XGBRegressor(n_estimators=3, missing=-999, callbacks=[callback])
        booster = model.fit(marked, Y).get_booster()
    else:
        data = xgboost.DMatrix(gaps, Y) if given else xgboost.DMatrix(marked, Y, missing=-999)
        booster = xgboost.train({}, data, 3, callbacks=[callback])
    assert_same(callback.history[3], gpu_pfi.permutation_importance(booster, gaps, Y, **OPTIONS))


def squared_error(margins, data):
    return margins - data.get_label(), np.ones_like(margins)


@pytest.mark.parametrize("missing", [None, np.nan])
@pytest.mark.parametrize(
    "params",
    [{}, {"base_score": 0.2}, {"objective": "count:poisson"}, {"objective": "binary:logistic"}],
)
def test_auto_refuses_a_custom_xgboost_objective_and_a_named_metric_serves(params, missing):
    xgboost, Callback = library("xgboost")
    y = (Y > 0).astype(int)

    def fit(**options):
        callback = Callback(X, y, every=2, missing=missing, **options, **OPTIONS)
        data = xgboost.DMatrix(X, y)
        return xgboost.train(params, data, 2, obj=squared_error, callbacks=[callback]), callback

    with pytest.raises(ValueError, match=r"it has a custom objective.*naming a metric"):
        fit()
    booster, callback = fit(metric="brier" if "binary" in str(params) else "mse")
    expected = reference.loop(
        lambda X: np.mean((booster.inplace_predict(X) - y) ** 2), X, n_repeats=2
    )
    reference.assert_matches(callback.history[2], expected, 1e-5)


def test_xgboost_wrappers_with_a_custom_objective_are_treated_as_in_a_plain_call():
    xgboost, Callback = library("xgboost")
    y = (Y > 0).astype(int)
    callback = Callback(X, y, every=2, **OPTIONS)
    settings = {"n_estimators": 2, "base_score": 0.2, "callbacks": [callback]}
    settings["objective"] = lambda y, margins: (margins - y, np.ones_like(margins))
    with pytest.raises(ValueError, match="it has a custom objective"):
        xgboost.XGBRegressor(**settings).fit(X, y)
    model = xgboost.XGBClassifier(**settings).fit(X, y)
    assert_same(callback.history[2], gpu_pfi.permutation_importance(model, X, y, **OPTIONS))


def with_gaps(marker, share=0.3, seed=0):
    """The rows with gaps in the first column, and the same with a marker in them."""
    gaps = X.copy()
    gaps[np.random.default_rng(seed).random(400) < share, 0] = np.nan
    return gaps, np.nan_to_num(gaps, nan=marker)


def forgetful(xgboost, way, folder, *data, **options):
    matrix = xgboost.DMatrix(*data, **options)
    if way == "sliced":
        return matrix.slice(np.arange(matrix.num_row()))
    matrix.save_binary(folder / "rows")
    return xgboost.DMatrix(folder / "rows")


@pytest.mark.parametrize("way", ["sliced", "loaded"])
@pytest.mark.parametrize(
    ("marker", "share"), [(-999, 0.3), (0, 0.02), (-1, 0.02), (0.123, 0.3), (-54321, 0.02)]
)
@pytest.mark.parametrize("wrap", [np.asarray, pd.DataFrame])
def test_xgboost_refuses_a_marker_that_its_dmatrix_forgot(way, marker, share, wrap, tmp_path):
    xgboost, Callback = library("xgboost")
    gaps, marked = with_gaps(marker, share)
    data = forgetful(xgboost, way, tmp_path, marked[:300], Y[:300], missing=marker)
    rows, y = wrap(marked[300:]), Y[300:]
    with pytest.raises(ValueError, match=f"holds {float(marker)}, .*first made with"):
        xgboost.train({}, data, 3, callbacks=[Callback(rows, y, every=3)])
    callback = Callback(rows, y, every=3, missing=marker, **OPTIONS)
    booster = xgboost.train({}, data, 3, callbacks=[callback])
    expected = gpu_pfi.permutation_importance(booster, gaps[300:], y, **OPTIONS)
    assert_same(callback.history[3], expected)


def test_xgboost_asks_where_training_had_gaps_and_x_shows_none(tmp_path):
    xgboost, Callback = library("xgboost")
    marked = X.copy()
    marked[[5, 6, 350], 0] = 0.37
    data = forgetful(xgboost, "sliced", tmp_path, marked[:300], Y[:300], missing=0.37)
    with pytest.raises(ValueError, match="cannot tell which value"):
        xgboost.train({}, data, 3, callbacks=[Callback(marked[300:], Y[300:], every=3)])


def test_xgboost_asks_about_a_customary_marker_that_training_never_met():
    xgboost, Callback = library("xgboost")
    marked, data = with_gaps(-999, 0.01)[1], xgboost.DMatrix(X, Y)
    with pytest.raises(ValueError, match=r"or missing=numpy\.nan"):
        xgboost.train({}, data, 3, callbacks=[Callback(marked, Y, every=3)])
    callback = Callback(marked, Y, every=3, missing=np.nan, **OPTIONS)
    booster = xgboost.train({}, data, 3, callbacks=[callback])
    assert_same(callback.history[3], gpu_pfi.permutation_importance(booster, marked, Y, **OPTIONS))


@pytest.mark.parametrize("source", ["estimator", "QuantileDMatrix"])
def test_xgboost_believes_a_source_that_cannot_forget(source):
    xgboost, Callback = library("xgboost")
    gaps, marked = with_gaps(-999)
    callback = Callback(marked, Y, every=3, **OPTIONS)
    if source == "estimator":  # the exact method takes a plain DMatrix
        model = xgboost.XGBRegressor(n_estimators=3, tree_method="exact", callbacks=[callback])
        model.fit(gaps, Y)
    else:
        model = xgboost.train({}, xgboost.QuantileDMatrix(gaps, Y), 3, callbacks=[callback])
    assert_same(callback.history[3], gpu_pfi.permutation_importance(model, marked, Y, **OPTIONS))


@pytest.mark.parametrize("seed", range(12))
def test_xgboost_needs_no_marker_for_ordinary_rows(seed, tmp_path):
    xgboost, Callback = library("xgboost")
    rng = np.random.default_rng(seed)
    columns = X[:, 0], X[:, 1].round(2), rng.poisson(3, 400), rng.lognormal(0, 2, 400)
    rows = np.column_stack([*columns, rng.integers(-500, 500, 400), rng.random(400) < 0.01])
    rows[rng.random(rows.shape) < [0, 0.005, 0.2][seed % 3]] = np.nan
    rows = sparse.csr_matrix(rows) if seed % 4 == 3 else rows
    data = forgetful(xgboost, "sliced", tmp_path, rows[:300], Y[:300])
    callback = Callback(rows[300:], Y[300:], every=2, **OPTIONS)
    booster = xgboost.train({}, data, 2, callbacks=[callback])
    expected = gpu_pfi.permutation_importance(booster, rows[300:], Y[300:], **OPTIONS)
    assert_same(callback.history[2], expected)


@pytest.mark.parametrize("way", ["as made", "subset", "loaded"])
@pytest.mark.parametrize("params", [{"zero_as_missing": True}, {"use_missing": False}])
def test_lightgbm_keeps_its_rule_for_missing_values_in_the_model(params, way, tmp_path):
    lightgbm, Callback = library("lightgbm")
    rows, params = np.where(X > 0.5, 0, with_gaps(0)[0]), {"verbose": -1, **params}
    data = lightgbm.Dataset(rows, Y, params=params)
    if way == "subset":
        data = data.subset(range(300))
    elif way == "loaded":
        data.save_binary(tmp_path / "rows")
        data = lightgbm.Dataset(tmp_path / "rows", params=params)
    callback = Callback(rows, Y, every=3, metric="mse", **OPTIONS)
    booster = lightgbm.train(params, data, 3, callbacks=[callback])
    expected = reference.loop(lambda X: np.mean((booster.predict(X) - Y) ** 2), rows, n_repeats=2)
    reference.assert_matches(callback.history[3], expected, 1e-6)


@pytest.mark.parametrize("version", ["1.7.6", "2.0.3"])
def test_an_old_xgboost_is_refused_by_name(version, monkeypatch):
    xgboost, Callback = library("xgboost")
    monkeypatch.setattr(xgboost, "__version__", version)
    refusal = f"XGBoost {version} .* pip install --upgrade xgboost"
    with pytest.raises(ValueError, match=refusal):
        Callback(X, Y, every=1)
    with pytest.raises(ValueError, match=refusal):
        check_xgboost_version(make_pipeline(StandardScaler(), xgboost.XGBRegressor()))
    check_xgboost_version(StandardScaler())


def test_xgboost_asks_for_the_marker_where_it_cannot_see_it():
    _, Callback = library("xgboost")
    with pytest.raises(TypeError, match="Pass missing="):
        Callback(X, Y, every=1).before_training(train("xgboost", 1, []))
    with pytest.raises(ValueError, match="missing"):
        Callback(X, Y, every=1, missing="?")


@pytest.mark.parametrize("absent", ["xgboost", "lightgbm", "lightning"])
def test_an_absent_library_gives_its_install_command(absent, monkeypatch):
    for module in [absent, "torch"]:
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"gpu_pfi.integrations.{absent}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=f'pip install "{absent}"'):
        importlib.import_module(f"gpu_pfi.integrations.{absent}")


def test_several_metrics_are_keyed_by_step_and_metric(name):
    seen = {}
    callback = library(name)[1](X, Y, every=2, metric=["mse", "r2"], on_result=seen.__setitem__)
    train(name, 4, [callback])
    assert list(callback.history) == [(2, "mse"), (2, "r2"), (4, "mse"), (4, "r2")]
    assert seen[4]["r2"] is callback.history[4, "r2"]


@pytest.mark.parametrize("engine", ["auto", "stacked"])
@pytest.mark.parametrize(
    "params",
    [
        {"subsample": 0.6, "colsample_bynode": 0.5, "colsample_bytree": 0.8, "seed": 3},
        {"subsample": 0.6, "tree_method": "exact", "nthread": 3},
        {"booster": "dart", "rate_drop": 0.4, "subsample": 0.7},
        {"booster": "gblinear", "feature_selector": "shuffle", "nthread": 1},
    ],
    ids=["sampling", "exact", "dart", "linear"],
)
@pytest.mark.filterwarnings("ignore:.*deprecated:UserWarning")
def test_xgboost_trains_the_same(params, engine, device):
    callback = library("xgboost")[1](X, Y, every=2, engine=engine, device=device, **OPTIONS)
    watched, plain = (train("xgboost", 7, each, **params) for each in ([callback], []))
    assert len(callback.history) == 3
    assert watched.save_raw() == plain.save_raw()
    assert watched.save_config() == plain.save_config()


def test_xgboost_trains_the_same_when_a_scorer_copies_the_model():
    def scorer(model, X, y):
        return -float(np.mean((model.copy().inplace_predict(X) - y) ** 2))

    callback = library("xgboost")[1](X, Y, every=2, metric=scorer, n_jobs=1, **OPTIONS)
    watched, plain = (train("xgboost", 5, each, subsample=0.5) for each in ([callback], []))
    assert len(callback.history) == 2
    assert watched.save_raw() == plain.save_raw()


@pytest.mark.parametrize("engine", ["auto", "stacked"])
@pytest.mark.parametrize(
    "params",
    [
        {"bagging_fraction": 0.6, "bagging_freq": 1, "feature_fraction_bynode": 0.6},
        {"boosting": "dart", "drop_rate": 0.5, "skip_drop": 0},
        {"data_sample_strategy": "goss", "learning_rate": 0.5},
        {"linear_tree": True, "n_jobs": 3, "force_row_wise": True},
    ],
    ids=["sampling", "dart", "goss", "threads"],
)
def test_lightgbm_trains_the_same(params, engine):
    callback = library("lightgbm")[1](X, Y, every=2, engine=engine, **OPTIONS)
    watched, plain = (train("lightgbm", 7, each, **params) for each in ([callback], []))
    assert len(callback.history) == 3
    assert watched.model_to_string() == plain.model_to_string()


@pytest.mark.parametrize("labels", [["no", "yes"], [-1, 1], [1, 2, 3], ["a", "b", "c"]])
def test_lightgbm_classifier_is_scored_in_the_users_labels(labels):
    lightgbm, Callback = library("lightgbm")
    frame, y = pd.DataFrame(X).add_prefix("x "), np.array(labels)[CODES % len(labels)]
    callback = Callback(frame, y, every=4, **OPTIONS)
    model = lightgbm.LGBMClassifier(n_estimators=4, verbose=-1).fit(frame, y, callbacks=[callback])
    expected = gpu_pfi.permutation_importance(model, frame, y, **OPTIONS)
    assert_same(callback.history[4], expected)
    assert callback.history[4].pos_label == expected.pos_label


def test_lightgbm_classifier_tells_which_class_y_lacks():
    lightgbm, Callback = library("lightgbm")
    model, y = lightgbm.LGBMClassifier(n_estimators=3, verbose=-1), CODES + 1
    some = X[y < 3], y[y < 3]  # 1 and 2 could as well be the last two of 0, 1 and 2
    callback = Callback(*some, every=3, **OPTIONS)
    model.fit(X, y, callbacks=[callback])
    assert_same(callback.history[3], gpu_pfi.permutation_importance(model, *some, **OPTIONS))


@pytest.mark.parametrize(
    ("labels", "classes"), [([0, 1, 2], None), (list("bca"), list("bca")), ([9, 0, 4], [9, 0, 4])]
)
def test_xgboost_classifier_is_scored_in_the_users_labels(labels, classes):
    xgboost, Callback = library("xgboost")
    callback = Callback(X, np.array(labels)[CODES], every=4, classes=classes, **OPTIONS)
    model = xgboost.XGBClassifier(n_estimators=4, callbacks=[callback]).fit(X, CODES)
    assert_same(callback.history[4], gpu_pfi.permutation_importance(model, X, CODES, **OPTIONS))


@pytest.mark.parametrize("labels", [["stay", "churn"], [2, 1]])
def test_the_labels_of_a_booster_are_not_guessed(name, labels):
    module, Callback = library(name)
    codes = (Y > 0).astype(int)

    def fit(y, **options):
        callbacks = [Callback(X, y, every=2, **options, **OPTIONS)]
        if name == "xgboost":
            model = module.XGBClassifier(n_estimators=2, callbacks=callbacks).fit(X, codes)
        else:
            params = {"objective": "binary", "verbose": -1}
            model = module.train(params, module.Dataset(X, codes), 2, callbacks=callbacks)
        expected = gpu_pfi.permutation_importance(model, X, codes, **OPTIONS)
        assert_same(callbacks[0].history[2], expected)

    with pytest.raises(ValueError, match=r"Encode y as for training.*classes="):
        fit(np.array(labels)[codes])
    with pytest.raises(ValueError, match="has 2 classes, but classes holds 3"):
        fit(codes, classes=[0, 1, 2])
    fit(np.array(labels)[codes], classes=labels)
    fit(codes)


def test_lightgbm_classifier_refuses_labels_that_it_was_not_fitted_on():
    lightgbm, Callback = library("lightgbm")
    codes, model = (Y > 0).astype(int), lightgbm.LGBMClassifier(n_estimators=2, verbose=-1)
    with pytest.raises(ValueError, match="Encode y as it was for fitting"):
        model.fit(X, codes, callbacks=[Callback(X, 2 - codes, every=2)])


def test_early_stopping_is_unchanged_and_its_last_round_is_seen(name):
    module, Callback = library(name)

    def fit(callbacks):
        if name == "xgboost":
            stop = module.callback.EarlyStopping(rounds=2, save_best=False)
            model = module.XGBRegressor(learning_rate=0.9, callbacks=[stop, *callbacks])
            return model.fit(X[:200], Y[:200], eval_set=[(X[200:], Y[200:])], verbose=False)
        data, stop = module.Dataset(X[:200], Y[:200]), module.early_stopping(2, verbose=False)
        params, held_out = {"learning_rate": 0.9, "verbose": -1}, data.create_valid(X, -Y + 5)
        return module.train(params, data, 100, [held_out], callbacks=[stop, *callbacks])

    callback = Callback(X, Y, every=1, **OPTIONS)
    watched, plain = fit([callback]), fit([])
    best = plain.best_iteration + (name == "xgboost")
    np.testing.assert_array_equal(watched.predict(X), plain.predict(X))
    assert list(callback.history) == list(range(1, best + 3))
    assert_same(callback.history[best], gpu_pfi.permutation_importance(plain, X, Y, **OPTIONS))


def test_a_new_fit_starts_a_new_history_and_a_continued_one_extends_it(name):
    callback = library(name)[1](X, Y, every=2, **OPTIONS)
    train(name, 6, [callback])
    first = callback.history
    model = train(name, 3, [callback], learning_rate=0.9)
    assert (list(first), list(callback.history)) == ([2, 4, 6], [2])
    assert callback.history[2].baseline < first[2].baseline
    model = train(name, 3, [callback], start=model)
    assert list(callback.history) == [2, 4, 6]
    assert_same(callback.history[6], gpu_pfi.permutation_importance(model, X, Y, **OPTIONS))


@pytest.mark.parametrize("copier", [clone, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copied_estimator_has_the_same_shuffles_and_its_own_history(copier):
    xgboost, Callback = library("xgboost")
    callback = Callback(X, Y, every=2, features=iter([1, 0]))
    model = xgboost.XGBRegressor(n_estimators=2, callbacks=[callback]).fit(X, Y)
    twin = copier(model).set_params(n_estimators=4).fit(X, Y).callbacks[0]
    assert (list(callback.history), list(twin.history)) == ([2], [2, 4])
    np.testing.assert_array_equal(twin.history[2].scores, callback.history[2].scores)


@pytest.mark.parametrize("name", ["xgboost", "lightgbm", "lightning"])
@pytest.mark.parametrize(
    "bad",
    [
        {"every": 0},
        {"every": 2.5},
        {"on_result": "print"},
        {"metric": "msee"},
        {"n_repeat": 3},
        {"features": [17]},
        {"memory_limit": 0},
        {"classes": ["a", "a"]},
    ],
    ids=lambda bad: next(iter(bad)),
)
def test_bad_options_fail_when_the_callback_is_made(name, bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        library(name)[1](X, Y, **{"every": 1, **bad})


def test_a_metric_that_does_not_suit_the_model_fails_in_the_first_round(name):
    with pytest.raises(ValueError, match="auc"):
        train(name, 1, [library(name)[1](X, Y, every=50, metric="auc")])


def test_the_memory_limit_is_passed_on(name):
    with pytest.raises(ValueError, match="memory_limit=100 "):
        train(name, 1, [library(name)[1](X, Y, every=1, memory_limit=100)])


def test_cross_validation_is_refused(name):
    module, Callback = library(name)
    data = module.DMatrix(X, CODES) if name == "xgboost" else module.Dataset(X, CODES)
    with pytest.raises(TypeError, match="not cv"):
        module.cv({"verbosity": 0}, data, 1, callbacks=[Callback(X, Y, every=1)])


def test_the_gpu_pool_is_given_back(name, device):
    if device == "cpu":
        pytest.skip("only a GPU has a pool")
    pool, held = pytest.importorskip("cupy").get_default_memory_pool(), []

    def gauge(step, result):
        before = pool.total_bytes()
        pool.free_all_blocks()
        held.append((before - pool.total_bytes(), pool.used_bytes()))

    train(name, 4, [library(name)[1](X, Y, every=1, on_result=gauge, device=device)])
    assert [spare for spare, _ in held] == [0] * 4
    assert held[-1][1] <= held[0][1]


@pytest.mark.parametrize("booster", ["gbtree", "gblinear"])
@pytest.mark.filterwarnings("ignore:.*deprecated:UserWarning")
def test_one_xgboost_rank_computes(booster):
    xgboost, Callback = library("xgboost")
    tracker = xgboost.tracker.RabitTracker(host_ip="127.0.0.1", n_workers=2, timeout=30)
    tracker.start()

    def work(_):
        with xgboost.collective.CommunicatorContext(**tracker.worker_args(), dmlc_timeout=30):
            rank = xgboost.collective.get_rank()
            # Starting worker processes on a busy machine could outlast the tracker.
            callback = Callback(X, Y, every=2, n_jobs=1, **OPTIONS)
            data = xgboost.DMatrix(X[rank::2], Y[rank::2])
            model = xgboost.train({"booster": booster}, data, 4, callbacks=[callback])
            return rank, (callback.history, model)

    with ThreadPoolExecutor(2) as ranks:
        found = dict(ranks.map(work, range(2)))
    tracker.wait_for(30)
    (history, model), (others, _) = found[0], found[1]
    assert (list(history), list(others)) == ([2, 4], [])
    assert_same(history[4], gpu_pfi.permutation_importance(model, X, Y, **OPTIONS))


@pytest.mark.parametrize(
    ("machines", "computes"),
    [
        ("127.0.0.1:7001,127.0.0.1:7002", True),
        ("127.0.0.1:7002,127.0.0.1:7001", False),
        ("192.0.2.1:7001,127.0.0.1:7001", False),
    ],
)
def test_only_the_first_lightgbm_machine_computes(machines, computes):
    callback = library("lightgbm")[1](X, Y, every=1)
    params, model = {"machines": machines, "local_listen_port": 7001}, train("lightgbm", 1, [])
    callback(SimpleNamespace(model=model, params=params, iteration=0, begin_iteration=0))
    assert bool(callback.history) == computes


def fit_network(callbacks, classes=0, **settings):
    """With every source of chance, and state that a forward pass in training mode would change."""
    torch, lightning = pytest.importorskip("torch"), pytest.importorskip("lightning")
    nn = torch.nn

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            parts = nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.BatchNorm1d(8).eval()
            self.layers = nn.Sequential(*parts, nn.Tanh(), nn.Linear(8, classes or 1))

        def forward(self, X):
            drawn = np.random.rand() + random.random() + torch.rand(())  # noqa: NPY002
            return self.layers(X + 0.1 * drawn * self.training).squeeze(1)

        def training_step(self, batch, index):
            loss = nn.functional.cross_entropy if classes else nn.functional.mse_loss
            return loss(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

    torch.manual_seed(0)
    np.random.seed(0)  # noqa: NPY002
    random.seed(0)
    data = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(CODES if classes else Y))
    quiet = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "logger"], False)
    settings = {"accelerator": "cpu", "devices": 1, "max_epochs": 2, **quiet, **settings}
    trainer = lightning.Trainer(callbacks=callbacks, enable_model_summary=False, **settings)
    trainer.fit(module := Module(), torch.utils.data.DataLoader(data, 50, shuffle=True))
    return module


# Lightning advises on workers and modes, and uses parts of torch that are on their way out.
lightning_advice = pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*LeafSpec")


@lightning_advice
@pytest.mark.parametrize("name", ["xgboost", "lightgbm", "lightning"])
def test_the_example_in_the_help_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = doctest.testmod(sys.modules[library(name)[1].__module__])
    assert outcome.attempted and not outcome.failed


@lightning_advice
def test_lightning_trains_the_same(device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch has no CUDA")

    def state_after(callbacks):
        module = fit_network(callbacks, accelerator=device, accumulate_grad_batches=2)
        tensors = [*module.state_dict().values(), torch.get_rng_state()]
        modes = [part.training for part in module.modules()]
        drawn = np.random.rand(), random.random()  # noqa: NPY002
        return module, ([tensor.tolist() for tensor in tensors], modes, drawn)

    callback = library("lightning")[1](X, Y, every=2, metric="mse", **OPTIONS)
    (module, watched), (_, plain) = state_after([callback]), state_after([])
    assert watched == plain
    assert list(callback.history) == [2, 4, 6, 8]
    expected = gpu_pfi.permutation_importance(module, X, Y, metric="mse", **OPTIONS)
    np.testing.assert_allclose(callback.history[8].scores, expected.scores, rtol=1e-4)


@lightning_advice
def test_lightning_counts_epochs_and_takes_logits():
    labels = np.array(["low", "middle", "high"])
    task = {"output": "logit", "classes": labels}
    callback = library("lightning")[1](X, labels[CODES], every=2, unit="epoch", **task, **OPTIONS)
    module = fit_network([callback], classes=3, max_epochs=4)
    assert list(callback.history) == [2, 4]
    model = gpu_pfi.Predictor(module, output="logit")
    assert_same(callback.history[4], gpu_pfi.permutation_importance(model, X, CODES, **OPTIONS))


@lightning_advice
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_one_lightning_rank_computes(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    strategies = pytest.importorskip("lightning.pytorch.strategies")
    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setenv("MASTER_PORT", str(free.getsockname()[1]))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")

    def note(step, result):
        (tmp_path / f"rank {torch.distributed.get_rank()}, step {step}").touch()

    callback = library("lightning")[1](X, Y, every=4, metric="mse", on_result=note, n_jobs=1)
    strategy = strategies.DDPStrategy(start_method="fork", timeout=pd.Timedelta(seconds=60))
    fit_network([callback], devices=2, strategy=strategy)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["rank 0, step 4", "rank 0, step 8"]


def test_lightning_refuses_a_model_that_is_spread_over_ranks():
    callback = library("lightning")[1](X, Y, every=1, metric="mse")
    strategy = pytest.importorskip("lightning.pytorch.strategies").FSDPStrategy()
    with pytest.raises(ValueError, match="FSDPStrategy"):
        callback.on_train_start(SimpleNamespace(strategy=strategy), None)
