"""p-values invert the intervals, and `select` is Benjamini and Hochberg's procedure."""

import pickle

import numpy as np
import pytest
from scipy.stats import false_discovery_control
from sklearn.linear_model import LinearRegression, LogisticRegression

from gpu_pfi import permutation_importance
from tests.support.results import make_result


def case(kind, n_rows=150):
    """Weak features, so that the p-values are neither 0 nor 1; the last is unused."""
    random = np.random.default_rng(1)
    X = random.normal(size=(n_rows, 7))
    X[:, 1], X[:, 2] = random.lognormal(size=n_rows), random.random(n_rows) < 0.1
    slopes = np.array([0.6, 0.2, 0.8, 0.3, 0.15, 0.1, 0])
    y = X @ slopes + random.standard_t(4, n_rows)
    y = y if kind is LinearRegression else y > 0.5
    model = kind().fit(X, y)
    model.coef_[..., -1] = 0
    return model, X, y


@pytest.mark.parametrize(
    ("metric", "options"),
    [
        ("mse", {}),
        ("r2", {"n_repeats": "exact"}),
        ("mae", {"sample_weight": np.random.default_rng(0).lognormal(size=150)}),
        ("logloss", {}),
        ("accuracy", {"clusters": np.arange(150) % 50}),
        ("auc", {}),
        ("accuracy", {}),
        ("mse", {"tolerance": 1e-6}),  # The level would change where a looser one stops.
    ],
)
def test_an_interval_leaves_zero_at_the_level_of_the_p_value(metric, options):
    model, X, y = case(LinearRegression if metric in ("mse", "r2", "mae") else LogisticRegression)

    def run(confidence):
        given = {"metric": metric, "confidence": confidence, "seed": 0} | options
        return permutation_importance(model, X, y, **given)

    result = run(0.95)
    assert result.p_values[-1] == 1
    np.testing.assert_array_equal(result.p_values < 0.025, result.interval[:, 0] > 0)
    inside = np.flatnonzero((result.p_values > 1e-8) & (result.p_values < 0.49))
    assert len(inside) >= 2
    for feature in inside:
        alpha = 2 * result.p_values[feature]
        assert run(1 - 1.001 * alpha).interval[feature, 0] > 0
        assert run(1 - 0.999 * alpha).interval[feature, 0] < 0


def test_a_withheld_or_unused_feature_is_never_selected():
    model, X, y = case(LinearRegression)
    X[:, 2] = 0
    result = permutation_importance(model, X, y, confidence=0.9, seed=0)
    assert np.isnan(result.p_values[2]) and 2 in result.interval_reasons
    selected = pickle.loads(pickle.dumps(result)).select(0.999)
    assert 0 in selected and not {2, 6} & set(selected)
    few = permutation_importance(model, X[:6], y[:6], confidence=0.9, seed=0)
    assert few.select(0.999) == []


@pytest.mark.parametrize("seed", range(5))
def test_select_equals_scipys_procedure(seed):
    p_values = np.round(np.random.default_rng(seed).random(30) ** 3, 3) + 1e-6
    p_values[0] = np.nan
    result = make_result(np.full((30, 1), 3), interval=np.zeros((30, 2)), _p_values=p_values)
    adjusted = false_discovery_control(np.nan_to_num(p_values, nan=1).clip(max=1))
    for fdr in 1e-9, 0.05, 0.3:
        assert result.select(fdr=fdr) == [f"x{at}" for at in np.flatnonzero(adjusted <= fdr)]


def test_select_names_what_it_lacks():
    result = make_result([[3]])
    assert result.p_values is None
    with pytest.raises(ValueError, match=r"needs an interval.*confidence=0\.95"):
        result.select()
    for fdr in 0, 1, 5, "0.1", None, np.nan:
        with pytest.raises(ValueError, match="fdr="):
            result.select(fdr)
