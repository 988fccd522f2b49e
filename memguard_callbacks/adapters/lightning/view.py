"""A Lightning trainer, as the guard sees it between steps."""

from __future__ import annotations

import importlib
import math
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING

from memguard_callbacks.frameworks import torch_xla
from memguard_callbacks.probes.objects import attributes
from memguard_callbacks.trainer_view import FitLength, Place, TrainerView

if TYPE_CHECKING:
    import pytorch_lightning as pl

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


class LightningView(TrainerView):
    name = "Lightning"
    framework = "lightning"
    backend = "torch"
    first_epoch_number = 0

    def __init__(self, trainer: pl.Trainer) -> None:
        self.model = trainer.lightning_module
        if trainer.world_size > 1 or trainer.strategy.launcher is not None:
            self.place = Place(trainer.global_rank, trainer.world_size)
        self._trainer = trainer

    def platform(self) -> str:
        device = self._trainer.strategy.root_device.type
        return torch_xla.platform() if device == "xla" else device

    def parts(self) -> Iterator[object]:
        trainer = self._trainer
        yield from (*trainer.callbacks, *trainer.loggers, trainer.datamodule)
        loaders = trainer.train_dataloader, trainer.val_dataloaders, trainer.test_dataloaders
        for loader in (*loaders, trainer.predict_dataloaders):
            yield from (dict(attributes(loader)).get("dataset"), loader)

    def planned_length(self, steps_done: int) -> FitLength:
        trainer, steps = self._trainer, math.inf
        if trainer.max_steps >= 0:
            updates_left = trainer.max_steps - trainer.global_step
            steps = steps_done + updates_left * trainer.accumulate_grad_batches
        is_endless = trainer.max_epochs is None or trainer.max_epochs < 0
        epochs = math.inf if is_endless else trainer.max_epochs
        return FitLength(trainer.num_training_batches or math.inf, epochs, steps)

    def steps_done_in_epoch(self) -> float:
        return self._trainer.fit_loop.epoch_loop.batch_progress.current.completed

    def validation_steps(self) -> float:
        return sum(filter(math.isfinite, self._trainer.num_val_batches))

    def is_training(self) -> bool:
        return self._trainer.training


def package_of(trainer: pl.Trainer) -> ModuleType:
    """Return the one of Lightning's two packages that this trainer comes from."""
    names = [kind.__module__ for kind in type(trainer).__mro__]
    return importlib.import_module(next(p for p in _PACKAGES for n in names if n.startswith(p)))
