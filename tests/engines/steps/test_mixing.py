"""Steps that are not known, or that mix a few columns, leave the last step its engine."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn import inspection
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    OneHotEncoder,
    PolynomialFeatures,
    StandardScaler,
)
from sklearn.tree import DecisionTreeRegressor

import gpu_pfi
from gpu_pfi.engines.stacked.engine import StackedEngine
from gpu_pfi.integrations import sklearn as drop_in
from tests.support.memory import peak_bytes
from tests.support.paths import calls_of, taking
from tests.support.reference import assert_matches, loop, model_score, score

N_ROWS = 90
RUN = {"metric": "mse", "n_repeats": 2, "seed": 0}


def frame_of(seed, n_rows=N_ROWS):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(3, size=(n_rows, 6)), columns=list("abcdef"))
    frame.loc[::7, "f"] = frame["f"][0]
    frame["kind"] = random.choice(3, n_rows, p=[0.6, 0.3, 0.1])
    # No row of X has two of these flags.
    flags = random.choice(4, n_rows, p=[0.7, 0.1, 0.1, 0.1])[:, None] == [1, 2, 3]
    frame[["p", "q", "r"]] = flags.astype(float)
    return frame.set_axis(random.permutation(n_rows) + 500)


def in_place(d):
    d["a"] *= d["b"]
    d.loc[d["kind"] == 1, "c"] = 0.0
    return d


BUFFER = np.empty((N_ROWS, 10))


def into_one_buffer(d):
    BUFFER[...] = d.assign(a=d.a / d.b)
    return BUFFER


STEPS = {
    "column by column": lambda d: d.assign(a=d.a**2, b=d.b > 3).drop(columns="c"),
    "ratios": lambda d: d.assign(ratio=d.a / d.b, other=d.b - d.e),
    "five columns": lambda d: d.assign(a=d.a + d.b + d.c + d.d + d.e),
    "a mean": lambda d: d - d.mean(),
    "a rank": lambda d: d.assign(a=d.a.rank(), f=d.f.rank(method="first")),
    "a window": lambda d: d.assign(a=d.a.rolling(3, min_periods=1).mean()),
    "a group": lambda d: d.assign(a=d.groupby("kind").b.transform("mean")),
    "the index": lambda d: d.assign(a=d.a * (d.index % 3), c=d.index.to_numpy()),
    "two flags": lambda d: d.assign(a=d.a + 9 * d.p * d.q),
    "equal in X": lambda d: d.assign(a=d.a + 9 * (d.p + d.q + d.r > 1)),
    "a write": in_place,
    "a buffer": into_one_buffer,
    "a dtype": lambda d: d.assign(kind=d.kind.mask(d.p * d.q > 0, 7.5)),
    "codes by first row": lambda d: d.assign(kind=pd.factorize(d.kind)[0]),
}


def fit(step, last, X):
    made = np.asarray(step.fit_transform(X.copy()), float)
    y = made @ np.linspace(1, 2, made.shape[1])
    return make_pipeline(step, last).fit(X.copy(), y), y


def assert_equals_loop(model, X, y, name, tolerance=1e-8, groups=None, **options):
    features = groups and {at: list(X.columns[group]) for at, group in enumerate(groups)}
    with taking("mixing"):
        result = gpu_pfi.permutation_importance(model, X, y, features=features, **RUN | options)
    assert result.engine == name
    weights = options.get("sample_weight")
    expected = loop(lambda X: score("mse", y, model.predict(X), None, weights), X, groups, 2)
    assert_matches(result, expected, tolerance)
    return result


@pytest.mark.parametrize(("seed", "name"), list(enumerate(STEPS)))
def test_own_steps_equal_the_loop(seed, name, device):
    X = frame_of(seed)
    last = make_pipeline(*[StandardScaler()] * (seed % 2), Ridge())
    model, y = fit(FunctionTransformer(STEPS[name]), last, X)
    before = X.copy()
    assert_equals_loop(model, X, y, "linear", device=device)
    pd.testing.assert_frame_equal(X, before)


def test_a_step_gets_few_whole_frames_with_the_runs_own_donors(device):
    X, seen = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 40)), range(80, 0, -2)), []

    def step(d):
        seen.append(d.copy())
        return np.c_[d, d[0] * d[1]]

    model, y = fit(FunctionTransformer(step), DecisionTreeRegressor(max_depth=4), X)
    seen.clear()
    result = gpu_pfi.permutation_importance(model, X, y, **RUN | {"n_repeats": 6}, device=device)
    assert result.engine == "forest"
    assert len(seen) < 40 * 6 / 2.5
    assert all(given.index.equals(X.index) for given in seen)
    allowed = [X.to_numpy()[donors] for donors in gpu_pfi.permutations(40, 6, 0)]
    for given in map(np.asarray, seen[3:]):  # After the baseline, and two that choose the engine.
        stays = (given == X.to_numpy()).all(axis=0)
        assert any((stays | (given == moved).all(axis=0)).all() for moved in allowed)


@pytest.mark.parametrize("seed", range(10))
def test_three_flags_that_meet_in_one_row_of_one_shuffle(seed):
    random, donors = np.random.default_rng(seed), gpu_pfi.permutations(60, 1, 0)[0]
    X = np.c_[random.normal(size=(60, 10)), random.random((60, 30)) < 0.5]
    flags, row = 10 + random.permutation(30)[:3], np.flatnonzero(donors != np.arange(60))[seed]
    X[:, flags] = 0
    X[row, flags[:2]] = X[donors[row], flags[2]] = 1
    step = FunctionTransformer(lambda X: np.c_[X[:, 0] + 9 * X[:, flags].prod(axis=1), X[:, 1:]])
    y = X[:, 0].copy()
    model = make_pipeline(step, Ridge()).fit(X, y)
    with taking("mixing"):
        result = gpu_pfi.permutation_importance(model, X, y, **RUN | {"n_repeats": 1})
    assert_matches(result, loop(lambda X: np.mean((y - model.predict(X)) ** 2), X, None, 1), 1e-9)


def test_an_output_of_three_measures_is_made_again_once_any_repeat_shows_it():
    X = np.random.default_rng(0).normal(size=(60, 20))
    X[:, :3] = abs(X[:, :3]) * np.where(np.arange(60)[:, None] % 3 != np.arange(3), 1, -1)
    step = FunctionTransformer(lambda X: np.c_[X, (X[:, :3] > 0).all(axis=1)])
    y = X[:, 3].copy()
    model = make_pipeline(step, Ridge()).fit(X, y)
    model[-1].coef_[-1] = 5
    with taking("mixing"):
        result = gpu_pfi.permutation_importance(model, X, y, **RUN | {"n_repeats": 4})
    assert_matches(result, loop(lambda X: score("mse", y, model.predict(X)), X, None, 4), 1e-9)


def test_categories_that_change_with_the_data_go_to_the_pipeline_itself(device):
    def by_first_row(d):
        return d.assign(kind=pd.Categorical(d.kind, d.kind.unique()))

    X = frame_of(0)
    last = HistGradientBoostingRegressor(max_iter=3, min_samples_leaf=3)
    y = X.a + 3 * (X.kind == 1)
    model = make_pipeline(FunctionTransformer(by_first_row), last).fit(X, y)
    with calls_of(StackedEngine, "predictor") as calls:
        assert_equals_loop(model, X, y, "forest", device=device)
    assert [set(variants.feature) for _, variants, *_ in calls] == [{6}]


def test_columns_that_appear_with_the_data_go_to_the_pipeline_itself(device):
    def dummies(d):
        return pd.get_dummies(d.assign(both=(d.p + d.q).astype(int)), columns=["both"], dtype=float)

    X = frame_of(0)
    by_name = make_column_transformer(("passthrough", ["a", "b", "both_1"]))
    model, y = fit(make_pipeline(FunctionTransformer(dummies), by_name), Ridge(), X)
    assert_equals_loop(model, X, y, "linear", device=device)


def with_text(X):
    days = pd.Timestamp("2020") + pd.to_timedelta(X[["c", "d"]].to_numpy().ravel() * 9, "D")
    X = X[["a", "b", "e"]].assign(kind=X.kind.map({0: "x Y", 1: "y", 2: None}).astype(object))
    return X.assign(start=days[::2], end=days[1::2])


def elapsed(d):
    return (d["end"] - d["start"]).dt.days.to_frame("days")


@pytest.mark.parametrize("output", ["sparse", "default", "pandas"])
def test_only_the_branches_that_mix_run_again(output, device):
    X = with_text(frame_of(1))
    encoder = OneHotEncoder(sparse_output=output == "sparse")
    columns = make_column_transformer(
        (make_pipeline(FunctionTransformer(elapsed), StandardScaler()), ["end", "start"]),
        (encoder, ["kind"]),
        (PolynomialFeatures(), [1, 0]),
        (PCA(1), slice("b", "e")),
        sparse_threshold=1,
    ).set_output(transform="pandas" if output == "pandas" else "default")
    columns.set_params(transformer_weights={"pca": 2})
    y = X.a * X.b + elapsed(X).days + X.e + (X.kind == "y")
    model = make_pipeline(columns, Ridge()).fit(X, y)
    assert_equals_loop(model, X, y, "linear", device=device)
    with calls_of(OneHotEncoder, "transform") as calls:
        gpu_pfi.permutation_importance(model, X, y, **RUN | {"n_repeats": 5}, device=device)
    assert len(calls) < 8


def test_known_steps_before_and_after_an_unknown_one(device):
    X = with_text(frame_of(2))
    before = make_column_transformer(
        (StandardScaler(), ["a", "b"]), remainder="passthrough", verbose_feature_names_out=False
    ).set_output(transform="pandas")
    step = FunctionTransformer(lambda d: d.assign(a=d.a * d.b, end=elapsed(d), kind=d.kind.str[0]))
    after = make_column_transformer((OneHotEncoder(), ["kind"]), ("passthrough", ["a", "end"]))
    y = X.a * X.b + elapsed(X).days / 9 + (X.kind == "y")
    model = make_pipeline(before, step, after, DecisionTreeRegressor(max_depth=5)).fit(X, y)
    assert_equals_loop(model, X, y, "forest", device=device)


def test_a_branch_whose_rows_are_aligned_by_label_is_left_in_the_pipeline():
    X = frame_of(0).set_axis(np.random.default_rng(0).permutation(N_ROWS))
    ordered = FunctionTransformer(lambda d: (d.a * d.b).sort_index().to_frame())
    columns = make_column_transformer((StandardScaler(), ["c"]), (ordered, ["a", "b"]))
    y = X.a * X.b + X.c
    model = make_pipeline(columns.set_output(transform="pandas"), Ridge()).fit(X, y)
    result = gpu_pfi.permutation_importance(model, X, y, features=list("abc"), **RUN)
    expected = loop(lambda X: score("mse", y, model.predict(X)), X, [[0], [1], [2]], 2)
    assert_matches(result, expected, 1e-9)


def test_a_branch_that_cleans_text(device):
    X = with_text(frame_of(3)).fillna("z")
    cleaner = FunctionTransformer(lambda text: text.str.lower() + " " + text.shift(fill_value="a"))
    words = make_pipeline(cleaner, CountVectorizer(token_pattern=r"\w"))
    y = X.a + (X.kind == "y")
    model = make_pipeline(make_column_transformer((words, "kind"), ("passthrough", [0])), Ridge())
    assert_equals_loop(model.fit(X, y), X, y, "linear", device=device)


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("is_known", [False, True])
def test_a_calibrator_around_the_pipeline_or_at_its_end(is_inside, is_known, device):
    X = frame_of(4)
    y = X.a * X.b + X.c > 12
    step = FunctionTransformer(STEPS["ratios"])
    if is_known:
        step = make_column_transformer((PolynomialFeatures(), [0, 1]), remainder="passthrough")
    calibrated, last = partial(CalibratedClassifierCV, cv=2), LogisticRegression(max_iter=999)
    model = make_pipeline(step, calibrated(last))
    model = (calibrated(make_pipeline(step, last)) if is_inside else model).fit(X, y)
    options = {"metric": "brier", "n_repeats": 1, "seed": 0, "device": device}
    with taking("mixing"):
        result = gpu_pfi.permutation_importance(model, X, y, **options)
    assert (result.engine, result.engine_reason) == ("linear", None)
    assert_matches(result, loop(lambda X: model_score(model, X, y, "brier"), X, None, 1), 1e-9)


def test_polars_frames():
    pl = pytest.importorskip("polars")
    X = frame_of(0)
    step = FunctionTransformer(lambda d: d.with_columns(ratio=pl.col("a") / pl.col("b")))
    y = (X.a / X.b + X.c).to_numpy()
    model = make_pipeline(step, Ridge()).fit(pl.from_pandas(X), y)
    with taking("mixing"):
        result = gpu_pfi.permutation_importance(model, pl.from_pandas(X), y, **RUN)
    expected = loop(lambda X: score("mse", y, model.predict(pl.from_pandas(X))), X, n_repeats=2)
    assert_matches(result, expected, 1e-9)


@pytest.fixture(scope="module")
def ratios():
    X = frame_of(0)
    model, y = fit(FunctionTransformer(STEPS["ratios"]), Ridge(), X)
    return model, X, y + np.random.default_rng(0).normal(size=N_ROWS)


def test_groups_and_weights(ratios, device):
    groups = [[0, 1], [1, 2], [2], [3, 4], [5], [6], [7], [8], [9], list(range(10))]
    weights = np.arange(N_ROWS) % 4
    assert_equals_loop(*ratios, "linear", groups=groups, sample_weight=weights, device=device)


@pytest.mark.parametrize("options", [{"conditional": True}, {"confidence": 0.9, "per_row": True}])
def test_other_options_equal_the_stacked_engine(options, ratios, device):
    model, X, y = ratios
    X, options = X.assign(c=X.a + X.c / 9), RUN | options | {"device": device}
    with taking("mixing"):
        result = gpu_pfi.permutation_importance(model, X, y, **options)
    with taking("whole"):
        stacked = gpu_pfi.permutation_importance(model, X, y, engine="stacked", **options)
    assert_matches(result, (stacked.baseline, stacked.scores), 1e-10)
    if "per_row" in options:
        np.testing.assert_allclose(result.interval, stacked.interval, atol=1e-8)
        np.testing.assert_allclose(result.row_importances, stacked.row_importances, atol=1e-8)


@pytest.mark.parametrize("options", [{"batch_size": 50}, {"memory_limit": 2_000_000}])
def test_what_cannot_be_verified_falls_back(options, ratios):
    model, X, y = ratios
    result = gpu_pfi.permutation_importance(model, X, y, **RUN | options)
    assert result.engine == "stacked"
    assert "has a function that is not known" in result.engine_reason
    assert_matches(result, loop(lambda X: score("mse", y, model.predict(X)), X, None, 2), 1e-10)


def test_a_step_that_mixes_most_columns_is_stacked():
    model, y = fit(FunctionTransformer(lambda d: d.cumsum(axis=1)), Ridge(), frame_of(0))
    assert gpu_pfi.permutation_importance(model, frame_of(0), y, **RUN).engine == "stacked"


def test_giving_rows_keep_to_the_memory_limit():
    X = np.random.default_rng(0).normal(size=(8000, 10))
    step = FunctionTransformer(lambda X: np.c_[X, X[:, :4].sum(axis=1)])
    model, y = fit(step, make_pipeline(StandardScaler(), Ridge()), X)
    options = {"memory_limit": 100_000_000, "n_repeats": 6, "device": "cpu"}
    with taking("mixing"):
        _, peak = peak_bytes(lambda: gpu_pfi.permutation_importance(model, X, y, **options))
    assert peak < options["memory_limit"]


def test_an_error_comes_from_a_shuffle_of_the_loop_or_not_at_all(ratios):
    model, X, y = ratios

    def allowing(most):
        def step(d):
            if (d != X).any().sum() > most:
                raise KeyError("moved")
            return STEPS["ratios"](d)

        return make_pipeline(FunctionTransformer(step), model[-1])

    expected = gpu_pfi.permutation_importance(model, X, y, **RUN)
    result = gpu_pfi.permutation_importance(allowing(1), X, y, **RUN)
    assert_matches(result, (expected.baseline, expected.scores), 1e-10)
    with pytest.raises(KeyError, match="moved"):
        gpu_pfi.permutation_importance(allowing(0), X, y, **RUN)


@pytest.mark.parametrize("scoring", ["accuracy", "roc_auc", "neg_log_loss"])
def test_the_drop_in_gives_scikit_learns_numbers(scoring, ratios):
    _, X, y = ratios
    model = make_pipeline(FunctionTransformer(STEPS["ratios"]), LogisticRegression(max_iter=999))
    options, y = {"scoring": scoring, "n_repeats": 2, "random_state": 0}, y > np.median(y)
    with taking("mixing"):
        ours = drop_in.permutation_importance(model.fit(X, y), X, y, **options)
    theirs = inspection.permutation_importance(model, X, y, **options)
    np.testing.assert_allclose(ours.importances, theirs.importances, atol=1e-9)
