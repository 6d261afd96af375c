"""Selects features from a wide table, and checks the smaller model on rows that it never saw."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_squared_error
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

from gpu_pfi.integrations.sklearn import PermutationImportance

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", nargs="?", type=Path, default="output", help="folder for pictures")
arguments = parser.parse_args()
arguments.output.mkdir(parents=True, exist_ok=True)

# Eight of the 300 sensors bear on the yield.
random = np.random.default_rng(0)
X = pd.DataFrame(random.normal(size=(1200, 300))).add_prefix("sensor ")
real = list(X.columns[::40])
y = X[real] @ np.linspace(0.3, 0.8, len(real)) + random.normal(size=len(X))
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)

# The selection is a part of fitting, so the test rows stay out of it.
selector = PermutationImportance(Ridge(), cv=5, fdr=0.1)
narrow = make_pipeline(selector, Ridge()).fit(X_train, y_train)
selected = selector.get_feature_names_out().tolist()
print(selector.result_)
print("Selected:", selected)

wide_error = mean_squared_error(y_test, selector.estimator_.predict(X_test))
narrow_error = mean_squared_error(y_test, narrow.predict(X_test))
print(f"Test error: {wide_error:.2f} with all sensors, {narrow_error:.2f} with {len(selected)}.")

selector.result_.plot(top=15)
plt.savefig(arguments.output / "wide_table.png")
