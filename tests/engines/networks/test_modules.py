"""Torch modules on the network engine: what it serves equals the loop, and the rest falls back."""

import copy
import threading

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import gpu_pfi
from gpu_pfi.engines.networks import modules
from gpu_pfi.models.graphs.replay import Replay
from tests.support import reference
from tests.support.engines import run
from tests.support.paths import calls_of, taking

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

WIDTH = 40


@pytest.fixture(autouse=True)
def any_size_of_job(monkeypatch):
    monkeypatch.setattr(modules, "SETUP_WORK", 0)
    torch.manual_seed(0)


def rows(n_rows=90):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, WIDTH)).astype(np.float32)
    X[:, :2] = rng.integers(5, size=(n_rows, 2))
    return X, X[:, 2] - X[:, 0] / 4


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x.abs())


class Net(nn.Module):
    """`body(self, x)` is its forward."""

    def __init__(self, body, n_outputs=1):
        super().__init__()
        self.body, self.calls = body, 0
        self.first, self.second = nn.Linear(WIDTH, 16), nn.Linear(16, 16)
        self.last, self.wide = nn.Linear(16, n_outputs), nn.Linear(WIDTH + 4, 16, bias=False)
        self.embedding, self.doubling = nn.Embedding(5, 3), Doubling(WIDTH, 16)
        self.before, self.after = nn.BatchNorm1d(WIDTH), nn.BatchNorm1d(16)
        self.norm, self.drop, self.prelu = nn.LayerNorm(16), nn.Dropout(), nn.PReLU(16)
        self.register_buffer("scale", torch.rand(WIDTH) + 0.5)
        for norm in self.before, self.after:
            norm.running_mean.normal_()
            norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        return self.body(self, x)

    def rest(self, units):
        return self.last(units.relu())

    def plain(self, x):
        return self.rest(self.first(x))


def embedded(m, x):
    parts = [m.embedding(x[:, j].long()) for j in range(2)]
    return m.rest(m.wide(torch.cat([*parts, x[:, 2:]], dim=1)))


def embedded_together(m, x):
    codes, numbers = x.split([2, WIDTH - 2], dim=1)
    vectors = m.embedding(codes[:, [1, 0]].long()).view(x.size(0), -1)
    return m.rest(m.wide(torch.cat([numbers, vectors], dim=-1)))


def writing(m, x):
    x -= m.scale
    x[:, 3] = x[:, 3].exp()
    return m.last(F.relu(m.first(x), inplace=True))


def residual(m, x):
    units = m.first(x)
    units += F.gelu(m.second(m.norm(units)))
    return m.last(units).squeeze()


def blocks(m, x):
    units = m.first(x).relu()
    units = units + m.second(m.after(units)).relu()
    return m.last(units * F.silu(m.after(m.second(units))))


def normalised_first(m, x):
    units = m.first(x)
    units = m.second(m.after(units)).relu_().mul_(2) + units.view(-1, 4, 4).exp().flatten(1)
    return m.last(units)


def read_twice(m, x):
    units = m.second(m.first(x).tanh())
    seen = units[:, :1]
    return m.last(m.after(units) + units.relu()) + seen


def overwriting(m, x):
    x[:, 3] = x[:, 4]
    return m.plain(x)


def counting(m, x):
    m.calls += 1
    return m.plain(x) * (2 if m.calls > 1 else 1)


def autocast(m, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return m.plain(x).float()


# Each with the CPU's kernel.
SERVED = {
    "plain": (Net.plain, "last layer"),
    "scaled": (lambda m, x: m.plain((x - 1) / m.scale)[:, 0] * 3 + 2, "last layer"),
    "normalised": (lambda m, x: m.rest(m.drop(m.after(m.first(m.before(x))))), "last layer"),
    "deep": (lambda m, x: m.rest(m.second(m.after(m.first(x).relu()))), "sign changes"),
    "bounded": (lambda m, x: m.plain(x).sigmoid().flatten(), "last layer"),
    "embedded": (embedded, "last layer"),
    "embedded together": (embedded_together, "last layer"),
    "subclass": (lambda m, x: m.rest(m.doubling(x)), "last layer"),
    "by hand": (lambda m, x: (x @ m.first.weight.T).relu() @ m.last.weight[0], "last layer"),
    "writing": (writing, "last layer"),
    "residual": (residual, "layers"),
    "normalised first": (normalised_first, "layers"),
    "normalised units": (lambda m, x: m.last(m.after(m.first(x)).tanh()), "layers"),
    "blocks": (blocks, "layers"),
    "read twice": (read_twice, "layers"),
    "prelu": (lambda m, x: m.last(m.prelu(m.first(x.clamp(-1, 1)))).exp(), "layers"),
    "embedded tanh": (lambda m, x: embedded(m, x).tanh(), "layers"),
}

REFUSED = {
    "skip": (lambda m, x: m.plain(x) + x[:, 2:3], "goes around"),
    "two first layers": (lambda m, x: m.rest(m.first(x) + m.doubling(x)), "goes around"),
    "product": (lambda m, x: m.plain(x * x[:, 2:3]), "linear layer"),
    "overwriting": (overwriting, "overwrites"),
    "branch": (lambda m, x: m.plain(x) if x[:, 2].max() < 99 else x[:, :1], "its own"),
    "list": (lambda m, x: m.plain(x) * (1 + (x.tolist()[0][2] > 99)), "tolist"),
    "numpy": (lambda m, x: m.plain(torch.as_tensor(x.cpu().numpy()).to(x.device)), "numpy|devices"),
    "centred rows": (lambda m, x: m.plain(x - x.mean(0)), "its own"),
    "rows reversed": (lambda m, x: m.plain(x).flip(0), "its own"),
    "softmax of rows": (lambda m, x: m.plain(x).softmax(0), "its own"),
    "batch statistics": (lambda m, x: m.plain(F.batch_norm(x, None, None, training=True)), "own"),
    "row numbers": (lambda m, x: m.plain(x)[:, 0] + torch.arange(len(x)).to(x.device), "its own"),
    "number of rows": (lambda m, x: m.plain(x) * (1 + (len(x) > 80)), "as it was traced"),
    "autocast": (autocast, "bfloat16"),
    "widened": (lambda m, x: m.plain(x).double(), "returns float64"),
}


def loop(model, X, y, device, **options):
    def error(X):
        with torch.no_grad():
            made = model(torch.tensor(X, device=device)).cpu().numpy().ravel()
        return np.mean((made.astype(float) - y) ** 2)

    model.eval()
    return reference.loop(error, X, **options)


def reason(model, X, y, device, **options):
    with pytest.raises(ValueError, match="network") as error:
        run(model, X, y, device, engine="network", **options)
    return str(error.value)


@pytest.mark.parametrize("name", SERVED)
def test_served_modules_equal_the_loop(name, device):
    (body, kernel), (X, y) = SERVED[name], rows()
    model, given = Net(body).to(device), torch.tensor(X, device=device)
    with taking(kernel if device == "cpu" else "layers"):
        result = run(model, given, y, device, engine="network")
    assert np.array_equal(given.cpu(), X) and model.training
    reference.assert_matches(result, loop(model, X, y, device), 1e-5)


@pytest.mark.parametrize("name", REFUSED)
def test_other_modules_fall_back_quietly(name, device):
    (body, cause), (X, y) = REFUSED[name], rows()
    model = Net(body).to(device)
    with pytest.raises(ValueError, match=cause):
        run(model, X, y, device, engine="network")
    result, stacked = (
        run(model, X, y, device, engine=e, features=[2, 3]) for e in ("auto", "stacked")
    )
    assert result.engine == "stacked" and np.array_equal(result.scores, stacked.scores)


def test_state_and_chance_are_not_taken_for_constants():
    assert "as it was traced" in reason(Net(counting), *rows(), "cpu")
    assert "random" in reason(Net(lambda m, x: m.plain(x) + torch.randn(1)), *rows(), "cpu")
    assert "writes" in reason(Net(lambda m, x: m.plain(x * m.scale.mul_(1))), *rows(), "cpu")


@pytest.mark.parametrize("where", ["root", "last", "before first", "global"])
def test_a_hook_is_not_lost(where):
    model, (X, y) = Net(Net.plain), rows()
    register = {
        "root": model.register_forward_hook,
        "last": model.last.register_forward_hook,
        "before first": model.first.register_forward_pre_hook,
        "global": nn.modules.module.register_module_forward_hook,
    }[where]
    with register(lambda _, given, *made: 2 * (made or given)[0]):
        assert "hook" in reason(model, X, y, "cpu")
        reference.assert_matches(run(model, X, y, "cpu"), loop(model, X, y, "cpu"), 1e-5)


def test_scalings_join_their_products_and_spare_results_are_overwritten():
    with calls_of(Replay, "__init__") as calls:
        run(Net(blocks), *rows(), "cpu", engine="network")
    names = [str(step.call.operator).split(".")[1] for step in calls[-1][2]]
    assert names == ["relu_", "addmm", "relu_", "add_", "addmm", "silu_", "mul_", "addmm"]


@pytest.mark.parametrize("size", [2, 16, 128])
def test_every_call_has_the_rows_of_batch_size(size, device):
    def body(m, x):
        assert len(x) == size
        return m.plain(x)

    model, (X, y) = Net(body).to(device), rows()
    result = run(model, X, y, device, engine="network", batch_size=size)
    model.body = Net.plain
    reference.assert_matches(result, loop(model, X, y, device), 1e-5)


@pytest.mark.parametrize("output", ["logit", "value"])
def test_equal_rows_stay_tied_under_any_metric_of_ranks(output, device):
    rng = np.random.default_rng(0)
    X, y = rng.integers(2, size=(200, 3)) * np.float32(0.7), rng.integers(2, size=(200, 2))
    network = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2))
    own = gpu_pfi.Metric(roc_auc_score, greater_is_better=True)
    exact = copy.deepcopy(network).double().requires_grad_(False)
    expected = reference.loop(
        lambda X: roc_auc_score(y, exact(torch.tensor(X).double()).float()), X
    )
    model = gpu_pfi.Predictor(network.to(device), output=output)
    result = run(model, X, y, device, metric=own if output == "value" else "auc", engine="network")
    reference.assert_matches(result, expected, 1e-12)


def test_the_reason_is_that_of_the_module():
    X, y = rows()
    assert "one row" in run(Net(Net.plain), X, y, "cpu", batch_size=1, features=[2]).engine_reason
    recurrent = nn.Sequential(nn.LSTM(WIDTH, 1), Net(lambda _, made: made[0]))
    assert "each row on its own" in run(recurrent, X, y, "cpu", features=[2]).engine_reason
    skipping = Net(lambda m, X: m.plain(X["a"]) + X["b"][:, None])
    assert "goes around" in run(skipping, {"a": X, "b": y}, y, "cpu", features=["b"]).engine_reason


def test_a_parametrisation_is_carried():
    model, (X, y) = Net(Net.plain), rows()
    nn.utils.parametrize.register_parametrization(model.first, "weight", nn.Softplus())
    nn.utils.parametrizations.weight_norm(model.last)
    with taking("last layer"):
        result = run(model, X, y, "cpu")
    reference.assert_matches(result, loop(model, X, y, "cpu"), 1e-5)


@pytest.mark.parametrize("metric", ["logloss", "auc", "accuracy"])
@pytest.mark.parametrize(
    ("body", "n_outputs", "output"),
    [
        (Net.plain, 1, "logit"),
        (Net.plain, 2, "logit"),
        (lambda m, x: m.plain(x).log_softmax(1), 3, "logit"),
        (lambda m, x: m.plain(x).softmax(-1), 3, "probability"),
    ],
)
def test_classifiers_get_the_stacked_engines_answers(body, n_outputs, output, metric, device):
    X, y = rows()
    y = np.digitize(y, [-0.5, 0.5][: max(n_outputs - 1, 1)])
    network = Net(body, n_outputs).to(device)
    network.last.bias.data.zero_()
    model = gpu_pfi.Predictor(network, output=output)
    options = {"metric": metric, "features": [0, 2, 3]}
    ours, theirs = (run(model, X, y, device, engine=e, **options) for e in ("network", "stacked"))
    reference.assert_matches(ours, (theirs.baseline, theirs.scores), 1e-6)


def test_a_forward_of_ones_own_and_a_frame_of_integers(device):
    codes = pd.DataFrame(np.random.default_rng(0).integers(5, size=(60, 4)), columns=list("abcd"))
    layers = nn.Embedding(5, 3), nn.Flatten(), nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 2)
    network, y = nn.Sequential(*layers).to(device), codes["a"].to_numpy() / 4
    model = gpu_pfi.Predictor(network, output="value", forward=lambda net, X: net(X)[:, 1])
    result = run(model, codes, y, device, engine="network", batch_size=16)
    expected = loop(nn.Sequential(network, Net(lambda _, x: x[:, 1])), codes.to_numpy(), y, device)
    reference.assert_matches(result, expected, 1e-5)


class TwoInputs(Net):
    def forward(self, codes, numbers):
        return self.rest(self.wide(torch.cat([self.embedding(codes).flatten(1), numbers], 1)))


@pytest.mark.parametrize("keys", [None, ("numbers", "codes")])
def test_a_module_with_two_inputs_equals_the_loop(keys, device):
    network, (X, y) = TwoInputs(None).to(device), rows()
    parts = {"codes": X[:, :2].astype(int), "numbers": X[:, 2:].astype(float)}
    given = {key: parts[key] for key in keys} if keys else tuple(parts.values())
    result = run(network, given, y, device, engine="network")
    joined = Net(lambda _, x: network(x[:, :2].long(), x[:, 2:]))
    groups = np.roll(np.arange(WIDTH), -2 if keys else 0)[:, None]
    reference.assert_matches(result, loop(joined, X, y, device, groups=groups), 1e-5)


def test_a_torch_loss_and_several_labels_get_the_stacked_engines_answers(device):
    X, y = rows()
    model = gpu_pfi.Predictor(Net(Net.plain, 2).to(device), output="logit")
    for truth, metric in [
        ((y > 0).astype(int), nn.CrossEntropyLoss()),
        (np.column_stack([y > 0, y > -1]).astype(int), "logloss"),
    ]:
        ours, theirs = (
            run(model, X, truth, device, metric=metric, engine=e) for e in ("network", "stacked")
        )
        reference.assert_matches(ours, (theirs.baseline, theirs.scores), 1e-6)


def test_nan_from_a_shuffle_names_its_feature():
    X, y = rows(400)
    X[:, 2:4] = 0
    X[0, 2], X[1:, 3] = 1, 1
    first = nn.Linear(WIDTH, 1, bias=False)
    first.weight.data = torch.eye(WIDTH)[2:4].sum(0, keepdim=True) + 1e-4
    model = nn.Sequential(first, Net(lambda _, units: (units - 0.5).log()))
    with pytest.raises(ValueError, match="feature 2 shuffled"):
        run(model, X, y, "cpu")


def test_it_declines_where_the_first_layer_is_a_small_share(monkeypatch):
    X, y = rows()
    deep = nn.Sequential(nn.Linear(WIDTH, 256), nn.GELU(), nn.Linear(256, 256), nn.Linear(256, 1))
    assert run(deep, X, y, "cpu", features=[2, 3]).engine == "stacked"
    assert run(Net(Net.plain), X, y, "cpu").engine == "network"
    monkeypatch.undo()
    assert run(Net(Net.plain), X, y, "cpu").engine == "stacked"


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_training_is_the_same_bit_for_bit(context):
    X, y = map(torch.tensor, rows())
    start = Net(SERVED["normalised"][0])

    def trained(watched):
        model = copy.deepcopy(start)
        torch.manual_seed(1)
        for _ in range(3):
            F.mse_loss(model(X)[:, 0], y).backward()
            with torch.no_grad():
                for weights in model.first.parameters():
                    weights -= 0.1 * weights.grad
            if watched:
                with context(), taking("last layer"):
                    run(model, X, y, "cpu")
        return model.state_dict(), torch.get_rng_state()

    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)


def test_another_thread_sees_nothing_of_a_trace():
    seen, flags = [], torch.utils._python_dispatch

    def look():
        modes = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
        seen.append((*modes, flags.is_in_torch_dispatch_mode(), nn.Module.__call__))

    def body(m, x):
        other = threading.Thread(target=look)
        other.start()
        other.join()
        return m.plain(x)

    look()
    with taking("last layer"):
        run(Net(body), *rows(), "cpu")
    assert len(seen) > 2 and len(set(seen)) == 1
