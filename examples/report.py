"""Writes report.html, which the README pictures: a fit with a batch too large and a leak."""

import numpy as np
import psutil
import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from memguard_callbacks import MemGuard


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Linear(1, 384)
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(384, 6, 1536, batch_first=True), 4
        )
        self.head = nn.Linear(64 * 384, 10)
        self.previews: list[np.ndarray] = []

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        self.previews.append(np.ones(2**19))  # The leak.
        tokens = self.encoder(self.patches(batch[0][..., None]))
        return nn.functional.cross_entropy(self.head(tokens.flatten(1)), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-4)


digits = load_digits()
data = TensorDataset(torch.tensor(digits.data / 16).float(), torch.tensor(digits.target))
guard = MemGuard(host_limit=psutil.Process().memory_info().rss + 640 * 2**20, log_dir=None)
options = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
trainer = pl.Trainer(max_epochs=3, limit_train_batches=8, callbacks=[guard], **options)
trainer.fit(Classifier(), DataLoader(data, 64))
guard.report().save("report.html")
