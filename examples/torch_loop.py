"""Importance over the epochs of a plain torch loop, with the data prepared once."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import make_friedman1

import gpu_pfi

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", nargs="?", type=Path, default="output", help="folder for pictures")
arguments = parser.parse_args()
arguments.output.mkdir(parents=True, exist_ok=True)

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
X, y = make_friedman1(n_samples=3000, n_features=7, noise=1, random_state=0)
X, y = (torch.tensor(each, dtype=torch.float32, device=device) for each in (4 * X - 2, y - 14))
network = torch.nn.Sequential(torch.nn.Linear(7, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
optimiser = torch.optim.Adam(network.to(device).parameters(), lr=0.005)

# It leaves the network's mode and gradients, and torch's random state, as they were.
evaluator = gpu_pfi.Evaluator(X[2000:], y[2000:], metric="mse", seed=0, memory_limit=2**28)
results = {}
for epoch in range(1, 16):
    for batch in torch.randperm(2000).split(100):
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(network(X[batch]).squeeze(1), y[batch]).backward()
        optimiser.step()
    results[epoch] = evaluator(network)

history = gpu_pfi.Comparison(results, by="step")
print(history.to_frame()[[1, 5, 15]].round(2))
history.plot()
plt.savefig(arguments.output / "torch_loop.png")
