"""What a credit score model relies on.

It follows Conor O'Sullivan's walk-through, and takes the credit score CSV (CC0) that goes with it
in the repository a-data-odyssey/XAI-tutorial.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from xgboost import XGBRegressor

import gpu_pfi

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv", type=Path, help="the credit score data")
parser.add_argument("output", nargs="?", type=Path, default="output", help="folder for pictures")
arguments = parser.parse_args()
arguments.output.mkdir(parents=True, exist_ok=True)

data = pd.read_csv(arguments.csv)
X = data[["INCOME", "DEBT", "R_EXPENDITURE", "R_ENTERTAINMENT"]].assign(
    GAMBLING_LOW=(data["CAT_GAMBLING"] == "Low").astype(int),
    GAMBLING_HIGH=(data["CAT_GAMBLING"] == "High").astype(int),
)
y = data["CREDIT_SCORE"]
model = XGBRegressor(max_depth=3, n_estimators=100).fit(X, y)

# One shuffle of one feature: the predictions leave the diagonal.
gpu_pfi.plot_permuted(model, X, y, "INCOME", seed=0)
plt.savefig(arguments.output / "credit_income.png")

# On the training rows this shows what the model uses, not what helps on new customers.
result = gpu_pfi.permutation_importance(model, X, y, metric="r2", n_repeats=100, seed=0)
print(result)
result.plot()
plt.savefig(arguments.output / "credit.png")
