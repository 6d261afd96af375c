"""Faults are planted in readers and engines, and the check on each call must find them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor

import gpu_pfi
from gpu_pfi.backend.memory import Budget
from gpu_pfi.engines.forest import engine as forest
from gpu_pfi.engines.forest.engine import ForestEngine
from gpu_pfi.engines.linear.engine import LinearEngine
from gpu_pfi.integrations import sklearn as drop_in
from gpu_pfi.models import parsed
from gpu_pfi.models.forms import Forest
from gpu_pfi.models.pipelines import ownership
from gpu_pfi.models.readers.encoding import Encoding
from tests.support.paths import streaming
from tests.support.reference import assert_matches, loop, model_score

RUN = {"n_repeats": 2, "seed": 0}
N_ROWS, FLAGS = 3000, [6, 7]


def draw(seed, n_set, gaps=0):
    """Six ordinary columns, then two flags that are each set in `n_set` rows."""
    random = np.random.default_rng(seed)
    X = np.c_[random.normal(size=(N_ROWS, 6)), np.zeros((N_ROWS, 2))]
    for column in FLAGS:
        X[random.choice(N_ROWS, n_set, replace=False), column] = 1
    y = X @ [2, 1, 1, 0.5, 0.2, 0.1, 6, -3]
    for column in range(3):
        X[random.choice(N_ROWS, gaps, replace=False), column] = np.nan
    return X, y


def boosted(gaps=0):
    return HistGradientBoostingRegressor(max_iter=12, max_depth=4).fit(*draw(100, 300, gaps))


def plant(monkeypatch, change):
    read = parsed.read
    monkeypatch.setattr(parsed, "read", lambda *arguments: change(read(*arguments)))


def assert_caught(model, X, y, metric="mse", **options):
    with pytest.warns(gpu_pfi.FallbackWarning, match="differs from the model's own"):
        result = gpu_pfi.permutation_importance(model, X, y, metric=metric, **RUN, **options)
    assert result.engine == "stacked"
    assert_matches(result, loop(lambda X: model_score(model, X, y, metric), X, n_repeats=2), 1e-9)


def with_flags_swapped(form):
    order = np.array([0, 1, 2, 3, 4, 5, 7, 6])
    if isinstance(form, Forest):
        return replace(form, column=np.append(order, -1)[form.column].astype(np.int32))
    return replace(form, weights=form.weights[order])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("memory_limit", [None, 1_200_000], ids=["whole", "streamed"])
@pytest.mark.parametrize("kind", ["forest", "linear"])
def test_two_rare_columns_swapped(kind, memory_limit, seed, device, monkeypatch):
    model = boosted() if kind == "forest" else Ridge().fit(*draw(100, 300))
    X, y = draw(seed, n_set=1)
    options = {"device": device, "memory_limit": memory_limit}
    X = pd.DataFrame(X) if seed % 2 else X
    if memory_limit:  # A limit low enough to stream so few rows would make the tiles tiny.
        monkeypatch.setattr(Budget, "spare", 0)
    # The linear engine reads an array where it is, unless that is on another device.
    in_place = (kind, device, seed % 2) == ("linear", "cpu", 0)
    with streaming(bool(memory_limit) and not in_place):
        assert gpu_pfi.permutation_importance(model, X, y, **options).engine == kind
    plant(monkeypatch, with_flags_swapped)
    assert_caught(model, X, y, **options)


def test_a_fault_that_changes_no_label_of_the_checked_rows(device, monkeypatch):
    X, y = draw(100, 300)
    model = HistGradientBoostingClassifier(max_iter=8).fit(X, y > 0)
    plant(monkeypatch, lambda form: replace(form, leaf_values=1.01 * form.leaf_values))
    assert_caught(model, X, y > 0, "accuracy", device=device)


@pytest.mark.parametrize("seed", range(8))
def test_one_nodes_missing_side(seed, device, monkeypatch):
    model, (X, y) = boosted(gaps=300), draw(seed, n_set=3, gaps=30)
    form = parsed.read(model)

    def flipped(node):
        return replace(form, missing_left=form.missing_left ^ (np.arange(len(form.column)) == node))

    def visits(node):
        at = np.full(len(X), form.roots[form.roots <= node].max())
        while (moving := (form.column[at] >= 0) & (at != node)).any():
            value = X[np.arange(len(X)), form.column[at]]
            left = np.where(np.isnan(value), form.missing_left[at], value <= form.threshold[at])
            at = np.where(moving, np.where(left, form.left[at], form.right[at]), at)
        return ((at == node) & np.isnan(X[:, form.column[node]])).any()

    nodes = np.random.default_rng(seed).permutation(np.flatnonzero(np.isin(form.column, [0, 1, 2])))
    node = next(filter(visits, nodes))
    plant(monkeypatch, lambda _: flipped(node))
    assert_caught(model, X, y, device=device)


@pytest.mark.parametrize("seed", range(4))
def test_less_than_for_at_most(seed, device, monkeypatch):
    model, (X, y) = boosted(), draw(seed, n_set=3)
    form, random = parsed.read(model), np.random.default_rng(seed)
    root = random.choice(form.roots)
    X[random.integers(N_ROWS), form.column[root]] = form.threshold[root]
    assert gpu_pfi.permutation_importance(model, X, y, device=device).engine == "forest"
    plant(monkeypatch, lambda form: replace(form, threshold=np.nextafter(form.threshold, -np.inf)))
    assert_caught(model, X, y, device=device)


@pytest.mark.parametrize("extreme", [-np.inf, 1e300])
def test_one_extreme_value_that_the_library_reads_another_way(extreme, device, monkeypatch):
    model, (X, y) = boosted(), draw(0, n_set=3)
    X[1234, 0] = extreme
    own = type(model).predict
    monkeypatch.setattr(
        type(model), "predict", lambda self, X: own(self, np.where(abs(X) > 1e38, 0, X))
    )
    assert_caught(model, X, y, device=device)


@pytest.mark.parametrize("fault", ["never shuffled", "another's donors", "twice the change"])
@pytest.mark.parametrize(
    ("engine", "feature"), [(ForestEngine, 1), (ForestEngine, 6), (LinearEngine, 5)]
)
def test_a_wrong_shuffled_half(engine, feature, fault, device, monkeypatch):
    """The baseline and all other features stay right."""
    X, y = draw(0, n_set=2)
    model = boosted() if engine is ForestEngine else Ridge().fit(X, y)
    filler = engine.filler

    def faulty(self, variants, sources, exact):
        fill, at = filler(self, variants, sources, exact), dict(variants.runs())[feature]

        def fill_wrongly(values, first_row, donors, margins):
            other = margins.copy()
            fill(values, first_row, donors[:, ::-1].copy(), other)
            fill(values, first_row, donors, margins)
            twice = 2 * margins[at] - margins[0]
            margins[at] = {"never shuffled": margins[0], "another's donors": other[at]}.get(
                fault, twice
            )

        return fill_wrongly

    monkeypatch.setattr(engine, "filler", faulty)
    assert_caught(model, X, y, device=device)


def test_one_of_very_many_features_shuffled_wrongly(device, monkeypatch):
    random = np.random.default_rng(0)
    X = random.normal(size=(12, 150))
    model = Ridge().fit(X, X[:, 0])
    assert gpu_pfi.permutation_importance(model, X, X[:, 0], device=device).engine == "linear"
    filler = LinearEngine.filler

    def faulty(self, variants, sources, exact):
        moved = np.where(variants.feature == 77, 78, variants.feature)
        return filler(self, replace(variants, feature=moved), sources, exact)

    monkeypatch.setattr(LinearEngine, "filler", faulty)
    assert_caught(model, X, X[:, 0], device=device)


@pytest.mark.parametrize("last", [Ridge, DecisionTreeRegressor, SVR])
def test_a_pipelines_columns_given_to_the_wrong_owners(last, monkeypatch):
    X, y = draw(0, n_set=200)
    X, y, follow = X[:300, 5:].round(), y[:300], ownership._follow
    model = make_pipeline(OneHotEncoder(), last()).fit(X, y)

    def misread(*arguments):
        return np.array([0, 2, 1])[follow(*arguments)]

    monkeypatch.setattr(ownership, "_follow", misread)
    if last is not SVR:
        return assert_caught(model, X, y)
    result = gpu_pfi.permutation_importance(model, X, y, metric="mse", engine="stacked", **RUN)
    expected = loop(lambda X: model_score(model, X, y, "mse"), X, n_repeats=2)
    return assert_matches(result, expected, 1e-9)


@pytest.mark.parametrize(("base", "engine"), [(300, "forest"), (1e5, "stacked"), (1e6, "stacked")])
def test_rounding_beside_a_large_base_is_the_models_own(base, engine, device):
    X, y = draw(0, n_set=30)
    xgboost, y = pytest.importorskip("xgboost"), y + base
    model = xgboost.XGBRegressor(n_estimators=60, max_depth=3, n_jobs=1).fit(X, y)
    result = gpu_pfi.permutation_importance(model, X, y, metric="mse", device=device, **RUN)
    assert result.engine == engine
    assert_matches(result, loop(lambda X: model_score(model, X, y, "mse"), X, n_repeats=2), 1e-5)


def test_an_error_in_a_small_output_is_not_excused_by_a_large_one(device, monkeypatch):
    X, y = draw(0, n_set=30)
    X, y = X.astype(np.float32), np.c_[1e6 * y, y].astype(np.float32)
    model = LinearRegression().fit(X, y)
    plant(monkeypatch, lambda form: replace(form, weights=form.weights * [1, 1.1]))
    with pytest.warns(gpu_pfi.FallbackWarning):
        result = gpu_pfi.permutation_importance(model, X, y, metric="r2", device=device)
    assert result.baseline == pytest.approx(1)


def fail(*arguments):
    raise ValueError("a new layout")


@pytest.mark.parametrize("entry", [gpu_pfi, drop_in])
@pytest.mark.parametrize(
    "place",
    [(parsed, "read"), (parsed, "split_pipeline"), (forest, "pack"), (Encoding, "__call__")],
)
def test_a_failure_of_reading_falls_back_with_a_warning(place, entry, monkeypatch):
    X, y = draw(0, n_set=30)
    model = make_pipeline(StandardScaler(), DecisionTreeRegressor(max_depth=4)).fit(X, y)
    options = RUN if entry is gpu_pfi else {"n_repeats": 2, "random_state": 0}
    expected = entry.permutation_importance(model, X, y, **options).importances
    monkeypatch.setattr(*place, fail)
    with pytest.warns(gpu_pfi.FallbackWarning, match="a new layout"):
        found = entry.permutation_importance(model, X, y, **options).importances
    np.testing.assert_allclose(found, expected, atol=1e-9)


def test_the_drop_in_warns_of_a_failure_of_the_engines(monkeypatch):
    X, y = draw(0, n_set=30)
    model = Ridge().fit(X, y)
    expected = drop_in.permutation_importance(model, X, y, random_state=0).importances
    monkeypatch.setattr(LinearEngine, "filler", fail)
    with pytest.warns(gpu_pfi.FallbackWarning, match="a new layout"):
        found = drop_in.permutation_importance(model, X, y, random_state=0).importances
    np.testing.assert_allclose(found, expected, atol=1e-9)
