"""Data in files is read no further than a call needs, or refused with the call that serves it."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.linear_model import Ridge

import gpu_pfi
from gpu_pfi.data import as_table

N = 2000
VALUES = np.random.default_rng(0).normal(size=(N, 4))
Y = VALUES @ [1.0, 2.0, 0.0, -1.0]
RIDGE = Ridge().fit(VALUES, Y)
OPTIONS = {"metric": "mse", "n_repeats": 2, "seed": 0, "n_samples": 100}


class OnDisk:
    """As strict as h5py about the order of rows. It counts those that are read."""

    def __init__(self, values, only_slices=False):
        self._values, self._only_slices = values, only_slices
        self.shape, self.dtype, self.n_read = values.shape, values.dtype, 0

    def __getitem__(self, rows):
        if not isinstance(rows, slice):
            if self._only_slices:
                raise IndexError("only slices")
            assert (np.diff(rows) > 0).all()
        self.n_read += len(self._values[rows])
        return self._values[rows].copy()

    def __array__(self, dtype=None, copy=None):
        return self[:]


def run(X, model=RIDGE, y=Y, **options):
    return gpu_pfi.permutation_importance(model, X, y, **OPTIONS | options)


@pytest.mark.parametrize("only_slices", [False, True])
def test_only_the_sample_is_read(only_slices):
    X = OnDisk(VALUES, only_slices)
    result = run(X)
    assert (X.n_read, result.engine) == (100, "linear")
    assert_array_equal(result.scores, run(VALUES).scores)


def test_only_the_sample_of_a_part_or_of_a_subgroup_is_read():
    def model(X):
        return X["cube"].reshape(-1, 4) @ RIDGE.coef_

    cube = VALUES.reshape(N, 2, 2)
    X, options = {"cube": OnDisk(cube)}, OPTIONS | {"axis": 1}
    groups = gpu_pfi.compare_subgroups(model, X, Y, Y > 0, **options)
    assert X["cube"].n_read <= 400
    assert_array_equal(
        groups[True].scores, run({"cube": cube[Y > 0]}, model, Y[Y > 0], axis=1).scores
    )


@pytest.mark.parametrize("n_samples", [None, 0.8, 100])
def test_a_file_of_h5py_is_read_and_watched(n_samples, tmp_path):
    h5py = pytest.importorskip("h5py")
    options = OPTIONS | {"n_samples": n_samples, "feature_names": [*"abcd", "target"]}
    with h5py.File(tmp_path / "X.h5", "w") as file:
        X = file.create_dataset("X", data=np.c_[VALUES, Y], chunks=(64, 2))
        evaluator = gpu_pfi.Evaluator(X, "target", **options)
        assert_array_equal(evaluator(RIDGE).scores, run(VALUES, n_samples=n_samples).scores)
        X[:, 0] = 0
        changed, stored = evaluator(RIDGE), pickle.dumps(evaluator)
    assert changed.importances_mean[0] == 0
    assert_array_equal(pickle.loads(stored)(RIDGE).scores, changed.scores)


def test_rows_may_be_taken_in_any_order_and_sent_to_a_process():
    rows = np.array([7, 1999, 7, 0])
    table = pickle.loads(pickle.dumps(as_table(OnDisk(VALUES)).take(slice(None)).take(rows)))
    assert_array_equal(table.view(slice(None)), VALUES[rows])


@pytest.mark.parametrize(
    ("make", "loaded", "spread"),
    [
        (lambda: "a.parquet", "pandas.read_parquet('a.parquet')", "read_parquet('a.parquet'), y)"),
        (lambda: Path("folder"), "pandas.read_parquet('folder')", "read_parquet('folder'), y)"),
        (lambda: pytest.importorskip("polars").LazyFrame(VALUES), "X.collect()", "(path), y)"),
        (lambda: pytest.importorskip("dask.array").ones((3, 2)), "X.compute()", "(model, X, y)"),
    ],
)
def test_a_path_or_a_lazy_frame_is_shown_the_dask_call(make, loaded, spread):
    with pytest.raises(TypeError, match=r"integrations\.dask\.permutation_importance") as error:
        run(make())
    assert loaded in str(error.value)
    assert spread in str(error.value)
