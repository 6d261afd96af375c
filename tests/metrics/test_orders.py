"""NDCG and the C-index, against scikit-learn's NDCG and a count of all pairs."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR

import gpu_pfi
from tests.support import reference
from tests.support.metric_cases import some_weights

N = 60
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(N, 3)).round()
SIGNAL = X[:, 0] + 0.5 * X[:, 1]
RELEVANCE = (SIGNAL + RANDOM.normal(size=N)).round().clip(0, 3).astype(int)
SIZES = [1, 2, 2, 3, 5, 7, 7, 33]
QUERIES = np.repeat(np.arange(len(SIZES)), SIZES)
TIMES = np.ceil(4 * np.exp(-SIGNAL) * RANDOM.exponential(size=N))
EVENTS = RANDOM.random(N) < 0.7
SIGNED = np.where(EVENTS, TIMES, -TIMES)
STRUCTURED = np.rec.fromarrays([EVENTS, TIMES], names=["died", "days"]).view(np.ndarray)
WEIGHTS = some_weights(N)


def signal(X):
    return X[:, 0] + 0.5 * X[:, 1] * (X[:, 2] > -1)


def run(model, y, metric="auto", X=X, **options):
    options = {"n_repeats": 2, "seed": 0} | options
    return gpu_pfi.permutation_importance(model, X, y, metric=metric, **options)


def loop(evaluate):
    return reference.loop(evaluate, X, n_repeats=2)


def ndcg_loop(model, k=None, queries=QUERIES, weights=None):
    return loop(lambda X: reference.ndcg(RELEVANCE, model(X), queries, k, weights))


def concordance_loop(risk, weights=None):
    return loop(lambda X: reference.c_index(TIMES, EVENTS, risk(X), weights))


@pytest.mark.parametrize(("k", "weights"), [(None, None), (1, WEIGHTS), (4, None), (99, WEIGHTS)])
def test_ndcg_equals_scikit_learn_with_ties_in_scattered_queries(k, weights, device):
    queries, name = np.random.default_rng(1).permutation(QUERIES), f"ndcg@{k}" if k else "ndcg"
    dtype = np.float32 if weights is None else np.float64
    options = {"clusters": queries.astype(str), "sample_weight": weights, "device": device}
    result = run(lambda X: signal(X).astype(dtype), RELEVANCE, name, **options)
    reference.assert_matches(result, ndcg_loop(signal, k, queries, weights), 1e-12)
    assert (result.metric, result.greater_is_better) == (name, True)


def test_a_classifier_is_ranked_within_queries_and_its_auc_over_all_rows():
    model = LogisticRegression().fit(X, clicked := RELEVANCE > 0)
    for label in True, False:
        found = run(model, clicked, ["ndcg@3", "auc"], clusters=QUERIES, pos_label=label)
        expected = loop(
            lambda X, label=label: reference.ndcg(
                clicked == label, (2 * label - 1) * (X * model.coef_).sum(axis=1), QUERIES, 3
            )
        )
        reference.assert_matches(found["ndcg@3"], expected, 1e-12)
    np.testing.assert_allclose(found["auc"].scores, run(model, clicked, "auc").scores)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize("direction", ["risk", "time"])
def test_the_c_index_equals_a_count_of_pairs_with_ties(direction, weights, device):
    sign = 1 if direction == "risk" else -1
    name, options = f"c_index@{direction}", {"sample_weight": weights, "device": device}
    result = run(lambda X: sign * signal(X), SIGNED, name, **options)
    reference.assert_matches(result, concordance_loop(signal, weights), 1e-12)
    assert result.baseline > 0.6 and result.greater_is_better


def test_a_rows_importance_is_its_part_in_the_discordant_pairs(device):
    options = {"sample_weight": WEIGHTS, "per_row": True, "device": device}
    result = run(signal, SIGNED, "c_index@risk", **options)
    pairs = reference.comparable_pairs(TIMES, EVENTS)

    def losses(X):
        discordant = pairs * (np.sign(signal(X) - signal(X)[:, None]) + 1) / 2
        return (
            (discordant + discordant.T) @ WEIGHTS / 2 * WEIGHTS.sum() / (WEIGHTS @ pairs @ WEIGHTS)
        )

    before, after = loop(losses)
    np.testing.assert_allclose(result.row_importances.T, after.mean(axis=1) - before, atol=1e-12)


def test_two_times_give_the_intervals_of_auc():
    first = SIGNED > 3
    model = gpu_pfi.Predictor(signal, output="logit")
    options = {"confidence": 0.9, "sample_weight": WEIGHTS}
    expected = run(model, first, "auc", **options)
    found = run(signal, np.where(first, 1, -2), "c_index@risk", **options)
    assert first.sum() < N / 2 and np.isfinite(found.interval).all()
    np.testing.assert_allclose(found.interval, expected.interval)
    np.testing.assert_allclose(found.ratio_interval, expected.ratio_interval)


def test_a_querys_rows_share_its_change_and_its_interval_counts_queries(device):
    queries = np.arange(N) % 13
    options = {"clusters": queries, "sample_weight": WEIGHTS, "per_row": True, "device": device}
    result = run(signal, RELEVANCE, "ndcg@2", **options)
    weights = np.bincount(queries, WEIGHTS) / np.bincount(queries)
    before, after = loop(
        lambda X: [
            reference.ndcg(RELEVANCE[own], signal(X)[own], queries[own], 2)
            for own in queries == np.arange(13)[:, None]
        ]
    )
    parts = [np.bincount(queries, WEIGHTS * each) for each in result.row_importances.T]
    expected = (before - after.mean(axis=1)) * weights / weights.sum()
    np.testing.assert_allclose(parts / WEIGHTS.sum(), expected, atol=1e-12)
    result = run(signal, RELEVANCE, "ndcg@2", within=queries, confidence=0.9, **options)
    lower, upper = result.interval.T
    assert ((lower < result.importances_mean) & (result.importances_mean < upper)).all()


@pytest.mark.parametrize("seed", range(20))
def test_random_small_cases(seed):
    random = np.random.default_rng(seed)
    n_rows, n_values = random.integers(4, 40), random.choice([1, 2, 5, 1000])
    scores, weights = random.integers(n_values, size=n_rows) - 1.0, random.random(n_rows)
    times, events = (
        random.integers(1, random.choice([2, 5, 99]), n_rows),
        random.random(n_rows) < 0.6,
    )
    times[:2], events[:2], queries = 1, (True, False), random.integers(3, size=n_rows)
    queries[:2], k = (0, 1), random.integers(1, 9)
    options = {"X": scores[:, None], "sample_weight": weights, "clusters": queries, "n_repeats": 1}
    found = run(np.ravel, np.column_stack([times, events]), "c_index@risk", **options).baseline
    assert found == pytest.approx(reference.c_index(times, events, scores, weights), rel=1e-12)
    found = run(np.ravel, times * events, f"ndcg@{k}", **options).baseline
    assert found == pytest.approx(reference.ndcg(times * events, scores, queries, k, weights))


@pytest.mark.parametrize(
    "y",
    [
        np.column_stack([TIMES, EVENTS]),
        np.column_stack([EVENTS, TIMES]),
        np.column_stack([TIMES, np.where(EVENTS, TIMES, -1)]),
        pd.DataFrame({"time": TIMES.astype(int), "event": EVENTS}),
        STRUCTURED,
        STRUCTURED[["days", "died"]],
    ],
)
def test_every_form_of_censored_times(y):
    evaluator = gpu_pfi.Evaluator(X, y, metric="c_index@risk", n_repeats=2, seed=0)
    for each in evaluator, pickle.loads(pickle.dumps(evaluator)):
        reference.assert_matches(each(signal), concordance_loop(signal), 1e-12)


@pytest.mark.parametrize(("model", "engine"), [(LinearRegression(), "linear"), (SVR(), "kernel")])
def test_a_regressor_predicts_times_and_its_equal_rows_stay_tied(model, engine):
    model.fit(X, TIMES)

    def predict(X):
        distinct, places = np.unique(X + 0.0, axis=0, return_inverse=True)
        return model.predict(distinct)[places.ravel()]

    result = run(model, SIGNED, "c_index", engine=engine)
    reference.assert_matches(result, concordance_loop(lambda X: -predict(X)), 1e-12)
    result = run(model, RELEVANCE, "ndcg", clusters=QUERIES, engine=engine)
    reference.assert_matches(result, ndcg_loop(predict), 1e-12)


def xgb_booster(objective, y, group=None, **settings):
    xgboost, bounds = pytest.importorskip("xgboost"), {"label_lower_bound": TIMES}
    bounds["label_upper_bound"] = np.where(EVENTS, TIMES, np.inf)
    rows = xgboost.DMatrix(X, y, group=group, **bounds)
    return xgboost.train({"objective": objective, "max_depth": 2, **settings}, rows, 3)


def xgb(name, **settings):
    return getattr(pytest.importorskip("xgboost"), name)(n_estimators=3, max_depth=2, **settings)


def lgbm_ranker(**fit):
    ranker = pytest.importorskip("lightgbm").LGBMRanker(
        n_estimators=3, min_child_samples=3, verbose=-1
    )
    return ranker.fit(X, RELEVANCE, group=SIZES, **fit)


def cat(name, loss, y, fit=(), **settings):
    settings |= {"verbose": 0, "allow_writing_files": False, "thread_count": 1, "depth": 2}
    model = getattr(pytest.importorskip("catboost"), name)(3, loss_function=loss, **settings)
    return model.fit(X, y, **dict(fit))


def predictions_of(model):
    return lambda X: reference.respond(model, X, "predict")


RANKERS = [
    (None, lambda: xgb("XGBRanker").fit(X, RELEVANCE, qid=QUERIES)),
    (3, lambda: xgb("XGBRanker", eval_metric="ndcg@3").fit(X, RELEVANCE, qid=QUERIES)),
    (None, lambda: xgb_booster("rank:ndcg", RELEVANCE, SIZES)),
    (5, lambda: xgb_booster("rank:pairwise", RELEVANCE, SIZES, eval_metric="ndcg@5")),
    (None, lgbm_ranker),
    (2, lambda: lgbm_ranker(eval_at=[2]).booster_),
    (None, lambda: cat("CatBoostRanker", "YetiRank", RELEVANCE, {"group_id": QUERIES})),
    (
        4,
        lambda: cat(
            "CatBoostRanker",
            "QueryRMSE",
            RELEVANCE,
            {"group_id": QUERIES},
            eval_metric="NDCG:top=4",
        ),
    ),
]


@pytest.mark.parametrize(("k", "make"), RANKERS)
def test_auto_is_ndcg_for_rankers(k, make):
    result = run(model := make(), RELEVANCE, clusters=QUERIES)
    reference.assert_matches(result, ndcg_loop(predictions_of(model), k), 1e-9)
    assert (result.metric, result.engine) == (f"ndcg@{k}" if k else "ndcg", "forest")
    with pytest.raises(ValueError, match="Pass clusters= with the query"):
        run(model, RELEVANCE)


SURVIVAL = [
    (1, lambda: xgb("XGBRegressor", objective="survival:cox").fit(X, SIGNED)),
    (
        1,
        lambda: make_pipeline(StandardScaler(), xgb("XGBRegressor", objective="survival:cox")).fit(
            X, SIGNED
        ),
    ),
    (1, lambda: xgb_booster("survival:cox", SIGNED)),
    (-1, lambda: xgb_booster("survival:aft", None)),
    (1, lambda: cat("CatBoostRegressor", "Cox", SIGNED)),
    (
        -1,
        lambda: cat("CatBoostRegressor", "SurvivalAft", np.c_[TIMES, np.where(EVENTS, TIMES, -1)]),
    ),
]


@pytest.mark.parametrize(("sign", "make"), SURVIVAL)
def test_auto_is_the_c_index_for_survival_models(sign, make):
    result = run(model := make(), SIGNED)
    predict = predictions_of(model)
    reference.assert_matches(result, concordance_loop(lambda X: sign * predict(X)), 1e-9)
    assert (result.metric, result.engine) == ("c_index", "forest") and result.baseline > 0.6


@pytest.mark.parametrize("objective", ["count:poisson", "reg:logistic"])
def test_a_model_of_the_events_is_not_taken_for_one_of_times(objective):
    with pytest.raises(ValueError, match="needs the direction"):
        run(xgb_booster(objective, EVENTS), SIGNED, "c_index")


def test_risks_and_times_can_be_compared():
    models = {"cox": xgb_booster("survival:cox", SIGNED), "aft": xgb_booster("survival:aft", None)}
    found = gpu_pfi.compare_models(models, X, SIGNED, n_repeats=2, seed=0)
    for name, model in models.items():
        np.testing.assert_array_equal(found[name].scores, run(model, SIGNED).scores)


FEW = {"n_estimators": 3, "random_state": 0}


@pytest.mark.parametrize(
    ("module", "name", "settings", "engine"),
    [
        ("linear_model", "CoxPHSurvivalAnalysis", {}, "linear"),
        ("linear_model", "CoxnetSurvivalAnalysis", {}, "linear"),
        ("linear_model", "IPCRidge", {}, "stacked"),
        ("tree", "SurvivalTree", {"low_memory": True}, "forest"),
        ("ensemble", "RandomSurvivalForest", FEW, "forest"),
        ("ensemble", "ExtraSurvivalTrees", FEW, "forest"),
        ("ensemble", "GradientBoostingSurvivalAnalysis", FEW | {"dropout_rate": 0.3}, "forest"),
        ("ensemble", "GradientBoostingSurvivalAnalysis", FEW | {"loss": "squared"}, "forest"),
    ],
)
def test_scikit_survival_gives_its_own_score(module, name, settings, engine):
    kind = getattr(pytest.importorskip(f"sksurv.{module}"), name)
    model = make_pipeline(StandardScaler(), kind(**settings)).fit(X, STRUCTURED)
    result = run(model, STRUCTURED)
    reference.assert_matches(result, loop(lambda X: model.score(X, STRUCTURED)), 1e-9)
    assert (result.metric, result.engine) == ("c_index", engine)


def test_callbacks_follow_the_objective():
    callback = pytest.importorskip("gpu_pfi.integrations.xgboost").ImportanceCallback
    options, found = {"every": 3, "n_repeats": 2, "seed": 0}, []
    options["on_result"] = lambda step, result: found.append(result)
    watching = [callback(X, SIGNED, **options)]
    model = xgb("XGBRegressor", objective="survival:cox", callbacks=watching).fit(X, SIGNED)
    reference.assert_matches(found[-1], concordance_loop(model.predict), 1e-9)
    callback = pytest.importorskip("gpu_pfi.integrations.lightgbm").ImportanceCallback
    model = lgbm_ranker(callbacks=[callback(X, RELEVANCE, clusters=QUERIES, **options)])
    reference.assert_matches(found[-1], ndcg_loop(model.predict), 1e-9)


@pytest.mark.parametrize(
    ("y", "metric", "options", "message"),
    [
        (RELEVANCE - 1, "ndcg", {}, "y holds -1"),
        (RELEVANCE * 0, "ndcg", {}, "needs a relevant row"),
        (np.c_[RELEVANCE, RELEVANCE], "ndcg", {}, "y must be one column"),
        (RELEVANCE, "ndcg@0", {}, "metric='ndcg@0' is not allowed"),
        (RELEVANCE, "ndcg@2.5", {}, "a whole number"),
        (RELEVANCE, "ndcg", {"clusters": np.arange(N)}, "clusters has another label in every row"),
        (RELEVANCE, "ndcg", {"n_samples": 30}, "n_samples would split"),
        (RELEVANCE, "ndcg", {"confidence": 0.9}, "Pass within= the same labels as clusters"),
        (RELEVANCE, "ndcg", {"confidence": 0.9, "within": QUERIES // 2}, "Pass within="),
        (RELEVANCE, "ndcg", {"tolerance": 0.1, "within": QUERIES}, "tolerance .* would split"),
        (RELEVANCE, "ndcg", {"n_repeats": "exact"}, 'n_repeats="exact" serves'),
        (SIGNED, "c_index", {}, "needs the direction.*'c_index@risk'.*'time'"),
        (SIGNED, "c_index@risk", {"n_repeats": "exact"}, r"Pass a number of repeats\.$"),
        (-TIMES, "c_index@risk", {}, "no such pair among its 0 events"),
        (np.c_[TIMES, EVENTS + 1], "c_index@risk", {}, "y must give each row's time"),
        (np.c_[TIMES, np.where(EVENTS, TIMES, np.inf)], "c_index@risk", {}, r"\(time, event\)"),
        (STRUCTURED, "mse", {}, "y must be numbers"),
    ],
)
def test_what_they_cannot_serve_is_refused(y, metric, options, message):
    with pytest.raises(ValueError, match=message):
        run(signal, y, metric, **{"clusters": QUERIES} | options)


def test_they_take_one_prediction_a_row():
    for metric in "ndcg", "c_index@time":
        with pytest.raises(ValueError, match="predicts 3 values a row"):
            run(np.exp, TIMES, metric, clusters=QUERIES)


def test_on_dask():
    distributed = pytest.importorskip("distributed")
    import dask.array as da

    from gpu_pfi.integrations.dask import permutation_importance

    here = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(processes=False, n_workers=1, set_as_default=False, **here) as client:

        def remote(model, y, metric):
            options = {"metric": metric, "n_repeats": 2, "seed": 0, "device": "cpu"}
            return permutation_importance(model, da.from_array(X, 25), y, client=client, **options)

        model = LinearRegression().fit(X, TIMES + 100)
        for y, metric in (np.c_[TIMES, EVENTS], "c_index"), (TIMES * EVENTS, "poisson"):
            np.testing.assert_allclose(
                remote(model, y, metric).scores, run(model, y, metric).scores
            )
        with pytest.raises(ValueError, match="y holds -1"):
            remote(model, np.append(TIMES[1:], -1), "poisson")
        with pytest.raises(ValueError, match="a cluster does not serve it"):
            remote(model, RELEVANCE, "ndcg")
        with pytest.raises(ValueError, match="Pass its fields as columns"):
            remote(model, STRUCTURED, "c_index")
