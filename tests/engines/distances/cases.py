"""Small fitted models, and their comparison with the plain loop, prediction by prediction."""

import warnings

import numpy as np
from sklearn.base import is_classifier

import gpu_pfi
from tests.support import reference
from tests.support.engines import run


def data(n_classes=0, n_rows=40, n_fitted=150, n_columns=4, seed=0):
    """Rows to fit on and their targets, then others."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_fitted + n_rows, n_columns))
    y = X[:, 0] + X[:, 1] * X[:, -1] + 0.5 * rng.normal(size=len(X))
    if n_classes:
        y = np.searchsorted(np.quantile(y, np.linspace(0, 1, n_classes + 1)[1:-1]), y)
    return X[:n_fitted], y[:n_fitted], X[n_fitted:], y[n_fitted:]


def fit(model, X, y):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*`probability`", FutureWarning)
        return model.fit(X, y)


def assert_predicts(model, X, y, engine, device, method="predict", groups=None, **options):
    """Every prediction that a metric is given must be the model's own."""
    seen, tolerance = [], options.pop("tolerance", 1e-10)

    def note(truth, predicted):
        seen.append(np.array(predicted, float))
        return 0.0

    needs = {
        "predict": "label" if is_classifier(model) else "value",
        "predict_proba": "probability",
        "decision_function": "decision",
    }[method]
    features = groups and dict(enumerate(groups))
    metric = gpu_pfi.Metric(note, greater_is_better=True, needs=needs)
    result = run(model, X, y, device, metric=metric, engine=engine, features=features, **options)
    assert result.engine == engine
    baseline, shuffled = reference.responses(model, X, method, groups, options.get("n_repeats", 3))
    expected = np.concatenate([baseline[None], *shuffled]).astype(float)
    found = np.array(seen[-len(expected) :])
    expected = expected[..., 1] if expected.ndim > found.ndim else expected
    assert np.ptp(expected, axis=0).any()
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.ptp(expected))


def assert_scores(model, X, y, engine, device, metric, groups=None, weights=None, **options):
    options |= {"features": groups and dict(enumerate(groups)), "sample_weight": weights}
    result = run(model, X, y, device, metric=metric, engine=engine, **options)
    expected = reference.loop(
        lambda X: reference.model_score(model, X, y, metric, weights),
        X,
        groups,
        options.get("n_repeats", 3),
    )
    assert result.engine == engine
    reference.assert_matches(result, expected, 1e-10)
