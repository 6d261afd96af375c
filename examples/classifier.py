"""A classifier's importances as bars with 95% intervals, and as boxes over the repeats."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpu_pfi

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", nargs="?", type=Path, default="output", help="folder for pictures")
arguments = parser.parse_args()
arguments.output.mkdir(parents=True, exist_ok=True)

X, y = load_breast_cancer(return_X_y=True, as_frame=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.5, random_state=0)
model = make_pipeline(StandardScaler(), LogisticRegression()).fit(X_train, y_train)

result = gpu_pfi.permutation_importance(
    model, X_test, y_test, metric="logloss", n_repeats=30, confidence=0.95, seed=0
)
print(result)

# An interval says what other rows might give. A box says only what other shuffles might.
for style in "bar", "box":
    result.plot(style, top=10)
    plt.savefig(arguments.output / f"classifier_{style}.png")
