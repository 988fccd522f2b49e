"""What Keras's checkpoint callbacks are going to write, and how large it will be."""

from __future__ import annotations

import glob
import math
import os
import re
import string
from typing import TYPE_CHECKING, Any

import numpy as np

from memguard_callbacks.adapters.keras import optimizer_state
from memguard_callbacks.paths import is_remote
from memguard_callbacks.run import Run
from memguard_callbacks.storage.files import is_real_file
from memguard_callbacks.storage.forecast import SavePlan

if TYPE_CHECKING:
    import keras

_MAX_NAMES_TRIED = 1000
# Formats that only tf-keras has. The others go by their endings.
LEGACY_WEIGHTS, TF_CHECKPOINT, SAVED_MODEL = "weights in .h5", "TF checkpoint", "SavedModel"


def folders(
    checkpoints: list[keras.callbacks.ModelCheckpoint],
    backups: list[keras.callbacks.BackupAndRestore],
) -> list[str]:
    """Return the existing folders that these callbacks save in."""
    templates = [os.path.dirname(callback.filepath) or "." for callback in checkpoints]
    patterns = [re.sub(r"\{.*?\}", "*", glob.escape(template)) for template in templates]
    found = [folder for pattern in patterns for folder in glob.glob(pattern)]
    linked = [os.path.dirname(os.path.realpath(callback.filepath)) for callback in checkpoints]
    return found + linked + [str(callback.backup_dir) for callback in backups]


class Planner:
    def __init__(
        self,
        run: Run,
        model: keras.Model,
        checkpoints: list[keras.callbacks.ModelCheckpoint],
        backups: list[keras.callbacks.BackupAndRestore],
    ) -> None:
        self._run = run
        self._model = model
        self._checkpoints = checkpoints
        self._backups = backups
        self._earlier_files: dict[int, dict[int, int]] = {}

    def plans(self, epoch_steps: float) -> list[SavePlan]:
        plans = [self._checkpoint_plan(callback, epoch_steps) for callback in self._checkpoints]
        return plans + [self._backup_plan(callback) for callback in self._backups]

    def _checkpoint_plan(self, callback: keras.callbacks.Callback, epoch_steps: float) -> SavePlan:
        template = callback.filepath
        fields = {field for _, field, _, _ in string.Formatter().parse(template) if field}
        frequency, keeps, has, advice = self._frequency(callback), math.inf, 0, ""
        every = frequency.get("every_steps") or epoch_steps
        if not fields:
            keeps, has = 1, bool(self._files(template))
        elif fields == {"batch"}:  # Each epoch overwrites the first one's files.
            keeps = (
                0 if self._run.step or math.isinf(epoch_steps) else math.ceil(epoch_steps / every)
            )
        elif fields == {"epoch"} and every < epoch_steps:
            frequency = {}
        if fields:
            names = " and ".join(f"{{{field}}}" for field in sorted(fields))
            best_only = "" if callback.save_best_only else " and set save_best_only=True"
            advice = f"keep one file: drop {names} from ModelCheckpoint's filepath{best_only}"
        return SavePlan(
            id(callback),
            folder_of(template.split("{")[0]),
            trained_checkpoint_size(self._model, self._form(callback)),
            keeps,
            has,
            **frequency,
            advice=advice,
            reused=self._reused_bytes(callback) if fields == {"epoch"} else 0,
            if_improving=bool(fields) and callback.save_best_only,
        )

    def _form(self, callback: keras.callbacks.Callback) -> str:
        if callback.save_weights_only:
            return ".weights.h5"
        return ".h5" if callback.filepath.endswith(".h5") else ".keras"

    def _files(self, path: str) -> list[str]:
        """Return the files that an earlier save to `path` has left."""
        return [path] if os.path.exists(path) else []

    def _frequency(self, callback: keras.callbacks.Callback) -> dict[str, Any]:
        if callback.save_freq == "epoch":
            return {"per_epoch": 1 / max(getattr(callback, "period", 1), 1)}
        if not callback.save_freq:  # A backup that waits for a preemption.
            return {"per_epoch": 0}
        return {"every_steps": callback.save_freq / int(self._model.steps_per_execution or 1)}

    def _reused_bytes(self, callback: keras.callbacks.Callback) -> int:
        """Return the size of an earlier run's files for the epochs that are still to come."""
        now, end = self._run.epoch, self._run.trainer.planned_length(self._run.step).epochs
        if id(callback) not in self._earlier_files:
            epochs = range(now, int(min(end, now + _MAX_NAMES_TRIED)))
            paths = {epoch: callback.filepath.format(epoch=epoch + 1) for epoch in epochs}
            self._earlier_files[id(callback)] = {
                epoch: sum(map(os.path.getsize, filter(is_real_file, self._files(path))))
                for epoch, path in paths.items()
            }
        return sum(size for e, size in self._earlier_files[id(callback)].items() if e >= now)

    def _backup_plan(self, callback: keras.callbacks.Callback) -> SavePlan:
        folder = folder_of(os.path.join(callback.backup_dir, ""))
        present = len(glob.glob(os.path.join(glob.escape(folder), "*.weights.h5*")))
        return SavePlan(
            id(callback),
            folder,
            trained_checkpoint_size(self._model, ".weights.h5"),
            keeps=1 + callback.double_checkpoint,
            has=present,
            **self._frequency(callback),
            advice="set double_checkpoint=False" if callback.double_checkpoint else "",
        )


def folder_of(path: str) -> str:
    return path if is_remote(path) else os.path.abspath(os.path.dirname(path))


def checkpoint_size(model: keras.Model, form: str, with_optimizer: bool = True) -> int:
    """Return the bytes of variables in a save of the model as it stands."""
    optimizers = _optimizers(model, form) if with_optimizer else []
    state = [v for optimizer in optimizers for v in optimizer_state.variables_of(optimizer)]
    return _bytes_of([*model.weights, *state])


def trained_checkpoint_size(model: keras.Model, form: str) -> int | None:
    """Return the bytes in a save once training has begun, or None if only a step can tell."""
    if not model.built:
        return None
    state = []
    main = getattr(model, "optimizer", None)
    for optimizer in _optimizers(model, form):
        state += optimizer_state.variables_of(optimizer)
        if not optimizer_state.is_built(optimizer):
            is_main = optimizer in (main, getattr(main, "inner_optimizer", None))
            if not is_main or (slots := optimizer_state.slots_of(optimizer)) is None:
                return None
            state += slots * list(model.trainable_weights)
    return _bytes_of([*model.weights, *state])


def _optimizers(model: keras.Model, form: str) -> list[keras.Optimizer]:
    if form == LEGACY_WEIGHTS:
        return []
    held = [getattr(model, "optimizer", None)]
    if form != ".h5":
        held += vars(model).values()
    held = list(filter(optimizer_state.is_optimizer, held))
    if form in (".keras", ".weights.h5"):
        # These leave out a legacy optimizer, and hold the one in a loss-scaling wrapper twice.
        held = [optimizer for optimizer in held if not optimizer_state.is_legacy(optimizer)]
        held += [optimizer_state.unwrapped(optimizer) for optimizer in held]
    return list({id(optimizer): optimizer for optimizer in held}.values())


def _bytes_of(variables: list[keras.Variable]) -> int:
    # A dtype is TensorFlow's own, or a name.
    kinds = (getattr(variable.dtype, "as_numpy_dtype", variable.dtype) for variable in variables)
    sizes = (np.dtype(object if kind == "string" else kind).itemsize for kind in kinds)
    return sum(math.prod(v.shape) * size for v, size in zip(variables, sizes, strict=True))
