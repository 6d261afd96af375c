"""A model of claim counts, where each policy was insured for its own share of a year."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xgboost

import gpu_pfi

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", nargs="?", type=Path, default="output", help="folder for pictures")
arguments = parser.parse_args()
arguments.output.mkdir(parents=True, exist_ok=True)

# Young drivers claim more often, and also hold their policies for less of the year.
random, n_rows = np.random.default_rng(0), 12_000
X = pd.DataFrame({"age": random.uniform(18, 80, n_rows), "power": random.normal(size=n_rows)})
X["town"], X["colour"] = random.integers(2, size=n_rows), random.integers(6, size=n_rows)
is_young = X.age < 30
exposure = np.where(is_young, 0.4, 1.0) * random.uniform(0.3, 1, n_rows)
claims = random.poisson(exposure * np.exp(-1 + 1.1 * is_young + 0.4 * X.power + 0.4 * X.town))

# The offset is a margin, which comes before the link. For a count that is the log of the exposure.
offset, train, test = np.log(exposure), slice(None, 6000), slice(6000, None)
model = xgboost.XGBRegressor(objective="count:poisson", n_estimators=60, max_depth=2)
model.fit(X[train], claims[train], base_margin=offset[train])

# A policy keeps its own exposure, whichever other policy gives it a shuffled value.
result = gpu_pfi.permutation_importance(
    model, X[test], claims[test], offset=offset[test], metric="poisson", confidence=0.95, seed=0
)
print(result)
result.plot()
plt.savefig(arguments.output / "claims.png")

# Without it, all policies are scored as if they had run equally long, which hides most of age.
without = gpu_pfi.permutation_importance(model, X[test], claims[test], metric="poisson", seed=0)
print(gpu_pfi.Comparison({"with exposure": result, "without": without}, by="model"))
