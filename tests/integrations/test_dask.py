"""A cluster of worker processes gives what one machine gives."""

import os
import threading
import time
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor, VotingClassifier
from sklearn.feature_selection import RFE
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import gpu_pfi
from tests.support import reference
from tests.support.paths import calls_of

distributed = pytest.importorskip("distributed")

import dask  # noqa: E402
import dask.array as da  # noqa: E402
import dask.dataframe as dd  # noqa: E402

from gpu_pfi.integrations.dask import cluster, permutation_importance  # noqa: E402
from gpu_pfi.integrations.dask.tasks import Tasks  # noqa: E402

pytestmark = pytest.mark.xdist_group("dask")

LENGTHS = (0, 700, 1, 0, 299, 500)
N_ROWS = sum(LENGTHS)
OPTIONS = {"n_repeats": 3, "seed": 5, "device": "cpu", "progress": False}


@pytest.fixture(scope="module")
def client():
    with (
        # A dead worker's peers go on calling it for this long.
        dask.config.set({"distributed.comm.timeouts.connect": "5s"}),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            protocol="tcp",
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # its usual port may be taken
        ) as workers,
        distributed.Client(workers, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def data():
    """Sorted by the target, so that shuffles within partitions would find far too little."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(N_ROWS, 4)).round(1)
    y = 2 * X[:, 0] + X[:, 1] * X[:, 2] + rng.normal(size=N_ROWS)
    order = np.argsort(y)
    weights = rng.uniform(size=N_ROWS)
    weights[700:1000] = 0  # two whole partitions
    return X[order], y[order], weights


def as_array(values, lengths=LENGTHS):
    return da.from_array(values, chunks=(lengths, *values.shape[1:]))


def as_frame(frame, change=lambda part: part):
    parts = [change(frame.iloc[a:b]) for a, b in pairwise(np.cumsum([0, *LENGTHS]))]
    delayed = [dask.delayed(part, traverse=False) for part in parts]
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_delayed(delayed, meta=parts[1].iloc[:0], verify_meta=False)


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, gpu_pfi.Comparison):
        assert list(found) == list(expected)
        for key in expected:
            assert_same(found[key], expected[key])
        return
    assert np.abs(expected.importances).max() > 1e-3, "a trivial case"
    np.testing.assert_allclose(found.baseline, expected.baseline, rtol=1e-10)
    np.testing.assert_allclose(found.scores, expected.scores, rtol=1e-10)
    np.testing.assert_array_equal(found.rows, expected.rows)
    for name in ("features", "metric", "n_rows", "seed", "engine", "engine_reason", "pos_label"):
        assert getattr(found, name) == getattr(expected, name)


def check(client, model, X, y, weights=None, **options):
    options = OPTIONS | options
    spread = None if weights is None else as_array(weights, (1000, 500))
    found = permutation_importance(
        model, as_array(X), as_array(y, (3, 1497)), sample_weight=spread, client=client, **options
    )
    expected = gpu_pfi.permutation_importance(model, X, y, sample_weight=weights, **options)
    assert_same(found, expected)
    return found


def forest(kind, X, y):
    return kind(5, max_depth=5, random_state=0).fit(X, y)


def test_sorted_uneven_and_empty_partitions_give_the_plain_loops_scores(client, data):
    X, y, weights = data
    model = forest(RandomForestRegressor, X, y)
    found = check(client, model, X, y, weights, metric=reference.REGRESSION)
    expected = reference.loop(
        lambda X: reference.model_score(model, X, y, "r2", weights), X, n_repeats=3, seed=5
    )
    reference.assert_matches(found["r2"], expected, 1e-6)
    assert found["r2"].engine == "forest"


@pytest.mark.parametrize("sends_all", [True, False])
@pytest.mark.parametrize("sent", ["bins", "groups", "linear", "stacked"])
def test_rows_travel_once_or_for_each_repeat_and_as_bins_for_trees(client, data, sent, sends_all):
    X, y, weights = data
    X, labels, options = X.copy(), y > 0, {"metric": ["auc", "logloss"]}
    if sent == "linear":
        model = LogisticRegression().fit(X, labels)
    else:
        X[1003:1006, 0] = np.nan  # in one partition, and not in the sample
        model = forest(RandomForestClassifier, X, labels)
    if sent == "groups":
        options["features"] = {"one": [0], "two": [1, 2]}
    options["engine"] = "stacked" if sent == "stacked" else "auto"
    allowed = cluster._Run._sends_all
    with (
        mock.patch.object(cluster._Run, "_sends_all", lambda *given: sends_all and allowed(*given)),
        calls_of(Tasks, "submit") as submitted,
    ):
        check(client, model, X, labels, weights, **options)
    ran = {function.__name__ for _, function, *_ in submitted}
    assert ("bin_rows" in ran, "shuffle" in ran) == (sent == "bins", not sends_all)


def test_bins_of_a_frames_categories_and_more_bins_than_a_byte_holds(client, data):
    lightgbm, (X, y, _) = pytest.importorskip("lightgbm"), data
    level = np.array(list("dcba"))[np.digitize(y + X[:, 3] / 4, [-2, 0, 2])]
    frame = pd.DataFrame({"x": y + np.sin(np.arange(N_ROWS)), "level": level})
    spread = as_frame(frame, lambda part: part.astype({"level": "category"}))
    whole = spread.compute(scheduler="sync")
    settings = {"num_leaves": 400, "min_child_samples": 1, "max_bin": 500, "verbose": -1}
    model = lightgbm.LGBMRegressor(n_estimators=3, n_jobs=1, **settings).fit(whole, y)
    with calls_of(cluster._Run, "_send_bins") as runs:
        found = permutation_importance(model, spread, y, client=client, **OPTIONS)
    assert runs[0][0].trial.bins == (2, 2)
    assert_same(found, gpu_pfi.permutation_importance(model, whole, y, **OPTIONS))


def test_a_call_on_sampled_rows_leaves_the_client_connected(client, data):
    X, y, _ = data
    model = Ridge().fit(X, y)
    sent = client.scatter(X, hash=False)
    spread = da.from_delayed(sent, X.shape, X.dtype)
    for n_samples in 100, None:
        options = OPTIONS | {"n_samples": n_samples}
        found = permutation_importance(model, spread, y, client=client, **options)
        assert_same(found, gpu_pfi.permutation_importance(model, X, y, **options))


@pytest.mark.parametrize("kind", ["forest", "linear", "stacked"])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_class_metrics_hold_where_partitions_lack_classes(client, data, kind, n_classes):
    X, y, weights = data
    labels = np.array(["low", "mid", "top"])[np.digitize(y, [-1, 1][: n_classes - 1])]
    model = LogisticRegression() if kind == "linear" else RandomForestClassifier(5, random_state=0)
    metric = [*reference.PROBABILITY, *reference.LABEL, "neg_log_loss"]
    weights = weights if n_classes == 2 else None
    check(client, model.fit(X[::3], labels[::3]), X, labels, weights, metric=metric, engine=kind)


def test_a_wrappers_parts_keep_their_engines_and_ties(client, data):
    X, y, _ = data
    X, labels = X.round(), y > 0
    voters = [
        ("trees", RandomForestClassifier(2, max_depth=3, random_state=0)),
        ("selected", RFE(LogisticRegression(), n_features_to_select=3)),
        ("line", LogisticRegression()),
        ("bayes", GaussianNB()),
    ]
    model = VotingClassifier(voters[::3], voting="soft").fit(X, labels)
    found = check(client, model, X, labels, metric="brier", n_repeats="exact")
    assert found.engine == "forest+stacked"
    model = VotingClassifier(voters, voting="soft").fit(X, labels)
    X[:300, 3] *= 1000
    found = check(client, model, X, labels, metric=["auc", "accuracy"])
    assert found["auc"].engine == "forest+linear+stacked"


def test_ties_hold_between_rows_of_different_scale(client, data):
    X, y, _ = data
    X, labels = X.round(), y > 0
    model = LogisticRegression().fit(X, labels)
    X[:300, 3] *= 1000
    check(client, model, X, labels, metric=["auc", "pr_auc"])


def test_labels_unknown_to_the_model_are_refused_wherever_they_are(client, data):
    X, y, _ = data
    labels = np.digitize(y, [-1, 1])
    model = LogisticRegression().fit(X, labels)
    labels[:20], labels[700], labels[-20:] = 9, 8, 7
    with pytest.raises(ValueError, match=r"y holds \[7, 8, 9\]"):
        check(client, model, X, labels, metric=reference.LABEL)


def test_a_function_learns_its_classes_from_all_partitions(client, data):
    X, _, _ = data
    model = gpu_pfi.Predictor(lambda X: X[:, 0] - X[:, 1], output="logit")
    labels = np.where(np.arange(N_ROWS) < 700, "no", "yes")
    in_order = gpu_pfi.Metric(
        lambda y, p: p @ np.arange(len(y)), greater_is_better=True, needs="decision"
    )
    check(client, model, X, labels, metric={"auto": "auto", "own": in_order}, pos_label="no")


def test_samples_groups_and_several_targets(client, data):
    X, y, weights = data
    y = np.stack([y, 100 + X[:, 3] + y], axis=1)
    features = {"first two": [0, 1], "last three": [1, 2, 3]}
    options = {"metric": ["r2", "mae"], "features": features, "n_samples": 0.2}
    check(client, Ridge().fit(X, y), X, y, weights, **options)


@pytest.mark.parametrize("kind", ["forest", "groups", "linear", "mae", "labels", "stacked"])
def test_exact_merges_histograms(client, data, kind):
    X, y, weights = data
    options = {"n_repeats": "exact", "metric": ["mse", "r2"]}
    model = forest(RandomForestRegressor, X, y)
    if kind == "groups":
        options["features"] = {"one": [0], "two": [1, 2]}
    elif kind == "stacked":
        X, options["engine"] = X.round(), "stacked"
    elif kind == "labels":
        y, options["metric"] = y > 0, ["f1", "logloss"]
        model = LogisticRegression().fit(X, y)
    elif kind != "forest":
        model = Ridge().fit(X, y)
        options["metric"] += ["mae"] * (kind == "mae")
    check(client, model, X, y, weights, **options)


def test_exact_takes_any_number_of_values_only_where_moments_serve(client):
    X = np.random.default_rng(0).normal(size=(40_000, 2))
    y = X @ [1.0, 2.0] + X[:, 0] ** 2
    model, options = Ridge().fit(X, y), OPTIONS | {"n_repeats": "exact"}
    spread = da.from_array(X, chunks=(15_000, 1))
    found = permutation_importance(model, spread, y, client=client, **options)
    assert_same(found, gpu_pfi.permutation_importance(model, X, y, **options))
    with pytest.raises(ValueError, match="Pass a number of repeats"):
        permutation_importance(model, spread, y, client=client, engine="stacked", **options)


@pytest.mark.parametrize("n_repeats", [3, "exact"])
def test_frames_whose_partitions_have_their_own_categories(client, data, n_repeats):
    X, y, _ = data
    level = np.array(list("dcba"))[np.digitize(y + X[:, 3] / 4, [-2, 0, 2])]
    frame = pd.DataFrame({"x": X[:, 0], "target": y, "level": level})
    spread = as_frame(frame, lambda part: part.astype({"level": "category"}))
    whole = spread.compute(scheduler="sync")
    encoder = make_column_transformer((OneHotEncoder(), ["level"]), remainder="passthrough")
    pipeline = make_pipeline(encoder, Ridge()).fit(whole.drop(columns="target"), y)
    options = OPTIONS | {"metric": "mse", "n_repeats": n_repeats}
    for model in pipeline, lambda X: X["x"] - X["level"].cat.codes:
        if n_repeats == "exact" and model is not pipeline:
            with pytest.raises(ValueError, match="batch_size"):
                permutation_importance(model, spread, "target", client=client, **options)
            options["batch_size"] = 5000
        found = permutation_importance(model, spread, "target", client=client, **options)
        assert_same(found, gpu_pfi.permutation_importance(model, whole, "target", **options))


def test_unknown_chunk_sizes(client, data):
    X, y, _ = data
    model, kept = Ridge().fit(X, y), X[:, 3] > 0
    frame = as_frame(pd.DataFrame({"y": y, "kept": kept}))
    spread = as_array(X)[as_array(kept)]
    assert np.isnan(spread.shape[0])
    found = permutation_importance(model, spread, frame[frame.kept].y, client=client, **OPTIONS)
    assert_same(found, gpu_pfi.permutation_importance(model, X[kept], y[kept], **OPTIONS))


def test_rows_that_one_step_refuses_send_all_to_the_stacked_engine(client, data):
    xgboost = pytest.importorskip("xgboost")
    X, y, _ = data
    model = xgboost.XGBRegressor(n_estimators=5, n_jobs=1).fit(X, y)
    options = OPTIONS | {"metric": "mse"}
    plain = permutation_importance(model, as_array(X), y, client=client, **options)
    X = X.copy()
    X[1, 0] = np.inf
    assert (plain.engine, check(client, model, X, y, **options).engine) == ("forest", "stacked")


class Watched:
    """Leaves a file for each time it is unpickled, and for each size of batch that it is given."""

    def __init__(self, folder, fatal_call=None):
        self.folder, self.fatal_call, self.calls = folder, fatal_call, 0

    def __setstate__(self, state):
        vars(self).update(state)
        Path(self.folder, f"loaded-{os.getpid()}-{time.monotonic_ns()}").touch()

    def __call__(self, X):
        self.calls += 1
        if self.calls == self.fatal_call:
            try:
                Path(self.folder, "killed").touch(exist_ok=False)
            except FileExistsError:
                pass
            else:
                os._exit(1)
        return X[:, 0] + X[:, 1] * X[:, 2]


def test_a_small_memory_limit_takes_many_steps_and_one_model_for_each_worker(
    client, data, tmp_path
):
    X, y, _ = data
    model = gpu_pfi.Predictor(Watched(tmp_path), output="logit")
    with distributed.get_task_stream(client) as stream:
        check(client, model, X, y > 0, metric=["auc", "brier"], memory_limit=400_000, n_repeats=5)
    assert sum(str(task["key"]).startswith("score") for task in stream.data) > 2
    parcels = [task["nbytes"] for task in stream.data if str(task["key"]).startswith("pack")]
    assert max(parcels) < X.nbytes / 2
    processes = [path.name.split("-")[1] for path in tmp_path.glob("loaded-*")]
    assert len(processes) == len(set(processes)) == 2


def test_a_model_that_runs_out_of_memory_gets_smaller_batches(client, data, tmp_path):
    X, y, _ = data

    def small(X):
        if len(X) > 300:
            (tmp_path / "refused").touch()
            raise MemoryError
        return X[:, 0] + X[:, 1] * X[:, 2]

    model, options = (
        gpu_pfi.Predictor(small, output="logit"),
        OPTIONS | {"metric": ["auc", "brier"]},
    )
    found = permutation_importance(model, as_array(X), y > 0, client=client, **options)
    assert (tmp_path / "refused").exists()
    assert_same(found, gpu_pfi.permutation_importance(model, X, y > 0, **options))


def test_a_call_leaves_nothing_behind_but_what_the_user_persisted(client, data):
    X, y, _ = data
    spread = client.persist(as_array(X) + 0)
    permutation_importance(Ridge().fit(X, y), spread, y, client=client, **OPTIONS)
    np.testing.assert_array_equal(client.compute(spread).result(), X)
    plugins = client.run(lambda dask_worker: list(dask_worker.plugins))
    assert not [name for names in plugins.values() for name in names if "gpu-pfi" in name]
    with pytest.raises(ValueError) as kept:  # Its traceback holds the call's objects.
        permutation_importance(Ridge().fit(X, y), as_array(X), y[1:], client=client, **OPTIONS)
    del spread
    deadline = time.monotonic() + 10
    while (left := client.who_has()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not left and kept.value


def test_threads_share_a_client(client, data):
    X, y, _ = data
    found = []

    def call(alpha):
        found.append(check(client, Ridge(alpha).fit(X, y), X, y))

    threads = [threading.Thread(target=call, args=[alpha]) for alpha in (1, 1000)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found[0].baseline != found[1].baseline


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"conditional": True}, "conditional needs all rows.*one machine"),
        ({"per_row": True}, "per_row needs all rows.*one machine"),
        ({"confidence": 0.9}, "confidence needs all rows.*one machine"),
        ({"within": np.arange(N_ROWS) % 3}, "does not serve within.*one machine"),
        ({"clusters": np.arange(N_ROWS) % 30}, "does not serve clusters.*one machine"),
        ({"metric": lambda model, X, y: 0.0}, "calls the model itself.*Metric"),
        ({"model": lambda X: X[:, 0] - X[:, 0].mean()}, "depends on the rows that come with it"),
        ({"model": lambda X: X["absent"]}, "only integers"),
        ({"device": "cuda:1"}, "each worker's own GPU"),
        ({"engine": "forest"}, "engine='forest' cannot serve"),
        ({"memory_limit": 2000}, "bytes is too small"),
        ({"X": np.zeros((N_ROWS, 4))}, "X must be a Dask array"),
        ({"y": da.zeros(7)}, "y has 7 rows but X has 1,500"),
        ({"y": np.append(np.zeros(N_ROWS - 1), np.nan)}, "at row 1,000: y is missing.*row 499"),
        ({"y": "absent"}, "not a column of X"),
        ({"sample_weight": da.zeros(N_ROWS)}, "0 in every row"),
    ],
)
def test_refusals_name_the_way_out(client, data, changed, message):
    X, y, _ = data
    arguments = {"model": lambda X: X[:, 0], "X": as_array(X), "y": y, "metric": "mse"}
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        permutation_importance(client=client, **OPTIONS | arguments | changed)


def test_a_worker_killed_in_mid_run_changes_nothing(client, data, tmp_path):
    X, y, _ = data
    options = OPTIONS | {"metric": ["auc", "logloss"], "memory_limit": 600_000}
    dying, sound = (gpu_pfi.Predictor(Watched(tmp_path, n), output="logit") for n in (30, None))
    found = permutation_importance(dying, as_array(X), as_array(y > 0), client=client, **options)
    assert (tmp_path / "killed").exists()
    assert_same(found, gpu_pfi.permutation_importance(sound, X, y > 0, **options))
    client.wait_for_workers(2)


def test_dask_knows_the_size_of_kept_predictions():
    from dask.sizeof import sizeof

    from gpu_pfi.integrations.dask.worker import Totals

    assert sizeof(Totals({}, {"value": np.zeros((3, 1, 1000))})) >= 24_000
