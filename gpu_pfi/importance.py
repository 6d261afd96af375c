"""The main function, and the donors that it uses."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Literal, Unpack, overload

import numpy as np

from gpu_pfi.backend.arrays import HostArray
from gpu_pfi.backend.devices import Device
from gpu_pfi.evaluation import Evaluation
from gpu_pfi.evaluation.reporting import as_asked
from gpu_pfi.evaluator import OneMetric, SeveralMetrics
from gpu_pfi.options import OptionsButMetric, is_whole, require
from gpu_pfi.results import Comparison, Result
from gpu_pfi.shuffles.donors import Shuffles


@overload
def permutation_importance(
    model: Any, X: Any, y: Any, *, metric: OneMetric = "auto", **options: Unpack[OptionsButMetric]
) -> Result: ...


@overload
def permutation_importance(
    model: Any, X: Any, y: Any, *, metric: SeveralMetrics, **options: Unpack[OptionsButMetric]
) -> Comparison: ...


def permutation_importance(
    model: Any,
    X: Any,
    y: Any,
    *,
    metric: Any = "auto",
    n_repeats: int | Literal["exact"] = 10,
    n_samples: float | None = None,
    features: Iterable[Hashable] | Mapping[Any, Any] | None = None,
    sample_weight: Any = None,
    pos_label: Hashable = None,
    conditional: bool = False,
    confidence: float | None = None,
    per_row: bool = False,
    seed: int | None = None,
    device: str = "auto",
    engine: Literal["auto", "stacked", "forest", "linear"] = "auto",
    batch_size: int | None = None,
    n_jobs: int | None = None,
    memory_limit: float | None = None,
    progress: bool | Literal["auto"] = "auto",
) -> Result | Comparison:
    """How much worse a model gets when each feature is shuffled.

    Parameters
    ----------
    model
        A fitted estimator, pipeline, Booster, torch module, function or `Predictor`.
    X
        An array, frame or sparse matrix of shape (rows, columns), on the host or a GPU.
    y
        The targets, paired with X by position; or the name of a column of X.
    metric
        A name, a `Metric` or a scikit-learn scorer; a list or dict of them shares one pass.
        "auto" is "rmse" for regression, "auc" for two classes and "logloss" for more.
    n_repeats
        How many shuffles; or "exact", the limit of infinitely many.
    n_samples
        A number or fraction of the rows, drawn once. None or -1 is every row.
    features
        Names or positions; or `{"name": [columns]}` for groups, which may overlap.
    sample_weight
        A weight for each row. It stays with the row that receives a value.
    pos_label
        The class to score against the rest. With two classes, by default the model's second.
    conditional
        Shuffle a feature only among rows that resemble each other in the other features.
    confidence
        A level such as 0.95 fills `result.interval`.
    per_row
        Fills `result.row_importances`.
    seed
        None or -1 draws one; `result.seed` repeats the run.
    device
        "auto", "cpu", "cuda" or one such as "cuda:1".
    engine
        "auto", "stacked", "forest" or "linear". Naming one that cannot serve raises.
    batch_size
        The most rows in one call of the model. Passing it says that each row is predicted
        independently of the others, which lets a function or a custom step be called faster.
    n_jobs
        How many cores to use; None and -1 are all. A number also lets a model or scorer that
        threads cannot share be copied to that many processes.
    memory_limit
        Bytes of working memory. By default half of what is free.
    progress
        "auto" shows a bar on long runs in a terminal or notebook.

    Returns
    -------
    Result, or a Comparison where `metric` is a list or a dict.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(100, 2))
    >>> result = permutation_importance(lambda X: 3 * X[:, 1], X, 3 * X[:, 1], metric="mse")
    >>> result.to_frame()["percentage"].to_dict()
    {1: 100.0, 0: 0.0}
    """
    evaluation = Evaluation.of(
        X,
        y,
        metric=metric,
        n_repeats=n_repeats,
        n_samples=n_samples,
        features=features,
        sample_weight=sample_weight,
        pos_label=pos_label,
        conditional=conditional,
        confidence=confidence,
        per_row=per_row,
        seed=seed,
        device=device,
        engine=engine,
        batch_size=batch_size,
        n_jobs=n_jobs,
        memory_limit=memory_limit,
        progress=progress,
    )
    return as_asked(evaluation.evaluate(evaluation.read(model)), metric)


def permutations(n_rows: int, n_repeats: int, seed: int) -> HostArray:
    """The donors that a run uses: in repeat `r`, row `i` takes its value from row `table[r, i]`.

    Examples
    --------
    >>> permutations(5, 3, seed=0).shape
    (3, 5)
    """
    require(is_whole(n_rows, 1), "n_rows", n_rows, "a whole number from 1 up")
    require(is_whole(n_repeats, 1), "n_repeats", n_repeats, "a whole number from 1 up")
    require(is_whole(seed, 0), "seed", seed, "a whole number from 0 up, such as result.seed")
    shuffles = Shuffles(int(n_rows), int(n_repeats), int(seed), Device())
    return np.asarray(shuffles.table(np.arange(n_repeats), slice(0, int(n_rows))))
