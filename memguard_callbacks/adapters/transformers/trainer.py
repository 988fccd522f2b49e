"""A `Trainer`, as the torch engine sees it."""

import functools
from collections.abc import Sequence

import torch
from transformers import Trainer

from memguard_callbacks.adapters.torch_shared.obstacles import ddp_in
from memguard_callbacks.patching import replaced
from memguard_callbacks.torch_engine.distributed.ddp import DdpReplica, Replica
from memguard_callbacks.torch_engine.trainer import TorchTrainer


class TransformersTrainer(TorchTrainer):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer.model, has_peers=trainer.args.world_size > 1)
        self._trainer = trainer
        self._device = trainer.args.device
        self._backward = trainer.accelerator.backward
        self._called = trainer.model

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def optimizers(self) -> Sequence[torch.optim.Optimizer]:
        return [] if self._trainer.optimizer is None else [self._trainer.optimizer]

    def backward(self, loss: torch.Tensor) -> None:
        """The step has scaled it for accumulation."""
        self._backward(loss)

    def autocast_dtype(self) -> str | None:
        precision = self._trainer.accelerator.mixed_precision
        return {"fp16": "float16", "bf16": "bfloat16"}.get(precision)

    def batch_sizes(self) -> Sequence[int]:
        return self._trainer.args.train_batch_size, self._trainer.args.eval_batch_size

    def note_called(self, model: torch.nn.Module) -> None:
        """Training calls DDP's wrapper, and evaluation the bare model."""
        if model is not self._called:
            self._called = model
            vars(self).pop("replica", None)

    def new_replica(self) -> Replica:
        if (ddp := ddp_in(self._called)) is None:
            return Replica()
        return DdpReplica(ddp, functools.partial(replaced, ddp, "forward", ddp.module))
