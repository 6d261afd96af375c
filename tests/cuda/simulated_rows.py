"""`within`, `clusters` and `compare_outputs` through the whole CUDA path."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from gpu_pfi import compare_outputs
from tests.cuda.simulated import pytestmark  # noqa: F401
from tests.support.engines import regression, run


@pytest.mark.parametrize(
    ("engine", "metric", "n_repeats"),
    [("linear", "mse", 2), ("linear", "mae", "exact"), ("stacked", "mse", "exact")],
)
def test_labels_give_what_they_give_on_the_cpu(engine, metric, n_repeats):
    model, X, y = regression("linear", 20, 2)
    options = {"within": np.arange(20) % 7, "clusters": np.arange(20) // 2, "confidence": 0.9}
    options |= {"engine": engine, "metric": metric, "n_repeats": n_repeats, "features": [0]}
    found, expected = (run(model, X, y, device, **options) for device in ("cuda", "cpu"))
    assert found.device.startswith("cuda") and np.isfinite(expected.interval).all()
    np.testing.assert_allclose(found.scores, expected.scores, rtol=1e-9)
    np.testing.assert_allclose(found.interval, expected.interval, rtol=1e-9)


def test_each_target_gives_what_it_gives_on_the_cpu():
    _, X, y = regression("linear", 12, 2)
    y = np.column_stack([y, X[:, 1] - y])
    model, options = Ridge().fit(X, y), {"n_repeats": 2, "seed": 0, "confidence": 0.9}
    found, expected = (compare_outputs(model, X, y, device=d, **options) for d in ("cuda", "cpu"))
    assert found[1].device.startswith("cuda")
    np.testing.assert_allclose(found[1].interval, expected[1].interval, rtol=1e-9)
