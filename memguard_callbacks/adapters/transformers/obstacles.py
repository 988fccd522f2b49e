"""What keeps a `Trainer`'s steps from being recovered, as far as that is known before one runs."""

from typing import NamedTuple

import torch
from transformers import Trainer

from memguard_callbacks.adapters.torch_shared.obstacles import ddp_obstacle_in, obstacle_in
from memguard_callbacks.adapters.transformers.private_names import PRIVATE_NAMES
from memguard_callbacks.adapters.transformers.view import is_plain_job

_LIBRARIES = ("torch", "transformers", "peft", "accelerate", "bitsandbytes")
_UPDATING_IN_BACKWARD = ("lomo", "layerwise")


class Obstacles(NamedTuple):
    """Those of one phase, in words that follow "the guard can't retry a step"."""

    to_any_remedy: str | None
    to_repeating: str | None = None


def obstacles_of(trainer: Trainer, training: bool) -> Obstacles:
    if obstacle := _obstacle(trainer, training):
        return Obstacles(obstacle)
    if training and not _is_librarys(trainer.training_step):
        return Obstacles(None, "in a training_step of your own, which calls backward itself")
    if trainer.args.world_size == 1:
        return Obstacles(None)
    if not training:
        return Obstacles(None, "of an evaluation on several processes, which add up their counts")
    parts = (
        trainer.compute_loss,
        trainer._prepare_inputs,
        getattr(trainer, "compute_loss_func", None),
    )
    if not all(_is_librarys(part) for part in parts if part is not None):
        return Obstacles(None, "of your own on several processes, which may wait for each other")
    if any(isinstance(module, torch.nn.SyncBatchNorm) for module in trainer.model.modules()):
        return Obstacles(None, "with SyncBatchNorm, which waits for the other ranks")
    return Obstacles(None, ddp_obstacle_in(trainer.model_wrapped))


def _obstacle(trainer: Trainer, training: bool) -> str | None:
    try:
        PRIVATE_NAMES.check("retry")
    except AttributeError as error:
        return f"with this version of transformers ({error})"
    if not is_plain_job(trainer):
        return (
            f"of a model that is sharded or on XLA ({trainer.accelerator.distributed_type.value})"
        )
    optimizer = trainer.args.optim.value
    if training and optimizer.endswith(_UPDATING_IN_BACKWARD):
        return f'with optim="{optimizer}", which updates the weights during backward'
    return obstacle_in(trainer.model_wrapped if training else trainer.model)


def _is_librarys(code: object) -> bool:
    home = getattr(getattr(code, "func", code), "__module__", None) or ""  # Through a partial.
    return home.partition(".")[0] in _LIBRARIES
