"""Guards the saves of a tf-keras run: TensorFlow's own formats, beside those of Keras 3."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from functools import partial
from typing import Any

import tensorflow as tf
import tf_keras
from tf_keras.src.saving.legacy import save as legacy_save

from memguard_callbacks.adapters.keras.checkpoints import plans
from memguard_callbacks.adapters.keras.checkpoints.plans import SAVED_MODEL, TF_CHECKPOINT, new_save
from memguard_callbacks.adapters.keras.checkpoints.saves import KerasSaves, SaveCall, has_folder
from memguard_callbacks.adapters.keras.private_names import PRIVATE_NAMES
from memguard_callbacks.events import log_errors
from memguard_callbacks.frameworks import loaded
from memguard_callbacks.frameworks.tensorflow import has_servers
from memguard_callbacks.patching import Enter, Function, patch, patch_for
from memguard_callbacks.paths import is_remote
from memguard_callbacks.storage.forecast import estimated
from memguard_callbacks.storage.space import disk_full, suppress_disk_full

# `tf.keras` is a second set of modules, with names of its own for the same functions.
_SAVING_MODULES = [
    f"{package}.{module}"
    for package in ("tf_keras", "tf_keras.api._v2.keras")
    for module in ("models", "saving")
]
_HALF_STATE = "checkpoint.tmp*"


class TfKerasSaves(KerasSaves):
    def _saves_with_other_workers(self) -> bool:
        strategy = self._model.distribute_strategy
        return isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)

    def _patch_library(self, enter: Enter) -> None:
        PRIVATE_NAMES.check("saves in tf-keras")
        save_model = partial(self._intercept, self._save_model, ("save_format",))
        save_weights = partial(self._intercept, self._save_weights, ("save_format", "options"))
        enter(patch(tf_keras.Model, "save", save_model))
        enter(patch(tf_keras.Model, "save_weights", save_weights))
        for module in filter(None, map(loaded, _SAVING_MODULES)):
            enter(patch(module, "save_model", save_model))
        for callback in self._backups:
            PRIVATE_NAMES.check("BackupAndRestore in tf-keras", backup=callback)
            back_up = partial(self._back_up, callback)
            enter(patch_for(callback, "_backup", back_up, on=tf_keras.callbacks.BackupAndRestore))

    def _save_model(self, call: SaveCall) -> bool:
        model, path, details = call.model, call.path, {}

        def write(to: str) -> None:
            optimizer = getattr(model, "optimizer", None)
            try:
                call.write(to)
            finally:  # A save without the optimizer takes it away, and returns it only on success.
                if getattr(model, "optimizer", None) is not optimizer:
                    model.optimizer = optimizer

        form = plans.model_form(path, call.options.get("save_format"))
        if not form or (form == ".keras" and not has_folder(path)):
            return False
        if form == SAVED_MODEL and not is_remote(path):
            if os.path.isfile(path):
                return False
            # Parameter servers write their own variables, perhaps as another user.
            path, details = os.path.abspath(path), {"needs_own_path": has_servers(model)}
        with_optimizer = call.options.get("include_optimizer", True)
        self._write(new_save(model, path, write, form, with_optimizer, **details))
        return True

    def _save_weights(self, call: SaveCall) -> bool:
        form = plans.weights_form(call.path, call.options.get("save_format"))
        if form != TF_CHECKPOINT:
            if not has_folder(call.path):
                return False
        elif getattr(call.options.get("options"), "enable_async", False):
            self._run.turn_off("the disk guard for asynchronous saves", "they fail out of sight")
            return False
        elif call.would_ask(".index"):
            return False
        if form == TF_CHECKPOINT and not is_remote(call.path):
            self._write_checkpoint(call)
        else:
            self._write(new_save(call.model, call.path, call.write, form))
        return True

    def _write_checkpoint(self, call: SaveCall) -> None:
        """Write a TensorFlow checkpoint, then separately the file that names the latest one."""
        prefix, train = call.path, legacy_save.tf.__internal__.train

        def write_data(index: str) -> None:
            with patch(train, "update_checkpoint_state", lambda *_, **__: None, this_thread=True):
                call.write(index.removesuffix(".index"))

        name, folder = glob.escape(os.path.basename(prefix)), os.path.dirname(prefix)
        save = new_save(
            call.model,
            prefix + ".index",
            write_data,
            TF_CHECKPOINT,
            companions=(f"{name}.data-*", f"{name}.index.tempstate*", f"{name}_temp"),
            needs_own_path=has_servers(call.model),  # They write it, perhaps as another user.
        )
        if not self._write(save):
            return
        with suppress_disk_full(), _tidied_on_failure(folder or ".", _HALF_STATE):
            train.update_checkpoint_state(folder, prefix, [prefix], save_relative_paths=True)
            return
        self._run.record_once(
            (folder, "latest"),
            "disk_low",
            f"{prefix} was saved, but the disk is too full to record it as the latest: load it by"
            " name, not through tf.train.latest_checkpoint.",
            path=prefix,
        )

    def _back_up(
        self, callback: tf_keras.callbacks.Callback, original: Function, *args: Any, **kwargs: Any
    ) -> None:
        """Skip a backup that doesn't fit. tf-keras keeps the old one until the new one is whole."""
        folder = callback._training_state.write_checkpoint_manager.directory
        before, has_ended = tf.train.latest_checkpoint(folder), False
        with suppress_disk_full(), _tidied_on_failure(folder, _HALF_STATE, "ckpt-*"):
            original(*args, **kwargs)
            has_ended = True
        if has_ended or tf.train.latest_checkpoint(folder) != before:
            self._saves.forget(id(callback))
        else:
            size = estimated(lambda: plans.checkpoint_size(self._model, TF_CHECKPOINT))
            self._saves.skip_or_raise(disk_full(folder, size), id(callback))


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
        with log_errors("removing half-written files"):
            latest = tf.train.latest_checkpoint(folder)
            for path in sorted(listing() - before, reverse=True):
                is_its_own = any(fnmatch(os.path.basename(path), each) for each in patterns)
                if is_its_own and not (latest and path.startswith(latest + ".")):
                    (tf.io.gfile.rmtree if tf.io.gfile.isdir(path) else tf.io.gfile.remove)(path)
        raise
