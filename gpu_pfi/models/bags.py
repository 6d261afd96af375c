"""Forests and bags of trees, in which each tree was fitted on a sample of the rows."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from gpu_pfi.backend.arrays import Array, HostArray, is_sparse
from gpu_pfi.data.conversion import without_tensor
from gpu_pfi.models.base import Model, Output
from gpu_pfi.models.pipelines import Transform, transform_of
from gpu_pfi.models.pipelines.known import Step, steps_of
from gpu_pfi.models.recognition import exact_class

_TASKS = "Regressor", "Classifier"
_FORESTS = {kind + task for kind in ("RandomForest", "ExtraTrees") for task in _TASKS}
_BAGS = {"Bagging" + task for task in _TASKS}
_TREES = {kind + task for kind in ("DecisionTree", "ExtraTree") for task in _TASKS}
_TIED = 1e-12


class Bag(NamedTuple):
    """A fitted forest or bag of trees, which gets `transform(X)`."""

    transform: Transform
    fitted: Any

    def inputs(self, X: Any) -> Any:
        """Rows of X as the trees read them: a float32 array or CSR matrix."""
        from sklearn.utils.validation import validate_data

        X = self.transform(without_tensor(X))
        if exact_class(self.fitted) in _FORESTS:
            return self.fitted._validate_X_predict(X)
        rules = {"dtype": np.float32, "accept_sparse": "csr", "ensure_all_finite": "allow-nan"}
        return validate_data(self.fitted, X, reset=False, **rules)

    def leaves(self, number: int, inputs: Any, rows: HostArray) -> HostArray:
        """The nodes in which these rows of `inputs` end, in one tree."""
        own = inputs[rows] if is_sparse(inputs) else inputs.take(rows, axis=0)
        if hasattr(self.fitted, "estimators_features_"):
            own = own[:, self.fitted.estimators_features_[number]]
        return np.asarray(self.fitted.estimators_[number].tree_.apply(own))

    def predict(self, X: Any, outputs: Collection[Output], unseen: Array) -> dict[Output, Array]:
        """Each row's mean over the trees that `unseen`, of shape (rows, trees), marks for it."""
        inputs, trees = self.inputs(X), [each.tree_ for each in self.fitted.estimators_]
        means = np.zeros((len(unseen), *trees[0].value.shape[1:]))
        for number, tree in enumerate(trees):
            rows = np.flatnonzero(unseen[:, number])
            means[rows] += tree.value[self.leaves(number, inputs, rows)]
        means /= unseen.sum(axis=1)[:, None, None]
        if "value" in outputs:
            return {"value": means[:, :, 0]}
        made = {"probability": means[:, 0], "label": likeliest(means.transpose(1, 2, 0))[0].T}
        return {output: made[output] for output in outputs}


def likeliest(probabilities: Array) -> Array:
    """Labels from (variants, classes, rows). A lone probability is that of the second class.

    A few trees often tie, as 1/3 + 2/3 does, and rounding should not decide: the first class wins.
    """
    if probabilities.shape[1] == 1:
        return (probabilities > 0.5 + _TIED / 2).astype(np.int32)
    is_best = probabilities >= probabilities.max(axis=1, keepdims=True) - _TIED
    return is_best.argmax(axis=1)[:, None].astype(np.int32)


def as_bag(model: Model) -> Bag:
    """For a model that has passed `checked_bag`."""
    *steps, (_, fitted) = steps_of(model.original) or [Step("", model.original)]
    return Bag(transform_of(steps), fitted)


def checked_bag(model: Model) -> Bag:
    """Raises ValueError for a model that has no out-of-bag predictions."""
    bag = as_bag(model)
    fitted = bag.fitted
    name = exact_class(fitted)
    if name not in _FORESTS | _BAGS or model.given is not model.original:
        kind = type(fitted if model.given is model.original else model.given).__name__
        raise _refusal(
            "takes scikit-learn's own RandomForest, ExtraTrees or Bagging, alone or at the end of "
            f"a pipeline, and forest is a {kind}"
        )
    for each in fitted.estimators_:
        # In a bag, each tree would number the categories in its own way.
        own_codes = name in _BAGS and getattr(each, "is_categorical_", None) is not None
        if exact_class(each) not in _TREES or own_codes:
            raise _refusal(f"takes plain decision trees, and forest holds {each!r}")
    if hasattr(fitted, "classes_") and fitted.estimators_[0].n_outputs_ > 1:
        raise _refusal("takes a classifier of one target, and forest has several")
    return bag


def _refusal(fault: str) -> ValueError:
    return ValueError(f"oob_importance {fault}. Pass held-out rows to permutation_importance.")
