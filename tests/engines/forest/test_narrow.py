"""Ranking metrics whose variants do not all fit in memory, in sweeps over pruned trees."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpu_pfi
from gpu_pfi.engines.base import Tile
from gpu_pfi.engines.encoded import Encoded
from gpu_pfi.engines.forest import narrow
from gpu_pfi.execution import accumulate, tiling
from tests.execution.test_memory import assert_keeps_to
from tests.support import reference
from tests.support.engines import FOREST_KERNELS, forcing, put_on_thresholds, random_model, run
from tests.support.paths import calls_of, streaming

GROUPS = [[0], [1, 4], [2], [3, 0], [3]]


@contextmanager
def in_sweeps(gathered, streams, tile_variants=None):
    """Plan as a small limit would on many rows, and assert that trees are then pruned."""
    make_plan, read = tiling.make_plan, Encoded._read

    def small_plan(*arguments):
        plan = make_plan(*arguments)
        tile = Tile(tile_variants or gathered, 70)
        return plan._replace(tile=tile, gathered=gathered, scored=1, threads=2)

    def read_without_keeping(encoded, *arguments, **options):
        encoded._may_keep = not streams
        return read(encoded, *arguments, **options)

    with (
        mock.patch.object(tiling, "make_plan", small_plan),
        mock.patch.object(accumulate, "make_plan", small_plan),
        mock.patch.object(tiling, "_worth_keeping", lambda *_: 1000),
        mock.patch.object(Encoded, "_read", read_without_keeping),
        streaming(streams),
        calls_of(narrow, "pruned") as prunings,
    ):
        yield
    assert prunings


def classes(seed, n_rows, n_classes=2):
    """Column 3 holds categories, and every column has gaps."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 5))
    X[:, 3] = rng.integers(6, size=n_rows)
    y = X[:, 0] * X[:, 1] + X[:, 3] % 2 + X[:, 2] - X[:, 4] + rng.normal(size=n_rows)
    X[rng.random(X.shape) < 0.1] = np.nan
    return X, y.argsort().argsort() * n_classes // n_rows, rng


def check_sweeps(library, seed, device, n_rows, kernels):
    X, y, rng = classes(seed, 300 + n_rows, 2 + seed % 2)
    model = random_model(library, rng, True).set_params(max_depth=[3, 8][seed // 2 % 2])
    if library == "xgboost":
        model.set_params(feature_types=list("qqqcq"))
    model, X, y = model.fit(X[:300], y[:300]), X[300:], y[300:]
    groups = GROUPS if seed % 3 == 1 else [[column] for column in range(5)]
    weights = rng.uniform(size=n_rows) if seed % 2 else None
    options = {"features": dict(enumerate(groups)), "sample_weight": weights, "n_repeats": 2}
    options["metric"] = ["auc", "brier"]
    at_once = run(model, X, y, device, **options)
    for kernel in kernels:
        with forcing(kernel), in_sweeps(3, seed < 4, 2 if seed == 2 else None):
            found = run(model, X, y, device, **options)
        np.testing.assert_array_equal(found["auc"].scores, at_once["auc"].scores)
        np.testing.assert_allclose(found["brier"].scores, at_once["brier"].scores, rtol=1e-12)
    expected = reference.loop(
        lambda X: reference.model_score(model, X, y, "brier", weights), X, groups, 2
    )
    reference.assert_matches(found["brier"], expected, 1e-5)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("library", ["xgboost", "RandomForest", "HistGradientBoosting"])
def test_every_kernel_gives_the_same_bits_in_sweeps(library, seed, device):
    check_sweeps(library, seed, device, 150, FOREST_KERNELS[device])


@pytest.mark.parametrize(
    "options",
    [{"confidence": 0.9}, {"within": np.arange(200) % 4}, {"conditional": True}, {"n_repeats": 9}],
    ids=lambda options: next(iter(options)),
)
def test_sweeps_serve_other_options_and_a_pipeline(options):
    X, y, _ = classes(0, 200)
    X[:, 1] = X[:, 0] + 0.3 * X[:, 1]
    model = make_pipeline(StandardScaler(), HistGradientBoostingClassifier(max_iter=5)).fit(X, y)
    expected = run(model, X, y, "cpu", metric="auc", **options)
    with in_sweeps(4, streams=True):
        found = run(model, X, y, "cpu", metric="auc", **options)
    np.testing.assert_array_equal(found.scores, expected.scores)
    np.testing.assert_allclose(found.to_frame(), expected.to_frame(), rtol=1e-9)


@pytest.mark.parametrize("streams", [False, True])
def test_sweeps_keep_each_rows_offset_and_unseen_trees(streams):
    X, y, rng = classes(1, 200)
    forest = RandomForestClassifier(30, max_depth=3, random_state=0).fit(X, y)
    booster = pytest.importorskip("xgboost").XGBClassifier(n_estimators=5, n_jobs=1).fit(X, y)
    options, offset = {"metric": "auc", "n_repeats": 3, "seed": 0}, rng.normal(size=200)

    def scores():
        unseen = gpu_pfi.oob_importance(forest, X, y, device="cpu", **options)
        return unseen.scores, run(booster, X, y, "cpu", offset=offset, **options).scores

    expected = scores()
    with in_sweeps(4, streams):
        np.testing.assert_array_equal(scores(), expected)


@pytest.mark.parametrize(("n_jobs", "groups"), [(1, GROUPS[:2]), (2, [[0], [2]])])
def test_sweeps_keep_to_the_limit_and_equal_the_plain_loop(n_jobs, groups):
    X, y, _ = classes(2, 30_000)
    X = np.tile(X.round(1), 2)
    model = RandomForestClassifier(3, max_depth=4, random_state=0).fit(X[:500], y[:500])
    options = {"metric": "auc", "features": dict(enumerate(groups)), "n_repeats": 9, "seed": 0}
    options |= {"n_jobs": n_jobs, "device": "cpu"}
    with calls_of(narrow, "pruned") as prunings:
        assert_keeps_to(4_000_000, model, X, y, **options)
    assert prunings
    found = gpu_pfi.permutation_importance(model, X, y, memory_limit=4_000_000, **options)
    answers = reference.responses(model, X, "predict_proba", groups, 9)
    reference.assert_matches_but_for_near_ties(found, answers, y, 1e-12)


@pytest.mark.parametrize("streams", [False, True])
def test_values_on_thresholds_equal_the_loop(streams, device):
    X, y, _ = classes(0, 450)
    model = RandomForestClassifier(1, max_depth=6, random_state=0).fit(X[:300], y[:300])
    X, y = X[300:], y[300:]
    put_on_thresholds(X, model)
    with in_sweeps(3, streams):
        found = run(model, X, y, device, metric="auc")
    expected = reference.loop(lambda X: reference.model_score(model, X, y, "auc"), X)
    reference.assert_matches(found, expected, 1e-12)
