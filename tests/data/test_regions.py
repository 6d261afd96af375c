"""`feature_names`, `axis` and regions, against the plain loop on flattened rows."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpu_pfi
from gpu_pfi.backend.arrays import to_host
from gpu_pfi.data.conversion import as_array
from tests.support.reference import assert_matches, every_donor, loop, score

N, SHAPE = 30, (3, 4, 5)
RANDOM = np.random.default_rng(0)
IMAGES, FILTER = RANDOM.integers(0, 3, (N, *SHAPE)).astype(np.float32), RANDOM.normal(size=SHAPE)
CELLS = np.arange(FILTER.size).reshape(SHAPE)
REGIONS = {
    "bottom": np.s_[:, 2:],
    "patch": np.s_[..., 1:3, 1:4],
    "channel": np.s_[1, :, :],
    "backwards": np.s_[::-2],
    "cell": np.s_[2, 3, 4, ...],
    "mask": FILTER > 0.5,
    "apart": np.s_[[0, 2], :, [1, 3]],
    "all": np.s_[...],
}


def model(X):
    assert X.shape[1:] == SHAPE
    return np.sin(np.tensordot(to_host(as_array(X)), FILTER, 3) / 4)


Y = model(IMAGES) + RANDOM.normal(size=N) / 10
OPTIONS = {"metric": "mse", "n_repeats": 3, "seed": 0}


def run(X=IMAGES, function=model, y=Y, **options):
    return gpu_pfi.permutation_importance(function, X, y, **OPTIONS | options)


def expected(indexes, rows=slice(None), **options):
    groups, flat = [CELLS[index].ravel() for index in indexes], IMAGES[rows].reshape(-1, CELLS.size)
    return loop(
        lambda X: score("mse", Y[rows], model(X.reshape(-1, *SHAPE))), flat, groups, **options
    )


@pytest.mark.parametrize("batch_size", [None, 7, 200])
def test_regions_may_overlap(batch_size, device):
    X = pytest.importorskip("cupy").asarray(IMAGES) if device == "cuda" else IMAGES
    result = run(X, features=REGIONS, batch_size=batch_size, device=device)
    assert_matches(result, expected(REGIONS.values()), 1e-12)


@pytest.mark.parametrize("axis", [1, 2, 3, -2, -3])
def test_any_axis_may_hold_the_features(axis):
    def contiguous(X):
        assert X.flags.c_contiguous
        return model(X)

    before = [slice(None)] * (axis % 4 - 1)
    wanted = expected([(*before, at) for at in range(IMAGES.shape[axis])])
    assert_matches(run(np.asfortranarray(IMAGES), contiguous, axis=axis), wanted, 1e-12)


def test_a_group_may_join_columns_and_regions():
    features = {"both": ["red", np.s_[1:, :2]], "two": ["red", "blue"]}
    result = run(features=features, axis=1, feature_names=["red", "green", "blue"])
    both = np.zeros(SHAPE, bool)
    both[0] = both[1:, :2] = True
    assert_matches(result, expected([both, [0, 2]]), 1e-12)


@pytest.mark.parametrize("batch_size", [None, 1000])
def test_exact_tries_every_donor_of_a_region(batch_size):
    result = run(features=REGIONS, n_repeats="exact", batch_size=batch_size, confidence=0.9)
    scores = expected(REGIONS.values(), donors=every_donor(N))[1]
    assert_allclose(result.scores[:, 0], scores.mean(axis=1))


def test_a_tensor_stays_one_and_a_mask_may_be_one():
    torch = pytest.importorskip("torch")

    def of_tensor(X):
        assert X.dtype == torch.bfloat16
        return model(X)

    features = {"mask": torch.tensor(FILTER > 0), "patch": REGIONS["patch"]}
    result = run(torch.tensor(IMAGES).bfloat16(), of_tensor, features=features)
    assert_matches(result, expected([FILTER > 0, REGIONS["patch"]]), 1e-12)


def test_axis_is_for_the_parts_that_have_a_choice():
    X = {"image": IMAGES, "age": Y, "more": IMAGES[:, 0, 0, :2]}
    result = run(X, lambda X: model(X["image"]), axis=-3)
    assert result.features == ["image[0]", "image[1]", "image[2]", "age", "more[0]", "more[1]"]
    assert_allclose(result.scores[:3], expected(range(3))[1])


def test_regions_serve_samples_pickles_and_subgroups():
    options = OPTIONS | {"features": REGIONS | {"green": "g"}, "axis": 1, "feature_names": [*"rgb"]}
    indexes = [*REGIONS.values(), 1]
    stored = pickle.dumps(gpu_pfi.Evaluator(IMAGES, Y, n_samples=20, **options))
    assert b"gpu_pfi.data" not in stored
    result = pickle.loads(stored)(model)
    assert_matches(result, expected(indexes, result.rows), 1e-12)
    groups = gpu_pfi.compare_subgroups(model, IMAGES, Y, Y > 0, **options)
    assert_matches(groups[True], expected(indexes, Y > 0), 1e-12)


FLAT = IMAGES[:, 0, 0].astype(float)
NAMES = ["u", "v", "w", "x", "y"]


def test_a_region_of_a_flat_row_is_columns_and_keeps_its_engine(device):
    ridge = Ridge().fit(FLAT, Y)
    features = {"window": np.s_[1:3], "mask": np.arange(5) % 2 == 0}
    result = run(FLAT, ridge, features=features, device=device)
    assert result.engine == "linear"
    wanted = loop(lambda X: score("mse", Y, ridge.predict(X)), FLAT, [[1, 2], [0, 2, 4]])
    assert_matches(result, wanted, 1e-9)


def test_feature_names_are_not_shown_to_the_model():
    pipeline = make_pipeline(make_column_transformer((StandardScaler(), [3, 1])), Ridge())
    plain = run(FLAT, pipeline.fit(FLAT, Y))
    named = run(FLAT, pipeline, feature_names=np.array(NAMES))
    assert (named.features, named.engine) == (NAMES, "linear")
    assert_array_equal(named.scores, plain.scores)
    chosen = run(FLAT, pipeline, feature_names=iter(NAMES), features=["x", 1])
    assert chosen.features == ["x", "v"]
    assert_allclose(chosen.scores, plain.scores[[3, 1]])


def test_y_and_by_may_be_among_the_feature_names():
    ridge, X, names = Ridge().fit(FLAT, Y), np.c_[Y, FLAT], ["target", *NAMES]
    evaluator = gpu_pfi.Evaluator(X, "target", feature_names=names, **OPTIONS)
    for result in evaluator(ridge), pickle.loads(pickle.dumps(evaluator))(ridge):
        assert result.features == NAMES
        assert_allclose(result.scores, run(FLAT, ridge).scores)
    groups = gpu_pfi.compare_subgroups(ridge, X, "target", "v", feature_names=names, **OPTIONS)
    rows = FLAT[:, 1] == 2
    assert_allclose(groups[2].scores, run(FLAT[rows], ridge, Y[rows]).scores)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis": 0}, "axis=0 .* axis 0 holds its rows. Pass a number from 1 to 3"),
        ({"axis": -4}, "axis=-4"),
        ({"axis": "channels"}, "axis='channels'"),
        ({"X": pd.DataFrame(FLAT), "axis": 2}, "axis=2 .* X has 2 dimensions"),
        ({"axis": 1, "conditional": True}, "conditional=True needs X to have two dimensions"),
        ({"features": {"g": np.s_[:, 9:]}}, r"features\['g'\] selects nothing"),
        ({"features": {"g": np.s_[:, :, :, 1:]}}, r"one row of X, whose shape is \(3, 4, 5\)"),
        ({"features": {"g": np.s_[1, 2]}}, r"\[1, 2\] for the columns, or numpy.s_\[1, 2, ...\]"),
        ({"features": {"g": np.ones(3, bool)}}, "not the name or position"),
        ({"X": FLAT, "features": {"g": pd.Series([True] * 5)}}, "not the name or position"),
        ({"features": [np.s_[1:]]}, "for regions, pass a dict"),
        ({"features": [3], "axis": 1}, "positions run from 0 to 2"),
        ({"feature_names": ["r", "g", "b"]}, "has 3 names, but X has 5 columns .* axis="),
        ({"feature_names": "uvwxy"}, "feature_names='uvwxy'"),
        ({"feature_names": [*"uvwxu"]}, r"repeats \['u'\]"),
        ({"X": pd.DataFrame(FLAT, columns=[*"abcde"]), "feature_names": NAMES}, "names of its own"),
    ],
)
def test_a_bad_layout_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(**options)
