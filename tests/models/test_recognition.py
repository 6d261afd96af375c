"""Which objects count as a library's own, and what it takes to add a family."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import accuracy_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpu_pfi
from gpu_pfi.models import links, readers
from gpu_pfi.models.forms import Head, Linear
from gpu_pfi.models.readers.encoding import Encoding
from gpu_pfi.models.recognition import exact_class, exact_name
from tests.support import reference

X = np.random.default_rng(0).normal(size=(200, 3))
Y = X @ [2.0, 1.0, 0.0] + np.random.default_rng(1).normal(size=200)


class LineRegressor:
    slopes_ = np.array([2.0, 1.0, 0.5])

    def predict(self, X):
        return X @ self.slopes_


def test_a_reader_alone_gives_a_new_family_a_fast_engine(monkeypatch):
    def read(model):
        head = Head(np.float64, links.identity)
        return Linear(model.slopes_[:, None], np.zeros(1), head, Encoding(dtype=np.float64))

    model = LineRegressor()
    monkeypatch.setitem(readers._READERS, exact_name(model), read)
    result = gpu_pfi.permutation_importance(model, X, Y, metric="mse", n_repeats=2, seed=0)
    assert result.engine == "linear"
    expected = reference.loop(lambda X: np.mean((model.predict(X) - Y) ** 2), X, n_repeats=2)
    reference.assert_matches(result, expected, 1e-9)


@pytest.mark.parametrize("method", ["transform", "predict", "_validate_params"])
def test_an_instance_with_a_method_of_its_own_is_not_recognised(method):
    step = StandardScaler()
    assert exact_class(step) == "StandardScaler"
    setattr(step, method, np.fliplr)
    assert exact_class(step) is None


def test_a_subclass_is_not_recognised():
    assert exact_class(type("Ridge", (Ridge,), {})()) is None


def test_passthrough_steps_do_not_stop_a_fast_engine():
    model = make_pipeline("passthrough", StandardScaler(), None, Ridge()).fit(X, Y)
    assert gpu_pfi.permutation_importance(model, X, Y, seed=0).engine == "linear"


@pytest.mark.filterwarnings("ignore:.*deprecated:UserWarning")
@pytest.mark.parametrize("engine", ["forest", "stacked"])
def test_a_classifier_of_raw_margins_has_its_own_labels_and_auc(engine):
    """From XGBoost 3.5 its `predict_proba` applies the sigmoid, but `predict` does not."""
    xgboost, y = pytest.importorskip("xgboost"), (Y > 0).astype(int)
    model = xgboost.XGBClassifier(objective="binary:logitraw", n_estimators=4).fit(X, y)
    scores = {
        "accuracy": lambda X: accuracy_score(y, model.predict(X)),
        "auc": lambda X: roc_auc_score(y, model.predict_proba(X)[:, 1]),
    }
    for metric, score in scores.items():
        options = {"metric": metric, "engine": engine, "n_repeats": 2, "seed": 0}
        result = gpu_pfi.permutation_importance(model, X, y, **options)
        reference.assert_matches(result, reference.loop(score, X, n_repeats=2), 1e-6)
