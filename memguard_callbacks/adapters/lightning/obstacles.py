"""What keeps a trainer's steps from being retried, as far as that is known before one runs."""

import inspect
from typing import TYPE_CHECKING

import torch
from torch.nn.parallel import DistributedDataParallel

from memguard_callbacks.adapters.torch_shared.obstacles import (
    UNDER_FSDP,
    ddp_obstacle,
    sharding_obstacle,
    xla_obstacle,
)
from memguard_callbacks.frameworks import lineage

if TYPE_CHECKING:
    import pytorch_lightning as pl


def obstacle(trainer: "pl.Trainer") -> str | None:
    """Return why no step can get a remedy, in words that end "can't retry a step", or None."""
    strategy = trainer.strategy
    classes = lineage(type(strategy))  # DeepSpeed's and XLA's derive from DDP's.
    if "SingleDeviceXLAStrategy" in classes:
        return xla_obstacle()
    if strategy.root_device.type != "xla" and "DeepSpeedStrategy" not in classes:
        if "SingleDeviceStrategy" in classes:
            return None
        if _is_sharding(strategy):
            return sharding_obstacle(strategy.model)
        is_wrapped = isinstance(strategy.model, DistributedDataParallel)
        if "DDPStrategy" in classes and (is_wrapped or strategy.model is strategy.lightning_module):
            return None
    return f"under {classes[0]}"


def restart_obstacle(trainer: "pl.Trainer", hook: str) -> str | None:
    """Return why a hook's code can't run again for `split_step`, in the same words, or None."""
    module, training = trainer.lightning_module, hook == "training_step"
    if _is_sharding(trainer.strategy):
        return UNDER_FSDP
    if "dataloader_iter" in inspect.signature(getattr(module, hook)).parameters:
        return "that fetches its own batches from dataloader_iter"
    if training and not module.automatic_optimization:
        return "under manual optimisation, which may have made updates already"
    if training and trainer.world_size > 1 and any(map(_shares_statistics, module.modules())):
        return "with SyncBatchNorm, which waits for the other ranks within the step"
    model = trainer.strategy.model
    return ddp_obstacle(model, training) if isinstance(model, DistributedDataParallel) else None


def _is_sharding(strategy: "pl.strategies.Strategy") -> bool:
    return not {"FSDPStrategy", "ModelParallelStrategy"}.isdisjoint(lineage(type(strategy)))


def _shares_statistics(layer: torch.nn.Module) -> bool:
    return isinstance(layer, torch.nn.SyncBatchNorm) and layer.training
