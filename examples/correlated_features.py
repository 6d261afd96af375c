"""Two features that say nearly the same: shuffled alone, together, and conditionally."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge

import gpu_pfi

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", nargs="?", type=Path, default="output", help="folder for pictures")
arguments = parser.parse_args()
arguments.output.mkdir(parents=True, exist_ok=True)

random = np.random.default_rng(0)
X = pd.DataFrame(random.normal(size=(4000, 3)), columns=["height", "age", "noise"])
X["arm span"] = X["height"] + 0.1 * random.normal(size=len(X))
y = X["height"] + X["arm span"] + X["age"] + random.normal(size=len(X))
model = Ridge().fit(X[:2000], y[:2000])
X, y = X[2000:], y[2000:]

questions = {
    "Alone: what does the model use?": {},
    "In groups: what does the pair carry?": {"features": gpu_pfi.correlated_groups(X)},
    "Conditional: what does each add to the rest?": {"conditional": True},
}
figure, panels = plt.subplots(3, sharex=True, figsize=(8, 8), layout="constrained")
for ax, (question, options) in zip(panels, questions.items(), strict=True):
    result = gpu_pfi.permutation_importance(model, X, y, metric="mse", seed=0, **options)
    print(question, result, "", sep="\n")
    result.plot(ax=ax).set_title(question, loc="left")
figure.savefig(arguments.output / "correlated_features.png")
