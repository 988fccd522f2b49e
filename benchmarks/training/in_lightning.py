"""A `Job` in Lightning."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.support.torch_ballast import ballast


class Network(pl.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.job = job
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Linear(job.width, job.hidden), nn.ReLU(), nn.Linear(job.hidden, job.width)
            )
            for _ in range(job.blocks)
        )
        for block in self.blocks:
            nn.init.zeros_(block[-1].weight)
        self.head = nn.Linear(job.width, 1)

    def outputs(self, x):
        for block in self.blocks:
            x = x + block(x)
        x = self.head(x)
        if self.job.ballast:
            ballast(x.view(-1, 1), per_row=self.job.ballast)
        return x

    def training_step(self, batch):
        x, y = batch
        loss = nn.functional.mse_loss(self(x) if self.job.has_forward else self.outputs(x), y)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return (torch.optim.Adam if self.job.adam else torch.optim.SGD)(self.parameters(), 1e-4)


class _WithForward(Network):
    def forward(self, x):
        return self.outputs(x)


class _BeforeStep(pl.Callback):
    def __init__(self, hook):
        self._hook = hook

    def on_train_batch_start(self, *_):
        self._hook()


class Training:
    def __init__(self, job, device):
        torch.manual_seed(0)
        self._job, self._device = job, device
        self.model = (_WithForward if job.has_forward else Network)(job)
        if job.lengths:
            self._loader = DataLoader(job.batches(), batch_size=None, collate_fn=_as_tensors)
        else:
            rows = TensorDataset(*_as_tensors(job.arrays(job.steps * job.rows)))
            self._loader = DataLoader(rows, job.rows)

    def fit(self, callbacks, before_step):
        pl.Trainer(
            accelerator=self._device,
            devices=1,
            max_epochs=self._job.epochs,
            accumulate_grad_batches=self._job.accumulate,
            callbacks=[_BeforeStep(before_step), *callbacks],
            logger=pl.loggers.CSVLogger("."),  # DeviceStatsMonitor needs one.
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        ).fit(self.model, self._loader)

    def callbacks_owner(self):
        return self.model.trainer

    def empty_callback(self):
        return pl.Callback()

    def guards_seams(self):
        """During a fit: the attributes through which the guard meets a step, beside its patches."""
        return []

    def gradient_bytes(self):
        return sum(parameter.nbytes for parameter in self.model.parameters())

    def state_bytes(self):
        """What is held between steps: weights, gradients and Adam's two moments."""
        return (4 if self._job.adam else 2) * self.gradient_bytes()


def _as_tensors(arrays):
    return [torch.tensor(array) for array in arrays]
