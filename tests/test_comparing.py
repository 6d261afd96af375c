"""Each entry of a comparison is a plain call, and `plot_permuted` shows one of its shuffles."""

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor

import gpu_pfi
from tests.support import reference

RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.normal(size=(240, 3)), columns=["a", "b", "c"], index=np.arange(240)[::-1])
X["site"] = RANDOM.integers(3, size=240)
Y = (2 * X.a + X.b * X.site + RANDOM.normal(size=240)).to_numpy()
WEIGHTS = RANDOM.uniform(0.1, 2, 240)
MODELS = {
    "linear": Ridge().fit(X, Y),
    "forest": RandomForestRegressor(5, max_depth=4, random_state=0).fit(X, Y),
    "stacked": KNeighborsRegressor(metric="cosine").fit(X, Y),
}
CASES = {
    "plain": {},
    "count": {"n_samples": 50},
    "fraction": {"n_samples": 0.5, "sample_weight": WEIGHTS},
    "groups": {"features": {"both": ["a", "b"], "one": [1]}},
    "rows": {"confidence": 0.9, "per_row": True, "sample_weight": WEIGHTS},
    "exact": {"n_repeats": "exact", "features": ["b", "a"]},
    "conditional": {"conditional": True},
}


def assert_same(result, expected):
    assert expected.importances_mean.max() > 0.01
    for name in "features", "metric", "seed", "engine", "n_rows", "conditional":
        assert getattr(result, name) == getattr(expected, name)
    for name in "baseline", "scores", "rows", "interval", "row_importances":
        if getattr(expected, name) is None:
            assert getattr(result, name) is None
        else:
            np.testing.assert_allclose(getattr(result, name), getattr(expected, name), atol=1e-12)


@pytest.mark.parametrize("case", CASES)
def test_models_share_rows_and_shuffles(case, device):
    options = {"n_repeats": 2, "device": device, **CASES[case]}
    comparison = gpu_pfi.compare_models(MODELS, X, Y, **options)
    assert list(comparison) == [result.engine for result in comparison.values()] == list(MODELS)
    seed = comparison["linear"].seed
    for name, model in MODELS.items():
        expected = gpu_pfi.permutation_importance(model, X, Y, seed=seed, **options)
        assert_same(comparison[name], expected)


@pytest.mark.parametrize("engine", MODELS)
@pytest.mark.parametrize("case", CASES)
def test_each_subgroup_equals_a_plain_call_on_its_rows(case, engine, device):
    options = {"n_repeats": 2, "device": device, **CASES[case]}
    comparison = gpu_pfi.compare_subgroups(MODELS[engine], X, Y, "site", **options)
    assert list(comparison) == [0, 1, 2]
    for site, result in comparison.items():
        rows, own = X.site.to_numpy() == site, {**options, "seed": comparison[0].seed}
        if "sample_weight" in own:
            own["sample_weight"] = WEIGHTS[rows]
        assert_same(result, gpu_pfi.permutation_importance(MODELS[engine], X[rows], Y[rows], **own))


def test_y_may_be_a_name_and_features_an_iterator():
    data, model = X.assign(target=Y)[["target", *X]], MODELS["forest"]
    named = gpu_pfi.compare_subgroups(model, data, "target", "site", features=iter("ba"), seed=0)
    plain = gpu_pfi.compare_subgroups(model, X, Y, X.site, features=[1, 0], seed=0)
    for site in range(3):
        assert_same(named[site], plain[site])
    models = gpu_pfi.compare_models({"one": model}, data, "target", seed=0)
    assert_same(models["one"], gpu_pfi.permutation_importance(model, X, Y, seed=0))


@pytest.mark.parametrize("kind", ["object", "category", "string", "float"])
def test_rows_without_a_label_form_a_subgroup(kind):
    names = [1.5, np.nan, 0.5] if kind == "float" else ["west", None, "east"]
    by = pd.Series([names[site] for site in X.site], X.index, dtype=kind)
    comparison = gpu_pfi.compare_subgroups(MODELS["linear"], X, Y, by, seed=0)
    assert list(comparison) == [names[2], names[0], None]
    rows = X.site.to_numpy() == 1
    expected = gpu_pfi.permutation_importance(MODELS["linear"], X[rows], Y[rows], seed=0)
    assert_same(comparison[None], expected)


def test_subgroups_that_cannot_be_scored_are_skipped_by_name():
    y = np.where(Y > 0, "yes", "no")
    model, by = LogisticRegression().fit(X, y), np.full(240, "rest", object)
    by[:20], by[20] = "weightless", "alone"
    by[30:60][y[30:60] == "no"] = "one class"
    weights = WEIGHTS * (by != "weightless")
    comparison = gpu_pfi.compare_subgroups(model, X, y, by, sample_weight=weights)
    assert list(comparison) == ["rest"]
    reasons = {"alone": "at least 2", "one class": "two classes", "weightless": "sample_weight"}
    assert comparison.skipped.keys() == reasons.keys()
    assert all(reason in comparison.skipped[name] for name, reason in reasons.items())


def test_a_subgroup_too_small_for_the_fraction_is_skipped():
    by = np.where(np.arange(240) < 4, "few", "rest")
    comparison = gpu_pfi.compare_subgroups(MODELS["linear"], X, Y, by, n_samples=0.2)
    assert (list(comparison), list(comparison.skipped)) == (["rest"], ["few"])


def test_several_metrics_are_keyed_by_label_and_metric():
    options = {"metric": ["mse", "r2"], "seed": 0}
    models = gpu_pfi.compare_models(MODELS, X, Y, **options)
    assert list(models) == [(name, metric) for name in MODELS for metric in ("mse", "r2")]
    expected = gpu_pfi.permutation_importance(MODELS["forest"], X, Y, metric="r2", seed=0)
    assert_same(models["forest", "r2"], expected)
    subgroups = gpu_pfi.compare_subgroups(MODELS["forest"], X, Y, ["all"] * 240, **options)
    assert_same(subgroups["all", "r2"], expected)


@pytest.mark.parametrize(
    ("by", "cause"),
    [
        ("sit", "'site'"),
        ([1, 2], r"by has shape \(2,\), and X has 240 rows"),
        (np.arange(240), "No subgroup"),
    ],
)
def test_a_bad_by_is_named(by, cause):
    with pytest.raises(ValueError, match=cause):
        gpu_pfi.compare_subgroups(MODELS["linear"], X, Y, by)


@pytest.mark.parametrize("models", [{}, [MODELS["linear"]], MODELS["linear"]])
def test_models_must_be_named(models):
    with pytest.raises(TypeError, match="models must be a dict"):
        gpu_pfi.compare_models(models, X, Y)


@pytest.mark.parametrize(("feature", "columns"), [("a", [0]), (["a", "b"], [0, 1])])
def test_plot_permuted_draws_the_first_shuffle(feature, columns):
    ax, model = pytest.importorskip("matplotlib.figure").Figure().subplots(), MODELS["forest"]
    assert gpu_pfi.plot_permuted(model, X, Y, feature, seed=0, ax=ax) is ax
    for data in X, reference.shuffled(X, columns, gpu_pfi.permutations(240, 1, 0)[0]):
        points = np.column_stack([Y, model.predict(data)])
        assert any(np.allclose(each.get_offsets(), points) for each in ax.collections)


def test_plot_permuted_draws_the_probability_of_each_rows_own_class(monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr("gpu_pfi.results.plots.draw_permuted", lambda *drawn, **labels: drawn)
    y = np.where(Y > 0, "yes", "no")
    model = LogisticRegression().fit(X, y)
    actual, *stages = gpu_pfi.plot_permuted(model, X, y, "a", seed=0)
    np.testing.assert_array_equal(model.classes_[actual], y)
    shuffled = reference.shuffled(X, [0], gpu_pfi.permutations(240, 1, 0)[0])
    for drawn, data in zip(stages, (X, shuffled), strict=True):
        np.testing.assert_allclose(drawn, model.predict_proba(data)[range(240), actual])


def test_plot_permuted_takes_an_offset_and_labels_to_shuffle_within(monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr("gpu_pfi.results.plots.draw_permuted", lambda *drawn, **labels: drawn)
    model = pytest.importorskip("xgboost").XGBRegressor(n_estimators=3, objective="count:poisson")
    model.fit(X, abs(Y), base_margin=WEIGHTS)
    pairs = np.arange(240) // 2
    _, *stages = gpu_pfi.plot_permuted(model, X, abs(Y), "a", offset=WEIGHTS, within=pairs)
    swapped = reference.shuffled(X, [0], np.arange(240) ^ 1)
    for drawn, data in zip(stages, (X, swapped), strict=True):
        np.testing.assert_allclose(drawn, model.predict(data, base_margin=WEIGHTS), rtol=1e-5)
    with pytest.raises(ValueError, match="offset cannot be given to this model"):
        gpu_pfi.plot_permuted(MODELS["linear"], X, Y, "a", offset=WEIGHTS)
