"""A torch module gets its data unchanged, runs in eval mode, and is left as it was found."""

import copy
import dataclasses
import pickle
import re
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import expit, log_softmax
from sklearn.linear_model import LinearRegression
from sklearn.metrics import log_loss

import gpu_pfi
from gpu_pfi import Predictor
from gpu_pfi.models import adapt
from tests.support.reference import assert_matches, every_donor, loop, score

torch = pytest.importorskip("torch")
nn = torch.nn

# torch is retiring TorchScript and parts that export uses, and warns of tracing its own BatchNorm.
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit", "ignore:.*LeafSpec", "ignore:Converting a tensor to a Python boolean"
)

N_ROWS = 60
X = np.random.default_rng(0).normal(size=(N_ROWS, 3)).astype(np.float32)
Y = X[:, 0] + 2 * X[:, 1]


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def run(model, X=X, y=Y, metric="mse", **options):
    options = {"n_repeats": 3, "seed": 0, "device": "cpu", **options}
    return gpu_pfi.permutation_importance(model, X, y, metric=metric, **options)


def assert_scores(result, predict, X=X, y=Y, tolerance=1e-5):
    def mse(X):
        return score("mse", y, predict(X).detach().double().numpy())

    assert_matches(result, loop(mse, X), tolerance)


def advice(error, model):
    """Each predictor that an error spells out in full."""
    pattern = r"gpu_pfi\.Predictor\(model, forward=lambda .*?\)(?=[.,](?: |$))"
    names = {"gpu_pfi": gpu_pfi, "torch": torch, "numpy": np, "model": model}
    return [eval(code, names) for code in re.findall(pattern, str(error.value))]


def stateful():
    layers = nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 1)
    return nn.Sequential(*layers)


def state_of(module):
    modes = [getattr(part, "training", None) for part in module.modules()]
    return modes, [tensor.tolist() for tensor in module.state_dict().values()]


def in_eval(module):
    twin = copy.deepcopy(module).eval()
    return lambda X: twin(torch.tensor(X))


# Whole numbers


class Hashed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(97, 1)

    def forward(self, x):
        return self.table(x[:, 0].long() % 97)[:, 0].double() + x[:, 1].double()


def with_ids(seed, largest, dtype):
    """One ID that is too large, in any row."""
    rng = np.random.default_rng(seed)
    values = rng.integers(100, size=(N_ROWS, 2)).astype(dtype)
    values[rng.integers(N_ROWS), 0] = largest
    return values


CONTAINERS = {
    "array": np.asarray,
    "tensor": torch.tensor,
    "sparse": sparse.csr_array,
    "pandas": lambda values: pd.DataFrame({"id": values[:, 0].astype(int), "x": values[:, 1]}),
    "nullable": lambda values: CONTAINERS["pandas"](values).convert_dtypes(),
    "polars": lambda values: pytest.importorskip("polars").from_numpy(values),
    "arrow": lambda values: pytest.importorskip("pyarrow").table(CONTAINERS["pandas"](values)),
}
TOO_LARGE = {torch.float32: 2**24 + 1, torch.float16: 2049, torch.bfloat16: -257}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("dtype", TOO_LARGE)
def test_one_id_that_a_cast_would_change_is_refused(dtype, container):
    network = Hashed().to(dtype)
    values = with_ids(len(container), TOO_LARGE[dtype], float)
    values[:, 1] += 0.5
    with pytest.raises(ValueError, match=f"would change {TOO_LARGE[dtype]} "):
        run(network, CONTAINERS[container](values))


@pytest.mark.parametrize("container", CONTAINERS)
def test_both_ways_out_of_a_lossy_cast_work(container):
    network, values = Hashed(), np.c_[2**30 + 1 + 2 * np.arange(N_ROWS), X[:, 0]]
    given = CONTAINERS[container](values)
    with pytest.raises(ValueError, match=r"measurements.*IDs") as error:
        run(network, given)
    rounded, exact = advice(error, network)
    assert_scores(run(rounded, given), lambda X: network(torch.tensor(X).float()), values)
    assert_scores(run(exact, given), lambda X: network(torch.tensor(X)), values)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("dtype", TOO_LARGE)
def test_large_integers_reach_a_module_that_takes_integers(dtype, container):
    network, values = Hashed().to(dtype), with_ids(1, 2**60 + 1, np.int64)
    values[0, 0] = TOO_LARGE[dtype]
    result = run(network, CONTAINERS[container](values))
    assert_scores(result, lambda X: network(torch.tensor(X)), values)


@pytest.mark.parametrize("container", ["array", "pandas"])
@pytest.mark.parametrize("dtype", [np.int64, np.uint32])
def test_timestamps_are_rounded_only_when_asked(dtype, container):
    network = nn.Linear(2, 1)
    values = np.random.default_rng(0).integers(2**30, 2**31, size=(N_ROWS, 2)).astype(dtype)
    given, y = CONTAINERS[container](values), in_eval(network)(np.float32(values)).detach()
    with pytest.raises(ValueError, match="would change") as error:
        run(network, given, y)
    result = run(advice(error, network)[0], given, y)
    assert_scores(result, lambda X: network(torch.tensor(X).float()), values, y)


def test_measurements_that_are_whole_by_chance_are_rounded():
    network, values = nn.Linear(3, 1), (X.astype(float) * 1e8).round(1)
    values[7, 0] = 2**24 + 1
    assert_scores(run(network, values), lambda X: network(torch.tensor(X).float()), values)


@pytest.mark.parametrize("container", ["pandas", "nullable", "objects", "polars"])
def test_a_frame_is_not_merged_at_the_cost_of_an_id(container):
    network, ids = Hashed().double(), 2**60 + np.arange(N_ROWS)
    frame = pd.DataFrame({"id": ids, "x": X[:, 0].astype(float)})
    given = {
        "pandas": frame.copy,
        "nullable": frame.convert_dtypes,
        "objects": lambda: frame.astype(object),
        "polars": lambda: pytest.importorskip("polars").DataFrame(frame.to_dict("list")),
    }[container]()
    with pytest.raises(ValueError, match=r"change the whole number.*forward=forward"):
        run(network, given)

    def forward(network, X):
        return network(torch.tensor([[i % 97, x] for i, x in zip(X["id"], X["x"], strict=True)]))

    assert_scores(run(Predictor(network, forward=forward), given), partial(forward, network), frame)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(100, 1), nn.Linear(1, 1)

    def forward(self, x):
        return self.table(x[:, 0].long()) + self.linear(x[:, 1:])


@pytest.mark.parametrize("container", CONTAINERS)
def test_integer_counts_beside_an_embedding(container):
    network, values = Counting(), with_ids(0, 99, np.int64)
    result = run(network, CONTAINERS[container](values))
    assert_scores(result, lambda X: network(torch.tensor(X).float()), values)


def test_integers_with_two_meanings_are_refused():
    class Scaling(Counting):
        def forward(self, x):
            x = x.clone()
            x[:, 1] = x[:, 1] / 30
            return super().forward(x.float())

    network, values = Scaling(), with_ids(0, 99, np.int64)
    with pytest.raises(ValueError, match=r"as torch\.int64 and as torch\.float32") as error:
        run(network, values)
    [as_integers] = advice(error, network)
    assert_scores(run(as_integers, values), lambda X: network(torch.tensor(X)), values)
    as_floats = Predictor(network, forward=lambda model, X: model(X.to(torch.float32)))
    assert_scores(run(as_floats, values), lambda X: network(torch.tensor(X).float()), values)


# forward


@pytest.mark.parametrize("pack", [lambda out: (out, None), lambda out: {"out": out, "loss": 0}])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_a_module_with_several_outputs_is_told_to_use_forward(pack, container):
    network = stateful()
    expected, before = in_eval(network), state_of(network)
    network.register_forward_hook(lambda _, inputs, out: pack(out))
    with pytest.raises(TypeError, match="forward=") as error:
        run(network, container(X))
    assert_scores(run(*advice(error, network), container(X)), expected)
    assert state_of(network) == before


def test_text_is_encoded_in_forward():
    network, frame = stateful(), pd.DataFrame(X).assign(word=np.where(X[:, 2] > 0, "1", "b"))
    twin, before = copy.deepcopy(network).eval(), state_of(network)
    with pytest.raises(TypeError, match=r"not numbers.*forward=forward"):
        run(network, frame)

    def forward(network, X):
        return network(torch.tensor(np.c_[X[0], X[1], X["word"] == "b"], dtype=torch.float32))

    assert_scores(run(Predictor(network, forward=forward), frame), partial(forward, twin), frame)
    assert state_of(network) == before


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("container", "largest", "expected"),
    [
        ("pandas", 2**24, torch.float32),
        ("array", 2**24, torch.float32),
        ("pandas", 2**24 + 1, pd.DataFrame),
        ("array", 2**24 + 1, torch.float64),
        ("sparse", 2**24 + 1, torch.float64),
    ],
)
def test_forward_gets_one_kind_of_data_whichever_rows_it_is(container, largest, expected, seed):
    given, seen = CONTAINERS[container](with_ids(seed, largest, float)), set()

    def forward(network, X):
        seen.add((getattr(X, "dtype", type(X)), network.training, torch.is_grad_enabled()))
        return np.zeros(len(X))

    model = adapt(Predictor(Hashed(), output="value", forward=forward)).for_data(lambda: given)
    for start in range(0, N_ROWS, 5):
        assert model.is_network_of(given[start : start + 5]) is (expected is not pd.DataFrame)
        model.predict(given[start : start + 5], ["value"])
    assert seen == {(expected, False, False)}


@pytest.mark.parametrize("seed", range(3))
def test_an_id_in_any_row_gives_forward_the_frame_throughout(seed):
    network, frame, seen = Hashed(), CONTAINERS["pandas"](with_ids(seed, 2**24 + 1, float)), set()

    def forward(network, X):
        seen.add(type(X))
        return network(torch.tensor(X.to_numpy()))

    assert_scores(run(Predictor(network, forward=forward), frame), partial(forward, network), frame)
    assert seen == {pd.DataFrame}


def test_rows_that_were_not_surveyed_are_not_rounded_for_forward():
    network, values = Hashed(), np.array([[1.0, 0.5], [2**24 + 1, 0.5]])
    model = adapt(Predictor(network, output="value", forward=lambda model, X: model(X)))
    with pytest.raises(ValueError, match=r"Predictor\(\[model\]"):
        model.for_data(lambda: values[:1]).predict(values, ["value"])
    listed = Predictor([network], output="value", forward=lambda ms, X: ms[0](torch.tensor(X)))
    found = adapt(listed).for_data(lambda: values[:1]).predict(values, ["value"])["value"]
    assert found[:, 0].tolist() == network(torch.tensor(values)).tolist()


def test_forward_serves_any_object():
    frame = pd.DataFrame(X, columns=list("abc"))
    model = {"fitted": LinearRegression().fit(frame[["b", "a"]], Y)}
    with pytest.raises(TypeError, match="forward="):
        run(model, frame)
    with pytest.raises(TypeError, match="forward="):
        Predictor(model, output="value")

    def forward(model, X):
        return torch.tensor(model.predict(X[["b", "a"]]))

    expected = partial(forward, model["fitted"])
    for predictor in (
        Predictor(model["fitted"], forward=forward),
        Predictor(model, forward=lambda model, X: forward(model["fitted"], X)),
    ):
        assert not adapt(predictor).is_network_of(frame)
        assert_scores(run(predictor, frame), expected, frame)


def test_advice_about_the_output_keeps_forward():
    network, y = nn.Linear(3, 1), Y > 0

    def forward(network, X):
        return 5 * network(X)

    for output in (None, "probability"):
        with pytest.raises(ValueError, match=r"Predictor\(model, forward=forward, output="):
            run(Predictor(network, forward=forward, output=output), y=y, metric="logloss")
    result = run(Predictor(network, forward=forward, output="logit"), y=y, metric="logloss")
    probabilities = forward(network, torch.tensor(X)).sigmoid().detach()
    assert result.baseline == pytest.approx(log_loss(y, probabilities), rel=1e-5)


def test_the_model_has_two_names():
    stored = Predictor.__new__(Predictor)
    stored.__setstate__({"function": abs, "output": "value", "classes": None})
    by_name = [Predictor(output="value", **{name: abs}) for name in ("model", "function")]
    for one in stored, pickle.loads(pickle.dumps(stored)), dataclasses.replace(stored), *by_name:
        assert (one.model, one.function, one.output, one.forward) == (abs, abs, "value", None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "output must"),
        ({"function": abs, "output": "value"}, "only model"),
        ({"forward": "predict"}, "forward must"),
        ({"forward": max, "classes": [0, 1]}, "classes needs output"),
    ],
)
def test_a_predictor_that_says_too_little_or_too_much_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Predictor(abs, **options)


@pytest.mark.filterwarnings("ignore:::lightning")
def test_the_lightning_callback_takes_forward():
    lightning = pytest.importorskip("lightning")
    from gpu_pfi.integrations.lightning import ImportanceCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = stateful()

        def training_step(self, batch, index):
            return self.layers(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    options = {"metric": "mse", "n_repeats": 3, "seed": 0, "device": "cpu"}
    callback = ImportanceCallback(X, Y, every=2, forward=lambda m, X: m.layers(X), **options)
    quiet = ["enable_checkpointing", "enable_progress_bar", "enable_model_summary", "logger"]
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, callbacks=[callback], **dict.fromkeys(quiet, False)
    )
    trainer.fit(module := Module(), torch.utils.data.DataLoader(X, N_ROWS // 2))
    assert module.layers[1].num_batches_tracked == 2
    assert_scores(callback.history[2], in_eval(module.layers))


# Modules inside other code

HELD = None


def through_a_global(X):
    return [HELD(torch.tensor(each)) for each in [X]].pop()


@dataclasses.dataclass(slots=True)
class Holder:
    networks: dict

    def call(self, X):
        return self.networks["one"](torch.tensor(X))


HOLDERS = {
    "closure": lambda net: lambda X: net(torch.tensor(X)),
    "default": lambda net: lambda X, net=net: net(torch.tensor(X)),
    "keyword": lambda net: lambda X, *, net=net: net(torch.tensor(X)),
    "partial": lambda net: partial(lambda net, X: net(torch.tensor(X)), net),
    "method": lambda net: Holder({"one": net}).call,
    "global": lambda net: through_a_global,
    "helper": lambda net: torch.no_grad()(lambda X: through_a_global(X)),
    "estimator": lambda net: SimpleNamespace(predict=HOLDERS["closure"](net)),
    "predictor": lambda net: Predictor(HOLDERS["method"](net), output="value"),
    "forward": lambda net: Predictor(nn.Identity(), forward=lambda model, X: net(model(X))),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_module_inside_other_code_runs_in_eval_mode(holder, monkeypatch):
    network = stateful()
    network[3].eval()
    monkeypatch.setitem(globals(), "HELD", network)
    model, before = HOLDERS[holder](network), state_of(network)
    assert_scores(run(model), in_eval(network))
    assert state_of(network) == before
    assert adapt(model).is_network_of(X) is (holder == "forward")


def test_learning_the_classes_of_a_function_changes_no_module():
    network = stateful()
    before = state_of(network)
    run(Predictor(HOLDERS["closure"](network), output="logit"), y=Y > 0, metric="auc")
    wrapper = SimpleNamespace(predict_proba=lambda X: network(torch.tensor(X)).sigmoid())
    run(wrapper, y=Y > 0, metric="auc")
    assert state_of(network) == before


def test_a_cache_that_a_run_builds_serves_training():
    class Caching(nn.Linear):
        scale = None

        def forward(self, x):
            if self.scale is None:
                self.scale = torch.full([1], 2.0)
            return super().forward(x) * self.scale

    network = Caching(3, 1)
    run(network)
    assert network.scale is not None
    network(torch.tensor(X)).sum().backward()
    np.testing.assert_allclose(network.weight.grad[0], 2 * X.sum(axis=0), rtol=1e-4)


# Exported, scripted and compiled modules


def export(network, n_rows=None):
    shapes = None if n_rows else ({0: torch.export.Dim.AUTO},)
    return torch.export.export(network, (torch.tensor(X[:n_rows]),), dynamic_shapes=shapes)


RECORDED = {
    "exported": lambda net: export(net).module(),
    "for all rows": lambda net: export(net, N_ROWS).module(),
    "for seven rows": lambda net: export(net, 7).module(),
    "decomposed": lambda net: export(net).run_decompositions().module(),
    "unflattened": lambda net: torch.export.unflatten(export(net)),
    "nested": lambda net: nn.Sequential(export(net).module(), nn.Dropout()),
    "traced": lambda net: torch.jit.trace(net, torch.tensor(X), check_trace=False),
}


@pytest.mark.parametrize("kind", [*RECORDED, "scripted", "frozen", "compiled"])
def test_converted_modules_score_as_their_source(kind):
    source = stateful()
    expected = in_eval(source)
    if kind in RECORDED:
        network = RECORDED[kind](source.eval())
    elif kind == "compiled":
        network = torch.compile(source, backend="eager")
    else:
        network = torch.jit.script(source)
        network = torch.jit.freeze(network.eval()) if kind == "frozen" else network
    before = state_of(network)
    assert_scores(run(network, X.astype(float)), expected)
    result = run(Predictor(network, output="logit"), y=Y > 0, metric="logloss")
    assert result.baseline == pytest.approx(log_loss(Y > 0, expected(X).sigmoid().detach()))
    assert state_of(network) == before


@pytest.mark.parametrize("kind", ["exported", "decomposed", "unflattened", "nested", "traced"])
@pytest.mark.parametrize("layer", [nn.Dropout, partial(nn.BatchNorm1d, 3), nn.RReLU])
def test_a_module_recorded_in_training_mode_is_refused_untouched(layer, kind):
    network = RECORDED[kind](nn.Sequential(layer(), nn.Linear(3, 1)))
    before = state_of(network)
    for model in network, HOLDERS["closure"](network):
        with pytest.raises(ValueError, match=r"in training mode.*Call eval\(\)"):
            run(model)
    assert state_of(network) == before


@pytest.mark.parametrize("kind", ["exported", "traced"])
def test_a_training_flag_that_does_nothing_is_no_fault(kind):
    source = nn.Sequential(nn.Dropout(0.0), nn.LayerNorm(3), nn.Linear(3, 1))
    assert_scores(run(RECORDED[kind](source)), in_eval(source))


# Log loss


def row_losses(logits, y):
    logits = np.asarray(logits, float)
    logits = np.c_[np.zeros(len(y)), logits] if logits.shape[1] == 1 else logits
    return -log_softmax(logits, axis=1)[np.arange(len(y)), y]


def confident(width):
    logits = 400 * X[:, :width]
    return logits, (logits[:, 0] > 0).astype(int) if width == 1 else logits.argmax(axis=1)


@pytest.mark.parametrize("model", [nn.Identity(), lambda X: X])
@pytest.mark.parametrize("n_repeats", [3, "exact"])
@pytest.mark.parametrize("width", [1, 2, 3])
def test_log_loss_from_logits_is_not_clipped(width, n_repeats, model, device):
    (logits, y), weights = confident(width), np.arange(N_ROWS) % 4
    options = {"sample_weight": weights, "n_repeats": n_repeats, "confidence": 0.95}
    result = run(Predictor(model, output="logit"), logits, y, "logloss", device=device, **options)
    donors = every_donor(N_ROWS) if n_repeats == "exact" else None
    baseline, scores = loop(
        lambda X: np.average(row_losses(X, y), weights=weights), logits, donors=donors
    )
    if n_repeats == "exact":
        scores = scores.mean(axis=1, keepdims=True)
    assert scores.min() > 36  # A clipped float64 probability gives no row a larger loss.
    assert result.baseline == pytest.approx(baseline, rel=1e-4, abs=1e-12)
    np.testing.assert_allclose(result.scores, scores, rtol=1e-5)
    lower, upper = result.interval.T
    assert (lower > 0).all()
    assert ((lower < result.importances_mean) & (result.importances_mean < upper)).all()


@pytest.mark.parametrize("width", [1, 3])
def test_scorer_names_and_probabilities_stay_clipped(width):
    logits, y = confident(width)
    logits = logits.astype(float)

    def probabilities(X):
        return expit(X) if width == 1 else np.exp(log_softmax(X, axis=1))

    baseline, scores = loop(lambda X: log_loss(y, probabilities(X)), logits)
    named = run(Predictor(lambda X: X, output="logit"), logits, y, "neg_log_loss")
    assert_matches(named, (-baseline, -scores), 1e-4)
    given = run(Predictor(probabilities, output="probability"), logits, y, "logloss")
    assert_matches(given, (baseline, scores), 1e-4)


def test_a_masked_class_counts_only_where_it_is_a_rows_own():
    def masked(X):
        return np.c_[X[:, :2], np.full(len(X), -np.inf)]

    model, y = Predictor(masked, output="logit"), X[:, :2].argmax(axis=1)
    expected = loop(lambda X: row_losses(masked(X), y).mean(), X)
    assert_matches(run(model, y=y, metric="logloss"), expected, 1e-6)
    y[0] = 2
    with pytest.raises(ValueError, match=r"infinite.*neg_log_loss"):
        run(model, y=y, metric="logloss")
    clipped = log_loss(y, np.exp(log_softmax(masked(X), axis=1)))
    assert run(model, y=y, metric="neg_log_loss").baseline == pytest.approx(-clipped)


# Soft labels


@pytest.mark.parametrize("dtype", [np.float32, float, object])
@pytest.mark.parametrize(("labels", "width"), [([0.05, 0.95], 1), ([0, 0.9], 2), ([0, 0.5, 1], 3)])
def test_fractions_are_not_taken_as_classes(labels, width, dtype):
    y = np.resize(np.array(labels, dtype), N_ROWS)
    with pytest.raises(ValueError, match="smoothed or soft"):
        run(Predictor(nn.Linear(3, width), output="logit"), y=y, metric="logloss")


def test_each_way_out_of_soft_labels_works():
    network, y = nn.Linear(3, 1), np.where(Y > 0, 0.95, 0.05)
    logits = in_eval(network)(X).detach().numpy()
    hard = pytest.approx(row_losses(logits, (y > 0.5).astype(int)).mean())
    assert run(Predictor(network, output="logit"), y=y > 0.5, metric="logloss").baseline == hard
    named = Predictor(network, output="logit", classes=[0.05, 0.95])
    assert run(named, y=y, metric="logloss").baseline == hard

    def loss(y, logits):
        return np.mean(np.logaddexp(0, logits) - y * logits)

    metric = gpu_pfi.Metric(loss, greater_is_better=False)
    result = run(Predictor(network, output="value"), y=y, metric=metric)
    assert result.baseline == pytest.approx(loss(y, logits[:, 0]))


class Prepared(nn.Module):
    def __init__(self, prepare):
        super().__init__()
        self.prepare, self.layer = prepare, nn.Linear(3, 1)

    def forward(self, X):
        return self.layer(self.prepare(X).to(self.layer.weight.dtype))


@pytest.mark.parametrize(
    ("dtype", "start", "span"),
    [(torch.float32, 1.7e9, 100), (torch.float32, 1e6, 0.5), (torch.float16, 40.0, 0.1)],
)
def test_a_cast_that_blurs_a_column_is_refused(dtype, start, span):
    data = X.astype(float)
    data[:, 1] = start + np.random.default_rng(1).uniform(0, span, N_ROWS)
    data[0, 0] = np.nan
    starts, spans = torch.tensor([[0, start, 0], [1, span, 1]], dtype=torch.float64)
    module = Prepared(lambda X: (X.nan_to_num() - starts) / spans).to(dtype)
    with pytest.raises(ValueError, match="column 1 by up to") as error:
        run(module, data)
    rounded, exact = advice(error, module)
    assert_scores(run(rounded, data), lambda X: module(torch.tensor(X).to(dtype)), data)
    assert_scores(run(exact, data), lambda X: module(torch.tensor(X)), data)


def test_a_nearly_constant_column_may_be_rounded():
    data, module = X.astype(float), nn.Linear(3, 1)
    data[:, 2] = np.resize([0.3, 0.1 + 0.2], N_ROWS)
    assert_scores(run(module, data), lambda X: module(torch.tensor(X).float()), data)


def test_a_module_that_treats_uint8_apart_is_not_given_floats_unasked():
    pixels = np.random.default_rng(1).integers(256, size=X.shape, dtype=np.uint8)
    module = Prepared(lambda X: X / 255 if X.dtype == torch.uint8 else X)
    with pytest.raises(ValueError, match=r"the same with torch\.uint8"):
        run(module, torch.tensor(pixels))
    told = Predictor(module, forward=lambda model, X: model(X.to(torch.uint8)))
    for model in told, Prepared(lambda X: X / 255):
        predict = module if model is told else model
        result = run(model, torch.tensor(pixels))
        assert_scores(result, lambda X, predict=predict: predict(torch.tensor(X)), pixels)


def test_a_module_with_a_predict_method_must_say_which_is_meant():
    class Rescaled(nn.Linear):
        def predict(self, X):
            return 100 + 50 * self(X)

    module = Rescaled(3, 1)
    with pytest.raises(ValueError, match="also has a predict method") as error:
        run(module)
    by_predict, by_forward = advice(error, module)
    for model in by_predict, module.predict:
        assert_scores(run(model), lambda X: module.predict(torch.tensor(X)))
    assert_scores(run(by_forward), lambda X: module(torch.tensor(X)))
    layers = nn.Sequential()
    layers.add_module("predict", nn.Linear(3, 1))
    assert_scores(run(layers), lambda X: layers(torch.tensor(X)))
