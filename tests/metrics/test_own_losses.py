"""A loss for each row, a torch loss and several labels at once, against the plain loop."""

import copy
import pickle

import numpy as np
import pytest
from scipy.special import expit
from sklearn import metrics
from sklearn.linear_model import LinearRegression, LogisticRegression

import gpu_pfi
from gpu_pfi import Metric, Predictor
from tests.support.reference import assert_matches, every_donor, loop

N = 40
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(N, 3))
WEIGHTS = RANDOM.uniform(0.2, 2, N)
MIXING = RANDOM.normal(size=(3, 12))
NOISY = X @ MIXING + RANDOM.normal(size=(N, 12))
Y = NOISY[:, 0]


def run(model, y, metric, device="cpu", **options):
    options = {"n_repeats": 3, "seed": 0, "device": device, **options}
    return gpu_pfi.permutation_importance(model, X, y, metric=metric, **options)


def shaped(*shape):
    return lambda X: (X @ MIXING)[:, : int(np.prod(shape))].reshape(-1, *shape)


def by_row(function, **options):
    return Metric(function, **{"greater_is_better": False, "per_row": True, **options})


def assert_same_rows(found, expected, factor=1):
    for name in "importances", "interval", "row_importances":
        wanted = factor * getattr(expected, name)
        assert np.isfinite(wanted).all()
        np.testing.assert_allclose(getattr(found, name), wanted, rtol=1e-7, atol=1e-10)
    np.testing.assert_allclose(found.ratio_interval, expected.ratio_interval, rtol=1e-7)


ROWS = {"confidence": 0.9, "per_row": True, "sample_weight": WEIGHTS}


@pytest.mark.parametrize("n_repeats", [3, "exact"])
@pytest.mark.parametrize("model", [shaped(), LinearRegression().fit(X, Y)], ids=["any", "linear"])
def test_a_loss_for_each_row_is_as_the_built_in_one(model, n_repeats, device):
    def squared(y, predicted):
        assert isinstance(y, np.ndarray) == isinstance(predicted, np.ndarray) == (device == "cpu")
        predicted -= y  # Both are its own to write to.
        y *= 0
        return predicted**2

    found, expected = (
        run(model, Y, metric, device, n_repeats=n_repeats, **ROWS)
        for metric in (by_row(squared), "mse")
    )
    assert found.engine == expected.engine
    assert_same_rows(found, expected)


@pytest.mark.parametrize("sign", [1, -1])
def test_losses_may_be_negative_and_a_score_may_be_by_row(sign, device):
    own = by_row(lambda y, p: sign * ((y - p) ** 2 - 3), greater_is_better=sign < 0)
    found, expected = (run(shaped(), Y, metric, device, **ROWS) for metric in (own, "mse"))
    assert found.baseline == pytest.approx(sign * (expected.baseline - 3))
    np.testing.assert_allclose(found.interval, expected.interval)
    np.testing.assert_allclose(found.row_importances, expected.row_importances, atol=1e-12)


def test_a_pickled_evaluator_keeps_the_shape_of_y():
    evaluator = gpu_pfi.Evaluator(X, NOISY.reshape(N, 4, 3), metric="mse")
    with pytest.raises(ValueError, match=r"y has \(4, 3\)"):
        pickle.loads(pickle.dumps(evaluator))(shaped(3, 4))


@pytest.mark.parametrize("labels", [[3, 7], ["a", "b"]])
def test_a_loss_for_each_row_of_a_classifier(labels, device):
    y = np.array(labels)[(Y > 0).astype(int)]
    model, second = LogisticRegression().fit(X, y), 7 if labels[0] == 3 else 1
    own = {
        "brier": by_row(lambda y, p: ((y == second) - p) ** 2, needs="probability"),
        "accuracy": by_row(lambda y, label: y == label, greater_is_better=True),
    }
    found, expected = (run(model, y, metric, device) for metric in (own, list(own)))
    for name in own:
        np.testing.assert_allclose(found[name].scores, expected[name].scores)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda y, p: abs(y - p).mean(), "a number for each row"),
        (lambda y, p: abs(y[:, None] - p), "a number for each row"),
        (lambda y, p: np.where(y > p, np.nan, 0), "NaN or infinite"),
    ],
)
def test_what_is_no_loss_for_each_row_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        run(shaped(), Y, by_row(function))


@pytest.mark.parametrize("per_row", [False, True])
def test_nan_masks_targets_of_three_dimensions_under_the_users_loss(per_row, device):
    y, model = np.where(NOISY > 2, np.nan, NOISY).reshape(N, 4, 3), shaped(4, 3)

    def masked(y, predicted):
        errors = abs(y - predicted)
        errors[errors != errors] = 0
        losses = errors[:, :, 1:].sum(axis=(1, 2))
        return losses if per_row else losses.mean()

    expected = loop(lambda X: np.mean(masked(y, model(X))), X)
    assert_matches(run(model, y, by_row(masked, per_row=per_row), device), expected, 1e-12)
    with pytest.raises(ValueError, match=r"y is missing.*gpu_pfi\.Metric"):
        run(model, y, "mse")
    with pytest.raises(ValueError, match="y is missing"):
        run(
            model,
            y,
            by_row(
                lambda y, p: (y - p).sum(axis=(1, 2)).sum(axis=() if per_row else 0),
                per_row=per_row,
            ),
        )


def test_built_in_metrics_pair_three_dimensions_by_place(device):
    y, model = NOISY.reshape(N, 4, 3), shaped(4, 3)
    expected = loop(lambda X: np.mean((model(X) - y) ** 2), X)
    assert_matches(run(model, y, "mse", device), expected, 1e-12)
    with pytest.raises(ValueError, match=r"shape \(3, 4\) for each row, but y has \(4, 3\)"):
        run(shaped(3, 4), y, "mse", device)


# Several labels at once

SEVERAL = {
    "logloss": lambda y, p, w: np.mean(
        [metrics.log_loss(*each, sample_weight=w) for each in zip(y.T, p.T, strict=True)]
    ),
    "brier": lambda y, p, w: np.average(((y - p) ** 2).mean(axis=1), weights=w),
    "accuracy": lambda y, p, w: np.average((y == (p > 0.5)).all(axis=1), weights=w),
    "auc": lambda y, p, w: metrics.roc_auc_score(y, p, sample_weight=w),
    "f1": lambda y, p, w: metrics.f1_score(y, p > 0.5, average="macro", sample_weight=w),
}


@pytest.mark.parametrize(("output", "width"), [("logit", 2), ("logit", 3), ("probability", 3)])
def test_several_labels_at_once(output, width, device, names=tuple(SEVERAL)):
    y, logits = (NOISY[:, :width] > 0).astype(np.float32), shaped(width)
    xp = np if device == "cpu" else pytest.importorskip("cupy")
    model = Predictor(logits if output == "logit" else lambda X: expit(logits(X)), output=output)
    found = run(model, xp.asarray(y), list(names), device, sample_weight=WEIGHTS, n_repeats=2)
    for name in names:
        expected = loop(lambda X, f=SEVERAL[name]: f(y, expit(logits(X)), WEIGHTS), X, n_repeats=2)
        assert_matches(found[name], expected, 1e-9)
    assert run(model, y, "auto").metric == "logloss"


@pytest.mark.parametrize("n_repeats", [3, "exact"])
def test_several_labels_have_intervals(n_repeats):
    y, options = NOISY[:, :3] > 0, ROWS | {"n_repeats": n_repeats, "batch_size": 500}
    own = by_row(lambda y, logits: (np.logaddexp(0, logits) - y * logits).mean(axis=1))
    found = run(Predictor(shaped(3), output="logit"), y, "logloss", **options)
    assert_same_rows(found, run(shaped(3), y, own, **options))


@pytest.mark.parametrize("metric", ["logloss", "auc", "accuracy"])
def test_one_hot_rows_are_not_taken_for_several_labels(metric):
    with pytest.raises(ValueError, match=r"y\.argmax\(1\).*BCEWithLogitsLoss"):
        run(Predictor(shaped(3), output="logit"), np.eye(3)[NOISY[:, :3].argmax(1)], metric)


def test_several_labels_never_get_a_softmax():
    metric = Metric(metrics.roc_auc_score, greater_is_better=True, needs="probability")
    for each in metric, "neg_log_loss":
        with pytest.raises(ValueError, match="several labels at once"):
            run(Predictor(shaped(3), output="logit"), NOISY[:, :3] > 0, each)


# torch


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


CLASSES = NOISY[:, :3].argmax(axis=1)
IGNORING = np.where(np.arange(N) % 5, CLASSES, -100)
STEPS = np.where(NOISY[:, :4] > 1.5, -100, NOISY.reshape(N, 3, 4).argmax(axis=1))
SHARES = np.exp(NOISY[:, :3]) / np.exp(NOISY[:, :3]).sum(axis=1, keepdims=True)
THREE = [0.2, 1.0, 3.0]
LOSSES = {
    "weights": ("CrossEntropyLoss", {"weight": THREE, "label_smoothing": 0.1}, (3,), IGNORING),
    "steps": ("CrossEntropyLoss", {"weight": THREE}, (3, 4), STEPS),
    "ignored": ("CrossEntropyLoss", {"ignore_index": 1}, (3,), CLASSES),
    "soft": ("CrossEntropyLoss", {"weight": THREE}, (3,), SHARES),
    "negative": ("NLLLoss", {"weight": THREE}, (3,), IGNORING),
    "labels": ("BCEWithLogitsLoss", {"pos_weight": THREE}, (3,), 1.0 * (NOISY[:, :3] > 0)),
    "row weights": ("BCEWithLogitsLoss", {"weight": WEIGHTS}, (), 1.0 * (Y > 0)),
    "divergence": ("KLDivLoss", {}, (3,), SHARES),
    "huber": ("HuberLoss", {"delta": 0.5}, (4, 3), NOISY.reshape(N, 4, 3)),
    "margin": ("MultiMarginLoss", {"weight": THREE}, (3,), CLASSES),
    "soft margin": ("MultiLabelSoftMarginLoss", {}, (3,), 1.0 * (NOISY[:, :3] > 0)),
}


def torch_case(torch, name, reduction="mean"):
    kind, options, shape, y = LOSSES[name]
    options = {k: torch.tensor(v).double() if "weight" in k else v for k, v in options.items()}
    loss, model = getattr(torch.nn, kind)(**options, reduction=reduction), shaped(*shape)
    return loss, model, y, lambda X: float(loss(torch.tensor(model(X)), torch.tensor(y)).mean())


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("name", LOSSES)
def test_a_torch_loss_scores_as_it_does_on_all_rows(name, reduction, torch, device):
    reduction = "batchmean" if (name, reduction) == ("divergence", "sum") else reduction
    loss, model, y, on_all_rows = torch_case(torch, name, reduction)
    before = copy.deepcopy(loss)
    result = run(model, y, loss, device, batch_size=16)
    assert_matches(result, loop(on_all_rows, X), 1e-12)
    assert (result.metric, loss.reduction, loss.training) == (LOSSES[name][0], reduction, True)
    assert repr(loss.state_dict()) == repr(before.state_dict())


@pytest.mark.parametrize("name", ["weights", "steps"])
def test_a_torch_loss_serves_exact(name, torch):
    loss, model, y, on_all_rows = torch_case(torch, name)
    baseline, scores = loop(on_all_rows, X, donors=every_donor(N))
    result = run(model, y, loss, n_repeats="exact", batch_size=300, per_row=True)
    assert_matches(result, (baseline, scores.mean(axis=1, keepdims=True)), 1e-12)
    np.testing.assert_allclose(result.row_importances.mean(axis=0), result.importances_mean)


@pytest.mark.parametrize("n_repeats", [3, "exact"])
def test_class_weights_give_the_intervals_of_sample_weights(n_repeats, torch):
    loss = torch.nn.CrossEntropyLoss(torch.tensor(THREE).double())
    options = {"confidence": 0.9, "n_repeats": n_repeats, "batch_size": 300}
    weights = np.array(THREE)[CLASSES]
    found = run(shaped(3), CLASSES, loss, **options)
    plain = torch.nn.CrossEntropyLoss()
    expected = run(shaped(3), CLASSES, plain, sample_weight=weights, **options)
    np.testing.assert_allclose(found.scores, expected.scores)
    # Only sample weights lower the number of rows that the quantiles count on.
    assert np.diff(found.interval) == pytest.approx(np.diff(expected.interval), rel=0.25)


@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_torch_loss_has_the_intervals_of_the_built_in_one(reduction, shape, torch):
    y = NOISY[:, :3] if shape else Y
    found = run(shaped(*shape or (1,)), y, torch.nn.MSELoss(reduction=reduction), **ROWS)
    factor = WEIGHTS.sum() * y[0].size if reduction == "sum" else 1
    assert_same_rows(found, run(shaped(*shape), y, "mse", **ROWS), factor)


@pytest.mark.parametrize("width", [2, 3])
def test_a_torch_loss_gets_logits_as_they_are_beside_other_metrics(width, torch):
    y, nll = np.array(list("abc"))[NOISY[:, :width].argmax(axis=1)], torch.nn.NLLLoss()
    found = run(Predictor(shaped(width), output="logit"), y, [nll, "accuracy"])
    expected = run(shaped(width), NOISY[:, :width].argmax(axis=1), nll)
    np.testing.assert_allclose(found["NLLLoss"].scores, expected.scores)


def test_declared_logits_leave_an_ignored_index_to_the_loss(torch):
    loss, model, y, on_all_rows = torch_case(torch, "steps")
    assert_matches(run(Predictor(model, output="logit"), y, loss), loop(on_all_rows, X), 1e-12)


def test_an_unknown_loss_gets_all_rows_and_is_not_changed(torch, device):
    class Centred(torch.nn.MSELoss):
        calls = 0

        def forward(self, predicted, y):
            self.calls += 1
            return super().forward(predicted / predicted.std(), y)

    loss = Centred()
    result = run(shaped(), Y, loss, device, batch_size=16)
    assert loss.calls == 0
    expected = loop(lambda X: float(loss(torch.tensor(shaped()(X)), torch.tensor(Y))), X)
    assert_matches(result, expected, 1e-12)
    for options in {"confidence": 0.9}, {"n_repeats": "exact"}, {"sample_weight": WEIGHTS}:
        with pytest.raises(ValueError, match="per_row=True"):
            run(shaped(), Y, loss, **options)


def test_an_unknown_loss_may_be_declared_row_by_row_but_not_broadcast(torch):
    class Squared(torch.nn.Module):
        def forward(self, predicted, y):
            return (predicted - y) ** 2

    found = run(shaped(), Y, by_row(Squared()), **ROWS)
    assert_same_rows(found, run(shaped(), Y, "mse", **ROWS))
    with pytest.raises(ValueError, match="compare each row with all others"):
        run(shaped(1), Y, Squared())


def test_modules_that_are_no_loss_of_two_arguments_are_refused(torch):
    with pytest.raises(TypeError, match=r"does not take \(prediction, target\)"):
        run(shaped(), Y, torch.nn.GaussianNLLLoss())
    with pytest.raises(TypeError, match="keeps state"):
        run(shaped(), Y, pytest.importorskip("torchmetrics").MeanSquaredError())
    with pytest.raises(ValueError, match="y is missing"):
        run(shaped(), np.where(Y > 1, np.nan, Y), torch.nn.MSELoss())


def test_a_metric_of_an_earlier_release_is_not_by_row():
    metric = Metric(metrics.max_error, greater_is_better=False)
    del vars(metric)["per_row"]
    assert pickle.loads(pickle.dumps(metric)).per_row is False


def test_a_cluster_sums_the_denominator_too(torch):
    distributed, array = map(pytest.importorskip, ["distributed", "dask.array"])
    from gpu_pfi.integrations.dask import permutation_importance

    loss, model, y, on_all_rows = torch_case(torch, "weights")
    own = by_row(lambda y, logits: logits[np.arange(len(y)), y % 3])
    several, labels = Predictor(shaped(3), output="logit"), NOISY[:, :3] > [0, 1, -1]
    settings = {"processes": False, "n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    settings |= {"protocol": "tcp", "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with distributed.Client(**settings, dashboard_address=None, set_as_default=False) as client:
        options = {"n_repeats": 3, "seed": 0, "device": "cpu", "client": client}
        rows = array.from_array(X, 15)
        found = permutation_importance(model, rows, y, metric=[loss, own], **options)
        f1 = permutation_importance(several, rows, labels, metric="f1", **options)
    assert_matches(found["CrossEntropyLoss"], loop(on_all_rows, X), 1e-12)
    np.testing.assert_allclose(found["<lambda>"].scores, run(model, y, own).scores)
    np.testing.assert_allclose(f1.scores, run(several, labels, "f1").scores)
