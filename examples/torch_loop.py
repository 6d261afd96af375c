"""Importances after each epoch of a plain torch loop, for a network with two inputs."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.utils.data import DataLoader, StackDataset, random_split

import gpu_pfi


class Churn(nn.Module):
    def __init__(self):
        super().__init__()
        self.plans, self.regions = nn.Embedding(4, 3), nn.Embedding(12, 3)
        hidden = nn.Linear(10, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1)
        self.layers = nn.Sequential(*hidden, nn.Linear(32, 2))

    def forward(self, usage, account):
        embedded = self.plans(account[:, 0]), self.regions(account[:, 1])
        return self.layers(torch.cat([usage, *embedded], dim=1))


def customers():
    """Who leaves depends on the first two measures of usage, and on the plan."""
    usage = torch.randn(2400, 4)
    account = torch.stack([torch.randint(4, [2400]), torch.randint(12, [2400])], dim=1)
    logits = 3 * usage[:, 0] - 2 * usage[:, 1] + 4 * (account[:, 0] % 2) - 2
    inputs = StackDataset(usage=usage, account=account)
    training, held_out = random_split(
        StackDataset(inputs, logits.sigmoid().bernoulli().long()), [0.7, 0.3]
    )
    return DataLoader(training, batch_size=120, shuffle=True), DataLoader(held_out, batch_size=240)


def train(with_importances=True):
    torch.manual_seed(0)
    (training, held_out), network, loss = customers(), Churn(), nn.CrossEntropyLoss()
    optimiser, results = torch.optim.Adam(network.parameters(), lr=0.01), {}
    if with_importances:
        evaluator = gpu_pfi.Evaluator(held_out, metric=loss, seed=0)
    for epoch in range(1, 7):
        for inputs, y in training:
            optimiser.zero_grad()
            loss(network(**inputs), y).backward()
            optimiser.step()
        if with_importances:
            # This leaves the network's mode and gradients, and torch's random state, as they were.
            results[epoch] = evaluator(network)
            print(epoch, results[epoch].to_dict("importance/"))  # Or pass it to mlflow.log_metrics.
    return network, gpu_pfi.Comparison(results, by="step")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "output", nargs="?", type=Path, default="output", help="folder for pictures"
    )
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    network, history = train()
    history.plot()
    plt.savefig(arguments.output / "torch_loop.png")
