"""Stands in for Keras's step functions on torch."""

import functools
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import torch
from keras.src import backend
from keras.src.backend.torch.trainer import TorchEpochIterator

from memguard_callbacks.adapters.keras.engine import KerasStep, StepKind
from memguard_callbacks.adapters.keras.runner import Runner
from memguard_callbacks.adapters.keras.torch.split_step import (
    KerasTorchMicrobatcher,
    TorchEngine,
)
from memguard_callbacks.adapters.torch_shared.repeats import Restart, WholeSteps
from memguard_callbacks.adapters.torch_shared.runner import StepRunner
from memguard_callbacks.aliases import Array, Batch, Output
from memguard_callbacks.frameworks.torch import in_process_group
from memguard_callbacks.patching import Function, patch, replaced
from memguard_callbacks.recovery.ladder import OomHistory, Remedy
from memguard_callbacks.recovery.microbatching.driver import SplitStep
from memguard_callbacks.run import Run
from memguard_callbacks.torch_engine.arrays import TorchArrays
from memguard_callbacks.torch_engine.trainer import TorchTrainer

_OPTIMIZERS = ("keras.src.optimizers", "keras.src.backend.torch.optimizers")


class _KerasArrays(TorchArrays):
    has_row_lists = False


class KerasTrainer(TorchTrainer):
    """A Keras model, as the torch engine sees it. Its step makes the update itself."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__(model)
        self._device: torch.device = keras.ops.convert_to_tensor(0.0).device

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def optimizers(self) -> Sequence[torch.optim.Optimizer]:
        return ()

    def backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    def updates_after(self, steps: int) -> int:
        return steps // (getattr(self._optimizer(), "gradient_accumulation_steps", None) or 1)

    def optimizer_state(self) -> Iterator[torch.Tensor]:
        return (variable._value for variable in getattr(self._optimizer(), "variables", ()))

    def name_of(self, module: torch.nn.Module, path: str) -> str:
        return getattr(module, "name", path)

    def update_that_raised(self, error: BaseException) -> object | None:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        places = [frame.f_globals.get("__name__", "") for frame in frames]
        if any(place.startswith(_OPTIMIZERS) for place in places):
            return self._optimizer()
        # A compiled step may have the update within its graph, after the backward pass.
        is_past_forward = any(parameter.grad is not None for parameter in self.module.parameters())
        is_hidden = self.module.jit_compile and is_past_forward and "torch.autograd" not in places
        return self._optimizer() if is_hidden else None

    def _optimizer(self) -> keras.Optimizer | None:
        return getattr(self.module, "optimizer", None)


class TorchRunner(Runner[TorchEngine]):
    def __init__(self, run: Run, model: keras.Model) -> None:
        super().__init__(run, model, _KerasArrays())
        self._trainer = KerasTrainer(model)
        self._steps = StepRunner(self.attempts, self._trainer)
        self._whole = WholeSteps(self.attempts, self._steps.protection)
        self._functions: dict[StepKind, Function] = {}
        if run.settings.retry_oom:
            loading = patch(TorchEpochIterator, "_get_iterator", self._new_loader, this_thread=True)
            run.cleanup.enter_context(loading)

    def new_engine(self, kind: StepKind) -> TorchEngine:
        return TorchEngine(self._trainer, kind, self._phases[kind], self._whole, self.arrays)

    def remedies(self, ooms: OomHistory, engine: TorchEngine) -> list[Remedy[KerasStep]]:
        restart = Restart[KerasStep](
            ooms, self._whole, lambda step: engine.run_whole(step.function, step.batch)
        )
        return [restart, SplitStep(ooms, KerasTorchMicrobatcher(engine))]

    def obstacle(self) -> str | None:
        # Keras wraps the model in DDP, and reduces its metrics over the ranks in every step.
        if in_process_group():
            return "under torch.distributed, whose other ranks wait inside the step"
        if (distribution := keras.distribution.distribution()) is not None:
            return f"under {type(distribution).__name__} on the torch backend"
        return None

    def call(self, kind: StepKind, function: Function, *args: Any) -> Output:
        return self.steps(kind, function, list(args[0]))

    def step(self, kind: StepKind, function: Function, batch: Batch) -> Output:
        if self._functions.get(kind) is not function:  # A callback may compile the model again.
            self._functions[kind] = function
            self._steps.forget_model()
        if self._run.settings.split_step != "never":
            return super().step(kind, function, batch)
        return self._steps.run(self._phases[kind], batch, functools.partial(function, [batch]))

    def _new_loader(self, original: Function, *args: Any) -> object:
        """Create Keras's loader so that a batch which doesn't fit the device stays on the host.

        The loader keeps whichever `convert_to_tensor` it finds as it is created.
        """
        convert = getattr(backend, "ops", backend).convert_to_tensor

        def convert_or_keep(array: Array) -> Array:
            """Copy an array to the device, or on an OOM to the host, to be moved in chunks."""
            tensor, error = self.attempts.attempt(convert, array)
            if error is None:
                return tensor
            with keras.device("cpu"):
                return convert(array)

        with replaced(sys.modules[convert.__module__], "convert_to_tensor", convert_or_keep):
            return original(*args)


RUNNER = TorchRunner
