"""`within` and `clusters` through the whole CUDA path."""

import numpy as np
import pytest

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
