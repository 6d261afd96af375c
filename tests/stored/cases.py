"""The data and models behind the stored pickles. Changing them would outdate the stored values."""

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

# Not random numbers, whose streams NumPy may change.
X = np.sin(np.arange(60.0)[:, None] ** 2 * [1, 2, 3]).round(3)
Y = 2 * X[:, 0] - X[:, 1] + np.cos(np.arange(60.0)).round(3) / 2
LABELS = np.where(Y > 0, "yes", "no")
WEIGHTS = 1.0 + np.arange(60) % 3
COLUMNS = dict(zip("abc", X.T, strict=True))
RUN = {"n_repeats": 3, "seed": 0, "device": "cpu"}


def mixed_frame():
    kind, text = pd.Categorical(np.where(X[:, 1] > 0, "u", "v")), np.where(X[:, 2] > 0, "s", "t")
    return pd.DataFrame({"a": X[:, 0], "kind": kind, "text": text}, index=np.arange(60)[::-1])


def encoded():
    step = make_column_transformer((OneHotEncoder(), ["kind", "text"]), remainder="passthrough")
    return make_pipeline(step, LinearRegression()).fit(mixed_frame(), Y)


def network():
    import torch

    layer = torch.nn.Linear(3, 1)
    layer.load_state_dict({"weight": torch.tensor([[2.0, -1, 0.5]]), "bias": torch.zeros(1)})
    return layer


def of_any_container(rows):
    if sparse.issparse(rows):
        rows = rows.toarray()
    elif hasattr(rows, "columns"):
        rows = np.column_stack([np.asarray(rows[name]) for name in COLUMNS])
    return 2 * rows[:, 0] - rows[:, 1] * rows[:, 2]


MODELS = {
    "linear": lambda: LinearRegression().fit(X, Y),
    "classifier": lambda: GaussianNB().fit(X, LABELS),
    "encoded": encoded,
    "network": network,
    "function": lambda: of_any_container,
    "length": lambda: lambda texts: np.array([float(len(text)) for text in texts]),
}


def train(library, callback):
    """Four steps. Returns the model."""
    if library == "xgboost":
        import xgboost

        return xgboost.XGBRegressor(n_estimators=4, callbacks=[callback]).fit(X, Y)
    if library == "lightgbm":
        import lightgbm

        model = lightgbm.LGBMRegressor(n_estimators=4, min_child_samples=5, verbose=-1)
        return model.fit(X, Y, callbacks=[callback])
    import torch
    from lightning.pytorch import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = network()

        def forward(self, rows):
            return self.layer(rows)[:, 0]

        def training_step(self, rows):
            return self(rows).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    module, options = Module(), dict.fromkeys(quiet, False)
    trainer = Trainer(max_steps=4, accelerator="cpu", callbacks=[callback], **options)
    trainer.fit(module, torch.utils.data.DataLoader(torch.tensor(X).float(), 15))
    return module
