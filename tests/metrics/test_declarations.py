"""What a metric declares, and that a new metric needs one class and one line."""

import functools
import inspect
import subprocess
import sys

import numpy as np
import pytest
from sklearn import metrics
from sklearn.linear_model import Ridge

import gpu_pfi
from gpu_pfi.metrics import catalogue
from gpu_pfi.metrics.losses import LossFunction
from gpu_pfi.metrics.selection import define_all
from tests.support import reference
from tests.support.metric_cases import classification, regression, some_weights


def define(metric):
    ((_, definition),) = define_all(metric, None)
    return definition


@functools.wraps(metrics.mean_squared_error)
def disguised(y_true, y_pred):
    return np.mean((y_true - y_pred) ** 4)


def error_scorer(function, **options):
    return metrics.make_scorer(function, greater_is_better=False, **options)


@pytest.mark.parametrize(
    ("metric", "loss"),
    [
        ("rmse", "squared"),
        ("neg_mean_squared_error", "squared"),
        (metrics.make_scorer(metrics.r2_score), "squared"),
        (error_scorer(metrics.mean_absolute_error), "absolute"),
        ("neg_median_absolute_error", None),
        ("brier", None),
        (error_scorer(metrics.mean_squared_error, multioutput=[1, 0]), None),
        (error_scorer(disguised), None),
        (gpu_pfi.Metric(metrics.mean_squared_error, greater_is_better=False), None),
    ],
)
def test_only_what_equals_a_built_in_metric_keeps_its_loss(metric, loss):
    definition = define(metric)
    assert definition.loss == loss
    assert definition.fallback is None or definition.fallback.loss is None


def test_a_function_that_borrows_scikit_learns_names_is_called():
    model, X, y = regression()
    result = gpu_pfi.permutation_importance(
        model, X, y, metric=error_scorer(disguised), n_repeats=3, seed=0
    )
    expected = reference.loop(lambda X: -disguised(y, model.predict(X)), X)
    reference.assert_matches(result, expected, 1e-9)


@pytest.mark.parametrize(
    "name", [name for name, each in catalogue.BY_NAME.items() if each.has_positive]
)
def test_a_metric_is_symmetric_just_when_it_says_so(name):
    model, X, y = classification(2)
    options = {"metric": name, "clusters": np.arange(len(y)) % 9, "seed": 0}
    first, second = (
        gpu_pfi.permutation_importance(model, X, y, pos_label=label, **options).scores
        for label in model.classes_
    )
    assert np.allclose(first, second) == catalogue.BY_NAME[name].symmetric


def test_symmetry_does_not_go_by_name():
    assert define("roc_auc").symmetric and define("neg_brier_score").symmetric
    assert not define(gpu_pfi.Metric(max, greater_is_better=True, name="auc")).symmetric


class Quartic(LossFunction):
    def losses(self, predictions, truth):
        return ((predictions - truth) ** 4).mean(axis=1)


@pytest.fixture
def quartic(monkeypatch):
    line = catalogue.error("quartic", Quartic, catalogue.VALUES)
    monkeypatch.setitem(catalogue.BY_NAME, line.name, line)
    _, X, y = regression(n_rows=30)
    model, weights = Ridge().fit(X, y), some_weights(30)

    def run(**options):
        return gpu_pfi.permutation_importance(
            model, X, y, metric="quartic", sample_weight=weights, seed=0, **options
        )

    return run, lambda X: np.average((model.predict(X) - y) ** 4, weights=weights), X, weights


def test_a_new_metric_is_exact(quartic, device):
    run, evaluate, X, _ = quartic
    result = run(n_repeats="exact", device=device)
    _, scores = reference.loop(evaluate, X, donors=reference.every_donor(len(X)))
    np.testing.assert_allclose(result.scores[:, 0], scores.mean(axis=1), rtol=1e-9)
    assert result.engine == "linear"


def test_a_new_metric_has_intervals_and_rows(quartic, device):
    run, evaluate, X, weights = quartic
    result = run(n_repeats=3, confidence=0.9, per_row=True, device=device)
    reference.assert_matches(result, reference.loop(evaluate, X), 1e-9)
    lower, upper = result.interval.T
    assert ((lower < result.importances_mean) & (result.importances_mean < upper)).all()
    by_rows = np.average(result.row_importances, axis=0, weights=weights)
    np.testing.assert_allclose(by_rows, result.importances_mean)


@pytest.mark.parametrize("n_repeats", [3, "exact"])
def test_a_new_metric_runs_on_dask(quartic, n_repeats):
    distributed = pytest.importorskip("distributed")
    import dask.array as da

    from gpu_pfi.integrations.dask import permutation_importance

    _, X, y = regression(n_rows=30)
    model, options = Ridge().fit(X, y), {"metric": "quartic", "n_repeats": n_repeats, "seed": 0}
    # The worker is a thread, so that it sees the new line in the catalogue.
    here = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(processes=False, n_workers=1, set_as_default=False, **here) as client:
        parts = da.from_array(X, (12, 2)), da.from_array(y, 12)
        result = permutation_importance(model, *parts, client=client, device="cpu", **options)
    local = gpu_pfi.permutation_importance(model, X, y, device="cpu", **options)
    np.testing.assert_allclose(result.scores, local.scores, rtol=1e-9)


@pytest.mark.parametrize(
    ("losses", "message"),
    [
        (lambda self, made, truth: made[:, 0] * np.nan, "metric 'quartic' is NaN"),
        (lambda self, made, truth: (made - truth) ** 4, r"shape \(variants, rows\)"),
    ],
)
def test_faulty_losses_are_refused(quartic, monkeypatch, losses, message):
    monkeypatch.setattr(Quartic, "losses", losses)
    with pytest.raises(ValueError, match=message):
        quartic[0](device="cpu")


def test_help_names_every_built_in_metric():
    text = inspect.getdoc(gpu_pfi.permutation_importance)
    assert not [name for name in catalogue.BY_NAME if f'"{name}"' not in text]


def test_importing_the_package_loads_no_slow_library():
    code = "import sys, gpu_pfi; print({'sklearn', 'pandas', 'matplotlib'} & set(sys.modules))"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert printed.stdout.strip() == "set()", printed.stderr
