"""The entry points, each a few lines over `Evaluator`."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

import numpy as np

from gpu_pfi.backend.arrays import HostArray, to_host
from gpu_pfi.backend.devices import Device
from gpu_pfi.backend.memory import Budget
from gpu_pfi.data import Swap
from gpu_pfi.data.regions import is_region
from gpu_pfi.data.targets import check_labels
from gpu_pfi.engines.row_inputs import WithOffset
from gpu_pfi.evaluator import OneMetric, SeveralMetrics, evaluator_of, prepare
from gpu_pfi.execution.setup import memory_limit, parse_model, table_for
from gpu_pfi.models import Output
from gpu_pfi.models.offsets import check_offset
from gpu_pfi.options import (
    OPTION_NAMES,
    EngineName,
    OptionKeywords,
    OptionsButMetric,
    is_whole,
    require,
)
from gpu_pfi.results import Comparison, Result
from gpu_pfi.shuffles.choice import choose_shuffles, sampled
from gpu_pfi.shuffles.donors import Shuffles

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@overload
def permutation_importance(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    metric: OneMetric = "auto",
    **options: Unpack[OptionsButMetric],
) -> Result: ...


@overload
def permutation_importance(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    metric: SeveralMetrics,
    **options: Unpack[OptionsButMetric],
) -> Comparison: ...


def permutation_importance(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    metric: Any = "auto",
    n_repeats: int | Literal["exact"] = 10,
    n_samples: float | None = None,
    features: Iterable[Hashable] | Mapping[Any, Any] | None = None,
    feature_names: Iterable[Hashable] | None = None,
    axis: int = -1,
    sample_weight: Any = None,
    within: Any = None,
    clusters: Any = None,
    offset: Any = None,
    pos_label: Hashable = None,
    conditional: bool = False,
    confidence: float | None = None,
    per_row: bool = False,
    tolerance: float | None = None,
    time_limit: float | None = None,
    seed: int | None = None,
    device: str = "auto",
    engine: EngineName = "auto",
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
        An array, frame or sparse matrix of shape (rows, columns), on the host or a GPU. An array
        may have more dimensions, and of one from h5py or zarr only the sampled rows are read.

        Or a dict or tuple of these, whose parts keep their own types. A part with one dimension is
        the feature `key`, and others give `"key[column]"`. A tuple's keys are 0, 1, ... or its
        fields. A torch module gets `*X`, or `**X` where the keys are its parameters; any other
        model gets the same kind of dict or tuple.

        Or a torch DataLoader of `(inputs, y)` or `(a, b, y)`. It is gathered once, keeping only
        `n_samples` rows (all under `within`). Its random state and torch's are left as they were.
    y
        The targets, paired with X by position; or the name of a column of X. Leave it out for a
        DataLoader, unless its batches are dicts: it is then the key of their targets.
    metric
        A name, a `Metric` or a scikit-learn scorer; a list or dict of them shares one pass.
        For regression: "mse", "rmse", "mae", "r2", "poisson", "gamma", "tweedie" and "pinball".
        The last two take a power or quantile, as in "tweedie@1.5", or else the model's own.
        From probabilities or decisions: "auc", "pr_auc", "logloss", "brier". From labels:
        "accuracy", "balanced_accuracy", "precision", "recall", "f1", "mean_per_class_error".
        For rankers: "ndcg" or "ndcg@10", with the queries as `clusters`. For survival: "c_index",
        with y as (time, event), or as times that are negative where censored. "auto" is the last
        two for those models, "rmse" for regression, "auc" for two classes, "logloss" for more or
        for several labels, and "accuracy" for a classifier that has only labels.
    n_repeats
        How many shuffles; or "exact", the limit of infinitely many.
    n_samples
        A number or fraction of the rows, drawn once. None or -1 is every row.
    features
        Names or positions; or `{"name": [columns]}` for groups, which may overlap. A key of X
        stands for its whole part. A group may be a region: an index into one row, such as
        `numpy.s_[18:, :]`, or a boolean mask of a row's shape. A bare number is always a column.
    feature_names
        A name for each column of an array, or of all parts in turn. The model does not see them.
    axis
        The axis of X that holds the features, such as 1 for the channels of (rows, channels,
        height, width). In a dict or tuple it is for the parts with more than two dimensions.
    sample_weight
        A weight for each row. It stays with the row that receives a value.
    within
        A label for each row, such as a date or site: shuffle only among rows that share it.
        A row takes another row's value, and keeps its own only if no other has its label.
    clusters
        A label for each row, such as a customer or query: intervals count clusters, folds keep
        them whole, and ranking metrics average over them.
    offset
        A margin for each row: XGBoost's `base_margin`, LightGBM's `init_score` or CatBoost's
        `baseline`. It stays with the row that receives a value.
    pos_label
        The class to score against the rest. With two classes, by default the model's second.
    conditional
        Shuffle a feature only among rows that resemble each other in the other features.
    confidence
        A level such as 0.95 fills `result.interval`.
    per_row
        Fills `result.row_importances`.
    tolerance
        Draw rows at random, and stop each feature once the half-width of its interval is below
        this share of the largest importance. The result has one column and an interval.
    time_limit
        Seconds after which such a run returns what it has.
    seed
        None or -1 draws one; `result.seed` repeats the run.
    device
        "auto", "cpu", "cuda" or one such as "cuda:1".
    engine
        "auto", "forest", "linear", "network", "kernel", "neighbours" or "stacked". Naming one that
        cannot serve raises.
    batch_size
        The most rows in one call of the model. Passing it says that each row is predicted
        independently of the others, which lets a function or a custom step be called faster.
    n_jobs
        How many cores to use; None and -1 are all. A number also lets a model or scorer that
        threads cannot share be copied to that many processes.
    memory_limit
        Bytes of working memory. By default at most half of what is free.
    progress
        "auto" shows a bar on long runs in a terminal or notebook.

    Returns
    -------
    Result, or a Comparison where `metric` is a list or a dict. `result.to_frame()` is a table of
    the importances, largest first, and `result.plot()` draws them.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(100, 2))
    >>> result = permutation_importance(lambda X: 3 * X[:, 1], X, 3 * X[:, 1], metric="mse")
    >>> result.to_frame()["percentage"].to_dict()
    {1: 100.0, 0: 0.0}
    """
    arguments = locals()
    options: Any = {name: arguments[name] for name in OPTION_NAMES}
    return evaluator_of(sampled(prepare(X, y, options)))(model)


def permutations(n_rows: int, n_repeats: int, seed: int) -> HostArray:
    """The donors that a run uses: in repeat `r`, row `i` takes its value from row `table[r, i]`.

    Parameters
    ----------
    n_rows, n_repeats, seed
        Those of the run: `result.n_rows`, its number of repeats, and `result.seed`.

    Returns
    -------
    An int64 array of shape (n_repeats, n_rows), each row of which is a permutation.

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


def plot_permuted(
    model: Any,
    X: Any,
    y: Any = None,
    feature: Any = None,
    *,
    feature_names: Iterable[Hashable] | None = None,
    axis: int = -1,
    n_samples: float | None = 5000,
    within: Any = None,
    offset: Any = None,
    seed: int | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Actual against predicted, before and after one feature (or a list of them) is shuffled.

    For a classifier it shows the probability given to each row's own class.

    Parameters
    ----------
    model, X, y, feature_names, axis, n_samples, within, offset, seed
        As in `permutation_importance`. A plain function must be wrapped in a `Predictor`.
    feature
        The name or position of a column, a list of them to shuffle together, the key of a part of
        X, or a region.
    ax
        The matplotlib axes to draw on, which are returned. By default those of a new figure.

    Examples
    --------
    >>> plot_permuted(model, X, y, "income").figure.savefig("income.png")  # doctest: +SKIP
    """
    from gpu_pfi.results.plots import draw_permuted

    require(feature is not None, "feature", feature, "the name or position of a column")
    features: Any = {"region": feature} if is_region(feature, (1,)) else [feature]
    if isinstance(feature, list):
        features = {" + ".join(map(str, feature)): feature}
    options: OptionKeywords = {"features": features, "feature_names": feature_names, "axis": axis}
    options |= {"n_samples": n_samples, "within": within, "offset": offset, "seed": seed}
    data = sampled(prepare(X, y, options | {"n_repeats": 1}))
    adapted = parse_model(model, data).model
    if adapted.off_scale:
        raise ValueError(
            f"plot_permuted cannot set this model's output against y: {adapted.off_scale}. Pass "
            "gpu_pfi.Predictor(model, output='value', forward=...), where forward(model, X) "
            "estimates y."
        )
    if adapted.classes is not None:
        check_labels(data.labels(), adapted.classes)
    targets = data.targets(adapted.classes, Device())
    output: Output = "probability" if targets.classes else "value"
    if targets.n_targets > 1 or output not in adapted.outputs:
        raise ValueError(
            "plot_permuted needs one target, and a model that predicts its value or the "
            "probability of each of its classes. permutation_importance serves other models."
        )
    table, rows = table_for(adapted, data), slice(0, data.table.n_rows)
    shuffles = choose_shuffles(data, Device(), Budget(memory_limit(data, Device())))
    donors = shuffles.draw(shuffles.variants(np.arange(1))).donors(rows)
    swap = Swap(rows, data.groups[0], donors[0])
    predict: Callable[..., Any] = adapted.predict
    if (margins := data.row_data.offset) is not None:
        check_offset(adapted, margins)
        predict = partial(WithOffset(adapted), offset=to_host(margins))
    actual, shown = targets.truth[0], []
    for swaps in ([], [swap]):
        with table.stack(rows).swapped(swaps) as shuffled, adapted.predicting():
            values = to_host(predict(shuffled, frozenset([output]))[output]).copy()
        if not targets.classes and values.shape[1] > 1:
            raise ValueError(
                f"The model predicts {values.shape[1]} values a row, and plot_permuted shows one. "
                "Pass gpu_pfi.Predictor(model, output='value', forward=...), where "
                "forward(model, X) returns y's alone."
            )
        if targets.classes and values.shape[1] == 1:
            values = np.hstack([1 - values, values])
        shown.append(values[np.arange(len(values)), actual if targets.classes else 0])
    return draw_permuted(actual, *shown, feature=data.names[0], classes=adapted.classes, ax=ax)
