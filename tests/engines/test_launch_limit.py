"""No launch of a tree kernel has more than a bounded amount of work, counted in trees and rows."""

import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesRegressor, VotingRegressor
from sklearn.tree import DecisionTreeRegressor

from gpu_pfi.backend.devices import Device, Gpu
from gpu_pfi.engines import launch_limit
from gpu_pfi.engines.forest import costs, launches
from gpu_pfi.engines.forest.packing import pack
from gpu_pfi.engines.symmetric import engine as symmetric
from gpu_pfi.models.readers import read
from gpu_pfi_kernels.symmetric import N_LISTS, TREES, symmetric_margins
from tests.engines.symmetric import cases
from tests.support import reference
from tests.support.engines import FOREST_KERNELS, forcing, regression, run, squared_errors
from tests.support.paths import calls_of, passes


@pytest.fixture
def launched_rows(monkeypatch):
    """The rows of each launch of a forest kernel. The queue must have been waited for before it."""
    rows, waited = [], []

    def noting(launch):
        def noted(trees, bins, first_row, donors, sums):
            assert waited.pop()
            waited.clear()
            rows.append(sums.shape[2 if launch_by_variant else 0])
            launch(trees, bins, first_row, donors, sums)

        return noted

    def watch(name):
        plan = getattr(launches, name)

        def planned(*arguments):
            nonlocal launch_by_variant
            launch_by_variant = name == "plan_steps"
            return list(map(noting, plan(*arguments)))

        monkeypatch.setattr(launches, name, planned)

    launch_by_variant = False
    for name in "plan_steps", "plan_trace", "plan_walk":
        watch(name)
    for kind in Device, Gpu:
        monkeypatch.setattr(kind, "wait", lambda _, wait=kind.wait: waited.append(not wait(_)))
    return rows


def limit_work(monkeypatch, work):
    for kind in launch_limit.MOST_WORK:
        monkeypatch.setitem(launch_limit.MOST_WORK, kind, work)


@pytest.mark.parametrize("kernel", FOREST_KERNELS["cpu"])
def test_a_larger_forest_gets_fewer_rows_in_a_launch(kernel, launched_rows, monkeypatch):
    # `forcing` would make the kernel's estimate zero.
    times = costs.kernel_nanoseconds

    def biased(*given):
        return {name: time * (1, 1000)[name != kernel] for name, time in times(*given).items()}

    monkeypatch.setattr(costs, "kernel_nanoseconds", biased)
    limit_work(monkeypatch, 60_000)
    model, X, y = regression("forest", 400)
    most = {}
    for n_trees in 4, 32:
        model.set_params(n_estimators=n_trees).fit(X[:100], y[:100])
        launched_rows.clear()
        with passes() as made:
            result = run(model, X, y, "cpu", n_jobs=1)
        reference.assert_matches(result, squared_errors(model, X, y), 1e-6)
        most[n_trees] = max(launched_rows)
        assert [(each.kernel, each.tile.rows <= most[n_trees]) for each in made] == [(kernel, True)]
        # A row takes a nanosecond at least for each level of each tree.
        assert most[n_trees] * n_trees * 7 <= 60_000
    assert most[32] <= most[4] / 3


@pytest.mark.parametrize("n_repeats", [2, "exact"])
def test_launches_of_few_rows_give_the_same_scores(
    n_repeats, device, launched_rows, monkeypatch, n_rows=40
):
    forest, X, y = regression("forest", n_rows, 3)
    vote = VotingRegressor([("a", forest), ("b", ExtraTreesRegressor(2, random_state=0))])
    for model in [forest, vote.fit(X, y)][: 1 + (device == "cpu")]:
        limit_work(monkeypatch, 1 << 30)
        expected = run(model, X, y, "cpu", n_repeats=n_repeats, n_jobs=1)
        limit_work(monkeypatch, 120)
        launched_rows.clear()
        with forcing("trace"):
            found = run(model, X, y, device, n_repeats=n_repeats, n_jobs=1)
        assert max(launched_rows) <= 120 / 8  # Each of four variants or more takes two.
        np.testing.assert_allclose(found.scores, expected.scores, rtol=1e-12)


def test_trees_like_chains_count_as_more_work():
    X = np.arange(64.0)[:, None]
    even, chain = (pack(read(DecisionTreeRegressor().fit(X, y))) for y in (X[:, 0], (X[:, 0] % 2)))
    assert len(even.nodes) == len(chain.nodes) and chain.depth > 50
    assert costs.lopsidedness(even) == 1 and costs.lopsidedness(chain) > 10


def test_symmetric_trees_are_cut_by_rows_and_by_features(device, monkeypatch, n_rows=60):
    pytest.importorskip("catboost")
    model = cases.unfitted("values", iterations=3, depth=4).fit(*cases.make_data(0, 200))
    X, y = cases.make_data(1, n_rows)
    work, kind = 40 * n_rows, Gpu if device == "cuda" else Device
    limit_work(monkeypatch, work)
    monkeypatch.setitem(symmetric.FULL_ROWS, kind.kind, 4)
    with calls_of(kind, "run") as calls:
        result = run(model, X, y, device, n_repeats=2, engine="forest")
    reference.assert_matches(result, squared_errors(model, X, y, n_repeats=2), 1e-12)
    shapes = set()
    for _, _, _, packed, bundles, *_, margins in (c for c in calls if c[1] is symmetric_margins):
        n_trees = np.diff(packed.starts.tolist())[TREES::N_LISTS]
        visits = sum(n_trees[feature] * (stop - start) for feature, start, stop in bundles.tolist())
        assert (visits + n_trees[0]) * margins.shape[2] * symmetric.MEMBER_NANOSECONDS <= work
        shapes.add((len(bundles), margins.shape[2]))
    n_bundles, rows = np.max(list(shapes), axis=0)
    assert n_bundles < X.shape[1] and rows < n_rows
