"""CatBoost with categories, against its own predictions in the plain loop."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn import inspection
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

import gpu_pfi
from gpu_pfi.integrations.sklearn import permutation_importance as drop_in
from gpu_pfi.models import readers
from gpu_pfi.models.readers.catboost import binary
from gpu_pfi.models.readers.catboost.counters import _bins
from gpu_pfi.models.readers.catboost.hashing import LABELS_AT_ONCE, hash_labels
from gpu_pfi_kernels.symmetric import MAX_VARIANTS
from tests.engines.symmetric import cases
from tests.engines.symmetric.cases import CATEGORIES, case
from tests.engines.test_model_families import check_case
from tests.support import reference
from tests.support.engines import run, squared_errors
from tests.support.paths import streaming, taking

catboost = pytest.importorskip("catboost")

ROUNDING = 1e-12
LAYOUTS = ["values", "depthwise"]


def taking_its_path(name):
    is_forest = "grow_policy" in cases.OPTIONS[name][1]
    return taking("steps", "trace", "walk") if is_forest else taking("symmetric")


def assert_equals_loop(model, X, y, device="cpu", like=None):
    """`like` holds the same rows in a container that the loop can shuffle."""
    result = run(model, X, y, device, n_repeats=2, engine="forest")
    expected = squared_errors(model, X if like is None else like, y, n_repeats=2)
    reference.assert_matches(result, expected, ROUNDING)


@pytest.mark.parametrize("name", cases.OPTIONS)
def test_single_columns_and_groups_equal_the_loop(name, device):
    with taking_its_path(name):
        check_case(*case(name), "forest", device)


def test_the_cases_have_every_kind_of_counter_and_of_part():
    stored = binary.parse(cases.fitted("every-counter", 0)._serialize_model())
    combinations = {counter.combination for counter in stored.counters}
    kinds = {binary.BORDERS, binary.BUCKETS, binary.BINARIZED_MEAN, binary.COUNTER}
    assert {each.kind for each in combinations} == kinds
    assert any(len(each.categories) > 1 for each in combinations)
    assert any(each.float_splits for each in combinations)
    assert any(each.one_hot_splits for each in combinations)
    assert len({each._replace(target=0) for each in combinations}) < len(combinations)
    other = binary.parse(cases.fitted("depthwise", 0)._serialize_model())
    assert other.counters and other.one_hot


@pytest.mark.parametrize(
    ("known", "only_from_a_gpu"),
    [(binary.BINARIZED_MEAN, binary.FLOAT_MEAN), (binary.COUNTER, binary.FEATURE_FREQUENCY)],
)
def test_counters_that_only_a_gpu_fits_are_read_as_their_twins(known, only_from_a_gpu):
    stored = binary.parse(cases.fitted("every-counter", 0)._serialize_model())
    counter = next(each for each in stored.counters if each.combination.kind == known)
    twin = counter._replace(combination=counter.combination._replace(kind=only_from_a_gpu))
    counts = stored.tables[counter.combination]
    np.testing.assert_array_equal(_bins(twin, counts), _bins(counter, counts))


@pytest.mark.parametrize("seed", range(1, 7))
def test_random_models_equal_the_loop(seed, device):
    rng = np.random.default_rng(seed)
    options = {"depth": int(rng.integers(1, 8)), "one_hot_max_size": int(rng.integers(1, 8))}
    options |= {"max_ctr_complexity": int(rng.integers(1, 5)), "iterations": 12}
    options |= {"grow_policy": ["SymmetricTree", "SymmetricTree", "Lossguide"][seed % 3]}
    model = cases.unfitted("values", seed, **options).fit(*cases.make_data(seed, 200))
    X, y = cases.make_data(seed + 100, int(rng.integers(5, 300)), unseen=1)
    assert_equals_loop(model, X, y, device)


CONTAINERS = {
    "categories": lambda X: X.astype(dict.fromkeys(CATEGORIES, "category")),
    "objects": lambda X: X.astype(object),
    "nullable": lambda X: X.astype({"id": "Int64", "tree": "string", "constant": "Float64"}),
    "numbers as text": lambda X: X.astype({"id": str, "code": str}),
    "booleans": lambda X: X.assign(id=X["id"] > 20),
    "mixed": lambda X: X.assign(tree=[7 if each == "7" else each for each in X["tree"]]),
    "object array": lambda X: X.to_numpy(),
    "other order": lambda X: X.iloc[:, [2, 6, 5, 1, 3, 0, 4]].assign(extra=1.0),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_containers(container, device):
    model, X, y = case("values")
    assert_equals_loop(model, CONTAINERS[container](X), y, device)


def test_awkward_labels_and_those_that_share_a_hash(device):
    shared = "id147751", "id80121"
    labels = [*shared, "007", "7", "-7", " 7", 'a"\\b', "\n\x01", "\u2028\U0001f332", "nan", "None"]
    hashes = hash_labels({*labels, *map(str, range(2 * LABELS_AT_ONCE))})
    assert hashes[shared[0]] == hashes[shared[1]]
    assert len(hashes) == len(labels) - 1 + 2 * LABELS_AT_ONCE
    y = np.arange(110) % len(labels)
    X = pd.DataFrame({"label": np.array(labels, object)[y]})
    model = cases.unfitted("one-hot", cat_features=[0]).fit(X, y)
    assert_equals_loop(model, X, y, device)


def test_polars(device):
    polars = pytest.importorskip("polars")
    model, X, y = case("values")
    kind = polars.Enum(["yes", "no", "maybe"])
    frame = polars.from_pandas(X).with_columns(polars.col("flag").cast(kind))
    assert_equals_loop(model, frame, y, device, like=X)


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("named", [False, True])
def test_rows_of_nothing_but_numbers(name, named, device):
    X, y = cases.make_data(0, 200)
    X = X[["id", "grid", "code"]] if named else (X[["id", "grid"]] * 2).to_numpy(np.int32)
    model = cases.unfitted(name, cat_features=[0, 2][: X.shape[1] - 1], iterations=8).fit(X, y)
    assert_equals_loop(model, X, y, device)


def test_models_that_were_summed_shrunk_and_scaled():
    (first, X, y), second = case("values"), cases.fitted("one-hot", 0)
    summed = catboost.to_regressor(catboost.sum_models([first, second], [0.7, -0.2]))
    assert_equals_loop(summed, X, y)
    shrunk = pickle.loads(pickle.dumps(first))
    shrunk.shrink(2)
    shrunk.set_scale_and_bias(-1.5, 0.25)
    assert_equals_loop(shrunk, X, y)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_pipeline(name, device):
    steps = make_column_transformer(
        ("passthrough", CATEGORIES),
        (SimpleImputer(add_indicator=True), ["grid", "smooth"]),
        verbose_feature_names_out=False,
    ).set_output(transform="pandas")
    model = make_pipeline(steps, cases.unfitted(name, iterations=8)).fit(*cases.make_data(0, 200))
    with taking_its_path(name):
        assert_equals_loop(model, *cases.make_data(1, 60), device)


def test_more_repeats_than_a_bundle_holds_on_several_threads(device):
    model, X, y = case("values", n_rows=700)
    options = {"n_repeats": MAX_VARIANTS + 3, "n_jobs": 2, "features": {"a": [0], "b": [1, 4]}}
    with taking("symmetric"):
        result = run(model, X, y, device, **options)
    expected = squared_errors(model, X, y, [[0], [1, 4]], MAX_VARIANTS + 3)
    reference.assert_matches(result, expected, ROUNDING)


@pytest.mark.parametrize("name", LAYOUTS)
def test_exact_with_weights_and_intervals(name, device):
    model, X, y = case(name, n_rows=45)
    options = {"n_repeats": "exact", "sample_weight": np.arange(45) % 4, "confidence": 0.9}
    options |= {"features": {"a": [0], "b": [1], "c": [6], "d": [2, 4]}, "batch_size": 10**6}
    with taking_its_path(name):
        fast = run(model, X, y, device, **options)
    stacked = run(model, X, y, "cpu", engine="stacked", **options)
    pd.testing.assert_frame_equal(fast.to_frame(), stacked.to_frame(), rtol=1e-9)


@pytest.mark.parametrize("name", LAYOUTS)
def test_rows_beyond_the_memory_limit_are_encoded_for_each_tile(name, device):
    model, X, y = case(name, n_rows=14_000 if name == "values" else 2500)
    options = {"n_repeats": 1, "features": ["smooth", "tree"], "n_jobs": 1}
    with streaming(), taking_its_path(name):
        result = run(model, X, y, device, memory_limit=1_000_000, **options)
    reference.assert_matches(result, squared_errors(model, X, y, [[0], [1]], 1), ROUNDING)


def test_the_drop_in_equals_scikit_learn():
    model, X, y = case("two-classes")
    options = {"n_repeats": 2, "random_state": 0, "scoring": "roc_auc"}
    with taking("symmetric"):
        ours = drop_in(model, X, y, **options)
    theirs = inspection.permutation_importance(model, X, y, **options)
    np.testing.assert_allclose(ours.importances, theirs.importances, atol=ROUNDING)


def test_dask_equals_the_loop():
    distributed, frames = map(pytest.importorskip, ["distributed", "dask.dataframe"])
    from gpu_pfi.integrations.dask import permutation_importance

    model, X, y = case("values")
    parts = frames.from_pandas(X.assign(y=y), npartitions=3)
    cluster = {"processes": False, "n_workers": 2, "host": "127.0.0.1", "protocol": "tcp"}
    cluster |= {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with distributed.Client(set_as_default=False, **cluster) as client:
        options = {"metric": "mse", "n_repeats": 3, "seed": 0, "device": "cpu"}
        result = permutation_importance(model, parts, "y", client=client, **options)
    assert result.engine == "forest"
    reference.assert_matches(result, squared_errors(model, X, y), ROUNDING)


def with_cell(X, column, value):
    """In a row that the check has no reason to take."""
    X = X.astype({column: object})
    X.loc[len(X) - 7, column] = value
    return X


REFUSED = {
    "missing": lambda X: with_cell(X, "tree", None),
    "missing category": lambda X: with_cell(X, "tree", None).astype({"tree": "category"}),
    "a float among integers": lambda X: with_cell(X, "id", float(X["id"][0])),
    "floats": lambda X: X.astype({"id": float}),
    "text among numbers": lambda X: with_cell(X, "constant", "one"),
    "a category for a number": lambda X: X.astype({"grid": "category"}),
    "moved categories": lambda X: X.iloc[:, [6, 1, 2, 3, 4, 5, 0]].assign(smooth=1),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_what_catboost_refuses_is_refused(fault):
    model, X, y = case("values")
    X = REFUSED[fault](X)
    with pytest.raises((catboost.CatBoostError, TypeError)):
        model.predict(X)
    with pytest.raises(ValueError, match="engine='forest' cannot serve"):
        run(model, X, y, "cpu", engine="forest")


def test_text_features_are_stacked():
    X, y = cases.make_data(0, 100, "binary")
    X["words"] = X["tree"] + " " + X["flag"]
    model = cases.unfitted("two-classes", iterations=2, text_features=["words"]).fit(X, y)
    result = run(model, X, y, "cpu", metric="accuracy", n_repeats=1)
    assert result.engine == "stacked"
    assert "text or embedding" in result.engine_reason


def test_leaves_that_dwarf_the_others_are_stacked():
    X, y = cases.make_data(0, 100)
    model = cases.unfitted("values", iterations=3).fit(X, y)
    model.set_leaf_values(np.append(model.get_leaf_values()[:-1], 1e15))
    assert "dwarf" in run(model, X, y, "cpu").engine_reason


def test_the_check_finds_a_misread_table(monkeypatch):
    model, X, y = case("values")
    form = readers.read(model)
    tables = [form.tables[0]._replace(bins=np.zeros_like(form.tables[0].bins)), *form.tables[1:]]
    misread = replace(form, tables=tables)
    monkeypatch.setitem(readers._READERS, "catboost.CatBoostRegressor", lambda _: misread)
    with pytest.warns(gpu_pfi.FallbackWarning, match="differs"):
        assert run(model, X, y, "cpu").engine == "stacked"
