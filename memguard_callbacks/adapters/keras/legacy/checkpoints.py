"""Guards the saves of a tf-keras run: TensorFlow's own formats, beside those of Keras 3."""

import glob
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from typing import Any

import tensorflow as tf
import tf_keras
from tf_keras.src.saving.legacy import save as legacy_save

from memguard_callbacks.adapters.keras.checkpoints.plans import (
    LEGACY_WEIGHTS,
    SAVED_MODEL,
    TF_CHECKPOINT,
    Planner,
    checkpoint_size,
    folder_of,
    trained_checkpoint_size,
)
from memguard_callbacks.adapters.keras.checkpoints.saves import KerasSaves, has_folder, request
from memguard_callbacks.adapters.keras.private_names import PRIVATE_NAMES
from memguard_callbacks.events import contained
from memguard_callbacks.frameworks import loaded
from memguard_callbacks.frameworks.tensorflow import has_servers
from memguard_callbacks.patching import Enter, Function, patch
from memguard_callbacks.paths import is_remote
from memguard_callbacks.storage.forecast import SavePlan
from memguard_callbacks.storage.space import disk_full, is_disk_full, room_at

_MODEL_FORMS = {
    **dict.fromkeys(("keras", "keras_v3"), ".keras"),
    **dict.fromkeys(("h5", "hdf5"), ".h5"),
    **dict.fromkeys(("tf", "tensorflow"), SAVED_MODEL),
}
# `tf.keras` is a second set of modules, with names of its own for the same functions.
_SAVING_MODULES = [
    f"{package}.{module}"
    for package in ("tf_keras", "tf_keras.api._v2.keras")
    for module in ("models", "saving")
]
_HALF_STATE = "checkpoint.tmp*"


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


class TfKerasPlanner(Planner):
    def _form(self, callback: tf_keras.callbacks.Callback) -> str:
        form = weights_form if callback.save_weights_only else model_form
        return form(callback.filepath) or SAVED_MODEL

    def _files(self, path: str) -> list[str]:
        endings = ("", ".index", ".data-*", "/*.pb", "/variables/*")
        found = (file for ending in endings for file in glob.glob(glob.escape(path) + ending))
        return list(found)

    def _backup_plan(self, callback: tf_keras.callbacks.Callback) -> SavePlan:
        folder = folder_of(os.path.join(callback.backup_dir, ""))
        present = len(glob.glob(os.path.join(glob.escape(folder), "chief", "*.index")))
        return SavePlan(
            id(callback),
            folder,
            trained_checkpoint_size(self._model, TF_CHECKPOINT),
            keeps=1,
            has=present,
            rotates=True,
            **self._frequency(callback),
        )


class TfKerasSaves(KerasSaves):
    planner = TfKerasPlanner

    def _saves_with_other_workers(self) -> bool:
        strategy = self._model.distribute_strategy
        return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)

    def _open_patches(self, enter: Enter) -> None:
        PRIVATE_NAMES.check("saves in tf-keras")
        enter(patch(self._keras.Model, "save", self._save_model))
        enter(patch(self._keras.Model, "save_weights", self._save_weights))
        for module in filter(None, map(loaded, _SAVING_MODULES)):
            enter(patch(module, "save_model", self._save_model))
        self._patch_checkpoints(enter)
        if self._backups:
            PRIVATE_NAMES.check("BackupAndRestore in tf-keras", backup=self._backups[0])
            enter(patch(self._keras.callbacks.BackupAndRestore, "_backup", self._run_backup))

    def _save_model(
        self, original: Function, model: tf_keras.Model, filepath: object, *args: Any, **kwargs: Any
    ) -> None:
        def write(path: object) -> None:
            optimizer = getattr(model, "optimizer", None)
            try:
                return original(model, path, *args, **kwargs)
            finally:  # A save without the optimizer takes it away, and returns it only on success.
                if getattr(model, "optimizer", None) is not optimizer:
                    model.optimizer = optimizer

        options = dict(zip(("overwrite", "save_format"), args, strict=False), **kwargs)
        path = self._guarded_path(model, filepath, options)
        form = path and model_form(path, options.get("save_format"))
        if not path or not form:
            return original(model, filepath, *args, **kwargs)
        with_optimizer = options.get("include_optimizer", True)
        if form == SAVED_MODEL:
            return self._write_saved_model(model, path, write, with_optimizer)
        if form == ".keras" and not has_folder(path):
            return write(filepath)  # For tf-keras's own error.
        return self._write(model, path, write, form, with_optimizer)

    def _save_weights(
        self, original: Function, model: tf_keras.Model, filepath: object, *args: Any, **kwargs: Any
    ) -> None:
        def write(path: object) -> None:
            return original(model, path, *args, **kwargs)

        options = dict(zip(("overwrite", "save_format", "options"), args, strict=False), **kwargs)
        path = self._guarded_path(model, filepath, options)
        if not path:
            return write(filepath)
        form = weights_form(path, options.get("save_format"))
        if form != TF_CHECKPOINT:
            return self._write(model, path, write, form) if has_folder(path) else write(filepath)
        if getattr(options.get("options"), "enable_async", False):
            self._run.turn_off("the disk guard for asynchronous saves", "they fail out of sight")
            return write(filepath)
        if self._guarded_path(model, path + ".index", options) is None:
            return write(filepath)
        return self._write_checkpoint(model, path, write)

    def _write_checkpoint(
        self, model: tf_keras.Model, prefix: str, write: Callable[[str], object]
    ) -> None:
        """Write a TensorFlow checkpoint, then separately the file that names the latest one."""
        if is_remote(prefix):
            return self._write(model, prefix, write, TF_CHECKPOINT)
        train = legacy_save.tf.__internal__.train

        def write_data(index: str) -> None:
            with patch(train, "update_checkpoint_state", lambda *_, **__: None, this_thread=True):
                write(index.removesuffix(".index"))

        name, folder = glob.escape(os.path.basename(prefix)), os.path.dirname(prefix)
        save = request(
            model,
            prefix + ".index",
            write_data,
            TF_CHECKPOINT,
            companions=(f"{name}.data-*", f"{name}.index.tempstate*", f"{name}_temp"),
            needs_own_path=has_servers(model),  # They write it, perhaps as another user.
        )

        def write_both(series: Hashable) -> None:
            self._saves.write(save, series)
            try:
                with _tidied_on_failure(folder or ".", _HALF_STATE):
                    train.update_checkpoint_state(
                        folder, prefix, [prefix], save_relative_paths=True
                    )
            except Exception as error:
                if not is_disk_full(error):
                    raise
                self._run.record_once(
                    (folder, "latest"),
                    "disk_low",
                    f"{prefix} was saved, but the disk is too full to record it as the latest:"
                    " load it by name, not through tf.train.latest_checkpoint.",
                    path=prefix,
                )

        return self._unless_full(model, TF_CHECKPOINT, write_both)

    def _write_saved_model(
        self,
        model: tf_keras.Model,
        folder: str,
        write: Callable[[str], object],
        with_optimizer: bool,
    ) -> None:
        if is_remote(folder):
            return self._write(model, folder, write, SAVED_MODEL, with_optimizer)
        if os.path.isfile(folder):
            write(folder)  # For TensorFlow's own error.
            return

        folder = os.path.abspath(folder)
        # Parameter servers write their own variables, perhaps as another user.
        options = {"needs_own_path": has_servers(model)}
        return self._write(model, folder, write, SAVED_MODEL, with_optimizer, **options)

    def _run_backup(
        self, original: Function, callback: tf_keras.callbacks.Callback, *args: Any, **kwargs: Any
    ) -> None:
        """Skip a backup that doesn't fit. tf-keras keeps the old one until the new one is whole."""
        if not any(callback is backup for backup in self._backups):
            return original(callback, *args, **kwargs)
        folder = callback._training_state.write_checkpoint_manager.directory
        before = tf.train.latest_checkpoint(folder)
        try:
            with _tidied_on_failure(folder, _HALF_STATE, "ckpt-*"):
                original(callback, *args, **kwargs)
        except Exception as error:
            if not is_disk_full(error):
                raise
            if tf.train.latest_checkpoint(folder) == before:
                size = None
                with contained("estimating a checkpoint's size"):
                    size = checkpoint_size(self._model, TF_CHECKPOINT)
                return self._saves.note_full(disk_full(folder, size, room_at(folder)), id(callback))
        self._saves.forget(id(callback))


@contextmanager
def _tidied_on_failure(folder: str, *patterns: str) -> Iterator[None]:
    """Remove the half-written files that TensorFlow leaves, which would keep the disk full."""

    def listing() -> set[str]:
        with suppress(tf.errors.OpError):
            return {os.path.join(folder, name) for name in tf.io.gfile.listdir(folder)}
        return set()

    before = listing()
    try:
        yield
    except Exception:
        with contained("removing half-written files"):
            latest = tf.train.latest_checkpoint(folder)
            for path in sorted(listing() - before, reverse=True):
                is_its_own = any(fnmatch(os.path.basename(path), each) for each in patterns)
                if is_its_own and not (latest and path.startswith(latest + ".")):
                    (tf.io.gfile.rmtree if tf.io.gfile.isdir(path) else tf.io.gfile.remove)(path)
        raise
