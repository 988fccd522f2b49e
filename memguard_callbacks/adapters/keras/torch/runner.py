"""Stands in for Keras's step functions on torch."""

import sys
from typing import Any

import keras
from keras.src import backend
from keras.src.backend.torch.trainer import TorchEpochIterator

from memguard_callbacks.adapters.keras.runner import Runner
from memguard_callbacks.adapters.keras.step_kind import StepKind
from memguard_callbacks.adapters.keras.torch.below import KerasInterception, KerasTrainer
from memguard_callbacks.adapters.keras.torch.engine import TorchEngine
from memguard_callbacks.adapters.keras.torch.layout import KerasLayout
from memguard_callbacks.aliases import Array, Output
from memguard_callbacks.frameworks.torch import in_process_group
from memguard_callbacks.patching import Function, patch, replaced
from memguard_callbacks.run import Run
from memguard_callbacks.torch_engine.arrays import TorchArrays
from memguard_callbacks.torch_engine.below.protection import Protection


class TorchRunner(Runner[TorchEngine]):
    def __init__(self, run: Run, model: keras.Model) -> None:
        super().__init__(run, model, TorchArrays(has_row_lists=False))
        self._trainer = KerasTrainer(model)
        self._protection = Protection(self._trainer, self.attempts, KerasLayout, KerasInterception)
        if run.settings.retry_oom:
            loading = patch(TorchEpochIterator, "_get_iterator", self._new_loader, this_thread=True)
            run.cleanup.enter_context(loading)

    def new_engine(self, kind: StepKind) -> TorchEngine:
        return TorchEngine(
            self._trainer, kind, self._phases[kind], self._protection, self.attempts, self.arrays
        )

    def obstacle(self) -> str | None:
        # Keras wraps the model in DDP, and reduces its metrics over the ranks in every step.
        if in_process_group():
            return "under torch.distributed, whose other ranks wait inside the step"
        if (distribution := keras.distribution.distribution()) is not None:
            return f"under {type(distribution).__name__} on the torch backend"
        return None

    def call(self, kind: StepKind, function: Function, *args: Any) -> Output:
        return self.steps(kind, function, list(args[0]))

    def _new_loader(self, original: Function, *args: Any) -> object:
        """Keras's loaders copy each batch to the device, with the function that they find now."""
        convert = getattr(backend, "ops", backend).convert_to_tensor

        def convert_or_keep(array: Array) -> Array:
            """What doesn't fit stays on the host, where it can still be cut."""
            tensor, error = self.attempts.attempt(convert, array)
            if error is None:
                return tensor
            with keras.device("cpu"):
                return convert(array)

        with replaced(sys.modules[convert.__module__], "convert_to_tensor", convert_or_keep):
            return original(*args)


RUNNER = TorchRunner
