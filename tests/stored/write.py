"""Writes the pickles that `tests/test_stored.py` opens, with whichever gpu_pfi is on the path.

From a checkout of a release:

    PYTHONPATH=.:kernels python path/to/tests/stored/write.py FOLDER

Cases whose library is absent are left out, and files that exist are kept. So run it first with the
oldest NumPy and pandas, whose pickles the newer ones read, and then with all libraries.
"""

import operator
import pickle
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
from cases import COLUMNS, LABELS, MODELS, RUN, WEIGHTS, X, Y, mixed_frame, network, train
from scipy import sparse
from sklearn import metrics

import gpu_pfi


def result(**options):
    found = gpu_pfi.permutation_importance(MODELS["linear"](), X, Y, **RUN | options)
    names = "features", "metric", "baseline", "importances", "interval", "row_importances", "rows"
    return found, {"fields": {name: getattr(found, name) for name in names}}


def comparison(make):
    found = make(MODELS["linear"]())
    return found, {"importances": {key: found[key].importances for key in found}}


def evaluator(model, make_rows, y=Y, **options):
    rows = make_rows()
    if model in ("function", "network", "length"):  # they do not say what they return
        options["metric"] = "rmse"
    made = gpu_pfi.Evaluator(rows, y, **RUN | options)
    found = made(MODELS[model]())
    found = found["mae"] if isinstance(found, gpu_pfi.Comparison) else found
    facts = {"model": model, "importances": found.importances, "features": found.features}
    return made, facts | {"foreign": pickle.dumps(rows)}


def metric(function, model, y, **options):
    made = gpu_pfi.Metric(function, **options)
    found = gpu_pfi.permutation_importance(MODELS[model](), X, y, metric=made, **RUN)
    return made, {"model": model, "y": y, "importances": found.importances}


def predictor(make_function, y, **options):
    made = gpu_pfi.Predictor(make_function(), **options)
    found = gpu_pfi.permutation_importance(made, X, y, **RUN)
    facts = {"y": y, "importances": found.importances}
    return made, facts | {"foreign": pickle.dumps(made.function)}


def callback(library):
    options = {"output": "value"} if library == "lightning" else {}
    kind = import_module(f"gpu_pfi.integrations.{library}").ImportanceCallback
    made = kind(X, Y, every=2, metric="mse", **RUN, **options)
    train(library, made)
    for name in "log", "log_dict":  # Lightning adds them, and they would bring the whole trainer
        vars(made).pop(name, None)
    return made, {"importances": {step: made.history[step].importances for step in made.history}}


def tensor(dtype):
    torch = import_module("torch")
    return torch.tensor(X).to(getattr(torch, dtype))


FIRST_COLUMN = partial(operator.itemgetter, (slice(None), 0))
GROUPS = {"pair": [0, 1], "last": [2]}
CASES = {
    "result-plain": result,
    "result-interval": partial(result, metric="mse", confidence=0.9, per_row=True, n_samples=40),
    "result-exact": partial(result, metric="mae", n_repeats="exact", features=GROUPS),
    "result-conditional": partial(result, conditional=True),
    "comparison-metrics": lambda: comparison(
        lambda model: gpu_pfi.permutation_importance(model, X, Y, metric=["mae", "r2"], **RUN)
    ),
    "comparison-models": lambda: comparison(
        lambda model: gpu_pfi.compare_models(
            {"one": model, "two": MODELS["function"]()}, X, Y, metric="mse", confidence=0.9, **RUN
        )
    ),
    "evaluator-array": partial(evaluator, "linear", X.copy),
    "evaluator-options": partial(
        evaluator, "linear", X.copy, n_samples=40, features=GROUPS, sample_weight=WEIGHTS, n_jobs=1
    ),
    "evaluator-jobs": partial(evaluator, "function", X.tolist, n_jobs=2, memory_limit=1 << 24),
    "evaluator-metrics": partial(evaluator, "linear", X.copy, metric=["mse", "mae"], per_row=True),
    "evaluator-exact": partial(evaluator, "linear", X.copy, metric="mse", n_repeats="exact"),
    "evaluator-interval": partial(evaluator, "linear", X.copy, metric="mse", confidence=0.9),
    "evaluator-labels": partial(evaluator, "classifier", X.copy, LABELS, metric="logloss"),
    "evaluator-scorer": partial(evaluator, "linear", X.copy, metric="explained_variance"),
    "evaluator-text": partial(evaluator, "length", LABELS.tolist),
    "evaluator-frame": partial(evaluator, "function", lambda: pd.DataFrame(COLUMNS)),
    "evaluator-categories": partial(evaluator, "encoded", lambda: mixed_frame().assign(y=Y), "y"),
    "evaluator-sampled": partial(evaluator, "encoded", mixed_frame, n_samples=0.5),
    "evaluator-series": partial(evaluator, "length", lambda: pd.Series(LABELS)),
    "evaluator-csr": partial(evaluator, "linear", lambda: sparse.csr_matrix(np.maximum(X, 0))),
    "evaluator-csc": partial(evaluator, "function", lambda: sparse.csc_array(np.maximum(X, 0))),
    "evaluator-arrow_text-pyarrow": partial(
        evaluator, "encoded", lambda: mixed_frame().astype({"text": "string[pyarrow]"})
    ),
    "evaluator-frame-polars": partial(
        evaluator, "function", lambda: import_module("polars").DataFrame(COLUMNS)
    ),
    "evaluator-table-pyarrow": partial(
        evaluator, "function", lambda: import_module("pyarrow").table(COLUMNS)
    ),
    "evaluator-float32-torch": partial(evaluator, "network", partial(tensor, "float32")),
    "metric-error": partial(metric, metrics.max_error, "linear", Y, greater_is_better=False),
    "metric-score": partial(
        metric,
        metrics.roc_auc_score,
        "classifier",
        LABELS,
        greater_is_better=True,
        needs="probability",
        name="area",
    ),
    "predictor-value": partial(predictor, FIRST_COLUMN, Y, output="value"),
    "predictor-logit": partial(
        predictor, FIRST_COLUMN, LABELS, output="logit", classes=["no", "yes"]
    ),
    "predictor-network-torch": partial(predictor, network, Y, output="value"),
    "callback-fitted-xgboost": partial(callback, "xgboost"),
    "callback-fitted-lightgbm": partial(callback, "lightgbm"),
    "callback-fitted-lightning": partial(callback, "lightning"),
}
"""By kind, case and any optional library that it needs."""

if __name__ == "__main__":
    for name, make in CASES.items():
        path = Path(sys.argv[1], f"{name}.pickle")
        if path.exists():
            continue
        try:
            stored, facts = make()
        except ImportError as error:
            print(f"{name} is left out: {error}")
        else:
            path.write_bytes(pickle.dumps((pickle.dumps(stored), facts)))
