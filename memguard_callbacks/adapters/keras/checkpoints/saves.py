"""Guards the saves of a Keras run."""

from __future__ import annotations

import glob
import os
import shutil
import sys
import threading
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from memguard_callbacks.adapters.keras.checkpoints import plans
from memguard_callbacks.adapters.keras.checkpoints.plans import checkpoint_size
from memguard_callbacks.adapters.keras.checkpoints.savers import (
    OrbaxSaves,
    SkippedScores,
    TrialSaves,
    is_a_tuners_checkpoint,
)
from memguard_callbacks.adapters.keras.private_names import PRIVATE_NAMES
from memguard_callbacks.events import contained
from memguard_callbacks.frameworks.keras import library_of
from memguard_callbacks.patching import Enter, Function, patch, replaced
from memguard_callbacks.paths import is_remote
from memguard_callbacks.run import Run
from memguard_callbacks.storage.hdf5 import surviving_a_full_disk
from memguard_callbacks.storage.methods import Save
from memguard_callbacks.storage.run_saves import RunSaves, is_writing
from memguard_callbacks.storage.space import DiskFull, disk_full, is_disk_full, room_at

if TYPE_CHECKING:
    import keras

BACKUP_PATHS = ("_weights_path", "_training_metadata_path")
PREVIOUS_BACKUP_PATHS = ("_prev_weights_path", "_prev_training_metadata_path")


class _Saving(threading.local):
    callback: keras.callbacks.Callback | None = None


# The checkpoint callback whose save is under way. It is told of a skip by an exception.
_saving = _Saving()


class KerasSaves:
    planner = plans.Planner

    def __init__(
        self, run: Run, model: keras.Model, callbacks: list[keras.callbacks.Callback]
    ) -> None:
        self._run = run
        self._model = model
        self._keras = keras = library_of(model)
        self._saves = RunSaves(run)
        self._thread = threading.get_ident()
        self._checkpoints = [c for c in callbacks if isinstance(c, keras.callbacks.ModelCheckpoint)]
        self._backups = [c for c in callbacks if isinstance(c, keras.callbacks.BackupAndRestore)]
        self._callbacks = callbacks
        self._scores = SkippedScores(self._saves)

    def attach(self) -> None:
        run = self._run
        if self._saves_with_other_workers():
            if run.task == "fit":
                run.turn_off(
                    "the disk guard",
                    "under MultiWorkerMirroredStrategy the workers save together, so one that"
                    " skipped or repeated a save could hang the others",
                )
            return
        if run.task == "fit":
            with contained("recovering after a kill"):
                folders = plans.folders(self._checkpoints, self._backups)
                self._saves.writer.recovery.recover(*folders)
        with ExitStack() as patches:  # All or none: a skip that no callback hears of is a lie.
            self._open_patches(patches.enter_context)
            self._patch_other_savers(patches.enter_context)
            run.cleanup.callback(self._finish)
            run.cleanup.push(patches.pop_all())
        if run.task == "fit" and (self._checkpoints or self._backups):
            planner = self.planner(run, self._model, self._checkpoints, self._backups)
            self._saves.warnings.follow(planner.plans)

    def _saves_with_other_workers(self) -> bool:
        """Return whether a save is a collective, as reading a metric's variable can be."""
        strategy = getattr(self._model, "distribute_strategy", None)
        if strategy is None:
            return False
        multi_worker = sys.modules["tensorflow"].distribute.MultiWorkerMirroredStrategy
        return (
            isinstance(strategy, multi_worker)
            and len(strategy.extended.worker_devices) != strategy.num_replicas_in_sync
        )

    def _open_patches(self, enter: Enter) -> None:
        keras = self._keras
        enter(patch(keras.Model, "save", self._save_model))
        for module in (keras.saving, keras.models):
            enter(patch(module, "save_model", self._save_model))
        for owner in (keras.Model, keras.saving):
            enter(patch(owner, "save_weights", self._save_weights))
        self._patch_checkpoints(enter)
        for callback in self._backups:
            PRIVATE_NAMES.check("BackupAndRestore", backup=callback)
        if self._backups:
            enter(patch(keras.callbacks.BackupAndRestore, "_save_model", self._run_backup))

    def _patch_checkpoints(self, enter: Enter) -> None:
        for callback in self._checkpoints:
            PRIVATE_NAMES.check("ModelCheckpoint", checkpoint=callback)
        for kind in {type(callback) for callback in self._checkpoints}:
            enter(patch(kind, "_save_model", self._run_checkpoint))

    def _patch_other_savers(self, enter: Enter) -> None:
        orbax = getattr(self._keras.callbacks, "OrbaxCheckpoint", ())
        for callback in self._callbacks if self._run.task == "fit" else ():
            if isinstance(callback, orbax):
                OrbaxSaves(callback, self._saves, self._scores).open_patches(enter)
            elif is_a_tuners_checkpoint(callback):
                TrialSaves(callback, self._saves, _save_for).open_patches(enter)

    # A model's saves

    def _save_model(
        self, original: Function, model: keras.Model, filepath: object, *args: Any, **kwargs: Any
    ) -> None:
        def write(path: object) -> None:
            return original(model, path, *args, **kwargs)

        options = dict(zip(("overwrite", "zipped"), args, strict=False), **kwargs)
        path = self._guarded_path(model, filepath, options)
        if path is None:
            return write(filepath)
        is_legacy = path.endswith((".h5", ".hdf5"))
        if options.get("zipped") not in (None, True):
            if is_remote(path) or path.endswith(".keras"):
                return write(filepath)
            return self._write(model, os.path.abspath(path), write, ".keras")
        if not is_legacy and not (path.endswith(".keras") and has_folder(path)):
            return write(filepath)  # For Keras's own error.
        form = ".h5" if is_legacy else ".keras"
        return self._write(model, path, write, form, options.get("include_optimizer", True))

    def _save_weights(
        self, original: Function, model: keras.Model, filepath: object, *args: Any, **kwargs: Any
    ) -> None:
        def write(path: object) -> None:
            return original(model, path, *args, **kwargs)

        options = dict(zip(("overwrite", "max_shard_size"), args, strict=False), **kwargs)
        path = self._guarded_path(model, filepath, options)
        is_sharded = options.get("max_shard_size") is not None
        endings = ("weights.h5", "weights.json") if is_sharded else (".weights.h5",)
        if path is None or not path.endswith(endings) or not has_folder(path):
            return write(filepath)
        stem = glob.escape(os.path.splitext(os.path.basename(path))[0])
        shards = (f"{stem}.json", stem.replace(".weights", "") + "_" + "[0-9]" * 5 + ".weights.h5")
        return self._write(
            model,
            path,
            write,
            ".weights.h5",
            companions=shards if is_sharded else (),
            stages_in_tmpdir=is_remote(path),
        )

    def _guarded_path(
        self, model: keras.Model, filepath: object, options: dict[str, object]
    ) -> str | None:
        """Return the path as text, or None for a save that is left to Keras."""
        if is_writing() or not isinstance(filepath, (str, os.PathLike)):
            return None
        if model is not self._model and threading.get_ident() != self._thread:
            return None
        self._run.close_if_abandoned()
        path = str(filepath)
        would_ask = not options.get("overwrite", True) and os.path.exists(path)
        return None if would_ask or self._run.status != "running" else path

    def _write(
        self,
        model: keras.Model,
        path: str,
        write: Callable[[str], object],
        form: str,
        with_optimizer: bool = True,
        **options: Any,
    ) -> None:
        save = request(model, path, write, form, with_optimizer, **options)
        self._unless_full(model, form, lambda series: self._saves.write(save, series))

    def _unless_full(
        self, model: keras.Model, form: str, write: Callable[[Hashable], object]
    ) -> None:
        """Call `write` with the save's series, and handle a full disk.

        A callback's save gets the DiskFull. A user's own is recorded as skipped, or raises.
        """
        callback = _saving.callback
        series = id(callback) if callback is not None else ("model", id(model), form)
        try:
            write(series)
        except DiskFull as full:
            if callback is not None:
                raise
            self._saves.note_full(full, series, is_users_call=True)

    # The callbacks' saves

    def _run_checkpoint(
        self, original: Function, callback: keras.callbacks.Callback, *args: Any, **kwargs: Any
    ) -> None:
        if _saving.callback is not None or not any(callback is c for c in self._checkpoints):
            return original(callback, *args, **kwargs)
        best = callback.best
        if full := _save_for(callback, lambda: original(callback, *args, **kwargs)):
            score, callback.best = callback.best, best
            if score is not best:
                self._scores.note(callback, score)
            self._saves.note_full(full, id(callback))

    def _run_backup(
        self, original: Function, callback: keras.callbacks.Callback, *args: Any, **kwargs: Any
    ) -> None:
        """Write `BackupAndRestore`'s weights and epoch as one save, so that they always agree."""
        if is_writing() or not any(callback is c for c in self._backups):
            return original(callback, *args, **kwargs)
        current = [str(getattr(callback, name)) for name in BACKUP_PATHS]
        previous = [str(getattr(callback, name)) for name in PREVIOUS_BACKUP_PATHS]

        def write(path: str) -> None:
            if path == current[0] or os.path.abspath(path) == os.path.realpath(current[0]):
                return original(callback, *args, **kwargs)
            folder = os.path.dirname(path)
            with ExitStack() as stack:
                for name, file, earlier in zip(BACKUP_PATHS, current, previous, strict=True):
                    if callback.double_checkpoint and os.path.exists(file):
                        _duplicate(file, os.path.join(folder, os.path.basename(earlier)))
                    staged = os.path.join(folder, os.path.basename(file))
                    stack.enter_context(replaced(callback, name, staged))
                stack.enter_context(replaced(callback, "double_checkpoint", False))
                original(callback, *args, **kwargs)

        companions = (current[1], *(previous if callback.double_checkpoint else ()))
        save = request(
            self._model,
            current[0],
            write,
            ".weights.h5",
            companions=tuple(glob.escape(os.path.basename(path)) for path in companions),
            stages_in_tmpdir=is_remote(current[0]),
        )
        try:
            self._saves.write(save, id(callback))
        except DiskFull as full:
            self._saves.note_full(full, id(callback))

    def _finish(self) -> None:
        self._scores.report()
        for callback in self._backups:
            if callback.delete_checkpoint and self._run.status == "finished":
                self._saves.forget(id(callback))
        self._saves.finish()


def request(
    model: keras.Model,
    path: str,
    write: Callable[[str], object],
    form: str,
    with_optimizer: bool = True,
    **options: Any,
) -> Save:
    size = None
    with contained("estimating a checkpoint's size"):
        size = checkpoint_size(model, form, with_optimizer)
    return Save(path, surviving_a_full_disk(write), size, (id(model), form), **options)


def has_folder(path: str) -> bool:
    return is_remote(path) or os.path.isdir(os.path.dirname(path) or ".")


def _save_for(callback: keras.callbacks.Callback, save: Callable[[], object]) -> DiskFull | None:
    """Run a callback's save, and return its error if the disk was full."""
    _saving.callback = callback
    try:
        save()
    except DiskFull as full:
        return full
    except Exception as error:  # TensorFlow's file errors are no OSError.
        if not is_disk_full(error):
            raise
        # The callback's own work, such as making a folder, met the full disk.
        return disk_full(callback.filepath, None, room_at(callback.filepath))
    finally:
        _saving.callback = None
    return None


def _duplicate(file: str, copy: str) -> None:
    try:
        os.link(os.path.realpath(file), copy)
    except OSError:
        shutil.copyfile(file, copy)
