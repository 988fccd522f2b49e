"""Writes report.html, which the README pictures: a fit with a leak and one batch too large."""

import numpy as np
import psutil
import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from memguard_callbacks import MemGuard


def block() -> nn.Module:
    return nn.Sequential(nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32), nn.GELU())


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Upsample(scale_factor=4), nn.Conv2d(1, 32, 1))
        self.blocks = nn.Sequential(*(block() for _ in range(4)))
        self.head = nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), nn.Linear(32 * 64, 10))
        self.previews: list[np.ndarray] = []

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        self.previews.append(np.ones(2**18))  # The leak.
        logits = self.head(self.blocks(self.stem(batch[0])))
        return nn.functional.cross_entropy(logits, batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-4)


digits = load_digits()
images = torch.tensor(digits.images[:, None] / 16).float()
data = TensorDataset(images, torch.tensor(digits.target))
guard = MemGuard(host_limit=psutil.Process().memory_info().rss + 480 * 2**20)
options = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
trainer = pl.Trainer(max_epochs=1, callbacks=[guard], **options)
batches = [rows.tolist() for rows in torch.arange(1040).split([8] * 96 + [240] + [8] * 4)]
trainer.fit(Classifier(), DataLoader(data, batch_sampler=batches))
guard.report().save("report.html")
