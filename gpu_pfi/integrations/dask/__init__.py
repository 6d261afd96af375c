"""Permutation importance on a Dask cluster: many machines or, with dask-cuda, many GPUs."""

from functools import partial
from typing import Any, Unpack, overload

from gpu_pfi.evaluator import OneMetric, SeveralMetrics, evaluator_of
from gpu_pfi.integrations import installed_by
from gpu_pfi.options import OptionKeywords, OptionsButMetric, checked_options
from gpu_pfi.results import Comparison, Result

with installed_by("dask[array,dataframe,distributed]"):
    from distributed import Client, get_client

    from gpu_pfi.integrations.dask.cluster import outline, refuse_unserved, run_on_cluster
    from gpu_pfi.integrations.dask.partitions import Partitions
    from gpu_pfi.integrations.dask.tasks import Tasks

__all__ = ["permutation_importance"]


@overload
def permutation_importance(
    model: Any,
    X: Any,
    y: Any,
    *,
    client: Client | None = None,
    metric: OneMetric = "auto",
    **options: Unpack[OptionsButMetric],
) -> Result: ...


@overload
def permutation_importance(
    model: Any,
    X: Any,
    y: Any,
    *,
    client: Client | None = None,
    metric: SeveralMetrics,
    **options: Unpack[OptionsButMetric],
) -> Comparison: ...


def permutation_importance(
    model: Any, X: Any, y: Any, *, client: Client | None = None, **options: Unpack[OptionKeywords]
) -> Result | Comparison:
    """`gpu_pfi.permutation_importance` for data that is spread over a cluster's workers.

    Shuffles span all partitions, so a seed gives the result that it gives on one machine, however
    the rows are sorted or divided. The model is sent once to each worker.

    Parameters
    ----------
    model
        As on one machine. It must pickle, and predict each row independently of the others.
    X
        A Dask array or data frame, on the host or on GPUs. It is computed once, and must fit in
        the memory of all workers together. A few rows come to the client, which for data on
        GPUs needs a GPU too.
    y
        The name of a column of X; or a Dask collection or an array, paired with X by position.
    client
        By default the current one.
    **options
        Those of `gpu_pfi.permutation_importance`, but for `conditional`, `confidence`, `per_row`,
        `tolerance`, `time_limit`, `within`, `clusters`, `offset`, `axis` and metrics that call the
        model. `sample_weight` may be a Dask collection. `memory_limit` and `n_jobs` are for each
        worker, and `device="cuda"` is each worker's own GPU.

    Returns
    -------
    Result, or a Comparison where `metric` is a list or a dict.

    Examples
    --------
    >>> from dask_cuda import LocalCUDACluster  # doctest: +SKIP
    >>> with LocalCUDACluster() as cluster, Client(cluster) as client:  # doctest: +SKIP
    ...     result = permutation_importance(model, frame, "target", client=client)
    """
    if not isinstance(client, Client | None):
        raise TypeError(f"client={client!r} is not a distributed.Client. Pass Client(cluster).")
    checked = checked_options(options)
    refuse_unserved(checked)
    with Tasks(client or get_client()) as tasks:
        partitions = Partitions(tasks, X, y, checked)
        run = partial(run_on_cluster, tasks, partitions, model)
        return evaluator_of(outline(partitions, checked), run)(model)
