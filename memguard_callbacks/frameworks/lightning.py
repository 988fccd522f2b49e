"""Lightning's two packages, which can be loaded side by side. Nothing here imports either."""

from __future__ import annotations

from typing import TYPE_CHECKING

from memguard_callbacks.frameworks import loaded

if TYPE_CHECKING:
    import pytorch_lightning as pl
    import torch

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def trainer_classes() -> tuple[type[pl.Trainer], ...]:
    return tuple(package.Trainer for package in map(loaded, _PACKAGES) if package)


def optimizers_of(module: object) -> list[torch.optim.Optimizer]:
    """List the optimizers that a Lightning module keeps alive through its trainer."""
    trainer: pl.Trainer = getattr(module, "_trainer", None)
    return trainer.optimizers if isinstance(trainer, trainer_classes()) else []
