"""scikit-survival's Cox models, trees, forests and gradient boosting."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.errors import Unsupported
from gpu_pfi.models import links
from gpu_pfi.models.forms import Forest, Head, Linear
from gpu_pfi.models.readers.base import Reader, require_fitted
from gpu_pfi.models.readers.encoding import Encoding
from gpu_pfi.models.readers.sklearn_common import TreeEncoding
from gpu_pfi.models.readers.sklearn_trees import splits_of
from gpu_pfi.models.recognition import exact_name

_TREES = "sksurv.SurvivalTree", "sksurv.ExtraSurvivalTree"
_LINKS = {
    "sksurv.CoxPH": links.identity,
    "sksurv.CensoredSquaredLoss": links.exponential,
    "sksurv.IPCWLeastSquaresError": links.exponential,
}


def _linear(weights: HostArray, base: float) -> Linear:
    column, head = np.array(weights, np.float64)[:, None], Head(np.float64, links.identity)
    return Linear(
        column, np.array([base], np.float64), head, Encoding(dtype=np.float64, absent=None)
    )


def _read_cox(model: Any) -> Linear:
    require_fitted(model, "coef_")
    return _linear(model.coef_, 0.0)


def _read_coxnet(model: Any) -> Linear:
    """`predict` takes the last of the penalties."""
    require_fitted(model, "coef_")
    return _linear(model.coef_[:, -1], -model.offset_[-1])


def _read_tree(model: Any) -> Forest:
    require_fitted(model, "tree_")
    return _read_average([model])


def _read_forest(model: Any) -> Forest:
    require_fitted(model, "estimators_")
    return _read_average(model.estimators_)


def _read_average(estimators: Sequence[Any]) -> Forest:
    if not len(estimators) or any(exact_name(each) not in _TREES for each in estimators):
        raise Unsupported("the model holds something other than scikit-survival's own trees")
    encode = TreeEncoding(dtype=np.float32, allows_nan=estimators[0]._support_missing_values(None))
    return Forest(
        **splits_of([each.tree_ for each in estimators], encode),
        first_output=np.zeros(len(estimators), np.int32),
        leaf_values=np.concatenate([_risks(each) for each in estimators])[:, None],
        base=np.zeros(1),
        divisor=float(len(estimators)),
        head=Head(np.float64, links.identity),
        encode=encode,
    )


def _risks(estimator: Any) -> HostArray:
    """Each leaf's cumulative hazard, summed over the times of events."""
    tree = estimator.tree_
    leaves, risks = tree.children_left < 0, np.zeros(tree.node_count)
    hazards = tree.value[leaves, :, 0]
    risks[leaves] = (hazards if estimator.low_memory else hazards[:, estimator.is_event_time_]).sum(
        1
    )
    return risks


def _read_boosting(model: Any) -> Forest:
    require_fitted(model, "estimators_")
    if exact_name(model._loss) not in _LINKS:
        raise Unsupported("the model has a loss of its own")
    estimators = model.estimators_.ravel()
    if any(exact_name(each) != "sklearn.DecisionTreeRegressor" for each in estimators):
        raise Unsupported("the model holds something other than scikit-learn's own trees")
    trees, encode = [each.tree_ for each in estimators], TreeEncoding(dtype=np.float32)
    # Under dropout each tree has a scale of its own.
    scales = model.learning_rate * getattr(model, "_scale", np.ones(len(trees)))
    return Forest(
        **splits_of(trees, encode),
        first_output=np.zeros(len(trees), np.int32),
        leaf_values=np.concatenate([scales[n] * tree.value[:, 0] for n, tree in enumerate(trees)]),
        base=model._raw_predict_init(np.zeros((1, model.n_features_in_), np.float32))[0],
        divisor=1.0,
        head=Head(np.float64, _LINKS[exact_name(model._loss)]),
        encode=encode,
    )


READERS: dict[str, Reader] = {
    **dict.fromkeys(_TREES, _read_tree),
    "sksurv.RandomSurvivalForest": _read_forest,
    "sksurv.ExtraSurvivalTrees": _read_forest,
    "sksurv.GradientBoostingSurvivalAnalysis": _read_boosting,
    "sksurv.CoxPHSurvivalAnalysis": _read_cox,
    "sksurv.CoxnetSurvivalAnalysis": _read_coxnet,
}
