"""Unknown parts, the check, the reported route, and the options, for any wrapper."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble, inspection
from sklearn.compose import TransformedTargetRegressor
from sklearn.feature_selection import RFE
from sklearn.linear_model import Ridge

import gpu_pfi
from gpu_pfi.backend import device_choice
from gpu_pfi.backend.devices import Device
from gpu_pfi.engines.composed import parts, sharing
from gpu_pfi.engines.composed.engine import ComposedEngine
from gpu_pfi.engines.forest.engine import ForestEngine
from gpu_pfi.integrations.sklearn import permutation_importance as drop_in
from tests.engines.composed.test_wrappers import log_target, pair, scaled
from tests.support import reference
from tests.support.paths import calls_of, passes, taking
from tests.support.wrapper_cases import OPTIONS, Positional, assert_equals_loop, forest, rows

TRAIN, TARGETS, X, Y = rows(0)


def run(model, X=X, y=Y, **options):
    return gpu_pfi.permutation_importance(model, X, y, **OPTIONS | {"metric": "mse"} | options)


def vote(other):
    return ensemble.VotingRegressor([("trees", forest(0)), ("mine", other)]).fit(TRAIN, TARGETS)


@pytest.fixture(scope="module")
def known():
    return vote(Ridge())


def test_an_unknown_part_gets_whole_shuffles_and_slows_only_itself(device, n_rows=150):
    model = vote(Positional())
    result = assert_equals_loop(model, X[:n_rows], Y[:n_rows], ["mse"], "forest+stacked", device)
    assert result.engine_reason.startswith("in its part 'mine', Positional is not")
    assert set(model.estimators_[1].sizes_) == {n_rows}


@pytest.mark.parametrize("n_repeats", [3, "exact"])
def test_a_fast_part_keeps_its_threads_beside_an_unknown_one(n_repeats, monkeypatch):
    model, options = vote(Positional()), {"n_repeats": n_repeats, "device": "cpu"}
    monkeypatch.setattr(ForestEngine, "threads", lambda self, n_predictions: 2)
    monkeypatch.setattr(ForestEngine, "good_rows", 16)
    with calls_of(sharing, "do_all") as calls:
        found = run(model, X[:40], Y[:40], **options)
    assert calls
    expected = run(model, X[:40], Y[:40], engine="stacked", **options)
    np.testing.assert_allclose(found.scores, expected.scores, rtol=1e-9)


def test_the_reason_names_a_nested_part():
    model = scaled(log_target(ensemble.VotingRegressor([*pair(0), ("mine", Positional())])))
    result = assert_equals_loop(model.fit(TRAIN, TARGETS), X, Y, ["mse"], "forest+linear+stacked")
    assert "in its part regressor_, in its part 'mine', Positional" in result.engine_reason


def test_an_unknown_part_sees_the_users_index():
    class Indexed(Positional):
        def predict(self, X):
            return self.inner_.predict(X) + X.index.to_numpy() % 3

    frame = pd.DataFrame(X, np.arange(len(X))[::-1] * 7)
    assert_equals_loop(vote(Indexed()), frame, Y, ["mse"], "forest+stacked")


def test_a_part_that_writes_to_the_next_ones_rows_is_called_with_it():
    class Writing(Positional):
        def predict(self, X):
            X[:, 0] = abs(X[:, 0])
            return self.inner_.predict(X)

    model = ensemble.VotingRegressor([("mine", Writing()), ("trees", forest(0))])
    result = assert_equals_loop(model.fit(TRAIN, TARGETS), X, Y, ["mse"], "stacked")
    assert "combined, differ" in result.engine_reason


@pytest.mark.parametrize("last", ["function", "estimator"])
def test_an_unknown_last_piece_gets_whole_shuffles(last, device, n_rows=150):
    model = TransformedTargetRegressor(
        forest(0), func=np.log, inverse_func=lambda y: np.exp(y) - y.max(), check_inverse=False
    )
    if last == "estimator":
        model = ensemble.StackingRegressor(pair(0)[:1], Positional(), cv=2, passthrough=True)
    model.fit(TRAIN, TARGETS)
    assert_equals_loop(model, X[:n_rows], Y[:n_rows], ["mse"], "forest", device)


def test_batch_size_bounds_the_calls_of_parts_and_last_pieces():
    class Rowwise(Positional):
        def predict(self, X):
            self.sizes_.append(len(X))
            return self.inner_.predict(X)

    model = ensemble.StackingRegressor([*pair(0), ("mine", Rowwise())], Rowwise(), cv=2)
    expected = run(model.fit(TRAIN, TARGETS), engine="stacked")
    noted = model.estimators_[-1].sizes_, model.final_estimator_.sizes_
    for sizes in noted:
        sizes.clear()
    found = run(model, batch_size=40)
    assert found.engine == "forest+linear+stacked" and max(map(max, noted)) <= 40
    np.testing.assert_allclose(found.scores, expected.scores, rtol=1e-9)


def test_a_subclass_is_not_taken_apart():
    class Doubling(ensemble.VotingRegressor):
        def predict(self, X):
            return 2 * super().predict(X)

    assert_equals_loop(Doubling(pair(0)).fit(TRAIN, TARGETS), X, Y, ["mse"], "stacked")


def test_the_check_finds_a_wrong_last_piece(known, monkeypatch):
    monkeypatch.setattr(parts, "average", lambda arrays, weights: arrays[0] * 0.6 + arrays[1] * 0.4)
    with pytest.warns(gpu_pfi.FallbackWarning, match="combined, differ"):
        assert_equals_loop(known, X, Y, ["mse"], "stacked")


def test_a_parts_failure_warns_and_leaves_the_others_fast(known, monkeypatch):
    own = Ridge.predict
    monkeypatch.setattr(Ridge, "predict", lambda self, X: own(self, X) + X[:, 0])
    with pytest.warns(gpu_pfi.FallbackWarning, match="in its part 'mine'"):
        assert_equals_loop(known, X, Y, ["mse"], "forest+stacked")


def test_an_engine_is_asked_of_every_part(known):
    assert run(vote(forest(0)), engine="forest").engine == "forest"
    with pytest.raises(ValueError, match="in its part 'mine', it is a linear model"):
        run(known, engine="forest")
    with calls_of(ComposedEngine, "__init__") as made:
        result = run(known, engine="stacked")
    assert (result.engine, result.engine_reason, made) == ("stacked", None, [])


def test_rows_that_the_wrapper_refuses_raise_its_error():
    model, gaps = RFE(Ridge(), n_features_to_select=2).fit(TRAIN, TARGETS), X.copy()
    gaps[77, np.argmin(model.support_)] = np.nan
    with pytest.raises(ValueError, match="contains NaN"):
        run(model, gaps)


@pytest.mark.filterwarnings("ignore:overflow")
def test_an_overflow_in_the_last_piece_is_an_error():
    far = X.copy()
    far[77, 0] = 1e5
    with pytest.raises(ValueError, match="predicts NaN or infinity"):
        run(log_target(Ridge()).fit(TRAIN, TARGETS), far)


@pytest.mark.parametrize("other", [Ridge(), forest(0, random_state=1), Positional()])
def test_exact(other, device, n_rows=30):
    model, options = vote(other), {"n_repeats": "exact", "device": device}
    found = run(model, X[:n_rows], Y[:n_rows], **options)
    expected = run(model, X[:n_rows], Y[:n_rows], engine="stacked", **options)
    assert "forest" in found.engine
    np.testing.assert_allclose(found.scores, expected.scores, rtol=1e-9)


def test_a_selected_linear_model_keeps_its_closed_form():
    model = RFE(Ridge()).fit(TRAIN, TARGETS)
    with taking("closed form"):
        found = run(model, X[:20], Y[:20], n_repeats="exact")
    donors = reference.every_donor(20)
    _, scores = reference.loop(
        lambda X: np.mean((model.predict(X) - Y[:20]) ** 2), X[:20], donors=donors
    )
    np.testing.assert_allclose(found.scores[:, 0], scores.mean(axis=1), rtol=1e-9)


@pytest.mark.parametrize("options", [{"confidence": 0.9, "per_row": True}, {"conditional": True}])
def test_intervals_and_conditional_shuffles(known, options):
    found, expected = run(known, **options), run(known, engine="stacked", **options)
    assert found.engine == "forest+linear"
    for name in ["scores", *["interval", "row_importances"] * ("per_row" in options)]:
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), atol=1e-9)


def test_a_memory_limit_makes_smaller_tiles(known):
    many, targets = np.tile(X, (40, 1)), np.tile(Y, 40)
    with passes() as made:
        found = [run(known, many, targets, memory_limit=m, n_jobs=1) for m in (None, 1 << 20)]
    assert found[1].engine == "forest+linear" and made[-1].tile.rows < made[0].tile.rows
    np.testing.assert_allclose(found[1].scores, found[0].scores, rtol=1e-9)


def test_the_drop_in(known):
    with passes() as made:
        found = drop_in(known, X, Y, n_repeats=2, random_state=0)
    expected = inspection.permutation_importance(known, X, Y, n_repeats=2, random_state=0)
    assert {each.engine for each in made} == {"forest+linear"}
    np.testing.assert_allclose(found.importances, expected.importances, atol=1e-9)


@pytest.mark.parametrize("inner", [Ridge(), Positional()])
def test_a_gpu_is_chosen_for_fast_parts(inner, monkeypatch):
    choose = mock.Mock(return_value=Device())
    monkeypatch.setattr(device_choice, "count_gpus", lambda: 1)
    monkeypatch.setattr(device_choice, "SMALLEST_GPU_JOB", 0)
    monkeypatch.setattr(device_choice, "choose_device", choose)
    run(scaled(log_target(inner)).fit(TRAIN, TARGETS))
    assert choose.call_args.args[2] == isinstance(inner, Ridge)
