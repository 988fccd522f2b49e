"""A plain loop as the guard and the torch engine see it, and its run, for `protect` and `loop`."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol, cast

import torch
from torch.optim import Optimizer

from memguard_callbacks.adapters.torch_shared.obstacles import device_of, obstacle_in
from memguard_callbacks.adapters.torch_shared.runner import StepRunner
from memguard_callbacks.causes import Scene
from memguard_callbacks.causes.activities import in_data_or_checkpoint
from memguard_callbacks.frameworks import torch_xla
from memguard_callbacks.frameworks.torch import in_process_group
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.errors import Refusal
from memguard_callbacks.run import Run
from memguard_callbacks.torch_engine.graphs import leaf_of, nodes_from
from memguard_callbacks.torch_engine.trainer import TorchTrainer
from memguard_callbacks.trainer_view import FitLength, Place, TrainerView

_STRANGERS = (
    "the loss trains parameters that are not the model's, whose gradients the guard can't put "
    "back. Give it all the modules, as in guard.loop([model, criterion])."
)
# Nothing says when the user adds a layer, and walking the model on every step is too slow.
_STEPS_BETWEEN_SURVEYS = 500
_FROZEN_FOLLOWED = 32


class Scaler(Protocol):
    """A gradient scaler, such as `torch.amp.GradScaler`."""

    def scale(self, loss: torch.Tensor, /) -> torch.Tensor: ...


class Accelerator(Protocol):
    """The part of `accelerate.Accelerator` that a loop uses."""

    @property
    def mixed_precision(self) -> str: ...

    def backward(self, loss: torch.Tensor, /) -> None: ...


class Models(torch.nn.Module):
    """The protected models as one module, which doesn't keep them alive."""

    def __init__(self) -> None:
        super().__init__()
        self._modules = cast(dict[str, torch.nn.Module | None], weakref.WeakValueDictionary())
        self._numbers = itertools.count()
        self._verdicts: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()

    def add(self, model: torch.nn.Module) -> None:
        if model not in self.alive():
            self._modules[str(next(self._numbers))] = model
            self._verdicts = weakref.WeakKeyDictionary(dict.fromkeys(self.optimizers(), True))

    def remove(self, model: torch.nn.Module) -> None:
        for name in [name for name, other in self._modules.items() if other is model]:
            del self._modules[name]
        self._verdicts.clear()

    def alive(self) -> list[torch.nn.Module]:
        return [model for model in self._modules.values() if model is not None]

    def optimizers(self) -> list[Optimizer]:
        """Return the optimizers that have been seen to update a protected model."""
        return [optimizer for optimizer, is_ours in self._verdicts.items() if is_ours]

    def are_updated_by(self, optimizer: Optimizer) -> bool:
        if (verdict := self._verdicts.get(optimizer)) is None:
            verdict = self._verdicts[optimizer] = updates(optimizer, self)
        return verdict


def updates(optimizer: Optimizer, model: torch.nn.Module) -> bool:
    """Return whether any of an optimizer's parameters is the model's."""
    own = set(map(id, model.parameters()))
    return any(id(p) in own for group in optimizer.param_groups for p in group["params"])


class LoopView(TrainerView):
    name = "a torch loop"
    framework = "loop"
    backend = "torch"
    first_epoch_number = 0

    def __init__(self, model: torch.nn.Module) -> None:
        self._module = model
        self.trains = True
        if in_process_group() and torch.distributed.get_world_size() > 1:
            self.place = Place(torch.distributed.get_rank(), torch.distributed.get_world_size())

    @property
    def model(self) -> torch.nn.Module:  # type: ignore[override]
        return _latest(self._module)

    def platform(self) -> str:
        device = device_of(self.model).type
        return torch_xla.platform() if device == "xla" else device

    def planned_length(self, steps_done: int) -> FitLength:
        return FitLength()

    def is_training(self) -> bool:
        return self.trains

    def obstacle_to_stopping(self) -> str:
        return "a loop of your own gets them through `for epoch in guard.epochs(count, model, ...)`"


class LoopTrainer(TorchTrainer):
    def __init__(
        self,
        model: torch.nn.Module,
        has_peers: bool,
        scaler: Scaler | None = None,
        accelerator: Accelerator | None = None,
    ) -> None:
        super().__init__(model, has_peers)
        self._scaler, self._accelerator = scaler, accelerator
        self._device = self.device
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def adopt(self, optimizer: Optimizer) -> bool:
        """Return whether an optimizer updates the model, and if so add it to `optimizers`."""
        if optimizer not in self._optimizers and updates(optimizer, self.module):
            self._optimizers.add(optimizer)
        return optimizer in self._optimizers

    def name_of(self, module: torch.nn.Module, path: str) -> str:
        return path.partition(".")[2] if isinstance(self.module, Models) else path

    @property
    def device(self) -> torch.device:
        return device_of(_latest(self.module))

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return self.module.optimizers() if isinstance(self.module, Models) else [*self._optimizers]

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
        self._device = self.device

    def _refuse_strangers(self, loss: torch.Tensor) -> None:
        known = set(map(id, self.gradients.parameters))
        leaves = map(leaf_of, nodes_from([loss.grad_fn]))
        if any(isinstance(leaf, torch.nn.Parameter) and id(leaf) not in known for leaf in leaves):
            raise Refusal(_STRANGERS)


class View(Protocol):
    """A trainer's view that is told whether the coming step trains."""

    trains: bool


class LoopRun:
    """A run with its step runner. The caller starts `run`, and closes it.

    Args:
        give_way: See `StepRunner`.

    Attributes:
        obstacle: Why its steps get no remedy, if they don't.
        retries: Whether they do.
    """

    def __init__(
        self,
        run: Run,
        view: View,
        trainer: LoopTrainer,
        give_way: Callable[[], None] | None = None,
    ) -> None:
        self.run, self.view, self.trainer = run, view, trainer
        run.causes.scene = Scene(in_data_or_checkpoint)
        self.runner = StepRunner(Attempts(run), trainer, give_way)
        self.obstacle = obstacle_in(trainer.module)
        self.retries = run.settings.retry_oom and not self.obstacle
        self._survey()

    def begin_step(self, trains: bool) -> None:
        """Count a step, and survey the model again periodically or if layers were unfrozen."""
        run, self.view.trains = self.run, trains
        if run.all_steps % _STEPS_BETWEEN_SURVEYS == 0 or (self._frozen and self._has_thawed()):
            self._survey()
        run.begin_step(counted=trains or run.task != "fit")

    def end_epoch(self) -> dict[str, float]:
        """Mark an epoch in the journal, and return its memory values."""
        self._survey()
        logs = self.run.end_epoch().logs()
        self.run.epoch += 1
        return logs

    def _survey(self) -> None:
        self.runner.forget_model()
        frozen = [p for p in self.trainer.module.parameters() if not p.requires_grad]
        stride = -(len(frozen) // _FROZEN_FOLLOWED + 1)  # The last are usually unfrozen first.
        self._frozen = list(map(weakref.ref, frozen[::stride]))

    def _has_thawed(self) -> bool:
        for reference in self._frozen if self.view.trains else ():
            if (parameter := reference()) is None or parameter.requires_grad:
                return True
        return False


def _latest(module: torch.nn.Module) -> torch.nn.Module:
    """Return the model that was protected last, or `module` itself if it is no `Models`."""
    return [module, *module.alive()][-1] if isinstance(module, Models) else module
