"""What Lightning's checkpoint callbacks are going to write, and how large it will be."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING

import torch

from memguard_callbacks.aliases import Nest
from memguard_callbacks.nests import leaves
from memguard_callbacks.storage.forecast import SavePlan

if TYPE_CHECKING:
    import pytorch_lightning as pl

TOP_K, LAST = "_save_topk_checkpoint", "_save_last_checkpoint"
# Copies of each trainable parameter that an optimizer keeps, before its options.
_SLOTS = {
    "SGD": 0,
    "ASGD": 1,
    "RMSprop": 1,
    "Adadelta": 2,
    "Adam": 2,
    "AdamW": 2,
    "Adamax": 2,
    "NAdam": 2,
    "RAdam": 2,
    "Rprop": 2,
    "SparseAdam": 2,
}
_OPTIONS_WITH_A_SLOT = ("momentum", "centered", "amsgrad")


def plans_of(
    trainer: pl.Trainer, callback: pl.callbacks.ModelCheckpoint, is_async: bool, epoch_steps: float
) -> Iterator[SavePlan]:
    """Yield the plans of a callback's top-k files and of its last file."""
    optimizers = [] if callback.save_weights_only else trainer.optimizers
    k, has_last = callback.save_top_k, bool(callback.last_model_path)
    size = trained_checkpoint_size(trainer.lightning_module, optimizers)
    per_epoch = _saves_per_epoch(trainer, callback, epoch_steps)
    plan = functools.partial(SavePlan, folder=str(callback.dirpath), size=size, per_epoch=per_epoch)
    if k != 0:
        # The new file may take the old one's name, or be written in the background.
        is_overwritten = is_async or "{" not in (callback.filename or "{epoch}")
        yield plan(
            series=(id(callback), TOP_K),
            keeps=math.inf if k == -1 else k,
            has=len(callback.best_k_models) if callback.monitor else bool(callback.best_model_path),
            rotates=not is_overwritten,
            advice=_advice(callback, is_overwritten),
            if_improving=bool(callback.monitor) and k != -1 and not is_overwritten,
        )
    if callback.save_last and (callback.save_last != "link" or k == 0):
        advice = 'set save_last="link"' if k else ""
        yield plan(series=(id(callback), LAST), keeps=1, has=has_last, advice=advice)


def _advice(callback: pl.callbacks.ModelCheckpoint, is_overwritten: bool) -> str:
    if callback.save_top_k != 1:
        return "lower ModelCheckpoint's save_top_k"
    if not is_overwritten:
        return 'give ModelCheckpoint a fixed filename such as "best", which needs room for one file'
    return "" if callback.save_weights_only else "set save_weights_only=True"


def _saves_per_epoch(
    trainer: pl.Trainer, callback: pl.callbacks.ModelCheckpoint, epoch_steps: float
) -> float:
    if updates := getattr(callback, "_every_n_train_steps", 0):
        return epoch_steps / (updates * trainer.accumulate_grad_batches)
    per_epoch = 1 / callback.every_n_epochs if callback.every_n_epochs else 0
    if trainer.enable_validation:
        per_epoch /= trainer.check_val_every_n_epoch or 1
        if trainer.val_check_batch and math.isfinite(trainer.num_training_batches):
            times = trainer.num_training_batches / trainer.val_check_batch
            per_epoch *= math.floor(times) if trainer.check_val_every_n_epoch else times
    return per_epoch


def checkpoint_size(checkpoint: Nest) -> int:
    """Return the bytes of tensors that `torch.save` writes for this nest."""
    sizes: dict[Hashable, int] = {}
    for tensor in (leaf for _, leaf in leaves(checkpoint) if isinstance(leaf, torch.Tensor)):
        try:
            storage = tensor.untyped_storage()  # Written whole and once, whatever views it has.
            sizes[tensor.device, storage.data_ptr()] = storage.nbytes()
        except (RuntimeError, NotImplementedError):
            sizes[id(tensor)] = tensor.numel() * tensor.element_size()
    return sum(sizes.values())


def trained_checkpoint_size(
    module: pl.LightningModule, optimizers: list[torch.optim.Optimizer]
) -> int | None:
    """Return the bytes in a save once training has begun, or None if only a step can tell."""
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):
        return None
    size = checkpoint_size([module.state_dict(), [o.state for o in optimizers]])
    for optimizer in (o for o in optimizers if not o.state):
        name = type(optimizer).__name__
        if name not in _SLOTS or type(optimizer) is not getattr(torch.optim, name):
            return None
        for group in optimizer.param_groups:
            slots = _SLOTS[name] + sum(bool(group.get(o)) for o in _OPTIONS_WITH_A_SLOT)
            size += slots * sum(p.nbytes for p in group["params"] if p.requires_grad)
    return size
