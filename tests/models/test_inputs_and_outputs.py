"""Modules with several inputs and outputs, and known models whose output is declared."""

import dataclasses
import re

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

import gpu_pfi
from gpu_pfi import Predictor
from tests.support.reference import assert_matches, loop

RANDOM = np.random.default_rng(0)
X = np.c_[RANDOM.normal(size=(80, 2)), RANDOM.integers(5, size=80)]
Y = X[:, 0] - 2 * X[:, 1] + X[:, 2] - 2 + RANDOM.normal(size=80)


def run(model, X=X, y=Y, metric="mse", **options):
    options = {"n_repeats": 3, "seed": 0, "device": "cpu", **options}
    return gpu_pfi.permutation_importance(model, X, y, metric=metric, **options)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield torch


def two_inputs(torch, takes="parameters"):
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.table = torch.nn.Linear(2, 1), torch.nn.Embedding(5, 1)

        def forward(self, numbers, ids, scale=1.0):
            return scale * self.linear(numbers) * self.table(ids)

    class OfOne(Network):
        def forward(self, batch):
            return super().forward(batch["numbers"], batch["ids"])

    network = Network() if takes == "parameters" else OfOne()

    def mse(X):
        given = torch.tensor(X[:, :2]).float(), torch.tensor(X[:, 2]).long()
        return np.mean((Network.forward(network, *given).detach().numpy()[:, 0] - Y) ** 2)

    return network, loop(mse, X)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", ["tuple", "dict", "one dict", "forward", "frame", "scripted"])
def test_a_module_gets_each_part_as_it_takes_it(kind, torch, device):
    network, expected = two_inputs(torch, "batch" if kind == "one dict" else "parameters")
    given = {"numbers": torch.tensor(X[:, :2]).float(), "ids": X[:, 2].astype(np.int32)}
    if kind == "tuple":
        given = tuple(given.values())
    elif kind == "forward":
        network = Predictor(network, forward=lambda model, X: model(X["numbers"], X["ids"]))
    elif kind == "frame":
        given["numbers"] = pd.DataFrame(X[:, :2])  # The module refuses its float64.
    elif kind == "scripted":
        network = torch.jit.trace(network, tuple(map(torch.as_tensor, given.values())))
    assert_matches(run(network, given, device=device), expected, 1e-5)


def test_parts_and_a_torch_loss_reach_the_network_engine(torch):
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.first = torch.nn.Embedding(5, 2), torch.nn.Linear(4, 2)

        def forward(self, numbers, ids):
            return self.first(torch.cat([numbers, self.table(ids)], 1)).tanh()

    model, given = (
        Predictor(Network(), output="logit"),
        {"numbers": X[:, :2], "ids": X[:, 2].astype(int)},
    )
    found, expected = (
        run(model, given, Y > 0, [torch.nn.NLLLoss(), "brier"], engine=engine)["NLLLoss"]
        for engine in ("network", "stacked")
    )
    assert_matches(found, (expected.baseline, expected.scores), 1e-5)


def test_parts_keep_their_dtypes(torch):
    seen = set()

    class Network(torch.nn.Linear):
        def forward(self, *parts):
            seen.add(tuple(part.dtype for part in parts))
            return super().forward(torch.stack([part.float() for part in parts], 1)).bfloat16()

    given = torch.tensor(X[:, 0]).bfloat16(), X[:, 1], X[:, 2].astype(np.uint8), X[:, 2] > 2
    run(Network(4, 1), given, torch.tensor(Y).bfloat16())
    assert seen == {(torch.bfloat16, torch.float64, torch.uint8, torch.bool)}


def test_parts_that_a_module_cannot_take_are_named(torch):
    network, _ = two_inputs(torch)
    with pytest.raises(TypeError, match=r"X\['ids'\].*forward=forward"):
        run(network, {"numbers": X[:, :2], "ids": X[:, 2].astype(str)})
    with pytest.raises(ValueError, match=r"X\['numbers'\] cannot be cast"):
        run(network, {"numbers": X[:, :2] + 1e9, "ids": X[:, 2].astype(int)})


@dataclasses.dataclass
class Outputs:
    loss: object
    logits: object


@pytest.mark.parametrize(
    "pack",
    [
        lambda out: Outputs(None, out),
        lambda out: {"loss": out.sum(), "logits": out},
        lambda out: (out.sum(), out),
        lambda out: [out, out.exp()],
    ],
)
def test_the_advice_for_several_outputs_takes_the_one_with_rows(pack, torch):
    network = torch.nn.Linear(3, 1)
    expected = run(network)
    network.register_forward_hook(lambda _, inputs, out: pack(out))
    with pytest.raises(TypeError, match="forward=") as error:
        run(network)
    advised = eval(
        re.search(r"gpu_pfi\.Predictor.*\)", str(error.value))[0],
        {"gpu_pfi": gpu_pfi, "model": network},
    )
    np.testing.assert_allclose(run(advised).scores, expected.scores, rtol=1e-6)


LABELS = np.digitize(Y, [-1, 1])
DECLARED = {
    "values": (Ridge(), Y, "predict", "value", "linear"),
    "margins": (DecisionTreeRegressor(max_depth=3), 20 * Y, "predict", "logit", "forest"),
    "decisions": (LogisticRegression(), LABELS, "decision_function", "logit", "linear"),
    "scores": (LogisticRegression(), Y > 0, "decision_function", "value", "linear"),
    "labels": (LogisticRegression(), LABELS, "predict", "label", "linear"),
    "votes": (
        RandomForestClassifier(3, max_depth=3),
        Y > 0,
        "predict_proba",
        "probability",
        "forest",
    ),
    "pipeline": (
        make_pipeline(StandardScaler(), LogisticRegression()),
        *(LABELS, "predict_proba", "probability", "linear"),
    ),
}


@pytest.mark.parametrize("name", DECLARED)
@pytest.mark.parametrize("by_method", [False, True])
def test_a_predictor_of_a_known_model_keeps_its_fast_engine(name, by_method, device):
    model, y, method, output, engine = DECLARED[name]
    call = getattr(model.fit(X, y), method)
    metric = {"value": ["mse"], "label": ["f1"]}.get(output, ["logloss", "brier", "accuracy"])
    by_method |= name == "scores"
    y, options = y > 0 if name == "margins" else y, {}
    if name == "votes":
        y, options = np.where(y, "a", "b"), {"classes": ["b", "a"]}
    found, expected = (
        run(Predictor(function, output=output, **options), X, y, metric, device=device)
        for function in (call if by_method else model, lambda X: call(X))
    )
    for key in metric:
        assert (found[key].engine, expected[key].engine) == (engine, "stacked")
        assert_matches(found[key], (expected[key].baseline, expected[key].scores), 1e-9)


def test_a_scorer_still_gets_the_predictor():
    model = Predictor(Ridge().fit(X, Y).predict, output="value")
    found = run(model, metric=lambda given, X, y: -np.mean((given.function(X) - y) ** 2))
    np.testing.assert_allclose(found.importances, run(model).importances)


def logistic(y, margins):
    return expit(margins) - y, expit(margins) * expit(-margins)


@pytest.mark.parametrize(
    "how", ["xgboost", "XGBRegressor", "lightgbm", "LGBMRegressor", "LGBMClassifier"]
)
def test_callbacks_take_custom_objectives(how, device):
    name = "xgboost" if how.lower().startswith("x") else "lightgbm"
    library = pytest.importorskip(name)
    Callback = pytest.importorskip(f"gpu_pfi.integrations.{name}").ImportanceCallback
    y = (Y > 0).astype(int)

    def fit(**options):
        callbacks = [Callback(X, y, every=3, n_repeats=3, seed=0, device=device, **options)]
        on_data = lambda margins, data: logistic(data.get_label(), margins)  # noqa: E731
        quiet = {"verbose": -1, "min_child_samples": 5}
        if how == "xgboost":
            model = library.train({}, library.DMatrix(X, y), 3, obj=on_data, callbacks=callbacks)
        elif how == "lightgbm":
            data = library.Dataset(X, y)
            model = library.train({"objective": on_data, **quiet}, data, 3, callbacks=callbacks)
        elif name == "xgboost":
            model = library.XGBRegressor(objective=logistic, n_estimators=3, callbacks=callbacks)
            model = model.fit(X, y).get_booster()
        else:
            model = getattr(library, how)(objective=logistic, n_estimators=3, **quiet)
            model = model.fit(X, y, callbacks=callbacks).booster_
        return getattr(model, "inplace_predict", model.predict), callbacks[0].history[3]

    if how == "LGBMClassifier":
        assert fit()[1].metric == "auc"
    else:
        assert fit(output="value")[1].metric == "rmse"
    with pytest.raises(ValueError, match="output='logit'"):
        fit(metric="logloss")
    margins, found = fit(metric="logloss", output="logit")
    expected = loop(lambda X: np.mean(np.logaddexp(0, margins(X)) - y * margins(X)), X)
    afterwards = run(Predictor(margins, output="logit"), X, y, "logloss", device=device)
    for result in found, afterwards:
        assert result.engine == "forest"
        assert_matches(result, expected, 1e-5)


@pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*LeafSpec")
@pytest.mark.parametrize("precision", ["bf16-mixed", "64-true"])
def test_lightning_takes_a_loader_and_the_trainers_precision_and_logger(precision, torch, tmp_path):
    lightning = pytest.importorskip("lightning")
    from gpu_pfi.integrations.lightning import ImportanceCallback

    dtypes, (network, _) = set(), two_inputs(torch)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, numbers, ids):
            dtypes.add(self.network.linear(numbers).dtype)
            return {"mean": self.network(numbers, ids)[:, 0]}

        def training_step(self, batch):
            return (self(*batch[:2])["mean"] - batch[2]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    columns = X[:, :2].astype(np.float32), X[:, 2].astype(int), Y
    data = torch.utils.data.TensorDataset(*map(torch.tensor, columns))
    loader, metric = torch.utils.data.DataLoader(data, 40), [torch.nn.L1Loss(), "mse"]
    options = {"forward": lambda module, X: module(*X)["mean"], "metric": metric, "n_repeats": 2}
    callback = ImportanceCallback(loader, every=1, unit="epoch", **options)
    logger = lightning.pytorch.loggers.CSVLogger(tmp_path)
    quiet = dict.fromkeys(
        ["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    settings = {"accelerator": "cpu", "precision": precision, "max_epochs": 2, **quiet}
    lightning.Trainer(callbacks=[callback], logger=logger, **settings).fit(Module(), loader)
    assert dtypes == {torch.bfloat16 if "16" in precision else torch.float64}
    logged = pd.read_csv(f"{logger.log_dir}/metrics.csv", index_col="step")
    assert list(logged.index) == [2, 4]
    expected = callback.history[2, "L1Loss"].importances_mean[1]
    assert logged.loc[4, "importance/L1Loss/0.1"] == pytest.approx(expected)
