"""Code that the library does not know gets what the plain loop would give it."""

import os
import threading

import numpy as np
import pandas as pd
import pytest
from sklearn import inspection, preprocessing
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor

import gpu_pfi
from gpu_pfi.integrations import sklearn as drop_in
from gpu_pfi.models import adapt
from tests.support.paths import taking
from tests.support.reference import assert_matches, every_donor, loop, model_score, score

RUN = {"metric": "mse", "n_repeats": 3, "seed": 0}
X = np.random.default_rng(0).normal(size=(300, 3))
Y = X[:, 0] * X[:, 1] + 2 * X[:, 2] + np.random.default_rng(1).normal(size=300)


def formula(X):
    X = np.asarray(X, float)
    return X[:, 0] * X[:, 1] + 2 * X[:, 2]


def errors_of(function, X, y=Y, **options):
    return loop(lambda X: score("mse", y, function(X)), X, **options)


def assign_by_label(frame):
    frame = frame.copy()
    frame.loc[frame.index[frame["kind"] == 1], "amount"] = 0.0
    return frame


def fill_rare_gap(frame):
    """Only a shuffle sets both flags in one row, so X as it is shows no dependence."""
    both = (frame["rare"] > 0) & (frame["kind"] == 0)
    return frame.assign(amount=frame["amount"].mask(both, 9 * frame["amount"].head(5).mean()))


STEPS = [
    assign_by_label,
    fill_rare_gap,
    lambda d: d.drop(columns="rare").join(d["rare"] * 2),
    lambda d: d.assign(amount=d["amount"] + 3 * d.index.isin(d.index.sort_values()[::7])),
    lambda d: d.assign(kind=d["kind"].map(d["kind"].value_counts(normalize=True))),
    lambda d: d.assign(kind=d.groupby("kind")["amount"].transform("mean")),
    lambda d: d.assign(amount=d["amount"].rank(pct=True)),
    lambda d: d.assign(amount=d["amount"].diff().fillna(0)),
    lambda d: d.assign(amount=d["amount"] - d["amount"].shift(-1, fill_value=0)),
    lambda d: d.assign(amount=d["amount"].clip(upper=(d["amount"] * d["kind"]).quantile(0.9))),
    lambda d: d.assign(rare=d["rare"] / max(d["rare"].sum(), 1)),
    lambda d: pd.DataFrame(preprocessing.scale(d), d.index, d.columns),
]
INDEXES = [
    pd.RangeIndex,
    lambda n: np.random.default_rng(0).permutation(n) + 5000,
    lambda n: pd.Index([f"row {number}" for number in range(n)], name="key"),
    lambda n: pd.date_range("2020", periods=n),
]


def random_case(seed):
    random = np.random.default_rng(seed)
    n_rows = int(random.integers(60, 400))
    kind = random.choice(3, n_rows, p=[0.6, 0.3, 0.1])
    rare = (random.random(n_rows) < 0.2) * (kind > 0)
    columns = {"amount": random.normal(3, size=n_rows), "kind": kind, "rare": rare}
    frame = pd.DataFrame(columns, INDEXES[seed % 4](n_rows), dtype=float if seed % 3 else None)
    first, second = STEPS[seed % len(STEPS)], STEPS[random.integers(len(STEPS))]
    y = np.asarray(first(frame)) @ [1, 2, 3] + random.normal(size=n_rows)
    return frame, y, lambda d: second(first(d))


@pytest.mark.parametrize("seed", range(24))
def test_random_steps_on_frames_equal_the_loop(seed, device):
    frame, y, step = random_case(seed)
    front = [StandardScaler(with_mean=False, with_std=False).set_output(transform="pandas")]
    last = RandomForestClassifier(3, random_state=0) if seed % 2 else LinearRegression()
    y, metric = (y > np.median(y), "accuracy") if seed % 2 else (y, "mse")
    model = make_pipeline(*front * (seed % 5 == 0), FunctionTransformer(step), last).fit(frame, y)
    options = {"metric": metric, "n_repeats": 2, "seed": 0, "device": device}
    result = gpu_pfi.permutation_importance(model, frame, y, **options)
    expected = loop(lambda X: model_score(model, X, y, metric), frame, n_repeats=2)
    assert_matches(result, expected, 1e-10)


@pytest.mark.parametrize("seed", range(24))
def test_random_steps_on_arrays_equal_the_loop(seed, device):
    frame, y, step = random_case(seed)

    def function(X):
        return np.asarray(step(pd.DataFrame(X, columns=frame.columns))) @ [1, 2, 3]

    array = frame.to_numpy(float)
    result = gpu_pfi.permutation_importance(function, array, y, device=device, **RUN)
    assert_matches(result, errors_of(function, array, y), 1e-9)


@pytest.mark.parametrize("seed", range(0, 12, 2))
def test_the_drop_in_gives_random_steps_scikit_learns_numbers(seed):
    frame, y, step = random_case(seed)
    model = make_pipeline(FunctionTransformer(step), LinearRegression()).fit(frame, y)
    ours, theirs = (
        each.permutation_importance(model, frame, y, n_repeats=2, random_state=0).importances
        for each in (drop_in, inspection)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-9)


@pytest.mark.parametrize(
    "options", [{}, {"n_repeats": "exact"}, {"metric": "logloss"}, {"metric": "accuracy"}]
)
def test_a_frame_comes_whole_in_order_with_its_index_and_one_shuffle(options):
    frame = pd.DataFrame(X[:20].round(), pd.date_range("2020", periods=20))
    seen = []

    def function(given):
        seen.append(given.copy())
        return formula(given)

    y, output = (Y[:20] > 0, "logit") if "metric" in options else (Y[:20], "value")
    model = gpu_pfi.Predictor(function, output=output)
    with taking("whole"):
        gpu_pfi.permutation_importance(model, frame, y, **options)
    assert len(seen) > 30
    for given in seen:
        pd.testing.assert_index_equal(given.index, frame.index)
        assert given.index.freq == frame.index.freq
        assert (given != frame).any().sum() <= 1
        np.testing.assert_array_equal(np.sort(given, axis=0), np.sort(frame, axis=0))


def test_an_array_comes_whole_though_a_stack_would_keep_the_unshuffled_answers(device):
    # The unshuffled rows hold the largest product, which a stack would lend to the shuffled ones.
    data, sizes = np.c_[X[:, 0], X[:, 0], X[:, 2]], set()

    def function(X):
        sizes.add(len(X))
        return X[:, 0] * X[:, 1] / abs(X[:, 0] * X[:, 1]).max() + X[:, 2]

    with taking("whole"):
        result = gpu_pfi.permutation_importance(function, data, Y, device=device, **RUN)
    assert sizes == {len(data)}
    assert_matches(result, errors_of(function, data), 1e-12)


KNOWN = {
    "a ufunc": make_pipeline(FunctionTransformer(np.tanh), SVR()),
    "a selector": make_pipeline(SelectKBest(f_regression, k=2), SVR()),
    "a search": GridSearchCV(SVR(), {"C": [1, 2]}, scoring="r2", cv=2),
    "an encoder": make_pipeline(make_column_transformer((OneHotEncoder(), [0])), SVR()),
    "categories": HistGradientBoostingRegressor(max_iter=2, categorical_features=[0]),
    "a log target": TransformedTargetRegressor(SVR(), func=np.arcsinh, inverse_func=np.sinh),
}
UNKNOWN = {
    "a function of scikit-learn's": make_pipeline(FunctionTransformer(preprocessing.scale), SVR()),
    "a method": make_pipeline(FunctionTransformer(StandardScaler().fit_transform), SVR()),
    "a class": make_pipeline(FunctionTransformer(pd.DataFrame), SVR()),
    "weights": KNeighborsRegressor(weights=lambda distances: 1 + distances - distances.min()),
    "a target's function": TransformedTargetRegressor(
        SVR(), func=preprocessing.scale, inverse_func=preprocessing.scale, check_inverse=False
    ),
}


@pytest.mark.parametrize("name", KNOWN | UNKNOWN)
def test_a_model_is_known_only_if_all_that_it_calls_is(name):
    model = (KNOWN | UNKNOWN)[name].fit(abs(X).round(), Y)
    assert adapt(model).rowwise == (name in KNOWN)


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame])
@pytest.mark.parametrize("batch_size", [1, 64, 300, 2000])
def test_batch_size_bounds_every_call_and_allows_stacks(batch_size, container, device):
    given, sizes = container(np.c_[X[:, :2], X[:, 2] > 0][: 300 if batch_size > 1 else 20]), []
    y = Y[: len(given)] > 0

    def function(X):
        sizes.append(len(X))
        return formula(X)

    model = gpu_pfi.Predictor(function, output="logit")
    options = RUN | {"metric": "brier", "batch_size": batch_size, "device": device}
    with taking("any"):
        result = gpu_pfi.permutation_importance(model, given, y, **options)
    expected = loop(lambda X: np.mean((1 / (1 + np.exp(-formula(X))) - y) ** 2), given)
    assert_matches(result, expected, 1e-12)
    assert batch_size / 2 < max(sizes) <= batch_size


@pytest.mark.parametrize("kind", [LinearRegression, DecisionTreeRegressor, SVR])
def test_batch_size_bounds_the_calls_of_a_known_model(kind, monkeypatch):
    model, own, sizes = kind().fit(X, Y), kind.predict, []
    expected = errors_of(model.predict, X)
    monkeypatch.setattr(kind, "predict", lambda self, X: sizes.append(len(X)) or own(self, X))
    assert_matches(
        gpu_pfi.permutation_importance(model, X, Y, batch_size=50, **RUN), expected, 1e-9
    )
    assert max(sizes) == 50


@pytest.mark.parametrize("index", INDEXES)
@pytest.mark.parametrize("step", [0, 2, None])
def test_batch_size_keeps_the_index_of_a_step_that_reads_it(step, index):
    frame, y, _ = random_case(1)
    frame = frame.set_axis(index(len(frame)))
    listed = frame.index[::9]

    def function(d):
        d = d.assign(rare=5 * d.index.isin(listed) * d["kind"]) if step is None else STEPS[step](d)
        return np.asarray(d) @ [1, 2, 3]

    result = gpu_pfi.permutation_importance(function, frame, y, batch_size=5000, **RUN)
    assert_matches(result, errors_of(function, frame, y), 1e-12)


def test_batch_size_is_refused_where_a_scorer_calls_the_model():
    def scorer(model, X, y):
        return score("mse", y, model(X))

    with pytest.raises(ValueError, match=r"batch_size.*calls the model"):
        gpu_pfi.permutation_importance(formula, X, Y, metric=scorer, batch_size=100)


@pytest.mark.parametrize("weights", [None, np.arange(40.0)])
def test_exact_by_whole_shuffles_equals_a_pass_for_each_value(weights, device):
    frame, y = pd.DataFrame(X[:40].round()), Y[:40]
    options = {"metric": "mse", "n_repeats": "exact", "confidence": 0.9, "per_row": True}
    options |= {"sample_weight": weights, "device": device}
    with taking("whole"):
        whole = gpu_pfi.permutation_importance(formula, frame, y, **options)
    with taking("any"):
        by_value = gpu_pfi.permutation_importance(formula, frame, y, batch_size=1000, **options)
    baseline, scores = loop(
        lambda X: score("mse", y, formula(X), weights=weights), frame, donors=every_donor(40)
    )
    assert_matches(whole, (baseline, scores.mean(axis=1, keepdims=True)), 1e-12)
    np.testing.assert_allclose(whole.interval, by_value.interval, rtol=1e-9)
    np.testing.assert_allclose(whole.row_importances, by_value.row_importances, atol=1e-9)


def test_exact_keeps_the_frequencies_that_a_step_counts():
    frame, y, _ = random_case(0)
    frame, y = frame[:30], y[:30]
    shares = frame["kind"].value_counts(normalize=True)

    def exact(function, **options):
        options |= {"metric": "mse", "n_repeats": "exact", "features": ["kind"]}
        return gpu_pfi.permutation_importance(function, frame, y, **options).scores

    counted = exact(lambda d: STEPS[4](d)["kind"] * d["amount"])
    assert counted == pytest.approx(
        exact(lambda d: d["kind"].map(shares) * d["amount"], batch_size=99)
    )


def test_exact_on_many_rows_advises_batch_size_which_serves():
    flags = np.random.default_rng(0).choice([-1.0, 1.0], (6000, 3))
    options = {"metric": "mse", "n_repeats": "exact"}
    with pytest.raises(ValueError, match="batch_size"):
        gpu_pfi.permutation_importance(formula, flags, formula(flags), **options)
    result = gpu_pfi.permutation_importance(
        formula, flags, formula(flags), batch_size=6000, **options
    )
    assert result.importances[2, 0] == pytest.approx(8 * flags[:, 2].var())


def test_rows_beyond_the_memory_limit_go_in_blocks_only_if_two_blockings_agree():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(20_000, 3)))
    frame.iloc[12_345, 2], y, sizes = np.nan, frame[0].to_numpy(), []

    def independent(d):
        sizes.append(len(d))
        return formula(d.fillna(1)) + d.index.to_numpy() % 2

    def dependent(d):
        return formula(d.fillna(100 * d.mean()))

    options = RUN | {"memory_limit": 2_000_000}
    with taking("blocks"):
        result = gpu_pfi.permutation_importance(independent, frame, y, **options)
    assert max(sizes) < len(frame)
    assert_matches(result, errors_of(independent, frame, y), 1e-12)
    with pytest.raises(ValueError, match="memory_limit") as caught:
        gpu_pfi.permutation_importance(dependent, frame, y, **options)
    advised = int(str(caught.value).partition("about ")[2].split()[0].replace(",", ""))
    result = gpu_pfi.permutation_importance(dependent, frame, y, memory_limit=advised, **RUN)
    assert_matches(result, errors_of(dependent, frame, y), 1e-12)


@pytest.mark.parametrize("centred", [False, True])
def test_a_network_is_batched_only_if_it_passes_its_check(centred):
    torch, sizes = pytest.importorskip("torch"), []

    class Network(torch.nn.Module):
        def forward(self, x):
            sizes.append(len(x))
            x = x - centred * (x * x.roll(1, 1)).mean(0)
            return x[:, 0] * x[:, 1] + 2 * x[:, 2]

    with taking("whole" if centred else "any"):
        result = gpu_pfi.permutation_importance(Network(), pd.DataFrame(X), Y, **RUN)
    assert (max(sizes) > len(X)) != centred
    assert_matches(result, errors_of(lambda X: Network()(torch.tensor(X)).numpy(), X), 1e-12)


def leaving_traces(folder, kind="plain"):
    """A model that leaves a file for each process, and whose answers two threads would spoil."""
    home, state = os.getpid(), {"lock": threading.Lock() if kind == "unpicklable" else None}

    class Model:
        device = "cuda" if kind == "on a GPU" else "cpu"

        def predict(self, X):
            (folder / str(os.getpid())).touch()
            lacks_state = kind == "differs elsewhere" and os.getpid() != home
            state["answer"] = X[:, 0] * X[:, 1] + (not lacks_state) * 2 * X[:, 2]
            return state["answer"]

    return Model()


@pytest.mark.xdist_group("processes")
@pytest.mark.parametrize("by_scorer", [False, True])
@pytest.mark.parametrize(
    ("kind", "n_jobs", "elsewhere"),
    [
        ("plain", None, False),
        ("plain", 1, False),
        ("plain", 2, True),
        ("plain", -1, True),
        ("on a GPU", 2, False),
        ("unpicklable", 2, False),
        ("differs elsewhere", 2, True),
    ],
)
def test_processes_start_only_when_asked_for(kind, n_jobs, elsewhere, by_scorer, tmp_path):
    metric = (lambda model, X, y: ((model.predict(X) - y) ** 2).mean()) if by_scorer else "mse"
    options = RUN | {"metric": metric, "n_jobs": n_jobs}
    result = gpu_pfi.permutation_importance(leaving_traces(tmp_path, kind), X, Y, **options)
    assert_matches(result, errors_of(formula, X), 1e-12)
    assert (len(os.listdir(tmp_path)) > 1) == elsewhere


def test_identical_calls_make_identical_calls_of_the_model():
    sizes = []

    def function(X):
        sizes[-1].append(len(X))
        return formula(X)

    for _ in range(3):
        sizes.append([])
        gpu_pfi.permutation_importance(function, X, Y, **RUN)
    assert sizes[0] == sizes[1] == sizes[2]
