"""Seeded random models on awkward data, against the plain loop."""

import numpy as np
import pytest

from tests.support import reference, tree_cases
from tests.support.engines import (
    FOREST_KERNELS,
    forcing,
    random_model,
    run,
)
from tests.support.paths import taking

N_FITTED, N_ROWS = 300, 60


def random_data(rng, n_classes, n_targets, nan):
    """Column 3 holds category codes, of which the last is never fitted."""
    X = tree_cases.numbers(rng, N_FITTED + N_ROWS)
    tree_cases.put_on_edges(rng, X[N_FITTED:], X[:N_FITTED])
    signal = (
        X[:, :3] @ rng.normal(size=(3, n_targets))
        + rng.normal(size=(6, n_targets))[X[:, 3].astype(int)]
    )
    signal += rng.normal(size=signal.shape)
    X[-5:, 3] = 6
    if nan:
        X[rng.random(X.shape) < rng.choice([0.02, 0.3])] = np.nan
    if n_classes:
        y = signal[:, 0].argsort().argsort() * n_classes // len(X)
    else:  # heavy tails, at any scale and offset
        y = signal * np.exp(rng.choice([0, 3]) * rng.normal(size=signal.shape))
        y = (y + rng.choice([0, 100])) * 10.0 ** rng.integers(-2, 7)
    return X, y[:, 0] if y.ndim > 1 and n_targets == 1 else y


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    "library",
    ["xgboost", "lightgbm", "RandomForest", "ExtraTrees", "HistGradientBoosting", "linear"],
)
def test_a_random_model_equals_the_loop(library, seed, device):
    rng = np.random.default_rng([seed, *library.encode()])
    n_classes = [0, 2, 0, 12, 0][seed % 5]
    several = seed % 5 == 4 and library not in ("lightgbm", "HistGradientBoosting")
    X, y = random_data(rng, n_classes, 3 if several else 1, nan=library != "linear")
    categories = {"categorical_feature": [3]} if library == "lightgbm" else {}
    model = random_model(library, rng, n_classes).fit(X[:N_FITTED], y[:N_FITTED], **categories)
    X, y = X[N_FITTED:], y[N_FITTED:]

    metric, method = ("brier", "predict_proba") if n_classes else ("mae", "predict")
    singles = [[column] for column in range(5)]
    overlapping = [list(rng.choice(6, size, replace=False)) for size in (2, 3, 5)]
    engine = "linear" if library == "linear" else "forest"
    for groups in singles, overlapping:
        answers = reference.responses(model, X, method, groups, 2, seed)
        baseline, scores = reference.apply(
            lambda answer: reference.score(metric, y, answer, range(n_classes)), answers
        )
        # Neither metric moves by more than a small multiple of the predictions' own rounding.
        rounding = 8 * np.finfo(np.float32).eps * np.abs(answers[1]).mean() * max(n_classes, 1)
        options = {"features": dict(enumerate(groups)), "n_repeats": 2, "seed": seed}
        kernels = FOREST_KERNELS[device] if groups is singles else ["walk"]
        for path in map(forcing, kernels) if engine == "forest" else [taking("shift")]:
            with path:
                result = run(model, X, y, device, metric=metric, engine=engine, **options)
            np.testing.assert_allclose(result.baseline, baseline, rtol=0, atol=rounding)
            np.testing.assert_allclose(result.scores, scores, rtol=0, atol=rounding)
