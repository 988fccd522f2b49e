"""What Keras's checkpoint callbacks are going to write, and how large it will be."""

from __future__ import annotations

import glob
import math
import os
import re
import string
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from memguard_callbacks.adapters.keras import optimizer_state
from memguard_callbacks.frameworks.keras import built_weights, is_tf_keras
from memguard_callbacks.paths import is_remote
from memguard_callbacks.storage.forecast import SavePlan, estimated
from memguard_callbacks.storage.hdf5 import surviving_a_full_disk
from memguard_callbacks.storage.methods import Save

if TYPE_CHECKING:
    import keras

# Formats that only tf-keras has. The others go by their endings.
LEGACY_WEIGHTS, TF_CHECKPOINT, SAVED_MODEL = "weights in .h5", "TF checkpoint", "SavedModel"
_MODEL_FORMS = {
    **dict.fromkeys(("keras", "keras_v3"), ".keras"),
    **dict.fromkeys(("h5", "hdf5"), ".h5"),
    **dict.fromkeys(("tf", "tensorflow"), SAVED_MODEL),
}
# What follows the path in the names of a format's files, where it has several.
_PARTS = {TF_CHECKPOINT: (".index", ".data-*"), SAVED_MODEL: ("", "/*.pb", "/variables/*")}


def model_form(path: str, save_format: object = None) -> str | None:
    """Return the format that `save` writes, or None for invalid or conflicting arguments."""
    by_ending = ".h5" if path.endswith((".h5", ".hdf5")) else SAVED_MODEL
    by_ending = ".keras" if path.endswith(".keras") else by_ending
    form = _MODEL_FORMS.get(str(save_format)) if save_format else by_ending
    return None if form == SAVED_MODEL and by_ending != SAVED_MODEL else form


def weights_form(path: str, save_format: object = None) -> str:
    """Return the format that `save_weights` writes."""
    if path.endswith(".weights.h5"):
        return ".weights.h5"
    is_asked_for = str(save_format).lower().strip() in ("h5", "hdf5", "keras")
    is_h5 = is_asked_for or path.endswith((".h5", ".hdf5", ".keras"))
    return LEGACY_WEIGHTS if is_h5 else TF_CHECKPOINT


def new_save(
    model: keras.Model,
    path: str,
    write: Callable[[str], object],
    form: str,
    with_optimizer: bool = True,
    **details: Any,
) -> Save:
    """Describe a save of `model` in the format `form`. `details` are further fields of `Save`."""
    size = estimated(lambda: checkpoint_size(model, form, with_optimizer))
    return Save(path, surviving_a_full_disk(write), size, (id(model), form), **details)


def folders(
    checkpoints: list[keras.callbacks.ModelCheckpoint],
    backups: list[keras.callbacks.BackupAndRestore],
) -> Iterator[str]:
    """Yield the folders that these callbacks save in."""
    for callback in checkpoints:
        template = os.path.dirname(callback.filepath) or "."
        yield from glob.glob(re.sub(r"\{.*?\}", "*", glob.escape(template)))
        yield os.path.dirname(os.path.realpath(callback.filepath))
    yield from (str(callback.backup_dir) for callback in backups)


def checkpoint_plan(
    model: keras.Model, callback: keras.callbacks.Callback, epoch_steps: float, has_begun: bool
) -> SavePlan:
    """Return the plan of a `ModelCheckpoint`. Its path's fields say how many files it keeps."""
    template = callback.filepath
    form = (weights_form if callback.save_weights_only else model_form)(template) or SAVED_MODEL
    fields = {field for _, field, _, _ in string.Formatter().parse(template) if field}
    per_epoch, keeps, has, advice = _per_epoch(model, callback, epoch_steps), math.inf, 0, ""

    def files_of(epoch: int) -> list[str]:
        path = glob.escape(template.format(epoch=epoch + 1))
        return [file for part in _PARTS.get(form, ("",)) for file in glob.glob(path + part)]

    if not fields:
        keeps, has = 1, bool(files_of(0))
    elif fields == {"batch"}:  # Each epoch overwrites the first one's files.
        keeps = 0 if has_begun or math.isinf(epoch_steps) else math.ceil(per_epoch)
    elif fields == {"epoch"}:
        per_epoch = min(per_epoch, 1)
    if fields:
        names = " and ".join(f"{{{field}}}" for field in sorted(fields))
        best_only = "" if callback.save_best_only else " and set save_best_only=True"
        advice = f"keep one file: drop {names} from ModelCheckpoint's filepath{best_only}"
    return SavePlan(
        id(callback),
        _folder_of(template.split("{")[0]),
        trained_checkpoint_size(model, form),
        keeps,
        has,
        per_epoch=per_epoch,
        advice=advice,
        if_improving=bool(fields) and callback.save_best_only,
        overwrites=files_of if fields == {"epoch"} else None,
    )


def backup_plan(
    model: keras.Model, callback: keras.callbacks.Callback, epoch_steps: float
) -> SavePlan:
    """Return the plan of a `BackupAndRestore`."""
    folder, is_legacy = _folder_of(os.path.join(callback.backup_dir, "")), is_tf_keras(model)
    form, names = (
        (TF_CHECKPOINT, "chief/*.index") if is_legacy else (".weights.h5", "*.weights.h5*")
    )
    is_double = not is_legacy and callback.double_checkpoint
    return SavePlan(
        id(callback),
        folder,
        trained_checkpoint_size(model, form),
        keeps=1 + is_double,
        has=len(glob.glob(os.path.join(glob.escape(folder), names))),
        rotates=is_legacy,
        per_epoch=_per_epoch(model, callback, epoch_steps),
        advice="set double_checkpoint=False" if is_double else "",
    )


def _per_epoch(model: keras.Model, callback: keras.callbacks.Callback, epoch_steps: float) -> float:
    if callback.save_freq == "epoch":
        return 1 / max(getattr(callback, "period", 1), 1)
    if not callback.save_freq:  # A backup that waits for a preemption.
        return 0
    return epoch_steps * int(model.steps_per_execution or 1) / callback.save_freq


def _folder_of(path: str) -> str:
    return path if is_remote(path) else os.path.abspath(os.path.dirname(path))


def checkpoint_size(model: keras.Model, form: str, with_optimizer: bool = True) -> int:
    """Return the bytes of variables in a save of the model as it stands."""
    optimizers = _optimizers(model, form) if with_optimizer else []
    state = [v for optimizer in optimizers for v in optimizer_state.variables_of(optimizer)]
    return _bytes_of([*built_weights(model), *state])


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
