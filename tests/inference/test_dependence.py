"""Intervals under `clusters` and `within`, against plain computations and a known truth."""

import numpy as np
import pytest
from scipy.stats import skew

import gpu_pfi
from benchmarks import dependent_rows
from gpu_pfi.execution import outcome
from tests.inference.test_intervals import (
    WEIGHTS,
    N,
    X,
    fitted,
    influences,
    plain_loss,
    predictions,
    row_losses,
)
from tests.shuffles.test_within import mates
from tests.support import reference
from tests.support.engines import regression, run
from tests.support.paths import calls_of

CLUSTERS = np.random.default_rng(0).integers(0, 25, N)


def first_moments(model, X, y, device, **options):
    """The first feature's `Influence`."""
    with calls_of(outcome, "confidence_intervals") as calls:
        run(model, X, y, device, confidence=0.95, features=[0], **options)
    return calls[0][2][0]


@pytest.mark.parametrize(
    ("metric", "n_repeats", "engine"),
    [
        ("mse", "exact", "linear"),
        ("mae", "exact", "forest"),
        ("logloss", "exact", "stacked"),
        ("mse", 3, "stacked"),
        ("brier", 3, "linear"),
        ("auc", 3, "forest"),
    ],
)
def test_a_cluster_moves_the_importance_as_all_its_rows_do(metric, n_repeats, engine, device):
    model, y = fitted(metric not in reference.REGRESSION, engine != "linear")
    exact = n_repeats == "exact"
    donors = reference.every_donor(N) if exact else gpu_pfi.permutations(N, n_repeats, 0)
    before, after = predictions(model, donors, 0)
    labels = np.unique(CLUSTERS, return_inverse=True)[1]
    n_clusters = labels.max() + 1

    def losses(cells):
        """The shuffled and the baseline loss, where each pair counts so many times."""
        own = WEIGHTS * cells
        return np.array([plain_loss(metric, y, each + 0 * after, own) for each in (after, before)])

    def importance(counts):
        return -np.diff(losses(counts[labels] * counts[labels][donors]))[0]

    def baseline(counts):
        return plain_loss(metric, y, before[None], (WEIGHTS * counts[labels])[None])

    noise = 0
    if not exact:
        noise = (influences(lambda cells: -np.diff(losses(cells))[0], after.shape) ** 2).sum()
    moved, ones = influences(importance, [n_clusters]), np.ones(n_clusters)
    of_ratio = moved - importance(ones) / baseline(ones) * influences(baseline, [n_clusters])
    options = {"metric": metric, "n_repeats": n_repeats, "engine": engine, "sample_weight": WEIGHTS}
    found = first_moments(model, X, y, device, clusters=CLUSTERS, **options)
    for moments, each in (found.difference, moved), (found.ratio, of_ratio):
        expected = (n_clusters * each.var(ddof=1) - noise) ** 0.5, skew(each) / n_clusters**0.5
        np.testing.assert_allclose(moments[:2], expected, rtol=1e-4)


@pytest.mark.parametrize("engine", ["linear", "forest"])
def test_within_labels_the_error_is_that_of_leaving_out_each_row(engine, device):
    model, y = fitted(False, engine != "linear")
    labels = np.arange(N) % 13
    before, after = predictions(model, reference.every_donor(N), 0)
    changes = (row_losses("mse", y, after) - row_losses("mse", y, before)).T

    def total(rows):
        return (changes[np.ix_(rows, rows)] * mates(labels[rows])).sum()

    left_out = np.array([total(np.arange(N) != row) for row in range(N)])
    found = first_moments(model, X, y, device, within=labels, n_repeats="exact")
    assert found.difference.error == pytest.approx(left_out.std(ddof=1) / N**0.5, rel=1e-5)


@pytest.mark.parametrize("metric", ["rmse", "r2", "logloss", "auc"])
def test_labels_that_all_differ_change_nothing(metric):
    model, y = fitted(metric not in reference.REGRESSION, False)
    options = {"metric": metric, "confidence": 0.9, "sample_weight": WEIGHTS}
    own = run(model, X, y, "cpu", clusters=np.arange(N)[::-1], **options)
    np.testing.assert_array_equal(own.interval, run(model, X, y, "cpu", **options).interval)


@pytest.mark.parametrize("metric", ["rmse", "r2", "mae", "logloss", "brier"])
def test_copies_of_a_row_in_one_cluster_add_nothing(metric):
    model, y = fitted(metric not in reference.REGRESSION, False)
    options = {"metric": metric, "confidence": 0.95, "n_repeats": "exact"}
    rows = np.tile(np.arange(N), 3)
    once = run(model, X, y, "cpu", sample_weight=WEIGHTS, **options)
    copied = run(
        model, X[rows], y[rows], "cpu", sample_weight=WEIGHTS[rows], clusters=rows, **options
    )
    np.testing.assert_allclose(copied.interval, once.interval, rtol=1e-8)
    np.testing.assert_allclose(copied.ratio_interval, once.ratio_interval, rtol=1e-8)


def test_clusters_follow_samples_and_subgroups():
    model, y = fitted(False, True)
    options = {"confidence": 0.95, "metric": "mse", "n_repeats": 3, "seed": 0}

    def plain(rows):
        return run(model, X[rows], y[rows], "cpu", clusters=CLUSTERS[rows], **options).interval

    sample = run(model, X, y, "cpu", clusters=CLUSTERS, n_samples=40, **options)
    by = CLUSTERS > 3
    parts = gpu_pfi.compare_subgroups(model, X, y, by, clusters=CLUSTERS, **options)
    for result, rows in (sample, sample.rows), (parts[True], by):
        assert np.isfinite(result.interval).all()
        np.testing.assert_allclose(result.interval, plain(rows), rtol=1e-12)
    assert "needs 8 clusters" in parts[False].interval_reasons[0]


def test_one_large_cluster_leaves_no_interval():
    model, y = fitted(False, False)
    result = run(model, X, y, "cpu", clusters=np.arange(N).clip(30), confidence=0.95)
    assert "the clusters count as 3.6" in result.interval_reasons[0]


def test_stopping_early_counts_clusters():
    model, X, y = regression("linear", 40, 3)
    rows = np.arange(20_000) % 40
    early = run(model, X[rows], y[rows], "cpu", clusters=rows, tolerance=0.1)
    once = run(model, X, y, "cpu", n_repeats="exact", confidence=0.95)
    np.testing.assert_allclose(np.diff(early.interval[:2]), np.diff(once.interval[:2]), rtol=0.1)


def test_only_clustered_intervals_cover_on_customers():
    model, design = dependent_rows.fitted("linear", False), dependent_rows.Design(50, 12)
    covered, plain = (
        dependent_rows.coverage(model, each, ("mse",), 100, 300_000).mean()
        for each in (design, design._replace(clusters=False))
    )
    assert plain < 0.8 < 0.92 < covered < 0.99
