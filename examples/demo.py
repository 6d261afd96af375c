"""The importance of 100 features to an XGBoost model: a table and a plot."""

import argparse
import time
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from sklearn.datasets import make_friedman1
from xgboost import XGBRegressor

import gpu_pfi

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", nargs="?", type=Path, default="output", help="folder for pictures")
arguments = parser.parse_args()
arguments.output.mkdir(parents=True, exist_ok=True)

# Only x0 to x4 bear on y.
X, y = make_friedman1(n_samples=20_000, n_features=100, noise=1, random_state=0)
X = pd.DataFrame(X).add_prefix("x")
model = XGBRegressor(n_estimators=300, max_depth=6, max_bin=64).fit(X[:10_000], y[:10_000])
X_test, y_test = X[10_000:], y[10_000:]

result = gpu_pfi.permutation_importance(model, X_test, y_test, metric="mse", seed=0)
print(result)

# The first call also loaded the compiled kernels, or compiled them.
start = time.perf_counter()
gpu_pfi.permutation_importance(model, X_test, y_test, metric="mse", seed=1)
print(f"\nA second call took {time.perf_counter() - start:.2f} s for its 1,000 shuffles.")

result.plot(top=10)
plt.savefig(arguments.output / "demo.png")
print(f"The plot is in {arguments.output / 'demo.png'}.")
