"""`within`, against plain loops over the rows that share a label."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVR

import gpu_pfi
from gpu_pfi.shuffles.within import with_company
from tests.support import reference
from tests.support.engines import regression, run
from tests.support.paths import taking

N = 40
LABELS = np.random.default_rng(0).permutation(np.repeat(list("abcdefg"), [1, 2, 2, 3, 5, 9, 18]))
WEIGHTS = np.random.default_rng(1).uniform(0.2, 3, N) * (LABELS != "b")


def cycle_donors(labels, n_repeats, seed=0):
    """Each row takes from the next with its label, in the order of the plain shuffle."""
    table = np.empty((n_repeats, len(labels)), int)
    for donors, order in zip(
        table, gpu_pfi.permutations(len(labels), n_repeats, seed), strict=True
    ):
        for label in set(labels):
            own = [row for row in order if labels[row] == label]
            donors[own] = own[1:] + own[:1]
    return table


def mates(labels):
    """(receivers, donors): the chance of each pair."""
    same = (labels[:, None] == labels) & ~np.eye(len(labels), dtype=bool)
    same |= np.diag(~same.any(axis=1))
    return same / same.sum(axis=1, keepdims=True)


def pair_errors(model, X, y, feature):
    """(receivers, donors)."""
    stack = np.vstack([reference.shuffled(X, [feature], d) for d in reference.every_donor(len(X))])
    return (model.predict(stack).reshape(len(X), -1) - y).T


def with_ratio(X):
    return np.column_stack([X, X[:, 0] / (1 + X[:, 1] ** 2)])


OTHERS = {
    "kernel": SVR,
    "neighbours": KNeighborsRegressor,
    "network": lambda: MLPRegressor(hidden_layer_sizes=[6], solver="lbfgs", tol=1, random_state=0),
    "wrapper": lambda: TransformedTargetRegressor(Ridge(), func=np.arcsinh, inverse_func=np.sinh),
    "mixing steps": lambda: make_pipeline(FunctionTransformer(with_ratio), Ridge()),
}


def case(kind):
    model, X, y = regression(kind, N, 3)
    if kind in OTHERS:
        named = kind if kind in ("kernel", "neighbours", "network") else "auto"
        return OTHERS[kind]().fit(*regression(kind, 60, 3, seed=1)[1:]), X, y, named
    return model, X, y, kind


@pytest.mark.parametrize("kind", ["linear", "forest", "stacked", *OTHERS])
def test_repeats_and_exact_equal_the_loop(kind, device):
    model, X, y, engine = case(kind)
    options = {"within": LABELS, "sample_weight": WEIGHTS, "engine": engine}
    result = run(model, X, y, device, **options)
    assert (result.engine == "stacked") == (kind == "stacked")

    def mse(X):
        return np.average((model.predict(X) - y) ** 2, weights=WEIGHTS)

    reference.assert_matches(result, reference.loop(mse, X, donors=cycle_donors(LABELS, 3)), 1e-6)
    exact = run(model, X, y, device, n_repeats="exact", per_row=True, **options)
    rows = [(pair_errors(model, X, y, j) ** 2 * mates(LABELS)).sum(axis=1) for j in range(3)]
    expected = np.average(rows, axis=1, weights=WEIGHTS)[:, None]
    reference.assert_matches(exact, (mse(X), expected), 1e-6)
    changes = np.transpose(rows - (model.predict(X) - y) ** 2)
    np.testing.assert_allclose(exact.row_importances, changes, atol=1e-5)
    assert exact.exact


@pytest.mark.parametrize("metric", ["mse", "mae"])
def test_the_closed_form_equals_every_pair(metric, device):
    model, X, y, _ = case("linear")
    X = X.round(1)
    options = {"within": LABELS, "sample_weight": WEIGHTS, "n_repeats": "exact", "metric": metric}
    with taking("closed form"):
        closed = run(model, X, y, device, confidence=0.9, **options)
    losses = [abs(pair_errors(model, X, y, j)) ** (1 + (metric == "mse")) for j in range(3)]
    expected = np.average((losses * mates(LABELS)).sum(axis=2), axis=1, weights=WEIGHTS)
    np.testing.assert_allclose(closed.scores[:, 0], expected, rtol=1e-10)
    stacked = run(model, X, y, device, confidence=0.9, engine="stacked", **options)
    np.testing.assert_allclose(closed.interval[:2], stacked.interval[:2], rtol=1e-8)


def test_fused_sums_and_calling_scorers_keep_to_the_labels():
    model, X, y, _ = case("linear")
    expected = reference.loop(lambda X: model.score(X, y), X, donors=cycle_donors(LABELS, 3))
    with taking("fused"):
        reference.assert_matches(
            run(model, X, y, "cpu", metric="r2", within=LABELS), expected, 1e-9
        )
    calling = run(model, X, y, "cpu", metric=lambda m, X, y: m.score(X, y), within=LABELS)
    reference.assert_matches(calling, expected, 1e-9)


@pytest.mark.parametrize(
    "options", [{}, {"n_repeats": "exact"}, {"n_samples": 100}, {"tolerance": 0.5}]
)
def test_what_the_label_determines_has_no_importance(options):
    model, X, _ = regression("linear", 12_000, 3)
    labels = np.arange(len(X)) // 3
    X[:, 0] = X[labels, 0]
    result = run(model, X, model.predict(X), "cpu", within=labels, **options)
    assert result.importances_mean[0] == pytest.approx(0, abs=1e-12)
    # A sample that left rows alone with their labels would show a small part of this.
    rows = slice(None) if result.rows is None else result.rows
    assert (np.bincount(labels[rows]) == 1).sum() <= 1
    share = 0.4 if "n_samples" in options else 0.1
    assert result.importances_mean[1] == pytest.approx(2 * model.coef_[1] ** 2, rel=share)


def test_a_mended_sample_gives_every_row_the_same_chance():
    codes, random = np.unique(LABELS, return_inverse=True)[1], np.random.default_rng(0)
    counts = np.zeros(N)
    for seed in range(3000):
        rows = with_company(np.sort(random.permutation(N)[:10]), codes, seed)
        assert len(set(rows.tolist())) == 10
        counts[rows] += 1
    np.testing.assert_allclose(counts / 3000, 0.25, atol=0.03)


def test_samples_subgroups_and_pickles_equal_a_call_on_their_rows():
    model, X, y, _ = case("forest")
    options = {"metric": "mse", "n_repeats": 3, "seed": 0}

    def plain(rows):
        return run(model, X[rows], y[rows], "cpu", within=LABELS[rows]).scores

    evaluator = gpu_pfi.Evaluator(X, y, within=pd.Categorical(LABELS), n_samples=25, **options)
    for each in evaluator, pickle.loads(pickle.dumps(evaluator)):
        result = each(model)
        np.testing.assert_array_equal(result.scores, plain(result.rows))
    by = np.where(np.isin(np.arange(N), np.unique(LABELS, return_index=True)[1]), 2, X[:, 0] > 0)
    found = gpu_pfi.compare_subgroups(model, X, y, by, within=LABELS, **options)
    assert list(found) == [0, 1] and "within has another label" in found.skipped[2]
    np.testing.assert_array_equal(found[1].scores, plain(by == 1))


def test_a_loader_is_sampled_as_its_arrays_are():
    torch = pytest.importorskip("torch")
    model, X, y, _ = case("linear")
    dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(y))
    options = {"within": np.arange(N) // 2, "n_samples": 10}
    loaded = run(model, torch.utils.data.DataLoader(dataset, 7), None, "cpu", **options)
    np.testing.assert_allclose(loaded.scores, run(model, X, y, "cpu", **options).scores)


def test_the_text_counts_labels_clusters_and_rows_left_alone():
    model, X, y, _ = case("linear")
    text = repr(run(model, X, y, "cpu", within=LABELS, clusters=np.arange(N) // 2))
    assert "within 7 labels; 1 row had no other" in text and "20 clusters" in text


def test_one_label_is_the_plain_shuffle():
    model, X, y, _ = case("linear")
    found = run(model, X, y, "cpu", within=np.ones(N))
    np.testing.assert_array_equal(found.scores, run(model, X, y, "cpu").scores)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"within": LABELS[1:]}, "within has 39 rows"),
        ({"within": np.arange(N)}, "within has another label in each"),
        ({"within": [None, *LABELS[1:]]}, "within is missing"),
        ({"within": LABELS, "conditional": True}, "within does not go with conditional"),
        ({"clusters": LABELS[1:]}, "clusters has 39 rows"),
        ({"clusters": np.ones(N)}, "clusters has the same label"),
        ({"clusters": np.r_[np.nan, 1:N]}, "clusters is missing"),
    ],
)
def test_wrong_labels_are_refused_by_name(options, message):
    model, X, y, _ = case("linear")
    with pytest.raises(ValueError, match=message):
        run(model, X, y, "cpu", **options)


def test_exact_in_large_strata_is_refused_before_it_runs():
    X = np.random.default_rng(0).normal(size=(10_000, 2))
    with pytest.raises(ValueError, match='"exact" with within would take'):
        run(lambda X: X[:, 0], X, X[:, 0], "cpu", n_repeats="exact", within=X[:, 1] > 0)
