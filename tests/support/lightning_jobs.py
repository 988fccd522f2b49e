"""Small Lightning runs that need a lot of memory for each row."""

import os

import pytorch_lightning as pl
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from tests.support.limits import BALLAST_PER_ROW
from tests.support.outcomes import Outcome
from tests.support.torch_ballast import costly


class Classifier(pl.LightningModule):
    """The ballast comes early, so that in backward later layers have their gradients first."""

    def __init__(self, *middle, fails_in="forward", per_row=BALLAST_PER_ROW, ballast=True):
        super().__init__()
        self.fails_in, self.per_row, self.ballast = fails_in, per_row, ballast
        self.first = nn.Linear(6, 8)
        self.middle = nn.Sequential(*middle)
        self.last = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))

    def features(self, x):
        fails_in = self.fails_in
        if fails_in == "evaluation":
            fails_in = None if self.training else "forward"
        x = self.first(x).tanh()
        return self.middle(torch.compiler.disable(costly)(x, fails_in, self.per_row, self.ballast))

    def forward(self, x):
        return self.last(self.features(x))

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.1, 0.9)


def module_with(loss, *middle, **options):
    """A builder of a `Classifier` whose loss is `loss(module, batch)`."""
    return lambda: type("WithLoss", (Classifier,), {"loss": loss})(*middle, **options)


def table(rows=64):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, 6, generator=generator)
    return x, torch.randint(3, (rows,), generator=generator)


def loader(*tensors, batch_size=32, **options):
    return DataLoader(TensorDataset(*(tensors or table())), batch_size, **options)


class Recorded(pl.loggers.Logger):
    name, version = "recorded", 0

    def __init__(self):
        super().__init__()
        self.values = {}

    def log_metrics(self, metrics, step=None):
        if not any(key.startswith("memguard/") for key in metrics):
            metrics = {**metrics, "step": step}
        for key, value in metrics.items():
            if key != "epoch":
                self.values.setdefault(key, []).append(value)

    def log_hyperparams(self, *args, **kwargs):
        pass


def new_trainer(callbacks, **options):
    defaults = {
        "accelerator": "cpu" if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else "gpu",
        "devices": 1,
        "max_epochs": 2,
        "logger": Recorded(),
        "log_every_n_steps": 1,
        "num_sanity_val_steps": 0,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return pl.Trainer(callbacks=list(callbacks), **{**defaults, **options})


def job(build=Classifier, data=loader, evaluates=False, **trainer_options):
    """A function of callbacks that builds and trains a module from a fixed seed."""

    def run(callbacks):
        pl.seed_everything(0, verbose=False)
        module, trainer = build(), new_trainer(callbacks, **trainer_options)
        trainer.fit(module, data(), data() if evaluates else None)
        weights = [value.double().cpu().numpy() for value in module.state_dict().values()]
        outcome = Outcome(weights, trainer.logger.values, trainer.global_step, subject=module)
        if evaluates:
            trainer.test(module, data(), verbose=False)
            outcome.predictions = [x.float().numpy() for x in trainer.predict(module, data())]
        return outcome

    return run


class _Scored(Classifier):
    def __init__(self, *middle, **options):
        super().__init__(*middle, **options)
        self.accuracy = nn.ModuleDict(
            {key: torchmetrics.Accuracy("multiclass", num_classes=3) for key in ("fit", "other")}
        )

    def loss(self, batch):
        logits, key = self(batch[0]), "fit" if self.training else "other"
        self.accuracy[key](logits, batch[1])
        self.log(f"accuracy_{key}", self.accuracy[key], on_step=self.training, on_epoch=True)
        return F.cross_entropy(logits, batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01, weight_decay=0.1)


def contract_job(
    fails_in="forward", rows=64, batch_size=32, per_row=BALLAST_PER_ROW, noisy=False, jit=None,
    evaluates=False, hook=None, epochs=2, ballast=False,
):  # fmt: skip
    """See `tests.support.jobs`."""

    def build():
        module = _Scored(fails_in=fails_in, per_row=per_row, ballast=ballast)
        if noisy:
            module.middle.add_module("norm", nn.BatchNorm1d(8))
            module.middle.add_module("dropout", nn.Dropout(0.3))
        if jit:
            module.forward = torch.compile(module.forward, backend="aot_eager")
        return module

    def data():
        return loader(*table(rows), batch_size=batch_size)

    inner = job(build, data, evaluates, max_epochs=epochs)

    def run(callbacks):
        if hook is None:
            return inner(callbacks)
        return inner(
            [*callbacks, pl.callbacks.LambdaCallback(on_train_batch_start=lambda *_: hook())]
        )

    return run
