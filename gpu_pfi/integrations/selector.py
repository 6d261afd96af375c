"""Cross-validated importances as a scikit-learn estimator and feature selector."""

import copy
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Self, cast

import numpy as np
from sklearn.base import BaseEstimator, MetaEstimatorMixin, is_regressor
from sklearn.feature_selection import SelectorMixin
from sklearn.model_selection import check_cv
from sklearn.utils import check_array, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.cross_validation import cv_importance
from gpu_pfi.cross_validation.fitting import Fitter
from gpu_pfi.cross_validation.ordering import OrderedRows
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.evaluator import prepare
from gpu_pfi.metrics.selection import is_several
from gpu_pfi.models import adapt
from gpu_pfi.options import (
    OPTION_NAMES,
    ROW_OPTIONS,
    OptionKeywords,
    nearest_option,
    repeatable,
    require,
)
from gpu_pfi.pickling import Pickled
from gpu_pfi.results.discoveries import check_fdr


def _delegated(name: str) -> Any:
    """A method of the refitted estimator, which is there only if the estimator has it."""

    def method(self: "PermutationImportance", X: Any, **params: Any) -> Any:
        check_is_fitted(self)
        return getattr(self.estimator_, name)(X, **params)

    method.__name__, method.__doc__ = name, f"`estimator_.{name}`, on all of the columns."
    return available_if(_estimator_has(name))(method)


def _estimator_has(name: str) -> Callable[[Any], bool]:
    return lambda self: hasattr(getattr(self, "estimator_", self.estimator), name)


class PermutationImportance(Pickled, SelectorMixin, MetaEstimatorMixin, BaseEstimator):  # type: ignore[misc]
    """An estimator with cross-validated permutation importances, which selects its features.

    As a step of a pipeline it keeps the columns of `result_.select(fdr)`. Within `RFE`, `RFECV` or
    `SelectFromModel` it stands for `estimator`, with `feature_importances_` from held-out rows.

    Parameters
    ----------
    estimator, cv
        As in `cv_importance`, but for a list of fitted models. Where y or a feature follows the
        order of the rows, a number gives random folds; for rows in time, pass their splitter.
    fdr
        The false discovery rate of `get_support` and `transform`. Changing it needs no new fit.
    **options
        Those of `cv_importance`, with one metric. Unless given, `seed` is 0, and the metric
        of several targets' regression is "mse". Groups in `features` are kept or dropped whole,
        and must cover every column. `sample_weight`, `within`, `clusters` and `offset` are best
        passed to `fit`, where they can follow a split of the rows.

    Attributes
    ----------
    result_
        The `Result` of `cv_importance`.
    feature_importances_
        (columns,): the mean importances, clipped at 0 since `RFE` and `SelectFromModel` ignore the
        sign. A column has the largest importance among its groups.
    estimator_
        A clone that is fitted on all rows and all columns. `predict`, `predict_proba`,
        `decision_function`, `score` and `classes_` are its own.
    n_features_in_, feature_names_in_
        As in scikit-learn.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.linear_model import Ridge
    >>> from sklearn.pipeline import make_pipeline
    >>> random = np.random.default_rng(0)
    >>> X = random.normal(size=(300, 6))
    >>> y = X[:, 1] - X[:, 4] + random.normal(size=300)
    >>> model = make_pipeline(PermutationImportance(Ridge(), fdr=0.05), Ridge()).fit(X, y)
    >>> model[0].get_feature_names_out().tolist()
    ['x1', 'x4']
    """

    __metadata_request__fit: ClassVar[dict[str, None]] = dict.fromkeys(ROW_OPTIONS)
    """This gives `set_fit_request`, for scikit-learn's routing of metadata."""

    def __init__(self, estimator: Any, cv: Any = 5, fdr: float = 0.1, **options: Any) -> None:
        self.estimator, self.cv, self.fdr, self._options = estimator, cv, fdr, options

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters, with the options that were given."""
        return dict(super().get_params(deep)) | self._options

    def set_params(self, **params: Any) -> Self:
        """Set parameters, the estimator's as `estimator__name`, and any of the options."""
        options = {key: params.pop(key) for key in {*OPTION_NAMES, *self._options} & set(params)}
        self._options = self._options | options
        super().set_params(**params)
        return self

    def fit(self, X: Any, y: Any, **params: Any) -> Self:
        """Fit on all rows, and find the importances.

        `params` are `sample_weight`, `within`, `clusters` and `offset`, as in `cv_importance`. A
        weight of 2 is no copy of a row: a copy would count as new evidence.
        """
        check_fdr(self.fdr)
        is_one = not isinstance(self.estimator, list | tuple)
        require(is_one, "estimator", "a list", "one estimator, or the list to cv_importance")
        options = self._options_with(params)
        if isinstance(y, str):
            raise ValueError("y names a column, which transform would lack. Pass its values.")
        if not hasattr(X, "columns"):
            lenient = {"accept_sparse": True, "dtype": None, "ensure_all_finite": False}
            X = check_array(X, ensure_min_samples=2, **lenient)
        validate_data(self, X, y, skip_check_array=True)
        data = prepare(X, y, options)
        groups = _checked_groups(data)
        fitter = Fitter(self.estimator, data, X, y)
        self.estimator_ = fitter.fit(np.arange(data.n_rows))
        several = is_regressor(self.estimator) and data.row_data.y.shape[1] > 1
        if several and not adapt(self.estimator_).off_scale:  # Survival times are one target.
            options.setdefault("metric", "mse")  # The mean of several RMSEs has no interval.
        try:
            self.result_ = cv_importance(self.estimator, X, y, self.cv, **options)
        except OrderedRows:  # scikit-learn requires its estimators to accept sorted rows.
            kind = type(check_cv(self.cv, fitter.y, classifier=fitter.is_classifier))
            shuffled = kind(self.cv, shuffle=True, random_state=options["seed"] % 2**32)
            self.result_ = cv_importance(self.estimator, X, y, shuffled, **options)
        self._groups = dict(zip(data.names, groups, strict=True))
        self.feature_importances_ = np.zeros(len(data.table.names))
        for group, importance in zip(groups, self.result_.importances_mean, strict=True):
            np.fmax.at(self.feature_importances_, group, importance)
        return self

    def _options_with(self, params: dict[str, Any]) -> Any:
        options = {"seed": 0} | self._options
        for name, values in params.items():
            if name not in ROW_OPTIONS:
                raise TypeError(f"fit takes no {name!r}. {nearest_option(name, ROW_OPTIONS)}")
            if values is not None and options.get(name) is not None:
                raise ValueError(f"{name} was given to the constructor and to fit. Pass it once.")
            options[name] = options.get(name) if values is None else values
        metric = options.get("metric")
        require(not is_several(metric), "metric", metric, "the one metric to select by")
        return repeatable(cast(OptionKeywords, options))

    def _get_support_mask(self) -> HostArray:
        check_is_fitted(self)
        mask = np.zeros(len(self.feature_importances_), bool)
        for feature in self.result_.select(self.fdr):
            mask[self._groups[feature]] = True
        reasons = self.result_.interval_reasons or {}
        if len(reasons) == len(self._groups):  # scikit-learn's own warning would blame noise.
            first = next(iter(reasons.values()))
            warnings.warn(f"No feature has an interval, so none is kept. {first}", stacklevel=2)
        return mask

    predict = _delegated("predict")
    predict_proba = _delegated("predict_proba")
    decision_function = _delegated("decision_function")

    @available_if(_estimator_has("score"))  # type: ignore[untyped-decorator]
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """`estimator_.score`, on all of the columns."""
        check_is_fitted(self)
        if (self.result_.options or {}).get("offset") is not None:
            raise ValueError(
                "score would leave out the offset that this estimator was fitted with, so RFECV or "
                "a search would choose by wrong predictions. Select with RFE or get_support, or "
                "score estimator_ with the rows' offset yourself."
            )
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        return self.estimator_.score(X, y, **weights)

    @property
    def classes_(self) -> Any:
        """Those of `estimator_`."""
        return self.estimator_.classes_

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "feature_importances_")

    def __sklearn_tags__(self) -> Any:
        tags, own = super().__sklearn_tags__(), copy.deepcopy(get_tags(self.estimator))
        for name in "estimator_type", "classifier_tags", "regressor_tags":
            setattr(tags, name, getattr(own, name))
        tags.input_tags, tags.target_tags = own.input_tags, own.target_tags
        tags.target_tags.required = True
        return tags


def _checked_groups(data: Dataset) -> list[HostArray]:
    table = data.table
    if len(missing := np.setdiff1d(np.arange(len(table.names)), np.concatenate(data.groups))):
        raise ValueError(
            f"features leaves out the columns {[table.names[at] for at in missing[:5]]}, so they "
            "could be neither kept nor dropped. Give every column a place in it."
        )
    return data.groups
