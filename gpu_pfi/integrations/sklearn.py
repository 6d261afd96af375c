"""scikit-learn's `permutation_importance` on this library's engines, and a feature selector."""

import copy
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from numbers import Integral
from typing import Any

import numpy as np
from joblib import effective_n_jobs
from sklearn import inspection
from sklearn.metrics import check_scoring
from sklearn.utils import Bunch, _safe_indexing, check_array, check_random_state
from sklearn.utils._param_validation import HasMethods, Hidden, validate_params
from sklearn.utils.random import sample_without_replacement

from gpu_pfi.backend.arrays import HostArray, is_sparse
from gpu_pfi.backend.devices import Device
from gpu_pfi.backend.threads import ONE_BLAS_THREAD
from gpu_pfi.data import Table, as_table
from gpu_pfi.data.conversion import is_frame
from gpu_pfi.data.dataset import Dataset
from gpu_pfi.data.targets import Unscorable
from gpu_pfi.engines.composed.builder import forms_in
from gpu_pfi.engines.stacked.calling import Call, Caller, answer_shuffles
from gpu_pfi.errors import NotFinite, describe, warn_of_fallback
from gpu_pfi.evaluator import by_metric, evaluator_of
from gpu_pfi.execution.setup import bind_metrics, parse_model
from gpu_pfi.integrations.as_estimator import as_estimator
from gpu_pfi.integrations.selector import PermutationImportance
from gpu_pfi.metrics.base import Unsuited
from gpu_pfi.metrics.sklearn_scorers import scorers_of_predictions
from gpu_pfi.models import Predictor
from gpu_pfi.models.adapters.columns import fitted_columns
from gpu_pfi.models.forms import Forest, Linear
from gpu_pfi.models.recognition import may_use_gpu
from gpu_pfi.options import checked_options, count_cores
from gpu_pfi.results import Result
from gpu_pfi.shuffles.donors import GivenDonors

__all__ = ["PermutationImportance", "permutation_importance"]

# A pickle names a class by its module, and only this one's name is sure to stay.
PermutationImportance.__module__ = __name__

_THEIRS = inspection.permutation_importance._skl_parameter_constraints
# What we accept besides is hidden, so that the errors read as scikit-learn's.
_CONSTRAINTS = _THEIRS | {
    "estimator": [*_THEIRS["estimator"], Hidden(HasMethods(["predict"])), Hidden(Predictor)],
    "X": [*_THEIRS["X"], Hidden("sparse matrix")],
}


@validate_params(_CONSTRAINTS, prefer_skip_nested_validation=True)  # type: ignore[untyped-decorator]
def permutation_importance(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    scoring: Any = None,
    n_repeats: int = 5,
    n_jobs: int | None = None,
    random_state: Any = None,
    sample_weight: Any = None,
    max_samples: float = 1.0,
) -> Any:
    """`sklearn.inspection.permutation_importance`: its arguments, its errors and its numbers.

    With `max_samples`, the baseline is scored on the same rows as the shuffles, where scikit-learn
    scores it on all rows. So a feature that the model does not use gets 0.

    It also takes what scikit-learn's fails on: a Polars frame with its names, a sparse matrix, an
    array of more dimensions, whose last axis holds the features, and a Booster or `Predictor`. For
    those two, `scoring=None` is R² or accuracy, as for an estimator.

    Named scorers, those from `make_scorer` and the usual `score` methods run on the engines. Any
    other scorer is called on each shuffled X, in `n_jobs` of joblib's workers.

    Returns
    -------
    A Bunch of `importances` (features, repeats), `importances_mean` and `importances_std`; or,
    for several scorers, a dict of them.

    Examples
    --------
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> X, y = [[0, 7], [1, 7]] * 10, [0, 1] * 10
    >>> result = permutation_importance(DecisionTreeClassifier().fit(X, y), X, y, random_state=0)
    >>> (result.importances_mean > 0).tolist()
    [True, False]
    """
    model, X = estimator, _checked(X, estimator, scoring, y)
    rows, donors = _draw(random_state, X.shape[0], max_samples, n_repeats)

    # A table's names are distinct, so repeated ones are taken off and put back for each call.
    repeated = X.columns if hasattr(X, "iloc") and not X.columns.is_unique else None
    table = as_table(X if repeated is None else X.set_axis(range(X.shape[1]), axis=1))
    if not hasattr(model, "fit"):
        parsed = parse_model(model, Dataset.checked(table, y, checked_options({})))
        estimator, scoring = as_estimator(parsed.model, scoring)
    if rows is not None:
        table = table.take(rows)
        y, sample_weight = (
            None if each is None else _safe_indexing(each, rows) for each in (y, sample_weight)
        )
    scorer = check_scoring(estimator, scoring=scoring)
    score = partial(_score, scorer, estimator, y, sample_weight, repeated)
    groups = list(np.arange(len(table.names))[:, None])
    n_workers = effective_n_jobs(n_jobs)
    if n_jobs is not None and n_jobs < 0:
        n_workers = min(n_workers, count_cores())
    caller = Caller(score, table, 1 if n_workers > 1 and may_use_gpu(model) else n_workers)

    @cache
    def score_baseline() -> Any:
        """It raises scikit-learn's own errors, and is what the engines must agree with."""
        return caller.alone(Call(slice(0, table.n_rows)))

    results, failure = None, None
    try:
        scorers = scorers_of_predictions(scorer, estimator, y, sample_weight)
        if scorers and repeated is None:
            data = table, y, sample_weight, donors
            results = _on_engines(model, data, scorers, n_workers, score_baseline)
    except (NotFinite, Unscorable, Unsuited):
        pass  # scikit-learn scores these all the same, if only as NaN.
    except Warning:
        raise  # The user has asked for warnings to be errors.
    except Exception as error:
        failure = describe(error)
    several = isinstance(score_baseline(), dict)
    baselines = score_baseline() if several else {None: score_baseline()}

    if results and all(
        np.isclose(result.baseline, baselines[name], rtol=1e-5, atol=1e-6, equal_nan=True)
        for name, result in results.items()
    ):
        found = {name: result.importances for name, result in results.items()}
    else:
        shuffles = answer_shuffles(caller, groups, GivenDonors(donors, Device()))
        scores = [score for some in shuffles for score in some]
        # An error of the model's or the scorer's own has come again by now, so this one is ours.
        if failure or results:
            cause = failure or "their baseline differs from the scorer's"
            warn_of_fallback(
                f"The scorer was called on each shuffle, as the engines failed: {cause}"
            )
        found = {}
        for name, before in baselines.items():
            after = np.array([each[name] for each in scores] if several else scores)
            found[name] = before - after.reshape(len(groups), n_repeats, *after.shape[1:])
    bunches = {
        name: Bunch(
            importances_mean=each.mean(axis=1), importances_std=each.std(axis=1), importances=each
        )
        for name, each in found.items()
    }
    return bunches if several else bunches[None]


def _checked(X: Any, estimator: Any, scoring: Any, y: Any) -> Any:
    """X as scikit-learn would score it, or as it is where scikit-learn's array would not serve."""
    to_array = partial(check_array, ensure_all_finite="allow-nan", dtype=None, allow_nd=True)
    if hasattr(X, "iloc") or is_sparse(X):
        return X
    if not is_frame(X):
        return to_array(X)
    if not hasattr(estimator, "fit") or fitted_columns(estimator)[0] is not None:
        return X
    try:
        array = to_array(X)
        check_scoring(estimator, scoring=scoring)(estimator, array.copy(), copy.copy(y))
    except Exception:  # If the frame is not what the model lacked, the error comes again.
        return X
    return array


def _draw(
    random_state: Any, n_rows: int, max_samples: float, n_repeats: int
) -> tuple[HostArray | None, HostArray]:
    """The rows that scikit-learn samples, if it does, and its donors among them.

    It starts every column from one seed. Each repeat shuffles the last order again, and applies
    that order to the column as the last repeat left it.
    """
    generator = np.random.RandomState(check_random_state(random_state).randint(2**31))
    count = int(max_samples if isinstance(max_samples, Integral) else max_samples * n_rows)
    if count > n_rows:
        raise ValueError("max_samples must be <= n_samples")
    rows = None
    if count < n_rows:
        rows = sample_without_replacement(n_rows, count, random_state=generator)
    order, donors = np.arange(count), np.empty((n_repeats, count), np.int64)
    for repeat in range(n_repeats):
        generator.shuffle(order)
        donors[repeat] = donors[repeat - 1][order] if repeat else order
    return rows, donors


def _weighted(sample_weight: Any) -> dict[str, Any]:
    return {} if sample_weight is None else {"sample_weight": copy.copy(sample_weight)}


def _score(scorer: Any, estimator: Any, y: Any, sample_weight: Any, names: Any, X: Any) -> Any:
    X = X if names is None else X.set_axis(names, axis=1)
    return scorer(estimator, X, copy.copy(y), **_weighted(sample_weight))


def _on_engines(
    estimator: Any,
    given: tuple[Table, Any, Any, HostArray],
    scorers: dict[Hashable, Any],
    n_jobs: int,
    score_baseline: Callable[[], object],
) -> dict[Hashable, Result] | None:
    """Each scorer's result; None where calling the scorers is the way to scikit-learn's."""
    table, y, weights, donors = given
    options = {"metric": scorers, "sample_weight": weights, "n_jobs": n_jobs}
    checked = checked_options(options | {"n_repeats": len(donors), "seed": 0})
    try:
        data = replace(Dataset.checked(table, y, checked), given_donors=donors)
        evaluator, parsed = evaluator_of(data), parse_model(estimator, data)
        bound = bind_metrics(parsed.model, data, Device())
    except (TypeError, ValueError):
        return None  # scikit-learn accepts more, such as one row or negative weights.
    # The engines run a metric that is not built in on one thread, and workers on all.
    on_one_thread = not all(each.thread_safe for each in bound)
    forests = (form for form in forms_in(parsed, table.names) if isinstance(form, Forest))
    if n_jobs > 1 and on_one_thread and not any(forests):
        return None
    # Score the baseline first, so that bad input raises scikit-learn's own error. BLAS threads
    # would spin on for 0.1 s afterwards, beside a fast engine's own.
    with ONE_BLAS_THREAD.held() if isinstance(parsed.form, Linear) else nullcontext():
        score_baseline()
    return by_metric(evaluator(parsed))
