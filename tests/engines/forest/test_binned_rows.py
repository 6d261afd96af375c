"""An engine that was built on a few rows, run on the bins that another made."""

from unittest import mock

import numpy as np
from sklearn.ensemble import RandomForestRegressor

from gpu_pfi.engines.registry import build
from gpu_pfi.execution import local
from tests.support import reference
from tests.support.engines import ROUNDING, put_on_thresholds, regression, run, squared_errors


def check_on_bins(device, n_rows, on_thresholds=False):
    _, X, y = regression("forest", 200 + n_rows, 3)
    X[::3, 0] = np.nan
    model = RandomForestRegressor(2, max_depth=3, random_state=0).fit(X[:200], y[:200])
    if on_thresholds:
        put_on_thresholds(X[200:], model)
    engines = []

    def on_bins(parsed, job):
        built = build(parsed, job)
        engines.append(built.engine)
        return built._replace(engine=engines[0].on_bins(built.engine.binned_rows()))

    with mock.patch.object(local, "build", on_bins):
        run(model, X[1:3], y[1:3], device)  # These rows have no gap.
        found = run(model, X[200:], y[200:], device)
    assert len(engines) == 2
    reference.assert_matches(found, squared_errors(model, X[200:], y[200:]), ROUNDING)


def test_bins_mean_the_same_to_every_engine_of_a_model(device):
    check_on_bins(device, 100)


def test_values_on_thresholds_keep_their_side(device):
    check_on_bins(device, 100, on_thresholds=True)
