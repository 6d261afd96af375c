"""The torch modules of the jobs. torch is imported only by a job that uses it."""

from collections.abc import Callable
from typing import Any

from gpu_pfi.backend.arrays import HostArray


class Trainer:
    """Makes a module for the data's number of columns, and trains it briefly."""

    def __init__(self, make: Callable[[int], Any]) -> None:
        self._make = make

    def fit(self, X: Any, y: Any) -> Any:
        import torch

        torch.manual_seed(0)
        X, y = (torch.as_tensor(each, dtype=torch.float32) for each in (X, y))
        network = self._make(X.shape[1]).to(X.device)
        for _ in range(20):
            network.zero_grad()
            torch.nn.functional.mse_loss(network(X)[:, 0], y).backward()
            # By hand, since torch.optim takes longer to import than this takes to run.
            for weights in network.parameters():
                weights.data -= 0.002 * weights.grad.sign()
        return network.eval()


def mlp(n_columns: int, first: int = 256) -> Any:
    from torch.nn import Linear, ReLU, Sequential

    return Sequential(Linear(n_columns, first), ReLU(), Linear(first, 128), ReLU(), Linear(128, 1))


def residual(n_columns: int) -> Any:
    from torch import nn

    class Block(nn.Sequential):  # type: ignore[misc]
        def forward(self, hidden: Any) -> Any:
            return hidden + super().forward(hidden)

    blocks = [
        Block(nn.BatchNorm1d(128), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 128))
        for _ in range(3)
    ]
    return nn.Sequential(nn.Linear(n_columns, 128), *blocks, nn.Linear(128, 1))


def transformer(n_columns: int) -> Any:
    """Each column is a token."""
    from torch import nn

    layers = [nn.TransformerEncoderLayer(32, 4, 64, batch_first=True) for _ in range(2)]
    tokens = nn.Unflatten(1, (n_columns, 1)), nn.Linear(1, 32)
    return nn.Sequential(*tokens, *layers, nn.Flatten(), nn.Linear(32 * n_columns, 1))


def predict(network: Any, batch_size: int, X: HostArray) -> Any:
    import torch

    with torch.inference_mode():
        parts = [network(part) for part in torch.from_numpy(X).split(batch_size)]
        return torch.cat(parts)[:, 0].numpy()
