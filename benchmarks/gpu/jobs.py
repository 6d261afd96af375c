"""The GPU jobs. Each measures one row of the table."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import cupy
import numpy as np

import gpu_pfi
from benchmarks import jobs, networks
from benchmarks.case import REPEATS, SEED, Job
from benchmarks.gpu import loops
from benchmarks.gpu.measure import median_seconds, timed, with_peak_bytes
from benchmarks.gpu.workload import FEATURES, TREES, Workload
from benchmarks.reference import relative_error
from benchmarks.report import goal
from gpu_pfi.backend.arrays import Array, HostArray, to_device_of, to_host

OPTIONS: dict[str, Any] = {"n_repeats": REPEATS, "seed": SEED, "device": "cuda", "progress": False}
NETWORK_ROWS = 10_000
ALL_PAIRS_ROWS = 100
STACKED_FEATURES = 5


class Timing(NamedTuple):
    result: gpu_pfi.Result
    seconds: float
    peak_bytes: int

    host_result: gpu_pfi.Result
    host_seconds: float


class Rival(NamedTuple):
    name: str
    seconds: float


class Row(NamedTuple):
    work: str
    ours: Timing
    rival: Rival
    target: str
    error: float


def forest_mse(work: Workload) -> Row:
    ours = _time(work.regressor, (work.X, work.y), (work.host_X, to_host(work.y)), metric="mse")
    rival, baseline, scores = _run_cupy_loop(work, "mse")
    target = goal("200x, under 0.1 s", ours.seconds < min(0.1, rival.seconds / 200))
    return Row(_describe(work, "mse"), ours, rival, target, _error(ours, scores, baseline))


def forest_exact(work: Workload) -> Row:
    options: dict[str, Any] = {"metric": "mse", "n_repeats": "exact"}
    ours = _time(work.regressor, (work.X, work.y), (work.host_X, to_host(work.y)), **options)
    rival, _, _ = _run_cupy_loop(work, "mse")

    # All pairs of all rows are out of reach, so the check is on a few: n rotations give each pair.
    X, y = work.X[:ALL_PAIRS_ROWS].copy(), work.y[:ALL_PAIRS_ROWS]
    few = gpu_pfi.permutation_importance(work.regressor, X, y, **OPTIONS | options)
    rotations = (cupy.arange(len(X))[:, None] + cupy.arange(len(X))) % len(X)
    features = [0, FEATURES // 2, FEATURES - 1]
    score = _scorer(work.regressor, loops.cupy_mse(y))
    expected = loops.cupy_loop(score, X, rotations, features).mean(axis=1)
    error = max(
        relative_error(few.scores[features, 0], expected, few.baseline),
        relative_error(ours.host_result.scores, ours.result.scores, ours.result.baseline),
    )
    target = goal("under 0.3 s", ours.seconds < 0.3)
    return Row(_describe(work, "mse, exact"), ours, rival, target, error)


def forest_pairs(work: Workload) -> Row:
    pairs = {first: [first, first + 1] for first in range(0, FEATURES, 2)}
    on_host = work.host_X, to_host(work.y)
    ours = _time(work.regressor, (work.X, work.y), on_host, metric="mse", features=pairs)
    rival, _, _ = _run_cupy_loop(work, "mse")
    halved = Rival("half the CuPy loop's time for single columns", rival.seconds / 2)
    score, shuffled = _scorer(work.regressor, loops.cupy_mse(work.y)), work.X.copy()
    shuffled[:, :2] = work.X[_first_donors(work)[0], :2]
    found = np.array([run.scores[0, 0] for run in (ours.result, ours.host_result)])
    error = relative_error(found, np.full(2, float(score(shuffled))), 0)
    target = goal("under 0.3 s", ours.seconds < 0.3)
    return Row(_describe(work, f"mse, {len(pairs)} groups of two"), ours, halved, target, error)


def forest_auc(work: Workload) -> Row:
    on_host = (work.host_X, to_host(work.labels))
    ours = _time(work.classifier, (work.X, work.labels), on_host, metric="auc")
    rival, baseline, scores = _run_cupy_loop(work, "auc")
    target = goal("under 0.6 s", ours.seconds < 0.6)
    return Row(_describe(work, "auc"), ours, rival, target, _error(ours, scores, baseline))


def network(work: Workload) -> Row:
    import torch

    X, y = (torch.from_dlpack(array[:NETWORK_ROWS].copy()) for array in (work.X, work.y))
    text = f"torch network, two layers of 128; {len(X):,} x {FEATURES}; mse"
    return _against_torch_loop(
        text, networks.Trainer(partial(networks.mlp, first=128)).fit(X, y), X, y, 3
    )


def torch_job(job: Job, target: float, work: Workload) -> Row:
    import torch

    case = job.scaled(rows=NETWORK_ROWS / job.shape[0]).prepare()
    X, y = (torch.as_tensor(each, dtype=torch.float32).cuda() for each in (case.X, case.y))
    return _against_torch_loop(case.work, case.model.cuda(), X, y, target)


def against_cpu(job: Job, work: Workload) -> Row:
    """A CPU job on both devices. A frame stays on the host."""
    case = job.prepare()
    on_host = case.X, case.y
    on_device = (*map(cupy.asarray, on_host),) if isinstance(case.X, np.ndarray) else on_host
    ours, on_cpu = _time(case.model, on_device, on_host, metric=case.metric), case.run()
    rival = Rival("gpu_pfi on the CPU", median_seconds(case.run))
    return Row(case.work, ours, rival, "", _error(ours, on_cpu.scores, on_cpu.baseline))


def tolerance(work: Workload) -> Row:
    X, y, weights = work.X, work.y, 1 / np.arange(1, FEATURES + 1, dtype=np.float32)

    def model(rows: Array) -> Array:
        return rows @ to_device_of(weights, rows)

    ours = _time(model, (X, y), (work.host_X, to_host(y)), metric="mse", tolerance=0.02)
    whole = partial(gpu_pfi.permutation_importance, model, X, y, metric="mse", **OPTIONS)
    rival = Rival("without tolerance", timed(whole)[0])
    error = _error(ours, ours.host_result.scores, ours.host_result.baseline)
    return Row(f"a function; {len(X):,} x {FEATURES}; mse, tolerance=0.02", ours, rival, "", error)


def _against_torch_loop(text: str, network: Any, X: Any, y: Any, gain: float) -> Row:
    import torch

    ours = _time(network, (X, y), (X.cpu().numpy(), y.cpu().numpy()), metric="mse")
    donors = torch.as_tensor(gpu_pfi.permutations(len(X), REPEATS, SEED), device=X.device).long()
    loop = partial(loops.torch_loop, network, X, y, donors)
    baseline, scores = loop()
    rival = Rival("torch loop", median_seconds(loop))
    target = goal(f"{gain}x", rival.seconds >= gain * ours.seconds)
    return Row(text, ours, rival, target, _error(ours, scores, baseline))


def stacked_xgboost(work: Workload) -> Row:
    features = list(range(STACKED_FEATURES))
    options = {"metric": "mse", "engine": "stacked", "features": features}
    ours = _time(work.regressor, (work.X, work.y), (work.host_X, to_host(work.y)), **options)
    predict = partial(work.regressor.get_booster().inplace_predict, work.X)
    predict()
    calls = 1 + len(features) * REPEATS
    rival = Rival(f"{calls} predictions alone, scaled from 1", calls * median_seconds(predict))
    score = _scorer(work.regressor, loops.cupy_mse(work.y))
    scores = loops.cupy_loop(score, work.X, _first_donors(work), features)
    target = goal("adds under 10%", ours.seconds < 1.1 * rival.seconds)
    text = _describe(work, f"mse, {len(features)} features")
    return Row(text, ours, rival, target, _error(ours, scores, float(score(work.X))))


JOBS: dict[str, Callable[[Workload], Row]] = {
    "mse": forest_mse,
    "pairs": forest_pairs,
    "torch-mlp": partial(torch_job, jobs.JOBS["torch-mlp"], 8),
    "exact": forest_exact,
    "auc": forest_auc,
    "network": network,
    "stacked": stacked_xgboost,
    **{
        name: partial(against_cpu, jobs.JOBS[name])
        for name in ("calibrated", "mlp", "mlp-two-layers", "svc", "svr", "neighbours")
    },
    "torch-residual": partial(torch_job, jobs.JOBS["torch-residual"], 1),
    "torch-transformer": partial(torch_job, jobs.JOBS["torch-transformer"], 1),
    "tolerance": tolerance,
    **{
        name: partial(against_cpu, jobs.JOBS[name])
        for name in ("stacking", "own-ratio", "catboost-categories", "forest")
    },
}
"""The most valuable figures first, since a run may be cut short."""


def _time(
    model: Any, on_device: tuple[Any, Any], on_host: tuple[Any, Any], **options: Any
) -> Timing:
    run: Callable[..., Any] = partial(gpu_pfi.permutation_importance, model, **OPTIONS | options)
    peak_bytes, result = with_peak_bytes(partial(run, *on_device))
    seconds = median_seconds(partial(run, *on_device))
    host_result = run(*on_host)
    return Timing(result, seconds, peak_bytes, host_result, median_seconds(partial(run, *on_host)))


@cache
def _run_cupy_loop(work: Workload, metric: str) -> tuple[Rival, float, HostArray]:
    """The loop's time for all repeats, its baseline, and its scores for the first repeat."""
    if metric == "auc":
        score = _scorer(work.classifier, loops.cupy_auc(work.labels))
    else:
        score = _scorer(work.regressor, loops.cupy_mse(work.y))
    loop = partial(loops.cupy_loop, score, work.X, _first_donors(work))
    loop([0, 1])
    baseline_seconds, baseline = timed(partial(score, work.X))
    repeat_seconds, scores = timed(partial(loop, range(FEATURES)))
    rival = Rival("CuPy loop, scaled from 1 repeat", baseline_seconds + REPEATS * repeat_seconds)
    return rival, float(baseline), scores


def _scorer(model: Any, metric: Callable[[Array], Array]) -> Callable[[Array], Array]:
    booster = model.get_booster()
    return lambda X: metric(booster.inplace_predict(X))


def _first_donors(work: Workload) -> Array:
    return cupy.asarray(gpu_pfi.permutations(len(work.X), 1, SEED))


def _error(ours: Timing, scores: HostArray, baseline: float) -> float:
    """Both results against a loop's baseline and its scores for the first repeats."""
    expected = np.append(scores, baseline)
    return max(
        relative_error(np.append(run.scores[:, : scores.shape[1]], run.baseline), expected, 0)
        for run in (ours.result, ours.host_result)
    )


def _describe(work: Workload, scoring: str) -> str:
    return f"XGBoost, {TREES} trees of depth 6; {len(work.X):,} x {FEATURES}; {scoring}"
