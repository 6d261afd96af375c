"""`offset=`, against each library's own predictions with an offset."""

import pickle
from functools import cache, partial
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import gpu_pfi
from gpu_pfi.engines.margins import MarginEngine
from gpu_pfi.models import links
from gpu_pfi.models.readers import lightgbm as lightgbm_reader
from tests.support import reference
from tests.support.offset_cases import (
    catboost_case,
    lightgbm_case,
    make_data,
    row_losses,
    xgboost_case,
)
from tests.support.paths import streaming, taking

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(dart|gblinear).* is deprecated"),
    pytest.mark.filterwarnings("ignore:.*eval_set.* deprecated"),
]

ROUNDING = 2e-6
CASES = {
    "xgboost-value": partial(xgboost_case, "value"),
    "xgboost-count-bare": partial(xgboost_case, "count", bare=True, objective="count:poisson"),
    "xgboost-binary-categories": partial(xgboost_case, 2, categories=True),
    "xgboost-classes": partial(xgboost_case, 3),
    "xgboost-softmax-bare": partial(xgboost_case, 3, bare=True, objective="multi:softmax"),
    "xgboost-dart": partial(xgboost_case, "value", booster="dart", rate_drop=0.5),
    "xgboost-linear-slow": partial(xgboost_case, "value", booster="gblinear"),
    "lightgbm-count": partial(lightgbm_case, "count", objective="tweedie"),
    "lightgbm-root-bare": partial(lightgbm_case, "count", bare=True, reg_sqrt=True),
    "lightgbm-binary-bare": partial(lightgbm_case, 2, bare=True, sigmoid=0.7),
    "lightgbm-classes": partial(lightgbm_case, 3),
    "lightgbm-linear-slow": partial(lightgbm_case, "value", linear_tree=True),
    "catboost-count": partial(catboost_case, "count", loss_function="Poisson"),
    "catboost-classes": partial(catboost_case, 3, loss_function="MultiClass"),
    "catboost-symmetric": partial(catboost_case, 2, categories=True),
    "catboost-depthwise": partial(catboost_case, "value", categories=True, grow_policy="Depthwise"),
    "catboost-bare-slow": partial(catboost_case, 2, bare=True, loss_function="Logloss"),
}


@cache
def fitted(name):
    return CASES[name]()


def run(case, model=None, **options):
    metric = "mse" if case.y.dtype.kind == "f" else "logloss"
    options = {"metric": metric, "offset": case.offset, "n_repeats": 2, "seed": 0} | options
    return gpu_pfi.permutation_importance(model or case.model, case.X, case.y, **options)


def loop(case, groups=None, donors=None):
    """All shuffles are predicted in one call, since LightGBM has to train for each."""
    donors = gpu_pfi.permutations(len(case.y), 2, 0) if donors is None else donors
    groups = groups or [[0], [1], [2]]
    parts = [case.X, *(reference.shuffled(case.X, each, d) for each in groups for d in donors)]
    X = pd.concat(parts) if isinstance(case.X, pd.DataFrame) else np.concatenate(parts)
    predicted = case.predict(X, np.concatenate([case.offset] * len(parts)))
    scores = row_losses(np.tile(case.y, len(parts)), predicted).reshape(len(parts), -1).mean(1)
    return scores[0], scores[1:].reshape(len(groups), -1)


def rows_of(case, rows):
    X = case.X.iloc[rows] if isinstance(case.X, pd.DataFrame) else case.X[rows]
    return case._replace(X=X, y=case.y[rows], offset=case.offset[rows])


@pytest.mark.parametrize("name", CASES)
def test_both_engines_equal_the_library(name, device):
    case = fitted(name)
    expected, result = loop(case), run(case, device=device)
    assert result.engine == ("stacked" if name.endswith("slow") else "forest")
    reference.assert_matches(result, expected, ROUNDING)
    reference.assert_matches(run(case, device=device, engine="stacked"), expected, ROUNDING)


@pytest.mark.parametrize("engine", ["forest", "stacked"])
@pytest.mark.parametrize("name", ["xgboost-classes", "catboost-symmetric"])
def test_it_stays_with_its_row_under_other_options(name, engine, device):
    case, options = rows_of(fitted(name), slice(40)), {"engine": engine, "device": device}
    with taking("any" if engine == "stacked" else "symmetric", "steps", "trace", "walk"):
        exact = run(case, n_repeats="exact", confidence=0.95, **options)
    baseline, scores = loop(case, donors=reference.every_donor(40))
    reference.assert_matches(exact, (baseline, scores.mean(axis=1, keepdims=True)), ROUNDING)

    pair = [0, 2] if name.startswith("xgboost") else ["a", "c"]
    grouped = run(case, features={"pair": pair}, batch_size=7, **options)
    reference.assert_matches(grouped, loop(case, [[0, 2]]), ROUNDING)

    sample = run(case, n_samples=25, per_row=True, **options)
    reference.assert_matches(sample, loop(rows_of(case, sample.rows)), ROUNDING)
    np.testing.assert_allclose(sample.row_importances.mean(0), sample.importances_mean, atol=1e-6)

    sides = np.arange(40) % 2
    options |= {"metric": "logloss", "offset": case.offset, "n_repeats": 2, "seed": 0}
    subgroups = gpu_pfi.compare_subgroups(case.model, case.X, case.y, sides, **options)
    reference.assert_matches(subgroups[1], loop(rows_of(case, slice(1, None, 2))), ROUNDING)


def test_labels_and_ranks(device):
    case = fitted("lightgbm-binary-bare")
    for metric in "accuracy", "auc":

        def score(X, metric=metric):
            second = expit(0.7 * (case.model.predict(X, raw_score=True) + case.offset))
            both = np.column_stack([1 - second, second])
            given = both if metric == "auc" else both.argmax(axis=1)
            return reference.score(metric, case.y, given, [0, 1])

        for engine in "forest", "stacked":
            result = run(case, metric=metric, engine=engine, device=device)
            reference.assert_matches(result, reference.loop(score, case.X, n_repeats=2), ROUNDING)


def test_each_class_against_the_rest():
    case = fitted("xgboost-classes")
    by_class = gpu_pfi.compare_outputs(
        case.model, case.X, case.y, offset=case.offset, metric="brier", n_repeats=2, seed=0
    )

    def score(X):
        return np.mean((case.predict(X, case.offset)[:, 1] - (case.y == 1)) ** 2)

    reference.assert_matches(by_class[1], reference.loop(score, case.X, n_repeats=2), ROUNDING)


def test_tiles_of_streamed_rows(device):
    case = rows_of(fitted("xgboost-value"), np.resize(np.arange(119), 30_000))
    case = case._replace(offset=np.random.default_rng(0).normal(size=30_000))
    with streaming():
        result = run(case, memory_limit=1_400_000, device=device)
    reference.assert_matches(result, loop(case), ROUNDING)


def test_a_large_intercept_that_it_replaces_leaves_no_rounding():
    case = xgboost_case("value", base_score=1e7)
    reference.assert_matches(run(case, engine="forest"), loop(case), ROUNDING)


def with_ratio(X):
    return np.column_stack([X[:, 0], X[:, 1] / (1 + X[:, 2]), X[:, 2]])


@pytest.mark.parametrize("engine", ["forest", "stacked"])
@pytest.mark.parametrize("step", [StandardScaler(), FunctionTransformer(with_ratio)])
def test_at_the_end_of_a_pipeline(step, engine):
    case = fitted("xgboost-classes")
    pipeline = make_pipeline(step.fit(case.X), case.model)
    expected = loop(case._replace(predict=lambda X, at: case.predict(step.transform(X), at)))
    reference.assert_matches(run(case, pipeline, engine=engine), expected, ROUNDING)
    # Calls of unknown code are filled up to this size.
    reference.assert_matches(run(case, pipeline, batch_size=50), expected, ROUNDING)


@pytest.mark.parametrize("engine", ["forest", "stacked"])
def test_declared_logits(engine):
    case = fitted("xgboost-value")
    predictor = gpu_pfi.Predictor(case.model, output="logit")
    logits = case._replace(y=(case.y > 1).astype(int), predict=lambda *x: expit(case.predict(*x)))
    reference.assert_matches(run(logits, predictor, engine=engine), loop(logits), ROUNDING)


def test_an_evaluator_keeps_it_through_a_pickle_and_sees_it_change():
    case = fitted("xgboost-value")
    case = case._replace(offset=case.offset.copy())
    evaluator = gpu_pfi.Evaluator(
        case.X, case.y, offset=case.offset, metric="mse", n_repeats=2, seed=0
    )
    reference.assert_matches(
        pickle.loads(pickle.dumps(evaluator))(case.model), loop(case), ROUNDING
    )
    case.offset[:] *= 2
    reference.assert_matches(evaluator(case.model), loop(case), ROUNDING)


def test_the_check_finds_an_engine_that_leaves_it_out():
    case = fitted("lightgbm-count")
    with (
        mock.patch.object(MarginEngine, "apply_row_inputs"),
        pytest.warns(gpu_pfi.FallbackWarning, match="differs from the model's own"),
    ):
        result = run(case)
    reference.assert_matches(result, loop(case), ROUNDING)


def test_a_link_that_is_not_the_models_is_refused():
    case = fitted("lightgbm-count")
    with (
        mock.patch.dict(lightgbm_reader._LINKS, tweedie=links.softplus),
        pytest.raises(ValueError, match=r"^offset .* not a known function of its margins"),
    ):
        run(case)


def test_models_that_take_none_are_refused():
    lightgbm, booster = pytest.importorskip("lightgbm"), fitted("xgboost-classes")
    X, y, offset = make_data("value", 120)

    class Doubled(lightgbm.LGBMRegressor):
        def predict(self, X, **options):
            return 2 * super().predict(X, **options)

    bagged = {"boosting_type": "rf", "subsample": 0.5, "subsample_freq": 1}
    for model in (
        Ridge().fit(X, y),
        make_pipeline(StandardScaler(), HistGradientBoostingRegressor(max_iter=2)).fit(X, y),
        Doubled(n_estimators=2, verbose=-1).fit(X, y),
        lightgbm.LGBMRegressor(n_estimators=2, verbose=-1, **bagged).fit(X, y),
        lambda X: X[:, 0],
        gpu_pfi.Predictor(fitted("xgboost-value").model, forward=lambda model, X: model.predict(X)),
    ):
        with pytest.raises(ValueError, match=r"^offset cannot be given to this model"):
            gpu_pfi.permutation_importance(model, X, y, offset=offset, metric="mse")
    calibrated = CalibratedClassifierCV(FrozenEstimator(booster.model)).fit(booster.X, booster.y)
    with pytest.raises(ValueError, match=r"^offset cannot .* a CalibratedClassifierCV"):
        run(booster, calibrated)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("xgboost-value", {"offset": np.full(120, np.nan)}, "offset has missing"),
        ("xgboost-count-bare", {"offset": np.full(120, 365)}, "offset reaches 365.*logarithm"),
        ("xgboost-value", {"offset": np.zeros(7)}, "offset has 7 rows"),
        ("catboost-symmetric", {"offset": np.zeros((120, 2))}, "offset has 2 column.*one number"),
        ("lightgbm-classes", {"offset": np.zeros(120)}, "offset has 1 column.*for each class"),
        ("xgboost-value", {"metric": lambda model, X, y: 0.0}, "offset does not go with metric"),
    ],
)
def test_wrong_input_is_named(name, options, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        run(fitted(name), **options)
