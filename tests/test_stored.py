"""Pickles that earlier releases wrote still open and work. `stored/write.py` makes them."""

import copy
import pickle
import pickletools
import warnings
from pathlib import Path

import numpy as np
import pytest

import gpu_pfi
from gpu_pfi import pickling
from tests.stored.cases import MODELS, RUN, X, Y, train

PUBLIC = {f"gpu_pfi {name}" for name in gpu_pfi.__all__} | {
    f"gpu_pfi.integrations.{library} ImportanceCallback"
    for library in ("xgboost", "lightgbm", "lightning")
}


def stored(kind):
    paths = sorted(Path(__file__).parent.glob(f"stored/*/{kind}-*.pickle"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda at: f"{at.parent.name}-{at.stem}")


def load(path):
    """The object, and what the release that wrote it found with it."""
    for library in path.stem.split("-")[2:]:
        pytest.importorskip(library)
    content, facts = pickle.loads(path.read_bytes())
    # Other libraries warn of their own old pickles, and not all read those of other versions.
    with warnings.catch_warnings(action="ignore"):
        try:
            pickle.loads(facts.get("foreign", pickle.dumps(None)))
        except Exception as error:
            pytest.skip(f"the data's own library cannot open it: {error!r}")
        return pickle.loads(content), facts


def and_pickled_again(value):
    # In protocol 3 one instruction holds both a module and a name.
    instructions = pickletools.genops(pickle.dumps(value, 3))
    named = {name for code, name, _ in instructions if code.name == "GLOBAL"}
    assert {name for name in named if name.startswith("gpu_pfi")} <= PUBLIC
    return value, pickle.loads(pickle.dumps(value))


def rounding(path):
    return 1e-6 if "torch" in path.stem else 1e-9


def assert_close(found, expected, tolerance=1e-9):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


@stored("result")
def test_a_result(path):
    loaded, facts = load(path)
    fields = facts["fields"]
    for result in and_pickled_again(loaded):
        for name, expected in fields.items():
            np.testing.assert_array_equal(getattr(result, name), expected)
        table = result.to_frame().loc[fields["features"]]
        assert_close(table["importance"], fields["importances"].mean(axis=1))
        assert result.metric in repr(result)
        assert result.version is None and result.options is None
        assert result.folds is None
        with pytest.raises(ValueError, match="Run the call again"):
            result.select()
        if result.interval is None:
            assert result.p_values is None
        else:
            with pytest.raises(ValueError, match=r"pickled by a release .* no p-values"):
                _ = result.p_values
        assert "<table" in result._repr_html_()


@stored("comparison")
def test_a_comparison(path):
    loaded, facts = load(path)
    for comparison in and_pickled_again(loaded):
        assert list(comparison) == list(facts["importances"])
        for key, expected in facts["importances"].items():
            np.testing.assert_array_equal(comparison[key].importances, expected)
            assert_close(comparison.to_frame()[key].sort_index(), expected.mean(axis=1))
            assert key in repr(comparison)


@stored("evaluator")
def test_an_evaluator(path):
    loaded, facts = load(path)
    model = MODELS[facts["model"]]()
    for evaluator in *and_pickled_again(loaded), copy.copy(loaded):
        found = evaluator(model)
        found = found["mae"] if isinstance(found, gpu_pfi.Comparison) else found
        assert found.features == facts["features"]
        assert_close(found.importances, facts["importances"], rounding(path))


@stored("metric")
def test_a_metric(path):
    loaded, facts = load(path)
    model = MODELS[facts["model"]]()
    for metric in and_pickled_again(loaded):
        found = gpu_pfi.permutation_importance(model, X, facts["y"], metric=metric, **RUN)
        assert_close(found.importances, facts["importances"])


@stored("predictor")
def test_a_predictor(path):
    loaded, facts = load(path)
    for predictor in and_pickled_again(loaded):
        found = gpu_pfi.permutation_importance(predictor, X, facts["y"], **RUN)
        assert_close(found.importances, facts["importances"], rounding(path))


@pytest.mark.filterwarnings("ignore:::lightning")
@stored("callback")
def test_a_callback_has_its_history_and_serves_another_fit(path):
    loaded, facts = load(path)
    _, callback = and_pickled_again(loaded)
    assert list(callback.history) == list(facts["importances"]) == [2, 4]
    for step, expected in facts["importances"].items():
        np.testing.assert_array_equal(callback.history[step].importances, expected)
    earlier = callback.history[4]
    model = train(path.stem.split("-")[2], callback)
    expected = gpu_pfi.permutation_importance(model, X, Y, metric="mse", **RUN)
    assert callback.history[4] is not earlier
    assert_close(callback.history[4].importances, expected.importances, 1e-6)


def test_a_pickle_of_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(pickling, "FORMAT", pickling.FORMAT + 1)
        pickled = pickle.dumps(gpu_pfi.Metric(max, greater_is_better=True))
    with pytest.raises(ValueError, match=r"pickled in format 4.*Upgrade gpu_pfi"):
        pickle.loads(pickled)
