"""One model in two subgroups, and two models on the same rows and shuffles."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge

import gpu_pfi

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", nargs="?", type=Path, default="output", help="folder for pictures")
arguments = parser.parse_args()
arguments.output.mkdir(parents=True, exist_ok=True)

# Rents: the distance to a station counts in town, and the garden outside it.
random = np.random.default_rng(0)
X = pd.DataFrame(random.normal(size=(4000, 4)), columns=["area", "age", "distance", "garden"])
X["town"] = random.integers(2, size=len(X))
y = 2 * X.area + X.age**2 + np.where(X.town, -2 * X.distance, 1.5 * X.garden)
y += random.normal(size=len(X))
X_train, X_test, y_train, y_test = X[:2000], X[2000:], y[:2000], y[2000:]
boosted = HistGradientBoostingRegressor(random_state=0).fit(X_train, y_train)

place = np.where(X_test.town, "town", "country")
subgroups = gpu_pfi.compare_subgroups(boosted, X_test, y_test, place, confidence=0.95, seed=0)
print(subgroups)
subgroups.plot()
plt.savefig(arguments.output / "subgroups.png")

# A straight line cannot use age, whose effect is a curve.
models = {"boosted": boosted, "linear": Ridge().fit(X_train, y_train)}
comparison = gpu_pfi.compare_models(models, X_test, y_test, confidence=0.95, seed=0)
print(comparison)
comparison.plot()
plt.savefig(arguments.output / "models.png")
