"""A model of Keras 3 or tf-keras, as the guard sees it between steps."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import TYPE_CHECKING

from memguard_callbacks.adapters.keras.engine import StepKind
from memguard_callbacks.events import log_errors
from memguard_callbacks.frameworks import loaded, tensorflow, torch_xla
from memguard_callbacks.frameworks.torch import in_process_group
from memguard_callbacks.nests import leaves
from memguard_callbacks.trainer_view import FitLength, Task, TrainerView

if TYPE_CHECKING:
    import keras


class KerasView(TrainerView):
    framework = "keras"
    first_epoch_number = 1

    def __init__(
        self,
        model: keras.Model,
        backend: str,
        task: Task,
        callbacks: Sequence[keras.callbacks.Callback] = (),
        loop: FrameType | None = None,
    ) -> None:
        """Describe a run. `loop` is the frame of its `fit`, `evaluate` or `predict`, if any."""
        self._callbacks = callbacks
        self.arguments = dict(loop.f_locals) if loop else {}
        self.name = f"Keras on {backend}"
        self.backend = backend
        self.model: keras.Model = model
        self.coming_step: tuple[StepKind | None, int] = None, 0
        """Its kind and its first batch, as the session has last set them."""
        self._length, self._stride = FitLength(), 1
        if task == "fit":  # Now, since a run that a callback starts may replace the history.
            with log_errors("reading the fit's length"):
                params, self._stride = model.history.params, int(model.steps_per_execution)
                steps = math.ceil(params["steps"] / self._stride) if params["steps"] else math.inf
                self._length = FitLength(steps, params["epochs"])

    def let_go(self) -> None:
        """Drop the fit's data, which a callback list that outlives its run would keep alive."""
        self.arguments = {}

    def platform(self) -> str | None:
        if self.backend == "tensorflow":
            if self.tpu_resolver() is not None:
                return "tpu"
            # TensorFlow computes on a GPU that it can see, wherever the weights are.
            return "gpu" if loaded("tensorflow").config.list_logical_devices("GPU") else "cpu"
        if self.backend == "jax":
            return loaded("jax").default_backend()
        if self.backend == "torch" and self.model.weights:
            device = self.model.weights[0].value.device.type
            return torch_xla.platform() if device == "xla" else device
        return None

    def tpu_resolver(self) -> object | None:
        if self.backend == "tensorflow":
            return tensorflow.tpu_resolver(self.model.distribute_strategy)
        return None

    def parts(self) -> Iterable[object]:
        metrics = (getattr(metric, "metrics", None) or [metric] for metric in self.model.metrics)
        data = self.arguments.get("x"), self.arguments.get("val_x")
        return *self._callbacks, *data, *self.model.layers, *itertools.chain(*metrics)

    def planned_length(self, steps_done: int) -> FitLength:
        return self._length

    def obstacle_to_stopping(self) -> str | None:
        if self._has_other_processes():
            return "stopping one process of a Keras fit would hang the others"
        return None

    def steps_done_in_epoch(self) -> float:
        kind, batch = self.coming_step
        return batch // self._stride if kind == "train" else self._length.epoch_steps

    def validation_steps(self) -> float:
        given = self.arguments
        if given.get("validation_steps") or given.get("val_x") is None:
            return (given.get("validation_steps") or 0) / self._stride
        first = next(leaf for _, leaf in leaves(given["val_x"]))
        rows = given.get("validation_batch_size") or given.get("batch_size") or 32
        return len(first) / (rows if hasattr(first, "shape") else 1) / self._stride

    def is_training(self) -> bool:
        return self.coming_step[0] == "train"

    def _has_other_processes(self) -> bool:
        if self.backend == "jax":
            return loaded("jax").process_count() > 1
        if self.backend == "torch":
            return in_process_group() and loaded("torch").distributed.get_world_size() > 1
        strategy = getattr(self.model, "distribute_strategy", None)
        return isinstance(strategy, loaded("tensorflow").distribute.MultiWorkerMirroredStrategy)
