"""A plain loop, as the guard and the torch engine see it."""

import weakref
from collections.abc import Sequence
from typing import Protocol

import torch

from memguard_callbacks.frameworks import torch_xla
from memguard_callbacks.frameworks.torch import in_process_group
from memguard_callbacks.recovery.refusal import Refusal
from memguard_callbacks.torch_engine.obstacles import ddp_in, device_of
from memguard_callbacks.torch_engine.trainer import TorchTrainer
from memguard_callbacks.torch_engine.undo.graphs import leaf_of, nodes_from
from memguard_callbacks.trainer_view import FitLength, Place, TrainerView

_STRANGERS = (
    "the loss trains parameters that are not the model's, whose gradients the guard can't put "
    "back. Give it all the modules, as in guard.loop([model, criterion])."
)


class Scaler(Protocol):
    """Such as `torch.amp.GradScaler`."""

    def scale(self, loss: torch.Tensor, /) -> torch.Tensor: ...


class Accelerator(Protocol):
    """accelerate's."""

    @property
    def mixed_precision(self) -> str: ...

    def backward(self, loss: torch.Tensor, /) -> None: ...


class LoopView(TrainerView):
    name = "a torch loop"
    framework = "loop"
    backend = "torch"
    first_epoch_number = 0

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = self._module = model
        self.trains = True
        if in_process_group() and torch.distributed.get_world_size() > 1:
            self.place = Place(torch.distributed.get_rank(), torch.distributed.get_world_size())

    def platform(self) -> str:
        device = device_of(self._module).type
        return torch_xla.platform() if device == "xla" else device

    def planned_length(self, steps_done: int) -> FitLength:
        return FitLength()

    def is_training(self) -> bool:
        return self.trains

    def obstacle_to_stopping(self) -> str:
        return "a loop of your own saves and stops by itself; use guarded_save for its checkpoints"


class LoopTrainer(TorchTrainer):
    def __init__(
        self, model: torch.nn.Module, scaler: Scaler | None, accelerator: Accelerator | None
    ) -> None:
        ddp = ddp_in(model)
        # DDP's own forward communicates, so the remedies start within it.
        super().__init__(ddp.module if ddp else model, has_peers=ddp is not None)
        self._scaler, self._accelerator = scaler, accelerator
        self._device = device_of(model)
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    def adopt(self, optimizer: torch.optim.Optimizer) -> bool:
        """Return whether an optimizer updates the model, and if so count it as one of its own."""
        if optimizer not in self._optimizers:
            own = set(map(id, self.module.parameters()))
            if any(id(p) in own for group in optimizer.param_groups for p in group["params"]):
                self._optimizers.add(optimizer)
        return optimizer in self._optimizers

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def optimizers(self) -> Sequence[torch.optim.Optimizer]:
        return list(self._optimizers)

    def backward(self, loss: torch.Tensor) -> None:
        if self.gradients.is_collecting:
            self._refuse_strangers(loss)
        if torch.is_autocast_enabled(self._device.type):  # It is for the forward pass only.
            with torch.autocast(self._device.type, enabled=False):
                return self.backward(loss)
        if self._accelerator is not None:
            return self._accelerator.backward(loss)
        return (loss if self._scaler is None else self._scaler.scale(loss)).backward()

    def autocast_dtype(self) -> str | None:
        if torch.is_autocast_enabled(self._device.type):
            return str(torch.get_autocast_dtype(self._device.type)).removeprefix("torch.")
        if self._accelerator is not None:
            return {"fp16": "float16", "bf16": "bfloat16"}.get(self._accelerator.mixed_precision)
        return None if self._scaler is None else "float16"

    def forget_model(self) -> None:
        super().forget_model()
        self._device = device_of(self.module)

    def _refuse_strangers(self, loss: torch.Tensor) -> None:
        known = set(map(id, self.gradients.parameters))
        leaves = map(leaf_of, nodes_from([loss.grad_fn]))
        if any(isinstance(leaf, torch.nn.Parameter) and id(leaf) not in known for leaf in leaves):
            raise Refusal(_STRANGERS)
