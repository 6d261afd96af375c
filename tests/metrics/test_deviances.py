"""Deviances and the pinball loss, against scikit-learn's."""

import numpy as np
import pytest
from sklearn import ensemble, linear_model, metrics
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpu_pfi
from gpu_pfi.metrics.deviances import Deviance, Pinball
from tests.support import reference
from tests.support.metric_cases import some_weights
from tests.support.paths import calls_of

NAMES = "poisson", "gamma", "tweedie@1.5", "tweedie@3", "tweedie@0", "tweedie@-1", "pinball@0.9"


def claims(n_rows=40, zeros=True):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 2)).round(1)
    y = rng.poisson(np.exp(0.7 * X[:, 0] + 0.3 * X[:, 1])) + (0.0 if zeros else 0.5)
    return linear_model.PoissonRegressor(alpha=0.01).fit(X, y), X, y


def importance(model, X, y, metric, **options):
    options = {"n_repeats": 3, "seed": 0} | options
    return gpu_pfi.permutation_importance(model, X, y, metric=metric, **options)


@pytest.mark.parametrize("name", NAMES)
def test_each_equals_scikit_learn_with_weights_and_has_intervals(name, device):
    model, X, y = claims(zeros=name not in ("gamma", "tweedie@3"))
    y, weights = y - (name == "tweedie@-1"), some_weights(len(X))
    options = {"sample_weight": weights, "confidence": 0.9, "per_row": True, "device": device}
    result = importance(model, X, y, name.upper(), **options)
    expected = reference.loop(lambda X: reference.model_score(model, X, y, name, weights), X)
    reference.assert_matches(result, expected, 1e-9)
    assert (result.metric, result.engine) == (name, "linear")
    lower, upper = result.interval.T
    assert ((lower < result.importances_mean) & (result.importances_mean < upper)).all()
    by_rows = np.average(result.row_importances, axis=0, weights=weights)
    np.testing.assert_allclose(by_rows, result.importances_mean)


@pytest.mark.parametrize("name", ["poisson", "pinball@0.2"])
def test_exact_is_the_mean_over_every_donor(name, device):
    _, X, y = claims(20)
    model = ensemble.RandomForestRegressor(3, criterion="poisson", random_state=0).fit(X, y)
    result = importance(model, X, y, name, n_repeats="exact", device=device)
    _, scores = reference.loop(
        lambda X: reference.model_score(model, X, y, name), X, donors=reference.every_donor(20)
    )
    np.testing.assert_allclose(result.scores[:, 0], scores.mean(axis=1), rtol=1e-7)
    assert result.engine == "forest"


def test_several_targets_are_averaged():
    _, X, y = claims()
    y = np.column_stack([y, y[::-1]])
    for name in "tweedie@1.2", "pinball@0.3":
        result = importance(np.exp, X, y, name)
        flat = reference.loop(lambda X, n=name: reference.score(n, y.ravel(), np.exp(X).ravel()), X)
        reference.assert_matches(result, flat, 1e-9)
    with pytest.raises(ValueError, match=r"(?i)multioutput"):
        importance(np.exp, X, y, "neg_mean_poisson_deviance")


@pytest.mark.parametrize(
    ("scorer", "kind"),
    [
        ("neg_mean_poisson_deviance", Deviance),
        ("neg_mean_gamma_deviance", Deviance),
        (metrics.make_scorer(metrics.mean_tweedie_deviance, power=1.3), Deviance),
        (metrics.make_scorer(metrics.mean_tweedie_deviance, greater_is_better=False), Deviance),
        (metrics.make_scorer(metrics.mean_pinball_loss, greater_is_better=False), Pinball),
        (metrics.make_scorer(metrics.mean_pinball_loss, alpha=0.8), Pinball),
    ],
)
def test_scorers_run_as_these_metrics(scorer, kind):
    model, X, y = claims(zeros=False)
    with calls_of(kind, "losses") as calls:
        result = importance(model, X, y, scorer)
    expected = reference.loop(lambda X: metrics.get_scorer(scorer)(model, X, y), X)
    reference.assert_matches(result, expected, 1e-9)
    assert calls


def xgboost(**settings):
    return pytest.importorskip("xgboost").XGBRegressor(n_estimators=2, **settings)


def lightgbm(**settings):
    return pytest.importorskip("lightgbm").LGBMRegressor(n_estimators=2, verbose=-1, **settings)


def catboost(loss):
    quiet = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    return pytest.importorskip("catboost").CatBoostRegressor(2, loss_function=loss, **quiet)


def boosting(**settings):
    return ensemble.HistGradientBoostingRegressor(max_iter=2, **settings)


TRAINED_FOR = [
    ("tweedie@1.3", lambda: xgboost(objective="reg:tweedie", tweedie_variance_power=1.3)),
    ("tweedie@1", lambda: xgboost(objective="count:poisson")),
    ("pinball@0.9", lambda: xgboost(objective="reg:quantileerror", quantile_alpha=0.9)),
    ("tweedie@1.3", lambda: lightgbm(objective="tweedie", tweedie_variance_power=1.3)),
    ("tweedie@2", lambda: lightgbm(objective="gamma")),
    ("pinball@0.2", lambda: lightgbm(objective="quantile", alpha=0.2)),
    ("tweedie@1.3", lambda: catboost("Tweedie:variance_power=1.3")),
    ("pinball@0.7", lambda: catboost("Quantile:alpha=0.7")),
    ("pinball@0.5", lambda: catboost("Quantile")),
    (
        "tweedie@1.7",
        lambda: make_pipeline(StandardScaler(), linear_model.TweedieRegressor(power=1.7)),
    ),
    ("tweedie@2", linear_model.GammaRegressor),
    ("tweedie@1", lambda: ensemble.BaggingRegressor(boosting(loss="poisson"), 2)),
    ("tweedie@1", lambda: ensemble.ExtraTreesRegressor(2, criterion="poisson")),
    ("pinball@0.6", lambda: GridSearchCV(boosting(loss="quantile"), {"quantile": [0.6]}, cv=2)),
    ("pinball@0.4", lambda: linear_model.QuantileRegressor(quantile=0.4, alpha=0)),
    (
        "pinball@0.9",
        lambda: ensemble.GradientBoostingRegressor(loss="quantile", n_estimators=2),
    ),
]


@pytest.mark.parametrize(("name", "make"), TRAINED_FOR)
def test_the_model_tells_the_number(name, make):
    _, X, y = claims(zeros=False)
    model = make().fit(X, y)
    booster = model.get_booster() if hasattr(model, "get_booster") else None
    expected = reference.model_score(model, X, y, name)
    declared = booster and gpu_pfi.Predictor(model, output="value")
    for each in model, booster, getattr(model, "booster_", None), declared:
        if each is not None:
            result = importance(each, X, y, name.partition("@")[0], engine="stacked")
            assert (result.metric, result.baseline) == (name, pytest.approx(expected))


def test_models_of_different_powers_are_not_compared_in_their_own():
    _, X, y = claims()
    models = {p: linear_model.TweedieRegressor(power=p).fit(X, y) for p in (1.2, 1.8)}
    with pytest.raises(ValueError, match=r"different units.*tweedie@1.2.*tweedie@1.8"):
        gpu_pfi.compare_models(models, X, y, metric="tweedie")
    found = gpu_pfi.compare_models(models, X, y, metric="tweedie@1.5")
    assert {result.metric for result in found.values()} == {"tweedie@1.5"}


def test_a_number_that_the_model_does_not_tell_is_asked_for():
    model, X, y = claims()
    powers = [(str(p), linear_model.TweedieRegressor(power=p)) for p in (1.2, 1.8)]
    for each in linear_model.Ridge().fit(X, y), ensemble.VotingRegressor(powers).fit(X, y), np.exp:
        with pytest.raises(ValueError, match=r"'tweedie' needs the power.*'tweedie@1.5'"):
            importance(each, X, y, "tweedie")
    with pytest.raises(ValueError, match=r"'pinball' needs the quantile"):
        importance(model, X, y, "pinball")


@pytest.mark.parametrize(
    "name", ["tweedie@0.5", "tweedie@nan", "tweedie@", "pinball@90", "pinball@x", "poisson@1"]
)
def test_a_bad_number_is_refused(name):
    with pytest.raises(ValueError, match=f"metric='{name}'"):
        importance(*claims(), name)


def test_targets_outside_the_domain_are_refused():
    model, X, y = claims()
    with pytest.raises(ValueError, match=r"y holds -1, but metric 'poisson' needs"):
        importance(model, X, y - 1, "poisson")
    with pytest.raises(ValueError, match=r"y holds 0, but metric 'gamma' needs"):
        importance(model, X, y, "gamma")


@pytest.mark.parametrize("name", ["poisson", "gamma", "tweedie@1.5", "tweedie@3", "tweedie@-1"])
@pytest.mark.parametrize("value", [0.0, -1.0])
def test_predictions_outside_the_domain_are_refused_even_if_only_shuffles_make_them(name, value):
    X = np.arange(10.0)[:, None].repeat(2, axis=1)
    for y in np.ones(10), np.full(10, float(name in ("gamma", "tweedie@3"))):
        with pytest.raises(ValueError, match=f"metric '{name}' needs finite predictions above 0"):
            importance(lambda X: np.where(X[:, 0] == X[:, 1], 1.0, value), X, y, name)


def test_logarithms_are_not_taken_for_counts():
    _, X, y = claims()
    settings = catboost("Poisson").get_params() | {"learning_rate": 0.01}
    model = pytest.importorskip("catboost").CatBoost(settings).fit(X, y + 20)
    with pytest.raises(ValueError, match="predicts their logarithm"):
        importance(model, X, y + 20, "poisson")
    advised = gpu_pfi.Predictor(
        model, output="value", forward=lambda m, X: m.predict(X, "Exponent")
    )
    expected = metrics.mean_poisson_deviance(y + 20, np.exp(model.predict(X)))
    assert importance(advised, X, y + 20, "poisson").baseline == pytest.approx(expected)
